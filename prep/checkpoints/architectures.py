"""What a config and the tensors' names say about a model without transformers: its shapes, ties and precision."""

import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from importlib import resources
from typing import Any

Config = Mapping[str, Any]
Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]

TIE = "tie_word_embeddings"
IN_BLOCK = re.compile(r"(?P<blocks>(?:.*?\.)??)(?P<number>[0-9]{1,9})\.")
CONV1D = ("c_attn", "q_attn", "c_fc", "c_proj")
_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")
TASK_HEAD = re.compile(r"(score|classifier|pre_classifier|classification_head|qa_outputs|projector)\.")
_EMBEDDING = re.compile(
    r"(?P<outer>language_model\.)model\.embed_tokens\.weight"
    r"|(model\.)?(language_model\.|decoder\.)?embed_tokens\.weight"
    r"|(transformer\.)?(wte|word_embeddings)\.weight"
    r"|backbone\.embeddings\.weight"
)
"""The embeddings of the decoder-only models whose head transformers calls `lm_head`."""
_PER_TOKEN = re.compile(r"emb|wte|shared|head|output|predictions|proj_out|logits|vocab|decoder")
_HAS_HEAD = re.compile(r"LM|Generation|PreTraining|Seq2Seq|MT")
_ALWAYS_TIED_IN_VLLM = re.compile(r"gemma2?|gemma3n.*|paligemma|cohere.*|whisper")
"""vLLM takes these models' logits from their embedding, whatever the config says."""

