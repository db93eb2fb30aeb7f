"""Runs the steps of a tokenizer over a batch of texts. Each step is one kernel call, without the GIL."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from prep.core.arrays import Array
from prep.core.compiled import kernel
from prep.core.ragged import Ragged, bounds_of, utf8_rows
from prep.tokenizers import probes
from prep.tokenizers.compiled import steps
from prep.tokenizers.compiled.added import AddedTokens, stripped
from prep.tokenizers.compiled.memory import get, put
from prep.tokenizers.compiled.models import load_model
from prep.tokenizers.compiled.normalizer import Normalizer
from prep.tokenizers.compiled.spans import Scratch, Spans, Text, rewritten, spans_of
from prep.tokenizers.compiled.splitter import Splitter
from prep.tokenizers.compiled.word_cache import WordCache

WORD_SLOTS, _CLUSTER_SLOTS = 1 << 20, 1 << 17
_PART_BYTES = 1 << 20
_WORDS = "the cat sat on a mat"
_LETTERS = np.array(list(map(ord, probes.byte_level_name(bytes(range(256))))))


@dataclass
class _Worker:
    """What one call needs for itself."""

    caches: dict[object, WordCache] = field(default_factory=dict)
    scratch: Scratch = field(default_factory=Scratch)
    unproven: list[Array] = field(default_factory=list)

    def cache(self, owner: object, slots: int) -> WordCache:
        if owner not in self.caches:
            self.caches[owner] = WordCache(slots)
        return self.caches[owner]

    def note_changes(self, spans: Spans, starts: Array, first: Array) -> None:
        """Note the rows whose first character is changed. Only the library knows if they still count as first."""
        if spans.rows is not None:
            changed = np.flatnonzero((spans.rows >= 0) & (first[:-1] < first[1:]))
            self.unproven.append(spans.rows[changed[starts[first[changed]] == spans.starts[changed]]])


_Encode = Callable[[Spans, _Worker], Ragged]


class Pipeline:
    """A compiled tokenizer. It is safe to share between threads."""

    def __init__(self, recipe: steps.Recipe, word_slots: int | None = None) -> None:
        slots = word_slots or WORD_SLOTS
        model, cached = load_model(recipe), _cached_from(recipe.steps)
        encode: _Encode = lambda spans, _: model(spans)  # noqa: E731
        for number in reversed(range(len(recipe.steps))):
            encode = _chain(recipe.steps[number], _cached(encode, slots) if number + 1 == cached else encode)
        self._encode = encode
        self._tracks_rows = any(map(_needs_rows, recipe.steps))
        self._idle: list[_Worker] = []

    def encode(self, texts: Ragged) -> tuple[Ragged, Array]:
        """Return the ids of the texts, and the rows whose ids may be wrong."""
        data, offsets = texts
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = _Worker()
        worker.unproven = [np.zeros(0, np.int64)]
        parts = max(1, round(int(offsets[-1]) / _PART_BYTES))
        cuts = np.searchsorted(offsets, np.arange(1, parts) * offsets[-1] // parts).tolist()
        ids, bounds = [np.zeros(0, np.uint32)], [np.zeros(1, np.int64)]
        for start, stop in itertools.pairwise(sorted({0, *cuts, len(offsets) - 1})):
            spans = spans_of(data, offsets[start : stop + 1])
            part = self._encode(
                spans._replace(rows=np.arange(start, stop)) if self._tracks_rows else spans, worker
            )
            ids.append(part.values.copy())
            bounds.append(part.bounds[1:] + bounds[-1][-1])
        unproven = np.unique(np.concatenate(worker.unproven))
        self._idle.append(worker)  # not after an error, which may leave its caches half written
        return Ragged(np.concatenate(ids), np.concatenate(bounds)), unproven


def _needs_rows(step: steps.Step) -> bool:
    return isinstance(step, steps.Prefix) and step.first_only


def _cached_from(chain: tuple[steps.Step, ...]) -> int | None:
    """Return the number of steps before the cache: up to the first split into words. The rest run on misses."""
    sample = spans_of(*utf8_rows([_WORDS, _WORDS.replace(" ", steps.META_SPACE)]))
    for count, step in enumerate(chain, 1):
        can_cache = not any(map(_needs_rows, chain[count:]))
        if (
            can_cache
            and isinstance(step, steps.Split)
            and len(Splitter(step).parts(sample, Scratch())[0]) > 5
        ):
            return count
    return None


def _cached(rest: _Encode, slots: int) -> _Encode:
    return lambda words, worker: worker.cache(rest, slots).encode(words, lambda new: rest(new, worker))


def _chain(step: steps.Step, rest: _Encode) -> _Encode:
    """Return a function that applies a step and then the rest."""
    change: Callable[[Spans, _Worker], Spans]
    match step:
        case steps.Added():
            added = AddedTokens(step)
            return lambda spans, worker: added.encode(spans, worker.scratch, lambda text: rest(text, worker))
        case steps.Split():
            splitter = Splitter(step)
            return lambda spans, worker: rest(spans.divided(*splitter.parts(spans, worker.scratch)), worker)
        case steps.ByteLetters():
            change = _as_letters
        case steps.Normalize():
            change = functools.partial(_normalized, Normalizer(step))
        case steps.Replace(pattern, content):
            matches = Splitter(steps.Split(pattern, "Removed", invert=True))
            change = functools.partial(_replaced, matches, utf8_rows([content]))
        case steps.Prefix():
            change = functools.partial(_prefixed, step)
        case steps.Strip():
            change = functools.partial(_stripped, step)
    return lambda spans, worker: rest(change(spans, worker), worker)


def _normalized(normalizer: Normalizer, spans: Spans, worker: _Worker) -> Spans:
    starts, ends, first = normalizer.clusters(spans, worker.scratch)
    if not len(starts):
        return spans
    worker.note_changes(spans, starts, first)
    clusters = Spans(spans.text, starts, ends, np.arange(len(starts) + 1), spans.size)
    values, bounds = worker.cache(normalizer, _CLUSTER_SLOTS).encode(clusters, normalizer.normalize)
    return rewritten(
        spans, starts, ends, first, Ragged(values.astype(np.uint8), bounds), clusters.groups[:-1]
    )


def _replaced(matches: Splitter, content: Ragged, spans: Spans, worker: _Worker) -> Spans:
    starts, ends, first = matches.parts(spans, worker.scratch)
    worker.note_changes(spans, starts, first)
    return rewritten(spans, starts, ends, first, content, np.zeros(len(starts), np.int64))


def _prefixed(step: steps.Prefix, spans: Spans, worker: _Worker) -> Spans:
    wanted = spans.starts < spans.ends
    for char in step.unless:
        equal = [spans.text.data[spans.starts + at] == byte for at, byte in enumerate(char.encode())]
        wanted &= ~np.all(equal, axis=0)
    if step.first_only:
        assert spans.rows is not None
        wanted &= spans.rows >= 0
        spans = spans._replace(rows=None)
    starts, first = spans.starts[wanted], bounds_of(wanted)
    worker.note_changes(spans, starts, first)
    return rewritten(spans, starts, starts, first, utf8_rows([step.text]), np.zeros(len(starts), np.int64))


def _stripped(step: steps.Strip, spans: Spans, worker: _Worker) -> Spans:
    new = stripped(spans, step)
    moved = new.starts > spans.starts
    worker.note_changes(spans, spans.starts[moved], bounds_of(moved))
    return new


def _as_letters(spans: Spans, worker: _Worker) -> Spans:
    worker.note_changes(spans, spans.starts, np.arange(len(spans.starts) + 1))
    text, bounds = Text(2 * spans.size), np.zeros(len(spans.starts) + 1, np.int64)
    _write_letters(spans.text.data, spans.starts, spans.ends, _LETTERS, text.data, bounds)
    text.size = int(bounds[-1])
    return Spans(text, bounds[:-1], bounds[1:], spans.groups, text.size, spans.rows)


@kernel
def _write_letters(
    data: Array, starts: Array, ends: Array, letters: Array, out: Array, bounds: Array
) -> None:
    size = 0
    for span in range(len(starts)):
        for at in range(starts[span], ends[span]):
            point = get(letters, get(data, at))
            put(out, size, point if point < 0x80 else 0xC0 | point >> 6)
            put(out, size + 1, 0x80 | point & 0x3F)
            size += 1 + (point >= 0x80)
        bounds[span + 1] = size
