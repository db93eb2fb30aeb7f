"""What a node must share with the driver. This module is sent whole, since a node's prep may differ or be missing."""

import hashlib
import importlib.util
import os
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

_COMPARED_BY_CONTENT = 16 << 20
"""An image or `ray job submit` gives each node its own copy of small files, with another time."""


class LocalPath(NamedTuple):
    path: str
    size: int
    mtime_ns: int
    sha256: str | None


class Requirements(NamedTuple):
    code: str | None
    versions: dict[str, str]
    inputs: list[LocalPath]
    marker: str | None
    """A new file in `out`, if that is a folder."""
    cwd: str


def code_here() -> str | None:
    """Hash prep's source. A version number would not tell two commits apart."""
    if (spec := importlib.util.find_spec("prep")) is None or spec.origin is None:
        return None
    paths = sorted(Path(spec.origin).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def local_paths(paths: list[str]) -> list[LocalPath]:
    found, room = [], 4 * _COMPARED_BY_CONTENT
    for path, status in sorted(((path, os.stat(path)) for path in paths), key=lambda each: each[1].st_size):
        is_small = status.st_size <= min(room := room - status.st_size, _COMPARED_BY_CONTENT)
        found.append(LocalPath(path, status.st_size, status.st_mtime_ns, _sha256(path) if is_small else None))
    return found


def problem_here(needed: Requirements) -> str | None:
    """Say why this node cannot work for the driver, if it cannot."""
    node, install = f"The Ray node {os.uname().nodename}", "Install the same on every node."
    if (code := code_here()) != needed.code:
        has = f"another version of prep ({code}) than the driver ({needed.code})" if code else "no prep"
        return f"{node} has {has}. {install}"
    for name, version in needed.versions.items():
        found = next((each.version for each in metadata.distributions(name=name)), "none")
        if found.partition("+")[0] != version.partition("+")[0]:  # one release's builds for CPU and for CUDA
            return (
                f"{node} has {name} {found}, and the driver has {version}. That shapes the bytes. {install}"
            )
    advice = "Use a URL such as s3://bucket/path, or a file system that every node mounts at the same path."
    for path, size, mtime_ns, sha256 in needed.inputs:
        if not os.path.isfile(path):
            return f"{node} cannot see {path}.\n{advice}"
        status = os.stat(path)
        if status.st_size != size or not (
            status.st_mtime_ns == mtime_ns or (sha256 and sha256 == _sha256(path))
        ):
            return f"{node} has another file than the driver at {path}.\n{advice}"
    if needed.marker and not os.path.exists(needed.marker):
        return f"{node} cannot see out={Path(needed.marker).parents[2]}.\n{advice}"
    return None


def _sha256(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
