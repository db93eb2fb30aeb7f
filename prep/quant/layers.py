"""Chooses what a variant does with each weight: the layers to quantise, those that vLLM fuses, and what to cast."""

import functools
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from prep.checkpoints.architectures import (
    CONV1D,
    IN_BLOCK,
    Config,
    Shapes,
    float32_rule,
    has_conv1d,
    last_word,
    model_types,
    needs_float32_in_any_model,
    stated,
    tables_among,
    without_numbers,
)
from prep.checkpoints.configs import CONFIG_DTYPES, stated_dtype
from prep.checkpoints.header import BITS, WIDE_FLOATS
from prep.checkpoints.model import Model
from prep.core.errors import SettingsError
from prep.core.settings import matches
from prep.core.untrusted import printable, some
from prep.quant.weights import Weight

log = logging.getLogger(__name__)

SMALLEST_SIDE = 256
INCLUDED = "included"
EMBEDDING, HEAD, ROUTER = "an embedding", "a head or final projection", "a router"
TOWER = "outside the language model"
# Each is matched against whole segments of a name.
_LEFT = {
    EMBEDDING: r"(\w+_)?(emb|embed|embeds|embedd\w+|wte|wpe|relative_attention_bias)(_\w+)?",
    HEAD: r"(\w+_)?(heads?|classifier|pooler)|final(_\w+)?",
    "a norm": r"\w*norm\w*|ln(_\w+|\d*)",
    "a time, guidance or position embedder": r"(\w+_)?(time|timestep|guidance|pos|position)(_\w+)?",
    "an adapter": r"\w*adapter\w*|lora(_\w+)?",
    ROUTER: r"gate|router|\w+_gate",
}
_TOWER = re.compile(
    r"(vision|visual|audio|image|video|speech)(_(tower|model|encoder|backbone|adapter|embed\w*|\w*projector))?"
    r"|vit|vpm|apm|sam_model|(multi_modal|mm)_projector|embed_(vision|audio)|mlp1|resampler|connector"
)
_LANGUAGE_MODEL = re.compile(r"(^|\.)(language_model|text_model|llm|thinker\.model)\.")
_DRAFT = r"(^|\.)\w*(mtp|nextn)\w*\."
_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")
_UNQUANTISED_IN_VLLM = {
    "": (
        # Sparse attention's small projections, and the mixing of residual streams.
        r"\.(indexer\.(wk|weights_proj|(token_key|key_value|key_gate)_projection)|sparse_indexer_w|w(k|v|kv)_index"
        r"|compressor\.(wkv|wgate|kv_proj|gate_proj)|\w*res_proj|hc_(head_)?fn|block_inject_weight"
        r"|input_mix_weight_(up|down)|routed_expert_(up|down)_proj|unpooler|eh_proj)$"
        # Of a multi-token-prediction layer, all but its attention and its MLP.
        rf"|{_DRAFT}(?!.*(attn|attention|mixer|mlp|ffn|feed_forward|moe))"
    ),
    "cohere_asr": r"(^|\.)encoder\.",
    "firered": r"(^|\.)encoder\.",
    "glm5_next": r"\.self_attn\.",
    "inkling": _DRAFT,
    "inkling2": r"\.(wq_du|wk_dv|wv_dv|wr_du|gate_attn|attn_sink_proj|wo_ud)$",
    "jamba": r"\.mamba\.",
    "mimo_v2": rf"{_DRAFT}.*\.o_proj$",
    "mistral_large4": r"\.(wkv_a_with_mqa|wkv_b|kv_a_proj_with_mqa|kv_b_proj)$",
}
"""The layers that vLLM builds without a quantisation config, by the start of the model type."""
_EXPERTS = re.compile(r"expert|moe|switch_mlp", re.IGNORECASE)
_EXPERTS_IN_ROWS = re.compile(r"\.experts\.mlp\.[wv]\d$")
"""DBRX and MegaBlocks put one expert's rows below the other's."""
_FUSED_EXPERTS = {2: _EXPERTS_IN_ROWS, 3: _EXPERTS}
_NUMBERED = re.compile(r"(^|\.)(\d+\.[^.]+|(\w*(layers?|blocks?)|h)\.\d+)(\.|$)")
_SIDE = re.compile(r"encoder|decoder")


