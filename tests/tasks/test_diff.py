import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import prep
from prep.cli.main import main
from tests.gguf_made import write_gguf
from tests.safetensors_made import every_kind, run, tensor, write

LAYER = "model.layers.0.mlp.up_proj.weight"


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def diff(capsys):
    """Returns the exit status, and each tensor's entry by name, in the order printed."""

    def compare(first, second, *keys):
        names = []
        for name, side in {"a.safetensors": first, "b.safetensors": second}.items():
            if isinstance(side, dict):
                save_file(side, name)
            names.append(name if isinstance(side, dict) else side)
        capsys.readouterr()
        status = main(["task=diff", f"input={','.join(names)}", "json=true", "tracking=none", *keys])
        data = json.loads(capsys.readouterr().out)
        assert data["agree"] == (status == 0)
        return status, {each["name"]: each for each in data["tensors"]}

    return compare


def test_a_model_equals_its_shards_and_nothing_is_written(diff):
    save_file({f"w{n}": normal(40, 7, seed=n).bfloat16() for n in range(5)}, "m.safetensors")
    run("shard", input="m.safetensors", shard_size="1kB", out="shards")
    before = set(Path().rglob("*"))
    status, found = diff("m.safetensors", "shards")
    assert status == 0 and [each["status"] for each in found.values()] == ["equal"] * 5
    assert set(Path().rglob("*")) == before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("count", [600_000, 33])
