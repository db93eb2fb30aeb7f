"""What the kernels work on: raw memory, a hash table and a trie of integers, and spans of one buffer of text.

No memory operation checks its bounds. numba's cache notices edits to a kernel's own file only, so after
editing code that other files inline, as here, delete this package's `__pycache__`.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from prep.core.arrays import Array, Ragged, bounds_of, utf8_rows
from prep.core.compiled import inline, kernel
from prep.core.compiled import prefetch as prefetch
from prep.tokenizers.compiled.regex import BLOCK, BLOCKS

HIGH_BITS = np.uint64(0x8080808080808080)
_INT32, _BYTES = ir.IntType(32), ir.IntType(8).as_pointer()


def _address(context: Any, builder: Any, signature: Any, arguments: Any, number: int) -> Any:
    """Return a pointer to the element that two arguments name: an array, and then an index."""
    array = context.make_array(signature.args[number])(context, builder, arguments[number])
    return builder.gep(array.data, [arguments[number + 1]])


def _load(_: Any, array: Any, index: Any) -> Any:
    """Read the 8 bytes from `array[index]` on as one integer."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, 0)
        return builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)

    return types.uint64(array, types.int64), generate


def _get(_: Any, array: Any, index: Any) -> Any:
    """Read an integer as int64. `array[index]` would first test for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = builder.load(_address(context, builder, signature, arguments, 0))
        return context.cast(builder, value, array.dtype, types.int64)

    return types.int64(array, types.int64), generate


def _put(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write an integer, with no test for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, signature, arguments, 0))
        return context.get_dummy_value()

    return types.none(array, types.int64, array.dtype), generate


def _put_eight(_: Any, target: Any, to: Any, offsets: Any, start: Any, base: Any) -> Any:
    """Add `base` to eight uint8 offsets and write them as int64, in one vector."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide, narrow = (ir.VectorType(ir.IntType(bits), 8) for bits in (64, 8))
        out, source = (_address(context, builder, signature, arguments, number) for number in (0, 2))
        values = builder.zext(builder.load(builder.bitcast(source, narrow.as_pointer()), align=1), wide)
        bases = wide(None)
        for lane in range(8):
            bases = builder.insert_element(bases, arguments[4], _INT32(lane))
        builder.store(builder.add(values, bases), builder.bitcast(out, wide.as_pointer()), align=8)
        return context.get_dummy_value()

    return types.none(target, types.int64, offsets, types.int64, types.int64), generate


