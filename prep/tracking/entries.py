"""Converts settings and manifests to params, metrics, tags and datasets that MLflow accepts, without secrets."""

import hashlib
import json
import math
import numbers
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict, TypeVar
from urllib.parse import urlencode

from prep.core.secrets import redact, redact_all
from prep.engine.manifest import SUFFIX, Manifest
from prep.stores.files import Input

HOLDS = "prep.holds."
"""Followed by an artifact's key, this tag marks the runs that built or reused it."""
DESCRIPTION = "mlflow.note.content"
KEY_LIMIT = 250
VALUE_LIMIT = 6000
DATASET_LIMIT = 20
"""If a role has more inputs than this, they are recorded as one dataset."""
METRIC_LIMIT = 1000
_COMPARED_RUNS = 100
"""The ids of this many fit in a tag."""
_NOT_METRICS = ("tokenizer", "commonest")
"""Stats whose numbers, such as the EOT's id, mean nothing in a plot."""

T = TypeVar("T")


class RunStart(TypedDict):
    """What is recorded when a job starts."""

    key: str
    """Identifies the run before MLflow has given it an id."""
    experiment: str | None
    experiment_id: str | None
    name: str
    time_ms: int
    parent_key: str | None
    params: dict[str, str]
    tags: dict[str, str]
    files: dict[str, str]


class RunEnd(TypedDict):
    """What is recorded when a job ends."""

    status: str
    time_ms: int
    metrics: dict[str, float]
    tags: dict[str, str]
    datasets: list[tuple[str, dict[str, str]]]
    """The role of each, and the arguments of MLflow's `Dataset`."""
    made_from: dict[str, str]
    """The keys and names of the artifacts that it read."""
    files: dict[str, str]


def clean(text: str) -> str:
    """Remove secrets, and escape the lone surrogates and NULs that databases refuse."""
    return redact(text).encode(errors="backslashreplace").decode().replace("\0", r"\x00")


