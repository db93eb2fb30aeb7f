"""What a launcher runs in another process or on another machine. It reports through the sweep's folder."""

import json
import os
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from prep import console
from prep.core.disk import write_atomic
from prep.core.errors import PrepError
from prep.request import parse_request
from prep.result import Result
from prep.runner import attempt


def tell(error: BaseException) -> None:
    """One job's failure, which stops no other."""
    shown = f"error: {error}" if isinstance(error, PrepError) else "".join(traceback.format_exception(error))
    console.complain(shown)


@dataclass(frozen=True)
class Wave:
    """Jobs that run side by side. They are recorded by the process that launched them."""

    values: list[dict[str, Any]]
    folder: Path
    number: int
    cwd: str

    def __call__(self, index: int) -> None:
        os.chdir(self.cwd)
        result, error, _ = attempt(parse_request(self.values[index]), None)
        if isinstance(error, KeyboardInterrupt | SystemExit):
            # Slurm may requeue it. With a result, submitit would take it for done.
            raise SystemExit(143)
        if error:
            tell(error)
        write_atomic(self._path(index), [json.dumps(asdict(result)).encode()])

    def result(self, index: int) -> Result | None:
        try:
            return Result(**json.loads(self._path(index).read_bytes()))
        except FileNotFoundError:
            return None

    def _path(self, index: int) -> Path:
        return self.folder / f"result-{self.number}-{index}.json"
