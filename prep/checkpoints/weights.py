"""A source's tensors as weights: which of them are quantised, and how. Reads no more than markers."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

from prep.checkpoints.checkpoint import Checkpoint, read_json
from prep.checkpoints.header import MARKER, Tensor
from prep.checkpoints.metadata import listed_layers
from prep.core.errors import InputError
from prep.core.names import printable

WIDE_FLOATS = ("F64", "F32", "F16", "BF16")
FP8 = ("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ")
_FOREIGN = {
    r"\.g_idx$": "GPTQ",
    r"\.qweight$": "GPTQ or AWQ",
    r"\.weight\.(absmax|quant_state\.\w+)$|\.SCB$": "bitsandbytes",
    r"\.weight_packed$": "packed compressed-tensors",
    r"\.weight_zero_point$": "zero points",
    r"\.weight_(scale_2|global_scale)$": "NVFP4",
    r"\.weight\._data$": "quanto",
    r"_proj_blocks$": "MXFP4",
    r"\.W_q$": "HQQ",
    r"\.(trellis|q_weight)$": "ExLlama",
}
_ANY_FOREIGN = re.compile("|".join(_FOREIGN))
_OUR_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "w8a8_int8")
_OUR_FORMATS = ("int8_tensorwise", "float8_e4m3fn", "float8_e5m2")
_MARKERS = ("scaled_fp8", "comfy_quant")
_INPUT_SCALES = ("scale_input", "input_scale")
_ORPHAN = re.compile(r"(.*\.)?(weight_scale(_inv)?|scale_weight)")


@dataclass(frozen=True)
class Weight:
    tensor: Tensor
    scale: Tensor | None = None
    """The values are the tensor's codes times this."""
    blocks: tuple[int, ...] = ()
    """Along each dimension, how many codes share a scale."""
    rotation: int | None = None
    """The group size, if the values are then to be rotated back."""

    @property
    def layer(self) -> str:
        return self.tensor.name.removesuffix(".weight")

    @property
    def floating(self) -> bool:
        return self.scale is not None or self.tensor.dtype in WIDE_FLOATS + FP8


def config_of(checkpoint: Checkpoint) -> dict[str, Any]:
    return read_json(checkpoint.config) if checkpoint.config else {}


def weights_of(checkpoint: Checkpoint) -> list[Weight]:
    """Every tensor but the scales and markers, each of which is accounted for."""
    config, tensors = _quantization_config(config_of(checkpoint)), {t.name: t for t in checkpoint.tensors}
    _refuse_foreign(checkpoint, config)
    listed, weights, used = listed_layers(checkpoint.metadata), [], set[str]()
    for name, tensor in tensors.items():
        layer = name.removesuffix("weight") if name == "weight" or name.endswith(".weight") else None
        spellings = [
            f"{name}_scale",
            f"{name}_scale_inv",
            *([] if layer is None else [f"{layer}scale_weight"]),
        ]
        scales = [tensors[each] for each in spellings if each in tensors]
        coded = tensor.dtype in (*FP8, "I8")
        if layer is None and not (coded and scales):
            weights.append(Weight(tensor))  # a parameter may well be called x_scale
            continue
        marker: dict[str, Any] = {}
        if layer is not None:
            # Either may be the only one to mention the rotation.
            marker = _flat(_marker(tensors.get(layer[:-1] + MARKER))) | _flat(listed.get(layer[:-1], {}))
            if coded or scales or marker:  # elsewhere these are parameters like any other
                used.update(layer + each for each in _INPUT_SCALES)
        used.update(scale.name for scale in scales)
        weights.append(_weight(tensor, scales, marker, config, coded))
    weights = [w for w in weights if w.tensor.name not in used and _leaf(w.tensor) not in _MARKERS]
    _refuse_stray_scales(weights)
    return weights


def _refuse_stray_scales(weights: list[Weight]) -> None:
    """Codes that were cast without their scale would look like a result."""
    unscaled = {w.layer for w in weights if w.tensor.dtype in (*FP8, "I8") and not w.scale}
    for tensor in (weight.tensor for weight in weights):
        if _ORPHAN.fullmatch(tensor.name):
            raise _refused(tensor, "is a scale, but its weight is missing")
        if "scale" in _leaf(tensor) and tensor.name.rpartition(".")[0] in unscaled:
            raise _refused(
                tensor, "looks like the scale of a quantised weight, in a spelling that prep lacks"
            )


def _leaf(tensor: Tensor) -> str:
    return tensor.name.rpartition(".")[2]


def _flat(marker: Any) -> dict[str, Any]:
    if not isinstance(marker, dict):
        return {"format": marker}
    return marker["params"] | marker if isinstance(marker.get("params"), dict) else marker


