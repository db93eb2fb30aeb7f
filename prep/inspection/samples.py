"""Describes and checks what a draft model is trained on: saved samples, and their hidden states.

What loads pyarrow is imported inside functions, because every folder is tested for these files.
"""

import contextlib
import functools
import itertools
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from prep.chat.trainers import FREQUENCIES, INFO, STATE
from prep.checkpoints.folders import Blob
from prep.checkpoints.header import read_header
from prep.core.arrays import Array
from prep.core.errors import InputError, PrepError
from prep.engine.manifest import Manifest
from prep.inference.folder import STATES, data_names, payload_name, requested_rows, row_of
from prep.inspection.artifact import file_states, folder_of, state_of
from prep.inspection.format import Description, Findings, FoundFile, ReadKeys, finite_spans, reading_manifest
from prep.inspection.tokens import tokenizer_of, vocabulary_size
from prep.stores.paths import AnyPath, file_at, path_at

if TYPE_CHECKING:
    import pyarrow as pa

    from prep.inference.inputs import SampleDataset
    from prep.inference.payload import Payload

log = logging.getLogger(__name__)

_SHOWN_ROWS, _SHOWN_TOKENS = 3, 200


def _holds_samples(folder: AnyPath) -> bool:
    """Tell whether a folder is a saved dataset with an `input_ids` column."""
    try:
        return (
            "input_ids" in json.loads((folder / INFO).read_bytes())["features"] and (folder / STATE).is_file()
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def is_data_file(file: FoundFile) -> bool:
    # The trainer writes its own cache files beside the data.
    path = file.path
    return path.suffix == ".arrow" and not path.name.startswith("cache-") and _holds_samples(path.parent)


def _data_files(folder: AnyPath) -> list[AnyPath]:
    """List the Arrow files of a folder that holds samples."""
    return [folder / name for name in data_names(folder) or ()]


def _open(paths: Sequence[AnyPath], rows: float = math.inf) -> "SampleDataset":
    from prep.inference.inputs import SampleDataset

    return SampleDataset(paths, rows)


def missing_data_files(folder: AnyPath) -> list[tuple[AnyPath, str]]:
    """List the faults of a saved dataset without a manifest that no check of a present file would find."""
    try:
        paths = _data_files(folder) if _holds_samples(folder) else []
        return [(path, "it is missing") for path in paths if not path.is_file()]
    except PrepError as error:
        return [(folder / STATE, str(error))]


def describe_artifact(folder: FoundFile) -> Description:
    """Decode the first samples of an artifact whose folder was named, with the model that it records."""
    made, path = folder.manifest, folder.path
    if not (made and path == folder_of(made) and any(entry.path == FREQUENCIES for entry in made.files)):
        return {}
    if state_of(file_states(made)) != "finished":
        return {}
    try:
        keys = replace(folder.keys, tokenizer=folder.keys.tokenizer or made.settings.get("model"))
        return {"samples": _first_samples(_data_files(path), keys)}
    except PrepError as error:
        log.warning("The samples are not decoded: %s", error)
        return {}


def _first_samples(paths: Sequence[AnyPath], keys: ReadKeys) -> list[Description]:
    saved, samples = _open(paths, _SHOWN_ROWS), []
    # Samples use a chat model's tokenizer, so decoding them with the default one would give nonsense.
    tokenizer = tokenizer_of(keys).load() if keys.tokenizer else None
    for row in saved.rows(range(min(_SHOWN_ROWS, len(saved)))):
        ids = row.ids[:_SHOWN_TOKENS].tolist()
        known = tokenizer and all(0 <= each < tokenizer.size for each in ids)
        shown = {"text": tokenizer.decode(ids)} if tokenizer and known else {"ids": ids}
        samples.append({"row": row.number, "tokens": len(row.ids)} | shown)
    return samples


def describe_folder(folder: FoundFile, files: Mapping[str, str | None]) -> Description | None:
    if STATE not in files or not _holds_samples(folder.path):
        return None
    saved, keys = _open(paths := _data_files(folder.path)), folder.keys
    return {
        "kind": "samples",
        "rows": len(saved),
        "tokens": int(saved.lengths.sum(dtype=np.int64)),
        "longest": int(saved.lengths.max(initial=0)),
        "bytes": sum(path.stat().st_size for path in paths),
        "tokenizer": keys.tokenizer,
        "samples": _first_samples(paths, keys),
        "notes": [] if keys.tokenizer else ["To decode the samples, name their model: tokenizer=org/name."],
    }


def check(file: FoundFile) -> Iterator[str]:
    """Check every row of one Arrow file."""
    import pyarrow as pa

    vocabulary, first = vocabulary_size(file.keys) if file.keys.tokenizer else 2**62, 0
    max_length = file.manifest.settings.get("max_length") if file.manifest else None
    for batch in _open([file.path]).batches():
        try:
            batch.validate(full=True)
            for what, rows in _batch_faults(batch, vocabulary, max_length):
                yield from (f"row {first + row:,} {what}" for row in rows.tolist())
        except (pa.ArrowException, AttributeError, TypeError) as error:
            yield f"the rows from {first:,} on have a damaged column, or one of the wrong type ({error})"
        first += len(batch)


def _batch_faults(
    batch: "pa.RecordBatch", vocabulary: int, max_length: int | None
) -> Iterator[tuple[str, Array]]:
    """Yield each possible fault with the numbers of the batch's rows that have it."""

    def column(name: str) -> tuple[Any, Any]:
        lists = batch.column(name)
        values = lists.flatten().cast("int64").fill_null(-1).to_numpy()
        return lists.value_lengths().fill_null(0).to_numpy(), values

    def rows_of(lengths: Array, chosen: Array) -> Array:
        return np.unique(np.searchsorted(np.cumsum(lengths), np.flatnonzero(chosen), "right"))

    lengths, ids = column("input_ids")
    yield "has no tokens", np.flatnonzero(lengths == 0)
    yield "has ids outside the vocabulary", rows_of(lengths, (ids < 0) | (ids >= vocabulary))
    if max_length:
        yield f"is longer than max_length={max_length}", np.flatnonzero(lengths > max_length)
    if "seq_len" in batch.schema.names:
        stated = batch["seq_len"].fill_null(-1).to_numpy()
        yield "has a seq_len that is not its length", np.flatnonzero(stated != lengths)
    if "loss_mask" in batch.schema.names:
        masked, mask = column("loss_mask")
        yield "has a loss_mask whose length differs from that of its ids", np.flatnonzero(masked != lengths)
        yield "has a loss_mask with values other than 0 and 1", rows_of(masked, (mask < 0) | (mask > 1))


# A folder of hidden states has one file per sample, and may hold a million.


def describe_states(folder: FoundFile, files: Mapping[str, str | None]) -> Description | None:
    """Describe a folder from its file names, sizes and one header."""
    path = folder.path
    if requested_rows(path) is None and all(row_of(name) is None for name in files):
        return None
    rows = _rows_in(path)
    found = {"kind": STATES, "rows": len(rows), "missing_rows": _missing_rows(path, rows)}
    if not rows:
        return found
    first = _open_payload(path / payload_name(rows[0]))
    return found | {
        "first_row": rows[0],
        "last_row": rows[-1],
        "bytes": sum((path / payload_name(row)).stat().st_size for row in rows),
        "dtype": first.dtype,
        "slots": first.shape[1],
        "hidden_size": first.shape[2],
        "metadata": first.metadata,
    }


def describe_unfinished_states(folder: FoundFile) -> Description:
    unfinished = folder.path.is_dir() and requested_rows(folder.path) is not None
    return {"missing_rows": _missing_rows(folder.path, _rows_in(folder.path))} if unfinished else {}


def _rows_in(folder: AnyPath) -> list[int]:
    return sorted(row for path in folder.iterdir() if (row := row_of(path.name)) is not None)


def _missing_rows(folder: AnyPath, rows: Sequence[int]) -> int:
    """Count the rows without a file, out of those requested, else all samples, else up to the last file."""
    wanted = requested_rows(folder)
    if wanted is None and (samples := _samples_of(folder, None)):
        with contextlib.suppress(InputError):  # the hidden states can still be described
            wanted = len(_open(_data_files(samples)))
    return max(wanted or 0, rows[-1] + 1 if rows else 0) - len(rows)


def _open_payload(path: AnyPath) -> "Payload":
    from prep.inference.payload import BadPayload, Payload

    try:
        return Payload.open(path)
    except BadPayload as error:
        raise InputError(f"{path}: {error}") from None


def _samples_of(folder: AnyPath, manifest: Manifest | None) -> AnyPath | None:
    """Find the samples of some hidden states: at the path in the manifest, or else in the parent folder."""
    named = [path_at(manifest.settings["input"])] if manifest else []
    inside = manifest is None or manifest.folder.name == STATES
    places = [*named, folder.parent] if inside else named
    return next((place for place in places if _holds_samples(place)), None)


def _most_common_shape(paths: Sequence[AnyPath]) -> tuple[int, ...] | None:
    """Return the most common number of slots and hidden size among some files."""
    shapes = []
    for path in paths:
        with contextlib.suppress(InputError, OSError):
            shapes.append(_open_payload(path).shape[1:])
    return max(shapes, key=shapes.count, default=None)


def check_states(files: Sequence[FoundFile]) -> Iterator[Callable[[], Findings]]:
    """Yield the check of each file of a folder against its sample. The samples are read once, in order."""
    folder, manifest, done = files[0].path.parent, files[0].manifest, 0
    rows, shape = (
        [row_of(file.path.name) or 0 for file in files],
        _most_common_shape([f.path for f in files[:9]]),
    )
    try:
        if manifest:
            with reading_manifest(manifest):
                shape = len(manifest.stats["layers"]), manifest.stats["hidden_size"]
        if (samples := _samples_of(folder, manifest)) is None:
            raise InputError("their samples were not found.")
        saved = _open(_data_files(samples))
        found = saved.rows(row for row in rows if row < len(saved))
        for file, row in zip(files, rows, strict=True):
            if row < len(saved):
                yield functools.partial(_check_payload, file.path, shape, next(found).ids)
            else:
                fault = f"the samples in {samples} have no such row"
                yield functools.partial(itertools.chain, [fault], _check_payload(file.path, shape))
            done += 1
    except PrepError as error:
        files[0].note(f"The hidden states in {folder} were not checked against their rows: {error}")
        yield from (functools.partial(_check_payload, file.path, shape) for file in files[done:])


def _check_payload(path: AnyPath, shape: tuple[int, ...] | None, ids: Array | None = None) -> Findings:
    from prep.inference.payload import STATES

    payload = _open_payload(path)
    tokens, slots, _ = payload.shape
    if ids is not None and len(ids) != len(payload.ids):
        yield f"it has {len(payload.ids):,} token ids for its row's {len(ids):,}"
    elif ids is not None and len(differing := np.flatnonzero(ids != payload.ids)):
        yield f"its token ids first differ from its row's at position {differing[0]}"
    if tokens != len(payload.ids):
        yield f"it has states for {tokens:,} tokens, and {len(payload.ids):,} token ids"
    if shape and payload.shape[1:] != shape:
        yield f"its slots and hidden size are {list(payload.shape[1:])}, not {list(shape)}"
    if not all(payload.shape):
        yield "it holds no states"
        return
    used = np.zeros(slots, bool)

    def marking_slots(step: int, count: Callable[[memoryview], int], data: memoryview) -> int:
        if not used.all():
            used[:] |= np.frombuffer(data, np.uint8).reshape(-1, slots, step // slots).max((0, 2)) > 0
        return count(data)

    for tensor in read_header(Blob.of(file_at(path)))[1]:
        for span in finite_spans(tensor.name, tensor.dtype, tensor.start, tensor.bytes):
            if tensor.name == STATES:
                span.step = tensor.bytes // tokens
                span.count = functools.partial(marking_slots, span.step, span.count)
            yield span
    yield lambda: [] if used.all() else [f"its slots {np.flatnonzero(~used).tolist()} are all zero"]
