"""Learns the merges of byte-level BPE, as `tokenizers` does, in time linear in the bytes of the distinct words.

The libraries go through a whole word for each merge in it. That is slow in Chinese or Thai, where a word is a phrase.
Here a merge touches only the places where its pair occurs.
"""

import heapq
from collections.abc import Iterable
from typing import Any

import numpy as np

from prep.core.arrays import Array, Ragged, bounds_of
from prep.core.compiled import inline, kernel, prefetch
from prep.tokenizers.compiled.memory import PADDING, ScratchArrays, copy, get, load, spans_of
from prep.tokenizers.compiled.scanning import Splitter
from prep.tokenizers.compiled.steps import BYTE_LEVEL_WORDS, SplitStep
from prep.tokenizers.tokenizer import byte_level_name

_NAMES = byte_level_name(bytes(range(256)))
_BYTE_IDS = np.array([sorted(_NAMES).index(name) for name in _NAMES])
"""Of equally frequent pairs the one with the lowest ids is merged, and `tokenizers` numbers bytes by their names."""
_END = 256
"""The token between two words. Those of the merges follow it."""
_MIX = np.uint64(0x9E3779B97F4A7C15)
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_AHEAD = 16


def learn_merges(batches: Iterable[list[bytes]], count: int, regex: str | None) -> list[tuple[str, str]]:
    """Return up to `count` merges, by their byte-level names, for texts that `regex`, or GPT-2's, cuts into words."""
    words, counts = _count_words(batches, regex or BYTE_LEVEL_WORDS)
    size = len(words.values) + len(counts) + 1
    # A merge gives each of its places two new pairs, so there are fewer than three pairs for each cell.
    cells = np.empty(size, np.int32 if size < 1 << 29 else np.int64)
    weights = np.zeros(int((words.sizes + 1)[counts > 1].sum()) + 1, np.int64)
    _lay_out(*words, counts, _BYTE_IDS, cells, weights)
    del words, counts
    names, merges = [*sorted(_NAMES), ""], []
    for left, right in _merge(cells, weights, np.empty(3 * size, cells.dtype), count).tolist():
        merges.append((names[left], names[right]))
        names.append(names[left] + names[right])
    return merges


def _count_words(batches: Iterable[list[bytes]], regex: str) -> tuple[Ragged, Array]:
    """Return the distinct words, and how often each occurs."""
    splitter, scratch, known = Splitter(SplitStep(regex)), ScratchArrays(), 0
    letters, table = np.zeros(0, np.uint8), np.zeros(0, np.int64)
    bounds, counts = np.zeros(1, np.int64), np.zeros(0, np.int64)
    for texts in batches:
        spans = spans_of(np.frombuffer(b"".join(texts), np.uint8), bounds_of([*map(len, texts)]))
        starts, ends, _ = splitter.parts(spans, scratch)
        most = known + len(starts)
        letters = _with_room(letters, int(bounds[known]) + spans.size + PADDING)
        bounds, counts = _with_room(bounds, most + 1), _with_room(counts, most)
        if 3 * most > 2 * len(table):
            table = np.zeros(2 << most.bit_length(), np.int64)
            # The known words are entered again, each onto itself, and counted no further.
            _count(letters, bounds[:known], bounds[1:], table, letters, bounds, counts, 0, 0)
        known = _count(spans.text.data, starts, ends, table, letters, bounds, counts, known, 1)
    return Ragged(letters[: bounds[known]], bounds[: known + 1]), counts[:known]


def _with_room(array: Array, size: int) -> Array:
    if len(array) >= size:
        return array
    larger = np.zeros(2 * size, array.dtype)
    larger[: len(array)] = array
    return larger


@kernel
def _count(
    data: Array,
    starts: Array,
    ends: Array,
    table: Array,
    letters: Array,
    bounds: Array,
    counts: Array,
    known: int,
    step: int,
) -> int:
    """Add `step` to each word's count, and return how many are known. A slot has a hash above a word's number."""
    mask = len(table) - 1
    for word in range(len(starts)):
        start = get(starts, word)
        size = get(ends, word) - start
        mixed: Any = np.uint64(size)
        for offset in range(0, size, 8):
            mixed = (mixed ^ load(data, start + offset) & load(_MASKS, min(8, size - offset))) * _MIX
            mixed ^= mixed >> np.uint64(32)
        tag, slot = np.int64(mixed >> np.uint64(41)) | 1, np.int64(mixed * _MIX >> np.uint64(24)) & mask
        number = known
        while get(table, slot) and number == known:
            if get(table, slot) >> 40 == tag:
                other = get(table, slot) & (1 << 40) - 1
                at = get(bounds, other)
                different: Any = np.uint64(get(bounds, other + 1) - at != size)
                for offset in range(0, 0 if different else size, 8):
                    unequal = load(data, start + offset) ^ load(letters, at + offset)
                    different |= unequal & load(_MASKS, min(8, size - offset))
                number = known if different else other
            slot = slot + 1 & mask
        if number == known:
            table[slot] = tag << 40 | number
            known += 1
            if step:
                copy(letters, get(bounds, number), data, start, size)
                bounds[known] = get(bounds, number) + size
        counts[number] += step
    return known


@kernel
def _lay_out(letters: Array, bounds: Array, counts: Array, ids: Array, cells: Array, weights: Array) -> None:
    """Give each byte a cell with the pair that begins there. Repeated words come first: only they need weights."""
    repeated, single = 0, len(weights) - 1
    for word in range(len(counts)):
        at, size = repeated if counts[word] > 1 else single, bounds[word + 1] - bounds[word]
        if counts[word] > 1:
            for cell in range(at + 1, at + size + 1):
                weights[cell] = counts[word]
            repeated += size + 1
        else:
            single += size + 1
        token = _END
        for offset in range(size):
            following = ids[letters[bounds[word] + offset]]
            cells[at + offset], token = token * (_END + 1) + following, following
        cells[at + size] = token * (_END + 1) + _END
    cells[-1] = _END * (_END + 1) + _END


