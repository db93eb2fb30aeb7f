"""The compressed-tensors variants: their layers and config, and their values against the programs that load them."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from prep import PrepError
from prep.quant.report import figures, warnings
from prep.quant.variants import VARIANTS
from tests.safetensors_made import run

SERVED = [name for name, variant in VARIANTS.items() if variant.is_served]
ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"
BLOCK = {
    f"{ATTENTION}.q_proj": (256, 256),
    f"{ATTENTION}.k_proj": (128, 256),
    f"{ATTENTION}.v_proj": (128, 256),
    f"{ATTENTION}.o_proj": (256, 256),
    f"{MLP}.gate_proj": (128, 256),
    f"{MLP}.up_proj": (128, 256),
    f"{MLP}.down_proj": (256, 128),
    "model.embed_tokens": (64, 256),
}


def write_model(shapes=BLOCK):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        f"{layer}.weight": (torch.randn(shape, generator=generator) * number).bfloat16()
        for number, (layer, shape) in enumerate(shapes.items(), 1)
    }
    Path("model").mkdir()
    save_file(tensors, "model/model.safetensors")
    Path("model/config.json").write_text('{"model_type": "llama"}')
    Path("model/tokenizer.json").write_text("{}")
    return tensors


def convert(variant, **keys):
    """Return the variant's tensors, the layers that have a scale, and its ignore list."""
    run("convert", input="model", variants=variant, out="out", **keys)
    tensors = {
        k: v for path in Path("out", variant).glob("*.safetensors") for k, v in load_file(path).items()
    }
    ignore = json.loads(Path("out", variant, "config.json").read_text())["quantization_config"]["ignore"]
    return (
        tensors,
        {name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")},
        ignore,
    )


def is_ignored(layer, ignore):
    return any(re.match(each[3:], layer) if each.startswith("re:") else each == layer for each in ignore)


def test_a_variant_is_a_whole_model_folder_whatever_save_as_says():
    write_model()
    _, quantised, ignore = convert("w8a8")
    assert sorted(path.name for path in Path("out").iterdir()) == ["w8a8", "w8a8.prep.json"]
    assert {path.name for path in Path("out/w8a8").iterdir()} == {
        "README.md",
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    }
    assert quantised == BLOCK.keys() - {"model.embed_tokens"} and ignore == ["lm_head", "model.embed_tokens"]
    created = json.loads(Path("out/w8a8.prep.json").read_text())["created"]
    assert run("convert", input="model", variants="w8a8", out="out", save_as="model")[0].created == created


@pytest.mark.parametrize("keys", [{"exclude": "k_proj"}, {"exclude": "v_proj", "shard_size": "50kB"}])
def test_fused_layers_are_left_together(keys):
    write_model()
    _, quantised, ignore = convert("fp8_dynamic", **keys)
    left = {f"{ATTENTION}.{name}_proj" for name in "qkv"} | {"model.embed_tokens"}
    assert quantised == BLOCK.keys() - left and set(ignore) == left | {"lm_head"}


def test_max_error_leaves_a_layer_with_its_partner_and_the_config_says_so():
    tensors = write_model()
    tensors[f"{MLP}.up_proj.weight"][:, 0] = 3000
    save_file(tensors, "model/model.safetensors")
    _, quantised, ignore = convert("w8a8", max_error=0.012)
    assert (
        BLOCK.keys() - quantised
        == set(ignore) - {"lm_head"}
        == {f"{MLP}.up_proj", f"{MLP}.gate_proj", "model.embed_tokens"}
    )


@pytest.mark.parametrize(
    ("shape", "size", "fits"),
    [((256, 128), 128, True), ((256, 192), 64, True), ((256, 160), 32, True), ((1, 96), 128, False)],
)
def test_the_group_size_is_the_one_that_gives_the_smallest_folder(shape, size, fits, capsys):
    write_model(BLOCK | {f"{MLP}.down_proj": shape})
    tensors, quantised, _ = convert("w4a16")
    assert tensors[f"{MLP}.up_proj.weight_scale"].shape == (128, 256 // size)
    assert (f"{MLP}.down_proj" in quantised) == fits
    convert("w4a16", group_size=size)
    Path("model").rename("gone")
    convert("w4a16")
    assert capsys.readouterr().out.count("up to date") == 2


def test_a_given_group_size_is_obeyed_and_the_layers_that_it_leaves_are_listed(capsys):
    write_model(BLOCK | {f"{MLP}.down_proj": (2048, 192)})
    _, quantised, ignore = convert("w4a16", group_size=128)
    assert f"{MLP}.down_proj" in set(ignore) - quantised
    warning = f"{MLP}.down_proj (a width of 192, which is no multiple of 128). A smaller group_size"
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize("variant", ["fp8_block", "w4a16", "mxfp4a16", "mxfp8"])
def test_a_format_that_does_not_fit_most_of_the_model_is_refused_until_those_layers_are_excluded(variant):
    write_model(BLOCK | {f"{MLP}.down_proj": (2048, 264)})
    keys = {"input": "model", "variants": variant, "out": "out"}
    with pytest.raises(PrepError, match=r"would leave \d\d% .*down_proj \(a width of 264.*\n.* exclude"):
        run("convert", **keys)
    assert not Path("out").exists() or not list(Path("out").rglob("*.safetensors"))
    assert run("convert", exclude="down_proj", **keys)[-1].stats["quantised"]


@pytest.mark.parametrize("variant", SERVED)
@pytest.mark.parametrize("stated", ["bfloat16", "float16", "float32", None])
def test_a_folder_has_the_float_type_of_its_config_but_for_what_needs_float32(variant, stated):
    tensors = {name: each / 64 for name, each in write_model().items()}
    kept = {f"{MLP}.gate.e_score_correction_bias": torch.rand(4), f"{ATTENTION}.rope.freqs": torch.rand(8)}
    mixed = {"model.norm.weight": torch.rand(8), f"{ATTENTION}.q_proj.bias": torch.rand(256).half()}
    mixed |= {name: tensors[name].float() for name in (f"{MLP}.up_proj.weight", f"{MLP}.down_proj.weight")}
    save_file(tensors | kept | mixed, "model/model.safetensors")
    Path("model/config.json").write_text(json.dumps({"model_type": "llama", "torch_dtype": stated}))
    made = convert(variant, exclude="down_proj")[0]
    expected = "bfloat16" if stated is None or (stated == "float16" and "fp4" in variant) else stated
    assert json.loads(Path("out", variant, "config.json").read_text())["torch_dtype"] == expected
    floats = (n for n, t in made.items() if t.is_floating_point() and t.itemsize > 1 and "global" not in n)
    assert {made[name].dtype for name in floats if name not in kept} == {getattr(torch, expected)}
    assert all(torch.equal(made[name], each) for name, each in kept.items())
    assert torch.equal(made["model.norm.weight"], mixed["model.norm.weight"].to(getattr(torch, expected)))


def test_the_projections_that_vllm_never_quantises_are_left_without_a_warning(capsys):
    left = {f"{ATTENTION}.{name}" for name in ("indexer.wk", "indexer.weights_proj", "compressor.wgate")}
    write_model(BLOCK | dict.fromkeys([*left, f"{ATTENTION}.indexer.wq_b"], (128, 256)))
    _, quantised, ignore = convert("w8a8")
    assert left <= set(ignore) - quantised and f"{ATTENTION}.indexer.wq_b" in quantised
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "layer", "left"),
    [
        ("glm4_moe", "model.layers.1.eh_proj", True),
        ("mimo", "model.mtp_layers.0.input_proj", True),
        ("mimo", "model.mtp_layers.0.mlp.down_proj", False),
        ("mimo_v2_flash", "model.mtp.layers.0.self_attn.o_proj", True),
        ("mixtral", f"{MLP}.gate", True),
        ("jamba", "model.layers.0.mamba.in_proj", True),
        ("bamba", "model.layers.0.mamba.in_proj", False),
        ("inkling2_text", f"{ATTENTION}.wo_ud", True),
        ("inkling_text", f"{ATTENTION}.wo_ud", False),
        ("mistral_large4", f"{ATTENTION}.wkv_b", True),
        ("deepseek_v3", f"{ATTENTION}.wkv_b", False),
        ("qwen4_exp", "model.layers.0.attn_hyper_connection.input_mix_weight_up", True),
    ],
)
@pytest.mark.parametrize("keys", [{}, {"include": "layers"}])
def test_a_layer_that_vllm_takes_only_unquantised_is_never_quantised(kind, layer, left, keys):
    write_model(BLOCK | {layer: (128, 256)})
    Path("model/config.json").write_text(json.dumps({"model_type": kind}))
    _, quantised, ignore = convert("w8a8", **keys)
    assert (layer not in quantised) == is_ignored(layer, ignore) == left


