"""The kept files of task=clean have one schema that loads, whatever the columns of the source."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep.core.errors import InputError
from prep.tasks.clean import TASK
from tests.cleaning.made import clean, kept, removed, table
from tests.corpora import tokenize, write_jsonl, write_parquet


def write(name, text):
    Path("in").mkdir(exist_ok=True)
    Path("in", name).write_text(text)


def warnings(made):
    return "\n".join(TASK.warnings(made))


def test_columns_of_one_name_are_numbered():
    write("a.csv", "text,n,n,n_2\na,1,2,3\n")
    write("b.csv", "text,n\nb,4\n")
    assert "numbered: n_3" in warnings(clean(dedup="exact"))
    assert [list(row.values()) for row in kept()] == [["a", "1", "2", "3"], ["b", "4", None, None]]


@pytest.mark.parametrize(
    "row, column",
    [
        ({"content": "b c"}, None),
        ({"Text": "b c"}, None),
        ({"page": {"body": "b c"}, "text": "t"}, "page.body"),
    ],
)
def test_plain_text_goes_into_the_text_column_of_the_other_files(row, column):
    write("a.txt", "a")
    write_jsonl("in/b.jsonl", [row])
    clean(dedup="exact", dataset={"column": column})
    assert table("out/kept").column_names == [*row, "path"]
    assert table("out/kept").flatten().column(0).to_pylist() == ["a", "b c"]
    assert tokenize("out", "tokens", val_tokens=0).stats["train"]["documents"] == 2


def test_types_that_hold_the_same_values_are_joined_without_changing_any():
    kinds = pa.binary(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())
    Path("in").mkdir()
    for number, (kind, key) in enumerate(
        zip(kinds, (pa.array([2**63], pa.uint64()), [-1], [0]), strict=True)
    ):
        pq.write_table(pa.table({"text": pa.array([f"é{number}"], kind), "key": key}), f"in/{number}.parquet")
    assert not warnings(clean(dedup="exact"))
    assert [(row["text"].decode(), row["key"]) for row in kept()] == [("é0", 2**63), ("é1", -1), ("é2", 0)]


def test_categories_of_several_files_may_outnumber_their_index():
    names = [f"site {n}" for n in range(200)]
    for start in 0, 100:
        own = names[start : start + 100]
        write_parquet(f"in/{start}.parquet", own, site=pa.array(own, pa.dictionary(pa.int8(), pa.string())))
    clean(dedup="exact")
    assert table("out/kept")["site"].to_pylist() == names


def test_a_required_text_may_lie_in_a_null_struct():
    pages = pa.array([{"text": "a"}, None], pa.struct([pa.field("text", pa.string(), nullable=False)]))
    pq.write_table(pa.table({"page": pages}), "a.parquet")
    clean("a.parquet", dedup="exact", dataset={"column": "page.text"})
    assert kept() == [{"page": {"text": "a"}}, {"page": None}]


def test_invalid_text_in_another_column_makes_a_bad_row():
    write_parquet("in/a.parquet", ["a", "b"], url=pa.array([b"x", b"\xff"]).view(pa.string()))
    for dry_run in True, False:
        with pytest.raises(InputError, match="row 1: its column 'url'"):
            clean(dedup="exact", dry_run=dry_run)
    clean(dedup="exact", on_error="skip")
    assert kept() == [{"text": "a", "url": "x"}] and removed()[0]["reason"] == "bad_row"


@pytest.mark.parametrize("value", [[1.5, True], [[False], [0.5]], [{"score": 1.5}, None, {"score": True}]])
def test_a_json_boolean_among_floats_does_not_become_a_number(value):
    write_jsonl("in/a.jsonl", [{"text": "a", "mixed": value, "plain": [{"score": 1.5, "ok": True}]}])
    clean(dedup="exact")
    assert kept() == [{"text": "a", "mixed": json.dumps(value), "plain": [{"score": 1.5, "ok": True}]}]


def test_json_values_that_fit_no_column_become_text_with_a_warning():
    write_jsonl(
        "in/a.jsonl", [{"text": f"{n}", "id": n or "first", "links": {f"u{n}": 1}} for n in range(300)]
    )
    assert "written as text: id, links" in warnings(clean(dedup="exact"))
    assert kept()[7] == {"text": "7", "id": "7", "links": json.dumps({"u7": 1})}


def test_datasets_finds_the_names_of_class_labels():
    from datasets import ClassLabel, Dataset, Features, Value

    features = Features(text=Value("string"), label=ClassLabel(names=["bad", "good"]))
    Dataset.from_dict({"text": ["a", "a"], "label": [1, 0]}, features).save_to_disk("in")
    clean(dedup="exact")
    assert Dataset.from_parquet("out/kept/*.parquet", cache_dir="cache").features == features
