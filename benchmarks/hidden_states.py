"""Hidden states for the chats beside the corpus, against the bare forward pass and a loop over single samples."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import prep
from benchmarks.measure import Bench, Row, Timing
from prep.chat.layouts import RowBatch, draft_content, draft_files
from prep.chat.trainers import DATA, STATE
from prep.inference.inputs import SampleDataset

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 9000
"""About 20 seconds of the loop on two cores."""
GPU_ROWS, GPU_ROW_TOKENS = 2000, (200, 1000)
"""1.2M tokens, whose states take 20 GB."""


def chats_file(bench: Bench) -> Path:
    chats = bench.corpus.parent / "chats.jsonl"
    if not chats.exists():
        raise SystemExit(f"{chats} is missing. Put a file of chats there, beside the folder of --corpus.")
    return chats


def _samples(bench: Bench, count: int | str) -> Path:
    keys = {
        "dataset": {"path": str(chats_file(bench))},
        "model": MODEL,
        "max_samples": count,
        "tracking": "none",
    }
    return bench.built(f"samples-{count}", lambda out: prep.run("samples", out=out, **keys))


def thin_model(folder: Path) -> None:
    """Quick enough for every row, and so light that anything kept of a row would show."""
    from transformers import AutoConfig, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=AutoConfig.from_pretrained(MODEL).vocab_size, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)


def _large_model(folder: Path) -> None:
    """Write a random model with the shape of Llama 3.2 1B."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128_256}
    config = LlamaConfig(num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def _random_samples(folder: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    drawn = (rng.integers(0, 128_000, rng.integers(*GPU_ROW_TOKENS)) for _ in range(count))
    batch = RowBatch.of([ids.astype("<u4") for ids in drawn])
    (folder / DATA).write_bytes(b"".join(draft_content([batch])))
    (folder / STATE).write_bytes(draft_files("0" * 64, {})[STATE])


def _beside_bare(case: str, ours: Timing, bare: Timing) -> Row:
    beside = f"the bare batched forward pass, {bare.seconds:.1f} s"
    return Row(
        case, f"{ours.seconds:.1f} s", beside, bare.seconds / ours.seconds, "× the speed", at_least=0.9
    )


def _gpu_rows(bench: Bench, device: str) -> Iterator[Row]:
    from prep.inference.devices import GPU_TOKENS

    count = max(1, round(GPU_ROWS * bench.scale))
    model = bench.built("large-model", _large_model)
    samples = bench.built("random-samples", lambda folder: _random_samples(folder, count))
    bare, ours = bench.best(
        bench.peer("bare_forward", samples, model, device, "bfloat16", GPU_TOKENS),
        bench.prep("task=hidden_states", f"input={samples}", f"model={model}", f"device={device}"),
    )
    yield _beside_bare(
        f"hidden states of {count:,} rows, a random model of 1.2B, bfloat16, {device}", ours, bare
    )
    # A fast GPU makes several GB of states a second, so the disk may be what limits the row above.
    [disk] = bench.best(bench.write(sum(path.stat().st_size for path in bench.out.glob("hs_*"))))
    beside = f"writing and syncing as many bytes, {disk.seconds:.1f} s"
    yield Row("the same", f"{ours.seconds:.1f} s", beside, ours.seconds / disk.seconds, "× the time")


def rows(bench: Bench) -> Iterator[Row]:
    import torch

    from prep.inference.devices import CPU_TOKENS

    if torch.cuda.is_available():
        yield from _gpu_rows(bench, "cuda:0")

    def task(samples: Path, *keys: str):
        return bench.prep("task=hidden_states", f"input={samples}", "dtype=float32", "device=cpu", *keys)

    everything = _samples(bench, "all")
    lengths = SampleDataset([everything / DATA]).lengths
    count = max(1, int(np.searchsorted(lengths.cumsum(), TOKENS * bench.scale)))
    first = _samples(bench, count)
    loop = bench.once(bench.peer("one_sample_at_a_time", first, MODEL, bench.out))
    bare, ours = bench.best(
        bench.peer("bare_forward", first, MODEL, "cpu", "float32", CPU_TOKENS),
        task(first),
    )
    case = (
        f"hidden states of the first {count} rows ({lengths[:count].sum():,} tokens), SmolLM2-135M, float32"
    )
    yield _beside_bare(case, ours, bare)
    yield Row(
        "the same",
        f"{ours.seconds:.1f} s",
        f"one sample at a time, {loop.seconds:.1f} s",
        loop.seconds / ours.seconds,
        "× the speed",
        at_least=1.25,
    )

    thin, tenth = bench.built("thin-model", thin_model), len(lengths) // 10
    few, many = (
        bench.once(task(everything, f"model={thin}", "layers=0", f"max_samples={n}"))
        for n in (tenth, 10 * tenth)
    )
    yield Row(
        f"hidden states of {10 * tenth} rows, a model of one block, memory",
        f"{many.megabytes:.0f} MB",
        f"{tenth} rows, {few.megabytes:.0f} MB",
        many.peak_bytes / few.peak_bytes,
        "× the memory",
        at_most=1.15,
    )
