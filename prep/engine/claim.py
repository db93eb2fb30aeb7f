"""An artifact's work folder: whose unfinished work it holds, and the locks by which processes claim it."""

import contextlib
import json
import logging
import os
import platform
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prep.core.errors import ConflictError, OutputError
from prep.engine import locks
from prep.engine.job import Job, Target, discard_work_from_changed_inputs
from prep.engine.journal import read_journals
from prep.engine.manifest import WORK, digest, same
from prep.engine.output import REQUEST
from prep.migrations.manifests import SCHEMA
from prep.stores.paths import AnyPath
from prep.stores.store import write_atomic

log = logging.getLogger(__name__)

WORK_FORMAT = 2
"""Of parts and journals. Unfinished work in another one is started again."""
_REFUSED = "refused"


def has_progress(folder: Path) -> bool:
    return any(folder.glob("journal@*"))


def published_by(folder: Path, adopted: bool = True) -> list[str]:
    """List the files that unfinished work has already put under their final names."""
    placed = (r for r in read_journals(folder) if r["kind"] == "file" and r["work"] is None)
    return [record["entry"]["path"] for record in placed if adopted or not record["adopted"]]


def request_id(job: Job, target: Target) -> str:
    """Hash all that the ranks of one job must agree on."""
    return digest([target.fingerprint(job.task), target.selection, job.revisions.current])


def stored_request(folder: AnyPath) -> dict[str, Any] | None:
    try:
        request: dict[str, Any] = json.loads((folder / REQUEST).read_bytes())
        types = {"task": str, "identity": dict, "inputs": str, "pins": dict, "cwd": str}
        return request if all(isinstance(request[name], kind) for name, kind in types.items()) else None
    except (OSError, ValueError, TypeError, KeyError):
        return None


def stored_identity(request: dict[str, Any], target: Target) -> dict[str, Any]:
    """Return the keys that unfinished work was begun with. One that it does not name is taken to be the target's."""
    return target.identity | dict(request["identity"])


def mark_refused(folder: Path) -> None:
    """Note that the request stopped at a fault of its own, so that a corrected one may replace its work."""
    with contextlib.suppress(OSError):
        (folder / _REFUSED).touch()


def pinned_commits(out: Path) -> dict[str, str]:
    """Return the hub commits that unfinished work began with, by the path of their input."""
    requests = map(stored_request, sorted((out / WORK).glob("*/")))
    return {path: commit for request in requests if request for path, commit in request["pins"].items()}


@dataclass(frozen=True)
class Unfinished:
    """What a work folder holds."""

    request: dict[str, Any] | None = None
    has_progress: bool = False
    is_damaged: bool = False
    is_refused: bool = False
    """It stopped at a fault of its own, and has published nothing."""

    @classmethod
    def read(cls, folder: Path) -> "Unfinished":
        request, progress = stored_request(folder), has_progress(folder)
        damaged = request is None and (progress or (folder / REQUEST).exists())
        return cls(request, progress, damaged, (folder / _REFUSED).exists() and not published_by(folder))


