"""Splits English into tokens, which are words and punctuation, as the published thresholds assume.

`(don't!)` has five. The tag of each byte that starts a token is marked.
"""

import string
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from prep.cleaning.counting.tags import (
    BLOCK,
    CONTINUES,
    DIGIT,
    FULL_STOP,
    KIND,
    KINDS,
    LOWER,
    NEWLINE,
    PICTOGRAPH,
    STARTS_TOKEN,
    UPPER,
    U,
    block_bits,
    entry_point,
    is_one_of,
    kind_set,
    kind_table,
    lowest_bit,
    pack,
    packed,
    routine,
    tag_kinds,
)
from prep.core.arrays import Array, text_bytes

_SHORTENED = """
    Mr Mrs Ms Messrs Dr Prof Rev St Jr Gen Gov Sen Rep Adm Mt Co Corp Inc Ltd Bros
    Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec e.g E.g i.e I.e a.m p.m vs
"""
ABBREVIATIONS = frozenset(f"{word}." for word in [*_SHORTENED.split(), *string.ascii_lowercase])
"""These keep their full stop, and so do not end a sentence."""
CONTRACTIONS = tuple(
    ending.replace("'", apostrophe)
    for ending in ("'s", "'S", "'d", "'m", "n't", "'ll", "'re", "'ve")
    for apostrophe in "'’"
)

CLOSING = "©…,!\"'(*:—"
OPENING = CLOSING + "=%$"
AFTER_NUMBER = "+%$"
BEFORE_FULL_STOP = "a0%-+…,!\"'(*:"

_ABBREVIATIONS = np.array(sorted(map(packed, ABBREVIATIONS)), np.uint64)
_CONTRACTIONS = np.array(list(map(packed, CONTRACTIONS)), np.uint64)
_OPENING, _CLOSING = kind_set(OPENING), kind_set(CLOSING)
_AFTER_NUMBER, _BEFORE_FULL_STOP = kind_set(AFTER_NUMBER), kind_set(BEFORE_FULL_STOP)
_LETTER, _ALPHANUMERIC, _HOST, _ALWAYS_JOINS = map(kind_set, ["aA", "aA0", "aA0.-", "…©"])
_OPERATOR, _OPERAND, _DASH, _LINK = map(kind_set, ["-+*^", "0-", "-—", ":=/"])
_SENTENCE_LAST, _SENTENCE_FIRST = kind_set("a\"'"), kind_set("A\"'")
_PLUS, _COMMA, _APOSTROPHE, _COLON, _SLASH = map(KINDS.index, "+,':/")


@dataclass
class TaggedTexts:
    """A copy of some texts with every line break as a line feed, split into tokens once for all filters."""

    data: Array
    tags: Array
    spans: Array
    """The start and the end of each text."""
    edited: pa.LargeStringArray | None = None
    """A view of `data`, once a filter has edited the texts there."""

    @classmethod
    def of(cls, texts: pa.LargeStringArray) -> "TaggedTexts":
        values, offsets = text_bytes(texts)
        data, tags = (np.zeros(len(values) + BLOCK, np.uint8) for _ in range(2))
        bounds = np.zeros(len(offsets), np.int64)
        tag_kinds(values, offsets, kind_table(), data, tags, bounds)
        mark_tokens(data, tags, spans := np.column_stack([bounds[:-1], bounds[1:]]))
        return cls(data, tags, spans)

    def picked(self, rows: Array) -> "TaggedTexts":
        return replace(self, spans=self.spans[rows])


@entry_point
def mark_tokens(data: Array, tags: Array, spans: Array) -> None:
    for row in range(len(spans)):
        start, end = spans[row, 0], spans[row, 1]
        after_space = True
        for each in range(U(start), U(end)):
            space = tags[each] & KIND <= NEWLINE
            tags[each] = tags[each] & (KIND | CONTINUES) | STARTS_TOKEN * (after_space & (not space))
            after_space = space
        done = start
        for block in range(start, end, BLOCK):
            bits = block_bits(tags, block, end, False, PICTOGRAPH)  # only these kinds split a run
            while bits:
                at, bits = block + lowest_bit(bits), bits & (bits - U(1))
                if at >= done:
                    done = at + 1 if _mark_simple_end(tags, at, end) else _mark_run(data, tags, at, end)


@routine
def _mark_simple_end(tags: Array, at: int, end: int) -> bool:
    """Take a short cut for the most common case: a comma or the like is a run's first mark, and its last."""
    if is_one_of(tags[U(at)], _CLOSING) and _kind(tags, at + 1, end) <= NEWLINE:
        tags[U(at)] |= STARTS_TOKEN
        return True
    return False


@routine
def _mark_run(data: Array, tags: Array, at: int, limit: int) -> int:
    """Mark the tokens of the run without spaces around `at`, and return its end."""
    start = end = at
    while not tags[U(start)] & STARTS_TOKEN:
        start -= 1
    while end < limit and tags[U(end)] & KIND > NEWLINE:
        end += 1
    core = _after_openers(tags, start, end)
    closers = _before_closers(data, tags, core, end)
    core_end = _before_contraction(data, tags, core, closers)
    _mark_each(tags, start, core)
    _mark_each(tags, closers, end)
    if core < closers:
        tags[U(core)] |= STARTS_TOKEN
    if core_end < closers:
        tags[U(core_end)] |= STARTS_TOKEN
    if at < core_end and _has_punctuation(tags, core, core_end) and not _is_address(tags, core, core_end):
        _mark_joiners(tags, core, core_end)
    return end


