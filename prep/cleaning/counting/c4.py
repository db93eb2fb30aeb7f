"""Deletes the lines and citations that C4 deletes, and counts the sentences that remain."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from prep.cleaning.counting.tags import (
    CONTINUES,
    FULL_STOP,
    KIND,
    LINE_FEED,
    MULTIPLIER,
    NEWLINE,
    SENTENCE_ENDS,
    STARTS_TOKEN,
    U,
    count_byte,
    ends_with_dots,
    entry_point,
    is_one_of,
    kind_set,
    line_end,
    load,
    routine,
    stripped,
)
from prep.cleaning.counting.tokens import TaggedTexts, mark_tokens
from prep.cleaning.languages import ENGLISH, UNSPACED
from prep.core.arrays import Array, bounds_of

POLICIES = (
    "terms of use",
    "privacy policy",
    "cookie policy",
    "uses cookies",
    "use of cookies",
    "use cookies",
)
LINE_ENDINGS = ".?!\"'"
_LOREM_IPSUM, _JAVASCRIPT, _POLICY = 1, 2, (1 << 2 + len(POLICIES)) - 4
"""The bits that stand for `_PHRASES`."""


def _table(phrases: list[str]) -> Array:
    """Return a row of bytes for each phrase, ended by zeros."""
    return np.array([list(phrase.encode().ljust(24, b"\0")) for phrase in phrases], np.uint8)


_PHRASES = _table(["lorem ipsum", "javascript", *POLICIES])
_CITATIONS = _table(["[edit]", "[citation needed]"])
_OPEN_SQUARE, _CLOSE_SQUARE, _OPEN_CURLY, _ZERO, _NINE = b"[]{09"
_ENDINGS = sum(1 << ord(each) - 32 for each in LINE_ENDINGS)
_OTHER_ENDINGS = kind_set("!\"'")
"""What may also end a line that is not English, such as a danda or a closing guillemet."""
_LOWER_CASE, _SLOT_SHIFT = np.uint64(0x2020202020202020), np.uint64(52)
_MAY_START_PHRASE = np.zeros(4096, np.bool_)
"""By a hash of eight bytes, which every phrase has."""
_MAY_START_PHRASE[_PHRASES.view("<u8")[:, 0] * MULTIPLIER >> _SLOT_SHIFT] = True


class LineRules(NamedTuple):
    citations: bool
    end_punctuation: bool
    javascript: bool
    policy: bool
    lorem_ipsum: bool
    curly_bracket: bool
    min_words: int
    max_word_length: int


class C4Counts(NamedTuple):
    lorem_ipsum: Any
    """1 if this was found first. The edited text is then empty, as it is after a curly bracket."""
    curly_bracket: Any
    sentences: Any
    """Counted only up to `min_sentences`."""


def edit_lines(texts: TaggedTexts, language: Array, rules: LineRules, enough_sentences: int) -> C4Counts:
    """Edit the texts in place, so that later filters need not split them again, and set `texts.edited`."""
    found, edits = (np.zeros((len(texts.spans), size), np.int64) for size in (len(C4Counts._fields), 2))
    _edit_lines(texts.data, texts.tags, texts.spans, language, rules, found, edits)
    bounds = bounds_of(edits[:, 0])
    texts.spans = np.column_stack([bounds[:-1], bounds[1:]])
    texts.edited = pa.LargeStringArray.from_buffers(len(found), *map(pa.py_buffer, (bounds, texts.data)))
    mark_tokens(texts.data, texts.tags, texts.spans[edits[:, 1] == 1])
    _count_sentences(texts.tags, texts.spans, enough_sentences, found)
    return C4Counts(*found.T)


@entry_point
def _edit_lines(
    data: Array, tags: Array, spans: Array, language: Array, rules: LineRules, found: Array, edits: Array
) -> None:
    """Move the lines that are kept to the front. Note each document's new size, and whether it lost a citation."""
    to, wanted = 0, rules.lorem_ipsum * _LOREM_IPSUM | rules.javascript * _JAVASCRIPT | rules.policy * _POLICY
    for row in range(len(spans)):
        at, end, begun = spans[row, 0], spans[row, 1], to
        is_spaced, endings = language[row] != UNSPACED, _OTHER_ENDINGS * (language[row] != ENGLISH)
        needs_ending = rules.end_punctuation and is_spaced
        while at < end:
            stop = line_end(data, at, end)
            first, last = stripped(tags, at, stop)
            at = stop + 1
            may_end_well = _ends_well(data, tags, first, last, endings) or (
                first < last and data[last - 1] == _CLOSE_SQUARE
            )
            if needs_ending and not may_end_well:
                continue
            if not (
                _has_fitting_words(tags, first, last, rules.min_words, rules.max_word_length)
                if is_spaced
                else first < last
            ):
                continue
            if rules.citations and count_byte(data, first, last, _OPEN_SQUARE):
                last, edits[row, 1] = _without_citations(data, tags, first, last), 1
            if needs_ending and not _ends_well(data, tags, first, last, endings):
                continue
            phrases = _find_phrases(data, first, last) & wanted
            bracket = rules.curly_bracket and count_byte(data, first, last, _OPEN_CURLY) > 0
            if phrases & _LOREM_IPSUM or (bracket and not phrases & _JAVASCRIPT):
                found[row, 0 if phrases & _LOREM_IPSUM else 1], to = 1, begun
                break
            if not phrases:
                if to > begun:
                    data[to], tags[to], to = LINE_FEED, NEWLINE, to + 1
                else:  # a citation may have left a space at the start of the text
                    first = stripped(tags, first, last)[0]
                to = _move(data, tags, first, last, to)
        to = stripped(tags, begun, to)[1]
        edits[row, 0] = to - begun
    tags[to] = 0  # the last character must not seem to continue


