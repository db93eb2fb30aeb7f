"""Loads a tokenizer into its reference library, tiktoken or tokenizers, which defines the right ids."""

import functools
import itertools
import json
import logging
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.tokenizers.tokenizer import (
    BYTE_OF_LETTER,
    BYTE_TOKENS,
    CL100K,
    GPT2,
    IN_TIKTOKEN,
    IN_TOKENIZERS,
    NO_EOS,
    SPACE_SPLIT,
    Json,
    Pattern,
    Tokenizer,
    fragments,
    leaves,
    panics_as_errors,
    vocabulary_of,
)

if TYPE_CHECKING:
    from tiktoken import Encoding

    from prep.tokenizers.compiled.steps import TokenizerRecipe

log = logging.getLogger(__name__)

_BLANK = "\t\v\f \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_LONG_RUN = 10_000
_LONG_BLANKS = re.compile(f"(?<![{_BLANK}])[{_BLANK}]{{{_LONG_RUN},}}+(?![\r\n])")
_LONG_SPACE = re.compile(f"(?<![{_BLANK}\r\n])[{_BLANK}\r\n]{{{_LONG_RUN},}}")


def gpt2_encoding(vocabulary: Path) -> "Encoding":
    """Build GPT-2's encoding from the hub's `vocab.json`."""
    import tiktoken

    ids = json.loads(vocabulary.read_bytes())
    specials = {"<|endoftext|>": ids.pop("<|endoftext|>")}
    ranks = {t.translate(BYTE_OF_LETTER).encode("latin-1"): rank for t, rank in ids.items()}
    return tiktoken.Encoding("gpt2", pat_str=GPT2.regex, mergeable_ranks=ranks, special_tokens=specials)


def load_encoding(encoding: "Encoding") -> Tokenizer:
    pattern = IN_TIKTOKEN.get(encoding._pat_str)

    def decode(ids: Sequence[int]) -> str:
        return b"".join(map(token_bytes, ids)).decode(errors="replace")

    def token_bytes(token: int) -> bytes:
        try:
            return encoding.decode_single_token_bytes(token)
        except KeyError:  # the ids of an encoding may have gaps
            return "\ufffd".encode()

    encode = functools.partial(_encode_with_tiktoken, encoding, pattern)
    split_point = pattern.split_point if pattern else None
    return Tokenizer("tiktoken", encoding.n_vocab, NO_EOS, encode, decode, encoding, split_point)


def _encode_with_tiktoken(encoding: "Encoding", pattern: Pattern | None, texts: Sequence[str]) -> list[Array]:
    done: list[Array] = []
    try:
        with panics_as_errors():
            for text in texts:
                if pattern and len(text) >= 10 * _LONG_RUN:
                    encoded = _around_long_spaces(encoding, pattern, text)
                    done.append(np.fromiter(itertools.chain.from_iterable(encoded), np.uint32))
                else:
                    done.append(np.array(encoding.encode_ordinary(text), np.uint32))
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"tiktoken's {encoding.name} fails on the document that begins {texts[len(done)][:60]!r}: "
            f"{error}\nA very long run of white space is the usual cause. Shorten it or drop the document."
        ) from None
    return done


def _around_long_spaces(encoding: "Encoding", pattern: Pattern, text: str) -> Iterator[list[int]]:
    """Encode long runs of spaces separately, since tiktoken's regex panics on a million of them.

    A run is one word, without its last space if text follows.
    """
    at = 0
    for run in (_LONG_BLANKS if pattern.by_line else _LONG_SPACE).finditer(text):
        if run.end() == len(text) and pattern is CL100K:
            break  # it takes all white space at the end as one word, and without backtracking
        yield encoding.encode_ordinary(text[at : run.start()])
        at = run.end() - (run.end() < len(text))
        yield encoding._encode_single_piece(text[run.start() : at])
    yield encoding.encode_ordinary(text[at:])


_BATCH_CHARS = 1 << 16
"""The library needs several hundred bytes of memory per character in a batch."""


@dataclass(frozen=True, eq=False)
class LoadedJson:
    """A `tokenizer.json`, and the `tokenizers.Tokenizer` that was loaded from it."""

    spec: Json
    reference: Any

    @functools.cached_property
    def recipe(self) -> "TokenizerRecipe":
        """Its steps, for the kernels. Raises UnsupportedTokenizer."""
        from prep.tokenizers.compiled.steps import read_recipe

        return read_recipe(self.reference, self.spec["model"])


def load_json(spec: Json, path: str) -> Tokenizer:
    if spec["model"].get("dropout"):
        log.warning("%s has BPE dropout, which draws other ids each time. It is turned off.", path)
    mark = secrets.token_hex(16)
    spec = _specials_hidden(spec, mark)
    reference = _reference(spec, path)
    reference.encode_special_tokens = True
    # The library numbers added tokens itself, whatever the file says.
    for token in spec["added_tokens"]:
        if (number := reference.token_to_id(token["content"])) not in (token["id"], None):
            raise InputError(
                f"{path} gives {token['content'].removesuffix(mark)!r} the id {token['id']}, but tokenizers "
                f"loads it as {number}.\nLoad and save it with tokenizers to fix its ids."
            )
    return _tokenizer(spec, reference, _split_point(spec), mark)


def load_matching_specials(spec: Json, path: str) -> tuple[Tokenizer, Any]:
    """Load a tokenizer that finds special tokens in the text, as chats need. Return the library's object too."""
    model = spec["model"]
    if "merges" in model:
        model["dropout"] = None
        model["merges"] = [tuple(m.split(" ") if isinstance(m, str) else m) for m in model["merges"]]
    reference = _reference(spec, path)
    return _tokenizer(spec, reference), reference


def _tokenizer(
    spec: Json, reference: Any, split_point: re.Pattern[str] | None = None, mark: str = ""
) -> Tokenizer:
    return Tokenizer(
        "tokenizers",
        max([*vocabulary_of(spec["model"]).values(), *reference.get_added_tokens_decoder()]) + 1,
        NO_EOS,
        functools.partial(encode_with_tokenizers, reference, split_point),
        lambda ids: reference.decode(list(ids), skip_special_tokens=False).replace(mark, ""),
        LoadedJson(spec, reference),
        split_point,
    )


def _reference(spec: Json, path: str) -> Any:
    import tokenizers

    # prep runs its own threads, and this is the only way to turn the library's thread pool off.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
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


def encode_with_tokenizers(
    reference: Any, split_point: re.Pattern[str] | None, texts: Sequence[str]
) -> list[Array]:
    encoded: list[list[Array]] = [[] for _ in texts]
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
            encoded[row].append(np.array(encoding.ids, np.uint32))
    return [each[0] if len(each) == 1 else np.concatenate(each) for each in encoded]


def _batches(texts: Sequence[str], split_point: re.Pattern[str] | None) -> Iterator[list[tuple[int, str]]]:
    batch: list[tuple[int, str]] = []
    size = 0
    for row, text in enumerate(texts):
        stream = (text[at : at + _BATCH_CHARS] for at in range(0, len(text), _BATCH_CHARS))
        for _, fragment in fragments(stream, split_point) if len(text) > _BATCH_CHARS else [("", text)]:
            batch.append((row, fragment))
            if (size := size + len(fragment) + 8) >= _BATCH_CHARS:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _kinds(step: Json | None) -> list[str]:
    return [each["type"] for each in leaves(step)]


def byte_level_pattern(spec: Json) -> tuple[Json, re.Pattern[str]] | None:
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
    if known := byte_level_pattern(spec):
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
