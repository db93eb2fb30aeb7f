"""Joins the user's own config (`--config-name`, or a pipeline step) with prep's defaults list."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from prep.cli.overrides import SHORTHAND, is_choice
from prep.cli.presets import COMMON_GROUPS, CONF, NO_PRESET, Presets, typed_values
from prep.cli.sources import read_preset
from prep.core.errors import SettingsError

BASE = "prep_base"
"""The name under which the keys of prep's own config.yaml are composed."""


def primary_config(
    body: Mapping[str, Any], overrides: Sequence[str], presets: Presets, beats_experiment: bool
) -> dict[str, Any]:
    """Return a primary config for Hydra. A preset chosen on the command line wins over the keys in `body`."""
    keys = dict(body)
    if not isinstance(entries := keys.pop("defaults", None) or [], list):
        raise SettingsError("`defaults` must be a list, with entries such as `- task: tokenize`.")
    choices, own = _split_defaults(entries)
    typed = typed_values(filter(is_choice, overrides))
    choices["task"] = keys.pop("task", None) or choices.get("task")
    task = typed.get("task") or choices["task"]
    groups = [*COMMON_GROUPS, *(presets.task_groups(str(task)) if task else ())]
    choices |= _take_choices(keys, groups, presets)
    later = _split_defaults(entries[entries.index("_self_") :])[0] if "_self_" in entries else {}
    for group, option in (later | typed).items():
        if option and group not in ("task", "experiment") and not re.search("[@/]", group):
            for name in _keys_set_by(group, str(option), presets):
                keys.pop(name, None)
    if "recipe" in groups and isinstance(keys.get("recipe"), dict):
        choices.setdefault("recipe", NO_PRESET)  # or it would be merged with the default recipe

    defaults: list[Any] = []
    for entry in read_preset(CONF / "config.yaml", "config")["defaults"]:
        if group := _group_of(entry):
            defaults.append({group: choices.pop(group, entry[group])})
        else:
            defaults.append(BASE if entry == "_self_" else entry)
    own += [] if "_self_" in own else ["_self_"]
    at = len(defaults) if beats_experiment else list(map(_group_of, defaults)).index("experiment")
    overriding = [{f"override {group}": option} for group, option in choices.items()]
    return {"defaults": [*defaults[:at], *own, *defaults[at:], *overriding], **keys}


def _split_defaults(entries: Sequence[Any]) -> tuple[dict[str, Any], list[Any]]:
    """Divide a defaults list into choices for groups that prep includes itself, and the user's own entries."""
    choices, own, groups = {}, [], Presets().groups()
    for entry in entries:
        if (group := _group_of(entry)) in groups or _is_override(entry):
            choices[group] = next(iter(entry.values()))
        elif str(entry).lstrip("/") not in ("config", "hydra_defaults", "prep_keys/common"):
            own.append(entry)
    return choices, own


def _take_choices(keys: dict[str, Any], groups: Sequence[str], presets: Presets) -> dict[str, Any]:
    """Read `dataset: c4` and `dataset: my/corpus` as the command line reads them."""
    choices = {}
    for group in groups:
        if not isinstance(value := keys.get(group), str):
            continue
        shorthand = SHORTHAND.get(group, "").removeprefix(f"{group}.")
        if value in presets.options(group) or group in COMMON_GROUPS:
            choices[group] = keys.pop(group)
        elif shorthand.isidentifier():
            keys[group] = {shorthand: value}
    return choices


def _group_of(entry: Any) -> str:
    is_group = isinstance(entry, dict) and len(entry) == 1
    return str(next(iter(entry))).rpartition(" ")[2].lstrip("/") if is_group else ""


def _is_override(entry: Any) -> bool:
    return bool(_group_of(entry)) and str(next(iter(entry))).startswith("override ")


def _keys_set_by(group: str, option: str, presets: Presets) -> list[str]:
    path = presets.find(f"{group}/{option}")
    if path and re.search(rb"(?m)^# *@package +_global_\s*$", path.read_bytes()):
        # Tables are merged, so the config's other keys in them stay.
        return [name for name, value in read_preset(path, group).items() if not isinstance(value, dict)]
    return [group]
