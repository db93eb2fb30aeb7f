"""Plans what one variant makes of a source: its tensors, its metadata and its files."""

import contextlib
import functools
import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from prep.checkpoints.checkpoint import Checkpoint
from prep.checkpoints.header import LAYERS, Spec
from prep.checkpoints.names import SUFFIX, shard_names
from prep.checkpoints.writing import TensorFile, pack
from prep.core.errors import InputError
from prep.core.untrusted import some
from prep.quant.layers import LayerChoice, expert_groups, fused_groups
from prep.quant.loaders import quantization_config, unignorable
from prep.quant.variants import GROUP_SIZES, VARIANTS, Variant, WeightLayout
from prep.quant.weights import Weight

if TYPE_CHECKING:
    from prep.quant.calibrated import CalibratedWeights

QUANTISED = "quantised"
_STALE_METADATA = {
    LAYERS,
    "quantization_config",
    *(name for variant in VARIANTS.values() if variant.layout for name in variant.layout.metadata),
}


class Unquantisable(InputError):
    """The same request can never succeed, so its work is not worth keeping."""


@dataclass(frozen=True)
class Destination:
    """Where one checkpoint of the source goes."""

    source: Checkpoint
    stem: str
    """Its path below `out`, less the suffix."""
    standard: bool = False
    """Whether `from_pretrained` is to load it."""


