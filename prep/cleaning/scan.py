"""The first phase: reads the source once, screens its rows on every core, and stores them as parts.

A unit joins consecutive units of the source, and gives one part or, if it is large, several. A part has a batch
for each `Screened` with rows that passed, and a last one whose arrays describe all its rows.
"""

import base64
import functools
import itertools
import json
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from prep.cleaning.direct import DirectFiles, read_back
from prep.cleaning.minhash import HASHES, first_copies
from prep.cleaning.screen import EXAMPLES, ROW, Screen, Screened, passed_schema, passed_table
from prep.cleaning.tally import merged
from prep.core.arrays import Array
from prep.core.errors import InputError, PrepError
from prep.core.memory import keep_freed_blocks, release_memory
from prep.core.progress import Progress
from prep.core.threads import ordered_map
from prep.engine.manifest import FileEntry, digest
from prep.engine.parts import PartWriter, StoredBatch, read_part
from prep.engine.phases import Map, OrderedUnit, Position, Unit
from prep.engine.schedule import LARGE_RESULT
from prep.engine.stage import Stage
from prep.text.batch import Batch
from prep.text.corpus import Corpus, RowPosition, Rows, read_units
from prep.text.report import RowCounts, RowSpan

UNIT_BYTES = 32 << 20
"""As the source stores them."""
PART_BYTES, PART_ROWS = 128 << 20, 1 << 16
_PREFIX = "scanned"
_TRIED_ROWS = 100

SourceUnits = Callable[[Position], Iterable[OrderedUnit[Rows]]]


class _Rest(NamedTuple):
    """What is left to do of a unit."""

    source_units: list[OrderedUnit[Rows]]
    names: Iterator[str]
    """Of its next parts."""
    start: Position
    bytes_before: int
    direct: DirectFiles | None