def _weight(
    tensor: Tensor, scales: list[Tensor], marker: dict[str, Any], config: dict[str, Any], coded: bool
) -> Weight:
    if marker.get("format", _OUR_FORMATS[0]) not in _OUR_FORMATS:
        raise _refused(tensor, f"is quantised as {marker['format']}, which prep cannot decode")
    if not scales:
        if coded and (marker or config.get("weight_block_size")):
            raise _refused(tensor, "is marked as quantised, but its scale is missing")
        return Weight(tensor)
    if len(scales) > 1:
        raise _refused(tensor, f"has two scales, {scales[0].name} and {scales[1].name}")
    [scale] = scales
    if scale.dtype not in (*WIDE_FLOATS, "F8_E8M0") or not (coded or tensor.dtype in WIDE_FLOATS):
        raise _refused(
            tensor, f"is {tensor.dtype} with {scale.dtype} scales, a packed format that prep cannot decode"
        )
    if not coded:
        from prep.checkpoints.numbers import to_float32

        if (to_float32(scale.blob.peek(scale.start, scale.bytes), scale.dtype) != 1).any():
            raise _refused(
                tensor, f"is {tensor.dtype} yet has a scale, which may or may not have been applied"
            )
        return Weight(tensor)
    group = marker.get("convrot_groupsize", 256) if marker.get("convrot") else None
    if group is not None and not (
        group in (4, 16, 64, 256, 1024) and tensor.shape and tensor.shape[-1] % group == 0
    ):
        raise _refused(
            tensor, f"is rotated in groups of {group}, which does not fit its shape {list(tensor.shape)}"
        )
    return Weight(tensor, scale, _blocks(tensor, scale, config), group and int(group))


def _blocks(tensor: Tensor, scale: Tensor, config: dict[str, Any]) -> tuple[int, ...]:
    shape = tensor.shape or (1,)
    counts = (1,) * len(shape) if scale.size == 1 else scale.shape + (1,) * (len(shape) - len(scale.shape))
    stated = config.get("weight_block_size")
    if not (isinstance(stated, list) and all(type(size) is int and size > 0 for size in stated)):
        stated = None
    sizes = ([128] * len(shape) + (stated or []))[-len(shape) :]
    blocks = []
    for length, count, size in zip(shape, counts, sizes, strict=False):
        if count in (1, length):
            blocks.append(max(1, length // max(1, count)))
        elif count == math.ceil(length / size):
            blocks.append(size)
        elif count and length % count == 0 and not stated:
            blocks.append(length // count)
    if len(counts) != len(shape) or len(blocks) != len(shape):
        raise _refused(tensor, f"is {list(shape)}, which its scales of {list(scale.shape)} do not fit")
    return tuple(blocks)


def _marker(tensor: Tensor | None) -> Any:
    if tensor is None:
        return {}
    try:
        return json.loads(tensor.blob.peek(tensor.start, min(tensor.bytes, 1 << 16)).rstrip(b"\0"))
    except (ValueError, RecursionError):
        raise _refused(tensor, "is not the JSON that a marker should be") from None


def _quantization_config(config: dict[str, Any]) -> dict[str, Any]:
    for holder in (config, *config.values()):
        if isinstance(holder, dict) and isinstance(holder.get("quantization_config"), dict):
            return dict(holder["quantization_config"])
    return {}


def without_quantization_config(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        name: without_quantization_config(item)
        for name, item in config.items()
        if name != "quantization_config"
    }


def _refuse_foreign(checkpoint: Checkpoint, config: dict[str, Any]) -> None:
    names = [tensor.name for tensor in checkpoint.tensors if _ANY_FOREIGN.search(tensor.name)]
    kind = next(
        (kind for pattern, kind in _FOREIGN.items() if any(re.search(pattern, n) for n in names)), None
    )
    method = config.get("quant_method", _OUR_METHODS[0])
    if method not in _OUR_METHODS and (kind or checkpoint.companions):
        kind = {"gptq": "GPTQ", "awq": "AWQ"}.get(str(method), printable(str(method)))
    packed = {tensor.name.removesuffix(".weight") for tensor in checkpoint.tensors if tensor.dtype == "U32"}
    if any(
        tensor.name.removesuffix(".scales") in packed and tensor.name.endswith(".scales")
        for tensor in checkpoint.tensors
    ):
        kind = kind or "MLX"
    if kind:
        raise InputError(
            f"{checkpoint.shown} is quantised with {kind}, which prep cannot decode.\nStart from the original weights."
        )


def _refused(tensor: Tensor, why: str) -> InputError:
    return InputError(
        f"{printable(tensor.name)} in {tensor.blob.shown} {printable(why)}.\nStart from the original weights."
    )
