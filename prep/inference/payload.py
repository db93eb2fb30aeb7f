"""The hidden states of one sample (a payload, as vLLM calls it), and the interface of what computes them."""

import json
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from prep.checkpoints.folders import Blob
from prep.checkpoints.header import BITS, WIDE_FLOATS, Metadata, Spec, encode_header, file_order, read_header
from prep.checkpoints.numbers import from_float32, to_float32, whole
from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.engine.workfile import WorkFile
from prep.inference.inputs import Row
from prep.stores.paths import AnyPath, file_at

IDS, STATES, SCALES = "token_ids", "hidden_states", "hidden_states_scales"
FP8 = "F8_E4M3"
SOURCE = "computed_by"
"""The header field that names the back end and, for a server, its name and settings."""
FP8_MAX, MIN_SCALE = 448, 1e-30
_BATCH_VALUES = 1 << 20
_FIRST_NON_FINITE = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F80_0000, FP8: 0x7F}
"""Without the sign bit, the codes from this one on are infinite or NaN."""


class BadPayload(Exception):
    """A payload is missing or invalid. The message says why."""


@dataclass(frozen=True)
class StatesSpec:
    """The model, layers and type that all files of a job share."""

    model: str
    version: str
    layers: tuple[int, ...]
    hidden_size: int
    dtype: str
    fp8: bool = False

    @property
    def stored(self) -> str:
        return FP8 if self.fp8 else self.dtype

    @property
    def metadata(self) -> Metadata:
        return {"model": self.model, "model_version": self.version, "layers": json.dumps(self.layers)}

    def bytes_per_token(self) -> int:
        return len(self.layers) * self.hidden_size * BITS[self.stored] // 8 + 8 + 4 * self.fp8


