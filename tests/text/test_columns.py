"""A batch's document ids, and the source's other columns."""

import datetime
import decimal
import gzip
import json
import pkgutil
from pathlib import Path

import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

from prep.text.batch import Batch, ReadOptions
from prep.text.columns import RECORDS, STRING, Column, choose
from prep.text.corpus import Corpus
from prep.text.files import find_files
from prep.text.formats import FORMATS, TextFormat
from prep.text.readers import framing
from prep.text.where import parse_where
from tests.corpora import write_jsonl

TYPED = pa.table(
    {
        "id": pa.array([1, 2, 3], pa.int16()),
        "text": pa.array(["a", None, "c"], pa.large_string()),
        "day": [datetime.date(2020, 1, n) for n in (1, 2, 3)],
        "price": [decimal.Decimal("1.10"), None, decimal.Decimal("3.30")],
        "lang": pa.array(["en", "de", "en"]).dictionary_encode(),
        "meta": [{"tags": ["x"], "p": 0.5}, None, {"tags": [], "p": None}],
        "raw": [b"\xff", b"", None],
        "view": pa.array(["v", None, "w" * 20], pa.string_view()),
    }
)


def batches(*paths, **options):
    files = find_files(list(map(str, paths)))
    return list(Corpus(files, ReadOptions(**{"all_columns": True, **options})).read(2))


def test_one_entry_in_the_table_adds_a_format(monkeypatch):
    entry = TextFormat("shouting", f"{__name__}:shouted_units", magic=rb"SHOUT\n", has_columns=False)
    monkeypatch.setitem(FORMATS, "shouting", entry)
    Path("a.txt.gz").write_bytes(gzip.compress(b"SHOUT\nhello"))
    assert batches("a.txt.gz")[0].texts.to_pylist() == ["HELLO"]


def shouted_units(content, options):
    def decode(frame, source_bytes):
        return Batch(pa.array(frame.decode().upper().split()[1:], pa.large_string()), source_bytes)

    return framing.line_units(content, decode)


def test_every_reader_in_the_table_exists():
    assert all(callable(pkgutil.resolve_name(each.reader)) for each in FORMATS.values() if not each.remedy)


@pytest.mark.parametrize("name", ["a.parquet", "a.parquet.gz", "a.arrow"])
def test_a_table_keeps_its_order_and_types_and_gives_them_only_on_request(name):
    (feather.write_feather if name == "a.arrow" else pq.write_table)(TYPED, name)
    if name.endswith(".gz"):
        Path(name).write_bytes(gzip.compress(Path(name).read_bytes()))
    [batch] = batches(name)
    assert batch.columns.equals(TYPED) and batch.text_column == "text"
    assert batch.take([2, 0]).columns.to_pylist() == TYPED.to_pylist()[::-2]
    assert batches(name, all_columns=False)[0].columns is None


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_json_values_keep_their_types(name):
    rows = [
        {"id": 2**63 + 1, "day": "2020-01-01", "text": "a", "meta": {"n": 1, "odd": 1}, "none": {}},
        {"id": 7, "text": "b\ud800", "meta": {"n": 2.5, "odd": "x"}, "ok": True, "big": 10**30},
    ]
    Path(name).write_text(
        json.dumps(rows, indent=1) if name == "a.json" else "\n".join(map(json.dumps, rows))
    )
    [batch] = batches(name)
    assert batch.columns.to_pydict() == {
        "id": [2**63 + 1, 7],
        "day": ["2020-01-01", None],
        "text": ["a", "b\ufffd"],
        "meta": [{"n": 1.0, "odd": "1"}, {"n": 2.5, "odd": "x"}],
        "none": [None, None],
        "ok": [None, True],
        "big": [None, str(10**30)],
    }
    assert batch.columns.column_names == ["id", "day", "text", "meta", "none", "ok", "big"]


@pytest.mark.parametrize("bad", ["", "3,too,many,fields\n"])
@pytest.mark.parametrize("name, separator", [("a.csv", ","), ("a.tsv", "\t")])
def test_csv_cells_stay_strings(name, separator, bad):
    Path(name).write_text(f'id,Text,note\n007,a,NA\n\n1,"b\nc",\n{bad}'.replace(",", separator))
    [batch] = batches(name, where=parse_where("id > 3"))
    assert batch.columns.slice(0, 2).to_pydict() == {
        "id": ["007", "1"],
        "Text": ["a", "b\nc"],
        "note": ["NA", ""],
    }
    assert (batch.text_column, len(batch.faults), batch.filtered[1].as_py()) == ("Text", bool(bad), True)


@pytest.mark.parametrize(
    "document, rows", [("file", ["a\nb\n\nc"]), ("line", [*"abc"]), ("paragraph", ["a\nb", "c"])]
)
def test_plain_text_has_its_path_beside_it(document, rows):
    Path("a.txt").write_text("a\nb\n\nc")
    [batch] = batches("a.txt", document=document)
    assert batch.columns.to_pydict() == {"text": rows, "path": ["a.txt"] * len(rows)}


def test_ids_count_the_rows_of_each_file_across_batches(monkeypatch):
    monkeypatch.setattr(framing, "BATCH_BYTES", 100)
    rows = [[f"{file} {row}" for row in range(50)] for file in range(4)]
    write_jsonl("0.jsonl", rows[0])
    pq.write_table(pa.table({"text": rows[1]}), "1.parquet", row_group_size=7)
    Path("2.csv").write_text("\n\n".join(["text", *rows[2]]))
    feather.write_feather(pa.table({"text": rows[3]}), "3.arrow", chunksize=9)
    found = batches(".", all_columns=False)
    assert len(found) > 12
    assert [f"{file} {row}" for batch in found for file, row in batch.ids()] == [
        t for each in rows for t in each
    ]
    assert [t for batch in found for t in batch.texts.to_pylist()] == [t for each in rows for t in each]


@pytest.mark.parametrize("name, chosen", [("dialog", "dialog"), ("ratings", "prompt")])
def test_a_list_that_is_named_as_a_chat_comes_before_a_prompt_and_its_response(name, chosen):
    columns = [
        Column("prompt", STRING),
        Column("response", STRING),
        Column(name, RECORDS, (), ("role", "content")),
    ]
    assert columns[choose(columns, ReadOptions(chats=True))].name == chosen


@pytest.mark.parametrize("content", ["text, lang\na, en\nb, de", "text ,lang \na,en\nb,de"])
def test_a_condition_finds_a_column_whose_name_has_spaces_around_it(content):
    Path("a.csv").write_text(content)
    [batch] = batches("a.csv", where=parse_where("lang == 'en'"))
    assert (batch.columns.column_names, batch.filtered.to_pylist()) == (["text", "lang"], [False, True])
