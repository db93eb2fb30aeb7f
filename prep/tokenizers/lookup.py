"""The `tokenizer` keys, and how a name leads to a tiktoken encoding or a `tokenizer.json` with its EOS and BOS.

No tokenizer library is imported until it is needed.
"""

import functools
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prep.core.errors import InputError, InputUnavailable, SettingsError, nearest
from prep.core.memory import loading
from prep.core.secrets import redact
from prep.core.settings import is_hub_id, key, location, text
from prep.stores.files import Input
from prep.stores.hub import HubModel, NotOnHub, cached_file
from prep.stores.mirror import mirror
from prep.stores.paths import AnyPath, file_at, find_file, location_of, path_at
from prep.stores.store import sha256_of
from prep.tokenizers.tokenizer import (
    GPT2_REPO,
    NO_EOS,
    FoundTokenizer,
    Json,
    Specials,
    Tokenizer,
    byte_level_name,
    check_eos,
    vocabulary_of,
)


def _token_key(value: Any) -> str:
    # YAML reads an unquoted [SEP] as a list.
    return f"[{value[0]}]" if isinstance(value, list | tuple) and len(value) == 1 else text(value)


def _bos_key(value: Any) -> str:
    token = _token_key(value)
    return token.lower() if token.lower() in ("true", "false") else token


@dataclass(frozen=True)
class TokenizerSettings:
    name: str = key(
        "gpt2",
        lambda value: tokenizer_name(text(value)),
        "A tiktoken encoding, a hub id, a folder or a tokenizer.json.",
    )
    revision: str | None = key(None, text, "The branch, tag or commit of a hub tokenizer.")
    eos: str | None = key(
        None, _token_key, "The delimiter, as a token's text or id. By default its end of text."
    )
    bos: str | None = key(
        None,
        _bos_key,
        "Begin each document with the BOS (`true`), a token, or none (`false`). By default what it adds itself.",
    )

    def find(self) -> FoundTokenizer:
        files = find_tokenizer(self._with_revision(), self.eos, self.bos)
        check_eos(files.eos, self.name)
        return files

    def find_without_delimiters(self) -> FoundTokenizer:
        return find_tokenizer(self._with_revision(), bos="false")

    def _with_revision(self) -> str:
        if self.revision and not is_hub_id(self.name):
            raise SettingsError(f"tokenizer.revision is for a plain hub id, which {self.name} is not.")
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def decided(self, files: FoundTokenizer) -> "TokenizerSettings":
        """Fill in the delimiters that the tokenizer's files decide. An encoding of tiktoken has no such files."""
        if "/" not in self.name:
            return replace(self, bos=None if self.bos == "false" else self.bos)
        bos = "false" if files.bos is None else "true" if files.bos == files.specials.named_bos else files.bos
        return replace(self, eos=self.eos or str(files.eos), bos=self.bos or str(bos))


@dataclass(frozen=True)
class _Description:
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


_ENCODINGS = re.compile(r"gpt2|\w+k_(base|edit|harmony)")


def tokenizer_name(name: str) -> str:
    """Make a path absolute, and keep an encoding, a hub id or a URL. A folder named gpt2 must be `./gpt2`."""
    if _ENCODINGS.fullmatch(name):
        return name
    named = is_hub_id(name.partition("@")[0]) or re.fullmatch(r"\w[\w.-]*", name)
    if named and not os.path.lexists(name) and not name.endswith((".json", ".model")):
        return name
    return location_of(path_at(location(name)))


def find_tokenizer(name: str, eos: str | None = None, bos: str | None = None) -> FoundTokenizer:
    """Find a tokenizer's files. A hub id may end in `@revision`.

    `eos` and `bos` are a token's text or id. `bos` may also be `true`, for the tokenizer's own, or `false`.
    By default they are its end of text, and the BOS that it would add.
    """
    name = tokenizer_name(name)
    found, name = _describe(name), redact(name)
    end_of_text = found.end_of_text or (lambda: found.eos)
    last = end_of_text() if eos is None else _token("eos", eos, name, found)
    first, added = _bos(bos, name, found), next(iter(found.prefix), None)
    version = found.version
    if (last, first) != (found.eos, None):
        version = hashlib.sha256(f"{version} {last} {first}".encode()).hexdigest()
    delimiter = NO_EOS if last is None else last
    return FoundTokenizer(
        Input(name, "tokenizer", version=version),
        lambda: replace(_loaded(found), eos=delimiter, bos=first),
        found.loadable,
        found.size,
        delimiter,
        Specials(found.unk, found.eos, None if added is None else found.bos(), added),
        first,
    )


def _bos(given: str | None, name: str, found: _Description) -> int | None:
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


def _loaded(found: _Description) -> Tokenizer:
    """Load a tokenizer and cache it, since the jobs of a sweep or pipeline usually share one."""
    if found.version not in _last_loaded:
        _last_loaded.clear()
        _last_loaded[found.version] = found.load()
    return _last_loaded[found.version]


def _describe(name: str) -> _Description:
    if os.path.isabs(name) or "://" in name:
        return _in_folder(path_at(name))
    repo, _, revision = name.partition("@")
    return _on_hub(repo, revision or None) if "/" in repo else _find_encoding(name)


