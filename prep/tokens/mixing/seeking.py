"""Finds any place in a blend without running it. That works if inputs are read in order and none loses duplicates."""

import math
from collections.abc import Sequence

from prep.core.errors import InputError
from prep.tokens.mixing.reading import Boundary, InputSplit
from prep.tokens.mixing.spec import MixSpec

BlendPoint = list[Boundary]
"""A place in a blend: what each input has given before it. Of two cuts, the later is also the greater list."""


def total(cut: BlendPoint, unit: str) -> int:
    """Count the `tokens` or `documents` before a cut."""
    return sum(getattr(position, unit) for position in cut)


class OrderedInput:
    """An input as the blend reads it: from after its skipped tokens, and again and again with `repeat`."""

    def __init__(self, split: InputSplit, weight: float, repeat: bool, skip: int) -> None:
        self.split, self.weight, self._repeat = split, weight, repeat
        self.length = split.length()
        self.skipped = self._after(skip)

    def taken(self, priority: float) -> Boundary:
        """Count what the input has given once all documents up to this priority are taken."""
        if priority < 0 or not self.weight:
            return Boundary()
        given = math.floor(priority * self.weight) + 2
        while given / self.weight > priority:  # the blend's own arithmetic decides, rounding included
            given -= 1
        end = self._after(self.skipped.tokens + given + 1)
        return Boundary(end.documents - self.skipped.documents, end.tokens - self.skipped.tokens)

    def _after(self, tokens: int) -> Boundary:
        """Return the first boundary at or after so many tokens, over all epochs."""
        epoch, offset = divmod(tokens if self._repeat else min(tokens, self.length), self.length)
        found = self.split.after(offset)
        end = self.length if found == self.split.end else found.tokens
        return Boundary(epoch * self.split.end.documents + found.documents, epoch * self.length + end)


class OrderedBlend:
    def __init__(self, spec: MixSpec, splits: Sequence[InputSplit]) -> None:
        each = zip(splits, spec.train_weights, spec.skip_of_each, strict=True)
        self.inputs = [OrderedInput(split, weight, spec.repeats, skip) for split, weight, skip in each]
        self._spec = spec
        self._limit = self._last_cut()
        self.start = self._after_tokens(spec.skip[0] if len(spec.skip) == 1 else 0)

    def end(self) -> BlendPoint:
        """Return where the mix ends: at its budget, or before that if the inputs do."""
        if self._spec.tokens:
            return self._after_tokens(total(self.start, "tokens") + self._spec.tokens)
        assert self._limit
        return self._limit

    def cut(self, priority: float) -> BlendPoint:
        return [each.taken(priority) for each in self.inputs]

    def locate(self, place: int) -> tuple[int, int]:
        """Return the input of the mix's document of this number before any shuffle, and its start there."""
        place += total(self.start, "documents")
        if self._limit and total(self._limit, "documents") <= place:
            raise InputError("the inputs hold fewer documents than the mix took from them")
        number, before, _ = self._search("documents", place)
        source = self.inputs[number]
        return number, (source.skipped.tokens + before[number].tokens) % source.length

    def _last_cut(self) -> BlendPoint | None:
        """Return where the blend runs out of documents, if it does."""
        if self._spec.repeats:
            return None
        ends = [
            ((each.length - each.skipped.tokens) / each.weight, number)
            for number, each in enumerate(self.inputs)
            if each.weight
        ]
        priority, last = min(ends) if self._spec.weights else max(ends)
        before = math.nextafter(priority, -1)
        return [each.taken(priority if n <= last else before) for n, each in enumerate(self.inputs)]

    def _after_tokens(self, tokens: int) -> BlendPoint:
        if self._limit and total(self._limit, "tokens") <= tokens:
            return self._limit
        return self._search("tokens", tokens - 1)[2] if tokens else self.cut(-1)

    def _search(self, unit: str, target: int) -> tuple[int, BlendPoint, BlendPoint]:
        """Find the document that holds the token or document of number `target`: its input and the cuts around it."""
        low, high = -1.0, 0.0
        while total(self.cut(high), unit) <= target:
            low, high = high, max(2 * high, 1 / max(each.weight for each in self.inputs))
        while low >= 0 and low < (middle := (low + high) / 2) < high:
            low, high = (middle, high) if total(self.cut(middle), unit) <= target else (low, middle)
        # The documents between `low` and `high` have equal priority, so they come in the order of the inputs.
        before = self.cut(low)
        for number, position in enumerate(self.cut(high)):
            after = [*before[:number], position, *before[number + 1 :]]
            if total(after, unit) > target:
                return number, before, after
            before = after
        raise AssertionError("the search ended on no document")
