"""`task=tokenize` on parquet behind a slow loopback server, beside the same files on disk."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import corpus
from benchmarks.measure import Bench, Row
from benchmarks.tokenize import speed, tokens_written


def rows(bench: Bench) -> Iterator[Row]:
    folder = corpus.parquet(bench)
    command = [sys.executable, Path(__file__).parent.parent / "tests" / "servers.py", folder, "0.05"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        url = server.stdout.readline().strip()
        urls = ",".join(f"{url}/part-{number}.parquet" for number in range(corpus.FILES))
        local, remote = bench.best(
            bench.prep("task=tokenize", f"dataset.path={folder}"),
            bench.prep("task=tokenize", f"dataset.path=[{urls}]"),
        )
    tokens = tokens_written(bench)
    yield Row(
        "tokenize, parquet over loopback HTTP with 50 ms a request",
        speed(tokens, remote),
        f"local files, {speed(tokens, local)}",
        local.seconds / remote.seconds,
        "× as fast",
        at_least=0.7,
    )
