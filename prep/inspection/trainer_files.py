"""Checks the files of torch.save and DCP: their structure, their checksums, and that the weights are finite."""

import functools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from prep.checkpoints.checkpoint import open_checkpoint
from prep.checkpoints.folders import Blob, LocalFolder
from prep.checkpoints.header import Tensor
from prep.checkpoints.names import DCP_SUFFIX, is_torch_index
from prep.checkpoints.readers.archives import Assembled, Chunk, Storage, Strided, extent, open_archive
from prep.checkpoints.readers.dcp import Dcp
from prep.checkpoints.readers.pickles import UnsupportedCheckpoint
from prep.checkpoints.readers.states import Entry, candidates, state_at
from prep.checkpoints.readers.torch_files import entries_of
from prep.core.errors import InputError
from prep.inspection.finite import finite_spans
from prep.inspection.scan import Content, Span

Note = Callable[[str], None]


def torch_content(path: Path, note: Note) -> Content:
    """Check a file of torch.save, or an index against its shards. What prep cannot read is a note, not a fault."""
    try:
        if is_torch_index(path.name):
            open_checkpoint(str(path))
            return Content()
        archive = open_archive(Blob.of(path))
    except UnsupportedCheckpoint as error:
        note(f"Not checked: {error}")
        return Content()
    try:
        weights = _weights(entries_of(archive), archive.shown)
    except UnsupportedCheckpoint as error:
        note(f"The values were not checked: {error}")
        weights = []
    return _content(list(archive.storages.values()), weights)


def dcp_content(path: Path, note: Note) -> Content:
    """Check the weights' chunks in one file. A fault of the whole folder is reported by its first file."""
    folder = LocalFolder(path.parent)
    try:
        chunks = _chunks_by_file(
            path.parent, tuple(blob.input for blob in map(folder.blob, folder.names) if blob)
        )
    except UnsupportedCheckpoint as error:
        note(f"Not checked: {error}")
        return Content()
    except InputError:
        if path.name.endswith(DCP_SUFFIX) and path.name != min(
            n for n in folder.names if n.endswith(DCP_SUFFIX)
        ):
            return Content()
        raise
    tensors = [chunk.open() for chunk in chunks.get(path.name, ())]
    return _content([_stored(tensor)[0] for tensor in tensors], tensors)


@functools.lru_cache(maxsize=2)
def _chunks_by_file(folder: Path, version: object) -> dict[str, list[Chunk]]:
    """Read the metadata once for all the files of a folder. `version` only keys the cache."""
    dcp, found = Dcp(LocalFolder(folder)), dict[str, list[Chunk]]()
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
        dense = extent(view.shape, view.strides) == math.prod(view.shape)
        return view.storage, view.offset * view.width if dense else None
    assert isinstance(tensor.source, Storage)
    return tensor.source, tensor.start


@dataclass
class _Checksum:
    """The CRC-32 of a storage, summed over its spans as they are scanned."""

    storage: Storage
    names: list[str]
    value: int = 0

    def added_to(self, span: Span) -> Span:
        def count(block: memoryview) -> int:
            self.value = zlib.crc32(block, self.value)
            return span.count(block)

        return Span(span.start, span.length, span.unit, count, span.fault)


def _content(storages: Sequence[Storage], weights: Sequence[Tensor]) -> Content:
    held: dict[Storage, list[tuple[int, Tensor]]] = {storage: [] for storage in storages}
    for tensor in weights:
        storage, offset = _stored(tensor)
        held[storage] += [] if offset is None else [(offset, tensor)]
    sums = [_Checksum(storage, [tensor.name for _, tensor in views]) for storage, views in held.items()]
    spans = [each.added_to(span) for each in sums for span in _spans(each.storage, held[each.storage])]

    def mismatches() -> list[str]:
        wrong = (each for each in sums if each.storage.crc and each.storage.crc != each.value)
        return [
            f"the data of {each.names[0] if each.names else f'a tensor at byte {each.storage.start:,}'} "
            "does not match its CRC-32"
            for each in wrong
        ]

    return Content(spans, final_faults=mismatches)


def _spans(storage: Storage, views: list[tuple[int, Tensor]]) -> Iterator[Span]:
    """Cover a storage with spans: one for each weight that overlaps no earlier one, and the gaps between them."""
    base = position = storage.locate(storage.blob.read)
    for offset, tensor in sorted(views, key=lambda view: (view[0], -view[1].bytes)):
        for span in finite_spans(tensor.name, tensor.dtype, base + offset, tensor.bytes):
            if span.start >= position:
                yield from (_gap(position, span.start), span)
                position = span.start + span.length
    yield _gap(position, base + storage.size)


def _gap(start: int, end: int) -> Span:
    return Span(start, end - start, 1, lambda block: 0, str)
