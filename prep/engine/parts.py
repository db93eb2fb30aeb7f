"""Parts: the one format for what a phase stores for a later one.

A part is a list of batches, each of which has JSON data and named arrays. The file holds every array followed by
the checksums of its blocks, and ends with a JSON index. It is not synced to disk, so every read is checked.
"""

import functools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import DTypeLike

from prep.core.arrays import Array
from prep.core.errors import Damaged
from prep.engine.manifest import FileEntry
from prep.engine.stage import Stage

_BLOCK = 1 << 16
_WORTH_A_READ = 64 << 10
"""Checksums that follow within so many bytes are read with the data, since each read may be a request."""


class PartWriter:
    """Writes one part. Its name must stand for all that its content depends on, beyond the job's request."""

    def __init__(self, stage: Stage, name: str) -> None:
        self._stage, self._file = stage, stage.create_scratch(name)
        self._index: list[tuple[Any, dict[str, tuple[int, int]]]] = []

    @property
    def size(self) -> int:
        return self._file.size

    def add(self, data: Any = None, /, **arrays: Any) -> None:
        """Append a batch. Each array is bytes, a contiguous array, or an iterator of those that are joined."""
        self._index.append((data, {name: self._write(array) for name, array in arrays.items()}))

    def close(self, **info: Any) -> FileEntry:
        """Finish the part. `info` is kept in the journal, and so can be read without opening the file."""
        return self._stage.keep(self._file, info | {"index": self._write(json.dumps(self._index).encode())})

    def _write(self, array: Any) -> tuple[int, int]:
        offset, checksums = self.size, list[int]()
        for view in map(_as_bytes, array if isinstance(array, Iterator) else [array]):
            size = self.size - offset
            self._file.write(view)
            while view:
                used = size % _BLOCK
                block, view = view[: _BLOCK - used], view[_BLOCK - used :]
                checksums.append(isal_zlib.crc32(block, checksums.pop() if used else 1))
                size += len(block)
        size = self.size - offset
        self._file.write(np.array(checksums, "<u4"))
        return offset, size


@dataclass(frozen=True)
class StoredArray:
    """A range of an array in a part. Slicing it reads nothing."""

    stage: Stage
    part: str
    offset: int
    nbytes: int
    """Those of the whole array."""
    dtype: np.dtype[Any]
    span: range

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, span: slice) -> "StoredArray":
        return replace(self, span=self.span[span])

    def read(self) -> Array:
        """Return the values, read-only. Whole blocks of 64 KiB are read, to check them."""
        if not self.span:
            return np.empty(0, self.dtype)
        start, stop = self.span.start * self.dtype.itemsize, self.span.stop * self.dtype.itemsize
        first, last = start // _BLOCK, -(-stop // _BLOCK)
        begin, end = first * _BLOCK, min(self.nbytes, last * _BLOCK)
        if self.nbytes - end <= _WORTH_A_READ:
            both = memoryview(self.read_unchecked(begin, self.nbytes + 4 * last - begin))
            data, stored = both[: end - begin], bytes(both[4 * (first - last) :])
        else:
            data = memoryview(self.read_unchecked(begin, end - begin))
            stored = self.read_unchecked(self.nbytes + 4 * first, 4 * (last - first))
        found = [isal_zlib.crc32(data[at : at + _BLOCK], 1) for at in range(0, len(data), _BLOCK)]
        if np.array(found, "<u4").tobytes() != stored:
            raise Damaged
        return np.frombuffer(data, self.dtype, len(self), start - begin)

    def extent(self) -> range:
        """Return the bytes of the part that `read` may ask for."""
        first = self.span.start * self.dtype.itemsize // _BLOCK * _BLOCK
        return range(self.offset + first, self.offset + self.nbytes + 4 * -(-self.nbytes // _BLOCK))

    def stored(self) -> tuple["StoredArray", Array]:
        whole = replace(self, span=range(self.nbytes // self.dtype.itemsize))
        return whole, np.array([[self.span.start, self.span.stop]])

    def read_unchecked(self, start: int, length: int) -> bytes:
        """Read bytes of the whole array, for a reader of many small ranges that has checksums of its own."""
        try:
            data = self.stage.read(self.part, self.offset + start, length)
        except (KeyError, FileNotFoundError):
            raise Damaged from None
        if len(data) != length:
            raise Damaged
        return data


@dataclass(frozen=True)
class StoredBatch:
    stage: Stage
    part: str
    data: Any
    places: dict[str, tuple[int, int]]
    """The offset and the bytes of each array."""

    def array(self, name: str, dtype: DTypeLike = np.uint8) -> StoredArray:
        (offset, size), kind = self.places[name], np.dtype(dtype)
        return StoredArray(self.stage, self.part, offset, size, kind, range(size // kind.itemsize))


def read_part(stage: Stage, entry: FileEntry) -> list[StoredBatch]:
    """List the batches of a part, given its entry from `stage.finished` or `stage.unit_files`."""
    assert entry.info
    index = StoredBatch(stage, entry.path, None, {"index": entry.info["index"]}).array("index").read()
    return [StoredBatch(stage, entry.path, data, places) for data, places in json.loads(index.tobytes())]


def gather(array: Array | StoredArray, ranges: Array) -> Array:
    """Join ranges of an array, given in ascending order as rows of a start and a stop."""
    first, last = (int(ranges[0, 0]), int(ranges[-1, 1])) if len(ranges) else (0, 0)
    values = array[first:last] if isinstance(array, np.ndarray) else array[first:last].read()
    if len(ranges) < 2:
        return values
    return np.concatenate([values[start:stop] for start, stop in (ranges - first).tolist()])


def checksum(buffers: Iterable[Any]) -> int:
    """Return a CRC-32 of the joined buffers. It starts at 1, because 0 would match a run of zeros."""
    return functools.reduce(lambda crc, buffer: isal_zlib.crc32(buffer, crc), buffers, 1)


def _as_bytes(data: Any) -> memoryview:
    return (
        data.reshape(-1).view(np.uint8).data if isinstance(data, np.ndarray) else memoryview(data).cast("B")
    )
