"""Encodes texts as documents: an optional BOS, the ids and one EOT. A long text is encoded in fragments."""

import codecs
import logging
import re
import tempfile
from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.core.arrays import Array, Ragged, arrow_bytes, bounds_of, text_bytes, utf8_rows
from prep.core.threads import ordered_map
from prep.text.arrow import strings
from prep.tokenizers.documents import Documents, FileIds
from prep.tokenizers.engines import FAST_ENGINES, Engines
from prep.tokenizers.tokenizer import Tokenizer, UnsupportedTokenizer, check_eos, fragments

log = logging.getLogger(__name__)

_LARGE_FRAGMENT = 16 << 20


class Encoder:
    """Encodes with one tokenizer. It is safe to share between threads."""

    def __init__(
        self, tokenizer: Tokenizer, workers: int = 1, fast: bool = True, expected_bytes: int = 0
    ) -> None:
        check_eos(tokenizer.eos)
        self.tokenizer, self.workers = tokenizer, workers
        self.eot = tokenizer.eos
        self.dtype: np.dtype[Any] = np.dtype("<u2" if tokenizer.size <= 1 << 16 else "<u4")
        self._fast = fast
        self._engines = Engines(tokenizer, FAST_ENGINES if fast else (), expected_bytes, workers)

    @property
    def engine(self) -> str:
        """The name of what encodes: gigatoken, numba, or the reference library."""
        return self._engines.choice[0]

    @property
    def reason(self) -> str:
        """Why that engine was chosen, for the summary."""
        return self._engines.choice[1]

    def accepts_engine(self, engine: str) -> bool:
        """Tell whether ids from this engine may be reused. `engine=reference` rejects those of a fast path."""
        return self._fast or engine == self.tokenizer.library

    def encode(self, texts: pa.LargeStringArray) -> Documents:
        """Encode each row as one document. Null and empty texts get length 0."""
        sizes = text_sizes(texts)
        if not sizes.any():
            return Documents(np.empty(0, self.dtype), sizes)
        ids, bounds = self._engines.encode(text_bytes(texts))
        marked = bounds_of(sizes > 0)

        def marks(token: int | None) -> pa.LargeBinaryArray:
            offsets = marked * (token is not None)
            return _as_binary(np.full(offsets[-1], token or 0, self.dtype), offsets)

        # Arrow's join puts each row's ids between its BOS and EOT, in a third of np.insert's time.
        rows = _as_binary(ids.astype(self.dtype), bounds)
        joined = arrow_bytes(pc.binary_join_element_wise(marks(self.tokenizer.bos), marks(self.eot), rows))
        return Documents(joined.values.view(self.dtype), joined.sizes // self.dtype.itemsize)

    def ids(self, texts: Ragged) -> Ragged:
        """Encode rows of UTF-8, with nothing added."""
        return self._engines.encode(texts)

    def long_ids(self, text: Iterable[bytes]) -> Generator[Array, None, None]:
        """Yield the ids of one text of any size, which is encoded in fragments on all workers."""

        def encode(pair: tuple[str, str]) -> Array:
            context, fragment = pair
            if len(fragment) > _LARGE_FRAGMENT:
                log.warning(
                    "%s characters have no known safe split point for this tokenizer, so they are encoded "
                    "at once. If memory runs out, divide the text into documents.",
                    f"{len(fragment):,}",
                )
            ids = self._engines.encode(utf8_rows([context + fragment])).values
            return ids[len(self.tokenizer.encode([context])[0]) :].astype(self.dtype)

        pairs = fragments(codecs.iterdecode(text, "utf-8"), self._split_point())
        return ordered_map(encode, pairs, self.workers)

    def encode_long(self, text: Iterable[bytes], scratch: Path) -> Documents:
        """Encode one document of any size into a temporary file."""
        file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        try:
            if self.tokenizer.bos is not None:
                file.write(np.array([self.tokenizer.bos], self.dtype).data)
            with closing(self.long_ids(text)) as encoded:
                for ids in encoded:
                    file.write(ids.data)
            file.write(np.array([self.eot], self.dtype).data)
        except BaseException:
            file.close()
            raise
        size = file.tell() // self.dtype.itemsize
        return Documents(FileIds(file, self.dtype, 0, size), np.array([size], np.int64))

    def _split_point(self) -> re.Pattern[str] | None:
        if self.tokenizer.split_point or self.tokenizer.library != "tokenizers":
            return self.tokenizer.split_point
        from prep.tokenizers.compiled.steps import split_point

        try:
            return split_point(self.tokenizer.source.recipe)
        except UnsupportedTokenizer:
            return None


def _as_binary(ids: Array, bounds: Array) -> pa.LargeBinaryArray:
    return strings(ids.data, np.multiply(bounds, ids.itemsize, dtype=np.int64)).view(pa.large_binary())


def text_sizes(texts: pa.LargeStringArray) -> Array:
    """Return the size of each text in bytes, and 0 for a null."""
    return text_bytes(texts).sizes
