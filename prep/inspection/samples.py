"""Describes and checks a saved dataset of training samples."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from prep.chat.draft import SampleDataset
from prep.chat.trainers import STATE
from prep.core.errors import InputError
from prep.inspection.scan import Content
from prep.inspection.tokens import DecodeOptions
from prep.text.files import saved_files

_SHOWN_ROWS, _SHOWN_TOKENS = 3, 200


def holds_samples(folder: Path) -> bool:
    """Tell whether a folder is a saved dataset with an `input_ids` column."""
    try:
        features = json.loads((folder / "dataset_info.json").read_bytes())["features"]
        return "input_ids" in features and (folder / STATE).is_file()
    except (OSError, ValueError, KeyError, TypeError):
        return False


def data_files(folder: Path) -> list[Path]:
    """List the Arrow files that a saved dataset names."""
    if not (folder / STATE).is_file() or (paths := saved_files(str(folder))) is None:
        raise InputError(f"{folder} is not a saved dataset.")
    return list(map(Path, paths))


def describe(folder: Path, decoding: DecodeOptions) -> dict[str, Any]:
    paths = data_files(folder)
    saved, samples = SampleDataset(paths), []
    # Samples use a chat model's tokenizer, so decoding them with the default one would give nonsense.
    tokenizer = decoding.find().load() if decoding.tokenizer else None
    for row in saved.rows(range(min(_SHOWN_ROWS, len(saved)))):
        ids = row.ids[:_SHOWN_TOKENS].tolist()
        known = tokenizer and all(0 <= each < tokenizer.size for each in ids)
        shown = {"text": tokenizer.decode(ids)} if tokenizer and known else {"ids": ids}
        samples.append({"row": row.number, "tokens": len(row.ids)} | shown)
    return {
        "kind": "samples",
        "rows": len(saved),
        "tokens": int(saved.lengths.sum(dtype=np.int64)),
        "longest": int(saved.lengths.max(initial=0)),
        "bytes": sum(path.stat().st_size for path in paths),
        "tokenizer": decoding.tokenizer,
        "samples": samples,
        "notes": [] if tokenizer else ["To decode the samples, name their model: tokenizer=org/name."],
    }


def content(path: Path, vocabulary: int | None, max_length: int | None) -> Content:
    """Check every row of one Arrow file."""
    faults, first = [], 0
    for batch in SampleDataset([path]).batches():
        try:
            batch.validate(full=True)
            for what, rows in _batch_faults(batch, vocabulary, max_length):
                faults += [f"row {first + row:,} {what}" for row in rows]
        except (pa.ArrowException, AttributeError, TypeError) as error:
            faults.append(
                f"the rows from {first:,} on have a damaged column, or one of the wrong type ({error})"
            )
        first += len(batch)
    return Content(faults=faults)


def _batch_faults(
    batch: pa.RecordBatch, vocabulary: int | None, max_length: int | None
) -> Iterator[tuple[str, Sequence[int]]]:
    """Yield each possible fault with the numbers of the batch's rows that have it."""

    def column(name: str) -> tuple[Any, Any]:
        lists = batch.column(name)
        values = lists.flatten().cast(pa.int64()).fill_null(-1).to_numpy()
        return lists.value_lengths().fill_null(0).to_numpy(), values

    def rows_of(lengths: Any, chosen: Any) -> list[int]:
        return list(np.unique(np.searchsorted(np.cumsum(lengths), np.flatnonzero(chosen), "right")).tolist())

    def where(chosen: Any) -> list[int]:
        return list(np.flatnonzero(chosen).tolist())

    lengths, ids = column("input_ids")
    yield "has no tokens", where(lengths == 0)
    yield "has ids outside the vocabulary", rows_of(lengths, (ids < 0) | (ids >= (vocabulary or 2**62)))
    if max_length:
        yield f"is longer than max_length={max_length}", where(lengths > max_length)
    if "seq_len" in batch.schema.names:
        yield (
            "has a seq_len that is not its length",
            where(batch["seq_len"].fill_null(-1).to_numpy() != lengths),
        )
    if "loss_mask" in batch.schema.names:
        masked, mask = column("loss_mask")
        yield "has a loss_mask whose length differs from that of its ids", where(masked != lengths)
        yield "has a loss_mask with values other than 0 and 1", rows_of(masked, (mask < 0) | (mask > 1))
