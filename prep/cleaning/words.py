"""Hashes the words of texts, without regard to case, accents, punctuation and spacing.

A word is a run of letters and digits, in which apostrophes are ignored. In scripts that are written without
spaces, each character is a word. The bits of `WORD_MASK` depend on the word alone, and the others also on the
operators before it.
"""

import functools
import unicodedata
from typing import Any

import numpy as np

from prep.core.arrays import Array, Ragged
from prep.core.compiled import inline, kernel

SEPARATOR, IGNORED, ALONE = 0, 1, 1 << 31
"""Entries of the character table. A letter's is its folded code point, with `ALONE` set if it is a whole word."""
WORD_BITS, WORD_MASK = np.uint64(48), np.uint64((1 << 48) - 1)
"""An operator is a separator with its code point above these bits. Sums and products never carry downwards, so
the low bits of any polynomial hash are those that it would have without operators."""
SPELLINGS = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u2014": "--", "\u00d7": "*", "\u22c5": "*", "\u00f7": "/"}
    | {"\u2264": "<=", "\u2265": ">=", "\u2260": "!="}
)
"""Other ways to write an operator or a dash."""
TABLE_SIZE = 0x20000
"""Characters beyond the table are ideographs up to `IDEOGRAPHS_END`, and then separators."""
IDEOGRAPHS_END = 0x40000
STEP, MIX = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)

_APOSTROPHES = "'\u2019\u2018\u02bc"
_ACCENTS = range(0x300, 0x370)
# Thai and Lao, Myanmar, Khmer, kana and Han.
_WITHOUT_SPACES = (0xE00, 0xF00), (0x1000, 0x10A0), (0x1780, 0x1800), (0x3040, 0x3100), (0x3400, 0xA000)


@functools.cache
def character_table() -> Array:
    """Return an entry for each code point below `TABLE_SIZE`."""
    table = np.zeros(TABLE_SIZE, np.uint64)
    for start, stop in (0, 0x3400), (0xA000, 0xAC00), (0xD7B0, 0xD800), (0xF900, TABLE_SIZE):
        table[start:stop] = [_entry(chr(point)) for point in range(start, stop)]
    for start, stop in (0x3400, 0xA000), (0xAC00, 0xD7A4):  # Han and Hangul have nothing to fold
        table[start:stop] = np.arange(start, stop)
    for start, stop in _WITHOUT_SPACES:
        table[(table >= start) & (table < stop)] |= np.uint64(ALONE)
    return table


def is_operator(character: str) -> bool:
    """Tell whether a character may be part of an operator. Round brackets count, since they group."""
    return character in "-*/%^&!()" or unicodedata.category(character) == "Sm"


def _entry(character: str) -> int:
    category = unicodedata.category(character)
    if character in _APOSTROPHES or ord(character) in _ACCENTS or category == "Cf":
        return SEPARATOR if character == "\u200b" else IGNORED
    if category[0] not in "LMN":
        folded = unicodedata.normalize("NFKC", character).translate(SPELLINGS)
        return (ord(character) & 0xFFFF) << int(WORD_BITS) if any(map(is_operator, folded)) else SEPARATOR
    base = [each for each in unicodedata.normalize("NFKD", character) if ord(each) not in _ACCENTS]
    plain = base[0] if len(base) == 1 and base[0].isalnum() else character
    return ord(folded if len(folded := plain.casefold()) == 1 else plain.lower()[0])


def mixed(values: Any) -> Any:
    """Spread each uint64's bits over all of it, one to one."""
    values = (values ^ (values >> np.uint64(32))) * MIX
    return values ^ (values >> np.uint64(29))


_mixed = inline(mixed)


_ZERO, _ONE = np.uint64(0), np.uint64(1)


def word_hashes(texts: Ragged) -> Ragged:
    """Return a uint64 for each word of each UTF-8 text."""
    # A word takes two bytes with its separator, or three if it needs none.
    hashes = np.empty(len(texts.values) // 2 + len(texts.bounds) + 1, np.uint64)
    bounds = np.zeros(len(texts.bounds), np.int64)
    _hash_words(texts.values, texts.bounds, character_table(), hashes, bounds)
    return Ragged(hashes[: bounds[-1]], bounds)


@inline
def _append(hashes: Any, count: Any, state: Any, inside: Any, entry: Any) -> tuple[Any, Any, Any]:
    """Add a letter to the word, or end the word. There is no branch, since the ends cannot be predicted."""
    letter = np.uint64(np.uint32(entry) != SEPARATOR)
    ended = inside & ~letter
    hashes[count] = state
    return count + ended, state * (STEP & (ended - _ONE)) + entry, letter


@kernel
def _hash_words(data: Array, offsets: Array, table: Array, hashes: Array, bounds: Array) -> None:
    count: Any = _ZERO
    for row in range(len(offsets) - 1):
        at: Any = np.uint64(offsets[row])
        end, first = np.uint64(offsets[row + 1]), count
        state: Any = _ZERO
        inside: Any = _ZERO
        while at < end:
            point: Any = np.uint64(data[at])
            entry: Any = np.uint64(table[point])
            at += _ONE
            # Plain ASCII is faster in a loop of its own.
            while point < 0x80 and entry != IGNORED and at < end:
                count, state, inside = _append(hashes, count, state, inside, entry)
                point = np.uint64(data[at])
                entry = np.uint64(table[point])
                at += _ONE
            if point >= 0x80:
                more = 1 + (point >= 0xE0) + (point >= 0xF0)
                point &= np.uint64(0x3F >> more)
                for _ in range(more):
                    point = (point << np.uint64(6)) | (np.uint64(data[at]) & np.uint64(0x3F))
                    at += _ONE
                if point < TABLE_SIZE:
                    entry = np.uint64(table[point])
                else:
                    entry = point | np.uint64(ALONE) if point < IDEOGRAPHS_END else np.uint64(SEPARATOR)
                if entry & np.uint64(ALONE):
                    hashes[count] = state
                    hashes[count + inside] = state * (STEP & (inside - _ONE)) + entry
                    count, state, inside = count + inside + _ONE, _ZERO, _ZERO
                    continue
            if entry != IGNORED:
                count, state, inside = _append(hashes, count, state, inside, entry)
        hashes[count] = state
        count += inside
        if not inside and count > first:  # operators at the end go with the last word
            hashes[count - _ONE] += state * MIX
        own = hashes[first:count]
        for word in range(len(own)):
            own[word] = (_mixed(own[word] & WORD_MASK) & WORD_MASK) | (own[word] & ~WORD_MASK)
        bounds[row + 1] = count
