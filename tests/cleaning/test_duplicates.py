import random
from collections import Counter, defaultdict
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.cleaning import decisions as confirm
from prep.cleaning import duplicates as rounds
from prep.cleaning import minhash, operators, scan, stats
from prep.cleaning.minhash import bands_for, signatures
from prep.cleaning.words import STEP, mixed, word_hashes
from prep.core.arrays import Ragged, bounds_of, utf8_rows
from prep.engine import executor, sorted_parts
from prep.engine.stage import Stage
from prep.text import corpus
from tests.cleaning.made import (  # noqa: F401
    clean,
    duplicates,
    edited,
    kept,
    page,
    pages_with_copies,
    removed,
    similarity,
    small_units,
)
from tests.corpora import write_jsonl

# ruff: noqa: F811
ROWS_PER_PART = 10


def plain_grams(words):
    powers = STEP ** np.arange(5, 0, -1, dtype=np.uint64)
    return np.array([words[at : at + 5] @ powers for at in range(len(words) - 4)], np.uint64)


@given(*[st.lists(st.sampled_from([1, 2, 1 + (7 << 48)]), max_size=30)] * 2)
def test_the_similarity_is_that_of_sets_of_words_without_their_operators(first, second):
    a, b = (
        {tuple(w % 2**48 for w in each[at : at + 5]) for at in range(len(each) - 4)}
        for each in (first, second)
    )
    found, alike = minhash.jaccard(*(minhash.gram_set(np.array(each, np.uint64)) for each in (first, second)))
    assert found == len(a & b) / max(1, len(a | b)) and (alike or (a & b and first != second))


def test_long_texts_differ_where_a_line_has_another_operator(monkeypatch):
    monkeypatch.setattr(operators, "LONG_TEXT", 100)
    lines = [f"total_{n} = total_{n - 1} + {n} * rate" for n in range(60)]
    texts = [lines, ["Added.", *lines[:50], lines[50].replace("+", "-"), *lines[51:]], ["rate -= 1", *lines]]
    write_jsonl("in/rows.jsonl", ["\n".join(each) for each in texts])
    clean(dedup="near")
    assert duplicates() == {2: 0}


@given(st.lists(st.integers(0, 40), max_size=5))
def test_the_kernel_gives_the_signatures_of_the_plain_code(sizes):
    words = Ragged(mixed(np.arange(sum(sizes), dtype=np.uint64) + np.uint64(7)), bounds_of(sizes))
    for row, signature in enumerate(signatures(words)):
        grams = (plain_grams(words.row(row)) >> np.uint64(16)).astype(np.uint32)
        hashed = grams[:, None] * minhash._FACTORS + minhash._TERMS
        assert np.array_equal(signature, hashed.min(axis=0, initial=0xFFFFFFFF))


@pytest.mark.parametrize("threshold", [0.05, 0.3, 0.5, 0.7, 0.8, 0.9, 1])
def test_the_bands_catch_pairs_above_the_threshold(threshold):
    number, hashes = bands_for(threshold)
    assert number * hashes <= 128 and (1 - min(1, threshold + 0.1) ** hashes) ** number < 0.001


def test_exact_keeps_the_first_copy_of_the_same_bytes(small_units):
    rows = [*pages_with_copies(300), "a", "A", "a ", "a"]
    write_jsonl("in/rows.jsonl", rows)
    clean(dedup="exact")
    assert duplicates() == {at: rows.index(text) for at, text in enumerate(rows) if rows.index(text) < at}
    assert [each["text"] for each in kept()] == list(dict.fromkeys(rows))
    assert {each["reason"] for each in removed()} == {"exact_duplicate"}


