"""A Fold on a cluster: workers store consecutive units as parts, and reply with what the consumer reads of them."""

import bisect
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from prep.core.errors import Damaged
from prep.core.processes import portable_error
from prep.engine.cluster.dispatch import Dispatcher, Ticket
from prep.engine.cluster.worker import Files, TaskCall, Worker, loads, planned_differently
from prep.engine.feed import END, ShareWriter, StoredParts, parts_prefix, results_with_ends
from prep.engine.phases import Demand, Fold, OrderedUnit, Position
from prep.engine.stage import Stage
from prep.engine.stream import Stream

FIRST_BYTES, MOST_BYTES = 16 << 20, 256 << 20
"""The source bytes of a task, unless one unit has more."""
_PART_BYTES = 128 << 20
_HELD_BYTES = 1 << 30
"""No task is begun while so much waits for an earlier one."""


class _Computed(NamedTuple):
    results: list[tuple[Position, Any]]
    error: Exception | None
    """It is raised only if the consumer needs more than the results."""
    rest: Position | None
    """Where it stopped, because it had read as much as the consumer seemed to need."""


class _UnitSpan(NamedTuple):
    """The units of one task."""

    start: Position
    last: tuple[int, int]
    source_bytes: int


class ClusterFeed:
    """The `Feed` of the driver's consumer."""

    def __init__(
        self, number: int, fold: Fold[Any, Any], stages: Sequence[Stage], files: Files, tasks: Dispatcher
    ) -> None:
        """`files` are the intact ones of the first stage."""
        self._number, self._fold, self._stages, self._tasks = number, fold, stages, tasks
        prefix = parts_prefix(fold)
        stored = ((entry.info, name) for name, (entry, _) in files.items() if name.startswith(prefix))
        self._stored = sorted(
            (tuple(info["first"][:2]), tuple(info["last"][:2]), n) for info, n in stored if info
        )
        self._reached = list(itertools.accumulate((last for _, last, _ in self._stored), max))
        self._files, self._announced = files, dict[str, str]()

    def stream(self, stage: Stage) -> Stream:
        return Stream(stage, not stage.target.additive, self._stages[0])

    def passed(self, position: Position) -> None:
        """Parts stay until the commit. A driver on another machine reads their counts again."""

    def results(
        self, start: Position, demand: Demand = lambda: None, run: Callable[[Any], Any] | None = None
    ) -> Generator[tuple[Position, Any], None, None]:
        tasks, spans = self._tasks, self._spans(start, demand)
        waiting, ahead, held = deque[tuple[_UnitSpan, Ticket]](), 0, 0
        failure: Exception | None = None
        while True:
            while tasks.has_room and held < _HELD_BYTES and not (waiting and _is_enough(ahead, demand())):
                try:
                    span = next(spans)
                except StopIteration:
                    break
                except Exception as error:  # a bad file may lie past the budget
                    failure = error
                    break
                waiting.append((span, self._start(span, demand())))
                ahead += span.source_bytes
            if not waiting:
                break
            span, ticket = waiting[0]
            if ticket.reply is None:
                held += len(tasks.wait().reply.value)  # type: ignore[union-attr]
                continue
            if ticket.reply.error:
                raise ticket.reply.error
            computed: _Computed = loads(ticket.reply.value, self._stages)
            held -= len(ticket.reply.value)
            yield from computed.results
            if computed.error:
                raise computed.error
            if computed.rest:
                # Twice as much each time, since a compressed file is read from its start.
                limit = max(demand() or 0, ticket.work.arguments[-1])
                waiting[0] = span, self._start(span._replace(start=computed.rest), limit)
            else:
                ahead -= waiting.popleft()[0].source_bytes
        if failure:
            raise failure

    def _spans(self, start: Position, demand: Demand) -> Iterator[_UnitSpan]:
        failures: list[Exception] = []

        def units() -> Iterator[OrderedUnit[Any]]:
            try:
                yield from self._fold.source(start)
            except Exception as error:
                failures.append(error)

        def most() -> int:
            needed = self._fold.source_bytes if (left := demand()) is None else left
            return min(MOST_BYTES, needed // (4 * max(1, self._tasks.slots)))

        sizes = ((unit.position, unit.source_bytes) for unit in units())
        for group in self._tasks.grouped(sizes, lambda each: each[1], FIRST_BYTES, most):
            yield _UnitSpan(group[0][0], group[-1][0][:2], sum(size for _, size in group))
        if failures:
            raise failures[0]

    def _start(self, span: _UnitSpan, demand: int | None) -> Ticket:
        first = bisect.bisect_left(self._reached, span.start[:2])
        names = self._stored[first : bisect.bisect_right(self._stored, span.last, key=lambda each: each[0])]
        parts = {name: self._files[name] for _, last, name in names if last >= span.start[:2]}
        if (stage := self._stages[0]).announced != self._announced:
            self._announced, self._files = dict(stage.announced), self._files | stage.share()
        parts |= {name: self._files[name] for name in self._announced.values()}
        limit = None if demand is None else max(FIRST_BYTES, 2 * demand)
        return self._tasks.start(
            TaskCall(_compute, (self._number, span, parts, self._announced, limit), span.source_bytes)
        )


def _is_enough(ahead: int, demand: int | None) -> bool:
    return demand is not None and ahead >= demand


def _compute(
    worker: Worker, number: int, span: _UnitSpan, stored: Files, announced: dict[str, str], limit: int | None
) -> _Computed:
    """Store what earlier attempts lack of a span, up to `limit` source bytes, and load its results."""
    fold: Fold[Any, Any]
    fold, stage = worker.phase(number)
    stage.lend(stored)
    stage.hear(announced)
    earlier, writer = StoredParts(stage, fold), ShareWriter(stage, fold, (0, 0), _PART_BYTES, float("inf"))
    listed, error, rest, read = list[OrderedUnit[Any]](), None, None, 0

    def missing() -> Iterator[OrderedUnit[Any]]:
        for unit in fold.source(span.start):
            listed.append(unit)
            if left := earlier.split(unit)[1]:
                yield left
            if unit.position[:2] >= span.last:
                return

    try:
        with closing(
            results_with_ends(fold, missing(), stage.job.workers, lambda: span.source_bytes - read)
        ) as results:
            for position, result in results:
                writer.add(position, result)
                read += 0 if result is END else fold.measure(result)[1]
                if limit is not None and read >= limit and result is not END:
                    rest = position
                    break
        if not rest and (not listed or listed[-1].position[:2] != span.last):
            raise planned_differently()
    except Exception as caught:
        error = portable_error(caught)
    writer.flush()
    parts, loaded = StoredParts(stage, fold), list[tuple[Position, Any]]()
    for unit in listed:
        batches, left = parts.split(unit)
        loaded += [(unit.after(count).position, fold.load(each)) for count, each in enumerate(batches, 1)]
        if left:
            return _Computed(loaded, error or (None if rest else Damaged()), rest and left.position)
    return _Computed(loaded, error, None)
