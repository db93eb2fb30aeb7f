"""Runs 16-bit matrix products in float32 on CPUs without 16-bit instructions, where torch is ten times slower."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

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


class Float32Matmul(TorchFunctionMode):
    """Accumulates in float32 and rounds the result, as the hardware would. Weights stay 16-bit in memory."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (
            getattr(func, "__name__", "") not in _MATMULS
            or "out" in kwargs
            or not any(map(self._narrow, args))
        ):
            return func(*args, **kwargs)
        wide = {name: self._wide(value) for name, value in kwargs.items()}
        return func(*map(self._wide, args), **wide).to(self._dtype)

    def _narrow(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.dtype == self._dtype

    def _wide(self, value: Any) -> Any:
        return value.float() if self._narrow(value) else value


def fast_matmul(dtype: torch.dtype, devices: Sequence[str]) -> contextlib.AbstractContextManager[Any]:
    """Return a context that enables `Float32Matmul` if this CPU needs it."""
    # An older torch cannot report the CPU's instructions; float32 is correct on any CPU.
    has: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    if list(devices) != ["cpu"] or dtype == torch.float32 or any(map(has.get, _INSTRUCTIONS[dtype])):
        return contextlib.nullcontext()
    return Float32Matmul(dtype)
