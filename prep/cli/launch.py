"""Runs jobs in other processes or on other machines, through one of Hydra's launchers. Results come back as files."""

import contextlib
import io
import itertools
import json
import os
import subprocess
import tempfile
import time
import traceback
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.utils import env_override
from omegaconf import DictConfig

from prep.cli.adapter import hydra_errors, hydra_launcher
from prep.cli.compose import composing
from prep.cli.hydra_keys import HydraKeys, job_context, restored_logging
from prep.cli.overrides import quoted
from prep.cli.presets import BUILT_IN
from prep.cli.request import Request, parse_request
from prep.cli.run import Result, attempt
from prep.core import console
from prep.core.errors import PrepError, SettingsError, one_line
from prep.core.headlines import Headline
from prep.core.replay import escaped
from prep.core.secrets import redact_script
from prep.engine.job import Slot, available_cpus
from prep.engine.locks import SUFFIX, Lock
from prep.stores.store import write_atomic

_GPUS = "CUDA_VISIBLE_DEVICES"
_REQUEUES = 20
_POLL_SECONDS = 30
_CANCEL_SECONDS = 120


@contextlib.contextmanager
def launcher_of(keys: HydraKeys, overrides: Sequence[str]) -> Iterator["Launcher | None"]:
    """Give the launcher that a job's keys name, or None if the jobs run in this process."""
    if keys.launcher is None:
        yield None
        return
    settings = dict(keys.launcher)
    with composing(BUILT_IN) as composer, contextlib.ExitStack() as stack:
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
        sweep_dir = f"hydra.sweep.dir={quoted(escaped(str(folder)))}"
        config = composer.job([sweep_dir, "hydra.sweep.subdir=.", "hydra.output_subdir=null"])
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


