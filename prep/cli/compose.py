"""Composes the config of each job with Hydra, and resolves it to plain values."""

import contextlib
import datetime
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.utils import setup_globals
from hydra.errors import ConfigCompositionException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from prep.cli.errors import hydra_errors
from prep.cli.overrides import LISTED, is_choice, key_of, quoted
from prep.cli.presets import COMMON_GROUPS, CONF, NO_PRESET, Presets, folder_of, typed_values
from prep.cli.primary import BASE, primary_config
from prep.cli.records import prepare_file, recorded_jobs, refuse_masked
from prep.cli.request import Common, check_keys
from prep.cli.resolvers import own_resolvers
from prep.cli.sources import PresetFolder, TaskKeys, read_preset
from prep.core import console
from prep.core.errors import SettingsError
from prep.core.settings import keys_of
from prep.tasks import NAMES, find_task

_PRIMARY = "prep_primary"
_DEFAULT_JOB = "experiment=fineweb_edu_3b"
_BARE_TOKENIZE = (
    "No dataset is named, so this is experiment=fineweb_edu_3b: 3B GPT-2 tokens of FineWeb-Edu from the hub, "
    "6 GB, into data/fineweb, unless other keys change that.\nFor your own text, pass dataset.path=..."
)


def with_hydra_plugins(presets: Presets) -> Presets:
    """Add the config folders of Hydra's own search-path plugins."""
    entries = create_config_search_path(str(CONF)).get_path()
    paths = (str(each.path) for each in entries if each.provider not in ("hydra", "main", "schema"))
    return presets.with_folders(filter(None, map(folder_of, paths)))


@contextlib.contextmanager
def composing(presets: Presets) -> Iterator["Composer"]:
    """Give a Composer that leaves Hydra's global state as it was, since the caller may be a Hydra app."""
    before = version.VersionBase.instance().version_base
    version.setbase("1.3")
    setup_globals()
    try:
        with own_resolvers(now := datetime.datetime.now()):
            yield Composer(presets, now)
    finally:
        version.VersionBase.instance().version_base = before


class Composer:
    """Composes the configs of one command."""

    def __init__(self, presets: Presets, now: datetime.datetime) -> None:
        self.presets, self.now = presets, now
        SourcesRegistry.instance().register(PresetFolder)
        SourcesRegistry.instance().register(TaskKeys)
        first, *others = (f"yaml://{folder}" for folder in presets.folders)
        search_path = create_config_search_path(first)
        for path in [*others, "tasks://"]:
            search_path.prepend("prep", path, SearchPathQuery(provider="schema"))
        self.loader = ConfigLoaderImpl(search_path)
        self._previews: dict[tuple[str, ...], DictConfig] = {}

    def compose(self, overrides: Sequence[str], recorded: Mapping[str, Any] | None = None) -> DictConfig:
        """Compose a job from the config file, or from one job of a recorded sweep, and the overrides."""
        body = self._file_body(overrides, recorded)
        refuse_masked(body, overrides)
        return self._load(self._primary_name(body, overrides), overrides)

    def compose_step(self, keys: Mapping[str, Any], overrides: Sequence[str]) -> DictConfig:
        """Compose one step of a pipeline."""
        return self._load(self._store(primary_config(keys, overrides, self.presets, True)), overrides)

    def preview(self, overrides: Sequence[str]) -> DictConfig:
        """Compose only what can set the task or Hydra's own keys. The result is shared, so do not change it."""
        built_in = Presets().groups() - {"task", "experiment"}
        own = tuple(
            each
            for each in overrides
            if key_of(each).lstrip("~").startswith("hydra")
            or (is_choice(each) and key_of(each).partition("@")[0] not in built_in)
        )
        if own not in self._previews:
            self._previews[own] = self._load(self.primary_name(own), own)
        return self._previews[own]

    def primary_name(self, overrides: Sequence[str]) -> str:
        """Make the primary config for these overrides known to Hydra, and return its name."""
        return self._primary_name(self._file_body(overrides, None), overrides)

    def _file_body(self, overrides: Sequence[str], recorded: Mapping[str, Any] | None) -> dict[str, Any]:
        first_job = next((job for _, job in recorded_jobs(self.presets)), None)
        return prepare_file(recorded or first_job or self.presets.config, overrides)

    def _primary_name(self, body: Mapping[str, Any], overrides: Sequence[str]) -> str:
        if not self.presets.config_file:
            return "config"
        return self._store(primary_config(body, overrides, self.presets, False))

    def _store(self, primary: Mapping[str, Any]) -> str:
        base = read_preset(CONF / "config.yaml", "config")
        del base["defaults"]
        with hydra_errors():
            ConfigStore.instance().store(BASE, base)
            ConfigStore.instance().store(_PRIMARY, primary)
        return _PRIMARY

    def _load(self, name: str, overrides: Sequence[str]) -> DictConfig:
        with hydra_errors():
            try:
                config = self.loader.load_configuration(name, list(overrides), RunMode.RUN)
            except ConfigCompositionException as error:
                # To prep, `+group=x` and `group=x` are the same. Hydra refuses to append a group twice.
                found = re.match(
                    r"(?:Multiple values for )?([\w/@.-]+?)(?:\. To override| appears more)", str(error)
                )
                appended = f"+{found[1]}=" if found else "+="
                if not any(each.startswith(appended) for each in overrides):
                    raise
                return self._load(
                    name, [each[1:] if each.startswith(appended) else each for each in overrides]
                )
            except KeyError as error:  # Hydra reads the variables of hydra.job.env_copy without a check
                if traceback.extract_tb(error.__traceback__)[-2].name != "_load_configuration_impl":
                    raise
                raise SettingsError(f"hydra.job.env_copy names ${error.args[0]}, which is not set.") from None
            with open_dict(config):
                listed: Any = OmegaConf.to_container(config.pop(LISTED)) if LISTED in config else {}
                config.update(listed)
            _add_unset_keys(config)
        return config

    def implied_choices(self, overrides: Sequence[str]) -> list[str]:
        """Return the presets that the overrides imply. They go before the overrides."""
        typed = typed_values(overrides)
        own_group = any(is_choice(each) and each.startswith("+") for each in overrides)
        if not ("experiment" in typed or self.presets.config_file or own_group):
            if typed.get("task") == "tokenize" and not {"dataset", "dataset.path"} & set(typed):
                # A mistyped key may be the dataset that seems to be missing, so it is reported first.
                resolve(self.compose([_DEFAULT_JOB, *overrides]), self.presets, interpolate=False)
                console.complain(_BARE_TOKENIZE)
                return [_DEFAULT_JOB]
            return []
        if recorded_jobs(self.presets):
            return []
        choices = []
        if ("task" not in typed and len(self.presets.folders) > 1) or "dataset.path" in typed:
            preview = self.preview(overrides)
            chosen = preview.hydra.runtime.choices
            # A user's preset may name its task as a plain key. The task's groups exist only once it is chosen.
            if "task" not in typed and preview.get("task") and chosen.get("task") is None:
                choices.append(f"task={quoted(str(preview.task))}")
            # Another path must not inherit the name, split or column of the experiment's dataset.
            if "dataset.path" in typed and "dataset" not in typed and chosen.get("dataset"):
                choices.append(f"dataset={NO_PRESET}")
        return choices