def test_the_errors_are_those_of_float64_arithmetic(diff, dtype, count):
    a = normal(count).to(dtype)
    b = torch.cat([a[: count // 2], (a + normal(count, seed=1) / 50)[count // 2 :].to(dtype)])
    gap = a.double() - b.double()
    relative = (gap.norm() / a.double().norm()).item()
    status, found = diff({"w": a}, {"w": b}, f"tolerance={relative * 0.999}")
    assert status == 1
    assert found["w"]["max_error"] == pytest.approx(gap.abs().max().item(), rel=1e-6)
    assert found["w"]["relative_error"] == pytest.approx(relative, rel=1e-4)
    assert diff({"w": a}, {"w": b}, f"tolerance={relative * 1.001}")[0] == 0


def test_huge_tiny_and_special_values(diff):
    def pair(dtype, *sides):
        return [torch.tensor(side, dtype=dtype) for side in sides]

    inf, nan = torch.inf, torch.nan
    cases = {
        "huge": (pair(torch.bfloat16, [2.0**127, 0], [-(2.0**127), 0]), "values", 2),
        "tiny": (pair(torch.bfloat16, [2.0**-130, 0], [0, 0]), "values", 1),
        "tiny beside one": (pair(torch.float32, [1, 2.0**-100], [1, 0]), "values", 2.0**-100),
        "double": (pair(torch.float64, [2.0**1000, 0], [2.0**1000, 2.0**900]), "values", 2.0**-100),
        "last bit": (pair(torch.float64, [1], [1 + 2.0**-52]), "values", 2.0**-52),
        "large integer": (pair(torch.int64, [2**62], [2**62 + 1]), "values", 2.0**-62),
        "complex": (pair(torch.complex64, [3 + 4j], [3 - 1j]), "values", 1),
        "from zero": (pair(torch.bfloat16, [0, 0], [0, 1]), "values", None),
        "infinity": (pair(torch.float32, [1, 2], [1, inf]), "values", None),
        "mask": (pair(torch.bfloat16, [0, -inf], [0, -inf]), "equal", 0),
        "zeros": (pair(torch.bfloat16, [0.0, -0.0], [-0.0, 0.0]), "equal", 0),
        "empty": (pair(torch.float32, [], []), "equal", 0),
        "both": (pair(torch.bfloat16, [1, nan], [1, nan]), "NaN", 0),
        "second": (pair(torch.float32, [1, 0], [1, nan]), "NaN", 0),
    }
    _, found = diff(*({name: case[0][side] for name, case in cases.items()} for side in (0, 1)))
    assert {name: (each["status"], each["relative_error"]) for name, each in found.items()} == {
        name: case[1:] for name, case in cases.items()
    }


def test_no_tolerance_excuses_a_missing_tensor_a_shape_nan_or_an_integer_and_the_worst_come_first(
    diff, capsys
):
    def ones(value=1.0):
        return torch.full((2, 3), value)

    a = {name: ones() for name in ["same", "slight", "far", "nan", "shape", "gone"]} | {
        "ids": torch.tensor([99])
    }
    b = {"same": ones().bfloat16(), "slight": ones(1.125), "far": ones(3.0), "nan": ones(torch.nan)}
    b |= {"shape": ones().reshape(3, 2), "new": ones(), "ids": torch.tensor([100])}
    status, found = diff(a, b, "tolerance=0.5")
    assert status == 1
    assert [(name, each["status"]) for name, each in found.items()] == [
        ("gone", "only in first"),
        ("new", "only in second"),
        ("shape", "shape"),
        ("nan", "NaN"),
        ("far", "values"),
        ("ids", "values"),
        ("slight", "close"),
        ("same", "equal"),
    ]
    assert main(["task=diff", "input=a.safetensors,b.safetensors", "tolerance=0.5"]) == 1
    out, err = capsys.readouterr()
    assert all(text in out for text in ["[2, 3] to [3, 2]", "6 NaN", "0.125", "F32 to BF16 (1)", "1 equal"])
    assert "differ in 6 of 8 tensors" in err


def test_every_type_is_compared(diff):
    changed = {name: tensor(dtype, *shape, seed=99) for name, (dtype, shape, _) in every_kind().items()}
    a, b = write("x.safetensors", every_kind()), write("y.safetensors", changed)
    assert {each["status"] for each in diff(str(a), str(a))[1].values()} <= {"equal", "NaN"}
    assert [name for name, each in diff(str(a), str(b))[1].items() if each["status"] == "equal"] == ["empty"]


@pytest.mark.parametrize("variant", ["int8_convrot", "fp8"])
def test_a_quantised_model_is_compared_dequantised(diff, variant):
    save_file({LAYER: normal(1100, 768), "norm.weight": normal(768)}, "m.safetensors")
    [made] = run("convert", input="m.safetensors", variants=variant, out="out")
    status, found = diff("m.safetensors", f"out/m_{variant}.safetensors", "tolerance=0.03")
    assert status == 0 and list(found) == [LAYER, "norm.weight"]
    assert found[LAYER]["relative_error"] == pytest.approx(made.stats["max_error"], rel=1e-3)
    assert diff("m.safetensors", f"out/m_{variant}.safetensors")[0] == 1


def test_formats_that_cannot_be_decoded_are_compared_as_stored_but_only_with_each_other(diff):
    packed = {"l.qweight": torch.ones(4, 4, dtype=torch.int32), "l.scales": normal(4)}
    assert diff(packed, packed)[0] == 0
    assert diff(packed, packed | {"l.qweight": packed["l.qweight"] + 1}, "tolerance=9")[0] == 1
    save_file({"l.weight": normal(4, 4)}, "plain.safetensors")
    with pytest.raises(prep.PrepError, match="GPTQ"):
        run("diff", input="a.safetensors,plain.safetensors")


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_1", "BF16"])
def test_gguf_tensors_are_matched_by_name_and_decoded_as_the_gguf_package_does(diff, kind):
    import gguf

    kind, values = gguf.GGMLQuantizationType[kind], normal(3000, 96).numpy()
    blocks, ids = gguf.quantize(values, kind), np.array([2**40 + 1])
    writer = gguf.GGUFWriter("q.gguf", "llama")
    writer.add_tensor("ids", ids)
    writer.add_tensor("w", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    decoded = gguf.dequantize(blocks, kind)
    assert diff("q.gguf", {"w": torch.tensor(decoded), "ids": torch.tensor(ids)})[0] == 0
    write_gguf(Path("f.gguf"), {"w": values, "ids": ids + 1})
    _, found = diff("f.gguf", "q.gguf")
    expected = np.linalg.norm(decoded - values) / np.linalg.norm(values)
    assert found["w"]["relative_error"] == pytest.approx(expected, rel=1e-3)
    assert found["w"]["types"] == ["F32", kind.name] and found["ids"]["status"] == "values"


def test_a_trainers_checkpoint_is_compared_with_its_conversion(diff, capsys):
    torch.save({"model": {"module.w": normal(5, 3).T}, "ema": {"module.w": normal(3, 5)}}, "ckpt.pt")
    converted = {"w": normal(5, 3).T.contiguous()}
    assert diff("ckpt.pt", converted, "state=ema", "strip=module.")[0] == 1
    assert diff("ckpt.pt", converted, "state=model", "strip=module.")[0] == 0
    assert main(["task=diff", "input=ckpt.pt,b.safetensors", "state=model"]) == 1
    out = capsys.readouterr().out
    assert "No name is in both" in out and "ckpt.pt: model." in out


def test_it_takes_exactly_two_inputs():
    with pytest.raises(prep.PrepError, match="Name two"):
        run("diff", input="a.safetensors")


def test_files_are_opened_once_for_many_blocks_and_none_stays_open(diff, monkeypatch):
    opened, real = [], os.open
    save_file({f"w{n}": normal(4) for n in range(50)}, "m.safetensors")
    monkeypatch.setattr(os, "open", lambda path, *rest: opened.append(path) or real(path, *rest))
    before = len(os.listdir("/dev/fd"))
    assert diff("m.safetensors", "m.safetensors")[0] == 0
    assert 0 < len(opened) < 20 and len(os.listdir("/dev/fd")) <= before
