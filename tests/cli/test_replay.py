"""The config that a run records gives the same bytes when it is run as it is."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from prep.cli.jobs import jobs_of
from prep.cli.overrides import rewrite
from prep.cli.presets import Presets
from prep.core.replay import as_yaml
from prep.tasks import NAMES, find_task
from tests.corpora import texts, write_jsonl

RECIPE = """
sources: {one: a.safetensors, two: b.safetensors}
groups:
  trunk: {prefixes: [trunk], shared: true, path: trunk.safetensors, metadata: {version: 1.10, n: 1e3, t: "${x}"}}
  head: {path: "{source}/head.safetensors"}
"""
STEPS = """
steps:
  text: {task: tokenize, dataset: in.jsonl, val_every: 10, name: "1e3", format: llmc}
  cut: {task: mix, inputs: "${steps.text.out}", tokens: 1k, tracking: {run_name: mine}}
  shards: {task: shard, input: a.safetensors, shard_size: 20kB}
  parts: {task: split, input: ., recipe: recipe.yaml}
"""
COMMANDS = {
    "tokenize": r"task=tokenize dataset=in.jsonl tokens=1k 'dataset.where=text != \"\${x}\"'".replace(
        '\\"', '"'
    ),
    "shard": "task=shard input=a.safetensors shard_size=20kB",
    "merge": "task=merge 'input=[{path:a.safetensors,prefix:1.10,cast:bf16},b.safetensors]' name=007",
    "split": "task=split input=. recipe=recipe.yaml",
    "auto": "task=split input=a.safetensors,b.safetensors recipe=auto",
    "pipeline": "task=pipeline steps=steps.yaml",
}


@pytest.fixture(autouse=True)
def inputs():
    write_jsonl("in.jsonl", texts(200))
    for seed, name in enumerate("ab"):
        trunk = {f"trunk.{n}": np.full((64, 64), n, "f4") for n in range(3)}
        save_file(trunk | {"head": np.full((64, 64), 9 + seed, "f4")}, f"{name}.safetensors")
    Path("recipe.yaml").write_text(RECIPE)
    Path("steps.yaml").write_text(STEPS)


def files(folder):
    """The bytes of every output below a folder."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    found = {
        str(path.relative_to(folder)): path.read_bytes()
        for path in paths
        if not (".prep" in str(path) or ".hydra" in path.parts or path.name == "multirun.yaml")
    }
    assert found
    return found


def recorded(store, name=None):
    """Save the config of a store's newest run without a parent."""
    import mlflow

    client = mlflow.MlflowClient(store)
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
    run = next(run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    Path("saved").mkdir(exist_ok=True)
    shutil.copy(client.download_artifacts(run.info.run_id, "config.yaml"), f"saved/{name or 'config'}.yaml")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_recorded_config_replays_in_place_and_elsewhere(command, run, store):
    run(f"{command} out=first tracking.uri={store}")
    recorded(store)
    made = files("first")
    Path("recipe.yaml").unlink()
    Path("steps.yaml").unlink()
    assert "up to date" in run("--config-path saved") and "wrote" not in run.out
    shutil.rmtree("first")
    run("--config-path saved --config-name config out=second")
    assert not Path("first").exists() and "Record:" not in run.out
    run("--config-name saved/config.yaml")
    assert files("first") == files("second") == made


@pytest.mark.parametrize(
    "sweep",
    [
        "task=shard input=a.safetensors vars.size=20kB,40kB 'shard_size=${vars.size}'",
        "task=pipeline steps=steps.yaml steps.cut.tokens=1k,2k",
    ],
)
@pytest.mark.slow
def test_a_recorded_sweep_replays(sweep, run, store):
    run(f"-m {sweep} hydra.sweep.dir=first tracking.uri={store}")
    recorded(store)
    assert Path("saved/config.yaml").read_text() == Path("first/multirun.yaml").read_text()
    made = files("first")
    shutil.rmtree("first")
    run("--config-path saved")
    run("--config-path saved 'out=second/${hydra:job.num}'")
    assert files("first") == files("second") == made


def test_the_record_of_ranks_replays_in_one_process_and_does_not_force(run):
    for rank in 0, 1, 0:
        run(f"{COMMANDS['shard']} hydra.run.dir=first layout.world_size=2 layout.rank={rank} force=true")
    run("--config-path first/.hydra out=second")
    assert files("first") == files("second")
    run("--config-path first/.hydra shard_size=40kB", status=1)


def test_a_synced_run_replays(run, store):
    run(f"{COMMANDS['shard']} out=first")
    run(f"task=sync input=first tracking.uri={store} tracking.experiment=synced")
    recorded(store)
    run("--config-path saved out=second")
    assert files("first") == files("second")


def test_a_secret_is_not_recorded_and_must_be_given_again(run):
    job = jobs_of(rewrite(["task=hidden_states", "backend.api_key=hunter2"], Presets()), Presets(), False)[0]
    Path("config.yaml").write_text(as_yaml(job.config()))
    assert "hunter2" not in Path("config.yaml").read_text()
    assert "Set backend.api_key again" in run.refuses("--config-path . --cfg job")
    run("--config-path . backend.api_key=again --cfg job")


@pytest.mark.slow
@pytest.mark.parametrize("release", ["first_release", "second_release"])
def test_the_stores_of_each_release_open_and_their_records_replay(release, run, tmp_path, request):
    Path("recipe.yaml").write_text(RECIPE.replace("1.10", "one"))
    Path("steps.yaml").write_text(STEPS.replace(", tracking: {run_name: mine}", ""))
    for name in "shard", "pipeline":
        store = f"sqlite:///{tmp_path}/old.db"
        request.getfixturevalue(release)(*COMMANDS[name].split(), f"out=old_{name}", f"tracking.uri={store}")
        recorded(store, name)
        run(
            f"--config-path saved --config-name {name} out=new_{name} tracking.uri={store} tracking.enabled=true"
        )
        assert "Record:" in run.out
        assert files(f"new_{name}") == files(f"old_{name}")


@pytest.mark.slow
def test_a_released_record_of_convert_replays(second_release, run):
    save_file({"weight": np.ones((4, 4), np.float32)}, "in.safetensors")
    second_release("task=convert", "input=in.safetensors", "variants=bf16", "out=old", "hydra.run.dir=record")
    assert "engine:" in Path("record/.hydra/config.yaml").read_text()
    run("--config-path record/.hydra out=new")
    assert files("new") == files("old")


def replayed(job):
    Path("config.yaml").write_text(as_yaml(job.config()))
    presets = Presets(config_name="config.yaml")
    return jobs_of([], presets, False)[0]


@pytest.mark.parametrize("task", [name for name in NAMES if name != "pipeline"])
def test_every_tasks_example_reads_back(task):
    import shlex

    typed = [f"task={task}", *shlex.split(find_task(task).example)]
    job = jobs_of(rewrite(typed, Presets()), Presets(), False)[0]
    assert replayed(job).request.settings == job.request.settings
    assert yaml.safe_load(Path("config.yaml").read_text())["task"] == task


@given(
    st.lists(
        st.sampled_from(["${", "\\", "}", "'", '"', "[", "]", ",", "1.10", "1e3", "null", "no", " "]),
        min_size=1,
        max_size=5,
    )
)
def test_any_text_survives_an_escape_and_a_yaml_file(parts):
    from omegaconf import OmegaConf

    from prep.core.replay import escaped
    from prep.core.yaml_files import read_yaml

    Path("text.yaml").write_text(as_yaml(escaped({"text": (text := "".join(parts))})))
    assert OmegaConf.create(read_yaml(Path("text.yaml"))).text == text
