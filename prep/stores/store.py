"""The files below one path or URL, behind one interface: a folder, an object store, the hub or a web server.

    store = open_store("s3://bucket/run")          # or a path; nothing is read yet
    names, subfolders = store.listdir()            # store.files() lists every depth, with sizes
    file = store.file("train.bin")                 # store.stat(name) gives None for a missing file
    file.size, file.input                          # file.input is what a Target lists
    file.read(0, 1024), file.blocks(0, file.size)  # a range, and a stream
    with file.open() as handle: ...                # seekable, for pyarrow, numpy or zipfile

The name "" is the location itself, so `open_store(typed).stat()` tells a file from a folder.
`store.path` is set only for a local folder. `Manifest.read`, `manifests_in`, `entry.checked` and the
functions of `engine/lineage.py` take a URL too, and an artifact's file is `manifest.store.file(entry.path)`.
"""

import contextlib
import copy
import errno
import functools
import hashlib
import os
import posixpath
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

from prep.core.errors import InputUnavailable, OutputError
from prep.core.secrets import redact
from prep.core.threads import ordered_map
from prep.core.untrusted import printable
from prep.stores import object_stores
from prep.stores.files import File, Input, LocalFile, RemoteFile, is_http, without_query
from prep.stores.retry import NoSuchFile, RemoteError, retried

T = TypeVar("T")
Place: TypeAlias = "str | Path | Store"


_listings: list[dict[Any, Any]] = []


@contextlib.contextmanager
def keeping_listings(known: dict[Any, Any]) -> Iterator[None]:
    """Answer the listings of object stores from `known`, and add the others to it.

    A cluster's workers thus plan from the files that the driver saw, and send no request for it.
    """
    _listings.append(known)
    try:
        yield
    finally:
        _listings.pop()


def listed_once(question: Any, ask: Callable[[], T]) -> T:
    known = _listings[-1] if _listings else {}
    if question not in known:
        known[question] = ask()
    return cast(T, copy.copy(known[question]))


class StoreError(OutputError):
    """The store behind `out` has failed."""

    temporary = True


def open_store(place: Place, is_output: bool = False) -> "Store":
    """Return the store at a path or URL. `is_output` makes its failures those of `out`, not of an input."""
    if isinstance(place, Store):
        return place
    if isinstance(place, Path) or "://" not in place:
        return FolderStore(Path(place))
    if place.startswith(("file://", "local://")):
        return FolderStore(Path(place.partition("://")[2]).expanduser().absolute(), place.rstrip("/"))
    if is_http(place) or place.startswith("hf://"):
        return WebStore(place)
    return ObjectStore(place.rstrip("/"), is_output)


def split(location: str | Path) -> tuple[str, str]:
    """Split a path or URL into its folder and its name. The name of a root or a bucket is empty."""
    if isinstance(location, Path) or "://" not in location:
        return os.path.split(location)
    folder = without_query(location).rstrip("/").rpartition("/")[0]
    return (folder, location[len(folder) + 1 :].rstrip("/")) if "://" in folder else (location, "")


