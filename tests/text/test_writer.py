"""The parquet writer, and reading a task's text output back as a dataset."""

import errno
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from prep import PrepError
from prep.core.settings import group, parse_settings
from prep.engine.build import produce
from prep.engine.job import Job, Target
from prep.engine.phases import Outcome, Plan
from prep.engine.workfile import WorkFile
from prep.text import writer
from prep.text.arrow import with_texts
from prep.text.batch import LongText
from prep.text.corpus import Corpus
from prep.text.dataset import Dataset
from prep.text.readers import framing, plain
from prep.text.writer import ParquetWriter
from tests.corpora import contents, expected, texts, tokenize, write_jsonl, written
from tests.inspection.made import described, faults
from tests.text.test_columns import TYPED

ROWS = texts(300)


@dataclass(frozen=True)
class Settings:
    dataset: Dataset = group(Dataset)


def sift(path, out="sifted", keep=lambda row: True, edit=lambda texts: texts, task="sift", **keys):
    """Run a small task that writes the rows it keeps to kept/, and the numbers of the others to removed/."""
    settings = parse_settings(Settings, {"dataset": {"path": path, **keys}})
    job = Job(task, Path(out).absolute())
    source = settings.dataset.resolve(job, {})
    corpus = Corpus(source.files, replace(settings.dataset.options(), all_columns=True))

    def finish(stages):
        with (
            ParquetWriter(stages[0], "kept/part") as kept,
            ParquetWriter(stages[0], "removed/part") as removed,
        ):
            for batch in corpus.read(2):
                batch = batch.load() if isinstance(batch, LongText) else batch
                chosen = batch.take([i for i, each in enumerate(batch.ids()) if keep(each.row)])
                table = with_texts(chosen.columns, batch.text_column, edit(chosen.texts))
                kept.write_documents(table, batch.text_column, np.array(chosen.ids()))
                gone = [each.row for each in batch.ids() if not keep(each.row)]
                removed.write_table(pa.table({"row": gone, "text": ["removed"] * len(gone)}))
        return [Outcome([*removed.files, *kept.files], {})]

    target = Target("text", settings, source.inputs, patterns=["kept/*", "removed/*"])
    return produce(job, Plan([target], finish)).manifests[0]


def kept_tables(out="sifted"):
    return [pq.read_table(path) for path in sorted(Path(out, "kept").iterdir())]


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(writer, "GROUP_BYTES", 3000)
    monkeypatch.setattr(writer, "FILE_BYTES", 12_000)


def test_columns_keep_their_order_and_types():
    pq.write_table(TYPED, "a.parquet")
    sift("a.parquet", keep=lambda row: row != 0)
    [table] = kept_tables()
    assert table.schema.equals(TYPED.schema) and table.to_pylist() == TYPED.to_pylist()[1:]


@pytest.mark.parametrize(
    "kind", [pa.binary(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())], ids=str
)
def test_an_edited_text_keeps_the_type_of_its_column(kind):
    pq.write_table(pa.table({"text": pa.array(["a", None, "b"], kind)}), "a.parquet")
    sift("a.parquet", edit=pc.utf8_upper)
    [table] = kept_tables()
    assert (table.schema.types, table["text"].cast(pa.string()).to_pylist()) == ([kind], ["A", None, "B"])


def test_the_bytes_do_not_depend_on_the_batches(small_files, monkeypatch):
    languages = pa.array([f"l{n % 40}" for n in range(300)]).dictionary_encode()
    table = pa.table({"text": ROWS, "lang": languages, "words": [row.split() for row in ROWS]})
    for size in 300, 7:
        monkeypatch.setattr(framing, "BATCH_BYTES", size * 300)
        pq.write_table(table, "a.parquet", row_group_size=size)
        sift("a.parquet", f"out{size}", keep=lambda row: row % 3)
    assert contents("out300") == contents("out7")
    assert len(tables := kept_tables("out7")) > 3
    assert [row for each in tables for row in each.to_pylist()] == [
        r for n, r in enumerate(table.to_pylist()) if n % 3
    ]


def test_new_json_keys_are_added_and_a_conflicting_type_starts_a_new_file():
    write_jsonl("in/1.jsonl", [{"text": "a", "n": 1, "meta": {"x": None}}])
    write_jsonl("in/2.jsonl", [{"text": "b", "n": 0.5, "meta": {"x": "x", "y": 2}, "new": [1]}])
    write_jsonl("in/3.jsonl", [{"text": "c", "n": "many"}])
    sift("in")
    assert [table.to_pydict() for table in kept_tables()] == [
        {
            "text": ["a", "b"],
            "n": [1, 0.5],
            "meta": [{"x": None, "y": None}, {"x": "x", "y": 2}],
            "new": [None, [1]],
        },
        {"text": ["c"], "n": ["many"]},
    ]


