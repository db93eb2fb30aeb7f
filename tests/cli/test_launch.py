"""Every way to start ranks on real Slurm, against the bytes of a single process."""

import shlex
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import prep
from tests.conftest import ROOT
from tests.corpora import contents, texts, tokenize, write_jsonl, write_parquet
from tests.slurm import cluster, slurm, until  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.peer

PREP = [sys.executable, "-m", "prep"]
TOKENIZE = [*PREP, "task=tokenize", "dataset=in", "out=o"]
SHARD = [*PREP, "task=shard", "input=model.safetensors", "shard_size=20kB", "out=o", "tracking=none"]
SUBMITIT = ["hydra/launcher=submitit_slurm", "layout.world_size=2"]
# Holds each rank's first attempt, with its files written but not published, until a signal comes.
STALL = """
import os, pathlib, time

if "SLURM_STEP_ID" in os.environ and not int(os.environ.get("SLURM_RESTART_COUNT", 0)):
    from prep.engine import build

    def run_as_rank(phases, stages, real=build.run_as_rank):
        done = real(phases, stages)
        pathlib.Path(f"stalled-{stages[0].job.layout.rank}").touch()
        for _ in range(3000):
            time.sleep(0.1)
        return done

    build.run_as_rank = run_as_rank
"""


@pytest.fixture
def corpus():
    """Also fills the tokenizer's cache, for the offline node."""
    # Smaller row groups would be joined into one piece, and go to one rank.
    write_parquet("in/rows.parquet", texts(3 * 4096, words=4), group=4096)
    tokenize("in", "one")


@pytest.fixture
def model():
    rng = np.random.default_rng(0)
    save_file({f"w{n}": rng.random((64, 64), "f4") for n in range(6)}, "model.safetensors")
    prep.run("shard", input="model.safetensors", shard_size="20kB", out="one", tracking="none")


@pytest.fixture
def stalling(model):
    Path("hook").mkdir()
    Path("hook/sitecustomize.py").write_text(STALL)
    return {"PYTHONPATH": f"{Path('hook').absolute()}:{ROOT}"}


def await_stall():
    until(lambda: len(list(Path().glob("stalled-*"))) == 2, "both ranks to do their shares")


def identities(paths):
    return {(stat.st_ino, stat.st_mtime_ns) for stat in map(Path.stat, paths)}


def assert_resumed(before):
    assert contents("o") == contents("one")
    shards = identities(Path("o").glob("*.safetensors"))
    assert len(shards) == 6 and shards <= before


def assert_one_record(ranks):
    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{Path('outputs/mlflow.db').absolute()}")
    [run] = client.search_runs([client.get_experiment_by_name("prep").experiment_id])
    assert run.info.status == "FINISHED"
    assert all(
        run.data.metrics[f"rank.{n}.{what}"] > 0 for n in range(ranks) for what in ("bytes", "seconds")
    )


def sbatch(slurm, command, *options, env=None):
    Path("job.sh").write_text(f"#!/bin/sh\n{shlex.join(command)}\n")
    return slurm("sbatch", "--parsable", *options, "job.sh", env=env).strip()


def test_one_command_runs_the_ranks_as_an_array_with_one_record(slurm, corpus):
    slurm(*TOKENIZE, "hydra/launcher=submitit_slurm", "layout.world_size=3")
    assert contents("o") == contents("one")
    jobs = sorted(path.parent.name for path in Path("outputs/sweeps").glob("*/.submitit/*/*_log.out"))
    assert jobs == [f"{jobs[0].partition('_')[0]}_{n}" for n in range(3)]
    assert_one_record(3)


def test_srun_starts_the_ranks(slurm, corpus):
    slurm("srun", "--ntasks=2", *TOKENIZE, "layout=slurm")
    assert contents("o") == contents("one")
    assert_one_record(2)


