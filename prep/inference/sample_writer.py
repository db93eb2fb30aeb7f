"""Writes the samples of a dataset, shuffled or in order. It renders on worker threads whatever no rank has rendered."""

import itertools
import logging
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from prep.chat import draft
from prep.chat.draft import SampleDataset, SampleIds
from prep.chat.encoder import ChatEncoder
from prep.chat.trainers import DATA, FREQUENCIES, INFO, STATE
from prep.core.errors import InputError
from prep.core.progress import Progress
from prep.core.ragged import bounds_of, text_bytes
from prep.core.threads import ordered_map
from prep.engine.manifest import FileEntry
from prep.engine.phases import Position
from prep.engine.plan import Outcome
from prep.engine.spill import sorting
from prep.engine.spill.scratch import TemporaryFile
from prep.engine.stage import Stage
from prep.inference.rendering import Draw, Rendered, Slice, has_bad_row, has_trained_token, render, slices
from prep.inference.sample_parts import Parts, PartWriter, StoredSlice, from_stored, to_stored
from prep.text.batch import Fault
from prep.text.corpus import Corpus, Rows, read_units
from prep.text.report import FILTERED, RowCounts, RowSpan

log = logging.getLogger(__name__)

_SHOWN_SAMPLES, _SHOWN_TOKENS = 5, 300
_BATCH_SAMPLES = 64
"""Shuffled samples are written in record batches of this size, so it shapes the bytes."""

_Kept = list[tuple[str, SampleIds]]
"""Samples, each with the text of its row."""


