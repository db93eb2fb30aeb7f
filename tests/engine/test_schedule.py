import threading
import time
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.engine.schedule import in_order


@given(st.lists(st.integers(0, 12), max_size=20), st.integers(1, 5))
def test_results_come_in_order(sizes, workers):
    def chunk(value):
        return lambda: time.sleep(hash(value) % 3 / 5000) or value

    values = [[(piece, index) for index in range(size)] for piece, size in enumerate(sizes)]
    results = in_order((map(chunk, piece) for piece in values), workers)
    assert list(results) == [value for piece in values for value in piece]


def test_an_error_waits_for_its_turn():
    results = in_order(iter([iter([lambda: time.sleep(0.05)]), iter([lambda: 1 / 0])]), 2)
    assert next(results) is None
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_one_serial_piece_keeps_every_worker_busy():
    together = threading.Barrier(3, timeout=30)
    assert sorted(in_order(iter([iter([together.wait] * 3)]), 3)) == [0, 1, 2]


def test_a_separate_opening_thread_does_not_block_the_workers():
    together = threading.Barrier(2, timeout=30)
    assert len(list(in_order((iter([together.wait]) for _ in range(40)), 2, waits=True))) == 40


def test_workers_run_a_bounded_distance_ahead():
    begun = []
    with closing(in_order((iter([lambda: begun.append(1)]) for _ in range(1000)), 2)) as results:
        next(results)
        time.sleep(0.1)
    assert len(begun) < 15
