"""Assigns rows to train or val. Val never depends on `tokens`, and a smaller train is a prefix of a larger one."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from prep.core.arrays import Array
from prep.tokens.held_out import SeenTexts, repeats_of

_NO_ROWS = np.empty(0, np.int64)


@dataclass(frozen=True)
class Budget:
    tokens: int | None
    """None takes all."""
    val_tokens: int
    val_every: int

    def to_read(self, train: int = 0, val: int = 0) -> int | None:
        """Estimate the source tokens still to read, given what the splits hold. None means all."""
        if self.tokens is None:
            return None
        val_room = max(0, self.val_tokens - val)
        return max(max(0, self.tokens - train) + val_room, val_room * self.val_every)


def fits_budget(theirs: int | None, ours: int | None, written: int) -> bool:
    """Tell whether work done for another budget can be continued, which holds until either is full."""
    return theirs == ours or all(written < budget for budget in (theirs, ours) if budget)


@dataclass
class SplitCounts:
    """The documents, tokens and text bytes of one split."""

    documents: int = 0
    tokens: int = 0
    text_bytes: int = 0
    lengths: list[int] = field(default_factory=list)
    """Entry i counts the documents of 2**i to 2**(i+1) - 1 tokens."""

    @classmethod
    def of(cls, lengths: Array, text_bytes: int = 0) -> "SplitCounts":
        return cls(
            len(lengths), int(lengths.sum()), text_bytes, np.bincount(np.frexp(lengths)[1]).tolist()[1:]
        )

    def include(self, other: "SplitCounts") -> None:
        self.documents += other.documents
        self.tokens += other.tokens
        self.text_bytes += other.text_bytes
        self.lengths = list(map(sum, itertools.zip_longest(self.lengths, other.lengths, fillvalue=0)))

    @classmethod
    def total(cls, parts: Sequence["SplitCounts"]) -> "SplitCounts":
        total = cls()
        for part in parts:
            total.include(part)
        return total


class Assignment(NamedTuple):
    """Where the rows of one block go."""

    val: Array
    train: Array
    read: int
    """The rows read before both splits are full."""
    copies: int = 0
    """Those of them that are left out, since val has their text."""
    passed_over: int = 0
    """Those that val did not take in their turn, since an earlier row had their text."""


@dataclass
class Cut:
    budget: Budget
    texts: SeenTexts | None
    """None if nothing is held out."""
    rows: int = 0
    val: SplitCounts = field(default_factory=SplitCounts)
    train: SplitCounts = field(default_factory=SplitCounts)
    copies: int = 0
    passed_over: int = 0

    @property
    def val_open(self) -> bool:
        return self.val.tokens < self.budget.val_tokens

    @property
    def train_full(self) -> bool:
        return self.budget.tokens is not None and self.train.tokens >= self.budget.tokens

    @property
    def full(self) -> bool:
        return self.train_full and not self.val_open

    def bytes_needed(self, read: int) -> int | None:
        """Estimate the source bytes still needed, at the rate of the `read` bytes so far. None means all."""
        if self.budget.tokens is None:
            return None
        splits = (
            (self.train, self.budget.tokens, 1),
            (self.val, self.budget.val_tokens, self.budget.val_every),
        )
        # Before a split has a token, guess low: one byte per token.
        return max(
            max(0, budget - held.tokens) * read // held.tokens
            if held.tokens
            else max(budget * every, read) * (budget > 0)
            for held, budget, every in splits
        )

    def val_candidates(self, count: int) -> Array:
        """Return which of the next `count` rows may go to val, by their row numbers."""
        every = self.budget.val_every
        return np.arange(min(-self.rows % every, count), count, min(every, count + 1))

    def choose(self, lengths: Array, hashes: Array) -> Assignment:
        """Decide where the next rows go. Nothing changes until `advance`."""
        held_out = self.texts.in_val(hashes) if self.texts else np.zeros(len(lengths), bool)
        val, val_full, passed_over = _NO_ROWS, True, 0
        if self.texts and self.val_open:
            turns = self.val_candidates(len(lengths))
            turns = turns[lengths[turns] > 0]
            new, repeats = turns[~self.texts.were_read(hashes[turns])], repeats_of(hashes, turns)
            new = np.setdiff1d(new, repeats) if len(repeats) else new
            val, val_full = _fitting(new, lengths, self.budget.val_tokens - self.val.tokens)
            passed_over = (int(np.count_nonzero(turns <= val[-1])) if val_full else len(turns)) - len(val)
            held_out[val] = True
            if len(repeats):
                held_out[repeats] |= np.isin(hashes[repeats], hashes[val])
        room = None if self.budget.tokens is None else self.budget.tokens - self.train.tokens
        train, train_full = _fitting(np.flatnonzero(~held_out), lengths, room)
        read = len(lengths)
        if val_full and train_full:
            read = int(max(val.max(initial=-1), train.max(initial=-1))) + 1
        return Assignment(val, train, read, int(np.count_nonzero(held_out[:read])) - len(val), passed_over)

    def advance(self, choice: Assignment, hashes: Array) -> None:
        """Move past a block whose rows have been written."""
        self.rows += choice.read
        self.copies += choice.copies
        self.passed_over += choice.passed_over
        if self.texts:
            self.texts.add(hashes, choice.val, self.val_open)


def _fitting(rows: Array, lengths: Array, room: int | None) -> tuple[Array, bool]:
    """Return the rows that start while there is room, and whether they fill it."""
    rows = rows[lengths[rows] > 0]
    if room is None:
        return rows, False
    sizes = lengths[rows]
    return rows[np.cumsum(sizes) - sizes < room], bool(sizes.sum() >= room)


def cut_single_document(length: int, budget: Budget) -> dict[str, slice]:
    """Cut a source of one document: its last tenth, up to `val_tokens`, is val, and `tokens` caps the rest."""
    start = length - min(length // 10, budget.val_tokens)
    return {"val": slice(start, length), "train": slice(0, min(start, budget.tokens or start))}
