"""Rewrites `key=value` as people type it into Hydra's override grammar.

Hydra would read `1.10` as a float, refuse brackets and accents, and treat `+key` unlike `key`.
So values reach it as quoted text, and each key's own parser gives them their type.
"""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prep.config.presets import Presets
from prep.core.errors import SettingsError, nearest
from prep.core.lists import list_items, split_commas, unquoted
from prep.core.secrets import redact

_OVERRIDE = re.compile(r"(\+{0,2})([A-Za-z_][\w./@-]*)=(.*)", re.DOTALL | re.ASCII)
_PLAIN = re.compile(r"null|true|false|0|[1-9][0-9]{0,17}")
_SWEEP = re.compile(r"(range|choice|glob|sort|shuffle|interval|tag|int|float|str)\(.*\)")
_MAPPING = re.compile(r"\{\s*([A-Za-z_]\w*\s*:.*)\}", re.DOTALL)
_QUOTED = re.compile(r"""'(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?""", re.DOTALL)
_NESTING = 16
"""Hydra's and OmegaConf's parsers recurse, by many frames a level."""
LISTED = "listed"
"""Hydra takes any override of a group's name for a pick, so a list for such a key travels under this one."""
STEP_DOT = "__"
"""Stands for the dots in a step's key, so that `dataset.where` does not replace the pick `dataset`."""
_SHORTHAND = {
    "steps": "file",
    "dataset": "dataset.path",
    "tokenizer": "tokenizer.name",
    "recipe": "recipe.file",
    "variants": f"{LISTED}.variants",
}
"""Where a group's value goes when it names no preset."""


def rewrite(typed: Sequence[str], presets: Presets, sweep: bool = False) -> list[str]:
    groups = presets.groups()
    rewritten: dict[str, str] = {}
    for argument in typed:
        if argument.startswith(("~", "hydra.", "hydra/", "+hydra.", "++hydra.")):
            rewritten[argument] = argument
            continue
        if not (match := _OVERRIDE.fullmatch(argument)):
            raise SettingsError(f"Expected key=value, with no spaces around the sign, but got {argument}.")
        _, name, value = match.groups()
        values = (split_commas(value) or [""]) if sweep else [unquoted(value)]
        swept = sweep and _SWEEP.fullmatch(value)
        if name in groups and (swept or _are_presets(name, values, presets)):
            # A group of the user's own is in no defaults list, so Hydra wants it appended.
            plus = "" if name in Presets().groups() else "+"
            rewritten[name] = f"{plus}{name}={value if swept else ','.join(map(_value, values))}"
        else:
            name = _SHORTHAND.get(name, name) if not _MAPPING.fullmatch(value) else name
            if name.startswith("steps.") and name.count(".") > 2:
                _, step, key = name.split(".", 2)
                name = f"steps.{step}.{key.replace('.', STEP_DOT)}"
            rewritten[name] = f"++{name}={value if swept else ','.join(map(_value, values))}"
    for override in rewritten.values():
        name, _, value = override.partition("=")
        # OmegaConf parses an interpolation even inside quotes.
        parsed = value if "${" in value else _QUOTED.sub("", value)
        depths = itertools.accumulate(1 if char in "[({" else -1 for char in re.findall(r"[][(){}]", parsed))
        _check_nesting(max(name.count(".") + name.count("["), max(depths, default=0)))
    return list(rewritten.values())


def _check_nesting(depth: int) -> None:
    if depth > _NESTING:
        raise SettingsError(f"A key or a value is nested more than {_NESTING} deep.")


def as_typed(override: str) -> str:
    """A rewritten override as people would write it."""
    name, _, value = override.lstrip("+").removeprefix(f"{LISTED}.").partition("=")
    plain = value.replace("'", "") if value.startswith(("[", "{")) else unquoted(value)
    return f"{name.replace(STEP_DOT, '.')}={redact(plain)}"


def from_python(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Keyword arguments as they would be typed."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from from_python(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}={_typed(value, nested=False)}"


def _typed(value: Any, nested: bool) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_typed(item, True)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(_typed(item, True) for item in value) + "]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    word = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    quote = "'" if "'" not in word else '"'
    return f"{quote}{word}{quote}" if nested and quote not in word else word


def _are_presets(group: str, values: list[str], presets: Presets) -> bool:
    options = presets.options(group)
    unknown = [value for value in values if value not in options and value != "null"]
    if unknown and group not in _SHORTHAND:
        raise SettingsError(
            f"There is no {group} called {unknown[0]}.{nearest(unknown[0], options)} "
            f"The choices: {', '.join(options)}."
        )
    if unknown and len(unknown) < len(values):
        raise SettingsError(
            f"A sweep over {group} takes presets, or values of {_SHORTHAND[group]}, not both."
        )
    return not unknown


def _value(value: str, depth: int = 0) -> str:
    _check_nesting(depth)
    if _PLAIN.fullmatch(value):
        return value
    if (items := list_items(value)) is not None and not os.path.lexists(value):
        return f"[{','.join(_value(item, depth + 1) for item in items)}]"
    if mapping := _MAPPING.fullmatch(value):
        pairs = (item.partition(":") for item in split_commas(mapping[1]))
        return (
            "{"
            + ",".join(
                f"{name.strip()}:{_value(unquoted(item.strip()), depth + 1)}" for name, _, item in pairs
            )
            + "}"
        )
    return quoted(value)


def quoted(value: str) -> str:
    # Backslashes are special only before a quote, the closing one included.
    return "'" + re.sub(r"(?<!\\)(\\*+)('|\Z)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), value) + "'"
