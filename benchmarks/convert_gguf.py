"""`convert` to GGUF beside `llama-quantize`, which starts from a finished 16-bit file, in CPU time."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.measure import Bench, Row
from benchmarks.tokenizer_files import tokenizer_of
from tests import llama_cpp
from tests.gguf_sources import converted, plain_llama, save_tokenizer

GOALS = {"q4_k_m": 5, "q5_k_m": 5, "q6_k": 5, "q8_0": None, "q4_0": None}


def rows(bench: Bench) -> Iterator[Row]:
    folder = bench.built("convert_gguf", lambda folder: _build(folder, bench.scale))
    quantize = [
        llama_cpp.HOME / "bin/llama-quantize",
        folder / "model_gguf_bf16.gguf",
        bench.out / "theirs.gguf",
    ]

    def convert(model: str, *mixes: str) -> list[str | Path]:
        variants = ",".join(f"gguf_{each}" for each in mixes)
        return [*bench.prep("task=convert", f"input={folder / model}", f"variants=[{variants}]")]

    bench.once(convert("vocabulary", *GOALS))  # which compiles the loops
    for mix, goal in GOALS.items():
        theirs, ours = bench.best([*quantize, mix.upper(), "1"], [*convert("model", mix), "workers=1"])
        case, ratio = f"a random Llama to {mix.upper()}, CPU time", theirs.cpu_seconds / ours.cpu_seconds
        beside = f"llama-quantize, {theirs.cpu_seconds:.1f} s"
        yield Row(case, f"{ours.cpu_seconds:.1f} s", beside, ratio, "× as fast", at_least=goal)
    for model, case in ("model", "the same"), ("vocabulary", "a vocabulary of 250,000"):
        peak = bench.once([*convert(model, "q4_k_m", "q5_k_m", "q6_k"), "workers=64"]).megabytes
        yield Row(
            f"{case}, three variants, 64 workers, memory", f"{peak:.0f} MB", "", peak, "MB", at_most=400
        )
    shutil.rmtree(bench.out)


def _build(folder: Path, scale: float) -> None:
    """At full scale the model has 0.6 billion weights."""
    tokenizer = Tokenizer.from_file(hf_hub_download(llama_cpp.MODEL, "tokenizer.json"))
    save_tokenizer(folder / "model", tokenizer)
    plain_llama(folder / "model", 2048, max(1, round(8 * scale)), tokenizer.get_vocab_size(), inner=5632)
    converted(input=str(folder / "model"), out=str(folder))
    tokenizer = save_tokenizer(folder / "vocabulary", tokenizer_of("Gemma"), eos_token="</s>")
    plain_llama(folder / "vocabulary", 256, 1, tokenizer.get_vocab_size())
