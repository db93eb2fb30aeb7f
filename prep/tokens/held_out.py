"""Recognises copies of val's documents by their 64-bit hashes, in memory that does not grow with their number.

Two texts with one hash would keep a row out of val or out of train. They can never put a copy in both.
"""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from prep.core.arrays import Array, Ragged
from prep.engine.sorting import TemporaryFile
from prep.engine.stream import Stream
from prep.tokenizers.documents import FileIds, blocks

IN_MEMORY = 1 << 22
_ADDED_AT_ONCE = 1 << 16
_FILTER_BITS = 28
_PAGE = 512
_MERGED_AT = 8
_VAL_LOG, _READ_LOG = "val-hashes", "read-hashes"


def hash_rows(rows: Ragged) -> Array:
    """Return the 64-bit XXH3 of each row of bytes."""
    view, count = rows.values.data, len(rows.bounds) - 1
    pieces: Iterator[bytes | memoryview]
    if len(view) < 512 * count:  # copying a short row is quicker than making a view of it
        pieces = map(io.BytesIO(view).read, rows.sizes.tolist())
    else:
        pieces = (view[start:end] for start, end in itertools.pairwise(rows.bounds.tolist()))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, pieces), np.uint64, count)


class HashSet:
    """Sorted runs of hashes, the oldest of them on disk, behind a filter of bits that answers for most others.

    Threads may share it once nothing more is added.
    """

    def __init__(self, folder: Path, bits_each: int = 64) -> None:
        """`bits_each` sizes the filter. A set that is seldom asked does better with a small one."""
        self._folder, self._bits_each, self.count = folder, bits_each, 0
        self._runs: list[Array] = []
        self._buffer = np.empty(IN_MEMORY + _ADDED_AT_ONCE, np.uint64)
        """The runs lie in it end to end, so that they are joined without a copy."""
        self._file: TemporaryFile | None = None
        self._stored: list[tuple[int, int, Array]] = []
        """For each run on disk: its offset, its length, and the first hash of each of its pages."""
        self._bits = 20
        self._filter = np.zeros(1 << self._bits - 3, np.uint8)

    def add(self, hashes: Array) -> None:
        for block in blocks(hashes, _ADDED_AT_ONCE):
            self._add_run(block)

    def _add_run(self, hashes: Array) -> None:
        self.count += len(hashes)
        self._runs.append(self._buffer[sum(map(len, self._runs)) :][: len(hashes)])
        self._runs[-1][:] = np.sort(hashes)
        unmarked = self._runs[-1:]
        # The filter can be made again only from the runs in memory, so it gets its full size before any leaves.
        wanted = 1 << _FILTER_BITS if self.count >= IN_MEMORY else self._bits_each * self.count
        if self._bits < _FILTER_BITS and wanted > 1 << self._bits:
            self._bits = min(_FILTER_BITS, (4 * wanted).bit_length())
            self._filter, unmarked = np.zeros(1 << self._bits - 3, np.uint8), self._runs
        for part in (part for run in unmarked for part in blocks(run, _ADDED_AT_ONCE)):
            np.bitwise_or.at(self._filter, *self._places(part))
        self._merge()

    def holds(self, hashes: Array) -> Array:
        """Tell for each hash whether it was added."""
        places, bits = self._places(hashes)
        found, left = np.zeros(len(hashes), bool), np.flatnonzero(self._filter.take(places) & bits != 0)
        if len(left) and self._runs:
            asked = hashes[left]
            found[left] = np.any([_among(run, asked) for run in self._runs], axis=0)
        for row in left[~found[left]] if self._stored else ():
            found[row] = self._on_disk(hashes[row])
        return found

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _places(self, hashes: Array) -> tuple[Array, Array]:
        places = (hashes >> np.uint64(67 - self._bits)).view(np.int64)
        return places, np.uint8(1) << (hashes.astype(np.uint8) & 7)

    def _merge(self) -> None:
        """Join the newest runs once they are several times the first of them, and move a full memory to disk."""
        sizes = [len(run) for run in self._runs]
        full = sum(sizes) >= IN_MEMORY
        outgrown = (at for at, size in enumerate(sizes) if sum(sizes[at:]) >= _MERGED_AT * size)
        if (first := 0 if full else next(outgrown, None)) is None:
            return
        self._runs[first:] = [run := self._buffer[sum(sizes[:first]) : sum(sizes)]]
        run.sort()
        if full:
            self._file = self._file or TemporaryFile(self._folder)
            self._stored.append((self._file.append([self._runs.pop()]), len(run), run[::_PAGE].copy()))

    def _on_disk(self, value: np.uint64) -> bool:
        assert self._file
        for offset, length, firsts in self._stored:
            if (start := _PAGE * (int(firsts.searchsorted(value, "right")) - 1)) >= 0:
                page = self._file.read(np.empty(min(_PAGE, length - start), np.uint64), offset + 8 * start)
                if page[page.searchsorted(value, "right") - 1] == value:
                    return True
        return False


def _among(ordered: Array, hashes: Array) -> Array:
    found: Array = ordered.take(ordered.searchsorted(hashes), mode="clip") == hashes
    return found


class SeenTexts:
    """The hashes of val's texts, and of all rows read while val is open. The stream's checkpoints restore them."""

    def __init__(self, stream: Stream, val_open: bool) -> None:
        self._stream = stream
        self._sets: dict[str, HashSet] = {}
        for name in [_VAL_LOG, *[_READ_LOG] * val_open]:
            self._sets[name] = hashes = HashSet(stream.stage.folder, 64 if name == _VAL_LOG else 8)
            for block in self._logged(name):
                hashes.add(block)
        stream.stage.on_close(self._close)

    def of_val(self) -> tuple[str, Iterator[Array]]:
        """Return a digest of val's hashes, and the hashes."""
        return self._stream.file(_VAL_LOG).sha256(), self._logged(_VAL_LOG)

    def were_read(self, hashes: Array) -> Array:
        return self._sets[_READ_LOG].holds(hashes)

    def in_val(self, hashes: Array) -> Array:
        return self._sets[_VAL_LOG].holds(hashes)

    def add(self, hashes: Array, val: Array, val_open: bool) -> None:
        """Note a block, of which the rows `val` went to val."""
        self._add(_VAL_LOG, hashes[val])
        if val_open:
            self._add(_READ_LOG, hashes)
        elif _READ_LOG in self._sets:
            self._sets.pop(_READ_LOG).close()
            self._stream.drop(_READ_LOG)

    def _logged(self, name: str) -> Iterator[Array]:
        with open((log := self._stream.file(name)).path, "rb") as file:
            yield from blocks(FileIds(file, np.dtype(np.uint64), 0, log.size // 8), 1 << 19)

    def _close(self) -> None:
        for hashes in self._sets.values():
            hashes.close()

    def _add(self, name: str, hashes: Array) -> None:
        self._sets[name].add(hashes)
        self._stream.file(name).write(hashes)


def repeats_of(hashes: Array, rows: Array) -> Array:
    """Return rows that repeat an earlier row of their block, among them all that have the hash of one of `rows`."""
    marked, low = np.zeros(1 << 16, bool), hashes.astype(np.uint16)
    marked[low[rows]] = True
    near = np.flatnonzero(marked.take(low))
    order = near[np.argsort(hashes[near], kind="stable")]
    repeats: Array = order[1:][hashes[order[1:]] == hashes[order[:-1]]]
    return repeats
