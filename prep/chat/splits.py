"""Divides the samples of all parts into train and val, and each split into shards. It reads only their tables."""

import itertools
import mmap
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from prep.chat.rendering import CONTEXT, LAST, SAMPLE, TRAINED, Part
from prep.core.arrays import Array
from prep.core.ragged import bounds_of

SHARD_TOKENS = 8 << 20
SHARD_ROWS = 128
"""A shard is packed on its own, so it needs many rows for its last, partly filled one not to matter."""
_MAX_SHARD_TOKENS = 32 << 20
_RELATIVES = 8
"""A reply that opens more other chats than this, as a greeting does, is too common to take them all out of train."""


class Chosen(NamedTuple):
    """A part's table, and which of its samples are in a split."""

    table: Array
    selected: Array
    context: Array | None = None
    """For each sample, how many of its first tokens are taken out of the loss."""


class Holdout:
    """The distinct chats with the lowest seeded hashes. The first occurrence of each goes to val.

    No reply in val's loss stands in train after the same context. Train loses a held-out chat's copies, its shorter
    and longer versions, and the chats that branch off it. A common opening stays in train, and leaves val's loss.
    """

    def __init__(self, parts: Sequence[Part], wanted: int) -> None:
        self._parts = parts
        total = sum(int((part.samples()["turn"] == 0).sum()) for part in parts)
        passed_over = np.empty(0, "<u8")
        while True:
            self._choose(wanted, passed_over)
            prefixes, owners = self._prefixes_of_val()
            self._hashes = np.unique(prefixes["hash"])
            others = np.zeros(len(self._hashes), np.int64)
            for part in parts:
                places, chats, within = self._matches(part)
                pairs = np.unique(np.column_stack([places, chats])[~within[chats]], axis=0)
                others += np.bincount(pairs[:, 0], minlength=len(others))
            common = np.isin(prefixes["hash"], self._hashes[others > min(_RELATIVES, total // 4)])
            # A chat that is a common opening as a whole would have nothing left in val's loss.
            if not len(unfit := owners[common & (prefixes["kind"] == LAST)]):
                break
            passed_over = np.union1d(passed_over, unfit)
        self._held = np.isin(self._hashes, prefixes["hash"][~common & (prefixes["kind"] != CONTEXT)])
        left = np.zeros(len(self._hashes), bool)
        for part in parts:
            places, chats, gone = self._leaving(part)
            left[places[~gone[chats]]] = True
        self._in_train = self._hashes[left]

    def train(self, number: int) -> Chosen:
        table = self._parts[number].samples()
        return Chosen(table, ~self._leaving(self._parts[number])[2][_chat_numbers(table)])

    def val(self, number: int) -> Chosen:
        part = self._parts[number]
        table, prefixes = part.samples().copy(), part.prefixes()
        shared = np.isin(prefixes["hash"], self._in_train)
        samples = np.repeat(np.arange(len(table)), table["prefixes"])[shared]
        context, lost = np.zeros((2, len(table)), np.uint32)
        np.maximum.at(context, samples, prefixes["length"][shared])
        np.maximum.at(lost, samples, prefixes["trained"][shared])
        table["trained"] -= lost
        return Chosen(table, self._is_first(number, table) & (table["trained"] > 0), context * (lost > 0))

    def _choose(self, wanted: int, passed_over: Array) -> None:
        self.chats, self._homes = np.empty(0, "<u8"), np.empty(0, np.int64)
        for number, part in enumerate(self._parts):
            found = np.setdiff1d(part.samples()["chat"], passed_over)
            merged, first = np.unique(np.concatenate([self.chats, found]), return_index=True)
            self.chats = merged[:wanted]
            self._homes = np.concatenate([self._homes, np.full(len(found), number)])[first[:wanted]]

    def _is_first(self, number: int, table: Array) -> Array:
        """Tell for each sample of a part whether it belongs to the first occurrence of a chosen chat."""
        chats, occurrence = table["chat"], _chat_numbers(table)
        first = occurrence[np.unique(chats, return_index=True)[1]]
        return np.isin(chats, self.chats[self._homes == number]) & np.isin(occurrence, first)

    def _prefixes_of_val(self) -> tuple[Array, Array]:
        """Return them with the chat that each belongs to."""
        prefixes, owners = [], []
        for number in np.unique(self._homes).tolist():
            table = self._parts[number].samples()
            own = np.repeat(self._is_first(number, table), table["prefixes"])
            prefixes.append(self._parts[number].prefixes()[own])
            owners.append(np.repeat(table["chat"], table["prefixes"])[own])
        return np.concatenate(prefixes), np.concatenate(owners)

    def _matches(self, part: Part) -> tuple[Array, Array, Array]:
        """Find val's prefixes in a part: the place of each in `_hashes`, and the number of its chat.

        Also tell for each chat whether all of it lies within a chat of val.
        """
        table, prefixes = part.samples(), part.prefixes()
        places = np.searchsorted(self._hashes, prefixes["hash"]) % len(self._hashes)
        found = self._hashes[places] == prefixes["hash"]
        chats, within = np.repeat(_chat_numbers(table), table["prefixes"])[found], np.zeros(len(table), bool)
        within[chats[prefixes["kind"][found] == LAST]] = True
        return places[found], chats, within

    def _leaving(self, part: Part) -> tuple[Array, Array, Array]:
        """Return what `_matches` does, but tell for each chat whether it is left out of train."""
        places, chats, gone = self._matches(part)
        gone[chats[self._held[places]]] = True
        return places, chats, gone


def _chat_numbers(table: Array) -> Array:
    return np.asarray(np.cumsum(table["turn"] == 0) - 1)


def everything(part: Part) -> Chosen:
    return Chosen(table := part.samples(), np.ones(len(table), bool))


class ChatSplit:
    """The selected samples in source order, divided into shards of about equal size."""

    def __init__(
        self, name: str, parts: Sequence[Part], select: Callable[[int], Chosen], max_length: int
    ) -> None:
        self.name, self._parts, self._select = name, parts, select
        sizes, self.trained_tokens, self.with_context = [], 0, 0
        for table, selected, context in map(select, range(len(parts))):
            sizes.append(int(table["length"][selected].sum()))
            self.trained_tokens += int(table["trained"][selected].sum())
            self.with_context += 0 if context is None else int(np.count_nonzero(context[selected]))
        self._starts = [0, *itertools.accumulate(sizes)]
        self.tokens = self._starts[-1]
        self.shards = -(-self.tokens // max(SHARD_TOKENS, min(SHARD_ROWS * max_length, _MAX_SHARD_TOKENS)))

    def samples_of(self, shard: int) -> Array:
        return np.concatenate([table[chosen] for _, (table, chosen, _) in self._members(shard)], dtype=SAMPLE)

    def tokens_of(self, shard: int, count: int) -> Array:
        """Return the first `count` tokens of a shard."""
        # Not from malloc, which would keep this much and more for each thread after it is freed.
        tokens, filled = np.frombuffer(mmap.mmap(-1, 4 * max(1, count)), "<u4", count), 0
        for part, (table, chosen, context) in self._members(shard):
            if filled < count:
                found = part.tokens()
                if context is not None or not chosen.all():
                    found = found[np.repeat(chosen, table["length"])]
                if context is not None:
                    starts = bounds_of(table["length"][chosen]).tolist()
                    for start, size in zip(starts, context[chosen].tolist(), strict=False):
                        found[start : start + size] &= ~TRAINED
                tokens[filled : filled + len(found)] = found[: count - filled]
                filled += len(found)
        return tokens

    def _members(self, shard: int) -> Iterator[tuple[Part, Chosen]]:
        """Yield each part that has samples of the shard, with only those selected."""
        low, high = (self.tokens * each // self.shards for each in (shard, shard + 1))
        for number in range(bisect_right(self._starts, low) - 1, bisect_left(self._starts, high)):
            table, selected, context = self._select(number)
            lengths = table["length"].astype(np.int64) * selected
            starts = self._starts[number] + np.cumsum(lengths) - lengths
            if (chosen := selected & (low <= starts) & (starts < high)).any():
                yield self._parts[number], Chosen(table, chosen, context)


def best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Group sample numbers into rows: the longest sample first, each into the fullest row that has room for it.

    Rows come in the source order of their longest samples, so that a file is not sorted by length.
    """
    rows: list[list[int]] = []
    rooms: list[int] = []  # the keys of rows_by_room, ascending
    rows_by_room: dict[int, list[list[int]]] = {}
    for number in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[number]
        assert 0 < length <= capacity
        if (at := bisect_left(rooms, length)) == len(rooms):
            room, row = capacity, list[int]()
            rows.append(row)
        else:
            room = rooms[at]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rows_by_room[room], rooms[at]
        row.append(number)
        if room := room - length:
            if room not in rows_by_room:
                insort(rooms, room)
            rows_by_room.setdefault(room, []).append(row)
    return [sorted(row) for row in sorted(rows)]
