"""Encodes texts as documents (an optional BOS, the ids and one EOT), with the fastest exact engine."""

import importlib.util
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.core.arrays import Array
from prep.core.ragged import Ragged, arrow_bytes, bounds_of, utf8_rows
from prep.core.threads import ordered_map
from prep.text.arrow import strings
from prep.tokenizers.compiled_path import CompiledPath
from prep.tokenizers.documents import Documents, FileIds
from prep.tokenizers.sample_check import reference_ids
from prep.tokenizers.tokenizer import Tokenizer, Unsupported, check_eos

log = logging.getLogger(__name__)

_SPLIT_WINDOW = 4096
_LARGE_FRAGMENT = 16 << 20


class Encoder:
    """Encodes with one tokenizer. It is safe to share between threads.

    `expected_bytes` estimates all the text to come. Without it, the compiled path starts once enough has come.
    """

    def __init__(
        self, tokenizer: Tokenizer, workers: int = 1, fast: bool = True, expected_bytes: int = 0
    ) -> None:
        check_eos(tokenizer.eos)
        self.tokenizer, self.workers = tokenizer, workers
        self.eot = tokenizer.eos
        self.dtype: np.dtype[Any] = np.dtype("<u2" if tokenizer.size <= 1 << 16 else "<u4")
        self._fast = fast
        self._path = (
            _choose(tokenizer, workers, expected_bytes) if fast else _Reference(tokenizer, "engine=reference")
        )

    @property
    def engine(self) -> str:
        """The name of what encodes: gigatoken, numba, or the reference library."""
        return self._path.engine

    @property
    def reason(self) -> str:
        """Why that engine was chosen, for the summary."""
        return self._path.reason

    def accepts_engine(self, engine: str) -> bool:
        """Tell whether ids from this engine may be reused. `engine=reference` rejects those of a fast path."""
        return self._fast or engine == self.tokenizer.library

    def encode(self, texts: pa.LargeStringArray) -> Documents:
        """Encode each row as one document. Null and empty texts get length 0."""
        sizes = text_sizes(texts)
        if not sizes.any():
            return Documents(np.empty(0, self.dtype), sizes)
        ids, bounds = self._path.encode(arrow_bytes(texts.fill_null("") if texts.null_count else texts))
        marked = bounds_of(sizes > 0)

        def marks(token: int | None) -> pa.LargeBinaryArray:
            offsets = marked * (token is not None)
            return _as_binary(np.full(offsets[-1], token or 0, self.dtype), offsets)

        # Arrow's join puts each row's ids between its BOS and EOT, in a third of np.insert's time.
        rows = _as_binary(ids.astype(self.dtype), bounds)
        joined = arrow_bytes(pc.binary_join_element_wise(marks(self.tokenizer.bos), marks(self.eot), rows))
        return Documents(joined.values.view(self.dtype), joined.sizes // self.dtype.itemsize)

    def encode_long(self, text: Iterable[bytes], scratch: Path) -> Documents:
        """Encode one document of any size, in fragments on all workers, into a temporary file."""

        def encode(part: tuple[str, str]) -> Array:
            context, fragment = part
            if len(fragment) > _LARGE_FRAGMENT:
                log.warning(
                    "%s characters have no known safe split point for this tokenizer, so they are encoded "
                    "at once. If memory runs out, divide the text into documents.",
                    f"{len(fragment):,}",
                )
            ids = self._path.encode(utf8_rows([context + fragment])).values
            return ids[len(self.tokenizer.encode([context])[0]) :].astype(self.dtype)

        file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        try:
            if self.tokenizer.bos is not None:
                file.write(np.array([self.tokenizer.bos], self.dtype).data)
            with closing(ordered_map(encode, _fragments(text, self._split_point()), self.workers)) as parts:
                for ids in parts:
                    file.write(ids.data)
            file.write(np.array([self.eot], self.dtype).data)
        except BaseException:
            file.close()
            raise
        size = file.tell() // self.dtype.itemsize
        return Documents(FileIds(file, self.dtype, 0, size), np.array([size], np.int64))

    def _split_point(self) -> re.Pattern[str] | None:
        if self.tokenizer.split_point or not self.tokenizer.recipe:
            return self.tokenizer.split_point
        from prep.tokenizers.compiled.split_point import split_point

        try:
            return split_point(self.tokenizer.recipe())
        except Unsupported:
            return None


class _Path(Protocol):
    @property
    def engine(self) -> str: ...

    @property
    def reason(self) -> str: ...

    def encode(self, texts: Ragged) -> Ragged: ...


class _Reference:
    def __init__(self, tokenizer: Tokenizer, reason: str) -> None:
        self._tokenizer, self.engine, self.reason = tokenizer, tokenizer.library, reason

    def encode(self, texts: Ragged) -> Ragged:
        return reference_ids(self._tokenizer, texts)


def _choose(tokenizer: Tokenizer, workers: int, expected_bytes: int) -> _Path:
    """Prefer gigatoken where it suits the tokenizer, then the compiled path, then the reference."""
    # gigatoken would pass on nearly every document of code if runs of spaces are added tokens, as in NeoX.
    spaces_added = tokenizer.fast and any(token.isspace() for token in tokenizer.fast.added)
    if spaces_added and (compiled := CompiledPath(tokenizer, expected_bytes)).recipe:
        return compiled
    if not tokenizer.fast:
        obstacle = "gigatoken does not know this encoding's pattern or byte order"
    elif importlib.util.find_spec("gigatoken") is None:
        obstacle = "gigatoken is not installed"
    else:
        from prep.tokenizers.fast import FastPath

        if (path := FastPath(tokenizer, workers)).agrees():
            return path
        obstacle = f"gigatoken differs from {tokenizer.library} on this tokenizer"
    if tokenizer.recipe:
        return CompiledPath(tokenizer, expected_bytes)
    if tokenizer.fast:
        log.warning("%s, so %s encodes: the same ids, slower.", obstacle, tokenizer.library)
    return _Reference(tokenizer, obstacle)


def _as_binary(ids: Array, bounds: Array) -> pa.LargeBinaryArray:
    return strings(ids.data, np.multiply(bounds, ids.itemsize, dtype=np.int64)).view(pa.large_binary())


def text_sizes(texts: pa.LargeStringArray) -> Array:
    """Return the size of each text in bytes, and 0 for a null."""
    if not len(texts):
        return np.zeros(0, np.int64)
    sizes = arrow_bytes(texts).sizes
    return sizes * texts.is_valid().to_numpy(zero_copy_only=False) if texts.null_count else sizes


def _fragments(blocks: Iterable[bytes], split_point: re.Pattern[str] | None) -> Iterator[tuple[str, str]]:
    """Yield the fragments of a text, each after the context that keeps it from being taken for a beginning."""
    held: list[str] = []
    context = ""
    for block in blocks:
        text = block.decode()
        found = split_point and (
            split_point.search(text, max(0, len(text) - _SPLIT_WINDOW)) or split_point.search(text)
        )
        if found:
            yield context, "".join([*held, text[: found.start()]])
            context = "\n" if found.lastgroup == "line" else ""
            held = [text[found.end() if found.lastgroup == "dropped" else found.start() :]]
        else:
            held.append(text)
    yield context, "".join(held)
