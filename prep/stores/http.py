"""Range requests over HTTP, including redirects to signed URLs and servers without ranges or lengths."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import urljoin

import requests
import urllib3

from prep.stores import retry
from prep.stores.files import CHANGED, NO_RANGES, RemoteFile
from prep.stores.retry import NoSuchFile, RemoteError, Transient, is_transient_status, retried, status_fault

_BLOCK = 4 << 20
_REDIRECTS = 10
_HUB_HOSTS = ("https://huggingface.co", "https://hf.co")
_STATUS_HINTS = {
    401: "it needs credentials",
    403: "access is refused; check the credentials, or sign the URL again if it has expired",
    404: "there is no such file; HTTP has no folders or globs, so name each file",
}


@functools.cache
def _session(pid: int) -> requests.Session:
    """Return one session per process, because a forked child must not share its parent's connections."""
    session = requests.Session()
    for scheme in "http://", "https://":
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=64))
    return session


class Http:
    def __init__(self, address: str, pinned: bool = False) -> None:
        """`pinned` says that the content at the address cannot change, so its ETag is not checked."""
        self._address, self._pinned = address, pinned
        self._redirect: str | None = None

    def blocks(self, file: RemoteFile, start: int, end: int) -> Generator[bytes, None, None]:
        with self.get(file.url, start, end) as response:
            first, size = _start_and_size(response)
            same = self._pinned or _version(response) in (
                None,
                (file.version or "").removesuffix(NO_RANGES),
            )
            if response.status_code == 416 or size not in (None, file.size) or not same:
                raise RemoteError(file.url, CHANGED)
            if first > start:
                raise RemoteError(file.url, "the server sent a different range from the one requested")
            while first < end and (block := response.raw.read(min(_BLOCK, end - first))):
                if first + len(block) > start:
                    yield block[max(0, start - first) :]
                first += len(block)

    @contextmanager
    def get(self, url: str, start: int, end: int) -> Iterator[requests.Response]:
        """Request a range and yield the response. Raise Transient or RemoteError for a failure."""
        try:
            with self._send({"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}) as response:
                status = response.status_code
                if fault := status_fault(status, response.headers):
                    raise fault
                if status not in (200, 206, 416):
                    kind = NoSuchFile if status == 404 else RemoteError
                    raise kind(url, f"{self._explain(status)} (HTTP {status})")
                yield response
        # Only the names of these errors are shown: their messages contain the query, which may be secret.
        except (ValueError, requests.TooManyRedirects) as error:
            raise RemoteError(
                url, f"the URL is invalid or redirects in a loop ({type(error).__name__})"
            ) from None
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise Transient(f"the connection failed ({type(error).__name__})", answered=False) from None

    def _explain(self, status: int) -> str:
        return _STATUS_HINTS.get(status, "the request failed")

    def _send(self, headers: dict[str, str]) -> requests.Response:
        # Going straight to the target saves a round trip and the hub's rate limit, until it expires.
        if target := self._redirect:
            try:
                response = self._get(target, headers)
            except OSError:
                self._redirect = None
                raise
            if response.ok or is_transient_status(response.status_code):
                return response
            response.close()
        response, target = self._resolve(headers)
        self._redirect = target if response.ok else None
        return response

    def _get(self, url: str, headers: Mapping[str, str]) -> requests.Response:
        return _session(os.getpid()).get(url, headers=headers, stream=True, timeout=retry.TIMEOUT)

    def _resolve(self, headers: Mapping[str, str]) -> tuple[requests.Response, str | None]:
        """Request a range from the address. Return the response, and a URL that may serve later ones."""
        response = self._get(self._address, headers)
        public = "Authorization" not in response.request.headers
        return response, response.url if response.history and public else None


class HubHttp(Http):
    """A `/resolve/` URL of the hub. Its redirect is signed for the Range header of the original request."""

    def __init__(
        self, address: str, credentials: Callable[[], Mapping[str, str]] = dict, pinned: bool = False
    ) -> None:
        """`credentials` is called for each request to the hub, since a token may be renewed during a job."""
        super().__init__(address, pinned)
        self._credentials = credentials

    def _explain(self, status: int) -> str:
        if status in (401, 403) and self._pinned:
            return (
                "access is refused. If it is gated, ask for access; then run `hf auth login` or set HF_TOKEN"
            )
        return super()._explain(status)

    def _get(self, url: str, headers: Mapping[str, str]) -> requests.Response:
        return super()._get(url, {**self._credentials(), **headers} if self._is_hub(url) else headers)

    def _resolve(self, headers: Mapping[str, str]) -> tuple[requests.Response, str | None]:
        url = self._address
        for _ in range(_REDIRECTS):
            response = _session(os.getpid()).head(url, headers=self._credentials(), timeout=retry.TIMEOUT)
            if not response.ok:
                return response, None
            if response.is_redirect:
                url = urljoin(url, response.headers["Location"])
            # As in the hub's client, a redirect that describes the file is the last, wherever it leads.
            if not response.is_redirect or "X-Linked-Etag" in response.headers or not self._is_hub(url):
                return self._get(url, headers), url
        raise requests.TooManyRedirects

    def _is_hub(self, url: str) -> bool:
        return not _session(os.getpid()).should_strip_auth(self._address, url)


def http_file(url: str) -> RemoteFile:
    """Request the first byte of a URL to learn its size, its version and whether ranges work."""
    hubs = tuple(f"{host.rstrip('/')}/" for host in (*_HUB_HOSTS, os.environ.get("HF_ENDPOINT")) if host)
    http = HubHttp(url) if url.startswith(hubs) and "/resolve/" in url else Http(url)

    def probe() -> RemoteFile:
        # Not HEAD, which a URL that is signed for GET refuses.
        with http.get(url, 0, 1) as response:
            size, version = _start_and_size(response)[1], _version(response)
            if response.status_code == 416:
                return RemoteFile(url, 0, version, http)
            if ranges := response.status_code == 206:
                if size is None:
                    raise RemoteError(url, "the server does not state its size; download it first")
                response.raw.read()
            elif size is None or version is None:
                size, digest = _size_and_hash(response)
                version = version or digest
        if version is None:  # only the content can tell whether the file has changed
            with http.get(url, 0, size) as response:
                version = _size_and_hash(response)[1]
        return RemoteFile(url, size, version if ranges else version + NO_RANGES, http, ranges=ranges)

    return retried(url, probe, planning=True)


def _size_and_hash(response: requests.Response) -> tuple[int, str]:
    size, digest = 0, hashlib.sha256()
    while block := response.raw.read(_BLOCK):
        size += len(block)
        digest.update(block)
    return size, digest.hexdigest()


def _start_and_size(response: requests.Response) -> tuple[int, int | None]:
    """Return the offset of the response's body in the file, and the file's size if it is stated."""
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
