"""The fastest way for a CPU to multiply a model's matrices, in 16 or 32 bits, with the same results."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_QUERIES = 128
_MATMULS = {
    "linear",
    "matmul",
    "__matmul__",
    "mm",
    "addmm",
    "bmm",
    "baddbmm",
    "_grouped_mm",
    "scaled_dot_product_attention",
}
_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


class Interceptor(TorchFunctionMode):
    """A context in which each of torch's functions goes through `call`."""

    call: Callable[..., Any]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return self.call(getattr(func, "__name__", ""), func, *args, **kwargs or {})


class Float32Matmul(Interceptor):
    """Accumulates in float32 and rounds the result, as the hardware would. Weights stay 16-bit in memory."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if name not in _MATMULS or "out" in kwargs or not any(map(self._narrow, args)):
            return func(*args, **kwargs)
        wide = {key: self._wide(value) for key, value in kwargs.items()}
        return func(*map(self._wide, args), **wide).to(self._dtype)

    def _narrow(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.dtype == self._dtype

    def _wide(self, value: Any) -> Any:
        return value.float() if self._narrow(value) else value


class OneDnnMatmul(Interceptor):
    """Gives large float32 products to oneDNN. torch's default, MKL, has half the speed on AMD's CPUs."""

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if func is functional.linear and not kwargs and _is_large(args[0], len(args[1])):
            return _linear(*args)
        if func is functional.scaled_dot_product_attention and len(args) == 3:
            options = {key for key, value in kwargs.items() if torch.is_tensor(value) or value}
            is_plain = {"is_causal"} <= options <= {"is_causal", "scale", "enable_gqa"} and args[0].ndim == 4
            # Its products are too small to divide among many threads.
            if is_plain and args[0].shape[2] == args[1].shape[2] > _QUERIES and torch.get_num_threads() <= 2:
                return _causal_attention(args[0], args[1], args[2], kwargs.get("scale"))
        return func(*args, **kwargs)


def _is_large(values: torch.Tensor, outputs: int) -> bool:
    """oneDNN compiles a kernel for each new shape, which a small product does not repay."""
    return values.dtype == torch.float32 and values.numel() * outputs >= 1 << 25


def _linear(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")
    return product


def _causal_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float | None
) -> torch.Tensor:
    """Attend in runs of queries. torch's kernel also computes the masked half of up to 512 tokens."""
    (rows, heads, tokens, size), groups = queries.shape, keys.shape[1]
    queries = (queries * (scale or size**-0.5)).view(rows, groups, -1, tokens, size)
    result = queries.new_empty(*queries.shape[:-1], values.shape[-1])
    mask = queries.new_full((_QUERIES, _QUERIES), -torch.inf).triu_(1)
    for row, group, start in itertools.product(range(rows), range(groups), range(0, tokens, _QUERIES)):
        stop = min(start + _QUERIES, tokens)
        scores = _linear(
            queries[row, group, :, start:stop].contiguous(), keys[row, group, :stop].contiguous()
        )
        scores[..., start:] += mask[: stop - start, : stop - start]
        result[row, group, :, start:stop] = _linear(
            scores.softmax(-1), values[row, group, :stop].T.contiguous()
        )
    return result.view(rows, heads, tokens, -1)


def cpu_has(dtype: torch.dtype) -> bool:
    """Tell whether this CPU has instructions for a 16-bit type."""
    # An older torch cannot report the CPU's instructions; float32 is correct on any CPU.
    has: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(map(has.get, _INSTRUCTIONS[dtype]))


def fast_matmul(dtype: torch.dtype, devices: Sequence[str]) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which a CPU multiplies matrices of this type in its fastest way."""
    if list(devices) == ["cpu"] and dtype == torch.float32 and torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return OneDnnMatmul()
    if list(devices) != ["cpu"] or dtype == torch.float32 or cpu_has(dtype):
        return contextlib.nullcontext()
    return Float32Matmul(dtype)
