"""The key `block_urls`: removes the rows whose URL is at a listed domain or below one."""

import functools
import re
import threading
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from prep.cleaning.counting.tags import MULTIPLIER, U, entry_point
from prep.cleaning.steps import DocumentBatch, Step, Verdict
from prep.core.arrays import Array, Ragged, utf8_rows
from prep.core.errors import InputError
from prep.core.untrusted import printable, some
from prep.text.arrow import column_at
from prep.text.batch import UnreadableData
from prep.text.readers.framing import ByteCounter, Content, unix_lines
from prep.text.source import SourceFile

_URL_COLUMNS = "url", "URL", "Url", "metadata.url", "meta.url", "metadata.WARC-Target-URI"
_HOST = re.compile(r"\s*(?:(?:[A-Za-z][\w+.-]*:)?//)?(?:[^/\\?#]*@)?(\[[^]]*\]|[^/\\?#:\s]*)")
_ENTRY = re.compile(r"""(?:\|\||"?(?:https?://|\*?\.)?)([^\s/:@*?^|,;"<>=\x00-\x1f]+)/?[\^",;]*""")
"""A domain alone, as an Adblock rule, with a wildcard, or as a URL without a path."""
_ADDRESS = re.compile(r"(?:\d+(?:\.\d+){3}|[0-9a-fA-F]*:[0-9a-fA-F]*:[\w:%]*)\s+")
"""Begins a line of a hosts file, which may then have several names."""
_COMMENT = re.compile(r"^\s*(?:!|\[Adblock).*|(?:^|\s)#.*")
_IS_PLAIN = np.array([chr(byte) in "abcdefghijklmnopqrstuvwxyz0123456789.-_" for byte in range(256)])
_DOT, _LINE_FEED = b".\n"
_LONGEST_LINE = 1 << 16


def _normalised(host: str) -> str:
    host = host.strip(".").lower()
    with suppress(UnicodeError):
        return host if host.isascii() else host.encode("idna").decode()
    return host


@entry_point
def _hash_suffixes(data: Array, starts: Array, ends: Array, hashes: Array) -> None:
    """Hash each name backwards, and store at each byte the hash of the name from there on."""
    for row in range(len(starts)):
        state = MULTIPLIER
        for at in range(ends[row] - 1, starts[row] - 1, -1):
            state = (state ^ state >> U(29) ^ U(data[at])) * MULTIPLIER
            hashes[at] = state


def _suffix_hashes(data: Array, starts: Array, ends: Array) -> Array:
    hashes = np.zeros(len(data), np.uint64)
    _hash_suffixes(data, np.ascontiguousarray(starts), np.ascontiguousarray(ends), hashes)
    return hashes


def read_domains(files: Sequence[SourceFile]) -> Array:
    """Return the sorted 64-bit hashes of the domains in files that have one on each line."""
    found = []
    for file in files:
        lines, rest, own = 0, b"", [np.empty(0, np.uint64)]
        try:
            for block in unix_lines(Content.of(file).text(ByteCounter(), 1 << 20)):
                whole, ending, rest = (rest + block).rpartition(b"\n")
                own.append(_hash_lines(whole + ending, lines))
                lines += whole.count(b"\n") + len(ending)
                if len(rest) > _LONGEST_LINE:
                    raise ValueError(f"line {lines + 1:,} is too long for a domain")
            found.append(np.concatenate([*own, _hash_lines(rest + b"\n", lines)]))
            if not len(found[-1]):
                raise ValueError("it lists no domain")
        except (ValueError, UnreadableData) as error:
            raise InputError(printable(f"block_urls: {file.name} cannot be used: {error}.")) from None
    hashes = np.concatenate(found)
    hashes.sort()
    return hashes


def _hash_lines(block: bytes, lines_before: int) -> Array:
    data = np.frombuffer(bytearray(block), np.uint8)
    ends = np.flatnonzero(data == _LINE_FEED)
    starts = np.concatenate([[0], ends + 1])[:-1]
    is_plain = (starts < ends) & (data[starts] != _DOT) & (data[ends - 1] != _DOT)
    is_plain[np.searchsorted(ends, np.flatnonzero(~_IS_PLAIN[data] & (data != _LINE_FEED)))] = False
    domains = []
    for line in np.flatnonzero(~is_plain & (starts < ends)).tolist():
        entry = _COMMENT.sub("", block[starts[line] : ends[line]].decode(errors="replace")).strip()
        for each in entry[address.end() :].split() if (address := _ADDRESS.match(entry)) else [entry]:
            if (found := _ENTRY.fullmatch(each)) and "\ufffd" not in each and (name := _normalised(found[1])):
                domains.append(name)
            elif each:
                raise ValueError(f"line {lines_before + line + 1:,} is not one domain: {entry[:80]!r}")
    values, bounds = utf8_rows(domains)
    plain = _suffix_hashes(data, starts[is_plain], ends[is_plain])[starts[is_plain]]
    return np.concatenate([plain, _suffix_hashes(values, bounds[:-1], bounds[1:])[bounds[:-1]]])


def _hosts(table: pa.Table) -> Ragged:
    for name in _URL_COLUMNS:
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            urls = column_at(table, name).cast(pa.large_string()).to_pylist()
            return utf8_rows(
                _normalised(found[1]) if (found := _HOST.match(url or "")) else "" for url in urls
            )
    raise InputError(
        printable(f"block_urls needs a column url, and there is none among {some(table.column_names)}.")
    )


def blocking_step(files: Sequence[SourceFile]) -> Step:
    lock, load = threading.Lock(), functools.cache(lambda: read_domains(files))

    def judge(documents: DocumentBatch) -> Verdict:
        with lock:
            listed = load()
        values, bounds = _hosts(documents.source_columns)
        starts = np.union1d(bounds[:-1], np.flatnonzero(values == _DOT) + 1)
        starts = starts[starts < len(values)]
        hashes = _suffix_hashes(values, bounds[:-1], bounds[1:])[starts]
        found = starts[listed.take(np.searchsorted(listed, hashes), mode="clip") == hashes]
        blocked = np.zeros(len(bounds) - 1, bool)
        blocked[np.searchsorted(bounds, found, "right") - 1] = True
        return Verdict(blocked[documents.rows])

    return Step("block_urls", [None], judge)
