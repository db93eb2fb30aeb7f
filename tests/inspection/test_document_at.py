"""`inspect at=`, against a plain loop over the source rows and over the written files."""

import gzip
import itertools
import json
import os
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep import PrepError
from prep.engine import stream
from prep.inspection import document_at
from prep.tasks import inspect
from prep.text import corpus
from prep.text.readers import framing, plain
from prep.tokens import offset_index, source_row, train_documents
from prep.tokens.output import TokenOutput
from tests.corpora import EOT, contents, gpt2, texts, tokenize, write_jsonl, write_parquet
from tests.inspection.made import ask, described, patch
from tests.servers import FileServer
from tests.token_readers import FORMATS

CUT = {"val_tokens": 300, "val_every": 7}
ROWS = texts(600, words=30)


@pytest.fixture
def indexed(monkeypatch):
    """Scale everything down, so that a small artifact has many pieces, blocks and index entries."""
    monkeypatch.setattr(offset_index, "STEP", 500)
    monkeypatch.setattr(train_documents, "BATCH_TOKENS", 30)
    monkeypatch.setattr(framing, "BATCH_BYTES", 3000)
    monkeypatch.setattr(corpus, "SMALL_FILE", 3000)
    monkeypatch.setattr(corpus, "_PACK_BYTES", 4000)


def train_of(files, val_tokens=300, val_every=7, extra=1):
    """List (start, length, file, row, text) for train, by the cut as the manual states it."""
    rows = ((name, row, text) for name, each in files.items() for row, text in enumerate(each))
    found, start, val, seen, in_val = [], 0, 0, set(), set()
    for number, (name, row, text) in enumerate(rows):
        length = len(gpt2().encode_ordinary(text)) + extra if text else 0
        if text and number % val_every == 0 and val < val_tokens and text not in seen:
            val += length
            in_val.add(text)
        elif text and text not in in_val:
            found.append((start, length, os.path.abspath(name) if "://" not in name else name, row, text))
            start += length
        seen.add(text)
    return found


def check(out, train, samples=12):
    numbers = [0, len(train) - 1, *random.Random(0).sample(range(len(train)), samples)]
    for number, last in zip(numbers, itertools.cycle([False, True])):
        start, length, *origin = train[number]
        found = described(out, at=start + (length - 1) * last)
        assert [found[key] for key in ("document", "start", "tokens")] == [number, start, length]
        assert [found[key] for key in ("file", "row", "text")] == origin
        assert (found["verified"], found["notes"]) == (True, [])


def mixed_source(distinct=50):
    """Write every kind of file, with duplicates, empty rows, blank lines, and bad and filtered rows."""
    rows = [None if n % 17 == 0 else "" if n % 23 == 0 else ROWS[n % distinct] for n in range(600)]
    records = [{"text": text, "n": n % 5} for n, text in enumerate(rows)]
    write_parquet("in/0.parquet", rows[:200], group=20, n=[n % 5 for n in range(200)])
    lines = [json.dumps(each) for each in records]
    lines[250], rows[250 + 1] = lines[250] + "\n", None
    lines[251] = "{broken"
    Path("in/1.jsonl").write_text("\n".join(lines[200:350]))
    Path("in/2.jsonl.gz").write_bytes(gzip.compress("\n".join(lines[350:500]).encode()))
    Path("in/3.jsonl").touch()
    kept = [text if n % 5 else None for n, text in enumerate(rows)]
    files = {"in/0.parquet": kept[:200], "in/1.jsonl": kept[200:350], "in/2.jsonl.gz": kept[350:500]}
    for start in range(500, 600, 10):
        write_jsonl(name := f"in/{start}.jsonl", records[start : start + 10])
        files[name] = kept[start : start + 10]
    return files, {"dataset": {"where": "n > 0"}, "on_error": "skip", **CUT}


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_leads_to_the_file_and_row(format, indexed):
    files, keys = mixed_source()
    stats = tokenize("in", format=format, shard_tokens=1000, **keys).stats
    assert len(stats["offset_index"]["entries"]) > 8
    check("out", train_of(files), 40 if format == "nanogpt" else 8)


