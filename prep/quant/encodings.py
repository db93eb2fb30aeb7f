"""Recognises how a source's weight is quantised, from its scales, zero points and markers, and checks them."""

import json
import struct
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from prep.checkpoints.architectures import Shape
from prep.checkpoints.checkpoint import Checkpoint
from prep.checkpoints.header import FP8, MARKER, WIDE_FLOATS, Tensor, listed_layers, match_layers
from prep.core.errors import InputError
from prep.core.untrusted import printable, some
from prep.quant.weights import PACKED_E2M1, SCALE_TILE, Encoding, IntegerScheme, Packing, QuantConfig

ROLES = {
    **dict.fromkeys(["weight_scale", "weight_scale_inv", "scale_weight", "qscale_weight"], "scale"),
    **dict.fromkeys(["scale", "scale_inv"], "scale"),
    **dict.fromkeys(["weight_zero_point", "zero_point"], "zero point"),
    **dict.fromkeys(["pre_quant_scale", "input_quantizer._pre_quant_scale"], "column scale"),
    "comfy_quant": "marker",
}
"""By what follows a weight's layer and a dot, or a fused parameter's name and an underscore."""
PACKED = "weight_packed"
"""What compressed-tensors calls a weight whose codes share bytes."""
_LAYER_LEAVES = ("weight", PACKED)
_CODED = {*FP8, "I8"}
_ORDINARY_WORDS = ("scale", "scale_inv", "zero_point")
"""Beside a weight that is not quantised, these are parameters like any other."""


@dataclass
class WeightGroup:
    """A tensor, and those that are named after it or after its layer."""

    tensor: Tensor
    named_after: dict[str, Tensor] = field(default_factory=dict)
    claimed: list[Tensor] = field(default_factory=list)

    @property
    def coded(self) -> bool:
        """Whether it may hold one code in each byte."""
        return self.tensor.dtype in _CODED

    @property
    def has_layer(self) -> bool:
        return leaf_of(self.tensor.name) in _LAYER_LEAVES

    def claim(self, role: str) -> Tensor | None:
        """Return the tensor that has a role, whatever its spelling."""
        found = [
            tensor
            for suffix, tensor in self.named_after.items()
            if ROLES.get(suffix) == role and (self.coded or suffix not in _ORDINARY_WORDS)
        ]
        if len(found) > 1:
            raise refused(self.tensor, f"has two {role}s, {found[0].name} and {found[1].name}")
        self.claimed += found
        return found[0] if found else None

    def take(self, suffix: str) -> Tensor | None:
        """Return a tensor that only one format has. Beside any other it stays unknown, and is refused."""
        if tensor := self.named_after.pop(suffix, None):
            self.claimed.append(tensor)
        return tensor


def groups_of(tensors: Sequence[Tensor], listed: Collection[str]) -> list[WeightGroup]:
    """Find the tensors that may be quantised: by type or name, by `listed`, or as others are named after them."""
    by_prefix, named_after = dict[str, Tensor](), defaultdict[str, dict[str, Tensor]](dict)
    for tensor in tensors:
        name = tensor.name
        if (leaf := leaf_of(name)) in _LAYER_LEAVES:
            by_prefix[name.removesuffix(leaf)] = tensor
        elif tensor.dtype in _CODED and len(tensor.shape) > 1 and leaf != "weight_scale":
            by_prefix[f"{name}_"] = by_prefix[f"{name}."] = (
                tensor  # a fused parameter has no layer of its own
            )
    for tensor in tensors:
        name = tensor.name
        dotted, cut = name.replace("_", "."), len(name) + 1
        while cut:  # the longest prefix first
            cut = dotted.rfind(".", 0, cut - 1) + 1
            if (owner := by_prefix.get(name[:cut], tensor)) is not tensor and (cut or "." not in name):
                named_after[owner.name][name[cut:]] = tensor
                break
    return [
        WeightGroup(each, named_after[each.name])
        for each in tensors
        if each.name in named_after
        or each.name in listed
        or each.dtype in _CODED
        or each.name.endswith(PACKED)
    ]


def leaf_of(name: str) -> str:
    return name.rpartition(".")[2]


def unknown_packing(tensor: Tensor, scale: Tensor) -> InputError:
    return refused(
        tensor, f"is {tensor.dtype} with {scale.dtype} scales, a packed format that prep cannot decode"
    )


def refused(tensor: Tensor, why: str) -> InputError:
    return InputError(
        f"{printable(tensor.name)} in {tensor.source.shown} {printable(why)}.\nStart from the original weights."
    )


