import os
import subprocess
import sys

import numba
from numba.core import event

from prep.core.compiled import kernel
from prep.core.progress import Progress

SCRIPT = """
import sys
import numpy as np
from prep.quant import arithmetic
values = np.ones((1, 16), np.float32)
arithmetic.rotate(values, 16)
hits = sum(arithmetic.rotate.stats.cache_hits.values())
print(values.sum(), hits, any(n in sys.modules for n in ("scipy.linalg", "awkward")))
"""


def test_a_cached_kernel_runs_without_loading_the_compiler(monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", "cache")
    printed = [subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split() for _ in range(2)]
    assert printed == [["16.0", "0", "True"], ["16.0", "1", "False"]]


def test_progress_says_why_a_first_run_stands_still(monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", os.path.abspath("cache"))
    bar = Progress("Reading", 10)

    def double(value):
        return 2 * value

    class Watcher(event.Listener):
        def on_start(self, event):
            seen.append(bar.status())

        on_end = on_start

    seen = []
    with event.install_listener("numba:compile", Watcher()):
        assert kernel(double)(2) == 4
    assert "compiling" in seen[0]
    assert "compiling" not in bar.status()
