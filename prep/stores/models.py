"""Resolves the name of a model to its files: a local folder, or a hub repository at one commit."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from prep.core.errors import InputUnavailable
from prep.engine.fingerprint import digest
from prep.engine.inputs import Input
from prep.stores.files import RemoteFile
from prep.stores.hub_api import Repository, parse_hub_url
from prep.stores.hub_cache import NotOnHub, cache_of, cached_commits, cached_file, mark_missing
from prep.stores.retry import RemoteError

log = logging.getLogger(__name__)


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


@dataclass(frozen=True)
class ModelFiles:
    """A local or hub model, in the form that transformers and a manifest need."""

    name: str
    commit: str | None
    """None for a local model."""
    inputs: Sequence[Input]
    folder: Path

    @property
    def config(self) -> Path:
        return self.folder / "config.json"

    @property
    def version(self) -> str:
        """The commit, or for a local model a hash of the names, sizes and times of its files."""
        return (
            self.commit or digest([(os.path.basename(i.path), i.bytes, i.mtime_ns) for i in self.inputs])[:40]
        )


def find_model(name: str, required: str, patterns: Sequence[str], pins: Mapping[str, str]) -> ModelFiles:
    """Resolve an absolute path or a hub id to a model that has the file `required`.

    The inputs of a local model are its files that match `patterns`. A cached hub model needs no network.
    """
    if not os.path.isabs(name):
        model = HubModel.with_file(name, required, pins.get(Repository("model", name).url))
        return ModelFiles(name, model.commit, [model.input], model.folder)
    folder = Path(name)
    if not (folder / required).is_file():
        raise InputUnavailable(
            f"{folder} is not a model folder: it has no {required}. A hub id is written org/name."
        )
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern)})
    return ModelFiles(name, None, [Input.of_file(path, "model") for path in paths], folder)


def resolve_hub_url(url: str, pins: Mapping[str, str]) -> Input:
    """Return the repository of an `hf://` URL at its pinned commit, or else at the revision in the URL."""
    try:
        repository, revision, _ = parse_hub_url(url)
        return repository.as_input(repository.commit(revision, pins))
    except RemoteError as error:
        raise InputUnavailable(str(error)) from None
