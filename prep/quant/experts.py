"""Splits the experts that a model stores as one 3-D tensor into matrices, as compressed-tensors needs, and back."""

from __future__ import annotations

import re
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from prep.checkpoints.architectures import Config, Shape, listed_for, model_types
from prep.checkpoints.header import Tensor
from prep.core.threads import spans
from prep.quant.weights import Weight

if TYPE_CHECKING:
    from prep.core.arrays import Array

_USUAL = ("gate_proj", "up_proj", "down_proj")
_ONLY_IN_VLLM = ("gemma4_text", "granitemoe", "granitemoehybrid", "granitemoeshared", "qwen3_vl_moe_text")
"""vLLM loads their experts one by one, and transformers only as stacks."""
_LLAMA4 = "llama4_text"
"""transformers has stacks in a plain model, and Linear modules in a quantised one."""
_SPARSE_BLOCKS = ("minimax", "minimax_m2", "mixtral", "phimoe")
"""Their files and vLLM have `block_sparse_moe`, where a trainer's state dict has transformers' own `mlp`."""
_STACK = re.compile(r"(.+)\.(?:experts\.(gate_up|down)_proj|(input|output)_linear\.weight)")
_MATRIX = re.compile(rf"(.+\.experts)\.([0-9]+)\.({'|'.join(_USUAL)})\.weight")
_VALUES_AT_ONCE = 1 << 20


def only_vllm_splits(config: Config) -> bool:
    return not set(_ONLY_IN_VLLM).isdisjoint(model_types(config))


def has_linear_experts(config: Config) -> bool:
    return _LLAMA4 in model_types(config)


def _matrix_names(config: Config) -> Sequence[str]:
    """Name an expert's gate, up and down as loaders expect them. The list is empty if none takes them."""
    own = only_vllm_splits(config) or has_linear_experts(config)
    return _USUAL if own else listed_for(config, "experts.json")[:3]


def split_experts(config: Config, weights: Sequence[Weight]) -> list[Weight]:
    """Return the weights with the matrices of each stack after it, if a loader takes them."""
    mixtures, matrices, cache = defaultdict[str, dict[bool, Weight]](dict), {}, _Decoded()
    renames = not set(_SPARSE_BLOCKS).isdisjoint(model_types(config))
    for weight in weights if (names := _matrix_names(config)) else ():
        if len(weight.shape) == 3 and weight.floating and (found := _STACK.fullmatch(weight.name)):
            mixtures[found[1]][(found[2] or found[3]) in ("down", "output")] = weight
    for parent, stacks in mixtures.items():
        if len(stacks) < 2:
            continue
        count, height, width = stacks[True].shape
        # The two shapes show whether the rows are outputs or inputs, which differs between releases of one model.
        transposed: dict[Shape, bool] = {(count, 2 * width, height): False, (count, width, 2 * height): True}
        if (turned := transposed.get(stacks[False].shape)) is None:
            continue
        if renames and parent.endswith(".mlp"):
            old, parent = f"{parent}.", parent.removesuffix("mlp") + "block_sparse_moe"
            for each in (each for each in weights if each.name.startswith(old)):
                name = f"{parent}.{each.name.removeprefix(old)}".replace(".router.", ".gate.")
                matrices[each] = [_renamed(each, name)]
        for stack, parts in (stacks[False], names[:2]), (stacks[True], names[2:]):
            matrices[stack] = [
                _Slice(stack, expert, part, len(parts), turned, cache).as_weight(
                    f"{parent}.experts.{expert}.{name}.weight"
                )
                for expert in range(count)
                for part, name in enumerate(parts)
            ]
    taken = {weight.name for weight in weights} if matrices else ()
    if any(each.name in taken for own in matrices.values() for each in own):
        return list(weights)
    return [each for weight in weights for each in (weight, *matrices.get(weight, ()))]


