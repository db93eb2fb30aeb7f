"""Writes averaged files, from the inputs and from the parts that ranks have left."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

from prep.checkpoints.averaging.blocks import BLOCK_VALUES, Averager, Block
from prep.checkpoints.averaging.matching import Mean
from prep.checkpoints.folders import Blob
from prep.checkpoints.sink import Sink, TensorFile
from prep.core.allocator import keep_freed_blocks
from prep.core.progress import Progress
from prep.core.threads import ordered_map
from prep.engine.layout import Layout
from prep.engine.manifest import FileEntry
from prep.engine.stage import Stage
from prep.stores.files import files_kept_open

_MOST_PART_BYTES = 1 << 28
_FEWEST_PARTS = 64
_BATCH_BYTES = 2 << 20
_MOST_WORKERS = 16
"""More would only wait for the one writer, and hold memory meanwhile."""

Part = tuple[str, list[Block]]


def write_parts(
    stage: Stage, files: Sequence[TensorFile[Mean]], weights: Sequence[float], layout: Layout
) -> None:
    """Average this rank's parts, each into a work file of bare values."""
    parts = itertools.chain.from_iterable(_parts(file, number) for number, file in enumerate(files))
    keep_freed_blocks()
    averager = Averager(weights, _values(files) // layout.world_size)
    with Progress(f"Rank {layout.rank}", sum(f.tensor_bytes for f in files) // layout.world_size) as progress:
        for name, blocks in itertools.islice(parts, layout.rank, None, layout.world_size):
            if not stage.finished(name):
                file = stage.create(name)
                _average(stage, averager, blocks, file.write, progress)
                stage.keep(file)


def write_files(stage: Stage, files: Sequence[TensorFile[Mean]], weights: Sequence[float]) -> list[FileEntry]:
    has_parts = any(name.startswith("part-") for name in stage.recorded())
    keep_freed_blocks()
    averager = Averager(weights, 0 if has_parts else _values(files))
    with Progress("Averaging", sum(file.tensor_bytes for file in files)) as progress:
        return [
            stage.finished(file.name) or _write_file(stage, file, _parts(file, number), averager, progress)
            for number, file in enumerate(files)
        ]


def _write_file(
    stage: Stage, file: TensorFile[Mean], parts: Iterable[Part], averager: Averager, progress: Progress
) -> FileEntry:
    sink, end = Sink(stage, file), 0
    progress.advance(sink.position)

    def write(data: Any) -> None:
        sink.write(data)
        sink.checkpoint_if_due()

    for name, blocks in parts:
        # A checkpoint follows a whole block, whether that was computed or copied.
        starts = list(itertools.accumulate((block.bytes for block in blocks), initial=end))
        left = [(block, at) for block, at in zip(blocks, starts, strict=False) if at >= sink.position]
        if left and stage.finished(name):
            blob = Blob.of(stage.path_of(name))
            for block, at in left:
                write(blob.read(at - end, block.bytes))
                progress.advance(block.bytes)
        else:
            _average(stage, averager, [block for block, _ in left], write, progress)
        end = starts[-1]
    return sink.close()


def _average(
    stage: Stage,
    averager: Averager,
    blocks: Sequence[Block],
    write: Callable[[Any], None],
    progress: Progress,
) -> None:
    @files_kept_open()
    def compute(batch: list[Block]) -> list[Any]:
        return [averager.compute(block) for block in batch]

    batches = list(_runs(blocks, _BATCH_BYTES))
    workers = max(1, min(stage.job.workers, _MOST_WORKERS, len(batches)))
    with closing(ordered_map(compute, batches, workers)) as results:
        for data in itertools.chain.from_iterable(results):
            write(data)
            progress.advance(memoryview(data).nbytes)


def _parts(file: TensorFile[Mean], file_number: int) -> Iterator[Part]:
    """Cut a file's values into named runs of blocks, in a way that depends on its tensors alone."""
    blocks = (
        Block(mean, start, min(start + BLOCK_VALUES, mean.size))
        for mean in file.specs
        for start in range(0, mean.size, BLOCK_VALUES)
    )
    for number, run in enumerate(_runs(blocks, min(_MOST_PART_BYTES, file.tensor_bytes // _FEWEST_PARTS))):
        yield f"part-{file_number}-{number}", run


def _runs(blocks: Iterable[Block], limit: int) -> Iterator[list[Block]]:
    run, size = [], 0
    for block in blocks:
        run.append(block)
        if (size := size + block.bytes) >= limit:
            yield run
            run, size = [], 0
    if run:
        yield run


def _values(files: Sequence[TensorFile[Mean]]) -> int:
    return sum(mean.size for file in files for mean in file.specs)
