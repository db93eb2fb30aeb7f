"""The parts that hold the kept samples of `sft` and `samples`, in source order.

A part has the tables of some batches, and says where each batch's tokens lie: in the part itself, or wherever a
rank or a worker has stored them. So the consumer that writes it copies no stored token.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from prep.core.arrays import Array, bounds_of
from prep.engine.manifest import FileEntry
from prep.engine.parts import PartWriter, StoredArray, StoredBatch, gather, read_part
from prep.engine.stage import Stage

TOKEN = np.dtype("<u4")
TRAINED = np.uint32(1 << 31)
"""The bit of a stored token that puts it in the loss. The other bits are its id."""
SAMPLE = np.dtype(
    [(name, "<u4") for name in ("row", "fate", "length", "trained", "turn", "prefixes")] + [("chat", "<u8")]
)
"""What is known of a sample without its tokens. `turn` counts the kept samples of its chat, and `chat` is a hash."""
PREFIX = np.dtype([("hash", "<u8"), ("length", "<u4"), ("trained", "<u4"), ("kind", "u1")])
"""The start of a sample up to a stop token, or of a chat up to a reply. A chat's has the length 0.

Tokens give the places in a sample. Turns also match where a template writes an earlier reply in another way.
"""
_BATCH = np.dtype([(name, "<i8") for name in ("holder", "offset", "tokens", "samples")])
"""Where a batch's tokens lie. `holder` is a place in the part's `holders`."""
_ARRAYS = {"samples": SAMPLE, "prefixes": PREFIX, "batches": _BATCH}
_FETCHED_BATCHES = 64


class SamplePartWriter:
    def __init__(self, stage: Stage, name: str) -> None:
        self._name, self._part = name, PartWriter(stage, name)
        self._holders: dict[str, int] = {}
        self._arrays = {name: list[Array]() for name in _ARRAYS}
        self.size = 0

    def add(self, samples: Array, prefixes: Array, tokens: Array | StoredArray) -> None:
        if isinstance(tokens, StoredArray):
            holder, offset = tokens.part, tokens.offset
        else:
            holder, offset = self._name, self._part.size
            self._part.add(tokens=tokens)
            self.size += tokens.nbytes
        batch = self._holders.setdefault(holder, len(self._holders)), offset, len(tokens), len(samples)
        for name, array in zip(_ARRAYS, (samples, prefixes, np.array([batch], _BATCH)), strict=True):
            self._arrays[name].append(array)
            self.size += array.nbytes

    def close(self, data: Any, **info: Any) -> FileEntry:
        self._part.add(data, **{name: iter(arrays) for name, arrays in self._arrays.items()})
        count = sum(map(len, self._arrays["samples"]))
        return self._part.close(samples=count, holders=list(self._holders), **info)


@dataclass(frozen=True)
class SamplePart:
    """It reads nothing until it is asked."""

    stage: Stage
    entry: FileEntry

    @property
    def info(self) -> dict[str, Any]:
        """Has the count of its `samples`, and as `holders` the parts with their tokens."""
        assert self.entry.info
        return self.entry.info

    def data(self) -> Any:
        return read_part(self.stage, self.entry)[-1].data

    def read(self, name: str) -> Array:
        """Read its `samples` or their `prefixes`."""
        return self._tables.array(name, _ARRAYS[name]).read()

    def tokens(self, starts: Array, lengths: Array) -> Iterator[Array]:
        """Yield the tokens of some samples, batch by batch. `starts` count the part's tokens, and ascend."""
        batches = self.read("batches")
        bounds = bounds_of(batches["tokens"])
        numbers, firsts = np.unique(bounds.searchsorted(starts, "right") - 1, return_index=True)
        spans = itertools.pairwise([*firsts, len(starts)])
        for number, array, (first, stop) in zip(numbers, self._fetched(batches, numbers), spans, strict=True):
            begins = starts[first:stop] - bounds[number]
            ends = begins + lengths[first:stop]
            gaps = begins[1:] != ends[:-1]
            yield gather(array, np.column_stack([begins[np.append(True, gaps)], ends[np.append(gaps, True)]]))

    def tables(self) -> list[Array]:
        """Read the `samples` of each batch."""
        return np.split(self.read("samples"), bounds_of(self.read("batches")["samples"])[1:-1])

    def batches(self) -> Iterator[tuple[Array, Array]]:
        """Yield each batch's table and tokens."""
        tables, batches = self.tables(), self.read("batches")
        for table, array in zip(tables, self._fetched(batches, np.arange(len(batches))), strict=True):
            yield table, array[: table["length"].sum()].read()

    @functools.cached_property
    def _tables(self) -> StoredBatch:
        return replace(read_part(self.stage, self.entry)[-1], data=None)

    def _fetched(self, batches: Array, numbers: Array) -> Iterator[StoredArray]:
        """Yield the tokens of these batches, unread. Those that lie together are fetched in one request."""

        def run_of(at: int) -> tuple[int, int, int]:
            return batches["holder"][numbers[at]], numbers[at] - at, at // _FETCHED_BATCHES

        for (holder, *_), run in itertools.groupby(range(len(numbers)), run_of):
            part = self.info["holders"][holder]
            arrays = [
                StoredArray(self.stage, part, offset, count * TOKEN.itemsize, TOKEN, range(count))
                for _, offset, count, _ in batches[numbers[list(run)]].tolist()
            ]
            if len(arrays) > 1:
                self.stage.fetch(part, range(arrays[0].offset, arrays[-1].extent().stop))
            yield from arrays
