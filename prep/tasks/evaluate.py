"""`task=evaluate`: the size, perplexity and KL divergence from a reference of each of several models."""

import functools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from prep.checkpoints.inputs import STATE_HELP, STRIP_HELP, label_of
from prep.checkpoints.writing import write_small
from prep.core.errors import InputError, SettingsError
from prep.core.quantities import show_size
from prep.core.secrets import redact
from prep.core.settings import Role, group, key, list_of, location_or_hub, number, or_all, positive, text
from prep.core.untrusted import printable
from prep.engine.claim import pinned_commits
from prep.engine.job import Job, Target
from prep.engine.manifest import Manifest, portable
from prep.engine.phases import Outcome, Plan
from prep.engine.stage import Stage
from prep.inference import evaluation
from prep.inference.candidates import open_comparison, variants_at
from prep.inference.evaluation import EVALUATION
from prep.inference.model import require, sample_length_key
from prep.tasks.task import Task
from prep.text.dataset import Dataset

if TYPE_CHECKING:
    from prep.inference.scoring import Scorer


@dataclass(frozen=True)
class EvaluateSettings:
    input: tuple[str, ...] = key(
        (),
        list_of(location_or_hub),
        "The models to score: folders, hub ids, checkpoints, GGUF files, or all in an `out` of convert.",
    )
    reference: str | None = key(
        None, location_or_hub, "The model that they should equal. By default the first input."
    )
    dataset: Dataset = group(Dataset)
    max_samples: int | None = key(
        64, or_all(positive), "Score this many rows of text or chats, from the start."
    )
    max_length: int = sample_length_key()
    max_kl: float | None = key(
        None, number, "Exit with status 1 if an input's KL divergence is above this, in nats.", Role.FREE
    )
    base_model: str | None = key(
        None,
        location_or_hub,
        "A model folder or hub id with the config for bare files. By default the reference.",
    )
    tokenizer: str | None = key(
        None,
        location_or_hub,
        "A folder or hub id with the tokenizer and chat template. By default the reference.",
    )
    state: str | None = key(None, text, STATE_HELP)
    strip: str | None = key(None, text, STRIP_HELP)
    device: str = key("auto", text, "auto, cpu, mps or cuda:0.", Role.FREE)

    def as_in(self, manifest: Manifest) -> "EvaluateSettings":
        return replace(self, reference=self.reference or manifest.settings["reference"])


def _check(settings: EvaluateSettings, job: Job) -> None:
    if not settings.input:
        raise SettingsError("Say which models to score, as in input=variants/fp8_dynamic,variants/w4a16.")
    if settings.max_length < 2:
        raise SettingsError("max_length must be 2 or more, since a sample's first token is not predicted.")
    require("task=evaluate", "torch", "transformers", "accelerate")


def plan(settings: EvaluateSettings, job: Job) -> Plan:
    _check(settings, job)
    inputs = [variant for each in settings.input for variant in variants_at(each)]
    reference, scored = settings.reference or inputs[0], list(dict.fromkeys(inputs))
    if settings.max_kl is not None and scored == [reference]:
        raise SettingsError("max_kl needs two models. Name the original with reference=MODEL.")
    source = settings.dataset.resolve(job, pinned_commits(job.out))
    comparison = open_comparison(
        [reference, *scored], job, settings.base_model, settings.tokenizer, settings.state, settings.strip
    )

    @functools.cache
    def scorer() -> "Scorer":
        """Read the samples and check the models, which takes too long for a rerun that has nothing to do."""
        from prep.inference.samples import read_samples

        sizes = settings.max_samples, settings.max_length
        options = settings.dataset.options()
        if not (
            samples := read_samples(source.files, options, comparison.companions, redact(reference), *sizes)
        ):
            raise InputError(
                "The dataset has no row of two tokens or more. Check dataset.column and dataset.where."
            )
        from prep.inference.scoring import Scorer

        return Scorer(comparison, reference, samples, settings.device, job)

    def finish(stages: Sequence[Stage]) -> list[Outcome]:
        scores = {location: scorer().scores(stages[0], at) for at, location in enumerate(scored)}
        rows = [
            {"input": portable(redact(location)), "bytes": comparison.candidates[location].bytes}
            | evaluation.summarised(scores[location])
            | {"quantised_activations": scorer().rounds_inputs(location)}
            for location in inputs
        ]
        first = scores[scored[0]]
        tokens = sum(each.tokens for each in first)
        stats = {
            "inputs": rows,
            "reference": portable(redact(reference)),
            "reference_perplexity": math.exp(math.fsum(each.reference_loss for each in first) / tokens),
            "samples": len(first),
            "tokens": tokens,
        }
        entry = write_small(stages[0], EVALUATION, json.dumps(rows, indent=1).encode() + b"\n")
        return [Outcome([entry], stats | source.stats(None))]

    def describe() -> Iterator[str]:
        scorer()
        for location, each in comparison.candidates.items():
            role = "reference" if location == reference else "score"
            yield f"{role:<6} {printable(portable(each.shown))}: {show_size(each.bytes)}"

    requested = replace(settings, reference=reference)
    return Plan(
        [Target("evaluation", requested, [*comparison.inputs, *source.inputs], [EVALUATION])],
        finish,
        describe=describe,
        libraries=("torch", "transformers"),
        phases=[lambda _: scorer().reference_phase(), lambda _: scorer().scoring_phase(scored)],
    )


TASK = Task(
    name="evaluate",
    about="Score variants of a model against the original: size, perplexity and KL divergence.",
    example="input=variants reference=HuggingFaceTB/SmolLM2-135M-Instruct dataset.path=my/chats.jsonl",
    settings=EvaluateSettings,
    label=lambda settings: label_of(settings.reference or next(iter(settings.input), None)),
    plan=plan,
    check=_check,
    figures=evaluation.figures,
    headlines=evaluation.headlines,
    sections=evaluation.sections,
    table=evaluation.table,
    warnings=evaluation.warnings,
    failure=lambda settings, manifest: evaluation.above(settings.max_kl, manifest),
)
