"""Writes a blend of finished token artifacts. A resumed job blends again, and skips what it has written."""

import contextlib
import functools
import itertools
import logging
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from prep.core.arrays import Array
from prep.core.errors import InputError, PrepError
from prep.core.progress import Progress
from prep.core.threads import prefetched
from prep.engine.executor import run_rank_share, run_remaining
from prep.engine.journal import Record
from prep.engine.layout import Layout
from prep.engine.plan import Outcome
from prep.engine.spill import sorting
from prep.engine.spill.arrays import grouped
from prep.engine.spill.scratch import StagedFile, discarding_if_damaged
from prep.engine.spill.sorting import ALL_KEYS
from prep.engine.stage import Stage
from prep.engine.stream import Stream
from prep.tokenizers.documents import Documents
from prep.tokenizers.lookup import find_tokenizer
from prep.tokens import offset_index
from prep.tokens.cut import fits_budget
from prep.tokens.layout import TokenLayout
from prep.tokens.mixing import dedup, reading, selection, shuffle
from prep.tokens.mixing.blend import BlendSource, Window, blend
from prep.tokens.mixing.reading import IdBatch, ValDocuments
from prep.tokens.mixing.seeking import BlendPoint, OrderedBlend, OrderedInput, total
from prep.tokens.mixing.selection import MixSelection, select
from prep.tokens.mixing.shuffle import Piece, RandomOrder, as_units, completed, threads_of
from prep.tokens.mixing.spec import MixSpec
from prep.tokens.output import TokenOutput, with_examples
from prep.tokens.stats import MixInputStats, MixStats, TokenizerRecord

log = logging.getLogger(__name__)


def do_share(stage: Stage, spec: MixSpec, layout: TokenLayout, ranks: Layout) -> None:
    """Do one rank's pieces of the first pass."""
    if not (pieces := Train(stage, spec, _dtype(spec, layout)).pieces()) and not ranks.rank:
        log.info("This mix has no sorting or hashing to divide, so the last rank to end writes it alone.")
    run_rank_share(stage, as_units(pieces), ranks)


def mix(stage: Stage, spec: MixSpec, layout: TokenLayout) -> Outcome:
    def can_resume(cursor: Record) -> bool:
        written = cursor["output"]["train"]["tokens"]
        return cursor["tokens"] == spec.tokens or (
            spec.seed is None and fits_budget(cursor["tokens"], spec.tokens, written)
        )

    (vocabulary, decode), stream = _tokenizer(spec.inputs[0].vocabulary), Stream(stage)
    cursor = stream.resume(can_resume) or {}
    stage.remove_stale_files()
    output, dtype = TokenOutput(stream, layout, vocabulary, cursor.get("output")), _dtype(spec, layout)
    train = Train(stage, spec, dtype)
    run_remaining(stage, as_units(train.pieces()))
    train.check_first_pass()

    def write(taken: MixSelection) -> MixSelection:
        vals, progress.done = taken.val_blends(), 0
        for part in layout.parts:
            source = train.batches(taken, progress.advance) if part == "train" else next(vals)
            with contextlib.closing(source), contextlib.closing(prefetched(source)) as batches:
                for batch in _after(batches, output.counts[part].documents):
                    _write(output, part, batch, vocabulary.eot)
                    progress.advance(batch.ids.nbytes * (part == "train"))
                    if stream.due():
                        stream.checkpoint({"tokens": spec.tokens, "output": output.state()})
        return taken

    passes = 1 if spec.seed is None or train.seekable else 2
    with (
        Progress("Mixing", passes * spec.train_tokens * dtype.itemsize) as progress,
        discarding_if_damaged(stage),
    ):
        hashes = train.hashes if spec.dedup else None
        taken = select(spec, dtype, train.val, hashes, write, stage.folder, threads_of(stage))
    _check(spec, output, any(source.held_out for source in taken.train))
    files, shared = output.close(spec.single_document)
    stats: MixStats = {**shared, "inputs": _input_stats(spec, taken)}
    return with_examples(stage, Outcome(files, dict(stats)), vocabulary, decode)


def _dtype(spec: MixSpec, layout: TokenLayout) -> np.dtype[Any]:
    return np.dtype(layout.spec.dtype(spec.inputs[0].vocabulary.size))


def _after(batches: Iterator[IdBatch], documents: int) -> Iterator[IdBatch]:
    """Leave out the first documents, which an earlier attempt has written."""
    for batch in batches:
        if documents < len(batch.lengths):
            yield batch.split(documents)[1]
        documents = max(0, documents - len(batch.lengths))


