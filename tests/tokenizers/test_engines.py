"""Which engine encodes, and what the summary says about it."""

import dataclasses
import json
from pathlib import Path

import pyarrow as pa
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import prep
from prep.tokenizers import engines
from prep.tokenizers.encoder import Encoder
from prep.tokenizers.lookup import find_tokenizer
from tests import tokenizer_families as families
from tests import tokenizers_made as made

LARGE = 10**9


def loaded(reference):
    return find_tokenizer(made.saved(reference, "t")).load()


def ids_of(encoder, text):
    return encoder.encode(pa.array([text], pa.large_string())).ids.tolist()[:-1]


def write_corpus():
    Path("in.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in made.noise(200)))
    made.saved(families.SMALL["Mistral"](), "t")


UNSUPPORTED = {
    "the WordLevel model": lambda: families.built(Tokenizer(models.WordLevel({"a": 0, "?": 1}, "?"))),
    "the UnicodeScripts pre-tokenizer": lambda: families.built(
        families.bpe(), splits=[pre_tokenizers.UnicodeScripts()]
    ),
    "the ByteLevel normalizer": lambda: families.built(families.bpe(), [normalizers.ByteLevel()]),
    "the pattern syntax at '(?<=a)b'": lambda: families.with_patterns("(?<=a)b"),
    "a pattern that matches the empty text": lambda: families.with_patterns("a*"),
    "a pattern of more than 2,000 states": lambda: families.with_patterns("[ab]*a[ab]{12}"),
}


@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_what_the_kernels_cannot_prove_goes_to_the_library_with_its_name(cause):
    reference = UNSUPPORTED[cause]()
    encoder = Encoder(loaded(reference), expected_bytes=LARGE)
    assert ids_of(encoder, "ab the 12") == reference.encode("ab the 12").ids
    assert (encoder.engine, encoder.reason) == ("tokenizers", f"no fast path handles {cause}")


def _misled(old, new):
    """Return an encoder whose reference reads one text as another, and that reference."""
    tokenizer = loaded(families.SMALL["Mistral"]())

    def encode(rows):
        return tokenizer.encode([row.replace(old, new) for row in rows])

    return Encoder(dataclasses.replace(tokenizer, encode=encode), expected_bytes=LARGE), encode


def test_kernels_that_fail_the_first_comparison_are_not_used():
    encoder, reference = _misled("Hello", "Bye")
    assert ids_of(encoder, "Hello") == reference(["Hello"])[0].tolist()
    assert encoder.engine == "tokenizers"
    assert "failed a comparison" in encoder.reason


def test_a_difference_in_the_sample_stops_the_run():
    with pytest.raises(prep.PrepError, match="engine=reference"):
        ids_of(_misled("ferry", "bridge")[0], "the ferry")


def test_the_kernels_take_over_once_enough_text_has_come(monkeypatch):
    monkeypatch.setattr(engines, "SMALL_JOB_BYTES", 20)
    reference = families.SMALL["Mistral"]()
    encoder = Encoder(loaded(reference), expected_bytes=19)
    for engine in "tokenizers", "numba":
        assert ids_of(encoder, "the 1234 tests") == reference.encode("the 1234 tests").ids
        assert encoder.engine == engine


def test_one_long_text_starts_the_kernels_in_a_small_job(monkeypatch):
    monkeypatch.setattr(engines, "_LONG_TEXT_BYTES", 20)
    encoder = Encoder(loaded(families.SMALL["Mistral"]()))
    for size, engine in (19, "tokenizers"), (20, "numba"):
        ids_of(encoder, "a" * size)
        assert encoder.engine == engine


def test_gigatoken_passes_documents_with_added_tokens_on_to_the_kernels(monkeypatch):
    monkeypatch.setattr(engines, "SMALL_JOB_BYTES", 0)
    reference = made.byte_level(made.QWEN2, normalizers.NFC(), ["<think>"])
    encoder = Encoder(loaded(reference))
    for rows in ["a<think>e\u0301", "b"], ["a<think>e\u0301", "plain " * 50, "語\u088f's"]:
        right = [token for row in rows for token in (*reference.encode(row).ids, encoder.eot)]
        assert encoder.encode(pa.array(rows, pa.large_string())).ids.tolist() == right
    assert encoder.engine == "gigatoken"


def test_gigatoken_that_fails_the_first_comparison_gives_way_with_a_warning(caplog):
    tokenizer = find_tokenizer("gpt2").load()

    def encode(rows):
        return tokenizer.encode([row.replace("Hello", "Bye") for row in rows])

    encoder = Encoder(dataclasses.replace(tokenizer, encode=encode))
    assert ids_of(encoder, "Hello") == encode(["Hello"])[0].tolist()
    assert encoder.engine == "tiktoken"
    assert "gigatoken failed a comparison" in caplog.text


def test_documents_that_gigatoken_passes_on_reach_the_library_if_the_kernels_refuse(monkeypatch):
    monkeypatch.setattr(engines, "SMALL_JOB_BYTES", 0)
    reference = made.byte_level(made.QWEN2, normalizers.NFC(), ["\xe9!", "e\u0301!"])
    tokenizer = loaded(reference)
    assert "equal once normalised" in engines.Engines(tokenizer, ["numba"]).choice[1]
    encoder = Encoder(tokenizer)
    for text in "e\u0301 one", "e\u0301 two", "語":
        assert ids_of(encoder, text) == reference.encode(text).ids
    assert encoder.engine == "gigatoken"


def test_a_small_job_does_not_import_numba_and_says_why(cli):
    write_corpus()
    keys = "task=tokenize", "dataset.path=in.jsonl", "tokenizer.name=./t", "val_tokens=0", "out=o"
    done = cli(*keys, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"tokenizers", "numba"} == {"tokenizers"}
    assert "tokenizers (under 8 MB of text" in done.stdout


def test_both_engines_write_the_same_bytes_and_record_their_reason(monkeypatch):
    monkeypatch.setattr(engines, "SMALL_JOB_BYTES", 1000)
    write_corpus()
    keys = {"dataset": "in.jsonl", "tokenizer.name": "./t", "val_tokens": 0, "tracking": "none"}
    [fast], [slow] = (prep.run("tokenize", out=name, engine=name, **keys) for name in ("auto", "reference"))
    assert Path("auto/train.bin").read_bytes() == Path("reference/train.bin").read_bytes()
    assert [(each.stats["engine"], each.stats["engine_reason"]) for each in (fast, slow)] == [
        ("numba", "prep's kernels for SentencePiece BPE"),
        ("tokenizers", "engine=reference"),
    ]
