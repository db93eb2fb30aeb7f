"""Turns WARC records and HTML into text, through FastWARC and Resiliparse.

Both hold the GIL, so this runs in child processes. It imports little, so that they start quickly.
"""

import codecs
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from prep.core.errors import missing_extra, one_line

try:
    from fastwarc.warc import WarcRecord, WarcRecordType
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.encoding import bytes_to_str, detect_encoding, detect_mime, map_encoding_to_html5
except ImportError:
    raise missing_extra("Reading WARC, WET and HTML files", "FastWARC and Resiliparse", "crawl") from None

PAGE_LIMIT = 16 << 20
DEPTH_LIMIT = 10_000
"""The parser's time grows with the square of the depth: a megabyte of `<div>` would take ten minutes."""

_TOO_LARGE = f"the page is larger than {PAGE_LIMIT >> 20} MiB"
_HTML_TYPES = ("text/html", "application/xhtml+xml")
_OTHER_MEDIA = ("text/plain", "application/pdf", "image")
"""Counted by name. Servers send any number of others."""
_NESTING_TAG = re.compile(
    rb"<(\\?/|)(div|font|center|blockquote|[uod]l|table|section|article|aside|nav|main|pre|fieldset)[\s>]",
    re.IGNORECASE,
)
_MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*<")
_BINARY = re.compile(rb"%PDF-|\x1f\x8b|\xff\xd8\xff|\x89PNG|GIF8[79]a|PK\x03\x04")
_CONTROL = re.compile(rb"[\x01-\x08\x0b\x0e-\x1a\x1c-\x1f]")
_UTF16_MARKS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


class Page(NamedTuple):
    text: bytes = b""
    """Valid UTF-8."""
    url: str | None = None
    date: str | None = None
    fault: str | None = None
    """Why it is a bad row."""


class Pages(NamedTuple):
    """The fields of several pages, which pass between processes several times as fast in this form."""

    texts: bytes
    sizes: list[int]
    urls: tuple[str | None, ...]
    dates: tuple[str | None, ...]
    faults: tuple[str | None, ...]
    other_records: dict[str, int]

    @classmethod
    def of(cls, found: Sequence[Page | str]) -> "Pages":
        """A string stands for a record that is no page, and names its kind."""
        pages = (each for each in found if isinstance(each, Page))
        texts, urls, dates, faults = [*zip(*pages, strict=True)] or [()] * 4
        others = Counter(each for each in found if isinstance(each, str))
        return cls(b"".join(texts), [*map(len, texts)], urls, dates, faults, dict(others))


class _BadPage(Exception):
    """The message is the cause."""


def html_page(data: bytes) -> Pages:
    try:
        return Pages.of([Page(_main_text(data, None))])
    except _BadPage as error:
        return Pages.of([Page(fault=str(error))])


def warc_pages(records: Iterable[bytes | Page]) -> Pages:
    """Read whole records, and count those that are no pages. A `Page` among them stands for a broken one."""
    return Pages.of([each if isinstance(each, Page) else _warc_page(each) for each in records])


def _warc_page(data: bytes) -> Page | str:
    url = date = None
    try:
        record = _record(data)
        url, date = record.headers.get("WARC-Target-URI"), record.headers.get("WARC-Date")
        url = url and url.removeprefix("<").removesuffix(">")  # as wget writes it
        text = _record_text(record, data)
    except (_BadPage, OSError) as error:
        return Page(b"", url, date, one_line(error))
    return text if isinstance(text, str) else Page(text, url, date)


def _record(data: bytes) -> WarcRecord:
    return WarcRecord.from_reader(io.BytesIO(data), quirks_mode=True)


