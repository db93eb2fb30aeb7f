import gzip
import random
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

from prep.core.errors import InputError, InputUnavailable
from prep.engine.phases import Position
from prep.stores import retry
from prep.text.batch import ReadOptions
from prep.text.corpus import Corpus, read_units
from prep.text.files import find_url
from tests.corpora import write_jsonl, write_parquet
from tests.servers import FileServer

ROWS = [random.Random(i).randbytes(500).hex() for i in range(9000)]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.0002)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    write_parquet(root / "a.parquet", ROWS, group=600, other=ROWS[::-1])
    feather.write_feather(pq.read_table(root / "a.parquet", columns=["text"]), root / "a.arrow")
    (root / "a.jsonl.gz").write_bytes(gzip.compress(write_jsonl(root / "a.jsonl", ROWS).read_bytes(), 1))
    (root / "a.csv").write_text("\n".join(["text", *ROWS]))
    return root


def results(files, demand=None):
    return read_units(Corpus(files, ReadOptions()).units(Position()), lambda rows: rows, 2, lambda: demand)


def read(files):
    batches = [batch for _, rows in results(files) for _, batch in rows]
    assert not any(batch.faults for batch in batches)
    return [text for batch in batches for text in batch.texts.to_pylist()]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.jsonl", "a.jsonl.gz", "a.csv"])
@pytest.mark.parametrize("kind", [{}, {"ranges": False}, {"ranges": False, "lengths": False}], ids=str)
def test_every_format_is_read_through_faults(root, name, kind):
    with FileServer(root, **kind) as server:
        files = find_url(f"{server.url}/{name}?key=a.txt", {})
        server.faults = [503, "drop", 429, "reset", None, "drop", 500, "drop"]
        assert read(files) == ROWS


def test_a_row_group_is_one_request_for_the_text_alone(root):
    with FileServer(root) as server:
        assert read(find_url(f"{server.url}/a.parquet", {})) == ROWS
    assert len(server.requests) == 15 + 3  # the size, the head and the footer
    assert server.sent < 0.52 * (root / "a.parquet").stat().st_size


@pytest.mark.parametrize(("demand", "units"), [(0, 2), (None, 15)])
def test_fetching_runs_as_far_ahead_as_the_demand(root, demand, units):
    with (
        FileServer(root) as server,
        closing(results(find_url(f"{server.url}/a.parquet", {}), demand)) as found,
    ):
        next(found)
        time.sleep(0.7)
        assert len(server.requests) == units + 3


def test_many_small_files_keep_their_order():
    for number in range(40):
        write_jsonl(f"{number}.jsonl", [ROWS[number]])
    with FileServer(Path.cwd()) as server:
        assert read([f for n in range(40) for f in find_url(f"{server.url}/{n}.jsonl", {})]) == ROWS[:40]
    assert len(server.requests) == 2 * 40


@pytest.mark.parametrize("fault", ["hang", 429])
def test_closing_waits_for_no_request(root, fault):
    before = set(threading.enumerate())
    with FileServer(root) as server:
        server.retry_after = "100"
        server.fault_for = lambda request: (
            fault if int(request.headers["range"][6:].split("-")[0]) > 3e6 else None
        )
        found = results(find_url(f"{server.url}/a.jsonl", {}))
        next(found)
        time.sleep(0.1)
        started = time.monotonic()
        found.close()
        assert time.monotonic() - started < 1
        assert {t for t in threading.enumerate() if not t.daemon} <= before


def test_a_timeout_is_retried_and_retry_after_is_obeyed(root, monkeypatch):
    monkeypatch.setattr(retry, "TIMEOUT", 0.2)
    with FileServer(root) as server:
        server.faults, server.retry_after, started = ["hang", 429], "1", time.monotonic()
        find_url(f"{server.url}/a.csv", {})
    assert time.monotonic() - started > 1.2


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.jsonl.gz"])
def test_a_lasting_network_fault_is_an_error_and_not_a_bad_row(root, name):
    with FileServer(root) as server:
        files = find_url(f"{server.url}/{name}?signature=hush", {})
        server.fault_for = lambda request: 503 if len(server.requests) > 6 else None
        with pytest.raises(InputError, match="503, in 10 tries") as error:
            read(files)
    assert "hush" not in str(error.value)


def test_a_file_that_changes_is_an_error():
    write_jsonl("a.jsonl", ["one"])
    with FileServer(Path.cwd()) as server:
        files = find_url(f"{server.url}/a.jsonl", {})
        time.sleep(0.02)
        write_jsonl("a.jsonl", ["two"])
        with pytest.raises(InputError, match="changed while"):
            read(files)


def test_a_missing_file_is_unavailable(root):
    with FileServer(root) as server, pytest.raises(InputUnavailable, match="no such file"):
        find_url(f"{server.url}/b.jsonl", {})


def test_folders_and_globs_on_s3(root, monkeypatch):
    boto3, _ = pytest.importorskip("boto3"), pytest.importorskip("moto")
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    for name, value in {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as moto:
        try:
            assert any(b"Running on" in line for line in moto.stderr)
            s3 = boto3.client("s3")
            s3.create_bucket(Bucket="corpus")
            for key, body in {
                "d/part-10.parquet": (root / "a.parquet").read_bytes(),
                "d/part-2.jsonl": b'{"text": "first"}',
                "d/README.md": b"no data",
                "d/.hidden/x.jsonl": b'{"text": "no data"}',
            }.items():
                s3.put_object(Bucket="corpus", Key=key, Body=body)
            assert read(find_url("s3://corpus/d", {})) == ["first", *ROWS]
            files = find_url("s3://corpus/d/*.jsonl", {})
            assert read(files) == ["first"]
            s3.put_object(Bucket="corpus", Key="d/part-2.jsonl", Body=b'{"text": "other"}')
            with pytest.raises(InputError, match="changed while"):
                read(files)
            with pytest.raises(InputUnavailable, match="no such file"):
                find_url("s3://corpus/e", {})
        finally:
            moto.kill()
