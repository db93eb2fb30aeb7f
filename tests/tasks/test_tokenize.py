import gzip
import json
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep import PrepError
from prep.engine import stream
from prep.text.readers import framing
from tests.corpora import EOT, contents, expected, gpt2, texts, tokenize, write_jsonl, write_parquet, written


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(framing, "BATCH_BYTES", 20_000)
    monkeypatch.setattr(stream, "CHECKPOINT_SECONDS", 0)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_folder_of_mixed_formats_is_one_numbered_source(workers, small_chunks):
    rows = texts(3000)
    rows[0], rows[7], rows[1400] = "", None, None
    write_parquet("in/part-1.parquet", rows[:1000], group=100)
    write_jsonl("in/part-2.jsonl", rows[1000:2999])
    Path("in/part-10.txt.gz").write_bytes(gzip.compress(rows[2999].encode()))
    manifest = tokenize("in", val_tokens=2000, val_every=7, workers=workers)
    assert written("out") == expected(rows, val_tokens=2000, val_every=7)
    assert manifest.stats["rows"] == {"read": 3000, "empty": 3, "filtered": 0, "bad": 0, "dropped": 0}
    assert manifest.stats["engine"] == "gigatoken"
    assert sorted(os.listdir("out")) == ["tokens.prep.json", "train.bin", "val.bin"]


def test_every_budget_has_the_same_val_and_a_prefix_of_train(small_chunks):
    rows = texts(3000)
    write_jsonl("in.jsonl", rows)
    for tokens in (1, 5000, 60_000):
        tokenize("in.jsonl", out=f"out{tokens}", tokens=tokens, val_tokens=900)
        assert written(f"out{tokens}") == expected(rows, tokens=tokens, val_tokens=900)
    assert written("out1")["val"] == written("out60000")["val"]


def test_rows_that_will_be_dropped_are_not_encoded_and_reading_stops(encoded, small_chunks):
    rows = texts(20_000)
    write_jsonl("in/a.jsonl", rows)
    Path("in/b.jsonl").write_text("never reached\n")
    manifest = tokenize("in", tokens=100, val_tokens=6000, workers=1)
    assert manifest.stats["rows"]["read"] > 10_000
    assert len(encoded) < 1500


def test_stats_describe_the_files():
    rows = texts(500)
    write_jsonl("in.jsonl", rows)
    stats, ids = tokenize("in.jsonl", val_every=10).stats, written("out")
    assert [stats[split]["tokens"] for split in ids] == [len(each) for each in ids.values()]
    assert (stats["train"]["documents"], stats["val"]["documents"]) == (450, 50)
    assert stats["bytes_per_token"] == len("".join(rows).encode()) / sum(map(len, ids.values()))
    lengths = [len(gpt2().encode_ordinary(row)) + 1 for row in rows[::10]]
    assert stats["val"]["lengths"][5] == sum(32 <= length < 64 for length in lengths)
    top = stats["commonest"]["tokens"][0]
    assert top["count"] == ids["train"].count(top["id"]) == max(map(ids["train"].count, set(ids["train"])))
    assert [each["text"] for each in stats["first_documents"]["train"]] == rows[1:4]


def test_a_short_source_is_an_error_and_allow_short_reuses_the_work(encoded):
    rows = texts(300)
    write_jsonl("in.jsonl", rows)
    held = len(expected(rows)["train"])
    with pytest.raises(PrepError, match=rf"(?s){held:,} train tokens.*allow_short=true"):
        tokenize("in.jsonl", out=None, tokens="1M")
    encoded.clear()
    manifest = tokenize("in.jsonl", out=None, tokens="1M", allow_short=True)
    assert (written(manifest.folder), encoded) == (expected(rows), [])
    with pytest.raises(PrepError, match="allow_short=true"):
        tokenize("in.jsonl", out=None, tokens="1M")


