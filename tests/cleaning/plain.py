"""What the filters count, in plain Python. This is the definition, which the kernels are tested against."""

import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator

from prep.cleaning.counting import counts
from prep.cleaning.counting.c4 import LINE_ENDINGS, POLICIES, C4Counts
from prep.cleaning.counting.counts import (
    LARGEST_GRAM,
    LARGEST_TOP_GRAM,
    FineWebCounts,
    QualityCounts,
    RepetitionCounts,
)
from prep.cleaning.counting.tags import BY_CATEGORY, KINDS, LINE_BREAKS, LISTED, TABLE_SIZE
from prep.cleaning.counting.tokens import (
    ABBREVIATIONS,
    AFTER_NUMBER,
    BEFORE_FULL_STOP,
    CLOSING,
    CONTRACTIONS,
    OPENING,
)
from prep.cleaning.filters import C4, FineWeb, whole

PUNCTUATION = KINDS[KINDS.index(".") :]
LINE_BREAK = re.compile(f"\r\n|[{LINE_BREAKS}]")
_CITATION = re.compile(r"\[(?:[0-9]*|edit|citation needed)\]")
# These patterns match the kinds of the characters, not the characters themselves.
_OPENERS = re.compile(rf"(?:[{OPENING}]|\.\.+|\+(?!0))*")
# Matched against the reversed kinds, since a search for the end of a word would take quadratic time.
_CLOSER = re.compile(rf"[{CLOSING}]|\.\.+|[{AFTER_NUMBER}](?=0)|\.(?=[{re.escape(BEFORE_FULL_STOP)}]|AA)")
_MARK = re.compile(r"\.+|.")
_HOST = re.compile(r"[aA0.-]*")
_JOINER = re.compile(
    r"""\.\.+ | […©]
    | (?<=0) [-+*^] (?=[0-])
    | (?<=[a"']) \. (?=[A"'])
    | (?<=[aA]) , (?=[aA])
    | (?<=[aA0]) (?:[-—]{1,3}|[:=/]) (?=[aA])""",
    re.VERBOSE,
)
_LONGEST_CACHED = 32


def kind_of(character: str) -> str:
    if ord(character) >= TABLE_SIZE:
        return "a"
    return LISTED.get(character) or BY_CATEGORY.get(unicodedata.category(character), "x")


def kinds_of(text: str) -> str:
    return "".join(map(kind_of, text))


def split_words(text: str) -> Iterator[str]:
    for chunk in text.split():
        if chunk.isalpha():
            yield chunk
        else:
            yield from (_split_short if len(chunk) <= _LONGEST_CACHED else _split)(chunk)


def _split(chunk: str) -> list[str]:
    """Split a run without spaces into opening marks, a core, a contraction and closing marks."""
    kinds = kinds_of(chunk)
    start = _length(_OPENERS, kinds)
    end = start + _before_closers(chunk[start:], kinds[start:])
    endings = (each for each in CONTRACTIONS if chunk.endswith(each, start + 1, end))
    core_end = end - len(next(endings, ""))
    cuts = {start, core_end, end, len(chunk)}
    cuts.update(mark.start() for mark in _MARK.finditer(kinds, 0, start))
    cuts.update(mark.start() for mark in _MARK.finditer(kinds, end))
    if not _is_address(core := kinds[start:core_end]):
        cuts.update(start + at for joiner in _JOINER.finditer(core) for at in joiner.span())
    return [chunk[left:right] for left, right in itertools.pairwise(sorted(cuts))]


_split_short = functools.lru_cache(1 << 14)(_split)


def _length(pattern: re.Pattern[str], kinds: str, at: int = 0) -> int:
    return len(found[0]) if (found := pattern.match(kinds, at)) else 0


def _before_closers(word: str, kinds: str) -> int:
    end, backwards = len(word), kinds[::-1]
    while size := _length(_CLOSER, backwards, len(word) - end):
        if end <= _LONGEST_CACHED and word[:end] in ABBREVIATIONS:
            break
        end -= size
    return end


def _is_address(kinds: str) -> bool:
    """Tell whether a core is like `https://…` or `example.org/…`, which stay whole."""
    size = _length(_HOST, kinds)
    host, rest = kinds[:size], kinds[size:]
    has_domain = host.endswith("aa") and host.rstrip("a").endswith(".")
    return rest.startswith("://") or (has_domain and rest[:1] in ("", "/"))


