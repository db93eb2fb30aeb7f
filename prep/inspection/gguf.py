"""Describes and checks GGUF models, in one file or split into parts."""

from pathlib import Path
from typing import Any

import numpy as np

from prep.core.errors import InputError
from prep.core.names import some
from prep.ggml.decode import decoder
from prep.ggml.header import GgufTensor, Skipped, read_header
from prep.ggml.model import find_refusals, open_model
from prep.inspection.finite import finite_spans, non_finite
from prep.inspection.scan import Content, Span
from prep.inspection.weights import totals_by_type
from prep.stores.files import Input, LocalFile

_SCALES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(["Q4_0", "Q5_0", "Q8_0", "Q8_1", "Q1_0", "Q2_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **dict.fromkeys(["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
}
"""The offsets of a block's float16 scales. The rest is integers, so only the scales can be NaN or infinite."""


def describe(location: Path | str) -> dict[str, Any]:
    model = open_model(str(location))
    unknown = {t.name for t in model.tensors if t.name in model.refused and not (t.big_endian and t.fits)}
    tensors = [
        {
            "name": t.name,
            "dtype": f"type {t.type_id}" if t.name in unknown else t.type_name,
            "shape": list(model.shape(t)),
            "values": t.size,
            "bytes": t.gap if t.name in unknown else t.bytes,
        }
        for t in model.tensors
    ]
    return {
        "kind": "gguf",
        "bytes": sum(each.bytes or 0 for each in model.inputs),
        "values": sum(tensor.size for tensor in model.tensors),
        "types": totals_by_type(tensors),
        "files": [{"path": Path(each.path).name, "bytes": each.bytes} for each in model.inputs],
        "metadata": {name: _plain(value) for name, value in model.metadata.items()},
        "tensors": tensors,
        "refused": [{"name": name, "reason": why} for name, why in model.refused.items()],
        "notes": [f"gguf_extract refuses {some(model.refused)}, and reads the other tensors."]
        * bool(model.refused),
    }


def _plain(value: Any) -> Any:
    if isinstance(value, Skipped):
        return {"length": value.length}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def content(path: Path) -> Content:
    """Check one file's header, and return the checks that its tensors are finite."""
    header, faults = read_header(LocalFile(Input.of_file(path))), []
    refused = find_refusals(header.tensors)
    try:
        if header.metadata.get("split.count", 1) not in (0, 1):
            refused = open_model(str(path)).refused
    except InputError as error:
        faults.append(str(error))
    spans = []
    for tensor in header.tensors:
        if not tensor.type:
            faults.append(f"{tensor.name} has {tensor.type_name}, which prep cannot check")
        elif tensor.name in refused and not (tensor.big_endian and tensor.fits):
            faults.append(f"{tensor.name} {refused[tensor.name]}")
        else:
            spans += _spans(tensor)
    return Content(spans, faults)


def _spans(tensor: GgufTensor) -> list[Span]:
    kind, order = tensor.type, ">" if tensor.big_endian else "<"
    if not kind or kind.block_values == 1:
        return finite_spans(tensor.name, tensor.type_name, tensor.start, tensor.bytes, order)

    def by_scales(block: memoryview) -> int:
        halves = np.frombuffer(block, np.uint16).reshape(-1, kind.block_bytes // 2)
        return sum(non_finite(halves[:, at // 2].copy().data, "F16", order) for at in _SCALES[kind.name])

    def by_values(block: memoryview) -> int:
        with np.errstate(all="ignore"):
            values = decoder(tensor.type_id, tensor.big_endian)(block)
        return int(np.count_nonzero(~np.isfinite(values)))

    count, what = (by_scales, "scales") if kind.name in _SCALES else (by_values, "values")

    def fault(bad: int) -> str:
        return f"{tensor.name} holds {bad:,} NaN or infinite {what}"

    return [Span(tensor.start, tensor.bytes, kind.block_bytes, count, fault)]
