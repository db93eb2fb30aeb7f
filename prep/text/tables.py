"""Parquet and Arrow files."""

import errno
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prep.core.names import printable
from prep.text import filters, framing
from prep.text.ahead import Ahead
from prep.text.batch import Batch, Chunk, Fault, Piece, ReadOptions
from prep.text.columns import NULL, RECORDS, STRING, Column, choose
from prep.text.faults import NOT_UTF8, Spoiled, guarded
from prep.text.parquet_ranges import column_ranges
from prep.text.records import as_record, companions, without_nulls
from prep.text.spans import checked
from prep.text.streams import BLOCK, Meter, Stream

# Parquet states the encoded size of a column, which says little when it repeats: rows are bounded too.
_ROWS = 4096


def parquet_pieces(stream: Stream, options: ReadOptions) -> list[Piece]:
    if stream.compression or not stream.file.seekable:
        return [guarded(partial(_compressed_parquet, stream, options), stream.file.size)]
    with stream.file.open(ahead=False) as handle, _damage("parquet"):
        parquet = pq.ParquetFile(handle)
        metadata = parquet.metadata
        if not _row_count(metadata):
            return []
        name = text_column(parquet.schema_arrow, options)
        runs = _runs(metadata, stream.file.size)
    names, decode = _needed(name, options), partial(_decode, name, options)

    def piece(groups: list[int], rows: int, size: int, stored: int) -> Piece:
        ahead = Ahead(stream.file, partial(column_ranges, metadata, stream.file.size, groups, names))

        def batches(step: int) -> Iterator[pa.RecordBatch]:
            with _damage("parquet", "the rest of this row group"), ahead.take().open() as handle:
                yield from _row_groups(handle, metadata, names, groups, step)

        def chunks() -> Iterator[Chunk]:
            if size <= 4 * framing.CHUNK and rows <= 4 * _ROWS:
                yield lambda: decode(list(batches(rows)), stored)
            else:
                yield from _shares(decode, batches(_batch_rows(rows, size)), rows, stored)

        return guarded(chunks, stored, ahead.begin)

    return [piece(*run) for run in runs]


