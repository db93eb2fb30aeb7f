"""Encodes byte-level BPE with gigatoken, and passes on the texts on which it could differ from the reference."""

import base64
import contextlib
import functools
import importlib.util
import itertools
import json
import mmap
import queue
import tempfile
import threading
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from prep.core.arrays import Array, Ragged, utf8_rows
from prep.core.memory import release_memory
from prep.text.arrow import as_numpy, strings
from prep.tokenizers.references import LoadedJson, byte_level_pattern, encode_with_tokenizers, load_encoding
from prep.tokenizers.tokenizer import (
    IN_TIKTOKEN,
    EngineUnavailable,
    Json,
    Tokenizer,
    UnsupportedTokenizer,
    byte_level_name,
    leaves,
    panics_as_errors,
)

_CACHE_BYTES = 96 << 20
_MAYBE_NOT_NFC = r"[^\x00-\x{2ff}\x{2010}-\x{2027}]"
_NFC_TEST_SPEEDUP = 50
"""How many times faster Python tests a text for NFC than the reference encodes it."""


class Gigatoken:
    """A fast engine. Once its care has cost as much as `patience` bytes in the reference, it passes on freely."""

    def __init__(self, tokenizer: Tokenizer, workers: int, patience: int) -> None:
        translation, self._code_points = _prepared(tokenizer.source)
        if importlib.util.find_spec("gigatoken") is None:
            raise EngineUnavailable("gigatoken is not installed")
        self._nfc, self._patience = translation.nfc, patience
        self._instances = _InstancePool(translation.new, workers)
        try:
            with panics_as_errors(), self._instances.borrow(0) as engine:
                different = self._code_points.differing(np.arange(_FIRST_WIDE))
                _encode_with(engine, utf8_rows(map(chr, range(_FIRST_WIDE))))
        except Exception:  # gigatoken refuses some vocabularies, with errors of any class
            different = np.ones(1, bool)
        if different[:0x80].any():
            raise EngineUnavailable(f"gigatoken differs from {tokenizer.library} on this tokenizer")
        self._avoided = _any_of([*translation.added, *map(chr, np.flatnonzero(different).tolist())])
        causes = ["added tokens"] * bool(translation.added) + ["text not in NFC"] * translation.nfc
        passed = f"; it passes on documents with {' or '.join(causes)}" * bool(causes)
        self.reason = f"byte-level BPE with a pattern that it knows{passed}"

    def encode(self, texts: Ragged, has_fast_successor: bool) -> tuple[Ragged, Array]:
        freely = has_fast_successor and self._patience <= 0
        passed = _matching(texts, self._avoided) if self._avoided else np.empty(0, np.int64)
        if self._nfc:
            maybe = _matching(texts, _MAYBE_NOT_NFC)
            if not freely:  # Python's test holds the GIL
                self._patience -= int(texts.sizes[maybe].sum()) // _NFC_TEST_SPEEDUP
                normal = [unicodedata.is_normalized("NFC", text) for text in texts.picked(maybe).strings()]
                maybe = maybe[~np.array(normal, bool)]
            passed = np.union1d(passed, maybe)
        self._patience -= (size := int(texts.sizes[passed].sum()))
        if freely and 4 * size > len(texts.values):  # quicker than to encode so many rows twice
            return texts, np.arange(len(texts.sizes))
        with self._instances.borrow(len(texts.values)) as engine:
            ids = _encode_with(engine, texts)
        return ids, np.union1d(passed, self._code_points.rows_that_differ(texts))


class _Translation(NamedTuple):
    """A tokenizer in gigatoken's terms, with no added tokens and no normaliser."""

    new: Callable[[], Any]
    new_prober: Callable[[], Any]
    """The same pattern over the probe vocabulary."""
    probe_reference: Callable[[Sequence[str]], list[Array]]
    added: tuple[str, ...] = ()
    """A text that holds one of these added tokens is passed on."""
    nfc: bool = False
    """Whether a text that is not in NFC is passed on too."""


@functools.lru_cache(1)  # the jobs of a sweep usually share a tokenizer
def _prepared(source: Any) -> tuple[_Translation, "_CodePoints"]:
    translation = _from_json(source) if isinstance(source, LoadedJson) else _from_encoding(source)
    if translation is None:
        raise UnsupportedTokenizer("this tokenizer's pattern or vocabulary")
    return translation, _CodePoints(translation)


