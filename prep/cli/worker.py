"""What a launcher runs in another process or on another machine. Results come back as files."""

import io
import itertools
import json
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.utils import env_override

from prep.cli.hydra_keys import HydraKeys
from prep.cli.job_context import job_context
from prep.cli.request import Request, parse_request
from prep.cli.result import Result
from prep.cli.run import attempt
from prep.core import console
from prep.core.errors import PrepError
from prep.engine.layout import Slot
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
