"""`task=shard`: a checkpoint as shards of a chosen size, with their index."""

import logging
from dataclasses import dataclass

from prep.checkpoints import shown
from prep.checkpoints.checkpoint import INDEX, SUFFIX
from prep.checkpoints.copying import Copy, copied_file
from prep.checkpoints.shards import index_of, pack, shard_names, shard_patterns, weight_groups
from prep.core.errors import InputError
from prep.core.plan import Job, Plan
from prep.core.settings import key, location_or_hub
from prep.core.units import parse_size
from prep.tasks.checkpoint_files import INPUT_HELP, companions_of, copy_plan, file_stem, label_of, open_input
from prep.tasks.task import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    input: str | None = key(None, location_or_hub, INPUT_HELP)
    shard_size: int = key(5 * 10**9, parse_size, "The most tensor bytes in a shard: 5GB, 5GiB, or bare MiB.")
    name: str | None = key(None, file_stem, "The stem of the files' names. By default the input's.")


def plan(settings: Settings, job: Job) -> Plan:
    source = open_input(settings.input, job)
    if not source.tensors:
        raise InputError(f"{source.shown} holds no tensors.")
    stem = settings.name or source.stem
    shards = pack(weight_groups([Copy.of(tensor) for tensor in source.tensors]), settings.shard_size)
    named = dict(zip(shard_names(stem, len(shards)), shards, strict=True))
    files = [copied_file(name, copies, source.metadata) for name, copies in named.items()]
    beside = source.blobs[0].shown if source.lies_in(job.out) else job.out / (stem + SUFFIX)
    if source.lies_in(job.out) or (job.out / (stem + SUFFIX)).exists():
        log.warning("%s stays beside the shards. Loaders prefer it, or read both: move it away.", beside)
    index = {stem + INDEX: index_of(named, source.index_metadata)}
    return copy_plan(
        f"{stem}.shards",
        settings,
        source.inputs(),
        files,
        companions_of(source, job),
        index,
        shard_patterns(stem),
    )


TASK = Task(
    name="shard",
    about="Write a safetensors checkpoint as shards, with their index.",
    example="input=model.safetensors shard_size=5GB out=sharded",
    settings=Settings,
    label=lambda settings: label_of(settings.input),
    plan=plan,
    figures=shown.figures,
    sections=shown.sections,
)
