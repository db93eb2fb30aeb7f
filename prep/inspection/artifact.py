"""Describes an artifact: its state, its inputs, its MLflow run and the commands that rebuild it."""

import contextlib
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from prep.core.errors import InputError, InputUnavailable, not_found
from prep.core.secrets import MASK
from prep.core.settings import is_hub_id, list_items
from prep.core.untrusted import printable, some
from prep.engine import locks
from prep.engine.claim import published_by, stored_request
from prep.engine.job import content_hash
from prep.engine.lineage import Revisions, folders_below, inherited_faults, makers, owner_of
from prep.engine.manifest import WORK, FileEntry, Manifest
from prep.inspection.format import Description, InspectionOf, Keys
from prep.stores.files import Input, is_http
from prep.stores.paths import AnyPath, UrlPath, file_at, listed, location_of, path_at
from prep.stores.store import open_store
from prep.tracking.settings import how_to_open

_PERMISSIONS = {"allow_short": False, "allow_32bit": False, "on_error": "stop", "trust_remote_code": False}
"""Keys that do not affect the bytes, but without which the job would be refused."""
_LOOKED_UP = 16
_BARE = re.compile(r"[\w./:@+*-]+")


def existing_path(location: str | None) -> AnyPath:
    """Return the path or URL of a file or folder. Raise InputError for anything else."""
    if not location:
        raise InputError("Say what to look at, as in input=outputs.")
    if (path := path_at(location)).is_file():
        return path
    if path.is_dir():
        return listed(path)
    if isinstance(path, UrlPath):
        hint = " HTTP has no listings, so name an artifact by its .prep.json." * is_http(location)
        raise InputUnavailable(f"There is no file or folder at {printable(str(path))}.{hint}")
    raise (
        InputError(f"{printable(location)} is neither a file nor a folder.")
        if path.exists()
        else not_found(path)
    )


def walk(root: AnyPath, unreadable: Callable[[OSError], None]) -> Iterator[tuple[AnyPath, list[str]]]:
    """Yield each folder with its files, less hidden ones."""
    for store, names in folders_below(location_of(root), unreadable):
        folder = replace(root, url=store.location) if isinstance(root, UrlPath) else Path(store.location)
        yield folder, [name for name in names if name[0] != "."]


def folder_of(manifest: Manifest) -> AnyPath:
    return path_at(manifest.store.location)


def path_of(manifest: Manifest) -> AnyPath:
    return folder_of(manifest) / manifest.path.name


def file_state(folder: AnyPath, entry: FileEntry) -> str:
    """Compare a file's size, and its time or version, with its entry. `touched` is not damage: a copy is that."""
    try:
        found = file_at(folder / entry.path).input
    except OSError:
        return "missing"
    if found.bytes != entry.bytes:
        return "wrong size"
    same = found.version == entry.version if found.version else found.mtime_ns == entry.mtime_ns
    return "intact" if same else "touched"


def file_states(manifest: Manifest) -> list[str]:
    # A listing saves a request for each file, but the folder of a small artifact may hold much else.
    folder = listed(folder_of(manifest)) if len(manifest.files) > _LOOKED_UP else folder_of(manifest)
    return [file_state(folder, entry) for entry in manifest.files]


def state_of(states: Iterable[str]) -> str:
    """Return an artifact's state from those of its files."""
    return "finished" if all(state in ("intact", "touched") for state in states) else "damaged"


def summary(manifest: Manifest, states: Iterable[str]) -> Description:
    """Return the artifact's row in the listing of a folder."""
    return listing_row(folder_of(manifest), manifest.name, manifest.task, state_of(states), manifest.bytes)


def listing_row(folder: AnyPath, name: str, task: str | None, state: str, size: int | None) -> Description:
    return {"folder": str(folder), "name": name, "task": task, "state": state, "bytes": size}


