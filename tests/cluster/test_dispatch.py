"""The driver's part of a cluster, with nodes that are stand-ins. `test_ray.py` has the real ones."""

import pickle
import random

import numpy as np
import pytest

from prep.engine.cluster import dispatch
from prep.engine.cluster.dispatch import Dispatcher
from prep.engine.cluster.worker import TaskCall, TaskReply
from prep.engine.manifest import BLOCK, BlockHash
from prep.stores import object_stores
from prep.stores.store import keeping_listings, open_store


class Nodes:
    """Each answers at once, unless it is frozen."""

    def __init__(self, count, frozen, seed):
        self.count, self.frozen, self.rng = count, frozen, random.Random(seed)
        self.submitted, self.running = 0, set()

    def slots(self):
        return self.count

    def names(self):
        return list(map(str, range(self.count)))

    def submit(self, work, node, on_end):
        self.submitted += 1
        if (node := node or self.rng.choice(self.names())) in self.frozen:
            self.running.add(attempt := self.submitted)
            return lambda: self.running.discard(attempt)
        for _ in range(2):  # Ray's own retry may answer as well
            on_end(TaskReply(node, seconds=1e-6, value=work.arguments[0]))
        return lambda: None


@pytest.mark.parametrize("seed", range(6))
def test_every_task_counts_once_though_a_node_is_frozen(monkeypatch, seed):
    for name in "LATE_SECONDS", "FIRST_LATE_SECONDS", "_LOOK_SECONDS":
        monkeypatch.setattr(dispatch, name, 0.002)
    nodes, taken, rest = Nodes(2 + seed, {"0"}, seed), [], list(range(12))
    tasks = Dispatcher(nodes, lambda reply: taken.append(reply.value), lambda: None)
    while rest or tasks.open:
        while rest and tasks.has_room:
            tasks.start(TaskCall(print, (rest.pop(),), 1))
        tasks.wait()
    assert sorted(taken) == list(range(12))
    assert nodes.submitted > 12 and not nodes.running


def test_tasks_grow_to_a_few_seconds_of_units():
    nodes = Nodes(1, (), 0)
    nodes.submit = lambda work, node, on_end: on_end(TaskReply("0", seconds=work.size / 100))
    tasks, sizes = Dispatcher(nodes, lambda reply: None, lambda: None), []
    for group in tasks.grouped(range(1000), lambda unit: 1, 1, lambda: 10**9):
        sizes.append(len(group))
        tasks.start(TaskCall(print, (), len(group)))
        tasks.wait()
    assert sizes == [1, 400, 400, 199]


@pytest.mark.parametrize("size", [1, BLOCK, 2 * BLOCK, 2 * BLOCK + 5])
def test_the_digests_of_ranges_give_the_hash_of_the_file(size):
    data, whole, digests = np.random.default_rng(size).bytes(size), BlockHash(), b""
    whole.update(data)
    for start in range(0, size, 2 * BLOCK):
        (own := BlockHash()).update(data[start : start + 2 * BLOCK])
        digests += own.blocks()
    assert BlockHash.joined(digests) == whole.hexdigest()


def test_a_worker_plans_from_the_drivers_listing(tmp_path):
    store, listings = open_store(f"memory://{tmp_path.name}"), {}
    store.write("a", b"1")
    with keeping_listings(listings):
        assert list(store.files()) == ["a"]
    store.write("b", b"2")
    with keeping_listings(pickle.loads(pickle.dumps(listings))):
        assert list(store.files()) == ["a"]
    assert list(store.files()) == ["a", "b"]


def test_a_listed_file_travels_without_the_drivers_credentials():
    filesystem, path = object_stores.connect("s3://bucket/a", key="driver", secret="the driver's own")
    file = object_stores.listed_file("s3://bucket/a", filesystem, path, {"size": 1, "ETag": "x"})
    assert b"the driver's own" in pickle.dumps(filesystem)
    assert b"the driver's own" not in pickle.dumps(file)


def test_a_dry_run_gives_units_and_bytes_without_a_cluster(cli, tmp_path):
    from tests.faults import jobs

    jobs.make_inputs("shard", tmp_path, 0)
    size = (tmp_path / "base.safetensors").stat().st_size
    printed = cli(
        *jobs.line_of("shard", tmp_path, "memory://out").split(), "layout=ray", "dry_run=true"
    ).stdout
    assert f"ray    3 units, over {size / 1000:.3g} kB of input" in printed
    assert "requests to object stores" in printed


def test_keys_that_contradict_a_cluster_are_refused(cli):
    assert "Leave out layout.world_size" in cli.fails("task=tokenize", "layout=ray", "layout.world_size=2")
    assert "needs layout=ray" in cli.fails("task=tokenize", "layout.address=head:6379")
