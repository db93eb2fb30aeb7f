"""Decides how many tokens a batch may hold, from the GPUs' free memory and from out-of-memory errors."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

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
