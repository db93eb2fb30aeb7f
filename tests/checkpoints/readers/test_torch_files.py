"""Files of torch.save, read by prep and by torch.load."""

import argparse
import io
import itertools
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from safetensors.torch import load_file, save_file

from prep import PrepError
from prep.checkpoints.checkpoint import open_checkpoint
from prep.checkpoints.readers import archives
from tests.checkpoints.readers.test_pickles import RunsCode
from tests.checkpoints.test_checkpoint import ModelHub
from tests.inspection.made import described, faults, patch
from tests.safetensors_made import contents, interrupt, metadata_of, run, shards_in
from tests.trainers import nanogpt, same

DTYPES = (
    "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu "
    "float4_e2m1fn_x2 complex64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
)
FORMATS = {
    "zip": {},
    "zip, protocol 5": {"pickle_protocol": 5},
    "legacy": {"_use_new_zipfile_serialization": False},
    "legacy, protocol 4": {"_use_new_zipfile_serialization": False, "pickle_protocol": 4},
}


def merged(path="a.pt", **keys):
    run("merge", input=path, name="m", out="merged", force=True, **keys)
    return load_file("merged/m.safetensors")


def weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        "fc.weight": torch.randn(4, 3, generator=generator),
        "fc.bias": torch.randn(4, generator=generator),
    }


A, B = weights(0), weights(1)


@pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)
def test_every_type_and_view_has_the_values_that_were_saved(options):
    base, tagged = torch.randn(6, 8, 10), torch.randn(3)
    tagged.note = "an attribute"
    tensors = {
        name: torch.randint(256, (3, 16), dtype=torch.uint8).view(getattr(torch, name))
        for name in DTYPES.split()
    }
    tensors |= {
        "bool": base > 0,
        "base": base,
        "tied": base,
        "offset": base[2:4],
        "permuted": base.permute(2, 0, 1),
        "stepped": base[1::2, :, 3::3],
        "expanded": base[0, 0].expand(5, 10),
        "windows": base.flatten().unfold(0, 7, 3),
        "element": base[3, 2, 1],
        "empty": base[:, :0],
        "channels_last": torch.randn(2, 3, 4, 5).half().contiguous(memory_format=torch.channels_last),
        "fp8_transposed": base[0].to(torch.float8_e4m3fn).T,
        "parameter": torch.nn.Parameter(torch.randn(2, 2)),
        "tagged": tagged,
        "größe": torch.ones(1),
    }
    torch.save(tensors, "a.pt", **options)
    same(merged(), tensors)
    assert metadata_of("merged/m.safetensors") == {"format": "pt"}


@given(st.data())
def test_any_range_of_any_strided_view_is_that_of_torch(data):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=4))
    strides = [data.draw(st.integers(0, 40)) for _ in shape]
    view = torch.arange(1000, dtype=torch.int16).as_strided(shape, strides, data.draw(st.integers(0, 100)))
    torch.save({"a": view}, path := Path("a.pt").absolute())
    expected, [tensor] = view.numpy().tobytes(), open_checkpoint(str(path)).tensors
    start = data.draw(st.integers(0, len(expected)))
    length = data.draw(st.integers(0, len(expected) - start))
    with pytest.MonkeyPatch.context() as small:
        for name, size in {"BAND": 48, "_LONGEST_READ": 64, "_CHEAP_GAP": 4}.items():
            small.setattr(archives, name, size)
        assert tensor.read(start, length) == expected[start : start + length]


def test_a_file_over_4_gb_is_read():
    tensors = {"first": torch.empty(2**32 + 64, dtype=torch.uint8), "last": torch.zeros(4, dtype=torch.int32)}
    with torch.serialization.skip_data():  # leaves holes, so neither memory nor disk is used
        torch.save(tensors, "a.pt")
    records = torch._C.PyTorchFileReader("a.pt")
    with open("a.pt", "r+b") as file:
        for at in records.get_record_offset("data/0") + 2**32, records.get_record_offset("data/1"):
            file.seek(at)
            file.write(at.to_bytes(8, "little"))
    theirs, (first, last) = torch.load("a.pt", mmap=True), open_checkpoint(os.path.abspath("a.pt")).tensors
    assert first.read(2**32) == theirs["first"][2**32 :].numpy().tobytes() != bytes(64)
    assert last.read() == theirs["last"].numpy().tobytes() != bytes(16)


