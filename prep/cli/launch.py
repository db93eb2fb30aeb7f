"""Runs jobs through one of Hydra's launchers, driven directly so that every job's result comes back."""

import contextlib
import functools
import io
import itertools
import json
import os
import tempfile
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.utils import env_override
from omegaconf import DictConfig

from prep.cli.adapter import hydra_errors
from prep.cli.compose import composing
from prep.cli.hydra_keys import HydraKeys, job_context, restored_logging
from prep.cli.overrides import quoted
from prep.cli.presets import Presets
from prep.cli.request import Request, parse_request
from prep.cli.run import Result, attempt
from prep.core import console
from prep.core.errors import PrepError, SettingsError, one_line
from prep.core.replay import escaped
from prep.core.secrets import redact_script
from prep.engine.layout import Slot, available_cpus
from prep.engine.locks import SUFFIX, Lock
from prep.stores.store import write_atomic
from prep.tasks.task import Task

GPUS = "CUDA_VISIBLE_DEVICES"


def print_error(error: BaseException) -> None:
    """Print one job's failure, with a traceback if it is a bug."""
    shown = f"error: {error}" if isinstance(error, PrepError) else "".join(traceback.format_exception(error))
    console.complain(shown)


def summary_hidden(request: Request, quiet: bool) -> AbstractContextManager[object]:
    """Drop a job's own summary if `quiet`. The answers of queries and dry runs are always printed."""
    hidden = quiet and isinstance(request.task, Task) and not request.common.dry_run
    return redirect_stdout(io.StringIO()) if hidden else nullcontext()


@dataclass(frozen=True)
class Batch:
    """Jobs that are launched together. The process that launched them records them."""

    values: list[dict[str, Any]]
    hydra: list[HydraKeys]
    quiet: bool
    """Whether the jobs' own summaries are left out."""
    folder: Path
    number: int
    cwd: str
    concurrency: int | None = None
    """How many run at once on this machine. None where a scheduler places them."""
    gpus: str | None = None
    """The launching process's CUDA_VISIBLE_DEVICES."""

    def __call__(self, index: int) -> None:
        os.chdir(self.cwd)
        with env_override(self.hydra[index].env):
            request = parse_request(self.values[index])
        with (
            self._slot(index) as slot,
            job_context(self.hydra[index], request),
            summary_hidden(request, self.quiet),
        ):
            result, error, _ = attempt(replace(request, job=replace(request.job, slot=slot)), None)
        if isinstance(error, KeyboardInterrupt | SystemExit):
            # Slurm may requeue it. With a result, submitit would consider it done.
            raise SystemExit(143)
        if error:
            print_error(error)
        write_atomic(self._path(index), [json.dumps(asdict(result)).encode()])

    @contextmanager
    def _slot(self, index: int) -> Iterator[Slot | None]:
        """Hold a slot number that no running job has. The jobs divide the machine's GPUs by it."""
        if self.concurrency is None:
            yield None
            return
        # submitit's local launcher shows every job the same first GPUs, or none.
        if self.gpus is None:
            os.environ.pop(GPUS, None)
        else:
            os.environ[GPUS] = self.gpus
        for turn in itertools.count(index):
            number = turn % self.concurrency
            if (lock := Lock(self.folder / f"slot-{self.number}-{number}{SUFFIX}")).acquire():
                break
            time.sleep(0.01)
        try:
            yield Slot(number, self.concurrency)
        finally:
            lock.release()

    def result(self, index: int) -> Result | None:
        try:
            return Result(**json.loads(self._path(index).read_bytes()))
        except FileNotFoundError:
            return None

    def _path(self, index: int) -> Path:
        return self.folder / f"result-{self.number}-{index}.json"


_REQUEUES = 20


