"""Describes and checks a folder of hidden states, which has one file per sample."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from prep.checkpoints.folders import Blob
from prep.checkpoints.header import read_header
from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.engine.manifest import WORK, Manifest
from prep.inference.folder import REQUESTED_ROWS, payload_name, row_of
from prep.inference.payload import STATES, BadPayload, Payload
from prep.inspection.finite import finite_spans, non_finite
from prep.inspection.scan import Content, Span


def rows_in(folder: Path) -> list[int]:
    """List the row numbers that have a file in the folder."""
    return sorted(row for name in os.listdir(folder) if (row := row_of(name)) is not None)


def describe(folder: Path) -> dict[str, Any]:
    """Describe a folder from its file names, sizes and one header, since it may hold a million files."""
    rows = rows_in(folder)
    found = {"kind": "hidden_states", "rows": len(rows), "missing_rows": missing_rows(folder, rows)}
    if not rows:
        return found
    first = _opened(folder / payload_name(rows[0]))
    return found | {
        "first_row": rows[0],
        "last_row": rows[-1],
        "bytes": sum(os.path.getsize(folder / payload_name(row)) for row in rows),
        "dtype": first.dtype,
        "slots": first.shape[1],
        "hidden_size": first.shape[2],
        "metadata": first.metadata,
    }


def requested_rows(folder: Path) -> int | None:
    """Return how many rows the unfinished job in a folder was asked for, if there is such a job."""
    try:
        return int((folder / WORK / "hidden_states" / REQUESTED_ROWS).read_bytes())
    except (OSError, ValueError):
        return None


def missing_rows(folder: Path, rows: Sequence[int]) -> int:
    """Count the rows without a file, out of those requested, else all samples, else up to the last file."""
    from prep.chat.draft import SampleDataset
    from prep.inspection.samples import data_files

    wanted = requested_rows(folder)
    if wanted is None and (samples := samples_of(folder, None)):
        with contextlib.suppress(InputError):  # the hidden states can still be described
            wanted = len(SampleDataset(data_files(samples)))
    end = max(wanted or 0, rows[-1] + 1 if rows else 0)
    return end - len(rows)


def _opened(path: Path) -> Payload:
    try:
        return Payload.open(path)
    except BadPayload as error:
        raise InputError(f"{path}: {error}") from None


def samples_of(folder: Path, manifest: Manifest | None) -> Path | None:
    """Find the samples of some hidden states: at the path in the manifest, or else in the parent folder."""
    from prep.inspection.samples import holds_samples

    named = [Path(manifest.settings["input"])] if manifest else []
    inside = manifest is None or manifest.folder.name == "hidden_states"
    places = [*named, folder.parent] if inside else named
    return next((place for place in places if holds_samples(place)), None)


def sample_ids(samples: Path, rows: Sequence[int]) -> Iterator[Array | None]:
    """Yield the token ids of each row, or None for a row that the samples do not have."""
    from prep.chat.draft import SampleDataset
    from prep.inspection.samples import data_files

    saved = SampleDataset(data_files(samples))
    found = saved.rows(row for row in rows if row < len(saved))
    return (next(found).ids if row < len(saved) else None for row in rows)


def most_common_shape(paths: Sequence[Path]) -> tuple[int, ...] | None:
    """Return the most common number of slots and hidden size among the first files."""
    shapes = []
    for path in paths[:9]:
        try:
            shapes.append(Payload.open(path).shape[1:])
        except (BadPayload, OSError):
            continue
    return max(shapes, key=shapes.count, default=None)


def content(path: Path, ids: Array | None, shape: tuple[int, ...] | None) -> Content:
    """Check one file against its sample's ids and the expected shape, and return the checks of its values."""
    payload, faults = _opened(path), []
    tokens, slots, _ = payload.shape
    if ids is not None and len(ids) != len(payload.ids):
        faults.append(f"it has {len(payload.ids):,} token ids for its row's {len(ids):,}")
    elif ids is not None and len(differing := np.flatnonzero(ids != payload.ids)):
        faults.append(f"its token ids first differ from its row's at position {differing[0]}")
    if tokens != len(payload.ids):
        faults.append(f"it has states for {tokens:,} tokens, and {len(payload.ids):,} token ids")
    if shape and payload.shape[1:] != shape:
        faults.append(f"its slots and hidden size are {list(payload.shape[1:])}, not {list(shape)}")
    if not all(payload.shape):
        return Content(faults=[*faults, "it holds no states"])
    used = np.zeros(slots, bool)
    spans = []
    for tensor in read_header(Blob.of(path))[1]:
        found = finite_spans(tensor.name, tensor.dtype, tensor.start, tensor.bytes)
        if tensor.name == STATES:
            step = tensor.bytes // tokens

            def count(block: memoryview, step: int = step) -> int:
                if not used.all():
                    used[:] |= (
                        np.frombuffer(block, np.uint8).reshape(-1, slots, step // slots).max((0, 2)) > 0
                    )
                return non_finite(block, payload.dtype)

            found = [Span(tensor.start, tensor.bytes, step, count, found[0].fault)]
        spans += found
    return Content(
        spans,
        faults,
        lambda: [] if used.all() else [f"its slots {np.flatnonzero(~used).tolist()} are all zero"],
    )
