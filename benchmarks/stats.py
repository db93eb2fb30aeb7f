"""`task=stats` beside `tokenize`, in CPU time, and how near the estimate of a dry run comes."""

import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks import corpus
from benchmarks.measure import Bench, Row
from prep.core.quantities import parse_count


def rows(bench: Bench) -> Iterator[Row]:
    def with_groups(folder: Path) -> None:
        for path in plain.iterdir():
            table = pq.read_table(path)
            groups = np.random.default_rng(0).integers(100, size=len(table)).astype(str)
            pq.write_table(
                table.append_column("site", [groups]), folder / path.name, 1000, use_dictionary=False
            )

    plain = corpus.parquet(bench, 2e9, files=8)
    source = f"dataset.path={bench.built('with-groups', with_groups)}"
    theirs, ours = bench.best(
        bench.prep("task=tokenize", source), bench.prep("task=stats", source, "by=site")
    )
    yield Row(
        f"stats by 100 groups, {2 * bench.scale:g} GB of parquet",
        f"{ours.cpu_seconds:.1f} CPU s, {ours.megabytes:.0f} MB",
        f"tokenize, {theirs.cpu_seconds:.1f} CPU s",
        theirs.cpu_seconds / ours.cpu_seconds,
        "× as fast",
        at_least=1,
    )
    tokens = sum(
        each["tokens"] + each["documents"] for each in json.loads((bench.out / "stats.json").read_text())
    )
    said = subprocess.check_output(bench.prep("task=tokenize", source, "dry_run=true"), text=True)
    estimate = parse_count(re.search(r"tokens about (\S+)", said)[1])
    error = 100 * abs(estimate / tokens - 1)
    yield Row("tokenize's dry run on the same", f"{estimate:,} tokens", f"{tokens:,} counted", error, "% off")
