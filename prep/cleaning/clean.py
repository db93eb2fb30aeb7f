"""The phases of a job in order, and a dry run's estimate, which runs them on a sample of the source."""

import functools
import itertools
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prep.cleaning.duplicates import compare_map, decide_map, sort_map
from prep.cleaning.report import amount, by_reason, documents_of
from prep.cleaning.scan import ScannedParts, SourceUnits, scan_map
from prep.cleaning.screen import Screen
from prep.cleaning.stats import gather_stats
from prep.cleaning.writing import SourceSurvey, take_survey, write_map, written_files
from prep.engine.executor import run_remaining
from prep.engine.job import Job, Target
from prep.engine.phases import Map, OrderedUnit, Outcome, Position
from prep.engine.stage import Stage
from prep.text.corpus import Corpus, Rows

_SAMPLES = 8
_NOTHING = Map[Any](tuple)


@dataclass
class Cleaner:
    stage: Stage
    screen: Screen
    skip_bad: bool

    @functools.cached_property
    def scanned(self) -> tuple[ScannedParts, SourceSurvey]:
        parts = ScannedParts(self.stage)
        return parts, take_survey(parts, self.screen.corpus, self.skip_bad, warn=False)

    def scan(self, source_units: SourceUnits | None = None) -> Map[Any]:
        source_units = source_units or functools.partial(self.screen.corpus.units, Position())
        return scan_map(self.stage, self.screen, source_units, self.skip_bad)

    def sort(self) -> Map[Any]:
        return sort_map(self.scanned[0], self.screen.method) if self.screen.method else _NOTHING

    def compare(self) -> Map[Any]:
        return compare_map(self.scanned[0], self.screen.method) if self.screen.method else _NOTHING

    def decide(self) -> Map[Any]:
        return decide_map(self.scanned[0], self.screen.method) if self.screen.method else _NOTHING

    def write(self) -> Map[Any]:
        parts, survey = self.scanned
        return write_map(parts, self.screen, survey)

    def outcome(self) -> Outcome:
        parts = self.scanned[0]
        survey = take_survey(
            parts, self.screen.corpus, self.skip_bad
        )  # again, so that one process warns of bad rows
        return Outcome(written_files(self.stage, survey), gather_stats(parts, self.screen, survey))


def estimate_funnel(job: Job, target: Target, screen: Screen, skip_bad: bool) -> Iterator[str]:
    """Clean a sample in a temporary folder, and yield the lines that say what the whole job would remove."""
    with tempfile.TemporaryDirectory() as folder:
        trial, sample = Job(job.task, Path(folder), job.workers), _sample(screen.corpus)
        trial.work_folder(target.name).mkdir(parents=True)
        with closing(Stage(trial, target)) as stage:
            cleaner = Cleaner(stage, screen, skip_bad)
            run_remaining(stage, cleaner.scan(lambda: sample))
            for phase in cleaner.sort, cleaner.compare, cleaner.decide:
                run_remaining(stage, phase())
            parts, survey = cleaner.scanned
            stats = gather_stats(parts, screen, survey)
    read, scale = max(1, parts.rows), max(1.0, screen.corpus.size / max(1, survey.reading.source_bytes))
    if streamed := any(file.streamed for file in screen.corpus.files):  # `datasets` tells no position
        scale = 1.0
        yield f"sample {documents_of(parts.rows)}, an unknown share of the source. In the sample:"
    else:
        yield f"sample {documents_of(parts.rows)}, {1 / scale:.1%} of the source. Estimates for all of it:"
    for reason, (documents, size) in (
        by_reason(stats) | {"kept": (stats["documents"], stats["text_bytes"])}
    ).items():
        estimate = amount(reason, round(documents * scale), documents / read, round(size * scale))
        unseen = reason.endswith("_duplicate") and (streamed or scale > 1.01)
        yield f"       {reason}: {estimate}" + ", or more: a sample misses most pairs" * unseen


def _sample(corpus: Corpus) -> list[OrderedUnit[Rows]]:
    """Choose the first batch of units at even distances. Where units are few, take more batches of each."""
    wanted, start, chosen = [corpus.size * (2 * n + 1) // (2 * _SAMPLES) for n in range(_SAMPLES)], 0, []
    for number, group in enumerate(corpus.groups):
        size = sum(corpus.files[file].size for file in group)
        if len(corpus.groups) <= _SAMPLES or any(start <= each < start + size for each in wanted):
            at = start
            for unit in corpus.units(Position(number)):
                if unit.position.group != number:
                    break
                chosen.append((unit, sum(at <= each < at + unit.source_bytes for each in wanted)))
                at += unit.source_bytes
        start += size
    if len(chosen) <= _SAMPLES:
        return [_head(unit, max(1, count)) for unit, count in chosen]
    return [_head(unit, count) for unit, count in chosen if count] or [_head(chosen[0][0], _SAMPLES)]


def _head(unit: OrderedUnit[Rows], count: int) -> OrderedUnit[Rows]:
    return replace(unit, batches=lambda: itertools.islice(unit.batches(), count))
