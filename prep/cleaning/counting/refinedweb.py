"""Deletes the lines that RefinedWeb deletes, in the form that DCLM gave its rules. Spaces alone divide words."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.cleaning.counting.tags import CONTINUES, DIGIT, KIND, NEWLINE, UPPER, U, entry_point
from prep.cleaning.counting.tokens import TaggedTexts
from prep.core.arrays import Array, bounds_of
from prep.text.arrow import as_arrow, as_numpy, string_array

_COUNTED = (
    "likes|shares|comments|retweets|reposts|quotes|bookmarks|upvotes|downvotes|downloads|views|followers"
)
_COUNTER = rf"(?i)^[^\pL\pN_]*\d[\d,.]*[kmb]?\s+(?:{_COUNTED})[^\pL\pN_]*$"
_PROMPT = r"(?i)\s?items in cart|\s?read more\.\.\.$|^sign-in\s?"
_SHORT_LINE = 10


class _LineCounts(NamedTuple):
    chars: Any
    upper: Any
    digits: Any
    words: Any
    alphabetic: Any
    alphanumeric: Any
    """Words that begin with a letter or a digit."""


class Corrected(NamedTuple):
    texts: pa.LargeStringArray
    words: Array
    alphabetic: Array
    before: Array
    after: Array
    """These two leave out words that begin with punctuation."""


def _counts(lines: pa.LargeStringArray) -> _LineCounts:
    tagged, found = TaggedTexts.of(lines), np.zeros((len(lines), len(_LineCounts._fields)), np.int64)
    _count(tagged.tags, tagged.spans, found)
    return _LineCounts(*found.T)


@entry_point
def _count(tags: Array, spans: Array, found: Array) -> None:
    for row in range(len(spans)):
        chars = upper = digits = words = alphabetic = alphanumeric = 0
        in_word = has_letter = False
        for at in range(U(spans[row, 0]), U(spans[row, 1])):
            kind, is_first = tags[at] & KIND, tags[at] < CONTINUES
            visible = kind > NEWLINE
            starts, is_letter = visible & (not in_word), visible & (kind <= UPPER)
            chars, upper, digits = (
                chars + is_first,
                upper + (is_first & (kind == UPPER)),
                digits + (is_first & (kind == DIGIT)),
            )
            words, alphanumeric = words + starts, alphanumeric + (starts & (kind <= DIGIT))
            alphabetic += is_letter & (not has_letter)
            in_word, has_letter = visible, visible & (has_letter | is_letter)
        found[row, 0], found[row, 1], found[row, 2] = chars, upper, digits
        found[row, 3], found[row, 4], found[row, 5] = words, alphabetic, alphanumeric


def correct_lines(
    texts: pa.LargeStringArray, uppercase: float, fewest: Array, boilerplate: bool
) -> Corrected:
    """Delete lines above this share of capitals or below each text's `fewest` words, and numbers and prompts."""
    texts = pc.replace_substring(texts.fill_null(""), "\r\n", "\n")
    split = pc.split_pattern(pc.replace_substring_regex(texts, r"\n{3,}", "\n\n"), "\n")
    lines, sizes = split.flatten(), as_numpy(pc.list_value_length(split).cast(pa.int64()))
    found, starts = _counts(lines), bounds_of(sizes)[:-1]
    deleted = (found.upper > uppercase * found.chars) | (found.words < np.repeat(fewest, sizes))
    left = found.alphanumeric.copy()
    if boilerplate:
        deleted |= found.digits == found.chars
        is_short = ~deleted & (found.words <= _SHORT_LINE)
        short = pc.replace_substring_regex(lines.filter(as_arrow(is_short)), f"{_COUNTER}|{_PROMPT}", "")
        lines, edited = pc.replace_with_mask(lines, as_arrow(is_short), short), _counts(short)
        deleted[is_short], left[is_short] = edited.words == 0, edited.alphanumeric
    kept = ~deleted | (found.chars == 0)
    offsets = as_arrow(bounds_of(np.add.reduceat(kept, starts, dtype=np.int64)))
    joined = pc.binary_join(
        pa.LargeListArray.from_arrays(offsets, lines.filter(as_arrow(kept))), string_array(["\n"])[0]
    )
    totals = (
        np.add.reduceat(each, starts)
        for each in (found.words, found.alphabetic, found.alphanumeric, left * kept)
    )
    return Corrected(pc.utf8_trim_whitespace(joined), *totals)
