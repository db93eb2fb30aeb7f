"""The executor of one process: it completes phases on threads, less the work that the journal shows as done."""

import itertools
import json
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import Any, TypeVar

from prep.core.errors import OutputError
from prep.core.progress import Progress
from prep.core.settings import Role, resolved
from prep.core.threads import ordered_map
from prep.core.untrusted import printable
from prep.engine.claim import request_id
from prep.engine.job import Layout
from prep.engine.journal import Record
from prep.engine.manifest import FileEntry, digest
from prep.engine.phases import Feed, Fold, Map, Outcome, Phase, Unit
from prep.engine.stage import Stage
from prep.engine.stream import PLACES, read_places, write_places

T = TypeVar("T")
_ALONE = Layout()


def complete(phase: Phase, stage: Stage, stages: Sequence[Stage]) -> None:
    """Do what is missing of a phase, whose journal is in `stage`, and add its files and results to the stages."""
    if isinstance(phase, Map):
        if phase.total != 0:
            run_remaining(stage, phase)
        return
    from prep.engine.feed import PartFeed  # it needs numpy

    outcomes = folded(phase, stages) or consume(phase, stages, PartFeed(stage, phase))
    for (each, writing), outcome in zip(writing_maps(outcomes, stages), outcomes, strict=True):
        written = iter(_collect(each, writing, run_rank_share(each, writing))[0])
        each.unit_files += [next(written) if e.path.startswith(PLACES) else e for e in outcome.files]
        each.unit_results[phase.key] = outcome.stats


def run_rank_share(stage: Stage, units: Map[T], share: Layout = _ALONE) -> dict[str, Record]:
    """Do one rank's units, less those that are done, and return the records of all that are."""
    if units.contiguous and units.total is not None:
        own = share.contiguous_share(units.total)
    else:
        own = range(share.rank, 2**63 - 1 if units.total is None else units.total, share.world_size)
    chosen = itertools.islice(units.source(), own.start, own.stop, own.step)
    return run_units(stage, units, chosen, units.total and len(own))


def run_remaining(stage: Stage, units: Map[T]) -> None:
    take_results(stage, units, run_rank_share(stage, units))


def take_results(stage: Stage, units: Map[T], records: dict[str, Record] | None = None) -> None:
    """Add the files and results of a complete Map to the stage."""
    files, results = _collect(stage, units, records or _unit_records(stage))
    if twice := results.keys() & stage.unit_results.keys():
        raise ValueError(f"Two units have the key {min(twice)!r}.")
    stage.unit_files += files
    stage.unit_results |= results


def is_complete(stage: Stage, units: Map[Any]) -> bool:
    return all(map(done_test(stage), units.source()))


def done_test(stage: Stage) -> Callable[[Unit[Any]], bool]:
    """Return a function that tells whether the journal, as it is now, shows a unit as done."""
    records = _unit_records(stage)
    return lambda unit: _finished_files(stage, unit, records) is not None


def _collect(
    stage: Stage, units: Map[T], records: dict[str, Record]
) -> tuple[list[FileEntry], dict[str, Any]]:
    entries, results = list[FileEntry](), dict[str, Any]()
    for unit in units.source():
        if unit.key in results:
            raise ValueError(f"Two units have the key {unit.key!r}.")
        if (files := _finished_files(stage, unit, records)) is None:
            raise OutputError(f"The files of {printable(unit.key)} are missing. Run the same command again.")
        entries += files
        results[unit.key] = records.get(unit.key, {}).get("result")
    return entries, results


def run_units(stage: Stage, units: Map[T], chosen: Iterable[Unit[T]], total: int | None) -> dict[str, Record]:
    records = _unit_records(stage)

    def is_done(unit: Unit[T]) -> bool:
        return _finished_files(stage, unit, records) is not None

    if units.run_many:
        pending = (unit.item for unit in chosen if not is_done(unit))
        for first in pending:  # not called with nothing to do, since it may load a model
            units.run_many(stage, itertools.chain([first], pending))
        return records

    def run(unit: Unit[T]) -> None:
        assert units.run, "A Map needs run or run_many"
        if not is_done(unit):
            with stage.kept_by_this_thread() as names:
                result = units.run(stage, unit.item)
            if not unit.files:
                files = filter(None, map(stage.finished, names))
                records[unit.key] = record_unit(stage, unit.key, files, result)
        progress.advance(1)

    threads = max(1, min(stage.job.workers, units.threads or stage.job.workers, total or stage.job.workers))
    with (
        Progress(units.label, total, "units") as progress,
        closing(ordered_map(run, chosen, threads, units.ahead, stage.stopping)) as done,
    ):
        for _ in done:
            pass
    stage.stopping.clear()
    return records


