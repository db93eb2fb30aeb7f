"""Expands brace patterns as a shell does: `{a,b}`, `{00..12}` and `{a..f}`, nested or in a row."""

import itertools
import os
import re
from collections.abc import Iterator

from prep.core.errors import SettingsError
from prep.core.names import printable
from prep.core.secrets import redact
from prep.stores.files import without_query

LIMIT = 100_000
_MOST_BRACES = 64
_RANGE = re.compile(
    r"(?:([0-9]{1,18})\.\.([0-9]{1,18})|([a-z]\.\.[a-z]|[A-Z]\.\.[A-Z]))(?:\.\.([0-9]{1,18}))?"
)


def expand_braces(pattern: str) -> list[str]:
    """List the distinct expansions in order. Braces that hold neither a comma nor a range are literal."""
    too_many = pattern.count("{") > _MOST_BRACES
    found = [] if too_many else list(itertools.islice(_expand(pattern), LIMIT + 1))
    if too_many or len(found) > LIMIT:
        raise SettingsError(
            f"{printable(redact(pattern))} has over {_MOST_BRACES} braces or {LIMIT:,} expansions. Use a glob."
        )
    return list(dict.fromkeys(found))


def expand_path(path: str) -> tuple[str, list[str]]:
    """Return the fixed start of a path or URL, and all its expansions.

    The part of a local path that exists is never a pattern, and neither is a URL's query.
    """
    if "{" not in path or os.path.lexists(path):
        return path, [path]
    start, end = 0, len(without_query(path))
    while (slash := path.find("/", start)) >= 0 and os.path.isdir(path[: slash + 1]):
        start = slash + 1
    found = [path[:start] + each + path[end:] for each in expand_braces(path[start:end])]
    return path[:start] + path[start:end].partition("{")[0], found


def _expand(text: str) -> Iterator[str]:
    for start in (at for at, char in enumerate(text) if char == "{"):
        if group := _group(text, start):
            alternatives, end = group
            for middle in alternatives:
                yield from (text[:start] + middle + rest for rest in _expand(text[end:]))
            return
    yield text


def _group(text: str, start: int) -> tuple[Iterator[str], int] | None:
    """Return the alternatives of the brace that opens at `start` and its end, or None if it is literal."""
    depth, cuts = 0, [start]
    for at in range(start, len(text)):
        depth += (text[at] == "{") - (text[at] == "}")
        if depth == 1 and text[at] == ",":
            cuts.append(at)
        elif depth == 0:
            items = [text[a + 1 : b] for a, b in itertools.pairwise([*cuts, at])]
            if len(items) > 1:
                return itertools.chain.from_iterable(map(_expand, items)), at + 1
            return (_range(match), at + 1) if (match := _RANGE.fullmatch(items[0])) else None
    return None


def _range(match: re.Match[str]) -> Iterator[str]:
    letters, step = match[3], int(match[4] or 1) or 1
    first, last = (ord(letters[0]), ord(letters[-1])) if letters else (int(match[1]), int(match[2]))
    numbers = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
    if letters:
        return map(chr, numbers)
    ends = match[1], match[2]
    width = max(map(len, ends)) if any(len(end) > 1 and end[0] == "0" for end in ends) else 0
    return (str(number).zfill(width) for number in numbers)
