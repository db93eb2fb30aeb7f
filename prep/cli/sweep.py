"""Runs the jobs of a sweep or a pipeline step by step, records them under their parent runs, and summarises them."""

import contextlib
import itertools
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.utils import env_override

from prep.cli.hydra_keys import job_context, save_yaml
from prep.cli.jobs import JobStep, SweepJob
from prep.cli.launch import Launcher, print_error, summary_hidden
from prep.cli.run import Recorder, Result, attempt, shown_out, write_card_of
from prep.core import console
from prep.core.errors import ConflictError, InputError, PrepError
from prep.core.quantities import show_size
from prep.core.sections import Bars, Section, Table
from prep.core.signals import terminable
from prep.core.untrusted import printable, some
from prep.engine.job import Target
from prep.engine.manifest import portable
from prep.tasks.task import Command, Task
from prep.tracking.entries import cut, metrics_of
from prep.tracking.record import TrackedRun
from prep.tracking.report import Report
from prep.tracking.settings import common_tracking

_ROWS = 16
"""With the lines around them, this many rows fit a terminal of 24 lines."""
_PLOTS = 8
_FIGURES = 2


class Sweep:
    def __init__(self, jobs: Sequence[SweepJob], launcher: Launcher | None) -> None:
        """Without a launcher, the jobs run in this process, one after another."""
        self._jobs, self._launcher = jobs, launcher
        self._parent: TrackedRun | None = None
        self._where: str | None = None
        self._quiet = len(jobs) > _ROWS
        """Whether each job prints one line of progress instead of its summary."""

    def run(self) -> None:
        """Run every job, and fill in its results."""
        jobs, first, started = self._jobs, self._jobs[0], time.time()
        _refuse_clashes(jobs)
        if first.hydra.sweep_dir and first.hydra.config_dir and not first.request.common.dry_run:
            save_yaml(Path(first.hydra.sweep_dir, "multirun.yaml"), self._config())
        for job in jobs:
            job.save_config(finished=False)
        if len(jobs) > 1 and all(job.has_all_ranks for job in jobs):
            settings = {"task": (task := first.request.task.name), "jobs": [job.name for job in jobs]}
            self._parent = self._start(jobs, f"sweep of {task}", settings, self._config())
        for job in jobs:
            if job.is_pipeline and job.has_all_ranks:
                name = job.name or job.request.label
                job.run = self._start([job], name, job.request.resolved(), job.config())
        try:
            with terminable():
                for index in range(max(len(job.steps) for job in jobs)):
                    self._run_steps([job for job in jobs if index < len(job.steps)], index)
        finally:
            self._close(time.time() - started)

    def _config(self) -> dict[str, Any]:
        """Return the config that replays the sweep."""
        configs = [{"name": job.name, "config": job.config()} for job in self._jobs]
        return {"task": self._jobs[0].request.values["task"], "jobs": configs}

    def _start(
        self, jobs: Sequence[SweepJob], name: str, settings: dict[str, Any], config: dict[str, Any]
    ) -> TrackedRun | None:
        if jobs[0].request.common.dry_run or not jobs[0].request.common.tracking.enabled:
            return None
        with env_override(jobs[0].hydra.env):
            tracking = common_tracking([job.request.common.tracking for job in jobs])
            return TrackedRun(tracking, name, jobs[0].request.task.name, settings, config, self._parent)

    def _run_steps(self, jobs: Sequence[SweepJob], index: int) -> None:
        ready = []
        for job in jobs:
            if blocked := _blocked(job, job.steps[index]):
                self._conclude(job, job.steps[index], [blocked])
            else:
                ready.append(job)
        if self._launcher is None or any(job.request.common.dry_run for job in ready):
            for job in ready:
                self._run_here(job, job.steps[index])
            return
        for together in _launches(ready, index, self._jobs[0].hydra.batch_size):
            ranks = [(rank, job.hydra) for job in together for rank in job.steps[index].ranks]
            results = iter(self._launcher.run(ranks, self._quiet))
            for job in together:
                self._conclude(job, job.steps[index], [next(results) for _ in job.steps[index].ranks])

    def _run_here(self, job: SweepJob, step: JobStep) -> None:
        dry_run, results = step.request.common.dry_run, []
        if (title := _joined(step.name, job.name)) and not (self._quiet and step.request.writes):
            console.complain(f"[{title}]")
        for rank in [step.request] if dry_run else step.ranks:
            with job_context(job.hydra, rank), summary_hidden(rank, self._quiet):
                result, error, where = attempt(rank, None if step.other_ranks else self._recorder(job, step))
            self._where = where or self._where
            if isinstance(error, InputError) and step.after and dry_run:
                console.say(
                    f"{rank.task.name}: dry run; it can be planned once {', '.join(step.after)} is built"
                )
                result, error = Result("dry run"), None
            results.append(result)
            if error and not isinstance(error, Exception):
                self._conclude(job, step, results, recorded=not step.other_ranks)
                raise error
            if error:
                print_error(error)
        self._conclude(job, step, results, recorded=not step.other_ranks)

    def _conclude(self, job: SweepJob, step: JobStep, ranks: list[Result], recorded: bool = False) -> None:
        job.results.append(result := _combined(ranks))
        if not recorded:
            recorder = self._recorder(job, step)
            with env_override(job.hydra.env), console.job_log():
                if result.state != "waiting":
                    recorder.begin(result.started)
                self._where = recorder.finish(result) or self._where
        if result.manifest_paths and step.name and step.request.task.name == "evaluate":
            _add_to_cards(job, result)
        if len(job.results) == len(job.steps) and not any(each.failed for each in job.results):
            job.save_config(finished=True)
        if self._quiet:
            done, total = sum(len(j.results) for j in self._jobs), sum(len(j.steps) for j in self._jobs)
            outcome = _joined(result.state, _path(step) * result.done)
            console.complain(f"[{done}/{total}] {_joined(job.name, step.name)}: {outcome}")

    def _recorder(self, job: SweepJob, step: JobStep) -> Recorder:
        return Recorder(step.request, job.run or self._parent, step.name or job.name, job.is_pipeline)

    def _close(self, seconds: float) -> None:
        jobs = self._jobs
        for job in jobs:
            job.results += [Result("stopped")] * (len(job.steps) - len(job.results))
        parents = [(job.run, f"pipeline: {job.request.label}", [job]) for job in jobs]
        with console.job_log():
            for run, title, children in [
                *parents,
                (self._parent, f"sweep: {jobs[0].request.task.name}", jobs),
            ]:
                if run:
                    status = _combined([result for job in children for result in job.results]).status
                    report = _report(title, _rows(children))
                    self._where = (
                        run.finish(status, metrics={"seconds": seconds}, report=report) or self._where
                    )
        with contextlib.suppress(OSError):
            # With json=true, stdout is for JSON alone.
            as_json = any(getattr(step.request.settings, "json", False) for job in jobs for step in job.steps)
            say = console.complain if as_json else console.say
            say(f"\n{_summary(jobs)}")
            if any(result.state == "waiting" and job.is_pipeline for job in jobs for result in job.results):
                say("Some steps wait for other ranks. Run this again when they are done.")
            if self._where:
                say(f"Record: {self._where}")


