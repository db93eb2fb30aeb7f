"""Finds the text column among a file's columns, by the same rule for every format."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from prep.core.errors import nearest
from prep.core.untrusted import printable, some
from prep.text.batch import ColumnChoice, ReadOptions, UnreadableData
from prep.text.prose import normalise_name
from prep.text.records import (
    CHAT_COLUMNS,
    CONTEXT_COLUMNS,
    MASK_COLUMNS,
    is_chat_name,
    may_be_chat,
    pair_among,
)

STRING, NULL, RECORDS = "string", "null", "list of records"
NUMERALS = "numbers"
"""CSV cells such as `007`. They are read as text only if the column is asked for."""
BINARY = "binary"
"""Some parquet writers do not mark their strings. Such a column is text if it is named `text`, or asked for."""
IGNORED = "named in dataset.ignore"
NESTING = 16
"""The deepest level of objects and structs at which a column is looked for."""


class Column(NamedTuple):
    name: str
    """Dotted, if the column is nested."""
    kind: str
    """One of the kinds above, or the format's own name for the type."""
    path: tuple[str, ...] = ()
    """The names that lead to a nested column. Empty at the top level."""
    fields: tuple[str, ...] = ()
    """Those of the items, in a list of records."""


def choose(columns: Sequence[Column], options: ReadOptions, title_rows: int | None = None) -> int:
    """Return the index of the wanted column; by default `text`, or else the only string column.

    It also checks that the columns of `dataset.where` exist. Nested columns must be listed last.
    `title_rows` is for CSV: the non-blank rows above the header.
    """
    wanted, ignored = options.column, set(map(normalise_name, options.ignore))
    if ignored and wanted is None:
        columns = [c._replace(kind=IGNORED) if normalise_name(c.name) in ignored else c for c in columns]
    top = [column for column in columns if not column.path]
    if wanted is None or any(normalise_name(column.name) == normalise_name(wanted) for column in top):
        eligible = top
    else:
        eligible = list(columns)
    options.on_strings(_readable(columns))
    chat = _chat(eligible, wanted) if options.chats else None
    if options.chats and chat is None and wanted is None:
        _refuse_unknown_pair(top)
    index = _find(eligible, columns, wanted) if chat is None else chat
    if wanted is None:
        name = columns[index].name
        if options.chats and normalise_name(name) in CONTEXT_COLUMNS:
            raise UnreadableData(f"there is no column {', '.join(CHAT_COLUMNS)} or text; set dataset.column")
        choice = ColumnChoice(name, "text" if chat is None else "chat", title_rows=title_rows or 0)
        if chat is None and normalise_name(name) != "text":
            alone = title_rows is not None and sum(bool(column.name.strip()) for column in top) == 1
            nested = tuple(each.name for each in columns if each.path and each.kind == STRING)
            choice = replace(choice, why="only", may_be_data=alone, nested=nested)
        options.on_choice(choice)
    if options.where:
        options.where.require([column.name for column in columns])
    return index


def _chat(columns: Sequence[Column], wanted: str | None) -> int | None:
    """Return the column that leads to most rows' chats. `as_record` finds each row's own."""
    places = {normalise_name(c.name): i for i, c in reversed(list(enumerate(columns))) if c.kind != IGNORED}
    names = sorted(places, key=places.__getitem__)
    if wanted:
        name = normalise_name(wanted)
        is_list = name in places and columns[places[name]].kind == RECORDS
        return places.get(name) if is_list or name in (*CHAT_COLUMNS, "input_ids") else None
    lists = [name for name in names if may_be_chat(name, columns[places[name]].fields)]
    found = [
        *(name for name in names if name in CHAT_COLUMNS),
        *filter(is_chat_name, lists),
        *(pair_among(names, names) or ())[:1],
        *("input_ids" for name in MASK_COLUMNS if name in names and "input_ids" in names),
        *lists,
        *(["chosen"] if {"chosen", "rejected"} <= {*names} and "text" not in names else ()),
    ]
    return places[found[0]] if found else None


def _refuse_unknown_pair(columns: Sequence[Column]) -> None:
    """Explain columns such as `english` and `french`. Naming one of them would train on half of each row."""
    strings = [column.name for column in columns if column.kind == STRING]
    names = [normalise_name(column.name) for column in columns]
    if len(strings) > 1 and "text" not in names:
        raise UnreadableData(
            f"there is no chat among its columns {some(strings, 20)}. Rename a request and its reply to "
            "`prompt` and `completion`, or set dataset.column to one that holds whole chats or plain text"
        )


def _readable(columns: Sequence[Column]) -> list[str]:
    return [column.name for column in columns if column.kind in (STRING, BINARY)]


def _find(columns: Sequence[Column], known: Sequence[Column], wanted: str | None) -> int:
    name = wanted or "text"
    readable = _readable(known)
    candidates = (
        f"set dataset.column to one of its string columns: {some(readable, 20)}"
        if readable
        else f"it has no string column among {some((f'{c.name} ({c.kind})' for c in known), 20) or 'none'}"
    )
    alike = [
        i
        for i, c in enumerate(columns)
        if normalise_name(c.name) == normalise_name(name) and c.kind != IGNORED
    ]
    found = [i for i in alike if columns[i].name == name] or alike
    if len(found) > 1:
        raise UnreadableData(
            f"several columns are named like '{printable(name)}'; rename one, or {candidates}"
        )
    if found:
        column = columns[found[0]]
        if column.kind not in (STRING, NULL, NUMERALS, BINARY):
            raise UnreadableData(
                f"column '{printable(column.name)}' is {printable(column.kind)}, not text; {candidates}"
            )
        return found[0]
    # Next to a chat or a nested list of rows, the only string column is usually an id or a version.
    strings = [i for i, column in enumerate(columns) if column.kind == STRING]
    lists = [column.name for column in columns if column.kind == RECORDS]
    if wanted is None and len(strings) == 1 and not lists:
        return strings[0]
    hint = printable(nearest(name, readable))
    if lists:
        hint += f" The records nested in {some(lists)} are not read: save them as rows of their own."
    raise UnreadableData(f"there is no column '{printable(name)}'; {candidates}{'.' + hint if hint else ''}")
