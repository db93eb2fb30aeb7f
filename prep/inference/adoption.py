"""Decides whether to keep the hidden-states files in `out` that prep did not record, or has reason to doubt."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from prep.core.errors import ConflictError, InputError, OutputError
from prep.core.names import printable
from prep.core.progress import Progress
from prep.core.threads import ordered_map
from prep.engine.manifest import Manifest
from prep.engine.stage import Stage
from prep.inference.arrow_dataset import Row, SampleDataset
from prep.inference.backend import Backend
from prep.inference.folder import payload_name, row_of
from prep.inference.payload import SOURCE, BadPayload, Payload, StatesSpec, check, distance
from prep.inference.server_command import short_name

log = logging.getLogger(__name__)

TOLERANCE = 0.1
"""Above the combined error of bf16, batching and fp8, and below the distance between neighbouring layers."""
_SAMPLE = 8
_LOGGED = 20
_VOUCH = "If you know that they are this model's states at these layers, trust_files=true keeps them."


@dataclass(frozen=True)
class Adoption:
    stage: Stage
    spec: StatesSpec
    samples: SampleDataset
    backend: Callable[[], Backend]
    trust_files: bool
    sources: set[str] = field(default_factory=set)
    """What computed the adopted files, and what was found to agree with the files."""

    def keep_doubtful_files(self) -> None:
        """Keep the recorded files that a known fault may affect, if the user or a few recomputed rows clear them."""
        stage, distrusted = self.stage, self.stage.previous
        if distrusted is None or all(entry.trusted for entry in distrusted.files):
            return
        defects = stage.job.revisions.defects(distrusted)
        if not defects or any(defect.certain for defect in defects):
            return
        doubtful = [entry.path for entry in distrusted.files if not stage.finished(entry.path)]
        stage.previous = Manifest.read(distrusted.path)
        stage.refresh()
        if self.trust_files or not (difference := self.compare_finished(doubtful, doubtful=True)):
            why = "trust_files is set" if self.trust_files else "the rows that were computed again agree"
            log.info("Keeping the files in %s, since %s.", stage.job.location, why)
        elif stage.job.force:
            for name in doubtful:
                stage.discard(name)
            stage.previous = distrusted
            stage.refresh()
        else:
            raise ConflictError(
                f"The files in {stage.job.location} are not the states that were asked for: {difference}.\n"
                f"Choose another out, or replace them with force=true. {_VOUCH}"
            )

    def adopt(self, requested: Sequence[int], end: int) -> None:
        """Adopt the valid files and mark the invalid ones for recomputing. Nothing is replaced until all are checked.

        Rows from `end` on were not requested, but the trainer reads them too, so they must not be from another model.
        """
        stage, spec, samples, out = self.stage, self.spec, self.samples, self.stage.job.out
        present = set(os.listdir(out)) - stage.files_to_remove
        numbers = [number for number in requested if payload_name(number) in present]
        unknown = map(row_of, present.difference(stage.recorded()) if end < len(samples) else ())
        beyond = sorted(number for number in unknown if number is not None and end <= number < len(samples))
        if not (numbers or beyond):
            return
        good, unproven, wrong_shape = list[int](), list[int](), list[int]()
        others, bad = dict[int, str](), dict[int, str]()

        # Files that a correction marked as wrong look valid, but must not be adopted.
        wrong = {
            entry.path for entry in (stage.previous.files if stage.previous else ()) if not entry.trusted
        }

        def check_file(row: Row) -> tuple[int, Payload | None, str | None]:
            payload = None
            if payload_name(row.number) in wrong:
                return row.number, None, "it was written with a known fault"
            try:
                payload = Payload.open(out / payload_name(row.number))
                if not self._other_job_reason(payload):
                    check(payload, row.ids, len(spec.layers), spec.hidden_size)
            except BadPayload as fault:
                return row.number, payload, str(fault)
            return row.number, payload, None

        with (
            Progress("Checking existing files", len(numbers), "files") as progress,
            closing(ordered_map(check_file, samples.rows(numbers), stage.job.workers)) as verdicts,
        ):
            for number, payload, fault in verdicts:
                progress.advance(1)
                if payload and (why := self._other_job_reason(payload)):
                    others[number] = why
                elif payload and (payload.dtype, payload.shape[1:]) != (
                    spec.stored,
                    (len(spec.layers), spec.hidden_size),
                ):
                    wrong_shape.append(number)
                    bad[number] = fault or f"it is stored as {payload.dtype}, not {spec.stored}"
                elif payload and not fault:
                    good.append(number)
                    if source := payload.metadata.get(SOURCE):
                        self.sources.add(source)
                    else:
                        unproven.append(number)
                else:
                    bad[number] = fault or ""
        for number in beyond:
            with suppress(BadPayload):
                payload = Payload.open(out / payload_name(number))
                if why := self._other_job_reason(payload):
                    others[number] = why
                elif SOURCE not in payload.metadata:
                    unproven.append(number)
        # One file of the wrong shape is damage, but a folder of them belongs to another job.
        if len(wrong_shape) > max(1, len(numbers) // 2):
            others |= {number: bad.pop(number) for number in wrong_shape}
        vouch = ""
        if unproven and not self.trust_files and (stage.job.force or not others):
            times = {number: os.stat(out / payload_name(number)).st_mtime_ns for number in unproven}
            if why := self._compare(times, out.joinpath, doubtful=True):
                others, vouch = others | dict.fromkeys(unproven, why), f" {_VOUCH}"
        if others and not stage.job.force:
            number, why = next(iter(others.items()))
            raise ConflictError(
                f"{out} holds {len(others):,} files of another model, other layers or another dtype. "
                f"{payload_name(number)}: {why}.\nChoose another out, or replace them with force=true.{vouch}"
            )
        stage.mark_for_removal(map(payload_name, [*others, *bad]))
        for count, (number, fault) in enumerate(bad.items()):
            stage.record("redone", row=number, cause=fault)
            if count < _LOGGED:
                log.warning("Redoing %s: %s.", payload_name(number), fault)
        adopted = [payload_name(number) for number in good if number not in others]
        with Progress("Adopting", len(adopted), "files") as progress:
            for _ in ordered_map(stage.adopt, adopted, stage.job.workers):
                progress.advance(1)
        stage.record("adopted", count=len(adopted))

    def compare_finished(self, names: Sequence[str], doubtful: bool = False) -> str | None:
        """Compute the rows of a few of these files again. Return how they differ from their files, or None."""
        entries = filter(None, map(self.stage.finished, names))
        times = {row: entry.mtime_ns for entry in entries if (row := row_of(entry.path)) is not None}
        return self._compare(times, self.stage.path_of, doubtful) if times else None

    def _compare(
        self, times: Mapping[int, int], path_of: Callable[[str], Path], doubtful: bool
    ) -> str | None:
        """Compute a few rows again, out of those whose files' times are given, and describe any difference."""
        rows, differences = _rows_to_compare(times), dict[int, str]()
        log.info("Computing %s rows again, to compare them with their files.", len(rows))
        paths = {row: path_of(payload_name(row)) for row in rows}

        def compare(row: Row, fresh: Payload) -> None:
            check(fresh, row.ids, len(self.spec.layers), self.spec.hidden_size)
            self.sources.add(fresh.metadata[SOURCE])
            existing = Payload.open(paths[row.number])
            if existing.shape != fresh.shape:
                differences[row.number] = f"has the shape {list(fresh.shape)}, not {list(existing.shape)}"
            elif (error := distance(fresh, existing)) > TOLERANCE:
                differences[row.number] = f"differs from its file by {error:.0%}"

        try:
            backend = self.backend()
        except InputError as error:
            if not doubtful:
                raise
            need = f"The files in {self.stage.job.location} cannot be checked without the model."
            raise type(error)(f"{error}\n{need} {_VOUCH}") from None
        with closing(backend.run(self.samples.rows(rows), compare)) as results:
            for row, fault in results:
                if fault:
                    raise OutputError(
                        f"Row {row.number} cannot be computed to compare the existing files with: {fault}."
                    )
        return (
            f"row {min(differences)}, computed again, {differences[min(differences)]}"
            if differences
            else None
        )

    def _other_job_reason(self, payload: Payload) -> str | None:
        """Return why a file's header shows it to be from another model or other layers, or else None."""
        theirs, ours = payload.metadata, self.spec.metadata
        key = "model_version" if "model_version" in theirs else "model"
        # A copy of a model has another version, since its files have other times.
        namesake = short_name(theirs.get("model", "")) == short_name(ours["model"])
        if theirs.get(key, ours[key]) != ours[key] and not (namesake and self.trust_files):
            other = f"{theirs.get('model')} ({theirs.get('model_version', 'no version')[:10]})"
            vouch = "; if that is the same model, trust_files=true keeps the files" * namesake
            return printable(f"it is from {other}, not {self.spec.model} ({self.spec.version[:10]}){vouch}")
        if theirs.get("layers", ours["layers"]).replace(" ", "") != ours["layers"].replace(" ", ""):
            return printable(f"it holds the layers {theirs['layers']}, not {ours['layers']}")
        return None


def _rows_to_compare(times: Mapping[int, int]) -> list[int]:
    """Choose evenly spaced rows, and the first after each long pause, in which the server may have changed."""
    rows, by_time = sorted(times), sorted(times, key=times.__getitem__)
    pauses = np.diff([times[row] for row in by_time])
    spaced = (rows[at * (len(rows) - 1) // (_SAMPLE - 1)] for at in range(_SAMPLE))
    return sorted({*spaced, *(by_time[at + 1] for at in np.argsort(pauses)[-_SAMPLE:])})
