"""What a tokenizer is, before and after it is loaded, and the patterns and notation that its engines share."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from prep.core.errors import SettingsError
from prep.stores.files import Input

if TYPE_CHECKING:
    from prep.core.arrays import Array

GPT2_REPO = "openai-community/gpt2"
NO_EOS = -1
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
Json = dict[str, Any]


class UnsupportedTokenizer(Exception):
    """A fast engine cannot prove its ids. The message names the part of the tokenizer that is the cause."""


class EngineUnavailable(UnsupportedTokenizer):
    """A fast engine that should take a tokenizer is missing or wrong. The message is the whole reason."""


@dataclass(frozen=True)
class Tokenizer:
    library: str
    """The name of the reference library, which defines the right ids."""
    size: int
    """One more than the largest id."""
    eos: int
    """The delimiter: the tokenizer's own EOS, unless a key sets another. With NO_EOS it can only decode."""
    encode: Callable[[Sequence[str]], list[Array]]
    """Returns the reference's ids for each text, with nothing added. It is thread-safe."""
    decode: Callable[[Sequence[int]], str]
    source: Any = None
    """What the fast engines read: a `tiktoken.Encoding`, or the `LoadedJson` of tokenizers."""
    split_point: re.Pattern[str] | None = None
    """Matches where a text can be split in two without changing its ids."""
    bos: int | None = None
    """Set when each document is to begin with it."""


class Specials(NamedTuple):
    """The special token ids that a tokenizer's own files name."""

    unk: int | None = None
    named_eos: int | None = None
    named_bos: int | None = None
    added_bos: int | None = None
    """The id that the tokenizer puts before a text when it adds special tokens."""


@dataclass(frozen=True)
class FoundTokenizer:
    input: Input
    """Its path is a name for `find_tokenizer`, and its version a hash of all that determines the ids."""
    load: Callable[[], Tokenizer]
    loadable: str = GPT2_REPO
    """A hub id or path by which transformers loads it, where there is one; else its name."""
    size: int = 0
    eos: int = NO_EOS
    specials: Specials = Specials()  # noqa: RUF009
    bos: int | None = None


def check_eos(eos: int, name: str = "The tokenizer") -> None:
    if eos == NO_EOS:
        raise SettingsError(
            f"{name} names no single end-of-text token to put between documents. A chat's end of turn is none.\n"
            "Give a token's text or id, as in 'tokenizer.eos=</s>', or 'tokenizer.eos=[SEP]' for BERT."
        )


@contextlib.contextmanager
def panics_as_errors() -> Iterator[None]:
    """Convert a Rust panic, a BaseException whose class cannot be imported, to RuntimeError."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ == "PanicException":
            raise RuntimeError(str(error)) from None
        raise


def vocabulary_of(model: Json) -> dict[str, int]:
    """Return the id of each token of the model in a tokenizer.json."""
    vocab = model["vocab"]
    return vocab if isinstance(vocab, dict) else {piece: rank for rank, (piece, _) in enumerate(vocab)}


def leaves(step: Json | None) -> list[Json]:
    """Return the parts of a normalizer or pre-tokenizer in order, with sequences opened."""
    if step and step["type"] == "Sequence":
        inner = step.get("normalizers") or step.get("pretokenizers") or []
        return [leaf for each in inner for leaf in leaves(each)]
    return [step] if step else []


_SPLIT_WINDOW = 4096
SPACE_SPLIT = re.compile(r"(?<=[^\s\u180e]) ")
_GPT2_SPLIT = re.compile(r"(?<=[^\s\u180e])[ \n]")
# Later patterns join a newline to the punctuation before it, but never to the word after it.
_LINE_SPLIT = re.compile(SPACE_SPLIT.pattern + r"|(?<=\n)(?=[^\W_])")


@dataclass(frozen=True)
class Pattern:
    """A pre-tokenizer pattern for which gigatoken and our split points have been tested."""

    scheme: str
    """gigatoken's name for it."""
    regex: str
    split_point: re.Pattern[str] = _LINE_SPLIT
    by_line: bool = True
    """Whether white space is split after its last newline."""


_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+", rf"{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"

GPT2 = Pattern(
    "gpt2",
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s",
    _GPT2_SPLIT,
    by_line=False,
)
CL100K = Pattern(
    "cl100k",
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
)
_PORTABLE = (
    # Llama 3, OLMo 2, and cl100k as written in a tokenizer.json.
    Pattern("olmo3", rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_BLANKS}"),
    Pattern("qwen2", rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_BLANKS}"),
    Pattern(
        "o200k",
        rf"{_CASED[0]}{_ENDINGS}?|{_CASED[1]}{_ENDINGS}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_BLANKS}",
    ),
    # Also Mistral's Tekken.
    Pattern("nemotron", rf"{_CASED[0]}|{_CASED[1]}|\p{{N}}|{_SIGNS}[\r\n/]*|{_BLANKS}"),
)

IN_TOKENIZERS = {pattern.regex: pattern for pattern in _PORTABLE}
"""The regex engine of tokenizers reads `$` and `{1,3}+` differently, so tiktoken's patterns are left out."""
IN_TIKTOKEN = {pattern.regex: pattern for pattern in (GPT2, CL100K, *_PORTABLE)}

_DEEPSEEK_V3 = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)
_QWEN_3_5 = rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANKS}"
WORD_PATTERNS = {*IN_TOKENIZERS, _DEEPSEEK_V3, _QWEN_3_5}
"""Patterns of a tokenizer.json that always cut between a letter and a space."""


_HIDDEN = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
BYTE_OF_LETTER = dict(enumerate(_HIDDEN, 0x100))
"""Byte-level vocabularies write each unprintable byte as a letter from U+0100 on."""
_LETTER_OF_BYTE = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}


def byte_level_name(token: bytes) -> str:
    """Return a token's name in a byte-level vocabulary."""
    return token.decode("latin-1").translate(_LETTER_OF_BYTE)


def fragments(stream: Iterable[str], split_point: re.Pattern[str] | None) -> Iterator[tuple[str, str]]:
    """Yield the fragments of a text, each after the context that keeps it from being taken for a beginning."""
    held: list[str] = []
    context = ""
    for text in stream:
        found = split_point and (
            split_point.search(text, max(0, len(text) - _SPLIT_WINDOW)) or split_point.search(text)
        )
        if found:
            yield context, "".join([*held, text[: found.start()]])
            context = "\n" if found.lastgroup == "line" else ""
            held = [text[found.end() if found.lastgroup == "dropped" else found.start() :]]
        else:
            held.append(text)
    yield context, "".join(held)