def test_an_excluded_layer_is_ignored_wherever_vllm_puts_it_in_its_block():
    write_model(BLOCK | {f"model.layers.{n}.mamba.in_proj": (128, 128) for n in (0, 1)})
    Path("model/config.json").write_text('{"model_type": "granitemoehybrid"}')
    _, quantised, ignore = convert("w8a8", exclude="k_proj,0.mamba")
    assert all(is_ignored(f"model.layers.0.{name}", ignore) for name in ("attn.qkv_proj", "mixer.in_proj"))
    assert len(quantised) == 5 and not any(is_ignored(layer, ignore) for layer in quantised)


def test_a_layer_that_vllm_cannot_ignore_is_not_left():
    write_model(BLOCK | {f"model.layers.{n}.mamba.in_proj": (128, 128) for n in (0, 1)})
    Path("model/config.json").write_text('{"model_type": "falcon_h1"}')
    with pytest.raises(PrepError, match=r"vLLM would misread model.layers.0.mamba.in_proj \(excluded\)"):
        convert("w8a8", exclude="0.mamba")
    assert is_ignored("model.2.mixer.in_proj", convert("w8a8", exclude="mamba")[2])


def test_of_a_multimodal_model_only_the_language_model_is_quantised():
    others = ["visual.blocks.0.fc", "merger.mlp.0.linear_1", "qformer.encoder.layer.0.attention.qkv_proj"]
    write_model(BLOCK | dict.fromkeys(others, (128, 128)))
    _, quantised, ignore = convert("w8a8")
    assert quantised == BLOCK.keys() - {"model.embed_tokens"}
    assert all(is_ignored(f"model.{layer}", ignore) for layer in others)
    assert not is_ignored(f"{ATTENTION}.qkv_proj", ignore)


