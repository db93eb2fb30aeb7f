"""How transformers and vLLM load a compressed-tensors folder: what its config must tell them, and what they misread."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from prep.checkpoints.architectures import DECODERS, IN_BLOCK, Config, last_word, listed_for
from prep.core.errors import SettingsError
from prep.core.untrusted import printable, some
from prep.quant.experts import has_linear_experts, only_vllm_splits
from prep.quant.layers import (
    INCLUDED,
    LayerChoice,
    expert_groups,
    fused_groups,
    is_fused_experts,
    is_router,
    tower_of,
)
from prep.quant.variants import E2M1, E4M3, SCALE_TYPES, CompressedLayout, Variant
from prep.quant.weights import Weight

Choices = Mapping[str, LayerChoice]

_VERSION = "0.20.1"
"""The release of compressed-tensors whose format this is."""
_TIED_HEADS = ("lm_head", "proj_out", "decoder")
_OUTSIDE_BLOCKS = r"[a-z][a-z_.]*$"
_SAME_EVERYWHERE = re.compile(r"model\.layers\.|(model\.embed_tokens|lm_head)$")
_TOWERS = ("vision_tower", "multi_modal_projector")
"""What transformers calls the towers and projectors of many models, whatever their files call them."""
_ROUTERS = ("gate", "router")
"""transformers renames some routers from one to the other."""
_RENAMED_BY_TRANSFORMERS = {
    "axk2": {"W_down": "mlp.fc1", "W_up": "mlp.fc2"},
    "ergo": {
        "feed_forward.gate_kernel": "mlp.gate.linear",
        "feed_forward.shared_up_proj": "mlp.shared_experts.up_proj",
        "feed_forward.shared_down_proj": "mlp.shared_experts.down_proj",
    },
    "hy_v4": {"linear_gate": "gate_proj"},
}
"""By model type: the end of a name in the file, and the Linear module that transformers makes of it."""
_MISNAMED_IN_VLLM = {"blip-2": [r"re:\.encoder\."], "dbrx": [r"re:.*\.ffn(\.\d+\..*)?$"]}
"""vLLM builds BLIP-2's tower without a name, and DBRX's experts under that of their parent."""
_FUSED = {"q_proj": "qkv_proj", "query": "qkv_proj", "k_proj": "kv_proj", "gate_proj": "gate_up_proj"}
"""What vLLM calls a group of layers, by the first of them. For some models it does not translate `ignore`."""
_ONLY_MIXERS = ("mamba", "falcon_mamba")
"""vLLM takes the mixers of Mamba 1 only unquantised, and these models have no other layer."""
_UNNAMED_IN_VLLM = {
    "aria": r"\.shared_experts\.",
    "axk2": r"\.q_b_proj$",
    "deepseek": r"\.self_attn\.",
    "falcon_h1": r"\.mamba\.",
    "minicpm3": r"\.q_a_proj$",
    "molmo2": r"transformer\.blocks\.",
}
"""By model type, the layers that vLLM builds without their names, so that `ignore` cannot match them."""
BY_REQUEST = re.compile("excluded|like|max_error|multiple|fused")
"""Finds the reasons for leaving a layer that the default rule takes."""
_REFUSAL = {"global_compression_ratio": "for vLLM only: transformers would misread it"}
"""No loader uses this number, and transformers raises with its value if it is none."""
_STACKS_AS_FP8 = {
    "FOR_TRANSFORMERS": {
        "targets": ["re:(?!)experts"],
        "weights": {"num_bits": 8, "type": "float", "strategy": "channel"},
    }
}
"""A group that matches no layer. transformers decodes what it stacks by the first group that mentions experts."""


def unignorable(model_type: str, choices: Choices) -> list[str]:
    """List the layers that are left, and in which vLLM would expect codes all the same."""
    pattern = _UNNAMED_IN_VLLM.get(model_type)
    found = [layer for layer in choices if pattern and re.search(pattern, layer)]
    taken = {last_word(layer) for layer in found if choices[layer].quantise}
    # Falcon-H1's have only the wrong number, so they can be left in all blocks at once.
    return [
        n for n in found if not choices[n].quantise and (model_type != "falcon_h1" or last_word(n) in taken)
    ]


class Reading(NamedTuple):
    """What the config must tell transformers, so that it loads a folder right or not at all."""

    misread: str | None = None
    """What it would get wrong, whatever it is told."""
    dequantize: bool = False
    stacks_as_fp8: bool = False


def transformers_reading(
    variant: Variant, config: Config, choices: Choices, weights: Sequence[Weight]
) -> Reading:
    """Decide how transformers can read a served variant.

    It decodes the tensors that it stacks or joins with code of its own. That takes either packed 4-bit codes, or
    8-bit codes with a scale for each row and plain floats. It drops anything else, often without an error.
    """
    layout = variant.layout
    assert isinstance(layout, CompressedLayout)
    is_linear = has_linear_experts(config) or config.get("model_type") == "llama4"
    if is_linear and any(map(is_fused_experts, weights)):
        return Reading("the stacked experts")  # in a quantised model it looks for them one by one
    quantised = [f"{layer}.weight" for layer, choice in choices.items() if choice.quantise]
    experts = [] if is_linear else [choices[group[0]].quantise for group in expert_groups(choices)]
    if experts and only_vllm_splits(config):
        return Reading("the experts")
    others = {weight.name for weight in weights}.difference(quantised)
    has_floats = not all(experts) or bool(rearranged(config, others, ending=".weight"))
    scheme = layout.scheme
    is_packed = scheme.codes.bits == 4
    if any(experts) and (scheme.block[0] > 1 or scheme.needs_peak or (is_packed and has_floats)):
        return Reading("the experts")
    as_fp8 = scheme.codes is not E4M3 and (has_floats or (any(experts) and not is_packed))
    if cut := rearranged(config, quantised):
        # It cuts their scales too, but only if it keeps the model compressed. Then `ignore` misses what it renames.
        left = (
            layer
            for layer, choice in choices.items()
            if BY_REQUEST.search(choice.reason) and not choice.quantise
        )
        is_whole = not any(IN_BLOCK.match(each) and not (tower_of(each) or is_router(each)) for each in left)
        is_right = is_whole and variant.name in ("fp8_dynamic", "w8a8", "mxfp4a16")
        return Reading(stacks_as_fp8=as_fp8) if is_right else Reading(printable(cut[0]))
    # Only Llama's kind is known to load compressed, though not 4-bit floats in float32. Other models may read,
    # rename, widen or share a weight as they are built.
    is_plain = config.get("model_type") in DECODERS
    dequantize = not is_plain or (scheme.codes is E2M1 and layout.dtype != "BF16")
    return Reading(dequantize=dequantize, stacks_as_fp8=as_fp8)


def quantization_config(
    variant: Variant, config: Config, choices: Choices, weights: Sequence[Weight]
) -> dict[str, Any]:
    """Return a served variant's `quantization_config`. vLLM takes no notice of what it tells transformers."""
    assert isinstance(variant.layout, CompressedLayout)
    quantised = {layer for layer, choice in choices.items() if choice.quantise}
    described = _format_config(
        variant.layout, variant.name, str(config.get("model_type")), weights, quantised
    )
    if (reading := transformers_reading(variant, config, choices, weights)).misread:
        return described | _REFUSAL
    groups = described["config_groups"] | (_STACKS_AS_FP8 if reading.stacks_as_fp8 else {})
    return described | {"config_groups": groups} | ({"dequantize": True} if reading.dequantize else {})


