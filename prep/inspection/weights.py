"""Describes and checks model weights: safetensors, the files of torch.save and DCP, and GGUF."""

import functools
import math
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from prep.checkpoints.checkpoint import DCP, SAFETENSORS, TORCH, StateChoice, open_checkpoint, read_index
from prep.checkpoints.folders import Blob, StoreFolder
from prep.checkpoints.header import Tensor, misread_by_mmgp, read_header
from prep.checkpoints.model import open_model, unused_selection
from prep.checkpoints.names import (
    DCP_METADATA,
    DCP_SUFFIX,
    TORCH_SUFFIXES,
    index_name,
    is_dcp_file,
    is_torch_index,
    mmgp_warnings,
    shard_names,
    wrapper_problem,
)
from prep.checkpoints.readers.archives import (
    Assembled,
    Chunk,
    Storage,
    Strided,
    extent,
    is_archive,
    open_archive,
)
from prep.checkpoints.readers.dcp import Dcp
from prep.checkpoints.readers.pickles import UnsupportedCheckpoint
from prep.checkpoints.readers.states import Entry, NoSingleState, candidates, state_at
from prep.checkpoints.readers.torch_files import entries_of
from prep.core.errors import InputError, SettingsError
from prep.core.untrusted import some
from prep.ggml.decode import decoder
from prep.ggml.header import GgufTensor, Skipped
from prep.ggml.header import read_header as read_gguf_header
from prep.ggml.model import find_refusals
from prep.ggml.model import open_model as open_gguf
from prep.inspection.format import Description, Findings, FoundFile, Span, finite_spans, non_finite
from prep.stores.paths import AnyPath, file_at, head_of, location_of, path_at

_REWRITE = "task=merge writes a copy that it reads correctly"


def one_model(
    describe: Callable[[FoundFile], Description], formats: set[str], unless: str = ""
) -> Callable[[FoundFile, Mapping[str, str | None]], Description | None]:
    """Return the `describe_folder` for a folder with files of these formats, and none of the format `unless`."""

    def describe_folder(folder: FoundFile, files: Mapping[str, str | None]) -> Description | None:
        try:
            return (
                describe(folder) if (held := set(files.values())) & formats and unless not in held else None
            )
        except InputError as error:  # several models, or a broken one: they are listed instead
            folder.note(str(error))
            return None

    return describe_folder


