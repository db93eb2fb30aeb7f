"""The first pass: reads the source once, screens its rows on every core, and stores them as parts.

Ranks take turns at blocks, which are runs of the source's pieces. A large block gives several parts.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from prep.cleaning.parts import Parts, PartWriter, part_name
from prep.cleaning.screen import Screen
from prep.core.errors import InputError
from prep.core.progress import Progress
from prep.engine.layout import Layout
from prep.engine.phases import OrderedUnit, Position
from prep.engine.stage import Stage
from prep.text.batch import Batch
from prep.text.corpus import Corpus, RowPosition, Rows, read_units
from prep.text.report import RowCounts, RowSpan

BLOCK_BYTES = 32 << 20
"""As the source stores them."""
PART_BYTES, PART_ROWS = 128 << 20, 1 << 16

Block = list[OrderedUnit[Rows]]


def blocks_of(units: Iterable[OrderedUnit[Rows]]) -> Iterator[Block]:
    block, size = Block(), 0
    for unit in units:
        block.append(unit)
        if (size := size + unit.source_bytes) >= BLOCK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block


class _Begun(NamedTuple):
    names: Iterator[str]
    """Of the block's remaining parts."""
    last: tuple[int, int]
    """The group and the number of its last piece."""


def scan(stage: Stage, screen: Screen, blocks: Iterable[Block], layout: Layout, skip_bad: bool) -> int:
    """Make the missing parts of this rank's blocks, and return the number of all blocks."""
    begun, count = deque[_Begun](), 0
    progress = Progress("Reading", screen.corpus.size // layout.world_size)

    def unread() -> Iterator[OrderedUnit[Rows]]:
        nonlocal count
        for number, block in enumerate(blocks):
            count += 1
            if number % layout.world_size != layout.rank:
                continue
            done, start = _stored(stage, number)
            if start is None:
                progress.advance(sum(unit.source_bytes for unit in block))
                continue
            names = map(part_name, itertools.repeat(number), itertools.count(len(done)))
            begun.append(_Begun(names, block[-1].position[:2]))
            for unit in (unit for unit in block if unit.position[:2] >= start[:2]):
                yield unit.after(start.chunk) if unit.position[:2] == start[:2] else unit

    writer, previous = None, Position()

    def end_block() -> None:
        nonlocal writer
        names = begun.popleft().names
        (writer or PartWriter(stage, next(names))).close(None)
        writer = None

    with progress, closing(read_units(unread(), screen, stage.job.workers, lambda: None)) as chunks:
        for position, chunk in chunks:
            while position[:2] > begun[0].last:
                end_block()
            if writer and (writer.text_bytes >= PART_BYTES or writer.rows >= PART_ROWS):
                writer.close(previous)
                writer = None
            if not skip_bad and (bad := next((span for span in chunk.spans if span["faults"]), None)):
                _refuse_bad_row(screen.corpus, bad["file"], bad["faults"][0]["cause"], stage.job.workers)
            writer, previous = writer or PartWriter(stage, next(begun[0].names)), position
            writer.add(chunk)
            progress.advance(sum(span["source_bytes"] for span in chunk.spans))
    while begun:
        end_block()
    return count


def stored_parts(stage: Stage, blocks: int) -> Parts | None:
    """Return the parts of so many blocks, or None if one is missing."""
    found = [_stored(stage, number) for number in range(blocks)]
    if any(start is not None for _, start in found):
        return None
    return Parts(stage, [each for done, _ in found for each in done])


def _stored(stage: Stage, block: int) -> tuple[list[tuple[str, dict[str, Any]]], Position | None]:
    """Return the names and the info of a block's first intact parts, and where to go on unless it is complete."""
    done, start = list[tuple[str, dict[str, Any]]](), Position()
    while (entry := stage.finished(part_name(block, len(done)))) and entry.info:
        done.append((entry.path, entry.info))
        if entry.info["following"] is None:
            return done, None
        start = Position(*entry.info["following"])
    return done, start


def _refuse_bad_row(corpus: Corpus, file: int, cause: str, workers: int) -> None:
    """Read a file from its start to name its first bad row, since another rank may have read the rows before."""
    counts = RowCounts()
    with closing(corpus.read(workers, RowPosition(file), file + 1)) as batches:
        for batch in (each for each in batches if isinstance(each, Batch)):
            span = RowSpan(file, len(batch.texts), batch.lines, batch.source_bytes, batch.faults)
            counts.add([span], np.empty(0), span.rows, corpus.files, skip_bad=False)
    raise InputError(f"{corpus.files[file].name}: {cause}")
