"""Mixes of 1B tokens and of 30M short documents, beside a copy of the same file."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import prep
from benchmarks import corpus
from benchmarks.measure import Bench, Row
from benchmarks.ranks import two_ranks


def rows(bench: Bench) -> Iterator[Row]:
    yield from _long_documents(bench)
    yield from _short_documents(bench)


def _long_documents(bench: Bench) -> Iterator[Row]:
    source, count = corpus.parquet(bench), round(1e9 * bench.scale)
    tokens = bench.built(
        "tokens", lambda out: prep.run("tokenize", dataset=source, tokens=count, out=out, tracking="none")
    )
    copy, ours = bench.best(
        bench.copy(tokens / "train.bin"), bench.prep("task=mix", f"inputs={tokens}", "shuffle=true")
    )
    case, beside = f"shuffle of {bench.scale:g}B tokens", f"cp and sync, {copy.seconds:.1f} s"
    yield Row(case, f"{ours.seconds:.1f} s", beside, ours.seconds / copy.seconds, "× the time", at_most=5)
    yield Row(f"{case}, memory", f"{ours.megabytes:.0f} MB", "", ours.megabytes, "MB", at_most=500)
    thrice = f"tokens={3 * count}", "repeat=true", "sample=first"
    yield from two_ranks(bench, "mix", f"inputs={tokens}", "shuffle=true", "format=llmc", *thrice)


def _short_documents(bench: Bench) -> Iterator[Row]:
    count = round(30e6 * bench.scale)
    tokens = _short_tokens(bench, count)
    for keys in ["shuffle=true"], ["dedup=true"], ["shuffle=true", "dedup=true"]:
        case, line = f"{' '.join(keys)}, {count / 1e6:g}M short documents", ["task=mix", *keys]
        copy, ours = bench.best(bench.copy(tokens / "train.bin"), bench.prep(*line, f"inputs={tokens}"))
        beside = f"cp and sync, {copy.seconds:.1f} s"
        yield Row(case, f"{ours.seconds:.1f} s", beside, ours.seconds / copy.seconds, "× the time")
        yield Row(f"{case}, memory", f"{ours.megabytes:.0f} MB", "", ours.megabytes, "MB", at_most=500)


def _short_tokens(bench: Bench, count: int) -> Path:
    """Tokenize documents of 3 to 30 random words, of which one in ten repeats another."""

    def build(out: Path) -> None:
        rng, source = np.random.default_rng(0), out / "texts.parquet"
        text = pq.read_table(min(bench.corpus.rglob("*.parquet")), columns=["text"])["text"][:200]
        words = pa.array([word for each in text.to_pylist() for word in each.split() if word.isalpha()])
        with pq.ParquetWriter(source, pa.schema({"text": pa.string()})) as writer:
            for left in range(count, 0, -100_000):
                size = min(left, 100_000)
                offsets = np.append(0, rng.integers(3, 31, size).cumsum())
                lists = pa.ListArray.from_arrays(
                    offsets, words.take(rng.integers(len(words), size=offsets[-1]))
                )
                chosen = np.where(rng.random(size) < 0.1, rng.integers(size, size=size), np.arange(size))
                writer.write_table(pa.table({"text": pc.binary_join(lists, " ").take(chosen)}))
        prep.run("tokenize", dataset=source, val_tokens="100k", out=out, tracking="none")
        source.unlink()

    return bench.built("short", build)
