"""Carries out a plan: decides what each target needs, runs the work, and commits it. Or only describes that."""

import contextlib
import datetime
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from prep.core.errors import ConflictError, Damaged, InputUnavailable, OutputError, PrepError
from prep.core.quantities import show_size
from prep.core.settings import Role, as_plain, chosen
from prep.core.untrusted import printable, some
from prep.engine.claim import Claim, has_progress, mark_refused
from prep.engine.decide import (
    Comparison,
    Match,
    Survey,
    decide,
    occupants,
    other_artifact_error,
    relocated,
    unknown_files_error,
)
from prep.engine.executor import complete
from prep.engine.job import InputHasher, Job, inputs_to_hash
from prep.engine.locks import folder_lock
from prep.engine.manifest import WORK, FileEntry, Manifest, Predecessor, intact
from prep.engine.output import FileChecks
from prep.engine.phases import Outcome, Phase, Plan
from prep.engine.ranks import run_as_rank
from prep.engine.stage import Stage
from prep.engine.uploads import UploadingStage
from prep.stores.files import Input
from prep.stores.store import write_synced

log = logging.getLogger(__name__)

_LISTED_INPUTS = 10


@dataclass(frozen=True)
class Produced:
    built: list[Manifest] = field(default_factory=list)
    reused: list[Manifest] = field(default_factory=list)
    complete: bool = True
    """False when this rank is done, but others are missing or one of them is still finishing."""
    missing_ranks: list[int] = field(default_factory=list)
    refusal: str | None = None

    @property
    def manifests(self) -> list[Manifest]:
        return sorted(self.built + self.reused, key=lambda manifest: manifest.name)


@dataclass(frozen=True)
class Work:
    """A target that is being built."""

    survey: Survey
    claim: Claim
    stage: Stage
    comparison: Comparison | None


def produce(job: Job, plan: Plan, on_finishing: Callable[[], None] = lambda: None) -> Produced:
    """Make a plan's artifacts. `on_finishing` is called in the one process that will commit them."""
    started, checks = time.monotonic(), FileChecks(job.output)
    if job.url:  # a task can check only local files, so it adopts none from a store
        plan = replace(plan, targets=[replace(target, adopts=False) for target in plan.targets])
    with contextlib.ExitStack() as stack:
        # Decide. Reuse needs no lock and no write access.
        surveys = [Survey(job, target, checks) for target in plan.targets]
        found = [(survey, _reuse(survey)) for survey in surveys]
        reused = [manifest for _, manifest in found if manifest]
        claims = [(survey, _claim(stack, survey)) for survey, manifest in found if not manifest]
        works = []
        for survey, claim in claims:
            if claim is None:
                return Produced(complete=False)
            # A commit may have ended while we waited for the lock, or been completed as we joined.
            if manifest := _reuse(survey, claim):
                reused.append(manifest)
            else:
                works.append(stack.enter_context(_begin(survey, claim)))
        if not works:
            return Produced(reused=reused)
        stages = [work.stage for work in works]
        _check_space(job, stages)

        # Run this rank's share. The last rank to end goes on, and the others stop here.
        phases, nodes = plan.phases_for(stages), list[dict[str, Any]]()
        if job.recipe:
            from prep.engine.cluster.driver import run_on_cluster

            unhashed = [entry.path for entry in _unhashed(stages)]
            nodes, found_there = run_on_cluster(phases, stages, library_versions(plan.libraries), unhashed)
            _record_hashes(stages[0], found_there)
            phases = []
        done = _run_share(job, phases, stages) if job.layout.world_size > 1 else 0
        seconds = time.monotonic() - started
        with folder_lock(job.out):
            missing = {
                rank for work in works for rank in work.claim.finish_share(seconds, work.stage.kept_bytes)
            }
        if missing:
            return Produced(reused=reused, complete=False, missing_ranks=sorted(missing))

        # Run what is left, which without ranks is everything.
        on_finishing()
        for stage in stages if job.layout.world_size > 1 else ():
            stage.refresh()
        hasher = stack.enter_context(contextlib.closing(InputHasher(_unhashed(stages))))
        for make in phases[done:]:
            complete(*make(), stages)
        outcomes = plan.finish(stages)
        hashes = _recorded_hashes(stages) | hasher.hashes()
        for stage in stages:
            stage.flush()
            stage.watch.check()

        # Commit.
        versions = library_versions(plan.libraries)
        built = [_publish(*each, hashes, versions, nodes) for each in zip(works, outcomes, strict=True)]
        old = [work.comparison.manifest.created for work in works if work.comparison]
        confirmed = [manifest for manifest in built if manifest.created in old]  # made again, and found equal
        return Produced([manifest for manifest in built if manifest not in confirmed], reused + confirmed)


