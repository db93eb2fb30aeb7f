"""Scans text as tokenizers does: for the matches of a pattern, for added tokens, and for what a normalizer changes."""

import itertools
import re
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np

from prep.core.arrays import Array, Ragged, utf8_rows
from prep.core.compiled import kernel
from prep.tokenizers.compiled.memory import (
    HIGH_BITS,
    ROOT,
    ScratchArrays,
    Spans,
    copy,
    decode,
    get,
    load,
    longest,
    put,
    put_eight,
    spliced,
    trie,
)
from prep.tokenizers.compiled.regex import (
    DEAD,
    END,
    SPACE,
    START,
    WORD,
    Automaton,
    CharTable,
    Program,
    members,
    parse,
)
from prep.tokenizers.compiled.steps import Added, Normalize, SplitStep, Strip
from prep.tokenizers.tokenizer import UnsupportedTokenizer

_GAP, _MATCH, _NOTHING = range(3)
_DROP, _KEEP, _JOIN = range(3)
_MAX_PAIR_CELLS = 1 << 20
# For each byte: the positions of its set bits, padded to eight, and their number.
_SET_BITS = np.array([sorted(range(8), key=lambda bit: not byte >> bit & 1) for byte in range(256)], np.uint8)
_BIT_COUNTS = np.array([byte.bit_count() for byte in range(256)], np.uint8)
# What becomes of a part, given whether it and the part before it are delimiters.
_BEHAVIORS = {
    "Isolated": lambda before, this: _KEEP,
    "Removed": lambda before, this: _DROP if this else _KEEP,
    "Contiguous": lambda before, this: _JOIN if before == this else _KEEP,
    "MergedWithPrevious": lambda before, this: _JOIN if this and before is False else _KEEP,
    "MergedWithNext": lambda before, this: _JOIN if before and not this else _KEEP,
}


class Splitter:
    """Cuts spans at the matches of a pattern, as the Split pre-tokenizer does."""

    def __init__(self, step: SplitStep) -> None:
        self._program = Program(parse(step.pattern))
        self._classes: dict[frozenset[str], int] = {}
        self._columns = CharTable(self._classify)
        self._tables: tuple[Any, ...] = ()
        self._ascii_width = self._classes_in_tables = 0
        is_delimiter = {_GAP: step.invert, _MATCH: not step.invert, _NOTHING: None}
        self._actions = np.empty((3, 2), np.uint8)
        for before, this in itertools.product(is_delimiter, (_GAP, _MATCH)):
            self._actions[before, this] = _BEHAVIORS[step.behavior](is_delimiter[before], is_delimiter[this])
        self._plain = bool((self._actions[:, _MATCH] == _KEEP).all() and (self._actions != _JOIN).all())

    def parts(self, spans: Spans, scratch: ScratchArrays) -> tuple[Array, Array, Array]:
        """Return the starts and ends of the parts, and the first part of each span."""
        columns = self._columns.covering(spans.text.blocks)
        starts, ends = scratch.integers(self, 2, spans.size + 8)
        first = np.empty(len(spans.starts) + 1, np.int64)
        rest: tuple[Any, ...] = *self._tables, self._actions, self._plain, starts, ends, first
        _split(spans.text.data, spans.starts, spans.ends, columns, *rest)
        return starts[: first[-1]], ends[: first[-1]], first

    def _classify(self, chars: str) -> Array:
        """Return each character's column. A new combination of sets adds a column to the tables."""
        names = self._program.sets
        inside = np.array([members(name, chars) for name in names])
        changes = np.flatnonzero(np.append(True, (inside[:, 1:] != inside[:, :-1]).any(axis=0)))
        classes = [frozenset(itertools.compress(names, sets)) for sets in inside[:, changes].T.tolist()]
        columns = [self._classes.setdefault(sets, len(self._classes) + 1) for sets in classes]
        if len(self._classes) > 255:
            raise UnsupportedTokenizer("a pattern with more than 255 classes of characters")
        found = np.repeat(columns, np.diff(np.append(changes, len(chars))))
        if chars[0] == "\0":  # the first block that is asked for
            self._ascii_width = int(found[:0x80].max()) + 1
        if len(self._classes) > self._classes_in_tables:
            self._tables = _flat_tables(self._program.automaton(list(self._classes)), self._ascii_width)
            self._classes_in_tables = len(self._classes)
        return found


def _flat_tables(automaton: Automaton, ascii_width: int) -> tuple[Any, ...]:
    """Lay the automaton out for `_split`, where a state is the offset of its row.

    `chained` begins the next match where one ends, and `cuts` marks those moves. It dies where the general
    loop is needed: at a gap, or to go back to an earlier end of the match. After the columns for one
    character, its rows have a column for each pair of ASCII characters, if the table stays small.
    """
    moves, accepts = automaton
    cuts = (moves == DEAD) & accepts
    chained = np.where(cuts, moves[START], moves)
    width = ascii_width if len(moves) * ascii_width**2 <= _MAX_PAIR_CELLS else 0
    halfway = chained[:, :width]
    pair_moves, pair_cuts = chained[halfway, :width], cuts[:, :width, None] + 2 * cuts[halfway, :width]

    def flat(single: Array, pairs: Array, dtype: type) -> Array:
        return np.hstack([single, pairs.reshape(len(moves), -1)]).astype(dtype).ravel()

    row = moves.shape[1] + width**2
    return (
        *(flat(table * row, pair_moves * row, np.uint32) for table in (moves, chained)),
        *(flat(table, pair_cuts, np.uint8) for table in (accepts, cuts)),
        (moves[START] != DEAD).astype(np.uint8),
        width,
    )


