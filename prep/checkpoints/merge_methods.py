"""Task arithmetic, TIES, DARE and SLERP, a span at a time, with the values that mergekit computes in float32.

What a method must know of a whole tensor is a few numbers: a threshold, a scale or two coefficients. A first phase
measures them, so no tensor is ever held in memory.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from prep.checkpoints.averaging import Mean, ModelMerge
from prep.checkpoints.averaging_loops import Combine, MeanSpan, scratch, spans_of, weighted_sum
from prep.checkpoints.header import WIDE_FLOATS
from prep.checkpoints.writing import TensorFile
from prep.core.arrays import Array
from prep.core.compiled import inline, kernel
from prep.core.memory import keep_freed_blocks
from prep.engine.phases import Map, Unit
from prep.engine.stage import Stage
from prep.stores.files import files_kept_open

_UNIT_VALUES = 1 << 24
_UNIT_TENSORS = 256
_LARGEST = {"F16": 65504.0, "BF16": 3.3895313892515355e38, "F32": 3.4028234663852886e38, "F64": math.inf}
_PARALLEL = 0.9995
"""Above this cosine SLERP is a straight line, as in mergekit."""
_MAGNITUDE = 0x7FFFFFFF
_LOW_BITS = 15
_ZERO, _ONE = np.float32(0), np.float32(1)


@inline
def _magnitude(delta: float) -> Any:
    """Return the bits of a float32's absolute value, which sort as the values do."""
    return np.int32(np.float32(delta).view(np.int32) & _MAGNITUDE)


@inline
def _draw(stream: int, at: int) -> Any:
    """Return 32 random bits: the output of SplitMix64 at a position, so that any span can be drawn alone."""
    bits = np.uint64(stream) + np.uint64(at) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(32))


@kernel
def _count_magnitudes(deltas: Array, high: int, counts: Array) -> None:
    """Count the magnitudes by their high bits, or if those are given, by the low bits of those that have them."""
    for delta in deltas:
        bits = _magnitude(delta)
        if high < 0:
            counts[bits >> _LOW_BITS] += 1
        elif bits >> _LOW_BITS == high:
            counts[bits & ((1 << _LOW_BITS) - 1)] += 1


@kernel
def _pass_equals(deltas: Array, threshold: int, wanted: int) -> tuple[int, int]:
    """Pass `wanted` values of this magnitude. Return the place after them, and how many are still wanted."""
    for at in range(len(deltas)):
        wanted -= _magnitude(deltas[at]) == threshold
        if wanted == 0:
            return at + 1, 0
    return len(deltas), wanted


@kernel
def _sum_drawn(deltas: Array, start: int, stream: int, below: int) -> tuple[float, float]:
    """Sum the finite magnitudes: all, and those that DARE keeps."""
    every = kept = 0.0
    for at in range(len(deltas)):
        size = abs(deltas[at]) if abs(deltas[at]) < np.inf else 0.0
        every += size
        kept += size * (_draw(stream, start + at) < below)
    return every, kept


@kernel
def _sum_products(first: Array, second: Array) -> tuple[float, float, float]:
    both = firsts = seconds = 0.0
    for at in range(len(first)):
        if np.isfinite(first[at] * second[at]):
            both += first[at] * second[at]
            firsts += first[at] * first[at]
            seconds += second[at] * second[at]
    return both, firsts, seconds


# These multiply by zero to drop a value, so that NaN stays and is reported.
@kernel
def _keep_largest(deltas: Array, start: int, threshold: int, end_of_equals: int, out: Array) -> None:
    for at in range(len(deltas)):
        keeps = _magnitude(deltas[at]) + (start + at < end_of_equals) > threshold
        out[at] = np.float32(deltas[at]) * (_ONE if keeps else _ZERO)


@kernel
def _keep_drawn(deltas: Array, start: int, stream: int, below: int, scale: float, out: Array) -> None:
    for at in range(len(deltas)):
        out[at] = np.float32(deltas[at]) * (np.float32(scale) if _draw(stream, start + at) < below else _ZERO)


