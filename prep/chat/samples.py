"""Encodes a batch of rows, decides what becomes of each sample, and hashes those that are kept, to choose val."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import xxhash

from prep.chat.encoder import ChatEncoder, Sample
from prep.chat.sample_parts import PREFIX, SAMPLE, TRAINED
from prep.chat.turns import BadChat, Chat
from prep.core.arrays import Array, bounds_of
from prep.engine.parts import StoredArray

CONTEXT, REPLY, LAST = range(3)
"""The kinds of prefix: it ends with something that is not trained on, with a reply, or with its chat."""
_Prefix = tuple[int, int, int, int]
_NO_SAMPLE = Sample(np.empty(0, "<u4"), np.empty(0, bool))


class Fate(IntEnum):
    """What becomes of a sample. The first two are kept, and the last stands for a row that gives none."""

    whole, cut, dropped, cut_to_nothing, untrained, without_turn = range(6)


@dataclass(frozen=True)
class Rules:
    max_length: int
    cut: bool
    """Whether a longer sample is cut. Otherwise it is dropped."""
    seed: int | None
    """Seeds the hashes of chats, which choose val or the order. None leaves them 0 and lists no prefixes."""
    train_on: str = "assistant"
    draft: bool = False
    """A draft model's samples: one for each reply, and hashed by the text of their row."""
    max_samples: int | None = None

    @property
    def budget(self) -> int | None:
        """The number of samples after which the source is read no further."""
        return self.max_samples if self.seed is None else None

    def place(self, text: str | bytes | memoryview) -> int:
        """Return a row's place in the shuffled order. Copies of a row stay together."""
        return xxhash.xxh3_64_intdigest(
            text.encode() if isinstance(text, str) else text, (self.seed or 0) % 2**64
        )


class Encoded(NamedTuple):
    samples: Array
    """All of them, but only those that are kept have prefixes and tokens."""
    prefixes: Array
    tokens: Array | StoredArray
    refused: dict[int, str]
    """Why each bad row is bad."""
    chosen: int


def encode_rows(
    encoder: ChatEncoder, rules: Rules, rows: Mapping[int, str | bytes | memoryview], are_records: bool
) -> Encoded:
    """Encode rows, given by their numbers, and keep the samples that fit and have a token to train on."""
    found = dict(zip(rows, encoder.encode(list(rows.values()), are_records), strict=True))
    refused = {number: str(row) for number, row in found.items() if isinstance(row, BadChat)}
    good = {number: row for number, row in found.items() if not isinstance(row, BadChat)}
    samples = [sample for row in good.values() for sample in row.samples or [_NO_SAMPLE]]
    table, tokens = _judged(samples, rules)
    table["row"] = np.repeat(list(good), [len(row.samples) or 1 for row in good.values()])
    kept = np.flatnonzero(table["fate"] <= Fate.cut)
    numbers, prefixes = table["row"][kept], list[list[_Prefix]]()
    table["turn"][kept] = np.arange(len(kept)) - numbers.searchsorted(numbers)
    if rules.seed is not None and rules.draft:
        table["chat"] = [rules.place(rows[number]) for number in table["row"].tolist()]
    elif rules.seed is not None:
        chats = [good[number].chat for number in numbers.tolist()]
        prefixes, hashes = _prefixes(tokens, table[kept], chats, encoder.stop_ids, rules)
        table["prefixes"][kept] = list(map(len, prefixes))
        table["chat"] = [hashes.get(number, 0) for number in table["row"].tolist()]
    chosen = sum(bool(row.chat and row.chat.has_rejected) for row in good.values())
    return Encoded(table, np.array(list(itertools.chain(*prefixes)), PREFIX), tokens, refused, chosen)


