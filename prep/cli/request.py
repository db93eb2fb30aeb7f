"""Checks and parses a job's config into a request: the task, its settings, and how to run it."""

import functools
import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from prep.core.errors import SettingsError, nearest
from prep.core.replay import as_config, escaped, map_texts, texts_in, typed_differently
from prep.core.secrets import redact, redact_all, remember_secrets
from prep.core.settings import (
    Role,
    as_plain,
    chosen,
    flag,
    group,
    key,
    keys_of,
    list_of,
    location,
    parse_settings,
    positive,
    table_of,
    text,
)
from prep.core.untrusted import slug
from prep.core.user_code import REFERENCE
from prep.engine.job import Job, Layout, Recipe
from prep.engine.lineage import Revisions
from prep.engine.manifest import digest, portable
from prep.stores.files import is_http
from prep.tasks import NAMES, find_task
from prep.tasks.task import Command, Task
from prep.tracking.settings import Tracking

_SOURCES = ("input", "inputs", "dataset.path")
_SYNONYMS = {
    **dict.fromkeys(("output_dir", "output_path", "out_dir", "save_dir"), ("out",)),
    **dict.fromkeys(("num_proc", "num_workers", "threads"), ("workers",)),
    **dict.fromkeys(("data", "source", "checkpoint", *_SOURCES), _SOURCES),
    "overwrite": ("force",),
    "text_column": ("dataset.column",),
    "format": ("trainer", "variants"),
    "model": ("tokenizer.name", "input"),
    "tokenizer.name": ("model",),
}
"""What other tools or other tasks call a key, and the keys that may be meant."""


@dataclass(frozen=True)
class Common:
    """The keys of every task."""

    out: str | None = key(
        None, location, "The folder or URL written to. By default outputs/<task>/<name>-<hash>."
    )
    staging: str | None = key(
        None, location, "Where files wait for their upload when `out` is a URL. By default outputs/.staging."
    )
    force: bool = key(False, flag, "Replace another request's artifact, or files that prep did not write.")
    dry_run: bool = key(False, flag, "Print what would be read, written and skipped, and do none of it.")
    workers: int | None = key(
        None, positive, "Threads. By default, the CPUs that this process may use, or one for each Ray worker."
    )
    vars: dict[str, Any] | None = key(
        None,
        table_of(lambda value: value),
        "Your own variables: set vars.NAME=VALUE and use ${vars.NAME}. Recorded, but not fingerprinted.",
    )
    plugins: tuple[str, ...] = key(
        (),
        list_of(text),
        "Tasks that are not installed, as package.module:TASK, so that verify, inspect and sync know them.",
    )
    layout: Layout = group(Layout)
    tracking: Tracking = group(Tracking)


@dataclass(frozen=True)
class Request:
    task: Command[Any]
    settings: Any
    common: Common
    job: Job
    values: dict[str, Any] = field(repr=False)
    """The config that it was parsed from."""

    @property
    def label(self) -> str:
        return _label(self.task, self.settings, self.values)

    @property
    def out(self) -> str:
        """The output folder as a value for `out`. A URL keeps its login."""
        return self.job.output.store.location

    @property
    def writes(self) -> bool:
        """False for a query and for a dry run."""
        return isinstance(self.task, Task) and not self.common.dry_run

    def resolved(self) -> dict[str, Any]:
        """Return every key as the job sees it, without secrets."""
        used = {"out": self.job.location, "workers": self.job.workers}
        experiment, _ = self.common.tracking.resolved_experiment()
        used["tracking"] = as_plain(replace(self.common.tracking, experiment=experiment))
        return {"task": self.task.name, **as_plain(self.settings), **as_plain(self.common), **used}

    def config(self) -> dict[str, Any]:
        """Return a config that makes the same files again, in one process and without replacing others."""
        common = replace(self.common, out=self.out, force=False, layout=Layout())
        config = {"task": self.values["task"], **as_config(self.settings, self.values)}
        config |= as_config(common, self.values) | {"vars": self.values.get("vars")}
        return dict(escaped(redact_all(config)))


def known_keys(task: Command[Any]) -> set[str]:
    return {"task", *(name for kind in (Common, task.settings) for name, _ in keys_of(kind))}


