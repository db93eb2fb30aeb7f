"""Gives the labels and probabilities of fastText's `predict`, for texts whose line breaks count as spaces.

A text's vector is the mean of rows of a matrix: for each word its own, those of its character n-grams, and those of
the word n-grams that it ends. The first two depend on the word alone, so each thread caches their sum.
"""

import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from llvmlite import ir
from numba import void
from numba.extending import intrinsic

from prep.cleaning.annotation.fasttext_file import (
    HIERARCHICAL,
    LABEL_PREFIX,
    NOT_FINITE,
    SOFTMAX,
    FastTextFile,
    Features,
)
from prep.cleaning.counting.tags import EACH_BYTE, U, combine, entry_point, load, lowest_bit, routine, signed
from prep.core.arrays import Array, text_bytes
from prep.core.compiled import inline, prefetch
from prep.core.errors import InputError
from prep.core.untrusted import printable

CACHE_BYTES, _MOST_SLOTS = 64 << 20, 1 << 18
_LANES = 16
_AHEAD = 64
"""Words whose cache entries are fetched at once, which hides the wait for memory."""
_ONE = np.float32(1)
_SPACES = np.uint64(sum(1 << byte for byte in b" \n\r\t\v\f\0"))
_END_OF_LINE = np.frombuffer(b"</s>", np.uint8)
_LABEL_PREFIX = np.frombuffer(LABEL_PREFIX.encode(), np.uint8)
_FNV_START, _FNV_PRIME, _NGRAM_PRIME = np.uint64(2166136261), np.uint64(16777619), np.uint64(116049371)
_LOW = np.uint64(0xFFFFFFFF)
_OPEN, _CLOSE = b"<>"
_FLOOR = 1e-5
"""fastText adds this to a probability before it takes the logarithm."""
_SKIPPED = -1


class _Vocabulary(NamedTuple):
    """A hash table of the model's words and labels. A key is a 64-bit hash, and 0 in a free slot."""

    keys: Array
    entries: Array


class _Model(NamedTuple):
    features: Features
    inputs: Array
    vocabulary: _Vocabulary


class _Scratch(NamedTuple):
    slots: Array
    """For each cached word, its key, and then its count of rows above fastText's hash, or `_SKIPPED` for a label."""
    sums: Array
    words: Array
    """The start, the end, the key and the slot of the next words."""
    ngrams: Array
    """The hashes of the last word, the last two words, and so on."""
    word_buckets: Array
    char_buckets: Array
    hidden: Array
    logits: Array
    probabilities: Array


