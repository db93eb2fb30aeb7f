"""The types that describe a task: `Task` writes artifacts, and `Query` only reads."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from prep.core.headlines import Headline
from prep.core.quantities import show_seconds, show_size
from prep.core.sections import Figures, Section, Table
from prep.engine.job import Job
from prep.engine.lineage import Correction
from prep.engine.manifest import Manifest
from prep.engine.phases import Plan
from prep.inspection.format import Inspection
from prep.tracking.settings import Tracking

if TYPE_CHECKING:
    from prep.tracking.report import Report

S = TypeVar("S")


@dataclass(frozen=True)
class Command(Generic[S]):
    """Anything that `task=` can name."""

    name: str
    about: str
    example: str
    settings: type[S]
    label: Callable[[S], str]
    """The readable part of the default `out`, and the name of the run."""


def _first_numbers(manifest: Manifest) -> list[Headline]:
    numbers = [Headline(name, value) for name, value in manifest.stats.items() if type(value) in (int, float)]
    return [*numbers[:3], Headline("size", manifest.bytes, "bytes")]


@dataclass(frozen=True)
class Task(Command[S]):
    """A command that writes artifacts."""

    plan: Callable[[S, Job], Plan]
    """Checks the settings and the inputs, and describes the work. It writes nothing."""
    figures: Callable[[Manifest], Figures] = lambda manifest: {
        name: f"{value:,}" for name, value in manifest.stats.items() if type(value) in (int, float)
    }
    """The lines of the summary. By default, the numbers among the stats."""
    sections: Callable[[Manifest], Sequence[Section]] = lambda manifest: ()
    """The tables and charts of the HTML report."""
    table: Callable[[Manifest], Table] | None = None
    """Printed with the summary."""
    parts: Callable[[S], Sequence[S]] = lambda settings: [settings]
    """The settings of each artifact, for a task that makes several."""
    default_out: Callable[[S], str | None] = lambda settings: None
    """The folder to write to when `out` is unset, for a task whose outputs belong beside its input."""
    accept: Callable[[S, Manifest], None] = lambda settings, manifest: None
    """Raises if a finished artifact needed a key such as `allow_short` that these settings lack."""
    failure: Callable[[S, Manifest], str | None] = lambda settings, manifest: None
    """Why a finished artifact fails a limit such as `max_kl`. It is kept and recorded, and the job fails."""
    warnings: Callable[[Manifest], Iterable[str]] = lambda manifest: ()
    """Problems that a user of the artifact should know of. Printed with the summary, also on reuse."""
    corrections: Sequence[Correction] = ()
    """The fixes that changed its bytes. The task's revision is the highest of theirs."""
    inspection: Inspection = field(default_factory=Inspection)
    """Formats of its own for `inspect` and `verify`, and corrections to the command that rebuilds an artifact."""
    headlines: Callable[[Manifest], Iterable[Headline]] = _first_numbers
    """The few figures that a sweep compares. By default, the first three numbers among the stats, and the size."""
    check: Callable[[S, Job], None] = lambda settings, job: None
    """Raises SettingsError for what is plain without the inputs, such as a missing package. A pipeline asks first."""

    def headlines_of(self, manifests: Sequence[Manifest]) -> list[Headline]:
        """Return a job's headline figures. Several artifacts give theirs in turn, after their variant or name."""
        found = [
            (made.stats.get("variant", made.name), own)
            for made in manifests
            if (own := [*self.headlines(made)])
        ]
        if len(found) > 1:
            found = [
                (name, [each._replace(name=f"{name} {each.name}") for each in own]) for name, own in found
            ]
        in_turn = itertools.chain(*itertools.zip_longest(*(own for _, own in found)))
        return [each for each in in_turn if each and math.isfinite(each.value)]

    def figures_of(self, manifests: Sequence[Manifest]) -> Figures:
        several = sum(bool(manifest.stats.keys() - {"left_out"}) for manifest in manifests) > 1
        return {
            f"{manifest.name}: {label}" if several else label: value
            for manifest in manifests
            for label, value in self.figures(manifest).items()
        }

    def report(self, label: str, manifests: Sequence[Manifest]) -> "Report":
        from prep.tracking.report import Report

        sections = [section for manifest in manifests for section in self.sections(manifest)]
        if ranks := manifests[0].ranks:
            rows = [
                [each["rank"], each["host"], show_seconds(each["seconds"]), show_size(each["bytes"])]
                for each in ranks
            ]
            kind = "node" if "tasks" in ranks[0] else "rank"
            note = f"Each {kind}'s work in its last attempt."
            sections.append(Table(f"{kind.title()}s", [kind, "host", "time", "written"], rows, note))
        return Report(f"{self.name}: {label}", self.figures_of(manifests), sections, manifests)


@dataclass(frozen=True)
class Answer:
    data: Any
    """What `json=true` prints."""
    shown: Sequence[str | Table]
    """The lines and tables that are printed otherwise."""
    figures: Figures
    """For a sweep's or a pipeline's table."""
    failure: str | None = None
    """Printed after the answer, and makes the exit status non-zero."""


@dataclass(frozen=True)
class Query(Command[S]):
    """A command that reads files, writes none and is not recorded. Its settings have the key `json`."""

    answer: Callable[[S, Job, Tracking], Answer]
    changes_store: bool = False
