"""Reads one split of an input in batches of documents, and finds those that are in the val of any input."""

import bisect
import contextlib
import itertools
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from prep.core.arrays import Array, Ragged, as_binary, bounds_of, gathered
from prep.core.errors import InputError
from prep.tokens.artifact import TokenArtifact
from prep.tokens.held_out import HashSet, hash_rows
from prep.tokens.offset_index import read_index
from prep.tokens.stats import split_stats


class IdBatch(NamedTuple):
    ids: Array
    """Empty where only the lengths matter, as when `inspect` replays a blend."""
    lengths: Array

    def split(self, count: int) -> tuple["IdBatch", "IdBatch"]:
        """Return the first `count` documents and the rest, without copying."""
        end = int(self.lengths[:count].sum())
        return IdBatch(self.ids[:end], self.lengths[:count]), IdBatch(self.ids[end:], self.lengths[count:])

    def in_blocks(self, tokens: int) -> Iterator["IdBatch"]:
        """Yield the documents in batches of about so many tokens."""
        ends, first = self.lengths.cumsum(), 0
        while first < len(ends):
            start = int(ends[first] - self.lengths[first])
            stop = min(len(ends), int(np.searchsorted(ends, start + tokens)) + 1)
            yield IdBatch(self.ids[start : ends[stop - 1]], self.lengths[first:stop])
            first = stop

    def take(self, order: Array) -> "IdBatch":
        return IdBatch(gathered(as_binary(*self), order).view(self.ids.dtype), self.lengths[order])


def joined(batches: Sequence[IdBatch]) -> IdBatch:
    return batches[0] if len(batches) == 1 else IdBatch(*map(np.concatenate, zip(*batches, strict=True)))


def first_tokens(batches: Iterator[IdBatch], tokens: int) -> Iterator[IdBatch]:
    """Yield the documents that start within the first `tokens`."""
    while tokens > 0 and (batch := next(batches, None)):
        ends = batch.lengths.cumsum()
        yield batch.split(int(np.searchsorted(ends, tokens)) + 1)[0]
        tokens -= int(ends[-1])


BLOCK = 1 << 20
"""The tokens read at once, of all inputs together."""
UNIT_TOKENS = 1 << 24


class Boundary(NamedTuple):
    """A place between two documents, given by what lies before it."""

    documents: int = 0
    tokens: int = 0


