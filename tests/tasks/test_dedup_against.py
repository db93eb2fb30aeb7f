"""task=clean with dedup_against: one run over both corpora is the judge."""

import json
import random
import shutil
from pathlib import Path

import pytest

from prep.cleaning import candidates
from prep.cleaning.earlier import EDITING_FILTERS
from prep.cleaning.filter_steps import filter_step
from prep.cleaning.filters import FILTERS
from prep.cleaning.screen import Screen
from prep.cli.main import main
from prep.core.errors import InputError, SettingsError
from prep.tasks.clean import TASK
from tests.cleaning.made import clean, edited, kept, page, pages_with_copies, removed, small_units  # noqa: F401
from tests.corpora import write_jsonl
from tests.sft_made import chat
from tests.stores.conftest import bucket, s3  # noqa: F401

# ruff: noqa: F811


def months(count, rows=120):
    """Write corpora that repeat each other, often so near the threshold that MinHash misses the pair."""
    rng, texts = random.Random(0), []
    for _ in range(count * rows):
        copy = texts and rng.random() < 0.7
        texts.append(edited(rng, rng.choice(texts), rng.choice([1, 0.9, 0.82])) if copy else page(rng))
    for month in range(count):
        write_jsonl(
            f"in/{month}.jsonl", [{"text": texts[n], "n": n} for n in range(month * rows, (month + 1) * rows)]
        )


