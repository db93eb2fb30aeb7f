"""Puts stored samples in their places: train or val, a shard, and a packed row; or in a shuffled order.

Only the shuffle moves tokens. The rest reads the parts' tables.
"""

import itertools
import mmap
from bisect import bisect_left, insort
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from prep.chat.sample_parts import TRAINED, SamplePart
from prep.chat.samples import CONTEXT, LAST, Fate
from prep.core.arrays import Array, bounds_of
from prep.engine import sorting
from prep.engine.sorting import TemporaryFile

SHARD_TOKENS = 8 << 20
SHARD_ROWS = 128
"""A shard is packed on its own, so it needs many rows for its last, partly filled one not to matter."""
_MAX_SHARD_TOKENS = 32 << 20
_RELATIVES = 8
"""A reply that opens more other chats than this, as a greeting does, is too common to take them all out of train."""


PLACE = np.dtype(
    [("start", "<i8"), *((name, "<u4") for name in ("part", "length", "trained", "context", "source"))]
)
"""Where a sample of a split is stored. Its first `context` tokens are taken out of the loss."""


def places_in(parts: Sequence[SamplePart], number: int) -> Array:
    """Return the places of all samples of a part."""
    table = parts[number].read("samples")
    places = np.zeros(len(table), PLACE)
    places["part"], places["start"] = number, bounds_of(table["length"])[:-1]
    places["length"], places["trained"] = table["length"], table["trained"]
    return places


class Holdout:
    """The distinct chats with the lowest seeded hashes. The first occurrence of each goes to val.

    No reply in val's loss stands in train after the same context. Train loses a held-out chat's copies, its shorter
    and longer versions, and the chats that branch off it. A common opening stays in train, and leaves val's loss.
    """

    def __init__(self, parts: Sequence[SamplePart], wanted: int, among: Callable[[int], Array]) -> None:
        """`among` returns the places in a part from which val may be chosen."""
        self._parts, self._among = parts, among
        total = sum(int((part.read("samples")["turn"] == 0).sum()) for part in parts)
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
        held = np.isin(self._hashes, prefixes["hash"][~common & (prefixes["kind"] != CONTEXT)])
        left, self._left_out = np.zeros(len(self._hashes), bool), list[Array]()
        for part in parts:
            places, chats, gone = self._matches(part)
            gone[chats[held[places]]] = True
            left[places[~gone[chats]]] = True
            self._left_out.append(np.flatnonzero(gone[_chat_numbers(part.read("samples"))]))
        self._in_train = self._hashes[left]

    def train(self, number: int) -> Array:
        return np.delete(places_in(self._parts, number), self._left_out[number])

    def val(self, number: int) -> Array:
        part, places = self._parts[number], places_in(self._parts, number)
        if number not in self._homes:
            return places[:0]
        table, prefixes = part.read("samples"), part.read("prefixes")
        shared = np.isin(prefixes["hash"], self._in_train)
        samples = np.repeat(np.arange(len(table)), table["prefixes"])[shared]
        context, lost = np.zeros((2, len(table)), np.uint32)
        np.maximum.at(context, samples, prefixes["length"][shared])
        np.maximum.at(lost, samples, prefixes["trained"][shared])
        places["trained"] -= lost
        places["context"] = context * (lost > 0)
        return np.asarray(places[self._is_first(number, table) & (places["trained"] > 0)])

    def _choose(self, wanted: int, passed_over: Array) -> None:
        self.chats, self._homes = np.empty(0, "<u8"), np.empty(0, np.int64)
        for number, part in enumerate(self._parts):
            table = part.read("samples")
            allowed = bounds_of(table["length"]).searchsorted(self._among(number)["start"])
            found = np.setdiff1d(table["chat"][allowed], passed_over)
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
            table = self._parts[number].read("samples")
            own = np.repeat(self._is_first(number, table), table["prefixes"])
            prefixes.append(self._parts[number].read("prefixes")[own])
            owners.append(np.repeat(table["chat"], table["prefixes"])[own])
        return np.concatenate(prefixes), np.concatenate(owners)

    def _matches(self, part: SamplePart) -> tuple[Array, Array, Array]:
        """Find val's prefixes in a part: the place of each in `_hashes`, and the number of its chat.

        Also tell for each chat whether all of it lies within a chat of val.
        """
        table, prefixes = part.read("samples"), part.read("prefixes")
        places = np.searchsorted(self._hashes, prefixes["hash"]) % len(self._hashes)
        found = self._hashes[places] == prefixes["hash"]
        chats, within = np.repeat(_chat_numbers(table), table["prefixes"])[found], np.zeros(len(table), bool)
        within[chats[prefixes["kind"][found] == LAST]] = True
        return places[found], chats, within


