"""Quantises rows of float32 to ggml's block types in three steps: `search` for scales, `rounded` codes, and `pack`.

In every type a value is `step * code - minimum`, with one step and one minimum for each group of 16 or 32.
The K types store those as small integers times two float16 numbers for each block of 256.
Every sum has a fixed order, so the bytes do not depend on the CPU.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prep.core.arrays import Array
from prep.core.compiled import inline, kernel
from prep.ggml.header import TYPE_IDS, TYPES


class BitField(NamedTuple):
    """Some bits of each code in a block: the lowest bits of `run` bytes hold as many codes, then the next bits."""

    at: int
    bits: int
    run: int
    shift: int = 0


@dataclass(frozen=True)
class BlockType:
    name: str
    group: int
    lowest: int
    highest: int
    """The range of the codes. If it starts at 0, the type has minima."""
    fields: tuple[BitField, ...]
    stretches: tuple[float, ...]
    """The grids that the search tries: by how many codes a group's range exceeds that of the codes."""
    shifts: tuple[float, ...] = (0,)
    """Each is tried with each stretch: by how many codes the group lies off the grid's centre."""

    @property
    def block_values(self) -> int:
        return TYPES[TYPE_IDS[self.name]].block_values

    @property
    def block_bytes(self) -> int:
        return TYPES[TYPE_IDS[self.name]].block_bytes


_THIRDS = (0, -0.3, 0.3)
BLOCK_TYPES = {
    kind.name: kind
    for kind in (
        BlockType("Q4_0", 32, -8, 7, (BitField(2, 4, 16),), (0, -0.5, 0.5, -1)),
        BlockType("Q5_0", 32, -16, 15, (BitField(6, 4, 16), BitField(2, 1, 1, 4)), (0, -0.5, 0.5, -1)),
        BlockType("Q5_1", 32, 0, 31, (BitField(8, 4, 16), BitField(4, 1, 1, 4)), (0, -0.8), _THIRDS),
        BlockType("Q8_0", 32, -127, 127, (BitField(2, 8, 32),), (0,)),
        BlockType("Q4_K", 32, 0, 15, (BitField(16, 4, 32),), (0.2, -0.4, 0.8, -1), _THIRDS),
        BlockType(
            "Q5_K", 32, 0, 31, (BitField(48, 4, 32), BitField(16, 1, 32, 4)), (0.4, -0.4, -1.2), _THIRDS
        ),
        BlockType(
            "Q6_K",
            16,
            -32,
            31,
            (BitField(0, 4, 64), BitField(128, 2, 32, 4)),
            (0, -0.7, -1.4, -2.1, -2.8, -3.5),
        ),
    )
}


class BlockScaleSet(NamedTuple):
    """The scales of some rows. Those of neighbouring columns join along the second axis of each array."""

    steps: Array
    minima: Array
    """In float32, for each group of each row, exactly as a reader computes them."""
    blocks: Array
    """The bytes of each row, with the scales in their places and without the codes."""


class Rounding(NamedTuple):
    codes: Array
    """In int8, one for each value."""
    squared_error: float
    """Not finite if a value is not, or is too large for a float16 scale."""
    squared_norm: float