def _claim(stack: contextlib.ExitStack, survey: Survey) -> Claim | None:
    """Claim the target's work folder until `stack` closes. Return None if another rank is finishing it."""
    job, claim = survey.job, Claim(survey.job, survey.target)

    def leave() -> None:
        with contextlib.suppress(OSError), folder_lock(job.out):
            claim.leave()

    if os.path.lexists(job.out) and not job.out.is_dir():
        raise OutputError(f"out={job.out} is a file or a broken link. It must name a folder.")
    with folder_lock(job.out):
        stack.callback(leave)
        return claim if claim.join() else None


def _reuse(survey: Survey, claim: Claim | None = None) -> Manifest | None:
    """Return the artifact if it is up to date. Where possible, save its new times and clear what a crash left."""
    job = survey.job
    if (manifest := survey.reusable()) is None:
        return None
    stored = survey.stored
    has_leftovers = (job.out / WORK).exists() or any(job.output.listdir(WORK))
    if claim or manifest is not stored or has_leftovers:
        with contextlib.suppress(OSError, PrepError), contextlib.ExitStack() as stack:
            if claim := claim or _claim(stack, survey):
                with folder_lock(job.out):
                    if manifest is not stored and Manifest.read(manifest.path) == stored:
                        job.output.write_manifest(manifest)
                    if claim.holds_only_own_work():
                        claim.clear()
    return manifest


@contextlib.contextmanager
def _begin(survey: Survey, claim: Claim) -> Iterator[Work]:
    """Open a stage for a target that is to be built or resumed. Raise if the request is refused."""
    job, target = survey.job, survey.target

    def remove_old_files() -> None:
        # New files appear one by one, and must never stand beside those of another request.
        with folder_lock(job.out):
            job.output.refresh()  # another rank may have replaced them since this one listed the store
            if job.output.commit_pending(claim.folder):  # another rank died while it was doing this
                job.output.complete_commit(claim.folder)
            if names := decide(job, target, survey.look()).occupants.files_to_remove():
                job.output.commit(claim.folder, names, [])

    with folder_lock(job.out):
        decision = decide(job, target, found := survey.look())
        claim.prepare_folder(decision.reason_to_discard)
    occupants, comparison = decision.occupants, found.comparison
    to_remove = occupants.files_to_remove()
    before_publishing = remove_old_files if to_remove and target.additive else None
    stage = (UploadingStage if job.url else Stage)(
        job, target, occupants.previous, to_remove, before_publishing, survey.checks
    )
    if found.manifest_damaged:
        log.warning("The manifest %s is damaged; rebuilding.", target.manifest_path(job.out))
    if comparison and comparison.match is Match.OUTDATED:
        log.warning("Rebuilding %s in %s: %s.", target.name, job.location, "; ".join(comparison.reasons))
    if comparison and comparison.match is Match.UNCERTAIN and not job.force:
        log.info(
            "An input has a new time or place and no hash on record, so %s is made again and compared.",
            target.name,
        )
        stage.must_reproduce(comparison.manifest, comparison.reasons)
    previous = occupants.previous.files if occupants.previous else []
    if damaged := [entry.path for entry in previous if entry.trusted and not stage.finished(entry.path)]:
        log.warning("Rebuilding what is damaged or missing in %s: %s.", job.location, some(damaged))
    try:
        yield Work(survey, claim, stage, comparison)
    except PrepError as error:
        if isinstance(error, Damaged):
            stage.discard_parts()
        if not isinstance(error, InputUnavailable | ConflictError | Damaged) and not error.temporary:
            mark_refused(stage.folder)
        if not (isinstance(error, OutputError) and error.temporary):  # else the store itself has failed
            with contextlib.suppress(OSError, PrepError):
                stage.flush()
        raise
    finally:
        if has_progress(stage.folder):
            stage.watch.note_changes(stage.folder)
        stage.close()