@pytest.mark.parametrize("threshold", [0.5, 0.8])
def test_pairs_above_the_threshold_are_found_and_none_below_it(threshold):
    rng = random.Random(threshold)
    originals = [page(rng, rng.randint(60, 150)) for _ in range(800)]
    shares = [threshold + 0.11, threshold - 0.03] * 400
    rows = [*originals, *(edited(rng, text, share) for text, share in zip(originals, shares, strict=True))]
    write_jsonl("in/rows.jsonl", rows)
    clean(dedup="near", threshold=threshold)
    assert len(removed()) >= 398
    for each in removed():
        right = similarity(rows[each["row"]], rows[each["kept_row"]])
        assert right >= threshold and each["similarity"] == pytest.approx(right)


def test_the_result_is_that_of_comparing_with_every_kept_document(small_units, monkeypatch):
    rows, right, firsts = pages_with_copies(250), {}, []
    for at, text in enumerate(rows):
        if (first := next((n for n in firsts if similarity(rows[n], text) >= 0.8), None)) is None:
            firsts.append(at)
        else:
            right[at] = first
    write_jsonl("in/rows.jsonl", rows)
    clean(dedup="near")
    assert duplicates() == right and len(right) > 50


def test_case_punctuation_and_line_breaks_do_not_hide_a_copy():
    text = page(random.Random(0))
    write_jsonl("in/rows.jsonl", [text, text.upper().replace(" ", ",\r\n")])
    clean(dedup="near")
    assert duplicates() == {1: 0}


OTHER_OPERATORS = [
    [f"x is 12 {sign} 4" for sign in ("+", "-", "*", "/", "**", "//", "%", "^", "±")],
    [f"if (a{sign}b) stop" for sign in ("<", "<=", ">", ">=", "==", "===", "!=", "&&", "||", "&", "<<")],
    ["the sum is 5", "the sum is -5"],
    ["x = 5", "x = -5", "x -= 5", "x += 5", "x *= 5"],
    ["while (done) go", "while (!done) go"],
    ["f(&p)", "f(*p)"],
    ["(a+b)*c", "a+b*c"],
    ["a + b - c", "a - b + c"],
    ["What is 12 + 4? 16", "What is 12 - 4? 8", "What is 23 * 9? 207", "What is 18 ÷ 2? 9"],
    ["Is a > b? Yes", "Is a < b? No"],
    ["take 2 · 3", "take 2 + 3"],
    ["take x_2", "take x^2"],
    ["about 3.5", "about 3/5"],
    ["it is 2", "it is √2"],
    ["so p holds", "so ¬p holds"],
    ["in 5 ways", "in 5! ways"],
    ["then i++;", "then i--;"],
    ["甲加乙＞丙", "甲加乙＜丙"],
    ["a b + c d, a b - c d", "a b - c d, a b + c d", "a b - c d, a b - c d"],
]
SAME_OPERATORS = [
    ["a well-known, 50% - or more!", "a well known 50% — or more.", "a well\u2013known (50% -- or more)"],
    ["list:\n- one\n- two", "list:\n* one\n* two", "list\n====\n• one\n• two", "list: one, two"],
    ["see - **this** and/or *that*", "see - this and / or that", "see: _this_ and or that"],
    ["x ≤ 3 \u00d7 4", "x<=3*4", "X <= 3  *  4"],
    ["Stop! (Now!) Go", "Stop. Now. Go"],
    ["call (555) 123-4567 in 2020!", "call 555-123-4567 in 2020.", "call **555** 123 4567 in 2020"],
    ["page 1/5 of 2020-01-02", "page 2/7 of 2021-03-04"],
]


@pytest.mark.parametrize("form", ["{} {} and so on.", "{} {}", "{1} {0}"], ids=["middle", "end", "start"])
def test_texts_differ_when_their_operators_do_however_long_they_are(monkeypatch, form):
    rng, rows, right = random.Random(0), [], {}
    for group in OTHER_OPERATORS + SAME_OPERATORS:
        text, first = page(rng, 300), len(rows)
        rows += [form.format(text, each) for each in group]
        right |= dict.fromkeys(range(first + 1, len(rows)), first) if group in SAME_OPERATORS else {}
    write_jsonl("in/rows.jsonl", rows)
    clean(dedup="near")
    assert duplicates() == right


