"""The layouts of nanoGPT, torchtitan and Meta's Llama: their names, and the config that their checkpoints hold."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from prep.checkpoints.architectures import TIE, Config, stated
from prep.checkpoints.checkpoint import TORCH, Checkpoint, locate, stripped
from prep.checkpoints.folders import Blob, read_json, rewritten
from prep.checkpoints.header import Tensor
from prep.checkpoints.model import LICENCE, Companions, Model, find_companions
from prep.checkpoints.names import wrapper_prefix
from prep.checkpoints.readers.archives import open_archive
from prep.checkpoints.renaming import Renaming, Renamings, apply_renamings, read_renamings
from prep.checkpoints.tokenizer_files import is_tokenizer_file, token_ids, with_files_of
from prep.core.errors import InputError, SettingsError, nearest
from prep.core.settings import location, text
from prep.core.untrusted import printable, some
from prep.engine.claim import pinned_commits
from prep.engine.job import Job
from prep.stores.files import refuse_url
from prep.stores.store import open_store

log = logging.getLogger(__name__)

_NEEDS_BASE = "Name a folder with its config.json for transformers in base_model."


def _gpt2_names() -> Renamings:
    """nanoGPT has GPT-2's names, and Linear layers where transformers has the transposed Conv1D."""
    kept = ["lm_head", *(f"transformer.{each}" for each in ("wte", "wpe", "ln_f", "h.#.ln_1", "h.#.ln_2"))]
    linear = [f"transformer.h.#.{each}" for each in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")]
    rules = {name: Renaming((name,), transpose=name in linear) for name in kept + linear}
    return rules | {"transformer.h.#.attn.bias": Renaming()}  # the causal mask


def _llama_names(permute: bool) -> Renamings:
    """Meta's names, which torchtitan began with, and those that its later releases gave to fused layers and experts."""
    q, k, v = (f"self_attn.{each}_proj" for each in "qkv")
    block = {
        "attention.wo": Renaming(("self_attn.o_proj",)),
        "attention.q_norm": Renaming(("self_attn.q_norm",)),
        "attention.k_norm": Renaming(("self_attn.k_norm",)),
        "attention_norm": Renaming(("input_layernorm",)),
        "ffn_norm": Renaming(("post_attention_layernorm",)),
        "attention.inner_attention.rope.freqs": Renaming(),
        "attention.qkv_linear.wqkv": Renaming((q, k, v), permute=permute, split="kv_heads"),
        "feed_forward.w13": Renaming(("mlp.gate_proj", "mlp.up_proj"), split="stack"),
        "feed_forward.routed_experts.w13": Renaming(
            ("mlp.experts.#.gate_proj", "mlp.experts.#.up_proj"), split="stack"
        ),
        "feed_forward.routed_experts.w2": Renaming(("mlp.experts.#.down_proj",)),
        "feed_forward.router.gate": Renaming(("mlp.gate",)),
        "moe.router.gate": Renaming(("mlp.gate",)),
    }
    for old, new in ("wq", q), ("wk", k), ("wv", v):
        rule = Renaming((new,), permute=permute and new != v)
        block |= {f"attention.{old}": rule, f"attention.qkv_linear.{old}": rule}
    for old, new, axes in ("w1", "gate", "EFD"), ("w2", "down", "EDF"), ("w3", "up", "EFD"):
        experts = Renaming((f"mlp.experts.#.{new}_proj.weight",))
        block |= {f"moe.experts.{old}": experts, f"moe.routed_experts.inner_experts.{old}_{axes}": experts}
        block[f"feed_forward.{old}"] = Renaming((f"mlp.{new}_proj",))
    return {
        "tok_embeddings": Renaming(("model.embed_tokens",)),
        "norm": Renaming(("model.norm",)),
        **dict.fromkeys(["output", "lm_head"], Renaming(("lm_head",))),
        **dict.fromkeys(["freqs_cis", "rope.freqs"], Renaming()),
        **{
            f"layers.#.{old}": replace(rule, to=tuple(f"model.layers.#.{new}" for new in rule.to))
            for old, rule in block.items()
        },
    }


def _understood(shown: str, values: Any, needed: list[str], optional: list[str]) -> Mapping[str, Any]:
    """Return a trainer's settings, if they have the sizes that are needed and nothing unknown."""
    if lacking := [name for name in needed if not (type(values.get(name)) is int and values[name] > 0)]:
        raise InputError(f"{shown} does not give {some(lacking)}.\n{_NEEDS_BASE}")
    if unknown := [str(name) for name in values if name not in needed + optional]:
        raise InputError(f"{shown} has {some(unknown)}, which prep cannot translate.\n{_NEEDS_BASE}")
    return dict(values)


def _nanogpt_config(source: Checkpoint, base: Config) -> Config:
    """The checkpoint's own sizes win over a base model's. nanoGPT's GELU is the exact one, also on OpenAI's weights."""
    fixed = {"activation_function": "gelu", "architectures": ["GPT2LMHeadModel"], TIE: True}
    saved = open_archive(next(iter(source.files.values()))).value if source.origin.format == TORCH else None
    given = saved.get("model_args") if isinstance(saved, dict) else None
    sizes = ["n_layer", "n_head", "n_embd", "vocab_size", "block_size"]
    if base and not isinstance(given, dict):
        return {**base, **fixed}
    given = given if isinstance(given, dict) else {}
    given = _understood(f"model_args in {source.shown}", given, sizes, ["bias", "dropout"])
    own = {name.replace("block_size", "n_positions"): given[name] for name in sizes}
    dropout = given["dropout"] if type(given.get("dropout")) in (int, float) else 0
    own |= dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], float(dropout))
    end = 50256 if given["vocab_size"] in (50257, 50304) else None  # GPT-2's tokenizer files do not name it
    return {"model_type": "gpt2", "bos_token_id": end, "eos_token_id": end, **base, **own, **fixed}


