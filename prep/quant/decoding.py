"""Reads a weight's values as float32, a few rows at a time, and dequantises them if need be."""

import functools
import math
from collections.abc import Callable

import numpy as np

from prep.checkpoints.header import BITS, Tensor
from prep.checkpoints.numbers import to_float32, whole
from prep.core.arrays import Array
from prep.quant.adapters.applying import StackUpdater, Updater
from prep.quant.weights import SCALE_TILE, Encoding, Packing, Weight

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


class Rows:
    """A weight as rows of its last dimension, or with `flat` as single values."""

    def __init__(self, weight: Weight, flat: bool = False) -> None:
        self.weight, self._shape = weight, weight.shape or (1,)
        self.width = 1 if flat else max(1, self._shape[-1])
        stacked = any(update.experts for update in weight.updates)
        if weight.updates:  # an update needs whole rows, and a convolution has one for each output
            self.width = max(1, math.prod(self._shape[1 + stacked :] or self._shape))
        self.count = weight.size // self.width
        updater = StackUpdater if stacked else Updater
        self._updater = updater(weight.updates, self.count, self.width) if weight.updates else None
        self._encoding = weight.encoding or Encoding()
        stored = weight.tensor.shape[-1] if self._encoding.shape else self.width
        self.row_bits = max(1, stored) * BITS[weight.tensor.dtype]
        self.is_plain_bf16 = weight.tensor.dtype == "BF16" and not (weight.encoding or weight.updates)

    def raw(self, start: int, stop: int) -> bytes:
        tensor = self.weight.tensor
        first, last = (row * self.row_bits // 8 for row in (start, stop))
        return tensor.read(first, last - first)

    def values(self, start: int, stop: int) -> Array:
        values = np.empty((stop - start, self.width), np.float32)
        with np.errstate(all="ignore"):
            self.decode(self.raw(start, stop), start, values)
        return values

    def decode(self, raw: bytes, start: int, values: Array) -> None:
        """Fill the contiguous `values` from the bytes of the rows that begin at `start`, with any adapters merged."""
        self._dequantise(raw, start, values)
        if self._updater:
            self._updater.apply(values, start, self._unmerged)

    def _unmerged(self, start: int, stop: int) -> Array:
        values = np.empty((stop - start, self.width), np.float32)
        self._dequantise(self.raw(start, stop), start, values)
        return values

    def _dequantise(self, raw: bytes, start: int, values: Array) -> None:
        encoding = self._encoding
        if not values.size:
            return
        if encoding.packing:
            _unpack(raw, encoding.packing, values)
        elif self.weight.tensor.dtype == "BF16":
            bits = np.frombuffer(raw, np.uint16).reshape(values.shape)
            np.left_shift(bits, 16, out=values.view(np.uint32), dtype=np.uint32)
        elif self.weight.tensor.dtype == "F16":
            from prep.checkpoints.float16 import widen_f16  # other types are decoded without numba

            widen_f16(np.frombuffer(raw, np.uint16), values.reshape(-1))
        else:
            values[:] = to_float32(raw, self.weight.tensor.dtype).reshape(len(values), -1)[:, : self.width]
        if encoding.zero_point:
            values -= self._spread(self._zero_points, start, len(values))
        if encoding.scale:
            values *= self._spread(self._scales, start, len(values))
        if encoding.rotation:
            from prep.quant.arithmetic import rotate  # other weights are decoded without numba

            rotate(values, encoding.rotation)
        if encoding.column_scale:
            values *= self._column_scales

    def _spread(self, read: Callable[[int, int], Array], start: int, count: int) -> Array:
        """Give each value of these rows the entry of its block. `read` returns a range of rows of blocks."""
        blocks = self._encoding.blocks
        index = np.unravel_index(np.arange(start, start + count), self._shape[:-1] or (1,))
        rows = np.ravel_multi_index(
            tuple(at // block for at, block in zip(index, blocks[:-1] or (1,), strict=True)),
            self._block_counts[:-1] or (1,),
        )
        first = int(rows.min())
        found: Array = read(first, int(rows.max()) + 1)[rows - first]
        if self._encoding.column_groups:
            return found.take(self._column_groups, axis=-1)
        return np.repeat(found, blocks[-1], axis=-1)[:, : self.width] if found.shape[-1] > 1 else found

    def _scales(self, start: int, stop: int) -> Array:
        encoding, width = self._encoding, self._block_counts[-1]
        assert encoding.scale
        read = _swizzled_rows if encoding.swizzled else _rows
        scales = read(encoding.scale, start, stop, width)
        if encoding.global_scale is None:
            return scales
        scaled: Array = (
            scales / self._global_scale if encoding.global_divides else scales * self._global_scale
        )
        return scaled

    def _zero_points(self, start: int, stop: int) -> Array:
        tensor = self._encoding.zero_point
        assert tensor
        if tensor.dtype == "I32":
            return self._packed_zero_points[start:stop]
        return _rows(tensor, start, stop, self._block_counts[-1])

    @functools.cached_property
    def _block_counts(self) -> tuple[int, ...]:
        return tuple(-(-n // block) for n, block in zip(self._shape, self._encoding.blocks, strict=True))

    @functools.cached_property
    def _packed_zero_points(self) -> Array:
        """Unpack zero points, which are packed along the rows and not along the columns."""
        tensor, packing, (*_, rows, width) = (
            self._encoding.zero_point,
            self._encoding.packing,
            self._block_counts,
        )
        assert tensor and packing
        words = np.frombuffer(tensor.read(), np.int32).reshape(-1, *tensor.shape[-2:]).swapaxes(1, 2)
        codes = np.empty((len(words) * width, rows), np.float32)
        _unpack(words.tobytes(), packing, codes)
        return codes.reshape(-1, width, rows).swapaxes(1, 2).reshape(-1, width)

    @functools.cached_property
    def _global_scale(self) -> Array:
        assert self._encoding.global_scale
        return whole(self._encoding.global_scale).reshape(())

    @functools.cached_property
    def _column_groups(self) -> Array:
        tensor = self._encoding.column_groups
        assert tensor
        return np.frombuffer(tensor.read(), f"<i{BITS[tensor.dtype] // 8}")

    @functools.cached_property
    def _column_scales(self) -> Array:
        assert self._encoding.column_scale
        return whole(self._encoding.column_scale).reshape(-1)


def _rows(tensor: Tensor, start: int, stop: int, width: int) -> Array:
    size = width * BITS[tensor.dtype] // 8
    return to_float32(tensor.read(start * size, (stop - start) * size), tensor.dtype).reshape(-1, width)


def _swizzled_rows(tensor: Tensor, start: int, stop: int, width: int) -> Array:
    """Read rows of scales that lie tile by tile. A tile interleaves its four runs of 32 rows."""
    (height, columns), padded = SCALE_TILE, tensor.shape[1]
    first, last = start - start % height, stop + -stop % height
    tiles = _rows(tensor, first, last, padded).reshape(-1, padded // columns, 32, height // 32, columns)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(-1, padded)[start - first : stop - first, :width]


def _unpack(raw: bytes, packing: Packing, values: Array) -> None:
    """Fill `values` with the codes of as many packed rows, less any padding at the end of each."""
    packed, (count, width) = np.frombuffer(raw, np.uint8).reshape(len(values), -1), values.shape
    if 8 % packing.bits:  # codes run across bytes
        bits = np.unpackbits(packed, axis=1, count=width * packing.bits, bitorder="little")
        codes = np.packbits(bits.reshape(count, width, -1), axis=2, bitorder="little")
        values[:] = _code_values(packing)[codes[..., 0]]
    elif packed.shape[1] * 8 == width * packing.bits:
        _byte_values(packing).take(packed, axis=0, out=values.reshape(*packed.shape, -1), mode="wrap")
    else:
        values[:] = _byte_values(packing).take(packed, axis=0).reshape(count, -1)[:, :width]


def _code_values(packing: Packing) -> Array:
    return (
        _E2M1 if packing.floats else np.arange(1 << packing.bits, dtype=np.float32) - (1 << packing.bits - 1)
    )


@functools.cache
def _byte_values(packing: Packing) -> Array:
    """Tabulate the values of the codes in each possible byte."""
    shifts = np.arange(0, 8, packing.bits)[:: -1 if packing.high_first else 1]
    table: Array = _code_values(packing)[np.arange(256)[:, None] >> shifts & (1 << packing.bits) - 1]
    return table