@pytest.mark.parametrize(
    ("stack", "in_vllm"),
    [
        ("block_sparse_moe.input_linear", "block_sparse_moe.experts.0.w1"),  # Granite
        ("moe.gate_proj", "moe.experts.0.gate_proj"),  # Step 3.5
        ("mlp.experts.fc1", "mlp.experts.0.gate_proj"),  # Aria
    ],
)
@pytest.mark.parametrize("drafts", [[], ["mtp.layers.0.mlp.experts.0.down_proj"]])
def test_stacked_experts_are_ignored_under_the_name_that_vllm_asks_for(stack, in_vllm, drafts):
    others = ["model.layers.0.moe.shared_experts.down_proj", *drafts]
    write_model(BLOCK | {f"model.layers.0.{stack}": (2, 128, 128)} | dict.fromkeys(others, (128, 128)))
    _, quantised, ignore = convert("w8a8")
    assert is_ignored(f"model.layers.0.{in_vllm}", ignore)
    assert quantised.issuperset(others) and not any(is_ignored(layer, ignore) for layer in quantised)


def test_a_block_named_after_its_norms_is_quantised_and_experts_in_one_matrix_are_ignored():
    block = "transformer.blocks.0"
    attention = {f"{block}.norm_attn_norm.attn.{name}": (128, 128) for name in ("Wqkv", "out_proj")}
    tensors = write_model(attention | {f"{block}.norm1.linear": (128, 128)})
    save_file(tensors | {f"{block}.ffn.experts.mlp.w1": torch.ones(256, 128)}, "model/model.safetensors")
    Path("model/config.json").write_text('{"model_type": "dbrx"}')
    _, quantised, ignore = convert("w8a8")
    assert quantised == attention.keys() and is_ignored(f"{block}.ffn.0.gate_proj", ignore)


