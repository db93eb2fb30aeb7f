"""Opens the containers of torch.save, a zip archive and the legacy format, and reads views of their storages."""

import bisect
import functools
import math
import struct
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from prep.checkpoints.folders import Blob, Reader
from prep.checkpoints.header import ByteSource, Tensor
from prep.checkpoints.readers.pickles import (
    MOST_BYTES,
    Global,
    Pickle,
    PickleCutOff,
    UnsupportedCheckpoint,
    read_pickle,
)
from prep.core.errors import InputError, one_line
from prep.core.signatures import Signature
from prep.core.untrusted import printable

STORAGE_TYPES = {
    "DoubleStorage": ("float64", 8),
    "FloatStorage": ("float32", 4),
    "HalfStorage": ("float16", 2),
    "BFloat16Storage": ("bfloat16", 2),
    "LongStorage": ("int64", 8),
    "IntStorage": ("int32", 4),
    "ShortStorage": ("int16", 2),
    "CharStorage": ("int8", 1),
    "ByteStorage": ("uint8", 1),
    "UntypedStorage": ("uint8", 1),
    "BoolStorage": ("bool", 1),
    "ComplexFloatStorage": ("complex64", 8),
    "ComplexDoubleStorage": ("complex128", 16),
    "QInt8Storage": ("qint8", 1),
    "QUInt8Storage": ("quint8", 1),
    "QInt32Storage": ("qint32", 4),
    "QUInt4x2Storage": ("quint4x2", 1),
    "QUInt2x4Storage": ("quint2x4", 1),
}
"""The dtype and the bytes per value of each class of storage."""
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MOST_DIRECTORY_BYTES = 100_000_000
_SMALL_PICKLE = 512


@dataclass(slots=True, eq=False)
class Storage:
    """A range of a file that holds one storage. It is a `ByteSource`."""

    blob: Blob
    size: int
    header: int | None = None
    """The offset of its zip entry. The entry's header is read on first use, since it costs a request on the hub."""
    start: int | None = None
    crc: int = 0
    """Zero if the file has no checksums."""

    @property
    def shown(self) -> str:
        return self.blob.shown

    def locate(self, read: Reader) -> int:
        """Return the offset of its first byte in the file."""
        if self.start is None:
            assert self.header is not None
            magic, *lengths = _LOCAL_HEADER.unpack(read(self.header, _LOCAL_HEADER.size))
            start = self.header + _LOCAL_HEADER.size + sum(lengths)
            if not Signature.ZIP.matches(magic) or start + self.size > self.blob.size:
                raise damaged(self.shown, f"there is no zip entry at byte {self.header:,}")
            self.start = start
        return self.start

    def read(self, start: int, length: int) -> bytes:
        return self.blob.read(self.locate(self.blob.read) + start, length) if length else b""

    def peek(self, start: int, length: int) -> bytes:
        return self.blob.peek(self.locate(self.blob.peek) + start, min(length, self.size - start))


@dataclass(frozen=True, repr=False)
class Archive:
    shown: str
    value: Any
    """What torch.load would return, with placeholders for tensors and other objects."""
    storages: dict[str, Storage]


def damaged(shown: str, how: str) -> InputError:
    return InputError(f"{shown} is damaged: {printable(how)}.")


def is_archive(head: bytes) -> bool:
    """Tell whether a file that starts with these bytes may be one of torch.save."""
    saved = Signature.ZIP.matches(head) or Signature.LEGACY_TORCH.matches(head)
    return saved and not Signature.SAFETENSORS.matches(head)


def open_archive(blob: Blob) -> Archive:
    """Read a file's pickle and list its storages, without downloading it."""
    if Signature.LEGACY_TORCH.matches(blob.peek(0, 64)):
        return _open_legacy(blob)
    return open_zip(blob, 0, blob.size, blob.peek)


