"""Marks the duplicates in the inputs' chunks, in units that any process may run.

Hashes are sorted, and the labels that they give are sorted back into the order of reading. Only the documents that
several inputs hold go to a single unit, since each one's turn depends on all that were decided before it.
"""

import array
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from prep.core.arrays import Array
from prep.core.threads import grouped
from prep.engine import sorted_parts
from prep.engine.sorted_parts import Phases, Runs, Slice, Sort, read_ahead
from prep.engine.sorting import Records
from prep.engine.stage import Stage
from prep.tokens.mixing import dedup
from prep.tokens.mixing.chunks import (
    DUPLICATE,
    KEPT,
    Address,
    ArrayWriter,
    InputChunk,
    array_at,
    lengths_and_fates,
    table_of,
)
from prep.tokens.mixing.dedup import Claims, Contested, Entrant

_SLICE_SHIFT = 32
"""A content is numbered within its slice, whose own number is in the bits from here on."""


class ChunkGroup(NamedTuple):
    """Consecutive chunks of one input."""

    input: int
    chunks: list[InputChunk]
    numbers: range
    """Those of its documents, counted through all inputs."""
    read: int
    """The input's tokens before it."""


def without_duplicates(
    stage: Stage, name: str, inputs: Sequence[Sequence[InputChunk]], entrants: Sequence[Entrant]
) -> Phases[list[list[InputChunk]]]:
    groups = yield from _CopySearch(stage, name, inputs, entrants).phases()
    found: list[list[InputChunk]] = [[] for _ in inputs]
    for group in groups:
        found[group.input] += group.chunks
    return found


