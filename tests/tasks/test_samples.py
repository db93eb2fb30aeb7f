import csv
import functools
import gzip
import json
import os
import random
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from datasets import Dataset, load_from_disk
from transformers import AutoTokenizer

import prep
from prep.chat import report
from prep.chat.encoder import ChatEncoder
from prep.text.readers import framing

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = functools.cache(functools.partial(AutoTokenizer.from_pretrained, MODEL))


def chat(number):
    said = [f'Is {number}, "naïve"?\nSay.', f"Yes, {number}.", "Why?", "Because " * (1 + number % 5)]
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said)]


def sharegpt(turns):
    return [{"from": {"user": "human", "assistant": "gpt"}[t["role"]], "value": t["content"]} for t in turns]


def expected(chats, length=None):
    def encode(turns, **options):
        return tokenizer().apply_chat_template(turns, return_dict=True, **options)["input_ids"]

    rows = []
    for turns in chats:
        for at in (at for at, turn in enumerate(turns) if turn["role"] == "assistant"):
            start, ids = len(encode(turns[:at], add_generation_prompt=True)), encode(turns[: at + 1])[:length]
            if start < len(ids):
                mask = [0] * start + [1] * (len(ids) - start)
                rows.append({"input_ids": ids, "loss_mask": mask, "seq_len": len(ids)})
    return rows


def write(name, rows):
    path = Path(name)
    if path.suffix == ".jsonl":
        path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=2)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            cells = [
                [each if isinstance(each, str) else json.dumps(each) for each in row.values()] for row in rows
            ]
            csv.writer(file).writerows([list(rows[0]), *cells])
    else:
        Dataset.from_list(rows).save_to_disk(path)
    return name


def chats_file(count):
    return write("chats.jsonl", [{"messages": chat(number)} for number in range(count)])


def run(path, out="out", dataset=None, **keys):
    dataset = {"path": path, **(dataset or {})}
    keys = {"shuffle": False} | keys
    [manifest] = prep.run("samples", dataset=dataset, model=MODEL, out=out, tracking="none", **keys)
    return manifest


def written():
    return load_from_disk("out").to_list()


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if ".prep" not in path.name}


FORMATS = ["a.jsonl", "a.json", "a.parquet", "a.csv", "arrow"]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("column", "spell"), [("messages", list), ("conversations", sharegpt)])
def test_every_file_and_turn_format_gives_the_templates_tokens(name, column, spell):
    run(write(name, [{"id": f"r{n}", column: spell(chat(n)), "system": "Be brief." * n} for n in range(2)]))
    assert written() == expected([chat(0), [{"role": "system", "content": "Be brief."}, *chat(1)]])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_merged_source_may_use_both_columns(name):
    run(
        write(
            name,
            [
                {"messages": chat(0), "conversations": None},
                {"messages": None, "conversations": sharegpt(chat(1))},
            ],
        )
    )
    assert written() == expected([chat(0), chat(1)])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_chats_are_found_under_another_name_and_filtered(name):
    manifest = run(
        write(name, [{"score": n, "dialogue": chat(n)} for n in range(3)]), dataset={"where": "score >= 1"}
    )
    assert written() == expected([chat(1), chat(2)])
    assert manifest.stats["rows"]["filtered"] == 1


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_chats_may_be_nested(name):
    run(
        write(name, [{"id": "a", "data": {"turns": chat(n)}} for n in range(2)]),
        dataset={"column": "data.turns"},
    )
    assert written() == expected([chat(0), chat(1)])


def test_chats_and_text_may_be_stored_as_binary(capsys):
    turns = [{name: value.encode() for name, value in turn.items()} for turn in chat(0)]
    run(write("a.parquet", [{"messages": turns}]))
    assert written() == expected([chat(0)])
    assert "messages, which holds chats" in capsys.readouterr().out
    run(write("a.parquet", [{"text": "Naïve.".encode()}]), force=True)
    assert written()[0]["input_ids"] == tokenizer()("Naïve.")["input_ids"]


@pytest.mark.parametrize("name", [*FORMATS, "a.txt"])
def test_plain_text_is_trained_on_in_full(name):
    texts = ["One line.", "Another, longer line."]
    if name == "a.txt":
        Path(name).write_text("\n".join(texts))
        run(name, dataset={"document": "line"})
    else:
        run(write(name, [{"id": "a", "text": text} for text in [*texts, ""]]))
    assert [row["input_ids"] for row in written()] == tokenizer()(texts)["input_ids"]
    assert all(all(row["loss_mask"]) for row in written())


