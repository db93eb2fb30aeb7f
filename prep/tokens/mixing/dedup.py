"""Finds the documents that a mix drops as duplicates, with memory that does not grow with their number.

A stream is one split of one input, in the order in which it is read. Sorting all hashes settles most documents: one
whose hash is new to all streams is kept, and a later copy within a stream is dropped. A document that several streams
hold goes to the one that reads it first, which depends on what each has kept so far, so only those take a loop.
"""

import contextlib
import heapq
import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from prep.core.arrays import Array, as_binary
from prep.core.threads import grouped, ordered_map
from prep.engine import sorting
from prep.engine.manifest import FileEntry
from prep.engine.parts import PartWriter, read_part
from prep.engine.sorting import ALL_KEYS, Records, Run, TemporaryFile
from prep.engine.stage import Stage
from prep.tokens.mixing.reading import IdBatch, first_tokens

_AT_ONCE = 1 << 12


def hash_rows(batch: IdBatch) -> Array:
    """Return a row for each document: the two halves of its 128-bit hash, and its length."""
    documents, rows = as_binary(*batch), np.empty((len(batch.lengths), 3), np.uint64)
    for at in range(0, len(rows), _AT_ONCE):
        digests = b"".join(map(xxhash.xxh3_128_digest, documents.slice(at, _AT_ONCE).to_pylist()))
        rows[at : at + _AT_ONCE, :2] = np.frombuffer(digests, "<u8").reshape(-1, 2)
    rows[:, 2] = batch.lengths
    return rows


def hash_start(batches: Iterator[IdBatch], tokens: int) -> Iterator[Array]:
    return map(hash_rows, first_tokens(batches, tokens))


def write_hashes(stage: Stage, name: str, batches: Iterable[IdBatch]) -> None:
    part = PartWriter(stage, name)
    for batch in batches:
        part.add(rows=hash_rows(batch))
    part.close()


def read_hashes(stage: Stage, part: FileEntry) -> Iterator[Array]:
    return (batch.array("rows", np.uint64).read().reshape(-1, 3) for batch in read_part(stage, part))


BLOCK = 1 << 18
"""The documents in memory at once, of all streams together."""
CLAIMS_IN_MEMORY = 32 << 20

# A document's label is one of these, or the positive number of a content that several streams hold.
_UNIQUE, _DUPLICATE = 0, -1


class Entrant(NamedTuple):
    """How a blend reads a stream."""

    weight: float
    skip: int = 0
    stop: float = math.inf
    """The tokens after which no document of it is read."""


