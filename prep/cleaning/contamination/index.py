"""The items of benchmarks, indexed to find the documents that hold one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
import xxhash

from prep.cleaning.contamination.items import Items
from prep.cleaning.contamination.table import (
    GRAM,
    Boilerplate,
    GramTable,
    Search,
    build_table,
    gram_hashes,
    joined,
)
from prep.cleaning.steps import DocumentBatch, Step, Verdict
from prep.cleaning.words import STEP, WORD_MASK, word_hashes
from prep.core.arrays import Array, Ragged, bounds_of, utf8_rows
from prep.core.errors import InputError
from prep.core.untrusted import printable, some

SHORTEST, LONGEST = 3, 15
"""The words of a question that is matched in this way."""
_FAR, _NEAR = 100, 8
"""The words that may come between a question and its answer: enough for a list of choices, or for a label."""
_DISTINCTIVE = 6
"""A question and answer of fewer words could meet by chance, and must be near each other."""
_COMMON = {"yes", "no", "true", "false"}
_SIEVE = 1 << 20


class ShortItem(NamedTuple):
    item: int
    question: Array
    """The hashes of its words."""
    answers: str
    """One on each line. Any of them counts."""


class ShortItems:
    """Finds the items that are too short for 8-grams to tell: by the whole question, and soon after it the answer."""

    def __init__(self, items: Sequence[ShortItem]) -> None:
        lines = [[line.strip() for line in each.answers.splitlines()] for each in items]
        words = word_hashes(utf8_rows(line for own in lines for line in own))
        rows = (words.row(row)[:GRAM] & WORD_MASK for row in range(len(words.bounds) - 1))
        self._answers: dict[bytes, list[tuple[int, bytes, int]]] = defaultdict(list)
        for (item, question, _), own in zip(items, lines, strict=True):
            for line, answer in zip(own, rows, strict=False):
                weak = len(line) == 1 or line.lower() in _COMMON or len(question) + len(answer) < _DISTINCTIVE
                if len(answer):
                    reach = (_NEAR if weak else _FAR) + len(answer)
                    self._answers[question.tobytes()].append(
                        (item, answer.tobytes(), reach * answer.itemsize)
                    )
        self.items = np.array([each[0] for own in self._answers.values() for each in own], np.int64)
        questions = [np.frombuffer(key, np.uint64) for key in self._answers]
        self._sieve = np.zeros(_SIEVE, bool)
        self._sieve[[_places(each[-SHORTEST:])[0] for each in questions]] = True
        self._hashes = {
            size: np.sort(np.array([q for q in questions if len(q) == size]) @ _powers(size))
            for size in set(map(len, questions))
        }

    def search(self, words: Ragged) -> Iterator[tuple[int, int]]:
        """Yield each document with each item that it holds."""
        if not self._answers:
            return
        values = words.values
        ends = np.flatnonzero(self._sieve.take(_places(values))) + SHORTEST
        documents = np.searchsorted(words.bounds, ends) - 1
        room, hashes = ends - words.bounds[documents], np.zeros(len(ends), np.uint64)
        for size in range(1, max(self._hashes) + 1):
            hashes = hashes * STEP + (values.take(ends - size, mode="clip") & WORD_MASK)
            if (known := self._hashes.get(size)) is None:
                continue
            found = (known[np.searchsorted(known[:-1], hashes)] == hashes) & (room >= size)
            for end, document in zip(ends[found].tolist(), documents[found].tolist(), strict=True):
                stop = min(end + _FAR + GRAM, words.bounds[document + 1])
                question, after = (
                    (each & WORD_MASK).tobytes() for each in (values[end - size : end], values[end:stop])
                )
                for item, answer, reach in self._answers.get(question, ()):
                    if after.find(answer, 0, reach) >= 0:
                        yield document, item


def _places(words: Array) -> Array:
    """Return a place in the sieve for each three words in a row."""
    low = words.astype(np.uint32)
    places = low[:-2] >> 2
    places ^= low[1:-1] >> 1
    places ^= low[2:]
    places &= _SIEVE - 1
    return places


def _powers(size: int) -> Array:
    return np.asarray(STEP ** np.arange(size, dtype=np.uint64))


CONTAMINATION = "contamination"
MAX_ITEMS, MAX_WORDS = 1_000_000, 10_000_000
"""Of all benchmarks together. The index takes about 20 bytes per word."""
_EXCERPT_BYTES, _ANSWER_CHARACTERS = 120, 300
_BATCH_BYTES = 1 << 18
"""The bytes of text hashed at once."""


class BenchmarkStats(TypedDict):
    name: str
    columns: list[str]
    items: int
    too_short: int


@dataclass(frozen=True)
class Index:
    """Items are numbered through all benchmarks. Threads may share an index."""

    benchmarks: list[BenchmarkStats]
    _table: GramTable
    _search: Search
    _short: ShortItems
    _firsts: Array
    """For each item, the first one of its benchmark that is the same. Only those are indexed."""
    _excerpts: Ragged

    @property
    def step(self) -> Step:
        return Step(CONTAMINATION, [None], self._judge)

    def _judge(self, documents: DocumentBatch) -> Verdict:
        """Give each document the `item` that it covers best, the first on a tie, and that item's `coverage`."""
        words = documents.words
        items, covered, found = self._search(words)
        coverage = (covered / np.maximum(self._table.sizes[items], 1)).astype(np.float32)
        for document, item in self._short.search(words):
            found[item] = True
            if coverage[document] < 1 or item < items[document]:
                items[document], coverage[document] = item, 1
        columns = {"item": items, "coverage": coverage}
        return Verdict(items >= 0, columns=columns, found=np.flatnonzero(found[self._firsts]))

    def locate(self, items: Array) -> tuple[Array, Array]:
        """Return the number of each item's benchmark, and its row there, from 0."""
        bounds = bounds_of(np.array([each["items"] for each in self.benchmarks]))
        benchmarks = np.searchsorted(bounds, items, "right") - 1
        return benchmarks, items - bounds[benchmarks]

    def excerpt(self, item: int) -> str:
        """Return the start of an item's text, not escaped."""
        start = self._excerpts.row(item).tobytes()
        return start[:_EXCERPT_BYTES].decode(errors="ignore") + "…" * (len(start) > _EXCERPT_BYTES)


