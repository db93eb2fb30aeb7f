"""Reads the config that a run recorded, so that `--config-name` replays it."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prep.cli.overrides import key_of
from prep.cli.presets import Presets, typed_values
from prep.core.errors import SettingsError
from prep.core.secrets import MASK
from prep.tasks import find_task
from prep.tasks.replay import escaped, stored_as_config

_RECORDED_KEYS = {"task", "out", "force", "dry_run", "workers", "layout", "tracking"}
_MASKED = re.compile(rf"(?:\A|://|[?=]){re.escape(MASK)}(?:\Z|[@&;,\s])")


def recorded_jobs(presets: Presets) -> list[tuple[str, dict[str, Any]]]:
    """Return the name and the config of each job, if the config file is the record of a sweep."""
    if presets.config.keys() != {"task", "jobs"}:
        return []
    jobs = presets.config["jobs"]
    if not (jobs and isinstance(jobs, list) and all(_is_job(job) for job in jobs)):
        raise SettingsError(
            f"{presets.config_file} names a sweep's jobs but lacks their configs. "
            "Replay the config.yaml of each job's own run."
        )
    return [(str(job.get("name", number)), job["config"]) for number, job in enumerate(jobs)]


def _is_job(job: Any) -> bool:
    return isinstance(job, dict) and isinstance(job.get("config"), dict)


def prepare_file(config: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return a copy of a config file's content, adapted if it is a run's record."""
    body = copy.deepcopy(dict(config))
    if isinstance(body.get("hydra"), dict):
        body["hydra"].pop("searchpath", None)  # `Presets` has its folders
    if "defaults" in body:
        return body
    if body.keys() >= _RECORDED_KEYS and body["out"]:
        if "vars" not in body and body["workers"]:
            body = escaped(_from_first_release(body))
        if body["task"] == "pipeline" and "out" in typed_values(overrides):
            _relocate_steps(body)
    return body


def refuse_masked(config: Mapping[str, Any], overrides: Sequence[str]) -> None:
    """Raise if a record has a masked secret that the overrides do not replace."""
    typed = [key_of(each).lstrip("~") for each in overrides]
    for name in _masked(config):
        # A record's variables are already written into the keys that use them.
        if "vars" not in name.split(".") and not any(f"{name}.".startswith(f"{each}.") for each in typed):
            raise SettingsError(
                f"{name} held a secret, which is not recorded. Set {name} again on the command line, or set it to null."
            )


def _from_first_release(record: dict[str, Any]) -> dict[str, Any]:
    """Convert a record of prep 0.1.0, which has sizes in bytes and describes one rank's process."""
    config = stored_as_config(find_task(record["task"]).settings, record)
    config = {name: value for name, value in config.items() if name not in ("force", "workers", "layout")}
    if record["task"] == "pipeline" and isinstance(record.get("steps"), dict):
        steps = {name: _from_first_release(step) for name, step in record["steps"].items()}
        for step in steps.values():
            for inherited in "tracking", "dry_run":
                step.pop(inherited, None)
        config |= {"steps": steps, "file": None}
    return config


def _relocate_steps(record: dict[str, Any]) -> None:
    """Let a recorded pipeline's steps follow a new `out`, and read each other there."""
    folders: dict[str, str] = {}

    def linked(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: linked(item) for name, item in value.items()}
        if isinstance(value, list):
            return [linked(item) for item in value]
        for folder in sorted(folders, key=len, reverse=True) if isinstance(value, str) else ():
            if f"{value}/".startswith(f"{folder}/"):
                return f"${{steps.{folders[folder]}.out}}{value.removeprefix(folder)}"
        return value

    for name, step in (record.get("steps") or {}).items():
        out = step.pop("out", None) if isinstance(step, dict) else None
        record["steps"][name] = linked(step)
        if out:
            folders.setdefault(str(out), name)


def _masked(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from _masked(item, f"{name}.{inner}" if name else inner)
    elif isinstance(value, list):
        yield from (name for item in value for _ in _masked(item))
    elif isinstance(value, str) and _MASKED.search(value):
        yield name
