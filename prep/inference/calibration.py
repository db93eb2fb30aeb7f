"""The phases of `convert` that calibrate variants: one for each block of the model, with a unit for each variant.

A unit stores the block's finished weights, and the samples' residual streams for the next one. torch is imported late.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from prep.checkpoints.tokenizer_files import is_tokenizer_file
from prep.core.errors import InputError, SettingsError
from prep.core.quantities import count_of
from prep.core.settings import group, key, positive
from prep.engine.claim import pinned_commits
from prep.engine.job import Job, Target
from prep.engine.phases import Map, Phase, Resources, Unit
from prep.engine.stage import Stage
from prep.ggml.mixes import FLOAT_TYPES, MIXES
from prep.inference.model import require, sample_length_key
from prep.inference.stored import StoredModel
from prep.quant.gguf.planning import GgufPlan
from prep.quant.planning import ConvertSettings
from prep.quant.variant_plan import VariantPlan
from prep.quant.variants import VARIANTS
from prep.quant.weights import Merged, Weight
from prep.text.dataset import Dataset, DatasetFiles, naming_keys

if TYPE_CHECKING:
    from prep.core.arrays import Array
    from prep.inference.block_calibration import Calibrator
    from prep.inference.gptq import FindGrid
    from prep.quant.calibrated import CalibratedWeights

_USUAL_SAMPLES = 128
_FEWEST_TOKENS = 128
_KEYS = ("calibration", "calibration_samples", "calibration_length")


@dataclass(frozen=True)
class CalibrationSettings(ConvertSettings):
    """All keys of `convert`."""

    calibration: Dataset = group(Dataset)
    calibration_samples: int | None = key(
        None, positive, f"Calibrate on this many rows, from the start. By default up to {_USUAL_SAMPLES}."
    )
    calibration_length: int = sample_length_key()

    def of(self, variant: str) -> Self:
        own, defaults = super().of(variant), CalibrationSettings()
        takes = MIXES[variant].base not in FLOAT_TYPES if variant in MIXES else VARIANTS[variant].has_groups
        return own if takes else replace(own, **{name: getattr(defaults, name) for name in _KEYS})

    def check_calibration(self) -> None:
        if not self.calibration.path:
            if given := [
                name for name in _KEYS if getattr(self, name) != getattr(CalibrationSettings(), name)
            ]:
                raise SettingsError(f"{given[0]} is set, but no text is named. Add calibration=DATASET.")
            return
        if not (taking := [own for own in map(self.of, self.variants) if own.calibration.path]):
            raise SettingsError(
                f"calibration does not apply to {', '.join(self.variants)}.\n"
                "Remove it, or add w4a16, nvfp4a16, mxfp4a16 or a quantised GGUF to variants."
            )
        if any(own.max_error is not None for own in taking):
            raise SettingsError(
                "max_error limits the error of the weights, which calibration raises to lower that of the outputs.\n"
                "Leave layers with exclude instead, and set a limit with max_kl of task=evaluate."
            )


def require_torch() -> None:
    require("calibration", "torch", "transformers", "accelerate")


@dataclass(frozen=True)
class _Variant:
    request: str
    """Tells its parts from those of other requests, since all lie in the first artifact's work folder."""
    weights: Sequence[Weight]
    """Those that it quantises."""
    grid_of: Callable[[Weight], FindGrid]

    def part(self, block: int, content: str) -> str:
        return f"calibration {self.request} block {block} {content}"


