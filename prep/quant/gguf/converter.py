"""The phase of `convert` that writes all GGUF variants from one pass over the source.

Spans of rows are decoded and quantised anywhere, and one consumer appends them to each variant's files.
"""

import bisect
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from prep.checkpoints.numbers import cast_float32
from prep.checkpoints.writing import Appender, write_small
from prep.core.arrays import Array
from prep.core.memory import keep_freed_blocks
from prep.core.progress import Progress
from prep.core.threads import grouped
from prep.core.untrusted import printable
from prep.engine.parts import StoredBatch
from prep.engine.phases import Feed, Fold, Map, OrderedUnit, Outcome, Phase, Position
from prep.engine.schedule import run_in_order
from prep.engine.stage import Stage
from prep.ggml.decode import decoder
from prep.ggml.header import TYPE_IDS
from prep.ggml.mixes import FLOAT_TYPES
from prep.ggml.placement import Placement, row_spans
from prep.quant.calibrated import CalibratedWeights, finished_from, origin_of
from prep.quant.decoding import Rows
from prep.quant.gguf.planning import GgufPlan
from prep.quant.variant_plan import Unquantisable
from prep.stores.files import files_kept_open

_BATCH_VALUES = 1 << 20
"""Those of all variants together."""
_UNIT_VALUES = 1 << 25
_FEWEST_UNITS = 64
_MOST_THREADS = 12
"""More would only wait for the one that writes, each with its results in memory."""

Point = tuple[int, int]
"""The number of a tensor in the order of the source's `tensors`, and a row of it."""


class _RowRange(NamedTuple):
    number: int
    """Of its tensor."""
    placement: Placement
    start: int
    stop: int

    @property
    def first(self) -> Point:
        return self.number, self.placement.tensor_row + self.start

    @property
    def size(self) -> int:
        return (self.stop - self.start) * self.placement.width


class _Blocks(NamedTuple):
    data: Any
    """An array of bytes, or a `StoredArray` of them."""
    squared_error: float = 0
    squared_norm: float = 0


class _EncodedSpan(NamedTuple):
    number: int
    start: int
    stop: int
    """Rows of the tensor."""
    variants: list[_Blocks]


