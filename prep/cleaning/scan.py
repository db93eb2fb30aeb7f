"""The first phase: reads the source once, screens its rows on every core, and stores them as parts.

A unit joins consecutive units of the source, and gives one part or, if it is large, several. A part has a batch
for each `Screened` with rows that passed, and a last one whose arrays describe all its rows.
"""

import base64
import bisect
import functools
import itertools
import json
import os
import struct
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from prep.cleaning.minhash import HASHES, first_copies
from prep.cleaning.screen import EXAMPLES, ROW, Screen, Screened
from prep.cleaning.tally import merged
from prep.core.arrays import Array
from prep.core.errors import Damaged, InputError
from prep.core.memory import keep_freed_blocks
from prep.core.progress import Progress
from prep.engine.manifest import FileEntry
from prep.engine.parts import PartWriter, StoredArray, checksum, read_part
from prep.engine.phases import Map, OrderedUnit, Position, Unit
from prep.engine.stage import Stage
from prep.text.arrow import with_texts
from prep.text.batch import Batch
from prep.text.corpus import Corpus, RowPosition, Rows, read_units
from prep.text.report import RowCounts, RowSpan

UNIT_BYTES = 32 << 20
"""As the source stores them."""
PART_BYTES, PART_ROWS = 128 << 20, 1 << 16

SourceUnits = Callable[[], Iterable[OrderedUnit[Rows]]]


class _Rest(NamedTuple):
    """What is left to do of a unit."""

    source_units: list[OrderedUnit[Rows]]
    names: Iterator[str]
    """Of its next parts."""
    start: Position
    bytes_before: int


def scan_map(stage: Stage, screen: Screen, source_units: SourceUnits, skip_bad: bool) -> Map[_Rest]:
    count = None

    def units() -> Iterator[Unit[_Rest]]:
        nonlocal count
        # Listing the source opens every file, so it is not done again once all are scanned.
        is_done = count is not None and all(_stored(stage, number)[1] is None for number in range(count))
        listed = size = 0
        for own in itertools.repeat([], count or 0) if is_done else _grouped(source_units()):
            done, start = _stored(stage, listed)
            names = map(_part_name, itertools.repeat(listed), itertools.count(len(done)))
            # How many parts a unit gives is known only at its end. Until then it names the next one, which it lacks.
            files = done if start is None else [*done, _part_name(listed, len(done))]
            yield Unit(f"scan {listed}", _Rest(own, names, start or Position(), size), files)
            listed, size = listed + 1, size + sum(unit.source_bytes for unit in own)
        count = listed

    return Map(units, run_many=lambda stage, rests: _scan(stage, screen, rests, skip_bad))


def _grouped(source_units: Iterable[OrderedUnit[Rows]]) -> Iterator[list[OrderedUnit[Rows]]]:
    group, size = [], 0
    for unit in source_units:
        group.append(unit)
        if (size := size + unit.source_bytes) >= UNIT_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _stored(stage: Stage, unit: int) -> tuple[list[str], Position | None]:
    """Return the names of a unit's first intact parts, and where to go on unless they are all."""
    done, start = list[str](), Position()
    while (entry := stage.finished(_part_name(unit, len(done)))) and entry.info:
        done.append(entry.path)
        if entry.info["following"] is None:
            return done, None
        start = Position(*entry.info["following"])
    return done, start


