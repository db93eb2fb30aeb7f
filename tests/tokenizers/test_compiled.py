"""The compiled kernels give the ids of the tokenizers library."""

import dataclasses
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from tokenizers import Regex, pre_tokenizers

from benchmarks.tokenizer_files import ON_HUB, STRUCTURES, tokenizer_of
from prep.core.arrays import utf8_rows
from prep.tokenizers.compiled import pipeline
from prep.tokenizers.compiled.memory import ScratchArrays, spans_of
from prep.tokenizers.compiled.scanning import Splitter
from prep.tokenizers.compiled.steps import SplitStep, read_recipe, split_point
from prep.tokenizers.documents import blocks
from prep.tokenizers.encoder import Encoder
from prep.tokenizers.lookup import find_tokenizer
from prep.tokenizers.tokenizer import UnsupportedTokenizer, fragments
from tests import tokenizer_families as families
from tests import tokenizers_made as made
from tests.corpora import texts

LARGE = 10**9


def recipe_of(reference):
    return read_recipe(reference, json.loads(reference.to_str())["model"])


def compiled(reference):
    return pipeline.Pipeline(recipe_of(reference))


def differing(kernels, reference, rows):
    """Return the shortest rows with wrong ids. Some rows, but not all, may be left to the library."""
    ids, unproven = kernels.encode(utf8_rows(rows))
    assert len(unproven) < len(rows)
    right = reference.encode_batch_fast(rows, add_special_tokens=False)
    wrong = {number for number, each in enumerate(right) if ids.row(number).tolist() != each.ids}
    return sorted((rows[number] for number in wrong - set(unproven.tolist())), key=len)[:3]


def long_ids(encoder, parts, folder):
    documents = encoder.encode_long([part.encode() for part in parts], folder)
    with documents.ids.file:
        return np.concatenate(list(blocks(documents.ids))).tolist()[:-1]


QUICK = {"SmolLM2 and StarCoder2", "NeoX and OLMo", "DeepSeek V3", "Llama 2", "Mistral", "Gemma", "BERT"}
QUICK |= {"T5 and XLM-R", "added tokens that strip", "unknown characters are dropped"}


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.peer) for name in families.SMALL]
)
def test_each_structure_gives_the_ids_of_the_library(name, tmp_path):
    reference, rows = families.SMALL[name](), families.hard_texts(300)
    tokenizer = find_tokenizer(made.saved(reference, "t")).load()
    encoder = Encoder(tokenizer, expected_bytes=LARGE)
    reference.encode_special_tokens = True
    right = [[*reference.encode(row).ids, tokenizer.eos] * bool(row) for row in rows]
    for _ in "cold cache", "warm cache":
        documents = encoder.encode(pa.array(rows, pa.large_string()))
        assert [ids.tolist() for ids in np.split(documents.ids, np.cumsum(documents.lengths)[:-1])] == right
    parts = [f"{row} a the {row}" for row in rows[:150]]
    assert long_ids(encoder, parts, tmp_path) == reference.encode("".join(parts)).ids
    assert encoder.engine == "numba"


@pytest.mark.parametrize(
    "name",
    [
        *("SmolLM2 and StarCoder2", "DeepSeek V3", "DeepSeek Coder", "T5 and XLM-R", "BERT"),
        *("Llama 2", "Llama 2 with a new token", "Mistral", "Gemma"),
    ],
)
def test_a_long_text_without_spaces_is_split_between_lines(name, tmp_path):
    if name.startswith(("Llama", "Mistral")):  # as in the real vocabularies, no merge holds a newline
        merges = json.loads(families.bpe().to_str())["model"]["merges"]
        reference = families.bpe(merges=[pair for pair in merges if "\n" not in "".join(pair)])
        STRUCTURES[name[:7]](reference)
        families.built(reference, added=["<think>"] * ("new token" in name))
    else:
        reference = families.SMALL[name]()
    tokenizer = find_tokenizer(made.saved(reference, "t")).load()
    seen = []

    def encode(rows):
        seen.extend(rows)
        return tokenizer.encode(rows)

    encoder = Encoder(dataclasses.replace(tokenizer, encode=encode), fast=False)
    parts = [f"{row}語。\n{start}" for row, start in zip(made.noise(60), "語1a" * 20, strict=True)]
    parts = [part.replace(" ", "") for part in parts]
    reference.encode_special_tokens = True
    assert long_ids(encoder, parts, tmp_path) == reference.encode("".join(parts)).ids
    assert max(map(len, seen)) <= 2 * max(map(len, parts))


def test_a_word_at_a_split_point_is_not_prefixed_as_the_first(tmp_path):
    splits = [pre_tokenizers.Metaspace(), pre_tokenizers.Metaspace("a", "first")]
    reference = families.built(families.bpe(), splits=splits)
    encoder = Encoder(find_tokenizer(made.saved(reference, "t")).load())
    assert long_ids(encoder, ["the test"], tmp_path) == reference.encode("the test").ids


def test_a_pattern_that_fails_at_the_end_of_a_long_run_still_matches_later():
    spans = spans_of(*utf8_rows([" \u3000" * 500_000 + "1  "]))
    assert Splitter(SplitStep(r"\s+$")).parts(spans, ScratchArrays())[1].tolist() == [2_000_001, 2_000_003]