@kernel
def _tally(deltas: Array, weight: float, votes: Array, sides: Array, weights: Array, count: int) -> None:
    """Add weighted deltas to the votes, and to the sums of their sign: the positive ones first, then the negative."""
    factor = np.float32(weight)
    for at in range(count):
        term = deltas[at] * factor
        votes[at] += term
        sides[at] += term if term > 0 else _ZERO
        weights[at] += factor if term > 0 else _ZERO
    sides, weights = sides[count:], weights[count:]
    for at in range(count):
        term = deltas[at] * factor
        sides[at] += term if term < 0 else _ZERO
        weights[at] += factor if term < 0 else _ZERO


@kernel
def _add_elected(votes: Array, sides: Array, weights: Array, normalises: bool, total: Array) -> None:
    count = len(total)
    for at in range(count):
        side = at + count * (votes[at] < 0)
        divisor = weights[side] if normalises and weights[side] != 0 else _ONE
        total[at] += sides[side] / divisor + votes[at] * _ZERO


@kernel
def _mark_beyond(total: Array, largest: float) -> None:
    for at in range(len(total)):
        total[at] = np.inf if abs(total[at]) > largest else total[at]


def _deltas(span: MeanSpan, number: int) -> Array:
    """Return one input's difference from the base, which is the last term."""
    terms = span.mean.terms
    return weighted_sum(span, (terms[number], terms[-1]), (1.0, -1.0), scratch("deltas", span.size))


def _threshold(mean: Mean, number: int, merge: ModelMerge) -> list[int]:
    """Find the least magnitude that TIES keeps, and the place after the last value of just that size which it keeps."""
    wanted, threshold, high = max(1, int(merge.density * mean.size)), 0, -1
    for _ in range(2):  # a radix selection, of the high bits and then of the low ones
        counts = np.zeros(1 << 16, np.int64)
        for span in spans_of(mean):
            _count_magnitudes(_deltas(span, number), high, counts)
        found = np.flatnonzero(counts)[::-1]
        above = np.cumsum(counts[found])
        high = int(found[place := int(np.searchsorted(above, wanted))])
        wanted -= int(above[place] - counts[high])
        threshold = threshold << _LOW_BITS | high
    for span in spans_of(mean) if wanted < counts[high] else ():
        end, wanted = _pass_equals(_deltas(span, number), threshold, wanted)
        if not wanted:
            return [threshold, span.start + end]
    return [threshold, mean.size]


