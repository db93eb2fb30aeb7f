"""A job's output: its log, on stderr and in the MLflow record, and its summary on stdout."""

import contextlib
import logging
import os
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from prep.core.secrets import redact
from prep.core.sections import Table
from prep.core.untrusted import printable

H = TypeVar("H", bound=logging.Handler)

_KEPT_LINES = 20_000
_through_root = False


def safe(message: str) -> str:
    """Remove secrets from a message, and escape terminal control characters."""
    return "\n".join(map(printable, redact(message).split("\n")))


def write(text: str) -> None:
    """Print in any locale, and to a reader that may stop early, as `head` does."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit


def say(message: str) -> None:
    write(safe(message))


def complain(message: str) -> None:
    print(safe(message), file=sys.stderr, flush=True)


def short_path(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def aligned(rows: Mapping[str, str]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(f"  {label:<{width}}  {value}" for label, value in rows.items())


def tabulated(table: Table, limit: int = 2000) -> str:
    rows = [table.columns, *table.rows[:limit]]
    cells = [
        [f"{cell:,}" if isinstance(cell, int) else printable(str(cell or "")) for cell in row] for row in rows
    ]
    widths = [min(80, max(map(len, column))) for column in zip(*cells, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join(lines + [f"  and {len(table.rows) - limit:,} more"] * (len(table.rows) > limit))


class JobLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        self.note(self.format(record))
        if _through_root:
            if record.levelno == logging.DEBUG or record.levelno >= logging.root.level:
                masked = {"msg": safe(record.getMessage()), "args": None}
                logging.root.handle(logging.makeLogRecord(vars(record) | masked))
            return
        with contextlib.suppress(OSError):  # a closed pipe must not cost the work
            complain(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())

    def note(self, line: str) -> None:
        """Add a line to the recorded log without printing it."""
        self._lines.append(safe(line))

    def text(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)


def job_log() -> contextlib.AbstractContextManager[JobLog]:
    return _logging_to(JobLog())


@contextlib.contextmanager
def through_root_logger() -> Iterator[None]:
    """Send a job's log to the root logger's handlers, which the user has configured, instead of stderr."""
    global _through_root
    before, _through_root = _through_root, True
    try:
        yield
    finally:
        _through_root = before


def quiet() -> contextlib.AbstractContextManager[logging.Handler]:
    """Silence the log, for planning a job whose own run will give the warnings."""
    return _logging_to(logging.NullHandler())


def collected(lines: list[tuple[int, str]]) -> contextlib.AbstractContextManager[logging.Handler]:
    """Collect the log's levels and messages, for another process to show."""

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            lines.append((record.levelno, safe(record.getMessage())))

    return _logging_to(Collector())


@contextlib.contextmanager
def _logging_to(handler: H) -> Iterator[H]:
    logger = logging.getLogger("prep")
    before = logger.level, logger.propagate, logger.handlers
    logger.setLevel(min(logger.level or logging.INFO, logging.INFO))
    logger.propagate, logger.handlers = False, [handler]
    try:
        yield handler
    finally:
        logger.setLevel(before[0])
        logger.propagate, logger.handlers = before[1:]
