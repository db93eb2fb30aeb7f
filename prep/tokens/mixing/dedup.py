"""Finds the documents that a mix drops as duplicates, with memory that does not grow with their number.

A stream is one split of one input, in the order in which it is read. Sorting all hashes settles most documents: one
whose hash is new to all streams is kept, and a later copy within a stream is dropped. A document that several streams
hold goes to the one that reads it first, which depends on what each has kept so far, so only those take a loop.
"""

import contextlib
import heapq
import math
from collections.abc import Generator, Iterable, Iterator, MutableSequence, Sequence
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
UNIQUE, REPEAT = 0, -1


class Entrant(NamedTuple):
    """How a blend reads a stream."""

    weight: float
    skip: int = 0
    stop: float = math.inf
    """The tokens after which no document of it is read."""


class Contested(NamedTuple):
    """Consecutive documents of a stream, of which only those that another stream holds too are listed."""

    rows: Array
    """For each: its index, its content, the tokens that it would give, and the unique tokens before it."""
    unique: int
    """The unique tokens of all."""
    lost: MutableSequence[int]
    """Gets the indices of those that another stream has read first."""


def contested(lengths: Array, labels: Array, read: int, entrant: Entrant) -> tuple[Array, int]:
    """Return the `rows` and `unique` of documents that follow `read` tokens of their stream."""
    starts = read + lengths.cumsum() - lengths
    sizes = lengths * (blended := starts >= entrant.skip)
    unique = (sizes * (labels == UNIQUE)).cumsum()
    shared = np.flatnonzero((labels > 0) & (~blended | bool(entrant.weight)) & (starts < entrant.stop))
    return np.column_stack([shared, labels[shared], sizes[shared], unique[shared]]), int(unique[-1])