def open_zip(blob: Blob, start: int, length: int, read: Reader) -> Archive:
    """Open the zip archive that takes up a range of a file."""
    try:
        with zipfile.ZipFile(_Window(blob.shown, start, length, read)) as archive:
            listed = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error) as error:
        raise InputError(
            f"{blob.shown} is cut off or damaged: its zip directory cannot be read "
            f"({printable(one_line(error, 100))}).\nCopy it again, once the trainer has finished writing it."
        ) from None
    # Every entry lies in one folder, which has the name that the file was saved under.
    entries = {each.filename.partition("/")[2]: each for each in listed if not each.filename.endswith("/")}
    if "constants.pkl" in entries:
        raise UnsupportedCheckpoint(
            f"{blob.shown} is a TorchScript program. Save its state_dict() with torch.save."
        )
    if "data.pkl" not in entries:
        raise UnsupportedCheckpoint(
            f"{blob.shown} is a zip archive that torch.save did not write. Unpack it first."
        )

    def storage(entry: zipfile.ZipInfo) -> Storage:
        if entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1:
            raise UnsupportedCheckpoint(
                f"{blob.shown} was zipped again: {printable(entry.filename)} is compressed or encrypted. "
                "Load it in torch and save it again."
            )
        if not 0 <= entry.header_offset <= length - _LOCAL_HEADER.size - entry.file_size:
            raise damaged(blob.shown, f"{entry.filename} lies outside the file")
        return Storage(blob, entry.file_size, start + entry.header_offset, crc=entry.CRC)

    def content(name: str) -> bytes:
        if (found := storage(entries[name])).size > MOST_BYTES:
            raise _too_large(blob)
        return read(found.locate(read), found.size)

    if "byteorder" in entries and content("byteorder") != b"little":
        raise _big_endian(blob)
    storages = {name[5:]: storage(entry) for name, entry in entries.items() if name.startswith("data/")}
    data = content("data.pkl")
    unpickle = _read_small_pickle if len(data) < _SMALL_PICKLE else read_pickle
    return Archive(blob.shown, unpickle(data, blob.shown).value, storages)


@functools.lru_cache(maxsize=1024)
def _read_small_pickle(data: bytes, shown: str) -> Pickle:
    """Read a pickle once for all the DCP chunks of a file that have the same type and shape."""
    return read_pickle(data, shown)


class _Window:
    """A range of a file, as the file object that zipfile reads its directory from."""

    def __init__(self, shown: str, start: int, length: int, read: Reader) -> None:
        self._shown, self._start, self._length, self._read, self._position = shown, start, length, read, 0

    def seek(self, offset: int, whence: int = 0, /) -> int:
        if (position := offset + (0, self._position, self._length)[whence]) < 0:
            raise zipfile.BadZipFile("it is too short")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def read(self, count: int = -1, /) -> bytes:
        left = max(0, self._length - self._position)
        if (count := left if count < 0 else min(count, left)) > _MOST_DIRECTORY_BYTES:
            raise UnsupportedCheckpoint(f"{self._shown} has a zip directory above the limit of 100 MB.")
        self._position += count
        return self._read(self._start + self._position - count, count)


def _open_legacy(blob: Blob) -> Archive:
    """Read the format of torch before 1.6: five pickles, then each storage after its number of values."""
    magic, _, system, body, keys = _legacy_pickles(blob)
    if magic.value != _LEGACY_MAGIC or type(system.value) is not dict or type(keys.value) is not list:
        raise damaged(blob.shown, "it does not start as torch.save starts a file")
    if system.value.get("little_endian") is not True:
        raise _big_endian(blob)
    sizes = {}
    for reference in body.references:
        match reference.id:
            case ("storage", Global(name=kind), str(key), _, int(count), _) if kind in STORAGE_TYPES:
                if 0 <= count < 2**63 and len(key) < 100:
                    sizes[key] = count * STORAGE_TYPES[kind][1]
    storages, position = {}, keys.end
    for key in keys.value:
        if type(key) is not str or key not in sizes:
            raise damaged(blob.shown, "it lists a storage of unknown type or size")
        storages[key] = Storage(blob, sizes[key], start=position + 8)
        position += 8 + sizes[key]
    if position > blob.size:
        raise InputError(
            f"{blob.shown} is cut off: it has {blob.size:,} of {position:,} bytes. Copy it again."
        )
    return Archive(blob.shown, body.value, storages)


