"""Starts and finishes a job's MLflow run. A tracking failure is a warning, and never fails the job."""

import logging
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Literal

from prep.core.errors import PrepError, one_line
from prep.core.names import printable
from prep.core.secrets import redact
from prep.engine.lineage import makers
from prep.engine.locks import folder_lock
from prep.engine.manifest import Manifest
from prep.engine.output import OutputFolder
from prep.stores.store import write_atomic
from prep.tracking import entries
from prep.tracking.channel import Channel, Reply, TrackingError, shared_channel
from prep.tracking.entries import RunEnd, RunStart
from prep.tracking.report import Report, render
from prep.tracking.settings import Tracking, how_to_open, public_uri

Status = Literal["FINISHED", "FAILED", "KILLED"]
LOG_LIMIT = 5_000_000
"""Only this many characters from the end of a log are kept."""

_logger = logging.getLogger(__name__)


class TrackedRun:
    """An MLflow run, created by `start_run`."""

    def __init__(self, given_name: str | None) -> None:
        self._given_name = given_name
        self._key = uuid.uuid4().hex
        self._run_start: RunStart | None = None
        self._started: tuple[Channel, Future[Reply]] | None = None
        self._failure: Exception | None = None
        self._finished = False
        self._line: str | None = None
        self.link: dict[str, str] | None = None
        """The value for `Manifest.tracking`. Set once the store has accepted the end of the run."""

    def _start(self, start: RunStart) -> None:
        self._run_start = start
        channel = shared_channel()
        self._started = channel, channel.send({"key": self._key, "start": start})

    def run_id(self) -> str | None:
        """Wait until the store has created the run and return its id, or None if that failed."""
        if self._started is None:
            return None
        channel, answer = self._started
        try:
            return channel.wait(answer)["run_id"]
        except TrackingError:
            return None

    def finish(
        self,
        status: Status,
        *,
        manifests: Sequence[Manifest] = (),
        metrics: Mapping[str, float] = {},
        report: Report | None = None,
        log: str = "",
        reused: bool = False,
        error: str | None = None,
        ended: float | None = None,
    ) -> str | None:
        """End the run and return how to open it, or warn and return None. Later calls have no effect."""
        if self._finished:
            return self._line
        self._finished = True
        end = RunEnd(
            status=status, time_ms=_ms(ended), metrics={}, tags={}, datasets=[], files={}, made_from={}
        )
        try:
            own_tags = {"prep.reused": "true" if reused else None, "prep.error": error}
            tags = entries.tags_of(manifests) | {key: value for key, value in own_tags.items() if value}
            end["tags"] = entries.texts(tags.items())
            end["metrics"] = entries.metrics_of(manifests, metrics)
            end["datasets"] = entries.datasets_of(manifests)
            end["made_from"] = {
                parent.key: entries.clean(parent.folder.name)
                for parent in makers(entries.inputs_of(manifests))
            }
            if log:
                end["files"]["prep.log"] = entries.clean(log)[-LOG_LIMIT:]
            end["files"] |= entries.manifest_files(manifests)
            if report is not None:
                end["files"]["report.html"] = render(report)
        except Exception as failure:  # The status and what was collected so far are still recorded.
            self._failure = failure
        try:
            line = self._deliver(end)
            self._line = None if self._failure else line
        except Exception as failure:
            self._failure = self._failure or failure
        if self._failure:
            self._warn(self._failure)
        return self._line

    def _deliver(self, end: RunEnd) -> str | None:
        if self._run_start is None:
            return None
        channel = shared_channel()
        try:
            reply = self._send_end(channel, end)
        except TrackingError:
            if not channel.dead:
                raise
            reply = self._send_end(shared_channel(), end)
        self.link = _link(self._run_start["uri"], reply)
        for warning in reply.get("warnings", "").splitlines():
            _logger.warning("MLflow: %s", printable(redact(warning)))
        return how_to_open(self._run_start["uri"], reply["experiment_id"], reply["run_id"])

    def _send_end(self, channel: Channel, end: RunEnd) -> Reply:
        # The request repeats the start, so that a new sidecar can replace one that died.
        known = self.run_id() if self._started and self._started[0].dead else None
        request = {"key": self._key, "start": self._run_start, "end": end, "run_id": known}
        return channel.wait(channel.send(request))

    def _warn(self, failure: Exception) -> None:
        where = f" at {self._run_start['uri']}" if self._run_start else ""
        cause = str(failure) if isinstance(failure, TrackingError) else repr(failure)
        if "out-of-date database schema" in cause:  # MLflow says so of a newer database too
            cause = (
                "another version of MLflow made this database. If that one was newer, run "
                "`pip install -U mlflow`; if older, back the database up and run `mlflow db upgrade` on it"
            )
        _logger.warning(
            "The MLflow record%s is missing or incomplete: %s. The job's files are not affected. "
            "Check tracking.uri and the experiment; task=sync records them later.",
            printable(redact(where)),
            printable(" ".join(redact(cause).split())).rstrip("."),
        )