@inline
def _weight(weights: Any, place: Any) -> Any:
    return get(weights, place) if place < len(weights) else 1


@inline
def _before(cells: Any, place: Any) -> Any:
    """Return where the previous token begins."""
    return place + min(get(cells, place - 1), -1)


_LEFT, _RIGHT, _COUNT, _STOP = range(4)
"""The columns of the table of pairs. A pair's places lie between the `_STOP` of the row above and its own."""
_BYTE_PAIRS = (_END + 1) ** 2


@kernel
def _merge(cells: Array, weights: Array, places: Array, count: int) -> Array:
    """Return the two tokens of each merge.

    A token's first cell holds the pair that begins with it, and the last cell of a longer one minus its length.
    Only the merge that makes a token makes pairs with it, so a pair's places are listed once, in ascending order.
    """
    pairs = np.empty((2 * _BYTE_PAIRS, 4), np.int64)
    for pair in range(_BYTE_PAIRS):
        pairs[pair, _LEFT], pairs[pair, _RIGHT] = divmod(pair, _END + 1)
    merges, lengths = np.empty((count, 2), np.int64), np.ones(_END + 1 + count, np.int64)
    # For each token, the latest pair that has it before the new token, and after it.
    ending, beginning = np.zeros(len(lengths), np.int64), np.zeros(len(lengths), np.int64)
    heap = [(0, 0, 0)]
    first, made, changes, changed = 0, _BYTE_PAIRS, len(cells), np.empty_like(cells)
    for cell in range(changes):
        changed[cell] = cell
    for number in range(count):
        _list_places(cells, weights, changed, changes, pairs, first, made, places)
        for pair in range(first, made):
            if pairs[pair, _COUNT] and pairs[pair, _LEFT] != _END and pairs[pair, _RIGHT] != _END:
                heapq.heappush(
                    heap, (-pairs[pair, _COUNT], pairs[pair, _LEFT] << 32 | pairs[pair, _RIGHT], pair)
                )
        while True:  # counts only fall, so an entry is corrected when it comes up
            noted, tokens, best = heapq.heappop(heap)
            if not noted:
                return merges[:number]
            if -noted == pairs[best, _COUNT]:
                break
            if pairs[best, _COUNT]:
                heapq.heappush(heap, (-pairs[best, _COUNT], tokens, best))
        left, right, token = pairs[best, _LEFT], pairs[best, _RIGHT], _END + 1 + number
        merges[number, 0], merges[number, 1] = left, right
        lengths[token] = length = lengths[left] + lengths[right]
        if made + 2 * token + 3 > len(pairs):
            larger = np.empty((2 * (made + token + 2), 4), np.int64)
            copy(larger, 0, pairs, 0, 4 * made)
            pairs = larger

        # Until its new pair is known, a merged place has one that only names the new token.
        first, made = made, made + 1
        pairs[first, _LEFT], pairs[first, _RIGHT] = token, _END
        start, stop = pairs[best - 1, _STOP] if best else 0, pairs[best, _STOP]
        merged = start
        for at in range(start, stop):
            prefetch(cells, get(places, min(at + _AHEAD, stop - 1)))
            place = get(places, at)
            if get(cells, place) == best:
                weight, middle = _weight(weights, place), place + lengths[left]
                pairs[get(cells, _before(cells, place)), _COUNT] -= weight
                pairs[get(cells, middle), _COUNT] -= weight
                cells[place], cells[middle], cells[place + length - 1] = first, -1, -length
                places[merged] = place
                merged += 1

        changes, changed = 0, np.empty(2 * (merged - start), cells.dtype)
        for at in range(start, merged):
            prefetch(cells, get(places, min(at + _AHEAD, merged - 1)))
            place = get(places, at)
            previous = _before(cells, place)
            other = pairs[get(cells, previous), _LEFT]
            if other != token:
                if ending[other] < first:
                    ending[other], pairs[made, _LEFT], pairs[made, _RIGHT] = made, other, token
                    made += 1
                cells[previous], changed[changes] = ending[other], previous
                changes += 1
            other = pairs[get(cells, place + length), _LEFT]
            if beginning[other] < first:
                beginning[other], pairs[made, _LEFT], pairs[made, _RIGHT] = made, token, other
                made += 1
            cells[place], changed[changes] = beginning[other], place
            changes += 1
    return merges


@kernel
def _list_places(
    cells: Array,
    weights: Array,
    changed: Array,
    changes: int,
    pairs: Array,
    first: int,
    made: int,
    places: Array,
) -> None:
    """Count the pairs from `first` on, and list their places, which are the `changed` ones."""
    for pair in range(first, made):
        pairs[pair, _COUNT] = pairs[pair, _STOP] = 0
    for at in range(changes):
        prefetch(cells, get(changed, min(at + _AHEAD, changes - 1)))
        pair = get(cells, get(changed, at))
        pairs[pair, _COUNT] += _weight(weights, get(changed, at))
        pairs[pair, _STOP] += 1
    used = pairs[first - 1, _STOP] if first else 0
    for pair in range(first, made):
        pairs[pair, _STOP], used = used, used + pairs[pair, _STOP]
    for at in range(changes):
        prefetch(cells, get(changed, min(at + _AHEAD, changes - 1)))
        pair = get(cells, get(changed, at))
        places[pairs[pair, _STOP]] = get(changed, at)
        pairs[pair, _STOP] += 1