@pytest.mark.parametrize(
    ("kind", "joined", "apart"),
    [
        ("inkling_text", "wq_du wk_dv wv_dv wr_du", "wo_ud"),
        ("olmo_hybrid", "q_proj k_proj v_proj g_proj", "b_proj"),
        ("olmo_hybrid", "b_proj a_proj", "o_proj"),
        ("step3p5", "q_proj k_proj v_proj", "g_proj"),
        ("bailing_hybrid", "q_proj k_proj v_proj b_proj", "g_proj"),
        ("beam", "q_proj k_proj v_proj gate_proj", "o_proj"),
        ("ricursive", "q_proj k_proj g_proj", "o_proj"),
        ("kimi_linear", "q_proj k_proj v_proj b_proj f_a_proj g_a_proj", "g_b_proj"),
        ("qwen4_exp", "key_proj value_proj", "o_proj"),
    ],
)
def test_what_vllm_joins_in_an_architecture_shares_the_global_scale(kind, joined, apart):
    layers = [f"{ATTENTION}.{name}" for name in (*joined.split(), apart)]
    write_model(dict.fromkeys(layers, (128, 256)))
    Path("model/config.json").write_text(json.dumps({"model_type": kind}))
    tensors = convert("nvfp4a16")[0]
    *shared, own = (tensors[f"{layer}.weight_global_scale"].item() for layer in layers)
    assert len(set(shared)) == 1 and own not in shared


@pytest.mark.parametrize("world_size", [1, 3])
def test_fused_layers_share_the_global_scale_also_across_shards_and_ranks(world_size):
    source = write_model()
    for rank in range(1, world_size):
        layout = {"rank": rank, "world_size": world_size}
        run("convert", input="model", variants="nvfp4a16", out="out", shard_size="20kB", layout=layout)
    tensors, _, _ = convert("nvfp4a16", shard_size="20kB", layout={"rank": 0, "world_size": world_size})
    for group in (
        [f"{ATTENTION}.{n}_proj" for n in "qkv"],
        [f"{MLP}.gate_proj", f"{MLP}.up_proj"],
        [f"{MLP}.down_proj"],
    ):
        peak = max(source[f"{layer}.weight"].abs().max() for layer in group)
        assert {tensors[f"{layer}.weight_global_scale"].item() for layer in group} == {(2688 / peak).item()}


def test_towers_routers_and_a_mixture_with_a_misfit_are_left_under_any_loaders_names():
    experts = "language_model.model.layers.{}.block_sparse_moe.experts.{}.w2"
    shapes = {experts.format(block, expert): (128, 128) for block in (0, 1) for expert in (0, 1)}
    shapes |= {
        experts.format(1, 1): (128, 64),
        "language_model.model.layers.0.block_sparse_moe.gate": (2, 128),
        "language_model.model.layers.0.self_attn.o_proj": (128, 128),
        "vision_tower.vision_model.encoder.layers.0.self_attn.o_proj": (128, 128),
    }
    write_model(shapes)
    _, quantised, ignore = convert("fp8_block")
    assert quantised == {
        experts.format(0, 0),
        experts.format(0, 1),
        "language_model.model.layers.0.self_attn.o_proj",
    }
    assert all(is_ignored(layer, ignore) != (layer in quantised) for layer in shapes)
    renamed = [
        "model.vision_tower.encoder.layers.0.self_attn.o_proj",
        "model.language_model.layers.0.mlp.gate",
        "model.multi_modal_projector.linear_1",
    ]
    assert all(is_ignored(layer, ignore) for layer in [*renamed, "language_model.lm_head"])


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"include": "embed_tokens"}, "only in Linear layers"),
        ({"group_size": 100}, "multiple of 8"),
        ({"group_size": 512}, "would quantise nothing .*\nSet a smaller group_size"),
        ({"input": "bare.safetensors"}, "base_model=FOLDER"),
    ],
)
def test_what_no_server_could_load_is_refused(keys, words):
    save_file(write_model(), "bare.safetensors")
    with pytest.raises(PrepError, match=words):
        run("convert", **{"input": "model", "variants": "w4a16", "out": "out"} | keys)


def test_experts_in_nvfp4_must_be_asked_for(capsys):
    write_model({f"{MLP}.experts.0.down_proj": (16, 16)})
    with pytest.raises(PrepError, match=r"computes nonsense.\n.*include=\.experts\.$"):
        convert("nvfp4a16")
    assert convert("nvfp4a16", include=".experts.")[1] == {f"{MLP}.experts.0.down_proj"}
    assert "Serve it with vLLM" in capsys.readouterr().err


