"""Calibrates the matrices of one block, by running it on the states of the original and of the quantised model.

The original shows most matrices their inputs. The last layer of the attention and that of the MLP come afterwards,
one by one: each sees the inputs that the quantised model gives it, and is fitted to what the original puts out.
So it also cancels the error of all layers before it. Nothing here knows an architecture.
"""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from prep.checkpoints.configs import stated_dtype
from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.core.memory import keep_freed_blocks
from prep.core.untrusted import printable
from prep.engine.job import Job
from prep.engine.parts import StoredBatch
from prep.inference.devices import resolve_devices, torch_threads
from prep.inference.gptq import ChosenCodes, FindGrid, Moments, quantised
from prep.inference.matmul import Interceptor, cpu_has, fast_matmul
from prep.inference.runner import Arguments, Runner, check_positions, stream_of
from prep.inference.samples import equal_lengths
from prep.inference.stored import StoredModel, values_of
from prep.quant.arithmetic import NotFinite
from prep.quant.variant_plan import Unquantisable
from prep.quant.variants import Quantised
from prep.quant.weights import Weight

_EXPERT = re.compile(r"\.experts\.(\d+)\.")
_LINEAR = ("linear", "_linear_pointwise")
_MATMUL = ("matmul", "__matmul__")
_BATCH_TOKENS = 2048
_HELD_OUT = 16
"""One sample in so many is."""
_FEWEST_TO_CORRECT = 4096
"""With fewer tokens, no layer is moved away from its own outputs to cancel the errors of others."""
_LARGE = 1e4
"""Added to a layer's output, it dwarfs all that the rest of the block does."""


class SampleBatch(NamedTuple):
    arguments: Arguments
    held_out: bool


class Streams(NamedTuple):
    """The residual stream of each batch, on the CPU."""

    original: list[torch.Tensor]
    quantised: list[torch.Tensor]


class CalibratedWeight(NamedTuple):
    name: str
    stored: Quantised
    calibrated: bool


@dataclass(eq=False)
class _Matrix:
    """A weight, or one expert of a stack, in the loaded block."""

    weight: Weight
    values: torch.Tensor
    loaded: torch.Tensor
    """The rows that hold it."""
    address: int
    """That of the whole matrix that the model multiplies by, which may join several."""
    find_grid: FindGrid
    choice: ChosenCodes | None = None


@dataclass(eq=False)
class _LastLayer:
    """A Linear layer whose output is that of its parent, such as the attention or the MLP."""

    matrix: _Matrix
    module: torch.nn.Module
    parent: torch.nn.Module
    results: int | None
    """How many the parent returns, if it returns a tuple."""
    adds_to_stream: bool = False
    outputs: list[torch.Tensor] = field(default_factory=list)
    """For each batch: the original's, and once it is quantised its own."""


class _Reached(Exception):
    """Ends a pass at the layer whose inputs are wanted."""