def _token(role: str, given: str, name: str, found: _Description) -> int:
    number = int(given) if re.fullmatch("-?[0-9]+", given) else found.id_of(given)
    if number is None or not 0 <= number < found.size:
        raise SettingsError(
            f"tokenizer.{role}={given!r} is not a token of {name}.\n"
            f"Give one token as it is written in the vocabulary, or an id from 0 to {found.size - 1}."
        )
    return number


_GPT2_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"  # as tiktoken pins it
_EOT, _GPT2_EOT = "<|endoftext|>", 50256


def _find_encoding(name: str) -> _Description:
    if name in ("gpt2", "r50k_base"):
        return _gpt2()
    import tiktoken

    if name not in (known := tiktoken.list_encoding_names()):
        raise SettingsError(
            f"Unknown tokenizer {name}.{nearest(name, known)}\nGive a hub id as org/name, a folder, "
            f"a tokenizer.json, or one of tiktoken's encodings: {', '.join(known)}."
        )
    try:
        encoding = tiktoken.get_encoding(name)
    except Exception as error:  # a plugin may raise anything
        raise InputUnavailable(
            f"tiktoken cannot load {name} ({type(error).__name__}: {redact(str(error))[:200]}).\n"
            "Its files come from its own host. Run once where that is reachable, with TIKTOKEN_CACHE_DIR "
            "set to a folder, and set it to a copy of that folder here."
        ) from None
    ranks, specials = encoding._mergeable_ranks, encoding._special_tokens
    digest = hashlib.sha256(json.dumps([encoding._pat_str, specials], sort_keys=True).encode())
    digest.update(b"".join(b"%d %d %s" % (rank, len(token), token) for token, rank in sorted(ranks.items())))
    eos = specials.get(_EOT)
    return _Description(
        digest.hexdigest(),
        name,
        encoding.n_vocab,
        lambda token: specials.get(token, ranks.get(token.encode(errors="replace"))),
        eos,
        lambda: specials.get("<|startoftext|>", eos),
        lambda: _load(encoding),
    )


def _gpt2() -> _Description:
    # tiktoken's own download host is blocked on many clusters, and the hub has the same file.
    path = cached_file(GPT2_REPO, "vocab.json")
    if sha256_of(path) != _GPT2_SHA256:
        raise InputError(f"{path.resolve()} is not GPT-2's vocabulary. Delete it to fetch it again.")

    def id_of(token: str) -> int | None:
        ids: dict[str, int] = json.loads(path.read_bytes())
        return ids.get(byte_level_name(token.encode(errors="replace")))

    def load() -> Tokenizer:
        from prep.tokenizers.references import gpt2_encoding

        return _load(gpt2_encoding(path))

    return _Description(_GPT2_SHA256, GPT2_REPO, _GPT2_EOT + 1, id_of, _GPT2_EOT, lambda: _GPT2_EOT, load)


def _load(encoding: Any) -> Tokenizer:
    from prep.tokenizers.references import load_encoding

    return load_encoding(encoding)


_NAME = "tokenizer.json"
_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json", "generation_config.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_CONVERT = (
    "prep reads no slow or sentencepiece tokenizer. transformers converts one, for tokenizer.name=FOLDER:\n"
    "  AutoTokenizer.from_pretrained({!r}).save_pretrained('FOLDER')"
)
_IGNORED_KEYS = {"type", "trim_offsets", "str_rep", "dropout"}
END_OF_TEXT = re.compile(
    r"\W*(/s|(\w+:)?eos(_token)?|end[_▁]?of[_▁]?(text|sentence|doc(ument)?)|eod)\W*", re.I
)
_END_OF_TURN = re.compile(r"\W*(im_end|eo[tm](_id)?|end|return|(end[_▁]?of[_▁]?)?turn(_token)?)\W*", re.I)


def _on_hub(repo: str, revision: str | None) -> _Description:
    try:
        model = HubModel.with_file(repo, _NAME, revision)
    except NotOnHub as error:
        raise InputUnavailable(f"{error}\n{_CONVERT.format(repo)}") from None
    return _read(model.file(_NAME), repo, model.optional_file)


def _in_folder(given: AnyPath) -> _Description:
    # A web server does not say what is a folder.
    is_folder = given.is_dir() if isinstance(given, Path) else not given.is_file()
    path = given / _NAME if is_folder else given
    if not path.exists() or path.suffix == ".model":
        if not given.exists():
            raise InputUnavailable(f"There is no tokenizer at {given}. Give a folder or a {_NAME}.")
        raise InputError(f"{given} is not and has no {_NAME}.\n{_CONVERT.format(str(path.parent))}")
    # The files beside one of another name may be another tokenizer's.
    loadable, others = (path.parent, (*_CONFIGS, *_TEMPLATES)) if path.name == _NAME else (path, ())
    beside = {name: file for name in others if (file := find_file(path.with_name(name)))}
    local = path if isinstance(path, Path) else mirror(beside | {_NAME: file_at(path)}) / _NAME
    return _read(local, str(loadable), lambda name: local.with_name(name) if name in beside else None)


