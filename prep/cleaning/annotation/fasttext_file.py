"""Reads a fastText classifier from its `.bin` or `.ftz` file."""

import mmap
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from prep.core.arrays import Array
from prep.core.compiled import kernel
from prep.core.errors import InputError
from prep.core.untrusted import printable
from prep.stores.files import read_exactly

LABEL_PREFIX = "__label__"
NOT_FINITE = "its weights hold NaN or infinity, so it is damaged or its training diverged"
HIERARCHICAL, NEGATIVE_SAMPLING, SOFTMAX, ONE_VS_ALL = 1, 2, 3, 4
_MAGIC, _VERSIONS, _SUPERVISED = 793712314, (11, 12), 3
_CENTROIDS = 256
_FEW_OUTPUTS = 8
_MOST_PRUNED_BUCKETS = 1 << 25
"""Each takes memory, though not in the file. fastText's default is two million."""
_BLOCK_BYTES = 8 << 20
_ENTRY_TAIL = 10
"""After a word come a NUL, its count and its type."""


class Features(NamedTuple):
    """What turns a text into rows of the input matrix."""

    words: int
    buckets: int
    word_ngrams: int
    min_chars: int
    max_chars: int
    is_pruned: bool
    pruned_rows: Array
    """For each bucket of a pruned model, its row after the words', or -1."""
    is_kept: Array
    """A bit for each of those that has a row. Unlike the rows, these fit the CPU's cache."""


@dataclass(frozen=True)
class FastTextFile:
    name: str
    features: Features
    loss: int
    labels: list[str]
    label_counts: list[int]
    data: Array
    spans: Array
    """Where in `data` each word and then each label begins and ends."""
    inputs: Array
    outputs: Array
    """A column for each label, or inner node of the tree."""


class _StoredMatrix(NamedTuple):
    shape: tuple[int, int]
    rows: Callable[[int, int], Array]
    mapped: Array | None = None


class _ModelCursor:
    def __init__(self, path: Path) -> None:
        with open(path, "rb") as file:
            self.data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        self.path, self.at = path, 0

    def array(self, dtype: Any, count: int) -> Array:
        start, self.at = self.at, self.at + count * np.dtype(dtype).itemsize
        _require(count >= 0 and self.at <= len(self.data), "it is cut short")
        return np.asarray(self.data[start : self.at].view(dtype))

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.array(np.uint8, struct.calcsize(f"<{layout}")).tobytes())


def _require(condition: Any, cause: str = "it is damaged") -> None:
    if not condition:
        raise ValueError(cause)


