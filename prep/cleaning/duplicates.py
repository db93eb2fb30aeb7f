"""Finds exact and near duplicates in Maps, none of whose units grows with the corpus.

Sorts give each row its first copy and its candidates. Each part then decides its own rows, and subscribes to the rows
of other parts that they depend on. A round sends the decisions that have changed and the texts that were asked for,
and the parts that receive any decide again. Clusters of any size settle in a few rounds.

A chain in which each document is like the one before it takes about two rounds for each part that it crosses. So after
`ROUNDS`, one unit goes through the parts that have not settled, in order. That is all that a job of few parts needs.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from prep.cleaning.candidates import Candidates, find_candidates, find_copies, rows_in, scanned_among
from prep.cleaning.decisions import UPDATE, Decider, Version, all_kept, store_decisions, updates_of
from prep.cleaning.minhash import Method
from prep.cleaning.output_index import IndexedPart
from prep.cleaning.scan import ScannedPart, ScannedParts
from prep.core.arrays import Array, Ragged, bounds_of
from prep.engine.sorted_parts import Phases, Runs, Sort, SortedPart, data_sizes, run_units
from prep.engine.sorting import Records

ROUNDS = 24
FEW_PARTS = 4


def find_duplicates(parts: ScannedParts, method: Method) -> Phases[list[Version]]:
    """Decide all parts but the indexed ones, which come first."""
    copies = yield from find_copies(parts)
    if method.bands:
        candidates = yield from find_candidates(parts, method.bands.number)
        return (yield from Rounds(parts, method.threshold).settle(copies, candidates))

    def decide(name: str, part: ScannedPart) -> Version:
        decisions, (rows, originals) = all_kept(part), _copies_in(copies, part).T
        decisions["kept_row"][rows - part.start] = originals
        return store_decisions(part, name, decisions)

    versions = yield from run_units(parts.stage, "decided", scanned_among(parts), decide, "Deciding")
    return [Version(*each) for each in versions]


def _copies_in(copies: Runs, part: ScannedPart) -> Array:
    return np.concatenate([np.empty((0, 2), np.int64), *rows_in(copies, part)])


class _Delivery(NamedTuple):
    """A unit that answers some of the subscriptions to one part's rows, or some of the requests for its texts."""

    part: ScannedPart
    asking: SortedPart
    version: Version | None
    """That which has the updates, or None for texts."""


