"""Encoded documents: their concatenated ids, in memory or in a file, and their lengths."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np

from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.engine.parts import StoredArray, gather


@dataclass(frozen=True)
class FileIds:
    """A range of ids in an open file. Unlike a memory map, reading it does not add to resident memory."""

    file: IO[bytes]
    dtype: np.dtype[Any]
    offset: int
    size: int
    lock: threading.Lock = field(default_factory=threading.Lock)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> "FileIds":
        start, stop, _ = span.indices(self.size)
        return replace(self, offset=self.offset + start * self.dtype.itemsize, size=max(0, stop - start))

    def read(self) -> Array:
        with self.lock:
            self.file.seek(self.offset)
            data = self.file.read(self.size * self.dtype.itemsize)
        if len(data) != self.size * self.dtype.itemsize:
            raise InputError(f"{self.file.name} was cut short while it was being read.")
        return np.frombuffer(data, self.dtype)


@dataclass(frozen=True)
class GatheredIds:
    """The ids of some rows of an array, which are found and copied together only when they are read."""

    source: Array | StoredArray
    lengths: Array
    """Those of all rows of the source."""
    rows: Array
    span: range
    """The range of the joined rows that is meant."""

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, span: slice) -> "GatheredIds":
        return GatheredIds(self.source, self.lengths, self.rows, self.span[span])

    def read(self) -> Array:
        return gather(self.source, self._ranges())

    def stored(self) -> tuple[StoredArray, Array] | None:
        if isinstance(self.source, np.ndarray):
            return None
        return self.source.stored()[0], self._ranges() + self.source.span.start

    def _ranges(self) -> Array:
        ranges, _ = _adjacent(self.lengths, self.rows)
        sizes = np.diff(ranges)
        before = np.cumsum(sizes)[:, None] - sizes
        clipped = ranges[:, :1] + np.clip([self.span.start, self.span.stop] - before, 0, sizes)
        kept: Array = clipped[clipped[:, 0] < clipped[:, 1]]
        return kept


def _adjacent(lengths: Array, rows: Array) -> tuple[Array, Array]:
    """Return the start and end of each range of adjacent ids in these rows, and the index in `rows` after it."""
    ends = np.cumsum(lengths)[rows]
    starts = ends - lengths[rows]
    bounds = np.concatenate([[0], np.flatnonzero(starts[1:] != ends[:-1]) + 1, [len(rows)]])
    return np.column_stack([starts[bounds[:-1]], ends[bounds[1:] - 1]]), bounds[1:]


Ids = Array | FileIds | StoredArray | GatheredIds


def as_array(ids: Ids) -> Array:
    return ids if isinstance(ids, np.ndarray) else ids.read()


def blocks(ids: Ids, size: int = 1 << 21) -> Iterator[Array]:
    """Yield the ids as arrays of at most `size`."""
    for start in range(0, len(ids), size):
        yield as_array(ids[start : start + size])


@dataclass(frozen=True)
class Documents:
    ids: Ids
    """Each document's ids and then its EOT."""
    lengths: Array
    """int64, EOT included. A row that writes nothing has length 0."""
    ended: bool = True
    """False for the train part of a single-document source, whose EOT is in val."""

    no_stray_eots: bool = False
    """True once it has been checked that no text encoded to the EOT's id."""

    def take(self, rows: Array) -> list["Documents"]:
        """Select rows, given in ascending order. No ids are copied."""
        if not len(rows):
            return []
        if len(rows) == len(self.lengths):
            return [self]
        lengths = self.lengths[rows]
        if isinstance(self.ids, np.ndarray | StoredArray):
            ids = GatheredIds(self.ids, self.lengths, rows, range(int(lengths.sum())))
            return [Documents(ids, lengths, no_stray_eots=self.no_stray_eots)]
        taken, first, (ranges, lasts) = [], 0, _adjacent(self.lengths, rows)
        for (start, end), last in zip(ranges.tolist(), lasts.tolist(), strict=True):
            taken.append(
                Documents(self.ids[start:end], lengths[first:last], no_stray_eots=self.no_stray_eots)
            )
            first = last
        return taken
