"""The groups and presets on disk, listed without Hydra so that help is quick."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from prep.core.errors import SettingsError

PACKAGE = Path(__file__).resolve().parent.parent
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
COMMON_GROUPS = ("layout", "tracking", "experiment")


@dataclass(frozen=True)
class Presets:
    config_dir: Path | None = None

    def __post_init__(self) -> None:
        if self.config_dir and not self.config_dir.is_dir():
            raise SettingsError(f"--config-dir {self.config_dir} is not a folder.")

    @property
    def _roots(self) -> Sequence[Path]:
        return [CONF, self.config_dir] if self.config_dir else [CONF]

    def groups(self) -> set[str]:
        return {path.name for root in self._roots for path in root.iterdir() if any(path.glob("*.yaml"))}

    def options(self, group: str) -> list[str]:
        found = {p.relative_to(root / group) for root in self._roots for p in (root / group).rglob("*.yaml")}
        return sorted(path.with_suffix("").as_posix() for path in found)

    def task_of(self, experiment: str) -> str | None:
        """The task that an experiment's own file picks."""
        paths = [
            path for root in self._roots if (path := root / "experiment" / f"{experiment}.yaml").is_file()
        ]
        found = paths and re.search(rb"(?m)^(?:\s*- override /)?task: *(\w+)", paths[0].read_bytes())
        return found[1].decode() if found else None


def task_groups(task: str) -> list[str]:
    """The groups that a task's YAML file brings in."""
    return re.findall(r"^\s*- /(\w+):", (CONF / "task" / f"{task}.yaml").read_text("utf-8"), re.MULTILINE)
