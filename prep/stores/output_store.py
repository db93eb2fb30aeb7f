"""Writes to S3 and other fsspec file systems, for an `out` that is a URL."""

import contextlib
import functools
import os
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from prep.core.errors import OutputError
from prep.core.names import printable
from prep.core.secrets import redact
from prep.core.threads import ordered_map
from prep.stores.object_stores import ANONYMOUS_HINT, connect, is_s3, version_of, with_errors_translated
from prep.stores.retry import RemoteError, retried
from prep.stores.store import StoredObject, write_atomic

T = TypeVar("T")

_S3_OPTIONS = {"max_concurrency": 4}
"""s3fs holds each part of an upload, 50 MB, in memory, and by default sends ten at once."""
COPIED_PART, MOST_PARTS = 128 << 20, 10_000
_COPIES_AT_ONCE = 8


class StoreError(OutputError):
    temporary = True


@dataclass
class FsspecStore:
    location: str
    has_failed: bool = False

    @property
    def url(self) -> str:
        return redact(self.location)

    @property
    def can_join(self) -> bool:
        return is_s3(self.location)

    @property
    def local_folder(self) -> Path | None:
        return Path(_connect(self.location)[1]) if self.location.startswith(("file://", "local://")) else None

    def join(self, parts: Sequence[str], name: str) -> None:
        self._call(lambda s3, path: _assemble(s3, [(self._path(part), None) for part in parts], path), name)

    def list(self, folder: str = "") -> dict[str, StoredObject]:
        def listing(filesystem: Any, root: str) -> dict[str, StoredObject]:
            found = filesystem.find(root + folder, detail=True)
            if root.rstrip("/") in found and found[root.rstrip("/")]["type"] == "file":
                raise RemoteError(self.url, "it is a file, and out must name a folder")
            return {
                name.removeprefix(root): StoredObject(info["size"], version_of(info))
                for name, info in found.items()
                if name.startswith(root) and not name.endswith("/")
            }

        return self._call(listing, "", planning=not folder)

    def stat(self, name: str) -> StoredObject:
        info = self._call(lambda filesystem, path: filesystem.info(path), name)
        return StoredObject(info["size"], version_of(info))

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        content: bytes = self._call(
            lambda filesystem, path: filesystem.cat_file(path, start=start, end=end), name
        )
        return content

    def read_if_present(self, name: str) -> bytes | None:
        def read(filesystem: Any, path: str) -> bytes | None:
            with contextlib.suppress(FileNotFoundError):
                return bytes(filesystem.cat_file(path))
            return None

        return self._call(read, name)

    def create(self, name: str, content: bytes) -> bool:
        def create(filesystem: Any, path: str) -> bool:
            try:
                if self.local_folder:  # fsspec would look first and write then
                    with open(_placed(filesystem, path), "xb") as file:
                        file.write(content)
                else:
                    filesystem.pipe_file(_placed(filesystem, path), content, mode="create")
            except OSError:  # which kind says that the object exists differs by server
                if not filesystem.exists(path):
                    raise
            return bool(filesystem.cat_file(path) == content)

        return self._call(create, name)

    def write(self, name: str, content: bytes) -> None:
        def write(filesystem: Any, path: str) -> None:
            if self.local_folder:  # fsspec would overwrite a manifest in place
                write_atomic(Path(_placed(filesystem, path)), [content])
            else:
                filesystem.pipe_file(_placed(filesystem, path), content)

        self._call(write, name)

    def upload(self, name: str, source: Path) -> None:
        self._call(lambda filesystem, path: filesystem.put_file(str(source), _placed(filesystem, path)), name)
        if self.local_folder:
            with open(self.local_folder / name, "r+b") as file:
                os.fsync(file.fileno())

    def move(self, source: str, name: str) -> None:
        def copy(filesystem: Any, path: str) -> None:
            if is_s3(self.location) and (size := filesystem.size(origin)) > COPIED_PART:
                # s3fs copies parts of 50 MiB, which are too many above 524 GB.
                _assemble(filesystem, [(origin, each) for each in parts_to_copy(size)], path, IfNoneMatch="*")
            else:
                filesystem.cp_file(origin, path)

        origin = self._path(source)
        if _has_folders(_connect(self.location)[0]):
            self._call(lambda filesystem, path: filesystem.mv(origin, _placed(filesystem, path)), name)
        else:  # fsspec's `mv` does the same, but takes names for globs and cannot be retried
            self._call(copy, name)
            self.delete(source)

    def delete(self, name: str) -> None:
        def delete(filesystem: Any, path: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                filesystem.rm_file(path)

        self._call(delete, name)

    def remove_empty_folders(self, *names: str) -> None:
        for name in names if self.local_folder else ():
            with contextlib.suppress(OSError):
                os.rmdir(self._path(name))

    def _path(self, name: str) -> str:
        return posixpath.join(_connect(self.location)[1], name)

    def _call(self, function: Callable[[Any, str], T], name: str, planning: bool = False) -> T:
        def attempt() -> T:
            filesystem, root = _connect(self.location)
            return function(filesystem, posixpath.join(root, name))

        try:
            result = retried(self.url, lambda: with_errors_translated(self.url, attempt), planning=planning)
        except RemoteError as error:
            self.has_failed = True
            cause = error.cause.removesuffix(ANONYMOUS_HINT)
            raise StoreError(f"Cannot write to {printable(self.url)}: {cause}.") from None
        self.has_failed = False
        return result


def parts_to_copy(size: int) -> list[range]:
    """Divide an object into few enough parts for one multipart upload."""
    step = max(COPIED_PART, -(-size // MOST_PARTS))
    return [range(start, min(size, start + step)) for start in range(0, size, step)]


def _assemble(s3: Any, sources: Sequence[tuple[str, range | None]], path: str, **condition: str) -> None:
    """Make an S3 object from whole objects or ranges of them, on the server. Leave no upload open on failure."""

    def located(path: str) -> dict[str, str]:
        return dict(zip(("Bucket", "Key"), s3.split_path(path), strict=False))

    def copy_part(number: int) -> dict[str, Any]:
        source, span = sources[number - 1]
        within = {"CopySourceRange": f"bytes={span.start}-{span.stop - 1}"} if span else {}
        done = s3.call_s3(
            "upload_part_copy", **upload, PartNumber=number, CopySource=located(source), **within
        )
        return {"PartNumber": number, "ETag": done["CopyPartResult"]["ETag"]}

    upload = located(path)
    upload["UploadId"] = s3.call_s3("create_multipart_upload", **upload)["UploadId"]
    try:
        parts = list(ordered_map(copy_part, range(1, len(sources) + 1), _COPIES_AT_ONCE))
        s3.call_s3("complete_multipart_upload", **upload, MultipartUpload={"Parts": parts}, **condition)
    except BaseException:
        with contextlib.suppress(Exception):
            s3.call_s3("abort_multipart_upload", **upload)
        raise


@functools.cache
def _connect(url: str) -> tuple[Any, str]:
    return connect(url, **(_S3_OPTIONS if is_s3(url) else {}))


def _has_folders(filesystem: Any) -> bool:
    """Tell file systems such as SFTP from object stores, which are the ones that fsspec drives with asyncio."""
    return not filesystem.async_impl


def _placed(filesystem: Any, path: str) -> str:
    """Make the folder for a path, and return the path. On an object store this would create a mistyped bucket."""
    if _has_folders(filesystem):
        filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
    return path
