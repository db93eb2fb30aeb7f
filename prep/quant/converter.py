"""The phases of `convert`, which write the files of all variants from one pass over the source.

Shards are a Map, so each is written where it is computed. A variant in one file is a Fold.
"""

import bisect
import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from prep.checkpoints.header import Spec, sizes_of
from prep.checkpoints.inputs import totals
from prep.checkpoints.names import index_name
from prep.checkpoints.writing import Sink, TensorFile, index_of, write_small
from prep.core.progress import Progress
from prep.core.threads import ordered_map
from prep.engine.manifest import FileEntry
from prep.engine.phases import Feed, Fold, Map, OrderedUnit, Outcome, Phase, Position, Unit
from prep.engine.schedule import run_in_order
from prep.engine.stage import Stage
from prep.quant.calibrated import finished_from, origin_of
from prep.quant.computing import OVERHEAD_VALUES, Computer, Converted, NextBytes, Request, from_part
from prep.quant.layers import is_fused_experts
from prep.quant.loaders import loading_stats
from prep.quant.variant_plan import Unquantisable, VariantPlan
from prep.quant.weights import Weight

_ERRORS_PER_RECORD = 1000
_UNIT_VALUES = 1 << 25
_FEWEST_UNITS = 64


@dataclass(frozen=True, eq=False)
class _File:
    variant: int
    content: TensorFile[Spec]
    numbers: range
    """Those of its weights."""