def record_unit(stage: Stage, key: str, files: Iterable[FileEntry], result: Any) -> Record:
    kept = list(files)
    record = {"key": key, "files": {entry.path: _version(entry) for entry in kept}, "result": result}
    if not all(entry.sha256 for entry in kept):
        record["after"] = stage.earlier_parts()
    stage.record("unit", **record)
    return dict(json.loads(json.dumps(record)))


def _unit_records(stage: Stage) -> dict[str, Record]:
    records, parts = {record["key"]: record for record in stage.records("unit")}, stage.earlier_parts()
    return {key: record for key, record in records.items() if record.get("after", parts) == parts}


def _version(entry: FileEntry) -> str | int:
    """A part has no hash. Its size tells it from one of the same name that was cut elsewhere."""
    return entry.sha256 or entry.bytes


def _finished_files(stage: Stage, unit: Unit[Any], records: dict[str, Record]) -> list[FileEntry] | None:
    """Return a unit's files, or None if it has not run or one of them is damaged or replaced."""
    if not unit.files and unit.key not in records:
        return None
    entries = []
    for name, version in (dict.fromkeys(unit.files) or records[unit.key]["files"]).items():
        if (entry := stage.finished(name)) is None or version not in (None, _version(entry)):
            return None
        entries.append(entry)
    return entries


def folded(fold: Fold[Any, Any], stages: Sequence[Stage]) -> list[Outcome] | None:
    """Return what the consumer returned, if some process has run it to its end for this very request."""
    outcomes = []
    for stage in stages:
        records, key = _unit_records(stage), _fold_key(fold, stage)
        if (files := _finished_files(stage, Unit(key, None), records)) is None:
            return None
        outcomes.append(Outcome(files, records[key]["result"]))
    return outcomes


def consume(fold: Fold[Any, Any], stages: Sequence[Stage], feed: Feed) -> list[Outcome]:
    outcomes = []
    for stage, each in zip(stages, fold.consume(feed), strict=True):
        record = record_unit(stage, _fold_key(fold, stage), each.files, each.stats)
        outcomes.append(Outcome(each.files, record["result"]))
    return outcomes


def _fold_key(fold: Fold[Any, Any], stage: Stage) -> str:
    return digest([fold.key, request_id(stage.job, stage.target), resolved(stage.target.settings, Role.FREE)])


def writing_maps(outcomes: Sequence[Outcome], stages: Sequence[Stage]) -> list[tuple[Stage, Map[FileEntry]]]:
    """Return for each stage the Map that writes the files for which a Fold has only assigned places."""
    units = {
        stage: [Unit(f"{e.path} {e.sha256}", e) for e in outcome.files if e.path.startswith(PLACES)]
        for stage, outcome in zip(stages, outcomes, strict=True)
    }
    discard_used_parts = _part_collector(stages[0], units)

    def write(stage: Stage, places: FileEntry) -> None:
        discard_used_parts()
        file = stage.create(places.path.removeprefix(PLACES))
        write_places(file, read_places(stage.path_of(places.path)), stages[0])
        stage.keep(file, places.info)

    return [(stage, Map(own.copy, write, total=len(own), label="Writing")) for stage, own in units.items()]


def _part_collector(holder: Stage, units: dict[Stage, list[Unit[FileEntry]]]) -> Callable[[], None]:
    """Return a function that deletes the parts whose files are all written, so that the disk holds each byte once."""
    holder.catch_up()
    users, used = defaultdict[str, set[tuple[str, str]]](set), defaultdict[tuple[str, str], list[str]](list)
    for record in holder.records("use"):
        users[record["part"]].add(file := (record["target"], record["file"]))
        used[file].append(record["part"])
    # By key, since an earlier attempt may have written a file of the same name from other places.
    names = {unit.key: unit.item.path.removeprefix(PLACES) for own in units.values() for unit in own}
    # A rerun with a larger budget or more input appends to the files that were open at the last checkpoint.
    for stage in units:
        for record in stage.records("checkpoint")[-1:]:
            for name in record["open"]:
                used.pop((stage.target.name, name.removeprefix(PLACES)), None)
    seen, lock = dict.fromkeys(units, 0), threading.Lock()

    def discard() -> None:
        with lock:
            for stage in units:
                stage.catch_up()
                for record in stage.records("unit")[seen[stage] :]:
                    seen[stage] += 1
                    for part in used.pop(file := (stage.target.name, names.get(record["key"], "")), ()):
                        users[part].discard(file)
                        if not users[part]:
                            holder.discard(part)

    return discard
