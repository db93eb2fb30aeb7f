"""Gives `diff` one view of a tensor's values, whether it is plain, quantised or in a GGUF file."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from prep.checkpoints.header import BITS
from prep.checkpoints.numbers import to_float32
from prep.core.arrays import Array
from prep.ggml import header as ggml
from prep.ggml.decode import decoder
from prep.quant.decoding import Rows
from prep.quant.weights import Weight

_NATIVE = {"F64": "f8", "F32": "f4", "C64": "c8", "BOOL": "u1"} | {
    f"{kind}{8 * size}": f"{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}


@dataclass(frozen=True, slots=True)
class Values:
    type: str
    shape: tuple[int, ...]
    read: Callable[[int, int], Array]
    """Returns a range of values, flat. Both ends are multiples of `step`."""
    step: int = 1
    raw: Callable[[int, int], bytes] | None = None
    """For bf16 alone: returns the bytes of a range, which are quicker to compare."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def opaque(self) -> bool:
        """Whether `read` gives bytes in place of values, as for packed 4- and 6-bit floats."""
        return BITS.get(self.type, 8) < 8


def of_weight(weight: Weight) -> Values:
    if weight.encoding:
        packing, width = weight.encoding.packing, Rows(weight).width
        codes = f"{'FP' if packing.floats else 'INT'}{packing.bits}" if packing else weight.tensor.dtype
        return Values(f"scaled {codes}", weight.shape, functools.partial(_dequantised, weight), width)
    tensor, bits = weight.tensor, BITS[weight.tensor.dtype]

    def raw(start: int, stop: int) -> bytes:
        return tensor.read(start * bits // 8, (stop - start) * bits // 8)

    return _plain(tensor.dtype, tensor.shape, raw, "<")


def of_gguf(tensor: ggml.GgufTensor, shape: tuple[int, ...]) -> Values:
    assert tensor.type
    name, count, size = tensor.type

    def raw(start: int, stop: int) -> bytes:
        return tensor.file.read(tensor.start + start // count * size, (stop - start) // count * size)

    if name in _NATIVE or (name == "BF16" and not tensor.big_endian):
        return _plain(name, shape, raw, ">" if tensor.big_endian else "<")
    decode = decoder(tensor.type_id, tensor.big_endian)
    return Values(name, shape, lambda start, stop: decode(raw(start, stop)), count)


def _plain(dtype: str, shape: tuple[int, ...], raw: Callable[[int, int], bytes], order: str) -> Values:
    def read(start: int, stop: int) -> Array:
        if dtype in _NATIVE or BITS[dtype] < 8:
            return np.frombuffer(raw(start, stop), order + _NATIVE.get(dtype, "u1"))
        return to_float32(raw(start, stop), dtype)

    return Values(dtype, shape, read, 8 // math.gcd(BITS[dtype], 8), raw if dtype == "BF16" else None)


def _dequantised(weight: Weight, start: int, stop: int) -> Array:
    rows = _rows(weight)
    return rows.values(start // rows.width, stop // rows.width).reshape(-1)


_rows = functools.lru_cache(maxsize=8)(Rows)
"""Only the weights in hand keep their unpacked zero points."""
