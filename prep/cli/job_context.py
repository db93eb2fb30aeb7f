"""Applies a job's Hydra keys while it runs: its environment, its logging and its saved config."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from hydra.core.utils import configure_log, env_override
from omegaconf import OmegaConf

from prep.cli.hydra_keys import HydraKeys
from prep.cli.request import Request
from prep.core import console
from prep.core.errors import OutputError, SettingsError, one_line
from prep.core.secrets import redact_all
from prep.stores.store import write_atomic
from prep.tasks.replay import escaped

log = logging.getLogger(__name__)


@contextlib.contextmanager
def job_context(keys: HydraKeys, request: Request) -> Iterator[None]:
    """Set up the environment and the logging of one job. A dry run writes no log file."""
    job_logging = None if request.common.dry_run else keys.job_logging
    with env_override(keys.env), configured_logging(job_logging, keys.verbose):
        if keys.verbose:
            log.debug("Config:\n%s", as_yaml(request.resolved()))
        yield


@contextlib.contextmanager
def configured_logging(settings: Mapping[str, Any] | None, verbose: tuple[str, ...]) -> Iterator[None]:
    """Configure Python's logging as Hydra does, and restore it afterwards."""
    with contextlib.ExitStack() as stack:
        if settings or verbose:
            stack.enter_context(restored_logging())
        if settings:
            _configure(settings)
            stack.enter_context(console.through_root_logger())
        elif verbose:
            logging.root.handlers = [console.JobLog()]
        for name in verbose:
            logging.getLogger(name).setLevel(logging.DEBUG)
        yield


def _configure(settings: Mapping[str, Any]) -> None:
    try:
        for handler in (settings.get("handlers") or {}).values():
            if "filename" in handler:
                Path(handler["filename"]).parent.mkdir(parents=True, exist_ok=True)
        configure_log(OmegaConf.create(escaped(settings)))
    except Exception as error:  # logging raises ValueError, and Hydra has kinds of its own
        cause = f": {one_line(error.__cause__)}" if error.__cause__ else ""
        raise SettingsError(f"hydra.job_logging cannot be applied: {one_line(error)}{cause}") from error


@contextlib.contextmanager
def restored_logging() -> Iterator[None]:
    """Put every logger back as it was."""

    def loggers() -> list[logging.Logger]:
        known = list(logging.root.manager.loggerDict.values())
        return [logging.root, *(each for each in known if isinstance(each, logging.Logger))]

    before = {each: (each.level, each.disabled, each.propagate, each.handlers[:]) for each in loggers()}
    try:
        yield
    finally:
        for logger, (level, disabled, propagate, handlers) in before.items():
            for handler in set(logger.handlers) - set(handlers):
                handler.close()
            logger.disabled, logger.propagate, logger.handlers = disabled, propagate, handlers
            logger.setLevel(level)


def save_config(keys: HydraKeys, config: Mapping[str, Any], finished: bool) -> None:
    """Write Hydra's three files. Until the job has finished, those of an earlier run stay."""
    assert keys.config_dir
    folder = Path(keys.config_dir)
    if finished or not (folder / "config.yaml").exists():
        save_yaml(folder / "hydra.yaml", {"hydra": keys.saved})
        save_yaml(folder / "overrides.yaml", keys.saved["overrides"]["task"])
        save_yaml(folder / "config.yaml", config)


def save_yaml(path: Path, content: Any) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, [as_yaml(content).encode()])
    except OSError as error:
        raise OutputError(f"Cannot write {os.path.relpath(path)}: {error.strerror}.") from None


def as_yaml(content: Any) -> str:
    """Return YAML text without secrets."""
    return yaml.safe_dump(redact_all(content), sort_keys=False, allow_unicode=True)
