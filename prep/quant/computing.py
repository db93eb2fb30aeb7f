"""Computes what each variant makes of each weight, in one pass over the source, on threads and in order."""

import math
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from prep.checkpoints.numbers import cast_float32
from prep.core.allocator import keep_freed_blocks
from prep.core.arrays import Array
from prep.core.names import printable
from prep.core.threads import ordered_map
from prep.quant.arithmetic import NotFinite, Quantised, find_peaks, narrow, quantise, widen
from prep.quant.decoding import Rows
from prep.quant.variant_plan import Unquantisable, VariantPlan
from prep.quant.weights import Weight
from prep.stores.files import files_kept_open

_CHUNK_VALUES = 1 << 18
_BATCH_VALUES = 1 << 20
"""Chunks go to a thread in batches, so that small weights do not each pay for the hand-over."""
_OVERHEAD_VALUES = 1 << 13
"""What the Python code around a chunk costs, in values that could be computed meanwhile."""


class Piece(NamedTuple):
    """The next bytes of one variant, which all belong to one weight."""

    weight: Weight
    plan: VariantPlan
    data: Sequence[Any]
    """Bytes or arrays. They continue the tensors of `plan.specs(weight)`, and none spans two tensors."""
    last: bool
    """Whether the weight is complete with these."""
    error: float | None = None
    """With the last piece of a quantised weight: its relative error."""


Request = tuple[Weight, Sequence[VariantPlan]]


