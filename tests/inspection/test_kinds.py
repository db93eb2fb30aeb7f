"""Which kind a file is taken for."""

import io
from pathlib import Path

import numpy as np
import pytest

from prep.inspection.format import FoundFile
from prep.inspection.formats import FORMATS, format_of
from prep.tasks.inspect import inspection_of
from prep.tokens.formats import FORMATS as TOKEN_FORMATS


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
