"""Accounts for every tensor of a source: as a weight, as part of a weight's encoding, or as calibration data.

Whatever else belongs to a quantised weight stops the job, since it may change what the weight means.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from prep.checkpoints.architectures import needs_float32_in_any_model
from prep.checkpoints.checkpoint import Checkpoint
from prep.checkpoints.header import BITS, FP8, MARKER, WIDE_FLOATS, Tensor
from prep.checkpoints.names import is_standard
from prep.core.errors import InputError
from prep.core.untrusted import printable, some
from prep.quant.encodings import (
    PACKED,
    ROLES,
    WeightGroup,
    check_marker,
    groups_of,
    leaf_of,
    listed_markers,
    packed_encoding,
    read_marker,
    refused,
    rotation_of,
    scale_blocks,
    unknown_packing,
)
from prep.quant.weights import PACKED_E2M1, Encoding, QuantConfig, Weight, stated_settings, understand

_ACTIVATION = re.compile(
    r"(input|output)_(scale|scale_ub|global_scale|zero_point)|scale_input|activation_scale|qscale_act"
)
_ENDS_IN_ACTIVATION = re.compile(rf"(^|[._])({_ACTIVATION.pattern})$")
_KV_CACHE = re.compile(r"(?:.*\.)?(?:(?:[qkv]|kv|prob)_(?:scale|zero_point)|[kv]_proj\.[kv]_bias)")
_PARAMETERS = ("bias", "running_mean", "running_var", "num_batches_tracked", "tid2eid")
_ORPHAN = re.compile(
    r"(.*[._])?(weight_scale(_inv|_2)?|q?scale_weight|weight_(zero_point|global_scale|g_idx)"
    r"|pre_quant_scale|comfy_quant)"
)
_SCALE_LIKE = re.compile(r"scales?(_inv)?$")
_SOUNDS_QUANTISED = re.compile(r"scale|zero|quant|code|packed|blocks|absmax", re.IGNORECASE)

_NEVER_CODES = {*WIDE_FLOATS, "BOOL", "I64", "U64", "C64"}
_PACKED_FORMATS = {
    r"\.g_idx$": "GPTQ",
    r"\.qweight$": "GPTQ or AWQ",
    r"\.weight\.(absmax|quant_state\.\w+)$|\.SCB$": "bitsandbytes",
    r"_weight_(scale_2|global_scale)$": "NVFP4 in fused experts",
    r"\.weight\._data$": "quanto",
    r"_proj_blocks$": "MXFP4 in fused experts",
    r"\.W_q$": "HQQ",
    r"\.(trellis|q_weight)$": "ExLlama",
}
"""Only for a better message: the accounting would refuse their tensors anyway."""


def weights_of(checkpoint: Checkpoint) -> list[Weight]:
    """List a checkpoint's weights. Reads headers, settings and markers, and raises at what it cannot explain."""
    settings = stated_settings(checkpoint) if _config_applies(checkpoint) else {}
    if "quant_method" in settings:
        understand({"quant_method": settings["quant_method"]}, checkpoint.shown)
    _name_packed_format(checkpoint)
    config, listed = understand(settings, checkpoint.shown), listed_markers(checkpoint)
    encodings, used = dict[str, Encoding](), set[str]()
    # Layers come first, so that their fp8 scales are not taken for weights.
    for group in sorted(groups_of(checkpoint.tensors, listed), key=lambda group: not group.has_layer):
        name = group.tensor.name
        if name not in used and (encoding := _encoding(group, listed.get(name, {}), config)):
            encodings[name] = encoding
        used.update(tensor.name for tensor in group.claimed)
    weights = [
        Weight(_named_as_weight(tensor), encodings.get(tensor.name), checkpoint.component)
        for tensor in checkpoint.tensors
        if tensor.name not in used
    ]
    if config.method or encodings:
        calibration = calibration_data([weight.tensor for weight in weights], config)
        weights = [weight for weight in weights if weight.name not in calibration]
    weights = [weight for weight in weights if leaf_of(weight.name) != "scaled_fp8"]
    _refuse_leftovers(weights)
    return weights


