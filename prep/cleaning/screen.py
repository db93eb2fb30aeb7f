"""Does all that can be done to a batch of rows on its own: the Steps, and the keys of duplicates."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from prep.cleaning.chats import ChatForms, chat_forms, text_groups
from prep.cleaning.contamination.index import CONTAMINATION, Index
from prep.cleaning.minhash import Keys, Method
from prep.cleaning.schema import source_metadata
from prep.cleaning.steps import DocumentBatch, Step, Verdict, rows_of, run_steps
from prep.cleaning.tally import Tally, column_tally
from prep.cleaning.words import word_hashes
from prep.core.arrays import Array, text_bytes
from prep.core.errors import InputError, PrepError
from prep.core.quantities import show_size
from prep.core.untrusted import printable
from prep.text.arrow import as_arrow, joinable, string_array, with_texts
from prep.text.batch import Batch, Fault, LongText
from prep.text.corpus import Corpus, Rows
from prep.text.prose import normalise_name
from prep.text.readers.framing import in_process_pool
from prep.text.report import RowSpan

PASSED, WHERE, BAD_ROW, FIRST_RULE = range(4)
"""A row's code. Those of the Steps' rules follow in their order."""
ROW = np.dtype(
    [
        ("text_at", "<u8"),  # where the text that is compared lies in the part, and its size
        ("text_size", "<u4"),
        ("size", "<u4"),  # of the text as it was read
        ("kept_size", "<u4"),  # after edits
        ("first_copy", "<u4"),  # within the part
        ("code", "<u2"),
        ("item", "<i4"),  # from here on, the columns that Steps give
        ("coverage", "<f4"),
    ]
)
EXAMPLES = 3
MAX_DOCUMENT_BYTES = 256_000_000
EXCERPT_BYTES, SEARCHED_BYTES = 400, 1 << 20
_LEAD_BYTES, _ANCHOR_WORDS = 100, 4
_BATCH_ROWS = 8192

Example = tuple[int, int, dict[str, str]]
"""The code and the index of a removed row, and what the report shows of it."""


@dataclass
class Screened:
    """Consecutive rows that have the same columns."""

    table: Array
    """A `ROW` for each row."""
    keys: Keys | None
    data: pa.Buffer | bytes = b""
    """The rows that passed, as an Arrow stream whose last column has the texts."""
    text_column: str = "text"
    records: bool = False
    found: Array = field(default_factory=lambda: np.empty(0, np.int64))
    """The benchmark items that these rows hold."""
    examples: list[Example] = field(default_factory=list)
    tally: Tally = field(default_factory=dict)


@dataclass(frozen=True)
class Screen:
    corpus: Corpus
    steps: Sequence[Step]
    index: Index | None
    """The benchmarks, whose Step is among `steps`."""
    method: Method | None

    @functools.cached_property
    def reasons(self) -> list[tuple[str, str | None]]:
        """List the reason and the rule of each code."""
        rules = [(step.reason, rule) for step in self.steps for rule in step.rules]
        return [("", None), ("where", None), ("bad_row", None), *rules]

    def __call__(self, rows: Rows) -> tuple[list[dict[str, Any]], list[Screened]]:
        """Return the fields of each batch's `RowSpan`, with `first_row` if its reader knows that, and the rows."""
        batches = [(file, self._checked(file, _loaded(each))) for file, each in rows]
        spans = [_span(file, batch) for file, batch in batches]
        return spans, [self._screen(*each) for each in _regrouped([batch for _, batch in batches])]

    @contextmanager
    def concealing(self) -> Iterator[None]:
        """Take what the Steps redact out of errors, since a reader or a user's function may quote a text."""
        try:
            yield
        except PrepError as error:
            if not any(step.conceal for step in self.steps):
                raise
            error.args = (self._concealed(str(error)),)
            raise error from None

    def _concealed(self, message: str) -> str:
        return self.without_private(message.encode(errors="replace")).decode()

    def without_private(self, text: bytes) -> bytes:
        for conceal in filter(None, (step.conceal for step in self.steps)):
            text = conceal(text)
        return text

    def _shown(self, texts: pa.LargeStringArray, row: int) -> bytes:
        """Return as much of a text as an example is chosen from."""
        return self.without_private(text_bytes(texts[row : row + 1]).values[:SEARCHED_BYTES].tobytes())

    def _checked(self, file: int, batch: Batch) -> Batch:
        if batch.faults:
            faults = tuple(replace(each, cause=self._concealed(each.cause)) for each in batch.faults)
            batch = replace(batch, faults=faults)
        if batch.columns is None:
            return batch
        if self.corpus.options.chats and not batch.records and len(batch.texts):
            raise InputError(
                f"{printable(self.corpus.files[file].name)} is plain text, and other files hold chats. "
                "Clean them separately, or set dataset.exclude."
            )
        if self.index and batch.records and normalise_name(batch.text_column) == "input_ids":
            raise InputError(
                f"{printable(self.corpus.files[file].name)} holds token ids, in which no benchmark can be found. "
                "Clean the text that they were made from."
            )
        return replace(batch, columns=joinable(batch.columns))

    def _screen(self, batch: Batch, codes: Array) -> Screened:
        table, method = np.zeros(len(codes), ROW), self.method
        table["code"] = codes
        keys = method.no_keys(len(codes)) if method else None
        done = Screened(table, keys, b"", batch.text_column, batch.records)
        if not len(read := np.flatnonzero(codes == PASSED)):
            return done
        if len(read) < len(codes):
            texts = batch.texts.take(as_arrow(read))
            batch = replace(batch, texts=texts, columns=rows_of(batch.columns, read))
        chats = None
        if batch.records:
            read_forms = functools.partial(
                chat_forms, batch.texts, bool(method), bool(method and method.bands)
            )
            chats = in_process_pool(read_forms, batch.texts.nbytes)
            batch = replace(batch, texts=chats.texts)
        table["size"][read] = text_bytes(batch.texts).sizes

        verdict = run_steps(self.steps, documents := DocumentBatch(batch))
        table["code"][read] = np.where(verdict.rules, verdict.rules + (FIRST_RULE - 1), PASSED)
        for name, values in verdict.columns.items():
            table[name][read] = values
        done.found, done.examples = verdict.found, list(self._examples(table, read, batch.texts))
        done.tally = self._tally(verdict, documents, batch.texts)
        if not len(passed := read[documents.rows]):
            return done

        batch = replace(batch, texts=documents.texts, columns=rows_of(batch.columns, documents.rows))
        table["kept_size"][passed] = text_bytes(batch.texts).sizes
        if method and keys:
            if chats:
                texts, made = _chat_keys(method, chats, documents.rows)
                batch = replace(batch, texts=batch.texts if texts is None else texts)
            else:
                words = documents.words if method.bands else None
                made = method.keys(text_bytes(batch.texts), words, text_groups(batch, self.corpus.options))
            for stored, values in zip(keys, made, strict=True):
                stored[passed] = values
        batch = replace(batch, columns=documents.annotated(batch.columns))
        done.data, table["text_at"][passed], table["text_size"][passed] = _serialised(batch)
        return done

    def _tally(self, verdict: Verdict, documents: DocumentBatch, texts: pa.LargeStringArray) -> Tally:
        def example(rows: Array, at: int) -> str:
            return excerpt(self._shown(texts, int(rows[at])))

        tally: Tally = {title: {"counts": dict(counts)} for title, counts in verdict.counts.items()}
        for name, (rows, values) in documents.annotations.items():
            if found := column_tally(values, functools.partial(example, rows)):
                tally[name] = found
        return tally

    def _examples(self, table: Array, read: Array, texts: pa.LargeStringArray) -> Iterator[Example]:
        codes = table["code"][read]
        for code in sorted(set(codes.tolist()) - {PASSED}):
            for at in np.flatnonzero(codes == code)[:EXAMPLES].tolist():
                text = self._shown(texts, at)
                if self.index and self.reasons[code][0] == CONTAMINATION:
                    item = self._concealed(self.index.excerpt(int(table["item"][read[at]])))
                    yield code, int(read[at]), {"text": excerpt(text, _place_of(item, text)), "item": item}
                else:
                    yield code, int(read[at]), {"text": excerpt(text)}


