"""Replaces an artifact's files in steps that a later run can complete after a crash."""

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from prep.core.names import stays_inside
from prep.engine.job import Job
from prep.engine.manifest import FileEntry
from prep.stores.store import sync_folder, write_atomic

# The intent file's name gives the phase: once new files may be in place, nothing is removed again.
_REMOVING, _RENAMING = "commit-removing.json", "commit-renaming.json"


def commit(job: Job, stage: Path, remove: Sequence[str], rename: Sequence[tuple[str, FileEntry]]) -> bool:
    """Record the intent, remove files under `out`, then rename the staged files, each in the order given."""
    if job.remote:
        return job.remote.commit(stage, remove, rename)
    intent = {"remove": remove, "rename": [[work, entry.to_json()] for work, entry in rename]}
    write_atomic(stage / _REMOVING, [json.dumps(intent).encode()])
    return complete_commit(job, stage)


def commit_pending(job: Job, stage: Path) -> bool:
    if job.remote:
        return job.remote.commit_pending(stage)
    return (stage / _REMOVING).exists() or (stage / _RENAMING).exists()


def complete_commit(job: Job, stage: Path) -> bool:
    """Carry out the recorded intent. If its files have been damaged since, drop it and return False."""
    if job.remote:
        return job.remote.complete_commit(stage)
    out, intent = job.out, stage / (_RENAMING if (stage / _RENAMING).exists() else _REMOVING)
    try:
        body = json.loads(intent.read_bytes())
        remove, rename = body["remove"], [(work, FileEntry(**entry)) for work, entry in body["rename"]]
        sound = all(map(stays_inside, [*remove, *(n for work, entry in rename for n in (work, entry.path))]))
    except (ValueError, TypeError, KeyError):
        sound = False
    placing = intent.name == _RENAMING
    if not (sound and all(_ready(out, stage, work, entry, placing) for work, entry in rename)):
        if sound and placing:
            _remove(out, [entry.path for _, entry in reversed(rename)])
        intent.unlink()
        return False
    if not placing:
        _remove(out, remove)
        intent = intent.rename(stage / _RENAMING)
        sync_folder(stage)
    for number, (work, entry) in enumerate(rename, 1):
        if number == len(rename):
            # The manifest must not reach the disk before the files that it lists.
            for folder in {(out / placed.path).parent for _, placed in rename[:-1]}:
                sync_folder(folder)
        if (stage / work).exists():
            (out / entry.path).parent.mkdir(parents=True, exist_ok=True)
            os.replace(stage / work, out / entry.path)
    sync_folder(out)
    intent.unlink()
    return True


def _ready(out: Path, stage: Path, work: str, entry: FileEntry, placing: bool) -> bool:
    if (stage / work).exists():
        return entry.checked(stage, work) is not None
    return placing and entry.checked(out) is not None


def _remove(out: Path, names: Sequence[str]) -> None:
    for name in names:
        (out / name).unlink(missing_ok=True)
    for folder in sorted({(out / name).parent for name in names}, reverse=True):
        if folder.is_dir():
            sync_folder(folder)
        if folder != out:
            with contextlib.suppress(OSError):
                folder.rmdir()
