"""Rows as records, for chats: each text is then a JSON object with the chosen column and those beside it."""

import json
import re
from collections.abc import Mapping
from typing import Any

CHAT_COLUMNS = ("conversations", "messages")
BESIDE = ("tools", "system")
SURROGATE = re.compile("[\ud800-\udfff]")


def companions(column: str) -> tuple[str, ...]:
    """The other columns that a record may draw on. A merged source has chats under both names."""
    return (*BESIDE, *(CHAT_COLUMNS if column.strip().casefold() in CHAT_COLUMNS else ()))


def as_record(column: str, row: Mapping[str, Any]) -> str | None:
    """None for an empty row."""
    loose = {name.strip().casefold(): value for name, value in row.items() if value not in (None, "")}
    chats = (loose[name] for name in companions(column) if name in CHAT_COLUMNS and name in loose)
    if (value := row.get(column)) in (None, "") and (value := next(chats, None)) is None:
        return None
    record = {"column": column, "value": value, **{name: loose.get(name) for name in BESIDE}}
    return SURROGATE.sub("\ufffd", json.dumps(record, ensure_ascii=False, default=str))


def without_nulls(value: Any) -> Any:
    """A table gives each struct every field that any row has."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
