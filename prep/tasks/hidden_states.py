"""`task=hidden_states`: computes a target model's residual stream for every sample, one file per sample."""

import functools
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from prep.core.errors import InputError, SettingsError
from prep.core.headlines import Headline
from prep.core.quantities import count_of, parse_count, show_size
from prep.core.settings import (
    Role,
    chosen,
    flag,
    group,
    key,
    list_of,
    location,
    location_or_hub,
    one_of,
    or_all,
    positive,
    set_of,
    text,
)
from prep.engine.claim import pinned_commits
from prep.engine.job import Job, Target
from prep.engine.manifest import Manifest
from prep.engine.phases import Map, Plan, Resources
from prep.engine.stage import Stage
from prep.inference.folder import (
    REQUESTED_ROWS,
    STATES,
    arrow_files,
    payload_name,
    samples_manifest,
    states_figures,
    states_sections,
    states_warnings,
    trainer_flags,
)
from prep.inference.model import DTYPE_CODES, WEIGHTS, Architecture, check_model_files, require
from prep.inference.server import BackendSettings, NeededServer, backend_warnings
from prep.inspection.format import Inspection, Keys
from prep.migrations.hidden_states import CORRECTIONS
from prep.stores.mirror import find_model
from prep.stores.paths import path_at
from prep.stores.store import write_atomic
from prep.tasks.task import Task

if TYPE_CHECKING:
    from prep.inference.payload import Backend

log = logging.getLogger(__name__)

_SHORT = {"bf16": "bfloat16", "fp16": "float16", "f16": "float16", "fp32": "float32", "f32": "float32"}


def _dtype(value: Any) -> str:
    return str(one_of(*DTYPE_CODES)(_SHORT.get(text(value).lower(), value)))


@dataclass(frozen=True)
class HiddenStatesSettings:
    # Not fingerprinted: the Arrow data identifies the samples, wherever they are.
    input: str | None = key(
        None, location, "A folder of samples, from task=samples or from speculators.", Role.FREE
    )
    model: str | None = key(
        None, location_or_hub, "A hub id or a folder. By default the one that the samples were made for."
    )
    layers: tuple[int, ...] = key(
        (), list_of(parse_count), "Id i is the input of block i. By default 2, L//2, L-3; L is always added."
    )
    max_samples: int | None = key(
        None, or_all(positive), "Use only this many rows, from the start.", Role.SELECTION
    )
    dtype: str = key(
        "bfloat16", _dtype, "The type of the computation and the files: bfloat16, float16 or float32."
    )
    fp8: bool = key(False, flag, "Store the states as fp8, with one scale per token.")
    device: tuple[str, ...] = key(
        ("auto",),
        set_of(text),
        "auto, cpu, mps, cuda:0, or several GPUs to spread the model over.",
        Role.FREE,
    )
    backend: BackendSettings = group(BackendSettings)
    max_failures: int = key(32, positive, "Stop after this many failed rows in a row.", Role.FREE)
    trust_remote_code: bool = key(False, flag, "Let the model's repository run its own code.", Role.FREE)
    trust_samples: bool = key(
        False, flag, "Take the samples for text in the model's token ids, whatever prep finds.", Role.FREE
    )
    trust_files: bool = key(
        False, flag, "Keep the files in `out` that prep cannot trace to the model and layers.", Role.FREE
    )

    def as_in(self, manifest: Manifest) -> "HiddenStatesSettings":
        """Fill in the defaults from an old manifest, whose last layer gives the block count without the model."""
        samples = samples_manifest(path_at(self.input)) if self.input else None
        try:
            layers = Architecture(manifest.identity["layers"][-1], 0, None, None).layers(self.layers)
            return replace(self, model=self.model or (samples or manifest).settings["model"], layers=layers)
        except (SettingsError, LookupError, TypeError):
            return self


class _Target(Target):
    @functools.cached_property
    def inputs_digest(self) -> str:
        """Identify prep's samples by their hash alone, so that a copy on another disk is the same input."""
        unplaced = [replace(each, path="") if each.role == "artifact" else each for each in self.inputs]
        return Target(self.name, self.settings, unplaced).inputs_digest


def _require_torch() -> None:
    require("The transformers back end", "torch", "transformers")


def _check(settings: HiddenStatesSettings, job: Job) -> None:
    if settings.backend.name != "vllm" and not job.layout.ray:  # where only the workers load the model
        _require_torch()


