"""Computes what each variant makes of each weight, from one read of the source, in batches that any thread can do."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from prep.checkpoints.numbers import cast_float32
from prep.core.arrays import Array
from prep.core.memory import keep_freed_blocks
from prep.core.untrusted import printable
from prep.quant.decoding import Rows
from prep.quant.variant_plan import Unquantisable, VariantPlan
from prep.quant.variants import Quantised
from prep.quant.weights import Weight
from prep.stores.files import files_kept_open

if TYPE_CHECKING:
    from prep.engine.parts import StoredBatch

_SPAN_VALUES = 1 << 18
_BATCH_VALUES = 1 << 20
"""Spans go to a thread in batches, so that small weights do not each pay for the hand-over."""
OVERHEAD_VALUES = 1 << 13
"""What the Python code around a span costs, in values that could be computed meanwhile."""

Request = tuple[int, Sequence[int]]
"""The number of a weight, and those of the variants that are wanted of it."""
_this_thread = threading.local()


class _Span(NamedTuple):
    """Some rows of a weight, which fit the cache."""

    number: int
    rows: Rows
    start: int
    stop: int
    variants: Sequence[int]
    peaks: dict[int, "_Peak"]


class Converted(NamedTuple):
    """What the variants make of a range of a weight's bytes."""

    number: int
    start: int
    stop: int
    last: bool
    made: dict[int, Any]
    """By variant: plain bytes, `Quantised`, or None for a copy that is still to be read."""


class NextBytes(NamedTuple):
    """Bytes or arrays that continue the tensors of `plan.specs(weight)`. None of them spans two tensors."""

    number: int
    variant: int
    data: Sequence[Any]
    last: bool
    error: float | None = None
    """With the last bytes of a quantised weight: its relative error."""