def check_global_scales(variant: Variant, config: Config, choices: Choices) -> None:
    """Refuse NVFP4 for layers that transformers stacks or cuts, unless the user names them: it drops these scales."""
    if not (variant.is_served and variant.layout and variant.layout.scheme.needs_peak):
        return
    chosen = [layer for layer, choice in choices.items() if choice.quantise and choice.reason != INCLUDED]
    cut = dict.fromkeys(
        name.split(".")[-2] for name in rearranged(config, (f"{each}.weight" for each in chosen))
    )
    stacks = expert_groups(chosen) and not (has_linear_experts(config) or only_vllm_splits(config))
    if names := [".experts."] * bool(stacks) + list(cut):
        raise SettingsError(
            f"transformers loads {some(cut) or 'a mixture of experts'} in {variant.name} without an error, and then "
            "computes nonsense.\nChoose w4a16, mxfp4a16 or fp8_dynamic. "
            f"If the folder is for vLLM alone, add include={printable(','.join(names))}"
        )


def loading_stats(
    variant: Variant, config: Config, choices: Choices, weights: Sequence[Weight]
) -> dict[str, Any]:
    """Record what keeps one of the loaders from reading a served variant."""
    stats = {
        "unread_by_transformers": transformers_reading(variant, config, choices, weights).misread,
        "mixers_unread_by_vllm": config.get("model_type") in _ONLY_MIXERS,
    }
    return {name: value for name, value in stats.items() if value}


