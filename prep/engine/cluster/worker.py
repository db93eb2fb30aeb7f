"""What runs on a worker. It plans the job once, as the driver did, and then does the tasks that it is sent.

A worker writes files to the store, but keeps no journal: it replies with what the driver's stage is to record.
"""

import contextlib
import functools
import gc
import io
import itertools
import logging
import os
import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from prep.core import console
from prep.core.errors import InputError, PrepError
from prep.core.memory import keep_freed_blocks
from prep.core.processes import portable_error
from prep.core.secrets import redact
from prep.engine.cluster.requirements import Requirements, problem_here
from prep.engine.job import Job, Target
from prep.engine.journal import Record
from prep.engine.manifest import FileEntry, Manifest, digest
from prep.engine.phases import Map, Phase, Plan, Unit
from prep.engine.stage import Stage, process_name
from prep.engine.uploads import Uploads
from prep.engine.workfile import WorkFile
from prep.stores.store import keeping_listings

Files = dict[str, tuple[FileEntry, str | None]]
"""By name: a finished file and its work name."""
Effect = tuple[int, str, tuple[Any, ...], dict[str, Any]]
"""A call for the driver to make: the stage's number, the method and its arguments."""
ENGINE_RECORDS = frozenset({"checkpoint", "closed", "places", "use", "passed"})
"""These serve only the process that wrote them."""


class ClusterError(PrepError):
    """The cluster is missing, is unfit for the job, or has lost a task."""

    temporary = True


class TaskCall(NamedTuple):
    """A task: the call `function(worker, *arguments)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    size: int
    """In any unit, for the pace and the progress."""


@dataclass
class TaskReply:
    node: str = ""
    seconds: float = 0
    cpu_seconds: float = 0
    value: bytes = b""
    """Pickled, with numbers for the stages."""
    effects: list[Effect] = field(default_factory=list)
    log: list[tuple[int, str]] = field(default_factory=list)
    error: Exception | None = None
    """It is returned and not raised, so that no user's text or URL reaches Ray's logs."""


class StageSetup(NamedTuple):
    name: str
    inputs: str
    """The `inputs_mark` of its target."""
    previous: Manifest | None
    files_to_remove: frozenset[str]
    expected: dict[str, str]


@dataclass(frozen=True)
class Setup:
    """What a worker is told of a job."""

    requirements: Requirements
    modules: dict[str, bytes]
    """The user's source files, by their paths below a folder of `sys.path`."""
    job: bytes
    """The pickled `Job`, which may need those modules."""
    url: str
    """`out`, with its login."""
    planned_from: Any
    stages: list[StageSetup]
    marker: str
    """A file in the store that exists for as long as the driver takes replies."""


class StageChange(NamedTuple):
    """What a stage has gained before a phase."""

    files: Files
    records: list[Record]
    unit_files: list[FileEntry]
    unit_results: dict[str, Any]


