import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep.cleaning.contamination.against import parse_against, resolve_benchmarks
from prep.core.errors import InputError, SettingsError
from prep.core.settings import as_plain
from prep.engine.job import Job
from prep.engine.manifest import portable

LONG = "one two three four five six seven eight"
CHAT = [{"role": "user", "content": LONG}, {"role": "assistant", "content": "nine"}]


def write(name, rows):
    (path := Path(name)).parent.mkdir(exist_ok=True)
    if isinstance(rows, str):
        path.write_text(rows)
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return name


def resolve(against, columns=()):
    return resolve_benchmarks(parse_against(against), columns, Job("clean", Path("out")), {})


def read(against, columns=()):
    index = resolve(against, columns).load()
    (stats,) = index.benchmarks
    return stats["columns"], [index.excerpt(item) for item in range(stats["items"])]


def test_entries_survive_the_manifest_and_are_portable():
    mapping = {"path": "b.jsonl", "columns": "q,a", "split": None, "exclude": ["*dev*"]}
    entries = parse_against(["a.jsonl", {"path": "org/name"}, mapping, "https://host/a.csv?x=1,2"])
    plain = json.loads(json.dumps(as_plain(entries)))
    assert parse_against(plain)[:3] == entries[:3] and entries[3] == "https://host/a.csv?x=1,2"
    assert portable(plain)[:3] == [
        "a.jsonl",
        "org/name",
        {"path": "b.jsonl", "exclude": ["*dev*"], "columns": ["q", "a"]},
    ]
    assert parse_against(mapping) == entries[2:3] and parse_against("a.jsonl,org/name") == entries[:2]


@pytest.mark.parametrize(
    ("entry", "message"),
    [({"path": "a", "column": "q"}, "Did you mean columns"), ({"split": "test"}, "needs a path")],
)
def test_a_bad_entry_is_refused(entry, message):
    with pytest.raises(SettingsError, match=message):
        parse_against([entry])


def test_benchmarks_get_unique_names_and_their_own_role():
    paths = [write(name, "") for name in ("a/test.txt", "b/test.txt", "b/dev.txt")]
    found = resolve([*paths, paths[0]])
    assert [each.name for each in found.listed] == ["a/test", "b/test", "dev", "a/test-2"]
    assert [each.role for each in found.inputs] == ["benchmark"] * 3


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("row", "columns", "chosen", "item"),
    [
        ({"question": "no", "text": LONG}, [], ["text"], LONG),
        ({"id": "x", "prompt": "no", "Question": LONG}, [], ["Question"], LONG),
        ({"n": 1, "body": LONG}, [], ["body"], LONG),
        ({"messages": CHAT}, [], ["messages"], f"{LONG}\nnine"),
        ({"id": "x", "messages": CHAT}, [], ["messages"], f"{LONG}\nnine"),
        ({"id": "x", "kind": "y", "turns": [LONG, "nine"]}, [], ["turns"], f"{LONG}\nnine"),
        ({"chat": [{"from": "human", "value": LONG}]}, ["chat"], None, LONG),
        ({"c": [{"role": "user", "content": [{"type": "text", "text": LONG}]}]}, ["c"], None, LONG),
        ({"q": LONG, "c": ["x", "y"], "n": 3, "e": None}, ["c", "q", "e", "n"], None, f"x\ny\n{LONG}\n3"),
        ({"q": {"stem": LONG, "c": [{"t": "x", "label": "A"}]}}, ["q.stem", "q.c.t"], None, f"{LONG}\nx"),
        ({"q": LONG, "c": {"text": ["x"], "label": ["A"]}}, ["Q", "c.text"], None, f"{LONG}\nx"),
    ],
)
def test_columns_are_chosen_and_joined(suffix, row, columns, chosen, item):
    assert read(write(f"b.{suffix}", [row]), columns) == (chosen or columns, [item])


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("b.txt", f"{LONG}\r\n\r\nshort\r\n", []),
        ("b.json", json.dumps([LONG, "short"]), ["text"]),
        ("b.csv", f"id;question;answer\n1;{LONG};x\n2;short;y\n", ["question"]),
        ("b.csv", f"id,body\n1,{LONG}\n2,short\n", ["body"]),
        ("b.jsonl", [{"id": "x", "question": LONG}, {"Question": "short"}], ["question"]),
    ],
)
def test_each_line_or_row_is_an_item(name, content, columns):
    assert read(write(name, content)) == (columns, [LONG, "short"])


def test_an_entry_s_own_columns_win_and_hold_for_all_its_files():
    for part in "01":
        write(f"b/{part}.jsonl", [{"q": f"{LONG} {part}", "text": "no"}])
    assert read({"path": "./b", "columns": ["q"]}, ["text"]) == (["q"], [f"{LONG} 0", f"{LONG} 1"])


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ([{"ctx": LONG, "label": "a", "endings": ["x"]}], [], "to some of: ctx, label, endings."),
        ([{"question": LONG, "answer": "a"}], ["question", "anser"], "no column 'anser'.*mean answer"),
        ([{"question": LONG, "answer": "a"}], ["qestion"], "no column 'qestion'.*mean question"),
        (f'{{"text": "{LONG}"}}\n\n{{"text": \n', [], "b.jsonl: line 3: it is not valid JSON"),
        ([{"question": LONG}, {"other": LONG}], ["question"], "line 2: it has no key 'question'"),
        ([{"n": 1}], [], "no string column"),
        ("\n", [], "has no items"),
        ([{"text": "too short"}, {"text": None}], [], "fewer than 8 words.*read from text"),
    ],
)
def test_a_benchmark_that_cannot_be_checked_is_refused_by_name(content, columns, message):
    with pytest.raises(InputError, match=f"benchmark b\\b.*{message}") as error:
        read(write("b.jsonl", content), columns)
    assert "dataset." not in str(error.value)
