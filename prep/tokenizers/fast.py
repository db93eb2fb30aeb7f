"""The first fast path: gigatoken on Arrow's buffers, checked against the reference tokenizer."""

import contextlib
import itertools
import mmap
import queue
import threading
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import awkward as ak
import numpy as np
import pyarrow.compute as pc

from prep.core.arrays import Array
from prep.core.ragged import Ragged, utf8_rows
from prep.text.arrow import as_numpy, strings
from prep.tokenizers.compiled_path import CompiledPath
from prep.tokenizers.probes import probe
from prep.tokenizers.sample_check import SampleCheck
from prep.tokenizers.tokenizer import Tokenizer, panics_as_errors

_UNTRIED, _EQUAL, _DIFFERENT = range(3)
_FIRST_WIDE = 0x800
"""The first code point of three UTF-8 bytes. All below it are compared at the start."""
_PROBES_PER_ENGINE = 1 << 14
_MAYBE_NOT_NFC = r"[^\x00-\x{2ff}\x{2010}-\x{2027}]"
_CACHE_BYTES = 96 << 20
_FOLDS = 16
_NFC_TEST_SPEEDUP = 50
"""How many times faster Python tests a text for NFC than the reference encodes it."""
_last_agreed: list[Any] = []


class FastPath:
    """Encodes with gigatoken, and passes on the documents on which it could differ from the reference.

    The libraries' Unicode tables differ and change with their versions, so each code point is compared
    on both when it is first seen.
    """

    engine = "gigatoken"

    def __init__(self, tokenizer: Tokenizer, workers: int) -> None:
        assert tokenizer.fast
        self._fast = tokenizer.fast
        self._engines = _EnginePool(self._fast.own.new_fast, workers)
        self._status = np.zeros(0x110000, np.uint8)
        self._check = SampleCheck(self.engine, tokenizer, self._encode_with_fallback)
        self._others = CompiledPath(tokenizer)
        self._prober: Any = None
        self._probed = 0
        self._lock = threading.Lock()
        self._avoided = ""

    def agrees(self) -> bool:
        """Tell whether gigatoken gives the reference's ids on a set of probes. Call this before `encode`."""
        if _last_agreed and _last_agreed[0] is self._fast:  # the jobs of a sweep usually share a tokenizer
            _, self._status[:_FIRST_WIDE], self._avoided = _last_agreed
            return True
        try:
            with panics_as_errors():
                self._compare_code_points(np.arange(_FIRST_WIDE))
                narrow = self._status[:_FIRST_WIDE]
                equal = map(chr, np.flatnonzero(narrow == _EQUAL).tolist())
                texts = ["", *(f"a{c}1 {c}{c} .{c}'s" for c in equal)]
                with self._engines.borrow(0) as engine:
                    same = _same(engine, texts, self._fast.own.reference(texts))
        except Exception:  # gigatoken refuses some vocabularies, with errors of any class
            return False
        different = np.flatnonzero(narrow == _DIFFERENT).tolist()
        self._avoided = _any_of([*self._fast.added, *map(chr, different)])
        agreed = all(same) and min(different, default=0x80) >= 0x80
        _last_agreed[:] = (self._fast, narrow.copy(), self._avoided) if agreed else ()
        return agreed

    @property
    def reason(self) -> str:
        """Say why gigatoken runs, and which documents it passes on."""
        causes = ["added tokens"] * bool(self._fast.added) + ["text not in NFC"] * self._fast.nfc
        passed = f"; it passes on documents with {' or '.join(causes)}" * bool(causes)
        return f"byte-level BPE with a pattern that it knows{passed}"

    def encode(self, texts: Ragged) -> Ragged:
        return self._check.checked_ids(texts)

    def _encode_with_fallback(self, texts: Ragged) -> Ragged:
        data, offsets = texts
        others = self._rows_changed_by_reference(texts)
        if 4 * texts.sizes[others].sum() > len(data) and self._others.expect(0):
            return self._others.encode(texts)  # quicker than to encode so many rows twice
        others = np.union1d(others, self._rows_with_differing_code_points(offsets, data))
        with self._engines.borrow(len(data)) as engine:
            ids = Ragged(*_encode_with(engine, offsets, data))
        return ids.replaced(others, self._others.encode(texts.picked(others))) if len(others) else ids

    def _rows_changed_by_reference(self, texts: Ragged) -> Array:
        """Return the rows in which the reference may find an added token, or that it may normalise."""
        rows = _matching(texts, self._avoided) if self._avoided else np.empty(0, np.int64)
        if self._fast.nfc:
            maybe = _matching(texts, _MAYBE_NOT_NFC)
            # Python's test holds the GIL. Where much text needs it, the compiled path takes over.
            if not self._others.expect(int(texts.sizes[maybe].sum()) // _NFC_TEST_SPEEDUP):
                normal = [unicodedata.is_normalized("NFC", text) for text in texts.picked(maybe).strings()]
                maybe = maybe[~np.array(normal, bool)]
            rows = np.union1d(rows, maybe)
        return rows

    def _rows_with_differing_code_points(self, offsets: Array, data: Array) -> Array:
        at = _wide_starts(data)
        if not len(at):
            return at
        lead = data[at].astype(np.uint32)
        points = (lead & 0x0F) << 12 | (data[at + 1] & 0x3F).astype(np.uint32) << 6 | data[at + 2] & 0x3F
        four = np.flatnonzero(lead >= 0xF0)
        points[four] = points[four] << 6 | data[at[four] + 3] & 0x3F
        unsure = np.flatnonzero(self._status[points] != _EQUAL)
        at, points = at[unsure], points[unsure]
        self._compare_code_points(np.unique(points[self._status[points] == _UNTRIED]))
        return np.unique(np.searchsorted(offsets, at[self._status[points] == _DIFFERENT], "right") - 1)

    def _compare_code_points(self, points: Array) -> None:
        for start in range(0, len(points), _PROBES_PER_ENGINE):
            some = points[start : start + _PROBES_PER_ENGINE]
            chars = list(map(chr, some.tolist()))
            texts = list(map(probe, chars))
            right = self._fast.probing.reference(texts)
            with self._lock:
                if self._prober is None or self._probed > _PROBES_PER_ENGINE:
                    self._prober, self._probed = self._fast.probing.new_fast(), 0
                self._probed += len(some)
                equal = np.array(_same(self._prober, texts, right))
            if self._fast.nfc:  # Python cannot say how a code point newer than its tables is normalised
                equal &= [unicodedata.category(char) != "Cn" for char in chars]
            self._status[some] = np.where(equal, _EQUAL, _DIFFERENT)


def _encode_with(engine: Any, offsets: Array, data: Array) -> tuple[Array, Array]:
    # ak.from_arrow would give an option type, which gigatoken refuses.
    chars = ak.contents.NumpyArray(data, parameters={"__array__": "char"})
    strings = ak.contents.ListOffsetArray(
        ak.index.Index64(offsets), chars, parameters={"__array__": "string"}
    )
    layout = engine.encode_batch(ak.Array(strings), parallel=False).layout
    return layout.content.data, layout.offsets.data


def _same(engine: Any, texts: list[str], right: list[Array]) -> list[bool]:
    # Not pa.array, which would import pandas.
    data, offsets = utf8_rows(texts)
    ids, bounds = _encode_with(engine, offsets, data)
    fast = ids.tobytes()
    spans = itertools.pairwise((bounds * ids.itemsize).tolist())
    return [fast[start:end] == each.tobytes() for (start, end), each in zip(spans, right, strict=True)]


def _any_of(texts: Iterable[str]) -> str:
    return "|".join("".join(f"\\x{{{ord(char):x}}}" for char in text) for text in texts if text)


def _matching(texts: Ragged, regex: str) -> Array:
    column = strings(texts.values.data, texts.bounds)
    return as_numpy(pc.indices_nonzero(pc.match_substring_regex(column, regex))).astype(np.int64)


def _wide_starts(data: Array) -> Array:
    """Return the positions of the code points of three or four bytes, in no particular order.

    They are rare in most text, so the bytes are viewed as a matrix and only columns with a match are searched.
    """
    width = len(data) // _FOLDS
    folded, rest = data[: _FOLDS * width].reshape(_FOLDS, width), data[_FOLDS * width :]
    if len(columns := np.flatnonzero(folded.max(axis=0) >= 0xE0)) > width // _FOLDS:
        return np.flatnonzero(data >= 0xE0)
    fold, column = np.nonzero(folded[:, columns] >= 0xE0)
    return np.append(fold * width + columns[column], _FOLDS * width + np.flatnonzero(rest >= 0xE0))


class _EnginePool:
    """A gigatoken tokenizer for each concurrent call, since one instance runs its calls serially.

    Its word cache is unbounded, so all instances are replaced when the process has grown too much.
    """

    def __init__(self, new: Callable[[], Any], workers: int) -> None:
        self._new = new
        self._idle: queue.LifoQueue[tuple[int, Any]] = queue.LifoQueue()
        for _ in range(workers):
            self._idle.put((-1, None))
        self._growth_limit = _CACHE_BYTES * (workers + 1)
        self._generation = self._read = 0
        self._floor: int | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def borrow(self, size: int) -> Iterator[Any]:
        generation, engine = self._idle.get()
        try:
            if generation != (current := self._generation):
                generation, engine = -1, None  # freed before its successor is made
                generation, engine = current, self._new()
            yield engine
        finally:
            self._idle.put((generation, engine))
        with self._lock:
            self._read += size
            # Where resident memory cannot be read, the bytes of text are used instead.
            level = _resident_bytes() or self._read
            self._floor = min(level, self._floor or level)
            if level - self._floor > self._growth_limit:
                self._generation, self._floor = self._generation + 1, None


def _resident_bytes() -> int | None:
    try:
        with open("/proc/self/statm", "rb") as status:
            return int(status.read().split()[1]) * mmap.PAGESIZE
    except OSError:
        return None
