"""Decides the rows of one part: a document is removed if it is like a kept one that one of its candidates leads to.

A decision rests on earlier ones, some of them in other parts. It is made on what is known of those so far, and made
again when they change. Once nothing changes, the result is that of deciding all rows in source order.
"""

import bisect
import functools
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from prep.cleaning.minhash import HASHES, gram_set, jaccard
from prep.cleaning.operators import operators_differ, same_signs
from prep.cleaning.scan import PROFILE, ScannedPart, stored_batch
from prep.cleaning.screen import ROW
from prep.cleaning.words import word_hashes
from prep.core.arrays import Array, Ragged
from prep.core.errors import Damaged
from prep.engine.parts import PartWriter, checksum
from prep.text.arrow import is_valid

DECISION = np.dtype([("kept_row", "<i8"), ("similarity", "<f4")])
"""For each row, the kept row that it duplicates, or else its own number."""
UPDATE = np.dtype([("row", "<i8"), ("similarity", "<f4"), ("kept", PROFILE)])
"""A row's decision, as it is sent to the parts that depend on it."""
_ANSWER = np.dtype([("row", "<i8"), ("other", "<i8"), ("similarity", "<f4")])
_MARGIN = 0.12
"""How far below the threshold an estimate may lie and still be checked: 2.7 standard deviations or more."""
_CHECKED = 8
"""A document is compared in full with at most this many others, those with the highest estimates."""
_CACHED_BYTES = 64 << 10
_NO_ROW: tuple[int, bytes, Array] = -1, b"", np.empty(0)


class Version(NamedTuple):
    """A stored state of one part's decisions."""

    name: str
    checksum: int
    updates: int = 0
    """How many of them the other parts have yet to learn."""


@dataclass(frozen=True)
class Decisions:
    versions: Sequence[Version] = ()
    """One for each part, or none if duplicates are not sought."""
    seen_rows: int = 0
    """The stored numbers count these rows first. Those that are returned count from the job's own first row."""

    def of(self, part: ScannedPart) -> Array:
        if not self.versions:
            return all_kept(part)
        decisions = self._array(part, "decisions", DECISION)
        decisions["kept_row"] -= self.seen_rows
        return decisions

    def profiles(self, part: ScannedPart, kept_rows: Array) -> Array:
        """Return the profiles of rows that a part's rows are near duplicates of, or of its own."""
        foreign = self._array(part, "foreign", PROFILE)
        foreign["row"] -= self.seen_rows
        profiles = np.concatenate([foreign, part.profiles()])
        return np.asarray(profiles[np.searchsorted(profiles["row"], kept_rows)])

    def _array(self, part: ScannedPart, name: str, dtype: np.dtype[Any]) -> Array:
        return stored_batch(part.stage, self.versions[part.number].name).array(name, dtype).read().copy()

    def checksum(self, part: ScannedPart) -> int | None:
        return self.versions[part.number].checksum if self.versions else None


def all_kept(part: ScannedPart) -> Array:
    decisions = np.ones(part.rows, DECISION)
    decisions["kept_row"] = part.start + np.arange(part.rows)
    return decisions


def duplicates_in(part: ScannedPart, decisions: Array) -> Array:
    """Tell for each row of a part whether it is a duplicate."""
    return np.asarray(decisions["kept_row"] != part.start + np.arange(part.rows))


def store_decisions(part: ScannedPart, name: str, decisions: Array, **state: Array) -> Version:
    """Store a part's decisions, in which each of its own copies shares that of its original."""
    decisions, stored = decisions[part.array("table", ROW)["first_copy"]], PartWriter(part.stage, name)
    stored.add(decisions=decisions, **state)
    stored.close()
    return Version(name, checksum([decisions.view(np.uint8)]), len(state.get("updates", ())))


def updates_of(part: ScannedPart, version: Version, is_first: bool) -> Array:
    """Return what a version has to tell, in the order of the rows. The first tells of every row."""
    updates = stored_batch(part.stage, version.name).array("updates", UPDATE).read()
    if not is_first:
        return updates
    every = np.ones(part.rows, UPDATE)
    every["row"], every["kept"] = part.start + np.arange(part.rows), part.profiles()
    every[updates["row"] - part.start] = updates
    return every


