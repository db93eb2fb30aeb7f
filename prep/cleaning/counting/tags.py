"""Tags each byte of UTF-8 texts with the kind of its character, and hashes and counts spans of such bytes.

Beside the UTF-8 `data` lies an array of `tags`, which gives each byte its kind and two flags. A kind is named by
a typical member. Indices are cast to unsigned, which spares numba's check for negative ones.
"""

import functools
import unicodedata
from typing import Any, cast

import numpy as np
from numba import boolean, int64
from numba.extending import intrinsic

from prep.core.arrays import Array
from prep.core.compiled import F, kernel

KINDS = " \naA0x©.…,!\"'(*:=/-—+^%$|"
"""Space, line break, lower and upper case, digit, the rest, pictograph, and from `.` on punctuation."""
LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
TABLE_SIZE = 0x20000
"""Nearly all characters beyond this are ideographs, so all count as letters."""

_MEMBERS = {
    "\n": LINE_BREAKS,
    " ": "\t\x1f",
    "!": "!?。！？｡．؟۔।॥։።။។‼‽⁇⁈⁉",
    '"': '"`´「」『』（）',
    "'": "'’",
    "(": ";_#&¿¡，、；：～·،؛",
    ":": ":<>",
    "-": "-~",
    "—": "—–",
    "$": "§",
    **{kind: kind for kind in ".…,*=/+^%|"},
}
LISTED = {member: kind for kind, members in _MEMBERS.items() for member in members}
BY_CATEGORY = {
    **dict.fromkeys(["Ll", "Lm", "Lo"], "a"),
    **dict.fromkeys(["Lu", "Lt"], "A"),
    **dict.fromkeys(["Ps", "Pe"], "("),
    **dict.fromkeys(["Pi", "Pf"], '"'),
    **dict.fromkeys(["Pc", "Pd", "Po", "Cc"], "|"),
    "Zs": " ",
    "Nd": "0",
    "So": "©",
    "Sc": "$",
}


@functools.cache
def kind_table() -> Array:
    """Return the index in `KINDS` for each code point below `TABLE_SIZE`."""
    numbers = {category: KINDS.index(kind) for category, kind in BY_CATEGORY.items()}
    categories, rest = map(unicodedata.category, map(chr, range(TABLE_SIZE))), KINDS.index("x")
    table = np.array([numbers.get(category, rest) for category in categories], np.uint8)
    for member, kind in LISTED.items():
        table[ord(member)] = KINDS.index(kind)
    return table


def entry_point(function: F) -> F:
    """Compile a kernel that Python calls. It allocates nothing, and so needs no reference counts on its arrays.

    Counting references at every call of a small function made these filters several times slower.
    """
    compiled: Any = kernel(function)
    compiled.targetoptions.update(_nrt=False, no_cfunc_wrapper=True)
    return cast(F, compiled)


def routine(function: F) -> F:
    """Compile a function that only kernels may call. Without a wrapper for Python it compiles much sooner."""
    compiled: Any = entry_point(function)
    compiled.targetoptions.update(no_cpython_wrapper=True)
    return cast(F, compiled)


KIND, STARTS_TOKEN, CONTINUES = 0x1F, 0x40, 0x80
"""The bits of a tag. `CONTINUES` marks each byte of a character but the first."""
SPACE, NEWLINE, LOWER, UPPER, DIGIT, PICTOGRAPH, FULL_STOP, ELLIPSIS = map(KINDS.index, " \naA0©.…")
LINE_FEED = ord("\n")
BLOCK = 64
"""Bytes that `block_bits` reads at once. As many follow the last text."""
EACH_BYTE = np.uint64(0x0101010101010101)
FREE = np.uint64(2**64 - 1)
"""An empty slot of a hash table."""
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
U: Any = np.uint64
signed: Any = np.int64
narrow: Any = np.uint32
"""For counters, so that a vector holds twice as many."""


def kind_set(kinds: str) -> int:
    return sum(1 << KINDS.index(kind) for kind in set(kinds))


def packed(word: str) -> int:
    """Return up to seven bytes as `pack` does."""
    return int.from_bytes(word.encode() + b"\1", "little")


SENTENCE_ENDS = kind_set(".!")
_THREE_DOTS = np.uint64(packed("..."))


@routine
def is_one_of(tag: Any, kinds: int) -> Any:
    return (kinds >> (tag & KIND)) & 1 != 0


@routine
def load(data: Array, at: int) -> Any:
    """Read eight bytes. The compiler makes one instruction of this."""
    value = U(0)
    for byte in range(8):
        value |= U(data[U(at) + U(byte)]) << U(8 * byte)
    return value


@routine
def block_bits(tags: Array, at: int, end: int, starts: bool, lowest_kind: int) -> Any:
    """Return a bit for each of the next tags of at least this kind, and with `starts` that starts a token.

    A loop over the set bits has one unpredictable branch per block, where a loop over bytes has one per word.
    """
    bits = U(0)
    for part in range(0, BLOCK, 8):
        eight = load(tags, at + part)
        high_enough = ((eight & EACH_BYTE * U(KIND)) + EACH_BYTE * U(32 - lowest_kind)) >> U(5)
        flagged = eight >> U(6) if starts else EACH_BYTE
        bits |= ((high_enough & flagged & EACH_BYTE) * U(0x0102040810204080)) >> U(56) << U(part)
    return bits if end - at >= BLOCK else bits & (U(1) << U(end - at)) - U(1)


