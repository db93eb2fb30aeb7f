"""Real jobs, signals and races."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from filelock import FileLock

from prep.tracking import sidecar
from prep.tracking.settings import Tracking
from tests.tracking.conftest import eventually
from tests.tracking.runs import start

PRELUDE = """
import os, sys, time
from tests.tracking.runs import start
from prep.tracking.settings import Tracking
run = start(Tracking(True, *sys.argv[1:]))
"""


@pytest.fixture
def launch(tmp_path):
    jobs = []
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    del environment["MLFLOW_DISABLE_TELEMETRY"]

    def launch(store, code):
        command = [sys.executable, "-P", "-u", "-c", PRELUDE + code, store.uri, store.experiment]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        jobs.append(
            subprocess.Popen(
                command, cwd=tmp_path, env=environment, text=True, start_new_session=True, **pipes
            )
        )
        return jobs[-1]

    yield launch
    for job in jobs:
        with job:
            job.kill()


def sidecar_of(job):
    return next(p for p in psutil.Process(job.pid).children() if os.getsid(p.pid) == p.pid)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_kill_9_is_recorded_though_a_forked_worker_lives_on(store, client, launch):
    job = launch(store, "run_id = run.run_id()\nif os.fork(): print(run_id)\nsys.stdin.read()")
    run_id = job.stdout.readline().strip()
    process = sidecar_of(job)
    assert process.environ()["MLFLOW_DISABLE_TELEMETRY"] == "true"
    job.kill()
    eventually(lambda: has_ended(process))
    assert client.get_run(run_id).info.status == "KILLED"


def test_the_sidecar_survives_signals_to_the_whole_job(store, client, launch, tmp_path):
    (tmp_path / "mlflow.py").write_text("raise SystemExit")
    job = launch(
        store,
        "try: print(run.run_id()); time.sleep(60)\n"
        "except KeyboardInterrupt: assert run.finish('KILLED', error='Ctrl-C')\n"
        "assert not {'mlflow', 'jinja2', 'numpy'} & set(sys.modules)",
    )
    run_id = job.stdout.readline().strip()
    sidecar_of(job).terminate()
    os.killpg(job.pid, signal.SIGINT)
    assert (job.communicate(), job.returncode) == (("", ""), 0)
    assert client.get_run(run_id).data.tags["prep.error"] == "Ctrl-C"
    assert os.listdir(tmp_path) == ["mlflow.py"]


def test_a_later_job_marks_only_orphaned_runs_as_killed(store, client, launch):
    job = launch(store, "print(run.run_id()); sys.stdin.read()")
    dead = job.stdout.readline().strip()
    experiment = client.get_run(dead).info.experiment_id
    elsewhere = client.create_run(experiment, tags=client.get_run(dead).data.tags | {"prep.host": "other"})
    sidecar_of(job).kill()
    job.kill()
    job.wait()
    living = start(store)
    assert start(store).finish("FINISHED")
    statuses = [client.get_run(i).info.status for i in (dead, elsewhere.info.run_id, living.run_id())]
    assert statuses == ["KILLED", "RUNNING", "RUNNING"]
    living.finish("FINISHED")


@pytest.mark.slow
def test_jobs_that_create_one_store_at_once_are_all_recorded(launch, tmp_path):
    from mlflow import MlflowClient

    jobs = [
        launch(Tracking(True, "sqlite:///new/runs.db", "prep"), "assert run.finish('FINISHED')")
        for _ in range(3)
    ]
    assert [job.communicate() for job in jobs] == [("", "")] * 3
    runs = MlflowClient(f"sqlite:///{tmp_path}/new/runs.db").search_runs(["1"])
    assert [run.info.status for run in runs] == ["FINISHED"] * 3


@pytest.mark.slow
def test_waiting_for_the_lock_is_not_taken_for_a_hang(first_run, tmp_path, monkeypatch):
    monkeypatch.setattr(sidecar, "SILENCE_SECONDS", 2)
    lock = FileLock(tmp_path / "runs.db.lock", thread_local=False)
    lock.acquire()
    threading.Timer(2.5, lock.release).start()
    assert start(Tracking(True, f"sqlite:///{tmp_path}/runs.db", "prep")).finish("FINISHED")


def test_a_frozen_sidecar_is_left_behind_and_a_dead_one_replaced(store, client, monkeypatch, caplog):
    frozen, later = start(store), start(store)
    assert later.run_id()
    ours = sidecar.shared_channel()
    ours._child._process.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(sidecar, "SILENCE_SECONDS", 0.5)
        began = time.monotonic()
        line = frozen.finish("FINISHED", log="more than a pipe holds" * 50_000)
    ours._child._process.kill()
    assert line is None and time.monotonic() - began < 5
    assert "does not answer" in caplog.text
    eventually(lambda: ours.dead)
    assert later.finish("FINISHED")
    assert client.get_run(later.run_id()).info.status == "FINISHED"


def test_a_run_whose_id_was_lost_with_its_sidecar_is_not_created_again(store, client):
    other = start(store)
    other.run_id()
    run = start(store)
    run_id, dying = run.run_id(), sidecar.shared_channel()
    dying._child._process.kill()
    eventually(lambda: dying.dead)
    run.finish("FINISHED")
    assert run.link["run_id"] == run_id
    other.finish("FAILED")
    runs = client.search_runs([run.link["experiment_id"]])
    assert sorted(each.info.status for each in runs) == ["FAILED", "FINISHED"]


def test_the_end_is_sent_again_if_the_sidecar_dies_before_it_answers(store, client):
    run = start(store)
    run_id, dying = run.run_id(), sidecar.shared_channel()._child._process
    dying.send_signal(signal.SIGSTOP)
    threading.Timer(0.5, dying.kill).start()
    assert run.finish("FINISHED")
    assert client.get_run(run_id).info.status == "FINISHED"
