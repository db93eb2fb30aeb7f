"""Parts: scratch files in which a rank keeps its encoded chunks for the rank that cuts and writes them.

A part holds each chunk's lengths, text sizes, hashes and ids, followed by a JSON index of its chunks.
"""

import dataclasses
import functools
import heapq
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from prep.engine.journal import Record
from prep.engine.spill.arrays import checksum
from prep.engine.stage import Stage
from prep.engine.workfile import WorkFile
from prep.text.batch import Fault
from prep.text.corpus import Position, Unit
from prep.text.report import RowSpan
from prep.tokenizers.documents import Documents, FileIds, Ids, blocks
from prep.tokens.block import Block

C = TypeVar("C")

PART_SECONDS = 2.0
_PART_BYTES = 128 << 20
_AWAITED_PART_BYTES = 16 << 20
_PREFIX = "part-"


@dataclass(frozen=True)
class StoredChunk:
    """One chunk in a part."""

    path: Path
    entry: Record
    on_damage: Callable[[], Exception]

    @property
    def ends_unit(self) -> bool:
        """Tell whether this only marks the end of a unit, and holds no rows."""
        return "at" not in self.entry

    @property
    def tokens(self) -> int:
        return int(self.entry["tokens"])

    @property
    def source_bytes(self) -> int:
        return sum(span["source_bytes"] for span in self.entry["spans"])

    def load(self, dtype: np.dtype[Any]) -> Block:
        spans = [
            RowSpan(**s | {"faults": tuple(Fault(**f) for f in s["faults"])}) for s in self.entry["spans"]
        ]
        rows, file = sum(span.rows for span in spans), open(self.path, "rb")  # noqa: SIM115
        table = FileIds(file, np.dtype(np.int64), self.entry["at"], self.entry["table"]).read()
        ids: Ids = FileIds(file, dtype, self.entry["at"] + table.nbytes, self.tokens)
        if isinstance(ids, FileIds) and (rows > 1 or self.tokens * dtype.itemsize < _PART_BYTES // 8):
            with file:
                ids = ids.read()
        if checksum(itertools.chain([table], blocks(ids))) != self.entry["checksum"]:
            raise self.on_damage()
        return Block(
            spans, table[rows : 2 * rows], Documents(ids, table[:rows]), table[2 * rows :].view(np.uint64)
        )


class PartWriter:
    def __init__(self, stage: Stage, engine: str) -> None:
        self._stage, self._engine = stage, engine
        self._numbers = itertools.count()
        self._file: WorkFile | None = None
        self._index: list[Record] = []
        self._opened = 0.0
        self.awaited = False
        """Set once a leader takes the parts as they appear. They are then smaller, and may hold its units."""

    def add(self, after: Position, inputs: Any, block: Block | None) -> None:
        """Append a chunk to the current part. A `block` of None marks the end of a piece."""
        if self._file is None:
            self._file = self._stage.create_scratch(f"{_PREFIX}{self._stage.process}-{next(self._numbers)}")
            self._opened = time.monotonic()
        entry: Record = {"after": after, "inputs": inputs}
        if block:
            spans = [dataclasses.asdict(span) for span in block.spans]
            table = np.concatenate([block.documents.lengths, block.sizes, block.hashes.view(np.int64)])
            entry |= {"at": self._file.size, "table": len(table), "tokens": block.tokens, "spans": spans}
            entry["checksum"] = checksum(itertools.chain([table], blocks(block.documents.ids)))
            for data in itertools.chain([table], blocks(block.documents.ids)):
                self._file.write(data)
        self._index.append(entry)
        self.flush_if_due()

    def flush_if_due(self) -> None:
        limit = _AWAITED_PART_BYTES if self.awaited else _PART_BYTES
        if self._file and (self._file.size >= limit or time.monotonic() - self._opened >= PART_SECONDS):
            self.flush()

    def flush(self) -> None:
        if self._file and self._index:
            layout, span = self._stage.job.layout, [self._index[0]["after"], self._index[-1]["after"]]
            info = {"index_at": self._file.size, "span": span, "engine": self._engine}
            self._file.write(index := json.dumps(self._index).encode())
            info["checksum"] = checksum([index])
            self._stage.keep(
                self._file, info | {"rank": layout.rank, "world": layout.world_size, "awaited": self.awaited}
            )
        self._file, self._index = None, []


class Parts:
    """The parts of all ranks and attempts. Units must be looked up in source order, so few indexes are in memory."""

    def __init__(self, stage: Stage, wanted: Callable[[Record], bool], inputs: Callable[[int], Any]) -> None:
        self._stage, self._wanted, self._inputs = stage, wanted, inputs
        self._by_start: list[tuple[Position, str, Path, Record]] = []
        """A heap of the parts whose index has not been read."""
        self._by_end: list[tuple[Position, str]] = []
        self._chunks: dict[Position, StoredChunk] = {}
        self._positions: list[Position] = []
        """A heap of the keys of `_chunks`."""
        self._add(name for name in stage.recorded() if name.startswith(_PREFIX))

    def add_new(self) -> None:
        """Add the parts that ranks have finished meanwhile."""
        self._add(self._stage.newly_recorded(_PREFIX))

    def _add(self, names: Iterable[str]) -> None:
        for name in names:
            if (entry := self._stage.finished(name)) and (info := entry.info) and self._wanted(info):
                start, end = (Position(*each) for each in info["span"])
                heapq.heappush(self._by_start, (start, name, self._stage.path_of(name), info))
                heapq.heappush(self._by_end, (end, name))

    def chunk_after(self, position: Position) -> StoredChunk | None:
        """Return the stored chunk that starts at a position."""
        self._reach(position)
        return self._chunks.get(position._replace(chunk=position.chunk + 1))

    def _stored(self, unit: Unit[C]) -> tuple[list[StoredChunk], Unit[C] | None]:
        """Return the stored chunks from a unit's start, and the rest of the unit."""
        self._reach(unit.position)
        stored: list[StoredChunk] = []
        while found := self._chunks.get(unit.after(len(stored) + 1).position):
            if found.ends_unit:
                return stored, None
            stored.append(found)
        return stored, unit.after(len(stored))

    def with_stored_chunks(self, unit: Unit[C]) -> "Unit[C | StoredChunk]":
        """Return the unit with stored chunks in place of those that would read the source."""
        stored, rest = self._stored(unit)

        def chunks() -> Iterator[Callable[[], C | StoredChunk]]:
            yield from (lambda each=each: each for each in stored)
            yield from rest.chunks() if rest else ()

        return dataclasses.replace(
            cast("Unit[C | StoredChunk]", unit), chunks=chunks, prefetch=rest.prefetch if rest else None
        )

    def discard_through(self, position: Position) -> None:
        while self._by_end and self._by_end[0][0] <= position:
            self._stage.discard(heapq.heappop(self._by_end)[1])

    def _reach(self, position: Position) -> None:
        while self._positions and self._positions[0] <= position:
            self._chunks.pop(heapq.heappop(self._positions), None)
        while self._by_start and self._by_start[0][0][:2] <= position[:2]:
            _, name, path, info = heapq.heappop(self._by_start)
            if tuple(info["span"][1]) <= position:
                continue
            try:
                with open(path, "rb") as file:
                    file.seek(info["index_at"])
                    index = file.read()
            except FileNotFoundError:  # the leader has written its chunks
                continue
            on_damage = functools.partial(self._stage.damage_error, name)
            for entry in json.loads(index) if checksum([index]) == info["checksum"] else []:
                if entry["inputs"] == self._inputs(entry["after"][0]):
                    heapq.heappush(self._positions, after := Position(*entry["after"]))
                    self._chunks[after] = StoredChunk(path, entry, on_damage)
