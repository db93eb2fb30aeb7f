"""Computes the mean of checkpoints' tensors, in loops that numba compiles.

Sums are float64, in the order of the inputs, with no fused multiply-add, so they do not depend on the CPU.
"""

import builtins
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from prep.checkpoints.averaging import Mean
from prep.checkpoints.folders import Blob
from prep.checkpoints.header import BITS, WIDE_FLOATS, Tensor
from prep.checkpoints.numbers import numpy_type
from prep.checkpoints.writing import Sink, TensorFile
from prep.core.allocator import keep_freed_blocks
from prep.core.arrays import Array
from prep.core.compiled import inline, kernel
from prep.core.errors import InputError
from prep.core.names import printable
from prep.core.progress import Progress
from prep.core.threads import ordered_map
from prep.engine.layout import Layout
from prep.engine.manifest import FileEntry
from prep.engine.stage import Stage
from prep.stores.files import files_kept_open

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
_F16_BIAS = (127 - 15) << 23
"""Turns a float16's exponent, in the place of a float32's, into the float32's."""
_F16_SMALLEST_NORMAL = _F16_BIAS + (1 << 23)
_F16_STEP = np.float32(2.0**-24)
_HALF, _HALF_BITS = np.float32(0.5), 126 << 23


@inline
def _add(total: Array, at: int, term: float, first: bool) -> None:
    total[at] = term if first else total[at] + term


@kernel
def add_floats(values: Array, weight: float, total: Array, first: bool) -> None:
    """Add float32 or float64 values times a weight to `total`, or with `first` replace it."""
    for at in range(len(total)):
        _add(total, at, np.float64(values[at]) * weight, first)


@kernel
def add_bf16(bits: Array, weight: float, total: Array, first: bool) -> None:
    for at in range(len(total)):
        _add(total, at, np.float64(np.uint32(np.uint32(bits[at]) << 16).view(np.float32)) * weight, first)


@kernel
def add_f16(bits: Array, weight: float, total: Array, first: bool) -> None:
    for at in range(len(total)):
        code = np.int32(bits[at] & 0x7FFF)
        wide = np.int32(np.int32(code << 13) + (2 * _F16_BIAS if code >= 0x7C00 else _F16_BIAS))
        magnitude = np.float32(code) * _F16_STEP if code < 0x400 else wide.view(np.float32)
        _add(total, at, np.float64(-magnitude if bits[at] & 0x8000 else magnitude) * weight, first)


@kernel
def divide_to_floats(total: Array, divisor: float, out: Array) -> bool:
    """Fill `out` with the rounded quotients. Return whether all are finite; otherwise those are undefined."""
    finite = True
    for at in range(len(total)):
        out[at] = total[at] / divisor
        finite &= abs(total[at]) < np.inf
    return finite


@kernel
def divide_to_bf16(total: Array, divisor: float, out: Array) -> bool:
    """Round to float32 first, as torch does."""
    most = np.int32(0)
    for at in range(len(total)):
        bits = np.float32(total[at] / divisor).view(np.int32)
        most = max(most, np.int32(bits & _MAGNITUDE))
        out[at] = np.int32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return bool(most < _INFINITY)


@kernel
def divide_to_f16(total: Array, divisor: float, out: Array) -> bool:
    most = np.int32(0)
    for at in range(len(total)):
        value = np.float32(total[at] / divisor)
        bits = np.int32(value.view(np.int32) & _MAGNITUDE)
        most = max(most, bits)
        normal = np.int32(np.int32(bits - _F16_BIAS + 0xFFF + ((bits >> 13) & 1)) >> 13)
        # Above 0.5, float32 has the steps of float16's subnormals, so the addition rounds to them.
        subnormal = np.int32(np.float32(abs(value) + _HALF).view(np.int32) - _HALF_BITS)
        sign = np.int32((value.view(np.int32) >> 16) & 0x8000)
        out[at] = (subnormal if bits < _F16_SMALLEST_NORMAL else normal) | sign
    return bool(most < _INFINITY)


BLOCK_VALUES = 1 << 18
_LOOPS: dict[str, tuple[str, Callable[..., None], Callable[..., bool]]] = {
    "BF16": ("u2", add_bf16, divide_to_bf16),
    "F16": ("u2", add_f16, divide_to_f16),
    "F32": ("f4", add_floats, divide_to_floats),
    "F64": ("f8", add_floats, divide_to_floats),
}
"""For each type: that of its arrays, and its loops."""