def _write(output: TokenOutput, part: str, batch: IdBatch, eot: int) -> None:
    tokens, documents, step = output.counts[part].tokens, output.counts[part].documents, offset_index.STEP
    output.write(part, [Documents(*batch, bool(batch.ids[-1] == eot))])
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
            f"{f'Without {less}, the' if less else 'The'} inputs give {train:,} train tokens.\n"
            "Lower tokens, or pass repeat=true."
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

    def pieces(self) -> list[Piece]:
        """List the first pass: a sample's runs, or else the hashes for dedup, or else a shuffle's runs."""
        if self._samples:
            return [piece for sample in self._samples for piece in sample.first_pass()]
        if self._spec.dedup:
            return [piece for each in enumerate(self._expected) for piece in self._hash_pieces(*each)]
        return self._seeking_pieces(*self.seekable) if self.seekable else []

    def check_first_pass(self) -> None:
        """Give up the pieces of a shuffle if one is empty: a copy of val there has moved all later documents."""
        files = [piece.file for piece in self.pieces()] if self.seekable else []
        if not all(file.offsets() for file in files):
            self.seekable = None
            for file in filter(StagedFile.offsets, files):
                self._stage.discard(file.name)

    def hashes(self, number: int, tokens: int) -> Iterator[Array]:
        """Hash at least the first `tokens` that the blend reads of an input."""
        if self._samples:
            yield from dedup.hash_start(self._samples[number].batches(reading.BLOCK), tokens)
            return
        for file in completed(self._stage, self._hash_pieces(number, tokens)):
            yield from dedup.read_hashes(file, reading.BLOCK)

    def batches(
        self, taken: MixSelection, on_spilled: Callable[[int], None]
    ) -> Generator[IdBatch, None, None]:
        """Yield the documents, and count them in the selection's sources."""
        for source, sample in zip(taken.train, self._samples, strict=False):
            source.read = sample.batches
        if self._spec.seed is None:
            yield from map(Window.documents, taken.train_blend())
            return
        if self.seekable:
            _count(taken.train, *self.seekable)
        pieces = self.pieces() if self.seekable else self._streamed_pieces(taken.train_blend(), on_spilled)
        runs, threads = sorting.runs_in(completed(self._stage, pieces)), threads_of(self._stage)
        for records in sorting.in_key_order(runs, ALL_KEYS, self._stage.folder, threads, sorting.RUN_BYTES):
            yield shuffle.without_keys(records, self._dtype)

    def _hash_pieces(self, number: int, tokens: int) -> list[Piece]:
        def write(part: range, file: StagedFile) -> None:
            dedup.write_hashes(file, self._splits[number].read_piece(part)[1])

        return [
            Piece(self._file("hashes", number, part.start, part.stop), functools.partial(write, part))
            for part in self._splits[number].pieces(tokens)
        ]

    def _streamed_pieces(
        self, windows: Iterator[Window], on_spilled: Callable[[int], None]
    ) -> Iterator[Piece]:
        def size_of(window: Window) -> int:
            return sum(
                batch.ids.nbytes + sorting.ROW_BYTES * len(batch.lengths) for *_, batch in window.parts
            )

        def write(group: list[Window], first: int, file: StagedFile) -> None:
            self._write_runs(
                (group.pop(0) for _ in range(len(group))), first, file
            )  # frees each once it is copied

        first = 0
        for group in grouped(windows, size_of, sorting.RUN_BYTES):
            stop = first + sum(len(window.order) for window in group)
            on_spilled(sum(window.tokens for window in group) * self._dtype.itemsize)
            yield Piece(self._file("documents", first, stop), functools.partial(write, group, first))
            first = stop

    def _seeking_pieces(self, ordered: OrderedBlend, end: BlendPoint) -> list[Piece]:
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

        def write(start: int, stop: int, file: StagedFile) -> None:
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
                self._write_runs(without_val(sources), place, file)
            except _CopyOfVal:
                given_up.set()
                file.write([])

        pieces = [
            Piece(self._file("tokens", start, stop), functools.partial(write, start, stop))
            for start, stop in itertools.pairwise([*range(first, last, reading.PIECE), last])
        ]
        if any(piece.file.finished() and not piece.file.offsets() for piece in pieces):
            given_up.set()
        return pieces

    def _write_runs(self, windows: Iterator[Window], place: int, file: StagedFile) -> None:
        assert self._spec.seed is not None
        records = shuffle.with_keys(map(Window.documents, windows), self._spec.seed, place)
        file.write(sorting.encode_runs(records, ALL_KEYS))

    def _file(self, *parts: object) -> StagedFile:
        return StagedFile.named(self._stage, self._spec.tokens, *parts)


def _seekable(spec: MixSpec, splits: list[reading.InputSplit]) -> tuple[OrderedBlend, BlendPoint] | None:
    lone = any(artifact.stats["lone_document"] for artifact in spec.inputs)
    # What is skipped is not read, and a copy of val there would move the start.
    unchecked = len(spec.skip) == 1 and any(artifact.tokens("val") for artifact in spec.inputs)
    if spec.seed is None or spec.sample_seed is not None or spec.dedup or lone or unchecked:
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


def _count(sources: list[BlendSource], ordered: OrderedBlend, end: BlendPoint) -> None:
    for source, each, first, last in zip(sources, ordered.inputs, ordered.start, end, strict=True):
        source.documents = last.documents - first.documents
        source.tokens = source.consumed = last.tokens - first.tokens
        source.skipped = source.skipped_unique = each.skipped.tokens + first.tokens