def test_code_with_another_line_is_still_a_near_duplicate():
    lines = [f"total_{n} = total_{n - 1} + {n} * rate" for n in range(60)]
    write_jsonl("in/rows.jsonl", ["\n".join(lines), "\n".join([*lines[:9], "rate -= 1", *lines[9:]])])
    clean(dedup="near")
    assert duplicates() == {1: 0}


def test_a_chain_of_neighbours_does_not_collapse(small_units):
    words = page(random.Random(0), 700).split()
    rows = [" ".join(words[at : at + 104]) for at in range(0, 596, 4)]  # each is 92% like the last
    write_jsonl("in/rows.jsonl", rows)
    clean(dedup="near")
    assert duplicates() == {at: at - at % 3 for at in range(len(rows)) if at % 3}


def test_short_and_empty_documents_match_only_their_exact_copies():
    rows = ["", "", None, "?", "!", "C++", "C#", "one two", "two one", "one two", "😀", "😎"]
    write_jsonl("in/rows.jsonl", rows)
    clean(dedup="near")
    assert duplicates() == {9: 7}
    assert [each["text"] for each in kept()] == rows[:9] + rows[10:]


def test_copies_are_found_among_pages_that_share_a_template(monkeypatch):
    rng = random.Random(0)
    template = page(rng, 80)
    rows = [f"{template} {page(rng, 20)}" for _ in range(600)]
    write_jsonl("in/rows.jsonl", [*rows, *(edited(rng, text, 0.92) for text in rows[::2])])
    clean(dedup="near")
    assert duplicates().items() <= {600 + n: 2 * n for n in range(300)}.items() and len(removed()) >= 297


def test_a_huge_cluster_takes_one_comparison_for_each_member(small_units, monkeypatch):
    monkeypatch.setattr(scan, "PART_BYTES", 100_000)
    monkeypatch.setattr(sorted_parts, "SLICE_BYTES", 60_000)
    compared, jaccard = [], confirm.jaccard
    monkeypatch.setattr(confirm, "jaccard", lambda a, b: compared.append(1) or jaccard(a, b))
    text = page(random.Random(0), 40)
    write_jsonl("in/rows.jsonl", [f"{text} {at % 1000}" for at in range(1500)])
    made = clean(dedup="near")
    assert duplicates() == dict.fromkeys(range(1, 1500), 0) and len(compared) == 999
    assert [each["documents"] for each in made.stats["duplicates"]["largest"]] == [1500]


def decided_in_order(rows, threshold):
    """Decide row by row in one pass, from buckets in a dict and similarities of Python sets."""
    texts = utf8_rows(rows)
    keys = minhash.Method(threshold, bands_for(threshold)).keys(texts, word_hashes(texts))
    kept_for, first_copy, buckets, in_part = [], {}, defaultdict(list), set()
    for row, text in enumerate(rows):
        in_part = in_part if row % ROWS_PER_PART else set()  # a part's own copies enter no bucket
        own = [] if text in in_part else [buckets[band] for band in enumerate(keys.bands[row].tolist())]
        if (first := first_copy.setdefault(text, row)) < row:
            kept_for.append(kept_for[first])
        else:
            others = {kept_for[each] for bucket in own for each in bucket[:1] + bucket[-2:]}
            equal = {each: int((keys.sketches[each] == keys.sketches[row]).sum()) for each in others}
            likely = sorted(others, key=lambda each: (-equal[each], each))[:8]
            likely = sorted(each for each in likely if equal[each] >= (threshold - 0.12) * 128)
            kept_for.append(next((n for n in likely if similarity(rows[n], text) >= threshold), row))
        in_part.add(text)
        for bucket in own:
            bucket.append(row)
    return {row: other for row, other in enumerate(kept_for) if row != other}


