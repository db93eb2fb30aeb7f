import hashlib
import threading
from pathlib import Path

import numpy as np
import pytest

from prep.checkpoints.numbers import numpy_type
from prep.ggml.decode import decoder
from prep.ggml.header import TYPES
from prep.inspection import verify
from prep.inspection.format import finite_spans, non_finite
from tests.gguf_made import Raw, write_gguf
from tests.inspection.made import faults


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
