"""A checkpoint, from whatever names it: a file, an index, one shard, a model folder or a hub id."""

import json
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prep.checkpoints.folders import Blob, Folder, HubFolder, LocalFolder
from prep.checkpoints.header import HEADER_LIMIT, Metadata, Tensor, read_header
from prep.checkpoints.metadata import joined
from prep.core.errors import InputError, InputUnavailable, not_found
from prep.core.impostors import HTML_PAGE, LFS_POINTER, impostor
from prep.core.inputs import Input
from prep.core.lineage import by_hash
from prep.core.manifest import can_be_path
from prep.core.names import natural_key, printable, some, stays_inside
from prep.core.nesting import check_nesting

log = logging.getLogger(__name__)

SUFFIX = ".safetensors"
INDEX = ".safetensors.index.json"
_SHARD = re.compile(r"(.+)-([0-9]{5})-of-([0-9]{5,6})\.safetensors")
_MOST_SHARDS = 99_999
_COMPANION = re.compile(
    r"(?!\.)(?!.*\.(index(\.\w+)?|prep)\.json$).*\.(json|txt|model|jinja|tiktoken|py|spm|bpe)|LICENSE.*"
)


@dataclass(frozen=True)
class Checkpoint:
    shown: str
    stem: str
    tensors: list[Tensor] = field(repr=False)
    """In the natural order of their names."""
    metadata: Metadata
    blobs: list[Blob] = field(repr=False)
    """Its index, if it has one, and its files of tensors."""
    index_metadata: dict[str, Any]
    config: Blob | None
    companions: dict[str, Blob] = field(repr=False)
    """A model folder's config and tokenizer files."""

    def inputs(self, *more: Blob | None) -> list[Input]:
        return by_hash(dict.fromkeys(blob.input for blob in (*self.blobs, *more) if blob))

    def lies_in(self, folder: Path) -> bool:
        home = os.path.dirname(self.blobs[0].input.path)
        return os.path.isabs(home) and os.path.realpath(home) == os.path.realpath(folder)


def open_checkpoint(location: str, pins: Mapping[str, str] | None = None) -> Checkpoint:
    """Reads headers alone. Links are not resolved, so a shard's fellows are looked for beside the link."""
    path = Path(location)
    folder: Folder
    if "://" in location:
        raise InputError(f"{location} is a URL. Give a path or a hub id, such as org/name.")
    if not path.is_absolute():
        folder, name = HubFolder(location, pins or {}), None
    elif path.is_dir():
        folder, name = LocalFolder(path), None
    elif path.is_file():
        folder, name = LocalFolder(path.parent), path.name
    else:
        raise not_found(path)
    whole = name is None
    name = name or _main_file(folder)
    if (shard := _SHARD.fullmatch(name)) and shard[1] + INDEX in folder.names:
        listed = read_index(_blob(folder, shard[1] + INDEX))[0].values()
        name = shard[1] + INDEX if name in listed else name
    index = _blob(folder, name) if name.endswith(".json") else None
    weight_map, index_metadata = read_index(index) if index else ({}, {})
    names = sorted(set(weight_map.values()), key=natural_key) if index else _set_of(name)
    # A shard's name may claim far more fellows than it pays to ask the disk for.
    possible = set(names if index or len(names) == 1 else folder.names)
    if missing := [each for each in names if each not in possible or folder.blob(each) is None]:
        raise InputUnavailable(
            f"A shard of {folder.shown}/{name} is missing: {some(missing)}. Download it again."
        )
    if index and (unlisted := set(_set_of(names[0])).intersection(folder.names) - set(names)):
        raise _disagrees(index, f"it lists no tensor of {some(sorted(unlisted))}")
    blobs = {each: _blob(folder, each) for each in names}
    headers = {each: read_header(blob) for each, blob in blobs.items()}
    tensors = _tensors({each: header[1] for each, header in headers.items()}, weight_map, index)
    return Checkpoint(
        shown=folder.shown if whole else str(path),
        stem=stem_of(name),
        tensors=tensors,
        metadata=joined([header[0] for header in headers.values()]),
        blobs=[*([index] if index else []), *blobs.values()],
        index_metadata=index_metadata,
        config=folder.blob("config.json"),
        companions={n: _companion(folder, n) for n in folder.names if whole and _COMPANION.fullmatch(n)},
    )


def stem_of(name: str) -> str:
    if shard := _SHARD.fullmatch(name):
        return shard[1]
    return name.removesuffix(INDEX) if name.endswith(INDEX) else Path(name).stem


