"""Decides which jobs become MLflow runs, and records them."""

import contextlib
from datetime import datetime
from typing import TYPE_CHECKING

from prep.cli.request import Request
from prep.cli.result import Result
from prep.core.errors import PrepError
from prep.engine.manifest import Manifest
from prep.tasks.task import Task
from prep.tracking.store import sqlite_path

if TYPE_CHECKING:
    from prep.tracking.record import Run, Status


def status_of(result: Result) -> "Status":
    return "KILLED" if result.state == "stopped" else "FAILED" if result.failed else "FINISHED"


def _was_built(manifest: Manifest, result: Result) -> bool:
    """Tell whether this job wrote a manifest. One that it reused stays linked to the run that built it."""
    if result.state != "built":
        return False
    created = datetime.fromisoformat(manifest.created).timestamp()
    return result.started - 0.001 <= created <= result.ended  # `created` is rounded down to a millisecond


class Recorder:
    def __init__(self, request: Request, parent: "Run | None" = None, name: str | None = None) -> None:
        self._request, self._parent, self._name = request, parent, name or request.label
        self._run: Run | None = None

    def begin(self, started: float | None = None) -> None:
        """Start the run in the background, unless it has started or the job is not tracked."""
        request = self._request
        recorded = request.common.tracking.enabled and not request.common.dry_run
        if self._run is None and recorded and isinstance(request.task, Task):
            from prep.tracking.record import start_run  # an untracked job starts without it

            self._run = start_run(
                request.common.tracking.store(),
                name=self._name,
                task=request.task.name,
                settings=request.resolved(),
                config=request.config(),
                parent=self._parent,
                started=started,
            )

    def finish(self, result: Result) -> str | None:
        """End the run, link the new manifests to it, and return how to open it. None if there is no run."""
        task = self._request.task
        if self._should_record(result):
            self.begin(result.started)
        if self._run is None or not isinstance(task, Task):
            return None
        manifests: list[Manifest] = []
        with contextlib.suppress(PrepError, OSError):  # a later job of a sweep may have replaced them
            manifests = result.manifests()
        where = self._run.finish(
            status_of(result),
            manifests=manifests,
            metrics=result.metrics,
            report=task.report(self._request.label, manifests) if manifests else None,
            log=result.log,
            reused=result.state == "reused",
            error=result.error,
            ended=result.ended,
        )
        from prep.tracking.manifest_link import link_manifest

        for manifest in manifests:
            if self._run.link and _was_built(manifest, result):
                link_manifest(manifest, self._run.link, self._request.job.remote)
        return where

    def _should_record(self, result: Result) -> bool:
        """Tell whether this rank records the job. Ranks on several machines must not write one SQLite file."""
        if result.state in ("waiting", "skipped"):
            return False
        on_server = sqlite_path(self._request.common.tracking.store().resolved_uri()) is None
        return self._request.job.layout.rank == 0 or (result.failed and on_server)
