"""What the checkpoint tasks share: their `input`, and plans that copy tensors into files."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prep.checkpoints.checkpoint import Checkpoint, open_checkpoint, stem_of
from prep.checkpoints.copying import Copy, write_copies, write_small
from prep.checkpoints.folders import Blob
from prep.checkpoints.sink import TensorFile
from prep.core.claim import pinned_commits
from prep.core.errors import SettingsError
from prep.core.inputs import Input
from prep.core.layout import Layout
from prep.core.names import stays_inside
from prep.core.plan import Job, Outcome, Plan, Target
from prep.core.settings import text
from prep.core.stage import Stage
from prep.core.units import show_size

INPUT_HELP = "A safetensors file, an index, one shard of a set, a model folder or a hub id."


def open_input(location: str | None, job: Job) -> Checkpoint:
    if not location:
        raise SettingsError("Say what to read, as in input=model.safetensors.")
    return open_checkpoint(location, pinned_commits(job.out))


def label_of(location: str | None) -> str:
    name = os.path.basename(location or "")
    return stem_of(name) if ".safetensors" in name else name


def file_stem(value: Any) -> str:
    name = text(value).removesuffix(".safetensors")
    if not stays_inside(name) or "/" in name or "\\" in name:
        raise SettingsError("expected a file's name, without folders")
    return name


def companions_of(source: Checkpoint, job: Job) -> dict[str, Blob]:
    """The config and tokenizer files, unless they lie in `out` already."""
    return {} if source.lies_in(job.out) else source.companions


def totals(files: Sequence[TensorFile[Copy]]) -> dict[str, Any]:
    return {"tensors": sum(len(f.specs) for f in files), "tensor_bytes": sum(f.tensor_bytes for f in files)}


def described(files: Sequence[TensorFile[Any]]) -> Iterator[str]:
    return (f"file   {file.name}: {len(file.specs):,} tensors, {show_size(file.bytes)}" for file in files)


def copy_plan(
    name: str,
    settings: Any,
    inputs: Sequence[Input],
    files: Sequence[TensorFile[Copy]],
    companions: Mapping[str, Blob],
    index: Mapping[str, bytes],
    patterns: Sequence[str] = (),
) -> Plan:
    def share(stages: Sequence[Stage], layout: Layout) -> None:
        write_copies(stages[0], files[layout.rank :: layout.world_size])

    def finish(stages: Sequence[Stage]) -> list[Outcome]:
        [stage] = stages
        entries = [write_small(stage, *each) for each in companions.items()] + write_copies(stage, files)
        return [Outcome(entries + [write_small(stage, *each) for each in index.items()], totals(files))]

    read = list(dict.fromkeys([*inputs, *(blob.input for blob in companions.values())]))
    names = [*companions, *(file.name for file in files), *index]
    target = Target(name, settings, read, names, patterns, size=sum(file.bytes for file in files))
    return Plan([target], finish, share, lambda: described(files))