def _legacy_pickles(blob: Blob) -> list[Pickle]:
    """Read longer and longer starts of the file, since nothing says where its pickles end."""
    found: list[Pickle] = []
    for length in MOST_BYTES >> 8, MOST_BYTES >> 4, MOST_BYTES:
        data = blob.peek(0, length)
        try:
            while len(found) < 5:
                found.append(read_pickle(data, blob.shown, found[-1].end if found else 0))
            return found
        except PickleCutOff:
            if length >= blob.size:
                raise
    raise _too_large(blob)


def _too_large(blob: Blob) -> UnsupportedCheckpoint:
    return UnsupportedCheckpoint(f"{blob.shown} has a pickle above the limit of {MOST_BYTES >> 20} MiB.")


def _big_endian(blob: Blob) -> UnsupportedCheckpoint:
    return UnsupportedCheckpoint(
        f"{blob.shown} was written on a big-endian machine. Load it in torch and save it again."
    )


if TYPE_CHECKING:
    from prep.core.arrays import Array

Counts = tuple[int, ...]

BAND = 8 << 20
"""A strided view is gathered in bands of this size, since each band of a transposed matrix touches every column."""
_CACHED_BANDS = 10
_LONGEST_READ = 1 << 20
_CHEAP_GAP = 1 << 15
"""Reading this many bytes for nothing costs less than another system call."""


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count the elements of storage from a view's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def row_major(shape: Counts) -> Counts:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_contiguous(shape: Counts, strides: Counts) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, row_major(shape), strict=True))


