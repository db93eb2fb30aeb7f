"""Reads the items of a benchmark from its files: chooses the columns, and joins their values into texts and answers."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from prep.core.errors import InputError, nearest
from prep.core.secrets import redact
from prep.core.untrusted import printable, some
from prep.text.batch import Batch, ReadOptions
from prep.text.prose import normalise_name
from prep.text.readers.detect import units_of
from prep.text.records import CHAT_COLUMNS, ROLES
from prep.text.source import SourceFile

USUAL = ("text", "question", "problem", "prompt", "instruction", *CHAT_COLUMNS, "query", "turns", "input")
"""The names that are taken when none is given, the first one first."""
_TURN_MARKS, _TURN_TEXTS = ("role", "from", "type"), ("content", "value", "text")
_ANSWER = re.compile(
    r"(?!.*(incorrect|wrong|type|start|[ _]ids?$))"
    r".*(answer|solution|target|response|completion|output|gold|truth|reference|label|correct).*|a"
)
_CHOICES = re.compile(r"choices|options|endings|candidates|[a-j]|(option|choice|ending|sol)[ _]?[a-j\d]")

Path = tuple[str, ...]


class Items(NamedTuple):
    """Consecutive items of a benchmark."""

    texts: Sequence[str]
    columns: Sequence[str]
    """The columns that they were read from."""
    answers: Sequence[str] = ()
    """For each item its answers, one on each line, if the benchmark has any."""
    questions: Sequence[str] = ()
    """The start of each text that is its question, if the text holds more."""


class UnusableBenchmark(Exception):
    """The message gives the cause and the remedy. The caller adds the benchmark and the file."""


def default_column(schema: pa.Schema, only_string: str | None) -> str:
    """Return the first of the usual columns, or else the only string column."""
    names = {normalise_name(name): name for name in reversed(schema.names)}
    if chosen := next((names[name] for name in USUAL if name in names), only_string):
        return chosen
    raise UnusableBenchmark(f"it has none of the usual columns, such as text or question; {_choices(schema)}")


def check_columns(schema: pa.Schema, names: Sequence[str]) -> None:
    known = [".".join(path) for path in _paths(schema)]
    for name in names:
        if normalise_name(name) not in map(normalise_name, known):
            hint = printable(nearest(name, known))
            raise UnusableBenchmark(f"there is no column '{printable(name)}'; {_choices(schema)}{hint}")
        if known.count(name) > 1:
            raise UnusableBenchmark(f"several columns are named '{printable(name)}'; rename one.")


def _choices(schema: pa.Schema) -> str:
    return f"set against_columns to some of: {some(map('.'.join, _paths(schema)), 30)}."


def _paths(fields: Iterable[pa.Field], above: Path = ()) -> Iterator[Path]:
    """Yield every column and nested column. A name leads through lists, as in `choices.text`."""
    for field in fields:
        yield (path := (*above, field.name))
        kind = field.type
        while hasattr(kind, "value_type"):
            kind = kind.value_type
        if pa.types.is_struct(kind):
            yield from _paths(kind, path)


def item_texts(table: pa.Table, names: Sequence[str]) -> list[str]:
    """Join the values of some columns for each row, one value per line."""
    columns, paths = [], list(_paths(table.schema))
    for name in names:
        # JSON rows may spell a key in several ways, and each spelling is then a column.
        spelled = [path for path in paths if normalise_name(".".join(path)) == normalise_name(name)]
        texts = [""] * len(table)
        for top, *below in sorted(spelled, key=lambda path: ".".join(path) != name):
            try:
                values = table.column(table.schema.names.index(top)).to_pylist()
                if normalise_name(top) in CHAT_COLUMNS:
                    values = list(map(_parsed_chat, values))
                texts = [text or _text(value, below) for text, value in zip(texts, values, strict=True)]
            except UnicodeDecodeError:
                raise UnusableBenchmark(
                    f"column '{printable(name)}' holds bytes that are not UTF-8."
                ) from None
        columns.append(texts)
    return ["\n".join(filter(None, row)) for row in zip(*columns, strict=True)]


def answer_texts(table: pa.Table, question: str, others: Sequence[str]) -> list[str]:
    """Return each row's answers, one per line. `others` are the columns to take if none has a usual name."""
    names = [name for name in table.schema.names if normalise_name(name) != normalise_name(question)]
    choices = [name for name in names if _CHOICES.fullmatch(normalise_name(name))]
    choices = [] if list(map(normalise_name, choices)) == ["a"] else choices
    answers = [name for name in names if name not in choices and _ANSWER.fullmatch(normalise_name(name))]
    if not (answers or choices):
        return item_texts(table, others) if others else []
    with suppress(UnicodeDecodeError):  # an image, say, is no answer to look for
        rows = table.select([table.schema.names.index(name) for name in (*answers, *choices)]).to_pylist()
        return [_answers([row[name] for name in answers], [row[name] for name in choices]) for row in rows]
    return []


def split_chats(table: pa.Table, name: str) -> list[tuple[str, str]]:
    """Return for each row of a column of chats the text before its final reply, and that reply, if it has one."""

    def split(chat: Any) -> tuple[str, str]:
        last = chat[-1] if isinstance(chat, list) and len(chat) > 1 and isinstance(chat[-1], dict) else {}
        if any(ROLES.get(str(last.get(mark)).lower()) == "assistant" for mark in _TURN_MARKS):
            return _text(chat[:-1]), _text(last)
        return _text(chat), ""

    column = list(map(normalise_name, table.schema.names)).index(normalise_name(name))
    return [split(_parsed_chat(value)) for value in table.column(column).to_pylist()]


