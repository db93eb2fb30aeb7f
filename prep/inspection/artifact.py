"""Describes an artifact: its state, its inputs, its MLflow run and the commands that rebuild it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prep.core.names import some
from prep.core.secrets import MASK
from prep.engine.job import content_hash
from prep.engine.lineage import makers, owner_of
from prep.engine.manifest import DamagedManifest, FileEntry, Manifest
from prep.inspection import rebuild
from prep.stores.files import Input
from prep.tracking.settings import how_to_open


@contextlib.contextmanager
def reading_manifest(manifest: Manifest) -> Iterator[None]:
    """Report a missing or mistyped entry in a manifest's settings or stats as damage to the manifest."""
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise DamagedManifest(f"The manifest {manifest.path} is damaged ({error!r}).") from None


def file_state(folder: Path, entry: FileEntry) -> str:
    """Compare a file's size and time with its manifest entry. `touched` is not damage: a copy has new times."""
    try:
        status = os.stat(folder / entry.path)
    except OSError:
        return "missing"
    if status.st_size != entry.bytes:
        return "wrong size"
    return "intact" if status.st_mtime_ns == entry.mtime_ns else "touched"


def summary(manifest: Manifest) -> dict[str, Any]:
    """Return the artifact's row in the listing of a folder."""
    complete = all(file_state(manifest.folder, entry) in ("intact", "touched") for entry in manifest.files)
    return {
        "folder": str(manifest.folder),
        "name": manifest.name,
        "task": manifest.task,
        "state": "finished" if complete else "damaged",
        "bytes": manifest.bytes,
    }


def describe(manifest: Manifest) -> dict[str, Any]:
    files = [
        {"path": e.path, "bytes": e.bytes, "state": file_state(manifest.folder, e), "sha256": e.sha256}
        for e in manifest.files
    ]
    command, notes = rebuild.command(manifest), []
    inputs, lineage_command = lineage(manifest, set()), rebuild.lineage_command(manifest)
    if any(file["state"] == "touched" for file in files):
        notes.append("Some files have new times, as after a copy. task=verify tells whether they changed.")
    if MASK in (lineage_command or command):
        notes.append(f"Secrets are not recorded: put yours in place of {MASK} in the command.")
    if unavailable := list(dict.fromkeys(_unavailable(inputs))):
        notes.append(
            f"A rebuild needs these inputs as they were, but they changed or are gone: {some(unavailable)}."
        )
    first = manifest.stats.get("first_documents", {})
    return {
        "kind": "artifact",
        **summary(manifest),
        "created": manifest.created,
        "fingerprint": manifest.fingerprint,
        "revision": manifest.revision,
        "versions": manifest.versions,
        "settings": manifest.settings,
        "stats": manifest.stats,
        "files": files,
        "samples": [{"split": split, **document} for split, each in first.items() for document in each],
        "tracking": _run(manifest),
        "lineage": inputs,
        "rebuild": command,
        "rebuild_lineage": lineage_command,
        "rebuild_pinned": rebuild.pinned_command(manifest),
        "notes": notes,
    }


def _run(manifest: Manifest) -> dict[str, str] | None:
    """Return the manifest's link to its MLflow run, with the URL or the command that opens it."""
    link = manifest.tracking
    if not link:
        return None
    return link | {"open": how_to_open(link["uri"], link["experiment_id"], link["run_id"])}


def _unavailable(nodes: list[dict[str, Any]]) -> Iterator[str]:
    """Yield the changed or missing inputs in a lineage that no known artifact can rebuild."""
    for node in nodes:
        if "made_by" in node:
            yield from _unavailable(node["inputs"])
        elif node["state"] in ("gone", "changed"):
            yield node["path"]


def lineage(manifest: Manifest, seen: set[Path]) -> list[dict[str, Any]]:
    """List each input with its state. An input made by prep lists its own inputs the first time it appears."""
    seen.add(manifest.path)
    parents = makers(manifest.inputs)
    owners = {str(m.folder / entry.path): (m, entry) for m in parents for entry in m.files}
    by_manifest, nodes = {str(each.path): each for each in parents}, []
    hashes = manifest.input_hashes or [None] * len(manifest.inputs)
    for entry, recorded_hash in zip(manifest.inputs, hashes, strict=False):
        parent, listed = owners.get(entry.path) or (by_manifest.get(entry.path), None)
        node: dict[str, Any] = {"path": entry.path, "role": entry.role, "bytes": entry.bytes}
        node |= {"version": entry.version, "state": _input_state(entry, recorded_hash, parent, listed)}
        if parent:
            node["made_by"] = {
                "task": parent.task,
                "manifest": str(parent.path),
                "run_id": parent.run_id,
                "rebuild": rebuild.command(parent),
            }
            node["inputs"] = [] if parent.path in seen else lineage(parent, seen)
        nodes.append(node)
    return nodes


def _input_state(
    entry: Input, recorded_hash: str | None, parent: Manifest | None, listed: FileEntry | None
) -> str:
    if not os.path.isabs(entry.path):
        return "not checked"
    if not os.path.exists(entry.path):
        return "gone"
    if entry.role == "artifact":
        return (
            "changed" if not parent else "unchanged" if summary(parent)["state"] == "finished" else "damaged"
        )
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
