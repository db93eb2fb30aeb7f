"""The parts through which calibration hands its weights to the phases that write the variants."""

import functools
from collections.abc import Iterable, Sequence

from prep.engine.parts import PartWriter, StoredBatch, read_part
from prep.engine.stage import Stage
from prep.quant.variants import Quantised


def write_weights(stage: Stage, part: str, weights: Iterable[tuple[str, Quantised, bool]]) -> None:
    """Store weights, each with its name and with whether it is calibrated or only rounded."""
    writer, count = PartWriter(stage, part), 0
    for name, made, calibrated in weights:
        writer.add([name, len(made.codes), *made[2:]], codes=made.codes, scales=made.scales)
        count += calibrated
    writer.close(calibrated=count)


class CalibratedWeights:
    """Reads the parts of one variant."""

    def __init__(self, stage: Stage, parts: Sequence[str]) -> None:
        self._stage, self._parts = stage, parts

    def __contains__(self, name: str) -> bool:
        return name in self._batches

    def rows(self, name: str, start: int, stop: int) -> Quantised:
        """Return some rows as they are stored. The first of a weight come with the sums of all."""
        batch = self._batches[name]
        _, count, overall, error, norm = batch.data
        codes, scales = (
            whole[start * (len(whole) // count) : stop * (len(whole) // count)].read()
            for whole in map(batch.array, ("codes", "scales"))
        )
        return Quantised(codes, scales, overall, *((0, 0) if start else (error, norm)))

    def count(self) -> int:
        """Count those that are better than rounded."""
        return sum((self._stage.required(part).info or {})["calibrated"] for part in self._parts)

    @functools.cached_property
    def _batches(self) -> dict[str, StoredBatch]:
        parts = (read_part(self._stage, self._stage.required(part)) for part in self._parts)
        return {batch.data[0]: batch for batches in parts for batch in batches}
