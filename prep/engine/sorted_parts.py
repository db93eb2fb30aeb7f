"""Sorts records by a 64-bit key across the units of a job, so that each later unit reads only its own keys.

A unit stores one part: its records in order, and an index of their pages. A run is a list of such parts whose keys
follow each other. Maps merge `FAN_IN` runs into one until few are left, each unit a slice of bounded size. So no unit
opens more than twice `FAN_IN` parts, however many there are. Records of equal keys stay together and in order.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from prep.core.arrays import Array, bounds_of
from prep.core.errors import Damaged
from prep.core.threads import ordered_map
from prep.engine.parts import PartWriter, StoredBatch, checksum
from prep.engine.phases import Map, Unit
from prep.engine.sorting import Records, stable_order
from prep.engine.stage import Stage

T = TypeVar("T")
R = TypeVar("R")
Phases = Generator[Map[Any], None, T]
"""Yields Maps, each once the one before it is complete, and returns what they have made."""

SLICE_BYTES = 32 << 20
"""What a unit sorts on a disk, in about three times as much memory. In an object store it takes four times that."""
FAN_IN = 64
_PAGES, _PAGES_PER_READ, _READERS = 1024, 32, 16
_ORDER_BYTES = 16
"""What sorting takes for each record."""
_PAGE = np.dtype([("key", "<u8"), ("weight", "<i8"), ("rows", "<u4"), ("end", "<i8"), ("checksum", "<u4")])


def run_units(
    stage: Stage, name: str, items: Sequence[T], run: Callable[[str, T], R], label: str, threads: int = 1
) -> Phases[list[R]]:
    """Yield a Map unless it is empty, and return its results. `run` gets a name for its part, and an item."""

    def units(first: int = 0) -> Iterator[Unit[tuple[str, T]]]:
        return (Unit(key := f"{name}-{n}", (key, items[n]), bookmark=n) for n in range(first, len(items)))

    if items:
        yield Map(
            units, lambda _, each: run(*each), total=len(items), threads=threads, label=label, seek=units
        )
    return [stage.unit_results[unit.key] for unit in units()]


def read_ahead(stage: Stage, read: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Map a function that reads parts. Requests to an object store are slow, and so overlap."""
    with closing(ordered_map(read, items, _READERS if stage.job.url else 1, 1)) as results:
        yield from results


def data_sizes(rows: Array) -> Array:
    """The `extra_bytes` of records whose second column is a size."""
    return rows[:, 1].view(np.int64)


class SortedPart(NamedTuple):
    """What a unit returns of the records that it has stored."""

    name: str
    first: int
    last: int
    """Its lowest and its highest key."""
    weight: int
    """The bytes that its records stand for."""
    pages: tuple[int, int]
    page_index: tuple[int, int]
    """The offset and the size of each of its two arrays."""
    index_checksum: int
    targets: list[int] | None
    """If the sort has targets and this part is in its only run: those of its keys."""


