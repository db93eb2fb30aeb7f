"""Reads a file once, and passes the same blocks to its hash and to the checks of its content."""

import itertools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from prep.core.errors import InputError
from prep.core.threads import prefetched
from prep.engine.manifest import hash_like

BLOCK = 1 << 21


@dataclass
class Span:
    """A byte range to check. `count` counts the bad values in a block, and `fault` words their total.

    Every block is a multiple of `unit` bytes long.
    """

    start: int
    length: int
    unit: int
    count: Callable[[memoryview], int]
    fault: Callable[[int], str]
    bad: int = 0


@dataclass(frozen=True)
class Content:
    """The checks of one file: spans to scan, faults already found, and faults that show after the scan."""

    spans: Sequence[Span] = ()
    faults: Sequence[str] = ()
    final_faults: Callable[[], Sequence[str]] = field(default=tuple)

    def all_faults(self) -> list[str]:
        return [
            *self.faults,
            *(span.fault(span.bad) for span in self.spans if span.bad),
            *self.final_faults(),
        ]


@dataclass(frozen=True)
class Scanner:
    advance: Callable[[int], None]
    stopping: threading.Event
    overlap: bool
    """Read and check on a second thread, since one thread hashes a file."""

    def scan(self, path: Path, size: int, spans: Sequence[Span], recorded: str | None) -> str:
        """Read a file, run the checks of its spans, and return its hash of the `recorded` kind, if any."""
        hashed = recorded is not None
        digest, blocks = hash_like(recorded or ""), _checked_blocks(path, size, spans)
        ahead = self.overlap and hashed and size > 4 * BLOCK
        with closing(blocks), closing(prefetched(blocks) if ahead else blocks) as source:
            for block in source:
                if self.stopping.is_set():
                    break
                if hashed:
                    digest.update(block)
                self.advance(len(block))
        return digest.hexdigest()


def _checked_blocks(path: Path, size: int, spans: Sequence[Span]) -> Generator[memoryview, None, None]:
    buffer_size = min(size, max([BLOCK, *(span.unit for span in spans)]))
    buffers = itertools.cycle([np.empty(buffer_size, np.uint8).data for _ in range(2)])
    with open(path, "rb") as file:
        for length, span in _regions(size, spans):
            step = buffer_size - buffer_size % span.unit if span else buffer_size
            for at in range(0, length, max(1, step)):
                block = next(buffers)[: min(step, length - at)]
                if file.readinto(block) != len(block):
                    raise InputError("it shrank while it was being read")
                if span:
                    span.bad += span.count(block)
                yield block


def _regions(size: int, spans: Sequence[Span]) -> Iterator[tuple[int, Span | None]]:
    """Yield the length of each consecutive region of a file, with its span if it has one."""
    end = 0
    for span in sorted((each for each in spans if each.length), key=lambda each: each.start):
        yield span.start - end, None
        yield span.length, span
        end = span.start + span.length
    yield size - end, None
