"""The config of a folder that prep writes: its float type, and whether it describes quantised weights."""

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any

from prep.checkpoints.architectures import Config, stated
from prep.checkpoints.checkpoint import Checkpoint
from prep.checkpoints.folders import Blob, read_json
from prep.checkpoints.header import FP8, LAYERS, MARKER, Metadata, Spec
from prep.checkpoints.model import Model
from prep.checkpoints.names import is_standard, stem_of, weight_groups, without_variant
from prep.core.errors import SettingsError
from prep.core.untrusted import printable
from prep.engine.output import OutputFolder

CONFIG_KEYS = ("quantization_config", "compression_config")
CONFIG_FILE = re.compile(r"quant\w*_config")
"""Matches the files in which ModelOpt, GPTQ and AWQ keep their settings."""
CONFIG_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_DTYPE_KEYS = ("dtype", "torch_dtype")


def standard_stem(checkpoint: Checkpoint) -> str:
    """Return the stem that the checkpoint's library looks for."""
    if is_standard(checkpoint.stem) or checkpoint.stem == "adapter_model":
        return without_variant(checkpoint.stem)
    return "diffusion_pytorch_model" if _is_diffusers(checkpoint.read_config()) else "model"


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    """Return a model's config as it is for plain weights."""
    stale = {*CONFIG_KEYS, *(["expert_dtype"] if any(key in config for key in CONFIG_KEYS) else [])}
    return {
        name: without_quantization(item) if isinstance(item, dict) else item
        for name, item in config.items()
        if name not in stale
    }


def plain_companions(model: Model, dtype: str | None = None) -> Mapping[str, Blob | bytes]:
    """Return a model's companions without its quantisation settings, and with `dtype` in its configs."""
    found: dict[str, Blob | bytes] = dict(model.companions.files)
    for checkpoint in model.checkpoints:
        for name in filter(CONFIG_FILE.search, checkpoint.folder.names):
            found.pop(checkpoint.path_of(name), None)
        if (path := checkpoint.path_of("config.json")) in found:
            config = checkpoint.read_config()
            if (new := plain_config(config, dtype)) != config:
                found[path] = json.dumps(new, indent=2).encode() + b"\n"
    return found


def plain_config(config: dict[str, Any], dtype: str | None) -> dict[str, Any]:
    new = without_quantization(config)
    if dtype and not _is_diffusers(config):  # diffusers keeps no type in its configs
        new = with_dtype({"dtype": dtype} | new if new.keys().isdisjoint(_DTYPE_KEYS) else new, dtype)
        new.pop("transformers_weights", None)  # names the source's file
    return new


def stated_dtype(config: Config) -> str | None:
    """Return the float type that a config names, as safetensors spells it."""
    named = str(next(filter(None, (stated(config, key) for key in _DTYPE_KEYS)), "")).removeprefix("torch.")
    return next((dtype for dtype, name in CONFIG_DTYPES.items() if name == named), None)


def _is_diffusers(config: dict[str, Any]) -> bool:
    return "_class_name" in config and "model_type" not in config


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Set the type in the configs of a model's parts too, which transformers prefers."""
    return {
        name: dtype if name in _DTYPE_KEYS else with_dtype(item, dtype) if isinstance(item, dict) else item
        for name, item in config.items()
    }


def passes_for_plain(
    path: str, specs: Sequence[Spec], metadata: Metadata, beside: Mapping[str, Blob]
) -> bool:
    """Tell whether `from_pretrained` would load these quantised weights without knowing that they are.

    `beside` are the other files of their folder, by name.
    """
    if not is_standard(stem_of(path.rpartition("/")[2])) or "config.json" not in beside:
        return False
    if is_comfy(specs, metadata):
        return True
    scaled = (group for group in weight_groups(specs).values() if len(group) > 1)
    if not any(spec.dtype in (*FP8, "I8") for group in scaled for spec in group):
        return False
    config = read_json(beside["config.json"])
    return without_quantization(config) == config and not any(map(CONFIG_FILE.search, beside))


def configs_in(folder: str, companions: Mapping[str, Blob], out: OutputFolder) -> dict[str, Blob]:
    """Return the configs that a folder of `out` holds, and the companions that it is going to hold, by name."""
    there = (name for name in out.listdir(folder)[0] if name.endswith("config.json"))
    found = {name: Blob.of(file) for name in there if (file := out.stat(posixpath.join(folder, name)))}
    return found | {posixpath.basename(n): b for n, b in companions.items() if posixpath.dirname(n) == folder}


def check_layout(path: str, specs: Sequence[Spec], metadata: Metadata, beside: Mapping[str, Blob]) -> None:
    """Refuse to write a file that passes for a plain model."""
    if passes_for_plain(path, specs, metadata, beside):
        raise SettingsError(
            f"{printable(path)} would hold quantised weights beside a config.json that does not describe them. "
            "from_pretrained would load them without complaint, as nonsense.\n"
            "Choose another name, as in name=model_int8, or convert them to bf16."
        )


def is_comfy(specs: Sequence[Spec], metadata: Metadata) -> bool:
    return LAYERS in metadata or any(spec.name.endswith((MARKER, "scaled_fp8")) for spec in specs)
