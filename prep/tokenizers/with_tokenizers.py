"""Loads a `tokenizer.json` for tokenizers (the reference), and for the fast paths that it suits."""

import functools
import itertools
import json
import logging
import os
import re
import secrets
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tokenizers

from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.tokenizers import probes
from prep.tokenizers.patterns import GPT2, IN_TOKENIZERS, SPACE_SPLIT
from prep.tokenizers.tokenizer import (
    BYTE_TOKENS,
    NO_EOS,
    EnginePair,
    FastPathSpec,
    Json,
    Tokenizer,
    leaves,
    panics_as_errors,
    vocabulary_of,
)

log = logging.getLogger(__name__)

_BATCH_CHARS = 1 << 16
"""The library needs several hundred bytes of memory per character in a batch."""
_MAX_ADDED_CHARS = 50_000
_NOT_IN_UTF8 = {0xC0, 0xC1, *range(0xF5, 0x100)}


def load_json(spec: Json, path: str) -> Tokenizer:
    # prep runs its own threads, and this is the only way to turn the library's thread pool off.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if spec["model"].get("dropout"):
        log.warning("%s has BPE dropout, which draws other ids each time. It is turned off.", path)
    mark = secrets.token_hex(16)
    spec = _specials_hidden(spec, mark)
    reference = _reference(spec, path)
    reference.encode_special_tokens = True
    # The library numbers added tokens itself, whatever the file says.
    held = {token.content: number for number, token in reference.get_added_tokens_decoder().items()}
    for token in spec["added_tokens"]:
        if (number := reference.token_to_id(token["content"])) not in (token["id"], None):
            raise InputError(
                f"{path} gives {token['content'].removesuffix(mark)!r} the id {token['id']}, but tokenizers "
                f"loads it as {number}.\nLoad and save it with tokenizers to fix its ids."
            )
    size = max([*vocabulary_of(spec["model"]).values(), *held.values()]) + 1
    split_point = _split_point(spec)
    return Tokenizer(
        "tokenizers",
        size,
        NO_EOS,
        functools.partial(_encode, reference, split_point),
        lambda ids: reference.decode(list(ids), skip_special_tokens=False).replace(mark, ""),
        _fast(spec, reference),
        split_point,
        recipe=_recipe(reference, spec),
    )


