"""Sorts more records than fit in memory by a 64-bit key. Records of equal keys keep their order.

Each run holds some of the records, divided into the same sections of the range of keys. The same sections of all
runs are then read and sorted together. A section too large for that is divided again, so the work stays linear.
"""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from prep.core.arrays import Array
from prep.core.errors import Damaged
from prep.core.threads import ordered_map
from prep.engine.spill.arrays import as_binary, checksum, gathered, grouped, release_memory
from prep.engine.spill.scratch import StagedFile, TemporaryFile, read_into

RUN_BYTES = 20 << 20
"""What one thread sorts at once. It needs about twice as much memory."""
MAX_THREADS = 3
"""This bounds the memory. More would gain little, since one thread writes the output."""
ROW_BYTES = 40
"""The memory that a record's row and its sorting take."""
SECTION_BITS = 9
ALL_KEYS = range(1 << 64)
_PARTS = 12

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


class Run(NamedTuple):
    file: StagedFile | TemporaryFile
    offset: int


def runs_in(files: Iterable[StagedFile]) -> list[Run]:
    return [Run(file, offset) for file in files for offset in file.offsets()]


def _lots(records: Iterable[Records]) -> Iterator[list[Records]]:
    """Group records into runs, each a list of parts that are small enough for the processor's cache."""
    small = grouped((each for each in records if len(each.rows)), lambda each: each.cost, RUN_BYTES // _PARTS)
    parts = (
        group[0] if len(group) == 1 else Records(*map(np.concatenate, zip(*group, strict=True)))
        for group in small
    )
    return grouped(parts, lambda each: each.cost, RUN_BYTES)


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


def encode_run(parts: list[Records], keys: range) -> list[Array]:
    """Return a run's table, rows and bytes. All its keys lie in `keys`. `parts` is emptied, to free its memory."""
    divided = [_by_section(parts.pop(0), keys) for _ in range(len(parts))]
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


def encode_runs(records: Iterable[Records], keys: range) -> Iterator[list[Array]]:
    return map(functools.partial(encode_run, keys=keys), _lots(records))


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
    totals, shift = np.zeros((1 << SECTION_BITS, 2), np.int64), _shift(keys)
    tables: dict[Run, Array] = {}
    for run in runs:
        table = _read_table(run)
        totals += np.diff(table[:-1, : _BYTES + 1], axis=0)
        if len(tables) * table.nbytes < limit:
            tables[run] = table
    costs = (ROW_BYTES * totals[:, _ROWS] + totals[:, _BYTES]).tolist()

    def read(chosen: Sequence[Run], first: int, stop: int) -> Records:
        lines = [
            (tables[run] if run in tables else _read_table(run))[[first, stop, -2, -1]] for run in chosen
        ]
        return _read_sections(chosen, np.array(lines))

    def sort(sections: list[int]) -> list[Records] | int:
        first, stop = sections[0], sections[-1] + 1
        if costs[first] > limit and totals[first, _ROWS] > 1 and shift:
            return first
        records = read(runs, first, stop)
        order = stable_order(records.rows[:, 0])
        count = min(len(order), 1 + _PARTS * len(records.data) // limit)
        return list(records.take_each(np.array_split(order, count)))

    groups = grouped(np.flatnonzero(costs).tolist(), costs.__getitem__, limit)
    with contextlib.closing(ordered_map(sort, groups, threads, 1)) as results:
        for found in results:
            if isinstance(found, list):
                while found:
                    yield found.pop(0)
                continue
            part = range(keys.start + (found << shift), keys.start + (found + 1 << shift))
            with contextlib.closing(TemporaryFile(folder)) as file:
                pieces = (read([run], found, found + 1) for run in runs)
                yield from in_key_order(spill(file, pieces, part, threads), part, folder, threads, limit)
    release_memory()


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
