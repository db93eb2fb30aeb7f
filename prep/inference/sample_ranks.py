"""One rank's share of samples: it renders its slices into parts, until its share of max_samples is covered."""

import itertools
import logging
import math
from collections.abc import Iterator
from contextlib import closing

from prep.core.errors import InputError
from prep.core.progress import Progress
from prep.core.threads import ordered_map
from prep.engine.layout import Layout
from prep.engine.phases import OrderedUnit, Position
from prep.engine.stage import Stage
from prep.inference.rendering import Slice, has_bad_row, has_trained_token, slices
from prep.inference.sample_parts import Parts, PartWriter
from prep.inference.sample_writer import SamplesSpec
from prep.text.corpus import Rows, read_units

log = logging.getLogger(__name__)

_PIECES_PER_RANK = 8
"""A piece goes to a single rank only if a rank's share holds this many of its size, which keeps shares even."""


def render_share(stage: Stage, spec: SamplesSpec, layout: Layout) -> None:
    """Render this rank's slices. If it stops too early, the last rank renders whatever is missing."""
    quota = spec.prefix and math.ceil(spec.prefix / layout.world_size)
    division, writer = _Division(spec, layout), PartWriter(stage)
    chunks = read_units(division.pieces_to_read(), lambda rows: rows, 1, lambda: quota and 1)
    own = division.own_slices(slices(chunks, spec.max_length, spec.draw(0)))
    results = ordered_map(spec.load_or_render, Parts(stage).match(own), stage.job.workers)
    try:
        with Progress(f"Rank {layout.rank}", quota, "samples") as progress, closing(chunks), closing(results):
            for piece, rendered, stored in results:
                if not stored:
                    writer.add(piece, rendered)
                samples = (sample for row in rendered if isinstance(row, list) for sample in row)
                progress.advance(sum(has_trained_token(sample, spec.max_length) for sample in samples))
                if quota and progress.done >= quota:
                    break
                if not spec.skip_bad and has_bad_row(piece, rendered):
                    # Its number is known only once the rows before it are counted.
                    log.warning("Rank %s stops at a bad row, and leaves it to the last rank.", layout.rank)
                    break
    except (InputError, PermissionError) as error:
        if not quota:
            writer.flush()
            raise
        log.warning("%s\nThat may lie past max_samples, so it is left to the last rank.", error)
    writer.flush()


class _Division:
    """Divides a corpus among ranks, which all reach the same division without meeting.

    A small piece is read by one rank alone. A large one, such as a compressed file, is read by all, and they take
    turns at its slices: reading costs little beside rendering. So is every piece if only a prefix is wanted.
    """

    def __init__(self, spec: SamplesSpec, layout: Layout) -> None:
        self._corpus, self._layout = spec.corpus, layout
        self._small = 0 if spec.prefix else spec.corpus.size / layout.world_size / _PIECES_PER_RANK
        self._shared: set[tuple[int, ...]] = set()

    def pieces_to_read(self) -> Iterator[OrderedUnit[Rows]]:
        loads = [0] * self._layout.world_size
        for unit in self._corpus.units(Position()):
            if 0 < unit.source_bytes <= self._small:
                owner = loads.index(min(loads))
                loads[owner] += unit.source_bytes
                if owner != self._layout.rank:
                    continue
            else:
                self._shared.add(unit.position[:2])
            yield unit

    def own_slices(self, pieces: Iterator[Slice]) -> Iterator[Slice]:
        turns = itertools.cycle(range(self._layout.world_size))
        return (
            each for each in pieces if each.key[:2] not in self._shared or next(turns) == self._layout.rank
        )
