"""Runs a language model with one block in memory at a time.

transformers builds the model without weights. Its own forward pass, with the blocks stubbed out, does all that lies
before and after them, so no architecture needs code here:

    hidden, arguments = runner.embed(ids)
    for number in range(len(runner.blocks)):
        with runner.loaded(number):
            hidden = runner.run(number, hidden, arguments)
    logits = runner.logits(hidden)
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights  # type: ignore[import-untyped]
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from prep.checkpoints.architectures import Config
from prep.checkpoints.skeletons import BUFFER, Loaded, built_by_transformers, quietly
from prep.core.arrays import Array
from prep.core.errors import InputError, SettingsError, one_line
from prep.core.threads import ordered_map
from prep.core.untrusted import printable
from prep.inference.matmul import fast_matmul
from prep.inference.stored import StoredModel

Arguments = list[tuple[tuple[Any, ...], dict[str, Any]]]
"""For each block, what the model passes to it besides the hidden states: masks, positions and the like."""


class _Embedded(Exception):
    """Ends a forward pass at its last block."""


def skeleton_for(config: Config, shown: str) -> Loaded:
    if (skeleton := built_by_transformers(config)) is None:
        kind = printable(str(config.get("model_type")))
        raise InputError(f"{shown} is a model of the type {kind}, which transformers cannot build.")
    return skeleton


def checked_skeleton(stored: StoredModel) -> Loaded:
    """Return a model's skeleton. Raise unless transformers knows it, and the weights fit it."""
    skeleton = skeleton_for(stored.config, stored.shown)
    misfit = skeleton.compare(stored.shapes)
    misfit.unused = [name for name in misfit.unused if not BUFFER.fullmatch(name)]
    if misfit.problem:
        raise InputError(f"{stored.shown} does not fit {skeleton.by}: {misfit.problem}")
    return skeleton


def check_positions(model: Any, shown: str, samples: Sequence[Array], key: str) -> None:
    """Raise if a sample is longer than a model's table of positions. `key` sets their length."""
    config = model.config.get_text_config(decoder=True)
    positions = getattr(config, "max_position_embeddings", None)
    if positions and max(map(len, samples)) > positions and not getattr(config, "rope_parameters", None):
        raise SettingsError(f"{shown} has {positions:,} positions. Pass {key}={positions}.")


