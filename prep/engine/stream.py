"""Checkpoints growing files together with a cursor, so that an interrupted step resumes inside a file.

A stream that defers does not write what is appended. It lists the places of the bytes in parts instead, and any
rank can then write the file from that list. Each entry is a line of JSON, followed by bytes or by ranges of an array.
"""

import functools
import json
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from prep.engine.journal import Record
from prep.engine.manifest import FileEntry, digest
from prep.engine.stage import Stage
from prep.engine.workfile import WorkFile

if TYPE_CHECKING:
    import numpy as np

    from prep.core.arrays import Array
    from prep.engine.parts import StoredArray

CHECKPOINT_SECONDS = 1.0
PLACES = ".places/"
"""Before the name of a file, it names the list of its places."""


class Unread(Protocol):
    """Values that another thread or rank can fetch, such as a `StoredArray`."""

    def __len__(self) -> int: ...

    def read(self) -> "Array": ...

    def stored(self) -> "tuple[StoredArray, Array] | None":
        """Return the whole array in a part and the ranges of it, as for `gather`, if that is where they are."""


def checkpoints(stage: Stage, usable: Callable[[Record], bool]) -> list[Record]:
    """List the checkpoints whose cursor is usable, the furthest last."""
    found = (record for record in stage.records("checkpoint") if usable(record["cursor"]))
    return sorted(found, key=lambda record: record["step"])


class Stream:
    """A set of growing files. Checkpoints carry hashes, so they need no fsync: a lost one is skipped on resume."""

    def __init__(self, stage: Stage, defers: bool = False, holder: Stage | None = None) -> None:
        """`holder` is the stage that has the parts, if that is another."""
        self.stage, self._defers, self._holder = stage, defers, holder or stage
        self._uses: set[tuple[str, str]] = set()
        self.closed: list[FileEntry] = []
        self._open: dict[str, WorkFile] = {}
        self._chain = ""  # stands for all of `closed`, so that a checkpoint stays small
        self._step = 0
        self._last = time.monotonic()

    def file(self, name: str) -> WorkFile:
        if name not in self._open:
            self._open[name] = self.stage.create(name)
        return self._open[name]

    def is_open(self, name: str) -> bool:
        return self._actual(name) in self._open

    def append(self, name: str, data: Any) -> None:
        """Append bytes, a contiguous array or a `StoredArray` to a file, which may be written later."""
        if hasattr(data, "stored"):
            self.append_as(name, data, data.dtype)
        elif places := self._places(name):
            _add_entry(places, {}, data)
        else:
            self.file(name).write(data)

    def append_as(self, name: str, values: "Array | Unread", dtype: "np.dtype[Any]") -> None:
        """Append values in a type. The caller only assigns their place: others fetch, convert and write them."""
        if (places := self._places(name)) is None:
            self.file(name).write_later(len(values) * dtype.itemsize, lambda: _converted(values, dtype))
        elif found := hasattr(values, "stored") and values.stored():
            array, ranges = found
            if (array.part, name) not in self._uses:
                self._uses.add((array.part, name))
                array.stage.record("use", part=array.part, target=self.stage.target.name, file=name)
            source = [array.part, array.offset, array.nbytes, array.dtype.str]
            _add_entry(
                places,
                {"from": source, "as": dtype.str, "size": len(values) * dtype.itemsize},
                ranges.astype("<i8"),
            )
        else:
            _add_entry(places, {}, _converted(values, dtype))

    def rewrite_start(self, name: str, data: bytes) -> None:
        """Overwrite the start of a file with a header that is known only now."""
        if places := self._places(name):
            _add_entry(places, {"at_start": True}, data)
        else:
            self.file(name).rewrite_start(data)

    def read(self, name: str) -> bytes:
        """Return all that was appended to a small file."""
        (file := self.file(self._actual(name))).flush()
        if file.name == name:
            return file.path.read_bytes()
        return b"".join(place.fetch(self._holder) for place in read_places(file.path))

    def _actual(self, name: str) -> str:
        """Return the name under which a file is open. An earlier attempt may have begun it either way."""
        return PLACES + name if PLACES + name in self._open else name

    def _places(self, name: str) -> WorkFile | None:
        if self._defers and not self.is_open(name):
            self.stage.record("places", name=PLACES + name)
            self.file(PLACES + name)
        return self._open.get(PLACES + name)

    def close(self, name: str, info: dict[str, Any] | None = None) -> FileEntry:
        """Finish a file. For a deferred one the entry is that of its places, which the engine replaces later."""
        name = self._actual(name)
        entry = self.stage.keep(self.file(name), info)
        del self._open[name]
        chain = digest([self._chain, name, entry.sha256])
        self.stage.record("closed", chain=chain, before=self._chain, name=name, sha256=entry.sha256)
        self._chain = chain
        self.closed.append(entry)
        return entry

    def drop(self, name: str) -> None:
        """Close a file without keeping it. It stays in the stage, for a resume from an earlier checkpoint."""
        self._open.pop(self._actual(name)).close()

    def due(self) -> bool:
        return time.monotonic() - self._last >= CHECKPOINT_SECONDS

    def checkpoint(self, cursor: Record) -> None:
        self._step += 1
        marks = {name: [file.size, file.sha256()] for name, file in self._open.items()}
        self.stage.record("checkpoint", step=self._step, cursor=cursor, open=marks, closed=self._chain)
        self._last = time.monotonic()

    def resume(self, usable: Callable[[Record], bool]) -> Record | None:
        """Restore the files of the furthest usable checkpoint, and return its cursor."""
        candidates = checkpoints(self.stage, usable)
        cursor, back = None, 1
        # Each try hashes the files, so after damage the distance back doubles each time.
        while cursor is None and back <= len(candidates):
            cursor = self._restore(candidates[-back])
            back += max(1, back - 3)
        return cursor

    def _restore(self, checkpoint: Record) -> Record | None:
        links = {record["chain"]: record for record in self.stage.records("closed")}
        closed, chain = [], checkpoint["closed"]
        while chain:
            entry = self.stage.finished(links[chain]["name"]) if chain in links else None
            if entry is None or entry.sha256 != links[chain]["sha256"]:
                return None
            closed.append(entry)
            chain = links[chain]["before"]
        prefixes = {}
        for name, (size, sha256) in checkpoint["open"].items():
            if (prefix := self.stage.find_prefix(name, size, sha256)) is None:
                return None
            places = read_places(prefix.path, size) if name.startswith(PLACES) else ()
            if not all(self._holder.finished(place.part) for place in places if place.part):
                return None  # they were deleted once the file had been written
            prefixes[name] = prefix
        self._open = {name: self.stage.take_over(name, prefix) for name, prefix in prefixes.items()}
        self.closed, self._chain, self._step = closed[::-1], checkpoint["closed"], checkpoint["step"]
        cursor: Record = checkpoint["cursor"]
        return cursor