def test_nvfp4_must_be_asked_for_in_a_layer_that_transformers_cuts_apart():
    write_model({"encoder.layers.0.attn.Wqkv": (48, 16)})
    Path("model/config.json").write_text('{"model_type": "nomic_bert"}')
    with pytest.raises(PrepError, match=r"include=Wqkv$"):
        convert("nvfp4a16")
    assert convert("nvfp4a16", include="Wqkv")[1]


@pytest.mark.parametrize(
    ("kind", "reader", "words"),
    [
        ("llama4", "vLLM", "would misread the stacked experts in w4a16, so the config makes it refuse"),
        ("minimax_m3_vl", "vLLM", f"would misread {MLP}.gate_proj.weight in w4a16"),
        ("mamba", "transformers, not vLLM", "vLLM does not read this folder"),
    ],
)
def test_the_summary_says_if_only_one_loader_reads_the_folder(kind, reader, words):
    write_model(BLOCK | {f"{MLP}.experts.down_proj": (2, 32, 32)})
    Path("model/config.json").write_text(json.dumps({"model_type": kind}))
    [made] = run("convert", input="model", variants="w4a16", out="out")
    assert figures(made)["read by"] == reader and words in " ".join(warnings(made))


def test_fp16_rounds_like_torch_and_refuses_an_overflow():
    values = torch.tensor([1 / 3, 65519, -1e-7, torch.inf])
    save_file({"w": values, "A_log": values / 3, "ids": torch.arange(3)}, "m.safetensors")
    run("convert", input="m.safetensors", variants="fp16", out="out")
    made = load_file("out/m_fp16.safetensors")
    assert made["w"].dtype == torch.half and torch.equal(made["w"], values.half())
    assert (made["A_log"].dtype, made["ids"].dtype) == (torch.float32, torch.int64)
    save_file({"w": torch.tensor([65536.0]).bfloat16()}, "large.safetensors")
    with pytest.raises(PrepError, match="w has values beyond float16"):
        run("convert", input="large.safetensors", variants="fp16", out="out")


def tiny(kind, **more):
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.AutoConfig.for_model(kind, **sizes | {"vocab_size": 64, "pad_token_id": 0} | more)


def saved(config, dtype=torch.bfloat16, auto="AutoModelForCausalLM"):
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(config).to(dtype).eval()
    model.save_pretrained("model")
    return model


def loaded(folder, auto="AutoModelForCausalLM", **options):
    import transformers

    model, info = getattr(transformers, auto).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model


def relative(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


@pytest.mark.peer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_codes_scales_and_config_against_llmcompressor_and_the_error_in_transformers(dtype):
    from llmcompressor import model_free_ptq
    from transformers import CompressedTensorsConfig

    model = saved(tiny("llama", num_key_value_heads=2), dtype)
    model.model.layers[1].mlp.up_proj.weight.data[:128, :128] = 0
    model.save_pretrained("model")
    source = model.state_dict()
    for name, manifest in zip(
        sorted(SERVED),
        run("convert", input="model", variants=SERVED, out="ours", scale_search=False),
        strict=True,
    ):
        ignore = ["lm_head", "model.embed_tokens"]
        model_free_ptq("model", f"theirs/{name}", scheme=name.upper(), ignore=ignore, device="cpu")
        folders = [f"{side}/{name}" for side in ("ours", "theirs")]
        ours, theirs = (load_file(f"{folder}/model.safetensors") for folder in folders)
        assert ours.keys() == theirs.keys()
        for key, tensor in theirs.items():
            assert (ours[key].dtype, ours[key].shape) == (tensor.dtype, tensor.shape), key
            same = (ours[key].view(torch.uint8) == tensor.view(torch.uint8)).float().mean()
            # llmcompressor first rounds each quotient to the weight's type, which moves some codes by one.
            is_codes = key.endswith(("proj.weight", "weight_packed"))
            assert same >= (1 if not is_codes else 0.999 if dtype == torch.float32 else 0.85), (name, key)
        ours, theirs = (
            json.loads(Path(f, "config.json").read_text())["quantization_config"] for f in folders
        )
        [group], [their_group] = ours["config_groups"].values(), theirs["config_groups"].values()
        assert (
            CompressedTensorsConfig(**ours).quantization_config.config_groups[name.upper()]
            == (CompressedTensorsConfig(**theirs).quantization_config.config_groups[name.upper()])
        ), (group, their_group)
        assert (ours["format"], ours["ignore"]) == (theirs["format"], theirs["ignore"])
        dense = CompressedTensorsConfig(dequantize=True)
        ours, theirs = (loaded(folder, quantization_config=dense).state_dict() for folder in folders)
        for layer, reported in manifest.stats["errors"]:
            errors = [relative(each[f"{layer}.weight"], source[f"{layer}.weight"]) for each in (ours, theirs)]
            assert errors[0] <= errors[1] * 1.0001 and errors[0] == pytest.approx(reported, rel=0.05), (
                name,
                layer,
            )


def gemma_with_vision():
    import transformers

    vision = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny("gemma3_text", head_dim=64, num_key_value_heads=2).to_dict()
    return transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 28, "patch_size": 14}, mm_tokens_per_image=4
    )


