import dataclasses

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep import PrepError
from prep.tokenizers import with_gigatoken
from prep.tokenizers.documents import blocks
from prep.tokenizers.encoder import Encoder
from prep.tokenizers.lookup import find_tokenizer
from tests.corpora import EOT, gpt2

TRICKY = st.lists(
    st.sampled_from([*" \n\t\r\xa0\u3000'sd1é語.\u088f", "<|endoftext|>"]) | st.characters(codec="utf-8")
)


@pytest.fixture(scope="module")
def tokenizer():
    return find_tokenizer("gpt2").load()


@pytest.fixture(scope="module")
def encoder(tokenizer):
    return Encoder(tokenizer)


def ids_of(encoder, rows):
    return encoder.encode(pa.array(rows, pa.large_string())).ids.tolist()


def reference(rows):
    return [token for row in rows if row for token in (*gpt2().encode_ordinary(row), EOT)]


@pytest.mark.parametrize(
    "span", [range(0x20000), pytest.param(range(0x20000, 0x110000), marks=pytest.mark.peer)], ids=str
)
def test_the_fast_path_equals_tiktoken_on_every_code_point(encoder, span):
    assert encoder.engine == "gigatoken"
    points = [chr(point) for point in span if not 0xD800 <= point < 0xE000]
    # Not the fast path's own probe text, so that this also checks that its probe is sufficient.
    probes = [f"The{c}'ll 20{c}7  {c}\n{c}!" for c in points]
    rows = ["".join(probes[start : start + 16]) for start in range(0, len(probes), 16)]
    assert ids_of(encoder, rows) == reference(rows)


def test_gigatoken_alone_differs_on_a_letter_that_tiktoken_does_not_know(tokenizer, encoder):
    text = "\u088f's"
    alone = with_gigatoken._from_encoding(tokenizer.source).new()
    assert alone.encode(text).tolist() != gpt2().encode_ordinary(text)
    assert ids_of(encoder, ["a", text, "b"]) == reference(["a", text, "b"])


@given(st.lists(st.none() | TRICKY.map("".join), min_size=1))
def test_any_rows_equal_tiktoken(encoder, rows):
    assert ids_of(encoder, rows) == reference(rows)


@given(st.integers(0, 5000), st.lists(st.integers(0, 5000)))
def test_wide_code_points_are_found_whether_rare_or_common(size, places):
    data = np.full(size, 0xDF, np.uint8)
    data[[at for at in places if at < size]] = 0xE0
    assert sorted(with_gigatoken._wide_starts(data)) == sorted({at for at in places if at < size})


@given(st.lists(TRICKY.map("".join)))
def test_a_long_text_is_the_same_however_it_arrives(encoder, tmp_path, parts):
    documents = encoder.encode_long([part.encode() for part in parts], tmp_path)
    with documents.ids.file:
        ids = np.concatenate(list(blocks(documents.ids))).tolist()
    assert ids == [*gpt2().encode_ordinary("".join(parts)), EOT]


def test_the_reference_survives_a_million_spaces(tokenizer, encoder):
    rows = ["a" + " " * 1_100_000 + "b", "\n" * 1_100_000 + "c"]
    assert ids_of(Encoder(tokenizer, fast=False), rows) == ids_of(encoder, rows)


def test_a_difference_in_the_sample_stops_the_run(tokenizer):
    def altered(rows):
        return tokenizer.encode([row.replace("ferry", "bridge") for row in rows])

    with pytest.raises(PrepError, match="engine=reference"):
        ids_of(Encoder(dataclasses.replace(tokenizer, encode=altered)), ["the ferry"])


def test_a_differing_code_point_is_found_across_the_blocks_of_the_search(tokenizer, monkeypatch):
    monkeypatch.setattr(with_gigatoken, "_SEARCHED_BYTES", 1000)
    rows = ["語" * 300 + "a" * number + "\u088f's" for number in range(0, 120, 7)] + ["a" * 999]
    assert ids_of(Encoder(tokenizer), rows) == reference(rows)


def test_the_word_cache_is_replaced_when_memory_grows(tokenizer, monkeypatch):
    made, resident = [], iter(range(1, 10**12, 12 << 20))
    monkeypatch.setattr(with_gigatoken, "_resident_bytes", lambda: next(resident))
    translation, code_points = with_gigatoken._prepared(tokenizer.source)
    counting = translation._replace(new=lambda: made.append(1) or translation.new())
    monkeypatch.setattr(with_gigatoken, "_prepared", lambda _: (counting, code_points))
    encoder = Encoder(tokenizer)
    assert [ids_of(encoder, ["a b"]) for _ in range(10)] == [reference(["a b"])] * 10
    assert 1 < len(made) < 5
