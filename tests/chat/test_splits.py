"""Best-fit packing, against a plain version of the same rule."""

import random

import pytest

from prep.chat.splits import best_fit


def plain_best_fit(lengths, capacity):
    totals = []
    for length in sorted(lengths, reverse=True):
        fitting = [total for total in totals if total + length <= capacity]
        if fitting:
            totals.remove(max(fitting))
        totals.append(max(fitting, default=0) + length)
    return sorted(totals)


@pytest.mark.parametrize("seed", range(40))
def test_every_sample_goes_once_into_the_fullest_row_with_room(seed):
    rng = random.Random(seed)
    capacity = rng.choice([1, 2, 7, 64, 1000])
    lengths = [rng.randint(1, rng.randint(1, capacity)) for _ in range(rng.randrange(200))]
    rows = best_fit(lengths, capacity)
    assert sorted(each for row in rows for each in row) == list(range(len(lengths)))
    assert sorted(sum(lengths[each] for each in row) for row in rows) == plain_best_fit(lengths, capacity)


@pytest.mark.parametrize("capacity", [2048, 4096, 32768])
def test_lengths_like_those_of_chats_fill_98_percent(capacity):
    rng = random.Random(0)
    lengths = [n for _ in range(10_000) if (n := 20 + int(rng.lognormvariate(6, 0.8))) <= capacity]
    assert sum(lengths) >= 0.98 * capacity * len(best_fit(lengths, capacity))


def test_rows_are_not_sorted_by_length():
    assert best_fit([6, 9, 7, 8], 10) == [[0], [1], [2], [3]]
