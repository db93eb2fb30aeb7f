"""Reads all files of a dataset as one sequence of batches, with positions that a later run can resume from."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple, TypeVar

from prep.core.processes import Pool
from prep.core.untrusted import printable
from prep.engine.manifest import digest, portable
from prep.engine.phases import Demand, OrderedUnit, Position
from prep.engine.schedule import in_order
from prep.stores.retry import Scope
from prep.text.batch import Batch, ColumnChoice, FileUnit, LongText, ReadOptions, UnreadableData
from prep.text.prefetch import SMALL_FILE, HeadPrefetch, PrefetchWindow
from prep.text.prose import normalise_name
from prep.text.readers.detect import SourceChoice, UnclearColumn, choose_for_source, units_of
from prep.text.readers.framing import POOL
from prep.text.records import CHAT_COLUMNS
from prep.text.source import SourceFile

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
    units: Iterator[OrderedUnit[C]], work: Callable[[C], R], workers: int, demand: Demand
) -> Generator[tuple[Position, R], None, None]:
    """The `Schedule` of a corpus. It prefetches remote units, and cancels their requests when it is closed."""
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
    results = in_order(map(tasks_of, window or units), workers, waits=window is not None)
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


class Corpus:
    """The files of a dataset. Small files are read in groups, which share the fixed cost of a batch."""

    def __init__(self, files: Sequence[SourceFile], options: ReadOptions) -> None:
        self._has_columns = False
        self.files, self.options = files, replace(options, on_choice=self._same_column)
        self.groups = _groups(files)
        self._opened = list(files[:1])
        """The first file with its prefetched head and footer, kept because choosing the column reads it again."""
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
            for number, unit in enumerate(units_of(file, self.options)):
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
                units = units_of(self._open(heads, group[0]), self.options)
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
        if index == 0:
            self._opened = [file]
        return file

    def choice_through(self, last: int) -> SourceChoice | None:
        """Return the column that prep chose for the files up to and including the one with this index."""
        named = (file.is_table for file in self.files[: last + 1])
        if self.options.column is not None or not (self._has_columns or any(named)):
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
        return choose_for_source([*self._opened, *self.files[1:]], self.options)

    def _pack(self, group: range) -> Iterator[Callable[[], Rows]]:
        held: Rows = []
        size = 0
        heads = HeadPrefetch(self.files, group.stop)
        try:
            for file in group:
                units = units_of(self._open(heads, file), self.options)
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
        if small and file.size < room and len(groups[-1]) < _PACK_FILES:
            groups[-1] = range(groups[-1].start, index + 1)
            room -= file.size
        else:
            groups.append(range(index, index + 1))
            room = _PACK_BYTES - file.size if small else 0
    return groups