def plan(settings: HiddenStatesSettings, job: Job) -> Plan:
    if not settings.input:
        raise SettingsError("Say which samples, as in input=data/samples.")
    from prep.inference.inputs import SampleDataset, check_samples
    from prep.inference.payload import StatesSpec
    from prep.inference.state_writer import StateWriter

    folder = path_at(settings.input)
    (paths, inputs), made = arrow_files(folder), samples_manifest(folder)
    model = find_model(_model_name(settings, made), "config.json", WEIGHTS, pinned_commits(job.out))
    architecture, samples = Architecture.of(model.config, settings.trust_remote_code), SampleDataset(paths)
    check_model_files(model)
    if not (count := min(settings.max_samples or len(samples), len(samples))):
        raise InputError(f"{folder} has no rows.")
    layers, lengths = architecture.layers(settings.layers), samples.lengths[:count]
    spec = StatesSpec(
        model.name, model.version, layers, architecture.hidden_size, DTYPE_CODES[settings.dtype], settings.fp8
    )
    tokens = int(lengths.sum(dtype="int64"))
    size = tokens * spec.bytes_per_token() + 400 * count
    server = NeededServer.of(
        model,
        spec.layers,
        settings.dtype,
        architecture.config,
        int(lengths.max()),
        job.out,
        settings.trust_remote_code,
    )
    settings.backend.check_layers(server)
    for warning in backend_warnings(
        settings.backend.name, chosen(settings, Role.FREE), architecture.config, lengths
    ):
        log.warning("%s", warning)

    @functools.cache
    def check_input() -> None:
        """Check the samples, which takes too long for a rerun that has nothing to do."""
        check_samples(samples, count, made, model, settings.trust_remote_code, settings.trust_samples)

    @functools.cache
    def backend() -> "Backend":
        if settings.backend.name == "vllm":
            from prep.inference.vllm_backend import VllmBackend

            return VllmBackend(settings.backend, server, settings.fp8, job.out)
        _require_torch()
        from prep.inference.transformers_backend import TransformersBackend

        batch_tokens = settings.backend.batch_tokens
        return TransformersBackend(
            model, spec, settings.device, batch_tokens, job, settings.trust_remote_code
        )

    needs = Resources()
    if settings.backend.name != "vllm":
        weights = sum(each.bytes or 0 for each in model.inputs)
        needs = Resources(memory=weights + (2 << 30), gpus=int("cpu" not in settings.device))
    states = StateWriter(
        samples, count, spec, architecture, backend, settings.max_failures, settings.trust_files, needs
    )

    def compute(stages: Sequence[Stage]) -> Map[int]:
        check_input()
        write_atomic(stages[0].folder / REQUESTED_ROWS, [str(count).encode()])
        return states.phase()

    def describe() -> Iterator[str]:
        check_input()
        yield (
            f"need   {show_size(size)} of disk: {count_of(count, 'row')}, {tokens:,} tokens, "
            f"layers {list(layers)} as {spec.stored}"
        )
        if len(rows := job.layout.contiguous_share(count)) < count:
            yield f"rank   {job.layout.rank} takes {count_of(len(rows), 'row')} from row {rows.start:,}"
        if settings.backend.name == "vllm":
            yield f"server {server.command}"
        if flags := trainer_flags(layers, settings.fp8, None if job.url else job.out):
            yield f"train  with {flags}"

    # Resolve the defaults, so that giving them explicitly makes the same request.
    requested, names = (
        replace(settings, model=model.name, layers=layers),
        list(map(payload_name, range(count))),
    )
    target = _Target(
        STATES, requested, [*inputs, *model.inputs], names, size=size, additive=True, adopts=True
    )
    return Plan(
        [target],
        lambda stages: [states.finish(stages[0])],
        describe=describe,
        libraries=("torch", "transformers"),
        phases=[compute],
    )


def _model_name(settings: HiddenStatesSettings, samples: Manifest | None) -> str:
    if settings.model:
        return settings.model
    if samples:
        return str(samples.settings["model"])
    if settings.backend.name == "vllm":
        from prep.inference.vllm_backend import served_models

        return location_or_hub(served_models(settings.backend)[0].root)
    raise SettingsError("Say which model, as in model=HuggingFaceTB/SmolLM2-135M-Instruct.")


def _rebuild_keys(manifest: Manifest, keys: Keys) -> Keys:
    """Add the samples' path, which is not fingerprinted, and the row count of all requests together."""
    rows = {"max_samples": manifest.stats["rows"]} if "max_samples" in keys else {}
    return {name: manifest.settings[name] for name in ("input", "model")} | keys | rows


def _headlines(manifest: Manifest) -> list[Headline]:
    counts = [Headline(name, manifest.stats[name]) for name in ("rows", "tokens")]
    return [*counts, Headline("size", manifest.bytes, "bytes")]


TASK = Task(
    name="hidden_states",
    about="Compute a target model's hidden states for each sample.",
    example="input=data/samples max_samples=100",
    settings=HiddenStatesSettings,
    label=lambda settings: os.path.basename(settings.input or ""),
    plan=plan,
    check=_check,
    figures=states_figures,
    headlines=_headlines,
    sections=states_sections,
    warnings=states_warnings,
    corrections=CORRECTIONS,
    default_out=lambda settings: settings.input and os.path.join(settings.input, STATES),
    inspection=Inspection(rebuild_keys=_rebuild_keys),
)
