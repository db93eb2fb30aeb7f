"""Finds a tokenizer's files without loading them, and says what a loaded one offers."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prep.core.disk import sha256_of
from prep.core.errors import InputError, SettingsError
from prep.core.hub import cached_file
from prep.core.inputs import Input

if TYPE_CHECKING:
    from prep.tokens.documents import Array

_GPT2_REPO = "openai-community/gpt2"
_GPT2_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"  # as tiktoken pins it


@dataclass(frozen=True)
class Tokenizer:
    library: str
    """The reference, whose ids are the right ones."""
    size: int
    """One more than the largest id."""
    eos: int
    """The delimiter: the tokenizer's own EOS, unless a key gives another."""
    encode: Callable[[Sequence[str]], list[Array]]
    """The reference's ids for each text, with nothing added. Threads may call it at once."""
    decode: Callable[[Sequence[int]], str]
    new_fast: Callable[[], Any] | None = None
    """Makes a gigatoken tokenizer of the same vocabulary."""
    seam: re.Pattern[str] | None = None
    """Matches where a text can be cut in two without changing its ids."""
    bos: int | None = None
    """Set when each document is to begin with it."""


@dataclass(frozen=True)
class TokenizerFiles:
    input: Input
    """Its path is a name that `find_tokenizer` takes, and its version a hash of what shapes the ids."""
    load: Callable[[], Tokenizer]
    loadable: str = _GPT2_REPO
    """A hub id or path by which transformers loads it, where there is one; else its name."""


def find_tokenizer(name: str) -> TokenizerFiles:
    if name != "gpt2":
        raise SettingsError(f"Unknown tokenizer {name}. The one that prep has is gpt2.")
    # tiktoken's own download host is closed to many clusters, and the hub has the same file.
    vocabulary = cached_file(_GPT2_REPO, "vocab.json")
    if sha256_of(vocabulary) != _GPT2_SHA256:
        raise InputError(f"{vocabulary.resolve()} is not GPT-2's vocabulary. Delete it to fetch it again.")
    return TokenizerFiles(Input(name, "tokenizer", version=_GPT2_SHA256), lambda: _load_gpt2(vocabulary))


def _load_gpt2(vocabulary: Path) -> Tokenizer:
    from prep.tokens.gpt2 import load_gpt2

    return load_gpt2(vocabulary)
