"""Turns a stage's finished files into an artifact: writes the manifest, and commits."""

import contextlib
import datetime
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from prep.core.errors import OutputError
from prep.core.settings import Role, as_plain, chosen
from prep.engine.claim import Claim
from prep.engine.decide import (
    Comparison,
    Match,
    Survey,
    occupants,
    other_artifact_error,
    relocated,
    unknown_files_error,
)
from prep.engine.locks import folder_lock
from prep.engine.manifest import FileEntry, Manifest, Predecessor, intact
from prep.engine.plan import Outcome
from prep.engine.stage import Stage
from prep.stores.files import Input
from prep.stores.store import sha256_of, write_synced


@dataclass(frozen=True)
class Work:
    """A target that is being built."""

    decider: Survey
    claim: Claim
    stage: Stage
    comparison: Comparison | None


def publish(
    work: Work, outcome: Outcome, input_hashes: Mapping[str, str], versions: dict[str, str]
) -> Manifest:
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
        ranks=work.claim.rank_figures(),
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
    if (old := intact(comparison.manifest, work.decider.checks.checked)) is None:
        return None
    kept = replace(relocated(old, target), input_hashes=new.input_hashes)
    with folder_lock(job.out):
        job.output.write_manifest(kept)
        work.claim.clear()
    return kept


def _commit(work: Work, manifest: Manifest) -> Manifest:
    stage, job = work.stage, work.stage.job
    published = set(stage.published())
    renames = [(stage.work_name(e.path), e) for e in manifest.files if e.path not in published]
    for number, (name, content) in enumerate(manifest.serialise()):
        path = stage.folder / f"manifest-{number}@{stage.process}"
        write_synced(path, content)
        status = path.stat()
        renames.append((path.name, FileEntry(name, status.st_size, sha256_of(path), status.st_mtime_ns)))
    new = {entry.path: entry for entry in manifest.files}
    with folder_lock(job.out):
        job.output.refresh()
        found = occupants(job, stage.target, work.decider.look(new, published))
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
            work.claim.clear()
    if not committed:
        raise OutputError(f"Work files in {stage.folder} changed during the run. Run the same command again.")
    return manifest
