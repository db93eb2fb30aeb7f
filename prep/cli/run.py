"""Runs one job: plans it, has the engine reuse or build its artifacts, prints the summary and records it."""

import contextlib
import errno
import json
import logging
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from prep.cli.request import Request
from prep.core import console
from prep.core.errors import InputError, InputUnavailable, OutputError, PrepError
from prep.core.headlines import Headline, as_metrics
from prep.core.quantities import show_seconds, show_size
from prep.core.secrets import redact_all
from prep.core.sections import Figures
from prep.core.signals import terminable
from prep.core.untrusted import some
from prep.engine.build import Produced, describe_plan, produce
from prep.engine.decide import reuse_without_inputs
from prep.engine.job import Job
from prep.engine.lineage import inherited_faults
from prep.engine.manifest import Manifest
from prep.stores.store import keeping_listings
from prep.tasks import revisions_of
from prep.tasks.task import Query, Task
from prep.tracking.settings import sqlite_path

if TYPE_CHECKING:
    from prep.tracking.record import Status, TrackedRun

log = logging.getLogger(__name__)

_ADVICE = {
    errno.ENOSPC: "Make room and run the same command again: the work so far is kept.",
    errno.EDQUOT: "Make room and run the same command again: the work so far is kept.",
    errno.EACCES: "Check the permissions, or choose another out.",
    errno.EROFS: "Choose another out.",
}
State = Literal["stopped", "failed", "skipped", "built", "reused", "shared", "answered", "dry run", "waiting"]
"""Worst first. A step is `skipped` after a failed one, `shared` if another arm built it, or `waiting` for ranks."""


@dataclass(frozen=True)
class Result:
    """How a job ended, as plain data that another process can summarise or record."""

    state: State
    manifest_paths: list[str] = field(default_factory=list)
    figures: Figures = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    log: str = ""
    error: str | None = None
    started: float = 0
    ended: float = 0
    headlines: list[Headline] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return self.state in ("failed", "stopped", "skipped")

    @property
    def done(self) -> bool:
        return self.state in ("built", "reused", "shared", "answered")

    @property
    def cause(self) -> str:
        return (self.error or "").partition("\n")[0]

    @property
    def status(self) -> "Status":
        return "KILLED" if self.state in ("stopped", "skipped") else "FAILED" if self.failed else "FINISHED"

    def manifests(self) -> list[Manifest]:
        return [Manifest.read(Path(path)) for path in self.manifest_paths]


def combined(results: Sequence[Result]) -> Result:
    """Combine results: the worst state, all logs, and the time from the first start to the last end."""
    worst = min(results, key=lambda result: get_args(State).index(result.state))
    started, ended = min(result.started for result in results), max(result.ended for result in results)
    return replace(worst, log="".join(result.log for result in results), started=started, ended=ended)


def run_job(request: Request) -> Result:
    """Run a job and record it. Raise its error, if any, after the record is complete."""
    result, error, where = attempt(request, Recorder(request))
    if error:
        raise error
    if where:
        console.say(f"Record: {where}")
    return result


def attempt(request: Request, recorder: "Recorder | None") -> tuple[Result, BaseException | None, str | None]:
    """Run a job without raising. Return its result, its error, and how to open its record."""
    task, started = request.task, time.time()
    error: BaseException | None = None
    with console.job_log() as job_log, terminable():
        try:
            with _explained(request):
                if isinstance(task, Query):
                    result = _answer(task, request, job_log.note)
                else:
                    assert isinstance(task, Task)
                    result = _make(task, request, recorder) if request.writes else _dry_run(task, request)
                    error = PrepError(result.error) if result.error else None
        except BaseException as caught:
            error = caught
            # submitit ends a job that it requeues with SystemExit.
            state: State = "failed" if isinstance(error, Exception) else "stopped"
            job_log.note(str(error) if isinstance(error, PrepError) else traceback.format_exc())
            result = Result(state, error=console.safe(str(error)) or type(error).__name__)
        result = replace(result, log=job_log.text() + result.log, started=started, ended=time.time())
        return result, error, recorder.finish(result) if recorder else None


@contextlib.contextmanager
def _explained(request: Request) -> Iterator[None]:
    """Turn operating system errors into messages that say what to do."""
    try:
        yield
    except OSError as error:
        where = error.filename or request.job.out
        advice = _ADVICE.get(error.errno or 0, "")
        raise OutputError(f"{where}: {error.strerror or error}.\n{advice}".strip()) from error


