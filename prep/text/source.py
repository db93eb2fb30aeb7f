"""One file of a dataset, local or remote. Readers get all their bytes through `SourceFile`."""

import os
from dataclasses import dataclass, field
from typing import BinaryIO

from prep.stores.files import Fetch, Input, RemoteFile, read_range, without_query
from prep.text.formats import READERS, Reader, format_of


@dataclass(frozen=True)
class Streamed:
    """Files of a hub dataset that are read through `datasets`."""

    repository: str
    name: str | None
    commit: str
    split: str
    urls: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class SourceFile:
    input: Input
    remote: RemoteFile | None = field(default=None, compare=False)
    streamed: Streamed | None = None
    fetched: tuple[Fetch, ...] = field(default=(), compare=False)
    """Ranges of a remote file that have been prefetched, or are being fetched."""

    @property
    def name(self) -> str:
        return os.path.basename(without_query(self.path))

    @property
    def format(self) -> str | None:
        """Return the format that the file's name suggests. Its content may show another."""
        return format_of(self.name)

    @property
    def reader(self) -> Reader | None:
        return READERS[self.format] if self.format else None

    @property
    def is_plain_text(self) -> bool:
        """Tell whether the file is known to have no columns."""
        return not self.streamed and self.reader is not None and not self.reader.has_columns

    @property
    def is_table(self) -> bool:
        """Tell whether the file is known to have columns."""
        return bool(self.streamed or (self.reader and self.reader.has_columns))

    @property
    def is_remote(self) -> bool:
        return bool(self.remote or self.streamed)

    @property
    def seekable(self) -> bool:
        return self.remote is None or self.remote.ranges

    @property
    def path(self) -> str:
        return self.input.path

    @property
    def size(self) -> int:
        return self.input.bytes or 0

    def open(self, ahead: bool = True) -> BinaryIO:
        """Open a new seekable handle. With `ahead`, a remote one may fetch more than is read."""
        return self.remote.open(self.fetched, ahead) if self.remote else open(self.path, "rb")

    def read(self, start: int, length: int) -> bytes:
        """Read a byte range. The result is short only at the end of the file."""
        length = max(0, min(length, self.size - start))
        if not self.remote:
            return read_range(self.path, start, length)
        with self.open(ahead=False) as handle:
            handle.seek(start)
            return handle.read(length)