class Calibrator:
    """Holds the model and the samples."""

    def __init__(self, stored: StoredModel, samples: Sequence[Array], job: Job) -> None:
        """Raise for a model that cannot be run on the samples."""
        device = resolve_devices(["auto"], job)[0] if torch.cuda.is_available() else "cpu"
        has_bf16 = cpu_has(torch.bfloat16) if device == "cpu" else torch.cuda.is_bf16_supported(False)
        self._products, self._workers = torch.bfloat16 if has_bf16 else torch.float32, job.workers
        # A model of another type may be far off in bf16, as Pythia is.
        self._dtype = self._products if stated_dtype(stored.config) == "BF16" else torch.float32
        self._runner = runner = Runner(stored, device, self._dtype)
        self.blocks = len(runner.blocks)
        self._block_of = {name: number for number in range(self.blocks) for name in runner.names(number)}
        _check(runner, samples)
        self._ids = [
            ([own[number] for number in numbers], held_out)
            for own, held_out in zip(_divided(samples), (False, True), strict=True)
            for numbers in equal_lengths(own, _BATCH_TOKENS)
        ]
        keep_freed_blocks()

    def block_of(self, weight: Weight) -> int | None:
        return self._block_of.get((weight.stack or weight).name)

    def memory(self) -> int:
        """Estimate the bytes that `run` needs: for torch, a few copies of the largest block, and the states."""
        runner, config = self._runner, self._runner.model.config.get_text_config(decoder=True)
        block = max(sum(each.numel() for each in own.parameters()) for own in runner.blocks)
        tokens = sum(len(ids) for batch, _ in self._ids for ids in batch)
        outer = 2 * runner.model.get_input_embeddings().weight.numel()
        return int(
            (1 << 30) + 16 * block + 6 * outer + 12 * self._dtype.itemsize * tokens * config.hidden_size
        )

    def run(
        self, number: int, grids: Mapping[Weight, FindGrid], before: Sequence[StoredBatch] | None
    ) -> tuple[list[CalibratedWeight], list[dict[str, Array]]]:
        """Calibrate a block, given the streams of the one before. Return its weights, and each batch's streams."""
        with torch_threads(self._workers), self._runner.loaded(number):
            if before is None:
                embedded = [self._runner.embed(ids)[0].cpu() for ids, _ in self._ids]
                streams = Streams(embedded, embedded)
            else:
                streams = Streams(*([self._read(each, name) for each in before] for name in Streams._fields))
            block = _BlockCalibration(self._runner, number, self._batches, self._products)
            weights, streams = block.run(grids, streams, self._probe)
        if not all(each.sum(dtype=torch.float32).isfinite() for each in streams.quantised):
            raise Unquantisable(
                f"Block {number} of {self._runner.stored.shown} puts out NaN or infinity, so it cannot be calibrated."
            )
        return weights, [
            {
                "original": _bytes(one),
                "quantised": _bytes(other),
                "layout": np.array([*one.shape, one.itemsize]),
            }
            for one, other in zip(*streams, strict=True)
        ]

    def _read(self, batch: StoredBatch, name: str) -> torch.Tensor:
        *shape, size = (
            batch.array("layout", np.int64).read().tolist()
        )  # another machine may use the other type
        stored = torch.from_numpy(batch.array(name).read().copy())
        return stored.view(torch.bfloat16 if size == 2 else torch.float32).reshape(shape).to(self._dtype)

    @functools.cached_property
    def _batches(self) -> list[SampleBatch]:
        return [SampleBatch(self._runner.embed(ids)[1], held_out) for ids, held_out in self._ids]

    @functools.cached_property
    def _probe(self) -> tuple[torch.Tensor, Arguments]:
        return self._runner.embed([self._ids[0][0][0][:4]])


def _check(runner: Runner, samples: Sequence[Array]) -> None:
    model, shown = runner.model, runner.stored.shown
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder or not model.can_generate():
        raise InputError(
            f"calibration is for language models with one decoder, and {shown} is a {type(model).__name__}."
        )
    if getattr(config, "num_kv_shared_layers", 0):
        raise InputError(
            f"{shown} cannot be calibrated block by block, since its blocks share keys and values."
        )
    check_positions(model, shown, samples, "calibration_length")
    if (last := max(int(ids.max()) for ids in samples)) >= len(model.get_input_embeddings().weight):
        raise InputError(f"The tokenizer gives the id {last:,}, for which {shown} has no embedding.")


