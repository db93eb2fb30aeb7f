"""Computes the mean of checkpoints' tensors, in loops that numba compiles.

Sums are float64, in the order of the inputs, with no fused multiply-add, so they do not depend on the CPU.
"""

import builtins
import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from prep.checkpoints.averaging import Mean
from prep.checkpoints.float16 import from_f16, to_f16
from prep.checkpoints.header import BITS, WIDE_FLOATS, Tensor
from prep.checkpoints.numbers import numpy_type
from prep.checkpoints.writing import Sink, TensorFile
from prep.core.arrays import Array
from prep.core.compiled import inline, kernel
from prep.core.errors import InputError
from prep.core.memory import keep_freed_blocks
from prep.core.progress import Progress
from prep.core.untrusted import printable
from prep.engine.phases import Feed, Fold, OrderedUnit, Outcome, Position
from prep.engine.schedule import run_in_order
from prep.engine.stage import Stage
from prep.stores.files import files_kept_open

_SPAN_VALUES = 1 << 18
_BATCH_BYTES = 2 << 20
_UNIT_BYTES = 32 << 20
_FEWEST_UNITS = 64
_MOST_WORKERS = 16
"""More would only wait for the one writer, and hold memory meanwhile."""

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
_scratch = threading.local()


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
        _add(total, at, np.float64(from_f16(bits[at])) * weight, first)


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
        most = max(most, np.int32(value.view(np.int32) & _MAGNITUDE))
        out[at] = to_f16(value)
    return bool(most < _INFINITY)


_LOOPS: dict[str, tuple[str, Callable[..., None], Callable[..., bool]]] = {
    "BF16": ("u2", add_bf16, divide_to_bf16),
    "F16": ("u2", add_f16, divide_to_f16),
    "F32": ("f4", add_floats, divide_to_floats),
    "F64": ("f8", add_floats, divide_to_floats),
}
"""For each type: that of its arrays, and its loops."""


