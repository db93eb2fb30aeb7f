"""The filters that `filters` names: the published rules of Gopher, C4, FineWeb and RefinedWeb, and the user's own.

A built-in filter is a dataclass of keys with a method `measure`, listed in `FILTERS`. Its keys, its help, its Step
and its lines in the report all follow from that. A rule has the name of its key, and the value `off` turns it off.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final, Literal, NamedTuple, Protocol, TypeVar

from prep.cleaning.functions import is_reference, reference
from prep.core.errors import SettingsError, nearest
from prep.core.quantities import parse_count
from prep.core.settings import Parser, flag, group, key, number, text

if TYPE_CHECKING:
    import pyarrow as pa

    from prep.cleaning.steps import DocumentBatch
    from prep.core.arrays import Array

T = TypeVar("T")
OFF: Final = "off"
"""A word rather than None, which a recorded config would read back as the default."""
Limit = float | Literal["off"]
EMPTY = "empty"
"""The one rule without a key: it removes documents in which there is nothing to measure."""


class Measured(NamedTuple):
    figures: Mapping[str, "Array"]
    """By rule, in order. `min_` and `max_` rules compare the figure with their key. Others remove where it is not 0."""
    texts: "pa.LargeStringArray | None" = None
    """Set by a filter that edits."""


class Filter(Protocol):
    def measure(self, documents: "DocumentBatch") -> Measured: ...


def _or_off(parse: Parser) -> Parser:
    def parse_limit(value: Any) -> Any:
        if str(value).lower() in (OFF, "false"):  # YAML reads a bare off as false
            return OFF
        try:
            return parse(value)
        except SettingsError as error:
            raise SettingsError(f"{str(error).rstrip('.')}. Write off to turn the rule off.") from None

    return parse_limit


def fraction(value: Any) -> float:
    if (result := number(value)) > 1:
        raise SettingsError("expected a share between 0 and 1")
    return result


def _count(value: Any) -> int:
    return min(parse_count(value), 1 << 62)  # kernels take 64-bit integers


COUNT, SHARE, RATIO = _or_off(_count), _or_off(fraction), _or_off(number)


def whole(limit: Limit, when_off: int = 0) -> int:
    """Return a limit on a count as an integer, with a value that has no effect if it is off."""
    return when_off if limit == OFF else int(limit)


def _per(part: "Array", total: "Array") -> "Array":
    ratio: Array = part / total.clip(1)
    return ratio


@dataclass(frozen=True)
class GopherQuality:
    min_words: Limit = key(50, COUNT, "Fewest words, not counting punctuation.")
    max_words: Limit = key(100_000, COUNT, "Most words, not counting punctuation.")
    min_mean_word_length: Limit = key(3.0, RATIO, "Lowest mean length of a word, in characters.")
    max_mean_word_length: Limit = key(10.0, RATIO, "Highest mean length of a word, in characters.")
    max_hashes_per_word: Limit = key(0.1, RATIO, "Most # signs per word.")
    max_ellipses_per_word: Limit = key(0.1, RATIO, "Most ellipses per word.")
    max_bullet_lines: Limit = key(0.9, SHARE, "Highest share of lines that start with a bullet or a hyphen.")
    max_ellipsis_lines: Limit = key(0.3, SHARE, "Highest share of lines that end with an ellipsis.")
    min_alphabetic_words: Limit = key(0.8, SHARE, "Lowest share of words and punctuation that hold a letter.")
    min_stop_words: Limit = key(
        2, COUNT, "How many of the language's stop words, such as the and of, must occur."
    )

    def measure(self, documents: "DocumentBatch") -> Measured:
        from prep.cleaning.counting.counts import count_quality
        from prep.cleaning.counting.stop_words import count_stop_words
        from prep.cleaning.languages import UNSPACED

        found, languages = count_quality(documents.tagged), documents.languages
        # Without spaces, a text has at most as many words as characters.
        most_words = found.words + (languages == UNSPACED) * (found.word_chars - found.words)
        return Measured(
            {
                "min_words": most_words,
                "max_words": found.words,
                "min_mean_word_length": _per(found.word_chars, found.words),
                "max_mean_word_length": _per(found.word_chars, found.words),
                "max_hashes_per_word": _per(found.hashes, found.tokens),
                "max_ellipses_per_word": _per(found.ellipses, found.tokens),
                "max_bullet_lines": _per(found.bullet_lines, found.lines),
                "max_ellipsis_lines": _per(found.ellipsis_lines, found.lines),
                "min_alphabetic_words": _per(found.alphabetic, found.tokens),
                "min_stop_words": count_stop_words(documents.tagged, languages, whole(self.min_stop_words)),
            }
        )


_TOP = "Highest share of characters in the most frequent {}-gram of words."
_REPEATED = "Highest share of characters in repeated {}-grams of words."


@dataclass(frozen=True)
class GopherRepetition:
    max_repeated_paragraphs: Limit = key(
        0.3, SHARE, "Highest share of paragraphs that repeat an earlier one."
    )
    max_repeated_paragraph_chars: Limit = key(0.2, SHARE, "Highest share of characters in such paragraphs.")
    max_repeated_lines: Limit = key(0.3, SHARE, "Highest share of lines that repeat an earlier one.")
    max_repeated_line_chars: Limit = key(0.2, SHARE, "Highest share of characters in such lines.")
    max_top_2gram: Limit = key(0.2, SHARE, _TOP.format(2))
    max_top_3gram: Limit = key(0.18, SHARE, _TOP.format(3))
    max_top_4gram: Limit = key(0.16, SHARE, _TOP.format(4))
    max_repeated_5grams: Limit = key(0.15, SHARE, _REPEATED.format(5))
    max_repeated_6grams: Limit = key(0.14, SHARE, _REPEATED.format(6))
    max_repeated_7grams: Limit = key(0.13, SHARE, _REPEATED.format(7))
    max_repeated_8grams: Limit = key(0.12, SHARE, _REPEATED.format(8))
    max_repeated_9grams: Limit = key(0.11, SHARE, _REPEATED.format(9))
    max_repeated_10grams: Limit = key(0.1, SHARE, _REPEATED.format(10))

    def measure(self, documents: "DocumentBatch") -> Measured:
        from prep.cleaning.counting.counts import count_repetition

        found = count_repetition(documents.tagged)
        grams = {name: chars for name, chars in found._asdict().items() if "gram" in name}
        return Measured(
            {
                EMPTY: found.chars == 0,
                "max_repeated_paragraphs": _per(found.repeated_paragraphs, found.paragraphs),
                "max_repeated_paragraph_chars": _per(found.repeated_paragraph_chars, found.chars),
                "max_repeated_lines": _per(found.repeated_lines, found.lines),
                "max_repeated_line_chars": _per(found.repeated_line_chars, found.chars),
                **{f"max_{name}": found.gram_share(chars) for name, chars in grams.items()},
            }
        )


@dataclass(frozen=True)
class C4:
    citations: bool = key(True, flag, "Delete marks such as [1], [edit] and [citation needed].")
    max_word_length: Limit = key(1000, COUNT, "Delete lines with a word of more characters than this.")
    min_line_words: Limit = key(3, COUNT, "Delete lines with fewer words than this.")
    end_punctuation: bool = key(True, flag, "Delete lines that do not end as a sentence does.")
    javascript: bool = key(True, flag, "Delete lines that mention JavaScript.")
    policy: bool = key(True, flag, "Delete lines about terms of use, privacy policies and cookies.")
    lorem_ipsum: bool = key(True, flag, "Remove documents with lorem ipsum in a sentence.")
    curly_bracket: bool = key(True, flag, "Remove documents with an opening curly bracket in a sentence.")
    min_sentences: Limit = key(5, COUNT, "Fewest sentences in the lines that remain.")

    def measure(self, documents: "DocumentBatch") -> Measured:
        from prep.cleaning.counting.c4 import LineRules, edit_lines

        texts = documents.tagged
        flags = self.citations, self.end_punctuation, self.javascript, self.policy, self.lorem_ipsum
        limits = whole(self.min_line_words), whole(self.max_word_length, len(texts.data))
        rules = LineRules(*flags, self.curly_bracket, *limits)
        found = edit_lines(texts, documents.languages, rules, whole(self.min_sentences))
        removing = {"lorem_ipsum": found.lorem_ipsum, "curly_bracket": found.curly_bracket}
        return Measured(removing | {"min_sentences": found.sentences}, texts.edited)


@dataclass(frozen=True)
class FineWeb:
    min_punctuated_lines: Limit = key(0.12, SHARE, "Lowest share of lines that end with . ! or ?")
    max_short_lines: Limit = key(0.67, SHARE, "Highest share of short lines.")
    short_line_length: int = key(30, _count, "Most characters in a short line.")
    max_repeated_line_chars: Limit = key(0.01, SHARE, "Highest share of characters in repeated lines.")
    max_newlines_per_word: Limit = key(0.3, RATIO, "Most line breaks per word.")

    def measure(self, documents: "DocumentBatch") -> Measured:
        from prep.cleaning.counting.counts import count_fineweb

        found = count_fineweb(documents.tagged, self.short_line_length)
        return Measured(
            {
                EMPTY: found.lines == 0,
                "min_punctuated_lines": _per(found.punctuated_lines, found.lines),
                "max_short_lines": _per(found.short_lines, found.lines),
                "max_repeated_line_chars": _per(found.repeated_line_chars, found.chars - found.newlines),
                "max_newlines_per_word": _per(found.newlines, found.tokens),
            }
        )


@dataclass(frozen=True)
class RefinedWeb:
    min_alphabetic_words: Limit = key(0.8, SHARE, "Lowest share of words between spaces that hold a letter.")
    max_line_uppercase: Limit = key(0.5, SHARE, "Delete lines with a higher share of capitals than this.")
    min_line_words: Limit = key(2, COUNT, "Delete lines with fewer words than this.")
    boilerplate: bool = key(
        True, flag, "Delete lone numbers, counters such as `3 likes`, and prompts such as `Sign-in`."
    )
    max_deleted_words: Limit = key(0.05, SHARE, "Highest share of words that may be deleted.")

    def measure(self, documents: "DocumentBatch") -> Measured:
        from prep.cleaning.counting.refinedweb import correct_lines
        from prep.cleaning.languages import UNSPACED

        uppercase = 1.0 if self.max_line_uppercase == OFF else self.max_line_uppercase
        fewest = whole(self.min_line_words) * (documents.languages != UNSPACED)
        found = correct_lines(documents.texts, uppercase, fewest, self.boilerplate)
        figures = {
            EMPTY: found.words == 0,
            "min_alphabetic_words": _per(found.alphabetic, found.words),
            "max_deleted_words": _per(found.before - found.after, found.before),
        }
        return Measured(figures, found.texts)


FILTERS: dict[str, type[Filter]] = {
    "gopher_quality": GopherQuality,
    "gopher_repetition": GopherRepetition,
    "c4": C4,
    "fineweb": FineWeb,
    "refinedweb": RefinedWeb,
}


def with_filter_keys(settings: type[T]) -> type[T]:
    """Give a class that is about to become a dataclass a group of keys for each filter."""
    for name, keys in FILTERS.items():
        settings.__annotations__[name] = keys
        setattr(settings, name, group(keys))
    return settings


def filter_name(value: Any) -> str:
    """Parse one item of `filters`: the name of a built-in filter, or a reference to a function."""
    name = text(value)
    if name in FILTERS or is_reference(name):
        return name
    if any(mark in name for mark in ":/."):
        return reference(name)  # which explains how a function is named
    raise SettingsError(
        f"expected one of {', '.join(FILTERS)}, or package.module:function.{nearest(name, FILTERS)}"
    )
