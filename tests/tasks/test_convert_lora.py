"""`convert lora=`, with expected values from float64 arithmetic. test_convert_lora_peers.py compares with PEFT."""

import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import prep
from prep.quant import arithmetic, computing, report
from prep.quant.adapters.applying import pad_ranks, to_tiles
from tests.safetensors_made import contents, interrupt, run

Q, UP = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.up_proj"
EMBED, PEFT = "model.embed_tokens", "base_model.model."
CAUSAL = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 11}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def save(path, tensors, metadata=None, **files):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file({name: each.clone().contiguous() for name, each in tensors.items()}, path, metadata)
    for name, body in files.items():
        Path(path).with_name(f"{name}.json").write_text(json.dumps(body))
    return tensors


def base_of(shapes, config=None, dtype=torch.float32):
    tensors = {f"{name}.weight": torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    return save("base/model.safetensors", tensors, **({"config": config} if config else {}))


def factors(layer, outputs, inputs, rank=2, names=("lora_A.weight", "lora_B.weight")):
    return {
        f"{layer}.{names[0]}": torch.randn(rank, inputs),
        f"{layer}.{names[1]}": torch.randn(outputs, rank),
    }


def kohya(layer, outputs, inputs):
    return factors(layer, outputs, inputs, names=("lora_down.weight", "lora_up.weight"))


def embedding(tokens=11, width=6):
    return factors(EMBED, width, tokens, names=("lora_embedding_A", "lora_embedding_B"))


def product(pair):
    down, up = list(pair.values())[:2]
    return up.double().flatten(1) @ down.double().flatten(1)


def peft(tensors, folder="lora", **config):
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6} | config
    save(
        f"{folder}/adapter_model.safetensors",
        {PEFT + k: v for k, v in tensors.items()},
        adapter_config=config,
    )


def convert(**keys):
    defaults = {"input": "base", "lora": "lora", "variants": "bf16", "save_as": "model", "out": "out"}
    return run("convert", **defaults | keys)


def merged(**keys):
    """Merge without the cast, so that values can be compared closely."""
    convert(exclude="*", **keys)
    return load_file("out/bf16/model.safetensors")


def assert_close(found, expected):
    torch.testing.assert_close(found.double(), expected.double(), rtol=1e-5, atol=1e-5)


def manifest():
    from prep.engine.manifest import Manifest

    return Manifest.read(Path("out/bf16.prep.json").absolute())


def warnings():
    return " ".join(report.warnings(manifest()))


def config():
    return json.loads(Path("out/bf16/config.json").read_text())


@settings(max_examples=40)
@given(st.integers(1, 5), st.integers(1, 600), st.integers(1, 20), st.integers(0, 99))
def test_the_kernel_gives_the_right_product_with_its_ranks_summed_in_order(rows, width, rank, seed):
    rng = np.random.default_rng(seed)
    shapes = (rows, width), (rows, rank), (rank, width)
    values, left, right = (rng.standard_normal(shape, np.float32) for shape in shapes)
    fast = values.copy()
    arithmetic.add_product(fast, pad_ranks(left), to_tiles(right), 0.3)
    assert fast.tobytes() == (values + sum(map(np.outer, left.T, right)) * np.float32(0.3)).tobytes()
    np.testing.assert_allclose(fast, values + 0.3 * left.astype(float) @ right, atol=1e-5)


def test_the_compiled_cast_to_bf16_gives_the_bits_of_ml_dtypes():
    low = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | low).view(np.float32)
    arithmetic.narrow(values, bits := np.empty(values.shape, np.uint16))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(bits, values.astype(ml_dtypes.bfloat16).view(np.uint16))


def test_a_trainers_files_and_a_base_models_config_make_a_served_folder():
    tensors = {
        f"{name}.weight": torch.randn(shape) for name, shape in {EMBED: (11, 6), UP: (256, 256)}.items()
    }
    save("base/model.safetensors", tensors, config=CAUSAL | {"tie_word_embeddings": True})
    torch.save({"model": tensors | {"lm_head.weight": tensors[f"{EMBED}.weight"]}, "step": 3}, "last.pt")
    peft(pair := embedding())
    torch.save(load_file("lora/adapter_model.safetensors"), "lora/adapter_model.bin")
    torch.save({"lr": torch.ones(1)}, "lora/optimizer.pt")
    os.remove("lora/adapter_model.safetensors")
    convert(input="last.pt", base_model="base", variants="fp8_dynamic")
    found = load_file("out/fp8_dynamic/model.safetensors")
    assert_close(found[f"{EMBED}.weight"], tensors[f"{EMBED}.weight"] + 3 * product(pair).T)
    assert torch.equal(found["lm_head.weight"], tensors[f"{EMBED}.weight"])
    assert json.loads(Path("out/fp8_dynamic/config.json").read_text())["tie_word_embeddings"] is False


