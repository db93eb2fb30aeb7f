"""Folders on this machine for the libraries that read no others: copies of remote files, and models by name."""

import hashlib
import json
import logging
import os
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from prep.core.errors import InputUnavailable
from prep.core.secrets import redact
from prep.stores.files import File, Input, is_http
from prep.stores.hub import HubModel, Repository
from prep.stores.store import open_store, write_synced

log = logging.getLogger(__name__)

_LOADED = (
    *("*config.json", "*.safetensors", "*.safetensors.index.json", "*.py"),
    *(
        "tokenizer*",
        "vocab*",
        "merges.txt",
        "*tokens*.json",
        "tekken.json",
        "*.model",
        "*.tiktoken",
        "*.codes",
    ),
    *("chat_template.json", "*.jinja", "additional_chat_templates/*.jinja"),
)
"""What transformers may read of a model's folder."""


def mirror(files: Mapping[str, File], skipped: Container[str] = ()) -> Path:
    """Return a folder of the cache that has these versions of the files, by these names.

    A later call can add the `skipped` ones. The folder differs by machine, so it belongs in no request.
    """
    from huggingface_hub import constants

    versions = json.dumps({name: file.input.to_json() for name, file in files.items()}, sort_keys=True)
    folder = Path(constants.HF_ASSETS_CACHE, "prep", hashlib.sha256(versions.encode()).hexdigest()[:32])
    for name, file in files.items():
        if name not in skipped and not _is_copied(file, folder / name):
            _copy(file, folder / name)
    return folder


def _is_copied(file: File, path: Path) -> bool:
    return bool(file.input.version) and os.path.isfile(path) and os.path.getsize(path) == file.size


def _copy(file: File, path: Path) -> None:
    from filelock import FileLock

    shown, partial = redact(file.input.path), path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(partial.with_suffix(".lock")):  # so that one rank downloads for all
            if not _is_copied(file, path):
                log.info("Fetching %s.", shown)
                write_synced(partial, file.blocks(0, file.size))
                os.replace(partial, path)
    except OSError as error:
        raise InputUnavailable(
            f"Cannot copy {shown} to {path.parent}: {error.strerror}. Set HF_ASSETS_CACHE to another folder."
        ) from None


@dataclass(frozen=True)
class ModelFiles:
    """A model in a folder, at a URL or on the hub, in the form that transformers and a manifest need."""

    name: str
    commit: str | None
    """None unless `name` is a hub id."""
    inputs: Sequence[Input]
    folder: Path
    """For a hub id or a URL it is in the cache, and may lack the weights until `loadable` is called."""
    remote: Mapping[str, File] = field(default_factory=dict, repr=False, compare=False)
    """The files of a model at a URL."""

    def loadable(self) -> str:
        """Return what `from_pretrained` loads the weights from."""
        return str(mirror(self.remote)) if self.remote else self.name

    def input_of(self, name: str) -> Input:
        """Return the manifest entry for a file in `folder`."""
        if self.remote:
            return replace(self.remote[name].input, role="model")
        return Input.of_file(self.folder / name, "model")

    @property
    def config(self) -> Path:
        return self.folder / "config.json"

    @property
    def version(self) -> str:
        """The commit, or else a hash of the names, sizes and times or versions of its files."""
        files = [
            (os.path.basename(each.path), each.bytes, each.version or each.mtime_ns) for each in self.inputs
        ]
        return self.commit or hashlib.sha256(json.dumps(files).encode()).hexdigest()[:40]


def find_model(name: str, required: str, patterns: Sequence[str], pins: Mapping[str, str]) -> ModelFiles:
    """Resolve an absolute path, a URL or a hub id to a model that has the file `required`.

    The inputs of a folder are its files that match `patterns`. A cached hub model needs no network.
    """
    if "://" not in name and not os.path.isabs(name):
        model = HubModel.with_file(name, required, pins.get(Repository("model", name).url))
        return ModelFiles(name, model.commit, [model.input], model.folder)
    store = open_store(name)
    if is_http(name):
        raise InputUnavailable(
            f"Cannot read {store}: a web server lists no folders. Download the model first."
        )
    if not store.stat(required):
        raise InputUnavailable(
            f"{store} is not a model folder: it has no {required}. A hub id is written org/name."
        )
    if folder := store.path:
        paths = sorted({path for pattern in patterns for path in folder.glob(pattern)})
        return ModelFiles(str(folder), None, [Input.of_file(path, "model") for path in paths], folder)
    files = _matching(store.files(), [*_LOADED, *patterns])
    inputs = [replace(file.input, role="model") for file in _matching(files, patterns).values()]
    return ModelFiles(str(store), None, inputs, mirror(files, _matching(files, ["*.safetensors"])), files)


def _matching(files: Mapping[str, File], patterns: Sequence[str]) -> dict[str, File]:
    """Choose files as `Path.glob` does, in the order of their names."""
    return {
        name: files[name]
        for name in sorted(files)
        if any(name.count("/") == each.count("/") and fnmatchcase(name, each) for each in patterns)
    }
