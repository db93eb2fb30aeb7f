"""What a task hands to the engine: the artifacts to make, and how to make them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prep.engine.job import Job, Target
from prep.engine.layout import Layout
from prep.engine.manifest import FileEntry
from prep.engine.phases import Units
from prep.engine.stage import Stage

__all__ = ["Job", "Outcome", "Plan", "Target"]


@dataclass(frozen=True)
class Outcome:
    """The finished files of one artifact, and its figures."""

    files: Sequence[FileEntry]
    """In the order of publication: the file that scripts test for comes last."""
    stats: dict[str, Any]


def collect_units(stages: Sequence[Stage]) -> list[Outcome]:
    """Publish the units' files in their order, with the sums of the counts that they returned."""
    outcomes = []
    for stage in stages:
        totals: dict[str, Any] = {}
        for counts in filter(None, stage.unit_results.values()):
            for name, count in counts.items():
                totals[name] = totals.get(name, 0) + count
        outcomes.append(Outcome(stage.unit_files, totals))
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

    def units_of(self, target: Target) -> Units[Any] | None:
        return self.units.get(target.name) if isinstance(self.units, Mapping) else self.units
