"""Runs one job: plans it, has the engine reuse or build its artifacts, prints the summary and records it."""

import contextlib
import errno
import json
import logging
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from prep.cli.recording import Recorder
from prep.cli.request import Request, staged
from prep.cli.result import Result, State
from prep.cli.summary import summary, throughput
from prep.core import console
from prep.core.errors import InputError, InputUnavailable, OutputError, PrepError
from prep.core.secrets import redact_all
from prep.core.signals import terminable
from prep.engine.build import Produced, produce
from prep.engine.claim import folder_lock
from prep.engine.decide import reuse_without_inputs
from prep.engine.dry_run import describe_plan
from prep.engine.job import Job
from prep.engine.lineage import inherited_faults
from prep.tasks import revisions_of
from prep.tasks.task import Query, Task

log = logging.getLogger(__name__)

_ADVICE = {
    errno.ENOSPC: "Make room and run the same command again: the work so far is kept.",
    errno.EDQUOT: "Make room and run the same command again: the work so far is kept.",
    errno.EACCES: "Check the permissions, or choose another out.",
    errno.EROFS: "Choose another out.",
}


def run_job(request: Request) -> Result:
    """Run a job and record it. Raise its error, if any, after the record is complete."""
    result, error, where = attempt(request, Recorder(request))
    if error:
        raise error
    if where:
        console.say(f"Record: {where}")
    return result


def attempt(request: Request, recorder: Recorder | None) -> tuple[Result, BaseException | None, str | None]:
    """Run a job without raising. Return its result, its error, and how to open its record."""
    task, started, error = request.task, time.time(), None
    with console.job_log() as job_log, terminable():
        try:
            with explained(request):
                if isinstance(task, Query):
                    result = _answer(task, request)
                else:
                    assert isinstance(task, Task)
                    result = (
                        _dry_run(task, request) if request.common.dry_run else _make(task, request, recorder)
                    )
        except BaseException as caught:
            error = caught
            # submitit ends a job that it requeues with SystemExit.
            state: State = "failed" if isinstance(error, Exception) else "stopped"
            job_log.note(str(error) if isinstance(error, PrepError) else traceback.format_exc())
            result = Result(state, error=console.safe(str(error)) or type(error).__name__)
        result = replace(result, log=job_log.text() + result.log, started=started, ended=time.time())
        return result, error, recorder.finish(result) if recorder else None


@contextlib.contextmanager
def explained(request: Request) -> Iterator[None]:
    """Turn operating system errors into messages that say what to do."""
    try:
        yield
    except BrokenPipeError:
        raise PrepError("The reader of the output has gone.") from None
    except OSError as error:
        where = error.filename or request.job.out
        advice = _ADVICE.get(error.errno or 0, "")
        raise OutputError(f"{where}: {error.strerror or error}.\n{advice}".strip()) from error


def _answer(query: Query[Any], request: Request) -> Result:
    if request.common.dry_run and query.changes_store:
        console.say(f"{query.name}: dry run, nothing is recorded")
        return Result("dry run")
    answer = query.answer(request.settings, request.job, request.common.tracking.store())
    if request.settings.json:
        print(json.dumps(redact_all(answer.data), indent=1, allow_nan=False), flush=True)
    else:
        console.say(
            "\n".join(each if isinstance(each, str) else console.tabulated(each) for each in answer.shown)
        )
    if answer.failure:
        raise PrepError(answer.failure)
    return Result("answered", figures=answer.figures)


def _dry_run(task: Task[Any], request: Request) -> Result:
    with contextlib.ExitStack() as stack:
        job = request.job
        if job.remote:
            import tempfile

            job = staged(job, request.out, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        _read_store(job)
        plan = task.plan(request.settings, job)
        console.say("\n".join([f"{task.name}: dry run, nothing is written", *describe_plan(job, plan)]))
    if plan.refusal:
        raise InputError(plan.refusal)
    return Result("dry run")


def _read_store(job: Job) -> None:
    """Bring the staging folder up to date, if `out` is a URL."""
    if job.remote:
        with folder_lock(job.out):
            job.remote.refresh()
            job.remote.fetch_journals()


def _make(task: Task[Any], request: Request, recorder: Recorder | None) -> Result:
    started = time.monotonic()
    begin: Callable[[], None] = recorder.begin if recorder else lambda: None
    # Of a job's ranks only the one that finishes is recorded, so its run begins with that step.
    if request.job.layout.world_size == 1:
        begin()
    produced = _produce(task, request, begin)
    seconds = time.monotonic() - started
    text = summary(task, request.job, produced, seconds)
    for warning in dict.fromkeys(_warnings(task, produced)):
        log.warning("%s", warning)
    with contextlib.suppress(OSError):  # a closed pipe must not turn finished work into a failure
        console.say(text)
    if produced.complete and produced.refusal:
        raise InputError(produced.refusal)
    return Result(
        "waiting" if not produced.complete else "built" if produced.built else "reused",
        [str(manifest.path) for manifest in produced.manifests if produced.complete],
        task.figures_of(produced.manifests),
        throughput(produced.built, seconds),
        log=console.safe(text) + "\n",
    )


def _warnings(task: Task[Any], produced: Produced) -> Iterator[str]:
    for manifest in produced.manifests:
        yield from task.warnings(manifest)
    for manifest in produced.built:
        for fault in inherited_faults(manifest, revisions_of):
            yield f"{manifest.name} may be wrong: {fault}. Rebuild that input, then run this again."


def _produce(task: Task[Any], request: Request, on_finishing: Callable[[], None]) -> Produced:
    settings, job = request.settings, request.job
    _read_store(job)
    try:
        plan = task.plan(settings, job)
    except InputUnavailable as error:
        if not (reused := reuse_without_inputs(job, task.parts(settings), error)):
            raise
        log.warning(
            "%s\nThe finished artifact is intact, so it is reused without checking its inputs.", error
        )
        produced = Produced(reused=reused)
    else:
        produced = replace(produce(job, plan, on_finishing), refusal=plan.refusal)
    for manifest in () if produced.refusal else produced.reused:
        task.accept(settings, manifest)
    return produced
