"""The first phase of `sft` and `samples`: reads a dataset, renders its rows into samples, and stores them in order.

Any thread, process or rank encodes a batch of rows. One consumer counts the batches and lists them in parts.
"""

import functools
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from enum import IntEnum
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from prep.chat.encoder import ChatEncoder, Sample
from prep.chat.model import ChatModel
from prep.chat.sample_parts import PREFIX, SAMPLE, TOKEN, TRAINED, SamplePart, SamplePartWriter
from prep.chat.turns import BadChat, Chat
from prep.core.arrays import Array, text_bytes
from prep.core.errors import Damaged, InputError
from prep.core.memory import release_memory
from prep.core.progress import Progress
from prep.engine.manifest import digest
from prep.engine.parts import StoredArray, StoredBatch
from prep.engine.phases import Feed, Fold, Map, OrderedUnit, Outcome, Phase, Position
from prep.engine.stage import Stage
from prep.text.batch import Batch, Fault, LongText
from prep.text.corpus import Corpus, Rows, read_units
from prep.text.report import FILTERED, RowCounts, RowSpan, describe_bad_row

DRAFT_ROWS = 32
"""Without a shuffle, the samples of so many rows become one Arrow batch, so this number shapes the bytes."""
BYTES_PER_PROCESS = 8 << 20
"""A process is started for each so many bytes of input. On less, its start would cost more than it saves."""
PART_BYTES, PART_SECONDS = 4 << 20, 2.0
_BATCH_BYTES, _UNIT_BYTES = 512 << 10, 8 << 20
_HUGE_BYTES = 16 << 20
"""Batches of this size are encoded one at a time, and are not copied to another process."""
_UNITS_PER_SOURCE_UNIT = 1 << 32
"""Leaves room in a position for the numbers of the units that a reader's unit is divided into."""

CONTEXT, REPLY, LAST = range(3)
"""The kinds of prefix: it ends with something that is not trained on, with a reply, or with its chat."""
_ARRAYS = {"samples": SAMPLE, "prefixes": PREFIX, "tokens": TOKEN}
_Prefix = tuple[int, int, int, int]
_FileRows = tuple[int, Batch]
_Batches = Iterator[Callable[[], _FileRows]]


class Fate(IntEnum):
    """What becomes of a sample. The first two are kept, and the last stands for a row that gives none."""

    whole, cut, dropped, cut_to_nothing, untrained, without_turn = range(6)


@dataclass(frozen=True)
class Rules:
    max_length: int
    cut: bool
    """Whether a longer sample is cut. Otherwise it is dropped."""
    seed: int | None
    """Seeds the hashes of chats, which choose val or the order. None leaves them 0 and lists no prefixes."""
    train_on: str = "assistant"
    draft: bool = False
    """A draft model's samples: one for each reply, and hashed by the text of their row."""
    max_samples: int | None = None

    @property
    def budget(self) -> int | None:
        """The number of samples after which the source is read no further."""
        return self.max_samples if self.seed is None else None

    def place(self, text: str | memoryview) -> int:
        """Return a row's place in the shuffled order. Copies of a row stay together."""
        return xxhash.xxh3_64_intdigest(
            text.encode() if isinstance(text, str) else text, (self.seed or 0) % 2**64
        )


class Encoded(NamedTuple):
    samples: Array
    """All of them, but only those that are kept have prefixes and tokens."""
    prefixes: Array
    tokens: Array | StoredArray
    refused: dict[int, str]
    """Why each bad row is bad."""
    chosen: int