def _from_encoding(encoding: Any) -> _Translation | None:
    import tiktoken

    pattern, ranks = IN_TIKTOKEN.get(encoding._pat_str), encoding._mergeable_ranks
    if not pattern or any(ranks.get(bytes([byte]), 256) > 255 for byte in range(256)):
        return None
    if gaps := max(ranks.values()) + 1 - len(ranks):
        # gigatoken wants every rank, and p50k has a gap. No UTF-8 holds these fillers.
        fillers = [token for byte in range(256) if (token := bytes([0xFF, byte])) not in ranks]
        if gaps > len(fillers):
            return None
        free = sorted(set(range(len(ranks) + gaps)).difference(ranks.values()))
        ranks = ranks | dict(zip(fillers, free, strict=False))

    def loader(ranks: dict[bytes, int]) -> Callable[[], Any]:
        tokens = sorted(ranks, key=ranks.__getitem__)
        lines = b"".join(b"%s %d\n" % (base64.b64encode(token), ranks[token]) for token in tokens)
        return functools.partial(_load_ranks, lines, pattern.scheme)

    probing = tiktoken.Encoding(
        "probes", pat_str=pattern.regex, mergeable_ranks=_PROBE_RANKS, special_tokens={}
    )
    return _Translation(loader(ranks), loader(_PROBE_RANKS), load_encoding(probing).encode)


def _load_ranks(lines: bytes, scheme: str) -> Any:
    import gigatoken

    # Loaded as a rank file without special tokens, it keeps "<|endoftext|>" in a text as text.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ranks").write_bytes(lines)
        return gigatoken.Tokenizer.from_tiktoken(Path(folder, "ranks"), scheme, {})


_MAX_ADDED_CHARS = 50_000
_NOT_IN_UTF8 = {0xC0, 0xC1, *range(0xF5, 0x100)}


def _from_json(loaded: LoadedJson) -> _Translation | None:
    import tokenizers

    model, known = loaded.spec["model"], byte_level_pattern(loaded.spec)
    altering = ("byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")
    if not known or "merges" not in model or any(map(model.get, altering)):
        return None
    vocab = model["vocab"]
    missing = {byte for byte in range(256) if byte_level_name(bytes([byte])) not in vocab}
    added = {token["content"] for token in loaded.spec["added_tokens"] if not token["special"]}
    # Nearly every document of code would be passed on if runs of spaces are added tokens, as in NeoX.
    if missing - _NOT_IN_UTF8 or sum(map(len, added)) > _MAX_ADDED_CHARS or any(map(str.isspace, added)):
        return None
    # Of a repeated merge, one library keeps the first and the other the last.
    if len(set(vocab.values())) < len(vocab) or len(set(model["merges"])) < len(model["merges"]):
        return None
    # gigatoken reads a token that is not in byte-level notation as plain text, which may be another token's bytes.
    letters = set(byte_level_name(bytes(range(256))))
    usable = {token: number for token, number in vocab.items() if letters.issuperset(token)}
    unused = enumerate(sorted(missing), max(vocab.values()) + 1)
    usable |= {byte_level_name(bytes([byte])): number for number, byte in unused}

    def loader(model: Json) -> Callable[[], Any]:
        text = json.dumps({"model": model, "pre_tokenizer": known[0], "added_tokens": []})
        return lambda: importlib.import_module("gigatoken").Tokenizer.from_json(text)

    pairs = [(byte_level_name(pair[:1]), byte_level_name(pair[1:])) for pair in _PROBE_PAIRS]
    small = {byte_level_name(token): rank for token, rank in _PROBE_RANKS.items()}
    probing = tokenizers.Tokenizer(tokenizers.models.BPE(small, pairs))
    probing.pre_tokenizer = loaded.reference.pre_tokenizer
    return _Translation(
        loader(model | {"vocab": usable}),
        loader({"vocab": small, "merges": pairs}),
        functools.partial(encode_with_tokenizers, probing, None),
        tuple(sorted(added | {unicodedata.normalize("NFC", token) for token in added})),
        nfc=bool(leaves(loaded.spec.get("normalizer"))),
    )


# A real vocabulary reveals a word boundary only where it has a merge across it. This one has all such merges.
_PROBE_PAIRS = [
    pair
    for neighbour in b"aA1.'"
    for pair in (
        *(bytes([neighbour, first]) for first in range(0xC2, 0xF5)),
        *(bytes([last, neighbour]) for last in range(0x80, 0xC0)),
    )
]
_PROBE_RANKS = {
    token: rank for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *_PROBE_PAIRS])
}
_UNTRIED, _EQUAL, _DIFFERENT = range(3)
_FIRST_WIDE = 0x800
"""The first code point of three UTF-8 bytes. All below it are compared at the start."""
_PROBES_PER_INSTANCE = 1 << 14
_FOLDS = 16
_SEARCHED_BYTES = 2 << 20
"""In Chinese or Thai, the search takes ten times the size of the text that it is given at once."""


