"""Writes a task's settings as a config that `--config-name` reads back to the same settings."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from prep.core.errors import SettingsError
from prep.core.quantities import parse_size
from prep.core.secrets import redact_all
from prep.core.settings import Key, as_plain, keys_of

_INTERPOLATION = re.compile(r"(?<!\\)(\\*+)\$\{")


def as_config(settings: Any, typed: Mapping[str, Any]) -> dict[str, Any]:
    """Return each key's parsed value, or its typed value where the parser would not read the first back."""
    config: dict[str, Any] = {}
    for each in fields(settings):
        value, given = getattr(settings, each.name), typed.get(each.name)
        if "group" in each.metadata:
            config[each.name] = as_config(value, given or {})
        else:
            plain = _with_unit(each.metadata["key"], _as_data(value))
            config[each.name] = plain if reads_back(each.metadata["key"], plain, value) else given
    return config


def typed_differently(settings: Any, typed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the dotted keys whose value in a manifest is not what to type, each with what to type."""
    config, stored = redact_all(as_config(settings, typed)), as_plain(settings)
    pairs = ((name, _at(config, name), _at(stored, name)) for name, _ in keys_of(settings))
    return {name: to_type for name, to_type, value in pairs if to_type not in (None, value)}


def stored_as_config(
    settings_type: Any, stored: Mapping[str, Any], typed: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """Return the config for settings as a manifest stores them, where sizes are numbers of bytes."""
    config = copy.deepcopy(dict(stored)) | {name: typed[name] for name in ("task",) if name in typed}
    for dotted, key in keys_of(settings_type):
        parent, _, name = dotted.rpartition(".")
        if isinstance(table := _at(config, parent) if parent else config, dict) and name in table:
            table[name] = typed.get(dotted, _with_unit(key, table[name]))
    return config


def _at(tree: Any, dotted: str) -> Any:
    for name in dotted.split("."):
        tree = tree.get(name) if isinstance(tree, Mapping) else None
    return tree


def reads_back(key: Key, written: Any, value: Any) -> bool:
    """Tell whether a key's parser turns `written` into `value`."""
    try:
        return bool((key.default if written is None else key.parse(written)) == value)
    except (SettingsError, ValueError, TypeError, AttributeError):  # it was written for typed values
        return False


def as_yaml(content: Any) -> str:
    """Return YAML text without secrets."""
    import yaml  # help starts without it

    return yaml.safe_dump(redact_all(content), sort_keys=False, allow_unicode=True)


def escaped(value: Any) -> Any:
    """Escape each `${` in nested values, which would otherwise start an interpolation."""
    return map_texts(value, lambda text: _INTERPOLATION.sub(r"\1\1\\${", text))


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Copy nested values, with each text changed."""
    if isinstance(value, Mapping):
        return {name: map_texts(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def texts_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each text in nested values, after its dotted key."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from texts_in(item, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item, key)
    elif isinstance(value, str):
        yield key, value


def _with_unit(key: Key, value: Any) -> Any:
    return f"{value}B" if key.parse is parse_size and isinstance(value, int) else value  # a bare size is MiB


def _as_data(value: Any) -> Any:
    if is_dataclass(value):
        return {each.name: _as_data(getattr(value, each.name)) for each in fields(value)}
    return [_as_data(item) for item in value] if isinstance(value, tuple) else value
