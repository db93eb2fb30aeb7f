"""GGUF files made from the format's description, good and bad, and a reader for what prep makes of them."""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

STRING, ARRAY, U32 = 8, 9, 4
SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
PLAIN = {"f4": 0, "f2": 1, "i1": 24, "i2": 25, "i4": 26, "i8": 27, "f8": 28}


class Raw(NamedTuple):
    """A tensor as it is stored. An int for `data` leaves a hole of so many bytes."""

    dimensions: tuple
    type_id: int
    data: bytes | int
    offset: int | None = None


def _value(kind, value, order):
    if kind == STRING:
        return struct.pack(order + "Q", len(data := value.encode())) + data
    if kind == ARRAY:
        inner, items = value
        return struct.pack(order + "IQ", inner, len(items)) + b"".join(_value(inner, x, order) for x in items)
    return struct.pack(order + SCALARS[kind], value)


def _raw(tensor, order):
    if isinstance(tensor, Raw):
        return tensor
    code = tensor.dtype.str[1:]
    return Raw(tensor.shape[::-1], PLAIN[code], tensor.astype(order + code).tobytes())


def write_gguf(path, tensors, metadata=(), version=3, alignment=32, order="<"):
    """`tensors` maps names to arrays or `Raw`, or lists such pairs. `metadata` lists (key, kind, value)."""
    pairs = tensors.items() if isinstance(tensors, dict) else tensors
    listed = [(name, _raw(tensor, order)) for name, tensor in pairs]
    metadata = [*metadata] + [("general.alignment", U32, alignment)] * (alignment != 32)
    head = b"GGUF" + struct.pack(order + "IQQ", version, len(listed), len(metadata))
    for key, kind, value in metadata:
        head += _value(STRING, key, order) + _value(U32, kind, order) + _value(kind, value, order)
    starts, end = [], 0
    for name, (dimensions, type_id, data, offset) in listed:
        starts.append(end + -end % alignment)
        end = starts[-1] + (data if isinstance(data, int) else len(data))
        fields = len(dimensions), *dimensions, type_id, starts[-1] if offset is None else offset
        head += _value(STRING, name, order) + struct.pack(f"{order}I{len(dimensions)}QIQ", *fields)
    head += bytes(-len(head) % alignment)
    with open(path, "wb") as file:
        file.write(head)
        for start, (_, tensor) in zip(starts, listed, strict=True):
            if not isinstance(tensor.data, int):
                file.seek(len(head) + start)
                file.write(tensor.data)
        file.truncate(len(head) + end)
    return Path(path)


def write_split(stem, parts):
    counts = [("split.count", 2, len(parts)), ("split.tensors.count", 5, sum(map(len, parts)))]
    return [
        write_gguf(f"{stem}-{at + 1:05d}-of-{len(parts):05d}.gguf", part, [("split.no", 2, at), *counts])
        for at, part in enumerate(parts)
    ]


def vocabulary(size):
    """What a BPE tokenizer puts into a header."""
    tokens = [f"Ġt{number:x}" for number in range(size)]
    return [
        ("tokenizer.ggml.tokens", ARRAY, (STRING, tokens)),
        ("tokenizer.ggml.token_type", ARRAY, (5, [1] * size)),
        ("tokenizer.ggml.merges", ARRAY, (STRING, [f"{token[:3]} {token[3:]}" for token in tokens])),
    ]


def read_f32bin(path):
    data = Path(path).read_bytes()
    return np.frombuffer(data, "<f4", offset=16).reshape(struct.unpack_from("<2q", data))


def same_bits(ours, theirs):
    """A NaN's payload is left aside, since it depends on the processor."""
    ours, theirs = np.ravel(ours), np.ravel(theirs)
    equal = ours.view(np.uint32) == theirs.view(np.uint32)
    return bool(equal.all() or (equal | np.isnan(ours) & np.isnan(theirs)).all())
