"""Follows submitit's jobs in Slurm's queue, and cancels them if the command is stopped."""

import contextlib
import os
import subprocess
from collections.abc import Iterator

from submitit.slurm.slurm import SlurmInfoWatcher, SlurmJob

from prep.core import console

_POLL_SECONDS = 30
_ANSWER_SECONDS = 120


class _Queue(SlurmInfoWatcher):
    """Asks squeue. submitit asks sacct, and on a cluster without accounting it waits forever for a dead job."""

    def __init__(self) -> None:
        super().__init__(delay_s=_POLL_SECONDS)

    def unfinished(self) -> list[str]:
        """Return the ids of the arrays that have unfinished jobs."""
        return sorted({job.partition("_")[0] for job in self._registered - self._finished})

    def _make_command(self) -> list[str] | None:
        # A user's defaults for squeue could hide jobs. Asking by id fails once Slurm has forgotten a job.
        unset = [f"-u{name}" for name in os.environ if name.startswith("SQUEUE_")]
        listing = ["squeue", "--noheader", "--all", "--array", f"--user={os.getuid()}", "--format=%i"]
        return ["env", *unset, *listing] if self.unfinished() else None

    def read_info(self, string: bytes | str) -> dict[str, dict[str, str]]:
        queued = set(os.fsdecode(string).split())
        return {job: {"State": "RUNNING" if job in queued else "ENDED"} for job in self._registered}


@contextlib.contextmanager
def watch_queue() -> Iterator[None]:
    before, queue = SlurmJob.watcher, _Queue()
    SlurmJob.watcher = queue
    try:
        yield
    except KeyboardInterrupt:
        # If they kept running, nobody would record them, and their locks would block a rerun.
        if jobs := queue.unfinished():
            console.complain(f"Cancelling Slurm job {', '.join(jobs)}.")
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run(["scancel", *jobs], timeout=_ANSWER_SECONDS, check=False)
        raise
    finally:
        SlurmJob.watcher = before
