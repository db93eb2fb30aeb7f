"""Artifacts that the first release misread are reported and rebuilt or refused. Correct ones are reused."""

import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prep
from prep import PrepError
from tests.corpora import contents, expected, texts, tokenize, write_jsonl, written
from tests.inspection.made import faults
from tests.servers import FileServer

ROWS = texts(200)
URLS = [{"url": f"https://example.org/{n}", "n": n} for n in range(200)]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def old(first_release):
    def make(path, *keys, run=first_release):
        return run("task=tokenize", f"dataset.path={path}", "out=out", *keys)

    return make


def linked(rows=ROWS):
    write_jsonl("in/v1/a.jsonl", rows)
    os.symlink("v1", "in/latest")
    return "in/*/*.jsonl"


def test_a_file_read_twice_is_reported_and_rebuilt_with_the_mix_made_of_it(old, first_release, capsys):
    old(path := linked())
    first_release("task=mix", "inputs=out", "out=mixed")
    assert sum(map(len, written("out").values())) == 2 * sum(map(len, expected(ROWS).values()))
    assert all("read twice" in " ".join(faults(folder)) for folder in ("out", "mixed"))
    tokenize(path)
    assert "read twice" in capsys.readouterr().err
    prep.run("mix", inputs="out", out="mixed", tracking="none")
    assert written("out") == written("mixed") == expected(ROWS)
    assert faults(".") == []


def test_a_link_that_a_budget_may_not_have_reached_is_reported_as_possible(old):
    old(linked(), "tokens=500", "val_tokens=0")
    assert "may be affected by a known fault: a file that two names" in faults("out")[0]


def test_unfinished_work_that_read_a_link_twice_is_not_continued(old, first_release):
    path = linked()
    assert "allow_short" in old(path, "tokens=1M", run=first_release.fails)
    tokenize(path, tokens="1M", allow_short=True)
    assert written("out") == expected(ROWS)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_guessed_column_or_header_is_reported_and_refused_also_after_a_move(
    old, name, monkeypatch, tmp_path
):
    write_jsonl("here/a.jsonl", URLS)
    Path("here/a.csv").write_text("good morning\nsee you later\nthank you\n")
    monkeypatch.chdir("here")
    old(name)
    monkeypatch.chdir(shutil.move(tmp_path / "here", tmp_path / "there"))
    before = contents("out")
    assert "dataset.column" in faults("out")[0]
    with pytest.raises(PrepError, match=r"dataset.column="):
        tokenize(name)
    assert contents("out") == before


def test_a_column_of_urls_is_known_by_its_tokens_once_the_file_is_gone(old):
    old(write_jsonl("a.jsonl", URLS))
    os.remove("a.jsonl")
    assert "dataset.column" in faults("out")[0]
    with pytest.raises(PrepError, match="known fault"):
        tokenize("a.jsonl")


def test_a_remote_csv_without_a_header_is_not_reused(old):
    Path("a.csv").write_text("good morning\nsee you later\nthank you\n")
    with FileServer(Path.cwd()) as server:
        old(f"{server.url}/a.csv")
        with pytest.raises(PrepError, match="may be a header or a text"):
            tokenize(f"{server.url}/a.csv")


@pytest.mark.parametrize("ranks", [[], ["layout.world_size=2", "layout.rank=0"]])
def test_unfinished_work_on_a_column_of_urls_is_refused(old, first_release, ranks):
    write_jsonl("in/a.jsonl", URLS)
    write_jsonl("in/b.jsonl", URLS)
    old("in", "tokens=1M", *ranks, run=first_release.run)
    assert list(Path("out/.prep/tokens").glob("journal@*"))
    with pytest.raises(PrepError, match=r"dataset.column=url"):
        tokenize("in", tokens="1M", allow_short=True)


def test_a_skipped_file_of_binary_text_is_read_now(old):
    write_jsonl("in/a.jsonl", ROWS[:100])
    pq.write_table(pa.table({"text": [row.encode() for row in ROWS[100:]]}), "in/b.parquet")
    old("in", "on_error=skip")
    assert "stored as binary" in faults("out")[0]
    tokenize("in", on_error="skip")
    assert written("out") == expected(ROWS)


@pytest.mark.parametrize("name, column", [("prose.jsonl", None), ("urls.jsonl", "url"), ("a.csv", None)])
def test_a_correct_artifact_is_reused(old, name, column, encoded):
    write_jsonl("prose.jsonl", [{"blurb": row} for row in ROWS])
    write_jsonl("urls.jsonl", URLS)
    Path("a.csv").write_text("sentence\ngood morning\nsee you later\n")
    old(name, f"dataset.column={column or 'null'}", "format=datatrove")
    assert faults("out") == []
    assert tokenize(name, dataset={"column": column}, format="datatrove").revision == 1 and not encoded


def test_an_old_artifact_gets_the_new_warnings(old, capsys):
    old(write_jsonl("a.jsonl", ["今天天气很好"] * 9), "tokenizer.name=google-t5/t5-small", "val_tokens=0")
    assert tokenize("a.jsonl", tokenizer="google-t5/t5-small", val_tokens=0).revision == 1
    assert "33.3% of train is the unknown token" in capsys.readouterr().err


