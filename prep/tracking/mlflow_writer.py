"""Writes runs to one MLflow store. It imports MLflow, so only the sidecar imports it."""

import contextlib
import getpass
import os
import socket
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path

import psutil
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from prep.core.untrusted import slug
from prep.tracking.entries import DESCRIPTION, HOLDS, RunEnd, RunStart
from prep.tracking.settings import sqlite_path, sqlite_uri

LOCK_SECONDS = 120
ARTIFACTS = "mlartifacts"
_KEY = "prep.run_key"
_HOST, _PID, _STARTED = "prep.host", "prep.pid", "prep.pid_started"
"""The tags that identify the process behind a run, so that a later job can tell whether it has died."""


class MlflowWriter:
    def __init__(self, uri: str, job_pid: int) -> None:
        path = sqlite_path(uri)
        self._artifacts = path and path.with_name(ARTIFACTS)
        self._client = _open_sqlite(uri, path) if path else MlflowClient(uri)
        self._tags = {_HOST: _host(), _PID: str(job_pid), _STARTED: str(_start_time(job_pid) or 0)}
        self.open_runs: dict[str, dict[str, str]] = {}
        """The ids of the runs that have not ended, by their keys."""
        self._unaccepted_ends: dict[str, tuple[RunStart, RunEnd]] = {}
        self._settings_logged: set[str] = set()
        self._checked_for_orphans: set[str] = set()

    def start(self, start: RunStart) -> dict[str, str]:
        """Create a run unless it is open, and return its ids."""
        ids = self.open_runs.get(start["key"]) or self._create(start, self._experiment_of(start))
        with contextlib.suppress(Exception):  # `finish` logs the settings again, and reports
            self._log_settings(ids["run_id"], start)
            self._kill_orphaned_runs(ids["experiment_id"])
        return ids

    def finish(self, start: RunStart, end: RunEnd) -> dict[str, str]:
        """End a run, and return its ids."""
        if (key := start["key"]) not in self.open_runs:
            # A sidecar that has died may have created it, or a server whose reply was lost.
            experiment_id = self._experiment_of(start)
            found = self._client.search_runs([experiment_id], f"tags.`{_KEY}` = '{key}'")
            self.open_runs[key] = self._ids(found[0]) if found else self._create(start, experiment_id)
        self._unaccepted_ends[key], run_id = (start, end), self.open_runs[key]["run_id"]
        # The status goes first: it must be correct even if the rest is refused.
        self._client.set_terminated(run_id, end["status"], end["time_ms"])
        # A description that the user gave as a tag is kept.
        links = {
            name: tag for name, tag in self._links(end["made_from"]).items() if name not in start["tags"]
        }
        metrics = [Metric(name, value, end["time_ms"], 0) for name, value in end["metrics"].items()]
        self._client.log_batch(
            run_id, metrics, tags=[RunTag(*pair) for pair in (end["tags"] | links).items()]
        )
        if datasets := [
            DatasetInput(Dataset(**dataset), [InputTag("mlflow.data.context", role)])
            for role, dataset in end["datasets"]
        ]:
            self._client.log_inputs(run_id, datasets)
        self._log_settings(run_id, start)
        self._upload(run_id, end["files"])
        del self._unaccepted_ends[key]
        return self.open_runs.pop(key)

    def end_open_runs(self) -> None:
        """Once the job has exited, try again the ends that the store refused, and mark the other runs KILLED."""
        for key, ids in list(self.open_runs.items()):
            with contextlib.suppress(Exception):
                if key in self._unaccepted_ends:
                    self.finish(*self._unaccepted_ends[key])
                else:
                    self._kill(ids["run_id"])

    def _create(self, start: RunStart, experiment_id: str) -> dict[str, str]:
        tags = start["tags"] | self._tags | {_KEY: start["key"]}
        with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
            tags.setdefault("mlflow.user", getpass.getuser())
        if parent := self.open_runs.get(start["parent_key"] or ""):
            tags["mlflow.parentRunId"] = parent["run_id"]
        run = self._client.create_run(experiment_id, start["time_ms"], tags, start["name"])
        return self.open_runs.setdefault(start["key"], self._ids(run))

    def _ids(self, run: Run) -> dict[str, str]:
        experiment = self._client.get_experiment(run.info.experiment_id)
        return {
            "run_id": run.info.run_id,
            "experiment": experiment.name,
            "experiment_id": run.info.experiment_id,
            "artifacts": run.info.artifact_uri,
        }

    def _log_settings(self, run_id: str, start: RunStart) -> None:
        """Log the params and the config file, unless that was already done."""
        if run_id not in self._settings_logged:
            self._client.log_batch(run_id, params=[Param(*pair) for pair in start["params"].items()])
            self._upload(run_id, start["files"])
            self._settings_logged.add(run_id)

    def find_by_artifact(self, key: str) -> dict[str, str]:
        """Find the earliest run, in any experiment, that built or reused an artifact."""
        experiments = [each.experiment_id for each in self._client.search_experiments()]
        runs = self._client.search_runs(
            experiments, f"tags.`{HOLDS}{key}` = 'true'", max_results=1, order_by=["attributes.start_time"]
        )
        return self._ids(runs[0]) if runs else {}

    def _links(self, made_from: Mapping[str, str]) -> dict[str, str]:
        """Return tags with the ids of the runs that made the inputs, and a description that links to them."""
        found = [(name, ids) for key, name in made_from.items() if (ids := self.find_by_artifact(key))]
        links = [
            f"[{slug(name)}](#/experiments/{ids['experiment_id']}/runs/{ids['run_id']})"
            for name, ids in found
        ]
        tags = {f"prep.input_run.{number}": ids["run_id"] for number, (_, ids) in enumerate(found)}
        return tags | {DESCRIPTION: f"Made from {', '.join(links[:20])}."} if found else {}

    def _kill(self, run_id: str) -> None:
        if self._client.get_run(run_id).info.status == "RUNNING":
            self._client.set_terminated(run_id, "KILLED")

    def _kill_orphaned_runs(self, experiment_id: str) -> None:
        """Mark as KILLED the runs of this host whose job and sidecar both died."""
        if experiment_id not in self._checked_for_orphans:
            self._checked_for_orphans.add(experiment_id)
            for run in self._client.search_runs([experiment_id], "attributes.status = 'RUNNING'"):
                if _has_died(run.data.tags):
                    self._kill(run.info.run_id)

    def _experiment_of(self, start: RunStart) -> str:
        name, number = start["experiment"], start["experiment_id"]
        if number is None:
            assert name
            return self._experiment(name)
        try:
            experiment = self._client.get_experiment(number)
        except MlflowException as error:
            raise ValueError(f"MLFLOW_EXPERIMENT_ID={number} cannot be used: {error}") from None
        if name not in (None, experiment.name):
            raise ValueError(
                f"MLFLOW_EXPERIMENT_ID={number} is the experiment {experiment.name}, "
                f"but MLFLOW_EXPERIMENT_NAME is {name}"
            )
        return number

    def _experiment(self, name: str) -> str:
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            try:
                location = self._artifacts.as_uri() if self._artifacts else None
                return str(self._client.create_experiment(name, location))
            except MlflowException:  # Another job may have made it just now.
                experiment = self._client.get_experiment_by_name(name)
                if experiment is None:
                    raise
        if experiment.lifecycle_stage == "deleted":
            # The name stays taken, and restoring it would bring back runs that the user threw away.
            return self._experiment(_next_name(name))
        return str(experiment.experiment_id)

    def _upload(self, run_id: str, files: Mapping[str, str]) -> None:
        if files:
            with tempfile.TemporaryDirectory(prefix="prep-record-") as folder:
                for name, text in files.items():
                    Path(folder, name).write_bytes(text.encode(errors="backslashreplace"))
                self._client.log_artifacts(run_id, folder)


