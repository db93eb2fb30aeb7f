"""`task=sync`: records the artifacts that are missing from MLflow, and links their manifests to their runs."""

import datetime
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

from prep.core.errors import InputError, SettingsError, not_found
from prep.core.replay import escaped, stored_as_config
from prep.core.sections import Table
from prep.core.settings import flag, key, location
from prep.engine.lineage import manifest_paths
from prep.engine.manifest import Manifest, intact
from prep.engine.plan import Job
from prep.tasks import task_named
from prep.tasks.task import Answer, Query, Task
from prep.tracking.record import TrackedRun, find_run, link_manifest
from prep.tracking.settings import Tracking

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    input: str | None = key(None, location, "A folder, searched to any depth, or one manifest.")
    json: bool = key(False, flag, "Print only JSON on stdout.")


def answer(settings: Settings, job: Job, tracking: Tracking) -> Answer:
    if not settings.input:
        raise SettingsError("Say where to look, as in input=outputs.")
    if not os.path.exists(settings.input):
        raise not_found(settings.input)
    states, manifests = dict[Path, tuple[str, str | None]](), []
    for path in map(Path, manifest_paths(settings.input)):
        try:
            manifests.append(Manifest.read(path))
        except InputError as error:
            log.warning("%s", error)
            states[path] = "damaged", None
    # The oldest first, so that each run can link to the runs that made its inputs.
    for manifest in sorted(manifests, key=lambda each: each.created):
        states[manifest.path] = _sync(manifest, tracking)
    rows = [{"manifest": str(path), "state": state, "run_id": run} for path, (state, run) in states.items()]
    counts = {
        name: sum(row["state"] == name for row in rows) for name in ("recorded", "known", "damaged", "failed")
    }
    table = Table("Artifacts", ["manifest", "state", "run"], [list(row.values()) for row in rows])
    line = f"sync: recorded {counts['recorded']:,} of {len(rows):,} artifacts; MLflow had {counts['known']:,} already"
    unrecorded = counts["damaged"] + counts["failed"]
    figures = {name: f"{count:,}" for name, count in counts.items() if count}
    failure = f"{unrecorded:,} artifacts could not be recorded." if unrecorded else None
    return Answer({"artifacts": rows, **counts}, [table, line] if rows else [line], figures, failure)


def _sync(manifest: Manifest, tracking: Tracking) -> tuple[str, str | None]:
    """Record one artifact unless the store already has it. Return its state and its run id."""
    if known := find_run(tracking, manifest):
        link_manifest(manifest, known)
        return "known", known["run_id"]
    if intact(manifest) is None:
        log.warning("Files of %s are damaged or missing, so it is not recorded as finished.", manifest.path)
        return "damaged", None
    task, created = task_named(manifest.task), datetime.datetime.fromisoformat(manifest.created).timestamp()
    settings = {"task": manifest.task, **manifest.settings, "out": str(manifest.folder)}
    name = manifest.folder.name
    config = escaped(stored_as_config(task.settings, settings, manifest.typed) if task else settings)
    tracking = replace(tracking, tags=(tracking.tags or {}) | {"prep.synced": "true"})
    run = TrackedRun(tracking, name, manifest.task, settings, config, started=created)
    report = task.report(name, [manifest]) if isinstance(task, Task) else None
    if run.finish("FINISHED", manifests=[manifest], report=report, ended=created) is None or run.link is None:
        return "failed", None
    link_manifest(manifest, run.link)
    return "recorded", run.link["run_id"]


TASK = Query(
    name="sync",
    about="Record in MLflow the artifacts under a folder that it lacks.",
    example="input=data",
    settings=Settings,
    label=lambda settings: os.path.basename(settings.input or ""),
    answer=answer,
    changes_store=True,
)