def _answer(query: Query[Any], request: Request, note: Callable[[str], None]) -> Result:
    """Print a query's answer, and `note` it in the log that a pipeline records."""
    if request.common.dry_run and query.changes_store:
        console.say(f"{query.name}: dry run, nothing is recorded")
        return Result("dry run")
    answer = query.answer(request.settings, request.job, request.common.tracking)
    text = "\n".join(each if isinstance(each, str) else console.tabulated(each) for each in answer.shown)
    note(text)
    if request.settings.json:
        console.write(json.dumps(redact_all(answer.data), indent=1, allow_nan=False))
    else:
        console.say(text)
    if answer.failure:
        raise PrepError(answer.failure)
    return Result("answered", figures=answer.figures)


def _dry_run(task: Task[Any], request: Request) -> Result:
    with contextlib.ExitStack() as stack:
        job = request.job
        if job.url:
            import tempfile

            job = job.writing_to(request.out, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        job.output.catch_up()
        plan = task.plan(request.settings, job)
        console.say("\n".join([f"{task.name}: dry run, nothing is written", *describe_plan(job, plan)]))
    if plan.refusal:
        raise InputError(plan.refusal)
    return Result("dry run")


def _make(task: Task[Any], request: Request, recorder: "Recorder | None") -> Result:
    started = time.monotonic()
    begin: Callable[[], None] = recorder.begin if recorder else lambda: None
    # Of a job's ranks only the one that finishes is recorded, so its run begins with that step.
    if request.job.layout.world_size == 1:
        begin()
    produced = _produce(task, request, begin)
    for manifest in produced.manifests if produced.complete else ():
        with contextlib.suppress(
            *([] if produced.built else [PermissionError])
        ):  # reuse needs no write access
            write_card_of(request, manifest)
    seconds = time.monotonic() - started
    text = _summary(task, request.job, produced, seconds)
    for warning in dict.fromkeys(_warnings(task, produced)):
        log.warning("%s", warning)
    with contextlib.suppress(OSError):  # a full log must not turn finished work into a failure
        console.say(text)
    if produced.complete and produced.refusal:
        raise InputError(produced.refusal)
    failures = (task.failure(request.settings, each) for each in produced.manifests if produced.complete)
    failure = console.safe("\n".join(filter(None, failures))) or None
    state: State = "waiting" if not produced.complete else "built" if produced.built else "reused"
    return Result(
        "failed" if failure else state,
        [str(manifest.path) for manifest in produced.manifests if produced.complete],
        task.figures_of(produced.manifests),
        _throughput(produced.built, seconds),
        log=console.safe(text) + "\n",
        error=failure,
        headlines=task.headlines_of(produced.manifests) if produced.complete else [],
    )


def write_card_of(
    request: Request, manifest: Manifest, evaluation: tuple[Manifest, int] | None = None
) -> None:
    """Write the model card of one of a request's artifacts, if that is a model folder."""
    if "card" in manifest.stats and isinstance(request.task, Task):
        from prep.checkpoints.cards import write_card

        write_card(manifest, request.task.figures(manifest), request.job.output, evaluation)


def _warnings(task: Task[Any], produced: Produced) -> Iterator[str]:
    for manifest in produced.manifests:
        yield from task.warnings(manifest)
    for manifest in produced.built:
        for fault in inherited_faults(manifest, revisions_of):
            yield f"{manifest.name} may be wrong: {fault}. Rebuild that input, then run this again."


def _produce(task: Task[Any], request: Request, on_finishing: Callable[[], None]) -> Produced:
    settings, job = request.settings, request.job
    job.output.catch_up()
    try:
        with keeping_listings(job.recipe.listings) if job.recipe else contextlib.nullcontext():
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


def shown_out(job: Job) -> str:
    return job.url or console.short_path(job.out)


def _summary(task: Task[Any], job: Job, produced: Produced, seconds: float) -> str:
    name, out = task.name, shown_out(job)
    if not produced.complete:
        missing = some(map(str, produced.missing_ranks), 20)
        rest = f"Still missing: rank {missing}. The last one completes"
        rest = rest if missing else "Another rank is completing"
        return f"{name}: rank {job.layout.rank} is done after {show_seconds(seconds)}. {rest} {out}."
    files = [entry for manifest in produced.manifests for entry in manifest.files]
    files.sort(key=lambda entry: -entry.bytes)
    rows = {"files": some(f"{entry.path} ({show_size(entry.bytes)})" for entry in files)} if files else {}
    rows |= task.figures_of(produced.manifests)
    if job.layout.ray and produced.built and (nodes := produced.built[0].ranks):
        busy = sum(node["seconds"] for node in nodes) or 1
        rows["nodes"] = some(f"{node['host']} ({node['seconds'] / busy:.0%})" for node in nodes)
    if produced.built and produced.reused:
        rows["up to date"] = some(manifest.name for manifest in produced.reused)
    done = (
        f"wrote {out} in {show_seconds(seconds)}" if produced.built else f"{out} is up to date, nothing to do"
    )
    tables = [console.tabulated(task.table(each)) for each in produced.manifests] if task.table else []
    return "\n".join([*tables, f"{name}: {done}", console.aligned(rows)]).rstrip()


def _throughput(built: Sequence[Manifest], seconds: float) -> dict[str, float]:
    metrics = {"seconds": seconds}
    # The last rank's own time is not the job's: the others worked before or beside it.
    seconds = max(
        [seconds, *(rank["seconds"] for manifest in built for rank in manifest.ranks if "tasks" not in rank)]
    )
    if built:
        metrics["bytes_per_second"] = sum(manifest.bytes for manifest in built) / seconds
    if tokens := sum(_tokens(manifest) for manifest in built):
        metrics["tokens_per_second"] = tokens / seconds
    return metrics


def _tokens(manifest: Manifest) -> int:
    return int(manifest.stats.get("tokens") or sum(e.info.get("tokens", 0) for e in manifest.files if e.info))


class Recorder:
    """Decides whether a job becomes an MLflow run, and records it. Any step of a pipeline does, even a query."""

    def __init__(
        self,
        request: Request,
        parent: "TrackedRun | None" = None,
        name: str | None = None,
        is_step: bool = False,
        params: Mapping[str, str] = {},
        tags: Mapping[str, str] = {},
    ) -> None:
        self._params, self._tags = params, tags
        self._request, self._parent, self._name = request, parent, name or request.label
        self._is_step = is_step and parent is not None
        self._run: TrackedRun | None = None

    @property
    def link(self) -> dict[str, str] | None:
        return self._run.link if self._run else None

    def begin(self, started: float | None = None) -> None:
        """Start the run in the background, unless it has started or the job is not tracked."""
        request, tracking = self._request, self._request.common.tracking
        if self._run is None and tracking.enabled and (request.writes or self._is_step):
            from prep.tracking.record import TrackedRun  # an untracked job starts without it

            task, settings, config = request.task.name, request.resolved(), request.config()
            self._run = TrackedRun(
                tracking, self._name, task, settings, config, self._parent, started, self._tags, self._params
            )

    def finish(self, result: Result) -> str | None:
        """End the run, link the new manifests to it, and return how to open it. None if there is no run."""
        task = self._request.task
        if self._should_record(result):
            self.begin(result.started)
        if self._run is None:
            return None
        manifests: list[Manifest] = []
        with contextlib.suppress(PrepError, OSError):  # a later job of a sweep may have replaced them
            manifests = result.manifests()
        where = self._run.finish(
            result.status,
            manifests=manifests,
            metrics=as_metrics(result.headlines) | result.metrics,
            report=task.report(self._request.label, manifests)
            if manifests and isinstance(task, Task)
            else None,
            log=result.log,
            reused=result.state == "reused",
            error=result.error,
            ended=result.ended,
        )
        from prep.tracking.record import link_manifest

        for manifest in manifests:
            if self._run.link and _was_built(manifest, result):
                link_manifest(manifest, self._run.link, self._request.job.output)
        return where

    def _should_record(self, result: Result) -> bool:
        """Tell whether this rank records the job. Ranks on several machines must not write one SQLite file."""
        if result.state == "waiting":
            return False
        on_server = sqlite_path(self._request.common.tracking.resolved_uri()) is None
        return self._request.job.layout.rank == 0 or (result.failed and on_server)


def _was_built(manifest: Manifest, result: Result) -> bool:
    """Tell whether this job wrote a manifest. One that it reused stays linked to the run that built it."""
    if result.state != "built":
        return False
    created = datetime.fromisoformat(manifest.created).timestamp()
    return result.started - 0.001 <= created <= result.ended  # `created` is rounded down to a millisecond
