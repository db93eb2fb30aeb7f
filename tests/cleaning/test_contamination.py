import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prep.cleaning.contamination import index as indexing
from prep.cleaning.contamination import table
from prep.cleaning.contamination.index import build_index
from prep.cleaning.contamination.items import Items
from prep.cleaning.steps import DocumentBatch
from prep.core.errors import InputError
from tests.cleaning.made import batch


def words(start, stop, letter="w"):
    return " ".join(f"{letter}{n}" for n in range(start, stop))


def index_of(items):
    return build_index([("b", [Items(items, ["text"])])])


def match(index, documents):
    verdict = index.step.judge(DocumentBatch(batch(documents)))
    found = *verdict.columns.values(), verdict.found
    assert [each.dtype for each in found] == [np.int64, np.float32, np.int64]
    assert verdict.rules.tolist() == (found[0] >= 0).tolist()
    return tuple(each.tolist() for each in found)


def grams_of(text):
    return [tuple(text.split()[at : at + 8]) for at in range(len(text.split()) - 7)]


def covered(item, grams):
    return {at + n for at, gram in enumerate(grams_of(item)) if gram in grams for n in range(8)}


def share(document, item, boilerplate):
    """The share of an item's own words that a document covers, or 0 if that is too little."""
    grams = set(grams_of(document))
    if not (own := set(range(len(item.split()))) - covered(item, boilerplate)):
        return int(bool(grams_of(item)) and set(grams_of(item)) <= grams)
    held = len(own & covered(item, grams))
    return Fraction(held, len(own)) * (2 * held > len(own) and held >= min(8, len(own)))


def oracle(items, documents):
    distinct = {tuple(item.split()): item for item in items if grams_of(item)}.values()
    counts = Counter(gram for item in distinct for gram in set(grams_of(item)))
    many = {
        gram
        for gram, n in counts.items()
        if n > 8 or 10 * n >= max(30, len(distinct)) or n == len(distinct) > 1
    }
    several = {gram for gram, n in counts.items() if n > 1}

    def boilerplate(item):
        few, common = len(covered(item, several)), len(covered(item, many))
        return several if len(item.split()) - few >= 3 and few - common < 50 else many

    shares = [[share(document, item, boilerplate(item)) for item in items] for document in documents]
    return (
        [row.index(max(row)) if max(row) else -1 for row in shares],
        [float(np.float32(float(max(row)))) for row in shares],
        [item for item in range(len(items)) if any(row[item] for row in shares)],
    )


PHRASES = [words(0, 8), words(0, 14), words(4, 20), words(0, 9, "x"), "a " * 9, "a", "b", "c d e", "w14 w15"]
texts = st.lists(st.sampled_from(PHRASES), max_size=5).map(" ".join)


@settings(max_examples=150)
@given(st.lists(texts, max_size=20), st.lists(texts, max_size=5), st.booleans())
def test_the_search_agrees_with_brute_force(items, documents, tiny):
    items = [*items, words(0, 8, "y")]
    with pytest.MonkeyPatch.context() as patch:
        if tiny:  # so that few items fill several batches
            patch.setattr(table, "_BATCH_GRAMS", 16)
            patch.setattr(indexing, "_BATCH_BYTES", 100)
        assert match(index_of(items), documents) == oracle(items, documents)


def test_items_from_templates_agree_with_brute_force():
    rng = random.Random(0)

    def text(parts):
        return " ".join(
            words(0, 9 + n % 5, f"p{n}x") for n in rng.choices(range(12), range(12, 0, -1), k=parts)
        )

    items = [f"{text(rng.randint(1, 3))} {words(0, rng.randrange(12), f'i{n}x')}" for n in range(400)]
    documents = [text(2) for _ in range(12)] + [item[rng.randrange(60) :] for item in items[:12]]
    assert match(index_of(items), documents) == oracle(items, documents)


