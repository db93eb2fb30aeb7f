"""Append-only records of finished work, one file per process. A damaged line only means work to redo."""

import json
import os
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Record = dict[str, Any]


class Journal:
    def __init__(self, folder: Path, process: str) -> None:
        self.paths = [folder / f"journal@{process}"]
        """The last is the one that grows."""
        self._lock = threading.Lock()

    def append(self, record: Record) -> None:
        body = json.dumps(record, separators=(",", ":")).encode()
        with self._lock, open(self.paths[-1], "ab") as file:
            file.write(b"%08x %s\n" % (zlib.crc32(body), body))

    def start_another_file(self) -> None:
        with self._lock:
            self.paths.append(Path(f"{self.paths[0]}-{len(self.paths):06}"))


def read_journals(folder: Path, offsets: dict[str, int] | None = None) -> Iterator[Record]:
    """Yield the records of every process, the oldest journal first.

    With `offsets`, which is updated, only the records that were added since the last call are read.
    """
    offsets = {} if offsets is None else offsets
    for path in sorted(folder.glob("journal@*"), key=os.path.basename):
        with open(path, "rb") as file:
            read = file.seek(offsets.get(path.name, 0))
            for line in file:
                read += len(line)
                checksum, _, body = line.rstrip(b"\n").partition(b" ")
                if body and checksum == b"%08x" % zlib.crc32(body):
                    offsets[path.name] = read  # a line that is still being written is read again
                    yield json.loads(body)
