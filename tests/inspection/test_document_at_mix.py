"""`inspect at=` after a mix.

Each corpus has a twin whose documents have the same lengths and name their own row. Without dedup, a mix of the
twins has the same order, and so shows which of several equal documents was taken.
"""

import itertools
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from prep.tokens import offset_index, train_documents
from prep.tokens.mixing import origin, reading, shuffle
from tests.corpora import gpt2, texts, tokenize, write_jsonl
from tests.inspection.made import described
from tests.tasks.test_mix import mix
from tests.token_readers import documents
from tests.tokens.plain_mix import plain_mix

SIZES = {"a": (150, "nanogpt"), "b": (90, "llmc"), "c": (40, "megatron")}


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("corpora"), random.Random(0)
    for name, (count, format) in SIZES.items():
        # Few lengths and few texts, so that ties and duplicates are common.
        rows = [(rng.randrange(40), rng.choice([0, 0, 1, 7])) for _ in range(count)]
        rows[::20] = [(100 + row, 0) for row in range(0, count, 20)]  # no train has a copy of a val
        real = [f"d {number}" + " x" * length for number, length in rows]
        twin = [f"{name} {row}" + " x" * length for row, (_, length) in enumerate(rows)]
        assert [len(gpt2().encode(each)) for each in real] == [len(gpt2().encode(each)) for each in twin]
        for folder, each in (name, real), (f"twin/{name}", twin):
            path = write_jsonl(root / f"{folder}.jsonl", each)
            tokenize(path, root / folder, format=format, val_every=20, shard_tokens=200)
    return root


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(offset_index, "STEP", 100)
    monkeypatch.setattr(reading, "BLOCK", 500)
    monkeypatch.setattr(train_documents, "BATCH_TOKENS", 64)
    monkeypatch.setattr(origin, "SORTED_AT_ONCE", 100)


def origins(out, format="nanogpt"):
    """Read the input's name and the row from each document of a mix of twins."""
    words = (gpt2().decode(each[:-1]).split() for each in documents(out, "train", format))
    return [(name, int(row)) for name, row, *_ in words]


def check(out, right, format="nanogpt", samples=14):
    starts = list(itertools.accumulate(map(len, documents(out, "train", format)), initial=0))
    assert len(starts) == len(right) + 1
    for number in [0, len(right) - 1, *random.Random(1).sample(range(len(right)), samples)]:
        found = described(out, at=starts[number + 1] - 1)
        assert (found["verified"], found["notes"]) == (True, [])
        assert (found["document"], Path(found["file"]).stem, found["row"]) == (number, *right[number])


SELECTIONS = [
    {},
    {"weights": [1, 1, 1]},
    {"weights": [0.7, 0.3, 0], "tokens": 600, "shuffle": True, "seed": 5},
    {"weights": [0.1, 0.2, 0.7], "tokens": 1500, "repeat": True, "skip_tokens": 700},
    {"skip_tokens": 333, "shuffle": True, "val": "each"},
    {"skip_tokens": [101, 0, 9000]},
    {"weights": [3, 2, 1], "tokens": 900, "repeat": True, "skip_tokens": [50, 600, 7], "shuffle": True},
]


@pytest.mark.parametrize("sample", ["first", "random"])
@pytest.mark.parametrize("keys", SELECTIONS, ids=str)
def test_the_very_copy_that_the_mix_took_is_found(corpora, keys, sample):
    mix([corpora / "twin" / name for name in SIZES], "twin", sample=sample, **keys)
    mix([corpora / name for name in SIZES], sample=sample, format="npy", shard_tokens=150, **keys)
    check("out", origins("twin"), "npy")
    check("twin", origins("twin"), samples=3)