def _has_died(tags: Mapping[str, str]) -> bool:
    """Tell whether the tagged process ran on this host and no longer exists."""
    if tags.get(_HOST) != _host():
        return False
    started = _start_time(int(tags[_PID]))
    # A different start time means that the pid was reused. Clock adjustments shift it slightly.
    return started is None or abs(started - float(tags[_STARTED])) > 5


def _host() -> str:
    # Containers may share a host name and not see each other's processes.
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()


def _start_time(pid: int) -> float | None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else float(process.create_time())
    return None


def _next_name(name: str) -> str:
    stem, _, number = name.rpartition("-")
    return f"{stem}-{int(number) + 1}" if stem and number.isdecimal() else f"{name}-2"


def _open_sqlite(uri: str, path: Path) -> MlflowClient:
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    path.parent.mkdir(parents=True, exist_ok=True)
    # Processes that create one store at once crash.
    with FileLock(f"{path}.lock", timeout=LOCK_SECONDS):
        if not path.exists():
            # Created under another name, because MLflow cannot open a store whose creation was cut short.
            partial = path.with_name(f".{uuid.uuid4().hex}.partial")
            try:
                artifacts = path.with_name(ARTIFACTS).as_uri()
                SqlAlchemyStore(sqlite_uri(partial), artifacts).engine.dispose()  # type: ignore[no-untyped-call]
                os.replace(partial, path)
            finally:
                partial.unlink(missing_ok=True)
            # MLflow keeps an engine for each URI, which may still hold a store that was deleted.
            SqlAlchemyStore._get_or_create_engine(uri).dispose()
        return MlflowClient(uri)
