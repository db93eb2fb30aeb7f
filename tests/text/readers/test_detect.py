"""Text formats as people commonly save them, and damaged ones."""

import bz2
import gzip
import json
import lzma
import random

import pyarrow as pa
import pytest

from prep.core.errors import InputError
from prep.text.readers import framing, plain
from tests.text.reading import cause, read, texts_of

PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
TRICKY = ["2020-01-01", "007", "NA", "null"]


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.jsonl", jsonl(TRICKY), TRICKY),
        ("a.csv", "text\n" + "\n".join(TRICKY), TRICKY),
        ("a.jsonl", jsonl(["a\ud800", None]), ["a\ufffd", None]),
        ("a.jsonl", jsonl(["\udc00b"]), ["\ufffdb"]),
        ("a.jsonl", '{"Text":"a","id":"x"}', ["a"]),
        ("a.jsonl", '{"body":"a","id":1}', ["a"]),
        ("a.jsonl", '[{"text":"a"}]', ["a"]),
        ("a.json", jsonl("ab"), ["a", "b"]),
        ("a.json", '["a", "b"]', ["a", "b"]),
        ("a.jsonl", ("\ufeff" + jsonl("ab").decode()).encode("utf-16-be"), ["a", "b"]),
        ("a.jsonl.gz", jsonl("ab"), ["a", "b"]),
        ("a.jsonl", "", []),
        ("a.csv", "", []),
        ("a.txt", "", [""]),
        ("a.csv", "sep=;\r\nid;Text\r\n1;a,b\r\n;\r\n", ["a,b"]),
        ("a.csv", 'id, text\n1, a b\n2, " c, d"\n', ["a b", " c, d"]),
        ("a.csv", "id, text\n1, a b\n", ["a b"]),
        ("a.csv", "id,text\n1, a b\n", [" a b"]),
        ("a.csv", "My export,\n\nid,text\n1,a\n", ["a"]),
        ("a.csv", 'id,text\r1,"a\nb"\r', ["a\nb"]),
        ("a.csv", "id,text\r1,a\r2,b\r", ["a", "b"]),
        ("a.csv", 'id,text\n1,a 5" disk\n2,"b\nc"\n', ['a 5" disk', "b\nc"]),
        ("a.csv", "id;body\n1;a\n2;text\n", ["a", "text"]),
        ("a.tsv", 'id\ttext\n1\t"Go," she said\n2\t"b\n', ['"Go," she said', '"b']),
        ("data", gzip.compress(jsonl("ab"), mtime=0), ["a", "b"]),
        ("data", "id,text\n1,a\n", ["a"]),
        ("data.raw", "Once, a text.\n", ["Once, a text.\n"]),
    ],
)
def test_a_file_as_people_save_it_gives_its_texts(tmp_path, name, content, texts):
    assert texts_of(tmp_path / name, content) == texts


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", '{"title":"a","body":"b"}', "title, body"),
        ("a.jsonl", '{"text":1}', "a number"),
        ("a.json", '{"version":"1","data":[{"text":"a"}]}', "nested in data"),
        ("a.json", '[{"text":"a"},{"text":"b"', "cut off"),
        ("a.csv", "title,body\na,b\n", "title, body"),
        ("a.csv", "This is no header at all\nnor this\n", "add a header"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "never closed"),
        ("a.csv", b"id,text\n1,caf\xe9\n", "UTF-8"),
        ("a.jsonl", jsonl("ab").decode().encode("utf-16-be"), "without a byte-order mark"),
        ("a.csv", "id,text\n1,a\n".encode("utf-32-le"), "without a byte-order mark"),
        ("a.txt", "Один день из жизни кота.".encode("utf-16-le"), "without a byte-order mark"),
        ("a.txt", "text".encode("utf-16")[:-1], "not valid UTF-16"),
        ("a.txt", b"caf\xe9", "UTF-8"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("a.jsonl.gz", "<!DOCTYPE html><html>", "HTML"),
        ("a.parquet", "", "empty"),
        ("a.parquet", "not parquet at all", "damaged"),
        ("a.jsonl.gz", gzip.compress(jsonl("a"), mtime=0) + b"more that is not gzip", "damaged"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, name, content, words):
    assert words in cause(tmp_path / name, content)


@pytest.mark.parametrize(
    "bad", [b'{"id":1}', b'{"text":2}', b"null", b'{"text":"\xff"}', b'{"text":"x"}{"text":"y"}', b"[" * 5000]
)
def test_a_bad_json_line_keeps_its_place(tmp_path, bad):
    result = read(tmp_path / "a.jsonl", jsonl("a") + bad + b"\n" + jsonl("b"))
    assert result.texts == ["a", None, "b"]
    assert [fault[:2] for fault in result.faults] == [(1, 2)]


@pytest.mark.parametrize("kind", PACKERS)
def test_every_member_of_an_archive_is_read(tmp_path, kind):
    texts = [str(i) * 50 for i in range(300)]
    data = b"".join(PACKERS[kind](jsonl(texts[i : i + 3])) for i in range(0, 300, 3))
    result = read(tmp_path / f"a.jsonl.{kind}", data)
    assert (result.texts, result.source_bytes) == (texts, len(data))


@pytest.mark.parametrize("kind", PACKERS)
def test_a_cut_off_archive_gives_its_good_rows_and_then_a_fault(tmp_path, kind):
    rng = random.Random(0)
    texts = [rng.randbytes(300).hex() for _ in range(2000)]
    result = read(tmp_path / f"a.jsonl.{kind}", PACKERS[kind](jsonl(texts))[:-5000])
    good = len(result.texts) - 1
    assert good > 1000 and result.texts == texts[:good] + [None]
    assert "cut off" in result.faults[0][2]


def test_a_long_text_streams_whole_characters(tmp_path, monkeypatch):
    monkeypatch.setattr(plain, "LONG_TEXT", 1000)
    (text,) = texts_of(tmp_path / "a.txt", "€\r\n" * 500_000)
    assert "".join(block.decode() for block in text.blocks()) == "€\n" * 500_000
    (text,) = texts_of(tmp_path / "a.txt", b"a\n" * 1000 + b"\xff")
    with pytest.raises(InputError, match="line 1,001"):
        list(text.blocks())


WET = b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: 5\r\n\r\nHello\r\n\r\n" * 2


@pytest.mark.parametrize("name", ["a.warc", "a.warc.wet.gz", "a.txt", "a.jsonl", "a.csv.gz", "crawl"])
def test_an_archive_of_pages_is_read_whatever_its_name(tmp_path, name):
    content = gzip.compress(WET) if name.endswith(".gz") else WET
    assert texts_of(tmp_path / name, content) == ["Hello", "Hello"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.xml", '<mediawiki xml:lang="en">\n<siteinfo/><page>a</page></mediawiki>', "XML dump"),
        ("a.xml", '<?xml version="1.0"?>\n<posts>\n <row Id="1" />\n <row Id="2" />\n</posts>', "XML dump"),
        ("wiki_00", '<doc id="1">\nA\n</doc>\n<doc id="2">\nB\n</doc>\n', "XML dump"),
        ("a.xml.gz", gzip.compress(b'<?xml version="1.0"?><dblp><x/></dblp>'), "XML dump"),
        ("a.txt", "From a@b.org Mon Jan  1 10:00:00 2024\nSubject: Hi\n\nHello\n", "mailbox"),
        ("a.sql", "-- MySQL dump 10.13\n--\nINSERT INTO page VALUES (1,'a');\n", "database dump"),
        ("a.txt", '{"text": "a"}\n{"text": "b"}\n', ".jsonl"),
        ("a.txt", '[\n {\n  "text": "a"\n }\n]\n', ".jsonl"),
        ("a.txt", "id\tbody\n1\tA text.\n2\tAnother.\n", ".tsv"),
        ("a.dat", 'id,body\n1,"A, b\nc"\n2,d\n3,e\n', ".csv"),
        ("a.txt", b"a.txt".ljust(512, b"\0") + b"Hello", "binary"),
    ],
)
def test_a_collection_is_not_one_document(tmp_path, name, content, words):
    assert words in cause(tmp_path / name, content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "WARC/1.0 is a format.\nIt has records.\n"),
        ("a.txt", "From here to there is far.\nNote: it rains.\n"),
        ("a.txt", "Well, yes\nOh, no\nAh, well\n"),
        ("a.txt", "A text that quotes <|endoftext|> in a line.\n"),
        ("a.md", "```\n<|endoftext|>\n```\n"),
        ("pom.xml", '<?xml version="1.0"?>\n<project><name>a</name></project>'),
        ("a.vue", "<!DOCTYPE html><html><body><article>a</article><article>b</article></body></html>"),
        ("a.py", 'text, size = "a", 1\n'),
        ("a.js", '["a", "b"].forEach(print)\n'),
    ],
)
def test_a_document_that_only_resembles_one_is_read(tmp_path, name, content):
    assert texts_of(tmp_path / name, content) == [content]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_lines_of_endoftext_divide_a_text_file(tmp_path, monkeypatch, end):
    monkeypatch.setattr(framing, "BATCH_BYTES", 300_000)
    stories = [f"Story {n}.\n\nThe end{'.' * (n % 50)}" for n in range(40_000)]
    content = "\n<|endoftext|>\n".join(["", *stories]).replace("\n", end).encode()
    result = read(tmp_path / "a.txt", content + f"{end}<|endoftext|>{end}".encode() + b"\xff")
    assert result.texts == [*stories, None] and result.batches > 1
    assert result.faults[0][:2] == (len(stories), content.count(b"\n") + 3)