_TYPES = {
    "int8_tensorwise": "I8",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "mxfp8": "F8_E4M3",
    "nvfp4": "U8",
}
BLOCK_SIZES = {"nvfp4": 16, "mxfp8": 32}
"""The formats with a scale for each run of columns."""
_KEYS = {"format", "orig_dtype", "full_precision_matrix_mult"}
_WHOLE_ROW_KEYS = {"convrot", "convrot_groupsize", "per_row"}
_BLOCK_KEYS = {"group_size", "orig_shape"}


def check_marker(tensor: Tensor, marker: dict[str, Any]) -> None:
    if "format" in marker:
        if (dtype := _TYPES.get(str(marker["format"]))) is None:
            raise refused(tensor, f"is quantised as {marker['format']}, which prep cannot decode")
        # Some tools store fp8 codes of either kind under one format, and the tensor's own type decides.
        if tensor.dtype not in (dtype, *WIDE_FLOATS, *(FP8 if dtype in FP8 else ())):
            raise refused(tensor, f"is {tensor.dtype}, but is marked as {marker['format']}")
    known = _KEYS | (_BLOCK_KEYS if marker.get("format") in BLOCK_SIZES else _WHOLE_ROW_KEYS)
    if unknown := sorted(name for name in marker.keys() - known if marker[name] is not None):
        raise refused(tensor, f"is marked with {some(unknown)}, which prep does not understand")
    if marker.get("convrot") and tensor.dtype in WIDE_FLOATS:
        raise refused(
            tensor, f"is {tensor.dtype} yet is marked as rotated, which may or may not have been undone"
        )


def rotation_of(tensor: Tensor, marker: dict[str, Any]) -> int | None:
    if not marker.get("convrot"):
        return None
    size = marker.get("convrot_groupsize", 256)
    if not (size in (4, 16, 64, 256, 1024) and tensor.shape and tensor.shape[-1] % size == 0):
        raise refused(
            tensor, f"is rotated in groups of {size}, which does not fit its shape {list(tensor.shape)}"
        )
    return int(size)


def read_marker(tensor: Tensor | None) -> dict[str, Any]:
    if tensor is None:
        return {}
    try:
        return _flat(json.loads(tensor.source.peek(tensor.start, min(tensor.bytes, 1 << 16)).rstrip(b"\0")))
    except (ValueError, RecursionError):
        raise refused(tensor, "is not the JSON that a marker should be") from None


def _flat(marker: Any) -> dict[str, Any]:
    if not isinstance(marker, dict):
        return {"format": marker}
    nested = marker["params"] if isinstance(marker.get("params"), dict) else None
    return marker if nested is None else nested | {k: v for k, v in marker.items() if k != "params"}