def _chat_numbers(table: Array) -> Array:
    return np.asarray(np.cumsum(table["turn"] == 0) - 1)


def shard_count(tokens: int, max_length: int) -> int:
    return -(-tokens // max(SHARD_TOKENS, min(SHARD_ROWS * max_length, _MAX_SHARD_TOKENS)))


def shards_of(select: Callable[[int], Array], parts: int, max_length: int, count: int = 0) -> Iterator[Array]:
    """Divide the places that are selected in each part into shards of about equal size, in source order."""
    total, done = sum(int(select(number)["length"].sum()) for number in range(parts)), 0
    count = count or shard_count(total, max_length)
    ends, held = [total * number // count for number in range(count, 0, -1)], list[Array]()
    for places in map(select, range(parts)):
        bounds = done + bounds_of(places["length"])
        first, done = 0, int(bounds[-1])
        while ends and ends[-1] <= done:
            stop = int(np.searchsorted(bounds, ends.pop()))
            yield np.concatenate([*held, places[first:stop]])
            first, held = stop, []
        held.append(places[first:])


def tokens_at(parts: Sequence[SamplePart], places: Array) -> Array:
    """Read the tokens of these samples."""
    order = np.lexsort((places["start"], places["part"]))
    if (np.diff(order) < 0).any():  # sources are interleaved
        samples = np.split(tokens_at(parts, places[order]), bounds_of(places["length"][order])[1:-1])
        return np.concatenate([samples[at] for at in np.argsort(order).tolist()])
    bounds = bounds_of(places["length"]).tolist()
    # Not from malloc, which would keep this much and more for each thread after it is freed.
    tokens = np.frombuffer(mmap.mmap(-1, 4 * bounds[-1]), "<u4")
    numbers, firsts = np.unique(places["part"], return_index=True)
    for number, (first, stop) in zip(numbers, itertools.pairwise([*firsts, len(places)]), strict=True):
        own = parts[number].tokens(places["start"][first:stop], places["length"][first:stop])
        at = bounds[first]
        for each in own:
            tokens[at : at + len(each)] = each
            at += len(each)
    for at in np.flatnonzero(places["context"]):
        tokens[bounds[at] : bounds[at] + int(places["context"][at])] &= ~TRAINED
    return tokens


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


def draft_order(
    parts: Sequence[SamplePart], shuffle_in: Path | None
) -> Generator[tuple[Array, bool], None, None]:
    """Yield each sample's tokens, and whether it was cut. Given a folder for temporary files, sort by chat.

    A chat's samples stay together and in order.
    """

    def records() -> Iterator[sorting.Records]:
        for table, tokens in (batch for part in parts for batch in part.batches()):
            rows = np.column_stack([table["chat"], 4 * table["length"], table["fate"] == Fate.cut])
            yield sorting.Records(rows, tokens.view(np.uint8))

    def samples(each: sorting.Records) -> Iterator[tuple[Array, bool]]:
        ends = bounds_of(each.rows[:, 1].astype(np.int64) // 4)[1:]
        return zip(np.split(each.data.view("<u4"), ends), each.rows[:, 2].astype(bool).tolist(), strict=False)

    if shuffle_in is None:
        yield from itertools.chain.from_iterable(map(samples, records()))
        return
    with closing(TemporaryFile(shuffle_in)) as file:
        runs = sorting.spill(file, records(), sorting.ALL_KEYS, 1)
        with closing(
            sorting.in_key_order(runs, sorting.ALL_KEYS, shuffle_in, 1, sorting.RUN_BYTES)
        ) as ordered:
            yield from itertools.chain.from_iterable(map(samples, ordered))
