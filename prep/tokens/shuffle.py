"""A seeded shuffle of more documents than memory holds: an external sort by a random key each.

The first pass writes runs, each sorted and divided into the same ranges of keys.
The second reads one range from every run, and sorts that.
"""

import itertools
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from prep.core.stage import Stage
from prep.tokens.documents import Array, batches

RUN_BYTES = 96 << 20
_HEADER = struct.Struct("<2q")


def shuffled(
    documents: Iterator[bytes], seed: int, size: int, stage: Stage, tag: str, on_dealt: Callable[[int], None]
) -> Iterator[bytes]:
    """`size` is about the bytes to come. It sets the memory used, and has no effect on the order."""
    ranges = max(1, -(-size // RUN_BYTES))
    bounds = np.array([(number << 64) // ranges for number in range(1, ranges)], np.uint64)
    # The raw stream, which numpy keeps the same from version to version.
    random, runs = np.random.PCG64(seed), []
    for number, run in enumerate(batches(documents, RUN_BYTES)):
        keys, name = random.random_raw(len(run)), f"run-{tag}-{number}"
        if not stage.finished(name):
            file = stage.create(name)
            for data in _ranges(run, keys, bounds):
                file.write(data)
            stage.keep(file)
        runs.append(stage.path_of(name))
        on_dealt(sum(map(len, run)))
    offsets = [0] * len(runs)
    for _ in range(ranges):
        yield from _merged(runs, offsets)


def _ranges(run: list[bytes], keys: Array, bounds: Array) -> Iterator[bytes | Array]:
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    for start, end in itertools.pairwise([0, *np.searchsorted(keys, bounds).tolist(), len(run)]):
        chosen = [run[index] for index in order[start:end].tolist()]
        sizes = np.fromiter(map(len, chosen), np.int64, len(chosen))
        yield _HEADER.pack(len(chosen), int(sizes.sum())) + keys[start:end].tobytes() + sizes.tobytes()
        yield from map(b"".join, batches(iter(chosen), 4 << 20))


def _merged(runs: list[Path], offsets: list[int]) -> Iterator[bytes]:
    """The next range of every run, in the order of the keys. Moves `offsets` on."""
    keys, documents = [np.empty(0, np.uint64)], list[bytes]()
    for number, path in enumerate(runs):
        with open(path, "rb") as file:
            file.seek(offsets[number])
            count, size = _HEADER.unpack(file.read(_HEADER.size))
            keys.append(np.frombuffer(file.read(8 * count), np.uint64))
            ends, data = np.frombuffer(file.read(8 * count), np.int64).cumsum().tolist(), file.read(size)
            documents += [data[start:end] for start, end in itertools.pairwise([0, *ends])]
            offsets[number] = file.tell()
    return map(documents.__getitem__, np.argsort(np.concatenate(keys), kind="stable").tolist())