class LayerChoice(NamedTuple):
    quantise: bool
    reason: str
    misfit: bool = False
    """Whether it was chosen, and is left because of its own shape or that of a layer that it is fused with."""


@dataclass(frozen=True)
class Rule:
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    like: Collection[str] | None = None
    """The layers that another file has quantised."""
    served: Config | None = None
    """A model's config, to choose for vLLM and transformers instead of for ComfyUI."""

    def choose(self, weights: Sequence[Weight]) -> dict[str, LayerChoice]:
        """Decide for each 2-D float weight, and return the choices by layer."""
        matrices = [w for w in weights if w.floating and len(w.shape) == 2 and w.layer != w.key and w.size]
        self._check_patterns(matrices, weights)
        never = unquantisable({w.layer: w.shape for w in matrices}, self.served)
        served = self.served is not None
        apart = outside_language_model([w.layer for w in matrices]) if served else set()
        # A choice, and the default that it rests on, is made once for the layers of all blocks.
        choice, left_by_default = functools.cache(LayerChoice), functools.cache(_left_by_default)
        excluded, included = _matching(self.exclude, matrices), _matching(self.include, matrices)
        choices = {}
        for weight in matrices:
            if why := never.get(layer := weight.layer) or (weight in excluded and "excluded"):
                choices[layer] = choice(False, why)
            elif weight in included:
                choices[layer] = choice(True, INCLUDED)
            elif self.like is not None:
                quantised = layer in self.like
                choices[layer] = choice(quantised, f"{'' if quantised else 'not '}quantised in `like`")
            else:
                name = without_numbers(weight.name).removesuffix(".weight")
                left = left_by_default(name, min(weight.shape), served, layer in apart)
                choices[layer] = choice(left is None, left or "a linear layer in a block")
        for pattern in self.include:
            if not any(w.layer not in never and matches([pattern], *w.names) for w in matrices):
                found = [w.layer for w in matrices if matches([pattern], *w.names)]
                raise SettingsError(
                    f"include={printable(pattern)} matches only {some(f'{each} ({never[each]})' for each in found)}. "
                    "Loaders take codes only in Linear layers, and not in all of those."
                )
        return choices

    def _check_patterns(self, matrices: Sequence[Weight], weights: Sequence[Weight]) -> None:
        check_patterns("include", self.include, matrices)
        check_patterns("exclude", self.exclude, weights)
        if absent := sorted(set(self.like or ()) - {weight.layer for weight in matrices}):
            log.warning("`like` has quantised layers that the input lacks: %s.", some(absent))


def _matching(patterns: Sequence[str], weights: Sequence[Weight]) -> set[Weight]:
    return {weight for weight in weights if matches(patterns, *weight.names)} if patterns else set()


def check_patterns(key: str, patterns: Sequence[str], weights: Sequence[Weight]) -> None:
    for pattern in patterns:
        if not any(matches([pattern], *weight.names) for weight in weights):
            raise SettingsError(
                f"{key}={printable(pattern)} matches no layer. There are {some(w.layer for w in weights)}."
            )


