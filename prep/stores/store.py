"""Writes that survive a crash, and the hash of a file."""

import hashlib
import os
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol


def sync_folder(folder: Path) -> None:
    """Make the renames in a folder durable, where the platform can."""
    if os.name == "nt":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_synced(path: Path, data: Iterable[bytes]) -> None:
    with open(path, "wb") as file:
        file.writelines(data)
        file.flush()
        os.fsync(file.fileno())


def write_atomic(path: Path, data: Iterable[bytes]) -> None:
    """Write a file so that a reader sees either the old content or the new, whole."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        write_synced(partial, data)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def sha256_of(path: Path) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class StoredObject(NamedTuple):
    size: int
    version: str | None
    """The ETag, or whatever else changes with the content."""


class ObjectStore(Protocol):
    """The objects below one URL, by their relative names. Threads may share it."""

    @property
    def url(self) -> str:
        """The URL, without secrets."""

    @property
    def local_folder(self) -> Path | None:
        """The folder that the URL names, if it is on this machine."""

    @property
    def can_join(self) -> bool: ...

    @property
    def has_failed(self) -> bool:
        """Whether the last request failed, after all its retries."""

    def join(self, parts: Sequence[str], name: str) -> None:
        """Make one object of several, on the server."""

    def list(self, folder: str = "") -> dict[str, StoredObject]: ...

    def stat(self, name: str) -> StoredObject: ...

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes: ...

    def read_if_present(self, name: str) -> bytes | None: ...

    def write(self, name: str, content: bytes) -> None: ...

    def create(self, name: str, content: bytes) -> bool:
        """Write an object unless it exists, in one step. Return whether it has this content."""

    def upload(self, name: str, source: Path) -> None: ...

    def move(self, source: str, name: str) -> None:
        """Rename an object, so that `name`, which must be free, appears complete or not at all."""

    def delete(self, name: str) -> None:
        """Delete an object, if it exists."""

    def remove_empty_folders(self, *names: str) -> None: ...