def _blocked(job: SweepJob, step: JobStep) -> Result | None:
    """Return the result of a step that cannot run, because one that it reads or needs failed or is unfinished."""
    before = {
        other.name: r for other, r in zip(job.steps, job.results, strict=False) if other.name in step.after
    }
    for name, result in before.items():
        if result.failed:
            how, now = "was skipped" if result.state == "skipped" else "failed", time.time()
            return Result("skipped", error=f"It needs {name}, which {how}.", started=now, ended=now)
    return Result("waiting") if any(result.state == "waiting" for result in before.values()) else None


def _add_to_cards(job: SweepJob, result: Result) -> None:
    """Put each model's entry of an evaluation on its card, if an earlier step of the pipeline made that model."""
    try:
        [evaluation] = result.manifests()
        scored = [Path(row["input"]) for row in evaluation.stats["inputs"]]
        for maker, made in zip(job.steps, job.results, strict=False):
            for manifest in (each for each in made.manifests() if "card" in each.stats):
                folder = Path(portable(maker.request.job.location), manifest.stats["card"]["path"]).parent
                if folder in scored:
                    write_card_of(maker.request, manifest, (evaluation, scored.index(folder)))
    except (PrepError, OSError) as error:
        console.complain(f"The model cards lack the evaluation: {error}\nRun the pipeline again to add it.")


