"""The types that describe a tokenizer, before and after it is loaded."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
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


class Unsupported(Exception):
    """The compiled path cannot prove its ids. The message names the part of the tokenizer that is the cause."""


@dataclass(frozen=True)
class EnginePair:
    """One vocabulary in the reference library and in gigatoken, with no added tokens and no normaliser."""

    reference: Callable[[Sequence[str]], list[Array]]
    new_fast: Callable[[], Any]


@dataclass(frozen=True)
class FastPathSpec:
    """What gigatoken needs. Only a tokenizer of a tested structure has one."""

    own: EnginePair
    probing: EnginePair
    """The same pattern over the vocabulary of `probes`."""
    added: tuple[str, ...] = ()
    """A document that holds one of these added tokens is not for gigatoken."""
    nfc: bool = False
    """Whether a document that is not in NFC is not for it either."""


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
    fast: FastPathSpec | None = None
    split_point: re.Pattern[str] | None = None
    """Matches where a text can be split in two without changing its ids."""
    bos: int | None = None
    """Set when each document is to begin with it."""
    recipe: Callable[[], Any] | None = None
    """Returns the Recipe for the compiled path, or raises Unsupported. Only a tokenizer.json has it."""


class Specials(NamedTuple):
    """The special token ids that a tokenizer's own files name."""

    unk: int | None = None
    named_eos: int | None = None
    named_bos: int | None = None
    added_bos: int | None = None
    """The id that the tokenizer puts before a text when it adds special tokens."""


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer as its files describe it, before `tokenizer.eos` and `tokenizer.bos` apply."""

    version: str
    loadable: str
    size: int
    id_of: Callable[[str], int | None]
    eos: int | None
    bos: Callable[[], int | None]
    load: Callable[[], Tokenizer]
    unk: int | None = None
    prefix: tuple[int, ...] = ()
    """The ids that the tokenizer puts before a text."""
    end_of_text: Callable[[], int | None] | None = None
    """Finds the token that ends a document, where `eos` may end a chat's turn instead."""


@dataclass(frozen=True)
class TokenizerFiles:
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
