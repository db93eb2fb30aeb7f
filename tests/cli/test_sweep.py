"""Sweeps under each launcher, and what they, pipelines and ranks leave in real MLflow."""

import json
import os
from pathlib import Path

import pytest

from prep.cli.main import main
from prep.engine.job import available_cpus
from tests.corpora import expected, texts, tokenize, write_jsonl, written

ROWS = texts(400)
JOB = ["task=tokenize", "dataset=in.jsonl"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.fixture
def tracked(store, request):
    import mlflow

    class Tracked:
        keys = (f"tracking.uri={store}", f"tracking.experiment={request.node.name}")

        def runs(self):
            self.client = mlflow.MlflowClient(store)
            experiment = self.client.get_experiment_by_name(request.node.name).experiment_id
            return {run.info.run_name: run for run in self.client.search_runs([experiment])}

        def report(self, run):
            return Path(self.client.download_artifacts(run.info.run_id, "report.html")).read_text()

    write_jsonl("in.jsonl", ROWS)
    return Tracked()


def parent_of(run):
    return run.data.tags.get("mlflow.parentRunId")


@pytest.mark.parametrize("launcher", ["basic", "joblib", "submitit_local"])
def test_a_sweep_is_one_parent_and_a_failed_job_stops_no_other(launcher, tracked, capsys):
    typed = ["-m", *JOB, "tokens=1k,1B,2k", "out=o/${tokens}", f"hydra/launcher={launcher}"]
    assert main([*typed, *tracked.keys]) == 1
    assert [written(f"o/{n}k") for n in (1, 2)] == [expected(ROWS, tokens=n * 1000) for n in (1, 2)]
    table = [row.split()[:2] for row in capsys.readouterr().out.splitlines() if row.startswith("  tokens=")]
    assert table == [["tokens=1B", "failed"], ["tokens=1k", "built"], ["tokens=2k", "built"]]
    runs = tracked.runs()
    parent = runs.pop("sweep of tokenize")
    assert {name: run.info.status for name, run in runs.items()} == {
        "tokens=1k": "FINISHED",
        "tokens=1B": "FAILED",
        "tokens=2k": "FINISHED",
    }
    assert (parent.info.status, {parent_of(run) for run in runs.values()}) == ("FAILED", {parent.info.run_id})
    assert "tokens=2k" in tracked.report(parent) and "<svg" in tracked.report(parent)
    assert not list(Path().rglob("*.pkl"))


def test_parallel_jobs_divide_the_cores(monkeypatch):
    from prep.cli.launch import Launcher

    write_jsonl("in.jsonl", ROWS)
    handed = []
    monkeypatch.setattr(Launcher, "launch", lambda self, batch, count: handed.extend(batch.values) or "")
    main(["-m", *JOB, "tokens=1k,2k", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "tracking=none"])
    assert [values["workers"] for values in handed] == [max(1, available_cpus() // 2)] * 2


@pytest.mark.parametrize("varied", ["tokens=1k,2k", "workers=1,2", "format=nanogpt,llmc"])
def test_jobs_that_would_write_the_same_files_are_refused_first(varied, capsys):
    write_jsonl("in.jsonl", ROWS)
    assert main(["-m", *JOB, varied, "out=o", "tracking=none"]) == 1
    assert "would both write" in capsys.readouterr().err and not Path("o").exists()


@pytest.mark.parametrize("typed", [["layout.rank=range(0,3)"], ["hydra/launcher=joblib"]])
def test_the_ranks_of_a_job_are_one_record_with_their_figures(typed, tracked):
    assert main(["-m", *JOB, "out=o", "layout.world_size=3", *typed, *tracked.keys]) == 0
    assert written("o") == expected(ROWS)
    [run] = tracked.runs().values()
    # One rank encodes the only unit and one writes the files, so at least one has nothing to do.
    sizes = [run.data.metrics[f"rank.{rank}.bytes"] for rank in range(3)]
    assert min(sizes) == 0 and max(sizes) >= Path("o/train.bin").stat().st_size
    assert "Ranks" in tracked.report(run)


def test_of_ranks_started_by_hand_only_the_last_writes_to_sqlite(tracked, store):
    ranks = [[*JOB, "out=o", "layout.world_size=2", f"layout.rank={rank}"] for rank in (0, 1)]
    assert main([*ranks[0], "tracking.uri=sqlite:///never.db"]) == main([*ranks[1], *tracked.keys]) == 0
    assert not Path("never.db").exists()
    [run] = tracked.runs().values()
    assert {"rank.0.seconds", "rank.1.seconds"} <= run.data.metrics.keys()


def test_a_pipeline_is_a_parent_whose_steps_link_to_the_runs_that_made_their_inputs(tracked):
    steps = [
        "steps.a.task=tokenize",
        "steps.a.dataset=in.jsonl",
        "steps.b.task=mix",
        "steps.b.inputs=${steps.a.out}",
    ]
    assert main(["task=pipeline", *steps, *tracked.keys]) == 0
    runs = tracked.runs()
    assert parent_of(runs["a"]) == parent_of(runs["b"]) == runs["a-b"].info.run_id
    assert runs["b"].data.tags["prep.input_run.0"] == runs["a"].info.run_id
    assert {"prep.version.prep", "prep.version.tiktoken"} <= runs["a"].data.tags.keys()


def test_sync_records_what_mlflow_lacks_once_wherever_it_is_moved(tracked, capsys):
    def sync(folder):
        capsys.readouterr()
        assert main(["task=sync", f"input={folder}", "json=true", *tracked.keys]) == 0
        return {
            Path(row["manifest"]).parent.name: row["state"]
            for row in json.loads(capsys.readouterr().out)["artifacts"]
        }

    tokenize("in.jsonl", "data/first")
    main(["task=mix", "inputs=data/first", "out=data/blend", "tracking=none"])
    main([*JOB, "out=data/tracked", "tokens=1k", *tracked.keys])
    assert sync("data") == {"first": "recorded", "blend": "recorded", "tracked": "known"}
    os.rename("data", "moved")
    assert set(sync("moved").values()) == {"known"}
    runs = tracked.runs()
    assert len(runs) == 3 and runs["blend"].data.tags["prep.input_run.0"] == runs["first"].info.run_id
    assert "Most common tokens" in tracked.report(runs["first"])


def test_a_swept_password_is_not_shown(capsys):
    write_jsonl("in.jsonl", ROWS)
    uris = "tracking.uri=http://me:hunter2@localhost/a,http://me:hunter2@localhost/b"
    main(["-m", *JOB, uris, "tracking=none"])
    said = capsys.readouterr()
    assert "localhost" in said.err and "hunter2" not in said.out + said.err


@pytest.mark.parametrize(
    "key, message",
    [
        ("tasks_per_node=2", "layout.world_size=N"),
        ("nodes=2", "layout.world_size=N"),
        ("timeout_min=2", "would do no work"),
        ("submitit_folder=logs", "hydra.sweep.dir"),
    ],
)
def test_submitit_keys_that_cannot_work_are_refused(key, message, capsys):
    # A dry run, so that nothing is submitted even if the check is lost.
    typed = [*JOB, "hydra/launcher=submitit_slurm", f"hydra.launcher.{key}", "dry_run=true", "tracking=none"]
    assert main(typed) == 2
    assert message in capsys.readouterr().err


def test_a_dry_run_under_submitit_leaves_nothing():
    write_jsonl("in.jsonl", ROWS)
    assert main([*JOB, "hydra/launcher=submitit_local", "dry_run=true", "tracking=none"]) == 0
    assert not Path("outputs").exists()


@pytest.mark.parametrize("columns", [80, 50])
@pytest.mark.slow
def test_a_large_sweep_ends_with_one_screen_whose_failures_come_first(columns, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    write_jsonl("in.jsonl", texts(5))
    budgets = ",".join([*map(str, range(1, 18)), "1B", "2B"])
    assert main(["-m", *JOB, f"tokens={budgets}", "val_tokens=0", "tracking=none"]) == 1
    shown, progress = capsys.readouterr()
    title, _, *rows, rest = lines = shown.strip().splitlines()
    assert len(lines) <= 20 and max(map(len, lines)) <= columns
    assert (title, rest.strip()) == ("19 jobs: 2 failed, 17 built", "and 3 more: 3 built")
    assert [row.split()[:2] for row in rows[:3]] == [
        ["tokens=1B", "failed"],
        ["tokens=2B", "failed"],
        ["tokens=1", "built"],
    ]
    assert "[17/19] tokens=17: built outputs/tokenize/" in progress
