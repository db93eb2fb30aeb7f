"""The files of a dataset, local or remote or written by a task. Readers get all their bytes through `SourceFile`."""

import os
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import BinaryIO

from prep.core.errors import InputError, InputUnavailable, PrepError
from prep.core.untrusted import printable
from prep.engine.manifest import FileEntry, Manifest
from prep.stores.files import Fetch, Input, RemoteFile, read_range, without_query
from prep.text.batch import ReadOptions
from prep.text.formats import TextFormat, format_of

DATASET_FLAG = "dataset"
"""True in the `info` of each file that belongs to the artifact's dataset."""
TEXT_COLUMN_KEY = b"prep.text_column"
"""The parquet schema metadata that names the text column."""
CHAT_COLUMN_KEY = b"prep.chat_column"
"""In its place, where the rows were read as chats."""
AS_TEXT_KEY = b"prep.as_text"
"""The schema metadata that lists, as JSON, the columns whose values share no type and became text."""
_DATASET_KEY = re.compile(
    r"(?<![\w/.-])dataset\.(?=(path|exclude|name|split|revision|where|column|ignore|document|markup)\b)"
)


@dataclass(frozen=True)
class Streamed:
    """Files of a hub dataset that are read through `datasets`."""

    repository: str
    name: str | None
    commit: str
    split: str
    urls: tuple[str, ...]


@dataclass(frozen=True)
class NamedSource:
    name: str
    options: ReadOptions


def with_keys_of(group: str, message: str) -> str:
    """Rewrite the keys of `dataset` in a message as those of another group, such as `sources.web`."""
    return _DATASET_KEY.sub(f"{group}.", message)


@contextmanager
def errors_naming(group: str) -> Iterator[None]:
    try:
        yield
    except PrepError as error:
        error.args = (with_keys_of(group, str(error)),)
        raise


@dataclass(frozen=True, slots=True)
class SourceFile:
    input: Input
    remote: RemoteFile | None = field(default=None, compare=False)
    streamed: Streamed | None = None
    fetched: tuple[Fetch, ...] = field(default=(), compare=False)
    """Ranges of a remote file that have been prefetched, or are being fetched."""
    source: NamedSource | None = None

    @property
    def source_name(self) -> str:
        """Return the name of its source, which is empty for `dataset`."""
        return self.source.name if self.source else ""

    @property
    def name(self) -> str:
        return os.path.basename(without_query(self.path))

    @property
    def format(self) -> TextFormat | None:
        """Return the format that the file's name suggests. Its content may show another."""
        return format_of(self.name)

    @property
    def is_plain_text(self) -> bool:
        """Tell whether the file is known to have no columns."""
        return not self.streamed and self.format is not None and not self.format.has_columns

    @property
    def is_table(self) -> bool:
        """Tell whether the file is known to have columns."""
        return bool(self.streamed or (self.format and self.format.has_columns))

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


def find_repeats(files: Sequence[SourceFile]) -> list[int]:
    """Return the indices of the files that are an earlier one again: by name, by URL, or through a link."""
    # Only files of equal size can be the same, so most need no system call.
    sizes = Counter(file.size for file in files)
    first: dict[Hashable, int] = {}
    return [
        index
        for index, file in enumerate(files)
        if sizes[file.size] > 1 and first.setdefault(_identity(file), index) != index
    ]


def _identity(file: SourceFile) -> Hashable:
    if os.path.isabs(path := file.path.removeprefix("file://")):
        with suppress(OSError):
            if (status := os.stat(path)).st_ino:  # some mounts have no inode numbers
                return status.st_dev, status.st_ino
        return os.path.realpath(path)
    return path, file.streamed and file.streamed.urls


def dataset_entries(manifest: Manifest) -> list[FileEntry]:
    return [entry for entry in manifest.files if entry.info and entry.info.get(DATASET_FLAG) is True]


def dataset_files(manifest: Manifest) -> Iterator[SourceFile]:
    """Yield an artifact's text files in the manifest's order, identified by their hashes."""
    for entry in dataset_entries(manifest):
        path = manifest.folder / entry.path
        if entry.checked(manifest.folder) is None:
            error = InputError if path.exists() else InputUnavailable
            raise error(
                printable(f"{path} is damaged or missing. Run task={manifest.task} again to rebuild it.")
            )
        yield SourceFile(replace(Input.of_file(path), version=entry.sha256))
