"""Finds the documents in a token artifact's train split by offset or by content, from their EOTs."""

import bisect
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from prep.core.arrays import Array
from prep.tokens.artifact import TokenArtifact
from prep.tokens.offset_index import read_index

BATCH_TOKENS = 1 << 20
_PROBES = 8


class Location(NamedTuple):
    """Where a document lies in train. This is the same in every format, whether its EOT comes first or last."""

    number: int
    start: int
    end: int


class TrainDocuments:
    """Scans from the nearest known boundary. Valid only if no text encoded to the EOT's id."""

    def __init__(self, artifact: TokenArtifact) -> None:
        self.artifact, self.files = artifact, artifact.files("train")
        self.tokens, self.count = artifact.tokens("train"), artifact.stats["train"]["documents"]
        self._boundaries = [(entry.tokens, entry.documents) for entry in read_index(artifact.stats)]
        self._batch = functools.lru_cache(maxsize=1)(lambda start: self.read(start, start + BATCH_TOKENS))
        self._ends_from = functools.lru_cache(maxsize=8)(self._scan)

    def read(self, start: int, stop: int) -> Array:
        """Read ids, with each document's EOT last."""
        return self.artifact.read(self.files, start, min(stop, self.tokens))

    def at(self, offset: int) -> Location:
        assert 0 <= offset < self.tokens
        place = bisect.bisect_right(self._boundaries, offset, key=lambda boundary: boundary[0])
        start, number = self._boundaries[place - 1]
        while (ends := self._ends_from(start))[-1] <= offset:
            start, number = int(ends[-1]), number + len(ends)
            bisect.insort(self._boundaries, (start, number))
        index = int(np.searchsorted(ends, offset, "right"))
        return Location(number + index, int(ends[index - 1]) if index else start, int(ends[index]))

    def bounds(self) -> Iterator[tuple[Array, Array]]:
        """Yield the starts and ends of all documents, batch by batch."""
        start = 0
        while start < self.tokens:
            ends = self._ends_from(start)
            yield np.append(start, ends[:-1]), ends
            start = int(ends[-1])

    def copies(self, ids: Array, stop: int) -> Iterator[int]:
        """Yield the start of each document before offset `stop` that has exactly these ids."""
        for starts, ends in self.bounds():
            if (first := int(starts[0])) >= stop:
                return
            candidates = starts[(ends - starts == len(ids)) & (starts < stop)]
            if len(candidates) > 1:  # then all lie in one batch, where most can be ruled out at once
                for place in np.linspace(0, len(ids) - 1, _PROBES, dtype=np.int64):
                    candidates = candidates[self._batch(first)[candidates - first + place] == ids[place]]
            yield from (s for s in candidates.tolist() if np.array_equal(self.read(s, s + len(ids)), ids))

    def _scan(self, start: int) -> Array:
        """Return the ends of the documents from a boundary on: those within one batch, and at least one."""
        tokenizer = self.artifact.vocabulary
        # If the BOS has the EOT's id, only every second one ends a document.
        step, seen = 1 + (tokenizer.bos == tokenizer.eot), 0
        for at in range(start, self.tokens if self.count > 1 else 0, BATCH_TOKENS):
            eots = np.flatnonzero(self._batch(at) == tokenizer.eot)
            if len(ends := eots[step - 1 - seen :: step] + at + 1):
                return ends if at == start else ends[:1]
            seen += len(eots)
        return np.array([self.tokens])
