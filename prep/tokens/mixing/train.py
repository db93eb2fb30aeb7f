"""Produces a mix's train documents in their final order, and the units into which that work divides."""

import functools
import itertools
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from prep.core.arrays import Array
from prep.core.threads import grouped
from prep.engine import sorting
from prep.engine.manifest import FileEntry
from prep.engine.phases import Map
from prep.engine.sorting import ALL_KEYS
from prep.engine.stage import Stage
from prep.tokens.mixing import dedup, reading, selection, shuffle
from prep.tokens.mixing.blend import BlendSource, Window, blend
from prep.tokens.mixing.reading import IdBatch, ValDocuments
from prep.tokens.mixing.seeking import BlendPoint, OrderedBlend, OrderedInput, total
from prep.tokens.mixing.selection import MixSelection
from prep.tokens.mixing.shuffle import PartUnit, RandomOrder, completed, threads_of
from prep.tokens.mixing.spec import MixSpec


class _CopyOfVal(Exception):
    pass


class Train:
    def __init__(self, stage: Stage, spec: MixSpec, dtype: np.dtype[Any]) -> None:
        self._stage, self._spec, self._dtype = stage, spec, dtype
        self._splits, self._expected = selection.splits(spec, "train", dtype), selection.tokens_to_read(spec)
        self._samples = [
            RandomOrder(
                stage,
                number,
                split,
                selection.sample_seed(spec.sample_seed, split.artifact),
                self._expected[number],
                len(spec.inputs) * (2 if spec.dedup or spec.seed is not None else 1),
            )
            for number, split in enumerate(self._splits)
            if spec.sample_seed is not None
        ]
        self.val = ValDocuments(spec.inputs, dtype, stage.folder)
        stage.on_close(self.val.close)
        self.seekable = _seekable(spec, self._splits)
        """The blend and its end, if a shuffle can start anywhere in it. That ends at the first copy of val."""

    def first_pass(self) -> Map[Callable[[], None]]:
        """Return the Map that stores a sample's runs, or else the hashes for dedup, or else a shuffle's runs."""
        if self._samples:
            units = [unit for sample in self._samples for unit in sample.first_pass()]
        elif self._spec.dedup:
            units = [unit for each in enumerate(self._expected) for unit in self._hash_units(*each)]
        else:
            units = self._seeking_units(*self.seekable) if self.seekable else []
        return Map(
            lambda: units,
            lambda stage, write: write(),
            total=len(units),
            contiguous=True,
            ahead=1,
            threads=sorting.MAX_THREADS,
            label="Reading the inputs",
        )

    def merge_first_pass(self) -> sorting.Merge | None:
        """Return the second pass of a shuffle whose runs the first has stored, which any rank can then sort."""
        parts = self._stage.unit_files
        if self.seekable and all(map(_has_runs, parts)):
            runs, threads = sorting.stored_runs(self._stage, parts), threads_of(self._stage)
            return sorting.Merge(runs, ALL_KEYS, self._stage.folder, threads, sorting.RUN_BYTES)
        return None

    def discard_first_pass(self) -> None:
        """Give up a shuffle's runs: a copy of val has left one part empty, and moved all later documents."""
        for part in filter(_has_runs, self._stage.unit_files) if self.seekable else ():
            self._stage.discard(part.path)

    def hashes(self, number: int, tokens: int) -> Iterator[Array]:
        """Hash at least the first `tokens` that the blend reads of an input."""
        if self._samples:
            yield from dedup.hash_start(self._samples[number].batches(reading.BLOCK), tokens)
            return
        for part in completed(self._stage, self._hash_units(number, tokens)):
            yield from dedup.read_hashes(self._stage, part)

    def batches(
        self, taken: MixSelection, on_spilled: Callable[[int], None]
    ) -> Generator[IdBatch, None, None]:
        """Yield the documents, and count them in the selection's sources."""
        for source, sample in zip(taken.train, self._samples, strict=False):
            source.read = sample.batches
        if self._spec.seed is None:
            yield from map(Window.documents, taken.train_blend())
            return
        parts = completed(self._stage, self._streamed_units(taken.train_blend(), on_spilled))
        runs, threads = sorting.stored_runs(self._stage, parts), threads_of(self._stage)
        for records in sorting.in_key_order(runs, ALL_KEYS, self._stage.folder, threads, sorting.RUN_BYTES):
            yield shuffle.without_keys(records, self._dtype)

    def _hash_units(self, number: int, tokens: int) -> list[PartUnit]:
        def write(span: range, name: str) -> None:
            dedup.write_hashes(self._stage, name, self._splits[number].read_span(span)[1])

        spans = self._splits[number].spans(tokens)
        return [self._unit(functools.partial(write, span), "hashes", number, span) for span in spans]

    def _streamed_units(
        self, windows: Iterator[Window], on_spilled: Callable[[int], None]
    ) -> Iterator[PartUnit]:
        def size_of(window: Window) -> int:
            return sum(
                batch.ids.nbytes + sorting.ROW_BYTES * len(batch.lengths) for *_, batch in window.parts
            )

        def write(group: list[Window], first: int, name: str) -> None:
            windows = (group.pop(0) for _ in range(len(group)))  # frees each once it is copied
            self._write_runs(windows, first, name)

        first = 0
        for group in grouped(windows, size_of, sorting.RUN_BYTES):
            stop = first + sum(len(window.order) for window in group)
            on_spilled(sum(window.tokens for window in group) * self._dtype.itemsize)
            yield self._unit(functools.partial(write, group, first), "documents", first, stop)
            first = stop

    def _seeking_units(self, ordered: OrderedBlend, end: BlendPoint) -> list[PartUnit]:
        first, last = total(ordered.start, "tokens"), total(end, "tokens")
        given_up = threading.Event()

        def cut_near(tokens: int) -> BlendPoint:
            if tokens in (first, last):
                return ordered.start if tokens == first else end
            return min(max(ordered.cut(tokens / sum(self._spec.train_weights)), ordered.start), end)

        def without_val(sources: list[BlendSource]) -> Iterator[Window]:
            for window in blend(sources, None, "go on"):
                if any(source.held_out for source in sources):
                    break
                yield window
            if any(source.held_out for source in sources):
                raise _CopyOfVal

        def write(start: int, stop: int, name: str) -> None:
            before, after = cut_near(start), cut_near(stop)
            sources = [
                BlendSource(
                    "",
                    functools.partial(_between, each, low.tokens, high.tokens),
                    each.weight,
                    in_val=self.val.among,
                    given=low.tokens,
                )
                for each, low, high in zip(ordered.inputs, before, after, strict=True)
            ]
            place = total(before, "documents") - total(ordered.start, "documents")
            try:
                if given_up.is_set():
                    raise _CopyOfVal
                self._write_runs(without_val(sources), place, name)
            except _CopyOfVal:
                given_up.set()
                self._write_runs(iter(()), place, name)

        units = [
            self._unit(functools.partial(write, start, stop), "tokens", start, stop)
            for start, stop in itertools.pairwise([*range(first, last, reading.UNIT_TOKENS), last])
        ]
        if any((part := self._stage.finished(unit.key)) and not _has_runs(part) for unit in units):
            given_up.set()
        return units

    def _write_runs(self, windows: Iterator[Window], place: int, name: str) -> None:
        assert self._spec.seed is not None
        records = shuffle.with_keys(map(Window.documents, windows), self._spec.seed, place)
        sorting.store_runs(self._stage, name, records, ALL_KEYS)

    def _unit(self, write: Callable[[str], None], *name: object) -> PartUnit:
        return shuffle.part_unit(write, self._spec.tokens, *name)


