"""Typed settings: frozen dataclasses whose fields carry their help, their parser and their role."""

import enum
import fnmatch
import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any, TypeVar

from prep.core.errors import SettingsError, nearest
from prep.core.quantities import parse_count, parse_size, show_size
from prep.core.secrets import MASK, marked, redact_all
from prep.core.untrusted import printable


def list_items(value: str) -> list[str] | None:
    """Return the items of `[a,b]`, or None for any other text, such as the glob `[ab]*[cd]`."""
    if not (value.startswith("[") and value.endswith("]")):
        return None
    if any(depth < 1 for _, depth in _depths(value[:-1])):
        return None
    return split_commas(value[1:-1])


def split_commas(value: str) -> list[str]:
    """Split at commas outside brackets and quotes, and remove the quotes."""
    cuts = [-1, *(at for at, depth in _depths(value) if depth == 0 and value[at] == ","), len(value)]
    items = [value[start + 1 : end].strip() for start, end in itertools.pairwise(cuts)]
    return [unquoted(item) for item in items if item]


def unquoted(value: str) -> str:
    quoted = len(value) > 1 and value[0] in "'\"" and value.find(value[0], 1) == len(value) - 1
    return value[1:-1] if quoted else value


def _depths(value: str) -> Iterator[tuple[int, int]]:
    """Yield each position outside quotes, with the depth of brackets after it."""
    depth, quote, previous = 0, "", ","
    for at, char in enumerate(value):
        if quote:
            quote = "" if char == quote else quote
        elif char in "'\"" and previous in ",[({:":
            quote = char
        else:
            depth += (char in "[({") - (char in "])}")
            yield at, depth
        previous = previous if char == " " else char


T = TypeVar("T")
Parser = Callable[[Any], Any]


class Role(enum.Enum):
    IDENTITY = "shapes the bytes of every unit"
    SELECTION = "chooses which units are made"
    FREE = "changes no byte"


@dataclass(frozen=True)
class Key:
    help: str
    parse: Parser
    role: Role
    default: Any

    @property
    def typed(self) -> Any:
        """The default as one would type it, or None if there is none to show."""
        if self.parse is parse_size and self.default:
            shown = show_size(self.default).replace(" ", "")  # a bare number would be MiB
            return shown if parse_size(shown) == self.default else f"{self.default}B"
        return None if self.default == () or is_dataclass(self.default) else as_plain(self.default)


def key(default: T, parse: Parser, help: str, role: Role = Role.IDENTITY) -> T:
    """Declare a field of a settings dataclass."""
    return field(default=default, metadata={"key": Key(help, parse, role, default)})


def group(settings_type: type[T]) -> T:
    """A field for keys that sit under one name, as in `dataset.path`."""
    return field(default_factory=settings_type, metadata={"group": settings_type})


def keys_of(settings_type: Any, prefix: str = "") -> Iterator[tuple[str, Key]]:
    for each in fields(settings_type):
        if "group" in each.metadata:
            yield from keys_of(each.metadata["group"], f"{prefix}{each.name}.")
        else:
            yield prefix + each.name, each.metadata["key"]


