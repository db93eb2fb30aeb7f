"""Turns a URL into an ordered list of data files, by the same rules as for local folders."""

import os
import re
from collections.abc import Mapping

from prep.core.errors import InputUnavailable
from prep.core.names import natural_key, printable, some
from prep.core.secrets import redact
from prep.engine.lineage import find
from prep.stores.files import is_http, without_query
from prep.text.exclusion import UNKNOWN_TYPE, Exclusion
from prep.text.files import STATE, no_data_files, saved_names, several_splits
from prep.text.source import SourceFile


def find_url(
    url: str, pins: Mapping[str, str], exclusion: Exclusion | None = None, fixed: str | None = None
) -> list[SourceFile]:
    """List the data files at a URL. `fixed` is its start before any braces that it came from."""
    exclusion, root = exclusion or Exclusion(), fixed and fixed.rpartition("/")[0]
    parent = without_query(url).rstrip("/").rpartition("/")[0]
    if is_http(url) and exclusion.matches(url, root or parent):
        return []
    unread: dict[str, str] = {}
    files = [SourceFile(file.input, file) for file in find(url, pins, unread)]
    last = url.rstrip("/").rpartition("/")[2]
    if is_http(url) or (len(files) == 1 and os.path.basename(files[0].path) == last):
        return [file for file in files if not exclusion.matches(file.path, root or parent)]
    # Only names below the folder that the user gave can mark a file as no data.
    depth = re.split(r"[*?\[]", url.rstrip("/") + "/")[0].count("/")
    above = "/".join((files[0].path if files else url).split("/")[:depth])
    for path, kind in unread.items():
        if not (exclusion.skips(path, above) or exclusion.matches(path, root or above)):
            exclusion.unknown[path] = kind
    sniff = bool(re.search(r"[*?\[]", last)) and last.strip("*.") != ""
    kept = [file for file in files if file.name == last or not exclusion.skips(file.path, above)]
    listed, paths = len(kept), {file.path for file in files}
    kept.sort(key=lambda file: [natural_key(part) for part in file.path.split("/")])
    kept = [file for file in _saved(kept, paths) if not exclusion.matches(file.path, root or above)]
    for folder in (os.path.dirname(path) for path in paths if path.endswith("/dataset_dict.json")):
        below = [file.path[len(folder) + 1 :] for file in kept if file.path.startswith(f"{folder}/")]
        if len(splits := dict.fromkeys(name.split("/")[0] for name in below if "/" in name)) > 1:
            raise several_splits(redact(folder), splits)
    unknown = [file.path for file in kept if not (sniff or file.format)]
    exclusion.unknown |= dict.fromkeys(unknown, UNKNOWN_TYPE)
    if len(unknown) == listed:
        raise no_data_files(redact(url), list(map(redact, unknown)))
    return [file for file in kept if sniff or file.format]


def _saved(files: list[SourceFile], paths: set[str]) -> list[SourceFile]:
    """Replace the files of each `save_to_disk` folder with its shards, in their order."""
    for state in [file for file in files if file.name == STATE]:
        folder = state.path.removesuffix(STATE)
        if (names := saved_names(state, f"{folder}dataset_info.json" in paths)) is None:
            continue
        inside = {file.path[len(folder) :]: file for file in files if file.path.startswith(folder)}
        if missing := [name for name in names if name not in inside]:
            raise InputUnavailable(f"{printable(redact(folder))} lacks {some(missing)}.")
        at = files.index(next(iter(inside.values())))
        files = [*files[:at], *(inside[name] for name in names), *files[at + len(inside) :]]
    return files
