"""Composes and checks the jobs of a command. Those that differ only in `layout.rank` are the ranks of one job."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.core.utils import env_override
from omegaconf import DictConfig, OmegaConf, open_dict

from prep.cli.adapter import hydra_errors
from prep.cli.compose import Composer, composing, plain, recorded_jobs, resolve
from prep.cli.hydra_keys import HydraKeys, Position, apply_hydra_keys, is_multirun, save_config, sweep_params
from prep.cli.overrides import (
    JOB_LIMIT,
    SHORTHAND,
    STEP_DOT,
    as_typed,
    from_python,
    is_choice,
    key_of,
    quoted,
    rewrite,
)
from prep.cli.presets import Presets
from prep.cli.request import Request, known_keys, parse_request, unknown_keys
from prep.cli.run import Result
from prep.core import console
from prep.core.errors import SettingsError, nearest
from prep.core.lists import unquoted
from prep.core.loading import loading
from prep.core.replay import escaped
from prep.core.settings import as_plain, keys_of, location
from prep.core.yaml_files import read_yaml
from prep.tasks import NAMES, find_task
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
        (path if other.request.job.url else path.absolute()).is_relative_to(out) or out.is_relative_to(path)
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


@dataclass(frozen=True)
class Combinations:
    jobs: list[list[str]]
    """The overrides of each job, in Hydra's order."""
    comma_swept: dict[str, list[str]]
    """The keys whose bare commas were read as a sweep, with their values."""


def combinations(overrides: Sequence[str], composer: Composer) -> Combinations:
    comma_swept: dict[str, list[str]] = {}
    parser, typed = OverridesParser.create(composer.loader), {key_of(each).lstrip("~") for each in overrides}
    numbered = []
    for job in _expand(overrides, parser, comma_swept):
        # Each experiment of a sweep may have params of its own.
        preview = composer.preview(job)
        params = rewrite(sweep_params(preview), composer.presets, True, preview.get("task"))
        params = [each for each in params if key_of(each) not in typed]
        numbered += [(at, [*more, *job]) for at, more in enumerate(_expand(params, parser, comma_swept))]
        _check_count(len(numbered))
    return Combinations([job for _, job in sorted(numbered, key=lambda pair: pair[0])], comma_swept)


def _expand(
    overrides: Sequence[str], parser: OverridesParser, comma_swept: dict[str, list[str]]
) -> list[list[str]]:
    options = []
    with hydra_errors():
        for each in parser.parse_overrides(list(overrides)) if overrides else ():
            line = str(each.input_line)
            if each.is_delete() or not each.is_sweep_override():
                options.append([line])
                continue
            values = _values(each, key_of(line), is_choice(line))
            options.append([f"{each.get_key_element()}={value}" for value in values])
            if each.value_type is ValueType.SIMPLE_CHOICE_SWEEP and not is_choice(line):
                comma_swept[key_of(line)] = values
    _check_count(math.prod(map(len, options)))
    return list(map(list, itertools.product(*options)))


def _values(sweep: Override, name: str, is_group: bool) -> list[str]:
    if sweep.is_hydra_override():
        raise SettingsError(f"{name} cannot be swept: Hydra's own keys hold for the whole sweep.")
    if sweep.is_interval_sweep():
        raise SettingsError(f"{name} needs values to try, such as 1,2,3 or range(1,4), not an interval.")
    if sweep.value_type is ValueType.GLOB_CHOICE_SWEEP and not is_group:
        raise SettingsError(
            f"glob() chooses among a group's presets, and {name} is not a group. List the values."
        )
    try:
        values = list(map(str, itertools.islice(sweep.sweep_iterator(_as_override), JOB_LIMIT + 1)))
    except ValueError as error:  # a range whose step is 0
        raise SettingsError(f"The sweep over {name} is not valid: {error}.") from None
    if not values:
        raise SettingsError(f"The sweep over {name} has no values.")
    return values


def _as_override(value: Any) -> str:
    """Write one value of a sweep. Hydra's functions strip the quotes that keep `1.10` a text."""
    return quoted(value) if isinstance(value, str) else Override._get_value_element_as_str(value)


def _check_count(count: int) -> None:
    if count > JOB_LIMIT:
        raise SettingsError(f"A sweep has at most {JOB_LIMIT:,} jobs, and this one has more.")


if TYPE_CHECKING:
    from prep.tracking.record import TrackedRun

_RANK = "++layout.rank="


@dataclass
class SweepJob:
    """One job of a command: a task, or a pipeline."""

    name: str
    """The overrides that distinguish it from the other jobs of its sweep."""
    request: Request
    ranks: list[list[Step]]
    """For each step, the ranks that this command starts."""
    hydra: HydraKeys
    results: list[Result] = field(default_factory=list)
    run: "TrackedRun | None" = None
    """A pipeline's own MLflow run, the parent of its steps' runs."""

    @property
    def steps(self) -> list[Step]:
        return [ranks[0] for ranks in self.ranks]

    @property
    def is_pipeline(self) -> bool:
        return self.steps[0].name is not None

    @property
    def has_all_ranks(self) -> bool:
        """False if other commands run its other ranks."""
        return all(len(ranks) == ranks[0].request.job.layout.world_size for ranks in self.ranks)

    def config(self) -> dict[str, Any]:
        """Return the config that replays the job. Steps leave out what they inherit, so an override reaches them."""
        config = self.request.config()
        if not self.is_pipeline:
            return config
        steps = {
            step.name: {
                name: value
                for name, value in step.request.config().items()
                if name not in INHERITED or value != config[name]
            }
            for step in self.steps
        }
        for own, name in itertools.product(steps.values(), MERGED):
            if own.get(name) and config[name]:
                own[name] = {key: value for key, value in own[name].items() if value != config[name].get(key)}
        return config | {"steps": steps, "file": None}

    def save_config(self, finished: bool) -> None:
        if self.hydra.config_dir and self.request.job.layout.rank == 0 and not self.request.common.dry_run:
            save_config(self.hydra, self.config(), finished)


