"""Encodes GGUF headers. `GGUFWriter` needs a path, and packs a vocabulary one value at a time."""

import array
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prep.core.errors import InputError
from prep.ggml.header import ARRAY, SCALARS, STRING, TYPE_IDS, TYPES

ALIGNMENT = 32
_KINDS = {letter: number for number, letter in SCALARS.items()}
_LETTERS = {bool: "?", int: "I", float: "f"}
_OTHER_LETTERS = {
    "split.no": "H",
    "split.count": "H",
    "split.tensors.count": "i",
    "general.sampling.top_k": "i",
}
"""llama.cpp refuses a key of another type than it expects."""


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    type: str
    shape: tuple[int, ...]
    """In numpy's order."""

    @property
    def bytes(self) -> int:
        kind = TYPES[TYPE_IDS[self.type]]
        return math.prod(self.shape) // kind.block_values * kind.block_bytes

    @property
    def padding(self) -> int:
        return -self.bytes % ALIGNMENT


def encode_metadata(metadata: Mapping[str, Any]) -> list[bytes]:
    """Encode each key with its value: a number, a text, a list of texts, or an `array.array`."""
    return [_text(key) + _value(value, _OTHER_LETTERS.get(key)) for key, value in metadata.items()]


def encode_header(metadata: Sequence[bytes], tensors: Sequence[TensorInfo]) -> bytes:
    """Return all that comes before the first tensor's bytes. Each tensor is to be followed by its padding."""
    parts, offset = [struct.pack("<4sI2Q", b"GGUF", 3, len(tensors), len(metadata)), *metadata], 0
    for tensor in tensors:
        numbers = len(tensor.shape), *tensor.shape[::-1], TYPE_IDS[tensor.type], offset
        parts.append(_text(tensor.name) + struct.pack(f"<I{len(tensor.shape)}QIQ", *numbers))
        offset += tensor.bytes + tensor.padding
    return b"".join([*parts, bytes(-sum(map(len, parts)) % ALIGNMENT)])


def _text(text: str) -> bytes:
    try:
        return len(encoded := text.encode()).to_bytes(8, "little") + encoded
    except UnicodeEncodeError as error:
        around = text[max(0, error.start - 40) : error.end + 40]
        raise InputError(
            f"A GGUF file holds only valid Unicode, and this text is none: {around!r}."
        ) from None


def _value(value: Any, letter: str | None) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _text(value)
    if isinstance(value, array.array):
        return struct.pack("<2IQ", ARRAY, _KINDS[value.typecode], len(value)) + value.tobytes()
    if isinstance(value, list):
        encoded = bytearray(struct.pack("<2IQ", ARRAY, STRING, len(value)))
        for each in value:
            encoded += _text(each)
        return bytes(encoded)
    letter = letter or _LETTERS[type(value)]
    return struct.pack(f"<I{letter}", _KINDS[letter], value)
