"""Decides what a request does with what is already in `out`: reuse, resume, refuse or build. Writes nothing.

A `Survey` reads `out` and compares the request with the old artifact. `decide` is a pure function of what it found.
"""

import enum
import functools
import itertools
import json
import os
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from prep.core.errors import ConflictError, InputUnavailable
from prep.core.quantities import parse_size
from prep.core.secrets import MASK, redact
from prep.core.settings import Role, as_plain, chosen, keys_of, resolved
from prep.core.untrusted import some
from prep.engine.claim import WORK_FORMAT, Unfinished, published_by, stored_identity
from prep.engine.job import Job, Target, content_hash
from prep.engine.lineage import Defect, all_files, owners
from prep.engine.manifest import (
    DamagedManifest,
    Manifest,
    has_hash,
    intact,
    manifests_in,
    portable,
    same,
)
from prep.engine.output import FileChecks
from prep.migrations.manifests import SCHEMA
from prep.stores.files import Input
from prep.stores.store import open_store


class Match(enum.Enum):
    SAME = "it answers the request"
    UNCERTAIN = "an input has a new time or place, and no hash on record says whether it changed"
    OUTDATED = "it is this request's, but a correction to the task or to an input makes it wrong"
    DIFFERENT = "it is another request's"


@dataclass(frozen=True)
class Comparison:
    match: Match
    manifest: Manifest
    """With the inputs' present paths and times, if it is the same."""
    reasons: Sequence[str] = ()
    wrong_files: Sequence[str] = ()
    propagated: Sequence[str] = ()
    """The faults that also affect what was made from it."""
    input_corrected: bool = False
    reused_with: Sequence[str] = ()
    """The overrides that would make this request the old one."""


@dataclass(frozen=True)
class Found:
    """What `out` holds that concerns one target."""

    comparison: Comparison | None = None
    """With the old artifact of the same name."""
    manifest_damaged: bool = False
    others: Sequence[Manifest] = ()
    present: Sequence[str] = ()
    """What stands where the target's files will go."""
    folders: Collection[str] = ()
    """Those of them that are folders."""
    inputs: Collection[str] = ()
    """The names in `out` that are inputs of the target."""
    published: Collection[str] = ()
    """The files that its unfinished work has put in place."""
    unfinished: Unfinished = field(default_factory=Unfinished)


@dataclass(frozen=True)
class Occupants:
    """What is in a target's way in `out`."""

    previous: Manifest | None = None
    """This same request's artifact, which is to be repaired or extended."""
    superseded: list[Manifest] = field(default_factory=list)
    """Artifacts that the new one replaces."""
    unknown: list[str] = field(default_factory=list)
    """Files that no manifest lists."""

    def files_to_remove(self) -> list[str]:
        """List manifests first, and the file that scripts test for before its companions."""
        return [name for old in self.superseded for name in reversed(old.all_names())] + self.unknown[::-1]


@dataclass(frozen=True)
class Decision:
    """How a target is built, or resumed."""

    occupants: Occupants
    reason_to_discard: str | None
    """Why unfinished work is not resumed."""


def decide(job: Job, target: Target, found: Found) -> Decision:
    """Decide how to build a target that is not up to date. Raise ConflictError if that would destroy something."""
    in_the_way = occupants(job, target, found)
    lost_record = found.manifest_damaged or (target.additive and found.unfinished.has_progress)
    # Where a record was lost the files may well be ours, and they pass if they equal the new ones.
    if target.adopts or (lost_record and not job.force):
        in_the_way = replace(in_the_way, unknown=[])
    if in_the_way.unknown and not job.force:
        raise unknown_files_error(job, in_the_way.unknown)
    return Decision(in_the_way, _reason_to_discard(job, target, found.unfinished))


