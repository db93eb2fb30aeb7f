"""`out=s3://...` against MinIO on loopback."""

import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from prep.cli.run import run_job
from prep.core.errors import ConflictError, PrepError
from prep.engine import stream, uploads
from prep.engine.locks import Lease
from prep.stores import object_stores
from prep.stores.store import ObjectStore, StoreError
from tests.corpora import contents, texts, write_jsonl
from tests.faults.jobs import JOBS, line_of, make_inputs, request
from tests.safetensors_made import write
from tests.stores.conftest import wait_until

pytestmark = pytest.mark.peer


def listing(s3, bucket):
    found = s3.list_objects_v2(Bucket=bucket).get("Contents", [])
    return {each["Key"].removeprefix("out/"): each for each in found}


def assert_same_files(s3, bucket, folder):
    objects = listing(s3, bucket)
    local = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if path.is_file()}
    assert objects.keys() == local.keys()
    for name, path in local.items():
        content = s3.get_object(Bucket=bucket, Key=f"out/{name}")["Body"].read()
        if not name.endswith(".prep.json"):
            assert content == path.read_bytes(), name
            continue
        for entry in json.loads(content)["files"]:
            assert objects[entry["path"]]["LastModified"] <= objects[name]["LastModified"]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("task", JOBS)
def test_every_task_writes_what_it_writes_to_a_folder(s3, bucket, task, ranks):
    make_inputs(task, "in", 0)
    run_job(request(line_of(task, "in", "local")))
    line = line_of(task, "in", f"s3://{bucket}/out")
    for rank in reversed(range(ranks)):
        result = run_job(request(f"{line} layout.rank={rank} layout.world_size={ranks}"))
    assert result.state == "built"
    assert_same_files(s3, bucket, "local")
    shutil.rmtree("outputs")
    assert run_job(request(line)).state == "reused"


@pytest.mark.parametrize("keeps_staging", [True, False])
def test_a_killed_job_keeps_what_it_uploaded(s3, bucket, cli, keeps_staging):
    rng = np.random.default_rng(0)
    write(Path("big.safetensors"), {f"w{n}": ("U8", [1 << 20], rng.bytes(1 << 20)) for n in range(120)}, {})
    job = ["task=shard", "input=big.safetensors", "shard_size=1100kB"]
    cli(*job, "out=local")
    with cli.start(*job, f"out=s3://{bucket}/out") as process:
        wait_until(lambda: len(listing(s3, bucket)) > 30)
        process.send_signal(signal.SIGKILL)
    before = listing(s3, bucket)
    assert all(name.startswith(".prep/") for name in before)
    if not keeps_staging:
        shutil.rmtree("outputs")
    assert "resume" in cli(*job, f"out=s3://{bucket}/out", "dry_run=true").stdout
    cli(*job, f"out=s3://{bucket}/out")
    assert_same_files(s3, bucket, "local")
    name = next(Path("local").glob("*.prep.json")).name
    manifest = json.loads(s3.get_object(Bucket=bucket, Key=f"out/{name}")["Body"].read())
    killed = max(each["LastModified"] for each in before.values()).timestamp()
    kept = sum(entry["mtime_ns"] / 1e9 <= killed for entry in manifest["files"])
    assert kept >= (25 if keeps_staging else 1)


def test_a_file_of_several_parts_and_its_mlflow_run(s3, bucket, cli):
    write(Path("big.safetensors"), {"w": ("U8", [110 << 20], np.random.default_rng(0).bytes(110 << 20))}, {})
    job = ["task=merge", "input=big.safetensors", "name=whole"]
    cli(*job, "out=local")
    cli(*job, f"out=s3://{bucket}/out", "tracking=local")
    assert_same_files(s3, bucket, "local")
    manifest = json.loads(s3.get_object(Bucket=bucket, Key="out/whole.prep.json")["Body"].read())
    import mlflow

    run = mlflow.MlflowClient("sqlite:///outputs/mlflow.db").get_run(manifest["tracking"]["run_id"])
    assert run.data.tags["prep.artifact.whole.path"] == f"s3://{bucket}/out/whole.prep.json"


