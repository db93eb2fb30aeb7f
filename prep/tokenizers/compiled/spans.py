"""What the steps hand to each other: spans of one buffer of text on the way in, and ids on the way out."""

from typing import NamedTuple

import numpy as np

from prep.core.arrays import Array
from prep.core.compiled import kernel
from prep.core.ragged import Ragged, bounds_of
from prep.tokenizers.compiled.characters import BLOCK, BLOCKS
from prep.tokenizers.compiled.memory import HIGH_BITS, copy, decode, get, load, put

PADDING = 16
"""Kernels read this far past a position, so a buffer is longer than its text."""
_MAX_KEPT = 3 << 20


class Text:
    """A padded buffer of UTF-8, to be filled by its maker."""

    def __init__(self, size: int) -> None:
        self.size, self.data = size, np.empty(size + PADDING, np.uint8)
        self.data[size:] = 0
        self._blocks: Array | None = None

    @property
    def blocks(self) -> Array:
        """The numbers of the blocks of code points that occur."""
        if self._blocks is None:
            seen = np.zeros(BLOCKS, np.uint8)
            _mark_blocks(self.data, self.size, seen)
            self._blocks = seen.nonzero()[0]
        return self._blocks


class Scratch:
    """One thread's arrays, kept between calls: new memory costs a page fault for every 4 KB."""

    def __init__(self) -> None:
        self._arrays: dict[object, Array] = {}

    def integers(self, owner: object, rows: int, size: int) -> Array:
        """Return rows of int64, which are the owner's until it asks again."""
        held = self._arrays.get(owner)
        if held is None or held.shape[1] < size:
            held = np.empty((rows, size + size // 4), np.int64)
            if size <= _MAX_KEPT:
                self._arrays[owner] = held
        return held


class Spans(NamedTuple):
    text: Text
    starts: Array
    ends: Array
    groups: Array
    """The first span of each group, and then their number. Ids are returned by group."""
    size: int
    """At least the bytes in all spans, which bounds the size of results."""
    rows: Array | None = None
    """If a step needs it: the row that each span is the very beginning of, or -1."""

    def divided(self, starts: Array, ends: Array, first: Array) -> "Spans":
        """Return parts of these spans. `first` holds each span's first part, and then their number."""
        rows = None
        if self.rows is not None:
            parents = np.repeat(np.arange(len(self.starts)), np.diff(first))
            rows = np.where(starts == self.starts[parents], self.rows[parents], -1)
        return Spans(self.text, starts, ends, first[self.groups], self.size, rows)

    def ungrouped(self) -> "Spans":
        return self._replace(groups=np.arange(len(self.starts) + 1))


def spans_of(data: Array, bounds: Array) -> Spans:
    """Copy texts that lie end to end into spans, each a group of its own."""
    text = Text(int(bounds[-1] - bounds[0]))
    text.data[: text.size] = data[bounds[0] : bounds[-1]]
    bounds = bounds - bounds[0]
    return Spans(text, bounds[:-1], bounds[1:], np.arange(len(bounds)), text.size)


def rewritten(spans: Spans, starts: Array, ends: Array, first: Array, new: Ragged, which: Array) -> Spans:
    """Replace parts of the spans, each with the row of `new` that `which` names. `first` is as in `divided`."""
    if not len(starts):
        return spans
    growth = new.sizes[which].sum() - (ends - starts).sum()
    text, bounds = Text(int((spans.ends - spans.starts).sum() + growth)), np.empty(len(first), np.int64)
    _rewrite(spans.text.data, spans.starts, spans.ends, starts, ends, first, *new, which, text.data, bounds)
    return Spans(text, bounds[:-1], bounds[1:], spans.groups, text.size, spans.rows)


def spliced(ids: Ragged, places: Array, before: Array, new: Ragged, which: Array) -> Ragged:
    """Insert the rows of `new` that `which` names. `before` counts the insertions before each bound of `ids`."""
    if not len(places):
        return ids
    growth = bounds_of(new.sizes[which])
    values = np.empty(len(ids.values) + growth[-1], np.uint32)
    _splice(ids.values, places, *new, which, values)
    return Ragged(values, ids.bounds + growth[before])


@kernel
def _mark_blocks(data: Array, size: int, seen: Array) -> None:
    at, seen[0] = 0, 1
    while at < size:
        if (load(data, at) | load(data, at + 8)) & HIGH_BITS:
            stop = min(at + 16, size)
            while at < stop:
                point, width = decode(load(data, at))
                put(seen, point // BLOCK, 1)
                at += width
        else:
            at += 16


@kernel
def _rewrite(
    data: Array,
    starts: Array,
    ends: Array,
    old_starts: Array,
    old_ends: Array,
    first: Array,
    new: Array,
    new_bounds: Array,
    which: Array,
    out: Array,
    bounds: Array,
) -> None:
    size = bounds[0] = 0
    for span in range(len(starts)):
        at = starts[span]
        for part in range(first[span], first[span + 1]):
            copy(out, size, data, at, old_starts[part] - at)
            size += old_starts[part] - at
            for index in range(new_bounds[which[part]], new_bounds[which[part] + 1]):
                put(out, size, get(new, index))
                size += 1
            at = old_ends[part]
        copy(out, size, data, at, ends[span] - at)
        size += ends[span] - at
        bounds[span + 1] = size


@kernel
def _splice(ids: Array, places: Array, new: Array, new_bounds: Array, which: Array, out: Array) -> None:
    at = size = 0
    for number in range(len(places)):
        copy(out, size, ids, at, places[number] - at)
        size += places[number] - at
        at = places[number]
        start, end = new_bounds[which[number]], new_bounds[which[number] + 1]
        copy(out, size, new, start, end - start)
        size += end - start
    copy(out, size, ids, at, len(ids) - at)
