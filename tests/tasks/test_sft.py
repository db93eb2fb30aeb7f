"""task=sft: its samples, splits and layouts, and how it divides and resumes its work."""

import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep.chat import layouts, rendering, splits, writing
from prep.chat.encoder import ChatEncoder
from prep.chat.trainers import TRAINERS
from prep.cli.main import main
from prep.core import processes
from prep.core.errors import InputError, PrepError, SettingsError
from prep.engine.build import produce
from prep.engine.job import Job, Layout
from prep.engine.manifest import Manifest
from prep.inspection.format import FoundFile
from prep.inspection.rows import MASKED_SAMPLES
from prep.tasks.sft import TASK, SftSettings
from prep.text.dataset import Dataset
from prep.text.readers import framing
from tests.corpora import write_jsonl
from tests.engine.together import at_once
from tests.sft_made import (
    chat,
    expected,
    output_bytes,
    parquet_rows,
    random_chats,
    sft,
    trl_samples,
    write_inputs,
)

STRIPS_REASONING = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
)


@pytest.fixture
def chats():
    return write_inputs(random_chats(120))


@pytest.fixture
def small_units(monkeypatch):
    monkeypatch.setattr(framing, "BATCH_BYTES", 3000)
    monkeypatch.setattr(rendering, "DRAFT_ROWS", 4)
    monkeypatch.setattr(rendering, "_BATCH_BYTES", 0)
    monkeypatch.setattr(rendering, "PART_BYTES", 10_000)
    monkeypatch.setattr(splits, "SHARD_TOKENS", 0)
    monkeypatch.setattr(splits, "SHARD_ROWS", 12)
    monkeypatch.setattr(layouts, "_BATCH_TOKENS", 1500)


def manifest():
    return Manifest.read(Path("out/sft.prep.json"))


def warnings():
    return "\n".join(TASK.warnings(manifest()))


def test_a_request_and_a_reply_under_unknown_names_are_refused_with_the_names_to_use():
    write_inputs([])
    write_jsonl("chats.jsonl", [{"asked": "What is 1 + 1?", "told": "It is 2."}])
    with pytest.raises(InputError, match=r"columns asked, told\. Rename .* `prompt` and `completion`"):
        sft()


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
def test_each_chat_is_one_sample_in_source_order(chats, small_units, train_on):
    sft(train_on=train_on, max_length=512)
    assert len(list(Path("out/train").iterdir())) > 2
    assert trl_samples() == expected(chats, train_on)
    assert list(parquet_rows("out/train")[0]) == ["input_ids", "labels"]
    assert not Path("out/val").exists()


def test_packed_rows_hold_every_sample_whole(chats):
    sft(pack=True, max_length=512)
    lengths = [len(row["input_ids"]) for row in parquet_rows("out/train")]
    assert sorted(trl_samples()) == sorted(expected(chats))
    assert max(lengths) <= 512 and sum(lengths) > 0.97 * 512 * (len(lengths) - 1)
    assert (
        f"{len(lengths)} rows, {sum(lengths) / 512 / len(lengths):.1%} full"
        in TASK.figures(manifest())["train"]
    )


def test_long_samples_are_dropped_and_counted(chats):
    limit = len(expected(chats)[0][0])
    sft(max_length=limit)
    kept = [each for each in expected(chats) if len(each[0]) <= limit]
    assert trl_samples() == kept
    assert f"{120 - len(kept)} of 120 samples were dropped" in warnings()


def test_a_cut_sample_is_kept_only_if_a_trained_token_is_left(chats):
    sft(max_length=60, too_long="cut")
    kept = [(ids, labels) for ids, labels in expected(chats) if max(labels[:60]) >= 0]
    assert trl_samples() == [(ids[:60], labels[:60]) for ids, labels in kept]
    cut = sum(len(ids) > 60 for ids, _ in kept)
    assert 0 < cut < len(kept) < 120
    assert TASK.figures(manifest())["too long"].startswith(f"{cut} cut, {120 - len(kept)} dropped")
    assert f"max_length cut {cut} sample" in warnings()


def test_a_source_without_a_sample_is_an_error(chats):
    with pytest.raises(InputError, match="120 samples are longer than max_length=5"):
        sft(max_length=5)


