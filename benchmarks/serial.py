"""The parts of tokenize that more cores cannot speed up: the ordered step, and the thread that feeds the hash."""

import hashlib
import shutil
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import prep
from benchmarks import corpus
from benchmarks.measure import Bench, Row
from prep.engine import executor, ranks
from prep.engine.manifest import BlockHash, Hash
from prep.tokens.tokenize import Blocks, Tokenization


def _costs(**keys: Any) -> tuple[float, float, int]:
    """Run a job. Return the CPU time of its ordered thread and of all threads while blocks flow, and its tokens."""
    seconds, consume = [0.0, 0.0], Tokenization._consume

    def timed(self: Tokenization, blocks: Blocks) -> None:
        own, whole = time.thread_time(), time.process_time()
        consume(self, blocks)
        seconds[0] += time.thread_time() - own
        seconds[1] += time.process_time() - whole

    with mock.patch.object(Tokenization, "_consume", timed):
        [made] = prep.run("tokenize", tracking="none", **keys)
    return seconds[0], seconds[1], made.stats["train"]["tokens"]


def consumer_share(task: str, **keys: Any) -> tuple[float, float]:
    """Run two ranks on threads. Return the CPU time of the consumer, and of the whole job."""
    own, consume, start, joined = list[float](), executor.consume, ranks.Team.__init__, threading.Barrier(2)

    def timed(*arguments: Any) -> Any:
        started, outcomes = time.thread_time(), consume(*arguments)
        own.append(time.thread_time() - started)
        return outcomes

    def together(*arguments: Any) -> None:
        start(*arguments)
        joined.wait()

    def run(rank: int) -> None:
        prep.run(task, tracking="none", workers=1, layout={"rank": rank, "world_size": 2}, **keys)

    shutil.rmtree(keys["out"], ignore_errors=True)
    whole = time.process_time()
    with (
        mock.patch.object(executor, "consume", timed),
        mock.patch.object(ranks.Team, "__init__", together),
        ThreadPoolExecutor(2) as pool,
    ):
        list(pool.map(run, range(2)))
    return sum(own), time.process_time() - whole


def _feeding(state: Hash, path: Path) -> float:
    """Return the CPU time that one thread spends on passing a file to a hash, without reading it."""
    seconds = 0.0
    with open(path, "rb") as file:
        while piece := file.read(2 << 20):
            started = time.thread_time()
            state.update(piece)
            seconds += time.thread_time() - started
    return seconds


def rows(bench: Bench) -> Iterator[Row]:
    shutil.rmtree(bench.out, ignore_errors=True)
    source = corpus.first_files(bench, corpus.FILES // 5)
    # Val fills early, as in a long job.
    ordered, whole, tokens = _costs(dataset=source, out=bench.out, val_tokens=100_000)
    with ThreadPoolExecutor(2) as pool:
        plain, blocks = (
            _feeding(each, bench.out / "train.bin") for each in (hashlib.sha256(), BlockHash(pool))
        )
    cases = {
        "the ordered step": ordered,
        "the ordered step and the file's sha256, a thread each": ordered + plain,
        "the ordered step and the serial part of hash=blocks": ordered + blocks,
    }
    beside = f"all threads, {whole:.1f} s"
    for case, seconds in cases.items():
        ours = f"{seconds:.2f} s of CPU for {tokens / 1e6:.0f}M tokens"
        yield Row(f"tokenize, {case}", ours, beside, 100 * seconds / whole, "% of the work", at_most=2)
    tokenized, common = bench.out / "tokens", {"format": "datatrove"}
    for task, keys in {
        "tokenize": {"dataset": source, "val_tokens": 100_000, "out": tokenized},
        "mix": {"inputs": tokenized, "shuffle": True, "dedup": True, "out": bench.out / "mixed"},
    }.items():
        own, whole = consumer_share(task, **common | keys)
        case, beside = f"{task}, the consumer of two ranks", f"both ranks, {whole:.1f} s"
        yield Row(case, f"{own:.2f} s of CPU", beside, 100 * own / whole, "% of the work", at_most=2)
