"""Calibrated variants beside llmcompressor's GPTQ and llama.cpp's importance matrix, scored on other text."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import prep
from benchmarks.measure import Bench, Command, Row, Timing

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m")
LLAMA = Path(__file__).parents[1] / ".peers-llama/bin"
SAMPLES, LENGTH, SCORED = 64, 512, 16


def rows(bench: Bench) -> Iterator[Row]:
    for model in MODELS:
        yield from w4a16_rows(bench, model)
    yield from gguf_rows(bench, MODELS[0])


def w4a16_rows(bench: Bench, model: str) -> Iterator[Row]:
    source, (text, count) = _folder(model), _samples(bench)
    ours = _kept(bench, "ours", _calibrating(bench, source, "variants=w4a16", "group_size=64"))
    theirs = _kept(bench, "theirs", bench.peer("llmcompressor_gptq", source, text, count, LENGTH, bench.out))
    our_kl, their_kl = _divergences(bench, source, "ours/w4a16", "theirs")
    case = f"calibrated w4a16 of {model}, {count} samples"
    yield Row(
        case, f"KL {our_kl:.4f}", f"llmcompressor, {their_kl:.4f}", our_kl / their_kl, "× the KL", at_most=0.9
    )
    shown = [f"{each.cpu_seconds:.0f} s in {each.megabytes:.0f} MB" for each in (ours, theirs)]
    yield Row(f"{case}, CPU time", *shown, theirs.cpu_seconds / ours.cpu_seconds, "× as fast", at_least=2)


def gguf_rows(bench: Bench, model: str) -> Iterator[Row]:
    source, (text, count), work = _folder(model), _samples(bench), bench.work / "calibration"
    _kept(bench, "exact", bench.prep("task=convert", f"input={source}", "variants=gguf_bf16", "name=m"))
    # llama-imatrix gets the same text, which it cuts into chunks by itself.
    tokenizer = Tokenizer.from_file(f"{source}/tokenizer.json")
    texts = next(pq.ParquetFile(text).iter_batches(count, columns=["text"]))["text"].to_pylist()
    (work / "text.txt").write_text(
        "\n".join(tokenizer.decode(tokenizer.encode(each).ids[:LENGTH]) for each in texts)
    )
    exact, matrix = work / "exact/m_gguf_bf16.gguf", work / "imatrix.gguf"
    options = "-f", work / "text.txt", "-c", str(LENGTH), "-t", "1", "--no-ppl", "-o", matrix
    first = bench.once([LLAMA / "llama-imatrix", "-m", exact, *options])
    quantise = [LLAMA / "llama-quantize", "--imatrix", matrix, exact, bench.out / "m.gguf", "Q4_K_M", "1"]
    seconds = first.cpu_seconds + _kept(bench, "theirs", quantise).cpu_seconds
    ours = _kept(bench, "ours", _calibrating(bench, source, "variants=gguf_q4_k_m", "name=m"))
    our_kl, their_kl = _divergences(bench, source, "ours/m_gguf_q4_k_m.gguf", "theirs/m.gguf")
    yield Row(
        f"calibrated Q4_K_M of {model}, {count} samples",
        f"KL {our_kl:.4f}, {ours.cpu_seconds:.0f} s of CPU time",
        f"llama-imatrix and llama-quantize, {their_kl:.4f}, {seconds:.0f} s",
        our_kl / their_kl,
        "× the KL",
        at_most=1,
    )


def _folder(model: str) -> str:
    return snapshot_download(model, allow_patterns=["*.json", "merges.txt", "model.safetensors"])


def _samples(bench: Bench) -> tuple[Path, int]:
    return min(bench.corpus.glob("*.parquet")), max(2, round(SAMPLES * bench.scale))


def _calibrating(bench: Bench, source: str, *keys: str) -> Command:
    text, count = _samples(bench)
    sizes = f"calibration_samples={count}", f"calibration_length={LENGTH}"
    return bench.prep("task=convert", f"input={source}", f"calibration={text}", *sizes, "workers=1", *keys)


def _kept(bench: Bench, name: str, command: Command) -> Timing:
    """Run a command once, since it takes minutes, and keep what it wrote."""
    timing, folder = bench.once(command), bench.work / "calibration" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.parent.mkdir(exist_ok=True)
    bench.out.rename(folder)
    return timing


def _divergences(bench: Bench, source: str, *outputs: str) -> list[float]:
    text, inputs = (
        max(bench.corpus.glob("*.parquet")),
        [bench.work / "calibration" / each for each in outputs],
    )
    keys = {"max_samples": SCORED, "out": bench.out, "tracking": "none", "force": True}
    prep.run("evaluate", input=inputs, reference=source, dataset=text, **keys)
    return [each["kl"] for each in json.loads((bench.out / "evaluation.json").read_text())]
