"""Ranks of the checkpoint tasks, at once or in turn, share the work and give the bytes of one process."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from prep.checkpoints.writing import Sink
from prep.engine.ranks import Team
from tests.safetensors_made import contents, run

BOTH = "a.safetensors,b.safetensors"
CONVERT = {"input": "a.safetensors", "variants": "int8_convrot,bf16,nvfp4"}
JOBS = {
    "shards": ("convert", CONVERT | {"shard_size": "300kB"}),
    "measured shards": ("convert", CONVERT | {"shard_size": "300kB", "max_error": 0.1}),
    "files": ("convert", CONVERT),
    "average": ("average", {"input": BOTH}),
    "shard": ("shard", {"input": "a.safetensors", "shard_size": "300kB"}),
    "split": ("split", {"input": BOTH, "recipe": "auto"}),
}


@pytest.fixture(autouse=True)
def sources():
    layers = {f"layers.{n}.mlp.weight": torch.randn(256, 256).bfloat16() for n in range(24)}
    layers |= {"layers.3.odd": torch.randn(3), "layers.5.none": torch.ones(0), "steps": torch.arange(3)}
    save_file(layers, "a.safetensors")
    save_file(layers | {"layers.0.mlp.weight": torch.ones(256, 256).bfloat16()}, "b.safetensors")


@pytest.mark.parametrize("at_once", [True, False])
@pytest.mark.parametrize("name", JOBS)
def test_two_ranks_write_each_file_once(name, at_once, monkeypatch):
    task, keys = JOBS[name]
    alone = run(task, **keys, out="alone")
    barrier, join, close, written = threading.Barrier(1 + at_once), Team.__init__, Sink.close, Counter()

    def joined(self, stages):
        join(self, stages)
        barrier.wait(60)

    def closed(self):
        entry = close(self)
        written[self._stream.stage.job.layout.rank, entry.path] += 1
        return entry

    def rank(number):
        return run(task, **keys, out="ranks", workers=1, layout={"rank": number, "world_size": 2})

    monkeypatch.setattr(Team, "__init__", joined)
    monkeypatch.setattr(Sink, "close", closed)
    with ThreadPoolExecutor(1 + at_once) as pool:
        [made] = filter(None, pool.map(rank, [1, 0]))
    assert contents("ranks") == contents("alone")
    assert [each.stats for each in made] == [each.stats for each in alone]
    assert sorted(path for _, path in written.elements()) == sorted(
        entry.path for each in alone for entry in each.files if entry.info
    )
    if name in ("shards", "shard") or (at_once and name in ("measured shards", "split")):
        assert {number for number, _ in written} == {0, 1}
