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
    rows = capsys.readouterr().out.rpartition("status")[2].splitlines()[1:4]
    one, two = (f"{len(written(f'o/{n}k')['train']):,}" for n in (1, 2))
    assert [row.split()[:3] for row in rows] == [
        ["1k", "built", one],
        ["1B", "failed", "–"],
        ["2k", "built", two],
    ]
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


@pytest.mark.slow
def test_a_large_sweep_ends_with_every_arm_and_then_the_failures(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    write_jsonl("in.jsonl", texts(5))
    budgets = ["1B", *map(str, range(1, 19))]
    assert main(["-m", *JOB, f"tokens={','.join(budgets)}", "val_tokens=0", "tracking=none"]) == 1
    shown, progress = capsys.readouterr()
    title, *table, failure = shown.strip().splitlines()
    assert title == "19 arms: 1 failed, 18 built" and failure.startswith("[tokens=1B] ")
    assert max(map(len, table)) <= 40
    assert [row.split()[0] for row in table if " built" in row or " failed" in row] == budgets
    assert "[18/19] tokens=17: built outputs/tokenize/" in progress


ABLATION = [
    "experiment=filter_ablation",
    "steps.clean.dataset=raw.jsonl",
    "steps.tokens.val_dataset=val.jsonl",
]


@pytest.mark.slow
def test_in_the_filter_ablation_an_arm_is_one_run_with_its_values_and_figures(tracked, capsys):
    import pyarrow.parquet as pq

    repetitive = [f"The cat number {n} and the dog of the house. " * 20 for n in range(3)]
    write_jsonl("raw.jsonl", [*texts(50, words=200), *repetitive, "Too short."])
    write_jsonl("val.jsonl", texts(5, 1))
    assert main([*ABLATION, "steps.clean.dedup=none", "out=o", *tracked.keys]) == 0
    said, runs = capsys.readouterr().out, tracked.runs()
    arms = {
        run.data.params["filters"]: run
        for run in runs.values()
        if "filters" in run.data.params and "prep.arm" in run.data.tags
    }
    assert len(arms) == 4 and {parent_of(run) for run in arms.values()} == {
        runs["sweep of filter_ablation"].info.run_id
    }
    vals = set()
    for filters, arm in arms.items():
        metrics, out = (
            arm.data.metrics,
            {s: runs[f"{s} (filters={filters})"].data.params["out"] for s in ("clean", "tokens")},
        )
        assert {key for key, _ in arm.data.params.items() ^ arms["[]"].data.params.items()} <= {"filters"}
        assert arm.info.run_id in runs["sweep of filter_ablation"].data.tags["mlflow.note.content"]
        kept = pq.read_table(Path(out["clean"], "kept")).num_rows
        train, val = written(out["tokens"]).values()
        assert (metrics["clean.kept_documents"], metrics["tokens.train_tokens"]) == (kept, len(train))
        assert sum(value for name, value in metrics.items() if name.startswith("clean.removed.")) == 54 - kept
        assert parent_of(runs[f"tokens (filters={filters})"]) == arm.info.run_id
        rows = (
            line for line in said.splitlines() if line.startswith(f"  {filters} ")
        )  # two on a narrow screen
        assert {str(kept), f"{len(train):,}"} <= set(" ".join(rows).split())
        vals.add(tuple(val))
    assert len(vals) == 1 and arms["[gopher_repetition]"].data.metrics["clean.removed.gopher_repetition"] >= 3
    page = Path(said.rpartition("Report: ")[2].partition("\n")[0]).read_text()
    assert page == tracked.report(runs["sweep of filter_ablation"]) and "clean: removed (documents)" in page


def test_the_filter_ablation_needs_its_val_dataset(capsys):
    assert main([*ABLATION[:2], "tracking=none"]) == 2
    assert "steps.tokens.val_dataset" in capsys.readouterr().err


@pytest.mark.parametrize("launcher", ["basic", pytest.param("joblib", marks=pytest.mark.slow)])
def test_a_step_that_arms_share_is_one_run_whose_figures_they_all_have(launcher, tracked):
    steps = [
        "steps.a.task=tokenize",
        "steps.a.dataset=in.jsonl",
        "steps.b.task=mix",
        "steps.b.inputs=${steps.a.out}",
    ]
    assert (
        main(
            [
                "-m",
                "task=pipeline",
                *steps,
                "steps.b.tokens=1k,2k",
                f"hydra/launcher={launcher}",
                *tracked.keys,
            ]
        )
        == 0
    )
    runs = tracked.runs()
    assert runs.keys() == {
        "sweep of a-b",
        "a",
        *(name for n in (1, 2) for name in (f"b.tokens={n}k", f"b (b.tokens={n}k)")),
    }
    assert len(tracked.client.search_runs([runs["a"].info.experiment_id])) == 6
    for n in 1, 2:
        arm = runs[f"b.tokens={n}k"].data
        assert (arm.params["b.tokens"], arm.metrics["b.train_tokens"]) == (
            f"{n}k",
            len(expected(ROWS, tokens=1000 * n)["train"]),
        )
        assert arm.metrics["a.train_tokens"] == len(expected(ROWS)["train"])


def test_an_arm_of_one_task_has_a_swept_preset_as_a_param_and_its_headline_figures(tracked):
    assert main(["-m", *JOB, "format=llmc", "shards=small,large", "val_tokens=0", *tracked.keys]) == 0
    arm = tracked.runs()["shards=small"].data
    assert (arm.params["shards"], arm.params["format"], arm.tags["prep.arm"]) == ("small", "llmc", "tokenize")
    assert arm.metrics["train_tokens"] == len(expected(ROWS, val_tokens=0)["train"])
