"""Applies a weight's updates to its float32 values a few rows at a time, and tells whether two weights end up equal."""

import functools
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from prep.checkpoints.header import BITS, WIDE_FLOATS, Tensor, same_bytes
from prep.checkpoints.numbers import to_float32
from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.core.untrusted import printable
from prep.quant.adapters.config import AdapterConfig
from prep.quant.weights import RANK_STEP, TILE, Update, Weight

STACK = re.compile(r"(?P<stack>.+\.experts)(?P<inner>(\.base_layer)*)")
MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}
"""An expert's matrices in each parameter, in the order in which PEFT wraps the parameters."""


@dataclass(frozen=True)
class _EveryNth:
    """The values of a tensor from `first` on, `step` apart."""

    tensor: Tensor
    first: int
    step: int

    @property
    def shown(self) -> str:
        return self.tensor.source.shown

    def read(self, start: int, length: int) -> bytes:
        data = self.tensor.read(start * self.step, length * self.step)
        return np.frombuffer(data, f"u{BITS[self.tensor.dtype] // 8}")[self.first :: self.step].tobytes()

    def peek(self, start: int, length: int) -> bytes:
        return self.read(start, length)


def parameter_of(stack: re.Match[str], config: AdapterConfig) -> str | None:
    """Name the parameter that a pair of factors adapts. Each wrapper lies inside that of the next parameter."""
    outer_first = [name for name in reversed(MATRICES) if config.targets(f"{stack['stack']}.{name}")]
    if "gate_up_proj" in outer_first and "up_proj" in outer_first:  # no stack has both
        outer_first.remove("up_proj")
    depth = stack["inner"].count(".")
    return outer_first[depth] if depth < len(outer_first) else None


def of_expert(update: Update, expert: int, part: int = 0, parts: int = 1) -> Update:
    """Return one expert's update, or that of a part of its outputs.

    The factors of a stack are [experts, rank, inputs] and [outputs, rank, experts].
    """
    up, down, rank = update.up, update.down, update.rank
    assert down
    start, shape = down.start + expert * down.bytes // update.experts, (up.shape[0] // parts, rank)
    at = part * shape[0] * rank * BITS[up.dtype] // 8
    return replace(
        update,
        up=Tensor(up.name, up.dtype, shape, _EveryNth(up, expert, update.experts), at),
        down=replace(down, shape=(rank, *down.shape[1:]), start=start),
        experts=0,
    )


_BATCH_VALUES = 1 << 18
_EXPERTS_IN_HAND = 8


