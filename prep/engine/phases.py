"""Keyed units: work that the engine divides among threads and ranks, journals, and resumes."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from prep.core.errors import OutputError
from prep.core.names import printable
from prep.core.progress import Progress
from prep.core.threads import ordered_map
from prep.engine.journal import Record
from prep.engine.layout import Layout
from prep.engine.manifest import FileEntry
from prep.engine.stage import Stage

T = TypeVar("T")


@dataclass(frozen=True)
class Unit(Generic[T]):
    key: str
    """Unique in the job, and the same whatever the workers and ranks."""
    item: T
    """What `Units.run` needs to do it."""
    files: Sequence[str] = ()
    """For a unit that returns nothing: the files that it writes. It is done when they are intact."""


@dataclass(frozen=True)
class Units(Generic[T]):
    source: Callable[[], Iterable[Unit[T]]]
    """Yields the units in order. It may be lazy, and is called more than once."""
    run: Callable[[Stage, T], Any] | None = None
    """Does one unit, on any thread, writing through the stage. What it returns must be JSON data."""
    run_many: Callable[[Stage, Iterator[T]], None] | None = None
    """In place of `run`, for a task that pipelines or batches units itself. They must name their `files`."""
    total: int | None = None
    """How many there are, for the progress bar and for `contiguous`."""
    contiguous: bool = False
    """Give each rank one run of units, instead of every so many."""
    ahead: int = 64
    """Units begun per thread before the oldest is waited for. Lower it if an item holds much data."""


def run_rank_share(stage: Stage, units: Units[T], layout: Layout) -> None:
    """Do this rank's units, less those that are done."""
    if units.contiguous and units.total is not None:
        own = layout.contiguous_share(units.total)
    else:
        own = range(layout.rank, 2**63 - 1 if units.total is None else units.total, layout.world_size)
    _run(
        stage,
        units,
        itertools.islice(units.source(), own.start, own.stop, own.step),
        units.total and len(own),
    )


def run_remaining(stage: Stage, units: Units[T]) -> None:
    """Do every unit that is not done, and give the stage the files and results of all, in order."""
    records = _run(stage, units, units.source(), units.total)
    for unit in units.source():
        if unit.key in stage.unit_results:
            raise ValueError(f"Two units have the key {unit.key!r}.")
        if (files := _finished_files(stage, unit, records)) is None:
            raise OutputError(f"The files of {printable(unit.key)} are missing. Run the same command again.")
        stage.unit_files += files
        stage.unit_results[unit.key] = records.get(unit.key, {}).get("result")


def _run(stage: Stage, units: Units[T], chosen: Iterable[Unit[T]], total: int | None) -> dict[str, Record]:
    records = {record["key"]: record for record in stage.records("unit")}

    def is_done(unit: Unit[T]) -> bool:
        return _finished_files(stage, unit, records) is not None

    if units.run_many:
        pending = (unit.item for unit in chosen if not is_done(unit))
        for first in pending:  # not called with nothing to do, since it may load a model
            units.run_many(stage, itertools.chain([first], pending))
        return records

    def run(unit: Unit[T]) -> None:
        assert units.run, "Units needs run or run_many"
        if not is_done(unit):
            with stage.kept_by_this_thread() as names:
                result = units.run(stage, unit.item)
            if not unit.files:
                stage.record("unit", key=unit.key, files=names, result=result)
                records[unit.key] = {"files": names, "result": json.loads(json.dumps(result))}
        progress.advance(1)

    with (
        Progress("Working", total, "units") as progress,
        closing(ordered_map(run, chosen, stage.job.workers, units.ahead, stage.stopping)) as done,
    ):
        for _ in done:
            pass
    stage.stopping.clear()
    return records


def _finished_files(stage: Stage, unit: Unit[T], records: dict[str, Record]) -> list[FileEntry] | None:
    """Return a unit's files, or None if it has not run or one of them is damaged."""
    if not unit.files and unit.key not in records:
        return None
    entries = [stage.finished(name) for name in unit.files or records[unit.key]["files"]]
    return [entry for entry in entries if entry] if all(entries) else None
