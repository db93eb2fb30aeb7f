"""Very long strings in JSON, which are decoded apart from their rows."""

import gzip
import json
import random
import tracemalloc

import pytest

from prep.text.readers import framing
from prep.text.readers import json as reader
from prep.text.where import parse_where
from prep.tokens.encoding import rows as block
from tests.corpora import expected, texts, tokenize, write_jsonl, written
from tests.text.reading import read

GOOD = [
    b"a",
    b"word ",
    b"u",
    b"d8",
    b"\\\\",
    b'\\"',
    b"\\n",
    b"\\u00e9",
    b"\\ud83d\\ude00",
    b"\\ud83d",
    b"\\uDE00",
]
GOOD += ["é".encode(), "漢".encode(), "😀".encode()]
BAD = [b"\\x", b'"', b"\t", b"\xff", b"\xe6", b"\\u12", b"\n", b"\\"]


def line(rng):
    def string():
        parts = rng.choices(rng.sample(GOOD, rng.randint(1, 6)), k=rng.choice([0, 3, 40]))
        if rng.random() < 0.03:
            parts.insert(rng.randint(0, len(parts)), rng.choice(BAD))
        return b'"%s"' % b"".join(parts)

    common = b'{"meta": %s, "n": %d, "text": %s}' % (string(), rng.randrange(2), string())
    odd = [b"", b'{"text": null, "meta": %s}' % string(), b"{%s: 1}" % string(), common[:-3], string()]
    return common if rng.random() < 0.9 else rng.choice(odd)


def test_a_few_rows_are_read_as_many_are(tmp_path, monkeypatch):
    for seed in range(100):
        rng = random.Random(seed)
        content = b"\n".join(
            [b'{"text": "a"}', line(rng), line(rng), b'{"text": "b", "n": Inf}' * (seed % 2)]
        )
        by_arrow = read(tmp_path / "a.jsonl", content)
        with monkeypatch.context() as patch:
            patch.setattr(reader, "_FEW_ROWS", 64)
            assert read(tmp_path / "a.jsonl") == by_arrow


@pytest.mark.parametrize("where", [None, "n == 1", "meta != 'aaa'"])
def test_taking_long_strings_out_changes_no_text_and_no_message(where, tmp_path, monkeypatch):
    options = {"column": "text", "where": where and parse_where(where)}
    monkeypatch.setattr(framing, "BATCH_BYTES", 500)
    monkeypatch.setattr(reader, "LONG_STRING", 8)
    for seed in range(12):
        rng = random.Random(seed)
        content = b"\n".join([b'{"text": "a", "n": 1, "meta": "b"}', *(line(rng) for _ in range(30))])
        whole = read(tmp_path / "a.jsonl", content, **options)
        with monkeypatch.context() as patch:
            patch.setattr(reader, "LONG_FRAME", 0)
            assert read(tmp_path / "a.jsonl", **options) == whole


@pytest.mark.parametrize(
    "name, pack", [("a.jsonl", bytes), ("a.jsonl.gz", lambda data: gzip.compress(data, 1))]
)
def test_a_long_line_is_never_parsed_whole(name, pack, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "LONG_FRAME", 50_000)
    monkeypatch.setattr(reader, "LONG_STRING", 1000)
    sizes, rows = [], ["first", '😀 "quoted"\n' * 10_000, "last"]
    record, by_arrow = reader._record, reader._read
    monkeypatch.setattr(
        reader, "_read", lambda data, schema: sizes.append(len(data)) or by_arrow(data, schema)
    )
    monkeypatch.setattr(reader, "_record", lambda data: sizes.append(len(data)) or record(data))
    content = "".join(json.dumps({"text": row}) + "\n" for row in rows).encode()
    assert read(tmp_path / name, pack(content)).texts == rows
    assert max(sizes) < len(content) / 2  # the head, by which the format is detected


def test_a_frame_of_one_long_row_is_in_memory_once():
    tracemalloc.start()
    try:
        blocks = (b"x" * 9999 + (b"\n" if n == 399 else b"x") for n in range(400))
        [frame] = framing.frames(blocks, framing.last_line, 10_000)
        assert len(frame) == 4_000_000 and tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_long_rows_are_encoded_in_fragments_with_the_ids_of_the_whole(monkeypatch):
    monkeypatch.setattr(block, "_LONG_ROW", 500)
    monkeypatch.setattr(block, "_FRAGMENT", 101)
    rows = [text.replace(" a", " 漢😀") for text in texts(60, words=200)]
    rows[5] = None
    write_jsonl("in/a.jsonl", rows)
    keys = {"tokens": 4000, "val_tokens": 2000, "val_every": 4}
    tokenize("in", **keys)
    assert written("out") == expected(rows, **keys)
