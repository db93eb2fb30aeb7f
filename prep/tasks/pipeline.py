"""The keys of `task=pipeline`. `prep.cli` runs its steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prep.core.errors import SettingsError
from prep.core.settings import key, location
from prep.tasks.task import Command


def _steps(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise SettingsError("expected a table of named steps, or the path of a YAML file that holds one")
    return dict(value)


@dataclass(frozen=True)
class PipelineSettings:
    steps: dict[str, Any] | None = key(
        None,
        _steps,
        "Named steps, each with a task, its keys and any `needs`. Change one with steps.NAME.KEY=...",
    )
    file: str | None = key(None, location, "A YAML file of steps. steps=FILE means the same.")


TASK = Command(
    name="pipeline",
    about="Run named steps in order, each with its own task.",
    example="steps=my/pipeline.yaml steps.blend.tokens=1M",
    settings=PipelineSettings,
    label=lambda settings: Path(settings.file).stem if settings.file else "-".join(settings.steps or ()),
)
