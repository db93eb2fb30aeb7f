"""Turns a command into checked jobs: the combinations of a sweep, the steps of a pipeline, and the ranks of each."""

import itertools
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Transformer, ValueType
from hydra.core.utils import env_override
from omegaconf import DictConfig, OmegaConf, open_dict

from prep.cli.adapter import hydra_errors
from prep.cli.compose import Composer, composing, plain, resolve, unresolved
from prep.cli.hydra_keys import HydraKeys, JobPosition, apply_hydra_keys, is_multirun, save_yaml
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
    takes_paths,
)
from prep.cli.presets import NO_PRESET, Presets
from prep.cli.request import Request, known_keys, parse_request, unknown_keys
from prep.cli.run import Result
from prep.cli.swept import short_names, swept_in
from prep.core import console
from prep.core.errors import SettingsError, nearest
from prep.core.memory import loading
from prep.core.replay import escaped, texts_in
from prep.core.settings import as_plain, keys_of, list_of, location, text, unquoted
from prep.core.yaml_files import read_yaml
from prep.stores.files import refuse_url
from prep.tasks import NAMES, find_task
from prep.tasks.task import Task

if TYPE_CHECKING:
    from prep.tracking.record import TrackedRun

_INHERITED = ("staging", "force", "dry_run", "workers", "vars", "plugins", "layout", "tracking")
"""The keys that a step takes from its pipeline, unless it sets them."""
_MERGED = ("vars", "tracking")
"""Those of them in which a step that sets one sub-key still inherits the others."""
_REFERENCE = re.compile(r"\$\{\s*steps\.([^.}\s]+)")
_SOURCES = ("input", "inputs", "dataset", "sources")
_RANK = "++layout.rank="


@dataclass(frozen=True)
class JobStep:
    """A step of a pipeline, or the whole of any other job."""

    name: str | None
    """None for a job that is not a pipeline."""
    request: Request
    reads: tuple[str, ...] = ()
    """The earlier steps whose output it reads."""
    needs: tuple[str, ...] = ()
    other_ranks: tuple[Request, ...] = ()
    """Those that this command starts as well."""

    @property
    def after(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.reads, *self.needs)))

    @property
    def ranks(self) -> list[Request]:
        return [self.request, *self.other_ranks]


@dataclass
class SweepJob:
    """One job of a command: a task, or a pipeline."""

    name: str
    """The overrides that distinguish it from the other jobs of its sweep."""
    request: Request
    steps: list[JobStep]
    hydra: HydraKeys
    subject: str
    """Its experiment, or else its task or its pipeline's label."""
    swept: dict[str, str] = field(default_factory=dict)
    """The values in `name`, by the short names of their keys."""
    results: list[Result] = field(default_factory=list)
    run: "TrackedRun | None" = None
    """A pipeline's own MLflow run, the parent of its steps' runs."""

    @property
    def label(self) -> str:
        return " ".join(map("=".join, self.swept.items()))

    def outcomes(self) -> Iterator[tuple[JobStep, Result]]:
        return zip(self.steps, self.results, strict=True)

    @property
    def is_pipeline(self) -> bool:
        return self.steps[0].name is not None

    @property
    def has_all_ranks(self) -> bool:
        """False if other commands run its other ranks."""
        return all(len(step.ranks) == step.request.job.layout.world_size for step in self.steps)

    def config(self) -> dict[str, Any]:
        """Return the config that replays the job. Steps leave out what they inherit, so an override reaches them."""
        config = self.request.config()
        if not self.is_pipeline:
            return config
        steps = {step.name: step.request.config() for step in self.steps}
        for own, name in itertools.product(steps.values(), _INHERITED):
            if own[name] == config[name]:
                del own[name]
            elif name in _MERGED and own[name] and config[name]:
                own[name] = {key: value for key, value in own[name].items() if value != config[name].get(key)}
        for step in (each for each in self.steps if each.needs):
            steps[step.name]["needs"] = list(step.needs)
        return config | {"steps": steps, "file": None}

    def save_config(self, finished: bool) -> None:
        """Write Hydra's three files, if it has a folder. Until the job has finished, those of an earlier run stay."""
        if not self.hydra.config_dir or self.request.job.layout.rank or self.request.common.dry_run:
            return
        folder = Path(self.hydra.config_dir)
        if finished or not (folder / "config.yaml").exists():
            save_yaml(folder / "hydra.yaml", {"hydra": self.hydra.saved})
            save_yaml(folder / "overrides.yaml", self.hydra.saved["overrides"]["task"])
            save_yaml(folder / "config.yaml", self.config())