_NORMS = ("input_layernorm", "post_attention_layernorm")
_GEMMA_NORMS = (*_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
DECODERS = {
    "llama": ("Llama", _NORMS),
    "mistral": ("Mistral", _NORMS),
    "granite": ("Granite", _NORMS),
    "smollm3": ("SmolLM3", _NORMS),
    "qwen2": ("Qwen2", _NORMS),
    "qwen3": ("Qwen3", (*_NORMS, *_HEAD_NORMS)),
    "gemma": ("Gemma", _NORMS),
    "gemma2": ("Gemma2", _GEMMA_NORMS),
    "gemma3_text": ("Gemma3", (*_GEMMA_NORMS, *_HEAD_NORMS)),
}
"""The models that are built like Llama, each with the stem of its classes and the norms of a block."""
MIXTURES = {
    "mixtral": ("Mixtral", "mistral", "block_sparse_moe", ("w1", "w3", "w2"), "intermediate_size"),
    "qwen3_moe": ("Qwen3Moe", "qwen3", "mlp", ("gate_proj", "up_proj", "down_proj"), "moe_intermediate_size"),
}
"""The models that have experts in place of a decoder's MLP: the stem of their classes, that decoder, the stored names
of the mixture and of an expert's gate, up and down, and the key of an expert's width."""
_MOST_BLOCKS = 10_000


def stated(config: Config, key: str) -> Any:
    """Return a setting of a model, or else of its language model."""
    return next((each[key] for each in _levels(config) if key in each), None)


def with_settings(config: Config, settings: Config) -> dict[str, Any]:
    """Return a config with new settings, for the model and for its language model."""
    new = dict(config)
    if isinstance(text := config.get("text_config"), dict):
        new["text_config"] = {**text, **settings}
        return new | {key: value for key, value in settings.items() if key in config or key == TIE}
    return new | dict(settings)


def _levels(config: Config) -> Iterator[Config]:
    yield config
    if isinstance(text := config.get("text_config"), dict):
        yield text


def model_types(config: Config) -> list[str]:
    """List the architectures of a model and of its parts, as transformers or diffusers names them."""
    parts = (each for each in (config, *config.values()) if isinstance(each, Mapping))
    return [str(name) for each in parts if (name := each.get("model_type") or each.get("_class_name"))]


def listed_for(config: Config, table: str) -> list[str]:
    """Look up a model and its parts in one of the tables that `python -m tests.loader_tables` writes."""
    return [each for kind in model_types(config) for each in _table(table).get(kind, ())]


@functools.cache
def _table(name: str) -> dict[str, list[str]]:
    return dict(json.loads((resources.files("prep") / "data" / name).read_bytes()))


def has_conv1d(shapes: Shapes) -> bool | None:
    """Tell from the layers' shapes whether those of `CONV1D` are stored transposed. None if nothing shows it.

    GPT-2's are, and then they are wider than high. nanoGPT's, of the same names, are not.
    """
    widening = [
        shape
        for name, shape in shapes.items()
        if "c_" in name and last_word(name) in ("c_attn", "c_fc") and len(shape) == 2
    ]
    return any(rows < columns for rows, columns in widening) if widening else None


def without_numbers(name: str) -> str:
    """Return a name as it would be in the first block, so that what is found out about it holds for all blocks."""
    return _NUMBER.sub("0", name)


def last_word(name: str) -> str:
    """Return the last part of a dotted name that is no number."""
    return next((part for part in reversed(name.split(".")) if not part.isdecimal()), "")


def class_of(config: Config) -> str | None:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else None


def depth_of(config: Config) -> int | None:
    depths = (stated(config, key) for key in ("num_hidden_layers", "n_layer", "n_layers", "num_layers"))
    return next((each for each in depths if type(each) is int), None)


def describes_weights(config: Config) -> bool:
    """Tell a model's whole config from a file that only names its type."""
    return depth_of(config) is not None or any(
        key.endswith(("transformers_version", "diffusers_version")) for key in config
    )


def has_row_per_token(name: str, shape: Shape, size: int | None) -> bool:
    """Tell whether a tensor is an embedding, a head or its bias, for a vocabulary of this size if it is known."""
    return (
        bool(shape)
        and size in (None, shape[0])
        and not IN_BLOCK.match(name)
        and bool(_PER_TOKEN.search(name))
    )


def may_be_tied(config: Config) -> bool:
    """Tell whether the model may have a head that is tied. Old configs leave out the key if it is true."""
    return stated(config, TIE) is not False and bool(_HAS_HEAD.search(class_of(config) or "LM"))


def declares_tied_head(config: Config) -> bool:
    return may_be_tied(config) and bool(stated(config, TIE) or class_of(config))


def embedding_and_head(config: Config, shapes: Shapes) -> tuple[str, str] | None:
    """Name a decoder-only model's embedding, and its head, which the checkpoint may lack."""
    found = [match for name in shapes if (match := _EMBEDDING.fullmatch(name))]
    if len(found) != 1 or config.get("is_encoder_decoder") or len(shapes[found[0][0]]) != 2:
        return None
    if ".decoder." in f".{found[0][0]}" and config.get("model_type", "opt") != "opt":
        return None  # half of an encoder-decoder model, whose head may have any name
    return found[0][0], f"{found[0]['outer'] or ''}lm_head.weight"


def vllm_ignores_head(config: Config) -> bool:
    types = (str(each.get("model_type")) for each in _levels(config))
    return stated(config, TIE) is False and any(map(_ALWAYS_TIED_IN_VLLM.fullmatch, types))


def decoder_shapes(config: Config) -> tuple[dict[str, Shape], bool] | None:
    """Return the weights of a causal model of `DECODERS` and whether its head is tied, or None for any other."""
    kind = str(config.get("model_type"))
    keys = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    if kind not in DECODERS or "auto_map" in config:
        return None
    (stem, norms), optional = DECODERS[kind], ("num_key_value_heads", "head_dim")
    numbers = [*(config.get(key) for key in keys), *(config.get(key) or 1 for key in optional)]
    if class_of(config) not in (None, f"{stem}ForCausalLM") or not all(
        type(n) is int and n > 0 for n in numbers
    ):
        return None
    tokens, width, inner, depth, heads = (config[key] for key in keys)
    head = config.get("head_dim") or width // heads
    queries, values = heads * head, (config.get("num_key_value_heads") or heads) * head
    block: dict[str, Shape] = {f"{each}.weight": (head if each in _HEAD_NORMS else width,) for each in norms}
    attention_bias = config.get("attention_bias") and kind not in ("mistral", "qwen2")
    mlp_bias = config.get("mlp_bias") and kind in ("llama", "granite", "smollm3")
    for name, shape, has_bias in (
        ("self_attn.q_proj", (queries, width), attention_bias or kind == "qwen2"),
        ("self_attn.k_proj", (values, width), attention_bias or kind == "qwen2"),
        ("self_attn.v_proj", (values, width), attention_bias or kind == "qwen2"),
        ("self_attn.o_proj", (width, queries), attention_bias),
        ("mlp.gate_proj", (inner, width), mlp_bias),
        ("mlp.up_proj", (inner, width), mlp_bias),
        ("mlp.down_proj", (width, inner), mlp_bias),
    ):
        block |= {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if has_bias else {})
    shapes = {
        f"model.layers.{n}.{name}": each
        for n in range(min(depth, _MOST_BLOCKS))
        for name, each in block.items()
    }
    shapes |= dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (tokens, width))
    return shapes | {"model.norm.weight": (width,)}, bool(
        config.get(TIE, kind.startswith(("gemma", "smollm3")))
    )


