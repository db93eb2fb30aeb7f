"""Parts: runs of weights that a rank has converted, kept for the rank that writes the files."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing

from prep.checkpoints.folders import Blob
from prep.checkpoints.header import BATCH_BYTES
from prep.core.progress import Progress
from prep.engine.layout import Layout
from prep.engine.stage import Stage
from prep.engine.workfile import WorkFile
from prep.quant.computing import Computer, Piece
from prep.quant.variant_plan import VariantPlan
from prep.quant.weights import Weight

_MOST_VALUES = 1 << 27
_FEWEST_PARTS = 64


def divide(weights: Sequence[Weight]) -> Iterator[tuple[str, Sequence[Weight]]]:
    """Cut the weights into named runs, in a way that depends on them alone."""
    limit, start, size = min(_MOST_VALUES, sum(weight.size for weight in weights) // _FEWEST_PARTS), 0, 0
    for end, weight in enumerate(weights, 1):
        if (size := size + weight.size) >= limit or end == len(weights):
            yield f"part-{start}-{end}", weights[start:end]
            start, size = end, 0


def write_parts(weights: Sequence[Weight], stages: Mapping[VariantPlan, Stage], layout: Layout) -> None:
    """Convert this rank's runs. A part holds its weights' tensors in order, less those that are only copied."""
    runs = list(itertools.islice(divide(weights), layout.rank, None, layout.world_size))
    own = [weight for _, run in runs for weight in run]
    computer = Computer(own, next(iter(stages.values())).job.workers)
    with Progress(f"Rank {layout.rank}", sum(weight.size for weight in own), "values") as progress:
        for name, run in runs:
            files: dict[VariantPlan, WorkFile] = {
                plan: stage.create(name) for plan, stage in stages.items() if not stage.finished(name)
            }
            errors: dict[VariantPlan, dict[str, float]] = {plan: {} for plan in files}
            requests = ((w, plans) for w in run if (plans := [plan for plan in files if not plan.copies(w)]))
            with closing(computer.pieces(requests, progress.advance)) as pieces:
                for piece in pieces:
                    for data in piece.data:
                        files[piece.plan].write(data)
                    if piece.error is not None:
                        errors[piece.plan][piece.weight.layer] = piece.error
            for plan, file in files.items():
                stages[plan].keep(file, {"errors": errors[plan]})


class StoredWeights:
    """The weights of one variant that finished parts hold."""

    def __init__(self, stage: Stage, plan: VariantPlan, weights: Sequence[Weight]) -> None:
        self.errors: dict[str, float] = {}
        self._plan, self._places = plan, dict[str, tuple[Blob, int]]()
        for name, run in divide(weights) if any(n.startswith("part-") for n in stage.recorded()) else ():
            if (entry := stage.finished(name)) and entry.info:
                self.errors |= entry.info["errors"]
                blob, start = Blob.of(stage.path_of(name)), 0
                for weight in (weight for weight in run if not plan.copies(weight)):
                    self._places[weight.key] = blob, start
                    start += sum(spec.bytes for spec in plan.specs(weight))

    def holds(self, weight: Weight, plan: VariantPlan) -> bool:
        """Tell whether a weight is stored as `plan` wants it. `max_error` may have left it since."""
        return weight.key in self._places and plan.quantises(weight) == self._plan.quantises(weight)

    def pieces(self, weight: Weight, plan: VariantPlan) -> Iterator[Piece]:
        blob, start = self._places[weight.key]
        for spec in plan.specs(weight):
            for at in range(0, spec.bytes, BATCH_BYTES):
                yield Piece(weight, plan, [blob.read(start + at, min(BATCH_BYTES, spec.bytes - at))], False)
            start += spec.bytes
        yield Piece(weight, plan, [], True)