@intrinsic  # type: ignore[untyped-decorator]
def lowest_bit(context: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of a uint64, in one instruction."""
    return int64(bits), lambda target, builder, _, given: builder.cttz(
        given[0], target.get_constant(boolean, True)
    )


@routine
def pack(data: Array, start: int, end: int) -> Any:
    """Return fewer than eight bytes as a number, with a 1 above them to show their length."""
    top = U(1) << U(8 * (end - start))
    return (load(data, start) & (top - U(1))) | top


@routine
def combine(state: Any, value: Any) -> Any:
    value, state = value * MULTIPLIER, state * MULTIPLIER
    return (state << U(29) | state >> U(35)) + (value ^ value >> U(32)) * MULTIPLIER


@routine
def hash_span(data: Array, start: int, end: int) -> Any:
    state = U(end - start)
    while end - start > 14:
        state = combine(state, load(data, start))
        start += 8
    middle = (start + end) >> 1  # in two halves, so that few words need the loop
    return combine(combine(state, pack(data, start, middle)), pack(data, middle, end))


@routine
def count_flags(tags: Array, start: int, end: int, flag: int) -> int:
    count: int = narrow(0)
    for at in range(U(start), U(end)):
        count = narrow(count + (tags[at] & flag != 0))
    return count


@routine
def count_chars(tags: Array, start: int, end: int) -> int:
    return end - start - count_flags(tags, start, end, CONTINUES)


@routine
def line_end(data: Array, at: int, end: int) -> int:
    while at < end:
        others = load(data, at) ^ (EACH_BYTE * U(LINE_FEED))
        zeros = (others - EACH_BYTE) & ~others & (EACH_BYTE * U(0x80))
        if zeros != 0:
            return int(min(at + (lowest_bit(zeros) >> 3), end))
        at += 8
    return end


@routine
def stripped(tags: Array, start: int, end: int) -> tuple[int, int]:
    while start < end and tags[U(start)] & KIND <= NEWLINE:
        start += 1
    while start < end and tags[U(end - 1)] & KIND <= NEWLINE:
        end -= 1
    return start, end


@routine
def ends_with_dots(data: Array, start: int, end: int) -> bool:
    return bool(end - start >= 3 and pack(data, end - 3, end) == _THREE_DOTS)


@routine
def cleared(table: Array, entries: int) -> Any:
    """Empty as much of a hash table as `entries` need, and return the mask of its slots."""
    size = 16
    while size < 4 * entries and size < len(table):
        size *= 2
    for slot in range(size):
        table[slot] = FREE
    return U(size - 1)


@routine
def is_repeat(table: Array, mask: Any, value: Any, remember: bool) -> bool:
    """Look a hash up in a table of them, and add it if it is new."""
    slot, value = (value >> U(32)) & mask, value >> U(1)
    while table[slot] != FREE and table[slot] != value:
        slot = (slot + U(1)) & mask
    if table[slot] == value:
        return True
    if remember:
        table[slot] = value
    return False


@routine
def count_byte(data: Array, start: int, end: int, byte: int) -> int:
    count: int = narrow(0)
    for at in range(U(start), U(end)):
        count = narrow(count + (data[at] == np.uint8(byte)))
    return count


_RETURN = ord("\r")


@entry_point
def tag_kinds(source: Array, offsets: Array, table: Array, data: Array, tags: Array, bounds: Array) -> None:
    """Copy texts with every line break as a line feed, and tag the copy."""
    to = 0
    for row in range(len(offsets) - 1):
        at, end = offsets[row], offsets[row + 1]
        while at < end:
            while at + 8 <= end:
                eight = load(source, at)
                if (eight | eight - EACH_BYTE * U(0x20)) & EACH_BYTE * U(0x80):  # not all are printable ASCII
                    break
                for step in range(8):
                    data[U(to + step)] = eight >> U(8 * step)
                for step in range(8):
                    tags[U(to + step)] = table[eight >> U(8 * step) & U(0xFF)]
                at, to = at + 8, to + 8
            while at < end and 0x20 <= source[U(at)] < 0x80:
                data[U(to)], tags[U(to)] = source[U(at)], table[source[U(at)]]
                at, to = at + 1, to + 1
            if at == end:
                break
            byte, at = source[U(at)], at + 1
            more = (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0)
            point = np.int64(byte) & (0x7F >> more)
            for step in range(more):
                point = point << 6 | source[U(at + step)] & 0x3F
            kind = table[U(point)] if point < TABLE_SIZE else LOWER
            data[U(to)], tags[U(to)] = LINE_FEED if kind == NEWLINE else byte, kind
            to += 1
            if kind != NEWLINE:
                for step in range(more):
                    data[U(to)], tags[U(to)] = source[U(at + step)], kind | CONTINUES
                    to += 1
            at += more + (byte == _RETURN and at < end and source[U(at)] == LINE_FEED)
        bounds[row + 1] = to
