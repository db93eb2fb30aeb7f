"""What a task hands to the engine: the artifacts to make, and the phases that make them.

A phase is a `Map` or a `Fold`. It says what the work is, and never where it runs: that is up to an executor.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, Self, TypeVar

from prep.engine.job import Target
from prep.engine.manifest import FileEntry
from prep.engine.stage import Stage

if TYPE_CHECKING:
    from prep.engine.parts import StoredBatch
    from prep.engine.stream import Stream

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Outcome:
    """The finished files of one artifact, and its figures."""

    files: Sequence[FileEntry]
    """In the order of publication: the file that scripts test for comes last."""
    stats: dict[str, Any]


@dataclass(frozen=True)
class Resources:
    """What a cluster reserves for a process that runs a phase's units. The key `workers` raises `cpus`."""

    cpus: int = 1
    memory: int = 1 << 30
    gpus: int = 0
    """Reserved only on a cluster that has any."""


@dataclass(frozen=True)
class Unit(Generic[T]):
    key: str
    """Unique among all phases of the job, and the same whatever the workers and ranks."""
    item: T
    """What `Map.run` needs to do it."""
    files: Sequence[str] = ()
    """For a unit that returns nothing: the files or parts that it writes. It is done when they are intact."""
    bookmark: Any = None
    """Small data for `Map.seek`."""


@dataclass(frozen=True)
class Map(Generic[T]):
    """Units that may run anywhere, in any order and more than once.

    Later phases find what they returned in `stage.unit_results`, and their files and parts in `stage.unit_files`.
    """

    source: Callable[[], Iterable[Unit[T]]]
    """Yields the units in order. It may be lazy, and is called more than once."""
    run: Callable[[Stage, T], Any] | None = None
    """Does one unit, on any thread, writing through the stage. What it returns must be JSON data."""
    run_many: Callable[[Stage, Iterator[T]], None] | None = None
    """In place of `run`, for a task that pipelines or batches units itself. They must name their `files`."""
    total: int | None = None
    """How many there are, for the progress bar and for `contiguous`."""
    contiguous: bool = False
    """Give each rank consecutive units, instead of every so many."""
    ahead: int = 64
    """Units begun per thread before the oldest is waited for. Lower it if an item holds much data."""
    threads: int | None = None
    """The most units that a process runs at once, if their memory sets a limit."""
    label: str = "Working"
    resources: Resources = Resources()
    seek: Callable[[Any], Iterable[Unit[T]]] | None = None
    """Yields the units from a bookmark on, for a source that is too slow to be listed on every worker."""


class Position(NamedTuple):
    """A point between two batches: a group of units, such as a file, a unit of the group, and its batches so far."""

    group: int = 0
    unit: int = 0
    batch: int = 0


@dataclass(frozen=True)
class OrderedUnit(Generic[T]):
    """A unit of a Fold, or the rest of one. Ranks divide the units, and threads their batches."""

    position: Position
    source_bytes: int
    batches: Callable[[], Iterator[Callable[[], T]]]
    """Yields a function for each batch, which any thread may call. The batches are the same each time."""
    remote: bool = False
    """Whether any unit of its source is read over a network."""
    prefetch: Callable[[], None] | None = None
    """Starts fetching the unit's bytes in the background."""

    def after(self, count: int) -> Self:
        """Return this unit without its first `count` batches."""
        position = self.position._replace(batch=self.position.batch + count)
        return replace(self, position=position, batches=lambda: itertools.islice(self.batches(), count, None))


Demand = Callable[[], int | None]
"""Estimates the source bytes that are still needed after the results taken so far. None means all."""


class Schedule(Protocol):
    def __call__(
        self, units: Iterator[OrderedUnit[T]], work: Callable[[T], R], workers: int, demand: Demand
    ) -> Generator[tuple[Position, R], None, None]:
        """Apply `work` to every batch on threads, and yield each result in order with the position after it."""


