"""Composes the config of each job from presets, the user's config file and the overrides, and resolves it."""

import contextlib
import copy
import datetime
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_loader import ConfigLoader
from omegaconf import DictConfig, OmegaConf, open_dict

from prep.cli.adapter import config_loader, hydra_errors, load
from prep.cli.overrides import LISTED, SHORTHAND, is_choice, key_of, quoted, takes_paths
from prep.cli.presets import (
    BUILT_IN,
    COMMON_GROUPS,
    CONF,
    NO_PRESET,
    Presets,
    package_of,
    read_config,
    typed_values,
)
from prep.cli.request import Common, check_keys
from prep.core import console
from prep.core.errors import SettingsError
from prep.core.replay import map_texts, texts_in
from prep.core.secrets import MASK
from prep.core.settings import keys_of
from prep.migrations.configs import migrate_config
from prep.tasks import NAMES, find_task

_DEFAULT_JOB = "experiment=fineweb_edu_3b"
_BARE_TOKENIZE = (
    "No dataset is named, so this is experiment=fineweb_edu_3b: 3B GPT-2 tokens of FineWeb-Edu from the hub, "
    "6 GB, into data/fineweb, unless other keys change that.\nFor your own text, pass dataset.path=..."
)
_RECORDED_KEYS = {"task", "out", "force", "dry_run", "workers", "layout", "tracking"}
_MASKED = re.compile(rf"(?:\A|://|[?=]){re.escape(MASK)}(?:\Z|[@&;,\s])")


@contextlib.contextmanager
def composing(presets: Presets) -> Iterator["Composer"]:
    with config_loader(presets, now := datetime.datetime.now()) as loader:
        yield Composer(presets, loader, now)


@dataclass(frozen=True)
class Composer:
    """Composes the configs of one command."""

    presets: Presets
    loader: ConfigLoader
    now: datetime.datetime
    _previews: dict[tuple[str, ...], DictConfig] = field(default_factory=dict)

    def job(self, overrides: Sequence[str], recorded: Mapping[str, Any] | None = None) -> DictConfig:
        """Compose a job from the config file, or from one job of a recorded sweep, and the overrides."""
        overrides = [*self._implied_choices(overrides), *overrides]
        primary = self._primary(overrides, recorded)
        _refuse_masked(primary or {}, overrides)
        return self._load(primary, overrides)

    def step(self, keys: Mapping[str, Any], overrides: Sequence[str]) -> DictConfig:
        """Compose one step of a pipeline."""
        return self._load(_primary_config(keys, overrides, self.presets, beats_experiment=True), overrides)

    def preview(self, overrides: Sequence[str]) -> DictConfig:
        """Compose only what can set the task or Hydra's own keys. The result is shared, so do not change it."""
        built_in = BUILT_IN.groups - {"task", "experiment"}
        own = tuple(
            each
            for each in overrides
            if key_of(each).lstrip("~").startswith("hydra")
            or (is_choice(each) and key_of(each).partition("@")[0] not in built_in)
        )
        if own not in self._previews:
            self._previews[own] = self._load(self._primary(own), own)
        return self._previews[own]

    def _primary(
        self, overrides: Sequence[str], recorded: Mapping[str, Any] | None = None
    ) -> dict[str, Any] | None:
        if not self.presets.config_file:
            return None
        first_job = next((job for _, job in self.presets.recorded_jobs), None)
        body = _file_body(recorded or first_job or self.presets.config, overrides)
        return _primary_config(body, overrides, self.presets, beats_experiment=False)

    def _load(self, primary: Mapping[str, Any] | None, overrides: Sequence[str]) -> DictConfig:
        config = load(self.loader, primary, overrides)
        with hydra_errors(), open_dict(config):
            if LISTED in config:
                config.update(unresolved(config.pop(LISTED)))
            _add_unset_keys(config)
        return config

    def _implied_choices(self, overrides: Sequence[str]) -> list[str]:
        """Return the presets that the overrides imply. They go before the overrides."""
        typed = typed_values(overrides)
        own_group = any(is_choice(each) and each.startswith("+") for each in overrides)
        if not ("experiment" in typed or self.presets.config_file or own_group):
            if typed.get("task") == "tokenize" and not {"dataset", "dataset.path"} & set(typed):
                # A mistyped key may be the dataset that seems to be missing, so it is reported first.
                resolve(self._load(None, [_DEFAULT_JOB, *overrides]), self.presets, interpolate=False)
                console.complain(_BARE_TOKENIZE)
                return [_DEFAULT_JOB]
            return []
        if self.presets.recorded_jobs:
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


