"""The arithmetic of quantisation: from float32 rows to scales and codes, in loops that numba compiles.

Every sum has a fixed order and nothing goes through BLAS, so the results do not depend on the CPU.
The scale rules of compressed-tensors round where llmcompressor does, which computes in the weight's own type.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from prep.checkpoints.numbers import from_float32, to_float32
from prep.core.arrays import Array
from prep.core.compiled import inline, kernel
from prep.quant.search import best_scales
from prep.quant.variants import E2M1, E4M3, SCALE_TYPES, CodeType, Quantised, Scheme, WeightLayout
from prep.quant.weights import RANK_STEP, TILE


class NotFinite(ValueError):
    """The values hold NaN or infinity."""


def quantise(
    layout: WeightLayout, values: Array, count: int, weight_peak: float, precision: str
) -> list[Quantised]:
    """Quantise and pack `count` equal runs of rows that hold whole blocks. The values may be overwritten."""
    scheme = layout.scheme
    if size := scheme.rotation(values.shape[1]):
        rotate(values, size)  # which keeps lengths, so the error needs no way back
    scales = find_scales(scheme, values, weight_peak, precision)
    codes, errors, norms = _nearest_codes(scheme, values, scales, count)
    stacks = layout.pack(codes) if scheme.codes.bits < 8 else codes, np.ascontiguousarray(scales.stored)
    own_codes, own_scales = (each.reshape(count, -1, *each.shape[1:]) for each in stacks)
    return list(map(Quantised, own_codes, own_scales, [scales.overall] * count, errors, norms))


def find_scales(
    scheme: Scheme, values: Array, weight_peak: float, precision: str, importance: Array | None = None
) -> "BlockScales":
    """Choose the scale of each block. If the scheme searches, `importance` weighs the error of each column."""
    (rows, width), (block_rows, block_columns), rule = values.shape, scheme.block, scheme.scale_rule
    peaks = np.empty((rows, width // (block_columns or width)), np.float32)
    find_peaks(values, peaks)
    if block_rows > 1:
        peaks = peaks.reshape(-1, block_rows, peaks.shape[1]).max(axis=1)
    if not (math.isfinite(np.maximum.reduce(peaks, None)) and math.isfinite(weight_peak)):
        raise NotFinite
    plain = RULES[rule](peaks, ScaleInputs(scheme.codes, weight_peak, precision))._replace(peaks=peaks)
    if not scheme.searches:
        return plain
    dtype = SCALE_TYPES.get(rule, [precision])[0]
    scales = (
        to_float32(plain.stored.data, dtype).reshape(peaks.shape) if scheme.needs_peak else plain.divisors
    )
    best = best_scales(values, scales, plain.overall, rule, dtype, importance)
    stored = _powers_of_two(best.view(np.int32) >> 23).stored if dtype == "U8" else from_float32(best, dtype)
    return plain._replace(stored=np.asarray(stored), divisors=best / np.float32(plain.overall))


def encode(scheme: Scheme, values: Array, scales: "BlockScales") -> Quantised:
    """Round rows to the nearest codes."""
    codes, [error], [norm] = _nearest_codes(scheme, values, scales, 1)
    return Quantised(codes, scales.stored, scales.overall, error, norm)


def _nearest_codes(
    scheme: Scheme, values: Array, scales: "BlockScales", count: int
) -> tuple[Array, list[float], list[float]]:
    """Return the codes, and the squared error and norm of each of `count` equal runs of rows."""
    (rows, width), block_rows, kind = values.shape, scheme.block[0], scheme.codes
    divisors = np.repeat(scales.divisors, block_rows, axis=0) if block_rows > 1 else scales.divisors
    codes, sums = np.empty((rows, width), np.uint8), np.zeros((count, 2, width), np.float32)
    units = _UNITS[np.frexp(np.maximum.reduce(scales.peaks.reshape(count, -1), 1))[1] + _LEAST_EXPONENT]
    if kind.mantissa is None:
        encode_integers(values, divisors, float(kind.smallest), float(kind.largest), units, codes, sums)
    else:
        shape = float(kind.largest), kind.smallest_normal, kind.mantissa, kind.bits
        encode_floats(values, divisors, *shape, units, codes, sums)
    errors, norms = (np.add.reduce(sums, 2, np.float64).T / (units * units)).tolist()
    return codes, errors, norms


_LEAST_EXPONENT = 149
_UNITS = np.ldexp(1.0, -np.arange(-_LEAST_EXPONENT, 129).clip(-126, 126))
"""By a peak's exponent: the power of two that brings it near 1."""
_SMALLEST_SCALE = np.float32(1e-30)
_NVFP4_RANGE = np.float32(E4M3.largest * E2M1.largest)
_EPSILON = {"BF16": 2**-7, "F16": 2**-10, "F32": 2**-23, "F8_E4M3": 2**-3}
_TINIEST = {"BF16": 2**-133, "F16": 2**-24, "F32": 2**-149, "F8_E4M3": 2**-9}


