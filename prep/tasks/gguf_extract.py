"""`task=gguf_extract`: chosen tensors of a GGUF file as float32, one file each."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from prep.core.errors import InputError, SettingsError
from prep.core.quantities import show_size
from prep.core.settings import Role, flag, key, list_of, location, matches, one_of, parse_pattern
from prep.core.untrusted import printable, some
from prep.engine.claim import pinned_commits
from prep.engine.job import Job, Target
from prep.engine.manifest import Manifest
from prep.engine.phases import Map, Outcome, Plan, Unit
from prep.engine.stage import Stage
from prep.ggml import report
from prep.ggml.header import GgufTensor
from prep.ggml.model import WeightScales, file_names, find_scales, open_model, refusal_message, select
from prep.inspection.format import Inspection, Keys
from prep.migrations.gguf import CORRECTIONS, wrote_refused_tensors
from prep.tasks.task import Task

log = logging.getLogger(__name__)

_PATTERNS = list_of(parse_pattern)


@dataclass(frozen=True)
class ExtractSettings:
    input: str | None = key(None, location, "A GGUF file, any part of a split set, a URL or an hf:// path.")
    patterns: tuple[str, ...] = key(
        (), _PATTERNS, "A part of a name, a glob on all of it, or re:REGEX.", Role.SELECTION
    )
    exclude: tuple[str, ...] = key((), _PATTERNS, "Patterns of tensors to leave out.", Role.SELECTION)
    save_as: str = key("f32bin", one_of("f32bin", "npy"), "`f32bin`, or `npy`, which keeps the true shapes.")
    as_stored: bool = key(
        False, flag, "Write the stored values, without the `.scale` that llama.cpp multiplies in."
    )


def plan(settings: ExtractSettings, job: Job) -> Plan:
    if not settings.input:
        raise SettingsError("Say what to read, as in input=model.gguf.")
    model = open_model(settings.input, pinned_commits(job.out))
    asked = select(model.tensors, settings.patterns, settings.exclude, settings.input)
    names = file_names(model.tensors, f".{settings.save_as}")
    chosen = [tensor for tensor in asked if tensor.name not in model.refused]
    refused = {tensor.name: model.refused[tensor.name] for tensor in asked if tensor.name in model.refused}
    scales = WeightScales({}, {}) if settings.as_stored else find_scales(model)
    if unclear := [tensor.name for tensor in chosen if tensor.name in scales.unclear]:
        more = f", and the same goes for {some(unclear[1:])}" if unclear[1:] else ""
        raise InputError(
            f"{printable(unclear[0])} {scales.unclear[unclear[0]]}{more}.\n"
            "Pass as_stored=true for the values as they are stored, or use exclude."
        )
    refusal = refusal_message(refused, settings.input) if refused else None
    if not chosen and not wrote_refused_tensors(job.out, [names[name] for name in refused]):
        raise InputError(refusal)
    reshaped = [tensor.name for tensor in chosen if model.shape(tensor) != tensor.dimensions[::-1]]
    if reshaped and settings.save_as == "f32bin":
        log.warning("ComfyUI stores %s reshaped. Only save_as=npy restores the true shape.", some(reshaped))
    files, size = [names[tensor.name] for tensor in chosen], sum(4 * tensor.size for tensor in chosen)
    target = Target(settings.save_as, settings, model.inputs, files, size=size, additive=True)

    def run_many(stage: Stage, tensors: Iterable[GgufTensor]) -> None:
        from prep.ggml.extract import extract

        extract(stage, model, list(tensors), names, scales.tensors)

    def finish(stages: Sequence[Stage]) -> list[Outcome]:
        [stage] = stages
        wanted = {*files, *stage.recorded()}  # what earlier requests asked for stays
        wanted -= {names[name] for name in (*model.refused, *scales.unclear)}
        tensors = [tensor for tensor in model.tensors if names[tensor.name] in wanted]
        run_many(stage, tensors)
        entries = [entry for tensor in tensors if (entry := stage.finished(names[tensor.name]))]
        totals = {name: sum(e.info[name] for e in entries if e.info) for name in ("values", "non_finite")}
        return [
            Outcome(entries, {"tensors": len(entries), **totals} | ({"refused": refused} if refused else {}))
        ]

    def describe() -> Iterator[str]:
        for tensor in chosen:
            what = f"{printable(tensor.name)} {list(model.shape(tensor))} {tensor.type_name}"
            yield f"tensor {what}, {show_size(tensor.bytes)}, as {names[tensor.name]}"

    units = Map(lambda: (Unit(each.name, each, [names[each.name]]) for each in chosen), run_many=run_many)
    return Plan(
        [target],
        finish,
        describe=describe,
        libraries=("gguf", "numpy"),
        refusal=refusal,
        phases=[lambda stages: units],
    )


def _accept(settings: ExtractSettings, manifest: Manifest) -> None:
    """Raise if the request includes a refused tensor, also when the model is out of reach."""
    if refused := {
        name: why
        for name, why in manifest.stats.get("refused", {}).items()
        if matches(settings.patterns, name) and not matches(settings.exclude, name)
    }:
        raise InputError(refusal_message(refused, str(settings.input)))


def _rebuild_keys(manifest: Manifest, keys: Keys) -> Keys:
    """List the tensors by name if the patterns, which are the last request's, do not cover them all."""
    names = [entry.info["tensor"] for entry in manifest.files if entry.info]
    patterns, exclude = keys.get("patterns", []), keys.get("exclude", [])
    if all(matches(patterns, name) and not matches(exclude, name) for name in names):
        return keys
    return keys | {"patterns": [f"re:^{re.escape(name)}$" for name in names], "exclude": None}


TASK = Task(
    name="gguf_extract",
    about="Decode chosen tensors of a GGUF file to float32 files.",
    example="input=model.gguf patterns=blk.0.ffn_gate,attn_q out=weights",
    settings=ExtractSettings,
    label=lambda settings: (settings.input or "").partition("?")[0].rpartition("/")[2].removesuffix(".gguf"),
    plan=plan,
    figures=report.figures,
    headlines=report.headlines,
    sections=report.sections,
    table=report.table,
    accept=_accept,
    warnings=report.warnings,
    corrections=CORRECTIONS,
    inspection=Inspection(rebuild_keys=_rebuild_keys),
)