def unquantisable(shapes: Shapes, served: Config | None) -> dict[str, str]:
    """Give the reason for each of these layers that a loader would misread if it were quantised."""
    config, transposed = served or {}, has_conv1d(shapes)
    types, needs_float32 = ["", *model_types(config)], float32_rule(config)
    patterns = [
        each for start, each in _UNQUANTISED_IN_VLLM.items() if any(t.startswith(start) for t in types)
    ]
    patterns += [rf"(^|\.){re.escape(str(name))}\." for name in stated(config, "disable_quant_module") or ()]
    plain_in_vllm = re.compile("|".join(patterns))

    @functools.cache
    def reason(layer: str) -> str | None:
        leaf = last_word(layer).lower()
        if _first_reason(leaf) == 0 and not re.search("embedder|time|guidance", leaf):  # those are Linear
            return EMBEDDING
        if transposed and leaf in CONV1D:
            return "a transposed Conv1D"
        if served is None:
            return None
        if _ROUTER.search(layer):
            return ROUTER
        if needs_float32(f"{layer}.weight"):
            return "kept in float32 by transformers"
        return "never quantised by vLLM" if plain_in_vllm.search(layer) else None

    found = {layer: reason(without_numbers(layer.rpartition("/")[2])) for layer in shapes}
    return {layer: why for layer, why in found.items() if why}


def outside_language_model(layers: Sequence[str]) -> set[str]:
    """Find the layers of a multimodal model's other parts: its towers, and all blocks but the language model's."""
    lists: dict[str, list[str]] = defaultdict(list)
    for layer in layers:
        block = IN_BLOCK.match(layer)
        lists[_SIDE.sub("", block["blocks"]) if block else ""].append(layer)
    found = set(filter(tower_of, layers))
    own = [name for name in lists if name and not (tower_of(name) or re.search(_DRAFT, name))]
    named = list(filter(_LANGUAGE_MODEL.search, own))
    if own and (found or named):
        main = max(named or own, key=lambda name: len(lists[name]))
        found.update(layer for name in own if name != main for layer in lists[name])
    return found


def is_fused_experts(weight: Weight) -> bool:
    """Recognise the stacked matrices of a mixture of experts, which no quantised variant can hold as they are."""
    pattern = _FUSED_EXPERTS.get(len(weight.shape))
    return bool(weight.floating and pattern and pattern.search(weight.name))


def is_router(layer: str) -> bool:
    return any(re.fullmatch(_LEFT[ROUTER], segment) for segment in layer.split("."))


def tower_of(layer: str) -> str | None:
    """Return the part of a layer's name that puts it in the vision or audio part of a multimodal model."""
    return next(filter(_TOWER.fullmatch, layer.split(".")), None)


@functools.lru_cache(maxsize=4096)
def _first_reason(segment: str) -> int | None:
    patterns = () if segment.isdecimal() else _LEFT.values()
    return next((number for number, pattern in enumerate(patterns) if re.fullmatch(pattern, segment)), None)


def _left_by_default(layer: str, side: int, served: bool, apart: bool) -> str | None:
    segments = layer.lower().split(".")
    if (
        served
    ):  # further up, as in DBRX's `norm_attn_norm.attn.Wqkv`, the word only says where a block has its norms
        words = [each for each in segments if not each.isdecimal()]
        segments = [each for each in words[:-2] if "norm" not in each] + words[-2:]
    if found := [number for number in map(_first_reason, segments) if number is not None]:
        return list(_LEFT)[min(found)]
    if apart:
        return TOWER
    if not _NUMBERED.search(layer):
        return "outside the numbered blocks"
    return f"a side below {SMALLEST_SIDE}" if side < SMALLEST_SIDE and not served else None


