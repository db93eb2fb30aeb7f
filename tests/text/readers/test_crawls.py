import gzip
import random
import time

import brotli
import psutil
import pytest

from prep.text.batch import ReadOptions
from prep.text.corpus import Corpus
from prep.text.files import find_files, find_url
from prep.text.readers import framing, warc
from prep.text.where import parse_where
from tests.crawls_made import DATE, crawl, page, record, response
from tests.servers import FileServer
from tests.text.reading import cause, read, texts_of

HTML = "Content-Type: text/html"
RUSSIAN = "Съешь же ещё этих мягких французских булок, да выпей чаю. Сегодня в городе хорошая погода."
JAPANESE = "今日はとても良い天気ですね。明日は雨が降るそうです。"


def test_only_pages_become_rows(tmp_path):
    records = [
        record(b"software: test", "warcinfo", media="application/warc-fields"),
        record(b"GET / HTTP/1.1\r\n\r\n", "request"),
        response(page("One &amp; two.")),
        response(page("Not found."), status="404 Not Found"),
        response(b"\x89PNG", headers="Content-Type: image/png"),
        response(b"%PDF-1.4", more="WARC-Identified-Payload-Type: application/pdf\r\n"),
        record(b"20240506\nexample.org. 60 IN A 192.0.2.1", media="text/dns"),
        response(page("No type."), headers="Server: x"),
        response(page("Two types."), headers="Content-Type: text/html, text/html"),
        record(page("A resource."), "resource", media="text/html"),
        record(b"Plain <b> text.\n", "conversion", media="text/plain"),
        record(b"HTTP/1.0 200 OK\nContent-Type: TEXT/HTML\n\n" + page("Bare line feeds.")),
        response(
            record(b"An archive in an archive.", "conversion"), headers="Content-Type: application/warc"
        ),
    ]
    expected = [
        "One & two.",
        "No type.",
        "Two types.",
        "A resource.",
        "Plain <b> text.\n",
        "Bare line feeds.",
    ]
    assert texts_of(tmp_path / "a.warc", b"".join(records)) == expected
    assert texts_of(tmp_path / "a.warc.gz", gzip.compress(b"".join(records))) == expected


@pytest.mark.parametrize(
    ("text", "encoding", "declared", "meta"),
    [
        (RUSSIAN, "cp1251", '; charset="Windows-1251"', ""),
        (RUSSIAN, "koi8-r", "", '<meta charset="koi8-r">'),
        (RUSSIAN, "cp1251", "", ""),
        (RUSSIAN, "cp1251", "; charset=utf-8", '<meta charset="utf-8">'),
        (RUSSIAN, "utf-8", "; charset=iso-8859-1", ""),
        (RUSSIAN, "utf-8-sig", "; charset=none", ""),
        (RUSSIAN, "utf-16", "; charset=iso-8859-1", ""),
        (JAPANESE, "shift_jis", "; charset=Shift_JIS", ""),
        (JAPANESE, "iso-2022-jp", "; charset=ISO-2022-JP", ""),
        ("“Café”", "cp1252", "; charset=iso-8859-1", ""),
    ],
)
def test_a_page_is_decoded_whatever_it_declares(tmp_path, text, encoding, declared, meta):
    body = page(text, encoding, meta)
    assert texts_of(tmp_path / "a.warc", response(body, headers=HTML + declared)) == [text]
    if meta or encoding.startswith("utf"):
        assert texts_of(tmp_path / "a.html", body) == [text]


def test_a_cut_character_or_a_stray_byte_does_not_change_the_encoding(tmp_path):
    body = f"<p>{RUSSIAN}".encode()
    assert texts_of(tmp_path / "a.html", body + b"\xd0") == [RUSSIAN]
    assert texts_of(tmp_path / "a.html", body + b"\xa9 2024") == [RUSSIAN + "\ufffd 2024"]


@pytest.mark.parametrize(
    ("headers", "encode"),
    [
        ("Content-Encoding: gzip", gzip.compress),
        ("content-encoding: br", brotli.compress),
        ("Transfer-Encoding: chunked", lambda data: b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data)),
        ("Transfer-Encoding: chunked\r\nContent-Encoding: gzip", gzip.compress),
        ("Transfer-Encoding: chunked\r\nContent-Encoding: gzip", bytes),
        ("Content-Encoding: utf-8", bytes),
    ],
)
def test_http_encodings_are_undone_if_the_crawler_has_not(tmp_path, headers, encode):
    text = " ".join(map(str, range(30_000)))
    assert texts_of(tmp_path / "a.warc", response(encode(page(text)), headers=f"{HTML}\r\n{headers}")) == [
        text
    ]


