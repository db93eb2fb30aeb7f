"""The adapter to Hydra: prep's config sources and resolvers, Hydra's errors, and every use of its private modules."""

import argparse
import contextlib
import datetime
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import env_override, setup_globals
from hydra.errors import (
    ConfigCompositionException,
    HydraException,
    MissingConfigException,
    OverrideParseException,
)
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from omegaconf.resolvers import oc

from prep.cli.overrides import as_typed, is_choice, key_of
from prep.cli.presets import (
    CONF,
    NO_PRESET,
    PACKAGE,
    Presets,
    folder_of,
    package_of,
    plugin_groups,
    read_config,
    stored_name,
)
from prep.cli.request import Common
from prep.core.errors import SettingsError, one_line
from prep.core.replay import escaped, reads_back
from prep.core.settings import keys_of
from prep.core.untrusted import slug
from prep.tasks import find_task, task_names

ONLY_BASIC_SWEEPER = (
    "Only Hydra's basic sweeper is supported, since a job returns no value to optimise.\n"
    "List the values to try, as in -m tokens=10M,100M."
)
_PRIMARY = "prep_config_file"
_ABSENT = object()
_PATH_KEYS = ("out", "dir", "subdir")
_BRACES = re.compile(r"(\\*)\$\{|\{|\}")


def with_hydra_plugins(presets: Presets) -> Presets:
    """Add the config folders of Hydra's own search-path plugins."""
    entries = create_config_search_path(str(CONF)).get_path()
    paths = (str(each.path) for each in entries if each.provider not in ("hydra", "main", "schema"))
    return presets.with_folders(filter(None, map(folder_of, paths)))


@contextlib.contextmanager
def config_loader(presets: Presets, now: datetime.datetime) -> Iterator[ConfigLoader]:
    """Set Hydra up for prep, and put its global state back afterwards, since the caller may be a Hydra app."""
    before = version.VersionBase.instance().version_base, HydraConfig.instance().cfg
    resolvers: dict[str, Callable[..., Any]] = {
        "now": lambda pattern: now.strftime(pattern),  # one time for all jobs and steps
        "hydra": _hydra_value,
        "oc.env": _variable,
        "prep_data": lambda name: str(PACKAGE / "data" / name),
        "prep_text": _as_text,
    }
    try:
        version.setbase("1.3")
        setup_globals()
        for name, resolver in resolvers.items():
            OmegaConf.register_new_resolver(name, resolver, replace=True)
        for source in PresetFolder, TaskKeys:
            Plugins.instance().register(source)
        first, *others = (f"yaml://{folder}" for folder in presets.folders)
        search_path = create_config_search_path(first)
        for path in [*others, "tasks://"]:
            search_path.prepend("prep", path, SearchPathQuery(provider="schema"))
        yield ConfigLoaderImpl(search_path)
    finally:
        setup_globals()
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
        version.VersionBase.instance().version_base, HydraConfig.instance().cfg = before


def load(loader: ConfigLoader, primary: Mapping[str, Any] | None, overrides: Sequence[str]) -> DictConfig:
    """Compose a config. Without a primary config of the user's, that is prep's config.yaml."""
    name = "config" if primary is None else _PRIMARY
    with hydra_errors():
        if primary is not None:
            ConfigStore.instance().store(name, primary)
        try:
            return loader.load_configuration(name, list(overrides), RunMode.RUN)
        except ConfigCompositionException:
            if (corrected := _corrected(loader, primary, name, overrides)) == list(overrides):
                raise
            return load(loader, primary, corrected)
        except KeyError as error:  # Hydra reads the variables of hydra.job.env_copy without a check
            if (variable := str(error.args[0])) not in os.environ:
                with env_override({variable: ""}):
                    if variable in load(loader, primary, overrides).hydra.job.env_copy:
                        raise SettingsError(
                            f"hydra.job.env_copy names ${variable}, which is not set."
                        ) from None
            raise


def _corrected(
    loader: ConfigLoader, primary: Mapping[str, Any] | None, name: str, overrides: Sequence[str]
) -> list[str]:
    """Find what is wrong with overrides that did not compose. Raise, or return them with a needless `+` removed."""

    def groups_with(*choices: str) -> dict[str, Any]:
        return dict(
            loader.compute_defaults_list(name, list(choices), RunMode.MULTIRUN).overrides.known_choices
        )

    for parsed in OverridesParser.create().parse_overrides(list(overrides)):
        if parsed.is_sweep_override():
            raise SettingsError(f"{as_typed(str(parsed.input_line))} is a sweep, so it needs -m.")
    choices = [each for each in overrides if is_choice(each)]
    roots = [each for each in choices if key_of(each) in ("task", "experiment", "hydra/sweeper")]
    if (in_roots := groups_with(*roots))["hydra/sweeper"] != "basic":
        raise SettingsError(ONLY_BASIC_SWEEPER)
    # To prep, `+group=x` and `group=x` are the same. Hydra refuses to append a group that a preset has listed.
    listed = set(in_roots)
    for each in (choice for choice in choices if choice.startswith("+")):
        alone = each.lstrip("+") if key_of(each) in in_roots else each
        listed |= groups_with(*roots, alone).keys() - {key_of(each)}
    corrected = [
        each.lstrip("+") if each in choices and key_of(each) in listed else each for each in overrides
    ]
    if corrected != list(overrides):
        return corrected
    for group in (key_of(each) for each in choices if not each.startswith(("+", "hydra/"))):
        if group not in listed:
            raise SettingsError(
                f"{group} is not a group of this task, or no task is named. See prep task=NAME --help.\n"
                f"In a pipeline, it belongs to a step: steps.NAME.{group}=..."
            )
    if deleted := [key_of(each)[1:] for each in overrides if each.startswith("~")]:
        config = load(loader, primary, [each for each in overrides if not each.startswith("~")])
        for key in deleted:
            if key not in config.hydra.runtime.choices and OmegaConf.select(config, key) is None:
                raise SettingsError(
                    f"~{key} has nothing to delete: {key} is not set. {key}=null gives a key its default."
                )
    return corrected


