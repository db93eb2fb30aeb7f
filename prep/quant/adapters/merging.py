"""Plans the merge of adapters into a model: its weights, its config, its tokenizer and what to tell the user."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from prep.checkpoints.architectures import (
    TIE,
    Config,
    has_row_per_token,
    stated,
    with_settings,
)
from prep.checkpoints.checkpoint import Checkpoint
from prep.checkpoints.fitting import DoesNotFit, class_note, with_fitting_class
from prep.checkpoints.folders import Blob, read_json
from prep.checkpoints.model import VOCABULARY, Model
from prep.checkpoints.skeletons import INSTALL, Skeleton, can_ask_transformers, skeleton_of, untied
from prep.checkpoints.tokenizer_files import (
    GENERATION,
    content,
    is_tokenizer_file,
    lists_every_token,
    token_ids,
    with_files_of,
)
from prep.core.errors import InputError
from prep.core.quantities import count_of
from prep.core.untrusted import printable, some
from prep.quant.adapters.attaching import Attacher
from prep.quant.adapters.reading import Adapter, read_adapter
from prep.quant.weights import Merged, Weight

_OF_THE_INPUT = (
    "dtype",
    "torch_dtype",
    "quantization_config",
    "compression_config",
    "use_cache",
    "vocab_size",
    TIE,
)
"""The settings that describe the input's files, or that trainers change only while they train."""
_PADDING = 64
"""Trainers pad a vocabulary to a multiple of this, or of a multiple of it."""


def merge(
    model: Model,
    weights: Sequence[Weight],
    sources: Sequence[tuple[Checkpoint, float]],
    ignored: Sequence[str],
    chosen: bool,
    check: bool,
) -> Merged:
    """Attach adapters, each with the user's factor. Raise unless all that each comes with is used or `ignored`.

    `chosen` says that the user names the tokenizer, and `check` says whether the config has to fit the result.
    """
    checkpoints = [*model.checkpoints, *(checkpoint for checkpoint, _ in sources)]
    read = {blob.shown for each in checkpoints for blob in each.files.values()}
    adapters = [read_adapter(*each, ignored, read) for each in sources]
    configs = {each.component: each.read_config() for each in model.checkpoints}
    skeleton = skeleton_of(configs.get("", {}))
    attacher = Attacher(weights, configs, skeleton)
    for adapter in adapters:
        attacher.attach(adapter)
    merged = attacher.finish()
    inputs = [entry for each in adapters for entry in each.checkpoint.inputs(each.config_file)]
    # transformers would apply again a merged adapter that lies in the model's folder.
    files = model.companions.files
    spent = {path for path, blob in files.items() if path.startswith("adapter_") and blob.input in inputs}
    new = model.with_files({path: blob for path, blob in files.items() if path not in spent})
    inputs += [each.config.input for each in model.checkpoints if each.config]
    stats: dict[str, Any] = {"adapters": [_describe(adapter) for adapter in adapters]}
    if not model.is_pipeline:
        trained = [
            (each, blob) for each in adapters if (blob := _other_files(each, model).get("config.json"))
        ]
        inputs += [blob.input for _, blob in trained]
        new, merged = _with_config(
            new, merged, adapters, [blob for _, blob in trained], attacher, skeleton, check
        )
    if not files and new.checkpoints[0].new_config is not model.checkpoints[0].new_config:
        stats["adapter_warnings"] = [
            "These weights need another config than the input's. save_as=model writes it."
        ]
    if files:
        new, stats = _with_companions(new, adapters, chosen, attacher.has_new_head, stats)
        _check_tokens(model, new, merged, adapters, attacher.resized, chosen)
    stats |= {"vocab_size": attacher.resized} if attacher.resized else {}
    return Merged(new, merged, list(dict.fromkeys(inputs)), new.companions.files != files, stats)


def _other_files(adapter: Adapter, model: Model) -> dict[str, Blob]:
    return (
        {} if adapter.checkpoint.folder.shown == model.checkpoints[0].folder.shown else adapter.beside.files
    )


def _with_config(
    model: Model,
    weights: list[Weight],
    adapters: Sequence[Adapter],
    saved: Sequence[Blob],
    attacher: Attacher,
    skeleton: Skeleton | None,
    check: bool,
) -> tuple[Model, list[Weight]]:
    """Give the model the config of its training, and leave out the weights that a new class does without."""
    checkpoint = model.only
    config: Config = (own := checkpoint.read_config())
    for blob in saved:
        if (theirs := read_json(blob)).get("model_type") != own.get("model_type"):
            raise InputError(
                f"{blob.shown} is for another type of model than the input.\n"
                "Give the model that the adapter was trained on, or add lora_ignore=config.json"
            )
        if (config := _as_trained(own, theirs)) != own:
            checkpoint = checkpoint.noting(f"took the config from {blob.shown}")
    if attacher.resized:
        config = with_settings(config, {"vocab_size": attacher.resized})
    if attacher.untied:
        config, checkpoint = untied(config, skeleton), checkpoint.noting(f"untied {some(attacher.untied)}")
    shapes, shown = {weight.name: weight.shape for weight in weights}, adapters[-1].checkpoint.shown
    try:
        if attacher.has_new_head and own and check:
            named = {name: shape for name, shape in shapes.items() if name in attacher.named}
            wanted = next(
                filter(None, (c.model_class for a in adapters[::-1] for c in a.configs.values())), ""
            )
            if not (found := with_fitting_class(config, named, shapes, wanted)):
                hint = "" if can_ask_transformers() else f" {INSTALL}"
                raise DoesNotFit(
                    f"no class is known to have its head, and otherwise only the input's weights.{hint}"
                )
            (config, skeleton), checkpoint = found, checkpoint.noting(class_note(found[0]))
            weights = [weight for weight in weights if skeleton.place(weight.name)]
        elif (
            saved
            and check
            and (built := skeleton_of(config))
            and (problem := replace(built.compare(shapes), unused=[]).problem)
        ):
            raise DoesNotFit(f"with {saved[-1].shown}, {problem}")
    except DoesNotFit as error:
        raise InputError(
            f"The merged model would not load as {shown} was trained: {error}\n"
            "With check_fit=false, the weights are written beside a config that you then have to edit."
        ) from None
    return model.with_only(checkpoint).with_config(config), weights


