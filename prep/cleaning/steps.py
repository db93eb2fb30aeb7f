"""Steps: each takes the documents of a batch, and says which to remove and why. It may edit them or add columns.

Filters and the search for benchmark items are Steps. Duplicates are not, since one batch cannot decide them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from prep.cleaning.counting.tokens import TaggedTexts
from prep.cleaning.languages import ENGLISH
from prep.cleaning.words import word_hashes
from prep.core.arrays import Array, Ragged, text_bytes
from prep.text.arrow import as_arrow, take_rows, with_texts
from prep.text.batch import Batch

Form = TypeVar("Form", TaggedTexts, Ragged)


class Verdict(NamedTuple):
    """What a Step says of each document that it was given."""

    rules: Array
    """0 to keep it, or else the number, from 1, of the rule that removes it. A Step of one rule may give a mask."""
    texts: pa.LargeStringArray | None = None
    """The edited texts."""
    columns: Mapping[str, Array] = {}
    found: Array = np.empty(0, np.int64)
    """The benchmark items that any of the documents holds."""
    annotations: Mapping[str, pa.Array] = {}
    """New columns for the kept files. `columns` are for the record of removed rows."""
    languages: Array | None = None
    """As `languages.py` numbers them."""
    counts: Mapping[str, Mapping[str, int]] = {}
    """For the summary: by a title that is no column's name, how often the Step met each thing."""


@dataclass(frozen=True)
class Step:
    reason: str
    rules: Sequence[str | None]
    """With the reason, they name the lines of the funnel, and the cause in the record of removed rows."""
    judge: Callable[["DocumentBatch"], Verdict]
    """It is called on several threads at once, and with at least one document."""
    edits: bool = False
    conceal: Callable[[bytes], bytes] | None = None
    """Takes out of a text what this Step keeps out of examples and messages."""
    runs_torch: bool = False
    """If so, a cluster reserves a GPU and more memory for it."""


class DocumentBatch:
    """The rows of a batch that no Step has removed. A form of them is made when asked for, and serves later Steps."""

    def __init__(self, batch: Batch) -> None:
        self.rows = np.arange(len(batch.texts))
        """Their numbers in the batch."""
        self.annotations: dict[str, tuple[Array, pa.Array]] = {}
        """Each new column, after the rows that it has values for."""
        self._batch, self._is_edited = batch, False
        self._languages = np.full(len(self.rows), ENGLISH, np.int16)
        # Each form is kept with the rows that it was made for.
        self._texts = self.rows, batch.texts
        self._derived: tuple[Array, Any] = self.rows, None

    @property
    def texts(self) -> pa.LargeStringArray:
        rows, texts = self._texts
        if len(rows) > len(self.rows):
            self._texts = self.rows, texts.take(as_arrow(np.searchsorted(rows, self.rows)))
        return self._texts[1]

    @property
    def columns(self) -> pa.RecordBatch:
        """All columns of the source, with the edits and the annotations."""
        table = self.annotated(rows_of(self._batch.columns, self.rows))
        if self._is_edited:
            table = with_texts(table, self._batch.text_column, self.texts)
        return pa.RecordBatch.from_arrays(
            [each.combine_chunks() for each in table.columns], schema=table.schema
        )

    @property
    def languages(self) -> Array:
        """The language whose rules the built-in filters apply to each row."""
        return np.asarray(self._languages[self.rows])

    @property
    def source_columns(self) -> pa.Table:
        """The columns as they were read, with the rows that have been removed since."""
        return self._batch.columns

    def annotation(self, name: str) -> pa.Array:
        rows, values = self.annotations[name]
        return values.take(as_arrow(np.searchsorted(rows, self.rows)))

    def annotated(self, table: pa.Table) -> pa.Table:
        """Append the annotations to the columns of these rows. A column of the same name becomes `original_NAME`."""
        if self.annotations.keys() & table.column_names:
            names = [f"original_{each}" if each in self.annotations else each for each in table.column_names]
            table = table.rename_columns(names)
        for name in self.annotations:
            table = table.append_column(name, self.annotation(name))
        return table

    @property
    def tagged(self) -> TaggedTexts:
        return self._form(TaggedTexts, TaggedTexts.of)

    @property
    def words(self) -> Ragged:
        return self._form(Ragged, lambda texts: word_hashes(text_bytes(texts)))

    def follow(self, verdict: Verdict) -> None:
        """Take on a Step's edits and annotations, and leave out the rows that it removes."""
        self.annotations |= {name: (self.rows, values) for name, values in verdict.annotations.items()}
        if verdict.languages is not None:
            self._languages[self.rows] = verdict.languages
        if verdict.texts is not None:
            assert not self._batch.records, "the text of a chat cannot be edited"
            self._texts, self._is_edited = (self.rows, verdict.texts), True
            if getattr(self._derived[1], "edited", None) is not verdict.texts:
                self._derived = self.rows, None
        self.rows = self.rows[verdict.rules == 0]

    def _form(self, kind: type[Form], make: Callable[[pa.LargeStringArray], Form]) -> Form:
        """Only the latest form is kept, since each is larger than the texts."""
        rows, form = self._derived
        if not isinstance(form, kind):
            form = make(self.texts)
        elif len(rows) > len(self.rows):
            form = form.picked(np.searchsorted(rows, self.rows))
        self._derived = self.rows, form
        return form


def rows_of(table: pa.Table, rows: Array) -> pa.Table:
    """Select rows by their ascending numbers, without a copy if those are all."""
    return table if len(rows) == len(table) else take_rows(table, as_arrow(rows))


def run_steps(steps: Sequence[Step], documents: DocumentBatch) -> Verdict:
    """Run Steps in order, each on what the others left. The rules of the joint verdict are numbered through."""
    rules, earlier = np.zeros(len(documents.rows), np.uint16), 0
    columns, found, given = dict[str, Array](), [np.empty(0, np.int64)], documents.rows
    counts: dict[str, Mapping[str, int]] = {}
    for step in steps:
        if not len(rows := np.searchsorted(given, documents.rows)):
            break
        verdict = step.judge(documents)
        documents.follow(verdict)
        rules[rows] = np.where(verdict.rules, verdict.rules + earlier, 0)
        earlier += len(step.rules)
        for name, values in verdict.columns.items():
            columns.setdefault(name, np.zeros(len(rules), values.dtype))[rows] = values
        found.append(verdict.found)
        counts = {**verdict.counts, **counts}
    return Verdict(rules, columns=columns, found=np.concatenate(found), counts=counts)
