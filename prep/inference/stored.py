"""A model as the runner takes it: transformers' config and names, and a way to read each weight's values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from prep.checkpoints.architectures import Config, Shapes
from prep.core.threads import spans
from prep.quant.experts import Restacked, restacked
from prep.quant.weights import Weight

if TYPE_CHECKING:
    from prep.core.arrays import Array

_VALUES_AT_ONCE = 1 << 18
"""Keeps the temporary arrays of decoding in the cache."""


@dataclass(frozen=True)
class StoredModel:
    shown: str
    config: Config
    shapes: Shapes = field(repr=False)
    read: Callable[[str], Array] = field(repr=False)
    """Returns a new array of a weight's values, dequantised and with any adapters merged. Floats are float32."""

    @classmethod
    def of(cls, shown: str, config: Config, weights: Sequence[Weight]) -> StoredModel:
        """Take the weights that `convert` would write."""
        stacks = restacked(config, weights)
        joined = {weight for stack in stacks.values() for weight in stack.matrices}
        named: Mapping[str, Weight] = {weight.name: weight for weight in weights if weight not in joined}
        shapes = {name: each.shape for name, each in named.items()}
        shapes |= {name: each.shape for name, each in stacks.items()}
        return cls(
            shown, config, shapes, lambda n: _stacked(stacks[n]) if n in stacks else values_of(named[n])
        )


def _stacked(stack: Restacked) -> Array:
    import numpy as np

    values = np.concatenate([values_of(each) for each in stack.matrices])
    experts = values.reshape(stack.shape[0], -1, values.shape[1])
    return experts.swapaxes(1, 2).copy() if stack.transposed else experts


def values_of(weight: Weight) -> Array:
    import numpy as np

    from prep.checkpoints.header import BITS
    from prep.quant.decoding import Rows

    if not weight.floating:
        kind = "?" if weight.dtype == "BOOL" else f"<{weight.dtype[0].lower()}{BITS[weight.dtype] // 8}"
        return np.frombuffer(weight.tensor.read(), kind).reshape(weight.shape).copy()
    rows = Rows(weight)
    values = np.empty((rows.count, rows.width), np.float32)
    with np.errstate(all="ignore"):
        for start, stop in spans(rows.count, _VALUES_AT_ONCE // rows.width):
            rows.decode(rows.raw(start, stop), start, values[start:stop])
    return values.reshape(weight.shape)
