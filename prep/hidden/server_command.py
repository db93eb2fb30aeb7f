"""The command that starts a vLLM server for a given model and layers."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path


def server_command(
    model: str, layers: Sequence[int], dtype: str, longest: int, staging: Path, commit: str | None = None
) -> str:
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
    flags = {"speculative_config": speculative, "kv_transfer_config": transfer}
    revision = ["--revision", commit] if commit else []
    words = ["vllm", "serve", model, *revision, "--dtype", dtype, "--max-model-len", str(longest + 1)]
    return shlex.join(
        [*words, *(word for name, value in flags.items() for word in (f"--{name}", json.dumps(value)))]
    )