class Duplicates:
    def __init__(self, folder: Path, threads: int) -> None:
        self._folder, self._threads = folder, threads
        self._files = contextlib.ExitStack()
        self._table = self._files.enter_context(contextlib.closing(TemporaryFile(folder)))
        """A length and a label for each document."""
        self._starts = [0]
        """The documents before each stream."""
        self._contents = 0
        self._claims: bytearray | _BytesOnDisk = bytearray()
        """A bit for each shared content, which is set once a stream has kept it."""

    def find(self, streams: Iterable[Iterable[Array]]) -> None:
        """Label the documents of all streams, given their `hash_rows`."""
        with contextlib.closing(TemporaryFile(self._folder)) as labels:
            with contextlib.closing(TemporaryFile(self._folder)) as hashes:
                runs = self._spill_hashes(streams, hashes)
                numbers = range(self._starts[-1] + 1)
                with contextlib.closing(self._sorted(runs, ALL_KEYS)) as by_hash:
                    runs = sorting.spill(labels, map(self._labelled, by_hash), numbers, 1)
            with contextlib.closing(self._sorted(runs, numbers)) as by_number:
                for records in by_number:
                    self._store_labels(records.rows.view(np.int64))
        if (size := self._contents // 8 + 1) <= CLAIMS_IN_MEMORY:
            self._claims = bytearray(size)
        else:
            file = self._files.enter_context(contextlib.closing(TemporaryFile(self._folder)))
            self._claims = _BytesOnDisk(file, size)

    def decide(self, streams: Sequence[int], entrants: Sequence["Entrant"]) -> None:
        """Give each shared content to the stream that reads it first, in a blend of these."""
        block = max(1, BLOCK // len(streams))
        turns = [self._turns(*each, block) for each in zip(streams, entrants, strict=True)]
        # The merge resumes a stream when its turn has come, and the stream then decides one document.
        for _ in heapq.merge(*turns) if self._contents else ():
            pass

    def release(self, stream: int, read: int) -> None:
        """Free the contents that a decided stream won after its first `read` documents, where its blend ended."""
        for _, table in self._blocks(stream, read, BLOCK):
            for content in table[table[:, 1] > 0, 1].tolist():
                self._claims[content >> 3] &= ~(1 << (content & 7))

    def claim(self, stream: int) -> None:
        """Take all contents that a stream has not lost, whether or not it was read."""
        for _, table in self._blocks(stream, 0, BLOCK):
            for content in table[table[:, 1] > 0, 1].tolist():
                self._claims[content >> 3] |= 1 << (content & 7)

    def kept(self, stream: int, first: int, count: int) -> Array:
        """Tell which of a stream's documents are kept. The answer ends where its hashes did."""
        start = self._starts[stream] + first
        kept: Array = self._read(start, min(start + count, self._starts[stream + 1]))[:, 1] != _DUPLICATE
        return kept

    def close(self) -> None:
        self._files.close()

    def _sorted(self, runs: list[Run], keys: range) -> Generator[Records, None, None]:
        return sorting.in_key_order(runs, keys, self._folder, self._threads, sorting.RUN_BYTES // 2)

    def _spill_hashes(self, streams: Iterable[Iterable[Array]], file: TemporaryFile) -> list[Run]:
        def lots() -> Iterator[tuple[int, Array]]:
            for stream in streams:
                first = self._starts[-1]
                for group in grouped(stream, len, BLOCK):
                    yield first, (rows := np.concatenate(group))
                    first += len(rows)
                self._starts.append(first)

        def encode(lot: tuple[int, Array]) -> tuple[Array, list[Array]]:
            # Dropping a lot's own copies keeps a very common document from filling one section.
            first, rows = lot
            table = np.full((len(rows), 2), _UNIQUE, np.int64)
            table[:, 0], rows[:, 2] = rows[:, 2], np.arange(first, first + len(rows))
            rows, repeats = _with_repeats(rows.take(sorting.stable_order(rows[:, 0]), axis=0))
            table[rows[repeats, 2].view(np.int64) - first, 1] = _DUPLICATE
            return table, sorting.encode_run([Records(rows.compress(~repeats, axis=0))], ALL_KEYS)

        runs = []
        with contextlib.closing(ordered_map(encode, lots(), self._threads, 1)) as encoded:
            for table, run in encoded:
                self._table.append([table])
                runs.append(Run(file, file.append(run)))
        return runs

    def _labelled(self, by_hash: Records) -> Records:
        """Return the number and the label of each document whose hash occurs again."""
        rows, repeats = _with_repeats(by_hash.rows)
        several = repeats | np.append(repeats[1:], False)
        numbers, repeats = rows[several, 2].view(np.int64), repeats[several]
        streams = np.searchsorted(self._starts, numbers, "right")
        in_another = repeats & (streams != np.roll(streams, 1))
        contents = np.cumsum(~repeats) - 1
        shared = np.zeros(len(numbers), bool)
        shared[contents[in_another]] = True
        labels = np.where(shared, self._contents + shared.cumsum(), _UNIQUE)[contents]
        labels[repeats & ~in_another] = _DUPLICATE
        self._contents += int(shared.sum())
        return Records(np.column_stack([numbers, labels]).compress(labels != _UNIQUE, axis=0).view(np.uint64))

    def _store_labels(self, rows: Array) -> None:
        for part in np.split(rows, np.flatnonzero(np.diff(rows[:, 0] // BLOCK)) + 1):
            first = int(part[0, 0])
            table = self._read(first, int(part[-1, 0]) + 1)
            table[part[:, 0] - first, 1] = part[:, 1]
            self._table.write(table, 16 * first)

    def _turns(self, stream: int, entrant: "Entrant", block: int) -> Iterator[tuple[float, int]]:
        """Yield the blend's priority before deciding each shared document. Skipped ones are decided at once."""
        claims, given, read, (weight, skip, stop) = self._claims, 0, 0, entrant
        for first, table in self._blocks(stream, 0, block):
            lengths, labels = table.T
            blended = (starts := read + lengths.cumsum() - lengths) >= skip
            sizes = lengths * blended
            unique = (sizes * (labels == _UNIQUE)).cumsum()
            shared = np.flatnonzero((labels > 0) & (~blended | bool(weight)) & (starts < stop))
            columns, lost = (shared, labels[shared], sizes[shared], unique[shared]), []
            for index, content, size, before in zip(*(each.tolist() for each in columns), strict=True):
                if size:
                    yield (given + before) / weight, stream
                if claims[content >> 3] >> (content & 7) & 1:
                    lost.append(index)
                else:
                    claims[content >> 3] |= 1 << (content & 7)
                    given += size
            given, read = given + int(unique[-1]), read + int(lengths.sum())
            if lost:
                labels[lost] = _DUPLICATE
                self._table.write(table, 16 * first)

    def _blocks(self, stream: int, first: int, size: int) -> Iterator[tuple[int, Array]]:
        stop = self._starts[stream + 1]
        for start in range(self._starts[stream] + first, stop, size):
            yield start, self._read(start, min(start + size, stop))

    def _read(self, start: int, stop: int) -> Array:
        return self._table.read(np.empty((stop - start, 2), np.int64), 16 * start)


def _with_repeats(rows: Array) -> tuple[Array, Array]:
    """Finish sorting rows that are in the order of half their hash, and mark those that repeat the one before."""
    same = rows[1:, 0] == rows[:-1, 0]
    if (same & (rows[1:, 1] != rows[:-1, 1])).any():  # among billions of documents, 64 bits do collide
        rows = rows[np.lexsort((rows[:, 1], rows[:, 0]))]
        same &= rows[1:, 1] == rows[:-1, 1]
    return rows, np.append(False, same)


class _BytesOnDisk:
    """Stands in for a bytearray of zeros that would be too large."""

    def __init__(self, file: TemporaryFile, size: int) -> None:
        self._file, self._byte = file, np.zeros(1, np.uint8)
        file.write(self._byte, size - 1)

    def __getitem__(self, index: int) -> int:
        return int(self._file.read(self._byte, index)[0])

    def __setitem__(self, index: int, value: int) -> None:
        self._byte[0] = value
        self._file.write(self._byte, index)
