"""Tokenizes a source into a stage: threads read and encode, and this one numbers, cuts and writes."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from typing import Any

import numpy as np

from prep.core.errors import InputError
from prep.core.journal import Record
from prep.core.plan import Outcome
from prep.core.progress import Progress
from prep.core.stage import Stage
from prep.core.stream import Stream
from prep.core.units import show_count
from prep.text.batch import LongText
from prep.text.corpus import Corpus, Position, Rows, read_units
from prep.tokens.block import Block, encode_long_row, encode_rows
from prep.tokens.cut import SPLITS, Budget, Cut, Tally, cut_lone_document
from prep.tokens.documents import Documents
from prep.tokens.encoder import Encoder
from prep.tokens.reading import Reading
from prep.tokens.sample import SplitFiles, commonest_tokens, first_documents
from prep.tokens.shortfall import check_budget
from prep.tokens.writer import SplitWriter

log = logging.getLogger(__name__)


class Tokenization:
    def __init__(
        self, stage: Stage, corpus: Corpus, encoder: Encoder, budget: Budget, skip_bad: bool
    ) -> None:
        self._stage, self._corpus, self._encoder, self._skip_bad = stage, corpus, encoder, skip_bad
        self._stream = Stream(stage)
        self._position, self._cut, self._reading = Position(), Cut(budget), Reading()
        self._lone = False
        if cursor := self._stream.resume(self._usable):
            self._position, self._reading = Position(*cursor["position"]), Reading(**cursor["reading"])
            self._cut = Cut(budget, cursor["rows"], Tally(**cursor["val"]), Tally(**cursor["train"]))
            log.info(
                "Resuming at row %s, with %s tokens.",
                f"{self._cut.rows:,}",
                show_count(self._cut.train.tokens),
            )
        self._writers = {split: SplitWriter(self._stream, split, encoder.dtype.itemsize) for split in SPLITS}
        total, unit = (budget.tokens, "tokens") if budget.tokens else (corpus.size, "bytes")
        self._progress = Progress("Tokenizing", total, unit, self._done())

    def run(self, allow_short: bool) -> Outcome:
        workers = self._stage.job.workers
        with (
            self._progress,
            closing(
                read_units(self._corpus.units(self._position), self._encode_ahead, workers, lambda: None)
            ) as chunks,
        ):
            self._consume((position, self._encode_in_turn(rows)) for position, rows in chunks)
        self._checkpoint()
        cut = self._cut
        check_budget(cut.budget, cut.train.tokens, cut.val.tokens, cut.rows, self._lone, allow_short)
        for writer in self._writers.values():
            writer.close()
        return Outcome(self._stream.closed, self._stats())

    def _encode_ahead(self, rows: Rows) -> Block | Rows:
        """In a worker. Once train is full, which rows are needed depends on their numbers, not yet known."""
        if self._cut.train_full or isinstance(rows[0][1], LongText):
            return rows
        return encode_rows(self._encoder, rows)

    def _encode_in_turn(self, rows: Block | Rows) -> Block:
        if isinstance(rows, Block):
            return rows
        file, text = rows[0]
        cut = self._cut
        if not isinstance(text, LongText):
            return encode_rows(self._encoder, rows, cut.val_candidates)
        wanted = not cut.train_full or len(cut.val_candidates(1)) > 0
        # Until its tokens are known, a token is taken to be four bytes.
        scale = 4 if cut.budget.tokens else 1
        return encode_long_row(
            self._encoder,
            file,
            text,
            self._stage.folder,
            wanted,
            lambda size: self._progress.advance(size // scale),
        )

    def _consume(self, blocks: Iterator[tuple[Position, Block]]) -> None:
        if self._cut.full:
            return
        if self._cut.rows == 0:
            blocks = self._after_lone_check(blocks)
        for position, block in blocks:
            val, train, read = self._cut.choose(block.documents.lengths)
            self._count(block, read)
            for split, tally, rows in ("val", self._cut.val, val), ("train", self._cut.train, train):
                documents = block.documents.take(rows)
                self._writers[split].write(documents)
                tally.add(documents.lengths, int(block.sizes[rows].sum()))
            self._position, self._progress.done = position, self._done()
            if self._cut.full:
                return
            if self._stream.due():
                self._checkpoint()

    def _count(self, block: Block, read: int) -> None:
        try:
            self._reading.add(block, read, self._corpus.files, self._skip_bad)
        except InputError:
            self._checkpoint()
            raise
        self._cut.rows += read

    def _after_lone_check(self, blocks: Iterator[tuple[Position, Block]]) -> Iterator[tuple[Position, Block]]:
        """Holds the start back until a second document shows. If none does, cuts the one by tokens."""
        held, seen = [], 0
        for position, block in blocks:
            held.append((position, block))
            seen += int(np.count_nonzero(block.sizes))
            if seen > 1 or (not self._skip_bad and any(span.faults for span in block.spans)):
                return itertools.chain(_drained(held), blocks)
        if seen == 0:
            return iter(held)
        self._lone = True
        for _, block in held:
            self._count(block, len(block.sizes))
        [block] = [block for _, block in held if block.sizes.any()]
        whole = block.documents.ids
        for split, span in cut_lone_document(len(whole), self._cut.budget).items():
            if ids := len(whole[span]):
                documents = Documents(whole[span], np.array([ids], np.int64))
                self._writers[split].write(documents)
                getattr(self._cut, split).add(documents.lengths, int(block.sizes.sum()) * ids // len(whole))
        return iter(())

    def _done(self) -> int:
        return self._cut.train.tokens if self._cut.budget.tokens else self._reading.source_bytes

    def _checkpoint(self) -> None:
        cut = self._cut
        # Before a second document, a resumed run could not tell that there is one.
        if self._lone or cut.val.documents + cut.train.documents < 2:
            return
        self._stream.checkpoint(
            {
                "position": self._position,
                "inputs": self._inputs_through(self._position.group),
                "engine": self._encoder.engine,
                "tokens": cut.budget.tokens,
                "rows": cut.rows,
                "val": asdict(cut.val),
                "train": asdict(cut.train),
                "reading": asdict(self._reading),
            }
        )

    def _usable(self, cursor: Record) -> bool:
        """Work serves another budget up to the point where either would have begun to drop rows."""
        budgets = {cursor["tokens"], self._cut.budget.tokens}
        return (
            cursor["inputs"] == self._inputs_through(cursor["position"][0])
            and (len(budgets) == 1 or all(cursor["train"]["tokens"] < b for b in budgets if b))
            and (self._skip_bad or not cursor["reading"]["bad"])
            # Whoever asks for the reference does not want the fast path's work.
            and cursor["engine"] in (self._encoder.engine, self._encoder.tokenizer.library)
        )

    def _inputs_through(self, group: int) -> list[str | None]:
        tokenizers = [entry.version for entry in self._stage.target.inputs[-1:]]
        return [*self._corpus.digests[group : group + 1], *tokenizers]

    def _stats(self) -> dict[str, Any]:
        cut, reading, encoder = self._cut, self._reading, self._encoder
        files = {s: SplitFiles(self._stream.closed, s, encoder.dtype, self._stage.path_of) for s in SPLITS}
        written = 1 if self._lone else cut.val.documents + cut.train.documents
        return {
            "train": asdict(cut.train),
            "val": asdict(cut.val),
            "bytes_per_token": (cut.train.text_bytes + cut.val.text_bytes)
            / (cut.train.tokens + cut.val.tokens),
            "rows": {
                "read": cut.rows,
                "empty": reading.empty,
                "bad": reading.bad,
                "dropped": cut.rows - written - reading.empty - reading.bad,
            },
            "bad_rows": reading.bad_rows,
            "lone_document": self._lone,
            "engine": encoder.engine,
            "dtype": encoder.dtype.name,
            "vocabulary": encoder.tokenizer.size,
            "eot": encoder.eot,
            "commonest": commonest_tokens(files["train"], encoder.tokenizer),
            "first_documents": {s: first_documents(files[s], encoder.tokenizer, encoder.eot) for s in SPLITS},
        }


def _drained(held: list[tuple[Position, Block]]) -> Iterator[tuple[Position, Block]]:
    """Lets go of each block as it is passed on, and with it any temporary file."""
    held.reverse()
    while held:
        yield held.pop()
