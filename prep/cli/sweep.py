"""Runs the jobs of a sweep or a pipeline step by step, records them under their parent runs, and summarises them."""

import contextlib
import itertools
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.utils import env_override

from prep.cli.comparison import ArmComparison
from prep.cli.hydra_keys import job_context, save_yaml
from prep.cli.jobs import JobStep, SweepJob
from prep.cli.launch import Launcher, print_error, summary_hidden
from prep.cli.run import Recorder, Result, attempt, combined, write_card_of
from prep.cli.steps_summary import metrics_of_steps, path_of, pipeline_report, steps_text
from prep.core import console
from prep.core.errors import ConflictError, InputError, PrepError
from prep.core.signals import terminable
from prep.core.untrusted import some
from prep.engine.job import Target
from prep.engine.manifest import portable
from prep.tasks.task import Task
from prep.tracking.entries import shared_settings
from prep.tracking.record import TrackedRun
from prep.tracking.settings import common_tracking

_FULL_SUMMARIES = 16
"""In a sweep of more jobs than this, each prints one line of progress instead of its summary."""
_PIPE_COLUMNS = 200
_ARM = "prep.arm"
"""The tag of each arm's run, which lists arms in MLflow without their sweep and their steps."""


@dataclass(frozen=True)
class _Turn:
    """One run of a step, for all the arms that share it. It is recorded under the first."""

    arms: Sequence[SweepJob]
    index: int

    @property
    def job(self) -> SweepJob:
        return self.arms[0]

    @property
    def step(self) -> JobStep:
        return self.job.steps[self.index]

    @property
    def swept(self) -> dict[str, str]:
        """The swept values that all its arms have."""
        return {k: v for k, v in self.job.swept.items() if all(arm.swept.get(k) == v for arm in self.arms)}

    @property
    def name(self) -> str:
        values = " ".join(map("=".join, self.swept.items()))
        return f"{self.step.name} ({values})" if self.step.name and values else self.step.name or values


