"""The config folders of a command and the presets in them, listed without Hydra so that help is quick."""

import importlib.util
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from prep.core.errors import SettingsError
from prep.core.settings import keys_of, list_items, unquoted
from prep.tasks import NAMES, find_task

PACKAGE = Path(__file__).resolve().parent.parent
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
COMMON_GROUPS = ("layout", "tracking", "experiment")
NO_PRESET = "no_preset"
"""An option of every group that sets no key."""
SEARCH_PATH = "hydra.searchpath"
HELP_IS_FIXED = (
    "hydra.help is not supported: prep writes its help from each task's keys. See prep task=NAME --help."
)
_PLUGIN_GROUPS = {
    "dataset.path": "dataset",
    "tokenizer.name": "tokenizer",
    "shard_size": "shards",
    "shard_tokens": "shards",
}
"""A plugin with one of these keys gets the group's presets."""
_TASK_LINE = re.compile(r"""(?m)^(?: *- (?:override )?/?)?task: *['"]?(?!null\b)([\w.:-]+)""")
_SHARED_PRESETS = {"val_dataset": "dataset", "calibration": "dataset"}
"""Groups that have no folder, and the group whose presets they take."""


def stored_name(name: str) -> str:
    """Return the name on disk of a group, or of a preset such as `val_dataset/c4`."""
    group, slash, option = name.partition("/")
    return _SHARED_PRESETS.get(group, group) + slash + option


@dataclass(frozen=True)
class Presets:
    config_dir: Path | None = None
    """Searched after prep's own presets."""
    config_path: Path | None = None
    """Searched before them."""
    config_name: str | None = None
    search_path: tuple[Path, ...] = ()
    """Searched last."""

    def __post_init__(self) -> None:
        for flag, folder in ("--config-dir", self.config_dir), ("--config-path", self.config_path):
            if folder and not folder.is_dir():
                raise SettingsError(f"{flag} {folder} is not a folder.")

    @property
    def folders(self) -> list[Path]:
        """All config folders, in the order in which they are searched."""
        return [each for each in (self.config_path, CONF, self.config_dir, *self.search_path) if each]

    @cached_property
    def groups(self) -> set[str]:
        found = {path.name for root in self.folders for path in root.iterdir() if any(path.glob("*.yaml"))}
        return found | set(_SHARED_PRESETS)

    def options(self, group: str) -> list[str]:
        group = stored_name(group)
        found = {p.relative_to(root / group) for root in self.folders for p in (root / group).rglob("*.yaml")}
        return sorted(path.with_suffix("").as_posix() for path in found)

    def find(self, name: str) -> Path | None:
        """Return the file of a config such as `dataset/c4`."""
        return next(filter(Path.is_file, (root / f"{stored_name(name)}.yaml" for root in self.folders)), None)

    @cached_property
    def config_file(self) -> Path | None:
        """The file that `--config-path` and `--config-name` name, unless it is prep's own."""
        if not (self.config_path or self.config_name):
            return None
        name = self.config_name or "config"
        name += "" if name.lower().endswith((".yaml", ".yml")) else ".yaml"
        folders = [self.config_path] if self.config_path else [*self.folders[1:], Path.cwd(), CONF]
        if path := next(filter(Path.is_file, (folder / name for folder in folders)), None):
            return None if path == CONF / "config.yaml" else path
        raise SettingsError(
            f"There is no {name} in {', '.join(map(str, folders))}.\n"
            "--config-path DIR --config-name NAME runs DIR/NAME.yaml. To add presets, use --config-dir DIR."
        )

    @cached_property
    def config(self) -> dict[str, Any]:
        """The content of `config_file`."""
        if not self.config_file:
            return {}
        if not isinstance(body := read_config(self.config_file), dict):
            raise SettingsError(f"{self.config_file} must hold a table of keys, such as `task: tokenize`.")
        return body

    @cached_property
    def recorded_jobs(self) -> list[tuple[str, dict[str, Any]]]:
        """The name and the config of each job, if `config_file` is the record of a sweep."""
        if self.config.keys() != {"task", "jobs"}:
            return []
        jobs = self.config["jobs"] if isinstance(self.config["jobs"], list) else []
        if not (jobs and all(isinstance(job, dict) and isinstance(job.get("config"), dict) for job in jobs)):
            raise SettingsError(
                f"{self.config_file} names a sweep's jobs but lacks their configs. "
                "Replay the config.yaml of each job's own run."
            )
        return [(str(job.get("name", number)), job["config"]) for number, job in enumerate(jobs)]

    def with_search_path(self, typed: Sequence[str]) -> "Presets":
        """Add the folders of `hydra.searchpath`, and the config file's own folder."""
        hydra = self.config.get("hydra")
        entries = hydra.get("searchpath") if isinstance(hydra, dict) else None
        if (value := typed_values(typed).get(SEARCH_PATH)) is not None:
            entries = [value] if (items := list_items(value)) is None else items
        if not isinstance(entries or [], list):
            raise SettingsError(f"{SEARCH_PATH} must be a list, as in [file://my/conf].")
        beside = [self.config_file.parent] if self.config_file else []
        return self.with_folders([*map(_search_folder, map(str, entries or [])), *beside])

    def with_folders(self, folders: Iterable[Path]) -> "Presets":
        new = [each for each in dict.fromkeys(folders) if each not in self.folders]
        return replace(self, search_path=(*self.search_path, *new)) if new else self

    def task_of(self, typed: Sequence[str]) -> str | None:
        """Find the task of a command without composing it: as typed, in the experiment, or in the config file."""
        values = typed_values(typed)
        if "task" in values:
            return values["task"]
        for path in filter(None, [self.find(f"experiment/{values.get('experiment')}"), self.config_file]):
            if found := _TASK_LINE.search(preset_text(path)):
                return found[1]
        return None

    def task_groups(self, task: str) -> list[str]:
        """List the groups that a task's YAML file brings in. A plugin without one gets them by its keys."""
        if path := self.find(f"task/{task}"):
            return re.findall(r"^\s*- /(\w+):", preset_text(path), re.MULTILINE)
        return [] if task in NAMES else plugin_groups(task)