def boxes(shape: Counts, first: int, end: int) -> Iterator[tuple[Counts, Counts]]:
    """Divide a row-major range of elements into consecutive boxes, and yield the corner and the sizes of each."""
    steps = row_major(shape)
    while first < end:
        corner = tuple(first // step % size for step, size in zip(steps, shape, strict=True))
        axis = next(n for n, step in enumerate(steps) if first % step == 0 and step <= end - first)
        count = min((end - first) // steps[axis], shape[axis] - corner[axis])
        yield corner, (*(1,) * axis, count, *shape[axis + 1 :])
        first += count * steps[axis]


def _dot(corner: Sequence[int], strides: Sequence[int]) -> int:
    return sum(index * stride for index, stride in zip(corner, strides, strict=True))


def _gather(
    shape: Counts, width: int, start: int, length: int, fill: Callable[["Array", Counts], None]
) -> bytes:
    """Return a range of a tensor's bytes. `fill` writes the box with a given corner into an array."""
    import numpy as np

    first, end = start // width, -(-(start + length) // width)
    values, done = np.empty(end - first, f"u{width}"), 0
    for corner, sizes in boxes(shape, first, end):
        fill(values[done : done + math.prod(sizes)].reshape(sizes), corner)
        done += math.prod(sizes)
    return values.view(np.uint8)[start % width :][:length].tobytes()


@dataclass(frozen=True)
class Strided:
    """A view of a storage that is not contiguous. The offset and the strides count elements of `width` bytes."""

    storage: ByteSource
    width: int
    offset: int
    shape: Counts
    strides: Counts

    @classmethod
    def of(cls, storage: ByteSource, width: int, offset: int, shape: Counts, strides: Counts) -> "Strided":
        """Leave out the axes of size 1, whose strides may be anything."""
        kept = [axis for axis, size in enumerate(shape) if size != 1]
        return cls(storage, width, offset, tuple(shape[n] for n in kept), tuple(strides[n] for n in kept))

    @property
    def shown(self) -> str:
        return self.storage.shown

    def read(self, start: int, length: int) -> bytes:
        bands = range(start - start % BAND, start + length, BAND) if length else ()
        return b"".join(_band(self, at)[max(0, start - at) : start + length - at] for at in bands)

    def peek(self, start: int, length: int) -> bytes:
        return self.gather(start, length, self.storage.peek)

    def gather(self, start: int, length: int, read: Callable[[int, int], bytes]) -> bytes:
        length = min(length, math.prod(self.shape) * self.width - start)

        def fill(out: "Array", corner: Counts) -> None:
            self._fill(out, self.offset + _dot(corner, self.strides), read)

        return _gather(self.shape, self.width, start, length, fill)

    def _fill(self, out: "Array", offset: int, read: Callable[[int, int], bytes]) -> None:
        """Read a small box in one piece, or in one per index of its widest stride. Halve any other along that."""
        import numpy as np

        width, strides = self.width, [stride * self.width for stride in self.strides]
        span = extent(out.shape, self.strides) * width
        if span <= min(_LONGEST_READ, 4 * out.nbytes + _CHEAP_GAP):
            out[...] = np.ndarray(out.shape, out.dtype, read(offset * width, span), strides=strides)
            return
        axis = max((n for n in range(out.ndim) if out.shape[n] > 1), key=strides.__getitem__)
        count, step = out.shape[axis], strides[axis]
        if (piece := span - (count - 1) * step) * count <= min(_LONGEST_READ, 4 * out.nbytes + _CHEAP_GAP):
            data = b"".join([read(offset * width + n * step, piece) for n in range(count)])
            strides[axis] = piece
            out[...] = np.ndarray(out.shape, out.dtype, data, strides=strides)
            return
        half, before = out.shape[axis] // 2, (slice(None),) * axis
        self._fill(out[(*before, slice(half))], offset, read)
        self._fill(out[(*before, slice(half, None))], offset + half * self.strides[axis], read)


@functools.lru_cache(maxsize=_CACHED_BANDS)
def _band(view: Strided, start: int) -> bytes:
    return view.gather(start, BAND, view.storage.read)


@dataclass(slots=True, eq=False)
class Chunk:
    """A box of a larger tensor, stored as a tensor of its own."""

    corner: Counts
    sizes: Counts
    file: str
    open: Callable[[], Tensor]
    _opened: Tensor | None = None

    def read(self, start: int, length: int) -> bytes:
        self._opened = self._opened or self.open()
        return self._opened.read(start, length)


class Assembled:
    """A tensor that is put together from chunks, which must cover it exactly."""

    def __init__(self, shown: str, width: int, shape: Counts, chunks: Sequence[Chunk]) -> None:
        self.shown, self.chunks = shown, sorted(chunks, key=lambda chunk: chunk.corner)
        self._width, self._shape, steps = width, shape, row_major(shape)
        self._starts = [_dot(chunk.corner, steps) * width for chunk in self.chunks]
        self._bytes = math.prod(shape) * width
        self._consecutive = all(is_contiguous(chunk.sizes, steps) for chunk in chunks)

    def read(self, start: int, length: int) -> bytes:
        if not self._consecutive:
            return _gather(self._shape, self._width, start, length, self._fill)
        parts, number = [], bisect.bisect(self._starts, start) - 1
        while length:
            chunk, at = self.chunks[number], start - self._starts[number]
            parts.append(chunk.read(at, count := min(length, math.prod(chunk.sizes) * self._width - at)))
            start, length, number = start + count, length - count, number + 1
        return b"".join(parts)  # which copies nothing if there is one part

    def peek(self, start: int, length: int) -> bytes:
        return self.read(start, min(length, self._bytes - start))

    def _fill(self, out: "Array", corner: Counts) -> None:
        """Copy each chunk's share of a box. The box is consecutive in the tensor, so that share is in the chunk."""
        import numpy as np

        for chunk in self.chunks:
            target, inside = [], []
            for at, size, chunk_at, chunk_size in zip(
                corner, out.shape, chunk.corner, chunk.sizes, strict=True
            ):
                if (low := max(at, chunk_at)) >= (high := min(at + size, chunk_at + chunk_size)):
                    break
                target.append(slice(low - at, high - at))
                inside.append(low - chunk_at)
            else:
                part = out[tuple(target)]
                data = chunk.read(_dot(inside, row_major(chunk.sizes)) * self._width, part.nbytes)
                part[...] = np.frombuffer(data, out.dtype).reshape(part.shape)
