"""Blends the stored samples of named sources: takes each one's share of the tokens, and interleaves them."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import xxhash

from prep.chat.sample_parts import SamplePart
from prep.chat.splits import shard_count, shards_of
from prep.core.arrays import Array, bounds_of

Select = Callable[[int], Array]
"""Returns the places of some samples of a part, given its number."""
_LOT_BITS = 20
"""Each chat draws one of so many lots, and a source gives those up to some lot. So memory is flat."""


class Blend:
    def __init__(
        self, parts: Sequence[SamplePart], samples: Sequence[int], weights: Sequence[float] | None, seed: int
    ) -> None:
        """`samples` has the count of each source. The parts hold them in that order."""
        self._parts, self._weights, self._sources = parts, weights, bounds_of(list(samples))
        self._firsts = bounds_of([part.info["samples"] for part in parts])
        self._seed = np.uint64(xxhash.xxh3_64_intdigest(str(seed).encode()))

    def labelled(self, select: Select) -> Select:
        """Select the same places, each with its source."""
        return lambda number: self._drawn(select, number)[0]

    def weighted(self, select: Select) -> Select:
        """Select the largest blend with these shares of tokens that repeats no sample. Chats stay whole."""
        if self._weights is None:
            return self.labelled(select)
        tokens = np.zeros((len(self._weights), 1 << _LOT_BITS), np.int64)
        for number in range(len(self._parts)):
            places, lots = self._drawn(select, number)
            np.add.at(tokens, (places["source"], lots), places["length"])
        np.cumsum(tokens, axis=1, out=tokens)
        wanted = np.array(self._weights) * (tokens[:, -1] / self._weights).min()
        # Of the totals on either side of a share, the nearer. A source that has chats gives at least one.
        last = np.array(
            [
                np.where(own > 0, abs(own - count), np.inf).argmin()
                for own, count in zip(tokens, wanted, strict=True)
            ]
        )

        def chosen(number: int) -> Array:
            places, lots = self._drawn(select, number)
            return np.asarray(places[lots <= last[places["source"]]])

        return chosen

    def shards(self, select: Select, max_length: int) -> Iterator[Array]:
        """Yield shards that hold an equal slice of each source, spread evenly by tokens."""

        def own(source: int, numbers: range, at: int) -> Array:
            places = select(numbers[at])
            return np.asarray(places[places["source"] == source])

        total = sum(int(select(number)["length"].sum()) for number in range(len(self._parts)))
        count, slices = shard_count(total, max_length), []
        for source, (start, stop) in enumerate(zip(self._sources, self._sources[1:], strict=False)):
            numbers = range(self._firsts.searchsorted(start, "right") - 1, self._firsts.searchsorted(stop))
            if stop > start:
                slices.append(
                    shards_of(functools.partial(own, source, numbers), len(numbers), max_length, count)
                )
        for shard in zip(*slices, strict=True):
            if len(places := np.concatenate(shard)):
                ends = [bounds_of(each["length"]) for each in shard]
                middles = np.concatenate([(each[:-1] + each[1:]) / max(1, each[-1]) for each in ends])
                yield places[np.argsort(middles, kind="stable")]

    def _drawn(self, select: Select, number: int) -> tuple[Array, Array]:
        """Return the selected places with their sources, and each one's lot, by its chat's place in the source."""
        places, table = select(number), self._parts[number].read("samples")
        at = bounds_of(table["length"]).searchsorted(places["start"])
        chats = self._firsts[number] + at - table["turn"][at]
        places["source"] = sources = self._sources.searchsorted(chats, "right") - 1
        mixed = (chats - self._sources[sources]).astype(np.uint64) + self._seed
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):  # SplitMix64
            mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
        return places, (mixed >> np.uint64(64 - _LOT_BITS)).astype(np.int64)