@contextlib.contextmanager
def hydra_errors(key: str = "") -> Iterator[None]:
    """Raise SettingsError in place of the errors of Hydra, OmegaConf and YAML. `key` is the one being read."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        raise SettingsError(_message(error, key)) from error


def _message(error: BaseException, key: str = "") -> str:
    cause = error.__cause__
    if isinstance(error, MissingConfigException):
        if str(error.missing_cfg_file).startswith("hydra/sweeper/"):
            return ONLY_BASIC_SWEEPER
        choices = f" The choices: {', '.join(error.options)}." if error.options else ""
        return f"There is no preset {error.missing_cfg_file}.{choices}"
    if isinstance(error, OverrideParseException):
        why = one_line(cause) if cause else "it does not follow Hydra's override grammar."
        return f"Cannot evaluate {as_typed(error.override)}: {why}"
    if isinstance(error, OmegaConfBaseException):
        key = error.full_key or key
        if isinstance(error, MissingMandatoryValue):
            return f"{key} is marked ??? in a config, so it must be given: {key}=..."
        inner = error.__context__
        while isinstance(inner, OmegaConfBaseException):
            inner = inner.__context__
        if isinstance(inner, _UnsetVariable):
            return f"{key or 'A key'} is read from ${inner}, which is not set."
        # A resolver's own error needs no wrapping. OmegaConf adds lines about its types to the others.
        said = str(inner) if isinstance(inner, _ResolverError) else str(error).partition("\n")[0]
        return f"{key}: {said}" if key else said
    if isinstance(cause, KeyError | AttributeError) and (key := getattr(cause, "full_key", "")):
        if key.startswith("hydra.launcher."):
            return (
                f"The launcher has no key {key}. Choose one first, as in hydra/launcher=joblib; "
                "--cfg hydra lists its keys."
            )
        if key.startswith("hydra."):
            return f"Hydra has no key {key}. --cfg hydra lists its keys."
    if not cause and isinstance(quoted := error.__context__, OmegaConfBaseException):
        return " ".join(str(error).replace(str(quoted), _message(quoted)).split())
    return f"{one_line(error)}: {_message(cause)}".removeprefix(": ") if cause else one_line(error)


class PresetFolder(FileConfigSource):
    """A folder of presets. Unlike in Hydra's own, values such as `1.10` and `007` stay text."""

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
            config = OmegaConf.create(read_config(path, config_path) or {})
            header = {"package": package_of(path, config_path)}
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
        if name == "common":
            body = _defaults(Common) | {"task": None}
        elif name != NO_PRESET:
            body = _defaults(find_task(name).settings)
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


class _ResolverError(Exception):
    """Raised by one of prep's resolvers. OmegaConf wraps it."""


class _UnsetVariable(_ResolverError):
    """Holds the name of an environment variable."""


def _variable(name: str, *default: Any) -> str | None:
    if not default and name not in os.environ:
        raise _UnsetVariable(name)
    return oc.env(name, *default)


def _hydra_value(path: str, *, _root_: DictConfig) -> Any:
    """Look up `${hydra:path}`. Hydra's own resolver would put "None" in a path for a mistyped name."""
    if (value := OmegaConf.select(_root_.hydra, path, default=_ABSENT)) is not _ABSENT:
        return value
    if path == "job.id":
        raise _ResolverError("prep plans every job before Slurm gives it an id. Use ${hydra:job.num}.")
    raise _ResolverError(f"Hydra has no value {path}. --cfg hydra lists its keys.")


def _as_text(value: Any) -> Any:
    if isinstance(value, DictConfig):
        names = ", ".join(map(str, value))
        raise _ResolverError(f"a table cannot be part of a text. Name one of its keys: {names}.")
    return "_".join(slug(str(_as_text(item))) for item in value) if isinstance(value, ListConfig) else value


def join_lists_in_text(config: Any, raw: Any) -> None:
    """Make each list that is interpolated into a text or a path read `a_b`. `raw` is the config, unresolved."""
    for name, value in raw.items() if isinstance(raw, dict) else enumerate(raw):
        if isinstance(value, dict | list):
            if name not in ("launcher", "sweeper", "overrides") and "${" in str(value):
                join_lists_in_text(config[name], value)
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


def log_info(loader: ConfigLoader, config: DictConfig, topic: str) -> None:
    """Have Hydra log one topic of `--info`, for the config that was composed last."""
    overrides: Any = OmegaConf.to_container(config.hydra.overrides)
    with hydra_errors():
        name = config.hydra.job.config_name
        Hydra("prep", loader).show_info(topic, name, [*overrides["hydra"], *overrides["task"]])


def hydra_help(loader: ConfigLoader, config: DictConfig, parser: argparse.ArgumentParser) -> str:
    """Return Hydra's page for `--hydra-help`, filled with prep's flags."""
    with hydra_errors():
        return Hydra("prep", loader).get_help(config.hydra.hydra_help, OmegaConf.create(), parser, False)


def hydra_launcher(loader: ConfigLoader, config: DictConfig, job: Callable[[DictConfig], None]) -> Launcher:
    with hydra_errors():
        return Plugins.instance().instantiate_launcher(HydraContext(loader, Callbacks(config)), job, config)
