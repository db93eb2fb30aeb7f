"""prep prepares what an ML experiment reads. `prep.run` runs a task, and `prep.api` is for writing one."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from prep.core.errors import PrepError
from prep.core.memory import rare_collections

if TYPE_CHECKING:
    from prep.engine.manifest import Manifest

__all__ = ["PrepError", "run"]


def run(
    task: str | None = None,
    *,
    config_dir: str | os.PathLike[str] | None = None,
    config_path: str | os.PathLike[str] | None = None,
    config_name: str | os.PathLike[str] | None = None,
    **keys: Any,
) -> list[Manifest]:
    """Run a task and return its manifests: none after a dry run, or while other ranks are missing.

    A group takes a preset's name, or a dict of its keys: `dataset={"path": "corpus", "column": "body"}`.
    What the command line reports as an error is raised as PrepError.
    """
    with rare_collections():
        from prep.cli.command import run_keys

        return run_keys({"task": task, **keys} if task else keys, config_dir, config_path, config_name)