def mixture(kind, **more):
    sizes = {"num_local_experts": 2, "num_experts": 2, "n_routed_experts": 2, "num_experts_per_tok": 2}
    return tiny(kind, num_key_value_heads=2, moe_intermediate_size=256, **sizes, **more)


ZAMBA = {"layers_block_type": ["hybrid", "hybrid"], "num_key_value_heads": 4, "use_mamba_kernels": False}
EXPERTS, NOT_IN_EXPERTS = {"include": ".experts."}, ["fp8_block", "nvfp4a16"]
MODELS = {
    "tied llama": (lambda: tiny("llama", tie_word_embeddings=True), {}, []),
    "qwen2, with biases": (lambda: tiny("qwen2", num_key_value_heads=2), {}, []),
    "neox": (lambda: tiny("gpt_neox"), {}, []),
    "gemma3 with vision": (gemma_with_vision, {}, []),
    "zamba, whose blocks share weights": (lambda: tiny("zamba", **ZAMBA), {}, []),
    "qwen3_moe": (lambda: mixture("qwen3_moe"), EXPERTS, NOT_IN_EXPERTS),
    "mixtral, its experts left": (lambda: mixture("mixtral"), {"exclude": ".experts."}, []),
    "mixtral, some experts left": (
        lambda: mixture("mixtral"),
        EXPERTS | {"exclude": "layers.1."},
        ["w4a16", "mxfp4a16", *NOT_IN_EXPERTS],
    ),
    "llama4, its experts left": (
        lambda: mixture("llama4_text", intermediate_size_mlp=128, head_dim=64),
        {"split_experts": False},
        SERVED,
    ),
    "cut on loading": (lambda: tiny("hrm_text"), {"include": "proj"}, ["w4a16", *NOT_IN_EXPERTS]),
    "cut, a block left": (lambda: tiny("hrm_text"), {"include": "proj", "exclude": "layers.1."}, SERVED),
}
"""The config, the keys of `convert`, and the variants that transformers cannot read."""


def assert_computes_its_own_weights(name, auto="AutoModelForCausalLM"):
    """Compare a folder's logits in transformers with those of a plain folder of its dequantised weights."""
    run("convert", input=f"out/{name}", variants="bf16", save_as="model", out=f"plain/{name}")
    inputs = {"input_ids": torch.arange(1, 33)[None], "use_cache": False}
    got, plain, source = (loaded(each, auto) for each in (f"out/{name}", f"plain/{name}/bf16", "model"))
    got(**inputs)  # which decompresses it
    for module in got.modules():
        module.quantization_enabled = False  # or it would round the activations too
    got, plain, source = (each(**inputs).logits for each in (got, plain, source))
    assert relative(got, plain) < 0.015 and relative(got, plain) < relative(got, source), name


