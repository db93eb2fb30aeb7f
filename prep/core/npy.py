"""The header of a `.npy` file, for arrays that are written as they are made."""

import io

import numpy as np


def npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """numpy pads it, so its length does not depend on the first dimension."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()