def _file_body(config: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return a copy of a config file's content, adapted if it is a run's record."""
    body = copy.deepcopy(dict(config))
    if isinstance(body.get("hydra"), dict):
        body["hydra"].pop("searchpath", None)  # `Presets` has its folders
    if "defaults" not in body and body.keys() >= _RECORDED_KEYS and body["out"]:
        body = migrate_config(body, lambda task: find_task(task).settings)
        if body["task"] == "pipeline" and "out" in typed_values(overrides):
            _relocate_steps(body.get("steps") or {})
    return body


def _relocate_steps(steps: dict[str, Any]) -> None:
    """Let a recorded pipeline's steps follow a new `out`, and read each other there."""
    folders: dict[str, str] = {}

    def linked(path: str) -> str:
        for folder in sorted(folders, key=len, reverse=True):
            if f"{path}/".startswith(f"{folder}/"):
                return f"${{steps.{folders[folder]}.out}}{path.removeprefix(folder)}"
        return path

    for name, step in steps.items():
        out = step.pop("out", None) if isinstance(step, dict) else None
        steps[name] = map_texts(step, linked)
        if out:
            folders.setdefault(str(out), name)


def _refuse_masked(config: Mapping[str, Any], overrides: Sequence[str]) -> None:
    """Raise if a record has a masked secret that the overrides do not replace."""
    typed = tuple(f"{key_of(each).lstrip('~')}." for each in overrides)
    for name, text in texts_in(config):
        # A record's variables are already written into the keys that use them.
        if _MASKED.search(text) and "vars" not in name.split(".") and not f"{name}.".startswith(typed):
            raise SettingsError(
                f"{name} held a secret, which is not recorded. Set {name} again on the command line, or set it to null."
            )


def _primary_config(
    body: Mapping[str, Any], overrides: Sequence[str], presets: Presets, beats_experiment: bool
) -> dict[str, Any]:
    """Join a config file, or a step, with prep's defaults list. A typed preset wins over the keys in `body`."""
    keys = dict(body)
    if not isinstance(entries := keys.pop("defaults", None) or [], list):
        raise SettingsError("`defaults` must be a list, with entries such as `- task: tokenize`.")
    choices, own = _split_defaults(entries)
    typed = typed_values(filter(is_choice, overrides))
    choices["task"] = keys.pop("task", None) or choices.get("task")
    task = typed.get("task") or choices["task"]
    groups = [*COMMON_GROUPS, *(presets.task_groups(str(task)) if task else ())]
    # `dataset: c4` and `dataset: my/corpus` are read as the command line reads them.
    for group in (each for each in groups if isinstance(keys.get(each), str)):
        if group in COMMON_GROUPS or keys[group] in presets.options(group):
            choices[group] = keys.pop(group)
        elif (shorthand := SHORTHAND.get(group, "").removeprefix(f"{group}.")).isidentifier():
            keys[group] = {shorthand: keys[group]}
    for group in (each for each in groups if isinstance(keys.get(each), list) and takes_paths(each)):
        keys[group] = {"path": keys[group]}
    later = _split_defaults(entries[entries.index("_self_") :])[0] if "_self_" in entries else {}
    for group, option in (later | typed).items():
        if option and group not in ("task", "experiment") and not re.search("[@/]", group):
            for name in _keys_set_by(group, str(option), presets):
                keys.pop(name, None)
    if "recipe" in groups and isinstance(keys.get("recipe"), dict):
        choices.setdefault("recipe", NO_PRESET)  # or it would be merged with the default recipe

    *before, experiment = (
        {group: choices.pop(group, entry[group])} if (group := _group_of(entry)) else entry
        for entry in read_config(CONF / "config.yaml")["defaults"]
    )
    own += [] if "_self_" in own else ["_self_"]
    rest = [experiment, *own] if beats_experiment else [*own, experiment]
    overriding = [{f"override {group}": option} for group, option in choices.items()]
    return {"defaults": [*before, *rest, *overriding], **keys}


def _split_defaults(entries: Sequence[Any]) -> tuple[dict[str, Any], list[Any]]:
    """Divide a defaults list into choices for groups that prep includes itself, and the user's own entries."""
    choices, own = {}, []
    for entry in entries:
        if (group := _group_of(entry)) and (group in BUILT_IN.groups or str(*entry).startswith("override ")):
            [choices[group]] = entry.values()
        elif str(entry).lstrip("/") not in ("config", "hydra_defaults", "prep_keys/common"):
            own.append(entry)
    return choices, own


def _group_of(entry: Any) -> str:
    return str(*entry).rpartition(" ")[2].lstrip("/") if isinstance(entry, dict) and len(entry) == 1 else ""


def _keys_set_by(group: str, option: str, presets: Presets) -> list[str]:
    path = presets.find(preset := f"{group}/{option}")
    if path and package_of(path, preset) == "_global_":
        # Tables are merged, so the config's other keys in them stay.
        return [name for name, value in (read_config(path) or {}).items() if not isinstance(value, dict)]
    return [group]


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
    own = (
        (str(name), value) for name, value in config.items_ex(resolve=False) if name not in ("hydra", *skip)
    )
    values = {name: unresolved(value) if OmegaConf.is_config(value) else value for name, value in own}
    if (task := values.get("task")) or interpolate:
        own_groups = presets.task_groups(str(task)) if task in NAMES else ()
        check_keys(values, sorted({*COMMON_GROUPS, *own_groups, *(presets.groups - BUILT_IN.groups)}))
    return {name: plain(config, name) for name in values} if interpolate else values


def plain(config: DictConfig, name: str) -> Any:
    """Return one key of a config, resolved, as plain data."""
    with hydra_errors(name):
        value = config[name]
        is_tree = OmegaConf.is_config(value)
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if is_tree else value


def unresolved(config: DictConfig) -> Any:
    """Return a config as plain data, with its interpolations as they are written."""
    return OmegaConf.to_container(config, enum_to_str=True)


def _drop_unused_shard_key(config: DictConfig) -> None:
    """Drop the key that the task lacks, since a preset of `shards` sets both."""
    keys = ("shard_size", "shard_tokens")
    if config.get("task") and all(name in config and config[name] is not None for name in keys):
        own = {name for name, _ in keys_of(find_task(config.task).settings)}
        with open_dict(config):
            for name in set(keys) - own:
                del config[name]