def occupants(job: Job, target: Target, found: Found) -> Occupants:
    """Sort what is in the target's way by its owner. Raise if it is another request's, an input or a folder."""
    own, listed = Occupants(), set(found.published)
    if found.comparison:
        own = _own_artifact(job, target, found.comparison)
        listed |= {entry.path for entry in found.comparison.manifest.files}.difference(own.unknown)
    superseded = list(own.superseded)
    for old in found.others:
        listed |= (files := {entry.path for entry in old.files})
        if clashing := files.intersection(found.present):
            if not job.force:
                raise other_artifact_error(job, old.path, [f"it owns {some(sorted(clashing))}"])
            superseded.append(old)
    result = Occupants(own.previous, superseded, [name for name in found.present if name not in listed])
    if inputs := [name for name in (*found.present, *result.files_to_remove()) if name in found.inputs]:
        raise ConflictError(
            f"{job.location}/{inputs[0]} is an input of this job, and inputs are never overwritten, "
            "even with force=true. Choose another out."
        )
    if folders := [name for name in result.unknown if name in found.folders]:
        raise ConflictError(f"{some(folders)} in {job.location} is a folder. Move it, or choose another out.")
    return result


def _own_artifact(job: Job, target: Target, comparison: Comparison) -> Occupants:
    """Decide whether the old artifact of the target's name is continued or replaced."""
    old, match = comparison.manifest, comparison.match
    # Adopted files need not be reproducible, so they cannot be compared with new ones.
    unprovable = match is Match.UNCERTAIN and target.additive and target.adopts
    if (match is Match.DIFFERENT or unprovable) and not job.force:
        raise other_artifact_error(job, old.path, comparison.reasons, comparison.reused_with)
    if match is Match.SAME and (target.additive or old.revision == job.revisions.current):
        return Occupants(previous=old)
    if match is Match.OUTDATED and target.additive and not comparison.input_corrected:
        return Occupants(previous=old.distrusting(comparison.wrong_files))
    if match is Match.UNCERTAIN and target.additive and not job.force:
        return Occupants(previous=old.distrusting([entry.path for entry in old.files]))
    readopt = target.additive or (match is not Match.OUTDATED and job.force)
    identity = resolved(target.settings, Role.IDENTITY, old.settings)
    if target.adopts and readopt and same(target.identity, identity, old.cwd):
        # Only an input differs, so the task checks each file and keeps those that are still right.
        wanted = set(target.files)
        rest = replace(old, files=[entry for entry in old.files if entry.path not in wanted])
        return Occupants(superseded=[rest], unknown=list(wanted))
    return Occupants(superseded=[old])


def _reason_to_discard(job: Job, target: Target, work: Unfinished) -> str | None:
    """Say why the unfinished work cannot be resumed by this request. Raise if it must not be discarded."""
    if (request := work.request) is None:
        return "its record is damaged" if work.is_damaged else None
    changes = list(
        _setting_differences(target.identity, stored_identity(request, target), request["cwd"]).values()
    )
    if request["task"] != job.task:
        changes = [f"it belongs to task={request['task']}"]
    made_by = [request.get(name) for name in ("schema", "work", "revision")]
    if not changes and made_by != [SCHEMA, WORK_FORMAT, job.revisions.current]:
        return "another release began it"
    input_changed = request["inputs"] != target.inputs_digest and not target.tracks_inputs
    if not changes and input_changed and target.additive:
        changes = ["an input changed"]
    if changes and work.has_progress and not job.force and not work.is_refused:
        raise ConflictError(
            f"{job.location} holds unfinished work of another request: {some(changes)}.\n"
            "Run that request again to finish it, choose another out, or discard it with force=true."
        )
    return some(changes) or ("an input changed" if input_changed else None)


def unknown_files_error(job: Job, names: Iterable[str]) -> ConflictError:
    return ConflictError(
        f"{job.location} holds files that prep has no record of writing: {some(names)}.\n"
        "Move them, choose another out, or replace them with force=true."
    )


def other_artifact_error(
    job: Job, manifest: Path, reasons: Iterable[str], reused_with: Sequence[str] = ()
) -> ConflictError:
    # The default `out` follows the keys, so it is named too.
    reuse = (
        f"\nTo reuse it: {' '.join(reused_with)} {shlex.quote(f'out={job.location}')}" if reused_with else ""
    )
    return ConflictError(
        f"{job.location} holds another artifact, {manifest.name}: {some(reasons)}.\n"
        f"Choose another out, or replace it with force=true.{reuse}"
    )