@pytest.mark.slow
def test_unfinished_samples_that_read_a_link_twice_are_not_continued(first_release):
    linked(ROWS[:40])
    Path("in/z").mkdir()
    Path("in/z/bad.jsonl").write_text("not JSON\n")
    first_release.fails("task=samples", "dataset.path=in/*/*.jsonl", f"model={MODEL}", "out=out")
    assert list(Path("out/.prep/samples").glob("journal@*"))
    keys = {"model": MODEL, "out": "out", "on_error": "skip", "tracking": "none"}
    assert prep.run("samples", dataset={"path": "in/*/*.jsonl"}, **keys)[0].stats["samples"] == 40


@pytest.mark.slow
def test_samples_get_the_same_corrections(first_release):
    chats = [
        {"messages": [{"role": r, "content": f"Say {n}."} for r in ("user", "assistant")]} for n in range(3)
    ]
    first_release("task=samples", f"dataset.path={linked(chats)}", f"model={MODEL}", "out=out")
    assert "read twice" in faults("out")[0]
    keys = {"model": MODEL, "tracking": "none", "shuffle": False}
    [manifest] = prep.run("samples", dataset={"path": "in/*/*.jsonl"}, out="out", **keys)
    assert (manifest.stats["samples"], faults("out")) == (3, [])
    with pytest.raises(PrepError, match=r"dataset.column=url"):
        prep.run("samples", dataset={"path": write_jsonl("urls.jsonl", URLS)}, out="urls", **keys)


def test_what_the_second_release_misread_in_a_source_is_reported(second_release):
    sources = {
        "sound": "a.jsonl notes.txt README.md",
        "split": "a.jsonl test.jsonl",
        "unknown": "a.jsonl b.part",
        "sums": "a.jsonl checksums.txt",
        "pages": "a.jsonl crawl.txt",
        "hard": "a.jsonl",
    }
    for folder, names in sources.items():
        for number, name in enumerate(names.split()):
            path = write_jsonl(f"in/{folder}/{name}", ROWS[50 * number :][:50])
            if name.endswith(".txt"):
                Path(path).write_text("WARC/1.0\r\n" * (name == "crawl.txt") + "Some words.")
    os.link("in/hard/a.jsonl", "in/hard/b.jsonl")
    lines = [f"task=clean dataset.path=in/{name} dedup=exact out={name}" for name in sources]
    second_release.run_all([*lines, "task=clean dataset.path=in/sound/a.jsonl dedup=exact out=named"])
    assert faults("sound") == []
    for name, words in zip(
        list(sources)[1:], ["split", "unknown type", "checksums", "pages", "twice"], strict=True
    ):
        [fault] = faults(name)
        assert words in fault

    def rerun(name):
        return prep.run("clean", dataset={"path": f"in/{name}"}, dedup="exact", out=name, tracking="none")[0]

    assert rerun("sound").revision == 1
    assert [rerun(name).stats["rows"]["read"] for name in ("sums", "hard")] == [50, 50]
    with pytest.raises(PrepError, match="split beside other data"):
        rerun("split")
    shutil.rmtree("in")
    assert "may be affected" in faults("sound")[0] and faults("named") == []


def test_old_near_duplicates_and_contamination_are_decided_again(second_release):
    write_jsonl("sums.jsonl", [f"Work out the value of 12 {sign} 4, please." for sign in "+-"])
    write_jsonl("a.jsonl", ROWS[:9])
    jobs = {
        "sums": "sums.jsonl dedup=near",
        "sound": "a.jsonl dedup=near",
        "quiz": "a.jsonl against=sums.jsonl",
    }
    second_release.run_all([f"task=clean out={out} dataset.path={keys}" for out, keys in jobs.items()])
    assert "operators" in faults("sums")[0] and "boilerplate" in faults("quiz")[0] and faults("sound") == []
    [made] = prep.run("clean", dataset={"path": "sums.jsonl"}, dedup="near", out="sums", tracking="none")
    assert made.stats["documents"] == 2


@pytest.mark.parametrize("min_sentences, is_rebuilt", [("off", True), (1, False)])
def test_clean_is_rebuilt_if_c4_skipped_its_edits(second_release, min_sentences, is_rebuilt):
    write_jsonl("a.jsonl", ["This line is a whole sentence.\nHome | About"])
    c4 = {"lorem_ipsum": False, "curly_bracket": False, "min_sentences": min_sentences}
    keys = [f"c4.{name}={value}" for name, value in c4.items()]
    second_release("task=clean", "dataset.path=a.jsonl", "filters=c4", "out=out", *keys)
    [made] = prep.run("clean", dataset="a.jsonl", filters="c4", c4=c4, out="out", tracking="none")
    assert (made.revision >= 6) == is_rebuilt
    assert pq.read_table("out/kept")["text"].to_pylist() == ["This line is a whole sentence."]


@pytest.mark.parametrize("separator", [",", ", "])
def test_a_csv_with_spaces_after_its_separators_is_reported_and_rebuilt(old, separator):
    rows = [f"The pond is {n} years old." for n in range(5)]
    Path("a.csv").write_text(
        "\n".join(f"{n}{separator}{row}" for n, row in [("id", "text"), *enumerate(rows)])
    )
    old("a.csv")
    assert ["space after each" in each for each in faults("out")] == [True] * (" " in separator)
    tokenize("a.csv")
    assert written("out") == expected(rows)
