"""`task=merge`: shards, or several checkpoints, as one file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from prep.checkpoints.configs import CONFIG_DTYPES, with_dtype
from prep.checkpoints.inputs import (
    INPUT_HELP,
    OTHER_NAME,
    STATE_HELP,
    STRIP_HELP,
    as_folder,
    check_layouts,
    companions_of,
    file_stem,
    files_plan,
    label_of,
    open_inputs,
    reading_stats,
    refuse_name_for_pipeline,
)
from prep.checkpoints.joining import Member, join
from prep.checkpoints.model import Model
from prep.checkpoints.names import SUFFIX
from prep.checkpoints.splitting import REST
from prep.checkpoints.writing import Copy, TensorFile, copied_file
from prep.core.errors import InputError, SettingsError
from prep.core.settings import key, list_of, location_or_hub, one_of, parse_pattern, parse_settings, text
from prep.core.untrusted import printable
from prep.engine.job import Job
from prep.engine.manifest import Manifest
from prep.engine.phases import Plan
from prep.inspection.format import Inspection, Keys
from prep.migrations.checkpoints import MERGE_CORRECTIONS
from prep.quant import report
from prep.tasks.task import Task

_CASTS = (
    dict.fromkeys(["bf16", "bfloat16"], "BF16")
    | dict.fromkeys(["f16", "fp16", "float16"], "F16")
    | dict.fromkeys(["f32", "fp32", "float32"], "F32")
)


@dataclass(frozen=True)
class MergeItem:
    path: str | None = key(None, location_or_hub, INPUT_HELP)
    prefix: str = key("", str, "Put before each name.")
    strip: str = key("", str, "Taken off the start of each name first.")
    include: tuple[str, ...] = key((), list_of(parse_pattern), "Take only the tensors that match.")
    exclude: tuple[str, ...] = key((), list_of(parse_pattern), "Leave the tensors that match.")
    cast: str | None = key(None, lambda value: _CASTS[one_of(*_CASTS)(text(value).lower())], "A float type.")


def _source(value: Any) -> MergeItem:
    return parse_settings(MergeItem, value if isinstance(value, Mapping) else {"path": value})


@dataclass(frozen=True)
class MergeSettings:
    input: tuple[MergeItem, ...] = key(
        (),
        list_of(_source),
        f"{INPUT_HELP} Or a list, whose items may be {{path, prefix, strip, include, exclude, cast}}.",
    )
    name: str | None = key(
        None, file_stem, "The output's stem. By default the input's, or `merged` for several."
    )
    state: str | None = key(None, text, STATE_HELP)
    strip: str | None = key(None, text, STRIP_HELP)


def plan(settings: MergeSettings, job: Job) -> Plan:
    items = settings.input or [MergeItem()]
    models = open_inputs([each.path for each in items], job, settings.state, settings.strip, parts=True)
    is_plain = len(items) == 1 and replace(items[0], cast=None) == MergeItem(items[0].path)
    if is_plain:
        models = [as_folder(models[0], settings.name, job)]
    main = next((model for model in models if model.companions.files), models[0])
    if len(models) == 1 and main.is_pipeline:
        refuse_name_for_pipeline(settings.name, main)
        if not is_plain:
            raise SettingsError(f"{main.shown} is a pipeline. To filter or rename tensors, name a component.")
        name = "pipeline"
        joins = {each.path_of(each.stem): [Member(each, dtype=items[0].cast)] for each in main.checkpoints}
    else:
        # A remainder's folder, joined with the shared file, gets back the name that its loader looks for.
        several = main.only.stem.removesuffix(REST) if main.companions.files else "merged"
        name = settings.name or (main.only.stem if len(models) == 1 else several)
        joins = {
            name: [
                Member(model.only, each.prefix, each.strip, each.include, each.exclude, each.cast)
                for model, each in zip(models, items, strict=True)
            ]
        }
    files = [copied_file(stem + SUFFIX, *join(members)) for stem, members in joins.items()]
    if not all(file.specs for file in files):
        raise InputError("The inputs, as filtered, hold no tensors.")
    if not is_plain:
        main = _checked(main, files[0], name, job)
    if len(casts := {each.cast for each in items}) == 1 and (cast := casts.pop()) and not main.lies_in(job):
        main = _with_dtype(main, cast)
    sources = [*main.checkpoints, *(each for model in models for each in model.checkpoints)]
    companions = companions_of(main, job)
    check_layouts(files, companions.files, job)
    stats = reading_stats(sources, ([copy.name for copy in file.specs] for file in files))
    inputs = [entry for model in models for entry in model.inputs()]
    return files_plan(name, settings, inputs, files, companions, stats)


def _checked(main: Model, file: TensorFile[Copy], name: str, job: Job) -> Model:
    """Return the first model with a config that fits the joined tensors. Raise if they would need other names."""
    tensors = [replace(copy.original, name=copy.name) for copy in file.specs]
    new = as_folder(main.with_only(main.only.with_tensors(tensors)), name, job, thorough=True)
    if {tensor.name for tensor in new.only.tensors} != {tensor.name for tensor in tensors}:
        raise SettingsError(
            f"The config of {main.shown} does not fit the joined names, such as {printable(tensors[0].name)}.\n"
            f"Change an item's prefix or strip. {OTHER_NAME}"
        )
    return new


def _with_dtype(model: Model, cast: str) -> Model:
    for number, checkpoint in enumerate(model.checkpoints):
        model = model.with_config(with_dtype(checkpoint.read_config(), CONFIG_DTYPES[cast]), number)
    return model


def _rebuild_keys(manifest: Manifest, keys: Keys) -> Keys:
    """Give each input without its unset keys, and as a bare path if it has no other."""
    given = [{name: value for name, value in each.items() if value} for each in keys["input"]]
    return keys | {"input": [each["path"] if len(each) == 1 else each for each in given]}


TASK = Task(
    name="merge",
    about="Join shards, or several checkpoints, into one safetensors file.",
    example="input=sharded/model.safetensors.index.json out=merged",
    settings=MergeSettings,
    label=lambda settings: settings.name or "-".join(label_of(each.path) for each in settings.input[:2]),
    plan=plan,
    figures=report.figures,
    headlines=report.headlines,
    sections=report.sections,
    warnings=report.warnings,
    corrections=MERGE_CORRECTIONS,
    inspection=Inspection(rebuild_keys=_rebuild_keys),
)