def _as_trained(own: Config, theirs: Config) -> dict[str, Any]:
    config = {key: value for key, value in theirs.items() if key not in _OF_THE_INPUT}
    for key, value in own.items():
        if isinstance(value, dict) and isinstance(config.get(key), dict) and key.endswith("_config"):
            config[key] = _as_trained(value, config[key])
        elif key in _OF_THE_INPUT or (key == "architectures" and not config.get(key)):
            config[key] = value
    return config


def _with_companions(
    model: Model, adapters: Sequence[Adapter], chosen: bool, has_new_head: bool, stats: dict[str, Any]
) -> tuple[Model, dict[str, Any]]:
    """Let the tokenizer, the template and the other settings of training take the place of the input's."""
    source, last = model, dict[str, int]()
    for adapter in adapters:
        files = {path: blob for path, blob in _other_files(adapter, source).items() if path != "config.json"}
        if model.is_pipeline:
            files = {path: blob for path, blob in files.items() if "/" in path}
        ids = token_ids(files) if len(adapters) > 1 and not chosen else {}
        if ids and ids.items() < last.items():  # an earlier adapter added tokens, and this one did not
            files = {
                path: blob
                for path, blob in files.items()
                if not (is_tokenizer_file(path) or path == GENERATION)
            }
        elif ids and not last.items() <= ids.items():
            token = next(token for token in last if ids.get(token) != last[token])
            raise InputError(
                f"The tokenizer beside {adapter.checkpoint.shown} does not give {printable(token)} the id that an "
                "earlier adapter was trained with.\nMerge them one at a time, or choose one with tokenizer=FOLDER."
            )
        last = max(last, ids, key=len)
        old = source.companions.files
        if has_new_head or any(p not in old or content(b) != content(old[p]) for p, b in files.items()):
            model = with_files_of(model, files)
            stats = (
                stats | {"tokenizer": f"from {adapter.checkpoint.folder.shown}"}
                if any(map(is_tokenizer_file, files))
                else stats
            )
    return model, stats


def _check_tokens(
    old: Model,
    new: Model,
    weights: Sequence[Weight],
    adapters: Sequence[Adapter],
    resized: int | None,
    chosen: bool,
) -> None:
    """Raise unless the tokenizer knows the tokens that were trained, and each token that it adds has a row."""
    trained = max((max(each.rows) + 1 for a in adapters for each in a.tokens), default=0)
    before, after = (
        {p: b for p, b in each.companions.files.items() if is_tokenizer_file(p)} for each in (old, new)
    )
    if chosen or new.is_pipeline or not (resized or trained or before != after):
        return
    size = stated(new.only.read_config(), "vocab_size") or 0
    rows = max((w.shape[0] for w in weights if has_row_per_token(w.name, w.shape, size)), default=None)
    known, had = (max(token_ids(each).values(), default=-1) + 1 for each in (after, before))
    shown = adapters[-1].checkpoint.shown
    if rows and known > rows and (known > had or resized):
        raise InputError(
            f"The tokenizer for {shown} has {known:,} tokens, and the merged embedding has {rows:,} rows.\n"
            "Save the adapter with save_embedding_layers=True, or choose another with tokenizer=FOLDER."
        )
    needed = max(trained, resized if resized and resized % _PADDING and before == after else 0)
    if (
        needed > known
        and any(map(VOCABULARY.fullmatch, after))
        and (lists_every_token(after) or needed > (stated(old.only.read_config(), "vocab_size") or 0))
    ):
        raise InputError(
            f"{shown} was trained with {needed:,} tokens, and the tokenizer does not know the last of them.\n"
            "Save the one that it was trained with beside it, or name it with tokenizer=FOLDER."
        )


def _describe(adapter: Adapter) -> str:
    updates = [change.update for change in adapter.changes]
    factored, facts = [update for update in updates if update.down], []
    if factored:
        kind = "DoRA" if any(update.magnitude for update in factored) else "LoRA"
        ranks, scales = _range([each.rank for each in factored]), _range([each.scale for each in factored])
        facts.append(f"{kind} on {count_of(len(factored), 'layer')}, rank {ranks}, scaled by {scales}")
    if differences := len(updates) - len(factored):
        facts.append(f"{count_of(differences, 'difference')} added")
    if adapter.tokens:
        facts.append(
            count_of(len({row for each in adapter.tokens for row in each.rows}), "token") + " trained"
        )
    if adapter.saved:
        facts.append(count_of(len({each.name for each in adapter.saved}), "tensor") + " replaced")
    if skipped := [*adapter.checkpoint.origin.left_out, *adapter.beside.not_read]:
        facts.append(f"not read: {some(skipped)}")
    if bases := [config.base_model for config in adapter.configs.values() if config.base_model]:
        facts.append(f"trained on {printable(bases[0])}")
    return f"{adapter.checkpoint.shown}: {'; '.join(facts)}"


def _range(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{value:.4g}" for value in (min(values), max(values))))
