"""What prep does with each `hydra.*` key: it applies the key, or refuses it and names the alternative."""

import contextlib
import datetime
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from hydra.conf import HydraConf, JobConf, RunDir, SweepDir
from hydra.core.utils import configure_log, env_override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from prep.cli.adapter import ONLY_BASIC_SWEEPER, hydra_errors, join_lists_in_text
from prep.cli.compose import Composer, plain, unresolved
from prep.cli.overrides import as_typed, key_of
from prep.cli.presets import HELP_IS_FIXED
from prep.cli.request import Request
from prep.core import console
from prep.core.errors import OutputError, SettingsError, nearest, one_line
from prep.core.replay import as_yaml, escaped
from prep.core.secrets import is_secret, remember_secrets
from prep.core.settings import location
from prep.stores.store import write_atomic

log = logging.getLogger(__name__)

AUTO = "<auto>"
"""The value in `conf/hydra/` of the keys that the user has not set."""
_SET_BY_HYDRA = ("runtime", "overrides", "job.num", "job.id", "job.override_dirname", "job.config_name")
_SCHEMAS = {"": HydraConf, "job": JobConf, "run": RunDir, "sweep": SweepDir}


@dataclass(frozen=True)
class HydraKeys:
    """The `hydra.*` keys of one job, resolved. They are plain data, so another process can take them."""

    sweep_dir: str | None
    """Set if the user chose `hydra.sweep.dir` for a sweep."""
    config_dir: str | None
    """Where the job's config is saved, if anywhere."""
    saved: dict[str, Any]
    """The content of hydra.yaml."""
    env: dict[str, str]
    job_logging: dict[str, Any] | None
    hydra_logging: dict[str, Any] | None
    verbose: tuple[str, ...]
    """The loggers that print debug messages."""
    launcher: dict[str, Any] | None
    """None for Hydra's basic launcher."""
    batch_size: int | None
    multirun: bool
    warnings: tuple[str, ...]


def asks_for_sweep(config: DictConfig) -> bool:
    with hydra_errors():
        return bool(config.hydra.get("mode") == RunMode.MULTIRUN)


def is_multirun(config: DictConfig) -> bool:
    """Tell whether a config asks for a sweep, or names a launcher, which Hydra would use only with -m."""
    return asks_for_sweep(config) or (config.hydra.get("mode") is None and _has_launcher(config))


def _has_launcher(config: DictConfig) -> bool:
    target = OmegaConf.select(config, "hydra.launcher._target_", default="BasicLauncher")
    return not str(target).endswith("BasicLauncher")


class JobPosition(NamedTuple):
    """A job's place in its command."""

    number: int = 0
    total: int = 1
    multirun: bool = False


def apply_hydra_keys(
    config: DictConfig, overrides: Sequence[str], position: JobPosition, composer: Composer
) -> HydraKeys:
    """Check `config.hydra`, fill in its runtime values, and let its folder stand for an unset `out`."""
    hydra = config.hydra
    raw = unresolved(hydra)
    _refuse_unsupported(raw, overrides)
    launched = position.multirun and _has_launcher(config)
    submitit = launched and "submitit_folder" in raw["launcher"]
    folders = _Folders.of(raw, position, submitit)
    warnings = _unused_keys(raw, overrides, position, folders)
    with hydra_errors(), open_dict(config), open_dict(hydra):
        file = composer.presets.config_file
        _describe_job(config, overrides, position, file.stem if file else "config", has_id=not submitit)
        output_dir = _set_folders(config, folders, position, composer.now)
        if submitit:
            hydra.launcher.submitit_folder = escaped(raw["launcher"]["submitit_folder"])  # `launch` sets it
        subdir, env = hydra.output_subdir, plain(hydra.job, "env_set")
        remember_secrets(env)
        return HydraKeys(
            sweep_dir=_folder(hydra.sweep.dir) if folders.in_sweep and folders.sweep_dir else None,
            config_dir=os.path.join(output_dir, subdir) if subdir else None,
            saved=without_help(unresolved(hydra)) if subdir else {},
            env=env,
            job_logging=_logging(config, "job_logging"),
            hydra_logging=_logging(config, "hydra_logging") if launched else None,
            verbose=_verbose_loggers(plain(hydra, "verbose")),
            launcher=plain(hydra, "launcher") if launched else None,
            batch_size=raw["sweeper"].get("max_batch_size"),
            multirun=position.multirun,
            warnings=warnings,
        )


