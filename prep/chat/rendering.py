"""Turns a batch of rows into samples that fit max_length. This is the work that worker processes share."""

import functools
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import asdict, dataclass, field
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from prep.chat.encoder import ChatEncoder, Sample
from prep.chat.turns import BadChat, Chat
from prep.core.arrays import Array
from prep.core.processes import Pool
from prep.engine.manifest import FileEntry
from prep.engine.phases import Position, Unit
from prep.engine.stage import Stage
from prep.text.batch import Batch, Fault, LongText
from prep.text.corpus import Corpus, Rows
from prep.text.report import FILTERED, RowCounts, RowSpan

TRAINED = np.uint32(1 << 31)
"""The bit of a stored token that puts it in the loss. The other bits are its id."""
SAMPLE = np.dtype(
    [("length", "<u4"), ("trained", "<u4"), ("turn", "<u4"), ("prefixes", "<u4"), ("chat", "<u8")]
)
"""What is known of a sample without its tokens. `turn` counts from 0 among the samples of its chat."""
PREFIX = np.dtype([("hash", "<u8"), ("length", "<u4"), ("trained", "<u4"), ("kind", "u1")])
"""The start of a sample up to a stop token, or of a chat up to a reply. A chat's has the length 0.

Tokens give the places in a sample. Turns also match where a template writes an earlier reply in another way.
"""
CONTEXT, REPLY, LAST = range(3)
"""The kinds of prefix: it ends with something that is not trained on, with a reply, or with its chat."""
LOST = "lost "
"""With a number n, it names the count of the trained tokens in dropped samples that 2**n tokens would just hold."""

_Prefix = tuple[int, int, int, int]


@dataclass(frozen=True)
class Rules:
    max_length: int
    cut: bool
    """Whether a longer sample is cut. Otherwise it is dropped."""
    seed: int | None
    """Seeds the hashes of chats. None leaves them 0 and lists no prefixes, for a job without val."""
    train_on: str


class Encoded(NamedTuple):
    samples: Array
    prefixes: Array
    tokens: Array
    counts: dict[str, int]
    refused: dict[int, str]
    """Why each bad row is bad, by its index in the batch."""
    choices: dict[str, str]


def encode_rows(encoder: ChatEncoder, rules: Rules, rows: Sequence[str], are_records: bool) -> Encoded:
    """Encode rows, and keep the samples that fit and have a token to train on."""
    counts, refused = Counter[str](), {}
    table, prefixes, ids, masks = [], list[_Prefix](), [np.empty(0, "<u4")], [np.empty(0, bool)]
    for number, row in enumerate(encoder.encode(rows, are_records)):
        if isinstance(row, BadChat):
            refused[number] = str(row)
            continue
        counts["per_turn"] += len(row.samples) > 1
        counts["without_turn"] += not row.samples
        counts["chosen"] += bool(row.chat and row.chat.has_rejected)
        kept = []
        for sample in row.samples:
            too_long = len(sample.ids) > rules.max_length
            trained = np.count_nonzero(sample.mask[1 : rules.max_length])
            if too_long and not rules.cut:
                counts["dropped"] += 1
                counts[f"{LOST}{(len(sample.ids) - 1).bit_length()}"] += int(
                    np.count_nonzero(sample.mask[1:])
                )
            elif not trained:
                counts["cut_to_nothing" if too_long else "untrained"] += 1
            else:
                counts["cut"] += too_long
                ids.append(sample.ids[: rules.max_length].astype("<u4", copy=False))
                masks.append(sample.mask[: rules.max_length])
                kept.append((Sample(ids[-1], masks[-1]), trained))
        chat, found = 0, [list[_Prefix]()] * len(kept)
        if rules.seed is not None and kept:
            chat = _hash(f"{rules.seed} {[_hash(each.ids.tobytes()) for each, _ in kept]}".encode())
            found = _prefixes([each for each, _ in kept], row.chat, encoder.stop_ids, rules.train_on)
        for turn, ((sample, trained), own) in enumerate(zip(kept, found, strict=True)):
            table.append((len(sample.ids), trained, turn, len(own), chat))
            prefixes += own
    samples, mask = np.array(table, SAMPLE), np.concatenate(masks)
    # Nothing predicts a sample's first token. In a packed row, the sample before it would be trained to.
    mask[np.cumsum(samples["length"]) - samples["length"]] = False
    tokens = np.concatenate(ids) | (mask * TRAINED)
    return Encoded(samples, np.array(prefixes, PREFIX), tokens, dict(counts), refused, encoder.choices())