@dataclass(frozen=True)
class Sort:
    stage: Stage
    name: str
    columns: int
    extra_bytes: Callable[[Array], Array | int] = lambda rows: 0
    """For each row, the size of its data, or of what its reader will fetch for it."""
    target: Callable[[Array], Array] | None = None
    """For each key, the number of the unit that will read it, so that those without records need not run."""

    @property
    def limit(self) -> int:
        return SLICE_BYTES * (4 if self.stage.job.url else 1)

    @property
    def record_bytes(self) -> int:
        return 8 * self.columns + _ORDER_BYTES

    def of(
        self, items: Sequence[T], make: Callable[[T], Iterable[Records]], readers: float
    ) -> Phases["Runs"]:
        """Sort the records that a unit makes of each item."""
        stored = yield from self.units(self.name, items, lambda name, item: self.store(name, make(item)))
        return (yield from self.merged(stored, readers))

    def units(self, name: str, items: Sequence[T], run: Callable[[str, T], R]) -> Phases[list[R]]:
        return run_units(self.stage, name, items, run, "Sorting", 1 if self.stage.job.url else 2)

    def store(self, name: str, batches: Iterable[Records], lists_targets: bool = False) -> SortedPart | None:
        """Sort one unit's records into a part. An empty one is stored too: a unit is as valid as its parts."""
        part, (rows, data) = PartWriter(self.stage, name), self.in_order(batches)
        if not len(rows):
            part.close()
            return None
        weights = bounds_of(np.full(len(rows), self.record_bytes) + self.extra_bytes(rows))
        marks = np.arange(0, weights[-1], max(1, self.limit // _PAGES))
        cuts = np.union1d(np.searchsorted(weights, marks), [len(rows)])
        ends = bounds_of(rows[:, 1])[cuts] if len(data) else np.zeros_like(cuts)
        spans = zip(itertools.pairwise(cuts.tolist()), itertools.pairwise(ends.tolist()), strict=True)
        pages = [(rows[slice(*own)], data[slice(*own_data)]) for own, own_data in spans]
        index = np.zeros(len(pages), _PAGE)
        index["key"], index["weight"], index["rows"] = (
            rows[cuts[:-1], 0],
            np.diff(weights[cuts]),
            np.diff(cuts),
        )
        index["end"], index["checksum"] = (8 * self.columns * cuts + ends)[1:], list(map(checksum, pages))
        places = []
        for array, size in (itertools.chain(*pages), rows.nbytes + len(data)), (index, index.nbytes):
            places.append((part.size, size))
            part.add(array=array)
        part.close()
        targets = np.unique(self.target(rows[:, 0])).tolist() if self.target and lists_targets else None
        first, last, crc = int(rows[0, 0]), int(rows[-1, 0]), checksum([index.view(np.uint8)])
        return SortedPart(name, first, last, int(weights[-1]), places[0], places[1], crc, targets)

    def in_order(self, batches: Iterable[Records]) -> Records:
        nothing = Records(np.empty((0, self.columns), np.uint64))
        records = Records(*map(np.concatenate, zip(nothing, *batches, strict=True)))
        return records.take(stable_order(records.rows[:, 0])) if len(records.rows) else records

    def merged(self, stored: Iterable[Sequence[Any] | None], readers: float) -> Phases["Runs"]:
        """Merge the units' parts, until merging takes more requests than it saves.

        `readers` is how many units will each read their keys from all runs. If it is infinite, one run is left.
        """
        runs = [[SortedPart(*each)] for each in stored if each]
        slices = sum(part.weight for [part] in runs) // self.limit
        for level in itertools.count(1):
            if not runs or (len(runs) <= FAN_IN and len(runs) * readers <= FAN_IN * (FAN_IN + 2 * slices)):
                break
            runs = yield from self._merge(f"{self.name}-merged-{level}", runs)
            if len(runs) == 1:
                break
        return Runs(self, runs)

    def _merge(self, name: str, runs: list[list[SortedPart]]) -> Phases[list[list[SortedPart]]]:
        groups = [Runs(self, runs[at : at + FAN_IN]).slices() for at in range(0, len(runs), FAN_IN)]

        def merge(name: str, own: Slice) -> SortedPart | None:
            return self.store(name, own.batches(), lists_targets=len(groups) == 1)

        stored = iter((yield from self.units(name, list(itertools.chain(*groups)), merge)))
        return [[SortedPart(*each) for each in itertools.islice(stored, len(own)) if each] for own in groups]

    def read(
        self, parts: Sequence[SortedPart], keys: range, indexes: Iterable[Array] = ()
    ) -> Iterator[Records]:
        """Yield the records of these keys, part by part, in batches of bounded size."""

        def requests() -> Iterator[tuple[SortedPart, Array, int, int]]:
            for part, index in zip(parts, indexes or self.indexes(parts), strict=True):
                first = max(0, int(np.searchsorted(index["key"], np.uint64(keys.start))) - 1)
                stop = int(np.searchsorted(index["key"], np.uint64(keys.stop - 1), "right"))
                for at in range(first, stop if part.last >= keys.start else 0, _PAGES_PER_READ):
                    yield part, index, at, min(stop, at + _PAGES_PER_READ)

        for rows, data in read_ahead(self.stage, lambda each: self._pages(*each), requests()):
            first = np.searchsorted(rows[:, 0], np.uint64(keys.start))
            stop = np.searchsorted(rows[:, 0], np.uint64(keys.stop - 1), "right")
            if first < stop:
                own = data[rows[:first, 1].sum() : rows[:stop, 1].sum()] if len(data) else data
                yield Records(rows[first:stop], own)

    def indexes(self, parts: Iterable[SortedPart]) -> list[Array]:
        def read(part: SortedPart) -> Array:
            data = self._bytes(part.name, part.page_index, 0, part.page_index[1])
            if checksum([data]) != part.index_checksum:
                raise Damaged
            return data.view(_PAGE)

        return list(read_ahead(self.stage, read, parts))

    def _pages(self, part: SortedPart, index: Array, first: int, stop: int) -> Records:
        start = int(index["end"][first - 1]) if first else 0
        found = self._bytes(part.name, part.pages, start, int(index["end"][stop - 1]) - start)
        rows, data, at = [], [], 0
        for _, _, count, end, crc in index[first:stop].tolist():
            page, at = found[at : end - start], end - start
            if checksum([page]) != crc:
                raise Damaged
            rows.append(page[: 8 * self.columns * count])
            data.append(page[8 * self.columns * count :])
        return Records(np.concatenate(rows).view(np.uint64).reshape(-1, self.columns), np.concatenate(data))

    def _bytes(self, name: str, place: tuple[int, int], start: int, size: int) -> Array:
        array = StoredBatch(self.stage, name, None, {"array": place}).array("array")
        return np.frombuffer(array.read_unchecked(start, size), np.uint8)


@dataclass(frozen=True)
class Runs:
    """All records of a sort."""

    sort: Sort
    runs: Sequence[Sequence[SortedPart]]

    def holding(self, keys: range) -> list[SortedPart]:
        """List the parts that may hold any of these keys."""
        found = list[SortedPart]()
        for run in self.runs:
            first = bisect.bisect_left(run, keys.start, key=lambda part: part.last)
            found += run[first : bisect.bisect_left(run, keys.stop, key=lambda part: part.first)]
        return found

    def read(self, keys: range) -> Iterator[Records]:
        """Yield the records of these keys in batches, run by run."""
        return self.sort.read(self.holding(keys), keys)

    def slices(self) -> list["Slice"]:
        """Divide all keys into slices of bounded size, in order. This reads nothing."""
        starts = sorted(part.first for run in self.runs for part in run)[::FAN_IN]
        found = []
        for keys in itertools.starmap(range, itertools.pairwise([*dict.fromkeys(starts), 1 << 64])):
            parts = self.holding(keys)
            count = math.ceil(sum(part.weight for part in parts) / self.sort.limit)
            found += [Slice(self.sort, parts, keys, number, count) for number in range(count)]
        return found


class Slice(NamedTuple):
    """One of several equal shares of a range of keys. Its unit finds the borders in the parts' indexes."""

    sort: Sort
    parts: Sequence[SortedPart]
    keys: range
    number: int
    of: int

    def batches(self) -> Iterator[Records]:
        indexes = self.sort.indexes(self.parts)
        keys, weights = (np.concatenate([index[name] for index in indexes]) for name in ("key", "weight"))
        inside = np.flatnonzero(
            (keys >= np.uint64(self.keys.start)) & (keys <= np.uint64(self.keys.stop - 1))
        )
        inside = inside[np.argsort(keys[inside], kind="stable")]
        reached = np.cumsum(weights[inside])
        borders = keys[inside[np.searchsorted(reached, reached[-1] * np.arange(self.of) // self.of)]].tolist()
        own = range(*[*borders, self.keys.stop][self.number : self.number + 2])
        return self.sort.read(self.parts, own, indexes) if own else iter(())

    def records(self) -> Records:
        return self.sort.in_order(self.batches())