def test_an_index_of_files_that_were_divided_otherwise_still_leads_to_the_row(indexed, monkeypatch):
    files, keys = mixed_source()
    with monkeypatch.context() as patch:
        patch.setattr(offset_index, "_FIELDS", offset_index._FIELDS.replace("unit batch", "piece chunk"))
        patch.setattr(framing, "BATCH_BYTES", framing.BATCH_BYTES // 3)
        tokenize("in", **keys)
    check("out", train_of(files), 8)


@pytest.mark.parametrize("distinct", [50, 600])
def test_a_small_artifact_needs_no_index(distinct):
    files, keys = mixed_source(distinct)
    assert "offset_index" not in tokenize("in", **keys).stats
    check("out", train_of(files))


@pytest.mark.parametrize("format", ["nanogpt", "llmc"])
@pytest.mark.parametrize("bos", [True, 198])
def test_a_bos_belongs_to_its_document(format, bos, indexed):
    tokenize(write_jsonl("a.jsonl", ROWS), format=format, tokenizer={"bos": bos}, **CUT)
    check("out", train_of({"a.jsonl": ROWS}, extra=2))


def test_texts_that_hold_the_delimiter_are_encoded_again(indexed):
    assert tokenize(write_jsonl("a.jsonl", ROWS), tokenizer={"eos": 13}, **CUT).stats["stray_eots"]
    check("out", train_of({"a.jsonl": ROWS}))
    os.remove("a.jsonl")
    found = described("out", at=1000)
    assert (found["document"], found["row"], found["text"]) == (None, None, None) and found["after"]


@pytest.mark.parametrize(
    "format, token, shard", [("nanogpt", 464, "train.bin"), ("npy", EOT, "data_train_000002.npy")]
)
def test_the_offset_counts_the_ids_as_the_trainer_sees_them(format, token, shard):
    tokenize(write_jsonl("a.jsonl", ["The end"] * 20), format=format, shard_tokens=10, val_tokens=0)
    found = described("out", at=12)
    assert (found["token"], found["row"], Path(found["shard"]).name) == (token, 4, shard)
    assert found["shard_offset"] == (2 if format == "npy" else 12)


@pytest.mark.parametrize("keys", [{"val_tokens": 0}, {"val_every": 1}, {"val_every": 2, "tokens": 4000}, {}])
def test_parquet_row_groups_before_the_document_are_not_read(keys, monkeypatch):
    monkeypatch.setattr(framing, "BATCH_BYTES", 3000)
    files = {f"in/{n}.parquet": ROWS[200 * n :][:200] for n in range(3)}
    for name, rows in files.items():
        write_parquet(name, rows, group=20)
    count = tokenize("in", **CUT | keys).stats["train"]["documents"]
    cut = {name: value for name, value in (CUT | keys).items() if name != "tokens"}
    read, sizes = [], source_row.text_sizes
    monkeypatch.setattr(source_row, "text_sizes", lambda texts: read.append(len(texts)) or sizes(texts))
    check("out", train_of(files, **cut)[:count])
    assert len(read) == 14


def test_only_the_rows_after_the_nearest_index_entry_are_read(indexed, monkeypatch):
    monkeypatch.setattr(offset_index, "MAX_ENTRIES", 10)
    stats = tokenize(write_jsonl("a.jsonl", ROWS), **CUT).stats
    assert 5 <= len(stats["offset_index"]["entries"]) <= 10
    read, sizes = [], source_row.text_sizes
    monkeypatch.setattr(source_row, "text_sizes", lambda texts: read.append(len(texts)) or sizes(texts))
    assert described("out", at=stats["train"]["tokens"] - 1)["row"] == 599
    assert sum(read) < 150


def test_the_index_is_the_same_after_interruptions_and_ranks_and_adds_no_file(indexed, monkeypatch):
    _, keys = mixed_source()
    whole = tokenize("in", "whole", **keys)
    monkeypatch.setattr(stream, "CHECKPOINT_SECONDS", 0)
    tokenize("in", layout={"rank": 0, "world_size": 2}, **keys)
    write = TokenOutput.write

    def dying(self, *arguments):
        write(self, *arguments)
        if self.counts["train"].tokens > 4000:
            raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(TokenOutput, "write", dying)
        tokenize("in", layout={"rank": 1, "world_size": 2}, **keys)
    assert tokenize("in", layout={"rank": 1, "world_size": 2}, **keys).stats == whole.stats
    assert sorted(contents("out")) == ["train.bin", "val.bin"]


def test_rows_after_a_damaged_row_group_keep_their_numbers(indexed):
    path = write_parquet("a.parquet", ROWS, group=100)
    patch(path, pq.read_metadata(path).row_group(1).column(0).dictionary_page_offset, b"\xff" * 20)
    stats = tokenize(path, on_error="skip", val_tokens=0).stats
    assert stats["rows"]["read"] < 600 and described("out", at=stats["train"]["tokens"] - 1)["row"] == 599


@pytest.mark.parametrize("format", ["nanogpt", "llmc"])
def test_a_single_document_that_was_cut_is_given_with_a_note(format):
    stats = tokenize(
        write_jsonl("a.jsonl", ["", text := " ".join(ROWS[:20])]), tokens=50, format=format
    ).stats
    found = described("out", at=stats["train"]["tokens"] - (format == "nanogpt"))
    assert (found["row"], found["text"], found["tokens"], found["verified"]) == (1, text, 50, True)
    assert "cut by tokens" in found["notes"][0]


def test_a_very_long_document_is_not_loaded(monkeypatch):
    monkeypatch.setattr(plain, "LONG_TEXT", 1000)
    monkeypatch.setattr(document_at, "LONGEST_DOCUMENT", 1000)
    Path("in").mkdir()
    for name, text in {"1": "first", "2": " ".join(ROWS), "4": "last"}.items():
        Path(f"in/{name}.txt").write_text(text)
    Path("in/3.txt").write_bytes(b"a " * 2000 + b"\xff")
    total = tokenize("in", val_tokens=0, on_error="skip").stats["train"]["tokens"]
    found = described("out", at=5000)
    assert (Path(found["file"]).name, found["row"], found["text"]) == ("2.txt", 0, None)
    assert found["before"] + found["after"] in " ".join(ROWS) and "too long" in found["notes"][0]
    assert Path(described("out", at=total - 1)["file"]).name == "4.txt"


def test_a_link_that_was_not_read_again_and_a_file_added_later_do_not_count():
    write_jsonl("in/b.jsonl", ROWS[:100])
    write_jsonl("in/d.jsonl", ROWS[100:200])
    os.symlink("b.jsonl", "in/c.jsonl")
    tokenize("in", **CUT)
    write_jsonl("in/a.jsonl", ROWS[200:])
    check("out", train_of({"in/b.jsonl": ROWS[:100], "in/d.jsonl": ROWS[100:200]}))


def test_a_moved_project_is_followed():
    write_jsonl("here/in/a.jsonl", ROWS)
    os.chdir("here")
    tokenize("in", "data/out", **CUT)
    os.chdir("..")
    shutil.copytree("here", "there", copy_function=shutil.copy)
    shutil.rmtree("here")
    check("there/data/out", train_of({"there/in/a.jsonl": ROWS}), 2)


def test_a_url_is_read_again_and_its_change_is_noticed():
    write_parquet("served/a.parquet", ROWS, group=50)
    with FileServer("served") as server:
        tokenize(url := f"{server.url}/a.parquet", **CUT)
        check("out", train_of({url: ROWS}), 2)
        write_parquet("served/a.parquet", ROWS[1:])
        assert "has changed" in described("out", at=5000)["notes"][0]


@pytest.mark.parametrize("change", ["gone", "longer", "swapped"])
def test_a_source_that_is_gone_or_changed_gives_the_decoded_text_and_no_row(change):
    files = {"in/a.jsonl": ROWS[:100], "in/b.jsonl": ROWS[100:200]}
    for name, rows in files.items():
        write_jsonl(name, rows)
    tokenize("in", **CUT)
    write_jsonl("in/b.jsonl", ["new", *ROWS[100:200]] if change == "longer" else ROWS[100:200][::-1])
    if change == "gone":
        os.remove("in/b.jsonl")
    start, *_, text = (train := train_of(files))[-5]
    found = described("out", at=start)
    assert (found["file"], found["row"], found["text"], found["text_from"]) == (None, None, text, "tokens")
    assert ("b.jsonl is gone" if change == "gone" else "b.jsonl has changed") in found["notes"][0]
    check("out", train[:80], 2)


@pytest.mark.parametrize("empty", [False, True])
def test_the_only_file_is_named_when_it_is_gone_and_its_row_if_none_was_left_out(empty):
    rows = [""] * empty + ROWS
    tokenize(write_jsonl("a.jsonl", rows), **CUT)
    os.remove("a.jsonl")
    for start, _, file, row, _ in train_of({"a.jsonl": rows})[::37]:
        found = described("out", at=start)
        assert (found["file"], found["row"], found["source_state"]) == (file, None if empty else row, "gone")
        assert not found["verified"] and "is gone" in found["notes"][0]


def test_a_file_that_has_grown_still_gives_its_rows_with_a_note():
    tokenize(write_jsonl("a.jsonl", ["", *ROWS]), val_tokens=0)
    write_jsonl("a.jsonl", ["", *ROWS, "more"])
    found = described("out", at=0)
    assert (found["row"], found["source_state"]) == (1, "changed") and "has changed" in found["notes"][0]


def test_a_tokenizer_that_was_moved_can_be_named():
    from tests import tokenizers_made as made

    tokenize(
        write_jsonl("a.jsonl", ROWS[:20]),
        tokenizer={"name": made.saved(made.byte_level(), "./t")},
        val_tokens=0,
    )
    os.rename("t", "u")
    for keys in {}, {"tokenizer": {"name": "FacebookAI/roberta-base"}}:
        found = described("out", at=0, **keys)
        assert (found["text"], found["verified"], found["after"]) == (ROWS[0], False, None)
        assert "tokenizer.name" in found["notes"][0]
    assert described("out", at=0, tokenizer={"name": "./u"})["verified"]


def test_what_cannot_be_answered_is_refused():
    total = tokenize(write_jsonl("a.jsonl", ROWS), format="npy", shard_tokens=2000).stats["train"]["tokens"]
    for path, at, message in [
        ("out", total, f"last offset is {total - 1:,}"),
        ("out", -1, "expected a count"),
        ("a.jsonl", 0, "not a finished artifact"),
        ("out/data_train_000002.npy", 0, "starts at offset 2,000"),
        ("out/data_val_000000.npy", 0, "all of train"),
    ]:
        with pytest.raises(PrepError, match=message):
            described(path, at=at)
    os.truncate("out/data_train_000001.npy", 500)
    with pytest.raises(PrepError, match="damaged or missing"):
        described("out", at=0)


def test_the_command_line_escapes_the_text_and_prints_json(cli):
    pq.write_table(pa.table({"text": ["first", "a \x1b[2J b\nc"]}), "a.parquet")
    tokenize("a.parquet", val_tokens=0)
    said = "\n".join(ask(inspect, "out/train.bin", at=3).shown)
    assert "a.parquet, row 1" in said and "a \\x1b[2J b\n  c" in said and "\x1b" not in said
    assert json.loads(cli("task=inspect", "input=out", "at=0", "json=true").stdout)["text"] == "first"
    assert "has no key at" in cli.fails("task=verify", "input=out", "at=0")


def test_an_artifact_of_the_first_release_is_traced_through_its_mix(first_release):
    files, _ = mixed_source(600)
    keys = "dataset.path=in dataset.where=n>0 on_error=skip val_tokens=300 val_every=7 format=llmc out=out"
    first_release("task=tokenize", *keys.split())
    first_release("task=mix", "inputs=out", "shuffle=true", "out=mixed")
    check("out", train := train_of(files), 4)
    found = described("mixed", at=3000)
    assert train[found["via"][0]["document"]][2:] == (found["file"], found["row"], found["text"])