def test_val_holds_distinct_chats_and_train_no_copy_of_one(chats, small_units):
    copies = [each | {"id": n} for n, each in enumerate(chats)]
    write_jsonl(
        Path("chats.jsonl"), [each for pair in zip(chats, copies, strict=True) for each in pair] + copies
    )
    sft(val_samples=30, max_length=512)
    val, every = trl_samples("out/val"), expected(chats)
    assert val == [each for each in every if each in val] and len(val) == 30
    assert sorted(trl_samples()) == sorted(3 * [each for each in every if each not in val])
    assert manifest().stats["val_copies"] == 60


def test_val_depends_on_the_seed_and_not_on_the_order(chats):
    write_jsonl(Path("reversed.jsonl"), chats[::-1])
    sft("a", val_samples=10)
    sft("b", "reversed.jsonl", val_samples=10)
    sft("c", val_samples=10, seed=1)
    assert sorted(trl_samples("a/val")) == sorted(trl_samples("b/val")) != sorted(trl_samples("c/val"))


def test_a_template_that_rewrites_history_gives_samples_per_turn_that_are_held_out_together():
    thinking = "<think>hm</think>"
    write_inputs(
        [
            chat("hi", f"{thinking}hello", f"q{n}", f"{thinking}a{n}", "more", f"{thinking}b{n}")
            for n in range(9)
        ]
    )
    Path("t.jinja").write_text(STRIPS_REASONING)
    sft(chat_template="t.jinja", val_samples=2)
    train, val = trl_samples(), trl_samples("out/val")
    assert (len(val), len(train)) == (2 * 2, 7 * 3)  # every chat has the same first turn
    assert not any(each in val for each in train)
    assert TASK.figures(manifest())["per turn"].startswith("9 chats")


def reply_ends(labels):
    return [at for at in range(1, len(labels) + 1) if labels[at - 1] >= 0 and [*labels, -100][at] < 0]


def chat_tree(rng, greeting):
    """Chats that share openings: cut after each exchange, branching, and copied."""
    found = []
    for root in range(30):
        paths = [[*greeting]]
        for depth in range(rng.randint(1, 3)):
            paths = [[*p, f"q{root}.{depth}", f"a{n}"] for p in paths for n in range(rng.choice([1, 1, 2]))]
            found += [chat(*path) for path in paths for _ in range(rng.choice([0, 1, 1, 2]))]
    rng.shuffle(found)
    return found + [chat(*greeting)] * bool(greeting)


@pytest.mark.parametrize("train_on", ["assistant", "last"])
@pytest.mark.parametrize("greeting", [(), ("Hi", "Hello")])
def test_no_reply_of_val_stands_in_train_after_its_context(small_units, greeting, train_on):
    chats = write_inputs(chat_tree(random.Random(len(greeting)), greeting))
    keys = {"val_samples": 8, "train_on": train_on, "max_length": 512}
    sft(**keys)
    train, val = trl_samples(), trl_samples("out/val")
    assert len(val) == 8 and len(train) > len(chats) / 2
    for (ids, labels), (other, _) in itertools.product(val, train):
        assert all(other[:end] != ids[:end] for end in reply_ends(labels)) and ids[: len(other)] != other
    # Train loses only what is related to val, and val's loss only what is common.
    every = expected(chats[: -1 if greeting else None], train_on)
    start = len(expected([chat(*greeting, "q00")])[0][0]) - 1
    assert all(each in train for each in every if all(each[0][:start] != ids[:start] for ids, _ in val))
    assert all(any(ids == own and labels[-4:] == full[-4:] for own, full in every) for ids, labels in val)
    assert manifest().stats["trained_tokens"] == sum(n >= 0 for _, labels in train + val for n in labels)
    assert ("opening" in TASK.figures(manifest())["val"]) >= (bool(greeting) and train_on == "assistant")
    for rank in 1, 0:
        sft("packed", pack=True, layout={"rank": rank, "world_size": 2}, **keys)
    assert [sorted(trl_samples(f"packed/{name}")) for name in ("train", "val")] == [
        sorted(train),
        sorted(val),
    ]


def test_a_reply_of_val_is_found_where_the_template_strips_its_reasoning():
    chats = [chat(f"q{n}", f"<think>hm</think>a{n}", f"r{n}", f"<think>hm</think>b{n}") for n in range(20)]
    write_inputs([{"messages": each["messages"][:length]} for each in chats for length in (2, 4)])
    Path("t.jinja").write_text(STRIPS_REASONING)
    sft(chat_template="t.jinja", val_samples=6, train_on="last")
    openings = [{tuple(ids[:9]) for ids, _ in trl_samples(f"out/{name}")} for name in ("train", "val")]
    assert not openings[0] & openings[1] and len(openings[0] | openings[1]) == 20