@pytest.mark.parametrize(
    "options, keys, scales",
    [
        ({}, {}, (3, 3)),
        ({}, {"lora_scale": -0.5}, (-1.5, -1.5)),
        ({"use_rslora": True}, {}, (6 / 2**0.5,) * 2),
        ({"alpha_pattern": {"proj": 100, r"mlp\..*": 1, "up_proj": 50}}, {}, (3, 0.5)),
        ({"alpha_pattern": {f"^{Q}": 2, "^up_proj": 50}}, {}, (1, 3)),
        ({"r": 5, "rank_pattern": {"(q|up)_proj": 2}, "a_later_feature": None}, {}, (3, 3)),
    ],
)
def test_an_update_is_scaled_as_its_config_says(options, keys, scales):
    base, q, up = base_of({Q: (6, 6), UP: (9, 6), EMBED: (11, 6)}), factors(Q, 6, 6), factors(UP, 9, 6)
    peft(q | up, **options)
    found = merged(**keys)
    assert found.keys() == base.keys()
    assert_close(found[f"{Q}.weight"], base[f"{Q}.weight"] + scales[0] * product(q))
    assert_close(found[f"{UP}.weight"], base[f"{UP}.weight"] + scales[1] * product(up))
    assert torch.equal(found[f"{EMBED}.weight"], base[f"{EMBED}.weight"])


def test_adapters_are_summed_in_float32_and_rounded_once():
    """Each adds less than half a step of bf16 at 1, and the two together add more."""
    save("base/model.safetensors", {f"{Q}.weight": torch.ones(2, 2).bfloat16()})
    peft({f"{Q}.lora_A.weight": torch.eye(2), f"{Q}.lora_B.weight": torch.eye(2) / 1024})
    convert(lora=["lora", "lora"])
    assert load_file("out/bf16/model.safetensors")[f"{Q}.weight"].tolist() == [[1 + 2**-7, 1], [1, 1 + 2**-7]]


@pytest.mark.parametrize("transposed", [False, True])
def test_dora_rescales_each_output_of_what_earlier_adapters_left(transposed, monkeypatch):
    monkeypatch.setattr(computing, "_SPAN_VALUES", 700)
    monkeypatch.setattr("prep.quant.adapters.applying._BATCH_VALUES", 900)
    base = base_of({UP: (300, 7) if transposed else (7, 300)})[f"{UP}.weight"]
    first, second, magnitude = factors(UP, 7, 300), factors(UP, 7, 300), torch.rand(7) * 20
    peft(first, "first", fan_in_fan_out=transposed)
    peft(second | {f"{UP}.lora_magnitude_vector": magnitude}, use_dora=True, fan_in_fan_out=transposed)
    found = merged(lora=["first", "lora"], lora_scale=[1, 0.5])[f"{UP}.weight"]
    total = (base.T if transposed else base) + 3 * product(first) + 1.5 * product(second)
    assert_close(found.T if transposed else found, total * (magnitude / total.norm(dim=1))[:, None])


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("is_conv1d", [False, True])
def test_a_square_layer_of_gpt2_is_turned_as_the_model_stores_it(is_conv1d, flag):
    base = base_of({"h.0.attn.c_attn": (4, 12) if is_conv1d else (12, 4), "h.0.attn.c_proj": (4, 4)})
    peft(pair := factors("transformer.h.0.attn.c_proj", 4, 4), fan_in_fan_out=flag)
    update, name = product(pair).T if is_conv1d else product(pair), "h.0.attn.c_proj.weight"
    assert_close(merged()[name], base[name] + 3 * update)


