"""Composes the config of each job with Hydra, and resolves it to plain values."""

import contextlib
import copy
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

from prep.cli.adapter import PresetFolder, TaskKeys, hydra_errors, own_resolvers, read_preset
from prep.cli.overrides import LISTED, SHORTHAND, is_choice, key_of, quoted
from prep.cli.presets import COMMON_GROUPS, CONF, NO_PRESET, Presets, folder_of, typed_values
from prep.cli.request import Common, check_keys
from prep.core import console
from prep.core.errors import SettingsError
from prep.core.replay import escaped, stored_as_config
from prep.core.secrets import MASK
from prep.core.settings import keys_of
from prep.tasks import NAMES, find_task

_RECORDED_KEYS = {"task", "out", "force", "dry_run", "workers", "layout", "tracking"}
_MASKED = re.compile(rf"(?:\A|://|[?=]){re.escape(MASK)}(?:\Z|[@&;,\s])")


def recorded_jobs(presets: Presets) -> list[tuple[str, dict[str, Any]]]:
    """Return the name and the config of each job, if the config file is the record of a sweep."""
    if presets.config.keys() != {"task", "jobs"}:
        return []
    jobs = presets.config["jobs"]
    if not (jobs and isinstance(jobs, list) and all(_is_job(job) for job in jobs)):
        raise SettingsError(
            f"{presets.config_file} names a sweep's jobs but lacks their configs. "
            "Replay the config.yaml of each job's own run."
        )
    return [(str(job.get("name", number)), job["config"]) for number, job in enumerate(jobs)]


def _is_job(job: Any) -> bool:
    return isinstance(job, dict) and isinstance(job.get("config"), dict)