def jobs_of(overrides: Sequence[str], presets: Presets, sweep: bool) -> list[SweepJob]:
    """Return the jobs that rewritten overrides name. A config can ask for a sweep too."""
    with composing(presets) as composer:
        if not (sweep or presets.recorded_jobs or "hydra/launcher" in map(key_of, overrides)):
            with loading():
                if not is_multirun(config := composer.job(overrides)):
                    return [_job("", config, [overrides], JobPosition(), composer)]
        return _sweep(overrides, composer)


def _job(
    name: str,
    config: DictConfig,
    members: Sequence[Sequence[str]],
    position: JobPosition,
    composer: Composer,
    swept: Collection[str] = (),
) -> SweepJob:
    """Make one job from its config, and the overrides of each of its ranks."""
    own, is_pipeline = members[0], config.get("task") == "pipeline"
    env_varies = "layout.rank" in str(OmegaConf.select(config, "hydra.job.env_set"))
    if is_pipeline:
        _place_steps(config)
    # Before Hydra's folder, which is the arm's own, becomes `out`.
    varying = _varying_steps(unresolved(config), swept) if is_pipeline else set()
    experiment = config.hydra.runtime.choices.get("experiment")
    hydra = apply_hydra_keys(config, own, position, composer)
    with env_override(hydra.env):
        if is_pipeline:
            request, steps = _pipeline(config, composer, varying)
        else:
            request = parse_request(resolve(config, composer.presets))
            steps = [JobStep(None, request)]
    has_rank = any(o.startswith((_RANK, "layout=")) and as_typed(o) != "layout=single" for o in own)
    numbers = [as_typed(o).partition("=")[2] for each in members[1:] for o in each if o.startswith(_RANK)]
    all_ranks = position.multirun and not has_rank and request.job.layout.rank == 0
    steps = [_with_ranks(step, request, numbers, all_ranks) for step in steps]
    if env_varies and any(step.other_ranks for step in steps):
        raise SettingsError(
            "The ranks that one command starts share hydra.job.env_set, so it cannot use ${layout.rank}.\n"
            "They divide the machine's GPUs by themselves."
        )
    subject = request.label if is_pipeline else request.task.name
    return SweepJob(
        name, request, steps, hydra, subject if experiment in (None, NO_PRESET) else str(experiment)
    )


def _with_ranks(step: JobStep, job: Request, numbers: Sequence[str], all_ranks: bool) -> JobStep:
    """Add a step's other ranks. A world size without a rank means all of them, and a step may have its own."""
    layout, values = step.request.job.layout, step.request.values
    if layout.rank == 0 and (all_ranks or (numbers and layout.world_size != job.job.layout.world_size)):
        numbers = [str(rank) for rank in range(1, layout.world_size)]
    # Ranks differ in one key, so they are not composed again.
    ranks = (parse_request(values | {"layout": values["layout"] | {"rank": rank}}) for rank in numbers)
    return replace(step, other_ranks=tuple(ranks))