def _chat_keys(method: Method, chats: ChatForms, rows: Array) -> tuple[pa.LargeStringArray | None, Keys]:
    """Return the texts by which near duplicates of these chats are judged, if those are sought, and their keys."""
    assert chats.exact is not None
    exact = text_bytes(chats.exact.take(as_arrow(rows)))
    if not chats.near:
        return None, method.keys(exact, None)
    texts, groups = chats.near[0].take(as_arrow(rows)), chats.near[1][rows]
    return texts, method.keys(exact, word_hashes(text_bytes(texts)), groups)


def _loaded(rows: Batch | LongText) -> Batch:
    if isinstance(rows, Batch):
        return rows
    try:
        if any(size > MAX_DOCUMENT_BYTES for size in itertools.accumulate(map(len, rows.blocks()))):
            limit = show_size(MAX_DOCUMENT_BYTES)
            raise InputError(f"it is one document of over {limit}; set dataset.document=paragraph or line")
        return rows.load()
    except InputError as error:
        return Batch(string_array([None]), rows.source_bytes, (Fault(0, printable(str(error))),))


def _span(file: int, batch: Batch) -> dict[str, Any]:
    return asdict(RowSpan.of(file, batch)) | {
        "first_row": batch.row_numbers[0] if batch.row_numbers else None
    }


