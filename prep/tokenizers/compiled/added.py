"""Finds added tokens in spans, and strips white space, as tokenizers does."""

from collections.abc import Callable

import numpy as np

from prep.core.arrays import Array
from prep.core.compiled import kernel
from prep.core.ragged import Ragged
from prep.tokenizers.compiled.characters import SPACE, WORD, CharTable, members
from prep.tokenizers.compiled.memory import decode, get, load
from prep.tokenizers.compiled.spans import Scratch, Spans, spliced
from prep.tokenizers.compiled.steps import Added, Strip
from prep.tokenizers.compiled.tables import ROOT, longest, trie

_SPACE, _WORD = 1, 2
_LSTRIP, _RSTRIP, _SINGLE_WORD, _AS_TEXT = range(4)
_KINDS = CharTable(lambda chars: members(SPACE, chars) * _SPACE + members(WORD, chars) * _WORD)


class AddedTokens:
    def __init__(self, step: Added) -> None:
        tokens = step.tokens
        self._trie = trie((token.text for token in tokens), np.arange(len(tokens)))
        self._ids = Ragged(np.array([token.id for token in tokens], np.uint32), np.arange(len(tokens) + 1))
        self._options = np.array([(t.lstrip, t.rstrip, t.single_word, t.as_text) for t in tokens], bool)
        self._reads_neighbours = self._options[:, :_AS_TEXT].any()
        # By first two bytes, as a little-endian integer: one is too few where tokens begin with a space.
        self._openings = np.zeros((256, 256), np.uint8)
        for text in (token.text.encode() for token in tokens):
            self._openings[text[1] if len(text) > 1 else slice(None), text[0]] = 1

    def encode(self, spans: Spans, scratch: Scratch, encode_text: Callable[[Spans], Ragged]) -> Ragged:
        """Return the ids of each group. `encode_text` gets the text between the added tokens."""
        kinds = _KINDS.covering(spans.text.blocks if self._reads_neighbours else np.zeros(0, np.int64))
        starts, ends, places, which = scratch.integers(self, 4, spans.size + 1)
        first, before = (np.empty(len(spans.starts) + 1, np.int64) for _ in range(2))
        rules = self._openings.ravel(), self._trie, self._options, kinds
        _find(spans.text.data, spans.starts, spans.ends, *rules, starts, ends, first, places, which, before)
        if not (found := before[-1]):
            return encode_text(spans)
        between = spans.divided(starts[: first[-1]], ends[: first[-1]], first)
        ids, bounds = encode_text(between.ungrouped())
        by_group = Ragged(ids, bounds[between.groups])
        return spliced(by_group, bounds[places[:found]], before[spans.groups], self._ids, which[:found])


def stripped(spans: Spans, step: Strip) -> Spans:
    starts, ends = spans.starts.copy(), spans.ends.copy()
    _strip(spans.text.data, starts, ends, _KINDS.covering(spans.text.blocks), step.left, step.right)
    return spans._replace(starts=starts, ends=ends)


@kernel
def _char_before(data: Array, at: int) -> int:
    at -= 1
    while at > 0 and data[at] & 0xC0 == 0x80:
        at -= 1
    return at


@kernel
def _space_start(data: Array, kinds: Array, start: int, at: int) -> int:
    while at > start and kinds[decode(load(data, _char_before(data, at)))[0]] & _SPACE:
        at = _char_before(data, at)
    return at


@kernel
def _space_end(data: Array, kinds: Array, at: int, end: int) -> int:
    while at < end:
        point, size = decode(load(data, at))
        if not kinds[point] & _SPACE:
            break
        at += size
    return at


@kernel
def _strip(data: Array, starts: Array, ends: Array, kinds: Array, left: bool, right: bool) -> None:
    for span in range(len(starts)):
        if left:
            starts[span] = _space_end(data, kinds, starts[span], ends[span])
        if right:
            ends[span] = _space_start(data, kinds, starts[span], ends[span])


@kernel
def _find(
    data: Array,
    starts: Array,
    ends: Array,
    openings: Array,
    tokens: Array,
    options: Array,
    kinds: Array,
    out_starts: Array,
    out_ends: Array,
    first: Array,
    places: Array,
    which: Array,
    before: Array,
) -> None:
    """Write the parts between the leftmost longest matches, and for each match the part that follows it."""
    parts = found = 0
    for span in range(len(starts)):
        first[span], before[span] = parts, found
        at, done, end = starts[span], starts[span], ends[span]
        while at < end:
            eight, opening = load(data, at), 0
            for byte in range(7):
                opening |= get(openings, eight >> np.uint64(8 * byte) & np.uint64(0xFFFF))
            if not opening:
                at += 7
                continue
            while not get(openings, load(data, at) & np.uint64(0xFFFF)):
                at += 1
            start = at
            stop, token = longest(tokens, ROOT, data, start, end)
            at = max(stop, start + 1)
            if token < 0 or options[token, _AS_TEXT]:
                continue
            if options[token, _SINGLE_WORD] and (
                (start > starts[span] and kinds[decode(load(data, _char_before(data, start)))[0]] & _WORD)
                or (stop < end and kinds[decode(load(data, stop))[0]] & _WORD)
            ):
                continue
            if options[token, _LSTRIP]:
                start = _space_start(data, kinds, done, start)
            if options[token, _RSTRIP]:
                stop = _space_end(data, kinds, stop, end)
            if done < start:
                out_starts[parts], out_ends[parts] = done, start
                parts += 1
            places[found], which[found], done = parts, token, stop
            found += 1
        if done < end:
            out_starts[parts], out_ends[parts] = done, end
            parts += 1
    first[len(starts)], before[len(starts)] = parts, found
