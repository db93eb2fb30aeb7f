"""Converts between float32 and the bits of float16 in loops that numba compiles, at ten times numpy's speed."""

import numpy as np

from prep.core.arrays import Array
from prep.core.compiled import inline, kernel

_MAGNITUDE = 0x7FFFFFFF
_BIAS = (127 - 15) << 23
"""Turns a float16's exponent, in the place of a float32's, into the float32's."""
_SMALLEST_NORMAL = _BIAS + (1 << 23)
_STEP = np.float32(2.0**-24)
_HALF, _HALF_BITS = np.float32(0.5), 126 << 23
_OVERFLOW = int(np.float32(65520).view(np.int32))
"""The bits of the least magnitude that rounds to infinity."""


@inline
def from_f16(bits: np.uint16) -> np.float32:
    code = np.int32(bits & 0x7FFF)
    normal = np.int32(np.int32(code << 13) + (2 * _BIAS if code >= 0x7C00 else _BIAS))
    subnormal = np.float32(np.float32(code) * _STEP).view(np.int32)
    sign = np.int32(np.int32(bits & 0x8000) << 16)
    return np.int32((subnormal if code < 0x400 else normal) | sign).view(np.float32)


@inline
def to_f16(value: np.float32) -> np.uint16:
    """Round to nearest even. The result is undefined for NaN, and beyond float16's range."""
    bits = np.int32(np.float32(value).view(np.int32) & _MAGNITUDE)
    normal = np.int32(np.int32(bits - _BIAS + 0xFFF + ((bits >> 13) & 1)) >> 13)
    # Above 0.5, float32 has the steps of float16's subnormals, so the addition rounds to them.
    subnormal = np.int32(np.float32(abs(value) + _HALF).view(np.int32) - _HALF_BITS)
    sign = np.int32((np.float32(value).view(np.int32) >> 16) & 0x8000)
    return np.uint16((subnormal if bits < _SMALLEST_NORMAL else normal) | sign)


@kernel
def widen_f16(bits: Array, values: Array) -> None:
    for at in range(len(bits)):
        values[at] = from_f16(bits[at])


@kernel
def narrow_to_f16(values: Array, bits: Array) -> bool:
    """Fill `bits`, and return whether all of them are finite. Otherwise they are undefined."""
    most = np.int32(0)
    for at in range(len(values)):
        most = max(most, np.int32(np.float32(values[at]).view(np.int32) & _MAGNITUDE))
        bits[at] = to_f16(values[at])
    return bool(most < _OVERFLOW)
