"""GPT-2's tokenizer, built for tiktoken and for gigatoken from the hub's `vocab.json`."""

import base64
import functools
import itertools
import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken
from tiktoken_ext.openai_public import ENDOFTEXT, r50k_pat_str

from prep.tokens.documents import Array
from prep.tokens.tokenizer import Tokenizer

_SPACE = "\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_LONG_RUN = 10_000
_LONG_SPACE = re.compile(f"(?<![{_SPACE}])[{_SPACE}]{{{_LONG_RUN},}}")


def load_gpt2(vocabulary: Path) -> Tokenizer:
    spelled = json.loads(vocabulary.read_bytes())
    eos = spelled.pop(ENDOFTEXT)
    # The file spells each unprintable byte as a letter from U+0100 on.
    hidden = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
    table = dict(enumerate(hidden, 0x100))
    ranks = {token.translate(table).encode("latin-1"): rank for token, rank in spelled.items()}
    encoding = tiktoken.Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={ENDOFTEXT: eos}
    )

    def encode(texts: Sequence[str]) -> list[Array]:
        parts = (map(encoding.encode_ordinary, _without_long_spaces(text)) for text in texts)
        return [np.fromiter(itertools.chain.from_iterable(part), np.uint32) for part in parts]

    @functools.cache
    def rank_file() -> bytes:
        return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())

    def new_fast() -> Any:
        import gigatoken

        # Loaded as a rank file without special tokens, it keeps "<|endoftext|>" in a text as text.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "ranks").write_bytes(rank_file())
            return gigatoken.Tokenizer.from_tiktoken(Path(folder, "ranks"), "gpt2", {})

    return Tokenizer("tiktoken", eos + 1, eos, encode, encoding.decode, new_fast, re.compile(r"(?<=\S)[ \n]"))


def _without_long_spaces(text: str) -> list[str]:
    """tiktoken panics on a million spaces before a letter. The pattern cuts before the last one anyway."""
    if len(text) < 10 * _LONG_RUN:
        return [text]
    cuts = [run.end() - 1 for run in _LONG_SPACE.finditer(text) if run.end() < len(text)]
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
