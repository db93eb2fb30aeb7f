"""The table that leads from an 8-gram of words to the benchmark items that have it, and the search of documents in it.

An 8-gram that many items have is boilerplate, and an item's *own* words are those in no such 8-gram. Only they
count, so the table lists each 8-gram under a few items at most.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from prep.cleaning.words import STEP, WORD_MASK
from prep.core.arrays import Array, Ragged, bounds_of
from prep.core.compiled import inline, kernel

GRAM = 8
"""The words in an n-gram."""
BITS = np.array([byte.bit_count() for byte in range(256)])


def gram_hashes(words: Ragged) -> Ragged:
    """Return a uint64 for each 8-gram of each row of word hashes."""
    count = max(0, len(words.values) - GRAM + 1)
    values = words.values & WORD_MASK
    hashes = values[:count].copy()
    for offset in range(1, GRAM):
        hashes *= STEP
        hashes += values[offset : offset + count]
    sizes = np.maximum(words.sizes - (GRAM - 1), 0)
    return Ragged(hashes[ranges(words.bounds[:-1], sizes)], bounds_of(sizes))


def ranges(starts: Array, sizes: Array) -> Array:
    """Return the numbers of several ranges, one range after the other."""
    bounds = bounds_of(sizes)
    return np.asarray(np.repeat(starts - bounds[:-1], sizes) + np.arange(bounds[-1]))


ITEM_BITS = np.uint64(24)
ITEM_MASK = np.uint64((1 << 24) - 1)
SHARED_BY = 9
"""An 8-gram of so many items is boilerplate. Fewer suffice in a small benchmark: a tenth, but at least three."""
PASSAGE, _QUESTION = 50, 3
"""What fewer items share is boilerplate too, if it is shorter than a passage and leaves each a question."""
_BATCH_GRAMS = 1 << 16
"""The 8-grams handled at once, so that temporary arrays stay small."""
_SIEVE = 1 << 20
_ALL, _LAST = 0xFF, 0x80


class GramTable(NamedTuple):
    grams: Ragged
    """The 8-grams of each item."""
    own: Array
    """uint8, for each of `grams.values`: a bit for each of its words that counts, the first one lowest."""
    sizes: Array
    """For each item, the words that count."""
    needed: Array
    """For each item, how many of them a document must cover."""
    entries: Array
    """Sorted uint64: the high bits of an 8-gram, and an item's number. Equal high bits are only a hint."""