def test_the_default_length_may_not_drop_a_hundredth_of_the_trained_tokens(small_units):
    write_inputs([*random_chats(300), chat("Go on", "x" * 5000)])
    with pytest.raises(InputError, match=r"would drop 1 sample, with \d+.\d% .*\nPass max_length=8192"):
        sft()
    assert sft(max_length=4096).stats["dropped"] == 1
    with pytest.raises(InputError, match="default max_length"):  # nor is that artifact reused
        sft()
    assert sft("cut", too_long="cut").stats["cut"] == 1
    write_inputs([*random_chats(300), chat("x" * 5000, "Yes")])
    assert sft("few").created == sft("few", max_length=4096).created


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_given_template_is_saved_with_the_data_and_named_in_the_settings(chats, trainer):
    Path("t.jinja").write_text(STRIPS_REASONING)
    sft(chat_template="t.jinja", trainer=trainer)
    assert Path("out/chat_template.jinja").read_text() == STRIPS_REASONING
    assert "out/chat_template.jinja" in str(TASK.figures(manifest()))
    assert main(["task=verify", "input=out"]) == 0


def test_pack_is_refused_for_a_model_with_a_state(chats):
    config = {"model_type": "new", "rope_theta": 1e4, "num_attention_heads": 2}
    Path("tokenizer/config.json").write_text(json.dumps(config))
    sft("plain", pack=True)
    Path("tokenizer/config.json").write_text(json.dumps(config | {"ssm_state_size": 8}))
    with pytest.raises(SettingsError, match=r"ssm_state_size.*\nLeave out pack=true"):
        sft(pack=True)
    assert "sample_packing: false" in TASK.figures(sft(trainer="axolotl"))["axolotl"]


def test_val_may_not_take_every_chat(chats):
    with pytest.raises(InputError, match="leaves nothing for train"):
        sft(val_samples=120)


@pytest.mark.parametrize("pack", [False, True])
def test_megatron_rows_give_the_labels_when_collated_as_its_trainer_does(chats, small_units, pack):
    sft(trainer="megatron", pack=pack, max_length=512)
    found = []
    for row in parquet_rows("out/train"):
        ids, starts = row["input_ids"], row["seq_start_id"]
        for start, end in zip(starts, [*starts[1:], len(ids)], strict=True):
            pairs = zip(ids[start + 1 : end], row["loss_mask"][start : end - 1], strict=True)
            found.append((ids[start:end], [-100, *(label if on else -100 for label, on in pairs)]))
    assert sorted(found) == sorted(expected(chats))


@pytest.mark.parametrize("trainer", ["axolotl", "olmo"])
def test_a_trainer_that_packs_by_itself_refuses_packed_rows(chats, trainer):
    with pytest.raises(SettingsError, match="packs by itself"):
        sft(trainer=trainer, pack=True)


def test_a_bad_row_stops_the_job_early_with_its_line_or_is_skipped(chats, small_units):
    lines = [json.dumps(each) for each in chats]
    lines[50:50] = ["", json.dumps({"messages": [{"role": "wizard", "content": 5}]}), "{broken", "{}"]
    Path("chats.jsonl").write_text("\n".join(lines))
    with pytest.raises(InputError, match=r"chats.jsonl, row 50 \(line 52\)"):
        sft(workers=1)
    assert len(list(Path("out/.prep/sft").glob("*@*"))) < 10
    sft(on_error="skip")
    assert trl_samples() == expected(chats)
    assert [row["line"] for row in manifest().stats["bad_rows"]][:2] == [52, 53]
    rows = manifest().stats["rows"]
    assert (rows["read"], rows["bad"] + rows["empty"]) == (123, 3)
    with pytest.raises(InputError, match="on_error=skip"):
        sft()


def test_filtered_rows_are_counted(chats):
    write_jsonl(Path("chats.jsonl"), [each | {"score": n % 3} for n, each in enumerate(chats)])
    sft(dataset={"path": "chats.jsonl", "where": "score > 0"})
    assert trl_samples() == expected([each for n, each in enumerate(chats) if n % 3])
    assert manifest().stats["rows"] == {"read": 120, "without_turn": 0, "empty": 0, "filtered": 40, "bad": 0}


KEYS = {"pack": True, "max_length": 512, "val_samples": 9}


