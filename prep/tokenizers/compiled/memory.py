"""Memory operations that kernels need and numba lacks. None of them checks its bounds.

numba's cache notices edits to a kernel's own file only. After editing code that other files inline,
as here, delete this package's `__pycache__`.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from prep.core.compiled import inline

HIGH_BITS = np.uint64(0x8080808080808080)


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
            bases = builder.insert_element(bases, arguments[4], cgutils.int32_t(lane))
        builder.store(builder.add(values, bases), builder.bitcast(out, wide.as_pointer()), align=8)
        return context.get_dummy_value()

    return types.none(target, types.int64, offsets, types.int64, types.int64), generate


def _copy(_: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """Copy `count` elements between two arrays of one type."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        addresses = (_address(context, builder, signature, arguments, number) for number in (0, 2))
        cgutils.raw_memcpy(builder, *addresses, arguments[4], target.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return types.none(target, types.int64, source, types.int64, types.int64), generate


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask the processor to bring an element into its cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = builder.bitcast(_address(context, builder, signature, arguments, 0), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # to read, keep close, data
        return context.get_dummy_value()

    return types.none(array, types.int64), generate


load, get, put, put_eight, copy, prefetch = map(intrinsic, (_load, _get, _put, _put_eight, _copy, _prefetch))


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
