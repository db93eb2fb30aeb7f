"""The samples that evaluation and calibration run a model on: the first tokens of a dataset's first rows."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from prep.chat.encoder import ChatEncoder
from prep.chat.model import ChatModel
from prep.chat.turns import BadChat
from prep.checkpoints.folders import Blob
from prep.checkpoints.model import VOCABULARY
from prep.checkpoints.tokenizer_files import content, is_tokenizer_file
from prep.core.arrays import Array
from prep.core.errors import InputError, PrepError
from prep.core.secrets import redact
from prep.core.untrusted import printable
from prep.stores.mirror import ModelFiles
from prep.text.batch import Batch, LongText, ReadOptions
from prep.text.corpus import Corpus
from prep.text.source import SourceFile

_CHARS_PER_TOKEN = 256
"""More than any token has, so that a long text can be cut before it is encoded."""


def read_samples(
    files: Sequence[SourceFile],
    options: ReadOptions,
    companions: Mapping[str, Blob],
    model: str,
    count: int | None,
    length: int,
) -> list[Array]:
    """Return the first `length` ids of up to `count` rows, in order, by the tokenizer among a model's companions.

    A chat goes through the template, and plain text gets the tokenizer's BOS. A row of under two tokens is passed over.
    """
    samples = list[Array]()
    with (
        _encoder(companions, model) as encoder,
        closing(Corpus(files, replace(options, chats=True)).read(1)) as batches,
    ):
        for batch in batches:
            for number, text, is_record, fault in _rows(batch, length * _CHARS_PER_TOKEN):
                [row] = [BadChat(fault)] if fault else encoder.encode([text], is_record)
                if isinstance(row, BadChat):
                    place = f"{printable(redact(files[batch.file or 0].path))}, row {number}"
                    raise InputError(f"{place}: {row}")
                # A template that rewrites earlier turns gives several samples, and the last has the whole chat.
                samples += [each.ids[:length].copy() for each in row.samples[-1:] if len(each.ids) > 1]
                if len(samples) == count:
                    return samples
    return samples


def equal_lengths(samples: Sequence[Array], tokens: int) -> list[list[int]]:
    """Group the samples' numbers into batches that need no padding, each of at most `tokens` or else one sample."""
    by_length: dict[int, list[int]] = {}
    for number, ids in enumerate(samples):
        by_length.setdefault(len(ids), []).append(number)
    return [
        numbers[start : start + rows]
        for length, numbers in by_length.items()
        for rows in [max(1, tokens // length)]
        for start in range(0, len(numbers), rows)
    ]


def _rows(batch: Batch | LongText, chars: int) -> Iterator[tuple[int, str, bool, str | None]]:
    """Yield each row's number and text, whether that is a record, and what is wrong with it."""
    if isinstance(batch, LongText):
        head = ""
        for block in batch.blocks():
            if len(head := head + block.decode()) >= chars:
                break
        yield 0, head[:chars], False, None
        return
    faults = {fault.row: fault.cause for fault in batch.faults}
    for at, (_, number) in enumerate(batch.ids()):
        if (text := batch.texts[at].as_py() or "") or at in faults:
            yield number, text if batch.records else text[:chars], batch.records, faults.get(at)


@contextmanager
def _encoder(companions: Mapping[str, Blob], model: str) -> Iterator[ChatEncoder]:
    """Load a tokenizer from files that may lie anywhere, through the folder that transformers needs."""
    if not any(map(VOCABULARY.fullmatch, companions)):
        raise InputError(f"{model} has no tokenizer. Name one with tokenizer=FOLDER.")
    with tempfile.TemporaryDirectory() as folder:
        for name, blob in companions.items():
            if is_tokenizer_file(name) or name in ("config.json", "generation_config.json"):
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(content(blob))
        files = ChatModel(ModelFiles(folder, None, (), Path(folder)), None)
        try:
            yield ChatEncoder(files, train_on="all", only_read=True)
        except PrepError as error:
            error.args = (str(error).replace(folder, model),)
            raise