def read_fasttext(path: Path, name: str) -> FastTextFile:
    """Read a model, which errors call `name`. A large input matrix stays mapped, so that processes share it."""
    try:
        return _read(_ModelCursor(path), name)
    except (ValueError, OSError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(printable(f"{name} cannot be read as a fastText classifier: {cause}.")) from None


def _read(cursor: _ModelCursor, name: str) -> FastTextFile:
    magic, version = cursor.numbers("2i")
    _require(magic == _MAGIC, "it is no .bin or .ftz file of fastText")
    _require(version in _VERSIONS, f"its format has the unknown version {version}")
    dim, _, _, _, _, ngrams, loss, model, buckets, min_chars, max_chars, _, _ = cursor.numbers("12id")
    _require(model == _SUPERVISED, "it holds word vectors, and has no labels")
    max_chars *= version > 11  # fastText ignores it in older classifiers
    size, words, labels, _, pruned = cursor.numbers("3i2q")
    _require(0 <= words < words + labels == size <= len(cursor.data) // _ENTRY_TAIL)
    _require(dim > 0 and HIERARCHICAL <= loss <= ONE_VS_ALL and max(ngrams, max_chars) < 1000)
    _require(buckets > 0 or (buckets == 0 and ngrams <= 1 and max_chars <= 0))
    _require(pruned < 0 or buckets <= _MOST_PRUNED_BUCKETS, f"it has over {_MOST_PRUNED_BUCKETS:,} buckets")
    spans = np.empty((size, 2), np.int64)
    cursor.at = _find_entries(cursor.data, cursor.at, spans)
    pairs = cursor.array("<i4", 2 * max(pruned, 0)).reshape(-1, 2)
    _require(((pairs >= 0) & (pairs < [buckets, pruned])).all())

    [is_quantised] = cursor.numbers("?")
    inputs = _matrix(cursor, is_quantised)
    outputs = _matrix(cursor, cursor.numbers("?")[0] and is_quantised)
    _require(inputs.shape == (words + (buckets if pruned < 0 else pruned), dim))
    _require(outputs.shape == (labels, dim) and cursor.at == len(cursor.data))
    entries = [cursor.data[start : end + _ENTRY_TAIL].tobytes() for start, end in spans[words:].tolist()]
    _require(np.isfinite(by_label := outputs.rows(0, labels)).all(), NOT_FINITE)
    pruned_rows = np.full(buckets * (pruned >= 0), -1, np.int32)
    pruned_rows[pairs[:, 0]] = pairs[:, 1]
    is_kept = np.packbits(pruned_rows >= 0, bitorder="little")
    return FastTextFile(
        name,
        Features(words, buckets, max(1, ngrams), min_chars, max_chars, pruned >= 0, pruned_rows, is_kept),
        loss,
        [each[:-_ENTRY_TAIL].decode(errors="replace").removeprefix(LABEL_PREFIX) for each in entries],
        [int.from_bytes(each[1 - _ENTRY_TAIL : -1], "little") for each in entries],
        cursor.data,
        spans,
        *_weights(inputs, by_label),
    )


@kernel
def _find_entries(data: Array, at: int, spans: Array) -> int:
    for entry in range(len(spans)):
        spans[entry, 0] = at
        while at < len(data) and data[at]:
            at += 1
        spans[entry, 1] = at
        at += _ENTRY_TAIL
    return at


def _matrix(cursor: _ModelCursor, is_quantised: bool) -> _StoredMatrix:
    if not is_quantised:
        rows, dim = cursor.numbers("2q")
        start, values = cursor.at, cursor.array("<f4", rows * dim).reshape(rows, dim)

        def read(first: int, last: int) -> Array:  # not through the map, whose pages would count as memory
            data = read_exactly(str(cursor.path), start + 4 * dim * first, 4 * dim * (last - first))
            return np.frombuffer(data, "<f4").reshape(-1, dim)

        return _StoredMatrix((rows, dim), read, values)
    has_norms, rows, dim, size = cursor.numbers("?2qi")
    codes, centroids = cursor.array(np.uint8, size), _centroids(cursor, dim)
    codes = codes.reshape(rows, len(centroids))
    norms = np.ones((rows, 1), np.float32)
    if has_norms:
        norm_codes = cursor.array(np.uint8, rows)
        norms = _centroids(cursor, 1)[0][norm_codes]

    def decode(first: int, last: int) -> Array:
        parts = [each[codes[first:last, part]] for part, each in enumerate(centroids)]
        return np.asarray(np.hstack(parts) * norms[first:last])

    return _StoredMatrix((rows, dim), decode)


def _centroids(cursor: _ModelCursor, dim: int) -> list[Array]:
    """Read a product quantiser: for each run of columns, the vectors that its codes stand for."""
    own_dim, parts, width, last_width = cursor.numbers("4i")
    _require(min(parts, width, last_width) > 0 and own_dim == dim == (parts - 1) * width + last_width)
    values = cursor.array("<f4", _CENTROIDS * dim)
    return [
        each.reshape(_CENTROIDS, -1) for each in np.split(values, np.arange(1, parts) * _CENTROIDS * width)
    ]


def _weights(inputs: _StoredMatrix, outputs: Array) -> tuple[Array, Array]:
    """Return the two matrices. With few labels they are multiplied out, which leaves 2% of a quality model."""
    (rows, dim), labels = inputs.shape, len(outputs)
    multiply = labels <= _FEW_OUTPUTS and labels < dim
    if inputs.mapped is not None and not multiply:
        return inputs.mapped, outputs.T.copy()
    made, step = np.empty((rows, labels if multiply else dim), np.float32), _BLOCK_BYTES // (4 * dim) + 1
    for first in range(0, rows, step):
        block = inputs.rows(first, min(rows, first + step))
        # Not `@`, whose rounding depends on the CPU and on the threads.
        made[first : first + step] = np.einsum("rd,ld->rl", block, outputs) if multiply else block
    made.flags.writeable = False  # like the mapped one, so that the kernel is compiled once
    return made, np.eye(labels, dtype=np.float32) if multiply else outputs.T.copy()
