"""Finds a `tokenizer.json`, on the hub or on disk, with the EOS and BOS that the files beside it name."""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prep.core.errors import InputError, InputUnavailable
from prep.core.loading import loading
from prep.stores.hub_cache import NotOnHub
from prep.stores.models import HubModel
from prep.tokenizers.tokenizer import Json, Tokenizer, Vocabulary, vocabulary_of

_NAME = "tokenizer.json"
_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json", "generation_config.json")
_CONVERT = (
    "prep reads no slow or sentencepiece tokenizer. transformers converts one, for tokenizer.name=FOLDER:\n"
    "  AutoTokenizer.from_pretrained({!r}).save_pretrained('FOLDER')"
)
_IGNORED_KEYS = {"type", "trim_offsets", "str_rep", "dropout"}
_END_OF_TEXT = re.compile(
    r"\W*(/s|(\w+:)?eos(_token)?|end[_▁]?of[_▁]?(text|sentence|doc(ument)?)|eod)\W*", re.I
)
_END_OF_TURN = re.compile(r"\W*(im_end|eo[tm](_id)?|end|return|(end[_▁]?of[_▁]?)?turn(_token)?)\W*", re.I)


def on_hub(repo: str, revision: str | None) -> Vocabulary:
    try:
        model = HubModel.with_file(repo, _NAME, revision)
    except NotOnHub as error:
        raise InputUnavailable(f"{error}\n{_CONVERT.format(repo)}") from None
    return _read(model.file(_NAME), repo, model.optional_file)


def on_disk(given: Path) -> Vocabulary:
    if not given.exists():
        raise InputUnavailable(f"There is no tokenizer at {given}. Give a folder or a {_NAME}.")
    path = given / _NAME if given.is_dir() else given
    if not path.exists() or path.suffix == ".model":
        folder = str(path.parent)
        raise InputError(f"{given} is not and has no {_NAME}.\n{_CONVERT.format(folder)}")
    if path.name != _NAME:  # the files beside it may be another tokenizer's
        return _read(path, str(path), lambda _: None)
    return _read(path, str(path.parent), lambda name: p if (p := path.with_name(name)).exists() else None)


@loading()
def _read(path: Path, loadable: str, beside: Callable[[str], Path | None]) -> Vocabulary:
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
        files = filter(None, map(beside, ("chat_template.jinja", "chat_template.json")))
        own = config(_CONFIGS[0]).get("chat_template")
        template = str(own or "".join(each.read_text("utf-8", "replace") for each in files))
        return token in template or "eos_token" in template

    def end_of_text() -> int | None:
        """Return the EOS unless it may end a turn, and else the one special token that is known to end a text."""
        if not (stops := named("eos")):
            return None
        text = next((token for token, number in ids.items() if number == eos), "")
        if _END_OF_TEXT.fullmatch(text):
            return eos
        ends = [each["id"] for each in added if each["special"] and _END_OF_TEXT.fullmatch(each["content"])]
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
        from prep.tokenizers.with_tokenizers import load_json

        return load_json(spec, str(path))

    unk = model.get("unk_id", ids.get(model.get("unk_token") or ""))
    prefix = _prefix(spec.get("post_processor"))
    if not prefix and config(_CONFIGS[0]).get("add_bos_token") is True:
        prefix = named("bos")
    return Vocabulary(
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
