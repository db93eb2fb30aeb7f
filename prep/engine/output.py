"""An `out` that is a URL. The engine works in a local staging folder, which this class mirrors to the store.

The staging folder holds copies of the manifests, the locks and the journals, and each file until it is uploaded.
"""

import contextlib
import fnmatch
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from prep.core.names import stays_inside
from prep.core.threads import ordered_map
from prep.engine.locks import Lease, held_locks
from prep.engine.manifest import OWN_FILE, WORK, FileEntry, Manifest, hash_like
from prep.stores.store import ObjectStore, StoredObject, write_atomic

T = TypeVar("T")

_REMOVING, _RENAMING = "commit-removing.json", "commit-renaming.json"
_RECORD = re.compile(rf"{re.escape(WORK)}/[^/]+/(request\.json|journal@[\w-]+)")
_REQUESTS_AT_ONCE = 8
_BLOCK = 32 << 20


class RemoteOutput:
    def __init__(self, store: ObjectStore, staging: Path) -> None:
        self.store, self.staging, self.url = store, staging, store.url
        self._objects: dict[str, StoredObject] = {}
        self._lease = Lease(store, staging)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Keep other machines out of the store, and catch up with what they did. Use it under the folder lock."""
        with self._lease.held() as is_new:
            self.refresh()
            if is_new:
                self.fetch_journals()
            yield

    def name_of(self, path: Path) -> str:
        """Return the name in the store of a path in the staging folder."""
        return path.relative_to(self.staging).as_posix()

    def refresh(self) -> None:
        """List the store again, and make the local manifests equal to its own."""
        self._objects = self.store.list()
        for path in self.staging.glob("*.prep.*"):
            if path.name not in self._objects:
                path.unlink(missing_ok=True)
        for name in filter(OWN_FILE.fullmatch, self._objects):
            self._download_record(name)

    def fetch_journals(self) -> None:
        """Make the staging folder's unfinished work that of the store, which another machine may have changed."""
        for request in self.staging.glob(f"{WORK}/*/request.json"):
            name = self.name_of(request)
            stale = name not in self._objects or self.store.read_if_present(name) != request.read_bytes()
            if stale and not held_locks(request.parent):
                shutil.rmtree(request.parent)
        for name in filter(_RECORD.fullmatch, list(self._objects)):
            if stays_inside(name) and not (self.staging / name).exists():
                self._download_record(name)

    def _download_record(self, name: str) -> None:
        """Download a small object that a running job may have rewritten or deleted since the listing."""
        if (content := self.store.read_if_present(name)) is not None:
            (self.staging / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomic(self.staging / name, [content])

    def present(self, names: Iterable[str], patterns: Sequence[str]) -> list[str]:
        """List the objects that have one of these names or match one of these globs."""
        found = [name for name in names if name in self._objects]
        return list(
            dict.fromkeys(found + sorted(matching(list(self._objects), patterns) if patterns else ()))
        )

    def starting_with(self, path: Path) -> list[Path]:
        """List, in order, the uploaded files whose path starts with this one."""
        prefix = self.name_of(path)
        return [
            self.staging / name for name in sorted(n for n in list(self._objects) if n.startswith(prefix))
        ]

    def holds(self, path: Path, size: int) -> bool:
        """Tell whether a file of the staging folder has been uploaded."""
        found = self._objects.get(self.name_of(path))
        return found is not None and found.size == size

    def checked(self, entry: FileEntry) -> FileEntry | None:
        """Return an entry with its object's present version, or None if it is damaged. Hash only if that changed."""
        found = self._objects.get(entry.path)
        if found is None or found.size != entry.bytes:
            return None
        if entry.version is not None and entry.version == found.version:
            return entry
        digest = hash_like(entry.sha256)
        for block in self._blocks(entry.path):
            digest.update(block)
        return self.versioned(entry) if digest.hexdigest() == entry.sha256 else None

    def versioned(self, entry: FileEntry) -> FileEntry:
        return replace(entry, version=self._objects[entry.path].version)

    def upload(self, path: Path) -> None:
        self._lease.check()
        self.store.upload(name := self.name_of(path), path)
        self._objects[name] = StoredObject(path.stat().st_size, None)

    def write(self, path: Path, content: bytes) -> None:
        self._lease.check()
        self.store.write(name := self.name_of(path), content)
        self._objects[name] = StoredObject(len(content), None)

    def join(self, parts: Sequence[Path], path: Path) -> None:
        self._lease.check()
        self.store.join([self.name_of(part) for part in parts], name := self.name_of(path))
        self._objects[name] = self.store.stat(name)

    def upload_record(self, path: Path) -> None:
        """Upload a small file that may be growing."""
        self.write(path, path.read_bytes())

    def upload_manifest(self, manifest: Manifest) -> None:
        for name in manifest.own_names():
            self.upload_record(self.staging / name)

    def download(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, self._blocks(self.name_of(path)))

    def move(self, work: str, name: str) -> None:
        self._lease.check()
        self._delete([name])
        self.store.move(work, name)
        self._objects[name] = self.store.stat(name)
        self._objects.pop(work, None)

    def commit(self, folder: Path, remove: Sequence[str], rename: Sequence[tuple[str, FileEntry]]) -> bool:
        """Like a local commit: record the intent, remove objects, then give the uploaded files their names."""
        missing = [folder / work for work, entry in rename if not self.holds(folder / work, entry.bytes)]
        if not all(path.exists() for path in missing):
            return False
        _in_parallel(self.upload, missing)
        intent = {"remove": remove, "rename": [[work, entry.path, entry.bytes] for work, entry in rename]}
        self.write(folder / _REMOVING, json.dumps(intent).encode())
        self._objects = self.store.list()
        return self.complete_commit(folder)

    def commit_pending(self, folder: Path) -> bool:
        return any(self.name_of(folder / name) in self._objects for name in (_REMOVING, _RENAMING))

    def complete_commit(self, folder: Path) -> bool:
        """Carry out the recorded intent. If its objects have been lost since, drop it and return False."""
        removing, renaming = (self.name_of(folder / name) for name in (_REMOVING, _RENAMING))
        placing = renaming in self._objects
        try:
            body = json.loads(self.store.read(renaming if placing else removing))
            remove, rename = body["remove"], [(self.name_of(folder / w), n, s) for w, n, s in body["rename"]]
            sound = all(map(stays_inside, [*remove, *(name for each in rename for name in each[:2])]))
        except (ValueError, TypeError, KeyError):
            remove, rename, sound = [], [], False
        waiting = [(work, name) for work, name, size in rename if self.holds(self.staging / work, size)]
        placed = [name for work, name, size in rename if placing and self.holds(self.staging / name, size)]
        complete = sound and len({name for _, name in waiting}.union(placed)) == len(rename)
        if complete:
            if not placing:
                self._delete([name for name in remove if OWN_FILE.fullmatch(name)])
                self._delete(remove)
                self.move(removing, renaming)
            # The file that scripts test for comes after its companions, and the manifest last.
            together = max(0, sum(not OWN_FILE.fullmatch(name) for _, name in waiting) - 1)
            _in_parallel(lambda each: self.move(*each), waiting[:together])
            for work, name in waiting[together:]:
                self.move(work, name)
        elif sound:
            self._delete(placed)
        self._delete([removing])
        self._delete([renaming])
        self.refresh()
        return complete

    def clear(self, folder: Path) -> None:
        """Delete the uploaded part of a work folder."""
        prefix = self.name_of(folder) + "/"
        self._delete([name for name in self._objects if name.startswith(prefix)])
        self.store.remove_empty_folders(prefix)

    def _delete(self, names: Sequence[str]) -> None:
        def delete(name: str) -> None:
            self._lease.check()
            self.store.delete(name)
            self._objects.pop(name, None)

        _in_parallel(delete, [name for name in names if name in self._objects])

    def _blocks(self, name: str) -> Iterator[bytes]:
        size = self._objects[name].size
        return (self.store.read(name, at, min(size, at + _BLOCK)) for at in range(0, size, _BLOCK))


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """List the names that match one of the globs, in which `*` stays within a folder."""
    parts = [pattern.split("/") for pattern in patterns]

    def matches(name: list[str], pattern: list[str]) -> bool:
        return len(name) == len(pattern) and all(map(fnmatch.fnmatchcase, name, pattern))

    return [name for name in names if any(matches(name.split("/"), each) for each in parts)]


def _in_parallel(function: Callable[[T], None], items: Sequence[T]) -> None:
    for _ in ordered_map(function, items, _REQUESTS_AT_ONCE):
        pass
