"""Interleaves the documents of several inputs, so that their token shares hold at every point.

The next document comes from the input with the lowest priority, which is the tokens that it has given divided by
its weight. So a blend is all documents sorted by priority and then by input, and it is computed a window at a time.
A duplicate, or a copy of a val document, takes its turn as a document of no tokens.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.tokens.mixing import reading
from prep.tokens.mixing.reading import IdBatch, joined
from prep.tokens.mixing.spec import Epochs, WhenEmpty


class TooFewHashes(Exception):
    """The blend has reached a document that was not checked for duplicates."""


@dataclass
class BlendSource:
    """One split of one input, and what has been taken from it."""

    name: str
    read: Callable[[int], Iterator[IdBatch]]
    """Yields its documents, in batches of about so many tokens."""
    weight: float
    kept: Callable[[int, int], Array] | None = None
    """Tells which of a range of documents are no duplicates, as far as that is known."""
    in_val: Callable[[IdBatch], Array] | None = None
    """Tells which documents of a batch are left out, since a val has them."""
    epochs: Epochs = Epochs()  # noqa: RUF009
    given: int = 0
    """The tokens that count towards its priority. Unlike `tokens`, these include what the blend skipped."""
    passed: int = 0
    """The documents read, of all epochs, with the skipped ones and the duplicates."""
    documents: int = 0
    tokens: int = 0
    duplicates: int = 0
    held_out: int = 0
    """The documents that `in_val` left out. They do not count as duplicates."""
    skipped_held_out: int = 0
    consumed: int = 0
    """Tokens read, duplicates included, after those that were skipped."""
    skipped: int = 0
    """Tokens read and left out by `skip_tokens`."""
    skipped_unique: int = 0
    """The skipped tokens that were not duplicates."""

    def mark_taken_as_skipped(self) -> None:
        self.skipped += self.consumed
        self.skipped_unique += self.tokens
        self.skipped_held_out += self.held_out
        self.documents = self.tokens = self.duplicates = self.held_out = self.consumed = 0


class Taken(NamedTuple):
    input: int
    first: int
    """The input's documents before these, counted as `BlendSource.passed` is."""
    batch: IdBatch


class Window(NamedTuple):
    """Consecutive documents of a blend."""

    parts: list[Taken]
    order: Array
    """Indices into the documents of all parts, without the duplicates."""
    tokens: int

    def documents(self) -> IdBatch:
        batch = joined([part.batch for part in self.parts])
        as_read = len(self.parts) == 1 and len(self.order) == len(batch.lengths)
        return batch if as_read else batch.take(self.order)


def blend(
    sources: Sequence[BlendSource], total: int | None, when_empty: WhenEmpty, skip: Sequence[int] = ()
) -> Iterator[Window]:
    """Yield documents from whichever input is furthest behind its share, until `total` tokens are reached.

    One number in `skip` leaves out what `total=skip` would take. Several leave out the start of each input.
    """
    tokens = reading.BLOCK if total is None else min(reading.BLOCK, total + sum(skip))
    weight = sum(source.weight for source in sources) or 1
    # An input of little weight may still have many duplicates to pass, so it too reads a fair amount at once.
    shares = [max(source.weight / weight, 0.25 / len(sources)) for source in sources]
    queues = [
        _Waiting(number, source, math.ceil(tokens * share) + 1)
        for number, (source, share) in enumerate(zip(sources, shares, strict=True))
    ]
    weighted = [queue for queue in queues if queue.source.weight]
    if len(skip) > 1:
        for queue, count in zip(queues, skip, strict=True):
            queue.skip(count)
    elif skip:
        for _ in _windows(weighted, skip[0], when_empty):
            pass
    for source in sources:
        source.mark_taken_as_skipped()
    yield from _windows(weighted, total, when_empty)


