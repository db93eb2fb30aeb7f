"""Warnings about a token artifact. They come from its manifest, so a reused artifact gives them too."""

import logging
import os
from collections.abc import Iterator

from prep.core.errors import InputError
from prep.core.quantities import count_of
from prep.core.untrusted import some
from prep.engine.manifest import Manifest
from prep.text.report import source_warnings
from prep.tokens.formats import FORMATS
from prep.tokens.stats import MixInputStats, TokenizerRecord, mix_stats, token_stats, tokenize_stats

NEARLY_EMPTY = 1024
"""Fewer tokens than one sequence of even a small model."""
_MANY_UNKNOWN = 0.01


def tokenize_warnings(manifest: Manifest) -> Iterator[str]:
    stats, settings = tokenize_stats(manifest), manifest.settings
    val, asked, single_document = stats["val"]["tokens"], settings["val_tokens"], stats["lone_document"]
    if "val_dataset" in stats:
        asked = 0
        if bad := stats["val_dataset"]["rows"]["bad"]:
            yield f"Skipped {count_of(bad, 'bad row')} of val_dataset. See {manifest.path}."
    # The default is a cap, which a small corpus is not expected to reach.
    if val < (asked if "val_tokens" in manifest.identity else min(asked, NEARLY_EMPTY)):
        share = (
            "the last tenth of the one document"
            if single_document
            else f"one row in {settings['val_every']:,}"
        )
        small = " That is nearly empty, and too little to evaluate on." * (val < NEARLY_EMPTY)
        yield f"val is short: {val:,} tokens of the {asked:,} asked for, from {share}.{small}"
    if single_document and asked and "val_every" in manifest.identity:
        yield "val_every has no effect: the source is one document, which is cut by tokens."
    if stats["stray_eots"]:
        yield (
            f"The texts themselves encode to the delimiter {stats['stray_eots']:,} times, and a trainer will take "
            "each for the end of a document. Choose a tokenizer.eos that no text encodes to."
        )
    yield from source_warnings(manifest)
    yield from _id_warnings(manifest)


def _id_warnings(manifest: Manifest) -> Iterator[str]:
    """Yield the warnings about the ids, and about what their trainer cannot read."""
    stats = token_stats(manifest)
    vocabulary = TokenizerRecord.from_stats(stats)
    commonest = stats["commonest"]
    listed = sum(token["count"] for token in commonest["tokens"] if token["id"] == vocabulary.unk)
    share = commonest.get("unknown", listed) / commonest["counted"]
    if share >= _MANY_UNKNOWN and vocabulary.unk != vocabulary.eot:
        yield (
            f"{share:.1%} of train is the unknown token (id {vocabulary.unk}): {vocabulary.name} cannot encode "
            "that part of the text, and it is lost. Choose a tokenizer that covers its scripts."
        )
    yield from FORMATS[stats["format"]].warnings(manifest, vocabulary)


log = logging.getLogger(__name__)


def check_train(tokens: int | None, train: int, allow_short: bool) -> None:
    if tokens is None or train >= tokens:
        return
    short = f"The source ends after {train:,} train tokens, {tokens - train:,} short of tokens={tokens:,}."
    if not allow_short:
        raise InputError(f"{short}\nPass allow_short=true to accept that; the work done is reused.")
    log.warning("%s", short)


def mix_warnings(manifest: Manifest) -> Iterator[str]:
    settings, inputs = manifest.settings, mix_stats(manifest)["inputs"]
    weights = _weights(manifest) or [1] * len(inputs)
    taken = [each for each, weight in zip(inputs, weights, strict=True) if weight]
    if again := [
        e for e in taken if e.get("skipped_epochs") and e["epochs"] + e["skipped_epochs"] > 1.000_001
    ]:
        cause = "epochs" if settings.get("epochs") else "repeat=true"
        yield f"{cause} reads {_names(again)} again, so documents that skip_tokens left out are in train."
    if settings["val_tokens"] != 0:
        yield from (
            _each_val_warnings(manifest)
            if settings["val"] == "each"
            else _blended_val_warnings(manifest, taken)
        )
    yield from _id_warnings(manifest)


def _weights(manifest: Manifest) -> list[float]:
    """Return the shares that a mix was asked to keep, if any."""
    taken: list[float] = [each["tokens"] for each in mix_stats(manifest)["inputs"]]
    return taken if manifest.settings.get("epochs") else manifest.settings["weights"]


def _names(inputs: list[MixInputStats]) -> str:
    return some(os.path.basename(each["path"]) for each in inputs)


def _blended_val_warnings(manifest: Manifest, taken: list[MixInputStats]) -> Iterator[str]:
    val, cap = mix_stats(manifest)["val"]["tokens"], manifest.settings["val_tokens"]
    if cap is not None and val >= cap:
        return
    held = [each["val_held"] for each in taken]
    weights = [weight for weight in _weights(manifest) if weight]
    lacking = [each for each, tokens in zip(taken, held, strict=True) if not tokens]
    remedy = "Tokenize it with more val_tokens, or pass val=each."
    if not val and len(lacking) == len(taken):
        yield f"val is empty: there is no val in {_names(lacking)}."
    elif lacking and weights:
        yield f"val has only {val:,} tokens: it keeps the shares of train, and {_names(lacking)} gave none. {remedy}"
    elif lacking:
        yield f"val holds nothing of {_names(lacking)}, which has no val. {remedy}"
    elif weights and 4 * val < sum(held):
        first = min(range(len(taken)), key=lambda number: held[number] / weights[number])
        yield (
            f"val has only {val:,} of the inputs' {sum(held):,} val tokens: it keeps the shares of train, "
            f"and ends with the val of {_names([taken[first]])}. {remedy}"
        )
    elif val < NEARLY_EMPTY:
        yield f"val is nearly empty: its {val:,} tokens are too few to evaluate on."
    elif cap is not None:
        yield f"val_tokens={cap:,} has no effect: the inputs give {val:,}."


def _each_val_warnings(manifest: Manifest) -> Iterator[str]:
    inputs, cap = mix_stats(manifest)["inputs"], manifest.settings["val_tokens"]
    if lacking := [each for each in inputs if not each["val_tokens"]]:
        yield f"No val was written for {_names(lacking)}, which gave none."
    if small := [each for each in inputs if 0 < each["val_tokens"] < min(cap or NEARLY_EMPTY, NEARLY_EMPTY)]:
        yield f"The val of {_names(small)} is nearly empty: under {NEARLY_EMPTY:,} tokens."
    if cap is not None and all(each["val_tokens"] < cap for each in inputs):
        yield f"val_tokens={cap:,} has no effect: no input has that many."
    if warning := FORMATS[mix_stats(manifest)["format"]].val_sets_warning:
        yield warning
