"""Reads CSV and TSV. Arrow parses the frames that are well formed, and Python the others.

Arrow alone would read on past a quote that is never closed, and cannot say on which line a bad row is.
"""

import codecs
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pv

from prep.core.arrays import Array, arrow_bytes
from prep.core.untrusted import some
from prep.text import arrow
from prep.text.batch import Batch, FileUnit, LazyBatch, ReadOptions, UnreadableData, catching_unit
from prep.text.columns import NUMERALS, STRING, Column, choose
from prep.text.prefetch import HEAD
from prep.text.prose import normalise_name
from prep.text.readers import filters, framing
from prep.text.readers.framing import BadRow, ByteCounter, Content, unix_lines
from prep.text.records import as_record

_QUOTED = r'"(?:[^"]++|"")*+"'
_NUMBER = re.compile(r"\s*(?:[-+]?(?:\d[\d.,]*|\.\d+)(?:e[-+]?\d+)?|true|false)\s*", re.IGNORECASE)
_SEP_LINE = re.compile(rb'"?sep=([\t -~])"?[,;\t ]*\r?\n', re.IGNORECASE)
_SAMPLE = 100


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoting: bool = True
    spaced: bool = False
    """Whether spaces follow each separator, as they do in the header."""

    def breaks(self, data: bytes) -> tuple[Array, bool]:
        """Return the line breaks that end rows, and whether all quoting follows the standard."""
        breaks = framing.positions(data, b"\n")
        if not self.quoting or b'"' not in data:
            return breaks, True
        quotes, view = framing.positions(data, b'"'), np.frombuffer(data, np.uint8)
        opening, closing = quotes[::2], quotes[1::2]
        edges = list(f'{self.separator}\n"'.encode())
        if np.isin(view[opening[opening > 0] - 1], edges).all():
            well_formed = np.isin(view[closing[closing < len(view) - 1] + 1], [*edges, ord("\r")]).all()
            outside = np.searchsorted(quotes, breaks) % 2 == 0
            return breaks[outside], bool(well_formed) and len(opening) == len(closing)
        # A quote inside a bare field (5" disk) is text, so counting quotes is not enough.
        sep = re.escape(self.separator)
        field = rf'(?: *+{_QUOTED}|(?! *"))[^{sep}\n]*+'
        row = re.compile(rf"{field}(?:{sep}{field})*+\n".encode())
        ends = [0]
        while match := row.match(data, ends[-1]):
            ends.append(match.end())
        return np.array(ends[1:], np.int64) - 1, False

    def last_row(self, data: bytes) -> int:
        breaks, _ = self.breaks(data)
        return int(breaks[-1]) + 1 if len(breaks) else 0

    def fields(self, row: str) -> list[str]:
        row = row.removesuffix("\n").removesuffix("\r")
        if not self.quoting or '"' not in row:
            return [each.lstrip(" " * self.spaced) for each in row.split(self.separator)]
        sep = re.escape(self.separator)
        field = re.compile(rf'(?: *({_QUOTED}) *|(?! *")([^{sep}]*+))({sep}|\Z)')
        fields, position = [], 0
        while match := field.match(row, position):
            fields.append(
                match[1][1:-1].replace('""', '"') if match[1] else match[2].lstrip(" " * self.spaced)
            )
            if not match[3]:
                return fields
            position = match.end()
        raise BadRow(
            "a quoted field is never closed, or goes on after its closing quote, and may have swallowed "
            'later rows; write a quote inside quotes as ""'
        )


@dataclass(frozen=True)
class CsvHeader:
    dialect: Dialect
    columns: list[Column]
    rows: int
    """The rows up to and including the header, blank ones too."""
    titles: int
    """How many non-blank rows lie above the header."""

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]


