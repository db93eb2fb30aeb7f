"""The result of one job, as plain data that another process can summarise or record."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from prep.core.sections import Figures
from prep.engine.manifest import Manifest

State = Literal["built", "reused", "answered", "dry run", "waiting", "skipped", "failed", "stopped"]
"""A job is `waiting` for other ranks, or `skipped` because a step before it failed."""


@dataclass(frozen=True)
class Result:
    state: State
    manifest_paths: list[str] = field(default_factory=list)
    figures: Figures = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    log: str = ""
    error: str | None = None
    started: float = 0
    ended: float = 0

    @property
    def failed(self) -> bool:
        return self.state in ("failed", "stopped", "skipped")

    @property
    def done(self) -> bool:
        return self.state in ("built", "reused", "answered")

    def manifests(self) -> list[Manifest]:
        return [Manifest.read(Path(path)) for path in self.manifest_paths]
