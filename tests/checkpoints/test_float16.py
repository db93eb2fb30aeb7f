"""The compiled casts give numpy's bits."""

import numpy as np

from prep.checkpoints.float16 import widen_f16
from prep.checkpoints.numbers import cast_float32

CODES = np.arange(1 << 16, dtype=np.uint16)


def test_every_float16_is_widened_exactly():
    widen_f16(CODES, values := np.empty(len(CODES), np.float32))
    expected, nan = CODES.view(np.float16).astype(np.float32), np.isnan(CODES.view(np.float16))
    assert values[~nan].tobytes() == expected[~nan].tobytes() and np.isnan(values[nan]).all()


def test_values_on_and_beside_every_tie_are_rounded_to_nearest_even():
    exact = CODES[:0x7C00].view(np.float16).astype(np.float32)
    ties = (exact[1:] + exact[:-1]) / 2
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    for rest in [1e-45, 65519.99], [np.inf, np.nan]:
        both = np.concatenate([values, np.float32(rest)]) * np.float32([[1], [-1]])
        assert bytes(cast_float32(both, "w", "F16")) == both.astype(np.float16).tobytes()
