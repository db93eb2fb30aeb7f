"""The `dataset` keys: which files and which column are read, and what is said about it."""

import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.csv as pv
import pyarrow.parquet as pq
import pytest

from prep import PrepError
from tests.corpora import expected, texts, tokenize, write_jsonl, written
from tests.servers import FileServer

ROWS = texts(120)
URLS = [f"https://example.org/{n}" for n in range(120)]


def write(name, rows):
    if name.endswith(".jsonl"):
        write_jsonl(name, rows)
    elif name.endswith(".json"):
        Path(name).write_text(json.dumps(rows, indent=1))
    elif name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name, row_group_size=50)
    elif name.endswith(".csv"):
        pv.write_csv(pa.Table.from_pylist(rows), name)
    else:
        table = pa.Table.from_pylist(rows)
        with pa.ipc.new_stream(name, table.schema) as out:
            out.write_table(table, 50)
    return name


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow", "a.csv"])
def test_the_only_string_column_is_read_if_it_is_prose_and_otherwise_refused(name, capsys):
    tokenize(write(name, [{"n": 1, "blurb": row} for row in ROWS]))
    assert written("out") == expected(ROWS)
    assert "blurb, the only string column" in capsys.readouterr().out
    write(name, [{"n": 1, "url": row} for row in URLS])
    with pytest.raises(PrepError, match=r"(?s)https://example.org/0.*dataset.column=url"):
        tokenize(name, "urls", on_error="skip")
    tokenize(name, "urls", dataset={"column": "url"}, force=True)
    assert written("urls") == expected(URLS)


def test_a_file_past_the_cut_is_not_checked():
    Path("in").mkdir()
    for number in range(9):
        Path(f"in/{number}.txt").write_text(ROWS[number])
    write("in/index.csv", [{"n": 1, "url": row} for row in URLS])
    tokenize("in", tokens=50, val_tokens=0)
    assert written("out") == expected(ROWS[:9], tokens=50, val_tokens=0)
    with pytest.raises(PrepError, match=r"index.csv has no column 'text'"):
        tokenize("in", "all")


@pytest.mark.parametrize(
    "content", ["good morning\nsee you\n", "hello\nsee you\n", "good morning,,\nsee you,,\n"]
)
def test_a_one_column_csv_needs_a_header(content):
    Path("a.csv").write_text(content)
    with pytest.raises(PrepError, match="may be a header or a text"):
        tokenize("a.csv")


@pytest.mark.parametrize("header, inferred", [("sentence", False), ("Review Text", False), ("haiku", True)])
def test_a_header_of_another_name_still_works(header, inferred, capsys):
    rows = [f"The pond is {n} years old." for n in range(5)]
    Path("a.csv").write_text("\n".join([header, *rows]))
    tokenize("a.csv")
    assert written("out") == expected(rows)
    assert ("was taken for its header" in capsys.readouterr().err) == inferred


def test_title_rows_are_counted_in_the_summary(capsys):
    Path("a.csv").write_text("My export\n\nid,text\n1,a\n2,b\n")
    tokenize("a.csv")
    assert "text; skipped 1 row above the header" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet", "a.arrow"])
def test_a_nested_column_is_read_with_its_nulls_and_a_condition_beside_it(name):
    rows = [{"title": f"The title of {n}", "meta": {"n": n, "page": {"text": t}}} for n, t in enumerate(ROWS)]
    rows[3]["meta"], rows[4]["meta"]["page"], rows[5]["meta"]["page"]["text"] = None, None, None
    right = [None if n in (3, 4, 5) else text for n, text in enumerate(ROWS)]
    tokenize(write(name, rows), dataset={"column": "meta.page.text"})
    assert written("out") == expected(right)
    tokenize(name, "some", dataset={"column": "meta.page.text", "where": "meta.n < 70"})
    assert written("some") == expected(right[:70])
    with pytest.raises(PrepError, match=r"Did you mean meta\.page\.text"):
        tokenize(name, "typo", dataset={"column": "meta.page.txt"})


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_dotted_name_at_the_top_wins_and_a_nested_text_is_offered(name):
    tokenize(write(name, [{"m.t": row, "m": {"t": "other"}} for row in ROWS]), dataset={"column": "m.t"})
    assert written("out") == expected(ROWS)
    with pytest.raises(PrepError, match=r"meta\.text"):
        tokenize(write(name, [{"teaser": row, "meta": {"text": row}} for row in ROWS]), "other")


def test_a_row_without_the_nested_key_is_bad():
    write_jsonl(
        "a.jsonl", [{"meta": {"text": "a"}}, {"meta": {"id": 1}}, {"meta": 5}, {"meta": {"text": "b"}}]
    )
    stats = tokenize("a.jsonl", dataset={"column": "meta.text"}, on_error="skip").stats
    assert [bad["row"] for bad in stats["bad_rows"]] == [1, 2]
    assert written("out") == expected(["a", None, None, "b"])


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_binary_text_is_read_and_invalid_utf8_is_a_bad_row(name):
    rows = [{"text": row.encode(), "lang": b"de" if n == 9 else b"en"} for n, row in enumerate(ROWS)]
    rows[7]["text"] = b"\x89PNG"
    with pytest.raises(PrepError, match=r"row 7.*UTF-8"):
        tokenize(write(name, rows))
    tokenize(name, "skipped", on_error="skip", dataset={"where": "lang == 'en'"})
    assert written("skipped") == expected([None if n in (7, 9) else row for n, row in enumerate(ROWS)])


