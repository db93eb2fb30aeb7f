"""Loads a model with transformers, runs it up to its last block, and captures the wanted layers with hooks."""

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AutoHfQuantizer

from prep.checkpoints.header import WIDE_FLOATS
from prep.checkpoints.model import open_model
from prep.checkpoints.skeletons import quietly
from prep.core.errors import InputError, one_line
from prep.core.quantities import show_size
from prep.core.untrusted import some
from prep.inference.model import (
    declared_quantisation,
    extra_axis_error,
    quantised_error,
    quantised_tensors,
    undeclared_quantisation,
    weight_files,
)
from prep.inference.payload import StatesSpec
from prep.inference.runner import Runner, find_blocks, stream_of
from prep.inference.stored import StoredModel
from prep.quant.accounting import weights_of
from prep.stores.files import Input
from prep.stores.hub import Repository
from prep.stores.mirror import ModelFiles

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


def streamed_model(model: ModelFiles, dtype: torch.dtype, device: str, memory: int) -> Any | None:
    """Return a model, without its head, that reads each block as it runs it. None if `memory` holds it whole."""
    pins = {Repository("model", model.name).url: model.commit} if model.commit else {}
    checkpoint = open_model(str(model.loadable()), pins).only
    size = sum(
        each.size * dtype.itemsize if each.dtype in WIDE_FLOATS else each.bytes for each in checkpoint.tensors
    )
    if size <= memory:
        return None
    log.info("Its weights take %s, so each batch reads them one block at a time.", show_size(size))
    stored = StoredModel.of(model.name, checkpoint.read_config(), weights_of(checkpoint))
    return Runner(stored, device, dtype).streaming().base_model


def is_misloaded(folder: Path) -> bool:
    """Load a model on the meta device, without its weights or its own code. Raise if that cannot be done."""
    return _is_misloaded(folder, tuple(map(Input.of_file, [folder / "config.json", *weight_files(folder)])))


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
    source = model.loadable()
    try:
        with quietly():
            loaded, report = transformers.AutoModel.from_pretrained(
                source, revision=model.commit, use_safetensors=True, output_loading_info=True, **options
            )
    except Exception as error:  # transformers raises many kinds
        raise InputError(f"Cannot load {model.name}: {one_line(error, 500)}") from None
    return loaded, report


def _check(model: ModelFiles, loaded: Any, report: dict[str, Any]) -> list[str]:
    """Raise MisloadedModel, or return the unused tensors that are neither the decoder's nor a head's."""
    if quantised := _unread_quantisation(model.folder):
        why = "transformers knows no such quantization_config"
        raise MisloadedModel(str(quantised_error(model.name, quantised, why)))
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
    declared = declared_quantisation(folder)
    quantizers: Any = AutoHfQuantizer
    with quietly():
        known = declared and quantizers.supports_quant_method(declared)
    return undeclared_quantisation(folder) if known else quantised_tensors(folder)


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


DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class _LastLayerCaptured(Exception):
    """Ends a forward pass whose remainder is not needed."""


class Capture:
    def __init__(self, model: Any, spec: StatesSpec, name: str) -> None:
        self._model, self._spec, self._name = model, spec, name
        self._states: torch.Tensor | None = None
        self._filled: set[int] = set()
        self._stops_early = False
        _, blocks = find_blocks(model, spec.layers[-1], name)
        for slot, layer in enumerate(spec.layers[:-1]):
            blocks[layer].register_forward_pre_hook(functools.partial(self._on_input, slot), with_kwargs=True)
        # output_hidden_states would give this one after the final norm.
        self._last_block = blocks[-1]
        self._last_block.register_forward_hook(self._on_output)

    def states(self, ids: torch.Tensor) -> torch.Tensor:
        """Return a new tensor of [rows, tokens, slots, hidden], on the device of `ids`."""
        spec = self._spec
        shape = (*ids.shape, len(spec.layers), spec.hidden_size)
        self._states = states = torch.empty(shape, dtype=DTYPES[spec.dtype], device=ids.device)
        self._filled.clear()
        try:
            with contextlib.suppress(_LastLayerCaptured):
                self._model(input_ids=ids, use_cache=False)
        finally:
            self._states = None
        if skipped := [layer for slot, layer in enumerate(spec.layers) if slot not in self._filled]:
            raise RuntimeError(f"it did not run the layers {skipped}")
        return states

    def _on_input(self, slot: int, block: Any, args: Any, kwargs: Any) -> None:
        self._store(slot, args[0] if args else kwargs["hidden_states"])

    def _on_output(self, block: Any, args: Any, output: Any) -> None:
        self._store(len(self._spec.layers) - 1, stream_of(output))
        if self._stops_early:
            raise _LastLayerCaptured

    def _store(self, slot: int, values: torch.Tensor) -> None:
        """Copy a layer into its slot at once, since a block may add in place."""
        assert self._states is not None
        target = self._states[:, :, slot]
        if values.shape != target.shape:
            shapes = f"{list(values.shape)} for [rows, tokens, hidden] = {list(target.shape)}"
            raise extra_axis_error(self._name, shapes)
        target.copy_(values)
        self._filled.add(slot)

    def check_decoder(self, forward: Callable[[list[list[int]]], torch.Tensor]) -> None:
        """Refuse a model that is not causal, or whose output does not follow from the last slot alone.

        Later passes end at the last block, unless the model runs that block more than once.
        """
        outputs, streams = list[torch.Tensor](), list[torch.Tensor]()

        def keep(block: Any, args: Any, output: Any) -> None:
            streams.insert(0, stream_of(output).flip(0))

        def swap_rows(block: Any, args: Any, output: Any) -> None:
            swapped = streams.pop()
            if not streams:  # a looped model runs the block several times, and the slot is its last output
                stream_of(output).copy_(swapped)

        try:
            # Ordinary tokens: the first ids are often padding, which a model may mask.
            middle = len(self._model.get_input_embeddings().weight) // 2
            rows = [[middle - 2, middle - 1, last] for last in (middle, middle + 1)]
            with self._model.register_forward_hook(lambda _, __, output: outputs.append(output[0][:, -1])):
                with self._last_block.register_forward_hook(keep):
                    one, other = forward(rows)[:, :2]
                looped = len(streams) > 1
                with self._last_block.register_forward_hook(swap_rows):
                    forward(rows)
        except (RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise InputError(f"{self._name} does not run as a decoder on token ids ({error}).") from None
        sees_ahead = _distance(one, other) > 0.02 * _distance(one, torch.zeros_like(one))
        if sees_ahead or getattr(self._model.config, "is_encoder_decoder", False):
            raise InputError(
                f"{self._name} is not a causal language model: its tokens see those that follow them."
            )
        # If the block's output is the whole residual stream, swapping its rows swaps the model's.
        plain, swapped = outputs
        if _distance(plain.flip(0), swapped) > 0.05 * _distance(plain.flip(0), plain):
            raise InputError(
                f"The output of {self._name} does not follow from its last block's output alone, so the last slot "
                "would be wrong.\nThe trainer needs blocks that pass on the whole residual stream, so this model "
                "is not supported."
            )
        self._stops_early = not looped


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    return float((one.float() - other.float()).nan_to_num(0, 0, 0).norm())
