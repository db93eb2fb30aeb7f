"""Runs a command, whether it names one job or many, and returns the results."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from prep.cli.compose import composing, with_hydra_plugins
from prep.cli.hydra_keys import asks_for_sweep
from prep.cli.job_context import job_context
from prep.cli.jobs import jobs_of
from prep.cli.overrides import from_python, rewrite
from prep.cli.presets import Presets, typed_values
from prep.cli.result import Result
from prep.cli.run import run_job
from prep.cli.sweep_functions import is_call
from prep.core import console
from prep.core.errors import PrepError
from prep.engine.manifest import Manifest

PathLike = str | os.PathLike[str]


def run_words(typed: Sequence[str], presets: Presets, multirun: bool) -> list[Result]:
    """Run the `key=value` words of a command line."""
    presets = with_hydra_plugins(presets)
    multirun = multirun or _commas_are_sweeps(typed, presets)
    return run_command(rewrite(typed, presets, multirun), presets, multirun)


def run_keys(
    keys: Mapping[str, Any],
    config_dir: PathLike | None,
    config_path: PathLike | None,
    config_name: PathLike | None,
) -> list[Manifest]:
    """Run the keyword arguments of `prep.run`."""
    folders = (Path(each).absolute() if each else None for each in (config_dir, config_path))
    presets = Presets(next(folders), next(folders), os.fspath(config_name) if config_name else None)
    presets = with_hydra_plugins(presets.with_search_path(typed := list(from_python(keys))))
    return [
        manifest
        for result in run_command(rewrite(typed, presets), presets)
        for manifest in result.manifests()
    ]


def _commas_are_sweeps(typed: Sequence[str], presets: Presets) -> bool:
    """Tell whether `hydra.mode` is MULTIRUN, which must be known before values with commas are read."""
    single = [word for word in typed if "," not in word and not is_call(word.partition("=")[2])]
    could_be_set = len(presets.folders) > 1 or {"experiment", "hydra.mode"} & typed_values(single).keys()
    if len(single) == len(typed) or not could_be_set:
        return False
    with composing(presets) as composer:
        return asks_for_sweep(composer.preview(rewrite(single, presets)))


def run_command(overrides: Sequence[str], presets: Presets, sweep: bool = False) -> list[Result]:
    """Run rewritten overrides. If any job fails, raise PrepError once all have ended."""
    first, *_ = jobs = jobs_of(overrides, presets, sweep)
    for warning in first.hydra.warnings:
        console.complain(f"warning: {warning}")
    if not (first.hydra.multirun or first.is_pipeline):
        first.save_config(finished=False)
        with job_context(first.hydra, first.request):
            result = run_job(first.request)
        first.save_config(finished=True)
        return [result]

    from prep.cli.launch import launcher_of
    from prep.cli.sweep import Sweep

    with launcher_of(first.hydra, overrides) as launcher:
        Sweep(jobs, launcher).run()
    results = [result for job in jobs for result in job.results]
    if failed := [result for result in results if result.failed]:
        cause = next((result.error for result in failed if result.error), "").partition("\n")[0]
        raise PrepError(f"{len(failed)} of {len(results)} jobs failed or were skipped. The first: {cause}")
    return results
