"""The last phase: writes each part's kept rows, and the record of its removed ones."""

import base64
import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from prep.cleaning.by_source import SourceRows
from prep.cleaning.contamination.index import CONTAMINATION
from prep.cleaning.decisions import Decisions, duplicates_in
from prep.cleaning.earlier import INDEX
from prep.cleaning.output_index import write_index, write_sources
from prep.cleaning.scan import ScannedPart, ScannedParts, file_stem
from prep.cleaning.schema import KeptColumns, kept_columns
from prep.cleaning.screen import PASSED, ROW, Screen
from prep.cleaning.steps import rows_of
from prep.core.arrays import Array
from prep.core.memory import release_memory
from prep.core.secrets import redact
from prep.core.untrusted import printable
from prep.engine.manifest import FileEntry
from prep.engine.phases import Map, Unit
from prep.engine.stage import Stage
from prep.stores.files import without_query
from prep.text.arrow import as_arrow, string_array
from prep.text.batch import SOURCE_NAME
from prep.text.corpus import Corpus
from prep.text.report import LISTED_BAD_ROWS, RowCounts, RowSpan
from prep.text.writer import ParquetWriter, write_empty


@dataclass(frozen=True)
class SourceSurvey:
    """Where each row came from, which rows were bad, and which columns there are."""

    names: list[str]
    """Of the source's files, from the folder that they share, so that moving them changes no byte."""
    stretches: Array
    """For each stretch of consecutive rows of one file: its first row in the source, the file, and its row there."""
    reading: RowCounts
    columns: KeptColumns
    sources: SourceRows

    @property
    def removed_schema(self) -> pa.Schema:
        named = [(name, pa.string()) for name in (SOURCE_NAME, f"kept_{SOURCE_NAME}") if self.sources.names]
        return pa.schema([*REMOVED, *named])

    def origins(self, rows: Array) -> Array:
        """Return the file's index and the row in that file, for each of these rows of the source."""
        start, file, first = self.stretches[np.searchsorted(self.stretches[:, 0], rows, "right") - 1].T
        return np.column_stack([file, first + rows - start])

    def place(self, row: int) -> str:
        [[file, file_row]] = self.origins(np.array([row])).tolist()
        return f"{self.names[file]}, row {file_row:,}"


def take_survey(parts: ScannedParts, corpus: Corpus, skip_bad: bool, warn: bool = True) -> SourceSurvey:
    """Survey the parts from the journal. Only those with new columns or with the first bad rows are read.

    Raise at a bad row, unless `skip_bad`: an earlier attempt may have skipped it.
    """
    reading, schemas, stretches = RowCounts(), dict[str, None](), list[tuple[int, int, int]]()
    row, following, seen = 0, (-1, 0), set[str]()
    for part in parts:
        info = part.entry.info or {}
        if info["schemas"] not in seen:
            seen.add(info["schemas"])
            schemas |= dict.fromkeys(part.notes()["schemas"])
        is_listed = info["bad"] and reading.bad < LISTED_BAD_ROWS
        reading.bad += 0 if is_listed else info["bad"]
        for each in (part.notes() if is_listed else info)["spans"]:
            file, rows, first, span = each["file"], each["rows"], each["first_row"], RowSpan.from_json(each)
            reading.add([span], np.zeros(len(span.faults)), rows, corpus.files, skip_bad, warn)
            if first is None:
                first = following[1] if file == following[0] else 0
            if (file, first) != following:
                stretches.append((row, file, first))
            row, following = row + rows, (file, first + rows)
    columns = kept_columns(list(map(_schema, schemas)), corpus.options.chats)
    table = np.array(stretches, np.int64).reshape(-1, 3)
    return SourceSurvey(_names(corpus), table, reading, columns, SourceRows.of(corpus.files, table))


def _schema(stored: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored)))


def _names(corpus: Corpus) -> list[str]:
    paths = [without_query(redact(file.path)) if file.is_remote else file.path for file in corpus.files]
    folder = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
    return [printable(path[folder:]) for path in paths]


REMOVED = pa.schema(
    {
        "row": pa.int64(),
        "reason": pa.string(),
        "rule": pa.string(),
        "file": pa.string(),
        "file_row": pa.int64(),
        "kept_row": pa.int64(),
        "kept_file": pa.string(),
        "kept_file_row": pa.int64(),
        "similarity": pa.float32(),
        "benchmark": pa.string(),
        "item": pa.int64(),
        "coverage": pa.float32(),
    }
)


def write_map(
    parts: ScannedParts, screen: Screen, survey: Callable[[], SourceSurvey], decisions: Decisions
) -> Map[ScannedPart]:
    large = threading.Lock()

    def units(first: int = 0) -> Iterator[Unit[ScannedPart]]:
        for part in map(parts.__getitem__, range(first, len(parts))):
            # Damage to a part may have led to wrong decisions. If those that replace them differ, so does the key.
            yield Unit(f"write {part.number} {decisions.checksum(part)}", part, bookmark=part.number)

    def write(stage: Stage, part: ScannedPart) -> None:
        # Writing a document takes several times its size, so huge ones take turns.
        with large if part.has_huge_document else contextlib.nullcontext():
            _write_part(stage, file_stem(part.number, len(parts)), part, screen, survey(), decisions)
            if part.has_huge_document:
                release_memory()

    return Map(units, write, total=len(parts), label="Writing", seek=units)


