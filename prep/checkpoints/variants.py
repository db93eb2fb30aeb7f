"""What each variant makes of a source: its tensors, its metadata and its files. No numbers yet."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from prep.checkpoints.checkpoint import SUFFIX
from prep.checkpoints.header import MARKER, Metadata, Spec
from prep.checkpoints.layers import Choice
from prep.checkpoints.metadata import LAYERS
from prep.checkpoints.shards import pack, shard_names
from prep.checkpoints.sink import TensorFile
from prep.checkpoints.weights import Weight
from prep.core.errors import InputError
from prep.core.names import some

VARIANTS = ("bf16", "int8_convrot", "int8", "fp8")
GROUP_SIZES = (256, 64, 16)
_CONVROT_METADATA = {"quantization_format": "int8_convrot", "convrot_format": "comfy_quant_v1"}
_STALE_METADATA = {LAYERS, "quantization_config", *_CONVROT_METADATA}


class Unquantisable(InputError):
    """The same request can never succeed, so its work is not worth keeping."""


def group_size(columns: int) -> int | None:
    return next((size for size in GROUP_SIZES if columns % size == 0), None)


def marker(variant: str, columns: int) -> bytes:
    body: dict[str, object] = {"format": "float8_e4m3fn" if variant == "fp8" else "int8_tensorwise"}
    if variant == "int8_convrot":
        body |= {"convrot": True, "convrot_groupsize": group_size(columns)}
    return json.dumps(body).encode()


@dataclass(frozen=True)
class Variant:
    name: str
    stem: str
    choices: Mapping[str, Choice]
    shard_size: int | None = None

    @classmethod
    def of(
        cls,
        name: str,
        stem: str,
        weights: Sequence[Weight],
        choices: Mapping[str, Choice],
        shard_size: int | None,
    ) -> "Variant":
        variant = cls(name, stem, {} if name == "bf16" else choices, shard_size)
        odd = [w.layer for w in weights if variant.quantises(w) and not group_size(w.tensor.shape[1])]
        return variant.leaving(odd if name == "int8_convrot" else [], "no group size divides its width")

    def leaving(self, layers: Sequence[str], reason: str) -> "Variant":
        left = replace(self, choices={**self.choices, **dict.fromkeys(layers, Choice(False, reason))})
        if self.name != "bf16" and not any(choice.quantise for choice in left.choices.values()):
            reasons = (
                some(dict.fromkeys(choice.reason for choice in left.choices.values()), 9)
                or "there is no 2-D weight"
            )
            raise Unquantisable(
                f"{self.name} would quantise nothing ({reasons}).\n"
                "Choose layers with include=PATTERN or like=FILE, or ask for variants=bf16 alone."
            )
        return left

    def quantises(self, weight: Weight) -> bool:
        choice = self.choices.get(weight.layer)
        return choice is not None and choice.quantise and weight.layer != weight.tensor.name

    def specs(self, weight: Weight) -> list[Spec]:
        """What a weight becomes, in the order in which it is made."""
        name, shape = weight.tensor.name, weight.tensor.shape
        if self.quantises(weight):
            fp8 = self.name == "fp8"
            return [
                Spec(name, "F8_E4M3" if fp8 else "I8", shape),
                Spec(f"{name}_scale", "F32", () if fp8 else (shape[0], 1)),
                Spec(weight.layer + MARKER, "U8", (len(marker(self.name, shape[1])),)),
            ]
        to_bf16 = weight.scale is not None or (self.name == "bf16" and weight.floating)
        return [Spec(name, "BF16" if to_bf16 else weight.tensor.dtype, shape)]

    def files(self, weights: Sequence[Weight], source: Metadata) -> list[TensorFile[Spec]]:
        metadata = {name: value for name, value in source.items() if name not in _STALE_METADATA}
        metadata |= _CONVROT_METADATA if self.name == "int8_convrot" else {}
        groups = [self.specs(weight) for weight in weights]
        if self.shard_size is None:
            return [TensorFile(self.stem + SUFFIX, [spec for group in groups for spec in group], metadata)]
        shards = pack(groups, self.shard_size)
        return [
            TensorFile(*pair, metadata)
            for pair in zip(shard_names(self.stem, len(shards)), shards, strict=True)
        ]
