"""Hands the command line to Hydra itself, whose sweeper and launchers run the jobs."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import hydra
from omegaconf import DictConfig

from prep import console
from prep.config.compose import register, resolve
from prep.config.overrides import quoted
from prep.config.presets import CONF, Presets
from prep.core.errors import PrepError
from prep.request import parse_request
from prep.runner import run_job


def run_hydra(arguments: Sequence[str], presets: Presets, job: Callable[[DictConfig], None]) -> None:
    register()
    config_dir = ["--config-dir", str(presets.config_dir)] if presets.config_dir else []
    typed, sys.argv = sys.argv, ["prep", *config_dir, *arguments]
    try:
        hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")(job)()
    finally:
        sys.argv = typed


def sweep(overrides: Sequence[str], presets: Presets) -> int:
    # Hydra writes the overrides, passwords included, into the sweep's folder.
    with tempfile.TemporaryDirectory() as folder:

        def job(config: DictConfig) -> None:
            register()
            try:
                run_job(parse_request(resolve(config, presets)))
            except PrepError as error:
                console.complain(f"error: {error}")
                Path(folder, "failed").touch()

        run_hydra(["-m", f"hydra.sweep.dir={quoted(folder)}", *overrides], presets, job)
        return int(Path(folder, "failed").exists())
