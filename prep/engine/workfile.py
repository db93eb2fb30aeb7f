"""A file being written under its work name, hashed as it grows."""

import contextlib
import hashlib
import logging
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from prep.core.untrusted import printable
from prep.engine.manifest import FileEntry, Hash

log = logging.getLogger(__name__)

_BLOCK = 4 << 20
_WORTH_A_THREAD = 256 << 10
_HASHES_AHEAD = 2
_WRITES_AHEAD = 16
_WRITEBACK = 16 << 20
_SYNC_AHEAD = 128 << 20
_TRAIL = 256 << 20


class WorkFile:
    def __init__(
        self,
        name: str,
        path: Path,
        kept: "Prefix | None" = None,
        new_hash: Callable[[], Hash] = hashlib.sha256,
        writers: int = 1,
    ) -> None:
        self.name = name
        self.path = path
        self._new_hash = new_hash
        self._file = open(path, "r+b" if kept else "w+b", buffering=0)  # noqa: SIM115
        self.size, self._hash = (kept.size, kept.hash) if kept else (0, new_hash())
        self._flushed = self._synced = self.size
        self._syncer = ThreadPoolExecutor(1)
        self._writers, self._has_writers = ThreadPoolExecutor(writers), False
        self._syncing: Future[None] | None = None
        self._hasher, self._hashing = ThreadPoolExecutor(1), deque[Future[None]]()
        if kept:
            self._file.truncate(self.size)
            self._file.seek(self.size)

    def write(self, data: Any) -> None:
        """Append bytes or a contiguous array. The data must not change afterwards: another thread hashes it."""
        view = memoryview(data)
        if not view.nbytes:
            return
        view = view.cast("B")
        if len(view) < _WORTH_A_THREAD and not self._hashing:
            self._hash.update(view)
        else:
            self._catch_up(_HASHES_AHEAD if len(view) >= _WORTH_A_THREAD else _WRITES_AHEAD)
            self._hashing.append(self._hasher.submit(self._hash.update, view))
        self._put(view)
        self._write_back(self._due_for_disk())
        self._sync_ahead()

    def write_later(self, size: int, make: Callable[[], Any]) -> None:
        """Append `size` bytes that another thread makes and writes. The caller only reserves their place."""
        if size < _WORTH_A_THREAD:
            self.write(make())
            return
        self._catch_up(_WRITES_AHEAD)
        start, self._has_writers = self.size, True
        self.size = self._file.seek(start + size)
        written = self._writers.submit(self._write_at, start, size, make, self._due_for_disk())
        self._hashing.append(self._hasher.submit(lambda: self._hash.update(written.result())))
        self._sync_ahead()

    def _write_at(self, start: int, size: int, make: Callable[[], Any], due: range) -> memoryview:
        view, done = memoryview(make()).cast("B"), 0
        assert len(view) == size
        while done < size:
            done += os.pwrite(self._file.fileno(), view[done:], start + done)
        self._write_back(due)
        return view

    def _due_for_disk(self) -> range:
        """Return the bytes to write back now, if enough have been appended since the last time."""
        if self.size - self._flushed < _WRITEBACK:
            return range(0)
        start, self._flushed = max(0, self._flushed - _TRAIL), self.size
        return range(start, self.size)

    def _write_back(self, due: range) -> None:
        """Start writing to disk in the background, so that the last fsync is short."""
        if due and hasattr(os, "posix_fadvise"):
            # This starts the write-back of new pages,
            # and frees the written ones behind them, which are cheaper to fill again than fresh ones.
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), due.start, len(due), os.POSIX_FADV_DONTNEED)

    def _sync_ahead(self) -> None:
        # A disk has a cache of its own, which only a sync empties.
        if self.size - self._synced >= _SYNC_AHEAD and (not self._syncing or self._syncing.done()):
            self._await_sync()
            self._synced, self._syncing = self.size, self._syncer.submit(os.fsync, self._file.fileno())

    def _await_sync(self) -> None:
        """Wait for the background sync and raise its error: the system reports a lost write only once."""
        if self._syncing:
            self._syncing.result()

    def _put(self, view: memoryview) -> None:
        self.size += len(view)
        while view:
            view = view[self._file.write(view) :]

    def rewrite_start(self, data: bytes) -> None:
        """Overwrite the start with a header that is known only now, and hash the file again."""
        self.flush()
        with open(self.path, "r+b") as file:
            file.write(data)
        self._hash = Prefix(self.path, self.size, self._new_hash).hash

    def flush(self) -> None:
        """Wait until all that was appended can be read from `path`."""
        self._catch_up()

    def sha256(self) -> str:
        return self.hash().hexdigest()

    def hash(self) -> Hash:
        self._catch_up()
        return self._hash

    def _catch_up(self, ahead: int = 0) -> None:
        while self._hashing and (len(self._hashing) > ahead or self._hashing[0].done()):
            self._hashing.popleft().result()

    def seal(self, info: dict[str, Any] | None = None) -> FileEntry:
        with contextlib.closing(self):
            if self._has_writers:
                self.flush()
            self._await_sync()
            os.fsync(self._file.fileno())
        # The time is read after the close, when a network file system has settled it.
        return FileEntry(self.name, self.size, self.sha256(), os.stat(self.path).st_mtime_ns, info)

    def close(self) -> None:
        self._writers.shutdown()
        self._syncer.shutdown()
        if self._syncing and (error := self._syncing.exception()) and not self._file.closed:
            # A rerun would read the lost bytes from the page cache, and its own sync would report no error.
            log.warning(
                "%s could not be synced (%s), so a rerun starts it afresh.", printable(self.name), error
            )
            with contextlib.suppress(OSError):
                self.path.unlink()
        self._file.close()
        self._hasher.shutdown()


class Prefix:
    """The first `size` bytes of a file, hashed again. A file that is too short gives another hash."""

    def __init__(self, path: Path, size: int, new_hash: Callable[[], Hash] = hashlib.sha256) -> None:
        self.path, self.size, self.hash = path, size, new_hash()
        with open(path, "rb", buffering=0) as file:
            while size and (block := file.read(min(size, _BLOCK))):
                self.hash.update(block)
                size -= len(block)


class ScratchFile(WorkFile):
    """A file that is read back once and deleted, and so is neither hashed nor synced.

    Its writer must store checksums, since a power cut can damage it without changing its time.
    """

    def write(self, data: Any) -> None:
        view = memoryview(data)
        self._put(view.cast("B") if view.nbytes else memoryview(b""))

    def seal(self, info: dict[str, Any] | None = None) -> FileEntry:
        self.close()
        return FileEntry(self.name, self.size, "", os.stat(self.path).st_mtime_ns, info)
