"""Builds the command lines that rebuild an artifact, alone or with its whole lineage."""

import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from prep.checkpoints.splitting import typed_recipe
from prep.core.lists import list_items
from prep.core.patterns import matches
from prep.core.settings import is_hub_id
from prep.engine.lineage import makers, owner_of
from prep.engine.manifest import Manifest, manifests_in

Keys = dict[str, Any]

_PERMISSIONS = {"allow_short": False, "allow_32bit": False, "on_error": "stop", "trust_remote_code": False}
"""Keys that do not affect the bytes, but without which the job would be refused."""
_BARE = re.compile(r"[\w./:@+*-]+")


def command(manifest: Manifest) -> str:
    """Return the command that rebuilds one artifact from its inputs."""
    return _line(_job(manifest))


def lineage_command(manifest: Manifest) -> str | None:
    """Return a pipeline that rebuilds an artifact and all that it was made from. None if prep made no input."""
    ancestry = list(_ancestry(manifest, set()))
    if len(ancestry) == 1:
        return None
    # Any variant's job writes the companion files too.
    converted = {each.folder for each in ancestry if each.task == "convert" and each.name != "companions"}
    jobs: list[Keys] = []
    for each in ancestry:
        redundant = each.task == "convert" and each.name == "companions" and each.folder in converted
        if not redundant and (job := _job(each)) not in jobs:
            jobs.append(job)
    keys: Keys = {"task": "pipeline"}
    for number, job in enumerate(jobs, 1):
        step = f"{re.sub(r'[^A-Za-z0-9]+', '_', job['task'])}_{number}"
        keys |= {f"steps.{step}.{name}": value for name, value in job.items()}
    return _line(keys)


def _ancestry(manifest: Manifest, seen: set[Path]) -> Iterator[Manifest]:
    """Yield an artifact and its ancestors once each, every one after those that it was made from."""
    seen.add(manifest.path)
    for parent in [*makers(manifest.inputs), *_tokenizer_artifacts(manifest)]:
        if parent.path not in seen:
            yield from _ancestry(parent, seen)
    yield manifest


def _tokenizer_artifacts(manifest: Manifest) -> Iterator[Manifest]:
    """Yield the artifact that holds a local tokenizer. Its input is a hash of the vocabulary, not of a file."""
    for path in (Path(entry.path) for entry in manifest.inputs if entry.role == "tokenizer"):
        if path.is_absolute() and (owner := owner_of(path / "tokenizer.json" if path.is_dir() else path)):
            yield owner[0]


def _job(manifest: Manifest) -> Keys:
    return {"task": manifest.task} | _keys(manifest) | {"out": str(manifest.folder)}


def pinned_command(manifest: Manifest) -> str | None:
    """Return the command with the hub dataset pinned to the commit that was read, if there is one.

    That is a different request, so the command leaves `out` at its default.
    """
    keys = _keys(manifest)
    commits = [each.version for each in manifest.inputs if each.role == "hub" and "datasets/" in each.path]
    if len(commits) != 1 or not any(map(is_hub_id, keys.get("dataset.path", ()))):
        return None
    return _line({"task": manifest.task} | keys | {"dataset.revision": commits[0]})


def _keys(manifest: Manifest) -> Keys:
    settings = manifest.settings
    keys = manifest.identity | manifest.selection
    keys |= {
        name: settings[name]
        for name, default in _PERMISSIONS.items()
        if settings.get(name, default) != default
    }
    if "shard_size" in keys:
        keys["shard_size"] = f"{keys['shard_size']}B"  # a bare number would be MiB
    keys |= {name: value for name, value in manifest.typed.items() if name in keys or name == "task"}
    return _BY_TASK.get(manifest.task, lambda _, same: same)(manifest, keys)


def _convert(manifest: Manifest, keys: Keys) -> Keys:
    """Rebuild the companion files (config and tokenizer) through any variant, since each one writes them."""
    if manifest.name != "companions":
        return keys
    variants = (m for m in manifests_in(manifest.folder) if m.task == "convert" and m.name != manifest.name)
    variant = next((m for m in variants if m.settings["input"] == manifest.settings["input"]), None)
    return _keys(variant) if variant else keys | {"variants": ["bf16"]}


def _gguf_extract(manifest: Manifest, keys: Keys) -> Keys:
    """List the tensors by name if the patterns, which are the last request's, do not cover them all."""
    names = [entry.info["tensor"] for entry in manifest.files if entry.info]
    patterns, exclude = keys.get("patterns", []), keys.get("exclude", [])
    if all(matches(patterns, name) and not matches(exclude, name) for name in names):
        return keys
    return keys | {"patterns": [f"re:^{re.escape(name)}$" for name in names], "exclude": None}


def _hidden_states(manifest: Manifest, keys: Keys) -> Keys:
    """Add the samples' path, which is not fingerprinted, and the row count of all requests together."""
    rows = {"max_samples": manifest.stats["rows"]} if "max_samples" in keys else {}
    return {name: manifest.settings[name] for name in ("input", "model")} | keys | rows


_BY_TASK: dict[str, Callable[[Manifest, Keys], Keys]] = {
    "convert": _convert,
    "gguf_extract": _gguf_extract,
    "hidden_states": _hidden_states,
    "split": lambda manifest, keys: keys | {"recipe": typed_recipe(manifest.settings["recipe"])},
    "merge": lambda manifest, keys: keys | {"input": list(map(_source, keys["input"]))},
}


def _source(item: Keys) -> Any:
    given = {name: value for name, value in item.items() if value}
    return given["path"] if len(given) == 1 else given


def _line(keys: Keys) -> str:
    # Hydra would take `${` for an interpolation.
    typed = (
        f"{name}={_typed(value)}".replace("${", "\\${") for name, value in keys.items() if value is not None
    )
    return shlex.join(["prep", *typed])


def _typed(value: Any, nested: bool = False) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_typed(item, True)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        if not nested and len(value) == 1 and isinstance(value[0], str) and _BARE.fullmatch(value[0]):
            return value[0]
        return "[" + ",".join(_typed(item, True) for item in value) + "]"
    word = str(value).lower() if isinstance(value, bool) else str(value)
    quote = '"' if '"' not in word else "'"
    needs_quotes = not _BARE.fullmatch(word) if nested else list_items(word) is not None
    return f"{quote}{word}{quote}" if needs_quotes and quote not in word else word
