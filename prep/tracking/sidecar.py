"""The sidecar, a child process that loads and runs MLflow while the job works, and the job's connection to it.

It outlives the job for long enough to mark the runs that are still open as KILLED.
"""

import contextlib
import functools
import gc
import logging
import os
import queue
import sys
import threading
import time
from collections import deque
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from prep.core.memory import loading
from prep.core.processes import Child
from prep.tracking.settings import sqlite_path

if TYPE_CHECKING:
    from prep.tracking.mlflow_writer import MlflowWriter

Question = dict[str, Any]
"""A store's `uri`, with a run's `start` and perhaps its `end`, or with the key of an artifact to `find`."""
Reply = dict[str, str]

SILENCE_SECONDS = 8
"""The sidecar sends heartbeats while it makes progress. After this long without one, the store counts as hung."""
_BOOT_SECONDS = 60
"""The same limit, before the first heartbeat."""
_LONGEST_SECONDS = 300
_POLL_SECONDS = 0.25
_POLLS_BEFORE_NOTICE = 12
_HEARTBEAT_SECONDS = 0.5
_SLOW_FAILURE_SECONDS = 4
_SKIP_SECONDS = 30
"""A store that was slow to fail is skipped for this long, so that a sweep does not wait for it in each job."""
_DEFAULT_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # MLflow's own retries block for four minutes on a server that is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "5",
    "OPENBLAS_NUM_THREADS": "1",
}


class TrackingError(Exception):
    """The sidecar could not do what was asked."""


class Channel:
    """Starts a sidecar, which answers questions in their order."""

    def __init__(self) -> None:
        main, environment = functools.partial(_serve, os.getpid()), _DEFAULT_ENVIRONMENT | dict(os.environ)
        self._child = Child("tracking", main, environment, quiet=True, grace=_LONGEST_SECONDS)
        self._outbox: queue.SimpleQueue[tuple[Question, Future[Reply]] | None] = queue.SimpleQueue()
        self._pending: deque[Future[Reply]] = deque()
        self._messages = 0
        self._given_up_at: int | None = None
        self.dead = False
        for loop in self._write, self._read:
            threading.Thread(target=loop, name="prep-tracking", daemon=True).start()

    def send(self, question: Question) -> Future[Reply]:
        """Queue a question and return its future reply. This never blocks, however full the pipe is."""
        self._outbox.put((question, answer := Future[Reply]()))
        return answer

    def wait(self, answer: Future[Reply]) -> Reply:
        """Wait for a reply. Raise TrackingError if the sidecar reports an error, dies or stops making progress."""
        # Polls are counted, not the clock, so that time spent suspended does not count as silence.
        messages, silence = self._messages, 0.0
        for poll in range(int(_LONGEST_SECONDS / _POLL_SECONDS)):
            if poll == _POLLS_BEFORE_NOTICE and os.isatty(2):
                print("Waiting for MLflow to record the job. tracking=none skips this.", file=sys.stderr)
            with contextlib.suppress(TimeoutError):
                return answer.result(_POLL_SECONDS)
            if self.dead and not answer.done():
                raise TrackingError("the process that runs MLflow died")
            messages, silence = self._messages, silence + _POLL_SECONDS if messages == self._messages else 0.0
            if messages == self._given_up_at or silence >= (SILENCE_SECONDS if messages else _BOOT_SECONDS):
                break
        # The sidecar keeps running, and still records the run if the store recovers.
        self._given_up_at = messages
        raise TrackingError("the store does not answer")

    def _write(self) -> None:
        for question, answer in iter(self._outbox.get, None):
            self._pending.append(answer)
            self._child.send(question)

    def _read(self) -> None:
        try:
            while True:
                try:
                    if (reply := self._child.receive()) is not None:  # None is a heartbeat
                        self._pending.popleft().set_result(reply)
                except TrackingError as error:
                    self._pending.popleft().set_exception(error)
                self._messages += 1
        except Exception:  # the sidecar has died, or could not start
            self.dead = True
            self._outbox.put(None)


_channels: dict[int, Channel] = {}
_locks: dict[int, threading.Lock] = {}
"""Both are by process id, since a forked process cannot use its parent's."""


def shared_channel() -> Channel:
    """Return this process's channel. Start a sidecar on first use, and again if it has died."""
    with _locks.setdefault(pid := os.getpid(), threading.Lock()):
        if pid not in _channels or _channels[pid].dead:
            _channels[pid] = Channel()
        return _channels[pid]


