"""Lists the unfinished work under `.prep/` without changing it."""

import contextlib
import os
from pathlib import Path
from typing import Any

from prep.engine import locks
from prep.engine.claim import published_by, stored_request
from prep.engine.manifest import WORK


def unfinished_work(folder: Path) -> list[dict[str, Any]]:
    """Return a row for each running or interrupted job in an output folder."""
    rows = []
    for stage in sorted((folder / WORK).glob("*/")):
        running = any(map(_is_locked, stage.glob(f"*{locks.SUFFIX}")))
        files = list(stage.glob("*"))
        with contextlib.suppress(OSError, KeyError, TypeError):  # a job may be finishing just now
            files += [folder / name for name in set(published_by(stage))]
        if files:
            task, state = (stored_request(stage) or {}).get("task"), "running" if running else "unfinished"
            size = sum(map(_size, files))
            rows.append(
                {"folder": str(folder), "name": stage.name, "task": task, "state": state, "bytes": size}
            )
    return rows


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