class GgufConverter:
    def __init__(
        self,
        plans: Mapping[str, GgufPlan],
        stages: Sequence[Stage],
        calibrated: Mapping[str, CalibratedWeights | None],
    ) -> None:
        """`plans` and `calibrated` are by the names of their artifacts. Stages of other artifacts are passed over."""
        self._stages, self._calibrated = stages, calibrated
        self._plans = {stage: plans[stage.target.name] for stage in stages if stage.target.name in plans}
        self._origins = {stage: origin_of(calibrated[stage.target.name]) for stage in self._plans}
        self._source = next(iter(plans.values())).source
        keep_freed_blocks()

    def writing(self) -> Phase:
        files = ((stage, name) for stage, plan in self._plans.items() for name in plan.files)
        if all(finished_from(stage, name, self._origins[stage]) for stage, name in files):
            return Map(tuple)
        calibrations = (each for origin in self._origins.values() for each in origin.values())
        return Fold(
            " ".join(["convert", *(plan.variant for plan in self._plans.values()), *calibrations]),
            self._ordered_units,
            self._encode_batch,
            self._consume,
            _to_part,
            _from_part,
            source_bytes=sum(each.size for unit in self._units for each in unit),
            measure=lambda batch: (0, sum(map(self._size, batch))),
            schedule=lambda units, work, workers, demand: run_in_order(
                units, work, min(workers, _MOST_THREADS), demand
            ),
        )

    def outcome(self, stage: Stage) -> Outcome:
        plan = self._plans[stage]
        entries = [entry for name in plan.files if (entry := stage.finished(name))]
        assert len(entries) == len(plan.files)
        errors = {name: error for entry in entries for name, error in (entry.info or {})["errors"]}
        return Outcome([write_small(stage, *plan.modelfile()), *reversed(entries)], plan.stats(errors))

    @functools.cached_property
    def _units(self) -> list[list[_RowRange]]:
        """Runs of rows, which depend on the weights alone."""
        tensors = list(self._source.tensors.values())
        limit = min(_UNIT_VALUES, sum(map(math.prod, self._source.shapes.values())) // _FEWEST_UNITS)

        def ranges() -> Iterator[_RowRange]:
            for number, placement in ((n, each) for n, own in enumerate(tensors) for each in own):
                for spans in grouped(
                    row_spans(placement), lambda span: span[1] - span[0], limit // placement.width
                ):
                    yield _RowRange(number, placement, spans[0][0], spans[-1][1])

        return list(grouped(ranges(), lambda each: each.size, limit))

    def _ordered_units(self, start: Position) -> Iterator[OrderedUnit[Any]]:
        for place, ranges in list(enumerate(self._units))[start.unit :]:
            batches = functools.partial(self._batches, ranges)
            unit = OrderedUnit(Position(0, place, 0), sum(each.size for each in ranges), batches)
            yield unit.after(start.batch if place == start.unit else 0)

    def _batches(self, ranges: Sequence[_RowRange]) -> Iterator[Callable[[], Any]]:
        rows_of = functools.cache(
            lambda name: Rows(self._source.weights[name])
        )  # it holds an adapter's factors
        spans = (
            (each._replace(start=start, stop=stop), rows_of(each.placement.weight))
            for each in ranges
            for start, stop in row_spans(each.placement)
            if each.start <= start < each.stop
        )
        for batch in grouped(spans, lambda span: span[0].size, _BATCH_VALUES // len(self._plans)):
            yield functools.partial(list, batch)

    @files_kept_open()
    def _encode_batch(self, batch: Sequence[tuple[_RowRange, Rows]]) -> list[_EncodedSpan]:
        with np.errstate(all="ignore"):  # NaN is refused where it would be quantised, and passes elsewhere
            return [self._encode(*each) for each in batch]

    def _encode(self, span: _RowRange, rows: Rows) -> _EncodedSpan:
        placement, made, variants = span.placement, dict[str, _Blocks](), []
        reader = _SpanReader(span, rows)
        for plan in self._plans.values():
            kind = plan.tensors[placement.tensor].type
            # Calibrated blocks are of the weight's own values.
            calibrated = None if placement.changes_values else self._calibrated[plan.name]
            if calibrated and placement.weight in calibrated:
                variants.append(reader.taken(calibrated, kind))
            else:
                variants.append(made.get(kind) or made.setdefault(kind, reader.encoded(kind)))
        return _EncodedSpan(*span.first, placement.tensor_row + span.stop, variants)

    def _size(self, span: _EncodedSpan) -> int:
        return (span.stop - span.start) * self._widths[span.number]

    @functools.cached_property
    def _widths(self) -> list[int]:
        return [own[0].width for own in self._source.tensors.values()]

    def _consume(self, feed: Feed) -> list[Outcome]:
        writers = [
            _VariantWriter(stage, plan, self._origins[stage], feed) for stage, plan in self._plans.items()
        ]
        starts, end = [unit[0].first for unit in self._units], (len(self._widths), 0)

        def first_unit() -> int:
            return bisect.bisect_right([*starts, end], min((each.saved for each in writers), default=end)) - 1

        passed, sizes = first_unit(), [sum(each.size for each in unit) for unit in self._units]
        try:
            with (
                Progress("Writing GGUF", sum(sizes), "values", sum(sizes[:passed])) as progress,
                closing(feed.results(Position(0, passed, 0))) as results,
            ):
                for _, batch in results:
                    for span in batch:
                        for writer, blocks in zip(writers, span.variants, strict=True):
                            writer.take(span, blocks)
                        progress.advance(self._size(span))
                    if [writer for writer in writers if writer.checkpoint_if_due()]:
                        if (passed := first_unit()) == len(starts):
                            break
                        feed.passed(Position(0, passed, 0))
        except Unquantisable:
            for stage in self._plans:
                stage.discard_all()
            raise
        files = {stage: each.entries.values() for stage, each in zip(self._plans, writers, strict=True)}
        return [Outcome(list(filter(None, files.get(stage, ()))), {}) for stage in self._stages]


class _SpanReader:
    """Reads a span once, and encodes it in any type."""

    def __init__(self, span: _RowRange, rows: Rows) -> None:
        self._placement, self._rows = (placement := span.placement), rows
        # A vector is one row of the weight.
        self._start, self._stop = (
            (placement.weight_row + row) * placement.width // rows.width for row in (span.start, span.stop)
        )
        self._raw = rows.raw(self._start, self._stop)

    @functools.cached_property
    def _values(self) -> Array:
        """As the file is to hold them, but with the rows in the order of transformers."""
        values, placement = (
            np.empty((self._stop - self._start, self._rows.width), np.float32),
            self._placement,
        )
        self._rows.decode(self._raw, self._start, values)
        return placement.scaled(values.reshape(-1, placement.width))

    def encoded(self, kind: str) -> _Blocks:
        weight, placement = self._rows.weight, self._placement
        if kind in FLOAT_TYPES:
            copies = weight.tensor.dtype == kind and not (
                weight.encoding or weight.updates or placement.changes_values
            )
            data = self._raw if copies else cast_float32(self._values, weight.name, kind)
            return self._ordered(_Blocks(np.frombuffer(data, np.uint8)))
        from prep.ggml.encode import BLOCK_TYPES, pack, rounded, search  # a cast needs no numba

        scales = search(BLOCK_TYPES[kind], self._values)
        codes, error, norm = rounded(BLOCK_TYPES[kind], self._values, scales.steps, scales.minima)
        if not math.isfinite(error):
            name = printable(weight.name)
            raise Unquantisable(
                f"{name} holds NaN, infinity or values beyond the range of {kind}, so it cannot be quantised.\n"
                f"Fix it, or leave it with exclude={name}."
            )
        return self._ordered(_Blocks(pack(BLOCK_TYPES[kind], codes, scales.blocks), error, norm))

    def taken(self, calibrated: CalibratedWeights, kind: str) -> _Blocks:
        data = calibrated.rows(self._placement.weight, self._start, self._stop).codes
        values = self._values.reshape(-1)
        errors = decoder(TYPE_IDS[kind])(data.reshape(-1).data) - values
        return self._ordered(_Blocks(data, *(float(np.square(each).sum()) for each in (errors, values))))

    def _ordered(self, blocks: _Blocks) -> _Blocks:
        count = (self._stop - self._start) * self._rows.width // self._placement.width
        return blocks._replace(data=self._placement.reordered(blocks.data.reshape(count, -1)).reshape(-1))


class _VariantWriter:
    """Appends spans to a variant's unfinished files, each from where an earlier attempt stopped."""

    def __init__(self, stage: Stage, plan: GgufPlan, origin: Mapping[str, str], feed: Feed) -> None:
        self._stage, self._plan, self._origin, self._feed = stage, plan, origin, feed
        self._names = list(plan.source.tensors)
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self.entries = {name: finished_from(stage, name, origin) for name in plan.files}
        self._waiting = [name for name, entry in self.entries.items() if not entry]
        self._open_next()
        self._closed_a_file = False

    def _open_next(self) -> None:
        self.saved: Point = len(self._names), 0
        """The first row that a rerun would need."""
        self._next = self.saved
        if not self._waiting:
            return
        name, self._stream = self._waiting[0], self._feed.stream(self._stage)
        self._file = Appender(self._stream, name)
        header, factors = self._plan.header(name), self._plan.source.hyperparameters.rope_factors
        mark = hashlib.sha256(name.encode(errors="replace") + header).hexdigest()
        self._mark = " ".join([mark, *self._origin.values()])
        numbers = [self._numbers[each.name] for each in self._plan.files[name] if each.name not in factors]
        self._end = numbers[-1] + 1 if numbers else 0
        if not (cursor := self._stream.resume(lambda cursor: cursor["file"] == self._mark)):
            cursor = {"next": (numbers[0] if numbers else 0, 0), "sums": [0, 0], "errors": []}
            self._file.write(header)
            for each in (each for each in self._plan.files[name] if each.name in factors):  # which come first
                self._file.write(np.array(factors[each.name], "<f4").tobytes() + bytes(each.padding))
        self.saved = self._next = tuple(cursor["next"])
        self._sums, self._errors = list(cursor["sums"]), list(cursor["errors"])
        self._close_if_whole()

    def take(self, span: _EncodedSpan, blocks: _Blocks) -> None:
        if (span.number, span.start) != self._next:
            return
        file, tensor = self._file, self._plan.tensors[self._names[span.number]]
        file.write(blocks.data)
        self._sums = error, norm = [self._sums[0] + blocks.squared_error, self._sums[1] + blocks.squared_norm]
        self._next = span.number, span.stop
        if span.stop == math.prod(tensor.shape[:-1] or tensor.shape):
            file.write(bytes(tensor.padding))
            if tensor.type not in FLOAT_TYPES:
                self._errors.append([tensor.name, math.sqrt(error / norm) if norm else 0.0])
            self._next, self._sums = (span.number + 1, 0), [0, 0]
            self._close_if_whole()

    def _close_if_whole(self) -> None:
        if self._next == (self._end, 0):
            tensors = self._plan.files[name := self._waiting.pop(0)]
            sizes = {"tensors": len(tensors), "tensor_bytes": sum(each.bytes for each in tensors)}
            self._file.flush()
            self.entries[name] = self._stream.close(name, {**sizes, "errors": self._errors, **self._origin})
            self._closed_a_file = True
            self._open_next()

    def checkpoint_if_due(self) -> bool:
        """Tell whether `saved` has moved."""
        if due := bool(self._waiting) and self._stream.due():
            self._file.flush()
            self._stream.checkpoint(
                {"file": self._mark, "next": self._next, "sums": self._sums, "errors": self._errors}
            )
            self.saved = self._next
        moved, self._closed_a_file = due or self._closed_a_file, False
        return moved


def _to_part(batch: Sequence[_EncodedSpan]) -> tuple[Any, dict[str, Any]]:
    """Store each variant's bytes as one array."""
    variants = zip(*(span.variants for span in batch), strict=True)
    arrays = {str(number): iter([each.data for each in own]) for number, own in enumerate(variants)}
    return [[*span[:3], [[len(each.data), *each[1:]] for each in span.variants]] for span in batch], arrays


def _from_part(batch: StoredBatch) -> list[_EncodedSpan]:
    def blocks(number: int, own: Sequence[Any]) -> list[_Blocks]:
        array, ends = batch.array(str(number)), itertools.accumulate(size for size, *_ in own)
        return [_Blocks(array[end - size : end], *sums) for end, (size, *sums) in zip(ends, own, strict=True)]

    variants = itertools.starmap(blocks, enumerate(zip(*(span[3] for span in batch.data), strict=True)))
    return [
        _EncodedSpan(number, start, stop, own)
        for (number, start, stop, _), *own in zip(batch.data, *variants, strict=True)
    ]
