"""Brings the JSON of an earlier release's manifest to today's schema, as it is read. The file is not changed."""

import functools
import operator
import re
from typing import Any

from prep.core.secrets import is_secret, marked

SCHEMA = 2

_EARLIER_DEFAULTS: dict[str, dict[str, Any]] = {"mix": {"sample": "first"}, "samples": {"shuffle": False}}
"""By task, what schema 1 did for each dotted key whose default now does otherwise, or that it lacked."""
_ENGLISH_RULES = (
    "min_mean_word_length",
    "max_mean_word_length",
    "min_alphabetic_words",
    "min_stop_words",
    "min_sentences",
)
_HTML = re.compile(r"\.(x?html|htm)(\.(gz|gzip|zst|zstd|bz2|xz))?$", re.IGNORECASE)
_SERVED = ("fp8_dynamic", "fp8_block", "w8a8", "w4a16", "nvfp4a16", "mxfp4a16")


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
    if body["task"] == "convert" and "scale_search" not in body["settings"]:
        variant, stats = body["stats"].get("variant", ""), body["stats"]
        # Scales came from the peaks, and a served variant left stacked experts.
        earlier = {
            "scale_search": variant.endswith("4a16"),
            "split_experts": "fused_experts" in stats and variant in _SERVED,
        }
        for name in filter(earlier.get, earlier):
            body["settings"][name] = body["identity"][name] = False
    if body["task"] == "clean" and "assume_english" not in body["settings"] and _assumed_english(body):
        body["settings"]["assume_english"] = body["identity"]["assume_english"] = True
    if _read_markup(body):
        body["settings"]["dataset"]["markup"] = body["identity"]["dataset.markup"] = True
    return body


def _read_markup(body: dict[str, Any]) -> bool:
    """Tell whether an earlier release read an HTML file, which to it was plain text."""
    if (
        not isinstance(keys := body["settings"].get("dataset"), dict)
        or "markup" in keys
        or "document" not in keys
    ):
        return False
    paths = [*keys["path"], *(each["path"] for each in body["inputs"] if each["role"] == "data")]
    return any(map(_HTML.search, paths))


def _assumed_english(body: dict[str, Any]) -> bool:
    """Tell whether an earlier `clean` may have removed text for not being English."""
    stats = body["stats"]
    has_built_in = any(":" not in name for name in body["settings"]["filters"])
    rules = {each["rule"] for each in stats["funnel"] if each["documents"]}
    return has_built_in and bool(stats.get("unspaced") or rules & set(_ENGLISH_RULES))


def _place_of(dotted: str, settings: dict[str, Any]) -> tuple[dict[str, Any], str]:
    *groups, name = dotted.split(".")
    return functools.reduce(operator.getitem, groups, settings), name
