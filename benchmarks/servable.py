"""Each compressed-tensors variant beside llmcompressor's model_free_ptq, which does not search for scales either."""

import json
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

from benchmarks.measure import Bench, Row
from prep.checkpoints.architectures import decoder_shapes
from prep.checkpoints.header import Spec, encode_header
from prep.quant.variants import VARIANTS

WIDTH, INNER = 2048, 8192
_BLOCK_BYTES = 2 * WIDTH * (4 * WIDTH + 3 * INNER)


def rows(bench: Bench) -> Iterator[Row]:
    blocks = max(1, round(2e9 * bench.scale / _BLOCK_BYTES + 0.49))
    source = bench.built("llama", lambda folder: _write_llama(folder, blocks))
    [imports] = bench.best(bench.peer("llmcompressor_ptq"))
    for name in (name for name, variant in VARIANTS.items() if variant.is_served):
        ours, theirs = bench.best(
            bench.prep("task=convert", f"input={source}", f"variants={name}", "scale_search=false"),
            bench.peer("llmcompressor_ptq", source, bench.out, name.upper()),
        )
        case, shown = f"{name} of {blocks * _BLOCK_BYTES / 1e9:.2g} GB", f"{ours.seconds:.1f} s"
        beside = f"llmcompressor, {theirs.seconds:.1f} s in {theirs.megabytes:.0f} MB"
        yield Row(case, shown, beside, theirs.seconds / ours.seconds, "× as fast", at_least=6)
        bare = theirs.seconds - imports.seconds
        yield Row(
            case, shown, f"without its imports, {bare:.1f} s", bare / ours.seconds, "× as fast", at_least=3
        )
        yield Row(f"{case}, memory", f"{ours.megabytes:.0f} MB", "", ours.megabytes, "MB", at_most=400)


def _write_llama(folder: Path, blocks: int) -> None:
    """Write a Llama. Its weights repeat the same random values, from which neither tool can gain."""
    values = np.random.default_rng(0).standard_normal(WIDTH * INNER, np.float32) / 50
    data = values.astype(ml_dtypes.bfloat16).tobytes()
    config = {"model_type": "llama", "dtype": "bfloat16", "vocab_size": 256, "num_attention_heads": 16}
    config |= {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": blocks}
    known = decoder_shapes(config)
    assert known
    specs = [Spec(name, "BF16", shape) for name, shape in known[0].items()]
    with open(folder / "model.safetensors", "wb") as file:
        file.write(encode_header(specs, {"format": "pt"}))
        file.writelines(data[: spec.bytes] for spec in specs)
    (folder / "config.json").write_text(json.dumps(config))
