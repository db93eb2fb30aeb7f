"""Finds the dataset of a finished job again from its manifest, also after the project was moved."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from prep.core.errors import InputError, InputUnavailable
from prep.core.secrets import redact
from prep.core.settings import (
    parse_settings,
)
from prep.engine.job import Job
from prep.engine.lineage import owner_of
from prep.engine.manifest import Manifest
from prep.stores.files import Input
from prep.text.batch import ReadOptions
from prep.text.named_sources import DatasetOrSources
from prep.text.source import SourceFile, find_repeats

State = Literal["unchanged", "touched", "changed", "gone"]
"""`touched` is a file of the same size and another time, as after a copy."""


@dataclass(frozen=True)
class RecordedDataset:
    """The files that a job read, in its order."""

    files: Sequence[SourceFile]
    options: ReadOptions
    recorded: Sequence[Input]
    """Each file as it was then."""

    def is_gone(self, index: int) -> bool:
        return not (self.files[index].is_remote or os.path.isfile(self.files[index].path))

    def worst_state(self, indices: range) -> tuple[State, str]:
        """Return the worst state among some files, and the first file in that state."""
        states = {self.state(index): index for index in reversed(indices)}
        worst = max(states, key=get_args(State).index)
        return worst, redact(self.files[states[worst]].path)

    def state(self, index: int) -> State:
        file, then = self.files[index], self.recorded[index]
        if file.is_remote:
            return (
                "unchanged"
                if (file.input.bytes, file.input.version) == (then.bytes, then.version)
                else "changed"
            )
        if self.is_gone(index):
            return "gone"
        now = Input.of_file(file.path)
        if now.bytes != then.bytes:
            return "changed"
        if then.version and (owner := owner_of(Path(file.path))):
            if owner[1].sha256 != then.version:
                return "changed"
            return "unchanged" if owner[1].mtime_ns == now.mtime_ns else "touched"
        return "unchanged" if now.mtime_ns == then.mtime_ns else "touched"


def possible_paths(path: str, manifest: Manifest) -> Iterator[str]:
    """Yield a recorded path, and then where it would be if the job's working folder was moved with the artifact."""
    yield path
    if manifest.cwd and Path(path).is_relative_to(manifest.cwd):
        relative = Path(path).relative_to(manifest.cwd)
        yield from (str(root / relative) for root in (*manifest.path.absolute().parents, Path.cwd()))


def _local_dataset(manifest: Manifest, options: ReadOptions) -> RecordedDataset:
    """List the files of a job that read only local ones. Files added to their folders since are not among them."""
    recorded = [entry for entry in manifest.inputs if entry.role == "data"]
    files = [SourceFile(_find(entry, manifest)) for entry in recorded]
    expected = manifest.stats.get("source", {}).get("linked", {}).get("count", 0)
    if len(linked := set(find_repeats(files) if expected else ())) != expected:
        raise InputError("the links among the source files are gone or have changed")
    read = [index for index in range(len(files)) if index not in linked]
    return RecordedDataset([files[i] for i in read], options, [recorded[i] for i in read])


def _find(entry: Input, manifest: Manifest) -> Input:
    """Return the first candidate of the recorded size, else any that exists, else the entry itself."""
    other = None
    for path in possible_paths(entry.path, manifest):
        try:
            now = Input.of_file(path)
        except InputUnavailable:
            continue
        if now.bytes == entry.bytes:
            return now
        other = other or now
    return other or entry


def recorded_dataset(manifest: Manifest) -> RecordedDataset:
    """List the files in the job's order. Remote ones are looked up again, a hub's at the recorded commit."""
    if "dataset" not in manifest.settings:
        raise InputError(f"task={manifest.task} has no dataset keys")
    keys = {name: manifest.settings.get(name) for name in ("dataset", "sources")}
    read = parse_settings(DatasetOrSources, keys)
    paths = [*read.dataset.path, *(path for each in (read.sources or {}).values() for path in each["path"])]
    if all(map(os.path.isabs, paths)):
        return _local_dataset(manifest, read.read_options())
    # Some of the hub's repositories may be benchmarks, which are listed after the dataset.
    hubs = [entry for entry in reversed(manifest.inputs) if entry.role == "hub"]
    commits = {entry.path: entry.version for entry in hubs if entry.version}
    source = read.find_files(Job(manifest.task, manifest.folder), commits)
    recorded = [entry for entry in manifest.inputs if entry.role == "data"]
    files, repositories = (
        [redact(entry.path) for entry in source.inputs if entry.role == role] for role in ("data", "hub")
    )
    if files != [entry.path for entry in recorded] or not set(repositories) <= {each.path for each in hubs}:
        raise InputError("dataset.path no longer leads to the files that were read")
    by_path = {entry.path: entry for entry in recorded}
    before = [by_path.get(redact(file.path), file.input) for file in source.files]
    return RecordedDataset(source.files, read.read_options(), before)
