"""Small weights that are computed as one array give what each gives alone."""

import itertools
import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from prep import PrepError
from prep.quant import computing
from prep.quant.converter import _Writer
from tests.models_made import model
from tests.safetensors_made import contents, run


def small_weights(seed):
    """Several kinds in any order, with magnitudes whose squares float32 cannot hold, and some that are not small."""
    rng, generator, tensors = random.Random(seed), torch.Generator().manual_seed(seed), {}
    for number in range(150):
        shape = rng.choice([(32, 64)] * 4 + [(64, 32), (3, 32), (5,), (), (0, 32), (160, 256)])
        dtype = rng.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
        factor = rng.choice([0, 1, 100] if dtype == torch.float16 else [0, 1e-30, 1, 100])
        tensors[f"layers.{number}.up.weight"] = (factor * torch.randn(shape, generator=generator)).to(dtype)
    return tensors | {"layers.7.ids": torch.arange(3)}


def assert_as_one_by_one(monkeypatch, **keys):
    def made(out):
        run("convert", out=out, **keys)
        errors = [json.loads(path.read_text())["stats"] for path in sorted(Path(out).glob("*.prep.json"))]
        return errors, {path.relative_to(out): path.read_bytes() for path in Path(out).rglob("*.safetensors")}

    counts, stacked = [], computing._stacked
    monkeypatch.setattr(
        computing, "_stacked", lambda alike, *rest: counts.append(len(alike)) or stacked(alike, *rest)
    )
    monkeypatch.setattr("prep.quant.converter._FEWEST_UNITS", 2)
    together = made("together")
    assert max(counts) > 2
    monkeypatch.setattr(computing, "_can_stack", lambda plan: False)
    assert together == made("alone")


@pytest.mark.parametrize("seed, shard_size", [(0, None), (1, "100kB")])
def test_files_and_errors_do_not_depend_on_the_runs(monkeypatch, seed, shard_size):
    save_file(small_weights(seed), "model.safetensors")
    variants = "bf16,fp16,int8,int8_convrot,mxfp8"
    assert_as_one_by_one(
        monkeypatch, input="model.safetensors", variants=variants, include="up", shard_size=shard_size
    )


def test_served_variants_do_not_depend_on_the_runs(monkeypatch):
    model(folder="base", hidden_size=128, intermediate_size=128)
    assert_as_one_by_one(monkeypatch, input="base", variants="fp8_dynamic,fp8_block,w8a8,w4a16,mxfp4a16")


@pytest.mark.parametrize("variant, value", [("int8", torch.nan), ("fp16", 1e6)])
def test_the_weight_at_fault_is_named(monkeypatch, variant, value):
    monkeypatch.setattr("prep.quant.converter._FEWEST_UNITS", 1)
    tensors = {f"layers.{number}.up.weight": torch.ones(4, 32) for number in range(9)}
    tensors["layers.6.up.weight"][2, 3] = value
    save_file(tensors, "model.safetensors")
    with pytest.raises(PrepError, match=r"^layers\.6\.up\.weight h"):
        run("convert", input="model.safetensors", out="out", variants=variant, include="up")


@pytest.mark.parametrize("shard_size", [None, "100kB"])
def test_ranks_and_a_resume_give_the_same_bytes(monkeypatch, shard_size):
    monkeypatch.setattr("prep.quant.converter._FEWEST_UNITS", 6)
    monkeypatch.setattr("prep.engine.stream.CHECKPOINT_SECONDS", 0)
    save_file(small_weights(2), "model.safetensors")
    keys = {"input": "model.safetensors", "include": "up", "shard_size": shard_size}
    run("convert", out="whole", **keys)
    for rank in range(2):
        run("convert", out="ranks", layout={"rank": rank, "world_size": 2}, **keys)
    calls, take = itertools.count(), _Writer.take

    def stopping(writer, each):
        if next(calls) == 25:  # between the two variants of one batch
            raise KeyboardInterrupt
        return take(writer, each)

    monkeypatch.setattr(_Writer, "take", stopping)
    with pytest.raises(KeyboardInterrupt):
        run("convert", out="resumed", **keys)
    run("convert", out="resumed", **keys)
    assert contents("whole") == contents("ranks") == contents("resumed") != {}
