import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import deserialize, safe_open
from safetensors.torch import load_file, save_file

import prep
from prep.checkpoints.folders import Blob
from prep.checkpoints.header import BITS, Spec, encode_header
from prep.engine import stream
from prep.quant import report
from prep.quant.converter import _Writer

ALL = ["bf16", "int8_convrot", "int8", "fp8"]
LINEAR = [f"layers.{n}.mlp" for n in range(4)]


@pytest.fixture
def source():
    generator = torch.Generator().manual_seed(0)
    shapes = {f"{layer}.weight": (257 + n, 256) for n, layer in enumerate(LINEAR)}
    shapes |= {"embed_tokens.weight": (300, 256), "layers.0.mlp.bias": (257,), "step": (), "void": (0, 3)}
    tensors = {name: torch.randn(shape, generator=generator).half() for name, shape in shapes.items()}
    tensors |= {
        "ids": torch.arange(3),
        "mask": torch.tensor([True, False, True]),
        "layers.1.norm.weight": torch.ones(5),
    }
    save_file(tensors, "model.safetensors", {"format": "pt", "author": "é"})
    return tensors


@pytest.fixture
def read(monkeypatch):
    """The length of every read of a source's tensors."""
    lengths, original = [], Blob.read

    def spy(self, start, length):
        lengths.extend([length] if self.shown.endswith("/model.safetensors") else [])
        return original(self, start, length)

    monkeypatch.setattr(Blob, "read", spy)
    return lengths


def convert(**keys):
    return prep.run("convert", **{"input": "model.safetensors", "out": "out", "tracking": "none"} | keys)


def contents(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.safetensors*")}


def quantised(variant="int8_convrot", folder="out"):
    names = load_file(f"{folder}/model_{variant}.safetensors")
    return sorted(name.removesuffix(".comfy_quant") for name in names if name.endswith(".comfy_quant"))


def test_the_default_variants_come_from_one_pass(source, read):
    convert()
    assert sum(read) == sum(tensor.nbytes for tensor in source.values())
    bf16, int8 = (load_file(f"out/model_{variant}.safetensors") for variant in ALL[:2])
    assert len(contents()) == 2 and bf16.keys() == source.keys() and quantised() == LINEAR
    for name, tensor in source.items():
        is_weight = tensor.is_floating_point() and name != "step"
        torch.testing.assert_close(bf16[name], tensor.bfloat16() if is_weight else tensor, rtol=0, atol=0)
        if name.removesuffix(".weight") not in LINEAR:
            torch.testing.assert_close(int8[name], tensor, rtol=0, atol=0)
    added = {"quantization_format": "int8_convrot", "convrot_format": "comfy_quant_v1"}
    assert (
        safe_open("out/model_int8_convrot.safetensors", "pt").metadata()
        == {"format": "pt", "author": "é"} | added
    )


def test_every_dtype_passes_bit_for_bit():
    specs = [Spec(dtype, dtype, (4,)) for dtype in BITS] + [Spec("layers.0.mlp.weight", "I8", (3,))]
    specs.append(Spec("layers.1.mlp.weight", "BF16", (256, 256)))
    body = bytes(n % 61 for n in range(sum(spec.bytes for spec in specs)))
    Path("model.safetensors").write_bytes(encode_header(specs, {}) + body)
    convert()
    before = dict(deserialize(Path("model.safetensors").read_bytes()))
    bf16, int8 = (dict(deserialize(contents()[f"model_{variant}.safetensors"])) for variant in ALL[:2])
    for spec in specs[:-1]:
        assert int8[spec.name] == before[spec.name]
        cast = spec.dtype in ("F16", "F32", "F64") or spec.dtype.startswith(("F8_E4", "F8_E5"))
        assert bf16[spec.name]["dtype"] == "BF16" if cast else bf16[spec.name] == before[spec.name]


def test_outputs_are_aligned_and_follow_the_umask(source):
    before = os.umask(0o027)
    try:
        convert(variants=ALL)
    finally:
        os.umask(before)
    for name, data in contents().items():
        start = 8 + int.from_bytes(data[:8], "little")
        assert start % 64 == 0 and Path("out", name).stat().st_mode & 0o777 == 0o640
        for entry in json.loads(data[8:start]).values():
            first, last = entry.get("data_offsets", (0, 0))
            assert first % (64 if (last - first) % 64 == 0 else BITS[entry["dtype"]] // 8) == 0


def test_bytes_depend_on_neither_workers_nor_the_other_variants():
    save_file({"layers.0.mlp.weight": torch.randn(1100, 2048)}, "model.safetensors")
    together = {manifest.name: manifest.stats for manifest in convert(variants=ALL, workers=5)}
    for variant in ALL:
        [alone] = convert(variants=variant, workers=1, out="alone")
        assert alone.stats == together[alone.name]
    assert contents() == contents("alone")


def test_shards_keep_a_weight_with_its_scale_and_marker(source):
    convert(variants="int8_convrot", out="one")
    convert(variants="int8_convrot", shard_size="160KB")
    index, whole = (
        json.loads(contents()["model_int8_convrot.safetensors.index.json"]),
        load_file("one/model_int8_convrot.safetensors"),
    )
    where = index["weight_map"]
    assert where.keys() == whole.keys() and len(set(where.values())) > 2
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in whole.values())
    assert all(torch.equal(load_file(f"out/{where[name]}")[name], whole[name]) for name in whole)
    assert all(
        where[f"{n}.weight"] == where[f"{n}.weight_scale"] == where[f"{n}.comfy_quant"] for n in LINEAR
    )


@pytest.mark.parametrize("keys", [{}, {"shard_size": "160KB"}, {"max_error": 0.5}])
@pytest.mark.parametrize("stop", [4, 10])
def test_an_interrupted_run_goes_on_and_ends_the_same(source, monkeypatch, read, keys, stop):
    keys = keys | {"variants": ALL, "workers": 1}
    expected, whole = convert(**keys, out="whole"), sum(read)
    take, taken = _Writer.take, []

    def interrupted(*arguments):
        saved = take(*arguments)
        taken.append(1)
        if len(taken) == stop * len(ALL) + 2:  # between two variants of one weight
            raise KeyboardInterrupt
        return saved

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stream, "CHECKPOINT_SECONDS", 0)
        patch.setattr(_Writer, "take", interrupted)
        convert(**keys)
    assert not contents()
    read.clear()
    assert [manifest.stats for manifest in convert(**keys)] == [manifest.stats for manifest in expected]
    assert contents() == contents("whole") and sum(read) < 0.8 * whole
    assert not Path("out/.prep").exists()