def test_a_text_whose_key_has_another_case_and_a_long_text_are_written(monkeypatch):
    Path("a.jsonl").write_text('{"text": "a", "n": 1}\n{"Text": "c", "n": 2}\n')
    sift("a.jsonl", column="text")
    assert kept_tables()[0]["text"].to_pylist() == ["a", "c"]
    monkeypatch.setattr(plain, "LONG_TEXT", 10)
    Path("a.txt").write_text(ROWS[0])
    sift("a.txt", "long")
    assert kept_tables("long")[0].to_pydict() == {"text": [ROWS[0]], "path": ["a.txt"]}


@pytest.mark.filterwarnings("error")
def test_a_full_disk_is_raised_and_publishes_nothing(small_files, monkeypatch):
    write = WorkFile.write

    def full(self, data):
        if self.size > 2000:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, data)

    monkeypatch.setattr(WorkFile, "write", full)
    with pytest.raises(OSError) as error:
        sift(write_jsonl("a.jsonl", ROWS))
    assert error.value.errno == errno.ENOSPC and not Path("sifted/kept").exists()


@pytest.mark.parametrize("path", ["sifted", "sifted/text.prep.json"])
def test_the_output_is_read_back_as_exactly_its_text_files(path, small_files, capsys):
    write_jsonl("a.jsonl", [{"title": "A title here", "page": {"body": row}} for row in ROWS])
    made = sift("a.jsonl", keep=lambda row: row % 3, column="page.body")
    write_jsonl("sifted/stranger.jsonl", ["not of the artifact"])
    pq.write_table(pa.table({"text": ["nor this"]}), "sifted/kept/extra.parquet")
    manifest = tokenize(path, val_tokens=0, dataset={"exclude": "stranger,extra"})
    assert written("out") == expected([row for n, row in enumerate(ROWS) if n % 3], val_tokens=0)
    assert "page.body, as written by prep" in capsys.readouterr().out
    hashes = [entry.sha256 for entry in made.files if entry.path.startswith("kept/")]
    assert [entry.version for entry in manifest.inputs[:-1]] == hashes and len(hashes) > 1
    assert described("out")["lineage"][0]["made_by"]["task"] == "sift" and faults("sifted") == []


def test_it_is_known_by_hash_and_refused_when_damaged():
    sift(write_jsonl("a.jsonl", ROWS))
    first = tokenize("sifted")
    os.utime(path := "sifted/kept/part-00000.parquet", (1, 1))
    assert tokenize("sifted").created == first.created
    os.truncate(path, 100)
    with pytest.raises(PrepError, match=r"part-00000.parquet is damaged.*task=sift"):
        tokenize("sifted", "other")
    with pytest.raises(PrepError, match="holds no text"):
        tokenize("out/tokens.prep.json", "other")


def test_a_task_that_writes_into_its_source_folder_does_not_read_its_own_output():
    write_jsonl("in/a.jsonl", ROWS)
    first = sift("in", "in", keep=lambda row: row < 10)
    assert sift("in", "in").created == first.created
    assert tokenize("in", "in").stats["rows"]["read"] == 10


def test_an_offset_leads_through_text_artifacts_to_the_original_row(small_files):
    write_jsonl("in/a.jsonl", ROWS[:100])
    write_jsonl("in/b.jsonl", ROWS[100:])
    sift("in", "first", keep=lambda row: row % 3)
    sift("first", keep=lambda row: row % 2, edit=pc.utf8_upper, task="shout")
    total = tokenize("sifted", val_every=10).stats["train"]["tokens"]
    for offset in range(0, total, total // 10):
        found = described("out", at=offset)
        assert ROWS[100 * found["file"].endswith("b.jsonl") + found["row"]].upper() == found["text"]
        assert [step["task"] for step in found["via"]] == ["shout", "sift"] and not found["notes"]
    os.remove("in/b.jsonl")
    again = described("out", at=offset)
    assert (again["file"], again["row"], again["source_state"]) == (found["file"], found["row"], "gone")


@pytest.mark.peer
def test_datasets_loads_the_files(small_files, tmp_path):
    import datasets

    rows = [{"id": n, "text": row, "meta": {"day": "2020-01-01"}} for n, row in enumerate(ROWS)]
    sift(write_jsonl("a.jsonl", rows))
    assert (
        datasets.Dataset.from_parquet("sifted/kept/*.parquet", cache_dir=tmp_path / "cache").to_list() == rows
    )
