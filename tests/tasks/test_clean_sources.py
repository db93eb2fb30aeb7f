import json
import shlex
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import prep
from prep.cleaning.screen import Screen
from prep.cli.main import main
from prep.core.errors import PrepError
from prep.engine.manifest import Manifest
from prep.inspection.artifact import rebuild_command
from prep.inspection.format import Inspection
from prep.text.readers import plain
from tests.corpora import tokenize, write_jsonl, write_parquet
from tests.servers import FileServer
from tests.sft_made import random_chats, sft, write_inputs


def clean(out="out", **keys):
    prep.run("clean", out=out, tracking="none", **keys)
    return pq.read_table(f"{out}/kept").to_pylist()


def test_an_earlier_source_wins_and_every_count_is_given_by_source():
    write_parquet("web.parquet", ["a", "b", "b", "spam"], score=[1, 1, 1, 0])
    write_jsonl("books.jsonl", [{"meta": {"body": text}, "text": "title"} for text in ("b", "cc", "a")])
    write_jsonl("none.jsonl", [])
    Path("src/lib").mkdir(parents=True)
    Path("src/lib/x.py").write_text("cc")
    Path("src/y.py").write_text("ddd")
    line = (
        "task=clean sources.the-web=web.parquet sources.the-web.where=score>0 sources.none=none.jsonl "
        "sources.books.path=books.jsonl sources.books.column=meta.body sources.code=src/**/*.py dedup=exact out=out"
    )
    assert main([*line.split(), "tracking=none"]) == 0
    kept, removed = (pq.read_table(f"out/{folder}").to_pylist() for folder in ("kept", "removed"))
    assert [(row["source_name"], row["text"], row["path"], row["books_text"]) for row in kept] == [
        ("the-web", "a", None, None),
        ("the-web", "b", None, None),
        ("books", "cc", None, "title"),
        ("code", "ddd", "y.py", None),
    ]
    assert kept[2]["meta"] == {"body": None}
    assert [(row["source_name"], row["kept_source_name"]) for row in removed] == [
        ("the-web", "the-web"),
        ("the-web", None),
        ("books", "the-web"),
        ("books", "the-web"),
        ("code", "books"),
    ]
    sources = (manifest := Manifest.read(Path("out/clean.prep.json"))).stats["sources"]
    assert [(own["read"], own["documents"], own["text_bytes"]) for own in sources.values()] == [
        (4, 2, 2),
        (0, 0, 0),
        (3, 1, 2),
        (2, 1, 3),
    ]
    assert sources["books"]["repeats"] == {"the-web": 2, "none": 0, "books": 0, "code": 0}
    assert sources["code"]["funnel"] == [{"documents": 0, "bytes": 0}, {"documents": 1, "bytes": 2}]
    command = shlex.split(rebuild_command(manifest, lambda task: Inspection()))
    assert main([*command[1:], "tracking=none"]) == 0  # another request would be refused
    again = clean("again", sources={"old": "out"})
    assert [(row["source_name"], row["original_source_name"]) for row in again] == [
        ("old", row["source_name"]) for row in kept
    ]


def test_plain_text_keeps_its_path_below_the_folder_that_was_named(monkeypatch):
    monkeypatch.setattr(plain, "LONG_TEXT", 10)
    Path("notes/2024").mkdir(parents=True)
    Path("notes/2024/a.md").write_text("A text that is long.")
    Path("notes/2024/b.html").write_text("<p>A page.")
    expected = [
        {"text": "A text that is long.", "path": "2024/a.md"},
        {"text": "A page.", "path": "2024/b.html"},
    ]
    assert clean(dataset="./notes") == expected
    assert clean("named", sources={"n": "./notes"}) == [row | {"source_name": "n"} for row in expected]


def test_chats_of_several_layouts_are_cleaned_together_and_not_with_text():
    chats = write_inputs(random_chats(5))
    write_jsonl("pairs.jsonl", [{"prompt": "Who?", "completion": "Nobody."}, chats[0]])
    empty = {"no_lines": write_jsonl("none.jsonl", []), "no_rows": write_parquet("none.parquet", [])}
    sources = {"long_chats": "chats.jsonl", **empty, "question_and_answer_pairs": "pairs.jsonl"}
    assert len(clean("cleaned", sources=sources, dedup="exact")) == 6
    sft(path="./cleaned")
    assert json.loads(Path("out/sft.prep.json").read_text())["stats"]["samples"] == 6
    with pytest.raises(PrepError, match=r"_pairs holds chats, and sources\.web does not"):
        clean("mixed", sources=sources | {"web": write_jsonl("web.jsonl", ["A text."])})


def test_a_token_is_traced_to_its_row_in_a_remote_source(tmp_path, capsys):
    write_jsonl("a.jsonl", ["one"])
    write_jsonl("served/b.jsonl", ["one", "two"])
    with FileServer(tmp_path / "served") as server:
        clean(sources={"a": "a.jsonl", "b": f"{server.url}/b.jsonl"}, dedup="exact")
        tokenize("./out", "tokens", val_tokens=0)
        assert main(["task=inspect", "input=tokens", "at=2"]) == 0
    printed = capsys.readouterr().out
    assert f"{server.url}/b.jsonl, row 1" in printed and "is gone" not in printed


@pytest.mark.parametrize(
    ("own", "keys", "message"),
    [
        ({"column": "txet"}, {}, "txet"),
        ({"where": "score > 0"}, {}, "score"),
        ({}, {"keep": "score > 0"}, r"sources\.late: keep: there is no column score"),
    ],
)
def test_a_key_that_does_not_fit_a_later_source_stops_the_job_before_the_first_is_read(
    monkeypatch, own, keys, message
):
    write_parquet("web.parquet", ["a"], score=[1])
    write_parquet("late.parquet", ["b"])
    files, real = [], Screen.__call__
    monkeypatch.setattr(Screen, "__call__", lambda self, rows: files.append(rows[0][0]) or real(self, rows))
    with pytest.raises(PrepError, match=message):
        clean(sources={"web": "web.parquet", "late": {"path": "late.parquet", **own}}, **keys)
    assert 0 not in files
