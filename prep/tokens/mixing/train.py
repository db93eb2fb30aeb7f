"""Streams a mix's train documents in their final order, in one process. A rerun reuses the parts that it sorted."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

import numpy as np

from prep.core.arrays import Array
from prep.core.threads import grouped
from prep.engine import sorting
from prep.engine.phases import Map
from prep.engine.sorting import ALL_KEYS
from prep.engine.stage import Stage
from prep.tokens.mixing import dedup, reading, selection, shuffle
from prep.tokens.mixing.blend import Window
from prep.tokens.mixing.reading import IdBatch, ValDocuments
from prep.tokens.mixing.selection import MixSelection
from prep.tokens.mixing.shuffle import PartUnit, RandomOrder, completed, threads_of
from prep.tokens.mixing.spec import MixSpec

T = TypeVar("T")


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

    def first_pass(self) -> Map[Callable[[], None]]:
        """Return the Map that stores a sample's runs, or else the hashes for dedup."""
        units = [unit for sample in self._samples for unit in sample.first_pass()]
        if self._spec.dedup and not self._samples:
            units = [unit for each in enumerate(self._expected) for unit in self._hash_units(*each)]
        return Map(
            units.copy,
            lambda stage, write: write(),
            total=len(units),
            ahead=1,
            threads=sorting.MAX_THREADS,
            label="Reading the inputs",
        )

    def select(self, use: Callable[[MixSelection], T]) -> T:
        """Call `use` with the mix's selection, as `selection.select` does."""
        spec, folder, hashes = self._spec, self._stage.folder, self._hashes if self._spec.dedup else None
        with contextlib.closing(ValDocuments(spec.inputs, self._dtype, folder)) as val:
            return selection.select(spec, self._dtype, val, hashes, use, folder, threads_of(self._stage))

    def _hashes(self, number: int, tokens: int) -> Iterator[Array]:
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
            yield from taken.train_batches()
            return
        parts = completed(self._stage, self._streamed_units(taken.train_blend(), on_spilled))
        runs, threads = sorting.stored_runs(self._stage, parts), threads_of(self._stage)
        for records in sorting.in_key_order(runs, ALL_KEYS, self._stage.folder, threads, sorting.RUN_BYTES):
            yield shuffle.without_keys(records, self._dtype)

    def _hash_units(self, number: int, tokens: int) -> list[PartUnit]:
        def write(span: range, name: str) -> None:
            dedup.write_hashes(self._stage, name, self._splits[number].read_span(span)[1])

        spans = self._splits[number].spans(tokens, reading.UNIT_TOKENS)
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
            assert self._spec.seed is not None
            records = shuffle.with_keys(map(Window.documents, windows), self._spec.seed, first)
            sorting.store_runs(self._stage, name, records, ALL_KEYS)

        first = 0
        for group in grouped(windows, size_of, sorting.RUN_BYTES):
            stop = first + sum(len(window.order) for window in group)
            on_spilled(sum(window.tokens for window in group) * self._dtype.itemsize)
            yield self._unit(functools.partial(write, group, first), "documents", first, stop)
            first = stop

    def _unit(self, write: Callable[[str], None], *name: object) -> PartUnit:
        return shuffle.part_unit(write, self._spec.tokens, *name)
