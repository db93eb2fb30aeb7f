"""Hub datasets: all of a repository's files are accounted for, and a stream survives its process's faults."""

import os
import threading
import time

import pytest

from prep.stores import retry
from prep.stores.retry import Cancelled, RemoteError, Scope, Transient
from prep.text import hub_datasets
from prep.text.source import Streamed
from tests.corpora import write_jsonl, write_parquet
from tests.tasks.test_tokenize_remote import hub, read  # noqa: F401

REPOSITORIES = {
    "beside": "corpus.jsonl test.jsonl",
    "mixed": "a.jsonl b.jsonl c.part",
    "formats": "train-0.jsonl train-1.jsonl train-2.parquet",
    "named": "base/train.jsonl base/test.jsonl red-team/attempts.jsonl",
    "card": "a.jsonl README.md logo.png load.py",
    "listed": "rows/a.jsonl rows/b_test.jsonl raw.zip",
}


def test_a_hub_dataset_is_read_in_full_and_without_its_test_split(hub):  # noqa: F811
    for repository, names in REPOSITORIES.items():
        folder = hub.commit(f"org/{repository}")
        for name in names.split():
            (write_parquet if name.endswith(".parquet") else write_jsonl)(folder / name, [name])
    (folder / "README.md").write_text("---\nconfigs:\n- {config_name: default, data_files: rows/*}\n---\n")
    cases = [
        ({"path": "org/beside"}, "in no split: hf://datasets/org/beside@"),
        ({"path": "org/beside", "split": "test"}, ["test.jsonl"]),
        ({"path": "hf://datasets/org/beside/*"}, "split beside other data"),
        ({"path": "hf://datasets/org/beside/*", "exclude": "test"}, ["corpus.jsonl"]),
        ({"path": "org/mixed"}, "c.part"),
        ({"path": "org/mixed", "exclude": "c.part"}, ["a.jsonl", "b.jsonl"]),
        ({"path": "org/formats"}, "train-2.parquet"),
        ({"path": "org/named"}, ["base/train.jsonl"]),
        ({"path": "org/card"}, ["a.jsonl"]),
        ({"path": ["org/card", "hf://datasets/org/card/*.jsonl"]}, ["a.jsonl"]),
        ({"path": "org/listed"}, "split beside other data"),
        ({"path": "org/listed", "exclude": "b_test"}, ["rows/a.jsonl"]),
        ({"path": "hf://datasets/org/web/small"}, "small/test-0.parquet"),
        ({"path": "hf://datasets/org/web@main/small/test-*"}, ["test"]),
    ]
    for (keys, wanted), got in zip(cases, read(hub, *(keys for keys, _ in cases)), strict=True):
        assert got == wanted if isinstance(wanted, list) else "InputError" in got and wanted in got, keys


def faulty_stream(streamed, skip, parent):
    """Run in the child: send one table, and then fail as the split's name says."""
    if skip == 3:
        parent.send(None)
        return
    parent.send(b"%d" % skip)
    if streamed.split == "hangs":
        time.sleep(60)
    if streamed.split == "dies":
        os._exit(9)
    parent.send(Transient("503") if streamed.split == "flaky" else "no such field")


@pytest.fixture
def stream(monkeypatch):
    monkeypatch.setattr(hub_datasets, "_send_tables", faulty_stream)
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0)
    return lambda split: hub_datasets.streamed_tables(Streamed("org/a", None, "0", split, ("hf://a",)))


def test_a_stream_goes_on_after_the_tables_that_it_gave_before_a_fault(stream):
    assert list(stream("flaky")) == [b"0", b"1", b"2"]


@pytest.mark.parametrize(("split", "words"), [("dies", "its process died"), ("fails", "no such field")])
def test_a_stream_that_fails_is_an_error_and_not_its_end(stream, split, words):
    with pytest.raises(RemoteError, match=words):
        list(stream(split))


def test_a_waiting_stream_ends_when_its_reader_is_cancelled(stream):
    tables, scope = stream("hangs"), Scope()
    with scope.entered(), pytest.raises(Cancelled):
        assert next(tables) == b"0"
        threading.Timer(0.1, scope.cancel).start()
        next(tables)
