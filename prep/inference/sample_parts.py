"""Parts: scratch files that keep rendered slices, for the rank that writes them in order and for a rerun.

A part holds one record per slice, and then a JSON index. A record is a line of JSON that describes the rows,
followed by their ids as int32, with the bits inverted where a token is trained on.
A slice that is damaged or missing is simply rendered again.
"""

import itertools
import json
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from prep.chat.draft import SampleIds
from prep.core.arrays import Array
from prep.engine.stage import Stage
from prep.engine.workfile import WorkFile
from prep.inference.rendering import Rendered, Slice

PART_SECONDS = 2.0
_PREFIX = "part-"
_numbers = itertools.count()


@dataclass(frozen=True)
class StoredSlice:
    path: Path
    offset: int
    size: int
    checksum: int

    def load(self, piece: Slice) -> list[Rendered] | None:
        """Return the slice's samples, or None if they are damaged or were made from other rows."""
        record = _read(self.path, self.offset, self.size)
        if _checksum(piece, record) != self.checksum:
            return None
        header, _, body = record.partition(b"\n")
        (ids, mask), rows = from_stored(np.frombuffer(body, "<i4")), json.loads(header)
        return [
            [SampleIds(ids[first:end], mask[first:end]) for first, end in row]
            if isinstance(row, list)
            else row
            for row in rows
        ]


class PartWriter:
    """Appends slices, in the order of their keys, to parts that are completed every few seconds."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._file: WorkFile | None = None
        self._index: list[tuple[tuple[int, ...], int, int, int]] = []
        self._flushed = time.monotonic()

    def add(self, piece: Slice, rendered: list[Rendered]) -> None:
        if self._file is None:
            self._file = self._stage.create_scratch(f"{_PREFIX}{self._stage.process}-{next(_numbers)}")
        offset, record = self._file.size, _encode(rendered)
        self._file.write(record)
        self._index.append((piece.key, offset, len(record), _checksum(piece, record)))
        if time.monotonic() - self._flushed >= PART_SECONDS:
            self.flush()

    def flush(self) -> None:
        file, entries = self._file, self._index
        self._file, self._index, self._flushed = None, [], time.monotonic()
        if file and entries:
            offset, index = file.size, json.dumps(entries).encode()
            file.write(index)
            span = {"first": entries[0][0], "last": entries[-1][0]}
            self._stage.keep(file, span | {"index_at": offset, "checksum": zlib.crc32(index)})


class Parts:
    """The parts of all ranks and attempts. Only the indexes around the current slice are in memory."""

    def __init__(self, stage: Stage) -> None:
        entries = (stage.finished(name) for name in stage.recorded() if name.startswith(_PREFIX))
        found = [(stage.path_of(entry.path), entry.info) for entry in entries if entry and entry.info]
        self._unread = sorted(found, key=lambda part: tuple(part[1]["first"]), reverse=True)
        self._slices: dict[tuple[int, ...], StoredSlice] = {}

    def match(self, pieces: Iterator[Slice]) -> Iterator[tuple[Slice, StoredSlice | None]]:
        """Pair each slice with its stored samples, if there are any. The slices must come in order."""
        for piece in pieces:
            while self._unread and tuple(self._unread[-1][1]["first"]) <= piece.key:
                path, info = self._unread.pop()
                if tuple(info["last"]) >= piece.key:
                    self._slices = {key: each for key, each in self._slices.items() if key >= piece.key}
                    self._slices |= _read_index(path, info)
            yield piece, self._slices.pop(piece.key, None)


def to_stored(sample: SampleIds) -> Array:
    return np.where(sample.mask, ~sample.ids, sample.ids).astype("<i4", copy=False)


def from_stored(stored: Array) -> SampleIds:
    return SampleIds(np.where(stored < 0, ~stored, stored), stored < 0)


def _read_index(path: Path, info: dict[str, Any]) -> dict[tuple[int, ...], StoredSlice]:
    index = _read(path, info["index_at"], -1)
    entries = json.loads(index) if zlib.crc32(index) == info["checksum"] else []
    return {tuple(key): StoredSlice(path, *location) for key, *location in entries}


def _encode(rendered: list[Rendered]) -> bytes:
    arrays, end = list[bytes](), 0

    def locate(sample: SampleIds) -> tuple[int, int]:
        nonlocal end
        arrays.append(to_stored(sample).tobytes())
        end += len(sample.ids)
        return end - len(sample.ids), end

    rows = [list(map(locate, row)) if isinstance(row, list) else row for row in rendered]
    return b"".join([json.dumps(rows).encode(), b"\n", *arrays])


def _checksum(piece: Slice, record: bytes) -> int:
    """Cover the source rows too, so that a record is never used for other rows than its own."""
    texts = "\0".join(text or "" for text in piece.texts)
    return zlib.crc32(record, zlib.crc32(texts.encode()))


def _read(path: Path, offset: int, size: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(size)
