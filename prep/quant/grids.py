"""The values that a format can store for a weight once its scales are fixed, among which calibration chooses."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from prep.core.arrays import Array
from prep.core.compiled import kernel
from prep.ggml import encode as ggml
from prep.quant import arithmetic
from prep.quant.search import nearest_e2m1, nearest_integer
from prep.quant.variants import E2M1, Quantised, WeightLayout


@dataclass(frozen=True)
class Grid:
    """A value is `step * code - minimum`. Both arrays have an entry for each group of each row."""

    steps: Array
    minima: Array
    lowest: float
    highest: float
    floats: bool
    """Whether the codes are E2M1, and not integers."""
    store: Callable[[Array], Quantised]
    """Rounds values to this grid, and returns them as the file holds them."""


def served_grid(
    layout: WeightLayout, precision: str, peak: float, values: Array, importance: Array | None
) -> Grid:
    scheme = layout.scheme
    scales = arithmetic.find_scales(scheme, values, peak, precision, importance)

    def store(chosen: Array) -> Quantised:
        made = arithmetic.encode(scheme, chosen, scales)
        return made._replace(codes=layout.pack(made.codes))

    steps, codes = scales.divisors, scheme.codes
    return Grid(steps, np.zeros_like(steps), codes.smallest, codes.largest, codes is E2M1, store)


def ggml_grid(type_name: str, values: Array, importance: Array | None) -> Grid:
    kind = ggml.BLOCK_TYPES[type_name]
    steps, minima, blocks = ggml.search(kind, values, importance)

    def store(chosen: Array) -> Quantised:
        codes, error, norm = ggml.rounded(kind, chosen, steps, minima)
        if not math.isfinite(error):
            raise arithmetic.NotFinite
        return Quantised(ggml.pack(kind, codes, blocks), np.empty(0, np.uint8), 1, error, norm)

    return Grid(steps, minima, kind.lowest, kind.highest, False, store)


@kernel
def round_columns(
    columns: Array,
    originals: Array,
    feedback: Array,
    groups: Array,
    steps: Array,
    minima: Array,
    lowest: float,
    highest: float,
    floats: bool,
) -> None:
    """Round a weight's columns in place, in order. Every array of the weight is transposed.

    Column i is of the group `groups[i]`. Its distance from the original, times `feedback[i, j]`, is added to column j.
    """
    low, high, errors = np.float32(lowest), np.float32(highest), np.empty(columns.shape[1], np.float32)
    for number in range(len(columns)):
        column, original, step, minimum = (
            columns[number],
            originals[number],
            steps[groups[number]],
            minima[groups[number]],
        )
        for at in range(len(column)):
            exact = (column[at] + minimum[at]) / step[at] if step[at] else np.float32(0)
            code = (
                np.copysign(nearest_e2m1(abs(exact)), exact) if floats else nearest_integer(exact, low, high)
            )
            column[at] = code * step[at] - minimum[at]
            errors[at] = original[at] - column[at]
        for later in range(number + 1, len(feedback)):
            other, share = columns[later], feedback[number, later]
            for at in range(len(other)):
                other[at] += share * errors[at]