def test_bytes_do_not_depend_on_workers_ranks_or_chunks(chats, small_units, monkeypatch):
    sft("one", workers=1, **KEYS)
    for rank in 2, 0, 1:
        sft("ranks", layout={"rank": rank, "world_size": 3}, **KEYS)
    monkeypatch.setattr(framing, "BATCH_BYTES", 2000)
    monkeypatch.setattr(rendering, "BYTES_PER_PROCESS", Path("chats.jsonl").stat().st_size * 2 // 3)
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    encode, needed = ChatEncoder.encode, threading.Event()
    # A process starts only while this one's encoder is busy, so keep it busy until then.
    monkeypatch.setattr(ChatEncoder, "encode", lambda *given: needed.wait(30) and encode(*given))
    worker = processes.Child
    monkeypatch.setattr(processes, "Child", lambda *given: needed.set() or worker(*given))
    sft("processes", workers=3, **KEYS)
    assert [each.poll() is not None for each in started if "prep-worker" in each.args] == [True]
    assert output_bytes("one") == output_bytes("ranks") == output_bytes("processes") != {}


def test_the_consumer_of_ranks_copies_no_token(chats, small_units, monkeypatch):
    sizes, close = [], rendering.SamplePartWriter.close
    monkeypatch.setattr(
        rendering.SamplePartWriter,
        "close",
        lambda self, *data, **info: sizes.append(self.size) or close(self, *data, **info),
    )
    at_once(monkeypatch, 2, lambda rank: sft(layout={"rank": rank, "world_size": 2}))
    assert trl_samples() == expected(chats)
    assert 32 * 120 <= sum(sizes) <= 64 * 120 < 4 * manifest().stats["tokens"] / 10


def test_a_huge_batch_is_encoded_in_place_to_the_same_samples(chats, monkeypatch):
    monkeypatch.setattr(rendering, "_HUGE_BYTES", 0)
    sft()
    assert trl_samples() == expected(chats)


def test_a_small_job_starts_no_process(chats, small_units, monkeypatch):
    monkeypatch.setattr(processes, "Child", None)
    sft(workers=4)
    assert trl_samples() == expected(chats)


@pytest.mark.parametrize("module, step", [(rendering, "SamplePartWriter"), (writing, "ChatShard")])
def test_an_interrupted_job_repeats_no_finished_step(chats, small_units, monkeypatch, module, step):
    calls, original, fail_at = [], getattr(module, step), None

    def counted(*arguments):
        calls.append(step)
        if len(calls) == fail_at:
            raise PrepError("interrupted")
        return original(*arguments)

    monkeypatch.setattr(module, step, counted)
    sft("whole", workers=1, **KEYS)
    needed, fail_at = len(calls), len(calls) + 3
    with pytest.raises(PrepError, match="interrupted"):
        sft(workers=1, **KEYS)
    sft(workers=1, **KEYS)
    assert len(calls) == 2 * needed + 1
    assert output_bytes("out") == output_bytes("whole")


def test_the_last_rank_redoes_a_chunk_that_was_lost(chats, small_units):
    sft("whole", **KEYS)
    sft(layout={"rank": 0, "world_size": 2}, **KEYS)
    for path in Path("out/.prep/sft").glob("*@*"):
        if not path.name.startswith("journal"):
            path.unlink()
    sft(layout={"rank": 1, "world_size": 2}, **KEYS)
    assert output_bytes("out") == output_bytes("whole")


@pytest.mark.peer
@pytest.mark.parametrize("victim", ["job", "worker"])
def test_a_killed_job_leaves_no_process_and_a_killed_worker_is_an_error(cli, victim):
    write_inputs(random_chats(1000) * 120)
    keys = "task=sft", "dataset.path=chats.jsonl", "model=./tokenizer", "out=out", "workers=2"
    with cli.start(*keys) as job:
        while not (
            found := [each for each in psutil.Process(job.pid).children() if "prep-worker" in each.cmdline()]
        ):
            assert job.poll() is None
            time.sleep(0.02)
        (job if victim == "job" else found[0]).kill()
        errors = job.communicate(timeout=100)[1]  # the worker holds this pipe open while it lives
    assert "Traceback" not in errors
    assert job.returncode and (victim == "job" or "A worker process ended" in errors)


def test_it_needs_neither_torch_nor_transformers(chats):
    script = (
        "import sys; from tests.sft_made import sft; sft(pack=True)\n"
        "assert not {'torch', 'transformers', 'numba'} & set(sys.modules)"
    )
    root = str(Path(__file__).parents[2])
    subprocess.run([sys.executable, "-c", f"import sys; sys.path.insert(0, {root!r})\n{script}"], check=True)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_verify_and_inspect_read_every_layout(small_units, capsys, trainer):
    write_inputs([chat("Hi\x1b[31m", "Hello", "More", "Bye"), *random_chats(60)])
    sft(trainer=trainer, pack=not TRAINERS[trainer].own_packing, max_length=512, val_samples=1)
    assert main(["task=verify", "input=out"]) == 0
    for path in "out", "out/train", f"out/{manifest().files[0].path}":
        capsys.readouterr()
        assert main(["task=inspect", f"input={path}"]) == 0
        shown = capsys.readouterr().out
        assert "│ ⟦Hello<|endoftext|>⟧user:\n  │ More<|endoftext|>assistant:\n  │ ⟦Bye<|endoftext|>⟧" in shown
        assert "trained share" in shown and "\x1b" not in shown


def test_the_report_highlights_the_replies_and_counts_every_sample_and_row(chats):
    sft(pack=True, max_length=512)
    passages, lengths, shares, fill = TASK.sections(manifest())
    replies = [turn["content"] + "<|endoftext|>" for turn in chats[0]["messages"][1::2]]
    assert [text for text, trained in passages.passages[0].spans if trained] == replies
    tenths = [10 * sum(each >= 0 for each in labels) // len(labels) for _, labels in expected(chats)]
    assert shares.values == np.bincount(tenths, minlength=10).tolist()
    assert (sum(lengths.values), sum(fill.values)) == (120, len(parquet_rows("out/train")))


@pytest.mark.parametrize(
    "column, change, fault",
    [
        ("labels", lambda row: [*row[1:], -100], "a label is neither"),
        ("labels", lambda row: [-100] * len(row), "no trained token"),
        ("labels", lambda row: row[1:], "differ in length"),
        ("seq_lengths", lambda row: [*row, 1], "does not add up"),
        ("input_ids", lambda row: [999, *row[1:]], "outside the vocabulary"),
    ],
)
def test_verify_finds_rows_that_a_trainer_would_misread(chats, column, change, fault):
    sft(pack=True, max_length=512)
    rows = parquet_rows("out/train")
    rows[3][column] = change(rows[3][column])
    pq.write_table(pa.Table.from_pylist(rows), "changed.parquet")
    assert (
        fault in MASKED_SAMPLES.check(FoundFile(Path("changed.parquet"), manifest(), manifest().files[0]))[0]
    )
    shutil.copy("changed.parquet", "out/train/part-00000.parquet")
    assert main(["task=verify", "input=out"]) == 1


def test_bad_rows_that_an_interrupted_job_skipped_still_stop_one_that_may_not(
    chats, small_units, monkeypatch
):
    Path("chats.jsonl").write_text("{broken\n" + Path("chats.jsonl").read_text())
    monkeypatch.setattr(writing, "ChatShard", None)
    with pytest.raises(TypeError):
        sft(on_error="skip")
    with pytest.raises(InputError, match=r"row 0 \(line 1\)[\s\S]*on_error=skip"):
        sft()


def test_ranks_that_run_at_once_share_the_writing_of_shards(chats, small_units, monkeypatch):
    sft("whole", **KEYS)
    writers, write, both = Counter(), writing.ShardWriter._write, threading.Barrier(2, timeout=60)
    monkeypatch.setattr(
        writing.ShardWriter,
        "_write",
        lambda *given: writers.update([given[1].job.layout.rank]) or write(*given),
    )
    phase = rendering.Renderer.phase
    monkeypatch.setattr(rendering.Renderer, "phase", lambda self: (both.wait(), phase(self))[1])
    settings = SftSettings(
        Dataset(path=(os.path.abspath("chats.jsonl"),)), model=os.path.abspath("tokenizer"), **KEYS
    )
    jobs = [Job("sft", Path("out").absolute(), layout=Layout(rank, 2)) for rank in range(2)]
    with ThreadPoolExecutor(2) as ranks:
        list(ranks.map(lambda job: produce(job, TASK.plan(settings, job)), jobs))
    assert output_bytes("out") == output_bytes("whole")
    assert writers.total() == len(list(Path("out").glob("*/*.parquet"))) and abs(writers[0] - writers[1]) <= 1