def test_kohya_names_alphas_convolutions_and_differences():
    unet, text = "model.diffusion_model.input_blocks.1", "cond_stage_model.transformer.text_model.encoder.fc1"
    base = base_of({f"{unet}.to_q": (6, 4), f"{unet}.conv": (5, 3, 3, 3), f"{unet}.norm": (4,), text: (3, 4)})
    q, fc1 = kohya("lora_unet_input_blocks_1_to_q", 6, 4), kohya("lora_te_text_model_encoder_fc1", 3, 4)
    conv = {
        "lora_unet_input_blocks_1_conv.lora_down.weight": torch.randn(2, 3, 3, 3).half(),
        "lora_unet_input_blocks_1_conv.lora_up.weight": torch.randn(5, 2, 1, 1).half(),
    }
    rest = {
        "lora_unet_input_blocks_1_to_q.alpha": torch.tensor(1.0).half(),
        "lora_unet_input_blocks_1_conv.alpha": torch.tensor(8),
        "diffusion_model.input_blocks.1.norm.diff": torch.ones(4),
    }
    save("style.safetensors", q | fc1 | conv | rest)
    found = merged(lora="style.safetensors", lora_scale=2)
    updates = [product(q), 8 * product(conv).reshape(5, 3, 3, 3), 2, 2 * product(fc1)]
    for name, update in zip(base, updates, strict=True):
        assert_close(found[name], base[name] + update)


@pytest.mark.parametrize(
    "prefix", ["lora_te2_text_model_encoder_fc1", "text_encoder_2.text_model.encoder.fc1"]
)
def test_a_prefix_chooses_the_component_of_a_pipeline(prefix):
    components, weight = ("text_encoder", "text_encoder_2"), torch.randn(3, 4)
    for each in components:
        save(f"base/{each}/model.safetensors", {"encoder.fc1.weight": weight}, config={"model_type": "clip"})
    Path("base/model_index.json").write_text(json.dumps(dict.fromkeys(components, ("transformers", "CLIP"))))
    pair = save("style.safetensors", kohya(prefix, 3, 4))
    convert(lora="style.safetensors", exclude="*")
    first, second = (
        load_file(f"out/bf16/{each}/model.safetensors")["encoder.fc1.weight"] for each in components
    )
    assert torch.equal(first, weight)
    assert_close(second, weight + product(pair))
    save("vague.safetensors", kohya("encoder.fc1", 3, 4))
    with pytest.raises(prep.PrepError, match=r"may mean any of text_encoder/encoder\.fc1"):
        convert(lora="vague.safetensors", out="other")


@pytest.mark.parametrize(
    "stored, adapted",
    [
        ("language_model.model.layers.0.q", "model.language_model.layers.0.q"),
        ("model.layers.0.q", "model.language_model.layers.0.q"),
        ("model.layers.0.q", "layers.0.q"),
        ("vision_tower.vision_model.encoder.0.q", "model.vision_tower.encoder.0.q"),
        ("encoder.0.q", "bert.encoder.0.q"),
    ],
)
def test_a_name_is_found_under_other_wrappers(stored, adapted):
    base = base_of({stored: (3, 4), "audio_tower.layers.0.q": (3, 4)}, {"model_type": "bert"})
    peft(pair := factors(adapted, 3, 4))
    assert_close(merged()[f"{stored}.weight"], base[f"{stored}.weight"] + 3 * product(pair))


def test_a_quantised_variant_is_made_from_the_merged_values_of_a_quantised_source():
    """The values are small whole numbers, so that the merge by hand is exact."""
    codes = torch.randint(-9, 9, (256, 256), dtype=torch.int8)
    save("base/model.safetensors", {f"{Q}.weight": codes, f"{Q}.weight_scale": torch.full((256, 1), 2.0)})
    peft(pair := {name: each.round() for name, each in factors(Q, 256, 256).items()})
    save("by_hand/model.safetensors", {f"{Q}.weight": (2 * codes + 3 * product(pair)).float()})
    variants = ["bf16", "int8_convrot", "fp8"]
    convert(variants=variants)
    convert(variants=variants, input="by_hand", lora=None, out="expected")
    assert contents("out") == contents("expected")


def test_an_adapter_is_merged_into_packed_weights():
    base_of({UP: (256, 256)}, CAUSAL)
    peft(pair := factors(UP, 256, 256))
    convert(lora=None, variants="w4a16", out="packed")
    convert(lora=None, input="packed/w4a16", out="plain")
    convert(input="packed/w4a16")
    found, plain = (load_file(f"{out}/bf16/model.safetensors")[f"{UP}.weight"] for out in ("out", "plain"))
    torch.testing.assert_close(found.double(), plain + 3 * product(pair), rtol=2**-8, atol=2**-6)


