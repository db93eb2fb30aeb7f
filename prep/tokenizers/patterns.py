"""The pre-tokenizer patterns for which gigatoken and our split points have been tested."""

import re
from dataclasses import dataclass

SPACE_SPLIT = re.compile(r"(?<=[^\s\u180e]) ")
_GPT2_SPLIT = re.compile(r"(?<=[^\s\u180e])[ \n]")
# Later patterns join a newline to the punctuation before it, but never to the word after it.
_LINE_SPLIT = re.compile(SPACE_SPLIT.pattern + r"|(?<=\n)(?=[^\W_])")


@dataclass(frozen=True)
class Pattern:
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