def _scan(stage: Stage, screen: Screen, rests: Iterator[_Rest], skip_bad: bool) -> None:
    """Read units as one stream, so that no thread waits at the end of one."""
    keep_freed_blocks()
    begun, progress = deque[_Rest](), Progress("Reading", screen.corpus.size)
    writer, previous = None, Position()

    def unread() -> Iterator[OrderedUnit[Rows]]:
        reached = 0
        for rest in rests:
            begun.append(rest)
            progress.advance(rest.bytes_before - reached)  # done earlier, or elsewhere
            reached = rest.bytes_before + sum(unit.source_bytes for unit in rest.source_units)
            for unit in (unit for unit in rest.source_units if unit.position[:2] >= rest.start[:2]):
                yield unit.after(rest.start.batch) if unit.position[:2] == rest.start[:2] else unit

    def end_unit() -> None:
        nonlocal writer
        names = begun.popleft().names
        (writer or ScanWriter(stage, next(names))).close(None)
        writer = None

    with progress, closing(read_units(unread(), screen, stage.job.workers, lambda: None)) as results:
        for position, (spans, batches) in results:
            while position[:2] > begun[0].source_units[-1].position[:2]:
                end_unit()
            if writer and (writer.text_bytes >= PART_BYTES or writer.rows >= PART_ROWS):
                writer.close(previous)
                writer = None
            if not skip_bad and (bad := next((span for span in spans if span["faults"]), None)):
                _refuse_bad_row(screen.corpus, bad["file"], bad["faults"][0]["cause"], stage.job.workers)
            writer, previous = writer or ScanWriter(stage, next(begun[0].names)), position
            writer.add(spans, batches)
            progress.advance(sum(span["source_bytes"] for span in spans))
    while begun:
        end_unit()


def _refuse_bad_row(corpus: Corpus, file: int, cause: str, workers: int) -> None:
    """Read a file from its start to name its first bad row, since the rows before may have been read elsewhere."""
    counts = RowCounts()
    with closing(corpus.read(workers, RowPosition(file), file + 1)) as batches:
        for batch in (each for each in batches if isinstance(each, Batch)):
            span = RowSpan(file, len(batch.texts), batch.lines, batch.source_bytes, batch.faults)
            counts.add([span], np.empty(0), span.rows, corpus.files, skip_bad=False)
    raise InputError(f"{corpus.files[file].name}: {cause}")


DECISION = np.dtype([("kept_row", "<i8"), ("similarity", "<f4")])
"""For each row, the kept row that it duplicates, or else its own number."""
_PREFIX = "scanned-"
_OPEN_FILES = 128


def _part_name(unit: int, number: int) -> str:
    return f"{_PREFIX}{unit}-{number}"


class ScanWriter:
    def __init__(self, stage: Stage, name: str) -> None:
        self.rows = self.text_bytes = 0
        self._part, self._batches, self._shown = PartWriter(stage, name), list[Screened](), Counter[int]()
        self._notes: dict[str, Any] = {"spans": [], "schemas": {}, "examples": [], "tally": {}}

    def add(self, spans: list[dict[str, Any]], batches: list[Screened]) -> None:
        self._notes["spans"] += spans
        for each in batches:
            each.table["text_at"] += self._part.size
            if len(each.data):
                self._part.add([each.text_column, each.records], rows=each.data)
                schema = pa.ipc.open_stream(each.data).schema
                serialised = schema.remove(len(schema) - 1).serialize()
                self._notes["schemas"][base64.b64encode(serialised).decode()] = None
            for code, row, example in each.examples:
                self._shown[code] += 1
                if self._shown[code] <= EXAMPLES:
                    self._notes["examples"].append([code, self.rows + row, example])
            self._notes["tally"] = merged(self._notes["tally"], each.tally)
            self._batches.append(replace(each, data=b""))
            self.rows += len(each.table)
            self.text_bytes += int(each.table["size"].sum())

    def close(self, following: Position | None) -> None:
        """Finish the part. `following` is where the next part of its unit begins, if there is one."""
        table = np.concatenate([np.empty(0, ROW), *(each.table for each in self._batches)], dtype=ROW)
        found = np.concatenate([np.empty(0, np.int64), *(each.found for each in self._batches)])
        arrays = {"table": table, "found": np.unique(found), "notes": json.dumps(self._notes).encode()}
        if keys := [each.keys for each in self._batches if each.keys]:
            hashes, bands, sketches = map(np.concatenate, zip(*keys, strict=True))
            table["first_copy"] = first = first_copies(hashes)
            # Only these rows are sorted: those that are compared, less the part's own copies.
            distinct = np.flatnonzero((first == np.arange(self.rows)) & hashes.any(axis=1))
            arrays |= {"distinct": distinct, "hashes": hashes[distinct], "sketches": sketches}
            arrays |= {f"band-{band}": values[distinct] for band, values in enumerate(bands.T)}
        self._part.add(**arrays)
        self._part.close(rows=self.rows, following=following)


