"""The types that readers produce: units, and the batches of rows in them.

A file is divided into units, which any thread or rank can read independently. A unit is a sequence of lazy batches.
Advancing to the next does the serial work (I/O, decompression), and calling it parses the rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    import pyarrow as pa

    from prep.text.where import Where

NOT_UTF8 = "it is not valid UTF-8; convert the file, as with `iconv -f cp1252 -t utf-8`"
SOURCE_NAME = "source_name"
"""The column that names a row's source."""


@dataclass(frozen=True)
class ColumnChoice:
    """The column that prep chooses in a file when `dataset.column` is not set."""

    name: str
    why: Literal["text", "chat", "only", "recorded"]
    """It is named `text`, it holds chats, it is the only string column, or prep wrote it as the text."""
    may_be_data: bool = False
    """Whether the name is the first row of a one-column CSV, which may have no header."""
    nested: tuple[str, ...] = ()
    """The file's nested string columns."""
    title_rows: int = 0
    """The non-blank rows above a CSV's header, which are not read."""


@dataclass(frozen=True)
class ReadOptions:
    column: str | None = None
    """Dots lead into objects and structs. None takes `text`, or else the only string column."""
    document: Literal["file", "line", "paragraph"] = "file"
    """What one document of a plain text file is."""
    markup: bool = False
    """Read HTML files as plain text."""
    on_choice: Callable[[ColumnChoice], None] = lambda choice: None
    """Called with the column chosen for each file if `column` is None. It may raise to refuse the choice."""
    on_strings: Callable[[list[str]], None] = lambda names: None
    """Is told the columns that could be read as text, before one is chosen."""
    where: Where | None = None
    chats: bool = False
    """Prefer a column of chats, and return rows as JSON records."""
    all_columns: bool = False
    """Fill `Batch.columns`. Otherwise only the text, and what `where` needs, is read."""
    ignore: tuple[str, ...] = ()
    """Columns and fields, by dotted name, that are read as if they were not there. `all_columns` keeps them."""
    only_column: str | None = None
    """With `all_columns`, the one beside the text that is needed. A reader may leave out the others."""
    paths_from: str = ""
    """The column `path` of plain text leaves out the folders that a file shares with this path."""


class DocumentId(NamedTuple):
    file: int
    """An index into the files of the corpus."""
    row: int
    """From 0 in that file. Empty, filtered and bad rows count; blank lines and headers do not."""


@dataclass(frozen=True)
class Fault:
    """A bad row. It is not an exception, because the row may be skipped or lie past the token budget."""

    row: int
    """Its index in the batch, where the text is null."""
    cause: str
    line: int | None = None
    """In a format with lines, how many lines of the batch precede it."""


@dataclass(frozen=True)
class Batch:
    """Rows of one file."""

    texts: pa.LargeStringArray
    """One entry per row, valid UTF-8 or null."""
    source_bytes: int
    """The bytes of the stored file that this batch covers."""
    faults: tuple[Fault, ...] = ()
    lines: int = 0
    """The lines that it spans, blank ones and headers included."""
    filtered: pa.BooleanArray | None = None
    """True for each row that `where` drops. Its text is null."""
    records: bool = False
    """Whether each text is a JSON record; see `prep.text.records`."""
    row_lines: Sequence[int] | None = None
    """For records, which may turn out bad later: how many lines of the batch precede each row."""
    file: int | None = None
    """Set by `Corpus.read`."""
    row_numbers: Sequence[int] | None = None
    """Each row's number in its file. Set by a reader that knows it, else by `Corpus.read`."""
    columns: pa.Table | None = None
    """With `all_columns`: every column, the text's too, in the source's order and types.

    Bad rows hold no usable values, and a batch that only reports unreadable data has no columns.
    """
    text_column: str = "text"
    """The dotted name of the text in `columns`."""
    other_records: Mapping[str, int] = field(default_factory=dict)
    """By kind, the records of a crawl that are no pages, and so no rows."""

    def ids(self) -> list[DocumentId]:
        assert self.file is not None and self.row_numbers is not None, "the batch has not been numbered"
        return [DocumentId(self.file, row) for row in self.row_numbers]

    def with_faults(self, more: Iterable[Fault]) -> Batch:
        """Make more rows bad. A row that is bad already keeps its cause."""
        import pyarrow as pa
        import pyarrow.compute as pc

        faults = {fault.row: fault for fault in reversed((*self.faults, *more))}
        if len(faults) == len(self.faults):
            return self
        texts = pc.if_else(pa.array([row in faults for row in range(len(self.texts))]), None, self.texts)
        return replace(self, texts=texts, faults=tuple(faults[row] for row in sorted(faults)))

    def take(self, indices: Sequence[int]) -> Batch:
        """Select rows by their index in the batch, with their ids, columns and faults."""
        import pyarrow as pa

        from prep.text.arrow import take_rows

        chosen, faults = pa.array(indices, pa.int64()), {fault.row: fault for fault in self.faults}
        return replace(
            self,
            texts=self.texts.take(chosen),
            faults=tuple(replace(faults[old], row=new) for new, old in enumerate(indices) if old in faults),
            filtered=None if self.filtered is None else self.filtered.take(chosen),
            row_lines=self.row_lines and [self.row_lines[index] for index in indices],
            row_numbers=self.row_numbers and [self.row_numbers[index] for index in indices],
            columns=None if self.columns is None else take_rows(self.columns, chosen),
        )


