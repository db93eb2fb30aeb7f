"""The phase that writes the files beside each shard, such as Megatron's index, from its documents' lengths."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from prep.core.arrays import Array
from prep.engine.manifest import FileEntry
from prep.engine.phases import Map, Unit
from prep.engine.stage import Stage
from prep.tokens.formats import TokenShard
from prep.tokens.layout import TokenLayout
from prep.tokens.stats import TokenizerRecord

_READ_BYTES = 8 << 20


def companion_phase(stage: Stage, layout: TokenLayout, vocabulary: TokenizerRecord) -> Map[FileEntry]:
    """Return a unit for each file of lengths that `TokenOutput` has written."""
    units = [Unit(f"{each.path} {each.sha256}", each) for each in stage.unit_files if _shard_of(each)]
    write = functools.partial(_write, layout, vocabulary)
    return Map(units.copy, write, total=len(units), ahead=2, label="Writing the indexes")


def with_companions(files: Sequence[FileEntry], layout: TokenLayout) -> list[FileEntry]:
    """Return the files to publish, with each shard's companions in the place of its lengths."""
    by_name = {entry.path: entry for entry in files}
    names = (layout.companions(shard) if (shard := _shard_of(each)) else [each.path] for each in files)
    return [by_name[name] for name in dict.fromkeys(name for own in names for name in own)]


def _shard_of(entry: FileEntry) -> str | None:
    return (entry.info or {}).get("lengths_of")


def _write(layout: TokenLayout, vocabulary: TokenizerRecord, stage: Stage, entry: FileEntry) -> None:
    def lengths() -> Iterator[Array]:
        for at in range(0, entry.bytes, _READ_BYTES):
            yield np.frombuffer(stage.read(entry.path, at, min(_READ_BYTES, entry.bytes - at)), "<i8")

    info = entry.info or {}
    dtype = np.dtype(layout.spec.dtype(vocabulary.size))
    shard = TokenShard(info["lengths_of"], entry.bytes // 8, lengths, info["total"], dtype, vocabulary)
    for name, companion in zip(layout.companions(shard.name), layout.spec.companions, strict=True):
        file = stage.create(name)
        for data in companion.content(shard):
            file.write(data)
        stage.keep(file, {"split": info["split"]})
