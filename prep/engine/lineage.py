"""Finds artifacts at a path or URL, follows their inputs, and tells which ones a correction makes invalid."""

import contextlib
import functools
import logging
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from prep.core.errors import InputError, InputUnavailable, PrepError
from prep.core.untrusted import natural_key
from prep.engine.manifest import SUFFIX, FileEntry, Manifest, manifests_in
from prep.stores.files import Input, RemoteFile, is_http, without_query
from prep.stores.retry import RemoteError
from prep.stores.store import Place, Store, files_at, open_store, split

log = logging.getLogger(__name__)

_STORES = ("mlartifacts", "mlruns")
_LEVELS = 4
"""How many folders above a file its manifest may lie: a variant's folder may hold a model's subfolders."""


def folders_below(root: Place, unreadable: Callable[[OSError], None]) -> Iterator[tuple[Store, list[str]]]:
    """Yield a folder and those below it, each with its files. Hidden folders, links and MLflow's are left out."""
    store = open_store(root)
    try:
        names, folders = store.listdir()
    except OSError as error:
        unreadable(error)
        return
    yield store, sorted(names, key=natural_key)
    for name in sorted(folders, key=natural_key):
        if name[0] != "." and name not in _STORES and not (store.path and (store.path / name).is_symlink()):
            yield from folders_below(store.at(name), unreadable)


def manifest_paths(root: str | Path) -> Iterator[str]:
    """Yield the paths or URLs of the manifests at any depth below a folder, or the one that `root` names."""
    if without_query(str(root)).endswith(SUFFIX) and not os.path.isdir(root):
        yield str(root)
    for store, names in folders_below(root, lambda error: None):
        yield from (store.locate(name) for name in sorted(names) if name.endswith(SUFFIX))


_Listed = dict[str, tuple[Manifest, FileEntry]]


def _listed_in(folder: str) -> _Listed:
    try:
        return {entry.path: (made, entry) for made in reversed(manifests_in(folder)) for entry in made.files}
    except (InputError, OSError):  # an unreadable folder must not stop this job
        return {}


def owner_of(
    location: str | Path, listed_in: Callable[[str], _Listed] = _listed_in
) -> tuple[Manifest, FileEntry] | None:
    """Return the manifest that lists the file at a path or URL, and the file's entry."""
    folder, name = split(location)
    for _ in range(_LEVELS):
        if found := listed_in(folder).get(name):
            return found
        folder, above = split(folder)
        if not above:
            break
        name = f"{above}/{name}"
    return None


def _local_owners() -> Callable[[Input], tuple[Manifest, FileEntry] | None]:
    """Return `owner_of` for many inputs. It reads each folder once, and none at a URL."""
    listed_in = functools.cache(_listed_in)
    return lambda entry: owner_of(entry.path, listed_in) if os.path.isabs(entry.path) else None


def _at_inputs(inputs: Iterable[Input]) -> Iterator[tuple[Manifest, bool]]:
    """Yield the artifact at each input's path, and whether it is still the one that was read."""
    owner = _local_owners()
    for entry in inputs:
        if entry.role == "artifact":
            with contextlib.suppress(InputError, OSError):
                made = Manifest.read(entry.path)
                yield made, entry.version in (made.as_input().version, *(file.sha256 for file in made.files))
        elif listed := owner(entry):
            made, file = listed
            yield (
                made,
                entry.version == file.sha256 or (entry.bytes, entry.mtime_ns) == (file.bytes, file.mtime_ns),
            )


def makers(inputs: Iterable[Input]) -> list[Manifest]:
    """List the artifacts that these inputs came from and that have not changed since."""
    return list({made.path: made for made, is_same in _at_inputs(inputs) if is_same}.values())


def owners(inputs: Iterable[Input]) -> list[Manifest]:
    """List the artifacts that are now at the inputs' paths, whether or not they have changed since."""
    return list({made.path: made for made, _ in _at_inputs(inputs)}.values())


def by_hash(inputs: Iterable[Input]) -> list[Input]:
    """Identify the inputs that prep made by their hashes, so that rebuilding or copying one changes nothing."""
    owner, found = _local_owners(), []
    for entry in inputs:
        listed = owner(entry)
        intact = listed and listed[1].checked(listed[0].folder)
        found.append(replace(entry, version=intact.sha256) if intact else entry)
    return found


