"""Starts and finishes a job's MLflow run. A tracking failure is a warning, and never fails the job."""

import logging
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

from prep.core.errors import PrepError, one_line
from prep.core.replay import as_yaml
from prep.core.secrets import redact
from prep.core.untrusted import printable
from prep.engine.lineage import makers
from prep.engine.locks import folder_lock
from prep.engine.manifest import Manifest
from prep.engine.output import OutputFolder
from prep.stores.store import write_atomic
from prep.tracking import entries
from prep.tracking.report import Report, render
from prep.tracking.settings import Tracking, how_to_open, public_uri
from prep.tracking.sidecar import Reply, TrackingError, shared_channel

Status = Literal["FINISHED", "FAILED", "KILLED"]
LOG_LIMIT = 5_000_000
"""Only this many characters from the end of a log are kept."""
_REPORT = "report.html"

_logger = logging.getLogger(__name__)


class TrackedRun:
    """An MLflow run. It starts in the background, and `finish` reports any failure."""

    def __init__(
        self,
        tracking: Tracking,
        name: str,
        task: str,
        settings: Mapping[str, Any],
        config: Mapping[str, Any],
        parent: "TrackedRun | None" = None,
        started: float | None = None,
        tags: Mapping[str, str] = {},
        params: Mapping[str, str] = {},
    ) -> None:
        """`params` are recorded beside the settings, which win where both have a key."""
        self._given_name: str | None = tracking.run_name
        self._key, self._uri = uuid.uuid4().hex, tracking.resolved_uri()
        self._start: entries.RunStart | None = None
        self._failure: Exception | None = None
        self.link: dict[str, str] | None = None
        """The value for `Manifest.tracking`. Set once the store has accepted the end of the run."""
        self.report_path: Path | None = None
        """Where the run's report lies, if the store keeps its files on this machine."""
        # A name that a whole sweep or pipeline shares is the parent's. The children keep names that tell them apart.
        if tracking.run_name and not (parent and parent._given_name == tracking.run_name):
            name = tracking.run_name
        own_tags = {"prep.task": task, "mlflow.source.name": "prep", "prep.python": sys.version.split()[0]}
        experiment, experiment_id = tracking.resolved_experiment()
        try:
            self._start = entries.RunStart(
                key=self._key,
                experiment=experiment,
                experiment_id=experiment_id,
                name=entries.cut(entries.clean(name), entries.KEY_LIMIT),
                time_ms=_ms(started),
                parent_key=parent._key if parent else None,
                params=entries.texts([*params.items(), *entries.leaves(entries.plain(settings))]),
                tags=entries.texts((entries.plain(tracking.tags or {}) | own_tags | dict(tags)).items()),
                files={"config.yaml": as_yaml(entries.plain(config))},
            )
            shared_channel().send({"uri": self._uri, "start": self._start})
        except Exception as failure:
            self._failure = failure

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
        arms: Sequence[Mapping[str, str]] = (),
    ) -> str | None:
        """End the run and return how to open it, or warn and return None. `arms` are the links of a sweep's runs."""
        end = entries.RunEnd(
            status=status, time_ms=_ms(ended), metrics={}, tags={}, datasets=[], files={}, made_from={}
        )
        try:
            own_tags = {"prep.reused": "true" if reused else None, "prep.error": error}
            tags = entries.tags_of(manifests) | {key: value for key, value in own_tags.items() if value}
            if len(arms) > 1 and self._start and entries.DESCRIPTION not in self._start["tags"]:
                tags[entries.DESCRIPTION] = entries.link_to_comparison(arms)
            end["tags"] = entries.texts(tags.items())
            end["metrics"] = entries.metrics_of(manifests, metrics)
            end["datasets"] = entries.datasets_of(manifests)
            for parent in makers(entries.inputs_of(manifests)):
                end["made_from"][parent.key] = entries.clean(parent.folder.name)
            if log:
                end["files"]["prep.log"] = entries.clean(log)[-LOG_LIMIT:]
            end["files"] |= entries.manifest_files(manifests)
            if report is not None:
                end["files"][_REPORT] = render(report)
        except Exception as failure:  # the status and what was collected so far are still recorded
            self._failure = failure
        try:
            if self._start:
                self._deliver(end)
        except Exception as failure:
            self._failure = self._failure or failure
        if self.link and not self._failure:
            return how_to_open(self._uri, self.link["experiment_id"], self.link["run_id"])
        cause = str(self._failure) if isinstance(self._failure, TrackingError) else repr(self._failure)
        _logger.warning(
            "The MLflow record at %s is missing or incomplete: %s. The job's files are not affected. "
            "Check tracking.uri and the experiment; task=sync records them later.",
            printable(redact(self._uri)),
            printable(" ".join(redact(cause).split())).rstrip("."),
        )
        return None

    def _deliver(self, end: entries.RunEnd) -> None:
        # The start is repeated, so that a new sidecar can replace one that died.
        channel, question = shared_channel(), {"uri": self._uri, "start": self._start, "end": end}
        try:
            reply = channel.wait(channel.send(question))
        except TrackingError:
            if not channel.dead:
                raise
            reply = (channel := shared_channel()).wait(channel.send(question))
        self.link = _link(self._uri, reply)
        if _REPORT in end["files"] and reply["artifacts"].startswith("file:///"):
            self.report_path = Path(unquote(reply["artifacts"].removeprefix("file://")), _REPORT)
        for warning in reply["warnings"].splitlines():
            _logger.warning("MLflow: %s", printable(redact(warning)))


def find_run(tracking: Tracking, manifest: Manifest) -> dict[str, str] | None:
    """Return the link to the run that built or first reused an artifact. Raise PrepError if MLflow fails."""
    uri, channel = tracking.resolved_uri(), shared_channel()
    try:
        reply = channel.wait(channel.send({"uri": uri, "find": manifest.key}))
    except TrackingError as error:
        cause = one_line(error, None).rstrip(".")
        raise PrepError(f"Cannot query MLflow at {public_uri(uri)}: {cause}.") from None
    return _link(uri, reply) if "run_id" in reply else None


def _link(uri: str, reply: Reply) -> dict[str, str]:
    ids = {name: reply[name] for name in ("run_id", "experiment", "experiment_id")}
    return ids | {"uri": public_uri(uri)}


def _ms(moment: float | None) -> int:
    return int(1000 * (moment or time.time()))


def link_manifest(manifest: Manifest, link: dict[str, str], output: OutputFolder | None = None) -> None:
    """Set a manifest's `tracking` on disk, unless another job has replaced it. A failure is only a warning.

    MLflow assigns the id, so it is added after the commit, which therefore never waits for MLflow.
    """
    output = output or OutputFolder(manifest.folder)
    path = output.folder / manifest.path.name
    is_gone = not (output.url or path.exists())  # locking would create its folder again
    if is_gone or manifest.tracking == link:
        return
    try:
        with folder_lock(output.folder), output.writing():
            if path.exists() and (current := Manifest.read(path)).key == manifest.key:
                write_atomic(path, dict(replace(current, tracking=link).serialise())[path.name])
                output.upload_record(path)
    except (OSError, PrepError) as error:
        said = "Cannot write the MLflow run id into %s: %s. task=sync adds it later."
        _logger.warning(said, manifest.location, error)
