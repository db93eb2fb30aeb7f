"""The variants that `convert` writes. Each is one entry of `VARIANTS`: a scheme, and a layout that stores it.

Planning needs no numpy: the arithmetic of the schemes is in `arithmetic.py`.
"""

from __future__ import annotations

import functools
import json
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from prep.checkpoints.architectures import Shape
from prep.checkpoints.header import MARKER, Spec
from prep.quant.weights import SCALE_TILE, Weight

if TYPE_CHECKING:
    from prep.core.arrays import Array

ROTATION_SIZES = (256, 64, 16)


@dataclass(frozen=True)
class CodeType:
    """The numbers that a code can stand for."""

    bits: int
    largest: float
    smallest: float
    mantissa: int | None = None
    """For floats: the bits of the mantissa. None for integers."""
    smallest_normal: float = 0


INT8 = CodeType(8, 127, -128)
INT4 = CodeType(4, 7, -8)
E4M3 = CodeType(8, 448, -448, 3, 2**-6)
E2M1 = CodeType(4, 6, -6, 1, 1.0)


@dataclass(frozen=True)
class Scheme:
    codes: CodeType
    scale_rule: str
    """The name of the entry in `arithmetic.RULES` that turns each block's largest magnitude into its scale."""
    block: tuple[int, int | None] = (1, None)
    """The rows and columns that share a scale. None stands for a whole row."""
    needs_peak: bool = False
    """Whether the rule uses the whole weight's largest magnitude, which takes a pass of its own."""
    rotates: bool = False
    searches: bool = False
    """Whether scales near the rule's are tried too."""

    def rotation(self, columns: int) -> int | None:
        """Return the size of the Hadamard rotation for a weight of this width, if there is one."""
        for size in ROTATION_SIZES if self.rotates else ():
            if columns % size == 0:
                return size
        return None

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        return shape[0] // self.block[0], shape[1] // (self.block[1] or shape[1])

    def misfit(self, shape: tuple[int, ...]) -> str | None:
        """Say why a weight of this shape cannot be quantised, if it cannot."""
        for side, length, block in zip(("height", "width"), shape, self.block, strict=True):
            if length % (block or 1):
                return f"a {side} of {length}, which is no multiple of {block}"
        return "no group size divides its width" if self.rotates and not self.rotation(shape[1]) else None


class Quantised(NamedTuple):
    codes: Array
    """One byte for each value."""
    scales: Array
    overall: float
    """NVFP4's second scale."""
    squared_error: float
    squared_norm: float


class WeightLayout(Protocol):
    @property
    def scheme(self) -> Scheme: ...

    @property
    def metadata(self) -> Mapping[str, str]:
        """Added to the header of each file."""

    def misfit(self, shape: tuple[int, ...]) -> str | None:
        """Say why the format cannot hold a weight of this shape, if it cannot."""

    def specs(self, weight: Weight) -> list[Spec]:
        """List the tensors that a weight becomes, its codes first."""

    def pack(self, codes: Array) -> Array:
        """Turn 4-bit codes, one in each byte, into the bytes of the file."""

    def companions(self, weight: Weight, scales: Array, overall: float) -> list[Any]:
        """Return the bytes of the tensors after the codes."""


def pack_nibbles(codes: Array, first_is_high: bool = False) -> Array:
    """Join each two codes of 4 bits into a byte."""
    pairs = codes.view("<u2") & 0x0F0F
    packed: Array = (pairs << 4 | pairs >> 8 if first_is_high else pairs | pairs >> 4).astype("u1")
    return packed


