"""Runs the jobs of a sweep or a pipeline, step by step, and records them under their parent runs."""

import contextlib
import itertools
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.utils import env_override

from prep.cli import overview
from prep.cli.clashes import refuse_clashes
from prep.cli.job_context import job_context, save_yaml
from prep.cli.jobs import SweepJob, sweep_config
from prep.cli.launch import Launcher
from prep.cli.recording import Recorder, status_of
from prep.cli.result import Result
from prep.cli.run import attempt
from prep.cli.steps import Step
from prep.cli.worker import GPUS, Batch, print_error, summary_hidden
from prep.core import console
from prep.core.errors import InputError
from prep.core.signals import terminable
from prep.engine.layout import available_cpus
from prep.tasks.task import Task
from prep.tracking.record import Run, start_run
from prep.tracking.store import store_for_parent


class Sweep:
    def __init__(self, jobs: Sequence[SweepJob], launcher: Launcher | None) -> None:
        """Without a launcher, the jobs run in this process, one after another."""
        self._jobs, self._launcher, self._batch_numbers = jobs, launcher, itertools.count()
        self._parent: Run | None = None
        self._where: str | None = None
        self._total = sum(len(job.steps) for job in jobs)
        self._quiet = len(jobs) > overview.ROWS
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
    ) -> Run | None:
        request = jobs[0].request
        if request.common.dry_run or not request.common.tracking.enabled:
            return None
        with env_override(jobs[0].hydra.env):
            store = store_for_parent([job.request.common.tracking.store() for job in jobs])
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
            console.complain(f"[{done}/{self._total}] {overview.progress_line(job, index)}")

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
                    report = overview.report(children, is_sweep=run is self._parent)
                    self._where = (
                        run.finish(status, metrics={"seconds": seconds}, report=report) or self._where
                    )
        with contextlib.suppress(OSError):
            # With json=true, stdout is for JSON alone.
            as_json = any(getattr(step.request.settings, "json", False) for job in jobs for step in job.steps)
            say = console.complain if as_json else console.say
            say(f"\n{overview.summary(jobs)}")
            if any(result.state == "waiting" and job.is_pipeline for job in jobs for result in job.results):
                say("Some steps wait for other ranks. Run this again when they are done.")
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