@pytest.mark.peer
def test_a_nanogpt_checkpoint_gives_its_model_and_the_summary_names_the_rest(capsys, caplog):
    nanogpt("ckpt.pt")
    theirs = torch.load("ckpt.pt")["model"]
    same(merged("ckpt.pt"), theirs)
    said = "".join(capsys.readouterr()) + caplog.text
    assert "optimizer, model_args, iter_num, best_val_loss, config" in said and "strip=_orig_mod." in said
    run("shard", input="ckpt.pt", strip="_orig_mod.", shard_size="5kB", out="shards")
    ours = {name: tensor for path in shards_in("shards") for name, tensor in load_file(path).items()}
    same(ours, {name.removeprefix("_orig_mod."): tensor for name, tensor in theirs.items()})


def test_a_lightning_checkpoint_opens_and_none_of_its_code_runs(capsys):
    checkpoint = {
        "epoch": 3,
        "state_dict": torch.nn.BatchNorm1d(3).state_dict(),
        "callbacks": {RunsCode: {"best": torch.tensor(float("inf")), "scores": torch.ones(3)}},
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": []}],
        "hyper_parameters": {
            "cfg": OmegaConf.create({"a": {"b": [1]}}),
            "args": argparse.Namespace(w=torch.ones(2)),
        },
        "extra": [RunsCode(), np.arange(3), {1, 2}, Path("a")],
    }
    torch.save(checkpoint, "last.ckpt")
    same(merged("last.ckpt"), checkpoint["state_dict"])
    assert not Path("ran").exists()
    assert "epoch, callbacks, optimizer_states, hyper_parameters, extra" in capsys.readouterr().out
    assert faults("last.ckpt") == []


MOMENTS = {"state": {0: {"step": torch.tensor(1.0), "exp_avg": torch.ones(2)}}}


@pytest.mark.parametrize(
    ("saved", "state", "expected"),
    [
        (A | {"epoch": 1, "optimizer": MOMENTS}, None, A),
        (
            {"module": A, "adam": MOMENTS, "losses": torch.ones(9), "rng_state": torch.get_rng_state()},
            None,
            A,
        ),
        ({"app": {"model": A, "optim": MOMENTS}}, None, A),
        ({"anything": A, "step": torch.tensor(5)}, None, A),
        ({"model": {"fc": {"weight": A["fc.weight"], "bias": A["fc.bias"]}}}, None, A),
        ({"model": A | {"fc._extra_state": io.BytesIO(b"a")}}, None, A),
        ({"model": A, "ema": B}, "ema", B),
        ({"model": A, "ema": {"module": B, "decay": 0.9}}, "ema", B),
        ({"a": {"b": A, "c": B}}, "a.c", B),
        ({"a.b": A, "models": [A, B]}, "models.1", B),
        ({"model": torch.nn.Linear(2, 2), "ema": B}, "ema", B),
        ({"fc": {"weight": A["fc.weight"]}, "fc.bias": A["fc.bias"], "optimizer": MOMENTS}, ".", A),
    ],
)
def test_the_weights_are_found(saved, state, expected):
    torch.save(saved, "a.pt")
    same(merged(state=state), expected)