def unknown_keys(values: Mapping[str, Any], known: set[str], prefix: str = "") -> Iterator[str]:
    """Yield the dotted keys of a config that are not known."""
    for name, value in values.items():
        if (dotted := f"{prefix}{name}") in known:
            continue
        if isinstance(value, Mapping) and value:
            yield from unknown_keys(value, known, f"{dotted}.")
        elif not any(other.startswith(f"{dotted}.") for other in known):
            yield dotted


def check_keys(values: Mapping[str, Any], groups: list[str]) -> Command[Any]:
    """Return the config's task, or raise if the config has a key that the task does not know."""
    task = find_task(typed := values.get("task"))
    known = known_keys(task)
    for name in unknown_keys(values, known):
        meant = sorted(other for other in known if other.endswith(f".{name}"))
        meant += [other for other in _SYNONYMS.get(name, ()) if other in known]
        hint = f" Did you mean {meant[0]}?" if meant else nearest(name, [*known, *groups])
        hint = hint or " Your own variables go under vars."
        example = f"Example: prep task={typed} {task.example}\nSee prep task={typed} --help."
        raise SettingsError(f"task={task.name} has no key {name}.{hint}\n{example}")
    return task


def parse_request(values: dict[str, Any]) -> Request:
    remember_secrets(values)
    task = check_keys(values, [])
    shared = {each.name for each in fields(Common)}
    common = parse_settings(Common, {name: value for name, value in values.items() if name in shared})
    settings = _settings(task, values)
    for reference in common.plugins:
        find_task(reference)
    typed = {} if values["task"] in NAMES else _typed_for_plugin(task, settings, values)
    out = common.out or _default_out(task, settings, values)
    workers = common.workers or common.layout.cpus()
    revisions = Revisions(task.corrections if isinstance(task, Task) else ())
    job = Job(task.name, Path(out).absolute(), workers, common.force, common.layout, revisions, typed=typed)
    if common.layout.ray and isinstance(task, Task):
        named = [each.split(":") for _, each in texts_in(values) if REFERENCE.fullmatch(each)]
        in_script = {name.partition(".")[0] for module, name in named if module == "__main__"}
        script = {name: value for name, value in vars(sys.modules["__main__"]).items() if name in in_script}
        modules = sorted({module for module, _ in named})
        job = replace(job, recipe=Recipe(functools.partial(task.plan, settings), modules, script))
    if common.staging and "://" in common.staging:
        raise SettingsError("staging must be a folder on a file system, not a URL.")
    if "://" in out:
        _check_url(out)
        job = job.writing_to(out, Path(common.staging or "outputs/.staging").absolute())
    return Request(task, settings, common, job, values)


def _settings(task: Command[Any], values: Mapping[str, Any]) -> Any:
    shared = {"task", *(each.name for each in fields(Common))}
    return parse_settings(task.settings, {name: each for name, each in values.items() if name not in shared})


def _label(task: Command[Any], settings: Any, values: Mapping[str, Any]) -> str:
    """Name a job. URLs are masked first, since no later mask would recognise a query within a name."""
    masked = map_texts(values, lambda each: redact(each) if "://" in each else each)
    return slug(task.label(settings if masked == values else _settings(task, masked))) or task.name


def _check_url(url: str) -> None:
    if is_http(url):
        raise SettingsError(
            "out cannot be an HTTP address. Give a folder, or a URL such as s3://bucket/path."
        )
    if "?" in url and not url.startswith("file://"):
        raise SettingsError(
            "out cannot have a query, which would become part of every file's name. Remove all from the `?` on, "
            "and give credentials and options in the environment, as with AWS_PROFILE or AWS_ENDPOINT_URL."
        )


def _typed_for_plugin(task: Command[Any], settings: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Check that a manifest can store a plugin's settings, and return its `Manifest.typed`."""
    for name, value in as_plain(settings).items():
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise SettingsError(
                f"The key {name} of task={task.name} cannot be stored in a manifest: {error}.\n"
                "Its parser must return text, a number, a boolean, or a tuple of them."
            ) from None
    reference = {} if values["task"] == task.name else {"task": values["task"]}
    return reference | typed_differently(settings, values)


def _default_out(task: Command[Any], settings: Any, values: Mapping[str, Any]) -> str:
    if isinstance(task, Task) and (beside_input := task.default_out(settings)):
        return beside_input
    mark = digest(portable([chosen(settings, Role.IDENTITY), chosen(settings, Role.SELECTION)]))[:8]
    return f"outputs/{task.name}/{_label(task, settings, values)}-{mark}"
