"""numpy arrays: their type, and the `.npy` header for those that are written as they are made."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """numpy pads it, so its length does not depend on the first dimension."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()
