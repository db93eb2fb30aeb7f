"""The samples that a model is run on: random access to their Arrow files, and checks that the ids are its own."""

import bisect
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from prep.chat.model import TOKENIZER, read_tokenizer
from prep.core.arrays import Array
from prep.core.errors import InputError, PrepError
from prep.core.untrusted import printable, some
from prep.engine.manifest import Manifest
from prep.inference.model import Architecture
from prep.stores.hub import HubModel, Repository
from prep.stores.mirror import ModelFiles, find_model
from prep.stores.paths import AnyPath
from prep.text.prose import is_media_name, parsed
from prep.text.records import CHAT_COLUMNS

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_MAPPED_BYTES = 16 << 20


class Row(NamedTuple):
    number: int
    ids: Array


class SampleDataset:
    """Random access to the rows of Arrow files. It keeps each batch's offset, and one batch in memory."""

    def __init__(self, paths: Sequence[AnyPath], rows: float = math.inf) -> None:
        """Index the files, or only as far as needed for the first `rows`."""
        self._batches: list[tuple[AnyPath, pa.Schema, int]] = []
        self._starts, lengths = [0], [np.empty(0, np.int32)]
        for path in (path for path in paths if len(self) < rows):
            with _reporting_damage(path):
                for schema, offset, sizes in itertools.takewhile(lambda _: len(self) < rows, _scan(path)):
                    self._batches.append((path, schema, offset))
                    lengths.append(sizes)
                    self._starts.append(self._starts[-1] + len(sizes))
        self.lengths: Array = np.concatenate(lengths)

    def __len__(self) -> int:
        return self._starts[-1]

    def rows(self, numbers: Iterable[int]) -> Iterator[Row]:
        held, column = -1, None
        for number in numbers:
            if (index := bisect.bisect_right(self._starts, number) - 1) != held:
                held, column = index, self.batch(index).column("input_ids")
            assert column is not None
            ids = column[number - self._starts[index]].values
            yield Row(number, np.array([] if ids is None else ids.fill_null(-1).to_numpy(), np.int64))

    def batches(self) -> Iterator[pa.RecordBatch]:
        return map(self.batch, range(len(self._batches)))

    def batch(self, index: int) -> pa.RecordBatch:
        path, schema, offset = self._batches[index]
        with _reporting_damage(path), _opened(path, pa.OSFile) as file:
            file.seek(offset)
            batch = pa.ipc.read_record_batch(pa.ipc.read_message(file), schema)
            batch.column("input_ids").validate(full=True)
        return batch


def _opened(path: AnyPath, open_local: Callable[[str], Any]) -> Any:
    return open_local(str(path)) if isinstance(path, Path) else pa.PythonFile(path.open("rb"), "r")


def _scan(path: AnyPath) -> Iterator[tuple[pa.Schema, int, Array]]:
    """Yield the schema, the offset and the rows' lengths of each record batch, without reading the ids."""
    with _opened(path, pa.memory_map) as source:
        schema, offset = pa.ipc.open_stream(source).schema, source.tell()
    _check_schema(schema, path)
    while True:
        with _opened(path, pa.memory_map) as source:  # anew, since a mapping's pages count as memory in use
            until = source.seek(offset) + _MAPPED_BYTES
            while offset < until:
                if source.read_at(len(_END_OF_STREAM), offset) == _END_OF_STREAM:
                    return
                source.seek(offset)
                batch = pa.ipc.read_record_batch(pa.ipc.read_message(source), schema)
                sizes = batch.column("input_ids").value_lengths().fill_null(0)
                yield schema, offset, sizes.to_numpy().astype(np.int32)
                offset = source.tell()


def _check_schema(schema: pa.Schema, path: AnyPath) -> None:
    column_type = schema.field("input_ids").type if "input_ids" in schema.names else pa.null()
    if not (
        (pa.types.is_list(column_type) or pa.types.is_large_list(column_type))
        and pa.types.is_integer(column_type.value_type)
    ):
        raise InputError(f"{path} has no column input_ids of token ids. Make the samples with task=samples.")


@contextmanager
def _reporting_damage(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, EOFError) as error:
        raise InputError(f"{path} is damaged or cut off ({error}). Make the samples again.") from None


_PLACEHOLDER = re.compile(
    r"(image|img|video|audio|media)(_context|_placeholder)?_(token_id|token_index|patch_id)"
)
"""The keys of a config that give the ids in whose place a model puts the features of media."""
_JUDGED_ROWS, _JUDGED_TOKENS = 64, 2048
_RECODED_SHARE, _RECODED_SLACK = 0.03, 5
"""How many tokens may change when a row is decoded and encoded again. Sampled replies have a few odd splits."""
_VOUCH = "If you know that they are text in this model's ids, add trust_samples=true."