def nested(depth, width=1):
    value = {"w": torch.ones(1)}
    for _ in range(depth):
        value = dict.fromkeys(range(width), value)
    return value


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "keys", "said"),
    [
        (lambda: {"model": A, "ema": B}, {}, r"model \(2 tensors\), ema \(2 tensors\).\n.*state=model"),
        (lambda: {"model": A, "teacher": B}, {}, "several dicts of weights"),
        (lambda: {"model": torch.nn.Linear(2, 2), "other": B}, {}, "several dicts of weights"),
        (lambda: {"model": A, "ema": B}, {"state": "emma"}, "Did you mean ema"),
        (lambda: A, {"state": "ema"}, "nothing to choose"),
        (lambda: A, {"strip": "module."}, "no tensor .* starts with module."),
        (lambda: A, {"strip": "fc"}, "ends with a dot"),
        (lambda: A | {"bias": A["fc.bias"]}, {"strip": "fc."}, "'bias', which is taken"),
        (lambda: {"optimizer": MOMENTS}, {}, "no model weights, only: optimizer"),
        (lambda: {"epoch": 1}, {}, "holds no tensors"),
        (lambda: torch.ones(2), {}, "one tensor without a name"),
        (lambda: torch.nn.Linear(2, 2), {}, r"whole pickled model \(torch.nn.modules.linear.Linear\)"),
        (lambda: {"model": A | {"x": argparse.Namespace(w=torch.ones(2))}}, {}, "model.x in .* an object"),
        (lambda: A | {"fc.scale": np.ones(2)}, {}, "fc.scale in .* numpy array"),
        (lambda: {"w": torch.eye(2).to_sparse()}, {}, "w in .* sparse"),
        (lambda: {"w": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)}, {}, "quantised"),
        (lambda: {"w": torch.ones(2, dtype=torch.complex64).conj()}, {}, "conjugate"),
        (lambda: {"w": torch.ones(2, dtype=torch.complex128)}, {}, "complex128"),
        (lambda: {"w": torch.ones(2, device="meta")}, {}, "meta tensor"),
        (lambda: {"model": {"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}}, {}, "both be called a.b"),
        (lambda: nested(70), {}, "more than 64 keys"),
        pytest.param(lambda: nested(60, 2), {}, "too many entries", marks=pytest.mark.peer),
    ],
)
def test_what_is_not_understood_is_refused_by_name(make, keys, said):
    torch.save(make(), "a.pt")
    with pytest.raises(PrepError, match=said):
        merged(**keys)
    assert not contents("merged")


def rezipped(change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with (
        zipfile.ZipFile(io.BytesIO(Path("a.pt").read_bytes())) as old,
        zipfile.ZipFile("a.pt", "w", compression) as new,
    ):
        for name in old.namelist():
            if (data := change(name.partition("/")[2], old.read(name))) is not None:
                new.writestr(name, data)


def cut_legacy():
    torch.save(A, "a.pt", **FORMATS["legacy"])
    os.truncate("a.pt", os.path.getsize("a.pt") - 1)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda: os.truncate("a.pt", 700), "cut off"),
        (cut_legacy, "cut off"),
        (lambda: rezipped(compression=zipfile.ZIP_DEFLATED), "compressed"),
        (lambda: rezipped(lambda name, data: b"big" if name == "byteorder" else data), "big-endian"),
        (
            lambda: rezipped(lambda name, data: None if name == "data/1" else data),
            "storage of fc.bias is missing",
        ),
        (
            lambda: rezipped(lambda name, data: data[:-1] if name == "data/0" else data),
            "fc.weight reaches beyond",
        ),
        (
            lambda: rezipped(lambda name, data: None if name == "data.pkl" else data),
            "torch.save did not write",
        ),
        (lambda: Path("a.pt").write_bytes(pickle.dumps(A)), "plain pickle"),
        (lambda: torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save("a.pt"), "TorchScript"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_or_foreign_file_is_named(damage, said):
    torch.save(A, "a.pt")
    damage()
    with pytest.raises(PrepError, match=said):
        merged()


@pytest.mark.parametrize(
    ("name", "strip"),
    [("module.{}", "module."), ("module._orig_mod.{}", "module._orig_mod."), ("{}", "_orig_mod.")],
)
def test_the_suggested_strip_gives_plain_names(name, strip):
    inner = "fc._orig_mod." if "_orig_mod" in strip else "fc."  # a block that was compiled by itself
    torch.save({name.format(key.replace("fc.", inner)): value for key, value in A.items()}, "a.pt")
    assert described("a.pt")["notes"][0].endswith(f"strip={strip}")
    same(merged(strip=strip), A)


def bin_set(folder):
    (folder := Path(folder)).mkdir(exist_ok=True)
    files = {name: f"pytorch_model-0000{n}-of-00002.bin" for n, name in enumerate(A, 1)}
    for name, file in files.items():
        torch.save({name: A[name]}, folder / file)
    torch.save(argparse.Namespace(), folder / "training_args.bin")
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text("{}")
    return folder


def test_a_set_of_bin_shards_becomes_a_model_folder():
    bin_set("m")
    for n, path in enumerate(["m/pytorch_model.bin.index.json", "m/pytorch_model-00002-of-00002.bin", "m"]):
        run("merge", input=path, out=f"o{n}")
        same(load_file(f"o{n}/model.safetensors"), A)
    assert contents("o2").keys() == {"model.safetensors", "config.json"}
    assert faults("m") == []
    Path("m/pytorch_model-00001-of-00002.bin").unlink()
    with pytest.raises(PrepError, match="missing: pytorch_model-00001"):
        run("merge", input="m", out="again")
    assert "is missing" in faults("m")[0]


def test_a_pipeline_with_only_bin_files_is_converted():
    Path("p/unet").mkdir(parents=True)
    Path("p/model_index.json").write_text('{"unet": []}')
    torch.save(A, "p/unet/diffusion_pytorch_model.bin")
    run("merge", input="p", out="o")
    assert contents("o").keys() == {"model_index.json", "unet/diffusion_pytorch_model.safetensors"}
    save_file(B, "p/single.safetensors")  # safetensors come first
    same(merged("p"), B)


@pytest.mark.peer
def test_a_hub_model_with_only_bin_files_is_read_online_and_then_offline(cli, tmp_path):
    with ModelHub(tmp_path / "hub") as hub:
        bin_set(hub.commit("org/tiny"))
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "cache")}
        for offline in "01":
            cli(
                "task=merge",
                "input=org/tiny",
                f"out=o{offline}",
                env=env | {"HF_TOKEN": "", "HF_HUB_OFFLINE": offline},
            )
            same(load_file(f"o{offline}/model.safetensors"), A)


