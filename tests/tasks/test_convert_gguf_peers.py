"""llama.cpp judges the GGUF variants: its logits, its ids, its stops, and the types and errors of `llama-quantize`."""

import json
import unicodedata
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, normalizers, pre_tokenizers, processors

from benchmarks.tokenizer_files import STRUCTURES, sentencepiece_bpe, tokenizer_of
from prep.ggml.encode import BLOCK_TYPES, pack, rounded, search
from prep.ggml.header import TYPE_IDS
from prep.ggml.model import open_model
from tests import llama_cpp, tokenizer_families
from tests import tokenizers_made as made
from tests.gguf_sources import CHATML, MODELS, converted, made_by_transformers, plain_llama, save_tokenizer

pytestmark = pytest.mark.peer

IDS = np.random.default_rng(0).integers(3, 3000, 24).tolist()


def distance(path, model):
    """Return the median relative error of a token's logits. Rounding may send a single one to another expert."""
    with torch.no_grad():
        expected = model(torch.tensor([IDS])).logits[0].numpy()
    errors = np.linalg.norm(llama_cpp.Loaded(path).logits(IDS) - expected, axis=1)
    return np.median(errors / np.linalg.norm(expected, axis=1))


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_logits_of_transformers(name):
    model = made_by_transformers(name)
    assert distance(converted("gguf_f16"), model) < 0.003


@pytest.mark.parametrize("variant", ["gguf_bf16", "gguf_q8_0"])
def test_llama_cpp_runs_a_split_set(variant):
    model = made_by_transformers("llama3")
    first = converted(variant, shard_size="50kB")
    assert "-00001-of-" in first.name and distance(first, model) < 0.04


def types_and_errors(path, source):
    def values(tensor):
        return llama_cpp.to_float(tensor.type_id, tensor.file.read(tensor.start, tensor.bytes))

    exact = {tensor.name: values(tensor) for tensor in open_model(str(source)).tensors}
    tensors = open_model(str(path)).tensors
    errors = {each.name: np.linalg.norm(values(each) - exact[each.name]) for each in tensors}
    return {each.name: each.type_name for each in tensors}, errors


WIDE = {"hidden_size": 256, "intermediate_size": 256}


@pytest.mark.parametrize(
    ("name", "settings", "mixes"),
    [
        ("llama", WIDE | {"num_hidden_layers": 9, "head_dim": 64}, "q8_0 q6_k q5_k_m q4_k_m q4_0"),
        ("llama3", {"intermediate_size": 80, "num_hidden_layers": 4}, "q6_k q5_k_m q4_k_m"),
        ("mistral", {"num_hidden_layers": 80}, "q4_k_m"),
        ("mixtral", WIDE, "q4_k_m q4_0"),
        ("qwen2_moe", WIDE | {"moe_intermediate_size": 256, "num_hidden_layers": 4}, "q4_k_m"),
        ("phi3", WIDE | {"num_hidden_layers": 4, "num_attention_heads": 16}, "q4_k_m q5_k_m"),
        ("gemma3", WIDE, "q4_k_m"),
    ],
)
def test_each_variant_has_the_types_of_llama_quantize_and_no_more_error(name, settings, mixes):
    made_by_transformers(name, **settings)
    source = converted()
    for mix in mixes.split():
        llama_cpp.tool("quantize", source, "theirs.gguf", mix.upper(), 1)
        path = converted(f"gguf_{mix}")
        (types, errors), (their_types, their_errors) = (
            types_and_errors(each, source) for each in (path, "theirs.gguf")
        )
        assert types == their_types
        assert all(errors[each] <= 1.02 * their_errors[each] for each in errors)  # some have few values
        assert sum(errors.values()) < sum(their_errors.values())
        file_types = {open_model(str(each)).metadata["general.file_type"] for each in (path, "theirs.gguf")}
        assert len(file_types) == 1


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_ggml_decodes_the_blocks_to_the_values_that_were_measured(name):
    kind, values = BLOCK_TYPES[name], np.random.default_rng(1).standard_t(4, (9, 512)).astype(np.float32)
    scales = search(kind, values)
    codes = rounded(kind, values, scales.steps, scales.minima).codes
    expected = codes.reshape(9, -1, kind.group) * scales.steps[..., None] - scales.minima[..., None]
    found = llama_cpp.to_float(TYPE_IDS[name], pack(kind, codes, scales.blocks).tobytes())
    np.testing.assert_allclose(found, expected.reshape(-1), atol=1e-6)


def starting_with(token, tokenizer):
    tokenizer.add_special_tokens([token])
    template = processors.TemplateProcessing(f"{token} $A", None, [(token, tokenizer.token_to_id(token))])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def like_phi3():
    tokenizer = starting_with("<s>", tokenizer_families.SMALL["Llama 2"]())
    tokenizer.add_special_tokens(["<unk>", "<|im_start|>", "<|im_end|>"])
    saved = json.loads(tokenizer.to_str())
    for each in saved["added_tokens"]:
        each["rstrip"] = each["content"] not in ("<unk>", "<s>", made.EOS)
    return Tokenizer.from_str(json.dumps(saved))