def test_of_two_jobs_started_at_once_in_two_folders_one_wins_whole(s3, bucket, cli):
    job = ["task=merge", "input=big.safetensors", "name=whole"]
    for seed, folder in enumerate("ab"):
        Path(folder).mkdir()
        content = np.random.default_rng(seed).bytes(140 << 20)
        write(Path(folder, "big.safetensors"), {"w": ("U8", [len(content)], content)}, {})
        cli(*job, "out=local", cwd=folder)
    processes = {folder: cli.start(*job, f"out=s3://{bucket}/out", cwd=folder) for folder in "ab"}
    said = {folder: process.communicate()[1] for folder, process in processes.items()}
    winner, loser = sorted(processes, key=lambda folder: processes[folder].returncode)
    assert (processes[winner].returncode, processes[loser].returncode) == (0, 1), said
    assert "another out" in said[loser]
    assert_same_files(s3, bucket, f"{winner}/local")
    assert "up to date" in cli(*job, f"out=s3://{bucket}/out", cwd=winner).stdout
    assert "another artifact" in cli.fails(*job, f"out=s3://{bucket}/out", cwd=loser)


def test_one_of_eight_machines_gets_the_lease(s3, bucket):
    def take(store, number, everyone):
        (staging := Path(str(number))).joinpath(".prep").mkdir(parents=True, exist_ok=True)
        everyone.wait()
        try:
            with Lease(store, staging).held():
                everyone.wait()
                return True
        except ConflictError:
            everyone.wait()
            return False

    for trial in range(3):
        store, everyone = ObjectStore(f"s3://{bucket}/{trial}"), threading.Barrier(8, timeout=60)
        with ThreadPoolExecutor(8) as pool:
            assert sum(pool.map(take, [store] * 8, range(8), [everyone] * 8)) == 1
    assert not listing(s3, bucket)


def test_a_large_object_moves_in_few_parts_and_never_over_another(s3, bucket, monkeypatch):
    monkeypatch.setattr(object_stores, "COPIED_PART", 5 << 20)
    monkeypatch.setattr(object_stores, "MOST_PARTS", 3)
    store, content = (
        ObjectStore(f"s3://{bucket}/out", is_output=True),
        np.random.default_rng(0).bytes(26 << 20),
    )
    store.write("work", content)
    store.write("taken", b"theirs")
    with pytest.raises(StoreError):
        store.move("work", "taken")
    assert store.read("taken") == b"theirs"
    assert not s3.list_multipart_uploads(Bucket=bucket, Prefix="out/taken").get("Uploads")
    store.move("work", "free")
    assert store.read("free") == content and store.stat("free").input.version.endswith("-3")


