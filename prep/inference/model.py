"""What a model's files say without loading it: its architecture, and whether it would be loaded incorrectly."""

import importlib.util
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prep.checkpoints.folders import Blob
from prep.checkpoints.header import MARKER, Tensor, read_header
from prep.core.errors import InputError, SettingsError, missing_extra, one_line
from prep.core.settings import key, positive
from prep.core.untrusted import some, stays_inside
from prep.stores.mirror import ModelFiles

WEIGHTS = ("config.json", "*.safetensors")
DTYPE_CODES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


@dataclass(frozen=True)
class Architecture:
    blocks: int
    hidden_size: int
    vocabulary: int | None
    positions: int | None
    """Set only for models that cannot run a longer sample at all."""
    config: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, path: Path, trust_remote_code: bool = False) -> "Architecture":
        config = read_config(path)
        if not all(_dimensions(config)) and not missing_packages("transformers"):
            config = _completed_config(path, trust_remote_code)
        blocks, hidden_size = _dimensions(config)
        if not (blocks and hidden_size):
            lacking = "hidden size (hidden_size)" if blocks else "number of blocks (num_hidden_layers)"
            raise InputError(f"{path} gives no {lacking}, so it is not a decoder that prep can read.")
        if (streams := _first(config, "altup_num_inputs") or 1) > 1:
            raise extra_axis_error(str(path.parent), f"{streams} parallel streams")
        return cls(blocks, hidden_size, _first(config, "vocab_size"), _first(config, "n_positions"), config)

    def layers(self, requested: Sequence[int]) -> tuple[int, ...]:
        """Return the layer ids to store, ascending. The last is always added: the trainer needs it for logits."""
        last = self.blocks
        if not requested:
            if last < 7:
                raise SettingsError(
                    f"The default layers 2, {last // 2} and {last - 3} collide in a model of {last} blocks. "
                    f"Choose some from 0 to {last}, as in layers=0,1."
                )
            requested = default_layers(last)
        if max(requested) > last:
            raise SettingsError(
                f"There is no layer {max(requested)}: with {last} blocks, the ids run from 0 to {last}."
            )
        if list(requested) != sorted(set(requested)):
            raise SettingsError("layers must ascend, without repeats: that is the order of the slots.")
        return tuple(sorted({*requested, last}))


