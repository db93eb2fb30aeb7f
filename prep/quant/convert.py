"""Writes the files of all variants, from one pass over the source and from the parts that ranks have left."""

import bisect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from prep.checkpoints.header import Spec
from prep.checkpoints.names import SUFFIX, index_name
from prep.checkpoints.writing import Sink, TensorFile, index_of, write_small
from prep.core.progress import Progress
from prep.engine.plan import Outcome
from prep.engine.stage import Stage
from prep.quant.computing import Computer, Piece, Request
from prep.quant.layers import is_fused_experts
from prep.quant.loaders import loading_stats
from prep.quant.parts import StoredWeights
from prep.quant.variant_plan import VariantPlan
from prep.quant.weights import Weight

_ERRORS_PER_RECORD = 1000


def convert(
    weights: Sequence[Weight], stages: Mapping[VariantPlan, Stage], max_error: float | None
) -> list[Outcome]:
    outputs = [_Output(stage, plan, weights) for plan, stage in stages.items()]
    computer = Computer(weights, outputs[0].stage.job.workers)
    if max_error is not None:  # the header depends on the errors, so they come first
        _measure(weights, outputs, computer)
        for output in outputs:
            worse = [layer for layer, error in output.errors.items() if error > max_error]
            output.plan = output.plan.leaving(dict.fromkeys(worse, "an error above max_error"))
    for output in outputs:
        output.lay_out()
    by_plan = {output.plan: output for output in outputs}
    with Progress("Converting", sum(weight.size for weight in weights), "values") as progress:

        def requests() -> Iterator[Request]:
            for number, weight in enumerate(weights):
                if plans := [output.plan for output in outputs if output.must_compute(number)]:
                    yield weight, plans
                else:
                    progress.advance(weight.size)

        with closing(computer.pieces(requests(), progress.advance)) as pieces:
            for piece in pieces:
                by_plan[piece.plan].take(piece)
        for output in outputs:
            output.write_stored(until=None)
    _measure(weights, outputs, computer)  # only the errors that a journal lost
    return [output.close() for output in outputs]


def _measure(weights: Sequence[Weight], outputs: Sequence["_Output"], computer: Computer) -> None:
    """Compute the error of each quantised layer that has none on record."""
    by_plan = {output.plan: output for output in outputs}
    requests = [
        (weight, plans)
        for weight in weights
        if (plans := [o.plan for o in outputs if o.plan.quantises(weight) and weight.layer not in o.errors])
    ]
    with (
        Progress("Measuring errors", sum(weight.size for weight, _ in requests), "values") as progress,
        closing(computer.pieces(requests, progress.advance)) as pieces,
    ):
        for piece in pieces:
            by_plan[piece.plan].note_error(piece)
    for output in outputs:
        output.record_errors()