class _Folders(NamedTuple):
    """Which of Hydra's folders the user has set, and what follows for this job."""

    run_dir: bool
    sweep_dir: bool
    subdir: bool
    in_sweep: bool
    """Whether the job's folder is `sweep.dir/sweep.subdir` rather than `run.dir`."""
    takes_outputs: bool

    @classmethod
    def of(cls, hydra: dict[str, Any], position: JobPosition, submitit: bool) -> "_Folders":
        run_dir, sweep_dir, subdir = (
            each != AUTO for each in (hydra["run"]["dir"], hydra["sweep"]["dir"], hydra["sweep"]["subdir"])
        )
        in_sweep = position.multirun and (sweep_dir or subdir or position.total > 1)
        # Under submitit, hydra.sweep.dir alone moves only the logs.
        takes_outputs = (subdir or (sweep_dir and not submitit)) if in_sweep else run_dir
        return cls(run_dir, sweep_dir, subdir, in_sweep, takes_outputs)


def _set_folders(config: DictConfig, folders: _Folders, position: JobPosition, now: datetime.datetime) -> str:
    """Give the unset folders Hydra's defaults, and return the job's own."""
    hydra = config.hydra
    if not folders.run_dir:
        hydra.run.dir = f"outputs/{now:%Y-%m-%d/%H-%M-%S}"
    if not folders.sweep_dir:
        hydra.sweep.dir = f"multirun/{now:%Y-%m-%d/%H-%M-%S}"
    if not folders.subdir:
        hydra.sweep.subdir = str(position.number)
    join_lists_in_text(config, unresolved(config))
    folder = _folder(os.path.join(hydra.sweep.dir, hydra.sweep.subdir) if folders.in_sweep else hydra.run.dir)
    hydra.runtime.output_dir = escaped(folder)
    # hydra.run.dir=. is the usual way to tell Hydra to make no folder.
    takes_outputs = folders.takes_outputs and folder != os.getcwd()
    if hydra.output_subdir == AUTO:
        hydra.output_subdir = ".hydra" if takes_outputs else None
    if takes_outputs and not OmegaConf.is_interpolation(config, "out") and config.get("out") is None:
        config.out = escaped(folder)
    return folder


def without_help(hydra: dict[str, Any]) -> dict[str, Any]:
    """Leave out the long templates of Hydra's help pages."""
    return {name: value for name, value in hydra.items() if name not in ("help", "hydra_help")}


def _verbose_loggers(verbose: Any) -> tuple[str, ...]:
    if isinstance(verbose, bool):
        return ("prep",) if verbose else ()  # other libraries' debug logs can hold credentials
    return tuple(map(str, verbose if isinstance(verbose, list) else [verbose]))


def _folder(path: str) -> str:
    if not path or "://" in path:
        raise SettingsError("Hydra's output folder must be a folder on a file system. For a URL, use out=.")
    return location(path)


def _logging(config: DictConfig, name: str) -> dict[str, Any] | None:
    settings = plain(config.hydra, name) if name in config.hydra else {}
    return settings if settings.get("root") else None


def _describe_job(
    config: DictConfig, overrides: Sequence[str], position: JobPosition, name: str, has_id: bool
) -> None:
    """Set the values that Hydra derives from the overrides, with the overrides as they were typed."""
    hydra, style = config.hydra, config.hydra.job.config.override_dirname
    own = [each for each in overrides if not key_of(each).lstrip("~").startswith(("hydra.", "hydra/"))]
    hydra.overrides.task = escaped([as_typed(each) for each in own])
    hydra.overrides.hydra = escaped([as_typed(each) for each in overrides if each not in own])
    # The ranks of a job share its folder, and a name cannot contain itself.
    left_out = ["layout.rank", *style.exclude_keys]
    named = [each for each in own if key_of(each) not in left_out and "${hydra" not in each]
    named = [each for each in named if not any(map(is_secret, re.findall(r"\$\{([^{},]*)", each)))]
    hydra.job.override_dirname = style.item_sep.join(sorted(map(as_typed, named))).replace("=", style.kv_sep)
    hydra.mode = RunMode.MULTIRUN if position.multirun else RunMode.RUN
    hydra.job.num, hydra.job.config_name = position.number, name
    if has_id:
        hydra.job.id = position.number


def _unused_keys(
    hydra: dict[str, Any], overrides: Sequence[str], position: JobPosition, folders: _Folders
) -> tuple[str, ...]:
    """Refuse typed keys that this kind of run does not use. For those from a file, return warnings."""
    unused, sweep_dir = {}, folders.sweep_dir or folders.subdir
    if folders.in_sweep and folders.run_dir and not sweep_dir:
        unused["hydra.run."] = "hydra.run.dir is for a single job. For a sweep, set hydra.sweep.dir or out=."
    if not folders.in_sweep and sweep_dir and not folders.run_dir:
        unused["hydra.sweep."] = (
            "hydra.sweep.dir is for a sweep (-m). For one job, set hydra.run.dir or out=."
        )
    if not position.multirun and hydra["sweeper"].get("params"):
        unused["hydra.sweeper."] = "hydra.sweeper.params is used only with -m, or with hydra.mode=MULTIRUN."
    for prefix, message in unused.items():
        if any(key_of(each).startswith(prefix) for each in overrides):
            raise SettingsError(message)
    return tuple(unused.values())


