"""Patterns over tensor names: a part of the name, a glob on all of it, or `re:` and a regular expression."""

import fnmatch
import functools
import re
from collections.abc import Iterable
from typing import Any

from prep.core.errors import SettingsError
from prep.core.settings import text


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    if pattern.startswith("re:"):
        return re.compile(pattern.removeprefix("re:"))
    if "*" in pattern or "?" in pattern:
        return re.compile(r"\A" + fnmatch.translate(pattern))
    return re.compile(re.escape(pattern))


def parse_pattern(value: Any) -> str:
    try:
        _compiled(pattern := text(value))
    except (re.error, OverflowError, RecursionError) as error:
        raise SettingsError(f"not a regular expression ({error})") from None
    return pattern


def matches(patterns: Iterable[str], *names: str) -> bool:
    return any(_compiled(pattern).search(name) for pattern in patterns for name in names)
