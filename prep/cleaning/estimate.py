"""Estimates the funnel for a dry run, by cleaning a sample of the source in a temporary folder."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from prep.cleaning.duplicates import decide_duplicates
from prep.cleaning.report import amount, by_reason, documents_of
from prep.cleaning.scan import blocks_of, scan, stored_parts
from prep.cleaning.screen import Screen
from prep.cleaning.stats import gather_stats
from prep.cleaning.survey import survey
from prep.engine.job import Job, Target
from prep.engine.layout import Layout
from prep.engine.phases import OrderedUnit, Position
from prep.engine.stage import Stage
from prep.text.corpus import Corpus, Rows

CHUNKS = 8


def estimate_funnel(job: Job, target: Target, screen: Screen, skip_bad: bool) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        trial = Job(job.task, Path(folder), job.workers)
        trial.work_folder(target.name).mkdir(parents=True)
        with closing(Stage(trial, target)) as stage:
            blocks = blocks_of(_sample(screen.corpus))
            parts = stored_parts(stage, scan(stage, screen, blocks, Layout(), skip_bad))
            assert parts is not None
            found = survey(parts, screen.corpus, skip_bad, warn=False)  # a sample's rows have other numbers
            if screen.method:
                decide_duplicates(parts, screen.method)
            stats = gather_stats(parts, screen, found)
    read, scale = max(1, parts.rows), max(1.0, screen.corpus.size / max(1, found.reading.source_bytes))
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
    """Choose the first chunk of pieces at even distances. Where pieces are few, take more chunks of each."""
    wanted, start, chosen = [corpus.size * (2 * n + 1) // (2 * CHUNKS) for n in range(CHUNKS)], 0, []
    for number, group in enumerate(corpus.groups):
        size = sum(corpus.files[file].size for file in group)
        if len(corpus.groups) <= CHUNKS or any(start <= each < start + size for each in wanted):
            at = start
            for unit in corpus.units(Position(number)):
                if unit.position.group != number:
                    break
                chosen.append((unit, sum(at <= each < at + unit.source_bytes for each in wanted)))
                at += unit.source_bytes
        start += size
    if len(chosen) <= CHUNKS:
        return [_head(unit, max(1, count)) for unit, count in chosen]
    return [_head(unit, count) for unit, count in chosen if count] or [_head(chosen[0][0], CHUNKS)]


def _head(unit: OrderedUnit[Rows], chunks: int) -> OrderedUnit[Rows]:
    return replace(unit, batches=lambda: itertools.islice(unit.batches(), chunks))
