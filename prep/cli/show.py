"""Answers the flags that show a config and run nothing: `--cfg`, `--info` and `--hydra-help`."""

import argparse
import contextlib
import io
import logging
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from prep.cli.compose import Composer, composing, resolve
from prep.cli.errors import hydra_errors
from prep.cli.hydra_keys import Position, apply_hydra_keys, is_multirun
from prep.cli.job_context import as_yaml, restored_logging
from prep.cli.overrides import as_typed
from prep.cli.presets import Presets
from prep.cli.request import Common
from prep.core.errors import SettingsError, nearest
from prep.core.secrets import redact_all
from prep.tasks import find_task

_INFO_PARTS = {
    "all": ["plugins", "searchpath", "defaults-tree", "defaults"],
    "config": ["searchpath", "defaults-tree", "defaults"],
}


def show_config(
    overrides: Sequence[str], presets: Presets, part: str, package: str | None, resolved: bool, multirun: bool
) -> str:
    """Return the YAML for `--cfg`: the job's keys, Hydra's, or all, or one package of them."""
    with composing(presets) as composer:
        config = composer.compose([*composer.implied_choices(overrides), *overrides])
        if resolved:
            apply_hydra_keys(config, overrides, Position(multirun=multirun or is_multirun(config)), composer)
        shown = {} if part == "job" else {"hydra": _hydra_keys(config, resolved)}
        # A pipeline's steps refer to each other's folders, which are known only once each is composed.
        unresolved = resolve(config, presets, interpolate=False)
        values = (
            resolve(config, presets, skip=["steps"] * (config.get("task") == "pipeline")) if resolved else {}
        )
        shown |= {} if part == "hydra" else _in_help_order(unresolved | values)
    if package in (None, "_global_"):
        return as_yaml(shown)
    selected: Any = redact_all(shown)
    for name in str(package).split("."):
        if not isinstance(selected, dict) or name not in selected:
            hint = nearest(name, selected) if isinstance(selected, dict) else ""
            raise SettingsError(f"--cfg {part} has no package {package}.{hint}")
        selected = selected[name]
    if isinstance(selected, dict | list):
        return f"# @package {package}\n{as_yaml(selected)}"
    return as_yaml(selected).removesuffix("...\n")


def _in_help_order(values: dict[str, Any]) -> dict[str, Any]:
    kinds = [find_task(values["task"]).settings, Common] if values.get("task") else [Common]
    order = ["task", *(each.name for kind in kinds for each in fields(kind))]
    return {name: values[name] for name in order if name in values} | values


def _hydra_keys(config: DictConfig, resolved: bool) -> Any:
    with hydra_errors():
        keys: Any = OmegaConf.to_container(config.hydra, resolve=resolved, enum_to_str=True)
    keys["overrides"] = {kind: list(map(as_typed, words)) for kind, words in keys["overrides"].items()}
    if not resolved:  # Hydra's own has the rewritten overrides, secrets included
        keys["job"]["override_dirname"] = ",".join(sorted(keys["overrides"]["task"]))
    return {name: value for name, value in keys.items() if name not in ("help", "hydra_help")}


def show_info(overrides: Sequence[str], presets: Presets, topic: str) -> str:
    """Return Hydra's own report for `--info`. The config in it is printed by prep, without secrets."""
    with composing(presets) as composer, _hydra_of(composer) as hydra, hydra_errors():
        config = composer.compose([*composer.implied_choices(overrides), *overrides])
        # These are the overrides that composed: a group's + may have been dropped.
        by_kind: Any = OmegaConf.to_container(config.hydra.overrides)
        name = composer.primary_name(used := [*by_kind["hydra"], *by_kind["task"]])
        with contextlib.redirect_stdout(text := io.StringIO()):
            for part in _INFO_PARTS.get(topic, [topic]):
                with restored_logging():
                    logging.root.handlers = []
                    hydra.show_info(part, name, used)
        if topic in _INFO_PARTS:
            text.write(f"\nConfig\n******\n{as_yaml(resolve(config, presets, interpolate=False))}")
    return text.getvalue()


def hydra_help(overrides: Sequence[str], presets: Presets, parser: argparse.ArgumentParser) -> str:
    """Return the text for `--hydra-help`: Hydra's template, filled with prep's flags."""
    with composing(presets) as composer, _hydra_of(composer) as hydra, hydra_errors():
        return hydra.get_help(composer.compose(overrides).hydra.hydra_help, OmegaConf.create(), parser, False)


@contextlib.contextmanager
def _hydra_of(composer: Composer) -> Iterator[Hydra]:
    before = HydraConfig.instance().cfg
    try:
        yield Hydra("prep", composer.loader)
    finally:
        HydraConfig.instance().cfg = before