def _sweep(overrides: Sequence[str], composer: Composer) -> list[SweepJob]:
    """Make the jobs of a sweep. Combinations that differ only in `layout.rank` are the ranks of one job."""
    comma_swept: dict[str, list[str]] = {}
    ranks: dict[tuple[str, ...], list[Sequence[str]]] = {}
    for each in _combinations(overrides, composer, comma_swept):
        ranks.setdefault(tuple(o for o in each if not o.startswith(_RANK)), []).append(each)
    constant = set.intersection(*map(set, ranks))
    records = composer.presets.recorded_jobs or [("", {})]
    jobs: list[SweepJob] = []
    for (recorded_name, recorded), (shared, members) in itertools.product(records, ranks.items()):
        swept = swept_in(recorded_name)
        for each in shared:
            key, _, value = as_typed(each).partition("=")
            # A record's variables are resolved, so a new value changes no other key.
            if each not in constant or (key in swept and not key.startswith("vars.")):
                swept[key] = value
        name = " ".join(map("=".join, swept.items()))
        position = JobPosition(len(jobs), len(records) * len(ranks), multirun=True)
        jobs.append(job := _job(name, composer.job(members[0], recorded), members, position, composer, swept))
        job.swept = swept
        if len(jobs) == 1:
            _check_swept_lists(comma_swept, job)
        if job.hydra.launcher != jobs[0].hydra.launcher:
            raise SettingsError(
                f"[{jobs[0].name}] and [{name}] have different launcher keys, but a sweep has one launcher.\n"
                "Run them as separate commands."
            )
    tasks = {
        (f"steps.{s.name}.", s.request.task.name): s.request.task for j in jobs for s in j.steps if s.name
    }
    tasks |= {("", job.request.task.name): job.request.task for job in jobs}
    known = (prefix + key for (prefix, _), task in tasks.items() for key in known_keys(task))
    names = short_names({key for job in jobs for key in job.swept}, known)
    return [replace(job, swept={names[key]: value for key, value in job.swept.items()}) for job in jobs]


def _combinations(
    overrides: Sequence[str], composer: Composer, comma_swept: dict[str, list[str]]
) -> list[list[str]]:
    """Return each job's overrides, in Hydra's order. `comma_swept` gets the keys that bare commas have split."""
    parser, typed = OverridesParser.create(composer.loader), {key_of(each).lstrip("~") for each in overrides}

    def expand(lines: Sequence[str]) -> list[list[str]]:
        options = []
        with hydra_errors():
            for line, each in zip(lines, parser.parse_overrides(list(lines)), strict=True):
                if each.is_delete() or not each.is_sweep_override():
                    options.append([line])
                    continue
                values = _swept_values(each, key_of(line), is_choice(line))
                options.append([f"{each.get_key_element()}={value}" for value in values])
                if each.value_type is ValueType.SIMPLE_CHOICE_SWEEP and not is_choice(line):
                    comma_swept[key_of(line)] = values
        if len(numbered) + math.prod(map(len, options)) > JOB_LIMIT:
            raise SettingsError(f"A sweep has at most {JOB_LIMIT:,} jobs, and this one has more.")
        return list(map(list, itertools.product(*options)))

    numbered: list[tuple[int, list[str]]] = []
    for job in expand(overrides):
        preview = composer.preview(job)  # each experiment of a sweep may have params of its own
        params = (unresolved(preview.hydra).get("sweeper") or {}).get("params") or {}
        more = rewrite([f"{k}={v}" for k, v in params.items()], composer.presets, True, preview.get("task"))
        untyped = expand([each for each in more if key_of(each) not in typed])
        numbered += [(at, [*each, *job]) for at, each in enumerate(untyped)]
    return [job for _, job in sorted(numbered, key=lambda pair: pair[0])]


def _swept_values(sweep: Override, name: str, is_group: bool) -> list[str]:
    if sweep.is_hydra_override():
        raise SettingsError(f"{name} cannot be swept: Hydra's own keys hold for the whole sweep.")
    if sweep.is_interval_sweep():
        raise SettingsError(f"{name} needs values to try, such as 1,2,3 or range(1,4), not an interval.")
    if sweep.value_type is ValueType.GLOB_CHOICE_SWEEP and not is_group:
        raise SettingsError(
            f"glob() chooses among a group's presets, and {name} is not a group. List the values."
        )
    try:
        # Hydra's functions strip the quotes that keep `1.10` a text.
        written = sweep.sweep_iterator(lambda v: quoted(v) if isinstance(v, str) else Transformer.str(v))
        values = list(map(str, itertools.islice(written, JOB_LIMIT + 1)))
    except ValueError as error:  # a range whose step is 0
        raise SettingsError(f"The sweep over {name} is not valid: {error}.") from None
    if not values:
        raise SettingsError(f"The sweep over {name} has no values.")
    return values


