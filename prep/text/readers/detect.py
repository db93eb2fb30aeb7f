"""Finds out what a dataset's files hold: the format of each, and the text column if `dataset.column` is not set."""

import csv
import io
import itertools
import pkgutil
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from prep.core.errors import InputError
from prep.core.secrets import redact
from prep.core.signatures import Signature
from prep.core.untrusted import printable, some
from prep.text.batch import Batch, ColumnChoice, FileUnit, ReadOptions, UnreadableData, fault_batch
from prep.text.formats import FORMATS, TextFormat, format_by_magic, is_code, suffixes_of
from prep.text.prose import holds_text, is_text_name, looks_like_header, normalise_name
from prep.text.readers.framing import Content
from prep.text.source import SourceFile

_XML = rb"(?is)\s*(?:<\?xml[^>]*>\s*|<!doctype[^>]*>\s*|<!--(?:(?!-->).)*-->\s*)*"
_RECORD = rb"<(doc|document|page|article|record|row|post|review|story|reuters|pubmedarticle)[\s>]"
_COLLECTIONS = {
    "an XML dump": _XML
    + rb"(?:<(?:mediawiki|tmx|rss|feed)[\s>]|(?:<[\w:.-]+(?:\s[^>]*)?>\s*)?%s.*<\1[\s>])" % _RECORD,
    "a mailbox": rb"From \S+ +\w{3} \w{3} [ \d]?\d [^\n]*\n[\w-]+: ",
    "a database dump": rb"(?s)(?:--\s+)+(?:MySQL|MariaDB|PostgreSQL database) dump.*\n(?:INSERT INTO|COPY) ",
    "an archive": rb"!<arch>\n|07070[127][0-9A-Fa-f]{60}",
}
"""Text that holds many documents with markup between them."""
_LARGE_XML = 16 << 20
_ZEROS = b"\0" * 8
_BINARY = "it is binary data of an unknown format; convert it to one of: " + ", ".join(
    each.description for each in FORMATS.values() if each.reader
)
_JSON_ROWS = re.compile(rb'\s*\{\s*"(?:[^\n]*\}\s*\n\s*\{\s*"|[^\n]{60000})|\s*\[\s*\{\s*"[^"\n]*"\s*:')
_HEADER = re.compile(rb'"?[A-Za-z_][\w.-]*"?(?:([,;\t|])"?[A-Za-z_][\w.-]*"?)(?:\1"?[\w.-]+"?)*\r?\n')
_JSON = re.compile(rb'\s*(?:\[\s*)?\{\s*"|\s*\[\s*"')


def units_of(file: SourceFile, options: ReadOptions) -> Sequence[FileUnit]:
    """Divide a file into units, reading only its head or footer. An unreadable file is one bad row."""
    if options.where:
        options = replace(options, where=replace(options.where, file=file.path))
    if file.streamed:
        from prep.text.readers.tables import streamed_unit

        return [streamed_unit(file, file.streamed, options)]
    try:
        content = Content.of(file)
        return list(pkgutil.resolve_name(_format(content, options).reader)(content, options))
    except UnreadableData as error:
        batch = partial(fault_batch, str(error), file.size)
        return [FileUnit(lambda: iter([batch]), file.size)]


