"""Describes and checks a file of token ids, in any format."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from prep.core.errors import InputError, PrepError
from prep.core.signatures import HTML_PAGE, LFS_POINTER, identify_file
from prep.engine.manifest import FileEntry, Manifest
from prep.inspection.scan import Content, Span
from prep.stores.files import read_head
from prep.tokenizers.lookup import find_tokenizer
from prep.tokenizers.tokenizer import GPT2_REPO, TokenizerFiles
from prep.tokens.artifact import SplitFiles, first_documents
from prep.tokens.formats import FORMATS
from prep.tokens.stats import token_stats

_GPT2_SIZE = 50_257
_find_cached = functools.lru_cache(maxsize=2)(find_tokenizer)


@dataclass(frozen=True)
class DecodeOptions:
    """How to interpret ids. A field that is None is taken from the file, or assumed."""

    tokenizer: str | None = None
    dtype: str | None = None
    eos: str | None = None
    vocabulary: int | None = None

    @classmethod
    def of(cls, manifest: Manifest) -> "DecodeOptions":
        stats = token_stats(manifest)
        known = stats["tokenizer"]
        return cls(known["name"], stats["dtype"], str(known["eot"]), known["size"])

    def find(self) -> TokenizerFiles:
        return _find_cached(self.tokenizer or "gpt2", self.eos, "false")

    @property
    def size(self) -> int:
        """Return the vocabulary size. GPT-2's is a constant, so that the default needs no network."""
        return self.vocabulary or (_GPT2_SIZE if self.tokenizer in (None, "gpt2") else self.find().size)


@dataclass(frozen=True)
class TokenFile:
    path: Path
    format: str
    dtype: np.dtype[Any]
    offset: int
    tokens: int
    decoding: DecodeOptions
    assumed: dict[str, str]


def open_tokens(path: Path, format: str, decoding: DecodeOptions) -> TokenFile:
    """Find a file's id type and token count, from its header or companions, else from `decoding`."""
    spec, size = FORMATS[format], path.stat().st_size
    if (what := identify_file(read_head(path))) in (LFS_POINTER, HTML_PAGE):
        raise InputError(f"{path} is {what}.")
    # A manifest says all that the companions could, and must not depend on their being intact.
    info = spec.read_info(path) if spec.header or not decoding.vocabulary else None
    stated, offset, tokenizer = info or (None, 0, None)
    if tokenizer and not decoding.tokenizer:
        decoding = replace(decoding, tokenizer="gpt2" if tokenizer == GPT2_REPO else tokenizer)
    assumed = {} if decoding.tokenizer else {"tokenizer": "gpt2"}
    if stated is None and (stated := decoding.dtype) is None:
        stated = assumed["dtype"] = spec.dtype(decoding.size)
    dtype = np.dtype(stated)
    tokens, rest = divmod(size - offset, dtype.itemsize)
    if rest:
        raise InputError(
            f"{path} has {size - offset:,} bytes of ids, which is not a whole number of {dtype.name}."
        )
    return TokenFile(path, format, dtype, offset, tokens, decoding, assumed)


def describe(path: Path, format: str, decoding: DecodeOptions) -> dict[str, Any]:
    file, notes, samples, count = open_tokens(path, format, decoding), [], [], None
    entry = FileEntry(path.name, 0, "", info={"split": "", "tokens": file.tokens, "offset": file.offset})
    ids = SplitFiles([entry], "", file.dtype, path.with_name)
    try:
        count = FORMATS[format].count_documents(path, file.tokens)
    except InputError as error:
        notes.append(str(error))
    try:
        tokenizer = file.decoding.find().load()
        if _out_of_vocabulary_counter(file.dtype, tokenizer.size)(ids.read(0, 1 << 18).data):
            raise InputError(
                "it has ids outside the vocabulary. Say how to read it with tokenizer and dtype."
            )
        samples = first_documents(ids, tokenizer.decode, tokenizer.eos)
    except PrepError as error:
        notes.append(f"Nothing is decoded: {error}")
    return {
        "kind": "tokens",
        "format": format,
        "dtype": file.dtype.name,
        "tokenizer": file.decoding.tokenizer or "gpt2",
        "assumed": [f"{name}={value}" for name, value in file.assumed.items()],
        "tokens": file.tokens,
        "documents": count,
        "bytes": path.stat().st_size,
        "first_ids": ids.read(0, 16).tolist(),
        "samples": samples,
        "notes": notes,
    }


def _out_of_vocabulary_counter(dtype: np.dtype[Any], vocabulary: int) -> Callable[[memoryview], int]:
    def count(block: memoryview) -> int:
        ids = np.frombuffer(block, dtype)
        if not len(ids) or (int(ids.max()) < vocabulary and (dtype.kind == "u" or ids.min() >= 0)):
            return 0
        return int(np.count_nonzero((ids < 0) | (ids.astype(np.uint64) >= vocabulary)))

    return count


def content(file: TokenFile, recorded: int | None = None) -> Content:
    """Return the checks for `verify`. `recorded` is the token count in the manifest."""
    vocabulary, faults = file.decoding.size, []
    try:
        FORMATS[file.format].count_documents(file.path, file.tokens)
    except InputError as error:
        faults.append(str(error))
    if recorded not in (None, file.tokens):
        faults.append(f"it holds {file.tokens:,} tokens, and its manifest says {recorded:,}")

    def fault(bad: int) -> str:
        how = f" (assumed: {', '.join(map('='.join, file.assumed.items()))})" if file.assumed else ""
        return f"it holds {bad:,} ids outside the vocabulary of {vocabulary:,}{how}"

    width = file.dtype.itemsize
    return Content(
        [
            Span(
                file.offset,
                file.tokens * width,
                width,
                _out_of_vocabulary_counter(file.dtype, vocabulary),
                fault,
            )
        ],
        faults,
    )
