"""The architectures that prep writes as GGUF, and what each one's config becomes in the file's metadata.

llama.cpp fixes much that a config may vary. A setting that it would run differently is refused by name.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from prep.core.errors import InputError
from prep.core.untrusted import printable

_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
_GEMMA_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_HEAD_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
_QKV = ("attn_q", "attn_k", "attn_v")
_ROPE_TYPES = ("default", "dynamic", "linear", "yarn")
_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "hidden_act": "silu", "max_position_embeddings": 32768}
_MOST_BLOCKS = _MOST_EXPERTS = 512


@dataclass(frozen=True)
class GgufArchitecture:
    name: str
    """In llama.cpp."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes for the keys that a config leaves out."""
    fixed: Mapping[str, Any] = field(default_factory=lambda: {"hidden_act": "silu"})
    """The settings of which llama.cpp runs only this value."""
    norms: Mapping[str, str] = field(default_factory=lambda: _NORMS)
    """A block's norms, by their names in transformers."""
    biases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The layers that have a bias if a setting is on."""
    rope_types: tuple[str, ...] = _ROPE_TYPES
    interleaves: bool = False
    """Whether RoPE turns neighbouring rows of a head together, where transformers pairs its two halves."""
    fuses: bool = False
    """Whether Q, K and V are one matrix, and so are the gate and the up projection."""
    free_head_size: bool = True
    """Whether the heads together may be wider or narrower than the model."""
    has_experts: bool = False
    norm_offset: float = 0
    """What transformers adds to a norm's weight as it runs, and the file has added already."""
    window_period: int = 0
    """If llama.cpp slides a window: by default, every so many blocks one attends to all tokens."""
    scales_by_width_at: int = 0
    """The depth by which llama.cpp knows Gemma 27B, whose attention is scaled by width over heads."""


_LLAMA = GgufArchitecture(
    "llama",
    {"max_position_embeddings": 2048},
    rope_types=(*_ROPE_TYPES, "llama3", "longrope"),
    interleaves=True,
)
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "num_key_value_heads": 32, "qkv_bias": True}
_ALL_SPARSE = {"hidden_act": "silu", "decoder_sparse_step": 1, "mlp_only_layers": []}
_QWEN_MOE = _QWEN | _ALL_SPARSE | {"norm_topk_prob": False}
_GEMMA_FIXED = {"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False}
_GEMMA = _GEMMA_FIXED | {
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
    "sliding_window": 4096, "tie_word_embeddings": True,
}  # fmt: skip
_GEMMA3 = GgufArchitecture(
    "gemma3",
    _GEMMA | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6},
    _GEMMA_FIXED | {"attn_logit_softcapping": None},
    _GEMMA_NORMS | _HEAD_NORMS,
    rope_types=("default", "linear"),
    norm_offset=1,
    window_period=6,
    scales_by_width_at=62,
)