class Launcher:
    def __init__(self, config: DictConfig, folder: Path, loader: ConfigLoader) -> None:
        self._config, self.folder, self._loader = config, folder, loader
        self._kind = str(config.hydra.launcher._target_).rpartition(".")[2]

    @property
    def hides_output(self) -> bool:
        return "submitit_folder" in self._config.hydra.launcher

    @property
    def is_slurm(self) -> bool:
        return self._kind == "SlurmLauncher"

    def local_concurrency(self, count: int) -> int | None:
        """Return how many of `count` jobs run at once on this machine, or None if a scheduler places them."""
        if self._kind == "JoblibLauncher":
            limit = self._config.hydra.launcher.n_jobs
            return min(count, limit if limit > 0 else max(1, available_cpus() + 1 + limit))
        return count if self._kind == "LocalLauncher" else None

    def launch(self, job: Callable[[int], None], count: int) -> str:
        """Call `job` with each number below `count` and wait for all. Return the launcher's error, if any."""
        from hydra._internal.callbacks import Callbacks
        from hydra.core.plugins import Plugins
        from hydra.types import HydraContext

        context = HydraContext(self._loader, Callbacks(self._config))
        with hydra_errors():
            launcher = Plugins.instance().instantiate_launcher(
                context, functools.partial(_call_with_number, job), self._config
            )
        logs = self.folder / ".submitit"
        if self.hides_output:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            jobs = f"{count} jobs" if count > 1 else "1 job"
            console.complain(f"Submitting {jobs} and waiting. Logs: {console.short_path(logs)}")
        try:
            for each in launcher.launch([[f"++number={number}"] for number in range(count)], 0):
                _ = each.return_value
        except Exception as error:  # each launcher raises its own kinds
            self._wait_for_the_rest(logs)
            return self._describe_error(error, logs)
        finally:
            # They hold a job's settings, passwords included.
            for path in list(logs.rglob("*.pkl")):
                path.unlink(missing_ok=True)
            for path in logs.rglob("*.sh"):  # `setup` may export one
                path.write_text(redact_script(path.read_text()))
        return ""

    def _describe_error(self, error: Exception, logs: Path) -> str:
        if type(error).__name__ == "UncompletedJobError":  # its own text is a page long
            return f"It was cancelled or killed, or ran out of time. See {console.short_path(logs)}."
        return one_line(error)

    def _wait_for_the_rest(self, logs: Path) -> None:
        """Wait for the other jobs of an array, since submitit stops waiting when the first one dies."""
        if self.hides_output:
            import submitit

            kind: Any = submitit.SlurmJob if self.is_slurm else submitit.LocalJob
            for path in logs.glob("*/*_submitted.pkl"):
                kind(logs / "%j", path.name.removesuffix("_submitted.pkl")).wait()


@contextlib.contextmanager
def launcher_of(keys: HydraKeys, overrides: Sequence[str]) -> Iterator[Launcher | None]:
    """Give the launcher that a job's keys name, or None if the jobs run in this process."""
    if keys.launcher is None:
        yield None
        return
    settings = dict(keys.launcher)
    with composing(Presets()) as composer, contextlib.ExitStack() as stack:
        if "submitit_folder" in settings:  # the nodes must see the folder, and it holds their logs
            _check_submitit(settings)
            name = f"{composer.now:%Y-%m-%d_%H-%M-%S}-{uuid.uuid4().hex[:4]}"
            folder = Path(keys.sweep_dir or "outputs/sweeps", name).absolute()
            settings["submitit_folder"] = str(folder / ".submitit/%j")
            if settings.get("max_num_timeout") == 0 and "max_num_timeout" not in " ".join(overrides):
                settings["max_num_timeout"] = _REQUEUES  # jobs resume, so a time limit need not end one
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # The launcher's own jobs only call back with a number, so they need none of the user's config.
        own = [
            f"hydra.sweep.dir={quoted(escaped(str(folder)))}",
            "hydra.sweep.subdir=.",
            "hydra.output_subdir=null",
        ]
        config = composer.compose(own)
        with hydra_errors():
            config.hydra.launcher = escaped(settings)
            if keys.hydra_logging:
                config.hydra.hydra_logging = escaped(keys.hydra_logging)
                stack.enter_context(restored_logging())
        yield Launcher(config, folder, composer.loader)


def _check_submitit(keys: Mapping[str, Any]) -> None:
    if keys["submitit_folder"] != "${hydra.sweep.dir}/.submitit/%j":
        raise SettingsError("Move submitit's folder with hydra.sweep.dir=DIR, not with submitit_folder.")
    if keys["nodes"] > 1 or keys["tasks_per_node"] > 1:
        raise SettingsError(
            "Under submitit each rank is a job of its own, so nodes and tasks_per_node stay 1.\n"
            "Ask for N ranks with layout.world_size=N."
        )
    if (minutes := keys["timeout_min"]) * 60 <= (delay := keys.get("signal_delay_s", 0)):
        raise SettingsError(
            f"A job is requeued hydra.launcher.signal_delay_s={delay} seconds before its limit, "
            f"and timeout_min={minutes} gives it {minutes * 60}, so it would do no work.\n"
            "Raise the limit or lower the delay."
        )


def _call_with_number(job: Callable[[int], None], config: DictConfig) -> None:
    job(config.number)
