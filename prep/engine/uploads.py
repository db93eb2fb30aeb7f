"""The stage of a job whose `out` is a URL: it uploads what is written, large files while they grow."""

import contextlib
import functools
import itertools
import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

from prep.engine.locks import folder_lock
from prep.engine.manifest import WORK, FileEntry, Hash
from prep.engine.output import REQUEST, StagedOutput, matches
from prep.engine.stage import Stage, work_stem
from prep.engine.workfile import Prefix, WorkFile

T = TypeVar("T")

JOURNAL_SECONDS = 2.0
JOURNAL_BYTES = 1 << 20
AT_ONCE = 8
WAITING_BYTES = 256 << 20
FIRST_SIZE = 64 << 20
_OF_ONE_SIZE = 2000
"""S3 joins 10,000 parts at most, so the size doubles after this many."""


class Uploads:
    """Runs uploads in the background, and holds the writer back while too much is waiting."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running: list[tuple[str, int]] = []
        self._error: Exception | None = None

    def start(self, name: str, size: int, upload: Callable[[], None]) -> None:
        """Begin to upload `size` bytes of the file `name`, once there is room. Raise an earlier upload's error."""

        def run() -> None:
            try:
                upload()
            except Exception as error:
                self._error = self._error or error
            finally:
                with self._changed:
                    self._running.remove((name, size))
                    self._changed.notify_all()

        with self._changed:
            self._until(
                lambda: len(self._running) < AT_ONCE and sum(n for _, n in self._running) < WAITING_BYTES
            )
            self._running.append((name, size))
        # A daemon, so that Ctrl-C does not wait for gigabytes to be sent.
        threading.Thread(target=run, daemon=True).start()

    def wait(self, name: str | None = None) -> None:
        """Wait for the uploads of one file, or of all. Raise the error of any that failed."""
        with self._changed:
            self._until(lambda: not any(name in (None, each) for each, _ in self._running))

    def _until(self, condition: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self._error or condition())
        if self._error:
            raise self._error


def span(number: int) -> range:
    """Return the bytes of a file that a part holds."""
    doublings, rest = divmod(number, _OF_ONE_SIZE)
    size = FIRST_SIZE << doublings
    start = (size - FIRST_SIZE) * _OF_ONE_SIZE + rest * size
    return range(start, start + size)


def count_for(size: int) -> int:
    return next(number for number in itertools.count() if span(number).start >= size)


class Multipart:
    """The uploaded parts of one large file, which the store joins at the end.

    No two processes write one object, and another's is trusted once hashed.
    """

    def __init__(self, output: StagedOutput, stem: Path, process: str) -> None:
        self._output, self._prefix, self._process = output, f"{output.name_of(stem)}.part-", process
        self.names: dict[int, str] = {}

    def find_earlier(self) -> None:
        """Take for each number the whole part that the latest attempt uploaded."""
        for name in self._output.starting_with(self._prefix):
            number = int(name.removeprefix(self._prefix).partition("@")[0])
            if self._output.has_uploaded(self._output.folder / name, len(span(number))):
                self.names[number] = name

    def read(self, number: int) -> bytes:
        return self._output.store.read(self.names[number])

    def write(self, number: int, content: bytes) -> None:
        self._output.write(name := f"{self._prefix}{number}@{self._process}", content)
        self.names[number] = name

    def send(self, number: int, local: Path) -> None:
        """Upload a part from the local file, and leave a hole there."""
        where = span(number)
        with open(local, "r+b") as file:
            file.seek(where.start)
            self.write(number, file.read(len(where)))
            # Where holes cannot be made, or the part is the short last one, the space is freed with the file.
            with (
                contextlib.suppress(OSError, ValueError, AttributeError),
                mmap.mmap(file.fileno(), len(where), offset=where.start) as mapped,
            ):
                mapped.madvise(mmap.MADV_REMOVE)

    def join(self, count: int, path: Path) -> None:
        self._output.join([self.names[number] for number in range(count)], self._output.name_of(path))

    def blocks(self, local: Path, size: int, uploaded: Collection[int]) -> Iterator[bytes]:
        """Yield the first `size` bytes of a file, of which these parts are in the store and the rest is local."""
        with open(local, "rb") as file:
            for number in range(count_for(size)):
                start = file.seek(span(number).start)
                yield (
                    self.read(number)
                    if number in uploaded
                    else file.read(min(size, span(number).stop) - start)
                )

    def restore(self, local: Path, size: int, new_hash: Callable[[], Hash]) -> "UploadedPrefix | None":
        """Make a local file ready to be continued at `size`, and hash it. Return None if a part is lost."""
        held, last = local.stat().st_size if local.exists() else 0, count_for(size) - 1
        if not all(n in self.names or held >= min(size, span(n).stop) for n in range(last + 1)):
            return None
        local.touch()
        if last in self.names:
            with open(local, "r+b") as file:
                file.seek(span(last).start)
                file.write(self.read(last))
        prefix = UploadedPrefix(local, 0, new_hash)
        prefix.size, prefix.uploaded = size, {n: name for n, name in self.names.items() if n < last}
        for block in self.blocks(local, size, prefix.uploaded):
            prefix.hash.update(block)
        return prefix


