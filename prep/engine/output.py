"""Where a job's files go, and the commit that replaces them in steps that a later run can complete.

The engine always works in a local folder. For an `out` that is a URL this is a staging folder, which holds
copies of the manifests, the locks and the journals, and each file until it is uploaded.
"""

import contextlib
import fnmatch
import functools
import json
import posixpath
import re
import shutil
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from prep.core.threads import grouped, ordered_map
from prep.core.untrusted import slug, stays_inside
from prep.engine.locks import Lease, folder_lock, held_locks
from prep.engine.manifest import OWN_FILE, WORK, FileEntry, Manifest, digest
from prep.stores.files import File
from prep.stores.store import FolderStore, Store, top_level, write_atomic

T = TypeVar("T")

REQUEST = "request.json"
"""In a work folder: says whose work it is."""
# The intent file's name says how far the commit has come: once new files may be in place, nothing is removed again.
_REMOVING, _RENAMING = "commit-removing.json", "commit-renaming.json"
_DELETED_AT_ONCE = 1000
_RECORD = re.compile(rf"{re.escape(WORK)}/[^/]+/({re.escape(REQUEST)}|journal@[\w-]+)")


class OutputFolder:
    """An `out` that is a folder. Names are relative to it, and `work` is the path of an artifact's work folder."""

    url = ""
    _requests_at_once = 1

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.store: Store = FolderStore(folder)

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def stat(self, name: str) -> File | None:
        return self.store.stat(name)

    def listdir(self, folder: str) -> tuple[list[str], list[str]]:
        return self.store.at(folder).listdir()

    def present(self, names: Sequence[str], patterns: Sequence[str]) -> tuple[list[str], set[str]]:
        """List what has one of these names or matches one of these globs, and which of that are folders."""
        folders: set[str] = set()

        @functools.cache  # since a target may name a million files
        def listing(folder: str) -> set[str]:
            files, below = ([posixpath.join(folder, name) for name in each] for each in self.listdir(folder))
            folders.update(below)
            return {*files, *below}

        found = [name for name in names if name in listing(posixpath.dirname(name))]
        for pattern in patterns:
            level = [""]
            for part in pattern.split("/"):
                level = [
                    name for at in level for name in listing(at) if matches(posixpath.basename(name), part)
                ]
            found += sorted(level)
        return list(dict.fromkeys(found)), folders.intersection(found)

    def checked(self, entry: FileEntry) -> FileEntry | None:
        """Return an entry with its published file's present time or version, or None if that is damaged."""
        return entry.matching(self.stat(entry.path))

    def versioned(self, entry: FileEntry) -> FileEntry:
        """Add to a file's entry what is known only once it has its final name."""
        return entry

    def write(self, name: str, content: bytes) -> None:
        self.store.write(name, content)

    def write_manifest(self, manifest: Manifest) -> None:
        for name, content in manifest.serialise():
            write_atomic(self.folder / name, content)
            self.upload_record(self.folder / name)

    def move(self, source: str, name: str) -> None:
        self.store.move(source, name)

    def delete(self, name: str) -> None:
        self.store.delete(name)

    def commit(self, work: Path, remove: Sequence[str], rename: Sequence[tuple[str, FileEntry]]) -> bool:
        """Record the intent, remove files, then give work files their names, each in the order given."""
        if not self._upload_missing([(work / name, entry.bytes) for name, entry in rename]):
            return False
        intent = {"remove": remove, "rename": [[name, entry.to_json()] for name, entry in rename]}
        self.write(self.name_of(work / _REMOVING), json.dumps(intent).encode())
        self.refresh()
        return self.complete_commit(work)

    def commit_pending(self, work: Path) -> bool:
        return any(self.stat(self.name_of(work / name)) for name in (_REMOVING, _RENAMING))

    def complete_commit(self, work: Path) -> bool:
        """Carry out the recorded intent. If its files have been damaged since, drop it and return False."""
        folder = self.name_of(work)
        removing, renaming = f"{folder}/{_REMOVING}", f"{folder}/{_RENAMING}"
        placing = bool(self.stat(renaming))
        try:
            body = json.loads(self.store.read(renaming if placing else removing))
            remove, rename = (
                body["remove"],
                {f"{folder}/{n}": FileEntry(**entry) for n, entry in body["rename"]},
            )
            sound = all(map(stays_inside, [*remove, *rename, *(entry.path for entry in rename.values())]))
        except (ValueError, TypeError, KeyError):
            remove, rename, sound = [], {}, False
        waiting = {name: entry.path for name, entry in rename.items() if self.stat(name)}
        complete = sound and all(
            self._holds(name, entry) if name in waiting else placing and self._holds(entry.path, entry)
            for name, entry in rename.items()
        )
        final_names = [entry.path for entry in rename.values()]
        if complete and not placing:
            self._remove(remove)
            self.move(removing, renaming)
            self.store.sync(folder)
        if complete:
            self._place(list(waiting.items()), set(map(posixpath.dirname, final_names)))
        elif sound and placing:
            self._remove(final_names[::-1])
        self.delete(removing)  # an object store's move may have stopped before it did this
        self.delete(renaming)
        self.refresh()
        return complete

    def _holds(self, name: str, entry: FileEntry) -> bool:
        return entry.matching(self.stat(name)) is not None

    def _remove(self, names: Sequence[str]) -> None:
        self._each(self.delete, [name for name in names if OWN_FILE.fullmatch(name)])
        self._each(self.delete, names)
        folders = sorted(set(map(posixpath.dirname, names)), reverse=True)
        self.store.sync(*folders)
        self.store.remove_empty_folders(*filter(None, folders))

    def _place(self, moves: Sequence[tuple[str, str]], folders: set[str]) -> None:
        # The file that scripts test for comes after its companions, and the manifest last.
        together = max(0, sum(not OWN_FILE.fullmatch(name) for _, name in moves) - 1)
        self._each(lambda move: self.move(*move), moves[:together])
        for move in moves[together:]:
            if move == moves[-1]:  # the manifest must not reach the disk before the files that it lists
                self.store.sync(*folders)
            self.move(*move)
        self.store.sync("")

    def _each(self, function: Callable[[T], None], items: Sequence[T]) -> None:
        for _ in ordered_map(function, items, self._requests_at_once):
            pass

    # The rest keeps a staging folder and its store in step. A plain folder is both.

    def catch_up(self) -> None:
        """Fetch the manifests and the unfinished work, before a job is planned."""

    def writing(self) -> contextlib.AbstractContextManager[None]:
        """Keep other machines out, and catch up with what they did. Enter and leave under the folder lock."""
        return contextlib.nullcontext()

    def refresh(self) -> None:
        """See what other processes have published."""

    def upload_record(self, path: Path) -> None:
        """Upload a small file that may be growing."""

    def clear(self, work: Path, published: Container[str]) -> None:
        """Delete the uploaded part of a work folder, and the uploads that killed processes left open."""

    def _upload_missing(self, sizes: Sequence[tuple[Path, int]]) -> bool:
        """Upload the work files that the store lacks. Return False if one is lost."""
        return True


