"""Streams one safetensors file into a stage, resuming where an earlier attempt stopped."""

import array
import functools
import hashlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic

from prep.checkpoints.header import Metadata, S, encode_header, file_order, keeps_alignment, tail_rank
from prep.engine.manifest import FileEntry, digest
from prep.engine.stage import Stage
from prep.engine.stream import Stream

BLOCK = 1 << 20
"""Larger blocks come fresh from the kernel each time, and their page faults cost as much as the copy."""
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
        # Released checkpoints are marked by a digest of the text, which takes three copies of a large header.
        text = header.decode(errors="replace") if len(header) < BLOCK else hashlib.sha256(header).hexdigest()
        self._mark = digest([file.name, text])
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

    def checkpoint_if_due(self) -> None:
        if self._stream.due():
            self._flush()
            self._stream.checkpoint({"file": self._mark, "position": self.position})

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
        if pending and (not small or len(pending) >= BLOCK):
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
                for at in range(starts[number], starts[number + 1], BLOCK):
                    self._append(self._file.name, spool.read(min(BLOCK, starts[number + 1] - at)))
        self._flush()
