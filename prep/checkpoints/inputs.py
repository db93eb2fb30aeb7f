"""What the checkpoint tasks share: opening their `input`, and the figures on what they read and left out."""

import functools
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from prep.checkpoints.architectures import vllm_ignores_head
from prep.checkpoints.checkpoint import Checkpoint, StateChoice
from prep.checkpoints.configs import check_layout, configs_in
from prep.checkpoints.fitting import fitted, with_base_model
from prep.checkpoints.folders import Blob
from prep.checkpoints.model import Companions, Model, open_model, unused_selection
from prep.checkpoints.names import is_standard, stem_of, wrapper_problem
from prep.checkpoints.tokenizer_files import tokenizer_in
from prep.checkpoints.writing import Copy, TensorFile, copying, write_small
from prep.core.errors import InputError, SettingsError
from prep.core.quantities import count_of, show_size
from prep.core.settings import text
from prep.core.untrusted import some, stays_inside
from prep.engine.claim import pinned_commits
from prep.engine.job import Job, Target
from prep.engine.phases import Outcome, Plan
from prep.engine.stage import Stage
from prep.stores.files import Input, without_query

INPUT_HELP = "A safetensors or torch.save file, an index, one shard of a set, a model or DCP folder, a URL or a hub id."
STATE_HELP = (
    "The dict of weights inside a trainer's checkpoint, such as `ema` or `a.b`. By default the only one."
)
STRIP_HELP = "A prefix to remove from the tensors' names, such as `_orig_mod.` or `module.`."
TOKENIZER_HELP = "A folder or hub id whose tokenizer and chat template go with the weights."
OTHER_NAME = (
    "To write the tensors as they are, choose a name that loaders do not look for, as in name=weights."
)
_LISTED = 20
_MOST_LEFT_OUT = 200


def open_input(
    location: str | None,
    job: Job,
    *,
    state: str | None = None,
    strip: str | None = None,
    base_model: str | None = None,
    one_variant: bool = False,
    beside: bool = False,
    parts: bool = False,
) -> Model:
    """Open an input. `beside` says that a model folder will be made from it, and `parts` allows one rank's.

    `state` and `strip` apply where they can, since a task's inputs may differ. Call `check_selection` on them all.
    """
    if not location:
        raise SettingsError("Say what to read, as in input=model.safetensors.")
    pins, selection = pinned_commits(job.out), StateChoice(state, strip)
    model = open_model(location, pins, one_variant=one_variant, beside=beside, selection=selection)
    if not parts:
        refuse_parts(model.checkpoints)
    return with_base_model(model, base_model, pins) if base_model else model


def open_inputs(
    locations: Iterable[str | None], job: Job, state: str | None, strip: str | None, **options: Any
) -> list[Model]:
    """Open all of a task's inputs, with the options of `open_input`, and check them together."""
    models = [open_input(each, job, state=state, strip=strip, **options) for each in locations]
    sources = [checkpoint for model in models for checkpoint in model.checkpoints]
    refuse_parts(sources)
    check_selection(sources, state, strip)
    return models


def refuse_parts(sources: Sequence[Checkpoint]) -> None:
    """Refuse one rank's part of a checkpoint, unless those of all the other ranks are among the sources."""
    held = {blob.shown for source in sources for blob in source.files.values()}
    for part in filter(None, (source.origin.part for source in sources)):
        if not (part.others and held.issuperset(part.others)):
            raise InputError(part.problem)


def as_folder(model: Model, stem: str | None, job: Job, thorough: bool = False) -> Model:
    """Fit a model to its config if `from_pretrained` will find the two together in `out`, under this stem."""
    is_loaded = model.is_pipeline or is_standard(stem or model.only.stem)
    if not (is_loaded and model.companions.files):
        return model
    new = fitted(
        model,
        OTHER_NAME,
        thorough or any(each.origin.stripped for each in model.checkpoints),
    )
    refuse_new_config_in_place(model, new, job)
    return new


def chosen_tokenizer(location: str | None, model: Model, job: Job) -> dict[str, Blob]:
    """Return the files that the key `tokenizer` names for a model, if it is set."""
    if location and (model.is_pipeline or not model.companions.files):
        raise SettingsError(f"tokenizer goes with one model's config, and {model.shown} is no such folder.")
    return tokenizer_in(location, pinned_commits(job.out)) if location else {}


