"""A mix's train in units that any process may run, with the bytes that `train.py` streams in one.

Units list each input's documents in the order of reading, and mark those that are left out. After that the blend
can be cut anywhere, so other units each blend one range of priorities. A shuffle then sorts what those give.
"""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from prep.core.arrays import Array
from prep.engine import sorting
from prep.engine.sorted_parts import Phases, Slice, Sort, data_sizes, run_units
from prep.engine.sorting import Records
from prep.engine.stage import Stage
from prep.tokens.mixing import dedup, reading, selection, shuffle
from prep.tokens.mixing.blend import BlendSource, Window, blend, too_small
from prep.tokens.mixing.chunks import HELD_OUT, ArrayWriter, ChunkedInput, InputChunk, store_chunks, table_of
from prep.tokens.mixing.partitioned_dedup import without_duplicates
from prep.tokens.mixing.reading import IdBatch, ValDocuments
from prep.tokens.mixing.seeking import BlendPoint, Mark, OrderedBlend, OrderedInput, ordered_inputs, total
from prep.tokens.mixing.spec import MixSpec

PREFIX = "mix-"
"""The keys of all these units start with it."""
_MARGIN, _GROWTH = 1.02, 4
"""How much more of an input is listed than the shares ask for, and how that grows each time it proves too little."""
_ROW_BYTES = 32

Span = tuple[int, range]
"""An input's number, and a range of its tokens."""


class Extent(NamedTuple):
    """What a mix takes of the blend."""

    start: BlendPoint
    end: BlendPoint
    priorities: tuple[float, float]
    skipped: BlendPoint
    """By each input, before the blend."""

    def count_into(self, sources: Sequence[BlendSource]) -> None:
        """Set the sources' counts to those of a blend that was run."""
        for source, start, end, skipped in zip(sources, self.start, self.end, self.skipped, strict=True):
            taken, left_out = end.minus(start), skipped.plus(start)
            _, source.consumed, source.documents, source.tokens, source.held_out = taken
            _, source.skipped, _, source.skipped_unique, source.skipped_held_out = left_out
            source.duplicates = taken.duplicates


class PartitionedTrain(NamedTuple):
    extent: Extent
    units: Sequence[Callable[[], list[IdBatch]]]
    """Each returns the next documents of train."""