def test_the_folder_loads_as_the_trainer_loads_it():
    manifest = run(chats_file(3))
    assert load_from_disk("out")[0]["input_ids"].dtype == torch.int64
    rows = expected(map(chat, range(3)))
    trained = Counter(token for row in rows for token in row["input_ids"][row["loss_mask"].index(1) :])
    assert torch.load("out/token_freq.pt", weights_only=True) == trained
    assert manifest.stats["learnt_tokens"] == trained.total()
    assert report.samples_figures(manifest)["samples"] == "6"
    assert "('Yes, 0.<|im_end|>\\n', True)" in repr(report.samples_sections(manifest))


@pytest.mark.parametrize(("spare", "cut", "dropped"), [(0, 0, 1), (-1, 1, 1)])
def test_max_length_cuts_turns_and_drops_those_past_it(spare, cut, dropped):
    length = expected([chat(0)])[0]["seq_len"] + spare
    stats = run(chats_file(1), max_length=length).stats
    assert written() == expected([chat(0)], length)
    assert (stats["truncated"], stats["dropped"]) == (cut, dropped)


def test_no_sample_at_all_is_an_error_that_says_why():
    with pytest.raises(prep.PrepError, match=r"2 turns .* max_length=5"):
        run(chats_file(1), max_length=5)
    with pytest.raises(prep.PrepError, match="1 rows are bad"):
        run(write("bad.jsonl", [{"messages": [{"role": "x"}]}]), "other", on_error="skip")


def test_max_samples_stops_within_a_chat_and_before_a_bad_row():
    run(write("a.jsonl", [{"messages": chat(0)}, {"messages": chat(1)}, "{broken"]), max_samples=3)
    assert written() == expected([chat(0), chat(1)])[:3]


def test_bad_rows_stop_the_run_or_are_listed():
    rows = [{"messages": chat(number)} for number in range(40)]
    rows += [
        "",
        "{broken",
        {"messages": [{"role": "x"}]},
        "[1]",
        {"messages": chat(0)[:1]},
        {"messages": None},
    ]
    with pytest.raises(prep.PrepError, match=r"a\.jsonl, row 40 \(line 42\)"):
        run(write("a.jsonl", rows))
    assert not contents("out")
    stats = run("a.jsonl", on_error="skip").stats
    assert [(row["row"], row["line"]) for row in stats["bad_rows"]] == [(40, 42), (41, 43), (42, 44)]
    assert stats["rows"] == {"read": 45, "without_turn": 1, "empty": 1, "filtered": 0, "bad": 3}
    assert written() == expected(map(chat, range(40)))
    with pytest.raises(prep.PrepError, match="3 bad rows"):
        run("a.jsonl")


@pytest.mark.parametrize("name", FORMATS)
def test_every_file_format_may_hold_alpaca_rows_pairs_or_token_ids(name):
    turns = chat(0)[2:]
    [sample] = expected([turns])
    asked, answer = (turn["content"] for turn in turns)
    for row in (
        {"instruction": asked, "input": "", "output": answer},
        {"Instruction": asked, "Output": answer},
        {"prompt": asked, "completion": answer},
        {"prompt": turns[:1], "completion": turns[1:]},
        {"input_ids": sample["input_ids"], "loss_mask": sample["loss_mask"]},
    ):
        run(write(name, [row]), force=True)
        assert written() == [sample]


def test_rows_are_read_as_sft_reads_them():
    asked, answer = (turn["content"] for turn in chat(0)[2:])
    run(write("a.jsonl", [{"instruction": asked, "output": answer, "text": f"### {asked}\n### {answer}"}]))
    assert written() == expected([chat(0)[2:]])
    for row, cause in (
        ({"prompt": "Name a metal."}, "`completion` is missing"),
        (
            {"text": "A cat.", "image": "cat.png"},
            "images",
        ),
    ):
        with pytest.raises(prep.PrepError, match=cause):
            run(write("b.jsonl", [row]), "other")


def test_system_prompts_alone_are_not_taken_for_the_text():
    with pytest.raises(prep.PrepError, match="no column conversations, messages or text"):
        run(write("a.jsonl", [{"id": 1, "system": "Be brief."}]))


def test_bad_utf8_in_a_table_costs_one_row():
    pq.write_table(pa.table({"text": pa.array([b"fine", b"\xff"]).view(pa.string())}), "a.parquet")
    assert [row["row"] for row in run("a.parquet", on_error="skip").stats["bad_rows"]] == [1]


def test_a_template_file_replaces_the_models():
    Path("t.jinja").write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    assert run(chats_file(1), chat_template="t.jinja").stats["first_samples"][0][1] == "Yes, 0.<|im_end|>"


