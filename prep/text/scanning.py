"""A Fold that reads a whole corpus, digests each batch anywhere, and hands the digests to one consumer in order."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from prep.core.arrays import Array, text_bytes
from prep.core.errors import InputError
from prep.core.progress import Progress
from prep.engine.manifest import digest
from prep.engine.parts import PartWriter, StoredBatch, read_part
from prep.engine.phases import Feed, Fold, Outcome, Position
from prep.engine.stage import Stage
from prep.text.batch import Batch, LongText
from prep.text.corpus import Corpus, Rows, read_units
from prep.text.report import RowCounts, RowSpan

PART_SECONDS = 2.0

Digest = tuple[Any, dict[str, Array]]
"""JSON data, and arrays of bytes."""


@dataclass
class ScanCounts:
    """The counts of the rows that were read, in all and by source."""

    counts: RowCounts = field(default_factory=RowCounts)
    sources: dict[str, Counter[str]] = field(default_factory=dict)

    def add(self, spans: Sequence[dict[str, Any]], corpus: Corpus, skip_bad: bool, warn: bool) -> None:
        for each in spans:
            span = RowSpan.from_json(each["span"])
            faults = span.faults
            self.counts.add([span], np.zeros(len(faults)), span.rows, corpus.files, skip_bad, warn)
            own = self.sources.setdefault(corpus.files[span.file].source_name, Counter())
            own.update(read=span.rows, empty=each["empty"], filtered=each["filtered"], bad=len(faults))

    def stats(self) -> dict[str, Any]:
        names = "read", "empty", "filtered", "bad"
        rows = {name: sum(own[name] for own in self.sources.values()) for name in names}
        return {"rows": rows, **self.counts.listed()}


def scan(
    stage: Stage,
    corpus: Corpus,
    skip_bad: bool,
    run: Callable[[Rows], Digest],
    take: Callable[[Any], None],
    finish: Callable[[ScanCounts, Sequence[StoredBatch]], Outcome],
) -> Fold[Rows, Digest]:
    """Build the phase. `take` gets the JSON data of each digest, and `finish` the batches that hold their arrays.

    The digests are kept as parts, from which an interrupted job takes them again.
    """

    def digested(rows: Rows) -> Digest:
        try:
            data, arrays = run(rows)
        except InputError as error:
            if not isinstance(text := rows[0][1], LongText):
                raise
            rows = [(rows[0][0], text.unreadable(str(error)))]
            data, arrays = run(rows)
        return [[_span(*each) for each in rows], data], arrays

    def consume(feed: Feed) -> list[Outcome]:
        reading, after, with_arrays = ScanCounts(), Position(), list[StoredBatch]()

        def add(data: Any, warn: bool) -> None:
            reading.add(data[0], corpus, skip_bad, warn)
            take(data[1])

        while entry := stage.finished(_part_name(after)):
            for batch in (batches := read_part(stage, entry)):
                add(batch.data, warn=False)
            with_arrays += (batch for batch in batches if batch.places)
            after = Position(*(entry.info or {})["after"])
        part, opened = None, time.monotonic()

        def flush() -> None:
            nonlocal part, opened
            if part:
                entry = part.close(after=after)
                with_arrays.extend(batch for batch in read_part(stage, entry) if batch.places)
                feed.passed(after)
            part, opened = None, time.monotonic()

        with Progress("Reading", corpus.size) as progress, closing(feed.results(after)) as results:
            for position, (data, arrays) in results:
                if not skip_bad and any(each["span"]["faults"] for each in data[0]):
                    flush()
                add(data, warn=True)
                part, after = part or PartWriter(stage, _part_name(after)), position
                part.add(data, **arrays)
                if time.monotonic() - opened >= PART_SECONDS:
                    flush()
                progress.done = reading.counts.source_bytes
        flush()
        return [finish(reading, with_arrays)]

    return Fold(
        "scan",
        corpus.units,
        digested,
        consume,
        store=lambda result: result,
        load=lambda batch: (batch.data, {name: batch.array(name).read() for name in batch.places}),
        source_bytes=corpus.size,
        schedule=read_units,
    )


def _part_name(start: Position) -> str:
    return f"digests/{digest(start)}"


def _span(file: int, batch: Batch | LongText) -> dict[str, Any]:
    if isinstance(batch, LongText):
        return {"span": asdict(RowSpan(file, 1, 0, batch.source_bytes)), "empty": 0, "filtered": 0}
    span = RowSpan.of(file, batch)
    filtered = 0 if batch.filtered is None else batch.filtered.true_count
    unwritten = span.rows - int(np.count_nonzero(text_bytes(batch.texts).sizes))
    return {"span": asdict(span), "empty": unwritten - filtered - len(span.faults), "filtered": filtered}
