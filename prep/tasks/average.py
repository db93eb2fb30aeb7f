"""`task=average`: several checkpoints as one, by their mean or by a method of merging such as TIES."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prep.checkpoints.averaging import (
    FROM_BASE,
    METHODS,
    Mean,
    ModelMerge,
    check_labels,
    check_tokens,
    ema_weights,
    match_tensors,
    other_settings,
    scaled_down,
)
from prep.checkpoints.cards import card_of
from prep.checkpoints.checkpoint import Checkpoint
from prep.checkpoints.configs import standard_stem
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
from prep.checkpoints.names import SUFFIX, is_standard
from prep.checkpoints.skeletons import with_ties_alike
from prep.checkpoints.tokenizer_files import with_files_of
from prep.checkpoints.writing import TensorFile
from prep.core.errors import InputError, SettingsError
from prep.core.quantities import count_of, parse_count
from prep.core.sections import Figures, Section, Table
from prep.core.settings import key, list_of, location_or_hub, number, one_of, signed_number, text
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


def _density(value: Any) -> float:
    if not 0 < (density := number(value)) <= 1:
        raise SettingsError("expected a share above 0 and at most 1, such as 0.5")
    return density


@dataclass(frozen=True)
class AverageSettings:
    input: tuple[str, ...] = key((), list_of(location_or_hub), f"The checkpoints. {INPUT_HELP}")
    method: str = key(
        "mean", one_of(*METHODS), f"One of {', '.join(METHODS)}. The last three need base_model."
    )
    weights: tuple[float, ...] = key(
        (),
        list_of(signed_number),
        "One for each input, by default 1. mean, slerp and ties divide by their sum.",
    )
    base_model: str | None = key(
        None,
        location_or_hub,
        "What the inputs were tuned from. mean and slerp take only its config and tokenizer.",
    )
    density: float = key(1.0, _density, "For ties and dare_ties: the share of each tensor's changes to keep.")
    seed: int = key(0, parse_count, "For dare_ties: chooses the changes to keep.")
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
    merge, base = _merge(settings), settings.base_model
    locations, base = ([*settings.input, base], None) if merge.method in FROM_BASE else (settings.input, base)
    models = open_inputs(locations, job, settings.state, settings.strip, base_model=base, one_variant=True)
    models = [
        each.with_only(replace(each.only, stem=standard_stem(each.only))) if base else each for each in models
    ]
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
    stats = reading_stats(sources) | unread_by_vllm(main) | {"shares": merge.shares}
    if differences := other_settings(main, models):
        stats["input_warnings"] = [*stats.get("input_warnings", ()), *differences]
    if not main.lies_in(job) and is_standard(files[0].name.removesuffix(SUFFIX)):
        stats |= card_of(main, "", [each for each in models if each is not main])
    if widened := [m.name for file in files for m in file.specs if any(t.dtype != m.dtype for t in m.terms)]:
        stats["widened"] = len(widened)

    def measure(stages: Sequence[Stage]) -> Phase:
        from prep.checkpoints.merge_methods import measuring  # it needs numba

        return measuring(files, merge)

    def write(stages: Sequence[Stage]) -> Phase:
        from prep.checkpoints.averaging_loops import averaging, weighted_mean
        from prep.checkpoints.merge_methods import combining

        if merge.method == "mean":
            return averaging(stages[0], files, weighted_mean(merge.weights))
        return averaging(stages[0], files, combining(files, merge, stages[0].unit_results))

    def describe() -> Iterator[str]:
        yield from (
            f"share  {x:.4g}: {printable(m.shown)}" for x, m in zip(merge.shares, models, strict=False)
        )
        yield from described(files)

    inputs = [entry for model in models for entry in model.inputs()]
    planned = files_plan(name, settings, inputs, files, companions_of(main, job), stats)
    return replace(planned, describe=describe, phases=[write] if merge.method == "mean" else [measure, write])


_TAKEN_BY = {"ema": ("mean",), "density": ("ties", "dare_ties"), "seed": ("dare_ties",)}


def _merge(settings: AverageSettings) -> ModelMerge:
    method, count, given = settings.method, len(settings.input), settings.weights
    for name, methods in _TAKEN_BY.items():
        if method not in methods and getattr(settings, name) != getattr(AverageSettings, name):
            raise SettingsError(f"{name} is for method={' or '.join(methods)}, and the method is {method}.")
    if method in FROM_BASE and not (count and settings.base_model):
        raise SettingsError(
            f"{method} needs the tuned models as input, and the one that they began as in base_model."
        )
    if method == "slerp" and count != 2:
        raise SettingsError("slerp takes two checkpoints, as in input=a,b weights=0.7,0.3.")
    if method == "mean" and count < 2:
        raise SettingsError("Name two or more checkpoints, as in input=a.safetensors,b.safetensors.")
    if method not in FROM_BASE and min(given, default=0) < 0:
        raise SettingsError(
            f"{method} takes weights that are not negative. method=task_arithmetic subtracts."
        )
    if given and settings.ema:
        raise SettingsError("Give weights or ema, not both.")
    if given and len(given) != count:
        raise SettingsError(f"There are {count} inputs and {len(given)} weights. Give one for each input.")
    if given and not any(given):
        raise SettingsError("weights are all 0. At least one must be more.")
    weights = ema_weights(settings.ema, count) if settings.ema else given or [1.0] * count
    return ModelMerge(
        method, weights if method in FROM_BASE else scaled_down(weights), settings.density, settings.seed
    )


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
    shares, method = manifest.stats["shares"], manifest.settings.get("method", "mean")
    numbers = some([f"{x:.4g}" for x in shares], 10)
    listed = "equal shares" if len(set(shares)) == 1 else f"shares {numbers}"
    found = {"averaged": f"{len(shares):,} checkpoints, {listed}"}
    if method != "mean":
        taken = (f"{name} {manifest.settings[name]}" for name, by in _TAKEN_BY.items() if method in by)
        found = {"merged": "; ".join([method, f"weights {numbers}", *taken])}
    return found | report.figures(manifest)


def _sections(manifest: Manifest) -> list[Section]:
    pairs = zip(manifest.settings["input"], manifest.stats["shares"], strict=True)
    table = Table("The share of each input", ["input", "share"], [[path, f"{x:.4g}"] for path, x in pairs])
    return [table, *report.sections(manifest)]


def _warnings(manifest: Manifest) -> Iterator[str]:
    yield from report.warnings(manifest)
    if count := manifest.stats.get("widened"):
        yield f"The inputs differ in the types of {count_of(count, 'tensor')}, written in float32 or wider."


TASK = Task(
    name="average",
    about="Merge checkpoints by their mean, an EMA, SLERP, task arithmetic, TIES or DARE.",
    example="input=base.safetensors,tuned.safetensors weights=1,3 out=soup",
    settings=AverageSettings,
    label=lambda settings: settings.name or "-".join(map(label_of, settings.input[:2])),
    plan=plan,
    figures=_figures,
    headlines=report.headlines,
    sections=_sections,
    warnings=_warnings,
    corrections=AVERAGE_CORRECTIONS,
)