def prepare_file(config: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return a copy of a config file's content, adapted if it is a run's record."""
    body = copy.deepcopy(dict(config))
    if isinstance(body.get("hydra"), dict):
        body["hydra"].pop("searchpath", None)  # `Presets` has its folders
    if "defaults" in body:
        return body
    if body.keys() >= _RECORDED_KEYS and body["out"]:
        if "vars" not in body and body["workers"]:
            body = escaped(_from_first_release(body))
        if body["task"] == "pipeline" and "out" in typed_values(overrides):
            _relocate_steps(body)
    return body


def refuse_masked(config: Mapping[str, Any], overrides: Sequence[str]) -> None:
    """Raise if a record has a masked secret that the overrides do not replace."""
    typed = [key_of(each).lstrip("~") for each in overrides]
    for name in _masked(config):
        # A record's variables are already written into the keys that use them.
        if "vars" not in name.split(".") and not any(f"{name}.".startswith(f"{each}.") for each in typed):
            raise SettingsError(
                f"{name} held a secret, which is not recorded. Set {name} again on the command line, or set it to null."
            )


def _from_first_release(record: dict[str, Any]) -> dict[str, Any]:
    """Convert a record of prep 0.1.0, which has sizes in bytes and describes one rank's process."""
    config = stored_as_config(find_task(record["task"]).settings, record)
    config = {name: value for name, value in config.items() if name not in ("force", "workers", "layout")}
    if record["task"] == "pipeline" and isinstance(record.get("steps"), dict):
        steps = {name: _from_first_release(step) for name, step in record["steps"].items()}
        for step in steps.values():
            for inherited in "tracking", "dry_run":
                step.pop(inherited, None)
        config |= {"steps": steps, "file": None}
    return config


def _relocate_steps(record: dict[str, Any]) -> None:
    """Let a recorded pipeline's steps follow a new `out`, and read each other there."""
    folders: dict[str, str] = {}

    def linked(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: linked(item) for name, item in value.items()}
        if isinstance(value, list):
            return [linked(item) for item in value]
        for folder in sorted(folders, key=len, reverse=True) if isinstance(value, str) else ():
            if f"{value}/".startswith(f"{folder}/"):
                return f"${{steps.{folders[folder]}.out}}{value.removeprefix(folder)}"
        return value

    for name, step in (record.get("steps") or {}).items():
        out = step.pop("out", None) if isinstance(step, dict) else None
        record["steps"][name] = linked(step)
        if out:
            folders.setdefault(str(out), name)


def _masked(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from _masked(item, f"{name}.{inner}" if name else inner)
    elif isinstance(value, list):
        yield from (name for item in value for _ in _masked(item))
    elif isinstance(value, str) and _MASKED.search(value):
        yield name


BASE = "prep_base"
"""The name under which the keys of prep's own config.yaml are composed."""


def primary_config(
    body: Mapping[str, Any], overrides: Sequence[str], presets: Presets, beats_experiment: bool
) -> dict[str, Any]:
    """Return a primary config for Hydra. A preset chosen on the command line wins over the keys in `body`."""
    keys = dict(body)
    if not isinstance(entries := keys.pop("defaults", None) or [], list):
        raise SettingsError("`defaults` must be a list, with entries such as `- task: tokenize`.")
    choices, own = _split_defaults(entries)
    typed = typed_values(filter(is_choice, overrides))
    choices["task"] = keys.pop("task", None) or choices.get("task")
    task = typed.get("task") or choices["task"]
    groups = [*COMMON_GROUPS, *(presets.task_groups(str(task)) if task else ())]
    choices |= _take_choices(keys, groups, presets)
    later = _split_defaults(entries[entries.index("_self_") :])[0] if "_self_" in entries else {}
    for group, option in (later | typed).items():
        if option and group not in ("task", "experiment") and not re.search("[@/]", group):
            for name in _keys_set_by(group, str(option), presets):
                keys.pop(name, None)
    if "recipe" in groups and isinstance(keys.get("recipe"), dict):
        choices.setdefault("recipe", NO_PRESET)  # or it would be merged with the default recipe

    defaults: list[Any] = []
    for entry in read_preset(CONF / "config.yaml", "config")["defaults"]:
        if group := _group_of(entry):
            defaults.append({group: choices.pop(group, entry[group])})
        else:
            defaults.append(BASE if entry == "_self_" else entry)
    own += [] if "_self_" in own else ["_self_"]
    at = len(defaults) if beats_experiment else list(map(_group_of, defaults)).index("experiment")
    overriding = [{f"override {group}": option} for group, option in choices.items()]
    return {"defaults": [*defaults[:at], *own, *defaults[at:], *overriding], **keys}


def _split_defaults(entries: Sequence[Any]) -> tuple[dict[str, Any], list[Any]]:
    """Divide a defaults list into choices for groups that prep includes itself, and the user's own entries."""
    choices, own, groups = {}, [], Presets().groups()
    for entry in entries:
        if (group := _group_of(entry)) in groups or _is_override(entry):
            choices[group] = next(iter(entry.values()))
        elif str(entry).lstrip("/") not in ("config", "hydra_defaults", "prep_keys/common"):
            own.append(entry)
    return choices, own


def _take_choices(keys: dict[str, Any], groups: Sequence[str], presets: Presets) -> dict[str, Any]:
    """Read `dataset: c4` and `dataset: my/corpus` as the command line reads them."""
    choices = {}
    for group in groups:
        if not isinstance(value := keys.get(group), str):
            continue
        shorthand = SHORTHAND.get(group, "").removeprefix(f"{group}.")
        if value in presets.options(group) or group in COMMON_GROUPS:
            choices[group] = keys.pop(group)
        elif shorthand.isidentifier():
            keys[group] = {shorthand: value}
    return choices


def _group_of(entry: Any) -> str:
    is_group = isinstance(entry, dict) and len(entry) == 1
    return str(next(iter(entry))).rpartition(" ")[2].lstrip("/") if is_group else ""


def _is_override(entry: Any) -> bool:
    return bool(_group_of(entry)) and str(next(iter(entry))).startswith("override ")


def _keys_set_by(group: str, option: str, presets: Presets) -> list[str]:
    path = presets.find(f"{group}/{option}")
    if path and re.search(rb"(?m)^# *@package +_global_\s*$", path.read_bytes()):
        # Tables are merged, so the config's other keys in them stay.
        return [name for name, value in read_preset(path, group).items() if not isinstance(value, dict)]
    return [group]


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
