"""Reads parquet files, Arrow IPC files and streams, and the tables that `datasets` streams."""

import errno
import io
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prep.core.signatures import Signature
from prep.core.untrusted import printable
from prep.text.arrow import column_at, is_valid, string_array
from prep.text.batch import (
    Batch,
    ColumnChoice,
    Fault,
    FileUnit,
    LazyBatch,
    ReadOptions,
    UnreadableData,
    catching_unit,
)
from prep.text.columns import BINARY, NESTING, NULL, RECORDS, STRING, Column, choose
from prep.text.hub_datasets import streamed_tables
from prep.text.prefetch import UnitPrefetch
from prep.text.prose import name_kind, normalise_name
from prep.text.readers import filters, framing
from prep.text.readers.framing import READ_BYTES, ByteCounter, Content, row_by_row, validated_batch
from prep.text.records import PROVENANCE, READ_COLUMNS, SWITCH, as_record, without_nulls
from prep.text.source import CHAT_COLUMN_KEY, TEXT_COLUMN_KEY, SourceFile, Streamed

# Repetitive columns decode to far more than the size that parquet states, so rows per batch are limited too.
ROWS = 4096


def _text_column(schema: pa.Schema, options: ReadOptions) -> str:
    """Return the dotted name of the text column. A file that prep wrote names its own."""
    columns = sorted(_columns(schema), key=lambda column: len(column.path))
    key = CHAT_COLUMN_KEY if options.chats else TEXT_COLUMN_KEY
    recorded = (schema.metadata or {}).get(key, b"").decode(errors="replace")
    if options.column is None and recorded and any(c.name == recorded for c in columns):
        options.on_choice(ColumnChoice(recorded, "recorded"))
        options = replace(options, column=recorded)
    return columns[choose(columns, options)].name


def _columns(fields: Iterable[pa.Field], above: tuple[str, ...] = ()) -> Iterator[Column]:
    for field in fields:
        path = (*above, field.name)
        kind = _kind(field.type)
        items = field.type.value_type.names if kind == RECORDS else ()
        yield Column(".".join(path), kind, path if above else (), tuple(items))
        if pa.types.is_struct(field.type) and len(above) < NESTING:
            yield from _columns(field.type, path)


def _needed_columns(schema: pa.Schema, name: str, options: ReadOptions) -> list[str] | None:
    """List the dotted names of the columns to read. None means all."""
    if options.all_columns and not options.only_column:
        return None
    own = [schema.names[i] for i in _chat_columns(schema, name, options)] if options.chats else [name]
    own += [column.name for column in _columns(schema) if column.name == options.only_column]
    return list(dict.fromkeys([*own, *(options.where.fields if options.where else ())]))


def _chat_columns(schema: pa.Schema, name: str, options: ReadOptions) -> list[int]:
    """Return the columns that a chat may use or must account for: all but numbers that it has no use for."""

    def matters(field: pa.Field) -> bool:
        own = normalise_name(field.name)
        if own in map(normalise_name, options.ignore):
            return False
        is_known = (
            own in READ_COLUMNS
            or own in PROVENANCE
            or SWITCH.search(own)
            or name_kind(own) in ("media", "input")
        )
        return bool(is_known) or "string" in str(field.type) or "binary" in str(field.type)

    return [i for i, field in enumerate(schema) if f"{name}.".startswith(f"{field.name}.") or matters(field)]


