"""Quantises one matrix so that its outputs stay close, given the inputs that it saw: GPTQ (arXiv 2210.17323).

A matrix that is also given the errors of its outputs first moves to the least-squares weights that cancel them.
Inputs that were held out decide how far it moves, and whether the result is better than rounding.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from prep.core.arrays import Array
from prep.quant.grids import Grid, round_columns
from prep.quant.variants import Quantised

FindGrid = Callable[[Array, Array | None], Grid]
"""Searches for the scales of a matrix, given any importance of its columns."""

_LONGEST = 3
"""No token counts for more than this many times the median. An attention sink would outweigh all others."""
_COLUMNS = 32
"""As many are rounded by the compiled loop, before a product passes their errors on."""


class _Factored(NamedTuple):
    order: torch.Tensor
    """The columns, by ascending importance."""
    lower: torch.Tensor
    """The Cholesky factor of the damped Hessian, in that order."""


class Moments:
    """The sums over a layer's inputs that its error depends on, and the inputs that are held out of them."""

    def __init__(self, width: int, device: torch.device, products: torch.dtype = torch.float32) -> None:
        """Each batch is multiplied in the type `products`, and the sums are float32."""
        self.tokens, self._products = 0, products
        self._hessian = torch.zeros((width, width), device=device)
        """Only its lower triangle is complete."""
        self.cross: torch.Tensor | None = None
        """The errors of the outputs, times the inputs."""
        self.held_out: list[tuple[torch.Tensor, torch.Tensor | None]] = []

    def add(self, inputs: torch.Tensor, held_out: bool, errors: torch.Tensor | None = None) -> None:
        if not len(inputs := inputs.reshape(-1, inputs.shape[-1])):
            return
        lengths = torch.linalg.vector_norm(inputs, dim=1, keepdim=True)
        weights = (_LONGEST * lengths.median() / lengths).nan_to_num(1).clamp(max=1)
        inputs = (inputs * weights).to(self._products)
        errors = None if errors is None else (errors.reshape(len(inputs), -1) * weights).to(self._products)
        if held_out:
            self.held_out.append((inputs, errors))
            return
        self.tokens += len(inputs)
        step = max(192, inputs.shape[1] // 8)
        for start in range(0, inputs.shape[1], step):
            stop = start + step
            self._hessian[start:stop, :stop] += inputs[:, start:stop].T @ inputs[:, :stop]
        if errors is not None:
            product = errors.T @ inputs
            self.cross = product.float() if self.cross is None else self.cross.add_(product)

    @functools.cached_property
    def factored(self) -> _Factored | None:
        """None if the inputs are too few to be of use."""
        diagonal = self._hessian.diagonal().clone()
        if not (self.held_out and 0 < diagonal.mean() < torch.inf):
            return None
        order = diagonal.argsort(stable=True)
        hessian = self._hessian.tril() + self._hessian.tril(-1).T
        hessian, diagonal = hessian[order][:, order], diagonal[order]
        # The fewer the tokens, the less their correlations are trusted, and in the end even their sizes.
        damping = diagonal * (0.01 + len(order) / (2 * self.tokens))
        damping += diagonal.mean() * (0.005 + 8 / self.tokens)
        for factor in 1, 4, 16:  # products in bf16 can leave the sum indefinite
            hessian.diagonal().copy_(diagonal + factor * damping)
            lower, failed = torch.linalg.cholesky_ex(hessian)
            if not failed:
                return _Factored(order, lower)
        return None

    def loss(self, change: torch.Tensor) -> float:
        """Return the squared error of the held-out outputs after this change of the weights."""
        change, total = change.to(self.held_out[0][0].dtype), 0.0
        for inputs, errors in self.held_out:
            moved = inputs @ change.T
            total += float((moved if errors is None else moved - errors).float().square().sum())
        return total


class ChosenCodes(NamedTuple):
    values: torch.Tensor
    stored: Quantised
    calibrated: bool
    """False if plain rounding is no worse."""


def quantised(weight: torch.Tensor, moments: Moments | None, find_grid: FindGrid) -> ChosenCodes:
    """Quantise a float32 matrix. Without `moments` it is rounded."""
    grid = find_grid(plain := _array(weight), None)
    best = ChosenCodes(_rounded(weight, grid), grid.store(plain), False)
    if not (moments and (factored := moments.factored)):
        return best
    target = weight if moments.cross is None else weight + _correction(moments, factored)
    importance = torch.empty_like(weight[0])
    importance[factored.order] = (
        factored.lower.diagonal().square()
    )  # the cost of what no later column takes up
    grid = find_grid(_array(target), _array(importance))
    values = _rounded(target, grid, factored)
    if moments.loss(values - weight) < moments.loss(best.values - weight):
        error = float(torch.linalg.vector_norm(values - weight)) ** 2
        sums = {"squared_error": error, "squared_norm": best.stored.squared_norm}
        return ChosenCodes(values, grid.store(_array(values))._replace(**sums), True)  # type: ignore[arg-type]
    return best


def _correction(moments: Moments, factored: _Factored) -> torch.Tensor:
    """Return the change that cancels the outputs' errors, as far as that also holds for the held-out tokens."""
    assert moments.cross is not None
    change = torch.empty_like(moments.cross)
    change[:, factored.order] = torch.cholesky_solve(moments.cross[:, factored.order].T, factored.lower).T
    along, length = 0.0, 1e-30
    for inputs, errors in moments.held_out:
        assert errors is not None
        moved = (inputs @ change.to(inputs.dtype).T).float()
        along, length = along + float((moved * errors).sum()), length + float(moved.square().sum())
    return change * min(1.0, along / length) if along > 0 else torch.zeros_like(change)


def _rounded(weight: torch.Tensor, grid: Grid, factored: _Factored | None = None) -> torch.Tensor:
    """Round to a grid. With `factored`, the important columns come first, and the later ones take up their errors."""
    width = weight.shape[1]
    order = factored.order.flip(0) if factored else torch.arange(width, device=weight.device)
    groups, originals = _array(order // (width // grid.steps.shape[1])), weight.T.contiguous()[order]
    steps, minima = np.ascontiguousarray(grid.steps.T), np.ascontiguousarray(grid.minima.T)
    codes = float(grid.lowest), float(grid.highest), grid.floats
    columns = originals.clone()
    feedback = (factored.lower / factored.lower.diagonal()).flip(0, 1) if factored else columns[:0, :0]
    # Halves, each with the first of the columns whose errors it still has to take up.
    waiting = [(0, 0, width)]
    while waiting:
        first, start, stop = waiting.pop()
        if first < start:
            errors = originals[first:start] - columns[first:start]
            columns[start:stop].addmm_(feedback[first:start, start:stop].T, errors)
        if factored and stop - start > _COLUMNS:
            waiting += (start, middle := (start + stop) // 2, stop), (start, start, middle)
            continue
        own, shares = _array(columns[start:stop]), _array(feedback[start:stop, start:stop])
        round_columns(own, _array(originals[start:stop]), shares, groups[start:stop], steps, minima, *codes)
        columns[start:stop] = torch.from_numpy(own)
    return columns[order.argsort()].T.contiguous()


def _array(tensor: torch.Tensor) -> Array:
    return tensor.contiguous().cpu().numpy()
