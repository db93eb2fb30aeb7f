"""Sorts more records than fit in memory by a 64-bit key. Records of equal keys keep their order.

Each run holds some of the records, divided into the same sections of the range of keys. The same sections of all
runs are then read and sorted together. A section too large for that is divided again, so the work stays linear.
"""

import contextlib
import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from prep.core.arrays import Array, as_binary, gathered
from prep.core.errors import Damaged
from prep.core.memory import release_memory
from prep.core.threads import grouped, ordered_map
from prep.engine.manifest import FileEntry
from prep.engine.parts import PartWriter, checksum, read_part
from prep.engine.stage import Stage

RUN_BYTES = 20 << 20
"""What one thread sorts at once. It needs about twice as much memory."""
MAX_THREADS = 3
"""This bounds the memory. More would gain little, since one thread writes the output."""
ROW_BYTES = 40
"""The memory that a record's row and its sorting take."""
SECTION_BITS = 9
ALL_KEYS = range(1 << 64)
_BATCHES = 12

# The columns of a run's table, which has a line for the start of each section, one for the end, and a trailer.
_ROWS, _BYTES, _ROWS_CRC, _DATA_CRC = range(4)


class Records(NamedTuple):
    rows: Array
    """uint64, a row for each record. The first column is the key."""
    data: Array = np.empty(0, np.uint8)
    """The records' bytes, if they have any. Then the second column is their size."""

    @property
    def cost(self) -> int:
        return len(self.data) + ROW_BYTES * len(self.rows)

    def take(self, order: Array) -> "Records":
        return next(self.take_each([order]))

    def take_each(self, orders: Iterable[Array]) -> Iterator["Records"]:
        items = as_binary(self.data, self.rows[:, 1]) if len(self.data) else None
        for order in orders:
            yield Records(
                self.rows.take(order, axis=0), self.data if items is None else gathered(items, order)
            )


class TemporaryFile:
    """Arrays that one process spills to disk. Unlike a part, it ends with that process."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self.size = 0

    def append(self, block: Sequence[Array]) -> int:
        """Write arrays at the end, and return where they start."""
        start = self.size
        for array in block:
            self.write(array, self.size)
        return start

    def write(self, array: Array, offset: int) -> None:
        view = array.reshape(-1).data.cast("B")
        self.size = max(self.size, offset + len(view))
        while view:
            done = os.pwrite(self._file.fileno(), view, offset)
            view, offset = view[done:], offset + done

    def read(self, array: Array, offset: int) -> Array:
        return read_into(self._file.fileno(), array, offset)

    def opened(self) -> contextlib.AbstractContextManager[int]:
        return contextlib.nullcontext(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class Run(NamedTuple):
    file: "PartFile | TemporaryFile"
    offset: int


@dataclass(frozen=True, slots=True)
class PartFile:
    stage: Stage
    name: str

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        with open(self.stage.path_of(self.name), "rb", buffering=0) as file:
            yield file.fileno()


def store_runs(stage: Stage, name: str, records: Iterable[Records], keys: range) -> None:
    """Write records to a part, with a batch for each run."""
    part, count = PartWriter(stage, name), 0
    for lot in _lots(records):
        part.add(run=iter(encode_run(lot, keys)))
        count += 1
    part.close(runs=count)


def stored_runs(stage: Stage, parts: Iterable[FileEntry]) -> list[Run]:
    batches = (batch for part in parts for batch in read_part(stage, part))
    return [Run(PartFile(stage, batch.part), batch.array("run").offset) for batch in batches]


def _lots(records: Iterable[Records]) -> Iterator[list[Records]]:
    """Group records into runs, each a list of batches that are small enough for the processor's cache."""
    small = grouped(
        (each for each in records if len(each.rows)), lambda each: each.cost, RUN_BYTES // _BATCHES
    )
    batches = (
        group[0] if len(group) == 1 else Records(*map(np.concatenate, zip(*group, strict=True)))
        for group in small
    )
    return grouped(batches, lambda each: each.cost, RUN_BYTES)


