"""Writes rows as parquet files of an artifact.

The bytes depend on the rows and on pyarrow's version, not on how the rows were batched, as long as their types
stay the same. A file of documents also records each row's `DocumentId` in its footer.
"""

import base64
import contextlib
import io
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prep.core.arrays import Array
from prep.core.errors import OutputError, one_line
from prep.engine.manifest import FileEntry
from prep.engine.stage import Stage
from prep.engine.workfile import WorkFile
from prep.text.arrow import compacted, row_sizes
from prep.text.batch import DocumentId
from prep.text.source import DATASET_FLAG, TEXT_COLUMN_KEY

GROUP_BYTES = 4 << 20
GROUP_ROWS = 1 << 14
FILE_BYTES = 512 << 20
"""Like `GROUP_BYTES`, before compression."""
FILE_ROWS = 1 << 20

_ORIGINS_KEY = b"prep.origins"


class ParquetWriter:
    """Writes `<stem>-00000.parquet`, `<stem>-00001.parquet` and so on. Use it in a `with` block.

    A new file also begins where the columns or their types change. `metadata` goes into each file's schema, in place
    of the name of the text column. `first` is the number of the first file. Turn `statistics` off for huge values,
    since pyarrow copies the least and the greatest several times.
    """

    def __init__(
        self,
        stage: Stage,
        stem: str,
        metadata: Mapping[bytes, bytes] | None = None,
        first: int = 0,
        statistics: bool = True,
    ) -> None:
        self.files: list[FileEntry] = []
        """Complete once the block has ended. Without rows there are no files."""
        self._stage, self._stem, self._metadata, self._first = stage, stem, metadata, first
        self._statistics = statistics
        self._text_column: str | None = None
        self._pending: pa.Table | None = None
        self._sizes, self._ids = np.empty(0, np.int64), np.empty((0, 2), np.int64)
        self._file: _OpenFile | None = None

    def write_documents(self, table: pa.Table, text_column: str, ids: Array) -> None:
        """Append documents. `ids` has the file's index and the row's number for each."""
        if len(table):
            self._append(table, text_column, ids)

    def write_table(self, table: pa.Table) -> None:
        """Append rows that are not documents. `dataset=` does not read their files."""
        if len(table):
            self._append(table, None, np.empty((0, 2), np.int64))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is None:
                self._flush()
        finally:
            if self._file:
                self._file.abandon()

    def _append(self, table: pa.Table, text_column: str | None, ids: Array) -> None:
        table, joined = table.replace_schema_metadata(None), None
        if self._pending is not None and text_column == self._text_column:
            joined = _concatenated(self._pending, table)
        if joined is None:
            self._flush()
        elif self._file and not joined.schema.equals(self._file.schema):
            self._close_file()
        self._pending, self._text_column = table if joined is None else joined, text_column
        self._sizes, self._ids = np.append(self._sizes, row_sizes(table)), np.concatenate([self._ids, ids])
        while True:
            sizes = np.cumsum(self._sizes[:GROUP_ROWS])
            rows = min(int(np.searchsorted(sizes, GROUP_BYTES)) + 1, GROUP_ROWS)
            if rows > len(sizes):
                return
            self._write_group(rows)

    def _write_group(self, rows: int) -> None:
        assert self._pending is not None
        if self._file is None:
            work = self._stage.create(f"{self._stem}-{self._first + len(self.files):05d}.parquet")
            named = None if self._text_column is None else {TEXT_COLUMN_KEY: self._text_column.encode()}
            self._file = _OpenFile(work, self._pending.schema, self._metadata or named, self._statistics)
        self._file.write(self._pending.slice(0, rows), int(self._sizes[:rows].sum()), self._ids[:rows])
        self._pending, self._sizes, self._ids = (
            self._pending.slice(rows),
            self._sizes[rows:],
            self._ids[rows:],
        )
        if self._file.size >= FILE_BYTES or self._file.rows >= FILE_ROWS:
            self._close_file()

    def _flush(self) -> None:
        if len(self._sizes):
            self._write_group(len(self._sizes))
        self._close_file()

    def _close_file(self) -> None:
        if file := self._file:
            file.finish()
            info = {"rows": file.rows} | ({} if self._text_column is None else {DATASET_FLAG: True})
            self.files.append(self._stage.keep(file.work, info))
            self._file = None


def write_empty(stage: Stage, stem: str, schema: pa.Schema, documents: bool) -> FileEntry:
    """Write a file that has columns and no rows, named as a `ParquetWriter` names its first."""
    work = stage.create(f"{stem}-00000.parquet")
    pq.ParquetWriter(_Sink(work), schema).close()
    return stage.keep(work, {"rows": 0} | ({DATASET_FLAG: True} if documents else {}))


def _concatenated(first: pa.Table, second: pa.Table) -> pa.Table | None:
    """Join two tables, adding columns and widening types as needed. Return None if a value would change."""
    try:
        same = first.schema.equals(second.schema)
        return pa.concat_tables([first, second], promote_options="none" if same else "permissive")
    except pa.ArrowException:
        return None


class _Sink(io.RawIOBase):
    def __init__(self, work: WorkFile) -> None:
        self._work = work

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._work.write(bytes(data))  # a copy, since Arrow may reuse its buffer while this is hashed
        return len(data)


class _OpenFile:
    def __init__(
        self, work: WorkFile, schema: pa.Schema, metadata: Mapping[bytes, bytes] | None, statistics: bool
    ) -> None:
        self.work, self.schema, self.rows, self.size = work, schema, 0, 0
        self._ids: list[Array] = []
        stored = schema.with_metadata(metadata) if metadata else schema
        try:
            self._writer = pq.ParquetWriter(
                _Sink(work),
                stored,
                compression="zstd",
                compression_level=1,
                write_page_checksum=True,
                write_statistics=statistics,
            )
        except pa.ArrowException as error:
            raise OutputError(f"Parquet cannot hold the columns of {work.name}: {one_line(error)}") from None

    def write(self, table: pa.Table, size: int, ids: Array) -> None:
        self._writer.write_table(compacted(table), row_group_size=len(table))
        self._ids.append(ids)
        self.rows, self.size = self.rows + len(table), self.size + size

    def finish(self) -> None:
        if len(ids := np.concatenate(self._ids)):
            steps = np.diff(ids.T, prepend=0).astype("<i8").tobytes()
            self._writer.add_key_value_metadata({_ORIGINS_KEY: base64.b64encode(pa.compress(steps, "zstd"))})
        self._writer.close()

    def abandon(self) -> None:
        # Left open, the writer would write its footer whenever it is garbage collected.
        with contextlib.suppress(OSError, pa.ArrowException):
            self._writer.close()


def read_origin(path: str, row: int) -> DocumentId | None:
    """Return the id that a row had in the dataset which the writer's job read, or None if none is recorded."""
    footer = pq.read_metadata(path)
    if not (stored := (footer.metadata or {}).get(_ORIGINS_KEY)):
        return None
    steps = np.frombuffer(pa.decompress(base64.b64decode(stored), 16 * footer.num_rows, "zstd"), "<i8")
    return DocumentId(*steps.reshape(2, -1)[:, : row + 1].sum(axis=1).tolist())
