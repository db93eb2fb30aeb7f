"""Parts: work files that hold a run of source rows, from when they are screened until they are written.

They are read back once, so they are neither hashed nor synced. Each section has a checksum instead.
"""

import base64
import bisect
import itertools
import json
import os
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from prep.cleaning.minhash import HASHES, Keys, first_copies
from prep.cleaning.screen import EXAMPLES, ROW, ScreenedChunk
from prep.core.arrays import Array
from prep.core.errors import Damaged
from prep.engine.phases import Position
from prep.engine.spill.arrays import checksum
from prep.engine.spill.scratch import PREFIX, read_into
from prep.engine.stage import Stage
from prep.text.arrow import with_texts

DECISION = np.dtype([("kept_row", "<i8"), ("similarity", "<f4")])
"""For each row, the kept row that it duplicates, or else its own number."""
_OPEN_FILES = 128


def part_name(block: int, number: int) -> str:
    return f"{PREFIX}part-{block}-{number}"


class PartWriter:
    def __init__(self, stage: Stage, name: str) -> None:
        self._stage, self._file = stage, stage.create_scratch(name)
        self.rows = self.text_bytes = 0
        self._tables, self._keys, self._found = [np.empty(0, ROW)], list[Keys](), [np.empty(0, np.int64)]
        self._schemas, self._shown = dict[str, None](), Counter[int]()
        self._notes: dict[str, Any] = {"spans": [], "streams": [], "examples": [], "unspaced": 0}

    def add(self, chunk: ScreenedChunk) -> None:
        notes = self._notes
        notes["spans"] += chunk.spans
        for each in chunk.slices:
            each.table["text_at"] += self._file.size
            if len(each.data):
                notes["streams"].append([*self._append(each.data), each.text_column, each.records])
                schema = pa.ipc.open_stream(each.data).schema
                self._schemas[base64.b64encode(schema.remove(len(schema) - 1).serialize()).decode()] = None
            for code, row, text in each.examples:
                self._shown[code] += 1
                notes["examples"] += [[code, self.rows + row, text]] * (self._shown[code] <= EXAMPLES)
            notes["unspaced"] += each.unspaced
            self._tables.append(each.table)
            self._keys += [each.keys] if each.keys else []
            self._found.append(each.found)
            self.rows, self.text_bytes = (
                self.rows + len(each.table),
                self.text_bytes + int(each.table["size"].sum()),
            )

    def close(self, following: Position | None) -> None:
        """Finish the part. `following` is where the next part of its block begins, if there is one."""
        table = np.concatenate(self._tables, dtype=ROW)
        table["first_copy"] = np.arange(self.rows)
        sections = {"found": self._append(np.unique(np.concatenate(self._found)))}
        if self._keys:
            hashes, bands, sketches = map(np.concatenate, zip(*self._keys, strict=True))
            self._keys.clear()
            table["first_copy"] = first = first_copies(hashes)
            distinct = np.flatnonzero((first == np.arange(self.rows)) & hashes.any(axis=1))
            arrays = {"distinct": distinct, "hashes": hashes[distinct], "sketches": sketches}
            sections |= {name: self._append(array.ravel()) for name, array in arrays.items()}
            sections |= {f"band {band}": self._append(keys[distinct]) for band, keys in enumerate(bands.T)}
        sections["table"] = self._append(table.view(np.uint8))
        sections["notes"] = self._append(json.dumps(self._notes | {"schemas": list(self._schemas)}).encode())
        index = self._append(json.dumps(sections).encode())
        at: dict[str, int] = {name: sections[name][0] for name in ("table", "sketches") if name in sections}
        self._stage.keep(self._file, {"rows": self.rows, "following": following, "index": index, **at})

    def _append(self, data: Any) -> tuple[int, int, int]:
        """Write a section, and return its offset, its size and its checksum."""
        start = self._file.size
        self._file.write(data)
        return start, self._file.size - start, checksum([data])