def _copy(_: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """Copy `count` elements between two arrays of one type."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        addresses = [
            builder.bitcast(_address(context, builder, signature, arguments, n), _BYTES) for n in (0, 2)
        ]
        size = builder.mul(arguments[4], arguments[4].type(target.dtype.bitwidth // 8))
        memcpy = builder.module.declare_intrinsic("llvm.memcpy", [_BYTES, _BYTES, size.type])
        builder.call(memcpy, [*addresses, size, ir.IntType(1)(0)])  # not volatile
        return context.get_dummy_value()

    return types.none(target, types.int64, source, types.int64, types.int64), generate


load, get, put, put_eight, copy = map(intrinsic, (_load, _get, _put, _put_eight, _copy))


@inline
def decode(loaded: int) -> tuple[Any, int]:
    """Return the first code point in eight loaded bytes of valid UTF-8, and its size.

    It takes no array, because numba would count references to that for every character.
    """
    eight = np.int64(loaded)
    point, size = eight & 0xFF, 1
    if point >= 0x80:
        point, size = (point & 0x3F) << 6 | eight >> 8 & 0x3F, 2
        if point >= 0x800:
            point, size = (point & 0x7FF) << 6 | eight >> 16 & 0x3F, 3
            if point >= 0x10000:
                point, size = (point & 0x7FFF) << 6 | eight >> 24 & 0x3F, 4
    return point, size


LOW = 0xFFFFFFFF
ROOT = 0
_MIX = np.uint64(0x9E3779B97F4A7C15)


def hash_table(keys: Array, values: Array) -> Array:
    """Build a table for `find`. Neither keys nor values are negative, and the last of equal keys counts."""
    table = _empty(2 * len(keys))
    _fill(table, keys, values)
    return table


def trie(tokens: Iterable[str], values: Array) -> Array:
    """Build a table for `child` and `whole`. The last of equal tokens counts."""
    rows, entries = utf8_rows(tokens), 4 * len(values)
    while not _fill_trie(table := _empty(entries), *rows, values):
        entries *= 2
    return table


def _empty(entries: int) -> Array:
    return np.full(2 << (entries + 1).bit_length(), -1, np.int64)


@inline
def home(key: int, size: int) -> int:
    """Return where the search for a key begins in a table of this size."""
    return int(np.int64(np.uint64(key) * _MIX >> np.uint64(36)) & size - 2)


@inline
def _place(table: Array, key: int) -> int:
    at, mask = home(key, len(table)), len(table) - 2
    while (get(table, at) != key) & (get(table, at) >= 0):
        at = at + 2 & mask
    return int(at)


@inline
def find(table: Array, key: int) -> int:
    """Return a key's value, or -1."""
    return int(get(table, _place(table, key) + 1))


@inline
def child(table: Array, node: int, byte: int) -> tuple[int, int]:
    """Return the node that a byte leads to, and the value of the token that ends there. Either may be -1."""
    edge = find(table, node << 8 | byte)
    return edge >> 32, -1 if edge < 0 else (edge & LOW) - 1


@kernel
def whole(table: Array, data: Array, start: int, end: int) -> tuple[int, int]:
    """Follow a text from the root, and return what `child` does for its last byte."""
    node, value = ROOT, -1
    while start < end and node >= 0:
        node, value = child(table, node, get(data, start))
        start += 1
    return node, value


@kernel
def longest(table: Array, node: int, data: Array, start: int, end: int) -> tuple[int, int]:
    """Return the end and the value of the longest token that a text begins with, or its start and -1."""
    stop, found = start, -1
    while start < end and node >= 0:
        node, value = child(table, node, get(data, start))
        start += 1
        if value >= 0:
            stop, found = start, value
    return stop, found


@kernel
def _fill(table: Array, keys: Array, values: Array) -> None:
    for number in range(len(keys)):
        at = _place(table, keys[number])
        table[at], table[at + 1] = keys[number], values[number]


@kernel
def _fill_trie(table: Array, data: Array, bounds: Array, values: Array) -> bool:
    """Insert the tokens, or return False if the table is too small."""
    nodes = 1
    for token in range(len(values)):
        node = ROOT
        for index in range(bounds[token], bounds[token + 1]):
            key = node << 8 | get(data, index)
            at = _place(table, key)
            if table[at] < 0:
                if 3 * nodes > len(table):
                    return False
                table[at], table[at + 1] = key, nodes << 32
                nodes += 1
            node = table[at + 1] >> 32
            if index + 1 == bounds[token + 1]:
                table[at + 1] = node << 32 | values[token] + 1
    return True


PADDING = 16
"""Kernels read this far past a position, so a buffer is longer than its text."""
_MAX_KEPT = 3 << 20


class Text:
    """A padded buffer of UTF-8, to be filled by its maker."""

    def __init__(self, size: int) -> None:
        self.size, self.data = size, np.empty(size + PADDING, np.uint8)
        self.data[size:] = 0
        self._blocks: Array | None = None

    @property
    def blocks(self) -> Array:
        """The numbers of the blocks of code points that occur."""
        if self._blocks is None:
            seen = np.zeros(BLOCKS, np.uint8)
            _mark_blocks(self.data, self.size, seen)
            self._blocks = seen.nonzero()[0]
        return self._blocks


class ScratchArrays:
    """One thread's arrays, kept between calls: new memory costs a page fault for every 4 KB."""

    def __init__(self) -> None:
        self._arrays: dict[object, Array] = {}

    def integers(self, owner: object, rows: int, size: int) -> Array:
        """Return rows of int64, which are the owner's until it asks again."""
        held = self._arrays.get(owner)
        if held is None or held.shape[1] < size:
            held = np.empty((rows, size + size // 4), np.int64)
            if size <= _MAX_KEPT:
                self._arrays[owner] = held
        return held


class Spans(NamedTuple):
    text: Text
    starts: Array
    ends: Array
    groups: Array
    """The first span of each group, and then their number. Ids are returned by group."""
    size: int
    """At least the bytes in all spans, which bounds the size of results."""
    rows: Array | None = None
    """If a step needs it: the row that each span is the very beginning of, or -1."""

    def divided(self, starts: Array, ends: Array, first: Array) -> "Spans":
        """Return parts of these spans. `first` holds each span's first part, and then their number."""
        rows = None
        if self.rows is not None:
            parents = np.repeat(np.arange(len(self.starts)), np.diff(first))
            rows = np.where(starts == self.starts[parents], self.rows[parents], -1)
        return Spans(self.text, starts, ends, first[self.groups], self.size, rows)

    def ungrouped(self) -> "Spans":
        return self._replace(groups=np.arange(len(self.starts) + 1))


def spans_of(data: Array, bounds: Array) -> Spans:
    """Copy texts that lie end to end into spans, each a group of its own."""
    text = Text(int(bounds[-1] - bounds[0]))
    text.data[: text.size] = data[bounds[0] : bounds[-1]]
    bounds = bounds - bounds[0]
    return Spans(text, bounds[:-1], bounds[1:], np.arange(len(bounds)), text.size)


def rewritten(spans: Spans, starts: Array, ends: Array, first: Array, new: Ragged, which: Array) -> Spans:
    """Replace parts of the spans, each with the row of `new` that `which` names. `first` is as in `divided`."""
    if not len(starts):
        return spans
    growth = new.sizes[which].sum() - (ends - starts).sum()
    text, bounds = Text(int((spans.ends - spans.starts).sum() + growth)), np.empty(len(first), np.int64)
    _rewrite(spans.text.data, spans.starts, spans.ends, starts, ends, first, *new, which, text.data, bounds)
    return Spans(text, bounds[:-1], bounds[1:], spans.groups, text.size, spans.rows)


def spliced(ids: Ragged, places: Array, before: Array, new: Ragged, which: Array) -> Ragged:
    """Insert the rows of `new` that `which` names. `before` counts the insertions before each bound of `ids`."""
    if not len(places):
        return ids
    growth = bounds_of(new.sizes[which])
    values = np.empty(len(ids.values) + growth[-1], np.uint32)
    _splice(ids.values, places, *new, which, values)
    return Ragged(values, ids.bounds + growth[before])


@kernel
def _mark_blocks(data: Array, size: int, seen: Array) -> None:
    at, seen[0] = 0, 1
    while at < size:
        if (load(data, at) | load(data, at + 8)) & HIGH_BITS:
            stop = min(at + 16, size)
            while at < stop:
                point, width = decode(load(data, at))
                put(seen, point // BLOCK, 1)
                at += width
        else:
            at += 16


@kernel
def _rewrite(
    data: Array,
    starts: Array,
    ends: Array,
    old_starts: Array,
    old_ends: Array,
    first: Array,
    new: Array,
    new_bounds: Array,
    which: Array,
    out: Array,
    bounds: Array,
) -> None:
    size = bounds[0] = 0
    for span in range(len(starts)):
        at = starts[span]
        for part in range(first[span], first[span + 1]):
            copy(out, size, data, at, old_starts[part] - at)
            size += old_starts[part] - at
            for index in range(new_bounds[which[part]], new_bounds[which[part] + 1]):
                put(out, size, get(new, index))
                size += 1
            at = old_ends[part]
        copy(out, size, data, at, ends[span] - at)
        size += ends[span] - at
        bounds[span + 1] = size


@kernel
def _splice(ids: Array, places: Array, new: Array, new_bounds: Array, which: Array, out: Array) -> None:
    at = size = 0
    for number in range(len(places)):
        copy(out, size, ids, at, places[number] - at)
        size += places[number] - at
        at = places[number]
        start, end = new_bounds[which[number]], new_bounds[which[number] + 1]
        copy(out, size, new, start, end - start)
        size += end - start
    copy(out, size, ids, at, len(ids) - at)