class _CopySearch:
    def __init__(
        self, stage: Stage, name: str, inputs: Sequence[Sequence[InputChunk]], entrants: Sequence[Entrant]
    ) -> None:
        self._stage, self._name, self._entrants = stage, name, entrants
        self._hashes, self._labels = Sort(stage, f"{name}-hashes", 3), Sort(stage, f"{name}-labels", 2)
        self._groups, self._starts = list[ChunkGroup](), [0]
        limit = self._hashes.limit // self._hashes.record_bytes
        least = limit // sorted_parts.FAN_IN
        for number, chunks in enumerate(inputs):
            first, read = self._starts[-1], 0
            for own in grouped(chunks, lambda chunk: max(least, chunk.counts.passed), limit):
                numbers = range(first, first + sum(chunk.counts.passed for chunk in own))
                self._groups.append(ChunkGroup(number, own, numbers, read))
                first, read = numbers.stop, read + sum(chunk.counts.read for chunk in own)
            self._starts.append(first)

    def phases(self) -> Phases[list[ChunkGroup]]:
        name, groups, units = self._name, self._groups, self._hashes.units
        hashed = yield from units(self._hashes.name, groups, self._sort_hashes)
        by_hash = yield from self._hashes.merged((part for part, _ in hashed), 1)
        labelled = yield from units(self._labels.name, list(enumerate(by_hash.slices())), self._label)
        labels = yield from self._labels.merged((part for part, _ in labelled), len(groups))
        contents = np.cumsum([0, *(count for _, count in labelled)])
        marked = yield from units(
            f"{name}-marked",
            range(len(groups)),
            lambda part, n: self._mark(part, groups[n], hashed[n][1], labels, contents),
        )
        groups = [_with_chunks(group, own) for group, (own, *_) in zip(groups, marked, strict=True)]
        if shared := [number for number, (_, rows, _) in enumerate(marked) if rows[2]]:
            [lost] = yield from units(
                f"{name}-contest", [int(contents[-1])], lambda part, count: self._decide(part, count, marked)
            )
            struck = yield from units(
                f"{name}-struck", shared, lambda part, n: self._strike(part, groups[n], lost, n)
            )
            for number, own in zip(shared, struck, strict=True):
                groups[number] = _with_chunks(groups[number], own)
        return groups

    def _sort_hashes(self, name: str, group: ChunkGroup) -> tuple[Any, Address]:
        """Store a group's hashes, and apart from them its own repeats, lest a common document fill one slice."""
        hashes = self._joined([chunk.hashes for chunk in group.chunks if chunk.hashes]).reshape(-1, 2)
        kept = np.flatnonzero(self._table(group)[1] == KEPT)
        rows, repeats = dedup.first_copies(np.column_stack([hashes[kept], kept + group.numbers.start]))
        part = ArrayWriter(self._stage, f"{name}-repeats")
        address = part.add(repeats - group.numbers.start)
        part.close()
        return self._hashes.store(name, [Records(rows)]), address

    def _label(self, name: str, numbered: tuple[int, Slice]) -> tuple[Any, int]:
        number, rows = numbered[0], numbered[1].records().rows
        labels, contents = dedup.labelled(rows, self._starts, number << _SLICE_SHIFT)
        return self._labels.store(name, [labels]), contents

    def _mark(
        self, name: str, group: ChunkGroup, repeats: Address, sorted_labels: Runs, contents: Array
    ) -> tuple[list[InputChunk], Address, int]:
        """Mark the copies within an input, and list the documents that another input holds too."""
        lengths, fates = self._table(group)
        labels = np.where(fates == KEPT, dedup.UNIQUE, dedup.REPEAT)
        labels[array_at(self._stage, repeats).read()] = dedup.REPEAT
        for records in sorted_labels.read(group.numbers):
            numbers, found = records.rows.view(np.int64).T
            labels[numbers - group.numbers.start] = found
        own = labels[shared := labels > 0]
        labels[shared] = contents[own >> _SLICE_SHIFT] + (own & (1 << _SLICE_SHIFT) - 1)
        fates[(fates == KEPT) & (labels == dedup.REPEAT)] = DUPLICATE
        rows, unique = dedup.contested(lengths, labels, group.read, self._entrants[group.input])
        address = (part := ArrayWriter(self._stage, name)).add(rows)
        return _rewritten(part, group, table_of(lengths, fates)), address, unique

    def _decide(self, name: str, contents: int, marked: Sequence[Any]) -> Address:
        """Store the documents that each group loses to another input, and return the table of where those are."""
        part, places = ArrayWriter(self._stage, name), np.zeros((len(marked), 2), np.int64)
        size = 4 * max(1, dedup.BLOCK // len(self._entrants))

        def blocks(input: int) -> Iterator[Contested]:
            for number in (n for n, group in enumerate(self._groups) if group.input == input):
                rows, lost = array_at(self._stage, marked[number][1]), array.array("q")
                for at in range(0, len(rows), size):
                    yield Contested(rows[at : at + size].read().reshape(-1, 4), 0, lost)
                yield Contested(np.empty((0, 4), np.int64), marked[number][2], lost)
                places[number] = part.add(np.array(lost, np.int64))[1:]

        with contextlib.closing(Claims(self._stage.folder, contents)) as claims:
            claims.decide([(each.weight, blocks(number)) for number, each in enumerate(self._entrants)])
        address = part.add(places)
        part.close()
        return address

    def _strike(self, name: str, group: ChunkGroup, places: Address, number: int) -> list[InputChunk]:
        offset, size = array_at(self._stage, places)[2 * number : 2 * number + 2].read().tolist()
        lengths, fates = self._table(group)
        fates[array_at(self._stage, (places[0], offset, size)).read()] = DUPLICATE
        return _rewritten(ArrayWriter(self._stage, name), group, table_of(lengths, fates))

    def _table(self, group: ChunkGroup) -> tuple[Array, Array]:
        return lengths_and_fates(self._joined([chunk.table for chunk in group.chunks]))

    def _joined(self, addresses: list[Address]) -> Array:
        return np.concatenate(
            [*read_ahead(self._stage, lambda each: array_at(self._stage, each).read(), addresses)]
        )


def _rewritten(part: ArrayWriter, group: ChunkGroup, table: Array) -> list[InputChunk]:
    tables = np.split(table, list(itertools.accumulate(chunk.counts.passed for chunk in group.chunks[:-1])))
    chunks = [chunk.with_table(part, own) for chunk, own in zip(group.chunks, tables, strict=True)]
    part.close()
    return chunks


def _with_chunks(group: ChunkGroup, chunks: Sequence[Any]) -> ChunkGroup:
    return group._replace(chunks=list(map(InputChunk.from_json, chunks)))