def encode_rows(
    encoder: ChatEncoder, rules: Rules, rows: dict[int, str | memoryview], are_records: bool
) -> Encoded:
    """Encode rows, given by their numbers, and keep the samples that fit and have a token to train on."""
    table, prefixes, tokens = list[tuple[int, ...]](), list[_Prefix](), list[Sample]()
    # Nothing predicts a sample's first token. In a packed row, the sample before it would be trained to.
    first, refused, chosen = int(not rules.draft), {}, 0
    for number, row in zip(rows, encoder.encode(list(rows.values()), are_records), strict=True):
        if isinstance(row, BadChat):
            refused[number] = str(row)
            continue
        chosen += bool(row.chat and row.chat.has_rejected)
        judged = [_judge(sample, rules, first) for sample in row.samples] or [(Fate.without_turn, 0, 0)]
        kept = [
            Sample(ids[: rules.max_length].astype("<u4", copy=False), mask[: rules.max_length])
            for (ids, mask), (fate, _, _) in zip(row.samples, judged, strict=False)
            if fate <= Fate.cut
        ]
        chat, found = 0, [list[_Prefix]()] * len(kept)
        if rules.seed is not None and rules.draft:
            chat = rules.place(rows[number])
        elif rules.seed is not None and kept:
            chat = _hash(f"{rules.seed} {[_hash(each.ids.tobytes()) for each in kept]}".encode())
            found = _prefixes(kept, row.chat, encoder.stop_ids, rules.train_on)
        turns = enumerate(found)
        for verdict in judged:
            turn, own = next(turns) if verdict[0] <= Fate.cut else (0, [])
            table.append((number, *verdict, turn, len(own), chat))
            prefixes += own
        tokens += kept
    for sample in tokens:
        sample.mask[:first] = False
    ids, mask = map(np.concatenate, zip((np.empty(0, "<u4"), np.empty(0, bool)), *tokens, strict=True))
    return Encoded(
        np.array(table, SAMPLE), np.array(prefixes, PREFIX), ids | (mask * TRAINED), refused, chosen
    )


def _judge(sample: Sample, rules: Rules, first: int) -> tuple[Fate, int, int]:
    """Return a sample's fate, its tokens, and how many of those from `first` on are trained on."""
    too_long = len(sample.ids) > rules.max_length
    if too_long and not rules.cut:
        return Fate.dropped, len(sample.ids), int(np.count_nonzero(sample.mask[first:]))
    if not (trained := int(np.count_nonzero(sample.mask[first : rules.max_length]))):
        return Fate.cut_to_nothing if too_long else Fate.untrained, 0, 0
    return (Fate.cut, rules.max_length, trained) if too_long else (Fate.whole, len(sample.ids), trained)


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


class Rendered(NamedTuple):
    """A batch of rows with its samples."""

    span: RowSpan
    sizes: Array
    """For each row, as `RowCounts.add` takes them."""
    encoded: Encoded

    def stored(self) -> tuple[Any, dict[str, Any]]:
        arrays = {name: getattr(self.encoded, name) for name in _ARRAYS}
        return [asdict(self.span), self.encoded.chosen], arrays | {"sizes": self.sizes}

    @classmethod
    def load(cls, batch: StoredBatch) -> "Rendered | None":
        """Read a stored batch, or return None if it is damaged. Its tokens are only checked, and stay there."""
        span, chosen = batch.data
        with suppress(Damaged):
            samples, prefixes, _ = (batch.array(*each).read() for each in _ARRAYS.items())
            encoded = Encoded(samples, prefixes, batch.array("tokens", TOKEN), {}, chosen)
            return cls(RowSpan.from_json(span), batch.array("sizes", np.int8).read(), encoded)
        return None

    def measure(self) -> tuple[int, int]:
        return int(np.count_nonzero(self.encoded.samples["fate"] <= Fate.cut)), self.span.source_bytes


