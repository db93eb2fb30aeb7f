"""Counts the words, lines and repeats that the filters of Gopher and FineWeb judge.

Each count is an array with an entry for each document. Lines, words and n-grams are compared by 64-bit hashes.
"""

from typing import Any, NamedTuple

import numpy as np

from prep.cleaning.counting.tags import (
    BLOCK,
    CONTINUES,
    DIGIT,
    EACH_BYTE,
    ELLIPSIS,
    FULL_STOP,
    KIND,
    LINE_FEED,
    NEWLINE,
    SENTENCE_ENDS,
    STARTS_TOKEN,
    UPPER,
    U,
    block_bits,
    cleared,
    combine,
    count_byte,
    count_chars,
    count_flags,
    ends_with_dots,
    entry_point,
    hash_span,
    is_one_of,
    is_repeat,
    line_end,
    load,
    lowest_bit,
    narrow,
    pack,
    packed,
    routine,
    signed,
    stripped,
)
from prep.cleaning.counting.tokens import TaggedTexts
from prep.core.arrays import Array

REMEMBERED = 250_000
"""How many words, distinct lines and distinct paragraphs of a document are kept to find repeats of."""
LARGEST_TOP_GRAM, LARGEST_GRAM = 4, 10
_HASH, _DOT, _HYPHEN = b"#.-"
_BULLET = np.uint64(packed("•"))


class QualityCounts(NamedTuple):
    tokens: Any
    words: Any
    word_chars: Any
    alphabetic: Any
    hashes: Any
    ellipses: Any
    lines: Any
    bullet_lines: Any
    ellipsis_lines: Any


def count_quality(texts: TaggedTexts) -> QualityCounts:
    found = np.zeros((len(texts.spans), len(QualityCounts._fields)), np.int64)
    _count_quality(texts.data, texts.tags, texts.spans, found)
    return QualityCounts(*found.T)


@entry_point
def _count_quality(data: Array, tags: Array, spans: Array, found: Array) -> None:
    for row in range(len(spans)):
        start, end = spans[row, 0], spans[row, 1]
        found[row, 0] = count_flags(tags, start, end, STARTS_TOKEN)
        found[row, 1], found[row, 2], found[row, 3] = _words(tags, start, end, found[row, 0])
        found[row, 4], found[row, 5] = _symbols(data, tags, start, end)
        found[row, 6], found[row, 7], found[row, 8] = _lines(data, tags, start, end)


@routine
def _words(tags: Array, start: int, end: int, tokens: int) -> tuple[int, int, int]:
    """Count words, their characters and the tokens with a letter. A token that starts with one is both."""
    visible = narrow(0)
    for each in range(U(start), U(end)):
        visible = narrow(visible + ((tags[each] & KIND > NEWLINE) & (tags[each] < CONTINUES)))
    words, chars, alphabetic = tokens, signed(visible), tokens
    for block in range(start, end, BLOCK):
        bits = block_bits(tags, block, end, True, DIGIT)
        while bits:
            at = block + lowest_bit(bits)
            lowest, length, at, bits = tags[U(at)] & KIND, 1, at + 1, bits & (bits - U(1))
            while at < end and tags[U(at)] & KIND > NEWLINE and not tags[U(at)] & STARTS_TOKEN:
                lowest, length = min(lowest, tags[U(at)] & KIND), length + (tags[U(at)] < CONTINUES)
                at += 1
            words, chars = words - (lowest >= FULL_STOP), chars - length * (lowest >= FULL_STOP)
            alphabetic -= lowest > UPPER
    return words, chars, alphabetic


@routine
def _symbols(data: Array, tags: Array, start: int, end: int) -> tuple[int, int]:
    hashes = signs = double_dots = narrow(0)
    for at in range(U(start), U(end)):
        hashes = narrow(hashes + (data[at] == _HASH))
        signs = narrow(signs + (tags[at] & (KIND | CONTINUES) == ELLIPSIS))
        double_dots = narrow(double_dots + ((data[at] == _DOT) & (data[at + U(1)] == _DOT)))
    ellipses, dots = signed(signs), 0
    if double_dots:
        for at in range(U(start), U(end)):
            dots = (dots + 1) * (data[at] == _DOT)
            if dots == 3:
                ellipses, dots = ellipses + 1, 0
    return hashes, ellipses


