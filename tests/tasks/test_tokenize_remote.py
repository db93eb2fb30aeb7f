"""URLs and hub datasets, through the real clients and a stand-in hub."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from tests.corpora import expected, gpt2, texts, tokenize, write_jsonl, write_parquet, written
from tests.hub_server import TOKEN, HubServer
from tests.servers import FileServer

ROWS = texts(3000)
CARD = """---
configs:
- config_name: small
  data_files: [{split: train, path: small/train-*}, {split: test, path: small/test-*}]
- config_name: large
  data_files: large/*
---
"""
# The clients read HF_ENDPOINT at import, so all cases share one process of their own.
READ = """
import json, sys, types
from prep.core.errors import PrepError
from prep.core.settings import parse_settings
from prep.text.dataset import Dataset
from prep.engine.phases import Position
from prep.text.corpus import Corpus, read_units

for keys in json.loads(sys.argv[1]):
    try:
        pins = keys.pop("pins", {})
        dataset = parse_settings(Dataset, keys)
        files = dataset.resolve(types.SimpleNamespace(out=None, task=None), pins).files
        found = read_units(Corpus(files, dataset.options()).units(Position()), list, 2, lambda: None)
        print(json.dumps([t for _, rows in found for _, batch in rows for t in batch.texts.to_pylist()]))
    except PrepError as error:
        print(json.dumps(f"{type(error).__name__}: {error}"))
"""


@pytest.fixture
def hub(tmp_path):
    gpt2()
    (cache := tmp_path / "home" / "hub").mkdir(parents=True)
    (cache / "models--openai-community--gpt2").symlink_to(
        Path(HF_HUB_CACHE, "models--openai-community--gpt2")
    )
    with HubServer(tmp_path / "hub") as hub:
        hub.env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(cache.parent), "HF_HUB_CACHE": str(cache)}
        hub.env |= {"HF_TOKEN": "", "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        folder = hub.commit("org/web")
        (folder / "README.md").write_text(CARD)
        for part in range(3):
            write_parquet(folder / f"small/train-{part}.parquet", ROWS[part * 1000 :][:1000])
        write_parquet(folder / "small/test-0.parquet", ["test"])
        write_parquet(folder / "large/0.parquet", ["large"])
        yield hub


def read(hub, *cases):
    command = [sys.executable, "-c", READ, json.dumps(cases)]
    done = subprocess.run(command, env=os.environ | hub.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


def test_a_hub_dataset_as_val_dataset_is_its_validation_split_or_the_one_named(hub, cli):
    folder = hub.commit("org/stories")
    for split, rows in {"train": ROWS[:50], "validation": ROWS[40:60], "test": ROWS[60:70]}.items():
        write_parquet(folder / f"data/{split}-00000-of-00001.parquet", rows)
    cli.env, job = hub.env, "task=tokenize dataset=org/stories"
    cli.run_all([f"{job} val_dataset=org/stories out=a", f"{job} val_dataset.split=test out=b"])
    for out, train, val in ("a", ROWS[:40], ROWS[40:60]), ("b", ROWS[:50], ROWS[60:70]):
        right = {"train": train, "val": val}
        assert written(out) == {split: expected(rows, val_tokens=0)["train"] for split, rows in right.items()}
    said = cli.fails(*job.split(), "val_dataset=org/web", "val_dataset.name=small", "out=c")
    assert "Set val_dataset.split to one of" in said


def test_a_gated_hub_dataset_gives_the_reference_tokens_and_one_input(hub, cli):
    hub.gated.add("org/web")
    hub.faults, hub.cdn.faults, hub.cdn.uses = [503, 429], ["drop", 500], 1
    keys = "task=tokenize", "dataset=org/web", "dataset.name=small", "val_tokens=500", "out=out"
    said = cli(*keys, env=hub.env | {"HF_TOKEN": TOKEN})
    assert written("out") == expected(ROWS, val_tokens=500)
    inputs = json.loads(Path("out/tokens.prep.json").read_text())["inputs"]
    assert inputs[:-1] == [{"path": "hf://datasets/org/web", "role": "hub", "version": hub.heads["org/web"]}]
    assert "org/web, config small, split train" in said.stdout
    assert hub.cdn.requests and not any("authorization" in seen.headers for seen in hub.cdn.requests)


@pytest.mark.slow
def test_an_offset_leads_to_the_row_at_the_commit_that_was_read(hub, cli):
    cli("task=tokenize", "dataset=org/web", "dataset.name=small", "val_tokens=0", "out=out", env=hub.env)
    write_jsonl(hub.commit("org/web") / "new.jsonl", ["new"])
    last = len(written("out")["train"]) - 1
    found = json.loads(cli("task=inspect", "input=out", f"at={last}", "json=true", env=hub.env).stdout)
    assert found["file"].endswith("small/train-2.parquet")
    assert (found["row"], found["text"], found["verified"]) == (999, ROWS[-1], True)


def test_mistakes_get_an_error_with_the_remedy(hub):
    write_jsonl(hub.commit("org/gated") / "a.jsonl", ["a"])
    hub.gated.add("org/gated")
    (hub.commit("org/code") / "code.py").write_text("raise SystemExit(1)")
    write_jsonl("my/corpus/a.jsonl", ["a"])
    cases = {
        "InputUnavailable: my/corpsu does not exist. Did you mean corpus?": {"path": "my/corpsu"},
        "hub has no such dataset": {"path": "org/wbe"},
        "gated. Ask for access": {"path": "org/gated"},
        "no remote code": {"path": "org/code"},
        "no such revision": {"path": "org/web", "revision": "v9"},
        "several configs. Set dataset.name to one of: small, large": {"path": "org/web"},
        "Did you mean small?": {"path": "org/web", "name": "smal"},
        "dataset.split to one of: train, test": {"path": "org/web", "name": "small", "split": "val"},
    }
    for words, message in zip(cases, read(hub, *cases.values()), strict=True):
        assert words in message


def test_splits_globs_and_pinned_commits(hub):
    pins = {"hf://datasets/org/web": hub.heads["org/web"]}
    write_jsonl(hub.commit("org/web") / "new.jsonl", ["new"])
    assert read(
        hub,
        {"path": "org/web"},
        {"path": "org/web", "name": "small", "split": "test", "pins": pins},
        {"path": "hf://datasets/org/web/small/train-*.parquet", "pins": pins},
        {"path": "org/web", "name": "small", "exclude": "small/*-{0,2}.parquet", "pins": pins},
        {"path": "hf://datasets/org/web/{large,small,small/test-*}", "exclude": "train-*", "pins": pins},
    ) == [["new"], ["test"], ROWS, ROWS[1000:2000], ["large", "test"]]


@pytest.mark.slow
def test_a_blank_line_of_a_text_dataset_is_a_row(hub):
    (hub.commit("org/lines") / "train.txt").write_text("one\n\ntwo\n")
    assert read(hub, {"path": "org/lines", "column": "text"}) == [["one", "", "two"]]


@pytest.mark.peer
def test_builder_options_give_the_rows_of_datasets(hub):
    folder = hub.commit("org/field")
    (folder / "README.md").write_text(
        "---\nconfigs:\n- {config_name: default, data_files: a.json, field: rows}\n---\n"
    )
    (folder / "a.json").write_text(json.dumps({"rows": [{"text": "a", "n": 1}, {"text": "b", "n": 2}]}))
    assert read(hub, {"path": "org/field", "where": "n > 1"}) == [[None, "b"]]


@pytest.mark.peer
def test_a_stream_is_closed_when_the_budget_is_met(hub, cli):
    rows = [row.replace("\n", " ") for row in ROWS] * 30
    (hub.commit("org/lines") / "train.txt").write_text("\n".join(rows))
    cli("task=tokenize", "dataset=org/lines", "tokens=5k", "val_tokens=50", "out=out", env=hub.env)
    assert written("out") == expected(rows, tokens=5000, val_tokens=50)


def test_a_url_is_reused_with_a_new_signature_or_no_server():
    write_parquet("served/a.parquet", ROWS)
    with FileServer("served") as server:
        first = tokenize(f"{server.url}/a.parquet?signature=hush", val_tokens=500)
        assert written("out") == expected(ROWS, val_tokens=500)
        assert "hush" not in Path("out/tokens.prep.json").read_text()
        assert tokenize(f"{server.url}/a.parquet?signature=new", val_tokens=500).files == first.files
        server.fault_for = lambda request: "reset"
        assert tokenize(f"{server.url}/a.parquet?signature=new", val_tokens=500).files == first.files


def test_the_process_exits_while_requests_hang(cli):
    write_parquet("served/a.parquet", ROWS * 4)
    write_parquet("served/b.parquet", ROWS * 4)
    with FileServer("served") as server:
        server.fault_for = lambda seen: (
            "hang" if "b." in seen.path and seen.headers["range"] != "bytes=0-0" else None
        )
        path = f"dataset.path=[{server.url}/a.parquet,{server.url}/b.parquet]"
        with cli.start("task=tokenize", path, "tokens=1k", "val_tokens=10", "out=out") as process:
            assert process.wait(25) == 0, process.stderr.read()
