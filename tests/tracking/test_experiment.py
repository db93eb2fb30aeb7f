"""Which experiment a run goes to, and what is said when MLflow objects."""

import json
import re
import uuid

import pytest

from prep.cli.request import parse_request
from prep.tracking.settings import Tracking
from tests.servers import FileServer
from tests.tracking.runs import start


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