def like_gemma():
    """Runs of spaces are added tokens, and also the results of merges."""
    pieces = [*"▁abthe", *("▁" * n for n in range(31, 1, -1)), "th", "▁a", "the", "▁the"]
    STRUCTURES["Gemma"](tokenizer := sentencepiece_bpe(pieces))
    return tokenizer


def from_hub(model):
    return Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))


def by_digits():
    splits = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    return tokenizer_families.built(made.byte_level(), [], splits)


TOKENIZERS = {
    "gpt-2": made.byte_level,
    "smollm": by_digits,
    "llama-bpe": lambda: starting_with("<s>", made.byte_level(made.LLAMA3, ignore_merges=True)),
    "dbrx": lambda: made.byte_level(made.LLAMA3, removed=True),
    "qwen2": lambda: made.byte_level(made.QWEN2, normalizers.NFC(), ["<think>", "the t"]),
    "qwen35": lambda: made.byte_level(
        made.QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
    ),
    "gpt-4o": lambda: made.byte_level(made.O200K),
    "tekken": lambda: made.byte_level(made.TEKKEN, ignore_merges=True),
    "deepseek-coder": tokenizer_families.SMALL["DeepSeek Coder"],
    "Llama 2": lambda: starting_with("<s>", tokenizer_families.SMALL["Llama 2"]()),
    "Gemma": like_gemma,
    "Mistral's vocabulary": lambda: tokenizer_of("Llama 2"),
    "Mistral": tokenizer_families.SMALL["Mistral"],
    "Phi-3": like_phi3,
    "SmolLM2": lambda: from_hub(llama_cpp.MODEL),
    "GPT-2": lambda: from_hub("openai-community/gpt2"),
}
_BITS = [
    *"    \n\n\t'sdtSAbéÉ語한120./!_<>😀",
    "'ll",
    "'RE",
    "the",
    "The",
    "\r\n",
    "1234",
    made.EOS,
    "<|im_end|>",
    "<think>",
]


@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_gives_the_ids_of_tokenizer_json(name):
    tokenizer = save_tokenizer("model", TOKENIZERS[name]())
    plain_llama(width=8, blocks=1, tokens=tokenizer.get_vocab_size() + 3)
    loaded = llama_cpp.Loaded(converted(name="phi3"))  # a name that changes llama.cpp's tokenizer
    texts = [*made.noise(300, bits=_BITS), *Path(json.__file__).read_text().split("\n\n")]
    texts = [unicodedata.normalize("NFC", text) for text in texts]
    if name in ("gpt-4o", "tekken"):  # as the warning says
        texts = [text.replace("É", "E").replace("é", "e") for text in texts]
    if name == "Mistral":  # likewise
        texts = [text.lstrip(" ") for text in texts if "<" not in text]
    assert [text for text in texts if loaded.ids(text) != tokenizer.encode(text).ids] == []
    assert b"a  b" in b"".join(map(loaded.piece, loaded.ids("a  b")))


def test_llama_cpp_has_the_templates_and_stops_where_generate_does():
    plain_llama()
    templates = [
        {"name": "default", "template": CHATML.replace("im_end", "over")},
        {"name": "tool_use", "template": "t"},
    ]
    tokenizer = save_tokenizer(
        "model", made.byte_level(added=["<|over|>", "<|call|x", "<|other|>"]), chat_template=templates
    )
    Path("model/generation_config.json").write_text(
        json.dumps({"eos_token_id": [tokenizer.token_to_id("<|call|x")]})
    )
    loaded = llama_cpp.Loaded(converted())
    stops = [
        loaded.stops_at(tokenizer.token_to_id(each))
        for each in (made.EOS, "<|over|>", "<|call|x", "<|other|>")
    ]
    assert stops == [True, True, True, False]
    assert (loaded.template(), loaded.template(b"tool_use")) == (templates[0]["template"], "t")


def test_llama_cpp_stops_at_more_tokens_than_gguf_has_keys_for():
    plain_llama(tokens=3016)
    stops = ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "<end_of_turn>", "<one>", "<two>"]
    tokenizer = save_tokenizer("model", made.byte_level(added=stops))
    ids = [tokenizer.token_to_id(each) for each in (made.EOS, "<|im_end|>", *stops)]
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    assert all(map(llama_cpp.Loaded(converted()).stops_at, ids))


@pytest.mark.parametrize("name", MODELS)
def test_every_key_is_one_that_the_gguf_package_knows(name):
    made_by_transformers(name)
    Path("model/generation_config.json").write_text(
        '{"temperature": 0.5, "top_k": 3, "repetition_penalty": 1.1}'
    )
    metadata = open_model(str(converted())).metadata
    groups = (each for each in vars(gguf.Keys).values() if isinstance(each, type))
    known = {key for group in groups for key in vars(group).values() if isinstance(key, str)}
    assert metadata.keys() <= {key.replace("{arch}", metadata["general.architecture"]) for key in known}
