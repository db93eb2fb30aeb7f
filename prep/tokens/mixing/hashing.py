"""Hashes documents for dedup. A piece of an input is hashed on its own, so ranks can share that work."""

from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from prep.core.arrays import Array
from prep.core.errors import Damaged
from prep.engine.spill.arrays import as_binary, checksum
from prep.engine.spill.scratch import StagedFile, read_into
from prep.tokens.mixing.batch import Batch

_AT_ONCE = 1 << 12


def hash_rows(batch: Batch) -> Array:
    """Return a row for each document: the two halves of its 128-bit hash, and its length."""
    documents, rows = as_binary(*batch), np.empty((len(batch.lengths), 3), np.uint64)
    for at in range(0, len(rows), _AT_ONCE):
        digests = b"".join(map(xxhash.xxh3_128_digest, documents.slice(at, _AT_ONCE).to_pylist()))
        rows[at : at + _AT_ONCE, :2] = np.frombuffer(digests, "<u8").reshape(-1, 2)
    rows[:, 2] = batch.lengths
    return rows


def hash_start(batches: Iterator[Batch], tokens: int) -> Iterator[Array]:
    """Hash batches until they hold at least `tokens`."""
    while tokens > 0 and (batch := next(batches, None)):
        tokens -= len(batch.ids)
        yield hash_rows(batch)


def write_hashes(file: StagedFile, batches: Iterable[Batch]) -> None:
    file.write([np.array([len(rows), checksum([rows])], np.int64), rows] for rows in map(hash_rows, batches))


def read_hashes(file: StagedFile, most: int) -> Iterator[Array]:
    """Yield the rows of a file that holds no more than `most`."""
    with file.opened() as descriptor:
        for offset in file.offsets():
            count, crc = (header := read_into(descriptor, np.empty(2, np.int64), offset)).tolist()
            if not 0 < count <= most:
                raise Damaged
            rows = read_into(descriptor, np.empty((count, 3), np.uint64), offset + header.nbytes)
            if checksum([rows]) != crc:
                raise Damaged
            yield rows