@dataclass(frozen=True)
class ScannedPart:
    stage: Stage
    entry: FileEntry
    number: int
    start: int
    """The number of its first row, counted through the whole source."""
    rows: int

    def array(self, name: str, dtype: DTypeLike = np.uint64) -> Array:
        """Read one of the arrays that `ScanWriter.close` stored. Keys that a part lacks are empty."""
        batch = read_part(self.stage, self.entry)[-1]
        return batch.array(name, dtype).read() if name in batch.places else np.empty(0, dtype)

    def notes(self) -> dict[str, Any]:
        return dict(json.loads(self.array("notes", np.uint8).tobytes()))

    def passed_rows(self) -> Iterator[tuple[pa.Table, str]]:
        """Yield the rows that passed the screen, with the name of their text column."""
        self.array("sketches", np.uint8)  # `Lookup` cannot check what it reads, so every byte is checked here
        for batch in read_part(self.stage, self.entry)[:-1]:
            text_column, records = batch.data
            table = pa.ipc.open_stream(pa.py_buffer(batch.array("rows").read())).read_all()
            columns, texts = table.remove_column(table.num_columns - 1), table.columns[-1].chunk(0)
            yield columns if records else with_texts(columns, text_column, texts), text_column

    @functools.cached_property
    def offsets(self) -> tuple[int, int]:
        """Where the table and the sketches lie in the file."""
        batch = read_part(self.stage, self.entry)[-1]
        return batch.array("table").offset, batch.array("sketches").offset

    @property
    def decisions_name(self) -> str:
        return f"decisions-{self.number}"

    def store_decisions(self, decisions: Array) -> None:
        part = PartWriter(self.stage, self.decisions_name)
        part.add(decisions=decisions)
        part.close(checksum=checksum([decisions.view(np.uint8)]))

    def decisions(self) -> Array:
        return stored_array(self.stage, self.decisions_name, "decisions", DECISION).read()


def stored_array(stage: Stage, part: str, name: str, dtype: DTypeLike) -> StoredArray:
    """Find an array in a part of an earlier phase."""
    if (entry := stage.finished(part)) is None:
        raise Damaged
    return next(batch for batch in read_part(stage, entry) if name in batch.places).array(name, dtype)


class ScannedParts(list[ScannedPart]):
    """All parts of a complete scan, in source order."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.bounds = stage, [0]
        for entry in stage.unit_files:
            if entry.info and entry.path.startswith(_PREFIX):
                self.append(ScannedPart(stage, entry, len(self), self.bounds[-1], entry.info["rows"]))
                self.bounds.append(self.bounds[-1] + entry.info["rows"])
        self.rows = self.bounds[-1]

    def holding(self, row: int) -> ScannedPart:
        return self[bisect.bisect_right(self.bounds, row) - 1]


class Lookup:
    """Reads what is stored of single rows. These reads are too small for a part's checksums to cover."""

    def __init__(self, parts: ScannedParts) -> None:
        self._parts, self._descriptors = parts, dict[str, int]()

    def text(self, row: int, limit: int | None = None) -> bytes:
        part = self._parts.holding(row)
        name, table = part.entry.path, part.offsets[0]
        start, size = struct.unpack("<QI", self._read(name, table + (row - part.start) * ROW.itemsize, 12))
        if start + size > table:
            raise Damaged
        text = self._read(name, start, min(size, limit or size))
        try:
            _ = limit or text.isascii() or text.decode()  # the kernels trust their input
        except UnicodeDecodeError:
            raise Damaged from None
        return text

    def sketch(self, row: int) -> bytes:
        part = self._parts.holding(row)
        return self._read(part.entry.path, part.offsets[1] + (row - part.start) * HASHES, HASHES)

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
