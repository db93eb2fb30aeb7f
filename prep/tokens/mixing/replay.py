"""Runs a mix's blend again without writing it, to learn where one of its documents came from."""

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.core.progress import Progress
from prep.engine.spill.arrays import grouped
from prep.tokenizers.documents import FileIds, blocks
from prep.tokens.mixing import reading, selection
from prep.tokens.mixing.batch import Batch
from prep.tokens.mixing.hashing import hash_start
from prep.tokens.mixing.spec import MixSpec
from prep.tokens.mixing.val_documents import ValDocuments
from prep.tokens.train_documents import TrainDocuments

SORTED_AT_ONCE = 1 << 22
"""Documents of all inputs together."""


def origin_of(
    spec: MixSpec, inputs: Sequence[TrainDocuments], place: int, dedup: bool, held_out: bool
) -> tuple[int, int]:
    """Return the input, and the start in it, of the document at `place` in the blend before any shuffle."""
    dtype = np.dtype(inputs[0].artifact.stats["dtype"])
    splits = selection.splits(spec, "train", dtype)

    def spans(number: int) -> Iterator[Array]:
        documents = inputs[number]
        if spec.sample_seed is None:
            return map(np.column_stack, documents.bounds())
        seed = selection.sample_seed(spec.sample_seed, documents.artifact)
        return _in_random_order(documents, seed, max(1, SORTED_AT_ONCE // len(inputs)))

    def lengths(number: int, block: int) -> Iterator[Batch]:
        added_eot = splits[number].length() - inputs[number].tokens
        return (Batch(np.empty(0, dtype), rows[:, 1] - rows[:, 0] + added_eot) for rows in spans(number))

    def contents(number: int, block: int = 0) -> Iterator[Batch]:
        if spec.sample_seed is None or inputs[number].count == 1:
            yield from splits[number].batches(reading.BLOCK)
            return
        for rows in spans(number):
            for group in grouped(rows.tolist(), lambda span: span[1] - span[0], reading.BLOCK):
                ids = [inputs[number].read(start, end) for start, end in group]
                yield Batch(np.concatenate(ids).astype(dtype), np.array(list(map(len, ids))))

    def find(taken: selection.Selection) -> tuple[int, int]:
        """Return the document's input, and how many documents the blend had read of that."""
        for batches in taken.val_blends() if dedup else ():
            sum(1 for _ in batches)
        for number, source in enumerate(taken.train):
            source.read = functools.partial(contents if held_out else lengths, number)
        progress.done = 0
        for window in taken.train_blend():
            if place - progress.done < len(window.order):
                index = int(window.order[place - progress.done])
                for part in window.parts:
                    if index < len(part.batch.lengths):
                        return part.input, part.first + index
                    index -= len(part.batch.lengths)
            progress.advance(len(window.order))
        raise InputError("the inputs hold fewer documents than the mix took from them")

    folder = Path(tempfile.gettempdir())
    val = ValDocuments(spec.inputs if held_out else [], dtype, folder)
    with Progress("Replaying the mix", place, "documents") as progress, contextlib.closing(val):
        hashes = (lambda number, tokens: hash_start(contents(number), tokens)) if dedup else None
        number, read = selection.select(spec, dtype, val if held_out else None, hashes, find, folder, 1)
    starts = itertools.chain.from_iterable(rows[:, 0].tolist() for rows in spans(number))
    return number, next(itertools.islice(starts, read % inputs[number].count, None))


def _in_random_order(documents: TrainDocuments, seed: Sequence[int], at_once: int) -> Iterator[Array]:
    """Yield rows of each document's start and end in the order of `sampling`, one range of keys at a time."""
    with tempfile.TemporaryFile() as file:
        for pair in documents.bounds():
            file.write(np.column_stack(pair).astype(np.int64).tobytes())
        stored = FileIds(file, np.dtype(np.int64), 0, file.tell() // 8)
        passes = -(-documents.count // at_once)
        for first, stop in itertools.pairwise((number << 64) // passes for number in range(passes + 1)):
            random, keys, spans = np.random.PCG64(list(seed)), [], []
            for block in blocks(stored):
                drawn = random.random_raw(len(block) // 2)
                chosen = (drawn >= np.uint64(first)) & (drawn <= np.uint64(stop - 1))
                keys.append(drawn[chosen])
                spans.append(block.reshape(-1, 2)[chosen])
            ordered = np.concatenate(spans)[np.argsort(np.concatenate(keys), kind="stable")]
            del keys, spans
            for at in range(0, len(ordered), 1 << 14):
                yield ordered[at : at + (1 << 14)]