def _refuse_unsupported(hydra: dict[str, Any], overrides: Sequence[str]) -> None:
    for name in map(key_of, overrides):
        if any(f"{name}.".startswith(f"hydra.{each}.") for each in _SET_BY_HYDRA):
            raise SettingsError(
                f"{name} is set by Hydra. Read it as ${{hydra:{name.removeprefix('hydra.')}}}."
            )
    if hydra.pop("env", None):  # Hydra's group `env` leaves an empty table
        raise SettingsError("Hydra has no key hydra.env. Set a variable as hydra.job.env_set.NAME=VALUE.")
    for part, schema in _SCHEMAS.items():
        table, known = hydra[part] if part else hydra, [each.name for each in fields(schema)]
        prefix = f"hydra.{part}." if part else "hydra."
        for name in sorted(set(table) - set(known)):
            raise SettingsError(f"Hydra has no key {prefix}{name}.{nearest(name, known)}")
    if hydra["job"]["chdir"]:
        raise SettingsError(
            "hydra.job.chdir=true is not supported: relative paths always start from the folder you run prep in.\n"
            "To write the outputs elsewhere, set out=DIR or hydra.run.dir=DIR."
        )
    if hydra["callbacks"]:
        raise SettingsError(
            "hydra.callbacks are not supported. To act on a finished job, call prep.run() from Python, which "
            "returns its manifests, or add your own task as a pipeline step: task=package.module:TASK."
        )
    if set(hydra["help"].values()) - {AUTO, "???"}:
        raise SettingsError(HELP_IS_FIXED)
    sweeper, launcher = hydra["sweeper"], hydra["launcher"]
    if not (isinstance(sweeper, dict) and str(sweeper.get("_target_")).endswith("BasicSweeper")):
        raise SettingsError(ONLY_BASIC_SWEEPER)
    for name in sorted(set(sweeper) - {"_target_", "params", "max_batch_size"}):
        raise SettingsError(
            f"Hydra has no key hydra.sweeper.{name}. Values to sweep go in hydra.sweeper.params."
        )
    if not (isinstance(size := sweeper.get("max_batch_size"), int | None) and (size is None or size > 0)):
        raise SettingsError("hydra.sweeper.max_batch_size must be at least 1, or null.")
    if not isinstance(launcher, dict) or "_target_" not in launcher:
        raise SettingsError("Choose a launcher with a slash, as in hydra/launcher=joblib.")
    if str(launcher["_target_"]).endswith("BasicLauncher") and len(launcher) > 1:
        raise SettingsError("The basic launcher has no keys. Choose another, as in hydra/launcher=joblib.")


@contextlib.contextmanager
def job_context(keys: HydraKeys, request: Request) -> Iterator[None]:
    """Set up one job's environment and its logging, as Hydra does. A dry run writes no log file."""
    settings = None if request.common.dry_run else keys.job_logging
    with env_override(keys.env), contextlib.ExitStack() as stack:
        if settings or keys.verbose:
            stack.enter_context(restored_logging())
        if settings:
            _configure(settings)
            stack.enter_context(console.through_root_logger())
        elif keys.verbose:
            logging.root.handlers = [console.JobLog()]
        for name in keys.verbose:
            logging.getLogger(name).setLevel(logging.DEBUG)
        if keys.verbose:
            log.debug("Config:\n%s", as_yaml(request.resolved()))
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
    known = [logging.root, *logging.root.manager.loggerDict.values()]
    loggers = [each for each in known if isinstance(each, logging.Logger)]
    before = {each: (each.level, each.disabled, each.propagate, each.handlers[:]) for each in loggers}
    try:
        yield
    finally:
        for logger, (level, disabled, propagate, handlers) in before.items():
            for handler in set(logger.handlers) - set(handlers):
                handler.close()
            logger.disabled, logger.propagate, logger.handlers = disabled, propagate, handlers
            logger.setLevel(level)


def save_yaml(path: Path, content: Any) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, [as_yaml(content).encode()])
    except OSError as error:
        raise OutputError(f"Cannot write {os.path.relpath(path)}: {error.strerror}.") from None
