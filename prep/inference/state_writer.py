"""Makes the file of hidden states for each row: it keeps a file in `out` that proves right, or computes it.

A file gets its final name only once it is checked.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from prep.core.errors import ConflictError, InputError, OutputError
from prep.core.progress import Progress
from prep.core.quantities import count_of
from prep.core.threads import ordered_map
from prep.core.untrusted import printable
from prep.engine.manifest import Manifest
from prep.engine.phases import Map, Outcome, Resources, Unit
from prep.engine.stage import Stage
from prep.inference.folder import payload_name, row_of
from prep.inference.inputs import Row, SampleDataset
from prep.inference.model import Architecture
from prep.inference.payload import (
    SOURCE,
    Backend,
    BadPayload,
    Payload,
    StatesSpec,
    check,
    check_values,
    distance,
)
from prep.inference.server import short_name

log = logging.getLogger(__name__)

_LISTED = 20
TOLERANCE = 0.1
"""Above the combined error of bf16, batching and fp8, and below the distance between neighbouring layers."""
_SAMPLE = 8
_VOUCH = "If you know that they are this model's states at these layers, trust_files=true keeps them."


@dataclass
class StateWriter:
    samples: SampleDataset
    count: int
    """How many of their first rows are requested."""
    spec: StatesSpec
    architecture: Architecture
    backend: Callable[[], Backend]
    """Called only when some row must be computed."""
    max_failures: int
    trust_files: bool
    resources: Resources
    _checked_beyond: bool = False

    def phase(self) -> Map[int]:
        """Return the Map of the requested rows. A rank's are consecutive, so that a chat's samples share a pass."""

        def units() -> Iterator[Unit[int]]:
            return (Unit(name := payload_name(number), number, [name]) for number in range(self.count))

        return Map(
            units,
            run_many=lambda stage, rows: self._make(stage, list(rows)),
            total=self.count,
            contiguous=True,
            resources=self.resources,
        )

    def _make(self, stage: Stage, numbers: Sequence[int]) -> None:
        """Adopt or compute the files of these rows. The first call also checks the files beyond the request."""
        adoption = Adoption(stage, self.spec, self.samples, self.backend, self.trust_files)
        adoption.keep_doubtful_files()
        adoption.adopt(
            self._missing(stage, numbers), len(self.samples) if self._checked_beyond else self.count
        )
        self._checked_beyond = True
        sources = _Sources(stage, adoption.sources, first_is_free=self.trust_files)
        while missing := self._missing(stage, numbers):
            self._compute(stage, missing, sources)
            if not (new := sources.new):
                break
            if difference := adoption.compare_finished(stage.recorded()):
                raise ConflictError(
                    f"The files in {stage.job.location} do not agree with the states that now come from {new}: "
                    f"{difference}.\nThe files are kept. Go on with the back end and the server's flags that made "
                    "them, or choose another out."
                )
            sources.admit_new()

    def _compute(self, stage: Stage, missing: Sequence[int], sources: "_Sources") -> None:
        """Compute and write rows, until the states come from a new source."""
        failed, in_a_row, invalid_in_a_row = dict[int, str](), 0, 0

        def fail(row: Row, why: str) -> None:
            failed[row.number] = why
            log.warning("Row %s failed: %s.", row.number, why)

        def runnable() -> Iterator[Row]:
            nonlocal invalid_in_a_row
            for row in self.samples.rows(missing):
                if why := self._why_invalid(row):
                    fail(row, why)
                else:
                    yield row
                invalid_in_a_row = invalid_in_a_row + 1 if why else 0
                if invalid_in_a_row >= self.max_failures or sources.new:
                    return  # the back end reads ahead, and raising would lose the good rows that it holds

        def accept(row: Row, payload: Payload) -> None:
            check(payload, row.ids, len(self.spec.layers), self.spec.hidden_size)
            if not sources.allow(source := payload.metadata[SOURCE]):
                return
            if (stored := payload.stored_as(self.spec.stored)) is not payload:
                check_values(stored)  # a cast can overflow
            file = stage.create(payload_name(row.number))
            stored.write(file, self.spec.metadata | {SOURCE: source})
            stage.keep(file)
            if row.number == 0:
                stage.record("slots", figures=_slot_figures(stored))

        total = int(self.samples.lengths[missing].sum(dtype=np.int64))
        with (
            closing(self.backend().run(runnable(), accept)) as results,
            Progress("Computing", total, "tokens") as progress,
        ):
            for row, fault in results:
                progress.advance(len(row.ids))
                in_a_row = in_a_row + 1 if fault else 0
                if fault:
                    fail(row, fault)
                if in_a_row >= self.max_failures:
                    break
        if sources.new:
            return
        if max(in_a_row, invalid_in_a_row) >= self.max_failures:
            raise _failure(f"Stopped after {self.max_failures} failures in a row", failed)
        if failed:
            raise _failure(f"{len(failed):,} of {len(missing):,} rows failed", failed)

    def finish(self, stage: Stage) -> Outcome:
        """Return all files with their stats. Those of an earlier, larger request are kept, and so repaired."""
        stage.refresh()
        recorded = (
            row for row in map(row_of, stage.recorded()) if row is not None and row < len(self.samples)
        )
        numbers = sorted({*range(self.count), *recorded})
        self._make(stage, numbers)
        stage.refresh()
        files = [entry for number in numbers if (entry := stage.finished(payload_name(number)))]
        redone = {record["row"]: record["cause"] for record in stage.records("redone")}
        stats = {
            "rows": len(files),
            "sample_rows": len(self.samples),
            "tokens": int(self.samples.lengths[numbers].sum(dtype=np.int64)),
            "model": self.spec.model,
            "layers": list(self.spec.layers),
            "hidden_size": self.spec.hidden_size,
            "dtype": self.spec.stored,
            "sources": sorted(_recorded_sources(stage)),
            "adopted": sum(record["count"] for record in stage.records("adopted")),
            "redone": len(redone),
            "redone_rows": sorted(redone.items())[:100],
            "slots": _first_row_figures(stage),
        }
        return Outcome(files, stats)

    def _missing(self, stage: Stage, numbers: Sequence[int]) -> list[int]:
        return [number for number in numbers if not stage.finished(payload_name(number))]

    def _why_invalid(self, row: Row) -> str | None:
        """Return why the model cannot run a row, or None. On a GPU, an id out of range kills the process."""
        vocabulary, positions = self.architecture.vocabulary, self.architecture.positions
        if not len(row.ids):
            return "it has no tokens"
        if row.ids.min() < 0 or (vocabulary and row.ids.max() >= vocabulary):
            return f"it has ids outside the model's vocabulary of {vocabulary}; the samples may be for another model"
        if positions and len(row.ids) > positions:
            return f"its {len(row.ids):,} tokens are more than the model's {positions:,} positions"
        return None


class _Sources:
    """Keeps the states of a restarted server, or of another back end, from joining files that they disagree with."""

    def __init__(self, stage: Stage, checked: set[str], first_is_free: bool) -> None:
        self._stage, self._lock = stage, threading.Lock()
        self._known = _recorded_sources(stage)
        for source in checked - self._known:
            self._admit(source)
        self._first_is_free = first_is_free or not stage.recorded()
        self.new: str | None = None
        """A source whose states must be compared with the files before any is written."""

    def allow(self, source: str) -> bool:
        with self._lock:
            if source not in self._known and self._first_is_free:
                self._admit(source)
            self._first_is_free = False
            if source not in self._known:
                self.new = source
            return source in self._known

    def admit_new(self) -> None:
        assert self.new
        self._admit(self.new)
        self.new = None

    def _admit(self, source: str) -> None:
        self._known.add(source)
        self._stage.record("source", name=source)


def _recorded_sources(stage: Stage) -> set[str]:
    earlier = stage.previous.stats.get("sources", ()) if stage.previous else ()
    return {*earlier, *(record["name"] for record in stage.records("source"))}


def _failure(what: str, failed: dict[int, str]) -> OutputError:
    lines = [f"  row {number}: {why}" for number, why in sorted(failed.items())[:_LISTED]]
    lines += [f"  and {len(failed) - _LISTED:,} more"] * (len(failed) > _LISTED)
    return OutputError(
        "\n".join([f"{what}:", *lines, "The good files are kept. Run the same command to retry the others."])
    )


def _first_row_figures(stage: Stage) -> Any:
    """Return the statistics of row 0, from the journal if possible, so that resuming opens no file."""
    if records := stage.records("slots"):
        return records[-1]["figures"]
    if stage.previous and "slots" in stage.previous.stats:
        return stage.previous.stats["slots"]
    return _slot_figures(Payload.open(stage.path_of(payload_name(0))))


def _slot_figures(payload: Payload) -> list[dict[str, Any]]:
    values = payload.values(*next(payload.spans())).astype(np.float64)
    sizes = np.median(np.sqrt(np.mean(values**2, axis=2)), axis=0)
    return [
        {"rms": rms, "peak": peak}
        for rms, peak in zip(sizes.tolist(), np.abs(values).max(axis=(0, 2)).tolist(), strict=True)
    ]


@dataclass(frozen=True)
class Adoption:
    """Decides whether to keep the files in `out` that prep did not record, or has reason to doubt."""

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
        if stage.job.layout.ray:
            raise ConflictError(
                f"The files in {stage.job.location} are from an earlier release, and must be checked first.\n"
                "Run this once without layout=ray."
            )
        doubtful = [entry.path for entry in distrusted.files if not stage.finished(entry.path)]
        stage.replace_previous(Manifest.read(distrusted.path))
        stage.refresh()
        if self.trust_files or not (difference := self.compare_finished(doubtful, doubtful=True)):
            why = "trust_files is set" if self.trust_files else "the rows that were computed again agree"
            log.info("Keeping the files in %s, since %s.", stage.job.location, why)
        elif stage.job.force:
            for name in doubtful:
                stage.discard(name)
            stage.replace_previous(distrusted)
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
        asked = (name for name in map(payload_name, requested) if os.path.lexists(out / name))
        present = set(os.listdir(out) if end < len(samples) else asked) - stage.files_to_remove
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
                f"{out} holds {count_of(len(others), 'file')} of another model, other layers or another dtype. "
                f"{payload_name(number)}: {why}.\nChoose another out, or replace them with force=true.{vouch}"
            )
        stage.mark_for_removal(map(payload_name, [*others, *bad]))
        for count, (number, fault) in enumerate(bad.items()):
            stage.record("redone", row=number, cause=fault)
            if count < _LISTED:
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