def _has_runs(part: FileEntry) -> bool:
    return bool(part.info and part.info["runs"])


def _seekable(spec: MixSpec, splits: list[reading.InputSplit]) -> tuple[OrderedBlend, BlendPoint] | None:
    lone = any(artifact.stats["lone_document"] for artifact in spec.inputs)
    # What is skipped is not read, and a copy of val there would move the start.
    unchecked = len(spec.skip) == 1 and any(artifact.tokens("val") for artifact in spec.inputs)
    if spec.seed is None or spec.sample_seed is not None or spec.dedup or lone or unchecked or spec.epochs:
        return None
    ordered = OrderedBlend(spec, splits)
    end = ordered.end()
    # If the inputs run out, the blend itself says which one did.
    enough = total(end, "tokens") - total(ordered.start, "tokens") >= (spec.tokens or 1)
    return (ordered, end) if enough else None


def _between(source: OrderedInput, start: int, stop: int, block: int) -> Iterator[IdBatch]:
    """Yield the documents that an input gives between two counts of tokens, over all epochs."""
    start, stop = source.skipped.tokens + start, source.skipped.tokens + stop
    for epoch in range(start - start % source.length, stop, source.length):
        yield from source.split.batches(block, max(0, start - epoch), min(source.length, stop - epoch))


def count_taken(sources: list[BlendSource], ordered: OrderedBlend, end: BlendPoint) -> None:
    """Set the sources' counts to what a blend that ends here takes, without running it."""
    for source, each, first, last in zip(sources, ordered.inputs, ordered.start, end, strict=True):
        source.documents = last.documents - first.documents
        source.tokens = source.consumed = last.tokens - first.tokens
        source.skipped = source.skipped_unique = each.skipped.tokens + first.tokens
