"""The registry of tasks. A built-in task is one module here, one file in `conf/task/`, and one line below."""

import contextlib
import importlib
import os
from typing import Any

from prep.core.errors import SettingsError, nearest
from prep.engine.lineage import Revisions
from prep.tasks import plugins
from prep.tasks.task import Command, Task

NAMES = (
    "clean",
    "tokenize",
    "mix",
    "shard",
    "merge",
    "convert",
    "split",
    "average",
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
    return list(dict.fromkeys([*NAMES, *(each.name for each in plugins.installed())]))


def find_task(typed: object) -> Command[Any]:
    """Import the task that the user named: a built-in, an installed plugin, or `package.module:TASK`."""
    if typed is None:
        raise SettingsError(f"Say which task to run: task={'|'.join(task_names())}.")
    if (name := str(typed)) in NAMES:
        built_in: Command[Any] = importlib.import_module(f"{__name__}.{name}").TASK
        return built_in
    if ":" in name or name.endswith(".py"):
        if (task := plugins.load_reference(name)).name in NAMES:
            raise SettingsError(f"The plugin {name} needs another name: {task.name} is a built-in task.")
        _loaded_by_reference[task.name] = task
        return task
    if plugin := plugins.load_installed(name):
        return plugin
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
        return find_task(name) if name in NAMES else plugins.load_installed(name)
    return None


def revisions_of(name: str) -> Revisions:
    """Return the corrections of the task that a manifest names."""
    return Revisions(task.corrections if isinstance(task := task_named(name), Task) else ())