class ScaleInputs(NamedTuple):
    """What a rule may need beside the blocks' peaks."""

    codes: CodeType
    weight_peak: float
    precision: str
    """The weight's float type."""


class BlockScales(NamedTuple):
    stored: Array
    """As the file holds them."""
    divisors: Array
    """In float32: a value is its code times this."""
    overall: float = 1
    """NVFP4's second scale, of which the whole weight has one."""
    peaks: Array = np.zeros(1, np.float32)
    """The largest magnitude in each block."""


def _float32(peaks: Array, context: ScaleInputs) -> BlockScales:
    scales = np.maximum(peaks / np.float32(context.codes.largest), _SMALLEST_SCALE)
    return BlockScales(scales, scales)


def _one_float32(peaks: Array, context: ScaleInputs) -> BlockScales:
    return _float32(np.full_like(peaks, context.weight_peak), context)


def _half_range(peaks: Array, context: ScaleInputs) -> BlockScales:
    """Spread the peak over half of the codes' range, which for int8 is 127.5."""
    half = np.float32((context.codes.largest - context.codes.smallest) / 2)
    return _stored_as(context.precision, peaks / half, peaks)


def _global_scale(weight_peak: float, precision: str) -> float:
    """Return compressed-tensors' factor that brings a weight's NVFP4 scales into the range of fp8."""
    with np.errstate(all="ignore"):
        inverse = np.float32(1) / np.array([weight_peak], np.float32)
        rounded = _rounded(_rounded(inverse, precision) * _NVFP4_RANGE, precision)
        # float16 cannot hold the factor of small weights, and no type that of zeros.
        return next(
            float(each[0]) for each in (rounded, inverse * _NVFP4_RANGE, np.ones(1)) if np.isfinite(each[0])
        )


def _nvfp4(peaks: Array, context: ScaleInputs) -> BlockScales:
    overall = np.float32(_global_scale(context.weight_peak, context.precision))
    scales = _rounded(peaks / np.float32(E2M1.largest), context.precision) * overall
    stored, divisors, *_ = _stored_as("F8_E4M3", np.minimum(scales, np.float32(E4M3.largest)), peaks)
    return BlockScales(stored, divisors / overall, float(overall))


def _mxfp4(peaks: Array, context: ScaleInputs) -> BlockScales:
    """Take the peak's power of two, the next one from 1.75 times it on, and map that to the code 4."""
    return _powers_of_two(((peaks.view(np.int32) + (1 << 21)) >> 23) - 2)


def _comfy_nvfp4(peaks: Array, context: ScaleInputs) -> BlockScales:
    overall = max(np.float32(context.weight_peak) / _NVFP4_RANGE, _SMALLEST_SCALE)  # `weight_scale_2`
    scales = np.minimum(peaks / np.float32(E2M1.largest) / overall, np.float32(E4M3.largest))
    stored = from_float32(scales, "F8_E4M3")
    divisors = to_float32(stored, "F8_E4M3").reshape(peaks.shape) * overall
    divisors[divisors == 0] = np.finfo(np.float32).max  # which makes the block's codes 0
    return BlockScales(np.asarray(stored).reshape(peaks.shape), divisors, float(overall))


def _mxfp8(peaks: Array, context: ScaleInputs) -> BlockScales:
    """Take the smallest power of two that brings the peak within the codes' range."""
    return _powers_of_two(((peaks / np.float32(E4M3.largest)).view(np.int32) + 0x7FFFFF) >> 23)


def _powers_of_two(biased: Array) -> BlockScales:
    exponents = np.clip(biased, 0, 254)
    # The smallest, 2**-127, is subnormal in float32.
    return BlockScales(exponents.astype(np.uint8), np.maximum(exponents << 23, 1 << 22).view(np.float32))


