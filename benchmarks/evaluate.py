"""What one more model costs `evaluate`, beside llama-perplexity on the same file and as many tokens."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq

import prep
from benchmarks.measure import Bench, Row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PERPLEXITY = Path(__file__).parents[1] / ".peers-llama/bin/llama-perplexity"
SAMPLES, LENGTH = 32, 512


def _inputs(corpus: Path, count: int, folder: Path) -> None:
    """Write the models, and texts that each fill a sample."""
    prep.run("convert", input=MODEL, variants="gguf_bf16,gguf_q4_k_m", name="m", out=folder, tracking="none")
    texts = pq.read_table(max(corpus.glob("*.parquet")), columns=["text"])["text"][: 40 * count].to_pylist()
    long = [text for text in texts if len(text) > 8 * LENGTH][:count]
    (folder / "lines.txt").write_text("".join(" ".join(text.split()) + "\n" for text in long))


def rows(bench: Bench) -> Iterator[Row]:
    count = max(2, round(SAMPLES * bench.scale))
    folder = bench.built("evaluate", lambda folder: _inputs(bench.corpus, count, folder))
    exact, small, text = folder / "m_gguf_bf16.gguf", folder / "m_gguf_q4_k_m.gguf", folder / "lines.txt"
    keys = "task=evaluate", f"dataset.path={text}", "dataset.document=line", "device=cpu", "workers=1"
    theirs = [PERPLEXITY, "-c", str(LENGTH), "-t", "1", "--kl-divergence-base", bench.work / "logits"]
    alone, both, their_first, their_second = bench.best(
        bench.prep(*keys, f"input={MODEL}"),
        bench.prep(*keys, f"input=[{MODEL},{small}]"),
        [*theirs, "-m", exact, "-f", text, "--chunks", str(count)],
        [*theirs, "-m", small, "--kl-divergence"],
    )
    (bench.work / "logits").unlink()
    ours, whole = both.cpu_seconds - alone.cpu_seconds, their_first.cpu_seconds + their_second.cpu_seconds
    yield Row(
        f"evaluate, one more model: SmolLM2-135M in Q4_K_M, {count} samples of {LENGTH} tokens, CPU time",
        f"{ours:.1f} s",
        f"llama-perplexity, which scores half of them, {their_second.cpu_seconds:.1f} s",
        their_second.cpu_seconds / ours,
        "× as fast",
        at_least=2,
    )
    yield Row(
        "the same with the reference and the start",
        f"{both.cpu_seconds:.1f} s, {both.megabytes:.0f} MB",
        f"its two runs, {whole:.1f} s",
        whole / both.cpu_seconds,
        "× as fast",
    )
