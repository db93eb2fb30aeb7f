"""Finds for each document its first copy, and the earlier documents that it may be a near duplicate of.

Its candidates in a band are the first and the two latest earlier rows with the same key. So a bucket of any size gives
one record for each member, and the work stays linear.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prep.cleaning.minhash import first_copies
from prep.cleaning.output_index import IndexedPart
from prep.cleaning.scan import ScannedPart, ScannedParts, stored_batch
from prep.core.arrays import Array
from prep.core.threads import grouped
from prep.engine import sorted_parts
from prep.engine.parts import PartWriter
from prep.engine.sorted_parts import Phases, Runs, Slice, Sort, read_ahead, run_units
from prep.engine.sorting import Records

_SPARE_BITS = 16
"""A bucket is named by the high 48 bits of a band's key."""
_SIEVE_BITS = 30


def rows_in(runs: Runs, part: ScannedPart) -> Iterator[Array]:
    """Yield the records whose key is a row of a part."""
    for records in runs.read(range(part.start, part.start + part.rows)) if part.rows else ():
        yield records.rows.view(np.int64)


def _groups(parts: ScannedParts, sort: Sort, records: int) -> list[list[ScannedPart]]:
    """Group the parts into units, given the records of each row."""
    least = sort.limit // sorted_parts.FAN_IN
    return list(grouped(parts, lambda part: max(least, part.rows * records * sort.record_bytes), sort.limit))


def scanned_among(parts: ScannedParts) -> list[ScannedPart]:
    return [part for part in parts if not isinstance(part, IndexedPart)]


def _sieve(
    parts: ScannedParts, name: str, keys: Callable[[ScannedPart], Array], per_row: int
) -> Phases[Callable[[ScannedPart, Array], Array]]:
    """Return a function that tells which of a part's keys are worth sorting.

    Those of an index are, only if a scanned row may share them. One unit marks the scanned rows' keys in a bitmap,
    unless they are too many for that to help.
    """
    stage, scanned = parts.stage, scanned_among(parts)
    count = per_row * sum(part.rows for part in scanned)
    if len(scanned) == len(parts) or count >> _SIEVE_BITS - 1:
        return lambda part, values: values != 0
    bits = min(_SIEVE_BITS, count.bit_length() + 6)

    def places(values: Array) -> tuple[Array, Array]:
        high = (values >> 64 - bits).view(np.int64)
        return high >> 3, np.uint8(1) << (high.astype(np.uint8) & 7)

    def mark(name: str, _: None) -> str:
        marked, part = np.zeros(1 << bits - 3, np.uint8), PartWriter(stage, name)
        for values in read_ahead(stage, keys, scanned):
            np.bitwise_or.at(marked, *places(values))
        part.add(sieve=marked)
        return part.close().path

    [stored] = yield from run_units(stage, f"{name}-sieve", [None], mark, "Sorting")
    sieve = functools.cache(lambda: stored_batch(stage, stored).array("sieve").read())

    def passes(part: ScannedPart, values: Array) -> Array:
        if not isinstance(part, IndexedPart):
            return np.asarray(values != 0)
        at, bit = places(values)
        return np.asarray((sieve().take(at) & bit != 0) & (values != 0))

    return passes


def find_copies(parts: ScannedParts) -> Phases[Runs]:
    """Sort rows with their first copy in an earlier part. A part lists each hash once, which bounds a key's rows."""

    passes = yield from _sieve(parts, "hashes", lambda part: part.hashes()[:, 0], 1)

    def hashes(group: Sequence[ScannedPart]) -> Iterator[Records]:
        for part, table in zip(
            group, read_ahead(parts.stage, lambda each: each.hashes(), group), strict=True
        ):
            yield Records(table.compress(passes(part, table[:, 0]), axis=0))

    by_hash = Sort(parts.stage, "hashes", 3)
    runs = yield from by_hash.of(_groups(parts, by_hash, 1) if len(parts) > 1 else [], hashes, readers=0)
    return (yield from Sort(parts.stage, "copies", 2).of(runs.slices(), _copies, readers=len(parts)))


