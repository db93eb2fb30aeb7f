"""Writes safetensors files and their shards into a stage, resuming where an earlier attempt stopped."""

import array
import bisect
import functools
import hashlib
import itertools
import json
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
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
    file_ranks,
    marked,
    narrowed,
    sizes_of,
    sorted_by,
)
from prep.core.errors import InputError
from prep.core.memory import keep_freed_blocks
from prep.core.progress import Progress
from prep.core.quantities import show_size
from prep.core.threads import ordered_map
from prep.core.untrusted import natural_key, printable, some
from prep.engine.manifest import FileEntry
from prep.engine.phases import Feed, Map, Unit
from prep.engine.stage import Stage
from prep.engine.stream import PLACES, Stream
from prep.stores.files import files_kept_open

log = logging.getLogger(__name__)

_SMALL = 1 << 16
_WORTH_JOINING = 8
"""More pieces than one weight has, so that they are those of many small ones."""


@dataclass(frozen=True)
class TensorFile(Generic[S]):
    name: str
    specs: Sequence[S]
    """In the order in which their bytes will come."""
    metadata: Metadata
    origin: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """Anything beyond the request that its bytes depend on."""

    @functools.cached_property
    def sizes(self) -> list[int]:
        return sizes_of(self.specs)

    @functools.cached_property
    def tensor_bytes(self) -> int:
        return sum(self.sizes)

    @functools.cached_property
    def bytes(self) -> int:
        return len(encode_header(file_order(self.specs), self.metadata)) + self.tensor_bytes

    @property
    def info(self) -> dict[str, Any]:
        return {"tensors": len(self.specs), "tensor_bytes": self.tensor_bytes, **self.origin}


class Appender:
    """Appends to one file of a stream in few steps: it joins small bytes, and adjacent ranges of a `StoredArray`."""

    def __init__(self, stream: Stream, name: str) -> None:
        self._stream, self._name, self._small = stream, name, bytearray()
        self._stored: Any = None

    def write(self, data: Any) -> int:
        """Take bytes, an array or stored bytes, and return their size."""
        if hasattr(data, "stored"):
            held = self._stored
            if held and (held.part, held.offset, held.span.stop) == (data.part, data.offset, data.span.start):
                self._stored = replace(held, span=range(held.span.start, data.span.stop))
            else:
                self.flush()
                self._stored = data
            return len(data)
        size = (view := memoryview(data)).nbytes
        if size and (self._stored is not None or size >= _SMALL or len(self._small) >= BATCH_BYTES):
            self.flush()
        if size >= _SMALL:
            self._stream.append(self._name, view)
        else:
            self._small += view
        return size

    def write_all(self, pieces: Sequence[Any]) -> int:
        if len(pieces) > _WORTH_JOINING and not any(
            hasattr(kind, "stored") for kind in set(map(type, pieces))
        ):
            return self.write(b"".join(pieces))
        return sum(map(self.write, pieces))

    def flush(self) -> None:
        if held := self._stored or self._small:
            self._stream.append(self._name, held)
        self._small, self._stored = bytearray(), None


class Sink:
    """Takes the tensors' bytes in the order of `specs`.

    Where that is not the order of the file, the tensors that belong at its end wait in a second work file.
    """

    def __init__(self, stage: Stage, file: TensorFile[Any], feed: Feed | None = None) -> None:
        """A Fold's consumer gives its `feed`, and returns the entry from `close`: others may write the file."""
        self._file, self._spool = file, f"{file.name}.spool"
        self._stream = stream = feed.stream(stage) if feed else Stream(stage)
        self._ranks = ranks = file_ranks(file.specs, file.sizes)
        self._ends = array.array("q", itertools.accumulate(file.sizes))
        self._in_order = ranks == bytes(sorted(ranks))
        header = encode_header(sorted_by(ranks, file.specs), file.metadata)
        (mark := hashlib.sha256(file.name.encode(errors="replace"))).update(header)
        self._mark = " ".join([mark.hexdigest(), *file.origin.values()])
        self._out, self._waiting = Appender(stream, file.name), Appender(stream, self._spool)
        cursor = stream.resume(
            lambda each: each["file"] == self._mark and bool(feed or not each.get("places"))
        )
        self.position: int = cursor["position"] if cursor else 0
        """How many bytes it has taken."""
        if not cursor:
            stream.append(file.name, header)
        if not self._in_order:
            stream.file(self._spool)  # it is read back, so it must hold bytes and not places

    def write(self, *pieces: Any) -> None:
        """Take the next bytes of one tensor, and then any whole tensors that follow. Those must not be empty."""
        if self._in_order:
            self.position += self._out.write_all(pieces)
            return
        first = bisect.bisect_right(self._ends, self.position)
        ranks = self._ranks[first : first + len(pieces)]
        self.position += self._out.write_all(list(itertools.compress(pieces, marked(ranks, 0))))
        self.position += self._waiting.write_all(list(itertools.compress(pieces, ranks)))

    def checkpoint_if_due(self) -> bool:
        if due := self._stream.due():
            self._out.flush()
            self._waiting.flush()
            places = self._stream.is_open(PLACES + self._file.name)
            self._stream.checkpoint({"file": self._mark, "position": self.position, "places": places})
        return due

    def close(self) -> FileEntry:
        file = self._file
        assert self.position == file.tensor_bytes, (
            f"{file.name}: {self.position} of {file.tensor_bytes} bytes"
        )
        if not self._in_order:
            self._append_spool()
            self._stream.drop(self._spool)
        self._out.flush()
        return self._stream.close(file.name, file.info)

    def _append_spool(self) -> None:
        sizes = itertools.compress(self._file.sizes, self._ranks)
        starts, ranks = (
            array.array("q", itertools.accumulate(sizes, initial=0)),
            self._ranks.replace(b"\0", b""),
        )
        self._waiting.flush()
        (file := self._stream.file(self._spool)).flush()
        with open(file.path, "rb") as spool:
            for rank in sorted(set(ranks)):
                for run in re.finditer(b"\1+", marked(ranks, rank)):
                    start, end = starts[run.start()], starts[run.end()]
                    spool.seek(start)
                    for at in range(start, end, BATCH_BYTES):
                        self._out.write(spool.read(min(BATCH_BYTES, end - at)))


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