@pytest.mark.parametrize(
    "content", [b"", b"\xff\xfe{", b'{"chat_template": "{% for m in messages %}{% endfor %}"}']
)
def test_a_file_that_is_not_a_template_is_refused(content):
    Path("t.jinja").write_bytes(content)
    with pytest.raises(prep.PrepError, match=r"t\.jinja is no"):
        run(chats_file(1), chat_template="t.jinja")


@pytest.mark.parametrize(("name", "shuffle"), [("jsonl", True), ("parquet", False)])
def test_neither_workers_nor_interruptions_change_a_byte(name, shuffle, monkeypatch):
    paths = [
        write(f"{part}.{name}", [{"messages": chat(70 * part + n)} for n in range(70)]) for part in range(2)
    ]
    whole = run(paths, "whole", workers=3, shuffle=shuffle)
    seen, samples = [], ChatEncoder._plan

    def interrupted(self, text, is_record):
        seen.append(text)
        if len(seen) in (70, 140):
            raise KeyboardInterrupt
        return samples(self, text, is_record)

    monkeypatch.setattr("prep.chat.rendering.PART_SECONDS", 0)
    monkeypatch.setattr("prep.chat.rendering._BATCH_BYTES", 0)
    monkeypatch.setattr(ChatEncoder, "_plan", interrupted)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            run(paths, workers=1, shuffle=shuffle)
    assert run(paths, workers=1, shuffle=shuffle).stats == whole.stats
    assert contents("out") == contents("whole")
    assert seen.count(seen[0]) == 1
    seen.clear()
    run(paths, shuffle=shuffle)
    assert not seen


@pytest.fixture
def rendered(monkeypatch):
    """Lists the rows that are rendered. Batches and units are small, so that a few rows make many."""
    seen, samples = [], ChatEncoder._plan
    monkeypatch.setattr(
        ChatEncoder, "_plan", lambda self, *row: (seen.append(row[0]), samples(self, *row))[1]
    )
    monkeypatch.setattr("prep.chat.rendering.DRAFT_ROWS", 2)
    monkeypatch.setattr("prep.chat.rendering._BATCH_BYTES", 0)
    monkeypatch.setattr("prep.engine.feed.PART_SECONDS", 0)
    monkeypatch.setattr("prep.text.readers.framing.BATCH_BYTES", 500)
    return seen


def run_rank(path, rank, world, **keys):
    layout, keys = {"rank": rank, "world_size": world}, {"shuffle": False} | keys
    made = prep.run(
        "samples", dataset={"path": path}, model=MODEL, out="out", tracking="none", layout=layout, **keys
    )
    return next(iter(made), None)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "a.json"])
def test_ranks_render_each_row_once_in_even_shares_and_change_no_byte(name, rendered):
    write(name.removesuffix(".gz"), [{"messages": chat(n)} for n in range(60)])
    if name.endswith(".gz"):
        Path(name).write_bytes(gzip.compress(Path("a.jsonl").read_bytes()))
    whole, shares = run(name, "whole"), []
    for rank in (2, 0, 1):
        rendered.clear()
        made = run_rank(name, rank, 3)
        shares.append(len(rendered))
    assert sum(shares) == 60 and max(shares) <= 25
    assert (contents("out"), made.stats) == (contents("whole"), whole.stats)


def test_chats_are_shuffled_whole_by_the_seed_and_not_by_ranks(rendered, monkeypatch):
    run(chats_file(60), shuffle=True)
    rows, ordered = written(), expected(map(chat, range(60)))
    places = list(map(ordered.index, rows))
    assert sorted(places) == list(range(120)) and places[1::2] == [at + 1 for at in places[::2]]
    assert 20 < sum(at < 60 for at in places[:60]) < 40
    Path("out").rename("whole")
    monkeypatch.setattr("prep.engine.sorting.RUN_BYTES", 5000)
    rendered.clear()
    for rank in 2, 0, 1:
        run_rank("chats.jsonl", rank, 3, shuffle=True)
    assert contents("out") == contents("whole") and len(rendered) == 60
    run("chats.jsonl", shuffle=True, seed=1, force=True)
    assert written() != rows