class StackUpdater:
    """Serves a stack of experts of `count` rows in all, one expert at a time."""

    def __init__(self, updates: Sequence[Update], count: int, width: int) -> None:
        self._height = height = count // updates[0].experts
        self._of = functools.lru_cache(_EXPERTS_IN_HAND)(
            lambda expert: Updater([of_expert(each, expert) for each in updates], height, width)
        )

    def apply(self, values: Array, start: int, base: Callable[[int, int], Array]) -> None:
        for first in range(start - start % self._height, start + len(values), self._height):
            rows = values[max(0, first - start) : first + self._height - start]
            self._of(first // self._height).apply(rows, max(0, start - first), base)


class Updater:
    """Serves one weight of `count` rows, on any number of threads."""

    def __init__(self, updates: Sequence[Update], count: int, width: int) -> None:
        self._updates, self._count, self._width = updates, count, width
        self._lock = threading.Lock()
        self._tiles: dict[int, Array] = {}
        self._column_factors: dict[int, Array] = {}
        self._prepared = False

    def apply(self, values: Array, start: int, base: Callable[[int, int], Array]) -> None:
        """Update the rows that begin at `start`. `base` reads any rows as they were before the updates."""
        with self._lock:
            if not self._prepared:
                self._prepare(base)
        self._apply(values, start, len(self._updates))

    def _prepare(self, base: Callable[[int, int], Array]) -> None:
        for number, update in enumerate(self._updates):
            if update.down:
                self._tiles[number] = to_tiles(right_factor(update))
            if update.magnitude and update.transposed:
                norms = self._column_norms(number, base)
                self._column_factors[number] = _ratio(_read(update.magnitude), norms)
        self._prepared = True

    def _column_norms(self, number: int, base: Callable[[int, int], Array]) -> Array:
        """Measure the columns of the sum, which takes a pass of its own over the weight."""
        sums, step = np.zeros(self._width), max(1, _BATCH_VALUES // self._width)
        for start in range(0, self._count, step):
            values = base(start, min(start + step, self._count))
            self._apply(values, start, number)
            self._add(values, start, number)
            sums += np.square(values).sum(axis=0, dtype=np.float64)  # numpy adds the rows in order
        return np.sqrt(sums)

    def _apply(self, values: Array, start: int, updates: int) -> None:
        for number, update in enumerate(self._updates[:updates]):
            self._add(values, start, number)
            if update.magnitude and update.transposed:
                values *= self._column_factors[number]
            elif update.magnitude:
                values *= _ratio(_read(update.magnitude, start, len(values)), _row_norms(values))[:, None]

    def _add(self, values: Array, start: int, number: int) -> None:
        update = self._updates[number]
        if update.down:
            from prep.quant.arithmetic import add_product  # planning a merge needs no numba

            left = pad_ranks(left_factor(update, start, len(values)))
            add_product(values, left, self._tiles[number], update.scale)
        elif update.rows:
            for place, row in enumerate(update.rows):
                if start <= row < start + len(values):
                    values[row - start] = _read(update.up, place * self._width, self._width)
        else:
            difference = _read(update.up, start * self._width, values.size).reshape(values.shape)
            values += difference * np.float32(update.scale)


def left_factor(update: Update, start: int, count: int) -> Array:
    """Read the [count, rank] entries of the factor that has some for each row of the weight."""
    assert update.down
    rank = update.rank
    if not update.transposed:
        return _read(update.up, start * rank, count * rank).reshape(count, rank)
    down, size = update.down, BITS[update.down.dtype] // 8
    runs = (down.read((each * down.shape[1] + start) * size, count * size) for each in range(rank))
    return _finite(b"".join(runs), down).reshape(rank, count).T


def right_factor(update: Update) -> Array:
    """Read the [rank, columns] factor."""
    assert update.down
    if update.transposed:
        return _read(update.up).reshape(-1, update.rank).T
    return _read(update.down).reshape(update.rank, -1)


def pad_ranks(left: Array) -> Array:
    """Copy a left factor of [rows, rank], with zeros up to a multiple of `RANK_STEP` ranks."""
    padded = np.zeros((len(left), _round_up(left.shape[1], RANK_STEP)), np.float32)
    padded[:, : left.shape[1]] = left
    return padded


def to_tiles(right: Array) -> Array:
    """Rearrange a right factor of [rank, columns] as [tiles, padded rank, TILE]."""
    rank, width = right.shape
    tiles = np.zeros((-(-width // TILE), _round_up(rank, RANK_STEP), TILE), np.float32)
    for tile, start in zip(tiles, range(0, width, TILE), strict=True):
        tile[:rank, : width - start] = right[:, start : start + TILE]
    return tiles


def _round_up(count: int, step: int) -> int:
    return count + -count % step


def _row_norms(values: Array) -> Array:
    """Measure each row, with the sums in a fixed order."""
    sums = np.zeros((len(values), min(TILE, values.shape[1])), np.float32)
    for start in range(0, values.shape[1], TILE):
        part = values[:, start : start + TILE]
        sums[:, : part.shape[1]] += np.square(part)
    return np.sqrt(np.cumsum(sums, axis=1, dtype=np.float64)[:, -1])


def _ratio(magnitudes: Array, norms: Array) -> Array:
    """Divide, so that a row or column of zeros stays zero."""
    return np.where(norms == 0, 0, magnitudes / norms).astype(np.float32)


def _read(tensor: Tensor, first: int = 0, count: int | None = None) -> Array:
    size = BITS[tensor.dtype] // 8
    return _finite(tensor.read(first * size, None if count is None else count * size), tensor)


def _finite(data: bytes, tensor: Tensor) -> Array:
    values = to_float32(data, tensor.dtype)
    if not np.isfinite(values).all():
        raise InputError(
            f"{printable(tensor.name)} in {tensor.source.shown} holds NaN or infinity.\n"
            "Use an earlier checkpoint of the adapter."
        )
    return values


_BATCH_ROWS = 1 << 12


def same_values(first: Tensor, second: Tensor) -> bool:
    if same_bytes(first, second):
        return True
    if first.shape != second.shape or not (first.dtype in WIDE_FLOATS and second.dtype in WIDE_FLOATS):
        return False
    for start in range(0, first.size, _BATCH_VALUES):
        count = min(_BATCH_VALUES, first.size - start)
        ours, theirs = (
            to_float32(each.read(start * BITS[each.dtype] // 8, count * BITS[each.dtype] // 8), each.dtype)
            for each in (first, second)
        )
        if not np.array_equal(ours, theirs, equal_nan=True):
            return False
    return True


def same_weights(first: Weight, second: Weight) -> bool:
    """Tell whether two matrices start from the same values and get the same updates."""
    return (
        (first.shape, first.encoding, len(first.updates))
        == (second.shape, second.encoding, len(second.updates))
        and all(
            _same_updates(*pair, first.shape[0]) for pair in zip(first.updates, second.updates, strict=True)
        )
        and same_values(first.tensor, second.tensor)
    )


def _same_updates(first: Update, second: Update, rows: int) -> bool:
    if first == second:
        return True
    if first.rows or second.rows:
        return first.rows == second.rows and same_values(first.up, second.up)
    if not (first.down and second.down) or first.magnitude or second.magnitude or first.scale != second.scale:
        return False
    spans = ((start, min(_BATCH_ROWS, rows - start)) for start in range(0, rows, _BATCH_ROWS))
    return np.array_equal(right_factor(first), right_factor(second)) and all(
        np.array_equal(left_factor(first, *span), left_factor(second, *span)) for span in spans
    )