def test_a_layer_that_is_left_unquantised_is_merged_and_keeps_its_type():
    base = base_of({Q: (256, 256), UP: (9, 6), "model.norm": (6,)}, dtype=torch.float16)
    pair, norm = factors(UP, 9, 6), torch.randn(6)
    peft(pair | {"model.norm.weight": norm}, modules_to_save=["norm"])
    convert(variants="int8")
    found = load_file("out/int8/model_int8.safetensors")
    torch.testing.assert_close(found[f"{UP}.weight"], (base[f"{UP}.weight"] + 3 * product(pair)).half())
    assert torch.equal(found["model.norm.weight"], norm.half())


def test_the_bytes_are_the_same_with_any_batches_ranks_or_interruption(monkeypatch):
    layers = [f"model.layers.{n}.mlp.up_proj" for n in range(4)]
    base_of(dict.fromkeys(layers, (300, 512)), dtype=torch.bfloat16)
    tensors = {name: each for layer in layers for name, each in factors(layer, 300, 512, 9).items()}
    peft(
        tensors | {f"{layer}.lora_magnitude_vector": torch.rand(300) for layer in layers}, r=9, use_dora=True
    )
    keys = {"variants": ["bf16", "fp8"]}
    convert(**keys, workers=1)
    with monkeypatch.context() as patch:
        patch.setattr(computing, "_SPAN_VALUES", 5000)
        convert(**keys, workers=3, out="small")
    for rank in 1, 0:
        convert(**keys, layout={"rank": rank, "world_size": 2}, out="ranks")
    monkeypatch.setattr(computing, "_BATCH_VALUES", 1)
    interrupt(monkeypatch, 5)
    with pytest.raises(KeyboardInterrupt):
        convert(**keys, workers=1, out="resumed")
    convert(**keys, out="resumed")
    assert contents("out") == contents("small") == contents("ranks") == contents("resumed")


@pytest.mark.parametrize("save_as", ["model", "files"])
def test_an_adapted_embedding_is_untied_from_the_head(save_as):
    base = base_of({EMBED: (11, 6)}, CAUSAL | {"tie_word_embeddings": True})[f"{EMBED}.weight"]
    peft((pair := embedding()) | {f"{EMBED}.base_layer.weight": base})
    convert(save_as=save_as, exclude="*")
    [weights], [written] = Path("out").rglob("*.safetensors"), Path("out").rglob("config.json")
    assert_close(load_file(weights)[f"{EMBED}.weight"], base + 3 * product(pair).T)
    assert torch.equal(load_file(weights)["lm_head.weight"], base)
    assert json.loads(written.read_text())["tie_word_embeddings"] is False


def test_a_head_that_the_config_does_not_mention_is_neither_added_nor_overwritten():
    base_of({EMBED: (11, 6)})
    peft(embedding() | {f"{EMBED}.base_layer.weight": torch.randn(11, 6)})
    assert list(merged()) == [f"{EMBED}.weight"]
    base = base_of({EMBED: (11, 6), "lm_head": (11, 6)}, CAUSAL)
    assert torch.equal(merged(force=True)["lm_head.weight"], base["lm_head.weight"])
    assert warnings() == ""


def test_a_tie_that_is_not_known_is_refused():
    base_of({"shared": (11, 6)}, {"architectures": ["T5ForConditionalGeneration"], "vocab_size": 11})
    peft({"shared.weight": torch.randn(11, 6)}, modules_to_save=["shared"])
    with pytest.raises(prep.PrepError, match=r"changes shared\.weight, .* which weights are tied"):
        convert()


def test_a_resized_vocabulary_reaches_the_config_and_brings_its_tokenizer():
    base_of({EMBED: (11, 6)}, CAUSAL | {"tie_word_embeddings": True})
    grown = torch.randn(13, 6)
    peft({f"{EMBED}.weight": grown, "lm_head.weight": grown})
    Path("base/tokenizer.json").write_text("{}")
    Path("base/vocab.json").write_text("{}")
    with pytest.raises(prep.PrepError, match=r"trained with 13 tokens.*\n.*tokenizer=FOLDER"):
        convert()
    Path("lora/tokenizer.json").write_text('{"new": 2}')
    torch.testing.assert_close(merged(), {f"{EMBED}.weight": grown}, rtol=0, atol=0)
    assert (config()["vocab_size"], config()["tie_word_embeddings"]) == (13, True)
    assert sorted(os.listdir("out/bf16")) == [
        "README.md",
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    ]
    assert Path("out/bf16/tokenizer.json").read_text() == '{"new": 2}'


