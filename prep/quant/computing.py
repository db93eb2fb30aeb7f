"""Computes what each variant makes of each weight, from one read of the source, in batches that any thread can do."""

import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from prep.checkpoints.header import read_all
from prep.checkpoints.numbers import cast_float32
from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.core.memory import keep_freed_blocks
from prep.core.threads import spans
from prep.core.untrusted import printable
from prep.quant.decoding import Rows
from prep.quant.variant_plan import QUANTISED, Unquantisable, VariantPlan
from prep.quant.variants import Quantised, WeightLayout
from prep.quant.weights import Weight
from prep.stores.files import files_kept_open

if TYPE_CHECKING:
    from prep.engine.parts import StoredBatch

_SPAN_VALUES = 1 << 18
_BATCH_VALUES = 1 << 20
"""Spans go to a thread in batches, so that small weights do not each pay for the hand-over."""
OVERHEAD_VALUES = 1 << 13
"""What the Python code around a span costs, in values that could be computed meanwhile."""
_RUN_WEIGHTS = 1024

Request = tuple[int, Sequence[int]]
"""The number of a weight, and those of the variants that are wanted of it."""
_SMALL_BYTES = 1 << 10
"""Stored bytes up to this size are read for the consumer, which must move scalars and markers to a file's end."""
_this_thread = threading.local()


class _Span(NamedTuple):
    """Some rows of a weight, which fit the cache."""

    number: int
    rows: Rows
    start: int
    stop: int
    variants: Sequence[int]
    peaks: dict[int, "_Peak"]


class _Run(NamedTuple):
    """Consecutive small weights, which fit the cache together. Those of one kind are computed as one array."""

    numbers: range
    variants: Sequence[int]


class Converted(NamedTuple):
    """What the variants make of a range of a weight's bytes, or of all bytes of a run of weights."""

    number: int
    start: int
    stop: int
    last: bool
    made: dict[int, Any]
    """By variant: plain bytes, `Quantised`, stored `NextBytes`, or None for a copy that is still to be read."""


class NextBytes(NamedTuple):
    """Bytes or arrays that continue the tensors of `plan.specs(weight)`. None of them spans two tensors."""

    number: int
    variant: int
    data: Sequence[Sequence[Any]]
    """Those of each weight, from `number` on."""
    last: bool
    errors: Mapping[str, float]
    """By layer: the relative error of each quantised weight that ends here."""