def rearranged(config: Config, names: Iterable[str], ending: str = "") -> list[str]:
    """List the weights that transformers cuts, joins or turns as it loads them, by patterns with this ending."""
    known = listed_for(config, "rearranged.json")
    patterns = "|".join(each for each in known if each.endswith(ending))
    return [name for name in names if patterns and name.endswith(".weight") and re.search(patterns, name)]


def _format_config(
    layout: CompressedLayout,
    name: str,
    model_type: str,
    weights: Sequence[Weight],
    quantised: Collection[str],
) -> dict[str, Any]:
    """Describe the format, given the names of the quantised layers."""
    codes, (rows, columns) = layout.scheme.codes, layout.scheme.block
    common = {"num_bits": codes.bits, "type": "float" if codes.mantissa else "int", "symmetric": True}
    stored = common | {"dynamic": False, "strategy": layout.strategy}
    stored |= {"block_structure": [rows, columns]} if rows > 1 else {"group_size": columns}
    if layout.scheme.scale_rule in SCALE_TYPES:
        stored["scale_dtype"] = SCALE_TYPES[layout.scheme.scale_rule][1]
    group = {
        "format": layout.format,
        "targets": ["Linear"],
        "weights": stored,
        "input_activations": layout.activations and {**common, "dynamic": True, **layout.activations},
        "output_activations": None,
    }
    ignored = [*_ignored(weights, quantised), *_renamed(model_type, weights, quantised)]
    ignored += () if model_type in DECODERS else _anywhere_in_block(model_type, weights, quantised)
    ignored += _MISNAMED_IN_VLLM.get(model_type, ())
    return {
        "quant_method": "compressed-tensors",
        "version": _VERSION,
        "format": layout.format,
        "quantization_status": "compressed",
        "config_groups": {name.upper(): group},
        "ignore": list(dict.fromkeys(ignored)),
        "kv_cache_scheme": None,
    }


def _ignored(weights: Sequence[Weight], quantised: Collection[str]) -> Iterator[str]:
    """Yield the `ignore` list. A loader expects codes in every Linear module that it does not match.

    Loaders match their own names of modules, which for multimodal models, routers and heads are not always
    those of the file. So these layers get a pattern too, on the part of the name that loaders keep.
    """
    left = [w.layer for w in weights if len(w.shape) == 2 and w.layer != w.key and w.layer not in quantised]
    if "lm_head" not in quantised:
        yield "lm_head"  # a tied head is a Linear module without a tensor in the file
    yield from left
    endings = {ending for layer in quantised for name in _with_fused(layer) for ending in _endings(name)}
    segments = {segment for layer in quantised for segment in layer.split(".")}
    renamed = not all(layer.startswith("model.layers.") for layer in quantised)
    for layer in left:
        if (tower := tower_of(layer)) and tower not in segments:
            yield rf"re:(.*\.)?{re.escape(tower)}(\..*)?$"
        elif renamed or is_router(layer) or not _SAME_EVERYWHERE.match(layer):
            ending = next((each for each in _endings(layer) if each not in endings), None)
            yield from [rf"re:(.*\.)?{re.escape(ending)}$"] if ending else []
    if any(map(tower_of, left)) and not any(map(tower_of, quantised)):
        yield from (rf"re:(.*\.)?{name}(\..*)?$" for name in _TOWERS)
    unseen = [*_ROUTERS] if any(layer.rpartition(".")[2] in _ROUTERS for layer in left) else []
    if renamed or "model.embed_tokens" not in left:  # then a tied head may have any name
        if any(re.match(_OUTSIDE_BLOCKS, layer) for layer in quantised):
            unseen += _TIED_HEADS
        else:
            yield f"re:{_OUTSIDE_BLOCKS}"
    yield from (rf"re:(.*\.)?{re.escape(name)}$" for name in unseen if name not in endings)
    stacks = [weight.layer for weight in weights if is_fused_experts(weight)]
    yield from stacks
    yield from _experts_ignored([*stacks, *(group[0] for group in expert_groups(left))], quantised)