def find_header(head: bytes, whole: bool, separator: str, wanted: str | None) -> CsvHeader | None:
    """Find the header in the start of a file. Return None if the file is blank."""
    declared = _SEP_LINE.match(head)
    separators = declared[1].decode() if declared else dict.fromkeys(separator + ",;\t|")
    tables = [_table(head, whole, separator) for separator in separators]
    for _, rows in tables if declared else ():
        rows[0] = []
    for dialect, rows in tables:
        if (index := _named_header(rows, normalise_name(wanted or "text"))) is not None:
            return _header(dialect, rows, index)
    if not head[declared.end() if declared else 0 :].strip():
        return None
    dialect, rows = max(tables, key=lambda table: _regularity(table[1]))
    width = _usual_width(rows)[0] if _regularity(rows) else 1
    index = next(
        (i for i, row in enumerate(rows) if len(row) >= width and _count(row) >= min(2, width)), None
    )
    index = next((i for i, row in enumerate(rows) if _count(row)), None) if index is None else index
    if index is None:
        raise UnreadableData("no header row can be read; check its quotes")
    names = rows[index]
    if any(len(name.split()) > 3 or len(name) > 64 or _NUMBER.fullmatch(name) for name in names):
        raise UnreadableData(
            f"its first row ({some(name[:40] for name in names)}) is not a header with '{wanted or 'text'}' "
            "in it; add a header, or set dataset.column"
        )
    return _header(dialect, rows, index)


def _table(head: bytes, whole: bool, separator: str) -> tuple[Dialect, list[list[str]]]:
    """Parse the first rows with one separator. A row that does not parse is returned empty."""
    for dialect in Dialect(separator), Dialect(separator, quoting=False):
        breaks, _ = dialect.breaks(head)
        offsets = framing.bounds(head, breaks)[: None if whole else len(breaks) + 1][: _SAMPLE + 1]
        rows: list[list[str]] = [[] for _ in offsets[1:]]
        for index in range(len(rows)):
            with suppress(BadRow):
                rows[index] = dialect.fields(
                    head[offsets[index] : offsets[index + 1]].decode(errors="replace")
                )
        # Many TSV writers never quote, and then a text may start with a quotation.
        if all(rows) or separator != "\t" or b'""' in head:
            break
    return dialect, rows