def unfinished_work(folder: AnyPath) -> Iterator[Description]:
    """Yield a row for each running or interrupted job in an output folder, without changing its work."""
    if isinstance(folder, UrlPath):
        # A store has no locks, and only waiting could tell a running job's lease from a dead one's.
        for work in sorted(each for each in (folder / WORK).iterdir() if each.name[0] != "."):
            if stored := open_store(work.url).files():
                task, size = (
                    (stored_request(work) or {}).get("task"),
                    sum(file.size for file in stored.values()),
                )
                yield listing_row(folder, work.name, task, "unfinished", size)
        return
    for stage in sorted((folder / WORK).glob("*/")):
        running = any(map(_is_locked, stage.glob(f"*{locks.SUFFIX}")))
        files = list(stage.glob("*"))
        with contextlib.suppress(OSError, KeyError, TypeError):  # a job may be finishing just now
            files += [folder / name for name in set(published_by(stage))]
        if files:
            task, state = (stored_request(stage) or {}).get("task"), "running" if running else "unfinished"
            yield listing_row(folder, stage.name, task, state, sum(map(_size, files)))


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _is_locked(lock: Path) -> bool:
    """Tell whether a lock is held. Where flock is unavailable, the file's existence is the lock."""
    try:
        return lock.exists() if os.name == "nt" else locks.is_flocked(lock)
    except OSError:
        return True


def describe(manifest: Manifest, inspection_of: InspectionOf) -> Description:
    states = file_states(manifest)
    files = [
        {"path": entry.path, "bytes": entry.bytes, "state": state, "sha256": entry.sha256}
        for entry, state in zip(manifest.files, states, strict=True)
    ]
    command, notes = rebuild_command(manifest, inspection_of), []
    inputs = _lineage(manifest, inspection_of, set())
    lineage_command = _lineage_command(manifest, inspection_of)
    if "touched" in states:
        notes.append("Some files have new times, as after a copy. task=verify tells whether they changed.")
    if MASK in (lineage_command or command):
        notes.append(f"Secrets are not recorded: put yours in place of {MASK} in the command.")
    if unavailable := list(dict.fromkeys(_unavailable(inputs))):
        notes.append(
            f"A rebuild needs these inputs as they were, but they changed or are gone: {some(unavailable)}."
        )
    link, first = manifest.tracking, manifest.stats.get("first_documents", {})
    return {
        "kind": "artifact",
        **summary(manifest, states),
        "created": manifest.created,
        "fingerprint": manifest.fingerprint,
        "revision": manifest.revision,
        "versions": manifest.versions,
        "settings": manifest.settings,
        "stats": manifest.stats,
        "files": files,
        "samples": [{"split": split, **document} for split, each in first.items() for document in each],
        "tracking": link | {"open": how_to_open(link["uri"], link["experiment_id"], link["run_id"])}
        if link
        else None,
        "lineage": inputs,
        "rebuild": command,
        "rebuild_lineage": lineage_command,
        "rebuild_pinned": _pinned_command(manifest, inspection_of),
        "notes": notes,
    }


def _unavailable(nodes: list[dict[str, Any]]) -> Iterator[str]:
    """Yield the changed or missing inputs in a lineage that no known artifact can rebuild."""
    for node in nodes:
        if "made_by" in node:
            yield from _unavailable(node["inputs"])
        elif node["state"] in ("gone", "changed"):
            yield node["path"]


def _lineage(manifest: Manifest, inspection_of: InspectionOf, seen: set[Path]) -> list[dict[str, Any]]:
    """List each input with its state. An input made by prep lists its own inputs the first time it appears."""
    seen.add(manifest.path)
    parents = makers(manifest.inputs)
    owners = {str(m.folder / entry.path): (m, entry) for m in parents for entry in m.files}
    by_manifest, nodes = {str(path_of(each)): each for each in parents}, []
    hashes = manifest.input_hashes or [None] * len(manifest.inputs)
    for entry, recorded_hash in zip(manifest.inputs, hashes, strict=False):
        parent, listed = owners.get(entry.path) or (by_manifest.get(entry.path), None)
        node: dict[str, Any] = {"path": entry.path, "role": entry.role, "bytes": entry.bytes}
        node |= {"version": entry.version, "state": _input_state(entry, recorded_hash, parent, listed)}
        if parent:
            node["made_by"] = {
                "task": parent.task,
                "manifest": str(path_of(parent)),
                "run_id": parent.run_id,
                "rebuild": rebuild_command(parent, inspection_of),
            }
            node["inputs"] = [] if parent.path in seen else _lineage(parent, inspection_of, seen)
        nodes.append(node)
    return nodes