def build_index(benchmarks: Iterable[tuple[str, Iterable[Items]]]) -> Index:
    """Index named benchmarks. Refuse one against which no document could fail."""
    collected = _Collector()
    read = [collected.add(name, batches) for name, batches in benchmarks]
    table, short = joined(collected.tables), ShortItems(collected.short)
    firsts = np.concatenate(collected.firsts)
    checked = table.sizes > 0
    checked[short.items] = True
    checked, start = checked[firsts], 0
    for stats in read:
        stats["too_short"] = int(np.count_nonzero(~checked[start : start + stats["items"]]))
        start += stats["items"]
        if stats["too_short"] == stats["items"]:
            columns = f" It was read from {some(stats['columns'])}: set against_columns to others."
            raise InputError(
                f"Every item of the benchmark {printable(stats['name'])} has fewer than {GRAM} words and no "
                f"answer, so no document could be found to hold one.{columns if stats['columns'] else ''}"
            )
    excerpts = Ragged(
        np.frombuffer(collected.excerpts, np.uint8),
        bounds_of(np.frombuffer(collected.excerpt_sizes, np.uint8)),
    )
    return Index(read, table, Search(table), short, firsts, excerpts)


class _Collector:
    """Gathers arrays in bytearrays, which grow in place. Joining them at the end would hold everything twice."""

    def __init__(self) -> None:
        self.tables: list[GramTable] = []
        self.short: list[ShortItem] = []
        self.firsts: list[Array] = []
        self.excerpts, self.excerpt_sizes = bytearray(), bytearray()
        self._words = 0

    def add(self, name: str, batches: Iterable[Items]) -> BenchmarkStats:
        start, columns, benchmark = len(self.excerpt_sizes), list[str](), _Benchmark()
        for batch in batches:
            columns = list(batch.columns)
            bounds, first = bounds_of([*map(len, batch.texts)]), 0
            while first < len(batch.texts):
                rows = slice(first, first := int(np.searchsorted(bounds, bounds[first] + _BATCH_BYTES)))
                words = self._hashed(name, batch.texts[rows])
                asked = self._word_hashes(batch.questions[rows]) if batch.questions else words
                benchmark.add(words, asked.sizes, batch.answers[rows])
        if not (count := len(self.excerpt_sizes) - start):
            raise InputError(f"The benchmark {printable(name)} has no items.")
        for pool in pa.default_memory_pool(), pa.system_memory_pool():
            pool.release_unused()  # what the readers freed would otherwise add to the peak
        table, short, firsts = benchmark.indexed()
        self.tables.append(table)
        self.short += [each._replace(item=each.item + start) for each in short]
        self.firsts.append(firsts + start)
        return BenchmarkStats(name=name, columns=columns, items=count, too_short=0)

    def _word_hashes(self, texts: Sequence[str]) -> Ragged:
        values, bounds = word_hashes(utf8_rows(map(_valid, texts)))
        return Ragged(values & WORD_MASK, bounds)

    def _hashed(self, name: str, texts: Sequence[str]) -> Ragged:
        """Return the words of some items, and keep their excerpts."""
        words = self._word_hashes(texts)
        self._words += len(words.values)
        if self._words > MAX_WORDS or len(self.excerpt_sizes) + len(texts) > MAX_ITEMS:
            raise InputError(
                f"With {printable(name)}, the benchmarks exceed the limit of {MAX_ITEMS:,} items or "
                f"{MAX_WORDS:,} words. Check that `against` names test sets and not a corpus, "
                "or clean in several passes with some benchmarks each."
            )
        starts = [text[: _EXCERPT_BYTES + 1].encode(errors="replace")[: _EXCERPT_BYTES + 1] for text in texts]
        self.excerpts += b"".join(starts)
        self.excerpt_sizes.extend(map(len, starts))
        return words