@kernel
def _split(
    data: Array,
    starts: Array,
    ends: Array,
    columns: Array,
    moves: Array,
    chained: Array,
    accepts: Array,
    cuts: Array,
    opens: Array,
    ascii_width: int,
    actions: Array,
    plain: bool,
    out_starts: Array,
    out_ends: Array,
    first: Array,
) -> None:
    count, start_state = 0, START * (len(opens) + ascii_width**2)
    for span in range(len(starts)):
        first[span] = count
        at, end, before = starts[span], ends[span], _NOTHING
        done = at
        while done < end:
            if plain and done == at:
                # Match after match, with no branch at the end of a word, which the processor cannot predict.
                state, known = start_state, count
                while at < end and state != DEAD:
                    eight = load(data, at)
                    if ascii_width and at + 8 <= end and not eight & HIGH_BITS:
                        found = 0
                        for byte in range(0, 8, 2):
                            pair = get(columns, get(data, at + byte)) * ascii_width
                            cell = len(opens) + pair + get(columns, get(data, at + byte + 1))
                            found |= get(cuts, state + cell) << byte
                            state = get(chained, state + cell)
                        put_eight(out_ends, count, _SET_BITS, 8 * found, at)
                        count += get(_BIT_COUNTS, found)
                        at += 8
                        continue
                    stop = min(at + 8, end)
                    while at < stop:
                        point, size = decode(load(data, at))
                        cell = state + get(columns, point)
                        put(out_ends, count, at)
                        count += get(cuts, cell)
                        state = get(chained, cell)
                        at += size
                if get(accepts, state + END):
                    put(out_ends, count, end)
                    count += 1
                if count > known:
                    put(out_starts, known, done)
                    copy(out_starts, known + 1, out_ends, known, count - known - 1)
                    done = get(out_ends, count - 1)
                at = done

            width = 0
            while at < end:
                point, width = decode(load(data, at))
                if get(opens, get(columns, point)):
                    break
                at += width
                while at + 8 <= end and not load(data, at) & HIGH_BITS:
                    opening = 0
                    for byte in range(8):
                        opening |= get(opens, get(columns, get(data, at + byte)))
                    if opening:
                        while not get(opens, get(columns, get(data, at))):
                            at += 1
                        break
                    at += 8
            state, ahead, matched = start_state, at, at
            while ahead < end and state != DEAD:
                point, size = decode(load(data, ahead))
                cell = state + get(columns, point)
                if get(accepts, cell):
                    matched = ahead
                state = get(moves, cell)
                ahead += size
            if get(accepts, state + END):
                matched = end
            if matched == at and at < end:
                # A start that reaches the state of the failed one fails too. Without this, `\s+$` is quadratic.
                failed = get(moves, start_state + get(columns, decode(load(data, at))[0]))
                at += width
                while at < end and failed != DEAD:
                    point, width = decode(load(data, at))
                    failed = get(moves, failed + get(columns, point))
                    if failed != get(moves, start_state + get(columns, point)):
                        break
                    at += width
                continue

            for kind in range(2):
                stop = at if kind == _GAP else matched
                if stop > done:
                    if actions[before, kind] == _KEEP:
                        put(out_starts, count, done)
                        count += 1
                    if actions[before, kind] != _DROP:
                        put(out_ends, count - 1, stop)
                    before, done = kind, stop
            at = done
    first[len(starts)] = count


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

    def encode(self, spans: Spans, scratch: ScratchArrays, encode_text: Callable[[Spans], Ragged]) -> Ragged:
        """Return the ids of each group. `encode_text` gets the text between the added tokens."""
        kinds = _KINDS.covering(spans.text.blocks if self._reads_neighbours else np.zeros(0, np.int64))
        starts, ends, places, which = scratch.integers(self, 4, spans.size + 1)
        first, before = (np.empty(len(spans.starts) + 1, np.int64) for _ in range(2))
        rules = self._openings.ravel(), self._trie, self._options, kinds
        _find_added(
            spans.text.data, spans.starts, spans.ends, *rules, starts, ends, first, places, which, before
        )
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
def _find_added(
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
    """Finds the clusters of characters that a normalizer may change, and has the library normalise each once.

    A cluster is a character with everything that may combine with it, under Unicode normalisation or in a
    grapheme. It may be larger than necessary, so Python's Unicode version need not be the library's.
    """

    def __init__(self, step: Normalize) -> None:
        self._normalize = step.function()
        self._by_grapheme = step.config["type"] == "Precompiled"
        self._flags = CharTable(lambda chars: list(map(self._classify, chars)))

    def clusters(self, spans: Spans, scratch: ScratchArrays) -> tuple[Array, Array, Array]:
        """Return the starts and ends of the clusters that may change, and the first of each span."""
        flags = self._flags.covering(spans.text.blocks)
        starts, ends = scratch.integers(self, 2, spans.size)
        first = np.empty(len(spans.starts) + 1, np.int64)
        _find_clusters(
            spans.text.data, spans.starts, spans.ends, flags, not flags[:0x80].any(), starts, ends, first
        )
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
def _find_clusters(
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
