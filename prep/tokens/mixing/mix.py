"""Writes a blend of finished token artifacts. A resumed job blends again, and skips what it has written."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from prep.core.errors import InputError, PrepError
from prep.core.progress import Progress
from prep.core.threads import prefetched
from prep.engine.executor import run_rank_share, run_remaining
from prep.engine.journal import Record
from prep.engine.layout import Layout
from prep.engine.plan import Outcome
from prep.engine.spill.scratch import discarding_if_damaged
from prep.engine.stage import Stage
from prep.engine.stream import Stream
from prep.tokenizers.documents import Documents
from prep.tokenizers.lookup import find_tokenizer
from prep.tokens import offset_index
from prep.tokens.cut import fits_budget
from prep.tokens.layout import FileLayout
from prep.tokens.mixing.batch import Batch
from prep.tokens.mixing.pieces import as_units, threads_of
from prep.tokens.mixing.selection import Selection, select
from prep.tokens.mixing.spec import MixSpec
from prep.tokens.mixing.train import Train
from prep.tokens.output import TokenOutput, with_examples
from prep.tokens.stats import MixInputStats, MixStats, TokenizerRecord

log = logging.getLogger(__name__)


def do_share(stage: Stage, spec: MixSpec, layout: FileLayout, ranks: Layout) -> None:
    """Do one rank's pieces of the first pass."""
    if not (pieces := Train(stage, spec, _dtype(spec, layout)).pieces()) and not ranks.rank:
        log.info("This mix has no sorting or hashing to divide, so the last rank to end writes it alone.")
    run_rank_share(stage, as_units(pieces), ranks)


def mix(stage: Stage, spec: MixSpec, layout: FileLayout) -> Outcome:
    def can_resume(cursor: Record) -> bool:
        written = cursor["output"]["train"]["tokens"]
        return cursor["tokens"] == spec.tokens or (
            spec.seed is None and fits_budget(cursor["tokens"], spec.tokens, written)
        )

    (vocabulary, decode), stream = _tokenizer(spec.inputs[0].vocabulary), Stream(stage)
    cursor = stream.resume(can_resume) or {}
    stage.remove_stale_files()
    output, dtype = TokenOutput(stream, layout, vocabulary, cursor.get("output")), _dtype(spec, layout)
    train = Train(stage, spec, dtype)
    run_remaining(stage, as_units(train.pieces()))
    train.check_first_pass()

    def write(taken: Selection) -> Selection:
        vals, progress.done = taken.val_blends(), 0
        for part in layout.parts:
            source = train.batches(taken, progress.advance) if part == "train" else next(vals)
            with contextlib.closing(source), contextlib.closing(prefetched(source)) as batches:
                for batch in _after(batches, output.counts[part].documents):
                    _write(output, part, batch, vocabulary.eot)
                    progress.advance(batch.ids.nbytes * (part == "train"))
                    if stream.due():
                        stream.checkpoint({"tokens": spec.tokens, "output": output.state()})
        return taken

    passes = 1 if spec.seed is None or train.seekable else 2
    with (
        Progress("Mixing", passes * spec.train_tokens * dtype.itemsize) as progress,
        discarding_if_damaged(stage),
    ):
        hashes = train.hashes if spec.dedup else None
        taken = select(spec, dtype, train.val, hashes, write, stage.folder, threads_of(stage))
    _check(spec, output, any(source.held_out for source in taken.train))
    files, shared = output.close(spec.single_document)
    stats: MixStats = {**shared, "inputs": _input_stats(spec, taken)}
    return with_examples(stage, Outcome(files, dict(stats)), vocabulary, decode)


def _dtype(spec: MixSpec, layout: FileLayout) -> np.dtype[Any]:
    return np.dtype(layout.spec.dtype(spec.inputs[0].vocabulary.size))


def _after(batches: Iterator[Batch], documents: int) -> Iterator[Batch]:
    """Leave out the first documents, which an earlier attempt has written."""
    for batch in batches:
        if documents < len(batch.lengths):
            yield batch.split(documents)[1]
        documents = max(0, documents - len(batch.lengths))


def _write(output: TokenOutput, part: str, batch: Batch, eot: int) -> None:
    tokens, documents, step = output.counts[part].tokens, output.counts[part].documents, offset_index.STEP
    output.write(part, [Documents(*batch, bool(batch.ids[-1] == eot))])
    if part == "train":
        # The first boundary after each step, so that the index does not depend on the batches.
        ends = tokens + batch.lengths.cumsum()
        for index in [
            *np.searchsorted(ends, range(tokens - tokens % step + step, ends[-1], step)),
            len(ends) - 1,
        ]:
            output.index.offer(offset_index.IndexEntry(int(ends[index]), documents + int(index) + 1))


def _check(spec: MixSpec, output: TokenOutput, held_out: bool) -> None:
    for artifact in spec.inputs:
        artifact.check()
    if (train := output.counts["train"].tokens) < (spec.tokens or 1):
        causes = {"their duplicates": spec.dedup, "copies of val": held_out, "skip_tokens": spec.skip}
        less = " and ".join(cause for cause, applies in causes.items() if applies)
        raise InputError(
            f"{f'Without {less}, the' if less else 'The'} inputs give {train:,} train tokens.\n"
            "Lower tokens, or pass repeat=true."
        )


def _input_stats(spec: MixSpec, taken: Selection) -> list[MixInputStats]:
    return [
        {
            "path": train.name,
            "tokens": train.tokens,
            "documents": train.documents,
            "val_tokens": val.tokens,
            "duplicates": train.duplicates + val.duplicates,
            "epochs": train.consumed / artifact.tokens("train"),
            "skipped_epochs": train.skipped / artifact.tokens("train"),
            # A single skip_tokens counts tokens taken, and one per input counts tokens read.
            "end": train.skipped + train.consumed
            if len(spec.inputs) > 1
            else train.skipped_unique + train.tokens,
            "val_held": artifact.tokens("val"),
            "held_out": train.held_out,
            "skipped_held_out": train.skipped_held_out,
        }
        for artifact, train, val in zip(spec.inputs, taken.train, taken.val, strict=True)
    ]


def _tokenizer(vocabulary: TokenizerRecord) -> tuple[TokenizerRecord, Callable[[Sequence[int]], str]]:
    """Return the completed tokenizer record and a decoder. Only the report needs them, so they may be missing."""
    with contextlib.suppress(PrepError):
        files = find_tokenizer(vocabulary.name, bos="false")
        decode = files.load().decode
        if vocabulary.eot_text is None:
            vocabulary = replace(vocabulary, eot_text=decode([vocabulary.eot]), **files.specials._asdict())
        return vocabulary, decode
    log.info("The tokenizer %s cannot be loaded, so the report shows ids.", vocabulary.name)
    return vocabulary, lambda ids: " ".join(map(str, ids))