_META_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
}
_META_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_LLAMA_3_2 = (2048, 16), (3072, 28)
"""The widths and depths for which Meta's code scales RoPE by 8, and Meta's configs for transformers by 32."""
_CONTEXTS = {500_000: 8192, 1_000_000: 16384}
"""Llama 3's and Code Llama's, by their RoPE base, since params.json gives none."""


def _meta_config(source: Checkpoint, base: Config) -> Config:
    blob = source.folder.blob("params.json")
    given = read_json(blob) if blob else {}
    own = {new: given[old] for old, new in _META_KEYS.items() if given.get(old) is not None}
    if base:
        theirs = {**(base.get("rope_scaling") or base.get("rope_parameters") or {}), **base}
        if given:
            own["use_scaled_rope"] = bool(given.get("use_scaled_rope"))
            theirs["use_scaled_rope"] = theirs.get("rope_type") == "llama3"
        if other := [f"{n} is {theirs[n]}, not {own[n]}" for n in own if theirs.get(n) not in (None, own[n])]:
            raise InputError(
                f"base_model is not the model of {source.folder.shown}/params.json: {some(other)}."
            )
        return base
    optional = [*_META_KEYS, "vocab_size", "multiple_of", "ffn_dim_multiplier", "use_scaled_rope"]
    shown = f"{source.folder.shown}/params.json"
    _understood(shown, given, ["dim", "n_layers", "n_heads"], [*optional, "max_seq_len", "max_batch_size"])
    if (scaled := given.get("use_scaled_rope")) and (given["dim"], given["n_layers"]) in _LLAMA_3_2:
        raise InputError(
            f"{shown} does not say whether RoPE is scaled by 8 or, as in Llama 3.2, 32.\n{_NEEDS_BASE}"
        )
    rows = {tensor.name: tensor.shape[0] for tensor in source.tensors if tensor.shape}
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": rows.get("tok_embeddings.weight"),
        "intermediate_size": rows.get("layers.0.feed_forward.w1.weight"),
        "max_position_embeddings": 131072 if scaled else _CONTEXTS.get(own.get("rope_theta", 0), 4096),
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "rope_scaling": _META_SCALING if scaled else None,
        "bos_token_id": None,
        "eos_token_id": None,
        TIE: False,
    } | own


def _torchtitan_config(source: Checkpoint, base: Config) -> Config:
    if not base:
        raise SettingsError(f"A checkpoint of torchtitan holds no config.\n{_NEEDS_BASE}")
    return base


@dataclass(frozen=True)
class _TrainerLayout:
    config: Callable[[Checkpoint, Config], Config]
    """Makes the config from the checkpoint and the base model's, which may be empty."""
    names: Mapping[str, Renamings]
    """By transformers' type of model."""


LAYOUTS = {
    "nanogpt": _TrainerLayout(_nanogpt_config, {"gpt2": _gpt2_names()}),
    "torchtitan": _TrainerLayout(
        _torchtitan_config,
        {"llama": _llama_names(True), **dict.fromkeys(["qwen3", "qwen3_moe"], _llama_names(False))},
    ),
    "meta": _TrainerLayout(_meta_config, dict.fromkeys(["llama", "mistral"], _llama_names(True))),
}


def layout_or_file(value: Any) -> str:
    """Parse the key `rename`."""
    if (name := text(value)) in LAYOUTS or name.lower().endswith((".yaml", ".yml")):
        return name if name in LAYOUTS else location(name)
    raise SettingsError(f"expected {', '.join(LAYOUTS)} or a .yaml file.{nearest(name.lower(), LAYOUTS)}")