def check_samples(
    samples: SampleDataset,
    count: int,
    made: Manifest | None,
    model: ModelFiles,
    trust_remote_code: bool = False,
    trusted: bool = False,
) -> None:
    """Raise if one of the first `count` rows has media, or if the ids are not known to be the model's.

    `made` is the samples' manifest. `trusted` leaves only the check for media in the other columns.
    """
    for first, batch in _first_batches(samples, count) if _media_columns(samples.batch(0).schema) else ():
        for name in _media_columns(batch.schema):
            for row, value in enumerate(batch.column(name).to_pylist(), first):
                if _is_filled(value) if is_media_name(name) else _has_media_part(value):
                    raise _media_error(row, f"its column {printable(name)}")
    if trusted:
        return
    if found := _first_use(samples, count, list(_placeholders(json.loads(model.config.read_bytes())))):
        raise _media_error(found[0], f"the model's placeholder {found[1]}", f" {_VOUCH}")
    try:
        difference = _tokenizer_difference(samples, count, made, model, trust_remote_code)
    except PrepError as error:
        raise InputError(f"{error}\nSo the samples' tokenizer cannot be checked. {_VOUCH}") from None
    if difference:
        raise InputError(
            f"The samples were made with another tokenizer than that of {model.name}: {difference}.\n"
            f"Make them again with model={model.name}. {_VOUCH}"
        )


def _first_batches(samples: SampleDataset, count: int) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield the first `count` rows in batches, each with the number of its first row."""
    first = 0
    for batch in samples.batches():
        if first >= count:
            return
        yield first, batch.slice(0, count - first)
        first += len(batch)


def _first_use(samples: SampleDataset, count: int, ids: list[int]) -> tuple[int, int] | None:
    """Return the first row that has one of these ids, and that id."""
    for first, batch in _first_batches(samples, count) if ids else ():
        column = batch.column("input_ids")
        flat = column.flatten().fill_null(-1).to_numpy()
        if len(places := np.flatnonzero(np.isin(flat, ids))):
            ends = column.value_lengths().fill_null(0).to_numpy().cumsum()
            return first + int(np.searchsorted(ends, places[0], "right")), int(flat[places[0]])
    return None


def _media_error(row: int, where: str, advice: str = "") -> InputError:
    return InputError(
        f"Row {row} of the samples has an image, a video or audio: see {where}. prep gives the model token ids "
        f"alone, so the row's states would be wrong.\n"
        f"Leave such rows out, or use speculators' own client.{advice}"
    )


def _media_columns(schema: pa.Schema) -> list[str]:
    return [name for name in schema.names if name in CHAT_COLUMNS or is_media_name(name)]


def _is_filled(value: Any) -> bool:
    """Tell whether a cell holds anything. Arrow gives a row the fields of all other rows, as nulls."""
    if isinstance(value, list | dict):
        return any(map(_is_filled, value.values() if isinstance(value, dict) else value))
    return value not in (None, "", b"")


def _has_media_part(value: Any) -> bool:
    """Look for media in a chat, a turn or a part. `datasets` stores any of them as JSON if their types vary."""
    if isinstance(value := parsed(value), dict):
        return (
            is_media_name(str(value.get("type")))
            or any(_is_filled(each) for name, each in value.items() if is_media_name(str(name)))
            or _has_media_part(value.get("content"))
        )
    return isinstance(value, list) and any(map(_has_media_part, value))


def _placeholders(config: Mapping[str, Any]) -> Iterator[int]:
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _placeholders(value)
        elif type(value) is int and _PLACEHOLDER.fullmatch(name):
            yield value


@dataclass(frozen=True)
class _Tokenizer:
    tokens: dict[int, str]
    markers: dict[int, str]
    """The added tokens that its chat template writes."""
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]

    @classmethod
    def of(cls, model: ModelFiles, trust_remote_code: bool) -> "_Tokenizer | None":
        """Load a model's tokenizer. Return None if it has none, as many trainers' checkpoints."""
        from tokenizers import Tokenizer

        if model.commit:
            HubModel(model.name, model.commit).optional_file("tokenizer_config.json")
        if not any(any(model.folder.glob(pattern)) for pattern in ("tokenizer*", "vocab*")):
            return None
        files = read_tokenizer(model, trust_remote_code)
        own = (
            Tokenizer.from_str(json.dumps(files.spec | {"truncation": None, "padding": None}))
            if files.spec
            else None
        )
        loaded = own or files.loaded
        added = own.get_added_tokens_decoder() if own else loaded.added_tokens_decoder
        template = files.templates.get("default", "")
        template += "".join(token for name, token in files.named.items() if name in template)

        def encode(text: str) -> Any:
            encoded = loaded.encode(text, add_special_tokens=False)
            return encoded.ids if own else encoded

        return cls(
            {number: token for token, number in loaded.get_vocab().items()},
            {
                number: each.content
                for number, each in added.items()
                if each.content.strip() and each.content in template
            },
            encode,
            lambda ids: str(loaded.decode(ids, skip_special_tokens=False)),
        )


def _tokenizer_difference(
    samples: SampleDataset, count: int, made: Manifest | None, model: ModelFiles, trust_remote_code: bool
) -> str | None:
    """Say how the ids mean something else to the model, by the best evidence that there is."""
    maker = _maker(made) if made else None
    if maker and (maker.name, maker.commit) == (model.name, model.commit):
        return None
    ours = _Tokenizer.of(model, trust_remote_code)
    try:
        theirs = _Tokenizer.of(maker, trust_remote_code) if maker else None
    except PrepError:  # its repository may be out of reach
        theirs = None
    if ours is None:
        size = Architecture.of(model.config, trust_remote_code).vocabulary
        # Embeddings are often padded.
        if theirs and size and abs(size - len(theirs.tokens)) > 128 + size // 50:
            return f"theirs has {len(theirs.tokens):,} tokens, and the model {size:,}"
        return None
    if theirs:
        differing = [number for number, token in theirs.tokens.items() if ours.tokens.get(number) != token]
        if not (found := _first_use(samples, count, differing)):
            return None
        row, number = found
        return printable(
            f"id {number} in row {row} is {theirs.tokens[number]!r}, not {ours.tokens.get(number)!r}"
        )
    if made:
        return _other_text(samples, made, ours)
    return _unlike_text(samples, count, ours)


def _maker(made: Manifest) -> ModelFiles | None:
    """Return the model that prep's samples were made for, unless its tokenizer is gone or has changed."""
    name = made.settings["model"]
    if commit := next((e.version for e in made.inputs if e.path == Repository("model", name).url), None):
        return ModelFiles(name, commit, [], HubModel(name, commit).folder)
    if "://" in name:
        with suppress(PrepError):
            now, recorded = (
                find_model(name, "tokenizer_config.json", TOKENIZER, {}),
                [e.to_json() for e in made.inputs],
            )
            return now if all(each.to_json() in recorded for each in now.inputs) else None
        return None
    folder = Path(name)
    files = [
        e for e in made.inputs if Path(e.path).parent == folder and any(map(Path(e.path).match, TOKENIZER))
    ]
    return ModelFiles(name, None, files, folder) if files and not any(e.changed() for e in files) else None