def test_unfinished_work_is_reused_for_a_smaller_budget(encoded, small_chunks):
    rows = texts(4000)
    write_jsonl("in.jsonl", rows)
    with pytest.raises(PrepError):
        tokenize("in.jsonl", tokens="1B", val_tokens=500)
    encoded.clear()
    tokenize("in.jsonl", tokens=100_000, val_tokens=500, workers=1)
    assert written("out") == expected(rows, tokens=100_000, val_tokens=500)
    assert len(encoded) < 1000


@pytest.mark.parametrize("rows, keys", [([None, ""], {}), (["a", "b"], {"val_every": 1})])
def test_an_empty_train_is_an_error(rows, keys):
    with pytest.raises(PrepError, match="Train would be empty"):
        tokenize(write_jsonl("in.jsonl", rows), allow_short=True, **keys)
    assert not Path("out/train.bin").exists()


def test_a_short_val_only_warns(capsys):
    tokenize(write_jsonl("in.jsonl", texts(5)))
    assert "warning: val is short" in capsys.readouterr().err
    for keys in {}, {"val_tokens": "1M"}:
        tokenize(write_jsonl("more.jsonl", texts(200)), f"out{len(keys)}", val_every=2, **keys)
        assert ("val is short" in capsys.readouterr().err) == bool(keys)


