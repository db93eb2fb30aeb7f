"""Runs the chunks of many pieces on several threads, and returns their results in order."""

import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

R = TypeVar("R")

_AHEAD = 4
"""How many chunks per worker may be running or waiting to be consumed."""


@dataclass
class _OpenPiece(Generic[R]):
    """A piece being read. One thread at a time advances it, and any number work on its chunks."""

    chunks: Iterator[Callable[[], R]]
    busy: bool = False
    ended: bool = False
    begun: int = 0
    taken: int = 0
    results: dict[int, R | BaseException] = field(default_factory=dict)


def in_order(
    pieces: Iterator[Iterator[Callable[[], R]]], workers: int, waits: bool = False
) -> Generator[R, None, None]:
    """Yield each chunk's result in order. An error is raised only when its chunk is reached.

    `waits` says that taking the next piece may block, so an extra thread does that.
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
        self._open_pieces: list[_OpenPiece[R]] = []
        self._change = threading.Condition()
        self._opening = self._ended = self._stopped = False

    def take(self) -> tuple[R] | None:
        with self._change:
            while self._open_pieces or not self._ended:
                piece = self._open_pieces[0] if self._open_pieces else None
                if piece and piece.taken in piece.results:
                    result = piece.results.pop(piece.taken)
                    piece.taken += 1
                    self._change.notify_all()
                    if isinstance(result, BaseException):
                        raise result
                    return (result,)
                if piece and piece.ended and piece.taken == piece.begun:
                    del self._open_pieces[0]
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
                held = [max(1, piece.begun - piece.taken + piece.busy) for piece in self._open_pieces]
                room = sum(held) < _AHEAD * self._workers
                for place, piece in enumerate(self._open_pieces if advances else ()):
                    # Later pieces may fill the window, so the first has room of its own.
                    may_grow = room or (place == 0 and held[0] <= self._workers)
                    if may_grow and not (piece.busy or piece.ended):
                        piece.busy = True
                        self._change.notify_all()
                        return lambda: self._advance(piece)
                # Pieces that are opened before they are needed would fill the window and idle the workers.
                needed = all(piece.busy or piece.ended for piece in self._open_pieces)
                if opens and needed and room and not (self._opening or self._ended):
                    self._opening = True
                    return self._open
                self._change.wait()
        return None

    def _open(self) -> None:
        piece: _OpenPiece[R] | None
        try:
            chunks = next(self._pieces, None)
            piece = None if chunks is None else _OpenPiece(chunks)
        except BaseException as error:
            piece = _OpenPiece(iter(()), ended=True, begun=1, results={0: error})
        with self._change:
            self._open_pieces += [piece] if piece else []
            self._opening, self._ended = False, piece is None or piece.ended
            self._change.notify_all()

    def _advance(self, piece: _OpenPiece[R]) -> None:
        result: R | BaseException
        index, chunk, failure = piece.begun, None, None
        try:
            chunk = next(piece.chunks, None)
        except BaseException as error:
            failure = error
        with self._change:
            piece.busy, piece.ended = False, chunk is None
            piece.begun += chunk is not None or failure is not None
            if failure is not None:
                piece.results[index] = failure
            self._change.notify_all()
        if chunk is None:
            return
        try:
            result = chunk()
        except BaseException as error:
            result = error
        with self._change:
            piece.results[index] = result
            self._change.notify_all()
