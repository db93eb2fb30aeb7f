"""Detects from a model's files whether it would be loaded incorrectly: with an adapter, or quantised."""

import json
from pathlib import Path
from typing import Any

from prep.checkpoints.folders import Blob
from prep.checkpoints.header import MARKER, Tensor, read_header
from prep.core.errors import InputError
from prep.core.names import some, stays_inside
from prep.inference.model import read_config
from prep.stores.hub import ModelFiles

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = {"BF16", "F16", "F32", "F64"}
_BYTE_BUFFERS = ("bias", "mask", "_extra_state")
"""Old checkpoints store causal masks as bytes, and Transformer Engine its own state."""
_SCALES = ("weight_scale", "weight_scale_inv", "weight_scale_2", "scale_weight")


def check_plain_or_declared(folder: Path, name: str) -> None:
    """Raise if the model's files are quantised in a way that its config does not declare."""
    if found := undeclared_quantisation(folder):
        raise quantised_error(name, found, "its config's quantization_config does not account for that")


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
