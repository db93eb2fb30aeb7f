"""What the readers of text formats share: from a file's stored bytes to UTF-8, to frames, to rows.

A frame is a run of bytes that holds only whole rows. Rows are found in it with numpy and Arrow, which release the GIL.
"""

import bz2
import codecs
import io
import lzma
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from backports import zstd
from isal import igzip_lib

from prep.core.arrays import Array
from prep.core.processes import Pool
from prep.core.signatures import Signature
from prep.text.arrow import is_valid, string_array
from prep.text.batch import NOT_UTF8, Batch, Fault, FileUnit, LazyBatch, UnreadableData, catching_unit
from prep.text.prefetch import HEAD, UnitPrefetch
from prep.text.source import SourceFile

T = TypeVar("T")
R = TypeVar("R")
Decode = Callable[[bytes, int], Batch]
"""Parses a frame. The second argument is the number of stored bytes that the frame came from."""

BATCH_BYTES = 4 << 20
_BATCH_LINES = 1 << 16
READ_BYTES = 1 << 20
ROW_LIMIT = 1 << 30
OVERLAP = 1 << 16
"""How far past its end a byte range is read, to finish its last line."""
SPACE = " \t\r\n"
POOL = ContextVar[Pool[None] | None]("pool", default=None)
"""The child processes of the reading that this thread is part of."""

_TOO_LONG = "a row is longer than 1 GiB; split it, or look for a missing line break or closing quote"
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": partial(igzip_lib.IgzipDecompressor, flag=igzip_lib.DECOMP_GZIP),
    "xz": lzma.LZMADecompressor,
    "bzip2": bz2.BZ2Decompressor,
    # Large dumps are made with `zstd --long=31`, which the default window refuses.
    "zstd": partial(zstd.ZstdDecompressor, options={zstd.DecompressionParameter.window_log_max: 31}),
}
_DAMAGED: tuple[Any, ...] = OSError, EOFError, lzma.LZMAError, zstd.ZstdError, igzip_lib.IsalError
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
    b"": "UTF-8",
}


@dataclass
class ByteCounter:
    """Counts the stored bytes that have been read."""

    count: int = 0

    def take(self) -> int:
        count, self.count = self.count, 0
        return count


@dataclass(frozen=True)
class Content:
    """A file with the compression and the byte-order mark that its first bytes show."""

    file: SourceFile
    compression: str | None
    bom: bytes = b""
    bare_cr: bool = False
    """Whether lines end in CR alone."""
    head: bytes = b""
    """The first bytes, decompressed and as `text` gives them."""

    @classmethod
    def of(cls, file: SourceFile) -> "Content":
        head = file.read(0, HEAD)
        compression = next((name for name in _DECOMPRESSORS if Signature[name.upper()].matches(head)), None)
        if compression:
            head = _first(cls(file, compression).stored(ByteCounter(), HEAD))
        bom = next(filter(head.startswith, _ENCODINGS), b"")
        head = head[len(bom) :]
        if _ENCODINGS[bom] != "UTF-8":
            head = head.decode(_ENCODINGS[bom], "ignore").encode()
        bare_cr = b"\n" not in head and b"\r" in head[:-1]
        return cls(file, compression, bom, bare_cr, head.replace(b"\r", b"\n") if bare_cr else head)

    @property
    def seekable(self) -> bool:
        """Tell whether a range of the stored bytes can be read as text on its own."""
        return (
            self.file.seekable and _ENCODINGS[self.bom] == "UTF-8" and not (self.compression or self.bare_cr)
        )

    @property
    def is_in_head(self) -> bool:
        """Tell whether the head is all of the file as it is stored, so that it need not be opened again."""
        return 0 < len(self.head) == self.file.size and not (self.compression or self.bom or self.bare_cr)

    def stored(self, counter: ByteCounter, size: int = READ_BYTES) -> Generator[bytes, None, None]:
        """Yield the file's content, decompressed."""
        if self.is_in_head and size >= len(self.head):
            counter.count += len(self.head)
            yield self.head
            return
        with self.file.open() as handle:

            def read() -> bytes:
                data = handle.read(size)
                counter.count += len(data)
                return data

            yield from _inflate(read, self.compression, size) if self.compression else iter(read, b"")

    def text(self, counter: ByteCounter, size: int = READ_BYTES) -> Iterator[bytes]:
        """Yield the content as UTF-8, without validating it."""
        blocks = _skip(self.stored(counter, size), len(self.bom))
        if _ENCODINGS[self.bom] != "UTF-8":
            blocks = _transcode(blocks, _ENCODINGS[self.bom])
        return (block.replace(b"\r", b"\n") for block in unix_lines(blocks)) if self.bare_cr else blocks


