"""Runs a tokenizer's steps over a batch of texts, with a cache of words. Each step is one call without the GIL."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from prep.core.arrays import Array, Ragged, bounds_of, utf8_rows
from prep.core.compiled import inline, kernel
from prep.tokenizers.compiled import steps
from prep.tokenizers.compiled.memory import (
    PADDING,
    ScratchArrays,
    Spans,
    Text,
    copy,
    get,
    load,
    prefetch,
    put,
    rewritten,
    spans_of,
    spliced,
)
from prep.tokenizers.compiled.models import load_model
from prep.tokenizers.compiled.scanning import AddedTokens, Normalizer, Splitter, stripped
from prep.tokenizers.tokenizer import byte_level_name

# A slot is eight uint32, half a cache line: four of key, the number of ids, and up to three ids.
# A short word is its own key, with its size in the last byte. A long word's key is its hash and its size.
_SLOT, _COUNT, _IDS = 8, 4, 5
_SHORT, _INLINE = 15, 3
_TEXT = 7
"""Where a long word's slot says where its text is. Its ids, and any more than three, are in the pool."""
_LONGEST = 128
_PENDING = 0xFFFFFFFF
"""The count of a word that is being encoded. In place of ids, the slot holds its number among the misses."""
_PROBES = 32
_AHEAD = 64
_SLOTS_USED, _TEXT_USED, _POOL_USED, _FULL = range(4)
_MIX, _REMIX = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
_MASKS = np.array([(1 << 8 * min(max(size, 0), 8)) - 1 for size in range(-8, _SHORT + 1)], np.uint64)


