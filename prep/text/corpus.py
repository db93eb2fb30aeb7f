"""A whole source as one run of chunks, each with a position that a later run can go on from."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple, TypeVar

from prep.core.names import printable
from prep.core.plan import digest, portable
from prep.text.batch import Batch, LongText, ReadOptions
from prep.text.columns import loosely
from prep.text.faults import Spoiled
from prep.text.pieces import pieces
from prep.text.schedule import in_order
from prep.text.source import FORMATS, SourceFile, extensions

R = TypeVar("R")
Rows = list[tuple[int, Batch | LongText]]
"""Consecutive batches, each with the number of its file. A LongText stands alone."""

_SMALL_FILE = 256 << 10
_PACK_BYTES = 4 << 20
_PACK_FILES = 1024


class Position(NamedTuple):
    group: int = 0
    piece: int = 0
    chunk: int = 0


class _Chosen(Exception):
    """Ends a look at a file as soon as its column is known."""


class Corpus:
    """Small files are read in packs, so that a chunk's fixed costs are paid once for many of them."""

    def __init__(self, files: Sequence[SourceFile], options: ReadOptions) -> None:
        self.files, self.options = files, replace(options, on_choice=self._same_column)
        self.groups = _groups(files)
        self.size = sum(file.size for file in files)

    @functools.cached_property
    def digests(self) -> list[str]:
        """For each group, a hash of the files up to and including its own."""
        chain = [""]
        for group in self.groups:
            chain.append(digest([chain[-1], portable([self.files[i].input.to_json() for i in group])]))
        return chain[1:]

    def read(
        self, work: Callable[[Rows], R], workers: int, start: Position
    ) -> Generator[tuple[Position, R], None, None]:
        """Applies `work` to every chunk from `start`, in threads. Yields the position after each."""

        def run(chunk: Callable[[], Rows], after: Position) -> tuple[Position, R]:
            return after, work(chunk())

        def chunks(
            first: Position, piece: Iterator[Callable[[], Rows]]
        ) -> Iterator[Callable[[], tuple[Position, R]]]:
            for index, chunk in itertools.islice(enumerate(piece, 1), first.chunk, None):
                yield functools.partial(run, chunk, first._replace(chunk=index))

        lanes = (chunks(first, piece) for first, piece in self._pieces(start))
        with closing(in_order(lanes, workers)) as results:
            yield from results

    def _same_column(self, name: str) -> None:
        """A later file that lacks the column must not be read from its ids or titles instead."""
        if loosely(name) != loosely(first := self._first_column or name):
            raise Spoiled(
                f"earlier files have their text in column '{printable(first)}', but this one offers "
                f"'{printable(name)}'; rename it, or set dataset.column"
            )

    @functools.cached_property
    def _first_column(self) -> str | None:
        def stop(name: str) -> None:
            raise _Chosen(name)

        try:
            for file in self.files:
                if FORMATS.get(extensions(file.path)[0]) != "text":
                    for piece in pieces(file, replace(self.options, on_choice=stop))[:1]:
                        next(piece.chunks(), None)
        except _Chosen as chosen:
            return str(chosen)
        return None

    def _pieces(self, start: Position) -> Iterator[tuple[Position, Iterator[Callable[[], Rows]]]]:
        for number in range(start.group, len(self.groups)):
            group = self.groups[number]
            found = [self._pack(group)] if len(group) > 1 else self._pieces_of(group[0])
            for index, piece in enumerate(found):
                if (number, index) >= start[:2]:
                    yield max(start, Position(number, index)), piece

    def _pieces_of(self, file: int) -> Iterator[Iterator[Callable[[], Rows]]]:
        def tagged(chunk: Callable[[], Batch | LongText]) -> Callable[[], Rows]:
            return lambda: [(file, chunk())]

        return (map(tagged, piece.chunks()) for piece in pieces(self.files[file], self.options))

    def _pack(self, group: range) -> Iterator[Callable[[], Rows]]:
        held: Rows = []
        size = 0
        for file in group:
            for chunk in itertools.chain.from_iterable(self._pieces_of(file)):
                [(_, batch)] = rows = chunk()
                if held and (isinstance(batch, LongText) or size >= _PACK_BYTES):
                    yield held.copy
                    held, size = [], 0
                held += rows
                size += _PACK_BYTES if isinstance(batch, LongText) else batch.texts.nbytes
        if held:
            yield held.copy


def _groups(files: Sequence[SourceFile]) -> list[range]:
    groups: list[range] = []
    room = 0
    for index, file in enumerate(files):
        small = file.size < _SMALL_FILE
        if small and file.size < room and len(groups[-1]) < _PACK_FILES:
            groups[-1] = range(groups[-1].start, index + 1)
            room -= file.size
        else:
            groups.append(range(index, index + 1))
            room = _PACK_BYTES - file.size if small else 0
    return groups
