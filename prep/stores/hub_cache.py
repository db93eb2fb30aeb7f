"""The Hugging Face cache of models. A file that is in the cache is used without any network request."""

import contextlib
import logging
import os
from pathlib import Path

from prep.core.errors import InputUnavailable
from prep.stores.hub_errors import explain_hub_error, is_missing_file

log = logging.getLogger(__name__)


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
        message = f"Cannot read {name} of {source}: {explain_hub_error(error, 'model', repo)}."
        raise (NotOnHub if is_missing_file(error) else InputUnavailable)(message) from None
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
