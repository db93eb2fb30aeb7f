"""Finds the layers whose inputs a variant's consumer quantises as it runs, and rounds those inputs alike."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from prep.checkpoints.checkpoint import Checkpoint
from prep.checkpoints.header import MARKER, Tensor
from prep.checkpoints.numbers import whole
from prep.core.errors import InputError
from prep.core.untrusted import printable
from prep.inference.matmul import Interceptor
from prep.quant.encodings import listed_markers, read_marker
from prep.quant.variants import E2M1, E4M3, INT8, CodeType
from prep.quant.weights import Weight, stated_settings

_TINY = 1e-30


@dataclass(frozen=True)
class InputRounding:
    codes: CodeType
    scales: Callable[[torch.Tensor], torch.Tensor] | float
    """One fixed scale, or a function from each group's largest magnitude to its scale."""
    group: int | None = None
    """The values that share a scale. None stands for all of a token's."""
    rotation: int | None = None

    def apply(self, values: torch.Tensor) -> torch.Tensor:
        groups = _rotated(values, self.rotation).reshape(-1, self.group or values.shape[-1])
        scales = self.scales
        scale = scales(groups.abs().amax(-1, keepdim=True)).clamp(min=_TINY) if callable(scales) else scales
        return _rotated(_nearest(groups / scale, self.codes).mul_(scale).view(values.shape), self.rotation)


def _nearest(values: torch.Tensor, codes: CodeType) -> torch.Tensor:
    """Round to the nearest code, ties to even. The values are overwritten."""
    values.clamp_(codes.smallest, codes.largest)
    if codes.mantissa is None:
        return values.round_()
    powers = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    steps = powers.clamp_(min=codes.smallest_normal).mul_(2.0**-codes.mantissa)
    return values.div_(steps).round_().mul_(steps)


def _rotated(values: torch.Tensor, size: int | None) -> torch.Tensor:
    if not size:
        return values
    return (values.reshape(-1, size) @ _hadamard(size, values.device)).view(values.shape)


@functools.cache
def _hadamard(size: int, device: torch.device) -> torch.Tensor:
    """Return ConvRot's matrix, which is its own inverse."""
    four = 0.5 - torch.eye(4, device=device).flip(0)
    return four if size == 4 else torch.kron(four, _hadamard(size // 4, device))


def _nvfp4_scales(peaks: torch.Tensor) -> torch.Tensor:
    overall = (peaks.max() / (E2M1.largest * E4M3.largest)).clamp(min=_TINY)
    return _nearest(peaks / E2M1.largest / overall, E4M3) * overall


_COMFY = {
    "int8_tensorwise": InputRounding(INT8, lambda peaks: peaks / INT8.largest),
    "float8_e4m3fn": InputRounding(E4M3, 1.0),
    "mxfp8": InputRounding(E4M3, lambda peaks: (peaks / E4M3.largest).log2().ceil().exp2(), 32),
    "nvfp4": InputRounding(E2M1, _nvfp4_scales, 16),
}
"""By the format in a layer's marker."""
_SERVED_CODES = {("int", 8): INT8, ("float", 8): E4M3}


def input_roundings(checkpoint: Checkpoint, weights: Sequence[Weight]) -> dict[str, InputRounding]:
    """Return the rounding for each weight that has one. Raise if a consumer would do more than is simulated."""
    tensors, listed = {tensor.name: tensor for tensor in checkpoint.tensors}, listed_markers(checkpoint)
    found = {}
    for weight in (weight for weight in weights if weight.encoding):
        marker = read_marker(tensors.get(weight.layer + MARKER)) | listed.get(weight.name, {})
        fixed = tensors.get(f"{weight.layer}.input_scale")
        if (
            rounding := _of_marker(checkpoint, marker, weight, fixed)
            if marker
            else _served(checkpoint, fixed)
        ):
            found[weight.name] = rounding
    return found


def _not_simulated(checkpoint: Checkpoint, what: str) -> InputError:
    return InputError(
        f"{checkpoint.shown} is run with {printable(what)[:200]}, which prep does not simulate.\n"
        "To score its weights alone, convert it with task=convert variants=bf16 save_as=model."
    )


def _of_marker(
    checkpoint: Checkpoint, marker: Mapping[str, Any], weight: Weight, fixed: Tensor | None
) -> InputRounding | None:
    if marker.get("full_precision_matrix_mult"):
        return None
    if (rounding := _COMFY.get(str(marker.get("format")))) is None or (fixed and callable(rounding.scales)):
        raise _not_simulated(
            checkpoint, f"inputs in {marker.get('format')}" + " at a fixed scale" * bool(fixed)
        )
    assert weight.encoding
    scales = float(whole(fixed).max()) if fixed else rounding.scales
    return replace(rounding, scales=scales, rotation=weight.encoding.rotation)


def _served(checkpoint: Checkpoint, fixed: Tensor | None) -> InputRounding | None:
    if not (stated := _stated_inputs(checkpoint)):
        return None
    codes = _SERVED_CODES.get((stated.get("type"), stated.get("num_bits")))  # type: ignore[arg-type]
    if codes and stated.get("symmetric") is not False and not stated.get("scale_dtype"):
        if stated.get("dynamic") is True and stated.get("strategy") in ("token", "group"):
            half_range = (codes.largest - codes.smallest) / 2
            return InputRounding(codes, lambda peaks: peaks / half_range, stated.get("group_size"))
        if not stated.get("dynamic") and fixed and fixed.size == 1:
            return InputRounding(codes, float(whole(fixed).max()))
    raise _not_simulated(checkpoint, f"the input_activations {stated}")


def _stated_inputs(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return how the config has the inputs of its quantised layers quantised, in compressed-tensors' words."""
    settings = stated_settings(checkpoint)
    if settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo"):
        raise _not_simulated(checkpoint, "a quantised KV cache")
    if (method := settings.get("quant_method", "fp8" if settings else None)) == "fp8":
        group = (settings.get("weight_block_size") or [None])[-1]
        dynamic = settings.get("activation_scheme") != "static"
        return {"type": "float", "num_bits": 8, "dynamic": dynamic, "strategy": "group", "group_size": group}
    if method not in (None, "compressed-tensors"):
        raise _not_simulated(checkpoint, f"the activations of {method}")
    groups = [each for each in (settings.get("config_groups") or {}).values() if each]
    inputs = [each.get("input_activations") or {} for each in groups]
    if any(each != inputs[0] for each in inputs) or any(each.get("output_activations") for each in groups):
        raise _not_simulated(checkpoint, "several kinds of quantised activations")
    return inputs[0] if inputs else {}


_INPUT_PLACES = {"linear": 0, "_linear_pointwise": 0, "matmul": 0, "bmm": 0, "__matmul__": 0, "addmm": 1}
"""The weight is the next argument."""


class RoundedInputs(Interceptor):
    """Rounds the input of each product with one of some weights, or with one expert's slice of it."""

    def __init__(self, roundings: Mapping[torch.Tensor, InputRounding]) -> None:
        super().__init__()
        self._by_memory = {_memory(weight): rounding for weight, rounding in roundings.items()}

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        at = _INPUT_PLACES.get(name)
        if at is not None and len(args) > at + 1 and (rounding := self._by_memory.get(_memory(args[at + 1]))):
            args = (*args[:at], rounding.apply(args[at]), *args[at + 1 :])
        return func(*args, **kwargs)


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
