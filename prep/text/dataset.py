"""The `dataset` keys of the tasks that read text, and the files that they name."""

import itertools
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Final, Literal, NamedTuple

from prep.core.errors import InputError, InputUnavailable, SettingsError
from prep.core.secrets import redact
from prep.core.settings import (
    Role,
    flag,
    is_hub_id,
    key,
    list_of,
    location,
    location_or_hub,
    one_of,
    split_commas,
    text,
)
from prep.core.untrusted import printable, some
from prep.engine.job import Job
from prep.engine.manifest import portable
from prep.stores.files import Input, is_http, without_query
from prep.stores.hub import Repository, parse_hub_url
from prep.stores.retry import Call, RemoteError
from prep.text.batch import ReadOptions
from prep.text.exclusion import (
    Exclusion,
    exclusion_for,
    expand_braces,
    expand_path,
    splits_in,
    unnamed_held_out,
)
from prep.text.files import find_files, find_url
from prep.text.formats import FORMATS, format_of
from prep.text.hub_datasets import hub_dataset
from prep.text.report import SourceStats
from prep.text.source import SourceFile, errors_naming, find_repeats, with_keys_of
from prep.text.where import parse_where

if TYPE_CHECKING:
    from prep.text.readers.detect import SourceChoice

log = logging.getLogger(__name__)

_LOOKUPS = 64
_LISTED = 3
_LEFT_OUT: Final = "excluded", "skipped", "linked"


@contextmanager
def naming_keys(group: str) -> Iterator[None]:
    """Make errors and warnings that speak of `dataset` keys name those of another group, such as `val_dataset`."""

    def rename(record: logging.LogRecord) -> bool:
        record.msg, record.args = with_keys_of(group, record.getMessage()), ()
        return True

    log.addFilter(rename)
    try:
        with errors_naming(group):
            yield
    finally:
        log.removeFilter(rename)


class _Found(NamedTuple):
    files: list[SourceFile]
    inputs: list[Input]
    hub: dict[str, str] | None = None


@dataclass
class DatasetFiles:
    """The files that the `dataset` keys name."""

    files: list[SourceFile] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)
    """The manifest's inputs for the files. They include the repeats, which are not read again."""
    hubs: list[dict[str, str]] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    linked: list[str] = field(default_factory=list)

    @property
    def libraries(self) -> list[str]:
        """List the distributions whose versions shape the files' text."""
        return sorted({name for file in self.files if file.format for name in file.format.libraries})

    def stats(self, choice: "SourceChoice | None") -> dict[str, SourceStats]:
        """Return the manifest's record of what was chosen and what was left out."""
        record: SourceStats = {"hubs": self.hubs}
        for name in _LEFT_OUT:
            if paths := getattr(self, name):
                record[name] = {"count": len(paths), "first": portable(list(map(redact, paths[:_LISTED])))}
        if choice:
            record["column"] = {
                "name": choice.column.name,
                "why": choice.column.why,
                "title_rows": choice.column.title_rows,
                "header_inferred": choice.header_inferred,
            }
        return {"source": record}


def _path(value: Any) -> str:
    """Parse one path. `data/rows.jsonl` is taken for a file, not a hub id, even when it is missing."""
    is_file = format_of(os.path.basename(text(value)))
    return location(value) if is_file else location_or_hub(value)


def _paths(value: Any) -> tuple[str, ...]:
    # Commas in the query of a single URL are not separators.
    address, query, _ = value.partition("?") if isinstance(value, str) else ("", "", "")
    single = query and is_http(address) and len(split_commas(address)) == 1 and value.count("://") == 1
    return tuple(list_of(_path)([value] if single else value))


def _pattern(value: Any) -> str:
    expand_braces(text(value))
    return text(value)


def parse_condition(value: Any) -> str:
    parse_where(text(value))
    return text(value)


def on_error_key() -> str:
    return key("stop", one_of("stop", "skip"), "At a bad row: `stop`, or `skip` and list it.", Role.FREE)


