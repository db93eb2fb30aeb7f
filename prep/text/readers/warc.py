"""Cuts the bytes of a WARC file into records. Like `pages`, it runs in child processes and imports little.

FastWARC's own iterator is not used, since it passes over broken and cut-off records without a word.
"""

import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from isal import igzip_lib

from prep.text.batch import UnreadableData
from prep.text.readers.pages import PAGE_LIMIT, Page, Pages, warc_pages

BLOCK = 1 << 16
"""What is read at a time, and the room for a record's WARC header, and for its HTTP header."""
_START = re.compile(rb"WARC/\d{1,3}\.\d{1,3}\r?\n")
"""It fits the 16 bytes in which `_cut` looks for it."""
_FIELD = rb"(?:[^\r\n].*\n)"
_HEADER = re.compile(
    rb"\s*+(%s)%s*?(?i:content-length):[ \t]*(\d{1,18})[ \t\r]*\n%s*+\r?\n" % (_START.pattern, _FIELD, _FIELD)
)
_END = re.compile(rb"\r\n\r\n|\s*(?:WARC/|\Z)")
_GZIP = b"\x1f\x8b\x08"
_WRONG_LENGTH = "the record's Content-Length is wrong"
_DAMAGED: tuple[Any, ...] = EOFError, igzip_lib.IsalError
_INFLATED = 1 << 20
_STORED_BLOCK = 1 << 16
"""Deflate leaves data that is compressed already as it is, but never more than this in one piece."""


def records(blocks: Iterator[bytes], is_gzip: bool) -> Iterator[bytes | Page]:
    """Yield each record's bytes, and one bad page for each stretch of the file that holds no whole record."""
    found = itertools.chain.from_iterable(map(_cut, _gzip_runs(blocks) if is_gzip else [blocks]))
    for is_broken, group in itertools.groupby(found, lambda record: isinstance(record, Page)):
        yield from itertools.islice(group, 1 if is_broken else None)


def gzip_pages(members: bytes) -> Pages:
    """Read the pages in whole gzip members."""
    return warc_pages(records((members[at : at + BLOCK] for at in range(0, len(members), BLOCK)), True))


def record_start(data: bytes, start: int) -> int | None:
    """Find a gzip member from `start` on that begins a record of this file, and not of an archive in a record."""
    view = memoryview(data)
    while (start := data.find(_GZIP, start)) >= 0:
        end = start
        with suppress(*_DAMAGED):
            while end - start <= _STORED_BLOCK:
                member = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)
                if not _START.match(member.decompress(view[end : end + _STORED_BLOCK], 16)) and end == start:
                    break
                end += len(view[end : end + _STORED_BLOCK])
                while not member.eof:
                    more = view[end : end + _STORED_BLOCK] if member.needs_input else b""
                    if not (member.decompress(more, _INFLATED) or more or member.eof):
                        raise EOFError
                    end += len(more)
                end -= len(member.unused_data)
            else:
                return start
        start += 1
    return None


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

    while fill(BLOCK) or held.strip():
        cause = "the record has no WARC header with a Content-Length"
        if header := _HEADER.match(held, 0, BLOCK):
            start, end, record = header.start(1), header.end() + int(header[2]), None
            if end > PAGE_LIMIT + 2 * BLOCK:
                fill(2 * BLOCK)
                record = bytes(held[start : 2 * BLOCK])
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


def _gzip_runs(stored: Iterator[bytes]) -> Iterator[Iterator[bytes]]:
    """Yield the runs of intact gzip members. Crawlers compress each record alone, so damage loses only one."""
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
                    block, data = member.decompress(data, _INFLATED), b""
                    if block:  # the last one waits for the member's checksum
                        yield unchecked
                        unchecked = block
                    elif starved and not member.eof:
                        yield unchecked[:-8]
                        raise EOFError("it is cut off")
            except _DAMAGED as error:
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

    while data:
        yield run()