class FastText:
    def __init__(self, file: FastTextFile) -> None:
        self.labels: Sequence[str] = file.labels
        self.is_regression, self._name = False, file.name
        slots = 2 << len(file.spans).bit_length()
        vocabulary = _Vocabulary(np.zeros(slots, np.uint64), np.full(slots, -1, np.int32))
        _index(file.data, file.spans, vocabulary)
        self._model = _Model(file.features, file.inputs.reshape(-1), vocabulary)
        children = _tree(file.label_counts if file.loss == HIERARCHICAL else [])
        self._head = file.outputs.reshape(-1), file.loss, children
        self._width, self._threads = file.inputs.shape[1], threading.local()

    def predict(self, texts: pa.LargeStringArray, label: int | None) -> tuple[Array, Array]:
        """Return for each text the best label, or else this one, and its probability."""
        if not hasattr(self._threads, "scratch"):
            self._threads.scratch = self._scratch()
        labels, scores = np.full(len(texts), -1 if label is None else label), np.empty(len(texts), np.float32)
        data, bounds = text_bytes(texts)
        _predict(data, bounds, self._model, *self._head, self._threads.scratch, labels, scores)
        if np.isnan(scores).any():  # seen only now, since a large input matrix is not read whole
            raise InputError(printable(f"{self._name} cannot be used: {NOT_FINITE}."))
        return labels, scores

    def _scratch(self) -> _Scratch:
        slots = min(_MOST_SLOTS, 1 << (CACHE_BYTES // (4 * self._width)).bit_length() >> 1 or 1)
        size, ngrams = slots * self._width, self._model.features.word_ngrams
        sums = np.zeros(size + _LANES, np.float32)
        start = -sums.ctypes.data % 64 // 4  # so that a sum lies in as few cache lines as it can
        return _Scratch(
            np.zeros(2 * slots, np.int64),
            sums[start : start + size],
            np.empty((_AHEAD, 4), np.int64),
            np.empty(ngrams, np.uint64),
            np.empty(_AHEAD * ngrams, np.int64),
            np.empty(4 * _AHEAD, np.int64),
            np.empty(self._width, np.float32),
            np.empty(len(self.labels), np.float32),
            np.empty(2 * len(self.labels)),
        )


def _tree(counts: list[int]) -> Array:
    """Return the two children of each inner node of the Huffman tree. The labels come most frequent first."""
    labels, children = len(counts), []
    counts, leaf, node = counts + [1 << 80] * labels, labels - 1, labels
    for inner in range(labels, 2 * labels - 1):
        for _ in range(2):
            if leaf >= 0 and counts[leaf] < counts[node]:
                children.append(leaf)
                leaf -= 1
            else:
                children.append(node)
                node += 1
        counts[inner] = counts[children[-1]] + counts[children[-2]]
    return np.array(children, np.int64).reshape(-1, 2)


@intrinsic  # type: ignore[untyped-decorator]
def _add_lanes(context: Any, target: Any, to: Any, source: Any, at: Any, factor: Any) -> Any:
    """Add a multiple of `_LANES` floats at once, from any address. numba vectorises no loop this short."""

    def generate(machine: Any, builder: Any, signature: Any, given: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), _LANES)
        sums, terms = (
            builder.bitcast(
                builder.gep(
                    machine.make_array(signature.args[n])(machine, builder, given[n]).data, [given[n + 1]]
                ),
                vector.as_pointer(),
            )
            for n in (0, 2)
        )
        factors = vector(None)
        for lane in range(_LANES):
            factors = builder.insert_element(factors, given[4], ir.IntType(32)(lane))
        product = builder.fmul(builder.load(terms, align=1), factors)
        builder.store(builder.fadd(builder.load(sums, align=1), product), sums, align=1)

    return void(target, to, source, at, factor), generate


@inline
def _add(target: Array, to: int, source: Array, at: int, width: int, factor: Any) -> None:
    done = 0
    while done + _LANES <= width:
        _add_lanes(target, to + done, source, at + done, factor)
        done += _LANES
    while done < width:
        target[U(to + done)] += source[U(at + done)] * factor
        done += 1


@routine
def _add_buckets(
    target: Array, to: int, buckets: Array, features: Features, inputs: Array, width: int
) -> int:
    """Add the rows of those buckets that were not pruned, and return how many those are."""
    count = len(buckets)
    if features.is_pruned:
        count = 0
        for each in range(len(buckets)):
            buckets[U(count)] = bucket = buckets[each]
            count += features.is_kept[U(bucket >> 3)] >> (bucket & 7) & 1
    for each in range(count):
        row = signed(features.pruned_rows[U(buckets[each])]) if features.is_pruned else buckets[each]
        buckets[each] = (features.words + row) * width
        for column in range(0, width, _LANES):
            prefetch(inputs, buckets[each] + column)
        prefetch(inputs, buckets[each] + width - 1)
    for each in range(count):
        _add(target, to, inputs, buckets[each], width, _ONE)
    return count


@routine
def _fnv(state: Any, byte: Any) -> Any:
    """Take one step of fastText's hash, which treats bytes as signed. Only the low 32 bits count."""
    return (state ^ U(signed(np.int8(byte)))) * _FNV_PRIME


@routine
def _is_space(byte: Any) -> Any:
    return byte <= 32 and _SPACES >> U(byte) & U(1) != 0


@routine
def _word_end(data: Array, at: int, end: int) -> int:
    while at + 8 <= end:
        eight = load(data, at)
        low = (
            (eight - EACH_BYTE * U(33)) & ~eight & EACH_BYTE * U(0x80)
        )  # its first bit is at a byte below 33
        if low:
            at += lowest_bit(low) >> 3
            break
        at += 8
    while at < end and not _is_space(data[U(at)]):
        at += 1
    return at


@routine
def _key(data: Array, at: int, end: int) -> Any:
    """Hash a word to 64 bits, which are never 0."""
    key = last = U(0)
    while end - at >= 8:
        key, at = combine(key, load(data, at)), at + 8
    if at + 8 <= len(data):
        last = load(data, at) & (U(1) << U(8 * (end - at))) - U(1)
    else:
        for each in range(end - at):
            last |= U(data[at + each]) << U(8 * each)
    return combine(key, last) | U(1)


@routine
def _slot_of(keys: Array, key: Any) -> Any:
    mask = U(len(keys) - 1)
    slot = key >> U(32) & mask
    while keys[slot] != 0 and keys[slot] != key:
        slot = (slot + U(1)) & mask
    return slot


@entry_point
def _index(data: Array, spans: Array, vocabulary: _Vocabulary) -> None:
    for entry in range(len(spans)):
        key = _key(data, spans[entry, 0], spans[entry, 1])
        slot = _slot_of(vocabulary.keys, key)
        vocabulary.keys[slot], vocabulary.entries[slot] = key, entry


@routine
def _cache_word(word: Array, key: Any, slot: int, model: _Model, scratch: _Scratch) -> None:
    """Sum the rows of a word and of its character n-grams."""
    (features, inputs, vocabulary), sums, buckets = model, scratch.sums, scratch.char_buckets
    width, end, found = len(scratch.hidden), len(word), _slot_of(vocabulary.keys, key)
    entry, to, hashed, same = signed(vocabulary.entries[found]), slot * width, _FNV_START, 0
    for each in range(end):
        hashed = _fnv(hashed, word[each])
        same += each < len(_LABEL_PREFIX) and word[each] == _LABEL_PREFIX[each]
    scratch.slots[2 * slot], scratch.slots[2 * slot + 1] = signed(key), _SKIPPED
    if entry >= features.words or (entry < 0 and same == len(_LABEL_PREFIX)):
        return
    for each in range(width):
        sums[U(to + each)] = inputs[U(entry * width + each)] if entry >= 0 else 0
    rows, waiting, longest = int(entry >= 0), 0, features.max_chars * (key != _key(_END_OF_LINE, 0, 4))
    for first in range(-1, end if longest > 0 else -1):  # the word stands between < and >
        if first >= 0 and word[U(first)] & 0xC0 == 0x80:
            continue
        ngram, at, chars = _FNV_START, first, 0
        while at <= end and chars < longest:
            ngram = _fnv(ngram, _OPEN if at < 0 else _CLOSE if at == end else word[U(at)])
            at, chars = at + 1, chars + 1
            while at < end and word[U(at)] & 0xC0 == 0x80:
                ngram, at = _fnv(ngram, word[U(at)]), at + 1
            if chars >= features.min_chars and at > 0:
                buckets[U(waiting)], waiting = (ngram & _LOW) % (U(features.buckets) & _LOW), waiting + 1
                if waiting == len(buckets):
                    rows, waiting = rows + _add_buckets(sums, to, buckets, features, inputs, width), 0
    rows += _add_buckets(sums, to, buckets[:waiting], features, inputs, width)
    scratch.slots[2 * slot + 1] = rows << 32 | signed(hashed & _LOW)


@routine
def _add_words(data: Array, count: int, before: int, model: _Model, scratch: _Scratch) -> tuple[int, int]:
    """Add the rows of the first `count` of `scratch.words`. Return how many rows and words that were."""
    slots, sums, words, ngrams, buckets, _, hidden, _, _ = scratch
    width, rows, taken, waiting = len(hidden), 0, 0, 0
    for each in range(count):
        slot = words[each, 3]
        if slots[U(2 * slot)] != words[each, 2]:
            _cache_word(data[words[each, 0] : words[each, 1]], U(words[each, 2]), slot, model, scratch)
        about = slots[U(2 * slot + 1)]
        if about != _SKIPPED:
            _add(hidden, 0, sums, slot * width, width, _ONE)
            hashed = U(signed(np.int32(about)))
            for longer in range(min(before + taken, len(ngrams) - 1), 0, -1):
                ngrams[longer] = ngrams[longer - 1] * _NGRAM_PRIME + hashed
                buckets[U(waiting)], waiting = ngrams[longer] % U(model.features.buckets), waiting + 1
            ngrams[0], rows, taken = hashed, rows + (about >> 32), taken + 1
    return rows + _add_buckets(hidden, 0, buckets[:waiting], model.features, model.inputs, width), taken


@routine
def _mean_row(data: Array, at: int, end: int, model: _Model, scratch: _Scratch) -> None:
    slots, sums, words, hidden = scratch.slots, scratch.sums, scratch.words, scratch.hidden
    last_key, mask, rows, taken = _key(_END_OF_LINE, 0, 4), U(len(slots) // 2 - 1), 0, 0
    for each in range(len(hidden)):
        hidden[each] = 0
    while at <= end:
        count, source = 0, data
        while at < end and count < len(words):
            stop = _word_end(data, at, end)
            if stop > at:
                key = _key(data, at, stop)
                if key == last_key:  # fastText also stops where a text spells it
                    at = end
                    break
                slot = signed(key >> U(40) & mask)
                prefetch(slots, 2 * slot)
                prefetch(sums, slot * len(hidden))
                words[count, 0], words[count, 1], words[count, 2], words[count, 3] = (
                    at,
                    stop,
                    signed(key),
                    slot,
                )
                count += 1
            at = min(stop + 1, end)
        if not count:
            words[0, 0], words[0, 1], words[0, 2], words[0, 3] = (
                0,
                4,
                signed(last_key),
                last_key >> U(40) & mask,
            )
            count, source, at = 1, _END_OF_LINE, end + 1
        more_rows, more_words = _add_words(source, count, taken, model, scratch)
        rows, taken = rows + more_rows, taken + more_words
    for each in range(len(hidden)):
        hidden[each] /= max(1, rows)


@routine
def _probabilities(logits: Array, loss: int, children: Array, found: Array) -> None:
    labels = len(logits)
    if loss == HIERARCHICAL:
        found[2 * labels - 2] = 1
        for inner in range(labels - 2, -1, -1):
            right = 1 / (1 + math.exp(-np.float64(logits[inner])))
            found[children[inner, 0]] = found[labels + inner] * (1 - right + _FLOOR)
            found[children[inner, 1]] = found[labels + inner] * (right + _FLOOR)
    elif loss == SOFTMAX:
        highest, total = logits[0], 0.0
        for each in range(labels):
            highest = max(highest, logits[each])
        for each in range(labels):
            found[each] = math.exp(np.float64(logits[each] - highest))
            total += found[each]
        for each in range(labels):
            found[each] = found[each] / total + _FLOOR
    else:  # fastText looks the sigmoid up in a table of steps of 1/32
        for each in range(labels):
            step = np.floor((logits[each] + np.float32(8)) * np.float32(32)) / 32 - 8
            found[each] = (logits[each] > 0 if abs(logits[each]) > 8 else 1 / (1 + math.exp(-step))) + _FLOOR


@entry_point
def _predict(
    data: Array,
    bounds: Array,
    model: _Model,
    outputs: Array,
    loss: int,
    children: Array,
    scratch: _Scratch,
    labels: Array,
    scores: Array,
) -> None:
    logits, found = scratch.logits, scratch.probabilities
    for row in range(len(labels)):
        _mean_row(data, bounds[row], bounds[row + 1], model, scratch)
        for each in range(len(logits)):
            logits[each] = 0
        for each in range(len(scratch.hidden)):
            _add(logits, 0, outputs, each * len(logits), len(logits), scratch.hidden[each])
        _probabilities(logits, loss, children, found)
        if labels[row] < 0:
            labels[row] = 0
            for each in range(len(logits)):
                if found[each] >= found[labels[row]]:  # as in fastText, the last of equals wins
                    labels[row] = each
        scores[row] = found[labels[row]]
