"""The settings of the back ends, and the vLLM server that a job needs: its name and the command that starts it."""

import json
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prep.core.errors import InputError, SettingsError
from prep.core.quantities import parse_count
from prep.core.settings import Role, key, list_of, number, one_of, positive, text
from prep.stores.mirror import ModelFiles

if TYPE_CHECKING:
    from prep.core.arrays import Array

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
_BACKEND_KEYS = {
    "transformers": ("device", "backend.batch_tokens"),
    "vllm": tuple(
        f"backend.{name}"
        for name in ("url", "api_key", "layers", "concurrency", "timeout", "retries", "pause")
    ),
}


@dataclass(frozen=True)
class BackendSettings:
    name: str = key(
        "transformers",
        one_of("transformers", "vllm"),
        "`transformers`, or `vllm` for a running server.",
        Role.FREE,
    )
    batch_tokens: int | None = key(
        None,
        positive,
        "transformers: tokens per batch. By default 2048 on a CPU; on CUDA, what the free memory holds.",
        Role.FREE,
    )
    url: str = key("http://localhost:8000", text, "vllm: the server's URL.", Role.FREE)
    api_key: str | None = key(None, text, "vllm: the server's API key. By default VLLM_API_KEY.", Role.FREE)
    layers: tuple[int, ...] = key(
        (),
        list_of(parse_count),
        "vllm: the layers of a server that was not started with prep's command. It vouches for the server.",
        Role.FREE,
    )
    concurrency: int = key(32, positive, "vllm: concurrent requests.", Role.FREE)
    timeout: float = key(
        120, lambda value: max(number(value), 0.01), "vllm: seconds to wait for a reply or a file.", Role.FREE
    )
    retries: int = key(3, parse_count, "vllm: retries per row.", Role.FREE)
    pause: float = key(2, number, "vllm: seconds before the first retry; then it doubles.", Role.FREE)

    def check_layers(self, needed: "NeededServer") -> None:
        if self.name == "vllm" and self.layers and self.layers not in (needed.layers, needed.layers[:-1]):
            raise SettingsError(
                f"backend.layers says that the server has the layers {list(self.layers)}, but the job needs "
                f"{list(needed.layers)}.\nSet layers to the server's, or start it with:\n{needed.command}"
            )


def backend_warnings(
    backend: str, given: Collection[str], config: Mapping[str, Any], lengths: "Array"
) -> Iterator[str]:
    """Yield what may surprise in the keys that were given, and in rows of these lengths."""
    for other, keys in _BACKEND_KEYS.items():
        for name in (name for name in keys if name in given and other != backend):
            yield f"{name} has no effect with backend={backend}. It is for backend={other}."
    if limit := context_length(config):
        if backend == "vllm" and (count := int((lengths >= limit).sum())):
            yield (
                f"{count:,} rows fill all of the model's {limit:,} positions, and will fail: vLLM needs one more "
                f"for the token that it generates. Make the samples with max_length={limit - 1}."
            )
        elif count := int((lengths > limit).sum()):
            yield f"{count:,} rows are longer than the {limit:,} positions that the model was made for."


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


@dataclass(frozen=True)
class NeededServer:
    model: str
    layers: tuple[int, ...]
    dtype: str
    """The type that it computes in. Its files are cast to the job's as they are stored."""
    name: str
    """The served name that `command` sets. It says what shapes the states, which vLLM's API does not."""
    command: str

    @classmethod
    def of(
        cls,
        model: ModelFiles,
        layers: tuple[int, ...],
        dtype: str,
        config: Mapping[str, Any],
        longest: int,
        out: Path,
        trust_remote_code: bool,
    ) -> "NeededServer":
        dtype = "bfloat16" if dtype == "float16" and config.get("model_type") in _NO_FLOAT16 else dtype
        name = f"{short_name(model.name)}:layers-{'-'.join(map(str, layers))}:{dtype}:{model.version[:10]}"
        staging = out.parent / "vllm_staging"
        command = server_command(
            model.name, layers, dtype, longest, staging, model.commit, config, trust_remote_code, name
        )
        return cls(model.name, layers, dtype, name, command)

    def error(self, what: str, or_vouch: bool = False) -> InputError:
        layers = ",".join(map(str, self.layers))
        vouch = f"\nOr, if you know that it runs {self.model} with exactly these layers, add backend.layers={layers}."
        return InputError(f"{what}\nStart one with:\n{self.command}{vouch * or_vouch}")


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
