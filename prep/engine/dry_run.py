"""Says what a plan would do, and writes nothing."""

from collections.abc import Iterator

from prep.core.names import printable, some
from prep.core.quantities import show_size
from prep.engine.decide import Match, Survey, decide
from prep.engine.job import Job
from prep.engine.plan import Plan

_LISTED_INPUTS = 10


def describe_plan(job: Job, plan: Plan) -> Iterator[str]:
    """Yield a line for each thing that `produce` would do, or raise the error that it would stop with."""
    for target in plan.targets:
        for entry in target.inputs[:_LISTED_INPUTS]:
            size = "" if entry.bytes is None else f" ({show_size(entry.bytes)})"
            yield f"read   {printable(entry.path)}{size}"
        if (more := len(target.inputs) - _LISTED_INPUTS) > 0:
            total = show_size(sum(entry.bytes or 0 for entry in target.inputs))
            yield f"read   {more:,} more files ({total} in all)"
        yield from _describe_decision(Survey(job, target))
    yield from plan.describe()


def _describe_decision(decider: Survey) -> Iterator[str]:
    job, target = decider.job, decider.target
    folder = job.work_folder(target.name)
    if old := decider.reusable():
        yield f"skip   {some(entry.path for entry in old.files)} ({show_size(old.bytes)}): up to date"
        return
    if job.output.commit_pending(folder):
        yield f"finish the interrupted commit of {target.name}"
        return
    decision = decide(job, target, found := decider.look())
    match = found.comparison.match if found.comparison else None
    if match is Match.UNCERTAIN and not job.force:
        yield f"check  {target.name} by making it again: {match.value}"
        return
    if found.comparison and match is Match.OUTDATED:
        yield f"redo   {target.name}: {'; '.join(found.comparison.reasons)}"
    if names := decision.occupants.files_to_remove():
        yield f"remove {some(names)}"
    if not decision.reason_to_discard and found.unfinished.has_progress:
        yield f"resume the unfinished work in {folder}"
    size = "" if target.size is None else f" ({show_size(target.size)})"
    yield f"write  {some(target.files or target.patterns, 20)}{size} in {job.out}"