def _copies(hashes: Slice) -> Iterator[Records]:
    table = hashes.records().rows
    shared = np.zeros(len(table), bool)
    shared[1:] = table[1:, 0] == table[:-1, 0]
    shared[:-1] |= shared[1:]
    table = table[shared]
    rows, first = table[:, 2], table[first_copies(table[:, :2]), 2]
    yield Records(np.column_stack([rows, first])[rows != first])


@dataclass(frozen=True)
class Candidates:
    runs: Runs
    """Rows with their three candidates in one band."""
    rows: int
    carried: Array
    """A slice may begin inside a bucket, so its first candidates are places in this list, counted on from `rows`."""

    def pairs(self, part: ScannedPart) -> Array:
        """Return the sorted, distinct pairs of a part's row and one of its candidates."""
        found, width = np.empty(0, np.int64), max(1, part.start + part.rows)
        for batches in grouped(rows_in(self.runs, part), len, part.rows):
            rows, earlier = np.hsplit(np.concatenate(batches), [1])
            earlier[earlier >= self.rows] = self.carried[earlier[earlier >= self.rows] - self.rows]
            found = np.sort(np.concatenate([found, ((rows - part.start) * width + earlier)[earlier < rows]]))
            found = found[np.diff(found, prepend=-1) != 0]
        return np.column_stack([found // width + part.start, found % width])


def find_candidates(parts: ScannedParts, bands: int) -> Phases[Candidates]:
    # A key is the band, the bucket, and the row's rough position, so that even a huge bucket divides into slices.
    position_bits = _SPARE_BITS - (bands - 1).bit_length()
    passes = yield from _sieve(parts, "bands", lambda part: part.bands(), bands)

    def keys(part: ScannedPart) -> Records:
        values = part.bands().ravel()
        lines, own_bands = np.divmod(chosen := np.flatnonzero(passes(part, values)), bands)
        buckets = own_bands.view(np.uint64) << 64 - _SPARE_BITS | values[chosen] >> _SPARE_BITS
        rows = part.hashes()[lines, 2]
        return Records(
            np.column_stack([buckets << position_bits | (rows << position_bits) // parts.rows, rows])
        )

    def link(name: str, numbered: tuple[int, Slice]) -> dict[str, Any]:
        links, ends = _neighbours(numbered[1].records().rows, position_bits, parts.rows + 3 * numbered[0])
        return {"part": by_row.store(name, [Records(links)]), "ends": ends}

    by_bucket, by_row = Sort(parts.stage, "bands", 2), Sort(parts.stage, "candidates", 4)
    groups = _groups(parts, by_bucket, bands)
    runs = yield from by_bucket.of(groups, lambda group: read_ahead(parts.stage, keys, group), readers=0)
    results = yield from by_row.units(by_row.name, list(enumerate(runs.slices())), link)
    carried, bucket, members = list[int](), None, [0] * 3
    for ends in (each["ends"] for each in results):
        carried += members if not ends or ends["first"][0] == bucket else [ends["first"][1]] * 3
        if ends:
            bucket, *members = ends["last"]
            members = [row if row < parts.rows else carried[row - parts.rows] for row in members]
    runs = yield from by_row.merged((each["part"] for each in results), readers=len(parts))
    return Candidates(runs, parts.rows, np.array(carried, np.int64))


def _neighbours(table: Array, position_bits: int, carried: int) -> tuple[Array, dict[str, list[int]]]:
    """Return a slice's rows with their candidates, and the buckets at its two ends.

    The three numbers from `carried` on stand for the candidates that the slices before it leave to its first row.
    """
    if not len(table):
        return np.empty((0, 4), np.uint64), {}
    buckets = table[:, 0] >> position_bits
    rows = np.concatenate([carried + np.arange(3, dtype=np.uint64), table[:, 1]])
    starts = np.append(0, np.flatnonzero(buckets[1:] != buckets[:-1]) + 4)
    first = np.repeat(starts, np.diff(starts, append=len(rows)))
    later = np.flatnonzero(first != np.arange(len(rows)))[2:]
    earlier = first[later], later - 1, np.maximum(later - 2, first[later])
    last = rows[[first[-1], max(first[-1], len(rows) - 2), -1]].tolist()
    ends = {"first": [int(buckets[0]), int(rows[3])], "last": [int(buckets[-1]), *last]}
    return np.column_stack([rows[each] for each in (later, *earlier)]), ends
