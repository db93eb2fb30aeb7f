"""Writes safetensors files and their shards into a stage, resuming where an earlier attempt stopped."""

import array
import functools
import hashlib
import itertools
import json
import logging
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic

from prep.checkpoints.folders import Blob
from prep.checkpoints.header import (
    BATCH_BYTES,
    BITS,
    Metadata,
    S,
    Spec,
    Tensor,
    encode_header,
    file_order,
    keeps_alignment,
    narrowed,
    tail_rank,
)
from prep.core.errors import InputError
from prep.core.memory import keep_freed_blocks
from prep.core.progress import Progress
from prep.core.quantities import show_size
from prep.core.threads import ordered_map
from prep.core.untrusted import natural_key, printable, some
from prep.engine.manifest import FileEntry
from prep.engine.phases import Map, Unit
from prep.engine.stage import Stage
from prep.engine.stream import Stream
from prep.stores.files import files_kept_open

log = logging.getLogger(__name__)

_SMALL = 1 << 16


@dataclass(frozen=True)
class TensorFile(Generic[S]):
    name: str
    specs: Sequence[S]
    """In the order in which their bytes will come."""
    metadata: Metadata

    @functools.cached_property
    def tensor_bytes(self) -> int:
        return sum(spec.bytes for spec in self.specs)

    @functools.cached_property
    def bytes(self) -> int:
        return len(encode_header(file_order(self.specs), self.metadata)) + self.tensor_bytes

    @property
    def info(self) -> dict[str, Any]:
        return {"tensors": len(self.specs), "tensor_bytes": self.tensor_bytes}


class Sink:
    """Takes the tensors' bytes in the order of `specs`.

    Where that is not the order of the file, the tensors that belong at its end wait in a second work file.
    """

    def __init__(self, stage: Stage, file: TensorFile[Any]) -> None:
        self._file, self._stream, self._spool = file, Stream(stage), f"{file.name}.spool"
        ordered = file_order(file.specs)
        self._in_order = all(map(operator.is_, file.specs, ordered))
        header = encode_header(ordered, file.metadata)
        self._size = len(header) + file.tensor_bytes
        self._mark = hashlib.sha256(file.name.encode(errors="replace") + header).hexdigest()
        self._specs, self._tensor_end, self._tensor_waits = iter(file.specs), 0, False
        self._pending: dict[str, bytearray] = defaultdict(bytearray)
        cursor = self._stream.resume(lambda cursor: cursor["file"] == self._mark)
        self.position: int = cursor["position"] if cursor else 0
        """How many bytes it has taken."""
        if not cursor:
            self._stream.file(file.name).write(header)

    def write(self, data: Any) -> None:
        """Take the next bytes, which must not span two tensors."""
        name = self._file.name
        if not self._in_order:
            while self._tensor_end <= self.position and (spec := next(self._specs, None)):
                self._tensor_end += spec.bytes
                self._tensor_waits = not keeps_alignment(spec)
            name = self._spool if self._tensor_waits else name
        self.position += self._append(name, data)

    def checkpoint_if_due(self) -> bool:
        if due := self._stream.due():
            self._flush()
            self._stream.checkpoint({"file": self._mark, "position": self.position})
        return due

    def close(self) -> FileEntry:
        self._flush()
        file, out = self._file, self._stream.file(self._file.name)
        if not self._in_order:
            self._append_spool()
            self._stream.drop(self._spool)
        assert out.size == self._size, f"{file.name} got {out.size} of {self._size} bytes"
        return self._stream.close(file.name, file.info)

    def _append(self, name: str, data: Any) -> int:
        """Write bytes or an array, and return its size. Small ones are gathered, to save system calls."""
        view, pending = memoryview(data), self._pending[name]
        if small := (size := view.nbytes) < _SMALL:
            pending += view
        if pending and (not small or len(pending) >= BATCH_BYTES):
            self._stream.file(name).write(self._pending.pop(name))
        if not small:
            self._stream.file(name).write(view)
        return size

    def _flush(self) -> None:
        for name in list(self._pending):
            self._stream.file(name).write(self._pending.pop(name))

    def _append_spool(self) -> None:
        waiting = [spec for spec in self._file.specs if not keeps_alignment(spec)]
        starts = array.array("q", itertools.accumulate((spec.bytes for spec in waiting), initial=0))
        with open(self._stream.file(self._spool).path, "rb") as spool:
            for number in sorted(range(len(waiting)), key=lambda number: tail_rank(waiting[number])):
                spool.seek(starts[number])
                for at in range(starts[number], starts[number + 1], BATCH_BYTES):
                    self._append(self._file.name, spool.read(min(BATCH_BYTES, starts[number + 1] - at)))
        self._flush()


_MOST_FILES_AT_ONCE = 8


def pack(groups: Mapping[str, Sequence[S]], limit: int) -> list[list[S]]:
    """Fill shards in order. A group that is larger than the limit gets a shard of its own."""
    shards: list[list[S]] = [[]]
    held, oversized = 0, []
    for weight, group in groups.items():
        size = sum(spec.bytes for spec in group)
        if shards[-1] and held + size > limit:
            shards.append([])
            held = 0
        shards[-1] += group
        held += size
        if size > limit:
            oversized.append(f"{printable(weight)} ({show_size(size)})")
    if oversized:
        log.warning(
            "Larger than shard_size (%s), so alone in an oversized shard: %s.",
            show_size(limit),
            some(oversized),
        )
    return shards


def index_of(shards: Mapping[str, Sequence[Spec]], metadata: Mapping[str, Any]) -> bytes:
    weight_map = {spec.name: name.rpartition("/")[2] for name, specs in shards.items() for spec in specs}
    body = {
        "metadata": {
            **metadata,
            "total_size": sum(spec.bytes for specs in shards.values() for spec in specs),
        },
        "weight_map": {name: weight_map[name] for name in sorted(weight_map, key=natural_key)},
    }
    return json.dumps(body, indent=2).encode() + b"\n"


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

    def batches(self, start: int = 0) -> Iterator[bytes | memoryview]:
        source, ours, theirs = self.original, BITS[self.dtype], BITS[self.original.dtype]
        for at in range(start * theirs // ours, source.bytes, BATCH_BYTES):
            data = source.read(at, min(BATCH_BYTES, source.bytes - at))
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
            for data in copy.batches(max(0, resumed - start)):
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


def copying(
    files: Sequence[TensorFile[Copy]], write: Callable[..., None] = write_copies
) -> Map[TensorFile[Copy]]:
    """Make each file a unit."""
    units = [Unit(file.name, file, [file.name]) for file in files]
    return Map(lambda: units, run_many=write)


def write_small(stage: Stage, name: str, content: Blob | bytes) -> FileEntry:
    """Write an index or a companion file, unless an earlier attempt did."""
    entry = stage.finished(name)
    if entry and (isinstance(content, Blob) or entry.sha256 == hashlib.sha256(content).hexdigest()):
        return entry
    file = stage.create(name)
    if isinstance(content, bytes):
        file.write(content)
    else:
        for at in range(0, content.size, BATCH_BYTES):
            file.write(content.read(at, min(BATCH_BYTES, content.size - at)))
    return stage.keep(file)
