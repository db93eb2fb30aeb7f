"""The first pass of a mix, in pieces that threads and ranks do independently. Each piece writes one staged file."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from prep.core.progress import Progress
from prep.core.threads import ordered_map
from prep.engine.phases import Unit, Units
from prep.engine.spill import sorting
from prep.engine.spill.scratch import StagedFile
from prep.engine.stage import Stage


class Piece(NamedTuple):
    file: StagedFile
    write: Callable[[StagedFile], None]


def threads_of(stage: Stage) -> int:
    return min(stage.job.workers, sorting.MAX_THREADS)


def completed(stage: Stage, pieces: Iterable[Piece]) -> Iterator[StagedFile]:
    """Write the pieces that are missing, and yield the files of all in order."""

    def complete(piece: Piece) -> StagedFile:
        if not piece.file.finished():
            piece.write(piece.file)
        return piece.file

    with contextlib.closing(ordered_map(complete, pieces, threads_of(stage), 1)) as files:
        yield from files


def as_units(pieces: Sequence[Piece]) -> Units[Piece]:
    # The engine would run a unit on every worker, and the memory must not grow with their number.
    def run_many(stage: Stage, pending: Iterator[Piece]) -> None:
        chosen = list(pending)
        with Progress("Reading the inputs", len(chosen), "pieces") as progress:
            for _ in completed(stage, chosen):
                progress.advance(1)

    return Units(
        lambda: (Unit(piece.file.name, piece, [piece.file.name]) for piece in pieces),
        run_many=run_many,
        total=len(pieces),
        contiguous=True,
    )
