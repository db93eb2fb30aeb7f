"""The phases of a mix, and the writing of its documents.

One process streams the blend into its files, which reads and stores the least. Several divide it into units, and
the consumer then only gives their results a place.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, fields, replace
from typing import Any, NamedTuple, cast

import numpy as np

from prep.core.arrays import Array
from prep.core.errors import InputError, PrepError
from prep.core.progress import Progress
from prep.core.threads import prefetched
from prep.engine import sorting
from prep.engine.job import Layout
from prep.engine.journal import Record
from prep.engine.parts import PartWriter, StoredBatch, read_part
from prep.engine.phases import Feed, Fold, Map, OrderedUnit, Outcome, Position
from prep.engine.schedule import one_per_thread
from prep.engine.sorted_parts import run_units
from prep.engine.stage import Stage
from prep.tokenizers.documents import Documents, as_array
from prep.tokenizers.lookup import find_tokenizer
from prep.tokens import offset_index
from prep.tokens.cut import SplitCounts, fits_budget
from prep.tokens.layout import TokenLayout
from prep.tokens.mixing.blend import BlendSource
from prep.tokens.mixing.partitioned import PREFIX, PartitionedTrain, Partitioner
from prep.tokens.mixing.reading import IdBatch
from prep.tokens.mixing.selection import MixSelection, select
from prep.tokens.mixing.spec import MixSpec
from prep.tokens.mixing.train import Train
from prep.tokens.output import TokenOutput
from prep.tokens.stats import MixInputStats, MixStats, TokenizerRecord

log = logging.getLogger(__name__)

_COUNTS = [each.name for each in fields(BlendSource) if each.type is int]


class Counted(NamedTuple):
    """Consecutive documents of one split. Once they are stored, their ids and lengths stay in the part."""

    runs: list[Documents]
    counts: SplitCounts

    def store(self) -> tuple[Any, dict[str, Any]]:
        arrays = {name: iter([getattr(run, name) for run in self.runs]) for name in ("ids", "lengths")}
        return [asdict(self.counts), all(run.ended for run in self.runs)], arrays

    @classmethod
    def load(cls, stored: StoredBatch, dtype: np.dtype[Any]) -> "Counted":
        ids, lengths = stored.array("ids", dtype), cast(Array, stored.array("lengths", np.int64))
        return cls([Documents(ids, lengths, stored.data[1], True)], SplitCounts(**stored.data[0]))


class Mix:
    def __init__(self, stage: Stage, spec: MixSpec, layout: TokenLayout) -> None:
        self._stage, self._spec, self._layout = stage, spec, layout
        self._dtype = np.dtype(layout.spec.dtype(spec.inputs[0].vocabulary.size))
        begun = any(record["key"].startswith(PREFIX) for record in stage.records("unit"))
        self._is_divided = begun or stage.job.layout != Layout()
        self._train: PartitionedTrain | None = None
        self._val: Record = {}
        self._streamed = Train(stage, spec, self._dtype)
        self.key = f"tokens={spec.tokens} divided={self._is_divided}"

    @functools.cached_property
    def tokenizer(self) -> tuple[TokenizerRecord, Callable[[Sequence[int]], str]]:
        return _tokenizer(self._spec.inputs[0].vocabulary)

    def maps(self) -> Iterator[Map[Any]]:
        """Yield the phases before the writing, each once the one before it is complete."""
        if not self._is_divided:
            yield self._streamed.first_pass()
            return
        if not self._spec.single_document:
            self._train = yield from Partitioner(self._stage, self._spec, self._dtype).phases()
        name = f"{PREFIX}{self._spec.tokens}-val"
        [self._val] = yield from run_units(self._stage, name, [None], self._store_val, "Blending val")

    def writing(self) -> Fold[list[IdBatch], Counted]:
        units = self._train.units if self._train else ()
        size = self._spec.train_tokens * self._dtype.itemsize // max(1, len(units))

        def source(start: Position) -> Iterator[OrderedUnit[list[IdBatch]]]:
            for number in range(start.group, len(units)):
                unit = OrderedUnit(Position(number), size, functools.partial(iter, [units[number]]))
                yield unit.after(start.batch) if number == start.group else unit

        return Fold(
            self.key,
            source,
            self._counted,
            lambda feed: [self._write(feed)],
            Counted.store,
            lambda stored: Counted.load(stored, self._dtype),
            size * len(units),
            shares_writing=bool(units and self._layout.limit),
            schedule=one_per_thread(sorting.MAX_THREADS),
        )

    def _counted(self, batches: list[IdBatch]) -> Counted:
        eot, whole = self._spec.inputs[0].vocabulary.eot, not self._spec.single_document
        runs = [Documents(*each, whole or bool(each.ids[-1] == eot), True) for each in batches]
        return Counted(runs, SplitCounts.total([SplitCounts.of(each.lengths) for each in batches]))

    def _store_val(self, name: str, _: None) -> Record:
        """Store each val, and the train of a single document, and return the sources' counts."""

        def store(taken: MixSelection) -> Record:
            sources, part = list(taken.val_blends()), PartWriter(self._stage, name)
            sources += [taken.train_batches()] if self._spec.single_document else []
            for split, batches in zip(self._layout.parts, sources, strict=False):
                for batch in batches:
                    data, arrays = self._counted([batch]).store()
                    part.add([*data, split], **arrays)
            part.close()
            counts = [[getattr(each, count) for count in _COUNTS] for each in taken.val + taken.train]
            return {"part": name, "counts": counts}

        spec, folder = self._spec, self._stage.folder
        if spec.single_document:
            return self._streamed.select(store)
        return select(spec, self._dtype, None, (lambda *_: ()) if spec.dedup else None, store, folder, 1)

    def _write(self, feed: Feed) -> Outcome:
        spec, stream = self._spec, feed.stream(self._stage)
        cursor = stream.resume(self._can_resume) or {}
        output = TokenOutput(stream, self._layout, self.tokenizer[0], cursor.get("output"))
        passes = 1 if spec.seed is None or self._is_divided else 2
        progress = Progress("Mixing", passes * spec.train_tokens * self._dtype.itemsize)

        def put(part: str, counted: Counted, after: Position | None = None) -> None:
            _put(output, part, counted)
            progress.advance(counted.counts.tokens * self._dtype.itemsize * (part == "train"))
            # A divided mix resumes only between the units of train.
            if (after or not self._is_divided) and stream.due():
                stream.checkpoint({"tokens": spec.tokens, "output": output.state(), "position": after})
                feed.passed(after or Position())

        def stream_all(taken: MixSelection) -> MixSelection:
            vals, progress.done = taken.val_blends(), 0
            for part in self._layout.parts:
                source = self._streamed.batches(taken, progress.advance) if part == "train" else next(vals)
                with contextlib.closing(source), contextlib.closing(prefetched(source)) as batches:
                    for batch in _after(batches, output.counts[part].documents):
                        put(part, self._counted([batch]))
            return taken

        with progress:
            if self._is_divided:
                taken = self._place_all(feed, put, cursor.get("position"))
            else:
                taken = self._streamed.select(stream_all)
        _check(spec, output, any(source.held_out for source in taken.train))
        files, shared = output.close(spec.single_document)
        stats: MixStats = {**shared, "inputs": _input_stats(spec, taken)}
        return Outcome(files, dict(stats))

    def _place_all(self, feed: Feed, put: Callable[..., None], start: Sequence[int] | None) -> MixSelection:
        if not start:
            [entry] = [each for each in self._stage.unit_files if each.path == self._val["part"]]
            for stored in read_part(self._stage, entry):
                put(stored.data[2], Counted.load(stored, self._dtype))
        with contextlib.closing(feed.results(Position(*start or ()))) as results:
            for position, counted in results:
                put("train", counted, position)
        taken = MixSelection(self._spec, self._dtype, None)
        for source, counts in zip(taken.val + taken.train, self._val["counts"], strict=True):
            vars(source).update(zip(_COUNTS, counts, strict=True))
        if self._train:
            self._train.extent.count_into(taken.train)
        return taken

    def _can_resume(self, cursor: Record) -> bool:
        """A streamed mix blends again and skips what is written, so it can continue more than a divided one."""
        tokens, written = self._spec.tokens, cursor["output"]["train"]["tokens"]
        if self._is_divided:
            return bool(cursor["tokens"] == tokens and cursor["position"])
        return cursor["tokens"] == tokens or (
            self._spec.seed is None and fits_budget(cursor["tokens"], tokens, written)
        )