def is_whole_mixture(config: Config, shapes: Shapes) -> bool:
    """Tell whether these are exactly the weights of a causal model of `MIXTURES`, with each expert on its own."""
    if (kind := str(config.get("model_type"))) not in MIXTURES:
        return False
    stem, decoder, module, names, inner = MIXTURES[kind]
    counts = [config[key] for key in ("num_local_experts", "num_experts") if key in config]
    dense = {"model_type": decoder, "architectures": None, "intermediate_size": config.get(inner)}
    if not (
        class_of(config) == f"{stem}ForCausalLM"
        and all(type(count) is int and 0 < count == counts[0] for count in counts or [None])
        and config.get("num_key_value_heads")  # whose default is not a decoder's
        and (config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or []) == (1, [])
        and (known := decoder_shapes({**config, **dense}))
        and counts[0] * config["num_hidden_layers"] < len(shapes)
    ):
        return False
    wanted, own = dict[str, Shape](), dict(zip(("gate_proj", "up_proj", "down_proj"), names, strict=True))
    for name, shape in known[0].items():
        block, is_mlp, leaf = name.removesuffix(".weight").partition(".mlp.")
        if is_mlp:
            wanted |= {f"{block}.{module}.experts.{n}.{own[leaf]}.weight": shape for n in range(counts[0])}
            wanted[f"{block}.{module}.gate.weight"] = counts[0], config["hidden_size"]
        elif not (name == "lm_head.weight" and known[1] and name not in shapes):
            wanted[name] = shape
    return wanted == shapes


def size_problem(config: Config, shapes: Shapes) -> str | None:
    """Describe what is plainly missing from a model of any architecture: some of its blocks, or its head."""
    numbers: dict[str, set[int]] = {}
    for block in filter(None, map(IN_BLOCK.match, shapes)):
        numbers.setdefault(block["blocks"], set()).add(int(block["number"]))
    depth, held = depth_of(config), sum(map(len, numbers.values()))
    if (
        depth and held < depth and "model_type" in config and "num_hidden_groups" not in config
    ):  # ALBERT shares
        return f"it has {held:,} of {depth:,} layers"
    if stated(config, TIE) is False and (class_of(config) or "").endswith("ForCausalLM"):
        pair = embedding_and_head(config, shapes)
        if (
            pair
            and pair[1] not in shapes
            and sum(shapes[pair[0]][0] in shape for shape in shapes.values()) == 1
        ):
            return f"it lacks {pair[1]}, which the config does not tie to the embedding"
    return None


