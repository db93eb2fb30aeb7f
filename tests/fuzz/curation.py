"""Targets for fastText models, crawls, lists of domains, and the index of an output of `clean`."""

import functools
import gzip
import os
import random
import shutil
import struct
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

import prep
from prep.cleaning.annotation.fasttext import FastText
from prep.cleaning.annotation.fasttext_file import read_fasttext
from prep.cleaning.blocklist import read_domains
from prep.cleaning.earlier import INDEX
from prep.stores.files import Input
from prep.text.readers import warc
from prep.text.readers.pages import Pages, warc_pages
from prep.text.source import SourceFile
from tests import crawls_made as made

_TEXTS = pa.array(["", "good bad größer __label__a " * 30, "é" * 300 + " a </s> b"], pa.large_string())


def fasttext(data: bytes, folder: Path) -> None:
    (path := folder / "m.bin").unlink(missing_ok=True)  # the last one may still be mapped
    path.write_bytes(data)
    model = FastText(read_fasttext(path, "m.bin"))
    for label in None, len(model.labels) - 1:
        labels, scores = model.predict(_TEXTS, label)
        assert all(0 <= each < len(model.labels) for each in labels)
        assert all(0 <= each < 1.01 for each in scores)


def fasttext_file(loss=3, quantised=False, buckets=4, max_chars=3, weight=0.5) -> bytes:
    """With two words, two labels and both kinds of n-grams. A quantised one keeps two of its buckets."""

    def matrix(rows: int) -> bytes:
        values = np.linspace(-1, weight, 512, dtype="<f4")
        if not quantised:
            return struct.pack("<?2q", False, rows, 2) + values[-2 * rows :].tobytes()
        codes = struct.pack("<2?2qi", True, True, rows, 2, rows) + bytes(range(rows))
        norms = bytes(rows) + struct.pack("<4i", 1, 1, 1, 1) + values[:256].tobytes()
        return codes + struct.pack("<4i", 2, 1, 2, 2) + values.tobytes() + norms

    data = struct.pack("<2i12id", 793712314, 12, 2, 5, 5, 1, 5, 2, loss, 3, buckets, 1, max_chars, 100, 1e-4)
    data += struct.pack("<3i2q", 4, 2, 2, 100, 2 if quantised else -1)
    for number, word in enumerate([b"good", b"</s>", b"__label__a", b"__label__b"]):
        data += word + struct.pack("<xqb", 9 - number, number > 1)
    data += struct.pack("<4i", 0, 1, 3, 0) * quantised
    return data + matrix(4 if quantised else 2 + buckets) + matrix(2)


def _pages(data: bytes, size: int) -> Pages:
    blocks = (data[at : at + size] for at in range(0, len(data), size))
    pages = warc_pages(warc.records(blocks, data.startswith(b"\x1f\x8b")))
    assert all(
        isinstance(pages.texts[a:b].decode(), str) for a, b in pairwise(accumulate(pages.sizes, initial=0))
    )
    "".join(filter(None, (*pages.urls, *pages.dates))).encode()  # Arrow takes UTF-8 alone
    return pages


def crawl(data: bytes, folder: Path) -> None:
    """A file that has no fault gives the same pages wherever its blocks end."""
    whole, divided = _pages(data, warc.BLOCK), _pages(data, 61)
    assert whole == divided or (any(whole.faults) and any(divided.faults))
    assert (start := warc.record_start(data, 1)) is None or data.startswith(b"\x1f\x8b", start)


def crawl_record(data: bytes, folder: Path) -> None:
    """The record is given its true length, which a mutation would seldom keep."""
    head, _, block = data.partition(b"\r\n\r\n")
    _pages(b"WARC/1.0\r\nContent-Length: %d\r\n%s\r\n\r\n%s\r\n\r\n" % (len(block), head, block), warc.BLOCK)


def domains(data: bytes, folder: Path) -> None:
    (path := folder / "domains.txt").write_bytes(data)
    assert len(read_domains([SourceFile(Input.of_file(path))]))


def clean(folder: Path, name: str, **keys: object) -> list[bytes]:
    dataset, out = {"path": str(folder / f"{name}.txt"), "document": "line"}, folder / name
    prep.run("clean", dataset=dataset, out=str(out), dedup="near", tracking="none", **keys)
    return [path.read_bytes() for path in sorted(out.rglob("*.parquet"))]


@functools.cache
def _earlier(folder: Path) -> tuple[dict[Path, bytes], list[bytes]]:
    """Clean a corpus. Return the files of its index, and what a second corpus gives against it."""
    rng = random.Random(0)
    pages = [" ".join(f"w{rng.randrange(999)}" for _ in range(60)) for _ in range(3)]
    (folder / "old.txt").write_text(f"{pages[0]}\n{pages[0]} a\n{pages[1]}\n")
    (folder / "new.txt").write_text(f"{pages[0]} a b\n{pages[1]}\n{pages[2]}\n")
    clean(folder, "old")
    files = {path: path.read_bytes() for path in sorted((folder / "old" / INDEX).iterdir(), reverse=True)}
    return files, clean(folder, "new", dedup_against=str(folder / "old"))


def dedup_index(data: bytes, folder: Path) -> None:
    """The input flips bits of the index, as a disk would: the files keep their sizes and times."""
    files, expected = _earlier(folder)
    for path, content in files.items():
        flips, data = data[: len(content)].ljust(len(content), b"\0"), data[len(content) :]
        before = path.stat()
        path.write_bytes(bytes(a ^ b for a, b in zip(content, flips, strict=True)))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    shutil.rmtree(folder / "new", ignore_errors=True)
    assert clean(folder, "new", dedup_against=str(folder / "old")) == expected


MODELS = [fasttext_file(loss) for loss in (1, 3, 4)]
QUANTISED_MODELS = [fasttext_file(quantised=True)]
_CHUNKED = b"%x\r\n%s\r\n0\r\n\r\n" % (len(_body := gzip.compress(made.page("Hi."), mtime=0)), _body)
_RECORDS = [
    made.response(made.page("Größe", "latin-1"), headers="Content-Type: text/html; charset=latin1"),
    made.response(made.page("東京", "shift-jis", '<meta charset="sjis">'), headers="Server: a"),
    made.response(_CHUNKED, headers="Content-Encoding: gzip\r\nTransfer-Encoding: chunked"),
    made.record("Größe".encode(), "conversion", media="text/plain"),
]
CRAWLS = [made.crawl(["One.", "Two."]), _RECORDS[0] + _RECORDS[3], gzip.compress(_RECORDS[3] * 2, mtime=0)]
RECORDS = [each.removeprefix(b"WARC/1.0\r\n").replace(b"Content-Length", b"Length") for each in _RECORDS]
DOMAINS = [
    b"a.test\nb.c.test",
    "\ufeff# Ours\r\n0.0.0.0 A.test # ads\r\n||bücher.test^\r\n".encode(),
    '*.a.test\r"https://b.test/",\r'.encode("utf-16"),
]