@loading()
def _read(path: Path, loadable: str, beside: Callable[[str], Path | None]) -> _Description:
    spec = _json(path)
    try:
        model, added = spec["model"], spec.setdefault("added_tokens", [])
        if "merges" in model:
            # Tuples, which the garbage collector stops tracking.
            model["merges"] = [tuple(m.split(" ") if isinstance(m, str) else m) for m in model["merges"]]
        ids = vocabulary_of(model) | {token["content"]: token["id"] for token in added}
        size = max(ids.values()) + 1
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(f"{path} is not a {_NAME}: it has no model with a vocabulary.") from None

    @functools.cache
    def config(name: str) -> Json:
        return _json(found) if (found := beside(name)) else {}

    def named(role: str) -> list[int]:
        for name in _CONFIGS:
            token = config(name).get(f"{role}_token")
            token = token.get("content") if isinstance(token, dict) else token
            if isinstance(token, str):
                return [ids[token]] if token in ids else []
            if numbers := numbered(name, role):
                return numbers
        return []

    def numbered(name: str, role: str) -> list[int]:
        given = config(name).get(f"{role}_token_id")
        numbers = given if isinstance(given, list) else [given]
        return [number for number in numbers if isinstance(number, int) and 0 <= number < size]

    def in_template(token: str) -> bool:
        files = filter(None, map(beside, _TEMPLATES))
        own = config(_CONFIGS[0]).get("chat_template")
        template = str(own or "".join(each.read_text("utf-8", "replace") for each in files))
        return token in template or "eos_token" in template

    def end_of_text() -> int | None:
        """Return the EOS unless it may end a turn, and else the one special token that is known to end a text."""
        if not (stops := named("eos")):
            return None
        text = next((token for token, number in ids.items() if number == eos), "")
        if END_OF_TEXT.fullmatch(text):
            return eos
        ends = [each["id"] for each in added if each["special"] and END_OF_TEXT.fullmatch(each["content"])]
        if eos is not None and not (_END_OF_TURN.fullmatch(text) or (ends and in_template(text))):
            return eos
        if len(ends) > 1:
            stops += [number for name in _CONFIGS for number in numbered(name, "eos")]
            ends = [number for number in ends if number in stops]
        return _only(ends)

    eos = _only(named("eos"))
    for token in added:  # as transformers does
        token["special"] = bool(token.get("special")) or token["id"] == eos

    def load() -> Tokenizer:
        from prep.tokenizers.references import load_json

        return load_json(spec, str(path))

    unk = model.get("unk_id", ids.get(model.get("unk_token") or ""))
    prefix = _prefix(spec.get("post_processor"))
    if not prefix and config(_CONFIGS[0]).get("add_bos_token") is True:
        prefix = named("bos")
    return _Description(
        _version(spec, eos),
        loadable,
        size,
        ids.get,
        eos,
        lambda: _only(named("bos")),
        load,
        unk,
        tuple(prefix),
        end_of_text,
    )


def _only(numbers: list[int]) -> int | None:
    return numbers[0] if len(numbers) == 1 else None


def _prefix(step: Any) -> list[int]:
    """Return the ids that a post-processor puts before a text."""
    match step:
        case {"type": "Sequence", "processors": list(steps)}:
            return [number for each in reversed(steps) for number in _prefix(each)]
        case {"cls": [_, int(number)]}:
            return [number]
        case {"single": list(pieces), "special_tokens": dict(tokens)}:
            leading = itertools.takewhile(lambda piece: "SpecialToken" in piece, pieces)
            names = (piece["SpecialToken"].get("id") for piece in leading)
            return [number for name in names for number in tokens.get(name, {}).get("ids", ())]
    return []


def _json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputUnavailable(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not JSON ({error}). Copy or fetch it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a tokenizer's file: it holds no JSON object.")
    return content


def _version(spec: Json, eos: int | None) -> str:
    """Hash what determines the ids. Saving a tokenizer again changes its JSON, but not this hash."""
    model = {name: value for name, value in spec["model"].items() if name not in _IGNORED_KEYS}
    model = {name: value for name, value in model.items() if value or name == "unk_id"}
    added = [
        [token["id"], token["content"]] if token["special"] else _plain(token)
        for token in sorted(spec["added_tokens"], key=lambda token: token["id"])
    ]
    parts = [model, added, _plain(spec.get("normalizer")), _plain(spec.get("pre_tokenizer")), eos]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, check_circular=False).encode()).hexdigest()


def _plain(step: Any) -> Any:
    if isinstance(step, list):
        return list(map(_plain, step))
    if not isinstance(step, dict):
        return step
    if step.get("type") == "ByteLevel":
        step = {"use_regex": True} | step
    elif step.get("type") == "Metaspace":
        scheme = "always" if step.get("add_prefix_space", True) else "never"
        step = {"prepend_scheme": scheme, "split": True} | step | {"add_prefix_space": None}
    return {
        k: _plain(v) for k, v in step.items() if v is not None and (k == "type" or k not in _IGNORED_KEYS)
    }