def _divided(samples: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array]]:
    """Hold out samples from all over the dataset, or the end of the only one."""
    if len(samples) == 1:
        return [samples[0][: (cut := len(samples[0]) * 3 // 4)]], [samples[0][cut:]]
    held_out = range(len(samples) - 1, -1, -_HELD_OUT)
    return [ids for n, ids in enumerate(samples) if n not in held_out], [samples[n] for n in held_out]


def _bytes(tensor: torch.Tensor) -> Array:
    return tensor.contiguous().view(torch.uint8).numpy()


class _BlockCalibration:
    """Works on a block that is loaded, and leaves its quantised values in it."""

    def __init__(
        self, runner: Runner, number: int, batches: Sequence[SampleBatch], products: torch.dtype
    ) -> None:
        self._runner, self._number, self._batches = runner, number, batches
        self._moments = functools.partial(Moments, device=runner.device, products=products)
        self._batch = 0
        """The one that is being run."""

    @torch.no_grad()
    def run(
        self, grids: Mapping[Weight, FindGrid], streams: Streams, probe: tuple[torch.Tensor, Arguments]
    ) -> tuple[list[CalibratedWeight], Streams]:
        """Return the weights that the block has as they are stored, and its outputs. `probe` is a short input."""
        matrices = [each for weight, find_grid in grids.items() for each in self._find(weight, find_grid)]
        is_enough = sum(each.shape[:2].numel() for each in streams.original) >= _FEWEST_TO_CORRECT
        last_layers = self._last_layers(matrices, *probe) if is_enough else []
        others = [each for each in matrices if not any(each is last.matrix for last in last_layers)]
        original, moments = self._run_original(streams.original, others, last_layers)
        # Those that the model joins share their moments, which are freed after the last of them.
        unquantised = Counter(each.address for each in others)
        for matrix in others:
            unquantised[matrix.address] -= 1
            self._quantise(matrix, moments.get(matrix.address))
            if not unquantised[matrix.address]:
                moments.pop(matrix.address, None)
        drift = [one - other for one, other in zip(*streams, strict=True)]
        with contextlib.ExitStack() as replaced:
            for last in last_layers:
                self._correct(last, streams.quantised, drift)
                replaced.enter_context(self._replaying(last))
            outputs = self._pass(streams.quantised)
        return list(_joined(matrices)), Streams(original, outputs)

    def _find(self, weight: Weight, find_grid: FindGrid) -> list[_Matrix]:
        """Find a weight's matrices by their values. The list is empty if loading turns or cuts them."""
        if (place := self._runner.skeleton.place((weight.stack or weight).name)) is None:
            return []
        parameter, found = self._runner.model.get_parameter(place), []
        stack = torch.from_numpy(values_of(weight)).to(parameter.device).reshape(-1, *weight.shape[-2:])
        first = int(expert[1]) if (expert := _EXPERT.search(weight.name)) else 0
        for number, values in enumerate(stack, first):
            whole, narrow = (
                parameter[number] if parameter.ndim == 3 else parameter,
                values.to(parameter.dtype),
            )
            loaded = next((rows for rows in whole.split(len(values)) if torch.equal(rows, narrow)), None)
            if loaded is None:
                if not values.isfinite().all():
                    raise _not_finite(weight)
                return []
            found.append(_Matrix(weight, values, loaded, whole.data_ptr(), find_grid))
        return found

    def _last_layers(
        self, matrices: Sequence[_Matrix], hidden: torch.Tensor, arguments: Arguments
    ) -> list[_LastLayer]:
        """List them in the order in which they run."""
        block, outputs, calls = self._runner.blocks[self._number], dict[Any, Any](), Counter[Any]()

        def note(module: torch.nn.Module, _: Any, output: Any) -> None:
            outputs[module], calls[module] = output, calls[module] + 1

        used = set[int]()
        with contextlib.ExitStack() as hooks, _Products(lambda _, weight: used.add(weight.data_ptr())):
            for module in block.modules():
                hooks.enter_context(module.register_forward_hook(note))
            plain = self._runner.run(self._number, hidden.clone(), arguments)
        dense = {
            each.address: each
            for each in matrices
            if each.address in used and not _EXPERT.search(each.weight.name)
        }
        parents = {child: each for each in block.modules() if each is not block for child in each.children()}
        found = []
        for module, output in outputs.items():
            if not (isinstance(module, torch.nn.Linear) and calls[module] == calls[parents.get(module)] == 1):
                continue
            matrix, result = dense.get(module.weight.data_ptr()), outputs[parents[module]]
            if matrix and matrix.values.shape == module.weight.shape and stream_of(result) is output:
                with module.register_forward_hook(lambda _, __, output: output + _LARGE):
                    moved = self._runner.run(self._number, hidden.clone(), arguments) - plain
                adds = output.numel() == hidden.numel() and bool((moved / _LARGE - 1).abs().median() < 0.05)
                count = len(result) if isinstance(result, tuple) else None
                found.append(_LastLayer(matrix, module, parents[module], count, adds))
        return found

    def _run_original(
        self, states: Sequence[torch.Tensor], matrices: Sequence[_Matrix], last_layers: Sequence[_LastLayer]
    ) -> tuple[list[torch.Tensor], dict[int, Moments]]:
        """Return the block's outputs, and by address the moments of each matrix that was used."""
        wanted, moments = {each.address for each in matrices}, dict[int, Moments]()
        previous: tuple[torch.Tensor, Moments] | None = None

        def observe(inputs: torch.Tensor, weight: torch.Tensor) -> None:
            nonlocal previous
            if (address := weight.data_ptr()) not in wanted:
                return
            if previous and previous[0] is inputs:  # as in q, k and v
                if moments.setdefault(address, previous[1]) is previous[1]:
                    return
            elif address not in moments:
                moments[address] = self._moments(inputs.shape[-1])
            previous = inputs, moments[address]
            moments[address].add(inputs, self._batches[self._batch].held_out)

        with contextlib.ExitStack() as hooks:
            for last in last_layers:
                hooks.enter_context(last.module.register_forward_hook(_keeping(last.outputs)))
            return self._pass(states, observe), moments

    def _correct(self, last: _LastLayer, states: Sequence[torch.Tensor], drift: list[torch.Tensor]) -> None:
        """Quantise a last layer. `drift` is by how much the original's residual stream differs, and is updated."""
        inputs, device = list[torch.Tensor](), self._runner.device
        moments = self._moments(last.matrix.values.shape[1])

        def observe(values: torch.Tensor, weight: torch.Tensor) -> None:
            if weight.data_ptr() == last.matrix.address:
                if last.adds_to_stream:
                    last.outputs[self._batch] += drift[self._batch].view_as(last.outputs[self._batch])
                errors = last.outputs[self._batch].to(device) - last.module(values)
                moments.add(values, self._batches[self._batch].held_out, errors)
                inputs.append(values.cpu())
                raise _Reached

        self._pass(states, observe)
        self._quantise(last.matrix, moments)
        for number, wanted in enumerate(last.outputs):
            with fast_matmul(torch.float32, [device.type]):
                last.outputs[number] = last.module(inputs.pop(0).to(device)).cpu()
            if last.adds_to_stream:
                drift[number] = wanted - last.outputs[number]

    @contextlib.contextmanager
    def _replaying(self, last: _LastLayer) -> Iterator[None]:
        """Have a finished attention or MLP return its outputs without computing them again."""

        def replay(*_: Any, **__: Any) -> Any:
            output = last.outputs[self._batch].to(self._runner.device, copy=True)
            return output if last.results is None else (output, *[None] * (last.results - 1))

        last.parent.forward = replay
        try:
            yield
        finally:
            del last.parent.forward

    def _pass(
        self,
        states: Sequence[torch.Tensor],
        observe: Callable[[torch.Tensor, torch.Tensor], None] = lambda inputs, weight: None,
    ) -> list[torch.Tensor]:
        outputs, runner = [], self._runner
        # The attention of float32 is the quicker one in bf16 too.
        kernels = fast_matmul(torch.float32, [runner.device.type])
        for self._batch, (hidden, batch) in enumerate(zip(states, self._batches, strict=True)):  # noqa: B020
            own = hidden.to(runner.device, copy=True)
            with contextlib.suppress(_Reached), kernels, _Products(observe):
                outputs.append(runner.run(self._number, own, batch.arguments).cpu())
        return outputs

    def _quantise(self, matrix: _Matrix, moments: Moments | None) -> None:
        try:
            matrix.choice = quantised(matrix.values, moments, matrix.find_grid)
        except NotFinite:
            raise _not_finite(matrix.weight) from None
        matrix.loaded.copy_(matrix.choice.values)
        matrix.choice = matrix.choice._replace(values=matrix.loaded)


def _keeping(outputs: list[torch.Tensor]) -> Callable[..., None]:
    return lambda _, __, output: outputs.append(output.to("cpu", copy=True))


def _not_finite(weight: Weight) -> Unquantisable:
    name = printable(weight.name)
    return Unquantisable(
        f"{name}, or a weight fused with it, holds NaN or infinity, so it cannot be quantised.\nFix it first."
    )


def _joined(matrices: Sequence[_Matrix]) -> Iterator[CalibratedWeight]:
    """Put the experts of a stack together again."""
    by_name: dict[str, list[ChosenCodes]] = {}
    for each in matrices:
        assert each.choice
        by_name.setdefault(each.weight.name, []).append(each.choice)
    for name, choices in by_name.items():
        codes, scales, overall, errors, norms = zip(*(each.stored for each in choices), strict=True)
        stored = Quantised(np.concatenate(codes), np.concatenate(scales), overall[0], sum(errors), sum(norms))
        yield CalibratedWeight(name, stored, any(each.calibrated for each in choices))


class _Products(Interceptor):
    """Shows `observe` the input and the weight of each linear layer, also of an expert, which is no module."""

    def __init__(self, observe: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
        super().__init__()
        self._observe = observe

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Falcon's layers multiply by the transposed weight themselves.
        if len(args) > 1 and (name in _LINEAR or (name in _MATMUL and args[1].stride()[:1] == (1,))):
            self._observe(*args[:2])
        return func(*args, **kwargs)
