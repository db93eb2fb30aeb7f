"""The way from Python arguments to a job, behind `prep.run`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prep.config.compose import compose_request
from prep.config.overrides import from_python, rewrite
from prep.config.presets import Presets
from prep.core.manifest import Manifest
from prep.runner import run_job


def run(
    task: str | None, config_dir: str | os.PathLike[str] | None, keys: Mapping[str, Any]
) -> list[Manifest]:
    presets = Presets(Path(config_dir).absolute() if config_dir else None)
    overrides = rewrite(list(from_python({"task": task, **keys} if task else keys)), presets)
    return run_job(compose_request(overrides, presets)).produced.manifests
