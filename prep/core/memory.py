"""Tunes the allocators and the garbage collector, for jobs that load large libraries or pass much data."""

import contextlib
import gc
from collections.abc import Iterator


def keep_freed_blocks() -> None:
    """Keep glibc from returning each freed block to the kernel, only to fault its pages in again.

    Once it has freed one large allocation, it keeps up to twice that much (see M_MMAP_THRESHOLD in mallopt(3)).
    """
    bytes(16 << 20)


def release_memory() -> None:
    """Return freed memory to the system. Arrow and malloc keep it for the threads that freed it, even ended ones."""
    import ctypes

    import pyarrow as pa

    pa.default_memory_pool().release_unused()
    # glibc's own call, since `release_unused` acts on the default pool whichever one is asked.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextlib.contextmanager
def loading() -> Iterator[None]:
    if was_on := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Collect garbage less often: jobs hold many small objects, such as tensors, and make few cycles."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], 50_000))
    try:
        yield
    finally:
        gc.set_threshold(*before)
