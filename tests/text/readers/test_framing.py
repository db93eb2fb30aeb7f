"""However a file is cut into blocks and batches, it gives back the rows that were written."""

import csv
import gzip
import io
import json
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prep.text.readers import framing
from prep.text.readers.framing import Content
from tests.text.reading import cause, read, texts_of

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
texts = st.lists(st.text('ab "\\,;\t\n[]{}é😀\u2028', max_size=8), max_size=8)
sizes = st.integers(1, 40)
encodings = st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("framing")


@contextmanager
def cut_every(size):
    text = Content.text
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(framing, "BATCH_BYTES", size)
        patch.setattr(framing, "OVERLAP", 3)
        patch.setattr(Content, "text", lambda self, counter, _=0: text(self, counter, size))
        yield


@quick
@given(texts, sizes, encodings, st.sampled_from(["\n", "\r\n", "\n \n"]), st.booleans())
def test_json_lines(folder, rows, size, encoding, end, packed):
    data = end.join(json.dumps({"id": row, "text": row}, ensure_ascii=packed) for row in rows).encode(
        encoding
    )
    with cut_every(size):
        assert texts_of(folder / "a.jsonl", gzip.compress(data) if packed else data) == rows


@quick
@given(texts, sizes, encodings, st.sampled_from([None, 0, 2]), st.booleans())
def test_json_arrays_and_indented_objects(folder, rows, size, encoding, indent, array):
    records = [{"meta": [{"text": "no"}, row], "text": row} for row in rows]
    data = "\n".join(json.dumps(value, indent=indent) for value in ([records] if array else records))
    with cut_every(size):
        assert texts_of(folder / "a.json", data.encode(encoding)) == rows


@quick
@given(texts, sizes, encodings, st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
def test_csv(folder, rows, size, encoding, separator, quoting):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, quoting=quoting).writerows([("id", "text"), *enumerate(rows)])
    with cut_every(size):
        assert texts_of(folder / "a.csv", out.getvalue().encode(encoding)) == rows


@quick
@given(
    st.lists(st.lists(st.text("abé", min_size=1), min_size=1, max_size=3), max_size=5), sizes, st.booleans()
)
def test_lines_and_paragraphs(folder, paragraphs, size, windows):
    data = "\n \n\n".join(map("\n".join, paragraphs)).replace("\n", "\r\n" if windows else "\n")
    with cut_every(size):
        assert texts_of(folder / "a.txt", data, document="line") == [x for lines in paragraphs for x in lines]
        assert texts_of(folder / "a.txt", document="paragraph") == list(map("\n".join, paragraphs))
        assert texts_of(folder / "a.txt") == [data.replace("\r\n", "\n")]


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_fault_keeps_its_row_and_line_across_batches(tmp_path, size):
    with cut_every(size):
        lines = read(tmp_path / "a.jsonl", '{"text":"a"}\n\n{"text":\n{"text":"b"}\n')
        table = read(tmp_path / "a.csv", 'id,text\n1,"a\nb"\n\n2,x,y\n3,c\n')
    assert (lines.texts, lines.faults[0][:2]) == (["a", None, "b"], (1, 3))
    assert (table.texts, table.faults[0][:2]) == (["a\nb", None, "c"], (1, 5))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(framing, "ROW_LIMIT", 100)
    with cut_every(16):
        assert "longer than" in cause(tmp_path / "a.txt", pack(b"x" * 1000), document="line")
