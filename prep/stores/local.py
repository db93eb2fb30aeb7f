"""Reads byte ranges of local files, with the same interface as remote ones."""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from prep.core.errors import InputError
from prep.engine.inputs import Input

_BLOCK = 1 << 20
_MOST_KEPT_OPEN = 32
_this_thread = threading.local()


@contextlib.contextmanager
def files_kept_open() -> Iterator[None]:
    """Keep the files that this thread reads open. The kernel's read-ahead starts anew with each opening."""
    kept = _this_thread.kept = dict[object, int]()
    try:
        yield
    finally:
        del _this_thread.kept
        for file in kept.values():
            os.close(file)


def read_range(path: str | os.PathLike[str], start: int, length: int) -> bytes:
    """Read `length` bytes at `start`, or fewer at the end of the file."""
    # Not `open`, whose extra system calls each wait for the GIL, nor a memory map, which inflates RSS.
    kept = getattr(_this_thread, "kept", {})
    file = kept[path] if path in kept else os.open(path, os.O_RDONLY)
    if hasattr(_this_thread, "kept") and len(kept) < _MOST_KEPT_OPEN:
        kept[path] = file
    try:
        data = os.pread(file, length, start)
        while len(data) < length and (more := os.pread(file, length - len(data), start + len(data))):
            data += more
    finally:
        if path not in kept:
            os.close(file)
    return data


def read_exactly(path: str, start: int, length: int) -> bytes:
    """Read a range that the file is known to contain. Raise InputError if it no longer does."""
    if len(data := read_range(path, start, length)) != length:
        raise InputError(f"{path} shrank while it was being read. Run again once nothing is writing to it.")
    return data


def read_head(path: str | os.PathLike[str], length: int = 64) -> bytes:
    """Return the first bytes of a regular file, and no bytes for anything else (a pipe would block)."""
    return read_range(path, 0, length) if os.path.isfile(path) else b""


@dataclass(frozen=True)
class LocalFile:
    """The local counterpart of `RemoteFile`."""

    input: Input

    @property
    def size(self) -> int:
        return self.input.bytes or 0

    def read(self, start: int, length: int) -> bytes:
        """Read a range, cut at the end of the file."""
        return read_exactly(self.input.path, start, max(0, min(length, self.size - start)))

    def blocks(self, start: int, end: int) -> Iterator[bytes]:
        """Yield a range in blocks of at most 1 MiB."""
        for position in range(start, end, _BLOCK):
            yield read_exactly(self.input.path, position, min(_BLOCK, end - position))
