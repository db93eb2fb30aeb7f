"""Splits a job into its steps: the job itself, or those of a pipeline. All are checked before any starts."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from prep.cli.compose import Composer, plain, resolve
from prep.cli.errors import hydra_errors
from prep.cli.overrides import SHORTHAND, STEP_DOT, from_python, rewrite
from prep.cli.request import Request, known_keys, parse_request, unknown_keys
from prep.core.errors import SettingsError, nearest
from prep.core.settings import as_plain, location
from prep.core.yaml_files import read_yaml
from prep.tasks import NAMES, find_task
from prep.tasks.replay import escaped
from prep.tasks.task import Task

INHERITED = ("staging", "force", "dry_run", "workers", "vars", "plugins", "layout", "tracking")
"""The keys that a step takes from its pipeline, unless it sets them."""
MERGED = ("vars", "tracking")
"""Those of them in which a step that sets one sub-key still inherits the others."""
_REFERENCE = re.compile(r"\$\{\s*steps\.([^.}\s]+)")
_SOURCES = ("input", "inputs", "dataset")


@dataclass(frozen=True)
class Step:
    name: str | None
    """None for a job that is not a pipeline."""
    values: dict[str, Any]
    """Its config as plain data, which another process can take."""
    request: Request
    after: tuple[str, ...] = ()
    """The earlier steps whose output it reads."""

    def for_rank(self, rank: str) -> "Step":
        values = self.values | {"layout": self.values["layout"] | {"rank": rank}}
        return replace(self, values=values, request=parse_request(values))


def place_steps(config: DictConfig) -> None:
    """Put the steps from a pipeline's file into its config, so that any key can refer to them."""
    if config.get("task") != "pipeline":
        return
    raw: Any = OmegaConf.to_container(config)
    steps = _with_file(raw.get("steps") or {}, plain(config, "file") if "file" in raw else None)
    with hydra_errors(), open_dict(config):
        config.steps = {name: _undotted(keys) for name, keys in steps.items()}


def steps_of(config: DictConfig, composer: Composer) -> tuple[Request, list[Step]]:
    """Return the request of a job whose steps are placed, and its steps."""
    if config.get("task") != "pipeline":
        request = parse_request(values := resolve(config, composer.presets))
        return request, [Step(None, values, request)]
    _refuse_keys_of_steps(config)
    values = resolve(config, composer.presets, skip=["steps"])
    steps: list[Step] = []
    for name in list(config.steps):
        try:
            steps.append(_step(name, config, values, steps, composer))
        except SettingsError as error:
            raise SettingsError(f"In step {name}: {error}") from error
        with open_dict(config):
            config.steps[name].out = escaped(steps[-1].request.out)
    return parse_request(values | {"steps": {step.name: step.request.resolved() for step in steps}}), steps


def _refuse_keys_of_steps(config: DictConfig) -> None:
    """Raise if the pipeline itself was given a key of one of its steps, and show where it goes."""
    raw: Any = OmegaConf.to_container(config)
    tasks = {name: find_task(keys["task"]) for name, keys in raw["steps"].items() if keys["task"] in NAMES}
    own = {name: value for name, value in raw.items() if name not in ("hydra", "steps")}
    for key in unknown_keys(own, find_task("pipeline")):
        if places := [f"steps.{name}.{key}=..." for name, task in tasks.items() if key in known_keys(task)]:
            raise SettingsError(f"In a pipeline, {key} belongs to a step: {' or '.join(places)}")


def _with_file(typed: Any, file: str | None) -> dict[str, dict[str, Any]]:
    stored = _read(Path(location(file))) if file else {}
    if not (stored or typed) or not isinstance(typed, Mapping):
        raise SettingsError("Say which steps, as in steps=my/pipeline.yaml or experiment=scaling_ladder.")
    steps: dict[str, dict[str, Any]] = {}
    # The command line comes last, so it wins.
    for name, keys in (*stored.items(), *typed.items()):
        if not re.fullmatch(r"[A-Za-z_][\w-]*", str(name), re.ASCII):
            raise SettingsError(
                f"The step {name} needs a name of letters, digits, _ and -, that starts with a letter."
            )
        if not isinstance(keys, Mapping):
            raise SettingsError(f"The step {name} must be a table with a task and its keys.")
        steps[name] = steps.get(name, {}) | dict(keys)
    for name, keys in steps.items():
        if not keys.get("task"):
            raise SettingsError(f"The step {name} has no task.{nearest(name, set(steps) - {name})}")
    return steps


