"""Casts and quantised folders of the second release: wrong ones are reported and rebuilt, and right ones are reused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from prep import PrepError
from tests.inspection.made import faults
from tests.released.corrections import check_rebuilt, check_reused, project_of, run

L = "model.layers.0"
REBUILT = {
    "schedule": ("task=convert input=in/schedule variants=bf16", "table"),
    "merged_schedule": ("task=merge input={path:in/schedule,cast:fp16}", "table"),
    "mixed": ("task=convert input=in/mixed variants=w8a8", "floats"),
    "half": ("task=convert input=in/half variants=mxfp4a16", "floats"),
    "draft": ("task=convert input=in/draft variants=w8a8", "only unquantised"),
    "embedding": ("task=convert input=in/plain variants=int8 include=model", "only unquantised"),
    "merger": ("task=convert input=in/merger variants=w8a8", "only unquantised"),
    "granite": ("task=convert input=in/granite variants=w8a8", "vLLM would take"),
    "falcon": ("task=convert input=in/falcon variants=w4a16", "transformers would"),
    "experts": ("task=convert input=in/experts variants=w8a8", "transformers would"),
    "llama4": ("task=convert input=in/llama4 variants=fp8_dynamic", "transformers would"),
}
REUSED = {
    "cast": "task=convert input=in/plain variants=bf16,fp16,int8",
    "excluded_schedule": "task=convert input=in/schedule variants=bf16 exclude=alphas",
    "served": "task=convert input=in/plain variants=w4a16,fp8_dynamic,nvfp4a16",
    "halves": "task=convert input=in/half variants=w4a16",
    "stacks": "task=convert input=in/stacks variants=w8a8",
    "fp8_experts": "task=convert input=in/experts variants=fp8_dynamic",
    "groups": "task=convert input=in/narrow variants=w4a16 group_size=64",
}
NARROW = "task=convert input=in/narrow variants=w4a16"
STACKS = "task=convert input=in/left_stacks variants=w8a8"


def folder(name, more=None, dtype=torch.bfloat16, **config):
    shapes = {f"{L}.mlp.down_proj": (256, 256), "model.embed_tokens": (8, 256)}
    Path("in", name).mkdir(parents=True)
    tensors = {f"{layer}.weight": torch.randn(shape, dtype=dtype) for layer, shape in shapes.items()}
    save_file(tensors | (more or {}), f"in/{name}/model.safetensors")
    config = {"model_type": "llama", "dtype": str(dtype).removeprefix("torch.")} | config
    Path("in", name, "config.json").write_text(json.dumps(config))


def make_inputs():
    torch.manual_seed(0)
    matrix, stack = torch.randn(64, 192).bfloat16(), torch.randn(2, 8, 8).bfloat16()
    folder("plain")
    folder("schedule", {"alphas_cumprod": torch.rand(8)})
    folder("mixed", {"model.norm.weight": torch.rand(8)})
    folder("half", dtype=torch.half)
    folder("draft", {"model.layers.1.eh_proj.weight": matrix})
    folder("merger", {"visual.blocks.0.fc.weight": matrix, "merger.mlp.0.fc.weight": matrix.clone()})
    folder("granite", {f"{L}.block_sparse_moe.input_linear.weight": stack})
    folder("stacks", {f"{L}.mlp.experts.down_proj": stack})
    folder("experts", {f"{L}.mlp.experts.0.down_proj.weight": matrix}, model_type="qwen3_moe")
    folder("llama4", {f"{L}.feed_forward.experts.down_proj": stack}, model_type="llama4_text")
    pair = {f"{L}.mlp.experts.down_proj": stack, f"{L}.mlp.experts.gate_up_proj": stack.repeat(1, 2, 1)}
    folder("left_stacks", pair, model_type="gemma4_text")
    folder("falcon", model_type="falcon")
    folder("narrow", {f"{L}.mlp.up_proj.weight": matrix})


written, project = project_of(
    "second_release", make_inputs, REBUILT, REUSED, {"narrow": NARROW, "left": STACKS}
)
PLAIN = "scale_search=false"


@pytest.mark.parametrize("name", REBUILT)
def test_a_wrong_variant_is_reported_and_the_same_command_rebuilds_it(name):
    line, reason = REBUILT[name]
    check_rebuilt(name, f"{line} {PLAIN}" if "4a16" in line else line, reason)


@pytest.mark.parametrize("name", REUSED)
def test_a_right_variant_is_reused(name):
    check_reused(name, f"{REUSED[name]} {PLAIN}")


def test_the_old_group_size_is_kept_and_named_and_one_that_fits_need_not_be_given():
    with pytest.raises(PrepError, match=f"reuse it: group_size=128 {PLAIN}"):
        run(f"{NARROW} out=out/narrow")
    assert run(f"{NARROW} group_size=128 {PLAIN} out=out/narrow").state == "reused"
    assert run(f"{NARROW} {PLAIN} out=out/groups").state == "reused"


def test_a_variant_with_stacked_experts_is_kept_and_the_message_names_the_key():
    with pytest.raises(PrepError, match="reuse it: split_experts=false"):
        run(f"{STACKS} out=out/left")
    check_reused("left", f"{STACKS} split_experts=false")


def test_without_its_source_a_cast_with_a_table_may_be_affected():
    shutil.rmtree("in")
    assert "may be affected" in faults("out/schedule")[0]
    assert faults("out/cast") == faults("out/served") == faults("out/excluded_schedule") == []