class Computer:
    def __init__(self, weights: Sequence[Weight], plans: Sequence[VariantPlan]) -> None:
        self._weights, self._plans = weights, plans
        self._quantised = defaultdict[tuple[int, int], dict[range, Quantised]](dict)
        """By weight and variant: the scales of each range of its bytes so far."""
        keep_freed_blocks()

    def batches(self, requests: Iterable[Request]) -> Iterator[list[_Span | _Run]]:
        batch, size = [], 0
        for work, values in self._divided(requests):
            batch.append(work)
            if (size := size + values + OVERHEAD_VALUES) >= _BATCH_VALUES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _divided(self, requests: Iterable[Request]) -> Iterator[tuple[_Span | _Run, int]]:
        """Cut large weights into spans and join small ones into runs. Each comes with its number of values."""
        shared: dict[str, _Peak] = {}  # the peaks of fused weights, by the first of each group
        small = _SPAN_VALUES // 8 if all(map(_can_stack, self._plans)) else 0
        first, stop, size, wanted = 0, 0, 0, cast(Sequence[int], ())
        for number, variants in requests:
            weight = self._weights[number]
            is_small = 0 < weight.size <= small and not (weight.encoding or weight.updates)
            is_full = size >= _SPAN_VALUES or stop - first == _RUN_WEIGHTS
            if size and (is_full or not is_small or number != stop or variants != wanted):
                yield _Run(range(first, stop), wanted), size
                size = 0
            if is_small:
                first, stop, size, wanted = (
                    first if size else number,
                    number + 1,
                    size + weight.size,
                    variants,
                )
            else:
                for span in self._spans(number, variants, shared):
                    yield span, (span.stop - span.start) * span.rows.width
        if size:
            yield _Run(range(first, stop), wanted), size

    def _spans(self, number: int, variants: Sequence[int], shared: dict[str, "_Peak"]) -> Iterator[_Span]:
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
        return (_Span(number, rows, *span, variants, peaks) for span in _row_spans(rows, height))

    @files_kept_open()
    def run(self, batch: Sequence[_Span | _Run], copies: bool = True) -> list[Converted]:
        """Compute a batch. Without `copies`, spans that stay as they are are left for the writer to read."""
        with np.errstate(all="ignore"):  # NaN is refused where it would be quantised, and passes elsewhere
            return [
                self._convert(each, copies) if isinstance(each, _Span) else self._convert_run(each)
                for each in batch
            ]

    def _convert_run(self, run: _Run) -> Converted:
        weights = self._weights[run.numbers.start : run.numbers.stop]
        raw, made = read_all([weight.tensor for weight in weights]), {}
        for variant in run.variants:
            plan, kinds = self._plans[variant], defaultdict[tuple[Any, ...], list[int]](list)
            for at, weight in enumerate(weights):
                kinds[plan.form(weight), weight.tensor.dtype, weight.shape].append(at)
            data: list[Sequence[Any]] = [()] * len(weights)
            errors: dict[str, float] = {}
            for (form, dtype, _), places in kinds.items():
                alike, own = [weights[at] for at in places], [raw[at] for at in places]
                layout = plan.variant.layout if form == QUANTISED else None
                stored: Sequence[Any] = (
                    () if form is None else own if form == dtype else _stacked(alike, plan, own)
                )
                for at, weight, each in zip(places, alike, stored, strict=False):
                    if layout:
                        data[at], errors[weight.layer] = _ending(layout, weight, each)
                    else:
                        data[at] = (each,)
            made[variant] = NextBytes(run.numbers.start, variant, data, True, errors)
        return Converted(run.numbers.start, 0, sum(map(len, raw)), True, made)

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
            [made[variant]] = _encoded(weight, self._plans[variant], _values(rows, raw, span.start), 1, peak)
        return Converted(span.number, start, stop, span.stop == rows.count, made)

    def next_bytes(self, converted: Converted) -> list[NextBytes]:
        """Return each variant's bytes, with the scales after a weight's last codes. Call it in order."""
        return [self._next_bytes(converted, *each) for each in converted.made.items()]

    def _next_bytes(self, converted: Converted, variant: int, made: Any) -> NextBytes:
        number, start, stop, last, _ = converted
        if isinstance(made, NextBytes):
            return made
        if not isinstance(made, Quantised):
            data = self._weights[number].tensor.read(start, stop - start) if made is None else made
            return NextBytes(number, variant, [[data]], last, {})
        if not (last and (layout := self._plans[variant].variant.layout)):
            self._quantised[number, variant][range(start, stop)] = _without_codes(made)
            return NextBytes(number, variant, [[made.codes]], False, {})
        if start:
            _, scales, _, errors, norms = zip(*self._before(converted, variant), made, strict=True)
            made = Quantised(made.codes, np.concatenate(scales), made.overall, sum(errors), sum(norms))
        pieces, error = _ending(layout, weight := self._weights[number], made)
        return NextBytes(number, variant, [pieces], True, {weight.layer: error})

    def _before(self, last: Converted, variant: int) -> list[Quantised]:
        """Return a weight's earlier spans. Those that another attempt has stored are computed again."""
        known = self._quantised.pop((last.number, variant), {})
        if sum(map(len, known)) != last.start:
            again = itertools.chain.from_iterable(
                map(self.run, self.batches([(last.number, list(last.made))]))
            )
            return [_without_codes(each.made[variant]) for each in again if not each.last]
        return [known[span] for span in sorted(known, key=lambda span: span.start)]

    def to_part(self, batch: Sequence[Converted]) -> tuple[Any, dict[str, Any]]:
        """Turn a batch into the JSON and the arrays of a part: each variant's final bytes, and all small ones."""
        arrays = defaultdict[str, list[Any]](list)

        def described(converted: Converted, variant: int, made: Any) -> Any:
            if made is None:
                return variant, None, None
            each = self._next_bytes(converted, variant, made)
            sizes = [[memoryview(data).nbytes for data in own] for own in each.data]
            for data, size in zip(itertools.chain(*each.data), itertools.chain(*sizes), strict=True):
                arrays[_array_name(variant, size)] += [data] if size else []
            return variant, sizes, each.errors

        data = [[*each[:4], [described(each, *made) for made in each.made.items()]] for each in batch]
        return data, {name: iter(own) for name, own in arrays.items()}