def stable_order(keys: Array) -> Array:
    """Return what a stable argsort does. Sorting the keys' high bits with the index below them is much faster."""
    low, bits = keys.min(), len(keys).bit_length()
    packed = (keys - low) >> np.uint64(max(0, int(keys.max() - low).bit_length() + bits - 64))
    packed <<= np.uint64(bits)
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    high = packed >> np.uint64(bits)
    packed &= np.uint64((1 << bits) - 1)
    order: Array = packed.view(np.int64)
    ties = np.flatnonzero(high[1:] == high[:-1])
    if (keys[order[ties]] > keys[order[ties + 1]]).any():
        order = order[np.argsort(keys[order], kind="stable")]
    return order


def encode_run(batches: list[Records], keys: range) -> list[Array]:
    """Return a run's table, rows and bytes. All its keys lie in `keys`. `batches` is emptied, to free its memory."""
    divided = [_by_section(batches.pop(0), keys) for _ in range(len(batches))]
    table, arrays = np.zeros(((1 << SECTION_BITS) + 2, 4), np.int64), []
    for column, crc_column in (_ROWS, _ROWS_CRC), (_BYTES, _DATA_CRC):
        table[:-1, column] = sum(bounds[column] for _, bounds in divided)
        slices = [_slices(records[column], bounds[column]) for records, bounds in divided]
        arrays.append(
            np.concatenate(
                [divided[0][0][column][:0], *filter(len, itertools.chain(*zip(*slices, strict=True)))]
            )
        )
        # Running checksums, so that any consecutive sections are checked in one call.
        crcs = [1]
        for section in _slices(arrays[-1], table[:-1, column]):
            crcs.append(isal_zlib.crc32(section, crcs[-1]))
        table[:-1, crc_column] = crcs
    table[-1, 0] = arrays[_ROWS].shape[1]
    table[-1, -1] = checksum([table.reshape(-1)[:-1]])
    return [table, *arrays]


def _by_section(records: Records, keys: range) -> tuple[Records, Array]:
    """Order records by their sections, and return the row and the byte at which each section starts."""
    sections = ((records.rows[:, 0] - np.uint64(keys.start)) >> np.uint64(_shift(keys))).astype(np.uint16)
    records = records.take(np.argsort(sections, kind="stable"))
    bounds = np.zeros((2, (1 << SECTION_BITS) + 1), np.int64)
    bounds[_ROWS, 1:] = np.bincount(sections, minlength=1 << SECTION_BITS).cumsum()
    if len(records.data):
        bounds[_BYTES] = np.append(0, records.rows[:, 1].cumsum(dtype=np.int64))[bounds[_ROWS]]
    return records, bounds


def _slices(array: Array, bounds: Array) -> list[Array]:
    return [array[start:stop] for start, stop in itertools.pairwise(bounds.tolist())]


def spill(file: TemporaryFile, records: Iterable[Records], keys: range, threads: int) -> list[Run]:
    """Write records to a temporary file as runs."""
    encode = functools.partial(encode_run, keys=keys)
    with contextlib.closing(ordered_map(encode, _lots(records), threads, 1)) as blocks:
        return [Run(file, offset) for offset in map(file.append, blocks)]


def in_key_order(
    runs: Sequence[Run], keys: range, folder: Path, threads: int, limit: int
) -> Generator[Records, None, None]:
    """Yield the records of all runs in order, sorting about `limit` bytes at a time.

    Records without bytes that have the same key are yielded together, which dedup relies on.
    """
    release_memory()
    merge = Merge(runs, keys, folder, threads, limit)
    sorts = (sort for sections in merge.groups for sort in merge.sorts(sections))
    with contextlib.closing(ordered_map(lambda sort: sort(), sorts, threads, 1)) as results:
        for found in results:
            while found:
                yield found.pop(0)
    release_memory()