class Runner:
    """It holds the weights outside the blocks from their first use on. It is not for several threads at once."""

    def __init__(
        self, stored: StoredModel, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        self.stored, self.device, self._dtype = stored, torch.device(device), dtype
        self.skeleton = checked_skeleton(stored)
        """Its `place` names the parameter that a stored weight is loaded into."""
        empty = self.skeleton.model
        # Each expert is then a plain product, and Gemma 2's cap on attention is applied, which SDPA leaves out.
        kernels = {"experts_implementation": "eager"}
        if getattr(empty.config.get_text_config(decoder=True), "attn_logit_softcapping", None):
            kernels["attn_implementation"] = "eager"
        with quietly(), init_empty_weights(include_buffers=False):
            model = type(empty)._from_config(copy.deepcopy(empty.config), dtype=dtype, **kernels)
        self.model: Any = model.eval().requires_grad_(False)
        count = empty.config.get_text_config(decoder=True).num_hidden_layers
        self.prefix, self.blocks = find_blocks(self.model, count, stored.shown)
        """Block i is the module `{prefix}.{i}`."""
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))
        self._names = self._names_by_block()
        self._conversions: Any = get_model_conversion_mapping(self.model)
        self._has_outer_weights = False
        self._matmul_mode = fast_matmul(dtype, [str(self.device)])

    def names(self, number: int) -> list[str]:
        """List the stored weights of a block."""
        return self._names[number]

    @contextmanager
    def loaded(self, number: int) -> Iterator[torch.nn.Module]:
        """Read a block's weights, and free them afterwards. They may be changed meanwhile."""
        self._load(self._names[number])
        try:
            yield self.blocks[number]
        finally:
            for module in self.blocks[number].modules():
                for name, weight in list(module.named_parameters(recurse=False)):
                    setattr(module, name, torch.nn.Parameter(weight.to("meta"), requires_grad=False))

    @torch.no_grad()
    def embed(self, ids: Sequence[Array]) -> tuple[torch.Tensor, Arguments]:
        """Return the first block's input, [rows, tokens, hidden], for rows of equal length."""
        tensor = torch.from_numpy(np.stack(ids).astype(np.int64)).to(self.device)
        return self._embed(tensor, self._wrap)

    @torch.no_grad()
    def run(self, number: int, hidden: torch.Tensor, arguments: Arguments) -> torch.Tensor:
        """Run a loaded block. Some add to `hidden` in place."""
        args, kwargs = arguments[number]
        with self._matmul_mode:
            return stream_of(self.blocks[number](hidden, *args, **kwargs))

    @torch.no_grad()
    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Apply the final norm and the head to the last block's output, or to any [rows, tokens, hidden] of it."""
        ids, wrap = torch.zeros(hidden.shape[:2], dtype=torch.int64, device=self.device), self._wrap
        logits: torch.Tensor = self._forward(ids, lambda *_, **__: wrap(hidden)).logits
        return logits

    def streaming(self) -> Any:
        """Return the model for ordinary forward passes, in which each block reads its weights as it is reached."""

        def forward(number: int, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with self.loaded(number):
                return own(*args, **kwargs)

        self._load_outer_weights()
        for number, block in enumerate(self.blocks):
            block.forward = functools.partial(forward, number, block.forward)
        return self.model

    def _forward(self, ids: torch.Tensor, stub: Callable[..., Any]) -> Any:
        """Run the model with `stub`, which gets a block's number first, in the place of each block."""
        if not self._has_outer_weights:
            self._load_outer_weights()
        for number, block in enumerate(self.blocks):
            block.forward = functools.partial(stub, number)
        try:
            with self._matmul_mode:
                return self.model(input_ids=ids, use_cache=False)
        finally:
            for block in self.blocks:
                del block.forward

    def _embed(self, ids: torch.Tensor, wrap: Callable[[Any], Any]) -> tuple[torch.Tensor, Arguments]:
        inputs, arguments = list[torch.Tensor](), Arguments()

        def record(number: int, /, *args: Any, **kwargs: Any) -> Any:
            inputs.append(args[0] if args else kwargs.pop("hidden_states"))
            if inputs[-1] is not inputs[0] or number != len(arguments) or inputs[0].ndim != 3:
                raise ValueError("its blocks do not pass one residual stream on, each to the next")
            arguments.append((args[1:], kwargs))
            if len(arguments) == len(self.blocks):
                raise _Embedded
            return wrap(inputs[0])

        try:
            self._forward(ids, record)
        except _Embedded:
            return inputs[0], arguments
        raise ValueError("it does not run all its blocks")

    @functools.cached_property
    def _wrap(self) -> Callable[[Any], Any]:
        """Find out whether the model expects a tensor or a tuple of a block. Refuse one that expects more."""
        ids, faults = torch.zeros((3, 2), dtype=torch.int64, device=self.device), []
        for wrap in (lambda hidden: hidden, lambda hidden: (hidden,)):
            try:
                hidden, _ = self._embed(ids, wrap)
                calls: list[int] = []
                self._forward(ids, lambda number, /, *_, **__: calls.append(number) or wrap(hidden))  # type: ignore[func-returns-value]  # noqa: B023
                if len(calls) > len(self.blocks):
                    raise ValueError("it runs its blocks more than once")
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                faults.append(one_line(error))
            else:
                return wrap
        raise InputError(f"{self.stored.shown} cannot be run one block at a time: {faults[0]}.")

    def _names_by_block(self) -> dict[int | None, list[str]]:
        """Sort the stored weights by block. None stands for the rest, less the towers for images and sound."""
        towers = tuple(
            f"{path}."
            for path, module in self.model.named_modules()
            if isinstance(module, PreTrainedModel) and path and not self.prefix.startswith(f"{path}.")
        )
        names = defaultdict[int | None, list[str]](list)
        for name in self.stored.shapes:
            if (place := self.skeleton.place(name)) and not place.startswith(towers):
                inner = place.removeprefix(f"{self.prefix}.")
                names[None if inner == place else int(inner.partition(".")[0])].append(name)
        return names

    def _load_outer_weights(self) -> None:
        self._load(self._names[None])
        for group in self.skeleton.ties:
            weights = [self.model.get_parameter(name) for name in group]
            held = next((weight for weight in weights if not weight.is_meta), None)
            for name, weight in zip(group, weights, strict=True):
                if weight.is_meta and held is not None:
                    module, _, leaf = name.rpartition(".")
                    setattr(self.model.get_submodule(module), leaf, held)
        self._has_outer_weights = True

    def _load(self, names: Sequence[str]) -> None:
        """Load weights as `from_pretrained` would, which renames some and stacks the experts."""
        arrays = ordered_map(self.stored.read, names, torch.get_num_threads())
        state = dict(zip(names, map(torch.from_numpy, arrays), strict=True))
        config = LoadStateDictConfig(
            device_map={"": self.device}, dtype=self._dtype, weight_mapping=copy.deepcopy(self._conversions)
        )
        with quietly():
            convert_and_load_state_dict_in_model(self.model, state, config)
        self.model.requires_grad_(False)


def find_blocks(model: Any, count: int, shown: str) -> tuple[str, Any]:
    """Return the path and the list of a decoder's blocks."""
    lists = [
        (path, module)
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) == count
    ]
    if not lists:
        raise InputError(f"{shown} has no list of {count} blocks, as its config states.")
    return next((each for each in lists if "language_model." in each[0]), lists[0])


def stream_of(output: Any) -> torch.Tensor:
    """Return the hidden states in a block's output."""
    hidden: torch.Tensor = output[0] if isinstance(output, tuple | list) else output
    return hidden
