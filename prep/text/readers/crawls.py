"""Reads WARC, WET and HTML files, with one row for each page."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

import pyarrow as pa

from prep.core.arrays import bounds_of
from prep.core.secrets import redact
from prep.core.untrusted import printable
from prep.text.arrow import string_array, strings
from prep.text.batch import Batch, Fault, FileUnit, LazyBatch, ReadOptions, catching_unit
from prep.text.columns import STRING, Column, choose
from prep.text.readers import framing, warc
from prep.text.readers.filters import filtered, table_columns
from prep.text.readers.framing import ByteCounter, Content, in_process_pool
from prep.text.readers.pages import PAGE_LIMIT, Page, Pages, html_page, warc_pages
from prep.text.readers.plain import file_columns

_COLUMNS = "text", "url", "date"
_UNDIVIDED = 8 << 20
"""After so much gzip data in which no member starts a record, the rest of the file is inflated by one thread."""


def html_units(content: Content, options: ReadOptions) -> list[FileUnit]:
    content, with_columns = replace(content, head=b""), file_columns(content.file, options)

    def batch() -> Batch:
        data = bytearray()
        with closing(content.stored(ByteCounter())) as blocks:
            while len(data) <= PAGE_LIMIT and (block := next(blocks, None)) is not None:
                data += block
        return with_columns(_batch(in_process_pool(partial(html_page, bytes(data))), content.file.size))

    return [catching_unit(lambda: [batch], content.file.size)]


def warc_units(content: Content, options: ReadOptions) -> list[FileUnit]:
    """Make the file one unit. One thread cuts it into batches, and any number of processes read those."""
    column = _COLUMNS[choose([Column(name, STRING) for name in _COLUMNS], options)]
    content = replace(content, head=b"")

    def decode(read: Callable[[], Pages], source_bytes: int) -> Batch:
        pages = in_process_pool(read)
        batch = _batch(pages, source_bytes)
        table = pa.table([batch.texts, string_array(pages.urls), string_array(pages.dates)], _COLUMNS)
        if column != "text":
            batch = Batch(table[column].combine_chunks(), source_bytes).with_faults(batch.faults)
        if options.where:
            unread = [fault.row for fault in batch.faults if not pages.urls[fault.row]]
            batch = filtered(batch, options.where, table_columns(options.where, table), unread)
        columns = table if options.all_columns else None
        return replace(batch, columns=columns, text_column=column, other_records=pages.other_records)

    def batches() -> Iterator[LazyBatch]:
        return (partial(decode, *each) for each in _work(content, ByteCounter()))

    return [catching_unit(batches, content.file.size)]


def _batch(pages: Pages, source_bytes: int) -> Batch:
    return Batch(strings(pages.texts, bounds_of(pages.sizes)), source_bytes).with_faults(
        Fault(row, printable(f"{fault} ({redact(url)[:200]})" if url else fault))
        for row, (fault, url) in enumerate(zip(pages.faults, pages.urls, strict=True))
        if fault
    )


def _work(content: Content, counter: ByteCounter) -> Iterator[tuple[Callable[[], Pages], int]]:
    """Divide a file into batches. Yield the function that gives each one's pages, and its stored bytes."""
    is_gzip, held = content.compression == "gzip", b""
    blocks = (
        replace(content, compression=None).stored(counter, warc.BLOCK) if is_gzip else content.stored(counter)
    )
    # Crawlers compress each record alone. The children then inflate too, and this thread keeps up with many.
    least, wanted = framing.BATCH_BYTES // 4, framing.BATCH_BYTES // 4 + 4 * warc.BLOCK
    while is_gzip and len(held) < _UNDIVIDED:
        if (
            len(held := held + b"".join(itertools.islice(blocks, -((len(held) - wanted) // warc.BLOCK))))
            < wanted
        ):
            break
        if end := warc.record_start(held, least):
            yield partial(warc.gzip_pages, held[:end]), end
            held, counter.count, wanted = (
                held[end:],
                counter.count - end,
                max(least + 4 * warc.BLOCK, len(held) - end),
            )
        else:
            wanted *= 2
    first = (held[at : at + warc.BLOCK] for at in range(0, len(held), warc.BLOCK))
    records, size = list[bytes | Page](), 0
    for record in warc.records(itertools.chain(first, blocks), is_gzip):
        records.append(record)
        if (size := size + (warc.BLOCK if isinstance(record, Page) else len(record))) >= framing.BATCH_BYTES:
            yield partial(warc_pages, records), counter.take()
            records, size = [], 0
    yield partial(warc_pages, records), counter.take()
