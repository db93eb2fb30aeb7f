"""Lists the files of a hub repository at one commit, given `hf://[datasets/]org/name[@revision]/path`."""

import functools
import glob
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from prep.core.errors import PrepError
from prep.engine.inputs import Input
from prep.stores import retry
from prep.stores.files import RemoteFile
from prep.stores.hub_errors import explain_hub_error
from prep.stores.retry import RemoteError, as_transient, retried

T = TypeVar("T")

_URL = re.compile(
    r"hf://(?:(dataset|space|model)s/)?([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*))?"
)


@dataclass(frozen=True)
class Repository:
    """A hub repository. `kind` is `model`, `dataset` or `space`."""

    kind: str
    name: str

    @property
    def url(self) -> str:
        return f"hf://{'' if self.kind == 'model' else self.kind + 's/'}{self.name}"

    def commit(self, revision: str | None, pins: Mapping[str, str]) -> str:
        """Return the commit that `pins` gives this repository, or else ask the hub for that of `revision`."""
        if pinned := pins.get(self.url):
            return pinned
        from huggingface_hub import HfApi

        fields: Any = ["sha"]  # not the list of every file
        info = self.call(
            lambda: HfApi().repo_info(
                self.name, repo_type=self.kind, revision=revision, expand=fields, timeout=15
            )
        )
        return str(info.sha)

    def as_input(self, commit: str) -> Input:
        """Return the manifest entry for this repository at a commit."""
        return Input(self.url, "hub", version=commit)

    def files(self, commit: str, folder: str, branch: str | None = None) -> dict[str, RemoteFile]:
        """Return all files below a folder, by their path. A `branch` at that commit is listed in its place."""
        from huggingface_hub import constants, hf_hub_url

        from prep.stores.http import HubHttp

        # Not `list_repo_tree`: once its own retries fail, all pages fetched so far are lost.
        base = f"{constants.ENDPOINT}/api/{self.kind}s/{self.name}"
        tree = f"{base}/tree/{branch or commit}/{quote(folder, safe='')}"
        page: str | None = f"{tree.rstrip('/')}?recursive=true&expand=false"
        files = {}
        while page:
            entries, page = self.call(functools.partial(_listing_page, page))
            for path, size in entries.items():
                address = hf_hub_url(self.name, path, repo_type=self.kind, revision=commit)
                transport = HubHttp(address, self._credentials, pinned=True)
                files[path] = RemoteFile(f"{self.url}@{commit}/{path}", size, commit, transport)
        return files

    def _credentials(self) -> dict[str, str]:
        from huggingface_hub.utils._headers import build_hf_headers

        try:
            return build_hf_headers()
        except Exception as error:  # renewing a token is a request of its own
            raise self._translated(error) from None

    def call(self, function: Callable[[], T]) -> T:
        """Run a function that uses the hub's clients, with retries, a timeout and readable errors."""

        def attempt() -> T:
            try:
                with _default_timeout():
                    return function()
            except PrepError:
                raise
            except Exception as error:  # the clients let errors of several libraries through
                raise self._translated(error) from None

        return retried(self.url, attempt, planning=True)

    def _translated(self, error: Exception) -> Exception:
        cause = explain_hub_error(error, self.kind, self.name)
        return as_transient(error) or RemoteError(self.url, cause)


def _listing_page(url: str) -> tuple[dict[str, int], str | None]:
    """Return the sizes of the files on one page of a listing, and the URL of the next page."""
    from huggingface_hub import get_session
    from huggingface_hub.utils._headers import build_hf_headers
    from huggingface_hub.utils._http import hf_raise_for_status

    response = get_session().get(url, headers=build_hf_headers(), timeout=retry.TIMEOUT)
    hf_raise_for_status(response)
    sizes = {entry["path"]: entry["size"] for entry in response.json() if entry["type"] == "file"}
    return sizes, response.links.get("next", {}).get("url")


@contextmanager
def _default_timeout() -> Iterator[None]:
    """Give the hub client's requests a timeout. Its listings, which `datasets` uses, have none."""
    from huggingface_hub import get_session

    def limit(request: Any) -> None:
        given = request.extensions["timeout"]
        request.extensions["timeout"] = {step: seconds or retry.TIMEOUT for step, seconds in given.items()}

    hooks = get_session().event_hooks["request"]
    hooks.append(limit)
    try:
        yield
    finally:
        hooks.remove(limit)


def parse_hub_url(url: str) -> tuple[Repository, str | None, str]:
    """Split an `hf://` URL into the repository, the revision and the path."""
    if not (match := _URL.fullmatch(url.rstrip("/"))):
        raise RemoteError(url, "expected hf://datasets/org/name/path or hf://org/name/path")
    return Repository(match[1] or "model", match[2]), match[3] and unquote(match[3]), match[4] or ""


def hub_files(url: str, pins: Mapping[str, str]) -> list[RemoteFile]:
    """Return the file at an `hf://` URL, or the files below a folder or matching a glob."""
    from fsspec.utils import glob_translate

    repository, revision, path = parse_hub_url(url)
    commit = repository.commit(revision, pins)
    folder = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
    pattern = glob_translate(path) if glob.has_magic(path) else re.escape(path) + r"\Z"
    matches = [
        file
        for name, file in repository.files(commit, folder).items()
        if not path or re.match(pattern, name) or name.startswith(path + "/")
    ]
    if not matches:
        raise RemoteError(url, "there is no such file or folder")
    return matches