def test_an_adapter_in_the_models_folder_is_not_copied_to_be_applied_again():
    base = base_of({Q: (6, 6)}, CAUSAL)
    peft(pair := factors(Q, 6, 6), "base")
    assert_close(merged(lora="base")[f"{Q}.weight"], base[f"{Q}.weight"] + 3 * product(pair))
    assert sorted(os.listdir("out/bf16")) == ["README.md", "config.json", "model.safetensors"]


def test_the_summary_says_what_was_merged_and_a_changed_adapter_is_another_request():
    base_of({Q: (6, 6), "model.norm": (6,)})
    tensors = factors(Q, 6, 6) | {"model.norm.weight": torch.ones(6)}
    peft(tensors, base_model_name_or_path="org/base")
    convert()
    said = "LoRA on 1 layer, rank 2, scaled by 3; 1 tensor replaced; trained on org/base"
    assert report.figures(manifest())["adapter"].endswith(said)
    written = os.stat("out/bf16/model.safetensors").st_mtime_ns
    convert(lora_scale=1)
    assert os.stat("out/bf16/model.safetensors").st_mtime_ns == written
    with pytest.raises(prep.PrepError, match="lora_scale"):
        convert(lora_scale=2)
    Path("lora/adapter_config.json").write_text('{"r": 2, "lora_alpha": 1}')
    with pytest.raises(prep.PrepError, match=r"adapter_config\.json"):
        convert()


def test_an_output_that_would_be_the_input_does_not_count_as_merged():
    save("base/m_bf16.safetensors", {f"{Q}.weight": torch.ones(6, 6).bfloat16()})
    peft(factors(Q, 6, 6))
    before = contents("base")
    with pytest.raises(prep.PrepError, match="input"):
        convert(input="base/m_bf16.safetensors", save_as="files", out="base", force=True)
    assert contents("base") == before


def ones(*shape):
    return torch.ones(shape)