class Place(NamedTuple):
    """An entry of a list of places: bytes, or ranges of an array in a part."""

    entry: Record
    data: bytes

    @property
    def part(self) -> str | None:
        return str(self.entry["from"][0]) if "from" in self.entry else None

    @property
    def size(self) -> int:
        """The bytes that it adds to the file."""
        return 0 if self.entry.get("at_start") else int(self.entry.get("size", len(self.data)))

    def source(self, holder: Stage) -> "tuple[StoredArray, Array]":
        import numpy as np

        from prep.engine.parts import StoredArray

        part, offset, size, name = self.entry["from"]
        array = StoredArray(
            holder, part, offset, size, dtype := np.dtype(name), range(size // dtype.itemsize)
        )
        return array, np.frombuffer(self.data, "<i8").reshape(-1, 2)

    def fetch(self, holder: Stage) -> Any:
        from prep.engine.parts import gather

        return gather(*self.source(holder)).astype(self.entry["as"], copy=False) if self.part else self.data


def read_places(path: Path, size: int | None = None) -> Iterator[Place]:
    """Yield the entries of a list of places, or those in its first `size` bytes."""
    with open(path, "rb") as file:
        while (size is None or file.tell() < size) and (line := file.readline()):
            yield Place(entry := json.loads(line), file.read(entry["bytes"]))


def write_places(file: WorkFile, places: Iterable[Place], holder: Stage) -> None:
    """Append to a file what its places say. `holder` has the parts."""
    for place in places:
        if place.entry.get("at_start"):
            file.rewrite_start(place.data)
        else:
            file.write_later(place.size, functools.partial(place.fetch, holder))


def _add_entry(places: WorkFile, entry: Record, data: Any) -> None:
    places.write(json.dumps(entry | {"bytes": memoryview(data).nbytes}).encode() + b"\n")
    places.write(data)


def _converted(values: "Array | Unread", dtype: "np.dtype[Any]") -> "Array":
    array = values.read() if hasattr(values, "read") else values
    return array.astype(dtype, copy=False)
