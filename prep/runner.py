"""One job: plan, skip or build, track, and say what came of it."""

import contextlib
import errno
import logging
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

from prep import console
from prep.core.artifacts import Produced, produce, rehearse, reuse_unplanned
from prep.core.errors import InputUnavailable, OutputError, PrepError
from prep.core.manifest import Manifest
from prep.core.names import some
from prep.core.sections import Figures
from prep.core.signals import terminable
from prep.core.units import show_seconds, show_size
from prep.request import Request
from prep.tracking.record import Run, Status, Store, start_run
from prep.tracking.report import Report

log = logging.getLogger(__name__)

_WAYS_OUT = {
    errno.ENOSPC: "Make room and run the same command again: the work so far is kept.",
    errno.EDQUOT: "Make room and run the same command again: the work so far is kept.",
    errno.EACCES: "Check the permissions, or choose another out.",
    errno.EROFS: "Choose another out.",
}


@dataclass(frozen=True)
class Result:
    produced: Produced
    figures: Figures


def run_job(request: Request, parent: str | None = None) -> Result:
    with console.job_log() as job_log, terminable():
        if request.common.dry_run:
            with _explained(request):
                lines = rehearse(request.job, request.task.plan(request.settings, request.job))
                console.say("\n".join([f"{request.task.name}: dry run, nothing is written", *lines]))
            return Result(Produced(), {})
        tracking, started = request.common.tracking, time.monotonic()
        run = _start_run(request, parent) if tracking.enabled else None
        try:
            with _explained(request):
                produced = _produce(request)
        except BaseException as error:
            if run:
                job_log.note(str(error) if isinstance(error, PrepError) else traceback.format_exc())
                status: Status = "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
                run.finish(status, log=job_log.text(), error=str(error) or type(error).__name__)
            raise
        seconds, figures = time.monotonic() - started, _figures(request, produced.manifests)
        summary = _summary(request, produced, figures, seconds)
        if table := request.task.table:
            summary = "\n".join([*(console.tabulated(table(each)) for each in produced.manifests), summary])
        job_log.note(summary)
        try:
            console.say(summary)
        finally:
            where = run and run.finish(
                "FINISHED",
                manifests=produced.manifests,
                metrics=_throughput(produced, seconds),
                report=_report(request, produced.manifests, figures),
                log=job_log.text(),
                reused=bool(produced.reused) and not produced.built,
            )
        if where:
            console.say(f"Record: {where}")
        return Result(produced, figures)


def _start_run(request: Request, parent: str | None) -> Run:
    store = Store(request.common.tracking.uri, request.common.tracking.experiment)
    return start_run(
        store, name=request.label, task=request.task.name, settings=request.resolved(), parent=parent
    )


def _produce(request: Request) -> Produced:
    task, settings, job = request.task, request.settings, request.job
    try:
        plan = task.plan(settings, job)
    except InputUnavailable as error:
        if not (reused := reuse_unplanned(job, task.parts(settings))):
            raise
        log.warning(
            "%s\nThe finished artifact is intact, so it is reused without checking its inputs.", error
        )
        produced = Produced(reused=reused)
    else:
        produced = produce(job, plan)
    for manifest in produced.reused:
        task.accept(settings, manifest)
    return produced


@contextlib.contextmanager
def _explained(request: Request) -> Iterator[None]:
    """What the system refuses is the user's to mend, not a bug of ours."""
    try:
        yield
    except OSError as error:
        where = error.filename or request.job.out
        way_out = _WAYS_OUT.get(error.errno or 0, "")
        raise OutputError(f"{where}: {error.strerror or error}.\n{way_out}".strip()) from error


def _figures(request: Request, manifests: list[Manifest]) -> Figures:
    return {
        f"{manifest.name}: {label}" if len(manifests) > 1 else label: value
        for manifest in manifests
        for label, value in request.task.figures(manifest).items()
    }


def _summary(request: Request, produced: Produced, figures: Figures, seconds: float) -> str:
    name, out = request.task.name, console.short_path(request.job.out)
    if not produced.complete:
        missing = some(map(str, produced.missing_ranks), 20)
        rest = (
            f"Still missing: rank {missing}. The last one completes"
            if missing
            else "Another rank is completing"
        )
        return f"{name}: rank {request.job.layout.rank} is done after {show_seconds(seconds)}. {rest} {out}."
    files = [entry for manifest in produced.manifests for entry in manifest.files]
    files = sorted(files, key=lambda entry: -entry.bytes) if len(files) > 5 else files
    rows = {"files": some(f"{entry.path} ({show_size(entry.bytes)})" for entry in files), **figures}
    if not produced.built:
        return f"{name}: {out} is up to date, nothing to do\n{console.aligned(rows)}"
    if produced.reused:
        rows["up to date"] = some(manifest.name for manifest in produced.reused)
    return f"{name}: wrote {out} in {show_seconds(seconds)}\n{console.aligned(rows)}"


def _throughput(produced: Produced, seconds: float) -> dict[str, float]:
    metrics = {"seconds": seconds}
    if produced.built:
        metrics["bytes_per_second"] = sum(manifest.bytes for manifest in produced.built) / seconds
    if tokens := sum(e.info.get("tokens", 0) for m in produced.built for e in m.files if e.info):
        metrics["tokens_per_second"] = tokens / seconds
    return metrics


def _report(request: Request, manifests: list[Manifest], figures: Figures) -> Report | None:
    sections = [section for manifest in manifests for section in request.task.sections(manifest)]
    return (
        Report(f"{request.task.name}: {request.label}", figures, sections, manifests) if manifests else None
    )
