"""Describes and checks a file of token ids, in any format."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from prep.core.errors import InputError, PrepError
from prep.core.quantities import count_of
from prep.core.signatures import HTML_PAGE, LFS_POINTER, identify_file
from prep.engine.manifest import FileEntry
from prep.inspection.format import Description, FoundFile, ReadKeys, Span, reading_manifest
from prep.stores.paths import AnyPath, head_of
from prep.tokenizers.lookup import find_tokenizer
from prep.tokenizers.tokenizer import GPT2_REPO, FoundTokenizer
from prep.tokens.artifact import SplitFiles, first_documents
from prep.tokens.formats import FORMATS
from prep.tokens.stats import token_stats

_GPT2_SIZE = 50_257


@functools.lru_cache(maxsize=2)
def tokenizer_of(keys: ReadKeys) -> FoundTokenizer:
    return find_tokenizer(keys.tokenizer or "gpt2", keys.eos, "false")


def shard_of(path: AnyPath) -> AnyPath:
    """Return the shard that an index or a metadata file belongs to, or else the path itself."""
    shards = (
        path.with_name(path.name.removesuffix(each.suffix) + spec.suffix)
        for spec in FORMATS.values()
        for each in spec.companions
        if path.name.endswith(each.suffix)
    )
    return next((shard for shard in shards if shard.is_file()), path)


@dataclass(frozen=True)
class _TokenFile:
    dtype: np.dtype[Any]
    offset: int
    tokens: int
    keys: ReadKeys
    assumed: list[str]
    vocabulary: int | None
    """Its size, if a manifest gives it."""

    def count_outside(self, vocabulary: int, data: memoryview) -> int:
        ids = np.frombuffer(data, self.dtype)
        if not len(ids) or (int(ids.max()) < vocabulary and (self.dtype.kind == "u" or ids.min() >= 0)):
            return 0
        return int(np.count_nonzero((ids < 0) | (ids.astype(np.uint64) >= vocabulary)))


def vocabulary_size(keys: ReadKeys) -> int:
    """Return the size of the keys' vocabulary. GPT-2's is a constant, so that the default needs no network."""
    return _GPT2_SIZE if keys.tokenizer in (None, "gpt2") else tokenizer_of(keys).size


def _open(format: str, file: FoundFile) -> _TokenFile:
    """Find a file's id type and token count, from its header, manifest or companions, else from the keys."""
    spec, path, keys, vocabulary = FORMATS[format], file.path, file.keys, None
    if file.manifest and "tokens" in file.info and file.manifest.stats.get("format") == format:
        with reading_manifest(file.manifest):
            stats = token_stats(file.manifest)
            known = stats["tokenizer"]
            keys, vocabulary = ReadKeys(known["name"], stats["dtype"], str(known["eot"])), known["size"]
    if (what := identify_file(head_of(path))) in (LFS_POINTER, HTML_PAGE):
        raise InputError(f"{path} is {what}.")
    # A manifest says all that the companions could, and must not depend on their being intact.
    info = spec.read_info(path) if spec.header or not vocabulary else None
    stated, offset, tokenizer = info or (None, 0, None)
    if tokenizer and not keys.tokenizer:
        keys = replace(keys, tokenizer="gpt2" if tokenizer == GPT2_REPO else tokenizer)
    assumed = [] if keys.tokenizer else ["tokenizer=gpt2"]
    if stated is None and (stated := keys.dtype) is None:
        stated = spec.dtype(vocabulary or vocabulary_size(keys))
        assumed.append(f"dtype={stated}")
    dtype, size = np.dtype(stated), path.stat().st_size - offset
    if size % dtype.itemsize:
        raise InputError(f"{path} has {size:,} bytes of ids, which is not a whole number of {dtype.name}.")
    return _TokenFile(dtype, offset, size // dtype.itemsize, keys, assumed, vocabulary)


def describe(format: str, file: FoundFile) -> Description:
    path, opened, notes, samples, count = file.path, _open(format, file), [], [], None
    entry = FileEntry(path.name, 0, "", info={"split": "", "tokens": opened.tokens, "offset": opened.offset})
    ids = SplitFiles([entry], "", opened.dtype, path.with_name)
    try:
        count = FORMATS[format].count_documents(path, opened.tokens)
    except InputError as error:
        notes.append(str(error))
    try:
        tokenizer = tokenizer_of(opened.keys).load()
        if opened.count_outside(tokenizer.size, ids.read(0, 1 << 18).data):
            raise InputError(
                "it has ids outside the vocabulary. Say how to read it with tokenizer and dtype."
            )
        samples = first_documents(ids, tokenizer.decode, tokenizer.eos)
    except PrepError as error:
        notes.append(f"Nothing is decoded: {error}")
    return {
        "kind": "tokens",
        "format": format,
        "dtype": opened.dtype.name,
        "tokenizer": opened.keys.tokenizer or "gpt2",
        "assumed": opened.assumed,
        "tokens": opened.tokens,
        "documents": count,
        "bytes": path.stat().st_size,
        "first_ids": ids.read(0, 16).tolist(),
        "samples": samples,
        "notes": notes,
    }


def check(format: str, file: FoundFile) -> Iterator[str | Span]:
    opened, how = _open(format, file), ""
    if assumed := ", ".join(opened.assumed):
        file.note(f"Assumed for token files without a manifest: {assumed}.")
        how = f" (assumed: {assumed})"
    vocabulary, width = opened.vocabulary or vocabulary_size(opened.keys), opened.dtype.itemsize
    try:
        FORMATS[format].count_documents(file.path, opened.tokens)
    except InputError as error:
        yield str(error)
    if (recorded := file.info.get("tokens")) not in (None, opened.tokens):
        yield f"it holds {opened.tokens:,} tokens, and its manifest says {recorded:,}"
    yield Span(
        opened.offset,
        opened.tokens * width,
        width,
        functools.partial(opened.count_outside, vocabulary),
        lambda bad: f"it holds {count_of(bad, 'id')} outside the vocabulary of {vocabulary:,}{how}",
    )