def _check_swept_lists(comma_swept: Mapping[str, list[str]], job: SweepJob) -> None:
    """Point out where -m has split what may have been meant as one list. One weight alone is never meant."""
    lists = {
        f"steps.{step.name}.{name}" if step.name else name
        for step in job.steps
        for name, key in keys_of(step.request.task.settings)
        if isinstance(key.default, tuple)
    }
    for name, values in comma_swept.items():
        if name in lists and not any(each.startswith("[") for each in values):
            items = ",".join(map(unquoted, values))
            said = f"With -m, {name}={items} means {len(values)} jobs with one value each."
            if name.rpartition(".")[2] == "weights":
                raise SettingsError(
                    f"{said}\nWrite '{name}=[{items}]', or '{name}=[0.7,0.3],[0.5,0.5]' to sweep."
                )
            console.complain(f"{said} For a list, write '{name}=[{items}]'.")


def _place_steps(config: DictConfig) -> None:
    """Put the steps from a pipeline's file into its config, so that any key can refer to them."""
    raw = unresolved(config)
    typed, file = raw.get("steps") or {}, plain(config, "file") if "file" in raw else None
    stored = _read_steps(Path(location(file))) if file else {}
    if not (stored or typed) or not isinstance(typed, Mapping):
        raise SettingsError("Say which steps, as in steps=my/pipeline.yaml or experiment=scaling_ladder.")
    steps: dict[str, dict[str, Any]] = {}
    for name, keys in (*stored.items(), *typed.items()):  # the command line comes last, so it wins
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
        for group in filter(takes_paths, SHORTHAND):
            if f"{group}{STEP_DOT}path" in keys and isinstance(keys.get(group), str):
                del keys[group]  # another path inherits nothing from a preset
        steps[name] = {str(key).replace(".", STEP_DOT): value for key, value in keys.items()}
    with hydra_errors(), open_dict(config):
        config.steps = steps


def _read_steps(path: Path) -> dict[str, Any]:
    try:
        body = read_yaml(path)
    except OSError as error:
        refuse_url(path)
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


def _pipeline(
    config: DictConfig, composer: Composer, varying: Collection[str]
) -> tuple[Request, list[JobStep]]:
    """Return the request of a pipeline, and its steps."""
    own = {name: value for name, value in unresolved(config).items() if name != "hydra"}
    tasks = {name: find_task(keys["task"]) for name, keys in own["steps"].items() if keys["task"] in NAMES}
    for key in unknown_keys(own, known_keys(find_task("pipeline"))):
        if places := [f"steps.{name}.{key}=..." for name, task in tasks.items() if key in known_keys(task)]:
            raise SettingsError(f"In a pipeline, {key} belongs to a step: {' or '.join(places)}")
    values = resolve(config, composer.presets, skip=["steps"])
    steps: dict[str, JobStep] = {}
    for name in own["steps"]:
        try:
            keys = _step_keys(name, config, list(steps))
            needs = _needs(keys.pop("needs", None), list(steps), list(own["steps"]))
            request = _step_request(name, keys, values, composer, name in varying)
        except SettingsError as error:
            raise SettingsError(f"In step {name}: {error}") from error
        texts = [value for _, value in texts_in(as_plain(request.settings))]
        reads = tuple(n for n, step in steps.items() if any(leads_to(each, step.request) for each in texts))
        steps[name] = JobStep(name, request, reads, needs)
        with open_dict(config):
            config.steps[name].out = escaped(request.out)
    resolved = {
        name: step.request.resolved() | ({"needs": list(step.needs)} if step.needs else {})
        for name, step in steps.items()
    }
    return parse_request(values | {"steps": resolved}), list(steps.values())


