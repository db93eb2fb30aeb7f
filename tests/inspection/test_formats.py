"""Which format a file is taken for, how values are checked, and a format that a plugin brings."""

import hashlib
import io
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from prep.checkpoints.numbers import numpy_type
from prep.ggml.decode import decoder
from prep.ggml.header import TYPES
from prep.inspection import verify
from prep.inspection.format import FoundFile, finite_spans, non_finite
from prep.inspection.formats import FORMATS, format_of
from prep.tasks.inspect import inspection_of
from prep.tokens.formats import FORMATS as TOKEN_FORMATS
from tests.conftest import ROOT
from tests.gguf_made import Raw, write_gguf
from tests.inspection.made import faults


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "in_a_folder", "when_named"),
    [
        ("train.bin", b"\x80\x02\x07\0", "nanogpt", "nanogpt"),  # the id 640 starts like a pickle
        ("ids.bin", b"\1\0", None, "nanogpt"),
        ("train.bin", b"PK\x03\x04", "torch", "torch"),
        ("train.bin", b"\x80\x02\x8a\x0a", "torch", "torch"),
        ("notes.zip", b"PK\x03\x04", None, None),
        ("pytorch_model.bin.index.json", b"", "torch", "torch"),
        ("__0_0.distcp", b"PK\x03\x04", "dcp", "dcp"),
        ("a.bin", (20240520).to_bytes(4, "little"), "llmc", "llmc"),
        ("a_text_document.bin", b"", "megatron", "megatron"),
        ("val.npy", npy(np.uint16([1])), "npy", "npy"),
        ("ids.npy", npy(np.uint16([1])), "array", "npy"),
        ("val.npy", npy(np.float32([1])), "array", "array"),
        ("part-0-00000.npy", b"\1\0", "olmo", "olmo"),
        ("sha256-0a1b", b"GGUF", None, "gguf"),
        ("hs_0.safetensors", b"", "safetensors", "safetensors"),
        ("model.safetensors.index.json", b"", "index", "index"),
    ],
)
def test_a_file_is_recognised_by_its_name_and_first_bytes(name, content, in_a_folder, when_named):
    (path := Path(name)).write_bytes(content)
    kinds = [format_of(FoundFile(path, named=named), inspection_of) for named in (False, True)]
    assert [kind and kind.name for kind in kinds] == [in_a_folder, when_named]


def test_every_token_format_is_a_kind():
    assert set(TOKEN_FORMATS) <= set(FORMATS)


@pytest.mark.parametrize(
    "dtype", ["F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0", "F16", "BF16", "F32", "F64"]
)
def test_counting_by_bits_agrees_with_numpy(dtype):
    kind = np.dtype(numpy_type(dtype))
    top = min(16, 8 * kind.itemsize)
    codes = (np.arange(1 << top, dtype=np.uint64) << np.uint64(8 * kind.itemsize - top)).astype(
        f"u{kind.itemsize}"
    )
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(codes.view(kind).astype(np.float64))
    assert non_finite(codes[finite].data, dtype) == 0
    assert all(non_finite(np.array([0, code], codes.dtype).data, dtype) == 1 for code in codes[~finite])


@pytest.mark.parametrize("type_id", [n for n, kind in TYPES.items() if kind.block_values > 1])
def test_a_quantised_tensor_is_reported_only_if_it_decodes_to_non_finite_values(type_id):
    kind = TYPES[type_id]
    blocks = np.random.default_rng(0).integers(0, 256, (600, kind.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        good = np.isfinite(decoder(type_id)(blocks.tobytes()).reshape(600, -1)).all(axis=1)
    parts = {"good": blocks[good]} | {f"bad{n}": block[None] for n, block in enumerate(blocks[~good])}
    write_gguf(
        "m.gguf", {n: Raw((kind.block_values, len(b)), type_id, b.tobytes()) for n, b in parts.items()}
    )
    assert [fault.split()[1] for fault in faults("m.gguf")] == list(parts)[1:]


@pytest.mark.parametrize("overlap", [False, True])
def test_one_pass_hashes_gaps_and_unaligned_spans(monkeypatch, overlap):
    monkeypatch.setattr(verify, "BATCH_BYTES", 50)
    data = b"abc" + np.tile(np.float32([1, np.nan, 2]), 300).tobytes() + b"\xff" * 77
    Path("file").write_bytes(data)
    spans, read = finite_spans("x", "F32", 3, 3600), []
    digest = verify.Scanner(read.append, threading.Event(), overlap).scan(Path("file"), len(data), spans, "")
    assert (digest, spans[0].bad, sum(read)) == (hashlib.sha256(data).hexdigest(), 300, len(data))


PLUGIN = """
from dataclasses import dataclass

from prep.api import *


@dataclass(frozen=True)
class Settings:
    text: str = key("123", text, "What to write.")


def plan(settings, job):
    def write(stage, name):
        file = stage.create(name)
        file.write(b"D:" + settings.text.encode())
        stage.keep(file, {"digits": 3})

    units = [Unit("a", "a.digits", ["a.digits"])]
    return Plan([Target("digits", settings, [], ["a.digits"])], phases=[lambda stages: Map(lambda: units, write)])


def check(file):
    if (count := file.path.stat().st_size - 2) != file.info["digits"]:
        yield f"it has {count} digits"
    yield Span(2, count, 1, lambda data: sum(byte not in b"0123456789" for byte in data), "{} are not digits".format)


DIGITS = Format(
    "digits", lambda file: file.has_suffix(".digits"), check, lambda file: {"head": file.path.read_bytes()[:3].decode()}
)
inspection = Inspection([DIGITS], rebuild_keys=lambda manifest, keys: keys | {"text": "456"})
TASK = Task("digits", "Write digits.", "", Settings, lambda settings: "digits", plan, inspection=inspection)
"""


@pytest.mark.parametrize("out", ["out", "memory://plugin/out"])
def test_a_plugin_brings_a_format_and_its_keys_for_a_rebuild(out):
    Path("digits.py").write_text(PLUGIN)
    script = f"""
import json, prep
prep.run("digits:TASK", text="12x45", out={out!r}, tracking="none")
from tests.inspection.made import described, faults
print(json.dumps([described({out!r} + "/a.digits"), faults({out!r})]))
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    found, wrong = json.loads(done.stdout.splitlines()[-1])
    assert (found["kind"], found["head"], found["artifact"]["task"]) == ("digits", "D:1", "digits")
    assert " text=456 " in found["artifact"]["rebuild"]
    assert wrong == ["a.digits: it has 5 digits", "a.digits: 1 are not digits"]