BUILT_IN = Presets()


def preset_text(path: Path) -> str:
    """Read a preset to look at its comments or at single lines. `read_config` reports what is not valid."""
    data = path.read_bytes()
    return "\n".join(data.decode(json.detect_encoding(data), "replace").splitlines())


def package_of(path: Path, preset: str) -> str | None:
    """Return where a preset's keys go. Hydra would miss `# @package` below a comment or `---`."""
    stated = re.search(r"(?m)^# *@package +(\S+) *$", preset_text(path))
    return stated[1] if stated else "_global_" if preset.startswith("experiment/") else None


def read_config(path: Path, preset: str = "") -> Any:
    """Read a config file, or the preset `group/option`. Outside Hydra's own keys, `1.10` and `007` stay text."""
    import yaml

    from prep.core.yaml_files import read_yaml

    # The C parser is quicker, but refuses the escapes with which a record holds a path that is not UTF-8.
    loader = yaml.CSafeLoader if preset and yaml.__with_libyaml__ else yaml.SafeLoader
    return read_yaml(path, lambda keys, text: "hydra" in (preset.partition("/")[0], *keys[:1]), loader)


def plugin_groups(task: str) -> list[str]:
    names = (name for name, _ in keys_of(find_task(task).settings))
    return list(dict.fromkeys(_PLUGIN_GROUPS[name] for name in names if name in _PLUGIN_GROUPS))


def typed_values(words: Iterable[str]) -> dict[str, str]:
    """Return the value of each `key=value` word by its key."""
    pairs = (each.lstrip("+").partition("=") for each in words)
    return {name: unquoted(value) for name, _, value in pairs}


def folder_of(source: str) -> Path | None:
    """Return the folder of a `file://` or `pkg://` entry of Hydra's search path, or of a plain path."""
    if not source.startswith("pkg://"):
        folder = Path(source.removeprefix("file://")).expanduser().absolute()
    else:
        package, *inside = re.split(r"[./]", source.removeprefix("pkg://"))
        spec = importlib.util.find_spec(package) if package else None
        root = next(iter((spec and spec.submodule_search_locations) or []), package)
        folder = Path(root, *inside).absolute()
    return folder if folder.is_dir() else None


def _search_folder(source: str) -> Path:
    if "${" in source:
        from omegaconf import OmegaConf
        from omegaconf.errors import OmegaConfBaseException

        try:
            source = OmegaConf.create([source])[0]
        except OmegaConfBaseException as error:
            raise SettingsError(f"{SEARCH_PATH}: {str(error).splitlines()[0]}") from None
    if folder := folder_of(source):
        return folder
    raise SettingsError(f"{SEARCH_PATH} has {source}, which is neither file://FOLDER nor pkg://PACKAGE.")
