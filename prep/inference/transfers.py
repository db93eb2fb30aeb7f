"""Moves token ids to the model's device and states back. On CUDA neither copy makes the model wait."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch


class Download(NamedTuple):
    tensors: list[torch.Tensor]
    """In host memory. They must not be read before `wait` has returned."""
    wait: Callable[[], None]
    """May be called on any thread, and more than once. It raises the errors of the device's queued work."""


class BlockingTransfers:
    """Plain copies, for the CPU and MPS."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def selected(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device)

    def download(self, tensors: Sequence[torch.Tensor]) -> Download:
        return Download([tensor.cpu() for tensor in tensors], lambda: None)


class CudaTransfers:
    """Copies through pinned buffers, and downloads on a second stream.

    The buffers come from torch's caching host allocator, which reuses one only when no tensor or array refers
    to it and its copies have ended.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def selected(self) -> contextlib.AbstractContextManager[Any]:
        """Make this GPU the thread's current one. Otherwise every rank would open a context on GPU 0."""
        return torch.cuda.device(self.device)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        # A few kB, queued on the model's own stream, which orders them before the pass.
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def download(self, tensors: Sequence[torch.Tensor]) -> Download:
        """Begin to copy contiguous tensors once the work queued so far has made them. They must not change."""
        buffers = [
            torch.empty(each.shape, dtype=each.dtype, device="cpu", pin_memory=True) for each in tensors
        ]
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            for buffer, tensor in zip(buffers, tensors, strict=True):
                # Without this, the next pass could be given the tensor's memory while it is being copied.
                tensor.record_stream(self._stream)
                buffer.copy_(tensor, non_blocking=True)
        # Blocking, so that waiting threads sleep instead of spinning.
        copied = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        copied.record(self._stream)

        def wait() -> None:
            with self.selected():
                copied.synchronize()

        return Download(buffers, wait)


def transfers_for(device: torch.device) -> BlockingTransfers | CudaTransfers:
    return CudaTransfers(device) if device.type == "cuda" else BlockingTransfers(device)
