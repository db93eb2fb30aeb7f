"""What is stored of each document to find its duplicates: a hash, and a MinHash signature of its word 5-grams."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from prep.cleaning.words import STEP, WORD_BITS, mixed
from prep.core.arrays import Array, Ragged
from prep.core.compiled import inline, kernel

GRAM, HASHES = 5, 128
_OPERATOR_BITS, _OPERATORS = np.uint64(16), np.uint64(0xFFFF)
_SEEDS = mixed(np.arange(1, 2 * HASHES + 1, dtype=np.uint64) * STEP)
_FACTORS, _TERMS = _SEEDS[:HASHES].astype(np.uint32) | np.uint32(1), _SEEDS[HASHES:].astype(np.uint32)


class Bands(NamedTuple):
    number: int
    hashes: int
    """In each band."""

    def recall(self, similarity: float) -> float:
        """Return the probability that two documents of this Jaccard similarity share a band."""
        return 1 - (1 - min(similarity, 1) ** self.hashes) ** self.number

    def keys(self, signatures: Array) -> Array:
        """Hash each band of each signature to a uint64."""
        used = signatures[:, : self.number * self.hashes].reshape(len(signatures), *self)
        return np.asarray(mixed(used @ (_SEEDS[: self.hashes] | np.uint64(1))))


def bands_for(threshold: float) -> Bands:
    """Choose the fewest bands that catch 90% of the pairs at the threshold, and 99.9% of those 0.1 above it."""
    options = [Bands(HASHES // hashes, hashes) for hashes in range(32, 0, -1)]
    enough = (b for b in options if b.recall(threshold) >= 0.9 and b.recall(threshold + 0.1) >= 0.999)
    return next(enough, options[-1])


def signatures(words: Ragged) -> Array:
    """Return a row of uint32 for each document. One with fewer than five words has the largest value throughout."""
    found = np.full((len(words.bounds) - 1, HASHES), 0xFFFFFFFF, np.uint32)
    _lower_signatures(words.values, words.bounds, _FACTORS, _TERMS, found)
    return found


@inline
def _whole_gram(words: Any, at: Any) -> Any:
    value = words[at] * STEP
    for offset in range(1, GRAM):
        value = (value + words[at + offset]) * STEP
    return value


@inline
def _gram(words: Any, at: Any) -> Any:
    return np.uint32(_whole_gram(words, at) >> np.uint64(16))  # the highest bits that no operator changes


@kernel
def _lower_signatures(values: Array, bounds: Array, factors: Array, terms: Array, signatures: Array) -> None:
    for row in range(len(bounds) - 1):
        words, signature = values[bounds[row] : bounds[row + 1]], signatures[row]
        last = len(words) - GRAM
        # Four 5-grams at a time save loads and stores. Repeating the last one changes no minimum.
        for at in range(0, last + 1, 4):
            a, b = _gram(words, at), _gram(words, min(at + 1, last))
            c, d = _gram(words, min(at + 2, last)), _gram(words, min(at + 3, last))
            for k in range(len(signature)):
                factor, term = factors[k], terms[k]
                first = min(np.uint32(a * factor + term), np.uint32(b * factor + term))
                second = min(np.uint32(c * factor + term), np.uint32(d * factor + term))
                signature[k] = min(signature[k], min(first, second))


def gram_set(words: Array, overwrite: bool = False) -> Array:
    """Return the sorted, distinct hashes of one document's 5-grams. Only the low 16 bits depend on operators."""
    grams = (words if overwrite else words.copy())[: max(0, len(words) - GRAM + 1)]
    _hash_grams(words, grams)
    grams.sort()
    return grams[: _join_repeats(grams)]


@kernel
def _hash_grams(words: Array, grams: Array) -> None:
    for at in range(len(grams)):
        value = _whole_gram(words, at)
        grams[at] = (value << _OPERATOR_BITS) | (value >> WORD_BITS)


@kernel
def _join_repeats(grams: Array) -> int:
    """Keep one of the 5-grams that differ only in their operators, with the sum of those. Return how many are left."""
    count = min(1, len(grams))
    for at in range(1, len(grams)):
        last, gram = grams[count - 1], grams[at]
        if last ^ gram <= _OPERATORS:
            grams[count - 1] = (last & ~_OPERATORS) | ((last + gram) & _OPERATORS)
        else:
            grams[count] = gram
            count += 1
    return count


@kernel
def jaccard(first: Array, second: Array) -> tuple[float, bool]:
    """Return the similarity of two sets of 5-grams, and whether the shared ones have the same operators too."""
    ours = theirs = shared = equal = 0
    while ours < len(first) and theirs < len(second):
        a, b = first[ours] >> _OPERATOR_BITS, second[theirs] >> _OPERATOR_BITS
        shared += a == b
        equal += first[ours] == second[theirs]
        ours += a <= b
        theirs += b <= a
    return shared / max(1, len(first) + len(second) - shared), equal == shared


class Keys(NamedTuple):
    """A row for each document."""

    hashes: Array
    """Two uint64 that are equal for copies, or zeros for a document that is not compared."""
    bands: Array
    """A uint64 for each band, or zeros for a document without a 5-gram."""
    sketches: Array
    """A byte of each hash of the signature, for a quick estimate of similarity."""


@dataclass(frozen=True)
class Method:
    threshold: float
    bands: Bands | None
    """None for exact duplicates."""

    @property
    def reason(self) -> str:
        return "near_duplicate" if self.bands else "exact_duplicate"

    def no_keys(self, rows: int) -> Keys:
        bands, hashes = (self.bands.number, HASHES) if self.bands else (0, 0)
        return Keys(
            np.zeros((rows, 2), np.uint64),
            np.zeros((rows, bands), np.uint64),
            np.zeros((rows, hashes), np.uint8),
        )

    def keys(self, texts: Ragged, words: Ragged | None, groups: Array | None = None) -> Keys:
        """Hash documents. Near duplicates are judged by `words`, but a text of under five words by its bytes.

        `groups` has a uint64 for each document. Documents of different groups are never duplicates.
        """
        keys = self.no_keys(len(texts.sizes))
        contents = _rows(texts)
        if self.bands:
            assert words is not None
            has_grams, found = words.sizes >= GRAM, signatures(words)
            keys.bands[has_grams] = self.bands.keys(found[has_grams])
            keys.sketches[:] = found >> np.uint32(4)  # the high bits of a minimum are mostly zero
            choices = zip(has_grams.tolist(), _rows(words), contents, strict=True)
            contents = [own if has else text for has, own, text in choices]
        hashes = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, contents)), "<u8").reshape(-1, 2)
        if groups is not None:
            hashes = hashes ^ groups[:, None]
            keys.bands[:] ^= groups[:, None] * (keys.bands != 0)
        keys.hashes[:] = hashes * (texts.sizes > 0)[:, None]
        return keys


def first_copies(hashes: Array) -> Array:
    """Return for each row the index of the first row with the same hashes. Rows of zeros stand alone."""
    order = np.lexsort(hashes.T)
    ordered = hashes[order]
    starts = np.asarray(~ordered.any(axis=1))
    starts[:1] = True
    starts[1:] |= (ordered[1:] != ordered[:-1]).any(axis=1)
    first = np.empty(len(order), np.int64)
    first[order] = order[starts][np.cumsum(starts) - 1]
    return first


def _rows(ragged: Ragged) -> list[memoryview]:
    data = ragged.values.data
    return [data[start:stop] for start, stop in itertools.pairwise(ragged.bounds.tolist())]