@routine
def _lines(data: Array, tags: Array, at: int, end: int) -> tuple[int, int, int]:
    lines = bullets = ellipses = 0
    while at < end:
        stop = line_end(data, at, end)
        first, last = stripped(tags, at, stop)
        if first < last:
            bullets += data[first] == _HYPHEN or pack(data, first, first + 3) == _BULLET
            ellipses += tags[last - 1] & KIND == ELLIPSIS or ends_with_dots(data, first, last)
        lines, at = lines + 1, stop + 1
    return lines, bullets, ellipses


class FineWebCounts(NamedTuple):
    chars: Any
    tokens: Any
    newlines: Any
    lines: Any
    """Those that are not blank."""
    punctuated_lines: Any
    short_lines: Any
    repeated_line_chars: Any


def count_fineweb(texts: TaggedTexts, short_line: int) -> FineWebCounts:
    found = np.zeros((len(texts.spans), len(FineWebCounts._fields)), np.int64)
    _count_fineweb(texts.data, texts.tags, texts.spans, short_line, REMEMBERED, _hash_table(texts), found)
    return FineWebCounts(*found.T)


def _most_entries(texts: TaggedTexts) -> int:
    """Return a bound on the tokens or lines that are remembered of any one document."""
    return min(int(np.diff(texts.spans).max()) + 1, REMEMBERED)


def _hash_table(texts: TaggedTexts) -> Array:
    return np.empty(max(16, 4 << _most_entries(texts).bit_length()), np.uint64)


@entry_point
def _count_fineweb(
    data: Array, tags: Array, spans: Array, short: int, room: int, table: Array, found: Array
) -> None:
    for row in range(len(spans)):
        at, end = spans[row, 0], spans[row, 1]
        found[row, 0], found[row, 1] = count_chars(tags, at, end), count_flags(tags, at, end, STARTS_TOKEN)
        found[row, 2] = count_byte(data, at, end, LINE_FEED)
        mask, distinct = cleared(table, found[row, 2] + 1), 0
        while at < end:
            stop = line_end(data, at, end)
            first, last = stripped(tags, at, stop)
            if first < last:
                chars = count_chars(tags, at, stop)
                found[row, 3] += 1
                found[row, 4] += is_one_of(tags[stop - 1], SENTENCE_ENDS)
                found[row, 5] += chars <= short
                if is_repeat(table, mask, hash_span(data, at, stop), distinct < room):
                    found[row, 6] += chars
                else:
                    distinct += 1
            at = stop + 1


class RepetitionCounts(NamedTuple):
    chars: Any
    tokens: Any
    paragraphs: Any
    repeated_paragraphs: Any
    repeated_paragraph_chars: Any
    lines: Any
    repeated_lines: Any
    repeated_line_chars: Any
    top_2gram: Any
    """This and the following are characters, among the first `REMEMBERED` tokens."""
    top_3gram: Any
    top_4gram: Any
    repeated_5grams: Any
    repeated_6grams: Any
    repeated_7grams: Any
    repeated_8grams: Any
    repeated_9grams: Any
    repeated_10grams: Any

    def gram_share(self, chars: Array) -> Array:
        """Divide the characters of some n-grams by those that were searched for them."""
        searched = self.chars * (self.tokens.clip(max=REMEMBERED) / self.tokens.clip(1))
        return np.asarray(chars / searched.clip(1))


_FIRST_GRAM_FIELD = RepetitionCounts._fields.index("top_2gram")


class _GramArrays(NamedTuple):
    """Arrays with one entry for each token of a document, and so for the n-gram that starts there."""

    words: Array
    grams: Array
    chars_before: Array
    candidates: Array
    firsts: Array
    """Where the n-gram first occurs."""
    copies: Array
    """How often it occurs, at that first place."""
    seen: Array
    places: Array
    """A hash table of first places."""


def count_repetition(texts: TaggedTexts) -> RepetitionCounts:
    found, table = np.zeros((len(texts.spans), len(RepetitionCounts._fields)), np.int64), _hash_table(texts)
    types = np.uint64, np.uint64, np.int64, np.uint32, np.uint32, np.uint32, np.bool_
    arrays = [np.empty(_most_entries(texts) + BLOCK + 1, each) for each in types]
    scratch = _GramArrays._make([*arrays, np.empty(len(table), np.uint32)])
    _count_repetition(texts.data, texts.tags, texts.spans, REMEMBERED, table, scratch, found)
    return RepetitionCounts(*found.T)


