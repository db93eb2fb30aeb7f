"""Summary figures, warnings and report tables about the dataset that a job read."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NotRequired, Protocol, TypedDict

from prep.core.errors import InputError
from prep.core.quantities import count_of
from prep.core.secrets import redact
from prep.core.sections import Figures, Table
from prep.core.untrusted import printable, some
from prep.engine.manifest import Manifest
from prep.text.batch import Batch, Fault
from prep.text.source import SourceFile


class BadRowStats(TypedDict):
    file: str
    row: int
    line: int | None
    cause: str


class ListedStats(TypedDict):
    bad_rows: list[BadRowStats]
    other_records: NotRequired[dict[str, int]]
    """By kind, the records of a crawl that are no pages."""


class ColumnStats(TypedDict):
    """The column that prep chose. `ColumnChoice` describes the fields."""

    name: str
    why: str
    title_rows: int
    header_inferred: bool


class PathStats(TypedDict):
    count: int
    first: list[str]


class SourceStats(TypedDict):
    hubs: list[dict[str, str]]
    """The name, config and split of each hub dataset."""
    excluded: NotRequired[PathStats]
    skipped: NotRequired[PathStats]
    """What is known not to matter, such as READMEs, checksums, and the source of a cleaned corpus."""
    linked: NotRequired[PathStats]
    """Files that were not read again, because a second name or a link leads to them."""
    column: NotRequired[ColumnStats]


if TYPE_CHECKING:
    from prep.core.arrays import Array

log = logging.getLogger(__name__)

FILTERED = -1
"""Used as the size of a row that `where` drops."""
LISTED_BAD_ROWS = 100
_LOGGED_BAD_ROWS = 10


@dataclass(frozen=True)
class RowSpan:
    """Consecutive rows of one file."""

    file: int
    rows: int
    lines: int
    source_bytes: int
    faults: tuple[Fault, ...] = ()
    other_records: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, file: int, batch: Batch) -> "RowSpan":
        return cls(file, len(batch.texts), batch.lines, batch.source_bytes, batch.faults, batch.other_records)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "RowSpan":
        own = {each.name: stored[each.name] for each in fields(cls)}
        own["faults"] = tuple(Fault(**fault) for fault in own["faults"])
        return cls(**own)


@dataclass
class RowCounts:
    """How far a job has read, and the rows that gave no output. Checkpoints store these fields."""

    file: int = 0
    file_rows: int = 0
    file_lines: int = 0
    source_bytes: int = 0
    empty: int = 0
    filtered: int = 0
    bad: int = 0
    bad_rows: list[BadRowStats] = field(default_factory=list)
    other_records: dict[str, int] = field(default_factory=dict)

    def add(
        self,
        spans: Sequence[RowSpan],
        sizes: "Array",
        read: int,
        files: Sequence[SourceFile],
        skip_bad: bool,
        warn: bool = True,
    ) -> None:
        """Count the first `read` rows of these spans. A size of 0 marks an empty or bad row.

        A bad row raises, unless `skip_bad`, and leaves the counts unchanged.
        """
        file, rows, lines = self.file, self.file_rows, self.file_lines
        start, found = 0, list[BadRowStats]()
        for span in spans:
            if span.file != file:
                file, rows, lines = span.file, 0, 0
            for fault in span.faults:
                if start + fault.row < read:
                    line = None if fault.line is None else lines + fault.line + 1
                    path = redact(files[file].path)
                    found.append({"file": path, "row": rows + fault.row, "line": line, "cause": fault.cause})
            start, rows, lines = start + span.rows, rows + span.rows, lines + span.lines
        if found and not skip_bad:
            raise InputError(
                f"{describe_bad_row(found[0])}\nThe work so far is kept. "
                "Fix the file, or pass on_error=skip to count and list bad rows instead."
            )
        for bad_row in found[: max(0, _LOGGED_BAD_ROWS - self.bad)] if warn else ():
            log.warning("Skipping %s", describe_bad_row(bad_row))
        self.file, self.file_rows, self.file_lines = file, rows, lines
        self.source_bytes += sum(span.source_bytes for span in spans)
        self.filtered += int((sizes[:read] == FILTERED).sum())
        self.empty += int((sizes[:read] == 0).sum()) - len(found)
        self.bad += len(found)
        self.bad_rows += found[: LISTED_BAD_ROWS - len(self.bad_rows)]
        for span in (span for span in spans if span.other_records):
            self.other_records = dict(Counter(self.other_records) + Counter(span.other_records))

    def listed(self) -> "ListedStats":
        found: ListedStats = {"bad_rows": self.bad_rows}
        if self.other_records:
            found["other_records"] = dict(sorted(self.other_records.items()))
        return found

    def unwritten(self) -> dict[str, int]:
        return {"empty": self.empty, "filtered": self.filtered, "bad": self.bad}


def describe_bad_row(bad_row: BadRowStats) -> str:
    line = "" if bad_row["line"] is None else f" (line {bad_row['line']})"
    return f"{printable(bad_row['file'])}, row {bad_row['row']}{line}: {bad_row['cause']}"


_REASONS = {
    "text": "",
    "chat": ", which holds chats",
    "only": ", the only string column",
    "recorded": ", as written by prep",
}


def source_figures(stats: Mapping[str, Any]) -> Figures:
    """Describe what prep chose to read and what it left out."""
    source, found = stats.get("source", {}), {}
    if hubs := source.get("hubs"):
        found["dataset"] = "; ".join(f"{h['name']}, config {h['config']}, split {h['split']}" for h in hubs)
    if column := source.get("column"):
        titles = f"; skipped {count_of(column['title_rows'], 'row')} above the header" * bool(
            column["title_rows"]
        )
        found["column"] = printable(column["name"]) + _REASONS[column["why"]] + titles
    for label, name in ("excluded", "excluded"), ("passed over", "skipped"), ("not read again", "linked"):
        if listed := source.get(name):
            more = listed["count"] - len(listed["first"])
            found[label] = some(listed["first"]) + f" and {more:,} more" * bool(more)
    if others := Counter[str](stats.get("other_records", {})).most_common():
        found["other records"] = ", ".join(f"{count:,} {printable(kind)}" for kind, count in others)
    return found


def source_warnings(manifest: Manifest) -> Iterator[str]:
    """Yield warnings about the dataset's files and rows."""
    rows, column = manifest.stats["rows"], manifest.stats.get("source", {}).get("column")
    if column and column["header_inferred"]:
        yield (
            f"The first row of the CSV, '{printable(column['name'])}', was taken for its header. "
            "If it is a text, add the header `text` above it."
        )
    if rows["bad"]:
        yield f"Skipped {count_of(rows['bad'], 'bad row')}. A row may be a whole file. See {manifest.path}."
    if 2 * rows["empty"] > rows["read"] - rows["filtered"]:
        yield f"{rows['empty']:,} of {rows['read']:,} rows are empty. Check dataset.column."


def rows_figure(stats: Mapping[str, Any]) -> str:
    return ", ".join(f"{count:,} {what.replace('_', ' ')}" for what, count in stats["rows"].items() if count)


def bad_rows(stats: Mapping[str, Any]) -> list[Table]:
    if not (listed := stats.get("bad_rows")):
        return []
    columns = ["file", "row", "line", "cause"]
    note = f"The first {len(listed):,} of {stats['rows']['bad']:,}. Rows count from 0 in their file."
    return [Table("Bad rows", columns, [[row[name] for name in columns] for row in listed], note)]


class SkipsRows(Protocol):
    @property
    def on_error(self) -> str: ...


def refuse_skipped_rows(settings: SkipsRows, manifest: Manifest) -> None:
    """Raise if the artifact was made by skipping bad rows, and these settings do not allow that."""
    if settings.on_error == "stop" and (bad := manifest.stats["rows"]["bad"]):
        raise InputError(
            f"The source has {count_of(bad, 'bad row')}, listed in {manifest.path}.\nPass on_error=skip to accept that."
        )