def verdicts(out, month):
    """Return the kept rows of a month, and for each of its removed ones the place of the row that is kept."""
    places = ("file_row", "kept_file_row", "similarity")
    own = [each for each in removed(out) if each["file"] == f"{month}.jsonl"]
    records = [(each["kept_file"].rpartition(": ")[2], *map(each.get, places)) for each in own]
    return [each for each in kept(out) if each["n"] // 120 == month], records


@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_month_by_month_gives_one_run_over_all_and_screens_only_the_new_rows(small_units, monkeypatch, dedup):
    months(3)
    clean(out="all", dedup=dedup)
    screened, real = [], Screen._screen
    monkeypatch.setattr(Screen, "_screen", lambda self, b, c: screened.append(len(c)) or real(self, b, c))
    for month in range(3):
        made = clean(f"in/{month}.jsonl", f"m{month}", dedup=dedup, dedup_against=["m0", "m1"][:month][::-1])
        assert verdicts(f"m{month}", month) == verdicts("all", month)
    assert sum(screened) == 360 and main(["task=verify", "input=m2"]) == 0
    assert {(each["kept_file"], each["kept_row"] is None) for each in removed("m2")} == {
        ("m0: 0.jsonl", True),
        ("m1: 1.jsonl", True),
        ("2.jsonl", False),
    }
    texts = [json.loads(line)["text"] for line in Path("in/0.jsonl").read_text().splitlines()]
    shown = next(each for each in made.stats["duplicates"]["largest"] if each["place"].startswith("m0"))
    assert texts[int(shown["place"].split()[-1])].startswith(shown["text"].rstrip(" …"))
    assert "120 documents" in TASK.figures(made)["seen in m0"]


def test_a_raw_corpus_and_an_index_that_is_not_sieved_give_the_same(small_units, monkeypatch):
    months(2)
    clean(out="all", dedup="near"), clean("in/0.jsonl", "m0", dedup="near")
    monkeypatch.setattr(candidates, "_SIEVE_BITS", 5)
    for out, against in ("raw", "in/0.jsonl"), ("indexed", "m0/kept"):
        made = clean("in/1.jsonl", out, dedup="near", dedup_against=against)
        assert verdicts(out, 1) == verdicts("all", 1)
        assert bool(made.stats["dedup_against"][0]["index"]) == (out == "indexed")


@pytest.mark.parametrize("why", ["deleted", "damaged", "exact", "none"])
def test_an_output_without_a_fitting_index_is_read(why):
    rows = pages_with_copies(30)
    write_jsonl("old.jsonl", [{"body": each} for each in rows])
    write_jsonl("new.jsonl", [f"{rows[0]} more", "Something else.", rows[1]])
    clean("old.jsonl", "old", dedup=why if why in ("exact", "none") else "near", dataset={"column": "body"})
    if why == "deleted":
        shutil.rmtree("old/__index__")
    elif why == "damaged":
        (path := Path("old/__index__/part-00000.bin")).write_bytes(bytes(path.stat().st_size))
    clean("new.jsonl", dedup="near", dedup_against="old")
    assert kept() == [{"text": "Something else."}]


def test_a_corpus_that_an_index_refers_to_may_be_left_out():
    first, second = page(random.Random(0)), page(random.Random(1))
    for month, rows in enumerate([[first], [first, second], [first, second]]):
        write_jsonl(f"{month}.jsonl", rows)
        clean(f"{month}.jsonl", f"m{month}", dedup="near", dedup_against=[f"m{month - 1}"][:month])
    assert kept("m2") == [{"text": first}]


def test_a_raw_corpus_is_read_and_edited_as_the_source_is():
    text = "\n".join(f"The ferry leaves at noon, and the next is number {n}." for n in range(6))
    write_jsonl("old.jsonl", [{"text": "a", "body": f"Home | Log in\n{text}"}])
    write_jsonl("in/a.jsonl", [{"text": "b", "body": f"{text}\nShare"}])
    clean(filters="c4", dedup="exact", dedup_against="old.jsonl", dataset={"column": "body"})
    assert [each["reason"] for each in removed()] == ["exact_duplicate"]


def test_chats_are_compared_with_the_chats_of_an_output():
    question, answer = page(random.Random(0)), page(random.Random(1))
    write_jsonl("old.jsonl", [chat("Hello there.", "Hi."), chat(question, answer)])
    write_jsonl("in/a.jsonl", [chat(question, f"{answer} Bye."), chat(question, "No.")])
    clean("old.jsonl", "old", dedup="near")
    clean(dedup="near", dedup_against="old")
    assert [(each["row"], each["kept_file_row"]) for each in removed()] == [(0, 1)]
    with pytest.raises(SettingsError, match="old holds chats and the dataset holds plain text"):
        clean(str(write_jsonl("text.jsonl", [question])), "other", dedup="near", dedup_against="old")


def test_requests_that_cannot_work_are_refused():
    write_jsonl("in/a.jsonl", ["a"])
    with pytest.raises(SettingsError, match="needs dedup=exact or dedup=near"):
        clean(dedup_against="in")
    clean(dedup="exact")
    with pytest.raises(SettingsError, match="names out itself"):
        clean(dedup="exact", dedup_against="out/clean.prep.json", force=True)
    Path("bad.jsonl").write_text('{"text": "a"}\nnot JSON\n')
    clean(out="skipped", dedup="exact", dedup_against="bad.jsonl", on_error="skip")
    for out in "skipped", "stopped":
        with pytest.raises(InputError, match="on_error=skip"):
            clean(out=out, dedup="exact", dedup_against="bad.jsonl")


def test_datasets_passes_over_the_index():
    from datasets.data_files import resolve_pattern

    write_jsonl("in/a.jsonl", ["a", "b", "a"])
    clean(dedup="near")
    found = {Path(each).parent.name for each in resolve_pattern("**", str(Path("out").absolute()))}
    assert found == {"out", "kept", "removed"} and Path("out/__index__/part-00000.bin").exists()


@pytest.mark.peer
def test_an_output_in_an_object_store_serves_by_its_index(small_units, bucket):
    months(2)
    clean("in/0.jsonl", f"s3://{bucket}/m0", dedup="near"), clean("in/0.jsonl", "m0", dedup="near")
    remote = clean("in/1.jsonl", f"s3://{bucket}/m1", dedup="near", dedup_against=f"s3://{bucket}/m0")
    local = clean("in/1.jsonl", "m1", dedup="near", dedup_against="m0")
    assert remote.stats["dedup_against"][0]["index"]
    assert remote.as_input().version == local.as_input().version


def test_an_output_gets_the_edits_that_it_lacks_and_no_other():
    Path("prefixes.py").write_text("def add(batch): return ['> ' + t for t in batch['text'].to_pylist()]")
    write_jsonl("in/a.jsonl", ["Ask ann@corp.com"])
    keys = {"edit": "prefixes:add", "dedup": "exact"}
    clean(out="held", **keys)
    clean(dedup_against="held", redact="email", **keys)
    assert [each["reason"] for each in removed()] == ["exact_duplicate"]


def test_a_raw_corpus_is_edited_by_the_rules_of_its_language():
    write_jsonl("in/a.jsonl", ["今天的天气很好，我们一起去公园散步吧。" * 8])
    assert clean(out="alone", filters="c4").stats["documents"] == 1
    clean(filters="c4", dedup="exact", dedup_against="in")
    assert [each["reason"] for each in removed()] == ["exact_duplicate"]


def test_the_filters_that_edit_are_known_without_loading_them():
    assert {name for name, keys in FILTERS.items() if filter_step(name, keys()).edits} == {*EDITING_FILTERS}


def test_a_month_without_rows_fits_chats():
    write_jsonl("none.jsonl", []), write_jsonl("in/a.jsonl", [chat("Hello there.", "Hi.")])
    clean("none.jsonl", "m0", dedup="exact")
    assert clean("in", "m1", dedup="exact", dedup_against="m0").stats["documents"] == 1
    assert clean("none.jsonl", "m2", dedup="exact", dedup_against="m0,m1").stats["documents"] == 0
