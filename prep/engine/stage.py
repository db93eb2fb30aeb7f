"""The stage, `out/.prep/<artifact>/`, where a task writes its files and finds the work of earlier attempts."""

import contextlib
import hashlib
import os
import threading
import time
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from prep.core.errors import Damaged, OutputError
from prep.core.untrusted import printable, stays_inside
from prep.engine.decide import other_artifact_error, unknown_files_error
from prep.engine.job import Job, Target, Watch
from prep.engine.journal import Journal, Record, read_journals
from prep.engine.manifest import BlockHash, FileEntry, Hash, Manifest, digest, hash_like
from prep.engine.output import FileChecks
from prep.engine.workfile import Prefix, ScratchFile, WorkFile

if TYPE_CHECKING:
    from prep.core.processes import Pool

T = TypeVar("T")

RANGES = ".ranges/"
"""Begins the names of the ranges that a large file is joined from."""


class Stage:
    """The only way for a task to write. Threads may share it."""

    def __init__(
        self,
        job: Job,
        target: Target,
        previous: Manifest | None = None,
        files_to_remove: Collection[str] = (),
        remove_old_files: Callable[[], None] | None = None,
        checks: FileChecks | None = None,
    ) -> None:
        self.job, self.target = job, target
        self._checks = checks or FileChecks(job.output)
        self.watch = Watch(target.inputs)
        self.previous = previous
        """The finished artifact of this same request, if it is being repaired or extended."""
        self.files_to_remove = frozenset(files_to_remove)
        """Files of a superseded artifact. They are removed when this one is published, so they cannot be adopted."""
        self._remove_old_files, self._first_publication = remove_old_files, threading.Lock()
        self.kept_bytes = 0
        self._block_hashers = ThreadPoolExecutor(job.workers)
        self.stopping = threading.Event()
        """Set when the job is ending, so that a long unit can return early by raising."""
        self.unit_files: list[FileEntry] = []
        """In `Plan.finish`: the files of all units, in their order."""
        self.unit_results: dict[str, Any] = {}
        """In `Plan.finish`: what each unit returned, by its key, in order."""
        # A repaired file keeps its kind of hash, by which later artifacts know it.
        self._previous_hashes = {entry.path: entry.sha256 for entry in (previous.files if previous else ())}
        self.announced: dict[str, str] = {}
        self._earlier_parts = -1, ""
        self._this_thread = threading.local()
        self.expected_hashes: dict[str, str] = {}
        self._reasons: Sequence[str] = ()
        self._replaceable: set[str] = set()
        self._marked_for_removal: list[str] = []
        self.folder = job.work_folder(target.name)
        self.process = process_name()
        self._journal = Journal(self.folder, self.process)
        self._open: weakref.WeakSet[WorkFile] = weakref.WeakSet()
        self._checked: set[str] = set()
        # A file's work name, or None once it lies under its final name.
        self._files: dict[str, tuple[FileEntry, str | None]] = {
            entry.path: (entry, None) for entry in (previous.files if previous else ())
        }
        self._records, self._file_names = defaultdict[str, list[Record]](list), list[str]()
        self._reading_journals = threading.Lock()
        self._journal_offsets: dict[str, int] = {}
        self._pools: dict[object, Pool[Any]] = {}
        self._closing = contextlib.ExitStack()
        self.catch_up()

    def refresh(self) -> None:
        """Take in what other processes have done since the stage was opened."""
        self._checks.forget_failures()
        self.catch_up()

    def replace_previous(self, previous: Manifest) -> None:
        """Take the finished artifact's files from another reading of its manifest, where no journal has them."""
        self.previous, newer = previous, self._checked.union(self._file_names)
        self._files |= {entry.path: (entry, None) for entry in previous.files if entry.path not in newer}

    def catch_up(self) -> None:
        """Read the journals' new records."""
        with self._reading_journals:
            for record in read_journals(self.folder, self._journal_offsets):
                if record["kind"] != "file":
                    self._records[record["kind"]].append(record)
                    continue
                self._file_names.append(name := record["entry"]["path"])
                if name not in self._checked:
                    self._files[name] = FileEntry(**record["entry"]), record["work"]

    def earlier_parts(self) -> str:
        """Hash the list of the earlier phases' parts. A later part may point into them, and they may be cut anew."""
        if self._earlier_parts[0] != (count := len(self.unit_files)):
            self._earlier_parts = count, digest([[e.path, e.bytes] for e in self.unit_files if not e.sha256])
        return self._earlier_parts[1]

    def recorded_since(self, count: int) -> list[str]:
        """List the files in the journals, after the first `count`."""
        return self._file_names[count:]

    def record(self, kind: str, **content: Any) -> None:
        self._journal.append({"kind": kind, **content})

    def announce(self, kind: str, part: str) -> None:
        """Record a part that a Fold's consumer has made, for those who are still computing its batches."""
        self.record(kind, part=part)
        self.announced[kind] = part

    def records(self, kind: str) -> list[Record]:
        """Return the journal records of one kind, as of the last refresh."""
        return self._records.get(kind, [])

    def record_kinds(self) -> list[str]:
        return list(self._records)

    def create(self, name: str) -> WorkFile:
        getattr(self._this_thread, "created", []).append(name)
        return self._opened(name, None)

    def create_scratch(self, name: str) -> WorkFile:
        return self._opened(name, None, ScratchFile)

    def keep(self, file: WorkFile, info: dict[str, Any] | None = None) -> FileEntry:
        """Sync a complete file and record it. An additive artifact publishes it at once."""
        entry = file.seal(info)
        self._take(entry, file.path.name, self._is_stored(file))
        return entry

    def receive(self, entry: FileEntry, work: str) -> None:
        """Keep a file that a cluster's worker has stored under a work name."""
        self._replaceable.update([entry.path] if entry.path in self._files else [])
        self._take(entry, work, is_stored=True)

    def _take(self, entry: FileEntry, work: str, is_stored: bool) -> None:
        self.kept_bytes += entry.bytes
        if self.expected_hashes.get(entry.path, entry.sha256) != entry.sha256:
            raise other_artifact_error(self.job, self.target.manifest_path(self.job.out), self._reasons)
        if not self.target.additive or not entry.sha256:
            self._hold(entry, work, is_stored)
            return
        self._before_publishing()
        may_replace = self.job.force or entry.path in self._replaceable
        if not may_replace and self._is_taken(entry.path) and self.job.output.checked(entry) is None:
            raise unknown_files_error(self.job, [entry.path])
        # The record comes first: a published file without one would be taken for the user's.
        self._note(entry, None)
        self._place(entry, work, is_stored)

    def _is_stored(self, file: WorkFile) -> bool:
        """Tell whether a sealed file is in the store, or still needs an upload."""
        return True

    def _hold(self, entry: FileEntry, work: str, is_stored: bool) -> None:
        """Keep a finished file in the work folder until the commit."""
        self._note(entry, work)

    def _is_taken(self, name: str) -> bool:
        return os.path.lexists(self.job.out / name)

    def _place(self, entry: FileEntry, work: str, is_stored: bool) -> None:
        """Give a finished file its final name."""
        self.job.output.move(self.job.output.name_of(self.folder / work), entry.path)

    def flush(self) -> None:
        """Wait until every kept file is stored where it belongs. On a local disk they already are."""

    def share(self) -> dict[str, tuple[FileEntry, str | None]]:
        """Put the intact files where other machines can read them, and return them with their work names."""
        return {name: self._files[name] for name in self.recorded() if self.finished(name)}

    def save_if_due(self) -> None:
        """Put the journal where another machine can resume from it, unless that was just done."""

    def hashes_blocks(self, name: str) -> bool | None:
        """Tell which kind of hash a file must have, or return None if either will do."""
        if expected := self.expected_hashes.get(name) or self._previous_hashes.get(name):
            return isinstance(hash_like(expected), BlockHash)
        return self.target.hashes_blocks or name.startswith(RANGES) or None

    def must_reproduce(self, old: Manifest, reasons: Sequence[str]) -> None:
        """Refuse to keep a file that differs from the one of its name in `old`."""
        self.expected_hashes, self._reasons = {entry.path: entry.sha256 for entry in old.files}, reasons

    @contextlib.contextmanager
    def kept_by_this_thread(self) -> Iterator[list[str]]:
        """Collect the names of the files that the calling thread keeps or adopts inside the block."""
        self._this_thread.names = names = list[str]()
        try:
            yield names
        finally:
            del self._this_thread.names

    @contextlib.contextmanager
    def created_by_this_thread(self) -> Iterator[list[str]]:
        """Collect the names of the files that the calling thread creates inside the block."""
        self._this_thread.created = names = list[str]()
        try:
            yield names
        finally:
            del self._this_thread.created

    def mark_for_removal(self, names: Iterable[str]) -> None:
        """Have files in `out` removed before the next one is published. The task has checked that they may go."""
        self._marked_for_removal += names

    def adopt(self, name: str, info: dict[str, Any] | None = None) -> FileEntry:
        """Record a file that is already under its final name, once the task has checked it."""
        self.receive_adopted(entry := FileEntry.of(self.job.out / name, name, info))
        return entry

    def receive_adopted(self, entry: FileEntry) -> None:
        self._before_publishing()
        self._note(entry, None, adopted=True)

    def finished(self, name: str) -> FileEntry | None:
        """Return the file of that name if this or an earlier attempt finished it and it is intact."""
        if (found := self._files.get(name)) is None:
            return None
        entry, work = found
        if name in self._checked:
            return entry
        intact = entry.checked(self.folder, work) if work else self._checks.checked(entry)
        if intact is None:
            return None
        self._files[name] = intact, work
        self._checked.add(name)
        return intact

    def required(self, name: str) -> FileEntry:
        """Return a file that an earlier phase has finished. Raise if it is lost."""
        if (entry := self.finished(name)) is None:
            raise Damaged
        return entry

    def recorded(self) -> list[str]:
        """List all recorded files, intact or not."""
        return list(self._files)

    def published(self) -> list[str]:
        """List the recorded files that are, or were, under their final names."""
        return [name for name, (_, work) in self._files.items() if work is None]

    def bytes_held(self) -> int:
        """Count the artifact's bytes that are already on the disk, staged or published."""
        trusted = {name: (entry, work) for name, (entry, work) in self._files.items() if entry.trusted}
        placed = sum(entry.bytes for entry, work in trusted.values() if work is None)
        with contextlib.suppress(FileNotFoundError):  # a file may vanish meanwhile
            if self.target.adopts and self.target.additive:
                unknown = set(os.listdir(self.job.out)).intersection(self.target.files).difference(trusted)
                placed += sum(os.path.getsize(self.job.out / name) for name in unknown)
            placed += sum(path.stat().st_size for path in self.folder.glob("*@*"))
        return placed

    def path_of(self, name: str) -> Path:
        """Return where a finished file can be read."""
        work = self._files[name][1]
        return self.folder / work if work else self.job.out / name

    def read(self, name: str, start: int, length: int) -> bytes:
        """Read a range of a finished file. Unlike `path_of`, this never downloads all of it."""
        with open(self.path_of(name), "rb") as file:
            file.seek(start)
            return file.read(length)

    def fetch(self, name: str, extent: range) -> None:
        """Say that reads within this range of a finished file follow, so that a worker makes one request."""

    def work_name(self, name: str) -> str:
        """Return the name in the work folder of a finished file that is not published yet."""
        work = self._files[name][1]
        assert work
        return work

    def discard(self, name: str) -> None:
        """Delete a finished work file that is no longer needed."""
        _, work = self._files.pop(name, (None, None))
        self._checked.discard(name)
        if work:
            (self.folder / work).unlink(missing_ok=True)

    def discard_parts(self) -> None:
        """Delete all parts, and the places that point into them. A power cut seldom damages only one."""
        self.catch_up()
        for name in [name for name, (entry, _) in self._files.items() if not entry.sha256]:
            self.discard(name)
        for record in self.records("places"):
            self.discard(record["name"])
            for path in self.folder.glob(f"{work_stem(record['name'])}@*"):
                path.unlink(missing_ok=True)

    def find_prefix(self, name: str, size: int, sha256: str) -> Prefix | None:
        """Find a work file of an earlier attempt that begins with bytes of this size and hash."""
        for path in self.folder.glob(f"{work_stem(name)}@*"):
            if path.stat().st_size < size:
                continue
            if (prefix := Prefix(path, size, self._hash_for(name))).hash.hexdigest() == sha256:
                return prefix
        return None

    def take_over(self, name: str, prefix: Prefix) -> WorkFile:
        """Continue a file after its prefix. Renaming it keeps its earlier writer from publishing it."""
        os.replace(prefix.path, self._work_path(name))
        return self._opened(name, prefix)

    def remove_stale_files(self) -> None:
        """Delete the half-written files of earlier attempts. Call this only in the finishing step."""
        needed = {work for _, work in self._files.values()}
        for path in self.folder.glob("*@*"):
            if not (path.name in needed or path.name.startswith("journal@") or self.process in path.name):
                path.unlink(missing_ok=True)

    def discard_all(self) -> None:
        """Delete all work of a request that has proved impossible, unless other ranks may be using it."""
        if self.job.layout.world_size > 1:
            return
        self.close()
        for path in self.folder.glob("*@*"):
            path.unlink(missing_ok=True)

    def pool(self, build: Callable[[], T]) -> "Pool[T]":
        """Return the processes for work that holds the GIL, as in `stage.pool(load_model).call(score, item)`.

        That runs `score(model, item)`, and each process calls `load_model` once. One function has one pool.
        """
        from prep.core.processes import Pool  # not needed at start-up

        if (pool := self._pools.setdefault(build, new := Pool(build, self.job.workers - 1))) is new:
            self.on_close(pool.close)
        return pool

    def on_close(self, release: Callable[[], None]) -> None:
        """Call `release` once the stage's files are closed."""
        self._closing.callback(release)

    def close(self) -> None:
        with self._closing:
            for file in list(self._open):
                file.close()

    def _opened(
        self, name: str, prefix: Prefix | None, kind: Callable[..., WorkFile] | None = None
    ) -> WorkFile:
        if not stays_inside(name):
            raise OutputError(f"Refusing to write {printable(name)}: it would lie outside {self.job.out}.")
        self._checked.discard(name)
        # Another process's work file stays on record, in case this attempt at it fails.
        if name in self._files and self._files[name][1] in (None, self._work_path(name).name):
            del self._files[name]
            self._replaceable.add(name)
        file = (kind or self._file_type(name))(
            name, self._work_path(name), prefix, self._hash_for(name), self.job.workers
        )
        self._open.add(file)
        return file

    def _file_type(self, name: str) -> Callable[..., WorkFile]:
        return WorkFile

    def _hash_for(self, name: str) -> Callable[[], Hash]:
        return (lambda: BlockHash(self._block_hashers)) if self.hashes_blocks(name) else hashlib.sha256

    def _work_path(self, name: str) -> Path:
        return self.folder / f"{work_stem(name)}@{self.process}"

    def _before_publishing(self) -> None:
        self.watch.check()
        with self._first_publication:
            if self._remove_old_files:
                # A stage without a journal is cleared on failure, and with it the only new file.
                self.record("replacing")
                self._remove_old_files()
                self._remove_old_files = None
            while self._marked_for_removal:
                self.job.output.delete(self._marked_for_removal.pop())

    def _note(self, entry: FileEntry, work: str | None, adopted: bool = False) -> None:
        self.record("file", entry=entry.to_json(), work=work, adopted=adopted)
        self._files[entry.path] = entry, work
        self._checked.add(entry.path)
        getattr(self._this_thread, "names", []).append(entry.path)


@contextlib.contextmanager
def trial_stages(job: Job, targets: Sequence[Target]) -> Iterator[list[Stage]]:
    """Open stages in a temporary folder, for a dry run."""
    import tempfile

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        trial = replace(job, out=Path(folder), staged=None)
        for target in targets:
            trial.work_folder(target.name).mkdir(parents=True)
        yield [stack.enter_context(contextlib.closing(Stage(trial, target))) for target in targets]


def process_name() -> str:
    return f"{time.time_ns():x}-{uuid.uuid4().hex[:8]}"


def work_stem(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:20]