def _first(blocks: Generator[bytes, None, None]) -> bytes:
    head = b""
    with closing(blocks):
        try:
            while len(head) < HEAD and (block := next(blocks, None)) is not None:
                head += block
        except UnreadableData:
            if not head:  # otherwise it is reported later, after the good rows
                raise
    return head[:HEAD]


def _inflate(read: Callable[[], bytes], compression: str, size: int) -> Iterator[bytes]:
    # The libraries' file objects are not used: they drop the good bytes before a truncation,
    # and some ignore a damaged later member.
    data = read()
    while data:
        member = _DECOMPRESSORS[compression]()
        while not member.eof:
            starved = member.needs_input and not (data := data or read())
            try:
                block = member.decompress(data, size)
            except _DAMAGED as error:
                raise UnreadableData(
                    f"the {compression} data is damaged ({error}), perhaps before this row too; "
                    "download or write the file again"
                ) from None
            data = b""
            if block:
                yield block
            elif starved and not member.eof:
                raise UnreadableData(f"the {compression} data is cut off; download or write the file again")
        data = member.unused_data.lstrip(b"\0")
        while len(data) < 1024 and (more := read()):  # get the whole next header, without padding
            data = (data + more).lstrip(b"\0")


def _skip(blocks: Iterable[bytes], count: int) -> Iterator[bytes]:
    for block in blocks:
        yield block[count:]
        count = max(0, count - len(block))


