"""Parquet and Arrow, written by pyarrow."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.text.reading import cause, read, texts_of

TEXTS = ["a", None, "", "é" * 20, "a"]


def write(path, column, rows=2, name="text"):
    table = pa.table({"id": range(len(column)), name: column})
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=rows, write_statistics=False)
    else:
        with (pa.ipc.new_file if path.suffix == ".feather" else pa.ipc.new_stream)(path, table.schema) as out:
            out.write_table(table, rows)
    return path


@pytest.fixture(params=["a.parquet", "a.arrow", "a.feather"])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.mark.parametrize(
    "kind",
    [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())],
    ids=str,
)
def test_every_string_type_gives_the_same_texts(path, kind):
    assert texts_of(write(path, pa.array(TEXTS, kind))) == TEXTS


def test_a_compressed_table_is_read(path):
    assert texts_of(path, gzip.compress(write(path, TEXTS).read_bytes())) == TEXTS


def test_a_table_without_rows_has_none(path):
    assert texts_of(write(path, pa.array([], pa.string()))) == []


def test_the_only_string_column_is_taken_unless_another_is_asked_for(path):
    assert texts_of(write(path, TEXTS, name="body.raw")) == TEXTS
    assert "body.raw" in cause(path, column="text")
    assert "int64" in cause(path, column="id")


def test_invalid_utf8_affects_only_its_row(path):
    result = read(write(path, pa.array([b"a", b"\xff", None, b"b"]).view(pa.string())))
    assert (result.texts, [row for row, _, _ in result.faults]) == (["a", None, None, "b"], [1])


def test_a_cut_off_table_ends_in_a_fault(path):
    result = read(path, write(path, ["x" * 100] * 10).read_bytes()[:-150])
    assert result.texts[-1] is None and "cut off" in result.faults[0][2]


def test_a_huge_row_group_comes_in_several_batches(path):
    texts = [str(i) for i in range(40_000)]
    result = read(write(path, texts, rows=len(texts)))
    assert result.texts == texts and result.batches > 5


def test_tiny_row_groups_are_joined(tmp_path):
    result = read(path := write(tmp_path / "a.parquet", TEXTS * 10, rows=1))
    assert (result.batches, result.source_bytes) == (1, path.stat().st_size)


def test_a_damaged_footer_gives_the_rows_or_a_fault_and_never_aborts(tmp_path):
    pq.write_table(pa.table({"text": ["a", "b"]}), path := tmp_path / "a.parquet", store_schema=False)
    data = path.read_bytes()
    for at in range(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), len(data)):
        result = read(path, data[:at] + b"\0" + data[at + 1 :])
        assert result.faults or result.texts == ["a", "b"]


def test_a_declared_length_beyond_the_file_is_not_allocated(tmp_path):
    data = write(path := tmp_path / "a.arrow", TEXTS, rows=5).read_bytes()
    *_, message = pa.ipc.MessageReader.open_stream(data)
    length = message.body.size.to_bytes(8, "little")
    assert "damaged" in cause(path, data.replace(length, (1 << 60).to_bytes(8, "little")))