def test_a_later_variant_leaves_the_earlier_untouched(source):
    convert(variants="bf16")
    before = Path("out/model_bf16.safetensors").stat()
    convert(variants=["bf16", "fp8"], exclude="layers.0")
    after = Path("out/model_bf16.safetensors").stat()
    assert (before.st_ino, before.st_mtime_ns) == (after.st_ino, after.st_mtime_ns)
    assert quantised("fp8") == LINEAR[1:]
    with pytest.raises(prep.PrepError, match="exclude was"):
        convert(variants="fp8")


@pytest.mark.parametrize("keys", [{}, {"shard_size": "160KB", "max_error": 0.5}])
def test_a_rerun_reads_nothing_and_mends_a_damaged_file(source, read, keys):
    first, good = convert(**keys), contents()
    read.clear()
    convert(**keys)
    assert not read
    max(Path("out").glob("model_int8*.safetensors")).write_bytes(b"junk")
    assert {m.name: m.stats for m in convert(**keys)} == {m.name: m.stats for m in first}
    assert contents() == good


def test_in_place_the_input_counts_as_done_and_feeds_split(source):
    for folder in "BailingMM2-Ming-Image", "BailingMM2-Ming-Image-Layer":
        Path(folder).mkdir()
        parts = {
            f"{part}.layers.0.mlp.weight": source["layers.0.mlp.weight"].bfloat16()
            for part in ("model", "vision", "own")
        }
        save_file(parts, path := f"{folder}/{folder}_bf16.safetensors")
        before = Path(path).read_bytes()
        assert convert(input=path, out=folder, variants="bf16") == []
        convert(input=path, out=folder)
        assert Path(path).read_bytes() == before
    manifests = prep.run("split", input=".", recipe="ming", tracking="none")
    assert sum(len(manifest.files) for manifest in manifests) == 8
    assert len(load_file("ming_image_shared/vision_encoder_int8_convrot.safetensors")) == 3