def test_an_sbatch_array_may_run_its_ranks_in_turn(slurm, corpus):
    sbatch(slurm, [*TOKENIZE, "layout=slurm_array", "tracking=none"], "--array=0-1%1")
    until(lambda: not slurm.queue(), "the array")
    assert contents("o") == contents("one")
    assert len(list(Path().glob("slurm-*_*.out"))) == 2


def test_srun_ranks_clean_a_corpus_together(slurm):
    rows = texts(6000, words=30)
    for name in "abc":
        write_jsonl(f"in/{name}.jsonl", [{"text": text, "padding": name * 6000} for text in rows])
    job = [*PREP, "task=clean", "dataset=in", "dedup=near"]
    slurm(*job, "out=one", "tracking=none")
    slurm("srun", "--ntasks=2", *job, "out=o", "layout=slurm")
    assert contents("o") == contents("one") and len(list(Path("o/removed").iterdir())) > 2
    assert_one_record(2)


def test_each_step_of_a_pipeline_is_an_array(slurm, corpus):
    steps = {
        "steps.a.task": "tokenize",
        "steps.a.dataset": "in",
        "steps.b.task": "mix",
        "steps.b.inputs": "${steps.a.out}",
        "steps.b.shuffle": "true",
        "tracking": "none",
    }
    typed = [*PREP, "task=pipeline", *map("=".join, steps.items())]
    slurm(*typed, "out=single")
    slurm(*typed, "out=o", *SUBMITIT)
    assert contents("o") == contents("single") and contents("o/a") == contents("one")
    logs = list(Path("outputs/sweeps").glob("*/.submitit/*/*_log.out"))
    assert (len(logs), len({path.name.partition("_")[0] for path in logs})) == (4, 2)


def test_a_requeued_sbatch_job_resumes(slurm, stalling):
    job = sbatch(slurm, ["srun", *SHARD, "layout=slurm"], "--ntasks=2", "--requeue", env=stalling)
    await_stall()
    before = identities(Path("o").rglob("*"))
    slurm("scontrol", "requeue", job)
    slurm.hurry(job)
    until(lambda: not slurm.queue(), "the second attempt")
    assert_resumed(before)


def test_submitit_ranks_resume_after_a_requeue_and_after_the_time_limit_signal(slurm, stalling):
    command = slurm.start(*SHARD, *SUBMITIT, "hydra.launcher.timeout_min=10", env=stalling)
    await_stall()
    before = identities(Path("o").rglob("*"))
    first, second = slurm.queue()
    # With so short a limit, submitit counts the signal as a timeout and not as a pre-emption.
    slurm("scancel", "--signal=USR2", first)
    slurm("scontrol", "requeue", second)
    slurm.hurry(first)
    slurm.hurry(second)
    slurm.wait(command)
    [log] = Path("outputs/sweeps").glob(f"*/.submitit/{first}/*_log.err")
    assert "timed-out" in log.read_text()
    assert_resumed(before)


def test_a_cancelled_array_fails_the_command_without_sacct(slurm, model):
    command = slurm.start(*SHARD, *SUBMITIT, "+hydra.launcher.additional_parameters.begin=now+1hour")
    until(lambda: len(list(Path().glob("outputs/sweeps/*/.submitit/*/*_submitted.pkl"))) == 2, "the array")
    slurm("scancel", *slurm.queue())
    said = slurm.wait(command, status=1)
    assert "ended without a result" in said and "Traceback" not in said and "sacct" not in said
    assert not list(Path().rglob("*.pkl"))


def test_stopping_the_command_cancels_its_array(slurm, stalling):
    command = slurm.start(*SHARD, *SUBMITIT, env=stalling)
    await_stall()
    command.send_signal(signal.SIGTERM)
    slurm.wait(command, status=143)
    until(lambda: not slurm.queue(), "the array to be cancelled")
    assert not list(Path().rglob("*.pkl"))


def test_what_sbatch_refuses_is_shown(slurm, model):
    said = slurm(*SHARD, *SUBMITIT, "hydra.launcher.partition=nowhere", status=1)
    assert "invalid partition" in said.lower() and "Traceback" not in said
    assert not list(Path().rglob("*.pkl"))
