"""The numbers, tested against torch and comfy-kitchen."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import prep
from prep import PrepError
from prep.quant import arithmetic
from prep.quant.variants import VARIANTS
from tests.safetensors_made import contents, run

L = "blocks.0.mlp"


def converted(tensors, variant):
    save_file(tensors, "m.safetensors")
    [manifest] = prep.run(
        "convert", input="m.safetensors", variants=variant, out=".", force=True, tracking="none"
    )
    return load_file(f"m_{variant}.safetensors"), manifest.stats


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def rotated(values, group):
    factors = [1 - 2 * torch.eye(4, dtype=torch.float64).flip(0)] * {16: 2, 64: 3, 256: 4}[group]
    matrix = functools.reduce(torch.kron, factors) / group**0.5
    return (values.double().reshape(-1, group) @ matrix).reshape(values.shape)


def distance(ours, theirs):
    return float((ours.double() - theirs.double()).norm() / theirs.double().norm())


def assert_nearly_all_equal(ours, theirs):
    """Scales agree only to rounding, so a rare code differs by one."""
    apart = (ours.int() - theirs.int()).abs()
    assert apart.max() <= 1 and apart.float().mean() < 1e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_bf16_rounds_as_torch_does_and_keeps_every_nan(dtype):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    bits = torch.cat([(halves << 16) + low for low in (0, 1, 0x7FFF, 0x8000, 0x8001)])
    values = halves.short().view(dtype) if dtype == torch.float16 else bits.view(torch.float32).to(dtype)
    found, nan = converted({"x": values}, "bf16")[0]["x"], values.isnan()
    assert torch.equal(found.isnan(), nan)
    assert torch.equal(found[~nan].view(torch.int16), values[~nan].bfloat16().view(torch.int16))


@pytest.mark.parametrize(("width", "group"), [(4096, 256), (768, 256), (576, 64), (272, 16), (257, None)])
def test_int8_is_the_rounded_quotient_of_each_row(width, group):
    weight = normal(301, width).bfloat16()
    weight[7] = 0
    found, stats = converted({f"{L}.weight": weight}, "int8_convrot" if group else "int8")
    values = rotated(weight, group) if group else weight.double()
    scale = (values.abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
    torch.testing.assert_close(found[f"{L}.weight_scale"], scale.float(), rtol=1e-5, atol=0)
    assert_nearly_all_equal(found[f"{L}.weight"], (values.float() / scale.float()).round())
    rotation = f', "convrot": true, "convrot_groupsize": {group}' if group else ""
    assert bytes(found[f"{L}.comfy_quant"]).decode() == f'{{"format": "int8_tensorwise"{rotation}}}'
    error = distance(found[f"{L}.weight"] * found[f"{L}.weight_scale"], values)
    assert stats["errors"] == [[L, pytest.approx(error, rel=1e-4)]]


def test_fp8_has_one_scale_from_the_largest_value_of_the_whole_weight():
    weight = normal(300, 4096)
    weight[-1, -1] = -9
    found, stats = converted({f"{L}.weight": weight}, "fp8")
    scale = weight.abs().max() / 448
    assert torch.equal(found[f"{L}.weight_scale"], scale)
    assert torch.equal(found[f"{L}.weight"].float(), (weight / scale).to(torch.float8_e4m3fn).float())
    assert bytes(found[f"{L}.comfy_quant"]) == b'{"format": "float8_e4m3fn"}'
    assert stats["max_error"] == pytest.approx(
        distance(found[f"{L}.weight"].float() * scale, weight), rel=1e-4
    )


@pytest.mark.parametrize("variant", ["int8_convrot", "int8", "fp8"])
def test_a_weight_of_zeros_stays_zero(variant):
    found, stats = converted({f"{L}.weight": torch.zeros(256, 256)}, variant)
    assert not (found[f"{L}.weight"].float() * found[f"{L}.weight_scale"]).any() and stats["max_error"] == 0


@pytest.mark.parametrize("variant", ["int8_convrot", "int8", "fp8"])
def test_each_variant_goes_back_to_bf16_and_on_to_another(variant):
    weight = normal(256, 512)
    made, stats = converted({f"{L}.weight": weight}, variant)
    made = {name: tensor.clone() for name, tensor in made.items()}
    values = made[f"{L}.weight"].float() * made[f"{L}.weight_scale"]
    values = rotated(values, 256) if variant == "int8_convrot" else values
    [back] = converted(made, "bf16")[0].values()
    assert distance(back, values.bfloat16()) < 1e-4
    again = converted(made, "int8")[0]
    assert distance(again[f"{L}.weight"] * again[f"{L}.weight_scale"], weight) < stats["max_error"] + 0.01


@pytest.mark.peer
@pytest.mark.parametrize("variant", ["int8_convrot", "int8"])
def test_comfy_kitchen_agrees_on_codes_dequantisation_and_product(variant):
    from comfy_kitchen.tensor import QuantizedTensor, TensorWiseINT8Layout

    with safe_open(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"), "pt") as file:
        names = file.keys()
        source = {n: file.get_tensor(n) for n in names if ".layers.0." in n or ".layers.29." in n}
    made, stats = converted(source, variant)
    made = {name: tensor.clone() for name, tensor in made.items()}
    back, groups = converted(made, "bf16")[0], set()
    assert len(stats["errors"]) == 10  # k_proj and v_proj are 192 high
    for layer, error in stats["errors"]:
        weight, codes, scale = (
            source[f"{layer}.weight"].float(),
            made[f"{layer}.weight"],
            made[f"{layer}.weight_scale"],
        )
        rotation = json.loads(bytes(made[f"{layer}.comfy_quant"]))
        assert rotation.pop("format") == "int8_tensorwise"
        groups.add(rotation.get("convrot_groupsize"))
        their_codes, their_params = TensorWiseINT8Layout.quantize(weight, per_channel=True, **rotation)
        assert_nearly_all_equal(codes, their_codes)
        torch.testing.assert_close(scale, their_params.scale, rtol=1e-5, atol=0)

        params = TensorWiseINT8Layout.Params(scale, torch.float32, tuple(weight.shape), **rotation)
        ours = QuantizedTensor(codes, "TensorWiseINT8Layout", params)
        assert distance(ours.dequantize(), weight) == pytest.approx(error, rel=1e-3)
        assert distance(back[f"{layer}.weight"], ours.dequantize().bfloat16()) < 1e-4

        inputs, theirs = (
            normal(32, weight.shape[1]),
            QuantizedTensor(their_codes, "TensorWiseINT8Layout", their_params),
        )
        product = torch.nn.functional.linear(inputs, ours)
        assert distance(product, torch.nn.functional.linear(inputs, theirs)) < 1e-3
        assert distance(product, inputs @ weight.T) < 0.025
    assert groups == ({64, 256} if variant == "int8_convrot" else {None})


QUANTISED = [name for name, variant in VARIANTS.items() if not variant.is_plain]


@pytest.fixture
def calls(monkeypatch):
    """Counts the batches that are quantised."""
    made, original = [], arithmetic.find_peaks
    monkeypatch.setattr(arithmetic, "find_peaks", lambda *given: made.append(original(*given)))
    return made


def write_source(dtype=torch.bfloat16, odd=0.0):
    generator, tensors = (
        torch.Generator().manual_seed(0),
        {"norm.weight": torch.ones(5), "ids": torch.arange(3)},
    )
    for n, shape in enumerate(
        [(257, 256), (384, 3840), (259, 768), (256, 576), (256, 272), (263, 257), (256, 256)]
    ):
        weight = torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).exp()
        weight *= torch.logspace(*((-9, 1) if dtype == torch.half else (-42, 35)), shape[0])[:, None]
        weight[3], weight[4], weight[5, :256] = 0, -1, torch.arange(256) % 255 / 2  # ties, in int8
        weight[200, -1] = odd
        tensors[f"layers.{n}.mlp.weight"] = weight.to(dtype)
    save_file(tensors, "m.safetensors")
    Path("config.json").write_text('{"model_type": "llama"}')


def hashes_and_stats(out, variants=QUANTISED, source="m.safetensors", **keys):
    made = run("convert", input=source, variants=variants, out=out, **keys)
    return [([entry.sha256 for entry in each.files], each.stats | {"left_out": None}) for each in made]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, torch.float])
def test_files_and_errors_do_not_depend_on_the_threads(dtype):
    write_source(dtype)
    assert hashes_and_stats("one", workers=1) == hashes_and_stats("three", workers=3)


@pytest.mark.parametrize("variant", QUANTISED)
@pytest.mark.parametrize("odd", [torch.nan, -torch.inf])
def test_nan_and_infinity_are_refused(variant, odd):
    write_source(odd=odd)
    with pytest.raises(PrepError, match=r"layers\.\d\.mlp\.weight holds NaN or infinity"):
        hashes_and_stats("out", variant)


def test_int8_and_fp8_keep_the_first_releases_values(first_release):
    from safetensors.torch import load_file

    from tests.mmgp_loader import assert_same_bits

    write_source()
    first_release("task=convert", "input=m.safetensors", "variants=int8,fp8", "out=old")
    hashes_and_stats("new", "int8,fp8")
    for name in "m_int8.safetensors", "m_fp8.safetensors":
        assert_same_bits(load_file(f"new/{name}"), load_file(f"old/{name}"))


@pytest.mark.peer
def test_the_bytes_do_not_depend_on_the_cpus_instructions(cli):
    save_file({"layers.0.mlp.weight": torch.randn(8192, 4096).bfloat16()}, "m.safetensors")
    keys = "task=convert", "input=m.safetensors", "variants=int8_convrot,fp8"
    cli(*keys, "out=native")
    cli(*keys, "out=generic", env={"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": "cache"})
    assert contents("native") == contents("generic")


def test_a_rerun_does_not_import_numba():
    write_source()
    run("convert", input="m.safetensors", out="out")
    script = "import sys, prep; prep.run('convert', input='m.safetensors', out='out', tracking='none')\n"
    script += "sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("keys", [{}, {"shard_size": "300kB", "max_error": 0.03}])
def test_ranks_in_any_order_share_the_work_and_give_the_same_bytes(calls, keys):
    write_source(torch.half)
    keys = keys | {"variants": "bf16,int8,int8_convrot"}
    expected, alone = hashes_and_stats("alone", **keys), len(calls)
    for rank in 2, 0, 1:
        calls.clear()
        made = hashes_and_stats("ranks", layout={"rank": rank, "world_size": 3}, **keys)
        assert 0 < len(calls) < alone
    assert made == expected
