"""The files that a job spills to. Those in the stage outlive the process, and temporary ones do not."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from prep.core.arrays import Array
from prep.core.errors import Damaged
from prep.engine.stage import Stage

PREFIX = "spill/"


@dataclass(frozen=True, slots=True)
class StagedFile:
    """A sequence of blocks. It is not synced, so its readers must check what they read."""

    stage: Stage
    name: str

    @classmethod
    def named(cls, stage: Stage, *parts: object) -> "StagedFile":
        """Name a file by everything that its content depends on, other than the job's identity."""
        return cls(stage, PREFIX + "-".join(map(str, parts)))

    def finished(self) -> bool:
        return self.stage.finished(self.name) is not None

    def write(self, blocks: Iterable[Sequence[Array]]) -> None:
        file, offsets = self.stage.create_scratch(self.name), []
        for block in blocks:
            offsets.append(file.size)
            for array in block:
                file.write(array)
        self.stage.keep(file, {"blocks": offsets})

    def offsets(self) -> list[int]:
        """Return where each block starts."""
        entry = self.stage.finished(self.name)
        assert entry and entry.info
        return list(entry.info["blocks"])

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        descriptor = os.open(self.stage.path_of(self.name), os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


class TemporaryFile:
    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self.size = 0

    def append(self, block: Sequence[Array]) -> int:
        """Write arrays at the end, and return where they start."""
        start = self.size
        for array in block:
            self.write(array, self.size)
        return start

    def write(self, array: Array, offset: int) -> None:
        view = array.reshape(-1).data.cast("B")
        self.size = max(self.size, offset + len(view))
        while view:
            done = os.pwrite(self._file.fileno(), view, offset)
            view, offset = view[done:], offset + done

    def read(self, array: Array, offset: int) -> Array:
        return read_into(self._file.fileno(), array, offset)

    def opened(self) -> contextlib.AbstractContextManager[int]:
        return contextlib.nullcontext(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def read_into(descriptor: int, array: Array, offset: int) -> Array:
    """Fill a contiguous array from a file, and return it."""
    view = array.reshape(-1).data.cast("B")
    while view:
        if not (done := os.preadv(descriptor, [view], offset)):
            raise Damaged
        view, offset = view[done:], offset + done
    return array


@contextlib.contextmanager
def discarding_if_damaged(stage: Stage) -> Iterator[None]:
    """Delete every staged file once one proves damaged, since a power cut seldom hits only one."""
    try:
        yield
    except Damaged:
        for name in stage.recorded():
            if name.startswith(PREFIX):
                stage.discard(name)
        raise stage.damage_error(PREFIX) from None
