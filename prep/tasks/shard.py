"""`task=shard`: a checkpoint as shards of a chosen size, with their index."""

import logging
from dataclasses import dataclass

from prep.checkpoints.checkpoint import SAFETENSORS
from prep.checkpoints.inputs import (
    INPUT_HELP,
    STATE_HELP,
    STRIP_HELP,
    as_folder,
    check_layouts,
    companions_of,
    file_stem,
    files_plan,
    label_of,
    open_inputs,
    reading_stats,
    refuse_name_for_pipeline,
)
from prep.checkpoints.names import SUFFIX, index_name, is_standard, shard_names, shard_patterns, weight_groups
from prep.checkpoints.writing import Copy, copied_file, index_of, pack
from prep.core.errors import ConflictError, InputError
from prep.core.quantities import parse_size
from prep.core.settings import key, location_or_hub, text
from prep.engine.job import Job
from prep.engine.phases import Plan
from prep.migrations.checkpoints import SHARD_CORRECTIONS
from prep.quant import report
from prep.tasks.task import Task

log = logging.getLogger(__name__)


_BESIDE = "%s stays beside the shards. Loaders prefer it, or read both: move it away."


@dataclass(frozen=True)
class ShardSettings:
    input: str | None = key(None, location_or_hub, INPUT_HELP)
    shard_size: int = key(5 * 10**9, parse_size, "The most tensor bytes in a shard: 5GB, 5GiB, or bare MiB.")
    name: str | None = key(None, file_stem, "The stem of the files' names. By default the input's.")
    state: str | None = key(None, text, STATE_HELP)
    strip: str | None = key(None, text, STRIP_HELP)


def plan(settings: ShardSettings, job: Job) -> Plan:
    [model] = open_inputs([settings.input], job, settings.state, settings.strip)
    refuse_name_for_pipeline(settings.name, model)
    model = as_folder(model, settings.name, job)
    files, indexes, patterns = [], {}, []
    for source in model.checkpoints:
        if not source.tensors:
            raise InputError(f"{source.shown} holds no tensors.")
        stem = source.path_of(settings.name or source.stem)
        shards = pack(weight_groups([Copy.of(tensor) for tensor in source.tensors]), settings.shard_size)
        named = dict(zip(shard_names(stem, len(shards)), shards, strict=True))
        files += [copied_file(name, copies, source.metadata) for name, copies in named.items()]
        indexes[index_name(stem)] = index_of(named, source.index_metadata)
        patterns += shard_patterns(stem)
        if model.lies_in(job) and source.origin.format == SAFETENSORS:
            log.warning(_BESIDE, next(iter(source.files.values())).shown)
        elif job.output.stat(stem + SUFFIX):
            beside = f"{job.location}/{stem}{SUFFIX}"
            if is_standard(stem):
                raise ConflictError(
                    f"from_pretrained would load {beside} in place of the shards. Move it away, or choose another out."
                )
            log.warning(_BESIDE, beside)
    companions, name = companions_of(model, job), "pipeline" if model.is_pipeline else stem
    check_layouts(files, companions.files, job)
    stats = reading_stats(model.checkpoints)
    return files_plan(f"{name}.shards", settings, model.inputs(), files, companions, stats, indexes, patterns)


TASK = Task(
    name="shard",
    about="Write a safetensors checkpoint as shards, with their index.",
    example="input=model.safetensors shard_size=5GB out=sharded",
    settings=ShardSettings,
    label=lambda settings: label_of(settings.input),
    plan=plan,
    figures=report.figures,
    headlines=report.headlines,
    sections=report.sections,
    warnings=report.warnings,
    corrections=SHARD_CORRECTIONS,
)
