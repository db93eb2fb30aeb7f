"""Collects the files that verify must read, and pairs each with its check."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from prep.chat.trainers import STATE
from prep.core.arrays import Array
from prep.core.errors import InputError, PrepError
from prep.engine.lineage import owner_of, walk
from prep.engine.manifest import SUFFIX, FileEntry, Manifest
from prep.inference.folder import row_of
from prep.inspection import states
from prep.inspection.artifact import reading_manifest
from prep.inspection.kinds import KINDS, Context, FileKind, kind_of
from prep.inspection.scan import Content
from prep.inspection.tokens import DecodeOptions
from prep.inspection.unfinished import unfinished_work
from prep.tokens.formats import FORMATS


@dataclass(frozen=True, slots=True)
class File:
    path: Path
    size: int
    kind: FileKind | None
    manifest: Manifest | None = None
    entry: FileEntry | None = None


Check = tuple[File, Callable[[], Content]]


@dataclass
class Inventory:
    """The files and artifacts under a path, with the faults and notes found so far."""

    decoding: DecodeOptions
    files: list[File] = field(default_factory=list)
    artifacts: list[Manifest] = field(default_factory=list)
    unfinished: list[dict[str, Any]] = field(default_factory=list)
    faults: list[tuple[Path, str]] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)
    _listed: set[Path] = field(default_factory=set)

    def gather(self, root: Path) -> None:
        """Add a folder tree, a manifest or a single file."""
        if root.is_dir():
            self._gather_tree(root)
        elif root.name.endswith(SUFFIX):
            self._add_artifact(root)
        else:
            self._add(root, *(owner_of(root) or ()), named=True)

    def _gather_tree(self, root: Path) -> None:
        # A folder of an artifact, such as its train/, is listed by the manifest above it.
        for path in sorted(root.parent.glob(f"*{SUFFIX}")):
            try:
                above = Manifest.read(path)
            except (InputError, OSError):
                continue
            for entry in (each for each in above.files if each.path.startswith(f"{root.name}/")):
                self._add(above.folder / entry.path, above, entry)
        for folder, names in walk(root, lambda error: self._unreadable(Path(error.filename), error)):
            self.unfinished += unfinished_work(folder)
            for name in (name for name in names if name.endswith(SUFFIX)):
                self._add_artifact(folder / name)
            for path in (folder / name for name in names):
                if path not in self._listed:
                    self._add(path)
            if STATE in names and folder / STATE not in self._listed and _holds_samples(folder):
                self._check_data_files_exist(folder)

    def _check_data_files_exist(self, folder: Path) -> None:
        from prep.inspection.samples import data_files

        try:
            self.faults += [(path, "it is missing") for path in data_files(folder) if not path.is_file()]
        except PrepError as error:
            self.faults.append((folder / STATE, str(error)))

    def _unreadable(self, path: Path, error: OSError) -> None:
        missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        self.faults.append((path, "it is missing" if missing else f"it cannot be read: {error.strerror}"))

    def _add_artifact(self, path: Path) -> None:
        try:
            manifest = Manifest.read(path)
        except InputError as error:
            self.faults.append((path, str(error)))
        except OSError as error:
            self._unreadable(path, error)
        else:
            self.artifacts.append(manifest)
            for entry in manifest.files:
                self._add(manifest.folder / entry.path, manifest, entry)

    def _add(
        self,
        path: Path,
        manifest: Manifest | None = None,
        entry: FileEntry | None = None,
        *,
        named: bool = False,
    ) -> None:
        if entry:
            self._listed.add(path)
        try:
            kind = _kind(path, manifest, entry, named)
            if kind or entry:
                size = os.stat(path).st_size
                if path.is_file():
                    self.files.append(File(path, size, kind, manifest, entry))
                else:
                    self.faults.append((path, "it is not a file"))
        except OSError as error:
            self._unreadable(path, error)

    def checks(self) -> Iterator[Check]:
        """Yield each file with its check: the largest first, to balance the workers, then hidden states by row."""
        others = (file for file in self.files if file.kind is not KINDS["payload"])
        for file in sorted(others, key=lambda file: -file.size):
            yield self._check(file)
        payloads = (file for file in self.files if file.kind is KINDS["payload"])
        for _, files in itertools.groupby(payloads, lambda file: (file.path.parent, file.entry is None)):
            yield from self._payloads(list(files))

    def _check(self, file: File, ids: Array | None = None, shape: tuple[int, ...] | None = None) -> Check:
        context = Context(self.decoding, self._note, file.manifest, file.entry, ids, shape)
        return file, partial(file.kind.check, file.path, context) if file.kind else Content

    def _note(self, note: str) -> None:
        self.notes[note] = None

    def _payloads(self, files: Sequence[File]) -> Iterator[Check]:
        folder, manifest = files[0].path.parent, files[0].manifest
        rows, done = [row_of(file.path.name) or 0 for file in files], 0
        shape = states.most_common_shape([file.path for file in files])
        try:
            if manifest:
                with reading_manifest(manifest):
                    shape = len(manifest.stats["layers"]), manifest.stats["hidden_size"]
            if (samples := states.samples_of(folder, manifest)) is None:
                raise InputError("their samples were not found.")
            for file, ids in zip(files, states.sample_ids(samples, rows), strict=True):
                if ids is None:
                    self.faults.append((file.path, f"the samples in {samples} have no such row"))
                yield self._check(file, ids, shape)
                done += 1
        except PrepError as error:
            self._note(f"The hidden states in {folder} were not checked against their rows: {error}")
            yield from (self._check(file, None, shape) for file in files[done:])


def _holds_samples(folder: Path) -> bool:
    from prep.inspection.samples import holds_samples  # loads pyarrow

    return holds_samples(folder)


def _kind(path: Path, manifest: Manifest | None, entry: FileEntry | None, named: bool) -> FileKind | None:
    """Recognise a file. Within an artifact, only the manifest says which files hold tokens."""
    if manifest and entry and manifest.task in ("sft", "clean"):
        return KINDS[manifest.task] if entry.info else None
    if manifest and entry and manifest.stats.get("format") in tuple(FORMATS):
        holds_tokens = isinstance(entry.info, dict) and "tokens" in entry.info
        return KINDS[manifest.stats["format"]] if holds_tokens else None
    kind = kind_of(path, named, verifying=True)
    return None if manifest and kind and kind.name in FORMATS else kind
