"""A remote file that can be read in byte ranges or through a seekable handle, whatever its transport."""

from __future__ import annotations

import io
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import BinaryIO, Protocol, cast

from prep.engine.inputs import Input
from prep.stores.calls import Call, Scope
from prep.stores.retry import Backoff, Transient

_FIRST_STEP = 256 << 10
_STEP = 4 << 20
_STEPS_AHEAD = 3
_STEPS_KEPT = 16

CHANGED = "it changed while it was being read. Run again once nothing is writing to it"
NO_RANGES = " (no ranges)"
"""Appended to the version of a file served without ranges, because it is split into different pieces."""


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


@dataclass(frozen=True, slots=True)
class Fetch:
    """A range request that is running or finished."""

    start: int
    end: int
    call: Call[bytes]


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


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