def is_hub_dataset(path: str) -> bool:
    return is_hub_id(path) or re.fullmatch(r"hf://datasets/[^/]+/[^/]+/?", path) is not None


@dataclass(frozen=True)
class Dataset:
    path: tuple[str, ...] = key(
        (), _paths, "A file, a folder, a glob or brace pattern, a URL, a hub id, or a list of them."
    )
    exclude: tuple[str, ...] = key(
        (), list_of(_pattern), "Patterns of files and folders to leave out, as in `*test*`."
    )
    name: str | None = key(None, text, "The config of a hub dataset.")
    split: str | None = key(None, text, "The split of a hub dataset. By default `train`, or the only one.")
    revision: str | None = key(None, text, "The branch, tag or commit of a hub dataset.")
    where: str | None = key(
        None, parse_condition, "Keeps the rows that meet a condition, as in `int_score >= 3`."
    )
    column: str | None = key(
        None,
        text,
        "The column with the text, as in `meta.text`. By default `text`, or the only column of prose.",
    )
    ignore: tuple[str, ...] = key((), list_of(text), "Columns that are left unread on purpose.")
    document: Literal["file", "line", "paragraph"] = key(
        "file",
        one_of("file", "line", "paragraph"),
        "One document of plain text: a file, a line or a paragraph.",
    )
    markup: bool = key(False, flag, "Read HTML files as plain text, in place of their main content.")

    def label(self) -> str:
        path = without_query(redact(self.path[0])) if self.path else ""
        names = [part for part in path.replace(os.sep, "/").split("/") if part and "*" not in part]
        return names[-1].partition(".")[0] if names else ""

    def resolve(self, job: Job, pins: Mapping[str, str], any_split: bool = False) -> DatasetFiles:
        """Find the files, and refuse a source that has others. `any_split` lets held-out files pass."""
        if not self.path:
            raise SettingsError("Say what to read, as in dataset.path=my/corpus.")
        hub_keys = [name for name in ("name", "split", "revision") if getattr(self, name)]
        if hub_keys and not any(map(is_hub_dataset, self.path)):
            raise SettingsError(f"dataset.{hub_keys[0]} is for hub datasets, and dataset.path names none.")
        source, exclusion = DatasetFiles(), Exclusion(self.exclude)
        for local, paths in itertools.groupby(self.path, lambda p: "://" not in p and not is_hub_id(p)):
            if local:
                source.files += (files := find_files(list(paths), job.out, exclusion, job.task))
                source.inputs += [file.input for file in files]
                continue
            for found in self._find_remotes(list(paths), pins, exclusion):
                source.files += found.files
                source.inputs += [
                    each for each in found.inputs if each.role != "hub" or each not in source.inputs
                ]
                source.hubs += [found.hub] if found.hub else []
        source.excluded = sorted(exclusion.left_out)
        if not source.files:
            raise SettingsError(
                f"dataset.exclude leaves out every file: {some(map(redact, source.excluded))}."
            )
        for pattern in exclusion.unused:
            log.warning("dataset.exclude=%s has no effect: it matches no file or folder.", pattern)
        exclusion.refuse_unknown(source.files)
        source.skipped = sorted(exclusion.skipped.keys() - {file.path for file in source.files})
        if not any_split:
            self.refuse_held_out(source.files)
        repeats = set(find_repeats(source.files))
        source.linked = [source.files[index].path for index in sorted(repeats)]
        source.files = [file for index, file in enumerate(source.files) if index not in repeats]
        for warning in self._without_effect(source.files):
            log.warning("%s", warning)
        return source

    def refuse_held_out(self, files: Sequence[SourceFile]) -> None:
        # `dataset.split=test` names every file of a hub dataset's test split.
        named = bool(splits_in(self.split or "") - {"train"})
        paths = [path for path in self.path if not (named and is_hub_dataset(path))]
        paths = [Repository("dataset", path).url if is_hub_id(path) else path for path in paths]
        singles = [
            replace(file, input=replace(file.input, path=url)) if file.streamed else file
            for file in files
            for url in (file.streamed.urls if file.streamed else [file.path])
        ]
        if found := unnamed_held_out(singles, paths, self.document != "file"):
            raise InputError(
                "The source has a test or validation split beside other data: "
                f"{some(portable(list(map(redact, found))))}.\n"
                f"Leave it out, as in 'dataset.exclude={printable(exclusion_for(found))}'. "
                "To read it all the same, add it to dataset.path by name."
            )

    def _without_effect(self, files: Sequence[SourceFile]) -> Iterator[str]:
        plain = [file.is_plain_text for file in files]
        if self.column and all(plain):
            yield f"dataset.column={self.column} has no effect: plain text has no columns."
        elif self.column and any(plain):
            names = some(file.name for file in itertools.compress(files, plain))
            yield f"dataset.column={self.column} has no effect on the plain text files, which are read too: {names}."
        # A file of unknown type may turn out to be plain text, unless a column is asked for.
        unknown = not self.column and any(file.format is None and not file.streamed for file in files)
        pages = [file.name for file in files if file.format is FORMATS["html"]]
        if self.document != "file" and pages and not self.markup:
            yield f"dataset.document={self.document} does not divide HTML pages: {some(pages)}."
        elif self.document != "file" and not (any(plain) or unknown):
            yield f"dataset.document={self.document} has no effect: it divides plain text, and there is none."
        for path in self.path if self.revision else ():
            if is_hub_dataset(path) and "@" in path:
                yield f"The revision in {path} has no effect: dataset.revision={self.revision} replaces it."

    def _find_remotes(
        self, paths: list[str], pins: Mapping[str, str], exclusion: Exclusion
    ) -> Iterator[_Found]:
        """Look up URLs and hub ids in order. HTTP names each file, so many are asked for at once."""
        lookups = []
        for path in paths:
            fixed, urls = expand_path(path)
            start = None if urls == [path] else fixed
            lookups += [partial(self._find_remote, url, start, pins, exclusion) for url in urls]
        if not all(map(is_http, paths)):
            yield from (lookup() for lookup in lookups)
            return
        for first in range(0, len(lookups), _LOOKUPS):
            calls = [Call(lookup) for lookup in lookups[first : first + _LOOKUPS]]
            yield from (call.result() for call in calls)

    def _find_remote(
        self, path: str, fixed: str | None, pins: Mapping[str, str], exclusion: Exclusion
    ) -> _Found:
        if not is_hub_dataset(path):
            files = find_url(path, pins, exclusion, fixed)
            if files and path.startswith("hf://"):
                return _Found(
                    files, [Input(parse_hub_url(path)[0].url, "hub", version=files[0].input.version)]
                )
            return _Found(files, [file.input for file in files])
        repository, revision = (
            (Repository("dataset", path), None) if is_hub_id(path) else parse_hub_url(path)[:2]
        )
        try:
            commit = repository.commit(self.revision or revision, pins)
            found = hub_dataset(repository, commit, self.name, self.split, self.document != "file", exclusion)
        except RemoteError as error:
            raise InputUnavailable(f"{_not_local(path)}{error}") from None
        chosen = {"name": repository.name, "config": found.config, "split": found.split}
        return _Found(found.files, [Input(repository.url, "hub", version=commit)], chosen)

    def options(self) -> ReadOptions:
        where = parse_where(self.where) if self.where else None
        urls = (Repository("dataset", path).url if is_hub_id(path) else redact(path) for path in self.path)
        shared = os.path.commonprefix([f"{url.rstrip('/')}/" for url in urls])  # noqa: RUF071
        return ReadOptions(
            self.column, self.document, self.markup, where=where, ignore=self.ignore, paths_from=shared
        )


def _not_local(path: str) -> str:
    """Explain that a hub id does not exist as a local path either, since it may be a mistyped folder."""
    try:
        if is_hub_id(path):
            find_files([path])
    except InputUnavailable as error:
        return f"{error} It was taken for a hub dataset.\n"
    return ""
