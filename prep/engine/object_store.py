"""What the engine needs from a store such as S3. `prep.stores` implements it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol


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
