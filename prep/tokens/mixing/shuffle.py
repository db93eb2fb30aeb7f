"""A seeded shuffle of more documents than fit in memory: an external sort by a random key per document."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from prep.core.arrays import Array
from prep.core.progress import Progress
from prep.core.threads import ordered_map
from prep.engine.phases import Unit, Units
from prep.engine.spill import sorting
from prep.engine.spill.scratch import StagedFile
from prep.engine.spill.sorting import ALL_KEYS, Records
from prep.engine.stage import Stage
from prep.tokens.mixing import reading
from prep.tokens.mixing.reading import IdBatch, InputSplit


class Piece(NamedTuple):
    file: StagedFile
    write: Callable[[StagedFile], None]


def threads_of(stage: Stage) -> int:
    return min(stage.job.workers, sorting.MAX_THREADS)


def completed(stage: Stage, pieces: Iterable[Piece]) -> Iterator[StagedFile]:
    """Write the pieces that are missing, and yield the files of all in order."""

    def complete(piece: Piece) -> StagedFile:
        if not piece.file.finished():
            piece.write(piece.file)
        return piece.file

    with contextlib.closing(ordered_map(complete, pieces, threads_of(stage), 1)) as files:
        yield from files


def as_units(pieces: Sequence[Piece]) -> Units[Piece]:
    # The engine would run a unit on every worker, and the memory must not grow with their number.
    def run_many(stage: Stage, pending: Iterator[Piece]) -> None:
        chosen = list(pending)
        with Progress("Reading the inputs", len(chosen), "pieces") as progress:
            for _ in completed(stage, chosen):
                progress.advance(1)

    return Units(
        lambda: (Unit(piece.file.name, piece, [piece.file.name]) for piece in pieces),
        run_many=run_many,
        total=len(pieces),
        contiguous=True,
    )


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


@dataclass(frozen=True)
class RandomOrder:
    stage: Stage
    number: int
    split: InputSplit
    seed: Sequence[int]
    expected: int
    """The tokens that will probably be taken. It has no effect on the order."""
    sharers: int
    """How many sorts share the memory and the threads."""

    def first_pass(self) -> list[Piece]:
        return self._pieces(next(self._passes())) if self.expected else []

    def batches(self, block: int) -> Iterator[IdBatch]:
        limit = max(sorting.RUN_BYTES // self.sharers, sorting.RUN_BYTES // 64)
        threads = max(1, threads_of(self.stage) // self.sharers)
        for keys in self._passes():
            runs = sorting.runs_in(completed(self.stage, self._pieces(keys)))
            for records in sorting.in_key_order(runs, keys, self.stage.folder, threads, limit):
                # In small batches, so that the blend's reading ahead seldom starts another pass.
                yield from without_keys(records, self.split.dtype).in_blocks(block)

    def _passes(self) -> Iterator[range]:
        # A few blocks more than expected cost little, and nearly always save a second pass.
        share = (self.expected * _MARGIN + 4 * reading.BLOCK) / self.split.end.tokens
        start, stop = 0, int(ALL_KEYS.stop * share) + 1
        while start < ALL_KEYS.stop:
            yield range(start, min(stop, ALL_KEYS.stop))
            start, stop = stop, 2 * stop

    def _pieces(self, keys: range) -> list[Piece]:
        return [
            Piece(
                StagedFile.named(
                    self.stage, "sample", self.number, part.start, part.stop, keys.start, keys.stop
                ),
                functools.partial(self._write, part, keys),
            )
            for part in self.split.pieces(self.split.end.tokens)
        ]

    def _write(self, part: range, keys: range, file: StagedFile) -> None:
        def within(records: Records) -> Records:
            drawn = records.rows[:, 0]
            chosen = np.flatnonzero((drawn >= np.uint64(keys.start)) & (drawn <= np.uint64(keys.stop - 1)))
            return records if len(chosen) == len(drawn) else records.take(chosen)

        first, batches = self.split.read_piece(part)
        file.write(sorting.encode_runs(map(within, with_keys(batches, self.seed, first)), keys))