def _totals_by_type(tensors: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Sum the tensors, values and bytes per dtype, largest first."""
    totals: dict[str, dict[str, Any]] = {}
    for tensor in tensors:
        empty = {"dtype": tensor["dtype"], "tensors": 0, "values": 0, "bytes": 0}
        total = totals.setdefault(tensor["dtype"], empty)
        for name in ("tensors", "values", "bytes"):
            total[name] += tensor.get(name, 1)
    return sorted(totals.values(), key=lambda total: -total["bytes"])


def describe(file: FoundFile) -> Description:
    """Describe a checkpoint, given its folder or any of its files."""
    path, selection = file.path, StateChoice(file.keys.state, file.keys.strip)
    try:
        model = open_model(location_of(path), selection=selection)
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
        "types": _totals_by_type(tensors),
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


def check_safetensors(file: FoundFile) -> Findings:
    tensors = read_header(Blob.of(file_at(file.path)))[1]
    yield from _missing_from_set(file.path)
    if misread := misread_by_mmgp(tensors):
        yield f"{misread}. {_REWRITE}"
    for tensor in tensors:
        yield from finite_spans(tensor.name, tensor.dtype, tensor.start, tensor.bytes)


def _missing_from_set(path: AnyPath) -> list[str]:
    """List the missing shards of a numbered set without an index. Only the first shard present reports them."""
    numbered = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.safetensors", path.name)
    if not numbered or path.with_name(index_name(numbered[1])).exists():
        return []
    shards = [path.with_name(name) for name in shard_names(numbered[1], int(numbered[2]))]
    if next((each for each in shards if each.exists()), None) != path:
        return []
    return [f"{each.name} of its set is missing" for each in shards if not each.exists()]


def check_index(file: FoundFile) -> list[str]:
    """Check an index against its shards, and list every disagreement."""
    path, faults = file.path, []
    listed: dict[str, set[str]] = {}
    for tensor, name in read_index(Blob.of(file_at(path)))[0].items():
        listed.setdefault(name, set()).add(tensor)
    for name, expected in listed.items():
        if not (path.parent / name).is_file():
            faults.append(f"its shard {name} is missing")
            continue
        try:
            present = {tensor.name for tensor in read_header(Blob.of(file_at(path.parent / name)))[1]}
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
        open_checkpoint(location_of(path))  # which also notices a shard that the index leaves out
    return faults


def is_torch(file: FoundFile) -> bool:
    return is_torch_index(file.path.name) or (
        file.has_suffix(*TORCH_SUFFIXES) and is_archive(head_of(file.path))
    )


def check_torch(file: FoundFile) -> Findings:
    """Check a file of torch.save, or an index against its shards. What prep cannot read is a note, not a fault."""
    try:
        if is_torch_index(file.path.name):
            open_checkpoint(location_of(file.path))
            return ()
        archive = open_archive(Blob.of(file_at(file.path)))
    except UnsupportedCheckpoint as error:
        file.note(f"Not checked: {error}")
        return ()
    try:
        weights = _weights(entries_of(archive), archive.shown)
    except UnsupportedCheckpoint as error:
        file.note(f"The values were not checked: {error}")
        weights = []
    return _check_storages(list(archive.storages.values()), weights)


def check_dcp(file: FoundFile) -> Findings:
    """Check the weights' chunks in one file. A fault of the whole folder is reported by its first file."""
    name, folder = file.path.name, StoreFolder(location_of(file.path.parent))
    try:
        version = tuple(blob.input for blob in map(folder.blob, folder.names) if blob)
        chunks = _chunks_by_file(location_of(file.path.parent), version)
    except UnsupportedCheckpoint as error:
        file.note(f"Not checked: {error}")
        return ()
    except InputError:
        if name.endswith(DCP_SUFFIX) and name != min(n for n in folder.names if n.endswith(DCP_SUFFIX)):
            return ()
        raise
    tensors = [chunk.open() for chunk in chunks.get(name, ())]
    return _check_storages([_stored(tensor)[0] for tensor in tensors], tensors)


@functools.lru_cache(maxsize=2)
def _chunks_by_file(folder: str, version: object) -> dict[str, list[Chunk]]:
    """Read the metadata once for all the files of a folder. `version` only keys the cache."""
    dcp, found = Dcp(StoreFolder(folder)), dict[str, list[Chunk]]()
    for tensor in _weights(dcp.entries, dcp.shown):
        assert isinstance(tensor.source, Assembled)
        for chunk in tensor.source.chunks:
            found.setdefault(chunk.file, []).append(chunk)
    return found


def _weights(entries: Sequence[Entry], shown: str) -> list[Tensor]:
    """List the tensors of every dict of weights. Elsewhere infinity is usual, as in a best loss so far."""
    found = (tensor for path in candidates(entries)[:8] for tensor in state_at(entries, path, shown).tensors)
    return [tensor for tensor in found if tensor.shape]


def _stored(tensor: Tensor) -> tuple[Storage, int | None]:
    """Return a tensor's storage, and its offset there if its values fill one range, in any order."""
    if isinstance(view := tensor.source, Strided):
        assert isinstance(view.storage, Storage)
        dense = extent(view.shape, view.strides) == math.prod(view.shape)
        return view.storage, view.offset * view.width if dense else None
    assert isinstance(tensor.source, Storage)
    return tensor.source, tensor.start


def _check_storages(storages: Sequence[Storage], weights: Sequence[Tensor]) -> Findings:
    held: dict[Storage, list[tuple[int, Tensor]]] = {storage: [] for storage in storages}
    for tensor in weights:
        storage, offset = _stored(tensor)
        held[storage] += [] if offset is None else [(offset, tensor)]
    for storage, views in held.items():
        yield from _check_storage(storage, views)


def _check_storage(storage: Storage, views: list[tuple[int, Tensor]]) -> Findings:
    """Check each weight that overlaps no earlier one, and sum the CRC-32 over those and the gaps between them."""
    crc = 0

    def summed(count: Callable[[memoryview], int], data: memoryview) -> int:
        nonlocal crc
        crc = zlib.crc32(data, crc)
        return count(data)

    def gap(start: int, end: int) -> Span:
        return Span(start, end - start, 1, functools.partial(summed, lambda data: 0), str)

    base = position = storage.locate(storage.blob.read)
    for offset, tensor in sorted(views, key=lambda view: (view[0], -view[1].bytes)):
        for span in finite_spans(tensor.name, tensor.dtype, base + offset, tensor.bytes):
            if span.start >= position:
                yield gap(position, span.start)
                yield replace(span, count=functools.partial(summed, span.count))
                position = span.start + span.length
    yield gap(position, base + storage.size)
    name = views[0][1].name if views else f"a tensor at byte {storage.start:,}"
    yield lambda: [f"the data of {name} does not match its CRC-32"] * bool(storage.crc and storage.crc != crc)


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


def describe_gguf(file: FoundFile) -> Description:
    model = open_gguf(location_of(file.path))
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
        "types": _totals_by_type(tensors),
        "files": [{"path": path_at(each.path).name, "bytes": each.bytes} for each in model.inputs],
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


def check_gguf(file: FoundFile) -> Findings:
    """Check one file's header, that its set is whole, and that its tensors are finite."""
    header = read_gguf_header(file_at(file.path))
    refused = find_refusals(header.tensors)
    try:
        if header.metadata.get("split.count", 1) not in (0, 1):
            refused = open_gguf(location_of(file.path)).refused
    except InputError as error:
        yield str(error)
    for tensor in header.tensors:
        if not tensor.type:
            yield f"{tensor.name} has {tensor.type_name}, which prep cannot check"
        elif tensor.name in refused and not (tensor.big_endian and tensor.fits):
            yield f"{tensor.name} {refused[tensor.name]}"
        else:
            yield from _gguf_spans(tensor)


def _gguf_spans(tensor: GgufTensor) -> list[Span]:
    kind, order = tensor.type, ">" if tensor.big_endian else "<"
    if not kind or kind.block_values == 1:
        return finite_spans(tensor.name, tensor.type_name, tensor.start, tensor.bytes, order)

    def by_scales(data: memoryview) -> int:
        halves = np.frombuffer(data, np.uint16).reshape(-1, kind.block_bytes // 2)
        return sum(non_finite(halves[:, at // 2].copy().data, "F16", order) for at in _SCALES[kind.name])

    def by_values(data: memoryview) -> int:
        with np.errstate(all="ignore"):
            values = decoder(tensor.type_id, tensor.big_endian)(data)
        return int(np.count_nonzero(~np.isfinite(values)))

    count, what = (by_scales, "scales") if kind.name in _SCALES else (by_values, "values")

    def fault(bad: int) -> str:
        return f"{tensor.name} holds {bad:,} NaN or infinite {what}"

    return [Span(tensor.start, tensor.bytes, kind.block_bytes, count, fault)]
