"""Writes files whose tensors come from other files: as they are, or cast."""

import hashlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from prep.checkpoints.folders import Blob
from prep.checkpoints.header import BITS, Metadata, Spec, Tensor, file_order, misread_by_mmgp, read_header
from prep.checkpoints.metadata import LAYERS, listed_layers, narrowed
from prep.checkpoints.sink import BLOCK, Sink, TensorFile
from prep.core.allocator import keep_freed_blocks
from prep.core.errors import InputError
from prep.core.names import printable, some
from prep.core.progress import Progress
from prep.core.threads import ordered_map
from prep.engine.manifest import FileEntry
from prep.engine.stage import Stage
from prep.engine.units import Unit, Units
from prep.stores.files import files_kept_open

_MOST_FILES_AT_ONCE = 8


class SharedTensorsDiffer(InputError):
    """A tensor that several sources should share is not the same in them."""

    def __init__(self, one: Tensor, other: Tensor) -> None:
        super().__init__(
            f"{printable(one.name)} is to be shared, but its values differ between "
            f"{one.source.shown} and {other.source.shown}.\n"
            "Take it out of the shared group, or let recipe=auto find what is the same."
        )


@dataclass(slots=True, unsafe_hash=True)
class Copy(Spec):
    original: Tensor
    duplicates: tuple[Tensor, ...] = ()
    """Tensors that must equal the original in every byte."""

    @classmethod
    def of(cls, tensor: Tensor, duplicates: Sequence[Tensor] = ()) -> "Copy":
        return cls(tensor.name, tensor.dtype, tensor.shape, tensor, tuple(duplicates))

    def blocks(self, start: int = 0) -> Iterator[bytes | memoryview]:
        source, ours, theirs = self.original, BITS[self.dtype], BITS[self.original.dtype]
        for at in range(start * theirs // ours, source.bytes, BLOCK):
            data = source.read(at, min(BLOCK, source.bytes - at))
            for duplicate in self.duplicates:
                if data != duplicate.read(at, len(data)):
                    raise SharedTensorsDiffer(source, duplicate)
            if self.dtype == source.dtype:
                yield data
            else:
                from prep.checkpoints.numbers import cast_float32, to_float32

                yield cast_float32(to_float32(data, source.dtype), source.name, self.dtype)


def copied_file(name: str, copies: Sequence[Copy], metadata: Metadata) -> TensorFile[Copy]:
    return TensorFile(name, file_order(copies), narrowed(metadata, copies))


def write_copies(stage: Stage, files: Iterable[TensorFile[Copy]]) -> None:
    """Write several files at a time. Each takes two threads: one that reads and writes, and one that hashes."""
    stopping, files = threading.Event(), list(files)
    keep_freed_blocks()

    @files_kept_open()
    def write(file: TensorFile[Copy]) -> None:
        sink, start = Sink(stage, file), 0
        progress.advance(resumed := sink.position)
        for copy in file.specs:
            for data in copy.blocks(max(0, resumed - start)):
                if stopping.is_set():
                    return
                sink.write(data)
                sink.checkpoint_if_due()
                progress.advance(len(data))
            start += copy.bytes
        sink.close()

    total, threads = (
        sum(file.tensor_bytes for file in files),
        min(stage.job.workers, _MOST_FILES_AT_ONCE, len(files)),
    )
    with (
        Progress("Writing", total) as progress,
        closing(ordered_map(write, files, threads, len(files), stopping)) as written,
    ):
        for _ in written:
            pass


def copy_units(files: Sequence[TensorFile[Copy]]) -> Units[TensorFile[Copy]]:
    """Make each file a unit."""
    units = [Unit(file.name, file, [file.name]) for file in files]
    return Units(lambda: units, run_many=write_copies)


def write_small(stage: Stage, name: str, content: Blob | bytes) -> FileEntry:
    """Write an index or a companion file, unless an earlier attempt did."""
    entry = stage.finished(name)
    if entry and (isinstance(content, Blob) or entry.sha256 == hashlib.sha256(content).hexdigest()):
        return entry
    file = stage.create(name)
    if isinstance(content, bytes):
        file.write(content)
    else:
        for at in range(0, content.size, BLOCK):
            file.write(content.read(at, min(BLOCK, content.size - at)))
    return stage.keep(file)


def same_bytes(one: Tensor, other: Tensor) -> bool:
    spans = ((at, min(BLOCK, one.bytes - at)) for at in range(0, one.bytes, BLOCK))
    return (one.dtype, one.shape) == (other.dtype, other.shape) and all(
        one.read(at, size) == other.read(at, size) for at, size in spans
    )


def difference(blob: Blob, file: TensorFile[Copy]) -> str | None:
    """Say how an existing file differs in content from what would be written, whatever its padding."""
    if found := _header_difference(blob, file):
        return found
    held = {tensor.name: tensor for tensor in read_header(blob)[1]}
    for copy in file.specs:
        for duplicate in copy.duplicates:
            if not same_bytes(copy.original, duplicate):
                raise SharedTensorsDiffer(copy.original, duplicate)
        if not same_bytes(held[copy.name], copy.original):
            return f"{printable(copy.name)} differs from its source"
    return None


def _header_difference(blob: Blob, file: TensorFile[Copy]) -> str | None:
    try:
        metadata, tensors = read_header(blob)
        # Other tools keep the whole list of layers, where we narrow it.
        layers = listed_layers(narrowed(metadata, tensors))
    except InputError as error:
        return str(error).replace(blob.shown, "it").rstrip(".")
    if misread := misread_by_mmgp(tensors):
        return misread
    held = {tensor.name: tensor for tensor in tensors}
    if odd := held.keys() ^ {copy.name for copy in file.specs}:
        return f"it lacks, or should not have, {some(sorted(odd))}"
    keys = {name for name, _ in metadata.items() ^ file.metadata.items()}
    if keys := keys - {LAYERS} if layers == listed_layers(file.metadata) else keys:
        return f"its metadata differs in {some(sorted(keys))}"
    odd_ones = (c.name for c in file.specs if (c.dtype, c.shape) != (held[c.name].dtype, held[c.name].shape))
    return next((f"{printable(name)} differs from its source" for name in odd_ones), None)
