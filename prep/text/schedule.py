"""Runs the chunks of many pieces on many threads, and hands their results over in order."""

import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

R = TypeVar("R")

_AHEAD = 4
"""Chunks a worker that may be under way or waiting."""


@dataclass
class _Lane(Generic[R]):
    """One piece. One thread at a time advances it; any number work on the chunks that it gave."""

    chunks: Iterator[Callable[[], R]]
    busy: bool = False
    ended: bool = False
    begun: int = 0
    taken: int = 0
    results: dict[int, R | BaseException] = field(default_factory=dict)


def in_order(
    pieces: Iterator[Iterator[Callable[[], R]]], workers: int, waits: bool = False
) -> Generator[R, None, None]:
    """Each chunk's result. An error is raised when its turn comes, and no sooner.

    `waits` says that taking the next piece may block, and so gets a thread beyond the workers.
    """
    schedule = _Schedule(pieces, workers)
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
    def __init__(self, pieces: Iterator[Iterator[Callable[[], R]]], workers: int) -> None:
        self._pieces, self._workers = pieces, workers
        self._lanes: list[_Lane[R]] = []
        self._change = threading.Condition()
        self._opening = self._ended = self._stopped = False

    def take(self) -> tuple[R] | None:
        with self._change:
            while self._lanes or not self._ended:
                lane = self._lanes[0] if self._lanes else None
                if lane and lane.taken in lane.results:
                    result = lane.results.pop(lane.taken)
                    lane.taken += 1
                    self._change.notify_all()
                    if isinstance(result, BaseException):
                        raise result
                    return (result,)
                if lane and lane.ended and lane.taken == lane.begun:
                    del self._lanes[0]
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
                held = [max(1, lane.begun - lane.taken + lane.busy) for lane in self._lanes]
                room = sum(held) < _AHEAD * self._workers
                for place, lane in enumerate(self._lanes if advances else ()):
                    # Later pieces may fill the window, so the first has room of its own.
                    may_grow = room or (place == 0 and held[0] <= self._workers)
                    if may_grow and not (lane.busy or lane.ended):
                        lane.busy = True
                        self._change.notify_all()
                        return lambda: self._advance(lane)
                # Lanes that are opened before they are needed would fill the window and idle the workers.
                needed = all(lane.busy or lane.ended for lane in self._lanes)
                if opens and needed and room and not (self._opening or self._ended):
                    self._opening = True
                    return self._open
                self._change.wait()
        return None

    def _open(self) -> None:
        lane: _Lane[R] | None
        try:
            piece = next(self._pieces, None)
            lane = None if piece is None else _Lane(piece)
        except BaseException as error:
            lane = _Lane(iter(()), ended=True, begun=1, results={0: error})
        with self._change:
            self._lanes += [lane] if lane else []
            self._opening, self._ended = False, lane is None or lane.ended
            self._change.notify_all()

    def _advance(self, lane: _Lane[R]) -> None:
        result: R | BaseException
        index, chunk, failure = lane.begun, None, None
        try:
            chunk = next(lane.chunks, None)
        except BaseException as error:
            failure = error
        with self._change:
            lane.busy, lane.ended = False, chunk is None
            lane.begun += chunk is not None or failure is not None
            if failure is not None:
                lane.results[index] = failure
            self._change.notify_all()
        if chunk is None:
            return
        try:
            result = chunk()
        except BaseException as error:
            result = error
        with self._change:
            lane.results[index] = result
            self._change.notify_all()