def _add_unset_keys(config: DictConfig) -> None:
    """Add as null each key that nothing has set, so that it can be shown and interpolated."""
    kinds = [Common, *([find_task(config.task).settings] if config.get("task") else [])]
    for dotted, _ in (pair for kind in kinds for pair in keys_of(kind)):
        parent, _dot, name = dotted.rpartition(".")
        table = OmegaConf.select(config, parent) if parent else config
        if isinstance(table, DictConfig) and name not in table.keys():  # noqa: SIM118 (`in` skips `???`)
            with open_dict(table):
                table[name] = None


def resolve(
    config: DictConfig, presets: Presets, interpolate: bool = True, skip: Sequence[str] = ()
) -> dict[str, Any]:
    """Check that the task knows every key, and return the job's keys as plain values."""
    with hydra_errors():
        _drop_unused_shard_key(config)
        raw: Any = OmegaConf.to_container(config)
        values = {name: value for name, value in raw.items() if name not in ("hydra", *skip)}
        if interpolate or values.get("task"):
            check_keys(values, _groups_of(values.get("task"), presets))
        return {name: plain(config, name) for name in values} if interpolate else values


def _groups_of(task: object, presets: Presets) -> list[str]:
    """List the groups that a task can use, to suggest one of them for a mistyped key."""
    added = presets.groups() - Presets().groups()
    return sorted({*COMMON_GROUPS, *added, *(presets.task_groups(str(task)) if task in NAMES else ())})


def plain(config: DictConfig, name: str) -> Any:
    """Return one key of a config, resolved, as plain data."""
    with hydra_errors(name):
        value = config[name]
        is_tree = OmegaConf.is_config(value)
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if is_tree else value


def _drop_unused_shard_key(config: DictConfig) -> None:
    """Drop the key that the task lacks, since a preset of `shards` sets both."""
    keys = ("shard_size", "shard_tokens")
    if config.get("task") and all(name in config and config[name] is not None for name in keys):
        own = {name for name, _ in keys_of(find_task(config.task).settings)}
        with open_dict(config):
            for name in set(keys) - own:
                del config[name]