@pytest.mark.parametrize("keys", [{}, {"val_tokens": 50}, {"tokens": 70}, {"val_tokens": 0, "tokens": 1}])
def test_a_single_document_is_cut_by_tokens(keys):
    text = "\n".join(texts(100))
    Path("input.txt").write_text(text)
    tokenize("input.txt", **keys)
    ids = [*gpt2().encode_ordinary(text), EOT]
    start = len(ids) - min(len(ids) // 10, keys.get("val_tokens", len(ids)))
    assert written("out") == {"train": ids[:start][: keys.get("tokens")], "val": ids[start:]}


def test_a_document_too_long_to_hold_gets_the_same_ids():
    text = "\n\n".join(texts(2000)) * 56
    Path("in").mkdir()
    Path("in/1.txt").write_text("first")
    Path("in/2.txt").write_text(text)
    assert len(text) > 16 << 20
    tokenize("in")
    assert written("out") == expected(["first", text])


def test_special_token_text_and_lone_surrogates_are_text():
    rows = ["a", "x<|endoftext|>y", "broken \ud800 pair"]
    tokenize(write_jsonl("in.jsonl", rows))
    assert written("out") == expected(rows)
    assert written("out")["train"].count(EOT) == 2


def test_without_gigatoken_the_reference_encodes_and_says_so(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    assert tokenize(write_jsonl("in.jsonl", texts(50))).stats["engine"] == "tiktoken"
    assert written("out") == expected(texts(50))
    assert "gigatoken is not installed" in capsys.readouterr().err


def test_a_cached_vocabulary_works_offline_and_a_missing_one_is_explained(cli, tmp_path):
    gpt2()
    cli("experiment=quickstart", "out=a", env={"HF_HUB_OFFLINE": "1"})
    empty = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    assert "not in the Hugging Face cache" in cli.fails("experiment=quickstart", "out=b", env=empty)


def test_a_bad_row_is_named_and_skipping_it_keeps_the_work(encoded, small_chunks):
    rows = texts(3000)
    lines = [json.dumps({"text": row}) for row in rows]
    lines[2900], rows[2900] = '{"text": "cut of', None
    Path("in.jsonl").write_text("\n" + "\n".join(lines))
    with pytest.raises(PrepError, match=r"in.jsonl, row 2900 \(line 2902\): it is not valid JSON"):
        tokenize("in.jsonl")
    encoded.clear()
    stats = tokenize("in.jsonl", on_error="skip").stats
    assert written("out") == expected(rows)
    assert [(bad["row"], bad["line"]) for bad in stats["bad_rows"]] == [(2900, 2902)]
    assert len(encoded) < 500
    with pytest.raises(PrepError, match="1 bad row,"):
        tokenize("in.jsonl")


def test_fixing_a_later_file_keeps_the_work_on_earlier_ones(encoded):
    rows = texts(4000)
    write_jsonl("in/a.jsonl", rows[:3000])
    Path("in/b.jsonl").write_bytes(b'{"text": "\xff"}\n')
    with pytest.raises(PrepError, match=r"b.jsonl, row 0.*UTF-8"):
        tokenize("in")
    write_jsonl("in/b.jsonl", rows[3000:])
    encoded.clear()
    tokenize("in")
    assert (written("out"), len(encoded)) == (expected(rows), 1000)


def test_work_on_a_file_that_has_changed_is_redone():
    write_jsonl("in.jsonl", texts(300))
    with pytest.raises(PrepError):
        tokenize("in.jsonl", tokens="1M")
    write_jsonl("in.jsonl", texts(300, seed=1))
    tokenize("in.jsonl", tokens="1M", allow_short=True)
    assert written("out") == expected(texts(300, seed=1))


def test_a_later_file_without_the_column_is_not_read_from_another():
    write_parquet("in/a.parquet", texts(10))
    pq.write_table(pa.table({"id": ["x1", "x2"]}), "in/b.parquet")
    with pytest.raises(PrepError, match=r"b.parquet, row 0: .*'text'.*'id'"):
        tokenize("in")


def test_a_damaged_work_file_is_not_resumed_from(small_chunks):
    rows = texts(3000)
    write_jsonl("in.jsonl", rows)
    with pytest.raises(PrepError):
        tokenize("in.jsonl", tokens="1M")
    with open(max(Path("out/.prep/tokens").iterdir(), key=os.path.getsize), "r+b") as file:
        file.seek(100_000)
        file.write(b"\0\0\0\0")
    tokenize("in.jsonl", tokens="1M", allow_short=True)
    assert written("out") == expected(rows)


def test_an_artifact_is_reused_after_its_input_is_deleted(capsys):
    tokenize(write_jsonl("in.jsonl", texts(50)))
    os.remove("in.jsonl")
    assert tokenize("in.jsonl").stats["rows"]["read"] == 50
    assert "reused without checking" in capsys.readouterr().err
    with pytest.raises(PrepError, match="does not exist"):
        tokenize("in.jsonl", tokens=5)


def test_a_moved_project_is_up_to_date(monkeypatch, tmp_path, encoded):
    write_jsonl("here/in.jsonl", texts(50))
    monkeypatch.chdir("here")
    tokenize("in.jsonl", out=None)
    monkeypatch.chdir(shutil.move(tmp_path / "here", tmp_path / "there"))
    encoded.clear()
    tokenize("in.jsonl", out=None)
    assert encoded == []


@pytest.mark.slow
def test_signals_at_random_moments_end_in_the_same_bytes(cli):
    first = write_parquet("in/0.parquet", texts(4000, words=600), group=200)
    for number in range(1, 12):
        shutil.copy(first, f"in/{number}.parquet")
    job = ["task=tokenize", "dataset.path=in", "val_tokens=50k"]
    cli(*job, "out=clean")
    rng, resumed = random.Random(0), False
    for number in [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGKILL]:
        before = set(Path().glob("out/.prep/*/journal@*"))
        with cli.start(*job, "out=out", "engine=reference", "workers=1") as process:
            while process.poll() is None and set(Path().glob("out/.prep/*/journal@*")) == before:
                time.sleep(0.01)
            time.sleep(rng.random() * 0.3)
            process.send_signal(number)
            _, errors = process.communicate()
        resumed |= "Resuming at row" in errors
        assert process.returncode in (-number, 128 + number, 0)
        assert "Traceback" not in errors
    cli(*job, "out=out")
    assert resumed
    assert contents("out") == contents("clean")


@pytest.mark.parametrize("job", ["task=tokenize val_tokens=0", "task=clean"])
def test_parquet_and_jsonl_are_read_without_importing_pandas(cli, job):
    Path("in").mkdir()
    write_jsonl("in/a.jsonl", texts(50))
    pq.write_table(pa.table({"text": ["語 \u088f's", None, *texts(50)]}), "in/b.parquet")
    done = cli(*job.split(), "dataset.path=in", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"pyarrow", "pandas"} == {"pyarrow"}
