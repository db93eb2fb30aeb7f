"""Reads plain text, with one document per file, line or paragraph."""

import codecs
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.core.arrays import bounds_of
from prep.core.errors import InputError
from prep.core.secrets import redact
from prep.core.untrusted import printable
from prep.stores.files import without_query
from prep.text import arrow
from prep.text.batch import (
    NOT_UTF8,
    Batch,
    Fault,
    FileUnit,
    LongText,
    ReadOptions,
    UnreadableData,
    catching_unit,
)
from prep.text.formats import is_code, is_markup
from prep.text.readers import framing
from prep.text.readers.framing import ByteCounter, Content, unix_lines
from prep.text.source import SourceFile

LONG_TEXT = 16 << 20

_TO_LAST_BLANK_LINE = re.compile(rb".*\n[ \t\r]*\n", re.DOTALL)
_END_OF_TEXT = re.compile(rb"(?m)^<\|endoftext\|>[ \t\r]*(?:\n|\Z)")
_TO_LAST_END_OF_TEXT = re.compile(rb".*\n<\|endoftext\|>[ \t\r]*\n", re.DOTALL)


def plain_units(content: Content, options: ReadOptions) -> list[FileUnit]:
    with_columns = file_columns(content.file, options)

    def decode(data: bytes, source_bytes: int) -> Batch:
        return with_columns(_decode(data, source_bytes, paragraphs=options.document == "paragraph"))

    def whole() -> Batch | LongText:
        if isinstance(text := _whole(content), LongText):
            return replace(text, constants={"path": _path(content.file, options)})
        return with_columns(text)

    if options.document == "line":
        return framing.line_units(content, decode)
    if options.document == "paragraph":
        cut = partial(framing.frames, boundary=partial(_last, _TO_LAST_BLANK_LINE))
        return [framing.serial_unit(content, cut, decode)]
    if has_delimiters(content):
        cut = partial(framing.frames, boundary=partial(_last, _TO_LAST_END_OF_TEXT))
        return [framing.serial_unit(content, cut, lambda *frame: with_columns(_delimited(*frame)))]
    if not content.is_in_head:  # it is read again, so that memory does not grow with the files
        content = replace(content, head=b"")
    return [catching_unit(lambda: [whole], content.file.size)]


def file_columns(file: SourceFile, options: ReadOptions) -> Callable[[Batch], Batch]:
    """Return the function that gives its columns to a batch from a file that has none of its own."""
    if options.where:
        raise options.where.error("plain text has no columns")

    def with_columns(batch: Batch) -> Batch:
        if not options.all_columns:
            return batch
        paths = arrow.repeated(_path(file, options), len(batch.texts))
        return replace(batch, columns=pa.table({"text": batch.texts, "path": paths}))

    return with_columns


def _path(file: SourceFile, options: ReadOptions) -> str:
    """Return a file's path below the folder that was named, so that moving that folder changes no byte."""
    path = without_query(redact(file.path)) if file.is_remote else file.path
    shared = os.path.commonprefix([path, options.paths_from or path])  # noqa: RUF071
    return os.fsencode(path[shared.rfind("/") + 1 :]).decode(errors="backslashreplace")


def has_delimiters(content: Content) -> bool:
    """Tell whether lines of `<|endoftext|>` divide a file into documents, as in TinyStories."""
    if b"<|endoftext|>" not in content.head or not _END_OF_TEXT.search(content.head):
        return False
    return not (is_code(content.file.name) or is_markup(content.file.name))


def _last(rows: re.Pattern[bytes], data: bytes) -> int:
    return match.end() if (match := rows.match(data)) else 0


def _delimited(data: bytes, source_bytes: int) -> Batch:
    texts, first_lines, line = [], [], 0
    for part in _END_OF_TEXT.split(data.replace(b"\r\n", b"\n")):
        if part.strip():
            texts.append(part.strip(b"\n"))
            first_lines.append(line)
        line += part.count(b"\n") + 1
    found = arrow.strings(b"".join(texts), bounds_of([*map(len, texts)]))
    return framing.validated_batch(found, source_bytes, np.array(first_lines, np.int64), data.count(b"\n"))


def _decode(data: bytes, source_bytes: int, paragraphs: bool) -> Batch:
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n")
    offsets = framing.bounds(data, framing.positions(data, b"\n"))
    first = last = arrow.non_empty(pc.ascii_trim(arrow.strings(data, offsets), framing.SPACE))
    if paragraphs and len(first):
        gaps = np.diff(first) > 1
        first, last = first[np.append(True, gaps)], last[np.append(gaps, True)]
    ends = offsets[last + 1]
    ends -= np.frombuffer(data, np.uint8)[ends - 1] == ord("\n")
    edges = np.append(np.stack([offsets[first], ends], axis=1).ravel(), len(data))
    texts = arrow.strings(data, edges).take(arrow.as_arrow(np.arange(len(first)) * 2))
    return framing.validated_batch(texts, source_bytes, first, len(offsets) - 1)


def _whole(content: Content) -> Batch | LongText:
    held, length, stored = [], 0, ByteCounter()
    for block in unix_lines(content.text(stored)):
        held.append(block)
        length += len(block)
        if length > LONG_TEXT:
            size = content.file.size
            return LongText(partial(_long_blocks, content), size, size * length // stored.count)
    data = b"".join(held)
    texts = arrow.strings(data, np.array([0, length]))
    if arrow.is_valid(texts):
        return Batch(texts, content.file.size)
    text = data.decode(errors="surrogateescape")
    bad = re.search("[\udc80-\udcff]", text)
    assert bad
    fault = Fault(0, NOT_UTF8, text.count("\n", 0, bad.start()))
    return Batch(pa.nulls(1, pa.large_string()), content.file.size, (fault,), data.count(b"\n"))


def _long_blocks(content: Content) -> Iterator[bytes]:
    rest, line = b"", 1
    try:
        for block in unix_lines(content.text(ByteCounter())):
            block = rest + block
            try:
                _, end = codecs.utf_8_decode(block, "strict", False)
            except UnicodeDecodeError as error:
                line += block.count(b"\n", 0, error.start)
                raise UnreadableData(NOT_UTF8) from None
            block, rest = block[:end], block[end:]
            line += block.count(b"\n")
            if block:
                yield block
        if rest:
            raise UnreadableData(NOT_UTF8)
    except UnreadableData as error:
        raise InputError(f"{printable(content.file.path)}, line {line:,}: {error}.") from None
