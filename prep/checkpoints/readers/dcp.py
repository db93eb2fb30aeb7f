"""Reads a folder of torch.distributed.checkpoint: `.metadata` lists the chunks, and each is a torch.save archive."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from prep.checkpoints.folders import Blob, Folder, required_blob
from prep.checkpoints.header import Tensor
from prep.checkpoints.names import DCP_METADATA, DCP_SUFFIX
from prep.checkpoints.readers.archives import Assembled, Chunk, Counts, damaged, open_zip
from prep.checkpoints.readers.pickles import (
    MOST_BYTES,
    MOST_OPERATIONS,
    Global,
    Instance,
    UnsupportedCheckpoint,
    read_pickle,
)
from prep.checkpoints.readers.states import Entry, EntryKind, Path
from prep.checkpoints.readers.torch_files import as_counts, is_tensor, safetensors_type, tensor_of, width_of
from prep.core.errors import InputError, InputUnavailable
from prep.core.signatures import Signature, identify_file
from prep.core.untrusted import natural_key, printable, some, stays_inside
from prep.engine.manifest import can_be_path

_OPERATIONS_PER_FILE = 1 << 19
_BYTES_PER_FILE = 1 << 21
"""The metadata grows with the number of ranks, so each data file adds room for about 8,000 chunks."""
_MOST_SPLIT_AXES = 6
_MOST_KEYS = 64


@dataclass(frozen=True, slots=True)
class _Place:
    """Where a chunk is stored."""

    file: str
    start: int
    length: int
    transformed: bool


class Dcp:
    """The metadata of a DCP folder, checked against the sizes of its files."""

    def __init__(self, folder: Folder) -> None:
        self.shown, blob = folder.shown, _metadata_file(folder)
        metadata = _fields(_unpickled(blob, sum(name.endswith(DCP_SUFFIX) for name in folder.names)))
        items, stored, paths = (
            metadata.get(n) for n in ("state_dict_metadata", "storage_data", "planner_data")
        )
        if not (isinstance(items, dict) and isinstance(stored, dict) and all(type(n) is str for n in items)):
            raise damaged(blob.shown, "it is not the metadata of a DCP checkpoint")
        self._places = dict(self._place(index, info) for index, info in stored.items())
        self.files = {DCP_METADATA: blob} | self._data_files(folder)
        self.entries = [
            self._entry(key, _path(key, paths.get(key) if isinstance(paths, dict) else None), item)
            for key, item in items.items()
        ]

    def _place(self, index: Any, info: Any) -> tuple[tuple[str, Counts | None], _Place]:
        match _fields(index), _fields(info):
            case {"fqn": str(key)} as at, {
                "relative_path": str(file),
                "offset": start,
                "length": length,
            } as where:
                if (
                    as_counts((start, length))
                    and len(file) < 1024
                    and stays_inside(file)
                    and can_be_path(file)
                ):
                    place = _Place(file, start, length, bool(where.get("transform_descriptors")))
                    return (key, as_counts(at.get("offset"))), place
        raise damaged(self.shown, "its metadata puts a chunk outside the folder, or nowhere")

    def _data_files(self, folder: Folder) -> dict[str, Blob]:
        ends: dict[str, int] = {}
        for place in self._places.values():
            ends[place.file] = max(ends.get(place.file, 0), place.start + place.length)
        found = {name: folder.blob(name) for name in sorted(ends, key=natural_key)}
        if missing := [name for name, blob in found.items() if blob is None]:
            raise InputUnavailable(
                f"A file of the DCP checkpoint {self.shown} is missing: {some(missing)}.\n"
                "If each node saved to its own disk, copy all the files into one folder."
            )
        blobs = {name: blob for name, blob in found.items() if blob}
        for name, blob in blobs.items():
            if blob.size < ends[name]:
                raise InputError(
                    f"{blob.shown} is cut off: it has {blob.size:,} of {ends[name]:,} bytes. Copy it again."
                )
        return blobs

    def _entry(self, key: str, path: Path, item: Any) -> Entry:
        if isinstance(item, Instance) and item.made_by.endswith(".BytesStorageMetadata"):
            return Entry(path, EntryKind.OTHER)
        fields = _fields(item)
        role = EntryKind.SCALAR if as_counts(fields.get("size")) == () else EntryKind.TENSOR
        return Entry(path, role, functools.partial(self._tensor, key, fields))

    def _tensor(self, key: str, fields: dict[Any, Any], name: str) -> Tensor:
        match fields.get("properties"), as_counts(fields.get("size")), fields.get("chunks"):
            case (
                Instance(state=(Global(name=torch_type), *_) | {"dtype": Global(name=torch_type)}),
                tuple(shape),
                list(listed),
            ):
                dtype, full_shape = safetensors_type(name, torch_type, shape, self.shown)
            case _:
                raise damaged(self.shown, f"its metadata gives no type, shape or chunks for {key}")
        chunks = []
        for corner, sizes in self._boxes(key, shape, listed):
            if (place := self._places.get((key, corner))) is None:
                raise damaged(self.shown, f"the chunk of {key} at {list(corner)} is missing")
            if place.transformed:
                raise UnsupportedCheckpoint(
                    f"{self.shown} was saved with an extension, such as zstd. Save it without one."
                )
            opener = functools.partial(self._open_chunk, key, place, torch_type, sizes)
            chunks.append(Chunk(corner, sizes, place.file, opener))
        return Tensor(name, dtype, full_shape, Assembled(self.shown, width_of(dtype), shape, chunks), 0)

    def _boxes(self, key: str, shape: Counts, listed: list[Any]) -> list[tuple[Counts, Counts]]:
        """Return the corner and the sizes of each chunk. Replicas count once, and empty chunks not at all."""
        found: dict[tuple[Counts, Counts], None] = {}
        for fields in map(_fields, listed):
            corner, sizes = as_counts(fields.get("offsets")), as_counts(fields.get("sizes"))
            if corner is None or sizes is None or not len(corner) == len(sizes) == len(shape):
                raise damaged(self.shown, f"a chunk of {key} has an impossible shape")
            if 0 not in sizes:
                found[corner, sizes] = None
        held, needed = sum(math.prod(sizes) for _, sizes in found), math.prod(shape)
        if held < needed:
            raise damaged(self.shown, f"a chunk of {key} is missing: it has {held:,} of {needed:,} values")
        if found and not _tile(shape, list(found)):
            raise damaged(self.shown, f"the chunks of {key} overlap, or lie outside its shape {list(shape)}")
        return list(found)

    def _open_chunk(self, key: str, place: _Place, torch_type: str, sizes: Counts) -> Tensor:
        blob = self.files[place.file]
        if not Signature.ZIP.matches(blob.read(place.start, min(4, place.length))):
            raise InputError(
                f"{blob.shown} has no torch.save data for {printable(key)} at byte {place.start:,}. "
                "It is damaged, belongs to another checkpoint, or was saved in the safetensors format."
            )
        archive = open_zip(blob, place.start, place.length, blob.read)
        tensor = tensor_of(key, archive.value, archive) if is_tensor(archive.value) else None
        if not tensor or (tensor.dtype, tensor.shape) != safetensors_type(key, torch_type, sizes, self.shown):
            raise damaged(
                blob.shown, f"its chunk of {key} is not the {torch_type} {list(sizes)} of the metadata"
            )
        return tensor


def _metadata_file(folder: Folder) -> Blob:
    if DCP_METADATA in folder.names:
        return required_blob(folder, DCP_METADATA)
    if f"__0{DCP_METADATA}" in folder.names:
        raise UnsupportedCheckpoint(
            f"{folder.shown} was saved with use_collectives=False, so no file says how the ranks' chunks fit together."
        )
    raise InputUnavailable(
        f"{folder.shown} has DCP files but no {DCP_METADATA}. "
        "The save did not finish, or a copy left out the hidden file."
    )


def _unpickled(blob: Blob, files: int) -> Any:
    if blob.size > (limit := MOST_BYTES + files * _BYTES_PER_FILE):
        raise UnsupportedCheckpoint(
            f"{blob.shown} takes {blob.size:,} bytes; the limit for {files:,} files is {limit:,}."
        )
    if not Signature.PICKLE.matches(head := blob.peek(0, 64)):
        raise InputError(f"{blob.shown} is {identify_file(head) or 'not the metadata of a DCP checkpoint'}.")
    operations = MOST_OPERATIONS + files * _OPERATIONS_PER_FILE
    return read_pickle(blob.peek(0, blob.size), blob.shown, most_operations=operations).value


def _fields(value: Any) -> dict[Any, Any]:
    """Return the attributes of a pickled dataclass."""
    return value.state if isinstance(value, Instance) and isinstance(value.state, dict) else {}


def _path(key: str, given: Any) -> Path:
    """Return the keys of the nested dicts that were flattened into `key`."""
    parts = given if isinstance(given, tuple | list) and 0 < len(given) <= _MOST_KEYS else ()
    plain = all((type(p) is str and len(p) <= len(key)) or as_counts([p]) for p in parts)
    path = tuple(map(str, parts)) if plain else ()
    return tuple(
        part.encode(errors="replace").decode() for part in (path if ".".join(path) == key else ()) or [key]
    )


def _tile(shape: Counts, boxes: Sequence[tuple[Counts, Counts]]) -> bool:
    """Tell whether boxes cover a shape exactly once.

    A box is the signed sum of the orthants at its corners, so in a tiling all but the shape's own corners cancel.
    """
    axes = [n for n, size in enumerate(shape) if any((at[n], sizes[n]) != (0, size) for at, sizes in boxes)]
    if len(axes) > _MOST_SPLIT_AXES:
        return False
    signs: Counter[Counts] = Counter()
    for sign, (corner, sizes) in [(-1, ((0,) * len(shape), shape)), *((1, box) for box in boxes)]:
        for far in itertools.product((0, 1), repeat=len(axes)):
            point = tuple(corner[n] + side * sizes[n] for n, side in zip(axes, far, strict=True))
            signs[point] += sign * (-1) ** sum(far)
    return not any(signs.values())
