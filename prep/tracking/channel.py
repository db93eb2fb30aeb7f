"""The job's end of the pipes to the sidecar, the process that holds MLflow. One JSON object a line."""

import contextlib
import io
import itertools
import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

Reply = dict[str, str]

SILENCE_SECONDS = 8
"""The sidecar sends a pulse while it gets anywhere. This long without one, its store hangs."""
BOOT_SECONDS = 60
"""The same, before the first pulse."""
LONGEST_SECONDS = 300
_POLL_SECONDS = 0.25
_POLLS_UNANNOUNCED = 12

# Loads this very prep, and leaves the user's folder off the path: it may hold a `random.py` or `mlflow/`.
_BOOT = """
import os, sys
sys.path[:] = [sys.argv[1], *(entry for entry in sys.path if entry != os.getcwd())]
import prep.tracking
del sys.path[0]
from prep.tracking.sidecar import main
main(int(sys.argv[2]))
"""
_UNLESS_SET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # MLflow's own retries block for four minutes on a server that is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "5",
    "OPENBLAS_NUM_THREADS": "1",
}


class TrackingError(Exception):
    """Why a request was not carried out."""


class Channel:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, str(Path(__file__).parents[2]), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=_UNLESS_SET | dict(os.environ),
            start_new_session=True,
        )
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._pending: dict[int, Future[Reply]] = {}
        self._numbers = itertools.count()
        self._heard = 0
        self._given_up_at: int | None = None
        self.dead = False
        for loop in self._write, self._read:
            threading.Thread(target=loop, name="prep-tracking", daemon=True).start()

    def send(self, request: Mapping[str, Any]) -> Future[Reply]:
        """Never blocks, however full the pipe is."""
        number = next(self._numbers)
        answer = self._pending[number] = Future()
        self._outbox.put(json.dumps({"number": number, **request}).encode() + b"\n")
        return answer

    def wait(self, answer: Future[Reply]) -> Reply:
        # Polls are counted, not the clock, so that time spent suspended is not held against the store.
        heard, silence = self._heard, 0.0
        for poll in range(int(LONGEST_SECONDS / _POLL_SECONDS)):
            if poll == _POLLS_UNANNOUNCED and os.isatty(2):
                print("Waiting for MLflow to record the job. tracking=none skips this.", file=sys.stderr)
            with contextlib.suppress(TimeoutError):
                return answer.result(_POLL_SECONDS)
            if self.dead and not answer.done():
                raise TrackingError("the process that holds MLflow died")
            heard, silence = self._heard, silence + _POLL_SECONDS if heard == self._heard else 0.0
            if heard == self._given_up_at or silence >= (SILENCE_SECONDS if heard else BOOT_SECONDS):
                break
        # The sidecar lives on, and still writes the record if the store wakes up.
        self._given_up_at = heard
        raise TrackingError("the store does not answer")

    def close_pipes(self) -> None:
        for pipe in self._process.stdin, self._process.stdout:
            assert pipe is not None
            pipe.close()

    def _write(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while rest := memoryview(self._outbox.get()):
                while rest:
                    rest = rest[pipe.write(rest) :]

    def _read(self) -> None:
        assert isinstance(self._process.stdout, io.RawIOBase)
        # Unbuffered: a buffer's lock, held by this thread, would hang a forked child. Replies are short.
        with self._process.stdout as pipe:
            for line in pipe:
                self._heard += 1
                try:
                    reply = json.loads(line)
                    answer = self._pending.pop(reply["number"])
                except (ValueError, KeyError, TypeError):  # A pulse, or a start-up script that prints.
                    continue
                if "error" in reply:
                    answer.set_exception(TrackingError(reply["error"]))
                else:
                    answer.set_result(reply)
        self.dead = True
        self._outbox.put(b"")
        self._process.wait()


_channel: Channel | None = None
_lock = threading.Lock()


def shared_channel() -> Channel:
    """This process's channel, started on first use and again if its sidecar died."""
    global _channel
    with _lock:
        if _channel is None or _channel.dead:
            _channel = Channel()
        return _channel


def _forget_after_fork() -> None:
    """A forked worker that kept the pipe open would hide its parent's death from the sidecar."""
    global _channel, _lock
    if _channel is not None:
        _channel.dead = True
        _channel.close_pipes()
    _channel, _lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