def _answers(values: list[Any], columns: list[Any]) -> str:
    """Replace an answer that is the number or the letter of a choice with that choice."""
    listed = columns[0] if len(columns) == 1 else columns
    listed = listed.get("text", list(listed.values())) if isinstance(listed, dict) else listed
    choices = [
        _text(each.get("text", each) if isinstance(each, dict) else each)
        for each in (listed if isinstance(listed, list) else [listed])
    ]
    found = []
    for value in values:
        if isinstance(value, dict) and "aliases" in value:
            value = [value.get("value"), value["aliases"]]
        text = _text(value)
        label = text.strip("(). ").upper()
        if not any(choices) or (isinstance(value, str) and text in choices):
            found.append(text)
        elif re.fullmatch(r"-?[0-9]{1,2}", label):  # as text, it may count from 0 or from 1
            found += choices[max(0, int(label) - isinstance(value, str)) : int(label) + 1]
        else:
            found += choices[ord(label) - ord("A") :][:1] if re.fullmatch("[A-Z]", label) else [text]
    return "\n".join(filter(None, found)) or max(choices, key=len, default="")


def _parsed_chat(value: Any) -> Any:
    """Parse a chat that is stored as JSON text, as in a CSV file."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    return value


def _text(value: Any, path: Sequence[str] = ()) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        if path:
            return _text(value.get(path[0]), path[1:])
        # Of a chat's turn, or of a part of its content, only the text counts.
        said = [value[name] for name in _TURN_TEXTS if name in value]
        value = said if said and any(name in value for name in _TURN_MARKS) else list(value.values())
    if isinstance(value, list | tuple):
        return "\n".join(filter(None, (_text(each, path) for each in value)))
    if isinstance(value, float) and value.is_integer():  # a column of JSON numbers is all floats if one is
        value = int(value)
    return "" if value is None else value.decode() if isinstance(value, bytes) else str(value)


def read_items(name: str, files: Sequence[SourceFile], columns: Sequence[str]) -> Iterator[Items]:
    """Yield one item per row. Without `columns`, the first file that has columns decides."""
    read: Sequence[str] = ()
    for file in files:
        try:
            batches, is_obvious = _open(file, read or columns)
            for number, (table, text_column) in enumerate(_tables(batches)):
                if not (file.is_plain_text or number):
                    read = (
                        read or columns or [default_column(table.schema, text_column if is_obvious else None)]
                    )
                    check_columns(table.schema, read)
                yield Items(item_texts(table, ["text"]), read) if file.is_plain_text else _items(table, read)
        except UnusableBenchmark as error:
            raise InputError(
                f"Cannot read the benchmark {printable(name)}, {printable(redact(file.path))}: {error}"
            ) from None


def _items(table: pa.Table, columns: Sequence[str]) -> Items:
    texts, questions = item_texts(table, columns), item_texts(table, columns[:1]) if columns[1:] else ()
    answers = answer_texts(table, columns[0], columns[1:])
    if normalise_name(columns[0]) in CHAT_COLUMNS:
        questions, replies = zip(*split_chats(table, columns[0]), strict=True)
        answers = [reply or other for reply, other in itertools.zip_longest(replies, answers, fillvalue="")]
    return Items(texts, columns, answers, questions)


def _tables(batches: Iterator[Batch]) -> Iterator[tuple[pa.Table, str]]:
    """Yield the rows of a file, with the name of the column that its reader took for the text."""
    rows = lines = 0
    for batch in batches:
        for fault in batch.faults[:1]:
            place = (
                f"row {rows + fault.row + 1:,}" if fault.line is None else f"line {lines + fault.line + 1:,}"
            )
            # Nothing is skipped here, so nothing is lost either.
            cause = re.sub(r" \([^()]* is lost\)$", "", fault.cause).replace(
                "dataset.column", "against_columns"
            )
            cause += "" if cause.endswith((".", "?")) else "."
            raise UnusableBenchmark(cause if batch.columns is None else f"{place}: {cause}")
        if batch.columns is not None and len(batch.texts):
            yield batch.columns, batch.text_column
        rows, lines = rows + len(batch.texts), lines + batch.lines


def _open(file: SourceFile, columns: Sequence[str]) -> tuple[Iterator[Batch], bool]:
    """Start to read all columns of a file. Also tell whether the reader found one obvious text column.

    A reader insists on a column of text or chats, which need not be among those of the items. If it refuses the
    first one that is tried, another string column is tried.
    """
    offers: list[list[str]] = []
    first, rest = _start(file, ReadOptions(columns[0] if columns else None, on_strings=offers.append))
    refused = bool(first and first[0].columns is None and first[0].faults)
    if refused and offers and (offered := offers[-1]):
        by_name = {normalise_name(name): name for name in offered}
        liked = (by_name[name] for name in map(normalise_name, columns or USUAL) if name in by_name)
        first, rest = _start(file, ReadOptions(next(liked, offered[0])))
    elif refused and offers:
        first, rest = _start(file, ReadOptions(chats=True))
    return itertools.chain(first, rest), not refused


def _start(file: SourceFile, wanted: ReadOptions) -> tuple[list[Batch], Iterator[Batch]]:
    options = replace(wanted, document="line", all_columns=True)
    read = (read() for unit in units_of(file, options) for read in unit.batches())
    batches = (each if isinstance(each, Batch) else each.load() for each in read)
    return list(itertools.islice(batches, 1)), batches
