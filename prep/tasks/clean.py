"""`task=clean`: filters a corpus, and removes its duplicates and the documents that hold benchmark items."""

import functools
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from prep.cleaning import report
from prep.cleaning.annotation.models import ScoringModel
from prep.cleaning.contamination.against import Benchmarks, parse_against, resolve_benchmarks
from prep.cleaning.earlier import INDEX, parse_earlier, resolve_earlier
from prep.cleaning.filters import with_filter_keys
from prep.cleaning.step_settings import FoundSteps, StepSettings, find_steps
from prep.core.errors import SettingsError
from prep.core.settings import as_plain, key, list_of, number, one_of, text
from prep.core.untrusted import printable
from prep.engine.chaining import in_turn
from prep.engine.claim import pinned_commits
from prep.engine.job import Job, Target
from prep.engine.manifest import Manifest
from prep.engine.phases import Outcome, Plan
from prep.engine.stage import Stage
from prep.inference.model import missing_packages, require
from prep.inspection.format import Inspection
from prep.inspection.rows import FILTERED_TEXT
from prep.migrations.cleaning import CORRECTIONS
from prep.tasks.task import Task
from prep.text.dataset import DatasetFiles, on_error_key
from prep.text.named_sources import DatasetOrSources
from prep.text.report import refuse_skipped_rows

if TYPE_CHECKING:
    from prep.cleaning.clean import Cleaner
    from prep.cleaning.screen import Screen

log = logging.getLogger(__name__)

_PHASES = 340
"""Enough for every round of near dedup on a billion parts. Those that a job does not need are empty."""


def _similarity(value: Any) -> float:
    if not 0 < (similarity := number(value)) <= 1:
        raise SettingsError("expected a Jaccard similarity above 0 and up to 1, such as 0.8")
    return similarity


@dataclass(frozen=True)
@with_filter_keys
class CleanSettings(StepSettings, DatasetOrSources):
    dedup: str = key(
        "none", one_of("none", "exact", "near"), "Remove `exact` copies, or `near` duplicates too."
    )
    threshold: float = key(
        0.8, _similarity, "The Jaccard similarity of word 5-grams that makes a near duplicate."
    )
    dedup_against: tuple[Any, ...] = key(
        (), parse_earlier, "Earlier outputs of `clean`, or any datasets. Their rows count as seen."
    )
    against: tuple[Any, ...] = key(
        (), parse_against, "Benchmark datasets. A document that holds an item is removed."
    )
    against_columns: tuple[str, ...] = key((), list_of(text), "The columns that make a benchmark item.")
    on_error: str = on_error_key()


def plan(settings: CleanSettings, job: Job) -> Plan:
    for warning in _without_effect(settings):
        log.warning("%s", warning)
    pins = pinned_commits(job.out)
    source = settings.find_files(job, pins)
    benchmarks = resolve_benchmarks(settings.against, settings.against_columns, job, pins)
    steps = find_steps(settings, pins, lambda: _device(job))
    earlier = resolve_earlier(settings.dedup_against, settings.dataset, as_plain(settings), job, pins)
    inputs = [
        *source.inputs,
        *benchmarks.inputs,
        *steps.inputs,
        *(i for each in earlier for i in each.inputs),
    ]
    target = Target("clean", settings, inputs, patterns=("kept/*.parquet", "removed/*.parquet", f"{INDEX}/*"))
    skip_bad = settings.on_error == "skip"

    @functools.cache
    def cleaner(stage: Stage) -> "Cleaner":
        from prep.cleaning.clean import Cleaner

        return Cleaner(stage, _screen(settings, source, steps, benchmarks), skip_bad, earlier)

    def finish(stages: Sequence[Stage]) -> list[Outcome]:
        outcome = cleaner(stages[0]).outcome()
        choice = cleaner(stages[0]).screen.corpus.choice_through(len(source.files) - 1)
        return [replace(outcome, stats=outcome.stats | source.stats(choice))]

    def describe() -> Iterator[str]:
        from prep.cleaning.clean import estimate_funnel

        yield from estimate_funnel(job, target, _screen(settings, source, steps, benchmarks), skip_bad)
        for each in earlier:
            how = "from its index" if each.index else "read in full"
            yield f"seen   {printable(each.name)}, {how}. The estimates leave it out."

    phases = in_turn(lambda stage: cleaner(stage).phases(), _PHASES)
    return Plan([target], finish, phases=phases, describe=describe, libraries=("pyarrow", *source.libraries))


def _screen(
    settings: CleanSettings, source: DatasetFiles, steps: FoundSteps, benchmarks: Benchmarks
) -> "Screen":
    """Put together what is done to each batch: the Steps, the search for benchmark items, and the keys."""
    from prep.cleaning.chats import holds_chats
    from prep.cleaning.minhash import Method, bands_for
    from prep.cleaning.screen import Screen
    from prep.text.corpus import Corpus

    options = settings.read_options()
    options = replace(options, chats=holds_chats(source.files, options), all_columns=True)
    index = benchmarks.load() if settings.against else None
    bands = bands_for(settings.threshold) if settings.dedup == "near" else None
    method = None if settings.dedup == "none" else Method(settings.threshold, bands)
    return Screen(
        Corpus(source.files, options), steps.load(index.step if index else None, options.chats), index, method
    )


def _check(settings: CleanSettings, job: Job) -> None:
    scores_here = (settings.annotate or settings.language) and not job.layout.ray
    if scores_here and missing_packages("torch", "transformers"):
        steps = find_steps(settings, pinned_commits(job.out), lambda: _device(job))
        for model in steps.language_model, *(each.source for each in steps.annotations):
            if isinstance(model, ScoringModel) and not model.is_fasttext:
                require(model.name, "torch", "transformers")


def _device(job: Job) -> str:
    import torch

    from prep.inference.devices import own_gpus

    visible = torch.cuda.device_count()
    return f"cuda:{own_gpus(visible, os.environ, job)[0]}" if visible else "cpu"


def _without_effect(settings: CleanSettings) -> Iterator[str]:
    if not (settings.has_steps or settings.against or settings.dedup != "none"):
        yield "Without filters, dedup or against, every row is kept."
    yield from settings.without_effect()
    if settings.threshold != CleanSettings.threshold and settings.dedup != "near":
        yield "threshold has no effect without dedup=near."
    if settings.against_columns and not settings.against:
        yield "against_columns has no effect without against."


def _accept(settings: CleanSettings, manifest: Manifest) -> None:
    bad = manifest.stats["rows"]["bad"] + sum(each["bad"] for each in manifest.stats.get("dedup_against", ()))
    refuse_skipped_rows(settings, replace(manifest, stats={"rows": {"bad": bad}}))


TASK = Task(
    name="clean",
    about="Filter a corpus, and remove duplicates and benchmark items.",
    example="dataset.path=my/corpus filters=gopher_quality,gopher_repetition dedup=near out=data/clean",
    settings=CleanSettings,
    label=lambda settings: settings.source_label(),
    plan=plan,
    check=_check,
    figures=report.figures,
    headlines=report.headlines,
    sections=report.sections,
    accept=_accept,
    warnings=report.warnings,
    corrections=CORRECTIONS,
    inspection=Inspection(formats=[FILTERED_TEXT]),
)
