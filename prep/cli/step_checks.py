"""Refuses a pipeline before its first step if a later one is sure to fail, as for a missing extra."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

from hydra.core.utils import env_override

from prep.cli.jobs import SweepJob
from prep.cli.request import Request
from prep.core import console
from prep.core.errors import InputError, PrepError, SettingsError
from prep.engine.claim import pinned_commits
from prep.engine.job import Job
from prep.engine.manifest import manifests_in
from prep.inference.model import missing_packages, require
from prep.tasks.task import Task
from prep.text.dataset import Dataset
from prep.text.formats import FORMATS
from prep.text.named_sources import DatasetOrSources

_CRAWL = FORMATS["warc"].libraries


def check_later_steps(jobs: Sequence[SweepJob]) -> None:
    later = ((job, step.name, step.request) for job in jobs for step in job.steps[1:])
    distinct = {
        (request.job.out, repr(request.settings)): (job, name, request) for job, name, request in later
    }
    for job, name, request in distinct.values():
        try:
            with env_override(job.hydra.env), console.quiet():
                _check(request)
        except SettingsError as error:
            if not _may_be_reused(request):
                raise SettingsError(f"In step {name}: {error}") from error


def _check(request: Request) -> None:
    if not isinstance(request.task, Task):
        return
    settings, job = request.settings, request.job
    if job.layout.ray and request.writes:
        require("layout=ray", "ray", extra="ray")
    with contextlib.suppress(InputError, OSError):  # an earlier step may make what is not there yet
        request.task.check(settings, job)
    if missing_packages(*_CRAWL) and any(_has_pages(each, job) for each in _datasets(settings)):
        require("Reading WARC, WET and HTML files", *_CRAWL, extra="crawl")


def _datasets(settings: Any) -> Iterator[Dataset]:
    values = (getattr(settings, each.name) for each in fields(settings))
    yield from (each for each in values if isinstance(each, Dataset) and each.path)
    if isinstance(settings, DatasetOrSources):
        yield from (each for _, each in settings.named_datasets())


def _has_pages(dataset: Dataset, job: Job) -> bool:
    with contextlib.suppress(PrepError, OSError):  # the step reports it, if it is still so by then
        formats = [
            file.format for file in dataset.resolve(job, pinned_commits(job.out), any_split=True).files
        ]
        return FORMATS["warc"] in formats or (FORMATS["html"] in formats and not dataset.markup)
    return False


def _may_be_reused(request: Request) -> bool:
    """Tell whether a step has an artifact already. If that is up to date, it needs no extra."""
    made = manifests_in(request.job.output.store)
    return not request.job.force and any(each.task == request.task.name for each in made)
