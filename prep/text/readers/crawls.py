"""Reads WARC, WET and HTML files, with one row for each page.

Records are cut out of the stream here, since FastWARC's iterator passes over broken ones without a word.
"""

import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import pyarrow as pa
from isal import igzip_lib

from prep.core.arrays import bounds_of
from prep.core.secrets import redact
from prep.core.untrusted import printable
from prep.text.arrow import string_array, strings
from prep.text.batch import Batch, Fault, FileUnit, LazyBatch, ReadOptions, UnreadableData, catching_unit
from prep.text.columns import STRING, Column, choose
from prep.text.readers import framing
from prep.text.readers.filters import filtered, table_columns
from prep.text.readers.framing import ByteCounter, Content, in_process_pool
from prep.text.readers.pages import PAGE_LIMIT, Page, html_page, warc_pages
from prep.text.readers.plain import file_columns

_COLUMNS = "text", "url", "date"
_BLOCK = 1 << 16
"""What is read at a time, and the room for a record's WARC header, and for its HTTP header."""
_START = re.compile(rb"WARC/\d+\.\d+\r?\n")
_FIELD = rb"(?:[^\r\n].*\n)"
_HEADER = re.compile(
    rb"\s*+(%s)%s*?(?i:content-length):[ \t]*(\d{1,18})[ \t\r]*\n%s*+\r?\n" % (_START.pattern, _FIELD, _FIELD)
)
_END = re.compile(rb"\r\n\r\n|\s*(?:WARC/|\Z)")
_GZIP = b"\x1f\x8b\x08"
_WRONG_LENGTH = "the record's Content-Length is wrong"


def html_units(content: Content, options: ReadOptions) -> list[FileUnit]:
    content, with_columns = replace(content, head=b""), file_columns(content.file, options)

    def batch() -> Batch:
        data = bytearray()
        with closing(content.stored(ByteCounter())) as blocks:
            while len(data) <= PAGE_LIMIT and (block := next(blocks, None)) is not None:
                data += block
        return with_columns(_batch([in_process_pool(html_page, bytes(data))], content.file.size))

    return [catching_unit(lambda: [batch], content.file.size)]


def warc_units(content: Content, options: ReadOptions) -> list[FileUnit]:
    """Make the file one unit. One thread cuts it into batches of records, and any number extract their text."""
    column = _COLUMNS[choose([Column(name, STRING) for name in _COLUMNS], options)]
    is_wet = b"WARC-Type: conversion" in content.head and b"WARC-Type: response" not in content.head
    content = replace(content, head=b"")

    def decode(records: list[bytes | Page], source_bytes: int) -> Batch:
        # Sending plain text to another process would take longer than reading it.
        pages = warc_pages(records) if is_wet else in_process_pool(warc_pages, records)
        batch = _batch(pages, source_bytes)
        urls, dates = string_array([page.url for page in pages]), string_array([page.date for page in pages])
        table = pa.table([batch.texts, urls, dates], _COLUMNS)
        if column != "text":
            batch = Batch(table[column].combine_chunks(), source_bytes).with_faults(batch.faults)
        if options.where:
            unread = [row for row, page in enumerate(pages) if page.fault and not page.url]
            batch = filtered(batch, options.where, table_columns(options.where, table), unread)
        return replace(batch, columns=table if options.all_columns else None, text_column=column)

    def batches() -> Iterator[LazyBatch]:
        counter, held, size = ByteCounter(), list[bytes | Page](), 0
        for record in _records(content, counter):
            held.append(record)
            if (size := size + (_BLOCK if isinstance(record, Page) else len(record))) >= framing.BATCH_BYTES:
                yield partial(decode, held, counter.take())
                held, size = [], 0
        yield partial(decode, held, counter.take())

    return [catching_unit(batches, content.file.size)]


