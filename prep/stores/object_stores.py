"""Files on S3 and other fsspec file systems. Credentials and endpoints are configured through fsspec."""

import glob
import re
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

from prep.core.secrets import MASK, redact
from prep.stores.files import CHANGED, RemoteFile
from prep.stores.retry import RemoteError, as_transient, retried

T = TypeVar("T")

ANONYMOUS_HINT = "; for a public S3 bucket, set FSSPEC_S3='{\"anon\": true}'"
_PASSWORD = re.compile(r"://[^/:@]*:(.+)@")
_VERSIONS = ("ETag", "etag", "generation", "LastModified", "last_modified", "mtime", "updated", "created")


@dataclass(frozen=True)
class _Fsspec:
    filesystem: Any
    path: str

    def blocks(self, file: RemoteFile, start: int, end: int) -> Generator[bytes, None, None]:
        try:
            data = with_errors_translated(
                file.url, lambda: self.filesystem.cat_file(self.path, start=start, end=end)
            )
        except RemoteError:
            self._check_unchanged(file)
            raise
        self._check_unchanged(file)
        if data:
            yield data

    def _check_unchanged(self, file: RemoteFile) -> None:
        # fsspec has no conditional read. A file that is the same afterwards was the same during it.
        info = with_errors_translated(file.url, lambda: self.filesystem.info(self.path))
        if (info["size"], version_of(info)) != (file.size, file.version):
            raise RemoteError(file.url, CHANGED)


def is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


def connect(url: str, **options: Any) -> tuple[Any, str]:
    """Return the fsspec file system of a URL, and the path in it."""
    import fsspec

    if is_s3(url):
        # s3fs would take the next name for the bucket, as after an unset $BUCKET.
        if not (bucket := url.split("/")[2]):
            raise RemoteError(url, "it names no bucket")
        if ":" in bucket and not bucket.startswith("arn:"):
            raise RemoteError(
                url,
                "an S3 URL holds only a bucket and a path. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY "
                "for a login, and AWS_ENDPOINT_URL for a server",
            )
    filesystem, path = fsspec.core.url_to_fs(url, use_listings_cache=False, **options)
    return filesystem, path


def fsspec_files(url: str) -> list[RemoteFile]:
    """Return the file at a URL, or the files below a folder or matching a glob."""
    filesystem, path = with_errors_translated(url, lambda: connect(url))

    def listing() -> dict[str, Any]:
        if glob.has_magic(path) and not filesystem.exists(path):
            matches = filesystem.glob(path, detail=True)
        else:
            matches = {path: filesystem.info(path)}
        files: dict[str, Any] = {}
        for name, info in matches.items():
            files |= filesystem.find(name, detail=True) if info["type"] == "directory" else {name: info}
        return files

    scheme = url.partition("://")[0]
    # Some back ends keep the host or bucket in their paths, and some do not.
    root = url.rstrip("/").removesuffix(path.rstrip("/")) if path.rstrip("/") in url else f"{scheme}://"
    return [
        RemoteFile(root + name, info["size"], version_of(info), _Fsspec(filesystem, name))
        for name, info in retried(url, lambda: with_errors_translated(url, listing), planning=True).items()
        if not name.endswith("/")
    ]


def version_of(info: Mapping[str, Any]) -> str | None:
    # The in-memory file system lists this as a number, but gives a datetime for one file.
    if isinstance(created := info.get("created"), datetime):
        info = {**info, "created": created.timestamp()}
    return next((str(info[name]).strip('"') for name in _VERSIONS if info.get(name)), None)


def with_errors_translated(url: str, function: Callable[[], T]) -> T:
    """Call a function of fsspec, and turn its errors into Transient or RemoteError."""
    try:
        return function()
    except RemoteError:
        raise
    except FileNotFoundError as error:
        missing = "bucket" if "bucket does not exist" in str(error) else "file or folder"
        raise RemoteError(url, f"there is no such {missing}") from None
    except Exception as error:  # every back end has errors of its own
        if fault := as_transient(error):
            raise fault from None
        message = redact(str(error))  # before it is cut, which could hide a URL's form
        if password := _PASSWORD.search(url):
            message = message.replace(password[1], MASK)
        cause = f"{message.strip().rstrip('.')[:300]} ({type(error).__name__})"
        if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
            cause += f". Check the credentials{ANONYMOUS_HINT}"
        raise RemoteError(url, cause) from None
