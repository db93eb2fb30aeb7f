"""Pipelines whose steps write to an object store and read each other there, against MinIO on loopback."""

import json
import shutil
from pathlib import Path

import pytest
from joblib.externals.loky import get_reusable_executor

from tests.corpora import contents, texts, write_jsonl
from tests.stores.conftest import bucket, s3  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.peer

STEPS = """
steps:
  clean: {task: clean, dataset: in.jsonl, dedup: exact}
  tokens: {task: tokenize, dataset: "${steps.clean.out}", val_every: 10}
  mix: {task: mix, inputs: "${steps.tokens.out}", shuffle: true, format: llmc}
  check: {task: verify, input: "${steps.mix.out}"}
"""
PIPELINE = "task=pipeline steps=steps.yaml"


@pytest.fixture(autouse=True)
def inputs():
    write_jsonl("in.jsonl", texts(200) * 2)
    Path("steps.yaml").write_text(STEPS)


def download(s3, bucket, prefix):
    for each in s3.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/")["Contents"]:
        (path := Path("down", each["Key"])).parent.mkdir(parents=True, exist_ok=True)
        s3.download_file(bucket, each["Key"], path)
    return Path("down", prefix)


@pytest.mark.parametrize("keys", ["", "-m layout.world_size=2", "hydra/launcher=joblib"])
def test_a_pipeline_writes_the_same_bytes_to_a_url_and_is_reused_on_another_machine(run, s3, bucket, keys):
    get_reusable_executor().shutdown()  # workers of an earlier test would lack this server's address
    run(f"{PIPELINE} out=local")
    assert "3 built, 1 answered" in run(f"{PIPELINE} out=s3://{bucket}/run/ {keys}")
    assert contents(download(s3, bucket, "run")) == contents("local")
    shutil.rmtree("outputs")
    assert "3 reused, 1 answered" in run(f"{PIPELINE} out=s3://{bucket}/run")


def test_steps_wait_for_the_url_that_they_read(run, bucket):
    assert "once clean is built" in run(f"{PIPELINE} out=s3://{bucket}/run dry_run=true")
    Path("in.jsonl").unlink()
    assert "1 failed, 3 skipped" in run(f"{PIPELINE} out=s3://{bucket}/run", status=1)


def test_one_step_may_write_to_a_url_and_a_record_replays_under_another(run, s3, bucket):
    run(f"{PIPELINE} hydra.run.dir=local steps.tokens.out=s3://{bucket}/tokens")
    assert not Path("local/tokens").exists()
    run(f"--config-path local/.hydra out=s3://{bucket}/again")
    assert contents(download(s3, bucket, "again/mix")) == contents("local/mix")


def test_sync_records_and_links_the_artifacts_at_a_url(run, s3, bucket):
    run(f"{PIPELINE} out=s3://{bucket}/run")
    sync = f"task=sync input=s3://{bucket}/run json=true tracking=local"
    rows = json.loads(run(sync))["artifacts"]
    assert [row["state"] for row in rows] == ["recorded"] * 3
    stored = json.loads((download(s3, bucket, "run") / "mix/tokens.prep.json").read_text())
    assert stored["tracking"]["run_id"] == rows[-1]["run_id"]
    assert json.loads(run(sync))["known"] == 3
    assert "3 reused" in run(f"{PIPELINE} out=s3://{bucket}/run")
    run(f"task=sync input=s3://{bucket}/nothing", status=1)
    assert "does not exist" in run.err
