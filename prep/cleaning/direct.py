"""Writes kept rows while the source is read, so that a job without dedup keeps no text in work files.

That takes parquet, whose row groups know their place in the file and seldom differ in their columns. Where they do
differ, the last phase writes the files again with the columns of all.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prep.cleaning.schema import KeptColumns, kept_columns
from prep.cleaning.screen import PASSED, Screen, Screened, passed_schema, passed_table
from prep.core.arrays import Array
from prep.engine.stage import Stage
from prep.text.formats import FORMATS
from prep.text.readers.detect import units_of
from prep.text.source import CHAT_COLUMN_KEY, TEXT_COLUMN_KEY
from prep.text.writer import ParquetWriter

_LARGE_ROW = 1 << 20


def can_write_directly(screen: Screen) -> bool:
    """Tell by the names and the first footer. Many threads that each read and write huge rows would fill the memory."""
    files = screen.corpus.files
    if screen.method or not all(file.format is FORMATS["parquet"] and not file.streamed for file in files):
        return False
    options = files[0].source.options if files[0].source else screen.corpus.options
    units = units_of(files[0], replace(options, chats=screen.corpus.options.chats))
    return all(unit.rows and unit.source_bytes < unit.rows * _LARGE_ROW for unit in units)


class DirectFiles:
    """The kept files of one unit. They are numbered on from `first`."""

    def __init__(self, stage: Stage, stem: str, first: int, chats: bool) -> None:
        self._stage, self._stem, self._first, self._chats = stage, stem, first, chats
        self._writers, self._is_placed = list[ParquetWriter](), True
        self._current: tuple[pa.Schema, KeptColumns] | None = None
        self.open = ExitStack()
        """Closes the open file, or drops it after an error."""

    def add(self, spans: Sequence[dict[str, Any]], batches: Sequence[Screened]) -> None:
        origins = np.concatenate([np.empty((0, 2), np.int64), *map(_origins, spans)])
        self._is_placed &= all(span["first_row"] is not None for span in spans)
        for each in batches:
            own, origins = (
                origins[: len(each.table)][each.table["code"] == PASSED],
                origins[len(each.table) :],
            )
            if not len(own):
                continue
            table, schema = passed_table(each.data, each.text_column, each.records), passed_schema(each.data)
            if not (self._current and self._current[0].equals(schema, check_metadata=True)):
                self.open.close()
                self._current = schema, kept_columns([schema], self._chats)
                metadata, first = self._current[1].schema.metadata, self._first + len(self._names())
                self._writers.append(
                    self.open.enter_context(ParquetWriter(self._stage, self._stem, metadata, first))
                )
            columns = self._current[1]
            self._writers[-1].write_documents(columns.conformed(table, each.text_column), columns.text, own)

    def end_part(self) -> dict[str, Any]:
        """Finish the files so far, and return what their part records of them."""
        self.open.close()
        names, is_placed = self._names(), self._is_placed
        self._first, self._writers, self._current, self._is_placed = self._first + len(names), [], None, True
        return {"kept": names, "placed": is_placed}

    def _names(self) -> list[str]:
        return [entry.path for writer in self._writers for entry in writer.files]


def _origins(span: dict[str, Any]) -> Array:
    rows = (span["first_row"] or 0) + np.arange(span["rows"])
    return np.column_stack([np.full(len(rows), span["file"]), rows])


def read_back(stage: Stage, names: Sequence[str]) -> Iterator[tuple[pa.Table, str]]:
    """Yield the rows of kept files, with the name of their text column."""
    for name in names:
        content = stage.read(name, 0, stage.required(name).bytes)
        file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
        metadata = file.schema_arrow.metadata
        text = (metadata.get(TEXT_COLUMN_KEY) or metadata[CHAT_COLUMN_KEY]).decode()
        yield from ((file.read_row_group(at, use_threads=False), text) for at in range(file.num_row_groups))