class Partitioner:
    def __init__(self, stage: Stage, spec: MixSpec, dtype: np.dtype[Any]) -> None:
        self._stage, self._spec, self._dtype = stage, spec, dtype
        self._splits = selection.splits(spec, "train", dtype)
        density = max(split.end.documents / split.end.tokens for split in self._splits)
        # Each part in an object store is a request, so there they are larger.
        size = reading.UNIT_TOKENS * (8 if stage.job.url else 2)
        self._unit_tokens = math.ceil(size / (dtype.itemsize + _ROW_BYTES * density))
        self._eots: list[list[int]] = [[] for _ in self._splits]
        """Those in each input's first spans, where its index is too sparse to count from."""
        self._val: ValDocuments | None = None
        self._reading_val = threading.Lock()

    def phases(self) -> Phases[PartitionedTrain]:
        spec, needed = self._spec, selection.tokens_to_read(self._spec)
        listed: list[list[InputChunk]] = [[] for _ in needed]
        before = [0] * len(needed)
        for attempt in itertools.count():
            name = f"{PREFIX}{spec.tokens}-{attempt}"
            wanted = [math.ceil(each * _MARGIN * _GROWTH**attempt) for each in needed]
            lister = self._list_in_order if spec.sample_seed is None else self._list_sample
            for number, chunks in (yield from lister(name, list(map(range, before, wanted)))):
                listed[number] += map(InputChunk.from_json, chunks)
            kept, before = listed, wanted
            if spec.dedup:
                kept = yield from without_duplicates(self._stage, name, listed, selection.entrants(spec))
            sources = [ChunkedInput(self._stage, *each) for each in zip(self._splits, kept, strict=True)]
            [found] = yield from self._units(f"{name}-ends", [sources], self._find_ends, "Finding the ends")
            if found:
                break
        start, end, skipped = ([Mark(*mark) for mark in found[at]] for at in (0, 1, 3))
        extent = Extent(start, end, found[2], skipped)
        return PartitionedTrain(extent, (yield from self._blended(name, sources, extent)))

    def _units(
        self, name: str, items: Sequence[Any], run: Callable[..., Any], label: str
    ) -> Phases[list[Any]]:
        return run_units(
            self._stage, name, items, run, label, 1 if self._stage.job.url else sorting.MAX_THREADS
        )

    def _spans(self, number: int, tokens: int) -> list[Span]:
        return [(number, span) for span in self._splits[number].spans(tokens, self._unit_tokens)]

    def _count_eots(self, name: str, spans: Sequence[Span]) -> Phases[None]:
        def count(_: str, own: Span) -> int:
            return self._splits[own[0]].count_eots(own[1].start, own[1].stop)

        sparse = [split.largest_gap > 2 * self._unit_tokens for split in self._splits]
        new = [(n, span) for n, span in spans if sparse[n] and span.start >= len(self._eots[n]) * len(span)]
        counts = yield from self._units(f"{name}-eots", new, count, "Counting documents")
        for (number, _), found in zip(new, counts, strict=True):
            self._eots[number].append(found)
        for split, own in zip(self._splits, self._eots, strict=True):
            split.learn_eots(self._unit_tokens, own)

    def _list_in_order(self, name: str, tokens: Sequence[range]) -> Phases[list[tuple[int, Any]]]:
        def scan(name: str, own: Span) -> tuple[int, list[InputChunk]]:
            start, stop = map((split := self._splits[own[0]]).start_after, (own[1].start, own[1].stop))
            part = ArrayWriter(self._stage, name)
            chunks = self._store(part, split.batches(split.block, start, stop), start)
            part.close()
            return own[0], chunks

        spans = [
            (n, span)
            for n, own in enumerate(tokens)
            for _, span in self._spans(n, own.stop)
            if span.start >= own.start
        ]
        yield from self._count_eots(name, [each for each in spans if self._splits[each[0]].has_two_eots])
        return (yield from self._units(f"{name}-listed", spans, scan, "Reading the inputs"))

    def _list_sample(self, name: str, tokens: Sequence[range]) -> Phases[list[tuple[int, Any]]]:
        """Sort the sampled documents of all inputs at once: by the input's number, and then by their random keys."""
        bits, seed = len(tokens).bit_length(), self._spec.sample_seed
        assert seed is not None
        keys = [
            range(*(shuffle.keys_for(each, split) for each in (own.start, own.stop)))
            for own, split in zip(tokens, self._splits, strict=True)
        ]

        def drawn(own: Span) -> Iterator[Records]:
            number, split = own[0], self._splits[own[0]]
            for rows, data in shuffle.sampled(
                split, own[1], selection.sample_seed(seed, split.artifact), keys[number]
            ):
                leading = rows[:, 0] >> np.uint64(bits) | np.uint64(number << 64 - bits)
                yield Records(np.column_stack([leading, rows[:, 1], rows[:, 0]]), data)

        def in_chunks(name: str, own: Slice) -> list[tuple[int, list[InputChunk]]]:
            records, part, found = own.records(), ArrayWriter(self._stage, name), []
            leading, _, whole = records.rows.T
            if ((leading[1:] == leading[:-1]) & (whole[1:] < whole[:-1])).any():
                records = records.take(np.lexsort((whole, leading)))
            rest = shuffle.without_keys(records, self._dtype)
            for number, count in zip(
                *np.unique(leading >> np.uint64(64 - bits), return_counts=True), strict=True
            ):
                batch, rest = rest.split(count)
                found.append((int(number), self._store(part, batch.in_blocks(reading.BLOCK), batch.ids)))
            part.close()
            return found

        spans = [
            span
            for n, split in enumerate(self._splits)
            if keys[n]
            for span in self._spans(n, split.end.tokens)
        ]
        yield from self._count_eots(name, spans)
        sort = Sort(self._stage, f"{name}-sample", 3, data_sizes)
        runs = yield from sort.of(spans, drawn, 1)
        found = yield from sort.units(f"{name}-listed", runs.slices(), in_chunks)
        return list(itertools.chain(*found))

    def _store(self, part: ArrayWriter, batches: Iterator[IdBatch], ids: Array | int) -> list[InputChunk]:
        with self._reading_val:
            if self._val is None:
                self._val = ValDocuments(self._spec.inputs, self._dtype, self._stage.folder)
                self._stage.on_close(self._val.close)
        tables, hashes = [np.empty(0, np.int64)], [np.empty((0, 2), np.uint64)]
        for batch in batches:
            tables.append(table_of(batch.lengths, self._val.among(batch) * HELD_OUT))
            hashes += [dedup.hash_rows(batch)[:, :2]] if self._spec.dedup else []
        return store_chunks(
            part, np.concatenate(tables), np.concatenate(hashes) if self._spec.dedup else None, ids
        )

    def _find_ends(self, name: str, sources: Sequence[ChunkedInput]) -> Extent | None:
        """Return None if too little of an input has been listed."""
        ArrayWriter(self._stage, name).close()  # a unit's result is as valid as its parts
        ordered = OrderedBlend(self._spec, sources)
        (end, last), ending = ordered.end()
        if any(each.lacks_skip for each in ordered.inputs):
            return None
        if ending is not None and not ordered.inputs[ending].is_known:
            return None
        if ending is not None and self._spec.when_empty == "fail":
            taken, store = (
                end[ending].minus(ordered.start.cut[ending]),
                self._spec.inputs[ending].manifest.store,
            )
            raise too_small(str(store), end[ending].tokens, taken.duplicates, taken.held_out)
        return Extent(
            ordered.start.cut, end, (ordered.start.priority, last), [each.skipped for each in ordered.inputs]
        )

    def _blended(
        self, name: str, sources: Sequence[ChunkedInput], extent: Extent
    ) -> Phases[list[Callable[[], list[IdBatch]]]]:
        seed, step = self._spec.seed, self._unit_tokens / sum(self._spec.train_weights)
        numbers = range(math.floor(extent.priorities[0] / step), math.floor(extent.priorities[1] / step) + 1)
        inputs: Callable[[], list[OrderedInput]] = functools.cache(
            lambda: ordered_inputs(self._spec, sources)
        )

        def cut(number: int) -> BlendPoint:
            if number in (numbers.start, numbers.stop):
                return extent.start if number == numbers.start else extent.end
            return min(max([each.taken(number * step) for each in inputs()], extent.start), extent.end)

        def documents(number: int) -> Iterator[IdBatch]:
            parts = [
                BlendSource(
                    "",
                    functools.partial(
                        source.between, own.skipped.passed + low.passed, own.skipped.passed + high.passed
                    ),
                    own.weight,
                    given=low.tokens,
                )
                for source, own, low, high in zip(
                    sources, inputs(), cut(number), cut(number + 1), strict=True
                )
            ]
            return map(Window.documents, blend(parts, None, "go on"))

        def with_keys(number: int) -> Iterator[Records]:
            assert seed is not None
            place = total(cut(number), "documents") - total(extent.start, "documents")
            return shuffle.with_keys(documents(number), seed, place)

        def blended(number: int) -> list[IdBatch]:
            return list(documents(number))

        def shuffled(own: Slice) -> list[IdBatch]:
            return [shuffle.without_keys(own.records(), self._dtype)]

        if seed is None:
            return [functools.partial(blended, number) for number in numbers]
        runs = yield from Sort(self._stage, f"{name}-shuffle", 2, data_sizes).of(numbers, with_keys, 1)
        return [functools.partial(shuffled, own) for own in runs.slices()]
