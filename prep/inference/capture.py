"""Runs a model up to its last block, and captures the wanted layers with hooks."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from prep.core.errors import InputError
from prep.inference.model import extra_axis_error
from prep.inference.payload import StatesSpec

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class _LastLayerCaptured(Exception):
    """Ends a forward pass whose remainder is not needed."""


class Capture:
    def __init__(self, model: Any, spec: StatesSpec, name: str) -> None:
        self._model, self._spec, self._name = model, spec, name
        self._states: torch.Tensor | None = None
        self._filled: set[int] = set()
        self._stops_early = False
        blocks = _blocks(model, spec.layers[-1], name)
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
        self._store(len(self._spec.layers) - 1, _stream(output))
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
            streams.insert(0, _stream(output).flip(0))

        def swap_rows(block: Any, args: Any, output: Any) -> None:
            swapped = streams.pop()
            if not streams:  # a looped model runs the block several times, and the slot is its last output
                _stream(output).copy_(swapped)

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


def _stream(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    return float((one.float() - other.float()).nan_to_num(0, 0, 0).norm())


def _blocks(model: Any, count: int, name: str) -> Any:
    decoder = getattr(model, "language_model", model)
    lists = (
        each for each in decoder.modules() if isinstance(each, torch.nn.ModuleList) and len(each) == count
    )
    if (blocks := next(lists, None)) is None:
        raise InputError(f"{name} has no list of {count} blocks, as its config states.")
    return blocks
