import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import prep
from prep import PrepError
from prep.engine import sorting, stream
from prep.tokens.mixing import reading
from prep.tokens.output import TokenOutput
from tests.corpora import contents, texts, tokenize, write_jsonl
from tests.token_readers import FORMATS, documents

CUT = {"val_every": 10}


def mix(inputs, out="out", **keys):
    return prep.run("mix", inputs=inputs, out=out, tracking="none", **keys)[0]


def made(name, rows, **keys):
    tokenize(write_jsonl(f"{name}.jsonl", rows), name, **CUT | keys)
    return {split: documents(name, split, keys.get("format", "nanogpt")) for split in ("train", "val")}


@pytest.fixture
def pair():
    return made("a", [f"a {t}" for t in texts(1500)]), made(
        "b", [f"b {t}" for t in texts(1000, 1, 20)], format="llmc"
    )


def test_weights_are_shares_of_tokens_all_the_way_through(pair):
    stats = mix(["a", "b"], weights=[7, 3], tokens=30_000).stats
    for split in ("train", "val"):
        found = documents("out", split)
        from_a = np.array([each[0] == pair[0][split][0][0] for each in found])
        lengths = np.array(list(map(len, found)))
        assert np.abs(np.cumsum(lengths * from_a) - 0.7 * np.cumsum(lengths)).max() < 100
        assert list(itertools.compress(found, from_a)) == pair[0][split][: from_a.sum()]
        assert list(itertools.compress(found, ~from_a)) == pair[1][split][: (~from_a).sum()]
    assert 30_000 <= stats["train"]["tokens"] < 30_100 and stats["val"]["tokens"] > 3000


def test_without_weights_everything_is_taken(pair):
    mix(["a", "b"])
    for split in ("train", "val"):
        assert sorted(documents("out", split)) == sorted(pair[0][split] + pair[1][split])


def test_epochs_say_how_often_each_document_is_taken(pair):
    mix(["a", "b"], epochs=[1, 3])
    assert sorted(documents("out", "train")) == sorted(pair[0]["train"] + 3 * pair[1]["train"])
    mix("b", "part", epochs=1.5)
    found, once = documents("part", "train"), pair[1]["train"]
    assert found == (2 * once)[: len(found)]
    assert sum(map(len, found[:-1])) < 1.5 * sum(map(len, once)) <= sum(map(len, found))


def test_a_small_input_is_an_error_unless_it_may_repeat(pair):
    with pytest.raises(PrepError, match=r"(?s)b is too small.*repeat=true"):
        mix(["a", "b"], weights=[1, 1], tokens=80_000)
    stats = mix(["a", "b"], weights=[1, 1], tokens=80_000, repeat=True, dedup=True).stats
    assert stats["inputs"][1]["epochs"] == pytest.approx(40_000 / sum(map(len, pair[1]["train"])), rel=0.03)


@pytest.mark.parametrize("source, target", list(itertools.pairwise(FORMATS + FORMATS[:1])))
@pytest.mark.parametrize("rows", [texts(600), [" ".join(texts(600))]], ids=["many", "lone"])
def test_one_input_converts_and_cuts_to_the_bytes_of_tokenize(source, target, rows):
    tokenize(write_jsonl("in.jsonl", rows), "a", format=source, shard_tokens=3000, **CUT)
    for tokens in (None, 9000):
        keys = {"format": target, "tokens": tokens, "shard_tokens": 4000}
        mix("a", f"mixed{tokens}", **keys)
        tokenize("in.jsonl", f"direct{tokens}", **keys, **CUT)
        assert contents(f"mixed{tokens}") == contents(f"direct{tokens}")


def test_a_bos_that_is_also_the_eot_ends_no_document():
    keys = {"tokenizer": {"bos": "<|endoftext|>"}, **CUT}
    tokenize(write_jsonl("in.jsonl", texts(200)), "a", format="llmc", **keys)
    tokenize("in.jsonl", "direct", format="megatron", **keys)
    mix("a", format="megatron")
    assert contents("out") == contents("direct")