def test_state_and_strip_apply_to_the_inputs_that_have_them():
    torch.save({"model": B, "ema": {f"module.{name}": value for name, value in A.items()}}, "a.pt")
    save_file(A | {"fc.bias": B["fc.bias"]}, "b.safetensors")
    run("split", input=["a.pt", "b.safetensors"], recipe="auto", state="ema", strip="module.", out="o")
    same(load_file("o/shared.safetensors"), {"fc.weight": A["fc.weight"]})
    same(load_file("o/a_rest.safetensors"), {"fc.bias": A["fc.bias"]})
    with pytest.raises(PrepError, match="state was"):
        run("split", input=["a.pt", "b.safetensors"], recipe="auto", state="model", out="o")


def test_an_interrupted_copy_resumes(monkeypatch):
    torch.save(tensors := {"a": torch.randn(1024, 1024), "b": torch.randn(512, 1024).T}, "a.pt")
    later = interrupt(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        run("merge", input="a.pt", out="o")
    run("merge", input="a.pt", out="o")
    same(load_file("o/a.safetensors"), tensors)
    assert sum(later) < 4 << 20


def test_inspect_lists_the_states_or_describes_the_chosen_one():
    torch.save({"model": A, "ema": B, "step": 1}, "a.pt")
    assert described("a.pt")["states"] == [{"state": "model", "tensors": 2}, {"state": "ema", "tensors": 2}]
    for path in "a.pt", ".":
        found = described(path, state="ema", strip="fc.")
        assert (found["kind"], found["state"], found["not_read"]) == ("torch", "ema", ["model", "step"])
        assert [(each["name"], each["shape"]) for each in found["tensors"]] == [
            ("bias", [4]),
            ("weight", [4, 3]),
        ]


def test_a_folder_whose_pickle_has_no_tensors_is_a_tree():
    torch.save({1: 2}, "counts.pt")
    assert described(".")["kind"] == "tree" and described("counts.pt")["notes"][0].endswith(
        "holds no tensors."
    )


def test_one_ranks_file_gets_a_warning():
    for rank in "01":
        torch.save(A, f"consolidated.0{rank}.pth")
    assert "lies beside consolidated.01.pth" in described("consolidated.00.pth")["notes"][0]


def test_verify_finds_bad_values_and_changed_bytes():
    flat = torch.tensor([0, 1, 2, float("nan"), 4, 5, float("inf")])
    torch.save({"model": {"a.weight": flat[:2], "b.weight": flat[2:6].view(2, 2).T}, "optimizer": A}, "a.pt")
    assert faults(".") == ["a.pt: b.weight holds 1 NaN or infinite values"]
    torch.save(A, "a.pt")
    patch("a.pt", Path("a.pt").read_bytes().index(A["fc.bias"].numpy().tobytes()), b"\0\0")
    assert faults(".") == ["a.pt: the data of fc.bias does not match its CRC-32"]
    for value, options in itertools.product(
        [torch.nn.Linear(2, 2), {"a": 1}, torch.ones(2)], FORMATS.values()
    ):
        torch.save(value, "a.pt", **options)
        assert faults(".") == []


@pytest.mark.peer
def test_reading_imports_no_torch(cli):
    torch.save({"a": torch.ones(2, 3).T}, "a.pt")
    imported = cli(
        "task=convert", "input=a.pt", "variants=bf16", "out=o", env={"PYTHONPROFILEIMPORTTIME": "1"}
    ).stderr
    assert "| prep.checkpoints" in " ".join(imported.split()) and " torch\n" not in imported
