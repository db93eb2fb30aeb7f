"""`task=evaluate` against the programs that run the variants: llama.cpp, compressed-tensors and comfy-kitchen."""

import json
import math
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from prep.inference.activations import _COMFY, InputRounding
from tests import llama_cpp as llama
from tests.tasks.test_evaluate import by_transformers, convert, evaluate, load, made, save_model  # noqa: F401

pytestmark = pytest.mark.peer


def ids_file(rows):
    lines = (json.dumps({"input_ids": ids, "loss_mask": [1] * len(ids)}) + "\n" for ids in rows)
    Path("ids.jsonl").write_text("".join(lines))
    return Path("ids.jsonl").absolute()


@pytest.mark.parametrize("variant", ["w8a8", "fp8_dynamic", "fp8_block", "w4a16"])
def test_served_variants_score_as_in_transformers_with_compressed_tensors(made, variant):  # noqa: F811
    # Long enough for the layers to go to oneDNN.
    rows = np.random.default_rng(0).integers(0, 256, (2, 512)).tolist()
    convert(made / "model", variant)
    [row] = evaluate(made, f"variants/{variant}", data=ids_file(rows), max_length=512)
    expected = by_transformers(load(made / "model"), load(f"variants/{variant}"), rows)
    assert row["kl"] == pytest.approx(expected["kl"], rel=0.03)
    assert row["perplexity"] == pytest.approx(expected["perplexity"], rel=0.005)


def test_inputs_are_rounded_as_comfy_kitchen_does():
    from comfy_kitchen import tensor

    values = torch.randn(128, 256, generator=torch.manual_seed(0)) ** 3
    int8 = _COMFY["int8_tensorwise"]
    cases = [
        (int8, tensor.TensorWiseINT8Layout, {"per_channel": True}),
        (
            InputRounding(int8.codes, int8.scales, rotation=64),
            tensor.TensorWiseINT8Layout,
            {"per_channel": True, "convrot": True, "convrot_groupsize": 64},
        ),
        (_COMFY["float8_e4m3fn"], tensor.TensorCoreFP8Layout, {"scale": 1.0}),
        (_COMFY["mxfp8"], tensor.TensorCoreMXFP8Layout, {}),
        (_COMFY["nvfp4"], tensor.TensorCoreNVFP4Layout, {}),
    ]
    for rounding, layout, options in cases:
        theirs = layout.dequantize(*layout.quantize(values, **options))
        assert (rounding.apply(values) - theirs).norm() < 0.05 * (values - theirs).norm(), layout


def test_a_file_of_llama_quantize_scores_as_in_llama_perplexity():
    context, chunks = 128, 6
    convert(llama.MODEL, "gguf_bf16", name="m")
    llama.tool("quantize", "variants/m_gguf_bf16.gguf", "q4.gguf", "Q4_K_M", 1)
    Path("a.txt").write_text((Path(__file__).parents[2] / "prep/data/quickstart.txt").read_text() * 4)
    common = "-c", context, "-t", 1, "--kl-divergence-base", "base"
    llama.tool("perplexity", "-m", "variants/m_gguf_bf16.gguf", "-f", "a.txt", "--chunks", chunks, *common)
    command = [llama.HOME / "bin/llama-perplexity", "-m", "q4.gguf", "--kl-divergence", *map(str, common)]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    kl, perplexity, same = (
        float(re.search(rf"{label} *: +([0-9.]+)", said)[1])
        for label in (r"Mean +KLD", r"Mean PPL\(Q\)", "Same top p")
    )
    rows = np.fromfile("base", np.int32, context * chunks, offset=20).reshape(chunks, -1).tolist()
    keys = {"reference": llama.MODEL, "data": ids_file(rows)}
    [whole], [start] = (
        evaluate(Path(), "q4.gguf", max_length=length, out=f"first-{length}", **keys)
        for length in (context, context // 2 + 1)
    )

    def second_half(of):  # which is all that llama-perplexity scores
        return (of(whole) * (context - 1) - of(start) * (context // 2)) / (context // 2 - 1)

    # llama.cpp also rounds activations to 8 bits on a CPU.
    assert second_half(lambda row: row["kl"]) == pytest.approx(kl, rel=0.1)
    assert math.exp(second_half(lambda row: math.log(row["perplexity"]))) == pytest.approx(
        perplexity, rel=0.02
    )
    assert second_half(lambda row: row["same_top_token"]) == pytest.approx(same / 100, abs=0.03)
