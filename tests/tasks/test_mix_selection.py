"""Which documents a mix takes: random samples, later phases, and a val for each input."""

from pathlib import Path

import numpy as np
import pytest

from prep import PrepError
from prep.engine import sorting
from prep.tokens.mixing import reading, shuffle
from tests.corpora import contents, texts, tokenize, write_jsonl
from tests.inspection.made import faults
from tests.tasks.test_mix import made, mix
from tests.token_readers import FORMATS, documents


def numbered(name, count, **keys):
    return made(name, [f"{name} {n} {text}" for n, text in enumerate(texts(count, words=20))], **keys)


@pytest.fixture
def pair():
    return numbered("a", 2000), numbered("b", 1000, format="llmc")


def train(out):
    return documents(out, "train")


def test_a_random_sample_is_spread_evenly_and_depends_on_the_seed_alone(pair, monkeypatch):
    keys = {"tokens": 8000, "sample": "random"}
    mix("a", "whole", **keys)
    mix("a", "other", seed=1, **keys)
    mix("a", "smaller", tokens=500, sample="random")
    mix("a", "converted", format="npy")
    monkeypatch.setattr(sorting, "RUN_BYTES", 3000)
    monkeypatch.setattr(reading, "BLOCK", 300)
    monkeypatch.setattr(shuffle, "_MARGIN", 0.2)  # so that several passes are needed
    mix("converted", **keys)
    assert contents("out") == contents("whole") != contents("other")
    assert contents("out")["train.bin"].startswith(contents("smaller")["train.bin"])
    rows = [pair[0]["train"].index(each) for each in train("out")]
    assert len(set(rows)) == len(rows)
    counts = np.bincount(np.array(rows) * 10 // len(pair[0]["train"]), minlength=10)
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 27.9  # chi-squared, p = 0.001


@pytest.mark.parametrize("sample", ["first", "random"])
@pytest.mark.parametrize("keys", [{}, {"weights": [2, 1], "dedup": True}])
def test_two_phases_are_one_mix_cut_in_two(pair, sample, keys):
    made("b2", [f"a {n} {text}" for n, text in enumerate(texts(900, words=20))][::-1] + texts(900))
    inputs, keys = ["a", "b2"], keys | {"sample": sample}
    mix(inputs, "whole", **keys)
    mix(inputs, "first", tokens=9000, **keys)
    mix(inputs, "rest", skip_tokens=9000, **keys)
    mix(inputs, "shuffled", skip_tokens=9000, shuffle=True, **keys)
    assert train("first") + train("rest") == train("whole")
    assert sorted(train("shuffled")) == sorted(train("rest"))
    assert contents("first")["val.bin"] == contents("rest")["val.bin"]


@pytest.mark.parametrize("sample", ["first", "random"])
@pytest.mark.parametrize("inputs", [["twice"], ["a", "twice"]])
def test_the_printed_skip_continues_exactly_under_other_weights(pair, sample, inputs, capsys):
    made("twice", [text for text in texts(700, 5) for _ in range(2)])
    keys, skip, taken = {"sample": sample, "dedup": True, "val": "each"}, 0, []
    for phase, weights in enumerate([[9, 1], [1, 3]]):
        mix(inputs, f"p{phase}", tokens=6000, weights=weights[: len(inputs)], skip_tokens=skip, **keys)
        skip = capsys.readouterr().out.partition("skip_tokens=")[2].split()[0]
        taken += train(f"p{phase}")
    mix(inputs, "rest", skip_tokens=skip, **keys)
    mix(inputs, "whole", **keys)
    assert sorted(taken + train("rest")) == sorted(train("whole"))


def test_a_single_document_is_skipped_by_tokens():
    tokenize(write_jsonl("in.jsonl", [" ".join(texts(100))]), "a")
    mix("a", skip_tokens=100, tokens=50)
    assert contents("out")["train.bin"] == contents("a")["train.bin"][200:300]


@pytest.mark.parametrize("format", FORMATS)
def test_each_input_keeps_its_own_val(pair, format):
    numbered("none", 50, val_tokens=0)
    stats = mix(["a", "b", "none"], weights=[9, 0, 1], val="each", format=format, shard_tokens=1000).stats
    assert [documents(f"out/val/{name}", "val", format) for name in "ab"] == [each["val"] for each in pair]
    assert sorted(path.name for path in Path("out/val").iterdir()) == ["a", "b"]
    assert stats["val"]["documents"] == 300 and faults("out") == []
    mix("out", "again")
    assert documents("again", "val") == pair[0]["val"] + pair[1]["val"]


def test_each_val_is_capped_and_kept_out_of_train(pair):
    made("c", [f"a {n} {text}" for n, text in enumerate(texts(500, words=20))][1:])
    stats = mix(["a", "c"], val="each", val_tokens=300, dedup=True).stats
    held_out = [each for name in "ac" for each in documents(f"out/val/{name}", "val")]
    assert all(300 <= each["val_tokens"] < 350 for each in stats["inputs"])
    assert not any(each in held_out for each in train("out"))


def test_impossible_selections_are_refused(pair):
    numbered("other/a", 50)
    numbered("val/c", 50)
    for inputs, keys, message in [
        (["a"], {"skip_tokens": "1M"}, "leaves nothing"),
        (["a"], {"skip_tokens": 20_000, "tokens": 20_000}, "after the 20,000 of skip_tokens"),
        (["a", "b"], {"skip_tokens": [1, 2, 3]}, "one for each of the 2 inputs"),
        (["a", "b"], {"skip_tokens": "2,000"}, "a comma separates"),
        (["a", "other/a"], {"val": "each"}, "these repeat"),
        (["val/c"], {"val": "each", "out": ".", "force": True}, "which is an input"),
    ]:
        with pytest.raises(PrepError, match=message):
            mix(inputs, **keys)


def test_warnings_come_with_the_summary_and_on_reuse(pair, capsys):
    numbered("none", 300, val_tokens=0)
    numbered("tiny", 300, val_tokens=30)
    for number, (inputs, keys, words) in enumerate(
        [
            (["a", "none"], {"weights": [1, 1]}, "none gave none"),
            (["a", "none"], {}, "val holds nothing of none"),
            (["a", "tiny"], {"weights": [1, 1]}, "ends with the val of tiny"),
            (["tiny"], {}, "nearly empty"),
            (["none"], {}, "val is empty"),
            (["a", "none"], {"val": "each"}, "No val was written for none"),
            (["a"], {"skip_tokens": 20_000, "tokens": 20_000, "repeat": True}, "skip_tokens left out"),
            (["a"], {"seed": 3}, "seed has no effect"),
            (["a"], {"repeat": True}, "repeat has no effect"),
            (["a"], {"weights": [2]}, "weights has no effect"),
            (["a"], {"val_tokens": "1M"}, "val_tokens=1,000,000 has no effect"),
            (["a", "b"], {"shuffle": True}, None),
            (["a", "b"], {"tokens": 1000, "shuffle": True, "sample": "random", "weights": [2, 1]}, None),
        ]
    ):
        for _ in range(2):
            capsys.readouterr()
            mix(inputs, f"out{number}", **keys)
            said = capsys.readouterr().err
            assert words in said if words else "warning" not in said


@pytest.mark.parametrize("keys", [{"tokens": 3000}, {"weights": [1, 9]}, {"skip_tokens": 9000}], ids=str)
def test_a_shuffled_part_is_a_random_sample(pair, keys, capsys):
    mix(["a", "b"], shuffle=True, seed=4, **keys)
    assert "random, with seed 4" in capsys.readouterr().out
    mix(["a", "b"], "sample", sample="random", seed=4, **keys)
    mix(["a", "b"], "first", sample="first", shuffle=True, seed=4, **keys)
    mix(["a", "b"], "plain", **keys)
    assert sorted(train("out")) == sorted(train("sample")) != sorted(train("first")) == sorted(train("plain"))


def test_the_printed_keys_continue_a_shuffled_budget_without_a_shuffle(pair, capsys):
    mix("a", "first", tokens=9000, shuffle=True, seed=3)
    printed = capsys.readouterr().out.partition("to continue")[2].splitlines()[0]
    mix("a", "rest", **dict(each.split("=") for each in printed.split()))
    assert sorted(train("first") + train("rest")) == sorted(pair[0]["train"])
