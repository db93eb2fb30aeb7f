"""Builds the command that starts a vLLM server for a model and layers, and the name by which prep knows it."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
_ALREADY_SCALED = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
_NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")
SERVED_NAME = re.compile(r".*:layers(-\d+)+:\w+:\w*")


def context_length(config: Mapping[str, Any]) -> int | None:
    """Return the largest --max-model-len that vLLM accepts for a model's text config."""
    if type(stated := config.get("model_max_length")) is int:
        return stated
    lengths: list[int] = [config[key] for key in _LENGTH_KEYS if type(config.get(key)) is int]
    if not lengths:
        return None
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    if not isinstance(rope, dict) or "gemma3" in str(config.get("model_type")):
        return min(lengths)
    factor = None if rope.get("rope_type", rope.get("type")) in _ALREADY_SCALED else rope.get("factor")
    return int(min(lengths) * (factor if isinstance(factor, int | float) else 1))


def short_name(model: str) -> str:
    """Return a model's name without its organisation or folder, which may differ between server and client."""
    cached = re.search(r"models--(?:[^/]+--)?([^/]+)/snapshots/", model)
    return (cached[1] if cached else os.path.basename(model.rstrip("/"))).lower()


def server_dtype(dtype: str, config: Mapping[str, Any]) -> str:
    """Return the type that the server computes in. Its files are cast to `dtype` as they are stored."""
    return "bfloat16" if dtype == "float16" and config.get("model_type") in _NO_FLOAT16 else dtype


def served_name(model: str, version: str, layers: Sequence[int], dtype: str) -> str:
    """Name a server after what shapes its states, since vLLM's API tells nothing of that."""
    return f"{short_name(model)}:layers-{'-'.join(map(str, layers))}:{dtype}:{version[:10]}"


def server_command(
    model: str,
    layers: Sequence[int],
    dtype: str,
    longest: int,
    staging: Path,
    commit: str | None = None,
    config: Mapping[str, Any] = {},
    trust_remote_code: bool = False,
    name: str | None = None,
) -> str:
    """Return the `vllm serve` command for samples of up to `longest` tokens, quoted for a shell."""
    speculative = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": list(layers)}},
    }
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": str(staging)},
    }
    # The server generates one token, and needs a position for it.
    length = min(longest + 1, context_length(config) or longest + 1)
    words = ["vllm", "serve", model, *(["--revision", commit] if commit else [])]
    words += ["--served-model-name", name] if name else []
    words += ["--dtype", dtype, "--max-model-len", str(length)]
    words += ["--speculative_config", json.dumps(speculative), "--kv_transfer_config", json.dumps(transfer)]
    return shlex.join(words + ["--trust-remote-code"] * trust_remote_code)
