"""Cuts a corpus into slices of a few rows, and renders a slice into samples."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import xxhash

from prep.chat.draft import SampleIds
from prep.chat.encoder import ChatEncoder
from prep.chat.turns import BadChat
from prep.engine.phases import Position
from prep.text.batch import Batch, LongText
from prep.text.corpus import Rows

Rendered = list[SampleIds] | str | None
"""A row's samples, or what is wrong with it, or None if it is empty or not drawn."""

_SLICE_ROWS = 32
"""Without a shuffle each slice becomes one Arrow record batch, so this number shapes the bytes."""


@dataclass(frozen=True)
class Slice:
    """A few rows of one file."""

    key: tuple[int, ...]
    """The position after their chunk, and the slice's number within it. It is the same for a rank that skips chunks."""
    file: int
    batch: Batch
    texts: list[str | None]
    """Of the rows to render."""


@dataclass(frozen=True)
class Draw:
    """A random order of rows, and how many of its first rows are rendered. Copies of a row stay together."""

    seed: int
    last: int | None = None
    """The highest place that is drawn. None draws all."""

    def place(self, text: str) -> int:
        return xxhash.xxh3_64_intdigest(text.encode(), self.seed % 2**64)


def slices(chunks: Iterator[tuple[Position, Rows]], max_length: int, draw: Draw | None) -> Iterator[Slice]:
    for after, rows in chunks:
        parts = ((file, part) for file, batch in rows for part in _parts(batch, max_length))
        for number, (file, part) in enumerate(parts):
            texts = part.texts.to_pylist()
            if draw and draw.last is not None:
                texts = [text if text and draw.place(text) <= draw.last else None for text in texts]
            yield Slice((*after, number), file, part, texts)


def _parts(batch: Batch | LongText, max_length: int) -> Iterator[Batch]:
    if isinstance(batch, LongText):  # only its start can be kept
        head = b"".join(itertools.islice(batch.blocks(), 1 + max_length // 10_000))
        batch = Batch(pa.array([head], pa.large_string()), batch.source_bytes)
    for start in range(0, max(1, len(batch.texts)), _SLICE_ROWS):
        last = start + _SLICE_ROWS >= len(batch.texts)
        faults = (replace(f, row=f.row - start) for f in batch.faults if start <= f.row < start + _SLICE_ROWS)
        # Lines count from the batch's start, so its last part carries them all.
        yield replace(
            batch,
            texts=batch.texts.slice(start, _SLICE_ROWS),
            source_bytes=batch.source_bytes * last,
            faults=tuple(faults),
            lines=batch.lines * last,
            row_lines=batch.row_lines and batch.row_lines[start : start + _SLICE_ROWS],
            filtered=None if batch.filtered is None else batch.filtered.slice(start, _SLICE_ROWS),
        )


def render(encoder: ChatEncoder, max_length: int, piece: Slice) -> list[Rendered]:
    texts = piece.texts
    encoded = iter(encoder.encode(list(filter(None, texts)), piece.batch.records))
    kept = slice(max_length + 1)  # one extra token, so that truncation can be counted later

    def next_row() -> Rendered:
        if isinstance(row := next(encoded), BadChat):
            return str(row)
        return [SampleIds(ids[kept].astype(np.int32), mask[kept].copy()) for ids, mask in row.samples]

    return [next_row() if text else None for text in texts]


def has_trained_token(sample: SampleIds, max_length: int) -> bool:
    return bool(sample.mask[:max_length].any())


def has_bad_row(piece: Slice, rendered: list[Rendered]) -> bool:
    return bool(piece.batch.faults) or any(isinstance(row, str) for row in rendered)
