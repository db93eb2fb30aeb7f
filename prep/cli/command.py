"""Carries out a command, from the command line or from `prep.run`: runs its jobs, or shows its config."""

import argparse
import contextlib
import io
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from prep.cli.adapter import hydra_errors, hydra_help, log_info, with_hydra_plugins
from prep.cli.compose import Composer, composing, resolve
from prep.cli.hydra_keys import (
    JobPosition,
    apply_hydra_keys,
    asks_for_sweep,
    is_multirun,
    job_context,
    restored_logging,
    without_help,
)
from prep.cli.jobs import jobs_of
from prep.cli.overrides import as_typed, from_python, is_call, rewrite
from prep.cli.presets import Presets, typed_values
from prep.cli.request import Common
from prep.cli.run import Result, run_job
from prep.core import console
from prep.core.errors import PrepError, SettingsError, nearest
from prep.core.replay import as_yaml
from prep.core.secrets import redact_all
from prep.engine.manifest import Manifest
from prep.tasks import find_task

PathLike = str | os.PathLike[str] | None

_INFO_PARTS = {
    "all": ["plugins", "searchpath", "defaults-tree", "defaults"],
    "config": ["searchpath", "defaults-tree", "defaults"],
}


def run_words(typed: Sequence[str], presets: Presets, multirun: bool) -> list[Result]:
    """Run the `key=value` words of a command line."""
    presets = with_hydra_plugins(presets)
    multirun = multirun or _commas_are_sweeps(typed, presets)
    return run_command(rewrite(typed, presets, multirun), presets, multirun)


def run_keys(
    keys: Mapping[str, Any], config_dir: PathLike, config_path: PathLike, name: PathLike
) -> list[Manifest]:
    """Run the keyword arguments of `prep.run`. Their commas are never a sweep."""
    folders = (Path(each).absolute() if each else None for each in (config_dir, config_path))
    presets = Presets(next(folders), next(folders), os.fspath(name) if name else None)
    presets = with_hydra_plugins(presets.with_search_path(typed := list(from_python(keys))))
    results = run_command(rewrite(typed, presets), presets)
    return [manifest for result in results for manifest in result.manifests()]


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

    from prep.cli.launch import launcher_of  # a single job starts without these
    from prep.cli.sweep import Sweep

    with launcher_of(first.hydra, overrides) as launcher:
        Sweep(jobs, launcher).run()
    results = [result for job in jobs for result in job.results]
    if failed := [result for result in results if result.failed]:
        cause = next((result.cause for result in failed if result.error), "")
        raise PrepError(f"{len(failed)} of {len(results)} jobs failed or were skipped. The first: {cause}")
    return results


def show(
    typed: Sequence[str], presets: Presets, flags: argparse.Namespace, parser: argparse.ArgumentParser
) -> str:
    """Answer `--cfg`, `--info` or `--hydra-help`, which run nothing."""
    presets = with_hydra_plugins(presets)
    overrides = rewrite(typed, presets)
    if flags.multirun and overrides != rewrite(typed, presets, sweep=True):
        raise SettingsError(
            "--cfg and --info show one job. To see the jobs of a sweep, add dry_run=true instead."
        )
    with composing(presets) as composer:
        if flags.hydra_help:
            return hydra_help(composer.loader, composer.preview(overrides), parser)
        config = composer.job(overrides)
        if flags.info:
            return _info(config, composer, flags.info)
        if flags.resolve:
            position = JobPosition(multirun=flags.multirun or is_multirun(config))
            apply_hydra_keys(config, overrides, position, composer)
        shown = {} if flags.cfg == "job" else {"hydra": _hydra_keys(config, flags.resolve)}
        values = resolve(config, presets, interpolate=False)
        if flags.resolve:
            # A pipeline's steps refer to each other's folders, which are known only once each is composed.
            values |= resolve(config, presets, skip=["steps"] * (config.get("task") == "pipeline"))
    return _package(
        shown | ({} if flags.cfg == "hydra" else _in_help_order(values)), flags.cfg, flags.package
    )


def _info(config: DictConfig, composer: Composer, topic: str) -> str:
    """Return Hydra's own report. The config in it is printed by prep, without secrets."""
    with contextlib.redirect_stdout(text := io.StringIO()):
        for part in _INFO_PARTS.get(topic, [topic]):
            with restored_logging():
                logging.root.handlers = []
                log_info(composer.loader, config, part)
    if topic in _INFO_PARTS:
        text.write(f"\nConfig\n******\n{as_yaml(resolve(config, composer.presets, interpolate=False))}")
    return text.getvalue()


def _hydra_keys(config: DictConfig, resolved: bool) -> Any:
    with hydra_errors():
        keys: Any = OmegaConf.to_container(config.hydra, resolve=resolved, enum_to_str=True)
    keys["overrides"] = {kind: list(map(as_typed, words)) for kind, words in keys["overrides"].items()}
    if not resolved:  # Hydra's own has the rewritten overrides, secrets included
        keys["job"]["override_dirname"] = ",".join(sorted(keys["overrides"]["task"]))
    return without_help(keys)


def _in_help_order(values: dict[str, Any]) -> dict[str, Any]:
    kinds = [find_task(values["task"]).settings, Common] if values.get("task") else [Common]
    order = ["task", *(each.name for kind in kinds for each in fields(kind))]
    return {name: values[name] for name in order if name in values} | values


def _package(shown: dict[str, Any], part: str, package: str | None) -> str:
    """Return the YAML of a config, or of the part of it that `--package` names."""
    if package is None or package == "_global_":
        return as_yaml(shown)
    selected: Any = redact_all(shown)
    for name in package.split("."):
        if not isinstance(selected, dict) or name not in selected:
            hint = nearest(name, selected) if isinstance(selected, dict) else ""
            raise SettingsError(f"--cfg {part} has no package {package}.{hint}")
        selected = selected[name]
    if isinstance(selected, dict | list):
        return f"# @package {package}\n{as_yaml(selected)}"
    return as_yaml(selected).removesuffix("...\n")