def _kind(kind: pa.DataType) -> str:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return STRING
    if kind in filters.BINARY_TYPES:
        return BINARY
    if (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and pa.types.is_struct(kind.value_type):
        return RECORDS
    return NULL if pa.types.is_null(kind) else str(kind)


def _table_batch(table: pa.Table, name: str, options: ReadOptions, source_bytes: int) -> Batch:
    with _as_unreadable("Arrow", "this batch of rows"):
        where = options.where
        if options.chats:
            batch = _records(table, name, options, source_bytes)
        else:
            parts = [_plain(part) for part in column_at(table, name).chunks]
            batch = validated_batch(parts[0] if len(parts) == 1 else pa.concat_arrays(parts), source_bytes)
        if options.all_columns:
            batch = replace(batch.with_faults(_invalid_rows(table, name)), columns=table, text_column=name)
        return filters.filtered(batch, where, filters.table_columns(where, table)) if where else batch


def _invalid_rows(table: pa.Table, text: str) -> Iterator[Fault]:
    """Find the strings of other columns that are not UTF-8, which parquet would store and nothing loads."""
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name != text and not is_valid(column):
            cause = f"its column '{printable(name)}' is not valid UTF-8; repair or remove it"
            _, faults = row_by_row(column, lambda value: value.as_py())
            yield from (Fault(fault.row, cause) for fault in faults)


def _records(table: pa.Table, name: str, options: ReadOptions, source_bytes: int) -> Batch:
    chosen = column_at(table, name)
    table = table.select(_chat_columns(table.schema, name, options))
    if _kind(chosen.type) == BINARY and name in table.column_names:
        as_text = pa.chunked_array(map(_plain, chosen.chunks), pa.large_string())
        table = table.set_column(table.column_names.index(name), name, as_text)
    try:
        rows = table.to_pylist()
    except UnicodeDecodeError:  # convert row by row, so that only the bad ones are lost
        rows = []

    def record(index: int) -> str | None:
        row = rows[index] if rows else table.slice(index, 1).to_pylist()[0]
        return as_record(name, without_nulls(row), options.column is not None, options.ignore)

    texts, faults = row_by_row(range(len(table)), record)
    return Batch(string_array(texts), source_bytes, faults, records=True)


def _plain(column: pa.Array) -> pa.LargeStringArray:
    if pa.types.is_dictionary(column.type):
        return _plain(column.dictionary).take(column.indices)
    if column.type in filters.BINARY_TYPES:  # a cast would refuse the whole batch for one bad row
        return pc.cast(column, pa.large_binary()).view(pa.large_string())
    return pc.cast(column, pa.large_string())


def _batch_rows(rows: int, size: int) -> int:
    """Return how many rows make a batch, given that `rows` rows take `size` bytes."""
    return max(1, min(ROWS, rows * framing.BATCH_BYTES // max(1, size)))


@contextmanager
def _decompressed(content: Content) -> Iterator[IO[bytes]]:
    """Open a seekable handle. A compressed table is unpacked to a temporary file, since its footer is last."""
    copied = content.compression or not content.file.seekable
    with tempfile.TemporaryFile() if copied else content.file.open() as handle:
        if copied:
            handle.writelines(content.stored(ByteCounter()))
            handle.seek(0)
        yield handle


@contextmanager
def _as_unreadable(kind: str, lost: str = "the rest of the file") -> Iterator[None]:
    """Convert Arrow's errors about bad data to UnreadableData, and let errors of the system through."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        # Arrow raises OSError for bad data too, but with no errno, or with EINVAL from a bad seek.
        if getattr(error, "errno", None) not in (None, errno.EINVAL) or isinstance(error, MemoryError):
            raise
        detail = printable(str(error).strip()[:200])
        raise UnreadableData(
            f"the {kind} data is damaged or cut off ({detail}); download or write the file again", lost
        ) from None


def arrow_units(content: Content, options: ReadOptions) -> list[FileUnit]:
    def batches() -> Iterator[LazyBatch]:
        with _decompressed(content) as handle, _as_unreadable("Arrow"):
            length, done, start, end = handle.seek(0, 2), 0, 0, 0
            handle.seek(0)
            reading = pa.ipc.IpcReadOptions(use_threads=False)
            batches: Iterator[pa.RecordBatch]
            if Signature.ARROW_FILE.matches(content.head):
                reader = pa.ipc.open_file(handle, options=reading)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                # Bounded by the file, or a damaged length would be allocated before it is read.
                bounded = pa.PythonFile(handle, "r").get_stream(0, length)
                batches = reader = pa.ipc.open_stream(bounded, options=reading)
            name = _text_column(reader.schema, options)
            needed = _needed_columns(reader.schema, name, options)
            if needed is not None:
                tops = [t for t in reader.schema.names if any(f"{n}.".startswith(f"{t}.") for n in needed)]
                batches = (batch.select(tops) for batch in batches)
            for group, unread in _regrouped(batches, options.all_columns):
                if handle.tell() != end:
                    start, end = end, handle.tell()
                position = max(done, content.file.size * (end - int(unread * (end - start))) // length)
                yield partial(_table_batch, pa.Table.from_batches(group), name, options, position - done)
                done = position

    return [catching_unit(batches, content.file.size)]


def _regrouped(
    batches: Iterator[pa.RecordBatch], all_columns: bool
) -> Iterator[tuple[list[pa.RecordBatch], float]]:
    """Join small record batches and slice large ones. Also yield the share of the last batch that is left."""
    held, size = [], 0
    try:
        for batch in batches:
            for column in batch.columns:
                _check_offsets(column, all_columns)
            step = _batch_rows(len(batch), batch.nbytes)
            for start in range(0, len(batch), step):
                held.append(batch.slice(start, step))
                size += batch.nbytes * len(held[-1]) // len(batch)
                if size >= framing.BATCH_BYTES // 2 or len(held[-1]) == ROWS or len(held) == ROWS:
                    yield held, max(0.0, 1 - (start + step) / len(batch))
                    held, size = [], 0
    except (pa.ArrowException, OSError):
        if held:
            yield held, 0.0
        raise
    if held:
        yield held, 0.0


def _check_offsets(column: pa.Array, every_type: bool) -> None:
    """Validate a column's offsets, which the IPC reader trusts. Invalid UTF-8 is found later, by row."""
    column.validate()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary
    binary = {
        pa.string(): pa.binary(),
        pa.large_string(): pa.large_binary(),
        pa.string_view(): pa.binary_view(),
    }
    if column.type in binary:
        column.view(binary[column.type]).validate(full=True)
    elif column.type in binary.values():
        column.validate(full=True)
    elif pa.types.is_struct(column.type):
        for child in column.flatten():
            _check_offsets(child, every_type)
    elif every_type:
        column.validate(full=True)


def parquet_units(content: Content, options: ReadOptions) -> list[FileUnit]:
    """Make a unit of each row group, or one of the whole file if it must be copied first."""
    file = content.file

    def copied() -> Iterator[LazyBatch]:
        with _decompressed(content) as handle, _as_unreadable("parquet"):
            parquet = _Parquet(handle, file.size, options)
            for groups in parquet.groups:
                yield from parquet.batches(groups, parquet.read(handle, groups, groups.step))

    def unit(groups: _RowGroups) -> FileUnit:
        prefetch = UnitPrefetch(file, partial(parquet.ranges, groups))

        def read(step: int, buffer: int = READ_BYTES) -> Iterator[pa.RecordBatch]:
            with _as_unreadable("parquet", "the rest of this row group"), prefetch.take().open() as handle:
                yield from parquet.read(handle, groups, step, buffer)

        def batches() -> Iterable[LazyBatch]:
            if groups.size <= 4 * framing.BATCH_BYTES and groups.rows <= 4 * ROWS:
                return [lambda: parquet.decode(list(read(groups.rows, 0)), groups.stored, groups.first_row)]
            return parquet.batches(groups, read(groups.step))

        return catching_unit(batches, groups.stored, prefetch.begin, groups.rows)

    if content.compression or not file.seekable:
        return [catching_unit(copied, file.size)]
    with file.open(ahead=False) as handle, _as_unreadable("parquet"):
        parquet = _Parquet(handle, file.size, options)
    return list(map(unit, parquet.groups))


class _RowGroups(NamedTuple):
    """One row group, or several tiny ones that are read together."""

    indices: list[int]
    first_row: int
    rows: int
    size: int
    """Uncompressed bytes."""
    stored: int
    """Their share of the file's size."""

    @property
    def step(self) -> int:
        return _batch_rows(self.rows, self.size)


class _Parquet:
    """A file's footer, and the columns to read.

    It never asks for `row_group(i).column(j)`: on a damaged footer, pyarrow then aborts the process.
    """

    def __init__(self, handle: IO[bytes], size: int, options: ReadOptions) -> None:
        file = pq.ParquetFile(handle)
        self._footer, self._size, self._options = file.metadata, size, options
        self.groups = list(self._joined_groups())
        if self.groups:
            schema = file.schema_arrow
            self._text = _text_column(schema, options)
            self._needed, self._all = _needed_columns(schema, self._text, options), schema.names

    def _joined_groups(self) -> Iterator[_RowGroups]:
        groups = list(map(self._footer.row_group, range(self._footer.num_row_groups)))
        counts = [group.num_rows for group in groups]
        if sum(counts) != self._footer.num_rows or min(counts, default=0) < 0:
            raise pa.ArrowInvalid("the row counts of the footer disagree")
        indices, before, rows, size = [], 0, 0, 0
        for index, group in enumerate(groups):
            if group.num_rows:
                indices.append(index)
                rows, size = rows + group.num_rows, size + group.total_byte_size
            if rows and (size >= framing.BATCH_BYTES // 4 or rows >= ROWS or index == len(groups) - 1):
                yield _RowGroups(
                    indices, before, rows, size, _share(self._size, before, rows, self._footer.num_rows)
                )
                indices, before, rows, size = [], before + rows, 0, 0

    def ranges(self, groups: _RowGroups) -> list[tuple[int, int]]:
        """Return the byte ranges that reading these groups will ask for."""
        probe = _RangeRecorder(self._size)
        file = pq.ParquetFile(probe, metadata=self._footer, pre_buffer=False)
        for index, name in itertools.product(groups.indices, self._needed or self._all):
            with suppress(pa.ArrowException, OSError):
                file.read_row_group(index, [name], use_threads=False)
        return [(start, end) for start, end in probe.asked if 0 <= start < end <= self._size]

    def read(
        self, handle: IO[bytes], groups: _RowGroups, step: int, buffer: int = READ_BYTES
    ) -> Iterator[pa.RecordBatch]:
        """Yield record batches of `step` rows. With `buffer=0` a group is read whole, which saves a copy."""
        file = pq.ParquetFile(
            handle,
            metadata=self._footer,
            buffer_size=buffer,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        missing = groups.rows
        for index in groups.indices:  # one at a time, since a batch cannot span the dictionaries of two
            for batch in file.iter_batches(step, [index], self._needed, use_threads=False):
                missing -= len(batch)
                yield batch
        if missing:
            raise pa.ArrowInvalid("a row group does not have the rows that the footer states")

    def batches(self, groups: _RowGroups, batches: Iterator[pa.RecordBatch]) -> Iterator[LazyBatch]:
        before = 0
        for batch in batches:
            stored = _share(groups.stored, before, len(batch), groups.rows)
            yield partial(self.decode, [batch], stored, groups.first_row + before)
            before += len(batch)

    def decode(self, batches: list[pa.RecordBatch], stored: int, first_row: int) -> Batch:
        """Decode rows and number them from the footer, which stays right after a damaged row group."""
        batch = _table_batch(pa.Table.from_batches(batches), self._text, self._options, stored)
        return replace(batch, row_numbers=range(first_row, first_row + len(batch.texts)))


def _share(total: int, before: int, rows: int, all_rows: int) -> int:
    return total * (before + rows) // all_rows - total * before // all_rows


class _RangeRecorder(io.RawIOBase):
    """A file object that records the ranges requested from it and returns no data."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0
        self.asked: list[tuple[int, int]] = []

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        self.asked.append((self._position, self._position + (size or 0)))
        return b""


def streamed_unit(file: SourceFile, streamed: Streamed, options: ReadOptions) -> FileUnit:
    def batches() -> Iterator[LazyBatch]:
        left = file.size
        with closing(streamed_tables(streamed)) as messages:
            for table in (pa.ipc.open_stream(message).read_all() for message in messages):
                # The stored size of a table is unknown, so its size in memory is used.
                size = min(left, table.nbytes)
                left -= size
                yield partial(_table_batch, table, _text_column(table.schema, options), options, size)

    return catching_unit(batches, file.size)
