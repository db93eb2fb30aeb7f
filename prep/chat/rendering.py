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
from typing import Any, NamedTuple

import numpy as np

from prep.chat.encoder import ChatEncoder
from prep.chat.model import ChatModel
from prep.chat.sample_parts import PREFIX, SAMPLE, TOKEN, SamplePart, SamplePartWriter
from prep.chat.samples import Encoded, Fate, Rules, encode_rows
from prep.core.arrays import Array, text_bytes
from prep.core.errors import Damaged, InputError
from prep.core.memory import release_memory
from prep.core.progress import Progress
from prep.engine.manifest import digest
from prep.engine.parts import StoredBatch
from prep.engine.phases import Feed, Fold, Map, OrderedUnit, Outcome, Phase, Position
from prep.engine.stage import Stage
from prep.text.arrow import string_array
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

_ARRAYS = {"samples": SAMPLE, "prefixes": PREFIX, "tokens": TOKEN}
_FileRows = tuple[int, Batch]
_Batches = Iterator[Callable[[], _FileRows]]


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
        return Batch(string_array([head.decode()]), text.source_bytes)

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
        found: Sequence[str | bytes | memoryview]
        if batch.records:  # as a string, a row takes up to four times its bytes
            data, bounds = text_bytes(batch.texts)
            view = data.data if here else data.tobytes()
            found = [view[start:end] for start, end in itertools.pairwise(bounds.tolist())]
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
