"""One rank's share of tokenize: it encodes every Nth piece into parts, until the budget is covered.

The rank that joins last leads: it also cuts and writes. The others take pieces from it whenever they are ahead.
"""

import dataclasses
import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from prep.core.errors import InputError
from prep.core.progress import Progress
from prep.engine.journal import Record
from prep.engine.ranks import Team
from prep.engine.stage import Stage
from prep.engine.stream import checkpoints
from prep.text.batch import LongText
from prep.text.corpus import Position, Rows, Unit, read_units
from prep.tokens.block import Block, encode_long_row, encode_rows
from prep.tokens.leader import Leader
from prep.tokens.parts import Parts, PartWriter, StoredChunk
from prep.tokens.spec import TokenizeSpec
from prep.tokens.tokenize import Tokenization

log = logging.getLogger(__name__)

_MARGIN = 1.02
_UNITS_PER_SHARE = 8
"""A rank takes a unit from the leader only if its own share holds this many of that size, or it would end last."""


@dataclass
class _ReadEstimate:
    """Estimates how far into the source the whole job must read, from this rank's tokens per byte."""

    needed: int | None
    tokens: int = 0
    source_bytes: int = 0
    reached: int = 0
    """The offset in the source after this rank's last chunk."""

    def end_offset(self) -> float | None:
        if self.needed is None or (self.needed > 0 and not (self.tokens and self.source_bytes)):
            return None
        return self.needed * _MARGIN * self.source_bytes / max(1, self.tokens)

    def beyond(self, offset: int) -> bool:
        return (end_offset := self.end_offset()) is not None and offset >= end_offset


def encode_share(stage: Stage, spec: TokenizeSpec) -> Tokenization | None:
    """Encode this rank's pieces. If it stops too early, the finishing step encodes whatever is missing.

    The leader returns its ordered step, for the finishing step to continue.
    """
    team, writer = Team(stage), PartWriter(stage, spec.encoder.engine)
    leader = Leader(stage, spec, team, writer) if team.try_to_lead() else None
    with closing(_Share(stage, spec, team, leader).chunks()) as chunks:
        try:
            for after, chunk in chunks:
                writer.awaited = team.leading_rank() is not None
                if not (isinstance(chunk, StoredChunk) or (leader and leader.hold(after, chunk))):
                    writer.add(after, spec.inputs_through(after.group), chunk)
                if leader:
                    writer.flush_if_due()
                    leader.write_ready()
                    if leader.tokenization.full:
                        break
        except (InputError, PermissionError):
            if leader:
                leader.store_held()
            writer.flush()
            raise
    writer.flush()
    if leader is None:
        return None
    with leader.tokenization.progress("Writing"):
        leader.write_rest()
    return leader.tokenization


class _Share:
    """Chooses this rank's units, and encodes them."""

    def __init__(self, stage: Stage, spec: TokenizeSpec, team: Team, leader: Leader | None) -> None:
        self._stage, self._spec, self._team, self._leader = stage, spec, team, leader
        self._rank, self._world = stage.job.layout.rank, stage.job.layout.world_size
        if leader:
            self._cursor = leader.tokenization.resumed
        else:
            found = checkpoints(stage, spec.can_resume)
            self._cursor = found[-1]["cursor"] if found else {}
        held = [self._cursor["output"][split]["tokens"] if self._cursor else 0 for split in ("train", "val")]
        self._estimate = _ReadEstimate(spec.budget.to_read(*held))
        self._parts = Parts(stage, self._may_help, spec.inputs_through)
        self._offsets: dict[tuple[int, int], int] = {}

    def chunks(self) -> Generator[tuple[Position, Block | StoredChunk | None], None, None]:
        """Yield each chunk with the position after it, and None at the end of each unit."""
        spec, estimate, scratch = self._spec, self._estimate, self._stage.folder
        total, unit = (estimate.needed, "tokens") if estimate.needed else (spec.corpus.size, "bytes")
        progress = Progress(f"Rank {self._rank}", total // self._world, unit)
        results = read_units(self._units(), self._encode, self._stage.job.workers, self._demand)
        try:
            with progress, closing(results):
                for after, chunk in results:
                    estimate.reached = self._offsets.pop(after[:2], estimate.reached)
                    if chunk is not None and estimate.beyond(estimate.reached):
                        break
                    if isinstance(chunk, list):
                        [(file, text)] = chunk
                        assert isinstance(text, LongText)
                        chunk = encode_long_row(spec.encoder, file, text, scratch, True, lambda size: None)
                    if chunk is not None:
                        estimate.tokens += chunk.tokens
                        estimate.source_bytes += chunk.source_bytes
                        estimate.reached += chunk.source_bytes
                        progress.done = estimate.tokens if estimate.needed else estimate.source_bytes
                    yield after, chunk
        except (InputError, PermissionError) as error:
            if estimate.needed is None:
                raise
            log.warning("%s\nThat may lie past the cut, so it is left to the last rank.", error)

    def _may_help(self, part: Record) -> bool:
        # Another rank with the same start and world size has none of this rank's pieces, unless there was a leader.
        theirs = part["world"] == self._world and part["rank"] != self._rank
        return bool(self._cursor or part.get("awaited") or not theirs) and self._spec.can_use(part)

    def _units(self) -> Iterator[Unit[Any]]:
        offset, units = 0, self._spec.corpus.units(Position(*self._cursor.get("position", ())))
        for number, unit in enumerate(units, self._cursor.get("unit", 0)):
            if self._estimate.beyond(offset):
                return
            own = _with_end(self._parts.with_stored_chunks(unit)) if self._takes(number, unit) else None
            if self._leader:
                self._leader.expect(number, unit.position)
            if own:
                self._offsets[unit.position[:2]] = offset
                yield own
            offset += unit.source_bytes

    def _takes(self, number: int, unit: Unit[Any]) -> bool:
        owner, estimate = number % self._world, self._estimate
        if owner == self._rank:
            return self._leader is None or self._team.take(number)
        if owner != self._team.leading_rank():
            return False
        size = self._spec.corpus.size
        to_read = size if estimate.needed is None else min(size, estimate.end_offset() or 0)
        return unit.source_bytes * _UNITS_PER_SHARE * self._world <= to_read and self._team.take(number)

    def _encode(self, rows: Rows | StoredChunk | None) -> Block | Rows | StoredChunk | None:
        if isinstance(rows, list) and not isinstance(rows[0][1], LongText):
            return encode_rows(self._spec, rows, self._stage.folder)
        return rows

    def _demand(self) -> int | None:
        if (estimate := self._estimate).needed is None:
            return None
        end = estimate.end_offset() or estimate.needed + estimate.reached
        return max(0, int(end - estimate.reached) // self._world)


def _with_end(unit: Unit[Any]) -> Unit[Any]:
    def chunks() -> Iterator[Callable[[], Any]]:
        yield from unit.chunks()
        yield lambda: None

    return dataclasses.replace(unit, chunks=chunks)
