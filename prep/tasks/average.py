"""`task=average`: the mean, a weighted mean or an EMA of several checkpoints, as one file."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prep.checkpoints.averaging import (
    Mean,
    check_labels,
    check_tokens,
    ema_weights,
    match_tensors,
    scaled_down,
)
from prep.checkpoints.checkpoint import Checkpoint
from prep.checkpoints.header import WIDE_FLOATS, file_order, joined
from prep.checkpoints.inputs import (
    INPUT_HELP,
    STATE_HELP,
    STRIP_HELP,
    TOKENIZER_HELP,
    as_folder,
    chosen_tokenizer,
    companions_of,
    described,
    file_stem,
    files_plan,
    label_of,
    open_inputs,
    reading_stats,
    refuse_name_for_pipeline,
    refuse_new_config_in_place,
    unread_by_vllm,
)
from prep.checkpoints.model import Model
from prep.checkpoints.names import SUFFIX
from prep.checkpoints.skeletons import with_ties_alike
from prep.checkpoints.tokenizer_files import with_files_of
from prep.checkpoints.writing import TensorFile
from prep.core.errors import InputError, SettingsError
from prep.core.sections import Figures, Section, Table
from prep.core.settings import key, list_of, location_or_hub, number, text
from prep.core.untrusted import printable, some
from prep.engine.job import Job
from prep.engine.manifest import Manifest
from prep.engine.phases import Phase, Plan
from prep.engine.stage import Stage
from prep.migrations.checkpoints import AVERAGE_CORRECTIONS
from prep.quant import report
from prep.quant.accounting import weights_of
from prep.tasks.task import Task


def _decay(value: Any) -> float:
    if not 0 < (decay := number(value)) < 1:
        raise SettingsError("expected a decay between 0 and 1, such as 0.9")
    return decay


@dataclass(frozen=True)
class AverageSettings:
    input: tuple[str, ...] = key((), list_of(location_or_hub), f"Two or more checkpoints. {INPUT_HELP}")
    weights: tuple[float, ...] = key(
        (), list_of(number), "One for each input, divided by their sum. By default all are equal."
    )
    ema: float | None = key(
        None, _decay, "The decay of an exponential moving average. List the inputs oldest first."
    )
    name: str | None = key(
        None, file_stem, "The output's stem. By default a model folder's own, or else `merged`."
    )
    tokenizer: str | None = key(None, location_or_hub, f"{TOKENIZER_HELP} The inputs' may then differ.")
    state: str | None = key(None, text, STATE_HELP)
    strip: str | None = key(None, text, STRIP_HELP)


def plan(settings: AverageSettings, job: Job) -> Plan:
    weights = _weights(settings)
    models = open_inputs(settings.input, job, settings.state, settings.strip, one_variant=True)
    first = next((number for number, model in enumerate(models) if model.companions.files), 0)
    refuse_name_for_pipeline(settings.name, source := models[first])
    check_labels(models)
    models = with_ties_alike([as_folder(model, settings.name, job) for model in models], first)
    if tokenizer := chosen_tokenizer(settings.tokenizer, source, job):
        models[first] = with_files_of(models[first], tokenizer)
    else:
        check_tokens(models)
    refuse_new_config_in_place(source, main := models[first], job)
    sources = [checkpoint for model in models for checkpoint in model.checkpoints]
    if main.is_pipeline:
        name = "pipeline"
        files = [_file(each.path_of(each.stem), _component(each, main, models)) for each in main.checkpoints]
    else:
        name = settings.name or (main.only.stem if main.companions.files else "merged")
        files = [_file(name, [model.only for model in models])]
    shares = [weight / math.fsum(weights) for weight in weights]
    stats = reading_stats(sources) | unread_by_vllm(main) | {"shares": shares}
    if widened := [m.name for file in files for m in file.specs if any(t.dtype != m.dtype for t in m.terms)]:
        stats["widened"] = len(widened)

    def phase(stages: Sequence[Stage]) -> Phase:
        from prep.checkpoints.averaging_loops import averaging  # it needs numba

        return averaging(stages[0], files, weights)

    def describe() -> Iterator[str]:
        yield from (f"share  {x:.4g}: {printable(m.shown)}" for x, m in zip(shares, models, strict=True))
        yield from described(files)

    inputs = [entry for model in models for entry in model.inputs()]
    planned = files_plan(name, settings, inputs, files, companions_of(main, job), stats)
    return replace(planned, describe=describe, phases=[phase])


def _weights(settings: AverageSettings) -> list[float]:
    count, given = len(settings.input), settings.weights
    if count < 2:
        raise SettingsError("Name two or more checkpoints, as in input=a.safetensors,b.safetensors.")
    if given and settings.ema:
        raise SettingsError("Give weights or ema, not both.")
    if given and len(given) != count:
        raise SettingsError(f"There are {count} inputs and {len(given)} weights. Give one for each input.")
    if given and not any(given):
        raise SettingsError("weights are all 0. At least one must be more.")
    return scaled_down(ema_weights(settings.ema, count) if settings.ema else given or [1.0] * count)


def _component(wanted: Checkpoint, main: Model, models: Sequence[Model]) -> list[Checkpoint]:
    """Return the same component of each pipeline."""
    components = [each.component for each in main.checkpoints]
    for model in models:
        if {each.component for each in model.checkpoints} != set(components):
            raise InputError(f"{model.shown} is not a pipeline of {some(components)}, as {main.shown} is.")
    return [each for model in models for each in model.checkpoints if each.component == wanted.component]


def _file(stem: str, checkpoints: Sequence[Checkpoint]) -> TensorFile[Mean]:
    for checkpoint in checkpoints:
        _refuse_quantised(checkpoint)
    metadata = joined([each.metadata for each in checkpoints])
    return TensorFile(stem + SUFFIX, file_order(match_tensors(checkpoints)), metadata)


def _refuse_quantised(checkpoint: Checkpoint) -> None:
    if all(tensor.dtype in WIDE_FLOATS or len(tensor.shape) < 2 for tensor in checkpoint.tensors):
        return  # without codes, a scale is a parameter like any other
    if names := [w.name for w in weights_of(checkpoint) if w.floating and w.tensor.dtype not in WIDE_FLOATS]:
        raise InputError(
            f"{checkpoint.shown} is quantised (see {some(names, 2)}), and codes cannot be averaged.\n"
            "Start from the original weights, or convert it with task=convert variants=bf16."
        )


def _figures(manifest: Manifest) -> Figures:
    shares = manifest.stats["shares"]
    listed = "equal shares" if len(set(shares)) == 1 else f"shares {some([f'{x:.4g}' for x in shares], 10)}"
    return {"averaged": f"{len(shares):,} checkpoints, {listed}"} | report.figures(manifest)


def _sections(manifest: Manifest) -> list[Section]:
    pairs = zip(manifest.settings["input"], manifest.stats["shares"], strict=True)
    table = Table("The share of each input", ["input", "share"], [[path, f"{x:.4g}"] for path, x in pairs])
    return [table, *report.sections(manifest)]


def _warnings(manifest: Manifest) -> Iterator[str]:
    yield from report.warnings(manifest)
    if count := manifest.stats.get("widened"):
        yield f"The inputs differ in the types of {count:,} tensors, which are written in float32 or wider."


TASK = Task(
    name="average",
    about="Write the mean, a weighted mean or an EMA of several checkpoints.",
    example="input=base.safetensors,tuned.safetensors weights=1,3 out=soup",
    settings=AverageSettings,
    label=lambda settings: settings.name or "-".join(map(label_of, settings.input[:2])),
    plan=plan,
    figures=_figures,
    sections=_sections,
    warnings=_warnings,
    corrections=AVERAGE_CORRECTIONS,
)
