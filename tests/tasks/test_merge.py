import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from prep import PrepError
from tests.safetensors_made import contents, every_kind, interrupt, metadata_of, read, run, tensor, write

QUANTISED = {"q.weight": tensor("I8", 2, 4), "q.weight_scale": tensor("F32", 2, 1)}


def floats(values, dtype="F32"):
    values = np.asarray(values, {"F32": np.float32, "BF16": ml_dtypes.bfloat16}[dtype])
    return dtype, list(values.shape), values.tobytes()


def test_merge_undoes_shard_and_brings_the_config():
    write("m/model.safetensors", every_kind(), {"format": "pt"})
    Path("m/config.json").write_text("{}")
    run("shard", input="m", shard_size="200B", out="sharded")
    run("merge", input="sharded", out="out")
    assert set(contents("out")) == {"config.json", "model.safetensors"}
    assert read("out/model.safetensors") == every_kind()
    assert metadata_of("out/model.safetensors") == {"format": "pt"}


def test_items_typed_on_the_command_line_have_their_own_prefix_filter_and_cast(cli):
    write("a.safetensors", {"w": floats([1, 2])})
    write(
        "my b.safetensors",
        {"m.w": floats([1, 2]), "m.head": floats([3]), "m.x": floats([4]), "n": tensor("I64")},
    )
    items = (
        "a.safetensors,{path: a.safetensors, prefix: 0.},"
        "{path: my b.safetensors, prefix: text., strip: m., exclude: [head, 're:x$'], cast: bf16}"
    )
    cli("task=merge", f"input=[{items}]", "out=out")
    expected = {"w": floats([1, 2]), "0.w": floats([1, 2]), "text.w": floats([1, 2], "BF16")}
    assert read("out/merged.safetensors") == expected | {"text.n": tensor("I64")}
    cli("task=merge", "input={path: a.safetensors, prefix: b.}", "out=one")
    assert list(read("one/a.safetensors")) == ["b.w"]


def test_scales_and_listed_layers_follow_their_weight_and_are_not_cast():
    listed = json.dumps({"layers": {"q": {"format": "int8_tensorwise"}, "r": {}}})
    path = write(
        "a.safetensors", QUANTISED | {"r.weight": tensor("I8", 2)}, {"_quantization_metadata": listed}
    )
    run("merge", input=[{"path": str(path), "prefix": "p.", "include": "q.w*t", "cast": "bf16"}], out="out")
    assert read("out/a.safetensors") == {f"p.{name}": each for name, each in QUANTISED.items()}
    kept = json.loads(metadata_of("out/a.safetensors")["_quantization_metadata"])
    assert kept == {"layers": {"p.q": {"format": "int8_tensorwise"}}}


@pytest.mark.parametrize(
    ("second", "named"),
    [
        ({}, "Two tensors would be called w"),
        ({"include": "nothing"}, "nothing matches no tensor"),
        ({"prefix": "b.", "strip": "model."}, "starts with model."),
        ({"prefx": "b."}, "Did you mean prefix"),
        ({"prefix": "b.", "cast": "int4"}, "expected one of"),
        ({"prefix": "b.", "cast": "fp16"}, "w has values beyond float16"),
    ],
)
def test_mistakes_are_named_and_leave_no_output(second, named):
    path = str(write("a.safetensors", {"w": floats([1e6])}))
    with pytest.raises(PrepError, match=named):
        run("merge", input=[path, {"path": path, **second}], out="out")
    assert not list(Path().glob("out/*.safetensors"))


def test_an_interrupted_cast_goes_on_inside_its_tensor(monkeypatch):
    values = np.random.default_rng(0).random(1_000_001, np.float32)
    keys = {
        "input": [{"path": str(write("a.safetensors", {"w": floats(values)})), "cast": "bf16"}],
        "out": "out",
    }
    later = interrupt(monkeypatch, reads=2)
    with pytest.raises(KeyboardInterrupt):
        run("merge", **keys)
    run("merge", **keys)
    assert 0 < sum(later) < values.nbytes
    assert read("out/a.safetensors") == {"w": floats(values, "BF16")}


@pytest.mark.peer
@pytest.mark.parametrize("cast", ["bfloat16", "float16", "float32"])
def test_casts_equal_torchs(cast):
    import torch
    from safetensors.torch import load_file, save_file

    values = torch.randn(999, generator=torch.manual_seed(0)) * torch.logspace(-12, 3, 999)
    tensors = {
        str(kind): values.to(kind) for kind in (torch.float64, torch.float32, torch.half, torch.bfloat16)
    }
    save_file(tensors, "a.safetensors")
    run("merge", input=[{"path": "a.safetensors", "cast": cast}], out="out")
    for name, found in load_file("out/a.safetensors").items():
        torch.testing.assert_close(found, tensors[name].to(getattr(torch, cast)), rtol=0, atol=0)
