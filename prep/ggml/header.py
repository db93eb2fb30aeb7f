"""Parses GGUF headers. `GGUFReader` is not used because it spends seconds on the vocabulary, which we skip."""

import functools
import itertools
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from prep.core.errors import InputError
from prep.core.signatures import Signature, identify_file
from prep.core.untrusted import printable
from prep.stores.files import File


class TensorType(NamedTuple):
    name: str
    block_values: int
    block_bytes: int


# The gguf package's table lacks some of these, and is slow to import.
TYPES = {
    number: TensorType(*rest)
    for number, rest in {
        0: ("F32", 1, 4), 1: ("F16", 1, 2), 28: ("F64", 1, 8), 30: ("BF16", 1, 2), 43: ("F8_E4M3", 1, 1),
        24: ("I8", 1, 1), 25: ("I16", 1, 2), 26: ("I32", 1, 4), 27: ("I64", 1, 8),
        2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22), 7: ("Q5_1", 32, 24),
        8: ("Q8_0", 32, 34), 9: ("Q8_1", 32, 36), 41: ("Q1_0", 128, 18), 42: ("Q2_0", 64, 18),
        10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110), 12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176),
        14: ("Q6_K", 256, 210), 15: ("Q8_K", 256, 292),
        16: ("IQ2_XXS", 256, 66), 17: ("IQ2_XS", 256, 74), 22: ("IQ2_S", 256, 82),
        18: ("IQ3_XXS", 256, 98), 21: ("IQ3_S", 256, 110), 19: ("IQ1_S", 256, 50), 29: ("IQ1_M", 256, 56),
        20: ("IQ4_NL", 32, 18), 23: ("IQ4_XS", 256, 136),
        34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66), 39: ("MXFP4", 32, 17), 40: ("NVFP4", 64, 36),
    }.items()
}  # fmt: skip
TYPE_IDS = {kind.name: number for number, kind in TYPES.items()}

FLOATS = frozenset({0, 1, 30})
"""The ids of F32, F16 and BF16, which mean the same in every fork."""
LAST_SHARED_ID = 30
"""Forks number their own types from the next free id, so only higher ids are ambiguous."""


SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
_DIMENSIONS = 5
_COUNT_LIMIT = 1 << 20
"""The most tensors, and the most metadata keys, in one header."""
_ITEM_LIMIT = 1 << 24
"""The most strings and nested arrays in one header, since each must be skipped individually."""
_KEPT_TEXT = 1 << 16
_KEPT_ITEMS = 16
_NESTING = 8


@dataclass(frozen=True)
class Skipped:
    """A placeholder for a long array or string that was not read."""

    length: int
    strings: Callable[[], list[str]] = field(default=list, compare=False, repr=False)
    """Reads it, if it is an array of strings."""


@dataclass(frozen=True, slots=True)
class GgufTensor:
    name: str
    dimensions: tuple[int, ...]
    """As GGUF lists them: the row length first."""
    type_id: int
    file: File
    start: int
    big_endian: bool
    gap: int
    """The bytes up to the next tensor or the end of the file, padding included."""
    alignment: int

    @property
    def type(self) -> TensorType | None:
        return TYPES.get(self.type_id)

    @property
    def type_name(self) -> str:
        return self.type.name if self.type else f"type {self.type_id}"

    @property
    def size(self) -> int:
        return math.prod(self.dimensions)

    @property
    def bytes(self) -> int:
        return self.size // self.type.block_values * self.type.block_bytes if self.type else 0

    @property
    def has_whole_blocks(self) -> bool:
        return not self.type or (self.dimensions or (1,))[0] % self.type.block_values == 0

    @property
    def fits(self) -> bool:
        """Tell whether the gap is what the type needs, apart from padding."""
        padded = self.bytes + -self.bytes % self.alignment
        return not self.size or (self.has_whole_blocks and self.bytes <= self.gap <= padded)


@dataclass(frozen=True)
class GgufHeader:
    file: File
    version: int
    metadata: dict[str, Any]
    tensors: list[GgufTensor]


