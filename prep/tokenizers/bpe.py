"""Learns the merges of byte-level BPE from a sample, and writes them as the files that `AutoTokenizer` reads."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prep.core.errors import SettingsError, nearest, one_line
from prep.core.settings import text
from prep.tokenizers.lookup import END_OF_TEXT
from prep.tokenizers.tokenizer import IN_TOKENIZERS, Json, byte_level_name

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Merges = list[tuple[str, str]]
SEPARATOR = b"\xff"
"""Ends each document of a sample's file. No UTF-8 holds it."""
SMALL_SAMPLE = 1_000_000
"""`tokenizers` trains on less before the kernels have loaded."""
EOT = "<|endoftext|>"
_SCHEMES = {pattern.scheme: regex for regex, pattern in IN_TOKENIZERS.items()}
PATTERNS = {"gpt2": None, "cl100k": _SCHEMES["olmo3"]} | {name: _SCHEMES[name] for name in ("o200k", "qwen2")}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_ROLES = {
    "eos_token": END_OF_TEXT,
    "bos_token": re.compile(r"\W*(s|bos|(begin|start)_?of_?(text|sentence))\W*", re.I),
    "pad_token": re.compile(r"\W*pad(ding)?\W*", re.I),
}


def parse_word_pattern(value: Any) -> str:
    """Parse the name of a known pattern, or an expression."""
    if (pattern := text(value)) in PATTERNS:
        return pattern
    if re.fullmatch(r"[\w-]+", pattern):
        names = ", ".join(PATTERNS)
        raise SettingsError(f"expected one of {names}, or a regular expression.{nearest(pattern, PATTERNS)}")
    import tokenizers

    try:
        tokenizers.Regex(pattern)
    except Exception as error:  # it raises no class of its own
        raise SettingsError(f"not a regular expression ({one_line(error)})") from None
    return pattern


def with_end_of_text(specials: Sequence[str]) -> tuple[str, ...]:
    """Add a token that ends documents, unless one is named like that."""
    return (*specials,) if any(map(END_OF_TEXT.fullmatch, specials)) else (*specials, EOT)


def send_merges(sample: Path, count: int, regex: str | None, connection: "Connection") -> None:
    """Train in a child process. prep's kernels give the merges of `tokenizers`, which takes any expression."""
    if regex in PATTERNS.values() and sample.stat().st_size >= SMALL_SAMPLE:
        from prep.tokenizers.compiled.merges import learn_merges

        connection.send(learn_merges(_documents(sample), count, regex))
        return
    import tokenizers

    made = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json([], regex, [])))
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=256 + count, initial_alphabet=alphabet, show_progress=False
    )
    made.train_from_iterator((text.decode() for texts in _documents(sample) for text in texts), trainer)
    connection.send(list(map(tuple, json.loads(made.to_str())["model"]["merges"])))


def _documents(sample: Path) -> Iterator[list[bytes]]:
    rest = b""
    with sample.open("rb") as file:
        while block := file.read(1 << 20):
            *whole, rest = (rest + block).split(SEPARATOR)
            yield whole


def tokenizer_json(merges: Merges, regex: str | None, specials: Sequence[str]) -> Json:
    """Lay out a vocabulary as GPT-2's is: the bytes, a token for each merge, and then the special tokens."""
    tokens = [*sorted(byte_level_name(bytes(range(256)))), *map("".join, merges), *specials]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    split = {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
    steps = {"type": "Sequence", "pretokenizers": [split, _BYTE_LEVEL | {"use_regex": False}]}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token, **flags}
            for number, token in enumerate(specials, 256 + len(merges))
        ],
        "normalizer": None,
        "pre_tokenizer": steps if regex else _BYTE_LEVEL,
        "post_processor": _BYTE_LEVEL | {"trim_offsets": False},
        "decoder": _BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": {token: n for n, token in enumerate(tokens)}, "merges": merges},
    }


def tokenizer_config(specials: Sequence[str]) -> Json:
    """Give the special tokens the roles that their names suggest."""
    roles = {
        role: token for role, name in _ROLES.items() for token in specials[::-1] if name.fullmatch(token)
    }
    return {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **roles}
