"""Checks a fast path against the reference, on a sample of the texts."""

import itertools
from collections.abc import Callable

import numpy as np

from prep.core.errors import OutputError
from prep.core.ragged import Ragged, ragged_of, utf8_rows
from prep.tokenizers.tokenizer import Tokenizer

_CHECK_EVERY = 16
_CHECK_BYTES = 64 << 10


def reference_ids(tokenizer: Tokenizer, texts: Ragged) -> Ragged:
    return ragged_of(tokenizer.encode(texts.strings()))


class SampleCheck:
    """Compares a fast path with the reference: the first 64 KB of text, then a text of every 16th call."""

    def __init__(self, engine: str, tokenizer: Tokenizer, encode: Callable[[Ragged], Ragged]) -> None:
        self._engine, self._tokenizer, self._encode = engine, tokenizer, encode
        self._calls = itertools.count()

    def checked_ids(self, texts: Ragged) -> Ragged:
        ids = self._encode(texts)
        if (call := next(self._calls)) % _CHECK_EVERY:
            return ids
        sizes = texts.sizes
        rows = np.flatnonzero((sizes > 0) & (sizes <= _CHECK_BYTES))
        rows = rows[np.cumsum(sizes[rows]) <= _CHECK_BYTES] if call == 0 else rows[:1]
        sample, ours = texts.picked(rows).strings(), ids.picked(rows)
        if call == 0 and not sample and sizes.any():
            sample = [texts.row(int(sizes.argmax()))[:_CHECK_BYTES].tobytes().decode(errors="ignore")]
            ours = self._encode(utf8_rows(sample))
        for number, right in enumerate(self._tokenizer.encode(sample)):
            if not np.array_equal(ours.row(number), right):
                raise OutputError(
                    f"{self._engine} and {self._tokenizer.library} give different ids for the document that "
                    f"begins {sample[number][:60]!r}.\nRun again with engine=reference, and please report it."
                )
        return ids
