"""Brings the config that a run of an earlier release recorded to today's form, so that it replays."""

from collections.abc import Callable
from typing import Any

from prep.core.replay import escaped, stored_as_config


def migrate_config(record: dict[str, Any], settings_of: Callable[[str], Any]) -> dict[str, Any]:
    """Return a recorded config as today's prep writes it. `settings_of` gives a task's dataclass by its name."""
    record = _without_removed_keys(record)
    if record["task"] == "pipeline" and isinstance(record.get("steps"), dict):
        record["steps"] = {name: _without_removed_keys(step) for name, step in record["steps"].items()}
    if "vars" in record or not record["workers"]:
        return record

    # The first release recorded sizes in bytes, and described one rank's process.
    def converted(job: dict[str, Any], *inherited: str) -> dict[str, Any]:
        config = stored_as_config(settings_of(job["task"]), job)
        return {
            key: value
            for key, value in config.items()
            if key not in ("force", "workers", "layout", *inherited)
        }

    config = converted(record)
    if record["task"] == "pipeline" and isinstance(record.get("steps"), dict):
        steps = {name: converted(step, "tracking", "dry_run") for name, step in record["steps"].items()}
        config |= {"steps": steps, "file": None}
    return dict(escaped(config))


def _without_removed_keys(job: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in job.items() if (job.get("task"), key) != ("convert", "engine")}