def read_json(blob: Blob) -> dict[str, Any]:
    if blob.size > HEADER_LIMIT:
        raise InputError(
            f"{blob.shown} takes {blob.size:,} bytes; the limit for an index or a config is 100 MB."
        )
    content = blob.peek(0, blob.size)
    try:
        if isinstance(body := json.loads(content), dict):
            check_nesting(body)
            return body
        cause = "no JSON object"
    except (ValueError, RecursionError) as error:
        named = None if content.lstrip().startswith(b"{") else impostor(content[:64])
        cause = named or f"cut off or not valid JSON ({error})"
    raise InputError(f"{blob.shown} is {cause}.")


def read_index(blob: Blob) -> tuple[dict[str, str], dict[str, Any]]:
    body = read_json(blob)
    weight_map, metadata = body.get("weight_map"), body.get("metadata")
    if not (
        isinstance(weight_map, dict) and weight_map and all(isinstance(n, str) for n in weight_map.values())
    ):
        raise InputError(f"{blob.shown} is no index of shards: it has no weight_map from tensors to files.")
    for name in set(weight_map.values()):
        if not stays_inside(name):
            raise InputError(
                f"{blob.shown} names {printable(name)}, outside its folder. Give it bare file names."
            )
        if not can_be_path(name):
            raise InputError(f"{blob.shown} names {printable(name[:100])}, which no file can be called.")
    return weight_map, metadata if isinstance(metadata, dict) else {}


def _blob(folder: Folder, name: str) -> Blob:
    if (blob := folder.blob(name)) is None:
        raise InputUnavailable(f"{folder.shown}/{printable(name)} is a broken link, or has vanished.")
    return blob


def _companion(folder: Folder, name: str) -> Blob:
    """A failed download would otherwise be copied as it is, and fail only in the loader."""
    blob = _blob(folder, name)
    what = None if blob.remote else impostor(blob.peek(0, 64))
    if what == LFS_POINTER or (what == HTML_PAGE and name.endswith((".json", ".model"))):
        raise InputError(f"{blob.shown} is {what}.")
    return blob


def _set_of(name: str) -> list[str]:
    if not (shard := _SHARD.fullmatch(name)):
        return [name]
    if int(shard[3]) > _MOST_SHARDS:
        raise InputError(
            f"{printable(name)} is one of more than {_MOST_SHARDS:,} shards, by its name. Rename it."
        )
    return sorted({name, *(f"{shard[1]}-{n:05d}-of-{shard[3]}{SUFFIX}" for n in range(1, int(shard[3]) + 1))})


def _main_file(folder: Folder) -> str:
    visible = [name for name in folder.names if not name.startswith(".")]
    files = [name for name in visible if name.endswith(SUFFIX)]
    indexes = [name for name in visible if name.endswith(INDEX)]
    # The last of a stem stands: a whole file before an index, and that before a shard.
    sets = {stem_of(n): n for n in [*files, *indexes, *(n for n in files if not _SHARD.fullmatch(n))]}
    if len(sets) > 1 and len(indexes) == 1 and "model" not in sets:
        listed = set(read_index(_blob(folder, indexes[0]))[0].values())
        sets = {stem: name for stem, name in sets.items() if name not in listed}
    if "model" in sets or len(sets) == 1:
        name = sets.get("model") or next(iter(sets.values()))
        if name.endswith(SUFFIX) and stem_of(name) + INDEX in indexes:
            log.warning(
                "%s has both %s and an index. Like transformers, prep reads the former.", folder.shown, name
            )
        return name
    if sets:
        raise InputError(
            f"{folder.shown} holds several checkpoints: {some(sets.values())}. Name one of them."
        )
    if pickles := [name for name in visible if name.endswith((".bin", ".pt", ".pth", ".ckpt"))]:
        raise InputError(
            f"{folder.shown} holds only pickles ({some(pickles)}), which prep never loads. Convert them to safetensors."
        )
    raise InputUnavailable(f"{folder.shown} holds no safetensors file.")


def _tensors(held: dict[str, list[Tensor]], weight_map: dict[str, str], index: Blob | None) -> list[Tensor]:
    found: dict[str, Tensor] = {}
    for file, tensors in held.items():
        for tensor in tensors:
            if tensor.name in found:
                raise InputError(
                    f"{printable(tensor.name)} is in both {found[tensor.name].blob.shown} and {file}."
                )
            if index and weight_map.get(tensor.name) != file:
                said = (
                    f"puts it in {weight_map[tensor.name]}"
                    if tensor.name in weight_map
                    else "does not list it"
                )
                raise _disagrees(index, f"{file} holds {tensor.name}, but the index {said}")
            found[tensor.name] = tensor
    if index and (absent := [name for name in weight_map if name not in found]):
        raise _disagrees(index, f"no shard holds {some(absent)}")
    return [found[name] for name in sorted(found, key=natural_key)]


def _disagrees(index: Blob, how: str) -> InputError:
    return InputError(
        f"The index {index.shown} disagrees with its shards: {printable(how)}.\n"
        "They may be of different revisions. Download them again."
    )