class Block(NamedTuple):
    mean: Mean
    start: int
    stop: int

    @property
    def bytes(self) -> int:
        return (self.stop - self.start) * BITS[self.mean.dtype] // 8

    def read(self, term: Tensor) -> builtins.bytes:
        bits = BITS[term.dtype]
        return term.read(self.start * bits // 8, (self.stop - self.start) * bits // 8)


class Averager:
    """Safe to share among threads."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._weights, self._divisor, self._buffers = weights, math.fsum(weights), threading.local()

    def compute(self, block: Block) -> bytes | Array:
        if block.mean.dtype not in WIDE_FLOATS:
            return _agreed(block)
        if not hasattr(self._buffers, "total"):  # a new one for each block would cost its page faults again
            self._buffers.total = np.empty(BLOCK_VALUES)
        total = self._buffers.total[: block.stop - block.start]
        with np.errstate(all="ignore"):
            for number, (term, weight) in enumerate(zip(block.mean.terms, self._weights, strict=True)):
                stored, add, _ = _LOOPS[term.dtype]
                add(np.frombuffer(block.read(term), stored), weight, total, number == 0)
            stored, _, divide = _LOOPS[block.mean.dtype]
            out = np.empty(len(total), stored)
            if not divide(total, self._divisor, out):
                _keep_shared_infinities(block, ~np.isfinite(total), out.view(numpy_type(block.mean.dtype)))
        return out


def _agreed(block: Block) -> bytes:
    first, *others = block.mean.terms
    data = block.read(first)
    for other in others:
        if block.read(other) != data:
            raise InputError(
                f"{printable(first.name)} is {first.dtype}, which cannot be averaged, and it differs between "
                f"{first.source.shown} and {other.source.shown}.\n"
                "If the model does without it, drop it from each input with task=merge and exclude."
            )
    return data


def _keep_shared_infinities(block: Block, places: Array, out: Array) -> None:
    """Copy the infinities that all inputs share, as masks have them. Raise at any other, and at NaN."""
    name, shared = printable(block.mean.name), None

    def values_of(term: Tensor) -> Array:
        return np.frombuffer(block.read(term), numpy_type(term.dtype))[places].astype(np.float64)

    for term in block.mean.terms:
        if np.isnan(values := values_of(term)).any():
            raise InputError(f"{name} holds NaN in {term.source.shown}.\nLeave that checkpoint out.")
        shared = values if shared is None else np.where(values == shared, values, np.nan)
    assert shared is not None
    for term in block.mean.terms if np.isnan(shared).any() else ():
        if np.isinf(values_of(term)[np.isnan(shared)]).any():
            raise InputError(
                f"{name} holds an infinity in {term.source.shown} that another input does not have.\n"
                "Leave that checkpoint out."
            )
    out[places] = shared


_MOST_PART_BYTES = 1 << 28
_FEWEST_PARTS = 64
_BATCH_BYTES = 2 << 20
_MOST_WORKERS = 16
"""More would only wait for the one writer, and hold memory meanwhile."""

Part = tuple[str, list[Block]]


def write_parts(
    stage: Stage, files: Sequence[TensorFile[Mean]], weights: Sequence[float], layout: Layout
) -> None:
    """Average this rank's parts, each into a work file of bare values."""
    parts = itertools.chain.from_iterable(_parts(file, number) for number, file in enumerate(files))
    keep_freed_blocks()
    averager = Averager(weights)
    with Progress(f"Rank {layout.rank}", sum(f.tensor_bytes for f in files) // layout.world_size) as progress:
        for name, blocks in itertools.islice(parts, layout.rank, None, layout.world_size):
            if not stage.finished(name):
                file = stage.create(name)
                _average(stage, averager, blocks, file.write, progress)
                stage.keep(file)


def write_files(stage: Stage, files: Sequence[TensorFile[Mean]], weights: Sequence[float]) -> list[FileEntry]:
    keep_freed_blocks()
    averager = Averager(weights)
    with Progress("Averaging", sum(file.tensor_bytes for file in files)) as progress:
        return [
            stage.finished(file.name) or _write_file(stage, file, _parts(file, number), averager, progress)
            for number, file in enumerate(files)
        ]


def _write_file(
    stage: Stage, file: TensorFile[Mean], parts: Iterable[Part], averager: Averager, progress: Progress
) -> FileEntry:
    sink, end = Sink(stage, file), 0
    progress.advance(sink.position)

    def write(data: Any) -> None:
        sink.write(data)
        sink.checkpoint_if_due()

    for name, blocks in parts:
        # A checkpoint follows a whole block, whether that was computed or copied.
        starts = list(itertools.accumulate((block.bytes for block in blocks), initial=end))
        left = [(block, at) for block, at in zip(blocks, starts, strict=False) if at >= sink.position]
        if left and stage.finished(name):
            blob = Blob.of(stage.path_of(name))
            for block, at in left:
                write(blob.read(at - end, block.bytes))
                progress.advance(block.bytes)
        else:
            _average(stage, averager, [block for block, _ in left], write, progress)
        end = starts[-1]
    return sink.close()


def _average(
    stage: Stage,
    averager: Averager,
    blocks: Sequence[Block],
    write: Callable[[Any], None],
    progress: Progress,
) -> None:
    @files_kept_open()
    def compute(batch: list[Block]) -> list[Any]:
        return [averager.compute(block) for block in batch]

    batches = list(_runs(blocks, _BATCH_BYTES))
    workers = max(1, min(stage.job.workers, _MOST_WORKERS, len(batches)))
    with closing(ordered_map(compute, batches, workers)) as results:
        for data in itertools.chain.from_iterable(results):
            write(data)
            progress.advance(memoryview(data).nbytes)


def _parts(file: TensorFile[Mean], file_number: int) -> Iterator[Part]:
    """Cut a file's values into named runs of blocks, in a way that depends on its tensors alone."""
    blocks = (
        Block(mean, start, min(start + BLOCK_VALUES, mean.size))
        for mean in file.specs
        for start in range(0, mean.size, BLOCK_VALUES)
    )
    for number, run in enumerate(_runs(blocks, min(_MOST_PART_BYTES, file.tensor_bytes // _FEWEST_PARTS))):
        yield f"part-{file_number}-{number}", run


def _runs(blocks: Iterable[Block], limit: int) -> Iterator[list[Block]]:
    run, size = [], 0
    for block in blocks:
        run.append(block)
        if (size := size + block.bytes) >= limit:
            yield run
            run, size = [], 0
    if run:
        yield run
