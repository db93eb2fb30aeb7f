"""A real server on loopback, and ones that are down or hang."""

import socket
import time
from urllib.request import urlopen

from prep.tracking.settings import Tracking
from tests.tracking.conftest import free_port, manifest
from tests.tracking.runs import start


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
