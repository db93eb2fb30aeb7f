"""A job on parquet without dedup writes its kept files as it reads. Going through work files is the judge."""

import random
import threading
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep.cleaning import clean as phases
from prep.cleaning import scan
from prep.cli.main import main
from prep.engine import schedule
from prep.text.writer import read_origin
from tests.cleaning.made import clean, page, small_units, table  # noqa: F401
from tests.corpora import contents, write_jsonl
from tests.stores.conftest import bucket, s3  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
def keys(small_units):
    rng = random.Random(0)
    texts = [page(rng) for _ in range(300)]
    Path("in").mkdir()
    for name, rows in ("a", slice(200)), ("b", slice(200, 300)):
        pq.write_table(pa.table({"text": texts[rows], "n": range(300)[rows]}), f"in/{name}.parquet", 20)
    return {"against": str(write_jsonl("quiz.jsonl", texts[::7])), "dataset": {"where": "n != 5"}}


def origins(out):
    files = sorted(Path(out, "kept").iterdir())
    return [read_origin(path, row) for path in files for row in range(pq.read_metadata(path).num_rows)]


@pytest.mark.parametrize("other", [None, "columns", "misnamed"])
def test_the_rows_and_their_origins_are_those_that_work_files_give(keys, monkeypatch, other):
    if other == "columns":
        pq.write_table(pa.table({"text": ["last"], "n": [0.5], "more": ["x"]}), "in/c.parquet")
    elif other == "misnamed":
        rows = pa.table({"text": [f"{n:0200}" for n in range(300)], "n": range(300)})
        with pa.ipc.new_stream("in/c.parquet", rows.schema) as writer:
            writer.write_table(rows)
    sizes, close = [], scan.ScanWriter.close
    monkeypatch.setattr(
        scan.ScanWriter, "close", lambda self, at: sizes.append(self._part.size) or close(self, at)
    )
    made = clean(**keys, workers=3)
    assert len(sizes) > 5 and not any(sizes) and main(["task=verify", "input=out"]) == 0
    assert [entry.path for entry in made.files if "kept" in entry.path] == sorted(
        f"kept/{path.name}" for path in Path("out/kept").iterdir()
    )
    monkeypatch.setattr(phases, "can_write_directly", lambda screen: False)
    assert clean(out="stored", **keys).stats == made.stats and origins("out") == origins("stored")
    for folder in "kept", "removed":
        assert table(f"out/{folder}").equals(table(f"stored/{folder}"), check_metadata=True)


def test_an_interrupted_job_and_ranks_give_the_same_bytes(keys, monkeypatch):
    close, calls = scan.ScanWriter.close, iter(range(3))

    def failing(self, following):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        close(self, following)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(scan.ScanWriter, "close", failing)
        clean(**keys, workers=1)
    max(Path("out/.prep/clean").glob("*@*"), key=lambda path: path.read_bytes().endswith(b"PAR1")).unlink()
    clean(**keys, workers=2)
    for rank in 1, 0:
        clean(out="ranks", **keys, layout={"rank": rank, "world_size": 2})
    assert contents("out") == contents("ranks")


def test_batches_run_one_at_a_time_after_a_large_one_and_then_side_by_side_again():
    sizes, running, beside = [schedule.LARGE_RESULT + 1] * 4 + [schedule.LARGE_RESULT] * 2, set(), []
    both = threading.Barrier(2)

    def large(number):
        running.add(number)
        time.sleep(0.01)
        beside.append(len(running))
        running.remove(number)
        return sizes[number]

    tasks = [*(lambda n=n: large(n) for n in range(6)), *[lambda: both.wait(60)] * 2]
    assert list(schedule.in_order((iter([each]) for each in tasks), 4, size_of=int))[:6] == sizes
    assert beside == [1] * 6


@pytest.mark.peer
def test_files_that_are_written_again_do_not_stay_in_an_object_store(keys, s3, bucket):
    pq.write_table(pa.table({"text": ["last"], "n": [0.5]}), "in/c.parquet")
    remote, local = clean(out=f"s3://{bucket}/out", **keys), clean(**keys)
    assert remote.as_input().version == local.as_input().version
    stored = {each["Key"] for each in s3.list_objects_v2(Bucket=bucket)["Contents"]}
    assert stored == {f"out/{name}" for name in local.all_names()}
