"""Array code shared by the formats that write and check an index of documents next to each shard."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.tokenizers.documents import Ids, blocks
from prep.tokens.stats import TokenizerRecord

_BLOCK = 1 << 18


@dataclass(frozen=True)
class Shard:
    """A finished shard, from which its companions are written."""

    name: str
    lengths: Ids
    tokens: int
    dtype: np.dtype[Any]
    vocabulary: TokenizerRecord

    def spans(self) -> Iterator[tuple[Array, Array]]:
        """Yield the documents' starts and ends, in tokens, block by block."""
        before = 0
        for lengths in blocks(self.lengths, 1 << 16):
            ends = before + np.cumsum(lengths, dtype="<i8")
            yield ends - lengths, ends
            before = int(ends[-1])


def read_blocks(path: Path, dtype: str, offset: int, count: int) -> Iterator[Array]:
    """Read `count` numbers from a byte offset of a file, as arrays of bounded size."""
    for at in range(0, count, _BLOCK):
        yield np.fromfile(path, dtype, min(_BLOCK, count - at), offset=offset + at * np.dtype(dtype).itemsize)


def last_of_ascending(path: Path, offset: int, count: int) -> int:
    """Check that `count` int64 in an index never decrease, and return the last."""
    last = 0
    for ends in read_blocks(path, "<i8", offset, count):
        if ends[0] < last or (ends[1:] < ends[:-1]).any():
            raise InputError(f"{path} has a document that ends before it starts.")
        last = int(ends[-1])
    return last
