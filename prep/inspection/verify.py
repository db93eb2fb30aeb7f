"""Hashes and checks everything under a path, in parallel."""

import os
import threading
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from prep.core.errors import InputError, PrepError
from prep.core.names import natural_key, printable
from prep.core.progress import Progress
from prep.core.threads import ordered_map
from prep.engine.lineage import Revisions
from prep.inspection.checks import Check, Inventory
from prep.inspection.known_faults import RevisionsOf, known_faults
from prep.inspection.paths import existing_path
from prep.inspection.scan import Content, Scanner
from prep.inspection.tokens import DecodeOptions

_AHEAD = 64
"""Results are small, and one large file must not keep the other workers waiting."""


def verify(
    location: str | None,
    decoding: DecodeOptions,
    workers: int = 1,
    revisions_of: RevisionsOf = lambda task: Revisions(),
) -> dict[str, Any]:
    """Check a file, an artifact or a tree, and return the faults and totals as JSON data."""
    root, inventory, started = existing_path(location), Inventory(decoding), time.monotonic()
    if decoding.tokenizer:
        decoding.find()  # a mistyped name is one error, not a fault of every file
    inventory.gather(root)
    if not (inventory.files or inventory.artifacts or inventory.faults):
        work = " Its work is unfinished: run that job again." if inventory.unfinished else ""
        raise InputError(f"Nothing to verify: {printable(str(root))} has no artifact or known file.{work}")
    manifests = {file.manifest.path: file.manifest for file in inventory.files if file.manifest}
    for manifest in ({each.path: each for each in inventory.artifacts} | manifests).values():
        inventory.faults += known_faults(manifest, revisions_of)
    total, stopping = sum(file.size for file in inventory.files), threading.Event()
    with Progress("Verifying", total) as progress:
        largest = max((file.size for file in inventory.files), default=0)
        scanner = Scanner(progress.advance, stopping, overlap=workers > 1 and largest * workers > total)
        with closing(
            ordered_map(partial(_faults, scanner), inventory.checks(), workers, _AHEAD, stopping)
        ) as each:
            for faults in each:
                inventory.faults += faults
    inventory.faults.sort(key=lambda fault: natural_key(str(fault[0])))
    return {
        "path": str(root),
        "ok": not inventory.faults,
        "artifacts": len(inventory.artifacts),
        "files": len(inventory.files),
        "files_without_manifest": sum(file.entry is None for file in inventory.files),
        "bytes": total,
        "seconds": round(time.monotonic() - started, 3),
        "faults": [
            {"path": str(path), "fault": _without_folder(path, fault)} for path, fault in inventory.faults
        ],
        "unfinished": inventory.unfinished,
        "notes": list(inventory.notes),
    }


def _faults(scanner: Scanner, check: Check) -> list[tuple[Path, str]]:
    (file, open_content), faults = check, []
    hashed = file.entry is not None and file.entry.bytes == file.size
    if file.entry and not hashed:
        faults.append(f"it has {file.size:,} bytes, and its manifest says {file.entry.bytes:,}")
    try:
        try:
            content = open_content()
        except PrepError as error:
            content = Content(faults=[str(error)])
        if hashed or content.spans:
            recorded = file.entry.sha256 if file.entry and hashed else None
            digest = scanner.scan(file.path, file.size, content.spans, recorded)
            if hashed and digest != recorded:
                faults.append("its sha256 is not the one in its manifest")
        else:
            scanner.advance(file.size)
        faults += content.all_faults()
    except PrepError as error:
        faults.append(str(error))
    except OSError as error:
        faults.append(f"it cannot be read: {error.strerror}")
    return [(file.path, fault) for fault in faults]


def _without_folder(path: Path, fault: str) -> str:
    """Remove the file's own path from a fault, which is already listed under that path."""
    fault = fault.removeprefix(f"{path}: ").replace(f"{path} ", "it ", fault.startswith(f"{path} "))
    return fault.replace(f"{path.parent}{os.sep}", "").rstrip(".")
