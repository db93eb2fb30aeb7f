"""task=clean: what it writes, who reads it, and how it divides and resumes its work."""

import gzip
import json
import random
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep.cleaning import candidates, decisions, scan, screen, stats, writing
from prep.cli.main import main
from prep.core.errors import Damaged, InputError, OutputError, SettingsError
from prep.engine import executor
from prep.engine.manifest import Manifest
from prep.inspection.format import FoundFile
from prep.inspection.rows import FILTERED_TEXT
from prep.tasks.clean import TASK
from prep.text.corpus import Corpus
from prep.text.readers import plain
from prep.tracking.report import render
from tests.cleaning.made import (  # noqa: F401
    clean,
    duplicates,
    kept,
    page,
    pages_with_copies,
    removed,
    small_units,
    table,
)
from tests.corpora import contents, tokenize, write_jsonl, write_parquet
from tests.sft_made import chat, output_bytes, random_chats, sft, write_inputs

# ruff: noqa: F811
PROSE = "The ferry leaves at noon, and those who miss it have to wait with the gulls for boat number {}."


def prose(number):
    rng = random.Random(number)
    return "\n".join(f"{page(rng, 5)} the {page(rng, 5)} and {page(rng, 5)}." for _ in range(8))


@pytest.fixture
def source(small_units):
    rows = pages_with_copies(400)
    write_jsonl("in/a.jsonl", rows[:200])
    Path("in/b.jsonl.gz").write_bytes(gzip.compress(write_jsonl("b", rows[200:350]).read_bytes()))
    write_parquet("in/c.parquet", rows[350:], group=10)
    return rows


@pytest.fixture
def screened(monkeypatch):
    """Counts the rows that are screened."""
    counts, real = [], screen.Screen._screen
    monkeypatch.setattr(
        screen.Screen, "_screen", lambda self, b, c: counts.append(len(c)) or real(self, b, c)
    )
    return counts


def rank(number, world, **keys):
    return clean(dedup="near", layout={"rank": number, "world_size": world}, **keys)


def warnings(made):
    return "\n".join(TASK.warnings(made))


def test_kept_rows_have_the_sources_columns_types_and_order():
    source = pa.table(
        {
            "id": pa.array([3, 1, 2], pa.uint8()),
            "meta": [{"text": "a", "n": 1.5}, {"text": "a", "n": None}, {"text": "b", "n": 2.0}],
            "tags": [["x"], [], None],
            "lang": pa.array(["en", "de", "en"]).dictionary_encode(),
            "seen": pa.array([1, 2, 3], pa.timestamp("ms", "UTC")),
        }
    )
    pq.write_table(source, "in.parquet")
    clean("in.parquet", dedup="exact", dataset={"column": "meta.text"})
    assert kept() == source.take([0, 2]).to_pylist()
    assert table("out/kept").schema.equals(pq.read_schema("in.parquet"))
    assert tokenize("out", "tokens", val_tokens=0).stats["train"]["documents"] == 2


def test_every_row_is_kept_or_recorded_with_its_place_and_reason():
    Path("in").mkdir()
    Path("in/a.jsonl").write_text(
        '{"text": "a", "n": 1}\n{"text": "b", "n": 0}\nnot JSON\n{"text": "c", "n": 1}\n'
    )
    write_parquet("in/b.parquet", ["d", "c"], n=[1, 1])
    with pytest.raises(InputError, match=r"a.jsonl, row 2 \(line 3\)"):
        clean(dedup="exact", dataset={"where": "n > 0"})
    made = clean(dedup="exact", dataset={"where": "n > 0"}, on_error="skip")
    assert [each["text"] for each in kept()] == ["a", "c", "d"]
    assert [[value for value in each.values() if value is not None] for each in removed()] == [
        [1, "where", "a.jsonl", 1],
        [2, "bad_row", "a.jsonl", 2],
        [5, "exact_duplicate", "b.parquet", 1, 3, "a.jsonl", 3, 1.0],
    ]
    assert "1 bad row" in warnings(made)
    with pytest.raises(InputError, match="on_error=skip"):
        clean(dedup="exact", dataset={"where": "n > 0"})