def find(
    url: str, pins: Mapping[str, str] | None = None, unread: dict[str, str] | None = None
) -> list[RemoteFile]:
    """Return the files to read at a URL: the dataset of an artifact there, or else what prep did not write.

    Files and folders that are left out, although their rows are not among those read, go into `unread`.
    """
    found, unread = files_at(url, pins), {} if unread is None else unread
    folder, by_url = url.rstrip("/"), {file.url: file for file in found}
    if folder in by_url or is_http(url) or url.startswith("hf://"):
        return found
    places = dict.fromkeys(split(name)[0] for name in by_url if name.endswith(SUFFIX))
    manifests = [(place, manifest) for place in places for manifest in manifests_in(place)]
    written = {f"{place}/{name}" for place, manifest in manifests for name in manifest.all_names()}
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
            cause = f"{entry.path} is damaged or missing. Run task={manifest.task} again to rebuild it"
            raise InputUnavailable(str(RemoteError(url, cause)))
    return [by_url[f"{folder}/{entry.path}"] for _, entry in chosen] or others


def _text_entries(manifest: Manifest) -> list[FileEntry]:
    return [entry for entry in manifest.files if (entry.info or {}).get("dataset") is True]


@dataclass(frozen=True)
class Correction:
    """A fix that changed a task's bytes."""

    revision: int
    """The first revision of the task that has the fix. A task starts at 1."""
    fault: str
    """What was wrong, in one line that can follow "it may be affected by a known fault: "."""
    affected: Callable[[Manifest], Sequence[str] | None]
    """List the wrong files of an earlier revision's artifact, or return None if there is no telling.

    Every rerun and `verify` calls it, so it must be quick.
    """
    propagates: bool = True
    """Whether what prep made from an affected artifact is wrong too."""
    ignored_keys: Sequence[str] = ()
    """Keys that earlier revisions neither obeyed nor recorded. A request with one rebuilds their artifact."""


@dataclass(frozen=True)
class Defect:
    """A correction, and the files of one artifact that predate it and are wrong."""

    correction: Correction
    files: Sequence[str]
    certain: bool = True

    def __str__(self) -> str:
        verb = "was written with" if self.certain else "may be affected by"
        return f"it {verb} a known fault: {self.correction.fault}"


@dataclass(frozen=True)
class Revisions:
    """The corrections of one task."""

    corrections: Sequence[Correction] = ()

    @property
    def current(self) -> int:
        return max((each.revision for each in self.corrections), default=1)

    def defects(self, manifest: Manifest) -> list[Defect]:
        found = []
        for correction in (each for each in self.corrections if each.revision > manifest.revision):
            try:
                files = correction.affected(manifest)
            except (PrepError, OSError, LookupError, TypeError) as error:
                log.debug("Cannot check %s for revision %s: %r", manifest.path, correction.revision, error)
                files = None
            if files is None:
                found.append(Defect(correction, all_files(manifest, True), certain=False))
            elif files:
                found.append(Defect(correction, files))
        return found


def may_be(affected: object) -> Sequence[str] | None:
    """Answer `Correction.affected` from a test that can clear an artifact, but not prove it wrong."""
    return None if affected else []


def all_files(manifest: Manifest, affected: bool) -> list[str]:
    """Answer `Correction.affected` for a fault that concerns the whole artifact or none of it."""
    return [entry.path for entry in manifest.files] if affected else []


def inherited_faults(manifest: Manifest, revisions_of: Callable[[str], Revisions]) -> list[str]:
    """Describe the known faults of the artifacts that this one was made from, at any distance."""
    found, seen, waiting = [], {manifest.path}, [manifest]
    while waiting:
        made = waiting.pop()
        unchanged = {source.path for source in makers(made.inputs)}
        for source in owners(made.inputs):
            if source.path in seen:
                continue
            seen.add(source.path)
            if source.replaced_since(made.created) and source.path not in unchanged:
                faults = [
                    f"it was rebuilt since, for a known fault: {each}"
                    for each in source.replaces["propagated"]
                ]
            elif source.created <= made.created:
                defects = revisions_of(source.task).defects(source)
                faults = [str(each) for each in defects if each.correction.propagates]
                waiting.append(source)
            else:
                continue
            found += [f"its input {source.folder} is outdated, as {each}" for each in faults]
    return found
