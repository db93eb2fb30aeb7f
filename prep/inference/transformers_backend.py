"""The transformers back end: one thread keeps the model busy with batches, while others check and write rows."""

import itertools
import logging
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from prep.core.errors import SettingsError, one_line
from prep.engine.job import Job
from prep.inference.decoder import DTYPES, Capture, load_model, streamed_model
from prep.inference.devices import (
    Download,
    TokenBudget,
    free_memory,
    is_out_of_memory,
    resolve_devices,
    torch_threads,
    transfers_for,
)
from prep.inference.inputs import Row
from prep.inference.matmul import fast_matmul
from prep.inference.payload import FP8, FP8_MAX, MIN_SCALE, SOURCE, Accept, BadPayload, Payload, StatesSpec
from prep.stores.mirror import ModelFiles

PrefixGroup = list[Row]
"""A row, and then the rows that are prefixes of it. In a causal model they share its states."""

WINDOW = 512
"""How many rows are sorted by length at a time."""
_MIN_FILL = 0.85


def prefix_groups(rows: Sequence[Row]) -> list[PrefixGroup]:
    """Group each row with its prefixes, longest first. The samples of one chat usually form one group."""
    groups: list[PrefixGroup] = []
    # In this order a prefix comes right after the rows that extend it.
    for row in sorted(rows, key=lambda row: row.ids.tobytes(), reverse=True):
        if groups and np.array_equal(groups[-1][0].ids[: len(row.ids)], row.ids):
            groups[-1].append(row)
        else:
            groups.append([row])
    return sorted(groups, key=lambda group: -len(group[0].ids))