def _renamed(weight: Weight, name: str) -> Weight:
    """Return a router under the name that goes with the matrices. It takes its place wherever they are held."""
    new = Weight(replace(weight.tensor, name=name), weight.encoding, weight.component)
    new.stack, new.dtype, new.updates = weight, weight.dtype, weight.updates
    return new


def with_matrices(weights: Sequence[Weight]) -> list[Weight]:
    """Leave out the stacks that were split."""
    stacks = {weight.stack for weight in weights}
    return [weight for weight in weights if weight not in stacks]


def with_stacks(weights: Sequence[Weight]) -> list[Weight]:
    return [weight for weight in weights if not weight.stack]


class _Decoded:
    """The last few matrices that were decoded, each of which is read in many spans."""

    def __init__(self) -> None:
        self._lock, self._values = threading.Lock(), dict["_Slice", "Array"]()

    def get(self, matrix: _Slice) -> Array:
        with self._lock:
            if matrix not in self._values:
                self._values = dict(list(self._values.items())[-1:]) | {matrix: matrix.decode()}
            return self._values[matrix]


@dataclass(frozen=True, eq=False)
class _Slice:
    """One matrix of a stack. As a source of bytes it gives float32, with a row for each output."""

    stack: Weight
    expert: int
    part: int
    parts: int
    transposed: bool
    cache: _Decoded

    @property
    def shape(self) -> tuple[int, int]:
        outputs, inputs = self.stack.shape[:0:-1] if self.transposed else self.stack.shape[1:]
        return outputs // self.parts, inputs

    def as_weight(self, name: str) -> Weight:
        stack, tensor = self.stack, Tensor(name, "F32", self.shape, self, 0)
        if not (self.transposed or stack.encoding or stack.updates):
            tensor = replace(stack.tensor, name=name, shape=self.shape)
            tensor.start += (self.expert * self.parts + self.part) * tensor.bytes
        weight = Weight(tensor, None, stack.component)
        weight.stack, weight.dtype = stack, "BF16" if stack.encoding else stack.dtype
        return weight

    @property
    def shown(self) -> str:
        return self.stack.tensor.source.shown

    def read(self, start: int, length: int) -> bytes:
        return self.cache.get(self).reshape(-1).view("u1")[start : start + length].tobytes()

    peek = read

    def decode(self) -> Array:
        import numpy as np

        from prep.quant.decoding import Rows

        rows, values = Rows(self.stack), np.empty(self.shape, np.float32)
        own = slice(self.part * len(values), (self.part + 1) * len(values))
        first = self.expert * self.stack.shape[1] + (0 if self.transposed else own.start)
        target = values.T if self.transposed else values
        for start, stop in spans(len(target), _VALUES_AT_ONCE // rows.width):
            some = rows.values(first + start, first + stop)
            target[start:stop] = some[:, own] if self.transposed else some
        return values


class Restacked(NamedTuple):
    """A stack of transformers, and the matrices that fill it in order."""

    shape: Shape
    matrices: list[Weight]
    transposed: bool
    """Whether its rows are inputs."""


def restacked(config: Config, weights: Sequence[Weight]) -> dict[str, Restacked]:
    """Find the stacks, by name, that transformers needs in a plain model and does not join by itself."""
    found = defaultdict[str, list[tuple[int, str, Weight]]](list)
    for weight in weights if only_vllm_splits(config) or has_linear_experts(config) else ():
        if match := _MATRIX.fullmatch(weight.name):
            stack = "down_proj" if match[3] == "down_proj" else "gate_up_proj"
            found[f"{match[1]}.{stack}"].append((int(match[2]), match[3], weight))
    stacks = {}
    for name, members in found.items():
        matrices, count = [each[2] for each in sorted(members)], len({each[0] for each in members})
        sides = sum(each.shape[0] for each in matrices) // count, matrices[0].shape[1]
        turned = has_linear_experts(config)
        stacks[name] = Restacked((count, *(sides[::-1] if turned else sides)), matrices, turned)
    return stacks