def _input_state(
    entry: Input, recorded_hash: str | None, parent: Manifest | None, listed: FileEntry | None
) -> str:
    if parent and entry.role == "artifact":
        return "unchanged" if state_of(file_states(parent)) == "finished" else "damaged"
    if not os.path.isabs(entry.path):
        return "not checked"
    if not os.path.exists(entry.path):
        return "gone"
    if entry.role == "artifact":
        return "changed"
    if parent and listed and entry.version:
        same = entry.version == listed.sha256
        state = file_state(parent.folder, listed) if same else "changed"
        return {"intact": "unchanged", "touched": "touched"}.get(state, "changed")
    if entry.mtime_ns is not None:
        comparable = recorded_hash and os.path.getsize(entry.path) == entry.bytes
        same = not entry.changed() or bool(comparable and content_hash(entry.path) == recorded_hash)
        return "unchanged" if same else "changed"
    # It was identified by a hash from a manifest, and no manifest lists that hash any more.
    known_by_hash = entry.role == "data" and entry.version
    changed = known_by_hash and (owner_of(Path(entry.path)) or os.path.getsize(entry.path) != entry.bytes)
    return "changed" if changed else "not checked"


def known_faults(manifest: Manifest, revisions_of: Callable[[str], Revisions]) -> list[str]:
    """List the since-fixed faults that affect an artifact, including those inherited from its inputs."""
    own = [
        f"{defect} ({some(defect.files, 3)}). The same command rebuilds it, or says why it cannot"
        for defect in revisions_of(manifest.task).defects(manifest)
    ]
    return own + inherited_faults(manifest, revisions_of)


def rebuild_command(manifest: Manifest, inspection_of: InspectionOf) -> str:
    """Return the command that rebuilds one artifact from its inputs."""
    return _line(_job(manifest, inspection_of))


def _lineage_command(manifest: Manifest, inspection_of: InspectionOf) -> str | None:
    """Return a pipeline that rebuilds an artifact and all that it was made from. None if prep made no input."""
    ancestry = list(_ancestry(manifest, set()))
    if len(ancestry) == 1:
        return None
    by_products = {each.path for each in ancestry if each.name in inspection_of(each.task).by_products}
    written = {(each.task, each.folder) for each in ancestry if each.path not in by_products}
    jobs: list[Keys] = []
    for each in ancestry:
        redundant = each.path in by_products and (each.task, each.folder) in written
        if not redundant and (job := _job(each, inspection_of)) not in jobs:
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


def _pinned_command(manifest: Manifest, inspection_of: InspectionOf) -> str | None:
    """Return the command with the hub dataset pinned to the commit that was read, if there is one.

    That is a different request, so the command leaves `out` at its default.
    """
    keys = _job(manifest, inspection_of)
    commits = [each.version for each in manifest.inputs if each.role == "hub" and "datasets/" in each.path]
    if len(commits) != 1 or not any(map(is_hub_id, keys.get("dataset.path", ()))):
        return None
    return _line(keys | {"out": None, "dataset.revision": commits[0]})


def _job(manifest: Manifest, inspection_of: InspectionOf) -> Keys:
    keys = inspection_of(manifest.task).rebuild_keys(manifest, recorded_keys(manifest))
    return {"task": manifest.task} | keys | {"out": str(folder_of(manifest))}


def recorded_keys(manifest: Manifest) -> Keys:
    """Return the keys that an artifact was made with, as a user would type them."""
    settings = manifest.settings
    keys = manifest.identity | manifest.selection
    keys |= {
        name: settings[name]
        for name, default in _PERMISSIONS.items()
        if settings.get(name, default) != default
    }
    if "shard_size" in keys:
        keys["shard_size"] = f"{keys['shard_size']}B"  # a bare number would be MiB
    return keys | {name: value for name, value in manifest.typed.items() if name in keys or name == "task"}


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
