"""Compares the tensors of two checkpoints or GGUF models, by name and by value."""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from prep.checkpoints.header import BITS
from prep.checkpoints.model import Model
from prep.checkpoints.numbers import to_float32
from prep.checkpoints.skeletons import with_true_ties
from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.core.memory import keep_freed_blocks
from prep.core.progress import Progress
from prep.core.threads import ordered_map
from prep.core.untrusted import natural_key, printable, some
from prep.ggml.architectures import hyperparameters
from prep.ggml.decode import decoder
from prep.ggml.header import GgufTensor
from prep.ggml.model import GgufModel
from prep.ggml.placement import GgufWeights, Placement
from prep.quant.accounting import weights_of
from prep.quant.decoding import Rows
from prep.quant.experts import split_experts, with_matrices
from prep.quant.weights import Weight
from prep.stores.files import files_kept_open

_NATIVE = {"F64": "f8", "F32": "f4", "C64": "c8", "BOOL": "u1"} | {
    f"{kind}{8 * size}": f"{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}


@dataclass(frozen=True, slots=True)
class TensorValues:
    """One view of a tensor's values, whether it is plain, quantised or in a GGUF file."""

    type: str
    shape: tuple[int, ...]
    read: Callable[[int, int], Array]
    """Returns a range of values, flat. Both ends are multiples of `step`."""
    step: int = 1
    raw: Callable[[int, int], bytes] | None = None
    """For bf16 alone: returns the bytes of a range, which are quicker to compare."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def opaque(self) -> bool:
        """Whether `read` gives bytes in place of values, as for packed 4- and 6-bit floats."""
        return BITS.get(self.type, 8) < 8


def _of_weight(weight: Weight) -> TensorValues:
    if weight.encoding:
        packing, width = weight.encoding.packing, Rows(weight).width
        codes = f"{'FP' if packing.floats else 'INT'}{packing.bits}" if packing else weight.tensor.dtype
        return TensorValues(f"scaled {codes}", weight.shape, functools.partial(_dequantised, weight), width)
    tensor, bits = weight.tensor, BITS[weight.tensor.dtype]

    def raw(start: int, stop: int) -> bytes:
        return tensor.read(start * bits // 8, (stop - start) * bits // 8)

    return _plain(tensor.dtype, tensor.shape, raw, "<")


def _of_gguf(tensor: GgufTensor, shape: tuple[int, ...]) -> TensorValues:
    assert tensor.type
    name, count, size = tensor.type

    def raw(start: int, stop: int) -> bytes:
        return tensor.file.read(tensor.start + start // count * size, (stop - start) // count * size)

    if name in _NATIVE or (name == "BF16" and not tensor.big_endian):
        return _plain(name, shape, raw, ">" if tensor.big_endian else "<")
    decode = decoder(tensor.type_id, tensor.big_endian)
    return TensorValues(name, shape, lambda start, stop: decode(raw(start, stop)), count)


def _plain(dtype: str, shape: tuple[int, ...], raw: Callable[[int, int], bytes], order: str) -> TensorValues:
    def read(start: int, stop: int) -> Array:
        if dtype in _NATIVE or BITS[dtype] < 8:
            return np.frombuffer(raw(start, stop), order + _NATIVE.get(dtype, "u1"))
        return to_float32(raw(start, stop), dtype)

    return TensorValues(dtype, shape, read, 8 // math.gcd(BITS[dtype], 8), raw if dtype == "BF16" else None)


def _dequantised(weight: Weight, start: int, stop: int) -> Array:
    rows = _rows(weight)
    return rows.values(start // rows.width, stop // rows.width).reshape(-1)


_rows = functools.lru_cache(maxsize=8)(Rows)
"""Only the weights in hand keep their unpacked zero points."""


_SAFE_SQUARES = (1e-24, 1e36)
"""A float32 sum of squares in this range has not overflowed, and has lost nothing that matters to underflow."""
_buffers = threading.local()


@dataclass(slots=True)
class Deviation:
    """How far two tensors' values are apart."""

    largest: float = 0
    distance: float = 0
    """The norm of the difference."""
    norm: float = 0
    """The norm of the first tensor's finite values."""
    nan: int = 0
    """The number of places at which either has NaN. The other figures leave them out."""
    integers: bool = False

    def add(self, other: "Deviation") -> None:
        self.largest, self.nan = max(self.largest, other.largest), self.nan + other.nan
        self.distance, self.norm = (
            math.hypot(self.distance, other.distance),
            math.hypot(self.norm, other.norm),
        )
        self.integers |= other.integers

    @property
    def relative(self) -> float:
        return self.distance / self.norm if self.norm else math.inf if self.distance else 0.0


def _measure_range(first: TensorValues, second: TensorValues, start: int, stop: int) -> Deviation:
    with np.errstate(all="ignore"):
        one, other, paired = first.raw, second.raw, (stop - start) % 2 == 0
        if one and other and paired and (error := _of_bf16(one(start, stop), other(start, stop))):
            return error
        a, b = first.read(start, stop), second.read(start, stop)
        error = _of_float32(a, b, _scratch(len(a))[0]) if a.dtype == b.dtype == np.float32 else None
        return error or _of_any(a, b)


def _of_bf16(first: bytes, second: bytes) -> Deviation | None:
    """Widen pairs of values with a mask and a shift, which is faster than one by one. Their order is of no matter."""
    error, same = Deviation(), first == second
    a, b = _scratch(len(first) // 4)
    for widen, operand in ((np.bitwise_and, np.uint32(0xFFFF0000)), (np.left_shift, np.uint32(16))):
        widen(np.frombuffer(first, np.uint32), operand, out=a.view(np.uint32))
        if not same:
            widen(np.frombuffer(second, np.uint32), operand, out=b.view(np.uint32))
        if (half := _of_float32(a, a if same else b, b)) is None:
            return None
        error.add(half)
    return error


def _of_float32(a: Array, b: Array, spare: Array) -> Deviation | None:
    """Measure in float32. Return None where that is not certain: at NaN, infinity, and huge or tiny values."""
    low, high = _SAFE_SQUARES
    norm = float(np.dot(a, a))
    if not (low < norm < high or (norm == 0 and not a.any())):
        return None
    if a is b:
        return Deviation(norm=math.sqrt(norm))
    difference = np.subtract(a, b, out=spare)
    largest = max(float(difference.max()), -float(difference.min()))
    distance = float(np.dot(difference, difference)) if largest else 0.0
    if largest and not low < distance < high:
        return None
    return Deviation(largest, math.sqrt(distance), math.sqrt(norm))


def _of_any(a: Array, b: Array) -> Deviation:
    wide = np.result_type(a, b, np.float64)
    x, y = a.astype(wide), b.astype(wide)
    nan, integers = np.isnan(x) | np.isnan(y), a.dtype.kind in "iu" and b.dtype.kind in "iu"
    differs = (a != b) & ~nan
    gaps = np.abs(x[differs] - y[differs])
    gaps = np.maximum(gaps, 1) if integers else gaps  # float64 cannot tell large integers apart
    norm = _norm(np.abs(x[np.isfinite(x)]))
    return Deviation(float(gaps.max(initial=0)), _norm(gaps), norm, int(nan.sum()), integers)


def _norm(magnitudes: Array) -> float:
    if not 0 < (largest := float(magnitudes.max(initial=0))) < math.inf:
        return largest
    scaled = magnitudes / largest
    return largest * math.sqrt(np.dot(scaled, scaled))


def _scratch(count: int) -> tuple[Array, Array]:
    """Return this thread's own two buffers: new ones for each range would cost their page faults again."""
    if getattr(_buffers, "count", 0) < count:
        _buffers.count, _buffers.pair = count, np.empty((2, count), np.float32)
    return _buffers.pair[0, :count], _buffers.pair[1, :count]


AGREEING = ("equal", "close")
_RANGE_VALUES = 1 << 18
_BATCH_VALUES = 1 << 22
_MOST_WORKERS = 16

Tensors = Mapping[str, TensorValues]


@dataclass(slots=True)
class Pair:
    """A name, with its tensor on each side that has one."""

    name: str
    first: TensorValues | None
    second: TensorValues | None
    error: Deviation = field(default_factory=Deviation)

    @property
    def mismatch(self) -> str | None:
        """Why the values cannot be compared."""
        if not (self.first and self.second):
            return "only in first" if self.first else "only in second"
        if self.first.shape != self.second.shape:
            return "shape"
        opaque = self.first.opaque or self.second.opaque
        return "type" if opaque and self.first.type != self.second.type else None

    def status(self, tolerance: float) -> str:
        error = self.error
        if self.mismatch or error.nan:
            return self.mismatch or "NaN"
        if not error.largest:
            return "equal"
        return "close" if tolerance and error.relative <= tolerance and not error.integers else "values"

    def to_json(self, tolerance: float) -> dict[str, Any]:
        sides, error = (self.first, self.second), self.error
        errors = {"max_error": error.largest, "relative_error": error.relative}
        return {
            "name": self.name,
            "status": self.status(tolerance),
            "types": [side and side.type for side in sides],
            "shapes": [side and list(side.shape) for side in sides],
            **{name: x if math.isfinite(x) and not self.mismatch else None for name, x in errors.items()},
            "nan": error.nan,
        }


def tensors_of(models: Sequence[Model | GgufModel]) -> tuple[list[Tensors], list[str]]:
    """Return each model's dequantised tensors, and notes. If neither can be decoded, return them as stored."""
    found, failures = [], []
    for model in models:
        try:
            found.append(_decoded(model))
        except InputError as error:
            failures.append(error)
    if not failures:
        return _in_one_layout(
            models, [_split_like(*each) for each in zip(models, found, found[::-1], strict=True)]
        )
    if found or not all(isinstance(model, Model) for model in models):
        raise failures[0]
    stored = [
        [Weight(tensor, None, each.component) for each in model.checkpoints for tensor in each.tensors]
        for model in models
        if isinstance(model, Model)
    ]
    note = f"Neither can be dequantised, so they are compared as stored: {str(failures[0]).splitlines()[0]}"
    return [{weight.key: _of_weight(weight) for weight in side} for side in stored], [note]


def _decoded(model: Model | GgufModel) -> Tensors:
    if isinstance(model, Model):
        return {weight.key: _of_weight(weight) for each in model.checkpoints for weight in weights_of(each)}
    for name, why in model.refused.items():
        raise InputError(f"{printable(name)} in {model.inputs[0].path} {why}.")
    return {tensor.name: _of_gguf(tensor, model.shape(tensor)) for tensor in model.tensors}


def _split_like(model: Model | GgufModel, own: Tensors, other: Tensors) -> Tensors:
    """Split a model's stacks of experts if the other side has their matrices, as a served variant does."""
    if (
        not isinstance(model, Model)
        or model.is_pipeline
        or all(len(own[each].shape) != 3 for each in own.keys() - other)
    ):
        return own
    weights = with_matrices(split_experts(model.only.read_config(), weights_of(model.only)))
    is_split = any(weight.stack and weight.key in other for weight in weights)
    return {weight.key: _of_weight(weight) for weight in weights} if is_split else own


def _in_one_layout(
    models: Sequence[Model | GgufModel], found: list[Tensors]
) -> tuple[list[Tensors], list[str]]:
    """Beside a GGUF file with other names, give a checkpoint the tensors that `convert` would write of it."""
    side = isinstance(models[1], Model)
    source, file = models[side], models[not side]
    if not (
        isinstance(source, Model) and isinstance(file, GgufModel) and found[0].keys().isdisjoint(found[1])
    ):
        return found, []
    try:
        checkpoint = with_true_ties(source, ask=False).only
        model, weights = hyperparameters(checkpoint.read_config(), source.shown), weights_of(checkpoint)
        stored = GgufWeights(file, model)
        placed = stored.placements.by_tensor({each.name: each.shape for each in weights}, source.shown)
    except InputError as error:
        return found, [f"The names are not translated. {error}"]
    named = {weight.name: weight for weight in weights}
    tensors = {
        name: _plain("F32", (len(each),), functools.partial(_float32_bytes, each), "<")
        for name, each in model.rope_factors.items()
    }
    for name, placements in placed.items():
        first, shape, theirs = placements[0], stored.placements.shapes[name], found[not side].get(name)
        tensors[name] = TensorValues(
            found[side][first.weight].type,
            theirs.shape if theirs and theirs.shape == (1, *shape) else shape,
            functools.partial(_placed_values, named, placements),
            first.rows if first.width == 1 else first.width * (first.head_size or 1),
        )
    notes = [f"{printable(source.shown)} is compared under GGUF's names, and in its layout."]
    if unused := named.keys() - {each.weight for own in placed.values() for each in own}:
        notes.append(f"A GGUF file has no use for {some(sorted(unused), 3)}.")
    notes += (
        f"The file's metadata is not the config's: {printable(each)}." for each in stored.other_settings()
    )
    return [tensors if n == side else each for n, each in enumerate(found)], notes


def _float32_bytes(values: Sequence[float], start: int, stop: int) -> bytes:
    return np.array(values[start:stop], "<f4").tobytes()


def _placed_values(
    weights: Mapping[str, Weight], placements: Sequence[Placement], start: int, stop: int
) -> Array:
    parts = []
    for each in placements:
        first, last = (min(max(at // each.width - each.tensor_row, 0), each.rows) for at in (start, stop))
        if first < last:
            values = _dequantised(
                weights[each.weight], *((each.weight_row + row) * each.width for row in (first, last))
            )
            parts.append(each.reordered(each.scaled(values.reshape(-1, each.width))).reshape(-1))
    return np.concatenate(parts)


def compare(first: Tensors, second: Tensors, tolerance: float, workers: int) -> list[Pair]:
    """Measure each tensor's error. Return the tensors of both sides, worst first."""
    pairs = [Pair(name, first.get(name), second.get(name)) for name in {**first, **second}]
    comparable = [pair for pair in pairs if not pair.mismatch]
    keep_freed_blocks()
    with (
        Progress(
            "Comparing", sum(pair.first.size for pair in comparable if pair.first), "values"
        ) as progress,
        threadpool_limits(1, "blas"),
        closing(ordered_map(_measure, _batches(comparable), min(workers, _MOST_WORKERS))) as results,
    ):
        for result in results:
            for pair, count, error in result:
                pair.error.add(error)
                progress.advance(count)

    def rank(pair: Pair) -> tuple[Any, ...]:
        status, error = pair.status(tolerance), pair.error
        return status in AGREEING, not pair.mismatch, not error.nan, -error.relative, natural_key(pair.name)

    return sorted(pairs, key=rank)


_Range = tuple[Pair, int, int]


def _batches(pairs: Sequence[Pair]) -> Iterator[list[_Range]]:
    batch, size = list[_Range](), 0
    for pair in pairs:
        assert pair.first and pair.second
        unit, total = math.lcm(pair.first.step, pair.second.step), pair.first.size
        step = max(1, _RANGE_VALUES // unit) * unit
        for start in range(0, total, step):
            batch.append((pair, start, stop := min(start + step, total)))
            if (size := size + stop - start) >= _BATCH_VALUES:
                yield batch
                batch, size = [], 0
    yield batch


@files_kept_open()
def _measure(batch: Sequence[_Range]) -> list[tuple[Pair, int, Deviation]]:
    return [
        (pair, stop - start, _measure_range(pair.first, pair.second, start, stop))
        for pair, start, stop in batch
        if pair.first and pair.second
    ]
