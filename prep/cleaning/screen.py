"""Does all that can be done to a chunk of rows on its own: filters, contamination, and the keys of duplicates."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from prep.cleaning.chats import chat_texts, comparable, exact_forms, read_chats, text_groups
from prep.cleaning.contamination.index import Index
from prep.cleaning.excerpts import SEARCHED_BYTES, excerpt, place_of
from prep.cleaning.filters.chain import Chain, unspaced_rows
from prep.cleaning.schema import source_metadata
from prep.cleaning.signatures.keys import Keys, Method
from prep.cleaning.words import word_hashes
from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.core.names import printable
from prep.core.quantities import show_size
from prep.core.ragged import text_bytes
from prep.text.arrow import as_arrow, joinable, string_array, take_rows, with_texts
from prep.text.batch import Batch, Fault, LongText
from prep.text.columns import normalise_name
from prep.text.corpus import Corpus, Rows

PASSED, WHERE, BAD_ROW, CONTAMINATION, FIRST_RULE = range(5)
"""A row's code. Those of the filters' rules follow in their order."""
ROW = np.dtype(
    [
        ("text_at", "<u8"),  # where the text that is compared lies in the part, and its size
        ("text_size", "<u4"),
        ("size", "<u4"),  # of the text as it was read
        ("kept_size", "<u4"),  # after edits
        ("first_copy", "<u4"),  # within the part
        ("item", "<i4"),
        ("coverage", "<f4"),
        ("code", "<u2"),
    ]
)
EXAMPLES = 3
MAX_DOCUMENT_BYTES = 256_000_000
_SLICE_ROWS = 8192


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
    examples: list[tuple[int, int, str]] = field(default_factory=list)
    """The code, the index and an excerpt of a few removed rows."""
    unspaced: int = 0


@dataclass
class ScreenedChunk:
    spans: list[dict[str, Any]]
    """The fields of each batch's `RowSpan`, and `first_row` if its reader knows that."""
    slices: list[Screened]


@dataclass(frozen=True)
class Screen:
    corpus: Corpus
    chain: Chain
    index: Index | None
    method: Method | None
    compiled: bool

    def reasons(self) -> list[tuple[str, str | None]]:
        """List the reason and the rule of each code."""
        return [("", None), ("where", None), ("bad_row", None), ("contamination", None), *self.chain.rules]

    def __call__(self, rows: Rows) -> ScreenedChunk:
        batches = [(file, self._checked(file, _loaded(each))) for file, each in rows]
        spans = [_span(file, batch) for file, batch in batches]
        return ScreenedChunk(
            spans, [self._screen(*each) for each in _slices([batch for _, batch in batches])]
        )

    def _checked(self, file: int, batch: Batch) -> Batch:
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
        done = Screened(
            table, method.no_keys(len(codes)) if method else None, b"", batch.text_column, batch.records
        )
        if not len(alive := np.flatnonzero(codes == PASSED)):
            return done
        batch = _taken(batch, alive)
        if chats := read_chats(batch.texts) if batch.records else []:
            batch = replace(batch, texts=chat_texts(chats))
        table["size"][alive] = text_bytes(batch.texts).sizes
        read, numbers = batch.texts, alive

        if self.chain.rules:
            done.unspaced = unspaced_rows(batch.texts)
            rules, texts = self.chain.apply(batch)
            table["code"][alive] = np.where(rules, rules + (FIRST_RULE - 1), PASSED)
            batch, alive = _taken(replace(batch, texts=texts), np.flatnonzero(rules == 0)), alive[rules == 0]
        contents, words = text_bytes(batch.texts), None
        table["kept_size"][alive] = contents.sizes
        if self.index:
            matches = self.index.match(words := word_hashes(contents, self.compiled))
            table["item"][alive], table["coverage"][alive] = matches.items, matches.coverage
            table["code"][alive[matches.items >= 0]] = CONTAMINATION
            done.found = matches.found
        passed = np.flatnonzero(table["code"][alive] == PASSED)
        if method and done.keys:
            groups = None if batch.records else text_groups(batch, self.corpus.options)
            if batch.records:
                chats = [chats[at] for at in np.searchsorted(numbers, alive).tolist()]
                contents = text_bytes(exact_forms(chats))
                if method.bands:
                    texts, groups = comparable(chats)
                    batch, words = replace(batch, texts=texts), None
            if method.bands and words is None:
                words = word_hashes(text_bytes(batch.texts), self.compiled)
            for stored, made in zip(done.keys, method.keys(contents, words, groups), strict=True):
                stored[alive[passed]] = made[passed]
        if len(passed):
            done.data, starts, sizes = _serialised(_taken(batch, passed))
            table["text_at"][alive[passed]], table["text_size"][alive[passed]] = starts, sizes
        done.examples = list(self._examples(table[numbers], numbers, read))
        return done

    def _examples(
        self, table: Array, numbers: Array, texts: pa.LargeStringArray
    ) -> Iterator[tuple[int, int, str]]:
        for code in sorted(set(table["code"].tolist()) - {PASSED}):
            for at in np.flatnonzero(table["code"] == code)[:EXAMPLES].tolist():
                text, start = text_bytes(texts[at : at + 1]).values[:SEARCHED_BYTES].tobytes(), 0
                if self.index and code == CONTAMINATION:
                    start = place_of(self.index.excerpt(int(table["item"][at])), text)
                yield code, int(numbers[at]), excerpt(text, start)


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
    return {
        "file": file,
        "rows": len(batch.texts),
        "lines": batch.lines,
        "source_bytes": batch.source_bytes,
        "faults": list(map(asdict, batch.faults)),
        "first_row": batch.row_numbers[0] if batch.row_numbers else None,
    }


def _slices(batches: Sequence[Batch]) -> Iterator[tuple[Batch, Array]]:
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
        for start in range(0, len(codes), _SLICE_ROWS):
            rows = slice(start, start + _SLICE_ROWS)
            own = None if columns is None else columns[rows]
            yield (
                Batch(texts[rows], 0, records=first.records, columns=own, text_column=first.text_column),
                codes[rows],
            )


def _codes(batch: Batch) -> Array:
    codes = np.zeros(len(batch.texts), np.uint16)
    if batch.filtered is not None:
        codes[batch.filtered.to_numpy(zero_copy_only=False)] = WHERE
    codes[[fault.row for fault in batch.faults]] = BAD_ROW
    return codes


def _taken(batch: Batch, rows: Array) -> Batch:
    if len(rows) == len(batch.texts):
        return batch
    chosen = as_arrow(rows)
    return replace(batch, texts=batch.texts.take(chosen), columns=take_rows(batch.columns, chosen))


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


def _write(table: pa.Table, sink: pa.NativeFile) -> None:
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
