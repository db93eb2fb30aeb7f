"""Val's documents stay out of train: in `tokenize`, with `val_dataset`, and in `mix`."""

import json
import random
from pathlib import Path

import pytest

import prep
from prep import PrepError
from prep.cli.main import main
from prep.engine import stream
from prep.text.readers import framing, plain
from prep.tokens import held_out
from prep.tokens.mixing import reading
from prep.tokens.output import TokenOutput
from tests.corpora import EOT, contents, expected, gpt2, texts, tokenize, write_jsonl, write_parquet, written
from tests.inspection.made import described
from tests.tasks.test_mix import made, mix
from tests.token_readers import FORMATS, documents

ROWS = [f"{number} {text}" for number, text in enumerate(texts(600, words=20))]
COPIED = random.Random(0).choices([*ROWS, "", None], k=2000)
HELD = [*ROWS[100:400:10], *(f"Held out, number {number}." for number in range(300))]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(framing, "BATCH_BYTES", 3000)
    monkeypatch.setattr(stream, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(held_out, "IN_MEMORY", 150)


def ids(rows):
    return [number for text in rows for number in (*gpt2().encode_ordinary(text), EOT)]


def with_interruptions(monkeypatch, every, job):
    """Run a job again and again, stopping it after every so many writes. Return its manifest and the runs."""
    write, calls = TokenOutput.write, []

    def dying(self, *arguments):
        write(self, *arguments)
        calls.append(1)
        if len(calls) % every == 0:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(TokenOutput, "write", dying)
        for runs in range(1, 30):
            try:
                return job(), runs
            except KeyboardInterrupt:
                continue
    raise AssertionError("the runs make no progress")


@pytest.mark.parametrize("tokens, val_tokens", [(None, 5_000_000), (None, 500), (1, 900), (9000, 900)])
def test_copies_never_straddle_the_splits_for_any_budget_ranks_or_interruption(
    tokens, val_tokens, monkeypatch
):
    keys = {"tokens": tokens, "val_tokens": val_tokens, "val_every": 7}
    whole = tokenize(write_jsonl("in.jsonl", COPIED), workers=3, **keys)
    assert written("out") == expected(COPIED, **keys)
    assert not any(each in documents("out", "val") for each in documents("out", "train"))
    for rank in 1, 0:
        ranked = tokenize("in.jsonl", "ranked", layout={"rank": rank, "world_size": 2}, **keys)
    resumed, runs = with_interruptions(monkeypatch, 25, lambda: tokenize("in.jsonl", "resumed", **keys))
    assert contents("ranked") == contents("resumed") == contents("out") and runs > 1
    assert ranked.stats == resumed.stats == whole.stats


def test_the_summary_counts_the_copies_and_a_long_text_is_recognised_too(monkeypatch, capsys):
    monkeypatch.setattr(plain, "LONG_TEXT", 1000)
    rows = [long := " ".join(ROWS[:50]), "a", "a", "b", "c", long, "c"]
    write_jsonl("in/2.jsonl", rows[1:])
    for name in "13":
        Path(f"in/{name}.txt").write_text(long)
    tokenize("in", val_every=2)
    assert written("out") == {"val": ids([long, "c"]), "train": ids("aab")}
    assert "3 copies of val's documents" in capsys.readouterr().out


def test_a_source_of_one_text_has_no_train():
    with pytest.raises(PrepError, match="or is a copy of one that did"):
        tokenize(write_jsonl("in.jsonl", ["same"] * 5))


def test_every_arm_of_an_ablation_has_the_same_val_and_trains_on_none_of_it():
    write_jsonl("in.jsonl", [{"text": text, "score": number % 3} for number, text in enumerate(ROWS)])
    write_parquet("held.parquet", [*HELD, None])
    line = "-m task=tokenize dataset=in.jsonl val_dataset=held.parquet dataset.where=score>0,score>1"
    assert main([*line.split(), "out=arm${hydra:job.num}", "tracking=none"]) == 0
    for arm in 0, 1:
        kept = [text for number, text in enumerate(ROWS) if number % 3 > arm and text not in HELD]
        assert written(f"arm{arm}") == {"val": ids(HELD), "train": ids(kept)}
        found = described(f"arm{arm}", at=len(ids(kept)) - 1)
        assert (found["row"], found["verified"]) == (ROWS.index(kept[-1]), True)


def test_val_dataset_gives_the_same_bytes_on_ranks_and_is_resumed_within(monkeypatch, encoded):
    keys = {"val_dataset": write_jsonl("held.jsonl", HELD * 3), "tokens": 4000, "format": "llmc"}
    whole = tokenize(write_jsonl("in.jsonl", ROWS), **keys)
    for rank in 0, 1:
        ranked = tokenize("in.jsonl", "ranked", layout={"rank": rank, "world_size": 2}, **keys)
    resumed, runs = with_interruptions(monkeypatch, 5, lambda: tokenize("in.jsonl", "resumed", **keys))
    assert contents("ranked") == contents("resumed") == contents("out") and runs > 2
    assert ranked.stats == resumed.stats == whole.stats


def test_val_dataset_is_part_of_the_request():
    write_jsonl("in.jsonl", ROWS)
    keys = {"val_dataset": write_jsonl("held.jsonl", HELD), "tokens": "1M"}
    with pytest.raises(PrepError, match="allow_short"):
        tokenize("in.jsonl", **keys)
    write_jsonl("held.jsonl", ROWS[:5])
    first = tokenize("in.jsonl", allow_short=True, **keys)
    assert written("out") == {"val": ids(ROWS[:5]), "train": ids(ROWS[5:])}
    assert tokenize("in.jsonl", allow_short=True, **keys).created == first.created
    write_jsonl("held.jsonl", ROWS[:6])
    with pytest.raises(PrepError, match=r"held\.jsonl changed"):
        tokenize("in.jsonl", allow_short=True, **keys)


def test_val_dataset_takes_a_step_a_preset_and_the_keys_of_dataset():
    write_jsonl("in.jsonl", ROWS)
    write_jsonl("held.jsonl", [{"text": text, "n": n} for n, text in enumerate(HELD + HELD)])
    tokens = {"task": "tokenize", "dataset": "in.jsonl"}
    steps = {
        "held": {"task": "clean", "dataset": "held.jsonl", "dedup": "exact"},
        "step": tokens | {"val_dataset": "${steps.held.out}"},
        "keys": tokens | {"val_dataset": {"path": "held.jsonl", "where": "n < 4"}},
        "preset": tokens | {"val_dataset": "quickstart"},
    }
    Path("steps.yaml").write_text(json.dumps({"steps": steps}))
    assert main(["task=pipeline", "steps=steps.yaml", "out=out", "tracking=none"]) == 0
    assert (written("out/step")["val"], written("out/keys")["val"]) == (ids(HELD), ids(HELD[:4]))
    prep.run("tokenize", dataset="quickstart", val_tokens=0, out="direct", tracking="none")
    assert written("out/preset")["val"] == written("direct")["train"]


def test_val_dataset_is_read_as_dataset_is_unless_it_cannot_be():
    for name, rows in ("train", ROWS), ("held", HELD):
        Path(f"{name}.txt").write_text("\n".join(rows))
        write_jsonl(f"{name}.jsonl", [{"text": "a title", "body": text} for text in rows])
    tokenize("train.txt", "lines", dataset={"document": "line"}, val_dataset="held.txt")
    tokenize("train.jsonl", "body", dataset={"column": "body"}, val_dataset="held.jsonl")
    tokenize("train.jsonl", "other", dataset={"column": "body"}, val_dataset=write_jsonl("plain.jsonl", HELD))
    right = {"val": ids(HELD), "train": ids(text for text in ROWS if text not in HELD)}
    assert written("lines") == written("body") == written("other") == right


def test_a_split_in_the_source_passes_if_it_is_the_val_dataset():
    write_jsonl("in/train.jsonl", ROWS[:50])
    write_jsonl("in/validation.jsonl", ROWS[50:60])
    tokenize("in", val_dataset="in/validation.jsonl")
    assert written("out") == {"val": ids(ROWS[50:60]), "train": ids(ROWS[:50])}
    write_jsonl("in/test.jsonl", ROWS[60:70])
    with pytest.raises(PrepError, match=r"beside other data: \S*test\.jsonl\."):
        tokenize("in", "other", val_dataset="in/validation.jsonl")


def test_a_single_document_goes_whole_to_train_beside_a_val_dataset():
    Path("book.txt").write_text(text := " ".join(ROWS))
    tokenize("book.txt", val_dataset=write_jsonl("held.jsonl", HELD))
    mix("out", "converted", format="npy")
    mix("converted", "back")
    assert written("out") == written("back") == {"val": ids(HELD), "train": ids([text])}


def test_faults_of_val_dataset_name_its_keys(capsys):
    write_jsonl("in.jsonl", ROWS)
    Path("one.txt").write_text("one")
    Path("bad.jsonl").write_text('{"text": "good"}\n{"text": "cut')
    for number, (source, val, message) in enumerate(
        [
            ("in.jsonl", "gone.jsonl", "does not exist"),
            ("in.jsonl", {"column": "text"}, "val_dataset.path="),
            ("in.jsonl", write_jsonl("two.jsonl", [{"a": ROWS[0], "b": ROWS[1]}]), "val_dataset.column"),
            ("in.jsonl", write_jsonl("empty.jsonl", ["", ""]), "Val would be empty"),
            ("in.jsonl", "bad.jsonl", "bad.jsonl, row 1"),
            ("in.jsonl", "in.jsonl", "every document of the source is in val_dataset"),
            ("one.txt", "one.txt", "every document of the source is in val_dataset"),
        ]
    ):
        with pytest.raises(PrepError, match=message):
            tokenize(source, f"out{number}", val_dataset=val)
    tokenize("in.jsonl", val_dataset={"path": "bad.jsonl", "exclude": "*x*"}, on_error="skip", val_tokens=1)
    said = capsys.readouterr().err
    assert all(
        words in said for words in ("val_dataset.exclude=", "1 bad row of val_dataset", "val_tokens has no")
    )
    with pytest.raises(PrepError, match="on_error=skip"):
        tokenize("in.jsonl", val_dataset={"path": "bad.jsonl", "exclude": "*x*"}, val_tokens=1)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("keys", [{}, {"shuffle": True}, {"weights": [0, 1], "val_tokens": 0}], ids=str)
def test_a_mix_leaves_out_every_inputs_val_whether_or_not_it_takes_it(format, keys, capsys):
    first, second = made("a", ROWS[:300], format=format), made("b", ROWS[200:], val_tokens=0)
    mix(["a", "b"], **keys)
    taken = second["train"] if "weights" in keys else first["train"] + second["train"]
    assert sorted(documents("out", "train")) == sorted(each for each in taken if each not in first["val"])
    assert "10 copies of val's documents" in capsys.readouterr().out


@pytest.mark.parametrize("place", [0, 250, 399])
def test_ranks_that_shuffle_give_way_at_a_copy_of_val(place, monkeypatch):
    monkeypatch.setattr(reading, "UNIT_TOKENS", 700)
    made("a", ROWS[:200])
    made("b", [*ROWS[200:][:place], ROWS[10], *ROWS[200:][place:]], val_tokens=0)
    made("clean", ROWS[200:], val_tokens=0)
    keys = {"shuffle": True, "sample": "first", "weights": [1, 3]}
    mix(["a", "clean"], "right", **keys)
    for rank in 2, 0, 1:
        layout = {"rank": rank, "world_size": 3}
        prep.run("mix", inputs=["a", "b"], out="out", tracking="none", layout=layout, **keys)
    assert contents("out") == contents("right")
