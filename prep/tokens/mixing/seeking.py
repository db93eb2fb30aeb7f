"""Finds any place in a blend without running it, from inputs that can say what lies before any of their tokens."""

import math
import operator
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from prep.core.errors import InputError
from prep.tokens.mixing.reading import InputSplit
from prep.tokens.mixing.spec import Epochs, MixSpec

Measure = Literal["read", "documents", "tokens"]


class Mark(NamedTuple):
    """A place between two documents of an input, given by what lies before it."""

    passed: int = 0
    read: int = 0
    """All documents, and their tokens."""
    documents: int = 0
    tokens: int = 0
    """Those that are kept."""
    held_out: int = 0

    @property
    def duplicates(self) -> int:
        return self.passed - self.documents - self.held_out

    def plus(self, other: "Mark", times: int = 1) -> "Mark":
        return Mark(*(own + times * theirs for own, theirs in zip(self, other, strict=True)))

    def minus(self, other: "Mark") -> "Mark":
        return Mark(*map(operator.sub, self, other))


class Seekable(Protocol):
    """An input's documents in the order of reading."""

    end: Mark
    is_whole: bool
    """False if only their start is known, which ends at `end`."""

    def reaching(self, measure: Measure, amount: int) -> Mark:
        """Return the place after the document with which a count reaches an amount, from 1 to that at `end`."""


class WholeSplit:
    """A split that is read in order and loses no document."""

    def __init__(self, split: InputSplit) -> None:
        self._split, self.is_whole = split, True
        self.end = Mark(*(split.end.documents, split.length()) * 2)

    def reaching(self, measure: Measure, amount: int) -> Mark:
        found = self._split.after(amount)
        return self.end if found == self._split.end else Mark(*found, *found)


BlendPoint = list[Mark]
"""A place in a blend: what each input has given before it. Of two cuts, the later is also the greater list."""


class BlendTurn(NamedTuple):
    """A cut, and the priority of the last document before it."""

    cut: BlendPoint
    priority: float


def total(cut: BlendPoint, measure: Measure) -> int:
    return sum(getattr(mark, measure) for mark in cut)


class OrderedInput:
    """An input as the blend reads it: from after its skipped tokens, and for all its epochs."""

    def __init__(self, source: Seekable, weight: float, epochs: Epochs, skip: int) -> None:
        self.source, self.weight, (whole, rest), epoch = source, weight, epochs, source.end
        self.is_known = source.is_whole or (not whole and rest <= epoch.read)
        self.last: Mark | None = None
        """Where it ends, or what is known of it does."""
        if not self.is_known or (whole and not epoch.tokens):
            self.last = epoch
        elif whole < math.inf:
            self.last = (source.reaching("read", rest) if rest else Mark()).plus(epoch, int(whole))
        self.skipped = self._reaching("read", skip)
        self.lacks_skip = not self.is_known and self.skipped.read < skip

    def taken(self, priority: float) -> Mark:
        """Count what the input has given once all documents up to this priority are taken."""
        if priority < 0 or not self.weight:
            return Mark()
        given = math.floor(priority * self.weight) + 2
        while given / self.weight > priority:  # the blend's own arithmetic decides, rounding included
            given -= 1
        return self._reaching("tokens", self.skipped.tokens + given + 1).minus(self.skipped)

    def _reaching(self, measure: Measure, amount: int) -> Mark:
        if not amount:
            return Mark()
        if self.last is not None and amount > getattr(self.last, measure):
            return self.last
        epochs, offset = divmod(amount - 1, getattr(self.source.end, measure))
        return self.source.reaching(measure, offset + 1).plus(self.source.end, epochs)


def ordered_inputs(spec: MixSpec, sources: Sequence[Seekable]) -> list[OrderedInput]:
    each = zip(sources, spec.train_weights, spec.epochs_of_each, spec.skip_of_each, strict=True)
    return [OrderedInput(*own) for own in each]


class OrderedBlend:
    def __init__(self, spec: MixSpec, sources: Sequence[Seekable]) -> None:
        self.inputs, self._spec = ordered_inputs(spec, sources), spec
        self._ending, self._limit = self._last_turn()
        self.start = self._after_tokens(spec.skip[0] if len(spec.skip) == 1 else 0)

    def end(self) -> tuple[BlendTurn, int | None]:
        """Return where the mix ends. If that is not at its budget, also return the input that has run out."""
        wanted = total(self.start.cut, "tokens") + self._spec.tokens if self._spec.tokens else math.inf
        if self._limit and total(self._limit.cut, "tokens") < wanted:
            return self._limit, self._ending
        return self._after_tokens(int(wanted)), None

    def cut(self, priority: float) -> BlendPoint:
        return [each.taken(priority) for each in self.inputs]

    def locate(self, place: int) -> tuple[int, int]:
        """Return the input of the mix's document of this number before any shuffle, and its start there."""
        place += total(self.start.cut, "documents")
        if self._limit and total(self._limit.cut, "documents") <= place:
            raise InputError("the inputs hold fewer documents than the mix took from them")
        number, before, _ = self._search("documents", place)
        own = self.inputs[number]
        return number, (own.skipped.read + before[number].read) % own.source.end.read

    def _last_turn(self) -> tuple[int | None, BlendTurn | None]:
        """Return the input with which the blend runs out of documents, and where, if it does."""
        ends = [
            (each.last.minus(each.skipped).tokens / each.weight, number)
            for number, each in enumerate(self.inputs)
            if each.weight and each.last is not None
        ]
        if not ends:
            return None, None
        stops = [end for end in ends if self._spec.when_empty != "go on" or not self.inputs[end[1]].is_known]
        priority, last = min(stops, default=max(ends))
        before = math.nextafter(priority, -1)
        cut = [each.taken(priority if n <= last else before) for n, each in enumerate(self.inputs)]
        return last, BlendTurn(cut, priority)

    def _after_tokens(self, tokens: int) -> BlendTurn:
        if self._limit and total(self._limit.cut, "tokens") < tokens:
            return self._limit
        return self._search("tokens", tokens - 1)[2] if tokens else BlendTurn(self.cut(-1), 0)

    def _search(self, measure: Measure, target: int) -> tuple[int, BlendPoint, BlendTurn]:
        """Find the document that holds the token or document of number `target`: its input and the cuts around it."""
        low, high = -1.0, 0.0
        while total(self.cut(high), measure) <= target:
            low, high = high, max(2 * high, 1 / max(each.weight for each in self.inputs))
        while low >= 0 and low < (middle := (low + high) / 2) < high:
            low, high = (middle, high) if total(self.cut(middle), measure) <= target else (low, middle)
        # The documents between `low` and `high` have equal priority, so they come in the order of the inputs.
        before = self.cut(low)
        for number, mark in enumerate(self.cut(high)):
            after = [*before[:number], mark, *before[number + 1 :]]
            if total(after, measure) > target:
                return number, before, BlendTurn(after, high)
            before = after
        raise AssertionError("the search ended on no document")