class InputSplit:
    """Threads may share it."""

    def __init__(
        self, artifact: TokenArtifact, split: str, dtype: np.dtype[Any], cut: slice | None = None
    ) -> None:
        """`cut` selects tokens of a source that is one document. Without it, that document gets an EOT."""
        self.artifact, self.dtype, self._cut = artifact, dtype, cut
        self._files, vocabulary = artifact.files(split), artifact.vocabulary
        self.end = Boundary(split_stats(artifact.stats, split)["documents"], artifact.tokens(split))
        # If the BOS has the EOT's id, only every second one ends a document.
        self._eot, self._step = vocabulary.eot, 1 + (vocabulary.bos == vocabulary.eot)
        self.has_two_eots = self._step == 2
        self.block = BLOCK * (8 if "://" in artifact.manifest.store.location else 1)
        """The tokens that are worth one read."""
        index = read_index(artifact.stats) if split == "train" else []
        # Offsets with the number of EOTs before them.
        self._known = [(each.tokens, each.documents * self._step) for each in index]
        self._known.append((self.end.tokens, self.end.documents * self._step))
        self.largest_gap = max(high[0] - low[0] for low, high in itertools.pairwise([(0, 0), *self._known]))
        """The most tokens that `after` may have to count through."""
        self._recent = deque[tuple[int, int]](maxlen=16)

    def batches(self, block: int, start: int = 0, stop: int | None = None) -> Iterator[IdBatch]:
        """Yield the documents between two boundaries, each with its EOT last, about `block` tokens at a time."""
        stop = self.end.tokens if stop is None else stop
        if self.end.documents == 1:
            yield from [self._only_document()] if start < stop else []
            return
        at, seen, size = start, 0, block
        while start < stop:
            ids = self._read(at, min(at + size, stop))
            eots = np.flatnonzero(ids == self._eot)
            ends = eots[self._step - 1 - seen :: self._step] + (at - start + 1)
            if at + size >= stop and not len(ends):
                ends = np.array([stop - start])
            if not len(ends):  # a long document, which is read again once its end is known
                at, seen, size = at + size, seen + len(eots), max(size, min(2 * size, BLOCK))
                continue
            end = start + int(ends[-1])
            ids = ids[: end - start] if at == start else self._read(start, end)
            yield IdBatch(ids.astype(self.dtype, copy=False), np.diff(ends, prepend=0))
            start, at, seen, size = end, end, 0, block

    def ids(self, start: int, stop: int) -> Array:
        """Read the ids between two boundaries, as `batches` gives them."""
        if self.end.documents == 1:
            return self._only_document().ids
        return self._read(start, stop).astype(self.dtype, copy=False)

    def length(self) -> int:
        """Count the tokens that `batches` gives, with the EOT that a single document may lack."""
        tokens = self.end.tokens
        return tokens + int(self._read(tokens - 1, tokens)[0] != self._eot)

    def after(self, offset: int) -> Boundary:
        """Return the first boundary at or after a token offset of train."""
        start = self.start_after(offset)
        if start in (0, self.end.tokens):
            return self.end if start else Boundary()
        return Boundary(self._eots_before(start) // self._step, start)

    def start_after(self, offset: int) -> int:
        """Return the offset of that boundary. If each document has one EOT, this counts none."""
        if offset <= 0:
            return 0
        if offset >= self.end.tokens or self.end.documents == 1:
            return self.end.tokens
        at, size = offset - 1, self.block >> 8 or 1
        seen = self._eots_before(at) % 2 if self.has_two_eots else 0
        while at < self.end.tokens:
            eots = np.flatnonzero(self._read(at, at + size) == self._eot)
            if len(ends := eots[self._step - 1 - seen :]):
                return at + int(ends[0]) + 1
            at, seen, size = at + size, seen + len(eots), min(4 * size, self.block)
        return self.end.tokens

    def count_eots(self, start: int, stop: int) -> int:
        stop = min(stop, self.end.tokens)
        blocks = (self._read(at, min(at + self.block, stop)) for at in range(start, stop, self.block))
        return sum(int(np.count_nonzero(ids == self._eot)) for ids in blocks)

    def learn_eots(self, size: int, counts: Sequence[int]) -> None:
        """Take note of the EOTs in each of the first spans of this size."""
        learnt = zip(range(size, self.end.tokens, size), itertools.accumulate(counts), strict=False)
        self._known = sorted({*self._known, *learnt})

    def spans(self, tokens: int, size: int) -> list[range]:
        """Divide the first `tokens` into ranges. A document belongs to the range in which it starts."""
        return [range(start, start + size) for start in range(0, min(tokens, self.end.tokens), size)]

    def read_span(self, span: range) -> tuple[int, Iterator[IdBatch]]:
        """Return the number of a span's first document, and its documents."""
        start, stop = self.after(span.start), self.after(span.stop)
        return start.documents, self.batches(self.block, start.tokens, stop.tokens)

    def _eots_before(self, offset: int) -> int:
        """Count from the nearest offset whose count is known, forwards or backwards."""
        place = bisect.bisect_right(self._known, offset, key=lambda pair: pair[0])
        near = [*self._known[place - 1 : place + 1], *self._recent.copy()]
        known, count = min(near, key=lambda pair: abs(pair[0] - offset))
        between = self.count_eots(*sorted((known, offset)))
        count += between if known < offset else -between
        self._recent.append((offset, count))
        return count

    def _only_document(self) -> IdBatch:
        if self._cut:
            ids = self._read(*self._cut.indices(self.end.tokens)[:2])
        else:
            ids = self._read(0, self.end.tokens)
            if self.artifact.stats["lone_document"] and ids[-1] != self._eot:
                ids = np.append(ids, ids.dtype.type(self._eot))
        return IdBatch(ids.astype(self.dtype, copy=False), np.array([len(ids)]))

    def _read(self, start: int, stop: int) -> Array:
        ids = self.artifact.read(self._files, start, stop := min(stop, self.end.tokens))
        if len(ids) < stop - start:
            raise InputError(
                f"A file in {self.artifact.manifest.store} was cut short while it was being read."
            )
        return ids


_ODD = np.uint64(0x9E3779B97F4A7C15)


class ValDocuments:
    """All val documents of some artifacts, whether or not a mix takes them. Threads may share it."""

    def __init__(self, inputs: Sequence[TokenArtifact], dtype: np.dtype[Any], folder: Path) -> None:
        self._sketches, self._hashes = HashSet(folder), HashSet(folder)
        for artifact in inputs:
            for batch in (split := InputSplit(artifact, "val", dtype)).batches(split.block):
                self._sketches.add(_sketches(batch))
                self._hashes.add(_hashes(batch))

    def among(self, batch: IdBatch) -> Array:
        """Tell which documents of a batch are in a val."""
        if not self._hashes.count:
            return np.zeros(len(batch.lengths), bool)
        found = self._sketches.holds(_sketches(batch))
        if len(likely := np.flatnonzero(found)):
            found[likely] = self._hashes.holds(_hashes(batch.take(likely)))
        return found

    def close(self) -> None:
        self._sketches.close()
        self._hashes.close()


def _sketches(batch: IdBatch) -> Array:
    """Hash each document's length and four of its ids, which rules out nearly all without a call for each."""
    lengths, sketches = batch.lengths, batch.lengths.astype(np.uint64)
    starts = lengths.cumsum() - lengths
    for offset in lengths >> 2, lengths >> 1, 3 * lengths >> 2, np.maximum(lengths - 3, 0):
        sketches *= _ODD
        sketches ^= batch.ids.take(starts + offset).astype(np.uint64)
    sketches *= _ODD
    return sketches


def _hashes(batch: IdBatch) -> Array:
    return hash_rows(Ragged(batch.ids.view(np.uint8), bounds_of(batch.lengths) * batch.ids.itemsize))


def shares_documents(artifact: TokenArtifact, others: Sequence[TokenArtifact]) -> bool:
    """Tell whether an artifact's train has a document of the val of any of `others`."""
    dtype = np.dtype(artifact.stats["dtype"])
    with contextlib.closing(ValDocuments(others, dtype, Path(tempfile.gettempdir()))) as val:
        train = InputSplit(artifact, "train", dtype).batches(BLOCK)
        return any(val.among(batch).any() for batch in train)
