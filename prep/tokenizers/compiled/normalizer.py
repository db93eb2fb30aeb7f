"""Finds the clusters of characters that a normalizer may change, and has the library normalise each once.

A cluster is a character with everything that may combine with it, under Unicode normalisation or in a
grapheme. It may be larger than necessary, so Python's Unicode version need not be the library's.
"""

import re
import unicodedata

import numpy as np

from prep.core.arrays import Array
from prep.core.compiled import kernel
from prep.core.ragged import Ragged, utf8_rows
from prep.tokenizers.compiled.characters import CharTable
from prep.tokenizers.compiled.memory import HIGH_BITS, decode, get, load
from prep.tokenizers.compiled.spans import Scratch, Spans
from prep.tokenizers.compiled.steps import Normalize

_CHANGES, _JOINS_PREVIOUS, _JOINS_NEXT = 1, 2, 4
_UNSURE = {"Cf", "Cn"}
_JOINING = {"Mn", "Mc", "Me", *_UNSURE}
# Hangul jamo, and the historic scripts that have letters which prefix a grapheme.
_EITHER_WAY = "\u1100-\u11ff\ua960-\ua97f\ud7b0-\ud7ff\u1cf5\u1cf6\U00011000-\U00011fff\U00016d40-\U00016d7f"
# Beside marks: two vowels of Thai and Lao, halfwidth sound marks, flags and skin tones.
_AFTER = re.compile(f"[{_EITHER_WAY}\u0e33\u0eb3\uff9e\uff9f\U0001f1e6-\U0001f1ff\U0001f3fb-\U0001f3ff]")
_BEFORE = re.compile(f"[{_EITHER_WAY}\r\u0d4e]")
_VIRAMA = 9


def joins_previous(char: str) -> bool:
    """Tell whether a character may be reordered, composed or in one grapheme with the one before it."""
    if unicodedata.category(char) in _JOINING or _AFTER.match(char):
        return True
    first = unicodedata.normalize("NFKD", char)[0]
    # A Hangul syllable decomposes into jamo, but composes with nothing before it.
    return first != char and not "가" <= char <= "힣" and joins_previous(first)


def joins_next(char: str) -> bool:
    """Tell whether a grapheme may go on after this character and its marks, whatever follows."""
    return (
        unicodedata.category(char) in _UNSURE
        or unicodedata.combining(char) == _VIRAMA
        or bool(_BEFORE.match(char))
    )


class Normalizer:
    def __init__(self, step: Normalize) -> None:
        self._normalize = step.function()
        self._by_grapheme = step.config["type"] == "Precompiled"
        self._flags = CharTable(lambda chars: list(map(self._classify, chars)))

    def clusters(self, spans: Spans, scratch: Scratch) -> tuple[Array, Array, Array]:
        """Return the starts and ends of the clusters that may change, and the first of each span."""
        flags = self._flags.covering(spans.text.blocks)
        starts, ends = scratch.integers(self, 2, spans.size)
        first = np.empty(len(spans.starts) + 1, np.int64)
        _find(spans.text.data, spans.starts, spans.ends, flags, not flags[:0x80].any(), starts, ends, first)
        return starts[: first[-1]], ends[: first[-1]], first

    def normalize(self, clusters: Spans) -> Ragged:
        """Return the new bytes of each cluster, as the uint32 that a WordCache holds."""
        data, places = (
            clusters.text.data.data,
            zip(clusters.starts.tolist(), clusters.ends.tolist(), strict=True),
        )
        values, bounds = utf8_rows(self._normalize(str(data[start:end], "utf-8")) for start, end in places)
        return Ragged(values.astype(np.uint32), bounds)

    def _classify(self, char: str) -> int:
        new = self._normalize(char)
        # Marks meet across a character that is removed.
        previous, following = not new or joins_previous(char), self._by_grapheme and joins_next(char)
        return (new != char) * _CHANGES + previous * _JOINS_PREVIOUS + following * _JOINS_NEXT


@kernel
def _find(
    data: Array,
    starts: Array,
    ends: Array,
    flags: Array,
    ascii_stays: bool,
    out_starts: Array,
    out_ends: Array,
    first: Array,
) -> None:
    count = 0
    for span in range(len(starts)):
        first[span] = count
        at, previous, end = starts[span], starts[span], ends[span]
        while at < end:
            if not load(data, at) & HIGH_BITS:
                flag = 0
                if not ascii_stays:
                    for byte in range(8):
                        flag |= get(flags, get(data, at + byte))
                if not flag:
                    previous, at = at + 7, at + 8
                    continue
                while not get(flags, get(data, at)):
                    previous, at = at, at + 1
                if at >= end:
                    break
            point, size = decode(load(data, at))
            flag = get(flags, point)
            if flag:
                out_starts[count] = previous if flag & _JOINS_PREVIOUS else at
                open_end = flag & _JOINS_NEXT
                at += size
                while at < end:
                    point, size = decode(load(data, at))
                    flag = get(flags, point)
                    if not (open_end or flag & _JOINS_PREVIOUS):
                        break
                    open_end = flag & _JOINS_NEXT | (open_end if flag & _JOINS_PREVIOUS else 0)
                    at += size
                out_ends[count] = at
                count += 1
            else:
                previous, at = at, at + size
    first[len(starts)] = count
