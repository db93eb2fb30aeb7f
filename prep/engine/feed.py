"""Brings a Fold's results to its consumer: from the parts that ranks store, and else straight from threads."""

import functools
import heapq
import itertools
import logging
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from prep.core.errors import Damaged, InputError
from prep.engine.job import Layout
from prep.engine.manifest import FileEntry, digest
from prep.engine.parts import PartWriter, StoredBatch, read_part
from prep.engine.phases import Demand, Fold, OrderedUnit, Position
from prep.engine.schedule import run_in_order
from prep.engine.stage import Stage
from prep.engine.stream import Stream

log = logging.getLogger(__name__)

PART_SECONDS = 2.0
PART_BYTES = 16 << 20
_MARGIN = 1.02
PARTS = "fold/"
END = object()
"""Stands for the batch after a unit's last."""


class _UnitPlace(NamedTuple):
    """Where a unit lies in the whole source."""

    number: int = 0
    offset: int = 0


class PartFeed:
    """The `Feed` of one consumer.

    `wait` is given the number of the unit that is due. It pauses, or returns False if no rank will store any more.
    """

    def __init__(
        self,
        stage: Stage,
        fold: Fold[Any, Any],
        wait: Callable[[int], bool] | None = None,
        defers: bool = False,
    ) -> None:
        self._stage, self._fold, self._wait, self._defers = stage, fold, wait, defers
        self._parts = StoredParts(stage, fold)
        self._places: dict[tuple[int, int], _UnitPlace] = {}
        self._witnesses = [PartWriter(stage, f"witness/{stage.process}").close().path] if defers else []
        """An empty part that is lost with the others, without which a checkpoint of places is of no use."""

    def stream(self, stage: Stage) -> Stream:
        return Stream(stage, self._defers, self._stage)

    def results(
        self, start: Position, demand: Demand = lambda: None, run: Callable[[Any], Any] | None = None
    ) -> Generator[tuple[Position, Any], None, None]:
        fold, units = self._fold, self._units(start)
        if self._wait:
            units = yield from self._as_they_appear(units, self._wait)
        else:
            self._stage.remove_stale_files()

        def work(batch: Any) -> Any:
            return fold.load(batch) if isinstance(batch, StoredBatch) else (run or fold.run)(batch)

        schedule = fold.schedule or run_in_order
        yield from schedule(map(self._with_stored, units), work, self._stage.job.workers, demand)

    def passed(self, position: Position) -> None:
        if place := self._places.get(position[:2]):
            name, version = parts_prefix(self._fold), self._fold.version(position)
            self._stage.record(
                "passed", fold=name, position=position, place=place, version=version, needs=self._witnesses
            )
        for key in [key for key in list(self._places) if key < position[:2]]:
            del self._places[key]
        # Parts that have been given places hold bytes that are still to be written.
        if not (self._defers or self._fold.keeps_parts or self._stage.records("places")):
            self._parts.discard_through(position)

    def _units(self, start: Position) -> Iterator[OrderedUnit[Any]]:
        for place, unit in _placed(self._stage, self._fold, start):
            self._places[unit.position[:2]] = place
            yield unit

    def _as_they_appear(
        self, units: Iterator[OrderedUnit[Any]], wait: Callable[[int], bool]
    ) -> Generator[tuple[Position, Any], None, Iterator[OrderedUnit[Any]]]:
        """Yield the stored results for as long as ranks supply them, and return the units that are left."""
        for unit in units:
            position, number = unit.position, self._places[unit.position[:2]].number
            while (batch := self._parts.after(position)) is not END:
                if isinstance(batch, StoredBatch):
                    position = position._replace(batch=position.batch + 1)
                    yield position, self._fold.load(batch)
                # A rank may store its last part between the first look and its end.
                elif not (self._parts.add_new() or wait(number) or self._parts.add_new()):
                    return itertools.chain([unit.after(position.batch - unit.position.batch)], units)
        return iter(())

    def _with_stored(self, unit: OrderedUnit[Any]) -> OrderedUnit[Any]:
        stored, rest = self._parts.split(unit)

        def batches() -> Iterator[Callable[[], Any]]:
            yield from (functools.partial(lambda batch: batch, each) for each in stored)
            yield from rest.batches() if rest else ()

        return replace(unit, batches=batches, prefetch=rest.prefetch if rest else None)


