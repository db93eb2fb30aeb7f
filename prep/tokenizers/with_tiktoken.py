"""Loads a tiktoken encoding for tiktoken (the reference), and for gigatoken if its structure allows."""

import base64
import functools
import itertools
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken

from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.tokenizers import probes
from prep.tokenizers.patterns import CL100K, GPT2, IN_TIKTOKEN, Pattern
from prep.tokenizers.tokenizer import NO_EOS, EnginePair, FastPathSpec, Tokenizer, panics_as_errors

_BLANK = "\t\v\f \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_LONG_RUN = 10_000
_LONG_BLANKS = re.compile(f"(?<![{_BLANK}])[{_BLANK}]{{{_LONG_RUN},}}+(?![\r\n])")
_LONG_SPACE = re.compile(f"(?<![{_BLANK}\r\n])[{_BLANK}\r\n]{{{_LONG_RUN},}}")


def gpt2_encoding(vocabulary: Path) -> tiktoken.Encoding:
    """Build GPT-2's encoding from the hub's `vocab.json`."""
    ids = json.loads(vocabulary.read_bytes())
    specials = {"<|endoftext|>": ids.pop("<|endoftext|>")}
    ranks = {t.translate(probes.BYTE_OF_LETTER).encode("latin-1"): rank for t, rank in ids.items()}
    return tiktoken.Encoding("gpt2", pat_str=GPT2.regex, mergeable_ranks=ranks, special_tokens=specials)


def load_encoding(encoding: tiktoken.Encoding) -> Tokenizer:
    pattern = IN_TIKTOKEN.get(encoding._pat_str)

    def decode(ids: Sequence[int]) -> str:
        return b"".join(map(token_bytes, ids)).decode(errors="replace")

    def token_bytes(token: int) -> bytes:
        try:
            return encoding.decode_single_token_bytes(token)
        except KeyError:  # the ids of an encoding may have gaps
            return "\ufffd".encode()

    encode = functools.partial(_encode, encoding, pattern)
    fast = _fast(encoding, pattern) if pattern else None
    return Tokenizer(
        "tiktoken", encoding.n_vocab, NO_EOS, encode, decode, fast, pattern.split_point if pattern else None
    )


def _encode(encoding: tiktoken.Encoding, pattern: Pattern | None, texts: Sequence[str]) -> list[Array]:
    done: list[Array] = []
    try:
        with panics_as_errors():
            for text in texts:
                if pattern and len(text) >= 10 * _LONG_RUN:
                    parts = _around_long_spaces(encoding, pattern, text)
                    done.append(np.fromiter(itertools.chain.from_iterable(parts), np.uint32))
                else:
                    done.append(np.array(encoding.encode_ordinary(text), np.uint32))
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"tiktoken's {encoding.name} fails on the document that begins {texts[len(done)][:60]!r}: "
            f"{error}\nA very long run of white space is the usual cause. Shorten it or drop the document."
        ) from None
    return done


def _around_long_spaces(encoding: tiktoken.Encoding, pattern: Pattern, text: str) -> Iterator[list[int]]:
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


def _fast(encoding: tiktoken.Encoding, pattern: Pattern) -> FastPathSpec | None:
    ranks = encoding._mergeable_ranks
    if any(ranks.get(bytes([byte]), 256) > 255 for byte in range(256)):
        return None
    if gaps := max(ranks.values()) + 1 - len(ranks):
        # gigatoken wants every rank, and p50k has a gap. No UTF-8 holds these fillers.
        fillers = [token for byte in range(256) if (token := bytes([0xFF, byte])) not in ranks]
        if gaps > len(fillers):
            return None
        free = sorted(set(range(len(ranks) + gaps)).difference(ranks.values()))
        ranks = ranks | dict(zip(fillers, free, strict=False))
    probing = tiktoken.Encoding(
        "probes", pat_str=pattern.regex, mergeable_ranks=probes.VOCABULARY, special_tokens={}
    )
    return FastPathSpec(_engines(encoding, pattern, ranks), _engines(probing, pattern, probes.VOCABULARY))


def _engines(encoding: tiktoken.Encoding, pattern: Pattern, ranks: dict[bytes, int]) -> EnginePair:
    @functools.cache
    def rank_file() -> bytes:
        tokens = sorted(ranks, key=ranks.__getitem__)
        return b"".join(b"%s %d\n" % (base64.b64encode(token), ranks[token]) for token in tokens)

    def new() -> Any:
        import gigatoken

        # Loaded as a rank file without special tokens, it keeps "<|endoftext|>" in a text as text.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "ranks").write_bytes(rank_file())
            return gigatoken.Tokenizer.from_tiktoken(Path(folder, "ranks"), pattern.scheme, {})

    return EnginePair(functools.partial(_encode, encoding, pattern), new)