def _prefixes(
    samples: list[Sample], chat: Chat | None, stops: list[int], train_on: str
) -> list[list[_Prefix]]:
    """List each sample's prefixes. Those of their chat go with the last."""
    found = [_token_prefixes(sample, stops, chat is None or train_on != "all") for sample in samples]
    found[-1][-1] = (*found[-1][-1][:3], LAST)
    if chat:
        found[-1] += _turn_prefixes(chat, train_on)
    return found


def _token_prefixes(sample: Sample, stops: list[int], mask_is_replies: bool) -> list[_Prefix]:
    """Hash a sample up to each stop token, and up to its last trained token."""
    ids, mask = sample
    trained = mask.nonzero()[0][int(mask[0]) :]
    last = int(trained[-1]) + 1
    is_stop = functools.reduce(
        np.logical_or, [ids[: last - 1] == stop for stop in stops], np.zeros(last - 1, bool)
    )
    ends = [*(is_stop.nonzero()[0] + 1).tolist(), last]
    state, done, found = xxhash.xxh3_64(), 0, []
    for end, count in zip(ends, trained.searchsorted(ends).tolist(), strict=True):
        state.update(ids[done:end].data)
        is_reply = end == last or (mask_is_replies and mask[end - 1])
        found.append((state.intdigest(), done := end, count, REPLY if is_reply else CONTEXT))
    return found


def _turn_prefixes(chat: Chat, train_on: str) -> list[_Prefix]:
    """Hash a chat up to each reply, without the reasoning, which templates strip from earlier turns."""
    state, found = (
        xxhash.xxh3_64(repr((chat.tools, chat.variables, chat.columns)).encode(), 1),
        list[_Prefix](),
    )
    trained = 0
    for at, turn in enumerate(chat.turns):
        said = turn.content.rpartition("</think>")[2].strip()
        calls = turn.calls and [call["function"] for call in turn.calls]
        state.update(f"{turn.role}\0{said}\0{calls}\0".encode())
        if at and turn.role == "assistant":
            found.append((state.intdigest(), 0, 0, REPLY if turn.trained and train_on != "last" else CONTEXT))
            trained = len(found) if turn.trained else trained
    return [*found[: trained - 1], (found[trained - 1][0], 0, 0, LAST)] if trained else []


def _hash(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest(), "little")


def write_part(stage: Stage, name: str, batches: Sequence[Encoded], notes: dict[str, Any]) -> None:
    """Store the tokens, then the tables of samples and of prefixes, then the notes as JSON."""
    file = stage.create(name)
    for batch in batches:
        file.write(batch.tokens)
    samples_at = file.size
    file.write(b"".join(batch.samples.tobytes() for batch in batches))
    prefixes_at = file.size
    file.write(b"".join(batch.prefixes.tobytes() for batch in batches))
    notes_at = file.size
    file.write(json.dumps(notes).encode())
    stage.keep(file, {"sections": [0, samples_at, prefixes_at, notes_at, file.size]})


@dataclass(frozen=True)
class Part:
    stage: Stage
    entry: FileEntry

    def tokens(self) -> Array:
        return np.frombuffer(self._section(0), "<u4")

    def samples(self) -> Array:
        return np.frombuffer(self._section(1), SAMPLE)

    def prefixes(self) -> Array:
        return np.frombuffer(self._section(2), PREFIX)

    def notes(self) -> dict[str, Any]:
        return dict(json.loads(self._section(3)))

    def _section(self, number: int) -> bytes:
        assert self.entry.info
        bounds = self.entry.info["sections"]
        return self.stage.read(self.entry.path, bounds[number], bounds[number + 1] - bounds[number])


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
            for number, read in enumerate(piece.batches(), piece.position.chunk):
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