def _named_as_weight(tensor: Tensor) -> Tensor:
    packed = leaf_of(tensor.name) == PACKED
    return replace(tensor, name=tensor.name.removesuffix("_packed")) if packed else tensor


def _config_applies(checkpoint: Checkpoint) -> bool:
    """A file that was named by itself may lie beside the config of another, as after converting in place."""
    if checkpoint.whole_folder or is_standard(checkpoint.stem):
        return True
    marked = any(tensor.name.endswith(MARKER) for tensor in checkpoint.tensors)
    return not marked and any(
        BITS[tensor.dtype] <= 8 or tensor.name.endswith(("qweight", PACKED)) for tensor in checkpoint.tensors
    )


def _encoding(group: WeightGroup, listed: dict[str, Any], config: QuantConfig) -> Encoding | None:
    tensor = group.tensor
    # Either may be the only one to mention the rotation.
    marker = read_marker(group.claim("marker")) | listed
    scale, zero_point, columns = (group.claim(role) for role in ("scale", "zero point", "column scale"))
    check_marker(tensor, marker)
    encoding = packed_encoding(group, scale, zero_point, marker, config)
    if group.coded or scale or marker:
        _claim_the_rest(group, scaled=scale is not None)
    if encoding is None and scale and group.coded:
        encoding = _byte_encoding(tensor, scale, zero_point, marker, config)
    elif encoding is None:
        _check_plain(group, scale, zero_point, bool(marker or config.method))
    if columns is None:
        return encoding
    shape = Weight(tensor, encoding).shape
    if not (len(shape) == 2 and columns.size == shape[1] and columns.dtype in WIDE_FLOATS):
        raise refused(columns, f"does not fit the columns of {list(shape)}")
    return replace(encoding or Encoding(), column_scale=columns)


def _byte_encoding(
    tensor: Tensor, scale: Tensor, zero_point: Tensor | None, marker: dict[str, Any], config: QuantConfig
) -> Encoding:
    """Describe an int8 or fp8 weight."""
    if scale.dtype == "U8" and config.exponent_scales:
        scale = replace(scale, dtype="F8_E8M0")
    if scale.dtype not in (*WIDE_FLOATS, "F8_E8M0"):
        raise unknown_packing(tensor, scale)
    encoding, shape = Encoding(None, zero_point, scale, rotation=rotation_of(tensor, marker)), tensor.shape
    if _holds_fp4(tensor, scale, config):
        shape, config = (*shape[:-1], 2 * shape[-1]), replace(config, blocks=((1, 32),))
        encoding = replace(encoding, packing=PACKED_E2M1, shape=shape)
    if (blocks := scale_blocks(shape, scale.shape, config)) is None:
        raise refused(
            tensor, f"is {list(shape)}, which its scales of {list(scale.shape)} do not fit in one certain way"
        )
    if zero_point and not (zero_point.size == scale.size and zero_point.dtype == tensor.dtype):
        raise refused(zero_point, "is not one code for each scale")
    return replace(encoding, blocks=blocks)


def _claim_the_rest(group: WeightGroup, scaled: bool) -> None:
    for suffix, other in group.named_after.items():
        if _ACTIVATION.fullmatch(suffix):
            group.claimed.append(other)
        elif not (
            suffix in ROLES
            or suffix in _PARAMETERS
            or needs_float32_in_any_model(other.name)
            or _KV_CACHE.fullmatch(other.name)
            # Where a whole model was cast to fp8, a layer's other parameters were too.
            or (not scaled and other.dtype == group.tensor.dtype and "scale" not in suffix)
        ):
            raise refused(
                other, f"belongs to the quantised {group.tensor.name}, and prep does not know its meaning"
            )


def _check_plain(group: WeightGroup, scale: Tensor | None, zero_point: Tensor | None, declared: bool) -> None:
    """Check a weight that is taken as it is stored."""
    tensor = group.tensor
    if scale and not (tensor.dtype in WIDE_FLOATS and scale.dtype in WIDE_FLOATS):
        raise unknown_packing(tensor, scale)
    if scale and not _is_all_ones(scale):
        raise refused(tensor, f"is {tensor.dtype} yet has a scale, which may or may not have been applied")
    if zero_point and not scale:
        raise refused(tensor, "has a zero point, but its scale is missing")
    is_weight = leaf_of(tensor.name) == "weight" or tensor.dtype in FP8
    if group.coded and is_weight and len(tensor.shape) > 1 and (declared or tensor.dtype == "I8"):
        raise refused(tensor, "is quantised, but its scale is missing")


