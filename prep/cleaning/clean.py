"""The steps of a job in order, for one process and for ranks: scan, decide the duplicates, write."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from prep.cleaning.duplicates import decide_duplicates
from prep.cleaning.scan import blocks_of, scan, stored_parts
from prep.cleaning.screen import Screen
from prep.cleaning.stats import gather_stats
from prep.cleaning.survey import survey
from prep.cleaning.writing import Writer
from prep.core.allocator import keep_freed_blocks
from prep.core.errors import Damaged
from prep.engine.executor import run_rank_share, run_remaining
from prep.engine.layout import Layout
from prep.engine.phases import Position
from prep.engine.plan import Outcome
from prep.engine.spill.scratch import PREFIX
from prep.engine.stage import Stage
from prep.engine.team import Team


@dataclass
class Cleaner:
    screen: Screen
    skip_bad: bool
    _blocks: int | None = None

    def run_share(self, stage: Stage, layout: Layout) -> None:
        """Scan this rank's blocks. If the other ranks are running or done, wait for them and help to write."""
        team = Team(stage)
        with team.holding(f"scanning-{layout.rank}"):
            self._blocks = self._scan(stage, layout)
        team.wait_until_free("scanning-")
        with _discarding_if_damaged(stage):
            with team.holding("deciding"):
                stage.refresh()
                if (parts := stored_parts(stage, self._blocks)) is None:
                    return
                if self.screen.method:
                    decide_duplicates(parts, self.screen.method)
            writer = Writer(parts, self.screen, survey(parts, self.screen.corpus, self.skip_bad, warn=False))
            run_rank_share(stage, writer.units(), layout)

    def finish(self, stage: Stage) -> Outcome:
        """Do whatever is not done, and return the artifact."""
        stage.remove_stale_files()
        parts = None if self._blocks is None else stored_parts(stage, self._blocks)
        if parts is None:
            parts = stored_parts(stage, self._scan(stage, Layout()))
            assert parts is not None
        with _discarding_if_damaged(stage):
            found = survey(parts, self.screen.corpus, self.skip_bad)
            if self.screen.method:
                decide_duplicates(parts, self.screen.method)
            writer = Writer(parts, self.screen, found)
            run_remaining(stage, writer.units())
            return Outcome(writer.all_files(stage), gather_stats(parts, self.screen, found))

    def _scan(self, stage: Stage, layout: Layout) -> int:
        keep_freed_blocks()
        return scan(
            stage, self.screen, blocks_of(self.screen.corpus.units(Position())), layout, self.skip_bad
        )


@contextlib.contextmanager
def _discarding_if_damaged(stage: Stage) -> Iterator[None]:
    """Delete all work once a part proves damaged, since any decision may rest on it."""
    try:
        yield
    except Damaged:
        for name in stage.recorded():
            stage.discard(name)
        raise stage.damage_error(PREFIX) from None