class Survey:
    """Reads `out` for one target. It is asked again under the lock, so it remembers its checks."""

    def __init__(self, job: Job, target: Target, checks: FileChecks | None = None) -> None:
        self.job, self.target, self.checks = job, target, checks or FileChecks(job.output)
        self._compared: tuple[Manifest, Comparison] | None = None

    @property
    def stored(self) -> Manifest | None:
        """The manifest as it was last read."""
        return self._compared[0] if self._compared else None

    def reusable(self) -> Manifest | None:
        """Return the artifact if it is up to date and intact, with the present times of its files and inputs."""
        if self.job.output.commit_pending(self.job.work_folder(self.target.name)):
            return None
        comparison = self._comparison()
        if comparison is None or comparison.match is not Match.SAME:
            return None
        if self.target.additive and not {each.path for each in comparison.manifest.files} >= set(
            self.target.files
        ):
            return None
        return intact(comparison.manifest, self.checks.checked)

    def look(self, more_names: Collection[str] = (), published: Collection[str] | None = None) -> Found:
        """Read what is there now. `more_names` are those of files that the target did not foresee."""
        job, target, work = self.job, self.target, self.job.work_folder(self.target.name)
        present, folders = job.output.present([*target.files, *more_names], target.patterns)
        if published is None:  # after the listing, since a running rank records a file before it publishes it
            published = published_by(work) if target.additive else ()
        comparison, manifests = self._comparison(), manifests_in(job.out)
        return Found(
            comparison,
            comparison is None and target.manifest_path(job.out).exists(),
            [old for old in manifests if old.name != target.name],
            present,
            folders,
            self._inputs_among(present + [name for old in manifests for name in old.all_names()]),
            published,
            Unfinished.read(work),
        )

    def _comparison(self) -> Comparison | None:
        try:
            old = Manifest.read(self.target.manifest_path(self.job.out))
        except (DamagedManifest, FileNotFoundError, NotADirectoryError):
            self._compared = None
            return None
        if self._compared is None or self._compared[0] != old:
            self._compared = old, compare(self.job, self.target, old)
        return self._compared[1]

    def _inputs_among(self, names: Sequence[str]) -> set[str]:
        """Return the names whose replacement or removal would destroy an input, or a link to one."""
        job, real_folder, read = self.job, functools.cache(os.path.realpath), set()
        out = job.output.store.path or job.out

        def directory_entry(path: str) -> str:
            return os.path.join(real_folder(os.path.dirname(path)), os.path.basename(path))

        for entry in self.target.inputs if names else ():
            if os.path.isabs(entry.path):
                read |= {os.path.realpath(entry.path), directory_entry(entry.path)}
            elif job.url and (url := redact(entry.path)).startswith(f"{job.url}/"):
                read.add(directory_entry(os.path.join(out, url.removeprefix(f"{job.url}/"))))
        return {name for name in names if directory_entry(os.path.join(out, name)) in read}


def compare(job: Job, target: Target, old: Manifest) -> Comparison:
    """Compare a request with the finished artifact of the same name. It may hash inputs that were moved."""
    if old.task != job.task:
        return Comparison(Match.DIFFERENT, old, [f"it was made by task={old.task}"])
    defects = job.revisions.defects(old)
    if old.fingerprint == target.fingerprint(job.task):
        return _outdated(old, defects, []) if defects else Comparison(Match.SAME, old)
    identity = resolved(target.settings, Role.IDENTITY, old.settings)
    for correction in (each for each in job.revisions.corrections if each.revision > old.revision):
        for name in correction.ignored_keys:
            if name not in old.identity and identity.get(name) != target.identity.get(name):
                identity[name] = target.identity[name]
                defects = defects or [Defect(correction, all_files(old, True))]
    ours, theirs = _requests(target, old, identity)
    if changed := _setting_differences(ours, theirs, old.cwd):
        overrides = _overrides(target, {name: theirs.get(name) for name in changed})
        return Comparison(Match.DIFFERENT, old, list(changed.values()), reused_with=overrides)
    verdicts = _compare_inputs(target.inputs, old)
    if verdicts is not None and all(verdicts):
        return _outdated(old, defects, []) if defects else Comparison(Match.SAME, relocated(old, target))
    corrected = [each for each in owners(target.inputs) if each.replaced_since(old.created)]
    if (defects or corrected) and _only_corrections_differ(target, old, corrected):
        return _outdated(old, defects, corrected)
    if verdicts is None:
        return Comparison(Match.DIFFERENT, old, _input_changes(target.inputs, old))
    pairs = list(zip(target.inputs, verdicts, strict=False))
    if reasons := [f"input {entry.path} changed" for entry, verdict in pairs if verdict is False]:
        return Comparison(Match.DIFFERENT, old, reasons)
    return Comparison(
        Match.UNCERTAIN, old, [f"input {each.path} changed" for each, known in pairs if not known]
    )