def read_header(file: File) -> GgufHeader:
    cursor = _Cursor(file)
    if not Signature.GGUF.matches(head := cursor.peek(64)):
        raise cursor.error(f"is {identify_file(head) or 'not a GGUF file'}")
    cursor.order = ">" if head[4:6] == b"\0\0" and any(head[6:8]) else "<"
    _, version = cursor.take("4sI")
    if version not in (2, 3):
        raise cursor.error(f"is GGUF version {version}, and prep reads 2 and 3. Convert it with llama.cpp")
    tensor_count, key_count = cursor.take("2Q")
    cursor.check_count(tensor_count, 24, "tensors", _COUNT_LIMIT)
    cursor.check_count(key_count, 13, "metadata keys", _COUNT_LIMIT)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        name, value = cursor.name(), cursor.value(*cursor.take("I"))
        if metadata.setdefault(name, value) != value and name == "general.alignment":
            raise cursor.error("gives two different alignments")
    listed = [_read_tensor_info(cursor) for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise cursor.error(f"has the alignment {alignment!r}, which is not a positive number")
    data = cursor.position + -cursor.position % alignment
    starts = sorted({offset for (_, dimensions, _), offset in listed if all(dimensions)})
    gaps = {start: end - start for start, end in itertools.pairwise([*starts, file.size - data])}
    tensors = [
        GgufTensor(*described, file, data + offset, cursor.order == ">", gaps.get(offset, 0), alignment)
        for described, offset in listed
    ]
    _check_offsets(cursor, tensors)
    return GgufHeader(file, version, metadata, tensors)


def _read_tensor_info(cursor: "_Cursor") -> tuple[tuple[str, tuple[int, ...], int], int]:
    name, (count,) = cursor.name(), cursor.take("I")
    if count > _DIMENSIONS:
        raise cursor.error(f"gives {printable(name)} {count:,} dimensions, but the limit is {_DIMENSIONS}")
    *dimensions, type_id, offset = cursor.take(f"{count}QIQ")
    if math.prod(max(1, length) for length in dimensions) >= 2**63:
        raise cursor.error(f"gives {printable(name)} the impossible shape {dimensions}")
    return (name, tuple(dimensions), type_id), offset


def _check_offsets(cursor: "_Cursor", tensors: list[GgufTensor]) -> None:
    """Raise for overlaps and truncation that no fork's format explains. `find_refusals` handles the rest."""
    end, before = 0, ""
    for tensor in sorted((each for each in tensors if each.size), key=lambda each: each.start):
        name, shared = printable(tensor.name), tensor.type_id <= LAST_SHARED_ID
        if shared and not tensor.has_whole_blocks:
            raise cursor.error(f"gives {name} rows that are not a whole number of {tensor.type_name} blocks")
        if tensor.start < end:
            raise cursor.error(f"has a damaged header: {name} overlaps {before}")
        stated_end, before = tensor.start + tensor.bytes, name
        certain = tensor.type_id in FLOATS or (shared and stated_end > cursor.file.size)
        end = stated_end if certain else tensor.start + min(1, tensor.bytes)
        if end > cursor.file.size:
            raise cursor.error(
                f"is cut off, or has a wrong offset: {name} ends at byte {stated_end:,} "
                f"of {cursor.file.size:,}. Download it again"
            )


class _Cursor:
    def __init__(self, file: File) -> None:
        self.file, self.order, self.position = file, "<", 0
        self._buffer, self._buffer_at, self._items = b"", 0, 0

    def error(self, what: str) -> InputError:
        return InputError(f"{self.file.input.path} {what}.")

    def check_count(self, count: int, least_bytes: int, what: str, limit: float = math.inf) -> None:
        if count * least_bytes > self.file.size - self.position:
            raise self.error(
                f"is cut off or damaged: at byte {self.position:,} it declares {count:,} {what}, "
                f"more than its {self.file.size:,} bytes can hold. Download it again"
            )
        if count > limit:
            raise self.error(f"declares {count:,} {what}, past prep's limit of {limit:,}")

    def peek(self, length: int) -> bytes:
        at = self._fill(length)
        return self._buffer[at : at + length]

    def take(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(self.order + layout, self._bytes(struct.calcsize(self.order + layout)))

    def name(self) -> str:
        (length,) = self.take("Q")
        self.check_count(length, 1, "bytes for a name", _KEPT_TEXT)
        return self._bytes(length).decode(errors="backslashreplace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in SCALARS:
            return self.take(SCALARS[kind])[0]
        if kind == STRING:
            (length,) = self.take("Q")
            return (
                self._skip(length, 1) if length > _KEPT_TEXT else self._bytes(length).decode(errors="replace")
            )
        if kind != ARRAY or depth > _NESTING:
            raise self.error(f"has a damaged header: a value of type {kind} before byte {self.position:,}")
        kind, count = self.take("IQ")
        if kind in SCALARS and count > _KEPT_ITEMS:
            return self._skip(count, struct.calcsize("<" + SCALARS[kind]))
        self.check_count(count, 1 if kind in SCALARS else 8, "array items", _ITEM_LIMIT - self._items)
        self._items += count
        if count <= _KEPT_ITEMS:
            return [self.value(kind, depth + 1) for _ in range(count)]
        if kind == STRING:
            strings = functools.partial(self._strings, self.position, count)
            self._skip_strings(count)
            return Skipped(count, strings)
        for _ in range(count):
            self.value(kind, depth + 1)
        return Skipped(count)

    def _strings(self, start: int, count: int) -> list[str]:
        cursor = _Cursor(self.file)
        cursor.order, cursor.position = self.order, start
        return [cursor.name() for _ in range(count)]

    def _skip(self, count: int, size: int) -> Skipped:
        self.check_count(count, size, "array items or characters")
        self.position += count * size
        return Skipped(count)

    def _skip_strings(self, count: int) -> None:
        """Skip an array of strings quickly: a vocabulary and its merges have half a million."""
        length_at = struct.Struct(self.order + "Q").unpack_from
        while count:
            self._need(8)
            at = self._fill(8)
            buffer, last = self._buffer, len(self._buffer) - 8
            while count and at <= last:
                at += 8 + length_at(buffer, at)[0]
                count -= 1
            self.position = self._buffer_at + at
        self._need(0)

    def _bytes(self, length: int) -> bytes:
        self._need(length)
        data = self.peek(length)
        self.position += length
        return data

    def _need(self, length: int) -> None:
        if self.position + length > self.file.size:
            raise self.error(
                f"is cut off or damaged: its header runs past its {self.file.size:,} bytes. Download it again"
            )

    def _fill(self, length: int) -> int:
        """Buffer `length` more bytes, or the rest of the file, and return the position's offset in the buffer."""
        at = self.position - self._buffer_at
        if at + length > len(self._buffer):
            # Growing steps keep a remote header to a few requests, and little past its end.
            step = max(length, min(max(1 << 16, self.position // 4), 1 << 22))
            self._buffer, self._buffer_at, at = self.file.read(self.position, step), self.position, 0
        return at