def _without_codes(made: Quantised) -> Quantised:
    return made._replace(codes=made.codes[:0].copy())


def _ending(layout: WeightLayout, weight: Weight, made: Quantised) -> tuple[list[Any], float]:
    """Return a weight's last codes with the tensors that follow them, and its relative error."""
    codes, scales, overall, error, norm = made
    return [codes, *layout.companions(weight, scales, overall)], math.sqrt(error / norm) if norm else 0.0


def _can_stack(plan: VariantPlan) -> bool:
    """Tell whether the codes of a block depend on nothing but its own values."""
    layout = plan.variant.layout
    return not (plan.calibrated or (layout and layout.scheme.needs_peak))


def _stacked(weights: Sequence[Weight], plan: VariantPlan, raw: Sequence[bytes]) -> Sequence[Any]:
    """Encode weights of one type, shape and form as one array, and return what becomes of each."""
    rows = Rows(weights[0], flat=not plan.quantises(weights[0]))
    try:
        return _encoded(weights[0], plan, _values(rows, b"".join(raw), 0), len(weights))
    except InputError:
        for weight, own in zip(weights, raw, strict=True):  # so that the message names the one at fault
            _encoded(weight, plan, _values(rows, own, 0), 1)
        raise


def _encoded(
    weight: Weight, plan: VariantPlan, values: Array, count: int, peak: float = 0.0
) -> Sequence[Quantised | Array]:
    """Encode rows of a weight, or all rows of `count` weights like it."""
    from prep.quant.arithmetic import NotFinite, narrow, quantise  # a job that only copies needs no numba

    if layout := plan.layout_of(weight):
        try:
            return quantise(layout, values, count, peak, plan.variant.dtype)
        except NotFinite:
            name = printable(weight.name)
            partner = ", or a weight fused with it," * (
                layout.scheme.needs_peak and weight.layer in plan.fused
            )
            raise Unquantisable(
                f"{name}{partner} holds NaN or infinity, so it cannot be quantised.\n"
                f"Fix it, or leave it with exclude={name}."
            ) from None
    if plan.plain_dtype(weight) == "BF16":
        narrow(values, bits := np.empty(values.shape, np.uint16))
    else:
        bits = np.asarray(cast_float32(values, weight.name, plan.plain_dtype(weight)))
    return list(bits.reshape(count, -1).view(np.uint8))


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
    return spans(rows.count, _SPAN_VALUES // rows.width, multiple) or [(0, 0)]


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


def _array_name(variant: int, size: int) -> str:
    return str(variant) if size > _SMALL_BYTES else "small"


def from_part(batch: "StoredBatch") -> list[Converted]:
    """Reverse `to_part`. Only the small bytes are read."""
    arrays: dict[str, Any] = {name: batch.array(name) for name in batch.places}
    if "small" in arrays:
        arrays["small"] = arrays["small"].read().tobytes()
    taken = dict.fromkeys(arrays, 0)

    def take(variant: int, size: int) -> Any:
        start = taken[name := _array_name(variant, size)]
        taken[name] += size
        return arrays[name][start : start + size]

    def made(number: int, last: bool, variant: int, sizes: list[list[int]] | None, errors: Any) -> Any:
        data = [[take(variant, size) for size in own] for own in sizes or ()]
        return sizes and NextBytes(number, variant, data, last, errors)

    return [
        Converted(number, start, stop, last, {each[0]: made(number, last, *each) for each in variants})
        for number, start, stop, last, variants in batch.data
    ]
