"""Sorts, escapes and checks what comes from files and cannot be trusted: names, and the depth of JSON data."""

import itertools
import re
from collections.abc import Iterable
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

_NUMBER = re.compile(r"0*([0-9]+)")
_PLAIN_NAME = re.compile(r"\w[\w.-]*")


def natural_key(name: str) -> tuple[str, str]:
    """Return a key that sorts `part-2` before `part-10`, for any number of digits."""
    # One string, which is quick to compare. A number sorts before any character, and then by its length.
    return _NUMBER.sub(_with_length, name.replace("\0", "\0~")), name


def _with_length(found: re.Match[str]) -> str:
    return f"\0{str(len(found[1])).zfill(9)}{found[1]}"


def printable(text: str) -> str:
    """Escape terminal control characters, line breaks included."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def stays_inside(name: str) -> bool:
    """Tell whether a relative path stays below the folder that it is joined to."""
    if _PLAIN_NAME.fullmatch(name):  # the usual case, kept quick because a manifest may list a million names
        return True
    paths = PurePosixPath(name), PureWindowsPath(name)
    return "\0" not in name and all(p.parts and not p.anchor and ".." not in p.parts for p in paths)


def slug(text: str, limit: int = 60) -> str:
    """Turn any text into a readable file name."""
    return re.sub(r"[^\w.-]+", "_", text).strip("._-").encode()[:limit].decode(errors="ignore")


def some(names: Iterable[str], limit: int = 5) -> str:
    """List the first few names for a message, and count the rest."""
    rest = iter(names)
    shown = ", ".join(map(printable, itertools.islice(rest, limit)))
    more = sum(1 for _ in rest)
    return f"{shown} and {more:,} more" if more else shown


NESTING = 64


def check_nesting(value: Any) -> None:
    """Raise ValueError if data is nested too deeply, as the parser does for other faults. Later code is recursive."""
    level = [value]
    for _ in range(NESTING + 1):
        inside = [
            each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)
        ]
        if not inside:
            return
        level = list(itertools.chain.from_iterable(inside))
    raise ValueError(f"nested more than {NESTING} deep")