class Store:
    """Files by their relative names, which have forward slashes. Threads may share a store."""

    location: str
    """The path or URL, which may hold a login."""
    path: Path | None = None
    """The folder, if it is on this machine."""
    can_join = False
    has_failed = False
    """Whether the last request failed, after all its retries."""

    def __str__(self) -> str:
        return redact(self.location)

    def locate(self, name: str) -> str:
        """Return the path or URL of a name."""
        return posixpath.join(self.location, name) if name else self.location

    def at(self, folder: str) -> "Store":
        return open_store(self.locate(folder))

    def files(self, folder: str = "") -> Mapping[str, File]:
        """List the files at any depth below a folder, by their names in this store."""
        raise NotImplementedError

    def listdir(self) -> tuple[list[str], list[str]]:
        """List the files and the folders directly in the store, sorted. A missing folder has none."""
        return top_level(self.files())

    def stat(self, name: str = "") -> File | None:
        """Return a file as it is now, or None if the name is missing or is a folder's."""
        raise NotImplementedError

    def file(self, name: str = "") -> File:
        """Return a file as it is now, or raise FileNotFoundError."""
        if (found := self.stat(name)) is None:
            raise self._missing(name)
        return found

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        """Read a file or a range of it, whatever its version. Raise FileNotFoundError if it is missing."""
        file = self.file(name)
        return file.read(start, (file.size if end is None else end) - start)

    def read_if_present(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return self.read(name)
        return None

    def write(self, name: str, content: bytes) -> None:
        """Write a file so that a reader sees either the old content or the new, whole."""
        raise NotImplementedError

    def create(self, name: str, content: bytes) -> bool:
        """Write a file unless it exists, in one step. Return whether it has this content."""
        raise NotImplementedError

    def upload(self, name: str, source: Path) -> None:
        raise NotImplementedError

    def join(self, parts: Sequence[str], name: str) -> None:
        """Make one file of several, in a folder or on a server that `can_join`."""
        raise NotImplementedError

    def move(self, source: str, name: str) -> None:
        """Rename a file, so that `name` appears complete or not at all. Only in a folder may it be taken."""
        raise NotImplementedError

    def delete(self, name: str) -> None:
        """Delete a file, if it exists."""
        raise NotImplementedError

    def delete_all(self, names: Sequence[str]) -> None:
        """Delete up to a thousand files."""
        for name in names:
            self.delete(name)

    def abort_uploads(self, chosen: Callable[[str], bool]) -> None:
        """End the unfinished uploads of these names, which a server would keep and bill."""

    def sync(self, *folders: str) -> None:
        """Make the moves and deletions in these folders durable."""

    def remove_empty_folders(self, *folders: str) -> None:
        """Tidy up, where folders exist apart from their files."""

    def _missing(self, name: str) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), redact(self.locate(name)))


