"""Runs the jobs of a sweep or a pipeline, step by step, and records them under their parent runs."""

import contextlib
import itertools
import os
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.utils import env_override

from prep.cli.hydra_keys import job_context, save_yaml
from prep.cli.jobs import Step, SweepJob, sweep_config
from prep.cli.launch import GPUS, Batch, Launcher, print_error, summary_hidden
from prep.cli.run import Recorder, Result, attempt, shown_out, status_of
from prep.core import console
from prep.core.errors import ConflictError, InputError, PrepError
from prep.core.names import printable, some
from prep.core.sections import Bars, Section, Table
from prep.core.signals import terminable
from prep.engine.layout import available_cpus
from prep.engine.plan import Target
from prep.tasks.task import Task
from prep.tracking.entries import metrics_of
from prep.tracking.record import TrackedRun, start_run
from prep.tracking.report import Report
from prep.tracking.settings import common_tracking


def refuse_clashes(jobs: Sequence[SweepJob]) -> None:
    by_out: dict[Path, list[tuple[str, Step, SweepJob]]] = defaultdict(list)
    for job in jobs:
        for step in job.steps:
            if isinstance(step.request.task, Task):
                name = " ".join(filter(None, [step.name and f"step {step.name}", job.name]))
                by_out[step.request.job.out.resolve()].append((name, step, job))
    for sharing in by_out.values():
        # Pipelines of a sweep may share a step. It is built once.
        distinct = {
            (step.request.task.name, repr(step.request.settings) if step.name else name): (name, step, job)
            for name, step, job in sharing
        }
        if len(distinct) < 2:
            continue
        planned = [(name, step, _targets(step, job)) for name, step, job in distinct.values()]
        for (one, a, ours), (other, b, theirs) in itertools.combinations(planned, 2):
            if what := _clash(a, ours, b, theirs):
                raise ConflictError(
                    f"[{one}] and [{other}] would both write {what} in {shown_out(a.request.job)}, "
                    "so nothing was started.\n"
                    "Leave out unset, or let it vary, as in 'out=data/fw_${tokens}'."
                )


def _targets(step: Step, job: SweepJob) -> Sequence[Target] | None:
    """Return what a step would write, or None if it cannot be planned yet. The job then reports any error."""
    task = step.request.task
    assert isinstance(task, Task)
    try:
        with env_override(job.hydra.env), console.quiet():
            return task.plan(step.request.settings, step.request.job).targets
    except (PrepError, OSError):
        return None


def _clash(a: Step, ours: Sequence[Target] | None, b: Step, theirs: Sequence[Target] | None) -> str | None:
    if ours is None or theirs is None:
        # Without a plan, only tasks with one artifact per folder are sure to clash. Locks protect the others.
        tasks = {a.request.task.name, b.request.task.name}
        one_per_folder = tasks <= {"tokenize", "mix"} or tasks in ({"samples"}, {"hidden_states"})
        return "the same files" if one_per_folder and (a.after or b.after) else None
    for one, other in itertools.product(ours, theirs):
        files = set(one.files).intersection(other.files) | set(one.patterns).intersection(other.patterns)
        same = one.name == other.name and one.fingerprint(a.request.task.name) == other.fingerprint(
            b.request.task.name
        )
        # Jobs may add to one artifact in turn, or share an extra one, as variants share a model's config.
        if same and (not files if one.additive else len(ours) > 1 and ours[0].name != theirs[0].name):
            continue
        if files or one.name == other.name:
            return some(sorted(files)) or f"{one.name}.prep.json"
    return None


ROWS = 16
"""With the lines around them, this many rows fit a terminal of 24 lines."""
_PLOTS = 8
_FIGURES = 2


