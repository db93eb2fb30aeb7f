"""Counts each document's stop words, and tells without a model whether it is English or has no spaces."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from prep.cleaning.counting.tags import (
    BLOCK,
    FREE,
    KIND,
    NEWLINE,
    STARTS_TOKEN,
    UPPER,
    U,
    cleared,
    combine,
    count_chars,
    entry_point,
    hash_span,
    is_repeat,
    routine,
    signed,
)
from prep.cleaning.counting.tokens import TaggedTexts
from prep.cleaning.languages import ENGLISH, OTHER, UNSPACED, languages
from prep.core.arrays import Array, text_bytes, utf8_rows

_ONLY_ENGLISH = """
    the and that have with this from which you your are it its not they their there would been has had were what when
    who can or but if his she our The This It You If
"""
_ALSO_ENGLISH = """
    of to be in is for on as at by an no do so me my we he was her all am up us go may man men one first see use per
    re non via date data type name id www com http https html src min max km cm mm kg
"""
"""Stop words of other languages that are too common in English, or in its tables and code, to tell."""
_SIGNS_ENGLISH, _SIGNS_OTHER = -1, -2
_ENOUGH_SIGNS, _MOST_WORDS, _FOREIGN_SHARE = 12, 2000, 0.08
_SLOTS, _MOST_STOP_WORDS = 1 << 15, 128


@functools.cache
def _table() -> Array:
    """Return a hash table of each language's stop words, and of the words that tell English from the others."""
    lists: dict[int, Iterable[str]] = {number: each.stop_words for number, each in enumerate(languages())}
    foreign = {word for words in lists.values() for word in words if len(word) > 1}
    lists[_SIGNS_OTHER] = sorted(foreign.difference(_ONLY_ENGLISH.split(), _ALSO_ENGLISH.split()))
    lists[_SIGNS_ENGLISH] = [*_ONLY_ENGLISH.split(), "of", "to"]
    owners, words = zip(*((number, word) for number, each in lists.items() for word in each), strict=True)
    table = np.full(_SLOTS, FREE)
    _fill(*utf8_rows([*words, " " * BLOCK]), np.array(owners), table)
    return table


@entry_point
def _fill(data: Array, bounds: Array, owners: Array, table: Array) -> None:
    for word in range(len(owners)):
        is_repeat(
            table, U(_SLOTS - 1), _key(hash_span(data, bounds[word], bounds[word + 1]), owners[word]), True
        )


@routine
def _key(word: Any, owner: int) -> Any:
    return combine(word, U(owner))


@routine
def _next_token(tags: Array, at: int, end: int) -> tuple[int, int]:
    while at < end and not tags[U(at)] & STARTS_TOKEN:
        at += 1
    start, at = at, at + 1
    while at < end and tags[U(at)] & KIND > NEWLINE and not tags[U(at)] & STARTS_TOKEN:
        at += 1
    return start, at


def count_stop_words(texts: TaggedTexts, language: Array, enough: int) -> Array:
    """Count the distinct stop words of each text's language, up to `enough`."""
    found, seen = np.zeros(len(texts.spans), np.int64), np.empty(4 * _MOST_STOP_WORDS, np.uint64)
    _count(
        texts.data, texts.tags, texts.spans, language, min(enough, _MOST_STOP_WORDS), _table(), seen, found
    )
    return found


@entry_point
def _count(
    data: Array,
    tags: Array,
    spans: Array,
    language: Array,
    enough: int,
    table: Array,
    seen: Array,
    found: Array,
) -> None:
    for row in range(len(spans)):
        if language[row] != OTHER and language[row] != UNSPACED:
            mask, end = cleared(seen, enough), spans[row, 1]
            start, at = _next_token(tags, spans[row, 0], end)
            while start < end and found[row] < enough:
                key = _key(hash_span(data, start, at), signed(language[row]))
                if is_repeat(table, U(_SLOTS - 1), key, False):
                    found[row] += not is_repeat(seen, mask, key, True)
                start, at = _next_token(tags, at, end)


def english_or_other(texts: TaggedTexts) -> Array:
    """Tell for each text whether it is in another language. One that shows no sign of any is taken for English.

    The signs of another language are its stop words, and words with letters beyond ASCII.
    """
    found = np.full(len(texts.spans), ENGLISH, np.int16)
    _find_others(texts.data, texts.tags, texts.spans, _table(), found)
    return found


@entry_point
def _find_others(data: Array, tags: Array, spans: Array, table: Array, found: Array) -> None:
    for row in range(len(spans)):
        words = english = foreign = changes = 0
        end, latest = spans[row, 1], U(0)
        start, at = _next_token(tags, spans[row, 0], end)
        while start < end and words < _MOST_WORDS and english < _ENOUGH_SIGNS + 2 * foreign:
            if tags[U(start)] & KIND <= UPPER:
                word, words = hash_span(data, start, at), words + 1
                if is_repeat(table, U(_SLOTS - 1), _key(word, _SIGNS_ENGLISH), False):
                    english += 1
                elif count_chars(tags, start, at) < at - start or is_repeat(
                    table, U(_SLOTS - 1), _key(word, _SIGNS_OTHER), False
                ):
                    foreign, changes, latest = foreign + 1, changes + (word != latest), word
            start, at = _next_token(tags, at, end)
        if foreign > english and changes > 1 and foreign >= _FOREIGN_SHARE * words:
            found[row] = OTHER


_SAMPLES = 32
# Thai and Lao, Tibetan, Myanmar; Khmer; kana; Han. All take three bytes in UTF-8.
_SCRIPTS = np.array([0xE00, 0x10A0, 0x1780, 0x1800, 0x3040, 0x3100, 0x3400, 0xA000])


def is_unspaced(texts: pa.LargeStringArray) -> Array:
    """Tell for each text whether the filters would take it for a few very long words, since its script has no spaces.

    That is so if most of a few evenly spread bytes belong to such a script.
    """
    data, bounds = text_bytes(texts)
    found = np.zeros(len(texts), bool)
    if not len(data) or data.max() < 0xE0:
        return found
    sizes = np.diff(bounds)
    at = bounds[:-1, None] + sizes[:, None] * np.arange(_SAMPLES) // _SAMPLES
    rows = (sizes > 0) & (np.count_nonzero(data.take(at, mode="clip") >= 0x80, axis=1) > _SAMPLES // 2)
    at = at[rows]
    for _ in range(2):  # back to the first byte of the character
        at -= data[at] & 0xC0 == 0x80
    first, second, third = (data.take(at + step, mode="clip").astype(np.int32) for step in range(3))
    points = (first & 0xF) << 12 | (second & 0x3F) << 6 | third & 0x3F
    inside = (first >> 4 == 0xE) & (np.searchsorted(_SCRIPTS, points, "right") % 2 == 1)
    found[rows] = inside.sum(axis=1) > _SAMPLES // 2
    return found