def start_run(
    store: Tracking,
    *,
    name: str,
    task: str,
    settings: dict[str, Any],
    parent: TrackedRun | str | None = None,
    started: float | None = None,
    tags: Mapping[str, str] = {},
    config: Mapping[str, Any] | None = None,
) -> TrackedRun:
    """Start a run in the background and return immediately. `TrackedRun.finish` reports any failure."""
    run = TrackedRun(store.run_name)
    # A name that a whole sweep or pipeline shares is the parent's. The children keep names that tell them apart.
    if store.run_name and not (isinstance(parent, TrackedRun) and parent._given_name == store.run_name):
        name = store.run_name
    try:
        import yaml

        params, config = entries.plain(settings), entries.plain(config or settings)
        own_tags = {"prep.task": task, "mlflow.source.name": "prep", "prep.python": sys.version.split()[0]}
        if isinstance(parent, str):
            own_tags["mlflow.parentRunId"] = parent
        experiment, experiment_id = store.resolved_experiment()
        run._start(
            RunStart(
                uri=store.resolved_uri(),
                experiment=experiment,
                experiment_id=experiment_id,
                name=entries.cut(entries.clean(name), entries.KEY_LIMIT),
                time_ms=_ms(started),
                parent_key=parent._key if isinstance(parent, TrackedRun) else None,
                params=entries.texts(entries.leaves(params)),
                tags=entries.texts((entries.plain({**(store.tags or {}), **tags}) | own_tags).items()),
                files={"config.yaml": yaml.safe_dump(config, sort_keys=False, allow_unicode=True)},
            )
        )
    except Exception as failure:
        run._failure = failure
    return run


def find_run(store: Tracking, manifest: Manifest) -> dict[str, str] | None:
    """Return the link to the run that built or first reused an artifact. Raise PrepError if MLflow fails."""
    uri, channel = store.resolved_uri(), shared_channel()
    try:
        reply = channel.wait(channel.send({"uri": uri, "find": manifest.key}))
    except TrackingError as error:
        cause = one_line(error, None).rstrip(".")
        raise PrepError(f"Cannot query MLflow at {public_uri(uri)}: {cause}.") from None
    return _link(uri, reply) if "run_id" in reply else None


def _link(uri: str, reply: Reply) -> dict[str, str]:
    return {name: reply[name] for name in ("run_id", "experiment", "experiment_id")} | {
        "uri": public_uri(uri)
    }


def _ms(moment: float | None) -> int:
    return int(1000 * (moment or time.time()))


log = logging.getLogger(__name__)


def link_manifest(manifest: Manifest, link: dict[str, str], output: OutputFolder | None = None) -> None:
    """Set a manifest's `tracking` on disk, unless another job has replaced it. A failure is only a warning."""
    output = output or OutputFolder(manifest.folder)
    if manifest.tracking == link:
        return
    try:
        if not manifest.path.exists():  # locking would create its folder again
            return
        with folder_lock(manifest.folder), output.writing():
            current = Manifest.read(manifest.path)
            if current.key == manifest.key:
                files = dict(replace(current, tracking=link).serialise())
                write_atomic(manifest.path, files[manifest.path.name])
                output.upload_record(manifest.path)
    except (OSError, PrepError) as error:
        log.warning(
            "Cannot write the MLflow run id into %s: %s. task=sync adds it later.", manifest.path, error
        )
