"""Computes and writes the hidden states of a range of rows. A file gets its final name only once it is checked."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from prep.core.errors import ConflictError, OutputError
from prep.core.progress import Progress
from prep.engine.plan import Outcome
from prep.engine.stage import Stage
from prep.inference.adoption import Adoption
from prep.inference.arrow_dataset import Row, SampleDataset
from prep.inference.backend import Backend
from prep.inference.folder import payload_name, row_of
from prep.inference.model import Architecture
from prep.inference.payload import SOURCE, Payload, StatesSpec, check, check_values

log = logging.getLogger(__name__)

_LISTED = 20


@dataclass(frozen=True)
class StateWriter:
    samples: SampleDataset
    spec: StatesSpec
    architecture: Architecture
    backend: Callable[[], Backend]
    """Called only when some row must be computed."""
    max_failures: int
    trust_files: bool = False

    def make(self, stage: Stage, numbers: Sequence[int], end: int | None = None) -> None:
        """Adopt or compute the files of these rows.

        `end` is the end of the whole request. Only the finishing process passes it, and checks the files beyond
        it.
        """
        adoption = Adoption(stage, self.spec, self.samples, self.backend, self.trust_files)
        adoption.keep_doubtful_files()
        adoption.adopt(self._missing(stage, numbers), len(self.samples) if end is None else end)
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

    def finish(self, stage: Stage, count: int) -> Outcome:
        """Compute what is still missing of the first `count` rows, and return all files with their stats."""
        # Keep the files of an earlier, larger request.
        numbers = sorted(
            {
                *range(count),
                *(n for n in map(row_of, stage.recorded()) if n is not None and n < len(self.samples)),
            }
        )
        self.make(stage, numbers, count)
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
