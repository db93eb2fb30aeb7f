"""Times whole processes, and sets a result beside its goal."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]

# A child's peak memory starts from its parent's, so a small process does the measuring.
_MEASURE = """
import os, subprocess, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid, 0)
print(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""
# Not zeros, which some disks store for nothing.
_WRITE_AND_SYNC = """
import os, sys
block = os.urandom(4 << 20)
with open(sys.argv[1], "wb") as file:
    for left in range(int(sys.argv[2]), 0, -len(block)):
        file.write(block[:left])
    file.flush()
    os.fsync(file.fileno())
"""


@dataclass(frozen=True, order=True)
class Timing:
    seconds: float
    cpu_seconds: float
    peak_bytes: float

    @property
    def megabytes(self) -> float:
        return self.peak_bytes / 1e6


@dataclass(frozen=True)
class Bench:
    work: Path
    corpus: Path
    scale: float
    repeats: int

    @property
    def out(self) -> Path:
        """Where a timed command writes. It is emptied before each run."""
        return self.work / "out"

    def prep(self, *keys: str) -> Command:
        return [sys.executable, "-m", "prep", "tracking=none", f"out={self.out}", *keys]

    def peer(self, name: str, *arguments: object) -> Command:
        return [sys.executable, Path(__file__).parent / "peers" / f"{name}.py", *map(str, arguments)]

    def copy(self, *files: Path) -> Command:
        """What the disk allows: a real copy, synced."""
        return ["sh", "-c", 'cp --reflink=never -t "$0" "$@" && sync "$0"/*', self.out, *files]

    def write(self, size: int) -> Command:
        """What the disk allows where the bytes are computed: a write, synced."""
        return [sys.executable, "-S", "-c", _WRITE_AND_SYNC, self.out / "noise", str(size)]

    def once(self, command: Command) -> Timing:
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir(parents=True)
        os.sync()
        done = subprocess.run(
            [sys.executable, "-S", "-c", _MEASURE, *command], capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
        return Timing(*map(float, done.stdout.split()))

    def best(self, *commands: Command) -> list[Timing]:
        """The commands take turns, so that a slow minute of the machine falls on all of them."""
        rounds = [[self.once(command) for command in commands] for _ in range(self.repeats)]
        return [min(timings) for timings in zip(*rounds, strict=True)]

    def built(self, name: str, build: Callable[[Path], object]) -> Path:
        """A folder of inputs, made on first use."""
        folder = self.work / f"{name}-x{self.scale:g}"
        if not folder.exists():
            partial = self.work / "partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            build(partial)
            partial.rename(folder)
        return folder


@dataclass(frozen=True)
class Row:
    case: str
    ours: str
    beside: str
    result: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    def __str__(self) -> str:
        goal, met = "", ""
        if self.at_least is not None:
            goal, met = f"≥ {self.at_least:g}", "yes" if self.result >= self.at_least else "**no**"
        if self.at_most is not None:
            goal, met = f"≤ {self.at_most:g}", "yes" if self.result <= self.at_most else "**no**"
        result = f"{self.result:.2f}" if self.result < 10 else f"{self.result:.0f}"
        return f"| {self.case} | {self.ours} | {self.beside} | {result} {self.unit} | {goal} | {met} |"
