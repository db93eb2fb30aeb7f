"""The pauses of the retry policy."""

import pytest

from prep.stores.retry import RetryPolicy


@pytest.mark.parametrize(("failures", "seconds"), [(1, 2), (2, 4), (5, 32), (6, 60), (5000, 60)])
def test_the_pause_doubles_up_to_its_limit(failures, seconds):
    assert RetryPolicy(4, 2.0, 60).pause(failures) == pytest.approx(seconds, rel=0.25)


def test_a_longer_first_or_requested_pause_is_kept():
    assert RetryPolicy(4, 600, 60).pause(3) == pytest.approx(600, rel=0.25)
    assert RetryPolicy(4, 2, 60).pause(1, requested=100) == 100
