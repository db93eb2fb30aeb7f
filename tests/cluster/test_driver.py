"""The driver and its workers in one process, with a stand-in for Ray that passes pickles."""

import json
import pickle
import shutil
from hashlib import sha256

import cloudpickle
import pytest

from prep.cli.run import run_job
from prep.core.errors import Damaged, PrepError
from prep.engine import manifest
from prep.engine.cluster import driver, worker, writing
from tests.faults import jobs


@pytest.fixture
def nodes(monkeypatch):
    class Nodes:
        hosts, before = {}, staticmethod(lambda work: None)

        def __init__(self, address, job):
            self._job, self.check, self.slots = job, lambda needed: None, lambda: 2

        def begin_phase(self, needs, context):
            self._context = list(context)

        def submit(self, work, node, on_end):
            Nodes.before(work)
            reply = worker.run_task("a", self._job, self._context, pickle.loads(cloudpickle.dumps(work)))
            on_end(pickle.loads(cloudpickle.dumps(reply)))
            return lambda: None

    monkeypatch.setattr(driver, "RayNodes", Nodes)
    monkeypatch.setattr("prep.text.corpus.SMALL_FILE", 0)
    monkeypatch.setattr("prep.text.readers.framing.BATCH_BYTES", 700)
    yield Nodes
    while worker._workers:
        worker._workers.popitem()[1].close()


@pytest.fixture
def tokenize(tmp_path):
    jobs.make_inputs("tokenize", tmp_path, 0)
    return lambda out, keys="": run_job(jobs.request(f"{jobs.line_of('tokenize', tmp_path, out)} {keys}"))


def files_of(folder):
    return {
        path.name: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and "prep" not in path.name
    }


def hashes_of(folder):
    return {
        each["path"]: each["sha256"]
        for each in json.loads((folder / "tokens.prep.json").read_text())["files"]
    }


def shrink_ranges(monkeypatch, size):
    for module in manifest, writing:
        monkeypatch.setattr(module, "BLOCK", size)
    for name in "RANGE_BYTES", "LARGEST_SHARD":
        monkeypatch.setattr(writing, name, size)


@pytest.mark.parametrize(
    ("keys", "size"),
    [("", 100), ("format=llmc", 1100), ("format=npy", 333), ("format=megatron tokens=900", 64)],
)
def test_ranges_join_to_the_file_of_one_process(nodes, tokenize, tmp_path, monkeypatch, keys, size):
    tokenize(one := tmp_path / "one", keys)
    shrink_ranges(monkeypatch, size)
    tokenize(f"file://{tmp_path}/ray", f"{keys} layout=ray")
    assert files_of(tmp_path / "ray") == files_of(one)
    name, hashed = max(hashes_of(tmp_path / "ray").items(), key=lambda each: each[1].startswith("blocks"))
    data = (one / name).read_bytes()
    digests = b"".join(sha256(data[at : at + size]).digest() for at in range(0, len(data), size))
    assert hashed == f"blocks-4MiB:{sha256(digests).hexdigest()}"


@pytest.mark.parametrize("layouts", [("single", "ray"), ("ray", "single")])
def test_a_repaired_file_keeps_its_hash(nodes, tokenize, tmp_path, monkeypatch, layouts):
    shrink_ranges(monkeypatch, 512)
    tokenize(out := tmp_path / "out", f"layout={layouts[0]}")
    before = hashes_of(out)
    (out / "train.bin").unlink()
    assert tokenize(out, f"layout={layouts[1]}").state == "built"
    assert hashes_of(out) == before


def test_a_worker_that_finds_other_inputs_than_the_driver_stops_the_job(nodes, tokenize, tmp_path):
    nodes.before = lambda work: shutil.copy(tmp_path / "texts/b.jsonl", tmp_path / "texts/0.jsonl")
    with pytest.raises(PrepError, match="other work than the driver"):
        tokenize(tmp_path / "out", "layout=ray")


def test_a_damaged_part_in_the_store_is_made_again(nodes, tokenize, tmp_path):
    def damage(work):
        if work.function.__name__ == "_write_files":
            for path in (tmp_path / "ray/.prep/tokens").glob("*@*"):
                if b"is_clean" in (data := path.read_bytes()) and not path.name.startswith("journal"):
                    path.write_bytes(bytes(len(data)))

    tokenize(tmp_path / "one")
    nodes.before = damage
    with pytest.raises(Damaged):
        tokenize(f"file://{tmp_path}/ray", "layout=ray")
    nodes.before = lambda work: None
    tokenize(f"file://{tmp_path}/ray", "layout=ray")
    assert files_of(tmp_path / "ray") == files_of(tmp_path / "one")
