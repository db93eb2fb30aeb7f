"""Every kind of tokenizer gives its reference library's ids, on either path and however a text is cut."""

import base64
import itertools
import json
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tiktoken
import tiktoken.load
import tiktoken.registry
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from prep import PrepError
from prep.core.errors import InputUnavailable
from prep.tokenizers.documents import blocks
from prep.tokenizers.encoder import Encoder
from prep.tokenizers.lookup import find_tokenizer
from tests import tokenizers_made as made
from tests.corpora import texts

TRAINED = {
    "llama3": lambda: made.byte_level(made.LLAMA3, ignore_merges=True),
    "qwen2": lambda: made.byte_level(made.QWEN2, normalizers.NFC(), ["<think>"]),
    "cl100k": lambda: made.byte_level(made.LLAMA3, removed=True),
    "o200k": lambda: made.byte_level(made.O200K, ignore_merges=True),
    "tekken": lambda: made.byte_level(made.TEKKEN),
    "neox": lambda: made.byte_level(None, normalizers.NFC(), ["  ", "   "]),
    "prefix": lambda: made.byte_level(prefix=True),
    "stripping": lambda: made.byte_level(added=[AddedToken("<think>", lstrip=True, rstrip=True)]),
    "lowercase": lambda: made.byte_level(made.LLAMA3, normalizers.Lowercase()),
    "possessive": lambda: made.byte_level(made.openai("cl100k_base")["pat_str"]),
}
PLUGINS = {
    "my_p50k": made.openai("p50k_base")["pat_str"],
    "my_cl100k": made.openai("cl100k_base")["pat_str"],
    "my_o200k": made.O200K,
    "my_llama3": made.LLAMA3,
    "my_qwen2": made.QWEN2,
    "my_tekken": made.TEKKEN,
    "my_own": r"\S+|\s+(?!\S)|\s+",
}
BERT, SMOL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M"
HUB = ["openai-community/gpt2", "FacebookAI/roberta-base", SMOL, BERT]
SLOW = {"neox", "lowercase", "possessive", "my_own", SMOL, BERT}


@pytest.fixture
def plugins(monkeypatch):
    def constructor(name):
        ranks = tiktoken.load.load_tiktoken_bpe(f"{name}.tiktoken")
        return {"name": name, "pat_str": PLUGINS[name], "mergeable_ranks": ranks} | {
            "special_tokens": {made.EOS: 70_000}
        }

    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "cache")
    monkeypatch.setattr(tiktoken.registry, "ENCODINGS", {})
    constructors = {name: lambda name=name: constructor(name) for name in PLUGINS}
    monkeypatch.setattr(tiktoken.registry, "ENCODING_CONSTRUCTORS", constructors)


@pytest.fixture
def load(plugins):
    """Return a function from a name to prep's tokenizer and the reference library's encode function."""

    def load(name):
        if name in PLUGINS:
            gap = name == "my_p50k"
            ranks = ((token, rank + (gap and rank > 999)) for token, rank in made.ranks().items())
            lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks)
            Path(f"{name}.tiktoken").write_bytes(b"".join(lines))
            return find_tokenizer(name).load(), tiktoken.get_encoding(name).encode_ordinary
        if name in TRAINED:
            reference = TRAINED[name]()
            name = made.saved(reference, name)
        else:
            reference = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
        reference.no_truncation()
        reference.no_padding()
        reference.encode_special_tokens = True
        ours = find_tokenizer(name, "[SEP]" if name == BERT else None, "false").load()
        return ours, lambda text: reference.encode(text, add_special_tokens=False).ids

    return load


def differing(encoder, reference, rows):
    documents = encoder.encode(pa.array(rows, pa.large_string()))
    ours = np.split(documents.ids, np.cumsum(documents.lengths)[:-1])
    right = ([*reference(row), encoder.eot] if row else [] for row in rows)
    return [row for row, a, b in zip(rows, ours, right, strict=True) if a.tolist() != b][:3]


@pytest.mark.parametrize("name", [*TRAINED, *PLUGINS, *HUB])
def test_the_ids_equal_those_of_the_reference(name, load, tmp_path):
    tokenizer, reference = load(name)
    encoder = Encoder(tokenizer)
    assert encoder.engine == (tokenizer.library if name in SLOW else "gigatoken")
    rows = [*made.noise(1200), *texts(50), "\u088f's a\u0295A ..\u0897", " ".join(texts(500))]
    assert differing(encoder, reference, rows) == []
    assert name in SLOW or encoder.engine == "gigatoken"
    assert differing(Encoder(tokenizer, fast=False), reference, rows[-200:]) == []
    parts = [row.encode() for row in made.noise(400, 3)]
    documents = Encoder(tokenizer, fast=False).encode_long(parts, tmp_path)
    with documents.ids.file:
        ids = np.concatenate(list(blocks(documents.ids))).tolist()
    assert ids == [*reference(b"".join(parts).decode()), tokenizer.eos]


@pytest.mark.peer
@pytest.mark.parametrize("name", ["llama3", "qwen2", "o200k", "my_cl100k", "my_o200k", HUB[1]])
def test_the_fast_path_is_equal_on_the_planes_in_use(name, load):
    tokenizer, reference = load(name)
    points = itertools.chain(range(0xD800), range(0xF900, 0x20000), range(0x2A6D0, 0x33500, 7))
    rows = [f"T{c}'ll 2{c}7 {c}A\n{c}!" for c in map(chr, points)]
    assert differing(Encoder(tokenizer), reference, rows) == []