class Computer:
    def __init__(self, weights: Sequence[Weight], workers: int) -> None:
        # With tiny weights the time goes to Python, and threads would only contend for its lock.
        tiny = sum(weight.size for weight in weights) < 2 * _OVERHEAD_VALUES * len(weights)
        self._workers = 1 if tiny else workers
        self._buffers = threading.local()
        keep_freed_blocks()

    def pieces(
        self, requests: Iterable[Request], advance: Callable[[int], None]
    ) -> Generator[Piece, None, None]:
        """Yield the bytes of each requested variant of each weight. `advance` is told of the values read."""
        ahead = max(1, 8 // self._workers)  # so that a few threads do not wait for the writer
        layers: dict[VariantPlan, _Layer] = {}
        with closing(ordered_map(self._run, _batches(_steps(requests)), self._workers, ahead)) as batches:
            for chunk, results in (each for batch in batches for each in batch):
                weight, last = chunk.rows.weight, chunk.stop == chunk.rows.count
                for plan, result in zip(chunk.plans, results, strict=True):
                    if isinstance(result, Quantised):
                        layer = layers[plan] = layers[plan] if chunk.start else _Layer()
                        yield layer.add(chunk, plan, result, last)
                    else:
                        yield Piece(weight, plan, [result], last)
                advance((chunk.stop - chunk.start) * chunk.rows.width)

    @files_kept_open()
    def _run(self, batch: Sequence["_Chunk | _PeakChunk"]) -> list[tuple["_Chunk", list[Any]]]:
        try:
            with np.errstate(
                all="ignore"
            ):  # NaN is refused where it would be quantised, and passes elsewhere
                done = [
                    (step, self._peak(step) if isinstance(step, _PeakChunk) else self._chunk(step))
                    for step in batch
                ]
        except BaseException:
            for step in (step for step in batch if isinstance(step, _PeakChunk)):
                step.peak.abandon()  # or the chunks that need it would wait for ever
            raise
        return [(step, results) for step, results in done if isinstance(step, _Chunk)]

    def _peak(self, chunk: "_PeakChunk") -> list[Any]:
        rows, raw = chunk.rows, chunk.rows.raw(chunk.start, chunk.stop)
        if rows.is_plain_bf16:  # its bits are in the order of its magnitudes, on each side of zero
            bits = np.frombuffer(raw, np.uint16)
            largest = max(int(bits.max()) - 0x8000, int(bits.view(np.int16).max()), 0)
            chunk.peak.add(float(np.uint32(largest << 16).view(np.float32)))
        else:
            peaks = np.empty((1, 1), np.float32)
            find_peaks(self._values(rows, raw, chunk.start).reshape(1, -1), peaks)
            chunk.peak.add(float(peaks[0, 0]))
        return []

    def _chunk(self, chunk: "_Chunk") -> list[Any]:
        rows, weight = chunk.rows, chunk.rows.weight
        raw, results = rows.raw(chunk.start, chunk.stop), list[Any]()
        for plan in chunk.plans:
            if layout := plan.layout_of(weight):
                values = self._values(rows, raw, chunk.start)
                try:
                    made = quantise(layout.scheme, values, chunk.peak_for(plan), plan.variant.dtype)
                except NotFinite:
                    name = printable(weight.name)
                    partner = ", or a weight fused with it," * (
                        plan in chunk.peaks and weight.layer in plan.fused
                    )
                    raise Unquantisable(
                        f"{name}{partner} holds NaN or infinity, so it cannot be quantised.\n"
                        f"Fix it, or leave it with exclude={name}."
                    ) from None
                results.append(
                    made._replace(codes=layout.pack(made.codes)) if layout.scheme.codes.bits < 8 else made
                )
            elif not raw or plan.copies(weight):
                results.append(raw)
            elif plan.plain_dtype(weight) == "BF16":
                values = self._values(rows, raw, chunk.start)
                narrow(values, bits := np.empty(values.shape, np.uint16))
                results.append(bits.reshape(-1).view(np.uint8).data)
            else:
                results.append(
                    cast_float32(self._values(rows, raw, chunk.start), weight.name, plan.plain_dtype(weight))
                )
        return results

    def _values(self, rows: Rows, raw: bytes, start: int) -> Array:
        """Decode rows into this thread's own buffer: a new one for each chunk would cost its page faults again."""
        count = len(raw) * 8 // rows.row_bits * rows.width
        if len(getattr(self._buffers, "values", ())) < count:
            self._buffers.values = np.empty(count, np.float32)
        values: Array = self._buffers.values[:count].reshape(-1, rows.width)
        if rows.is_plain_bf16:
            widen(np.frombuffer(raw, np.uint16).reshape(values.shape), values)
        else:
            rows.decode(raw, start, values)
        return values


class _Peak:
    """The largest magnitude of some weights. Its chunks are handed to the threads before those that wait for it."""

    def __init__(self, chunks: int) -> None:
        self._chunks, self._found, self._ready = chunks, list[float](), threading.Event()

    def add(self, value: float) -> None:
        self._found.append(value)
        if len(self._found) == self._chunks:
            self._ready.set()

    def abandon(self) -> None:
        self._ready.set()

    def value(self) -> float:
        self._ready.wait()
        return float(np.max([0, *self._found]))  # unlike `max`, it keeps NaN


class _PeakChunk(NamedTuple):
    rows: Rows
    start: int
    stop: int
    peak: _Peak


class _Chunk(NamedTuple):
    rows: Rows
    start: int
    stop: int
    plans: Sequence[VariantPlan]
    peaks: dict[VariantPlan, _Peak]

    def peak_for(self, plan: VariantPlan) -> float:
        return self.peaks[plan].value() if plan in self.peaks else 0.0


def _steps(requests: Iterable[Request]) -> Iterator[_Chunk | _PeakChunk]:
    shared: dict[str, _Peak] = {}  # the peaks of fused weights, by the first of each group
    for weight, plans in requests:
        layouts = {plan: layout for plan in plans if (layout := plan.layout_of(weight))}
        rows, peaks, own = Rows(weight, flat=not (layouts or weight.encoding)), {}, dict[str, _Peak]()
        for plan in (plan for plan, layout in layouts.items() if layout.scheme.needs_peak):
            group = plan.fused.get(weight.layer)
            known, first = (shared, group[0].key) if group else (own, weight.key)
            if first not in known:
                parts = [
                    (each, span) for each in (map(Rows, group) if group else [rows]) for span in _spans(each)
                ]
                known[first] = _Peak(len(parts))
                yield from (_PeakChunk(each, *span, known[first]) for each, span in parts)
            peaks[plan] = known[first]
        height = max((layout.scheme.block[0] for layout in layouts.values()), default=1)
        yield from (_Chunk(rows, *span, plans, peaks) for span in _spans(rows, height))


def _spans(rows: Rows, multiple: int = 1) -> list[tuple[int, int]]:
    step = max(1, _CHUNK_VALUES // rows.width // multiple) * multiple
    return [(start, min(start + step, rows.count)) for start in range(0, max(1, rows.count), step)]


def _batches(steps: Iterable[_Chunk | _PeakChunk]) -> Iterator[list[_Chunk | _PeakChunk]]:
    batch, size = [], 0
    for step in steps:
        batch.append(step)
        size += (step.stop - step.start) * step.rows.width + _OVERHEAD_VALUES
        if size >= _BATCH_VALUES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@dataclass
class _Layer:
    """A quantised weight's scales and error, gathered chunk by chunk."""

    scales: list[Array] = field(default_factory=list)
    squared_error: float = 0
    squared_norm: float = 0

    def add(self, chunk: _Chunk, plan: VariantPlan, part: Quantised, last: bool) -> Piece:
        self.scales.append(part.scales)
        self.squared_error += part.squared_error
        self.squared_norm += part.squared_norm
        weight, layout = chunk.rows.weight, plan.variant.layout
        if not (last and layout):
            return Piece(weight, plan, [part.codes], False)
        scales = np.concatenate(self.scales) if len(self.scales) > 1 else self.scales[0]
        rest = layout.companions(weight, scales, part.overall)
        error = math.sqrt(self.squared_error / self.squared_norm) if self.squared_norm else 0.0
        return Piece(weight, plan, [part.codes, *rest], True, error)