def search(kind: BlockType, values: Array, importance: Array | None = None) -> BlockScaleSet:
    """Find scales with a small squared error for rows of whole blocks. `importance` weighs each column's error."""
    rows, groups = len(values), np.ascontiguousarray(values, np.float32).reshape(-1, kind.group)
    steps, minima = np.empty((2, len(groups)), np.float32)
    if importance is not None:
        importance = np.asarray(importance, np.float32).reshape(-1, kind.group)
        peaks = importance.max(axis=1, keepdims=True)
        importance = np.maximum(importance / np.where(peaks > 0, peaks, 1), np.float32(1e-4))
    ceiling = 0 if kind.block_values > kind.group else np.inf  # a K type's minima have no sign
    limits = np.array([kind.lowest, kind.highest, ceiling], np.float32)
    grids = np.array([(stretch, shift) for stretch in kind.stretches for shift in kind.shifts], np.float32)
    _fit(groups, importance, limits, grids, steps, minima)
    blocks = np.empty((values.size // kind.block_values, kind.block_bytes), np.uint8)
    if kind.block_values == kind.group:
        _store_halves(steps, minima, kind.lowest == 0, blocks)
    elif kind.lowest:
        _store_8_bits(steps, blocks)
    else:
        _store_6_bits(steps, minima, np.float32(kind.highest / 2), blocks)
    return BlockScaleSet(steps.reshape(rows, -1), minima.reshape(rows, -1), blocks.reshape(rows, -1))


def rounded(kind: BlockType, values: Array, steps: Array, minima: Array) -> Rounding:
    """Round rows to the nearest codes. The scales cover equal runs of columns, which may be single ones."""
    groups = np.ascontiguousarray(values, np.float32).reshape(steps.size, -1)
    codes, sums = np.empty(groups.shape, np.int8), np.zeros((2, groups.shape[1]), np.float32)
    _round(
        groups, steps.ravel(), minima.ravel(), np.float32(kind.lowest), np.float32(kind.highest), codes, sums
    )
    return Rounding(codes.reshape(values.shape), *np.add.reduce(sums, 1, np.float64).tolist())


def pack(kind: BlockType, codes: Array, blocks: Array) -> Array:
    """Put codes into the `blocks` of their scales, and return those: the rows as the file has them."""
    each_block, words = blocks.reshape(-1, kind.block_bytes), codes.reshape(-1).view(np.uint64)
    # Signed codes are stored with half their range added, which flips the sign bit. Q8_0's are not.
    flip = -kind.lowest if kind.lowest % 2 == 0 else 0
    for field in kind.fields:
        size = kind.block_values * field.bits // 8
        if field.run == 1:
            packed = np.packbits((codes.reshape(-1) ^ flip) & 1 << field.shift, bitorder="little")
        else:
            packed = np.empty(len(each_block) * size, np.uint8)
            _pack_words(words, flip, field.shift, field.bits, field.run // 8, packed.view(np.uint64))
        each_block[:, field.at : field.at + size].view(f"V{size}")[:, 0] = packed.view(f"V{size}")
    return each_block.reshape(blocks.shape)


_LANES = 64
"""Groups are fitted side by side, one in each vector lane, so that no sum has to be reordered."""
_UNROLLED = 8
_ZERO, _HALF, _ONE, _TINY = np.float32(0), np.float32(0.5), np.float32(1), np.float32(1e-20)
# The rows of `_fit`'s work array. Fixed distances let the compiler see that they do not overlap.
_LOW, _HIGH, _CENTRE, _INVERSE, _W, _WX, _WQ, _WQQ, _WQX, _GAIN, _STEP, _BASE, _X = range(
    0, 13 * _LANES, _LANES
)
_WEIGHTS = _X + 32 * _LANES


@kernel
def _fit(
    groups: Array, importance: Array | None, limits: Array, grids: Array, steps: Array, minima: Array
) -> None:
    """Round each group on several grids, fit a line through each set of codes, and keep the line that fits best."""
    lowest, highest, ceiling, size = limits[0], limits[1], limits[2], groups.shape[1]
    affine = lowest == 0
    middle, reach = (highest * _HALF, highest) if affine else (_ZERO, -lowest)
    work = np.zeros(_WEIGHTS + 32 * _LANES, np.float32)
    for first in range(0, len(groups), _LANES):
        count = min(_LANES, len(groups) - first)
        _transpose(groups[first : first + count], work[_X:])
        if importance is not None:
            for lane in range(count):
                for at in range(size):
                    work[_WEIGHTS + at * _LANES + lane] = importance[(first + lane) % len(importance), at]
        work[_W:_X] = 0
        for lane in range(_LANES):
            work[_LOW + lane], work[_HIGH + lane] = min(work[_X + lane], ceiling), work[_X + lane]
        for at in range(size):
            row = work[_X + at * _LANES :]
            for lane in range(_LANES):
                work[_LOW + lane] = min(work[_LOW + lane], row[lane])
                work[_HIGH + lane] = max(work[_HIGH + lane], row[lane])
        for lane in range(_LANES):  # `_HIGH` becomes the span. A signed type gives the peak its lowest code.
            low, high = work[_LOW + lane], work[_HIGH + lane]
            span = high - low if affine else -high if high > -low else -low
            work[_CENTRE + lane] = (low + high) * _HALF if affine else _ZERO
            work[_HIGH + lane], work[_GAIN + lane] = span if abs(span) > _TINY else _ONE, -np.inf
        for at in range(size if affine else 0):
            row = work[_X + at * _LANES :]
            for lane in range(_LANES):
                row[lane] = value = row[lane] - work[_CENTRE + lane]
                weight = _ONE if importance is None else row[_WEIGHTS - _X + lane]
                work[_W + lane] += weight
                work[_WX + lane] += weight * value
        for grid in range(len(grids)):
            stretch, centre = grids[grid, 0], middle + grids[grid, 1]
            for lane in range(_LANES):
                work[_INVERSE + lane] = (reach + stretch) / work[_HIGH + lane]
                work[_WQ + lane] = work[_WQQ + lane] = work[_WQX + lane] = _ZERO
            for start in range(0, size, _UNROLLED):
                rows = work[_X + start * _LANES :]
                for lane in range(_LANES):
                    inverse, wq, wqq = work[_INVERSE + lane], work[_WQ + lane], work[_WQQ + lane]
                    wqx = work[_WQX + lane]
                    for at in range(_UNROLLED):
                        value = rows[at * _LANES + lane]
                        code = weighted = np.rint(_clipped(value * inverse + centre, lowest, highest))
                        if importance is not None:
                            weighted = code * rows[_WEIGHTS - _X + at * _LANES + lane]
                        wq, wqq, wqx = wq + weighted, wqq + weighted * code, wqx + weighted * value
                    work[_WQ + lane], work[_WQQ + lane], work[_WQX + lane] = wq, wqq, wqx
            _keep_better_lines(work, affine, ceiling)
        for lane in range(count):
            steps[first + lane] = work[_STEP + lane]
            minima[first + lane] = -(work[_BASE + lane] + work[_CENTRE + lane])


@inline
def _clipped(value: np.float32, lowest: np.float32, highest: np.float32) -> np.float32:
    """Unlike `min` and `max`, this takes one instruction for each bound. NaN becomes the lowest."""
    value = value if value > lowest else lowest
    return value if value < highest else highest


@inline
def _transpose(groups: Array, rows: Array) -> None:
    for lane in range(len(groups)):
        for start in range(0, groups.shape[1], 16):
            for at in range(16):
                rows[np.uint64((start + at) * _LANES + lane)] = groups[lane, np.uint64(start + at)]


@inline
def _keep_better_lines(work: Array, affine: bool, ceiling: np.float32) -> None:
    """Solve `value = step * code + base` by least squares. The gain is the squared norm that it explains."""
    for lane in range(_LANES):
        w, wx, wq, wqq, wqx = (
            work[_W + lane],
            work[_WX + lane],
            work[_WQ + lane],
            work[_WQQ + lane],
            work[_WQX + lane],
        )
        determinant = w * wqq - wq * wq
        base = (wqq * wx - wq * wqx) / determinant if determinant > _ZERO else _ZERO
        base = min(base, ceiling - work[_CENTRE + lane]) if affine else _ZERO
        step = (wqx - base * wq) / (wqq + _TINY)
        gain = step * (wqx - base * wq) + base * (wx + wx - base * w)
        better = gain > work[_GAIN + lane]
        work[_STEP + lane] = step if better else work[_STEP + lane]
        work[_BASE + lane] = base if better else work[_BASE + lane]
        work[_GAIN + lane] = gain if better else work[_GAIN + lane]


@inline
def _store_half(value: np.float32, block: Array, at: int) -> np.float32:
    """Write a number as float16, which numba lacks, and return what it has become."""
    size = np.float32(abs(value))
    exponent = min(max(int(np.int32(np.float32(size).view(np.uint32) >> 23)), 113), 143)
    unit = np.uint32((exponent - 10) << 23).view(np.float32)
    mantissa = np.rint(_clipped(size / unit, _ZERO, np.float32(2048)))
    bits = min(((exponent - 113) << 10) + int(mantissa), 0x7C00)
    block[at], block[at + 1] = bits & 0xFF, bits >> 8 | (0x80 if value < 0 else 0)
    stored = mantissa * unit if bits < 0x7C00 else np.float32(np.inf)
    return np.float32(-stored if value < 0 else stored)


@kernel
def _store_halves(steps: Array, minima: Array, affine: bool, blocks: Array) -> None:
    for at in range(len(blocks)):
        steps[at] = _store_half(steps[at], blocks[at], 0)
        minima[at] = -_store_half(-minima[at], blocks[at], 2) if affine else _ZERO


_SMALLEST_HALF = np.float32(2**-24)


@inline
def _to_multiples(scales: Array, block: Array, at: int, lowest: int, highest: int, integers: Array) -> None:
    """Round a block's scales to multiples of one float16, which is stored at byte `at`."""
    peak = _ZERO
    for scale in scales:
        peak = scale if (abs(scale) > abs(peak) if lowest else scale > peak) else peak
    unit = peak / np.float32(lowest or highest)
    unit = _store_half(unit if abs(unit) > _SMALLEST_HALF else _SMALLEST_HALF, block, at)
    for n in range(len(scales)):
        multiple = np.rint(_clipped(scales[n] / unit, np.float32(lowest), np.float32(highest)))
        integers[n], scales[n] = np.int32(multiple), unit * multiple


@kernel
def _store_8_bits(steps: Array, blocks: Array) -> None:
    for at in range(len(blocks)):
        _to_multiples(steps[16 * at : 16 * at + 16], blocks[at], 208, -128, 127, blocks[at, 192:208])


@kernel
def _store_6_bits(steps: Array, minima: Array, middle: np.float32, blocks: Array) -> None:
    """Store eight steps and eight minima in 12 bytes. The last four of each borrow the top bits of the first four."""
    a, b = np.empty(8, np.uint8), np.empty(8, np.uint8)
    for at in range(len(blocks)):
        block = blocks[at]
        for n in range(
            8 * at, 8 * at + 8
        ):  # so that a grid's centre stays where it is as its step is rounded
            minima[n] -= middle * steps[n]
        _to_multiples(steps[8 * at : 8 * at + 8], block, 0, 0, 63, a)
        for n in range(8 * at, 8 * at + 8):
            minima[n] += middle * steps[n]
        _to_multiples(minima[8 * at : 8 * at + 8], block, 2, 0, 63, b)
        for n in range(4):
            block[4 + n], block[8 + n] = a[n] | a[n + 4] >> 4 << 6, b[n] | b[n + 4] >> 4 << 6
            block[12 + n] = a[n + 4] & 15 | (b[n + 4] & 15) << 4


@kernel
def _round(
    groups: Array,
    steps: Array,
    minima: Array,
    lowest: np.float32,
    highest: np.float32,
    codes: Array,
    sums: Array,
) -> None:
    for number in range(len(groups)):
        step, minimum = steps[number], minima[number]
        inverse = _ONE / step if step else _ZERO
        for at in range(groups.shape[1]):
            value = groups[number, at]
            code = np.rint(_clipped((value + minimum) * inverse, lowest, highest))
            error = code * step - minimum - value
            codes[number, at] = np.int32(code)
            sums[0, at] += error * error
            sums[1, at] += value * value


_EACH_BYTE = np.uint64(0x0101010101010101)


@kernel
def _pack_words(words: Array, flip: int, shift: int, bits: int, run: int, packed: Array) -> None:
    """Pack eight codes at a time. `run` counts words, and is a power of two."""
    flipped, mask, fields = _EACH_BYTE * np.uint64(flip), _EACH_BYTE * np.uint64((1 << bits) - 1), 8 // bits
    packed[:] = 0
    for field in range(fields):
        for at in range(len(packed)):
            within = at & run - 1
            codes = words[np.uint64((at - within) * fields + field * run + within)] ^ flipped
            packed[at] |= (codes >> np.uint64(shift) & mask) << np.uint64(field * bits)
