"""`Format`, the entry that recognises, checks and describes a kind of file, and what its functions work with.

Every task imports this module, so it loads no heavy library. The built-in entries are in `formats.py`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prep.engine.manifest import DamagedManifest, FileEntry, Manifest
from prep.stores.paths import AnyPath

Description = dict[str, Any]
"""JSON data. `inspect` prints a value as a line, and a dict or a list of dicts as a table."""
Keys = dict[str, Any]


@dataclass(frozen=True)
class Format:
    name: str
    recognise: Callable[[FoundFile], bool]
    check: Callable[[FoundFile], Findings] = lambda file: ()
    """Yields what `verify` finds in a file, or raises InputError. Sizes and hashes are checked apart from it."""
    describe: Callable[[FoundFile], Description | None] | None = None
    """None for a format that only `verify` tells apart. If it returns None, the file's artifact is described."""
    describe_folder: Callable[[FoundFile, Mapping[str, str | None]], Description | None] | None = None
    """Describes a folder outside any artifact as one whole, if it is one. Gets each file's format by name."""
    describe_artifact: Callable[[FoundFile], Description] | None = None
    """Adds to the description of an artifact. Gets the manifest, and the file or folder that was named."""
    check_together: Callable[[Sequence[FoundFile]], Iterable[Callable[[], Findings]]] | None = None
    """Replaces `check` where a folder's files share work: yields the check of each, in order."""


@dataclass(frozen=True)
class Inspection:
    """What `inspect` and `verify` need to know about one task's artifacts."""

    formats: Sequence[Format] = ()
    """Tried on its files before the built-in ones."""
    rebuild_keys: Callable[[Manifest, Keys], Keys] = lambda manifest, keys: keys
    """Corrects the recorded keys, where typing them would not rebuild the artifact."""
    by_products: Sequence[str] = ()
    """The names of artifacts that the job of any other artifact in their folder writes too."""


InspectionOf = Callable[[str], Inspection]
"""Looks it up by the task's name."""


@dataclass(frozen=True)
class ReadKeys:
    """What the user said about reading files. A field that is None is taken from the file, or assumed."""

    tokenizer: str | None = None
    dtype: str | None = None
    eos: str | None = None
    state: str | None = None
    strip: str | None = None


@dataclass(frozen=True, slots=True)
class FoundFile:
    """A file or folder to look at, with the manifest that lists it, if any."""

    path: AnyPath
    manifest: Manifest | None = None
    entry: FileEntry | None = None
    named: bool = False
    """Whether the user named this file rather than a folder above it."""
    keys: ReadKeys = ReadKeys()
    note: Callable[[str], None] = lambda line: None
    """Adds a line to the answer that is not a fault."""

    @property
    def info(self) -> dict[str, Any]:
        """What the task recorded about this file."""
        return (self.entry and self.entry.info) or {}

    def has_suffix(self, *suffixes: str) -> bool:
        return self.path.name.lower().endswith(suffixes)


@dataclass
class Span:
    """A byte range that `verify` checks in the one pass that also hashes the file.

    `count` counts the bad values in a batch of it, a multiple of `step` bytes long. `fault` words their total.
    """

    start: int
    length: int
    step: int
    count: Callable[[memoryview], int]
    fault: Callable[[int], str]
    bad: int = 0


Findings = Iterable[str | Span | Callable[[], Iterable[str]]]
"""Faults, spans to check, and functions that give the faults that only show once all spans were read."""


@contextlib.contextmanager
def reading_manifest(manifest: Manifest) -> Iterator[None]:
    """Report a missing or mistyped entry in a manifest's settings or stats as damage to the manifest."""
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise DamagedManifest(f"The manifest {manifest.path} is damaged ({error!r}).") from None


_FLOATS = {
    "F64": (8, 0x7FF0 << 48),
    "F32": (4, 0x7F80 << 16),
    "C64": (4, 0x7F80 << 16),
    "BF16": (2, 0x7F80),
    "F16": (2, 0x7C00),
    "F8_E5M2": (1, 0x7C),
    "F8_E4M3": (1, 0x7F),
}
"""Each type's width in bytes, and the bits of the smallest magnitude that is not finite."""
_SINGLE_NAN_PATTERN = {"F8_E4M3FNUZ": 0x80, "F8_E5M2FNUZ": 0x80, "F8_E8M0": 0xFF}


def non_finite(data: memoryview, dtype: str, order: str = "<") -> int:
    """Count NaN and infinite values of a safetensors dtype by their bits, which is faster than converting."""
    import numpy as np

    if dtype in _SINGLE_NAN_PATTERN:
        return int(np.count_nonzero(np.frombuffer(data, np.uint8) == _SINGLE_NAN_PATTERN[dtype]))
    width, least = _FLOATS[dtype]
    bits, sign = np.frombuffer(data, f"{order}u{width}"), 1 << (8 * width - 1)
    # The signed maximum is the largest positive float, and the unsigned maximum the most negative one.
    if int(bits.view(f"{order}i{width}").max()) < least and int(bits.max()) < sign + least:
        return 0
    return int(np.count_nonzero((bits & bits.dtype.type(sign - 1)) >= least))


def finite_spans(name: str, dtype: str, start: int, length: int, order: str = "<") -> list[Span]:
    """Return the check that a tensor's values are finite, or no check for a type that has no NaN."""
    if dtype not in _FLOATS and dtype not in _SINGLE_NAN_PATTERN:
        return []
    count = functools.partial(non_finite, dtype=dtype, order=order)
    width = _FLOATS[dtype][0] if dtype in _FLOATS else 1
    return [Span(start, length, width, count, lambda bad: f"{name} holds {bad:,} NaN or infinite values")]
