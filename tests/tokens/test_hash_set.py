import contextlib

import numpy as np
import pytest
import xxhash

from prep.core.arrays import ragged_of
from prep.tokens import held_out


@pytest.mark.parametrize("sizes", [range(300), [5000, 0, 1]], ids=["short", "long"])
def test_a_row_has_the_same_hash_among_short_rows_and_long_ones(sizes):
    rng = np.random.default_rng(0)
    rows = [rng.integers(256, size=size, dtype=np.uint8) for size in sizes]
    found = held_out.hash_rows(ragged_of(rows))
    assert found.tolist() == [xxhash.xxh3_64_intdigest(row.tobytes()) for row in rows]


@pytest.mark.parametrize("in_memory", [1, 700, 1 << 22])
def test_the_set_answers_as_a_plain_one(in_memory, monkeypatch, tmp_path):
    monkeypatch.setattr(held_out, "IN_MEMORY", in_memory)
    rng, plain = np.random.default_rng(1), set()
    # Values that differ only in their middle bits pass the filter together.
    values = rng.integers(1 << 64, size=3000, dtype=np.uint64)
    values = np.concatenate([values, values ^ np.uint64(1 << 20), np.array([0, 2**64 - 1], np.uint64)])
    with contextlib.closing(held_out.HashSet(tmp_path)) as ours:
        for _ in range(40):
            ours.add(added := rng.choice(values, rng.choice([0, 1, 30, 600])))
            plain.update(added.tolist())
            asked = rng.choice(values, 100)
            assert ours.holds(asked).tolist() == [each in plain for each in asked.tolist()]
