"""A seeded shuffle of more documents than fit in memory: an external sort by a random key per document.

A key depends on the seed and on the document's place alone. So a random sample can keep only the documents whose
keys lie in a range, sort those, and have the same order whatever the ranges are.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from prep.core.arrays import Array
from prep.core.threads import ordered_map
from prep.engine import sorting
from prep.engine.manifest import FileEntry
from prep.engine.phases import Unit
from prep.engine.sorting import ALL_KEYS, Records
from prep.engine.stage import Stage
from prep.tokens.mixing import reading
from prep.tokens.mixing.reading import IdBatch, InputSplit

PartUnit = Unit[Callable[[], None]]
"""A unit that writes one part, which is named by its key."""


def part_unit(write: Callable[[str], None], *name: object) -> PartUnit:
    """`name` is all that the part's content depends on, other than the job's identity."""
    key = "-".join(map(str, name))
    return Unit(key, functools.partial(write, key), [key])


def threads_of(stage: Stage) -> int:
    return min(stage.job.workers, sorting.MAX_THREADS)


def completed(stage: Stage, units: Iterable[PartUnit]) -> Iterator[FileEntry]:
    """Write the parts that are missing, and yield all in order. This is for those that a blend finds it needs."""

    def complete(unit: PartUnit) -> FileEntry:
        if not stage.finished(unit.key):
            unit.item()
        return cast(FileEntry, stage.finished(unit.key))

    with contextlib.closing(ordered_map(complete, units, threads_of(stage), 1)) as parts:
        yield from parts


_KEY_BLOCK = 1 << 20


def with_keys(batches: Iterable[IdBatch], seed: int | Sequence[int], first: int) -> Iterator[Records]:
    """Give each document the key that its place has in the seed's stream. `first` is the place of the first."""
    # The raw stream, which numpy keeps the same from version to version.
    random = np.random.PCG64(seed).advance(first)
    for ids, lengths in batches:
        rows = np.empty((len(lengths), 2), np.uint64)
        rows[:, 0], rows[:, 1] = random.random_raw(len(lengths)), lengths * ids.itemsize
        yield Records(rows, ids.view(np.uint8))


def without_keys(records: Records, dtype: np.dtype[Any]) -> IdBatch:
    return IdBatch(records.data.view(dtype), records.rows[:, 1].view(np.int64) // dtype.itemsize)


def place_before_shuffle(place: int, count: int, seed: int) -> int:
    """Return which of `count` documents the shuffle puts at `place`, in two passes over the keys alone."""

    def keys() -> Iterator[tuple[int, Array]]:
        random = np.random.PCG64(seed)
        return ((at, random.random_raw(min(_KEY_BLOCK, count - at))) for at in range(0, count, _KEY_BLOCK))

    def buckets(block: Array) -> Array:
        return (block >> np.uint64(48)).astype(np.int64)

    sizes = np.zeros(1 << 16, np.int64)
    for _, block in keys():
        sizes += np.bincount(buckets(block), minlength=len(sizes))
    bucket = int(np.searchsorted(np.cumsum(sizes), place, "right"))
    members = sorted(
        (int(block[index]), at + int(index))
        for at, block in keys()
        for index in np.flatnonzero(buckets(block) == bucket)
    )
    return members[place - int(sizes[:bucket].sum())][1]


_MARGIN = 1.1


def keys_for(tokens: int, split: InputSplit) -> int:
    """Return the key below which a random order very likely has so many tokens."""
    # A few blocks more than expected cost little, and nearly always save a second pass.
    share = (tokens * _MARGIN + 4 * reading.BLOCK) / split.end.tokens
    return min(int(ALL_KEYS.stop * share) + 1, ALL_KEYS.stop) if tokens else 0


def sampled(split: InputSplit, span: range, seed: Sequence[int], keys: range) -> Iterator[Records]:
    """Yield the documents of a span whose random keys lie in a range."""
    first, batches = split.read_span(span)
    for records in with_keys(batches, seed, first):
        drawn = records.rows[:, 0]
        chosen = np.flatnonzero((drawn >= np.uint64(keys.start)) & (drawn <= np.uint64(keys.stop - 1)))
        yield records if len(chosen) == len(drawn) else records.take(chosen)


@dataclass(frozen=True)
class RandomOrder:
    """Reads an input's documents in a seeded random order, and sorts on disk only those that are taken."""

    stage: Stage
    number: int
    split: InputSplit
    seed: Sequence[int]
    expected: int
    """The tokens that will probably be taken. It has no effect on the order."""
    sharers: int
    """How many sorts share the memory and the threads."""

    def first_pass(self) -> list[PartUnit]:
        return self._units(next(self._passes())) if self.expected else []

    def batches(self, block: int) -> Iterator[IdBatch]:
        limit = max(sorting.RUN_BYTES // self.sharers, sorting.RUN_BYTES // 64)
        threads = max(1, threads_of(self.stage) // self.sharers)
        for keys in self._passes():
            runs = sorting.stored_runs(self.stage, completed(self.stage, self._units(keys)))
            for records in sorting.in_key_order(runs, keys, self.stage.folder, threads, limit):
                # In small batches, so that the blend's reading ahead seldom starts another pass.
                yield from without_keys(records, self.split.dtype).in_blocks(block)

    def _passes(self) -> Iterator[range]:
        start, stop = 0, keys_for(max(1, self.expected), self.split)
        while start < ALL_KEYS.stop:
            yield range(start, min(stop, ALL_KEYS.stop))
            start, stop = stop, 2 * stop

    def _units(self, keys: range) -> list[PartUnit]:
        return [
            part_unit(functools.partial(self._write, span, keys), "sample", self.number, span, keys)
            for span in self.split.spans(self.split.end.tokens, reading.UNIT_TOKENS)
        ]

    def _write(self, span: range, keys: range, name: str) -> None:
        sorting.store_runs(self.stage, name, sampled(self.split, span, self.seed, keys), keys)
