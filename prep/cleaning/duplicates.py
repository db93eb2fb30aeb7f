"""Finds for each document the earlier ones that it may duplicate, with one external sort for each band.

A candidate record has a document's row and three earlier rows: the first and the two latest with the same key.
So a bucket of any size gives one record for each member, and the work stays linear.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from prep.cleaning.minhash import HASHES, Method, first_copies, gram_set, jaccard
from prep.cleaning.operators import operators_differ, same_signs
from prep.cleaning.parts import DECISION, Lookup, Part, Parts
from prep.cleaning.words import word_hashes
from prep.core.arrays import Array
from prep.core.progress import Progress
from prep.core.ragged import Ragged
from prep.engine.spill import sorting
from prep.engine.spill.scratch import StagedFile, TemporaryFile
from prep.engine.spill.sorting import ALL_KEYS, Records, Run

COPY = (1 << 64) - 1
"""In the last column, it says that the document is a copy of the row in the second."""
_ORDER_BITS = np.uint64(16)


def candidate_runs(parts: Parts, method: Method) -> list[Run]:
    """Return the candidate records as runs by row. Bands that an earlier attempt finished are kept."""
    bands = range(method.bands.number if method.bands else 0)
    work = {"copies": _copies(parts)} | {str(band): _neighbours(parts, band) for band in bands}
    files = [StagedFile.named(parts.stage, "candidates", name) for name in work]
    with Progress("Sorting", len(files), "bands") as progress:
        for file, records in zip(files, work.values(), strict=True):
            if not file.finished():
                file.write(sorting.encode_runs(records, range(parts.rows)))
            progress.advance(1)
    return sorting.runs_in(files)


def sorted_by_key(parts: Parts, tables: Iterable[Array], keys: range = ALL_KEYS) -> Iterator[Array]:
    """Sort uint64 rows by their first column. Rows with the same key come together and keep their order."""
    stage = parts.stage
    threads = min(stage.job.workers, sorting.MAX_THREADS)
    with contextlib.closing(TemporaryFile(stage.folder)) as file:
        runs = sorting.spill(file, map(Records, tables), keys, threads=1)
        for each in sorting.in_key_order(runs, keys, stage.folder, threads, sorting.RUN_BYTES // 2):
            yield each.rows


def _copies(parts: Parts) -> Iterator[Records]:
    """Find copies across parts. Each part lists only the first of its own copies, which bounds a key's rows."""
    tables = (np.column_stack([part.hashes(), part.distinct_rows()]) for part in parts)
    for table in sorted_by_key(parts, tables):
        shared = np.zeros(len(table), bool)
        shared[1:] = table[1:, 0] == table[:-1, 0]
        shared[:-1] |= shared[1:]
        table = table[shared]
        rows, first = table[:, 2], table[first_copies(table[:, :2]), 2]
        yield Records(np.column_stack([rows, first, first, np.full_like(rows, COPY)])[rows != first])


def _neighbours(parts: Parts, band: int) -> Iterator[Records]:
    def tables() -> Iterator[Array]:
        for part in parts:
            keys, rows = part.band(band), part.distinct_rows()
            # With the position in its low bits, a huge bucket is sorted in pieces that fit in memory.
            position = (rows << _ORDER_BITS) // np.uint64(max(1, parts.rows))
            yield np.column_stack([keys >> _ORDER_BITS << _ORDER_BITS | position, rows])[keys != 0]

    carried = np.empty((0, 2), np.uint64)
    for piece in sorted_by_key(parts, tables()):
        table = np.concatenate([carried, piece])
        buckets, rows = table[:, 0] >> _ORDER_BITS, table[:, 1]
        starts = np.append(0, np.flatnonzero(buckets[1:] != buckets[:-1]) + 1)
        first = np.repeat(starts, np.diff(starts, append=len(table)))
        later = np.flatnonzero(first != np.arange(len(table)))
        later = later[later >= len(carried)]
        earlier = first[later], later - 1, np.maximum(later - 2, first[later])
        yield Records(np.column_stack([rows[each] for each in (later, *earlier)]))
        carried = table[sorted({starts[-1], *range(max(starts[-1], len(table) - 2), len(table))})]


_MARGIN = 0.12
"""How far below the threshold an estimate may lie and still be checked: 2.7 standard deviations or more."""
_CHECKED = 8
"""A document is compared in full with at most this many others, those with the highest estimates."""
_CACHED_BYTES = 64 << 10
_SLICE = 1 << 14