def default_layers(blocks: int) -> list[int]:
    """Return the trainer's default ids, which leave out the last layer."""
    return [2, blocks // 2, blocks - 3]


def extra_axis_error(model: str, states: str) -> InputError:
    return InputError(
        f"The hidden states of {model} have an extra axis or another shape: its blocks pass on {states}.\n"
        "The trainer needs one vector of the hidden size per token and layer, so this model is not supported."
    )


def read_config(path: Path) -> dict[str, Any]:
    """Return a model's config, with the keys of its text model at the top."""
    try:
        whole = json.loads(path.read_bytes())
        return dict(whole | (whole.get("text_config") or whole.get("llm_config") or {}))
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a model's JSON config ({error}).") from None


def _completed_config(path: Path, trust_remote_code: bool) -> dict[str, Any]:
    """Load the config through its transformers class, which fills in renamed, derived and default keys."""
    from transformers import AutoConfig

    try:
        whole = AutoConfig.from_pretrained(path.parent, trust_remote_code=trust_remote_code)
        config = whole.get_text_config(decoder=True)
        derived = {name: getattr(config, name, None) for name in ("num_hidden_layers", "hidden_size")}
    except Exception as error:  # transformers raises many kinds
        raise InputError(
            f"{path} gives no number of blocks or no hidden size, and transformers cannot read it: "
            f"{one_line(error)}"
        ) from None
    return dict(config.to_dict() | derived)


def _dimensions(config: Mapping[str, Any]) -> tuple[int | None, int | None]:
    # Hybrid models such as Nemotron-H list their blocks' kinds in place of a count.
    kinds = config.get("layers_block_type") or config.get("hybrid_override_pattern")
    blocks = _first(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
    blocks = blocks or (len(kinds) if isinstance(kinds, list | str) else None)
    return blocks, _first(config, "hidden_size", "n_embd", "d_model")


def _first(config: Mapping[str, Any], *names: str) -> int | None:
    return next((config[name] for name in names if type(config.get(name)) is int), None)


def sample_length_key() -> int:
    return key(512, positive, "A sample is this many tokens from the start of a row.")


def missing_packages(*packages: str) -> list[str]:
    return [name for name in packages if importlib.util.find_spec(name) is None]


def require(what: str, *packages: str, extra: str = "torch") -> None:
    """Raise SettingsError unless the optional packages that `what` needs are installed."""
    if missing := missing_packages(*packages):
        raise missing_extra(what, ", ".join(missing), extra)


_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = {"BF16", "F16", "F32", "F64"}
_BYTE_BUFFERS = ("bias", "mask", "_extra_state")
"""Old checkpoints store causal masks as bytes, and Transformer Engine its own state."""
_SCALES = ("weight_scale", "weight_scale_inv", "weight_scale_2", "scale_weight")


def check_model_files(model: ModelFiles) -> None:
    """Raise if the model is quantised in a way that its config does not declare, or has an adapter."""
    if found := undeclared_quantisation(model.folder):
        raise quantised_error(model.name, found, "its config's quantization_config does not account for that")
    check_no_adapter(model)


def check_no_adapter(model: ModelFiles) -> None:
    if (model.folder / "adapter_config.json").exists():
        raise InputError(
            f"{model.name} holds an adapter beside its weights. vLLM never applies it, and transformers only if "
            "peft is installed.\nMerge it with task=convert lora=..., or move it out of the folder."
        )


def quantised_error(name: str, tensors: list[str], why: str) -> InputError:
    return InputError(
        f"{name} is quantised ({some(tensors, 3)}), and {why}. It would load as nonsense.\n"
        "Use the original model, or dequantise this one with task=convert variants=bf16 save_as=model."
    )


def declared_quantisation(folder: Path) -> Any:
    return read_config(folder / "config.json").get("quantization_config")


def undeclared_quantisation(folder: Path) -> list[str]:
    """List the quantised tensors that the config does not declare. It cannot declare ComfyUI's markers."""
    found = quantised_tensors(folder)
    return [name for name in found if name.endswith(MARKER)] if declared_quantisation(folder) else found


def quantised_tensors(folder: Path) -> list[str]:
    """List the low-precision weights, scales and markers in the files that would be loaded."""
    headers = (read_header(Blob.of(path))[1] for path in weight_files(folder))
    return [tensor.name for tensors in headers for tensor in tensors if _is_quantised(tensor)]


def weight_files(folder: Path) -> list[Path]:
    """List the files that transformers would load, or all safetensors files if it would find none."""
    named = read_config(folder / "config.json").get("transformers_weights")
    choices = [named] if isinstance(named, str) and stays_inside(named) else [_SINGLE, _INDEX]
    chosen = next((folder / name for name in choices if (folder / name).is_file()), None)
    if chosen is None:
        return sorted(path for path in folder.glob("[!.]*.safetensors") if path.is_file())
    if chosen.suffix != ".json":
        return [chosen]
    try:
        shards = sorted(set(json.loads(chosen.read_bytes())["weight_map"].values()))
        return [folder / name for name in shards if stays_inside(name) and (folder / name).is_file()]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{chosen} is not an index of shards ({error!r}).") from None


def _is_quantised(tensor: Tensor) -> bool:
    last = tensor.name.rpartition(".")[2]
    if tensor.dtype in _FLOATS:
        return last.endswith(_SCALES)
    if tensor.dtype in ("BOOL", "I32", "I64"):  # masks, positions and routing tables
        return "weight" in last
    return not (tensor.dtype == "U8" and last.endswith(_BYTE_BUFFERS))