def _launches(jobs: Sequence[SweepJob], index: int, limit: int | None) -> Iterator[list[SweepJob]]:
    """Group the jobs to launch together. Those that share a folder take turns, since they may share an artifact."""
    seen, turns = Counter[object](), defaultdict(list)
    for job in jobs:
        turns[seen[out := job.steps[index].request.job.out]].append(job)
        seen[out] += 1
    for together in turns.values():
        size = limit or len(together)
        yield from (together[start : start + size] for start in range(0, len(together), size))


def _combined(results: Sequence[Result]) -> Result:
    """Combine results: the worst state, all logs, and the time from the first start to the last end."""
    order = ["stopped", "failed", "skipped", "built", "reused", "answered", "dry run", "waiting"]
    worst = min(results, key=lambda result: order.index(result.state))
    started, ended = min(result.started for result in results), max(result.ended for result in results)
    return replace(worst, log="".join(result.log for result in results), started=started, ended=ended)


def _refuse_clashes(jobs: Sequence[SweepJob]) -> None:
    """Raise if two jobs or steps would write the same files."""
    by_out: dict[Path, dict[object, tuple[str, JobStep, SweepJob]]] = defaultdict(dict)
    for job in jobs:
        for step in (each for each in job.steps if isinstance(each.request.task, Task)):
            name, request = _joined(step.name and f"step {step.name}", job.name), step.request
            # Pipelines of a sweep may share a step. It is built once.
            work = request.task.name, repr(request.settings) if step.name else name
            by_out[request.job.out.resolve()][work] = name, step, job
    for sharing in (each for each in by_out.values() if len(each) > 1):
        planned = [(name, step, _targets(step, job)) for name, step, job in sharing.values()]
        for (one, a, ours), (other, b, theirs) in itertools.combinations(planned, 2):
            if what := _clash(a, ours, b, theirs):
                raise ConflictError(
                    f"[{one}] and [{other}] would both write {what} in {_path(a)}, so nothing was started.\n"
                    "Leave out unset, or let it vary, as in 'out=data/fw_${tokens}'."
                )


def _targets(step: JobStep, job: SweepJob) -> Sequence[Target] | None:
    """Return what a step would write, or None if it cannot be planned yet. The job then reports any error."""
    task = step.request.task
    assert isinstance(task, Task)
    with contextlib.suppress(PrepError, OSError), env_override(job.hydra.env), console.quiet():
        return task.plan(step.request.settings, step.request.job).targets
    return None


def _clash(
    a: JobStep, ours: Sequence[Target] | None, b: JobStep, theirs: Sequence[Target] | None
) -> str | None:
    our_task, their_task = a.request.task.name, b.request.task.name
    if ours is None or theirs is None:
        # Without a plan, only tasks with one artifact per folder are sure to clash. Locks protect the others.
        tasks = {our_task, their_task}
        one_per_folder = tasks <= {"tokenize", "mix"} or tasks in ({"samples"}, {"hidden_states"})
        return "the same files" if one_per_folder and (a.after or b.after) else None
    for one, other in itertools.product(ours, theirs):
        files = set(one.files).intersection(other.files) | set(one.patterns).intersection(other.patterns)
        same = one.name == other.name and one.fingerprint(our_task) == other.fingerprint(their_task)
        # Jobs may add to one artifact in turn, or share an extra one, as variants share a model's config.
        if same and (not files if one.additive else len(ours) > 1 and ours[0].name != theirs[0].name):
            continue
        if files or one.name == other.name:
            return some(sorted(files)) or f"{one.name}.prep.json"
    return None


class _StepRow(NamedTuple):
    """One step of one job, in the closing table and in the parent run's report."""

    name: str
    path: str
    result: Result
    task: Command[Any]

    @property
    def figures(self) -> list[str]:
        return [f"{label} {value}" for label, value in self.result.figures.items()][:_FIGURES]


def _rows(jobs: Sequence[SweepJob]) -> list[_StepRow]:
    return [
        _StepRow(
            _joined(job.name * (len(jobs) > 1), step.name) or job.request.label,
            _path(step),
            result,
            step.request.task,
        )
        for job in jobs
        for step, result in zip(job.steps, job.results, strict=True)
    ]