@entry_point
def _count_repetition(
    data: Array, tags: Array, spans: Array, room: int, table: Array, scratch: _GramArrays, found: Array
) -> None:
    for row in range(len(spans)):
        start, end = spans[row, 0], spans[row, 1]
        found[row, 0] = count_chars(tags, start, end)
        found[row, 1] = count_flags(tags, start, end, STARTS_TOKEN)
        lines = count_byte(data, start, end, LINE_FEED) + 1
        for breaks in range(2, 0, -1):  # paragraphs, then lines
            first, last = stripped(tags, start, end) if breaks == 2 else (start, end)
            field, mask = 8 - 3 * breaks, cleared(table, lines)
            found[row, field], found[row, field + 1], found[row, field + 2] = _repeats(
                data, tags, first, last, breaks, room, table, mask
            )
        tokens = _hash_tokens(data, tags, start, end, room, scratch.words, scratch.chars_before)
        _count_grams(tokens, scratch, found[row])


@routine
def _repeats(
    data: Array, tags: Array, start: int, end: int, breaks: int, room: int, table: Array, mask: int
) -> tuple[int, int, int]:
    """Split at runs of at least `breaks` line feeds. Count the parts, the repeated ones and their characters."""
    parts = repeats = chars = 0
    at = start
    while True:
        at = stop = line_end(data, at, end)
        while at < end and data[U(at)] == LINE_FEED:
            at += 1
        if at - stop >= breaks or stop == end:
            if is_repeat(table, mask, hash_span(data, start, stop), parts - repeats < room):
                repeats, chars = repeats + 1, chars + count_chars(tags, start, stop)
            parts, start = parts + 1, at
            if stop == end:
                return parts, repeats, chars


@routine
def _hash_tokens(
    data: Array, tags: Array, start: int, end: int, room: int, words: Array, chars: Array
) -> int:
    """Hash up to `room` tokens, note the characters before each, and return how many there are."""
    count = 0
    for block in range(start, end, BLOCK):  # for now, `words` holds where each starts
        bits = block_bits(tags, block, end, True, 0)
        while bits:
            words[U(count)], count, bits = block + lowest_bit(bits), count + 1, bits & (bits - U(1))
        if count > room:
            break
    words[count], chars[0] = end, 0
    count = min(count, room)
    for each in range(count):
        first, last = signed(words[each]), signed(words[each + 1])
        last -= tags[U(last - 1)] & KIND <= NEWLINE
        while tags[U(last - 1)] & KIND <= NEWLINE:
            last -= 1
        is_ascii = last - first <= 16 and not (load(data, first) | load(data, first + 8)) & (
            EACH_BYTE * U(0x80)
        )
        chars[each + 1] = chars[each] + (last - first if is_ascii else count_chars(tags, first, last))
        words[each] = hash_span(data, first, last)
    return count


@routine
def _count_grams(tokens: int, scratch: _GramArrays, found: Array) -> None:
    """An n-gram can repeat only where the shorter one does, so few candidates remain after the 2-grams."""
    words, grams, chars_before, candidates, firsts, copies, seen, places = scratch
    for at in range(tokens):
        grams[at], candidates[at] = words[at], at
    count = tokens
    for size in range(2, min(LARGEST_GRAM, tokens) + 1):
        count -= count > 0 and candidates[count - 1] + size > tokens
        mask = cleared(places, count)
        for each in range(count):
            at = candidates[each]
            gram = combine(grams[at], words[U(at + size - 1)])
            grams[at], copies[at], seen[at] = gram, 0, False
            # A free slot is larger than `at`, so one branch serves both a new n-gram and a known one.
            slot = gram >> U(32) & mask
            first = min(places[slot], at)
            while grams[first] != gram:
                slot = (slot + U(1)) & mask
                first = min(places[slot], at)
            places[slot] = firsts[at] = first
            copies[first] += 1
        kept = 0
        for each in range(count):
            candidates[U(kept)] = at = candidates[each]
            kept += copies[firsts[at]] > 1
        count, chars = kept, 0
        if size <= LARGEST_TOP_GRAM:
            top, most = 0, 1
            for each in range(count):
                if copies[candidates[each]] > most:
                    top, most = candidates[each], copies[candidates[each]]
            chars = (chars_before[top + size] - chars_before[top] + size - 1) * most
        else:
            resume = 0
            for each in range(count):
                at = candidates[each]
                if at >= resume:
                    if seen[firsts[at]]:
                        chars, resume = chars + chars_before[at + size] - chars_before[at], at + size
                    seen[firsts[at]] = True
        found[_FIRST_GRAM_FIELD + size - 2] = chars
