"""Turns local paths, folders and globs into an ordered list of data files, without opening the data."""

import fnmatch
import glob
import json
import logging
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from prep.core.errors import InputError, InputUnavailable, not_found
from prep.core.secrets import redact
from prep.core.untrusted import natural_key, printable, some, stays_inside
from prep.engine.lineage import find
from prep.engine.manifest import SUFFIX, Manifest, manifests_in
from prep.stores.files import Input, is_http, without_query
from prep.text.exclusion import UNKNOWN_TYPE, Exclusion, expand_path, is_data, is_marker
from prep.text.formats import format_of
from prep.text.source import SourceFile, dataset_entries, dataset_files

log = logging.getLogger(__name__)

STATE = "state.json"
"""Lists the shards of a `save_to_disk` folder."""


def find_files(
    paths: Sequence[str], out: Path | None = None, exclusion: Exclusion | None = None, task: str | None = None
) -> list[SourceFile]:
    """List the data files of each path in turn.

    `out` and `task` are the calling job's. Its folder is not entered from above, and its own artifact is not read.
    """
    search = _Search(out, exclusion or Exclusion(), task)
    found: list[SourceFile] = []
    for path in paths:
        fixed, alternatives = expand_path(path)
        files: dict[str, SourceFile] = {}
        unknown, results, matches = len(search.exclusion.unknown), len(search.results), {}
        for each in alternatives:
            excluded = search.excluded_count
            matched = list(search.expand(each, None if fixed == path else fixed))
            files |= {file.path: file for file in matched if len(alternatives) > 1}
            matches[each] = bool(matched) or search.excluded_count > excluded
        # `*.{jsonl,parquet}` needs only one of its kinds, but `{en,de}/*.jsonl` needs both folders.
        filled = {os.path.dirname(each) for each, any_file in matches.items() if any_file}
        unmatched = [each for each, any_file in matches.items() if not any_file]
        if empty := [
            each for each in unmatched if os.path.dirname(each) not in filled or os.path.isdir(each)
        ]:
            others = list(search.exclusion.unknown)[unknown:]
            raise no_data_files(empty[0] if filled else path, others, list(search.results)[results:])
        if unmatched:
            log.warning("No data files in %s.", some(unmatched))
        found += files.values() if len(alternatives) > 1 else matched
    search.account_for_results(found)
    return found


def no_data_files(place: str, unknown: Sequence[str], results: Iterable[str] = ()) -> InputUnavailable:
    hint = f" Of unknown type: {some(unknown)}. Name them, or match them with a glob such as '*.ext'."
    hint = hint if unknown else ""
    if folders := some(results):
        hint += (
            f" To read what prep wrote to {folders}, name each folder in dataset.path, and use another out."
        )
    return InputUnavailable(f"No data files in {printable(place)}.{hint}")


def several_splits(folder: str, splits: Iterable[str]) -> InputError:
    return InputError(
        f"{printable(folder)} holds several splits ({some(splits)}). "
        f"Add one to dataset.path, as in {printable(os.path.join(folder, 'SPLIT'))}."
    )


