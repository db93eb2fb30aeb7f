"""Turns a mix's settings into the blends of its val and its train. Writing and `inspect at=` share this."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.tokens.artifact import TokenArtifact
from prep.tokens.mixing import reading
from prep.tokens.mixing.blend import BlendSource, TooFewHashes, Window, blend
from prep.tokens.mixing.dedup import Duplicates, Entrant, hash_rows
from prep.tokens.mixing.reading import IdBatch, InputSplit, ValDocuments
from prep.tokens.mixing.spec import MixSpec

T = TypeVar("T")

DEDUP_MARGIN = 1.25


def splits(spec: MixSpec, split: str, dtype: np.dtype[Any]) -> list[InputSplit]:
    cut = None
    if spec.single_document:  # cut by tokens, as tokenize cuts it
        skip = sum(spec.skip)
        cut = slice(skip, spec.tokens and skip + spec.tokens) if split == "train" else slice(None)
    return [InputSplit(artifact, split, dtype, cut) for artifact in spec.inputs]


def tokens_to_read(spec: MixSpec, attempt: int = 0) -> list[int]:
    """Estimate how much of each input's train is read. With dedup, each attempt allows for more duplicates."""
    margin = DEDUP_MARGIN * 2**attempt if spec.dedup else 1
    each = zip(spec.shares, spec.skipped, strict=True)
    return [math.ceil((share * spec.train_tokens + skipped) * margin) for share, skipped in each]


def entrants(spec: MixSpec) -> list[Entrant]:
    each = zip(spec.train_weights, spec.skip_of_each, spec.epochs_of_each, strict=True)
    return [Entrant(weight, skip, math.inf if whole else rest) for weight, skip, (whole, rest) in each]


def sample_seed(seed: int, artifact: TokenArtifact) -> list[int]:
    """Return the seed of an input's random order. It is the same in every mix, so that phases do not overlap."""
    return [seed, artifact.tokens("train"), artifact.stats["train"]["documents"]]


class MixSelection:
    """One pass over the documents that a mix takes. Its sources count what they give."""

    def __init__(self, spec: MixSpec, dtype: np.dtype[Any], val: ValDocuments | None) -> None:
        self._spec, self._holds_out = spec, val is not None
        self._duplicates: Duplicates | None = None

        def sources(split: str, weights: Iterable[float]) -> list[BlendSource]:
            return [
                BlendSource(str(each.artifact.manifest.store), each.batches, weight)
                for each, weight in zip(splits(spec, split, dtype), weights, strict=True)
            ]

        sizes = [1 if spec.val_each else artifact.tokens("val") for artifact in spec.inputs]
        self.val = sources("val", sizes if spec.val_each else spec.val_weights or sizes)
        self.train = sources("train", spec.train_weights)
        for source, epochs in zip(self.train, spec.epochs_of_each, strict=True):
            source.in_val, source.epochs = val.among if val else None, epochs
        if spec.single_document:
            self.train[0].skipped = self.train[0].skipped_unique = sum(spec.skip)

    def drop_duplicates(self, duplicates: Duplicates, train_hashes: Iterable[Iterable[Array]]) -> None:
        val_hashes = (map(hash_rows, source.read(reading.BLOCK)) for source in self.val)
        duplicates.find(itertools.chain(val_hashes, train_hashes))
        self._duplicates = duplicates
        for stream, source in enumerate(self.val + self.train):
            source.kept = functools.partial(duplicates.kept, stream)

    def val_blends(self) -> Iterator[Generator[IdBatch, None, None]]:
        """Yield each validation set. Read them all before train, so that dedup drops train's copies."""
        numbers = list(range(len(self.val)))
        return map(self._val_blend, [[number] for number in numbers] if self._spec.val_each else [numbers])

    def _val_blend(self, numbers: list[int]) -> Generator[IdBatch, None, None]:
        sources = [self.val[number] for number in numbers]
        if self._duplicates:
            self._duplicates.decide(numbers, [Entrant(each.weight) for each in sources])
        windows = blend(sources, self._spec.val_tokens, "stop" if self._spec.val_weights else "go on")
        yield from map(Window.documents, windows)
        for number, source in zip(numbers, sources, strict=True):
            if self._duplicates and source.weight:
                self._duplicates.release(number, source.passed)

    def train_batches(self) -> Generator[IdBatch, None, None]:
        yield from map(Window.documents, self.train_blend())

    def train_blend(self) -> Iterator[Window]:
        """Yield the documents of train, before any shuffle."""
        spec, count = self._spec, len(self.train)
        if self._duplicates:
            for number in range(count) if self._holds_out else ():
                self._duplicates.claim(number)
            self._duplicates.decide(range(count, 2 * count), entrants(spec))
        skip = () if spec.single_document else spec.skip
        yield from blend(self.train, spec.tokens, spec.when_empty, skip)


def select(
    spec: MixSpec,
    dtype: np.dtype[Any],
    val: ValDocuments | None,
    hashes: Callable[[int, int], Iterable[Array]] | None,
    use: Callable[[MixSelection], T],
    folder: Path,
    threads: int,
) -> T:
    """Call `use` with the mix's selection. `hashes(input, tokens)` hashes the start of a train, for dedup.

    Only the part of each input that is likely to be read is hashed. If that proves too little, `use` is called again.
    """
    for attempt in itertools.count():
        selection = MixSelection(spec, dtype, val)
        if hashes is None:
            return use(selection)
        with contextlib.closing(Duplicates(folder, threads)) as duplicates, contextlib.suppress(TooFewHashes):
            selection.drop_duplicates(
                duplicates, itertools.starmap(hashes, enumerate(tokens_to_read(spec, attempt)))
            )
            return use(selection)
        wanted = zip(tokens_to_read(spec, attempt), spec.inputs, strict=True)
        if all(tokens == 0 or tokens >= artifact.tokens("train") for tokens, artifact in wanted):
            raise InputError("An input changed while it was being read. Run the same command again.")
    raise AssertionError("the attempts never end")
