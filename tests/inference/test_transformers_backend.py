import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from prep.inference.inputs import Row
from prep.inference.transformers_backend import prefix_groups, take_batch, windows


def numbered(rows):
    return [Row(number, np.array(ids, np.int64)) for number, ids in enumerate(rows)]


@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=5), max_size=20))
def test_only_rows_that_no_other_row_extends_are_computed(rows):
    found = prefix_groups(numbered(rows))
    assert sorted(row.number for group in found for row in group) == list(range(len(rows)))
    assert all(np.array_equal(group[0].ids[: len(row.ids)], row.ids) for group in found for row in group)
    unextended = {tuple(a) for a in rows if not any(len(b) > len(a) and b[: len(a)] == a for b in rows)}
    assert sorted(tuple(group[0].ids) for group in found) == sorted(unextended)


@given(st.lists(st.integers(1, 100), max_size=40), st.integers(1, 400))
def test_batches_keep_to_the_budget_and_hold_little_padding(lengths, budget):
    waiting, taken = prefix_groups(numbered([number] * length for number, length in enumerate(lengths))), []
    while waiting:
        batch = [len(group[0].ids) for group in take_batch(waiting, budget)]
        assert len(batch) == 1 or len(batch) * max(batch) <= budget
        assert min(batch) >= 0.85 * max(batch)
        taken += batch
    assert taken == sorted(lengths, reverse=True)


def test_rows_of_one_length_fill_the_budget():
    assert len(take_batch(prefix_groups(numbered([number] * 10 for number in range(9))), 45)) == 4


def test_windows_read_rows_lazily():
    rows = iter(range(7))
    assert (next(windows(rows, 3)), list(windows(rows, 3))) == ([0, 1, 2], [[3, 4, 5], [6]])
