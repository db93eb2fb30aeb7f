"""Describes and checks files that hold one array: `.f32bin` and `.npy`."""

import math
import struct
import tokenize
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from prep.core.errors import InputError
from prep.core.signatures import identify_file
from prep.inspection.finite import finite_spans
from prep.inspection.scan import Content
from prep.stores.files import read_head


@dataclass(frozen=True)
class ArrayHeader:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def npy_header(path: Path) -> ArrayHeader:
    formats = np.lib.format
    with open(path, "rb") as file:
        try:
            first = formats.read_magic(file) == (1, 0)
            shape, _, dtype = (formats.read_array_header_1_0 if first else formats.read_array_header_2_0)(
                file
            )
        except (ValueError, TypeError, SyntaxError, tokenize.TokenError):
            raise InputError(
                f"{path} is {identify_file(read_head(path)) or 'not an npy file, or has a damaged header'}."
            ) from None
        return ArrayHeader(dtype, shape, file.tell())


def holds_ids(path: Path) -> bool:
    """Tell whether a file is a valid npy array of integers with one dimension."""
    try:
        header = npy_header(path)
    except InputError:
        return False
    return len(header.shape) == 1 and header.dtype.kind in "iu"


def open_array(path: Path) -> ArrayHeader:
    """Read an array's header, and check it against the file's size."""
    size = path.stat().st_size
    if path.suffix.lower() != ".f32bin":
        header = npy_header(path)
    elif size < 16:
        raise InputError(f"{path} is cut off before the end of its header.")
    else:
        header = ArrayHeader(np.dtype("<f4"), struct.unpack("<2q", read_head(path, 16)), 16)
    # An array of objects is a pickle, whose size the header does not determine.
    if not header.dtype.hasobject and (
        min(header.shape, default=0) < 0 or header.offset + header.bytes != size
    ):
        raise InputError(
            f"{path} has {size:,} bytes, but its header says {header.dtype.name} {list(header.shape)}, "
            f"which takes {header.offset + header.bytes:,}."
        )
    return header


def describe(path: Path) -> dict[str, Any]:
    header, first = open_array(path), []
    if header.dtype.kind in "fiub":
        first = np.fromfile(
            path, header.dtype, min(8, math.prod(header.shape)), offset=header.offset
        ).tolist()
    return {
        "kind": path.suffix[1:].lower(),
        "dtype": header.dtype.name,
        "shape": list(header.shape),
        "bytes": path.stat().st_size,
        "first_values": first,
    }


def content(path: Path) -> Content:
    """Return the check that all values are finite."""
    header = open_array(path)
    dtype = f"F{8 * header.dtype.itemsize}" if header.dtype.kind == "f" else ""
    return Content(finite_spans("it", dtype, header.offset, header.bytes, header.dtype.str[0]))
