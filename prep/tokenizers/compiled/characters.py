"""Asks tokenizers which characters are in a set, so that no Unicode table of ours can differ from its own."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from tokenizers import Regex, pre_tokenizers

from prep.core.arrays import Array

# The sets that the library tests in Rust, not with Oniguruma. Our own patterns use these names for them.
SPACE, NOT_SPACE, WORD, SIGN = r"\p{_space}", r"\P{_space}", r"\p{_word}", r"\p{_sign}"
NUMERIC, PUNCTUATION = r"\p{_numeric}", r"\p{_punctuation}"

BLOCK = 256
BLOCKS = (1 << 21) // BLOCK
"""Enough for any value that four bytes of UTF-8 can hold."""


def members(name: str, chars: str) -> Array:
    """Tell for each character whether it is in the set."""
    if name in (SPACE, NOT_SPACE):
        return np.asarray((_piece_sizes(pre_tokenizers.WhitespaceSplit(), chars) == 0) == (name == SPACE))
    if name in (WORD, SIGN):
        sizes = _between_letters(pre_tokenizers.Whitespace(), chars)
        return sizes > 1 if name == WORD else sizes == 1
    if name in (NUMERIC, PUNCTUATION):
        splitter = pre_tokenizers.Digits(True) if name == NUMERIC else pre_tokenizers.Punctuation()
        return np.asarray(_between_letters(splitter, chars) == 1)
    return np.asarray(_piece_sizes(_remover(name), chars) == 0)


@functools.lru_cache(256)
def _remover(name: str) -> Any:
    return pre_tokenizers.Split(Regex(name), "removed")


def _between_letters(splitter: Any, chars: str) -> Array:
    return _piece_sizes(splitter, f"a{'a'.join(chars)}a")[1::2]


def _piece_sizes(splitter: Any, text: str) -> Array:
    """Return for each character the length of the piece that it ends up in, or 0 if it is removed."""
    sizes = np.zeros(len(text), np.int64)
    for _, (start, end) in splitter.pre_tokenize_str(text):
        sizes[start:end] = end - start
    return sizes


class CharTable:
    """A byte for each code point. All of Unicode would take seconds, so a block is filled when first seen."""

    def __init__(self, classify: Callable[[str], Any]) -> None:
        self._classify = classify
        self._values = np.zeros(BLOCKS * BLOCK, np.uint8)
        self._missing = np.zeros(BLOCKS, bool)
        self._missing[: 0xD800 // BLOCK] = self._missing[0xE000 // BLOCK : 0x110000 // BLOCK] = True
        self._lock = threading.Lock()

    def covering(self, blocks: Array) -> Array:
        """Return the table, filled at least for the blocks of these numbers."""
        if self._missing[blocks].any():
            with self._lock:
                new = blocks[self._missing[blocks]]
                for start in range(0, len(new), 64):
                    points = (new[start : start + 64, None] * BLOCK + np.arange(BLOCK)).ravel()
                    self._values[points] = self._classify("".join(map(chr, points.tolist())))
                self._missing[new] = False
        return self._values
