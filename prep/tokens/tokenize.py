"""The ordered step of tokenize, which assigns rows to the splits. Other threads read, encode, write and hash."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any, cast

import numpy as np

from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.core.progress import Progress
from prep.core.quantities import show_count
from prep.engine.phases import Feed, Fold, Outcome, Position
from prep.engine.stage import Stage
from prep.text.batch import LongText
from prep.text.corpus import Corpus, Rows, read_units
from prep.text.dataset import naming_keys
from prep.text.readers.detect import SourceChoice
from prep.text.report import RowCounts, SourceStats
from prep.tokenizers.documents import Documents
from prep.tokens.cut import Cut, SplitCounts, cut_single_document
from prep.tokens.encoding.rows import EncodedRows, TokenizeSpec, encode_batch, encode_long_row, encode_rows
from prep.tokens.encoding.stored import RowStore, StoredRows, share_val
from prep.tokens.held_out import SeenTexts
from prep.tokens.offset_index import IndexEntry
from prep.tokens.output import TokenOutput
from prep.tokens.stats import RowStats, TokenizeStats, TokenStats
from prep.tokens.warnings import check_train

log = logging.getLogger(__name__)

Blocks = Iterator[tuple[Position, EncodedRows]]
SourceRecord = Callable[[SourceChoice | None], SourceStats]


def encoding_phase(
    stage: Stage, spec: TokenizeSpec, key: str, source: SourceRecord, val_source: SourceRecord | None
) -> Fold[Rows, Any]:
    """Return the phase that encodes batches of rows anywhere, and assigns them to the splits in order."""
    store = RowStore(stage, spec)
    return Fold(
        key,
        spec.corpus.units,
        functools.partial(encode_batch, spec, stage.folder),
        lambda feed: [Tokenization(stage, spec, feed).run(source, val_source)],
        store.store,
        store.load,
        spec.corpus.size,
        shares_writing=spec.layout.limit is not None,
        budget=spec.budget.to_read(),
        measure=lambda block: (block.tokens, block.source_bytes),
        version=lambda position: spec.inputs_through(position.group),
        schedule=read_units,
    )


class Tokenization:
    def __init__(self, stage: Stage, spec: TokenizeSpec, feed: Feed) -> None:
        self._stage, self._spec, self._feed, self._stream = stage, spec, feed, feed.stream(stage)
        cursor = self._stream.resume(spec.can_resume) or {}
        self._position = Position(*cursor.get("position", ()))
        self._row_counts = RowCounts(**cursor.get("reading", {}))
        self._output = TokenOutput(self._stream, spec.layout, spec.vocabulary, cursor.get("output"))
        self._cut = cut = Cut(spec.budget, None, **cursor.get("cut", {}) | self._output.counts)
        cut.texts = SeenTexts(self._stream, cut.val_open) if spec.holds_out else None
        self._val_counts = RowCounts(**cursor.get("val_reading", {}))
        self._val_position: Sequence[int] | None = cursor.get("val_position", ())
        """How far `val_dataset` has been written. None once all of it is."""
        self._first_blocks: list[tuple[Position, EncodedRows]] | None = None if self._cut.rows else []
        """Held back until a second document appears, since a single one is cut differently."""
        self._first_documents, self._single_document = 0, False
        self._progress: Progress | None = None
        if cursor:
            log.info(
                "Resuming at row %s, with %s tokens.",
                f"{self._cut.rows:,}",
                show_count(self._cut.train.tokens),
            )
        if spec.val_corpus and self._val_position is not None:
            with naming_keys("val_dataset"):
                self._write_val_dataset(spec.val_corpus, Position(*self._val_position))

    def run(self, source: SourceRecord, val_source: SourceRecord | None) -> Outcome:
        """Place the rest of the source, and close the files."""
        spec, cut, needed = self._spec, self._cut, self._spec.budget.to_read()
        total, unit = (needed, "tokens") if needed else (spec.corpus.size, "bytes")
        self._progress = progress = Progress("Tokenizing", total, unit, self._done())
        batches = self._feed.results(self._position, self._demand, self._encode_in_worker)

        def blocks() -> Blocks:
            for position, rows in batches:
                if not isinstance(rows, StoredRows):
                    yield position, self._encode_in_order(rows, progress)
                elif not self._place_by_counts(position, rows):
                    yield position, rows.read()

        with progress, closing(batches):
            self._consume(blocks())
            self._place_first_blocks()
        self._checkpoint()
        _check_budget(cut, spec.allow_short)
        files, shared = self._output.close(self._single_document)
        stats = self._stats(shared, source(spec.corpus.choice_through(self._row_counts.file)))
        if spec.val_corpus and val_source:
            counts = self._val_counts
            stats["val_dataset"] = {
                "rows": _row_stats(counts, cut.val.documents + _unwritten(counts), cut.val.documents),
                **counts.listed(),
                "source": val_source(spec.val_corpus.choice_through(counts.file)),
            }
        return Outcome(files, dict(stats))

    def _write_val_dataset(self, corpus: Corpus, start: Position) -> None:
        """Write all its documents to val. That comes first, so that train can leave their texts out."""
        counts, texts = self._val_counts, self._cut.texts
        assert texts
        batches = read_units(
            corpus.units(start), self._encode_in_worker, self._stage.job.workers, lambda: None
        )
        with Progress("Tokenizing val", corpus.size, "bytes") as progress, closing(batches):
            for position, rows in batches:
                block = self._encode_in_order(rows, progress)
                counts.add(block.spans, block.sizes, len(block.sizes), corpus.files, self._spec.skip_bad)
                self._write("val", block, written := np.flatnonzero(block.documents.lengths))
                texts.add(block.hashes, written, val_open=False)
                self._val_position, progress.done = position, counts.source_bytes
                if self._stream.due():
                    self._checkpoint()
        if not self._cut.val.documents:
            raise InputError("Val would be empty: no row of val_dataset holds any text.")
        self._val_position = None

    def _demand(self) -> int | None:
        return self._cut.bytes_needed(self._row_counts.source_bytes)

    def _encode_in_worker(self, rows: Rows) -> EncodedRows | Rows:
        """Encode rows ahead of their turn. Once train is full only val's rows are needed, so that waits."""
        if self._cut.train_full or isinstance(rows[0][1], LongText):
            return rows
        return encode_batch(self._spec, self._stage.folder, rows)

    def _encode_in_order(self, rows: EncodedRows | Rows, progress: Progress) -> EncodedRows:
        if isinstance(rows, EncodedRows):
            return rows
        (file, text), cut, encoder = rows[0], self._cut, self._spec.encoder
        if not isinstance(text, LongText):
            return encode_rows(self._spec, rows, self._stage.folder, cut.val_candidates)

        def on_read(size: int) -> None:
            progress.advance(size // 4 if cut.budget.tokens else size)  # a guess, until it is encoded

        wanted = not cut.train_full or len(cut.val_candidates(1)) > 0
        return encode_long_row(encoder, file, text, self._stage.folder, wanted, on_read)

    def _consume(self, blocks: Blocks) -> None:
        try:
            while not self._cut.full and (item := next(blocks, None)):
                if self._first_blocks is None:
                    self._place(*item)
                else:
                    self._hold_back(self._first_blocks, *item)
        except InputError:  # raised between blocks, where the files and the cursor agree
            self._checkpoint()
            raise

    def _place(self, position: Position, block: EncodedRows) -> None:
        choice = self._cut.choose(block.documents.lengths, block.hashes)
        self._count(block, choice.read)
        self._write("val", block, choice.val)
        self._write("train", block, choice.train)
        self._cut.advance(choice, block.hashes)
        self._move_to(position)

    def _place_by_counts(self, position: Position, block: StoredRows) -> bool:
        """Give a whole block to train without a look at its rows, if its counts allow that."""
        cut, counts, rows = self._cut, block.counts, self._row_counts
        if cut.val_open or self._first_blocks is not None:
            return False
        val, room = self._shared_val, (cut.budget.tokens or math.inf) - cut.train.tokens
        if not counts or counts.val != val or counts.train.tokens >= room:
            return False
        rows.add(block.spans, np.empty(0), block.rows, self._spec.corpus.files, self._spec.skip_bad)
        rows.empty += counts.empty
        rows.filtered += counts.filtered
        self._output.write("train", [block.train()], counts.train)
        self._output.stray_eots += counts.stray_eots
        cut.rows += block.rows
        cut.copies += counts.copies
        self._move_to(position)
        return True

    @functools.cached_property
    def _shared_val(self) -> str:
        return share_val(self._stage, *self._cut.texts.of_val()) if self._cut.texts else ""

    def _move_to(self, position: Position) -> None:
        self._position = position
        if self._progress:
            self._progress.done = self._done()
        if not self._cut.full:
            self._output.index.offer(self._index_entry())
            if self._stream.due():
                self._checkpoint()

    def _count(self, block: EncodedRows, read: int) -> None:
        self._row_counts.add(block.spans, block.sizes, read, self._spec.corpus.files, self._spec.skip_bad)

    def _write(self, split: str, block: EncodedRows, rows: Array) -> None:
        counts = SplitCounts.of(block.documents.lengths[rows], int(block.sizes[rows].sum()))
        self._output.write(split, block.documents.take(rows), counts)

    def _hold_back(
        self, held: list[tuple[Position, EncodedRows]], position: Position, block: EncodedRows
    ) -> None:
        held.append((position, block))
        self._first_documents += int(np.count_nonzero(block.sizes > 0))
        bad = not self._spec.skip_bad and any(span.faults for span in block.spans)
        if self._first_documents > 1 or bad:
            self._first_blocks = None
            for item in _drained(held):
                if not self._cut.full:
                    self._place(*item)

    def _place_first_blocks(self) -> None:
        """Place the blocks that are still held back at the end of the source. A single document is cut by tokens."""
        held, self._first_blocks = self._first_blocks or [], None
        texts = self._cut.texts
        in_val = texts and any(texts.in_val(block.hashes).any() for _, block in held)
        if in_val or not (held and self._first_documents):
            self._consume(iter(held))
            return
        self._single_document = True
        for _, block in held:
            self._count(block, len(block.sizes))
            self._cut.rows += len(block.sizes)
        [block] = [block for _, block in held if block.tokens]
        for split, span in cut_single_document(block.tokens, self._cut.budget).items():
            if size := span.stop - span.start:
                part = Documents(
                    block.documents.ids[span], np.array([size], np.int64), span.stop == block.tokens
                )
                counts = SplitCounts.of(part.lengths, int(block.sizes.max()) * size // block.tokens)
                self._output.write(split, [part], counts)

    def _done(self) -> int:
        budget = self._cut.budget
        total, left = budget.to_read(), budget.to_read(self._cut.train.tokens, self._cut.val.tokens)
        return self._row_counts.source_bytes if total is None or left is None else total - left

    def _checkpoint(self) -> None:
        cut = self._cut
        # A run resumed before the second document could not tell whether the source has only one.
        if cut.rows - _unwritten(self._row_counts) < 2 and (cut.rows or not cut.val.documents):
            return
        self._stream.checkpoint(
            {
                "position": self._position,
                "inputs": self._spec.inputs_through(self._position.group),
                "engine": self._spec.encoder.engine,
                "tokens": cut.budget.tokens,
                "cut": {"rows": cut.rows, "copies": cut.copies, "passed_over": cut.passed_over},
                "output": self._output.state(),
                "reading": asdict(self._row_counts),
                "val_reading": asdict(self._val_counts),
                "val_position": self._val_position,
            }
        )
        self._feed.passed(self._position)

    def _index_entry(self) -> IndexEntry:
        cut, counts = self._cut, self._row_counts
        place = self._spec.corpus.row_position(self._position, counts.file, counts.file_rows)
        return IndexEntry(cut.train.tokens, cut.train.documents, cut.val.documents, cut.rows, *place)

    def _stats(self, shared: TokenStats, source: SourceStats) -> TokenizeStats:
        cut, counts = self._cut, self._row_counts
        written = cut.train.documents + (
            0 if self._single_document or self._spec.val_corpus else cut.val.documents
        )
        text_bytes, tokens = cut.train.text_bytes + cut.val.text_bytes, cut.train.tokens + cut.val.tokens
        return cast(
            TokenizeStats,
            {
                **shared,
                "bytes_per_token": text_bytes / tokens,
                "rows": _row_stats(counts, cut.rows, written),
                "copies": {"of_val": cut.copies, "passed_over": cut.passed_over},
                **counts.listed(),
                "engine": self._spec.encoder.engine,
                "engine_reason": self._spec.encoder.reason,
                "source": source,
            },
        )


def _unwritten(counts: RowCounts) -> int:
    return sum(counts.unwritten().values())


def _row_stats(counts: RowCounts, read: int, written: int) -> RowStats:
    return {
        "read": read,
        "empty": counts.empty,
        "filtered": counts.filtered,
        "bad": counts.bad,
        "dropped": read - written - _unwritten(counts),
    }


def _drained(held: list[tuple[Position, EncodedRows]]) -> Blocks:
    """Yield the blocks and release each one, which also closes its temporary file."""
    held.reverse()
    while held:
        yield held.pop()


def _check_budget(cut: Cut, allow_short: bool) -> None:
    if cut.train.tokens:
        check_train(cut.budget.tokens, cut.train.tokens, allow_short)
    elif cut.val.tokens and cut.budget.val_tokens:
        raise InputError(
            f"Train would be empty: every document of the source went to val ({cut.val.tokens:,} tokens)"
            f"{', or is a copy of one that did' * bool(cut.copies)}.\nRaise val_every, or lower val_tokens."
        )
    elif cut.copies:
        raise InputError("Train would be empty: every document of the source is in val_dataset.")
    else:
        raise InputError(f"Train would be empty: none of the source's {cut.rows:,} rows holds any text.")
