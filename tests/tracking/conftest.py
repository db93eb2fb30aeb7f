"""One SQLite store and one server for all tests, since MLflow is slow to start."""

import os
import shlex
import signal
import socket
import subprocess
import time
import urllib.request
import uuid
from pathlib import Path

import pytest

from prep.engine.manifest import FileEntry, Manifest
from prep.stores.files import Input
from prep.tracking.settings import Tracking
from tests.tracking.runs import start

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


def manifest(name="tokens", **fields):
    usual = {
        "task": "tokenize",
        "settings": {"tokens": 10},
        "fingerprint": "f" * 64,
        "inputs": [Input("/data/a.txt", bytes=5, mtime_ns=1)],
        "files": [FileEntry("train.bin", 2_000_000, "ab" * 32)],
        "stats": {"train": {"tokens": 7}},
        "versions": {"prep": "0.1.0"},
    }
    return Manifest(Path(f"/out/{name}.prep.json"), **usual | fields)


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="session")
def first_run(tmp_path_factory):
    """Create the default store in an oddly named folder. Return the run's id and how to open it."""
    folder = tmp_path_factory.mktemp("store") / "it's a?b %20 #é"
    folder.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        run = start(Tracking(True, None, "prep"))
    line = run.finish("FINISHED", log="the first log")
    assert (folder / "outputs/mlflow.db").is_file()
    return run.run_id(), line


@pytest.fixture(scope="session")
def uri(first_run):
    return shlex.split(first_run[1])[-1]


@pytest.fixture
def store(uri):
    return Tracking(True, uri, f"experiment {uuid.uuid4().hex}x")


@pytest.fixture(scope="session")
def client(uri):
    from mlflow import MlflowClient

    return MlflowClient(uri)


@pytest.fixture(scope="session")
def server(first_run, tmp_path_factory):
    """Run the command that prep printed, from another folder. `mlflow ui` is `mlflow server`."""
    port = free_port()
    process = subprocess.Popen(
        f"exec {first_run[1]} --host 127.0.0.1 --port {port} --workers 1",
        shell=True,
        cwd=tmp_path_factory.mktemp("server"),
        env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        start_new_session=True,
    )
    url = f"http://127.0.0.1:{port}"

    def is_up():
        assert process.poll() is None
        try:
            return urllib.request.urlopen(f"{url}/api/2.0/mlflow/experiments/get?experiment_id=0").read()
        except OSError:
            return False

    try:
        eventually(is_up, 180)
        yield url
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
