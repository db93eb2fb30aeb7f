"""Finds the input document that a mix wrote at a given place of its train split.

A mix records nothing per document. Its order follows from its settings and its inputs, so it is computed again
for one document: by a binary search where the inputs were read in order, and otherwise by looking for the
document's ids in the inputs. Only if those occur more than once is the blend replayed.
"""

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.core.progress import Progress
from prep.core.threads import grouped
from prep.tokenizers.documents import FileIds, blocks
from prep.tokens.mixing import reading, selection, shuffle
from prep.tokens.mixing.dedup import hash_start
from prep.tokens.mixing.reading import IdBatch, ValDocuments
from prep.tokens.mixing.seeking import OrderedBlend, WholeSplit
from prep.tokens.mixing.spec import MixSpec
from prep.tokens.stats import left_out_val, mix_stats
from prep.tokens.train_documents import Location, TrainDocuments

_LONGEST_COMPARED = 1 << 24


class MixOrigin(NamedTuple):
    input: int
    start: int
    """Where the mix's document starts in that input's train."""


def find_origin(spec: MixSpec, output: TrainDocuments, document: Location) -> MixOrigin:
    """Return where a document of the mix came from. Raise InputError if the inputs do not hold it there."""
    inputs = [TrainDocuments(artifact) for artifact in spec.inputs]
    ids = output.read(document.start, min(document.end, document.start + _LONGEST_COMPARED))
    stats = mix_stats(output.artifact.manifest)["inputs"]
    held_out = left_out_val(mix_stats(output.artifact.manifest))
    # The count of duplicates leaves out those among the skipped documents.
    dropped_some = spec.dedup and bool(spec.skip or any(each["duplicates"] for each in stats))
    origin: MixOrigin | None
    if spec.single_document:
        origin = MixOrigin(0, sum(spec.skip))
    elif spec.sample_seed is None and not (dropped_some or held_out):
        blend = OrderedBlend(spec, list(map(WholeSplit, selection.splits(spec, "train", ids.dtype))))
        origin = MixOrigin(*blend.locate(_place_in_blend(spec, output, document)))
    else:
        read = [each["epochs"] + each.get("skipped_epochs", 0) for each in stats]
        origin = _by_content(spec, inputs, ids, read) if len(ids) == document.end - document.start else None
        if origin is None:
            place = _place_in_blend(spec, output, document)
            origin = MixOrigin(*_replayed(spec, inputs, place, dropped_some, held_out))
    theirs = inputs[origin.input].read(origin.start, origin.start + len(ids))
    # A mix adds the EOT that the train part of a single-document source lacks.
    if len(theirs) < len(ids) - 1 or not np.array_equal(theirs, ids[: len(theirs)]):
        raise InputError("the inputs of the mix no longer hold this document; check them with task=verify")
    return origin


def _place_in_blend(spec: MixSpec, output: TrainDocuments, document: Location) -> int:
    if spec.seed is None:
        return document.number
    return shuffle.place_before_shuffle(document.number, output.count, spec.seed)


def _by_content(
    spec: MixSpec, inputs: Sequence[TrainDocuments], ids: Array, epochs: Sequence[float]
) -> MixOrigin | None:
    """Return the only document that can have given these ids, or None if there are several."""
    in_order, found = spec.sample_seed is None, list[MixOrigin]()
    for number, (documents, read) in enumerate(zip(inputs, epochs, strict=True)):
        if not read:
            continue
        if documents.artifact.stats["lone_document"]:  # the mix may have added an EOT to it
            return None
        stop = round(read * documents.tokens) if in_order else documents.tokens
        wanted = 1 if in_order and spec.dedup else 2  # dedup keeps the first copy that it reads
        found += [MixOrigin(number, start) for start in itertools.islice(documents.copies(ids, stop), wanted)]
        if len(found) > 1:
            return None
    return found[0] if found else None


SORTED_AT_ONCE = 1 << 22
"""Documents of all inputs together."""


def _replayed(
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

    def lengths(number: int, block: int) -> Iterator[IdBatch]:
        added_eot = splits[number].length() - inputs[number].tokens
        return (IdBatch(np.empty(0, dtype), rows[:, 1] - rows[:, 0] + added_eot) for rows in spans(number))

    def contents(number: int, block: int = 0) -> Iterator[IdBatch]:
        if spec.sample_seed is None or inputs[number].count == 1:
            yield from splits[number].batches(reading.BLOCK)
            return
        for rows in spans(number):
            for group in grouped(rows.tolist(), lambda span: span[1] - span[0], reading.BLOCK):
                ids = [inputs[number].read(start, end) for start, end in group]
                yield IdBatch(np.concatenate(ids).astype(dtype), np.array(list(map(len, ids))))

    def find(taken: selection.MixSelection) -> tuple[int, int]:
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
