"""A source's weights, how quantised ones are encoded, and the quantisation settings in its config.

Each setting is used, is known to leave the weights as they are, or is refused.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from prep.checkpoints.checkpoint import Checkpoint
from prep.checkpoints.configs import CONFIG_KEYS
from prep.checkpoints.folders import read_json
from prep.checkpoints.header import FP8, WIDE_FLOATS, Tensor
from prep.checkpoints.model import Model
from prep.core.errors import InputError
from prep.core.untrusted import printable
from prep.stores.files import Input

SCALE_TILE = (128, 4)
"""The rows and columns of a tile of swizzled scales, as cuBLAS reads them."""


TILE = 256
"""The columns of an update that are worked on together, so that the right factor stays in the cache."""
RANK_STEP = 8


@dataclass(frozen=True)
class Packing:
    """How the codes of a row share bytes. The first is in the lowest bits, unless `high_first`."""

    bits: int
    floats: bool = False
    """Whether they are E2M1 floats. Otherwise they are integers, stored with half their range added."""
    high_first: bool = False


PACKED_E2M1 = Packing(4, floats=True)


@dataclass(frozen=True)
class Encoding:
    """The steps from stored codes to values, in order, and then the details of those steps."""

    packing: Packing | None = None
    zero_point: Tensor | None = None
    scale: Tensor | None = None
    blocks: tuple[int, ...] = ()
    """Along each dimension, how many codes share a scale and a zero point."""
    rotation: int | None = None
    """The group size of a Hadamard rotation to undo."""
    column_scale: Tensor | None = None
    """SmoothQuant's and AWQ's factor on the layer's input, which a plain weight has in its columns."""
    shape: tuple[int, ...] | None = None
    """The weight's shape, where packing or padding gives its tensor another."""
    swizzled: bool = False
    """Whether the scales lie in tiles of `SCALE_TILE`."""
    global_scale: Tensor | None = None
    """One number that multiplies each scale, or with `global_divides` divides it."""
    global_divides: bool = False
    column_groups: Tensor | None = None
    """The block of each column, where blocks are not runs of columns (GPTQ's activation order)."""


@dataclass(frozen=True)
class Update:
    """What an adapter adds to a weight: `scale` times the product of `up` and `down`, or times `up` alone."""

    up: Tensor
    down: Tensor | None
    scale: float
    transposed: bool = False
    """Whether the weight has a row for each input, as an embedding and GPT-2's Conv1D do."""
    magnitude: Tensor | None = None
    """DoRA's norm for each output, to which the sum is rescaled."""
    experts: int = 0
    """If the weight is a stack of matrices, their number. The factors then hold a pair for each."""
    rows: tuple[int, ...] = ()
    """If any, the rows of the weight whose place those of `up` take."""

    @property
    def rank(self) -> int:
        return self.down.shape[0] // (self.experts or 1) if self.down else 0


class Weight:
    __slots__ = (
        "component",
        "dtype",
        "encoding",
        "floating",
        "key",
        "layer",
        "name",
        "shape",
        "size",
        "stack",
        "tensor",
        "updates",
    )

    def __init__(self, tensor: Tensor, encoding: Encoding | None = None, component: str = "") -> None:
        """`component` is its folder in a pipeline."""
        self.tensor, self.encoding, self.component, self.name = tensor, encoding, component, tensor.name
        self.key = f"{component}/{tensor.name}" if component else tensor.name
        """A name that is unique in a whole pipeline."""
        self.layer = self.key.removesuffix(".weight")
        self.shape = encoding.shape if encoding and encoding.shape else tensor.shape
        self.updates: tuple[Update, ...] = ()
        self.stack: Weight | None = None
        """For an expert's matrix: the 3-D weight that it was split from."""
        self.dtype = tensor.dtype
        """Its type in the model, which it keeps when an adapter replaces its tensor."""
        self.size = math.prod(self.shape)
        self.floating = encoding is not None or tensor.dtype in WIDE_FLOATS or tensor.dtype in FP8

    @property
    def names(self) -> tuple[str, ...]:
        """What a user's pattern is matched against."""
        own = self.key, self.layer, self.name, self.name.removesuffix(".weight")
        return own[: 4 if self.component else 2] + (self.stack.names if self.stack else ())


@dataclass(frozen=True)
class Merged:
    model: Model
    """The source, with the config and the tokenizer that fit the merged weights."""
    weights: list[Weight]
    inputs: list[Input] = field(default_factory=list)
    """What shapes the bytes besides the source's weights."""
    changes_companions: bool = False
    stats: dict[str, Any] = field(default_factory=dict)


_ANY = None
"""As a setting's allowed values: it says which layers are quantised, or concerns only activations."""
Allowed = Mapping[str, Any]

_REORDERED = (True, "group", "dynamic")
"""The values of `actorder` that need a `weight_g_idx`."""
_WEIGHTS: Allowed = {
    "type": ("int", "float"),
    "num_bits": range(2, 9),
    "strategy": ("tensor", "channel", "group", "tensor_group", "block"),
    "actorder": (False, "weight", "static", *_REORDERED),
    "dynamic": (False,),
    **dict.fromkeys(["symmetric", "group_size", "block_structure", "scale_dtype", "zp_dtype"], _ANY),
    **dict.fromkeys(["observer", "observer_kwargs"], _ANY),
}
_FORMATS = (
    "dense",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp8-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)
