"""Describes and checks checkpoints: one file, a set of shards, or a model folder."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from prep.checkpoints.checkpoint import (
    DCP,
    EVERYTHING,
    SAFETENSORS,
    TORCH,
    StateChoice,
    open_checkpoint,
    read_index,
)
from prep.checkpoints.folders import Blob
from prep.checkpoints.header import misread_by_mmgp, read_header
from prep.checkpoints.model import open_model, unused_selection
from prep.checkpoints.names import DCP_METADATA, index_name, is_dcp_file, mmgp_warnings, wrapper_problem
from prep.checkpoints.readers.states import NoSingleState
from prep.core.errors import InputError, SettingsError
from prep.inspection.finite import finite_spans
from prep.inspection.scan import Content

_REWRITE = "task=merge writes a copy that it reads correctly"


def totals_by_type(tensors: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Sum the tensors, values and bytes per dtype, largest first."""
    totals: dict[str, dict[str, Any]] = {}
    for tensor in tensors:
        empty = {"dtype": tensor["dtype"], "tensors": 0, "values": 0, "bytes": 0}
        total = totals.setdefault(tensor["dtype"], empty)
        for name in ("tensors", "values", "bytes"):
            total[name] += tensor.get(name, 1)
    return sorted(totals.values(), key=lambda total: -total["bytes"])


def describe(path: Path, selection: StateChoice = EVERYTHING) -> dict[str, Any]:
    try:
        model = open_model(str(path), selection=selection)
    except NoSingleState as error:
        if path.is_dir() and not error.counts:
            raise
        is_dcp = is_dcp_file(path.name) or (path / DCP_METADATA).is_file()
        states = [{"state": name, "tensors": count} for name, count in error.counts.items()]
        return {"kind": DCP if is_dcp else TORCH, "states": states, "notes": [str(error).replace("\n", " ")]}
    checkpoint, origin = model.only, model.only.origin
    if problem := unused_selection([checkpoint], selection):
        raise SettingsError(problem)
    misread = {
        name: misread_by_mmgp(read_header(b)[1])
        for name, b in checkpoint.files.items()
        if origin.format == SAFETENSORS and not name.endswith(".json")
    }
    tensors = [
        {"name": t.name, "dtype": t.dtype, "shape": list(t.shape), "values": t.size, "bytes": t.bytes}
        | {"file": Path(t.source.shown).name}
        for t in checkpoint.tensors
    ]
    return {
        "kind": origin.format,
        **(
            {} if origin.format == SAFETENSORS else {"state": origin.state, "not_read": list(origin.left_out)}
        ),
        "bytes": sum(blob.size for blob in checkpoint.files.values()),
        "values": sum(tensor.size for tensor in checkpoint.tensors),
        "types": totals_by_type(tensors),
        "files": [{"path": Path(blob.shown).name, "bytes": blob.size} for blob in checkpoint.files.values()],
        "companions": list(model.companions.files),
        "metadata": checkpoint.metadata if origin.format == SAFETENSORS else {},
        "index_metadata": checkpoint.index_metadata,
        "config": checkpoint.read_config() if path.is_dir() else {},
        "tensors": tensors,
        "notes": [
            *(f"{name}: {fault}. {_REWRITE}." for name, fault in misread.items() if fault),
            *dict.fromkeys(mmgp_warnings(checkpoint.files)),
            *([origin.part.problem.replace("\n", " ")] if origin.part else ()),
            *filter(None, [wrapper_problem([tensor.name for tensor in checkpoint.tensors])]),
        ],
    }


def content(path: Path) -> Content:
    """Check one file's header, and return the checks that its tensors are finite."""
    tensors = read_header(Blob.of(path))[1]
    spans = [span for t in tensors for span in finite_spans(t.name, t.dtype, t.start, t.bytes)]
    misread = misread_by_mmgp(tensors)
    return Content(spans, _set_faults(path) + [f"{misread}. {_REWRITE}"] * bool(misread))


def index_content(path: Path) -> Content:
    """Check an index against its shards, and list every disagreement."""
    weight_map, faults = read_index(Blob.of(path))[0], []
    listed: dict[str, set[str]] = {}
    for tensor, name in weight_map.items():
        listed.setdefault(name, set()).add(tensor)
    for name, expected in listed.items():
        if not (path.parent / name).is_file():
            faults.append(f"its shard {name} is missing")
            continue
        try:
            present = {tensor.name for tensor in read_header(Blob.of(path.parent / name))[1]}
        except InputError:
            faults.append(f"its shard {name} cannot be read")
            continue
        faults += [
            f"it puts {tensor} in {name}, which does not hold it" for tensor in sorted(expected - present)
        ]
        faults += [
            f"{name} holds {tensor}, which it does not list there" for tensor in sorted(present - expected)
        ]
    if not faults:
        open_checkpoint(str(path))  # which also notices a shard that the index leaves out
    return Content(faults=faults)


def _set_faults(path: Path) -> list[str]:
    """List the missing shards of a numbered set without an index. Only the first shard present reports them."""
    stem, of, count = path.name.removesuffix(".safetensors").rpartition("-of-")
    stem, _, own = stem.rpartition("-")
    numbered = of and len(own) == len(count) == 5 and (own + count).isdecimal()
    if not numbered or path.with_name(index_name(stem)).exists():
        return []
    shards = [path.with_name(f"{stem}-{n:05d}-of-{count}.safetensors") for n in range(1, int(count) + 1)]
    if next((each for each in shards if each.exists()), None) != path:
        return []
    return [f"{each.name} of its set is missing" for each in shards if not each.exists()]
