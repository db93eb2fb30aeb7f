"""A model's tokenizer as files: the ids that it gives, putting another in its place, and the tokens to stop at."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from prep.checkpoints.architectures import class_of, stated, with_settings
from prep.checkpoints.checkpoint import locate
from prep.checkpoints.folders import Blob, read_json, rewritten, with_content
from prep.checkpoints.model import TEMPLATE, TOKENIZER_SETTINGS, VOCABULARY, Model, find_companions
from prep.core.errors import InputError, InputUnavailable, SettingsError
from prep.core.secrets import redact
from prep.core.signatures import saved_text
from prep.core.untrusted import printable
from prep.stores.store import open_store

Files = Mapping[str, Blob]

GENERATION = "generation_config.json"
_SETTINGS = "tokenizer_config.json"
_GROUPS = VOCABULARY, TOKENIZER_SETTINGS, TEMPLATE
_GENERATOR = re.compile("CausalLM|LMHead|Generation")
_TOKEN_KEYS = tuple(
    f"{role}_token_id" for role in ("bos", "eos", "pad", "decoder_start", "forced_bos", "forced_eos")
)
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")
_EXTENSIONS = ["jinja2.ext.loopcontrols"]
_REPLY = "prep's reply"


def is_tokenizer_file(path: str) -> bool:
    return any(group.fullmatch(path) for group in _GROUPS) and (
        "/" not in path or bool(TEMPLATE.fullmatch(path))
    )


def content(blob: Blob) -> bytes:
    return blob.read(0, blob.size)


def token_ids(files: Files) -> dict[str, int]:
    """Return the id of each token. Of a SentencePiece or tiktoken file alone, only the added ones are known."""
    ids: dict[str, int] = {}
    try:
        if blob := files.get("tokenizer.json"):
            text = content(blob).decode("utf-8-sig")
            vocabulary = _value_of("vocab", text) or {}
            ids = (
                vocabulary
                if isinstance(vocabulary, dict)
                else {each[0]: n for n, each in enumerate(vocabulary)}
            )
            ids |= {each["content"]: each["id"] for each in _value_of("added_tokens", text) or ()}
        elif blob := files.get("vocab.json"):
            ids = {token: number for token, number in read_json(blob).items() if type(number) is int}
        elif blob := files.get("vocab.txt"):
            ids = {line.decode(errors="replace"): n for n, line in enumerate(content(blob).splitlines())}
        if blob := files.get("added_tokens.json"):
            ids |= read_json(blob)
        if blob := files.get(_SETTINGS):
            added = read_json(blob).get("added_tokens_decoder") or {}
            ids |= {each["content"]: int(number) for number, each in added.items()}
        return {token: int(number) for token, number in ids.items()}
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{blob and blob.shown} is no tokenizer that prep can read: {printable(repr(error))}."
        ) from None


def lists_every_token(files: Files) -> bool:
    return not files.keys().isdisjoint(("tokenizer.json", "vocab.json", "vocab.txt"))


def _value_of(key: str, text: str) -> Any:
    """Parse one list or table of a tokenizer.json. All of it, with the merges, would take hundreds of megabytes."""
    found = re.search(rf'"{key}"\s*:\s*(?=[\[{{])', text)
    return found and json.JSONDecoder().raw_decode(text, found.end())[0]


def id_difference(first: Files, second: Files) -> str | None:
    """Describe a token that two tokenizers do not give the same id. None if there is none, or one is missing."""
    ours, theirs = (
        {n: b for n, b in files.items() if is_tokenizer_file(n) and not TEMPLATE.fullmatch(n)}
        for files in (first, second)
    )
    if not all(any(map(VOCABULARY.fullmatch, each)) for each in (ours, theirs)):
        return None
    changed = [name for name in ours if name in theirs and content(ours[name]) != content(theirs[name])]
    if not changed and ours.keys() == theirs.keys():
        return None
    ids = token_ids(ours), token_ids(theirs)
    whole = lists_every_token(ours), lists_every_token(theirs)
    if not all(whole) and (binary := [name for name in changed if not name.endswith((".json", ".txt"))]):
        return f"{printable(binary[0])} differs"
    for token in ids[0] | ids[1]:
        one, other = (each.get(token) for each in ids)
        # Beside a whole vocabulary, one of which only the added tokens are known may have the rest too.
        if one != other and (whole[0] == whole[1] or None not in (one, other)):
            said = ["missing" if each is None else f"{each:,}" for each in (one, other)]
            return f"the token {printable(token)} is {said[0]} in the first and {said[1]} in the second"
    return None


def tokenizer_in(location: str, pins: Mapping[str, str]) -> dict[str, Blob]:
    """Return the tokenizer of a folder or a hub model, with its chat template and any code of its own."""
    folder, _ = locate(location, pins, ("tokenizer*", "vocab*"))
    files = find_companions(folder).files
    if not any(map(VOCABULARY.fullmatch, files)):
        raise InputError(f"tokenizer: {folder.shown} has no tokenizer.json or other vocabulary.")
    return {
        path: blob
        for path, blob in files.items()
        if is_tokenizer_file(path) or path.startswith("tokenization")
    }


def with_template(model: Model, location: str) -> Model:
    """Put a Jinja file in the place of every chat template that a model has."""
    from jinja2 import Environment, TemplateSyntaxError

    if not any(map(VOCABULARY.fullmatch, files := model.companions.files)):
        raise SettingsError(
            f"chat_template goes with a tokenizer, and {model.shown} has none. Name one in tokenizer."
        )
    if (file := open_store(location).stat()) is None:
        raise InputUnavailable(f"chat_template: there is no file {redact(location)}.")
    blob = Blob.of(file)
    template = saved_text(content(blob), blob.shown)
    try:
        parsed = Environment(extensions=_EXTENSIONS).parse(_GENERATION_TAG.sub("", template))
    except TemplateSyntaxError as error:
        raise InputError(
            f"{blob.shown} is no Jinja template: line {error.lineno}: {printable(str(error))}"
        ) from None
    if "'messages'" not in repr(parsed) or template.lstrip().lstrip("{[").lstrip().startswith('"'):
        raise InputError(
            f"{blob.shown} is no chat template. Give a file of Jinja alone, which reads `messages`."
        )
    new = {"chat_template.jinja": with_content(blob, template.encode())}
    if _SETTINGS in files and "chat_template" in (settings := read_json(files[_SETTINGS])):
        del settings["chat_template"]  # which loaders that do not know the file would use
        model = model.with_files(files | {_SETTINGS: rewritten(files[_SETTINGS], settings)})
    return with_files_of(model, new)


def with_files_of(model: Model, new: Files) -> Model:
    """Put another folder's files in the place of a model's own, and give its configs the new special tokens."""
    old = model.companions.files
    replaced = [group for group in _GROUPS if any(map(group.fullmatch, filter(is_tokenizer_file, new)))]
    stale = {
        path for path in filter(is_tokenizer_file, old) if any(group.fullmatch(path) for group in replaced)
    }
    if _SETTINGS in new and read_json(new[_SETTINGS]).get("chat_template"):  # which a file would override
        stale |= {path for path in old if TEMPLATE.fullmatch(path) and path.endswith(".jinja")}
    model = model.with_files({path: blob for path, blob in old.items() if path not in stale} | dict(new))
    has_config = "config.json" in old and not model.is_pipeline
    return _with_special_tokens(model, old, GENERATION in new) if replaced and has_config else model


def _with_special_tokens(model: Model, old: Files, generation_is_new: bool) -> Model:
    files, config = model.companions.files, model.only.read_config()
    ids, old_ids, tokens, old_tokens = (
        token_ids(files),
        token_ids(old),
        special_tokens(files),
        special_tokens(old),
    )
    changed = {
        f"{role}_id": ids[token]
        for role, token in tokens.items()
        if token in ids
        and (ids[token] != old_ids.get(old_tokens.get(role, "")) or stated(config, f"{role}_id") is None)
    }
    if (class_of(config) or "").endswith("Classification") and tokens.get("pad_token") in ids:
        changed["pad_token_id"] = ids[tokens["pad_token"]]  # a decoder scores the last token that is no pad
    model = model.with_config(with_settings(config, changed) if changed else config)
    if GENERATION in files:
        generation = read_json(files[GENERATION])
    elif _GENERATOR.search(class_of(config) or "CausalLM"):
        generation = {key: stated(config, key) for key in _TOKEN_KEYS if stated(config, key) is not None}
    else:
        return model
    given = generation.get("eos_token_id")
    stops = before = [each for each in (given if isinstance(given, list) else [given]) if type(each) is int]
    if not generation_is_new:  # an id that now means another token is no longer a stop
        lost = {number for token, number in old_ids.items() if number in before and ids.get(token) != number}
        stops = [each for each in before if each not in lost]
    template, old_template = (chat_templates(each).get("default") for each in (files, old))
    ends = (
        tokens.get("eos_token"),
        end_of_turn(template, tokens) if template and template != old_template else None,
    )
    stops = [
        *dict.fromkeys(ids[each] for each in ends if each and each in ids and ids[each] not in stops),
        *stops,
    ]
    updated = changed | generation if generation_is_new else generation | changed
    updated["eos_token_id"] = given if stops == before else stops
    if stops != before:
        model = model.with_only(model.only.noting(f"set the stop tokens to {stops}"))
    if stops == before and all(updated[key] == generation.get(key) for key in changed):
        return model
    blob = rewritten(files.get(GENERATION, files["config.json"]), updated)
    return model.with_files(model.companions.files | {GENERATION: blob})


def special_tokens(files: Files) -> dict[str, str]:
    """Read the tokens that begin, end and pad a text. Older releases of transformers wrote them in two files."""
    bodies = [read_json(files[name]) for name in ("special_tokens_map.json", _SETTINGS) if name in files]
    if len(bodies) == 2 and "added_tokens_decoder" not in bodies[1]:
        bodies.reverse()
    given = {
        role: body[role]
        for body in bodies
        for role in ("bos_token", "eos_token", "pad_token")
        if body.get(role)
    }
    return {
        role: str(each.get("content") if isinstance(each, dict) else each) for role, each in given.items()
    }


def chat_templates(files: Files) -> dict[str, str]:
    """Return the chat templates by name. The usual one is `default`."""
    if names := [path for path in files if TEMPLATE.fullmatch(path) and path.endswith(".jinja")]:
        texts = {path: content(files[path]).decode("utf-8-sig", errors="replace") for path in names}
        return {
            "default" if "/" not in path else path.rpartition("/")[2].removesuffix(".jinja"): re.sub(
                "\r\n?", "\n", text
            )
            for path, text in texts.items()
        }
    bodies = (read_json(files[name]) for name in (_SETTINGS, "chat_template.json") if name in files)
    found = next(filter(None, (body.get("chat_template") for body in bodies)), None)
    listed = found if isinstance(found, list) else [{"name": "default", "template": found}]
    return {
        str(each.get("name")): each["template"]
        for each in listed
        if isinstance(each, dict) and isinstance(each.get("template"), str)
    }


def rendered_chat(template: str, messages: Sequence[Mapping[str, str]], **variables: Any) -> str | None:
    """Render a chat to learn what a template writes. Return None if it fails, as a template may in any way."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    source = _GENERATION_TAG.sub("", template)
    with contextlib.suppress(Exception):
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=_EXTENSIONS
        )
        return environment.from_string(source).render(messages=messages, strftime_now=str, **variables)
    return None


def end_of_turn(template: str, tokens: Mapping[str, str]) -> str | None:
    """Return the marker that a template puts right after a reply, which the model was trained to end with."""
    messages = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": _REPLY}]
    text = rendered_chat(template, messages, **tokens) or ""
    found = re.match(r"\s*(<[^<>\s]+>|\[[^\[\]\s]+\])", text.partition(_REPLY)[2])
    return found[1] if found else None