@routine
def _ends_well(data: Array, tags: Array, start: int, end: int, kinds: int) -> bool:
    if start < end and data[end - 1] >= 0x80:
        return bool(is_one_of(tags[end - 1], kinds))
    if start == end or not 32 <= data[end - 1] < 96:
        return False
    return bool(_ENDINGS >> (data[end - 1] - 32) & 1) and not ends_with_dots(data, start, end)


@routine
def _has_fitting_words(tags: Array, start: int, end: int, fewest: int, longest: int) -> bool:
    words = length = 0
    for at in range(U(start), U(end)):
        length = (length + (tags[at] < CONTINUES)) * (tags[at] & KIND > NEWLINE)
        words += (length == 1) & (tags[at] < CONTINUES)
        if length > longest:
            return False
        if words >= fewest and length + end - np.int64(at) <= longest:
            break
    return words >= fewest


@routine
def _move(data: Array, tags: Array, start: int, end: int, to: int) -> int:
    for step in range(U(end - start)):
        data[U(to) + step], tags[U(to) + step] = data[U(start) + step], tags[U(start) + step]
    return to + end - start


@routine
def _without_citations(data: Array, tags: Array, at: int, end: int) -> int:
    """Close up a line over its citations, and return its new end."""
    to = at
    while at < end:
        after = _after_citation(data, at, end) if data[U(at)] == _OPEN_SQUARE else at
        if after == at:
            data[U(to)], tags[U(to)] = data[U(at)], tags[U(at)]
            to, after = to + 1, at + 1
        at = after
    return to


@routine
def _after_citation(data: Array, start: int, end: int) -> int:
    at = start + 1
    while at < end and _ZERO <= data[at] <= _NINE:
        at += 1
    if at < end and data[at] == _CLOSE_SQUARE:
        return at + 1
    for number in range(len(_CITATIONS)):
        at = start
        while at < end and data[at] == _CITATIONS[number, at - start] != 0:
            at += 1
        if _CITATIONS[number, at - start] == 0:
            return at
    return start


@routine
def _lowered(byte: Any) -> Any:
    return byte + 32 * (65 <= byte <= 90)


@routine
def _find_phrases(data: Array, start: int, end: int) -> int:
    """Return one bit for each phrase that occurs in a line."""
    bits = 0
    for first in range(start, end - 7):
        if _MAY_START_PHRASE[(load(data, first) | _LOWER_CASE) * MULTIPLIER >> _SLOT_SHIFT]:
            for number in range(len(_PHRASES)):
                at = first
                while at < end and _lowered(data[at]) == _PHRASES[number, at - first] != 0:
                    at += 1
                bits |= (_PHRASES[number, at - first] == 0) << number
    return bits


@entry_point
def _count_sentences(tags: Array, spans: Array, enough: int, found: Array) -> None:
    for row in range(len(spans)):
        at, end = spans[row, 0], spans[row, 1]
        count, blank, ended = 0, True, False
        while at < end and count < enough:
            start, at = at, at + 1
            if tags[U(start)] == NEWLINE:
                blank, ended = True, False
            elif tags[U(start)] & STARTS_TOKEN:
                is_word, chars = tags[U(start)] & KIND < FULL_STOP, 1
                while at < end and tags[U(at)] & KIND > NEWLINE and not tags[U(at)] & STARTS_TOKEN:
                    is_word |= tags[U(at)] & KIND < FULL_STOP
                    chars, at = chars + (tags[U(at)] < CONTINUES), at + 1
                count, blank = count + blank + (is_word & ended), False
                ended = not is_word and (ended or (chars == 1 and is_one_of(tags[U(start)], SENTENCE_ENDS)))
        found[row, 2] = min(count, enough)