class _Search:
    def __init__(self, out: Path | None, exclusion: Exclusion, task: str | None) -> None:
        self._task = task
        self.excluded_count = 0
        self.exclusion, self._root = exclusion, ""
        self.results: dict[str, list[Manifest]] = {}
        """The text artifacts that were left out, by their folder."""
        self._named: set[str] = set()
        self._out = {_identity(out)} if out and os.path.isdir(out) else set()
        self._seen: set[tuple[int, int]] = set()
        self._written: set[str] = set()

    def expand(self, path: str, fixed: str | None) -> Iterator[SourceFile]:
        """Yield the files of one path. `fixed` is its start before any braces that it came from."""
        self._seen, self._root = set(), _existing_folder(os.path.dirname(fixed) if fixed else path)
        literal = os.path.lexists(path) or not glob.has_magic(path)
        if literal and self._is_excluded(path):
            return
        if artifacts := self._text_artifacts(path):
            self._root = str(artifacts[0].folder)
            self._named |= {each.key for each in artifacts}
            if os.path.isdir(path):
                self._account_for_others(path, artifacts)
            files = (file for manifest in artifacts for file in dataset_files(manifest))
            yield from (file for file in files if not self._is_excluded(file.path))
        elif os.path.isdir(path):
            yield from list(self._folder(path)) or self._unmarked_text(path)
        elif os.path.lexists(path):
            yield _file(path)
        elif glob.has_magic(path):
            yield from self._glob(path)
        else:
            raise not_found(path)

    def _text_artifacts(self, path: str) -> list[Manifest]:
        """Return the artifacts with text files whose folder or manifest this path is."""
        if path.endswith(SUFFIX) and os.path.isfile(path):
            if not dataset_entries(manifest := Manifest.read(Path(path))):
                raise InputError(f"{printable(path)} is the manifest of an artifact that holds no text.")
            return [manifest]
        if not os.path.isdir(path):
            return []
        own_task = self._task if _identity(path) in self._out else None
        return [each for each in manifests_in(Path(path)) if each.task != own_task and dataset_entries(each)]

    def _account_for_others(self, folder: str, artifacts: Sequence[Manifest]) -> None:
        """Note the files beside a task's output that it was not made from, since their rows are not in it."""
        used = {_stamp(entry) for each in artifacts for entry in each.inputs}
        sources = artifacts[0].settings.get("sources")
        keys = sources.values() if isinstance(sources, dict) else [artifacts[0].settings.get("dataset")]
        excluded = [pattern for each in keys if isinstance(each, dict) for pattern in each.get("exclude", ())]
        others = _Search(None, Exclusion(excluded), None)
        others._root, others._out = folder, self._out
        for file in others._folder(folder):
            if _stamp(file.input) in used:
                self.exclusion.skipped[file.path] = None
            elif not self._is_excluded(file.path):
                self.exclusion.unknown[file.path] = (
                    f"file(s) beside the output of task={artifacts[0].task} that it was not made from"
                )

    def account_for_results(self, files: Sequence[SourceFile]) -> None:
        """Note the text artifacts below the source that were made from something else, and so hold other rows."""
        results = [(folder, each) for folder, found in self.results.items() for each in found]
        here = {_stamp(file.input) for file in files} if results else set()
        here |= {(os.path.basename(entry.path), entry.bytes) for _, each in results for entry in each.files}
        for folder, manifest in results:
            if manifest.key in self._named or _identity(folder) in self._out:
                continue
            if here.isdisjoint(map(_stamp, manifest.inputs)):
                self.exclusion.unknown[os.path.abspath(folder)] = "folder(s) of text that prep wrote"
            else:
                self.exclusion.skipped[os.path.abspath(folder)] = None

    def _unmarked_text(self, folder: str) -> list[SourceFile]:
        """Return the files of a folder that holds only a plugin's output, if all of them are text formats."""
        names = [file.path for each in manifests_in(Path(folder)) for file in each.files]
        paths = [os.path.join(folder, name) for name in names if is_data(os.path.basename(name))]
        paths = [path for path in paths if os.path.basename(path) != STATE]
        if _identity(folder) in self._out or not all(format_of(os.path.basename(path)) for path in paths):
            return []
        return [_file(path) for path in paths if not self._is_excluded(path)]

    def _is_excluded(self, path: str) -> bool:
        left_out = self.exclusion.matches(path, self._root)
        self.excluded_count += left_out
        return left_out

    def _skips(self, entry: os.DirEntry[str]) -> bool:
        if entry.is_dir():
            return is_marker(entry.name)
        return not is_data(entry.name) and self.exclusion.skips(os.path.abspath(entry.path))

    def _folder(self, folder: str) -> Iterator[SourceFile]:
        if (identity := _identity(folder)) in self._seen:
            return
        self._seen.add(identity)
        entries = [entry for entry in self._entries(folder) if not self._skips(entry)]
        saved = saved_files(folder) if any(e.name == STATE for e in entries) else None
        if saved is not None:
            yield from (_file(path) for path in saved if not self._is_excluded(path))
        elif os.path.exists(os.path.join(folder, "dataset_dict.json")):
            splits = [e for e in entries if e.is_dir() and not self._is_excluded(e.path)]
            if len(splits) > 1:
                raise several_splits(folder, [e.name for e in splits])
            for split in splits:
                yield from self._folder(split.path)
        else:
            for entry in entries:
                yield from self._entry(entry, sniff=False)

    def _entry(self, entry: os.DirEntry[str], sniff: bool) -> Iterator[SourceFile]:
        if self._is_excluded(entry.path):
            return
        if entry.is_dir():
            yield from self._folder(entry.path)
        elif sniff or format_of(entry.name):
            yield _file(entry.path)
        else:
            self.exclusion.unknown[os.path.abspath(entry.path)] = UNKNOWN_TYPE

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        """List the entries of one folder that are neither hidden nor prep's own, in natural order."""
        try:
            with os.scandir(folder) as listing:
                entries = [entry for entry in listing if not entry.name.startswith(".")]
            if any(entry.name.endswith(SUFFIX) for entry in entries):
                manifests = list(manifests_in(Path(folder)))
                if (texts := list(filter(dataset_entries, manifests))) and not self._is_excluded(folder):
                    self.results[folder] = texts
                ours = [os.path.join(folder, file.path) for each in manifests for file in each.files]
                self._written.update(map(os.path.normpath, ours))
            entries = [
                entry
                for entry in entries
                if not (self._written and os.path.normpath(entry.path) in self._written)
                and not (self._out and entry.is_dir() and _identity(entry.path) in self._out)
            ]
        except OSError as error:
            raise InputUnavailable(f"Cannot read {printable(folder)}: {error.strerror}.") from None
        return sorted(entries, key=lambda entry: natural_key(entry.name))

    def _glob(self, pattern: str) -> Iterator[SourceFile]:
        # Not `glob.glob`, which loops on links and would read a folder's name `run[1]` as a pattern.
        root, parts = "", list(Path(pattern).parts)
        while len(parts) > 1 and os.path.isdir(os.path.join(root, parts[0])):
            root = os.path.join(root, parts.pop(0))
        # `*.log` asks for files of that type; `*` does not.
        sniff = parts[-1].strip("*.") != ""
        matches = {entry.path: entry for entry in self._match(root or ".", parts, frozenset())}
        given: set[str] = set()
        for path in sorted(matches, key=lambda path: [natural_key(part) for part in path.split(os.sep)]):
            for file in self._entry(matches[path], sniff):
                if file.path not in given:
                    given.add(file.path)
                    yield file

    def _match(
        self, folder: str, parts: list[str], above: frozenset[tuple[int, int]]
    ) -> Iterator[os.DirEntry[str]]:
        part, rest = parts[0], parts[1:]
        deep = part == "**" and bool(rest)
        if deep:
            if (identity := _identity(folder)) in above:
                return
            above |= {identity}
            yield from self._match(folder, rest, above)
        for entry in self._entries(folder):
            # `*/manifest.json` names a file that would otherwise be taken for a description of the data.
            if entry.name == part or (fnmatch.fnmatch(entry.name, part) and not self._skips(entry)):
                if not rest:
                    yield entry
                elif entry.is_dir():
                    yield from self._match(entry.path, parts if deep else rest, above)


