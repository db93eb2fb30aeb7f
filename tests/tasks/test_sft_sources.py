import json
from collections import Counter
from pathlib import Path

import pytest

import prep
from prep.chat import rendering, splits
from prep.core.errors import PrepError
from tests.corpora import write_jsonl
from tests.sft_made import expected, output_bytes, parquet_rows, random_chats, trl_samples, write_inputs


@pytest.fixture
def chats(monkeypatch):
    """Two sources of different layouts, with the samples that each must give."""
    monkeypatch.setattr(splits, "SHARD_TOKENS", 9000)
    monkeypatch.setattr(splits, "SHARD_ROWS", 1)
    many, few = write_inputs(random_chats(600)), random_chats(100, seed=1)
    write_jsonl("few.jsonl", [{"dialog": each["messages"], "score": n % 2} for n, each in enumerate(few * 2)])
    return {"many": expected(many), "few": expected(few)}


def sft(out="out", many=None, few=None, **keys):
    sources = {
        "many": {"path": "chats.jsonl", "weight": many},
        "few": {
            "path": "few.jsonl",
            "column": "dialog",
            "weight": few,
            "where": keys.pop("where", "score == 1"),
        },
    }
    prep.run("sft", sources=sources, model="./tokenizer", out=out, tracking="none", **keys)
    return json.loads(Path(out, "sft.prep.json").read_text())["stats"]


def named_samples(folder):
    names = [row["source_name"] for row in parquet_rows(folder)]
    names = [name for each in names for name in (each if isinstance(each, list) else [each])]
    return list(zip(names, trl_samples(folder), strict=True))


def share_of_few(samples):
    return sum(len(ids) for name, (ids, _) in samples if name == "few") / sum(
        len(ids) for _, (ids, _) in samples
    )


def test_without_weights_every_sample_is_written_and_the_sources_are_interleaved(chats):
    stats, samples = sft(), named_samples("out/train")
    assert [each for name, each in samples if name == "many"] == chats["many"]
    assert [each for name, each in samples if name == "few"] == chats["few"][1::2] * 2
    for start in range(0, len(samples) - 100, 50):
        assert share_of_few(samples[start : start + 100]) == pytest.approx(share_of_few(samples), abs=0.04)
    assert stats["sources"]["few"]["rendered"]["filtered"] == 100
    assert stats["sources"]["many"]["train"]["tokens"] == sum(len(ids) for ids, _ in chats["many"])


@pytest.mark.parametrize("pack", [False, True])
def test_weights_are_shares_of_tokens_and_no_sample_is_repeated(chats, pack):
    stats, samples = sft(many=1, few=3, pack=pack, max_length=512), named_samples("out/train")
    assert share_of_few(samples) == pytest.approx(0.75, abs=0.01)
    taken = [chats["many"].index(each) for name, each in samples if name == "many"]
    assert len(set(taken)) == len(taken) and max(taken) > 500
    assert sorted(each for name, each in samples if name == "few") == sorted(chats["few"][1::2] * 2)
    assert (stats["over_weight"], stats["val_copies"]) == (600 - len(taken), 0)


def test_val_is_drawn_from_the_blend_and_stays_out_of_train(chats):
    sft(many=1, few=3, val_samples=20)
    train, val = named_samples("out/train"), named_samples("out/val")
    assert len(val) == 20 and Counter(name for name, _ in val)["few"] > 7
    assert not any(each in train for each in val) and share_of_few(train) == pytest.approx(0.75, abs=0.01)


def test_the_blend_depends_on_the_seed_and_not_on_how_the_work_was_divided(chats, monkeypatch):
    sft("first", 1, 1)
    sft("seeded", 1, 1, seed=1)
    monkeypatch.setattr(rendering, "PART_SECONDS", 0)
    sft("parts", 1, 1, workers=2)
    assert output_bytes("parts") == output_bytes("first") != output_bytes("seeded")


def test_a_weight_that_cannot_be_met_is_refused(chats):
    with pytest.raises(PrepError, match=r"set sources.few.weight too"):
        sft(many=1)
    with pytest.raises(PrepError, match=r"sources.few gives no sample.*200 filtered"):
        sft(many=1, few=1, where="score > 1")
    assert sft("unweighted", where="score > 1")["sources"]["few"]["train"]["samples"] == 0