def _count(row: list[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def _named_header(rows: list[list[str]], name: str) -> int | None:
    """Return the first row that holds `name`, if the rows above it look like a title and not a table."""
    for index, row in enumerate(rows[:30]):
        if name not in map(normalise_name, row):
            continue
        above = max(map(_count, rows[:index]), default=0)
        if above < _count(row) or (index and not _count(rows[index - 1])):
            return index
        if len(row) == above == 1:
            raise UnreadableData(
                f"line {index + 1} may be the header or a text; remove the lines above the header"
            )
        break
    return None


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    return Counter(len(row) for row in rows if _count(row)).most_common(1)[0]


def _regularity(rows: list[list[str]]) -> int:
    """Count the rows that a separator splits into the most common number of fields."""
    if not any(map(_count, rows)):
        return 0
    width, count = _usual_width(rows)
    return count if width > 1 else 0


def _header(dialect: Dialect, rows: list[list[str]], index: int) -> CsvHeader:
    columns = []
    for i, name in enumerate(rows[index]):
        values = [row[i] for row in rows[index + 1 :] if i < len(row) and row[i].strip()]
        numeric = all(map(_NUMBER.fullmatch, values))
        columns.append(Column(name.strip(), NUMERALS if numeric and (values or not name.strip()) else STRING))
    spaced = {name[0] for name in rows[index][1:] if name.strip()} == {" "}
    return CsvHeader(
        replace(dialect, spaced=spaced), columns, index + 1, sum(map(bool, map(_count, rows[:index])))
    )


def csv_units(content: Content, options: ReadOptions, separator: str = ",") -> list[FileUnit]:
    # The header tells how rows end: a file with CR alone may still have LF inside its quotes.
    if re.match(rb"[^\r\n]*\r+[^\r\n]", content.head):
        content = replace(content, bare_cr=True)

    def batches() -> Iterator[LazyBatch]:
        header = find_header(*_head(content), separator, options.column)
        if header is None:
            return
        column, skip, counter = choose(header.columns, options, header.titles), header.rows, ByteCounter()
        for frame in framing.frames(unix_lines(content.text(counter)), header.dialect.last_row):
            yield partial(_decode, header, column, options, skip, frame, counter.take())
            if skip:
                skip = max(0, skip - len(header.dialect.breaks(frame)[0]))

    return [catching_unit(batches, content.file.size)]


def tsv_units(content: Content, options: ReadOptions) -> list[FileUnit]:
    return csv_units(content, options, "\t")


def _head(content: Content) -> tuple[bytes, bool]:
    """Return the start of the text, and whether that is all of it."""
    head = b""
    try:
        for block in unix_lines(content.text(ByteCounter(), HEAD)):
            head += block
            if len(head) >= 4 * HEAD:
                return head, False
    except UnreadableData:
        if b"\n" not in head.lstrip():
            raise
        return head, False
    return head, True


def _decode(
    header: CsvHeader, column: int, options: ReadOptions, skip: int, data: bytes, source_bytes: int
) -> Batch:
    breaks, well_formed = header.dialect.breaks(data)
    offsets, newlines = framing.bounds(data, breaks)[skip:], framing.positions(data, b"\n")
    if len(offsets) < 2:
        return Batch(arrow.string_array([]), source_bytes, (), len(newlines))
    rows = arrow.strings(data, offsets)
    # Spreadsheets write a blank line as bare separators.
    at = arrow.non_empty(pc.ascii_trim(rows, framing.SPACE + header.dialect.separator))
    rows = rows if len(at) == len(rows) else rows.take(at)
    names, where = header.names, options.where
    needed = sorted({column, *map(names.index, where.fields if where else ())})
    needed = list(range(len(names))) if options.all_columns else needed
    by_arrow = (
        well_formed and len(rows) and b"\r" not in data and not (options.chats or header.dialect.spaced)
    )
    if (cells := _by_arrow(header, needed, rows) if by_arrow else None) is not None:
        batch = Batch(cells[column], source_bytes, (), len(newlines))
    else:
        lines = np.searchsorted(newlines, offsets[at])
        parsed, faults = framing.row_by_row(framing.row_bytes(rows), partial(_fields, header, column), lines)
        cells = {
            i: arrow.string_array([row[i] if row and i < len(row) else None for row in parsed])
            for i in needed
        }
        batch = Batch(cells[column], source_bytes, faults, len(newlines))
        if options.chats:
            records = arrow.string_array(
                [_record(names, column, options, row) if row else None for row in parsed]
            )
            batch = replace(batch, texts=records, records=True, row_lines=lines.tolist())
    table = pa.Table.from_arrays([cells[i] for i in needed], [names[i] for i in needed])
    if options.all_columns:  # as strings, since CSV has no types
        columns = pa.table([each.cast(pa.string()) for each in table.columns], names)
        batch = replace(batch, columns=columns, text_column=names[column])
    if not where:
        return batch
    return filters.filtered(batch, where, filters.cell_columns(where, table), [f.row for f in batch.faults])


def _fields(header: CsvHeader, column: int, row: bytes) -> list[str]:
    fields, width = header.dialect.fields(row.decode()), len(header.columns)
    if len(fields) <= column or any(map(str.strip, [*header.names[len(fields) :], *fields[width:]])):
        raise BadRow(
            f"it has {len(fields)} fields where the header has {width}; "
            f"put quotes around a text that holds {header.dialect.separator!r} or a line break"
        )
    return fields


def _record(names: list[str], column: int, options: ReadOptions, fields: list[str]) -> str | None:
    row = dict(zip(names, fields, strict=False)) | {names[column]: fields[column]}
    return as_record(names[column], row, options.column is not None, options.ignore)


def _by_arrow(
    header: CsvHeader, needed: Sequence[int], rows: pa.LargeStringArray
) -> dict[int, pa.Array] | None:
    """Parse some columns with Arrow. Return None if the result could differ from Python's."""
    data = pa.py_buffer(arrow_bytes(rows).values)
    if not arrow.is_valid(rows) or data[:3].to_pybytes() == codecs.BOM_UTF8:  # Arrow would drop it
        return None
    names, dialect = [str(i) for i in range(len(header.columns))], header.dialect
    types = {names[i]: pa.large_string() for i in needed}
    with suppress(pa.ArrowException):
        table = pv.read_csv(
            pa.BufferReader(data),
            pv.ReadOptions(use_threads=False, block_size=min(len(data) + 1, 2**31 - 1), column_names=names),
            pv.ParseOptions(
                delimiter=dialect.separator, quote_char=dialect.quoting and '"', newlines_in_values=True
            ),
            pv.ConvertOptions(check_utf8=False, column_types=types, include_columns=list(types)),
        )
        if len(table) == len(rows):
            return {i: table[names[i]].combine_chunks() for i in needed}
    return None
