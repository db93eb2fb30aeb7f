"""Network calls on background threads, which can be cancelled without waiting for them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")
_local = threading.local()


class Cancelled(Exception):
    """The scope was cancelled, so the result is no longer needed."""


class Scope:
    """Groups the calls of one reader, across threads, so that they can be cancelled together."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self.on_cancel: list[Callable[[], None]] = []
        self.demand: int | None = None
        """How many more bytes the reader expects to need; None means all."""

    @staticmethod
    def current() -> "Scope":
        """Return the scope that this thread has entered, or a new one."""
        return getattr(_local, "scope", None) or Scope()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make this the current scope of this thread."""
        before, _local.scope = getattr(_local, "scope", None), self
        try:
            yield
        finally:
            _local.scope = before

    def cancel(self) -> None:
        self.cancelled.set()
        for end in self.on_cancel:
            end()

    def check(self) -> None:
        """Raise Cancelled if the scope was cancelled."""
        if self.cancelled.is_set():
            raise Cancelled

    def allows(self, size: int) -> bool:
        """Tell whether the reader is expected to need this many more bytes."""
        return self.demand is None or size <= self.demand


class Call(Generic[T]):
    """Starts a function on a daemon thread. Use it only for I/O: a daemon thread inside Arrow aborts the exit."""

    _result: T

    def __init__(self, function: Callable[[], T]) -> None:
        self._done = threading.Event()
        self._error: BaseException | None = None
        threading.Thread(target=self._run, args=(function, Scope.current()), daemon=True).start()

    def _run(self, function: Callable[[], T], scope: Scope) -> None:
        try:
            with scope.entered():
                self._result = function()
        except BaseException as error:
            self._error = error
        self._done.set()

    def wait(self, seconds: float) -> bool:
        """Wait at most this long for the call to end, and tell whether it has."""
        return self._done.wait(seconds)

    def result(self) -> T:
        """Wait for the call and return its result. Raise its error, or Cancelled if the scope is cancelled."""
        while not self.wait(0.05):
            Scope.current().check()
        if self._error:
            raise self._error
        return self._result
