"""Megatron's indexed dataset: a `.bin` of bare ids and an `.idx` for each split.

After its header, the index has each sequence's length (int32), each sequence's byte offset (int64),
and the boundaries of the documents, counted in sequences (int64).
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from prep.core.errors import InputError, OutputError
from prep.stores.files import read_head
from prep.tokens.formats.format import Companion, Format, ShardInfo, check_coverage, index_path

if TYPE_CHECKING:
    from prep.tokens.formats.indexes import Shard

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_DTYPE_CODES = {name: code for code, name in _DTYPES.items()}


class _Header(NamedTuple):
    dtype: str
    sequences: int
    boundaries: int


def _index_content(shard: "Shard") -> Iterator[Any]:
    import numpy as np

    count = len(shard.lengths)
    yield _HEADER.pack(_MAGIC, _VERSION, _DTYPE_CODES[shard.dtype.name], count, count + 1)
    for starts, ends in shard.spans():
        if (ends - starts).max() >= 2**31:
            raise OutputError("megatron's index cannot hold a document of 2**31 tokens or more. Split it.")
        yield (ends - starts).astype("<i4")
    for starts, _ in shard.spans():
        yield starts * shard.dtype.itemsize
    for first in range(0, count + 1, 1 << 20):
        yield np.arange(first, min(first + (1 << 20), count + 1), dtype="<i8")


_INDEX = Companion(".idx", _index_content)


def _read_header(path: Path) -> _Header:
    magic, version, code, count, boundaries = _HEADER.unpack(
        read_head(path, _HEADER.size).ljust(_HEADER.size)
    )
    if (magic, version) != (_MAGIC, _VERSION) or code not in _DTYPES:
        raise InputError(f"{path} has no valid Megatron header.")
    size, needed = path.stat().st_size, _HEADER.size + 12 * count + 8 * boundaries
    if size not in (needed, needed + count):  # a multimodal index adds one byte per sequence
        raise InputError(f"{path} has {size:,} bytes, but its {count:,} sequences take {needed:,}.")
    return _Header(_DTYPES[code], count, boundaries)


def _count_documents(shard: Path, tokens: int) -> int:
    import numpy as np

    from prep.tokens.formats.indexes import last_of_ascending, read_blocks

    dtype, count, boundaries = _read_header(path := index_path(shard, _INDEX))
    at, end = _HEADER.size, 0
    blocks = read_blocks(path, "<i4", at, count), read_blocks(path, "<i8", at + 4 * count, count)
    for lengths, offsets in zip(*blocks, strict=True):
        ends = end + np.cumsum(lengths, dtype=np.int64)
        if lengths.min() < 0 or (offsets != (ends - lengths) * np.dtype(dtype).itemsize).any():
            raise InputError(f"{path} has offsets that do not follow from its lengths.")
        end = int(ends[-1])
    if last_of_ascending(path, at + 12 * count, boundaries) != count:
        raise InputError(f"{path} has documents that do not cover its {count:,} sequences.")
    check_coverage(path, end, shard, tokens)
    return max(0, boundaries - 1)


FORMAT = Format(
    "{split}_text_document.bin",
    companions=(_INDEX,),
    narrow_vocabulary=65_499,
    wide="int32",
    read_info=lambda shard: ShardInfo(_read_header(index_path(shard, _INDEX)).dtype),
    count_documents=_count_documents,
)