class Sweep:
    def __init__(self, jobs: Sequence[SweepJob], launcher: Launcher | None) -> None:
        """Without a launcher, the jobs run in this process, one after another."""
        self._jobs, self._launcher = jobs, launcher
        self._parent: TrackedRun | None = None
        self._where: str | None = None
        self._recorders: list[Recorder] = []
        """Those of the arms that are no pipelines."""
        self._quiet = len(jobs) > _FULL_SUMMARIES
        self._subject = " and ".join(dict.fromkeys(job.subject for job in jobs))
        self._tags = {_ARM: self._subject} if len(jobs) > 1 else {}

    def run(self) -> None:
        """Run every job, and fill in its results."""
        jobs, first, started = self._jobs, self._jobs[0], time.time()
        if any(job.is_pipeline for job in jobs):
            from prep.cli.step_checks import check_later_steps

            check_later_steps(jobs)
        _refuse_clashes([(job, step) for job in jobs for step in job.steps], "nothing")
        if first.hydra.sweep_dir and first.hydra.config_dir and not first.request.common.dry_run:
            save_yaml(Path(first.hydra.sweep_dir, "multirun.yaml"), self._config())
        for job in jobs:
            job.save_config(finished=False)
        if len(jobs) > 1 and all(job.has_all_ranks for job in jobs):
            settings = {"task": first.request.task.name, "jobs": [job.name for job in jobs]}
            self._parent = self._start(jobs, f"sweep of {self._subject}", settings, self._config())
        # MLflow's comparison shows the params that differ. Those should be the swept keys, not the folders that follow.
        pipelines = [job for job in jobs if job.is_pipeline and job.has_all_ranks]
        shared = shared_settings([job.request.resolved() for job in pipelines]) if pipelines else {}
        for job in pipelines:
            job.run = self._start([job], job.label or job.subject, shared, job.config())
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
        """Start the run of the whole sweep, or of one pipeline."""
        first = jobs[0]
        if first.request.common.dry_run or not first.request.common.tracking.enabled:
            return None
        tags, params = (self._tags, first.swept) if len(jobs) == 1 else ({}, {})
        with env_override(first.hydra.env):
            tracking, task = (
                common_tracking([job.request.common.tracking for job in jobs]),
                first.request.task.name,
            )
            return TrackedRun(tracking, name, task, settings, config, self._parent, tags=tags, params=params)

    def _run_steps(self, jobs: Sequence[SweepJob], index: int) -> None:
        sharing = defaultdict[object, list[SweepJob]](list)
        for job in jobs:
            if blocked := _blocked(job, step := job.steps[index]):
                self._conclude(_Turn([job], index), [blocked])
            else:
                common = step.request.common
                sharing[_work(job, step), step.request.job.out, common.dry_run, common.force].append(job)
        turns = [_Turn(arms, index) for arms in sharing.values()]
        # Steps that read others can be planned only now. With force=true one would replace the other.
        _refuse_clashes([(turn.job, turn.step) for turn in turns if turn.step.after], "neither")
        if self._launcher is None or any(turn.job.request.common.dry_run for turn in turns):
            for turn in turns:
                self._run_here(turn)
            return
        for together in _launches(turns, self._jobs[0].hydra.batch_size):
            ranks = [(rank, turn.job.hydra) for turn in together for rank in turn.step.ranks]
            results = iter(self._launcher.run(ranks, self._quiet))
            for turn in together:
                self._conclude(turn, [next(results) for _ in turn.step.ranks])

    def _run_here(self, turn: _Turn) -> None:
        step, results = turn.step, []
        dry_run = step.request.common.dry_run
        if turn.name and not (self._quiet and step.request.writes):
            console.complain(f"[{turn.name}]")
        for rank in [step.request] if dry_run else step.ranks:
            with job_context(turn.job.hydra, rank), summary_hidden(rank, self._quiet):
                result, error, where = attempt(rank, None if step.other_ranks else self._recorder(turn))
            self._where = where or self._where
            if isinstance(error, InputError) and step.after and dry_run:
                console.say(
                    f"{rank.task.name}: dry run; it can be planned once {', '.join(step.after)} is built"
                )
                result, error = Result("dry run"), None
            results.append(result)
            if error and not isinstance(error, Exception):
                self._conclude(turn, results, recorded=not step.other_ranks)
                raise error
            if error:
                print_error(error)
        self._conclude(turn, results, recorded=not step.other_ranks)

    def _conclude(self, turn: _Turn, ranks: list[Result], recorded: bool = False) -> None:
        result, step = combined(ranks), turn.step
        shared = replace(result, state="shared") if result.state == "built" else result
        for job in turn.arms:
            job.results.append(result if job is turn.job else shared)
        if not recorded:
            recorder = self._recorder(turn)
            with env_override(turn.job.hydra.env), console.job_log():
                if result.state != "waiting":
                    recorder.begin(result.started)
                self._where = recorder.finish(result) or self._where
        for job in turn.arms:
            if result.manifest_paths and step.name and step.request.task.name == "evaluate":
                _add_to_cards(job, result)
            if len(job.results) == len(job.steps) and not any(each.failed for each in job.results):
                job.save_config(finished=True)
        if self._quiet:
            done, total = sum(len(j.results) for j in self._jobs), sum(len(j.steps) for j in self._jobs)
            console.complain(
                f"[{done}/{total}] {turn.name}: {_joined(result.state, path_of(step) * result.done)}"
            )

    def _recorder(self, turn: _Turn) -> Recorder:
        """Make the recorder of an arm or a step. A step has the swept values as tags, so params find only arms."""
        job, request = turn.job, turn.step.request
        if not job.is_pipeline:
            self._recorders.append(
                Recorder(request, self._parent, turn.name, params=turn.swept, tags=self._tags)
            )
            return self._recorders[-1]
        tags = {f"prep.swept.{name}": value for name, value in turn.swept.items()}
        return Recorder(request, job.run or self._parent, turn.name, is_step=True, tags=tags)

    def _close(self, seconds: float) -> None:
        jobs = self._jobs
        for job in jobs:
            job.results += [Result("stopped")] * (len(job.steps) - len(job.results))
        comparison = ArmComparison(jobs) if len(jobs) > 1 else None
        with console.job_log():
            for job in jobs:
                if job.run:
                    whole, report = combined(job.results), pipeline_report(f"pipeline: {job.subject}", job)
                    where = job.run.finish(
                        whole.status,
                        metrics=metrics_of_steps(job),
                        report=report,
                        error=whole.error,
                        ended=whole.ended,
                    )
                    self._where = where or self._where
            if self._parent and comparison:
                status = combined([result for job in jobs for result in job.results]).status
                report = comparison.report(f"sweep: {self._subject}", seconds)
                links = [*(job.run.link for job in jobs if job.run), *(each.link for each in self._recorders)]
                self._where = (
                    self._parent.finish(status, report=report, arms=list(filter(None, links))) or self._where
                )
        with contextlib.suppress(OSError):
            # With json=true, stdout is for JSON alone.
            as_json = any(getattr(step.request.settings, "json", False) for job in jobs for step in job.steps)
            say = console.complain if as_json else console.say
            width = max(shutil.get_terminal_size((_PIPE_COLUMNS, 0)).columns, 40)
            say(f"\n{comparison.text(width) if comparison else steps_text(jobs[0], width)}")
            if any(result.state == "waiting" and job.is_pipeline for job in jobs for result in job.results):
                say("Some steps wait for other ranks. Run this again when they are done.")
            if (top := self._parent or jobs[0].run) and top.report_path:
                say(f"Report: {console.short_path(top.report_path)}")
            if self._where:
                say(f"Record: {self._where}")


def _work(job: SweepJob, step: JobStep) -> object:
    """Tell steps apart by what they do. Those that are equal in several arms, and have one folder, run once."""
    return (step.request.task.name, repr(step.request.settings)) if step.name else id(job)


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


def _launches(turns: Sequence[_Turn], limit: int | None) -> Iterator[list[_Turn]]:
    """Group the steps to launch together. Those with one folder go in turn, since they may share an artifact."""
    seen, rounds = Counter[object](), defaultdict(list)
    for turn in turns:
        rounds[seen[out := turn.step.request.job.out]].append(turn)
        seen[out] += 1
    for together in rounds.values():
        size = limit or len(together)
        yield from (together[start : start + size] for start in range(0, len(together), size))


def _refuse_clashes(steps: Sequence[tuple[SweepJob, JobStep]], unstarted: str) -> None:
    """Raise if two jobs or steps would write the same files."""
    by_out: dict[Path, dict[object, tuple[str, JobStep, SweepJob]]] = defaultdict(dict)
    for job, step in steps:
        if isinstance(step.request.task, Task):
            name, request = _joined(step.name and f"step {step.name}", job.name), step.request
            by_out[request.job.out.resolve()][_work(job, step)] = name, step, job
    for sharing in (each for each in by_out.values() if len(each) > 1):
        planned = [(name, step, _targets(step, job)) for name, step, job in sharing.values()]
        for (one, a, ours), (other, b, theirs) in itertools.combinations(planned, 2):
            if what := _clash(a, ours, b, theirs):
                raise ConflictError(
                    f"[{one}] and [{other}] would both write {what} in {path_of(a)}, so {unstarted} was started.\n"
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


def _joined(*words: str | None) -> str:
    return " ".join(filter(None, words))
