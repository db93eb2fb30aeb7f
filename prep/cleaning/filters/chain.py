"""Runs filters in order on a batch, and tells which rule removed each row."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.cleaning.filters.custom import load_filter
from prep.cleaning.filters.custom_calls import rows_to_keep
from prep.cleaning.filters.plain import PlainDocuments
from prep.cleaning.filters.rules import FILTERS, Documents
from prep.cleaning.filters.thresholds import THRESHOLDS
from prep.cleaning.filters.unspaced import unspaced_rows
from prep.core.arrays import Array
from prep.core.ragged import text_bytes
from prep.text.arrow import as_arrow, take_rows, with_texts
from prep.text.batch import Batch

__all__ = ["REJECTED", "Chain", "Filtered", "unspaced_rows"]

REJECTED = "rejected"
"""The one rule of a user's function."""


class Filtered(NamedTuple):
    rules: Array
    """uint16 for each row: 0 if it is kept, else 1 + the index in `Chain.rules` of the rule that removed it."""
    texts: pa.LargeStringArray
    """For all rows. Those that are kept have the edits, and those that are removed are as they came."""


class Chain:
    """Holds nothing that changes, so threads can share it. A filter without `thresholds` has the defaults."""

    def __init__(self, names: Sequence[str], thresholds: Mapping[str, Any], compiled: bool) -> None:
        self._names, self._compiled = tuple(dict.fromkeys(names)), compiled
        self._keys = {name: thresholds.get(name) or THRESHOLDS[name]() for name in names if name in FILTERS}
        self._functions = {name: load_filter(name) for name in self._names if name not in FILTERS}
        self.edits = any(FILTERS[name].edits for name in self._keys)
        self.rules = [
            (name, rule)
            for name in self._names
            for rule in (FILTERS[name].rules(self._keys[name]) if name in FILTERS else [REJECTED])
        ]

    def apply(self, batch: Batch) -> Filtered:
        assert not (self.edits and batch.records), "the text of a chat cannot be edited"
        removed = np.zeros(len(batch.texts), np.uint16)
        documents: Documents | None = None
        edited = None
        for name in self._names:
            if not len(rows := np.flatnonzero(removed == 0)):
                break
            if name in self._functions:
                keep = rows_to_keep(name, self._functions[name], _record_batch(batch, edited, rows))
                removed[rows[~keep]] = 1 + self.rules.index((name, REJECTED))
                continue
            documents = documents or self._documents(batch.texts)
            removed[rows] = self._first_broken(name, documents, rows)
            if FILTERS[name].edits:
                values, bounds = documents.texts()
                edited = pa.LargeStringArray.from_buffers(len(removed), *map(pa.py_buffer, (bounds, values)))
        del documents  # it is as large as the texts that are made next
        if edited is None:
            return Filtered(removed, batch.texts)
        if not removed.any():
            return Filtered(removed, edited)
        return Filtered(removed, pc.if_else(as_arrow(removed == 0), edited, batch.texts))

    def _documents(self, texts: pa.LargeStringArray) -> Documents:
        if self._compiled:
            from prep.cleaning.filters.compiled.documents import CompiledDocuments

            return CompiledDocuments(text_bytes(texts))
        return PlainDocuments(text_bytes(texts))

    def _first_broken(self, name: str, documents: Documents, rows: Array) -> Array:
        entry, keys = FILTERS[name], self._keys[name]
        found, first = entry.count(documents, rows, keys), np.zeros(len(rows), np.uint16)
        for number, (owner, rule) in reversed(list(enumerate(self.rules, 1))):
            if owner == name:
                first[entry.broken(rule, found, keys)] = number
        return first


def _record_batch(batch: Batch, edited: pa.LargeStringArray | None, rows: Array) -> pa.RecordBatch:
    """Return all columns of `rows`, with the edited text if there is one."""
    table = batch.columns
    if table is None:
        table = pa.Table.from_arrays([batch.texts], [batch.text_column])
    if edited is not None:
        table = with_texts(table, batch.text_column, edited)
    if len(rows) < len(table):
        table = take_rows(table, as_arrow(rows))
    arrays = [column.combine_chunks() for column in table.columns]
    return pa.RecordBatch.from_arrays(arrays, schema=table.schema)
