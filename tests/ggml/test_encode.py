"""The gguf package decodes what the quantisers pack, and its own rounding is the error to beat."""

import gguf
import numpy as np
import pytest

from prep.ggml.encode import BLOCK_TYPES, pack, rounded, search

RNG = np.random.default_rng(0)
WEIGHTS = (0.02 * RNG.standard_t(5, (37, 512))).astype(np.float32)
every_type = pytest.mark.parametrize("name", BLOCK_TYPES)


def through(name, values, importance=None):
    """Return the values that a reader gets, and the squared error that was reported."""
    kind = BLOCK_TYPES[name]
    scales = search(kind, values, importance)
    codes, error, _ = rounded(kind, values, scales.steps, scales.minima)
    return gguf.dequantize(pack(kind, codes, scales.blocks), gguf.GGMLQuantizationType[name]), error


@every_type
def test_the_reported_error_is_the_readers_and_below_that_of_even_steps(name):
    found, error = through(name, WEIGHTS)
    assert error == pytest.approx(np.square(found - WEIGHTS).sum(), rel=1e-3)
    kind = BLOCK_TYPES[name]
    groups = WEIGHTS.reshape(-1, kind.group)
    spans = 2 * np.abs(groups).max(axis=1) if kind.lowest else np.ptp(groups, axis=1)
    assert error < 1.02 * kind.group * np.square(spans / (kind.highest - kind.lowest)).sum() / 12


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q5_1", "Q8_0"])
def test_the_error_is_below_that_of_the_gguf_package(name):
    kind = gguf.GGMLQuantizationType[name]
    theirs = gguf.dequantize(gguf.quantize(WEIGHTS, kind), kind)
    assert through(name, WEIGHTS)[1] < np.square(theirs - WEIGHTS).sum()


@every_type
def test_rows_that_are_zero_constant_of_one_sign_or_extreme_come_back(name):
    row = WEIGHTS[0]
    spike = np.where(np.arange(512) == 7, 3, 0)
    rows = np.array(
        [0 * row, 0 * row + 1.5, 0 * row - 1.5, row + 4, row - 4, spike, 1e4 * row, row / 50], np.float32
    )
    found, _ = through(name, rows)
    assert (np.linalg.norm(found - rows, axis=1) <= 0.12 * np.linalg.norm(rows, axis=1)).all()
    assert np.abs(through(name, 1e-30 * WEIGHTS)[0]).max() < 1e-7


@every_type
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e12])
def test_a_value_that_the_type_cannot_hold_shows_in_the_error(name, value):
    values = WEIGHTS.copy()
    values[3, 40] = value
    kind = BLOCK_TYPES[name]
    assert not np.isfinite(rounded(kind, values, *search(kind, values)[:2]).squared_error)


@every_type
def test_a_rows_blocks_depend_on_neither_its_neighbours_nor_other_columns(name):
    assert np.array_equal(through(name, WEIGHTS[5:6, 256:])[0], through(name, WEIGHTS)[0][5:6, 256:])


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q6_K"])
def test_importance_moves_the_error_to_the_columns_that_matter_less(name):
    importance = np.exp(2 * np.random.default_rng(1).standard_normal(512))
    plain, weighted = (
        (np.square(through(name, WEIGHTS, each)[0] - WEIGHTS) * importance).sum()
        for each in (None, importance)
    )
    assert weighted < 0.85 * plain
