"""BPE, Unigram and WordPiece: from words to ids, as the models of tokenizers do it."""

import json
from collections.abc import Callable

import numpy as np

from prep.core.arrays import Array, Ragged, utf8_rows
from prep.core.compiled import kernel
from prep.tokenizers.compiled.memory import (
    LOW,
    ROOT,
    Spans,
    child,
    decode,
    find,
    get,
    hash_table,
    home,
    load,
    longest,
    prefetch,
    put,
    trie,
    whole,
)
from prep.tokenizers.compiled.regex import BLOCK, BLOCKS
from prep.tokenizers.compiled.steps import TokenizerRecipe
from prep.tokenizers.tokenizer import BYTE_TOKENS, Json

Model = Callable[[Spans], Ragged]

_NO_MERGE = 1 << 62
_SCANNED = 24
"""Up to this many symbols, the best merge is found by a scan. A longer word keeps its merges in a tree."""
_UNKNOWN_PENALTY = 10.0


def load_model(recipe: TokenizerRecipe) -> Model:
    return {"BPE": _load_bpe, "Unigram": _load_unigram, "WordPiece": _load_wordpiece}[recipe.kind](recipe)


def _model(encode: Callable[..., None], *tables: object, scratch: int = 0) -> Model:
    """Wrap a kernel that gives at most one id per byte, and needs `scratch` integers per byte of one word."""

    def run(words: Spans) -> Ragged:
        ids, bounds = np.empty(words.size, np.uint32), np.zeros(len(words.starts) + 1, np.int64)
        work = np.empty(scratch * (int((words.ends - words.starts).max(initial=0)) + 1), np.int64)
        encode(words.text.data, words.starts, words.ends, *tables, work, ids, bounds)
        return Ragged(ids[: bounds[-1]], bounds[words.groups])

    return run


def _vocabulary_trie(vocab: dict[str, int]) -> Array:
    return trie(vocab, np.fromiter(vocab.values(), np.int64))


def _byte_ids(model: Json, vocab: dict[str, int]) -> Array:
    return np.array([vocab.get(name, -1) if model.get("byte_fallback") else -1 for name in BYTE_TOKENS])


def _load_bpe(recipe: TokenizerRecipe) -> Model:
    model, vocab = recipe.model, recipe.model["vocab"]
    char_ids = np.zeros(BLOCKS * BLOCK, np.uint32)  # one more than the id, so that unused pages stay free
    for token, number in vocab.items():
        if len(token) == 1:
            char_ids[ord(token)] = number + 1
    pairs = np.fromiter((vocab[a] << 32 | vocab[b] for a, b in model["merges"]), np.int64)
    results = np.fromiter((vocab[a + b] for a, b in model["merges"]), np.int64)
    merges = hash_table(pairs, np.arange(len(pairs)) << 32 | results)
    ignore_merges = bool(model.get("ignore_merges"))
    words = _vocabulary_trie(vocab if ignore_merges else {})
    unknown = vocab.get(model.get("unk_token"), -1)
    options = ignore_merges, unknown, bool(model.get("fuse_unk"))
    return _model(_bpe, char_ids, _byte_ids(model, vocab), merges, words, *options, scratch=5)


def _load_unigram(recipe: TokenizerRecipe) -> Model:
    # The library's own scores: its JSON parser may round the last bit differently, which decides ties.
    model = json.loads(recipe.reference.model.__getstate__())
    vocab = {piece: number for number, (piece, _) in enumerate(model["vocab"])}
    scores = np.array([score for _, score in model["vocab"]], np.float64)
    unknown = model["unk_id"], float(scores.min()) - _UNKNOWN_PENALTY
    return _model(_unigram, _vocabulary_trie(vocab), scores, _byte_ids(model, vocab), *unknown, scratch=3)


def _load_wordpiece(recipe: TokenizerRecipe) -> Model:
    model, vocab = recipe.reference.model, recipe.model["vocab"]
    prefix = utf8_rows([model.continuing_subword_prefix]).values
    options = prefix, vocab[model.unk_token], model.max_input_chars_per_word
    return _model(_wordpiece, _vocabulary_trie(vocab), *options)


@kernel
def _has_bytes(byte_ids: Array, data: Array, start: int, end: int) -> bool:
    while start < end and byte_ids[data[start]] >= 0:
        start += 1
    return start == end


@kernel
def _bpe(
    data: Array,
    starts: Array,
    ends: Array,
    char_ids: Array,
    byte_ids: Array,
    merges: Array,
    words: Array,
    ignore_merges: bool,
    unknown: int,
    fuse_unknown: bool,
    work: Array,
    ids: Array,
    bounds: Array,
) -> None:
    for word in range(len(starts)):
        at, end, first = starts[word], ends[word], bounds[word]
        _, found = whole(words, data, at, end if ignore_merges else at)
        if found >= 0:
            ids[first], bounds[word + 1] = found, first + 1
            continue
        last, owed = first, False
        while at < end:
            point, size = decode(load(data, at))
            known = get(char_ids, point) - 1
            if known < 0 and _has_bytes(byte_ids, data, at, at + size):
                # As in the library, an unknown token that is still owed comes after these bytes.
                for index in range(at, at + size):
                    put(ids, last, get(byte_ids, get(data, index)))
                    last += 1
            else:
                if owed and (known >= 0 or not fuse_unknown):
                    put(ids, last, unknown)
                    last += 1
                owed = known < 0 <= unknown
                if known >= 0:
                    put(ids, last, known)
                    last += 1
            at += size
        if owed:
            put(ids, last, unknown)
            last += 1
        bounds[word + 1] = first + _merge(ids, first, last - first, merges, work)