def test_datasets_loads_files_whose_sources_differ_in_their_columns(small_units):
    from datasets import load_dataset

    filler = [{"text": "x" * 30_000}] * 2
    write_jsonl("in/a.jsonl", [{"text": "a", "id": 1, "meta": {"n": 1}}, *filler])
    write_jsonl("in/b.jsonl", [{"id": "two", "text": "b", "meta": {"n": 2.5, "by": "c"}, "new": [1]}])
    made = clean(dedup="exact")
    rows = load_dataset(
        "parquet", data_files="out/kept/*.parquet", split="train", cache_dir="cache"
    ).to_list()
    assert len(list(Path("out/kept").iterdir())) > 1 and [rows[0], rows[-1]] == [
        {"text": "a", "id": "1", "meta": {"n": 1.0, "by": None}, "new": None},
        {"text": "b", "id": "two", "meta": {"n": 2.5, "by": "c"}, "new": [1]},
    ]
    assert "written as text: id" in warnings(made)


def test_folders_without_rows_still_load():
    write_jsonl("in/a.jsonl", ["Too short."])
    made = clean(filters="gopher_quality")
    assert (kept(), len(removed())) == ([], 1)
    assert "gopher_quality removed most of its input" in warnings(made) and "No document" in warnings(made)
    clean(out="all", dedup="near")
    assert (len(kept("all")), removed("all")) == (1, [])
    assert main(["task=verify", "input=."]) == 0


def test_the_edits_of_c4_are_written_and_are_what_is_compared():
    text = "\n".join(PROSE.format(n) for n in range(6))
    write_jsonl(
        "in/a.jsonl", [{"n": 0, "text": f"Home | Log in\n{text}"}, {"n": 1, "text": f"{text}\nShare"}]
    )
    made = clean(filters="c4", dedup="exact")
    assert kept() == [{"n": 0, "text": text}] and made.stats["edited_bytes"] == 14


def test_a_change_to_a_users_filter_makes_the_result_outdated(cli):
    write_jsonl("in/a.jsonl", [{"text": "a", "n": 1}, {"text": "b", "n": 2}])
    job, code = (
        ("task=clean", "dataset=in", "filters=mine:keep", "out=out"),
        "def keep(b): return b['n'].to_numpy() {}",
    )
    Path("mine.py").write_text(code.format("> 1"))
    cli(*job)
    assert [(each["row"], each["reason"]) for each in removed()] == [(0, "mine:keep")]
    Path("mine.py").write_text(code.format("< 2"))
    assert "mine.py" in cli.fails(*job)
    cli(*job, "force=true")
    assert kept() == [{"text": "a", "n": 1}]


def test_sft_makes_the_same_files_from_cleaned_chats():
    question = "which of these ports has the highest tide in the whole of europe"
    calls = [
        {"function": {"name": "f", "arguments": each}} for each in ({"a": 1, "b": 2}, {"b": 2.5, "a": None})
    ]
    chats = random_chats(20)
    for row, call in zip(chats, calls, strict=False):
        row["messages"][1]["tool_calls"] = [call]
    write_inputs(chats)
    write_jsonl("raw.jsonl", [*chats, chat(f"Tell me:\n{question.title()}?", "Bristol."), chats[3]])
    write_jsonl("quiz.jsonl", [question])
    clean("raw.jsonl", "cleaned", dedup="near", against="quiz.jsonl")
    assert [(each["row"], each["reason"]) for each in removed("cleaned")] == [
        (20, "contamination"),
        (21, "near_duplicate"),
    ]
    sft("direct"), sft("after", "cleaned")
    assert output_bytes("after") == output_bytes("direct")
    with pytest.raises(SettingsError, match="c4"):
        clean("raw.jsonl", filters="c4")


@pytest.mark.parametrize("column", [None, "dialog"])
def test_a_shared_system_prompt_does_not_make_chats_duplicates(column):
    system = {"role": "system", "content": page(random.Random(0), 300)}
    chats = [chat(f"What is {n} and {n} in all?", f"It is {2 * n}.")["messages"] for n in (1, 2, 1)]
    write_jsonl("in/a.jsonl", [{"dialog": [system, *turns], "id": "x"} for turns in chats])
    clean(dedup="near", dataset={"column": column})
    assert duplicates() == {2: 0}


def test_inspect_leads_from_a_mix_back_to_the_raw_file(cli):
    rows = [prose(n) for n in range(4)]
    write_jsonl("in/a.jsonl", ["Short.", rows[0], rows[0]])
    write_jsonl("in/b.jsonl", [rows[0], *rows[1:]])
    keys = "steps.clean.dataset=in", "steps.tokens.val_tokens=0", "steps.mix.shuffle=false"
    cli("experiment=clean_mix", *keys, "out=o")
    last = Path("o/mix/train.bin").stat().st_size // 2 - 2
    found = json.loads(cli("task=inspect", "input=o/mix", f"at={last}", "json=true").stdout)
    assert (found["file"], found["row"], found["text"]) == (str(Path("in/b.jsonl").absolute()), 3, rows[3])


