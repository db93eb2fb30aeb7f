"""The units of work: each reads one chunk of the source, encodes its rows, and stores them as a part."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from prep.chat.encoder import ChatEncoder
from prep.chat.sft.encoding import Encoded, Rules, encode_rows
from prep.chat.sft.parts import Part, write_part
from prep.core.processes import Pool
from prep.engine.phases import Unit
from prep.engine.stage import Stage
from prep.text.batch import Batch, Fault, LongText
from prep.text.corpus import Corpus, Position, Rows
from prep.text.report import FILTERED, RowCounts, RowSpan

_BATCH_ROWS = 256
BYTES_PER_PROCESS = 8 << 20
"""A process is started for each so many bytes of input. On less, its start would cost more than it saves."""

Chunk = tuple[Position, Callable[[], Rows]]


@dataclass
class Totals:
    """What became of the source's rows."""

    reading: RowCounts = field(default_factory=RowCounts)
    counts: Counter[str] = field(default_factory=Counter)
    choices: dict[str, str] = field(default_factory=dict)


class Chunks:
    def __init__(self, corpus: Corpus, encoders: Pool[ChatEncoder], rules: Rules, skip_bad: bool) -> None:
        self.corpus, self.encoders = corpus, encoders
        self._rules, self._skip_bad, self._seen_bytes = rules, skip_bad, 0
        self._positions: list[Position] | None = None

    def units(self) -> Iterator[Unit[Chunk]]:
        """Yield a unit for each chunk. Only the first pass reads the source, which may be remote or compressed."""
        if self._positions is not None:
            yield from (_unit((at, functools.partial(self._read_again, at))) for at in self._positions)
            return
        positions = []
        for chunk in self._chunks(Position()):
            positions.append(chunk[0])
            yield _unit(chunk)
        self._positions = positions

    def _chunks(self, start: Position) -> Iterator[Chunk]:
        for piece in self.corpus.units(start):
            for number, read in enumerate(piece.chunks(), piece.position.chunk):
                yield piece.position._replace(chunk=number), read

    def _read_again(self, position: Position) -> Rows:
        return next(self._chunks(position))[1]()

    def run(self, stage: Stage, chunk: Chunk) -> None:
        """Encode one chunk into its part."""
        batches = self._batches(chunk)
        encoded, spans, counts, choices = list[Encoded](), [], Counter[str](), dict[str, str]()
        self._seen_bytes += sum(batch.texts.nbytes for _, batch in batches)
        self.encoders.limit = max(self.corpus.size, self._seen_bytes) // BYTES_PER_PROCESS
        encode = functools.partial(self.encoders.call, functools.partial(encode_rows, rules=self._rules))
        for file, batch in batches:
            results, faults, empty = _encode_batch(stage, encode, batch)
            encoded += results
            filtered = 0 if batch.filtered is None else batch.filtered.true_count
            span = asdict(_span(file, batch, faults))
            spans.append(span | {"empty": empty - filtered - len(batch.faults), "filtered": filtered})
        if not self._skip_bad and any(span["faults"] for span in spans):
            self._count_rows(self._rows_before(chunk[0]), spans)  # raises
        for each in encoded:
            counts.update(each.counts)
            choices |= each.choices
        write_part(stage, _unit(chunk).key, encoded, {"spans": spans, "counts": counts, "choices": choices})

    def _batches(self, chunk: Chunk) -> list[tuple[int, Batch]]:
        return [(file, self._head(each) if isinstance(each, LongText) else each) for file, each in chunk[1]()]

    def _head(self, text: LongText) -> Batch:
        """Return enough of a huge plain text to exceed max_length."""
        head = b"".join(itertools.islice(text.blocks(), 1 + self._rules.max_length // 10_000))
        return Batch(pa.array([head], pa.large_string()), text.source_bytes)

    def _rows_before(self, position: Position) -> RowCounts:
        """Count the rows and lines before a chunk in its file, which other threads or ranks have read."""
        reading = RowCounts()
        for chunk in itertools.takewhile(
            lambda each: each[0] < position, self._chunks(Position(position.group))
        ):
            spans = [_span(file, batch, ()) for file, batch in self._batches(chunk)]
            reading.add(spans, np.empty(0), 0, self.corpus.files, True)
        return reading

    def _count_rows(self, reading: RowCounts, spans: Sequence[dict[str, Any]]) -> None:
        """Add a chunk's rows to the counts. A bad row raises, unless bad rows are skipped."""
        for each in spans:
            faults = tuple(Fault(**fault) for fault in each["faults"])
            span = RowSpan(each["file"], each["rows"], each["lines"], each["source_bytes"], faults)
            sizes = np.ones(span.rows, np.int64)
            sizes[: each["empty"] + len(faults)] = 0
            sizes[span.rows - each["filtered"] :] = FILTERED
            reading.add([span], sizes, span.rows, self.corpus.files, self._skip_bad)

    def totals(self, parts: Sequence[Part]) -> Totals:
        """Add up the notes of all parts."""
        totals = Totals()
        for notes in map(Part.notes, parts):
            self._count_rows(totals.reading, notes["spans"])
            totals.counts.update(notes["counts"], read=sum(span["rows"] for span in notes["spans"]))
            totals.choices |= notes["choices"]
        return totals


def _unit(chunk: Chunk) -> Unit[Chunk]:
    name = "part-{}-{}-{}".format(*chunk[0])
    return Unit(name, chunk, [name])


def _span(file: int, batch: Batch, faults: Sequence[Fault]) -> RowSpan:
    return RowSpan(file, len(batch.texts), batch.lines, batch.source_bytes, tuple(faults))


def _encode_batch(
    stage: Stage, encode: Callable[..., Encoded], batch: Batch
) -> tuple[list[Encoded], list[Fault], int]:
    """Return a batch's samples, its bad rows, and the number of its rows that have no text."""
    results, faults, empty = [], list(batch.faults), len(batch.texts)
    for start in range(0, len(batch.texts), _BATCH_ROWS):
        if stage.stopping.is_set():
            raise CancelledError
        texts = batch.texts.slice(start, _BATCH_ROWS).to_pylist()
        numbers = [number for number, text in enumerate(texts, start) if text]
        empty -= len(numbers)
        results.append(encode(rows=[text for text in texts if text], are_records=batch.records))
        for index, cause in results[-1].refused.items():
            row = numbers[index]
            faults.append(Fault(row, cause, batch.row_lines[row] if batch.row_lines else None))
    return results, sorted(faults, key=lambda fault: fault.row), empty