def renamed(model: Model, rename: str, input: str, job: Job) -> Model:
    """Return a model, opened from `input`, in transformers' layout."""
    checkpoint = model.only
    if prefix := wrapper_prefix([tensor.name for tensor in checkpoint.tensors]):
        checkpoint = stripped(checkpoint, prefix).noting(f"removed the prefix {prefix}")
    if rename not in LAYOUTS:
        return model.with_only(_by_file(checkpoint, rename))
    folder = (
        locate(input, pinned_commits(job.out))[0] if checkpoint.origin.has_base_model else checkpoint.folder
    )
    source, layout = replace(checkpoint, folder=folder), LAYOUTS[rename]
    config = layout.config(source, checkpoint.read_config())
    if (rules := layout.names.get(kind := str(config.get("model_type")))) is None:
        raise InputError(
            f"rename={rename} knows {some(layout.names)}, and the config is of {printable(kind)}."
        )
    result = apply_renamings(checkpoint, rules, config)
    if result.unmatched:
        raise InputError(
            f"{model.shown} has {some(result.unmatched, 3)}, which rename={rename} does not know.\n"
            "Remove a prefix with strip, or give rules of your own with rename=FILE.yaml."
        )
    new = result.checkpoint.noting(f"renamed from the layout of {rename}")
    new = _with_zero_biases(new) if kind == "gpt2" else new
    if new.config and model.companions.files:
        return model.with_only(new).with_config(config)
    return _with_own_config(model.with_only(new), config)


def _by_file(checkpoint: Checkpoint, path: str) -> Checkpoint:
    refuse_url(path)
    if (file := open_store(path).stat()) is None:
        raise SettingsError(f"rename: there is no file {path}.")
    result = apply_renamings(checkpoint, read_renamings(path), checkpoint.read_config())
    if result.unused:
        raise SettingsError(
            f"In {path}, {some(result.unused, 3)} names no tensor of {checkpoint.shown}. "
            f"It has {some(result.unmatched or [each.name for each in checkpoint.tensors])}."
        )
    new = replace(result.checkpoint, files=checkpoint.files | {path: Blob.of(file)})
    kept = f", and kept the names of {some(result.unmatched, 3)}" * bool(result.unmatched)
    return new.noting(f"renamed by a file's rules{kept}")


def _with_zero_biases(checkpoint: Checkpoint) -> Checkpoint:
    """nanoGPT trains without biases by default, and transformers' GPT-2 always has them."""
    if any(tensor.name.endswith(".bias") for tensor in checkpoint.tensors):
        return checkpoint
    biases = []
    for weight in checkpoint.tensors:
        if weight.name.startswith(("transformer.h.", "transformer.ln_f.")):
            name = f"{weight.name.removesuffix('weight')}bias"
            zeros = replace(next(iter(checkpoint.files.values())), reader=lambda _, n: bytes(n), remote=None)
            biases.append(Tensor(name, weight.dtype, weight.shape[-1:], zeros, 0))
    return checkpoint.with_tensors([*checkpoint.tensors, *biases]).noting("added biases of zero")


def _with_own_config(model: Model, config: Config) -> Model:
    """Make a folder of a bare checkpoint. Meta's tokenizer.model stays behind, since transformers would misread it."""
    checkpoint = model.only
    is_own = checkpoint.whole_folder or "params.json" in checkpoint.folder.names
    found = find_companions(checkpoint.folder, checkpoint.files) if is_own else Companions()
    blob = rewritten(found.files.get("params.json") or next(iter(checkpoint.files.values())), config)
    files = {path: each for path, each in found.files.items() if LICENCE.fullmatch(path)} | {
        "config.json": blob
    }
    own = {
        p: each for p, each in found.files.items() if "tokenizer.json" in found.files and is_tokenizer_file(p)
    }
    left_out = [path for path in (*found.files, *found.left_out) if path not in files | own]
    new = model.with_only(replace(checkpoint, new_config=blob, whole_folder=True))
    return with_files_of(replace(new, companions=Companions(files, left_out)), own)


def check_tokenizer(model: Model) -> None:
    """Warn of a renamed model without a tokenizer, and refuse one with more tokens than the model has rows."""
    rows, tokens = stated(model.only.read_config(), "vocab_size"), len(token_ids(model.companions.files))
    if rows and not any(map(is_tokenizer_file, model.companions.files)):
        log.warning("The checkpoint holds no tokenizer for transformers. Add one with tokenizer=FOLDER.")
    elif rows and tokens > rows + 1:  # Gemma 3 has one token beyond its embedding
        raise InputError(
            f"The tokenizer has {tokens:,} tokens and {model.shown} has {rows:,}, so they do not belong together.\n"
            "Name the one that it was trained with in tokenizer."
        )
