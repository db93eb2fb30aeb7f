"""The leading rank of tokenize, which cuts and writes the chunks of all ranks while they are still encoding."""

import time
from collections import deque
from collections.abc import Iterator

from prep.engine.ranks import Team
from prep.engine.stage import Stage
from prep.text.corpus import Position
from prep.tokens import parts
from prep.tokens.block import Block
from prep.tokens.parts import PartWriter, StoredChunk
from prep.tokens.spec import TokenizeSpec
from prep.tokens.tokenize import Tokenization

_HELD_BYTES = 64 << 20
_POLL_SECONDS = 0.02
_POLL_SHARE = 0.02
"""The most of its time that the leader spends looking for new parts, which is slow on a network file system."""


class Leader:
    """Passes chunks to the ordered step as soon as it is their turn. It never reads the source itself."""

    def __init__(self, stage: Stage, spec: TokenizeSpec, team: Team, writer: PartWriter) -> None:
        self._stage, self._spec, self._team, self._writer = stage, spec, team, writer
        self.tokenization = Tokenization(stage, spec)
        self._units = deque[tuple[int, Position]]()
        """The number of each unit that is still to be written, and the position reached in it."""
        self._own: dict[Position, Block | None] = {}
        """Chunks that this rank has encoded. They need no part if their turn comes soon."""
        self._held_since: dict[Position, float] = {}
        self._held_bytes, self._next_poll = 0, 0.0

    def expect(self, number: int, start: Position) -> None:
        """Note the next unit of the source, whichever rank encodes it. Any thread may call this."""
        self._units.append((number, start))

    def hold(self, after: Position, block: Block | None) -> bool:
        """Keep a chunk in memory until its turn. Return False if it has to go into a part."""
        if block is None:
            self._own[after] = None
            return False  # a later attempt also needs to know where the unit ends
        now, size = time.monotonic(), self._size(block)
        waited = now - next(iter(self._held_since.values()), now)
        if waited >= parts.PART_SECONDS or self._held_bytes + size > _HELD_BYTES:
            return False
        self._own[after], self._held_since[after] = block, now
        self._held_bytes += size
        return True

    def store_held(self) -> None:
        """Put the chunks whose turn has not come into a part."""
        self._writer.flush()
        for after, block in self._own.items():
            self._writer.add(after, self._spec.inputs_through(after.group), block)
        self._writer.flush()
        self._own, self._held_since, self._held_bytes = {}, {}, 0

    def write_ready(self) -> None:
        """Write all chunks that are available in order."""
        if (now := time.monotonic()) >= self._next_poll:
            self.tokenization.parts.add_new()
            self._next_poll = now + max(_POLL_SECONDS, (time.monotonic() - now) / _POLL_SHARE)
        self.tokenization.add_encoded(self._ready())

    def write_rest(self) -> None:
        """Keep writing until the other ranks have ended, so that this one finishes the job with its open files."""
        running = True
        while running:
            started = time.monotonic()
            running = self._team.others_running()
            self.tokenization.parts.add_new()
            pause = min(1.0, max(_POLL_SECONDS, 4 * (time.monotonic() - started)))
            self.tokenization.add_encoded(self._ready())
            time.sleep(max(0, started + pause - time.monotonic()) if running else 0)
        self.store_held()
        self.tokenization.checkpoint()

    def _ready(self) -> Iterator[tuple[Position, int, Block | StoredChunk]]:
        layout = self._stage.job.layout
        while self._units:
            number, before = self._units[0]
            after = before._replace(chunk=before.chunk + 1)
            chunk: Block | StoredChunk | None
            if after in self._own:
                if chunk := self._own.pop(after):
                    del self._held_since[after]
                    self._held_bytes -= self._size(chunk)
                    self._stage.kept_bytes += self._size(chunk)  # for the rank's figures, as a part would be
            elif stored := self.tokenization.parts.chunk_after(before):
                chunk = None if stored.ends_unit else stored
            else:
                return
            if chunk:
                self._units[0] = number, after
                yield after, number, chunk
                continue
            self._units.popleft()
            if number % layout.world_size == layout.rank:
                self._team.forget(number - layout.world_size)

    def _size(self, block: Block) -> int:
        return block.tokens * self._spec.encoder.dtype.itemsize + 24 * len(block.sizes)