def write_in_parts(monkeypatch, rows):
    monkeypatch.setattr(corpus, "SMALL_FILE", 0)
    monkeypatch.setattr(scan, "UNIT_BYTES", 1)
    for at in range(0, len(rows), ROWS_PER_PART):
        write_jsonl(f"in/{at:05}.jsonl", rows[at : at + ROWS_PER_PART])


def tangled(rng, count):
    """Chains in and out of order, a cluster, pages that share a template, and copies of all of those."""
    words, template, rows = page(rng, 4 * count + 60).split(), page(rng, 45), []
    makers = [
        lambda: " ".join(words[len(rows) : len(rows) + 60]),
        lambda: " ".join(words[(at := 2 * count + rng.randrange(count // 2)) : at + 60]),
        lambda: f"{template} {page(rng, rng.randint(1, 9))}",
        lambda: edited(rng, rng.choice(rows), rng.choice([1, 1, 0.9, 0.8])) if rows else page(rng),
    ]
    weights = [rng.random() for _ in makers]
    while len(rows) < count:
        rows.append(rng.choices(makers, weights)[0]())
    return rows


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 24))]
)
def test_tiny_partitions_give_the_result_of_deciding_in_order(monkeypatch, seed):
    rng = random.Random(seed)
    rows, threshold = tangled(rng, 140), rng.choice([0.7, 0.8, 0.8])
    write_in_parts(monkeypatch, rows)
    monkeypatch.setattr(sorted_parts, "SLICE_BYTES", rng.choice([5000, 20_000]))
    monkeypatch.setattr(sorted_parts, "FAN_IN", rng.choice([3, 5]))
    monkeypatch.setattr(stats, "GROUP", 3)
    monkeypatch.setattr(rounds, "ROUNDS", [24, 0, 2, 3][seed % 4])
    made, right = clean(dedup="near", threshold=threshold, workers=1), decided_in_order(rows, threshold)
    assert duplicates() == right
    for each in removed():
        assert each["similarity"] == pytest.approx(similarity(rows[each["row"]], rows[each["kept_row"]]))
    found, sizes = made.stats["duplicates"], sorted(Counter(right.values()).values(), reverse=True)
    assert (
        found["clusters"] == len(sizes) and [each["documents"] - 1 for each in found["largest"]] == sizes[:10]
    )


def test_clusters_settle_in_rounds_and_no_unit_opens_more_parts_as_the_corpus_grows(monkeypatch):
    rng, opened, read, run = random.Random(0), [set()], Stage.read, executor.record_unit
    pages = [page(rng, 60) for _ in range(3)]
    write_in_parts(monkeypatch, [f"{pages[at % 3]} {at % 250}" for at in range(400)])
    monkeypatch.setattr(sorted_parts, "SLICE_BYTES", 20_000)
    monkeypatch.setattr(sorted_parts, "FAN_IN", 3)
    monkeypatch.setattr(stats, "GROUP", 3)
    monkeypatch.setattr(rounds.Rounds, "_sweep", None)
    monkeypatch.setattr(Stage, "read", lambda self, name, *at: opened[-1].add(name) or read(self, name, *at))
    monkeypatch.setattr(executor, "record_unit", lambda *arguments: opened.append(set()) or run(*arguments))
    clean(dedup="near", workers=1)
    assert duplicates() == {at: at % 3 for at in range(3, 400)}
    assert max(map(len, opened[:-1])) <= 12


def test_texts_in_an_object_store_are_read_in_large_ranges(monkeypatch):
    data, requests = random.Random(0).randbytes(1000), []
    stage = mock.Mock(read=lambda name, at, size: requests.append(at) or data[at : at + size])
    monkeypatch.setattr(scan, "_WINDOW", 300)
    read = scan.ScannedPart(stage, mock.Mock(bytes=len(data)), 0, 0, 0).text_reader()
    assert all(read(at, 50) == data[at : at + 50] for at in range(951)) and requests == [0, 300, 600, 900]
