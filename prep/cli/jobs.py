"""Composes and checks the jobs of a command. Those that differ only in `layout.rank` are the ranks of one job."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hydra.core.utils import env_override
from omegaconf import DictConfig, OmegaConf

from prep.cli.compose import Composer, composing
from prep.cli.hydra_keys import HydraKeys, Position, apply_hydra_keys, is_multirun
from prep.cli.job_context import save_config
from prep.cli.overrides import as_typed, key_of
from prep.cli.presets import Presets
from prep.cli.records import recorded_jobs
from prep.cli.request import Request
from prep.cli.result import Result
from prep.cli.steps import INHERITED, MERGED, Step, place_steps, steps_of
from prep.core import console
from prep.core.errors import SettingsError
from prep.core.lists import unquoted
from prep.core.loading import loading
from prep.core.settings import keys_of

if TYPE_CHECKING:
    from prep.tracking.record import Run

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
    run: "Run | None" = None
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
    from prep.cli.combinations import combinations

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
                    "Run them as separate commands."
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
