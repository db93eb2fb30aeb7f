"""The kinds of file that inspect and verify know. Each is one entry of `FORMATS`, at the end of this file.

A token format needs no entry here: those come from the table in `prep.tokens.formats`.
"""

import struct
from collections.abc import Iterable
from functools import partial

import numpy as np

from prep.checkpoints.checkpoint import DCP, SAFETENSORS, TORCH
from prep.checkpoints.names import is_dcp_file, is_index
from prep.core.arrays import ArrayHeader, read_npy_header
from prep.core.errors import InputError
from prep.core.signatures import Signature, identify_file
from prep.inference.folder import row_of
from prep.inspection import samples, tokens, weights
from prep.inspection.format import Description, Format, FoundFile, InspectionOf, Span, finite_spans
from prep.stores.paths import AnyPath, file_at, head_of
from prep.tokens.formats import FORMATS as TOKEN_FORMATS


def format_of(file: FoundFile, inspection_of: InspectionOf, verifying: bool = False) -> Format | None:
    """Return the first format that recognises a file: among those of the task that wrote it, then in the table."""

    def first(formats: Iterable[Format]) -> Format | None:
        return next((each for each in formats if (verifying or each.describe) and each.recognise(file)), None)

    if not file.manifest:
        return first(FORMATS.values())
    if own := first(inspection_of(file.manifest.task).formats):
        return own
    # Within an artifact, only the manifest says which files are checked as tokens.
    if (name := file.manifest.stats.get("format")) in tuple(TOKEN_FORMATS):
        return FORMATS[name] if "tokens" in file.info else None
    found = first(FORMATS.values())
    return None if verifying and found and found.name in TOKEN_FORMATS else found


def _open_array(path: AnyPath) -> ArrayHeader:
    """Read the header of a `.f32bin` or `.npy` file, and check it against the file's size."""
    size = path.stat().st_size
    if path.suffix.lower() == ".f32bin":
        if size < 16:
            raise InputError(f"{path} is cut off before the end of its header.")
        header = ArrayHeader(np.dtype("<f4"), struct.unpack("<2q", head_of(path, 16)), 16)
    else:
        try:
            with path.open("rb") as file:
                header = read_npy_header(file)
        except ValueError:
            what = identify_file(head_of(path)) or "not an npy file, or has a damaged header"
            raise InputError(f"{path} is {what}.") from None
    # An array of objects is a pickle, whose size the header does not determine.
    if not header.dtype.hasobject and (min(header.shape, default=0) < 0 or header.end != size):
        raise InputError(
            f"{path} has {size:,} bytes, but its header says {header.dtype.name} {list(header.shape)}, "
            f"which takes {header.end:,}."
        )
    return header


def _describe_array(file: FoundFile) -> Description:
    (dtype, shape, offset), first = _open_array(file.path), []
    if dtype.kind in "fiub":
        first = np.frombuffer(file_at(file.path).read(offset, 8 * dtype.itemsize), dtype).tolist()
    return {
        "kind": file.path.suffix[1:].lower(),
        "dtype": dtype.name,
        "shape": list(shape),
        "bytes": file.path.stat().st_size,
        "first_values": first,
    }


def _check_array(file: FoundFile) -> list[Span]:
    header = _open_array(file.path)
    dtype = f"F{8 * header.dtype.itemsize}" if header.dtype.kind == "f" else ""
    return finite_spans("it", dtype, header.offset, header.end - header.offset, header.dtype.str[0])


def _token_format(name: str) -> Format:
    spec = TOKEN_FORMATS[name]
    return Format(
        name,
        lambda file: file.has_suffix(spec.suffix) and spec.recognise(file.path, file.named),
        partial(tokens.check, name),
        partial(tokens.describe, name),
    )


FORMATS = {
    each.name: each
    for each in (
        Format(
            "samples",
            samples.is_data_file,
            samples.check,
            describe_folder=samples.describe_folder,
            describe_artifact=samples.describe_artifact,
        ),
        Format(
            "payload",
            lambda file: row_of(file.path.name) is not None,
            describe_folder=samples.describe_states,
            describe_artifact=samples.describe_unfinished_states,
            check_together=samples.check_states,
        ),
        Format("index", lambda file: is_index(file.path.name.lower()), weights.check_index, weights.describe),
        Format(
            SAFETENSORS,
            lambda file: file.has_suffix(".safetensors"),
            weights.check_safetensors,
            weights.describe,
            weights.one_model(weights.describe, {SAFETENSORS}),
        ),
        Format(
            "gguf",
            lambda file: (
                file.has_suffix(".gguf") or (file.named and Signature.GGUF.matches(head_of(file.path)))
            ),
            weights.check_gguf,
            weights.describe_gguf,
            weights.one_model(weights.describe_gguf, {"gguf"}),
        ),
        *(_token_format(name) for name in TOKEN_FORMATS if name != "nanogpt"),
        Format("f32bin", lambda file: file.has_suffix(".f32bin"), _check_array, _describe_array),
        Format("array", lambda file: file.has_suffix(".npy"), _check_array, _describe_array),
        Format(
            TORCH,
            weights.is_torch,
            weights.check_torch,
            # In an artifact it is no checkpoint, but something like a table of token counts.
            lambda file: None if file.manifest else weights.describe(file),
            weights.one_model(weights.describe, {TORCH, DCP}, unless=SAFETENSORS),
        ),
        Format(DCP, lambda file: is_dcp_file(file.path.name), weights.check_dcp, weights.describe),
        _token_format("nanogpt"),  # any other `.bin`
    )
}
"""In the order in which they are tried: a special case comes before the general one."""
