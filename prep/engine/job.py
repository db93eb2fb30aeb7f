"""What is asked of the engine: the job, its targets, and how their inputs are recognised and watched."""

import contextlib
import os
import threading
import uuid
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from prep.core.errors import PrepError, SettingsError
from prep.core.quantities import parse_count
from prep.core.settings import Role, flag, key, positive, resolved, text
from prep.engine.lineage import Revisions
from prep.engine.manifest import SUFFIX, WORK, Manifest, digest, portable
from prep.engine.output import OutputFolder, StagedOutput
from prep.stores.files import Input, check_unchanged
from prep.stores.store import open_store


class Slot(NamedTuple):
    """A process's place among those that share a machine at one time."""

    number: int
    total: int


@dataclass(frozen=True)
class Layout:
    rank: int = key(0, parse_count, "This process's number, from 0.", Role.FREE)
    world_size: int = key(1, positive, "How many ranks share the job.", Role.FREE)
    ray: bool = key(False, flag, "Run on a Ray cluster. `layout=ray` sets it.", Role.FREE)
    address: str | None = key(
        None,
        text,
        "The Ray cluster's HOST:PORT. By default RAY_ADDRESS, or the one that runs here.",
        Role.FREE,
    )

    def __post_init__(self) -> None:
        if self.address and not self.ray:
            raise SettingsError("layout.address names a Ray cluster, so it needs layout=ray.")
        if self.ray and self.world_size > 1:
            raise SettingsError("layout=ray divides the job itself. Leave out layout.world_size.")
        if self.rank >= self.world_size:
            raise SettingsError(
                f"layout.rank={self.rank} is outside the world: "
                f"layout.world_size={self.world_size} has ranks 0 to {self.world_size - 1}."
            )

    def cpus(self) -> int:
        """Count this rank's cores. torchrun, and some Slurm setups, do not confine a process to them."""
        if self.ray:
            return 1  # each core is a worker
        granted, beside = (os.environ.get(name, "") for name in ("SLURM_CPUS_PER_TASK", "LOCAL_WORLD_SIZE"))
        cpus = min(available_cpus(), int(granted)) if granted.isdecimal() else available_cpus()
        return max(1, cpus // max(1, int(beside)) if beside.isdecimal() and self.world_size > 1 else cpus)

    def contiguous_share(self, count: int) -> range:
        """Return this rank's range of `count` items. The first `count % world_size` ranks take one more."""
        each, remainder = divmod(count, self.world_size)
        start = self.rank * each + min(self.rank, remainder)
        return range(start, start + each + (self.rank < remainder))


def available_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Recipe:
    """What a cluster's worker needs to plan the job as the driver did."""

    plan: Callable[["Job"], Any]
    modules: Sequence[str]
    """The user's own, which are sent along."""
    script: dict[str, Any]
    """What keys name as `__main__:NAME`."""
    listings: dict[Any, Any] = field(default_factory=dict)
    """What the driver's plan found in object stores."""


@dataclass(frozen=True)
class Job:
    """How a task is run. Nothing here changes an output byte."""

    task: str
    out: Path
    """The output folder, or the local staging folder of a URL."""
    workers: int = 1
    force: bool = False
    layout: Layout = field(default_factory=Layout)
    revisions: Revisions = field(default_factory=Revisions)
    slot: Slot | None = None
    """Set by a launcher that runs its jobs on this machine."""
    typed: dict[str, Any] = field(default_factory=dict, compare=False)
    """Goes into `Manifest.typed`."""
    staged: StagedOutput | None = field(default=None, compare=False)
    recipe: Recipe | None = field(default=None, compare=False)
    """Set in the driver of a job that runs on a cluster."""

    def writing_to(self, url: str, staging: Path) -> "Job":
        """Return a job that writes to a URL, through a folder of its own under `staging`."""
        staged = StagedOutput(open_store(url, is_output=True), staging)
        return replace(self, out=staged.folder, staged=staged)

    @cached_property
    def output(self) -> OutputFolder:
        return self.staged or OutputFolder(self.out)

    @property
    def url(self) -> str:
        """`out` without its secrets if it is a URL, and else empty."""
        return self.output.url

    @property
    def location(self) -> str:
        """The output folder as the user knows it: a URL or a path."""
        return self.url or str(self.out)

    @property
    def place(self) -> Slot:
        """This process's place among those on its machine. Without a launcher's word, all ranks count as there."""
        return self.slot or Slot(self.layout.rank, self.layout.world_size)

    def work_folder(self, artifact: str) -> Path:
        """Return the folder that holds an artifact's unfinished work."""
        return self.out / WORK / artifact


@dataclass(frozen=True)
class Target:
    """One artifact that a job is to make."""

    name: str
    settings: Any
    """The task's settings dataclass, less the keys that do not concern this artifact."""
    inputs: Sequence[Input]
    files: Collection[str] = ()
    """The names of its files, as far as they are known in advance."""
    patterns: Sequence[str] = ()
    """Globs for the names that are known only once the work is done."""
    size: int | None = None
    """Its size in bytes, for the check of free space."""
    additive: bool = False
    """Files are published one by one, and a later request may add more."""
    adopts: bool = False
    """The task checks files that are already in `out`, and keeps the right ones."""
    tracks_inputs: bool = False
    """The task's journal records name their inputs, so work survives a change in another input."""
    hashes_blocks: bool = False
    """Large files get a hash of their blocks instead of their sha256. It must follow from `identity`."""

    @cached_property
    def identity(self) -> dict[str, Any]:
        return resolved(self.settings, Role.IDENTITY)

    @cached_property
    def selection(self) -> dict[str, Any]:
        return resolved(self.settings, Role.SELECTION)

    @cached_property
    def inputs_digest(self) -> str:
        return digest(portable([entry.to_json() for entry in self.inputs]))

    def fingerprint(self, task: str) -> str:
        selection = {} if self.additive else self.selection
        return digest([task, portable(self.identity), portable(selection), self.inputs_digest])

    def manifest_path(self, out: Path) -> Path:
        return out / f"{self.name}{SUFFIX}"


_BLOCK = 1 << 20
_ALWAYS_HASHED = 256 << 20
_MOST_INPUT_PER_OUTPUT = 8
"""A job that reads a small part of a large input would spend most of its time hashing the rest."""


def content_hash(path: str, stopping: threading.Event | None = None) -> str | None:
    """Return a file's XXH3-128, or None if it cannot be read or `stopping` is set."""
    import xxhash

    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        size = min(_BLOCK, os.fstat(file.fileno()).st_size or _BLOCK)  # a whole block is slow to clear
        state, block = xxhash.xxh3_128(), memoryview(bytearray(size))
        while count := file.readinto(block):
            if stopping and stopping.is_set():
                return None
            state.update(block[:count])
        return state.hexdigest()
    return None


def inputs_to_hash(target: Target) -> list[Input]:
    """List the inputs that are known only by their size and time, if hashing them is worth the reading."""
    local = [entry for entry in target.inputs if entry.mtime_ns is not None and not entry.version]
    limit = max(_ALWAYS_HASHED, _MOST_INPUT_PER_OUTPUT * (target.size or 0))
    irreplaceable = target.additive and target.adopts  # its output cannot be made again to compare
    cheap = target.size is None or sum(entry.bytes or 0 for entry in local) <= limit
    return local if cheap or irreplaceable else []


class InputHasher:
    """Hashes files on a thread of its own while the job reads them."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._stopping, self._pool = threading.Event(), ThreadPoolExecutor(1)
        paths = dict.fromkeys(entry.path for entry in inputs)
        self._hashes = self._pool.submit(lambda: {path: content_hash(path, self._stopping) for path in paths})

    def hashes(self) -> dict[str, str]:
        """Wait for the hashes, and return them by path."""
        return {path: found for path, found in self._hashes.result().items() if found}

    def close(self) -> None:
        self._stopping.set()
        self._pool.shutdown()


_SUFFIX = ".unsettled"


class Watch:
    """Notices an input that changes during a run, and keeps what was made from it out of later runs."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._inputs = inputs
        # An artifact is known by its hashes, so only its files can show a change.
        self._behind = {entry: _files_of(entry) for entry in inputs if entry.role == "artifact"}

    def check(self) -> None:
        check_unchanged(self._inputs)
        check_unchanged(file for files in self._behind.values() for file in files)

    def note_changes(self, stage: Path) -> None:
        """Record which inputs changed. If they were later restored, this work would seem to come from them."""
        changed = [
            _mark(entry)
            for entry in self._inputs
            if any(file.changed() and os.path.exists(file.path) for file in self._behind.get(entry, [entry]))
        ]
        if changed:
            with contextlib.suppress(OSError):
                (stage / f"{uuid.uuid4().hex}{_SUFFIX}").write_text("\n".join(changed))


def discard_work_from_changed_inputs(stage: Path, target: Target) -> bool:
    """Delete the work files if an earlier run saw one of these inputs change. Return whether it did."""
    notes = list(stage.glob(f"*{_SUFFIX}"))
    marks = {mark for note in notes for mark in note.read_text(errors="replace").split()}
    if not marks or marks.isdisjoint(map(_mark, target.inputs)):
        return False
    # Published files were checked against the inputs first, so their journal stays.
    work = [path for path in stage.glob("*@*") if not (target.additive and path.name.startswith("journal@"))]
    for path in work + notes:
        path.unlink(missing_ok=True)
    return True


def _mark(entry: Input) -> str:
    return digest(portable(entry.to_json()))


def _files_of(artifact: Input) -> list[Input]:
    if "://" in artifact.path:  # there every read checks the file's version
        return []
    try:
        made = Manifest.read(Path(artifact.path))
        read = [entry for entry in made.files if entry.sha256 == artifact.version] or made.files
        # One that has changed since the plan keeps its recorded time, and so counts as changed.
        read = [entry.checked(made.folder) or entry for entry in read]
        return [Input(os.path.abspath(made.folder / e.path), "data", e.bytes, e.mtime_ns) for e in read]
    except (PrepError, OSError):
        return []  # the task will say what is missing when it reads
