"""Runs the batches of ordered units on several threads, and returns their results in order."""

import functools
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from prep.core.threads import ordered_map
from prep.engine.phases import Demand, OrderedUnit, Position, Schedule

T = TypeVar("T")
R = TypeVar("R")

_AHEAD = 4
"""How many batches per worker may be running or waiting to be consumed."""
LARGE_RESULT = 16 << 20


@dataclass
class _OpenUnit(Generic[R]):
    """A unit being read. One thread at a time advances it, and any number work on its batches."""

    batches: Iterator[Callable[[], R]]
    busy: bool = False
    ended: bool = False
    begun: int = 0
    taken: int = 0
    results: dict[int, R | BaseException] = field(default_factory=dict)


def run_in_order(
    units: Iterator[OrderedUnit[T]], work: Callable[[T], R], workers: int, demand: Demand
) -> Generator[tuple[Position, R], None, None]:
    """The `Schedule` of units that need no prefetching."""
    return in_order((_tasks(unit, work) for unit in units), workers)


def one_per_thread(most_threads: int) -> Schedule:
    """Return the `Schedule` of batches that are so large that memory must not grow with the workers."""

    def schedule(
        units: Iterator[OrderedUnit[T]], work: Callable[[T], R], workers: int, demand: Demand
    ) -> Generator[tuple[Position, R], None, None]:
        tasks = (task for unit in units for task in _tasks(unit, work))
        return ordered_map(lambda task: task(), tasks, min(workers, most_threads), 1)

    return schedule


def _tasks(unit: OrderedUnit[T], work: Callable[[T], R]) -> Iterator[Callable[[], tuple[Position, R]]]:
    def run(batch: Callable[[], T], after: Position) -> tuple[Position, R]:
        return after, work(batch())

    for count, batch in enumerate(unit.batches(), unit.position.batch + 1):
        yield functools.partial(run, batch, unit.position._replace(batch=count))


def in_order(
    units: Iterator[Iterator[Callable[[], R]]],
    workers: int,
    waits: bool = False,
    size_of: Callable[[R], int] | None = None,
) -> Generator[R, None, None]:
    """Yield each batch's result in order. An error is raised only when its batch is reached.

    `waits` says that taking the next unit may block, so an extra thread does that. With `size_of`, batches run one
    at a time at first and after a large result, until as many bytes of small ones have followed.
    """
    schedule = _Schedule(units, workers, size_of)
    threads = [threading.Thread(target=schedule.work, args=(True, not waits)) for _ in range(workers)]
    threads += [threading.Thread(target=schedule.work, args=(False, True))] if waits else []
    try:
        for thread in threads:
            thread.start()
        while result := schedule.take():
            yield result[0]
    finally:
        schedule.stop()
        for thread in threads:
            if thread.ident is not None:
                thread.join()


class _Schedule(Generic[R]):
    def __init__(
        self, units: Iterator[Iterator[Callable[[], R]]], workers: int, size_of: Callable[[R], int] | None
    ) -> None:
        self._units, self._workers, self._size_of = units, workers, size_of
        self._caution = 1 if size_of else 0
        """The bytes of small results that must come before batches run side by side."""
        self._open_units: list[_OpenUnit[R]] = []
        self._change = threading.Condition()
        self._opening = self._ended = self._stopped = False

    def take(self) -> tuple[R] | None:
        with self._change:
            while self._open_units or not self._ended:
                unit = self._open_units[0] if self._open_units else None
                if unit and unit.taken in unit.results:
                    result = unit.results.pop(unit.taken)
                    unit.taken += 1
                    self._change.notify_all()
                    if isinstance(result, BaseException):
                        raise result
                    return (result,)
                if unit and unit.ended and unit.taken == unit.begun:
                    del self._open_units[0]
                    self._change.notify_all()
                else:
                    self._change.wait()
        return None

    def stop(self) -> None:
        with self._change:
            self._stopped = True
            self._change.notify_all()

    def work(self, advances: bool, opens: bool) -> None:
        while job := self._next_job(advances, opens):
            job()

    def _next_job(self, advances: bool, opens: bool) -> Callable[[], None] | None:
        with self._change:
            while not self._stopped:
                held = [max(1, unit.begun - unit.taken + unit.busy) for unit in self._open_units]
                room = sum(held) < (1 if self._caution else _AHEAD * self._workers)
                for place, unit in enumerate(self._open_units if advances else ()):
                    # Later units may fill the window, so the first has room of its own.
                    has_own = unit.begun == unit.taken if self._caution else held[0] <= self._workers
                    may_grow = room or (place == 0 and has_own)
                    if may_grow and not (unit.busy or unit.ended):
                        unit.busy = True
                        self._change.notify_all()
                        return lambda: self._advance(unit)
                # Units that are opened before they are needed would fill the window and idle the workers.
                needed = all(unit.busy or unit.ended for unit in self._open_units)
                if opens and needed and room and not (self._opening or self._ended):
                    self._opening = True
                    return self._open
                self._change.wait()
        return None

    def _open(self) -> None:
        unit: _OpenUnit[R] | None
        try:
            batches = next(self._units, None)
            unit = None if batches is None else _OpenUnit(batches)
        except BaseException as error:
            unit = _OpenUnit(iter(()), ended=True, begun=1, results={0: error})
        with self._change:
            self._open_units += [unit] if unit else []
            self._opening, self._ended = False, unit is None or unit.ended
            self._change.notify_all()

    def _advance(self, unit: _OpenUnit[R]) -> None:
        result: R | BaseException
        index, batch, failure = unit.begun, None, None
        try:
            batch = next(unit.batches, None)
        except BaseException as error:
            failure = error
        with self._change:
            unit.busy, unit.ended = False, batch is None
            unit.begun += batch is not None or failure is not None
            if failure is not None:
                unit.results[index] = failure
            self._change.notify_all()
        if batch is None:
            return
        try:
            result = made = batch()
            size = self._size_of(made) if self._size_of else 0
        except BaseException as error:
            result, size = error, 0
        with self._change:
            self._caution = size if size > LARGE_RESULT else max(0, self._caution - size)
            unit.results[index] = result
            self._change.notify_all()
