"""Hydra config sources: folders of presets, and the keys of each task, made from its settings dataclass."""

import functools
import re
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader

from prep.cli.presets import NO_PRESET, plugin_groups, stored_name
from prep.cli.request import Common
from prep.core.settings import keys_of
from prep.core.yaml_files import read_yaml
from prep.tasks import find_task, task_names
from prep.tasks.replay import escaped, reads_back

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
