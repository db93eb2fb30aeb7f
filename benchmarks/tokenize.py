"""`task=tokenize` on local files, beside a plain loop and bare gigatoken."""

import base64
import os
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import hf_hub_download
from tiktoken.load import data_gym_to_mergeable_bpe_ranks

from benchmarks import corpus
from benchmarks.measure import Bench, Row, Timing


def rank_file(bench: Bench) -> Path:
    """GPT-2 for the peers, whose own download may be out of reach."""

    def build(folder: Path) -> None:
        files = (hf_hub_download("openai-community/gpt2", name) for name in ("merges.txt", "vocab.json"))
        ranks = data_gym_to_mergeable_bpe_ranks(*files).items()
        (folder / "ranks").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), r) for t, r in ranks))

    return bench.built("gpt2", build) / "ranks"


def tokens_written(bench: Bench) -> int:
    return sum(path.stat().st_size for path in bench.out.glob("*.bin")) // 2


def speed(tokens: int, timing: Timing) -> str:
    return f"{tokens / timing.seconds / 1e6:.3g}M tokens/s"


def rows(bench: Bench) -> Iterator[Row]:
    def tokenize(folder: Path, *keys: str) -> list[str | Path]:
        return [*bench.prep("task=tokenize", f"dataset.path={folder}", *keys)]

    whole, ranks = corpus.parquet(bench), rank_file(bench)
    bare, ours = bench.best(bench.peer("bare_gigatoken", whole, ranks, bench.out), tokenize(whole))
    tokens, case = tokens_written(bench), f"tokenize, {4 * bench.scale:g} GB of parquet"
    beside = f"bare gigatoken, {speed(tokens, bare)}"
    yield Row(case, speed(tokens, ours), beside, bare.seconds / ours.seconds, "× as fast", at_least=1)

    beside = f"bare gigatoken, {bare.cpu_seconds:.1f} CPU s"
    ratio = bare.cpu_seconds / ours.cpu_seconds
    yield Row(case, f"{ours.cpu_seconds:.1f} CPU s", beside, ratio, "× as fast in CPU time", at_least=1)

    checked, unchecked = bench.best(tokenize(whole), tokenize(whole, "val_tokens=0"))
    added, beside = (
        checked.cpu_seconds / unchecked.cpu_seconds - 1,
        f"val_tokens=0, {unchecked.cpu_seconds:.1f} s",
    )
    ours_cpu = f"{checked.cpu_seconds:.1f} s of CPU"
    yield Row(
        "tokenize, keeping val's copies out of train", ours_cpu, beside, 100 * added, "% more", at_most=5
    )

    loop = bench.once(bench.peer("plain_loop", corpus.first_files(bench, 1), ranks, bench.out))
    looped = tokens_written(bench)
    ratio = (tokens / ours.seconds) / (looped / loop.seconds)
    beside = f"plain loop on one of the files, {speed(looped, loop)}"
    yield Row(case, speed(tokens, ours), beside, ratio, "× as fast", at_least=20)

    small = bench.once(tokenize(corpus.first_files(bench, corpus.FILES // 10), "workers=2"))
    large = ours if len(os.sched_getaffinity(0)) == 2 else bench.once(tokenize(whole, "workers=2"))
    beside = f"{small.megabytes:.0f} MB on a tenth of the input"
    yield Row(
        "tokenize, memory on two workers",
        f"{large.megabytes:.0f} MB",
        beside,
        large.megabytes,
        "MB",
        at_most=1000,
    )

    lines = bench.once(
        tokenize(corpus.numbered_lines(bench, count := round(30e6 * bench.scale)), "workers=2")
    )
    case = f"tokenize, {count:,} numbered lines on two workers"
    yield Row(case, f"{lines.cpu_seconds:.0f} CPU s", "", lines.megabytes, "MB", at_most=500)

    for name, folder in {
        "one parquet file": corpus.parquet(bench, 7e8, files=1),
        "16 JSONL files": corpus.jsonl(bench, 16, gzipped=False),
        "one JSONL file": corpus.jsonl(bench, 1, gzipped=False),
        "16 gzipped JSONL files": corpus.jsonl(bench, 16, gzipped=True),
        "one gzipped JSONL file": corpus.jsonl(bench, 1, gzipped=True),
    }.items():
        timing = bench.once(tokenize(folder))
        cores = f"{len(os.sched_getaffinity(0))} cores"
        busy = timing.cpu_seconds / timing.seconds
        yield Row(f"tokenize, {name}", speed(tokens_written(bench), timing), cores, busy, "cores busy")
