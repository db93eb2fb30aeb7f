"""Jobs on a real Ray cluster of two nodes, with MinIO. The nodes cannot see the driver's folder."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from hashlib import sha256
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.cluster.local import HEAD, LOGIN, ROOT, ended
from tests.faults import jobs
from tests.faults.cluster import KINDS, ClusterScene, FaultyCluster

pytestmark = [pytest.mark.ray, pytest.mark.timeout(600)]

PLUGIN = """
import os, platform
from dataclasses import dataclass
from prep.api import Map, Plan, Target, Task, Unit
from lab.words import WORD

@dataclass(frozen=True)
class Settings:
    pass

def plan(settings, job):
    loaded = []
    def run(stage, number):
        first = not loaded
        loaded.append(number)
        file = stage.create(f"{number}.txt")
        file.write(f"{WORD} {platform.node()} {os.getpid()} {first}".encode())
        stage.keep(file)
    units = Map(lambda: (Unit(str(n), n) for n in range(40)), run, total=40)
    return Plan([Target("hello", settings, [], patterns=["*.txt"])], units=units)

TASK = Task("hello", "Greets.", "", Settings, lambda settings: "hello", plan)
"""


@pytest.fixture(scope="module")
def cluster():
    with FaultyCluster(job_server=True) as started:
        yield started


@pytest.fixture(scope="module")
def tokenizing(cluster):
    return ClusterScene(cluster, "tokenize")


@pytest.fixture
def here(cluster):
    return Path(tempfile.mkdtemp(dir=cluster.private))


@pytest.mark.parametrize("task", [task for task in jobs.FAULT_JOBS if ":" not in task])
def test_every_task_writes_the_bytes_of_one_process_though_a_node_is_killed(cluster, task):
    scene = ClusterScene(cluster, task)
    assert KINDS["node killed"](scene, 0)
    scene.check()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "node killed"])
def test_a_job_outlives_a_fault(tokenizing, kind):
    assert KINDS[kind](tokenizing, 2)
    tokenizing.check()


@pytest.mark.parametrize("keys", ["", "format=llmc shard_tokens=50M"])
def test_workers_write_ranges_of_one_file_with_the_hash_of_its_blocks(cluster, here, keys):
    url, rng = cluster.bucket(), np.random.default_rng(0)
    jobs.tokenizer(here / "in", 0)
    rows = [rng.integers(ord("A"), ord("Z"), 400_000, np.uint8).tobytes().decode() for _ in range(25)]
    pq.write_table(pa.table({"text": rows}), here / "in/text.parquet", 3)
    cluster.upload(here / "in", f"{url}/in")
    line = f"task=tokenize dataset.path={url}/in/text.parquet tokenizer.name={url}/in/tokenizer val_every=9 {keys}"
    cluster.run(f"{line} out={here}/out")
    cluster.run(f"{line} out={url}/out layout=ray")

    [entry] = (
        e for e in json.loads(cluster.read(f"{url}/out/tokens.prep.json"))["files"] if e["bytes"] > 1 << 24
    )
    data, block = (here / "out" / entry["path"]).read_bytes(), 4 << 20
    assert cluster.read(f"{url}/out/{entry['path']}") == data
    digests = b"".join(sha256(data[at : at + block]).digest() for at in range(0, len(data), block))
    assert entry["sha256"] == f"blocks-4MiB:{sha256(digests).hexdigest()}"
    cluster.run(f"task=verify input={url}/out")


@pytest.mark.parametrize("task", ["tokenize", "shard"])
def test_a_driver_on_another_machine_redoes_only_what_was_in_hand(cluster, task):
    scene = ClusterScene(cluster, task)
    with cluster.at_upload(99, None) as whole:
        cluster.run(scene.new_line())
    driver = cluster.start(line := scene.new_line())
    with cluster.at_upload(len(whole) - 1, lambda node: (time.sleep(5), driver.kill())) as first:
        driver.process.communicate()
    with cluster.at_upload(99, None) as second:
        cluster.run(line)
    assert len(first) == len(whole) > 2 >= len(second)
    scene.check()


def test_a_larger_request_adds_its_files_and_aborts_a_dead_workers_upload(cluster):
    scene = ClusterScene(cluster, "gguf_extract")
    line = scene.new_line()
    bucket, _, prefix = scene.out.removeprefix("s3://").partition("/")
    [name] = (each.removesuffix(".prep.json") for each in scene.expected if each.endswith(".prep.json"))
    cluster.s3.create_multipart_upload(Bucket=bucket, Key=f"{prefix}/.prep/{name}/killed@worker")
    cluster.run(line.replace("blk.*", "blk.0.*"))
    with cluster.at_upload(99, None) as uploads:
        cluster.run(line)
    assert len(uploads) == 3
    scene.check()


def test_a_folder_that_every_node_mounts_needs_no_store(cluster):
    folder = Path(tempfile.mkdtemp(dir=cluster.shared))
    jobs.make_inputs("tokenize", folder, 1)
    for out, layout in ("one", "single"), ("ray", "ray"):
        cluster.run(f"{jobs.line_of('tokenize', folder, folder / out)} layout={layout}", cwd=folder)
    assert (folder / "ray/train.bin").read_bytes() == (folder / "one/train.bin").read_bytes()
    manifests = [json.loads((folder / out / "tokens.prep.json").read_text()) for out in ("one", "ray")]
    assert manifests[0]["input_hashes"] == manifests[1]["input_hashes"] != []
    assert not (folder / "ray/.prep").exists()


def test_a_users_task_reaches_the_workers_and_each_plans_it_once(cluster, here):
    (here / "lab").mkdir()
    (here / "lab/hello.py").write_text(PLUGIN)
    (here / "lab/words.py").write_text("WORD = 'hello'")
    printed = cluster.run(f"task=lab.hello:TASK out={(url := cluster.bucket())}/out layout=ray", cwd=here)
    said = [cluster.read(f"{url}/out/{number}.txt").decode().split() for number in range(40)]
    assert {word for word, *_ in said} == {"hello"}
    assert {node for _, node, *_ in said} <= set(cluster.nodes)
    assert sorted(pid for *_, pid, first in said if first == "True") == sorted({pid for *_, pid, _ in said})
    assert re.search(r"nodes +node-\d+ \(\d+%\)", printed)


def test_a_filter_in_the_users_script_reaches_the_workers(cluster, here, tokenizing):
    url = tokenizing.url
    (here / "script.py").write_text(
        "import prep\n"
        "def none(batch):\n    return [False] * len(batch)\n"
        f"prep.run('clean', dataset='{url}/in/texts', filters='__main__:none', out='{url}/none', "
        "layout='ray', tracking='none')"
    )
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=here, env=cluster.environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    removed = (name for name in cluster.names(f"{url}/none") if name.startswith("removed/"))
    tables = (pq.read_table(pa.BufferReader(cluster.read(f"{url}/none/{name}"))) for name in removed)
    assert sum(map(len, tables)) == 2 * jobs.SIZES["texts"]


def test_a_submitted_sweep_of_pipelines_runs_a_users_filter_and_is_on_record(cluster, here, tokenizing):
    from mlflow import MlflowClient

    url, store = tokenizing.url, f"sqlite:///{cluster.shared}/mlflow.db"
    (here / "short.py").write_text(
        "def keep(batch):\n    return [len(text) < 40 for text in batch['text'].to_pylist()]\n"
    )
    steps = {
        "clean": {
            "task": "clean",
            "dataset": {"path": f"{url}/in/texts"},
            "filters": ["short:keep"],
        },
        "tokens": {
            "task": "tokenize",
            "dataset": {"path": "${steps.clean.out}"},
            "val_every": "${vars.every}",
        },
    }
    steps["clean"]["out"], steps["tokens"]["out"] = f"{url}/clean", url + "/tokens-${vars.every}"
    steps["tokens"]["tokenizer"] = {"name": f"{url}/in/tokenizer"}
    (here / "two.yaml").write_text(json.dumps({"task": "pipeline", "steps": steps, "vars": {"every": 3}}))
    command = [Path(sys.executable).with_name("ray"), "job", "submit", "--address=http://127.0.0.1:8265"]
    command += [
        f"--working-dir={here}",
        "--",
        sys.executable,
        "-m",
        "prep",
        "-m",
        "--config-name",
        "two.yaml",
    ]
    command += ["vars.every=3,4", "layout=ray", f"tracking.uri={store}"]
    done = subprocess.run(command, env=cluster.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    texts = (cluster.read(f"{url}/in/texts/{name}.jsonl").splitlines() for name in "ab")
    kept = sum(len(json.loads(line)["text"]) < 40 for lines in texts for line in lines)
    for every in 3, 4:
        manifest = json.loads(cluster.read(f"{url}/tokens-{every}/tokens.prep.json"))
        assert manifest["stats"]["rows"]["read"] == kept
        metrics = MlflowClient(store).get_run(manifest["tracking"]["run_id"]).data.metrics
        assert metrics["rank.0.seconds"] == manifest["ranks"][0]["seconds"] > 0


def test_what_a_node_cannot_see_is_refused_before_the_work(cluster, here, tokenizing):
    jobs.make_inputs("tokenize", here, 1)
    url = tokenizing.url
    with cluster.at_upload(0, lambda node: None) as uploads:
        printed = cluster.run(f"{jobs.line_of('tokenize', here, f'{url}/unseen')} layout=ray", status=1)
        assert re.search(rf"The Ray node node-\d+ cannot see {here}/", printed)
        printed = cluster.run(f"{jobs.line_of('tokenize', f'{url}/in', here / 'out')} layout=ray", status=1)
        assert f"cannot see out={here}/out" in printed
    assert not uploads and not cluster.names(f"{url}/unseen") and not list((here / "out").glob("**/*"))


def test_another_version_of_prep_on_a_node_is_refused(cluster, here, tokenizing):
    for name in "prep", "conf":
        shutil.copytree(ROOT / name, here / name)
    with open(here / "prep/core/errors.py", "a") as file:
        file.write("# edited\n")
    assert "has another version of prep" in cluster.run(tokenizing.new_line(), status=1, PYTHONPATH=str(here))


def test_a_missing_cluster_is_a_clear_error(cluster, here, tokenizing):
    line = tokenizing.new_line()
    assert "No Ray cluster answers at 127.0.0.1:1" in cluster.run(
        f"{line} layout.address=127.0.0.1:1", status=1
    )
    assert "is not the HOST:PORT" in ended(cluster.start(line, RAY_ADDRESS="local"), status=2)
    assert not cluster.names(tokenizing.out)
    cluster.run(f"{line} layout.address={HEAD}")
    assert "up to date" in cluster.run(f"{line} layout.address=127.0.0.1:1")


def test_a_bad_row_is_named_as_in_one_process_and_no_secret_or_text_reaches_rays_logs(cluster, here):
    jobs.make_inputs("tokenize", here, 1)
    with open(here / "texts/b.jsonl", "a") as file:
        file.write('{"text": "a private remark\n')
    cluster.upload(here, url := f"{cluster.bucket()}/in")
    line, secret = jobs.line_of("tokenize", url, f"{url}-out"), LOGIN["AWS_SECRET_ACCESS_KEY"]
    configured = {"FSSPEC_S3": json.dumps({"key": LOGIN["AWS_ACCESS_KEY_ID"], "secret": secret})}
    alone = cluster.run(jobs.line_of("tokenize", url, here / "alone"), status=1)
    assert (
        alone.splitlines()[-2:] == cluster.run(f"{line} layout=ray", status=1, **configured).splitlines()[-2:]
    )
    logs = [path for path in (cluster.folder / "ray/session_latest/logs").rglob("*") if path.is_file()]
    assert len(logs) > 10
    assert not [path for path in logs if re.search(f"{secret}|private remark".encode(), path.read_bytes())]
