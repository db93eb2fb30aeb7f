"""Turns the errors of Hydra and OmegaConf into short messages that say what to do."""

import contextlib
import datetime
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.object_type import ObjectType
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

from prep.cli.presets import NO_PRESET, PACKAGE, plugin_groups, stored_name
from prep.cli.request import Common
from prep.core.errors import SettingsError
from prep.core.names import slug
from prep.core.replay import escaped, reads_back
from prep.core.settings import keys_of
from prep.core.yaml_files import read_yaml
from prep.tasks import find_task, task_names

ONLY_BASIC_SWEEPER = (
    "Only Hydra's basic sweeper is supported, since a job returns no value to optimise.\n"
    "List the values to try, as in -m tokens=10M,100M."
)
_REWORDED = {
    r"Could not override '([\w/]+)'. No match": (
        "{0} is not a group of this task, or no task is named. See prep task=NAME --help.\n"
        "In a pipeline, it belongs to a step: steps.NAME.{0}=..."
    ),
    r"Could not override '(hydra\.launcher\.[\w.]+)'": (
        "The launcher has no key {}. Choose one first, as in hydra/launcher=joblib; --cfg hydra lists its keys."
    ),
    r"Could not override '(hydra\.[\w.]+)'": "Hydra has no key {}. --cfg hydra lists its keys.",
    r"Could not delete from config. '([\w.-]+)' does not exist": (
        "~{0} has nothing to delete: {0} is not set. {0}=null gives a key its default."
    ),
    r"(?s).*(?:Key 'params' not in|Could not find 'hydra/sweeper/)": ONLY_BASIC_SWEEPER,
    r"Sweep parameters '\+*(.*)' requires --multirun": "{} is a sweep, so it needs -m.",
    r"Error parsing override '\+*(.*)'\s+\w+Error while evaluating '.*?': (.*)": "Cannot evaluate {}: {}",
}


@contextlib.contextmanager
def hydra_errors(key: str = "") -> Iterator[None]:
    """Raise SettingsError in place of the errors of Hydra, OmegaConf and YAML. `key` is the one being read."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        raise SettingsError(_message(error, key)) from error


def _message(error: BaseException, key: str = "") -> str:
    key = getattr(error, "full_key", None) or key
    message = re.split(r"\n\s*(?:Config search path|full_key|See https)", str(error))[0].strip()
    message = re.sub(r"\w+ raised while resolving interpolation: ", "", message)
    message = (
        message.replace("In 'prep_primary'", "In the config file").replace("\n\t", " ").replace("\n\n", "\n")
    )
    for pattern, wording in _REWORDED.items():
        if found := re.match(pattern, message):
            return wording.format(*found.groups())
    if message.startswith("Missing mandatory value") and key:
        return f"{key} is marked ??? in a config, so it must be given: {key}=..."
    if variable := re.search(r"Environment variable '(\w+)' not found", message):
        return f"{key or 'A key'} is read from ${variable[1]}, which is not set."
    if isinstance(error, OmegaConfBaseException) and key:
        return f"{key}: {message}"
    return f"{message}: {_message(error.__cause__)}".removeprefix(": ") if error.__cause__ else message


_COUNT = re.compile(r"[1-9][0-9]{0,2}(_[0-9]{3})+|[1-9][0-9]{0,2}(\.[0-9]+)?[eE][+-]?[0-9]{1,2}")


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """OmegaConf's rules for scalars, on the C parser for a quicker start."""

    yaml_implicit_resolvers = get_yaml_loader().yaml_implicit_resolvers


def read_preset(path: Path, name: str) -> Any:
    """Read the preset `group/option`. Unlike in Hydra, values such as `1.10` and `007` stay text."""

    def keeps_type(keys: tuple[str, ...], text: str) -> bool:
        top = {name.partition("/")[0], *keys[:1]}
        # Counts such as 3e9 stay numbers, since output paths that interpolate them must not change.
        return "hydra" in top or ("metadata" not in keys and _COUNT.fullmatch(text) is not None)

    return read_yaml(path, keeps_type, _Loader) or {}


class PresetFolder(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return "yaml"

    def is_group(self, config_path: str) -> bool:
        return super().is_group(stored_name(config_path))

    def is_config(self, config_path: str) -> bool:
        return super().is_config(stored_name(config_path))

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return super().list(stored_name(config_path), results_filter)

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(stored_name(config_path)))
        try:
            config = OmegaConf.create(read_preset(path, config_path))
            header = self._get_header_dict(path.read_text("utf-8"))
        except (OSError, ValueError) as error:
            raise ConfigLoadError(f"Cannot read {path}: {error}") from None
        return ConfigResult(self.provider, self.full_path(), config, header)