@dataclass(frozen=True, slots=True)
class Part:
    stage: Stage
    name: str
    info: dict[str, Any]
    start: int
    """The number of its first row, counted through the whole source."""

    @property
    def rows(self) -> int:
        return int(self.info["rows"])

    @property
    def decisions_name(self) -> str:
        return f"{self.name}-decisions"

    def table(self) -> Array:
        return self._section("table").view(ROW)

    def notes(self) -> dict[str, Any]:
        return dict(json.loads(self._section("notes").tobytes()))

    def found_items(self) -> Array:
        return self._section("found").view(np.int64)

    def distinct_rows(self) -> Array:
        """Return the rows that `hashes` and `band` describe: those that are compared, less the part's own copies."""
        return self._section("distinct").view(np.uint64) + np.uint64(self.start)

    def hashes(self) -> Array:
        return self._section("hashes").view(np.uint64).reshape(-1, 2)

    def band(self, band: int) -> Array:
        return self._section(f"band {band}").view(np.uint64)

    def passed_rows(self) -> Iterator[tuple[pa.Table, str]]:
        """Yield the rows that passed the screen, with the name of their text column."""
        self._section("sketches")  # `Lookup` cannot check what it reads, so every byte is checked here
        for *place, text_column, records in self.notes()["streams"]:
            table = pa.ipc.open_stream(pa.py_buffer(self._read(self.name, *place))).read_all()
            columns, texts = table.remove_column(table.num_columns - 1), table.columns[-1].chunk(0)
            yield columns if records else with_texts(columns, text_column, texts), text_column

    def is_decided(self) -> bool:
        return self.stage.finished(self.decisions_name) is not None

    def store_decisions(self, decisions: Array) -> None:
        file, data = self.stage.create_scratch(self.decisions_name), decisions.view(np.uint8)
        file.write(data)
        self.stage.keep(file, {"checksum": checksum([data])})

    def decisions(self) -> Array:
        entry = self.stage.finished(self.decisions_name)
        assert entry and entry.info
        return self._read(entry.path, 0, entry.bytes, entry.info["checksum"]).view(DECISION)

    def _section(self, name: str) -> Array:
        sections = json.loads(self._read(self.name, *self.info["index"]).tobytes())
        return self._read(self.name, *sections[name]) if name in sections else np.empty(0, np.uint8)

    def _read(self, name: str, start: int, size: int, expected: int) -> Array:
        with open(self.stage.path_of(name), "rb") as file:
            data = read_into(file.fileno(), np.empty(size, np.uint8), start)
        if checksum([data]) != expected:
            raise Damaged
        return data


class Parts:
    """All parts of a job, in source order."""

    def __init__(self, stage: Stage, found: Sequence[tuple[str, dict[str, Any]]]) -> None:
        self.stage = stage
        *self._starts, self.rows = 0, *itertools.accumulate(int(info["rows"]) for _, info in found)
        self._parts = [Part(stage, *each, start) for each, start in zip(found, self._starts, strict=True)]

    def __iter__(self) -> Iterator[Part]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def holding(self, row: int) -> Part:
        return self._parts[bisect.bisect_right(self._starts, row) - 1]


class Lookup:
    """Reads what is stored of single rows."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._descriptors = parts, dict[str, int]()

    def text(self, row: int, limit: int | None = None) -> bytes:
        part = self._parts.holding(row)
        at = part.info["table"] + (row - part.start) * ROW.itemsize
        start, size = struct.unpack("<QI", self._read(part.name, at, 12))
        if start + size > part.info["table"]:
            raise Damaged
        text = self._read(part.name, start, min(size, limit or size))
        try:
            _ = limit or text.isascii() or text.decode()  # the kernels trust their input
        except UnicodeDecodeError:
            raise Damaged from None
        return text

    def sketch(self, row: int) -> bytes:
        part = self._parts.holding(row)
        return self._read(part.name, part.info["sketches"] + (row - part.start) * HASHES, HASHES)

    def decision(self, row: int) -> tuple[int, float]:
        part = self._parts.holding(row)
        at = (row - part.start) * DECISION.itemsize
        kept_row, similarity = struct.unpack("<qf", self._read(part.decisions_name, at, DECISION.itemsize))
        if not 0 <= kept_row <= row:
            raise Damaged
        return kept_row, similarity

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _read(self, name: str, start: int, size: int) -> bytes:
        if name not in self._descriptors:
            if len(self._descriptors) == _OPEN_FILES:
                self.close()
            self._descriptors[name] = os.open(self._parts.stage.path_of(name), os.O_RDONLY)
        if len(data := os.pread(self._descriptors[name], size, start)) < size:
            raise Damaged
        return data
