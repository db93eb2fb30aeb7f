"""Packed and tiled sources, as their own libraries write and dequantise them."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import prep
from tests.quant.test_accounting import FP8, L, assert_only, marker, rand, to_bf16

SCHEMES = "FP8_DYNAMIC FP8_BLOCK W8A8 W4A16 W4A16_ASYM W8A16 W2A16 W3A16 NVFP4A16 MXFP4A16 MXFP8A16".split()  # noqa: SIM905
SHAPES = {"self_attn.o_proj": (1100, 384), "mlp.down_proj": (132, 256)}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that chunks begin inside a tile or a block of scales."""
    monkeypatch.setattr("prep.quant.computing._SPAN_VALUES", 20_000)


def normal(*shape):
    """Rows and columns of many sizes, so that a misplaced scale shows."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values * rand(shape[0], 1) ** 4 * rand(shape[1]) ** 4


@pytest.mark.peer
@pytest.mark.parametrize("scheme", SCHEMES)
def test_what_llmcompressor_writes_decodes_as_in_compressed_tensors(scheme):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from llmcompressor import model_free_ptq

    layers = {f"model.layers.0.{name}": normal(*shape).bfloat16() for name, shape in SHAPES.items()}
    Path("plain").mkdir()
    Path("plain/config.json").write_text("{}")
    save_file({f"{layer}.weight": each for layer, each in layers.items()}, "plain/model.safetensors")
    model_free_ptq("plain", "in", scheme=scheme, device="cpu")
    config = json.loads(Path("in/config.json").read_text())["quantization_config"]
    [group] = config["config_groups"].values()
    compressor = BaseCompressor.get_value_from_registry(group.get("format") or config["format"])
    stored, found = load_file("in/model.safetensors"), to_bf16(None)
    assert found.keys() == {f"{layer}.weight" for layer in layers}
    assert json.loads(Path("out/config.json").read_text()) == {}
    for layer, original in layers.items():
        own = {name.rpartition(".")[2]: each for name, each in stored.items() if name.startswith(layer)}
        expected = compressor.decompress(own, QuantizationScheme(**group))["weight"].bfloat16()
        assert torch.equal(found[f"{layer}.weight"], expected)
        assert 0 < (expected - original).norm() < 0.7 * original.norm()


@pytest.mark.peer
@pytest.mark.parametrize("shape", [(256, 128), (300, 208), (45, 70)])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("listed", [False, True])
def test_what_comfy_kitchen_writes_decodes_as_it_does(format, shape, listed):
    from comfy_kitchen import tensor

    name = f"TensorCore{format.upper()}Layout"
    layout = getattr(tensor, name)
    codes, params = layout.quantize(normal(*shape))
    tensors = {f"{L}.weight{end}": each for end, each in layout.state_dict_tensors(codes, params).items()}
    entry = {"format": format, "orig_shape": shape}
    if listed:
        tensors[f"{L}.weight_scale"] = tensors[f"{L}.weight_scale"].view(torch.uint8)
        found = to_bf16(tensors, None, {"_quantization_metadata": json.dumps({"layers": {L: entry}})})
    else:
        found = to_bf16(tensors | {f"{L}.comfy_quant": marker(**entry), f"{L}.input_scale": rand()})
    assert_only(found, f"{L}.weight", tensor.QuantizedTensor(codes, name, params).dequantize())


@pytest.mark.peer
@pytest.mark.parametrize("bits", [4, 5, 8])
def test_stacked_experts_with_padded_words_and_zero_points(bits):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    codes, zero = ((rand(2, 11, width) * 15 - 15).to(torch.int8) for width in (70, 2))
    scale = rand(2, 11, 2)
    leaves = {
        "weight_packed": pack_to_int32(codes, bits),
        "weight_zero_point": pack_to_int32(zero, bits, packed_dim=0),
        "weight_scale": scale,
        "weight_shape": torch.tensor(codes.shape),
    }
    found = to_bf16(layer(leaves), compressed(num_bits=bits, symmetric=False, group_size=35))
    expected = (codes - zero.repeat_interleave(35, -1)) * scale.repeat_interleave(35, -1)
    assert_only(found, f"{L}.weight", expected)


def layer(leaves):
    return {f"{L}.{leaf}": each for leaf, each in leaves.items() if each is not None}


def compressed(**weights):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


def u8(*shape, value=0):
    return torch.full(shape, value, dtype=torch.uint8)


INT4 = {
    "weight_packed": torch.tensor([[0x7654_3210]], dtype=torch.int32),
    "weight_scale": torch.tensor([[1.0, 10.0]]),
    "weight_shape": torch.tensor([1, 8]),
}
# Each byte holds 1 in its low half and -6 in its high half.
FP4 = {"weight_scale": torch.tensor([[2.0]]).to(FP8), "weight": u8(1, 8, value=0xF2)}
MODELOPT_FP4 = FP4 | {"weight_scale_2": torch.tensor(4.0)}
COMPRESSED_FP4 = FP4 | {
    "weight": None,
    "weight_packed": FP4["weight"],
    "weight_global_scale": torch.tensor([4.0]),
}
COMFY_FP4 = MODELOPT_FP4 | {
    "weight_scale": torch.full((128, 4), 2.0).to(FP8),
    "comfy_quant": marker(format="nvfp4"),
}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
ORDER = torch.tensor([1, 0, 0, 1, 1, 0, 0, 1], dtype=torch.int32)


@pytest.mark.parametrize(
    ("leaves", "config", "expected"),
    [
        (INT4, None, [-8, -7, -6, -5, -40, -30, -20, -10]),
        (INT4 | {"weight_g_idx": ORDER * 0 - 1}, None, [-8, -7, -6, -5, -40, -30, -20, -10]),
        (
            INT4 | {"weight_g_idx": ORDER},
            compressed(num_bits=4, actorder="group"),
            [-80, -7, -6, -50, -40, -3, -2, -10],
        ),
        (MODELOPT_FP4 | {"input_scale": rand()}, NVFP4, [8, -48] * 8),
        (MODELOPT_FP4 | {"pre_quant_scale": torch.full((16,), 0.5)}, NVFP4, [4, -24] * 8),
        (COMPRESSED_FP4 | {"input_global_scale": rand(1)}, None, [0.5, -3] * 8),
        ({"weight_packed": u8(1, 16, value=0xF2), "weight_scale": u8(1, 1, value=128)}, None, [2, -12] * 16),
        (COMFY_FP4, None, [-48, 8] * 8),
    ],
)
def test_each_format_has_its_own_order_and_scales(leaves, config, expected):
    assert_only(to_bf16(layer(leaves), config), f"{L}.weight", torch.tensor([expected]))


@pytest.mark.parametrize(
    ("leaves", "config", "said"),
    [
        (MODELOPT_FP4, None, "different orders"),
        (MODELOPT_FP4 | {"weight_scale": rand(1, 1)}, NVFP4, "packed format"),
        (MODELOPT_FP4 | {"weight_scale_2": rand(2)}, NVFP4, "not a single float"),
        (MODELOPT_FP4 | {"weight_scale": rand(1, 2).to(FP8)}, NVFP4, "do not fit"),
        (MODELOPT_FP4 | {"weight_zero_point": rand(1, 1)}, NVFP4, "zero point"),
        (MODELOPT_FP4 | {"svdquant_lora_a": rand(2, 16)}, NVFP4, "svdquant_lora_a"),
        (COMPRESSED_FP4 | {"weight_global_scale": None}, None, "weight_global_scale is missing"),
        (COMPRESSED_FP4 | {"weight_scale_2": rand()}, None, "weight_scale_2"),
        (COMPRESSED_FP4 | {"weight": rand(1, 16)}, None, "does not know its meaning"),
        ({"weight_packed": u8(1, 24), "weight_scale": u8(1, 1)}, None, "do not fit"),
        ({"weight_packed": INT4["weight_packed"]}, None, "scale is missing"),
        (COMFY_FP4 | {"weight_scale": FP4["weight_scale"]}, None, "do not fit"),
        (COMFY_FP4 | {"weight_scale_2": None}, None, "weight_scale_2 is missing"),
        (COMFY_FP4 | {"comfy_quant": marker(format="nvfp4", orig_shape=[1, 17])}, None, "the shape"),
        (COMFY_FP4 | {"comfy_quant": marker(format="nvfp4", group_size=32)}, None, "groups of 32"),
        (COMFY_FP4 | {"comfy_quant": marker(format="nvfp4", convrot=True)}, None, "convrot"),
        (INT4 | {"weight_shape": None}, None, "weight_shape is missing"),
        (INT4 | {"weight_shape": torch.tensor([2, 8])}, None, "does not hold"),
        (INT4, compressed(num_bits=8), "does not hold"),
        (INT4, compressed(num_bits=4, symmetric=False), "zero point is missing"),
        (INT4, compressed(num_bits=4, actorder="group"), "weight_g_idx is missing"),
        (INT4 | {"weight_zero_point": torch.zeros(2, 2, dtype=torch.int32)}, None, "one code for each"),
        (INT4 | {"weight_g_idx": ORDER + 1}, None, "one of 2 groups"),
        (
            {"weight": u8(1, 8).to(torch.int8), "weight_scale": rand(1, 2), "weight_g_idx": ORDER},
            None,
            "g_idx",
        ),
    ],
)
def test_a_packed_weight_that_is_incomplete_or_ambiguous_is_refused(leaves, config, said):
    with pytest.raises(prep.PrepError, match=said):
        to_bf16(layer(leaves), config)
    assert not Path("out").exists()
