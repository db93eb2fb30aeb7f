"""`task=convert`: a checkpoint in bf16 and in quantised variants, one artifact each."""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from prep.checkpoints import shown
from prep.checkpoints.checkpoint import INDEX, SUFFIX, Checkpoint
from prep.checkpoints.copying import write_small
from prep.checkpoints.folders import Blob
from prep.checkpoints.layers import Rule
from prep.checkpoints.shards import shard_patterns
from prep.checkpoints.variants import VARIANTS, Unquantisable, Variant
from prep.checkpoints.weights import config_of, weights_of, without_quantization_config
from prep.core.names import printable
from prep.core.patterns import parse_pattern
from prep.core.plan import Job, Outcome, Plan, Target
from prep.core.settings import Role, key, list_of, location_or_hub, number, one_of, set_of
from prep.core.stage import Stage
from prep.core.units import parse_size
from prep.tasks.checkpoint_files import INPUT_HELP, companions_of, file_stem, label_of, open_input
from prep.tasks.task import Task

log = logging.getLogger(__name__)

_COMPANIONS = "companions"


@dataclass(frozen=True)
class Settings:
    input: str | None = key(None, location_or_hub, INPUT_HELP)
    variants: tuple[str, ...] = key(
        VARIANTS[:2], set_of(one_of(*VARIANTS)), f"Any of {', '.join(VARIANTS)}.", Role.SELECTION
    )
    name: str | None = key(
        None, file_stem, "The outputs' stem. By default the input's, less a trailing _<variant>."
    )
    shard_size: int | None = key(
        None, parse_size, "Write shards of this size. By default, one file a variant."
    )
    include: tuple[str, ...] = key((), list_of(parse_pattern), "Also quantise the layers that match.")
    exclude: tuple[str, ...] = key((), list_of(parse_pattern), "Never quantise the layers that match.")
    like: str | None = key(None, location_or_hub, "Quantise the layers that this quantised checkpoint has.")
    max_error: float | None = key(
        None, number, "Leave layers whose relative error is above this, such as 0.01."
    )
    engine: str = key(
        "auto", one_of("auto", "reference"), "`reference` turns the compiled kernel off.", Role.FREE
    )

    def of(self, variant: str) -> "Settings":
        """One artifact's settings. The choice of layers is nothing to bf16."""
        plain = Settings(self.input, (variant,), self.name, self.shard_size)
        return plain if variant == "bf16" else replace(self, variants=(variant,))


def plan(settings: Settings, job: Job) -> Plan:
    source = open_input(settings.input, job)
    name = settings.name or re.sub(f"_({'|'.join(VARIANTS)})$", "", source.stem)
    wanted = [
        each for each in settings.variants if not _is_the_input(f"{name}_{each}", settings, source, job)
    ]
    weights = weights_of(source) if wanted else []
    like, choices = None, {}
    if set(wanted) - {"bf16"}:
        like = open_input(settings.like, job) if settings.like else None
        layers = {weight.layer for weight in weights_of(like) if weight.scale} if like else None
        choices = Rule(settings.include, settings.exclude, layers).choose(weights)
    variants = {
        f"{name}_{each}": Variant.of(each, f"{name}_{each}", weights, choices, settings.shard_size)
        for each in wanted
    }
    # Only scales by the block depend on the config.
    read = source.inputs(source.config if any(weight.scale for weight in weights) else None)
    targets = [
        Target(
            stem,
            settings.of(variant.name),
            read + (like.inputs() if like and variant.name != "bf16" else []),
            files=[] if settings.shard_size else [stem + SUFFIX],
            patterns=shard_patterns(stem) if settings.shard_size else [],
            size=sum(spec.bytes for weight in weights for spec in variant.specs(weight)),
        )
        for stem, variant in variants.items()
    ]
    # The variants share the config and the tokenizer, so those are an artifact of their own.
    if companions := _companions(source, job):
        inputs = list(dict.fromkeys(source.companions[each].input for each in companions))
        targets.append(Target(_COMPANIONS, Settings(settings.input), inputs, list(companions)))

    def finish(stages: Sequence[Stage]) -> list[Outcome]:
        from prep.checkpoints.converting import convert

        work = [(stage, variants[stage.target.name]) for stage in stages if stage.target.name in variants]
        fast = settings.engine == "auto"
        try:
            outcomes = convert(source, weights, work, settings.max_error, fast) if work else []
        except Unquantisable:
            for stage, variant in work:
                if variant.name != "bf16":  # whose work outlives another choice of layers
                    stage.abandon()
            raise
        for stage in stages[len(work) :]:
            outcomes.append(Outcome([write_small(stage, *each) for each in companions.items()], {}))
        return outcomes

    return Plan(
        targets,
        finish,
        describe=lambda: _describe(list(variants.values()), settings.max_error),
        libraries=("numpy", "ml_dtypes"),
    )


def _is_the_input(stem: str, settings: Settings, source: Checkpoint, job: Job) -> bool:
    output = job.out / (stem + (INDEX if settings.shard_size else SUFFIX))
    read = source.blobs[0].input.path
    if same := output.exists() and os.path.isabs(read) and output.samefile(read):
        log.info("%s is the input itself, so it counts as done.", output.name)
    return same


def _companions(source: Checkpoint, job: Job) -> Mapping[str, Blob | bytes]:
    found = companions_of(source, job).items()
    companions = {name: blob for name, blob in found if not re.search(r"quant\w*_config", name)}
    config = config_of(source) if source.companions else {}
    if (clean := without_quantization_config(config)) == config:
        return companions
    if not companions:
        log.warning(
            "config.json is the source's, so it keeps its quantization_config. Another out gets a clean one."
        )
        return companions
    return {**companions, "config.json": json.dumps(clean, indent=2).encode() + b"\n"}


def _describe(variants: Sequence[Variant], max_error: float | None) -> Iterator[str]:
    for variant in variants:
        for layer, choice in variant.choices.items():
            yield f"{variant.name}: {'quantise' if choice.quantise else 'leave   '} {printable(layer)}: {choice.reason}"
    if max_error is not None:
        yield f"A dry run measures nothing: layers with an error above {max_error:g} will be left too."


TASK = Task(
    name="convert",
    about="Make bf16, int8_convrot, int8 and fp8 variants of a checkpoint.",
    example="input=model.safetensors variants=bf16,int8_convrot out=variants",
    settings=Settings,
    label=lambda settings: settings.name or label_of(settings.input),
    plan=plan,
    figures=shown.figures,
    sections=shown.sections,
    parts=lambda settings: [settings.of(variant) for variant in settings.variants],
)