class StagedOutput(OutputFolder):
    """An `out` that is a URL. It keeps a listing of the store, and checks the lease before every change."""

    _requests_at_once = 32

    def __init__(self, store: Store, staging: Path) -> None:
        """`staging` may serve many URLs, each of which gets a folder of its own."""
        self.store, self.url = store, str(store)
        self.folder = staging / f"{slug(self.url.rpartition('/')[2])}-{digest(self.url)[:12]}"
        self._lease = Lease(store, self.folder)
        self._listed: dict[str, File | int] = {}
        """Of a file that this process has uploaded since the listing, only the size."""

    def stat(self, name: str) -> File | None:
        found = self._listed.get(name)
        return self.store.stat(name) if isinstance(found, int) else found

    def listdir(self, folder: str) -> tuple[list[str], list[str]]:
        prefix = posixpath.join(folder, "")
        return top_level(name.removeprefix(prefix) for name in self.starting_with(prefix))

    def starting_with(self, prefix: str) -> list[str]:
        return sorted(name for name in list(self._listed) if name.startswith(prefix))

    def has_uploaded(self, path: Path, size: int) -> bool:
        return self.has_size(self.name_of(path), size)

    def has_size(self, name: str, size: int) -> bool:
        found = self._listed.get(name)
        return getattr(found, "size", found) == size

    def note_upload(self, path: Path, size: int) -> None:
        """Count a work file as uploaded, which another process has sent."""
        self._listed[self.name_of(path)] = size

    def planned_from(self) -> tuple[dict[str, File | int], dict[str, bytes]]:
        """Return what a plan may read of `out`: the listing without work files, the manifests and the requests."""
        records = [*self.folder.glob("*.prep.*"), *self.folder.glob(f"{WORK}/*/{REQUEST}")]
        listed = {name: file for name, file in self._listed.items() if not name.startswith(f"{WORK}/")}
        return listed, {self.name_of(path): path.read_bytes() for path in records}

    def restore(self, listed: dict[str, File | int], records: dict[str, bytes]) -> None:
        """Take `planned_from` of another machine, in place of `catch_up`."""
        self._listed = listed
        for name, content in records.items():
            FolderStore(self.folder).write(name, content)

    def versioned(self, entry: FileEntry) -> FileEntry:
        return entry.stamped(self.stat(entry.path) or self.store.file(entry.path))

    def write(self, name: str, content: bytes) -> None:
        self._lease.check()
        self.store.write(name, content)
        self._listed[name] = len(content)

    def upload(self, path: Path) -> None:
        self._lease.check()
        self.store.upload(name := self.name_of(path), path)
        self._listed[name] = path.stat().st_size

    def join(self, parts: Sequence[str], name: str) -> None:
        self._lease.check()
        self.store.join(parts, name)
        self._listed[name] = self.store.file(name)

    def move(self, source: str, name: str) -> None:
        self.delete(name)
        self._lease.check()
        self.store.move(source, name)
        self._listed[name] = self.store.file(name)
        self._listed.pop(source, None)

    def delete(self, name: str) -> None:
        if name in self._listed:
            self._lease.check()
            self.store.delete(name)
            self._listed.pop(name, None)

    def download(self, path: Path) -> None:
        file = self.store.file(self.name_of(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, file.blocks(0, file.size))

    def catch_up(self) -> None:
        with folder_lock(self.folder):
            self.refresh()
            self._fetch_journals()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._lease.held() as is_new:
            self.refresh()
            if is_new:
                self._fetch_journals()
            yield

    def refresh(self) -> None:
        self._listed = dict(self.store.files())
        for path in self.folder.glob("*.prep.*"):
            if path.name not in self._listed:
                path.unlink(missing_ok=True)
        for name in filter(OWN_FILE.fullmatch, list(self._listed)):
            self._download_record(name)

    def upload_record(self, path: Path) -> None:
        self.write(self.name_of(path), path.read_bytes())

    def clear(self, work: Path, published: Container[str]) -> None:
        folder = f"{self.name_of(work)}/"
        self.store.abort_uploads(lambda name: name.startswith(folder) or name in published)
        for names in grouped(self.starting_with(folder), lambda name: 1, _DELETED_AT_ONCE):
            self._lease.check()
            self.store.delete_all(names)
            for name in names:
                self._listed.pop(name, None)
        self.store.remove_empty_folders(self.name_of(work))

    def _upload_missing(self, sizes: Sequence[tuple[Path, int]]) -> bool:
        missing = [path for path, size in sizes if not self.has_uploaded(path, size)]
        if none_lost := all(path.exists() for path in missing):
            self._each(self.upload, missing)
        return none_lost

    def _holds(self, name: str, entry: FileEntry) -> bool:
        # Only one process ever writes a work object, so its size will do, and nothing is downloaded.
        return self.has_uploaded(self.folder / name, entry.bytes)

    def _fetch_journals(self) -> None:
        """Make the staging folder's unfinished work that of the store, which another machine may have changed."""
        for request in self.folder.glob(f"{WORK}/*/{REQUEST}"):
            name = self.name_of(request)
            stale = name not in self._listed or self.store.read_if_present(name) != request.read_bytes()
            if stale and not held_locks(request.parent):
                shutil.rmtree(request.parent)
        for name in filter(_RECORD.fullmatch, list(self._listed)):
            if stays_inside(name) and not (self.folder / name).exists():
                self._download_record(name)

    def _download_record(self, name: str) -> None:
        """Download a small object that a running job may have rewritten or deleted since the listing."""
        if (content := self.store.read_if_present(name)) is not None:
            FolderStore(self.folder).write(name, content)


class FileChecks:
    """Remembers the result of checking each published file, so that a run checks it once."""

    def __init__(self, output: OutputFolder) -> None:
        self._output = output
        self._results: dict[str, tuple[FileEntry, FileEntry | None]] = {}

    def checked(self, entry: FileEntry) -> FileEntry | None:
        # Whoever replaces a file records another entry, which is then checked anew.
        known = self._results.get(entry.path)
        if known is None or known[0] != entry:
            known = self._results[entry.path] = entry, self._output.checked(entry)
        return known[1]

    def forget_failures(self) -> None:
        """Check failed files again: a rank records a file just before it renames it into place."""
        self._results = {name: known for name, known in self._results.items() if known[1]}


def matches(name: str, pattern: str) -> bool:
    """Match a name against a glob, in which `*` stays within a folder and leaves out hidden names."""
    names, parts = name.split("/"), pattern.split("/")
    return len(names) == len(parts) and all(
        fnmatch.fnmatchcase(each, part) and (part[:1] == "." or each[:1] != ".")
        for each, part in zip(names, parts, strict=True)
    )
