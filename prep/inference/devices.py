"""The devices that a model runs on: which GPUs, how large a batch, and how states are copied."""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from prep.core.errors import SettingsError
from prep.engine.job import Job, Slot

_SLURM_GPU_VARIABLES = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_TASK")


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def resolve_devices(devices: Sequence[str], job: Job) -> list[str]:
    if list(devices) in (["auto"], ["cuda"]) and torch.cuda.is_available():
        gpus = own_gpus(torch.cuda.device_count(), os.environ, job)
        return [f"cuda:{number}" for number in gpus]
    if list(devices) == ["auto"]:
        return ["mps" if torch.backends.mps.is_available() else "cpu"]
    for device in devices:
        try:
            torch.empty(0, device=device)
        except Exception as error:  # torch raises a different kind for each missing back end
            raise SettingsError(
                f"device={device} cannot be used: {str(error).splitlines()[0][:200]}"
            ) from None
    return list(devices)


def own_gpus(visible: int, environment: Mapping[str, str], job: Job) -> list[int]:
    """Divide the visible GPUs evenly among the processes that see them. If there are too few, share them."""
    number, count = job.slot or _granted_slot(visible, environment) or job.place
    each = max(1, visible // count)
    return [(number * each + offset) % visible for offset in range(each)]


def _granted_slot(visible: int, environment: Mapping[str, str]) -> Slot | None:
    """Read this process's place among those that see its GPUs from the variables of torchrun or Slurm."""
    if "LOCAL_RANK" in environment:
        return Slot(int(environment["LOCAL_RANK"]), int(environment.get("LOCAL_WORLD_SIZE", visible)))
    tasks = environment.get("SLURM_STEP_TASKS_PER_NODE", "1")
    if "SLURM_LOCALID" in environment and tasks != "1":
        if visible <= int(environment.get("SLURM_GPUS_PER_TASK", "0").rpartition(":")[2]):
            return Slot(0, 1)
        # As in "4(x2),3": the largest count is safe on every node.
        most = max(int(count.partition("(")[0]) for count in tasks.split(","))
        return Slot(int(environment["SLURM_LOCALID"]), most)
    if "SLURM_ARRAY_TASK_ID" in environment and any(name in environment for name in _SLURM_GPU_VARIABLES):
        return Slot(0, 1)
    return None


log = logging.getLogger(__name__)

CPU_TOKENS = 2048
GPU_TOKENS = 32_768
"""Enough to fill a GPU. Larger batches only take more memory."""
_UNMEASURED_TOKENS = 16_384
_STATES_BYTES = 512 << 20
"""Bounds a batch's states, and so the pinned host memory."""
_USABLE = 0.7
"""The rest of the free memory is left for fragmentation, and for longer rows than those measured."""
_NO_MEMORY = re.compile("out of memory|allocate memory|not enough memory|alloc_failed|bad_alloc", re.I)


class TokenBudget:
    """`tokens` is the size of the next batch, padding included."""

    def __init__(self, requested: int | None, devices: Sequence[str], bytes_per_token: int) -> None:
        self._gpus = [] if requested else [each for each in devices if each.startswith("cuda")]
        self._bytes_per_token, self._largest_measured = bytes_per_token, 0
        if self._gpus:
            self._ceiling = max(1, min(GPU_TOKENS, _STATES_BYTES // bytes_per_token))
        else:
            self._ceiling = requested or (CPU_TOKENS if list(devices) == ["cpu"] else _UNMEASURED_TOKENS)
        self.tokens = min(CPU_TOKENS, self._ceiling) if self._gpus else self._ceiling

    @contextmanager
    def measuring(self, tokens: int) -> Iterator[None]:
        """Set the budget from the memory that a pass over `tokens` takes, if it is the largest pass so far.

        torch counts memory as it queues the work, so this does not wait for the GPU.
        """
        if not self._gpus or tokens <= self._largest_measured:
            yield
            return
        before = [(gpu, torch.cuda.memory_allocated(gpu), _free_bytes(gpu)) for gpu in self._gpus]
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        yield
        self._largest_measured, self.tokens = tokens, self._ceiling
        for gpu, allocated, free in before:
            # The previous batch's states stay on the GPU while they are copied.
            per_token = (torch.cuda.max_memory_allocated(gpu) - allocated) / tokens + self._bytes_per_token
            self.tokens = max(1, min(self.tokens, int(_USABLE * free / per_token)))

    def lower(self, tokens: int) -> None:
        """Keep all later batches within `tokens`, after a larger one ran out of memory."""
        self.tokens = self._ceiling = min(self.tokens, tokens)
        log.warning("Out of memory; batches now hold %s tokens.", f"{self.tokens:,}")


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an allocation failed. The CPU, MPS, cuBLAS and pinned memory raise a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_NO_MEMORY.search(str(error)))


def _free_bytes(gpu: str) -> int:
    """Count what the driver has free, and what torch holds in its cache."""
    return (
        torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    )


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


def free_memory(devices: Sequence[str]) -> int:
    """Count the bytes that a model on these devices may take."""
    import psutil

    gpus = [each for each in devices if each.startswith("cuda")]
    return sum(map(_free_bytes, gpus)) if gpus else int(psutil.virtual_memory().available)
