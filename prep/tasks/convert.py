"""`task=convert`: a checkpoint in bf16 and in quantised variants, one artifact each."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from prep.checkpoints.inputs import (
    label_of,
    open_inputs,
    refuse_name_for_pipeline,
    refuse_new_config_in_place,
)
from prep.checkpoints.model import Model
from prep.checkpoints.trainer_layouts import renamed
from prep.checkpoints.writing import write_small
from prep.core.errors import ConflictError, InputError, SettingsError
from prep.core.untrusted import printable
from prep.engine.decide import Survey
from prep.engine.job import Job
from prep.engine.manifest import Manifest, manifests_in
from prep.engine.phases import Outcome, Plan
from prep.engine.stage import Stage
from prep.inference.calibration import Calibration, CalibrationSettings, require_torch
from prep.inspection.format import Inspection, Keys
from prep.migrations.checkpoints import CONVERT_CORRECTIONS
from prep.quant import report
from prep.quant.accounting import weights_of
from prep.quant.experts import split_experts
from prep.quant.gguf.planning import GgufPlan, GgufSource, plan_gguf
from prep.quant.layers import check_patterns
from prep.quant.planning import (
    artifact_name,
    as_trained,
    choose_layers,
    is_the_input,
    naming_adapters,
    plan_variant,
    shared_companions,
    with_adapter_inputs,
    with_adapters,
)
from prep.quant.variant_plan import VariantPlan
from prep.quant.variants import GROUP_SIZE, GROUP_SIZES, VARIANTS
from prep.quant.weights import Merged
from prep.tasks.task import Task

if TYPE_CHECKING:
    from prep.quant.converter import Converter
    from prep.quant.gguf.converter import GgufConverter

log = logging.getLogger(__name__)


def plan(settings: CalibrationSettings, job: Job) -> Plan:
    beside = bool(settings.gguf_variants) or any(map(settings.as_model, settings.variants))
    options = {"base_model": settings.base_model, "one_variant": True, "beside": beside}
    [model] = open_inputs([settings.input], job, settings.state, settings.strip, **options)
    if settings.rename:
        model = renamed(model, settings.rename, settings.input or "", job)
    refuse_name_for_pipeline(settings.name, model)
    _check_keys(settings, model)
    # transformers takes seconds to import, and has passed these inputs already if the artifacts are up to date.
    made = {old.name for old in manifests_in(job.out) if old.revision == job.revisions.current}
    if not job.force and all(artifact_name(each, settings, model) in made for each in settings.variants):
        with contextlib.suppress(InputError, SettingsError):
            quick = _plan(settings, model, job, thorough=False)
            if all(Survey(job, target).reusable() for target in quick.targets):
                return Plan(quick.targets, _changed_meanwhile, describe=quick.describe)
    return _plan(settings, model, job, thorough=True)


def _changed_meanwhile(stages: Sequence[Stage]) -> list[Outcome]:
    raise ConflictError(f"{stages[0].job.location} changed while this job checked it. Run the job again.")


def _plan(settings: CalibrationSettings, source: Model, job: Job, thorough: bool) -> Plan:
    model = as_trained(settings, source, job, thorough)
    wanted = [each for each in settings.safetensors_variants if not is_the_input(each, settings, model, job)]
    reads = bool(wanted or settings.gguf_variants)
    weights = [weight for each in model.checkpoints if reads for weight in weights_of(each)]
    merged = with_adapters(settings, model, weights, job)
    model, weights = merged.model, merged.weights
    if settings.split_experts is not False and any(VARIANTS[each].is_served for each in wanted):
        weights = split_experts(model.checkpoints[0].read_config(), weights)
    check_patterns("exclude", settings.exclude if reads else (), weights)
    ggufs = _plan_ggufs(settings, merged, thorough)
    families = {VARIANTS[each].is_served for each in wanted if not VARIANTS[each].is_plain}
    choices, like = choose_layers(settings, model, weights, families, job)
    artifacts = [
        plan_variant(each, settings, model, weights, choices.get(VARIANTS[each].is_served, {}), like)
        for each in wanted
    ]
    if model.checkpoints[0].whole_folder and not all(map(settings.as_model, settings.safetensors_variants)):
        refuse_new_config_in_place(source, model, job)
        artifacts += shared_companions(settings, source, model, job)
    artifacts = [naming_adapters(each, merged) for each in artifacts]
    named, calibration = {each.target.name: each for each in artifacts}, Calibration(settings, merged, job)
    targets = [calibration.add(each.target, each.variant, weights) for each in artifacts]
    targets += [
        calibration.add(with_adapter_inputs(each.target(settings), merged), each, weights)
        for each in ggufs.values()
    ]

    @functools.cache
    def converter(*stages: Stage) -> "Converter":
        from prep.quant.converter import Converter  # it needs numpy

        variants = [
            replace(each.variant, calibrated=calibration.weights(stage.target.name, stages))
            for stage in stages
            if (each := named.get(stage.target.name)) and each.variant
        ]
        return Converter(weights, stages, variants, settings.max_error)

    def gguf_converter(stages: Sequence[Stage]) -> "GgufConverter":
        from prep.quant.gguf.converter import GgufConverter

        return GgufConverter(ggufs, stages, {name: calibration.weights(name, stages) for name in ggufs})

    def finish(stages: Sequence[Stage]) -> list[Outcome]:
        converted, outcomes = converter(*stages).finish(), []
        own = [stage for stage in stages if stage.target.name in named]
        for stage, made in zip(own, [*converted, Outcome([], {})], strict=False):  # companions come last
            artifact = named[stage.target.name]
            small = [write_small(stage, *each) for each in artifact.companions.items()]
            outcomes.append(Outcome([*small, *made.files], made.stats | artifact.stats))
        for made in (gguf_converter(stages).outcome(stage) for stage in stages[len(own) :]):
            outcomes.append(Outcome(made.files, made.stats | merged.stats))
        return [
            Outcome(made.files, made.stats | calibration.stats(stage.target.name, stages))
            for stage, made in zip(stages, outcomes, strict=True)
        ]

    measuring = [] if settings.max_error is None else [lambda stages: converter(*stages).measuring()]
    writing_ggufs = [lambda stages: gguf_converter(stages).writing()] if ggufs else []
    return Plan(
        targets,
        finish,
        describe=lambda: [
            *(line for each in ggufs.values() for line in each.describe()),
            *_describe([each.variant for each in artifacts if each.variant], settings.max_error),
            *calibration.describe(),
        ],
        libraries=("numpy", "ml_dtypes", *calibration.libraries),
        phases=[
            *(calibration.phases() if thorough else ()),
            *measuring,
            lambda stages: converter(*stages).writing(),
            *writing_ggufs,
        ],
    )


def _plan_ggufs(settings: CalibrationSettings, merged: Merged, thorough: bool) -> dict[str, GgufPlan]:
    if not settings.gguf_variants:
        return {}
    source = GgufSource(merged.model, merged.weights)
    if thorough:
        source.check_tokenizer()
    names = {artifact_name(each, settings, merged.model): each for each in settings.gguf_variants}
    return {name: plan_gguf(variant, name, source, settings) for name, variant in names.items()}


def _check_keys(settings: CalibrationSettings, model: Model) -> None:
    for name in (
        name for name in ("include", "like", "max_error") if getattr(settings, name) not in (None, ())
    ):
        if settings.gguf_variants and not settings.quantises:
            raise SettingsError(
                f"{name} does not apply to GGUF variants, which have llama.cpp's mix of types.\n"
                "Remove it. To keep a weight in its float type, name it in exclude."
            )
        if settings.gguf_variants:
            log.warning("%s has no effect on GGUF variants, which have llama.cpp's mix of types.", name)
        elif not settings.quantises:
            log.warning("%s has no effect, since no variant quantises.", name)
    settings.check_calibration()
    size = settings.group_size or GROUP_SIZE
    if size != GROUP_SIZE and not any(
        VARIANTS[each].takes_group_size for each in settings.safetensors_variants
    ):
        log.warning("group_size has no effect, since only w4a16 takes it.")
    elif size not in GROUP_SIZES:
        log.warning("vLLM's fast kernels for w4a16 take a group_size of 32, 64 or 128.")
    if all(map(settings.as_model, settings.variants)) and settings.name:
        log.warning("name has no effect on a model folder, whose files have standard names.")
    if settings.save_as == "model" and not model.companions.files:
        log.warning(
            "%s has no config.json beside it. Name a model that has one with base_model.", model.shown
        )


def _check(settings: CalibrationSettings, job: Job) -> None:
    settings.check_calibration()
    if settings.calibration.path:
        require_torch()


def _describe(variants: Sequence[VariantPlan], max_error: float | None) -> Iterator[str]:
    for variant in variants:
        for layer, choice in variant.choices.items():
            action = "quantise" if choice.quantise else "leave   "
            yield f"{variant.variant.name}: {action} {printable(layer)}: {choice.reason}"
    if max_error is not None:
        yield f"A dry run measures nothing: layers with an error above {max_error:g} will be left too."


def _rebuild_keys(manifest: Manifest, keys: Keys) -> Keys:
    """Rebuild the companion files (config and tokenizer) through any variant, since each one writes them."""
    from prep.inspection.artifact import recorded_keys

    if manifest.name != "companions":
        return keys
    variants = (m for m in manifests_in(manifest.store) if m.task == "convert" and m.name != manifest.name)
    variant = next((m for m in variants if m.settings["input"] == manifest.settings["input"]), None)
    return recorded_keys(variant) if variant else keys | {"variants": ["bf16"]}


TASK = Task(
    name="convert",
    about="Merge adapters into a checkpoint, and cast or quantise it for vLLM, transformers, llama.cpp or ComfyUI.",
    example="input=model.safetensors variants=bf16,int8_convrot out=variants",
    settings=CalibrationSettings,
    label=lambda settings: settings.name or label_of(settings.input),
    plan=plan,
    check=_check,
    figures=report.figures,
    headlines=report.headlines,
    sections=report.sections,
    warnings=report.warnings,
    corrections=CONVERT_CORRECTIONS,
    parts=lambda settings: [settings.of(variant) for variant in settings.variants],
    inspection=Inspection(rebuild_keys=_rebuild_keys, by_products=["companions"]),
)