def relocated(old: Manifest, target: Target) -> Manifest:
    """Return a manifest with the paths and times that its inputs have now, so that the next check is quick."""
    inputs = [Input(**entry.to_json()) for entry in target.inputs]
    if same([entry.to_json() for entry in inputs], [entry.to_json() for entry in old.inputs], old.cwd):
        return old
    selection = old.selection if target.additive else chosen(target.settings, Role.SELECTION)
    settings = as_plain(target.settings) | {
        name: old.settings[name] for name in selection if name in old.settings
    }
    identity = chosen(target.settings, Role.IDENTITY)
    return replace(
        old, inputs=inputs, identity=identity, selection=selection, settings=settings, cwd=os.getcwd()
    )


def _requests(
    target: Target, old: Manifest, identity: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the new keys and the old. Paths that lead to the inputs are made equal: their content decides."""
    ours = target.identity | ({} if target.additive else target.selection)
    theirs = (
        old.identity
        | identity
        | ({} if target.additive else resolved(target.settings, Role.SELECTION, old.settings))
    )
    pairs = [(new.path, before.path) for new, before in zip(target.inputs, old.inputs, strict=False)]

    def moved(now: Any, before: Any) -> bool:
        if isinstance(now, dict) and isinstance(before, dict):
            return now.keys() == before.keys() and all(moved(now[name], before[name]) for name in now)
        if isinstance(now, list) and isinstance(before, list):
            return len(now) == len(before) and all(map(moved, now, before))
        return same(now, before, old.cwd) or any(_leads_to(now, a) and _leads_to(before, b) for a, b in pairs)

    # Where files are named after an input, another name is another request.
    if target.additive or set(target.files) <= {entry.path for entry in old.files}:
        theirs |= {
            name: ours[name] for name in ours.keys() & theirs.keys() if moved(ours[name], theirs[name])
        }
    return ours, theirs


def _setting_differences(ours: dict[str, Any], theirs: dict[str, Any], their_cwd: str) -> dict[str, str]:
    """Map each key whose value differs from an earlier run's to a description of the change."""

    def value(settings: dict[str, Any], name: str) -> str:
        return "unset" if settings.get(name) is None else json.dumps(settings[name], ensure_ascii=False)

    return {
        name: f"{name} was {value(theirs, name)} and is now {value(ours, name)}"
        for name in sorted(ours.keys() | theirs.keys())
        if not same(ours.get(name), theirs.get(name), their_cwd)
    }


def _overrides(target: Target, values: dict[str, Any]) -> list[str]:
    """Write stored values as overrides. Return none unless each is a single value that can be typed."""
    keys, overrides = dict(keys_of(target.settings)), []
    for name, value in values.items():
        if (
            name not in keys
            or isinstance(value, list | dict)
            or MASK in str(value)
            or (value is None and keys[name].default is not None)
        ):
            return []
        typed = value if isinstance(value, str) else json.dumps(value)
        unit = "B" if keys[name].parse is parse_size and value else ""  # a bare size is MiB
        overrides.append(shlex.quote(f"{name}={typed}{unit}"))
    return overrides


def _leads_to(setting: Any, path: str) -> bool:
    if not (isinstance(setting, str) and os.path.isabs(setting)):
        return False
    before_glob = re.split(r"[*?\[{]", setting)[0]
    return path.startswith(before_glob) or path == setting


def _compare_inputs(inputs: Sequence[Input], old: Manifest) -> list[bool | None] | None:
    """Tell for each input, up to the first that changed, whether it is the same. None if the lists differ."""
    if len(inputs) != len(old.inputs):
        return None
    verdicts: list[bool | None] = []
    for now, before, recorded in itertools.zip_longest(inputs, old.inputs, old.input_hashes):
        verdicts.append(_same_input(now, before, recorded, old.cwd))
        if verdicts[-1] is False:
            return verdicts if same(now.to_json()["path"], before.path, old.cwd) else None
    return verdicts


def _same_input(now: Input, before: Input, recorded_hash: str | None, cwd: str) -> bool | None:
    """Tell whether an input has the content that it had. None if nothing on record can tell."""
    if same(now.to_json(), before.to_json(), cwd):
        return True
    local = os.path.isabs(now.path) and os.path.isabs(before.path)
    same_format = Path(now.path).suffixes == Path(before.path).suffixes
    if not (local and same_format and (now.role, now.bytes) == (before.role, before.bytes)):
        return False
    if now.version and before.version:
        return now.version == before.version
    if recorded_hash:
        return content_hash(now.path) == recorded_hash
    if before.version:  # prep made it, and its manifest has not come along
        return (file := open_store(now.path).stat()) is not None and has_hash(file, before.version)
    return True if now.mtime_ns == before.mtime_ns and not os.path.exists(before.path) else None


def _only_corrections_differ(target: Target, old: Manifest, corrected: Sequence[Manifest]) -> bool:
    """Tell whether every input of `old` is unchanged or was corrected itself.

    A correction may change which files a task reads, so the two lists of inputs need not match.
    """
    present = {portable(entry.to_json()["path"]): entry for entry in target.inputs}
    for before, recorded in itertools.zip_longest(old.inputs, old.input_hashes):
        relative = portable(before.path, old.cwd)
        path = os.path.abspath(relative) if os.path.isabs(before.path) else before.path
        if any(Path(path).is_relative_to(each.folder) for each in corrected):
            continue
        now = present.get(relative) or (Input.of_file(path, before.role) if os.path.isfile(path) else None)
        # After a copy nothing may be able to tell. The artifact is known to be wrong, so little is at stake.
        if now is None or _same_input(now, before, recorded, old.cwd) is False:
            return False
    return True


def _outdated(old: Manifest, defects: Sequence[Defect], corrected_inputs: Sequence[Manifest]) -> Comparison:
    return Comparison(
        Match.OUTDATED,
        old,
        [str(each) for each in defects]
        + [f"its input {each.folder} has been corrected" for each in corrected_inputs],
        [name for each in defects for name in each.files],
        [each.correction.fault for each in defects if each.correction.propagates]
        + [fault for each in corrected_inputs for fault in each.replaces["propagated"]],
        input_corrected=bool(corrected_inputs),
    )


def _input_changes(inputs: Sequence[Input], old: Manifest) -> list[str]:
    now = {portable(each["path"]): portable(each) for each in (entry.to_json() for entry in inputs)}
    before = {portable(entry.path, old.cwd): portable(entry.to_json(), old.cwd) for entry in old.inputs}
    listed = [f"input {path} is new" for path in now if path not in before]
    listed += [f"input {path} is gone" for path in before if path not in now]
    changed = [f"input {path} changed" for path in now if now[path] != before.get(path)]
    return listed or changed or ["the inputs come in another order"]


@runtime_checkable
class FilledFromInputs(Protocol):
    """Settings whose defaults the plan fills in from the inputs."""

    def as_in(self, made: Manifest) -> Any:
        """Return these settings as the plan filled them in when it made this artifact."""


def reuse_without_inputs(job: Job, settings: Sequence[Any], cause: InputUnavailable) -> list[Manifest] | None:
    """Return the intact artifacts that these settings made from inputs now out of reach, or None if one is missing."""

    def made_by(each: Any, old: Manifest) -> bool:
        each = each.as_in(old) if isinstance(each, FilledFromInputs) else each
        roles = Role.IDENTITY, Role.SELECTION
        return all(same(resolved(each, role), resolved(each, role, old.settings), old.cwd) for role in roles)

    candidates = [old for old in manifests_in(job.out) if old.task == job.task]
    found = []
    for each in settings:
        old = next((m for m in candidates if made_by(each, m)), None)
        if old is None or (old := intact(old, job.output.checked)) is None:
            return None
        if defects := job.revisions.defects(old):
            raise InputUnavailable(
                f"{cause}\n{old.path} cannot be reused without its inputs, since {defects[0]}."
            )
        found.append(old)
    return found