TREE = ["a/old-1.jsonl", "a/train-1.jsonl", "a/train-11.jsonl", "b/train-1.jsonl", "old/x.jsonl"]


@pytest.fixture
def tree():
    # Below a folder whose own name the patterns would match.
    for name in TREE:
        write_jsonl(f"golden/{name}", [name, f"more of {name}"])


def rows_of(numbers):
    return [row for n in numbers for row in (TREE[n], f"more of {TREE[n]}")]


@pytest.mark.parametrize(
    "path, exclude, read",
    [
        ("golden", "*old*", [1, 2, 3]),
        ("golden/*/*.jsonl", "*old*", [1, 2, 3]),
        ("golden", "old", [0, 1, 2, 3]),
        ("golden", "train-1", [0, 2, 4]),
        ("golden", "a/train-*", [0, 3, 4]),
        ("golden", "**/old/**", [0, 1, 2, 3]),
        ("golden", "golden/b/train-1.jsonl", [0, 1, 2, 4]),
        ("golden", "{a,b}", [4]),
        ("golden", "b,old-*", [1, 2, 4]),
        ("golden/{b,a}", [], [3, 0, 1, 2]),
        ("golden/{b,old}", "old", [3]),
        ("golden/a/train-{11..1..10}.jsonl", [], [2, 1]),
        ("golden/a/{train-1*,*-1.*}", [], [1, 2, 0]),
        ("golden/b/*.{parquet,jsonl}", [], [3]),
    ],
)
def test_patterns_choose_the_files(tree, path, exclude, read):
    tokenize(path, dataset={"exclude": exclude})
    assert written("out") == expected(rows_of(read))


def test_patterns_apply_to_urls(tree):
    with FileServer(Path("golden").absolute()) as server:
        tokenize(f"{server.url}/a/{{train-11,old-1,train-1}}.jsonl?k=1,2", dataset={"exclude": "*old*"})
    assert written("out") == expected(rows_of([2, 1]))
    tokenize(f"file://{os.path.abspath('golden')}", "listed", dataset={"exclude": "*old*"})
    assert written("listed") == expected(rows_of([1, 2, 3]))


def test_a_missing_expansion_and_an_empty_source_are_errors(tree):
    with pytest.raises(PrepError, match=r"train-2.jsonl does not exist"):
        tokenize("golden/a/train-{1..2}.jsonl")
    with pytest.raises(PrepError, match=r"dataset.exclude leaves out every file"):
        tokenize("golden", dataset={"exclude": "*.jsonl"})


def test_the_summary_lists_what_was_left_out(tree, capsys):
    Path("golden/README.md").write_text("About the data.")
    tokenize("golden", dataset={"exclude": "*old*"})
    said = capsys.readouterr().out
    assert "golden/a/old-1.jsonl, golden/old" in said and "golden/README.md" in said


@pytest.mark.parametrize("path", ["in", "in/*/*.jsonl", "in/**/*.jsonl", "in/v1,in/latest", "in/{latest,v1}"])
def test_a_file_reached_through_links_is_read_once(path, capsys):
    write_jsonl("in/v1/a.jsonl", ROWS)
    os.symlink("v1", "in/latest")
    os.symlink("a.jsonl", "in/v1/b.jsonl")
    tokenize(path)
    assert written("out") == expected(ROWS)
    assert "not read again" in capsys.readouterr().out


def test_an_excluded_link_does_not_hide_its_target():
    write_jsonl("in/v1/a.jsonl", ROWS)
    os.symlink("v1", "in/latest")
    tokenize("in", dataset={"exclude": "latest"})
    assert written("out") == expected(ROWS)


@pytest.mark.parametrize(
    "path, keys, words",
    [
        ("a.txt", {"dataset": {"column": "body"}}, "dataset.column=body has no effect"),
        ("a.jsonl,a.txt", {"dataset": {"column": "text"}}, "no effect on the plain text files"),
        ("a.jsonl", {"dataset": {"document": "line"}}, "dataset.document=line has no effect"),
        ("a.jsonl", {"dataset": {"exclude": "*tset*"}}, "dataset.exclude=*tset* has no effect"),
        ("a.jsonl", {"val_tokens": 0, "val_every": 5}, "val_every has no effect"),
        ("a.txt", {"val_every": 5}, "val_every has no effect"),
        ("a.jsonl", {"allow_short": True}, "allow_short has no effect"),
        ("a.jsonl", {}, "nearly empty"),
        ("a.jsonl", {"tokenizer": {"eos": 13}}, "encode to the delimiter"),
        ("chinese.jsonl", {"tokenizer": "google-t5/t5-small"}, "33.3% of train is the unknown token"),
    ],
)
def test_warnings_come_with_the_summary_and_on_reuse(path, keys, words, capsys):
    write_jsonl("a.jsonl", ROWS)
    write_jsonl(
        "chinese.jsonl", ["今天天气很好" * n for n in range(1, 10)]
    )  # to T5: a space, <unk> and the EOS
    Path("a.txt").write_text(" ".join(ROWS))
    for _ in range(2):
        tokenize(path, **keys)
        assert words in capsys.readouterr().err


@pytest.mark.parametrize("tokenizer", ["gpt2", "smollm2", {"name": "FacebookAI/roberta-base", "bos": True}])
def test_a_normal_job_has_no_warning(tokenizer, capsys):
    tokenize(
        write_jsonl("a.jsonl", ROWS), tokenizer=tokenizer, val_tokens=200, val_every=4, format="megatron"
    )
    assert "warning" not in capsys.readouterr().err
