"""The key `dedup_against` of `task=clean`: earlier corpora, whose rows count as seen and are not written."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from prep.core.errors import PrepError, SettingsError
from prep.core.secrets import redact
from prep.core.settings import as_plain, keys_of, list_of, parse_settings
from prep.core.untrusted import printable, some
from prep.engine.job import Job
from prep.engine.lineage import owner_of
from prep.engine.manifest import Manifest
from prep.stores.files import File, Input, is_http
from prep.text.dataset import Dataset, DatasetFiles
from prep.text.source import dataset_entries

log = logging.getLogger(__name__)

INDEX = "__index__"
"""The folder of an output's index. `datasets`, pyarrow and Spark all pass over such a name, and `cp` does not."""
INDEX_VERSION = 1
"""It goes up with any change to the index's layout, or to how documents are hashed."""
EDITING_FILTERS = "c4", "refinedweb"
_PATHS = dict(keys_of(Dataset))["path"].parse


def parse_earlier(value: Any) -> tuple[Any, ...]:
    """Parse a corpus or a list of them. Each is a path, or a mapping with the keys of `dataset`."""

    def entry(given: Any) -> Any:
        keys = given if isinstance(given, Mapping) else {"path": [given]}
        dataset = parse_settings(Dataset, keys)
        if not dataset.path:
            raise SettingsError("each corpus needs a path, as in {path: my/corpus, column: content}")
        plain = {name: getattr(dataset, name) for name in as_plain(dataset) if keys.get(name) is not None}
        plain = {name: list(each) if isinstance(each, tuple) else each for name, each in plain.items()}
        return dataset.path[0] if len(plain) == len(dataset.path) == 1 else plain

    return tuple(list_of(entry)(_PATHS(value) if isinstance(value, str) else value))


@dataclass(frozen=True)
class EarlierCorpus:
    name: str
    dataset: Dataset
    source: DatasetFiles
    manifest: Manifest | None
    """Set if `clean` wrote it."""
    lacks: Collection[str]
    """The job's Steps that edit text and have not been applied to it, by their reasons."""
    index: Mapping[str, File] = field(default_factory=dict)
    """The files of its index by name, if it has one that serves this job."""

    @property
    def inputs(self) -> list[Input]:
        if self.manifest and self.index:
            return [self.manifest.as_input()]
        return [each if each.role == "hub" else replace(each, role="seen") for each in self.source.inputs]


def resolve_earlier(
    entries: Sequence[Any], own: Dataset, settings: Mapping[str, Any], job: Job, pins: Mapping[str, str]
) -> list[EarlierCorpus]:
    """List the files of each corpus, without reading them. Those that have an index come first.

    `settings` are the job's, as a manifest stores them.
    """
    if entries and settings["dedup"] == "none":
        raise SettingsError("dedup_against needs dedup=exact or dedup=near, to say what a duplicate is.")
    found = list[EarlierCorpus]()
    for entry in entries:
        keys = {"path": [entry]} if isinstance(entry, str) else dict(entry)
        dataset = parse_settings(Dataset, keys)
        try:
            source = dataset.resolve(job, pins, any_split=True)
        except PrepError as error:
            error.args = (f"dedup_against={some([redact(dataset.path[0])])}: {error}",)
            raise
        manifest = _cleaned(source, job)
        # A raw corpus is read as the job's own is, unless it says otherwise. An output names its column itself.
        shared = ("ignore",) if manifest else ("ignore", "column", "document", "markup")
        dataset = replace(dataset, **{name: getattr(own, name) for name in shared if name not in keys})
        names = dataset.label(), *(f"{dataset.label()}-{n + 2}" for n in range(len(found)))
        name = next(each for each in names if each not in {other.name for other in found})
        is_whole = (
            manifest and keys.keys() == {"path"} and len(source.files) == len(dataset_entries(manifest))
        )
        applied = _edits(manifest.settings) if manifest else {}
        lacks = [name for name, keys in _edits(settings).items() if applied.get(name) != keys]
        index = _index_of(manifest, settings, lacks) if manifest and is_whole else {}
        found.append(EarlierCorpus(name, dataset, source, manifest, lacks, index))
    return sorted(found, key=lambda each: not each.index)


def _edits(settings: Mapping[str, Any]) -> dict[str, Any]:
    names = "edit", "redact", *(name for name in settings["filters"] if name in EDITING_FILTERS)
    return {name: settings[name] for name in names if settings.get(name)}


def _cleaned(source: DatasetFiles, job: Job) -> Manifest | None:
    """Return the manifest of the `clean` job that wrote all these files."""
    first = source.files[0].path
    if (
        is_http(first)
        or first.startswith("hf://")
        or not (owner := owner_of(first))
        or owner[0].task != "clean"
    ):
        return None
    manifest = owner[0]
    if (manifest.url or os.path.realpath(manifest.folder)) == (job.url or os.path.realpath(job.out)):
        raise SettingsError(f"dedup_against names out itself, {printable(job.location)}. Choose another out.")
    folder = first.removesuffix(owner[1].path)
    written = {folder + entry.path for entry in dataset_entries(manifest)}
    return manifest if written.issuperset(file.path for file in source.files) else None


def _index_of(manifest: Manifest, own: Mapping[str, Any], lacks: Sequence[str]) -> dict[str, File]:
    entries = [entry for entry in manifest.files if (entry.info or {}).get("index") == INDEX_VERSION]
    settings, listed = manifest.settings, {**manifest.store.files(INDEX), **manifest.store.files("kept")}
    if not entries:
        why = "has no index"
    elif any(settings[name] != own[name] for name in ("dedup", "threshold")[: 1 + (own["dedup"] == "near")]):
        why = "has an index for another dedup or threshold"
    elif lacks:
        why = f"was made without this job's {' and '.join(lacks)}"
    elif not all(entry.matching(listed.get(entry.path)) for entry in (*entries, *dataset_entries(manifest))):
        why = "has lost or changed files"
    else:
        return {entry.path: listed[entry.path] for entry in entries}
    log.info("%s %s, so all its text is read.", printable(manifest.url or str(manifest.folder)), why)
    return {}
