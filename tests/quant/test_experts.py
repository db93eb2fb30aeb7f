"""Experts that are stored as one 3-D tensor, in the served variants."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from prep import PrepError
from prep.quant.report import figures, warnings
from tests import models_made
from tests.quant.test_served import SERVED, assert_computes_its_own_weights, loaded, mixture, relative, saved
from tests.safetensors_made import contents, run

MLP = "model.layers.0.mlp"
GATE_UP, DOWN = torch.randn(3, 64, 96).bfloat16(), torch.randn(3, 96, 32).bfloat16()


def write_model(kind, stacks):
    Path("model").mkdir()
    others = {
        "model.layers.0.self_attn.o_proj.weight": torch.randn(32, 32).bfloat16(),
        "model.norm.weight": torch.ones(4),
    }
    save_file({name: each.contiguous() for name, each in stacks.items()} | others, "model/model.safetensors")
    Path("model/config.json").write_text(json.dumps({"model_type": kind}))


def stacks(transposed=False):
    both = {f"{MLP}.experts.gate_up_proj": GATE_UP, f"{MLP}.experts.down_proj": DOWN}
    return {name: each.mT if transposed else each for name, each in both.items()}


def convert(variants="fp8_dynamic", out="out", **keys):
    return run("convert", input="model", variants=variants, out=out, check_fit=False, **keys)


@pytest.mark.parametrize(
    ("kind", "source", "names"),
    [
        ("qwen3_5_moe_text", stacks(), "gate_proj up_proj down_proj"),
        ("qwen3_vl_moe_text", stacks(transposed=True), "gate_proj up_proj down_proj"),
        ("lfm2_moe", stacks(), "w1 w3 w2"),
        (
            "granitemoe",
            {f"{MLP}.input_linear.weight": GATE_UP, f"{MLP}.output_linear.weight": DOWN},
            "gate_proj up_proj down_proj",
        ),
    ],
)
def test_each_experts_matrices_are_quantised_under_the_names_that_loaders_take(kind, source, names):
    write_model(kind, source)
    [made] = convert()
    tensors = load_file("out/fp8_dynamic/model.safetensors")
    assert made.stats["quantised"] == 10 and made.stats["tensor_bytes"] < 0.55 * made.stats["source_bytes"]
    for expert in range(3):
        for name, expected in zip(names.split(), [*GATE_UP[expert].chunk(2), DOWN[expert]], strict=True):
            layer = f"{MLP}.experts.{expert}.{name}"
            values = tensors[f"{layer}.weight"].float() * tensors[f"{layer}.weight_scale"]
            assert relative(values, expected) < 0.04
    only_vllm = kind in ("qwen3_vl_moe_text", "granitemoe")
    assert (
        (figures(made)["read by"] == "vLLM")
        == ("split_experts=false" in "".join(warnings(made)))
        == only_vllm
    )
    run("diff", input=["model", "out/fp8_dynamic"], tolerance=0.04)
    with pytest.raises(PrepError):
        run("diff", input=["out/fp8_dynamic", "model"], tolerance=0.01)


@pytest.mark.parametrize(("kind", "router"), [("mixtral", "gate"), ("phimoe", "router")])
def test_a_mixture_that_transformers_renames_gets_back_the_names_that_vllm_loads(kind, router):
    gate = torch.randn(3, 96).bfloat16()
    write_model(kind, source := stacks() | {f"{MLP}.{router}.weight": gate})
    convert(["bf16", "fp8_dynamic"])
    tensors, block = load_file("out/fp8_dynamic/model.safetensors"), "model.layers.0.block_sparse_moe"
    assert {
        name for name in tensors if name.endswith(".weight") and "attn" not in name and "layers" in name
    } == {
        f"{block}.gate.weight",
        *(f"{block}.experts.{expert}.w{n}.weight" for expert in range(3) for n in (1, 2, 3)),
    }
    assert torch.equal(tensors[f"{block}.gate.weight"], gate)
    assert source.keys() <= load_file("out/bf16/model.safetensors").keys()
    run("diff", input=["model", "out/fp8_dynamic"], tolerance=0.04)


@pytest.mark.parametrize("keys", [{}, {"shard_size": "5kB"}, {"shard_size": "5kB", "max_error": 0.5}])
def test_variants_with_stacks_and_with_matrices_are_the_same_together_as_alone(keys):
    write_model("llama4_text", stacks(transposed=True))
    for rank in range(2):
        convert(["bf16", "w4a16"], "both", layout={"rank": rank, "world_size": 2}, **keys)
    for name in "bf16", "w4a16":
        convert(name, name, save_as="model", **keys)
        assert contents(f"both/{name}") == contents(f"{name}/{name}")
    run("diff", input=["model", "both/bf16"], tolerance=1e-9)


@pytest.mark.parametrize(
    "keys", [{"split_experts": False}, {"exclude": "experts.gate_up_proj,experts.down_proj"}]
)
def test_stacks_that_are_left_stay_whole(keys):
    write_model("gemma4_text", stacks())
    [made] = convert(**keys)
    assert torch.equal(load_file("out/fp8_dynamic/model.safetensors")[f"{MLP}.experts.down_proj"], DOWN)
    assert figures(made)["read by"] != "vLLM" and convert(**keys)[0].created == made.created


def test_stacks_of_an_architecture_whose_loaders_take_no_matrices_are_left_with_a_warning():
    write_model("gpt_oss", stacks(transposed=True))
    assert "leaves 2 fused expert weights" in "".join(warnings(convert()[0]))


def test_a_quantised_stack_is_decoded_before_it_is_split():
    scales = torch.rand(3, 1, 1) + 1
    source = {name: each.to(torch.float8_e4m3fn) for name, each in stacks().items()}
    write_model("qwen3_moe", source | {f"{name}_scale": scales.clone() for name in source})
    convert("w8a8")
    tensors, layer = load_file("out/w8a8/model.safetensors"), f"{MLP}.experts.2.up_proj"
    values = tensors[f"{layer}.weight"].float() * tensors[f"{layer}.weight_scale"]
    assert relative(values, source[f"{MLP}.experts.gate_up_proj"][2, 32:].float() * scales[2]) < 0.015


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "qwen3_moe", "mixtral", "phimoe", "lfm2_moe"])
def test_transformers_computes_with_the_experts_of_a_stacked_source(kind):
    more = {"num_dense_layers": 0, "layer_types": ["full_attention"] * 2} if kind == "lfm2_moe" else {}
    more = {"layer_types": ["full_attention"] * 2} if "3_5" in kind else more
    saved(mixture(kind, **more)).save_pretrained("model", save_original_format=False)
    assert any(each.ndim == 3 for each in load_file("model/model.safetensors").values())
    for made in convert(["fp8_dynamic", "w8a8", "w4a16", "mxfp4a16"]):
        assert made.stats["tensor_bytes"] < 0.55 * made.stats["source_bytes"]
        assert_computes_its_own_weights(made.name)


@pytest.mark.peer
@pytest.mark.parametrize("name", SERVED)
def test_transformers_loads_llama_4s_experts_as_linear_layers(name):
    source = saved(mixture("llama4_text", intermediate_size_mlp=128, head_dim=64))
    run("convert", input="model", variants=name, out="out")
    model, stack = loaded(f"out/{name}"), source.model.layers[1].feed_forward.experts
    assert model(torch.arange(1, 33)[None]).logits.isfinite().all()
    own = model.model.layers[1].feed_forward.experts[1]
    found = torch.cat([own.gate_proj.weight, own.up_proj.weight]), own.down_proj.weight
    for got, expected in zip(found, (stack.gate_up_proj[1].T, stack.down_proj[1].T), strict=True):
        assert relative(got, expected) < (0.13 if "4" in name else 0.04)


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["granitemoe", "llama4_text"])
def test_evaluate_and_calibration_run_experts_that_transformers_does_not_join(kind):
    saved(mixture(kind, **{"intermediate_size_mlp": 128, "head_dim": 64} if "llama" in kind else {}))
    models_made.tokenizer("model")
    rows = (" ".join(f"w{n}" for n in each) for each in torch.randint(2, 10, (8, 64)).tolist())
    Path("text.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    made = run(
        "convert", input="model", variants=["fp8_dynamic", "w4a16"], calibration="text.jsonl", out="out"
    )
    if kind == "granitemoe":
        assert made[1].stats["calibration"]["calibrated"] == made[1].stats["quantised"] == 20
        with pytest.raises(ValueError, match="for vLLM only"):
            loaded("out/w4a16")
    inputs = {"input": ["out/fp8_dynamic", "out/w4a16"], "reference": "model"}
    [scored] = run("evaluate", **inputs, dataset="text.jsonl", out="scores")
    assert all(0 < each["kl"] < 0.01 for each in scored.stats["inputs"])
    with pytest.raises(PrepError, match="experts"):  # as a plain folder, transformers would not find them
        run("convert", input="out/w4a16", variants="bf16", save_as="model", out="plain")


@pytest.mark.peer
def test_the_matrices_are_those_of_llmcompressor():
    from llmcompressor import model_free_ptq

    write_model("gemma4_text", stacks())
    convert()
    model_free_ptq("model", "theirs", scheme="FP8_DYNAMIC", ignore=["model.norm"], device="cpu")
    ours, theirs = (load_file(f"{each}/model.safetensors") for each in ("out/fp8_dynamic", "theirs"))
    assert {name: each.shape for name, each in ours.items()} == {
        name: each.shape for name, each in theirs.items()
    }
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs if name.endswith("_scale"))
