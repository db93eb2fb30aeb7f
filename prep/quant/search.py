"""Searches for the scale that gives each group of a 4-bit weight the least error.

A group's sum has a fixed order, and the vector lanes hold different groups, so the choice does not depend on the CPU.
"""

import numpy as np

from prep.core.arrays import Array
from prep.core.compiled import inline, kernel


def _offsets(mantissa: int, steps: range) -> Array:
    return np.array(sorted(steps, key=abs), np.int32) << (23 - mantissa)


_CANDIDATES = {
    # A smaller scale clips the peak, and is finer for the rest.
    "half range": _offsets(5, range(-9, 4)),
    # A larger one can map the peak to 4, since the codes have nothing between 4 and 6.
    "nvfp4": _offsets(3, range(-2, 7)),
    "mxfp4": _offsets(0, range(-1, 2)),
}
"""By scale rule: what is added to the float32 bits of the plain scale. The scales' type holds the results exactly."""
_NORMAL = {"F16": (2.0**-14, 65504.0), "F8_E4M3": (2.0**-6, 448.0)}
"""The range in which it does, if that is not float32's."""


def best_scales(
    values: Array, scales: Array, overall: float, rule: str, dtype: str, importance: Array | None
) -> Array:
    """Improve the plain `scales` of a rule, in float32. A value is its code times its scale over `overall`.

    `importance` weighs each column's squared error. Without it the fourth power counts, which spares the outliers.
    """
    best, limits = np.array(scales, np.float32), _NORMAL.get(dtype, (2.0**-126, 2.0**124))
    weights = np.ones(values.shape[1], np.float32) if importance is None else importance / importance.max()
    _search(
        values, weights, importance is None, best, overall, rule != "half range", _CANDIDATES[rule], *limits
    )
    return best


_LANES = 64
_EXPONENT = 0x7F800000
_ONE, _E2M1_STEP = np.float32(1).view(np.int32), np.int32(22 << 23)


@inline
def nearest_integer(value: np.float32, low: np.float32, high: np.float32) -> np.float32:
    return np.float32(np.rint(min(max(value, low), high)))


@inline
def nearest_e2m1(magnitude: np.float32) -> np.float32:
    """Round by adding a float whose last bit is one step of E2M1."""
    clipped = np.float32(min(magnitude, np.float32(6)))
    anchor = np.int32(max(np.int32(clipped.view(np.int32) & _EXPONENT), _ONE) + _E2M1_STEP).view(np.float32)
    return np.float32(np.float32(clipped + anchor) - anchor)


@inline
def _power(value: np.float32, fourth: bool) -> np.float32:
    square = value * value
    return square * square if fourth else square


@kernel
def _search(
    values: Array,
    weights: Array,
    fourth: bool,
    scales: Array,
    overall: float,
    floats: bool,
    offsets: Array,
    smallest: float,
    largest: float,
) -> None:
    """Replace each of `scales` by its best candidate. The codes are int4, or with `floats` E2M1."""
    groups, per_row = scales.reshape(-1), scales.shape[1]
    size, low, high = values.shape[1] // per_row, np.float32(-8), np.float32(7)
    tile, lanes = np.zeros((size, _LANES), np.float32), np.ones((6, _LANES), np.float32)
    plain, tried, best, ratios, errors, least = lanes[0], lanes[1], lanes[2], lanes[3], lanes[4], lanes[5]
    # Groups of one column share their weights. Without any, a wide weight's few rows could not fill the lanes.
    stride, columns = (1, 1) if fourth else (per_row, per_row)
    runs, count = values.reshape(-1, size), len(groups) // columns
    for column in range(columns):
        for first in range(0, count, _LANES):
            used = min(_LANES, count - first)
            for lane in range(used):  # in units of the plain scale, so that no power overflows
                group = (first + lane) * stride + column
                plain[lane] = best[lane] = groups[group]
                run, inverse, least[lane] = runs[group], np.float32(overall) / plain[lane], np.inf
                for at in range(size):
                    tile[at, lane] = run[at] * inverse
            for offset in offsets:
                for lane in range(_LANES):
                    tried[lane] = np.int32(np.float32(plain[lane]).view(np.int32) + offset).view(np.float32)
                    ratios[lane], errors[lane] = plain[lane] / tried[lane], 0
                for at in range(size):
                    row, weight = tile[at], weights[column * size + at]
                    if floats:
                        for lane in range(_LANES):
                            exact = abs(row[lane]) * ratios[lane]
                            errors[lane] += _power(nearest_e2m1(exact) - exact, fourth) * weight
                    else:
                        for lane in range(_LANES):
                            exact = row[lane] * ratios[lane]
                            errors[lane] += _power(nearest_integer(exact, low, high) - exact, fourth) * weight
                for lane in range(_LANES):
                    error = errors[lane] / _power(ratios[lane], fourth)
                    is_held = (smallest <= plain[lane]) & (smallest <= tried[lane]) & (tried[lane] <= largest)
                    better = (error < least[lane]) & is_held
                    best[lane] = tried[lane] if better else best[lane]
                    least[lane] = error if better else least[lane]
            for lane in range(used):
                groups[(first + lane) * stride + column] = best[lane]