_GROUP: Allowed = {
    "weights": _WEIGHTS,
    "format": _FORMATS,
    **dict.fromkeys(["targets", "input_activations", "output_activations"], _ANY),
}
_COMMON: Allowed = dict.fromkeys(
    [
        *("quant_method", "version", "producer", "ignore", "ignored_layers", "exclude_modules"),
        *("modules_to_not_convert", "modules_to_convert", "activation_scheme", "activation_scale_ub"),
        *("kv_cache_scheme", "kv_cache_quant_algo", "dequantize", "run_compressed"),
        *("use_optimized_inference", "packed_modules_mapping", "is_checkpoint_fp8_serialized"),
    ],
    _ANY,
)
_FP8: Allowed = {
    "weight_block_size": _ANY,
    "weight_per_tensor": _ANY,
    "act_per_tensor": _ANY,
    "fmt": ("e4m3", "e5m2", "float8_e4m3fn"),
    "scale_fmt": ("float", "ue8m0"),
    "expert_dtype": ("fp8", "fp4"),
    "store_dtype": ("fp8", "fp4"),
}
_MODELOPT_LAYER: Allowed = {
    "quant_algo": (
        *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "fp8_pb_wo", "FP8_PB_WO", "MXFP8"),
        *("W8A16", "W8A8_SQ_PER_CHANNEL", "NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "MIXED_PRECISION"),
    ),
    "group_size": _ANY,
    "has_zero_point": (False,),
    "pre_quant_scale": _ANY,
}
_METHODS: dict[str, Allowed] = {
    "fp8": _FP8,
    "mxfp8": _FP8,
    "fbgemm_fp8": {},
    "w8a8_int8": {"is_dynamic": _ANY},
    "compressed-tensors": {
        "config_groups": {"*": _GROUP},
        "format": _FORMATS,
        "quantization_status": ("compressed", "frozen"),
        "global_compression_ratio": _ANY,
        "sparsity_config": {
            "format": ("dense",),
            **dict.fromkeys(["global_sparsity", "sparsity_structure", "targets", "ignore"], _ANY),
            "registry_requires_subclass": _ANY,
        },
    },
    "modelopt": {
        **_MODELOPT_LAYER,
        "quantized_layers": {"*": _MODELOPT_LAYER},
        "config_groups": {"*": {**_GROUP, **_MODELOPT_LAYER}},
    },
}


@dataclass(frozen=True)
class IntegerScheme:
    bits: int
    symmetric: bool = True
    reordered: bool = False


@dataclass(frozen=True)
class QuantConfig:
    method: str | None = None
    """None where the source has no settings."""
    blocks: tuple[tuple[int, int], ...] = ()
    """The stated shapes of the blocks that share a scale."""
    exponent_scales: bool = False
    """Whether a scale that is stored as a byte is a power of two."""
    kv_cache: bool = False
    integer_schemes: tuple[IntegerScheme, ...] = ()
    """Those of the config's groups of layers that have integer weights."""


def stated_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the source's quantisation settings, from its config or from ModelOpt's own file."""
    config = checkpoint.read_config()
    for holder in (config, *config.values()):
        for key in CONFIG_KEYS if isinstance(holder, dict) else ():
            if isinstance(found := holder.get(key), dict) and found:
                return _with_method(found, key)
    if blob := checkpoint.folder.blob("hf_quant_config.json"):
        return _with_method(read_json(blob), "")
    return {}


def _with_method(settings: dict[str, Any], key: str) -> dict[str, Any]:
    if isinstance(inner := settings.get("quantization"), dict):  # ModelOpt's own layout
        return (
            {"quant_method": "modelopt"} | {k: v for k, v in settings.items() if k != "quantization"} | inner
        )
    if key == "compression_config":
        return {"quant_method": "compressed-tensors"} | settings
    return {"quant_method": "modelopt"} | settings if "quant_algo" in settings else settings


def understand(settings: dict[str, Any], source: str) -> QuantConfig:
    """Check every setting, and return those that decoding needs."""
    if not settings:
        return QuantConfig()
    method = str(settings.get("quant_method", "fp8"))
    if method not in _METHODS:
        named = {"gptq": "GPTQ", "awq": "AWQ"}.get(method, printable(method))
        raise InputError(
            f"{source} is quantised with {named}, which prep cannot decode.\nStart from the original weights."
        )
    for name, value in _unknown(settings, {**_COMMON, **_METHODS[method]}):
        raise InputError(
            f"{source} has the quantisation setting {printable(name)}={printable(str(value))[:80]}, which prep "
            "does not understand. It may change what the weights mean.\nStart from the original weights."
        )
    groups = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values() if group]
    shapes: list[Any] = [
        settings.get("weight_block_size"),
        *(group.get("block_structure") for group in groups),
    ]
    shapes += [[1, each.get("group_size")] for each in (settings, *groups)]
    exponents = settings.get("scale_fmt") == "ue8m0" or "mxfp8" in str(settings).lower()
    return QuantConfig(
        method,
        tuple((shape[0], shape[1]) for shape in shapes if _is_block(shape)),
        exponents,
        bool(settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")),
        tuple(
            IntegerScheme(int(bits), each.get("symmetric") is not False, each.get("actorder") in _REORDERED)
            for each in groups
            if (bits := each.get("num_bits")) and each.get("type") != "float"
        ),
    )


def _unknown(settings: dict[str, Any], allowed: Allowed, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        rule = allowed.get(name, allowed.get("*", ()))
        if rule is _ANY or value in (None, {}, []):
            continue
        if isinstance(rule, Mapping) and isinstance(value, dict):
            yield from _unknown(value, rule, f"{prefix}{name}.")
        elif isinstance(rule, Mapping) or value not in rule:
            yield prefix + name, value


def _is_block(shape: Any) -> bool:
    return isinstance(shape, list) and len(shape) == 2 and all(type(n) is int and n > 0 for n in shape)
