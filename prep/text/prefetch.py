"""Prefetches remote files, no further ahead than the reader expects to need."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from prep.engine.phases import OrderedUnit
from prep.stores.files import Fetch, RemoteFile
from prep.stores.retry import Call, Scope
from prep.text.source import SourceFile

T = TypeVar("T")

HEAD = 1 << 16
SMALL_FILE = 256 << 10
_GAP = 64 << 10
"""Ranges this close to each other are fetched in one request."""
_UNIT_BYTES = 32 << 20
"""The most that is prefetched of one unit. The rest is fetched as it is read."""
_WINDOW_BYTES = 128 << 20
_WINDOW_UNITS = 24
_FILES_AHEAD = 16


class UnitPrefetch:
    """Prefetches the byte ranges of one unit."""

    def __init__(self, file: SourceFile, ranges: Callable[[], Iterable[tuple[int, int]]]) -> None:
        self._file, self._ranges = file, ranges
        self._begun: SourceFile | None = None

    def begin(self) -> None:
        file = self._file
        if self._begun or not file.remote or not file.remote.ranges or file.size < SMALL_FILE:
            return
        joined: list[list[int]] = []
        for start, end in sorted(self._ranges()):
            if joined and start <= joined[-1][1] + _GAP:
                joined[-1][1] = max(joined[-1][1], end)
            else:
                joined.append([start, end])
        fetches = [file.remote.fetch(start, min(end - start, _UNIT_BYTES)) for start, end in joined]
        self._begun = replace(file, fetched=(*fetches, *file.fetched))

    def take(self) -> SourceFile:
        """Return the file with its fetched ranges, and release them here: the unit outlives its reading."""
        self.begin()
        file, self._begun = self._begun or self._file, None
        return file


class HeadPrefetch:
    """Prefetches the heads and footers of the next files."""

    def __init__(self, files: Sequence[SourceFile], end: int) -> None:
        self._files, self._end = files, end
        self._calls: dict[int, Call[tuple[Fetch, ...]]] = {}

    def take(self, index: int) -> SourceFile:
        file = self._files[index]
        if not file.remote:
            return file
        self._begin(index)
        self.prefetch_after(index, file.size)
        return replace(file, fetched=self._calls.pop(index).result())

    def prefetch_after(self, index: int, distance: int) -> None:
        """Start on the files after the one at `index`, of which `distance` bytes are still unread."""
        for later in range(index + 1, min(self._end, index + 1 + _FILES_AHEAD)):
            if distance > _WINDOW_BYTES or not Scope.current().allows(distance):
                return
            self._begin(later)
            distance += self._files[later].size

    def _begin(self, index: int) -> None:
        file = self._files[index]
        if (remote := file.remote) and index not in self._calls:
            self._calls[index] = Call(
                lambda: _fetch_head(remote, bool(file.format and file.format.has_parquet_footer))
            )


def _fetch_head(remote: RemoteFile, parquet: bool) -> tuple[Fetch, ...]:
    head = remote.fetch(0, remote.size if remote.size < SMALL_FILE else HEAD)
    if not (parquet and remote.ranges) or head.end == remote.size:
        return (head,)
    tail = remote.fetch(remote.size - HEAD, HEAD)
    last = tail.call.result()[-8:]
    start = remote.size - 8 - int.from_bytes(last[:4], "little")
    if last[4:] == b"PAR1" and max(0, tail.start - _UNIT_BYTES) < start < tail.start:
        return head, tail, remote.fetch(start, tail.start - start)
    return head, tail


class PrefetchWindow(Generic[T]):
    """Opens units on a background thread and starts their fetches, up to a limit on unconsumed bytes."""

    def __init__(self, units: Iterator[OrderedUnit[T]], workers: int, scope: Scope) -> None:
        self._units, self._workers, self._scope = units, workers, scope
        self._change = threading.Condition()
        self._ready: deque[OrderedUnit[T] | BaseException | None] = deque()
        self._sizes: deque[int] = deque()
        self._thread = threading.Thread(target=self._feed)

    def __iter__(self) -> Iterator[OrderedUnit[T]]:
        self._thread.start()
        while True:
            with self._change:
                self._change.wait_for(lambda: self._ready or self._scope.cancelled.is_set())
                unit = self._ready.popleft() if self._ready else None
            if isinstance(unit, BaseException):
                raise unit
            if unit is None:
                return
            yield unit

    def consumed(self, whole_unit: bool, demand: int | None) -> None:
        with self._change:
            self._scope.demand = demand
            if whole_unit:
                self._sizes.popleft()
            self._change.notify_all()

    def cancel(self) -> None:
        with self._change:
            self._scope.cancel()
            self._change.notify_all()

    def join(self) -> None:
        if self._thread.ident is not None:
            self._thread.join()

    def _has_room(self, size: int) -> bool:
        sizes = [*self._sizes, size]
        return len(sizes) <= self._workers or (
            len(sizes) <= self._workers + _WINDOW_UNITS
            and sum(min(each, _UNIT_BYTES) for each in sizes[self._workers :]) <= _WINDOW_BYTES
            and self._scope.allows(sum(sizes))
        )

    def _admit(self, size: int) -> None:
        with self._change:
            self._change.wait_for(lambda: self._scope.cancelled.is_set() or self._has_room(size))
            self._scope.check()
            self._sizes.append(size)

    def _feed(self) -> None:
        try:
            with self._scope.entered():
                for unit in self._units:
                    self._admit(unit.source_bytes)
                    if unit.prefetch:
                        unit.prefetch()
                    self._put(unit)
            self._put(None)
        except BaseException as error:
            self._put(error)

    def _put(self, item: OrderedUnit[T] | BaseException | None) -> None:
        with self._change:
            self._ready.append(item)
            self._change.notify_all()
