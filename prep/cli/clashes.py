"""Finds the jobs of a sweep or pipeline that would write the same files, before any starts."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from hydra.core.utils import env_override

from prep.cli.jobs import SweepJob
from prep.cli.steps import Step
from prep.cli.summary import shown_out
from prep.core import console
from prep.core.errors import ConflictError, PrepError
from prep.core.names import some
from prep.engine.plan import Target
from prep.tasks.task import Task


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