def _regrouped(batches: Sequence[Batch]) -> Iterator[tuple[Batch, Array]]:
    """Join the batches of small files and divide those of many rows. Yield each with its rows' codes."""

    def layout(batch: Batch) -> object:
        if batch.columns is None:
            return None
        return batch.columns.schema, source_metadata(batch.columns.schema, batch.text_column), batch.records

    for _, alike in itertools.groupby(batches, layout):
        group = list(alike)
        first, codes = group[0], np.concatenate([_codes(batch) for batch in group])
        texts, columns = first.texts, first.columns
        if len(group) > 1:
            texts = pa.concat_arrays([batch.texts for batch in group])
            columns = None if columns is None else pa.concat_tables([batch.columns for batch in group])
        for start in range(0, len(codes), _BATCH_ROWS):
            rows = slice(start, start + _BATCH_ROWS)
            own = None if columns is None else columns[rows]
            batch = Batch(texts[rows], 0, records=first.records, columns=own, text_column=first.text_column)
            yield batch, codes[rows]


def _codes(batch: Batch) -> Array:
    codes = np.zeros(len(batch.texts), np.uint16)
    if batch.filtered is not None:
        codes[batch.filtered.to_numpy(zero_copy_only=False)] = WHERE
    codes[[fault.row for fault in batch.faults]] = BAD_ROW
    return codes


def _serialised(batch: Batch) -> tuple[pa.Buffer, Array, Array]:
    """Return rows as an Arrow stream, with the offset and the size of each text in it."""
    columns = batch.columns
    assert columns is not None
    metadata = source_metadata(columns.schema, batch.text_column)
    if not batch.records:  # the texts are stored once
        columns = with_texts(columns, batch.text_column, pa.nulls(len(columns), pa.large_string()))
    table = columns.replace_schema_metadata(metadata).append_column("", batch.texts).combine_chunks()
    counter = pa.MockOutputStream()
    _write(table, counter)
    data = pa.allocate_buffer(counter.size())
    _write(table, pa.FixedSizeBufferWriter(data))
    [texts] = pa.ipc.open_stream(data).read_all().columns[-1].chunks  # a view of `data`
    _, offsets, values = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(texts) + 1)
    return data, bounds[:-1] + (values.address - data.address if values.size else 0), np.diff(bounds)


def passed_schema(data: Any) -> pa.Schema:
    """Return the source's columns of `Screened.data`, with their `source_metadata`."""
    schema = pa.ipc.open_stream(data).schema
    return schema.remove(len(schema) - 1)


def passed_table(data: Any, text_column: str, records: bool) -> pa.Table:
    """Return the rows of `Screened.data`, with the texts back in their column."""
    table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
    columns, texts = table.remove_column(table.num_columns - 1), table.columns[-1].chunk(0)
    return columns if records else with_texts(columns, text_column, texts)


def _write(table: pa.Table, sink: pa.NativeFile) -> None:
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def excerpt(text: bytes, at: int = 0) -> str:
    """Return the text around an offset, or its beginning if that shows the offset too."""
    start = at - _LEAD_BYTES if at > EXCERPT_BYTES // 2 else 0
    end = start + EXCERPT_BYTES
    return "… " * (start > 0) + text[start:end].decode(errors="ignore") + " …" * (len(text) > end)


def _place_of(item: str, text: bytes) -> int:
    """Return the offset at which a text quotes some words of a benchmark's item, or 0."""
    words = re.findall(rb"[a-z0-9\x80-\xff]+", item.encode().lower())
    lowered = text.lower()
    for start in range(0, len(words), _ANCHOR_WORDS):
        if found := re.search(rb"[\W_]+".join(words[start : start + _ANCHOR_WORDS]), lowered):
            return found.start()
    return 0
