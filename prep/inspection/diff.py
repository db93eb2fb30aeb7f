"""Compares the tensors of two checkpoints or GGUF models, by name and by value."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from threadpoolctl import threadpool_limits

from prep.checkpoints.model import Model
from prep.core.errors import InputError
from prep.core.names import natural_key, printable
from prep.core.progress import Progress
from prep.core.threads import ordered_map
from prep.ggml.model import GgufModel
from prep.inspection.diff_errors import Error, measure
from prep.inspection.diff_values import Values, of_gguf, of_weight
from prep.quant.accounting import weights_of
from prep.quant.weights import Weight
from prep.stores.files import files_kept_open

AGREEING = ("equal", "close")
_BLOCK_VALUES = 1 << 18
_BATCH_VALUES = 1 << 22
_MOST_WORKERS = 16

Tensors = Mapping[str, Values]


@dataclass(slots=True)
class Pair:
    """A name, with its tensor on each side that has one."""

    name: str
    first: Values | None
    second: Values | None
    error: Error = field(default_factory=Error)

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
        return found, []
    if found or not all(isinstance(model, Model) for model in models):
        raise failures[0]
    stored = [
        [Weight(tensor, None, each.component) for each in model.checkpoints for tensor in each.tensors]
        for model in models
        if isinstance(model, Model)
    ]
    note = f"Neither can be dequantised, so they are compared as stored: {str(failures[0]).splitlines()[0]}"
    return [{weight.key: of_weight(weight) for weight in side} for side in stored], [note]


def _decoded(model: Model | GgufModel) -> Tensors:
    if isinstance(model, Model):
        return {weight.key: of_weight(weight) for each in model.checkpoints for weight in weights_of(each)}
    for name, why in model.refused.items():
        raise InputError(f"{printable(name)} in {model.inputs[0].path} {why}.")
    return {tensor.name: of_gguf(tensor, model.shape(tensor)) for tensor in model.tensors}


def compare(first: Tensors, second: Tensors, tolerance: float, workers: int) -> list[Pair]:
    """Measure each tensor's error. Return the tensors of both sides, worst first."""
    pairs = [Pair(name, first.get(name), second.get(name)) for name in {**first, **second}]
    comparable = [pair for pair in pairs if not pair.mismatch]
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


_Block = tuple[Pair, int, int]


def _batches(pairs: Sequence[Pair]) -> Iterator[list[_Block]]:
    batch, size = list[_Block](), 0
    for pair in pairs:
        assert pair.first and pair.second
        unit, total = math.lcm(pair.first.step, pair.second.step), pair.first.size
        step = max(1, _BLOCK_VALUES // unit) * unit
        for start in range(0, total, step):
            batch.append((pair, start, stop := min(start + step, total)))
            if (size := size + stop - start) >= _BATCH_VALUES:
                yield batch
                batch, size = [], 0
    yield batch


@files_kept_open()
def _measure(batch: Sequence[_Block]) -> list[tuple[Pair, int, Error]]:
    return [
        (pair, stop - start, measure(pair.first, pair.second, start, stop))
        for pair, start, stop in batch
        if pair.first and pair.second
    ]
