"""Converts Arrow tables to batches of documents, for the parquet, Arrow and `datasets` readers."""

import errno
import io
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prep.core.names import printable
from prep.core.signatures import Signature
from prep.text.arrow import column_at, invalid_rows, string_array
from prep.text.batch import (
    NOT_UTF8,
    Batch,
    Chunk,
    ColumnChoice,
    Fault,
    Piece,
    ReadOptions,
    UnreadableData,
    catching_piece,
)
from prep.text.columns import BINARY, NESTING, NULL, RECORDS, STRING, Column, choose
from prep.text.prefetch import PiecePrefetch
from prep.text.prose import name_kind, normalise_name
from prep.text.readers import filters, framing
from prep.text.readers.framing import BLOCK, ByteCounter, Stream, validated_batch
from prep.text.records import PROVENANCE, READ_COLUMNS, SWITCH, as_record, without_nulls
from prep.text.source import CHAT_COLUMN_KEY, TEXT_COLUMN_KEY

# Repetitive columns decode to far more than the size that parquet states, so rows per batch are limited too.
ROWS = 4096


def text_column(schema: pa.Schema, options: ReadOptions) -> str:
    """Return the dotted name of the text column. A file that prep wrote names its own."""
    columns = sorted(_columns(schema), key=lambda column: len(column.path))
    key = CHAT_COLUMN_KEY if options.chats else TEXT_COLUMN_KEY
    recorded = (schema.metadata or {}).get(key, b"").decode(errors="replace")
    if options.column is None and recorded and any(c.name == recorded for c in columns):
        options.on_choice(ColumnChoice(recorded, "recorded"))
        options = replace(options, column=recorded)
    name = columns[choose(columns, options)].name
    if options.where:
        filters.check_names(options.where, filters.schema_names(schema))
    return name


def _columns(fields: Iterable[pa.Field], above: tuple[str, ...] = ()) -> Iterator[Column]:
    for field in fields:
        path = (*above, field.name)
        kind = _kind(field.type)
        items = field.type.value_type.names if kind == RECORDS else ()
        yield Column(".".join(path), kind, path if above else (), tuple(items))
        if pa.types.is_struct(field.type) and len(above) < NESTING:
            yield from _columns(field.type, path)


def needed_columns(schema: pa.Schema, name: str, options: ReadOptions) -> list[str] | None:
    """List the dotted names of the columns to read. None means all."""
    if options.all_columns:
        return None
    own = [schema.names[i] for i in _chat_columns(schema, name, options)] if options.chats else [name]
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


def table_batch(table: pa.Table, name: str, options: ReadOptions, source_bytes: int) -> Batch:
    with as_unreadable("Arrow", "this batch of rows"):
        where = options.where
        if options.chats:
            batch = _records(table, name, options, source_bytes)
        else:
            parts = [_plain(part) for part in column_at(table, name).chunks]
            batch = validated_batch(parts[0] if len(parts) == 1 else pa.concat_arrays(parts), source_bytes)
        if options.all_columns:
            batch = _with_columns(batch, table, name)
        return filters.filtered(batch, where, filters.table_columns(where, table)) if where else batch


def _with_columns(batch: Batch, table: pa.Table, name: str) -> Batch:
    faults = {fault.row: fault for fault in batch.faults}
    others = table.select([index for index, each in enumerate(table.column_names) if each != name])
    for row, column in invalid_rows(others):
        faults.setdefault(
            row, Fault(row, f"its column '{printable(column)}' is not valid UTF-8; repair or remove it")
        )
    if len(faults) > len(batch.faults):
        texts = pc.if_else(pa.array([row in faults for row in range(len(table))]), None, batch.texts)
        batch = replace(batch, texts=texts, faults=tuple(faults[row] for row in sorted(faults)))
    return replace(batch, columns=table, text_column=name)


def _records(table: pa.Table, name: str, options: ReadOptions, source_bytes: int) -> Batch:
    chosen = column_at(table, name)
    table = table.select(_chat_columns(table.schema, name, options))
    if _kind(chosen.type) == BINARY and name in table.column_names:
        as_text = pa.chunked_array(map(_plain, chosen.chunks), pa.large_string())
        table = table.set_column(table.column_names.index(name), name, as_text)
    texts, faults = list[str | None](), []
    try:
        rows = table.to_pylist()
    except UnicodeDecodeError:  # convert row by row, so that only the bad ones are lost
        rows = []
    for index in range(len(table)):
        try:
            row = rows[index] if rows else table.slice(index, 1).to_pylist()[0]
            texts.append(as_record(name, without_nulls(row), options.column is not None, options.ignore))
        except UnicodeDecodeError:
            texts.append(None)
            faults.append(Fault(index, NOT_UTF8))
    return Batch(string_array(texts), source_bytes, tuple(faults), records=True)