def _format(content: Content, options: ReadOptions) -> TextFormat:
    """Tell a file's format by its magic bytes, or else its name, or else its first line."""
    file, head, named = content.file, content.head, content.file.format
    if found := format_by_magic(head):
        if not found.reader:
            raise UnreadableData(f"it is {found.description}; {found.remedy}")
        return found
    not_compressed = suffixes_of(file.name)[1] and not content.compression
    if Signature.HTML.matches(head) and (not_compressed or (named and named.has_columns)):
        raise UnreadableData("it is an HTML or XML page, probably from a failed download; download it again")
    is_binary = named and named.magic
    if file.size < 2 and (not_compressed or is_binary):
        raise UnreadableData("the file is empty; download or write it again, or remove it")
    # Much of such text would pass for UTF-8.
    if not is_binary and head.count(0, 0, 4096) > max(2, len(head[:4096]) // 20) and _ZEROS not in head:
        raise UnreadableData(
            "it is binary data, or UTF-16 or UTF-32 without a byte-order mark; save it as UTF-8"
        )
    if options.markup and named is FORMATS["html"]:
        return FORMATS["text"]
    found = FORMATS["text"] if is_code(file.name) else named or FORMATS[_sniff(head, options)]
    if found is FORMATS["text"] and (why := why_no_document(content, options.document == "file")):
        raise UnreadableData(why)
    return found


def why_no_document(content: Content, whole: bool = True) -> str | None:
    """Say why a file that is named like plain text is none. `whole` says that it is to be one document."""
    head = content.head
    if found := format_by_magic(head):
        return f"it is {found.description}"
    if _ZEROS in head:
        return _BINARY
    if not whole or (is_code(content.file.name) and not content.file.name.lower().endswith(".sql")):
        return None
    if _JSON_ROWS.match(head):
        return "it holds JSON, not one document; give it the extension .jsonl or .json"
    if _is_table(head):
        return "it is a table, not one document; give it the extension .csv or .tsv"
    kind = next((kind for kind, pattern in _COLLECTIONS.items() if re.match(pattern, head)), None)
    if not kind and (content.compression or content.file.size > _LARGE_XML) and re.match(rb"\s*<\?xml", head):
        kind = "an XML dump"
    return kind and f"it is {kind}, not one document; convert it to parquet or JSON Lines"


def _is_table(head: bytes) -> bool:
    """Tell whether a line of column names is followed by rows that all have as many fields."""
    if not (header := _HEADER.match(head)):
        return False
    lines = io.StringIO(head[: head.rfind(b"\n") + 1].decode(errors="replace"), newline=None)
    widths = [
        len(row) for row in itertools.islice(csv.reader(lines, delimiter=header[1].decode()), 20) if row
    ]
    return len(widths) > 2 and len(set(widths[:-1])) == 1


def _sniff(head: bytes, options: ReadOptions) -> str:
    """Guess the format of a text file whose name does not tell."""
    if _JSON.match(head):
        return "json"
    if b"\0" in head:
        raise UnreadableData(_BINARY)
    cells = re.split("[,;\t|]", head.partition(b"\n")[0].decode(errors="replace"))
    names = [normalise_name(cell.strip('"\r')) for cell in cells]
    is_header = len(names) > 1 and all(len(name.split()) <= 3 for name in names)
    return "csv" if options.column or (is_header and "text" in names) else "text"


_VALUES, _BATCHES, _FILES = 100, 8, 8


class UnclearColumn(InputError):
    """The column that prep would choose may be the wrong one, so the user must name it."""


@dataclass(frozen=True)
class SourceChoice:
    file: int
    """The index of the first file that has columns."""
    column: ColumnChoice
    problem: str | None = None
    """Why the user must confirm the column, if they must."""

    @property
    def header_inferred(self) -> bool:
        return self.column.may_be_data and not is_text_name(self.column.name)


class _ColumnFound(Exception):
    """Stops reading a file as soon as its column is known."""


def choose_for_source(files: Sequence[SourceFile], options: ReadOptions) -> SourceChoice | None:
    """Choose the column from the first file that has columns, and check its first values."""
    options = replace(options, where=None)
    for index, file in enumerate(files):
        if not file.is_plain_text and (column := _choice_of(file, options)):
            if column.why != "only":
                return SourceChoice(index, column)
            values = _first_values(files[index : index + _FILES], column.name, options)
            return SourceChoice(index, column, _column_problem(file, column, values, options.chats))
    return None


def _choice_of(file: SourceFile, options: ReadOptions) -> ColumnChoice | None:
    def stop(column: ColumnChoice) -> None:
        raise _ColumnFound(column)

    try:
        for unit in units_of(file, replace(options, on_choice=stop))[:1]:
            next(unit.batches(), None)
    except _ColumnFound as found:
        return cast(ColumnChoice, found.args[0])
    return None


def _first_values(files: Sequence[SourceFile], name: str, options: ReadOptions) -> list[str]:
    """Return the first values that are not blank, from the first file that has any in this column."""
    options, values = replace(options, chats=False, on_choice=lambda column: None), list[str]()
    for index, file in enumerate(files):
        if values or (index and ((column := _choice_of(file, options)) is None or column.name != name)):
            break
        batches = itertools.chain.from_iterable(unit.batches() for unit in units_of(file, options))
        for read in itertools.islice(batches, _BATCHES):
            if isinstance(batch := read(), Batch):
                texts = (text for each in batch.texts if (text := each.as_py()) and not text.isspace())
                values += itertools.islice(texts, _VALUES - len(values))
            if len(values) == _VALUES:
                break
    return values


def _column_problem(file: SourceFile, column: ColumnChoice, values: list[str], chats: bool) -> str | None:
    """Return the error message for a sole string column that may not be the text, or None."""
    path, name = printable(redact(file.path)), printable(column.name)
    key = shlex.quote(f"dataset.column={name}")
    nested = f"\nIts nested string columns: {some(column.nested, 20)}." if column.nested else ""
    written_chats = chats and any(value.lstrip().startswith("[") for value in values)
    if column.may_be_data and not is_text_name(column.name) and not looks_like_header(column.name, values):
        return (
            f"{path} has one column, and its first row, '{name}', may be a header or a text.\n"
            f"If it is a header, pass {key}. If it is a text, add the header `text` above it. "
            "If it is a title, remove it."
        )
    if not (written_chats or holds_text(column.name, values)):
        examples = some(f"'{value[:60]}'" for value in values[:2])
        return (
            f"{path} has no column 'text', and its only string column, '{name}', does not look like text: "
            f"{examples}.\nCheck dataset.path, or pass {key} to read it anyway.{nested}"
        )
    if not is_text_name(column.name) and any(is_text_name(each.rpartition(".")[2]) for each in column.nested):
        return f"{path} has no column 'text'. Set dataset.column to '{name}' or to a nested column.{nested}"
    return None
