"""A URL that is read like a `Path`, so that one function reads a file and its neighbours wherever they are."""

from __future__ import annotations

import errno
import io
import os
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple, cast

from prep.core.secrets import redact
from prep.stores.files import File, is_http, without_query
from prep.stores.store import open_store, split


class UrlStatus(NamedTuple):
    st_size: int


@dataclass(frozen=True, slots=True, order=True)
class UrlPath:
    """The reading part of `Path`, for a URL. Its `str` has no secrets; `location_of` gives the URL to open."""

    url: str
    listing: tuple[str, Mapping[str, File]] | None = field(default=None, compare=False, repr=False)
    """A folder's URL and the files below it, which are then known without a request for each."""

    def __str__(self) -> str:
        return redact(self.url)

    def __truediv__(self, name: str) -> UrlPath:
        return replace(self, url=posixpath.join(self.url, name))

    @property
    def parent(self) -> UrlPath:
        return replace(self, url=split(self.url)[0])

    @property
    def name(self) -> str:
        return split(without_query(self.url))[1]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def with_name(self, name: str) -> UrlPath:
        return self if name == self.name else self.parent / name

    def with_suffix(self, suffix: str) -> UrlPath:
        return self.with_name(self.name.removesuffix(self.suffix) + suffix)

    def is_file(self) -> bool:
        return find_file(self) is not None

    def is_dir(self) -> bool:
        return not self.is_file() and any(self.iterdir())

    def exists(self) -> bool:
        return self.is_file() or any(self.iterdir())

    def iterdir(self) -> Iterator[UrlPath]:
        return (self / name for names in open_store(self.url).listdir() for name in names)

    def stat(self) -> UrlStatus:
        return UrlStatus(file_at(self).size)

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        return io.BufferedReader(cast(io.RawIOBase, file_at(self).open()))

    def read_bytes(self) -> bytes:
        return (file := file_at(self)).read(0, file.size)


AnyPath = Path | UrlPath


def path_at(location: str) -> AnyPath:
    """Return the path for a local path or a URL."""
    return open_store(location).path or UrlPath(location.rstrip("/"))


def location_of(path: AnyPath) -> str:
    return path.url if isinstance(path, UrlPath) else str(path)


def listed(folder: AnyPath) -> AnyPath:
    """Return a folder whose files, at any depth, have been looked up in one listing if they are remote."""
    if isinstance(folder, Path) or is_http(folder.url):
        return folder
    return UrlPath(folder.url, (f"{folder.url}/", open_store(folder.url).files()))


def find_file(path: AnyPath) -> File | None:
    """Return the regular file at a path, or None."""
    if isinstance(path, Path):
        return open_store(path).stat()
    if path.listing and path.url.startswith(path.listing[0]):
        return path.listing[1].get(path.url.removeprefix(path.listing[0]))
    return open_store(path.url).stat()


def file_at(path: AnyPath) -> File:
    if (file := find_file(path)) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    return file


def head_of(path: AnyPath, length: int = 64) -> bytes:
    """Return the first bytes of a regular file, and no bytes for anything else."""
    return file.read(0, length) if (file := find_file(path)) else b""