_Candidates = tuple[int, set[int]]


def decide_duplicates(parts: Parts, method: Method) -> None:
    """Store each part's decisions. Those that an earlier attempt stored are kept."""
    # A decision rests on earlier ones, so all that follow a missing one are made again.
    if not (undecided := list(itertools.dropwhile(Part.is_decided, parts))):
        return
    pa.default_memory_pool().release_unused()  # it still holds what the reading threads freed
    runs, folder = candidate_runs(parts, method), parts.stage.folder
    with (
        Progress("Comparing", parts.rows, "rows", undecided[0].start) as progress,
        contextlib.closing(Lookup(parts)) as lookup,
        contextlib.closing(
            sorting.in_key_order(runs, range(parts.rows), folder, 1, sorting.RUN_BYTES)
        ) as records,
    ):
        judge, candidates = _Judge(lookup, method), _by_row(records, undecided[0].start)
        waiting = next(candidates, None)
        for part in undecided:
            judge.begin(part)
            while waiting and waiting[0] < part.start + part.rows:
                judge.decide(*waiting)
                waiting = next(candidates, None)
            part.store_decisions(judge.decisions())
            progress.advance(part.rows)


def _by_row(records: Iterable[Records], start: int) -> Iterator[_Candidates]:
    """Yield each row from `start` on with its earlier rows. For a copy, these are its original and `COPY`."""
    for each in records:
        table = each.rows[each.rows[:, 0] >= start]
        bounds = np.flatnonzero(np.diff(table[:, 0].view(np.int64), prepend=-1, append=-1))
        for at in range(0, len(bounds) - 1, _SLICE):
            for first, stop in itertools.pairwise(bounds[at : at + _SLICE + 1].tolist()):
                row, original, _, mark = table[first].tolist()  # the runs of copies come first
                yield row, {original, COPY} if mark == COPY else set(table[first:stop, 1:].ravel().tolist())


class _Judge:
    def __init__(self, lookup: Lookup, method: Method) -> None:
        self._lookup, self._method = lookup, method
        self._earlier = functools.lru_cache(1 << 16)(lookup.decision)
        self._sketch = functools.lru_cache(1 << 16)(lambda row: int.from_bytes(lookup.sketch(row)))
        self._short_grams = functools.lru_cache(256)(self._grams_of)

    def begin(self, part: Part) -> None:
        self._part, self._removed = part, dict[int, tuple[int, float]]()

    def decide(self, row: int, earlier: set[int]) -> None:
        if COPY in earlier:
            self._removed[row] = self._decision(min(earlier))
            return
        own, least = self._sketch(row), (self._method.threshold - _MARGIN) * HASHES
        kept = {self._decision(each)[0] for each in earlier}
        estimates = sorted((-(own ^ self._sketch(each)).to_bytes(HASHES).count(0), each) for each in kept)
        if likely := sorted(each for equal, each in estimates[:_CHECKED] if -equal >= least):
            grams = self._grams_of(ours := self._lookup.text(row))
            for each in likely:
                text = self._lookup.text(each)
                theirs = self._short_grams(text) if len(text) <= _CACHED_BYTES else self._grams_of(text)
                similarity, alike = jaccard(grams, theirs)
                if similarity < self._method.threshold:
                    continue
                if (alike and same_signs(ours, text)) or not operators_differ(ours, text):
                    self._removed[row] = each, similarity
                    return

    def decisions(self) -> Array:
        """Return the part's decisions. A copy within the part shares that of its first copy."""
        part = self._part
        table = np.ones(part.rows, DECISION)
        table["kept_row"] = part.start + np.arange(part.rows)
        table[[row - part.start for row in self._removed]] = list(self._removed.values())
        return np.asarray(table[part.table()["first_copy"]])

    def _decision(self, row: int) -> tuple[int, float]:
        """Return the kept row that stands for a row, which may be that row itself, and their similarity."""
        return self._earlier(row) if row < self._part.start else self._removed.get(row, (row, 1.0))

    def _grams_of(self, text: bytes) -> Array:
        texts = Ragged(np.frombuffer(text, np.uint8), np.array([0, len(text)], np.int64))
        return gram_set(word_hashes(texts).values)