def _other_text(samples: SampleDataset, made: Manifest, tokenizer: _Tokenizer) -> str | None:
    """Compare the first rows with the passages of them that the manifest shows."""
    shown = made.stats["first_samples"]
    for row, passages in zip(samples.rows(range(len(shown))), shown, strict=True):
        text = tokenizer.decode(row.ids.tolist())
        for passage in (each.strip("… \ufffd") for each in passages):
            if passage not in text:
                return printable(f"row {row.number} has the text {passage[:60]!r}, but not with the model's")
    return None


def _unlike_text(samples: SampleDataset, count: int, tokenizer: _Tokenizer) -> str | None:
    """Judge samples of unknown origin by whether this tokenizer and its template could have written them."""
    rows = [row.ids[:_JUDGED_TOKENS] for row in samples.rows(range(0, count, -(-count // _JUDGED_ROWS)))]
    recoded = 0
    for ids in map(np.ndarray.tolist, rows):
        if (unknown := next((each for each in ids if each not in tokenizer.tokens), None)) is not None:
            return f"it has no id {unknown}"
        recoded += (Counter(ids) - Counter(tokenizer.encode(tokenizer.decode(ids)))).total()
    if recoded > _RECODED_SHARE * (total := sum(map(len, rows))) + _RECODED_SLACK:
        return f"{recoded / total:.0%} of their tokens change when it decodes and encodes them"
    chats = list(_first_chats(samples, count))
    if tokenizer.markers and 2 * sum(not tokenizer.markers.keys().isdisjoint(ids) for ids in chats) < len(
        chats
    ):
        return f"their chats lack the markers of its template ({some(tokenizer.markers.values())})"
    return None


def _first_chats(samples: SampleDataset, count: int) -> Iterator[list[int]]:
    """Yield the ids of the first rows that are chats: those with a prompt that is not trained on."""
    for _, batch in _first_batches(samples, min(count, _JUDGED_ROWS)):
        if "loss_mask" in batch.schema.names:
            for row in batch.select(["input_ids", "loss_mask"]).to_pylist():
                if not any((row["loss_mask"] or [1])[:2]):
                    yield row["input_ids"] or []