@dataclass(frozen=True)
class SamplesSpec:
    """What the ranks and the writer of one job work from."""

    corpus: Corpus
    encoder: ChatEncoder
    max_length: int
    max_samples: int | None
    skip_bad: bool
    seed: int | None
    """None keeps the source's order."""
    _draws: dict[int, Draw] = field(default_factory=dict)

    @property
    def prefix(self) -> int | None:
        """The number of samples after which the source is read no further."""
        return self.max_samples if self.seed is None else None

    def draw(self, attempt: int) -> Draw | None:
        """Return the order of the rows, and enough of its first ones for max_samples. Each attempt takes more."""
        if self.seed is None or not self.max_samples:
            return None if self.seed is None else Draw(self.seed)
        if attempt not in self._draws:  # most rows give a sample or more
            self._draws[attempt] = self._first(Draw(self.seed), (self.max_samples * 9 // 8 + 32) * 4**attempt)
        return self._draws[attempt]

    def _first(self, draw: Draw, wanted: int) -> Draw:
        """Limit a draw to so many distinct rows, by reading all of the source."""
        lowest, waiting = np.empty(0, np.uint64), list[int]()
        with Progress("Drawing", self.corpus.size) as progress, closing(self.chunks()) as chunks:
            for piece in slices(chunks, self.max_length, None):
                waiting += map(draw.place, filter(None, piece.texts))
                if len(waiting) > wanted:
                    lowest, waiting = np.union1d(lowest, np.array(waiting, np.uint64))[: wanted + 1], []
                progress.advance(piece.batch.source_bytes)
        lowest = np.union1d(lowest, np.array(waiting, np.uint64))
        return Draw(draw.seed, int(lowest[wanted - 1])) if len(lowest) > wanted else draw

    def chunks(self) -> Generator[tuple[Position, Rows], None, None]:
        return read_units(self.corpus.units(Position()), lambda rows: rows, 1, lambda: self.prefix and 1)

    def load_or_render(self, found: tuple[Slice, StoredSlice | None]) -> tuple[Slice, list[Rendered], bool]:
        """Return a slice with its samples, and whether they came from a part."""
        piece, stored = found
        if stored and (loaded := stored.load(piece)) is not None:
            return piece, loaded, True
        return piece, render(self.encoder, self.max_length, piece), False


@dataclass
class _Counts:
    rows: int = 0
    samples: int = 0
    truncated: int = 0
    dropped: int = 0
    without_turn: int = 0
    reading: RowCounts = field(default_factory=RowCounts)


def write_samples(stage: Stage, spec: SamplesSpec) -> Outcome:
    """Write a corpus into the stage as a saved dataset. Slices that an earlier attempt rendered are reused."""
    stage.remove_stale_files()
    for attempt in itertools.count():
        counts, draw = _Counts(), spec.draw(attempt)
        with closing(_in_source_order(stage, spec, draw, counts)) as kept:
            if draw is None:
                data = _write(stage, spec, counts, ([sample for _, sample in each] for each in kept))
                break
            with closing(TemporaryFile(stage.folder)) as file:
                runs = sorting.spill(file, (_records(each, draw) for each in kept), sorting.ALL_KEYS, 1)
                if draw.last is None or counts.samples >= (spec.max_samples or 0):
                    counts.samples = min(counts.samples, spec.max_samples or counts.samples)
                    with closing(_shuffled(stage, runs, counts.samples)) as batches:
                        data = _write(stage, spec, counts, batches)
                    break
    if spec.max_samples and counts.samples < spec.max_samples:
        log.warning("The source gives %s samples, fewer than max_samples.", f"{counts.samples:,}")
    return _finish_folder(stage, data, counts, spec.encoder)


def _in_source_order(
    stage: Stage, spec: SamplesSpec, draw: Draw | None, counts: _Counts
) -> Generator[_Kept, None, None]:
    """Yield the samples of each slice, and count them and their rows."""
    total, unit = (spec.prefix, "samples") if spec.prefix else (spec.corpus.size, "bytes")
    writer, chunks = PartWriter(stage), spec.chunks()
    pieces = Parts(stage).match(slices(chunks, spec.max_length, draw))
    results = ordered_map(spec.load_or_render, pieces, stage.job.workers)
    with Progress("Rendering", total, unit) as progress, closing(chunks), closing(results):
        for piece, rendered, stored in results:
            if not stored and any(piece.texts):
                writer.add(piece, rendered)
            if not spec.skip_bad and has_bad_row(piece, rendered):
                writer.flush()
            if kept := _count_and_keep(counts, piece, rendered, spec):
                yield kept
            progress.done = counts.samples if spec.prefix else counts.reading.source_bytes
            if counts.samples == spec.prefix:
                break
    writer.flush()
    if not counts.samples and (draw is None or draw.last is None):
        raise InputError(_no_samples_message(counts, spec.max_length))


def _records(kept: _Kept, draw: Draw) -> sorting.Records:
    places = {text: draw.place(text) for text in dict(kept)}
    rows = np.array([(places[text], 4 * len(sample.ids)) for text, sample in kept], np.uint64)
    return sorting.Records(rows, np.concatenate([to_stored(sample) for _, sample in kept]).view(np.uint8))


def _shuffled(stage: Stage, runs: list[sorting.Run], count: int) -> Generator[list[SampleIds], None, None]:
    """Yield batches of the first samples by their rows' places. A chat's samples stay together and in order."""

    def samples(records: sorting.Records) -> Iterator[SampleIds]:
        ids, mask = from_stored(records.data.view("<i4"))
        bounds = bounds_of(records.rows[:, 1].astype(np.int64) // 4).tolist()
        return (SampleIds(ids[first:end], mask[first:end]) for first, end in itertools.pairwise(bounds))

    ordered = sorting.in_key_order(runs, sorting.ALL_KEYS, stage.folder, 1, sorting.RUN_BYTES)
    with Progress("Shuffling", count, "samples") as progress, closing(ordered):
        wanted = itertools.islice(itertools.chain.from_iterable(map(samples, ordered)), count)
        while batch := list(itertools.islice(wanted, _BATCH_SAMPLES)):
            yield batch
            progress.advance(len(batch))


def _write(stage: Stage, spec: SamplesSpec, counts: _Counts, batches: Iterable[list[SampleIds]]) -> FileEntry:
    """Write the Arrow file, with each sample cut to max_length."""
    file, kept = stage.create(DATA), slice(spec.max_length)
    file.write(draft.SCHEMA.serialize())
    for batch in batches:
        counts.truncated += sum(len(sample.ids) > spec.max_length for sample in batch)
        file.write(draft.record_batch([SampleIds(ids[kept], mask[kept]) for ids, mask in batch]))
    file.write(draft.END_OF_STREAM)
    return stage.keep(file)


def _no_samples_message(counts: _Counts, max_length: int) -> str:
    reasons = {
        "rows have no assistant turn": counts.without_turn,
        f"turns have no token to train on within max_length={max_length:,}": counts.dropped,
        **{f"rows are {what}": count for what, count in counts.reading.unwritten().items()},
    }
    found = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items() if count)
    return f"The source gives no sample: {found or 'it has no rows'}."


def _count_and_keep(counts: _Counts, piece: Slice, rendered: list[Rendered], spec: SamplesSpec) -> _Kept:
    """Add a slice's rows to the counts, and return its samples."""
    batch, kept, read = piece.batch, _Kept(), 0
    max_length, max_samples = spec.max_length, spec.prefix
    for text, row in zip(piece.texts, rendered, strict=True):
        if counts.samples == max_samples:
            break
        read += 1
        counts.without_turn += row == []
        for sample in row if isinstance(row, list) else ():
            if counts.samples == max_samples:
                break
            if not has_trained_token(sample, max_length):
                counts.dropped += 1
            else:
                counts.samples += 1
                kept.append((text or "", sample))
    lines: Sequence[int | None] = batch.row_lines or [None] * len(rendered)
    refused = (
        Fault(number, row, lines[number]) for number, row in enumerate(rendered) if isinstance(row, str)
    )
    faults = tuple(sorted([*batch.faults, *refused], key=lambda fault: fault.row))
    sizes = np.minimum(text_bytes(batch.texts).sizes, 1).astype(np.int64)
    sizes[[fault.row for fault in faults]] = 0
    if batch.filtered is not None:
        sizes[batch.filtered.to_numpy(zero_copy_only=False)] = FILTERED
    span = RowSpan(piece.file, len(rendered), batch.lines, batch.source_bytes, faults)
    counts.reading.add([span], sizes, read, spec.corpus.files, spec.skip_bad)
    counts.rows += read
    return kept


def _finish_folder(stage: Stage, data: FileEntry, counts: _Counts, encoder: ChatEncoder) -> Outcome:
    rows, files, reading = SampleDataset([stage.path_of(DATA)]), [data], counts.reading
    trained_ids = _count_trained_ids(rows)
    small = {FREQUENCIES: draft.torch_file(trained_ids), INFO: draft.dataset_info()}
    for name, content in (small | {STATE: draft.state(DATA, data.sha256)}).items():
        file = stage.create(name)
        file.write(content)
        files.append(stage.keep(file))
    stats = {
        "samples": counts.samples,
        "tokens": int(rows.lengths.sum(dtype=np.int64)),
        "learnt_tokens": sum(trained_ids.values()),
        "truncated": counts.truncated,
        "dropped": counts.dropped,
        "rows": {"read": counts.rows, "without_turn": counts.without_turn, **reading.unwritten()},
        "bad_rows": reading.bad_rows,
        "choices": encoder.choices(),
        "generation_stop_ids": encoder.generation_stop_ids,
        "lengths": np.bincount(np.frexp(rows.lengths)[1] - 1).tolist(),
        "first_samples": [
            _preview(row, encoder) for row in rows.batch(0).slice(0, _SHOWN_SAMPLES).to_pylist()
        ],
    }
    return Outcome(files, stats)


def _count_trained_ids(rows: SampleDataset) -> dict[int, int]:
    """Count the tokens with mask 1, by ascending id."""
    totals = np.zeros(0, np.int64)
    for batch in rows.batches():
        ids, mask = (batch.column(name).flatten().to_numpy() for name in ("input_ids", "loss_mask"))
        counts = np.bincount(ids[mask == 1], minlength=len(totals))
        counts[: len(totals)] += totals
        totals = counts
    return {token: count for token, count in enumerate(totals.tolist()) if count}


def _preview(row: dict[str, Any], encoder: ChatEncoder) -> list[str]:
    """Decode the end of a sample's context and the start of the part that is trained on."""
    ids, start, decode = row["input_ids"], row["loss_mask"].index(1), encoder.decode
    context = "… " * (start > _SHOWN_TOKENS) + decode(ids[max(0, start - _SHOWN_TOKENS) : start])
    end = min([*row["loss_mask"], 0].index(0, start), start + _SHOWN_TOKENS)
    return [context, decode(ids[start:end]) + " …" * (len(ids) > end)]
