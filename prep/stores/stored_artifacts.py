"""Tells prep's own results in a store from source data, so that a URL is read as a local folder would be."""

import posixpath
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from prep.engine.manifest import OWN_FILE, FileEntry, Manifest, manifests_in
from prep.stores.files import RemoteFile
from prep.stores.retry import RemoteError


def files_to_read(url: str, found: list[RemoteFile], unread: dict[str, str]) -> list[RemoteFile]:
    """Choose from the files found at a URL: the dataset of an artifact there, or else what prep did not write.

    Files and folders that are left out, although their rows are not among those read, go into `unread`.
    """
    folder, by_url = url.rstrip("/"), {file.url: file for file in found}
    if folder in by_url:
        return found
    manifests = list(_manifests(found))
    written = {
        f"{place}/{name}"
        for place, manifest in manifests
        for name in [*manifest.own_names(), *(entry.path for entry in manifest.files)]
    }
    others = [file for file in found if file.url not in written]
    here = [manifest for place, manifest in manifests if place == folder]
    chosen = [(each, entry) for each in here for entry in _text_entries(each)]
    if chosen:
        used = {(posixpath.basename(entry.path), entry.bytes) for each in here for entry in each.inputs}
        beside = (file.url for file in others if (posixpath.basename(file.url), file.size) not in used)
        kind = f"file(s) beside the output of task={chosen[0][0].task} that it was not made from"
        unread |= dict.fromkeys(beside, kind)
    else:
        names = set(map(posixpath.basename, by_url))
        for place, each in manifests:
            if _text_entries(each) and names.isdisjoint(
                posixpath.basename(entry.path) for entry in each.inputs
            ):
                unread[place] = "folder(s) of text that prep wrote"
    if not (chosen or others):  # a plugin's output, which need not mark its text
        chosen = [(each, entry) for each in here for entry in each.files]
    for manifest, entry in chosen:
        file = by_url.get(f"{folder}/{entry.path}")
        if file is None or file.size != entry.bytes:
            raise RemoteError(
                url, f"{entry.path} is damaged or missing. Run task={manifest.task} again to rebuild it"
            )
    return [by_url[f"{folder}/{entry.path}"] for _, entry in chosen] or others


def _text_entries(manifest: Manifest) -> list[FileEntry]:
    return [entry for entry in manifest.files if (entry.info or {}).get("dataset") is True]


def _manifests(found: Sequence[RemoteFile]) -> Iterator[tuple[str, Manifest]]:
    """Yield each readable manifest among the files, with the URL of its folder."""
    by_folder = defaultdict(list)
    for file in found:
        if OWN_FILE.fullmatch(posixpath.basename(file.url)):
            by_folder[file.url.rpartition("/")[0]].append(file)
    for place, files in by_folder.items():
        with tempfile.TemporaryDirectory() as copies:
            for file in files:
                Path(copies, posixpath.basename(file.url)).write_bytes(file.read(0, file.size))
            yield from ((place, manifest) for manifest in manifests_in(Path(copies)))
