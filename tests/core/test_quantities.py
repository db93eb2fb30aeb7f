import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep import PrepError
from prep.core.quantities import count_of, parse_count, parse_size
from prep.core.secrets import redact
from prep.core.untrusted import natural_key


def test_only_one_thing_is_singular():
    assert [count_of(count, "row") for count in (0, 1, 1200)] == ["0 rows", "1 row", "1,200 rows"]
    assert [count_of(count, "copy", "copies") for count in (1, 2)] == ["1 copy", "2 copies"]


@pytest.mark.parametrize("typed", ["3e9", "3B", "3b", "3000M", "3_000_000_000", 3e9, "0.003T", "3000000k"])
def test_counts_as_people_type_them(typed):
    assert parse_count(typed) == 3_000_000_000


@pytest.mark.parametrize("typed", ["-1", "1.5", "3GB", "", "nan", "inf", "1e99", True, "3,000"])
def test_what_is_no_count_is_refused(typed):
    with pytest.raises(PrepError):
        parse_count(typed)


@given(st.integers(0, 2**63 - 1))
def test_counts_are_exact_to_64_bits(count):
    assert parse_count(f"{count:_}") == parse_count(f"{count // 1000}.{count % 1000:03}k") == count


@pytest.mark.parametrize(
    "typed, size", [("5GB", 5 * 10**9), ("5GiB", 5 << 30), (5, 5 << 20), ("1.5 kb", 1500)]
)
def test_sizes_as_people_type_them(typed, size):
    assert parse_size(typed) == size


def test_a_large_bare_size_is_ambiguous():
    with pytest.raises(PrepError, match="ambiguous"):
        parse_size(5_000_000_000)


def test_natural_order_reads_numbers():
    assert sorted(["p-10", "p-2", "p-1b", "p"], key=natural_key) == ["p", "p-1b", "p-2", "p-10"]


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me:hunter2@localhost/db",
        "see https://localhost/a.parquet?X-Amz-Signature=hunter2&b=1.",
        "postgresql://me:a/hunter2@localhost/db",
        "https://localhost/a?sig=a,hunter2",
        "backend.api_key=hunter2",
        "hf_hunter2" + "a" * 30,
    ],
)
def test_secrets_are_masked(text):
    assert "hunter2" not in redact(text)
