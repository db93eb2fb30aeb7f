"""Chooses what encodes a text: gigatoken, prep's numba kernels, or the tokenizer's reference library.

The fast engines stand in one table. A text goes to the first that takes it, and else to the reference.
Each is compared with the reference before its first use, and then on a sample of the texts.
"""

import functools
import itertools
import logging
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from prep.core.arrays import Array, Ragged, ragged_of, utf8_rows
from prep.core.errors import OutputError
from prep.core.memory import loading
from prep.tokenizers.tokenizer import EngineUnavailable, Tokenizer, UnsupportedTokenizer

log = logging.getLogger(__name__)

FAST_ENGINES = ("gigatoken", "numba")
SMALL_JOB_BYTES = 8_000_000
"""Two cores of the reference take two seconds for this much. The kernels take one to load, or six to compile."""
_LONG_TEXT_BYTES = 2_000_000
"""The reference takes as long for one such text, on a single core and in up to 100 times its size."""
_CHECK_EVERY = 16
_CHECK_BYTES = 64 << 10
_PROBES = [
    "",
    " Hello,  world!\r\n\n\tdef f(x):\n        return x[12345] * 0.5  ",
    "I'LL pay ½ at the cafe\u0301, Я не знаю. 東京 한국어 हिन्दी 😀",
    "".join(map(chr, range(0x180))),
    *(f"a{c}1 {c}{c} .{c}'s" for c in map(chr, range(0x800))),
]


class FastEngine(Protocol):
    """Its constructor, or a later call, raises UnsupportedTokenizer if it cannot give the reference's ids."""

    reason: str

    def encode(self, texts: Ragged, has_fast_successor: bool) -> tuple[Ragged, Array]:
        """Return the ids of the texts, and in ascending order the rows that it passes on, whose ids are void."""


class _Kernels:
    """prep's own kernels. Whether they take a tokenizer is known without importing numba."""

    def __init__(self, tokenizer: Tokenizer, word_slots: int | None) -> None:
        self._recipe, self._word_slots = tokenizer.source.recipe, word_slots
        self.reason = f"prep's kernels for {self._recipe.family}"

    @functools.cached_property
    @loading()
    def _pipeline(self) -> Any:
        from prep.tokenizers.compiled.pipeline import Pipeline

        return Pipeline(self._recipe, self._word_slots)

    def encode(self, texts: Ragged, has_fast_successor: bool) -> tuple[Ragged, Array]:
        ids, unproven = self._pipeline.encode(texts)
        return ids, unproven


def _gigatoken(tokenizer: Tokenizer, workers: int) -> FastEngine:
    from prep.tokenizers.with_gigatoken import Gigatoken

    return Gigatoken(tokenizer, workers, SMALL_JOB_BYTES)