def _summary(jobs: Sequence[SweepJob]) -> str:
    """Return a table that fits the terminal, with failures first. One short pipeline keeps its steps' order."""
    rows, columns = _rows(jobs), max(shutil.get_terminal_size().columns, 40)
    if len(jobs) > 1 or len(rows) > _ROWS:
        rows.sort(
            key=lambda row: (row.result.error is None or row.result.state == "skipped", not row.result.failed)
        )
    cells = [(printable(r.name), r.result.state, r.result.cause or r.path, r.figures) for r in rows[:_ROWS]]
    table = [("job", "status", "result", list[str]()), *cells]
    names, states = min(max(len(row[0]) for row in table), columns // 2), max(len(row[1]) for row in table)
    lines = [f"{len(rows):,} {'steps' if jobs[0].is_pipeline else 'jobs'}: {_counts(rows)}"] * (len(rows) > 1)
    for name, state, outcome, figures in table:
        if len(name) > names:  # its end is kept, where names usually differ
            name = f"{name[: names // 3]}...{name[names // 3 + 3 - names :]}"
        line = f"  {name:<{names}}  {state:<{states}}  {printable(outcome)}"
        for figure in figures:  # whole ones only, since a cut number misleads
            line += f"  {figure}" if len(line) + len(figure) + 2 <= columns else ""
        lines.append(line.rstrip())
    if len(rows) > _ROWS:
        lines.append(f"  and {len(rows) - _ROWS:,} more: {_counts(rows[_ROWS:])}")
    return "\n".join(cut(line, columns) for line in lines)


def _counts(rows: Sequence[_StepRow]) -> str:
    return ", ".join(
        f"{count:,} {state}" for state, count in Counter(row.result.state for row in rows).items()
    )


def _report(title: str, rows: Sequence[_StepRow]) -> Report:
    """List every step, and plot the numbers in which they differ."""
    by_metric: dict[str, dict[str, float]] = defaultdict(dict)
    for row in (each for each in rows if each.result.done):
        for metric, value in _numbers(row.result).items():
            by_metric[metric][row.name] = value
    plots: list[Section] = [
        Bars(metric.replace("_", " ").replace(".", " "), list(values), list(values.values()))
        for metric, values in by_metric.items()
        if len(set(values.values())) > 1
    ]
    cells = [[r.name, r.result.state, r.result.cause or "; ".join(r.figures), r.path] for r in rows]
    counts = {str(state): str(count) for state, count in Counter(row.result.state for row in rows).items()}
    jobs = Table("Jobs", ["job", "status", "figures", "path"], cells)
    return Report(title, counts, [jobs, *_release_record(rows), *plots[:_PLOTS]], [])


def _release_record(rows: Sequence[_StepRow]) -> list[Section]:
    """Give the evaluations, the variants of a model with their sources, and every step's warnings."""
    scores, variants, warnings = list[Section](), list[list[str]](), list[list[str]]()
    for row in rows:
        with contextlib.suppress(PrepError, OSError):  # a later job may have replaced them
            for made in row.result.manifests():
                assert isinstance(row.task, Task)
                warnings += ([row.name, made.name, each] for each in row.task.warnings(made))
                if made.task == "evaluate":
                    scores += (
                        replace(each, title=f"{row.name}: {each.title}") for each in row.task.sections(made)
                    )
                elif made.task == "convert" and "variant" in made.stats:
                    sources = some(portable([made.settings["input"], *made.settings.get("lora", ())]))
                    calibration = some(portable((made.settings.get("calibration") or {}).get("path") or []))
                    variants.append(
                        [row.name, made.stats["variant"], show_size(made.bytes), sources, calibration]
                    )
    tables = (
        Table("Variants", ["job", "variant", "size", "made from", "calibrated on"], variants),
        Table("Warnings", ["job", "artifact", "warning"], warnings),
    )
    return [*scores, *(table for table in tables if table.rows)]


def _numbers(result: Result) -> dict[str, float]:
    with contextlib.suppress(PrepError, OSError):
        manifests = result.manifests()
        size = {"megabytes": sum(each.bytes for each in manifests) / 1e6} if manifests else {}
        seconds = {"seconds": result.metrics["seconds"]} if result.state == "built" else {}
        return size | seconds | metrics_of([each for each in manifests if each.stats], {})
    return {}


def _path(step: JobStep) -> str:
    return shown_out(step.request.job) if isinstance(step.request.task, Task) else ""


def _joined(*words: str | None) -> str:
    return " ".join(filter(None, words))