class Calibration:
    def __init__(self, settings: CalibrationSettings, merged: Merged, job: Job) -> None:
        self._settings, self._model, self._weights, self._job = settings, merged.model, merged.weights, job
        self._variants: dict[str, _Variant] = {}

    @property
    def libraries(self) -> Sequence[str]:
        return ("torch", "transformers") if self._variants else ()

    def add(self, target: Target, plan: VariantPlan | GgufPlan | None, weights: Sequence[Weight]) -> Target:
        """Note a variant if it is calibrated, and return its target with the text and the tokenizer as inputs."""
        if plan is None or not target.settings.calibration.path:
            return target
        files = self._model.companions.files
        tokenizer = [blob.input for name, blob in files.items() if is_tokenizer_file(name)]
        target = replace(
            target, inputs=list(dict.fromkeys([*target.inputs, *tokenizer, *self._source.inputs]))
        )
        request = target.fingerprint(self._job.task)[:16]
        if isinstance(plan, GgufPlan):
            # The file holds a few weights times a factor, and those are rounded.
            placed = (
                each for tensor in plan.source.tensors.values() for each in tensor if not each.changes_values
            )
            names = {each.weight for each in placed if plan.types[each.weight] not in FLOAT_TYPES}
            own = [each for each in self._weights if each.name in names]
            self._variants[target.name] = _Variant(request, own, functools.partial(_ggml_grid, plan))
        else:
            own = [each for each in weights if plan.quantises(each)]
            self._variants[target.name] = _Variant(request, own, functools.partial(_served_grid, plan))
        return target

    def phases(self) -> list[Callable[[Sequence[Stage]], Phase]]:
        """Check the samples and the model, which takes seconds, and return a phase for each block."""
        blocks = self._calibrator.blocks if self._variants else 0
        return [functools.partial(self._phase, block) for block in range(blocks)]

    def weights(self, name: str, stages: Sequence[Stage]) -> CalibratedWeights | None:
        """Return what the phases made for an artifact, if it is calibrated."""
        from prep.quant.calibrated import CalibratedWeights

        if (variant := self._variants.get(name)) is None:
            return None
        parts = [variant.part(block, "codes") for block in range(self._calibrator.blocks)]
        return CalibratedWeights(stages[0], parts)

    def stats(self, name: str, stages: Sequence[Stage]) -> dict[str, Any]:
        if (weights := self.weights(name, stages)) is None:
            return {}
        counts = {
            "samples": len(self._samples),
            "tokens": sum(map(len, self._samples)),
            "layers": sum(
                self._calibrator.block_of(each) is not None for each in self._variants[name].weights
            ),
            "calibrated": weights.count("calibrated"),
        }
        if unseen := counts["layers"] - weights.count("seen"):
            counts["unseen"] = unseen
        return {"calibration": counts} | self._source.stats(None)

    def describe(self) -> list[str]:
        return [
            f"{name}: calibrate on {sum(map(len, self._samples)):,} tokens in {count_of(len(self._samples), 'sample')}"
            for name in self._variants
        ]

    def _phase(self, block: int, stages: Sequence[Stage]) -> Map[_Variant]:
        own = (self._variants.get(stage.target.name) for stage in stages)
        units = [Unit(part := each.part(block, "codes"), each, [part]) for each in own if each]
        label = f"Calibrating block {block + 1} of {self._calibrator.blocks}"
        run, needs = functools.partial(self._run, block), Resources(memory=self._calibrator.memory(), gpus=1)
        return Map(units.copy, run, total=len(units), threads=1, label=label, resources=needs)

    def _run(self, block: int, stage: Stage, variant: _Variant) -> None:
        from prep.engine.parts import PartWriter, read_part
        from prep.quant.calibrated import write_weights

        calibrator, before = self._calibrator, None
        if block:
            before = read_part(stage, stage.required(variant.part(block - 1, "streams")))
        grids = {
            each: variant.grid_of(each) for each in variant.weights if calibrator.block_of(each) == block
        }
        weights, streams = calibrator.run(block, grids, before)
        if block + 1 < calibrator.blocks:
            writer = PartWriter(stage, variant.part(block, "streams"))
            for arrays in streams:
                writer.add(**arrays)
            writer.close()
        # The weights come last, since they say that the unit is done. If it is run again, its input is still there.
        write_weights(stage, variant.part(block, "codes"), weights)
        stage.discard(variant.part(block - 2, "streams"))

    @functools.cached_property
    def _source(self) -> DatasetFiles:
        with naming_keys("calibration"):
            return self._settings.calibration.resolve(self._job, pinned_commits(self._job.out))

    @functools.cached_property
    def _samples(self) -> list[Array]:
        from prep.inference.samples import read_samples

        settings, model = self._settings, self._model
        sizes = settings.calibration_samples or _USUAL_SAMPLES, settings.calibration_length
        with naming_keys("calibration"):
            options = settings.calibration.options()
            samples = read_samples(self._source.files, options, model.companions.files, model.shown, *sizes)
        if (tokens := sum(map(len, samples))) < _FEWEST_TOKENS:
            raise InputError(
                f"There is too little calibration text: {tokens:,} tokens in {count_of(len(samples), 'sample')}, where "
                f"{_FEWEST_TOKENS} are the least and tens of thousands are usual.\n"
                "Give more rows, or raise calibration_samples or calibration_length. A sample is the start of a row, "
                "and calibration.document=paragraph divides a text file into rows."
            )
        if len(samples) < (settings.calibration_samples or 0):
            raise InputError(
                f"There is too little calibration text: {count_of(len(samples), 'row')} for "
                f"calibration_samples={sizes[0]}.\nGive more rows, or pass calibration_samples={len(samples)}."
            )
        return samples

    @functools.cached_property
    def _calibrator(self) -> Calibrator:
        require_torch()
        samples, model = self._samples, self._model  # which are quicker to check than torch is to import
        from prep.inference.block_calibration import Calibrator

        return Calibrator(
            StoredModel.of(model.shown, model.only.read_config(), self._weights), samples, self._job
        )


def _ggml_grid(plan: GgufPlan, weight: Weight) -> FindGrid:
    from prep.quant.grids import ggml_grid

    return functools.partial(ggml_grid, plan.types[weight.name])


def _served_grid(plan: VariantPlan, weight: Weight) -> FindGrid:
    from prep.quant.computing import largest_magnitude
    from prep.quant.grids import served_grid

    layout = plan.variant.layout
    assert layout
    peak = largest_magnitude(plan.fused.get(weight.layer, [weight])) if layout.scheme.needs_peak else 0.0
    return functools.partial(served_grid, layout, plan.variant.dtype, peak)
