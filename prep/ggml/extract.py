"""Writes GGUF tensors as float32 files with their statistics, several at a time."""

import itertools
import math
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from prep.core.arrays import Array, npy_header
from prep.core.errors import InputError
from prep.core.memory import keep_freed_blocks
from prep.core.progress import Progress
from prep.core.threads import ordered_map
from prep.core.untrusted import printable
from prep.engine.stage import Stage
from prep.ggml.decode import decoder
from prep.ggml.header import GgufTensor
from prep.ggml.model import GgufModel
from prep.stores.files import RemoteFile
from prep.stores.retry import Call, Scope

_SAMPLE = 1 << 14
_BINS = 32
_scratch = threading.local()


def _as_float64(values: Array) -> Array:
    """Convert to float64 in a buffer that this thread reuses, which avoids page faults for each batch."""
    if len(getattr(_scratch, "buffer", ())) < len(values):
        _scratch.buffer = np.empty(len(values), np.float64)
    wide: Array = _scratch.buffer[: len(values)]
    wide[:] = values
    return wide


@dataclass
class TensorStats:
    """Statistics of the finite values. The others are only counted."""

    count: int = 0
    non_finite: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """The sum of squared distances from the mean, which stays accurate when the mean is large."""
    low: float = math.inf
    high: float = -math.inf
    sample: list[Array] = field(default_factory=list)

    @classmethod
    def of(cls, values: Array, whole_size: int) -> "TensorStats":
        """Compute the statistics of one batch of a tensor that has `whole_size` values."""
        low, high, size = float(values.min()), float(values.max()), len(values)
        if not math.isfinite(low - high):
            values = values[np.isfinite(values)]
            if not len(values):
                return cls(non_finite=size)
            low, high = float(values.min()), float(values.max())
        wide = _as_float64(values)
        wide -= (mean := float(np.einsum("i->", wide)) / len(wide))
        # An odd step does not align with the blocks of a quantised type.
        sample = values[:: whole_size // _SAMPLE | 1].copy()
        return cls(len(wide), size - len(wide), mean, float(wide @ wide), low, high, [sample])

    def add(self, other: "TensorStats") -> None:
        self.non_finite += other.non_finite
        if other.count:
            total, gap = self.count + other.count, other.mean - self.mean
            self.squares += other.squares + gap * gap * self.count * other.count / total
            self.mean, self.count = self.mean + gap * (other.count / total), total
            self.low, self.high = min(self.low, other.low), max(self.high, other.high)
            self.sample += other.sample

    def to_json(self) -> dict[str, Any]:
        if not self.count:
            return dict.fromkeys(["mean", "std", "min", "max"]) | {
                "non_finite": self.non_finite,
                "histogram": [],
            }
        places = (np.concatenate(self.sample).astype(np.float64) - self.low) / (self.high - self.low or 1)
        counts = np.bincount(np.minimum((places * _BINS).astype(np.int64), _BINS - 1), minlength=_BINS)
        return {
            "mean": self.mean,
            "std": math.sqrt(self.squares / self.count),
            "min": self.low,
            "max": self.high,
            "non_finite": self.non_finite,
            "histogram": counts.tolist() if self.high > self.low else [int(counts.sum())],
        }


_IN_CACHE = 1 << 18
_BATCH_VALUES = 1 << 19
_SYNCS = 2
"""Threads beyond the workers, since each waits for the disk when its file is complete."""
_MOST_WORKERS = 12
"""More would only wait for the disk, and hold memory meanwhile."""
_HASHED_HERE = 60 << 10
"""A `WorkFile` hashes this many values itself, and more on another thread."""


@dataclass(frozen=True)
class _StoredBatch:
    tensor: GgufTensor
    data: bytes
    decode: Callable[[bytes | memoryview], Array]
    first_value: int = 0
    scales: Array | None = None
    """A factor for each of some equal parts of the tensor."""


def extract(
    stage: Stage,
    model: GgufModel,
    tensors: Sequence[GgufTensor],
    names: Mapping[str, str],
    scales: Mapping[str, GgufTensor],
) -> None:
    """Write the tensors that are not finished. Those with an entry in `scales` are multiplied by it."""
    keep_freed_blocks()
    missing = [tensor for tensor in tensors if not stage.finished(names[tensor.name])]
    workers, total = min(stage.job.workers, _MOST_WORKERS), sum(tensor.size for tensor in missing)
    scope = Scope()
    for tensor in *missing, *scales.values():
        decoder(tensor.type_id, tensor.big_endian)  # on this one thread

    def write(tensor: GgufTensor) -> None:
        """Decode, hash and write on one thread, whose cache has the values. A large share of the job gets more."""
        file, stats = stage.create(names[tensor.name]), TensorStats()
        file.write(_header(file.name, tensor, model))
        threads = max(1, round(workers * tensor.size / max(1, total)))
        step = _HASHED_HERE if threads == 1 else _IN_CACHE
        batches = _batches(tensor, scales.get(tensor.name))
        with scope.entered(), closing(ordered_map(_decode, batches, threads)) as decoded:
            for values, part in itertools.chain.from_iterable(decoded):
                scope.check()
                for at in range(0, len(values), step):
                    file.write(values[at : at + step])
                stats.add(part)
                progress.advance(values.nbytes)
        info = {"tensor": tensor.name, "shape": list(model.shape(tensor)), "type": tensor.type_name}
        info |= {"scale": scales[tensor.name].name} if tensor.name in scales else {}
        stage.keep(file, info | {"values": tensor.size, "source_bytes": tensor.bytes} | stats.to_json())

    with (
        Progress("Extracting", 4 * total) as progress,
        threadpool_limits(1, "blas"),
        closing(ordered_map(write, missing, workers + _SYNCS, len(missing), scope.cancelled)) as written,
    ):
        for _ in written:
            pass


def _batches(tensor: GgufTensor, scale: GgufTensor | None) -> Iterator[_StoredBatch]:
    """Read a tensor in one request, and cut it into batches that do not depend on how the bytes arrive."""
    assert tensor.type
    decode, held, left = decoder(tensor.type_id, tensor.big_endian), bytearray(), tensor.bytes
    step = _BATCH_VALUES // tensor.type.block_values * tensor.type.block_bytes
    if not left:
        yield _StoredBatch(tensor, b"", decode)
        return
    factors = None
    if scale:
        factors = decoder(scale.type_id, scale.big_endian)(scale.file.read(scale.start, scale.bytes))
    starts = itertools.count(0, _BATCH_VALUES)
    for block in _blocks(tensor):
        held += block
        while left and len(held) >= (size := min(step, left)):
            left -= size
            yield _StoredBatch(tensor, bytes(memoryview(held)[:size]), decode, next(starts), factors)
            del held[:size]


def _blocks(tensor: GgufTensor) -> Iterator[bytes]:
    blocks = tensor.file.blocks(tensor.start, tensor.start + tensor.bytes)
    if isinstance(tensor.file, RemoteFile):  # a server that stalls must not keep the job from stopping
        return iter(lambda: Call(lambda: next(blocks, b"")).result(), b"")
    return blocks


def _decode(batch: _StoredBatch) -> list[tuple[Array, TensorStats]]:
    kind, data = batch.tensor.type, memoryview(batch.data)
    assert kind
    step = _IN_CACHE // kind.block_values * kind.block_bytes
    with np.errstate(all="ignore"):
        parts = (
            _values(batch, data[at : at + step], batch.first_value + at // step * _IN_CACHE)
            for at in range(0, len(data), step)
        )
        return [(values, TensorStats.of(values, batch.tensor.size)) for values in parts]


def _values(batch: _StoredBatch, data: memoryview, first: int) -> Array:
    """Decode and scale a part of a tensor that starts at its value number `first`."""
    values, tensor = batch.decode(data), batch.tensor
    if tensor.type_name in ("I32", "I64"):
        stored = np.frombuffer(data, f"{'>' if tensor.big_endian else '<'}i{len(data) // len(values)}")
        if (values.astype(stored.dtype) != stored).any():
            name = printable(tensor.name)
            raise InputError(
                f"{name} has integers that float32 cannot hold. Leave it out with exclude={name}."
            )
    if batch.scales is None:
        return values
    size, scaled = tensor.size // len(batch.scales), np.empty_like(values)
    for number in range(first // size, (first + len(values) - 1) // size + 1):
        part = slice(max(0, number * size - first), (number + 1) * size - first)
        np.multiply(values[part], batch.scales[number], out=scaled[part])
    return scaled


def _header(name: str, tensor: GgufTensor, model: GgufModel) -> bytes:
    if name.endswith(".f32bin"):
        return struct.pack("<2q", math.prod(tensor.dimensions[1:]), (tensor.dimensions or (1,))[0])
    return npy_header("<f4", model.shape(tensor))
