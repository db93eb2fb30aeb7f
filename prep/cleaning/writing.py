"""The second pass: writes each part's kept rows, and the record of its removed ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from prep.cleaning.contamination.index import CONTAMINATION
from prep.cleaning.parts import Part, Parts
from prep.cleaning.screen import PASSED, Screen
from prep.cleaning.survey import Survey
from prep.core.arrays import Array
from prep.engine.manifest import FileEntry
from prep.engine.phases import Unit, Units
from prep.engine.stage import Stage
from prep.text.arrow import as_arrow, string_array, take_rows
from prep.text.writer import ParquetWriter, write_empty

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


def duplicates_in(part: Part, screen: Screen) -> Array:
    """Tell for each row of a part whether it is a duplicate."""
    if screen.method is None:
        return np.zeros(part.rows, bool)
    return np.asarray(part.decisions()["kept_row"] != part.start + np.arange(part.rows))


@dataclass(frozen=True)
class Writer:
    parts: Parts
    screen: Screen
    survey: Survey

    def units(self) -> Units[tuple[str, Part]]:
        digits = max(5, len(str(len(self.parts))))
        stems = [(f"part-{number:0{digits}d}", part) for number, part in enumerate(self.parts)]
        return Units(lambda: (Unit(each[0], each) for each in stems), self._write, total=len(stems))

    def all_files(self, stage: Stage) -> list[FileEntry]:
        """List the units' files. A folder without rows gets an empty file, so that its glob still loads."""
        files = []
        for folder, columns in ("removed", REMOVED), ("kept", self.survey.columns.schema):
            found = [entry for entry in stage.unit_files if entry.path.startswith(f"{folder}/")]
            files += found or [
                write_empty(stage, f"{folder}/part-00000", columns, documents=folder == "kept")
            ]
        return files

    def _write(self, stage: Stage, item: tuple[str, Part]) -> None:
        stem, part = item
        table, duplicate = part.table(), duplicates_in(part, self.screen)
        passed, done = np.flatnonzero(table["code"] == PASSED), 0
        common = self.survey.columns
        with ParquetWriter(stage, f"kept/{stem}", common.schema.metadata) as writer:
            for columns, text_column in part.passed_rows():
                rows, done = passed[done : done + len(columns)], done + len(columns)
                if len(kept := np.flatnonzero(~duplicate[rows])) < len(rows):
                    columns = take_rows(columns, as_arrow(kept))
                origins = self.survey.origins(part.start + rows[kept])
                writer.write_documents(common.conformed(columns, text_column), common.text, origins)
        with ParquetWriter(stage, f"removed/{stem}") as writer:
            writer.write_table(self._record(part, table, duplicate))

    def _record(self, part: Part, table: Array, duplicate: Array) -> pa.Table:
        removed = np.flatnonzero(duplicate | (table["code"] != PASSED))
        table, duplicate, rows = table[removed], duplicate[removed], part.start + removed
        screen, survey = self.screen, self.survey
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
            decisions = part.decisions()[removed[duplicate]]
            files, file_rows = survey.origins(decisions["kept_row"]).T
            details = {
                "kept_row": as_arrow(decisions["kept_row"]),
                "kept_file": _named(survey.names, files),
                "kept_file_row": as_arrow(file_rows),
                "similarity": as_arrow(decisions["similarity"]),
            }
            columns |= _spread(details, duplicate)
        if screen.index:
            found = table[contaminated := table["code"] == screen.reasons.index((CONTAMINATION, None))]
            benchmarks, items = screen.index.locate(found["item"].astype(np.int64))
            details = {
                "benchmark": _named([each["name"] for each in screen.index.benchmarks], benchmarks),
                "item": as_arrow(items),
                "coverage": as_arrow(found["coverage"]),
            }
            columns |= _spread(details, contaminated)
        arrays = [columns.get(field.name, pa.nulls(len(rows))).cast(field.type) for field in REMOVED]
        return pa.Table.from_arrays(arrays, schema=REMOVED)


def _named(names: Sequence[str | None], numbers: Array) -> pa.Array:
    used, places = np.unique(numbers, return_inverse=True)
    return string_array([names[number] for number in used.tolist()]).take(as_arrow(places))


def _spread(columns: dict[str, pa.Array], present: Array) -> dict[str, pa.Array]:
    """Place the columns' values in the rows that are `present`, and nulls in the others."""
    places = as_arrow(np.where(present, np.cumsum(present), 0))
    return {
        name: pa.concat_arrays([pa.nulls(1, each.type), each]).take(places) for name, each in columns.items()
    }