@pytest.mark.parametrize("every", [1, 30])
def test_max_samples_takes_the_start_of_the_shuffle_and_renders_little_else(every, monkeypatch):
    write("a.jsonl", [{"messages": chat(n)[: 1 if n % every else 4]} for n in range(600)])
    run("a.jsonl", "whole", shuffle=True)
    seen, plan = [], ChatEncoder._plan
    monkeypatch.setattr(ChatEncoder, "_plan", lambda self, *row: (seen.append(row), plan(self, *row))[1])
    alone = run("a.jsonl", "alone", shuffle=True, max_samples=9)
    assert len(seen) < 60 or every > 1
    made = [run_rank("a.jsonl", rank, 2, shuffle=True, max_samples=9) for rank in range(2)][-1]
    assert written() == load_from_disk("whole").to_list()[:9]
    assert (contents("out"), made.stats) == (contents("alone"), alone.stats)


def test_a_rank_reads_only_its_own_pieces_of_a_large_source(rendered, monkeypatch):
    read, lines_from = [], framing._lines_from
    monkeypatch.setattr(framing, "_lines_from", lambda *span: (read.append(span[1]), lines_from(*span))[1])
    run_rank(chats_file(60), 1, 2)
    assert len(set(read)) <= Path("chats.jsonl").stat().st_size / 500 / 2 + 2


def test_ranks_stop_near_max_samples_and_before_a_bad_row_past_it(rendered, monkeypatch):
    monkeypatch.setattr("prep.engine.schedule._AHEAD", 1)  # or the count would depend on timing
    write("a.jsonl", [*({"messages": chat(n)} for n in range(13)), "{broken", *[{"messages": chat(0)}] * 50])
    for rank in range(2):
        run_rank("a.jsonl", rank, 2, max_samples=25, workers=1)
        assert 5 <= len(rendered) <= 9
        rendered.clear()
    assert written() == expected(map(chat, range(13)))[:25]


def test_the_last_rank_names_a_bad_row_and_the_ranks_go_on_once_it_may_be_skipped(rendered):
    rows = [{"messages": chat(n)} for n in range(20)]
    write("a.jsonl", [*rows[:9], "", {"messages": [{"role": "x"}]}, {"messages": None}, *rows[9:], "{broken"])
    whole = run("a.jsonl", "whole", on_error="skip")
    rendered.clear()
    run_rank("a.jsonl", 0, 2, workers=1)
    first_share = list(rendered)
    with pytest.raises(prep.PrepError, match=r"a\.jsonl, row 9 \(line 11\)"):
        run_rank("a.jsonl", 1, 2, workers=1)
    assert [run_rank("a.jsonl", rank, 2, on_error="skip") for rank in range(2)][-1].stats == whole.stats
    assert contents("out") == contents("whole")
    # Only the batch with the bad row, and those begun after it, are rendered again.
    before_it = [row for row in rendered if any(b"Yes, %d." % number in row for number in range(8))]
    assert all(rendered.count(row) == 1 for row in [*first_share, *before_it])


def test_a_ranks_work_survives_a_rerun_and_another_world_size(rendered):
    run_rank(chats_file(20), 0, 2)
    run_rank("chats.jsonl", 0, 2)
    run_rank("chats.jsonl", 1, 3)
    run("chats.jsonl")
    assert len(rendered) == 20
    assert written() == expected(map(chat, range(20)))


def test_a_damaged_part_is_rendered_again_even_if_its_time_is_unchanged(rendered):
    run_rank(chats_file(20), 0, 2)
    rng, share = random.Random(0), len(rendered)
    for part in Path("out/.prep/samples").glob("*@*"):
        if not part.name.startswith("journal"):
            status, data = part.stat(), bytearray(part.read_bytes())
            data[rng.choice([-2, rng.randrange(len(data))])] ^= 1
            part.write_bytes(data)
            os.utime(part, ns=(status.st_atime_ns, status.st_mtime_ns))
    run_rank("chats.jsonl", 1, 2)
    assert len(rendered) == 20 + share
    assert written() == expected(map(chat, range(20)))


@pytest.mark.peer
def test_one_process_and_ranks_write_the_bytes_of_the_first_release(first_release, cli):
    rows = [{"messages": chat(n)} for n in range(500)]
    Path("chats").mkdir()
    write("chats/a.jsonl", [*rows[:300], {"messages": None}, {"messages": chat(0)[:1]}])
    write("chats/b.jsonl", rows[300:])
    keys = ["task=samples", "dataset.path=chats", f"model={MODEL}", "max_length=70"]
    first_release(*keys, "out=released")
    keys.append("shuffle=false")
    ranks = [cli.start(*keys, "out=ranks", f"layout.rank={rank}", "layout.world_size=2") for rank in range(2)]
    assert [(each.communicate(), each.returncode)[1] for each in ranks] == [0, 0]
    run("chats", max_length=70)
    assert contents("ranks") == contents("out") == contents("released")