class Boilerplate:
    """The 8-grams that items of one benchmark share. `distinct` marks the items that repeat no other."""

    def __init__(self, grams: Ragged, distinct: Array) -> None:
        self._grams = grams
        count = int(np.count_nonzero(distinct & (grams.sizes > 0)))
        self._many = min(SHARED_BY, max(3, -(-count // 10)), max(2, count))
        keys = _entries(grams, np.repeat(distinct, grams.sizes))
        keys >>= ITEM_BITS
        found = [keys[:0]]
        for start in range(0, len(keys), _BATCH_GRAMS):
            batch = keys[start : start + _BATCH_GRAMS + 1]
            found.append(np.unique(batch[1:][batch[1:] == batch[:-1]]))
        self._keys = np.unique(np.concatenate(found))
        self._counts = np.searchsorted(keys, self._keys, "right") - np.searchsorted(keys, self._keys)
        self._sieve = np.zeros(_SIEVE, bool)  # spares most 8-grams the binary search
        self._sieve[self._keys % _SIEVE] = True

    def items_with(self, grams: Array) -> Array:
        """Count the items that have each 8-gram. The count is 0 for one that is not shared."""
        keys, counts = grams >> ITEM_BITS, np.zeros(len(grams), np.int64)
        chosen = np.flatnonzero(self._sieve[keys.view(np.int64) & (_SIEVE - 1)])
        at = np.searchsorted(self._keys[:-1], keys[chosen])
        counts[chosen] = np.where(self._keys[at] == keys[chosen], self._counts[at], 0)
        return counts

    def own_words(self) -> tuple[Array, Array]:
        """Return `GramTable.own`, and the number of each item's own words."""
        (own, sizes), (alone, left) = self._shared_by_fewer(self._many), self._shared_by_fewer(2)
        chosen = (left >= _QUESTION) & (sizes - left < PASSAGE)
        np.copyto(own, alone, where=np.repeat(chosen, self._grams.sizes))
        return own, np.where(chosen, left, sizes)

    def _shared_by_fewer(self, items: int) -> tuple[Array, Array]:
        grams = self._grams
        own, sizes = (
            np.full(len(grams.values), _ALL, np.uint8),
            np.where(grams.sizes, grams.sizes + GRAM - 1, 0),
        )
        for span, batch, rows in _batches(grams.bounds) if (self._counts >= items).any() else ():
            starts = np.arange(len(rows)) + (GRAM - 1) * rows
            counted = np.ones(len(rows) + (GRAM - 1) * (batch.stop - batch.start), bool)
            shared = starts[self.items_with(grams.values[span]) >= items]
            counted[ranges(shared, np.full(len(shared), GRAM))] = False
            own[span] = sum(counted[starts + word].astype(np.uint8) << word for word in range(GRAM))
            firsts = bounds_of(np.diff(grams.bounds[batch.start : batch.stop + 1]) + GRAM - 1)[:-1]
            sizes[batch] -= np.add.reduceat(~counted, firsts, dtype=np.int64)
        return own, sizes


def build_table(
    grams: Ragged, boilerplate: Boilerplate, own: Array, sizes: Array, listed: Array
) -> GramTable:
    """Index the `listed` items of one benchmark."""
    needed = np.maximum(sizes // 2 + 1, np.minimum(sizes, GRAM))
    chosen = (own != 0) & np.repeat(listed, grams.sizes)
    # Of an item without own words every 8-gram is needed, so the rarest is enough to lead to it.
    for item in np.flatnonzero(listed & (sizes == 0) & (grams.sizes > 0)).tolist():
        start, stop = grams.bounds[item : item + 2]
        own[start], own[start + 1 : stop] = _ALL, _LAST
        sizes[item] = needed[item] = stop - start + GRAM - 1
        chosen[start + boilerplate.items_with(grams.row(item)).argmin()] = True
    return GramTable(grams, own, sizes, needed, _entries(grams, chosen))


def joined(tables: Sequence[GramTable]) -> GramTable:
    """Make one table of several, with their items numbered through."""
    if len(tables) == 1:
        return tables[0]
    firsts = bounds_of([len(each.sizes) for each in tables]).astype(np.uint64)
    for each, first in zip(tables, firsts, strict=False):
        each.entries[:] += first
    grams = Ragged(
        np.concatenate([each.grams.values for each in tables]),
        bounds_of(np.concatenate([each.grams.sizes for each in tables])),
    )
    own, sizes, needed, entries = (
        np.concatenate(arrays) for arrays in zip(*(t[1:] for t in tables), strict=True)
    )
    entries.sort()
    return GramTable(grams, own, sizes, needed, entries)


def _entries(grams: Ragged, chosen: Array) -> Array:
    """Return `GramTable.entries` for the chosen 8-grams. One that an item repeats is listed once."""
    entries, filled = np.empty(np.count_nonzero(chosen), np.uint64), 0
    for span, batch, rows in _batches(grams.bounds):
        new = ((grams.values[span] & ~ITEM_MASK) | (rows + batch.start).view(np.uint64))[chosen[span]]
        new.sort()
        new = np.concatenate([new[:1], new[1:][new[1:] != new[:-1]]])
        entries[filled : filled + len(new)] = new
        filled += len(new)
    entries[:filled].sort()
    return entries[:filled]


def _batches(bounds: Array) -> Iterator[tuple[slice, slice, Array]]:
    """Yield a range of 8-grams, the range of their items, and each 8-gram's item within that range."""
    cuts = np.searchsorted(bounds, np.arange(0, bounds[-1], _BATCH_GRAMS))
    for first, last in itertools.pairwise(sorted({*cuts.tolist(), len(bounds) - 1})):
        rows = np.repeat(np.arange(last - first), np.diff(bounds[first : last + 1]))
        yield slice(bounds[first], bounds[last]), slice(first, last), rows


_FILTER_BITS = 12
"""Per 8-gram. About 1% of other 8-grams then pass."""
_SIFTED = 256
_LEAVING = np.uint64(pow(int(STEP), GRAM, 1 << 64))
_ONE, _HALF, _BIT = np.uint64(1), np.uint64(32), np.uint64(63)


class Search:
    """Measures how much of the items documents cover. A Bloom filter keeps nearly all 8-grams away from the table."""

    def __init__(self, table: GramTable) -> None:
        self._table = table
        self._filter = np.zeros(len(table.grams.values) * _FILTER_BITS // 64 + 1, np.uint64)
        _fill(self._filter, table.grams.values)
        bits = max(1, len(table.entries).bit_length() - 5)
        self._shift = np.uint64(64 - bits)
        edges = np.arange(1 << bits, dtype=np.uint64) << self._shift
        self._buckets = np.append(np.searchsorted(table.entries, edges), len(table.entries)).astype(np.int32)

    def __call__(self, words: Ragged) -> tuple[Array, Array, Array]:
        """Return each document's best item or -1, that item's covered words, and a mask of the items found."""
        table, count = self._table, len(words.bounds) - 1
        result = np.full(count, -1, np.int64), np.zeros(count, np.int64), np.zeros(len(table.sizes), bool)
        passed, bounds = np.empty(len(words.values), np.uint64), np.zeros(len(words.bounds), np.int64)
        _sift(words.values, words.bounds, self._filter, passed, bounds)
        seen = np.empty(4 * int(np.diff(bounds).max(initial=1)), np.uint64)
        visitors = np.zeros(len(table.sizes), np.int32)
        _search(
            *(passed, bounds, seen, visitors, self._buckets, self._shift, table.entries),
            *(*table.grams, table.own, table.sizes, table.needed, *result),
        )
        return result


@inline
def _place(gram: Any, size: Any) -> Any:
    return ((gram >> _HALF) * np.uint64(size)) >> _HALF


@inline
def _bits(gram: Any) -> Any:
    """Choose four bits of one word of the filter, so that a test reads one cache line."""
    return (
        _ONE << ((gram >> np.uint64(8)) & _BIT)
        | _ONE << ((gram >> np.uint64(14)) & _BIT)
        | _ONE << ((gram >> np.uint64(20)) & _BIT)
        | _ONE << ((gram >> np.uint64(26)) & _BIT)
    )


@kernel
def _fill(bloom: Array, grams: Array) -> None:
    for at in range(len(grams)):
        bloom[_place(grams[at], len(bloom))] |= _bits(grams[at])


@kernel
def _sift(words: Array, offsets: Array, bloom: Array, passed: Array, bounds: Array) -> None:
    """List the 8-grams of each document that pass the filter."""
    count: Any = np.uint64(0)
    grams, cells = np.empty(_SIFTED, np.uint64), np.empty(_SIFTED, np.uint64)
    for row in range(len(offsets) - 1):
        start, end = offsets[row], offsets[row + 1]
        gram: Any = np.uint64(0)
        for at in range(start, min(start + GRAM - 1, end)):
            gram = gram * STEP + (words[at] & WORD_MASK)
        leaving: Any = np.uint64(0)
        for first in range(start + GRAM - 1, end, _SIFTED):
            size = min(_SIFTED, end - first)
            for at in range(size):
                gram = gram * STEP + ((words[np.uint64(first + at)] & WORD_MASK) - leaving * _LEAVING)
                grams[at], leaving = gram, words[np.uint64(first + at - GRAM + 1)] & WORD_MASK
            for at in range(size):  # in a loop of their own, many cache misses overlap
                cells[at] = bloom[_place(grams[at], len(bloom))]
            for at in range(size):
                cells[at] = _bits(grams[at]) & ~cells[at]
            for at in range(size):
                if cells[at] == 0:
                    passed[count] = grams[at]
                    count += _ONE
        bounds[row + 1] = count


@inline
def _slot(seen: Any, size: Any, gram: Any) -> Any:
    """Find a gram in a hash set, or the empty slot for it."""
    slot = np.int64(_place(gram, size))
    while seen[slot] != 0 and seen[slot] != gram:
        slot = slot + 1 if slot + 1 < size else np.int64(0)
    return slot


@kernel
def _search(
    passed: Array,
    bounds: Array,
    seen: Array,
    visitors: Array,
    buckets: Array,
    shift: Any,
    entries: Array,
    grams: Array,
    gram_bounds: Array,
    own: Array,
    sizes: Array,
    needed: Array,
    best_items: Array,
    best_covered: Array,
    found: Array,
) -> None:
    for row in range(len(bounds) - 1):
        start, distinct = bounds[row], bounds[row]
        size = 4 * (bounds[row + 1] - start)
        for slot in range(size):
            seen[slot] = 0
        for at in range(start, bounds[row + 1]):
            slot = _slot(seen, size, passed[at])
            if seen[slot] == 0:
                seen[slot] = passed[distinct] = passed[at]
                distinct += 1
        best, most, among = -1, 0, 1  # a share of `most` in `among` words is to be beaten
        for at in range(start, distinct):
            key = passed[at] & ~ITEM_MASK
            low, end = np.int64(buckets[key >> shift]), np.int64(buckets[(key >> shift) + _ONE])
            high = end
            while low < high:
                middle = (low + high) >> 1
                low, high = (middle + 1, high) if entries[middle] < key else (low, middle)
            for entry in range(low, end):
                if entries[entry] & ~ITEM_MASK != key:
                    break
                item: Any = np.int64(entries[entry] & ITEM_MASK)
                if visitors[item] == row + 1:
                    continue
                visitors[item] = row + 1
                covered, last = 0, -GRAM
                for position in range(gram_bounds[item], gram_bounds[item + 1]):
                    if seen[_slot(seen, size, grams[position])]:
                        covered += BITS[own[position] >> max(0, GRAM - (position - last))]
                        last = position
                if covered < needed[item]:
                    continue
                found[item] = True
                lead = covered * among - most * sizes[item]
                if lead > 0 or (lead == 0 and item < best):
                    best, most, among = item, covered, sizes[item]
        if best >= 0:
            best_items[row], best_covered[row] = best, most
