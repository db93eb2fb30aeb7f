"""Decides between the compiled kernels and the reference library, and loads the kernels when they pay."""

import logging
import threading
from typing import TYPE_CHECKING

import numpy as np

from prep.core.loading import loading
from prep.core.ragged import Ragged, utf8_rows
from prep.tokenizers.sample_check import SampleCheck, reference_ids
from prep.tokenizers.tokenizer import Tokenizer, Unsupported

if TYPE_CHECKING:
    from prep.tokenizers.compiled.pipeline import Pipeline
    from prep.tokenizers.compiled.steps import Recipe

log = logging.getLogger(__name__)

ENGINE = "numba"
SMALL_JOB_BYTES = 8_000_000
"""Two cores of the reference take two seconds for this much. The kernels take one to load, or six to compile."""
_LONG_TEXT_BYTES = 2_000_000
"""The reference takes as long for one such text, on a single core and in up to 100 times its size."""
_PROBES = [
    "",
    " Hello,  world!\r\n\n\tdef f(x):\n        return x[12345] * 0.5  ",
    "I'LL pay ½ at the cafe\u0301, Я не знаю. 東京 한국어 हिन्दी 😀",
    "".join(map(chr, range(0x180))),
]


class CompiledPath:
    """Encodes with the reference until the text seen or expected is large, then with the kernels if they can.

    It is safe to share between threads.
    """

    def __init__(self, tokenizer: Tokenizer, expected_bytes: int = 0, word_slots: int | None = None) -> None:
        self._word_slots = word_slots
        self.engine = tokenizer.library
        self.reason = f"under {SMALL_JOB_BYTES // 10**6} MB of text, which is quicker without the kernels"
        self.recipe: Recipe | None = None
        self._tokenizer, self._seen, self._decided = tokenizer, 0, False
        self._pipeline: Pipeline | None = None
        self._check = SampleCheck(ENGINE, tokenizer, self._encode)
        self._lock = threading.Lock()
        if expected_bytes >= SMALL_JOB_BYTES:
            self._decide()

    def expect(self, size: int) -> bool:
        """Count text that is about to come, and tell whether the kernels will encode it."""
        with self._lock:
            self._seen += size
            if not self._decided and self._seen >= SMALL_JOB_BYTES:
                self._decide()
            return self.recipe is not None

    def encode(self, texts: Ragged) -> Ragged:
        has_long_text = texts.sizes.max(initial=0) >= _LONG_TEXT_BYTES
        if self.expect(SMALL_JOB_BYTES if has_long_text else len(texts.values)):
            try:
                if self._load():
                    return self._check.checked_ids(texts)
            except Unsupported as cause:  # a pattern's tables grow with the characters seen
                self._give_up(cause)
        return reference_ids(self._tokenizer, texts)

    def _decide(self) -> None:
        self._decided = True
        if self._tokenizer.recipe is None:
            return
        try:
            self.recipe = self._tokenizer.recipe()
        except Unsupported as cause:
            self._give_up(cause)
        else:
            self.engine, self.reason = ENGINE, f"prep's kernels for {self.recipe.family}"

    def _give_up(self, cause: Unsupported) -> None:
        self.recipe, self.engine = None, self._tokenizer.library
        self.reason = f"no fast path handles {cause}"

    def _load(self) -> bool:
        with self._lock:
            if self._pipeline is None and self.recipe is not None:
                with loading():
                    from prep.tokenizers.compiled.pipeline import Pipeline

                    self._pipeline = Pipeline(self.recipe, self._word_slots)
                texts = utf8_rows(_PROBES)
                if not all(map(np.array_equal, self._encode(texts), reference_ids(self._tokenizer, texts))):
                    log.warning("prep's kernels differ from tokenizers on this tokenizer. Please report it.")
                    self._give_up(Unsupported("this tokenizer, on which the kernels failed a comparison"))
            return self.recipe is not None

    def _encode(self, texts: Ragged) -> Ragged:
        assert self._pipeline
        ids, unproven = self._pipeline.encode(texts)
        if not len(unproven):
            return ids
        return ids.replaced(unproven, reference_ids(self._tokenizer, texts.picked(unproven)))
