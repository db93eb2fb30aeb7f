"""The type alias for numpy arrays, and the `.npy` header of an array that is written or read in ranges."""

import io
import math
from tokenize import TokenError
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """Encode a `.npy` header. It is padded, so its length does not depend on the first dimension."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()


class ArrayHeader(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        return self.offset + self.size * self.dtype.itemsize


def read_npy_header(file: BinaryIO) -> ArrayHeader:
    """Parse the header of a `.npy` file. Raise ValueError if it has none, or a damaged one."""
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    try:
        shape, _, dtype = read(file)
    except (TypeError, SyntaxError, TokenError) as error:
        raise ValueError(str(error)) from None
    return ArrayHeader(dtype, shape, file.tell())
