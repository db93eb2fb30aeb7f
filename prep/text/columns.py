"""Which column holds the text. The same rule serves every format."""

from collections.abc import Sequence
from typing import NamedTuple

from prep.core.errors import nearest
from prep.core.names import printable, some
from prep.text.batch import ReadOptions
from prep.text.faults import Spoiled
from prep.text.records import BESIDE, CHAT_COLUMNS

STRING, NULL, RECORDS = "string", "null", "list of records"
NUMERALS = "numbers"
"""Untyped cells such as `007`: never chosen unasked, but text when asked for."""


class Column(NamedTuple):
    name: str
    kind: str
    """One of the kinds above, or the format's own word for the type."""


def loosely(name: str) -> str:
    return name.strip(" \t\xa0\ufeff").casefold()


def choose(columns: Sequence[Column], options: ReadOptions) -> int:
    """The index of the wanted column; by default `text`, or else the only string column."""
    chat = _chat(columns, options.column) if options.chats else None
    index = _find(columns, options.column) if chat is None else chat
    if options.column is None:
        if options.chats and loosely(columns[index].name) in BESIDE:
            raise Spoiled(f"there is no column {', '.join(CHAT_COLUMNS)} or text; set dataset.column")
        options.on_choice(columns[index].name if chat is None else " or ".join(CHAT_COLUMNS))
    return index


def _chat(columns: Sequence[Column], wanted: str | None) -> int | None:
    names = [loosely(column.name) for column in columns]
    lists = [i for i, column in enumerate(columns) if column.kind == RECORDS and names[i] not in BESIDE]
    if wanted:
        usual = loosely(wanted) in CHAT_COLUMNS
        return next(
            (i for i, name in enumerate(names) if name == loosely(wanted) and (usual or i in lists)), None
        )
    if named := [i for i, name in enumerate(names) if name in CHAT_COLUMNS]:
        return named[0]
    return lists[0] if len(lists) == 1 and "text" not in names else None


def _find(columns: Sequence[Column], wanted: str | None) -> int:
    name = wanted or "text"
    strings = [i for i, column in enumerate(columns) if column.kind == STRING]
    candidates = (
        f"set dataset.column to one of its string columns: {some((columns[i].name for i in strings), 20)}"
        if strings
        else f"it has no string column among {some((f'{c.name} ({c.kind})' for c in columns), 20) or 'none'}"
    )
    found = [i for i, column in enumerate(columns) if column.name == name]
    found = found or [i for i, column in enumerate(columns) if loosely(column.name) == loosely(name)]
    if len(found) > 1:
        raise Spoiled(f"several columns are named like '{printable(name)}'; rename one, or {candidates}")
    if found:
        column = columns[found[0]]
        if column.kind not in (STRING, NULL, NUMERALS):
            raise Spoiled(
                f"column '{printable(column.name)}' is {printable(column.kind)}, not text; {candidates}"
            )
        return found[0]
    # Beside a chat or a wrapped list of rows, a lone string is an id or a version.
    nested = [column.name for column in columns if column.kind == RECORDS]
    if wanted is None and len(strings) == 1 and not nested:
        return strings[0]
    hint = printable(nearest(name, [columns[i].name for i in strings]))
    if nested:
        hint += f" The records nested in {some(nested)} are not read: save them as rows of their own."
    raise Spoiled(f"there is no column '{printable(name)}'; {candidates}{'.' + hint if hint else ''}")
