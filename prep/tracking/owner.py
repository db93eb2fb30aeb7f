"""Tags that name the process behind a run, so that a later run can tell that it died."""

import contextlib
import os
import socket
from collections.abc import Mapping

import psutil

HOST, PID, BORN = "prep.host", "prep.pid", "prep.pid_started"


def owner_tags(pid: int) -> dict[str, str]:
    return {HOST: _host(), PID: str(pid), BORN: str(_born(pid) or 0)}


def died_here(tags: Mapping[str, str]) -> bool:
    if tags.get(HOST) != _host():
        return False
    born = _born(int(tags[PID]))
    # Another start time means that the id was given out again. It wobbles as the clock is adjusted.
    return born is None or abs(born - float(tags[BORN])) > 5


def _host() -> str:
    # Containers may share a host name and not see each other's processes.
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()


def _born(pid: int) -> float | None:
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else float(process.create_time())
    except psutil.NoSuchProcess:
        return None
