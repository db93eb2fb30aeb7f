"""average's methods of merging, beside mergekit, in CPU time."""

import functools
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.measure import Bench, Row
from prep.checkpoints.architectures import decoder_shapes
from prep.checkpoints.header import Spec, encode_header

_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "tie_word_embeddings": False,
}
_NAMES = "base", "a", "b"


def _models(scale: float, folder: Path) -> None:
    """Write a random Llama of about 1 GB in bf16, and two fine-tunes of it."""
    config = _CONFIG | {"num_hidden_layers": max(1, round(26 * scale))}
    known = decoder_shapes(config)
    assert known
    specs = [Spec(name, "BF16", shape) for name, shape in known[0].items()]
    base = 0.02 * np.random.default_rng(0).standard_normal(max(each.size for each in specs), np.float32)
    for seed, name in enumerate(_NAMES):
        values = base + 0.001 * seed * np.random.default_rng(seed).standard_normal(len(base), np.float32)
        bits = (values.view(np.uint32) >> 16).astype("<u2")
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
        with open(folder / name / "model.safetensors", "wb") as file:
            file.writelines(
                [encode_header(specs, {"format": "pt"}), *(bits[: each.size].data for each in specs)]
            )


def rows(bench: Bench) -> Iterator[Row]:
    folder = bench.built("merges", functools.partial(_models, bench.scale))
    base, *tuned = (str(folder / name) for name in _NAMES)
    size = Path(base, "model.safetensors").stat().st_size
    for method in "task_arithmetic", "slerp", "ties", "dare_ties":
        density = {"density": 0.5} if method.endswith("ties") else {}
        config = {
            "merge_method": method,
            "dtype": "bfloat16",
            "base_model": tuned[0] if method == "slerp" else base,
        }
        parameters = {"t": 0.5} if method == "slerp" else {"weight": 0.5} | density
        models = [{"model": each} for each in tuned]
        (recipe := bench.work / "merge.yaml").write_text(
            json.dumps(config | {"models": models, "parameters": parameters})
        )
        keys = [f"method={method}", f"base_model={base}", "weights=0.5,0.5", *["density=0.5"] * len(density)]
        command = bench.prep("task=average", f"input={','.join(tuned)}", *keys)
        bench.once(command)  # compiles its loops
        options = "--no-copy-tokenizer", "--no-write-model-card"
        ours, theirs = bench.best(
            command, [sys.executable, "-m", "mergekit.scripts.run_yaml", recipe, bench.out, *options]
        )
        case = f"{method} of two of {size / 1e9:.1f} GB"
        yield Row(
            case,
            f"{ours.cpu_seconds:.1f} s of CPU",
            f"mergekit, {theirs.cpu_seconds:.1f} s",
            theirs.cpu_seconds / ours.cpu_seconds,
            "× the speed",
            at_least=3,
        )
        beside = f"mergekit, {theirs.megabytes:.0f} MB"
        yield Row(f"{case}, memory", f"{ours.megabytes:.0f} MB", beside, ours.megabytes, "MB", at_most=400)