class Feed(Protocol):
    """What a Fold's consumer reads from."""

    def stream(self, stage: Stage) -> Stream:
        """Open a set of growing files. Where ranks share the writing, its `append` only assigns places."""

    def results(
        self, start: Position, demand: Demand = ..., run: Callable[[Any], Any] | None = None
    ) -> Generator[tuple[Position, Any], None, None]:
        """Yield each batch's result with the position after it. Call it once, and close it to stop the work.

        `run` replaces `Fold.run` for the batches that this process computes, to skip what the consumer will drop.
        """

    def passed(self, position: Position) -> None:
        """Say that a checkpoint covers all before this position, so that no rank computes or keeps it again."""


@dataclass(frozen=True)
class Fold(Generic[T, R]):
    """Batches that are computed anywhere, and one consumer that sees their results in order.

    In one process the results pass through memory. Ranks store them as parts, which one rank consumes meanwhile.
    """

    key: str
    """Its name in `stage.unit_results`. Results that were stored under the same key are reused."""
    source: Callable[[Position], Iterable[OrderedUnit[T]]]
    """Yields the units from a position on, the first without the batches before it."""
    run: Callable[[T], R]
    """Computes one batch, on any thread."""
    consume: Callable[[Feed], Sequence[Outcome]]
    """Resumes from its stream's checkpoint, takes results, and returns the files and JSON data of each stage."""
    store: Callable[[R], tuple[Any, dict[str, Any]]] = lambda result: (result, {})
    """Turns a result into the data and the arrays of `PartWriter.add`."""
    load: Callable[[StoredBatch], R] = lambda batch: batch.data
    """The reverse. Leave large arrays unread, and pass them to `Stream.append`."""
    source_bytes: int = 0
    """Those of all units."""
    shares_writing: bool = False
    """Ranks write the files that the consumer appends to, each a whole file. Set it if there are many."""
    keeps_parts: bool = False
    """The consumer returns among its files the parts that it has left unread, so `passed` deletes none."""
    budget: int | None = None
    """About how much the consumer needs before it stops. Ranks stop there too, by their own estimate."""
    measure: Callable[[R], tuple[int, int]] = lambda result: (0, 0)
    """Returns a result's amount, in the unit of `budget`, and its source bytes."""
    version: Callable[[Position], Any] = lambda position: None
    """JSON data for what a batch depends on beyond the job's identity, for a target that `tracks_inputs`."""
    schedule: Schedule | None = None
    """Replaces the plain one, as readers of text do to prefetch."""
    resources: Resources = Resources()


Phase = Map[Any] | Fold[Any, Any]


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
    """The last step, run once after all phases, with a stage for each target that is not up to date."""
    describe: Callable[[], Iterable[str]] = tuple
    """The task's own lines for a dry run."""
    libraries: Sequence[str] = ()
    """The distributions whose versions shape the bytes."""
    refusal: str | None = None
    """Why a part of the request cannot be made. The rest is finished first, and then the job fails."""
    units: Map[Any] | Mapping[str, Map[Any]] | None = None
    """A first phase that is known in advance. It runs for each stage, or is a table by the targets' names."""
    phases: Sequence[Callable[[Sequence[Stage]], Phase]] = ()
    """Each is called on every rank or worker once those before it are complete. It must be quick and write nothing.

    A Map runs with the first stage, and the outcomes of a Fold go to all. They follow `units`.
    """

    def phases_for(self, stages: Sequence[Stage]) -> list[Callable[[], tuple[Phase, Stage]]]:
        """Return a function for each phase, which makes it once, and names the stage that has its journal."""

        def later(
            make: Callable[[Sequence[Stage]], Phase], stage: Stage
        ) -> Callable[[], tuple[Phase, Stage]]:
            return functools.cache(lambda: (make(stages), stage))

        def given(units: Phase) -> Callable[[Sequence[Stage]], Phase]:
            return lambda stages: units

        names = (each.name for each in self.targets)
        table = self.units if isinstance(self.units, Mapping) else dict.fromkeys(names, self.units)
        first = [later(given(units), stage) for stage in stages if (units := table.get(stage.target.name))]
        return first + [later(make, stages[0]) for make in self.phases]
