"""A shuffle of 1B tokens, beside a copy of the same file."""

from collections.abc import Iterator

import prep
from benchmarks import corpus
from benchmarks.measure import Bench, Row


def rows(bench: Bench) -> Iterator[Row]:
    source, count = corpus.parquet(bench), round(1e9 * bench.scale)
    tokens = bench.built(
        "tokens", lambda out: prep.run("tokenize", dataset=source, tokens=count, out=out, tracking="none")
    )
    copy, ours = bench.best(
        bench.copy(tokens / "train.bin"), bench.prep("task=mix", f"inputs={tokens}", "shuffle=true")
    )
    case, beside = f"shuffle of {bench.scale:g}B tokens", f"cp and sync, {copy.seconds:.1f} s"
    yield Row(case, f"{ours.seconds:.1f} s", beside, ours.seconds / copy.seconds, "× the time", at_most=5)
    yield Row(f"{case}, memory", f"{ours.megabytes:.0f} MB", "", ours.megabytes, "MB", at_most=1000)