class UploadedPrefix(Prefix):
    uploaded: dict[int, str]
    """The parts that were hashed from the store."""


class MultipartFile(WorkFile):
    """A work file whose full parts are uploaded. Its local copy has holes, and must never be read as a whole."""

    def __init__(
        self,
        parts: Multipart,
        start_upload: Callable[[int, Callable[[], None]], None],
        wait_for_uploads: Callable[[], None],
        name: str,
        path: Path,
        kept: Prefix | None,
        *more: Any,
    ) -> None:
        super().__init__(name, path, kept, *more)
        self._parts, self._start_upload, self._wait_for_uploads = parts, start_upload, wait_for_uploads
        self._verified = kept.uploaded if isinstance(kept, UploadedPrefix) else {}
        parts.names.update(self._verified)
        self._next = 0

    @property
    def is_in_parts(self) -> bool:
        return self.size > FIRST_SIZE

    def join(self) -> None:
        """Upload the rest of a sealed file, have the store join its parts, and delete the local copy."""
        self._send(count_for(self.size))
        self._wait_for_uploads()
        self._parts.join(self._next, self.path)
        os.unlink(self.path)

    def rewrite_start(self, data: bytes) -> None:
        if not self.is_in_parts:
            return super().rewrite_start(data)
        self._send(count_for(self.size) - 1)
        self._wait_for_uploads()
        self._parts.write(0, data + self._parts.read(0)[len(data) :])
        self._hash = self._new_hash()
        for block in self._parts.blocks(self.path, self.size, range(self._next)):
            self._hash.update(block)
        return None

    def _sync_ahead(self) -> None:
        super()._sync_ahead()
        if self.size > span(self._next).stop:
            self._send(count_for(self.size) - 1)

    def _send(self, count: int) -> None:
        self.flush()
        for number in range(self._next, count):
            if number not in self._verified:
                self._start_upload(len(span(number)), functools.partial(self._parts.send, number, self.path))
        self._next = max(self._next, count)


