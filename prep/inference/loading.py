"""Loads a model with transformers, and refuses one whose tensors are not all accounted for."""

import functools
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AutoHfQuantizer

from prep.core.errors import InputError, one_line
from prep.core.names import some
from prep.inference import weights
from prep.stores.files import Input
from prep.stores.hub import ModelFiles

log = logging.getLogger(__name__)

_WRAPPERS = {"model", "base_model", "language_model", "text_model", "transformer", "backbone", "module"}
_IGNORABLE = re.compile(
    r"(attn|attention)\.(masked_bias|bias|causal_mask|mask)$|\.(inv_freq|_extra_state|[kvq]_scale|input_scale)$"
)
"""Buffers that transformers computes itself, and scales of activations, which it keeps at full width."""
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|head|output|mtp\w*)(\.|$)")


class MisloadedModel(InputError):
    """transformers loads the model, but the result differs from what its files hold."""


def load_model(model: ModelFiles, dtype: torch.dtype, trust_remote_code: bool, **placement: Any) -> Any:
    """Return the model without its head."""
    loaded, report = _load(model, dtype=dtype, trust_remote_code=trust_remote_code, **placement)
    if others := _check(model, loaded, report):
        log.warning("%s has tensors outside its decoder, which are not used: %s.", model.name, some(others))
    return loaded.eval()


def is_misloaded(folder: Path) -> bool:
    """Load a model on the meta device, without its weights or its own code. Raise if that cannot be done."""
    return _is_misloaded(
        folder, tuple(map(Input.of_file, [folder / "config.json", *weights.weight_files(folder)]))
    )


@functools.lru_cache(maxsize=8)
def _is_misloaded(folder: Path, files: Sequence[Input]) -> bool:
    model = ModelFiles(str(folder), None, files, folder)
    try:
        # transformers looks for kernels by default, and raises for the meta device.
        _check(model, *_load(model, device_map="meta", use_kernels=False, trust_remote_code=False))
    except MisloadedModel:
        return True
    return False


def _load(model: ModelFiles, **options: Any) -> tuple[Any, dict[str, Any]]:
    try:
        with _quiet():
            loaded, report = transformers.AutoModel.from_pretrained(
                model.name, revision=model.commit, use_safetensors=True, output_loading_info=True, **options
            )
    except Exception as error:  # transformers raises many kinds
        raise InputError(f"Cannot load {model.name}: {one_line(error, 500)}") from None
    return loaded, report


def _check(model: ModelFiles, loaded: Any, report: dict[str, Any]) -> list[str]:
    """Raise MisloadedModel, or return the unused tensors that are neither the decoder's nor a head's."""
    if quantised := _unread_quantisation(model.folder):
        why = "transformers knows no such quantization_config"
        raise MisloadedModel(str(weights.quantised_error(model.name, quantised, why)))
    if missing := sorted(report["missing_keys"]):
        raise MisloadedModel(
            f"{model.name} lacks weights, which would be initialised randomly: {some(missing)}."
        )
    unused = sorted(
        name
        for name in report["unexpected_keys"]
        if not (_IGNORABLE.search(name) or _is_mtp_block(name, loaded.config))
    )
    if own := [name for name in unused if _in_decoder(name, loaded)]:
        raise MisloadedModel(
            f"{model.name} has tensors in its decoder that transformers would leave unused: {some(own)}.\n"
            "The states would be those of another model. Check that config.json belongs to these weights."
        )
    return [name for name in unused if not _HEAD.search(name)]


def _unread_quantisation(folder: Path) -> list[str]:
    declared = weights.declared_quantisation(folder)
    quantizers: Any = AutoHfQuantizer
    with _quiet():
        known = declared and quantizers.supports_quant_method(declared)
    return weights.undeclared_quantisation(folder) if known else weights.quantised_tensors(folder)


def _in_decoder(name: str, loaded: Any) -> bool:
    decoder = getattr(loaded, "language_model", loaded)
    wrappers = {*_WRAPPERS, loaded.base_model_prefix}
    parts = {path.split(".")[0] for path, _ in decoder.named_modules()}
    parts |= {child for part in parts & wrappers for child, _ in getattr(decoder, part).named_children()}
    return next((part for part in name.split(".") if part not in wrappers), None) in parts


def _is_mtp_block(name: str, config: Any) -> bool:
    """Tell whether a tensor is for multi-token prediction, which is often stored as blocks after the last."""
    text = config.get_text_config()
    extra = any(value for key, value in text.to_dict().items() if re.search("nextn|mtp", key))
    block = re.search(r"\.([0-9]+)\.", name)
    return bool(extra and block and int(block[1]) >= text.num_hidden_layers)


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep transformers from reporting the unused head."""
    logs: Any = transformers.utils.logging
    verbosity, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(verbosity)
        if bars:
            logs.enable_progress_bar()
