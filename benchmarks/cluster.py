"""Ray with two one-core nodes and MinIO, beside one machine on the same store and datatrove's Ray executor.

It needs a network namespace that has only loopback, so it starts itself in one.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import clean, convert, corpus, sft
from benchmarks.hidden_states import MODEL
from benchmarks.measure import Bench, Row
from tests.cluster.local import ISOLATED, LocalCluster, Tree, ended

GPT2 = "openai-community/gpt2"
TASKS = ["tokenize", "mix", "clean", "sft", "convert", "convert:shards"]


@dataclass(frozen=True)
class Cost:
    seconds: float
    driver: float
    """CPU seconds, like the next two."""
    nodes: float
    store: float
    requests: int


def rows(bench: Bench) -> Iterator[Row]:
    from huggingface_hub import snapshot_download

    for name in MODEL, GPT2:
        snapshot_download(name, allow_patterns=["*.json", "merges.txt"])
    chosen = os.environ.get("CLUSTER_TASKS", ",".join(TASKS))
    command = [*ISOLATED, sys.executable, "-m", __name__, *map(str, astuple(bench)), chosen]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as inside:
        yield from (Row(*json.loads(line)) for line in inside.stdout or ())
    if inside.returncode:
        raise SystemExit("The cluster's benchmark failed.")


def _keys(bench: Bench, task: str, cluster: LocalCluster, url: str) -> str:
    """Upload a job's input, and return its keys. `mix` reads what `tokenize` wrote."""
    if task == "mix":
        return f"task=mix inputs={url}/tokenize-single shuffle=true format=llmc"
    if task == "tokenize":
        folder, keys = corpus.parquet(bench, files=max(2, round(10 * bench.scale))), "dataset={} format=llmc"
    elif task == "clean":
        folder, keys = clean._corpus(bench, max(1, round(400 * bench.scale))), "dataset={} dedup=near"
    elif task == "sft":
        chats = round(3 * sft.CHATS * bench.scale)
        folder = bench.built(f"sft-{chats}", lambda folder: sft._write_chats(bench, folder, chats))
        keys = f"dataset={{}} model={MODEL} max_length={sft.MAX_LENGTH} pack=true"
    else:
        layers = max(2, round(4e9 * bench.scale / convert.LAYER_BYTES))
        folder = convert._source(bench, "large", [convert.WIDTH] * layers).parent
        keys = "input={}/model.safetensors variants=int8_convrot" + " shard_size=128MB" * (":" in task)
    if not cluster.names(place := f"{url}/{(name := task.partition(':')[0])}"):
        cluster.upload(folder, place)
    return f"task={name} {keys.format(place)}"


def _costs(bench: Bench, task: str, cluster: LocalCluster, url: str) -> list[Cost]:
    """Run a job on one machine, and then on Ray."""
    line = f"{_keys(bench, task, cluster, url)} out={url}/{task.replace(':', '-')}"
    return [
        _cost(cluster, partial(cluster.start, f"{line}-{each} layout={each}")) for each in ("single", "ray")
    ]


