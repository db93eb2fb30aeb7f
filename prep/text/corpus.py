"""Reads all files of a dataset as one sequence of batches, with positions that a later run can resume from."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple, TypeVar

import pyarrow as pa

from prep.core.processes import Pool
from prep.core.untrusted import printable
from prep.engine.manifest import digest, portable
from prep.engine.phases import Demand, OrderedUnit, Position
from prep.engine.schedule import in_order
from prep.stores.retry import Scope
from prep.text.arrow import repeated, with_texts
from prep.text.batch import (
    SOURCE_NAME,
    Batch,
    ColumnChoice,
    FileUnit,
    LazyBatch,
    LongText,
    ReadOptions,
    UnreadableData,
)
from prep.text.prefetch import SMALL_FILE, HeadPrefetch, PrefetchWindow
from prep.text.prose import normalise_name
from prep.text.readers.detect import SourceChoice, UnclearColumn, choose_for_source, units_of
from prep.text.readers.framing import POOL
from prep.text.records import CHAT_COLUMNS
from prep.text.source import SourceFile, errors_naming, with_keys_of

C = TypeVar("C")
R = TypeVar("R")
Rows = list[tuple[int, Batch | LongText]]
"""Consecutive batches, each with the index of its file. A LongText is always alone in its list."""

_PACK_BYTES = 4 << 20
_PACK_FILES = 1024


class RowPosition(NamedTuple):
    """A point between two rows. Unlike a `Position`, it does not depend on the other files."""

    file: int = 0
    rows: int = 0
    """The rows of the file before this point."""
    unit: int = 0
    batch: int = 0
    """The batch that starts here. If this and `unit` are 0, the file is read from its start to find the row."""


def read_units(
    units: Iterator[OrderedUnit[C]],
    work: Callable[[C], R],
    workers: int,
    demand: Demand,
    size_of: Callable[[R], int] | None = None,
) -> Generator[tuple[Position, R], None, None]:
    """The `Schedule` of a corpus. It prefetches remote units, and cancels their requests when it is closed.

    `size_of` gives a result's bytes, so that huge documents are read one at a time.
    """
    scope = Scope()
    # Work that holds the GIL in this process would stall the threads that feed the others.
    pool = Pool(type(None), workers, in_process=False) if workers > 1 else None

    @contextmanager
    def reading() -> Iterator[None]:
        POOL.set(pool)  # the thread is the schedule's own
        with scope.entered():
            yield

    def run(read: Callable[[], C], after: Position) -> tuple[Position, R]:
        with reading():
            return after, work(read())

    def tasks_of(unit: OrderedUnit[C]) -> Iterator[Callable[[], tuple[Position, R] | None]]:
        batches = unit.batches()
        for count in itertools.count(1):
            with reading():
                if (read := next(batches, None)) is None:
                    break
            yield functools.partial(run, read, unit.after(count).position)
        if window:
            yield lambda: None  # tells the consumer that the unit has ended

    scope.demand = demand()
    with scope.entered():
        first = list(itertools.islice(units, 1))
    units = itertools.chain(first, units)
    window = PrefetchWindow(units, workers, scope) if first and first[0].remote else None

    def sized(result: tuple[Position, R] | None) -> int:
        return size_of(result[1]) if size_of and result else 0

    results = in_order(map(tasks_of, window or units), workers, window is not None, size_of and sized)
    try:
        for result in results:
            if result:
                yield result
            if window:
                window.consumed(result is None, demand())
    finally:
        (window or scope).cancel()
        results.close()
        if window:
            window.join()
        if pool:
            pool.close()


class _SourceColumn:
    """The options of one source's files, and the text column that prep chooses for them."""

    def __init__(self, files: list[SourceFile], first: int, options: ReadOptions) -> None:
        if source := files[0].source:
            own = source.options
            options = replace(
                own, chats=options.chats, all_columns=options.all_columns, only_column=options.only_column
            )
        self.files, self.options = files, replace(options, on_choice=self._same_column)
        self._first, self._has_columns = first, False

    def choice_through(self, last: int) -> SourceChoice | None:
        last -= self._first
        named = (file.is_table for file in self.files[: last + 1])
        if last < 0 or self.options.column is not None or not (self._has_columns or any(named)):
            return None
        return self._choice if self._choice and self._choice.file <= last else None

    def _same_column(self, offered: ColumnChoice) -> None:
        """Refuse an unclear column, and a later file whose column differs from the first file's."""
        self._has_columns = True
        if (first := self._choice) is None:
            return
        if first.problem:
            raise UnclearColumn(first.problem)
        chat = ("chat", "recorded") if self.options.chats else ()
        ours, theirs = (
            " or ".join(CHAT_COLUMNS) if c.why in chat else c.name for c in (first.column, offered)
        )
        if normalise_name(ours) != normalise_name(theirs):
            raise UnreadableData(
                f"earlier files have their text in column '{printable(ours)}', but this one offers "
                f"'{printable(theirs)}'; rename it, or set dataset.column"
            )

    @functools.cached_property
    def _choice(self) -> SourceChoice | None:
        return choose_for_source(self.files, self.options)