def _batch(pages: Sequence[Page], source_bytes: int) -> Batch:
    texts = strings(b"".join(page.text for page in pages), bounds_of([len(page.text) for page in pages]))
    return Batch(texts, source_bytes).with_faults(
        Fault(row, printable(f"{page.fault} ({redact(page.url)[:200]})" if page.url else page.fault))
        for row, page in enumerate(pages)
        if page.fault
    )


def _records(content: Content, counter: ByteCounter) -> Iterator[bytes | Page]:
    """Yield each record's bytes, and one bad page for each stretch of the file that holds no whole record."""
    runs = _gzip_runs(content, counter) if content.compression == "gzip" else [content.stored(counter)]
    records = itertools.chain.from_iterable(map(_cut, runs))
    for is_broken, group in itertools.groupby(records, lambda record: isinstance(record, Page)):
        yield from itertools.islice(group, 1 if is_broken else None)


def _cut(blocks: Iterator[bytes]) -> Iterator[bytes | Page]:
    """Cut blocks into records by their Content-Length. Of an oversized record, only the start is kept."""
    held, damage = bytearray(), None

    def fill(size: int) -> bool:
        nonlocal damage
        try:
            while len(held) < size and (block := next(blocks, None)) is not None:
                held.extend(block)
        except UnreadableData as error:
            damage = str(error)
        return len(held) >= size

    while fill(_BLOCK) or held.strip():
        cause = "the record has no WARC header with a Content-Length"
        if header := _HEADER.match(held, 0, _BLOCK):
            start, end, record = header.start(1), header.end() + int(header[2]), None
            if end > PAGE_LIMIT + 2 * _BLOCK:
                fill(2 * _BLOCK)
                record = bytes(held[start : 2 * _BLOCK])
                while end > len(held) and held:
                    end -= len(held)
                    held.clear()
                    fill(1)
            if (is_inside := fill(end + 16) or len(held) >= end) and _END.match(held, end):
                yield record or bytes(held[start:end])
                del held[:end]
                continue
            cause = _WRONG_LENGTH if is_inside else f"the file is cut off, or {_WRONG_LENGTH}"
            del held[: start + 1]
        elif first := _START.search(held, 0, 16):
            del held[: first.end()]
        while not (following := _START.search(held)):
            del held[:-16]
            if not fill(len(held) + 1):
                yield Page(fault=damage or cause)
                return
        del held[: following.start()]
        yield Page(fault=cause)
    if damage:
        yield Page(fault=damage)


def _gzip_runs(content: Content, counter: ByteCounter) -> Iterator[Iterator[bytes]]:
    """Yield the runs of intact gzip members. Crawlers compress each record alone, so damage loses only one."""
    stored = replace(content, compression=None).stored(counter, _BLOCK)
    read: Callable[[], bytes] = partial(next, stored, b"")
    data = read()

    def run() -> Iterator[bytes]:
        nonlocal data
        while data:
            member = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)
            fed, unchecked = deque[bytes](maxlen=16), b""
            try:
                while not member.eof:
                    starved = member.needs_input and not (data := data or read())
                    fed += [data] if data else []
                    block, data = member.decompress(data, framing.READ_BYTES), b""
                    if block:  # the last one waits for the member's checksum
                        yield unchecked
                        unchecked = block
                    elif starved and not member.eof:
                        yield unchecked[:-8]
                        raise EOFError("it is cut off")
            except framing.DAMAGED as error:
                data = b"".join(fed)[1:]
                while _GZIP not in data and (more := read()):
                    data = data[-2:] + more
                data = data[data.find(_GZIP) :] if _GZIP in data else b""
                cause = f"the gzip data is damaged ({error}); download or write the file again"
                raise UnreadableData(cause, "all up to the next intact record") from None
            yield unchecked
            data = member.unused_data.lstrip(b"\0")
            while len(data) < 1024 and (more := read()):  # get the whole next header, without padding
                data = (data + more).lstrip(b"\0")

    with closing(stored):
        while data:
            yield run()