@dataclass(frozen=True)
class ComfyLayout:
    format: str
    scheme: Scheme
    dtype: str
    """Of the codes in the file."""
    metadata: Mapping[str, str] = field(default_factory=dict)

    def misfit(self, shape: tuple[int, ...]) -> str | None:
        # ComfyUI would pad the rows too to a multiple of the block.
        block = self.scheme.block[1]
        return (
            replace(self.scheme, block=(block or 1, block)).misfit(shape)
            if block
            else self.scheme.misfit(shape)
        )

    def specs(self, weight: Weight) -> list[Spec]:
        layer = weight.name.removesuffix(".weight")
        return [
            Spec(layer + ending if ending else weight.name, dtype, shape)
            for ending, dtype, shape in self._tensors(weight.shape)
        ]

    @functools.cached_property
    def _tensors(self) -> Callable[[Shape], list[tuple[str, str, Shape]]]:
        """By a weight's shape: the ending, type and shape of its codes, which keep its name, scales and marker."""
        scheme = self.scheme

        def tensors(shape: Shape) -> list[tuple[str, str, Shape]]:
            codes = "", self.dtype, (shape[0], shape[1] * scheme.codes.bits // 8)
            marker = MARKER, "U8", (len(self._marker(shape)),)
            if not scheme.block[1]:
                return [codes, (".weight_scale", "F32", () if scheme.needs_peak else (shape[0], 1)), marker]
            tiled = _padded(*scheme.scale_shape(shape))
            if scheme.codes.bits == 8:
                return [codes, (".weight_scale", "U8", tiled), marker]
            return [codes, (".weight_scale", "F8_E4M3", tiled), (".weight_scale_2", "F32", ()), marker]

        return functools.cache(tensors)

    def pack(self, codes: Array) -> Array:
        return pack_nibbles(codes, first_is_high=True)

    def companions(self, weight: Weight, scales: Array, overall: float) -> list[Any]:
        marker = self._marker(weight.shape)
        if not self.scheme.block[1]:
            return [scales[:1] if self.scheme.needs_peak else scales, marker]
        second = [struct.pack("<f", overall)] if self.scheme.needs_peak else []
        return [_swizzled(scales), *second, marker]

    @functools.cached_property
    def _marker(self) -> Callable[[Shape], bytes]:
        def marker(shape: Shape) -> bytes:
            size = self.scheme.rotation(shape[1])
            rotated = {"convrot": True, "convrot_groupsize": size} if size else {}
            return json.dumps({"format": self.format} | rotated).encode()

        return functools.cache(marker)


def _padded(rows: int, columns: int) -> tuple[int, int]:
    return rows + -rows % SCALE_TILE[0], columns + -columns % SCALE_TILE[1]


def _swizzled(scales: Array) -> Array:
    """Put block scales in the order that cuBLAS reads: tiles of 128 by 4, with rows 32 apart side by side."""
    import numpy as np

    padded = np.zeros(_padded(*scales.shape), np.uint8)
    padded[: len(scales), : scales.shape[1]] = scales
    tiles = padded.reshape(len(padded) // 128, 4, 32, -1, 4)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(-1)


SCALE_TYPES = {"nvfp4": ("F8_E4M3", "torch.float8_e4m3fn"), "mxfp4": ("U8", "torch.uint8")}


@dataclass(frozen=True)
class CompressedLayout:
    format: str
    scheme: Scheme
    strategy: str
    activations: Mapping[str, Any] | None = None
    """How the server groups a layer's inputs to quantise them as it runs, if it does."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    dtype: str = "BF16"
    """The model's float type, which its scales have too."""

    def with_groups_of(self, size: int) -> CompressedLayout:
        return replace(self, scheme=replace(self.scheme, block=(1, size)))

    def misfit(self, shape: tuple[int, ...]) -> str | None:
        return self.scheme.misfit(shape)

    def specs(self, weight: Weight) -> list[Spec]:
        name, (rows, columns), codes = weight.name, weight.shape, self.scheme.codes
        scale_type = SCALE_TYPES.get(self.scheme.scale_rule, [self.dtype])[0]
        scale = Spec(f"{name}_scale", scale_type, self.scheme.scale_shape(weight.shape))
        if codes.bits == 8:
            return [Spec(name, "F8_E4M3" if codes.mantissa else "I8", weight.shape), scale]
        if codes.mantissa is None:
            return [
                Spec(f"{name}_packed", "I32", (rows, columns // 8)),
                scale,
                Spec(f"{name}_shape", "I64", (2,)),
            ]
        overall = [Spec(f"{name}_global_scale", "F32", (1,))] if self.scheme.needs_peak else []
        return [Spec(f"{name}_packed", "U8", (rows, columns // 2)), scale, *overall]

    def pack(self, codes: Array) -> Array:
        # Integers are stored with 8 added, which in 4 bits flips the sign bit.
        return pack_nibbles(codes) ^ 0x88 if self.scheme.codes.mantissa is None else pack_nibbles(codes)

    def companions(self, weight: Weight, scales: Array, overall: float) -> list[Any]:
        if self.scheme.needs_peak:
            return [scales, struct.pack("<f", overall)]
        return [scales, struct.pack("<2q", *weight.shape)] if self.format == "pack-quantized" else [scales]


GROUP_SIZES = (128, 64, 32)
"""Those for which vLLM has fast kernels."""
GROUP_SIZE = GROUP_SIZES[0]


@dataclass(frozen=True)
class Variant:
    name: str
    readers: str
    """The programs that load it, for the summary."""
    layout: WeightLayout | None = None
    """How it stores quantised layers. None for a plain cast."""
    dtype: str = "BF16"
    """The type of a plain cast or a served folder, and of dequantised weights that are not quantised again."""
    takes_group_size: bool = False

    @property
    def is_plain(self) -> bool:
        return self.layout is None

    @property
    def is_served(self) -> bool:
        """Whether it is in the compressed-tensors format, and so always a model folder."""
        return isinstance(self.layout, CompressedLayout)

    @property
    def has_groups(self) -> bool:
        """Whether it is served in 4 bits, where a search for the groups' scales and calibration pay."""
        return isinstance(self.layout, CompressedLayout) and self.layout.scheme.codes.bits == 4

    def searching(self) -> Variant:
        assert isinstance(self.layout, CompressedLayout)
        return replace(self, layout=replace(self.layout, scheme=replace(self.layout.scheme, searches=True)))

    def with_groups_of(self, size: int) -> Variant:
        if not (self.takes_group_size and isinstance(self.layout, CompressedLayout)):
            return self
        return replace(self, layout=self.layout.with_groups_of(size))

    def served_in(self, dtype: str) -> Variant:
        """Return a served variant for a model of this type. Loaders do not run 4-bit floats in float16."""
        assert isinstance(self.layout, CompressedLayout)
        dtype = "BF16" if dtype == "F16" and self.layout.scheme.codes is E2M1 else dtype
        return replace(self, dtype=dtype, layout=replace(self.layout, dtype=dtype))


_ANY = "any program that reads safetensors"
_NOT_PLAIN = "not transformers, diffusers or vLLM"
_COMFY = f"ComfyUI; {_NOT_PLAIN}"
_SERVERS = "vLLM, and transformers with compressed-tensors installed"
_CONVROT_METADATA = {"quantization_format": "int8_convrot", "convrot_format": "comfy_quant_v1"}
_PER_TOKEN, _PER_128 = {"strategy": "token"}, {"strategy": "group", "group_size": 128}

VARIANTS = {
    variant.name: variant
    for variant in (
        Variant("bf16", _ANY),
        Variant(
            "int8_convrot",
            f"ComfyUI and WanGP; {_NOT_PLAIN}",
            ComfyLayout("int8_tensorwise", Scheme(INT8, "float32", rotates=True), "I8", _CONVROT_METADATA),
        ),
        Variant("int8", _COMFY, ComfyLayout("int8_tensorwise", Scheme(INT8, "float32"), "I8")),
        Variant(
            "fp8",
            _COMFY,
            ComfyLayout("float8_e4m3fn", Scheme(E4M3, "one float32", needs_peak=True), "F8_E4M3"),
        ),
        Variant("fp16", _ANY, dtype="F16"),
        Variant(
            "nvfp4", _COMFY, ComfyLayout("nvfp4", Scheme(E2M1, "comfy nvfp4", (1, 16), needs_peak=True), "U8")
        ),
        Variant("mxfp8", _COMFY, ComfyLayout("mxfp8", Scheme(E4M3, "mxfp8", (1, 32)), "F8_E4M3")),
        Variant(
            "fp8_dynamic",
            _SERVERS,
            CompressedLayout("float-quantized", Scheme(E4M3, "half range"), "channel", _PER_TOKEN),
        ),
        Variant(
            "fp8_block",
            _SERVERS,
            CompressedLayout("float-quantized", Scheme(E4M3, "half range", (128, 128)), "block", _PER_128),
        ),
        Variant(
            "w8a8",
            _SERVERS,
            CompressedLayout("int-quantized", Scheme(INT8, "half range"), "channel", _PER_TOKEN),
        ),
        Variant(
            "w4a16",
            _SERVERS,
            CompressedLayout("pack-quantized", Scheme(INT4, "half range", (1, GROUP_SIZE)), "group"),
            takes_group_size=True,
        ),
        Variant(
            "nvfp4a16",
            _SERVERS,
            CompressedLayout(
                "nvfp4-pack-quantized", Scheme(E2M1, "nvfp4", (1, 16), needs_peak=True), "tensor_group"
            ),
        ),
        Variant(
            "mxfp4a16",
            _SERVERS,
            CompressedLayout("mxfp4-pack-quantized", Scheme(E2M1, "mxfp4", (1, 32)), "group"),
        ),
    )
}
DEFAULT_VARIANTS = ("bf16", "int8_convrot")