class TaskKeys(ConfigSource):
    """Serves `prep_keys/<task>`, `task/<plugin>` and `<group>/no_preset`. Only the chosen task is imported."""

    @staticmethod
    def scheme() -> str:
        return "tasks"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path in ("", "task", "prep_keys")

    def is_config(self, config_path: str) -> bool:
        group, _, name = config_path.removesuffix(".yaml").rpartition("/")
        # Hydra asks for `task/None` while no task is chosen.
        return (group in ("task", "prep_keys") and name != "None") or name == NO_PRESET

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return task_names() if config_path == "task" and results_filter != ObjectType.GROUP else []

    def load_config(self, config_path: str) -> ConfigResult:
        group, _, name = config_path.removesuffix(".yaml").rpartition("/")
        body: dict[str, Any] = {}
        if name != NO_PRESET:
            body = _defaults(Common if name == "common" else find_task(name).settings)
            if group == "task":
                body |= {
                    "defaults": ["_self_", *({f"/{each}": None} for each in plugin_groups(name))],
                    "task": name,
                }
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(body), {"package": "_global_"})


def _defaults(settings_type: Any) -> dict[str, Any]:
    """Return the nested keys that have a default which their parser reads back.

    The others are added after composing, as nulls. Added here, they would hide a preset's mandatory `???`.
    """
    tree: dict[str, Any] = {}
    for dotted, key in keys_of(settings_type):
        *groups, name = dotted.split(".")
        table = functools.reduce(lambda outer, inner: outer.setdefault(inner, {}), groups, tree)
        if key.typed is not None and reads_back(key, key.typed, key.default):
            table[name] = escaped(key.typed)
    return tree


_ABSENT = object()
_PATH_KEYS = ("out", "dir", "subdir")
_BRACES = re.compile(r"(\\*)\$\{|\{|\}")


@contextlib.contextmanager
def own_resolvers(now: datetime.datetime) -> Iterator[None]:
    """Register prep's resolvers, and put Hydra's back afterwards, since the caller may be a Hydra app."""
    resolvers: dict[str, Callable[..., Any]] = {
        "now": lambda pattern: now.strftime(pattern),  # one time for all jobs and steps
        "hydra": _hydra,
        "prep_data": lambda name: str(PACKAGE / "data" / name),
        "prep_text": _as_text,
    }
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)
    try:
        yield
    finally:
        setup_globals()


def _hydra(path: str, *, _root_: DictConfig) -> Any:
    """Look up `${hydra:path}`. Hydra's own resolver would put "None" in a path for a mistyped name."""
    if (value := OmegaConf.select(_root_.hydra, path, default=_ABSENT)) is not _ABSENT:
        return value
    if path == "job.id":
        raise LookupError("prep plans every job before Slurm gives it an id. Use ${hydra:job.num}.")
    raise LookupError(f"Hydra has no value {path}. --cfg hydra lists its keys.")


def _as_text(value: Any) -> Any:
    if isinstance(value, DictConfig):
        raise TypeError(
            f"a table cannot be part of a text. Name one of its keys: {', '.join(map(str, value))}."
        )
    return "_".join(slug(str(_as_text(item))) for item in value) if isinstance(value, ListConfig) else value


def join_lists_in_text(config: DictConfig) -> None:
    """Make each list that is interpolated into a text or a path read `a_b`, not `['a', 'b']`."""
    _join_lists(config, OmegaConf.to_container(config))


def _join_lists(config: Any, raw: Any) -> None:
    for name, value in raw.items() if isinstance(raw, dict) else enumerate(raw):
        if isinstance(value, dict | list):
            if name not in ("launcher", "sweeper", "overrides") and "${" in str(value):
                _join_lists(config[name], value)
        elif isinstance(value, str) and "${" in value:
            spans = list(_interpolations(value))
            if spans == [(0, len(value))] and name not in _PATH_KEYS:
                continue  # a whole list, as in `inputs: ${vars.folders}`
            for start, end in reversed(spans):
                value = f"{value[:start]}${{prep_text:{value[start:end]}}}{value[end:]}"
            config[name] = value


def _interpolations(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each outermost `${...}`."""
    depth = start = 0
    for found in _BRACES.finditer(text):
        if depth:
            depth += -1 if found[0] == "}" else 1
            if not depth:
                yield start, found.end()
        elif found[1] is not None and len(found[1]) % 2 == 0:
            depth, start = 1, found.end() - 2
