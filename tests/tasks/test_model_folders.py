"""Whole models: subfolders, pipelines, `save_as=model`, and what must not pass for a plain model."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from prep import PrepError
from prep.checkpoints import header
from tests.inspection.made import described, faults
from tests.safetensors_made import contents, run

LINEAR = "model.layers.0.mlp.up_proj.weight"
BIAS = "model.layers.0.mlp.gate.e_score_correction_bias"
ROUTER = "model.layers.0.mlp.gate.weight"


def folder(path, tensors=None, name="model", **config):
    Path(path).mkdir(parents=True, exist_ok=True)
    save_file(tensors or {LINEAR: torch.randn(256, 256)}, f"{path}/{name}.safetensors")
    Path(path, "config.json").write_text(json.dumps(config))
    return path


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")


def types(path):
    return {name: tensor.dtype for name, tensor in load_file(path).items()}


@pytest.mark.parametrize(
    ("task", "keys", "below"),
    [("shard", {}, ""), ("merge", {}, ""), ("convert", {}, ""), ("convert", {"save_as": "model"}, "bf16/")],
)
def test_subfolders_come_along_and_the_summary_names_the_rest(task, keys, below, capsys):
    carried = ["1_Pooling/config.json", "2_Dense/pytorch_model.bin", "additional_chat_templates/tools.jinja"]
    touch(*(f"m/{each}" for each in [*carried, "onnx/model.onnx", "checkpoint-5/config.json", "head.pt"]))
    Path("m/modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]')
    run(task, input=folder("m"), out="m/out", **keys)
    assert {below + each for each in carried} <= contents("m/out").keys()
    assert "head.pt, checkpoint-5/, onnx/" in capsys.readouterr().out
    run(task, input="m", out="m/out", **keys)
    assert "up to date" in capsys.readouterr().out


def test_a_model_folder_has_standard_names_and_the_new_type():
    folder("m", name="weights", torch_dtype="float32", text_config={"dtype": "float32"})
    run("convert", input="m/weights.safetensors", variants=["bf16", "fp8"], save_as="model", out="o")
    names = {"bf16/config.json", "bf16/model.safetensors", "fp8/config.json", "fp8/model_fp8.safetensors"}
    assert contents("o").keys() == names | {"bf16/README.md", "fp8/README.md"}
    assert json.loads(Path("o/bf16/config.json").read_text()) == {
        "torch_dtype": "bfloat16",
        "text_config": {"dtype": "bfloat16"},
    }
    assert faults("o") == faults("o/bf16") == []


def test_shards_of_a_model_folder_replace_its_single_file():
    folder("m", {"a": torch.ones(100), "b": torch.ones(100)})
    run("convert", input="m", variants="bf16", save_as="model", out="o")
    run("convert", input="m", variants="bf16", save_as="model", out="o", shard_size="200B", force=True)
    index = json.loads(Path("o/bf16/model.safetensors.index.json").read_text())
    assert index["weight_map"]["b"] == "model-00002-of-00002.safetensors"
    assert not Path("o/bf16/model.safetensors").exists()


@pytest.mark.parametrize("task", ["shard", "merge"])
def test_quantised_weights_are_never_named_like_a_plain_model(task, capsys):
    run("convert", input=folder("m"), variants="int8", out="q")
    assert "not transformers" in capsys.readouterr().out
    with pytest.raises(PrepError, match="as nonsense"):
        run(task, input="q", name="model", out="o")
    assert run(task, input="q", out="o")


@pytest.mark.parametrize(("kind", "router"), [("deepseek_v3", torch.float32), ("mixtral", torch.bfloat16)])
def test_a_cast_keeps_what_the_model_needs_in_float32(kind, router):
    folder("m", {name: torch.rand(4, 4) for name in (LINEAR, BIAS, ROUTER)}, model_type=kind)
    run("convert", input="m", variants="bf16", out="o")
    run("merge", input=[{"path": "m", "cast": "bf16"}], out="merged")
    expected = {LINEAR: torch.bfloat16, BIAS: torch.float32, ROUTER: router}
    assert types("o/model_bf16.safetensors") == types("merged/model.safetensors") == expected


TABLES = {
    "alphas_cumprod": (1000,),
    "posterior_mean_coef1": (1000,),
    "model_sampling.sigmas": (1000,),
    "rope.freqs_cis": (4096, 32),
    "layers.0.attn.rotary_emb.cos_cached": (64, 8),
    "bn1.running_var": (8,),
    "frontend.mel_scale.fb": (201, 80),
    "quantizer.layers.0.codebook.embed": (64, 8),
    "first_stage_model.quantize.embedding.weight": (64, 8),
    "layers.0.moe.router_bias": (8,),
    "scale_factor": (),
    "a_name_of_its_own": (8, 8),
}
WEIGHTS = {
    "conv.weight": (8, 8, 3, 3),
    "bn1.bias": (8,),
    "conv.weight_g": (8, 1, 1),
    "conv.parametrizations.weight.original1": (8, 8, 3),
    "lstm.weight_ih_l0": (8, 8),
    "model_ema.diffusion_modelout2weight": (8, 8),
    "blocks.0.norm.query_norm.scale": (8,),
    "blocks.0.scale_shift_table": (6, 8),
    "layers.0.mlp.experts.gate_up_proj": (2, 8, 8),
    "mel_proj.weight": (8, 8),
    "pos_embed": (1, 8, 8),
}


@pytest.mark.parametrize(
    ("source", "cast"), [(torch.float32, "bf16"), (torch.half, "bf16"), (torch.float32, "fp16")]
)
def test_a_cast_rounds_weights_and_no_tables(source, cast):
    tensors = {name: torch.rand(shape, dtype=source) for name, shape in (TABLES | WEIGHTS).items()}
    save_file(tensors, "m.safetensors")
    run("convert", input="m.safetensors", variants=cast, out="o")
    run("merge", input=[{"path": "m.safetensors", "cast": cast}], out="merged")
    dtype = torch.bfloat16 if cast == "bf16" else torch.half
    expected = tensors | {name: tensors[name].to(dtype) for name in WEIGHTS}
    for path in f"o/m_{cast}.safetensors", "merged/m.safetensors":
        torch.testing.assert_close(load_file(path), expected, rtol=0, atol=0)


@pytest.mark.parametrize("others", [{}, {"norm.weight": (8,)}])
def test_matrices_of_other_names_are_weights_if_they_are_the_model(others):
    shapes = {"attn.mixing": (64, 64), "betas": (8,)} | others
    save_file({name: torch.rand(shape) for name, shape in shapes.items()}, "m.safetensors")
    run("convert", input="m.safetensors", variants="bf16", out="o")
    assert types("o/m_bf16.safetensors") == dict.fromkeys(shapes, torch.bfloat16) | {"betas": torch.float32}


def test_a_quantised_pipeline_is_not_converted_in_place():
    scaled = {LINEAR: torch.rand(4, 4).to(torch.float8_e4m3fn), f"{LINEAR}_scale": torch.tensor(0.5)}
    folder("p/unet", scaled, "diffusion_pytorch_model", quantization_config={"quant_method": "fp8"})
    Path("p/model_index.json").write_text('{"unet": ["diffusers", "UNet2DModel"]}')
    with pytest.raises(PrepError, match="quantization_config"):
        run("convert", input="p", variants="bf16", out="p")


@pytest.mark.parametrize(
    ("dtype", "variants", "kept"),
    [(torch.float16, "bf16", True), (torch.float32, "bf16,fp8", True), (torch.float16, "bf16,fp8", False)],
)
def test_exclude_keeps_a_type(dtype, variants, kept):
    folder("m", {LINEAR: torch.rand(256, 256, dtype=dtype), "gain": torch.rand(4, dtype=dtype)})
    run("convert", input="m", variants=variants, exclude="gain", out="o")
    assert types("o/model_bf16.safetensors") == {
        LINEAR: torch.bfloat16,
        "gain": dtype if kept else torch.bfloat16,
    }


def test_fused_experts_that_stay_unquantised_are_counted(capsys):
    experts = {f"model.layers.0.mlp.experts.{name}": torch.rand(2, 256, 256) for name in ("up", "down")}
    run("convert", input=folder("m", experts | {LINEAR: torch.rand(256, 256)}), variants="int8", out="o")
    assert "leaves 2 fused expert weights unquantised, 94%" in capsys.readouterr().err


@pytest.mark.parametrize(
    "factors", [("x.lora_A.weight", "x.lora_B.weight"), ("lora_unet_x.lora_down.weight", "lora_unet_x.alpha")]
)
def test_an_adapter_is_not_appended_to_a_model_but_may_join_another(factors):
    save_file({name: torch.ones(2, 2) for name in factors}, "one.safetensors")
    save_file({"y.lora_A.weight": torch.ones(2, 2)}, "two.safetensors")
    with pytest.raises(PrepError, match="LoRA"):
        run("merge", input=["one.safetensors", folder("m")], out="o")
    assert run("merge", input=["one.safetensors", "two.safetensors"], out="o")


@pytest.mark.parametrize(
    ("keys", "said"),
    [({"name": "a-b"}, "hyphen"), ({"shard_size": "4B"}, "first 9 shards"), ({"shard_size": "8B"}, None)],
)
def test_shard_names_that_mmgp_cannot_follow_are_warned_of(keys, said, capsys):
    run("shard", input=folder("m", {str(n): torch.ones(1) for n in range(10)}), out="o", **keys)
    warned = capsys.readouterr().err
    assert said in warned if said else "mmgp" not in warned


def test_any_file_that_mmgp_would_misread_is_reported_and_not_adopted():
    from tests.safetensors_made import framed

    entries = {
        name: {"dtype": "U8", "shape": [1], "data_offsets": [at, at + 1]} for name, at in (("a", 1), ("b", 0))
    }
    for name in "one", "two", "shared":
        Path(f"{name}.safetensors").write_bytes(framed(entries, b"xy"))
    assert "mmgp (WanGP) would misread 2 of its 2" in faults("one.safetensors")[0]
    assert "mmgp" in described("one.safetensors")["notes"][0]
    with pytest.raises(PrepError, match="mmgp"):
        run("split", input=["one.safetensors", "two.safetensors"], recipe="auto", out=".")
    run("merge", input="one.safetensors", out="o")
    assert faults("o") == []


def test_a_variant_file_gets_diffusers_names_and_is_read_by_them():
    folder("m", name="diffusion_pytorch_model.fp16")
    run("shard", input="m", out="o")
    names = {"diffusion_pytorch_model.fp16-00001-of-00001.safetensors", "config.json"}
    assert contents("o").keys() == names | {"diffusion_pytorch_model.safetensors.index.fp16.json"}
    run("merge", input="o", out="again")
    assert Path("again/diffusion_pytorch_model.fp16.safetensors").exists() and faults("o") == []


def test_model_folders_written_in_place_do_not_become_part_of_their_source(capsys):
    folder("m")
    for _ in range(2):
        run("convert", input="m", variants=["bf16", "fp8"], save_as="model", out="m")
    assert "up to date" in capsys.readouterr().out
    run("merge", input="m", out="o")
    assert contents("o").keys() == {"config.json", "model.safetensors"}


def test_a_sharded_adapter_gets_a_warning(capsys):
    run("shard", input=folder("m", name="adapter_model"), out="o")
    assert "PEFT does not load" in capsys.readouterr().err


def test_each_shard_looks_up_only_its_own_listed_layers(monkeypatch):
    tried, match = [], header.match_layers
    monkeypatch.setattr(header, "match_layers", lambda names, t: tried.extend(names) or match(names, t))
    listed = {f"{n}.up" if n % 2 else f"net.model.{n}.up": {"format": "int8_tensorwise"} for n in range(30)}
    tensors = {f"model.{n}.up.weight": torch.ones(8, 8, dtype=torch.int8) for n in range(30)}
    save_file(tensors, "m.safetensors", {header.LAYERS: json.dumps({"layers": listed})})
    run("shard", input="m.safetensors", shard_size="64B", out="o")
    held = [described(str(path))["metadata"] for path in Path("o").glob("*.index.json")]
    assert [header.listed_layers(each) for each in held] == [listed]
    assert len(tried) < 5 * len(listed)


OWN = [
    "LICENSE.txt",
    "NOTICE",
    "USE_POLICY.md",
    "LICENSE-MODEL",
    "generation_config.json",
    "tokenizer.model.v3",
    "spiece.model",
    "vocab.txt",
    "chat_template.jinja",
    "video_preprocessor_config.json",
    "qformer_tokenizer/tokenizer.json",
    "custom_generate/generate.py",
    "modeling_x.py",
    "layers.py",
    "kernels/fast.py",
    "x_vocab.dat",
    "tokenization_x.py",
]
PRIVATE = [
    "service-account.json",
    "hub_token.txt",
    "test.json",
    "train.py",
    "ds_config.json",
    "license_key.txt",
    ".env",
    "fraud.model",
    "trainer_state.json",
    "qformer_tokenizer/notes.txt",
    "kernels/deploy.py",
    "data/vocab.txt",
    "best/config.json",
]


@pytest.mark.parametrize(
    ("task", "keys", "below"),
    [
        ("shard", {"input": "m"}, ""),
        ("merge", {"input": "m"}, ""),
        ("convert", {"input": "m", "variants": "bf16"}, ""),
        ("convert", {"input": "m/model.safetensors", "variants": "bf16", "save_as": "model"}, "bf16/"),
        ("average", {"input": ["m", "m"]}, ""),
        ("split", {"input": ["m", "n"], "recipe": "auto"}, "m/"),
    ],
)
def test_only_the_models_own_files_travel_and_the_summary_lists_the_rest(task, keys, below, capsys):
    touch(*(f"m/{each}" for each in OWN + PRIVATE))
    folder("m", {"a": torch.ones(2)}, auto_map={"AutoModel": "org/x--modeling_x.X"})
    folder("n", {"a": torch.ones(2)})
    Path("m/tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["tokenization_x.T", null]}}')
    Path("m/modeling_x.py").write_text("import torch\nfrom .layers import Block  # not train.py\n")
    Path("m/layers.py").write_text("def f():\n    from .kernels.fast import run\n")
    Path("m/tokenization_x.py").write_text(
        "FILES = {'vocab_file': 'x_vocab.dat', 'other': '../n/config.json'}"
    )
    run(task, out="o", **keys)
    copied = {p.removeprefix(below) for p in contents("o") if p.startswith(below) and ".safetensors" not in p}
    card = ["README.md"] if task == "average" or "save_as" in keys else []
    assert copied == {*OWN, "config.json", "tokenizer_config.json", *card}
    said = "".join(capsys.readouterr().out.split())
    assert all(each in said or f"{each.partition('/')[0]}/," in f"{said}," for each in PRIVATE)


def test_the_vocabulary_files_of_every_tokenizer_in_transformers_are_known():
    import importlib.util
    import re

    from prep.checkpoints.model import has_own_name

    sources = Path(importlib.util.find_spec("transformers").origin).parent.glob("models/*/tokenization_*.py")
    tables = (
        each
        for path in sources
        for each in re.findall(r"VOCAB_FILES_NAMES = \{(.*?)\}", path.read_text(), re.S)
    )
    names = {name for table in tables for name in re.findall(r': "([^"]+)"', table)}
    assert len(names) > 20 and [name for name in names if not has_own_name(name)] == []


@pytest.mark.parametrize(
    "files",
    [
        "consolidated.00.pth consolidated.01.pth",
        "consolidated.01.pth",
        "mp_rank_00_model_states.pt mp_rank_01_model_states.pt",
        "mp_rank_00/model_optim_rng.pt mp_rank_01/model_optim_rng.pt",
        "mp_rank_00_000/model_optim_rng.pt mp_rank_00_001/model_optim_rng.pt",
        "model-rank-0-part-0.safetensors model-rank-1-part-0.safetensors",
        "rank1.safetensors rank0.safetensors",
        "model0-mp8.safetensors",
        "model_world_size_2_rank_0.pt",
        "layer_03-model_00-model_states.pt",
    ],
)
def test_one_ranks_file_is_refused_but_can_be_inspected(files):
    for path in map(Path, files.split()):
        path.parent.mkdir(exist_ok=True)
        (save_file if path.suffix == ".safetensors" else torch.save)({"w": torch.ones(2)}, path)
    with pytest.raises(PrepError, match="one rank's part"):
        run("shard", input=files.split()[0], out="o")
    assert "one rank's part" in described(files.split()[0])["notes"][-1]


@pytest.mark.parametrize(
    "files",
    [
        "consolidated.00.pth",
        "mp_rank_00_model_states.pt",
        "lora_rank16.pt lora_rank32.pt",
        "model_ep0.pt model_ep1.pt",
    ],
)
def test_a_whole_file_with_a_number_is_read(files):
    for name in files.split():
        torch.save({"w": torch.ones(2)}, name)
    assert run("shard", input=files.split()[0], out="o")


def test_the_stages_of_a_pipeline_are_joined_if_all_are_named():
    for rank in range(3):
        torch.save({f"layers.{rank}.w": torch.ones(2)}, f"pp_rank_{rank}.pt")
    with pytest.raises(PrepError, match="one rank's part"):
        run("merge", input=["pp_rank_0.pt", "pp_rank_1.pt"], out="o")
    run("merge", input=[f"pp_rank_{rank}.pt" for rank in range(3)], out="o")
    assert len(load_file("o/merged.safetensors")) == 3


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcps_safetensors_are_read_only_if_one_rank_saved_them_whole():
    import torch.distributed.checkpoint as dcp

    for name in "whole", "part":
        writer = dcp.HuggingFaceStorageWriter(name, save_distributed=name == "part")
        dcp.save({"w": torch.ones(2)}, storage_writer=writer)
    run("merge", input="whole", out="o")
    run("shard", input="o", out="again")
    next(Path("part").glob("*.safetensors")).rename("renamed.safetensors")
    with pytest.raises(PrepError, match="consolidate_safetensors_files"):
        run("merge", input="renamed.safetensors", out="other")


def test_shards_are_not_written_beside_another_model_that_loaders_would_prefer():
    with pytest.raises(PrepError, match="in place of the shards"):
        run("shard", input=folder("m"), out=folder("o"))


def test_scaled_weights_are_not_copied_beside_a_config_that_does_not_describe_them():
    tensors = {LINEAR: torch.ones(2, 2).to(torch.float8_e4m3fn), f"{LINEAR}_scale": torch.ones(1)}
    with pytest.raises(PrepError, match="as nonsense"):
        run("shard", input=folder("m", tensors), out="o")


def test_a_filter_keeps_the_marker_of_scaled_weights():
    codes = torch.ones(2, 2).to(torch.float8_e4m3fn)
    save_file(
        {
            "a.weight": codes,
            "a.scale_weight": torch.ones(1),
            "b": torch.ones(1),
            "scaled_fp8": codes[:0].clone(),
        },
        "m.safetensors",
    )
    run("merge", input=[{"path": "m.safetensors", "include": "a.weight"}], out="o")
    assert types("o/m.safetensors").keys() == {"a.weight", "a.scale_weight", "scaled_fp8"}
