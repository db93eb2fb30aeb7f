import json
import os
from pathlib import Path

import pytest

from prep import PrepError
from tests.safetensors_made import (
    contents,
    every_kind,
    interrupt,
    metadata_of,
    read,
    run,
    shards_in,
    tensor,
    write,
)

INDEX = "model.safetensors.index.json"
LAYERS = {f"layers.{n}.weight": tensor("BF16", 500, seed=n) for n in (10, 2, 1, 0)}


def test_every_kind_of_tensor_and_the_metadata_pass_through_with_a_true_index():
    tensors, metadata = every_kind(), {"format": "pt", "note": "größe"}
    run("shard", input=write("model.safetensors", tensors, metadata), shard_size="200B", out="out")
    shards, index = shards_in("out"), json.loads(Path("out", INDEX).read_text())
    assert len(shards) > 3 and read(*shards) == tensors
    assert shards[0].name == f"model-00001-of-{len(shards):05d}.safetensors"
    assert all(metadata_of(shard) == metadata for shard in shards)
    assert index["weight_map"] == {name: shard.name for shard in shards for name in read(shard)}
    assert index["metadata"]["total_size"] == sum(len(data) for _, _, data in tensors.values())


def test_layers_come_in_natural_order_and_resharding_gives_the_same_bytes():
    source = write("model.safetensors", LAYERS)
    run("shard", input=source, shard_size="1KB", out="small")
    assert [[*read(s)] for s in shards_in("small")] == [[f"layers.{n}.weight"] for n in (0, 1, 2, 10)]
    run("shard", input=shards_in("small")[2], shard_size="2KB", out="again", workers=1)
    run("shard", input=source, shard_size="2KB", out="direct", workers=4)
    assert contents("again") == contents("direct")


def test_an_oversized_weight_keeps_its_scale_and_marker_with_a_warning(cli):
    big = {
        "a.weight": tensor("I8", 30, 50),
        "a.weight_scale": tensor("F32", 30, 1),
        "a.comfy_quant": tensor("U8", 9),
    }
    write("m/model.safetensors", big | LAYERS)
    said = cli("task=shard", "input=m", "shard_size=1KB", "out=m").stderr
    assert read(shards_in("m")[0]) == big
    assert "oversized" in said and "stays beside" in said


def test_sharding_a_folder_in_place_twice_does_no_work():
    write("m/unet.safetensors", LAYERS)
    first, second = (run("shard", input="./m", shard_size="2KB", out="m")[0] for _ in "ab")
    assert first.files == second.files


def test_a_new_size_needs_force_and_leaves_no_old_shard_and_never_replaces_its_input():
    keys = {"input": write("model.safetensors", LAYERS), "out": "out"}
    run("shard", shard_size="1KB", **keys)
    with pytest.raises(PrepError, match="shard_size"):
        run("shard", shard_size="2KB", **keys)
    run("shard", shard_size="2KB", force=True, **keys)
    assert len(shards_in("out")) == 2
    with pytest.raises(PrepError, match="never overwritten"):
        run("shard", input="./out", shard_size="1KB", out="out", force=True)


def test_outputs_follow_the_umask():
    write("m/model.safetensors", LAYERS).chmod(0o600)
    Path("m/config.json").write_text("{}")
    before = os.umask(0o027)
    try:
        run("shard", input="m", out="out")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in Path("out").iterdir()} == {0o640}


def test_ranks_in_any_order_give_the_bytes_of_one_process():
    keys = {"input": write("model.safetensors", LAYERS), "shard_size": "1KB"}
    run("shard", out="alone", **keys)
    for rank in (2, 0, 1):
        assert not Path("ranks", INDEX).exists()
        run("shard", out="ranks", layout={"rank": rank, "world_size": 3}, **keys)
    assert contents("ranks") == contents("alone")


@pytest.mark.parametrize("workers", [1, 2])
def test_an_interrupted_run_goes_on_inside_a_tensor(monkeypatch, workers):
    tensors = {name: tensor("U8", 4_000_001, seed=n) for n, name in enumerate("ab")}
    keys = {"input": write("model.safetensors", tensors), "shard_size": "5MB", "workers": workers}
    run("shard", out="whole", **keys)
    later = interrupt(monkeypatch, reads=3)
    with pytest.raises(KeyboardInterrupt):
        run("shard", out="out", **keys)
    assert not shards_in("out")
    later.clear()
    run("shard", out="out", **keys)
    assert sum(later) < 8_000_000
    assert contents("out") == contents("whole")


@pytest.mark.peer
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M", "google-t5/t5-small"])
def test_transformers_gives_equal_logits_after_shard_and_after_merge(model):
    import torch
    import transformers

    def logits(place):
        tokens = transformers.AutoTokenizer.from_pretrained(place)(
            "A shard is", return_tensors="pt"
        ).input_ids
        if "t5" in model:
            loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained(place)
            return loaded(tokens, decoder_input_ids=tokens).logits
        return transformers.AutoModelForCausalLM.from_pretrained(place)(tokens).logits

    run("shard", input=model, shard_size="80MB", out="sharded")
    run("merge", input="sharded", out="merged")
    assert len(shards_in("sharded")) > 2
    expected = logits(model)
    assert torch.equal(logits("sharded"), expected) and torch.equal(logits("merged"), expected)
