"""`task=sync`: records the artifacts that are missing from MLflow, and links their manifests to their runs."""

import datetime
import logging
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from prep.core.errors import InputError, SettingsError, not_found
from prep.core.headlines import as_metrics
from prep.core.quantities import count_of
from prep.core.replay import escaped, stored_as_config
from prep.core.sections import Cell, Table
from prep.core.settings import flag, key, location
from prep.engine.job import Job
from prep.engine.lineage import manifest_paths
from prep.engine.manifest import Manifest, intact
from prep.engine.output import StagedOutput
from prep.stores.store import open_store
from prep.tasks import task_named
from prep.tasks.task import Answer, Query, Task
from prep.tracking.record import TrackedRun, find_run, link_manifest
from prep.tracking.settings import Tracking

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SyncSettings:
    input: str | None = key(None, location, "A folder or URL, searched to any depth, or one manifest.")
    json: bool = key(False, flag, "Print only JSON on stdout.")


def answer(settings: SyncSettings, job: Job, tracking: Tracking) -> Answer:
    if not settings.input:
        raise SettingsError("Say where to look, as in input=outputs.")
    store = open_store(settings.input)
    if not (store.path.exists() if store.path else store.stat() or any(store.listdir())):
        raise not_found(str(store), suggest=bool(store.path))
    states, manifests = dict[str, tuple[str, str | None]](), {}
    for path in manifest_paths(settings.input):
        try:
            manifests[path] = Manifest.read(path)
        except InputError as error:
            log.warning("%s", error)
            states[path] = "damaged", None
    # The oldest first, so that each run can link to the runs that made its inputs.
    for path in sorted(manifests, key=lambda each: manifests[each].created):
        states[path] = _sync(manifests[path], tracking)
    rows = [{"manifest": path, "state": state, "run_id": run} for path, (state, run) in states.items()]
    counts = {
        name: sum(row["state"] == name for row in rows) for name in ("recorded", "known", "damaged", "failed")
    }
    news: list[list[Cell]] = [list(row.values()) for row in rows if row["state"] != "known"]
    table = Table("Artifacts", ["manifest", "state", "run"], news)
    found = count_of(len(rows), "artifact")
    line = f"sync: recorded {counts['recorded']:,} of {found}; MLflow had {counts['known']:,} already"
    unrecorded = counts["damaged"] + counts["failed"]
    figures = {name: f"{count:,}" for name, count in counts.items() if count}
    failure = f"{count_of(unrecorded, 'artifact')} could not be recorded." if unrecorded else None
    return Answer({"artifacts": rows, **counts}, [table, line] if news else [line], figures, failure)


def _sync(manifest: Manifest, tracking: Tracking) -> tuple[str, str | None]:
    """Record one artifact unless the store already has it. Return its state and its run id."""
    if known := find_run(tracking, manifest):
        _link(manifest, known)
        return "known", known["run_id"]
    if intact(manifest) is None:
        log.warning(
            "Files of %s are damaged or missing, so it is not recorded as finished.", manifest.location
        )
        return "damaged", None
    task, created = task_named(manifest.task), datetime.datetime.fromisoformat(manifest.created).timestamp()
    settings = {"task": manifest.task, **manifest.settings, "out": str(manifest.store)}
    name = manifest.folder.name
    config = escaped(stored_as_config(task.settings, settings, manifest.typed) if task else settings)
    tracking = replace(tracking, tags=(tracking.tags or {}) | {"prep.synced": "true"})
    run = TrackedRun(tracking, name, manifest.task, settings, config, started=created)
    report = task.report(name, [manifest]) if isinstance(task, Task) else None
    metrics = as_metrics(task.headlines_of([manifest])) if isinstance(task, Task) else {}
    where = run.finish("FINISHED", manifests=[manifest], metrics=metrics, report=report, ended=created)
    if where is None or run.link is None:
        return "failed", None
    _link(manifest, run.link)
    return "recorded", run.link["run_id"]


def _link(manifest: Manifest, link: dict[str, str]) -> None:
    if manifest.store.path:
        link_manifest(manifest, link)
    else:
        with tempfile.TemporaryDirectory() as staging:
            link_manifest(
                manifest, link, StagedOutput(open_store(manifest.store.location, True), Path(staging))
            )


TASK = Query(
    name="sync",
    about="Record in MLflow the artifacts under a folder that it lacks.",
    example="input=data",
    settings=SyncSettings,
    label=lambda settings: os.path.basename(settings.input or ""),
    answer=answer,
    changes_store=True,
)
