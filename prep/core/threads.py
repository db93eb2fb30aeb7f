"""Work on several threads, with results in order and a bound on how far ahead they run."""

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
    """Like `map`, with at most `ahead` results a worker waiting. Closing it drops the work not begun.

    `stopping` is set before the work under way is waited for, so that a long function can give up.
    """
    if workers == 1:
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
    """Makes the next item in another thread while the caller uses this one."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(list, itertools.islice(items, 1))
        while made := coming.result():
            coming = pool.submit(list, itertools.islice(items, 1))
            yield made[0]
