"""Converts between a tensor's bytes and numpy arrays."""

import functools
from typing import Any

import numpy as np

from prep.checkpoints.header import Tensor
from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.core.untrusted import printable

_NATIVE = {"F64": "float64", "F32": "float32", "F16": "float16", "I8": "int8"}
_EXTENDED = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def numpy_type(dtype: str) -> Any:
    if dtype in _NATIVE:
        return np.dtype(_NATIVE[dtype])
    import ml_dtypes  # slow to load, and bf16 to int8 does without it

    return getattr(ml_dtypes, _EXTENDED[dtype])


def to_float32(data: bytes | memoryview, dtype: str) -> Array:
    """Convert bytes of any float type to float32. The result may be a view of `data`."""
    if dtype == "BF16":
        return np.left_shift(np.frombuffer(data, np.uint16), 16, dtype=np.uint32).view(np.float32)
    if dtype == "F16" or dtype.startswith("F8"):
        # A table is several times as fast as numpy's conversions of these.
        return _table(dtype).take(np.frombuffer(data, np.uint16 if dtype == "F16" else np.uint8))
    with np.errstate(over="ignore", invalid="ignore"):
        return np.frombuffer(data, numpy_type(dtype)).astype(np.float32, copy=False)


def from_float32(values: Array, dtype: str) -> memoryview:
    """Convert float32 values to another type's bytes, rounding to nearest even and keeping NaN."""
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(numpy_type(dtype)).reshape(-1).view(np.uint8).data


def cast_float32(values: Array, name: str, dtype: str) -> memoryview:
    """Convert the values of the tensor `name` to another type's bytes. Raise if float16 cannot hold them."""
    if dtype == "F16":
        from prep.checkpoints.float16 import narrow_to_f16  # other casts need no numba

        if narrow_to_f16(values.ravel(), bits := np.empty(values.size, np.uint16)):
            return bits.view(np.uint8).data
        if np.any((np.abs(values) >= 65520) & np.isfinite(values)):
            raise InputError(
                f"{printable(name)} has values beyond float16's 65,504. Cast it to bf16 instead."
            )
    return from_float32(values, dtype)


def whole(tensor: Tensor) -> Array:
    return to_float32(tensor.read(), tensor.dtype).reshape(tensor.shape)


@functools.cache
def _table(dtype: str) -> Array:
    codes = np.arange(1 << 16, dtype=np.uint16) if dtype == "F16" else np.arange(256, dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        return np.asarray(codes.view(numpy_type(dtype)), np.float32)
