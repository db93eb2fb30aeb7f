"""Real jobs in a real MLflow store: their tags and names, and the links from their manifests."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock

import prep
from prep.cli.main import main
from prep.engine.manifest import Manifest
from prep.tracking.record import link_manifest
from tests.cli import test_needs
from tests.corpora import texts, write_jsonl
from tests.inspection.made import described, faults, model
from tests.servers import FileServer
from tests.tracking.conftest import eventually, free_port

JOB = ["task=tokenize", "dataset=in.jsonl"]
PIPELINE = ["task=pipeline", "out=o", "steps.a.task=tokenize", "steps.a.dataset=in.jsonl"]
PIPELINE += ["steps.b.task=mix", "steps.b.inputs=${steps.a.out}"]


@pytest.fixture(autouse=True)
def corpus(own_folder):
    write_jsonl("in.jsonl", texts(100))


@pytest.fixture
def tracked(store, client):
    """Return a function that runs a command, and returns all runs of this test's experiment by name."""

    def run(*keys):
        assert main([*keys, f"tracking.uri={store.uri}", f"tracking.experiment={store.experiment}"]) == 0
        experiment = client.get_experiment_by_name(store.experiment).experiment_id
        return {each.info.run_name: each for each in client.search_runs([experiment])}

    return run


def link_in(folder, name="tokens"):
    return json.loads(Path(folder, f"{name}.prep.json").read_text())["tracking"]


def test_tags_and_the_name_reach_the_run_and_not_the_fingerprint(tracked):
    tags = ["tracking.tags.version=1.10", "tracking.tags.team.lead=é, ü", "tracking.tags.api_key=hunter2"]
    tracked(*JOB, *tags, "tracking.run_name=first try")
    runs = tracked(*JOB, "tracking.run_name=again")
    expected = {"version": "1.10", "team.lead": "é, ü", "api_key": "***"}
    assert expected.items() <= runs["first try"].data.tags.items()
    assert runs["again"].data.tags["prep.reused"] == "true" and "version" not in runs["again"].data.tags


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("tracking.tags=a", "add .NAME"),
        ("tracking.tags.prep.task=a", "reserved"),
        ("tracking.tags.mlflow.runName=a", "tracking.run_name"),
    ],
)
def test_a_tag_that_cannot_work_is_refused(typed, message, capsys):
    assert main([*JOB, typed]) != 0
    assert message in capsys.readouterr().err


def test_a_sweeps_parent_gets_only_what_its_jobs_share(tracked):
    keys = ["-m", *JOB, "tokens=100,200", "tracking.tags.paper=a", "tracking.tags.size=${tokens}"]
    runs = tracked(*keys, "tracking.run_name=n${tokens}")
    labels = {name: (run.data.tags["paper"], run.data.tags.get("size")) for name, run in runs.items()}
    assert labels == {"sweep of tokenize": ("a", None), "n100": ("a", "100"), "n200": ("a", "200")}
    assert tracked(*keys, "tracking.run_name=all").keys() - runs.keys() == {"all", "tokens=100", "tokens=200"}


def test_a_pipeline_takes_the_name_and_its_steps_inherit_the_tags(tracked):
    runs = tracked(*PIPELINE, "tracking.run_name=all", "tracking.tags.x=1", "steps.b.tracking.run_name=last")
    assert {name: run.data.tags["x"] for name, run in runs.items()} == {"all": "1", "a": "1", "last": "1"}
    assert [link_in(f"o/{step}")["run_id"] for step in "ab"] == [runs[n].info.run_id for n in ("a", "last")]
    assert described("o/b")["lineage"][0]["made_by"]["run_id"] == runs["a"].info.run_id


def test_the_cleaning_preset_links_each_step_to_the_run_before_it(tracked):
    runs = tracked("experiment=clean_mix", "steps.clean.dataset=in.jsonl", "steps.clean.filters=[]", "out=o")
    for step, before in ("tokens", "clean"), ("mix", "tokens"):
        assert runs[step].data.tags["prep.input_run.0"] == runs[before].info.run_id


def test_the_manifest_python_and_inspect_all_lead_to_the_run(store, client, capsys):
    tracking = {"uri": store.uri, "experiment": store.experiment}
    [manifest] = prep.run("tokenize", dataset="in.jsonl", out="o", tracking=tracking)
    run = client.get_run(manifest.run_id)
    assert run.data.tags["prep.artifact.tokens.fingerprint"] == manifest.fingerprint
    expected = tracking | {"run_id": run.info.run_id, "experiment_id": run.info.experiment_id}
    assert link_in("o") == manifest.tracking == expected
    capsys.readouterr()
    assert main(["task=inspect", "input=o"]) == 0
    assert f"MLflow run {run.info.run_id}" in capsys.readouterr().out
    assert faults("o") == [] and sorted(Path("o").glob(".*")) == []


def test_reuse_keeps_the_link_and_rebuilding_replaces_it(tracked):
    model()
    keys = ["task=convert", "input=model.safetensors", "out=o"]
    tracked(*keys, "variants=bf16", "tracking.run_name=first")
    before = Path("o/model_bf16.prep.json").read_bytes()
    runs = tracked(*keys, "variants=[bf16,int8]", "include=up_proj", "tracking.run_name=second")
    assert Path("o/model_bf16.prep.json").read_bytes() == before
    assert link_in("o", "model_int8")["run_id"] == runs["second"].info.run_id
    model(seed=1)
    assert main([*keys, "variants=bf16", "force=true", "tracking=none"]) == 0
    assert link_in("o", "model_bf16") == {}