def test_a_missing_bucket_and_a_wrong_key_stop_the_job_before_its_work(s3, bucket, cli):
    make_inputs("shard", "in", 0)
    job = ["task=shard", "input=in/base.safetensors"]
    assert "s3://mistyped/out: there is no such bucket" in cli.fails(*job, "out=s3://mistyped/out")
    assert "mistyped" not in [each["Name"] for each in s3.list_buckets()["Buckets"]]
    assert "credentials" in cli.fails(*job, f"out=s3://{bucket}/out", env={"AWS_SECRET_ACCESS_KEY": "wrong"})


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(uploads, "FIRST_SIZE", 5 << 20)  # the least that S3 joins
    monkeypatch.setattr(uploads, "WAITING_BYTES", 1)
    monkeypatch.setattr(stream, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(uploads, "JOURNAL_SECONDS", 0)


@pytest.mark.parametrize("keeps_staging", [True, False])
def test_a_large_file_takes_little_disk_and_resumes_from_its_parts(
    s3, bucket, small_parts, monkeypatch, keeps_staging
):
    rng = np.random.default_rng(0)
    write(Path("big.safetensors"), {f"w{n}": ("U8", [1 << 20], rng.bytes(1 << 20)) for n in range(62)}, {})
    line = "task=merge input=big.safetensors name=whole"
    run_job(request(f"{line} out=local"))
    sent, on_disk, original = [], [], ObjectStore.write

    def write_part(store, name, content):
        if ".part-" in name:
            sent.append(int(name.partition("@")[0].rpartition("-")[2]))
            on_disk.append(sum(path.stat().st_blocks * 512 for path in Path("outputs").rglob("*@*")))
            if sent == [*range(9)]:
                raise StoreError("gone")
        original(store, name, content)

    monkeypatch.setattr(ObjectStore, "write", write_part)
    with pytest.raises(StoreError):
        run_job(request(f"{line} out=s3://{bucket}/out"))
    if not keeps_staging:
        shutil.rmtree("outputs")
    run_job(request(f"{line} out=s3://{bucket}/out"))
    assert_same_files(s3, bucket, "local")
    assert min(sent[9:]) >= (7 if keeps_staging else 1) and max(on_disk) < 20 << 20


@pytest.mark.parametrize("format", ["nanogpt", "llmc", "npy", "megatron"])
def test_token_files_in_parts_get_their_late_header_and_their_hash(s3, bucket, small_parts, format):
    make_inputs("tokenize", "in", 0)
    Path("long.jsonl").write_text(
        "".join(json.dumps({"text": f"{n} " + "rank shard token " * 1000}) + "\n" for n in range(400))
    )
    line = f"task=tokenize dataset.path=long.jsonl tokenizer.name=in/tokenizer val_tokens=20k format={format}"
    [local] = run_job(request(f"{line} out=local")).manifests()
    [remote] = run_job(request(f"{line} out=s3://{bucket}/out")).manifests()
    assert_same_files(s3, bucket, "local")
    assert max(entry.bytes for entry in local.files) > 2 * uploads.FIRST_SIZE
    assert remote.as_input().version == local.as_input().version
    assert remote.stats["commonest"] == local.stats["commonest"]


@pytest.mark.parametrize("keys", ["", "shuffle=true val=each", "dedup=true sample=random tokens=3000"])
def test_mix_reads_its_inputs_from_a_store(bucket, keys):
    for seed, (name, format) in enumerate({"a": "llmc", "b": "megatron"}.items()):
        source = write_jsonl(f"{name}.jsonl", texts(200, seed))
        for out in name, f"s3://{bucket}/{name}":
            run_job(request(f"task=tokenize dataset={source} format={format} val_every=9 out={out}"))
    shutil.rmtree("outputs")
    run_job(request(f"task=mix inputs=a,b out=local {keys}"))
    line = f"task=mix inputs=s3://{bucket}/a,s3://{bucket}/b/ out=s3://{bucket}/mixed {keys}"
    assert [run_job(request(line)).state for _ in range(2)] == ["built", "reused"]
    run_job(request(f"task=mix inputs=s3://{bucket}/a,s3://{bucket}/b out=remote {keys}"))
    assert contents("remote") == contents("local")


@pytest.mark.parametrize(
    ("maker", "reader"), [("tokenize", "task=mix inputs="), ("shard", "task=merge input=")]
)
def test_an_artifact_in_a_bucket_is_verified_and_read_by_the_next_task(s3, bucket, cli, maker, reader):
    make_inputs(maker, "in", 0)
    hashes = []
    for root in "local", f"s3://{bucket}":
        [made] = run_job(request(line_of(maker, "in", f"{root}/out"))).manifests()
        line = f"{reader}{root}/out out={root}/next"
        built, reused = (run_job(request(line)) for _ in range(2))
        assert (built.state, reused.state) == ("built", "reused")
        hashes.append([entry.sha256 for entry in built.manifests()[0].files])
    assert hashes[0] == hashes[1]
    cli("task=verify", f"input=s3://{bucket}")
    damaged = made.files[0]
    s3.put_object(Bucket=bucket, Key=f"out/{damaged.path}", Body=bytes(damaged.bytes))
    with pytest.raises(PrepError):
        run_job(request(f"task=verify input=s3://{bucket}/out"))