class _CodePoints:
    """Which code points gigatoken classes otherwise than the reference: as letter, digit, space or symbol.

    The libraries' Unicode tables differ and change with their versions, so each code point is compared
    on both when it is first seen.
    """

    def __init__(self, translation: _Translation) -> None:
        self._translation = translation
        self._status = np.zeros(0x110000, np.uint8)
        self._prober: Any = None
        self._probed = 0
        self._lock = threading.Lock()

    def rows_that_differ(self, texts: Ragged) -> Array:
        """Return the rows that hold a differing code point of three or four bytes."""
        blocks = range(0, len(texts.values) + 1, _SEARCHED_BYTES)
        at = np.concatenate([self._starts_that_differ(texts.values[start:]) + start for start in blocks])
        return np.unique(np.searchsorted(texts.bounds, at, "right") - 1) if len(at) else at

    def _starts_that_differ(self, data: Array) -> Array:
        at = _wide_starts(data[:_SEARCHED_BYTES])
        if not len(at):
            return at
        lead = data[at].astype(np.uint32)
        points = (lead & 0x0F) << 12 | (data[at + 1] & 0x3F).astype(np.uint32) << 6 | data[at + 2] & 0x3F
        four = np.flatnonzero(lead >= 0xF0)
        points[four] = points[four] << 6 | data[at[four] + 3] & 0x3F
        unsure = np.flatnonzero(self._status[points] != _EQUAL)
        return np.asarray(at[unsure][self.differing(points[unsure])]) if len(unsure) else unsure

    def differing(self, points: Array) -> Array:
        """Tell for each code point whether the libraries differ on it."""
        untried = np.unique(points[self._status[points] == _UNTRIED])
        for start in range(0, len(untried), _PROBES_PER_INSTANCE):
            some = untried[start : start + _PROBES_PER_INSTANCE]
            chars = list(map(chr, some.tolist()))
            texts = [f"a{c}a A{c}Aa1{c}1..{c}..a'{c}a" for c in chars]
            right = self._translation.probe_reference(texts)
            with self._lock:
                if self._prober is None or self._probed > _PROBES_PER_INSTANCE:
                    self._prober, self._probed = self._translation.new_prober(), 0
                self._probed += len(some)
                equal = np.array(_same(self._prober, texts, right))
            if (
                self._translation.nfc
            ):  # Python cannot say how a code point newer than its tables is normalised
                equal &= [unicodedata.category(char) != "Cn" for char in chars]
            self._status[some] = np.where(equal, _EQUAL, _DIFFERENT)
        return np.asarray(self._status[points] == _DIFFERENT)


def _encode_with(engine: Any, texts: Ragged) -> Ragged:
    import awkward as ak

    # ak.from_arrow would give an option type, which gigatoken refuses.
    chars = ak.contents.NumpyArray(texts.values, parameters={"__array__": "char"})
    strings = ak.contents.ListOffsetArray(
        ak.index.Index64(texts.bounds), chars, parameters={"__array__": "string"}
    )
    layout = engine.encode_batch(ak.Array(strings), parallel=False).layout
    return Ragged(layout.content.data, layout.offsets.data)


def _same(engine: Any, texts: list[str], right: list[Array]) -> list[bool]:
    ids, bounds = _encode_with(engine, utf8_rows(texts))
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


class _InstancePool:
    """A gigatoken tokenizer for each concurrent call, since one instance runs its calls serially.

    Its word cache is unbounded, so all instances are replaced when the process has grown too much. A cache that
    grows as fast as the text is read, as with serial numbers, saves little and gets less room.
    """

    def __init__(self, new: Callable[[], Any], workers: int) -> None:
        self._new = new
        self._idle: queue.LifoQueue[tuple[int, Any]] = queue.LifoQueue()
        for _ in range(workers):
            self._idle.put((-1, None))
        self._caches = workers + 1
        self._generation = self._read = self._read_before = self._largest = 0
        self._floor: int | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def borrow(self, size: int) -> Iterator[Any]:
        generation, engine = self._idle.get()
        try:
            if generation != (current := self._generation):
                generation, engine = -1, None  # freed before its successor is made
                release_memory()
                generation, engine = current, self._new()
            yield engine
        finally:
            self._idle.put((generation, engine))
        with self._lock:
            self._read += size
            # Where resident memory cannot be read, the bytes of text are used instead.
            level = _resident_bytes() or self._read
            self._floor = min(level, self._floor or level)
            self._largest = max(size, self._largest)  # the batches in hand take memory too
            given = _CACHE_BYTES // (12 if self._generation else 3)  # at first, the whole job is growing
            earned = (given + 8 * self._largest) * self._caches + (self._read - self._read_before) // 2
            if level - self._floor > min(earned, _CACHE_BYTES * self._caches):
                self._generation, self._floor, self._read_before = self._generation + 1, None, self._read


def _resident_bytes() -> int | None:
    try:
        with open("/proc/self/statm", "rb") as status:
            return int(status.read().split()[1]) * mmap.PAGESIZE
    except OSError:
        return None