def _is_all_ones(scale: Tensor) -> bool:
    from prep.checkpoints.numbers import to_float32

    return bool((to_float32(scale.source.peek(scale.start, scale.bytes), scale.dtype) == 1).all())


def _holds_fp4(tensor: Tensor, scale: Tensor, config: QuantConfig) -> bool:
    """Recognise DeepSeek V4's experts: 4-bit floats in int8 bytes, with a power of two for every 32."""
    if tensor.dtype != "I8" or not (scale.dtype == "F8_E8M0" or config.method in ("fp8", "mxfp8")):
        return False
    if len(tensor.shape) > 1 and scale.shape == (*tensor.shape[:-1], tensor.shape[-1] // 16):
        return True
    raise unknown_packing(tensor, scale)


def calibration_data(tensors: Sequence[Tensor], config: QuantConfig) -> set[str]:
    """Name the scales of activations and of the KV cache, which plain weights do without."""
    # Only a layer with a matrix has activations to scale. Elsewhere `output_scale` is a learnt parameter.
    layers = {
        _module(t.name)
        for t in tensors
        if len(t.shape) > 2 or (len(t.shape) == 2 and leaf_of(t.name).endswith("weight"))
    }

    def is_calibration(tensor: Tensor) -> bool:
        if _KV_CACHE.fullmatch(tensor.name):
            return config.kv_cache or tensor.size == 1 or tensor.shape[1:] == (1, 1)  # one for each head
        return (
            tensor.size == 1
            and _module(tensor.name) in layers
            and bool(_ENDS_IN_ACTIVATION.search(tensor.name))
        )

    return {tensor.name for tensor in tensors if is_calibration(tensor)}


def _refuse_leftovers(weights: Sequence[Weight]) -> None:
    """Refuse codes that would pass through without their scale, and scales without their codes."""
    suspects, scales = defaultdict(list), defaultdict(list)
    plain = [weight.tensor for weight in weights if not weight.encoding]
    tests = _SOUNDS_QUANTISED.search, _SCALE_LIKE.search, _ORPHAN.fullmatch
    sounds_quantised, is_scale, is_orphan = map(functools.cache, tests)
    for tensor in plain:
        module, _, leaf = tensor.name.rpartition(".")
        if sounds_quantised(leaf):
            suspects[module].append(tensor)
        if is_scale(leaf) and tensor.dtype not in FP8:
            scales[module].append(tensor)
    for tensor in plain:
        module, _, leaf = tensor.name.rpartition(".")
        if is_orphan(leaf) or (leaf, tensor.dtype) == ("scale", "F8_E8M0"):
            raise refused(tensor, "is a scale or a marker, but its weight is missing")
        if len(tensor.shape) < 2 or tensor.dtype in _NEVER_CODES:
            continue
        if tensor.dtype in FP8:
            hints = scales[module]
        elif "weight" in leaf:
            hints = [tensor]
        else:  # Masks and tables of indexes are integers too, but nothing about them sounds like quantisation.
            hints = suspects[module]
        if hints:
            seen = some(each.name for each in hints)
            raise refused(
                tensor, f"is {tensor.dtype} in a packed format that prep cannot decode (see {seen})"
            )


def _name_packed_format(checkpoint: Checkpoint) -> None:
    pattern = re.compile("|".join(_PACKED_FORMATS))
    names = [tensor.name for tensor in checkpoint.tensors if pattern.search(tensor.name)]
    for each, kind in _PACKED_FORMATS.items():
        if name := next((name for name in names if re.search(each, name)), None):
            raise InputError(
                f"{checkpoint.shown} is quantised with {kind}, which prep cannot decode (see {printable(name)}).\n"
                "Start from the original weights."
            )


def _module(name: str) -> str:
    return name.rpartition(".")[0]