def _rows(bench: Bench, cluster: LocalCluster, chosen: list[str]) -> Iterator[Row]:
    url, small_url, tiny = cluster.bucket(), cluster.bucket(), replace(bench, scale=bench.scale / 100)
    for task in chosen:
        cluster.run(
            f"{_keys(tiny, task, cluster, small_url)} out={small_url}/compiles-{task.replace(':', '-')}"
        )
        (one_start, start), (one, ray) = (
            _costs(tiny, task, cluster, small_url),
            _costs(bench, task, cluster, url),
        )
        case, ours = f"{task} on Ray, {ray.seconds:.0f} s", ray.driver + ray.nodes
        beside = f"one machine, {one.driver:.1f} CPU s in {one.seconds:.0f} s"
        yield Row(case, f"{ours:.1f} CPU s", beside, ours / one.driver, "× the CPU", at_most=1.3)
        more, theirs = ours - start.driver - start.nodes, one.driver - one_start.driver
        yield Row(
            "less a job of a hundredth",
            f"{more:.1f} CPU s",
            f"{theirs:.1f} CPU s",
            more / theirs,
            "×",
            at_most=1.3,
        )
        own = ray.driver - start.driver
        yield Row(
            "of that, the driver",
            f"{own:.2f} CPU s",
            f"{ray.driver:.1f} in all",
            100 * own / more,
            "%",
            at_most=2,
        )
        sizes = [
            cluster.size(f"{url}/{each}") / 1e9
            for each in (task.partition(":")[0], f"{task.replace(':', '-')}-ray")
        ]
        case = "requests for {:.2f} GB in and {:.2f} GB out".format(*sizes)
        yield Row(case, f"{ray.requests:,}", f"{one.requests:,}", ray.requests / one.requests, "×")
        if task in ("tokenize", "clean"):
            sample = (
                corpus.parquet(replace(bench, scale=1), 8e7, 1)
                if task == "tokenize"
                else clean._corpus(bench, 12)
            )
            yield _beside_datatrove(bench, cluster, task, sizes[0], sample, ray)


def _beside_datatrove(
    bench: Bench, cluster: LocalCluster, task: str, gigabytes: float, sample: Path, ours: Cost
) -> Row:
    """datatrove gets a part of the input, and a tiny one. Only the difference between the two is scaled up."""
    import pyarrow.parquet as pq

    table, seconds = pq.read_table(sample), []
    for count in 2, len(table):
        url, folder = cluster.bucket(), bench.work / "halves"
        folder.mkdir(exist_ok=True)
        for half in range(2):
            pq.write_table(table.slice(half * count // 2, count // 2), folder / f"{half}.parquet", 1000)
        cluster.upload(folder, f"{url}/in")
        command = bench.peer("datatrove_ray", task, f"{url}/in", f"{url}/out", GPT2)
        options = {
            "env": cluster.environment,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "text": True,
        }
        seconds.append(_cost(cluster, partial(Tree, command, cwd=cluster.private, **options)).seconds)
    share = sum(each.stat().st_size for each in sample.iterdir()) / 1e9 / gigabytes
    theirs = seconds[0] + (seconds[1] - seconds[0]) / share
    beside = (
        f"datatrove on Ray, {theirs:.0f} s (scaled from {seconds[1]:.0f} s, less {seconds[0]:.0f} s to start)"
    )
    case = f"{task} of {gigabytes:.1f} GB on Ray"
    return Row(case, f"{ours.seconds:.0f} s", beside, theirs / ours.seconds, "× as fast", at_least=20)


def _cost(cluster: LocalCluster, start) -> Cost:
    """Run a driver. The nodes' time is that of all their processes, Ray's own and the head's included."""
    spent: dict[object, float] = {}

    def look() -> float:
        # Ray does not wait for its workers, so their time is read while they live.
        for each in (each for node in [cluster.head, *cluster.nodes.values()] for each in node.members()):
            spent[each] = max(spent.get(each, 0), Tree.own_seconds(each))
        return sum(spent.values())

    nodes, store, requests, ours = (
        look(),
        cluster.store.cpu_seconds(),
        cluster.requests(),
        sum(os.times()[2:4]),
    )
    started, driver = time.monotonic(), start()
    while True:
        look()
        try:
            driver.process.communicate(timeout=0.5)
            break
        except subprocess.TimeoutExpired:
            continue
    seconds = time.monotonic() - started
    ended(driver)
    used = sum(os.times()[2:4]) - ours, look() - nodes, cluster.store.cpu_seconds() - store
    return Cost(seconds, *used, cluster.requests() - requests)


if __name__ == "__main__":
    work, texts, scale, repeats, tasks = sys.argv[1:]
    table, sys.stdout = sys.stdout, sys.stderr
    with LocalCluster() as started:
        for row in _rows(
            Bench(Path(work), Path(texts), float(scale), int(repeats)), started, tasks.split(",")
        ):
            print(json.dumps(astuple(row)), file=table, flush=True)