@pytest.mark.parametrize("sample", ["first", "random"])
@pytest.mark.parametrize(
    "keys",
    [
        {"shuffle": True},
        {"val": "each", "skip_tokens": [100]},
        {"weights": [1, 1, 1], "tokens": 900, "repeat": True, "skip_tokens": [20, 30, 0]},
    ],
    ids=str,
)
def test_after_dedup_the_copy_that_was_kept_is_found(corpora, keys, sample):
    held = [
        {split: documents(corpora / name, split, format) for split in ("val", "train")}
        for name, (_, format) in SIZES.items()
    ]
    rows = [origins(corpora / "twin" / name, format) for name, (_, format) in SIZES.items()]
    keys = keys | {"sample": sample, "dedup": True}
    mix([corpora / name for name in SIZES], **keys)
    check("out", [rows[number][place] for number, place, _ in plain_mix(held, keys)[1]], samples=25)


@pytest.mark.parametrize(
    "keys", [{}, {"sample": "random", "shuffle": True}, {"skip_tokens": [200]}, {"dedup": True}], ids=str
)
def test_the_copies_of_val_that_were_left_out_are_passed_over(corpora, keys):
    write_jsonl("held.jsonl", [f"d {number}" for number in range(15)])
    tokenize(write_jsonl("v.jsonl", ["v 0", "v 1"]), "v", val_dataset="held.jsonl")
    inputs, rows = [corpora / "a", "v"], [origins(corpora / "twin/a"), origins("v")]
    held = [{split: documents(each, split) for split in ("val", "train")} for each in inputs]
    assert mix(inputs, **keys).stats["inputs"][0]["held_out"]
    check("out", [rows[number][place] for number, place, _ in plain_mix(held, keys)[1]], samples=10)


def test_a_mix_of_mixes_names_each_step(corpora):
    for root, prefix in (corpora / "twin", "twin-"), (corpora, ""):
        mix([root / "a", root / "b"], f"{prefix}first", weights=[1, 2], shuffle=True, format="olmo")
        mix([f"{prefix}first", root / "c"], f"{prefix}out", sample="random", tokens=500)
    check("out", right := origins("twin-out"))
    number = next(number for number, (name, _) in enumerate(right) if name == "b")
    via = described("out", at=sum(map(len, documents("out", "train")[:number])))["via"]
    assert [(step["task"], Path(step["path"]).name) for step in via] == [("mix", "first"), ("tokenize", "b")]


@pytest.mark.parametrize("keys", [{}, {"sample": "random"}, {"dedup": True, "skip_tokens": 5}], ids=str)
def test_a_single_document_is_followed_through_a_cut_and_a_blend(corpora, keys):
    tokenize(write_jsonl("long.jsonl", [text := " ".join(texts(10))]), "long", format="llmc")
    mix("long", "part", skip_tokens=20, tokens=30)
    assert described("part", at=29)["text"] == text
    mix(["part", corpora / "twin/c"], weights=[1, 1], tokens=200, repeat=True, **keys)
    start = 0
    for each in documents("out", "train"):
        found, start = described("out", at=start), start + len(each)
        assert found["text"] == (text if len(each) == 31 else gpt2().decode(each[:-1])) and found["verified"]


@pytest.mark.parametrize("change", ["is gone", "has changed"])
def test_without_its_input_a_mix_gives_the_text_alone(change):
    tokenize(write_jsonl("a.jsonl", ["one", "two"]), "a", val_tokens=0)
    mix("a")
    shutil.rmtree("a")
    if change == "has changed":
        tokenize(write_jsonl("a.jsonl", ["two", "one"]), "a", val_tokens=0)
    found = described("out", at=2)
    assert (found["text"], found["text_from"], found["file"], found["row"]) == ("two", "tokens", None, None)
    assert f"{os.path.abspath('a')} {change}" in found["notes"][0]


def test_the_place_before_a_shuffle_is_that_of_a_sort_of_all_keys(monkeypatch):
    monkeypatch.setattr(shuffle, "_KEY_BLOCK", 70_001)
    order = np.argsort(np.random.PCG64(3).random_raw(300_000), kind="stable")
    places = [0, 1, 2, 150_000, 299_999]
    assert [shuffle.place_before_shuffle(place, 300_000, 3) for place in places] == order[places].tolist()