def quality(text: str) -> QualityCounts:
    tokens = list(split_words(text))
    words = [token for token in tokens if not _is_punctuation(token)]
    lines = [line.strip() for line in text.splitlines()]
    return QualityCounts(
        tokens=len(tokens),
        words=len(words),
        word_chars=sum(map(len, words)),
        alphabetic=sum(any(kind_of(each) in "aA" for each in word) for word in words),
        hashes=text.count("#"),
        ellipses=text.count("...") + text.count("…"),
        lines=len(lines),
        bullet_lines=sum(line.startswith(("•", "-")) for line in lines),
        ellipsis_lines=sum(line.endswith(("...", "…")) for line in lines),
    )


def stop_words(text: str) -> int:
    return len({"the", "be", "to", "of", "and", "that", "have", "with"}.intersection(split_words(text)))


def repetition(text: str) -> RepetitionCounts:
    paragraphs, lines = re.split("\n\n+", text.strip()), re.split("\n+", text)
    tokens = list(split_words(text))
    grams = [
        (_top_gram if size <= LARGEST_TOP_GRAM else _repeated_grams)(tokens[: counts.REMEMBERED], size)
        for size in range(2, LARGEST_GRAM + 1)
    ]
    spans = len(paragraphs), *_repeats(paragraphs), len(lines), *_repeats(lines)
    return RepetitionCounts(len(text), len(tokens), *spans, *grams)


def fineweb(text: str, keys: FineWeb) -> FineWebCounts:
    lines = [line for line in text.split("\n") if line.strip()]
    return FineWebCounts(
        chars=len(text),
        tokens=sum(1 for _ in split_words(text)),
        newlines=text.count("\n"),
        lines=len(lines),
        punctuated_lines=sum(kind_of(line[-1]) in ".!" for line in lines),
        short_lines=sum(len(line) <= keys.short_line_length for line in lines),
        repeated_line_chars=_repeats(lines)[1],
    )


def c4(text: str, keys: C4) -> tuple[str, C4Counts]:
    """Return the lines that C4 keeps, and the counts."""
    kept, longest = [], whole(keys.max_word_length, len(text))
    for line in map(str.strip, text.splitlines()):
        words = line.split()
        if len(words) < whole(keys.min_line_words) or any(len(word) > longest for word in words):
            continue
        if keys.citations:
            line = _CITATION.sub("", line)
        if keys.end_punctuation and (not line.endswith(tuple(LINE_ENDINGS)) or line.endswith("...")):
            continue
        lowered = line.encode().lower().decode()  # of ASCII letters alone
        if keys.lorem_ipsum and "lorem ipsum" in lowered:
            return "", C4Counts(1, 0, 0)
        if keys.javascript and "javascript" in lowered:
            continue
        if keys.curly_bracket and "{" in line:
            return "", C4Counts(0, 1, 0)
        if not (keys.policy and any(phrase in lowered for phrase in POLICIES)):
            kept.append(line)
    return "\n".join(kept).strip(), C4Counts(0, 0, min(sum(map(_sentences, kept)), whole(keys.min_sentences)))


def _is_punctuation(token: str) -> bool:
    return all(kind_of(each) in PUNCTUATION for each in token)


def _sentences(line: str) -> int:
    """Count the sentences of a line. The first word after . ! or ? starts another."""
    count, ended = int(bool(line.strip())), False
    for token in split_words(line):
        if not _is_punctuation(token):
            count, ended = count + ended, False
        elif kinds_of(token) in (".", "!"):
            ended = True
    return count


def _repeats(spans: list[str]) -> tuple[int, int]:
    """Return how many spans equal an earlier one, and their characters."""
    seen: set[str] = set()
    repeats = chars = 0
    for span in spans:
        if span in seen:
            repeats, chars = repeats + 1, chars + len(span)
        elif len(seen) < counts.REMEMBERED:
            seen.add(span)
    return repeats, chars


def _grams(tokens: list[str], size: int) -> "zip[tuple[str, ...]]":
    return zip(*(itertools.islice(tokens, skipped, None) for skipped in range(size)), strict=False)


def _top_gram(tokens: list[str], size: int) -> int:
    """Return the characters, with spaces, in all copies of the most frequent n-gram. The earliest wins a tie."""
    return sum(len(" ".join(gram)) * copies for gram, copies in Counter(_grams(tokens, size)).most_common(1))


def _repeated_grams(tokens: list[str], size: int) -> int:
    """Return the characters, without spaces, of n-grams seen before. The search resumes after each."""
    seen, chars, resume = set(), 0, 0
    for at, gram in enumerate(_grams(tokens, size)):
        if at < resume:
            continue
        if gram in seen:
            chars, resume = chars + sum(map(len, gram)), at + size
        seen.add(gram)
    return chars
