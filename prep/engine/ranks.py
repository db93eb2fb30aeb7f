"""The executor of ranks: processes that Slurm or torchrun starts, and that meet only in the stage's folder.

Each rank does its share of the first phase. Those that run at once then go through the later phases together.
Nothing depends on that: ranks may run in turn or die, and the last to end completes whatever is missing.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prep.core.errors import Damaged
from prep.core.progress import Progress
from prep.engine import executor
from prep.engine.claim import Claim
from prep.engine.job import Layout
from prep.engine.locks import Lock, folder_lock, held_locks
from prep.engine.phases import Fold, Map, Outcome, Phase
from prep.engine.stage import Stage

_REREAD_SECONDS = 0.25
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.03, 2.0
_POLLING_SHARE = 0.02
"""The most of its time that a waiting rank spends looking, which is slow on a network file system."""


class _RankMissing(Exception):
    """A rank has not started or has died, so it will come later and go on from here."""


def run_as_rank(phases: Sequence[Callable[[], tuple[Phase, Stage]]], stages: Sequence[Stage]) -> int:
    """Do this rank's share of each phase for as long as all ranks keep up. Return how many phases are complete."""
    team, done = Team(stages), 0
    with contextlib.suppress(_RankMissing), contextlib.closing(team):
        for make in phases:
            phase, stage = make()
            is_last = done == len(phases) - 1
            if isinstance(phase, Fold):
                team.fold(phase, is_last)
            elif phase.total != 0:  # ranks need not meet over an empty one
                team.map([(stage, phase)], is_last)
            if is_last:
                break
            executor.complete(phase, stage, stages)
            done += 1
    return done


class Team:
    """One rank's view of the ranks of its job."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages, self._stage = stages, stages[0]
        self._claim, self._layout = Claim(stages[0].job, stages[0].target), stages[0].job.layout
        self._share = self._layout
        """This rank's place among those that divide the next phase."""
        self._meetings = 0
        self._arrived: Lock | None = None
        """Held from one meeting to the next. Its name tells the others how far this rank has come."""

    def close(self) -> None:
        if self._arrived:
            self._arrived.release()

    def map(self, maps: Sequence[tuple[Stage, Map[Any]]], is_last: bool) -> None:
        """Do this rank's units. Unless nothing follows, wait for the others', and see to it that none is missing."""
        for stage, units in maps:
            self._run(stage, units, self._share)
        if is_last:
            return
        self._meet()
        for stage, units in maps:
            if not executor.is_complete(stage, units):
                with self._holding("rest"):
                    self._run(stage, units, Layout())

    def fold(self, fold: Fold[Any, Any], is_last: bool) -> None:
        """Compute this rank's units, and consume the results of all if no other rank does."""
        from prep.engine.feed import store_share  # it needs numpy

        lock = self._claim.team_lock(f"fold-{self._meetings}")
        share = _FoldShare(self._stage, self._share, lock)
        if not executor.folded(fold, self._stages):
            try:
                if self._try_to_consume(lock, share):
                    self._consume(fold, share)
                    share.announce(consuming=False, ended=True)
                else:
                    total = (fold.budget or fold.source_bytes) // self._share.world_size
                    unit = "bytes" if fold.budget is None else "of the budget"
                    with Progress(f"Rank {self._layout.rank}", total, unit) as progress:
                        store_share(self._stage, fold, self._share, share, progress.advance)
            finally:
                lock.release()
        if is_last and not fold.shares_writing:
            return
        self._meet()  # the consumer takes this to mean that we store no more parts
        with self._holding("rest"):
            outcomes = executor.folded(fold, self._stages) or self._consume_alone(fold)
        self.map(executor.writing_maps(outcomes, self._stages), is_last)

    def _run(self, stage: Stage, units: Map[Any], share: Layout) -> None:
        """Do a share of a Map.

        Shares overlap if a rank ends or comes back while others divide a phase. Whoever is first to write a file
        from places deletes its parts, so those are damaged only if no unit has been finished meanwhile.
        """
        while True:
            known = len(stage.records("unit"))
            try:
                executor.run_rank_share(stage, units, share)
                return
            except Damaged:
                stage.stopping.clear()
                self._refresh()
                if len(stage.records("unit")) == known:
                    raise

    def _try_to_consume(self, lock: Lock, share: "_FoldShare") -> bool:
        """Become the consumer if there is none, and every other rank is running or done."""
        with folder_lock(self._stage.job.out):
            if not lock.acquire():
                return False
            try:
                self._running(held_locks(self._stage.folder))
            except _RankMissing:
                share.announce(consuming=False)
                lock.release()
                return False
            share.announce(consuming=True)
        self._refresh()  # an earlier consumer may have gone on since the stage was opened
        return True

    def _consume(self, fold: Fold[Any, Any], share: "_FoldShare") -> None:
        """Consume on this thread, while another stores this rank's units like any other rank's."""
        from prep.engine.feed import PartFeed, store_share

        if executor.folded(fold, self._stages):
            return
        with folder_lock(self._stage.job.out):
            alone = self._running(held_locks(self._stage.folder)) == [self._layout.rank]
        if alone:
            self._consume_alone(fold)
            return

        def wait(number: int) -> bool:
            share.forget_before(number)
            started = time.monotonic()
            if own.done():
                own.result()
                with folder_lock(self._stage.job.out):
                    held = held_locks(self._stage.folder)
                    if self._behind(held, self._meetings + 1) == {self._layout.rank}:
                        self._running(held)
                        return False
            _pause(time.monotonic() - started)
            return True

        with ThreadPoolExecutor(1) as pool:
            own = pool.submit(store_share, self._stage, fold, self._share, share, lambda amount: None)
            try:
                executor.consume(fold, self._stages, PartFeed(self._stage, fold, wait, fold.shares_writing))
            finally:
                share.stopped.set()

    def _consume_alone(self, fold: Fold[Any, Any]) -> list[Outcome]:
        from prep.engine.feed import PartFeed

        return executor.consume(fold, self._stages, PartFeed(self._stage, fold, lambda number: False))

    def _meet(self) -> None:
        """Wait for the running ranks to come this far, and read what they have recorded."""
        for stage in self._stages:
            stage.flush()
        self._meetings += 1
        with folder_lock(self._stage.job.out):
            self.close()
            self._arrived = self._claim.team_lock(f"at-{self._meetings}-{self._layout.rank}")
            self._arrived.acquire()

        def all_arrived() -> bool:
            running = self._running(held := held_locks(self._stage.folder))
            self._share = Layout(running.index(self._layout.rank), len(running))
            return not self._behind(held, self._meetings)

        self._poll(all_arrived)
        self._refresh()

    def _running(self, held: list[str]) -> list[int]:
        """List the running ranks, given the held locks. Raise unless all others are done."""
        running = self._claim.ranks_among(held) | {self._layout.rank}
        if len(running | self._claim.done_ranks()) < self._layout.world_size:
            raise _RankMissing
        return sorted(running)

    def _behind(self, held: list[str], meeting: int) -> set[int]:
        """Return the running ranks that have not reached a meeting."""
        prefix = self._claim.team_lock("at-").path.stem
        places = [name.removeprefix(prefix).split("-") for name in held if name.startswith(prefix)]
        arrived = {int(rank) for number, rank in places if int(number) >= meeting}
        return (self._claim.ranks_among(held) | {self._layout.rank}) - arrived

    @contextlib.contextmanager
    def _holding(self, role: str) -> Iterator[None]:
        """Wait until no other rank has a role, and have it for the block. A rank that dies gives it up."""
        lock = self._claim.team_lock(role)
        try:
            self._poll(lock.acquire)
            self._refresh()
            yield
            for stage in self._stages:
                stage.flush()
        finally:
            lock.release()

    def _refresh(self) -> None:
        for stage in self._stages:
            stage.refresh()

    def _poll(self, succeeds: Callable[[], bool]) -> None:
        while True:
            started = time.monotonic()
            with folder_lock(self._stage.job.out):
                if succeeds():
                    return
            _pause(time.monotonic() - started)


