import itertools
import signal
import sys

import pytest

from prep.core.signals import deferred, terminable
from prep.engine.locks import folder_lock, is_flocked


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_at_any_line_leaves_the_gate_open(tmp_path, number):
    """Or the clean-up that follows would wait for its own process."""

    def trace(frame, event, argument):
        if next(lines) == chosen:
            signal.raise_signal(number)
        return trace

    with folder_lock(tmp_path):  # pays for the imports
        assert is_flocked(tmp_path / ".prep/gate.lock")
    stopped = 0
    for chosen in itertools.count(step=7):
        lines = itertools.count()
        try:
            with terminable():
                sys.settrace(trace)
                try:
                    with folder_lock(tmp_path):
                        pass
                finally:
                    sys.settrace(None)
        except KeyboardInterrupt:
            stopped += 1
            assert not is_flocked(tmp_path / ".prep/gate.lock"), chosen
        if next(lines) <= chosen:
            break
    assert stopped > 100


@pytest.mark.parametrize("signals", [1, 3])
def test_a_signal_waits_for_the_end_of_the_block_and_a_second_one_does_not(signals):
    survived = 0
    with terminable(), pytest.raises(KeyboardInterrupt), deferred():
        for _ in range(signals):
            signal.raise_signal(signal.SIGTERM)
            survived += 1
    assert survived == 1
