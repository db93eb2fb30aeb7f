"""The key `against` of `task=clean`: the benchmarks that documents are checked against."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from prep.core.errors import PrepError, SettingsError, nearest
from prep.core.secrets import redact
from prep.core.settings import is_hub_id, keys_of, list_of, parse_settings, set_of, text
from prep.core.untrusted import printable, some
from prep.engine.job import Job
from prep.stores.files import Input, without_query
from prep.text.dataset import Dataset, DatasetFiles
from prep.text.hub_datasets import NoSuchSplit
from prep.text.source import SourceFile

if TYPE_CHECKING:
    from prep.cleaning.contamination.index import Index

log = logging.getLogger(__name__)

Entry = str | dict[str, Any]
"""A path, or a mapping with only the keys that were given, so that a new key changes no fingerprint."""

_DATASET_KEYS = {name: spec.parse for name, spec in keys_of(Dataset)}
_KEYS = {
    "path": lambda value: _DATASET_KEYS["path"]([text(value)])[0],
    **{name: _DATASET_KEYS[name] for name in ("name", "split", "revision", "exclude")},
    "columns": set_of(text),
}


def parse_against(value: Any) -> tuple[Entry, ...]:
    """Parse a benchmark or a list of them. Each is a path, or a mapping with `path` and other keys."""
    return tuple(list_of(_entry)(_DATASET_KEYS["path"](value) if isinstance(value, str) else value))


def _entry(value: Any) -> Entry:
    given = value if isinstance(value, Mapping) else {"path": value}
    for name in given:
        if name not in _KEYS:
            raise SettingsError(
                f"a benchmark has no key {printable(str(name))}, only {', '.join(_KEYS)}."
                f"{nearest(str(name), _KEYS)}"
            )
    parsed = {name: parse(given[name]) for name, parse in _KEYS.items() if given.get(name) is not None}
    if "path" not in parsed:
        raise SettingsError("each benchmark needs a path, as in {path: openai/gsm8k, name: main}")
    entry = {name: list(each) if isinstance(each, tuple) else each for name, each in parsed.items() if each}
    return entry if len(entry) > 1 else str(entry["path"])


@dataclass(frozen=True)
class Benchmark:
    name: str
    files: Sequence[SourceFile]
    columns: Sequence[str]
    """Empty if prep is to choose."""


@dataclass(frozen=True)
class Benchmarks:
    listed: Sequence[Benchmark]
    inputs: list[Input]
    """Files have the role `benchmark`. A hub's repository keeps the role `hub`, which pins its commit."""

    def load(self) -> "Index":
        """Read and index every item."""
        from prep.cleaning.contamination.index import build_index
        from prep.cleaning.contamination.items import read_items

        items = ((each.name, read_items(each.name, each.files, each.columns)) for each in self.listed)
        return build_index(items)


def resolve_benchmarks(
    entries: Sequence[Entry], columns: Sequence[str], job: Job, pins: Mapping[str, str]
) -> Benchmarks:
    """List the files of each benchmark, without reading them. `columns` is for those that name none."""
    keys = [{"path": entry} if isinstance(entry, str) else dict(entry) for entry in entries]
    own_columns = [each.pop("columns", ()) for each in keys]
    datasets = [parse_settings(Dataset, each | {"path": [each["path"]]}) for each in keys]
    listed, inputs = [], list[Input]()
    for name, dataset, own in zip(_names(datasets), datasets, own_columns, strict=True):
        source = _resolve(dataset, job, pins)
        if own and all(file.is_plain_text for file in source.files):
            log.warning(
                "The columns of the benchmark %s have no effect: plain text has none.", printable(name)
            )
        listed.append(Benchmark(name, source.files, own or columns))
        inputs += [each if each.role == "hub" else replace(each, role="benchmark") for each in source.inputs]
    return Benchmarks(listed, list(dict.fromkeys(inputs)))


def _resolve(dataset: Dataset, job: Job, pins: Mapping[str, str]) -> DatasetFiles:
    try:
        if dataset.split or not _hub_id(dataset):
            return dataset.resolve(job, pins, any_split=True)
        try:
            return replace(dataset, split="test").resolve(job, pins, any_split=True)
        except NoSuchSplit as error:
            # Among several other splits the user must choose: checking `train` would look like success.
            if len(error.splits) == 1:
                return dataset.resolve(job, pins, any_split=True)
            raise
    except PrepError as error:
        message = str(error).replace("dataset.path", "its path")
        message = re.sub(r"as in 'dataset\.exclude=(.*)'", r"with dataset.exclude set to '\1'", message)
        message = re.sub(r"\bdataset\.(name|split|revision|exclude)\b", r"its `\1`", message)
        if "its `" in message:
            message += (
                " Give it as a mapping, as in 'against=[{path: openai/gsm8k, name: main, split: test}]'."
            )
        error.args = (f"Benchmark {some([redact(dataset.path[0])])}: {message}",)
        raise


def _hub_id(dataset: Dataset) -> str | None:
    url = re.fullmatch(r"hf://datasets/([^/]+/[^/@]+)(?:@[^/]+)?/?", dataset.path[0])
    return url[1] if url else dataset.path[0] if is_hub_id(dataset.path[0]) else None


def _names(datasets: Sequence[Dataset]) -> list[str]:
    """Name each benchmark by its stem or hub id. Where two agree, add the folder, config or split, or a number."""
    names = [_hub_id(each) or each.label() or "benchmark" for each in datasets]
    counts = Counter(names)
    names = [
        _longer(name, each) if counts[name] > 1 else name for name, each in zip(names, datasets, strict=True)
    ]
    unique: list[str] = []
    for name in names:
        numbered = (f"{name}-{number}" for number in range(2, len(names) + 2))
        unique.append(next(each for each in (name, *numbered) if each not in unique))
    return unique


def _longer(name: str, dataset: Dataset) -> str:
    if _hub_id(dataset):
        return "/".join(filter(None, (name, dataset.name, dataset.split)))
    parts = [part for part in without_query(redact(dataset.path[0])).split("/") if part and "*" not in part]
    return "/".join([*parts[-2:-1], name])