def _judged(samples: list[Sample], rules: Rules) -> tuple[Array, Array]:
    """Return a table with each sample's fate and counts, and the tokens of those that are kept."""
    # Nothing predicts a sample's first token. In a packed row, the sample before it would be trained to.
    limit, first = rules.max_length, int(not rules.draft)
    lengths = np.array([len(ids) for ids, _ in samples], np.int64)
    heads = [each if len(each.ids) <= limit else (each.ids[:limit], each.mask[:limit]) for each in samples]
    ids, mask = map(np.concatenate, zip(_NO_SAMPLE, *heads, strict=True))
    sizes, too_long = np.minimum(lengths, limit), lengths > limit
    starts = bounds_of(sizes)[:-1][sizes > 0]
    mask[starts] &= not first
    table = np.zeros(len(samples), SAMPLE)
    table["trained"][sizes > 0] = np.add.reduceat(mask, starts, dtype=np.uint32)
    table["length"] = sizes * (table["trained"] > 0)
    fates = np.array([[Fate.untrained, Fate.cut_to_nothing], [Fate.whole, Fate.cut]])
    table["fate"] = fates[np.sign(table["trained"]), too_long.view(np.uint8)]
    table["fate"][[each is _NO_SAMPLE for each in samples]] = Fate.without_turn
    for at in np.flatnonzero(too_long & (not rules.cut)):
        table[["fate", "length", "trained"]][at] = Fate.dropped, lengths[at], samples[at].mask[first:].sum()
    tokens, kept = ids | (mask * TRAINED), table["fate"] <= Fate.cut
    return table, tokens if kept.all() else tokens[np.repeat(kept, sizes)]


def _prefixes(
    tokens: Array, table: Array, chats: list[Chat | None], stops: list[int], rules: Rules
) -> tuple[list[list[_Prefix]], dict[int, int]]:
    """List each sample's prefixes, and hash each row's samples. The prefixes of a chat go with its last sample.

    A sample is hashed up to each stop token, and up to its last trained token.
    """
    ids, trained, bounds = tokens & ~TRAINED, np.flatnonzero(tokens >= TRAINED), bounds_of(table["length"])
    before = bounds_of(table["trained"])
    lasts = trained[before[1:] - 1] + 1
    ends = np.union1d(np.flatnonzero(np.isin(ids, stops, kind="sort")) + 1, lasts)
    firsts, stops_at = ends.searchsorted(bounds[:-1], "right"), ends.searchsorted(lasts, "right")
    marks = list(
        zip(
            ends.tolist(),
            trained.searchsorted(ends).tolist(),
            (tokens[ends - 1] >= TRAINED).tolist(),
            strict=True,
        )
    )
    data, rows, found = ids.data, table["row"].tolist(), list[list[_Prefix]]()
    hashes, own_hashes = dict[int, int](), list[int]()
    samples = zip(
        chats, *(each.tolist() for each in (bounds, bounds[1:], before, firsts, stops_at)), strict=False
    )
    for at, (chat, start, stop, untrained, first, last) in enumerate(samples):
        state, done, own = xxhash.xxh3_64(), start, list[_Prefix]()
        mask_is_replies = chat is None or rules.train_on != "all"
        for end, count, is_trained in marks[first:last]:
            state.update(data[done:end])
            kind = REPLY if mask_is_replies and is_trained else CONTEXT
            own.append((state.intdigest(), (done := end) - start, count - untrained, kind))
        own_hashes.append(_hash(data[start:stop]))
        ends_row = rows[at + 1 : at + 2] != [rows[at]]
        own[-1] = (*own[-1][:3], LAST if ends_row else REPLY)
        if ends_row:
            own += _turn_prefixes(chat, rules.train_on) if chat else []
            hashes[rows[at]], own_hashes = _hash(f"{rules.seed} {own_hashes}".encode()), []
        found.append(own)
    return found, hashes


def _turn_prefixes(chat: Chat, train_on: str) -> list[_Prefix]:
    """Hash a chat up to each reply, without the reasoning, which templates strip from earlier turns."""
    state, found = (
        xxhash.xxh3_64(repr((chat.tools, chat.variables, chat.columns)).encode(), 1),
        list[_Prefix](),
    )
    trained = 0
    for at, turn in enumerate(chat.turns):
        said = (turn.content.rpartition("</think>")[2] if "<" in turn.content else turn.content).strip()
        calls = turn.calls and [call["function"] for call in turn.calls]
        state.update(f"{turn.role}\0{said}\0{calls}\0".encode())
        if at and turn.role == "assistant":
            found.append((state.intdigest(), 0, 0, REPLY if turn.trained and train_on != "last" else CONTEXT))
            trained = len(found) if turn.trained else trained
    return [*found[: trained - 1], (found[trained - 1][0], 0, 0, LAST)] if trained else []


def _hash(data: bytes | memoryview) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest(), "little")
