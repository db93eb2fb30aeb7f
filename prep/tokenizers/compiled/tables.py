"""A hash table from integers to integers, and a trie of byte strings that is stored in one."""

from collections.abc import Iterable

import numpy as np

from prep.core.arrays import Array
from prep.core.compiled import inline, kernel
from prep.core.ragged import utf8_rows
from prep.tokenizers.compiled.memory import get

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
