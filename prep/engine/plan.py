"""What a task hands to the engine: the artifacts to make, and how to make them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prep.engine.job import Job, Target
from prep.engine.layout import Layout
from prep.engine.phases import Outcome, Phase, Units
from prep.engine.stage import Stage

__all__ = ["Job", "Outcome", "Plan", "Target"]


def collect_units(stages: Sequence[Stage]) -> list[Outcome]:
    """Publish the units' files, less the parts, in their order, with the sums of the counts that they returned."""
    outcomes = []
    for stage in stages:
        totals: dict[str, Any] = {}
        for counts in filter(None, stage.unit_results.values()):
            for name, count in counts.items():
                totals[name] = totals[name] + count if name in totals else count
        outcomes.append(Outcome([entry for entry in stage.unit_files if entry.sha256], totals))
    return outcomes


@dataclass(frozen=True)
class Plan:
    targets: Sequence[Target]
    finish: Callable[[Sequence[Stage]], Sequence[Outcome]] = collect_units
    """The last step, run once after all units, with a stage for each target that is not up to date."""
    share: Callable[[Sequence[Stage], Layout], None] | None = None
    """One rank's work, for a task that divides its work without `units`."""
    describe: Callable[[], Iterable[str]] = tuple
    """The task's own lines for a dry run."""
    libraries: Sequence[str] = ()
    """The distributions whose versions shape the bytes."""
    refusal: str | None = None
    """Why a part of the request cannot be made. The rest is finished first, and then the job fails."""
    units: Units[Any] | Mapping[str, Units[Any]] | None = None
    """The bulk of the work. With several targets, a table by their names."""
    phases: Sequence[Callable[[Sequence[Stage]], Phase]] = ()
    """Each is called once those before it are complete, on every rank, and so must be quick and write nothing.

    A Map runs with the first stage, and the outcomes of a Fold go to all. They follow `units`.
    """

    def units_of(self, target: Target) -> Units[Any] | None:
        return self.units.get(target.name) if isinstance(self.units, Mapping) else self.units