@pytest.mark.peer
@pytest.mark.parametrize(("config", "keys", "unread"), MODELS.values(), ids=MODELS)
def test_transformers_computes_with_a_variants_own_weights_or_refuses_it(config, keys, unread):
    auto = "AutoModelForImageTextToText" if config is gemma_with_vision else "AutoModelForCausalLM"
    saved(config(), auto=auto)
    for made in run("convert", input="model", variants=SERVED, out="out", shard_size="1MB", **keys):
        assert (figures(made)["read by"] == "vLLM") == (made.name in unread), made.name
        if made.name in unread:
            with pytest.raises(ValueError, match="for vLLM only: transformers would misread it"):
                loaded(f"out/{made.name}", auto)
        else:
            assert_computes_its_own_weights(made.name, auto)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("kind", "auto"), [("phimoe", "AutoModelForCausalLM"), ("modernbert", "AutoModelForMaskedLM")]
)
def test_a_renamed_router_and_a_tied_head_of_another_name_are_not_taken_for_quantised(kind, auto):
    saved(tiny(kind, num_key_value_heads=2, num_local_experts=2), auto=auto)
    run("convert", input="model", variants="fp8_dynamic", out="out")
    loaded("out/fp8_dynamic", auto)


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["axk2", "ergo", "hy_v4", "deepseek_v4"])
def test_layers_that_transformers_renames_or_keeps_in_float32_load_with_their_values(kind):
    from transformers import CompressedTensorsConfig

    sizes = dict.fromkeys(["num_experts", "n_routed_experts", "num_key_value_heads"], 4)
    sizes |= {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    widths = ["moe_intermediate_size", "shared_intermediate_size", "first_dense_intermediate_size"]
    saved(tiny(kind, **sizes, **dict.fromkeys(widths, 128)))
    run("convert", input="model", variants="fp8_dynamic", out="out")
    assert loaded("out/fp8_dynamic")(torch.arange(1, 33)[None]).logits.isfinite().all()
    got = loaded("out/fp8_dynamic", quantization_config=CompressedTensorsConfig(dequantize=True)).state_dict()
    for name, expected in loaded("model").state_dict().items():
        assert torch.equal(got[name], expected) or relative(got[name], expected) < 0.04, name


@pytest.mark.peer
@pytest.mark.parametrize(
    ("kind", "dtype", "keys"),
    [
        ("mamba", torch.bfloat16, {"variants": "w4a16"}),
        ("falcon", torch.bfloat16, {"variants": "w4a16"}),
        ("gpt_bigcode", torch.bfloat16, {"variants": "mxfp4a16"}),
        ("llama", torch.float16, {"variants": "nvfp4a16"}),
        ("llama", torch.float32, {"variants": "mxfp4a16"}),
    ],
)
def test_transformers_loads_a_folder_without_options(kind, dtype, keys):
    saved(tiny(kind), dtype)
    [made] = run("convert", input="model", out="out", **keys)
    assert_computes_its_own_weights(made.name)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("variant", "layout"), [("nvfp4", "TensorCoreNVFP4Layout"), ("mxfp8", "TensorCoreMXFP8Layout")]
)
def test_comfyuis_block_formats_equal_comfy_kitchens(variant, layout):
    import comfy_kitchen.tensor

    from tests.mmgp_loader import assert_mmgp_reads

    shapes = {"blocks.0.a": (288, 352), "blocks.0.b": (1152, 512), "blocks.0.odd": (260, 256)}
    source = write_model(shapes)
    source["blocks.0.a.weight"][7] = 0
    save_file(source, "model/model.safetensors")
    manifest = run("convert", input="model", variants=variant, out="out")[-1]
    made, kind = load_file(path := f"out/model_{variant}.safetensors"), getattr(comfy_kitchen.tensor, layout)
    assert [layer for layer, _ in manifest.stats["misfits"]] == ["blocks.0.odd"]
    for layer, reported in manifest.stats["errors"]:
        codes, params = kind.quantize(weight := source[f"{layer}.weight"].float())
        for suffix, expected in kind.state_dict_tensors(codes, params).items():
            got = made[f"{layer}.weight{suffix}"]
            assert got.shape == expected.shape
            assert torch.equal(got.reshape(-1).view(torch.uint8), expected.reshape(-1).view(torch.uint8)), (
                suffix
            )
        assert json.loads(bytes(made[f"{layer}.comfy_quant"])) == {"format": variant}
        assert relative(kind.dequantize(codes, params), weight) == pytest.approx(reported, rel=1e-3)
    assert_mmgp_reads(path)
