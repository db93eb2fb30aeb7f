"""`verify`: collects the files under a path, and reads each once for its hash and its format's checks."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from prep.chat.trainers import STATE
from prep.core.errors import InputError, PrepError
from prep.core.progress import Progress
from prep.core.threads import ordered_map, prefetched
from prep.core.untrusted import natural_key, printable
from prep.engine.lineage import owner_of
from prep.engine.manifest import SUFFIX, FileEntry, Manifest, hash_like, manifests_in
from prep.inspection.artifact import existing_path, path_of, unfinished_work, walk
from prep.inspection.format import Findings, Format, FoundFile, InspectionOf, ReadKeys, Span
from prep.inspection.formats import format_of
from prep.inspection.samples import missing_data_files
from prep.inspection.tokens import tokenizer_of
from prep.stores.paths import AnyPath, find_file, location_of

BATCH_BYTES = 1 << 21
_AHEAD = 64
"""Results are small, and one large file must not keep the other workers waiting."""


def verify(
    location: str | None,
    keys: ReadKeys,
    workers: int,
    inspection_of: InspectionOf,
    known_faults: Callable[[Manifest], Sequence[str]],
) -> dict[str, Any]:
    """Check a file, an artifact or a tree, and return the faults and totals as JSON data."""
    root, found, started = existing_path(location), _Inventory(keys, inspection_of), time.monotonic()
    if keys.tokenizer:
        tokenizer_of(keys)  # a mistyped name is one error, not a fault of every file
    found.gather(root)
    if not (found.files or found.artifacts or found.faults):
        work = " Its work is unfinished: run that job again." if found.unfinished else ""
        raise InputError(f"Nothing to verify: {printable(str(root))} has no artifact or known file.{work}")
    owners = [*found.artifacts, *(each.file.manifest for each in found.files)]
    for manifest in {each.path: each for each in owners if each}.values():
        found.faults += [(path_of(manifest), fault) for fault in known_faults(manifest)]
    sizes, stopping = [each.size for each in found.files], threading.Event()
    with Progress("Verifying", sum(sizes)) as progress:
        overlap = workers > 1 and max(sizes, default=0) * workers > sum(sizes)
        scanner = Scanner(progress.advance, stopping, overlap)
        with contextlib.closing(
            ordered_map(scanner.faults, found.checks(), workers, _AHEAD, stopping)
        ) as results:
            found.faults += itertools.chain.from_iterable(results)
    found.faults.sort(key=lambda fault: natural_key(str(fault[0])))
    return {
        "path": str(root),
        "ok": not found.faults,
        "artifacts": len(found.artifacts),
        "files": len(found.files),
        "files_without_manifest": sum(each.file.entry is None for each in found.files),
        "bytes": sum(sizes),
        "seconds": round(time.monotonic() - started, 3),
        "faults": [
            {"path": str(path), "fault": _without_folder(path, fault)} for path, fault in found.faults
        ],
        "unfinished": found.unfinished,
        "notes": list(found.notes),
    }


def _without_folder(path: AnyPath, fault: str) -> str:
    """Remove the file's own path from a fault, which is already listed under that path."""
    fault = fault.removeprefix(f"{path}: ").replace(f"{path} ", "it ", fault.startswith(f"{path} "))
    return fault.replace(f"{path.parent}{os.sep}", "").rstrip(".")


class _Listed(NamedTuple):
    file: FoundFile
    size: int
    format: Format | None


_Check = tuple[_Listed, Callable[[], Findings]]


