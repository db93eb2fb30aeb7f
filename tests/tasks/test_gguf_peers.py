"""Real files from llama.cpp's tools, tested against its own decoder and to the original weights."""

import re
import subprocess
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest

import prep
from tests.gguf_made import read_f32bin, same_bits

pytestmark = pytest.mark.peer


@pytest.fixture(scope="module")
def llama():
    from tests import llama_cpp

    return llama_cpp


@pytest.fixture(scope="module")
def bf16(llama, tmp_path_factory):
    return llama.write_smollm2(tmp_path_factory.mktemp("smollm2") / "bf16.gguf", blocks=2)


def extracted(path, **keys):
    [manifest] = prep.run("gguf_extract", input=path, out="out", tracking="none", **keys)
    return {entry.info["tensor"]: read_f32bin(Path("out", entry.path)) for entry in manifest.files}


def test_bf16_equals_the_original_weights_after_the_manuals_unpermute(llama, bf16):
    manual = {}
    exec(
        re.search(r"```python\n(.*?)```", (llama.HOME.parent / "docs/checkpoints.md").read_text(), re.S)[1],
        manual,
    )
    names, ours = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), extracted(bf16, tensors="all")
    for original, weight in llama.smollm2_weights().items():
        if name := names.get_name(original, try_suffixes=[".weight"]):
            heads, values = {"attn_q": 9, "attn_k": 3}.get(name.split(".")[-2]), ours.pop(name)
            assert same_bits(manual["unpermute"](values, heads) if heads else values, weight.astype("f4"))
    assert not ours


# The other types need an importance matrix, or longer rows. Random blocks cover them.
@pytest.mark.parametrize(
    "kind", ["Q4_K_M", "Q4_1", "Q2_K", "Q3_K_S", "Q5_K_S", "IQ4_XS", "IQ3_S", "TQ1_0", "TQ2_0", "F16"]
)
def test_quantised_and_split_files_decode_as_in_libggml(llama, bf16, kind):
    whole = kind == "Q4_K_M"
    # Only ffn_down has rows of whole K blocks, and the Q2_K mix would make it Q3_K.
    forced = ["--tensor-type", "ffn_down=q2_k"] if kind == "Q2_K" else []
    llama.tool("quantize", *forced, "--token-embedding-type", "q8_0", bf16, "whole.gguf", kind)
    llama.tool("gguf-split", "--split-max-tensors", 7, "--no-tensor-first-split", "whole.gguf", "m")
    Path("whole.gguf").unlink()
    parts = sorted(Path().glob("m-*.gguf"))
    # The first part has only the vocabulary, on which GGUFReader would spend seconds.
    theirs = [tensor for part in parts[1:] for tensor in gguf.GGUFReader(part).tensors]
    ours = extracted(parts[2], patterns="*" if whole else "blk")
    assert len(ours) == (20 if whole else 18)
    assert kind[:4] in {tensor.tensor_type.name[:4] for tensor in theirs}
    for tensor in (each for each in theirs if each.name in ours):
        assert ours[tensor.name].shape == (np.prod(tensor.shape[1:]), tensor.shape[0])
        assert same_bits(ours[tensor.name], llama.to_float(tensor.tensor_type, tensor.data.tobytes()))


def test_a_scaled_model_that_llama_cpp_runs_like_the_plain_one_gives_the_same_files(llama, bf16, monkeypatch):
    add = gguf.GGUFWriter.add_tensor

    def scaled(writer, name, values, **options):
        if "ffn_down" in name or "attn_v" in name:
            values = (values.view(ml_dtypes.bfloat16) * ml_dtypes.bfloat16(4)).view(np.uint8)
            add(writer, name.replace(".weight", ".scale"), np.array([0.25], np.float32))
        add(writer, name, values, **options)

    def perplexity(model):
        command = [llama.HOME / "bin/llama-perplexity", "-m", model, "-f", "a.txt", "-c", "32", "-t", "1"]
        said = subprocess.run(command, capture_output=True, text=True, check=True)
        return re.search(r"PPL = (\S+)", said.stdout + said.stderr)[1]

    monkeypatch.setattr(gguf.GGUFWriter, "add_tensor", scaled)
    llama.write_smollm2("scaled.gguf", blocks=2)
    Path("a.txt").write_text("The tide comes in twice a day, and the boats go out with it. " * 5)
    assert perplexity("scaled.gguf") == perplexity(bf16)
    plain, ours = (extracted(path, patterns="blk.*.weight", force=True) for path in (bf16, "scaled.gguf"))
    assert len(plain) == 18 and all(same_bits(ours[name], values) for name, values in plain.items())
