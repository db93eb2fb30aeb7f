"""Arrays: their type, the `.npy` header, and rows of different lengths such as texts or their token ids."""

import io
import itertools
import math
from collections.abc import Iterable
from tokenize import TokenError
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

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


if TYPE_CHECKING:
    import pyarrow as pa


class Ragged(NamedTuple):
    values: Array
    bounds: Array
    """int64: where each row begins, from 0, and then the total."""

    @property
    def sizes(self) -> Array:
        return np.diff(self.bounds)

    def row(self, number: int) -> Array:
        return self.values[self.bounds[number] : self.bounds[number + 1]]

    def picked(self, rows: Array) -> "Ragged":
        return ragged_of([self.row(row) for row in rows.tolist()], self.values.dtype.type)

    def replaced(self, rows: Array, new: "Ragged") -> "Ragged":
        """Put the rows of `new` in place of these rows, which are in ascending order."""
        parts, done = [], 0
        for number, row in enumerate(rows.tolist()):
            parts += [self.values[done : self.bounds[row]], new.row(number)]
            done = self.bounds[row + 1]
        sizes = self.sizes
        sizes[rows] = new.sizes
        return Ragged(np.concatenate([*parts, self.values[done:]]), bounds_of(sizes))

    def strings(self) -> list[str]:
        data = self.values.data
        return [str(data[start:end], "utf-8") for start, end in itertools.pairwise(self.bounds.tolist())]


def bounds_of(sizes: Array | list[int]) -> Array:
    """Return where each row begins, and then where the last one ends."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(sizes, dtype=np.int64)])


def ragged_of(rows: list[Array], dtype: type = np.uint32) -> Ragged:
    return Ragged(np.concatenate(rows or [np.empty(0, dtype)]), bounds_of([*map(len, rows)]))


def utf8_rows(texts: Iterable[str]) -> Ragged:
    encoded = [text.encode() for text in texts]
    return Ragged(np.frombuffer(bytearray().join(encoded), np.uint8), bounds_of([*map(len, encoded)]))


def arrow_bytes(array: "pa.LargeStringArray | pa.LargeBinaryArray") -> Ragged:
    """View an Arrow array's bytes without a copy. A null may still span bytes."""
    _, offsets, data = array.buffers()
    bounds = np.zeros(1, np.int64)
    if len(array):
        bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    return Ragged(np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0])


def text_bytes(texts: "pa.LargeStringArray") -> Ragged:
    """View texts as UTF-8. A null is empty. The bytes are read-only, so that kernels compile only once."""
    if texts.null_count:  # to convert "", Arrow would import pandas
        texts = texts.fill_null(as_binary(np.empty(0, np.uint8), np.zeros(1, np.int64)).view(texts.type)[0])
    rows = arrow_bytes(texts)
    rows.values.flags.writeable = False
    return rows


def as_binary(values: Array, lengths: Array) -> Any:
    """View items of these lengths as an Arrow array of byte strings."""
    import pyarrow as pa

    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    offsets *= values.itemsize
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.large_binary(), len(lengths), buffers)


def gathered(items: Any, order: Array) -> Array:
    """Concatenate the bytes of the items that `order` names. `items` comes from `as_binary`."""
    import pyarrow as pa
    import pyarrow.compute as pc

    indices = pa.Array.from_buffers(pa.int64(), len(order), [None, pa.py_buffer(order)])
    # Arrow's own pool keeps what is freed, which doubles the peak.
    taken = pc.take(items, indices, memory_pool=pa.system_memory_pool())
    _, offsets, data = taken.buffers()
    size = int(np.frombuffer(offsets, np.int64)[len(order)])
    return np.frombuffer(data or b"", np.uint8, size)
