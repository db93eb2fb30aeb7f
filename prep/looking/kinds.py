"""Tells what a file is, from its name and its first bytes, and finds the files below a folder."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from prep.core.errors import InputError, InputUnavailable, nearest
from prep.core.manifest import FileEntry, Manifest, manifests_in
from prep.core.names import natural_key, printable

LLMC_TYPES = {20240520: "uint16", 20240801: "uint32"}
_BY_ENDING = {
    ".safetensors": "safetensors",
    ".safetensors.index.json": "index",
    ".gguf": "gguf",
    ".f32bin": "f32bin",
    ".ds": "datatrove",
}
_SPLIT = re.compile(r"(?<![a-z])(train|val|valid|validation|test)(?![a-z])")
_PICKLES = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")
_STORES = ("mlartifacts", "mlruns")


def existing(location: str | None) -> Path:
    if not location:
        raise InputError("Say what to look at, as in input=outputs.")
    if "://" in location:
        raise InputError(f"{location} is a URL. Give a file or a folder on this machine.")
    if not (path := Path(location)).exists():
        hint = nearest(path.name, os.listdir(path.parent)) if path.parent.is_dir() else ""
        raise InputUnavailable(printable(f"{path} does not exist.{hint}"))
    if not (path.is_dir() or path.is_file()):
        raise InputError(f"{printable(location)} is neither a file nor a folder.")
    return path


def head_of(path: Path, length: int = 64) -> bytes:
    if not path.is_file():  # opening a pipe would wait for ever
        return b""
    with open(path, "rb") as file:
        return file.read(length)


def kind_of(path: Path, named: bool = False) -> str | None:
    """A token format, or another kind. Bare ids have no mark, so unless `named` their name must suggest them."""
    name = path.name.lower()
    if found := next((kind for ending, kind in _BY_ENDING.items() if name.endswith(ending)), None):
        return found
    if name.endswith(".npy"):
        if head_of(path).startswith(b"\x93NUMPY"):
            from prep.looking.arrays import holds_ids

            return "npy" if (named or _SPLIT.search(name)) and holds_ids(path) else "array"
        return "olmo" if name.startswith("part-") or path.with_suffix(".csv.gz").exists() else "array"
    if name.endswith(".bin"):
        head = head_of(path)
        if int.from_bytes(head[:4], "little") in LLMC_TYPES:
            return "llmc"
        if name.endswith("_text_document.bin") or head_of(path.with_suffix(".idx")).startswith(b"MMIDIDX"):
            return "megatron"
        return "nanogpt" if (named or _SPLIT.search(name)) and not head.startswith(_PICKLES) else None
    return None


def walk(root: Path, unreadable: Callable[[OSError], None]) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its files, less what is hidden and MLflow's copies."""
    for folder, folders, names in os.walk(root, onerror=unreadable):
        folders[:] = sorted((n for n in folders if n[0] != "." and n not in _STORES), key=natural_key)
        yield Path(folder), sorted((name for name in names if name[0] != "."), key=natural_key)


def owner_of(path: Path) -> tuple[Manifest, FileEntry] | None:
    for folder in path.parents[:2]:
        name = path.relative_to(folder).as_posix()
        with contextlib.suppress(InputError, OSError):
            for manifest in manifests_in(folder):
                if entry := next((each for each in manifest.files if each.path == name), None):
                    return manifest, entry
    return None
