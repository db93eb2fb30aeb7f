"""One version of a file, local or remote: what identifies it, and reading it in ranges or through a handle."""

from __future__ import annotations

import contextlib
import io
import os
import re
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Protocol, cast

from prep.core.errors import InputError, InputUnavailable
from prep.core.secrets import redact
from prep.core.untrusted import some
from prep.stores.retry import Backoff, Call, Scope, Transient

_BLOCK = 1 << 20
_MOST_KEPT_OPEN = 32
_this_thread = threading.local()
_FIRST_STEP = 256 << 10
_STEP = 4 << 20
_STEPS_AHEAD = 3
_STEPS_KEPT = 16

CHANGED = "it changed while it was being read. Run again once nothing is writing to it"
NO_RANGES = " (no ranges)"
"""Appended to the version of a file served without ranges, because it is divided into other units."""


@dataclass(frozen=True, slots=True)
class Input:
    """Something that a job reads, with what tells whether it is still the same."""

    path: str
    """An absolute path, a URL, or a hub id."""
    role: str = "data"
    """`data`, `tokenizer`, `model`, `hub` for a repository, or `artifact` for another manifest."""
    bytes: int | None = None
    mtime_ns: int | None = None
    """Set for local files alone."""
    version: str | None = None
    """A hub commit, an ETag or a hash of the content."""

    @classmethod
    def of_file(cls, path: str | Path, role: str = "data") -> Input:
        try:
            status = os.stat(path)
        except OSError as error:
            refuse_url(path)
            raise InputUnavailable(f"Cannot read {path}: {error.strerror}.") from None
        return cls(os.path.abspath(path), role, status.st_size, status.st_mtime_ns)

    def changed(self) -> bool:
        """Tell whether a local file's size or time has changed since it was listed."""
        try:
            return self.mtime_ns is not None and Input.of_file(self.path, self.role) != replace(
                self, version=None
            )
        except InputUnavailable:
            return True

    def to_json(self) -> dict[str, Any]:
        entry = {name: getattr(self, name) for name in self.__slots__} | {"path": redact(self.path)}
        if self.version:
            del entry["mtime_ns"]  # the time then serves only to notice a change during the run
        return {name: value for name, value in entry.items() if value is not None}


def check_unchanged(inputs: Iterable[Input]) -> None:
    if changed := [entry.path for entry in inputs if entry.changed()]:
        raise InputError(
            f"An input changed or vanished while it was being read: {some(changed)}.\n"
            "Run again when it has settled."
        )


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


@dataclass(frozen=True, slots=True)
class LocalFile:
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

    def open(self) -> BinaryIO:
        return open(self.input.path, "rb")


class Transport(Protocol):
    """One way to read remote files, such as HTTP or fsspec."""

    def blocks(self, file: RemoteFile, start: int, end: int) -> Generator[bytes, None, None]:
        """Make one attempt to read a range of this version of the file. Raise Transient or RemoteError."""


@dataclass(frozen=True, slots=True)
class RemoteFile:
    url: str
    size: int
    version: str | None
    transport: Transport
    ranges: bool = True
    """False where the server can only send the file from its start."""

    @property
    def input(self) -> Input:
        return Input(self.url, "data", self.size, None, self.version)

    def blocks(self, start: int, end: int) -> Generator[bytes, None, None]:
        """Yield a range in blocks, on the caller's thread. A retry continues where the failure occurred."""
        backoff, scope, end = Backoff(self.url), Scope.current(), min(end, self.size)
        while start < end:
            try:
                scope.check()
                for block in self.transport.blocks(self, start, end):
                    start, backoff.faults = start + len(block), 0
                    yield block
                    scope.check()
                if start < end:
                    raise Transient("the connection was dropped")
            except Transient as fault:
                backoff.wait(fault)

    def fetch(self, start: int, length: int) -> Fetch:
        """Start a range request in the background and return immediately."""
        end = min(start + length, self.size)
        return Fetch(start, end, Call(lambda: b"".join(self.blocks(start, end))))

    def read(self, start: int, length: int) -> bytes:
        """Read a range, cut at the end of the file."""
        return self.fetch(start, length).call.result()

    def open(self, prefetched: Sequence[Fetch] = (), ahead: bool = True) -> BinaryIO:
        """Return a seekable handle for one thread, which uses `prefetched` ranges and can read ahead."""
        return cast(BinaryIO, _Handle(self, prefetched, ahead))


File = LocalFile | RemoteFile


@dataclass(frozen=True, slots=True)
class Fetch:
    """A range request that is running or finished."""

    start: int
    end: int
    call: Call[bytes]


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def refuse_url(path: str | Path) -> None:
    """Raise if a missing local path is a URL. `Path` has made one slash of its two, so no mask would find it."""
    if found := re.fullmatch(r"(\w{2,}):/+(.*)", str(path), re.DOTALL):
        shown = redact(f"{found[1]}://{found[2]}")
        raise InputUnavailable(f"{shown} is a URL, and only a local path is read here. Download it first.")


def without_query(url: str) -> str:
    return url.partition("?")[0].partition("#")[0] if is_http(url) else url


class _Handle(io.RawIOBase):
    def __init__(self, file: RemoteFile, prefetched: Sequence[Fetch], ahead: bool) -> None:
        self._file, self._prefetched, self._ahead = file, prefetched, ahead
        self._read_ahead: list[Fetch] = []
        self._position = self._fetched = 0
        self._body: Generator[bytes, None, None] | None = None
        self._body_at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._file.size)[whence])
        return self._position

    def close(self) -> None:
        self._prefetched, self._read_ahead, self._body = (), [], None
        super().close()

    def read(self, size: int | None = -1) -> bytes:
        end = self._file.size if size is None or size < 0 else min(self._file.size, self._position + size)
        parts = []
        while self._position < end:
            fetch = self._fetch_containing(self._position) or self._start_fetch(
                self._position, end - self._position
            )
            if fetch in self._read_ahead:
                self._fetch_ahead(fetch)
            parts.append(fetch.call.result()[self._position - fetch.start : end - fetch.start])
            self._position += len(parts[-1])
            if self._position == fetch.end and fetch in self._read_ahead:
                self._read_ahead.remove(fetch)
        return b"".join(parts)

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _fetch_containing(self, position: int) -> Fetch | None:
        return next((f for f in (*self._prefetched, *self._read_ahead) if f.start <= position < f.end), None)

    def _start_fetch(self, start: int, length: int) -> Fetch:
        # Steps grow, so that reading a header is cheap and a long read takes few requests.
        if self._ahead:
            length = max(length, min(_STEP, max(_FIRST_STEP, self._fetched)))
        fetch = self._file.fetch(start, length) if self._file.ranges else self._next_streamed_block(start)
        self._fetched += fetch.end - fetch.start
        self._read_ahead = [*self._read_ahead[1 - _STEPS_KEPT :], fetch]
        return fetch

    def _fetch_ahead(self, fetch: Fetch) -> None:
        end = fetch.end
        for _ in range(min(_STEPS_AHEAD, self._fetched // (_STEP // 2)) * self._ahead * self._file.ranges):
            if end >= self._file.size or not Scope.current().allows(end - self._position):
                return
            end = (self._fetch_containing(end) or self._start_fetch(end, _STEP)).end

    def _next_streamed_block(self, start: int) -> Fetch:
        """Read from a server without ranges, reusing one response while the reads are sequential."""
        if self._body is None or self._body_at != start:
            self._body = self._file.blocks(start, self._file.size)
        call = Call(self._body.__next__)
        self._body_at = start + len(call.result())
        return Fetch(start, self._body_at, call)
