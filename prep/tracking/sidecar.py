"""The process that runs MLflow for a job. When the job exits, it marks any open runs KILLED and exits too."""

import contextlib
import gc
import json
import logging
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import psutil

from prep.core.loading import loading
from prep.tracking.channel import LONGEST_SECONDS
from prep.tracking.entries import RunEnd, RunStart
from prep.tracking.settings import sqlite_path

HOST, PID, STARTED = "prep.host", "prep.pid", "prep.pid_started"


def process_tags(pid: int) -> dict[str, str]:
    return {HOST: _host(), PID: str(pid), STARTED: str(_start_time(pid) or 0)}


def process_is_dead(tags: Mapping[str, str]) -> bool:
    """Tell whether the tagged process ran on this host and no longer exists."""
    if tags.get(HOST) != _host():
        return False
    started = _start_time(int(tags[PID]))
    # A different start time means that the pid was reused. Clock adjustments shift it slightly.
    return started is None or abs(started - float(tags[STARTED])) > 5


def _host() -> str:
    # Containers may share a host name and not see each other's processes.
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()


def _start_time(pid: int) -> float | None:
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else float(process.create_time())
    except psutil.NoSuchProcess:
        return None


if TYPE_CHECKING:
    from prep.tracking.mlflow_writer import MlflowWriter

Request = dict[str, Any]

_HEARTBEAT_SECONDS = 0.5
_SLOW_FAILURE_SECONDS = 4
_SKIP_SECONDS = 30
"""A store that was slow to fail is skipped for this long, so that a sweep does not wait for it in each job."""


class _Warnings(logging.Handler):
    """Collects MLflow's warnings for the job to print, since this process has no terminal."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._lines: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self._lines[" ".join(record.getMessage().split())] = None

    def take(self) -> str:
        lines, self._lines = self._lines, {}
        return "\n".join(lines)


class Sidecar:
    def __init__(self, job_pid: int) -> None:
        self.starting = False
        """True while importing MLflow or opening a local store, which can be slow without being hung."""
        self._process_tags = process_tags(job_pid)
        self._warnings = _Warnings()
        self._writers: dict[str, MlflowWriter] = {}
        self._skipped_stores: dict[str, tuple[float, Exception]] = {}
        self._open: dict[str, tuple[RunStart, dict[str, str]]] = {}
        self._pending_ends: dict[str, RunEnd] = {}
        """The results of runs that have ended, until the store accepts them."""

    def handle(self, request: Request) -> dict[str, str]:
        if "find" in request:
            return self._writer(request["uri"]).find_by_artifact(request["find"])
        began = time.monotonic()
        try:
            return self._attempt(request)
        except Exception:
            # Ending a run is idempotent, so retry it once in case the server failed briefly.
            if request["key"] not in self._pending_ends or time.monotonic() - began > _SLOW_FAILURE_SECONDS:
                raise
        time.sleep(_HEARTBEAT_SECONDS)
        return self._attempt(request)

    def _attempt(self, request: Request) -> dict[str, str]:
        uri = request["start"]["uri"]
        until, failure = self._skipped_stores.get(uri, (0.0, None))
        if failure and time.monotonic() < until and request["key"] not in self._open:
            raise failure
        began = time.monotonic()
        try:
            return self._record(self._writer(uri), request)
        except Exception as error:
            if _timed_out(error) and time.monotonic() - began > _SLOW_FAILURE_SECONDS:
                self._skipped_stores[uri] = time.monotonic() + _SKIP_SECONDS, error
            raise

    def _record(self, writer: "MlflowWriter", request: Request) -> dict[str, str]:
        key, start = request["key"], request["start"]
        if key not in self._open:
            known = request.get("run_id")
            parent = self._open.get(start["parent_key"])
            tags = self._process_tags | ({"mlflow.parentRunId": parent[1]["run_id"]} if parent else {})
            ids = writer.find(known) if known else writer.create(start, tags, repeated="end" in request)
            self._open[key] = start, ids
        ids = self._open[key][1]
        if "end" in request:
            self._pending_ends[key] = request["end"]
            writer.finish(ids["run_id"], start, request["end"])
            del self._open[key], self._pending_ends[key]
            return ids | {"warnings": self._warnings.take()}
        return ids

    def after_reply(self, request: Request) -> None:
        """Do the work for a started run that the job need not wait for."""
        if "end" not in request and request.get("key") in self._open:
            start, ids = self._open[request["key"]]
            writer = self._writers[start["uri"]]
            writer.log_settings(ids["run_id"], start)
            writer.kill_orphaned_runs(ids["experiment_id"], process_is_dead)

    def end_open_runs(self) -> None:
        for key, (start, ids) in self._open.items():
            writer = self._writers[start["uri"]]
            with contextlib.suppress(Exception):
                if key in self._pending_ends:
                    writer.finish(ids["run_id"], start, self._pending_ends[key])
                else:
                    writer.kill(ids["run_id"])

    def _writer(self, uri: str) -> "MlflowWriter":
        path = sqlite_path(uri)
        if uri not in self._writers or (path and not path.exists()):
            self.starting = True
            try:
                with loading():
                    from prep.tracking.mlflow_writer import MlflowWriter

                    # After the import, which replaces this logger's handlers.
                    logging.getLogger("mlflow").addHandler(self._warnings)
                    self.starting = path is not None
                    self._writers[uri] = MlflowWriter(uri)
                    gc.freeze()
            finally:
                self.starting = False
        return self._writers[uri]


def _timed_out(error: Exception) -> bool:
    return any(sign in str(error) for sign in ("timed out", "timeout", "locked", "could not be acquired"))


def _explain(error: Exception) -> str:
    if "API request to" in str(error) and "exception" in str(error):
        if _timed_out(error):
            return "the server does not answer"
        if "NewConnectionError" in str(error) or "NameResolutionError" in str(error):
            return "the server cannot be reached"
    return str(error) or repr(error)


def _listen(requests: "queue.SimpleQueue[Request | None]") -> None:
    with contextlib.suppress(ValueError):  # The job died in the middle of a line.
        for line in sys.stdin.buffer:
            requests.put(json.loads(line))
    requests.put(None)
    time.sleep(LONGEST_SECONDS)
    os._exit(1)


def _send_heartbeats(sidecar: Sidecar, send: Callable[[object], None]) -> None:
    """Send heartbeats while this process uses CPU time: a slow process still uses some, and a hung one none."""
    before = 0.0
    while True:
        used = time.process_time() - time.thread_time()
        if sidecar.starting or used - before > 0.002:
            send({})
        before = used
        time.sleep(_HEARTBEAT_SECONDS)


def main(job_pid: int) -> None:
    # Slurm signals every process of a job. This one must survive to record that; it exits with the job.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    replies = os.dup(1)
    os.dup2(2, 1)  # MLflow prints.
    sending = threading.Lock()

    def send(message: object) -> None:
        with sending, contextlib.suppress(OSError):
            os.write(replies, json.dumps(message).encode() + b"\n")

    sidecar = Sidecar(job_pid)
    requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    threading.Thread(target=_send_heartbeats, args=[sidecar, send], daemon=True).start()
    while request := requests.get():
        try:
            reply = sidecar.handle(request)
        except Exception as error:
            reply = {"error": _explain(error)}
        send({"number": request["number"], **reply})
        with contextlib.suppress(Exception):  # The finish tries again, and reports.
            sidecar.after_reply(request)
    sidecar.end_open_runs()
    os._exit(0)
