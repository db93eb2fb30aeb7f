"""What reaches a SQLite store or a server, read back with MLflow's own client, and what is said if nothing does."""

import json
import math
import os
import re
import socket
import sqlite3
import time
import uuid
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import urlopen

import pytest
import yaml

from prep.cli.request import parse_request
from prep.stores.files import Input
from prep.tracking.report import Report
from prep.tracking.settings import Tracking
from tests.servers import FileServer
from tests.tracking.conftest import free_port, manifest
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


@pytest.fixture
def made(client, tmp_path):
    name = uuid.uuid4().hex
    return {"NAME": name, "ID": client.create_experiment(name, tmp_path.as_uri())}


def experiment_of(client, run):
    assert run.finish("FINISHED")
    return client.get_experiment(client.get_run(run.run_id()).info.experiment_id).name


@pytest.mark.parametrize("parts", [["NAME"], ["ID"], ["NAME", "ID"]])
def test_mlflows_variables_choose_unless_the_key_is_given(uri, client, made, parts, monkeypatch):
    for part in parts:
        monkeypatch.setenv(f"MLFLOW_EXPERIMENT_{part}", made[part])
    for typed, expected in (None, made["NAME"]), ("prep", "prep"):
        request = parse_request({"task": "shard", "tracking": {"uri": uri, "experiment": typed}})
        assert experiment_of(client, start(request.common.tracking)) == expected


def test_the_default_experiment_is_recorded_as_a_setting(monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "")
    assert parse_request({"task": "shard"}).resolved()["tracking"]["experiment"] == "prep"


def test_an_unknown_or_contradicted_id_is_a_warning(uri, made, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "987654")
    assert start(Tracking(True, uri, None)).finish("FINISHED") is None
    assert "MLFLOW_EXPERIMENT_ID=987654 cannot be used" in caplog.text
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", made["ID"])
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "another")
    assert start(Tracking(True, uri, None)).finish("FINISHED") is None
    assert "but MLFLOW_EXPERIMENT_NAME is another" in caplog.text


def test_the_default_on_databricks_is_an_absolute_path(server, client, cli):
    env = {"DATABRICKS_HOST": server, "DATABRICKS_TOKEN": "dummy", "MLFLOW_ENABLE_DB_SDK": "false"}
    done = cli.run("task=shard", "input=absent", "shard_size=1GB", "tracking.uri=databricks", env=env)
    experiment = client.get_experiment_by_name("/Shared/prep")
    assert experiment, done.stderr
    assert len(client.search_runs([experiment.experiment_id])) == 1


def test_a_long_refusal_is_printed_whole(first_run, caplog):
    message = "Many words. " * 80 + "The way out comes last"

    class Refusing(FileServer):
        def answer(self, handler, request):
            body = {"error_code": "INVALID_PARAMETER_VALUE", "message": message}
            handler.reply(400, json.dumps(body).encode())

    with Refusing(".") as refusing:
        assert start(Tracking(True, refusing.url, "prep")).finish("FINISHED") is None
    assert message in caplog.text


def test_what_mlflow_logs_as_a_warning_reaches_the_user(store, caplog, monkeypatch):
    monkeypatch.setattr("prep.tracking.entries.texts", dict)  # leaves the cutting to MLflow
    assert start(store, {"long": "x" * 7000}).finish("FINISHED")
    assert re.search("MLflow: .*truncated", caplog.text)


def test_the_printed_command_serves_the_artifacts(server, first_run):
    assert urlopen(f"{server}/get-artifact?run_uuid={first_run[0]}&path=prep.log").read() == b"the first log"


def test_a_server_takes_the_record_and_its_url_has_no_password(server, client):
    run = start(Tracking(True, server.replace("://", "://me:hunter2@"), "remote"), {"tokens": 10})
    line = run.finish("FINISHED", manifests=[manifest()], log="sent")
    record = client.get_run(run.run_id())
    assert line == f"{server}/#/experiments/{record.info.experiment_id}/runs/{run.run_id()}"
    assert (record.info.status, record.data.params) == ("FINISHED", {"tokens": "10"})
    assert len(record.inputs.dataset_inputs) == 1
    assert urlopen(f"{server}/get-artifact?run_uuid={run.run_id()}&path=prep.log").read() == b"sent"


def test_a_dead_server_is_one_warning_without_its_password(first_run, caplog):
    run = start(Tracking(True, f"http://me:hunter2@127.0.0.1:{free_port()}", "prep"))
    assert run.run_id() is None
    assert run.finish("FINISHED") is None
    assert len(caplog.records) == 1
    assert "cannot be reached" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_hanging_server_delays_a_whole_sweep_by_seconds_only(store, caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hanging = Tracking(True, f"http://127.0.0.1:{silent.getsockname()[1]}", "prep")
        began = time.monotonic()
        assert [start(hanging).finish("FINISHED") for _ in range(5)] == [None] * 5
        assert time.monotonic() - began < 15
    assert caplog.text.count("does not answer") == 5
    assert start(store).finish("FINISHED")