@dataclass
class _Inventory:
    """The files and artifacts under a path, with the faults and notes found so far."""

    keys: ReadKeys
    inspection_of: InspectionOf
    files: list[_Listed] = field(default_factory=list)
    artifacts: list[Manifest] = field(default_factory=list)
    unfinished: list[dict[str, Any]] = field(default_factory=list)
    faults: list[tuple[AnyPath, str]] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)
    _owned: set[AnyPath] = field(default_factory=set)

    def gather(self, root: AnyPath) -> None:
        """Add a folder tree, a manifest or a single file."""
        if root.is_dir():
            self._gather_tree(root)
        elif root.name.endswith(SUFFIX):
            self._add_artifact(root)
        else:
            self._add(root, *(owner_of(location_of(root)) or ()), named=True)

    def _gather_tree(self, root: AnyPath) -> None:
        # A folder of an artifact, such as its train/, is listed by the manifest above it.
        with contextlib.suppress(InputError, OSError):
            for above in manifests_in(location_of(root.parent)):
                for entry in (each for each in above.files if each.path.startswith(f"{root.name}/")):
                    self._add(root.parent / entry.path, above, entry)
        for folder, names in walk(root, lambda error: self._unreadable(Path(error.filename), error)):
            self.unfinished += unfinished_work(folder)
            for name in (name for name in names if name.endswith(SUFFIX)):
                self._add_artifact(folder / name)
            for path in (folder / name for name in names):
                if path not in self._owned:
                    self._add(path)
            if STATE in names and folder / STATE not in self._owned:
                self.faults += missing_data_files(folder)

    def _unreadable(self, path: AnyPath, error: OSError) -> None:
        missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        self.faults.append((path, "it is missing" if missing else f"it cannot be read: {error.strerror}"))

    def _add_artifact(self, path: AnyPath) -> None:
        try:
            manifest = Manifest.read(location_of(path))
        except InputError as error:
            self.faults.append((path, str(error)))
        except OSError as error:
            self._unreadable(path, error)
        else:
            self.artifacts.append(manifest)
            for entry in manifest.files:
                self._add(path.parent / entry.path, manifest, entry)

    def _add(
        self,
        path: AnyPath,
        manifest: Manifest | None = None,
        entry: FileEntry | None = None,
        *,
        named: bool = False,
    ) -> None:
        if entry:
            self._owned.add(path)
        file = FoundFile(path, manifest, entry, named, self.keys, self.notes.setdefault)
        try:
            if (format := format_of(file, self.inspection_of, verifying=True)) or entry:
                if found := find_file(path):
                    self.files.append(_Listed(file, found.size, format))
                else:
                    self.faults.append((path, "it is not a file" if path.exists() else "it is missing"))
        except OSError as error:
            self._unreadable(path, error)

    def checks(self) -> Iterator[_Check]:
        """Yield each file with its check: the largest first, to balance the workers, then those checked together."""
        groups: dict[tuple[Any, ...], list[_Listed]] = {}
        alone = []
        for each in self.files:
            if each.format and (together := each.format.check_together):
                groups.setdefault((together, each.file.path.parent, each.file.entry is None), []).append(each)
            else:
                alone.append(each)
        for each in sorted(alone, key=lambda each: -each.size):
            yield each, partial(each.format.check, each.file) if each.format else tuple
        for (together, *_), group in groups.items():
            yield from zip(group, together([each.file for each in group]), strict=True)


@dataclass(frozen=True)
class Scanner:
    advance: Callable[[int], None]
    stopping: threading.Event
    overlap: bool
    """Read and check on a second thread, since one thread hashes a file."""

    def faults(self, job: _Check) -> list[tuple[AnyPath, str]]:
        """Compare a file with its manifest entry, and run its check."""
        (file, size, _), check = job
        entry, faults, findings = file.entry, [], list[Any]()
        recorded = entry.sha256 if entry and entry.bytes == size else None
        if entry and recorded is None:
            faults.append(f"it has {size:,} bytes, and its manifest says {entry.bytes:,}")
        try:
            try:
                findings += check()
            except PrepError as error:
                findings = [*(each for each in findings if isinstance(each, str)), str(error)]
            spans = [each for each in findings if isinstance(each, Span)]
            if recorded is None and not spans:
                self.advance(size)
            elif self.scan(file.path, size, spans, recorded) != recorded and recorded is not None:
                faults.append("its sha256 is not the one in its manifest")
            faults += (each for each in findings if isinstance(each, str))
            faults += (span.fault(span.bad) for span in spans if span.bad)
            faults += (fault for each in findings if callable(each) for fault in each())
        except PrepError as error:
            faults.append(str(error))
        except OSError as error:
            faults.append(f"it cannot be read: {error.strerror}")
        return [(file.path, fault) for fault in faults]

    def scan(self, path: AnyPath, size: int, spans: Sequence[Span], recorded: str | None) -> str:
        """Read a file, run the checks of its spans, and return its hash of the `recorded` kind, if any."""
        hashed = recorded is not None
        digest, batches = hash_like(recorded or ""), _checked_batches(path, size, spans)
        ahead = self.overlap and hashed and size > 4 * BATCH_BYTES
        with (
            contextlib.closing(batches),
            contextlib.closing(prefetched(batches) if ahead else batches) as source,
        ):
            for batch in source:
                if self.stopping.is_set():
                    break
                if hashed:
                    digest.update(batch)
                self.advance(len(batch))
        return digest.hexdigest()


def _checked_batches(path: AnyPath, size: int, spans: Sequence[Span]) -> Generator[memoryview, None, None]:
    buffer_size = min(size, max([BATCH_BYTES, *(span.step for span in spans)]))
    buffers = itertools.cycle([np.empty(buffer_size, np.uint8).data for _ in range(2)])
    with path.open("rb") as file:
        for length, span in _regions(size, spans):
            step = buffer_size - buffer_size % span.step if span else buffer_size
            for at in range(0, length, max(1, step)):
                batch = next(buffers)[: min(step, length - at)]
                if file.readinto(batch) != len(batch):
                    raise InputError("it shrank while it was being read")
                if span:
                    span.bad += span.count(batch)
                yield batch


def _regions(size: int, spans: Sequence[Span]) -> Iterator[tuple[int, Span | None]]:
    """Yield the length of each consecutive region of a file, with its span if it has one."""
    end = 0
    for span in sorted((each for each in spans if each.length), key=lambda each: each.start):
        yield span.start - end, None
        yield span.length, span
        end = span.start + span.length
    yield size - end, None