@pytest.mark.parametrize(
    "more, options, message",
    [
        (factors("model.layers.7.q", 6, 6), {}, r"the input lacks: .*layers\.7\.q\.lora_B"),
        ({"model.extra.weight": ones(6)}, {"modules_to_save": ["extra"]}, r"lacks: .*model\.extra\.weight"),
        ({f"{Q}.lora_E": ones(2)}, {}, "lacks: .*lora_E"),
        ({f"{Q}.lora_B.bias": ones(6)}, {}, r"lacks: .*lora_B\.bias"),
        ({f"{UP}.lora_A.weight": ones(2, 6)}, {}, r"up_proj\.lora_A.* lacks one of its two factors"),
        ({f"{Q}.lora_A.other.weight": ones(2, 6)}, {}, "the same role"),
        ({f"{Q}.lora_embedding_B": ones(6, 2)}, {}, "lora_embedding_B .* third factor"),
        (factors(Q.removeprefix("model."), 6, 6), {}, "both mean"),
        (factors(UP, 6, 9), {}, r"update of \[6, 9\], but .* is \[9, 6\]"),
        (factors(UP, 9, 6, 3), {}, "has rank 3, but .* gives it 2"),
        ({f"{Q}.lora_B.weight": ones(6, 3)}, {}, "does not fit"),
        ({f"{Q}.lora_A.weight": ones(0)}, {}, "no matrix"),
        ({f"{Q}.lora_A.weight": ones(2, 6).char()}, {}, "not a float type"),
        ({f"{Q}.lora_B.weight": ones(6, 2) * torch.nan}, {}, "lora_B.* holds NaN"),
        ({f"{Q}.alpha": ones()}, {}, "is 1, but the adapter's config says 6"),
        ({f"{Q}.lora_magnitude_vector": ones(6)}, {}, "use_dora is false"),
        ({f"{Q}.lora_magnitude_vector": ones(5)}, {"use_dora": True}, "5 values for 6 outputs"),
        ({f"{UP}.weight": ones(10, 6)}, {}, r"is \[10, 6\], but"),
        ({f"{EMBED}.weight": ones(12, 6)}, {}, "from 11 to 12 tokens, but not lm_head"),
        ({}, {"use_dora": True}, "no magnitude vector"),
        ({}, {"peft_type": "IA3", "feedforward_modules": ["a"]}, 'peft_type to "IA3"'),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({}, {"layer_replication": [[0, 1]]}, "layer_replication"),
        ({}, {"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({}, {"a_later_feature": 0}, "a_later_feature"),
        ({}, {"lora_alpha": "6"}, "lora_alpha"),
        ({}, {"rank_pattern": {"(": 2}}, "no regular expression"),
    ],
)
def test_what_is_not_understood_stops_the_job_by_name(more, options, message):
    base_of({Q: (6, 6), UP: (9, 6), EMBED: (11, 6), "lm_head": (11, 6)}, CAUSAL)
    peft(factors(Q, 6, 6) | more, **options)
    with pytest.raises(prep.PrepError, match=message):
        convert()
    assert not Path("out/bf16/model.safetensors").exists()


def test_wrong_requests_are_refused():
    base_of({Q: (6, 6)})
    peft(factors(Q, 6, 6))
    peft({f"{Q}.weight": ones(6, 6)}, "saved", modules_to_save=["q_proj"])
    peft({}, "empty")
    save("lost/adapter_model.safetensors", factors(PEFT + Q, 6, 6))
    save("loha.safetensors", kohya(Q, 6, 6) | {f"{Q}.hada_w1_a": ones(6, 2)})
    for keys, message in [
        ({"lora": None, "lora_scale": 2}, "no adapter"),
        ({"lora_scale": [1, 2]}, "2 numbers for 1 adapters"),
        ({"lora_scale": "nan"}, "expected a number"),
        ({"lora": ["lora", "saved"]}, "would overwrite what an earlier adapter did"),
        ({"lora": "empty"}, "holds no tensor"),
        ({"lora": "lost"}, "lora_alpha is unknown"),
        ({"lora": "loha.safetensors"}, "hada_w1_a"),
        ({"lora": "base"}, "no part of a LoRA"),
    ]:
        with pytest.raises(prep.PrepError, match=message):
            convert(**keys)


@pytest.mark.parametrize(
    ("shapes", "version", "words"),
    [
        ({f"mlp.experts.{n}.down_proj": (6, 6) for n in range(2)}, "0.19.0", "before PEFT 0.19.1"),
        ({f"mlp.experts.{n}.down_proj": (6, 6) for n in range(3)}, "0.22.0", "fewer experts"),
        ({"mlp.experts.0.down_proj": (6, 6)}, "0.22.0", "weights that the input lacks"),
    ],
)
def test_factors_for_a_stack_of_experts_must_fit_the_input(shapes, version, words):
    base_of(shapes)
    peft(factors("mlp.experts", 6, 6, rank=4), target_parameters=["down_proj"], peft_version=version)
    with pytest.raises(prep.PrepError, match=words):
        convert()


@pytest.mark.parametrize("turned", [False, True])
def test_a_stack_of_experts_is_updated_one_expert_at_a_time(turned, monkeypatch):
    monkeypatch.setattr(computing, "_SPAN_VALUES", 25)
    base = save(
        "base/model.safetensors", {"mlp.experts.down_proj": torch.randn((3, 7, 5) if turned else (3, 5, 7))}
    )
    peft(pair := factors("mlp.experts", 5, 7, rank=6), target_parameters=["down_proj"])
    down, up = pair.values()
    update = torch.einsum("ore,eri->eoi", up.reshape(5, 2, 3), down.reshape(3, 2, 7))
    assert_close(
        merged()["mlp.experts.down_proj"],
        base["mlp.experts.down_proj"] + 3 * (update.mT if turned else update),
    )


def test_square_experts_are_refused_where_nothing_shows_which_way_they_lie():
    save("base/model.safetensors", {"mlp.experts.down_proj": torch.randn(2, 6, 6)})
    peft(factors("mlp.experts", 6, 6, rank=4), target_parameters=["down_proj"])
    with pytest.raises(prep.PrepError, match="which way"):
        convert()


def test_trained_rows_replace_those_of_a_tied_embedding_and_may_extend_it(monkeypatch):
    monkeypatch.setattr(computing, "_SPAN_VALUES", 25)
    base = base_of({EMBED: (11, 6)}, CAUSAL | {"tie_word_embeddings": True})[f"{EMBED}.weight"]
    rows = {f"{EMBED}.token_adapter.trainable_tokens_delta": (trained := torch.randn(3, 6))}
    peft(rows, trainable_token_indices=[12, 2, 11])
    expected = torch.cat([base, base[:2]]).index_copy(0, torch.tensor([12, 2, 11]), trained)
    torch.testing.assert_close(merged(lora_scale=2), {f"{EMBED}.weight": expected}, rtol=0, atol=0)
    assert (config()["vocab_size"], config()["tie_word_embeddings"]) == (13, True)
    peft(rows, trainable_token_indices=[13, 2, 11])
    with pytest.raises(prep.PrepError, match="rows between were not saved"):
        convert(out="other")


@pytest.mark.parametrize(
    "header, keys, result",
    [
        ({"lora_alpha": "16", "author": "me", "ss_epoch": "3"}, {}, 8),
        ({"alpha": "1.0", "rank": "2", "use_rslora": "True"}, {}, 2**-0.5),
        ({"lora_config": '{"r": 2, "lora_alpha": 4, "target_modules": ["q"]}'}, {}, 2),
        ({"ss_network_alpha": "2.0", "rank": "2"}, {}, 1),
        ({"ss_network_alpha": "1.0"}, {}, "lora_ignore=ss_network_alpha"),
        ({"ss_network_alpha": "1.0"}, {"lora_ignore": "ss_network_alpha", "lora_scale": 0.5}, 0.5),
        ({"gain": "3"}, {}, "lora_ignore=gain"),
        ({"training_scale": "3"}, {}, "lora_ignore=training_scale"),
        ({"lora_alpha": "4", "r": "3"}, {}, "has rank 2"),
    ],
)
def test_every_field_of_the_header_is_used_or_refused(header, keys, result):
    base = base_of({Q: (6, 6)})[f"{Q}.weight"]
    pair = save("style.safetensors", factors(Q, 6, 6), header)
    if isinstance(result, str):
        with pytest.raises(prep.PrepError, match=result):
            convert(lora="style.safetensors", **keys)
    else:
        assert_close(merged(lora="style.safetensors", **keys)[f"{Q}.weight"], base + result * product(pair))


def test_a_header_that_contradicts_the_config_is_refused():
    base_of({Q: (6, 6)})
    peft(factors(Q, 6, 6))
    save("lora/adapter_model.safetensors", factors(PEFT + Q, 6, 6), {"lora_alpha": "1"})
    with pytest.raises(prep.PrepError, match="lora_alpha to 1, and its config to 6"):
        convert()


@pytest.mark.parametrize("file", ["mm_projector.bin", "value_head.safetensors", "rows.npy", "extra/head.pt"])
def test_weights_beside_an_adapter_are_used_or_refused_and_a_trainers_files_pass(file):
    base_of({Q: (6, 6), "model.norm": (6,)})
    peft(factors(Q, 6, 6))
    peft(factors(Q, 6, 6), "lora/ref")
    save("lora/kohya.safetensors", kohya(Q, 6, 6))
    torch.save({f"{PEFT}model.norm.weight": ones(6)}, "lora/non_lora_trainables.bin")
    usual = (
        "README.md training_args.bin rng_state_3.pth state.json loss.png checkpoint-5/a.bin global_step5/b.pt "
        "recipe_state.pt checkpoint_complete unsloth.Q4_K_M.gguf"
    )
    for name in (*usual.split(), file):
        Path("lora", name).parent.mkdir(exist_ok=True)
        Path("lora", name).write_text("x")
    with pytest.raises(prep.PrepError, match=f"^{file} beside .*\n.*lora_ignore={file}"):
        convert()
    assert torch.equal(merged(lora_ignore=file)["model.norm.weight"], ones(6))


def test_an_adapter_in_the_folder_of_a_served_model_must_be_merged_or_declined():
    base_of({UP: (256, 256)}, CAUSAL)
    peft(factors(UP, 256, 256), "base")
    with pytest.raises(prep.PrepError, match="vLLM would serve w8a8 without it"):
        convert(lora=None, variants="w8a8")
    convert(lora=None, variants="w8a8", lora_ignore="adapter_config.json")
    assert Path("out/w8a8/adapter_model.safetensors").exists()