def written_files(parts: ScannedParts, survey: SourceSurvey) -> list[FileEntry]:
    """List the units' files. A folder without rows gets an empty file, so that its glob still loads."""
    stage, files = parts.stage, list[FileEntry]()
    written = {entry.path: entry for entry in stage.unit_files}
    for part in parts:
        if part.kept_files and f"{_stem_in_place_of(part)}-00000.parquet" in written:
            for name in part.kept_files:
                del written[name]
    for folder, columns in ("removed", survey.removed_schema), ("kept", survey.columns.schema):
        found = [written[name] for name in sorted(written) if name.startswith(f"{folder}/")]
        files += found or [write_empty(stage, f"{folder}/part-00000", columns, documents=folder == "kept")]
    return files


def _stem_in_place_of(part: ScannedPart) -> str:
    """Name the files that replace a part's directly written ones."""
    return part.kept_files[0].removesuffix(".parquet")


def _stays_as_written(part: ScannedPart, common: KeptColumns) -> bool:
    own = (kept_columns([_schema(each)], common.chats).schema for each in part.notes()["schemas"])
    return (part.entry.info or {})["placed"] and all(each.equals(common.schema, True) for each in own)


def index_files(stage: Stage, survey: SourceSurvey) -> list[FileEntry]:
    found = [entry for entry in stage.unit_files if entry.path.startswith(f"{INDEX}/")]
    return [*found, write_sources(stage, survey.names, survey.stretches)]


def _write_part(
    stage: Stage, stem: str, part: ScannedPart, screen: Screen, survey: SourceSurvey, decisions: Decisions
) -> None:
    table, decided = part.array("table", ROW), decisions.of(part)
    duplicate, passed = duplicates_in(part, decided), np.flatnonzero(table["code"] == PASSED)
    if not part.kept_files:
        _write_kept(stage, f"kept/{stem}", part, survey, passed, duplicate)
    elif not _stays_as_written(part, survey.columns):
        _write_kept(stage, _stem_in_place_of(part), part, survey, passed, duplicate)
    with ParquetWriter(stage, f"removed/{stem}") as writer:
        writer.write_table(_record(part, screen, survey, table, decided))
    if screen.method:
        write_index(stage, stem, part, screen.method, decisions, passed[~duplicate[passed]])


def _write_kept(
    stage: Stage, stem: str, part: ScannedPart, survey: SourceSurvey, passed: Array, duplicate: Array
) -> None:
    common, done = survey.columns, 0
    with ParquetWriter(stage, stem, common.schema.metadata, statistics=not part.has_huge_document) as writer:
        for columns, text_column in part.passed_rows():
            rows, done = passed[done : done + len(columns)], done + len(columns)
            kept = np.flatnonzero(~duplicate[rows])
            columns = common.conformed(rows_of(columns, kept), text_column)
            writer.write_documents(columns, common.text, survey.origins(part.start + rows[kept]))
            del columns  # before the next batch is read, since it may be huge


def _record(
    part: ScannedPart, screen: Screen, survey: SourceSurvey, table: Array, decisions: Array
) -> pa.Table:
    duplicate = duplicates_in(part, decisions)
    removed = np.flatnonzero(duplicate | (table["code"] != PASSED))
    table, duplicate, rows = table[removed], duplicate[removed], part.start + removed
    reasons, rules = map(list, zip(*screen.reasons, strict=True))
    reasons[PASSED] = screen.method and screen.method.reason
    files, file_rows = survey.origins(rows).T
    columns = {
        "row": as_arrow(rows),
        "reason": _named(reasons, table["code"]),
        "rule": _named(rules, table["code"]),
        "file": _named(survey.names, files),
        "file_row": as_arrow(file_rows),
    }
    if screen.method:
        decisions = decisions[removed[duplicate]]
        files, file_rows = survey.origins(decisions["kept_row"]).T
        details = {
            "kept_file": _named(survey.names, files),
            "kept_file_row": as_arrow(file_rows),
            "similarity": as_arrow(decisions["similarity"]),
        }
        columns |= _spread(details, duplicate)
        is_own = duplicate.copy()  # a row of `dedup_against` has no number in this source
        is_own[duplicate] = decisions["kept_row"] >= 0
        own = decisions["kept_row"][is_own[duplicate]]
        columns |= _spread({"kept_row": as_arrow(own)}, is_own)
    if names := survey.sources.names:
        columns[SOURCE_NAME] = _named(names, survey.sources.numbers(rows))
        if screen.method:
            columns |= _spread({f"kept_{SOURCE_NAME}": _named(names, survey.sources.numbers(own))}, is_own)
    if screen.index:
        found = table[contaminated := table["code"] == screen.reasons.index((CONTAMINATION, None))]
        benchmarks, items = screen.index.locate(found["item"].astype(np.int64))
        details = {
            "benchmark": _named([each["name"] for each in screen.index.benchmarks], benchmarks),
            "item": as_arrow(items),
            "coverage": as_arrow(found["coverage"]),
        }
        columns |= _spread(details, contaminated)
    arrays = [
        columns.get(field.name, pa.nulls(len(rows))).cast(field.type) for field in survey.removed_schema
    ]
    return pa.Table.from_arrays(arrays, schema=survey.removed_schema)


def _named(names: Sequence[str | None], numbers: Array) -> pa.Array:
    used, places = np.unique(numbers, return_inverse=True)
    return string_array([names[number] for number in used.tolist()]).take(as_arrow(places))


def _spread(columns: dict[str, pa.Array], present: Array) -> dict[str, pa.Array]:
    """Place the columns' values in the rows that are `present`, and nulls in the others."""
    places = as_arrow(np.where(present, np.cumsum(present), 0))
    return {
        name: pa.concat_arrays([pa.nulls(1, each.type), each]).take(places) for name, each in columns.items()
    }