def _stamp(entry: Input) -> tuple[str, int | None]:
    """Return what tells a file from others, also after its folder was moved."""
    return os.path.basename(entry.path), entry.bytes


def _existing_folder(path: str) -> str:
    while not os.path.isdir(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path


def _identity(folder: str | Path) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


def _file(path: str) -> SourceFile:
    try:
        status = os.stat(path)
    except OSError as error:
        raise InputUnavailable(f"Cannot read {printable(path)}: {error.strerror}.") from None
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{printable(path)} is a pipe or a device. Save its data to a file first.")
    return SourceFile(Input(os.path.abspath(path), "data", status.st_size, status.st_mtime_ns))


def saved_files(folder: str) -> list[str] | None:
    """List the shards of a `save_to_disk` folder. Return None if its state.json is an unrelated file."""
    has_info = os.path.exists(os.path.join(folder, "dataset_info.json"))
    names = saved_names(_file(os.path.join(folder, STATE)), has_info)
    return None if names is None else [os.path.join(folder, name) for name in names]


def saved_names(state: SourceFile, has_info: bool) -> list[str] | None:
    """Read the shards' names from a state.json. `has_info` says that a dataset_info.json lies beside it."""
    try:
        names = [entry["filename"] for entry in json.loads(state.read(0, 1 << 26))["_data_files"]]
        if all(map(stays_inside, names)):
            return names
    except (ValueError, TypeError, KeyError, RecursionError):
        if not has_info:
            return None
    path = printable(redact(state.path))
    raise InputError(f"{path} is damaged. Save the dataset again, or name its .arrow files.")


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