def take_batch(waiting: list[PrefixGroup], budget: int) -> list[PrefixGroup]:
    """Remove and return the next batch: at most `budget` tokens including padding, or else one row."""
    longest, count = len(waiting[0][0].ids), 1
    while count < min(len(waiting), budget // longest) and len(waiting[count][0].ids) >= _MIN_FILL * longest:
        count += 1
    batch, waiting[:count] = waiting[:count], []
    return batch


def windows(rows: Iterator[Row], size: int) -> Iterator[list[Row]]:
    while window := list(itertools.islice(rows, size)):
        yield window


log = logging.getLogger(__name__)

_WEIGHTS_SHARE = 0.95
"""Of the free memory. A larger model is not loaded whole."""
_BATCHES_AHEAD = 3
"""How many full batches may be waiting for the writers before the model waits too."""
_FEWEST_WRITERS, _MOST_WRITERS = 4, 32
"""A writer spends much of its time waiting for the disk, so even one core has several."""


@dataclass(frozen=True)
class _Pass:
    """The outcome of one forward pass: its states, which may still be on their way, or why it failed."""

    batch: list[PrefixGroup]
    states: Download | str

    @property
    def tokens(self) -> int:
        return len(self.batch) * len(self.batch[0][0].ids)


class TransformersBackend:
    def __init__(
        self,
        model: ModelFiles,
        spec: StatesSpec,
        devices: Sequence[str],
        batch_tokens: int | None,
        job: Job,
        trust_remote_code: bool,
    ) -> None:
        self._spec, self._workers = spec, job.workers
        devices, dtype = resolve_devices(devices, job), DTYPES[spec.dtype]
        log.info("Loading %s on %s.", model.name, ", ".join(devices))
        placement, memory = _placement(devices), int(_WEIGHTS_SHARE * free_memory(devices))
        streamed = None if trust_remote_code else streamed_model(model, dtype, devices[0], memory)
        self.model = streamed or load_model(model, dtype, trust_remote_code, **placement)
        self._capture = Capture(self.model, spec, model.name)
        self._transfers = transfers_for(torch.device(devices[0]) if streamed else self.model.device)
        self._budget = TokenBudget(
            batch_tokens, devices, len(spec.layers) * spec.hidden_size * dtype.itemsize
        )
        self._matmul_mode = fast_matmul(dtype, devices)
        # These change every position's rotation with the length of the batch.
        rope = str(getattr(self.model.config.get_text_config(), "rope_parameters", None))
        self._one_row_per_batch = "dynamic" in rope or "longrope" in rope
        with torch_threads(job.workers), self._transfers.selected():
            self._capture.check_decoder(self._forward)

    def run(self, rows: Iterable[Row], accept: Accept) -> Generator[tuple[Row, str | None], None, None]:
        writers = ThreadPoolExecutor(min(max(self._workers, _FEWEST_WRITERS), _MOST_WRITERS))
        try:
            with torch_threads(self._workers), self._transfers.selected():
                for row, written in self._write_behind(self._passes(iter(rows)), writers, accept):
                    yield row, written.result() and self._retry_alone(row, accept)
        finally:
            writers.shutdown(cancel_futures=True)

    def _write_behind(
        self, passes: Iterator[_Pass], writers: ThreadPoolExecutor, accept: Accept
    ) -> Iterator[tuple[Row, Future[str | None]]]:
        """Hand each pass's rows to the writers. Yield them once they are written, or too far behind the model."""
        pending = deque[tuple[int, list[tuple[Row, Future[str | None]]]]]()

        def oldest_is_due() -> bool:
            behind = sum(tokens for tokens, _ in pending) > _BATCHES_AHEAD * self._budget.tokens
            return (behind and len(pending) > 1) or all(written.done() for _, written in pending[0][1])

        for done in passes:
            writes = [
                (row, writers.submit(self._deliver, accept, row, done.states, at))
                for at, group in enumerate(done.batch)
                for row in group
            ]
            pending.append((done.tokens, writes))
            while pending and oldest_is_due():
                yield from pending.popleft()[1]
        for _, writes in pending:
            yield from writes

    def _retry_alone(self, row: Row, accept: Accept) -> str | None:
        # Not as fp8, where one NaN spreads to all slots of its token and hides where it arose.
        [done] = self._compute([[row]], fp8=False)
        return self._deliver(accept, row, done.states, 0)

    def _passes(self, rows: Iterator[Row]) -> Iterator[_Pass]:
        fp8 = self._spec.fp8 and self._transfers.device.type != "mps"  # MPS lacks the type
        for window in windows(rows, WINDOW):
            waiting = [[row] for row in window] if self._one_row_per_batch else prefix_groups(window)
            while waiting:
                batch = take_batch(waiting, 1 if self._one_row_per_batch else self._budget.tokens)
                yield from self._compute(batch, fp8)

    def _compute(self, batch: list[PrefixGroup], fp8: bool) -> Iterator[_Pass]:
        """Compute a batch. If it fails, split it, until the rows that fail are isolated."""
        try:
            download = self._launch([group[0].ids for group in batch], fp8)
        except (RuntimeError, MemoryError, IndexError) as error:
            fault, no_memory = _fault(error), is_out_of_memory(error)
        else:
            yield _Pass(batch, download)
            return
        # Outside the handler, whose traceback holds the failed pass's tensors.
        if no_memory:
            # cuBLAS and the loading of kernels allocate outside torch's cache, and cannot empty it.
            torch.cuda.empty_cache()
        if half := len(batch) // 2:
            if no_memory:
                self._budget.lower(half * len(batch[0][0].ids))
            yield from self._compute(batch[:half], fp8)
            yield from self._compute(batch[half:], fp8)
            return
        [[longest, *prefixes]] = batch
        yield _Pass([[longest]], fault)
        if prefixes:
            yield from self._compute([prefixes], fp8)

    @torch.inference_mode()
    def _launch(self, rows: Sequence[Any], fp8: bool) -> Download:
        """Queue a forward pass and the copy of its states. On CUDA this returns before either has ended."""
        with self._budget.measuring(len(rows) * max(map(len, rows))):
            states = self._forward(rows)
            return self._transfers.download(_as_fp8(states) if fp8 else [states])

    @torch.inference_mode()
    def _forward(self, rows: Sequence[Any]) -> torch.Tensor:
        """Return states as [rows, tokens, slots, hidden]. Right padding needs no mask in a causal model."""
        ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
        for padded, row in zip(ids, rows, strict=True):
            padded[: len(row)] = row
        with self._matmul_mode:
            return self._capture.states(self._transfers.upload(torch.from_numpy(ids)))

    def _deliver(self, accept: Accept, row: Row, states: Download | str, at: int) -> str | None:
        """Wait for a pass's states, and give `accept` those of one row. Return what is wrong with them, or None."""
        if isinstance(states, str):
            return states
        try:
            states.wait()
        except RuntimeError as error:
            return _fault(error)
        values, *scales = (tensor[at, : len(row.ids)] for tensor in states.tensors)
        raw = values.view(torch.uint8).numpy()
        payload = Payload(
            row.ids,
            FP8 if scales else self._spec.dtype,
            tuple(values.shape),
            lambda start, stop: raw[start:stop].reshape(-1).data,
            scales[0].numpy() if scales else None,
            {SOURCE: "transformers"},
        )
        try:
            accept(row, payload)
        except BadPayload as fault:
            return str(fault)
        return None


def _as_fp8(states: torch.Tensor) -> list[torch.Tensor]:
    """Return fp8 values and each token's scale, as `Payload.stored_as` would, but on the states' device."""
    peaks = states.abs().amax(dim=(2, 3), keepdim=True).float()
    scales = (peaks / FP8_MAX).clamp(min=MIN_SCALE)
    return [(states / scales).to(torch.float8_e4m3fn), scales]


def _fault(error: Exception) -> str:
    return f"the model fails on it ({one_line(error, 300)})"


def _placement(devices: list[str]) -> dict[str, Any]:
    if len(devices) == 1:
        return {} if devices == ["cpu"] else {"device_map": devices[0]}
    if not all(each.startswith("cuda:") for each in devices):
        raise SettingsError("A model is spread over GPUs only, as in device=cuda:0,cuda:1.")
    free = {torch.device(each).index: torch.cuda.mem_get_info(each)[0] for each in devices}
    return {"device_map": "balanced", "max_memory": free}