def decode_batches(
    name: str, options: ReadOptions, batches: list[pa.RecordBatch], source_bytes: int
) -> Batch:
    return table_batch(pa.Table.from_batches(batches), name, options, source_bytes)


def _plain(column: pa.Array) -> pa.LargeStringArray:
    if pa.types.is_dictionary(column.type):
        return _plain(column.dictionary).take(column.indices)
    if column.type in filters.BINARY_TYPES:  # a cast would refuse the whole batch for one bad row
        return pc.cast(column, pa.large_binary()).view(pa.large_string())
    return pc.cast(column, pa.large_string())


def batch_rows(rows: int, size: int) -> int:
    """Return how many rows make a chunk, given that `rows` rows take `size` bytes."""
    return max(1, min(ROWS, rows * framing.CHUNK // max(1, size)))


@contextmanager
def decompressed(stream: Stream) -> Iterator[IO[bytes]]:
    """Open a seekable handle. A compressed table is unpacked to a temporary file, since its footer is last."""
    copied = stream.compression or not stream.file.seekable
    with tempfile.TemporaryFile() if copied else stream.file.open() as handle:
        if copied:
            handle.writelines(stream.stored(ByteCounter()))
            handle.seek(0)
        yield handle


@contextmanager
def as_unreadable(kind: str, lost: str = "the rest of the file") -> Iterator[None]:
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


def arrow_pieces(stream: Stream, options: ReadOptions) -> list[Piece]:
    def chunks() -> Iterator[Chunk]:
        with decompressed(stream) as handle, as_unreadable("Arrow"):
            length, done, start, end = handle.seek(0, 2), 0, 0, 0
            handle.seek(0)
            reading = pa.ipc.IpcReadOptions(use_threads=False)
            batches: Iterator[pa.RecordBatch]
            if Signature.ARROW_FILE.matches(stream.magic):
                reader = pa.ipc.open_file(handle, options=reading)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                # Bounded by the file, or a damaged length would be allocated before it is read.
                bounded = pa.PythonFile(handle, "r").get_stream(0, length)
                batches = reader = pa.ipc.open_stream(bounded, options=reading)
            name = text_column(reader.schema, options)
            needed = needed_columns(reader.schema, name, options)
            if needed is not None:
                tops = [t for t in reader.schema.names if any(f"{n}.".startswith(f"{t}.") for n in needed)]
                batches = (batch.select(tops) for batch in batches)
            for run, unread in _regrouped(batches, options.all_columns):
                if handle.tell() != end:
                    start, end = end, handle.tell()
                position = max(done, stream.file.size * (end - int(unread * (end - start))) // length)
                yield partial(decode_batches, name, options, run, position - done)
                done = position

    return [catching_piece(chunks, stream.file.size)]


def _regrouped(
    batches: Iterator[pa.RecordBatch], all_columns: bool
) -> Iterator[tuple[list[pa.RecordBatch], float]]:
    """Join small record batches and slice large ones. Also yield the share of the last batch that is left."""
    held, size = [], 0
    try:
        for batch in batches:
            for column in batch.columns:
                _check_offsets(column, all_columns)
            step = batch_rows(len(batch), batch.nbytes)
            for start in range(0, len(batch), step):
                held.append(batch.slice(start, step))
                size += batch.nbytes * len(held[-1]) // len(batch)
                if size >= framing.CHUNK // 2 or len(held[-1]) == ROWS or len(held) == ROWS:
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


class _Run(NamedTuple):
    """One row group, or several tiny ones that are read together."""

    groups: list[int]
    first_row: int
    rows: int
    size: int
    """Uncompressed bytes."""
    stored: int
    """Its share of the file's size."""


_Decode = Callable[[list[pa.RecordBatch], int], Batch]


def parquet_pieces(stream: Stream, options: ReadOptions) -> list[Piece]:
    if stream.compression or not stream.file.seekable:
        return [catching_piece(partial(_compressed_parquet, stream, options), stream.file.size)]
    with stream.file.open(ahead=False) as handle, as_unreadable("parquet"):
        parquet = pq.ParquetFile(handle)
        metadata = parquet.metadata
        if not _row_count(metadata):
            return []
        name = text_column(parquet.schema_arrow, options)
        runs = _runs(metadata, stream.file.size)
        names, decode = (
            needed_columns(parquet.schema_arrow, name, options),
            partial(decode_batches, name, options),
        )
        fetched = names or parquet.schema_arrow.names

    def piece(run: _Run) -> Piece:
        ranges = partial(column_ranges, metadata, stream.file.size, run.groups, fetched)
        prefetch = PiecePrefetch(stream.file, ranges)

        def batches(step: int, buffer: int = BLOCK) -> Iterator[pa.RecordBatch]:
            with as_unreadable("parquet", "the rest of this row group"), prefetch.take().open() as handle:
                yield from _row_groups(handle, metadata, names, run.groups, step, buffer)

        def chunks() -> Iterator[Chunk]:
            if run.size <= 4 * framing.CHUNK and run.rows <= 4 * ROWS:
                yield lambda: _numbered(decode, list(batches(run.rows, buffer=0)), run.stored, run.first_row)
            else:
                yield from _batch_chunks(decode, batches(batch_rows(run.rows, run.size)), run)

        return catching_piece(chunks, run.stored, prefetch.begin, run.rows)

    return list(map(piece, runs))


def _numbered(decode: _Decode, batches: list[pa.RecordBatch], stored: int, first_row: int) -> Batch:
    """Decode rows and number them from the footer, which stays right after a damaged row group."""
    batch = decode(batches, stored)
    return replace(batch, row_numbers=range(first_row, first_row + len(batch.texts)))


def _row_count(metadata: pq.FileMetaData) -> int:
    counts = [int(metadata.row_group(index).num_rows) for index in range(metadata.num_row_groups)]
    if sum(counts) != metadata.num_rows or min(counts, default=0) < 0:
        raise pa.ArrowInvalid("the row counts of the footer disagree")
    return sum(counts)


def _runs(metadata: pq.FileMetaData, file_size: int) -> list[_Run]:
    runs, groups = [], []
    rows = size = rows_before = 0
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        if group.num_rows:
            groups.append(index)
            rows += group.num_rows
            # The size of all columns, because on a damaged footer, pyarrow's `group.column(i)` aborts the process.
            size += group.total_byte_size
        if rows and (size >= framing.CHUNK // 4 or rows >= ROWS or index == metadata.num_row_groups - 1):
            stored = _share(file_size, rows_before, rows, metadata.num_rows)
            runs.append(_Run(groups, rows_before, rows, size, stored))
            groups, rows, size, rows_before = [], 0, 0, rows_before + rows
    return runs


def _share(total: int, before: int, rows: int, all_rows: int) -> int:
    return total * (before + rows) // all_rows - total * before // all_rows


def _batch_chunks(decode: _Decode, batches: Iterator[pa.RecordBatch], run: _Run) -> Iterator[Chunk]:
    before = 0
    for batch in batches:
        stored = _share(run.stored, before, len(batch), run.rows)
        yield partial(_numbered, decode, [batch], stored, run.first_row + before)
        before += len(batch)


def _row_groups(
    handle: IO[bytes],
    metadata: pq.FileMetaData,
    names: list[str] | None,
    groups: list[int],
    rows: int,
    buffer: int = BLOCK,
) -> Iterator[pa.RecordBatch]:
    """Yield record batches of the row groups. With `buffer=0` a group is read whole, which saves a copy."""
    parquet = pq.ParquetFile(
        handle, metadata=metadata, buffer_size=buffer, pre_buffer=False, page_checksum_verification=True
    )
    missing = sum(metadata.row_group(index).num_rows for index in groups)
    # A group at a time: a batch cannot span the dictionaries of two.
    for index in groups:
        for batch in parquet.iter_batches(rows, [index], names, use_threads=False):
            missing -= len(batch)
            yield batch
    if missing:
        raise pa.ArrowInvalid("a row group does not have the rows that the footer states")


def _compressed_parquet(stream: Stream, options: ReadOptions) -> Iterator[Chunk]:
    with decompressed(stream) as handle, as_unreadable("parquet"):
        parquet = pq.ParquetFile(handle)
        if _row_count(parquet.metadata):
            name = text_column(parquet.schema_arrow, options)
            names, decode = (
                needed_columns(parquet.schema_arrow, name, options),
                partial(decode_batches, name, options),
            )
            for run in _runs(parquet.metadata, stream.file.size):
                step = batch_rows(run.rows, run.size)
                yield from _batch_chunks(
                    decode, _row_groups(handle, parquet.metadata, names, run.groups, step), run
                )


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


def column_ranges(
    metadata: pq.FileMetaData, size: int, groups: Sequence[int], names: Sequence[str]
) -> list[tuple[int, int]]:
    # Not taken from the metadata: on a damaged footer, pyarrow's `row_group(i).column(j)` aborts the process.
    probe = _RangeRecorder(size)
    parquet = pq.ParquetFile(probe, metadata=metadata, pre_buffer=False)
    for group in groups:
        for name in names:
            with suppress(pa.ArrowException, OSError):
                parquet.read_row_group(group, [name], use_threads=False)
    return [(start, end) for start, end in probe.asked if 0 <= start < end <= size]