def parse_settings(settings_type: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Checks and converts nested raw values. A null stands for the default."""
    known = {each.name: each.metadata for each in fields(settings_type)}  # type: ignore[arg-type]
    parsed = {}
    for name, value in values.items():
        if name not in known:
            raise SettingsError(f"Unknown key {prefix}{name}.{nearest(str(name), known)}")
        if value is None:
            continue
        if "group" in known[name]:
            if not isinstance(value, Mapping):
                raise SettingsError(f"{prefix}{name} holds keys, so it cannot be {value!r}.")
            parsed[name] = parse_settings(known[name]["group"], value, f"{prefix}{name}.")
            continue
        try:
            parsed[name] = known[name]["key"].parse(value)
        except (SettingsError, ValueError) as error:  # a plugin's parser may be `int` or `float`
            typed = str(value).lower() if isinstance(value, bool) else printable(str(value))
            if isinstance(value, Mapping) and value.get("file"):  # the rest is a preset's, and long
                typed = printable(str(value["file"]))
            raise SettingsError(f"{prefix}{name}={typed}: {error}") from None
    return settings_type(**parsed)


def as_plain(value: Any) -> Any:
    """Settings as JSON data, without secrets."""
    if is_dataclass(value):
        return {each.name: _stored(each, getattr(value, each.name)) for each in fields(value)}
    return [as_plain(item) for item in value] if isinstance(value, tuple) else redact_all(value)


def _stored(of: Field[Any], value: Any) -> Any:
    if "group" in of.metadata:
        return as_plain(value)
    if "key" in of.metadata and of.metadata["key"].role is not Role.FREE:
        return marked(of.name, value if isinstance(value, Mapping) else as_plain(value))
    return redact_all(as_plain(value), of.name)


def resolved(settings: Any, role: Role, stored: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return every dotted key of one role with its value, or with the value that a manifest has `stored`.

    A key that the manifest lacks is newer than it, and has its default.
    """
    plain, found = as_plain(settings) if stored is None else stored, {}
    for name, spec in keys_of(settings):
        if spec.role is role:
            *groups, last = name.split(".")
            table = plain
            for each in groups:
                table = table[each] if isinstance(table.get(each), Mapping) else {}
            found[name] = (
                table[last] if table.get(last, MASK) != MASK else marked(last, as_plain(spec.default))
            )
    return found


def chosen(settings: Any, role: Role) -> dict[str, Any]:
    """Return the dotted keys of one role that are not at their defaults."""
    defaults = resolved(settings, role, {})
    return {name: value for name, value in resolved(settings, role).items() if value != defaults[name]}


def text(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        raise SettingsError("""expected one value. Text in brackets needs inner quotes: 'key="[text]"'""")
    if isinstance(value, Mapping | list | tuple):
        raise SettingsError("expected one value")
    if value == "":
        raise SettingsError("the value is empty")
    return str(value).lower() if isinstance(value, bool) else str(value)


def flag(value: Any) -> bool:
    words = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(
        ["false", "no", "off", "0"], False
    )
    if str(value).lower() not in words:
        raise SettingsError("expected true or false")
    return words[str(value).lower()]


def positive(value: Any) -> int:
    if (count := parse_count(value)) == 0:
        raise SettingsError("must be at least 1")
    return count


def float_or_nan(value: Any) -> float:
    """Read a number, and leave it to the caller's check of its range to refuse anything else."""
    try:
        return float(text(value))
    except ValueError:
        return math.nan


def number(value: Any) -> float:
    result = float_or_nan(value)
    if not 0 <= result < math.inf:
        raise SettingsError("expected a number that is not negative")
    return result


def signed_number(value: Any) -> float:
    if not math.isfinite(result := float_or_nan(value)):
        raise SettingsError("expected a number")
    return result


def location(value: Any) -> str:
    """A URL as it is, or a path made absolute from where the user stands."""
    name = text(value)
    if "\0" in name:
        raise SettingsError("a path cannot hold a NUL")
    return name if "://" in name else os.path.abspath(os.path.expanduser(name))


def location_or_hub(value: Any) -> str:
    """Like `location`, but `org/name` stays a hub id unless there is such a path."""
    name = text(value)
    return name if is_hub_id(name) and not os.path.lexists(name) else location(name)


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) is not None


@dataclass(frozen=True)
class Choice:
    """The parser of a key that takes one of some words, which completion offers."""

    words: tuple[str, ...]

    def __call__(self, value: Any) -> str:
        if (word := text(value)) not in self.words:
            raise SettingsError(f"expected one of {', '.join(self.words)}.{nearest(word, self.words)}")
        return word


def one_of(*words: str) -> Parser:
    return Choice(words)


def or_all(parse: Parser) -> Parser:
    return lambda value: None if value == "all" else parse(value)


def list_of(parse: Parser) -> Parser:
    """Takes a list, a single value, `a,b` or `[a,b]`."""

    def parse_list(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str) and not os.path.lexists(value):
            value = list_items(value) or split_commas(value)
        return tuple(map(parse, value if isinstance(value, list | tuple) else [value]))

    return parse_list


def set_of(parse: Parser) -> Parser:
    """Like `list_of`, but never empty, and a repeat counts once."""

    def parse_set(value: Any) -> tuple[Any, ...]:
        if not (items := tuple(dict.fromkeys(list_of(parse)(value)))):
            raise SettingsError("expected at least one")
        return items

    return parse_set


def table_of(parse: Parser) -> Parser:
    """Make the parser of a key whose sub-keys the user names, as in `vars.NAME=VALUE`.

    The result is a flat dict: `a.b=1` gives the name "a.b". A null leaves its name out.
    """

    def parse_table(value: Any, prefix: str = "") -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise SettingsError("expected named values: add .NAME to the key")
        table: dict[str, Any] = {}
        for name, item in value.items():
            if isinstance(item, Mapping):
                table |= parse_table(item, f"{prefix}{name}.")
            elif item is not None:
                table[f"{prefix}{name}"] = parse(item)
        return table

    return parse_table


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    if pattern.startswith("re:"):
        return re.compile(pattern.removeprefix("re:"))
    if "*" in pattern or "?" in pattern:
        return re.compile(r"\A" + fnmatch.translate(pattern))
    return re.compile(re.escape(pattern))


def parse_pattern(value: Any) -> str:
    """Parse a pattern over tensor names: a part of the name, a glob on all of it, or `re:` and an expression."""
    try:
        _compiled(pattern := text(value))
    except (re.error, OverflowError, RecursionError) as error:
        raise SettingsError(f"not a regular expression ({error})") from None
    return pattern


def matches(patterns: Iterable[str], *names: str) -> bool:
    return any(_compiled(pattern).search(name) for pattern in patterns for name in names)