@dataclass(frozen=True, eq=False)
class VariantPlan:
    variant: Variant
    destinations: Sequence[Destination]
    choices: Mapping[str, LayerChoice]
    shard_size: int | None = None
    uncast: Collection[str] = ()
    """The keys of the weights that keep their type in a cast."""
    config: Mapping[str, Any] | None = None
    """For a served variant: the model's config, to which the format is added."""
    fused: Mapping[str, Sequence[Weight]] = field(default_factory=dict)
    """For a served variant: the weights that become one matrix, under the layer of each."""
    absent: Collection[Weight] = ()
    """Stacks of experts that it holds as matrices, or the matrices if it holds the stacks."""
    calibrated: "CalibratedWeights | None" = None

    def held(self, weights: Sequence[Weight]) -> list[Weight]:
        return [weight for weight in weights if weight not in self.absent]

    @property
    def model_type(self) -> str:
        return str((self.config or {}).get("model_type"))

    def fitting_group_size(self, weights: Sequence[Weight]) -> int:
        """Find the group size that gives the smallest folder. A small one has more scales, but fits more layers."""
        sizes = {}
        for size in GROUP_SIZES:
            with contextlib.suppress(Unquantisable):
                plan = replace(self, variant=self.variant.with_groups_of(size)).without_misfits(weights)
                sizes[size] = plan.size(weights)
                if not any(choice.misfit for choice in plan.choices.values()):
                    break
        return min(sizes, key=sizes.__getitem__, default=GROUP_SIZES[-1])

    def without_misfits(self, weights: Sequence[Weight]) -> "VariantPlan":
        """Leave the chosen layers whose shapes the format cannot take."""
        if (layout := self.variant.layout) is None:
            return replace(self, choices={})
        by_layer = {w.layer: w for w in weights if w.layer != w.key} if self.variant.is_served else {}
        groups = fused_groups(self.choices, self.model_type) if by_layer else []
        fused = {layer: [by_layer[each] for each in group] for group in groups for layer in group}
        whole = replace(self, fused=fused).leaving({})
        misfit = functools.cache(layout.misfit)
        misfits = {w.layer: why for w in weights if whole.layout_of(w) and (why := misfit(w.shape))}
        return whole.leaving(misfits, True) if misfits else whole

    def leaving(self, reasons: Mapping[str, str], misfit: bool = False) -> "VariantPlan":
        """Return the plan with these layers left unquantised, and those fused with them. Raise if none remains."""
        choices = {
            **self.choices,
            **{layer: LayerChoice(False, why, misfit) for layer, why in reasons.items()},
        }
        served = choices if self.variant.is_served else {}
        for group in [*fused_groups(served, self.model_type), *expert_groups(served)]:
            if not all(choices[layer].quantise for layer in group):
                partner = LayerChoice(False, "fused in vLLM with a layer that is left", misfit)
                choices |= {layer: partner for layer in group if choices[layer].quantise}
        if not self.variant.is_plain and not any(choice.quantise for choice in choices.values()):
            why = (
                some(dict.fromkeys(choice.reason for choice in choices.values()), 9)
                or "there is no 2-D weight"
            )
            advice = self._other_format if misfit else "Choose layers with include=PATTERN or like=FILE"
            raise Unquantisable(
                f"{self.variant.name} would quantise nothing ({why}).\n{advice}, or ask for variants=bf16 alone."
            )
        if unnamed := unignorable(self.model_type, choices):
            raise Unquantisable(
                f"vLLM would misread {some(f'{each} ({choices[each].reason})' for each in unnamed)}: in this "
                "architecture it cannot be told that they are left.\n"
                "Quantise them too, with another exclude, like, max_error or variant."
            )
        return replace(self, choices=choices)

    def check_coverage(self, weights: Sequence[Weight]) -> None:
        """Raise if the format cannot take most of the chosen layers' values."""
        misfits = {layer for layer, choice in self.choices.items() if choice.misfit}
        if not (left := [w for w in weights if w.layer in misfits]):
            return
        lost, taken = sum(w.size for w in left), sum(w.size for w in weights if self.quantises(w))
        if lost > taken:
            listed = some((f"{w.layer} ({self.choices[w.layer].reason})" for w in left), 3)
            raise Unquantisable(
                f"{self.variant.name} would leave {lost / (lost + taken):.0%} of the layers' values unquantised: "
                f"{listed}.\n{self._other_format}, or name the layers to leave in exclude."
            )

    @property
    def _other_format(self) -> str:
        if self.variant.takes_group_size:
            return "Set a smaller group_size"
        return f"Choose variants={'fp8_dynamic' if self.variant.is_served else 'int8'}, which takes any shape"

    def quantises(self, weight: Weight) -> bool:
        return self.layout_of(weight) is not None

    def layout_of(self, weight: Weight) -> WeightLayout | None:
        """Return the layout that stores a weight, if it is quantised."""
        choice = self.choices.get(weight.layer)
        return self.variant.layout if choice and choice.quantise and weight.layer != weight.key else None

    def plain_dtype(self, weight: Weight) -> str:
        """Return the type of a weight that is not quantised."""
        cast = self._casts and weight.floating and weight.key not in self.uncast
        return self.variant.dtype if cast or weight.encoding else weight.dtype

    @functools.cached_property
    def _casts(self) -> bool:
        return self.variant.is_plain or self.variant.is_served

    def copies(self, weight: Weight) -> bool:
        """Tell whether a weight's bytes stay as they are."""
        return (
            not (weight.encoding or weight.updates or self.layout_of(weight))
            and self.plain_dtype(weight) == weight.tensor.dtype
        )

    def form(self, weight: Weight) -> str | None:
        """Return `QUANTISED`, or the type in which the variant holds a weight, or None if it does not."""
        if weight in self.absent:
            return None
        return QUANTISED if self.layout_of(weight) else self.plain_dtype(weight)

    def specs(self, weight: Weight) -> list[Spec]:
        """List the tensors that a weight becomes, in the order in which they are made."""
        if (form := self.form(weight)) is None:
            return []
        if form == QUANTISED and self.variant.layout:
            return self.variant.layout.specs(weight)
        tensor = weight.tensor
        same = (tensor.name, tensor.dtype, tensor.shape) == (weight.name, form, weight.shape)
        return [tensor if same else Spec(weight.name, form, weight.shape)]

    def size(self, weights: Sequence[Weight]) -> int:
        """Count the bytes of all tensors, from one weight of each kind."""
        kinds: dict[object, list[Weight]] = defaultdict(list)
        for weight in weights:
            kinds[weight.shape, self.form(weight)].append(weight)
        return sum(len(alike) * spec.bytes for alike in kinds.values() for spec in self.specs(alike[0]))

    def config_file(self, weights: Sequence[Weight]) -> dict[str, bytes]:
        """Return a served variant's config.json by its path. It lists the layers that are left."""
        if self.config is None:
            return {}
        described = quantization_config(self.variant, self.config, self.choices, self.held(weights))
        config = {**self.config, "quantization_config": described}
        return {f"{self.variant.name}/config.json": json.dumps(config, indent=2).encode() + b"\n"}

    def files(
        self, destination: Destination, weights: Sequence[Weight]
    ) -> list[tuple[TensorFile[Spec], int]]:
        """Plan the files of one checkpoint, each with the number of weights in it."""
        source, stem, layout = destination.source, destination.stem, self.variant.layout
        metadata = {name: value for name, value in source.metadata.items() if name not in _STALE_METADATA}
        metadata |= layout.metadata if layout else {}
        metadata = {"format": "pt"} | metadata if destination.standard else metadata
        own = [weight for weight in weights if weight.component == source.component]
        if not self.shard_size:
            return [
                (TensorFile(stem + SUFFIX, [spec for w in own for spec in self.specs(w)], metadata), len(own))
            ]
        groups = {weight.name: self.specs(weight) for weight in self.held(own)}
        shards = pack(groups, self.shard_size)
        numbers = {groups[w.name][0].name: n for n, w in enumerate(own) if w.name in groups}
        # An absent weight counts for the shard before it.
        starts = [
            0,
            *(min(numbers.get(spec.name, len(own)) for spec in each) for each in shards[1:]),
            len(own),
        ]
        names = (
            [stem + SUFFIX] if len(shards) == 1 and destination.standard else shard_names(stem, len(shards))
        )
        return [
            (TensorFile(name, specs, metadata), stop - start)
            for name, specs, start, stop in zip(names, shards, starts, starts[1:], strict=False)
        ]