# Siblings are joined if the first two are present. The first entry that applies claims its layers.
_JOINED = (
    ("b_proj", "f_a_proj", "q_proj", "k_proj", "v_proj", "g_proj", "g_a_proj"),
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("wq_du", "wk_dv", "wv_dv", "wr_du"),
    ("query", "key", "value"),
    ("k_proj", "v_proj"),
    ("key_proj", "value_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"),
    ("q_a_proj", "kv_proj"),
    ("wq_a", "wkv_a_with_mqa"),
    ("wq_a", "wkv"),
    ("wkv", "wgate"),
    ("kv_proj", "gate_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_JOINED_IN: dict[str, list[tuple[str, ...]]] = {
    "bailing": [("b_proj", "q_proj", "k_proj", "v_proj")],
    "beam": [("q_proj", "k_proj", "v_proj", "gate_proj", "output_gate_proj")],
    "olmo_hybrid": [("q_proj", "k_proj", "v_proj", "g_proj"), ("b_proj", "a_proj")],
    "ricursive": [("q_proj", "k_proj", "g_proj")],
}
"""By the start of the model type, since other architectures keep layers of these names apart."""
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.\w+")


def fused_groups(layers: Iterable[str], model_type: str) -> list[list[str]]:
    """Group the layers that become one matrix, such as q, k and v."""
    by_parent: dict[str, dict[str, str]] = defaultdict(dict)
    for layer in layers:
        parent, _, name = layer.rpartition(".")
        by_parent[parent.removesuffix(".forget_gate")][name] = layer
    own = [
        names for family, joined in _JOINED_IN.items() if model_type.startswith(family) for names in joined
    ]
    groups = []
    for siblings in by_parent.values():
        for names in (*own, *_JOINED):
            if names[0] in siblings and names[1] in siblings:
                groups.append([siblings.pop(name) for name in names if name in siblings])
    return groups


def expert_groups(layers: Iterable[str]) -> list[list[str]]:
    """Group the layers of all experts in each mixture, which one kernel runs."""
    groups: dict[str, list[str]] = defaultdict(list)
    for layer in layers:
        if found := _EXPERT.fullmatch(layer):
            groups[found[1]].append(layer)
    return list(groups.values())


_LISTED = 20


@dataclass(frozen=True)
class Cast:
    uncast: set[str] = field(default_factory=set)
    """The keys of the weights that keep their type."""
    by_exclude: bool = False
    """Whether `exclude` added to them."""
    by_config: bool = False
    """Whether the architecture in the config did."""
    rounded: list[str] = field(default_factory=list)
    """Some of the float32 tensors that are cast although most of the source is narrower already."""


def plan_cast(
    model: Model,
    weights: Sequence[Weight],
    exclude: Sequence[str],
    quantising: bool = False,
    dtype: str = "BF16",
) -> Cast:
    """Choose what a cast leaves alone.

    When `quantising` too, `exclude` may be meant for that alone. It then concerns the cast only if it
    names a float32 tensor, so that a float16 source still gives a file of one type.
    """
    rules = {each.component: float32_rule(each.read_config()) for each in model.checkpoints}
    other = [w for w in weights if w.floating and not w.encoding and w.dtype != dtype]
    finer = [each for each in WIDE_FLOATS if each != "BF16"]
    needed = [w for w in other if w.dtype in finer and dtype != "F32" and rules[w.component](w.name)]
    uncast = {weight.key for weight in needed}
    excluded = _matching(exclude, [w for w in other if w.key not in uncast])
    if quantising and all(BITS[weight.dtype] <= 16 for weight in excluded):
        excluded = set()
    uncast |= {weight.key for weight in excluded}
    for component in rules if other and dtype != "F32" else ():
        tables = tables_among({w.name: w.shape for w in weights if w.floating and w.component == component})
        uncast |= {
            w.key for w in other if w.component == component and w.dtype in WIDE_FLOATS and w.name in tables
        }
    wide = [weight for weight in other if weight.dtype == "F32" and weight.key not in uncast]
    narrow = sum(weight.size for weight in weights if BITS[weight.dtype] <= 16)
    mixed = not model.is_pipeline and narrow > sum(weight.size for weight in wide)
    return Cast(
        uncast,
        by_exclude=bool(excluded),
        by_config=not all(needs_float32_in_any_model(weight.name) for weight in needed),
        rounded=[weight.key for weight in wide[:_LISTED]] if mixed else [],
    )


def float_type(config: Config, weights: Sequence[Weight]) -> str:
    """Return the type that loaders run a model in: its config's, or else that of most of its weights."""
    if dtype := stated_dtype(config):
        return dtype
    sizes = Counter({"BF16": 0})
    for weight in (each for each in weights if each.floating):
        sizes[weight.dtype if weight.dtype in CONFIG_DTYPES else "BF16"] += weight.size
    return max(sizes, key=sizes.__getitem__)