class WorkerStage(Stage):
    def __init__(self, job: Job, target: Target, setup: StageSetup, note: Callable[..., None]) -> None:
        super().__init__(job, target, setup.previous, setup.files_to_remove)
        self.expected_hashes, self._note_effect, self._uploads = setup.expected, note, Uploads()
        self._files, self._own = {}, Files()
        self._fetched: list[tuple[str, range, bytes]] = []
        if job.url:
            self.folder.mkdir(parents=True, exist_ok=True)

    def apply(self, change: StageChange) -> None:
        self._files |= change.files
        self.unit_files += change.unit_files
        self.unit_results |= change.unit_results
        for record in change.records:
            self._records[record["kind"]].append(record)

    def begin_task(self) -> None:
        self.process, self._uploads = process_name(), Uploads()  # two attempts never write one file
        self.stopping.clear()

    def lend(self, files: Files) -> None:
        """Know these files until the task ends."""
        self._own |= {name: self._files.get(name, (entry, "")) for name, (entry, _) in files.items()}
        self._files |= files
        self._file_names += files

    def hear(self, announced: dict[str, str]) -> None:
        self._records |= {kind: [{"kind": kind, "part": part}] for kind, part in announced.items()}

    def end_task(self, is_wanted: bool) -> None:
        """Forget the task's files, since the driver may take another attempt's."""
        for file in list(self._open):
            file.close()
        for name, (entry, work) in self._own.items():
            own = self._files.pop(name, None)
            if own and own[1] and self.process in own[1] and not is_wanted:
                self.job.output.store.delete(self.job.output.name_of(self.folder / own[1]))
            if work != "":
                self._files[name] = entry, work
            elif own and self.target.additive and own[0].sha256:
                self._files[name] = own[0], None  # a task may compare new files with those it has published
        self._own, self._file_names, self._fetched = {}, [], []
        for path in self.folder.glob("*@*") if self.job.url else ():
            path.unlink(missing_ok=True)

    def forget(self, names: Sequence[str]) -> None:
        for name in names if self.target.additive else ():
            self._files.pop(name, None)

    def catch_up(self) -> None:
        """The driver sends what the journals hold."""

    def record(self, kind: str, **content: Any) -> None:
        if kind not in ENGINE_RECORDS:
            self._note_effect("record", kind, **content)
            if kind != "unit" and self.target.additive:
                self._records[kind].append({"kind": kind, **content})

    def finished(self, name: str) -> FileEntry | None:
        return self._files.get(name, (None, None))[0]

    def keep(self, file: WorkFile, info: dict[str, Any] | None = None) -> FileEntry:
        entry, output = file.seal(info), self.job.output
        if self.job.url:
            upload = functools.partial(output.store.upload, output.name_of(file.path), file.path)
            self._uploads.start(entry.path, entry.bytes, upload)
        self.receive(entry, file.path.name)
        return entry

    def receive(self, entry: FileEntry, work: str) -> None:
        self._know(entry, work)
        self._note_effect("receive", entry, work)

    def receive_adopted(self, entry: FileEntry) -> None:
        self._know(entry, None)
        self._note_effect("receive_adopted", entry)

    def _know(self, entry: FileEntry, work: str | None) -> None:
        self._own.setdefault(entry.path, self._files.get(entry.path, (entry, "")))
        self._files[entry.path] = entry, work
        self._file_names.append(entry.path)
        getattr(self._this_thread, "names", []).append(entry.path)

    def mark_for_removal(self, names: Any) -> None:
        self._note_effect("mark_for_removal", list(names))

    def discard(self, name: str) -> None:
        """Another attempt at this task may still need the file, so it stays until the commit."""

    def discard_all(self) -> None:
        self._note_effect("discard_all")

    def find_prefix(self, name: str, size: int, sha256: str) -> None:
        """A task is not resumed."""

    def flush(self) -> None:
        self._uploads.wait()

    def path_of(self, name: str) -> Path:
        if not (path := super().path_of(name)).exists() and self.job.staged:
            self.job.staged.download(path)
        return path

    def fetch(self, name: str, extent: range) -> None:
        """Read a range of a file in one request, for the reads within it that follow."""
        if self.job.url:
            self._fetched = [*self._fetched[-1:], (name, extent, self.read(name, extent.start, len(extent)))]

    def read(self, name: str, start: int, length: int) -> bytes:
        for fetched, extent, data in self._fetched:
            if fetched == name and extent.start <= start and start + length <= extent.stop:
                return memoryview(data)[start - extent.start :][:length]  # type: ignore[return-value]
        if not self.job.url or (path := super().path_of(name)).exists():
            return super().read(name, start, length)
        return (
            self.job.output.store.read(self.job.output.name_of(path), start, start + length)
            if length
            else b""
        )


class Worker:
    """One job on one worker process. Its plan holds the tokenizer or the model, which is thus loaded once."""

    def __init__(self, setup: Setup) -> None:
        keep_freed_blocks()
        gc.set_threshold(50_000)  # as the command line does
        self._marker, self._folder = setup.marker, _private_folder()
        with contextlib.suppress(OSError):
            os.chdir(setup.requirements.cwd)
        _install(setup.modules, self._folder / "modules")
        job: Job = pickle.loads(setup.job)
        recipe, job = job.recipe, replace(job, recipe=None)
        assert recipe
        vars(sys.modules["__main__"]).update(recipe.script)
        if setup.url:
            job = job.writing_to(setup.url, self._folder)
            assert job.staged
            job.staged.restore(*setup.planned_from)
        self.job, self.effects = job, list[Effect]()
        with console.quiet(), keeping_listings(recipe.listings):
            plan: Plan = recipe.plan(job)
        targets = {target.name: target for target in plan.targets}
        if not all(
            each.name in targets and inputs_mark(targets[each.name]) == each.inputs for each in setup.stages
        ):
            raise planned_differently()
        self.stages = [
            WorkerStage(job, targets[each.name], each, functools.partial(self._note, number))
            for number, each in enumerate(setup.stages)
        ]
        self._makers, self._made = plan.phases_for(self.stages), 0
        self.changes: Sequence[Any] = ()
        """For each phase so far, the pickled changes of the stages, or no bytes."""
        self._units: tuple[int, int, Iterator[Unit[Any]]] = (-1, 0, iter(()))

    def _note(self, stage: int, method: str, /, *arguments: Any, **named: Any) -> None:
        self.effects.append((stage, method, arguments, named))

    def phase(self, number: int) -> tuple[Any, WorkerStage]:
        """Make a phase, and first those before it, each from the stages as the driver then had them."""
        while (next_one := self._made) <= number:
            self._made += 1
            if len(changes := self.changes[next_one]):
                for stage, change in zip(self.stages, pickle.loads(changes), strict=True):
                    stage.apply(change)
            with console.quiet():
                self._makers[next_one]()
        made: tuple[Phase, Any] = self._makers[number]()
        return made

    def units(self, number: int, phase: Map[Any], places: Sequence[int]) -> Iterator[Unit[Any]]:
        """Yield the units at these places of a Map's source. Tasks come nearly in order, so it is listed once."""
        for place in places:
            of, reached, rest = self._units
            if of != number or place < reached:
                if isinstance(source := phase.source(), Sequence):
                    yield from source[place : place + 1]
                    continue
                reached, rest = 0, iter(source)
            self._units = number, place + 1, rest
            yield from itertools.islice(rest, place - reached, place - reached + 1)

    def run(self, work: TaskCall, reply: TaskReply) -> None:
        self.effects = reply.effects
        for stage in self.stages:
            stage.begin_task()
        is_wanted = False
        try:
            try:
                reply.value = dumps(work.function(self, *work.arguments), self.stages)
            except Exception as error:  # what it has finished is kept
                reply.error = portable_error(error)
            for stage in self.stages:
                stage.flush()
            # The driver deletes the marker before it clears the work folder, so a late worker leaves nothing.
            is_wanted = not reply.effects or self.job.output.store.stat(self._marker) is not None
        finally:
            if not is_wanted:
                reply.effects.clear()
            for stage in self.stages:
                stage.end_task(is_wanted)

    def close(self) -> None:
        for stage in self.stages:
            stage.close()