@dataclass
class _Candidate:
    """A fast engine in the table, and how it has fared in this job."""

    name: str
    libraries: tuple[str, ...]
    """The reference libraries whose tokenizers it reads."""
    min_bytes: int
    """With less text than this, starting it takes longer than it saves."""
    start: Callable[[], FastEngine]

    engine: FastEngine | None = None
    refusal: str = ""
    seen: int = 0
    probed: bool = False
    calls: Iterator[int] = field(default_factory=itertools.count)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Engines:
    """Encodes texts to the reference's ids, with nothing added. It is safe to share between threads.

    `expected_bytes` estimates all the text to come. Without it, an engine starts once enough has come.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        allowed: Collection[str] = FAST_ENGINES,
        expected_bytes: int = 0,
        workers: int = 1,
        word_slots: int | None = None,
    ) -> None:
        table = (
            _Candidate("gigatoken", ("tiktoken", "tokenizers"), 0, lambda: _gigatoken(tokenizer, workers)),
            _Candidate("numba", ("tokenizers",), SMALL_JOB_BYTES, lambda: _Kernels(tokenizer, word_slots)),
        )
        self._tokenizer = tokenizer
        self._table = [each for each in table if each.name in allowed and tokenizer.library in each.libraries]
        for candidate in self._table:
            if expected_bytes >= candidate.min_bytes and self._start(candidate):
                break

    @property
    def choice(self) -> tuple[str, str]:
        """The name of the engine that gets the texts first, and the reason, for the summary."""
        reason = "engine=reference"
        for each in self._table:
            if engine := each.engine:
                return each.name, engine.reason
            small = f"under {each.min_bytes // 10**6} MB of text, which is quicker without the kernels"
            reason = each.refusal or small
        return self._tokenizer.library, reason

    def encode(self, texts: Ragged) -> Ragged:
        return self._encode(texts, self._table)

    def _encode(self, texts: Ragged, table: list[_Candidate]) -> Ragged:
        if not table:
            return ragged_of(self._tokenizer.encode(texts.strings()))
        first, *rest = table
        try:
            if engine := self._ready(first, texts):
                encode = functools.partial(self._encode_with, engine, rest)
                ids = encode(texts)
                self._check_sample(first, encode, texts, ids)
                return ids
        except UnsupportedTokenizer as cause:  # a pattern's tables grow with the characters seen
            self._drop(first, cause)
        return self._encode(texts, rest)

    def _encode_with(self, engine: FastEngine, rest: list[_Candidate], texts: Ragged) -> Ragged:
        ids, passed = engine.encode(texts, any(not each.refusal for each in rest))
        if not len(passed):
            return ids
        if len(passed) == len(texts.sizes):
            return self._encode(texts, rest)
        return ids.replaced(passed, self._encode(texts.picked(passed), rest))

    def _ready(self, candidate: _Candidate, texts: Ragged) -> FastEngine | None:
        """Count the texts, and return the candidate's engine if it is worth starting and agrees on the probes."""
        has_long_text = texts.sizes.max(initial=0) >= _LONG_TEXT_BYTES
        with candidate.lock:
            candidate.seen += candidate.min_bytes if has_long_text else len(texts.values)
            if not (candidate.engine or candidate.refusal) and candidate.seen >= candidate.min_bytes:
                self._start(candidate)
            if candidate.engine and not candidate.probed:
                if not self._agrees(candidate.engine):
                    failure = f"{candidate.name} failed a comparison with {self._tokenizer.library}"
                    self._drop(candidate, EngineUnavailable(f"{failure} on this tokenizer"))
                candidate.probed = True
            return candidate.engine

    def _start(self, candidate: _Candidate) -> bool:
        try:
            candidate.engine = candidate.start()
        except UnsupportedTokenizer as cause:
            self._drop(candidate, cause)
        return candidate.engine is not None

    def _drop(self, candidate: _Candidate, cause: UnsupportedTokenizer) -> None:
        surprising = isinstance(cause, EngineUnavailable)
        candidate.refusal = str(cause) if surprising else f"no fast path handles {cause}"
        candidate.engine = None
        if surprising and candidate is self._table[-1]:
            log.warning("%s, so %s encodes: the same ids, slower.", cause, self._tokenizer.library)

    def _agrees(self, engine: FastEngine) -> bool:
        ids, passed = engine.encode(utf8_rows(_PROBES), False)
        right = ragged_of(self._tokenizer.encode(_PROBES))
        return all(map(np.array_equal, ids.replaced(passed, right.picked(passed)), right))

    def _check_sample(
        self, candidate: _Candidate, encode: Callable[[Ragged], Ragged], texts: Ragged, ids: Ragged
    ) -> None:
        """Compare an engine's first 64 KB of text with the reference, and then a text of every 16th call.

        Of small calls fewer are checked, since one text would be much of their work.
        """
        if (call := next(candidate.calls)) % (_CHECK_EVERY * (16 if len(texts.values) < _CHECK_BYTES else 1)):
            return
        sizes = texts.sizes
        rows = np.flatnonzero((sizes > 0) & (sizes <= _CHECK_BYTES))
        rows = rows[np.cumsum(sizes[rows]) <= _CHECK_BYTES] if call == 0 else rows[:1]
        sample, ours = texts.picked(rows).strings(), ids.picked(rows)
        if call == 0 and not sample and sizes.any():
            sample = [texts.row(int(sizes.argmax()))[:_CHECK_BYTES].tobytes().decode(errors="ignore")]
            ours = encode(utf8_rows(sample))
        for number, right in enumerate(self._tokenizer.encode(sample)):
            if not np.array_equal(ours.row(number), right):
                raise OutputError(
                    f"{candidate.name} and {self._tokenizer.library} give different ids for the document that "
                    f"begins {sample[number][:60]!r}.\nRun again with engine=reference, and please report it."
                )