@dataclass
class Tally:
    """What has become of the source's rows so far."""

    rows: RowCounts = field(default_factory=RowCounts)
    counts: Counter[str] = field(default_factory=Counter)
    """Of each fate, and `read`, `samples`, `trained`, `per_turn` and `chosen`."""
    lost: Counter[str] = field(default_factory=Counter)
    """The trained tokens of dropped samples, by the power of two that would hold them."""
    sources: dict[str, Counter[str]] = field(default_factory=dict)
    """For each named source, its `counts`, its `tokens` and its rows that were not rendered."""

    def to_json(self) -> list[Any]:
        sources = {name: dict(counts) for name, counts in self.sources.items()}
        return [asdict(self.rows), dict(self.counts), dict(self.lost), sources]

    def add(self, batch: Rendered, budget: int | None, corpus: Corpus, skip_bad: bool) -> Array:
        """Count a batch as far as the budget goes, and return the table of its samples that are kept."""
        table, read = batch.encoded.samples, batch.span.rows
        kept = np.flatnonzero(table["fate"] <= Fate.cut)
        if budget and len(kept) >= budget - self.counts["samples"]:
            kept = kept[: budget - self.counts["samples"]]
            table, read = table[: kept[-1] + 1], int(table["row"][kept[-1]]) + 1
        before = self.counts + Counter(self.rows.unwritten())
        self.rows.add([batch.span], batch.sizes, read, corpus.files, skip_bad)
        self.counts.update(
            {Fate(fate).name: count for fate, count in Counter(table["fate"].tolist()).items()}
        )
        self.counts.update(
            read=read,
            samples=len(kept),
            trained=int(table["trained"][kept].sum()),
            per_turn=int(np.count_nonzero(np.bincount(table["row"]) > 1)),
            chosen=batch.encoded.chosen,
        )
        for length, trained in table[["length", "trained"]][table["fate"] == Fate.dropped].tolist():
            self.lost[str(1 << (length - 1).bit_length())] += trained
        if name := corpus.files[batch.span.file].source_name:
            own = self.sources.setdefault(name, Counter())
            own.update(
                self.counts + Counter(self.rows.unwritten()) - before, tokens=int(table["length"][kept].sum())
            )
        return table[kept]

    def stats(self) -> dict[str, Any]:
        rows = {name: self.counts[name] for name in ("read", "without_turn")}
        return {"rows": rows | self.rows.unwritten(), **self.rows.listed()}

    def require_samples(self, reasons: dict[str, int]) -> None:
        """Raise if there is no sample, with the counts of these reasons and of the rows that were not rendered."""
        if not self.counts["samples"]:
            reasons = reasons | {f"rows are {what}": count for what, count in self.rows.unwritten().items()}
            found = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items() if count)
            raise InputError(f"The source gives no sample: {found or 'it has no rows'}.")


