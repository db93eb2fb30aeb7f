"""The kernels count what the plain code counts, which is a stricter test than making the same decisions."""

import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prep.cleaning.counting import counts
from prep.cleaning.counting.stop_words import count_stop_words
from prep.cleaning.counting.tags import KINDS, STARTS_TOKEN, TABLE_SIZE, kind_table
from prep.cleaning.counting.tokens import TaggedTexts
from prep.cleaning.filters import C4, FineWeb, GopherQuality, GopherRepetition
from prep.cleaning.steps import DocumentBatch
from tests.cleaning import plain
from tests.cleaning.made import batch
from tests.cleaning.plain import kinds_of, split_words

MARKS = [
    *KINDS,
    *"  \n\r\t\0\u2028\xa0’“–。#{[]•-éÉ東😀𠀀",
    "...",
    "n't",
    "’ll",
    "'s",
    "Mr.",
    "e.g.",
    "://",
    ".org",
]
PHRASES = [
    *("\r\n", "\n\n", ".\n", "[12]", "[edit]", "[citation needed]", "the ", "with", "and ", "One more line."),
    *("Lorem Ipsum", "javaScript", "terms of use", "use cookies", "a b c d e f ", "internationalisation"),
]
DOCUMENTS = st.lists(
    st.lists(st.sampled_from(MARKS) | st.sampled_from(PHRASES), max_size=60).map("".join) | st.text(),
    min_size=1,
    max_size=4,
)
LIMITS = st.sampled_from(["off", 0, 2, 5, 100])
C4_KEYS = st.builds(
    C4,
    max_word_length=LIMITS,
    min_line_words=LIMITS,
    min_sentences=LIMITS,
    **{name: st.booleans() for name, value in vars(C4()).items() if value is True},
)


def tagged(texts):
    return TaggedTexts.of(pa.array(texts, pa.large_string()))


def as_rows(columns):
    return np.column_stack(list(columns)).tolist()


def assert_same_counts(texts, rows, c4_keys):
    """Count before and after C4's edits."""
    ours, texts = (
        tagged(texts).picked(np.array(rows)),
        [plain.LINE_BREAK.sub("\n", texts[row]) for row in rows],
    )
    fineweb, english = FineWeb(short_line_length=5), np.zeros(len(texts), np.int16)
    for _ in range(2):
        assert as_rows(counts.count_quality(ours)) == [list(plain.quality(each)) for each in texts]
        assert count_stop_words(ours, english, 3).tolist() == [
            min(3, plain.stop_words(each)) for each in texts
        ]
        assert as_rows(counts.count_repetition(ours)) == [list(plain.repetition(each)) for each in texts]
        assert as_rows(counts.count_fineweb(ours, 5)) == [
            list(plain.fineweb(each, fineweb)) for each in texts
        ]
        figures, edited = c4_keys.measure(SimpleNamespace(tagged=ours, languages=english))
        texts, found = zip(*(plain.c4(each, c4_keys) for each in texts), strict=True)
        assert as_rows(figures.values()) == list(map(list, found)) and edited.to_pylist() == list(texts)


@settings(max_examples=150)
@given(DOCUMENTS, C4_KEYS, st.sampled_from([3, 20, counts.REMEMBERED]), st.booleans())
def test_the_kernels_give_the_counts_and_texts_of_the_plain_code(texts, c4_keys, remembered, skip):
    with mock.patch.object(counts, "REMEMBERED", remembered):
        assert_same_counts(texts, range(0, len(texts), 1 + skip), c4_keys)


@pytest.mark.parametrize("pieces", [MARKS + PHRASES * 3, ["a ", "bb ", "é ", "a ", "\n", "a ", ". "]])
def test_long_documents_give_the_counts_of_the_plain_code(pieces):
    rng = np.random.default_rng(0)
    texts = ["".join(pieces[at] for at in rng.integers(len(pieces), size=size)) for size in range(200)]
    assert_same_counts(texts, range(200), C4(lorem_ipsum=False, curly_bracket=False, min_sentences=100))


def test_the_kernel_splits_tokens_as_the_plain_code_does():
    rng, pieces = np.random.default_rng(0), [*MARKS, *"aaaaAA00....--   "]
    text = "".join(pieces[at] for at in rng.integers(len(pieces), size=100_000))
    ours = tagged([text])
    parts = np.split(ours.data[: ours.spans[0, 1]], np.flatnonzero(ours.tags & STARTS_TOKEN))[1:]
    assert [part.tobytes().decode().strip() for part in parts] == list(split_words(text))


def test_the_table_holds_the_kind_of_each_character_and_python_s_white_space():
    characters = "".join(map(chr, range(TABLE_SIZE)))
    kinds = kinds_of(characters)
    assert "".join(KINDS[number] for number in kind_table()) == kinds
    assert [kind in " \n" for kind in kinds] == [each.isspace() for each in characters]


@pytest.mark.parametrize(
    "piece", ["word ", "x", "!", ".", "a-", "-", "[1", "a.\n", "\n", " ", "東", "a b c [1].\n"]
)
def test_hostile_documents_take_linear_time(piece):
    keys = C4(max_word_length="off", end_punctuation=False, min_line_words="off", min_sentences=10**9)
    assert_same_counts([piece * 100], [0], keys)
    text = f"a{piece * (1_000_000 // len(piece))}a"
    started, documents = time.process_time(), DocumentBatch(batch([text]))
    for each in GopherQuality(), GopherRepetition(), FineWeb(), keys:
        each.measure(documents)
    assert time.process_time() - started < 3  # quadratic time would be minutes