class Launcher:
    """Drives Hydra's launcher directly, since its sweeper would lose the other results when one job fails."""

    def __init__(self, config: DictConfig, folder: Path, loader: ConfigLoader) -> None:
        self._config, self._folder, self._loader = config, folder, loader
        self._kind = str(config.hydra.launcher._target_).rpartition(".")[2]
        self._is_submitit = "submitit_folder" in config.hydra.launcher
        self._launches = itertools.count()

    def run(self, jobs: Sequence[tuple[Request, HydraKeys]], quiet: bool) -> list[Result]:
        """Run jobs together, and return their results. Those on this machine divide its cores."""
        concurrency, started = self._local_concurrency(len(jobs)), time.time()
        cores = concurrency and max(1, available_cpus() // concurrency)
        submission = Submission(
            values=[each.values | {"workers": each.values.get("workers") or cores} for each, _ in jobs],
            hydra=[replace(keys, saved={}) for _, keys in jobs],
            quiet=quiet,
            prefix=f"{self._folder}/launch-{next(self._launches)}",
            cwd=os.getcwd(),
            concurrency=concurrency,
            gpus=os.environ.get(_GPUS),
        )
        with _watching_queue() if self._kind == "SlurmLauncher" else contextlib.nullcontext():
            trouble = self.launch(submission, len(jobs))
        said = f"Its process ended without a result. {trouble}".strip()
        lost = Result("failed", error=said, started=started, ended=time.time())
        results = [submission.result(number) or lost for number in range(len(jobs))]
        unseen = (result.error for result in results if result is lost or self._is_submitit)
        for error in dict.fromkeys(filter(None, unseen)):  # ranks tend to fail alike
            console.complain(f"error: {error}")
        return results

    def _local_concurrency(self, count: int) -> int | None:
        """Return how many of `count` jobs run at once on this machine, or None if a scheduler places them."""
        if self._kind == "JoblibLauncher":
            limit = self._config.hydra.launcher.n_jobs
            return min(count, limit if limit > 0 else max(1, available_cpus() + 1 + limit))
        return count if self._kind == "LocalLauncher" else None

    def launch(self, submission: "Submission", count: int) -> str:
        """Start the jobs and wait for all. Return the launcher's error, if any."""
        launcher, logs = hydra_launcher(self._loader, self._config, submission), self._folder / ".submitit"
        if self._is_submitit:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            jobs = f"{count} jobs" if count > 1 else "1 job"
            console.complain(f"Submitting {jobs} and waiting. Logs: {console.short_path(logs)}")
        try:
            for each in launcher.launch([[f"++number={number}"] for number in range(count)], 0):
                _ = each.return_value
        except Exception as error:  # each launcher raises its own kinds
            if self._is_submitit:
                import submitit

                # submitit stops waiting when the first job of an array dies.
                kind: Any = submitit.SlurmJob if self._kind == "SlurmLauncher" else submitit.LocalJob
                for path in logs.glob("*/*_submitted.pkl"):
                    kind(logs / "%j", path.name.removesuffix("_submitted.pkl")).wait()
                if isinstance(error, submitit.core.utils.UncompletedJobError):  # its text is a page long
                    return f"It was cancelled or killed, or ran out of time. See {console.short_path(logs)}."
            return one_line(error)
        finally:
            # They hold a job's settings, passwords included.
            for path in list(logs.rglob("*.pkl")):
                path.unlink(missing_ok=True)
            for path in logs.rglob("*.sh"):  # `setup` may export one
                path.write_text(redact_script(path.read_text()))
        return ""


@contextlib.contextmanager
def _watching_queue() -> Iterator[None]:
    """Follow submitit's jobs in Slurm's queue, and cancel them if the command is stopped."""
    from submitit.slurm.slurm import SlurmInfoWatcher, SlurmJob

    class SqueueWatcher(SlurmInfoWatcher):
        """submitit asks sacct, and on a cluster without accounting it waits forever for a dead job."""

        def unfinished_arrays(self) -> list[str]:
            return sorted({job.partition("_")[0] for job in self._registered - self._finished})

        def _make_command(self) -> list[str] | None:
            # A user's defaults for squeue could hide jobs. Asking by id fails once Slurm has forgotten a job.
            unset = [f"-u{name}" for name in os.environ if name.startswith("SQUEUE_")]
            listing = ["squeue", "--noheader", "--all", "--array", f"--user={os.getuid()}", "--format=%i"]
            return ["env", *unset, *listing] if self.unfinished_arrays() else None

        def read_info(self, string: bytes | str) -> dict[str, dict[str, str]]:
            queued = set(os.fsdecode(string).split())
            return {job: {"State": "RUNNING" if job in queued else "ENDED"} for job in self._registered}

    before, watcher = SlurmJob.watcher, SqueueWatcher(_POLL_SECONDS)
    SlurmJob.watcher = watcher
    try:
        yield
    except KeyboardInterrupt:
        # If they kept running, nobody would record them, and their locks would block a rerun.
        if jobs := watcher.unfinished_arrays():
            console.complain(f"Cancelling Slurm job {', '.join(jobs)}.")
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run(["scancel", *jobs], timeout=_CANCEL_SECONDS, check=False)
        raise
    finally:
        SlurmJob.watcher = before


@dataclass(frozen=True)
class Submission:
    """Jobs that are launched together, as each of their processes gets them. The launching process records them."""

    values: list[dict[str, Any]]
    hydra: list[HydraKeys]
    quiet: bool
    """Whether the jobs' own summaries are left out."""
    prefix: str
    """The start of the paths of their results and locks."""
    cwd: str
    concurrency: int | None
    """How many run at once on this machine. None where a scheduler places them."""
    gpus: str | None
    """The launching process's CUDA_VISIBLE_DEVICES."""

    def __call__(self, config: DictConfig) -> None:
        index, hydra = config.number, self.hydra[config.number]
        os.chdir(self.cwd)
        with env_override(hydra.env):
            request = parse_request(self.values[index])
        with self._slot(index) as slot, job_context(hydra, request), summary_hidden(request, self.quiet):
            result, error, _ = attempt(replace(request, job=replace(request.job, slot=slot)), None)
        if isinstance(error, KeyboardInterrupt | SystemExit):
            # Slurm may requeue it. With a result, submitit would consider it done.
            raise SystemExit(143)
        if error:
            print_error(error)
        write_atomic(Path(f"{self.prefix}-{index}.json"), [json.dumps(asdict(result)).encode()])

    def result(self, index: int) -> Result | None:
        path = Path(f"{self.prefix}-{index}.json")
        if not path.exists():
            return None
        result = Result(**json.loads(path.read_bytes()))
        return replace(result, headlines=list(map(Headline._make, result.headlines)))

    @contextlib.contextmanager
    def _slot(self, index: int) -> Iterator[Slot | None]:
        """Hold a slot number that no running job has. The jobs divide the machine's GPUs by it."""
        if self.concurrency is None:
            yield None
            return
        # submitit's local launcher shows every job the same first GPUs, or none.
        if self.gpus is None:
            os.environ.pop(_GPUS, None)
        else:
            os.environ[_GPUS] = self.gpus
        for turn in itertools.count(index):
            number = turn % self.concurrency
            if (lock := Lock(Path(f"{self.prefix}-slot-{number}{SUFFIX}"))).acquire():
                break
            time.sleep(0.01)
        try:
            yield Slot(number, self.concurrency)
        finally:
            lock.release()


def print_error(error: BaseException) -> None:
    """Print one job's failure, with a traceback if it is a bug."""
    shown = f"error: {error}" if isinstance(error, PrepError) else "".join(traceback.format_exception(error))
    console.complain(shown)


def summary_hidden(request: Request, quiet: bool) -> contextlib.AbstractContextManager[object]:
    """Drop a job's own summary if `quiet`. The answers of queries and dry runs are always printed."""
    return contextlib.redirect_stdout(io.StringIO()) if quiet and request.writes else contextlib.nullcontext()