def _check_space(job: Job, stages: Sequence[Stage]) -> None:
    if job.url:
        return
    needed = sum(max(0, stage.target.size - stage.bytes_held()) for stage in stages if stage.target.size)
    # Other ranks are filling the same disk, so each one checks for its own share.
    needed //= job.layout.world_size
    if needed > (free := shutil.disk_usage(job.out).free):
        raise OutputError(
            f"Not enough disk space: {job.out} has {show_size(free)} free, and this job needs "
            f"{show_size(needed)} more. Make room, or choose another out."
        )


def _run_share(job: Job, phases: Sequence[Callable[[], tuple[Phase, Stage]]], stages: Sequence[Stage]) -> int:
    layout = job.layout
    own = _unhashed(stages, slice(layout.rank, None, layout.world_size))
    with contextlib.closing(InputHasher(own)) as hasher:
        done = run_as_rank(phases, stages)
        _record_hashes(stages[0], hasher.hashes())
    for stage in stages:
        stage.flush()
    return done


def _unhashed(stages: Sequence[Stage], share: slice = slice(None)) -> list[Input]:
    """List the inputs that are to be hashed, less those that a rank or a worker has."""
    known = _recorded_hashes(stages)
    inputs = [entry for stage in stages for entry in inputs_to_hash(stage.target)]
    return [entry for entry in inputs[share] if entry.path not in known]


def _record_hashes(stage: Stage, hashes: dict[str, str]) -> None:
    if hashes:
        stage.watch.check()
        stage.record("input hashes", inputs=stage.target.inputs_digest, hashes=hashes)
        stage.catch_up()


def _recorded_hashes(stages: Sequence[Stage]) -> dict[str, str]:
    records = (
        each for each in stages[0].records("input hashes") if each["inputs"] == stages[0].target.inputs_digest
    )
    return {path: found for record in records for path, found in record["hashes"].items()}


def _publish(
    work: Work,
    outcome: Outcome,
    input_hashes: Mapping[str, str],
    versions: dict[str, str],
    nodes: list[dict[str, Any]],
) -> Manifest:
    """Turn a stage's finished files into an artifact."""
    job, target = work.stage.job, work.stage.target
    hashes = [input_hashes.get(entry.path) for entry in target.inputs]
    manifest = Manifest(
        path=target.manifest_path(job.out),
        task=job.task,
        settings=as_plain(target.settings),
        fingerprint=target.fingerprint(job.task),
        inputs=[Input(**entry.to_json()) for entry in target.inputs],
        files=list(outcome.files),
        stats=outcome.stats,
        identity=chosen(target.settings, Role.IDENTITY),
        selection=chosen(target.settings, Role.SELECTION),
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
        cwd=os.getcwd(),
        versions=versions,
        ranks=nodes or work.claim.rank_figures(),
        revision=job.revisions.current,
        typed=job.typed,
        replaces=_replaces(work),
        input_hashes=hashes if any(hashes) else [],
        url=job.url,
    )
    return _keep_old_files(work, manifest) or _commit(work, manifest)


def library_versions(libraries: Sequence[str]) -> dict[str, str]:
    from importlib import metadata

    versions = {}
    for name in ("prep", *libraries):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _replaces(work: Work) -> Predecessor:
    if (old := work.comparison) is None or old.match is Match.DIFFERENT:
        return {}
    if old.match is not Match.OUTDATED:
        return old.manifest.replaces
    return {"created": old.manifest.created, "reasons": list(old.reasons), "propagated": list(old.propagated)}