def _transcode(blocks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    try:
        # A lone surrogate passes through as invalid UTF-8, so only its own row is bad.
        for text in codecs.iterdecode(blocks, encoding, "surrogatepass"):
            yield text.encode(errors="surrogatepass")
    except UnicodeDecodeError as error:
        raise UnreadableData(f"it is not valid {encoding} ({error.reason}); save it as UTF-8") from None


def unix_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Convert CRLF to LF, also where a block ends between the two."""
    held = b""
    for block in blocks:
        block, held = held + block, b""
        if b"\r" in block:
            if block.endswith(b"\r"):
                block, held = block[:-1], b"\r"
            block = block.replace(b"\r\n", b"\n")
        yield block
    yield held


def last_line(data: bytes) -> int:
    return data.rfind(b"\n") + 1


def frames(
    blocks: Iterable[bytes], boundary: Callable[[bytes], int], size: int | None = None
) -> Iterator[bytes]:
    """Yield frames of about `size` bytes. If the blocks raise, the whole rows before the error come first.

    `boundary` returns the end of the last whole row in data that starts with a row, or 0 if there is none.
    """
    size = size or BATCH_BYTES
    held, wanted = io.BytesIO(), size  # its `getvalue` does not copy, so a long row is in memory once
    try:
        for block in blocks:
            held.write(block)
            if held.tell() < wanted:
                continue
            if end := boundary(held.getvalue()):
                yield _take(held, end)
            elif held.tell() > ROW_LIMIT:
                held = io.BytesIO()
                raise UnreadableData(_TOO_LONG)
            # Doubling keeps the search through a long row linear.
            wanted = min(max(size, 2 * held.tell()), ROW_LIMIT + 1)
    except UnreadableData:
        if end := boundary(held.getvalue()):
            yield _take(held, end)
        raise
    if held.tell():
        yield _take(held, held.tell())


def _take(held: io.BytesIO, end: int) -> bytes:
    """Remove the first `end` bytes from a buffer, and return them."""
    rest = held.getvalue()[end:]
    held.truncate(end)
    frame = held.getvalue()
    held.seek(0)
    held.truncate()
    held.write(rest)
    return frame


def serial_unit(
    content: Content, cut: Callable[[Iterator[bytes]], Iterable[bytes]], decode: Decode
) -> FileUnit:
    """Make the whole file one unit. `cut` splits its text into frames."""

    def batches() -> Iterator[LazyBatch]:
        counter = ByteCounter()
        for frame in cut(content.text(counter)):
            yield partial(decode, frame, counter.take())
        if counter.count:
            yield partial(decode, b"", counter.take())

    return catching_unit(batches, content.file.size)


def line_units(content: Content, decode: Decode) -> list[FileUnit]:
    """Divide a file with one row per line into byte ranges, or into one unit if it cannot be seeked."""
    # Memory goes with the rows as well as the bytes, so a batch of very short lines is smaller.
    line = len(content.head) // max(1, content.head.count(b"\n"))
    step = min(BATCH_BYTES, max(8, line) * _BATCH_LINES)
    if not content.seekable:
        return [serial_unit(content, partial(frames, boundary=last_line, size=step), decode)]

    def unit(start: int, end: int) -> FileUnit:
        ahead = UnitPrefetch(content.file, lambda: [(max(0, start - 1), end + OVERLAP)])

        def batch() -> Batch:
            return decode(_lines_from(replace(content, file=ahead.take()), start, end), end - start)

        return catching_unit(lambda: [batch], end - start, ahead.begin)

    size = content.file.size
    return [unit(start, min(start + step, size)) for start in range(0, size, step)]


def _lines_from(content: Content, start: int, end: int) -> bytes:
    """Return the lines that start in a byte range. It reads a little more, so one request is usually enough."""
    if end <= len(content.bom):
        return b""
    if content.is_in_head and end - start == len(content.head):
        return content.head
    opening = start <= len(content.bom)
    offset = len(content.bom) if opening else start - 1
    data = content.file.read(offset, end - offset + OVERLAP)
    last = end - 1 - offset
    first = 0 if opening else data.find(b"\n", 0, last) + 1
    if not (opening or first):
        return b""
    if stop := data.find(b"\n", last) + 1:
        return data[first:stop]
    lines, position = io.BytesIO(), offset + len(data)
    lines.write(data[first:])
    while not stop and (data := content.file.read(position, BATCH_BYTES)):
        stop = data.find(b"\n") + 1
        position += lines.write(data[: stop or None])
        if position - end > ROW_LIMIT:
            raise UnreadableData(_TOO_LONG, "this part of the file")
    return lines.getvalue()


def positions(data: bytes, byte: bytes) -> Array:
    return np.flatnonzero(np.frombuffer(data, np.uint8) == ord(byte)).astype(np.int64, copy=False)


def bounds(data: bytes, breaks: Array) -> Array:
    """Return the offsets of the rows that end at these line breaks, and of any unterminated last row."""
    offsets = np.concatenate([np.zeros(1, np.int64), breaks + 1])
    return offsets if offsets[-1] == len(data) else np.append(offsets, len(data))


def in_process_pool(function: Callable[[], R], size: int | None = None) -> R:
    """Return `function()` for work on a batch that holds the GIL. With several workers, a child runs it.

    Given the batch's `size`, a small one does not start a child, and a huge one is not copied.
    """
    pool = POOL.get() if size is None or BATCH_BYTES // 4 <= size <= 4 * BATCH_BYTES else None
    return pool.call(lambda _: function()) if pool else function()


class BadRow(Exception):
    """One row cannot be read. The message is the cause."""


def row_bytes(rows: pa.LargeStringArray) -> list[bytes]:
    """Return the rows for Python to read. They may not be valid UTF-8."""
    return list(rows.view(pa.large_binary()).to_pylist())


def row_by_row(
    rows: Iterable[T], read: Callable[[T], R], lines: Array | None = None
) -> tuple[list[R | None], tuple[Fault, ...]]:
    """Read each row in Python, with None and a fault for a bad one. `lines` gives each row's line.

    This slow path defines a format's behaviour. Arrow is used where it gives the same result.
    """
    values, faults = list[R | None](), []
    for index, row in enumerate(rows):
        try:
            values.append(read(row))
        except (BadRow, UnicodeDecodeError) as error:
            cause = str(error) if isinstance(error, BadRow) else NOT_UTF8
            values.append(None)
            faults.append(Fault(index, cause, None if lines is None else int(lines[index])))
    return values, tuple(faults)


def validated_batch(
    texts: pa.LargeStringArray, source_bytes: int, at: Array | None = None, lines: int = 0
) -> Batch:
    """Make a batch in which each text that is not valid UTF-8 is a fault."""
    if is_valid(texts):
        return Batch(texts, source_bytes, (), lines)
    values, faults = row_by_row(row_bytes(texts), lambda row: row if row is None else row.decode(), at)
    return Batch(string_array(values), source_bytes, faults, lines)