_IN_ANY_MODEL = re.compile(
    r"(^|\.)("
    r"(e_score_)?correction_bias|expert_bias|(gate|router)\.bias"  # choose a mixture's experts
    r"|A_log|dt_bias|(mixer|mamba)\.D"  # set a state space layer's decay
    r"|attn_sink|hc_(attn|ffn|head)_(fn|base|scale)"  # DeepSeek V4's own names for what transformers keeps
    r"|inv_freq"
    r")$"
)
_WEIGHT = re.compile(
    r"(weight|bias)$"  # also at the end of a longer word, as in the flattened names of an EMA
    r"|^[a-z][0-9]*$|(^|_)("
    r"weights?|bias(es)?|kernel|original[01]|w[0-9]*|lora|magnitude"
    r"|(up|down|gate|o|q|k|v|qkv)$|proj(ection|s)?|gammas?|gain|beta|lambdas?[0-9]?|alpha_[pn]"
    r"|emb(ed(s|dings?)?)?|tokens?|registers|quer(y|ies)|probe|latents$|newline|separator|rel_pos|sinks"
    r"|modulat(e|ion)|scale_shift|layer_scale|dim_scale|expert_scale|time_(mix|first|decay)"
    r")(_|$)"
)
"""The last part of a weight's name, in lower case."""
_TABLE = re.compile(
    r"(^|[._])("
    r"alphas|betas|sigmas|timesteps|posterior|logvar|schedule"  # a diffusion model's noise
    r"|freqs|frequenc(y|ies)|timescales|rope|rotary|cos|sin|pe"  # positions
    r"|running|moving|mean|var|variance|std|invstd|stats"  # statistics
    r"|mel|melw|fb|filters?|window|basis|dft|dct"  # signal processing
    r"|(weight|input)_(global_)?scal(e|ing)|zero_point|amax"  # quantisation
    r")(_[^.]*)?$"
    r"|(^|\.)(_?codebooks?|codevectors|i?stft|\w*fourier\w*)(\.\d+|\.conv_(real|imag))?(\.[^.]+)?$"
    r"|(^|\.)(quantizer?|vq)\.(\w+\.)*embed(dings?)?(_\w+|\.weight)?$"
    r"|(router_bias|balancing_biases|router\.\w+\.bias|time_proj\.w)$"
)
"""The ends of tables' names, which count before all else. Some tables are large, and some are called `weight`."""


def tables_among(shapes: Shapes) -> set[str]:
    """Name the float tensors that are no weights, such as schedules, statistics, filters and codebooks.

    A weight is known by its name. Matrices of other names are weights if they are most of the checkpoint, and
    so is any tensor of another name if none is called `weight`.
    """
    verdicts = {name: _is_weight(without_numbers(name), shape) for name, shape in shapes.items()}
    tables = {name for name, verdict in verdicts.items() if verdict is False}
    unknown = {name for name, verdict in verdicts.items() if verdict is None}
    if not (unknown and any(name.endswith("weight") for name in shapes)):
        return tables
    matrices = {name for name in unknown if len(shapes[name]) > 1}
    known, others = (
        sum(math.prod(shapes[n]) for n in names) for names in (filter(verdicts.get, shapes), matrices)
    )
    return tables | (unknown - matrices if others > known else unknown)


@functools.lru_cache(maxsize=4096)
def _is_weight(name: str, shape: Shape) -> bool | None:
    if _TABLE.search(name.lower()) or needs_float32_in_any_model(name):
        return False
    leaf = last_word(name).lower()
    is_gain = leaf == "scale" and len(shape) == 1 and shape[0] > 1  # of a norm
    return True if is_gain or 0 in shape or _WEIGHT.search(leaf) else None


def needs_float32_in_any_model(name: str) -> bool:
    return _IN_ANY_MODEL.search(name) is not None


def float32_rule(config: Config) -> Callable[[str], bool]:
    """Return a test of tensor names, which adds what transformers or diffusers keeps for this architecture."""
    modules = set(listed_for(config, "float32_modules.json"))
    if not modules:
        return needs_float32_in_any_model
    names = "|".join(map(re.escape, sorted(modules)))
    # diffusers matches whole parts of a name, and transformers any text in it.
    pattern = re.compile(rf"(^|\.)({names})(\.|$)" if "_class_name" in config else names)
    return lambda name: needs_float32_in_any_model(name) or pattern.search(name) is not None
