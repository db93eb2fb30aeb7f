"""The corrections of the tasks that read chats, and what their earlier manifests lack."""

import contextlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from prep.engine.lineage import Correction, all_files, may_be
from prep.engine.manifest import Manifest, manifests_in
from prep.stores.files import Input
from prep.stores.mirror import ModelFiles
from prep.text.batch import Batch, ReadOptions
from prep.text.source import SourceFile

if TYPE_CHECKING:
    import pyarrow as pa

_SMALL_SOURCE, _FOOTERS, _FEW_TOKENS = 1 << 20, 64, 4 << 20
_ALWAYS_READ = {
    "messages": {"conversations"},
    "conversations": {"messages"},
    "prompt": {"completion", "response"},
    "instruction": {"input", "context", "history", "output", "response"},
    "input_ids": {"labels", "loss_mask", "assistant_masks", "completion_mask", "attention_mask"},
}
"""For each main column, the others that the second release read with it, besides `system` and `tools`."""
_STOP_TOKEN_FILES = ("config.json", "generation_config.json", "tool_use.jinja")


def _main_column(manifest: Manifest) -> str:
    """Return the column that was named or chosen. The first release recorded no choice."""
    chosen = manifest.stats.get("source", {}).get("column", {}).get("name")
    return str(manifest.settings["dataset"]["column"] or chosen or "text").strip().casefold()