def arrow_pieces(stream: Stream, options: ReadOptions) -> list[Piece]:
    def chunks() -> Iterator[Chunk]:
        with _unpacked(stream) as handle, _damage("Arrow"):
            length, done = handle.seek(0, 2), 0
            handle.seek(0)
            reading = pa.ipc.IpcReadOptions(use_threads=False)
            if stream.magic.startswith(b"ARROW1"):
                reader = pa.ipc.open_file(handle, options=reading)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                # Bounded by the file, or a damaged length would be allocated before it is read.
                bounded = pa.PythonFile(handle, "r").get_stream(0, length)
                batches = reader = pa.ipc.open_stream(bounded, options=reading)
            name = text_column(reader.schema, options)
            needed = _needed(name, options)
            tops = [top for top in reader.schema.names if any(f"{n}.".startswith(f"{top}.") for n in needed)]
            for run in _regrouped(batch.select(tops) for batch in batches):
                position = max(done, stream.file.size * handle.tell() // length)
                yield partial(_decode, name, options, run, position - done)
                done = position

    return [guarded(chunks, stream.file.size)]


def text_column(schema: pa.Schema, options: ReadOptions) -> str:
    columns = [Column(field.name, _kind(field.type)) for field in schema]
    name = columns[choose(columns, options)].name
    if options.where:
        filters.check_names(options.where, filters.schema_names(schema))
    return name


def _needed(name: str, options: ReadOptions) -> list[str]:
    beside = companions(name) if options.chats else ()
    return list(dict.fromkeys([name, *beside, *(options.where.fields if options.where else ())]))


def _kind(kind: pa.DataType) -> str:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return STRING
    if (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and pa.types.is_struct(kind.value_type):
        return RECORDS
    return NULL if pa.types.is_null(kind) else str(kind)


def table_batch(table: pa.Table, name: str, options: ReadOptions, source_bytes: int) -> Batch:
    with _damage("Arrow", "this batch of rows"):
        where = options.where
        if options.chats:
            batch = _records(table, name, source_bytes)
        else:
            parts = [_plain(part) for part in table.column(name).chunks]
            batch = checked(parts[0] if len(parts) == 1 else pa.concat_arrays(parts), source_bytes)
        return filters.filtered(batch, where, filters.table_columns(where, table)) if where else batch


def _records(table: pa.Table, name: str, source_bytes: int) -> Batch:
    table = table.select([each for each in table.column_names if each in (name, *companions(name))])
    texts, faults = list[str | None](), []
    for index in range(len(table)):
        try:
            texts.append(as_record(name, without_nulls(table.slice(index, 1).to_pylist()[0])))
        except UnicodeDecodeError:
            texts.append(None)
            faults.append(Fault(index, NOT_UTF8))
    return Batch(pa.array(texts, pa.large_string()), source_bytes, tuple(faults), records=True)


def _decode(name: str, options: ReadOptions, batches: list[pa.RecordBatch], source_bytes: int) -> Batch:
    return table_batch(pa.Table.from_batches(batches), name, options, source_bytes)


def _plain(column: pa.Array) -> pa.LargeStringArray:
    if pa.types.is_dictionary(column.type):
        return _plain(column.dictionary).take(column.indices)
    return pc.cast(column, pa.large_string())


def _regrouped(batches: Iterator[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    """Joins small record batches and slices large ones."""
    held, size = [], 0
    try:
        for batch in batches:
            for column in batch.columns:
                _check_offsets(column)
            step = _batch_rows(len(batch), batch.nbytes)
            for start in range(0, len(batch), step):
                held.append(batch.slice(start, step))
                size += batch.nbytes * len(held[-1]) // len(batch)
                if size >= framing.CHUNK // 2 or len(held[-1]) == _ROWS or len(held) == _ROWS:
                    yield held
                    held, size = [], 0
    except (pa.ArrowException, OSError):
        if held:
            yield held
        raise
    if held:
        yield held


def _check_offsets(column: pa.Array) -> None:
    """The IPC reader trusts offsets. Viewed as binary, bad UTF-8 is left to spoil only its row."""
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
    elif pa.types.is_struct(column.type):
        for child in column.flatten():
            _check_offsets(child)


def _batch_rows(rows: int, size: int) -> int:
    return max(1, min(_ROWS, rows * framing.CHUNK // max(1, size)))


def _row_count(metadata: pq.FileMetaData) -> int:
    counts = [int(metadata.row_group(index).num_rows) for index in range(metadata.num_row_groups)]
    if sum(counts) != metadata.num_rows or min(counts, default=0) < 0:
        raise pa.ArrowInvalid("the row counts of the footer disagree")
    return sum(counts)


def _runs(metadata: pq.FileMetaData, file_size: int) -> list[tuple[list[int], int, int, int]]:
    """Row groups, tiny ones joined: their indices, rows, unpacked bytes and share of the file."""
    runs, groups = [], []
    rows = size = rows_before = 0
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        if group.num_rows:
            groups.append(index)
            rows += group.num_rows
            # Of all columns: on a damaged footer, pyarrow's `group.column(i)` aborts the process.
            size += group.total_byte_size
        if rows and (size >= framing.CHUNK // 4 or rows >= _ROWS or index == metadata.num_row_groups - 1):
            runs.append((groups, rows, size, _share(file_size, rows_before, rows, metadata.num_rows)))
            groups, rows, size, rows_before = [], 0, 0, rows_before + rows
    return runs


def _share(total: int, before: int, rows: int, all_rows: int) -> int:
    return total * (before + rows) // all_rows - total * before // all_rows


def _shares(
    decode: Callable[[list[pa.RecordBatch], int], Batch],
    batches: Iterator[pa.RecordBatch],
    rows: int,
    stored: int,
) -> Iterator[Chunk]:
    before = 0
    for batch in batches:
        yield partial(decode, [batch], _share(stored, before, len(batch), rows))
        before += len(batch)


def _row_groups(
    handle: IO[bytes], metadata: pq.FileMetaData, names: list[str], groups: list[int], rows: int
) -> Iterator[pa.RecordBatch]:
    parquet = pq.ParquetFile(
        handle, metadata=metadata, buffer_size=BLOCK, pre_buffer=False, page_checksum_verification=True
    )
    missing = sum(metadata.row_group(index).num_rows for index in groups)
    # A group at a time: a batch cannot span the dictionaries of two.
    for index in groups:
        for batch in parquet.iter_batches(rows, [index], names, use_threads=False):
            missing -= len(batch)
            yield batch
    if missing:
        raise pa.ArrowInvalid("a row group has not the rows that the footer states")


def _compressed_parquet(stream: Stream, options: ReadOptions) -> Iterator[Chunk]:
    with _unpacked(stream) as handle, _damage("parquet"):
        parquet = pq.ParquetFile(handle)
        if _row_count(parquet.metadata):
            name = text_column(parquet.schema_arrow, options)
            names, decode = _needed(name, options), partial(_decode, name, options)
            for groups, rows, size, stored in _runs(parquet.metadata, stream.file.size):
                batches = _row_groups(handle, parquet.metadata, names, groups, _batch_rows(rows, size))
                yield from _shares(decode, batches, rows, stored)


@contextmanager
def _unpacked(stream: Stream) -> Iterator[IO[bytes]]:
    """A seekable handle. A footer comes last, so a compressed table is unpacked to a nameless file."""
    copied = stream.compression or not stream.file.seekable
    with tempfile.TemporaryFile() if copied else stream.file.open() as handle:
        if copied:
            handle.writelines(stream.stored(Meter()))
            handle.seek(0)
        yield handle


@contextmanager
def _damage(kind: str, lost: str = "the rest of the file") -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        # Arrow raises OSError for bad data too, but without a number, or EINVAL from a wild seek.
        if getattr(error, "errno", None) not in (None, errno.EINVAL) or isinstance(error, MemoryError):
            raise
        detail = printable(str(error).strip()[:200])
        raise Spoiled(
            f"the {kind} data is damaged or cut off ({detail}); download or write the file again", lost
        ) from None