def sweep_config(jobs: Sequence[SweepJob]) -> dict[str, Any]:
    """Return the config that replays a sweep."""
    configs = [{"name": job.name, "config": job.config()} for job in jobs]
    return {"task": jobs[0].request.values["task"], "jobs": configs}


def jobs_of(overrides: Sequence[str], presets: Presets, sweep: bool) -> list[SweepJob]:
    """Return the jobs that rewritten overrides name. A config can ask for a sweep too."""
    with composing(presets) as composer:
        if not (sweep or recorded_jobs(presets) or "hydra/launcher" in map(key_of, overrides)):
            with loading():
                config = composer.compose([*composer.implied_choices(overrides), *overrides])
                if not is_multirun(config):
                    return [_job("", config, [overrides], Position(), composer)]
        return _sweep(overrides, composer)


def _sweep(overrides: Sequence[str], composer: Composer) -> list[SweepJob]:
    from prep.cli.jobs import combinations

    combined = combinations(overrides, composer)
    ranks: dict[tuple[str, ...], list[Sequence[str]]] = {}
    for each in combined.jobs:
        ranks.setdefault(tuple(o for o in each if not o.startswith(_RANK)), []).append(each)
    constant = set.intersection(*map(set, ranks))
    records = recorded_jobs(composer.presets) or [("", {})]
    jobs: list[SweepJob] = []
    for recorded_name, recorded in records:
        for shared, members in ranks.items():
            name = " ".join([recorded_name, *(as_typed(o) for o in shared if o not in constant)]).strip()
            config = composer.compose([*composer.implied_choices(shared), *members[0]], recorded)
            position = Position(len(jobs), len(records) * len(ranks), multirun=True)
            jobs.append(job := _job(name, config, members, position, composer))
            if len(jobs) == 1:
                _check_swept_lists(combined.comma_swept, job)
            if job.hydra.launcher != jobs[0].hydra.launcher:
                raise SettingsError(
                    f"[{jobs[0].name}] and [{name}] have different launcher keys, but a sweep has one launcher.\n"
                    "TrackedRun them as separate commands."
                )
    return jobs


def _job(
    name: str, config: DictConfig, members: Sequence[Sequence[str]], position: Position, composer: Composer
) -> SweepJob:
    """Make one job from its config, and the overrides of each of its ranks."""
    own = members[0]
    env_varies = "layout.rank" in str(OmegaConf.select(config, "hydra.job.env_set"))
    place_steps(config)
    hydra = apply_hydra_keys(config, own, position, composer)
    with env_override(hydra.env):
        request, steps = steps_of(config, composer)
    has_rank = any(o.startswith((_RANK, "layout=")) and as_typed(o) != "layout=single" for o in own)
    numbers = [as_typed(o).partition("=")[2] for each in members[1:] for o in each if o.startswith(_RANK)]
    all_ranks = position.multirun and not has_rank and request.job.layout.rank == 0
    ranks = [_ranks_of(step, request, numbers, all_ranks) for step in steps]
    if env_varies and any(len(each) > 1 for each in ranks):
        raise SettingsError(
            "The ranks that one command starts share hydra.job.env_set, so it cannot use ${layout.rank}.\n"
            "They divide the machine's GPUs by themselves."
        )
    return SweepJob(name, request, ranks, hydra)


def _ranks_of(step: Step, job: Request, numbers: Sequence[str], all_ranks: bool) -> list[Step]:
    """List a step's ranks. A world size without a rank means all of them, and a step may have its own."""
    world = step.request.job.layout.world_size
    if step.request.job.layout.rank == 0 and (all_ranks or (numbers and world != job.job.layout.world_size)):
        numbers = [str(rank) for rank in range(1, world)]
    # Ranks differ in one key, so they are not composed again.
    return [step, *map(step.for_rank, numbers)]


def _check_swept_lists(comma_swept: Mapping[str, list[str]], job: SweepJob) -> None:
    """Point out where -m has split what may have been meant as one list. One weight alone is never meant."""
    lists = {
        f"steps.{step.name}.{name}" if step.name else name
        for step in job.steps
        for name, key in keys_of(step.request.task.settings)
        if isinstance(key.default, tuple)
    }
    for name, values in comma_swept.items():
        if name not in lists or any(each.startswith("[") for each in values):
            continue
        items = ",".join(map(unquoted, values))
        said = f"With -m, {name}={items} means {len(values)} jobs with one value each."
        if name.rpartition(".")[2] == "weights":
            raise SettingsError(
                f"{said}\nWrite '{name}=[{items}]', or '{name}=[0.7,0.3],[0.5,0.5]' to sweep."
            )
        console.complain(f"{said} For a list, write '{name}=[{items}]'.")