def refuse_new_config_in_place(old: Model, new: Model, job: Job) -> None:
    """Raise if the outputs need other companions than those of the source, in whose folder they would lie."""
    if old.lies_in(job) and (
        changed := [p for p, b in new.companions.files.items() if b is not old.companions.files.get(p)]
    ):
        raise SettingsError(
            f"The result needs another {some(changed)} than the source's, which is in {job.location} too.\n"
            "Choose another out."
        )


def check_selection(sources: Sequence[Checkpoint], state: str | None, strip: str | None) -> None:
    """Refuse a `state` or a `strip` that applied to none of a task's inputs."""
    if problem := unused_selection(sources, StateChoice(state, strip)):
        raise SettingsError(problem)


def reading_stats(
    sources: Sequence[Checkpoint], names: Iterable[Collection[str]] | None = None
) -> dict[str, Any]:
    """Record what was read, what was not, and what may hurt. `names` are the output's, if they differ."""
    origins = [source.origin for source in sources]
    skipped = list(dict.fromkeys(name for origin in origins for name in origin.left_out))
    problems = map(wrapper_problem, names or ([tensor.name for tensor in each.tensors] for each in sources))
    stats = {
        "state": some(dict.fromkeys(origin.state for origin in origins if origin.state)),
        "not_read": some(skipped, _LISTED),
        "repairs": list(dict.fromkeys(each for origin in origins for each in origin.repairs))[:_LISTED],
        "input_warnings": list(filter(None, problems))[:_LISTED],
    }
    return {name: value for name, value in stats.items() if value}


def label_of(location: str | None) -> str:
    name = os.path.basename(without_query(location or "").rstrip("/"))
    return stem_of(name) if ".safetensors" in name else name


def file_stem(value: Any) -> str:
    name = text(value).removesuffix(".safetensors")
    if not stays_inside(name) or "/" in name or "\\" in name:
        raise SettingsError("expected a file's name, without folders")
    return name


def refuse_name_for_pipeline(name: str | None, model: Model) -> None:
    if name and model.is_pipeline:
        raise SettingsError(
            f"{model.shown} is a pipeline, whose files must keep their names. Leave out name."
        )


def companions_of(source: Model, job: Job) -> Companions:
    """Return the files to copy with the weights: none, if the source is in `out` already."""
    return Companions() if source.lies_in(job) else source.companions


def totals(files: Sequence[TensorFile[Any]]) -> dict[str, Any]:
    return {"tensors": sum(len(f.specs) for f in files), "tensor_bytes": sum(f.tensor_bytes for f in files)}


def left_out(companions: Companions) -> dict[str, Any]:
    names = companions.left_out
    more = [f"{len(names) - _MOST_LEFT_OUT:,} others"] if len(names) > _MOST_LEFT_OUT else []
    return {"left_out": names[:_MOST_LEFT_OUT] + more} if names else {}


def unread_by_vllm(model: Model) -> dict[str, Any]:
    ignored = not model.is_pipeline and vllm_ignores_head(model.only.read_config())
    return {"head_ignored_by_vllm": True} if ignored else {}


def check_layouts(files: Sequence[TensorFile[Copy]], companions: Mapping[str, Blob], job: Job) -> None:
    beside = functools.cache(lambda folder: configs_in(folder, companions, job.output))
    for file in files:
        check_layout(file.name, file.specs, file.metadata, beside(posixpath.dirname(file.name)))


def described(files: Sequence[TensorFile[Any]]) -> Iterator[str]:
    return (
        f"file   {file.name}: {count_of(len(file.specs), 'tensor')}, {show_size(file.bytes)}"
        for file in files
    )


def files_plan(
    name: str,
    settings: Any,
    inputs: Sequence[Input],
    files: Sequence[TensorFile[Any]],
    companions: Companions,
    stats: Mapping[str, Any],
    indexes: Mapping[str, bytes] = {},
    patterns: Sequence[str] = (),
) -> Plan:
    """Plan one artifact of tensor files and their companions. Its phase copies the tensors."""

    def finish(stages: Sequence[Stage]) -> list[Outcome]:
        [stage] = stages
        entries = [write_small(stage, *each) for each in companions.files.items()] + stage.unit_files
        entries += [write_small(stage, *each) for each in indexes.items()]
        return [Outcome(entries, totals(files) | left_out(companions) | dict(stats))]

    read = list(dict.fromkeys([*inputs, *(blob.input for blob in companions.files.values())]))
    names = [*companions.files, *(file.name for file in files), *indexes]
    target = Target(name, settings, read, names, patterns, size=sum(file.bytes for file in files))
    return Plan([target], finish, describe=lambda: described(files), phases=[lambda _: copying(files)])
