"""Cuts spans at the matches of a pattern, as the Split pre-tokenizer of tokenizers does."""

import itertools
from typing import Any

import numpy as np

from prep.core.arrays import Array
from prep.core.compiled import kernel
from prep.tokenizers.compiled.automaton import DEAD, END, START, Automaton, Program
from prep.tokenizers.compiled.characters import CharTable, members
from prep.tokenizers.compiled.memory import HIGH_BITS, copy, decode, get, load, put, put_eight
from prep.tokenizers.compiled.regex import parse
from prep.tokenizers.compiled.spans import Scratch, Spans
from prep.tokenizers.compiled.steps import Split
from prep.tokenizers.tokenizer import Unsupported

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
    def __init__(self, step: Split) -> None:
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

    def parts(self, spans: Spans, scratch: Scratch) -> tuple[Array, Array, Array]:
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
            raise Unsupported("a pattern with more than 255 classes of characters")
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
