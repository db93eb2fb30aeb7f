"""Encoded documents: their ids end to end, in memory or in a file, and their lengths."""

import functools
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np
from isal import isal_zlib

from prep.core.arrays import Array
from prep.core.errors import InputError

_LONG_RUN = 1 << 17


@dataclass(frozen=True)
class FileIds:
    """A run of ids in an open file. Unlike a memory map, reading it does not grow the process."""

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


Ids = Array | FileIds


def blocks(ids: Ids, size: int = 1 << 21) -> Iterator[Array]:
    """The ids as arrays of bounded size."""
    for start in range(0, len(ids), size):
        block = ids[start : start + size]
        yield block.read() if isinstance(block, FileIds) else block


@dataclass(frozen=True)
class Documents:
    ids: Ids
    """Each document's ids and then its EOT."""
    lengths: Array
    """int64, EOT included. A row that writes nothing has length 0."""
    ended: bool = True
    """False for the train part of a lone document, whose EOT lies in val."""

    clean: bool = False
    """Whether it is known that no text gave the EOT's id."""

    def take(self, rows: Array) -> list["Documents"]:
        """The given rows, which ascend. Long runs of neighbours are not copied, and short ones are joined."""
        if not len(rows):
            return []
        lengths = self.lengths[rows]
        ends = np.cumsum(self.lengths)[rows]
        starts = ends - lengths
        gaps = np.flatnonzero(starts[1:] != ends[:-1])
        spans = zip(starts[np.r_[0, gaps + 1]].tolist(), ends[np.r_[gaps, -1]].tolist(), strict=True)
        runs = [self.ids[start:end] for start, end in spans]
        if lengths.sum() >= _LONG_RUN * len(gaps):
            pairs = zip(runs, np.split(lengths, gaps + 1), strict=True)
            return [Documents(*pair, clean=self.clean) for pair in pairs]
        return [
            Documents(np.concatenate([b for run in runs for b in blocks(run)]), lengths, clean=self.clean)
        ]


def batches(documents: Iterator[bytes], size: int) -> Iterator[list[bytes]]:
    """Lists of about `size` bytes, counting what each small object costs besides."""
    batch, held = [], 0
    for document in documents:
        batch.append(document)
        held += len(document) + 64
        if held >= size:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def checksum(parts: Iterable[Any]) -> int:
    return functools.reduce(
        lambda crc, part: isal_zlib.crc32(part, crc), parts, 1
    )  # not 0, which a run of zeros would match


def joined(parts: list[Array]) -> tuple[Array, Array]:
    """Arrays end to end, and the offset of each with the total last."""
    return np.concatenate(parts), np.cumsum([0, *map(len, parts)], dtype=np.int64)


def buffers_of(texts: Any) -> tuple[Array, Array]:
    """The offsets, from 0, and the bytes of an Arrow large_string array. The bytes are not copied."""
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(texts) + 1, texts.offset * 8)
    return bounds - bounds[0], np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]]