def _stored_as(dtype: str, scales: Array, peaks: Array) -> BlockScales:
    """Round scales to a type. None may be 0: that of a block of zeros is the type's epsilon, as in llmcompressor."""
    if scales.min() < _TINIEST[dtype]:
        scales = np.where(
            peaks == 0, np.float32(_EPSILON[dtype]), np.maximum(scales, np.float32(_TINIEST[dtype]))
        )
    stored = from_float32(scales, dtype)
    return BlockScales(np.asarray(stored), to_float32(stored, dtype).reshape(scales.shape))


def _rounded(values: Array, dtype: str) -> Array:
    return to_float32(from_float32(values, dtype), dtype).reshape(values.shape)


RULES: dict[str, Callable[[Array, ScaleInputs], BlockScales]] = {
    "float32": _float32,
    "one float32": _one_float32,
    "half range": _half_range,
    "nvfp4": _nvfp4,
    "mxfp4": _mxfp4,
    "comfy nvfp4": _comfy_nvfp4,
    "mxfp8": _mxfp8,
}


_HALF = np.float32(0.5)
EXPONENT, MAGNITUDE = 0x7F800000, 0x7FFFFFFF


@kernel
def widen(bf16: Array, values: Array) -> None:
    """Fill `values` with the float32 values of bf16 bits."""
    source, bits = bf16.reshape(-1), values.reshape(-1).view(np.uint32)
    for at in range(len(source)):
        bits[at] = np.uint32(source[at]) << 16


@kernel
def narrow(values: Array, bf16: Array) -> None:
    """Fill `bf16` with the bits of `values`, rounded to nearest even."""
    source, target = values.reshape(-1).view(np.uint32), bf16.reshape(-1)
    for at in range(len(source)):
        bits, high = source[at], np.uint32(source[at] >> 16)
        rounded = np.uint32(np.uint32(bits + 0x7FFF + (high & 1)) >> 16)
        target[at] = np.uint32(high & 0x8000 | 0x7FC0) if np.uint32(bits & MAGNITUDE) > EXPONENT else rounded


@inline
def _butterfly(source: Array, target: Array, quarter: int) -> None:
    """Apply H4 to the leading base-4 digit of the index, and make that the last digit."""
    for at in range(quarter):
        a, b, c, d = source[at], source[at + quarter], source[at + 2 * quarter], source[at + 3 * quarter]
        half = ((a + b) + (c + d)) * _HALF
        target[4 * at], target[4 * at + 1] = half - d, half - c
        target[4 * at + 2], target[4 * at + 3] = half - b, half - a


