"""Reads and writes safetensors headers, and carries their metadata from one file to another.

The safetensors library can neither stream nor align.
"""

import builtins
import functools
import itertools
import json
import logging
import math
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii
from typing import Any, Protocol, TypeVar

from prep.checkpoints.folders import Blob
from prep.core.errors import InputError, OutputError
from prep.core.signatures import identify_file
from prep.core.untrusted import check_nesting, printable, some

BITS = (
    {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
    | dict.fromkeys(["BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8)
    | dict.fromkeys(["I16", "U16", "F16", "BF16"], 16)
    | dict.fromkeys(["I32", "U32", "F32"], 32)
    | dict.fromkeys(["C64", "F64", "I64", "U64"], 64)
)
WIDE_FLOATS = ("F64", "F32", "F16", "BF16")
FP8 = ("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ")
HEADER_LIMIT = 100_000_000
ALIGNMENT = 64
MARKER = ".comfy_quant"
BATCH_BYTES = 1 << 20
"""Larger reads come fresh from the kernel each time, and their page faults cost as much as the copy."""
_DIMENSIONS = 64
_TAIL = {dtype: 130 - 2 * bits for dtype, bits in BITS.items()}
_MARKS = [bytes(rank) + b"\1" + bytes(255 - rank) for rank in range(256)]

Metadata = dict[str, str]


# Not frozen, which would make them three times as slow to create. A model may have a million.
@dataclass(slots=True, unsafe_hash=True)
class Spec:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * BITS[self.dtype] >> 3


S = TypeVar("S", bound=Spec)


_KIND = operator.attrgetter("dtype", "shape")


def sizes_of(specs: Iterable[Spec]) -> list[int]:
    """List the bytes of each tensor, which are worked out once for each type and shape."""
    return list(itertools.starmap(_kind_bytes, map(_KIND, specs)))


@functools.lru_cache(maxsize=1024)
def _kind_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    return Spec("", dtype, shape).bytes


@functools.lru_cache(maxsize=1024)
def _described(dtype: str, shape: tuple[int, ...]) -> tuple[str, int]:
    """Return the text of a header's entry from its name to its offsets, and the tensor's bytes."""
    sides = ",".join(map(str, shape))
    return f':{{"dtype":"{dtype}","shape":[{sides}],"data_offsets":[', _kind_bytes(dtype, shape)


class ByteSource(Protocol):
    """Gives bytes on demand: those of a file, or ones that are assembled or computed when they are read."""

    @property
    def shown(self) -> str:
        """Where they come from, for messages."""

    def read(self, start: int, length: int) -> bytes: ...

    def peek(self, start: int, length: int) -> bytes:
        """Read a few bytes without downloading the whole file."""


@dataclass(slots=True, unsafe_hash=True)
class Tensor(Spec):
    """A tensor whose bytes, in row-major order, lie in `source` from `start` on."""

    source: ByteSource
    start: int

    def read(self, at: int = 0, length: int | None = None) -> builtins.bytes:
        return self.source.read(self.start + at, self.bytes - at if length is None else length)


def read_all(tensors: Sequence[Tensor]) -> list[bytes]:
    """Return the bytes of each of some small tensors. Those that lie side by side take one read."""
    starts = [tensor.start for tensor in tensors]
    ends = list(map(operator.add, starts, sizes_of(tensors)))
    cuts = [
        at
        for at in range(1, len(tensors))
        if starts[at] != ends[at - 1] or tensors[at].source is not tensors[at - 1].source
    ]
    found: list[bytes] = []
    for first, stop in itertools.pairwise([0, *cuts, len(tensors)]):
        base = starts[first]
        data = tensors[first].source.read(base, ends[stop - 1] - base)
        found += [data[starts[at] - base : ends[at] - base] for at in range(first, stop)]
    return found


def same_bytes(one: Tensor, other: Tensor) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    spans = ((at, min(BATCH_BYTES, one.bytes - at)) for at in range(0, one.bytes, BATCH_BYTES))
    return (one.source, one.start) == (other.source, other.start) or all(
        one.read(*span) == other.read(*span) for span in spans
    )


def read_header(blob: Blob) -> tuple[Metadata, list[Tensor]]:
    """Read a header. Accept what the reference reader does, and say what is wrong with anything else."""
    head = blob.peek(0, 64)
    length = int.from_bytes(head[:8], "little")
    plausible = len(head) > 8 and length <= HEADER_LIMIT and head[8:9] in b"{ \t\r\n"
    if not plausible:
        what = identify_file(head) or (
            "cut off before its header" if len(head) <= 8 else "not a safetensors file"
        )
        if head[8:9] == b"{" and length < 2**32:
            what = f"past the format's limit: its header takes {length:,} bytes, not {HEADER_LIMIT:,} at most"
        raise InputError(f"{blob.shown} is {what}.")
    if 8 + length > blob.size:
        raise _cut_off(blob, 8 + length)
    try:
        header = json.loads(blob.peek(8, length).decode())
        metadata = {} if (given := header.pop("__metadata__", None)) is None else given
        if not (isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values())):
            raise ValueError("its metadata is not a table of strings")
        "".join([*header, *metadata, *metadata.values()]).encode()  # a lone surrogate is no UTF-8
        tensors = [_tensor(name, entry, blob, 8 + length) for name, entry in header.items()]
        end, starts = 8 + length, [tensor.start for tensor in tensors]
        for start, size, number in sorted(zip(starts, sizes_of(tensors), itertools.count(), strict=False)):
            if start != end:
                raise ValueError(
                    f"{tensors[number].name} {'overlaps' if start < end else 'leaves a hole after'} another"
                )
            end += size
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = str(error) if isinstance(error, ValueError) else f"it is malformed: {error!r}"
        raise InputError(f"{blob.shown} has a damaged header: {printable(cause)[:400]}.") from None
    if end > blob.size:
        raise _cut_off(blob, end)
    if end < blob.size:
        raise InputError(
            f"{blob.shown} has {blob.size - end:,} stray bytes after its tensors. Download it again."
        )
    return metadata, tensors


def _tensor(name: str, entry: Any, blob: Blob, data: int) -> Tensor:
    dtype, shape, (start, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
    if dtype not in BITS:
        raise ValueError(f"{name} has the unknown type {dtype}")
    shape = _checked_shape(*shape) if isinstance(shape, list) and len(shape) <= _DIMENSIONS else None
    if shape is None or not (type(start) is type(end) is int and 0 <= start <= end < 2**64):
        raise ValueError(f"{name} has an impossible shape or offsets")
    if math.prod(shape) * BITS[dtype] != 8 * (end - start):
        raise ValueError(f"{name} is {dtype} {list(shape)}, which does not take its {end - start:,} bytes")
    return Tensor(name, sys.intern(dtype), shape, blob, data + start)


@functools.lru_cache(maxsize=1024, typed=True)
def _checked_shape(*shape: Any) -> tuple[int, ...] | None:
    """Return a shape if it is possible. Cached, so that equal shapes are checked and stored once."""
    possible = all(type(n) is int and 0 <= n < 2**64 for n in shape)
    return shape if possible and all(n < 2**64 for n in itertools.accumulate(shape, operator.mul)) else None


def _cut_off(blob: Blob, needed: int) -> InputError:
    return InputError(
        f"{blob.shown} is cut off: it has {blob.size:,} of {needed:,} bytes. Download it again."
    )


def misread_by_mmgp(tensors: Sequence[Tensor]) -> str | None:
    """Describe what mmgp would get wrong in a file whose header lists these tensors, in this order."""
    position, wrong = min((tensor.start for tensor in tensors), default=0), 0
    for tensor in tensors:
        wrong += bool(tensor.bytes) and tensor.start != position
        position += tensor.bytes
    if not wrong:
        return None
    return (
        f"mmgp (WanGP) would misread {wrong:,} of its {len(tensors):,} tensors, "
        "since the header's keys are not in the order of the data"
    )


def file_order(specs: Sequence[S]) -> list[S]:
    """Order tensors so that each is aligned without padding: multiples of 64 bytes first, then wide types."""
    return sorted_by(file_ranks(specs, sizes_of(specs)), specs)


def file_ranks(specs: Sequence[Spec], sizes: Sequence[int]) -> bytes:
    """Give 0 to each tensor that keeps the alignment. The others follow them: wide types first, and markers last."""
    return bytes(
        [
            _TAIL[spec.dtype] + 1
            if spec.name.endswith(MARKER)
            else _TAIL[spec.dtype]
            if size % ALIGNMENT
            else 0
            for spec, size in zip(specs, sizes, strict=True)
        ]
    )


def sorted_by(ranks: bytes, specs: Sequence[S]) -> list[S]:
    return [spec for rank in sorted(set(ranks)) for spec in itertools.compress(specs, marked(ranks, rank))]


def marked(ranks: bytes, rank: int) -> bytes:
    """Return 1 for each tensor of this rank, and 0 for the others."""
    return ranks.translate(_MARKS[rank])


def encode_header(specs: Sequence[Spec], metadata: Mapping[str, str]) -> bytes:
    """Encode the header of tensors that lie in the order given. The data starts on a 64-byte boundary.

    The keys have the same order, since mmgp reads the tensors by the keys' order and ignores their offsets.
    """
    text, offset = bytearray(b"\0" * 8 + b"{"), 0
    if metadata:
        text += (
            b'"__metadata__":%s,' % json.dumps(dict(sorted(metadata.items())), separators=(",", ":")).encode()
        )
    # Entry by entry, since a table of all of them would take ten times the header's size.
    end = "0"
    for spec in specs:
        described, size = _described(spec.dtype, spec.shape)
        start, end = end, f"{(offset := offset + size)}"
        text += f"{encode_basestring_ascii(spec.name)}{described}{start},{end}]}},".encode()
    text[-1:] = b"}" if text.endswith(b",") else b"{}"
    text += b" " * (-len(text) % ALIGNMENT)
    if len(text) - 8 > HEADER_LIMIT:
        raise OutputError(
            f"The header of {len(specs):,} tensors would pass the format's limit of 100 MB. Use shards."
        )
    text[:8] = (len(text) - 8).to_bytes(8, "little")
    return bytes(text)


log = logging.getLogger(__name__)

LAYERS = "_quantization_metadata"


def listed_layers(metadata: Metadata) -> dict[str, Any]:
    return dict(_parsed(metadata).get("layers", {}))


def match_layers(listed: Iterable[str], tensors: Iterable[Spec]) -> dict[str, list[str]]:
    """Return the layers that each listed name may stand for, less the names that match none.

    ComfyUI strips a prefix such as `model.diffusion_model.` as it loads, so either side may lack it.
    """
    names, layers = list(listed), {tensor.name.removesuffix(".weight"): tensor for tensor in tensors}
    found = {name: [name] for name in names if name in layers}
    quantised = {
        layer
        for layer, tensor in layers.items()
        if layer not in found and layer != tensor.name and BITS[tensor.dtype] <= 8
    }
    by_ending = defaultdict(list)
    for layer in sorted(quantised):
        for ending in _endings(layer):
            by_ending[ending].append(layer)
    for name in (name for name in names if name not in found):
        if matching := by_ending.get(name) or [each for each in _endings(name) if each in quantised][:1]:
            found[name] = matching
    return found


def _endings(name: str) -> list[str]:
    return [name[at + 1 :] for at, char in enumerate(name) if char == "."]


def _candidates(text: str, tensors: Iterable[Spec]) -> list[str]:
    """List in order the names that may match these tensors, so that a shard need not try the whole table."""
    places, by_ending = _lookup(text)
    layers = [tensor.name.removesuffix(".weight") for tensor in tensors]
    names = {name for layer in layers for name in (layer, *_endings(layer), *by_ending.get(layer, ()))}
    return sorted((name for name in names if name in places), key=places.__getitem__)


@functools.lru_cache(maxsize=4)
def _lookup(text: str) -> tuple[dict[str, int], dict[str, list[str]]]:
    names, by_ending = _parse(text).get("layers", {}), defaultdict(list)
    for name in names:
        for ending in _endings(name):
            by_ending[ending].append(name)
    return {name: place for place, name in enumerate(names)}, by_ending


def narrowed(
    metadata: Metadata, tensors: Iterable[Spec], rename: Callable[[str], str] = lambda layer: layer
) -> Metadata:
    """Return the metadata for a file that holds these tensors alone, perhaps under new names."""
    if LAYERS not in metadata:
        return metadata
    before, tensors = _parsed(metadata).get("layers", {}), list(tensors)
    candidates = _candidates(metadata[LAYERS], tensors)
    matched = match_layers(candidates, tensors)
    after = {
        name if rename(layer) == layer else rename(layer): before[name]
        for name in candidates
        for layer in matched.get(name, ())
    }
    if after == before:
        return metadata
    rest = {name: value for name, value in metadata.items() if name != LAYERS}
    return rest | {LAYERS: json.dumps(_parsed(metadata) | {"layers": after})} if after else rest


def joined(parts: Sequence[Metadata]) -> Metadata:
    """Merge the metadata of several files. Where they disagree on a key, keep the first value."""
    found: Metadata = {}
    for part in reversed(parts):
        found |= part
    if clashes := {name for part in parts for name in part if name != LAYERS and part[name] != found[name]}:
        log.warning("The files disagree on the metadata %s; the first one's is kept.", some(sorted(clashes)))
    if len({part[LAYERS] for part in parts if LAYERS in part}) > 1:
        layers = {name: entry for part in parts for name, entry in listed_layers(part).items()}
        found[LAYERS] = json.dumps(_parsed(found) | {"layers": layers})
    return found


def _parsed(metadata: Metadata) -> dict[str, Any]:
    return _parse(metadata.get(LAYERS, "{}"))


@functools.lru_cache(maxsize=4)
def _parse(text: str) -> dict[str, Any]:
    try:
        body = json.loads(text)
        check_nesting(body)
        if isinstance(body, dict) and isinstance(body.get("layers", {}), dict):
            return body
    except (ValueError, RecursionError):
        pass
    raise InputError(f"The metadata {LAYERS} is not the JSON table of layers that it should be.")
