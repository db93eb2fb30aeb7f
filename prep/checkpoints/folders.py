"""Where a checkpoint's files lie: in a folder, or in a hub repository that is fetched only when needed."""

import functools
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from prep.core.errors import InputError, InputUnavailable
from prep.core.hub import cache_of, cached_file
from prep.core.inputs import Input

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Blob:
    shown: str
    size: int
    input: Input
    local: Callable[[], str]
    """Its path on this machine, after a download if need be."""
    remote: Callable[[int, int], bytes] | None = None

    @classmethod
    def of(cls, path: Path) -> "Blob":
        found = Input.of_file(path)
        return cls(found.path, found.bytes or 0, found, lambda: found.path)

    def peek(self, start: int, length: int) -> bytes:
        """For headers: downloads no more than it returns, and is short at the end of the file."""
        length = max(0, min(length, self.size - start))
        return self.remote(start, length) if self.remote and length else self._read(start, length)

    def read(self, start: int, length: int) -> bytes:
        if len(data := self._read(start, length)) != length:
            raise InputError(f"{self.shown} shrank while it was being read. Run again when it has settled.")
        return data

    def _read(self, start: int, length: int) -> bytes:
        if not length:
            return b""
        file = os.open(self.local(), os.O_RDONLY)  # each further system call would cost a wait for the GIL
        try:
            data = os.pread(file, length, start)
            while len(data) < length and (more := os.pread(file, length - len(data), start + len(data))):
                data += more
        finally:
            os.close(file)
        return data


class Folder(Protocol):
    shown: str
    names: list[str]
    """The files directly in it."""

    def blob(self, name: str) -> Blob | None: ...


class LocalFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.shown = path, str(path)
        self.names = sorted(entry.name for entry in os.scandir(path) if not entry.is_dir())

    def blob(self, name: str) -> Blob | None:
        return Blob.of(self.path / name) if (self.path / name).is_file() else None


def _cached_commits(cache: Path) -> list[str]:
    """That of `main`, then the newest: a download by commit, as ours are, leaves no `refs/main`."""
    main = cache / "refs" / "main"
    newest = sorted(cache.glob("snapshots/*"), key=os.path.getmtime, reverse=True)
    return [*(main.read_text().split() if main.is_file() else []), *(path.name for path in newest)]


class HubFolder:
    """A repository at one commit. Without the network, the cache's copy stands in."""

    def __init__(self, repo: str, pins: Mapping[str, str]) -> None:
        from prep.core.remote.hub import Repository
        from prep.core.remote.retry import RemoteError

        self.shown, self._repository = repo, Repository("model", repo)
        cache = cache_of(repo)
        commit = pins.get(self._repository.url)
        try:
            commit = commit or self._repository.commit(None)
            self._remote = self._repository.files(commit, "")
        except RemoteError as error:
            held = [commit] if commit else _cached_commits(cache)
            commit = next((c for c in held if any((cache / "snapshots" / c).glob("*.safetensors"))), None)
            self._remote = {}
            if not commit:
                raise InputUnavailable(
                    f"There is no file or folder {repo}, and as a hub id: {error}"
                ) from None
            log.warning("The hub is out of reach, so %s is read as the cache holds it.", repo)
        self._commit, self._snapshot = commit, cache / "snapshots" / commit
        self.names = sorted(name for name in self._remote or os.listdir(self._snapshot) if "/" not in name)

    def blob(self, name: str) -> Blob | None:
        whole = Input(self._repository.url, "hub", version=self._commit)
        shown, path = f"{self.shown}/{name}", self._snapshot / name
        if path.is_file():
            return Blob(shown, path.stat().st_size, whole, lambda: str(path))
        if name not in self._remote:
            return None
        download = functools.cache(lambda: str(cached_file(self.shown, name, self._commit)))
        return Blob(shown, self._remote[name].size, whole, download, self._remote[name].read)
