"""The `tracking` keys: where runs are recorded, and how to open them."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit, urlunsplit

from prep.core.errors import SettingsError
from prep.core.secrets import redact
from prep.core.settings import flag, key, table_of, text

_SQLITE = "sqlite:///"
_DEFAULT = f"{_SQLITE}outputs/mlflow.db"


def _tags(value: Any) -> dict[str, str]:
    """Parse `tracking.tags`, and refuse the names that prep sets itself."""
    tags: dict[str, str] = table_of(text)(value)
    if "mlflow.runName" in tags:
        raise SettingsError("set the run's name with tracking.run_name")
    if reserved := next((name for name in tags if name.startswith("prep.")), None):
        raise SettingsError(f"tags that start with `prep.` are reserved. Rename {reserved}")
    return tags


@dataclass(frozen=True, repr=False)
class Tracking:
    enabled: bool = key(True, flag, "Whether jobs are recorded in MLflow; `tracking=none` turns it off.")
    uri: str | None = key(None, text, "The store. By default MLFLOW_TRACKING_URI, else outputs/mlflow.db.")
    experiment: str | None = key(
        None, text, "The experiment. By default MLFLOW_EXPERIMENT_NAME or MLFLOW_EXPERIMENT_ID, else `prep`."
    )
    run_name: str | None = key(None, text, "The name of the run. By default it is derived from the input.")
    tags: dict[str, str] | None = key(None, _tags, "Tags for the run: set tracking.tags.NAME=VALUE.")

    def __repr__(self) -> str:
        return f"Tracking({self.uri and redact(self.uri)!r}, {self.experiment!r})"

    def resolved_uri(self) -> str:
        """Return the tracking URI in a form that does not depend on the process or the working folder."""
        uri = self.uri or os.environ.get("MLFLOW_TRACKING_URI") or _DEFAULT
        path = sqlite_path(uri)
        return uri if path is None else sqlite_uri(path) + "".join(uri.partition("?")[1:])

    def resolved_experiment(self) -> tuple[str | None, str | None]:
        """Return the experiment's name and its id. At least one of them is set."""
        if self.experiment:
            return self.experiment, None
        name, number = (os.environ.get(f"MLFLOW_EXPERIMENT_{part}") or None for part in ("NAME", "ID"))
        if name or number:
            return name, number
        # Databricks takes only absolute paths in its workspace as names.
        return "/Shared/prep" if self.resolved_uri().partition(":")[0] == "databricks" else "prep", None


def common_tracking(jobs: Sequence[Tracking]) -> Tracking:
    """Return the first job's keys, with only the tags and the run name that all jobs of a sweep share."""
    first, tags = jobs[0], [each.tags or {} for each in jobs]
    shared = {name: tag for name, tag in tags[0].items() if all(each.get(name) == tag for each in tags)}
    same_name = all(each.run_name == first.run_name for each in jobs)
    return replace(first, tags=shared, run_name=first.run_name if same_name else None)


def sqlite_path(uri: str) -> Path | None:
    """Return the database file of a SQLite URI, or None for any other URI."""
    if not uri.startswith(_SQLITE):
        return None
    path = unquote(uri.removeprefix(_SQLITE).partition("?")[0])
    return Path(os.path.abspath(os.path.expanduser(path)))


def sqlite_uri(path: Path) -> str:
    # Unquoted, a `?` or `%20` in the path opens another database.
    return _SQLITE + quote(path.as_posix(), safe="/:")


def public_uri(uri: str) -> str:
    """Remove the secrets from a tracking URI. A server's URL stays usable, with MLflow's credential variables."""
    if not uri.startswith(("http://", "https://")):
        return redact(uri)
    parts = urlsplit(uri)
    return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], parts.path.rstrip("/"), "", ""))


def how_to_open(uri: str, experiment_id: str, run_id: str) -> str:
    """Return a run's URL on a server, or the command that serves a database."""
    if uri.startswith(("http://", "https://")):
        return f"{public_uri(uri)}/#/experiments/{experiment_id}/runs/{run_id}"
    if uri.startswith("databricks"):
        return f"run {run_id} at {redact(uri)}"
    return shlex.join([_mlflow_command(), "ui", "--backend-store-uri", redact(uri)])


def _mlflow_command() -> str:
    # A virtual environment that was never activated is not on PATH.
    ours = shutil.which("mlflow", path=os.path.dirname(sys.executable))
    return "mlflow" if ours in (None, shutil.which("mlflow")) else str(ours)
