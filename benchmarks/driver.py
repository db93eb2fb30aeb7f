"""A cluster's driver with 10,000 simulated workers and a million units that do nothing.

The driver, its journal and its replies' pickles are real. Ray is a stand-in that ends the oldest task.
"""

import contextlib
import pickle
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Bench, Row
from prep.engine.cluster import dispatch
from prep.engine.cluster.driver import Driver
from prep.engine.cluster.worker import TaskReply
from prep.engine.job import Job, Target
from prep.engine.phases import Map, Unit
from prep.engine.stage import Stage


def rows(bench: Bench) -> Iterator[Row]:
    units = round(1e6 * bench.scale)
    commands = (
        [sys.executable, "-m", __name__, *map(str, each)]
        for each in ((10_000, units), (100, units), (100, units // 10))
    )
    many, few, short = bench.best(*commands)
    each = 1e6 * many.cpu_seconds / units
    yield Row(
        f"the driver: 10,000 workers, {units:,} units",
        f"{many.cpu_seconds:.0f} CPU s",
        "",
        each,
        "µs per unit",
    )
    yield Row(
        "the same, beside 100 workers",
        "",
        f"{few.cpu_seconds:.0f} CPU s",
        many.cpu_seconds / few.cpu_seconds,
        "×",
        at_most=1.5,
    )
    growth = (few.peak_bytes - short.peak_bytes) / (units - units // 10)
    yield Row("the same, its memory", f"{many.megabytes:,.0f} MB", "", growth, "bytes per unit")


class SimulatedNodes:
    def __init__(self, workers: int, units: int) -> None:
        self._workers, self._left, self._running = workers, units, deque()

    def begin_phase(self, needs, context) -> None:
        pass

    def slots(self) -> int:
        return self._workers

    def names(self) -> list[str]:
        return list(map(str, range(self._workers)))

    def submit(self, work, node, on_end):
        self._running.append((pickle.loads(pickle.dumps(work)), on_end))
        self._left -= work.size
        while len(self._running) > (self._workers if self._left else 0):
            (_, (_, units), _), end = self._running.popleft()
            effects = [
                (0, "record", ("unit",), {"key": key, "files": {}, "result": {"rows": 1}})
                for _, key, _ in units
            ]
            # So long that no task holds two units.
            reply = TaskReply(str(units[0][0] % self._workers), 2 * dispatch.TASK_SECONDS, effects=effects)
            end(pickle.loads(pickle.dumps(reply)))
        return lambda: None


if __name__ == "__main__":
    workers, count = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        (job := Job("nothing", Path(folder))).work_folder("nothing").mkdir(parents=True)
        with contextlib.closing(Stage(job, Target("nothing", None, []))) as stage:
            phase = Map(lambda: (Unit(str(number), number) for number in range(count)), print, total=count)
            Driver(SimulatedNodes(workers, count), [stage], b"").complete(0, lambda: (phase, stage))
            assert len(stage.unit_results) == count
