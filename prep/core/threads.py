"""Maps a function over items on several threads, with results in order and bounded memory."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def ordered_map(
    function: Callable[[T], R],
    items: Iterable[T],
    workers: int,
    ahead: int = 2,
    stopping: threading.Event | None = None,
) -> Generator[R, None, None]:
    """Map on threads, with at most `ahead` results per worker waiting. Closing it drops the work not begun.

    `stopping` is set before running calls are waited for, so that a long one can return early.
    """
    if workers <= 1:  # 0 where the threads are counted from an empty list
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= workers * ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        if stopping:
            stopping.set()
        pool.shutdown(cancel_futures=True)


def prefetched(items: Iterator[T]) -> Generator[T, None, None]:
    """Produce the next item on another thread while the caller uses the current one."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(list, itertools.islice(items, 1))
        while made := coming.result():
            coming = pool.submit(list, itertools.islice(items, 1))
            yield made[0]


def grouped(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Group consecutive items into lists whose sizes add up to at most `limit`, or that hold one item."""
    group, held = list[T](), 0
    for item in items:
        size = size_of(item)
        if group and held + size > limit:
            yield group
            group, held = [], 0
        group.append(item)
        held += size
    if group:
        yield group


def spans(count: int, most: int, multiple: int = 1) -> list[tuple[int, int]]:
    """Cut `count` rows into starts and stops. A span is the largest multiple within `most`, or else one multiple."""
    step = max(1, most // multiple) * multiple
    return [(start, min(start + step, count)) for start in range(0, count, step)]