class Merge:
    """The groups of sections that are sorted together. Each can be sorted on its own, in any process."""

    def __init__(self, runs: Sequence[Run], keys: range, folder: Path, threads: int, limit: int) -> None:
        self._runs, self._keys, self._folder, self._threads, self._limit = runs, keys, folder, threads, limit
        self._totals, self._tables = np.zeros((1 << SECTION_BITS, 2), np.int64), dict[Run, Array]()
        for run in runs:
            table = _read_table(run)
            self._totals += np.diff(table[:-1, : _BYTES + 1], axis=0)
            if len(self._tables) * table.nbytes < limit:
                self._tables[run] = table
        self.costs: list[int] = (ROW_BYTES * self._totals[:, _ROWS] + self._totals[:, _BYTES]).tolist()
        self.groups = list(grouped(np.flatnonzero(self.costs).tolist(), self.costs.__getitem__, limit))

    def sorts(self, sections: list[int]) -> Iterator[Callable[[], list[Records]]]:
        """Yield functions that return a group's records in order: one, unless it is a section that is too large."""
        first, shift = sections[0], _shift(self._keys)
        if not (self.costs[first] > self._limit and self._totals[first, _ROWS] > 1 and shift):
            yield functools.partial(self._sort, first, sections[-1] + 1)
            return
        keys = range(self._keys.start + (first << shift), self._keys.start + (first + 1 << shift))
        with contextlib.closing(TemporaryFile(self._folder)) as file:
            runs = spill(
                file, (self._read([run], first, first + 1) for run in self._runs), keys, self._threads
            )
            for records in in_key_order(runs, keys, self._folder, self._threads, self._limit):
                yield [records].copy

    def _sort(self, first: int, stop: int) -> list[Records]:
        records = self._read(self._runs, first, stop)
        order = stable_order(records.rows[:, 0])
        count = min(len(order), 1 + _BATCHES * len(records.data) // self._limit)
        return list(records.take_each(np.array_split(order, count)))

    def _read(self, runs: Sequence[Run], first: int, stop: int) -> Records:
        tables = (self._tables[run] if run in self._tables else _read_table(run) for run in runs)
        return _read_sections(runs, np.array([table[[first, stop, -2, -1]] for table in tables]))


def _shift(keys: range) -> int:
    return max(0, (keys.stop - keys.start - 1).bit_length() - SECTION_BITS)


def _read_table(run: Run) -> Array:
    with run.file.opened() as descriptor:
        table = read_into(descriptor, np.empty(((1 << SECTION_BITS) + 2, 4), np.int64), run.offset)
    if table[-1, -1] != checksum([table.reshape(-1)[:-1]]):
        raise Damaged
    return table


def _read_sections(runs: Sequence[Run], lines: Array) -> Records:
    """Read from each run between two lines of its table. The table's last two lines follow those."""
    sizes, columns = lines[:, 1, : _BYTES + 1] - lines[:, 0, : _BYTES + 1], int(lines[0, 3, 0])
    rows, data = (
        np.empty((sizes[:, _ROWS].sum(), columns), np.uint64),
        np.empty(sizes[:, _BYTES].sum(), np.uint8),
    )
    places = [_slices(array, np.append(0, sizes[:, at].cumsum())) for at, array in enumerate((rows, data))]
    for run, (start, end, whole, _), own_rows, own_data in zip(runs, lines.tolist(), *places, strict=True):
        at = run.offset + 32 * ((1 << SECTION_BITS) + 2)
        with run.file.opened() as descriptor:
            read_into(descriptor, own_rows, at + 8 * columns * start[_ROWS])
            read_into(descriptor, own_data, at + 8 * columns * whole[_ROWS] + start[_BYTES])
        for array, column in (own_rows, _ROWS_CRC), (own_data, _DATA_CRC):
            if isal_zlib.crc32(array, start[column]) != end[column]:
                raise Damaged
    return Records(rows, data)


def read_into(descriptor: int, array: Array, offset: int) -> Array:
    """Fill a contiguous array from a file, and return it."""
    view = array.reshape(-1).data.cast("B")
    while view:
        if not (done := os.preadv(descriptor, [view], offset)):
            raise Damaged
        view, offset = view[done:], offset + done
    return array
