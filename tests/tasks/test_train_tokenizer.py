import json
import random
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import xxhash

import prep
from prep.core.errors import PrepError
from prep.text.readers import framing, plain
from prep.tokenizers.bpe import PATTERNS, SMALL_SAMPLE
from prep.tokenizers.compiled.merges import learn_merges
from tests.corpora import gpt2, texts, write_jsonl

ROWS = [f"{text} ({n * 37}). Größe\n\n" for n, text in enumerate(texts(300))]


def train(out="out", vocab_size=500, **keys):
    keys = keys if "sources" in keys else {"dataset": write_jsonl("a.jsonl", ROWS)} | keys
    prep.run("train_tokenizer", out=out, tracking="none", vocab_size=vocab_size, **keys)
    return json.loads(Path(out, "train_tokenizer.prep.json").read_text())["stats"]


def merges_in(folder):
    return json.loads(Path(folder, "tokenizer.json").read_text())["model"]["merges"]


def reference_merges(rows, regex=None, size=499):
    steps, made = tokenizers.pre_tokenizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    made.pre_tokenizer = steps.ByteLevel(add_prefix_space=False, use_regex=not regex)
    if regex:
        made.pre_tokenizer = steps.Sequence(
            [steps.Split(tokenizers.Regex(regex), "isolated"), made.pre_tokenizer]
        )
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, initial_alphabet=steps.ByteLevel.alphabet())
    made.train_from_iterator(rows, trainer)
    return json.loads(made.to_str())["model"]["merges"]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_merges_are_those_of_tokenizers_and_take_the_fast_path(pattern):
    train(pattern=pattern)
    assert merges_in("out") == reference_merges(ROWS, PATTERNS[pattern])
    prep.run(
        "tokenize", dataset="a.jsonl", tokenizer={"name": "./out"}, val_tokens=0, out="ids", tracking="none"
    )
    assert json.loads(Path("ids/tokens.prep.json").read_text())["stats"]["engine"] == "gigatoken"
    made = tokenizers.Tokenizer.from_file("out/tokenizer.json")
    assert np.fromfile("ids/train.bin", "<u2").tolist() == [
        n for row in ROWS for n in [*made.encode(row).ids, 499]
    ]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_kernels_learn_the_merges_of_tokenizers_until_no_pair_is_left(pattern):
    rng = random.Random(pattern)
    for letters in "a", "ab", "aab \0", "語言。ก ่", "aB1's \n\r.é😀":
        for size in 1, 30, 300:
            rows = ["".join(rng.choices(letters, k=rng.randint(1, size))) for _ in range(12)]
            rows += rows[:3]
            batches = [[row.encode() for row in rows[at : at + 4]] for at in range(0, 20, 4)]
            learnt = learn_merges(batches, 400, PATTERNS[pattern])
            assert list(map(list, learnt)) == reference_merges(rows, PATTERNS[pattern], 656)


@pytest.mark.slow
def test_a_large_sample_without_spaces_gives_the_merges_of_tokenizers():
    rng, letters = random.Random(0), [*map(chr, range(0x4E00, 0x4F00)), *"。" * 20]
    rows = ["".join(rng.choices(letters, k=1000)) for _ in range(SMALL_SAMPLE // 2500)] + ROWS
    train(dataset=write_jsonl("large.jsonl", rows), vocab_size=1000)
    assert merges_in("out") == reference_merges(rows, size=999)


def test_a_pattern_of_ones_own_is_obeyed():
    train(pattern=r"\p{L}+|\d")
    assert merges_in("out") == reference_merges(ROWS, r"\p{L}+|\d")


@pytest.mark.parametrize(("seed", "workers"), [(0, 1), (7, 2)])
def test_the_sample_is_the_documents_with_the_lowest_hashes(seed, workers, monkeypatch):
    monkeypatch.setattr(framing, "BATCH_BYTES", 2000)
    monkeypatch.setattr("prep.text.corpus.SMALL_FILE", 0)
    train(sample_bytes=15_000, seed=seed, workers=workers)
    sample = []
    for row in sorted(ROWS, key=lambda row: xxhash.xxh3_64_intdigest(row.encode(), seed)):
        sample += [row] * (len("".join(sample).encode()) < 15_000)
    assert len(sample) < len(ROWS) / 2 and merges_in("out") == reference_merges(sample)


def test_a_corpus_in_one_file_is_sampled_in_pieces(monkeypatch):
    monkeypatch.setattr("prep.tokenizers.training._PIECE", 1000)
    Path("a.txt").write_text("é".join(ROWS))
    assert 20_000 <= train(dataset="a.txt", sample_bytes=20_000)["sample"]["all"]["bytes"] < 21_010
    monkeypatch.setattr(plain, "LONG_TEXT", 1000)
    assert train("long", dataset="a.txt")["sample"]["all"]["bytes"] == Path("a.txt").stat().st_size


def test_each_source_is_compared_with_gpt2():
    rng = random.Random(0)
    sources = {"prose": ROWS, "numbers": [str(rng.random()) for _ in range(50)]}
    found = train(sources={name: write_jsonl(f"{name}.jsonl", rows) for name, rows in sources.items()})
    made = tokenizers.Tokenizer.from_file("out/tokenizer.json")
    for name, rows in sources.items():
        assert found["sample"][name] == {
            "documents": len(rows),
            "bytes": len("".join(rows).encode()),
            "tokens": sum(len(made.encode(row).ids) for row in rows),
            "gpt2_tokens": sum(len(gpt2().encode_ordinary(row)) for row in rows),
        }


@pytest.mark.parametrize("pattern", ["gpt2", "qwen2"])
def test_too_little_text_is_refused_with_the_size_that_it_allows(pattern):
    write_jsonl("few.jsonl", ["abcd abcd"])
    with pytest.raises(
        PrepError, match="gives only 261 tokens"
    ):  # ab, cd or abc, abcd, and one with the space
        train(dataset="few.jsonl", vocab_size=262, pattern=pattern)
    train("fits", dataset="few.jsonl", vocab_size=261, pattern=pattern)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"vocab_size": 257}, "above 257"),
        ({"pattern": "gpt-2"}, "Did you mean gpt2"),
        ({"pattern": "(a"}, "not a regular expression"),
        ({"special_tokens": "he"}, "also an ordinary token"),
        ({"dataset": {"path": "a.jsonl", "where": "text == 'x'"}}, "no text.*300 filtered"),
    ],
)
def test_a_mistake_names_its_key(keys, words):
    write_jsonl("a.jsonl", ROWS)
    with pytest.raises(PrepError, match=words):
        train(**keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("specials", "roles"),
    [
        (["<pad>", "<s>", "</s>"], ("<pad>", "<s>", "</s>")),
        (["<|im_start|>", "<|im_end|>"], (None, None, "<|endoftext|>")),
    ],
)
def test_transformers_loads_the_folder(specials, roles):
    from transformers import AutoTokenizer

    train(special_tokens=specials, pattern="cl100k")
    loaded, text = AutoTokenizer.from_pretrained("out"), " Don't , é 東京  1234\r\n"
    assert len(loaded) == 500 and (loaded.pad_token, loaded.bos_token, loaded.eos_token) == roles
    assert loaded.encode(text) == tokenizers.Tokenizer.from_file("out/tokenizer.json").encode(text).ids
    assert loaded.decode(loaded.encode(text + specials[0]), skip_special_tokens=True) == text
    assert loaded.encode("".join(specials)) == [*range(497, 497 + len(specials))]
