"""Writes a blend of finished token artifacts. A resumed job blends again, and skips what it has written."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from prep.core.errors import InputError, PrepError
from prep.core.journal import Record
from prep.core.plan import Outcome
from prep.core.progress import Progress
from prep.core.stage import Stage
from prep.core.stream import Stream
from prep.core.threads import prefetched
from prep.tokens.artifact import TokenArtifact
from prep.tokens.cut import serves
from prep.tokens.documents import Documents, batches
from prep.tokens.encoding.tokenizer import find_tokenizer
from prep.tokens.formats import SPLITS, FileLayout, TokenizerRecord
from prep.tokens.mixing.blend import Ingredient, Seen, WhenEmpty, blend
from prep.tokens.mixing.recipe import Recipe
from prep.tokens.mixing.shuffle import shuffled
from prep.tokens.output import TokenOutput

log = logging.getLogger(__name__)

_BATCH_BYTES = 8 << 20


def mix(stage: Stage, recipe: Recipe, layout: FileLayout) -> Outcome:
    def can_resume(cursor: Record) -> bool:
        written = cursor["output"]["train"]["tokens"]
        return cursor["tokens"] == recipe.tokens or (
            recipe.seed is None and serves(cursor["tokens"], recipe.tokens, written)
        )

    vocabulary, stream = recipe.inputs[0].vocabulary, Stream(stage)
    cursor = stream.resume(can_resume) or {}
    stage.sweep()
    output = TokenOutput(stream, layout, vocabulary, cursor.get("output"))
    dtype = np.dtype(layout.spec.dtype(vocabulary.size))
    taken = {split: _ingredients(recipe, split, dtype) for split in SPLITS}
    passes = 1 if recipe.seed is None else 2
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(Progress("Mixing", passes * recipe.train_tokens * dtype.itemsize))
        path = stage.folder / f"seen@{stage.process}"
        seen = stack.enter_context(contextlib.closing(Seen(path))) if recipe.dedup else None
        for split in SPLITS:  # val first, so that train's copies of its documents are the ones dropped
            total = recipe.tokens if split == "train" else recipe.val_tokens
            documents = blend(taken[split], dtype.itemsize, total, _when_empty(recipe, split), seen, split)
            if split == "train" and recipe.seed is not None:
                size = recipe.train_tokens * dtype.itemsize
                documents = shuffled(
                    documents, recipe.seed, size, stage, str(recipe.tokens), progress.advance
                )
            left = itertools.islice(documents, output.tallies[split].documents, None)
            joined = (_joined(batch, dtype, vocabulary.eot) for batch in batches(left, _BATCH_BYTES))
            for batch in stack.enter_context(contextlib.closing(prefetched(joined))):
                output.write(split, [batch])
                progress.advance(len(batch.ids) * dtype.itemsize * (split == "train"))
                if stream.due():
                    stream.checkpoint({"tokens": recipe.tokens, "output": output.state()})
    _check(recipe, output)
    return output.close(
        _decoder(vocabulary), {"inputs": _input_stats(recipe, taken), "lone_document": recipe.lone}
    )


def _ingredients(recipe: Recipe, split: str, dtype: np.dtype[Any]) -> list[Ingredient]:
    def read(artifact: TokenArtifact) -> Iterator[bytes]:
        documents = artifact.documents(split, dtype.name)
        if not artifact.manifest.stats["lone_document"]:
            return documents
        if recipe.lone:  # cut by tokens, as tokenize cuts it
            limit = recipe.tokens if split == "train" else None
            return (each[: limit and limit * dtype.itemsize] for each in documents)
        eot = np.array(artifact.vocabulary.eot, dtype).tobytes()
        return (each.removesuffix(eot) + eot for each in documents)

    weights = recipe.weights or [artifact.tokens(split) for artifact in recipe.inputs]
    return [
        Ingredient(str(artifact.manifest.folder), functools.partial(read, artifact), weight)
        for artifact, weight in zip(recipe.inputs, weights, strict=True)
    ]


def _when_empty(recipe: Recipe, split: str) -> WhenEmpty:
    if split == "train" and recipe.tokens and recipe.repeat:
        return "repeat"
    if not recipe.weights:
        return "go on"
    return "fail" if split == "train" and recipe.tokens else "stop"


def _joined(batch: list[bytes], dtype: np.dtype[Any], eot: int) -> Documents:
    ids = np.frombuffer(b"".join(batch), dtype)
    return Documents(
        ids, np.fromiter(map(len, batch), np.int64, len(batch)) // dtype.itemsize, bool(ids[-1] == eot)
    )


def _check(recipe: Recipe, output: TokenOutput) -> None:
    for artifact in recipe.inputs:
        artifact.check()
    if (train := output.tallies["train"].tokens) < (recipe.tokens or 1):
        raise InputError(
            f"Less their duplicates, the inputs give {train:,} train tokens.\nLower tokens, or pass repeat=true."
        )
    if not output.tallies["val"].tokens:
        log.warning("val is empty: it takes the same shares as train, and an input has no val.")


def _input_stats(recipe: Recipe, taken: dict[str, list[Ingredient]]) -> list[dict[str, Any]]:
    return [
        {
            "path": train.name,
            "tokens": train.tokens,
            "documents": train.documents,
            "val_tokens": val.tokens,
            "duplicates": train.duplicates + val.duplicates,
            "epochs": train.consumed / artifact.tokens("train"),
        }
        for artifact, train, val in zip(recipe.inputs, taken["train"], taken["val"], strict=True)
    ]


def _decoder(vocabulary: TokenizerRecord) -> Callable[[Sequence[int]], str]:
    """The tokenizer serves the report alone, so a mix does not fail for want of it."""
    with contextlib.suppress(PrepError):
        return find_tokenizer(vocabulary.name).load().decode
    log.info("The tokenizer %s is out of reach, so the report shows ids.", vocabulary.name)
    return lambda ids: " ".join(map(str, ids))
