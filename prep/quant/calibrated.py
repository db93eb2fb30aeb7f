"""The parts through which calibration hands its weights to the phases that write the variants."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import xxhash

from prep.engine.manifest import FileEntry, digest
from prep.engine.parts import PartWriter, StoredBatch, read_part
from prep.engine.stage import Stage
from prep.quant.variants import Quantised


def write_weights(stage: Stage, part: str, weights: Iterable[tuple[str, Quantised, bool]]) -> None:
    """Store weights, each with its name and with whether it is calibrated or only rounded."""
    writer, state, count, seen = PartWriter(stage, part), xxhash.xxh3_128(), 0, 0
    for name, made, calibrated in weights:
        writer.add([name, len(made.codes), *made[2:]], codes=made.codes, scales=made.scales)
        state.update(made.codes.tobytes() + made.scales.tobytes())
        count, seen = count + calibrated, seen + 1
    writer.close(calibrated=count, seen=seen, hash=state.hexdigest())


def origin_of(weights: "CalibratedWeights | None") -> dict[str, str]:
    """Return what a file's `info` says of its calibration. Each run of one may choose other codes."""
    return {"calibration": weights.hash} if weights else {}


def finished_from(stage: Stage, name: str, origin: Mapping[str, str]) -> FileEntry | None:
    """Return a finished file, unless its codes are those of another calibration."""
    entry = stage.finished(name)
    return entry if entry and origin.items() <= (entry.info or {}).items() else None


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

    def count(self, kind: str) -> int:
        """Count those that were `seen` in the running model, or that are `calibrated` and so better than rounded."""
        return sum(info[kind] for info in self._infos)

    @functools.cached_property
    def hash(self) -> str:
        return digest([info["hash"] for info in self._infos])[:16]

    @functools.cached_property
    def _infos(self) -> list[dict[str, Any]]:
        return [self._stage.required(part).info or {} for part in self._parts]

    @functools.cached_property
    def _batches(self) -> dict[str, StoredBatch]:
        parts = (read_part(self._stage, self._stage.required(part)) for part in self._parts)
        return {batch.data[0]: batch for batches in parts for batch in batches}