class Rounds:
    """The key of a subscription or a request is the row and then the part that asks, so a popular row divides.

    A message has the key `2 * part` if its data is an `UPDATE`, and one more if it is a row's text.
    """

    def __init__(self, parts: ScannedParts, threshold: float) -> None:
        self._parts, self._stage, self._threshold = parts, parts.stage, threshold
        self._first, self._latest = list[Version](), list[Version]()
        self._subscribing = Sort(self._stage, "subscriptions", 1, lambda rows: UPDATE.itemsize, self._owners)
        self._subscriptions = Runs(self._subscribing, [])

    def settle(self, copies: Runs, candidates: Candidates) -> Phases[list[Version]]:
        def link(name: str, part: ScannedPart) -> tuple[Version, SortedPart | None]:
            pairs, own = candidates.pairs(part), _copies_in(copies, part)
            decider = Decider(part, self._threshold, pairs[~np.isin(pairs[:, 0], own[:, 0])], own)
            if not len(decider.needed):
                decider.decide()
            keys = Records(self._keys(decider.needed, part)[:, None])
            return decider.store(name, is_first=True), self._subscribing.store(
                f"{name}-subscriptions", [keys]
            )

        linked = yield from run_units(self._stage, "linked", scanned_among(self._parts), link, "Comparing")
        indexed = len(self._parts) - len(linked)
        self._first = [Version("index", 0)] * indexed + [Version(*version) for version, _ in linked]
        self._latest = self._first.copy()
        self._subscriptions = yield from self._subscribing.merged((each for _, each in linked), math.inf)
        subscribed = _by_target(self._subscriptions)
        updated, requests = set(subscribed), dict[int, Any]()
        for number in range(ROUNDS if len(self._parts) > FEW_PARTS else 0):
            if not (updated or requests):
                break
            asked = _by_target((yield from self._requesting(number).merged(requests.values(), math.inf)))
            deliveries = [
                *(
                    _Delivery(self._parts[n], each, self._latest[n])
                    for n in sorted(updated)
                    for each in subscribed[n]
                ),
                *(_Delivery(self._parts[n], each, None) for n in asked for each in asked[n]),
            ]
            updated, requests = yield from self._round(number, deliveries)
            updated &= subscribed.keys()
        if updated or requests:
            pending = [(updated, set(requests))]
            [swept] = yield from run_units(self._stage, "swept", pending, self._sweep, "Comparing")
            for number, version in swept:
                self._latest[number] = Version(*version)
        return self._latest[indexed:]

    def _round(self, number: int, deliveries: list[_Delivery]) -> Phases[tuple[set[int], dict[int, Any]]]:
        """Deliver and decide. Return the parts that have updates, and the requests of those that wait for texts."""
        sort = Sort(self._stage, f"messages-{number}", 3, data_sizes, lambda keys: keys // 2)
        messages = yield from sort.of(deliveries, self._messages, readers=len(self._parts))

        def decide(name: str, part: ScannedPart) -> tuple[Version | None, SortedPart | None]:
            decider, updates, version, wanted = None, [], None, []
            for rows, data in messages.read(range(2 * part.number, 2 * part.number + 2)):
                decider, items = decider or self._load(part), Ragged(data, bounds_of(rows[:, 1]))
                first_text = np.count_nonzero(rows[:, 0] % 2 == 0)
                updates.append(data[: items.bounds[first_text]].copy().view(UPDATE))
                for at in range(first_text, len(rows)):
                    decider.take_text(int(rows[at, 2]), items.row(at).tobytes())
            if decider:
                decider.take_updates(np.concatenate(updates))
                decider.decide()
                version, texts = decider.store(name), decider.wanted()
                columns = self._keys(texts["row"], part), texts["text_size"], texts["text_at"]
                wanted = [Records(np.column_stack(columns))]
            return version, self._requesting(number + 1).store(f"{name}-requests", wanted)

        receivers = [self._parts[n] for n in _by_target(messages)]
        results = yield from run_units(self._stage, f"decided-{number}", receivers, decide, "Comparing")
        updated, requests = set[int](), dict[int, Any]()
        for part, (version, asking) in zip(receivers, results, strict=True):
            if version:
                self._latest[part.number] = Version(*version)
                updated.update([part.number] if self._latest[part.number].updates else [])
            requests.update({part.number: asking} if asking else {})
        return updated, requests

    def _messages(self, delivery: _Delivery) -> Iterator[Records]:
        part, asking, version = delivery
        sort = self._subscribing if version else self._requesting(0)
        if not len(table := sort.in_order(sort.read([asking], self._keys_about(part))).rows):
            return
        if version:
            receivers, updates = self._subscribed(table, self._updates(part, version))
            rows, sizes, data = updates["row"], np.full(len(updates), UPDATE.itemsize), updates.view(np.uint8)
        else:
            (rows, receivers), read = np.divmod(table[:, 0], len(self._parts)), part.text_reader()
            texts = [read(at, size) for _, size, at in table.tolist()]
            sizes, data = np.array(list(map(len, texts))), np.frombuffer(b"".join(texts), np.uint8)
        columns = 2 * receivers + (version is None), sizes, rows
        yield Records(np.column_stack([each.astype(np.uint64) for each in columns]), data)

    def _sweep(self, name: str, pending: tuple[set[int], set[int]]) -> list[tuple[int, Version]]:
        """Settle the parts in order, given those with updates and those that wait for texts."""
        (updated, waiting), swept = pending, []
        queue, mail = sorted(updated | waiting), defaultdict[int, list[Array]](list)
        while queue:
            part = self._parts[number := heapq.heappop(queue)]
            versions = [self._latest[number]] * (number in updated)
            if number in mail or number in waiting:
                decider = self._load(part)
                decider.take_updates(np.concatenate([np.empty(0, UPDATE), *mail.pop(number, [])]))
                self._complete(decider)
                versions.append(decider.store(f"{name}-{number}"))
                swept.append((number, versions[-1]))
            for version in versions:
                for receiver, updates in self._mail(part, version):
                    if not (receiver in mail or receiver in updated or receiver in waiting):
                        heapq.heappush(queue, receiver)
                    mail[receiver].append(updates)
        return swept

    def _complete(self, decider: Decider) -> None:
        """Decide, and read the texts of other parts directly, until none is missing."""
        while True:
            wanted = decider.wanted()
            for number, own in _split(self._parts.numbers_of(wanted["row"]), wanted):
                read = self._parts[number].text_reader()
                for row, at, size, _ in own.tolist():
                    decider.take_text(row, read(at, size))
            decider.decide()
            if not len(decider.wanted()):
                return

    def _mail(self, part: ScannedPart, version: Version) -> Iterator[tuple[int, Array]]:
        if len(updates := self._updates(part, version)):
            for records in self._subscriptions.read(self._keys_about(part)):
                yield from _split(*self._subscribed(records.rows, updates))

    def _subscribed(self, subscriptions: Array, updates: Array) -> tuple[Array, Array]:
        """Return the part and the update for each subscription whose row has one."""
        rows, receivers = np.divmod(subscriptions[:, 0].astype(np.int64), len(self._parts))
        at = np.searchsorted(updates["row"], rows).clip(max=len(updates) - 1)
        found = updates["row"][at] == rows
        return receivers[found], updates[at[found]]

    def _updates(self, part: ScannedPart, version: Version) -> Array:
        if isinstance(part, IndexedPart):
            return part.updates()
        return updates_of(part, version, version.name == self._first[part.number].name)

    def _load(self, part: ScannedPart) -> Decider:
        return Decider.load(part, self._threshold, self._first[part.number], self._latest[part.number])

    def _requesting(self, number: int) -> Sort:
        """Return the sort of a round's requests: a key, and the size and the offset of the text."""
        return Sort(self._stage, f"requests-{number}", 3, data_sizes, self._owners)

    def _keys(self, rows: Array, asking: ScannedPart) -> Array:
        return rows.astype(np.uint64) * len(self._parts) + asking.number

    def _keys_about(self, part: ScannedPart) -> range:
        return range(part.start * len(self._parts), (part.start + part.rows) * len(self._parts))

    def _owners(self, keys: Array) -> Array:
        return self._parts.numbers_of(keys // len(self._parts))


def _by_target(runs: Runs) -> dict[int, list[SortedPart]]:
    """Return the sorted parts that may hold the records of each scanned part, in order."""
    found = defaultdict[int, list[SortedPart]](list)
    for each in (each for run in runs.runs for each in run):
        assert runs.sort.target
        first, last = runs.sort.target(np.array([each.first, each.last], np.uint64)).tolist()
        for number in each.targets or range(first, last + 1):
            found[number].append(each)
    return dict(sorted(found.items()))


def _split(numbers: Array, values: Array) -> Iterable[tuple[int, Array]]:
    """Group values by their numbers."""
    order = np.argsort(numbers, kind="stable")
    distinct, starts = np.unique(numbers[order], return_index=True)
    return zip(distinct.tolist(), np.split(values[order], starts[1:]), strict=False)
