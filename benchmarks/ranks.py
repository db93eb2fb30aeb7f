"""Two ranks of one core each, beside one such rank."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import replace

from benchmarks import corpus
from benchmarks.measure import Bench, Command, Row


def rows(bench: Bench) -> Iterator[Row]:
    yield from two_ranks(bench, "tokenize", f"dataset.path={corpus.parquet(bench)}")


def two_ranks(bench: Bench, task: str, *keys: str) -> Iterator[Row]:
    job = [f"task={task}", *keys, "workers=1"]
    cores = sorted(os.sched_getaffinity(0))

    def ranks(world: int) -> Command:
        started = (
            f"taskset -c {cores[rank]} {shlex.join(map(str, bench.prep(*job)))} "
            f"layout.rank={rank} layout.world_size={world} &"
            for rank in range(world)
        )
        return ["sh", "-c", f"{' '.join(started)} wait; ls {shlex.quote(str(bench.out))}/*.prep.json"]

    # Two cores of a virtual machine seldom do twice the work of one. Two separate jobs show what they can do.
    apart = (
        f"taskset -c {core} {shlex.join(map(str, replace(bench, work=bench.out / str(core)).prep(*job)))} &"
        for core in cores[:2]
    )
    one, two, both = bench.best(ranks(1), ranks(2), ["sh", "-c", f"{' '.join(apart)} wait"])
    ours, beside = f"{two.seconds:.1f} s", f"one such rank, {one.seconds:.1f} s"
    yield Row(
        f"{task}, two ranks of one core each",
        ours,
        beside,
        one.seconds / two.seconds,
        "× as fast",
        at_least=1.8,
    )
    limit = 2 * one.seconds / both.seconds
    yield Row(
        f"{task}, two separate one-core jobs at once", f"{both.seconds:.1f} s", beside, limit, "× the rate"
    )
