"""Network calls that can be cancelled, and the one retry policy: which failures pass, and how long to wait."""

import logging
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from prep.core.errors import InputError
from prep.core.secrets import redact
from prep.core.untrusted import printable

T = TypeVar("T")
_local = threading.local()
log = logging.getLogger(__name__)

ATTEMPTS = 10
FIRST_PAUSE = 0.25
TIMEOUT = 30.0
_LONGEST_PAUSE = 30.0
_LONGEST_REQUESTED_PAUSE = 3600.0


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


class Transient(Exception):
    """A failure that a retry may fix. Its message contains no URL.

    `pause` is the wait that the server requested, and `answered` is False if there was no response.
    """

    def __init__(self, cause: str, pause: float = 0, answered: bool = True) -> None:
        super().__init__(cause)
        self.pause, self.answered = pause, answered


class RemoteError(InputError):
    """A remote file cannot be read. Not an OSError, which format readers would report as damaged data."""

    temporary = True

    def __init__(self, url: str, cause: str) -> None:
        self.cause = printable(redact(cause))
        super().__init__(f"Cannot read {printable(redact(url))}: {self.cause}.")


class NoSuchFile(RemoteError):
    """The server answered that there is nothing at the URL."""


@dataclass(frozen=True)
class RetryPolicy:
    """Exponential back-off with jitter. The pauses are in seconds."""

    attempts: int
    first_pause: float
    longest_pause: float

    def pause(self, failures: int, requested: float = 0) -> float:
        """Return the wait after so many failures in a row, or the one that the server requested if longer."""
        doubled = min(self.longest_pause, self.first_pause * 2 ** min(failures - 1, 64))
        return max(max(doubled, self.first_pause) * random.uniform(0.75, 1.25), requested)


class Backoff:
    """Counts consecutive failures to read one URL, and waits between the attempts.

    With `planning`, a host that does not answer gets only three attempts, so that offline reuse is quick.
    """

    def __init__(self, url: str, planning: bool = False) -> None:
        self._url, self._planning = url, planning
        self._policy = RetryPolicy(ATTEMPTS, FIRST_PAUSE, _LONGEST_PAUSE)
        self.faults = 0

    def wait(self, fault: Transient) -> None:
        """Sleep until the next attempt. Raise RemoteError if none is left."""
        self.faults += 1
        if self.faults >= (3 if self._planning and not fault.answered else self._policy.attempts):
            raise RemoteError(
                self._url,
                f"{fault}, in {self.faults} tries. Check the address and the network, and run again",
            ) from None
        pause = self._policy.pause(self.faults, fault.pause)
        if pause > 3:
            log.warning("%s: %s. Trying again in %.0f s.", printable(redact(self._url)), fault, pause)
        if Scope.current().cancelled.wait(pause):
            raise Cancelled


def retried(url: str, function: Callable[[], T], planning: bool = False) -> T:
    """Call a function until it stops raising Transient, and return its result."""
    backoff = Backoff(url, planning)
    while True:
        try:
            return function()
        except Transient as fault:
            backoff.wait(fault)


def is_transient_status(status: int) -> bool:
    return status in (408, 425, 429) or (status >= 500 and status != 501)


def status_fault(status: int, headers: Mapping[str, str]) -> Transient | None:
    """Return a Transient for a retryable status, with the pause that the headers request, or else None."""
    if not is_transient_status(status):
        return None
    pause = _seconds(headers.get("Retry-After"))
    if status == 429:
        pause = max(pause, _seconds_to_reset(headers.get("RateLimit", "")))
    return Transient(f"the server answered {status}", min(pause, _LONGEST_REQUESTED_PAUSE))


def as_transient(error: BaseException | None) -> Transient | None:
    """Return a Transient if another library's error is retryable. These errors share no base class."""
    while error is not None:
        response = getattr(error, "response", None)
        if isinstance(response, dict):  # botocore
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(response, "status_code", None) or getattr(error, "status", None)
        if isinstance(status, int) and status >= 400:
            return status_fault(status, getattr(response, "headers", {}))
        names = " ".join(kind.__name__ for kind in type(error).__mro__)
        if "OfflineMode" in names:
            return None
        if any(word in names for word in ("Timeout", "Connect", "Transport", "Payload", "IncompleteRead")):
            return Transient(f"the connection failed ({type(error).__name__})", answered=False)
        error = error.__cause__ or error.__context__
    return None


def _seconds(retry_after: str | None) -> float:
    """Parse a Retry-After header, which is a number of seconds or a date."""
    seconds = 0.0
    with suppress(ValueError):
        if retry_after and retry_after.strip().replace(".", "", 1).isdigit():
            seconds = float(retry_after)
        elif retry_after:
            import email.utils  # slow to import, and rarely needed

            seconds = email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
    return seconds


def _seconds_to_reset(rate_limit: str) -> float:
    """Read quotas such as `"api";r=0;t=55`: `r` requests are left, and more come in `t` seconds."""
    quotas = (dict(re.findall(r";\s*([rt])\s*=\s*([0-9]+)", each)) for each in rate_limit.split(","))
    # The hub rounds `t` down, so its own client waits a second more too.
    return max((float(q["t"]) + 1 for q in quotas if "t" in q and not float(q.get("r", 0))), default=0)
