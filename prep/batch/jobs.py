"""The jobs of a command. Those that differ only in `layout.rank` are the ranks of one job."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from prep.batch.steps import Step, steps_of
from prep.config.compose import implied
from prep.config.launch import combinations
from prep.config.overrides import as_typed
from prep.config.presets import Presets
from prep.request import Request
from prep.result import Result
from prep.tracking.record import Run

_RANK = "++layout.rank="


@dataclass
class BatchJob:
    varied: str
    """What tells it from the others of its sweep."""
    request: Request
    ranks: list[list[Step]]
    """Its steps, for each of the ranks that this command starts."""
    results: list[Result] = field(default_factory=list)
    run: Run | None = None
    """A pipeline's own run, the parent of its steps'."""

    @property
    def steps(self) -> list[Step]:
        return self.ranks[0]

    @property
    def is_pipeline(self) -> bool:
        return self.steps[0].name is not None

    @property
    def is_whole(self) -> bool:
        """False where other commands run its other ranks."""
        return len(self.ranks) == self.request.job.layout.world_size


def jobs_of(overrides: Sequence[str], presets: Presets, sweep: bool) -> list[BatchJob]:
    teams: dict[tuple[str, ...], list[list[str]]] = {}
    for each in combinations(overrides, presets) if sweep else [list(overrides)]:
        teams.setdefault(tuple(o for o in each if not o.startswith(_RANK)), []).append(each)
    constant = set.intersection(*map(set, teams))
    jobs = []
    for shared, members in teams.items():
        picks = implied(shared, presets)
        request, steps = steps_of([*picks, *members[0]], presets)
        by_hand = not any(o.startswith((_RANK, "layout=")) for o in members[0])
        if sweep and by_hand and request.job.layout.rank == 0:  # a world size alone asks for all its ranks
            members = [[*members[0], f"{_RANK}{rank}"] for rank in range(request.job.layout.world_size)]
        # Ranks differ in one key, so they are not composed again.
        numbers = [
            as_typed(o).partition("=")[2] for member in members[1:] for o in member if o.startswith(_RANK)
        ]
        ranks = [steps, *([step.for_rank(number) for step in steps] for number in numbers)]
        jobs.append(BatchJob(" ".join(as_typed(o) for o in shared if o not in constant), request, ranks))
    return jobs