def test_the_report_shows_the_funnel_and_escapes_its_examples():
    write_jsonl("in/a.jsonl", ["<script>x</script>", prose(0), prose(0) + " <b>", prose(0)])
    made = clean(filters="gopher_quality", dedup="near")
    funnel = next(each for each in TASK.sections(made) if each.title == "Funnel")
    assert [(row[0], row[2], row[4]) for row in funnel.rows] == [
        ("source", "", 4),
        ("gopher_quality", 1, 3),
        ("near_duplicate", 2, 1),
    ]
    html = render(TASK.report("a", [made]))
    assert "&lt;script&gt;x" in html and "<script" not in html and "Largest clusters" in html


def test_examples_show_the_difference_of_a_pair_and_the_quoted_item():
    first, second, item = (page(random.Random(seed), words) for seed, words in enumerate((300, 300, 12)))
    write_jsonl("in/a.jsonl", [first, first, f"{first} and an ending", f"{second} {item.upper()}"])
    made = clean(dedup="near", against=str(write_jsonl("quiz.jsonl", [item])))
    rows = {each.title: each.rows for each in TASK.sections(made) if hasattr(each, "rows")}
    assert rows["Duplicates"][0][2].endswith("and an ending")
    assert item.upper() in rows["Contaminated documents"][0][1]


def test_a_dry_run_estimates_the_funnel_from_a_sample(small_units, screened, capsys):
    write_jsonl("in/a.jsonl", [prose(n) if n % 4 else "Short." for n in range(1600)])
    clean(filters="gopher_quality", dry_run=True)
    [line] = [line for line in capsys.readouterr().out.splitlines() if "gopher_quality:" in line]
    assert 350 < int(line.split()[1]) < 450 and sum(screened) < 500 and not Path("out").exists()


def test_a_dry_run_knows_its_share_of_one_large_arrow_batch(small_units, capsys):
    rows = pa.table({"text": [f"{n:0200}" for n in range(4000)]})
    with pa.ipc.new_stream("a.arrow", rows.schema) as writer:
        writer.write_table(rows)
    clean("a.arrow", dedup="exact", dry_run=True)
    assert 3900 < int(capsys.readouterr().out.split("kept: ")[1].split()[0].replace(",", "")) < 4100


def test_results_that_are_read_or_left_out_unexpectedly_are_named(capsys):
    write_jsonl("all/in/a.jsonl", ["a", "a"])
    clean("all/in", "all/in", dedup="exact"), clean("all/in", "made/second", dedup="exact")
    assert re.search(r"passed over +all/in/a.jsonl", capsys.readouterr().out)
    with pytest.raises(InputError, match=r"what prep wrote to .*made/second"):
        clean("made/*", dedup="exact")


def test_verify_reads_the_rows(source):
    made = clean(dedup="near")
    assert main(["task=verify", "input=out"]) == 0
    entry = next(each for each in made.files if each.path.startswith("removed/"))
    rows = pq.read_table(path := Path("out", entry.path))
    pq.write_table(rows.set_column(5, "kept_row", rows["row"])[::-1][1:], path)
    assert len(FILTERED_TEXT.check(FoundFile(path, made, entry))) == 3


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_ranks_in_turn_give_the_bytes_of_one_process(source, screened, order):
    *unfinished, made = (rank(number, 3) for number in order)
    assert unfinished == [None, None] and sum(screened) == len(source)
    assert made.stats == clean(out="one", dedup="near", workers=1).stats
    assert contents("out") == contents("one") and len(contents("out")) > 10


def test_ranks_that_run_together_share_the_writing(source, monkeypatch):
    both, writers, real, write = threading.Barrier(2), set(), scan._scan, writing._write_part
    monkeypatch.setattr(scan, "_scan", lambda *arguments: (both.wait(60), real(*arguments)))
    monkeypatch.setattr(
        writing, "_write_part", lambda stage, *rest: writers.add(stage.job.layout.rank) or write(stage, *rest)
    )
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(rank, (0, 1), (2, 2)))
    monkeypatch.setattr(scan, "_scan", real)
    clean(out="one", dedup="near")
    assert writers == {0, 1} and contents("out") == contents("one")