def _read(path: Path) -> dict[str, Any]:
    try:
        body = read_yaml(path)
    except OSError as error:
        raise SettingsError(f"Cannot read the steps in {path}: {error.strerror}.") from None
    if isinstance(body, dict) and "steps" in body:
        if extra := [name for name in body if name != "steps" and (name, body[name]) != ("task", "pipeline")]:
            raise SettingsError(
                f"{path} has {extra[0]} beside its steps. Put it in a step, or on the command line."
            )
        body = body["steps"]
    if not isinstance(body, dict):
        raise SettingsError(f"{path} must hold a table of named steps, under `steps:`.")
    return body


def _undotted(keys: dict[str, Any]) -> dict[str, Any]:
    for group in "dataset", "val_dataset":
        if f"{group}{STEP_DOT}path" in keys and isinstance(keys.get(group), str):
            del keys[group]  # another path inherits nothing from a preset
    return {str(name).replace(".", STEP_DOT): value for name, value in keys.items()}


def _step(
    name: str, config: DictConfig, pipeline: Mapping[str, Any], earlier: Sequence[Step], composer: Composer
) -> Step:
    known = [str(step.name) for step in earlier]
    referred = set(_REFERENCE.findall(str(OmegaConf.to_container(config.steps[name])))) - {name}
    for other in sorted(referred - set(known)):
        why = "which comes later" if other in config.steps else f"but there is none.{nearest(other, known)}"
        raise SettingsError(f"it refers to the step {other}, {why}")
    own = plain(config.steps, name)
    if own["task"] == "pipeline":
        raise SettingsError("a step cannot be a pipeline itself.")
    if any(re.match(rf"hydra(\Z|/|{STEP_DOT})", key) for key in own):
        raise SettingsError("Hydra's keys hold for the whole pipeline. Put them on the command line.")
    inherited = {key: pipeline[key] for key in INHERITED if key in pipeline and key not in own}
    for key in MERGED:
        if isinstance(own.get(key), dict):
            own[key] = (pipeline.get(key) or {}) | own[key]
    values = _compose(inherited, own, composer)
    request = parse_request(values)
    sources = {
        key: as_plain(getattr(request.settings, key)) for key in _SOURCES if hasattr(request.settings, key)
    }
    if request.task.name in NAMES and sources and not _texts(list(sources.values()), "path"):
        raise SettingsError(f"say what task={request.task.name} is to read: steps.{name}.{min(sources)}=...")
    needs_folder = isinstance(request.task, Task) and not request.task.default_out(request.settings)
    if pipeline.get("out") and not values.get("out") and needs_folder:
        values["out"] = os.path.join(location(pipeline["out"]), name)
        request = parse_request(values)
    step = Step(name, values, request)
    return replace(step, after=tuple(str(other.name) for other in earlier if _reads(step, other)))


def _compose(inherited: Mapping[str, Any], own: Mapping[str, Any], composer: Composer) -> dict[str, Any]:
    """Compose a step. Single values are read as on the command line, and lists and tables are taken as they are."""
    presets, keys, typed = composer.presets, dict(inherited), {}
    choosing = presets.groups() | SHORTHAND.keys()
    for name, value in own.items():
        is_tree = isinstance(value, dict | list)
        # A config file may be a record, whose texts must not be read a second time.
        if STEP_DOT not in name and (is_tree or (presets.config_file and name not in choosing)):
            keys[name] = value
        else:
            typed[name.replace(STEP_DOT, ".")] = value
    overrides = rewrite(escaped(list(from_python(typed))), presets)
    return resolve(composer.compose_step(escaped(keys), overrides), presets)


def _reads(step: Step, other: Step) -> bool:
    """Tell whether a path in a step's settings is inside another step's output, or contains it."""
    if not isinstance(other.request.task, Task):
        return False
    paths = (Path(text) for text in _texts(as_plain(step.request.settings)))
    out = Path(other.request.out)
    return any(
        (path if other.request.job.remote else path.absolute()).is_relative_to(out)
        or out.is_relative_to(path)
        for path in paths
        if len(path.parts) > 1
    )


def _texts(value: Any, only: str | None = None) -> list[str]:
    def walk(item: Any) -> Iterator[str]:
        if isinstance(item, dict):
            item = [each for name, each in item.items() if only in (None, name)]
        if isinstance(item, list):
            yield from (text for each in item for text in walk(each))
        elif isinstance(item, str):
            yield item

    return list(walk(value))
