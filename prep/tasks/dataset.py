"""The `dataset` keys, for the tasks that read text."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from prep.core.errors import InputUnavailable, SettingsError
from prep.core.inputs import Input
from prep.core.plan import Job
from prep.core.remote.calls import Call
from prep.core.remote.files import is_http, without_query
from prep.core.remote.hub import Repository, parse_hub_url
from prep.core.remote.retry import RemoteError
from prep.core.secrets import redact
from prep.core.settings import is_hub_id, key, list_of, location, location_or_hub, one_of, text
from prep.text.batch import ReadOptions
from prep.text.files import find_files
from prep.text.hub import hub_dataset
from prep.text.source import FORMATS, SourceFile, extensions
from prep.text.urls import find_url
from prep.text.where import parse_where

_Found = tuple[list[SourceFile], list[Input]]
_LOOKUPS = 64


def _path(value: Any) -> str:
    """`data/rows.jsonl` is a file even when it is missing."""
    is_file = extensions(os.path.basename(text(value)))[0] in FORMATS
    return location(value) if is_file else location_or_hub(value)


def _paths(value: Any) -> tuple[str, ...]:
    # The commas of a lone URL's query divide nothing.
    lone = isinstance(value, str) and re.fullmatch(r"https?://[^,]*\?.*", value) and value.count("://") == 1
    return tuple(list_of(_path)([value] if lone else value))


def _condition(value: Any) -> str:
    parse_where(text(value))
    return text(value)


def _is_hub_dataset(path: str) -> bool:
    return is_hub_id(path) or re.fullmatch(r"hf://datasets/[^/]+/[^/]+/?", path) is not None


@dataclass(frozen=True)
class Dataset:
    path: tuple[str, ...] = key((), _paths, "A file, a folder, a glob, a URL, a hub id, or a list of them.")
    name: str | None = key(None, text, "The config of a hub dataset.")
    split: str | None = key(None, text, "The split of a hub dataset. By default `train`, or the only one.")
    revision: str | None = key(None, text, "The branch, tag or commit of a hub dataset.")
    where: str | None = key(None, _condition, "Keeps the rows that meet a condition, as in `int_score >= 3`.")
    column: str | None = key(
        None, text, "The column with the text. By default `text`, or the only string column."
    )
    document: Literal["file", "line", "paragraph"] = key(
        "file",
        one_of("file", "line", "paragraph"),
        "One document of plain text: a file, a line or a paragraph.",
    )

    def label(self) -> str:
        path = without_query(redact(self.path[0])) if self.path else ""
        names = [part for part in path.replace(os.sep, "/").split("/") if part and "*" not in part]
        return names[-1].partition(".")[0] if names else ""

    def find(self, job: Job, pins: Mapping[str, str]) -> tuple[list[SourceFile], list[Input]]:
        """The files to read, and the inputs that stand for them in the manifest."""
        if not self.path:
            raise SettingsError("Say what to read, as in dataset.path=my/corpus.")
        hub_keys = [name for name in ("name", "split", "revision") if getattr(self, name)]
        if hub_keys and not any(map(_is_hub_dataset, self.path)):
            raise SettingsError(f"dataset.{hub_keys[0]} is for hub datasets, and dataset.path names none.")
        files: list[SourceFile] = []
        inputs: list[Input] = []
        for local, paths in itertools.groupby(self.path, lambda p: "://" not in p and not is_hub_id(p)):
            if local:
                files += (found := find_files(list(paths), exclude=job.out))
                inputs += [file.input for file in found]
                continue
            for found, named in self._find_remotes(list(paths), pins):
                files += found
                inputs += [each for each in named if each.role != "hub" or each not in inputs]
        return files, inputs

    def _find_remotes(self, paths: list[str], pins: Mapping[str, str]) -> Iterator[_Found]:
        """HTTP names each file, so many are asked for at once."""
        if not all(map(is_http, paths)):
            yield from (self._find_remote(path, pins) for path in paths)
            return
        for start in range(0, len(paths), _LOOKUPS):
            calls = [Call(partial(self._find_remote, path, pins)) for path in paths[start : start + _LOOKUPS]]
            yield from (call.result() for call in calls)

    def _find_remote(self, path: str, pins: Mapping[str, str]) -> _Found:
        if not _is_hub_dataset(path):
            files = find_url(path, pins)
            if path.startswith("hf://"):
                return files, [Input(parse_hub_url(path)[0].url, "hub", version=files[0].input.version)]
            return files, [file.input for file in files]
        repository, revision = (
            (Repository("dataset", path), None) if is_hub_id(path) else parse_hub_url(path)[:2]
        )
        try:
            commit = pins.get(repository.url) or repository.commit(self.revision or revision)
            files = hub_dataset(repository, commit, self.name, self.split, own_text=self.document != "file")
        except RemoteError as error:
            raise InputUnavailable(f"{_not_local(path)}{error}") from None
        return files, [Input(repository.url, "hub", version=commit)]

    def options(self) -> ReadOptions:
        return ReadOptions(self.column, self.document, where=parse_where(self.where) if self.where else None)


def _not_local(path: str) -> str:
    """A hub id may be a mistyped folder."""
    try:
        if is_hub_id(path):
            find_files([path])
    except InputUnavailable as error:
        return f"{error} It was taken for a hub dataset.\n"
    return ""
