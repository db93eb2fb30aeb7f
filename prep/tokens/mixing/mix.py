"""The phases of a mix, and the writing of its documents. A resumed job blends again, and skips what it has written."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from prep.core.arrays import Array
from prep.core.errors import InputError, PrepError
from prep.core.progress import Progress
from prep.core.threads import prefetched
from prep.engine import sorting
from prep.engine.journal import Record
from prep.engine.parts import StoredBatch
from prep.engine.phases import Feed, Fold, OrderedUnit, Outcome, Position
from prep.engine.schedule import one_per_thread
from prep.engine.sorting import Records
from prep.engine.stage import Stage
from prep.tokenizers.documents import Documents
from prep.tokenizers.lookup import find_tokenizer
from prep.tokens import offset_index
from prep.tokens.cut import SplitCounts, fits_budget
from prep.tokens.layout import TokenLayout
from prep.tokens.mixing import shuffle
from prep.tokens.mixing.reading import IdBatch
from prep.tokens.mixing.selection import MixSelection, select
from prep.tokens.mixing.shuffle import threads_of
from prep.tokens.mixing.spec import MixSpec
from prep.tokens.mixing.train import Train, count_taken
from prep.tokens.output import TokenOutput
from prep.tokens.stats import MixInputStats, MixStats, TokenizerRecord

log = logging.getLogger(__name__)


class Mix:
    def __init__(self, stage: Stage, spec: MixSpec, layout: TokenLayout) -> None:
        self._stage, self._spec, self._layout = stage, spec, layout
        self._dtype = np.dtype(layout.spec.dtype(spec.inputs[0].vocabulary.size))
        self.train = Train(stage, spec, self._dtype)

    @functools.cached_property
    def tokenizer(self) -> tuple[TokenizerRecord, Callable[[Sequence[int]], str]]:
        return _tokenizer(self._spec.inputs[0].vocabulary)

    def second_pass(self) -> Fold[list[Records], list[IdBatch]]:
        """Return the phase that writes. Its units sort a shuffle; other orders come from one blend, in the consumer."""
        merge = self.train.merge_first_pass()

        def units(start: Position) -> Iterator[OrderedUnit[list[Records]]]:
            for number, sections in enumerate(merge.groups[start.group :], start.group) if merge else ():
                assert merge
                size = sum(merge.costs[section] for section in sections)
                unit = OrderedUnit(Position(number), size, functools.partial(merge.sorts, sections))
                yield unit.after(start.batch) if number == start.group else unit

        return Fold(
            f"tokens={self._spec.tokens}",
            units,
            lambda sorted_records: [shuffle.without_keys(each, self._dtype) for each in sorted_records],
            lambda feed: [self._write(feed, merge is not None)],
            lambda batches: (
                None,
                dict(zip(IdBatch._fields, map(iter, zip(*batches, strict=True)), strict=True)),
            ),
            lambda stored: [_loaded(stored, self._dtype)],
            sum(merge.costs) if merge else 0,
            shares_writing=bool(merge and self._layout.limit),
            schedule=one_per_thread(sorting.MAX_THREADS),
        )

    def _write(self, feed: Feed, from_feed: bool) -> Outcome:
        spec, train, stream = self._spec, self.train, feed.stream(self._stage)
        cursor = stream.resume(self._can_resume) or {}
        vocabulary, position = self.tokenizer[0], Position(*cursor.get("position", ()))
        output = TokenOutput(stream, self._layout, vocabulary, cursor.get("output"))

        def checkpoint_if_due() -> None:
            if stream.due():
                stream.checkpoint({"tokens": spec.tokens, "output": output.state(), "position": position})
                feed.passed(position)

        def put(part: str, batch: IdBatch) -> None:
            ended = not spec.single_document or bool(batch.ids[-1] == vocabulary.eot)
            _put(output, part, Documents(*batch, ended, no_stray_eots=True))
            progress.advance(len(batch.ids) * self._dtype.itemsize * (part == "train"))

        def write(taken: MixSelection) -> MixSelection:
            nonlocal position
            vals, progress.done = taken.val_blends(), 0
            for part in self._layout.parts[: -1 if from_feed else None]:
                source = train.batches(taken, progress.advance) if part == "train" else next(vals)
                with contextlib.closing(source), contextlib.closing(prefetched(source)) as batches:
                    for batch in _after(batches, output.counts[part].documents):
                        put(part, batch)
                        checkpoint_if_due()
            if from_feed and train.seekable:
                count_taken(taken.train, *train.seekable)
                with contextlib.closing(feed.results(position)) as results:
                    for position, sorted_batches in results:  # noqa: B007
                        while sorted_batches:
                            put("train", sorted_batches.pop(0))
                        checkpoint_if_due()
            return taken

        if not from_feed:
            train.discard_first_pass()
        passes = 1 if spec.seed is None or from_feed else 2
        with Progress("Mixing", passes * spec.train_tokens * self._dtype.itemsize) as progress:
            hashes, threads = train.hashes if spec.dedup else None, threads_of(self._stage)
            taken = select(spec, self._dtype, train.val, hashes, write, self._stage.folder, threads)
        _check(spec, output, any(source.held_out for source in taken.train))
        files, shared = output.close(spec.single_document)
        stats: MixStats = {**shared, "inputs": _input_stats(spec, taken)}
        return Outcome(files, dict(stats))

    def _can_resume(self, cursor: Record) -> bool:
        tokens, written = self._spec.tokens, cursor["output"]["train"]["tokens"]
        return cursor["tokens"] == tokens or (
            self._spec.seed is None and fits_budget(cursor["tokens"], tokens, written)
        )


def _loaded(stored: StoredBatch, dtype: np.dtype[Any]) -> IdBatch:
    # The ids stay in their part, for whichever thread or rank writes them.
    return IdBatch(cast(Array, stored.array("ids", dtype)), stored.array("lengths", np.int64).read())


def _after(batches: Iterator[IdBatch], documents: int) -> Iterator[IdBatch]:
    """Leave out the first documents, which an earlier attempt has written."""
    for batch in batches:
        if documents < len(batch.lengths):
            yield batch.split(documents)[1]
        documents = max(0, documents - len(batch.lengths))


def _put(output: TokenOutput, part: str, batch: Documents) -> None:
    tokens, documents, step = output.counts[part].tokens, output.counts[part].documents, offset_index.STEP
    output.write(part, [batch], SplitCounts.of(batch.lengths))
    if part == "train":
        # The first boundary after each step, so that the index does not depend on the batches.
        ends = tokens + batch.lengths.cumsum()
        for index in [
            *np.searchsorted(ends, range(tokens - tokens % step + step, ends[-1], step)),
            len(ends) - 1,
        ]:
            output.index.offer(offset_index.IndexEntry(int(ends[index]), documents + int(index) + 1))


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
