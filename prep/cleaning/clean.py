"""The phases of a job in order, and a dry run's estimate, which runs them on a sample of the source."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from prep.cleaning.decisions import Decisions
from prep.cleaning.direct import can_write_directly
from prep.cleaning.duplicates import find_duplicates
from prep.cleaning.earlier import EarlierCorpus
from prep.cleaning.report import amount, by_reason
from prep.cleaning.scan import ScannedParts, scan_map, scanned_parts
from prep.cleaning.screen import Screen
from prep.cleaning.seen import check_seen, find_seen, seen_corpus, survey_with_seen, with_seen
from prep.cleaning.stats import count_rows, gather_stats
from prep.cleaning.writing import SourceSurvey, index_files, take_survey, write_map, written_files
from prep.core.quantities import count_of
from prep.engine.executor import run_remaining
from prep.engine.job import Job, Target
from prep.engine.phases import Map, OrderedUnit, Outcome, Position, Resources
from prep.engine.stage import Stage, trial_stages
from prep.text.corpus import Corpus, Rows

_SAMPLES = 8


@dataclass
class Cleaner:
    stage: Stage
    screen: Screen
    skip_bad: bool
    earlier: Sequence[EarlierCorpus] = ()
    sample: Sequence[OrderedUnit[Rows]] | None = None
    """What a dry run reads in place of the source. It writes no files."""
    _totals: Sequence[str] = field(default=(), init=False)

    def phases(self) -> Iterator[Map[Any]]:
        def source_units(start: Position) -> Iterable[OrderedUnit[Rows]]:
            return self.screen.corpus.units(start) if self.sample is None else self.sample

        self._seen = [seen_corpus(each, self.screen) for each in self.earlier]
        direct = self.sample is None and can_write_directly(self.screen)
        scan = scan_map(self.stage, self.screen, source_units, self.skip_bad, direct=direct)
        runs_torch = any(step.runs_torch for step in self.screen.steps)
        yield replace(scan, resources=Resources(memory=4 << 30, gpus=1)) if runs_torch else scan
        self._seen = yield from find_seen(self.stage, self._seen, self.skip_bad)
        method, decisions = self.screen.method, Decisions()
        if method and self.parts:
            versions = yield from find_duplicates(self._all_parts, method)
            decisions = Decisions(versions[-len(self.parts) :], self._all_parts.rows - self.parts.rows)
            yield from check_seen(self.stage, self._seen if method.bands else [])
        survey = functools.cache(lambda: self._with_seen(self.survey(warn=False), warn=False))
        self._totals = yield from count_rows(self.parts, self.screen, survey, decisions)
        if self.sample is None:
            yield write_map(self.parts, self.screen, survey, decisions)

    @functools.cached_property
    def parts(self) -> ScannedParts:
        return scanned_parts(self.stage)

    @functools.cached_property
    def _all_parts(self) -> ScannedParts:
        return with_seen(self._seen, self.parts)

    def survey(self, warn: bool) -> SourceSurvey:
        return take_survey(self.parts, self.screen.corpus, self.skip_bad, warn)

    def _with_seen(self, survey: SourceSurvey, warn: bool) -> SourceSurvey:
        return survey_with_seen(survey, self.stage, self._seen, self.skip_bad, warn)

    def stats(self, survey: SourceSurvey) -> dict[str, Any]:
        def text(row: int, limit: int) -> bytes:
            return self._all_parts.text(row + self._all_parts.rows - self.parts.rows, limit)

        stats = gather_stats(self.parts, self.screen, self._with_seen(survey, warn=True), self._totals, text)
        return stats | ({"dedup_against": [each.stats() for each in self._seen]} if self._seen else {})

    def outcome(self) -> Outcome:
        survey = self.survey(warn=True)  # again, so that one process warns of bad rows
        index = index_files(self.stage, survey) if self.screen.method else []
        return Outcome([*index, *written_files(self.parts, survey)], self.stats(survey))


def estimate_funnel(job: Job, target: Target, screen: Screen, skip_bad: bool) -> Iterator[str]:
    """Clean a sample in a temporary folder, and yield the lines that say what the whole job would remove."""
    with trial_stages(Job(job.task, job.out, job.workers), [target]) as [stage]:
        cleaner = Cleaner(stage, screen, skip_bad, sample=_sample(screen.corpus))
        for phase in cleaner.phases():
            run_remaining(stage, phase)
        parts, survey = cleaner.parts, cleaner.survey(warn=False)
        stats = cleaner.stats(survey)
    read, scale = max(1, parts.rows), max(1.0, screen.corpus.size / max(1, survey.reading.source_bytes))
    if streamed := any(file.streamed for file in screen.corpus.files):  # `datasets` tells no position
        scale = 1.0
        yield f"sample {count_of(parts.rows, 'document')}, an unknown share of the source. In the sample:"
    else:
        yield f"sample {count_of(parts.rows, 'document')}, {1 / scale:.1%} of the source. Estimates for all of it:"
    for reason, (documents, size) in (
        by_reason(stats) | {"kept": (stats["documents"], stats["text_bytes"])}
    ).items():
        estimate = amount(reason, round(documents * scale), documents / read, round(size * scale))
        unseen = reason.endswith("_duplicate") and (streamed or scale > 1.01)
        yield f"       {reason}: {estimate}" + ", or more: a sample misses most pairs" * unseen


def _sample(corpus: Corpus) -> list[OrderedUnit[Rows]]:
    """Choose the first batch of units at even distances. Where units are few, take more batches of each."""
    return [_head(unit, max(1, count)) for unit, count in corpus.sample(_SAMPLES)]


def _head(unit: OrderedUnit[Rows], count: int) -> OrderedUnit[Rows]:
    return replace(unit, batches=lambda: itertools.islice(unit.batches(), count))