@pytest.mark.parametrize("name", ["SmolLM2 and StarCoder2", "Llama 2", "Mistral"])
def test_special_tokens_are_matched_if_the_library_is_set_to_match_them(name):
    reference = families.SMALL[name]()
    assert reference.token_to_id(made.EOS) in reference.encode(f"a{made.EOS}").ids
    assert differing(compiled(reference), reference, made.noise(300)) == []


def test_threads_with_caches_that_overflow_give_the_same_ids(monkeypatch):
    monkeypatch.setattr(pipeline, "WORD_SLOTS", 256)
    monkeypatch.setattr(pipeline, "_BATCH_BYTES", 500)
    reference = families.SMALL["NeoX and OLMo"]()
    kernels = compiled(reference)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda seed: differing(kernels, reference, families.hard_texts(100, seed)), range(4))
        assert list(found) == [[]] * 4


def test_a_pattern_that_outgrows_its_tables_is_refused_on_every_later_call():
    splitter = Splitter(SplitStep("[中я]*я[中я]{12}"))
    assert len(splitter.parts(spans_of(*utf8_rows(["a"])), ScratchArrays())[0]) == 1
    for _ in range(2):
        with pytest.raises(UnsupportedTokenizer, match="states"):
            splitter.parts(spans_of(*utf8_rows(["中я"])), ScratchArrays())


def _pattern(rng, depth=2):
    def atom():
        if depth and rng.random() < 0.25:
            return f"(?:{_pattern(rng, depth - 1)})"
        return rng.choice(["a", "b", " ", r"\s", r"\S", r"\p{L}", r"\d", "[^a\n]", ".", "é", "(?i:a)"])

    def chain():
        counts = ["", "", "", "+", "*", "?", "{1,3}", "{2}", "++", "?+", "{1,2}+", "+?"]
        body = "".join(atom() + rng.choice(counts) for _ in range(rng.randint(1, 3)))
        return body + rng.choice(["", "", "", r"(?!\S)", "(?=a)", "$"])

    return "|".join(chain() for _ in range(rng.randint(1, 3)))


def test_a_random_pattern_splits_as_in_the_library_or_is_refused():
    rng, accepted = random.Random(0), 0
    # Short, since the library backtracks without end on some of these patterns.
    rows = [row[:18] for row in made.noise(40, bits=[*"aaabbbA   \n1é語", "aaaa"])]
    spans = spans_of(*utf8_rows(rows))
    behaviors = {"Isolated": "isolated", "Removed": "removed", "Contiguous": "contiguous"}
    behaviors |= {"MergedWithPrevious": "merged_with_previous", "MergedWithNext": "merged_with_next"}
    for _ in range(250):
        step = SplitStep(_pattern(rng, 1), rng.choice(list(behaviors)), rng.random() < 0.3)
        try:
            starts, ends, _ = Splitter(step).parts(spans, ScratchArrays())
        except UnsupportedTokenizer:
            continue
        accepted += 1
        split = pre_tokenizers.Split(Regex(step.pattern), behaviors[step.behavior], step.invert)
        ours = [
            spans.text.data[start:end].tobytes().decode() for start, end in zip(starts, ends, strict=True)
        ]
        assert ours == [part for row in rows for part, _ in split.pre_tokenize_str(row)], step
    assert accepted > 50


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 60), marks=pytest.mark.peer)], ids=str)
def test_random_combinations_of_steps_give_the_ids_of_the_library(seeds):
    for seed in seeds:
        reference = families.random_tokenizer(seed)
        rows = [*made.noise(150, seed, families.BITS), *families.SENTENCES]
        assert differing(compiled(reference), reference, rows) == [], seed


@pytest.mark.peer
@pytest.mark.parametrize("name", [*ON_HUB, *STRUCTURES])
def test_real_vocabularies_give_the_ids_of_the_library(name):
    reference = tokenizer_of(name)
    reference.encode_special_tokens = True
    runs = [f"a{bit * 30_000}b" for bit in (" ", "\n", "1", " \t")]
    rows = [*families.hard_texts(1500), *texts(50), *runs]
    recipe = recipe_of(reference)
    assert differing(pipeline.Pipeline(recipe), reference, rows) == []
    parts = [f"{row}a b\nc" for row in rows[:1500]]
    pairs = list(fragments(parts, split_point(recipe)))
    assert len(pairs) > 1500

    def ids(text):
        return reference.encode(text, add_special_tokens=False).ids

    joined = [token for context, text in pairs for token in ids(context + text)[len(ids(context)) :]]
    assert joined == ids("".join(parts))


@pytest.mark.peer
@pytest.mark.parametrize("name", ["NeoX and OLMo", "o200k, NFKC", "T5 and XLM-R", "BERT"])
def test_the_ids_are_equal_on_the_planes_in_use(name):
    reference = families.SMALL[name]()
    points = [*range(0x3500), *range(0xA000, 0xAD00), *range(0xD700, 0xD800), *range(0xF900, 0x12000)]
    points += [*range(0x16000, 0x17000), *range(0x1D000, 0x20000), *range(0xE0000, 0xE0200)]
    rows = [f"{c}a{c}\u0301 2{c}{c}\ufb01" for c in map(chr, points)]
    assert differing(compiled(reference), reference, rows) == []