class Corpus:
    """The files of a dataset or of named sources. Small files are read in groups, to share a batch's fixed cost."""

    def __init__(self, files: Sequence[SourceFile], options: ReadOptions) -> None:
        self.files, self.options, self.groups = files, options, _groups(files)
        self._sources, first = dict[str, _SourceColumn](), 0
        for name, own in itertools.groupby(files, lambda file: file.source_name):
            self._sources[name] = _SourceColumn(list(own), first, options)
            first += len(self._sources[name].files)
        self.size = sum(file.size for file in files)

    @functools.cached_property
    def digests(self) -> list[str]:
        """Return for each group a hash of the files up to and including that group."""
        chain = [""]
        for group in self.groups:
            chain.append(digest([chain[-1], portable([self.files[i].input.to_json() for i in group])]))
        return chain[1:]

    def units(self, start: Position) -> Iterator[OrderedUnit[Rows]]:
        """Yield the units from `start` on. A file is opened only when it is reached."""
        return self._units(self.groups, start)

    def read(
        self,
        workers: int,
        start: RowPosition | None = None,
        stop: int | None = None,
        demand: int | None = None,
    ) -> Generator[Batch | LongText, None, None]:
        """Yield batches with their document ids in source order, from `start` up to the file at index `stop`.

        `demand` limits how many source bytes are prefetched.
        """
        file, rows, unit, batches = start or RowPosition()
        later = _groups(self.files[file + 1 : stop])
        groups = [range(file, file + 1), *(range(g.start + file + 1, g.stop + file + 1) for g in later)]
        skip = 0 if unit or batches else rows
        units = self._units(groups, Position(0, unit, batches))
        with closing(read_units(units, lambda rows: rows, workers, lambda: demand)) as results:
            for batch in _numbered((each for _, read in results for each in read), file, rows - skip):
                count = len(batch.texts) if isinstance(batch, Batch) else 1
                if not skip:
                    yield batch
                elif isinstance(batch, Batch) and skip < count:
                    yield batch.take(range(skip, count))
                skip = max(0, skip - count)

    def row_position(self, position: Position, file: int, rows: int) -> RowPosition:
        """Convert a position, at which `rows` rows of this file have been read."""
        alone = len(self.groups[position.group]) == 1
        return RowPosition(file, rows, *position[1:]) if alone else RowPosition(file, rows)

    def skip_rows(self, count: int, stop: int) -> tuple[RowPosition, int]:
        """Pass over at most `count` rows without reading them, as far as the files before `stop` state their counts.

        Return the position reached, and the number of rows before it.
        """
        reached, skipped = (RowPosition(), 0), 0
        for index, file in enumerate(self.files[:stop]):
            first = skipped
            for number, unit in enumerate(self._units_of(file)):
                reached = RowPosition(index, skipped - first, number), skipped
                if unit.rows is None or skipped + unit.rows > count:
                    return reached
                skipped += unit.rows
        return reached

    def _units(self, groups: Sequence[range], start: Position) -> Iterator[OrderedUnit[Rows]]:
        heads = HeadPrefetch(self.files, groups[-1].stop if groups else 0)
        remote = any(file.is_remote for file in self.files)
        for number in range(start.group, len(groups)):
            group = groups[number]
            size = sum(self.files[i].size for i in group)
            if len(group) > 1:
                found = [OrderedUnit(Position(number), size, functools.partial(self._pack, group), remote)]
            else:
                units = self._units_of(self._open(heads, group[0]))
                found = [
                    _ordered(group[0], each, Position(number, i), remote) for i, each in enumerate(units)
                ]
            for unit in found:
                size -= unit.source_bytes
                if unit.position[:2] >= start[:2]:
                    if remote and len(group) == 1:
                        heads.prefetch_after(group[0], size)
                    yield unit.after(start.batch) if unit.position[:2] == start[:2] else unit

    def _open(self, heads: HeadPrefetch, index: int) -> SourceFile:
        file = heads.take(index)
        if index == 0:  # choosing the column reads its prefetched head and footer again
            self._sources[file.source_name].files[0] = file
        return file

    def choice_through(self, last: int) -> SourceChoice | None:
        """Return the column that prep chose for the files up to and including the one with this index.

        Of named sources, which each have their own, return one whose choice needs a warning.
        """
        choices = {name: each.choice_through(last) for name, each in self._sources.items()}
        return choices.get("") or next((c for c in choices.values() if c and c.header_inferred), None)

    def sample(self, count: int) -> list[tuple[OrderedUnit[Rows], int]]:
        """Choose the units at `count` even distances, or all if they are few, with how many of those each holds."""
        wanted, start, chosen = [self.size * (2 * n + 1) // (2 * count) for n in range(count)], 0, []
        for number, group in enumerate(self.groups):
            size = sum(self.files[file].size for file in group)
            if len(self.groups) <= count or any(start <= each < start + size for each in wanted):
                at = start
                for unit in self._units(self.groups[: number + 1], Position(number)):
                    chosen.append((unit, sum(at <= each < at + unit.source_bytes for each in wanted)))
                    at += unit.source_bytes
            start += size
        return (
            chosen
            if len(chosen) <= count
            else [each for each in chosen if each[1]] or [(chosen[0][0], count)]
        )

    def _units_of(self, file: SourceFile) -> Sequence[FileUnit]:
        options = self._sources[file.source_name].options
        if not file.source:
            return units_of(file, options)
        with errors_naming(f"sources.{file.source.name}"):
            return [_of_source(unit, file.source.name) for unit in units_of(file, options)]

    def _pack(self, group: range) -> Iterator[Callable[[], Rows]]:
        held: Rows = []
        size = 0
        heads = HeadPrefetch(self.files, group.stop)
        try:
            for file in group:
                units = self._units_of(self._open(heads, file))
                for batch in (read() for unit in units for read in unit.batches()):
                    if held and (isinstance(batch, LongText) or size >= _PACK_BYTES):
                        yield held.copy
                        held, size = [], 0
                    held.append((file, batch))
                    size += _PACK_BYTES if isinstance(batch, LongText) else batch.texts.nbytes
        except UnclearColumn:
            if held:  # the files before it may fill the budget
                yield held.copy
            raise
        if held:
            yield held.copy


def _of_source(unit: FileUnit, name: str) -> FileUnit:
    """Make a unit's batches those of a named source: in their columns, and in the keys that their faults name."""
    keys = f"sources.{name}"

    def read(lazy: LazyBatch) -> Batch | LongText:
        with errors_naming(keys):
            batch = lazy()
        if isinstance(batch, LongText):
            return replace(batch, constants={**batch.constants, SOURCE_NAME: name})
        faults = tuple(replace(fault, cause=with_keys_of(keys, fault.cause)) for fault in batch.faults)
        return _with_source_columns(replace(batch, faults=faults), name)

    def batches() -> Iterator[LazyBatch]:
        with errors_naming(keys):
            yield from (functools.partial(read, lazy) for lazy in unit.batches())

    return replace(unit, batches=batches)


def _with_source_columns(batch: Batch, name: str) -> Batch:
    """Add the source's name, and make the text the column `text`. Chats keep their layout."""
    if (table := batch.columns) is None:
        return batch
    if not batch.records and (own := batch.text_column) != "text":
        if own not in table.column_names:  # no second copy stays in a struct, where edits would miss it
            table = with_texts(table, own, pa.nulls(len(table), pa.large_string()))
        names = [f"{name}_text" if each == "text" else each for each in table.column_names]
        table = table.rename_columns(names).select([at for at, each in enumerate(names) if each != own])
        table, batch = table.add_column(0, "text", batch.texts), replace(batch, text_column="text")
    table = table.rename_columns(
        [f"original_{each}" if each == SOURCE_NAME else each for each in table.column_names]
    )
    return replace(batch, columns=table.append_column(SOURCE_NAME, repeated(name, len(table))))


def _ordered(file: int, unit: FileUnit, position: Position, remote: bool) -> OrderedUnit[Rows]:
    def batches() -> Iterator[Callable[[], Rows]]:
        return (functools.partial(lambda read: [(file, read())], read) for read in unit.batches())

    return OrderedUnit(position, unit.source_bytes, batches, remote, unit.prefetch)


def _numbered(
    batches: Iterable[tuple[int, Batch | LongText]], file: int, row: int
) -> Iterator[Batch | LongText]:
    """Give batches their file and row numbers. Most formats only know these once the earlier rows are counted."""
    for index, batch in batches:
        file, row = index, row if index == file else 0
        if isinstance(batch, LongText):
            yield replace(batch, file=file)
        else:
            rows = batch.row_numbers or range(row, row + len(batch.texts))
            row = rows[-1] + 1 if rows else row
            yield replace(batch, file=file, row_numbers=rows)


def _groups(files: Sequence[SourceFile]) -> list[range]:
    groups: list[range] = []
    room = 0
    for index, file in enumerate(files):
        small = file.size < SMALL_FILE and not file.streamed
        same_source = file.source_name == files[index - 1].source_name
        if small and same_source and file.size < room and len(groups[-1]) < _PACK_FILES:
            groups[-1] = range(groups[-1].start, index + 1)
            room -= file.size
        else:
            groups.append(range(index, index + 1))
            room = _PACK_BYTES - file.size if small else 0
    return groups
