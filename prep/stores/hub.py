"""The Hugging Face hub: a repository's files at one commit, its cache, and models by their names."""

import contextlib
import functools
import glob
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from prep.core.errors import InputUnavailable, PrepError, one_line
from prep.stores import retry
from prep.stores.files import Input, RemoteFile
from prep.stores.retry import NoSuchFile, RemoteError, as_transient, retried

log = logging.getLogger(__name__)
T = TypeVar("T")

_URL = re.compile(
    r"hf://(?:(dataset|space|model)s/)?([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*))?"
)
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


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
        from huggingface_hub.utils import build_hf_headers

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
        cause = _explain_hub_error(error, self.kind, self.name)
        return as_transient(error) or (NoSuchFile if _is_missing_file(error) else RemoteError)(
            self.url, cause
        )


def _listing_page(url: str) -> tuple[dict[str, int], str | None]:
    """Return the sizes of the files on one page of a listing, and the URL of the next page."""
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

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
        raise NoSuchFile(url, "there is no such file or folder")
    return matches


class NotOnHub(InputUnavailable):
    """The repository exists, but has no such file."""


def cache_of(repo: str) -> Path:
    """Return a model's folder in the cache. It may not exist."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def cached_file(repo: str, name: str, revision: str | None = None) -> Path:
    """Return the path of a model's file in the cache, downloading it first if needed."""
    if path := _find_in_cache(repo, name, revision):
        return path
    import huggingface_hub

    try:
        cached = huggingface_hub.try_to_load_from_cache(repo, name, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        if cached is None:
            log.info("Fetching %s of %s from the hub.", name, repo)
            # Not wrapped in `retried`: the client retries and resumes its downloads itself.
            return Path(huggingface_hub.hf_hub_download(repo, name, revision=revision))
    except Exception as error:  # the client lets errors of several HTTP libraries through
        source = f"{repo}@{revision}" if revision else repo
        message = f"Cannot read {name} of {source}: {_explain_hub_error(error, 'model', repo)}."
        raise (NotOnHub if _is_missing_file(error) else InputUnavailable)(message) from None
    raise NotOnHub(f"{repo} has no {name}.")


def cached_commits(repo: str) -> list[str]:
    """List a model's cached commits: that of `main`, then the others, newest first."""
    # A download by commit, which is how prep downloads weights, leaves no `refs/main`.
    main = cache_of(repo) / "refs" / "main"
    newest = sorted(cache_of(repo).glob("snapshots/*"), key=os.path.getmtime, reverse=True)
    return [*(main.read_text().split() if main.is_file() else []), *(path.name for path in newest)]


def mark_missing(repo: str, commit: str, name: str) -> None:
    """Note in the cache that a commit has no such file, so that later runs need not ask."""
    # The client does this only if the 404 carries the hub's own headers, which mirrors drop.
    with contextlib.suppress(OSError):
        marker = cache_of(repo) / ".no_exist" / commit / name
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _find_in_cache(repo: str, name: str, revision: str | None) -> Path | None:
    # The client's own lookup imports its HTTP stack, which takes a third of an up-to-date rerun.
    root, commit = cache_of(repo), revision or "main"
    with contextlib.suppress(OSError):
        commit = (root / "refs" / commit).read_text()
    return path if os.path.isfile(path := root / "snapshots" / commit / name) else None


@dataclass(frozen=True)
class HubModel:
    """A hub model at one commit. Its files are downloaded to the Hugging Face cache on demand."""

    name: str
    commit: str
    listing: Mapping[str, RemoteFile] = field(default_factory=dict, repr=False, compare=False)
    """Its files on the hub by path. Empty unless `latest` reached the hub."""

    @classmethod
    def with_file(cls, name: str, file: str, revision: str | None = None) -> "HubModel":
        """Resolve a revision (by default `main`) from the cache. Use the hub only if `file` is not cached."""
        path = cached_file(name, file, revision)
        return cls(name, path.parents[file.count("/")].name)

    @classmethod
    def latest(cls, name: str, pins: Mapping[str, str], *needed: str) -> "HubModel":
        """Resolve `main`, or the pinned commit, on the hub and list its files.

        If that fails, use a cached commit that has a file matching one of the globs `needed`.
        """
        repository = Repository("model", name)
        commit = pins.get(repository.url)
        try:
            commit = repository.commit(None, pins)
            return cls(name, commit, _all_files(repository, commit))
        except RemoteError as error:
            for cached in [commit] if commit else cached_commits(name):
                model = cls(name, cached)
                if any(any(model.folder.rglob(glob)) for glob in needed):
                    log.warning("The hub cannot be reached, so the cached copy of %s is read.", name)
                    return model
            raise InputUnavailable(f"There is no file or folder {name}, and as a hub id: {error}") from None

    @property
    def input(self) -> Input:
        return Repository("model", self.name).as_input(self.commit)

    @property
    def folder(self) -> Path:
        """Its snapshot in the cache, which holds the files downloaded so far."""
        return cache_of(self.name) / "snapshots" / self.commit

    def paths(self) -> list[str]:
        """List the paths of its files: those on the hub if they are known, else those in the cache."""
        cached = (path for path in self.folder.rglob("*") if path.is_file())
        return list(self.listing) or [path.relative_to(self.folder).as_posix() for path in cached]

    def file(self, name: str) -> Path:
        """Return the local path of one file, downloading it if needed."""
        return cached_file(self.name, name, self.commit)

    def optional_file(self, name: str) -> Path | None:
        """Do the same as `file`, but return None if the commit has no such file."""
        try:
            return self.file(name)
        except NotOnHub:
            mark_missing(self.name, self.commit, name)
            return None


def _all_files(repository: Repository, commit: str) -> dict[str, RemoteFile]:
    try:
        return repository.files(commit, "")
    except RemoteError:
        if repository.commit(None, {}) != commit:
            raise
        return repository.files(commit, "", "main")  # some mirrors of the hub list only a branch


def resolve_hub_url(url: str, pins: Mapping[str, str]) -> Input:
    """Return the repository of an `hf://` URL at its pinned commit, or else at the revision in the URL."""
    try:
        repository, revision, _ = parse_hub_url(url)
        return repository.as_input(repository.commit(revision, pins))
    except RemoteError as error:
        raise InputUnavailable(str(error)) from None


def _http_status(error: BaseException) -> int | None:
    """Return the HTTP status behind a client's error, if the hub answered."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next(filter(None, (getattr(each, "status_code", None) for each in responses)), None)


def _is_missing_file(error: BaseException) -> bool:
    """Tell whether the repository and the revision exist, but the requested file does not."""
    from huggingface_hub import errors

    larger = errors.RepositoryNotFoundError, errors.RevisionNotFoundError
    return _http_status(error) == 404 and not isinstance(error, larger)


def _explain_hub_error(error: BaseException, kind: str, name: str) -> str:
    """Return the cause and the remedy for an error about the repository `name`, a model or a dataset."""
    from huggingface_hub import errors

    # `datasets` raises one type for a gated and a missing dataset, and drops the cause.
    if isinstance(error, errors.GatedRepoError) or "gated dataset" in str(error):
        page = f"https://huggingface.co/{'' if kind == 'model' else kind + 's/'}{name}"
        return f"it is gated. Ask for access at {page}. Accept its terms there, then {_LOG_IN}"
    if isinstance(error, errors.HFValidationError):
        return "it is not a valid hub id. Check the spelling"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision. Name a branch, a tag or a commit"
    if isinstance(error, errors.RepositoryNotFoundError) or _http_status(error) in (401, 403):
        return f"the hub has no such {kind}. Check the spelling; if it is private or gated, {_LOG_IN}"
    if _is_missing_file(error):
        return "it has no such file or folder. Check the spelling of the id and the revision"
    if isinstance(error, errors.LocalEntryNotFoundError):
        return (
            "it is not in the Hugging Face cache and cannot be fetched. Run once with a network "
            "and without HF_HUB_OFFLINE, or point HF_HOME at a cache that has it"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set. Unset it"
    if "scripts are no longer supported" in str(error):  # `datasets` raises a bare RuntimeError
        return "it is a script, and prep runs no remote code. Try dataset.revision=refs/convert/parquet"
    return f"{one_line(error).rstrip('.')} ({type(error).__name__})"