def _after(batches: Iterator[IdBatch], documents: int) -> Iterator[IdBatch]:
    """Leave out the first documents, which an earlier attempt has written."""
    for batch in batches:
        if documents < len(batch.lengths):
            yield batch.split(documents)[1]
        documents = max(0, documents - len(batch.lengths))


def _put(output: TokenOutput, part: str, counted: Counted) -> None:
    tokens, documents = output.counts[part].tokens, output.counts[part].documents
    output.write(part, *counted)
    # The first boundary after each step, so that the index does not depend on the batches.
    if part == "train" and (steps := offset_index.steps_within(tokens, output.counts[part].tokens)):
        ends = tokens + np.concatenate([as_array(run.lengths) for run in counted.runs]).cumsum()
        for index in np.searchsorted(ends, steps).tolist():
            output.index.offer(offset_index.IndexEntry(int(ends[index]), documents + index + 1))


def _check(spec: MixSpec, output: TokenOutput, held_out: bool) -> None:
    for artifact in spec.inputs:
        artifact.check()
    if (train := output.counts["train"].tokens) < (spec.tokens or 1):
        causes = {"their duplicates": spec.dedup, "copies of val": held_out, "skip_tokens": spec.skip}
        less = " and ".join(cause for cause, applies in causes.items() if applies)
        raise InputError(
            f"{f'Without {less}, the' if less else 'The'} inputs give {train:,} train tokens.\n{spec.remedy}"
        )


