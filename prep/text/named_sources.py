"""The key `sources`: several datasets, each with a name and keys of its own, that are read as one corpus."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prep.core.errors import SettingsError
from prep.core.quantities import parse_count
from prep.core.settings import Parser, group, key, number, parse_settings
from prep.engine.job import Job
from prep.text.batch import ReadOptions
from prep.text.dataset import Dataset, DatasetFiles, naming_keys
from prep.text.source import NamedSource, SourceFile

Sources = dict[str, dict[str, Any]]
"""Each source's keys by its name, without those at their defaults."""


def _weight(value: Any) -> float:
    if not (weight := number(value)):
        raise SettingsError("expected a number above 0. To leave the source out, set it to null")
    return weight


@dataclass(frozen=True)
class _SourceKeys(Dataset):
    weight: float | None = key(None, _weight, "Its share of the tokens.")
    order: int | None = key(
        None, parse_count, "Its place among the sources. Tables compare equal in any order."
    )


def sources_parser(weighted: bool) -> Parser:
    """Make the parser of `sources`, for a task that takes a `weight` or one that does not."""

    def parse(value: Any) -> Sources | None:
        if not isinstance(value, Mapping):
            raise SettingsError("expected named sources, as in sources.web=my/web sources.code=my/code")
        found = {str(name): _source(str(name), keys) for name, keys in value.items() if keys is not None}
        with_weight = [name for name, keys in found.items() if keys.weight]
        if with_weight and not weighted:
            raise SettingsError(
                f"sources.{with_weight[0]}.weight is for task=sft. task=mix blends token files"
            )
        if with_weight and (lacking := [name for name in found if name not in with_weight]):
            raise SettingsError(f"set sources.{lacking[0]}.weight too: either all sources have one, or none")
        names = sorted(found, key=lambda name: (found[name].order is None, found[name].order))
        return {name: _typed(replace(found[name], order=at)) for at, name in enumerate(names)} or None

    return parse


def _source(name: str, given: Any) -> _SourceKeys:
    if not re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII):
        raise SettingsError("a source needs a name of letters, digits, _ and -, that starts with a letter")
    keys = given if isinstance(given, Mapping) else {"path": given}
    if not (source := parse_settings(_SourceKeys, keys, f"sources.{name}.")).path:
        raise SettingsError(f"say what to read, as in sources.{name}.path=my/corpus")
    return source


def _typed(source: _SourceKeys) -> dict[str, Any]:
    own = {name: value for name, value in vars(source).items() if value != getattr(_SourceKeys, name)}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in own.items()}


SOURCES_HELP = (
    "In place of `dataset`, several in order: sources.NAME=PATH, or any key of `dataset` below that name."
)


@dataclass(frozen=True)
class DatasetOrSources:
    """The first keys of a task that reads one dataset or several."""

    dataset: Dataset = group(Dataset)
    sources: Sources | None = key(None, sources_parser(weighted=False), SOURCES_HELP)

    def source_label(self) -> str:
        return "-".join(self.sources) if self.sources else self.dataset.label()

    def read_options(self) -> ReadOptions:
        """Return the options of the corpus. The files of a named source carry their own."""
        if not self.sources:
            return self.dataset.options()
        return ReadOptions(ignore=tuple(name for _, each in self.named_datasets() for name in each.ignore))

    def find_files(self, job: Job, pins: Mapping[str, str]) -> DatasetFiles:
        """Find the files of the dataset, or of each source in turn. Two sources may read one file."""
        if not self.sources:
            return self.dataset.resolve(job, pins)
        if self.dataset != Dataset():
            raise SettingsError(
                "The keys of `dataset` do not apply to `sources`. Give each source its own, "
                f"as in sources.{next(iter(self.sources))}.where=..."
            )
        joined, revisions = DatasetFiles(), {(each.path, each.revision) for _, each in self.named_datasets()}
        # A pin is by repository, and so cannot stand for two revisions of one.
        pins = pins if len(revisions) == len({path for path, _ in revisions}) else {}
        for name, dataset in self.named_datasets():
            with naming_keys(f"sources.{name}"):
                found, source = dataset.resolve(job, pins), NamedSource(name, dataset.options())
            found.files = [replace(file, source=source) for file in found.files]
            for field, values in vars(found).items():
                getattr(joined, field).extend(values)
        return joined

    def named_datasets(self) -> Iterator[tuple[str, Dataset]]:
        for name, keys in (self.sources or {}).items():
            own: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in keys.items()}
            yield name, _SourceKeys(**own)


def source_names(files: Sequence[SourceFile]) -> list[str]:
    """List the named sources of some files, in order."""
    return list(dict.fromkeys(file.source.name for file in files if file.source))