ARCHITECTURES = {
    "llama": replace(
        _LLAMA,
        biases={"attention_bias": (*_QKV, "attn_output"), "mlp_bias": ("ffn_gate", "ffn_up", "ffn_down")},
    ),
    "mistral": replace(_LLAMA, defaults=_MISTRAL | {"sliding_window": 4096}),
    "mixtral": replace(
        _LLAMA,
        defaults=_MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2},
        has_experts=True,
    ),
    "qwen2": GgufArchitecture("qwen2", _QWEN, biases={"qkv_bias": _QKV}, free_head_size=False),
    "qwen2_moe": GgufArchitecture(
        "qwen2moe",
        _QWEN_MOE | {"num_key_value_heads": 16, "num_experts_per_tok": 4},
        _ALL_SPARSE | {"norm_topk_prob": False},
        biases={"qkv_bias": _QKV},
        free_head_size=False,
        has_experts=True,
    ),
    "qwen3": GgufArchitecture("qwen3", _QWEN | {"head_dim": 128}, norms=_NORMS | _HEAD_NORMS),
    "qwen3_moe": GgufArchitecture(
        "qwen3moe",
        _QWEN_MOE | {"num_key_value_heads": 4, "num_experts_per_tok": 8},
        _ALL_SPARSE | {"norm_topk_prob": True},
        _NORMS | _HEAD_NORMS,
        has_experts=True,
    ),
    "gemma2": GgufArchitecture(
        "gemma2",
        _GEMMA
        | {"max_position_embeddings": 8192, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        _GEMMA_FIXED | {"tie_word_embeddings": True},
        _GEMMA_NORMS,
        norm_offset=1,
        window_period=2,
        scales_by_width_at=46,
    ),
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3,
    "phi3": GgufArchitecture(
        "phi3",
        {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        rope_types=("default", "longrope"),
        fuses=True,
        free_head_size=False,
    ),
}
"""By transformers' `model_type`."""


@dataclass(frozen=True)
class Hyperparameters:
    """A model as llama.cpp is to run it."""

    architecture: GgufArchitecture
    config: Mapping[str, Any]
    """Its language model's, with the defaults."""
    metadata: Mapping[str, Any]
    """Without the architecture's name before each key."""
    rope_factors: Mapping[str, list[float]]
    """Tensors that divide RoPE's frequencies, by name."""
    query_factor: float = 1
    """What the queries are multiplied by, so that llama.cpp's fixed scale of attention gives the config's."""
    warnings: tuple[str, ...] = ()

    def __getitem__(self, key: str) -> Any:
        return self.metadata[key]


def hyperparameters(config: Mapping[str, Any], shown: str) -> Hyperparameters:
    """Translate a config of transformers. Raise if llama.cpp would not run the model as transformers does."""
    kind = str(config.get("model_type"))
    if kind not in ARCHITECTURES:
        raise InputError(
            f"{shown} has the architecture {printable(kind)}. GGUF files are written and read for "
            f"{', '.join(ARCHITECTURES)}."
        )
    architecture, text = ARCHITECTURES[kind], config.get("text_config")
    config = {**_DEFAULTS, **architecture.defaults, **config, **(text if isinstance(text, dict) else {})}
    try:
        if "auto_map" in config and kind != "phi3":  # whose code transformers has taken over
            raise _Unrunnable("auto_map", "code of its own")
        return _translated(architecture, config)
    except _Unrunnable as error:
        name, value = error.args
        raise InputError(
            f"The config of {shown} has {name}={printable(str(value))[:80]}, "
            f"which llama.cpp's {architecture.name} cannot run as transformers does."
        ) from None


class _Unrunnable(Exception):
    """Holds a setting's name and its value."""


def _positive(config: Mapping[str, Any], key: str, kind: type = int, limit: int = 2**31) -> Any:
    value = config.get(key)
    if type(value) not in (int, kind) or not 0 < value <= limit:  # type: ignore[operator]
        raise _Unrunnable(key, value)
    return kind(value)


def _table(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := config.get(key) or {}, dict):
        raise _Unrunnable(key, value)
    return value


def _translated(architecture: GgufArchitecture, config: Mapping[str, Any]) -> Hyperparameters:
    for key, value in architecture.fixed.items():
        if (config.get(key) or None) != (value or None):
            raise _Unrunnable(key, config.get(key))
    if config.get("is_causal") is False:
        raise _Unrunnable("is_causal", False)
    width, heads = _positive(config, "hidden_size"), _positive(config, "num_attention_heads")
    head_size = _positive(config, "head_dim") if config.get("head_dim") else width // heads
    if head_size % 2 or not (head_size and (architecture.free_head_size or head_size * heads == width)):
        raise _Unrunnable("head_dim", head_size)
    depth, context = (
        _positive(config, "num_hidden_layers", limit=_MOST_BLOCKS),
        _positive(config, "max_position_embeddings"),
    )
    rope, factors = _rope(architecture, config, head_size, context)
    metadata = {
        "block_count": depth,
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": _positive(config, "intermediate_size"),
        "vocab_size": _positive(config, "vocab_size", limit=1 << 22),
        "attention.head_count": heads,
        "attention.head_count_kv": _positive(config, "num_key_value_heads")
        if config.get("num_key_value_heads")
        else heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": _positive(config, "rms_norm_eps", float),
        **rope,
        **(_experts(architecture, config) if architecture.has_experts else {}),
    }
    warnings = []
    if factors.get("rope_factors_long.weight") != factors.get("rope_factors_short.weight"):
        warnings.append(
            "llama.cpp chooses LongRoPE's factors by the size of its context, and transformers by the text's length. "
            f"They agree on short texts only with -c {metadata['rope.scaling.original_context_length']} or less."
        )
    found = Hyperparameters(architecture, config, metadata, factors, warnings=tuple(warnings))
    return _with_gemmas_attention(found) if architecture.window_period else _within_window(found)


def _experts(architecture: GgufArchitecture, config: Mapping[str, Any]) -> dict[str, int]:
    count = "num_experts" if "num_experts" in config else "num_local_experts"
    experts = _positive(config, count, limit=_MOST_EXPERTS)
    found = {
        "expert_count": experts,
        "expert_used_count": _positive(config, "num_experts_per_tok", limit=experts),
    }
    if architecture.name != "llama":
        found["expert_feed_forward_length"] = _positive(config, "moe_intermediate_size")
    if architecture.name == "qwen2moe":
        found["expert_shared_feed_forward_length"] = _positive(config, "shared_expert_intermediate_size")
    return found


def _within_window(model: Hyperparameters) -> Hyperparameters:
    """End the context where a sliding window would begin to matter, since llama.cpp attends to all tokens."""
    config, metadata = model.config, dict(model.metadata)
    if model.architecture.name == "phi3":
        metadata["attention.sliding_window"] = 0  # older releases of llama.cpp require the key
    slides = config.get("sliding_window") and config.get("use_sliding_window", True)
    if not slides or (window := _positive(config, "sliding_window")) >= model["context_length"]:
        return replace(model, metadata=metadata)
    warning = (
        f"llama.cpp has no sliding window for this architecture, so the file states a context of {window:,} "
        f"tokens, within which it equals the model, and not {model['context_length']:,}."
    )
    return replace(model, metadata=metadata | {"context_length": window}, warnings=(*model.warnings, warning))


def _with_gemmas_attention(model: Hyperparameters) -> Hyperparameters:
    architecture, config, depth = model.architecture, model.config, model["block_count"]

    def layer_types(period: int) -> list[str]:
        return ["sliding_attention" if (n + 1) % period else "full_attention" for n in range(depth)]

    period, metadata = architecture.window_period, dict(model.metadata)
    if given := config.get("layer_types"):
        if not (period := next((n for n in (period, *range(1, depth + 2)) if layer_types(n) == given), 0)):
            raise _Unrunnable("layer_types", given)
    elif architecture.name == "gemma3" and "sliding_window_pattern" in config:
        period = _positive(config, "sliding_window_pattern")
    metadata["attention.sliding_window"] = _positive(config, "sliding_window")
    if period != architecture.window_period:
        metadata["attention.sliding_window_pattern"] = period
    for key in "attn_logit_softcapping", "final_logit_softcapping":
        if config.get(key) or key in architecture.defaults:
            metadata[key] = _positive(config, key, float)
    assumed = model["attention.key_length"]
    if depth == architecture.scales_by_width_at:
        assumed = model["embedding_length"] // model["attention.head_count"]
    factor = math.sqrt(assumed / _positive(config, "query_pre_attn_scalar", float))
    return replace(model, metadata=metadata, query_factor=factor)


_ORIGINAL = "original_max_position_embeddings"
_ROPE_FIXED = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mrope_section": None}


def _rope(
    architecture: GgufArchitecture, config: Mapping[str, Any], head_size: int, context: int
) -> tuple[dict[str, Any], dict[str, list[float]]]:
    """Return RoPE's metadata and its tensors, from the keys of transformers 4 or 5."""
    older, newer = (_table(config, key) for key in ("rope_scaling", "rope_parameters"))
    given = _table(newer, "full_attention") | older if architecture.name == "gemma3" else older or newer
    if older and "rope_theta" not in given and newer.get("rope_theta") not in (None, config["rope_theta"]):
        raise InputError(
            "The config has both rope_scaling and rope_parameters, and transformers then forgets the rope_theta of "
            "the latter.\nMove the keys of rope_scaling into rope_parameters."
        )
    rope = {
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
        _ORIGINAL: context,
        **{key: value for key, value in given.items() if value is not None},
        **({_ORIGINAL: config[_ORIGINAL]} if config.get(_ORIGINAL) else {}),
    }
    kind = rope.get("rope_type", rope.get("type", "default"))
    if "full_attention" in rope or (architecture.name == "gemma3" and "rope_type" in newer):
        raise _Unrunnable("rope_parameters", newer)
    kind = "longrope" if architecture.name == "phi3" and kind in ("su", "yarn") else kind
    if kind not in architecture.rope_types:
        raise _Unrunnable("rope_type", kind)
    fixed = _ROPE_FIXED | ({} if architecture.name == "phi3" else {"partial_rotary_factor": 1})
    for key, value in fixed.items():
        if rope.get(key, value) != value:
            raise _Unrunnable(key, rope[key])
    base = _positive(rope, "rope_theta", float, 2**64)
    size = int(head_size * _positive(rope, "partial_rotary_factor", float, 1))
    metadata: dict[str, Any] = {"rope.dimension_count": size, "rope.freq_base": base}
    if architecture.name == "gemma3":
        local = {
            "rope_theta": config.get("rope_local_base_freq", 1e4),
            **_table(newer, "sliding_attention"),
        }
        if local.get("rope_type", "default") != "default":
            raise _Unrunnable("sliding_attention", local)
        metadata["rope.freq_base_swa"] = _positive(local, "rope_theta", float)
    if kind in ("default", "dynamic"):  # the latter changes only past the stated context
        return metadata, {}
    original = _positive(rope, _ORIGINAL)
    factor = _positive({"factor": context / original} | rope, "factor", float)
    if kind == "llama3":
        return metadata, {"rope_freqs.weight": _llama3_factors(rope, base, size, factor, original)}
    metadata["rope.scaling.type"] = kind
    if kind == "linear":
        return metadata | {"rope.scaling.factor": factor}, {}
    metadata["rope.scaling.original_context_length"] = original
    if kind == "yarn":
        if (extra := _yarn_attention(rope, factor)) != 1:
            metadata["rope.scaling.attn_factor"] = extra
        return metadata | {"rope.scaling.factor": factor}, {}
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    metadata["rope.scaling.attn_factor"] = _positive(
        {"attention_factor": usual} | rope, "attention_factor", float
    )
    return metadata, {
        f"rope_factors_{length}.weight": _listed_factors(rope, f"{length}_factor", size // 2)
        for length in ("long", "short")
    }


def _llama3_factors(
    rope: Mapping[str, Any], base: float, size: int, factor: float, original: int
) -> list[float]:
    """Slow the long waves by `factor`, keep the short ones, and blend those between."""
    low, high = (_positive(rope, f"{end}_freq_factor", float) for end in ("low", "high"))
    turns = (original / (2 * math.pi * base ** (at / size)) for at in range(0, size, 2))
    kept = (0 if each <= low else 1 if each >= high else (each - low) / (high - low) for each in turns)
    return [1 / (share + (1 - share) / factor) for share in kept]


def _yarn_attention(rope: Mapping[str, Any], factor: float) -> float:
    """Return the config's factor on queries and keys, over the usual one that llama.cpp applies by itself."""

    def usual(weight: float = 1) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if "attention_factor" in rope:
        return float(_positive(rope, "attention_factor", float) / usual())
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (usual(_positive(rope, key, float)) for key in ("mscale", "mscale_all_dim"))
        return above / below / usual()
    return 1


def _listed_factors(rope: Mapping[str, Any], key: str, count: int) -> list[float]:
    if not isinstance(factors := rope.get(key), list) or len(factors) != count:
        raise _Unrunnable(key, factors)
    return [_positive({key: each}, key, float) for each in factors]