def load_matching_specials(spec: Json, path: str) -> tuple[Tokenizer, Any]:
    """Load a tokenizer that finds special tokens in the text, as chats need. Return the library's object too."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    model = spec["model"]
    if "merges" in model:
        model["dropout"] = None
        model["merges"] = [tuple(m.split(" ") if isinstance(m, str) else m) for m in model["merges"]]
    reference = _reference(spec, path)
    tokenizer = Tokenizer(
        "tokenizers",
        max([*vocabulary_of(model).values(), *reference.get_added_tokens_decoder()]) + 1,
        NO_EOS,
        functools.partial(_encode, reference, None),
        lambda ids: reference.decode(list(ids), skip_special_tokens=False),
        recipe=_recipe(reference, spec),
    )
    return tokenizer, reference


def _reference(spec: Json, path: str) -> Any:
    bare = spec | {"truncation": None, "padding": None, "post_processor": None}
    try:
        with panics_as_errors():
            reference = tokenizers.Tokenizer.from_str(json.dumps(bare, check_circular=False))
    except Exception as error:  # the library raises the bare class
        raise InputError(f"tokenizers cannot load {path}: {error}") from None
    # The library finds an empty token between any two bytes. It then cuts up words, panics or never returns.
    normalizer = reference.normalizer
    for token in reference.get_added_tokens_decoder().values():
        if normalizer is not None and token.normalized and not normalizer.normalize_str(token.content):
            raise InputError(
                f"The normalizer of {path} removes all of the added token {token.content!a}, and tokenizers "
                'cannot encode with an empty token.\nSet "normalized" to false for that token.'
            )
    return reference


def _recipe(reference: Any, spec: Json) -> Callable[[], Any]:
    @functools.cache
    def read() -> Any:
        from prep.tokenizers.compiled.steps import read_recipe

        return read_recipe(reference, spec["model"])

    return read


def _specials_hidden(spec: Json, mark: str) -> Json:
    """Rename the special tokens that the model could find in a text, by appending `mark`.

    `encode_special_tokens` does not stop the model from matching its own vocabulary, as xlm-roberta
    does with `</s>`.
    """
    model = dict(spec["model"])
    vocab = vocabulary_of(model)
    # A single character cannot be encoded any other way.
    hidden = {t["content"] for t in spec["added_tokens"] if t["special"] and len(t["content"]) > 1}
    hidden &= vocab.keys()
    if model.get("byte_fallback"):  # the model finds these by name, whether or not they are marked special
        hidden.difference_update(BYTE_TOKENS)
    if "merges" in model:
        model["dropout"] = None
        skip = len(model.get("continuing_subword_prefix") or "")
        if not model.get("ignore_merges"):
            hidden = hidden.intersection(a + b[skip:] for a, b in model["merges"])
        if hidden:
            model["merges"] = [(a, b) for a, b in model["merges"] if hidden.isdisjoint((a, b, a + b[skip:]))]

    def name(token: str) -> str:
        return token + mark if token in hidden else token

    if isinstance(model["vocab"], list):
        model["vocab"] = [[name(piece), score] for piece, score in model["vocab"]]
    elif hidden:
        model["vocab"] = {name(token): number for token, number in vocab.items()}
    if model.get("unk_token"):
        model["unk_token"] = name(model["unk_token"])
    added = [token | {"content": name(token["content"])} for token in spec["added_tokens"]]
    return spec | {"model": model, "added_tokens": added}


def _encode(reference: Any, split_point: re.Pattern[str] | None, texts: Sequence[str]) -> list[Array]:
    parts: list[list[Array]] = [[] for _ in texts]
    for batch in _batches(texts, split_point):
        try:
            with panics_as_errors():  # unlike `encode`, the batch calls release the GIL
                done = reference.encode_batch_fast([text for _, text in batch], add_special_tokens=False)
        except Exception as error:
            raise InputError(
                f"tokenizers fails on the text that begins {batch[0][1][:60]!r}, or one soon after: {error}"
                "\nDrop that document, or choose a tokenizer that can encode it."
            ) from None
        for (row, _), encoding in zip(batch, done, strict=True):
            parts[row].append(np.array(encoding.ids, np.uint32))
    return [each[0] if len(each) == 1 else np.concatenate(each) for each in parts]


def _batches(texts: Sequence[str], split_point: re.Pattern[str] | None) -> Iterator[list[tuple[int, str]]]:
    batch: list[tuple[int, str]] = []
    size = 0
    for row, text in enumerate(texts):
        cuts = [0]
        while split_point and len(text) > cuts[-1] + _BATCH_CHARS:
            found = split_point.search(text, cuts[-1] + _BATCH_CHARS)
            if not found:
                break
            cuts.append(found.start())
        for start, end in itertools.pairwise([*cuts, len(text)]):
            batch.append((row, text[start:end]))
            if (size := size + end - start + 8) >= _BATCH_CHARS:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _kinds(step: Json | None) -> list[str]:
    return [each["type"] for each in leaves(step)]


def _byte_level(spec: Json) -> tuple[Json, re.Pattern[str]] | None:
    """Return the pre-tokenizer for gigatoken and its split point, or None if its pattern is not a tested one."""
    steps, kinds = leaves(spec.get("pre_tokenizer")), _kinds(spec.get("pre_tokenizer"))
    if set(_kinds(spec.get("normalizer"))) - {"NFC"} or kinds[-1:] != ["ByteLevel"]:
        return None
    last = steps[-1]
    if len(steps) == 1 and last.get("use_regex", True):
        return last, SPACE_SPLIT if last["add_prefix_space"] else GPT2.split_point
    if kinds == ["Split", "ByteLevel"] and not (last.get("use_regex", True) or last["add_prefix_space"]):
        pattern = IN_TOKENIZERS.get(steps[0]["pattern"].get("Regex"))
        # These patterns match every character, so keeping the matches is the same as isolating them.
        if pattern and (steps[0]["behavior"], steps[0]["invert"]) in (("Isolated", False), ("Removed", True)):
            split = steps[0] | {"behavior": "Isolated", "invert": False}
            return {"type": "Sequence", "pretokenizers": [split, last]}, pattern.split_point
    return None


def _split_point(spec: Json) -> re.Pattern[str] | None:
    cutting, normalising = _kinds(spec.get("pre_tokenizer")), _kinds(spec.get("normalizer"))
    if known := _byte_level(spec):
        split_point = known[1]
    elif (cutting, normalising) == (["BertPreTokenizer"], ["BertNormalizer"]):
        split_point = GPT2.split_point
    elif (cutting, normalising) == (["Digits", "ByteLevel"], []):
        if not (last := leaves(spec["pre_tokenizer"])[1]).get("use_regex", True):
            return None
        split_point = SPACE_SPLIT if last["add_prefix_space"] else GPT2.split_point
    else:
        return None
    for token in spec["added_tokens"]:
        reaches = token["lstrip"] or token["rstrip"] or token["single_word"]
        normalised = token["normalized"] and "BertNormalizer" in normalising
        if split_point.search(token["content"]) or ((reaches or normalised) and not token["special"]):
            return None
    return split_point


def _fast(spec: Json, reference: Any) -> FastPathSpec | None:
    model, known = spec["model"], _byte_level(spec)
    altering = ("byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")
    if not known or "merges" not in model or any(map(model.get, altering)):
        return None
    vocab = model["vocab"]
    missing = {byte for byte in range(256) if probes.byte_level_name(bytes([byte])) not in vocab}
    added = {token["content"] for token in spec["added_tokens"] if not token["special"]}
    if missing - _NOT_IN_UTF8 or sum(map(len, added)) > _MAX_ADDED_CHARS:
        return None
    # Of a repeated merge, one library keeps the first and the other the last.
    if len(set(vocab.values())) < len(vocab) or len(set(model["merges"])) < len(model["merges"]):
        return None
    # gigatoken reads a token that is not in byte-level notation as plain text, which may be another token's bytes.
    letters = set(probes.byte_level_name(bytes(range(256))))
    usable = {token: number for token, number in vocab.items() if letters.issuperset(token)}
    unused = enumerate(sorted(missing), max(vocab.values()) + 1)
    usable |= {probes.byte_level_name(bytes([byte])): number for number, byte in unused}
    bare = tokenizers.Tokenizer(reference.model)
    pairs = [(probes.byte_level_name(pair[:1]), probes.byte_level_name(pair[1:])) for pair in probes.PAIRS]
    small = {probes.byte_level_name(token): rank for token, rank in probes.VOCABULARY.items()}
    probing = tokenizers.Tokenizer(tokenizers.models.BPE(small, pairs))
    bare.pre_tokenizer = probing.pre_tokenizer = reference.pre_tokenizer

    def engines(tokenizer: Any, model: Json) -> EnginePair:
        text = json.dumps({"model": model, "pre_tokenizer": known[0], "added_tokens": []})

        def new() -> Any:
            import gigatoken

            return gigatoken.Tokenizer.from_json(text)

        return EnginePair(functools.partial(_encode, tokenizer, None), new)

    return FastPathSpec(
        engines(bare, model | {"vocab": usable}),
        engines(probing, {"vocab": small, "merges": pairs}),
        tuple(sorted(added | {unicodedata.normalize("NFC", token) for token in added})),
        nfc=bool(_kinds(spec.get("normalizer"))),
    )
