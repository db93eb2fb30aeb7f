"""Decodes blocks of any ggml type to float32, with the same bits as ggml's C code."""

import functools
from collections.abc import Callable

import numpy as np

from prep.core.arrays import Array
from prep.ggml.header import TYPES


def _half(blocks: Array, at: int = 0) -> Array:
    """Return the float16 scale at byte `at` of each block, as a float32 column."""
    return blocks[:, at : at + 2].view("<f2").astype(np.float32)


def _packed(columns: Array) -> Array:
    """Copy columns into contiguous memory. Moving each row as one item saves numpy a loop per block."""
    return columns.view(f"V{columns.shape[1]}").flatten()


def _fields(columns: Array, bits: int, run: int) -> Array:
    """Unpack bit fields to one byte each: the lowest field of `run` bytes, then their next field, and so on."""
    words, mask = _packed(columns).view(np.uint64), np.uint64(0x0101010101010101 * (2**bits - 1))
    runs = np.empty((words.nbytes // run, 8 // bits), f"V{run}")
    for field in range(8 // bits):
        runs[:, field] = (words >> np.uint64(field * bits) & mask).view(runs.dtype)
    return runs.reshape(-1).view(np.uint64)


def _scaled(codes: Array, scales: Array) -> Array:
    """Multiply the codes by their scales, giving one row of values per scale."""
    values = codes.view(np.int8).astype(np.float32).reshape(scales.size, -1)
    values *= scales.reshape(-1, 1)
    return values


def _joined(low: Array, high: Array, zero: int) -> Array:
    high <<= np.uint64(4)
    low |= high
    codes = low.view(np.int8)
    codes -= np.int8(zero)
    return codes


def _q5_0(blocks: Array) -> Array:
    high = np.unpackbits(_packed(blocks[:, 2:6]).view(np.uint8), bitorder="little").view(np.uint64)
    return _scaled(_joined(_fields(blocks[:, 6:], 4, 16), high, 16), _half(blocks))


def _q8_0(blocks: Array) -> Array:
    return _scaled(_packed(blocks[:, 2:]), _half(blocks))


def _q4_k(blocks: Array) -> Array:
    # Eight scales and eight minima of 6 bits. The last four of each borrow the top bits of the first four.
    words = blocks[:, 4:16].view(np.uint32)
    scales, minima = (
        np.stack([first & 0x3F3F3F3F, last & 0x0F0F0F0F | first >> 2 & 0x30303030], axis=1).view(np.uint8)
        for first, last in ((words[:, 0], words[:, 2]), (words[:, 1], words[:, 2] >> 4))
    )
    values = _scaled(_fields(blocks[:, 16:], 4, 32), _half(blocks) * scales)
    values -= (_half(blocks, 2) * minima).reshape(-1, 1)
    return values


def _q6_k(blocks: Array) -> Array:
    codes = _joined(_fields(blocks[:, :128], 4, 64), _fields(blocks[:, 128:192], 2, 32), 32)
    return _scaled(codes, _half(blocks, 208) * blocks[:, 192:208].view(np.int8))


_FASTER: dict[str, Callable[[Array], Array]] = {"Q5_0": _q5_0, "Q8_0": _q8_0, "Q4_K": _q4_k, "Q6_K": _q6_k}
"""The types of a Q4_K_M model: the gguf package's arithmetic, up to four times as fast and without its import."""


_PLAIN = {"F32": "f4", "F16": "f2", "F64": "f8", "I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8"}


def _f8_e4m3(blocks: Array) -> Array:
    import ml_dtypes

    table: Array = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    return table[blocks]


def _q1_0(blocks: Array) -> Array:
    return np.where(np.unpackbits(blocks[:, 2:], axis=1, bitorder="little"), _half(blocks), -_half(blocks))


def _q2_0(blocks: Array) -> Array:
    codes = (blocks[:, 2:, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3).reshape(len(blocks), -1)
    values: Array = np.multiply(codes.view(np.int8) - np.int8(1), _half(blocks), dtype=np.float32)
    return values


_NOT_IN_PACKAGE: dict[str, Callable[[Array], Array]] = {
    "Q8_1": lambda blocks: blocks[:, 4:].view(np.int8) * _half(blocks),
    "Q8_K": lambda blocks: blocks[:, 4:260].view(np.int8) * blocks[:, :4].view("<f4"),
    "Q1_0": _q1_0,
    "Q2_0": _q2_0,
    "F8_E4M3": _f8_e4m3,
}
"""The types that the gguf package cannot decode."""


@functools.cache
def decoder(type_id: int, big_endian: bool = False) -> Callable[[bytes | memoryview], Array]:
    """Return a function from whole blocks to a flat array. Call this on one thread; the result is thread-safe."""
    kind, order = TYPES[type_id], ">" if big_endian else "<"
    if kind.name == "BF16":
        return lambda data: np.left_shift(np.frombuffer(data, f"{order}u2"), 16, dtype=np.uint32).view(
            np.float32
        )
    if kind.name in _PLAIN:
        return lambda data: np.frombuffer(data, order + _PLAIN[kind.name]).astype(np.float32, copy=False)
    decode = (_NOT_IN_PACKAGE | _FASTER).get(kind.name) or _from_package(type_id)
    return lambda data: decode(np.frombuffer(data, np.uint8).reshape(-1, kind.block_bytes)).reshape(-1)


def _from_package(type_id: int) -> Callable[[Array], Array]:
    from gguf import GGMLQuantizationType, quants

    codec = getattr(quants, GGMLQuantizationType(type_id).name)
    codec.init_grid()  # lazy otherwise, and not safe in threads
    # Its `dequantize` would decode only 16 rows at a time.
    return functools.partial(codec.dequantize_blocks)