class UploadingStage(Stage):
    """Uploads each output when it is kept, and deletes the local copy."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert self.job.staged
        self._output, self._uploads = self.job.staged, Uploads()
        self._outputs = set(self.target.files)
        self._read_by_task: set[Path] = set()
        self._deleting = threading.Lock()
        self._sending_journal, self._journal_due = threading.Lock(), 0.0
        self._unpublished: set[str] = set()
        self._uploaded, self._recorded = deque[tuple[Path, FileEntry]](), deque[tuple[Path, FileEntry]]()
        """An additive artifact's files that wait for the journal's next upload, and then for their names."""
        # This also finds a wrong bucket or a missing permission before any work is done.
        self._output.upload_record(self.folder / REQUEST)

    def refresh(self) -> None:
        self._wait_for_all()
        with folder_lock(self.job.out):
            self._output.refresh()
        super().refresh()

    def create(self, name: str) -> WorkFile:
        self._wait_for(name)  # an earlier file of that name has the same work path
        return super().create(name)

    def finished(self, name: str) -> FileEntry | None:
        entry, work = self._files.get(name, (None, None))
        if entry and work and name not in self._checked and self._is_uploaded(entry, work):
            self._checked.add(name)
        return super().finished(name)

    def path_of(self, name: str) -> Path:
        """Return where a finished file can be read, after downloading it if it is no longer here."""
        if self.target.additive:
            self._wait_for(name)
        with self._deleting:
            self._read_by_task.add(path := super().path_of(name))
        if not path.exists():
            self._output.download(path)
        return path

    def read(self, name: str, start: int, length: int) -> bytes:
        self._wait_for(name)
        if self._output.has_uploaded(path := super().path_of(name), self._files[name][0].bytes):
            return self._output.store.read(self._output.name_of(path), start, start + length)
        return super().read(name, start, length)

    def find_prefix(self, name: str, size: int, sha256: str) -> Prefix | None:
        parts, local = self._parts(name), list(self.folder.glob(f"{work_stem(name)}@*"))
        parts.find_earlier()
        if size and 0 in parts.names:
            longest = max(local, key=lambda path: path.stat().st_size, default=self._work_path(name))
            prefix = parts.restore(longest, size, self._hash_for(name))
            if prefix and prefix.hash.hexdigest() == sha256:
                return prefix
        # A file that was open at the last checkpoint may have been finished and uploaded since.
        if self.finished(name):
            self.path_of(name)
        return super().find_prefix(name, size, sha256)

    def flush(self) -> None:
        self._wait_for_all()
        self._send_journal()

    def receive(self, entry: FileEntry, work: str) -> None:
        self._output.note_upload(self.folder / work, entry.bytes)
        super().receive(entry, work)

    def discard(self, name: str) -> None:
        if work := self._files.get(name, (None, None))[1]:
            self._uploads.wait(name)
            self._output.delete(self._output.name_of(self.folder / work))
        super().discard(name)

    def share(self) -> dict[str, tuple[FileEntry, str | None]]:
        self._wait_for_all()
        for entry, work in (files := super().share()).values():
            if work and not self._is_uploaded(entry, work):
                self._start(
                    entry.path, entry.bytes, functools.partial(self._output.upload, self.folder / work)
                )
        self._wait_for_all()
        return files

    def save_if_due(self) -> None:
        if time.monotonic() >= self._journal_due:
            self._send_journal()

    def close(self) -> None:
        super().close()
        for path in self._read_by_task:
            with contextlib.suppress(OSError):
                if not path.is_relative_to(self.folder):
                    path.unlink()

    def _is_uploaded(self, entry: FileEntry, work: str) -> bool:
        # Without a `Path`, since a cluster's driver asks this of every file before every phase.
        return self._output.has_size(f"{WORK}/{self.target.name}/{work}", entry.bytes)

    def _wait_for(self, name: str) -> None:
        self._uploads.wait(name)
        if name in self._unpublished:
            self._wait_for_all()

    def _wait_for_all(self) -> None:
        self._uploads.wait()
        if self._unpublished:
            self._send_journal()
            for _ in range(AT_ONCE):
                self._uploads.start("", 0, self._publish_recorded)
            self._uploads.wait()

    def _is_output(self, name: str) -> bool:
        """Tell outputs from a task's intermediate files. An output that was not foreseen goes at the commit."""
        return name in self._outputs or any(matches(name, each) for each in self.target.patterns)

    def _parts(self, name: str) -> Multipart:
        return Multipart(self._output, self.folder / work_stem(name), self.process)

    def _file_type(self, name: str) -> Callable[..., WorkFile]:
        if not (self._output.store.can_join and self._is_output(name)):
            return WorkFile
        start, wait = functools.partial(self._start, name), functools.partial(self._uploads.wait, name)
        return functools.partial(MultipartFile, self._parts(name), start, wait)

    def _is_stored(self, file: WorkFile) -> bool:
        # A file with holes is joined before it is recorded, or a later attempt would take it for finished.
        if not (isinstance(file, MultipartFile) and file.is_in_parts):
            return False
        file.join()
        return True

    def _hold(self, entry: FileEntry, work: str, is_stored: bool) -> None:
        super()._hold(entry, work, is_stored)
        if self._is_output(entry.path) and not is_stored:
            self._start(entry.path, entry.bytes, lambda: self._upload(self.folder / work))

    def _is_taken(self, name: str) -> bool:
        return bool(self._output.stat(name))

    def _place(self, entry: FileEntry, work: str, is_stored: bool) -> None:
        def upload() -> None:
            if not is_stored:
                self._upload(self.folder / work)
            self._uploaded.append((self.folder / work, entry))

        self._unpublished.add(entry.path)
        self._start(entry.path, entry.bytes, upload)

    def _publish_recorded(self) -> None:
        """Rename the files whose records are in the store. Without one, another machine would refuse a file."""
        for path, entry in _drained(self._recorded):
            self._output.move(self._output.name_of(path), entry.path)
            self._note(self._output.versioned(entry), None)
            self._unpublished.discard(entry.path)

    def _start(self, name: str, size: int, upload: Callable[[], None]) -> None:
        def run() -> None:
            upload()
            self.save_if_due()
            self._publish_recorded()

        self._uploads.start(name, size, run)

    def _upload(self, path: Path) -> None:
        self._output.upload(path)
        with self._deleting:
            if path not in self._read_by_task:
                path.unlink(missing_ok=True)

    def _send_journal(self) -> None:
        """Upload this process's journal, so that another machine can resume."""
        with self._sending_journal:
            path, waiting = self._journal.paths[-1], list(_drained(self._uploaded))
            if path.exists() and not self._output.has_uploaded(path, size := path.stat().st_size):
                if size > JOURNAL_BYTES:  # an object cannot be appended to, so it is sent whole each time
                    self._journal.start_another_file()
                self._output.upload_record(path)
                self._journal_due = time.monotonic() + JOURNAL_SECONDS
            self._recorded.extend(waiting)


def _drained(queue: deque[T]) -> Iterator[T]:
    """Take items from a queue that other threads also use, until it is empty."""
    with contextlib.suppress(IndexError):
        while True:
            yield queue.popleft()