def _serve(job_pid: int, connection: Connection) -> None:
    """Answer the job's questions until it exits, and then end the runs that it left open."""
    sidecar, sending, questions = _Sidecar(job_pid), threading.Lock(), queue.SimpleQueue[Question | None]()

    def send(message: object) -> None:
        with sending, contextlib.suppress(OSError):
            connection.send(message)

    def listen() -> None:
        """Take each question at once, so that the job can exit while the store is blocked."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                questions.put(connection.recv())
        questions.put(None)

    def send_heartbeats() -> None:
        """A slow process still uses some CPU time, and a hung one none."""
        before = 0.0
        while True:
            used = time.process_time() - time.thread_time()
            if sidecar.starting or used - before > 0.002:
                send(None)
            before = used
            time.sleep(_HEARTBEAT_SECONDS)

    for loop in listen, send_heartbeats:
        threading.Thread(target=loop, daemon=True).start()
    while question := questions.get():
        try:
            send(sidecar.answer(question))
        except Exception as error:
            send(TrackingError(_explain(error)))
    for writer in sidecar.writers.values():
        writer.end_open_runs()


class _Sidecar(logging.Handler):
    """Holds a writer for each store. It also collects MLflow's warnings for the job, since it has no terminal."""

    def __init__(self, job_pid: int) -> None:
        super().__init__(logging.WARNING)
        self.starting = False
        """True while importing MLflow or opening a local store, which can be slow without being hung."""
        self.writers: dict[str, MlflowWriter] = {}
        self._job_pid = job_pid
        self._warnings: dict[str, None] = {}
        self._skipped_stores: dict[str, tuple[float, Exception]] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self._warnings[" ".join(record.getMessage().split())] = None

    def answer(self, question: Question, may_retry: bool = True) -> Reply:
        uri, began = question["uri"], time.monotonic()
        if "find" in question:
            return self._writer(uri).find_by_artifact(question["find"])
        until, failure = self._skipped_stores.get(uri, (0.0, None))
        if failure and began < until and not self._is_open(question):
            raise failure
        try:
            if "end" not in question:
                return self._writer(uri).start(question["start"])
            ids = self._writer(uri).finish(question["start"], question["end"])
        except Exception as error:
            is_slow = time.monotonic() - began > _SLOW_FAILURE_SECONDS
            if is_slow and _timed_out(error):
                self._skipped_stores[uri] = time.monotonic() + _SKIP_SECONDS, error
            if is_slow or not (may_retry and self._is_open(question)):
                raise
            # Ending a run is idempotent, so retry it once in case the server failed briefly.
            time.sleep(_HEARTBEAT_SECONDS)
            return self.answer(question, may_retry=False)
        warnings, self._warnings = self._warnings, {}
        return ids | {"warnings": "\n".join(warnings)}

    def _is_open(self, question: Question) -> bool:
        return (
            question["uri"] in self.writers
            and question["start"]["key"] in self.writers[question["uri"]].open_runs
        )

    def _writer(self, uri: str) -> "MlflowWriter":
        path = sqlite_path(uri)
        if uri not in self.writers or (path and not path.exists()):
            self.starting = True
            try:
                with loading():
                    from prep.tracking.mlflow_writer import MlflowWriter

                    logging.getLogger("mlflow").addHandler(
                        self
                    )  # after the import, which replaces its handlers
                    self.starting = path is not None
                    self.writers[uri] = MlflowWriter(uri, self._job_pid)
                    gc.freeze()
            finally:
                self.starting = False
        return self.writers[uri]


def _timed_out(error: Exception) -> bool:
    return any(sign in str(error) for sign in ("timed out", "timeout", "locked", "could not be acquired"))


def _explain(error: Exception) -> str:
    said = str(error)
    if "out-of-date database schema" in said:  # MLflow says so of a newer database too
        return (
            "another version of MLflow made this database. If that one was newer, run "
            "`pip install -U mlflow`; if older, back the database up and run `mlflow db upgrade` on it"
        )
    if "API request to" in said and "exception" in said:
        if _timed_out(error):
            return "the server does not answer"
        if "NewConnectionError" in said or "NameResolutionError" in said:
            return "the server cannot be reached"
    return said or repr(error)
