"""The calls to fsspec behind `ObjectStore` and URLs with globs. Credentials and endpoints are fsspec's."""

import contextlib
import glob
import posixpath
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from prep.core.secrets import MASK, redact
from prep.core.threads import ordered_map
from prep.stores.files import CHANGED, RemoteFile
from prep.stores.retry import RemoteError, as_transient, retried

ANONYMOUS_HINT = "; for a public S3 bucket, set FSSPEC_S3='{\"anon\": true}'"
COPIED_PART, MOST_PARTS = 128 << 20, 10_000
_COPIES_AT_ONCE = 8
_LONGEST_READ = 32 << 20
_PASSWORD = re.compile(r"://[^/:@]*:(.+)@")
_VERSIONS = ("ETag", "etag", "generation", "LastModified", "last_modified", "mtime", "updated", "created")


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


@contextlib.contextmanager
def errors_translated(url: str) -> Iterator[None]:
    """Turn the errors of fsspec into Transient or RemoteError."""
    try:
        yield
    except RemoteError:
        raise
    except FileNotFoundError as error:
        code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
        missing = "bucket" if code == "NoSuchBucket" else "file or folder"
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


def fsspec_files(url: str) -> list[RemoteFile]:
    """Return the file at a URL, or the files below a folder or matching a glob."""

    @errors_translated(url)
    def listing() -> list[RemoteFile]:
        filesystem, path = connect(url)
        if glob.has_magic(path) and not filesystem.exists(path):
            matches = filesystem.glob(path, detail=True)
        else:
            matches = {path: filesystem.info(path)}
        files: dict[str, Any] = {}
        for name, info in matches.items():
            files |= filesystem.find(name, detail=True) if info["type"] == "directory" else {name: info}
        # Some back ends keep the host or bucket in their paths, and some do not.
        path, scheme = path.rstrip("/"), url.partition("://")[0]
        root = url.rstrip("/").removesuffix(path) if path in url else f"{scheme}://"
        return [
            listed_file(root + name, filesystem, name, info)
            for name, info in files.items()
            if not name.endswith("/")
        ]

    return retried(url, listing, planning=True)


def listed_file(url: str, filesystem: Any, path: str, info: Mapping[str, Any]) -> RemoteFile:
    return RemoteFile(url, info["size"], _version_of(info), _Fsspec(url, filesystem, path))


def _version_of(info: Mapping[str, Any]) -> str | None:
    # The in-memory file system lists this as a number, but gives a datetime for one file.
    if isinstance(created := info.get("created"), datetime):
        info = {**info, "created": created.timestamp()}
    return next((str(info[name]).strip('"') for name in _VERSIONS if info.get(name)), None)


@dataclass(frozen=True)
class _Fsspec:
    url: str
    filesystem: Any
    path: str

    def __reduce__(self) -> tuple[Any, ...]:
        # A file system's pickle holds its configuration, and another machine has credentials of its own.
        return _reconnected, (self.url, self.path)

    def blocks(self, file: RemoteFile, start: int, end: int) -> Generator[bytes, None, None]:
        while start < end:
            try:
                with errors_translated(file.url):
                    data = self.filesystem.cat_file(
                        self.path, start=start, end=min(end, start + _LONGEST_READ)
                    )
            except RemoteError:
                self._check_unchanged(file)
                raise
            self._check_unchanged(file)
            if not data:
                return
            start += len(data)
            yield data

    def _check_unchanged(self, file: RemoteFile) -> None:
        # fsspec has no conditional read. A file that is the same afterwards was the same during it.
        with errors_translated(file.url):
            info = self.filesystem.info(self.path)
        if (info["size"], _version_of(info)) != (file.size, file.version):
            raise RemoteError(file.url, CHANGED)


def _reconnected(url: str, path: str) -> _Fsspec:
    return _Fsspec(url, connect(url)[0], path)


@contextlib.contextmanager
def _if_offered() -> Iterator[None]:
    """Not every server that speaks S3 has every request, and not every login may send it."""
    try:
        yield
    except OSError as error:
        if as_transient(error):
            raise


def delete_all(s3: Any, paths: Sequence[str]) -> Sequence[str]:
    """Delete up to a thousand objects of one bucket in one request, and return those that are left."""
    bucket, objects = s3.split_path(paths[0])[0], [{"Key": s3.split_path(path)[1]} for path in paths]
    with _if_offered():
        answer = s3.call_s3("delete_objects", Bucket=bucket, Delete={"Objects": objects, "Quiet": True})
        return [f"{bucket}/{failed['Key']}" for failed in answer.get("Errors", ())]
    return paths


def abort_uploads(s3: Any, root: str, chosen: Callable[[str], bool]) -> None:
    """Abort the open multipart uploads whose names below `root` are chosen."""
    bucket, folder = s3.split_path(root)[:2]
    prefix, after = posixpath.join(folder, ""), dict[str, str]()
    with _if_offered():
        while True:  # MinIO takes a prefix for a whole name, so the bucket's uploads are listed
            page = s3.call_s3("list_multipart_uploads", Bucket=bucket, **after)
            for each in page.get("Uploads", ()):
                if each["Key"].startswith(prefix) and chosen(each["Key"].removeprefix(prefix)):
                    with contextlib.suppress(FileNotFoundError):
                        s3.call_s3(
                            "abort_multipart_upload",
                            Bucket=bucket,
                            Key=each["Key"],
                            UploadId=each["UploadId"],
                        )
            if not page.get("IsTruncated"):
                return
            after = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}


def copy(filesystem: Any, source: str, path: str) -> None:
    """Copy an object on the server."""
    if "s3" in filesystem.protocol and (size := filesystem.size(source)) > COPIED_PART:
        # s3fs copies parts of 50 MiB, which are too many above 524 GB.
        assemble(filesystem, [(source, each) for each in parts_to_copy(size)], path, IfNoneMatch="*")
    else:
        filesystem.cp_file(source, path)


def parts_to_copy(size: int) -> list[range]:
    """Divide an object into few enough parts for one multipart upload."""
    step = max(COPIED_PART, -(-size // MOST_PARTS))
    return [range(start, min(size, start + step)) for start in range(0, size, step)]


def assemble(s3: Any, sources: Sequence[tuple[str, range | None]], path: str, **condition: str) -> None:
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
