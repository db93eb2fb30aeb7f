"""Warnings about a token artifact. They come from its manifest, so a reused artifact gives them too."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from prep.core.errors import PrepError
from prep.engine.manifest import Manifest
from prep.text.report import source_warnings
from prep.tokenizers.lookup import find_tokenizer
from prep.tokens.formats import FORMATS
from prep.tokens.stats import TokenizerRecord, token_stats, tokenize_stats

NEARLY_EMPTY = 1024
"""Fewer tokens than one sequence of even a small model."""
_MANY_UNKNOWN = 0.01
_DATASET_KEY = re.compile(
    r"(?<![\w/.-])dataset\.(?=(path|exclude|name|split|revision|where|column|ignore|document)\b)"
)


@contextmanager
def naming_val_dataset() -> Iterator[None]:
    """Make errors and warnings that speak of `dataset` keys name those of `val_dataset`."""

    def rename(record: logging.LogRecord) -> bool:
        record.msg, record.args = _DATASET_KEY.sub("val_dataset.", record.getMessage()), ()
        return True

    (logger := logging.getLogger("prep.text.dataset")).addFilter(rename)
    try:
        yield
    except PrepError as error:
        error.args = (_DATASET_KEY.sub("val_dataset.", str(error)),)
        raise
    finally:
        logger.removeFilter(rename)


def tokenize_warnings(manifest: Manifest) -> Iterator[str]:
    stats, settings, vocabulary = tokenize_stats(manifest), manifest.settings, _vocabulary(manifest)
    val, asked, single_document = stats["val"]["tokens"], settings["val_tokens"], stats["lone_document"]
    if "val_dataset" in stats:
        asked = 0
        if bad := stats["val_dataset"]["rows"]["bad"]:
            yield f"{bad:,} bad row(s) of val_dataset were skipped. See {manifest.path}."
    if val < asked:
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
    yield from _id_warnings(manifest, vocabulary)


def file_warnings(manifest: Manifest) -> Iterator[str]:
    """Yield the warnings about the ids, and about what their trainer cannot read."""
    return _id_warnings(manifest, _vocabulary(manifest))


def _vocabulary(manifest: Manifest) -> TokenizerRecord:
    record = TokenizerRecord.from_stats(token_stats(manifest))
    # Revision 1 did not record the special tokens. An encoding of tiktoken has none that matter here.
    if record.eot_text is None and "/" in record.name:
        with suppress(PrepError):
            record = replace(record, **find_tokenizer(record.name, bos="false").specials._asdict())
    return record


def _id_warnings(manifest: Manifest, vocabulary: TokenizerRecord) -> Iterator[str]:
    stats = token_stats(manifest)
    commonest = stats["commonest"]
    listed = sum(token["count"] for token in commonest["tokens"] if token["id"] == vocabulary.unk)
    share = commonest.get("unknown", listed) / commonest["counted"]
    if share >= _MANY_UNKNOWN and vocabulary.unk != vocabulary.eot:
        yield (
            f"{share:.1%} of train is the unknown token (id {vocabulary.unk}): {vocabulary.name} cannot encode "
            "that part of the text, and it is lost. Choose a tokenizer that covers its scripts."
        )
    yield from FORMATS[stats["format"]].warnings(manifest, vocabulary)
