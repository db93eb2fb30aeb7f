"""The search for scales, against a search by brute force in float64."""

import ml_dtypes
import numpy as np
import pytest

from prep.quant.arithmetic import encode, find_scales
from prep.quant.variants import VARIANTS

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
CODES = {"w4a16": np.arange(-8.0, 8), "nvfp4a16": np.r_[-E2M1, E2M1], "mxfp4a16": np.r_[-E2M1, E2M1]}
# Each is the bits of the candidates' mantissa, and their distances from the plain scale in units of the last.
STEPS = {"w4a16": (5, range(-9, 4)), "nvfp4a16": (3, range(-2, 7)), "mxfp4a16": (0, range(-1, 2))}
TYPES = {"nvfp4a16": ml_dtypes.float8_e4m3fn, "mxfp4a16": ml_dtypes.float8_e8m0fnu}


def schemes(name):
    return VARIANTS[name].layout.scheme, VARIANTS[name].searching().layout.scheme


def losses(values, divisors, codes, power, importance):
    groups = values.astype(np.float64).reshape(*divisors.shape, -1)
    errors = np.abs(groups[..., None] - divisors[..., None, None] * codes).min(-1)
    return (errors**power * importance.reshape(-1, groups.shape[2])).sum(-1)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", CODES)
def test_each_group_gets_the_best_candidate_and_a_lower_error(name, weighted):
    rng = np.random.default_rng(0)
    values = (rng.standard_t(6, (70, 256)) / 50).astype(np.float32)
    importance = rng.lognormal(size=256).astype(np.float32) if weighted else None
    peak, (bits, steps) = float(np.abs(values).max()), STEPS[name]
    plain, found = (find_scales(each, values, peak, "BF16", importance) for each in schemes(name))
    scales, overall = (
        np.frombuffer(plain.stored, TYPES.get(name, ml_dtypes.bfloat16)).astype("f4").reshape(70, -1),
        plain.overall,
    )
    weights = (2, importance) if weighted else (4, np.ones(256))
    tried = [(scales.view("i4") + (step << 23 - bits)).view("f4") for step in steps]
    tried = [np.where(each <= 448, each, scales) / overall for each in tried]
    least = np.min([losses(values, each, CODES[name], *weights) for each in tried], axis=0)
    stored = np.frombuffer(found.stored, TYPES.get(name, ml_dtypes.bfloat16)).astype("f4").reshape(70, -1)
    np.testing.assert_array_equal(stored / np.float32(overall), found.divisors)
    np.testing.assert_allclose(losses(values, found.divisors, CODES[name], *weights), least, rtol=1e-4)
    if not weighted:
        before, after = (encode(schemes(name)[0], values, each).squared_error for each in (plain, found))
        assert after < before


@pytest.mark.parametrize("size", [0, 1e-42, 1e-30, 1e-5, 1, 1e5, 1e30])
@pytest.mark.parametrize(("name", "dtype"), [*((name, "BF16") for name in CODES), ("w4a16", "F16")])
def test_values_of_any_size_get_scales_that_the_file_holds_exactly(name, dtype, size):
    size = min(size, 1e4) if dtype == "F16" else size
    values = (np.random.default_rng(1).standard_normal((3, 128)) * size).astype(np.float32)
    values[0] *= np.float32(1e-5)
    peak, kind = float(np.abs(values).max()), np.float16 if dtype == "F16" else ml_dtypes.bfloat16
    with np.errstate(all="ignore"):
        plain, found = (find_scales(each, values, peak, dtype) for each in schemes(name))
        errors = [encode(schemes(name)[0], values, each).squared_error for each in (plain, found)]
    stored = np.frombuffer(found.stored, TYPES.get(name, kind)).astype("f4") / np.float32(found.overall)
    np.testing.assert_array_equal(stored, found.divisors.ravel())
    assert errors[1] <= errors[0] * 1.05