def inputs_mark(target: Target) -> str:
    """Hash a target's inputs, less what may differ between machines: times, folders, and the user's code."""
    inputs = (each for each in target.inputs if not each.path.endswith(".py"))
    return digest([[os.path.basename(redact(each.path)), each.bytes, each.version] for each in inputs])


def planned_differently() -> InputError:
    return InputError(
        "A worker has planned other work than the driver. An input may have changed meanwhile, or differ "
        "between the machines. Run again once all of them see the same."
    )


_workers: dict[str, Worker] = {}


def run_task(node: str, job: str, context: Sequence[Any], work: TaskCall) -> TaskReply:
    """Do a task of a job. `context` holds its pickled `Setup`, and then `Worker.changes`."""
    reply, cpu = TaskReply(node), time.process_time()
    try:
        with console.collected(reply.log):
            if job not in _workers:
                while _workers:
                    _workers.popitem()[1].close()
                _workers[job] = _new_worker(pickle.loads(context[0]))
            started, _workers[job].changes = time.monotonic(), context[1:]
            _workers[job].run(work, reply)
            reply.seconds, _workers[job].changes = time.monotonic() - started, ()
    except Exception as error:
        reply.error = portable_error(error)
    except BaseException:  # cancelled at any line, so nothing that it holds can be trusted
        if worker := _workers.pop(job, None):
            worker.close()
        raise
    reply.log = [(level, line) for level, line in reply.log if level >= logging.WARNING]
    reply.cpu_seconds = time.process_time() - cpu
    return reply


def _new_worker(setup: Setup) -> Worker:
    if problem := problem_here(setup.requirements):
        raise ClusterError(problem)
    try:
        return Worker(setup)
    except (PrepError, ImportError, OSError) as error:  # the driver has planned the same without one
        raise ClusterError(f"The Ray node {os.uname().nodename} cannot plan this job.\n{error}") from None


def dumps(value: Any, stages: Sequence[Stage]) -> bytes:
    import cloudpickle

    numbers = {id(stage): number for number, stage in enumerate(stages)}

    class WithStages(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, each: Any) -> int | None:
            return numbers.get(id(each))

    WithStages(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


def loads(data: bytes, stages: Sequence[Stage]) -> Any:
    class WithStages(pickle.Unpickler):
        def persistent_load(self, number: int) -> Stage:
            return stages[number]

    return WithStages(io.BytesIO(data)).load()


def _private_folder() -> Path:
    """Make this process's folder for temporary files. Ray kills its workers, so remove what dead ones left."""
    import psutil

    root, prefix = Path(tempfile.gettempdir()), "prep-worker-"
    for old in root.glob(f"{prefix}*"):
        owner = old.name.split("-")[2]
        if owner.isdecimal() and (int(owner) == os.getpid() or not psutil.pid_exists(int(owner))):
            shutil.rmtree(old, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-"))


def _install(modules: dict[str, bytes], folder: Path) -> None:
    """Make the driver's copies of the user's modules the ones that are imported."""
    for name, content in modules.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    packages = {name.partition("/")[0].partition(".")[0] for name in modules}
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]
    if modules:
        sys.path.insert(0, str(folder))
