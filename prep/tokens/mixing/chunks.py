"""An input in the order of reading, as chunks whose counts are known, so that a unit can read any range of it.

A chunk's table is stored in a part. It has a number for each document: its length, and below that its fate.
"""

import bisect
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from prep.core.arrays import Array, bounds_of
from prep.engine.parts import PartWriter, StoredArray, StoredBatch
from prep.engine.stage import Stage
from prep.tokens.mixing.reading import IdBatch, InputSplit
from prep.tokens.mixing.seeking import Mark, Measure

DOCUMENTS = 1 << 16
"""The most in a chunk."""
KEPT, HELD_OUT, DUPLICATE = range(3)
_FATE_BITS = 2

Address = tuple[str, int, int]
"""An array in a part: the part's name, the offset and the size."""


class ArrayWriter:
    """Writes a part whose arrays are found by their addresses, without a request for its index."""

    def __init__(self, stage: Stage, name: str) -> None:
        self._part, self._name = PartWriter(stage, name), name
        self.close = self._part.close

    def add(self, array: Array) -> Address:
        address = self._name, self._part.size, array.nbytes
        self._part.add(array=array)
        return address


def array_at(stage: Stage, address: Address, dtype: Any = np.int64) -> StoredArray:
    return StoredBatch(stage, address[0], None, {"array": (address[1], address[2])}).array("array", dtype)


def table_of(lengths: Array, fates: Array) -> Array:
    table: Array = lengths << _FATE_BITS | fates
    return table


def lengths_and_fates(table: Array) -> tuple[Array, Array]:
    return table >> _FATE_BITS, table & (1 << _FATE_BITS) - 1


def _counts(table: Array) -> Mark:
    lengths, fates = lengths_and_fates(table)
    kept = fates == KEPT
    return Mark(*map(int, (len(table), lengths.sum(), kept.sum(), lengths @ kept, (fates == HELD_OUT).sum())))


class InputChunk(NamedTuple):
    counts: Mark
    table: Address
    hashes: Address | None
    ids: Address | int
    """In a part, or else their offset in the input."""

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "InputChunk":
        return cls(Mark(*fields[0]), *fields[1:])

    def with_table(self, part: ArrayWriter, table: Array) -> "InputChunk":
        return self._replace(counts=_counts(table), table=part.add(table))


def store_chunks(part: ArrayWriter, table: Array, hashes: Array | None, ids: Array | int) -> list[InputChunk]:
    """Store consecutive documents, given with their ids or with the offset of those in the input."""
    chunks, bounds = [], bounds_of(lengths_and_fates(table)[0])
    for first in range(0, len(table), DOCUMENTS):
        own = slice(first, min(first + DOCUMENTS, len(table)))
        start, stop = int(bounds[own.start]), int(bounds[own.stop])
        chunks.append(
            InputChunk(
                _counts(table[own]),
                part.add(table[own]),
                None if hashes is None else part.add(hashes[own]),
                ids + start if isinstance(ids, int) else part.add(ids[start:stop]),
            )
        )
    return chunks


class ChunkedInput:
    """A `Seekable`. Threads may share it."""

    def __init__(self, stage: Stage, split: InputSplit, chunks: Sequence[InputChunk]) -> None:
        self._stage, self._split, self._chunks = stage, split, chunks
        self._starts = list(itertools.accumulate((each.counts for each in chunks), Mark.plus, initial=Mark()))
        self.end = self._starts[-1]
        self.is_whole = self.end.read >= split.end.tokens
        self._table = functools.lru_cache(4)(lambda number: array_at(stage, chunks[number].table).read())

    def reaching(self, measure: Measure, amount: int) -> Mark:
        number = bisect.bisect_left(self._starts, amount, key=operator.attrgetter(measure)) - 1
        start, (lengths, fates) = self._starts[number], lengths_and_fates(table := self._table(number))
        sizes = lengths if measure == "read" else lengths * (fates == KEPT)
        count = int(np.searchsorted(sizes.cumsum(), amount - getattr(start, measure))) + 1
        return start.plus(_counts(table[:count]))

    def between(self, first: int, stop: int, block: int) -> Iterator[IdBatch]:
        """Yield those of a range of documents that are kept, in batches. The range may span epochs."""
        while first < stop:
            number = (
                bisect.bisect_right(self._starts, at := first % self.end.passed, key=lambda m: m.passed) - 1
            )
            counts, at = self._chunks[number].counts, at - self._starts[number].passed
            count = min(stop - first, counts.passed - at)
            if counts.documents:
                yield from self._kept(number, at, at + count).in_blocks(block)
            first += count

    def _kept(self, number: int, first: int, stop: int) -> IdBatch:
        lengths, fates = lengths_and_fates(self._table(number)[:stop])
        start, end, source = int(lengths[:first].sum()), int(lengths.sum()), self._chunks[number].ids
        if isinstance(source, int):
            ids = self._split.ids(source + start, source + end)
        else:
            ids = array_at(self._stage, source, self._split.dtype)[start:end].read()
        batch, kept = IdBatch(ids, lengths[first:]), np.flatnonzero(fates[first:] == KEPT)
        return batch if len(kept) == stop - first else batch.take(kept)