class Renderer:
    """One process's share in rendering a corpus."""

    def __init__(
        self,
        stage: Stage,
        corpus: Corpus,
        model: ChatModel,
        rules: Rules,
        skip_bad: bool,
        trust_remote_code: bool,
    ) -> None:
        self.stage, self.corpus, self.rules, self._skip_bad = stage, corpus, rules, skip_bad
        self._expected_bytes, self._seen_bytes = 0 if rules.max_samples else corpus.size, 0
        self.pool = stage.pool(
            functools.partial(
                ChatEncoder,
                model,
                train_on=rules.train_on,
                per_turn=rules.draft,
                trust_remote_code=trust_remote_code,
                expected_bytes=self._expected_bytes,
                max_length=rules.max_length,
            )
        )
        self._one_huge = threading.Lock()
        self._last_place: int | None = None
        """Rows that come later in the shuffled order are not rendered."""

    @property
    def key(self) -> str:
        """Stands for all that the parts depend on, and so begins their names."""
        return f"chats-{digest([asdict(self.rules), self._last_place, self.stage.job.layout.ray])[:16]}"

    def drawing(self, count: int) -> Phase:
        """Return the phase that finds the place of the `count`th distinct row in the shuffled order, if more follow."""
        if self._has_enough():
            return Map(tuple, total=0)

        def places(rows: Rows) -> tuple[int, Array]:
            batches = [self._head(batch) for _, batch in rows]
            found = [self.rules.place(text) for batch in batches for text in batch.texts.to_pylist() if text]
            return sum(batch.source_bytes for batch in batches), np.array(found, "<u8")

        def consume(feed: Feed) -> list[Outcome]:
            lowest, waiting, size = np.empty(0, "<u8"), list[Array](), 0
            with (
                Progress("Drawing", self.corpus.size) as progress,
                closing(feed.results(Position())) as drawn,
            ):
                for _, (source_bytes, found) in drawn:
                    waiting.append(found[found < lowest[count]] if len(lowest) > count else found)
                    if (size := size + 1 + len(waiting[-1])) > count:
                        lowest, waiting, size = (
                            np.unique(np.concatenate([lowest, *waiting]))[: count + 1],
                            [],
                            0,
                        )
                    progress.advance(source_bytes)
            lowest = np.unique(np.concatenate([lowest, *waiting]))
            return [Outcome([], {"place": int(lowest[count - 1]) if len(lowest) > count else None})]

        return Fold(
            self._draw_key(count),
            self.corpus.units,
            places,
            consume,
            lambda result: (result[0], {"places": result[1]}),
            lambda batch: (batch.data, batch.array("places", "<u8").read()),
            self.corpus.size,
            measure=lambda result: (0, result[0]),
            schedule=read_units,
        )

    def phase(self, drawn: int | None = None) -> Phase:
        """Return the phase that renders all rows, or only those that `drawing` has found.

        A later call is another try with more rows. It has nothing to do if the last gave max_samples.
        """
        if self._has_enough():
            return Map(tuple, total=0)
        self._last_place = drawn and self.stage.unit_results[self._draw_key(drawn)]["place"]
        return Fold[_FileRows, Any](
            self.key,
            self._units,
            self._render,
            self._store,
            Rendered.stored,
            Rendered.load,
            self.corpus.size,
            budget=self.rules.budget,
            measure=Rendered.measure,
            schedule=read_units,
            keeps_parts=True,
        )

    def tally(self) -> Tally:
        """Return the counts of the finished phase."""
        return self._tally_of(self.stage.unit_results[self.key]["tally"])

    def parts(self) -> list[SamplePart]:
        """List the parts of the finished phase."""
        prefix = f"{self.key}/"
        return [SamplePart(self.stage, e) for e in self.stage.unit_files if e.path.startswith(prefix)]

    def _has_enough(self) -> bool:
        return self.key in self.stage.unit_results and (
            self._last_place is None or self.tally().counts["samples"] >= (self.rules.max_samples or 0)
        )

    def _draw_key(self, count: int) -> str:
        return f"draw-{self.rules.seed}-{count}"

    def _tally_of(self, data: list[Any]) -> Tally:
        sources = {name: Counter(counts) for name, counts in data[3].items()}
        tally = Tally(RowCounts(**data[0]), Counter(data[1]), Counter(data[2]), sources)
        if tally.rows.bad and not self._skip_bad:  # an earlier attempt was allowed to skip it
            raise InputError(
                f"{describe_bad_row(tally.rows.bad_rows[0])}\nPass on_error=skip to accept that."
            )
        return tally

    def _units(self, start: Position) -> Iterator[OrderedUnit[_FileRows]]:
        for unit in self.corpus.units(Position(start.group, start.unit // _UNITS_PER_SOURCE_UNIT)):
            prefetch = unit.prefetch if self._stays_whole(unit) else None
            first = unit.position.unit * _UNITS_PER_SOURCE_UNIT
            for number, (size, batches) in enumerate(self._divided(unit), first):
                if (position := Position(unit.position.group, number))[:2] >= start[:2]:
                    own = OrderedUnit(position, size, batches, unit.remote, prefetch)
                    yield own.after(start.batch) if position[:2] == start[:2] else own

    def _stays_whole(self, unit: OrderedUnit[Rows]) -> bool:
        """Tell whether a unit is a tiny share of the source, or a small share that takes only seconds.

        On a cluster every unit does, since the driver would have to read one to divide it.
        """
        most = max(self.corpus.size // 512, min(self.corpus.size // 16, _UNIT_BYTES))
        return self.stage.job.layout.ray or 0 < unit.source_bytes <= most

    def _divided(self, unit: OrderedUnit[Rows]) -> Iterator[tuple[int, Callable[[], _Batches]]]:
        """Yield a unit's size and batches, or those of smaller units if it is too large for one rank.

        Every rank then reads all of it, which costs little beside rendering. A draft model's samples take so much
        longer that every rank can parse it too, and so the units can be single batches.
        """
        if self._stays_whole(unit):
            yield unit.source_bytes, lambda: itertools.chain.from_iterable(map(self._batches, unit.batches()))
        elif self.rules.draft:
            for batch in itertools.chain.from_iterable(map(self._batches, unit.batches())):
                yield batch()[1].source_bytes, [batch].__iter__
        else:
            for read in unit.batches():
                yield min(unit.source_bytes, _UNIT_BYTES // 2), functools.partial(self._batches, read)

    def _batches(self, read: Callable[[], Rows]) -> _Batches:
        """Cut what the reader gives into batches that take well under a second to render."""
        for file, whole in read():
            batch = self._head(whole)
            count = max(1, len(batch.texts))
            fitting = _BATCH_BYTES * count // (1 + batch.texts.nbytes) // DRAFT_ROWS
            step = DRAFT_ROWS * (1 if self.rules.budget else min(max(1, fitting), 8))
            for start in range(0, count, step):
                yield functools.partial(_rows_of, file, batch, start, min(count, start + step))

    def _head(self, text: Batch | LongText) -> Batch:
        """Return enough of a huge plain text to exceed max_length."""
        if isinstance(text, Batch):
            return text
        head = b"".join(itertools.islice(text.blocks(), 1 + self.rules.max_length // 10_000))
        return Batch(pa.array([head], pa.large_string()), text.source_bytes)

    def _render(self, item: _FileRows) -> Rendered:
        file, batch = item
        with self._one_huge if (is_huge := batch.texts.nbytes > _HUGE_BYTES) else nullcontext():
            encoded = self._encode(batch, is_huge)
        lines = batch.row_lines
        refused = (Fault(row, cause, lines[row] if lines else None) for row, cause in encoded.refused.items())
        faults = tuple(sorted([*batch.faults, *refused], key=lambda fault: fault.row))
        sizes = np.minimum(text_bytes(batch.texts).sizes, 1).astype(np.int8)
        sizes[[fault.row for fault in faults]] = 0
        if batch.filtered is not None:
            sizes[np.array(batch.filtered.to_pylist(), bool)] = FILTERED
        return Rendered(replace(RowSpan.of(file, batch), faults=faults), sizes, encoded)

    def _encode(self, batch: Batch, here: bool) -> Encoded:
        if here:
            release_memory()
        found: Sequence[str | memoryview]
        if here and batch.records:  # as a string, a row takes up to four times its bytes
            found = [row.data for row in map(text_bytes(batch.texts).row, range(len(batch.texts)))]
        else:
            found = batch.texts.to_pylist()
        texts, last = enumerate(found), self._last_place
        rows = {at: text for at, text in texts if text and (last is None or self.rules.place(text) <= last)}
        if here or not rows:
            return encode_rows(self.pool.local, self.rules, rows, batch.records)
        self._seen_bytes += sum(map(len, rows.values()))  # a compressed source is larger than its files
        self.pool.limit = max(self._expected_bytes, self._seen_bytes) // BYTES_PER_PROCESS
        return self.pool.call(encode_rows, self.rules, rows, batch.records)

    def _store(self, feed: Feed) -> list[Outcome]:
        """Count the batches in order and list them in parts. Each is a checkpoint, named after its start."""
        stage, parts, after, budget = self.stage, list[SamplePart](), Position(), self.rules.budget
        while entry := stage.finished(f"{self.key}/{digest(after)}"):
            if not all(map(stage.finished, (found := SamplePart(stage, entry)).info["holders"])):
                break
            parts.append(found)
            after = Position(*found.info["after"])
        tally = self._tally_of(parts[-1].data()) if parts else Tally()
        part, opened = None, time.monotonic()

        def flush() -> None:
            nonlocal part, opened
            if part:
                parts.append(SamplePart(stage, part.close(tally.to_json(), after=after)))
                feed.passed(after)
            part, opened = None, time.monotonic()

        total, unit = (budget, "samples") if budget else (self.corpus.size, "bytes")
        with (
            Progress("Rendering", total, unit) as progress,
            closing(feed.results(after, lambda: budget and 1)) as results,
        ):
            while tally.counts["samples"] != budget and (result := next(results, None)):
                position, batch = result
                if batch is None:
                    again = next(self._units(position._replace(batch=position.batch - 1)))
                    batch = self._render(next(again.batches())())
                if batch.span.faults and not self._skip_bad:
                    flush()
                kept = tally.add(batch, budget, self.corpus, self._skip_bad)
                part, after = part or SamplePartWriter(stage, f"{self.key}/{digest(after)}"), position
                part.add(kept, batch.encoded.prefixes, batch.encoded.tokens)
                if part.size >= PART_BYTES or time.monotonic() - opened >= PART_SECONDS:
                    flush()
                progress.done = tally.counts["samples"] if budget else tally.rows.source_bytes
        flush()
        names = dict.fromkeys(name for each in parts for name in (each.entry.path, *each.info["holders"]))
        return [Outcome(list(filter(None, map(stage.finished, names))), {"tally": tally.to_json()})]


def _rows_of(file: int, batch: Batch, start: int, stop: int) -> _FileRows:
    count = max(1, len(batch.texts))
    rows = replace(
        batch,
        texts=batch.texts[start:stop],
        source_bytes=batch.source_bytes * stop // count - batch.source_bytes * start // count,
        faults=tuple(replace(f, row=f.row - start) for f in batch.faults if start <= f.row < stop),
        lines=batch.lines * (stop == count),  # they count from the start of the whole batch
        other_records=batch.other_records if stop == count else {},
        row_lines=batch.row_lines and batch.row_lines[start:stop],
        filtered=None if batch.filtered is None else batch.filtered[start:stop],
    )
    return file, rows