def cut(text: str, limit: int = VALUE_LIMIT) -> str:
    """Shorten a text to `limit` characters."""
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert settings to JSON types, and remove secrets."""
    return dict(redact_all(json.loads(json.dumps(settings, default=str))))


def leaves(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of a nested mapping."""
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def with_valid_keys(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Make the keys valid for MLflow, since one bad key loses a whole batch. Distinct keys stay distinct."""
    valid: dict[str, T] = {}
    for key, value in dict(pairs).items():
        safe = re.sub(r"[^\w.:/ -]", "_", redact(key))
        # MLflow also refuses a key that would not be its own normal form as a relative path.
        if posixpath.normpath(safe) != safe or safe == "." or safe.startswith(("/", "..")):
            safe = re.sub(r"[./]", "_", safe) or "_"
        while len(safe) > KEY_LIMIT or safe in valid:
            safe = f"{safe[: KEY_LIMIT - 9]}-{_digest(safe + key)[:8]}"
        valid[safe] = value
    return valid


def texts(pairs: Iterable[tuple[str, object]]) -> dict[str, str]:
    """Convert pairs to params or tags."""
    return with_valid_keys((key, cut(clean(as_text(value)))) for key, value in pairs)


def named(manifests: Sequence[Manifest]) -> dict[str, Manifest]:
    """Map artifact names to manifests, numbering the names that occur more than once."""
    by_name: dict[str, Manifest] = {}
    for number, manifest in enumerate(manifests, 1):
        by_name[f"{manifest.name}-{number}" if manifest.name in by_name else manifest.name] = manifest
    return by_name


def metrics_of(manifests: Sequence[Manifest], own: Mapping[str, float]) -> dict[str, float]:
    """Collect the finite numbers in the manifests' stats, and add the job's own metrics."""
    pairs: list[tuple[str, Any]] = []
    for name, manifest in named(manifests).items():
        measures = {key: value for key, value in manifest.stats.items() if key not in _NOT_METRICS}
        pairs += leaves(measures, f"{name}." if len(manifests) > 1 else "")
    for each in manifests[0].ranks if manifests else ():
        pairs += [(f"rank.{each['rank']}.{name}", each[name]) for name in ("seconds", "bytes")]
    # MLflow would store an infinity as 1.8e308, and None raises.
    finite = [(key, float(value)) for key, value in pairs if _is_finite(value)][:METRIC_LIMIT]
    return with_valid_keys(finite + [(key, float(value)) for key, value in own.items() if _is_finite(value)])


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def tags_of(manifests: Sequence[Manifest]) -> dict[str, str]:
    tags = {}
    for name, manifest in named(manifests).items():
        tags[f"prep.artifact.{name}.path"] = manifest.location
        tags[f"prep.artifact.{name}.fingerprint"] = manifest.fingerprint
        tags[HOLDS + manifest.key] = "true"
        tags |= {f"prep.version.{library}": version for library, version in manifest.versions.items()}
    return tags


def link_to_comparison(arms: Sequence[Mapping[str, str]]) -> str:
    """Write a Markdown link to MLflow's page that compares runs."""
    ids = {
        "runs": [arm["run_id"] for arm in arms[:_COMPARED_RUNS]],
        "experiments": sorted({arm["experiment_id"] for arm in arms}),
    }
    query = urlencode({name: json.dumps(each, separators=(",", ":")) for name, each in ids.items()})
    return f"[Compare the {'first ' * (len(arms) > _COMPARED_RUNS)}{len(ids['runs'])} arms](#/compare-runs?{query})"


def shared_settings(jobs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the dotted keys that have one value in all jobs."""
    first, *others = (dict(leaves(plain(each))) for each in jobs)
    return {key: value for key, value in first.items() if all(each.get(key) == value for each in others)}


def inputs_of(manifests: Sequence[Manifest]) -> list[Input]:
    return list(dict.fromkeys(entry for manifest in manifests for entry in manifest.inputs))


def datasets_of(manifests: Sequence[Manifest]) -> list[tuple[str, dict[str, str]]]:
    by_role = defaultdict(list)
    for entry in inputs_of(manifests):
        by_role[entry.role].append(entry)
    datasets = []
    for role, inputs in by_role.items():
        groups = [inputs] if len(inputs) > DATASET_LIMIT else [[entry] for entry in inputs]
        datasets += [(role, _dataset(role, group)) for group in groups]
    return datasets


def short_name(path: str) -> str:
    """Name an absolute path by its last part. A URL, a hub id or a relative path stays whole."""
    return posixpath.basename(path) if posixpath.isabs(path) else path


def _dataset(role: str, inputs: Sequence[Input]) -> dict[str, str]:
    path = clean(inputs[0].path)
    name = short_name(path)
    if name.endswith(SUFFIX):
        # Manifests of one kind share a name; their folders tell them apart.
        name = "/".join(path.removesuffix(SUFFIX).split("/")[-2:])
    profile: dict[str, object] = {"files": len(inputs), "bytes": sum(entry.bytes or 0 for entry in inputs)}
    if len(inputs) > 1:
        # Redacted first: a common prefix could end inside a password.
        path = posixpath.commonprefix([clean(entry.path) for entry in inputs]).rpartition("/")[0]
        name = f"{posixpath.basename(path) or role} ({len(inputs):,} files)"
    elif inputs[0].version:
        profile["version"] = clean(inputs[0].version)
    is_web = path.startswith(("http://", "https://"))
    return {
        "name": cut(name or role, 500),
        "digest": _digest(repr([(redact(i.path), i.bytes, i.mtime_ns, i.version) for i in inputs])),
        "source_type": "http" if is_web else "local",
        "source": json.dumps({"url" if is_web else "uri": cut(path, 4000)}),
        "profile": json.dumps(profile),
    }


def manifest_files(manifests: Sequence[Manifest]) -> dict[str, str]:
    """Serialise each manifest for upload, without the long lists that are stored beside it."""
    files = {}
    for name, manifest in named(manifests).items():
        secret_free = replace(
            manifest,
            settings=plain(manifest.settings),
            identity=plain(manifest.identity),
            selection=plain(manifest.selection),
            tracking={},  # it may name an earlier run, or one in another store
        )
        files[clean(name) + SUFFIX] = b"".join(dict(secret_free.serialise())[manifest.path.name]).decode()
    return files


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