def summary(jobs: Sequence[SweepJob]) -> str:
    """Return a table that fits the terminal, with failures first. One short pipeline keeps its steps' order."""
    rows = list(_rows(jobs))
    if len(jobs) > 1 or len(rows) > ROWS:
        rows.sort(key=lambda row: (row[2].error is None, not row[2].failed))
    cells = [("job", "status", "result", "")]
    for name, step, result in rows[:ROWS]:
        cells.append(
            (printable(name), result.state, printable(_cause(result) or _path(step)), _figures(result))
        )
    columns = max(shutil.get_terminal_size().columns, 40)
    names, states = (max(len(row[at]) for row in cells) for at in (0, 1))
    names = min(names, columns // 2)
    lines = []
    for name, state, outcome, figures in cells:
        line = f"  {_cut_middle(name, names):<{names}}  {state:<{states}}  {outcome}"
        for figure in filter(None, figures.split("; ")):  # whole ones only, since a cut number misleads
            line += f"  {figure}" if len(line) + len(figure) + 2 <= columns else ""
        lines.append(_cut(line, columns))
    if len(rows) > ROWS:
        lines.append(_cut(f"  and {len(rows) - ROWS:,} more: {_counts(rows[ROWS:])}", columns))
    title = [_cut(f"{len(rows):,} {'steps' if jobs[0].is_pipeline else 'jobs'}: {_counts(rows)}", columns)]
    return "\n".join(title * (len(rows) > 1) + lines)


def progress_line(job: SweepJob, index: int) -> str:
    """Describe a step that has just ended."""
    step, result = job.steps[index], job.results[index]
    return (
        " ".join(filter(None, [job.name, step.name]))
        + f": {result.state} {_path(step) * result.done}".rstrip()
    )


def _counts(rows: Sequence[tuple[str, Step, Result]]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in Counter(row[2].state for row in rows).items())


def _cut(text: str, width: int) -> str:
    return text.rstrip() if len(text.rstrip()) <= width else f"{text[: width - 3]}..."


def _cut_middle(text: str, width: int) -> str:
    """Shorten a job's name, and keep its end, where names usually differ."""
    return text if len(text) <= width else f"{text[: width // 3]}...{text[width // 3 + 3 - width :]}"


def _cause(result: Result) -> str:
    return (result.error or "").partition("\n")[0]


def _figures(result: Result) -> str:
    return "; ".join([f"{label} {value}" for label, value in result.figures.items()][:_FIGURES])


def _path(step: Step) -> str:
    return shown_out(step.request.job) if isinstance(step.request.task, Task) else ""


def _table(jobs: Sequence[SweepJob]) -> Table:
    rows = [[name, r.state, _cause(r) or _figures(r), _path(step)] for name, step, r in _rows(jobs)]
    return Table("Jobs", ["job", "status", "figures", "path"], rows)


def report(jobs: Sequence[SweepJob], is_sweep: bool) -> Report:
    rows = list(_rows(jobs))
    states = [result.state for _, _, result in rows]
    numbers = {name: _numbers(result) for name, _, result in rows if result.done}
    plots: list[Section] = []
    for metric in dict.fromkeys(metric for each in numbers.values() for metric in each):
        having = {name: each[metric] for name, each in numbers.items() if metric in each}
        if len(set(having.values())) > 1:
            plots.append(
                Bars(metric.replace("_", " ").replace(".", " "), list(having), list(having.values()))
            )
    title = f"{'sweep' if is_sweep else 'pipeline'}: {jobs[0].request.task.name if is_sweep else jobs[0].request.label}"
    return Report(
        title,
        {state: str(states.count(state)) for state in dict.fromkeys(states)},
        [_table(jobs), *plots[:_PLOTS]],
        [],
    )


def _rows(jobs: Sequence[SweepJob]) -> Iterator[tuple[str, Step, Result]]:
    for job in jobs:
        for step, result in zip(job.steps, job.results, strict=True):
            yield (
                " ".join(filter(None, [job.name * (len(jobs) > 1), step.name])) or job.request.label,
                step,
                result,
            )


def _numbers(result: Result) -> dict[str, float]:
    with contextlib.suppress(PrepError, OSError):
        manifests = result.manifests()
        size = {"megabytes": sum(each.bytes for each in manifests) / 1e6} if manifests else {}
        own = metrics_of([each for each in manifests if each.stats], {})
        return (
            size
            | {
                name: value
                for name, value in result.metrics.items()
                if name == "seconds" and result.state == "built"
            }
            | own
        )
    return {}


class Sweep:
    def __init__(self, jobs: Sequence[SweepJob], launcher: Launcher | None) -> None:
        """Without a launcher, the jobs run in this process, one after another."""
        self._jobs, self._launcher, self._batch_numbers = jobs, launcher, itertools.count()
        self._parent: TrackedRun | None = None
        self._where: str | None = None
        self._total = sum(len(job.steps) for job in jobs)
        self._quiet = len(jobs) > ROWS
        """Whether each job prints one line of progress instead of its summary."""

    def run(self) -> None:
        """Run every job, and fill in its results."""
        jobs, started = self._jobs, time.time()
        refuse_clashes(jobs)
        if jobs[0].hydra.sweep_dir and jobs[0].hydra.config_dir and not jobs[0].request.common.dry_run:
            save_yaml(Path(jobs[0].hydra.sweep_dir, "multirun.yaml"), sweep_config(jobs))
        for job in jobs:
            job.save_config(finished=False)
        if len(jobs) > 1 and all(job.has_all_ranks for job in jobs):
            settings = {"task": jobs[0].request.task.name, "jobs": [job.name for job in jobs]}
            self._parent = self._start(
                jobs, f"sweep of {jobs[0].request.task.name}", settings, sweep_config(jobs)
            )
        for job in jobs:
            if job.is_pipeline and job.has_all_ranks:
                job.run = self._start(
                    [job], job.name or job.request.label, job.request.resolved(), job.config()
                )
        try:
            with terminable():
                for index in range(max(len(job.steps) for job in jobs)):
                    self._run_steps([job for job in jobs if index < len(job.steps)], index)
        finally:
            self._close(time.time() - started)

    def _start(
        self, jobs: Sequence[SweepJob], name: str, settings: dict[str, Any], config: dict[str, Any]
    ) -> TrackedRun | None:
        request = jobs[0].request
        if request.common.dry_run or not request.common.tracking.enabled:
            return None
        with env_override(jobs[0].hydra.env):
            store = common_tracking([job.request.common.tracking for job in jobs])
            return start_run(
                store,
                name=name,
                task=request.task.name,
                settings=settings,
                config=config,
                parent=self._parent,
            )

    def _run_steps(self, jobs: Sequence[SweepJob], index: int) -> None:
        ready = []
        for job in jobs:
            if blocked := _blocked(job, job.steps[index]):
                job.results.append(blocked)
            else:
                ready.append(job)
        if self._launcher is None or any(job.request.common.dry_run for job in ready):
            for job in ready:
                self._run_here(job, index)
            return
        for batch in _batches(ready, index, self._jobs[0].hydra.batch_size):
            results = iter(self._launch(batch, index))
            for job in batch:
                self._conclude(job, index, list(itertools.islice(results, len(job.ranks[index]))))

    def _run_here(self, job: SweepJob, index: int) -> None:
        step, ranks, results = job.steps[index], job.ranks[index], []
        hidden = self._quiet and isinstance(step.request.task, Task) and not step.request.common.dry_run
        if (title := " ".join(filter(None, [step.name, job.name]))) and not hidden:
            console.complain(f"[{title}]")
        for rank in ranks[:1] if step.request.common.dry_run else ranks:
            with job_context(job.hydra, rank.request), summary_hidden(rank.request, self._quiet):
                result, error, where = attempt(
                    rank.request, self._recorder(job, step) if len(ranks) == 1 else None
                )
            self._where = where or self._where
            if isinstance(error, InputError) and step.after and step.request.common.dry_run:
                console.say(
                    f"{step.request.task.name}: dry run; it can be planned once {', '.join(step.after)} is built"
                )
                result, error = Result("dry run"), None
            results.append(result)
            if error and not isinstance(error, Exception):
                self._conclude(job, index, results, recorded=len(ranks) == 1)
                raise error
            if error:
                print_error(error)
        self._conclude(job, index, results, recorded=len(ranks) == 1)

    def _launch(self, jobs: Sequence[SweepJob], index: int) -> list[Result]:
        """Run one step of these jobs through the launcher, and return the result of each rank."""
        assert self._launcher
        steps = [rank for job in jobs for rank in job.ranks[index]]
        hydra = [replace(job.hydra, saved={}) for job in jobs for _ in job.ranks[index]]
        concurrency = self._launcher.local_concurrency(len(steps))
        share = concurrency and max(1, available_cpus() // concurrency)
        values = [step.values | {"workers": step.values.get("workers") or share} for step in steps]
        folder, started = self._launcher.folder, time.time()
        batch = Batch(
            values,
            hydra,
            self._quiet,
            folder,
            next(self._batch_numbers),
            os.getcwd(),
            concurrency,
            os.environ.get(GPUS),
        )
        with contextlib.ExitStack() as stack:
            if self._launcher.is_slurm:
                from prep.cli.squeue import watch_queue

                stack.enter_context(watch_queue())
            trouble = self._launcher.launch(batch, len(steps))
        lost = Result(
            "failed",
            error=f"Its process ended without a result. {trouble}".strip(),
            started=started,
            ended=time.time(),
        )
        results = [batch.result(number) or lost for number in range(len(steps))]
        unseen = (result.error for result in results if result is lost or self._launcher.hides_output)
        for error in dict.fromkeys(filter(None, unseen)):  # ranks tend to fail alike
            console.complain(f"error: {error}")
        return results

    def _conclude(self, job: SweepJob, index: int, ranks: list[Result], recorded: bool = False) -> None:
        job.results.append(result := _of_all_ranks(ranks))
        if not recorded:
            recorder = self._recorder(job, job.steps[index])
            with env_override(job.hydra.env), console.job_log():
                if result.state != "waiting":
                    recorder.begin(result.started)
                self._where = recorder.finish(result) or self._where
        if len(job.results) == len(job.steps) and not any(each.failed for each in job.results):
            job.save_config(finished=True)
        if self._quiet:
            done = sum(len(each.results) for each in self._jobs)
            console.complain(f"[{done}/{self._total}] {progress_line(job, index)}")

    def _recorder(self, job: SweepJob, step: Step) -> Recorder:
        return Recorder(step.request, job.run or self._parent, step.name or job.name)

    def _close(self, seconds: float) -> None:
        jobs = self._jobs
        for job in jobs:
            job.results += [Result("stopped")] * (len(job.steps) - len(job.results))
        parents = [(job.run, [job]) for job in jobs] + [(self._parent, list(jobs))]
        with console.job_log():
            for run, children in parents:
                if run:
                    status = status_of(_of_all_ranks([result for job in children for result in job.results]))
                    page = report(children, is_sweep=run is self._parent)
                    self._where = run.finish(status, metrics={"seconds": seconds}, report=page) or self._where
        with contextlib.suppress(OSError):
            # With json=true, stdout is for JSON alone.
            as_json = any(getattr(step.request.settings, "json", False) for job in jobs for step in job.steps)
            say = console.complain if as_json else console.say
            say(f"\n{summary(jobs)}")
            if any(result.state == "waiting" and job.is_pipeline for job in jobs for result in job.results):
                say("Some steps wait for other ranks. TrackedRun this again when they are done.")
            if self._where:
                say(f"Record: {self._where}")


def _blocked(job: SweepJob, step: Step) -> Result | None:
    """Return the result of a step that cannot run, because a step that it reads failed or is unfinished."""
    before = [
        result for earlier, result in zip(job.steps, job.results, strict=False) if earlier.name in step.after
    ]
    if any(result.failed for result in before):
        return Result("skipped")
    return Result("waiting") if any(result.state == "waiting" for result in before) else None


def _batches(jobs: Sequence[SweepJob], index: int, limit: int | None) -> Iterator[list[SweepJob]]:
    """Group the jobs to launch together. Those that share a folder take turns, since they may share an artifact."""
    seen, turns = Counter[object](), []
    for job in jobs:
        turns.append(seen[out := job.steps[index].request.job.out])
        seen[out] += 1
    for turn in range(max(seen.values(), default=0)):
        together = [job for job, own in zip(jobs, turns, strict=True) if own == turn]
        size = limit or len(together)
        yield from (together[start : start + size] for start in range(0, len(together), size))


def _of_all_ranks(results: Sequence[Result]) -> Result:
    """Combine the ranks' results: the worst state, all logs, and the time from first start to last end."""
    order = ["stopped", "failed", "skipped", "built", "reused", "answered", "dry run", "waiting"]
    worst = min(results, key=lambda result: order.index(result.state))
    started, ended = min(result.started for result in results), max(result.ended for result in results)
    return replace(worst, log="".join(result.log for result in results), started=started, ended=ended)
