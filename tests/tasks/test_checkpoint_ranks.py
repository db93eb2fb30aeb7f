"""Ranks of the checkpoint tasks, at once or in turn, share the work and give the bytes of one process."""

import functools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from prep.checkpoints.writing import Sink
from prep.engine import executor
from prep.engine.journal import read_journals
from prep.engine.phases import Fold
from prep.engine.ranks import Team
from prep.quant.computing import Computer
from tests.engine import together
from tests.gguf_sources import plain_llama, save_tokenizer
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


@pytest.mark.parametrize(
    "module, task, keys",
    [
        ("quant.converter", *JOBS["files"]),
        ("checkpoints.averaging_loops", *JOBS["average"]),
        ("quant.gguf.converter", "convert", {"input": "model", "variants": "gguf_q8_0,gguf_f16"}),
    ],
)
def test_a_consumer_that_assigns_places_leaves_the_bulk_in_the_parts(module, task, keys, monkeypatch):
    save_tokenizer("model")
    plain_llama()
    alone = run(task, **keys, out="alone")
    inline, write = [], executor.write_places

    def counted(file, places, holder):
        places = list(places)
        inline.extend(0 if place.part else place.size for place in places[1:])  # the first is the header
        write(file, places, holder)

    def rank(number):
        return run(task, **keys, out="ranks", workers=1, layout={"rank": number, "world_size": 2})

    monkeypatch.setattr(f"prep.{module}.Fold", functools.partial(Fold, shares_writing=True))
    monkeypatch.setattr("prep.quant.converter.Computer.run", _with_copies(Computer.run))
    monkeypatch.setattr(executor, "write_places", counted)
    made = together.at_once(monkeypatch, 2, rank)
    assert contents("ranks") == contents("alone")
    assert [each.stats for each in made] == [each.stats for each in alone]
    assert inline and sum(inline) < sum(map(len, contents("alone").values())) / 100


def _with_copies(compute):
    """Store copied bytes too, as a cluster's workers do."""
    return lambda self, batch, copies=True: compute(self, batch)


def test_a_weight_of_which_only_some_spans_are_stored_gets_all_its_scales(monkeypatch):
    monkeypatch.setattr("prep.quant.computing._SPAN_VALUES", 128 * 256)
    monkeypatch.setattr("prep.quant.computing._BATCH_VALUES", 1)
    monkeypatch.setattr("prep.engine.feed.PART_BYTES", 0)
    alone = run("convert", **CONVERT, out="alone")
    run("convert", **CONVERT, out="ranks", workers=1, layout={"rank": 0, "world_size": 2})
    records = read_journals(folder := next(Path("ranks/.prep").glob("*convrot")), {})
    parts = [r for r in records if r["kind"] == "file" and r["entry"]["info"]["first"][2] == 2]
    assert len(parts) > 5
    for part in parts:
        (folder / part["work"]).unlink()
    made = run("convert", **CONVERT, out="ranks", workers=1, layout={"rank": 1, "world_size": 2})
    assert contents("ranks") == contents("alone")
    assert [each.stats for each in made] == [each.stats for each in alone]