class Computer:
    def __init__(self, weights: Sequence[Weight], plans: Sequence[VariantPlan]) -> None:
        self._weights, self._plans = weights, plans
        self._quantised = defaultdict[int, list[Quantised]](list)
        keep_freed_blocks()

    def batches(self, requests: Iterable[Request]) -> Iterator[list[_Span]]:
        batch, size = [], 0
        for span in self._spans(requests):
            batch.append(span)
            if (size := size + (span.stop - span.start) * span.rows.width + OVERHEAD_VALUES) >= _BATCH_VALUES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _spans(self, requests: Iterable[Request]) -> Iterator[_Span]:
        shared: dict[str, _Peak] = {}  # the peaks of fused weights, by the first of each group
        for number, variants in requests:
            weight = self._weights[number]
            schemes = {n: layout.scheme for n in variants if (layout := self._plans[n].layout_of(weight))}
            rows, peaks, own = Rows(weight, flat=not (schemes or weight.encoding)), {}, dict[str, _Peak]()
            for variant in (n for n, scheme in schemes.items() if scheme.needs_peak):
                group = self._plans[variant].fused.get(weight.layer)
                known, first = (shared, group[0].key) if group else (own, weight.key)
                if first not in known:
                    known[first] = _Peak(map(Rows, group) if group else [rows])
                peaks[variant] = known[first]
            height = max((scheme.block[0] for scheme in schemes.values()), default=1)
            yield from (_Span(number, rows, *span, variants, peaks) for span in _row_spans(rows, height))

    @files_kept_open()
    def run(self, batch: Sequence[_Span], copies: bool = True) -> list[Converted]:
        """Compute a batch. Without `copies`, bytes that stay as they are are left for the writer to read."""
        with np.errstate(all="ignore"):  # NaN is refused where it would be quantised, and passes elsewhere
            return [self._convert(span, copies) for span in batch]

    def _convert(self, span: _Span, copies: bool) -> Converted:
        rows, weight = span.rows, span.rows.weight
        start, stop = (row * rows.row_bits // 8 for row in (span.start, span.stop))
        held = [n for n in span.variants if weight not in self._plans[n].absent]
        changing = [n for n in held if start < stop and not self._plans[n].copies(weight)]
        raw = weight.tensor.read(start, stop - start) if (copies and held) or changing else b""
        made: dict[int, Any] = dict.fromkeys(span.variants, b"") | dict.fromkeys(
            held, raw if copies else None
        )
        for variant in changing:
            if (calibrated := self._plans[variant].calibrated) and weight.name in calibrated:
                made[variant] = calibrated.rows(weight.name, span.start, span.stop)
                continue
            # The peak comes first, since finding it uses this thread's buffer too.
            peak = span.peaks[variant].value() if variant in span.peaks else 0.0
            made[variant] = _encoded(weight, self._plans[variant], _values(rows, raw, span.start), peak)
        return Converted(span.number, start, stop, span.stop == rows.count, made)

    def next_bytes(self, converted: Converted) -> Iterator[NextBytes]:
        """Yield each variant's bytes, with the scales after a weight's last codes. Call it on one thread, in order."""
        number, weight = converted.number, self._weights[converted.number]
        for variant, made in converted.made.items():
            if not isinstance(made, Quantised):
                data = (
                    weight.tensor.read(converted.start, converted.stop - converted.start)
                    if made is None
                    else made
                )
                yield NextBytes(number, variant, [data], converted.last)
                continue
            self._quantised[variant].append(made._replace(codes=made.codes[:0].copy()))
            if not (converted.last and (layout := self._plans[variant].variant.layout)):
                yield NextBytes(number, variant, [made.codes], False)
                continue
            _, scales, _, errors, norms = zip(*self._quantised.pop(variant), strict=True)
            rest = layout.companions(weight, np.concatenate(scales), made.overall)
            error = math.sqrt(sum(errors) / sum(norms)) if any(norms) else 0.0
            yield NextBytes(number, variant, [made.codes, *rest], True, error)


def _encoded(weight: Weight, plan: VariantPlan, values: Array, peak: float) -> Quantised | memoryview:
    from prep.quant.arithmetic import NotFinite, narrow, quantise  # a job that only copies needs no numba

    if layout := plan.layout_of(weight):
        try:
            made = quantise(layout.scheme, values, peak, plan.variant.dtype)
        except NotFinite:
            name = printable(weight.name)
            partner = ", or a weight fused with it," * (
                layout.scheme.needs_peak and weight.layer in plan.fused
            )
            raise Unquantisable(
                f"{name}{partner} holds NaN or infinity, so it cannot be quantised.\n"
                f"Fix it, or leave it with exclude={name}."
            ) from None
        return made._replace(codes=layout.pack(made.codes)) if layout.scheme.codes.bits < 8 else made
    if plan.plain_dtype(weight) != "BF16":
        return cast_float32(values, weight.name, plan.plain_dtype(weight))
    narrow(values, bits := np.empty(values.shape, np.uint16))
    return bits.reshape(-1).view(np.uint8).data


def _values(rows: Rows, raw: bytes, start: int) -> Array:
    """Decode rows into this thread's own buffer: a new one for each span would cost its page faults again."""
    from prep.quant.arithmetic import widen

    count = len(raw) * 8 // rows.row_bits * rows.width
    if len(getattr(_this_thread, "values", ())) < count:
        _this_thread.values = np.empty(count, np.float32)
    values: Array = _this_thread.values[:count].reshape(-1, rows.width)
    if rows.is_plain_bf16:
        widen(np.frombuffer(raw, np.uint16).reshape(values.shape), values)
    else:
        rows.decode(raw, start, values)
    return values


def _row_spans(rows: Rows, multiple: int = 1) -> list[tuple[int, int]]:
    step = max(1, _SPAN_VALUES // rows.width // multiple) * multiple
    return [(start, min(start + step, rows.count)) for start in range(0, max(1, rows.count), step)]


class _Peak:
    """The largest magnitude of some weights. The threads that need it find it together."""

    def __init__(self, weights: Iterable[Rows]) -> None:
        self._spans = [(threading.Lock(), rows, *span) for rows in weights for span in _row_spans(rows)]
        self._found: dict[int, float] = {}
        self._value: float | None = None

    def value(self) -> float:
        if self._value is None:
            for wait in False, True:  # first the spans that no other thread has in hand
                for number, (lock, rows, start, stop) in enumerate(self._spans):
                    if number not in self._found and lock.acquire(wait):
                        try:
                            if number not in self._found:
                                self._found[number] = _peak_of(rows, start, stop)
                        finally:
                            lock.release()
            self._value = float(np.max(list(self._found.values())))  # unlike `max`, it keeps NaN
            self._spans = []  # whose rows hold an adapter's factors
        return self._value


def largest_magnitude(weights: Iterable[Weight]) -> float:
    return _Peak(map(Rows, weights)).value()


def _peak_of(rows: Rows, start: int, stop: int) -> float:
    from prep.quant.arithmetic import find_peaks

    raw = rows.raw(start, stop)
    if rows.is_plain_bf16:  # its bits are in the order of its magnitudes, on each side of zero
        bits = np.frombuffer(raw, np.uint16)
        largest = max(int(bits.max()) - 0x8000, int(bits.view(np.int16).max()), 0)
        return float(np.uint32(largest << 16).view(np.float32))
    find_peaks(_values(rows, raw, start).reshape(1, -1), peaks := np.empty((1, 1), np.float32))
    return float(peaks[0, 0])


def to_part(batch: Sequence[Converted]) -> tuple[Any, dict[str, Any]]:
    """Turn a computed batch into the JSON and the arrays of a part."""
    arrays: dict[str, Any] = {}

    def described(name: str, made: Any) -> Any:
        if isinstance(made, Quantised):
            arrays.update({name: made.codes, f"{name} scales": made.scales})
            return [made.scales.dtype.str, made.scales.shape, *made[2:]]
        arrays.update({} if made is None else {name: made})
        return None

    return [
        [*each[:4], [(variant, described(f"{n}.{variant}", made)) for variant, made in each.made.items()]]
        for n, each in enumerate(batch)
    ], arrays


def from_part(batch: "StoredBatch") -> list[Converted]:
    def made(name: str, quantised: Any) -> Any:
        data = batch.array(name).read() if name in batch.places else None
        if data is None or quantised is None:
            return data
        dtype, shape, *figures = quantised
        return Quantised(data, batch.array(f"{name} scales", dtype).read().reshape(shape), *figures)

    return [
        Converted(number, start, stop, last, {v: made(f"{n}.{v}", each) for v, each in variants})
        for n, (number, start, stop, last, variants) in enumerate(batch.data)
    ]