@dataclass(frozen=True)
class LongText:
    """A plain text file that is one document and is too large to load by default."""

    blocks: Callable[[], Iterator[bytes]]
    """Yields valid UTF-8, split between characters. Raises InputError at invalid data."""
    source_bytes: int
    estimated_bytes: int
    """Those of the text, by how far its start was compressed."""
    file: int | None = None
    """Set by `Corpus.read`."""
    constants: Mapping[str, str] = field(default_factory=dict)
    """Its columns beside the text."""

    def load(self) -> Batch:
        """Read the whole text into a batch of one row."""
        import pyarrow as pa

        texts = pa.array([b"".join(self.blocks())], pa.large_string())
        columns = pa.table({"text": texts} | {name: [value] for name, value in self.constants.items()})
        return Batch(texts, self.source_bytes, file=self.file, row_numbers=range(1), columns=columns)

    def unreadable(self, cause: str) -> Batch:
        """Return the bad row that stands for it."""
        return fault_batch(cause, self.source_bytes)


LazyBatch = Callable[[], Batch | LongText]


@dataclass(frozen=True)
class FileUnit:
    """Some row groups, a byte range or a whole compressed file. Its bounds depend only on the file."""

    batches: Callable[[], Iterator[LazyBatch]]
    source_bytes: int
    prefetch: Callable[[], None] | None = None
    """Starts fetching a remote unit in the background."""
    rows: int | None = None
    """Set if the number of rows is known without reading them."""


class UnreadableData(Exception):
    """The rest of a file or unit cannot be read. The message gives the cause and the remedy."""

    def __init__(self, cause: str, lost: str = "the rest of the file") -> None:
        super().__init__(f"{cause} ({lost} is lost)")


def fault_batch(cause: str, source_bytes: int = 0) -> Batch:
    """Return a batch of one bad row, which represents all the data that was lost."""
    import pyarrow as pa

    return Batch(pa.nulls(1, pa.large_string()), source_bytes, (Fault(0, cause),))


def catching_unit(
    batches: Callable[[], Iterable[LazyBatch]],
    source_bytes: int,
    prefetch: Callable[[], None] | None = None,
    rows: int | None = None,
) -> FileUnit:
    """Make a unit that turns UnreadableData, from its generator or its batches, into a bad row."""

    def call(batch: LazyBatch) -> Batch | LongText:
        try:
            return batch()
        except UnreadableData as error:
            return fault_batch(str(error))

    def safely() -> Iterator[LazyBatch]:
        try:
            for batch in batches():
                yield partial(call, batch)
        except UnreadableData as error:
            yield partial(fault_batch, str(error))

    return FileUnit(safely, source_bytes, prefetch, rows)