def _lottery(mean: Mean, number: int, merge: ModelMerge) -> tuple[int, int]:
    """Return the stream of random bits for one input's tensor, and the limit below which a draw keeps a value."""
    digest = hashlib.sha256(f"{merge.seed} {number} {mean.name}".encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1, round(merge.density * 2**32)


def _rescaling(mean: Mean, number: int, merge: ModelMerge) -> list[float]:
    """Find the factor that gives the values that DARE keeps the L1 norm of all."""
    lottery = _lottery(mean, number, merge)
    sums = [_sum_drawn(_deltas(span, number), span.start, *lottery) for span in spans_of(mean)]
    every, kept = map(math.fsum, zip(*sums, strict=True))
    return [every / kept if kept >= 1e-7 else 1.0]


def _coefficients(mean: Mean, merge: ModelMerge) -> list[float]:
    """Find the weights that put the sum of two tensors on the arc between them."""

    def products(span: MeanSpan) -> tuple[float, float, float]:
        one, other = (
            weighted_sum(span, [term], [1.0], scratch(name, span.size))
            for term, name in zip(mean.terms, ("deltas", "total"), strict=True)
        )
        return _sum_products(one, other)

    dot, *squares = map(math.fsum, zip(*map(products, spans_of(mean)), strict=True))
    cosine = dot / math.prod(norm if (norm := math.sqrt(each)) > 1e-8 else 1.0 for each in squares)
    if not abs(cosine) <= _PARALLEL:
        return merge.shares
    angle = math.acos(cosine)
    # Rounded to float32, so that the last bit of the C library's sine does not show.
    return [float(np.float32(math.sin(share * angle) / math.sin(angle))) for share in merge.shares]


def _of_each_input(
    measure: Callable[[Mean, int, ModelMerge], Any],
) -> Callable[[Mean, ModelMerge], list[Any]]:
    return lambda mean, merge: [measure(mean, number, merge) for number in range(len(merge.weights))]


_MEASURES = {
    "slerp": _coefficients,
    "ties": _of_each_input(_threshold),
    "dare_ties": _of_each_input(_rescaling),
}


def _measured(files: Sequence[TensorFile[Mean]], merge: ModelMerge) -> Iterator[Unit[list[Mean]]]:
    """Group the tensors that the method has to measure."""
    for file in files if merge.method == "slerp" or merge.density < 1 else ():
        means, group, size = [each for each in file.specs if each.dtype in WIDE_FLOATS and each.size], [], 0
        for number, mean in enumerate(means, 1):
            group.append(mean)
            if (
                (size := size + mean.size) >= _UNIT_VALUES
                or len(group) == _UNIT_TENSORS
                or number == len(means)
            ):
                yield Unit(f"measures of {file.name} to {number}", group)
                group, size = [], 0


def measuring(files: Sequence[TensorFile[Mean]], merge: ModelMerge) -> Map[list[Mean]]:
    """Return the phase whose results `combining` takes."""
    units = list(_measured(files, merge))
    keep_freed_blocks()

    @files_kept_open()
    def run(stage: Stage, means: list[Mean]) -> list[Any]:
        return [_MEASURES[merge.method](mean, merge) for mean in means]

    return Map(lambda: units, run, total=len(units), threads=16, label="Measuring")


def combining(files: Sequence[TensorFile[Mean]], merge: ModelMerge, results: Mapping[str, Any]) -> Combine:
    """Return the function that merges one span."""
    measures = {
        id(mean): found
        for unit in _measured(files, merge)
        for mean, found in zip(unit.item, results[unit.key], strict=True)
    }

    def combine(span: MeanSpan, total: Array) -> float:
        found, terms = measures.get(id(span.mean)), span.mean.terms
        if merge.method == "slerp":
            assert found
            weighted_sum(span, terms, found, total)
        elif merge.method == "task_arithmetic":
            weighted_sum(span, terms, [*merge.weights, 1 - math.fsum(merge.weights)], total)
        else:
            _elect(span, merge, found, weighted_sum(span, terms[-1:], [1.0], total))
        _mark_beyond(total, _LARGEST[span.mean.dtype])
        return 1.0

    return combine


def _elect(span: MeanSpan, merge: ModelMerge, measures: Sequence[Any] | None, total: Array) -> None:
    """Add to `total` the kept deltas that have the sign of their weighted sum. TIES takes their weighted mean.

    Deltas of bf16 weights often cancel exactly, so the votes are rounded as mergekit's are.
    """
    sums, kept = scratch("sums", 5 * span.size, np.float32), scratch("kept", span.size, np.float32)
    sums.fill(0)
    tallies = sums[: span.size], sums[span.size : 3 * span.size], sums[3 * span.size :]
    for number, weight in enumerate(merge.weights):
        deltas = _deltas(span, number)
        if measures and merge.method == "dare_ties":
            _keep_drawn(deltas, span.start, *_lottery(span.mean, number, merge), measures[number][0], kept)
        else:
            threshold, end_of_equals = measures[number] if measures else (-1, 0)
            _keep_largest(deltas, span.start, threshold, end_of_equals, kept)
        _tally(kept, weight, *tallies, span.size)
    _add_elected(*tallies, merge.method == "ties", total)