class _Output:
    """One variant's files. Weights are written in order, from where earlier attempts stopped."""

    def __init__(self, stage: Stage, plan: VariantPlan, weights: Sequence[Weight]) -> None:
        self.stage, self.plan, self._weights = stage, plan, weights
        self._stored = StoredWeights(stage, plan, weights)
        self.errors: dict[str, float] = dict(stage.previous.stats["errors"]) if stage.previous else {}
        for record in stage.records("errors"):
            self.errors |= record["layers"]
        self.errors |= self._stored.errors
        self._unrecorded: dict[str, float] = {}
        self._files: list[TensorFile[Spec]] = []
        self._ends: list[int] = []
        """For each file, the number of the first weight after it."""
        self._first_missing: dict[int, int] = {}
        self._indexes: dict[str, bytes] = {}
        self._sinks: dict[int, Sink] = {}
        self._next = 0

    def lay_out(self) -> None:
        for destination in self.plan.destinations:
            files = self.plan.files(destination, self._weights)
            if files[0][0].name != destination.stem + SUFFIX:
                shards = {file.name: file.specs for file, _ in files}
                self._indexes[index_name(destination.stem)] = index_of(
                    shards, destination.source.index_metadata
                )
            for file, count in files:
                self._files.append(file)
                self._ends.append((self._ends[-1] if self._ends else 0) + count)

    def must_compute(self, number: int) -> bool:
        return not self._is_written(number) and not self._stored.holds(self._weights[number], self.plan)

    def take(self, piece: Piece) -> None:
        self.write_stored(until=piece.weight)
        self._write(piece)

    def write_stored(self, until: Weight | None) -> None:
        """Pass the weights before `until`, none of which was computed, and write those that parts hold."""
        while self._next < len(self._weights) and (weight := self._weights[self._next]) is not until:
            if self._is_written(self._next):
                self._next += 1
            else:
                for piece in self._stored.pieces(weight, self.plan):
                    self._write(piece)

    def note_error(self, piece: Piece) -> None:
        if piece.error is not None:
            self.errors[piece.weight.layer] = self._unrecorded[piece.weight.layer] = piece.error
            if piece.weight.size > 1 << 16 or len(self._unrecorded) >= _ERRORS_PER_RECORD:
                self.record_errors()

    def record_errors(self) -> None:
        if self._unrecorded:
            self.stage.record("errors", layers=self._unrecorded)
            self._unrecorded = {}

    def close(self) -> Outcome:
        entries = [write_small(self.stage, *each) for each in self.plan.config_file(self._weights).items()]
        entries += [
            self.stage.finished(file.name) or self._sink(n).close() for n, file in enumerate(self._files)
        ]
        entries += [write_small(self.stage, *each) for each in self._indexes.items()]
        plan, stats = self.plan, dict(self._stats())
        stats |= loading_stats(plan.variant, plan.config, plan.choices, self._weights) if plan.config else {}
        return Outcome(entries, stats)

    def _write(self, piece: Piece) -> None:
        number = bisect.bisect_right(self._ends, self._next)
        sink = self._sink(number)
        for data in piece.data:
            sink.write(data)
        if piece.last:
            self.note_error(piece)
            sink.checkpoint_if_due()
            self._next += 1
            if self._next == self._ends[number]:
                self._sinks.pop(number).close()

    def _is_written(self, weight_number: int) -> bool:
        number = bisect.bisect_right(self._ends, weight_number)
        if number not in self._first_missing:
            first, end = self._ends[number - 1] if number else 0, self._ends[number]
            if self.stage.finished(self._files[number].name):
                first = end
            else:
                left = self._sink(number).position
                while left > 0:
                    left -= sum(spec.bytes for spec in self.plan.specs(self._weights[first]))
                    first += 1
            self._first_missing[number] = first
        return weight_number < self._first_missing[number]

    def _sink(self, number: int) -> Sink:
        if number not in self._sinks:
            self._sinks[number] = Sink(self.stage, self._files[number])
        return self._sinks[number]

    def _stats(self) -> dict[str, Any]:
        plan, weights = self.plan, self._weights
        errors = {weight.layer: self.errors[weight.layer] for weight in weights if plan.quantises(weight)}
        left = Counter(choice.reason for choice in plan.choices.values() if not choice.quantise)
        stats: dict[str, Any] = {
            "variant": plan.variant.name,
            "tensors": sum(len(file.specs) for file in self._files),
            "tensor_bytes": sum(file.tensor_bytes for file in self._files),
            "source_bytes": sum(tensor.bytes for each in plan.destinations for tensor in each.source.tensors),
            "dequantised": sum(weight.encoding is not None for weight in weights),
            "quantised": len(errors),
            "left": [list(pair) for pair in left.items()],
            "errors": [list(pair) for pair in errors.items()],
        }
        if plan.variant.is_plain or plan.uncast:
            stats["uncast"] = [weight.key for weight in weights if weight.key in plan.uncast]
        fused = [plan.specs(weight)[0].bytes for weight in weights if is_fused_experts(weight)]
        if fused and not plan.variant.is_plain:
            stats |= {"fused_experts": len(fused), "fused_expert_bytes": sum(fused)}
        if misfits := [[layer, choice.reason] for layer, choice in plan.choices.items() if choice.misfit]:
            stats["misfits"] = misfits
        if errors:
            stats |= {"mean_error": sum(errors.values()) / len(errors), "max_error": max(errors.values())}
        return stats