def test_a_shuffle_spans_the_output_and_depends_on_the_seed_alone(pair, monkeypatch):
    mix("a", "whole", shuffle=True)
    monkeypatch.setattr(sorting, "RUN_BYTES", 8000)
    mix("a", shuffle=True)
    mix("a", "other", shuffle=True, seed=1)
    found, before = documents("out", "train"), pair[0]["train"]
    assert contents("out") == contents("whole") != contents("other")
    assert sorted(found) == sorted(before)
    assert abs(np.corrcoef([before.index(each) for each in found], range(len(found)))[0, 1]) < 0.1


def test_dedup_drops_repeats_and_what_val_holds(capsys):
    rows = texts(300)
    first, second = made("a", rows + rows[:50]), made("b", rows[5:])
    mix(["a", "b"], dedup=True)
    in_val = [*map(tuple, first["val"] + second["val"])]
    others = [each for each in map(tuple, first["train"] + second["train"]) if each not in in_val]
    assert f"{len(in_val + others) - len(set(in_val + others))} removed" in capsys.readouterr().out
    val, train = (list(map(tuple, documents("out", split))) for split in ("val", "train"))
    assert sorted(val) == sorted(set(map(tuple, first["val"] + second["val"])))
    assert sorted(train) == sorted(set(map(tuple, first["train"] + second["train"])) - set(val))


@pytest.mark.parametrize(
    "keys", [{}, {"shuffle": True, "dedup": True}, {"sample": "random", "skip_tokens": 3000, "val": "each"}]
)
def test_an_interrupted_mix_ends_in_the_same_bytes(pair, keys, monkeypatch):
    monkeypatch.setattr(stream, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(reading, "BLOCK", 2000)
    monkeypatch.setattr(reading, "UNIT_TOKENS", 9000)
    monkeypatch.setattr(sorting, "RUN_BYTES", 40_000)
    clean, write, calls = mix(["a", "b"], "clean", **keys), TokenOutput.write, []

    def dying(self, *arguments):
        write(self, *arguments)
        calls.append(1)
        if len(calls) % 20 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(TokenOutput, "write", dying)
    with pytest.raises(KeyboardInterrupt):
        mix(["a", "b"], **keys)
    for _ in range(10):
        try:
            assert mix(["a", "b"], **keys).stats == clean.stats
            break
        except KeyboardInterrupt:
            continue
    assert contents("out") == contents("clean")


def test_inputs_that_cannot_be_mixed_are_refused(pair):
    tokenize("a.jsonl", "roberta", tokenizer="FacebookAI/roberta-base")
    tokenize("a.jsonl", "dots", tokenizer={"eos": 13})
    Path("empty").mkdir()
    Path("chats").mkdir()
    manifest = json.loads(Path("a/tokens.prep.json").read_text())
    Path("chats/sft.prep.json").write_text(json.dumps(manifest | {"task": "sft"}))
    for inputs, keys, message in [
        (["a", "roberta"], {}, "different tokenizers"),
        (["dots"], {}, "cannot be told apart"),
        (["a", "b"], {"weights": [1]}, "2 inputs but 1 weights"),
        (["a", "b"], {"weights": [1, 1], "epochs": 2}, "not both"),
        (["a", "b"], {"epochs": [1, 2, 3]}, "2 inputs but 3 epochs"),
        (["a"], {"epochs": 2, "tokens": "1M"}, "raise epochs"),
        (["a", "empty"], {}, "no manifest"),
        (["chats"], {}, "is from task=sft"),
        (["a"], {"out": "a", "force": True, "tokens": 5}, "never overwritten"),
    ]:
        with pytest.raises(PrepError, match=message):
            mix(inputs, **keys)
    Path("a/val.bin").write_bytes(b"")
    with pytest.raises(PrepError, match="damaged"):
        mix("a")
