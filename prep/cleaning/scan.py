"""The first phase: reads the source once, screens its rows on every core, and stores them as parts.

A unit is some consecutive pieces of the source. It gives one part or, if it is large, several.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from prep.cleaning.parts import ScanWriter, part_name
from prep.cleaning.screen import Screen
from prep.core.allocator import keep_freed_blocks
from prep.core.errors import InputError
from prep.core.progress import Progress
from prep.engine.phases import Map, OrderedUnit, Position, Unit
from prep.engine.stage import Stage
from prep.text.batch import Batch
from prep.text.corpus import Corpus, RowPosition, Rows, read_units
from prep.text.report import RowCounts, RowSpan

UNIT_BYTES = 32 << 20
"""As the source stores them."""
PART_BYTES, PART_ROWS = 128 << 20, 1 << 16

Pieces = Callable[[], Iterable[OrderedUnit[Rows]]]


class _Rest(NamedTuple):
    """What is left to do of a unit."""

    pieces: list[OrderedUnit[Rows]]
    names: Iterator[str]
    """Of its next parts."""
    start: Position
    bytes_before: int


def scan_map(stage: Stage, screen: Screen, pieces: Pieces, skip_bad: bool) -> Map[_Rest]:
    count = None

    def units() -> Iterator[Unit[_Rest]]:
        nonlocal count
        # Listing the pieces opens every file, so it is not done again once all are scanned.
        is_done = count is not None and all(_stored(stage, number)[1] is None for number in range(count))
        listed = size = 0
        for own in itertools.repeat([], count or 0) if is_done else _grouped(pieces()):
            done, start = _stored(stage, listed)
            names = map(part_name, itertools.repeat(listed), itertools.count(len(done)))
            # How many parts a unit gives is known only at its end. Until then it names the next one, which it lacks.
            files = done if start is None else [*done, part_name(listed, len(done))]
            yield Unit(f"scan {listed}", _Rest(own, names, start or Position(), size), files)
            listed, size = listed + 1, size + sum(piece.source_bytes for piece in own)
        count = listed

    return Map(units, run_many=lambda stage, rests: _scan(stage, screen, rests, skip_bad))


def _grouped(pieces: Iterable[OrderedUnit[Rows]]) -> Iterator[list[OrderedUnit[Rows]]]:
    group, size = [], 0
    for piece in pieces:
        group.append(piece)
        if (size := size + piece.source_bytes) >= UNIT_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _stored(stage: Stage, unit: int) -> tuple[list[str], Position | None]:
    """Return the names of a unit's first intact parts, and where to go on unless they are all."""
    done, start = list[str](), Position()
    while (entry := stage.finished(part_name(unit, len(done)))) and entry.info:
        done.append(entry.path)
        if entry.info["following"] is None:
            return done, None
        start = Position(*entry.info["following"])
    return done, start


def _scan(stage: Stage, screen: Screen, rests: Iterator[_Rest], skip_bad: bool) -> None:
    """Read units as one stream, so that no thread waits at the end of one."""
    keep_freed_blocks()
    begun, progress = deque[_Rest](), Progress("Reading", screen.corpus.size)
    writer, previous = None, Position()

    def unread() -> Iterator[OrderedUnit[Rows]]:
        reached = 0
        for rest in rests:
            begun.append(rest)
            progress.advance(rest.bytes_before - reached)  # done earlier, or elsewhere
            reached = rest.bytes_before + sum(piece.source_bytes for piece in rest.pieces)
            for piece in (piece for piece in rest.pieces if piece.position[:2] >= rest.start[:2]):
                yield piece.after(rest.start.chunk) if piece.position[:2] == rest.start[:2] else piece

    def end_unit() -> None:
        nonlocal writer
        names = begun.popleft().names
        (writer or ScanWriter(stage, next(names))).close(None)
        writer = None

    with progress, closing(read_units(unread(), screen, stage.job.workers, lambda: None)) as results:
        for position, (spans, batches) in results:
            while position[:2] > begun[0].pieces[-1].position[:2]:
                end_unit()
            if writer and (writer.text_bytes >= PART_BYTES or writer.rows >= PART_ROWS):
                writer.close(previous)
                writer = None
            if not skip_bad and (bad := next((span for span in spans if span["faults"]), None)):
                _refuse_bad_row(screen.corpus, bad["file"], bad["faults"][0]["cause"], stage.job.workers)
            writer, previous = writer or ScanWriter(stage, next(begun[0].names)), position
            writer.add(spans, batches)
            progress.advance(sum(span["source_bytes"] for span in spans))
    while begun:
        end_unit()


def _refuse_bad_row(corpus: Corpus, file: int, cause: str, workers: int) -> None:
    """Read a file from its start to name its first bad row, since the rows before may have been read elsewhere."""
    counts = RowCounts()
    with closing(corpus.read(workers, RowPosition(file), file + 1)) as batches:
        for batch in (each for each in batches if isinstance(each, Batch)):
            span = RowSpan(file, len(batch.texts), batch.lines, batch.source_bytes, batch.faults)
            counts.add([span], np.empty(0), span.rows, corpus.files, skip_bad=False)
    raise InputError(f"{corpus.files[file].name}: {cause}")
