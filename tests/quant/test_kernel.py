"""The compiled loops refuse what is not finite, and give the same bytes on any CPU, threads and ranks."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from prep import PrepError
from prep.quant import arithmetic
from prep.quant.variants import VARIANTS
from tests.safetensors_made import contents, run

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


def converted(out, variants=QUANTISED, source="m.safetensors", **keys):
    made = run("convert", input=source, variants=variants, out=out, **keys)
    return [([entry.sha256 for entry in each.files], each.stats | {"left_out": None}) for each in made]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, torch.float])
def test_files_and_errors_do_not_depend_on_the_threads(dtype):
    write_source(dtype)
    assert converted("one", workers=1) == converted("three", workers=3)


@pytest.mark.parametrize("variant", QUANTISED)
@pytest.mark.parametrize("odd", [torch.nan, -torch.inf])
def test_nan_and_infinity_are_refused(variant, odd):
    write_source(odd=odd)
    with pytest.raises(PrepError, match=r"layers\.\d\.mlp\.weight holds NaN or infinity"):
        converted("out", variant)


def test_int8_and_fp8_keep_the_first_releases_values(first_release):
    from safetensors.torch import load_file

    from tests.mmgp_loader import assert_same_bits

    write_source()
    first_release("task=convert", "input=m.safetensors", "variants=int8,fp8", "out=old")
    converted("new", "int8,fp8")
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
    expected, alone = converted("alone", **keys), len(calls)
    for rank in 2, 0, 1:
        calls.clear()
        made = converted("ranks", layout={"rank": rank, "world_size": 3}, **keys)
        assert 0 < len(calls) < alone
    assert made == expected
