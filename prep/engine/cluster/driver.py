"""The driver takes a job through its phases: it lists the units that the journal lacks, and records the replies."""

import contextlib
import itertools
import logging
import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from prep.core.errors import Damaged, OutputError, PrepError
from prep.core.progress import Progress
from prep.core.user_code import own_sources
from prep.engine import executor
from prep.engine.cluster import folding, writing
from prep.engine.cluster.dispatch import Dispatcher
from prep.engine.cluster.ray_nodes import RayNodes
from prep.engine.cluster.requirements import Requirements, code_here, local_paths
from prep.engine.cluster.worker import (
    ENGINE_RECORDS,
    Files,
    Setup,
    StageChange,
    StageSetup,
    TaskCall,
    TaskReply,
    Worker,
    inputs_mark,
    loads,
    planned_differently,
)
from prep.engine.feed import PARTS
from prep.engine.job import content_hash
from prep.engine.phases import Fold, Map, Outcome, Phase, Resources
from prep.engine.stage import RANGES, Stage
from prep.engine.stream import PLACES

log = logging.getLogger(__name__)

_HASHED_BYTES = 256 << 20


def run_on_cluster(
    phases: Sequence[Callable[[], tuple[Phase, Stage]]],
    stages: Sequence[Stage],
    versions: dict[str, str],
    unhashed: Sequence[str],
) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """Complete all phases. Return each node's share, and the hashes of these inputs."""
    stage = stages[0]
    nodes, output = RayNodes(stage.job.layout.address, stage.process), stage.job.output
    marker = output.name_of(stage.folder / f"driver@{stage.process}")
    output.write(marker, b"")
    try:
        setup = _setup(stages, versions, marker)
        nodes.check(setup.requirements)
        driver = Driver(nodes, stages, pickle.dumps(setup))
        for number, make in enumerate(phases):
            driver.complete(number, make)
        hashes = driver.hash_inputs(unhashed)
    finally:
        with contextlib.suppress(PrepError, OSError):
            if not output.store.has_failed:
                output.delete(marker)
    shares = sorted(driver.shares.items(), key=lambda each: nodes.hosts.get(each[0], ""))
    return [
        {
            "rank": rank,
            "host": nodes.hosts.get(node, node),
            **{name: round(n, 3) for name, n in share.items()},
        }
        for rank, (node, share) in enumerate(shares)
    ], hashes


def _setup(stages: Sequence[Stage], versions: dict[str, str], marker: str) -> Setup:
    import cloudpickle

    job = stages[0].job
    assert job.recipe
    sources = [each for module in job.recipe.modules for each in own_sources(module)]
    modules = {each.relative_path: Path(each.path).read_bytes() for each in sources if not each.is_installed}
    inputs = {entry.path for stage in stages for entry in stage.target.inputs} - {
        each.path for each in sources
    }
    paths = local_paths([path for path in inputs if os.path.isabs(path) and os.path.isfile(path)])
    folder = job.output.store.path
    return Setup(
        Requirements(code_here(), versions, paths, str(folder / marker) if folder else None, os.getcwd()),
        modules,
        cloudpickle.dumps(replace(job, staged=None)),
        job.output.store.location if job.url else "",
        job.staged and job.staged.planned_from(),
        [
            StageSetup(
                each.target.name,
                inputs_mark(each.target),
                each.previous and replace(each.previous, read_from=None),
                each.files_to_remove,
                each.expected_hashes,
            )
            for each in stages
        ],
        marker,
    )


