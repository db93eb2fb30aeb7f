"""Checkpoints growing files together with a cursor, so that an interrupted step resumes inside a file."""

import time
from collections.abc import Callable
from typing import Any

from prep.engine.journal import Record
from prep.engine.manifest import FileEntry, digest
from prep.engine.stage import Stage
from prep.engine.workfile import WorkFile

CHECKPOINT_SECONDS = 1.0


def checkpoints(stage: Stage, usable: Callable[[Record], bool]) -> list[Record]:
    """List the checkpoints whose cursor is usable, the furthest last."""
    found = (record for record in stage.records("checkpoint") if usable(record["cursor"]))
    return sorted(found, key=lambda record: record["step"])


class Stream:
    """A set of growing files. Checkpoints carry hashes, so they need no fsync: a lost one is skipped on resume."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.closed: list[FileEntry] = []
        self._open: dict[str, WorkFile] = {}
        self._chain = ""  # stands for all of `closed`, so that a checkpoint stays small
        self._step = 0
        self._last = time.monotonic()

    def file(self, name: str) -> WorkFile:
        if name not in self._open:
            self._open[name] = self.stage.create(name)
        return self._open[name]

    def close(self, name: str, info: dict[str, Any] | None = None) -> FileEntry:
        entry = self.stage.keep(self.file(name), info)
        del self._open[name]
        chain = digest([self._chain, name, entry.sha256])
        self.stage.record("closed", chain=chain, before=self._chain, name=name, sha256=entry.sha256)
        self._chain = chain
        self.closed.append(entry)
        return entry

    def drop(self, name: str) -> None:
        """Close a file without keeping it. It stays in the stage, for a resume from an earlier checkpoint."""
        self._open.pop(name).close()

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
            prefixes[name] = prefix
        self._open = {name: self.stage.take_over(name, prefix) for name, prefix in prefixes.items()}
        self.closed, self._chain, self._step = closed[::-1], checkpoint["closed"], checkpoint["step"]
        cursor: Record = checkpoint["cursor"]
        return cursor
