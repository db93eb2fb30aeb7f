"""What reaches a SQLite store, read back with MLflow's own client."""

import json
import math
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import yaml

from prep.stores.files import Input
from prep.tracking.report import Report
from prep.tracking.settings import Tracking
from tests.tracking.conftest import manifest
from tests.tracking.runs import start


def files_of(record):
    folder = Path(unquote(urlsplit(record.info.artifact_uri).path))
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_a_run_holds_the_jobs_settings_metrics_and_files(store, client):
    settings = {"tokens": 10, "dataset": {"path": ["a", "b"], "name": None}}
    made = manifest(stats={"train": {"tokens": 7}, "lengths": [1, 2], "engine": "fast", "short": True})
    run = start(store, settings, tags={"team": "a"})
    report = Report("the title", {}, [], [made])
    assert run.finish("FINISHED", manifests=[made], metrics={"seconds": 1.5}, report=report, log="hello")

    record = client.get_run(run.run_id())
    assert (record.info.status, record.info.run_name) == ("FINISHED", "job")
    assert record.data.params == {"tokens": "10", "dataset.path": '["a", "b"]', "dataset.name": "null"}
    assert record.data.metrics == {"train.tokens": 7, "seconds": 1.5}
    assert record.data.tags["team"] == "a"
    assert record.data.tags["prep.artifact.tokens.path"] == "/out/tokens.prep.json"
    assert record.data.tags["prep.artifact.tokens.fingerprint"] == "f" * 64
    assert record.data.tags["prep.version.prep"] == "0.1.0"
    assert "prep.reused" not in record.data.tags
    assert [entry.dataset.name for entry in record.inputs.dataset_inputs] == ["a.txt"]
    files = files_of(record)
    assert set(files) == {"config.yaml", "tokens.prep.json", "prep.log", "report.html"}
    assert yaml.safe_load(files["config.yaml"]) == settings
    assert [("tokens.prep.json", [files["tokens.prep.json"].encode()])] == list(made.serialise())


@pytest.mark.parametrize("status", ["FAILED", "KILLED"])
def test_a_failed_or_killed_run_is_recorded_with_its_cause(store, client, status):
    run = start(store)
    run.finish(status, error="the disk is full")
    record = client.get_run(run.run_id())
    assert (record.info.status, record.data.tags["prep.error"]) == (status, "the disk is full")


def test_a_reused_child_names_its_parent_and_each_artifact(store, client):
    parent = start(store)
    child = start(store, parent=parent)
    child.finish("FINISHED", manifests=[manifest("bf16"), manifest("int8")], reused=True)
    parent.finish("FINISHED")
    data = client.get_run(child.run_id()).data
    assert (data.tags["mlflow.parentRunId"], data.tags["prep.reused"]) == (parent.run_id(), "true")
    assert data.metrics == {"bf16.train.tokens": 7, "int8.train.tokens": 7}


def test_many_inputs_are_one_dataset(store, client):
    inputs = [Input(f"/data/web/{n}.txt", bytes=2) for n in range(10_001)] + [Input("gpt2", "tokenizer")]
    run = start(store)
    run.finish("FINISHED", manifests=[manifest(inputs=inputs)])
    record = client.get_run(run.run_id())
    profiles = {i.dataset.name: json.loads(i.dataset.profile) for i in record.inputs.dataset_inputs}
    assert set(profiles) == {"web (10,001 files)", "gpt2"}
    assert profiles["web (10,001 files)"] == {"files": 10_001, "bytes": 20_002}
    assert set(files_of(record)) == {"config.yaml", "tokens.prep.json"}


def test_invalid_keys_and_values_do_not_lose_the_other_entries(store, client):
    keys = ["a[0]", "a(0)", "../up", "/root", "a//b", "", ".", "k" * 300, "k" * 301, "é\ud800\n"]
    keys += [f"key{n}" for n in range(150)]
    run = start(store, dict.fromkeys(keys, "\ud800\0") | {"long": "x" * 100_000})
    odd = {"inf": math.inf, "nan": math.nan, "none": None}
    assert run.finish("FINISHED", metrics={key: n for n, key in enumerate(keys)} | odd, log="\ud800")
    data = client.get_run(run.run_id()).data
    assert sorted(data.metrics.values()) == list(range(len(keys)))
    assert (len(data.params), len(data.params["long"])) == (len(keys) + 1, 6000)


def test_a_deleted_experiment_stays_deleted_and_gets_a_successor(store, client):
    deleted = client.create_experiment(store.experiment)
    client.delete_experiment(deleted)
    run = start(store)
    assert run.finish("FINISHED")
    used = client.get_experiment(client.get_run(run.run_id()).info.experiment_id)
    assert used.name == f"{store.experiment}-2"
    assert client.get_experiment(deleted).lifecycle_stage == "deleted"


def test_secrets_are_never_recorded(store, client):
    url = "https://me:hunter2@example.invalid/a.txt?signature=hunter2"
    settings = {"dataset": {"path": url, "token": "hunter2"}}
    made = manifest(settings=settings, inputs=[Input(url)])
    run = start(store, settings, tags={"source": url})
    assert run.finish(
        "FAILED", manifests=[made], report=Report(url, {"a": url}, [], [made]), log=url, error=url
    )
    record = client.get_run(run.run_id())
    assert "hunter2" not in repr([record.to_dictionary(), files_of(record), Tracking(True, url, "prep")])


def test_the_status_is_recorded_even_if_the_report_fails(store, client, caplog):
    run = start(store)
    assert run.finish("FINISHED", report=Report("title", None, [], [])) is None
    assert len(caplog.records) == 1
    assert client.get_run(run.run_id()).info.status == "FINISHED"


def test_a_damaged_store_is_one_warning_and_is_left_alone(tmp_path, caplog):
    (tmp_path / "mlflow.db").write_text("not a database" * 100)
    assert start(Tracking(True, f"sqlite:///{tmp_path}/mlflow.db", "prep")).finish("FINISHED") is None
    assert len(caplog.records) == 1
    assert (tmp_path / "mlflow.db").read_text() == "not a database" * 100


def test_a_store_of_a_newer_mlflow_says_to_upgrade_mlflow(tmp_path, caplog):
    assert start(Tracking(True, f"sqlite:///{tmp_path}/mlflow.db", "prep")).finish("FINISHED")
    with (
        closing(sqlite3.connect(tmp_path / "mlflow.db")) as made,
        closing(sqlite3.connect(tmp_path / "newer.db")) as newer,
    ):
        made.backup(newer)
        newer.executescript("UPDATE alembic_version SET version_num = 'from_the_future'")
    assert start(Tracking(True, f"sqlite:///{tmp_path}/newer.db", "prep")).finish("FINISHED") is None
    assert "pip install -U mlflow" in caplog.text


def test_the_uri_comes_from_the_key_then_the_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///env.db")
    assert Tracking(True, None, "prep").resolved_uri() == f"sqlite:///{tmp_path}/env.db"
    assert Tracking(True, "sqlite:///a b/x.db", "prep").resolved_uri() == f"sqlite:///{tmp_path}/a%20b/x.db"


def test_the_callers_mlflow_state_is_untouched(store):
    import mlflow

    before = dict(os.environ), mlflow.get_tracking_uri(), mlflow.active_run(), mlflow.last_active_run()
    assert start(store).finish("FINISHED")
    assert before == (
        dict(os.environ),
        mlflow.get_tracking_uri(),
        mlflow.active_run(),
        mlflow.last_active_run(),
    )