def _experts_ignored(left: Sequence[str], quantised: Collection[str]) -> Iterator[str]:
    """Yield patterns for the experts that are left. Whatever the file calls them, vLLM asks for `experts.0.…`."""
    taken = {ending for group in expert_groups(quantised) for ending in _endings(_block_of(group[0]))}
    for block in map(_block_of, left):
        ending = next((each for each in _endings(block) if each not in taken), None)
        if not taken:
            yield r"re:(.*\.)?experts(\..*)?$"
        elif ending:
            yield rf"re:(.*\.)?{re.escape(ending)}\.(.*\.)?experts(\..*)?$"


def _anywhere_in_block(
    model_type: str, weights: Sequence[Weight], quantised: Collection[str]
) -> Iterator[str]:
    """Yield patterns on the block and the last name of a layer that is left, since vLLM may rename what is between."""
    layers = [
        w.layer for w in weights if len(w.shape) == 2 and w.layer != w.key and ".experts." not in w.layer
    ]
    places = {each: (_block_of(each), each.rpartition(".")[2]) for each in layers if IN_BLOCK.match(each)}
    left = [each for each in places if not (each in quantised or tower_of(each) or is_router(each))]
    kept = {places[each] for each in places if each in quantised} if left else ()
    taken = {(scope, name) for block, leaf in kept for scope in _scopes(block) for name in _with_fused(leaf)}
    first = {group[0] for group in fused_groups(left, model_type)}
    for layer in left:
        block, leaf = places[layer]
        for name in _with_fused(leaf) if layer in first else [leaf]:
            scope = next(
                (each for each in _scopes(block) if taken.isdisjoint({(each, leaf), (each, name)})), None
            )
            if scope is not None and not leaf.isdecimal():
                yield rf"re:(?!.*\.experts\.){scope}(.*\.)?{re.escape(name)}$"


def _with_fused(layer: str) -> list[str]:
    parent, dot, leaf = layer.rpartition(".")
    return [layer, parent + dot + _FUSED[leaf]] if leaf in _FUSED else [layer]


def _scopes(block: str) -> list[str]:
    """List the starts of patterns that reach into a block, the widest first."""
    return ["", *(rf"(.*\.)?{re.escape(each)}\." for each in _endings(block))]


def _block_of(layer: str) -> str:
    return found[0][:-1] if (found := IN_BLOCK.match(layer)) else layer


def _renamed(model_type: str, weights: Sequence[Weight], quantised: Collection[str]) -> Iterator[str]:
    """Yield patterns for the layers that are left, under the names that transformers gives them."""
    for old, new in _RENAMED_BY_TRANSFORMERS.get(model_type, {}).items():
        for layer in (w.layer for w in weights if w.layer.endswith(f".{old}") and w.layer not in quantised):
            yield rf"re:(.*\.)?{re.escape(layer.removeprefix('model.').removesuffix(old) + new)}$"


def _endings(layer: str) -> list[str]:
    """List the ends of a dotted name, the shortest first."""
    segments = layer.split(".")
    return [
        ".".join(segments[start:])
        for start in reversed(range(len(segments)))
        if not segments[start].isdecimal()
    ]