class FolderStore(Store):
    path: Path

    def __init__(self, path: Path, url: str | None = None) -> None:
        self.path, self.location = path, url or str(path)
        self._root = os.path.abspath(path)

    def files(self, folder: str = "") -> dict[str, File]:
        paths = (Path(place, name) for place, _, names in os.walk(self.path / folder) for name in names)
        names = (path.relative_to(self.path).as_posix() for path in paths)
        return {name: file for name in names if (file := self.stat(name))}

    def listdir(self) -> tuple[list[str], list[str]]:
        listed: tuple[list[str], list[str]] = [], []
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.path) as entries:
            for entry in entries:
                listed[os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()].append(entry.name)
        return sorted(listed[0]), sorted(listed[1])

    def stat(self, name: str = "") -> File | None:
        path = os.path.join(self._root, name) if name else self._root
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if not stat.S_ISREG(status.st_mode):
            return None
        return LocalFile(Input(path, "data", status.st_size, status.st_mtime_ns))

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with open(self.path / name, "rb") as file:
            file.seek(start)
            return file.read(None if end is None else end - start)

    def write(self, name: str, content: bytes) -> None:
        write_atomic(self._placed(name), [content])

    def create(self, name: str, content: bytes) -> bool:
        with contextlib.suppress(FileExistsError), open(self._placed(name), "xb") as file:
            file.write(content)
        return self.read_if_present(name) == content

    def upload(self, name: str, source: Path) -> None:
        file = open_store(source).file()
        write_synced(self._placed(name), file.blocks(0, file.size))

    def join(self, parts: Sequence[str], name: str) -> None:
        files = map(self.file, parts)
        write_synced(self._placed(name), (block for file in files for block in file.blocks(0, file.size)))

    def move(self, source: str, name: str) -> None:
        os.replace(self.path / source, self._placed(name))

    def delete(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def sync(self, *folders: str) -> None:
        for folder in folders:
            if (self.path / folder).is_dir():
                _sync_folder(self.path / folder)

    def remove_empty_folders(self, *folders: str) -> None:
        for folder in folders:
            with contextlib.suppress(OSError):
                (self.path / folder).rmdir()

    def _placed(self, name: str) -> Path:
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return path


class ObjectStore(Store):
    """S3, or any other file system of fsspec."""

    def __init__(self, url: str, is_output: bool = False) -> None:
        self.location, self.can_join, self._is_output = url, object_stores.is_s3(url), is_output

    def files(self, folder: str = "") -> dict[str, RemoteFile]:
        def find(filesystem: Any, root: str) -> dict[str, Any]:
            found = filesystem.find(posixpath.join(root, folder), detail=True)
            if self._is_output and found.get(root.rstrip("/"), {}).get("type") == "file":
                raise RemoteError(self.location, "it is a file, and out must name a folder")
            return self._relative(found.values())

        found = self._listing("files", folder, lambda: self._call(find, "", not folder))
        return {name: self._file(name, info) for name, info in found.items()}

    def listdir(self) -> tuple[list[str], list[str]]:
        def list_folder(filesystem: Any, root: str) -> dict[str, Any]:
            return self._relative(filesystem.ls(root, True))

        found = self._listing("listdir", "", lambda: self._if_present(list_folder, "") or {})
        folders = {name for name, info in found.items() if info["type"] == "directory"}
        return sorted(found.keys() - folders), sorted(folders)

    def stat(self, name: str = "") -> RemoteFile | None:
        info = self._listing("stat", name, lambda: self._if_present(lambda fs, path: fs.info(path), name))
        return self._file(name, info) if info and info["type"] != "directory" else None

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        content = self._if_present(
            lambda filesystem, path: filesystem.cat_file(path, start=start, end=end), name
        )
        if content is None:
            raise self._missing(name)
        return bytes(content)

    def write(self, name: str, content: bytes) -> None:
        self._call(lambda filesystem, path: filesystem.pipe_file(self._placed(path), content), name)

    def create(self, name: str, content: bytes) -> bool:
        def create(filesystem: Any, path: str) -> bool:
            try:
                filesystem.pipe_file(self._placed(path), content, mode="create")
            except OSError:  # which kind says that the object exists differs by server
                if not filesystem.exists(path):
                    raise
            return bool(filesystem.cat_file(path) == content)

        return self._call(create, name)

    def upload(self, name: str, source: Path) -> None:
        # malloc reuses buffers of this size, and takes larger ones afresh from the kernel.
        size = max(8 << 20, -(-source.stat().st_size // object_stores.MOST_PARTS))
        options = {"chunksize": size} if self.can_join else {}
        self._call(lambda fs, path: fs.put_file(str(source), self._placed(path), **options), name)

    def join(self, parts: Sequence[str], name: str) -> None:
        sources = [(self._path(part), None) for part in parts]
        self._call(lambda s3, path: object_stores.assemble(s3, sources, path), name)

    def move(self, source: str, name: str) -> None:
        if self._has_folders:
            self._call(lambda filesystem, path: filesystem.mv(self._path(source), self._placed(path)), name)
        else:  # fsspec's `mv` does the same, but takes names for globs and cannot be retried
            self._call(
                lambda filesystem, path: object_stores.copy(filesystem, self._path(source), path), name
            )
            self.delete(source)

    def delete(self, name: str) -> None:
        self._if_present(lambda filesystem, path: filesystem.rm_file(path), name)

    def delete_all(self, names: Sequence[str]) -> None:
        paths = {self._path(name): name for name in names}
        left = (
            self._call(lambda s3, _: object_stores.delete_all(s3, list(paths)), "")
            if self.can_join
            else paths
        )
        list(ordered_map(self.delete, map(paths.__getitem__, left), 8))

    def abort_uploads(self, chosen: Callable[[str], bool]) -> None:
        if self.can_join:
            self._call(lambda s3, root: object_stores.abort_uploads(s3, root, chosen), "")

    @functools.cached_property
    def _connection(self) -> tuple[Any, str]:
        # s3fs holds each part of an upload in memory, and by default sends ten at once.
        options = {"max_concurrency": 4} if self.can_join and self._is_output else {}
        return object_stores.connect(self.location, **options)

    @property
    def _has_folders(self) -> bool:
        """Tell file systems such as SFTP from object stores, which are the ones that fsspec drives with asyncio."""
        return not self._connection[0].async_impl

    def _path(self, name: str) -> str:
        return posixpath.join(self._connection[1], name) if name else self._connection[1]

    def _placed(self, path: str) -> str:
        """Make the folder for a path, and return the path. On an object store this would create a mistyped bucket."""
        if self._has_folders:
            self._connection[0].makedirs(posixpath.dirname(path), exist_ok=True)
        return path

    def _relative(self, infos: Iterable[Any]) -> dict[str, Any]:
        """Key a listing by the names in this store, less the empty objects that only mark a folder."""
        root = posixpath.join(self._path(""), "")
        below = (info for info in infos if info["name"].startswith(root) and not info["name"].endswith("/"))
        return {info["name"].removeprefix(root): info for info in below}

    def _file(self, name: str, info: Any) -> RemoteFile:
        return object_stores.listed_file(self.locate(name), self._connection[0], self._path(name), info)

    def _listing(self, kind: str, name: str, ask: Callable[[], T]) -> T:
        return ask() if self._is_output else listed_once((kind, self.location, name), ask)

    def _if_present(self, function: Callable[[Any, str], T], name: str) -> T | None:
        def attempt(filesystem: Any, path: str) -> T | None:
            with contextlib.suppress(FileNotFoundError):
                return function(filesystem, path)
            return None

        return self._call(attempt, name, planning=not self._is_output)

    def _call(self, function: Callable[[Any, str], T], name: str, planning: bool = False) -> T:
        def attempt() -> T:
            with object_stores.errors_translated(self.location):
                return function(self._connection[0], self._path(name))

        try:
            result = retried(self.location, attempt, planning)
        except RemoteError as error:
            self.has_failed = True
            if not self._is_output:
                raise InputUnavailable(str(error)) from None
            cause = error.cause.removesuffix(object_stores.ANONYMOUS_HINT)
            raise StoreError(f"Cannot write to {printable(str(self))}: {cause}.") from None
        self.has_failed = False
        return result


class WebStore(Store):
    """A folder on the hub or on an HTTP server, which is only read. HTTP has no listings."""

    def __init__(self, url: str) -> None:
        self.location = url

    def files(self, folder: str = "") -> dict[str, RemoteFile]:
        prefix = posixpath.join(folder, "")
        return {name: file for name, file in self._on_hub.items() if name and name.startswith(prefix)}

    def stat(self, name: str = "") -> RemoteFile | None:
        if not is_http(self.location):
            return self._on_hub.get(name)
        return next(iter(files_at(self.locate(name), missing_ok=True)), None)

    def create(self, name: str, content: bytes) -> bool:
        # Every writer begins with this, to take its lease.
        raise OutputError(f"{printable(str(self))} can only be read")

    @functools.cached_property
    def _on_hub(self) -> dict[str, RemoteFile]:
        from prep.stores.hub import parse_hub_url

        found = [] if is_http(self.location) else files_at(self.location, missing_ok=True)
        return {
            file.url.partition(f"@{file.version}/")[2]
            .removeprefix(parse_hub_url(self.location)[2])
            .lstrip("/"): file
            for file in found
        }


def files_at(url: str, pins: Mapping[str, str] | None = None, missing_ok: bool = False) -> list[RemoteFile]:
    """Return the file at a URL, or the files below a folder or matching a glob.

    `pins` maps a hub repository's URL to the commit to read.
    """
    try:
        if is_http(url):
            from prep.stores.http import http_file

            return [http_file(url)]
        if url.startswith("hf://"):
            from prep.stores.hub import hub_files

            return hub_files(url, pins or {})
        return listed_once(("files_at", url), lambda: object_stores.fsspec_files(url))
    except RemoteError as error:
        if missing_ok and isinstance(error, NoSuchFile):
            return []
        raise InputUnavailable(str(error)) from None


def top_level(names: Iterable[str]) -> tuple[list[str], list[str]]:
    """Turn names at any depth into the files and the folders at the top, sorted."""
    heads = {name.partition("/")[:2] for name in names}
    return sorted(name for name, slash in heads if not slash), sorted(name for name, slash in heads if slash)


def write_synced(path: Path, data: Iterable[bytes]) -> None:
    with open(path, "wb") as file:
        file.writelines(data)
        file.flush()
        os.fsync(file.fileno())


def write_atomic(path: Path, data: Iterable[bytes]) -> None:
    """Write a file so that a reader sees either the old content or the new, whole, even after a crash."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        write_synced(partial, data)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    if os.name == "nt":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sha256_of(path: Path) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
