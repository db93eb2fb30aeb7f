"""Ranges over HTTP, with redirects to signed URLs, and servers that know no ranges or lengths."""

import functools
import hashlib
import os
import re
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager

import requests
import urllib3

from prep.core.remote import retry
from prep.core.remote.files import CHANGED, RemoteFile
from prep.core.remote.retry import RemoteError, Transient, passing_status, retried

_BLOCK = 4 << 20
_FROM_START = " (no ranges)"
"""Part of the version, since such a file is cut into other pieces."""
_WAYS_OUT = {
    401: "it needs credentials",
    403: "access is refused; check the credentials, or sign the URL again if it has expired",
    404: "there is no such file; HTTP has no folders or globs, so name each file",
}


@functools.cache
def _session(pid: int) -> requests.Session:
    """One a process: a forked child must not share its parent's connections."""
    session = requests.Session()
    for scheme in "http://", "https://":
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=64))
    return session


class Http:
    def __init__(self, address: str, headers: Mapping[str, str] | None = None, pinned: bool = False) -> None:
        """`headers` go to the host of `address` alone. A `pinned` address names fixed content."""
        self._address, self._headers, self._pinned = address, headers or {}, pinned
        self._redirect: str | None = None

    def blocks(self, file: RemoteFile, start: int, end: int) -> Generator[bytes, None, None]:
        with self.get(file.url, start, end) as response:
            first, size = _extent(response)
            same = self._pinned or _version(response) in (
                None,
                (file.version or "").removesuffix(_FROM_START),
            )
            if response.status_code == 416 or size not in (None, file.size) or not same:
                raise RemoteError(file.url, CHANGED)
            if first > start:
                raise RemoteError(file.url, "the server sent another range than was asked for")
            while first < end and (block := response.raw.read(min(_BLOCK, end - first))):
                if first + len(block) > start:
                    yield block[max(0, start - first) :]
                first += len(block)

    @contextmanager
    def get(self, url: str, start: int, end: int) -> Iterator[requests.Response]:
        try:
            with self._send({"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}) as response:
                status = response.status_code
                if passing_status(status):
                    raise Transient(f"the server answered {status}", response.headers.get("Retry-After"))
                if status not in (200, 206, 416):
                    raise RemoteError(url, f"{_WAYS_OUT.get(status, 'the request failed')} (HTTP {status})")
                yield response
        # Only the names of these errors are shown: their messages hold the query.
        except (ValueError, requests.TooManyRedirects) as error:
            raise RemoteError(url, f"the URL leads nowhere ({type(error).__name__})") from None
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise Transient(f"the connection failed ({type(error).__name__})", answered=False) from None

    def _send(self, headers: dict[str, str]) -> requests.Response:
        session = _session(os.getpid())
        get = functools.partial(session.get, stream=True, timeout=retry.TIMEOUT)
        # Going straight to the target saves a round trip and the hub's rate limit, until it expires.
        if target := self._redirect:
            try:
                response = get(target, headers=headers)
            except OSError:
                self._redirect = None
                raise
            if response.ok or passing_status(response.status_code):
                return response
            response.close()
        response = get(self._address, headers={**self._headers, **headers})  # drops the token at another host
        public = "Authorization" not in response.request.headers
        self._redirect = response.url if response.history and response.ok and public else None
        return response


def http_file(url: str) -> RemoteFile:
    http = Http(url)

    def look() -> RemoteFile:
        # Not HEAD, which a URL that is signed for GET refuses.
        with http.get(url, 0, 1) as response:
            size, version = _extent(response)[1], _version(response)
            if response.status_code == 416:
                return RemoteFile(url, 0, version, http)
            if response.status_code == 206:
                if size is None:
                    raise RemoteError(url, "the server does not state its size; download it first")
                response.raw.read()
                return RemoteFile(url, size, version, http)
            if size is None:
                size, digest = 0, hashlib.sha256()
                while block := response.raw.read(_BLOCK):
                    size += len(block)
                    digest.update(block)
                version = version or digest.hexdigest()
            return RemoteFile(url, size, (version or "") + _FROM_START, http, ranges=False)

    return retried(url, look, planning=True)


def _extent(response: requests.Response) -> tuple[int, int | None]:
    """Where the body starts in the file, and the file's size."""
    if response.status_code == 200:
        length = response.headers.get("Content-Length", "")
        return 0, int(length) if length.isdigit() else None
    match = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
    if not match and response.status_code == 206:
        raise Transient("the server did not say which range it sent")
    return (int(match[1]), None if match[2] == "*" else int(match[2])) if match else (0, None)


def _version(response: requests.Response) -> str | None:
    return response.headers.get("ETag", "").removeprefix("W/").strip('"') or response.headers.get(
        "Last-Modified"
    )