def _valid(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()


class _Benchmark:
    """The items of one benchmark, until all are read and its boilerplate can be told."""

    def __init__(self) -> None:
        self._grams, self._sizes, self._digests = bytearray(), bytearray(), bytearray()
        self._answered: dict[int, tuple[bytes, str]] = {}
        """The words of the question, and the answers."""

    def add(self, words: Ragged, asked: Array, answers: Sequence[str]) -> None:
        first = len(self._sizes) // words.sizes.itemsize
        for row, size in enumerate(words.sizes.tolist()):
            answer = _valid(answers[row][:_ANSWER_CHARACTERS]) if answers else ""
            if answer:
                self._answered[first + row] = words.row(row)[: asked[row]].tobytes(), answer
            # A short question that comes again with another answer is another item.
            self._digests += xxhash.xxh3_64_digest(
                words.row(row).tobytes() + answer.encode() * (size <= LONGEST)
            )
        self._grams += gram_hashes(words).values.data
        self._sizes += words.sizes.data

    def indexed(self) -> tuple[GramTable, list[ShortItem], Array]:
        """Return the table, the items that are matched with their answers, and each item's first copy."""
        sizes = np.frombuffer(self._sizes, np.int64)
        grams = Ragged(np.frombuffer(self._grams, np.uint64), bounds_of(np.maximum(sizes - (GRAM - 1), 0)))
        _, firsts, copies = np.unique(np.frombuffer(self._digests, np.uint64), True, True)
        listed = firsts[copies] == np.arange(len(sizes))
        boilerplate = Boilerplate(grams, listed)
        own, counted = boilerplate.own_words()
        short = list(self._short_items(Ragged(own, grams.bounds), counted, listed))
        self._answered.clear()
        # Without its answer, nothing tells a question that is all boilerplate from others.
        listed[[each.item for each in short if not counted[each.item]]] = False
        return build_table(grams, boilerplate, own, counted, listed), short, firsts[copies]

    def _short_items(self, own: Ragged, counted: Array, listed: Array) -> Iterator[ShortItem]:
        """Yield the questions of under 8 words, and those that have so few of their own."""
        for item, (data, answers) in self._answered.items():
            question = np.frombuffer(data, np.uint64)
            if len(question) >= GRAM and counted[item]:
                if counted[item] >= GRAM:
                    continue
                grams, words = np.nonzero(np.unpackbits(own.row(item)[:, None], axis=1, bitorder="little"))
                question = question[(grams + words).min() : (grams + words).max() + 1]
            if listed[item] and SHORTEST <= len(question) <= LONGEST:
                yield ShortItem(item, question, answers)
