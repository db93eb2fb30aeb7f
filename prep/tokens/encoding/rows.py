"""Everything that a tokenize job needs, and the rules for which unfinished work it can reuse."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from prep.core.arrays import Array, arrow_bytes, text_bytes
from prep.core.errors import InputError
from prep.engine.journal import Record
from prep.text.batch import Batch, Fault, LongText
from prep.text.corpus import Corpus, Rows
from prep.text.report import FILTERED, RowSpan
from prep.tokenizers.documents import Documents, FileIds, blocks
from prep.tokenizers.encoder import Encoder, text_sizes
from prep.tokens.cut import Budget, fits_budget
from prep.tokens.held_out import hash_rows
from prep.tokens.layout import TokenLayout
from prep.tokens.output import count_stray_eots
from prep.tokens.stats import TokenizerRecord


@dataclass(frozen=True)
class TokenizeSpec:
    corpus: Corpus
    encoder: Encoder
    vocabulary: TokenizerRecord
    budget: Budget
    layout: TokenLayout
    skip_bad: bool = False
    allow_short: bool = False
    val_corpus: Corpus | None = None
    """The `val_dataset`. With one, the budget has no val tokens."""

    @property
    def holds_out(self) -> bool:
        return bool(self.val_corpus or self.budget.val_tokens)

    def inputs_through(self, group: int) -> list[str]:
        """Return hashes of all inputs that the work up to a group of files depends on."""
        val = self.val_corpus.digests[-1:] if self.val_corpus else []
        return [*self.corpus.digests[group : group + 1], self.vocabulary.version, *val]

    def can_resume(self, cursor: Record) -> bool:
        return (
            cursor["inputs"] == self.inputs_through(cursor["position"][0])
            and fits_budget(cursor["tokens"], self.budget.tokens, cursor["output"]["train"]["tokens"])
            and (self.skip_bad or not (cursor["reading"]["bad"] or cursor["val_reading"]["bad"]))
            and self.encoder.accepts_engine(cursor["engine"])
        )


_LONG_ROW = 16 << 20
_FRAGMENT = 1 << 20
_ROWS_AT_ONCE = 1 << 14
"""An engine takes some hundred bytes for each row, however short."""


@dataclass(frozen=True)
class EncodedRows:
    spans: list[RowSpan]
    sizes: Array
    """The bytes of each row's text; 0 for a null, empty or bad one, and FILTERED for one that `where` drops."""
    documents: Documents
    hashes: Array
    """Of each row's text, also where it was not encoded. Empty if nothing is held out."""

    @property
    def tokens(self) -> int:
        return len(self.documents.ids)

    @property
    def source_bytes(self) -> int:
        return sum(span.source_bytes for span in self.spans)


def encode_batch(spec: TokenizeSpec, scratch: Path, rows: Rows) -> EncodedRows:
    """Encode all rows of a batch, and look for stray EOTs now, so that the ordered step need not."""
    file, text = rows[0]
    if isinstance(text, LongText):
        block = encode_long_row(spec.encoder, file, text, scratch, True, lambda size: None)
    else:
        block = encode_rows(spec, rows, scratch)
    is_clean = not count_stray_eots(block.documents, spec.vocabulary)
    return dataclasses.replace(block, documents=dataclasses.replace(block.documents, no_stray_eots=is_clean))


def encode_rows(
    spec: TokenizeSpec, rows: Rows, scratch: Path, wanted: Callable[[int], Array] | None = None
) -> EncodedRows:
    """Encode batches of rows. `wanted`, given the number of rows, returns the only ones to encode."""
    batches = [(file, batch) for file, batch in rows if isinstance(batch, Batch)]
    spans = [RowSpan.of(file, batch) for file, batch in batches]
    texts = batches[0][1].texts if len(rows) == 1 else pa.concat_arrays([b.texts for _, b in batches])
    sizes, start = text_sizes(texts), 0
    for _, batch in batches:
        if batch.filtered is not None:
            sizes[start + np.flatnonzero(batch.filtered.to_numpy(zero_copy_only=False))] = FILTERED
        start += len(batch.texts)
    hashes = hash_rows(text_bytes(texts)) if spec.holds_out else np.empty(0, np.uint64)
    if wanted is None:
        return EncodedRows(spans, sizes, _encode(spec.encoder, texts, scratch), hashes)
    chosen = wanted(len(texts))
    documents = _encode(spec.encoder, texts.take(chosen), scratch)
    lengths = np.zeros(len(texts), np.int64)
    lengths[chosen] = documents.lengths
    return EncodedRows(spans, sizes, Documents(documents.ids, lengths), hashes)


def _encode(encoder: Encoder, texts: pa.LargeStringArray, scratch: Path) -> Documents:
    """Encode texts, and very long ones in fragments: encoded whole, a text takes many times its size."""
    if len(texts) > _ROWS_AT_ONCE:
        parts = [
            _encode(encoder, texts[at : at + _ROWS_AT_ONCE], scratch)
            for at in range(0, len(texts), _ROWS_AT_ONCE)
        ]
        return _joined(parts, encoder.dtype)
    long_rows = np.flatnonzero(text_sizes(texts) > _LONG_ROW).tolist()
    if not long_rows:
        return encoder.encode(texts)
    with contextlib.ExitStack() as files:
        parts, start = [], 0
        for row in long_rows:
            parts.append(encoder.encode(texts[start:row]))
            parts.append(encoder.encode_long(_fragments(arrow_bytes(texts[row : row + 1]).values), scratch))
            if isinstance(ids := parts[-1].ids, FileIds):
                files.enter_context(ids.file)
            start = row + 1
        parts.append(encoder.encode(texts[start:]))
        return _joined(parts, encoder.dtype)


def _fragments(text: Array) -> Iterator[bytes]:
    """Split valid UTF-8 between characters."""
    start = 0
    while start < len(text):
        end = start + _FRAGMENT
        while end < len(text) and text[end] & 0xC0 == 0x80:
            end += 1
        yield text[start:end].tobytes()
        start = end


def _joined(parts: list[Documents], dtype: np.dtype[Any]) -> Documents:
    joined, at = np.empty(sum(len(part.ids) for part in parts), dtype), 0
    for block in (block for part in parts for block in blocks(part.ids)):
        joined[at : at + len(block)] = block
        at += len(block)
    return Documents(joined, np.concatenate([part.lengths for part in parts]))


def encode_long_row(
    encoder: Encoder, file: int, text: LongText, scratch: Path, wanted: bool, on_read: Callable[[int], None]
) -> EncodedRows:
    """Encode one text that is too long for memory, or only validate it if it is not `wanted`."""
    span, size, state = RowSpan(file, 1, 0, text.source_bytes), 0, xxhash.xxh3_64()
    documents = Documents(np.empty(0, encoder.dtype), np.zeros(1, np.int64))

    def counted() -> Iterator[bytes]:
        nonlocal size
        for block in text.blocks():
            size += len(block)
            state.update(block)
            on_read(len(block))
            yield block

    try:
        if wanted:
            documents = encoder.encode_long(counted(), scratch)
        else:
            sum(1 for _ in counted())  # a dropped row is still checked, like any other
    except InputError as error:
        span, size = dataclasses.replace(span, faults=(Fault(0, str(error)),)), 0
        state.reset()
    return EncodedRows(
        [span], np.array([size], np.int64), documents, np.array([state.intdigest()], np.uint64)
    )