def scan_map(
    stage: Stage,
    screen: Screen,
    source_units: SourceUnits,
    skip_bad: bool,
    prefix: str = _PREFIX,
    direct: bool = False,
) -> Map[_Rest]:
    """With `direct`, the rows that pass go into kept files and not into the parts."""
    count, most = None, 1 + screen.corpus.size // UNIT_BYTES

    def unit(number: int, own: list[OrderedUnit[Rows]], bytes_before: int) -> Unit[_Rest]:
        done, kept, start = _stored(stage, key := f"{prefix}-{number}")
        names = map(_part_name, itertools.repeat(key), itertools.count(len(done)))
        # How many parts a unit gives is known only at its end. Until then it names the next one, which it lacks.
        following = _part_name(key, len(done))
        lacking = [] if start is None else [*_kept_files(stage.finished(following)), following]
        stem, chats = f"kept/{file_stem(number, most)}", screen.corpus.options.chats
        writer = DirectFiles(stage, stem, len(kept), chats) if direct else None
        rest = _Rest(own, names, start or Position(), bytes_before, writer)
        return Unit(key, rest, [*kept, *done, *lacking], own and (number, bytes_before, own[0].position))

    def seek(bookmark: tuple[int, int, Position]) -> Iterator[Unit[_Rest]]:
        nonlocal count
        number, size, position = bookmark
        with screen.concealing():
            for own in _grouped(source_units(position)):
                yield unit(number, own, size)
                number, size = number + 1, size + sum(each.source_bytes for each in own)
        count = number

    def units() -> Iterator[Unit[_Rest]]:
        # Listing the source opens every file, so it is not done again once all are scanned.
        if count is not None and all(_stored(stage, f"{prefix}-{n}")[2] is None for n in range(count)):
            return (unit(number, [], 0) for number in range(count))
        return seek((0, 0, Position()))

    def run(stage: Stage, rests: Iterator[_Rest]) -> None:
        keep_freed_blocks()
        with screen.concealing(), Progress("Reading", screen.corpus.size) as progress:
            first = list(itertools.islice(rests, 1))
            if first and not first[0].bytes_before:
                _try_later_sources(screen, skip_bad)
            rests = itertools.chain(first, rests)
            rests, workers = _reporting_gaps(rests, progress), stage.job.workers
            if not direct:
                _scan(stage, screen, rests, skip_bad, workers, progress)
                release_memory()
                return
            # One thread compresses a unit's rows, so several units run at once, and share the workers.
            threads = min(workers, most)

            def scan(rest: _Rest) -> None:
                assert rest.direct
                with rest.direct.open:
                    _scan(stage, screen, iter([rest]), skip_bad, -(-workers // threads), progress)

            deque(ordered_map(scan, rests, threads, 2, stage.stopping), 0)
            stage.stopping.clear()

    return Map(units, run_many=run, seek=seek, label="Reading")


def _try_later_sources(screen: Screen, skip_bad: bool) -> None:
    """Screen the first rows of each named source, so that a wrong key stops the job before hours of the others."""
    for index, (earlier, file) in enumerate(itertools.pairwise(screen.corpus.files), 1):
        if file.source_name == earlier.source_name:
            continue
        with closing(screen.corpus.read(1, RowPosition(index), index + 1, demand=0)) as batches:
            batch = next(batches, None)
        if not isinstance(batch, Batch):
            continue
        if batch.faults and not skip_bad:
            _refuse_bad_row(screen.corpus, index, batch.faults[0].cause, 1)
        try:
            screen([(index, batch.take(range(min(_TRIED_ROWS, len(batch.texts)))))])
        except PrepError as error:
            error.args = (f"sources.{file.source_name}: {error}",)
            raise


def file_stem(number: int, count: int) -> str:
    return f"part-{number:0{max(5, len(str(count)))}d}"


def _reporting_gaps(rests: Iterator[_Rest], progress: Progress) -> Iterator[_Rest]:
    reached = 0
    for rest in rests:
        progress.advance(rest.bytes_before - reached)  # done earlier, or elsewhere
        reached = rest.bytes_before + sum(unit.source_bytes for unit in rest.source_units)
        yield rest


def _grouped(source_units: Iterable[OrderedUnit[Rows]]) -> Iterator[list[OrderedUnit[Rows]]]:
    group, size = [], 0
    for unit in source_units:
        group.append(unit)
        if (size := size + unit.source_bytes) >= UNIT_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _stored(stage: Stage, unit: str) -> tuple[list[str], list[str], Position | None]:
    """Return the names of a unit's first intact parts and of their kept files, and where to go on, if anywhere."""
    done, kept, start = list[str](), list[str](), Position()
    while (entry := stage.finished(_part_name(unit, len(done)))) and entry.info:
        if not all(map(stage.finished, _kept_files(entry))):
            break
        done.append(entry.path)
        kept += _kept_files(entry)
        if entry.info["following"] is None:
            return done, kept, None
        start = Position(*entry.info["following"])
    return done, kept, start


def _kept_files(part: FileEntry | None) -> list[str]:
    return list(part.info.get("kept", ())) if part and part.info else []


def _scan(
    stage: Stage, screen: Screen, rests: Iterator[_Rest], skip_bad: bool, workers: int, progress: Progress
) -> None:
    """Read units as one stream, so that no thread waits at the end of one."""
    begun, writer, previous = deque[_Rest](), None, Position()

    def unread() -> Iterator[OrderedUnit[Rows]]:
        for rest in rests:
            begun.append(rest)
            for unit in (unit for unit in rest.source_units if unit.position[:2] >= rest.start[:2]):
                yield unit.after(rest.start.batch) if unit.position[:2] == rest.start[:2] else unit

    def end_unit() -> None:
        nonlocal writer
        rest = begun.popleft()
        (writer or ScanWriter(stage, next(rest.names), rest.direct)).close(None)
        writer = None

    with closing(read_units(unread(), screen, workers, lambda: None, _size_of)) as results:
        for position, (spans, batches) in results:
            if stage.stopping.is_set():
                raise CancelledError
            while position[:2] > begun[0].source_units[-1].position[:2]:
                end_unit()
            if writer and (writer.text_bytes >= PART_BYTES or writer.rows >= PART_ROWS):
                writer.close(previous)
                writer = None
            if not skip_bad and (bad := next((span for span in spans if span["faults"]), None)):
                _refuse_bad_row(screen.corpus, bad["file"], bad["faults"][0]["cause"], workers)
            writer, previous = writer or ScanWriter(stage, next(begun[0].names), begun[0].direct), position
            writer.add(spans, batches)
            is_large = _size_of((spans, batches)) > LARGE_RESULT
            batches.clear()  # the schedule still refers to the list while it reads on
            if is_large:
                release_memory()
            progress.advance(sum(span["source_bytes"] for span in spans))
    while begun:
        end_unit()


def _size_of(result: tuple[Any, list[Screened]]) -> int:
    """Return the bytes of a result. Only one document can make it count as large, and not many small ones."""
    sizes = np.concatenate([np.empty(0, np.uint32), *(each.table["size"] for each in result[1])])
    return max(int(sizes.max(initial=0)), min(LARGE_RESULT, int(sizes.sum()) + len(sizes)))


def _refuse_bad_row(corpus: Corpus, file: int, cause: str, workers: int) -> None:
    """Read a file from its start to name its first bad row, since the rows before may have been read elsewhere."""
    counts = RowCounts()
    with closing(corpus.read(workers, RowPosition(file), file + 1)) as batches:
        for batch in (each for each in batches if isinstance(each, Batch)):
            span = RowSpan.of(file, batch)
            counts.add([span], np.empty(0), span.rows, corpus.files, skip_bad=False)
    raise InputError(f"{corpus.files[file].name}: {cause}")


_WINDOW, _WINDOWS = 4 << 20, 40
"""What is fetched at once of the texts in an object store, and how many such ranges are kept: a whole part's."""
PROFILE = np.dtype([("row", "<i8"), ("text_at", "<u8"), ("text_size", "<u4"), ("sketch", f"V{HASHES}")])
"""What another part needs of a row, to estimate a similarity and to ask for its text."""


def _part_name(unit: str, number: int) -> str:
    return f"{unit}-{number}"


class ScanWriter:
    def __init__(self, stage: Stage, name: str, direct: DirectFiles | None) -> None:
        self.rows, self.text_bytes, self._direct = 0, 0, direct
        self._part, self._batches, self._shown = PartWriter(stage, name), list[Screened](), Counter[int]()
        self._notes: dict[str, Any] = {"spans": [], "schemas": {}, "examples": [], "tally": {}}

    def add(self, spans: list[dict[str, Any]], batches: list[Screened]) -> None:
        self._notes["spans"] += spans
        if self._direct:
            self._direct.add(spans, batches)
        for each in batches:
            each.table["text_at"] += self._part.size
            if len(each.data):
                if not self._direct:
                    self._part.add([each.text_column, each.records], rows=each.data)
                serialised = passed_schema(each.data).serialize()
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
            keyed = np.column_stack([hashes[distinct], distinct.astype(np.uint64)])
            arrays |= {"hashes": keyed, "bands": bands[distinct], "sketches": sketches}
        self._part.add(**arrays)
        self._part.close(
            rows=self.rows,
            following=following,
            spans=_joined(self._notes["spans"]),
            bad=sum(len(span["faults"]) for span in self._notes["spans"]),
            schemas=digest(list(self._notes["schemas"])),
            largest=int(table["size"].max(initial=0)),
            **(self._direct.end_part() if self._direct else {}),
        )


def _joined(spans: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Join the spans that continue each other, and leave out their faults, so that they fit in the journal."""
    joined = list[dict[str, Any]]()
    for span in spans:
        last = joined[-1] if joined and joined[-1]["file"] == span["file"] else None
        if last and (span["first_row"] is None or span["first_row"] - last["rows"] == last["first_row"]):
            last.update({name: last[name] + span[name] for name in ("rows", "lines", "source_bytes")})
            last["other_records"] = dict(Counter(last["other_records"]) + Counter(span["other_records"]))
        else:
            joined.append(span | {"faults": []})
    return joined


@dataclass(frozen=True)
class ScannedPart:
    stage: Stage
    entry: FileEntry
    number: int
    start: int
    """The number of its first row, counted through the whole source."""
    rows: int

    @functools.cached_property
    def _described(self) -> StoredBatch:
        return read_part(self.stage, self.entry)[-1]

    def array(self, name: str, dtype: DTypeLike = np.uint64) -> Array:
        """Read one of the arrays that `ScanWriter.close` stored. Keys that a part lacks are empty."""
        batch = self._described
        return batch.array(name, dtype).read() if name in batch.places else np.empty(0, dtype)

    def notes(self) -> dict[str, Any]:
        return dict(json.loads(self.array("notes", np.uint8).tobytes()))

    def hashes(self) -> Array:
        """Return the two halves of the hash and the number of each row that is compared, less the part's own copies."""
        return self.array("hashes").reshape(-1, 3) + np.array([0, 0, self.start], np.uint64)

    def bands(self) -> Array:
        """Return the keys of the bands of those rows, one row after another."""
        return self.array("bands")

    def profiles(self) -> Array:
        table, found = self.array("table", ROW), np.zeros(self.rows, PROFILE)
        found["row"], found["sketch"] = (
            self.start + np.arange(self.rows),
            self.array("sketches", f"V{HASHES}"),
        )
        found["text_at"], found["text_size"] = table["text_at"], table["text_size"]
        return found

    def passed_rows(self) -> Iterator[tuple[pa.Table, str]]:
        """Yield the rows that passed the screen, with the name of their text column."""
        yield from read_back(self.stage, self.kept_files)
        for batch in read_part(self.stage, self.entry)[:-1]:
            yield passed_table(batch.array("rows").read(), *batch.data), batch.data[0]

    @property
    def has_huge_document(self) -> bool:
        return bool((self.entry.info or {})["largest"] > LARGE_RESULT)

    @property
    def kept_files(self) -> list[str]:
        """List the files that hold its rows, if those were written directly."""
        return _kept_files(self.entry)

    def text(self, row: int, limit: int) -> bytes:
        """Read the beginning of one row's text."""
        [own] = self._described.array("table", ROW)[row - self.start :][:1].read()
        return self.text_reader()(int(own["text_at"]), min(limit, int(own["text_size"])))

    def text_reader(self) -> Callable[[int, int], bytes]:
        """Return a function that reads a text, given its offset and size. `passed_rows` checks these bytes later."""
        whole = StoredBatch(self.stage, self.entry.path, None, {"all": (0, self.entry.bytes)}).array("all")

        @functools.lru_cache(_WINDOWS)
        def window(start: int) -> memoryview:
            return memoryview(whole.read_unchecked(start, min(_WINDOW, len(whole) - start)))

        def read(at: int, size: int) -> bytes:
            if not self.stage.job.url or size >= _WINDOW:
                return whole.read_unchecked(at, size)
            starts = range(at - at % _WINDOW, at + size, _WINDOW)
            return b"".join(window(start)[max(0, at - start) : at + size - start] for start in starts)

        return read


def stored_batch(stage: Stage, part: str) -> StoredBatch:
    """Open the only batch of a part of an earlier phase."""
    return read_part(stage, stage.required(part))[0]


class ScannedParts(list[ScannedPart]):
    """Parts in source order. They and their rows are numbered through."""

    def __init__(self, stage: Stage, parts: Iterable[ScannedPart]) -> None:
        self.stage, self.rows = stage, 0
        for part in parts:
            self.append(replace(part, number=len(self), start=self.rows))
            self.rows += part.rows
        self._starts = np.array([part.start for part in self], np.int64)

    def numbers_of(self, rows: Array) -> Array:
        """Return the number of the part that holds each row."""
        return np.searchsorted(self._starts, rows.astype(np.int64), "right") - 1

    def text(self, row: int, limit: int) -> bytes:
        return self[int(self.numbers_of(np.array([row]))[0])].text(row, limit)


def scanned_parts(stage: Stage, prefix: str = _PREFIX) -> ScannedParts:
    """List all parts of a complete scan."""
    entries = ((entry, entry.info) for entry in stage.unit_files if entry.path.startswith(f"{prefix}-"))
    return ScannedParts(
        stage, (ScannedPart(stage, entry, 0, 0, info["rows"]) for entry, info in entries if info)
    )
