"""Tells whether two similar texts have other operators between the same words, as `a < b` and `a > b` do."""

import functools
import io
import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import xxhash

from prep.cleaning.words import SPELLINGS, is_operator

LONG_TEXT = 1 << 20
_WORD = re.compile(r"([^\W_]+)")
_PUNCTUATION = frozenset({" ", ", ", ". ", "'", "\n"})
_LAYOUT = re.compile(r"\n[ \t]*(?:[-*+>|][ \t]+)+|(?<=\n)[-=*~+|: \t]{3,}\r?(?=\n)")
_EXCLAMATION = re.compile(r"^!+(?!=)|!+(?![=(!]|$)")
_PRODUCT = re.compile(r"[)\]]*(?: +\*+=? +|\*+=?)[(\[]*")
_UNARY = re.compile(r"(?:^,? |[(\[])-\(*\w$|[\s,:]-\d$|[ (\[,:][!~]\(*\w$|\+\+|[¬√±]")
_OPERAND = re.compile(r"\d+|[a-z]")
_NO_SIGNS = bytes(set(range(256)) - set(b"+*/^<>="))
_WIDE_SIGNS = ("\u00d7".encode(), "\u00f7".encode())


class _Operator(NamedTuple):
    symbols: str
    plain: str
    """Without the asterisks that may be emphasis."""
    is_certain: bool
    """Whether it also differs from no operator at all, as a minus sign does."""


def same_signs(first: bytes, second: bytes) -> bool:
    """Tell quickly whether two UTF-8 texts have the common operators in the same order, whatever their words."""

    def signs(text: bytes) -> tuple[bytes, list[int]]:
        # Looking for one byte is much quicker than counting two.
        return text.translate(None, _NO_SIGNS), [sign[1] in text and text.count(sign) for sign in _WIDE_SIGNS]

    return signs(first) == signs(second)


def operators_differ(first: bytes, second: bytes) -> bool:
    """Compare the operators of two UTF-8 texts, wherever they stand between the same words, or between numbers.

    Dashes, bullets, emphasis and exclamation marks vary between copies of the same prose, and do not count.
    This takes a hundred times the texts' size, so of long ones only the lines that differ are compared, piece by piece.
    """
    if len(first) + len(second) <= 2 * LONG_TEXT:
        return _pieces_differ(first, second)
    ours, theirs = (
        np.fromiter(map(xxhash.xxh3_64_intdigest, io.BytesIO(each)), np.uint64) for each in (first, second)
    )
    first, second = (
        b"".join(itertools.compress(io.BytesIO(text), np.isin(own, other, invert=True)))
        for text, own, other in ((first, ours, theirs), (second, theirs, ours))
    )
    pieces = (
        (first[at : at + LONG_TEXT], second[at : at + LONG_TEXT]) for at in range(0, len(first), LONG_TEXT)
    )
    return any(a != b and _pieces_differ(a, b) for a, b in pieces)


def _pieces_differ(first: bytes, second: bytes) -> bool:
    split = (_WORD.split(f"\n{text.decode(errors='ignore').lower()}") for text in (first, second))
    texts = [(["", "", *parts[1::2], "", ""], parts[::2]) for parts in split]
    wanted = {
        words[at + 2]
        for words, gaps in texts
        for at, gap in enumerate(gaps)
        if gap not in _PUNCTUATION and _operator(words[at + 1], gap, words[at + 2]).symbols
    }
    ours, theirs = (_by_context(*text, wanted) for text in texts)
    return any(_lists_differ(ours[key], theirs[key]) for key in ours.keys() & theirs.keys())


def _by_context(words: list[str], gaps: list[str], wanted: set[str]) -> dict[Hashable, list[_Operator]]:
    """List the operators before the wanted words and before numbers, by the words around them."""
    found: dict[Hashable, list[_Operator]] = defaultdict(list)
    for at, gap in enumerate(gaps):
        if (right := words[at + 2]) in wanted or right.isdigit():
            before, left, _, after = words[at : at + 4]
            # The word on one side may differ, since another operator gives another result.
            keys: list[Hashable] = [
                (b, left, right, a) for b, a in ((before, after), (before, 0), (0, after))
            ]
            if left.isdigit() and right.isdigit():
                keys.append(before.isdigit() or before)
            operator = _operator(left, gap, right)
            for key in keys:
                found[key].append(operator)
    return found


def _lists_differ(ours: list[_Operator], theirs: list[_Operator]) -> bool:
    if len(ours) == len(theirs):
        return any(map(_differ, ours, theirs))
    return all(_differ(a, b) for a in set(ours) for b in set(theirs))


def _differ(a: _Operator, b: _Operator) -> bool:
    return a.plain != b.plain if a.symbols and b.symbols else a.is_certain or b.is_certain


def _operator(left: str, gap: str, right: str) -> _Operator:
    """Find the operator in the text between two words."""
    if not _OPERAND.fullmatch(left):
        return _parsed(gap, right[:1], False)
    if len(left) < 3 and gap.startswith("!") and not gap.startswith("!="):
        return _Operator("!", "!" + _parsed(gap[1:], right[:1], False).plain, True)
    return _parsed(gap, right[:1], bool(_OPERAND.fullmatch(right)))


@functools.lru_cache(4096)
def _parsed(gap: str, following: str, between_operands: bool) -> _Operator:
    gap = _LAYOUT.sub("\n", unicodedata.normalize("NFKC", gap).translate(SPELLINGS))
    gap = _EXCLAMATION.sub("", gap) if following else gap.replace("!", "")
    symbols = re.sub("-+", "-", "".join(filter(is_operator, gap)))
    if not symbols.strip("()"):
        return _Operator("", "", False)
    plain = symbols if following and _PRODUCT.fullmatch(gap) else symbols.replace("*", "")
    is_binary = between_operands and plain.strip("()-%")
    return _Operator(symbols, plain, bool(is_binary or _UNARY.search(gap + following)))