def interrupt(monkeypatch, owner, name, calls):
    real, left = getattr(owner, name), iter(range(calls))

    def failing(*arguments):
        if next(left, None) is None:
            monkeypatch.setattr(owner, name, real)
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(owner, name, failing)
    with pytest.raises(KeyboardInterrupt):
        clean(dedup="near", workers=1)


@pytest.mark.parametrize(
    "owner, name",
    [
        (scan.ScanWriter, "close"),
        (candidates.Candidates, "pairs"),
        (decisions.Decider, "take_updates"),
        (stats, "_count"),
        (writing, "_write_part"),
    ],
)
def test_an_interrupted_job_keeps_its_parts_and_ends_with_the_same_bytes(
    source, screened, monkeypatch, owner, name
):
    interrupt(monkeypatch, owner, name, 5)
    screened.clear()
    clean(dedup="near")
    assert sum(screened) <= (250 if name == "close" else 0)
    clean(out="one", dedup="near")
    assert contents("out") == contents("one")


def test_a_part_that_a_power_cut_damaged_is_noticed(source, monkeypatch):
    interrupt(monkeypatch, candidates.Candidates, "pairs", 0)
    victim = max(Path("out/.prep/clean").glob("*@*"), key=lambda path: b"text" in path.read_bytes()[:200])
    shutil.copy2(victim, "times")
    with open(victim, "r+b") as file:
        file.seek(5000)
        file.write(bytes(100))
    shutil.copystat("times", victim)
    with pytest.raises(OutputError, match="damaged"):
        clean(dedup="near")
    clean(dedup="near"), clean(out="one", dedup="near")
    assert contents("out") == contents("one")


def test_files_that_rest_on_a_damaged_part_are_written_again(source, monkeypatch):
    write = writing._write_part

    def write_until_damage_shows(stage, stem, *rest):
        if stem == "part-00005":
            raise Damaged
        write(stage, stem, *rest)

    with monkeypatch.context() as patch, pytest.raises(OutputError, match="damaged"):
        patch.setattr(decisions, "jaccard", lambda first, second: (0, False))
        patch.setattr(writing, "_write_part", write_until_damage_shows)
        clean(dedup="near")
    clean(dedup="near"), clean(out="one", dedup="near")
    assert contents("out") == contents("one")


def test_the_source_is_listed_once(source, monkeypatch):
    listings, units = [], Corpus.units
    monkeypatch.setattr(Corpus, "units", lambda self, start: listings.append(start) or units(self, start))
    clean(dedup="near")
    assert len(listings) == 1


def test_a_long_text_file_is_one_document_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(plain, "LONG_TEXT", 100)
    Path("a.txt").write_text("word " * 100)
    clean("a.txt", dedup="near")
    assert (
        kept() == [{"text": "word " * 100, "path": "a.txt"}]
        and Manifest.read(Path("out/clean.prep.json")).stats["removed"] == 0
    )
    monkeypatch.setattr(screen, "MAX_DOCUMENT_BYTES", 200)
    with pytest.raises(InputError, match=r"a.txt: it is one document of over 200 B"):
        clean("a.txt", "other", dedup="near")


@pytest.mark.parametrize("other", ["short", "long " * 50])
def test_json_lines_with_huge_strings_keep_all_their_columns(monkeypatch, other):
    monkeypatch.setattr("prep.text.readers.json.LONG_FRAME", 0)
    monkeypatch.setattr("prep.text.readers.json.LONG_STRING", 100)
    monkeypatch.setattr(scan, "LARGE_RESULT", 100)
    rows = [
        {"n": 1, "meta": {"text": 'é "a"\n' * 50, "by": other}},
        {"n": 2, "meta": {"text": "b", "by": "c"}},
    ]
    write_jsonl("in/a.jsonl", rows)
    clean(dedup="near", dataset={"column": "meta.text"})
    assert kept() == rows


def test_a_worker_finds_each_unit_from_its_bookmark(source, monkeypatch):
    run, checked = executor.run_remaining, []

    def checking(stage, phase):
        units = list(phase.source())
        for at, unit in enumerate(units):
            found = next(iter(phase.seek(unit.bookmark)))
            assert (found.key, found.bookmark, found.files) == (unit.key, unit.bookmark, unit.files)
            checked.append(at)
        run(stage, phase)

    monkeypatch.setattr(executor, "run_remaining", checking)
    clean(dedup="near")
    assert max(checked) > 5
