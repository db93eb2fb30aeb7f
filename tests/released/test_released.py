"""What an earlier version wrote still opens. A failure here is fixed in prep, never by a new archive."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest

from prep import PrepError
from prep.cli.run import run_job
from prep.engine.manifest import manifests_in
from tests.faults.jobs import JOBS, request
from tests.faults.promises import Folder
from tests.inspection.made import faults
from tests.released.archive import ARCHIVES, STORE, unpack

EARLIER_DEFAULTS = {
    "samples": " shuffle=false",
    "mix": " sample=first",
    "convert:served": " scale_search=false",
}


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.removesuffix(".tar.xz"))
def stored(request):
    return unpack(request.param)


def finished_line(stored, task):
    line = stored["finished"].get(task) or pytest.skip(f"That version had no task={task}.")
    return line + EARLIER_DEFAULTS.get(task, "")


def outdated(stored):
    """mmgp misreads the first release's int8_convrot file, and nothing says that its samples are right.

    The second release removed near duplicates without looking at their operators.
    """
    return {"convert", "samples"} if "sft" not in stored["finished"] else {"clean"}


def run(line):
    return run_job(request(line))


@pytest.mark.parametrize("task", JOBS)
def test_a_finished_artifact_is_read_verified_and_reused(stored, task):
    out, line = Path("finished", task), finished_line(stored, task)
    assert {manifest.task for manifest in manifests_in(out)} == {task.partition(":")[0]}
    if task in outdated(stored):
        assert faults(str(out)) and run(line).state == "built"
    assert faults(str(out)) == []
    assert run(line).state == "reused"


@pytest.mark.parametrize("task", JOBS)
def test_with_its_inputs_gone_it_is_reused_unless_it_may_be_wrong(stored, task):
    line = finished_line(stored, task)
    shutil.rmtree("in")
    if faults(f"finished/{task}"):
        with pytest.raises(PrepError, match="known fault"):
            run(line)
    else:
        assert run(line).state == "reused"


@pytest.mark.parametrize("task", ["samples"])
def test_an_artifact_of_an_earlier_default_is_kept_and_the_message_names_the_value(stored, task):
    before = Folder(f"finished/{task}").files
    with pytest.raises(PrepError, match=f"To reuse it:{EARLIER_DEFAULTS[task]} "):
        run(stored["finished"][task])
    assert Folder(f"finished/{task}").files == before


def test_with_the_model_gone_a_default_matches_and_other_layers_do_not(stored):
    shutil.rmtree("in")
    line = stored["finished"]["hidden_states"]
    with pytest.raises(PrepError, match="may be affected"):
        run(line.replace("model=in/hidden_states/model", ""))
    with pytest.raises(PrepError, match="not a folder") as refusal:
        run(line.replace("layers=[1]", "layers=[0]"))
    assert "may be affected" not in str(refusal.value)


@pytest.mark.parametrize("name", ["checkpoints", "parts", "shards", "additive"])
def test_unfinished_work_is_started_again_with_a_line_that_says_so(stored, name):
    line = stored["unfinished"][name].split(" layout.")[0]
    result = run(line)
    assert result.state == "built" and "another release began it" in result.log
    run(line.replace("out=unfinished", "out=afresh"))
    now = Folder(f"unfinished/{name}")
    assert (now.files, now.has_work) == (Folder(f"afresh/{name}").files, False)


def test_a_new_run_joins_the_old_store(stored, cli):
    cli(*stored["finished"]["shard"].split(), "tracking=local")
    with contextlib.closing(sqlite3.connect(STORE)) as store:
        runs = store.execute("select experiment_id, status from runs").fetchall()
    assert runs == [(runs[0][0], "FINISHED")] * 2
    assert len(list(Path("outputs").rglob("report.html"))) == 2


@pytest.mark.slow
def test_sync_adds_every_old_artifact_to_the_old_store_with_its_headline_figures(stored, cli):
    def read(query):
        with contextlib.closing(sqlite3.connect(STORE)) as store:
            return set(store.execute(query))

    before = [read(f"select * from {table}") for table in ("runs", "params", "metrics")]
    cli("task=sync", "input=finished", "tracking=local")
    after = [read(f"select * from {table}") for table in ("runs", "params", "metrics")]
    assert all(old < new for old, new in zip(before, after, strict=True))
    [made] = manifests_in(Path("finished/tokenize"))
    query = f"select value from metrics where key = 'train_tokens' and run_uuid = '{made.run_id}'"
    assert read(query) == {(made.stats["train"]["tokens"],)}