@dataclass(frozen=True)
class Payload:
    """Token ids and their states, of shape [tokens, slots, hidden]. A slot holds one stored layer."""

    ids: Array
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[int, int], bytes | memoryview]
    """Returns the stored bytes of a range of tokens."""
    scales: Array | None = None
    metadata: Metadata = field(default_factory=dict)

    @classmethod
    def open(cls, path: AnyPath) -> "Payload":
        try:
            blob = Blob.of(path if isinstance(path, Path) else file_at(path))
            metadata, listed = read_header(blob)
        except InputError as error:
            raise BadPayload(str(error).replace(str(path), "it").split(". ")[0].rstrip(".")) from None
        tensors = {tensor.name: tensor for tensor in listed}
        if missing := [name for name in (IDS, STATES) if name not in tensors]:
            raise BadPayload(f"it has no {' and no '.join(missing)}")
        ids, states, scales = tensors[IDS], tensors[STATES], tensors.get(SCALES)
        if ids.dtype != "I64" or len(ids.shape) != 1:
            raise BadPayload(f"its {IDS} are {ids.dtype} {list(ids.shape)}, not a row of I64")
        if len(states.shape) != 3 or states.dtype not in (*WIDE_FLOATS, FP8):
            raise BadPayload(
                f"its {STATES} are {states.dtype} {list(states.shape)}, not floats of [tokens, slots, hidden]"
            )
        if (states.dtype == FP8) != bool(scales) or (
            scales and (scales.dtype, scales.shape) != ("F32", (states.shape[0], 1, 1))
        ):
            raise BadPayload(f"its {SCALES} do not fit its {states.dtype} states")
        step = states.bytes // max(1, states.shape[0])
        return cls(
            np.frombuffer(blob.read(ids.start, ids.bytes), "<i8"),
            states.dtype,
            states.shape,
            lambda start, stop: blob.read(states.start + start * step, (stop - start) * step),
            whole(scales) if scales else None,
            metadata,
        )

    def spans(self) -> Iterator[tuple[int, int]]:
        """Yield ranges of tokens that are small enough to process at once."""
        tokens, slots, hidden = self.shape
        step = max(1, _BATCH_VALUES // max(1, slots * hidden))
        return ((start, min(start + step, tokens)) for start in range(0, tokens, step))

    def values(self, start: int, stop: int) -> Array:
        """Return the states of a range of tokens as float32."""
        values = to_float32(self.read(start, stop), self.dtype).reshape(-1, *self.shape[1:])
        with np.errstate(all="ignore"):
            return values if self.scales is None else values * self.scales[start:stop]

    def stored_as(self, dtype: str) -> "Payload":
        """Return this payload in another dtype. fp8 gets one scale per token."""
        if dtype == self.dtype:
            return self
        if dtype != FP8:
            return replace(
                self, dtype=dtype, scales=None, read=lambda *span: from_float32(self.values(*span), dtype)
            )
        peaks = np.concatenate(
            [np.abs(self.values(*span)).max(axis=(1, 2), keepdims=True) for span in self.spans()]
        )
        scales = np.maximum(peaks / np.float32(FP8_MAX), np.float32(MIN_SCALE))
        return replace(
            self,
            dtype=FP8,
            scales=scales,
            read=lambda a, b: from_float32(self.values(a, b) / scales[a:b], FP8),
        )

    def write(self, file: WorkFile, metadata: Metadata) -> None:
        small = {IDS: self.ids} | ({} if self.scales is None else {SCALES: self.scales})
        specs = [Spec(STATES, self.dtype, self.shape)]
        specs = file_order(
            specs + [Spec(name, "I64" if name == IDS else "F32", each.shape) for name, each in small.items()]
        )
        file.write(encode_header(specs, metadata))
        for spec in specs:
            for data in (
                [small[spec.name]] if spec.name in small else (self.read(*span) for span in self.spans())
            ):
                file.write(data)


def check(payload: Payload, ids: Array, slots: int, hidden_size: int) -> None:
    """Raise BadPayload unless the payload has these token ids, this shape and valid values."""
    shared = min(len(ids), len(payload.ids))
    if len(differing := np.flatnonzero(ids[:shared] != payload.ids[:shared])):
        at = differing[0]
        raise BadPayload(
            f"its token ids first differ from the row's at position {at}: {payload.ids[at]} for {ids[at]}"
        )
    if len(payload.ids) != len(ids):
        raise BadPayload(
            f"it has {len(payload.ids):,} token ids for the row's {len(ids):,}; they agree up to position {shared}"
        )
    for what, held, wanted in zip(
        ("length", "number of slots", "hidden size"),
        payload.shape,
        (len(ids), slots, hidden_size),
        strict=True,
    ):
        if held != wanted:
            raise BadPayload(f"the {what} of its states is {held:,}, not {wanted:,}")
    check_values(payload)


def check_values(payload: Payload) -> None:
    """Raise BadPayload if a value is NaN or infinite, or a slot is all zero."""
    if _has_valid_codes(payload):
        return
    nans, infinities, used = np.zeros((3, payload.shape[1]), np.int64)
    for span in payload.spans() if all(payload.shape) else ():
        values = payload.values(*span)
        high, low = values.max(axis=2), values.min(axis=2)
        used += ((high != 0) | (low != 0)).sum(axis=0)
        if not (np.isfinite(high).all() and np.isfinite(low).all()):
            nans += np.isnan(values).sum(axis=(0, 2))
            infinities += np.isinf(values).sum(axis=(0, 2))
    if affected := np.flatnonzero(nans + infinities).tolist():
        raise BadPayload(
            f"it holds {nans.sum():,} NaN and {infinities.sum():,} infinite values, in slots {affected}"
        )
    if empty := np.flatnonzero(used == 0).tolist():
        raise BadPayload(f"its slots {empty} are all zero")


def _has_valid_codes(payload: Payload) -> bool:
    """Try to prove the values valid from their bits, which is several times as fast as converting them."""
    scales = np.ones(1) if payload.scales is None else payload.scales
    ordinary_scales = np.all((scales >= MIN_SCALE) & (scales <= 1 / MIN_SCALE))
    if not (payload.dtype in _FIRST_NON_FINITE and all(payload.shape) and ordinary_scales):
        return False
    bits = BITS[payload.dtype]
    peaks = np.zeros(payload.shape[1], f"<u{bits // 8}")
    for span in payload.spans():
        codes = np.frombuffer(payload.read(*span), peaks.dtype).reshape(-1, *payload.shape[1:])
        peaks = np.maximum(peaks, (codes & ((1 << bits - 1) - 1)).max(axis=0).max(axis=1))
    return bool(peaks.min() > 0 and peaks.max() < _FIRST_NON_FINITE[payload.dtype])


def distance(one: Payload, other: Payload) -> float:
    """Return the mean relative error per token in the worst slot. A few huge activations would dominate a norm."""
    errors = np.zeros(one.shape[1])
    for span in one.spans():
        ours, theirs = one.values(*span), other.values(*span)
        errors += (
            np.linalg.norm(ours - theirs, axis=2) / np.maximum(np.linalg.norm(ours, axis=2), 1e-30)
        ).sum(axis=0)
    return float(errors.max() / one.shape[0])


Accept = Callable[[Row, Payload], None]
"""Receives a row's states, whose metadata has SOURCE, on any thread. It raises BadPayload to have the row retried."""


class Backend(Protocol):
    def run(self, rows: Iterable[Row], accept: Accept) -> Generator[tuple[Row, str | None], None, None]:
        """Compute the rows and yield each once, in any order: with None if it was accepted, else with the error."""