class MeanSpan(NamedTuple):
    """Some values of one tensor, which fit the cache."""

    mean: Mean
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def bytes(self) -> int:
        return self.size * BITS[self.mean.dtype] // 8

    def read(self, term: Tensor) -> builtins.bytes:
        bits = BITS[term.dtype]
        return term.read(self.start * bits // 8, self.size * bits // 8)


Combine = Callable[[MeanSpan, Array], float]
"""Fills a float64 array from a span's terms, and returns the number to divide it by. Threads share it."""


def spans_of(mean: Mean) -> Iterator[MeanSpan]:
    return (MeanSpan(mean, at, min(at + _SPAN_VALUES, mean.size)) for at in range(0, mean.size, _SPAN_VALUES))


def scratch(name: str, size: int, dtype: Any = np.float64) -> Array:
    """Return this thread's array of that name. A new one for each span would cost its page faults again."""
    if len(kept := vars(_scratch).get(name, ())) < size:
        kept = vars(_scratch)[name] = np.empty(size, dtype)
    return np.asarray(kept[:size])


def weighted_sum(span: MeanSpan, terms: Sequence[Tensor], weights: Sequence[float], total: Array) -> Array:
    for number, (term, weight) in enumerate(zip(terms, weights, strict=True)):
        stored, add, _ = _LOOPS[term.dtype]
        add(np.frombuffer(span.read(term), stored), weight, total, number == 0)
    return total


def weighted_mean(weights: Sequence[float]) -> Combine:
    def combine(span: MeanSpan, total: Array) -> float:
        weighted_sum(span, span.mean.terms, weights, total)
        return math.fsum(weights)

    return combine


def _computed(span: MeanSpan, combine: Combine) -> bytes | Array:
    if span.mean.dtype not in WIDE_FLOATS:
        return _agreed(span)
    total, (stored, _, divide) = scratch("total", span.size), _LOOPS[span.mean.dtype]
    out = np.empty(span.size, stored)
    with np.errstate(all="ignore"):
        if not divide(total, combine(span, total), out):
            _keep_shared_infinities(span, ~np.isfinite(total), out.view(numpy_type(span.mean.dtype)))
    return out


def _agreed(span: MeanSpan) -> bytes:
    first, *others = span.mean.terms
    data = span.read(first)
    for other in others:
        if span.read(other) != data:
            raise InputError(
                f"{printable(first.name)} is {first.dtype}, which cannot be averaged, and it differs between "
                f"{first.source.shown} and {other.source.shown}.\n"
                "If the model does without it, drop it from each input with task=merge and exclude."
            )
    return data


def _keep_shared_infinities(span: MeanSpan, places: Array, out: Array) -> None:
    """Copy the infinities that all inputs share, as masks have them. Raise at any other, and at NaN."""
    name, shared = printable(span.mean.name), None

    def values_of(term: Tensor) -> Array:
        return np.frombuffer(span.read(term), numpy_type(term.dtype))[places].astype(np.float64)

    for term in span.mean.terms:
        if np.isnan(values := values_of(term)).any():
            raise InputError(f"{name} holds NaN in {term.source.shown}.\nLeave that checkpoint out.")
        shared = values if shared is None else np.where(values == shared, values, np.nan)
    assert shared is not None
    for term in span.mean.terms if np.isnan(shared).any() else ():
        if np.isinf(values_of(term)[np.isnan(shared)]).any():
            raise InputError(
                f"{name} holds an infinity in {term.source.shown} that another input does not have.\n"
                "Leave that checkpoint out."
            )
    if not np.isinf(shared).all():
        raise InputError(
            f"The merged {name} has values that {span.mean.dtype} cannot hold. Use smaller weights."
        )
    out[places] = shared


def averaging(stage: Stage, files: Sequence[TensorFile[Mean]], combine: Combine) -> Fold[Any, Any]:
    """Return the phase that writes the files. Each is a group of units, and a batch's result is its bytes."""
    total = sum(file.tensor_bytes for file in files)
    keep_freed_blocks()

    def source(start: Position) -> Iterator[OrderedUnit[Any]]:
        for group in range(start.group, len(files)):
            for place, (offset, spans) in enumerate(_units(files[group])):
                if (group, place) >= start[:2]:
                    unit = _ordered(Position(group, place, 0), offset, spans)
                    yield unit.after(start.batch if (group, place) == start[:2] else 0)

    @files_kept_open()
    def run(batch: tuple[int, list[MeanSpan]]) -> tuple[int, list[Any]]:
        return batch[0], [_computed(span, combine) for span in batch[1]]

    def consume(feed: Feed) -> list[Outcome]:
        entries = [stage.finished(file.name) for file in files]
        sinks = {n: Sink(stage, file, feed) for n, file in enumerate(files) if not entries[n]}
        first = min(sinks, default=len(files))
        offsets = (offset for file in files[first : first + 1] for offset, _ in _units(file))
        start = Position(first, max(0, sum(offset <= sinks[first].position for offset in offsets) - 1), 0)
        with Progress("Averaging", total) as progress, closing(feed.results(start)) as results:
            progress.advance(total - sum(files[n].tensor_bytes - sink.position for n, sink in sinks.items()))
            for position, (offset, batch) in results:
                # A checkpoint follows a whole batch.
                if (sink := sinks.get(position.group)) and offset == sink.position:
                    for data in batch:
                        sink.write(data)
                    progress.advance(sink.position - offset)
                    if sink.position == files[position.group].tensor_bytes:
                        entries[position.group] = sinks.pop(position.group).close()
                    elif sink.checkpoint_if_due():
                        feed.passed(Position(*position[:2]))
                if not sinks:
                    break
        for number, sink in sinks.items():  # which needed no more bytes
            entries[number] = sink.close()
        return [Outcome(list(filter(None, entries)), {})]

    return Fold(
        "average",
        source,
        run,
        consume,
        store=lambda result: (result[0], {"values": iter(result[1])}),
        load=lambda batch: (batch.data, [batch.array("values")]),
        source_bytes=total,
        measure=lambda result: (0, sum(memoryview(data).nbytes for data in result[1])),
        schedule=lambda units, work, workers, demand: run_in_order(
            units, work, min(workers, _MOST_WORKERS), demand
        ),
    )


def _units(file: TensorFile[Mean]) -> Iterator[tuple[int, list[MeanSpan]]]:
    """Divide a file's values in a way that depends on its tensors alone."""
    spans = (span for mean in file.specs for span in spans_of(mean))
    return _grouped(spans, min(_UNIT_BYTES, file.tensor_bytes // _FEWEST_UNITS), 0)


def _ordered(position: Position, offset: int, spans: list[MeanSpan]) -> OrderedUnit[Any]:
    def batches() -> Iterator[Callable[[], Any]]:
        return (functools.partial(tuple, batch) for batch in _grouped(spans, _BATCH_BYTES, offset))

    return OrderedUnit(position, sum(span.bytes for span in spans), batches)


def _grouped(spans: Iterable[MeanSpan], limit: int, offset: int) -> Iterator[tuple[int, list[MeanSpan]]]:
    """Yield groups of about `limit` bytes, each after its offset among the file's values."""
    group, size = [], 0
    for span in spans:
        group.append(span)
        if (size := size + span.bytes) >= limit:
            yield offset, group
            group, size, offset = [], 0, offset + size
    if group:
        yield offset, group
