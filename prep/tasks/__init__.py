"""The registry of tasks. A built-in task is one module here, one file in `conf/task/`, and one line below.

Listing the tasks imports none of them, nor the engine, so that help is quick.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from prep.core.errors import SettingsError, nearest
from prep.core.user_code import REFERENCE, search_working_folder

if TYPE_CHECKING:
    from prep.engine.lineage import Revisions
    from prep.tasks.task import Command

NAMES = (
    "clean",
    "stats",
    "train_tokenizer",
    "tokenize",
    "mix",
    "shard",
    "merge",
    "convert",
    "split",
    "average",
    "evaluate",
    "gguf_extract",
    "sft",
    "samples",
    "hidden_states",
    "pipeline",
    "inspect",
    "verify",
    "diff",
    "sync",
)

_loaded_by_reference: dict[str, Command[Any]] = {}


def task_names() -> list[str]:
    """List the built-in tasks, then the installed plugins."""
    return list(dict.fromkeys([*NAMES, *(each.name for each in installed())]))


def find_task(typed: object) -> Command[Any]:
    """Import the task that the user named: a built-in, an installed plugin, or `package.module:TASK`."""
    if typed is None:
        raise SettingsError(f"Say which task to run: task={'|'.join(task_names())}.")
    if (name := str(typed)) in NAMES:
        built_in: Command[Any] = importlib.import_module(f"{__name__}.{name}").TASK
        return built_in
    from prep.tasks.plugins import load

    if ":" in name or name.endswith(".py"):
        if not REFERENCE.fullmatch(name):
            raise SettingsError(
                f"{name} is not of the form package.module:TASK. For lab/thin.py, write lab.thin:TASK."
            )
        search_working_folder()
        if (task := load(name, f"The plugin {name}")).name in NAMES:
            raise SettingsError(f"The plugin {name} needs another name: {task.name} is a built-in task.")
        _loaded_by_reference[task.name] = task
        return task
    if len(entries := [each for each in installed() if each.name == name]) > 1:
        raise SettingsError(
            f"The packages {' and '.join(each.package for each in entries)} both have a task {name}.\n"
            f"Uninstall one, or name the module, as in task={entries[0].reference}."
        )
    if entries:
        return load(entries[0].reference, f"The plugin {name} of the package {entries[0].package}", name)
    names = task_names()
    is_module = "." in name or os.path.isfile(f"{name}.py")
    hint = f" For a module of your own, write task={name}:TASK." if is_module else nearest(name, names)
    raise SettingsError(f"Unknown task {name}.{hint} The tasks: {', '.join(names)}.")


def task_named(name: str) -> Command[Any] | None:
    """Return the task that a manifest names, or None if it is unknown or broken.

    A manifest is data, so a module path in it is never imported.
    """
    if name in _loaded_by_reference:
        return _loaded_by_reference[name]
    with contextlib.suppress(SettingsError):
        return None if ":" in name else find_task(name)
    return None


def revisions_of(name: str) -> Revisions:
    """Return the corrections of the task that a manifest names."""
    from prep.engine.lineage import Revisions

    return Revisions(getattr(task_named(name), "corrections", ()))


class Installed(NamedTuple):
    """An entry point of the group `prep.tasks`."""

    name: str
    reference: str
    package: str
    summary: str
    """The package's one-line description, which is known without importing it."""


def installed() -> tuple[Installed, ...]:
    """List the installed plugins without importing any."""
    return _installed(tuple(sys.path))


@functools.cache
def _installed(search_path: tuple[str, ...]) -> tuple[Installed, ...]:
    from importlib.metadata import entry_points

    found = []
    for entry in entry_points(group="prep.tasks"):
        assert entry.dist
        about = entry.dist.metadata.json
        found.append(Installed(entry.name, entry.value, str(about["name"]), str(about.get("summary", ""))))
    return tuple(sorted(found, key=lambda each: (each.name, each.package)))