def test_exactly_half_is_not_enough_and_each_word_counts_once():
    index = index_of([words(0, 20)])
    documents = [words(0, 10), words(0, 11), f"{words(0, 10)} " * 5, f"{words(12, 20)} and {words(0, 8)}"]
    items, coverage, _ = match(index, documents)
    assert items == [-1, 0, -1, 0] and coverage == pytest.approx([0, 0.55, 0, 0.8])


def test_documents_do_not_add_up_and_8_grams_do_not_cross_rows():
    index = index_of([words(0, 20), words(20, 24), words(24, 28)])
    assert match(index, [words(0, 10), words(10, 20), words(20, 28), "", None]) == ([-1] * 5, [0] * 5, [])
    assert match(index, []) == ([], [], [])


def test_case_punctuation_and_spacing_are_ignored():
    index = index_of(["Janet's ducks lay 16 eggs per day. She eats three."])
    assert match(index, ["Q: JANET’S ducks\r\nlay 16 eggs, per day -- she eats  three"])[:2] == ([0], [1])


def test_items_are_numbered_through_the_benchmarks():
    first = [Items(["short", words(0, 8)], ["q"]), Items([], ["q"]), Items(["é" * 100], ["q"])]
    index = build_index([("a", first), ("b", [Items([words(8, 16)], [])])])
    assert index.benchmarks == [
        {"name": "a", "columns": ["q"], "items": 3, "too_short": 2},
        {"name": "b", "columns": [], "items": 1, "too_short": 0},
    ]
    assert match(index, [words(0, 16)]) == ([1], [1], [1, 3])
    assert [each.tolist() for each in index.locate(np.array([1, 2, 3]))] == [[0, 0, 1], [1, 2, 0]]
    assert [index.excerpt(0), index.excerpt(2)] == ["short", "é" * 60 + "…"]


def test_threads_share_an_index():
    index = index_of([words(n * 10, n * 10 + 10) for n in range(200)])
    batches = [[words(n * 10, n * 10 + 10)] * 300 for n in range(20)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda texts: match(index, texts), batches))
    assert results == [([n] * 300, [1] * 300, [n]) for n in range(20)]


@pytest.mark.parametrize(
    ("item", "found"),
    [
        (lambda n: f"{words(0, 12)} {words(0, 14, f'i{n}x')}", 0),
        (lambda n: f"{words(0, 20)} k{n % 500} {words(0, 4, f'i{n}x')}", 0),
        (lambda n: f"{words(0, 20)} k{n % 100} {words(20, 30)} k{n // 100}", 0),
        (lambda n: words(0, 20), 10_000),
        (lambda n: f"{words(0, 12)} {words(0, 14, f'i{n % 500}x')}", 0),
    ],
    ids=[
        "some boilerplate",
        "mostly boilerplate",
        "all boilerplate",
        "one item repeated",
        "boilerplate and repeats",
    ],
)
def test_shared_text_does_not_make_a_document_visit_every_item(item, found):
    index = index_of([item(n) for n in range(10_000)])
    match(index, [""])
    documents = [f"d{n} {words(0, 20)}" for n in range(10_000)]
    start = time.process_time()
    assert len(match(index, documents)[2]) == found
    assert time.process_time() - start < 1  # visiting them would take about 20 s


def test_one_8_gram_may_be_repeated_many_times():
    index = index_of(["a " * 50_000, *["a " * 8 + words(0, n % 12) for n in range(1000)]])
    assert match(index, ["a " * 1_000_000])[:2] == ([0], [1])


@pytest.mark.parametrize(("limit", "value"), [("MAX_ITEMS", 50), ("MAX_WORDS", 500)])
def test_reading_stops_at_the_limit(monkeypatch, limit, value):
    monkeypatch.setattr(indexing, limit, value)
    endless = iter(lambda: Items([words(0, 10)] * 10, []), None)
    with pytest.raises(InputError, match="With big, the benchmarks exceed the limit"):
        build_index([("big", endless)])