def _keep_old_files(work: Work, new: Manifest) -> Manifest | None:
    """Keep the old artifact, with its inputs' new times, if building it again has given the same files."""
    job, target, comparison = work.stage.job, work.stage.target, work.comparison
    if comparison is None or comparison.match is not Match.UNCERTAIN or job.force or target.additive:
        return None
    if new.as_input() != comparison.manifest.as_input():
        raise other_artifact_error(job, new.path, comparison.reasons)
    if (old := intact(comparison.manifest, work.survey.checks.checked)) is None:
        return None
    kept = replace(relocated(old, target), input_hashes=new.input_hashes)
    with folder_lock(job.out):
        job.output.write_manifest(kept)
        job.output.refresh()
        work.claim.clear()
    return kept


def _commit(work: Work, manifest: Manifest) -> Manifest:
    stage, job = work.stage, work.stage.job
    published = set(stage.published())
    renames = [(stage.work_name(e.path), e) for e in manifest.files if e.path not in published]
    for number, (name, content) in enumerate(manifest.serialise()):
        write_synced(path := stage.folder / f"manifest-{number}@{stage.process}", content)
        renames.append((path.name, FileEntry.of(path, name)))
    new = {entry.path: entry for entry in manifest.files}
    with folder_lock(job.out):
        job.output.refresh()
        found = occupants(job, stage.target, work.survey.look(new, published))
        foreign = [name for name in found.unknown if name not in new or job.output.checked(new[name]) is None]
        if foreign and not job.force:
            raise unknown_files_error(job, foreign)
        old = replace(
            found, superseded=[*filter(None, [found.previous]), *found.superseded]
        ).files_to_remove()
        kept = published.intersection(new)
        committed = job.output.commit(stage.folder, [name for name in old if name not in kept], renames)
        if committed:
            if (files := list(map(job.output.versioned, manifest.files))) != manifest.files:
                job.output.write_manifest(manifest := replace(manifest, files=files))
            work.claim.clear(new)
    if not committed:
        raise OutputError(f"Work files in {stage.folder} changed during the run. Run the same command again.")
    return manifest


def describe_plan(job: Job, plan: Plan) -> Iterator[str]:
    """Yield a line for each thing that `produce` would do, or raise the error that it would stop with."""
    to_build = []
    for target in plan.targets:
        for entry in target.inputs[:_LISTED_INPUTS]:
            size = "" if entry.bytes is None else f" ({show_size(entry.bytes)})"
            yield f"read   {printable(entry.path)}{size}"
        if (more := len(target.inputs) - _LISTED_INPUTS) > 0:
            total = show_size(sum(entry.bytes or 0 for entry in target.inputs))
            yield f"read   {more:,} more files ({total} in all)"
        if old := (survey := Survey(job, target)).reusable():
            yield f"skip   {some(entry.path for entry in old.files)} ({show_size(old.bytes)}): up to date"
        else:
            to_build.append(target)
            yield from _describe_decision(survey)
    yield from plan.describe()
    if job.recipe and to_build:
        from prep.engine.cluster.estimate import describe_work

        yield from describe_work(job, plan, to_build)


def _describe_decision(survey: Survey) -> Iterator[str]:
    job, target = survey.job, survey.target
    folder = job.work_folder(target.name)
    if job.output.commit_pending(folder):
        yield f"finish the interrupted commit of {target.name}"
        return
    decision = decide(job, target, found := survey.look())
    match = found.comparison.match if found.comparison else None
    if match is Match.UNCERTAIN and not job.force:
        yield f"check  {target.name} by making it again: {match.value}"
        return
    if found.comparison and match is Match.OUTDATED:
        yield f"redo   {target.name}: {'; '.join(found.comparison.reasons)}"
    if names := decision.occupants.files_to_remove():
        yield f"remove {some(names)}"
    if not decision.reason_to_discard and found.unfinished.has_progress:
        yield f"resume the unfinished work in {folder}"
    size = "" if target.size is None else f" ({show_size(target.size)})"
    yield f"write  {some(target.files or target.patterns, 20)}{size} in {job.out}"