class Claims:
    """A bit for each shared content, which is set once a stream has kept it."""

    def __init__(self, folder: Path, contents: int) -> None:
        self._file = TemporaryFile(folder) if (size := contents // 8 + 1) > CLAIMS_IN_MEMORY else None
        self._bits = _BytesOnDisk(self._file, size) if self._file else bytearray(size)

    def decide(self, streams: Sequence[tuple[float, Iterable[Contested]]]) -> None:
        """Give each content to the stream that reads it first, in a blend with these weights."""
        # The merge resumes a stream when its turn has come, and the stream then decides one document.
        for _ in heapq.merge(*(self._turns(number, *each) for number, each in enumerate(streams))):
            pass

    def set(self, contents: Array, claimed: bool) -> None:
        for content in contents.tolist():
            self._bits[content >> 3] = self._bits[content >> 3] & ~(1 << (content & 7)) | claimed << (
                content & 7
            )

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _turns(self, stream: int, weight: float, blocks: Iterable[Contested]) -> Iterator[tuple[float, int]]:
        """Yield the blend's priority before deciding each document. Skipped ones are decided at once."""
        bits, given = self._bits, 0
        for rows, unique, lost in blocks:
            for index, content, size, before in zip(*rows.T.tolist(), strict=True):
                if size:
                    yield (given + before) / weight, stream
                if bits[content >> 3] >> (content & 7) & 1:
                    lost.append(index)
                else:
                    bits[content >> 3] |= 1 << (content & 7)
                    given += size
            given += unique


class Duplicates:
    """Finds the duplicates in one process."""

    def __init__(self, folder: Path, threads: int) -> None:
        self._folder, self._threads = folder, threads
        self._files = contextlib.ExitStack()
        self._table = self._files.enter_context(contextlib.closing(TemporaryFile(folder)))
        """A length and a label for each document."""
        self._starts = [0]
        """The documents before each stream."""
        self._contents = 0
        self._claims = Claims(folder, 0)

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
        self._claims = self._files.enter_context(contextlib.closing(Claims(self._folder, self._contents)))

    def decide(self, streams: Sequence[int], entrants: Sequence[Entrant]) -> None:
        """Give each shared content to the stream that reads it first, in a blend of these."""
        size, each = max(1, BLOCK // len(streams)), zip(streams, entrants, strict=True)
        if self._contents:
            self._claims.decide([(own.weight, self._contested(stream, own, size)) for stream, own in each])

    def release(self, stream: int, read: int) -> None:
        """Free the contents that a decided stream won after its first `read` documents, where its blend ended."""
        for _, table in self._blocks(stream, read, BLOCK):
            self._claims.set(table[table[:, 1] > 0, 1], False)

    def claim(self, stream: int) -> None:
        """Take all contents that a stream has not lost, whether or not it was read."""
        for _, table in self._blocks(stream, 0, BLOCK):
            self._claims.set(table[table[:, 1] > 0, 1], True)

    def kept(self, stream: int, first: int, count: int) -> Array:
        """Tell which of a stream's documents are kept. The answer ends where its hashes did."""
        start = self._starts[stream] + first
        kept: Array = self._read(start, min(start + count, self._starts[stream + 1]))[:, 1] != REPEAT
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
            table = np.full((len(rows), 2), UNIQUE, np.int64)
            table[:, 0], rows[:, 2] = rows[:, 2], np.arange(first, first + len(rows))
            rows, repeats = first_copies(rows)
            table[repeats - first, 1] = REPEAT
            return table, sorting.encode_run([Records(rows)], ALL_KEYS)

        runs = []
        with contextlib.closing(ordered_map(encode, lots(), self._threads, 1)) as encoded:
            for table, run in encoded:
                self._table.append([table])
                runs.append(Run(file, file.append(run)))
        return runs

    def _labelled(self, by_hash: Records) -> Records:
        labels, contents = labelled(by_hash.rows, self._starts, self._contents)
        self._contents += contents
        return labels

    def _store_labels(self, rows: Array) -> None:
        for part in np.split(rows, np.flatnonzero(np.diff(rows[:, 0] // BLOCK)) + 1):
            first = int(part[0, 0])
            table = self._read(first, int(part[-1, 0]) + 1)
            table[part[:, 0] - first, 1] = part[:, 1]
            self._table.write(table, 16 * first)

    def _contested(self, stream: int, entrant: Entrant, size: int) -> Iterator[Contested]:
        read = 0
        for first, table in self._blocks(stream, 0, size):
            lengths, labels = table.T
            yield Contested(*contested(lengths, labels, read, entrant), lost := list[int]())
            read += int(lengths.sum())
            if lost:
                labels[lost] = REPEAT
                self._table.write(table, 16 * first)

    def _blocks(self, stream: int, first: int, size: int) -> Iterator[tuple[int, Array]]:
        stop = self._starts[stream + 1]
        for start in range(self._starts[stream] + first, stop, size):
            yield start, self._read(start, min(start + size, stop))

    def _read(self, start: int, stop: int) -> Array:
        return self._table.read(np.empty((stop - start, 2), np.int64), 16 * start)


def first_copies(rows: Array) -> tuple[Array, Array]:
    """Sort rows of a hash and a number. Return the first of each hash, and the numbers of the others."""
    rows = rows.view(np.uint64)
    rows, repeats = _with_repeats(rows.take(sorting.stable_order(rows[:, 0]), axis=0) if len(rows) else rows)
    return rows.compress(~repeats, axis=0), rows[repeats, 2].view(np.int64)


def labelled(by_hash: Array, starts: Sequence[int], before: int) -> tuple[Records, int]:
    """Return the number and the label of each document whose hash occurs again, and the count of shared contents.

    `starts` has the number of each stream's first document, and the contents' numbers follow `before`.
    """
    rows, repeats = _with_repeats(by_hash)
    several = repeats | np.roll(repeats, -1)
    numbers, repeats = rows[several, 2].view(np.int64), repeats[several]
    streams = np.searchsorted(starts, numbers, "right")
    in_another = repeats & (streams != np.roll(streams, 1))
    contents = np.cumsum(~repeats) - 1
    shared = np.zeros(len(numbers), bool)
    shared[contents[in_another]] = True
    labels = np.where(shared, before + shared.cumsum(), UNIQUE)[contents]
    labels[repeats & ~in_another] = REPEAT
    found = np.column_stack([numbers, labels]).compress(labels != UNIQUE, axis=0)
    return Records(found.view(np.uint64)), int(shared.sum())


def _with_repeats(rows: Array) -> tuple[Array, Array]:
    """Finish sorting rows that are in the order of half their hash, and mark those that repeat the one before."""
    same = rows[1:, 0] == rows[:-1, 0]
    if (same & (rows[1:, 1] != rows[:-1, 1])).any():  # among billions of documents, 64 bits do collide
        rows = rows[np.lexsort((rows[:, 1], rows[:, 0]))]
        same &= rows[1:, 1] == rows[:-1, 1]
    return rows, np.append(False, same)[: len(rows)]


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