class _Waiting:
    """The documents of one source that have been read and not yet taken."""

    def __init__(self, number: int, source: BlendSource, block: int) -> None:
        self.number, self.source, self._block = number, source, block
        self.sizes = np.empty(0, np.int64)
        """The documents' lengths, and 0 for one that is left out."""
        self._in_val = np.empty(0, bool)
        self.ended = self.unchecked = False
        self._batch, self._tokens = IdBatch(self.sizes, self.sizes), 0
        self._coming = self._epochs()

    def fill(self) -> None:
        held = [(self._batch, self.sizes, self._in_val)] if len(self.sizes) else []
        while 2 * self._tokens < self._block and not self.ended:
            if found := next(self._coming, None):
                held.append(found)
                self._tokens += int(found[0].lengths.sum())
            self.ended = not found
        if held:
            batches, sizes, in_val = zip(*held, strict=True)
            self._batch, self.sizes, self._in_val = (
                joined(batches),
                np.concatenate(sizes),
                np.concatenate(in_val),
            )

    def priorities(self) -> Array:
        """Return the priority of each document, and then that of whatever follows them."""
        given: Array = np.concatenate([[self.source.given], self.sizes]).cumsum()
        return given / float(self.source.weight)

    def take(self, count: int) -> Taken:
        (batch, self._batch), source = self._batch.split(count), self.source
        sizes, self.sizes = self.sizes[:count], self.sizes[count:]
        read, tokens, documents = int(batch.lengths.sum()), int(sizes.sum()), int(np.count_nonzero(sizes))
        held_out, self._in_val = int(np.count_nonzero(self._in_val[:count])), self._in_val[count:]
        self._tokens -= read
        source.consumed += read
        source.tokens += tokens
        source.given += tokens
        source.documents += documents
        source.duplicates += count - documents - held_out
        source.held_out += held_out
        source.passed += count
        return Taken(self.number, source.passed - count, batch)

    def skip(self, tokens: int) -> None:
        while (left := tokens - self.source.consumed) > 0 and (len(self.sizes) or not self.ended):
            self.fill()
            self.take(min(len(self.sizes), int(np.searchsorted(self._batch.lengths.cumsum(), left)) + 1))
        if left > 0 and self.unchecked:
            raise TooFewHashes
        self.source.given = 0

    def _epochs(self) -> Iterator[tuple[IdBatch, Array, Array]]:
        whole, rest = self.source.epochs
        for epoch in itertools.takewhile(lambda epoch: epoch < whole + bool(rest), itertools.count()):
            first, fresh, batches = 0, False, self.source.read(self._block)
            for batch in batches if epoch < whole else reading.first_tokens(batches, rest):
                sizes, count = batch.lengths, len(batch.lengths)
                if self.source.kept:
                    kept = self.source.kept(first, count)
                    batch, sizes = batch.split(len(kept))[0], sizes[: len(kept)] * kept
                in_val = self.source.in_val(batch) if self.source.in_val else np.zeros(len(sizes), bool)
                yield batch, (sizes := sizes * ~in_val), in_val
                if len(sizes) < count:
                    self.unchecked = True
                    return
                first, fresh = first + count, fresh or bool(sizes.any())
            if not fresh:
                return


def _windows(queues: Sequence[_Waiting], left: int | None, when_empty: WhenEmpty) -> Iterator[Window]:
    while left is None or left > 0:
        for queue in queues:
            queue.fill()
        priorities = [queue.priorities() for queue in queues]
        # The order is settled up to the turn of the first input that has no document in its queue.
        ends = [
            (float(own[-1]), at)
            for at, (queue, own) in enumerate(zip(queues, priorities, strict=True))
            if when_empty != "go on" or queue.unchecked or not queue.ended
        ]
        horizon, first = min(ends, default=(math.inf, len(queues)))
        counts = [
            int(np.searchsorted(own[:-1], horizon, "right" if at <= first else "left"))
            for at, own in enumerate(priorities)
        ]
        if not any(counts):
            if ends:
                _check_end(queues[first], when_empty)
            return
        sizes = np.concatenate([queue.sizes[:count] for queue, count in zip(queues, counts, strict=True)])
        turns = np.concatenate([own[:count] for own, count in zip(priorities, counts, strict=True)])
        order, whole = np.argsort(turns, kind="stable"), int(sizes.sum())
        if left is not None:
            if whole >= left:
                order = order[: int(np.searchsorted(sizes[order].cumsum(), left)) + 1]
                counts = np.diff(np.searchsorted(np.sort(order), np.cumsum(counts)), prepend=0).tolist()
                sizes, order = sizes[np.sort(order)], np.searchsorted(np.sort(order), order)
                whole = int(sizes.sum())
            left -= whole
        parts = [queue.take(count) for queue, count in zip(queues, counts, strict=True) if count]
        if whole:
            yield Window(parts, order if sizes.all() else order[sizes[order] > 0], whole)


def _check_end(queue: _Waiting, when_empty: WhenEmpty) -> None:
    """Raise unless the blend may end with this input."""
    if queue.unchecked:
        raise TooFewHashes
    if when_empty != "stop":
        source = queue.source
        raise too_small(source.name, source.given, source.duplicates, source.held_out)


def too_small(name: str, tokens: int, duplicates: int, held_out: int) -> InputError:
    return InputError(
        f"{name} is too small for its share: without {duplicates:,} duplicates and "
        f"{held_out:,} copies of val it has {tokens:,} tokens.\nLower tokens or its weight, or pass repeat=true."
    )