def _source_schemas(manifest: Manifest) -> "list[pa.Schema] | None":
    """Return the columns of the source, if it is unchanged and small or parquet. Plain text has none."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from prep.text.corpus import Corpus

    data, files = [entry for entry in manifest.inputs if entry.role == "data"], []
    for entry in (each for each in data if not SourceFile(each).is_plain_text):
        paths = (manifest.moved(entry.path), entry.path)
        found = (Input.of_file(path) for path in paths if os.path.isfile(path))
        if (now := next((each for each in found if each.bytes == entry.bytes), None)) is None:
            return None
        files.append(SourceFile(now))
    with contextlib.suppress(pa.ArrowException):
        if data and len(files) <= _FOOTERS and all(file.path.endswith(".parquet") for file in files):
            return [pq.read_schema(file.path) for file in files]
    if not data or sum(file.size for file in files) > _SMALL_SOURCE:
        return None
    options = ReadOptions(manifest.settings["dataset"]["column"], chats=True, all_columns=True)
    batches = list(Corpus(files, options).read(workers=1))
    schemas = [
        each.columns.schema for each in batches if isinstance(each, Batch) and each.columns is not None
    ]
    return schemas if len(schemas) == len(batches) else None


def _has_unread_column(manifest: Manifest, schemas: "Sequence[pa.Schema] | None") -> bool:
    """Tell by their names and types whether some columns may hold what the second release did not read."""
    from prep.text.prose import name_kind, normalise_name
    from prep.text.records import READ_COLUMNS, SWITCH

    main = _main_column(manifest)
    is_chat = main != "text"

    def is_unread(field: "pa.Field") -> bool:
        name, kind = normalise_name(field.name), str(field.type)
        if name in (main, "system", "tools", *_ALWAYS_READ.get(main, ())):
            return False
        if name in READ_COLUMNS or SWITCH.search(name) or name_kind(name) == "media":
            return True
        has_strings = "string" in kind or "binary" in kind
        return has_strings and (is_chat or "struct" in kind) and name_kind(name) not in ("id", "label")

    return schemas is None or any(is_unread(field) for schema in schemas for field in schema)


def _unread_column(manifest: Manifest) -> Sequence[str] | None:
    return may_be(_has_unread_column(manifest, _source_schemas(manifest)))


def _template_unread(manifest: Manifest) -> Sequence[str] | None:
    """Pairs were joined without the template of `chat_template.json`. Most templates leave a line in `choices`."""
    has_file = any(each.role == "hub" or each.path.endswith("chat_template.json") for each in manifest.inputs)
    is_pair = _main_column(manifest) == "prompt"
    had_template = manifest.stats.get("choices", {}).keys() & {"template switches", "in a turn's text"}
    return may_be(has_file and is_pair and not had_template)


def _packed_for_another_model(manifest: Manifest) -> Sequence[str] | None:
    from prep.chat.model import model_json, why_samples_meet
    from prep.stores.hub import HubModel

    if not manifest.settings["pack"]:
        return []
    name = manifest.settings["model"]
    commit = next((e.version for e in manifest.inputs if e.role == "hub" and e.path.endswith(name)), None)
    if not (commit or any(entry.path.endswith("/config.json") for entry in manifest.inputs)):
        return []
    folder = HubModel(name, commit).folder if commit else Path(manifest.moved(name))
    config = model_json(ModelFiles(name, None, [], folder), "config.json")
    return may_be(not config or why_samples_meet(config))


def _val_in_train(manifest: Manifest) -> Sequence[str] | None:
    """A small artifact is sound if no sample of val opens with the same reply as one of train."""
    stats, settings = manifest.stats, manifest.settings
    if "val" not in stats["splits"] or _main_column(manifest) == "text":
        return []
    every_reply_is_trained = settings["train_on"] == "assistant" and _main_column(manifest) != "prompt"
    if stats["tokens"] > _FEW_TOKENS or not every_reply_is_trained:
        return None
    from prep.chat.layouts import FORMATS

    openings: dict[str, set[bytes]] = {"train": set(), "val": set()}
    for entry in (each for each in manifest.files if each.info):
        if entry.checked(manifest.folder) is None:
            return None
        for block in FORMATS[settings["trainer"]].read(
            manifest.folder / entry.path, stats["vocabulary"]["vocab_size"]
        ):
            for start, end in itertools.pairwise(block.sample_offsets().tolist()):
                mask = block.mask[start:end].tobytes() + b"\0"
                opening = block.ids[start : start + mask.index(b"\1\0")]
                openings[entry.path.partition("/")[0]].add(opening.tobytes())
    return may_be(openings["train"] & openings["val"])


def _chats_misread(manifest: Manifest) -> Sequence[str] | None:
    """Plain text, in which every token is trained on, had no turns to get wrong."""
    return may_be(manifest.stats["learnt_tokens"] < manifest.stats["tokens"])


def _read_leniently(manifest: Manifest) -> Sequence[str] | None:
    is_lone_prompt = manifest.stats.get("source", {}).get("column", {}).get("why") == "only"
    is_lone_prompt &= _main_column(manifest) in ("prompt", "instruction")
    return may_be(is_lone_prompt or "left out" in manifest.stats.get("choices", {}))


def _compared_wrongly(manifest: Manifest) -> Sequence[str] | None:
    import pyarrow.parquet as pq

    from prep.text.prose import is_media_name
    from prep.text.records import describes_turn, pair_among
    from prep.text.source import CHAT_COLUMN_KEY, dataset_entries

    removed = any(
        each["documents"] for each in manifest.stats["funnel"] if each["reason"].endswith("_duplicate")
    )
    if manifest.settings["dedup"] == "none" and not manifest.settings["against"]:
        return []
    schema = pq.read_schema(manifest.folder / dataset_entries(manifest)[0].path)
    names, chat = {name.lower() for name in schema.names}, (schema.metadata or {}).get(CHAT_COLUMN_KEY, b"")
    turn = (
        getattr(schema.field(chat.decode()).type, "value_type", None)
        if chat.decode() in schema.names
        else None
    )
    if any(map(describes_turn, getattr(turn, "names", ()))):
        return None
    if not (removed or manifest.settings["against"]):
        return []
    if chat:
        is_near = manifest.settings["dedup"] == "near" and names & {"history", "context"}
        return may_be(is_near or _has_unread_column(manifest, [schema]))
    has_chats = not manifest.settings["dataset"]["column"] and names & {"messages", "conversations"}
    differs = names & {"chosen", "rejected", "history", "file_name"} or any(map(is_media_name, names))
    return may_be(has_chats or (removed and (differs or pair_among(names, names))))


_READING = (
    Correction(5, "a column of text, turns or images was left out of the samples", _unread_column),
    Correction(5, "prompts were joined to their completions without the model's template", _template_unread),
)
SFT_CORRECTIONS = (
    *_READING,
    Correction(
        5,
        "a reply of val stood in train, in a longer or shorter version of its chat",
        _val_in_train,
    ),
    Correction(5, "samples were packed for a model in which they see each other", _packed_for_another_model),
    Correction(
        5,
        "the chat_template was not saved with the data",
        lambda manifest: all_files(manifest, bool(manifest.settings["chat_template"])),
        propagates=False,
    ),
)
SAMPLES_CORRECTIONS = (
    Correction(
        3,
        "a chat lost a field, a turn that is context only was trained on, or a reply had no stop token",
        _chats_misread,
    ),
    *_READING,
    Correction(
        5,
        "a `system` column or a field of a turn was left out, or a lone prompt was trained on",
        _read_leniently,
    ),
)
CLEAN_CORRECTION = Correction(
    5,
    "rows were compared without their history, media, rejected reply or another column of text, "
    "or with the ids of their turns",
    _compared_wrongly,
)


def lost_tokens(manifest: Manifest) -> dict[str, int]:
    """Return the trained tokens that `sft` dropped, by length. For the second release, give a low estimate."""
    stats, length = manifest.stats, manifest.settings["max_length"]
    estimate = stats["dropped"] * length * stats["trained_tokens"] // stats["tokens"]
    return dict(stats.get("lost_tokens", {str(2 * length): estimate}))


def inputs_as_recorded(inputs: Sequence[Input], model: ModelFiles, out: Path) -> Sequence[Input]:
    """Leave out the model's files that earlier samples in `out` do not list, while their stop tokens are the same."""
    old = next((each for each in manifests_in(out) if each.name == "samples"), None)
    fewer = [entry for entry in inputs if Path(entry.path).name not in _STOP_TOKEN_FILES]
    if (
        not old
        or len(fewer) == len(inputs)
        or any(Path(e.path).name in _STOP_TOKEN_FILES for e in old.inputs)
    ):
        return inputs
    from prep.chat.model import generation_stop_ids

    return fewer if old.stats.get("generation_stop_ids") in (None, generation_stop_ids(model)) else inputs
