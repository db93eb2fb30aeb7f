"""Small models of each architecture that becomes GGUF, with a tokenizer and weights that make every mistake show."""

import json
from pathlib import Path

import numpy as np

from tests import tokenizers_made
from tests.safetensors_made import run, write

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 3008
_EXPERTS = {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
_GEMMA = {"head_dim": 32, "sliding_window": 5, "query_pre_attn_scalar": 20}
_ORIGINAL = {"original_max_position_embeddings": 64}
_FACTORS = {"long_factor": [3.0, 2.0, 5.0] * 2, "short_factor": [1.5, 1.0, 2.0] * 2}


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


MODELS = {
    "llama": ("Llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama3": (
        "Llama",
        {"tie_word_embeddings": True}
        | _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_ORIGINAL),
    ),
    "mistral": ("Mistral", _rope("linear", factor=4.0)),
    "mixtral": ("Mixtral", {"num_local_experts": 8}),
    "qwen2": ("Qwen2", _rope("yarn", factor=8.0, **_ORIGINAL)),
    "qwen2_moe": (
        "Qwen2Moe",
        _EXPERTS | {"shared_expert_intermediate_size": 96, "tie_word_embeddings": True},
    ),
    "qwen3": ("Qwen3", {"head_dim": 32} | _rope("yarn", factor=8.0, attention_factor=0.8, **_ORIGINAL)),
    "qwen3_moe": ("Qwen3Moe", _EXPERTS | {"norm_topk_prob": True}),
    "gemma2": ("Gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "Gemma3",
        _GEMMA
        | {
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
            },
        },
    ),
    "phi3": (
        "Phi3",
        {"original_max_position_embeddings": 256} | _rope("longrope", partial_rotary_factor=0.75, **_FACTORS),
    ),
}


def save_tokenizer(folder, tokenizer=None, **settings):
    tokenizer = tokenizer or tokenizers_made.byte_level(tokenizers_made.QWEN2)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizers_made.saved(tokenizer, folder)
    settings = {"eos_token": tokenizers_made.EOS, "chat_template": CHATML} | settings
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def made_by_transformers(name, folder="model", stacked=False, **settings):
    """Return the model in float32. Its values are those of bf16 and of float16 alike."""
    import torch

    from tests.models_made import model

    stem, own = MODELS[name]
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"vocab_size": VOCABULARY, "max_position_embeddings": 512, "attn_implementation": "eager"}
    made = model(f"{stem}ForCausalLM", **sizes | json.loads(json.dumps(own)) | settings)
    for key, values in made.named_parameters():
        spread = 0.3 if values.ndim == 1 else values.shape[-1] ** -0.5
        centre = "norm" in key and "Gemma" not in stem
        values.data = (centre + spread * torch.randn_like(values)).bfloat16().half().float()
    made.save_pretrained(folder, save_original_format=not stacked)
    save_tokenizer(folder)
    return made


def plain_llama(folder="model", width=64, blocks=2, tokens=VOCABULARY, seed=0, inner=None, **settings):
    """Write a Llama in bf16 without torch, and return its weights."""
    import ml_dtypes

    inner, rng = inner or 2 * width, np.random.default_rng(seed)
    block = {f"self_attn.{x}_proj": (width // (1 + (x in "kv")), width) for x in "qkvo"}
    block |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    block |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes = {f"model.layers.{n}.{name}": shape for n in range(blocks) for name, shape in block.items()}
    shapes |= {"model.embed_tokens": (tokens, width), "model.norm": (width,), "lm_head": (tokens, width)}
    weights = {
        f"{name}.weight": (0.05 * rng.standard_normal(shape, np.float32)).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }
    save_weights(folder, weights)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": False}
    config |= {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": blocks,
        "vocab_size": tokens,
    }
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    Path(folder, "config.json").write_text(json.dumps(config | settings))
    return weights


def save_weights(folder, weights):
    tensors = {name: ("BF16", [*values.shape], values.tobytes()) for name, values in weights.items()}
    write(Path(folder, "model.safetensors"), tensors, {"format": "pt"})


def converted(variant="gguf_bf16", out="out", **keys):
    run("convert", **{"input": "model", "variants": [variant], "out": out} | keys)
    return min(Path(out).glob(f"*_{variant}*.gguf"))
