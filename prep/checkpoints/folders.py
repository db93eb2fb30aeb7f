"""One interface to a checkpoint's files, whether they are in a local folder or in a hub repository."""

import copy
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from prep.core.errors import InputError, InputUnavailable
from prep.core.names import printable
from prep.core.nesting import check_nesting
from prep.core.signatures import identify_file
from prep.stores.files import Input, read_exactly
from prep.stores.hub import HubModel

_JSON_LIMIT = 100_000_000


@dataclass(frozen=True, eq=False)
class Blob:
    """One file, local or on the hub. `shown` is its name in messages, and `remote` reads a range of a hub file."""

    shown: str
    size: int
    input: Input
    local: Callable[[], str]
    """Returns its local path, downloading it first if needed."""
    remote: Callable[[int, int], bytes] | None = None

    @classmethod
    def of(cls, path: Path) -> "Blob":
        found = Input.of_file(path)
        return cls(found.path, found.bytes or 0, found, lambda: found.path)

    def peek(self, start: int, length: int) -> bytes:
        """Read a range, cut at the end of the file, without downloading the whole file. For headers."""
        length = max(0, min(length, self.size - start))
        if not length:
            return b""
        return self.remote(start, length) if self.remote else read_exactly(self.local(), start, length)

    def read(self, start: int, length: int) -> bytes:
        """Read a range from the local copy, downloading the file first if needed."""
        return read_exactly(self.local(), start, length) if length else b""


@dataclass(frozen=True, eq=False)
class _Rewritten(Blob):
    content: bytes = b""

    def peek(self, start: int, length: int) -> bytes:
        return self.content[start : start + length]

    def read(self, start: int, length: int) -> bytes:
        return self.peek(start, length)


def rewritten(old: Blob, body: Mapping[str, Any]) -> Blob:
    """Return a JSON file with new content, which still counts the old one as its input."""
    content = json.dumps(body, indent=2).encode() + b"\n"
    return _Rewritten(old.shown, len(content), old.input, old.local, content=content)


class Folder(Protocol):
    """A local or hub folder. `shown` is its name in messages."""

    shown: str
    names: list[str]
    """The files directly in it."""
    subfolders: list[str]

    def blob(self, name: str) -> Blob | None: ...
    def subfolder(self, name: str) -> "Folder": ...


class LocalFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.shown = path, str(path)
        entries = sorted((entry.name, entry.is_dir()) for entry in os.scandir(path))
        self.names = [name for name, is_folder in entries if not is_folder]
        self.subfolders = [name for name, is_folder in entries if is_folder]

    def subfolder(self, name: str) -> "LocalFolder":
        return LocalFolder(self.path / name)

    def blob(self, name: str) -> Blob | None:
        return Blob.of(self.path / name) if (self.path / name).is_file() else None


class HubFolder:
    """A folder of a hub model. Headers are read by range requests, and whole files through the cache."""

    def __init__(self, repo: str, pins: Mapping[str, str], needed: Sequence[str]) -> None:
        self._model = HubModel.latest(repo, pins, *needed)
        self._paths = self._model.paths()
        self._enter("")

    def _enter(self, prefix: str) -> None:
        self._prefix, self.shown = prefix, f"{self._model.name}/{prefix}".rstrip("/")
        below = [path.removeprefix(prefix) for path in self._paths if path.startswith(prefix)]
        self.names = sorted(path for path in below if "/" not in path)
        self.subfolders = sorted({path.partition("/")[0] for path in below if "/" in path})

    def subfolder(self, name: str) -> "HubFolder":
        folder = copy.copy(self)
        folder._enter(f"{self._prefix}{name}/")
        return folder

    def blob(self, name: str) -> Blob | None:
        model, shown, name = self._model, f"{self.shown}/{name}", self._prefix + name
        if (path := model.folder / name).is_file():
            return Blob(shown, path.stat().st_size, model.input, lambda: str(path))
        if (remote := model.listing.get(name)) is None:
            return None
        download = functools.cache(lambda: str(model.file(name)))
        return Blob(shown, remote.size, model.input, download, remote.read)


def required_blob(folder: Folder, name: str) -> Blob:
    """Return a file that the folder lists. Raise InputUnavailable if it cannot be opened."""
    if (blob := folder.blob(name)) is None:
        raise InputUnavailable(f"{folder.shown}/{printable(name)} is a broken link, or was deleted.")
    return blob


def read_json(blob: Blob, kind: type = dict) -> Any:
    """Parse a file as JSON. Raise InputError unless its top level is of type `kind`."""
    if blob.size > _JSON_LIMIT:
        raise InputError(
            f"{blob.shown} takes {blob.size:,} bytes; the limit for an index or a config is 100 MB."
        )
    content = blob.peek(0, blob.size)
    try:
        if isinstance(body := json.loads(content), kind):
            check_nesting(body)
            return body
        cause = f"no JSON {'object' if kind is dict else 'list'}"
    except (ValueError, RecursionError) as error:
        named = None if content.lstrip().startswith(b"{") else identify_file(content[:64])
        cause = named or f"cut off or not valid JSON ({error})"
    raise InputError(f"{blob.shown} is {cause}.")