class Decider:
    """One part's decisions, and what it knows of the earlier rows that they rest on."""

    def __init__(self, part: ScannedPart, threshold: float, pairs: Array, copies: Array) -> None:
        """`pairs` has each row with each of its candidates, and `copies` each copy with its original."""
        self._part, self._threshold, self._pairs, self._copies = part, threshold, pairs, copies
        earlier = np.concatenate([pairs[:, 1], copies[:, 1]])
        self.needed = np.unique(earlier[earlier < part.start])
        """The rows of other parts that it depends on."""
        # These rows, with the part's own after them, are addressed by their index.
        self._rows = np.concatenate([self.needed, part.start + np.arange(part.rows)])
        self._decisions = np.concatenate([np.ones(len(self.needed), DECISION), all_kept(part)])
        self._decisions["kept_row"][: len(self.needed)] = -1  # not known yet
        self._foreign = np.empty(0, PROFILE)
        """The kept rows of other parts that it has learnt of, in order."""
        self._answers: dict[tuple[int, int], float] = {}
        """The similarity of each pair of rows that has been compared, or 0 if they are no duplicates."""
        self._waiting: dict[int, list[int]] = defaultdict(list)
        """For each text that it needs from another part, the rows that wait for it."""
        self._stale, self._untold = set[int](), set[int]()
        """The indexes of rows that must be decided again, and of those whose new decision has not been sent."""
        self._stale.update(np.searchsorted(self._rows, np.unique(pairs[:, 0])).tolist())
        self._read_text = part.text_reader()
        self._latest = _NO_ROW
        """The row that it compared last, with its text and its 5-grams."""
        self._short_grams = functools.lru_cache(256)(_grams_of)

    @classmethod
    def load(cls, part: ScannedPart, threshold: float, first: Version, latest: Version) -> "Decider":
        links, state = stored_batch(part.stage, first.name), stored_batch(part.stage, latest.name)
        pairs, copies = (links.array(name, np.int64).read().reshape(-1, 2) for name in ("pairs", "copies"))
        self = cls(part, threshold, pairs, copies)
        self._decisions = np.concatenate(
            [state.array(each, DECISION).read() for each in ("known", "decisions")]
        )
        self._foreign = state.array("foreign", PROFILE).read()
        self._answers = {(a, b): found for a, b, found in state.array("answers", _ANSWER).read().tolist()}
        for other, row in state.array("waiting", np.int64).read().reshape(-1, 2).tolist():
            self._waiting[other].append(row)
        self._stale, self._untold = (
            set(state.array(n, np.int64).read().tolist()) for n in ("stale", "untold")
        )
        return self

    def store(self, name: str, is_first: bool = False) -> Version:
        """Store the state, with the updates for other parts. A guess is not sent, since it may be wrong."""
        waiting = np.array([(other, row) for other, rows in self._waiting.items() for row in rows], np.int64)
        guessed = self._untold.intersection(
            np.searchsorted(self._rows, waiting.reshape(-1, 2)[:, 1]).tolist()
        )
        told = np.array(sorted(self._untold - guessed), np.int64)
        updates = np.zeros(len(told), UPDATE)
        if len(told):
            updates["row"], updates["similarity"] = self._rows[told], self._decisions["similarity"][told]
            profiles = np.concatenate([self._foreign, self._profiles])
            updates["kept"] = profiles[np.searchsorted(profiles["row"], self._decisions["kept_row"][told])]
        return store_decisions(
            self._part,
            name,
            self._decisions[len(self.needed) :],
            known=self._decisions[: len(self.needed)],
            foreign=self._foreign,
            answers=np.array([(*pair, found) for pair, found in self._answers.items()], _ANSWER),
            waiting=waiting,
            stale=np.array(sorted(self._stale), np.int64),
            untold=np.array(sorted(guessed), np.int64),
            updates=updates,
            **({"pairs": self._pairs, "copies": self._copies} if is_first else {}),
        )

    def wanted(self) -> Array:
        """Return the profiles of the rows whose texts it waits for, in order."""
        return self._foreign[np.searchsorted(self._foreign["row"], sorted(self._waiting))]

    def take_text(self, other: int, text: bytes) -> None:
        grams = _grams_of(text)
        for row in self._waiting.pop(other):
            self._answers[row, other] = self._similarity(row, text, grams)
            self._stale.add(len(self.needed) + row - self._part.start)

    def take_updates(self, updates: Array) -> None:
        """Learn decisions of other parts. Of two for the same row, the later one holds."""
        profiles = np.concatenate([self._foreign, updates["kept"]])
        self._foreign = profiles[np.unique(profiles["row"], return_index=True)[1]]
        decisions, before = self._decisions, self._decisions.copy()
        at = np.searchsorted(self._rows, updates["row"])
        decisions["kept_row"][at], decisions["similarity"][at] = updates["kept"]["row"], updates["similarity"]
        copies, originals = np.searchsorted(self._rows, self._copies).T
        decisions[copies] = decisions[originals]
        self._untold.update(copies[decisions[copies] != before[copies]].tolist())
        rows, earlier = self._links
        self._stale.update(np.unique(rows[(decisions["kept_row"] != before["kept_row"])[earlier]]).tolist())

    def decide(self) -> None:
        """Decide the stale rows in order, and then those that their changes affect."""
        if not (queue := sorted(self._stale)):
            return
        rows, earlier = self._links
        order, every = np.argsort(earlier, kind="stable"), np.arange(len(self._rows) + 1)
        starts, dependents = np.searchsorted(rows, every).tolist(), rows[order]
        dependent_starts = np.searchsorted(earlier[order], every).tolist()
        kept, similarities = self._decisions["kept_row"].tolist(), self._decisions["similarity"].tolist()
        sketch, offset = functools.lru_cache(1 << 16)(self._sketch), self._part.start - len(self.needed)
        while queue:
            self._stale.remove(at := heapq.heappop(queue))
            others = {kept[each] for each in earlier[starts[at] : starts[at + 1]].tolist()}
            other, similarity = self._match(at + offset, others, sketch)
            if other != kept[at]:
                for each in dependents[dependent_starts[at] : dependent_starts[at + 1]].tolist():
                    if each not in self._stale:
                        self._stale.add(each)
                        heapq.heappush(queue, each)
            kept[at], similarities[at] = other, similarity
        before = self._decisions.copy()
        self._decisions["kept_row"], self._decisions["similarity"] = kept, similarities
        self._untold.update(np.flatnonzero(self._decisions != before).tolist())

    def _match(self, row: int, others: Iterable[int], sketch: Callable[[int], int]) -> tuple[int, float]:
        """Return the first of the likely rows that a row duplicates, and their similarity, or else the row itself.

        If a text is missing, it is asked for, and the sketches decide until it comes. After one comparison has failed
        they are not trusted, and all texts that may be needed are asked for at once.
        """
        own, least, is_trusted = sketch(row), (self._threshold - _MARGIN) * HASHES, True
        estimates = sorted((-(own ^ sketch(each)).to_bytes(HASHES).count(0), each) for each in others)
        for other, equal in sorted((each, -equal) for equal, each in estimates[:_CHECKED] if -equal >= least):
            if (row, other) not in self._answers:
                if other < self._part.start:
                    self._waiting[other].append(row)
                    if is_trusted and equal >= self._threshold * HASHES:
                        return other, equal / HASHES
                    continue
                text = self._own_text(other)
                grams = (self._short_grams if len(text) <= _CACHED_BYTES else _grams_of)(text)
                self._answers[row, other] = self._similarity(row, text, grams)
            if similarity := self._answers[row, other]:
                return other, similarity
            is_trusted = False
        return row, 1.0

    def _similarity(self, row: int, theirs: bytes, their_grams: Array) -> float:
        if self._latest[0] != row:
            self._latest = _NO_ROW  # frees a large text before the next is read
            self._latest = row, (text := self._own_text(row)), _grams_of(text)
        _, ours, grams = self._latest
        similarity, alike = jaccard(grams, their_grams)
        if similarity < self._threshold:
            return 0
        return similarity if (alike and same_signs(ours, theirs)) or not operators_differ(ours, theirs) else 0

    @functools.cached_property
    def _links(self) -> Array:
        return np.searchsorted(self._rows, self._pairs).T.copy()

    @functools.cached_property
    def _profiles(self) -> Array:
        return self._part.profiles()

    def _sketch(self, row: int) -> int:
        if row >= self._part.start:
            return int.from_bytes(self._profiles["sketch"][row - self._part.start].tobytes())
        return int.from_bytes(
            self._foreign["sketch"][bisect.bisect_left(self._foreign["row"], row)].tobytes()
        )

    def _own_text(self, row: int) -> bytes:
        _, at, size, _ = self._profiles[row - self._part.start].item()
        return self._read_text(at, size)


def _grams_of(text: bytes) -> Array:
    bounds = np.array([0, len(text)], np.int64)
    # It is not checked yet, and the kernels trust their input. Python would decode it to four times its size.
    if not text.isascii():
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(text)]
        if not is_valid(pa.Array.from_buffers(pa.large_string(), 1, buffers)):
            raise Damaged
    return gram_set(word_hashes(Ragged(np.frombuffer(text, np.uint8), bounds)).values, overwrite=True)