def test_a_model_folders_files_come_along_through_links(source):
    Path("folder").mkdir()
    Path("folder/model.safetensors").symlink_to("../model.safetensors")
    Path("folder/config.json").write_text('{"a":  1}')
    Path("folder/tokenizer.json").write_text("{}")
    convert(input="folder", name="tiny", variants="int8")
    convert(input="folder", name="tiny", variants="fp8")
    assert Path("out/config.json").read_text() == '{"a":  1}' and Path("out/tokenizer.json").exists()
    assert sorted(contents()) == ["tiny_fp8.safetensors", "tiny_int8.safetensors"]


def test_like_takes_the_choice_from_another_file(source):
    convert(variants="fp8", exclude=["layers.1", "layers.2"], out="theirs")
    convert(like="theirs/model_fp8.safetensors")
    assert quantised() == [LINEAR[0], LINEAR[3]]


def test_max_error_leaves_the_worst_layers_and_the_report_lists_them(source):
    source["layers.2.mlp.weight"][:, 0] = 100
    save_file(source, "model.safetensors")
    bars, worst, *_ = report.sections(convert(variants="int8", out="all")[0])
    assert [f"layers.{label}" for label in bars.labels] == LINEAR and worst.rows[0][0] == "layers.2.mlp"
    convert(variants=["int8", "int8_convrot"], max_error=0.01)
    assert quantised("int8") == [LINEAR[0], LINEAR[1], LINEAR[3]] and quantised() == LINEAR
    assert torch.equal(
        load_file("out/model_int8.safetensors")["layers.2.mlp.weight"], source["layers.2.mlp.weight"]
    )


def test_a_dry_run_gives_each_layers_reason(source, cli):
    save_file(source | {"layers.9.odd.weight": torch.ones(256, 257)}, "model.safetensors")
    done = cli(
        "task=convert", "input=model.safetensors", "variants=[bf16,int8_convrot]", "out=out", "dry_run=true"
    )
    for line in "quantise layers.0.mlp: a linear", "embed_tokens: an embedding", "odd: no group size":
        assert line in done.stdout + done.stderr
    assert not Path("out").exists()


@pytest.mark.parametrize("keys", [{"exclude": "mlp"}, {"max_error": 1e-6}, {"like": "model.safetensors"}])
def test_a_variant_that_would_quantise_nothing_is_an_error(source, keys):
    with pytest.raises(prep.PrepError, match="int8_convrot would quantise nothing"):
        convert(**keys)
    assert not contents()


@pytest.mark.parametrize("variant", ALL[1:])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_nan_or_infinity_in_a_weight_to_quantise_is_named(source, variant, value):
    source["layers.3.mlp.weight"][-1, 5] = value
    save_file(source, "model.safetensors")
    with pytest.raises(prep.PrepError, match=r"layers\.3\.mlp\.weight holds NaN or infinity"):
        convert(variants=variant)
    assert not any(path.stat().st_size > 1000 for path in Path("out").rglob("*") if path.is_file())
    convert(variants=variant, exclude="layers.3.mlp.weight")
    assert quantised(variant) == LINEAR[:3]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "LFS"),
        (b"<!DOCTYPE html><html><body>Not found</body></html>", "HTML"),
        (b"\x80\x02}q\x00(X\x01\x00\x00\x00aq\x01K\x01u.", "pickle"),
    ],
)
def test_a_bad_input_is_named_before_anything_is_written(source, content, said):
    path = Path("model.safetensors")
    path.write_bytes(content or path.read_bytes()[:-9])
    with pytest.raises(prep.PrepError, match=said):
        convert()
    assert not Path("out").exists()


def test_any_shard_names_the_whole_set_and_a_missing_one_is_named(source):
    convert(variants="bf16", shard_size="160KB", out="set")
    shards = sorted(Path("set").glob("*.safetensors"))
    convert(input=shards[1], variants="int8")
    assert quantised("int8") == LINEAR
    shutil.move(shards[0], "elsewhere")
    with pytest.raises(prep.PrepError, match=f"missing: {shards[0].name}"):
        convert(input=shards[1], variants="fp8")