@pytest.mark.parametrize("name", ["my_p50k", "my_cl100k", "my_o200k", "my_llama3"])
def test_long_white_space_is_cut_as_tiktoken_cuts_it(name, load):
    tokenizer, reference = load(name)
    run = " \t" * 5_100
    rows = [
        "x" * 70 + " ab" * 30_000 + before + run + after
        for before in ("", ".\n", " \n")
        for after in ("", "b", "1", "\n", "\n!")
    ]
    assert differing(Encoder(tokenizer, fast=False), reference, rows) == []


@pytest.mark.parametrize("name", ["my_cl100k", "my_o200k", pytest.param("llama3", marks=pytest.mark.peer)])
def test_a_million_spaces_give_the_same_ids_on_both_paths(name, load):
    tokenizer, _ = load(name)
    rows = pa.array([f"a{c * 1_050_000}{end}" for c in " \n" for end in ("", "b", "\nb")], pa.large_string())
    assert np.array_equal(
        Encoder(tokenizer, fast=False).encode(rows).ids, Encoder(tokenizer).encode(rows).ids
    )


def test_a_million_spaces_under_an_unknown_pattern_are_an_error(load):
    with pytest.raises(PrepError, match="white space"):
        load("my_own")[0].encode([" " * 1_100_000 + "b"])


def test_an_unreachable_encoding_says_how_to_cache_it(plugins):
    with pytest.raises(InputUnavailable, match="TIKTOKEN_CACHE_DIR"):
        find_tokenizer("my_cl100k")


def test_the_width_follows_the_largest_special_id(load):
    assert Encoder(load("my_cl100k")[0]).encode(pa.array(["a"], pa.large_string())).ids.tolist() == [
        97,
        70_000,
    ]


def test_xlm_roberta_keeps_its_eos_as_text():
    name = "FacebookAI/xlm-roberta-base"
    tokenizer = find_tokenizer(name, bos="false").load()
    reference = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    reference.encode_special_tokens = True
    assert 2 in reference.encode("a</s>b", add_special_tokens=False).ids
    ids = tokenizer.encode(["a</s>b <s> <unk> <mask>"])[0].tolist()
    assert not {0, 2, 3, 250_001} & set(ids)
    assert tokenizer.decode([*ids, 2]) == "a</s>b <s> <unk> <mask></s>"
    assert (tokenizer.size, tokenizer.eos) == (250_002, 2)
    rows = made.noise(300, bits=[bit for bit in made.BITS if "<" not in bit])
    assert (
        differing(Encoder(tokenizer), lambda t: reference.encode(t, add_special_tokens=False).ids, rows) == []
    )


def test_merges_do_not_build_a_special_token():
    vocabulary = {token: number for number, token in enumerate(["<", "s", ">", "<s", "<s>"])}
    reference = Tokenizer(models.BPE(vocabulary, [("<", "s"), ("<s", ">")]))
    reference.add_special_tokens(["<s>"])
    reference.add_tokens(["<x>"])
    tokenizer = find_tokenizer(made.saved(reference, "t", "<s>")).load()
    assert tokenizer.encode(["<s><x>"])[0].tolist() == [3, 2, 5]


def test_byte_tokens_that_are_marked_special_still_stand_for_bytes():
    pieces = [(piece, -1.0) for piece in ("<unk>", "a", "<0xC3>", "<0xA9>", made.EOS)]
    reference = Tokenizer(models.Unigram(pieces, 0, byte_fallback=True))
    reference.add_special_tokens(["<0xC3>", "<0xA9>", made.EOS])
    [ids] = find_tokenizer(made.saved(reference, "t")).load().encode(["aé"])
    assert ids.tolist() == reference.encode("aé").ids == [1, 2, 3]


def test_an_added_token_that_the_normalizer_removes_is_an_error():
    reference = made.byte_level(None, normalizers.StripAccents(), ["\ufe0f"])
    with pytest.raises(PrepError, match=r"removes all of the added token '\\ufe0f'"):
        find_tokenizer(made.saved(reference, "t")).load()


def test_dropout_is_turned_off(caplog):
    tokenizer = find_tokenizer(made.saved(made.byte_level(dropout=0.5), "t")).load()
    reference = made.byte_level()
    rows = texts(20)
    assert differing(Encoder(tokenizer, fast=False), lambda text: reference.encode(text).ids, rows) == []


def test_a_text_that_the_tokenizer_cannot_encode_is_an_error():
    reference = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="?"))
    reference.pre_tokenizer = pre_tokenizers.Whitespace()
    with pytest.raises(PrepError, match="'a c'"):
        find_tokenizer(made.saved(reference, "t", "b")).load().encode(["a c"])


def test_an_id_that_the_library_would_renumber_is_an_error():
    spec = json.loads(made.byte_level().to_str())
    spec["added_tokens"][0]["id"] = 70_000
    Path("t.json").write_text(json.dumps(spec))
    with pytest.raises(PrepError, match="70000"):
        find_tokenizer("t.json", made.EOS).load()


def test_the_reference_works_on_the_calling_thread_alone(load):
    tokenizer, rows = load("lowercase")[0], texts(2000)
    process, thread = time.process_time(), time.thread_time()
    tokenizer.encode(rows)
    assert time.thread_time() - thread > 0.7 * (time.process_time() - process)
