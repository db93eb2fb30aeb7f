"""`task=clean`: filters a corpus, and removes its duplicates and the documents that hold benchmark items."""

import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from prep.cleaning import report
from prep.cleaning.filters.custom import code_inputs, filter_name
from prep.cleaning.filters.thresholds import C4, THRESHOLDS, FineWeb, GopherQuality, GopherRepetition
from prep.core.errors import SettingsError
from prep.core.settings import Role, group, key, list_of, number, one_of, text
from prep.engine.claim import pinned_commits
from prep.engine.plan import Job, Outcome, Plan, Target
from prep.engine.stage import Stage
from prep.inspection.format import Inspection
from prep.inspection.rows import FILTERED_TEXT
from prep.migrations.cleaning import CORRECTIONS
from prep.tasks.against import parse_against, resolve_benchmarks
from prep.tasks.task import Task
from prep.text.batch import Batch
from prep.text.dataset import Dataset
from prep.text.report import refuse_skipped_rows

if TYPE_CHECKING:
    from prep.cleaning.clean import Cleaner
    from prep.text.corpus import Corpus

log = logging.getLogger(__name__)

SMALL_JOB_BYTES = 500_000
"""Below this, loading the compiled loops would take longer than the work."""


def _filters(value: Any) -> tuple[str, ...]:
    return () if value == "none" else tuple(dict.fromkeys(list_of(filter_name)(value)))


def _similarity(value: Any) -> float:
    if not 0 < (similarity := number(value)) <= 1:
        raise SettingsError("expected a Jaccard similarity above 0 and up to 1, such as 0.8")
    return similarity


@dataclass(frozen=True)
class Settings:
    dataset: Dataset = group(Dataset)
    filters: tuple[str, ...] = key(
        (),
        _filters,
        "Filters to apply, in order: gopher_quality, gopher_repetition, c4, fineweb or package.module:function.",
    )
    dedup: str = key(
        "none", one_of("none", "exact", "near"), "Remove `exact` copies, or `near` duplicates too."
    )
    threshold: float = key(
        0.8, _similarity, "The Jaccard similarity of word 5-grams that makes a near duplicate."
    )
    against: tuple[Any, ...] = key(
        (), parse_against, "Benchmark datasets. A document that holds an item is removed."
    )
    against_columns: tuple[str, ...] = key((), list_of(text), "The columns that make a benchmark item.")
    on_error: str = key(
        "stop", one_of("stop", "skip"), "At a bad row: `stop`, or `skip` and list it.", Role.FREE
    )
    gopher_quality: GopherQuality = group(GopherQuality)
    gopher_repetition: GopherRepetition = group(GopherRepetition)
    c4: C4 = group(C4)
    fineweb: FineWeb = group(FineWeb)


def plan(settings: Settings, job: Job) -> Plan:
    for warning in _without_effect(settings):
        log.warning("%s", warning)
    pins = pinned_commits(job.out)
    source = settings.dataset.resolve(job, pins)
    benchmarks = resolve_benchmarks(settings.against, settings.against_columns, job, pins)
    code = [entry for name in settings.filters if name not in THRESHOLDS for entry in code_inputs(name)]
    inputs = [*source.inputs, *benchmarks.inputs, *dict.fromkeys(code)]
    target = Target("clean", settings, inputs, patterns=("kept/*.parquet", "removed/*.parquet"))

    @functools.cache
    def cleaner() -> "Cleaner":
        from prep.cleaning.chats import holds_chats
        from prep.cleaning.clean import Cleaner
        from prep.cleaning.filters.chain import Chain
        from prep.cleaning.screen import Screen
        from prep.cleaning.signatures.keys import Method
        from prep.cleaning.signatures.minhash import bands_for
        from prep.text.corpus import Corpus

        options = settings.dataset.options()
        options = replace(options, chats=holds_chats(source.files, options), all_columns=True)
        corpus = Corpus(source.files, options)
        compiled = _is_large(corpus, sum(entry.bytes or 0 for entry in benchmarks.inputs))
        chain = Chain(settings.filters, {name: getattr(settings, name) for name in THRESHOLDS}, compiled)
        if options.chats and chain.edits:
            raise SettingsError(
                "The filter c4 edits the text, which it cannot do to chats. "
                "Leave it out, or set dataset.column to a column of plain text."
            )
        bands = bands_for(settings.threshold) if settings.dedup == "near" else None
        method = None if settings.dedup == "none" else Method(settings.threshold, bands, compiled)
        index = benchmarks.load(compiled) if settings.against else None
        return Cleaner(Screen(corpus, chain, index, method, compiled), settings.on_error == "skip")

    def finish(stages: Sequence[Stage]) -> list[Outcome]:
        outcome = cleaner().finish(stages[0])
        choice = cleaner().screen.corpus.choice_through(len(source.files) - 1)
        return [replace(outcome, stats=outcome.stats | source.stats(choice))]

    def describe() -> Iterator[str]:
        from prep.cleaning.estimate import estimate_funnel

        return estimate_funnel(job, target, cleaner().screen, cleaner().skip_bad)

    return Plan(
        [target],
        finish,
        lambda stages, layout: cleaner().run_share(stages[0], layout),
        describe,
        ("pyarrow",),
    )


def _is_large(corpus: "Corpus", benchmark_bytes: int) -> bool:
    """Tell whether a job has much text. A small file is read to find out, since copies compress very well."""
    if corpus.size + benchmark_bytes >= SMALL_JOB_BYTES:
        return True
    with closing(corpus.read(workers=1)) as batches:
        sizes = (each.texts.nbytes if isinstance(each, Batch) else SMALL_JOB_BYTES for each in batches)
        return any(total >= SMALL_JOB_BYTES for total in itertools.accumulate(sizes))


def _without_effect(settings: Settings) -> Iterator[str]:
    if not (settings.filters or settings.against or settings.dedup != "none"):
        yield "Without filters, dedup or against, every row is kept."
    for name, defaults in THRESHOLDS.items():
        if name not in settings.filters and getattr(settings, name) != defaults():
            yield f"The keys {name}.* have no effect without filters={name}."
    if settings.threshold != Settings.threshold and settings.dedup != "near":
        yield "threshold has no effect without dedup=near."
    if settings.against_columns and not settings.against:
        yield "against_columns has no effect without against."


TASK = Task(
    name="clean",
    about="Filter a corpus, and remove duplicates and benchmark items.",
    example="dataset.path=my/corpus filters=gopher_quality,gopher_repetition dedup=near out=data/clean",
    settings=Settings,
    label=lambda settings: settings.dataset.label(),
    plan=plan,
    figures=report.figures,
    sections=report.sections,
    accept=refuse_skipped_rows,
    warnings=report.warnings,
    corrections=CORRECTIONS,
    inspection=Inspection(formats=[FILTERED_TEXT]),
)