@routine
def _kind(tags: Array, at: int, end: int) -> Any:
    """Return the kind of a byte, or that of a space from `end` on."""
    return tags[U(at)] & KIND if at < end else 0


@routine
def _next(tags: Array, at: int) -> int:
    at += 1
    while tags[U(at)] & CONTINUES:
        at += 1
    return at


@routine
def _previous(tags: Array, at: int) -> int:
    at -= 1
    while tags[U(at)] & CONTINUES:
        at -= 1
    return at


@routine
def _after_dots(tags: Array, at: int, end: int) -> int:
    while _kind(tags, at, end) == FULL_STOP:
        at += 1
    return at


@routine
def _is_listed(words: Array, word: Any) -> bool:
    found = False
    for at in range(len(words)):
        found |= words[at] == word
    return found


@routine
def _after_openers(tags: Array, at: int, end: int) -> int:
    while at < end:
        kind, following = tags[U(at)] & KIND, _kind(tags, at + 1, end)
        if is_one_of(kind, _OPENING) or (kind == _PLUS and following != DIGIT):
            at = _next(tags, at)
        elif kind == FULL_STOP and following == FULL_STOP:
            at = _after_dots(tags, at, end)
        else:
            break
    return at


@routine
def _before_closers(data: Array, tags: Array, start: int, end: int) -> int:
    while start < end:
        last, kind = _previous(tags, end), tags[U(end - 1)] & KIND
        before = tags[U(last - 1)] & KIND if last > start else 0
        if kind != FULL_STOP:
            if not (is_one_of(kind, _CLOSING) or (before == DIGIT and is_one_of(kind, _AFTER_NUMBER))):
                break
        elif before == FULL_STOP:
            while last > start and tags[U(last - 1)] & KIND == FULL_STOP:
                last -= 1
        elif end - start < 8 and _is_listed(_ABBREVIATIONS, pack(data, start, end)):
            break
        elif before == UPPER:
            capital = _previous(tags, last)
            if capital == start or tags[U(capital - 1)] & KIND != UPPER:
                break
        elif not is_one_of(before, _BEFORE_FULL_STOP):
            break
        end = last
    return end


@routine
def _before_contraction(data: Array, tags: Array, start: int, end: int) -> int:
    if end - start > 2 and (tags[U(end - 2)] & KIND == _APOSTROPHE or tags[U(end - 3)] & KIND == _APOSTROPHE):
        for at in range(max(start + 1, end - 5), end - 1):
            if _is_listed(_CONTRACTIONS, pack(data, at, end)):
                return at
    return end


@routine
def _mark_each(tags: Array, at: int, end: int) -> None:
    """Make a token of each character, and of each run of full stops."""
    while at < end:
        tags[U(at)] |= STARTS_TOKEN
        at = _after_dots(tags, at, end) if tags[U(at)] & KIND == FULL_STOP else _next(tags, at)


@routine
def _has_punctuation(tags: Array, at: int, end: int) -> bool:
    while at < end and tags[U(at)] & KIND < PICTOGRAPH:
        at += 1
    return at < end


@routine
def _is_address(tags: Array, start: int, end: int) -> bool:
    at = start
    while is_one_of(_kind(tags, at, end), _HOST):
        at += 1
    kind = _kind(tags, at, end)
    if kind == _COLON:
        return bool(_kind(tags, at + 1, end) == _SLASH and _kind(tags, at + 2, end) == _SLASH)
    if at < end and kind != _SLASH:
        return False
    letters = 0
    while at > start and tags[U(at - 1)] & KIND == LOWER:
        at, letters = _previous(tags, at), letters + 1
    return bool(letters >= 2 and at > start and tags[U(at - 1)] & KIND == FULL_STOP)


@routine
def _mark_joiners(tags: Array, start: int, end: int) -> None:
    at = start
    while at < end:
        kind, stop = tags[U(at)] & KIND, _next(tags, at)
        before, after = tags[U(at - 1)] & KIND if at > start else 0, _kind(tags, stop, end)
        if kind < PICTOGRAPH:
            joins = False
        elif kind == FULL_STOP and after == FULL_STOP:
            joins, stop = True, _after_dots(tags, at, end)
        elif kind == FULL_STOP:
            joins = is_one_of(before, _SENTENCE_LAST) & is_one_of(after, _SENTENCE_FIRST)
        elif kind == _COMMA:
            joins = is_one_of(before, _LETTER) & is_one_of(after, _LETTER)
        elif before == DIGIT and is_one_of(kind, _OPERATOR) & is_one_of(after, _OPERAND):
            joins = True
        elif is_one_of(kind, _DASH | _LINK):
            last = stop
            for _ in range(2 * is_one_of(kind, _DASH)):
                if is_one_of(_kind(tags, last, end), _DASH):
                    last = _next(tags, last)
            joins = is_one_of(before, _ALPHANUMERIC) & is_one_of(_kind(tags, last, end), _LETTER)
            stop = last if joins else stop
        else:
            joins = is_one_of(kind, _ALWAYS_JOINS)
        if joins:
            tags[U(at)] |= STARTS_TOKEN
            if stop < end:
                tags[U(stop)] |= STARTS_TOKEN
        at = stop
