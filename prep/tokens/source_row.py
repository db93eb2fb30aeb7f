"""Finds the source row of a train document, by repeating tokenize's cut from the nearest index entry.

Rows need not be encoded for this: the cut's outcome follows from which rows have text and how many went to val.
Only where copies changed the cut are the rows encoded, and compared with train.
"""

import tempfile
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from prep.core.arrays import Array, bounds_of
from prep.core.errors import InputError
from prep.text.batch import Batch, DocumentId, LongText
from prep.text.corpus import Corpus, RowPosition
from prep.tokenizers.documents import FileIds, as_array
from prep.tokenizers.encoder import Encoder, text_sizes
from prep.tokens.artifact import TokenArtifact
from prep.tokens.offset_index import IndexEntry, read_index
from prep.tokens.stats import tokenize_stats
from prep.tokens.train_documents import Location

_PREFETCH_BYTES = 32 << 20
_COMPARED_TOKENS = 1 << 24


class SourceRow(NamedTuple):
    id: DocumentId
    text: str | None
    """None for a text that is too long to load."""


@dataclass
class RowSearch:
    """A search for the document at one offset of an artifact that `tokenize` made."""

    artifact: TokenArtifact
    offset: int

    def __post_init__(self) -> None:
        self._stats = stats = tokenize_stats(self.artifact.manifest)
        self._val_every: int = self.artifact.manifest.settings["val_every"]
        self._val_documents = (
            0 if stats["lone_document"] or "val_dataset" in stats else stats["val"]["documents"]
        )
        self.has_copies = any(stats.get("copies", {}).values())
        self._index = read_index(stats)
        self.start = [entry for entry in self._index if entry.tokens <= self.offset][-1]

    def files(self, count: int) -> range:
        """Return the indices of the files, of `count` in all, that can hold the document."""
        return range(
            self.start.file, next((e.file + 1 for e in self._index if e.tokens > self.offset), count)
        )

    def without_reading(self, number: int, file_count: int) -> DocumentId | None:
        """Compute a document's id from the manifest, if only one file can hold it and every row had text."""
        if len(self.files(file_count)) > 1 or (row := self._row_in_source(number)) is None:
            return None
        return DocumentId(self.start.file, row - self.start.rows + self.start.file_rows)

    def _row_in_source(self, number: int) -> int | None:
        """Compute a train document's row, counted through all files. This works only if every row had text."""
        rows = self._stats["rows"]
        if rows["empty"] or rows["filtered"] or rows["bad"] or self.has_copies:
            return None
        between = self._val_every - 1  # the train rows that follow each val row
        return number + (min(number // between + 1, self._val_documents) if between else self._val_documents)

    def by_number(self, corpus: Corpus, stop: int, number: int, workers: int) -> SourceRow | None:
        """Find the train document of this number in the files before `stop`, or return None if they end first."""
        start = self.start
        if len(self._index) == 1 and (row := self._row_in_source(number)):
            position, skipped = corpus.skip_rows(row, stop)
            val = min(-(-skipped // self._val_every), self._val_documents)
            start = IndexEntry(0, skipped - val, val, skipped, *position)
        left = number - start.documents
        with closing(self._train_rows(corpus, start, stop, workers)) as batches:
            for batch, rows in batches:
                if left < len(rows):
                    return _source_row(batch, int(rows[left]))
                left -= len(rows)
        return None

    def by_encoding(
        self, corpus: Corpus, stop: int, encoder: Encoder, workers: int
    ) -> tuple[SourceRow, Location] | None:
        """Find the document by encoding the rows before it, where the cut or the EOTs do not tell."""
        tokens, number = self.start.tokens, self.start.documents
        with closing(self._train_rows(corpus, self.start, stop, workers)) as batches:
            for batch, rows in batches:
                lengths, heads = _encoded(encoder, batch, rows)
                if self.has_copies:
                    written = self._written(lengths, heads, tokens)
                    rows, lengths = rows[written], lengths[written]
                bounds = tokens + bounds_of(lengths)
                if (index := int(np.searchsorted(bounds, self.offset, "right")) - 1) < len(rows):
                    location = Location(number + index, int(bounds[index]), int(bounds[index + 1]))
                    return _source_row(batch, int(rows[index])), location
                tokens, number = int(bounds[-1]), number + len(rows)
        return None

    def _written(self, lengths: Array, heads: Sequence[Array], start: int) -> list[int]:
        """Return which of these encoded rows train holds, one after the other from `start`."""
        files, total, written = self.artifact.files("train"), self.artifact.tokens("train"), []
        stop = min(total, start + sum(map(len, heads)))
        train, at = self.artifact.read(files, start, stop), 0
        for row, head in enumerate(heads):
            if np.array_equal(train[at : at + len(head)], head):
                written.append(row)
                at += int(lengths[row])
        return written

    def _train_rows(
        self, corpus: Corpus, start: IndexEntry, stop: int, workers: int
    ) -> Generator[tuple[Batch | LongText, Array], None, None]:
        """Yield each batch with the indices of its train documents, or with copies, of all that may be."""
        rows, val_left = (
            start.rows,
            0 if self.has_copies else max(0, self._val_documents - start.val_documents),
        )
        position = RowPosition(start.file, start.file_rows, start.unit, start.batch)
        with closing(corpus.read(workers, position, stop, _PREFETCH_BYTES)) as batches:
            for batch in batches:
                has_text = self._has_text(batch)
                written = np.flatnonzero(has_text)
                val = written[(rows + written) % self._val_every == 0][:val_left]
                rows, val_left = rows + len(has_text), val_left - len(val)
                if len(val) < len(written):
                    yield batch, np.setdiff1d(written, val, assume_unique=True)

    def _has_text(self, batch: Batch | LongText) -> Sequence[bool] | Array:
        if isinstance(batch, Batch):
            return text_sizes(batch.texts) > 0
        try:  # a long text is known to be valid unless the job skipped bad rows
            return [not self._stats["rows"]["bad"] or sum(map(len, batch.blocks())) > 0]
        except InputError:
            return [False]


def _source_row(batch: Batch | LongText, index: int) -> SourceRow:
    if isinstance(batch, Batch):
        return SourceRow(batch.ids()[index], batch.texts[index].as_py())
    assert batch.file is not None
    return SourceRow(DocumentId(batch.file, 0), None)


def _encoded(encoder: Encoder, batch: Batch | LongText, rows: Array) -> tuple[Array, list[Array]]:
    """Return the lengths of some rows and their ids, of a long text only the first."""
    if isinstance(batch, Batch):
        documents = encoder.encode(batch.texts.take(rows))
        return documents.lengths, np.split(as_array(documents.ids), documents.lengths.cumsum()[:-1])
    with tempfile.TemporaryDirectory() as scratch:
        documents = encoder.encode_long(batch.blocks(), Path(scratch))
        assert isinstance(documents.ids, FileIds)
        with documents.ids.file:
            return documents.lengths, [documents.ids[:_COMPARED_TOKENS].read()]
