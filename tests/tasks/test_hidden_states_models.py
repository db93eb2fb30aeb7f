"""Models that transformers would load as something else, and models of unusual build."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from datasets import Dataset
from safetensors.torch import load_file, save_file

import prep
from prep.engine.manifest import Manifest
from prep.tasks import revisions_of

ROWS = [list(range(5, 25)), list(range(30, 49))]
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
UP = "model.layers.1.mlp.up_proj"
COMMAND = "task=hidden_states", "input=samples", "layers=[1]", "device=cpu"


def save(group, **keys):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(group, **SIZES | keys)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained("model")
    return model


@pytest.fixture(autouse=True)
def samples(own_folder):
    Dataset.from_dict({"input_ids": ROWS}).save_to_disk("samples")


@pytest.fixture
def llama():
    save("llama", num_hidden_layers=2)


def run(**keys):
    usual = {"input": "samples", "model": "./model", "layers": [1], "out": "out", "device": "cpu"}
    return prep.run("hidden_states", tracking="none", **usual | keys)[0]


def edit(tensors=None, **config):
    save_file(load_file("model/model.safetensors") | (tensors or {}), "edited", {"format": "pt"})
    Path("edited").replace("model/model.safetensors")
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


def quantise(variant, **keys):
    """Put prep's own output in the place of the model's weights."""
    prep.run("convert", input="model", variants=variant, include="up_proj", out="q", tracking="none", **keys)
    Path("model/model.safetensors").unlink()
    return [Path(shutil.copy(path, "model")) for path in sorted(Path("q").rglob("*.safetensors*"))]


def defects(out="out"):
    return revisions_of("hidden_states").defects(Manifest.read(Path(out, "hidden_states.prep.json")))


@pytest.mark.parametrize("variant", ["int8", "int8_convrot", "fp8"])
def test_preps_quantised_outputs_are_refused_under_any_name(llama, variant):
    [path] = quantise(variant)
    for name in "weights.safetensors", "model.safetensors":
        path = path.rename(path.with_name(name))
        with pytest.raises(prep.PrepError, match=r"is quantised \(.*up_proj"):
            run()
    edit(quantization_config={"quant_method": "fp8"})
    with pytest.raises(prep.PrepError, match=r"is quantised \(.*comfy_quant"):
        run(backend="vllm", dry_run=True)
    assert not Path("out").exists()


def test_quantised_shards_are_refused(llama):
    [index] = [path for path in quantise("int8", shard_size="20kB") if path.suffix == ".json"]
    index.rename("model/model.safetensors.index.json")
    with pytest.raises(prep.PrepError, match="is quantised"):
        run()


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({f"{UP}.weight": torch.ones(64, 32, dtype=torch.int8)}, {}, "is quantised"),
        ({f"{UP}.weight": torch.ones(64, 32, dtype=torch.int32)}, {}, "is quantised"),
        ({f"{UP}.weight": torch.ones(64, 32).to(torch.float8_e5m2)}, {}, "is quantised"),
        ({f"{UP}.weight_scale": torch.ones(1)}, {}, "is quantised"),
        (
            {f"{UP}.weight": torch.ones(64, 32).to(torch.float8_e4m3fn)},
            {"quantization_config": {"quant_method": "homemade"}},
            "knows no such quantization_config",
        ),
        ({f"{UP}.bias": torch.ones(64)}, {}, "leave unused: .*up_proj.bias"),
        ({f"{UP}.pre_quant_scale": torch.ones(32)}, {}, "leave unused"),
        ({f"base_model.model.{UP}.lora_A.weight": torch.ones(2, 32)}, {}, "leave unused"),
        ({"model.layers.2.mlp.up_proj.weight": torch.ones(64, 32)}, {}, "leave unused"),
    ],
)
def test_weights_that_the_config_does_not_account_for_are_refused(llama, tensors, config, message):
    edit(tensors, **config)
    with pytest.raises(prep.PrepError, match=message):
        run()
    assert not list(Path().glob("out/hs_*"))


def test_tensors_that_play_no_part_in_the_states_pass(llama, capsys):
    expected = run(out="plain")
    extras = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
        "model.layers.0.self_attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.uint8),
        "model.layers.0.self_attn.k_scale": torch.ones(1),
        "model.layers.2.eh_proj.weight": torch.ones(32, 64),
        "mtp.layers.0.norm.weight": torch.ones(32),
        "v_head.summary.weight": torch.ones(1, 32),
    }
    edit(extras, num_nextn_predict_layers=1)
    save_file({"w": torch.ones(2, 2, dtype=torch.int8)}, "model/model_int8.safetensors")
    ours, theirs = (load_file(made.folder / "hs_0.safetensors") for made in (run(), expected))
    assert torch.equal(ours["hidden_states"], theirs["hidden_states"])
    assert "not used: v_head.summary.weight." in capsys.readouterr().err


def test_quantisation_that_transformers_reads_is_accepted(llama):
    exact = load_file(run(out="plain").folder / "hs_0.safetensors")["hidden_states"].float()
    tensors = {}
    for name, weight in load_file("model/model.safetensors").items():
        if name.endswith("_proj.weight"):
            scale = weight.abs().max() / 448
            tensors |= {
                name: (weight / scale).to(torch.float8_e4m3fn),
                f"{name}_scale_inv": scale.reshape(1, 1),
            }
    edit(tensors, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    states = load_file(run().folder / "hs_0.safetensors")["hidden_states"].float()
    assert (states - exact).norm() < 0.05 * exact.norm()


@pytest.mark.slow
def test_old_states_are_reused_if_right_and_otherwise_reported_and_never_adopted(llama, first_release, cli):
    shutil.copytree("model", "biased")
    shutil.copytree("model", "plain")
    save_file(
        load_file("model/model.safetensors") | {f"{UP}.bias": torch.ones(64)}, "biased/model.safetensors"
    )
    quantise("int8")[0].rename("model/model.safetensors")
    # With fp8, the release's headers list the keys in another order than the data. speculators reads both.
    first_release("-m", *COMMAND, "model=./plain,./model,./biased", "fp8=true", "out=${model}-out")
    assert run(model="./plain", out="plain-out", fp8=True).revision == 1
    prep.run("verify", input="plain-out")
    for model, message in ("model", "is quantised"), ("biased", "leave unused"):
        assert [defect.files for defect in defects(f"{model}-out")] == [
            ["hs_0.safetensors", "hs_1.safetensors"]
        ]
        with pytest.raises(prep.PrepError, match=message):
            run(model=f"./{model}", out=f"{model}-out", fp8=True)
    assert "known fault" in cli.run("task=verify", "input=model-out").stdout
    Path("biased-out/hidden_states.prep.json").unlink()
    with pytest.raises(prep.PrepError, match="leave unused"):
        run(model="./biased", out="biased-out", fp8=True)


def test_a_model_larger_than_memory_is_read_block_by_block(monkeypatch):
    from prep.inference import transformers_backend

    model = save(
        "qwen3_moe", num_hidden_layers=2, num_key_value_heads=2, num_experts=8, moe_intermediate_size=8
    )
    monkeypatch.setattr(transformers_backend, "free_memory", lambda devices: 1000)
    monkeypatch.setattr(transformers_backend, "load_model", None)
    ours = load_file(run(dtype="float32").folder / "hs_1.safetensors")
    with torch.inference_mode():
        logits = model.lm_head(model.model.norm(ours["hidden_states"][:, -1]))
        torch.testing.assert_close(logits, model(ours["token_ids"][None]).logits[0], rtol=1e-3, atol=1e-5)


def test_nemotron_h_gives_its_residual_stream():
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 8, "chunk_size": 8}
    model = save("nemotron_h", hybrid_override_pattern="M-*M", num_key_value_heads=2, head_dim=16, **mamba)
    assert "num_hidden_layers" not in Path("model/config.json").read_text()
    assert run(dtype="float32").stats["layers"] == [1, 4]
    ours = load_file("out/hs_1.safetensors")
    with torch.inference_mode():
        theirs = model(ours["token_ids"][None], output_hidden_states=True, use_cache=False)
        logits = model.lm_head(model.base_model.norm_f(ours["hidden_states"][:, -1]))
    torch.testing.assert_close(logits, theirs.logits[0], rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(ours["hidden_states"][:, 0], theirs.hidden_states[1][0], rtol=1e-3, atol=1e-5)


def test_a_config_that_leaves_its_depth_to_the_class_is_completed():
    save("llama", num_hidden_layers=32)
    config = json.loads(Path("model/config.json").read_text())
    del config["num_hidden_layers"]
    Path("model/config.json").write_text(json.dumps(config))
    assert run().stats["layers"] == [1, 32]


def test_gemma_3n_is_refused_by_its_config_and_any_such_model_by_its_states():
    per_layer = {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8, "laurel_rank": 4}
    save("gemma3n_text", num_hidden_layers=2, num_kv_shared_layers=0, head_dim=16, **per_layer)
    with pytest.raises(prep.PrepError, match=r"extra axis.*4 parallel streams"):
        run(backend="vllm", dry_run=True)
    config = json.loads(Path("model/config.json").read_text())
    del config["altup_num_inputs"]
    Path("model/config.json").write_text(json.dumps(config))
    with pytest.raises(prep.PrepError, match=r"extra axis.*\[4, 2, 3, 32\]"):
        run()


def test_a_model_with_an_unmerged_adapter_is_refused(llama):
    Path("model/adapter_config.json").write_text('{"peft_type": "LORA", "r": 2}')
    with pytest.raises(prep.PrepError, match="holds an adapter"):
        run()


def test_a_model_whose_blocks_are_not_whole_layers_is_refused_and_its_old_states_reported(first_release):
    config = transformers.XLMConfig(vocab_size=64, emb_dim=32, n_layers=2, n_heads=2, causal=True)
    transformers.XLMWithLMHeadModel(config).save_pretrained("model")
    edit(hidden_size=32)
    first_release(*COMMAND, "model=./model", "out=old")
    assert ["last slot" in defect.correction.fault for defect in defects("old")] == [True]
    for out in "old", "new":
        with pytest.raises(prep.PrepError, match="does not follow from its last block's output"):
            run(out=out)
    assert not list(Path().glob("new/hs_*"))


def test_a_post_norm_model_gives_its_own_output_as_the_last_slot():
    config = transformers.OpenAIGPTConfig(vocab_size=64, n_embd=32, n_layer=2, n_head=2)
    model = transformers.OpenAIGPTLMHeadModel(config).eval()
    model.save_pretrained("model")
    ours = load_file(run(dtype="float32").folder / "hs_0.safetensors")
    expected = model.transformer(ours["token_ids"][None]).last_hidden_state[0]
    torch.testing.assert_close(ours["hidden_states"][:, -1], expected, rtol=1e-3, atol=1e-4)


def test_an_encoder_decoder_model_is_refused():
    sizes = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "vocab_size": 64}
    transformers.BartModel(transformers.BartConfig(**sizes)).save_pretrained("model")
    with pytest.raises(prep.PrepError, match="not a causal language model"):
        run()