class Share(Protocol):
    """Which units of a Fold a rank computes."""

    def takes(self, number: int, is_small: bool) -> bool: ...

    def is_over(self) -> bool: ...


@dataclass
class _Estimate:
    """Estimates how far into the source the whole job must read, from this rank's own results."""

    budget: int | None
    amount: int = 0
    source_bytes: int = 0
    reached: int = 0
    """The offset in the source after this rank's last batch."""

    def end(self) -> float | None:
        if self.budget is None or not (self.amount and self.source_bytes):
            return None
        return self.budget * _MARGIN * self.source_bytes / self.amount

    def is_beyond(self, offset: int) -> bool:
        return (end := self.end()) is not None and offset >= end


def store_share(
    stage: Stage, fold: Fold[Any, Any], layout: Layout, share: Share, advance: Callable[[int], None]
) -> None:
    """Compute one rank's units into parts. If it stops too early, the consumer computes whatever is missing."""
    own = layout.rank, layout.world_size
    # Another rank of this world holds none of our units, and reading its indexes would cost ranks times parts.
    parts = StoredParts(stage, fold, lambda info: info["rank"] == list(own) or info["rank"][1] != own[1])
    estimate, writer, offsets = (
        _Estimate(fold.budget),
        ShareWriter(stage, fold, own, PART_BYTES, PART_SECONDS),
        dict[Any, int](),
    )
    passed = [Position(*record["position"]) for record in _passed(stage, fold)]

    def units() -> Iterator[OrderedUnit[Any]]:
        for (number, offset), unit in _placed(stage, fold, max(passed, default=Position())):
            if estimate.is_beyond(offset) or share.is_over():
                return
            total = fold.source_bytes if fold.budget is None else min(fold.source_bytes, estimate.end() or 0)
            # A rank that took over a large unit would end last.
            is_small = 8 * unit.source_bytes * layout.world_size <= total
            if share.takes(number, is_small) and (rest := parts.split(unit)[1]):
                offsets[unit.position[:2]] = offset
                yield rest

    def demand() -> int | None:
        if fold.budget is None:
            return None
        end = estimate.end() or fold.budget + estimate.reached
        return max(0, int(end - estimate.reached) // layout.world_size)

    try:
        with closing(results_with_ends(fold, units(), stage.job.workers, demand)) as results:
            for position, result in results:
                estimate.reached = offsets.pop(position[:2], estimate.reached)
                if result is not END:
                    if estimate.is_beyond(estimate.reached) or share.is_over():
                        break
                    amount, size = fold.measure(result)
                    estimate.amount += amount
                    estimate.source_bytes += size
                    estimate.reached += size
                    advance(size if fold.budget is None else amount)
                writer.add(position, result)
    except (InputError, PermissionError) as error:
        if fold.budget is None:
            writer.flush()
            raise
        log.warning("%s\nThat may lie past the budget, so it is left to the last rank.", error)
    writer.flush()


class ShareWriter:
    """Gathers a rank's results into parts, each of at most about this size and time."""

    def __init__(
        self, stage: Stage, fold: Fold[Any, Any], rank: tuple[int, ...], size: int, seconds: float
    ) -> None:
        self._stage, self._fold, self._rank, self._size, self._seconds = stage, fold, rank, size, seconds
        self._part: PartWriter | None = None

    def add(self, after: Position, result: Any) -> None:
        if self._part is None:
            name = f"{parts_prefix(self._fold)}/{self._stage.process}-{'-'.join(map(str, after))}"
            self._part, self._first, self._opened = PartWriter(self._stage, name), after, time.monotonic()
        data, arrays = (None, {}) if result is END else self._fold.store(result)
        self._part.add([after, self._fold.version(after), result is END, data], **arrays)
        self._last = after
        if self._part.size >= self._size or time.monotonic() - self._opened >= self._seconds:
            self.flush()

    def flush(self) -> None:
        if self._part:
            self._part.close(first=self._first, last=self._last, rank=self._rank)
        self._part = None


class StoredParts:
    """The parts of all ranks and attempts. Positions are looked up in order, so few indexes are in memory."""

    def __init__(
        self, stage: Stage, fold: Fold[Any, Any], wanted: Callable[[dict[str, Any]], bool] = lambda info: True
    ) -> None:
        self._stage, self._fold, self._wanted, self._seen = stage, fold, wanted, 0
        self._unopened: list[tuple[Position, str, FileEntry]] = []
        self._by_end: list[tuple[Position, str]] = []
        self._positions: list[Position] = []
        """The keys of `_batches`. This and the two lists above are heaps."""
        self._batches: dict[Position, object] = {}
        self._add_recorded()

    def add_new(self) -> bool:
        """Add the parts that ranks have finished meanwhile, and return whether there were any."""
        self._stage.catch_up()
        return self._add_recorded()

    def after(self, position: Position) -> object:
        """Return the stored batch that starts at a position, `END` if its unit ends there, or None."""
        while self._positions and self._positions[0] <= position:
            self._batches.pop(heapq.heappop(self._positions), None)
        while self._unopened and self._unopened[0][0][:2] <= position[:2]:
            self._open(heapq.heappop(self._unopened)[2], position)
        return self._batches.get(position._replace(batch=position.batch + 1))

    def split(self, unit: OrderedUnit[Any]) -> tuple[list[StoredBatch], OrderedUnit[Any] | None]:
        """Return the stored batches from a unit's start, and the rest of the unit."""
        stored: list[StoredBatch] = []
        while isinstance(batch := self.after(unit.after(len(stored)).position), StoredBatch):
            stored.append(batch)
        return stored, None if batch is END else unit.after(len(stored))

    def discard_through(self, position: Position) -> None:
        while self._by_end and self._by_end[0][0] <= position:
            self._stage.discard(heapq.heappop(self._by_end)[1])

    def _add_recorded(self) -> bool:
        names, count, prefix = (
            self._stage.recorded_since(self._seen),
            len(self._by_end),
            parts_prefix(self._fold),
        )
        self._seen += len(names)
        for name in (name for name in names if name.startswith(prefix)):
            if (entry := self._stage.finished(name)) and (info := entry.info) and self._wanted(info):
                heapq.heappush(self._unopened, (Position(*info["first"]), name, entry))
                heapq.heappush(self._by_end, (Position(*info["last"]), name))
        return len(self._by_end) > count

    def _open(self, entry: FileEntry, position: Position) -> None:
        try:
            batches = read_part(self._stage, entry)
        except Damaged:  # or the consumer has passed it; either way it counts as not stored
            return
        for batch in batches:
            after, version, is_end, data = batch.data
            if (after := Position(*after)) > position and version == self._fold.version(after):
                heapq.heappush(self._positions, after)
                self._batches[after] = END if is_end else replace(batch, data=data)


def _placed(
    stage: Stage, fold: Fold[Any, Any], start: Position
) -> Iterator[tuple[_UnitPlace, OrderedUnit[Any]]]:
    """Yield the units from `start` on. The journal says where that lies, so earlier units need not be opened."""
    known = (record["place"] for record in _passed(stage, fold) if tuple(record["position"][:2]) == start[:2])
    place = _UnitPlace(*next(known, ()))
    for unit in fold.source(start):
        yield place, unit
        place = _UnitPlace(place.number + 1, place.offset + unit.source_bytes)


def _passed(stage: Stage, fold: Fold[Any, Any]) -> list[dict[str, Any]]:
    """List the consumers' records of their checkpoints, less those that a changed input or lost parts void."""
    name = parts_prefix(fold)
    return [
        record
        for record in stage.records("passed")
        if record["fold"] == name
        and record["version"] == fold.version(Position(*record["position"]))
        and all(map(stage.finished, record["needs"]))
    ]


def parts_prefix(fold: Fold[Any, Any]) -> str:
    return PARTS + digest(fold.key)[:16]


def results_with_ends(
    fold: Fold[Any, Any], units: Iterator[OrderedUnit[Any]], workers: int, demand: Demand
) -> Generator[tuple[Position, Any], None, None]:
    """Compute units for a `ShareWriter`: each one's results, and then `END`."""

    def work(batch: Any) -> Any:
        return END if batch is END else fold.run(batch)

    return (fold.schedule or run_in_order)(map(_with_end, units), work, workers, demand)


def _with_end(unit: OrderedUnit[Any]) -> OrderedUnit[Any]:
    return replace(unit, batches=lambda: itertools.chain(unit.batches(), [lambda: END]))
