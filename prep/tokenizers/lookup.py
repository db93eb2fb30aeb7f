"""Finds a tokenizer by its name, without importing a tokenizer library until it is loaded."""

import hashlib
import os
import re
from dataclasses import replace
from pathlib import Path

from prep.core.errors import SettingsError
from prep.core.settings import is_hub_id, location
from prep.engine.inputs import Input
from prep.tokenizers import tiktoken_files, tokenizer_json
from prep.tokenizers.tokenizer import NO_EOS, Specials, Tokenizer, TokenizerFiles, Vocabulary

_ENCODINGS = re.compile(r"gpt2|\w+k_(base|edit|harmony)")


def tokenizer_name(name: str) -> str:
    """Make a path absolute, and keep an encoding or hub id as it is. A folder named gpt2 must be `./gpt2`."""
    if _ENCODINGS.fullmatch(name):
        return name
    named = is_hub_id(name.partition("@")[0]) or re.fullmatch(r"\w[\w.-]*", name)
    if named and not os.path.lexists(name) and not name.endswith((".json", ".model")):
        return name
    if "://" in name:
        raise SettingsError("a tokenizer is not read from a URL. Give its hub id, or download it")
    return location(name)


def find_tokenizer(name: str, eos: str | None = None, bos: str | None = None) -> TokenizerFiles:
    """Find a tokenizer's files. A hub id may end in `@revision`.

    `eos` and `bos` are a token's text or id. `bos` may also be `true`, for the tokenizer's own, or `false`.
    By default they are its end of text, and the BOS that it would add.
    """
    name = tokenizer_name(name)
    found = _vocabulary(name)
    end_of_text = found.end_of_text or (lambda: found.eos)
    last = end_of_text() if eos is None else _token("eos", eos, name, found)
    first, added = _bos(bos, name, found), next(iter(found.prefix), None)
    version = found.version
    if (last, first) != (found.eos, None):
        version = hashlib.sha256(f"{version} {last} {first}".encode()).hexdigest()
    delimiter = NO_EOS if last is None else last
    return TokenizerFiles(
        Input(name, "tokenizer", version=version),
        lambda: replace(_loaded(found), eos=delimiter, bos=first),
        found.loadable,
        found.size,
        delimiter,
        Specials(found.unk, found.eos, None if added is None else found.bos(), added),
        first,
    )


def _bos(given: str | None, name: str, found: Vocabulary) -> int | None:
    if given is None and len(found.prefix) > 1:
        raise SettingsError(
            f"{name} begins each text with the ids {', '.join(map(str, found.prefix))}, and a document takes "
            "one BOS.\nChoose one as tokenizer.bos, or pass tokenizer.bos=false."
        )
    if given is None:
        return next(iter(found.prefix), None)
    if given != "true":
        return None if given == "false" else _token("bos", given, name, found)
    if (own := found.bos()) is None and len(found.prefix) != 1:
        raise SettingsError(f"{name} names no BOS. Give a token's text or id as tokenizer.bos.")
    return found.prefix[0] if own is None else own


_last_loaded: dict[str, Tokenizer] = {}


def _loaded(found: Vocabulary) -> Tokenizer:
    """Load a tokenizer and cache it, since the jobs of a sweep or pipeline usually share one."""
    if found.version not in _last_loaded:
        _last_loaded.clear()
        _last_loaded[found.version] = found.load()
    return _last_loaded[found.version]


def _vocabulary(name: str) -> Vocabulary:
    if os.path.isabs(name):
        return tokenizer_json.on_disk(Path(name))
    repo, _, revision = name.partition("@")
    return (
        tokenizer_json.on_hub(repo, revision or None) if "/" in repo else tiktoken_files.find_encoding(name)
    )


def _token(role: str, given: str, name: str, found: Vocabulary) -> int:
    number = int(given) if re.fullmatch("-?[0-9]+", given) else found.id_of(given)
    if number is None or not 0 <= number < found.size:
        raise SettingsError(
            f"tokenizer.{role}={given!r} is not a token of {name}.\n"
            f"Give one token as it is written in the vocabulary, or an id from 0 to {found.size - 1}."
        )
    return number