class Driver:
    def __init__(self, nodes: RayNodes, stages: Sequence[Stage], setup: bytes) -> None:
        self._nodes, self._stages, self._context = nodes, stages, [setup]
        self._told = {stage: _Told() for stage in stages}
        self._logged: set[str] = set()
        self._has_worked, self._files = True, list[Files]()
        self.shares = defaultdict[str, Counter[str]](Counter)

    def complete(self, number: int, make: Callable[[], tuple[Phase, Stage]]) -> None:
        change = b""
        if self._has_worked:  # a plan may have dozens of empty phases
            self._files = [stage.share() for stage in self._stages]
            change = pickle.dumps(
                [
                    self._told[stage].change(stage, own)
                    for stage, own in zip(self._stages, self._files, strict=True)
                ]
            )
        self._context.append(change)
        phase, stage = make()
        self._has_worked = not (isinstance(phase, Map) and phase.total == 0)
        if not self._has_worked:
            return
        if isinstance(phase, Map):
            self._map(number, phase, stage)
            executor.take_results(stage, phase)
            return
        if (outcomes := executor.folded(phase, self._stages)) is None:
            with self._tasks(phase.resources, self._context) as tasks:
                feed = folding.ClusterFeed(number, phase, self._stages, self._files[0], tasks)
                outcomes = executor.consume(phase, self._stages, feed)
        self._write(outcomes, phase)
        executor.complete(phase, stage, self._stages)

    def hash_inputs(self, paths: Sequence[str]) -> dict[str, str]:
        hashes: dict[str, str] = {}
        with self._tasks(Resources(), self._context[:1]) as tasks:
            groups = tasks.grouped(paths, os.path.getsize, _HASHED_BYTES, lambda: _HASHED_BYTES)
            works = (TaskCall(_hash, (group,), sum(map(os.path.getsize, group))) for group in groups)
            for reply in self._run(
                tasks, works, Progress("Hashing inputs", sum(map(os.path.getsize, paths)))
            ):
                hashes |= loads(reply.value, self._stages)
        return hashes

    def _map(self, number: int, phase: Map[Any], stage: Stage) -> None:
        source, is_done = phase.source(), executor.done_test(stage)
        total = len(source) if isinstance(source, Sequence) else phase.total
        progress = Progress(phase.label, total, "units")

        def missing() -> Iterator[tuple[int, str, Any]]:
            for place, unit in enumerate(source):
                if is_done(unit):
                    progress.advance(1)
                else:
                    yield place, unit.key, unit.bookmark

        with self._tasks(phase.resources, self._context) as tasks:
            groups = tasks.grouped(
                missing(), lambda _: 1, 1, lambda: (total or 2**62) // (4 * max(1, tasks.slots))
            )
            for _ in self._run(
                tasks, (TaskCall(_run_units, (number, each), len(each)) for each in groups), progress
            ):
                pass

    def _write(self, outcomes: Sequence[Outcome], fold: Fold[Any, Any]) -> None:
        """Have the files written that the consumer has only assigned places in."""
        files = []
        for number, (stage, units) in enumerate(executor.writing_maps(outcomes, self._stages)):
            stage.catch_up()
            for unit in itertools.filterfalse(executor.done_test(stage), units.source()):
                files.append(
                    (unit.key, writing.PlannedFile(self._stages, number, unit.item, fold.shares_writing))
                )
        if not files:
            return
        shared, *_ = (stage.share() for stage in self._stages)
        whole = {(file.number, file.name): key for key, file in files}

        def write(group: list[writing.Writing]) -> TaskCall:
            names = {place.part for each in group for place in each.places if place.part}
            if not names <= shared.keys():
                raise Damaged
            parts = {name: shared[name] for name in names}
            keys = {each[:2]: whole[each[:2]] for each in group if each[:2] in whole}
            return TaskCall(_write_files, (group, parts, keys), sum(each.size for each in group))

        def join(key: str, file: writing.PlannedFile) -> TaskCall:
            ranges = [(file.stage.finished(name), file.stage.work_name(name)) for name in file.ranges]
            return TaskCall(_join_file, (key, file.number, file.name, file.places.info, ranges), file.size)

        total = sum(file.size for _, file in files)
        with self._tasks(Resources(), self._context[:1]) as tasks:
            writings = (each for _, file in files for each in file.writings())
            most = lambda: min(writing.LARGEST_SHARD, total // (4 * max(1, tasks.slots)))  # noqa: E731
            groups = tasks.grouped(writings, lambda each: each.size, writing.RANGE_BYTES, most)
            for _ in self._run(tasks, map(write, groups), Progress("Writing", total)):
                pass
        joined = [each for each in files if each[1].ranges]
        with self._tasks(Resources(), self._context[:1]) as tasks:
            progress = Progress("Joining", sum(file.size for _, file in joined))
            for _ in self._run(tasks, itertools.starmap(join, joined), progress):
                pass

    def _run(self, tasks: Dispatcher, works: Iterable[TaskCall], progress: Progress) -> Iterator[TaskReply]:
        """Run tasks in any order, and yield their replies."""
        rest = iter(works)
        with progress:
            while True:
                while tasks.has_room and (work := next(rest, None)):
                    tasks.start(work)
                if not tasks.open:
                    return
                ticket = tasks.wait()
                assert ticket.reply
                if ticket.reply.error:
                    raise ticket.reply.error
                progress.advance(ticket.work.size)
                yield ticket.reply

    @contextlib.contextmanager
    def _tasks(self, needs: Resources, context: Sequence[bytes]) -> Iterator[Dispatcher]:
        def save() -> None:
            for stage in self._stages:
                stage.save_if_due()

        self._nodes.begin_phase(replace(needs, cpus=max(needs.cpus, self._stages[0].job.workers)), context)
        with contextlib.closing(Dispatcher(self._nodes, self._take, save)) as tasks:
            yield tasks
        for stage in self._stages:
            stage.flush()
            stage.catch_up()

    def _take(self, reply: TaskReply) -> None:
        for level, line in reply.log:
            if line not in self._logged:  # each worker may say the same
                self._logged.add(line)
                log.log(level, "%s", line)
        before = sum(stage.kept_bytes for stage in self._stages)
        for number, method, arguments, named in reply.effects:
            getattr(self._stages[number], method)(*arguments, **named)
        written = sum(stage.kept_bytes for stage in self._stages) - before
        if reply.node:
            share: dict[str, Any] = {"seconds": reply.seconds, "cpu_seconds": reply.cpu_seconds}
            self.shares[reply.node].update(share, tasks=1, bytes=written)


class _Told:
    """What the workers have been told of a stage."""

    def __init__(self) -> None:
        self._files: Files = {}
        self._records = Counter[str]()
        self._unit_files = self._unit_results = 0

    def change(self, stage: Stage, files: Files) -> StageChange:
        stage.catch_up()
        unit_files = stage.unit_files[self._unit_files :]
        results = dict(itertools.islice(stage.unit_results.items(), self._unit_results, None))
        # The engine's own files go only to the tasks that read them.
        names = [name for name in files if not name.startswith((PARTS, PLACES, RANGES))]
        names += [entry.path for entry in unit_files]
        new = {name: files[name] for name in names if name in files and self._files.get(name) != files[name]}
        records = []
        for kind in set(stage.record_kinds()) - ENGINE_RECORDS - {"unit"}:
            records += stage.records(kind)[self._records[kind] :]
            self._records[kind] = len(stage.records(kind))
        self._files |= new
        self._unit_files, self._unit_results = len(stage.unit_files), len(stage.unit_results)
        return StageChange(new, records, unit_files, results)


def _run_units(worker: Worker, number: int, wanted: Sequence[tuple[int, str, Any]]) -> None:
    phase, stage = worker.phase(number)
    places, keys = [place for place, _, _ in wanted], [key for _, key, _ in wanted]
    if phase.seek:
        following = itertools.islice(phase.seek(wanted[0][2]), places[-1] - places[0] + 1)
        units = [unit for unit in following if unit.key in keys]
    else:
        units = list(worker.units(number, phase, places))
    if [unit.key for unit in units] != keys:
        raise planned_differently()
    stage.forget([name for unit in units for name in unit.files])
    executor.run_units(stage, phase, units, len(units))


def _write_files(
    worker: Worker, writings: Sequence[writing.Writing], parts: Files, keys: dict[tuple[int, str], str]
) -> None:
    writing.write(worker, writings, parts)
    for (number, name), key in keys.items():
        _record_written(worker.stages[number], key, name)


def _join_file(worker: Worker, key: str, number: int, name: str, *more: Any) -> None:
    writing.join(worker, number, name, *more)
    _record_written(worker.stages[number], key, name)


def _record_written(stage: Stage, key: str, name: str) -> None:
    if (entry := stage.finished(name)) is None:
        raise OutputError(f"{name} was not written.")
    executor.record_unit(stage, key, [entry], None)


def _hash(worker: Worker, paths: Sequence[str]) -> dict[str, str]:
    return {path: found for path in paths if (found := content_hash(path))}
