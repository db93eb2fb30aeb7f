"""Checkpoints that the first release wrote: wrong ones are reported and rebuilt, and right ones are reused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from prep import PrepError
from prep.cli.main import main
from tests.inspection.made import described, faults
from tests.released.corrections import check_rebuilt, check_refused, check_reused, project_of, run

L = "model.layers.0.mlp.up_proj"
FP8 = torch.float8_e4m3fn
ROTATED = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}

REBUILT = {
    "order": ("task=convert input=in/plain variants=int8_convrot", "order of the data"),
    "mixed": ("task=merge input=in/mixed", "order of the data"),
    "parts": ("task=split input=in/mixed,in/mixed2 recipe=auto", "order of the data"),
    "sub_shard": ("task=shard input=in/modules", "subfolders"),
    "sub_convert": ("task=convert input=in/modules variants=bf16", "subfolders"),
    "apart": ("task=shard input=in/experts/model.safetensors shard_size=600B", "another file"),
    "index": ("task=shard input=in/variant", "diffusers"),
    "listed": ("task=shard input=in/prefixed/model.safetensors", "_quantization_metadata"),
    "experts": ("task=convert input=in/experts variants=bf16", "not understood"),
    "scaled": ("task=convert input=in/scaled variants=bf16", "not understood"),
    "smooth": ("task=convert input=in/smooth variants=bf16", "not understood"),
    "rotated": ("task=convert input=in/prefixed variants=bf16", "not understood"),
    "kv": ("task=convert input=in/kv variants=bf16", "still describes"),
    "bias": ("task=convert input=in/router variants=bf16", "float32"),
    "bias_merge": ("task=merge input={path:in/router,cast:bf16}", "float32"),
}
REFUSED = {
    "transform": ("task=convert input=in/transform variants=bf16", "not understood", "transform_config"),
    "adapter": ("task=merge input=in/plain,in/adapter", "LoRA", "LoRA"),
    "disguised": ("task=merge input=in/comfy name=model", "plain model", "nonsense"),
}
REUSED = {
    "shards": "task=shard input=in/plain",
    "one": "task=merge input=in/plain",
    "bf16": "task=convert input=in/plain variants=bf16",
    "idle_exclude": "task=convert input=in/narrow variants=bf16 exclude=up_proj",
}
EXCLUDED = "task=convert input=in/plain variants=bf16 exclude=up_proj out=out/excluded"
PIPELINE = "experiment=model_release steps.variants.input=in/plain out=out/release tracking=none"


def folder(name, tensors, config=None, metadata=None, stem="model"):
    Path("in", name).mkdir(parents=True)
    save_file(tensors, f"in/{name}/{stem}.safetensors", metadata)
    Path("in", name, "config.json").write_text(json.dumps(config or {}))


def make_inputs():
    torch.manual_seed(0)
    plain, mixed = {f"{L}.weight": torch.randn(256, 256)}, {"a": torch.ones(2).half(), "b": torch.ones(2)}
    scaled = {f"{L}.weight": torch.randn(256, 256).to(FP8), f"{L}.weight_scale": torch.tensor(0.5)}
    int8 = {
        f"{L}.weight": torch.randint(-99, 99, (4, 256), dtype=torch.int8),
        f"{L}.weight_scale": torch.rand(4, 1),
    }
    marker = torch.tensor(list(json.dumps(ROTATED).encode()), dtype=torch.uint8)
    folder("plain", plain)
    folder("narrow", {name: each.bfloat16() for name, each in plain.items()})
    folder("mixed", mixed | {"c": torch.ones(1)})
    folder("mixed2", mixed | {"c": torch.zeros(1)})
    folder("modules", plain)
    folder("modules/2_Dense", plain)
    folder("variant", plain, stem="diffusion_pytorch_model.fp16")
    folder(
        "experts",
        {"experts.up": torch.randn(2, 16, 32).to(FP8), "experts.up_weight_scale": torch.tensor(0.5)},
    )
    folder("smooth", int8 | {f"{L}.pre_quant_scale": torch.rand(256)})
    listed = json.dumps({"layers": {L.removeprefix("model."): ROTATED}})
    folder("prefixed", int8, metadata={"_quantization_metadata": listed})
    folder("comfy", int8 | {f"{L}.comfy_quant": marker}, stem="model_int8")
    folder("scaled", scaled, {"quantization_config": {"quant_method": "fp8"}})
    folder(
        "kv",
        scaled | {"attn.k_scale": torch.tensor(0.1)},
        {"compression_config": {"kv_cache_scheme": {"a": 1}}},
    )
    transform = {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"u": {}}}}
    folder("transform", scaled, {"quantization_config": transform})
    folder("router", {"gate.e_score_correction_bias": torch.rand(32)})
    folder("adapter", {f"base_model.model.{L}.lora_A.weight": torch.rand(2, 256)}, stem="adapter_model")


written, project = project_of(
    "first_release", make_inputs, REBUILT, REFUSED, REUSED, moved=False, more=[EXCLUDED, PIPELINE]
)


@pytest.mark.parametrize("name", REBUILT)
def test_a_wrong_artifact_is_reported_and_the_same_command_rebuilds_it(name):
    check_rebuilt(name, *REBUILT[name])


@pytest.mark.parametrize("name", REFUSED)
def test_an_artifact_that_should_not_have_been_made_is_reported_and_not_reused(name):
    check_refused(name, *REFUSED[name])


@pytest.mark.parametrize("name", REUSED)
def test_a_right_artifact_is_reused(name):
    check_reused(name, REUSED[name])


def test_an_exclude_that_was_ignored_is_obeyed():
    assert "exclude" in run(EXCLUDED).log
    assert described("out/excluded/model_bf16.safetensors")["tensors"][0]["dtype"] == "F32"


def test_a_pipeline_rebuilds_the_steps_after_a_corrected_one():
    assert described("out/release/int8_convrot")["state"] == "outdated"
    assert main(PIPELINE.split()) == 0
    assert faults("out/release") == []


def test_a_wrong_artifact_is_not_reused_when_its_input_is_gone():
    shutil.rmtree("in")
    with pytest.raises(PrepError, match="known fault"):
        run(f"{REBUILT['mixed'][0]} out=out/mixed")