@pytest.mark.parametrize("launcher", ["basic", "joblib"])
def test_each_job_of_a_sweep_with_ranks_links_to_its_own_run(tracked, launcher):
    keys = ["tokens=100,200", "out=o/${tokens}", "layout.world_size=2", f"hydra/launcher={launcher}"]
    runs = tracked("-m", *JOB, *keys)
    assert [link_in(f"o/{n}")["run_id"] for n in (100, 200)] == [
        runs[f"tokens={n}"].info.run_id for n in (100, 200)
    ]


def test_the_rank_that_finishes_writes_the_link(tracked):
    assert main([*JOB, "out=o", "layout.world_size=2", "layout.rank=0", "tracking=none"]) == 0
    [run] = tracked(*JOB, "out=o", "layout.world_size=2", "layout.rank=1").values()
    assert link_in("o")["run_id"] == run.info.run_id


def test_sync_links_manifests_without_changing_what_they_identify(tracked, capsys):
    assert main([*PIPELINE, "tracking=none"]) == 0
    before = Manifest.read(Path("o/a/tokens.prep.json"))
    runs = tracked("task=sync", "input=o")
    assert [link_in(f"o/{step}")["run_id"] for step in "ab"] == [runs[step].info.run_id for step in "ab"]
    assert replace(Manifest.read(before.path), tracking={}) == before
    link_manifest(Manifest.read(before.path), {})  # as if an earlier release had recorded it
    assert len(tracked("task=sync", "input=o")) == 2 and link_in("o/a")["run_id"] == runs["a"].info.run_id
    capsys.readouterr()
    assert main([*PIPELINE, "tracking=none"]) == 0
    assert capsys.readouterr().out.count("up to date") >= 2


def test_the_artifact_is_committed_while_the_store_is_still_blocked(cli, tmp_path):
    with FileLock("runs.db.lock"):
        job = cli.start(*JOB, "out=o", "tracking.uri=sqlite:///runs.db")
        eventually(Path("o/tokens.prep.json").exists)
        assert link_in("o") == {}
    job.communicate()
    assert job.returncode == 0 and link_in("o")["uri"] == f"sqlite:///{tmp_path}/runs.db"


@pytest.mark.slow
def test_a_server_is_linked_without_its_password_and_a_dead_one_not_at_all(server):
    assert main([*JOB, "out=dead", f"tracking.uri=http://127.0.0.1:{free_port()}"]) == 0
    assert main([*JOB, "out=o", f"tracking.uri={server.replace('://', '://me:hunter2@')}"]) == 0
    assert (link_in("dead"), link_in("o")["uri"]) == ({}, server)
    assert described("o")["tracking"]["open"].startswith(f"{server}/#/experiments/")


def test_a_replaced_deleted_or_unwritable_manifest_is_left_alone(caplog):
    keys = {"dataset": "in.jsonl", "out": "o", "tracking": "none"}
    [old] = prep.run("tokenize", **keys)
    [new] = prep.run("tokenize", tokens=100, force=True, **keys)
    link_manifest(old, {"run_id": "a"})
    Path("o/.prep").touch()  # the folder's lock cannot be created, even by root
    link_manifest(new, {"run_id": "a"})
    assert link_in("o") == {} and "task=sync adds it later" in caplog.text
    shutil.rmtree("o")
    link_manifest(new, {"run_id": "a"})
    assert not Path("o").exists()


def test_an_earlier_release_says_that_the_manifest_is_newer(tracked, first_release):
    tracked(*JOB, "out=o")
    assert "from a newer prep" in first_release.run(*JOB, "out=o").stderr


def test_sync_records_an_artifact_on_a_web_server_and_says_that_it_cannot_link_it(cli):
    cli("task=tokenize", f"dataset.path={write_jsonl('a.jsonl', texts(20))}", "val_tokens=0", "out=made")
    with FileServer(".") as server:
        done = cli("task=sync", f"input={server.url}/made/tokens.prep.json", "tracking=local")
    assert "recorded 1 of 1" in done.stdout and "can only be read" in done.stderr


def test_a_failed_gate_and_the_steps_that_it_stopped_are_on_record_and_in_the_replay(store, client):
    test_needs.gated(seed=1)
    assert (
        main([*test_needs.JOB, f"tracking.uri={store.uri}", f"tracking.experiment={store.experiment}"]) == 1
    )
    experiment = client.get_experiment_by_name(store.experiment).experiment_id
    runs = {each.info.run_name: each for each in client.search_runs([experiment])}
    states = {name: each.info.status for name, each in runs.items()}
    assert states == {
        "steps": "FAILED",
        "same": "FAILED",
        "copy": "KILLED",
        "check": "KILLED",
        "apart": "FINISHED",
    }
    assert runs["copy"].data.tags["prep.error"] == "It needs same, which failed."
    assert (
        "with other values"
        in Path(client.download_artifacts(runs["same"].info.run_id, "prep.log", ".")).read_text()
    )
    config = client.download_artifacts(runs["steps"].info.run_id, "config.yaml", ".")
    assert main(["--config-name", config, "tracking=none"]) == 1 and not Path("o/copy").exists()
