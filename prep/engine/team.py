"""Lets one rank lead while the others still run: it does the ordered work, and they take over part of its share.

Nothing depends on a leader for correctness. Without one, the finishing step does the ordered work.
"""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from prep.engine.claim import Claim
from prep.engine.locks import folder_lock, held_locks
from prep.engine.stage import Stage

_REREAD_SECONDS = 1.0
_LONGEST_PAUSE = 2.0


class _Leader(NamedTuple):
    rank: int
    process: str


class Team:
    """One rank's view of the ranks of its job."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._claim = stage, Claim(stage.job, stage.target)
        self._lock = self._claim.team_lock("leader")
        self._notice = self._lock.path.with_suffix(".json")
        self._leader: _Leader | None = None
        self._read_at = 0.0

    def try_to_lead(self) -> bool:
        """Become the leader if there is none, and every other rank is running or done.

        The lead lasts until the stage closes, since the finishing step continues the leader's files.
        """
        layout = self._stage.job.layout
        with folder_lock(self._stage.job.out):
            if not self._lock.acquire():
                return False
            self._stage.on_close(self._lock.release)
            self._notice.unlink(missing_ok=True)
            if len(self._claim.running_ranks() | self._claim.done_ranks()) < layout.world_size:
                self._lock.release()
                return False
            self._leader = _Leader(layout.rank, self._stage.process)
            self._notice.write_text(json.dumps(self._leader))
        self._stage.refresh()  # an earlier leader may have gone on since the stage was opened
        return True

    def leading_rank(self) -> int | None:
        """Return the leader's rank, once there is one. A leader that was restarted is noticed after a moment."""
        if self._leader is None or time.monotonic() - self._read_at > _REREAD_SECONDS:
            self._read_at = time.monotonic()
            with contextlib.suppress(FileNotFoundError, ValueError):  # it may be half written
                self._leader = _Leader(*json.loads(self._notice.read_bytes()))
        return self._leader.rank if self._leader else None

    def take(self, number: int) -> bool:
        """Take one of the leader's units. Of all the ranks that ask, the leader included, the first gets it."""
        try:
            open(self._stage.folder / self._marker(number), "x").close()
        except FileExistsError:
            return False
        return True

    def forget(self, number: int) -> None:
        """Delete the marker of a unit that every rank has passed."""
        (self._stage.folder / self._marker(number)).unlink(missing_ok=True)

    def others_running(self) -> bool:
        with folder_lock(self._stage.job.out):
            return bool(self._claim.running_ranks() - {self._stage.job.layout.rank})

    @contextlib.contextmanager
    def holding(self, role: str) -> Iterator[None]:
        """Wait until no other rank has a role, and have it for the block. A rank that dies gives it up."""
        lock = self._claim.team_lock(role)
        try:
            self._poll(lock.acquire)
            yield
        finally:
            lock.release()

    def wait_until_free(self, prefix: str) -> None:
        """Wait until no rank has a role whose name begins with `prefix`."""
        start = self._claim.team_lock(prefix).path.stem
        self._poll(lambda: not any(name.startswith(start) for name in held_locks(self._stage.folder)))

    def _poll(self, succeeds: Callable[[], bool]) -> None:
        pause = 0.02
        while True:
            with folder_lock(self._stage.job.out):
                if succeeds():
                    return
            time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))

    def _marker(self, number: int) -> str:
        assert self._leader
        return f"taken-{number}@{self._leader.process}"