GOOD = response(page("Good."))
BROKEN = {
    "Content-Length is wrong": GOOD.replace(b"Good.", b"Longer than it says."),
    "Length is wrong": GOOD.replace(b"<p>Good.</p>", b""),
    "no WARC header": GOOD.replace(b"Content-Length", b"Length"),
    "header": b"Some bytes.\r\n",
    "no HTTP response": record(b"<html>"),
    "no WARC-Type": GOOD.replace(b"WARC-Type", b"Type"),
    "WARC-Type is unknown": GOOD.replace(b"Type: response", b"Type: resp0nse"),
    "compression": response(b"\x1f\x8b\x08 no gzip" * 9, headers=f"{HTML}\r\nContent-Encoding: gzip"),
    "binary": response(b"%PDF-1.4 ..."),
    "binary data": response(brotli.compress(page(" ".join(map(str, range(999)))))),
    "several records": response(page("Half"), more="WARC-Segment-Number: 1\r\n"),
    "nested": response(b"<div>" * 200_000 + b"</div>" * 200_000),
}


@pytest.mark.parametrize("words", BROKEN)
def test_a_broken_record_is_one_bad_row(tmp_path, words):
    result = read(tmp_path / "a.warc", GOOD + BROKEN[words] + GOOD)
    assert result.texts == ["Good.", None, "Good."] and words in result.faults[0][2]


def test_an_oversized_page_is_refused_quickly_and_a_large_video_is_no_row(tmp_path):
    large, started = b"<p>a</p>" * (3 << 20), time.process_time()
    bomb = response(gzip.compress(large, 1), headers=f"{HTML}\r\nContent-Encoding: gzip")
    video = response(large, headers="Content-Type: video/mp4")
    result = read(tmp_path / "a.warc", response(large, "https://example.org/big") + bomb + video + GOOD)
    assert result.texts == [None, None, "Good."]
    assert result.faults[0][2] == "the page is larger than 16 MiB (https://example.org/big)"
    assert "16 MiB" in result.faults[1][2] and "16 MiB" in cause(tmp_path / "a.html", large)
    assert time.process_time() - started < 3


def test_damage_loses_only_the_records_that_it_touches_and_is_always_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(warc, "BLOCK", 512)
    rng = random.Random(0)
    texts = [rng.randbytes(rng.randrange(1, 900)).hex() for _ in range(12)]
    members = [gzip.compress(response(page(text)), mtime=0) for text in texts]
    for _ in range(150):
        hit = rng.randrange(1, len(members))
        before, member, after = b"".join(members[:hit]), bytearray(members[hit]), b"".join(members[hit + 1 :])
        cut = read(tmp_path / "a.warc.gz", before + member[: rng.randrange(1, len(member))])
        assert cut.texts == [*texts[:hit], None]
        member[rng.randrange(10, len(member) - 10)] ^= 0xFF
        result = read(tmp_path / "a.warc.gz", before + member + after)
        assert result.texts == [*texts[:hit], None, *texts[hit + 1 :]]
        assert result.source_bytes == len(before + member + after)


def test_a_cut_off_file_keeps_its_whole_records(tmp_path):
    for size in range(1, len(GOOD) - 4):
        assert read(tmp_path / "a.warc", GOOD + GOOD[:size]).texts == ["Good.", None]


def test_one_file_divides_among_processes_that_end_with_the_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(framing, "BATCH_BYTES", 100_000)
    rng, before = random.Random(0), set(psutil.Process().children())
    texts = [rng.randbytes(2000).hex() for _ in range(400)]
    (tmp_path / "a.warc.gz").write_bytes(crawl(texts))
    options = ReadOptions(where=parse_where("url != 'https://example.org/1'"), all_columns=True)
    batches, children = [], set()
    for batch in Corpus(find_files([str(tmp_path)]), options).read(workers=2):
        batches.append(batch)
        children |= set(psutil.Process().children()) - before
    assert len(children) == 2 and not any(child.is_running() for child in children)
    assert [text for batch in batches for text in batch.texts.to_pylist()] == [texts[0], None, *texts[2:]]
    assert batches[0].columns.to_pylist()[2] == {
        "text": texts[2],
        "url": "https://example.org/2",
        "date": DATE,
    }


def test_a_file_is_not_divided_inside_an_archive_that_was_crawled(tmp_path, monkeypatch):
    monkeypatch.setattr(framing, "BATCH_BYTES", 40_000)
    rng = random.Random(0)
    texts = [rng.randbytes(3000).hex() for _ in range(300)]
    inner = response(crawl(texts[:60]), headers="Content-Type: application/gzip")
    outer = [crawl(texts[at : at + 50]) + gzip.compress(inner, 0) for at in range(0, 300, 50)]
    result = read(tmp_path / "a.warc.gz", b"".join(outer))
    assert result.texts == texts and result.batches > 10 and result.source_bytes == len(b"".join(outer))


def test_a_remote_file_gives_the_batches_of_a_local_one(tmp_path, monkeypatch):
    def batches(files):
        return [batch.texts.to_pylist() for batch in Corpus(files, ReadOptions()).read(workers=2)]

    monkeypatch.setattr(framing, "BATCH_BYTES", 400_000)
    rng = random.Random(0)
    (tmp_path / "a.warc.gz").write_bytes(crawl(rng.randbytes(3000).hex() for _ in range(300)))
    with FileServer(tmp_path) as server:
        remote = batches(find_url(f"{server.url}/a.warc.gz", {}))
    assert remote == batches(find_files([str(tmp_path / "a.warc.gz")])) and len(remote) > 3
