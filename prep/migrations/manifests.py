"""Brings the JSON of an earlier release's manifest to today's schema, as it is read. The file is not changed."""

import functools
import operator
from typing import Any

from prep.core.secrets import is_secret, marked

SCHEMA = 2

_EARLIER_DEFAULTS: dict[str, dict[str, Any]] = {"mix": {"sample": "first"}, "samples": {"shuffle": False}}
"""By task, what schema 1 did for each dotted key whose default now does otherwise, or that it lacked."""


def migrate(body: dict[str, Any]) -> dict[str, Any]:
    """Return a manifest's JSON in today's schema."""
    if body["schema"] == 1:
        settings, identity = body["settings"], body["identity"]
        for dotted, value in _EARLIER_DEFAULTS.get(body["task"], {}).items():
            table, name = _place_of(dotted, settings)
            identity[dotted] = table.setdefault(name, value)
        for dotted in filter(is_secret, identity):  # which held them unmasked
            table, name = _place_of(dotted, settings)
            identity[dotted] = table[name] = marked(name, identity[dotted])
        if body["task"] == "mix":
            body["settings"] = {"skip_tokens": [], "val": "blend"} | settings
            for each in body["stats"]["inputs"]:
                each.setdefault("val_held", each["val_tokens"])  # it recorded only what it took
        if body["task"] == "tokenize" and "/" in (keys := settings["tokenizer"])["name"]:
            # Unset, these were the named EOS and no BOS. Today the plan fills in what the tokenizer's files decide.
            for name, value in ("eos", str(body["stats"]["tokenizer"]["eot"])), ("bos", "false"):
                identity[f"tokenizer.{name}"] = keys[name] = keys[name] or value
    if body["task"] == "convert" and "w4a16" not in body["settings"]["variants"]:
        body["settings"].pop("group_size", None)  # which was 128 also where it had no effect
    return body


def _place_of(dotted: str, settings: dict[str, Any]) -> tuple[dict[str, Any], str]:
    *groups, name = dotted.split(".")
    return functools.reduce(operator.getitem, groups, settings), name