def _pause(looking: float) -> None:
    time.sleep(min(max(_SHORTEST_PAUSE, looking / _POLLING_SHARE), _LONGEST_PAUSE))


class _FoldShare:
    """Every Nth unit. The consumer has less time for its own, so a rank that is ahead of it takes those too."""

    def __init__(self, stage: Stage, layout: Layout, lock: Lock) -> None:
        self._stage, self._layout, self._path = stage, layout, lock.path.with_suffix(".json")
        self._notice: dict[str, Any] = {}
        self._read_at, self._forgotten = 0.0, 0
        self.stopped = threading.Event()

    def announce(self, consuming: bool, ended: bool = False) -> None:
        self._notice = {"rank": self._layout.rank, "process": self._stage.process} if consuming else {}
        self._path.write_text(json.dumps(self._notice | {"ended": ended}))

    def takes(self, number: int, is_small: bool) -> bool:
        owner, consumer = number % self._layout.world_size, self._read()
        if owner != consumer.get("rank"):
            return owner == self._layout.rank
        if not (is_small or owner == self._layout.rank):
            return False
        try:  # of all the ranks that ask, the first gets it
            open(self._stage.folder / f"taken-{number}@{consumer['process']}", "x").close()
        except FileExistsError:
            return False
        return True

    def forget_before(self, number: int) -> None:
        """Delete the markers that every rank has passed, now that the units before this one are consumed."""
        for passed in range(self._forgotten, number - self._layout.world_size):
            if passed % self._layout.world_size == self._layout.rank:
                (self._stage.folder / f"taken-{passed}@{self._stage.process}").unlink(missing_ok=True)
            self._forgotten = passed

    def is_over(self) -> bool:
        return self.stopped.is_set() or self._read().get("ended", False)

    def _read(self) -> dict[str, Any]:
        if not self._notice or time.monotonic() - self._read_at > _REREAD_SECONDS:
            self._read_at = time.monotonic()
            with contextlib.suppress(FileNotFoundError, ValueError):  # it may be half written
                self._notice = json.loads(self._path.read_bytes())
        return self._notice