class Converter:
    def __init__(
        self,
        weights: Sequence[Weight],
        stages: Sequence[Stage],
        plans: Sequence[VariantPlan],
        max_error: float | None,
    ) -> None:
        """The first stages go with the plans. Any others are for artifacts without weights."""
        self._weights, self._stages, self._asked, self._max_error = weights, stages, plans, max_error
        self._origins = [origin_of(plan.calibrated) for plan in plans]
        self._errors = [_Errors(*each) for each in zip(stages, self._origins, strict=False)]
        calibrations = (each for origin in self._origins for each in origin.values())
        self._key = " ".join([*(plan.variant.name for plan in plans), *calibrations])

    def measuring(self) -> Map[range]:
        """With `max_error`, the headers depend on the layers' errors, so these come first."""
        units = [Unit(f"errors of {self._key} {each}", each) for each in self._units]
        return Map(
            lambda: units,
            lambda _, numbers: self._measure(self._asked, numbers),
            total=len(units),
            threads=1,  # since a unit's batches use them all
            label="Measuring errors",
        )

    def writing(self) -> Phase:
        files = [file for each in self._files for file in each]
        if all(map(self._finished, files)):
            return Map(tuple)
        return (
            self._by_shards(files)
            if self._plans[0].shard_size and len(self._files[0]) > 1
            else self._fold(files)
        )

    def finish(self) -> list[Outcome]:
        """Write what an interruption left of the other variants' shards, and the configs and indexes."""
        self._write([file for each in self._files for file in each])
        self._complete_errors(self._plans)
        return [self._outcome(variant) for variant in range(len(self._plans))]

    def _by_shards(self, files: Sequence[_File]) -> Map[list[_File]]:
        """A unit is a shard of the first variant, with those of the others whose middle is among its weights."""
        starts, groups = [file.numbers.start for file in self._files[0]], [[file] for file in self._files[0]]
        for file in files[len(groups) :]:
            groups[bisect.bisect_right(starts, (file.numbers.start + file.numbers.stop) // 2) - 1].append(
                file
            )
        units = [Unit(group[0].content.name, group, [group[0].content.name]) for group in groups]
        return Map(
            lambda: units,
            run_many=lambda _, own: self._write([file for group in own for file in group]),
            total=len(units),
            contiguous=True,
        )

    def _write(self, files: Sequence[_File]) -> None:
        writer, computer = self._writer(files), Computer(self._weights, self._plans)
        numbers = sorted({number for file in writer.files for number in file.numbers})
        with self._impossible_work_discarded(), self._progress(numbers) as progress:

            def requests() -> Iterator[Request]:
                for number in numbers:
                    if variants := [n for n in range(len(self._plans)) if writer.lacks(n, number)]:
                        yield number, variants
                    else:
                        progress.advance(self._weights[number].tensor.bytes)

            for batch in self._computed(computer, requests()):
                writer.take_all(computer, batch, progress)
            writer.close()

    def _fold(self, files: Sequence[_File]) -> Fold[Any, list[Converted]]:
        computer, variants = Computer(self._weights, self._plans), range(len(self._plans))
        starts, others = [numbers.start for numbers in self._units], len(self._stages) - len(variants)

        def unit(place: int, numbers: range) -> OrderedUnit[Any]:
            def batches() -> Iterator[Callable[[], Any]]:
                for batch in computer.batches((number, variants) for number in numbers):
                    yield functools.partial(list, batch)

            return OrderedUnit(Position(0, place, 0), self._bytes(numbers), batches)

        def source(start: Position) -> Iterator[OrderedUnit[Any]]:
            for place in range(start.unit, len(starts)):
                yield unit(place, self._units[place]).after(start.batch if place == start.unit else 0)

        def consume(feed: Feed) -> list[Outcome]:
            writer = self._writer(files, feed)

            def first_unit() -> int:
                return bisect.bisect_right([*starts, len(self._weights)], writer.resumes_at()) - 1

            passed = first_unit()
            with (
                self._impossible_work_discarded(),
                self._progress(range(len(self._weights))) as progress,
                closing(feed.results(Position(0, passed, 0), run=computer.run)) as results,
            ):
                progress.advance(sum(map(self._bytes, self._units[:passed])))
                for _, batch in results:
                    if writer.take_all(computer, batch, progress):
                        if writer.resumes_at() == len(self._weights):
                            break
                        feed.passed(Position(0, first_unit(), 0))
                writer.close()
            written = [[writer.closed.get(f) or self._finished(f) for f in own] for own in self._files]
            return [Outcome(list(filter(None, each)), {}) for each in written + [[]] * others]

        return Fold(
            f"convert {self._key}",
            source,
            # A rank's consumer reads what stays as it is from the source. A cluster's driver must not.
            functools.partial(computer.run, copies=self._stages[0].job.layout.ray),
            consume,
            computer.to_part,
            from_part,
            source_bytes=self._bytes(range(len(self._weights))),
            measure=lambda batch: (0, sum(each.stop - each.start for each in batch)),
            schedule=lambda units, work, _, demand: run_in_order(units, work, self._threads, demand),
        )

    def _measure(self, plans: Sequence[VariantPlan], numbers: range) -> None:
        """Compute the error of each quantised layer that has none on record."""
        weights, known = self._weights, [errors.layers for errors in self._errors]

        def lacking(weight: Weight) -> list[int]:
            return [
                n for n, plan in enumerate(plans) if plan.quantises(weight) and weight.layer not in known[n]
            ]

        computer, requests = Computer(weights, plans), ((n, lacking(weights[n])) for n in numbers)
        with self._impossible_work_discarded():
            for batch in self._computed(computer, (each for each in requests if each[1])):
                for each in itertools.chain.from_iterable(map(computer.next_bytes, batch)):
                    self._errors[each.variant].note(weights[each.number], each.errors)
        for errors in self._errors:
            errors.record()

    def _complete_errors(self, plans: Sequence[VariantPlan]) -> None:
        for errors in self._errors:
            errors.read()
        if any(
            choice.quantise and layer not in errors.layers
            for plan, errors in zip(plans, self._errors, strict=True)
            for layer, choice in plan.choices.items()
        ):
            self._measure(plans, range(len(self._weights)))  # only those that a journal lost

    @functools.cached_property
    def _plans(self) -> Sequence[VariantPlan]:
        """The plans without the layers that `max_error` leaves."""
        if (limit := self._max_error) is None:
            return self._asked
        self._complete_errors(self._asked)
        worse = ([layer for layer, error in each.layers.items() if error > limit] for each in self._errors)
        with self._impossible_work_discarded():
            return [
                plan.leaving(dict.fromkeys(layers, "an error above max_error"))
                for plan, layers in zip(self._asked, worse, strict=True)
            ]

    @functools.cached_property
    def _files(self) -> list[list[_File]]:
        """Each variant's files, in the order of the weights."""
        found = []
        for variant, plan in enumerate(self._plans):
            files = [
                each for destination in plan.destinations for each in plan.files(destination, self._weights)
            ]
            files = [(replace(file, origin=self._origins[variant]), count) for file, count in files]
            ends = itertools.accumulate(count for _, count in files)
            found.append(
                [_File(variant, f, range(end - n, end)) for (f, n), end in zip(files, ends, strict=True)]
            )
        return found

    @functools.cached_property
    def _units(self) -> list[range]:
        """Ranges of weights, which depend on the weights alone."""
        costs = [weight.size + OVERHEAD_VALUES for weight in self._weights]
        limit, units, start, size = min(_UNIT_VALUES, sum(costs) // _FEWEST_UNITS), [], 0, 0
        for end, cost in enumerate(costs, 1):
            if (size := size + cost) >= limit or end == len(costs):
                units.append(range(start, end))
                start, size = end, 0
        return units

    def _computed(self, computer: Computer, requests: Iterable[Request]) -> Iterator[list[Converted]]:
        threads = self._threads
        ahead = max(1, 8 // threads)  # so that a few threads do not wait for the writer
        with closing(ordered_map(computer.run, computer.batches(requests), threads, ahead)) as batches:
            yield from batches

    @functools.cached_property
    def _threads(self) -> int:
        """With tiny weights the time goes to Python, and threads would only contend for its lock."""
        tiny = sum(weight.size for weight in self._weights) < 2 * OVERHEAD_VALUES * len(self._weights)
        return 1 if tiny else self._stages[0].job.workers

    def _writer(self, files: Sequence[_File], feed: Feed | None = None) -> "_Writer":
        unfinished = [file for file in files if not self._finished(file)]
        return _Writer(unfinished, self._weights, self._stages, self._plans, self._errors, feed)

    def _finished(self, file: _File) -> FileEntry | None:
        return finished_from(self._stages[file.variant], file.content.name, file.content.origin)

    def _entries(self, variant: int) -> list[FileEntry]:
        return [entry for file in self._files[variant] if (entry := self._finished(file))]

    def _bytes(self, numbers: Iterable[int]) -> int:
        return sum(map(self._sizes.__getitem__, numbers))

    @functools.cached_property
    def _sizes(self) -> list[int]:
        return sizes_of(weight.tensor for weight in self._weights)

    def _progress(self, numbers: Iterable[int]) -> Progress:
        return Progress("Converting", self._bytes(numbers))

    @contextlib.contextmanager
    def _impossible_work_discarded(self) -> Iterator[None]:
        try:
            yield
        except Unquantisable:
            for plan, stage in zip(self._asked, self._stages, strict=False):
                if not plan.variant.is_plain:  # whose work outlives another choice of layers
                    stage.discard_all()
            raise

    def _outcome(self, variant: int) -> Outcome:
        stage, plan, files = (
            self._stages[variant],
            self._plans[variant],
            [f.content for f in self._files[variant]],
        )
        entries = [write_small(stage, *each) for each in plan.config_file(self._weights).items()]
        entries += self._entries(variant)
        for each in plan.destinations:
            if shards := {f.name: f.specs for f in files if f.name.startswith(f"{each.stem}-")}:
                index = index_of(shards, each.source.index_metadata)
                entries.append(write_small(stage, index_name(each.stem), index))
        return Outcome(entries, _stats(plan, plan.held(self._weights), files, self._errors[variant].layers))


class _Writer:
    """Writes some unfinished files, each from where an earlier attempt stopped."""

    def __init__(
        self,
        files: Sequence[_File],
        weights: Sequence[Weight],
        stages: Sequence[Stage],
        plans: Sequence[VariantPlan],
        errors: Sequence["_Errors"],
        feed: Feed | None,
    ) -> None:
        self.files, self._weights, self._stages, self._plans, self._errors = (
            files,
            weights,
            stages,
            plans,
            errors,
        )
        self._file_of: list[list[_File | None]] = [[None] * len(weights) for _ in plans]
        for file in files:
            self._file_of[file.variant][file.numbers.start : file.numbers.stop] = [file] * len(file.numbers)
        self._feed, self._sinks = feed, dict[_File, Sink]()
        self.closed: dict[_File, FileEntry] = {}
        self._saved: dict[_File, int] = {}
        """For each file that was opened: the first weight that its last checkpoint lacks."""

    def lacks(self, variant: int, number: int) -> bool:
        return (file := self._file_of[variant][number]) is not None and number >= self._first_unsaved(file)

    def resumes_at(self) -> int:
        """Return the first weight that a rerun would need."""
        unsaved = (number for file in self.files if (number := self._first_unsaved(file)) in file.numbers)
        return min(unsaved, default=len(self._weights))

    def take_all(self, computer: Computer, batch: Sequence[Converted], progress: Progress) -> bool:
        """Write what is lacking of a batch, and tell whether a checkpoint was made."""
        saved = False
        for converted in batch:
            for each in computer.next_bytes(converted):
                saved |= self.take(each)
            progress.advance(converted.stop - converted.start)
        return saved

    def take(self, each: NextBytes) -> bool:
        self._errors[each.variant].note(self._weights[each.number], each.errors)
        number, stop, saved = each.number, each.number + len(each.data), False
        while number < stop:
            if not ((file := self._file_of[each.variant][number]) and self.lacks(each.variant, number)):
                number += 1
                continue
            first, number = number, min(stop, file.numbers.stop)
            self._sinks[file].write(*itertools.chain(*each.data[first - each.number : number - each.number]))
            if each.last and number == file.numbers.stop:
                self.closed[file] = self._sinks.pop(file).close()
            elif not (each.last and self._sinks[file].checkpoint_if_due()):
                continue
            self._saved[file], saved = number, True
        return saved

    def close(self) -> None:
        """Close the files that needed no more bytes."""
        for file in self.files:
            self._first_unsaved(file)
            if sink := self._sinks.pop(file, None):
                self.closed[file] = sink.close()
        for errors in self._errors:
            errors.record()

    def _first_unsaved(self, file: _File) -> int:
        if file not in self._saved:
            sink = self._sinks[file] = Sink(self._stages[file.variant], file.content, self._feed)
            number, left = file.numbers.start, sink.position
            while left > 0:
                left -= sum(spec.bytes for spec in self._plans[file.variant].specs(self._weights[number]))
                number += 1
            self._saved[file] = number
        return self._saved[file]


class _Errors:
    """The relative error of each layer of a variant, kept in its journal."""

    def __init__(self, stage: Stage, origin: Mapping[str, str]) -> None:
        self._stage, self._unrecorded = stage, dict[str, float]()
        self._kind = " ".join(["errors", *origin.values()])
        self.layers: dict[str, float] = dict(stage.previous.stats["errors"]) if stage.previous else {}
        self.read()

    def read(self) -> None:
        """Add those that earlier attempts and other ranks have recorded."""
        for record in self._stage.records(self._kind):
            self.layers |= record["layers"]

    def note(self, first: Weight, errors: Mapping[str, float]) -> None:
        self.layers |= errors
        self._unrecorded |= errors
        if first.size > 1 << 16 or len(self._unrecorded) >= _ERRORS_PER_RECORD:
            self.record()

    def record(self) -> None:
        if self._unrecorded:
            self._stage.record(self._kind, layers=self._unrecorded)
            self._unrecorded = {}


def _stats(
    plan: VariantPlan, weights: Sequence[Weight], files: Sequence[TensorFile[Spec]], known: dict[str, float]
) -> dict[str, Any]:
    errors = {weight.layer: known[weight.layer] for weight in weights if plan.quantises(weight)}
    left = Counter(choice.reason for choice in plan.choices.values() if not choice.quantise)
    stats: dict[str, Any] = {
        "variant": plan.variant.name,
        **totals(files),
        "source_bytes": sum(sum(sizes_of(each.source.tensors)) for each in plan.destinations),
        "dequantised": sum(weight.encoding is not None for weight in weights),
        "quantised": len(errors),
        "left": [list(pair) for pair in left.items()],
        "errors": [list(pair) for pair in errors.items()],
    }
    if plan.variant.is_plain or plan.uncast:
        stats["uncast"] = [weight.key for weight in weights if weight.key in plan.uncast]
    if fused := not plan.variant.is_plain and [
        plan.specs(w)[0].bytes for w in weights if is_fused_experts(w)
    ]:
        stats |= {"fused_experts": len(fused), "fused_expert_bytes": sum(fused)}
    if misfits := [[layer, choice.reason] for layer, choice in plan.choices.items() if choice.misfit]:
        stats["misfits"] = misfits
    if errors:
        stats |= {"mean_error": sum(errors.values()) / len(errors), "max_error": max(errors.values())}
    return stats | (loading_stats(plan.variant, plan.config, plan.choices, weights) if plan.config else {})