@kernel
def rotate(values: Array, size: int) -> None:
    """Multiply each run of `size` values, in place, by the regular Hadamard matrix, which is its own inverse.

    That matrix is a Kronecker power of H4, which maps (a, b, c, d) to half their sum less (d, c, b, a).
    """
    runs, spare = values.reshape(-1, size), np.empty(size, np.float32)
    for number in range(len(runs)):
        run = runs[number]
        if size == 256:  # the usual size, as a constant that lets the loops be unrolled
            for _ in range(2):
                _butterfly(run, spare, 64)
                _butterfly(spare, run, 64)
            continue
        left = size
        while left > 1:
            _butterfly(run, spare, size // 4)
            for at in range(size):
                run[at] = spare[at]
            left //= 4


@inline
def _peaks_of_runs(bits: Array, peaks: Array, size: int) -> None:
    for number in range(len(peaks)):
        run, most = bits[number * size : (number + 1) * size], np.int32(0)
        for at in range(size):
            most = max(most, np.int32(run[at] & MAGNITUDE))
        peaks[number] = most


@kernel
def find_peaks(values: Array, peaks: Array) -> None:
    """Fill `peaks` with the largest magnitude of each run of columns. NaN counts as the largest."""
    bits, found = values.reshape(-1).view(np.int32), peaks.reshape(-1).view(np.int32)
    size = len(bits) // len(found)
    if size == 16:  # short runs are quick only with a constant length
        _peaks_of_runs(bits, found, 16)
    elif size == 32:
        _peaks_of_runs(bits, found, 32)
    else:
        _peaks_of_runs(bits, found, size)


@inline
def _repeat(divisors: Array, spread: Array, size: int) -> None:
    for number in range(len(divisors)):
        run, divisor = spread[number * size : (number + 1) * size], divisors[number]
        for at in range(size):
            run[at] = divisor


@inline
def _spread(divisors: Array, spread: Array) -> None:
    size = len(spread) // len(divisors)
    if size == 16:
        _repeat(divisors, spread, 16)
    elif size == 32:
        _repeat(divisors, spread, 32)
    else:
        _repeat(divisors, spread, size)


@kernel
def encode_integers(
    values: Array, divisors: Array, smallest: float, largest: float, units: Array, codes: Array, sums: Array
) -> None:
    """Fill `codes` with rounded quotients, and add each column's squared error and squared norm to `sums`.

    `divisors` has one entry for each run of columns. The rows are equal runs, one for each of `units` and `sums`.
    The sums are of values times their unit, so they cannot overflow.
    """
    low, high = np.float32(smallest), np.float32(largest)
    spread, height = np.empty(values.shape[1], np.float32), len(values) // len(units)
    for number in range(len(values)):
        row, out, run = values[number], codes[number], number // height
        factor, errors, norms = np.float32(units[run]), sums[run, 0], sums[run, 1]
        _spread(divisors[number], spread)
        for at in range(len(row)):
            value, divisor = row[at], spread[at]
            rounded = np.rint(min(max(value / divisor, low), high))
            out[at] = np.int32(rounded)
            error, size = (rounded * divisor - value) * factor, value * factor
            errors[at] += error * error
            norms[at] += size * size


@kernel
def encode_floats(
    values: Array,
    divisors: Array,
    largest: float,
    smallest_normal: float,
    mantissa: int,
    bits: int,
    units: Array,
    codes: Array,
    sums: Array,
) -> None:
    """Like `encode_integers`, for a small float type. Ties round to even."""
    high, lowest = np.float32(largest), np.float32(smallest_normal).view(np.int32)
    shift, sign = np.uint32((23 - mantissa) & 31), np.int32(1 << (bits - 1))
    step = np.int32(shift << 23)
    spread, height = np.empty(values.shape[1], np.float32), len(values) // len(units)
    for number in range(len(values)):
        row, out, run = values[number], codes[number], number // height
        factor, errors, norms = np.float32(units[run]), sums[run, 0], sums[run, 1]
        _spread(divisors[number], spread)
        for at in range(len(row)):
            value, divisor = abs(row[at]), spread[at]
            magnitude = np.float32(min(value / divisor, high))
            exponent = max(np.int32(magnitude.view(np.int32) & EXPONENT), lowest)
            # Adding a float whose last bit is one step of the small type rounds to that step, and counts the steps.
            anchor = np.int32(exponent + step)
            summed = np.float32(magnitude + anchor.view(np.float32))
            code = np.int32(np.uint32(exponent - lowest) >> shift) + np.int32(summed.view(np.int32) - anchor)
            out[at] = np.int32(code) | np.int32((np.float32(row[at]).view(np.int32) >> 31) & sign)
            error, size = ((summed - anchor.view(np.float32)) * divisor - value) * factor, value * factor
            errors[at] += error * error
            norms[at] += size * size


@kernel
def add_product(values: Array, left: Array, tiles: Array, scale: float) -> None:
    """Add `scale` times the product of an adapter's factors, from `pad_ranks` and `to_tiles`, to `values`."""
    factor, sums = np.float32(scale), np.empty(TILE, np.float32)
    steps = tiles.reshape(len(tiles), left.shape[1] // RANK_STEP, RANK_STEP * TILE)
    for number in range(len(tiles)):
        for row in range(len(values)):
            sums[:] = 0
            for step in range(steps.shape[1]):
                right, own = steps[number, step], left[row, step * RANK_STEP :]
                a, b, c, d, e, f, g, h = own[0], own[1], own[2], own[3], own[4], own[5], own[6], own[7]
                for at in range(TILE):
                    total = sums[at] + a * right[at] + b * right[at + TILE]
                    total = total + c * right[at + 2 * TILE] + d * right[at + 3 * TILE]
                    total = total + e * right[at + 4 * TILE] + f * right[at + 5 * TILE]
                    sums[at] = total + g * right[at + 6 * TILE] + h * right[at + 7 * TILE]
            part = values[row, number * TILE : (number + 1) * TILE]
            for at in range(len(part)):
                part[at] += sums[at] * factor