def listed_markers(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """Return what `_quantization_metadata` says, by the name of each weight."""
    if not (listed := listed_layers(checkpoint.metadata)):
        return {}
    matched, found = match_layers(listed, checkpoint.tensors), dict[str, dict[str, Any]]()
    for name, layers in matched.items():
        if len(layers) > 1 or f"{layers[0]}.weight" in found:
            raise InputError(
                f"The _quantization_metadata of {checkpoint.shown} lists {printable(name)}, which does not name "
                f"exactly one layer ({some(layers)}).\nStart from the original weights."
            )
        found[f"{layers[0]}.weight"] = _flat(listed[name])
    # A part of a checkpoint may list the layers of the whole. But a stray entry may be an unmarked weight's.
    names = {tensor.name for tensor in checkpoint.tensors}
    for tensor in checkpoint.tensors if len(matched) < len(listed) else ():
        layer = tensor.name.removesuffix(".weight")
        described = tensor.name in found or layer + MARKER in names
        if tensor.dtype in _CODED and layer != tensor.name and not described:
            strays = some(name for name in listed if name not in matched)
            raise refused(tensor, f"is not in _quantization_metadata, whose layers {strays} match no tensor")
    return found


_USUAL_BLOCK = 128


def scale_blocks(shape: Shape, scales: Shape, config: QuantConfig) -> Shape | None:
    """Return the block's length along each dimension, or None if the scales fit in no certain way."""
    shape = shape or (1,)
    if (counts := _counts(shape, scales, config)) is None:
        return None
    if all(count in (1, length) for length, count in zip(shape, counts, strict=True)):
        return tuple(max(1, length // max(1, count)) for length, count in zip(shape, counts, strict=True))
    candidates = [((1,) * len(shape) + stated)[-len(shape) :] for stated in config.blocks]
    if not candidates:
        candidates = [tuple(_unstated(length, count) for length, count in zip(shape, counts, strict=True))]
    fitting = (
        blocks
        for blocks in candidates
        if all(
            count == -(-length // block) for length, count, block in zip(shape, counts, blocks, strict=True)
        )
    )
    return next(fitting, None)


def _counts(shape: Shape, scales: Shape, config: QuantConfig) -> Shape | None:
    """Give the scales one dimension for each of the weight's."""
    if all(count == 1 for count in scales):
        return (1,) * len(shape)
    if len(scales) == 2 * len(shape) and set(scales[1::2]) == {1}:  # ModelOpt's blocks
        return scales[::2]
    if config.method == "fbgemm_fp8" and len(shape) == 3 and scales == (shape[0], shape[2], 1):
        return shape[0], 1, shape[2]  # its experts are stored transposed, and these scales are not
    if len(scales) == len(shape):
        return scales
    if scales == shape[:1]:
        return scales + (1,) * (len(shape) - 1)
    if len(shape) == 3 and shape[1] != shape[2]:  # a stack of experts, with a scale for each row or column
        by_axis: dict[Shape, Shape] = {shape[:2]: (*shape[:2], 1), shape[::2]: (shape[0], 1, shape[2])}
        return by_axis.get(scales)
    return None


def _unstated(length: int, count: int) -> int:
    if count not in (1, length) and count == -(-length // _USUAL_BLOCK):
        return _USUAL_BLOCK
    return max(1, length // max(1, count))


_INTEGERS = {"I32": "i", "I64": "q"}
_USUAL_SCHEMES = (IntegerScheme(4), IntegerScheme(8))


def packed_encoding(
    group: WeightGroup,
    scale: Tensor | None,
    zero_point: Tensor | None,
    marker: dict[str, Any],
    config: QuantConfig,
) -> Encoding | None:
    """Describe a weight in one of these formats. Return None for any other weight."""
    tensor = group.tensor
    compressed = leaf_of(tensor.name) == PACKED
    comfy = marker.get("format") in BLOCK_SIZES and tensor.dtype not in WIDE_FLOATS
    if not (compressed or comfy or (tensor.dtype == "U8" and "weight_scale_2" in group.named_after)):
        return None
    if scale is None:
        raise refused(tensor, "is quantised, but its scale is missing")
    if len(tensor.shape) < 2 or (marker and (compressed or not comfy)):
        raise unknown_packing(tensor, scale)
    if compressed and tensor.dtype == "I32":
        return _integers(group, scale, zero_point, config)
    if zero_point:
        raise refused(zero_point, "is a zero point, which this format does not have")
    if comfy:
        return _comfy(group, scale, marker)
    if not compressed and config.method != "modelopt":
        raise refused(
            tensor,
            "is NVFP4, which ModelOpt and ComfyUI store in different orders, and neither ModelOpt's "
            "hf_quant_config.json nor a ComfyUI marker says which this is",
        )
    return _fp4(group, scale, compressed)


def _fp4(group: WeightGroup, scale: Tensor, compressed: bool) -> Encoding:
    """Describe NVFP4 or MXFP4 of compressed-tensors, or else ModelOpt's NVFP4."""
    tensor = group.tensor
    if tensor.dtype == "U8" and scale.dtype == "F8_E4M3":
        size, overall = 16, _global_scale(group, "weight_global_scale" if compressed else "weight_scale_2")
    elif tensor.dtype == "U8" and scale.dtype in ("U8", "F8_E8M0") and compressed:
        size, overall, scale = 32, None, replace(scale, dtype="F8_E8M0")
    else:
        raise unknown_packing(tensor, scale)
    *rows, width = shape = (*tensor.shape[:-1], 2 * tensor.shape[-1])
    if width % size or scale.shape != (*rows, width // size):
        raise _scales_misfit(tensor, shape, scale)
    blocks = (1,) * len(rows) + (size,)
    return Encoding(
        PACKED_E2M1, None, scale, blocks, shape=shape, global_scale=overall, global_divides=compressed
    )


def _comfy(group: WeightGroup, scale: Tensor, marker: dict[str, Any]) -> Encoding:
    """Describe ComfyUI's NVFP4 or MXFP8, whose codes may be padded to whole blocks along both dimensions."""
    tensor, size, fp4 = group.tensor, BLOCK_SIZES[marker["format"]], marker["format"] == "nvfp4"
    scale_type = "F8_E4M3" if fp4 else "F8_E8M0"
    if len(tensor.shape) != 2 or scale.dtype not in ("U8", scale_type):
        raise unknown_packing(tensor, scale)
    if marker.get("group_size") not in (None, size):
        raise refused(tensor, f"is marked with groups of {marker['group_size']}, where its format has {size}")
    stored = (tensor.shape[0], tensor.shape[1] * (2 if fp4 else 1))
    counts = (stored[0], stored[1] // size)
    tiled = tuple(count + -count % tile for count, tile in zip(counts, SCALE_TILE, strict=True))
    if stored[1] % size or scale.shape not in (tiled, (tiled[0] * tiled[1],)):
        raise _scales_misfit(tensor, stored, scale)
    shape = marker.get("orig_shape") or list(stored)
    if not (
        isinstance(shape, list)
        and len(shape) == 2
        and all(type(n) is int and 0 <= padded - n < size for n, padded in zip(shape, stored, strict=True))
    ):
        raise refused(tensor, f"holds {list(stored)} values, but is marked with the shape {shape}")
    return Encoding(
        replace(PACKED_E2M1, high_first=True) if fp4 else None,
        scale=replace(scale, dtype=scale_type, shape=tiled),
        blocks=(1, size),
        shape=tuple(shape),
        swizzled=True,
        global_scale=_global_scale(group, "weight_scale_2") if fp4 else None,
    )


def _global_scale(group: WeightGroup, suffix: str) -> Tensor:
    if (found := group.take(suffix)) is None:
        raise refused(group.tensor, f"is NVFP4, but its {suffix} is missing")
    if found.size != 1 or found.dtype not in WIDE_FLOATS:
        raise refused(found, "is not a single float")
    return found


def _integers(group: WeightGroup, scale: Tensor, zero_point: Tensor | None, config: QuantConfig) -> Encoding:
    """Describe compressed-tensors' `pack-quantized`."""
    tensor, shape = group.tensor, _stated_shape(group)
    if scale.dtype not in WIDE_FLOATS:
        raise unknown_packing(tensor, scale)
    schemes = [
        scheme
        for scheme in config.integer_schemes or _USUAL_SCHEMES
        if tensor.shape == (*shape[:-1], _words(shape[-1], scheme.bits))
    ]
    if len({scheme.bits for scheme in schemes}) != 1:
        raise refused(
            tensor, f"is {list(tensor.shape)}, which does not hold {list(shape)} codes in one certain way"
        )
    if not config.blocks and scale.size:  # groups divide a row evenly
        config = replace(config, blocks=((1, max(1, shape[-1] // (scale.shape or (1,))[-1])),))
    if (blocks := scale_blocks(shape, scale.shape, config)) is None:
        raise _scales_misfit(tensor, shape, scale)
    counts = tuple(-(-length // block) for length, block in zip(shape, blocks, strict=True))
    if zero_point is None and not any(scheme.symmetric for scheme in schemes):
        raise refused(tensor, "is quantised asymmetrically, but its zero point is missing")
    if zero_point and not (
        (zero_point.dtype, zero_point.size) == ("I8", scale.size)
        or (zero_point.dtype, zero_point.shape)
        == ("I32", (*counts[:-2], _words(counts[-2], schemes[0].bits), counts[-1]))
    ):
        raise refused(zero_point, "is not one code for each scale")
    column_groups = _column_groups(group, shape[-1], counts[-1])
    if column_groups is None and all(scheme.reordered for scheme in schemes):
        raise refused(tensor, "is quantised in activation order, but its weight_g_idx is missing")
    packing = Packing(schemes[0].bits)
    return Encoding(packing, zero_point, scale, blocks, shape=shape, column_groups=column_groups)


def _stated_shape(group: WeightGroup) -> Shape:
    if (stated := group.take("weight_shape")) is None:
        raise refused(group.tensor, "is packed, but its weight_shape is missing")
    if (shape := _read_integers(stated, len(group.tensor.shape))) is None or min(shape) < 1:
        raise refused(stated, f"is not the shape of {group.tensor.name}")
    return shape


def _column_groups(group: WeightGroup, columns: int, groups: int) -> Tensor | None:
    if (found := group.take("weight_g_idx")) is None:
        return None
    numbers = set(_read_integers(found, columns) or ())
    if numbers == {-1}:  # compressed-tensors' mark for the usual order
        return None
    if not numbers or min(numbers) < 0 or max(numbers) >= groups:
        raise refused(found, f"does not put each of {columns:,} columns in one of {groups:,} groups")
    return found


def _read_integers(tensor: Tensor, count: int) -> tuple[int, ...] | None:
    if tensor.dtype not in _INTEGERS or tensor.shape != (count,):
        return None
    return struct.unpack(f"<{count}{_INTEGERS[tensor.dtype]}", tensor.source.peek(tensor.start, tensor.bytes))


def _words(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def _scales_misfit(tensor: Tensor, shape: Shape, scale: Tensor) -> Exception:
    return refused(tensor, f"holds {list(shape)} values, which its scales of {list(scale.shape)} do not fit")