def _record_text(record: WarcRecord, data: bytes) -> bytes | str:
    """Return the text of a page or of a WET file's record as bytes, and the kind of any other record."""
    kind, headers = record.record_type, record.headers
    if "WARC-Type" not in headers:
        raise _BadPage("the record has no WARC-Type")
    if kind == WarcRecordType.unknown:
        raise _BadPage("the record's WARC-Type is unknown")
    if kind not in (WarcRecordType.response, WarcRecordType.resource, WarcRecordType.conversion):
        return str(headers["WARC-Type"]).lower()
    declared, is_encoded = headers.get("Content-Type") or "", False
    if kind == WarcRecordType.response and record.is_http:
        record.parse_http("none", quirks_mode=True)
        http = record.http_headers
        if http.status_code is None:
            raise _BadPage("the record holds no HTTP response")
        if http.status_code not in (200, 203):
            return f"status {min(http.status_code // 100, 9)}xx"
        declared = http.get("Content-Type") or ""
        is_encoded = "Content-Encoding" in http or "Transfer-Encoding" in http
    media = re.split(r"[;,\s]", (headers.get("WARC-Identified-Payload-Type") or declared).strip().lower())[0]
    is_text = kind == WarcRecordType.conversion and media in ("text/plain", "")
    if media and not is_text and media not in _HTML_TYPES:
        return _other_media(media)
    is_whole = record.content_length <= PAGE_LIMIT
    body = _decompressed(data) if is_encoded and is_whole else record.reader.read()
    if not (media or is_text or (detected := detect_mime(body)) in _HTML_TYPES):
        return _other_media(detected)
    if not is_whole:
        raise _BadPage(_TOO_LARGE)
    if "WARC-Segment-Number" in headers:
        raise _BadPage("the page is divided among several records")
    charset = declared.lower().partition("charset=")[2].partition(";")[0].strip("\"' ")
    return _decoded(body, charset).encode() if is_text else _main_text(body, charset)


def _other_media(media: str) -> str:
    return next((each for each in _OTHER_MEDIA if media.startswith(each)), "other media")


def _decompressed(data: bytes) -> bytes:
    """Undo a response's HTTP encodings. Some crawlers have done so, and kept the headers that name them."""
    for encodings in "all", "content", "transfer", "none":
        with suppress(OSError):
            record = _record(data)
            record.parse_http(encodings, quirks_mode=True)
            body = bytearray()
            while len(body) <= PAGE_LIMIT and (block := record.reader.read(1 << 16)):
                body += block
            if encodings in ("all", "content") or _MARKUP.match(body):
                return bytes(body)
    raise _BadPage("the page's HTTP compression is damaged or unknown")


def _main_text(html: bytes, charset: str | None) -> bytes:
    if len(html) > PAGE_LIMIT:
        raise _BadPage(_TOO_LARGE)
    if _is_binary(html):
        raise _BadPage("it is binary data, not HTML")
    if _is_too_deep(html):
        raise _BadPage(f"the page's elements are nested more than {DEPTH_LIMIT:,} deep")
    return extract_plain_text(_decoded(html, charset), main_content=True, alt_texts=False).encode()


def _is_binary(data: bytes) -> bool:
    """Know compressed data, which need have no signature, by its control characters: a tenth of its bytes."""
    if _BINARY.match(data) or b"\0" * 8 in (head := data[:1024]):
        return True
    is_text = _MARKUP.match(head.lstrip(b"\0")) or head[:2] in _UTF16_MARKS
    return not is_text and 25 * len(_CONTROL.findall(head)) > len(head)


def _is_too_deep(html: bytes) -> bool:
    """Count the elements that are open after each block, since the parser cannot be stopped."""
    if len(html) < 4 * DEPTH_LIMIT or (tags := html.count(b"<")) <= DEPTH_LIMIT:
        return False
    if tags - html.count(b"</") <= DEPTH_LIMIT:
        return False
    open_now, block = Counter[bytes](), DEPTH_LIMIT
    for start in range(0, len(html), block):
        for (slash, name), count in Counter(_NESTING_TAG.findall(html, start, start + block)).items():
            open_now[name.lower()] += -count if slash else count
        if (open_now := +open_now).total() > DEPTH_LIMIT:
            return True
    return False


def _decoded(data: bytes, charset: str | None) -> str:
    """Decode by the byte-order mark, as UTF-8 if the bytes are that, as declared, or else as detected."""
    encoding = _UTF16_MARKS.get(data[:2])
    # Servers often name another encoding for UTF-8. ISO-2022 and UTF-16 would pass for it.
    if not (encoding or b"\x1b" in data or b"\0" in data[:16]) and (text := _as_utf8(data)) is not None:
        return text.removeprefix("\ufeff")
    encoding = encoding or map_encoding_to_html5(charset or "", fallback_utf8=False)
    for from_html_meta in True, False:
        if encoding in (None, "utf-8"):
            encoding = detect_encoding(data, from_html_meta=from_html_meta)
    return bytes_to_str(data, encoding or "utf-8", errors="replace", fallback_encodings=())


def _as_utf8(data: bytes) -> str | None:
    """Decode UTF-8, which may be cut off in a character or have a few stray bytes. Return None for anything else."""
    text = codecs.utf_8_decode(data, "replace", False)[0]
    if "\ufffd" not in text:
        return text
    invalid = text.count("\ufffd") - data.count("\ufffd".encode())
    return text if 4 * invalid <= len(text) - len(text.encode("ascii", "ignore")) else None