def _varying_steps(pipeline: Mapping[str, Any], swept: Collection[str]) -> set[str]:
    """Find the steps that differ among the arms of a sweep that has one `out` for all."""
    if not pipeline.get("out") or "out" in swept or "${" in str(pipeline["out"]):
        return set()
    varying: set[str] = set()
    for name, keys in pipeline["steps"].items():
        is_swept = any(key.startswith(f"steps.{name}.") or f"${{{key}}}" in str(keys) for key in swept)
        if is_swept or varying.intersection(_REFERENCE.findall(str(keys))):
            varying.add(name)
    return varying


def _step_keys(name: str, config: DictConfig, earlier: Sequence[str]) -> dict[str, Any]:
    """Return the keys that are written in a step, resolved."""
    for other in sorted(set(_REFERENCE.findall(str(unresolved(config.steps[name])))) - {name, *earlier}):
        why = "which comes later" if other in config.steps else f"but there is none.{nearest(other, earlier)}"
        raise SettingsError(f"it refers to the step {other}, {why}")
    own: dict[str, Any] = plain(config.steps, name)
    if own["task"] == "pipeline":
        raise SettingsError("a step cannot be a pipeline itself.")
    if any(re.match(rf"hydra(\Z|/|{STEP_DOT})", key) for key in own):
        raise SettingsError("Hydra's keys hold for the whole pipeline. Put them on the command line.")
    return own


def _needs(value: Any, earlier: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    try:
        needs = () if value in (None, "[]") else list_of(text)(value)
    except SettingsError:
        raise SettingsError(
            "needs takes the names of earlier steps, as in needs: [check, evaluate]."
        ) from None
    for name in (each for each in needs if each not in earlier):
        why = (
            "which does not come before it."
            if name in names
            else f"but there is none.{nearest(name, earlier)}"
        )
        raise SettingsError(f"it needs the step {name}, {why}")
    return needs


def _step_request(
    name: str, own: Mapping[str, Any], pipeline: Mapping[str, Any], composer: Composer, varies: bool
) -> Request:
    """Compose a step. Single values are read as on the command line, and lists and tables are taken as they are."""
    presets, typed = composer.presets, {}
    keys = {key: pipeline[key] for key in _INHERITED if key in pipeline and key not in own}
    for key, value in own.items():
        # A config file may be a record, whose texts must not be read a second time.
        is_final = presets.config_file and key not in presets.groups and key not in SHORTHAND
        if key in _MERGED and isinstance(value, dict):
            keys[key] = (pipeline.get(key) or {}) | value
        elif STEP_DOT not in key and (is_final or isinstance(value, dict | list)):
            keys[key] = value
        else:
            typed[key.replace(STEP_DOT, ".")] = value
    overrides = rewrite(escaped(list(from_python(typed))), presets)
    request = parse_request(values := resolve(composer.step(escaped(keys), overrides), presets))
    task, settings = request.task, as_plain(request.settings)
    sources = {key: settings[key] for key in _SOURCES if key in settings and task.name in NAMES}
    if sources and not any(key in sources or key.endswith(".path") for key, _ in texts_in(sources)):
        raise SettingsError(f"say what task={task.name} is to read: steps.{name}.{min(sources)}=...")
    needs_folder = isinstance(task, Task) and not task.default_out(request.settings)
    if pipeline.get("out") and not values.get("out") and needs_folder:
        folders = [name, request.job.out.name] if varies else [name]
        return parse_request(values | {"out": os.path.join(location(pipeline["out"]), *folders)})
    return request


def leads_to(value: str, step: Request) -> bool:
    """Tell whether a text is a path inside a step's output, or one that contains it."""
    # Both sides are without secrets. A URL compares as a path does, by its parts.
    out, path = (Path(each.removeprefix("file://")) for each in (step.job.location, value))
    whole = path if "://" in value else path.absolute()
    is_related = whole.is_relative_to(out) or out.is_relative_to(path)
    return isinstance(step.task, Task) and len(path.parts) > 1 and is_related