@kernel
def _merge(ids: Array, first: int, count: int, merges: Array, work: Array) -> int:
    """Merge `count` ids in place, lowest rank first and then leftmost first, and return how many remain.

    `work` holds a binary tree of minima whose leaves are each symbol's merge with the next, as rank and
    position. Then come the results of those merges, and the links to the next and the previous symbol.
    """
    leaves, results, nexts, previous = count, 2 * count, 3 * count, 4 * count
    for at in range(first, first + min(count, _SCANNED) - 1):
        prefetch(merges, home(get(ids, at) << 32 | get(ids, at + 1), len(merges)))
    for at in range(count):
        merge = find(merges, get(ids, first + at) << 32 | get(ids, first + at + 1)) if at + 1 < count else -1
        put(work, leaves + at, _NO_MERGE if merge < 0 else merge & ~LOW | at)
        put(work, results + at, merge & LOW)
        put(work, nexts + at, at + 1)
        put(work, previous + at, at - 1)
    in_tree = count > _SCANNED
    for node in range(count - 1 if in_tree else 0, 0, -1):
        put(work, node, min(get(work, 2 * node), get(work, 2 * node + 1)))
    while True:
        best = get(work, 1) if in_tree else _NO_MERGE
        for at in range(0 if in_tree else count - 1):
            best = min(best, get(work, leaves + at))
        if best == _NO_MERGE:
            break
        at = best & LOW
        merged, gone, left = get(work, results + at), get(work, nexts + at), get(work, previous + at)
        right = get(work, nexts + gone)
        put(ids, first + at, merged)
        put(work, nexts + at, right)
        with_right = with_left = -1
        prefetch(merges, home(get(ids, first + max(left, 0)) << 32 | merged, len(merges)))
        if right < count:
            put(work, previous + right, at)
            with_right = find(merges, merged << 32 | get(ids, first + right))
        if left >= 0:
            with_left = find(merges, get(ids, first + left) << 32 | merged)
        for symbol, merge in ((gone, -1), (at, with_right), (left if left >= 0 else gone, with_left)):
            node, least = leaves + symbol, _NO_MERGE if merge < 0 else merge & ~LOW | symbol
            put(work, node, least)
            put(work, results + symbol, merge & LOW)
            while in_tree and node > 1:
                least = min(least, get(work, node ^ 1))
                node >>= 1
                put(work, node, least)
    at = kept = 0
    while at < count:
        put(ids, first + kept, get(ids, first + at))
        kept += 1
        at = get(work, nexts + at)
    return kept


@kernel
def _unigram(
    data: Array,
    starts: Array,
    ends: Array,
    pieces: Array,
    scores: Array,
    byte_ids: Array,
    unknown: int,
    unknown_score: float,
    work: Array,
    ids: Array,
    bounds: Array,
) -> None:
    # For each position: the score of the best path that ends there, and its last piece's start and id.
    third = len(work) // 3
    best, origins, last_ids = work[:third].view(np.float64), work[third : 2 * third], work[2 * third :]
    for word in range(len(starts)):
        start, length = starts[word], ends[word] - starts[word]
        for at in range(length + 1):
            best[at], origins[at] = 0.0, -1
        at = 0
        while at < length:
            size = decode(load(data, start + at))[1]
            node, end, has_char = ROOT, at, False
            while end < length and node >= 0:
                node, piece = child(pieces, node, get(data, start + end))
                end += 1
                if piece >= 0:
                    has_char |= end == at + size
                    if origins[end] < 0 or scores[piece] + best[at] > best[end]:
                        best[end], origins[end], last_ids[end] = scores[piece] + best[at], at, piece
            end = at + size
            if not has_char and (origins[end] < 0 or unknown_score + best[at] > best[end]):
                best[end], origins[end], last_ids[end] = unknown_score + best[at], at, unknown
            at = end

        written, end = bounds[word], length
        while end > 0:
            at, piece = origins[end], last_ids[end]
            if piece == unknown:  # a run of unknown characters is looked up as one piece
                while at > 0 and last_ids[at] == unknown:
                    at = origins[at]
                piece = whole(pieces, data, start + at, start + end)[1]
            if piece < 0 and _has_bytes(byte_ids, data, start + at, start + end):
                for index in range(start + end - 1, start + at - 1, -1):
                    ids[written] = byte_ids[data[index]]
                    written += 1
            else:
                ids[written] = unknown if piece < 0 else piece
                written += 1
            end = at
        for index in range((written - bounds[word]) // 2):
            left, right = bounds[word] + index, written - 1 - index
            ids[left], ids[right] = ids[right], ids[left]
        bounds[word + 1] = written


@kernel
def _wordpiece(
    data: Array,
    starts: Array,
    ends: Array,
    pieces: Array,
    prefix: Array,
    unknown: int,
    max_chars: int,
    work: Array,
    ids: Array,
    bounds: Array,
) -> None:
    continuing = whole(pieces, prefix, 0, len(prefix))[0]
    for word in range(len(starts)):
        at, end, written = starts[word], ends[word], bounds[word]
        chars = 0
        for index in range(at, end):
            chars += get(data, index) & 0xC0 != 0x80
        node, piece = ROOT, -1 if chars > max_chars else 0
        while at < end and piece >= 0:
            at, piece = longest(pieces, node, data, at, end)
            node, ids[written] = continuing, piece
            written += 1
        if piece < 0:
            ids[bounds[word]], written = unknown, bounds[word] + 1
        bounds[word + 1] = written