class Claim:
    """One process's part in building one artifact. Call its methods under `folder_lock`."""

    def __init__(self, job: Job, target: Target) -> None:
        self.job, self.target, self.folder = job, target, job.work_folder(target.name)
        self._request_id = request_id(job, target)
        self._team = f"{self._request_id[:16]}-of-{job.layout.world_size}"
        self._rank = self._lock(self._rank_name(job.layout.rank))
        self._finishing = self._lock(f"{self._team}-finishing")
        self._writing = contextlib.ExitStack()

    def join(self) -> bool:
        """Take this rank's lock, and complete an interrupted commit.

        Return False if another rank is already finishing, as when all are restarted after a crash in that step.
        """
        self._writing.enter_context(self.job.output.writing())
        held = locks.held_locks(self.folder)
        finishing = self._finishing.path.stem in held
        if finishing and self.job.layout.world_size > 1:
            return False
        if (
            finishing
            or any(not name.startswith(f"{self._team}-") for name in held)
            or not self._rank.acquire()
        ):
            raise ConflictError(
                f"Another prep job is already running on {self.target.name} in {self.job.location}.\n"
                "Wait for it to end, or choose another out."
            )
        if self.job.output.commit_pending(self.folder):
            log.info("Completing an interrupted commit in %s.", self.job.location)
            self.job.output.complete_commit(self.folder)
        return True

    def prepare_folder(self, reason_to_discard: str | None) -> None:
        """Discard the work that cannot be resumed, and record the folder as this request's."""
        if reason_to_discard:
            log.info(
                "Starting afresh, without the unfinished work in %s: %s.",
                self.job.location,
                reason_to_discard,
            )
            # A task that adopts files checks each one, so a changed input alone need not cost them.
            old = stored_request(self.folder)
            checked = (
                old
                and self.target.adopts
                and same(self.target.identity, stored_identity(old, self.target), old["cwd"])
            )
            if self.target.additive and old and not checked:
                self.job.output.commit(self.folder, published_by(self.folder, adopted=False), [])
            self.clear()
        if discard_work_from_changed_inputs(self.folder, self.target):
            log.info(
                "Redoing the unfinished work in %s: an input changed while it was read.", self.job.location
            )
        request = {
            "task": self.job.task,
            "identity": self.target.identity,
            "inputs": self.target.inputs_digest,
            "pins": {entry.path: entry.version for entry in self.target.inputs if entry.role == "hub"},
            "cwd": os.getcwd(),
            "asked": self._request_id,
            "revision": self.job.revisions.current,
            "schema": SCHEMA,
            "work": WORK_FORMAT,
        }
        if stored_request(self.folder) != request:
            write_atomic(self.folder / REQUEST, [json.dumps(request).encode()])
        (self.folder / _REFUSED).unlink(missing_ok=True)

    def finish_share(self, seconds: float, written: int) -> list[int]:
        """Mark this rank as done, and return the ranks still missing. With none, this process finishes the job."""
        layout = self.job.layout
        figures = {
            "rank": layout.rank,
            "host": platform.node(),
            "seconds": round(seconds, 3),
            "bytes": written,
        }
        (self.folder / f"{self._rank_name(layout.rank)}.done").write_text(json.dumps(figures))
        self._rank.release()
        running = self.ranks_among(locks.held_locks(self.folder))
        missing = sorted(set(range(layout.world_size)) - (self.done_ranks() - running))
        if not missing and not self._finishing.acquire():
            raise ConflictError(
                f"Another prep job is already finishing {self.target.name} in {self.job.location}."
            )
        return missing

    def ranks_among(self, names: Iterable[str]) -> set[int]:
        """Return the ranks that these locks or marks belong to."""
        found = set(names)
        return {rank for rank in range(self.job.layout.world_size) if self._rank_name(rank) in found}

    def done_ranks(self) -> set[int]:
        return self.ranks_among(path.stem for path in self.folder.glob("*.done"))

    def team_lock(self, role: str) -> locks.Lock:
        """Return the lock for a role that one rank of this job takes."""
        return self._lock(f"{self._team}-{role}")

    def rank_figures(self) -> list[dict[str, Any]]:
        """Return each rank's host, seconds and bytes, for a job that has several."""
        found = []
        for rank in range(world) if (world := self.job.layout.world_size) > 1 else ():
            with contextlib.suppress(OSError, ValueError):
                found.append(json.loads((self.folder / f"{self._rank_name(rank)}.done").read_bytes()))
        return found

    def holds_only_own_work(self) -> bool:
        request = stored_request(self.folder)
        return request is None or request.get("asked") == self._request_id

    def clear(self, published: Container[str] = ()) -> None:
        self.job.output.clear(self.folder, published)
        # The request goes last, since it says whose the rest is.
        for path in sorted(self.folder.iterdir(), key=lambda path: path.name == REQUEST):
            if path.suffix != locks.SUFFIX:
                path.unlink(missing_ok=True)

    def leave(self) -> None:
        """Release the locks, and remove the work folder if it holds no progress."""
        self._rank.release()
        self._finishing.release()
        with self._writing, contextlib.suppress(OSError, OutputError, ConflictError):
            alone = self.job.layout.world_size == 1 or not any(self.folder.glob("*.done"))
            kept = has_progress(self.folder) or self.job.output.commit_pending(self.folder)
            if alone and not kept and not locks.held_locks(self.folder):
                self.clear()
            self.folder.rmdir()

    def _rank_name(self, rank: int) -> str:
        return f"{self._team}-rank-{rank}"

    def _lock(self, name: str) -> locks.Lock:
        return locks.Lock(self.folder / f"{name}{locks.SUFFIX}")
