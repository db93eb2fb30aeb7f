"""Ray with two one-core nodes and MinIO, beside one machine on the same store and datatrove's Ray executor.

It needs a network namespace that has only loopback, so it starts itself in one.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

from benchmarks import clean, convert, corpus, sft
from benchmarks.hidden_states import MODEL
from benchmarks.measure import Bench, Row
from tests.cluster.local import ISOLATED, LocalCluster, Tree, ended

GPT2 = "openai-community/gpt2"
TASKS = ["tokenize", "mix", "clean", "sft", "convert", "datatrove"]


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


def _rows(bench: Bench, cluster: LocalCluster, chosen: list[str]) -> Iterator[Row]:
    url = cluster.bucket()

    def uploaded(name: str, folder: Path) -> str:
        cluster.upload(folder, f"{url}/{name}")
        return f"{url}/{name}"

    chats, layers = round(5 * sft.CHATS * bench.scale), max(2, round(4e9 * bench.scale / convert.LAYER_BYTES))

    def chat_folder() -> Path:
        return bench.built(f"sft-{chats}", lambda folder: sft._write_chats(bench, folder, chats))

    jobs = {
        "tokenize": lambda: f"dataset.path={uploaded('text', corpus.parquet(bench))} format=llmc",
        "mix": lambda: f"inputs={url}/tokenize-single shuffle=true format=llmc",
        "clean": lambda: (
            f"dataset.path={uploaded('distinct', clean._corpus(bench, round(500 * bench.scale)))} dedup=near"
        ),
        "sft": lambda: (
            f"dataset.path={uploaded('chats', chat_folder())} model={MODEL} max_length=4096 pack=true"
        ),
        "convert": lambda: (
            f"input={uploaded('model', convert._source(bench, 'large', [convert.WIDTH] * layers).parent)}"
            "/model.safetensors variants=int8_convrot"
        ),
    }
    on_ray = {}
    for task in (each for each in jobs if each in chosen):
        line = f"task={task} {jobs[task]()}"
        one, ray = (
            _cost(cluster, lambda: cluster.start(f"{line} out={url}/{task}-{layout} layout={layout}"))  # noqa: B023
            for layout in ("single", "ray")
        )
        on_ray[task], ours = ray, ray.driver + ray.nodes
        case, beside = (
            f"{task} on Ray, {ray.seconds:.0f} s",
            f"one machine, {one.driver:.1f} CPU s in {one.seconds:.0f} s",
        )
        yield Row(case, f"{ours:.1f} CPU s", beside, ours / one.driver, "× the CPU", at_most=1.3)
        yield Row(
            "the same, its driver", f"{ray.driver:.1f} CPU s", "", 100 * ray.driver / ours, "%", at_most=2
        )
        beside = f"{one.requests:,} requests, {one.store:.1f} CPU s"
        ratio = ray.requests / one.requests
        yield Row(
            "the same, MinIO",
            f"{ray.requests:,} requests, {ray.store:.1f} CPU s",
            beside,
            ratio,
            "× the requests",
        )
    if "datatrove" in chosen:
        samples = {
            "tokenize": ("text", corpus.first_files(bench, 2)),
            "clean": ("distinct", clean._corpus(bench, 1)),
        }
        for task, (whole, sample) in samples.items():
            yield _beside_datatrove(bench, cluster, task, f"{url}/{whole}", sample, on_ray[task])


def _beside_datatrove(
    bench: Bench, cluster: LocalCluster, task: str, whole: str, sample: Path, ours: Cost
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
        seconds.append(_cost(cluster, lambda: Tree(command, cwd=cluster.private, **options)).seconds)  # noqa: B023
    out = whole.rpartition("/")[0] + f"/{task}-ray/{'tokens' if task == 'tokenize' else 'clean'}.prep.json"
    sizes = sum(each["bytes"] for each in json.loads(cluster.read(out))["inputs"] if whole in each["path"])
    theirs = seconds[0] + (seconds[1] - seconds[0]) * sizes / sum(
        each.stat().st_size for each in sample.iterdir()
    )
    beside = (
        f"datatrove on Ray, {theirs:.0f} s (scaled from {seconds[1]:.0f} s, less {seconds[0]:.0f} s to start)"
    )
    case = f"{task} of {sizes / 1e9:.1f} GB on Ray"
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
