"""Rows as records, for chats: each text is then a JSON object with the chosen column and those beside it."""

import json
import re
from collections.abc import Mapping
from typing import Any

CHAT_COLUMNS = ("conversations", "messages")
BESIDE = ("tools", "system")
SURROGATE = re.compile("[\ud800-\udfff]")


def as_record(column: str, row: Mapping[str, Any]) -> str | None:
    if row[column] is None:
        return None
    record = {"column": column, "value": row[column], **{name: row.get(name) for name in BESIDE}}
    return SURROGATE.sub("\ufffd", json.dumps(record, ensure_ascii=False, default=str))


def without_nulls(value: Any) -> Any:
    """A table gives each struct every field that any row has."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