def _input_stats(spec: MixSpec, taken: MixSelection) -> list[MixInputStats]:
    return [
        {
            "path": train.name,
            "tokens": train.tokens,
            "documents": train.documents,
            "val_tokens": val.tokens,
            "duplicates": train.duplicates + val.duplicates,
            "epochs": train.consumed / artifact.tokens("train"),
            "skipped_epochs": train.skipped / artifact.tokens("train"),
            # A single skip_tokens counts tokens taken, and one per input counts tokens read.
            "end": train.skipped + train.consumed
            if len(spec.inputs) > 1
            else train.skipped_unique + train.tokens,
            "val_held": artifact.tokens("val"),
            "held_out": train.held_out,
            "skipped_held_out": train.skipped_held_out,
        }
        for artifact, train, val in zip(spec.inputs, taken.train, taken.val, strict=True)
    ]


def _tokenizer(vocabulary: TokenizerRecord) -> tuple[TokenizerRecord, Callable[[Sequence[int]], str]]:
    """Return the completed tokenizer record and a decoder. Only the report needs them, so they may be missing."""
    with contextlib.suppress(PrepError):
        files = find_tokenizer(vocabulary.name, bos="false")
        decode = files.load().decode
        if vocabulary.eot_text is None:
            vocabulary = replace(vocabulary, eot_text=decode([vocabulary.eot]), **files.specials._asdict())
        return vocabulary, decode
    log.info("The tokenizer %s cannot be loaded, so the report shows ids.", vocabulary.name)
    return vocabulary, lambda ids: " ".join(map(str, ids))