class WordCache:
    """One thread's cache from short texts to their ids. It is emptied when it is full.

    It takes 48 bytes per slot, and is of no use after `encode` has raised.
    """

    def __init__(self, slots: int) -> None:
        assert slots & (slots - 1) == 0
        memory = np.zeros((slots + 2) * _SLOT, np.uint32)
        self._table = memory[-memory.ctypes.data % 64 // 4 :][: slots * _SLOT]
        self._texts = np.empty(8 * slots + PADDING, np.uint8)
        self._pool = np.empty(2 * slots, np.uint32)
        self._used = np.zeros(4, np.int64)
        self._scratch = ScratchArrays()

    def encode(self, words: Spans, encode_new: Callable[[Spans], Ragged]) -> Ragged:
        """Return the ids of each group of words, valid until the next call. `encode_new` gets the unknown words."""
        count, groups = len(words.starts), len(words.groups)
        room = _INLINE * count + words.size
        ids = self._scratch.integers("ids", 1, room // 2 + 1)[0].view(np.uint32)[:room]
        bounds, before = np.empty(groups, np.int64), np.empty(groups, np.int64)
        places, which, new_words, slots = self._scratch.integers("misses", 4, count)
        stores = self._table, self._texts, self._pool, self._used
        keys = np.empty(3 * _AHEAD, np.uint64)
        source = words.text.data, words.starts, words.ends, words.groups
        missed = _look_up(*source, *stores, keys, ids, bounds, before, places, which, new_words, slots)
        found = Ragged(ids[: bounds[-1]], bounds)
        if not missed:
            return found
        starts, ends = words.starts[new_words[:missed]], words.ends[new_words[:missed]]
        new = encode_new(Spans(words.text, starts, ends, np.arange(missed + 1), int((ends - starts).sum())))
        _store(slots[:missed], *new, self._table, self._pool, self._used)
        if self._used[_FULL]:
            self._table[:] = self._used[:] = 0
        return spliced(found, places[: before[-1]], before, new, which[: before[-1]])


@inline
def _same(data: Array, start: int, texts: Array, at: int, size: int) -> bool:
    different = load(data, start + size - 8) ^ load(texts, at + size - 8)
    for offset in range(0, size - 8, 8):
        different |= load(data, start + offset) ^ load(texts, at + offset)
    return bool(different == 0)


@kernel
def _look_up(
    data: Array,
    starts: Array,
    ends: Array,
    groups: Array,
    table: Array,
    texts: Array,
    pool: Array,
    used: Array,
    keys: Array,
    ids: Array,
    bounds: Array,
    before: Array,
    places: Array,
    which: Array,
    new_words: Array,
    slots: Array,
) -> int:
    """Write the ids of the known words, and return the number of distinct unknown ones.

    Those go to `new_words` and their `slots`. `places` and `which` say where in `ids` each of them belongs.
    """
    mask, words = len(table) - _SLOT, len(starts)
    written = missed = hole = group = 0
    spare = len(ids) - _INLINE * words
    for base in range(0, words, _AHEAD):
        stop = min(base + _AHEAD, words)
        for word in range(base, stop):
            start = get(starts, word)
            size = get(ends, word) - start
            if size <= _SHORT:
                low = load(data, start) & load(_MASKS, size + 8)
                high = load(data, start + 8) & load(_MASKS, size) | np.uint64(size + 1) << np.uint64(56)
            else:
                low, high = load(data, start + size - 8), np.uint64(size)
                for offset in range(0, min(size, _LONGEST) - 8, 8):
                    low = (low ^ low >> np.uint64(29)) * _REMIX + load(data, start + offset)
            mixed = low * _MIX + high * _REMIX
            slot = np.int64((mixed ^ mixed >> np.uint64(32)) * _MIX >> np.uint64(32)) & mask
            prefetch(table, slot)
            put(keys, 3 * (word - base), low)
            put(keys, 3 * (word - base) + 1, high)
            put(keys, 3 * (word - base) + 2, slot)

        for word in range(base, stop):
            while get(groups, group) == word:
                bounds[group], before[group] = written, hole
                group += 1
            low, high = load(keys, 3 * (word - base)), load(keys, 3 * (word - base) + 1)
            slot, short = get(keys, 3 * (word - base) + 2), high >> np.uint64(56) != 0
            found = False
            for _ in range(_PROBES):
                found = (load(table, slot) == low) & (load(table, slot + 2) == high)
                if found or not load(table, slot + 2):
                    break
                slot = slot + _SLOT & mask
            count = get(table, slot + _COUNT)
            if found & short & (count <= _INLINE):
                copy(ids, written, table, slot + _IDS, _INLINE)
                written += count
                continue

            start = get(starts, word)
            size = get(ends, word) - start
            found = found and (short or _same(data, start, texts, get(table, slot + _TEXT), size))
            if found and count <= spare and count != _PENDING:
                copy(ids, written, pool, get(table, slot + _IDS), count)
                written += count
                spare -= count
                continue
            places[hole] = written
            if found and count == _PENDING:
                which[hole] = get(table, slot + _IDS)
                hole += 1
                continue
            which[hole], new_words[missed], slots[missed] = missed, word, -1
            if used[_SLOTS_USED] * _SLOT * 2 > len(table) or used[_TEXT_USED] + _LONGEST > len(texts):
                used[_FULL] = 1
            elif size <= _LONGEST and not load(table, slot + 2):
                for half in range(4):
                    table[slot + half] = (low if half < 2 else high) >> np.uint64(half % 2 * 32)
                table[slot + _COUNT], table[slot + _IDS], slots[missed] = _PENDING, missed, slot
                used[_SLOTS_USED] += 1
                if not short:
                    table[slot + _TEXT] = used[_TEXT_USED]
                    copy(texts, used[_TEXT_USED], data, start, size)
                    used[_TEXT_USED] += size
            hole += 1
            missed += 1
    for rest in range(group, len(groups)):
        bounds[rest], before[rest] = written, hole
    return missed


@kernel
def _store(slots: Array, ids: Array, bounds: Array, table: Array, pool: Array, used: Array) -> None:
    for miss in range(len(slots)):
        slot, count = slots[miss], bounds[miss + 1] - bounds[miss]
        if slot < 0:
            continue
        table[slot + _COUNT] = count
        if count <= _INLINE and load(table, slot + 2) >> np.uint64(56):
            copy(table, slot + _IDS, ids, bounds[miss], count)
        elif used[_POOL_USED] + count <= len(pool):
            table[slot + _IDS] = used[_POOL_USED]
            copy(pool, used[_POOL_USED], ids, bounds[miss], count)
            used[_POOL_USED] += count
        else:
            used[_FULL] = 1


WORD_SLOTS, _CLUSTER_SLOTS = 1 << 20, 1 << 17
_BATCH_BYTES = 1 << 20
_WORDS = "the cat sat on a mat"
_LETTERS = np.array(list(map(ord, byte_level_name(bytes(range(256))))))


@dataclass
class _ThreadState:
    """What one call needs for itself."""

    caches: dict[object, WordCache] = field(default_factory=dict)
    scratch: ScratchArrays = field(default_factory=ScratchArrays)
    unproven: list[Array] = field(default_factory=list)

    def cache(self, owner: object, slots: int) -> WordCache:
        if owner not in self.caches:
            self.caches[owner] = WordCache(slots)
        return self.caches[owner]

    def note_changes(self, spans: Spans, starts: Array, first: Array) -> None:
        """Note the rows whose first character is changed. Only the library knows if they still count as first."""
        if spans.rows is not None:
            changed = np.flatnonzero((spans.rows >= 0) & (first[:-1] < first[1:]))
            self.unproven.append(spans.rows[changed[starts[first[changed]] == spans.starts[changed]]])


_Encode = Callable[[Spans, _ThreadState], Ragged]


class Pipeline:
    """A compiled tokenizer. It is safe to share between threads."""

    def __init__(self, recipe: steps.TokenizerRecipe, word_slots: int | None = None) -> None:
        slots = word_slots or WORD_SLOTS
        model, cached = load_model(recipe), _cached_from(recipe.steps)
        encode: _Encode = lambda spans, _: model(spans)  # noqa: E731
        for number in reversed(range(len(recipe.steps))):
            encode = _chain(recipe.steps[number], _cached(encode, slots) if number + 1 == cached else encode)
        self._encode = encode
        self._tracks_rows = any(map(_needs_rows, recipe.steps))
        self._idle: list[_ThreadState] = []

    def encode(self, texts: Ragged) -> tuple[Ragged, Array]:
        """Return the ids of the texts, and the rows whose ids may be wrong."""
        data, offsets = texts
        try:
            state = self._idle.pop()
        except IndexError:
            state = _ThreadState()
        state.unproven = [np.zeros(0, np.int64)]
        batches = max(1, round(int(offsets[-1]) / _BATCH_BYTES))
        cuts = np.searchsorted(offsets, np.arange(1, batches) * offsets[-1] // batches).tolist()
        ids, bounds = [np.zeros(0, np.uint32)], [np.zeros(1, np.int64)]
        for start, stop in itertools.pairwise(sorted({0, *cuts, len(offsets) - 1})):
            spans = spans_of(data, offsets[start : stop + 1])
            batch = self._encode(
                spans._replace(rows=np.arange(start, stop)) if self._tracks_rows else spans, state
            )
            ids.append(batch.values.copy())
            bounds.append(batch.bounds[1:] + bounds[-1][-1])
        unproven = np.unique(np.concatenate(state.unproven))
        self._idle.append(state)  # not after an error, which may leave its caches half written
        return Ragged(np.concatenate(ids), np.concatenate(bounds)), unproven


def _needs_rows(step: steps.Step) -> bool:
    return isinstance(step, steps.Prepend) and step.first_only


def _cached_from(chain: tuple[steps.Step, ...]) -> int | None:
    """Return the number of steps before the cache: up to the first split into words. The rest run on misses."""
    sample = spans_of(*utf8_rows([_WORDS, _WORDS.replace(" ", steps.META_SPACE)]))
    for count, step in enumerate(chain, 1):
        can_cache = not any(map(_needs_rows, chain[count:]))
        if (
            can_cache
            and isinstance(step, steps.SplitStep)
            and len(Splitter(step).parts(sample, ScratchArrays())[0]) > 5
        ):
            return count
    return None


def _cached(rest: _Encode, slots: int) -> _Encode:
    return lambda words, state: state.cache(rest, slots).encode(words, lambda new: rest(new, state))


def _chain(step: steps.Step, rest: _Encode) -> _Encode:
    """Return a function that applies a step and then the rest."""
    change: Callable[[Spans, _ThreadState], Spans]
    match step:
        case steps.Added():
            added = AddedTokens(step)
            return lambda spans, state: added.encode(spans, state.scratch, lambda text: rest(text, state))
        case steps.SplitStep():
            splitter = Splitter(step)
            return lambda spans, state: rest(spans.divided(*splitter.parts(spans, state.scratch)), state)
        case steps.ByteLetters():
            change = _as_letters
        case steps.Normalize():
            change = functools.partial(_normalized, Normalizer(step))
        case steps.Replace(pattern, content):
            matches = Splitter(steps.SplitStep(pattern, "Removed", invert=True))
            change = functools.partial(_replaced, matches, utf8_rows([content]))
        case steps.Prepend():
            change = functools.partial(_prefixed, step)
        case steps.Strip():
            change = functools.partial(_stripped, step)
    return lambda spans, state: rest(change(spans, state), state)


def _normalized(normalizer: Normalizer, spans: Spans, state: _ThreadState) -> Spans:
    starts, ends, first = normalizer.clusters(spans, state.scratch)
    if not len(starts):
        return spans
    state.note_changes(spans, starts, first)
    clusters = Spans(spans.text, starts, ends, np.arange(len(starts) + 1), spans.size)
    values, bounds = state.cache(normalizer, _CLUSTER_SLOTS).encode(clusters, normalizer.normalize)
    return rewritten(
        spans, starts, ends, first, Ragged(values.astype(np.uint8), bounds), clusters.groups[:-1]
    )


def _replaced(matches: Splitter, content: Ragged, spans: Spans, state: _ThreadState) -> Spans:
    starts, ends, first = matches.parts(spans, state.scratch)
    state.note_changes(spans, starts, first)
    return rewritten(spans, starts, ends, first, content, np.zeros(len(starts), np.int64))


def _prefixed(step: steps.Prepend, spans: Spans, state: _ThreadState) -> Spans:
    wanted = spans.starts < spans.ends
    for char in step.unless:
        equal = [spans.text.data[spans.starts + at] == byte for at, byte in enumerate(char.encode())]
        wanted &= ~np.all(equal, axis=0)
    if step.first_only:
        assert spans.rows is not None
        wanted &= spans.rows >= 0
        spans = spans._replace(rows=None)
    starts, first = spans.starts[wanted], bounds_of(wanted)
    state.note_changes(spans, starts, first)
    return rewritten(spans, starts, starts, first, utf8_rows([step.text]), np.zeros(len(starts), np.int64))


def _stripped(step: steps.Strip, spans: Spans, state: _ThreadState) -> Spans:
    new = stripped(spans, step)
    moved = new.starts > spans.starts
    state.note_changes(spans, spans.starts[moved], bounds_of(moved))
    return new


def _as_letters(spans: Spans, state: _ThreadState) -> Spans:
    state.note_changes(spans, spans.starts, np.arange(len(spans.starts) + 1))
    text, bounds = Text(2 * spans.size), np.zeros(len(spans.starts) + 1, np.int64)
    _write_letters(spans.text.data, spans.starts, spans.ends, _LETTERS, text.data, bounds)
    text.size = int(bounds[-1])
    return Spans(text, bounds[:-1], bounds[1:], spans.groups, text.size, spans.rows)


@kernel
def _write_letters(
    data: Array, starts: Array, ends: Array, letters: Array, out: Array, bounds: Array
) -> None:
    size = 0
    for span in range(len(starts)):
        for at in range(starts[span], ends[span]):
            point = get(letters, get(data, at))
            put(out, size, point if point < 0x80 else 0xC0 | point >> 6)
            put(out, size + 1, 0x80 | point & 0x3F)
            size += 1 + (point >= 0x80)
        bounds[span + 1] = size
