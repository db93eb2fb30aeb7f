"""Translates a tokenizer.json and its settings into GGUF metadata, with which llama.cpp gives the same ids.

llama.cpp has a fixed list of pre-tokenizers. One is chosen by the tokenizer's structure, so added tokens do not matter.
"""

import array
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from gguf import Keys, TokenType

from prep.checkpoints.architectures import Config
from prep.checkpoints.folders import read_json
from prep.checkpoints.tokenizer_files import (
    GENERATION,
    Files,
    chat_templates,
    content,
    end_of_turn,
    special_tokens,
)
from prep.core.errors import InputError, one_line
from prep.core.untrusted import printable, some

_KEY = Keys.Tokenizer
_SPACE = "▁"
_MALFORMED = (
    msgspec.DecodeError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
    RecursionError,
)

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _CONTRACTION, _LEAD = r"\p{N}", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letters(digits: str, marks: str = "") -> str:
    letter = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    return rf"{_CONTRACTION}|{_LEAD}{letter}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


PRE_TOKENIZERS: dict[tuple[str, ...], dict[bool, str]] = {
    (_GPT2,): {False: "gpt-2"},
    (_DIGIT, _GPT2): {False: "smollm"},
    (_by_letters(_DIGIT + "{1,3}"),): {True: "llama-bpe", False: "dbrx"},
    (_by_letters(_DIGIT),): {False: "qwen2"},
    (_by_letters(_DIGIT, r"\p{M}"),): {False: "qwen35"},
    (_by_case(_DIGIT + "{1,3}", f"{_CONTRACTION}?"),): {False: "gpt-4o"},
    (_by_case(_DIGIT),): {True: "tekken"},
    (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT): {
        False: "deepseek-coder"
    },
}
"""llama.cpp's names, by the patterns that cut a text in turn, and then by `ignore_merges`."""

_STOP_KEYS = _KEY.EOS_ID, _KEY.EOT_ID, _KEY.EOM_ID
_STOPS_BY_NAME = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"),
}  # fmt: skip
"""llama.cpp stops at these without a key."""
_PHI3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}


class _AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class _BpeModel(msgspec.Struct):
    vocab: dict[str, int] | list[Any]
    type: str = "BPE"
    merges: list[str | tuple[str, str]] = []
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _TokenizerFile(msgspec.Struct):
    model: _BpeModel
    added_tokens: list[_AddedToken] = []
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None
    post_processor: dict[str, Any] | None = None


class _Unsupported(Exception):
    """The message names what llama.cpp lacks."""


@dataclass(frozen=True)
class GgufVocabulary:
    metadata: dict[str, Any]
    stops: list[str]
    """The tokens that end a reply."""
    roles: dict[str, str]
    """The tokens that a chat template may name, such as `bos_token`."""
    strips_like_phi3: bool
    """Whether special tokens swallow the spaces after them, which llama.cpp does for a model of that name."""
    warnings: list[str]


def read_vocabulary(files: Files, config: Config, size: int) -> GgufVocabulary:
    """Translate a model's tokenizer files. `size` is the number of rows of its embedding."""
    blob = files["tokenizer.json"]
    try:
        text = content(blob).removeprefix(b"\xef\xbb\xbf")
        return _translated(msgspec.json.decode(text, type=_TokenizerFile), files, config, size)
    except _Unsupported as error:
        raise InputError(f"{blob.shown} {error}, so llama.cpp would give other ids.") from None
    except _MALFORMED as error:
        raise InputError(f"{blob.shown} is no tokenizer that prep can read: {one_line(error)}.") from None


def _translated(file: _TokenizerFile, files: Files, config: Config, size: int) -> GgufVocabulary:
    model, warnings = file.model, list[str]()
    if model.type != "BPE" or not isinstance(model.vocab, dict):
        raise _Unsupported(f"has a {printable(model.type)} model, not BPE")
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        raise _Unsupported("marks the parts of words")
    file.added_tokens += _added_by_settings(files, {each.content for each in file.added_tokens})
    ids = model.vocab | {each.content: each.id for each in file.added_tokens}
    if outside := [token for token, number in ids.items() if not 0 <= number < size]:
        # Gemma 3's text models list the image token, for which they have no row.
        if len(outside) > 1 or not any(
            each.special and each.content in outside for each in file.added_tokens
        ):
            raise InputError(
                f"The tokenizer has {len(outside):,} tokens beyond the model's {size:,} rows: {some(outside, 3)}.\n"
                "Give the one that it was trained with, as tokenizer=FOLDER."
            )
        warnings.append(f"The model has no row for the token {some(outside)}, so the file leaves it out.")
        del ids[outside[0]]
    if len(set(ids.values())) < len(ids):
        raise _Unsupported("has two tokens of the same id")
    tokens, types = [f"[PAD{n}]" for n in range(size)], array.array("i", [TokenType.UNUSED]) * size
    for token, number in ids.items():
        tokens[number], types[number] = token, TokenType.NORMAL
    added = [each for each in file.added_tokens if each.content in ids]
    for each in added:
        types[each.id] = TokenType.CONTROL if each.special else TokenType.USER_DEFINED
    odd = [each for each in added if each.lstrip or each.single_word]
    steps = _steps(file.normalizer, "normalizers"), _steps(file.pre_tokenizer, "pretokenizers")
    if any(step["type"] == "ByteLevel" for step in steps[1]):
        metadata = _byte_level(model, *steps, warnings)
    else:
        metadata = _sentencepiece(model, ids, added, tokens, types) | _space_prefix(*steps, warnings)
        prepends = any(step["type"] == "Prepend" for step in steps[0])
        spaced = (each for each in added if _SPACE in each.content and types[each.id] != TokenType.NORMAL)
        odd += [
            *(each for each in spaced if not each.special),
            *(each for each in added if each.normalized and prepends),
        ]
    if with_nul := [number for number, token in enumerate(tokens) if "\0" in token]:
        warnings.append("llama.cpp cannot hold tokens with a NUL character, so text with one gets other ids.")
    for number in with_nul:
        tokens[number], types[number] = f"[PAD{number}]", TokenType.UNUSED
    if len(set(tokens)) < size:
        raise _Unsupported("has two tokens of the same text")
    roles, templates = special_tokens(files), chat_templates(files)
    stops = _stops(files, config, ids, roles, templates.get("default"), size)
    if len(stops) > len(_STOP_KEYS):
        stops[1:] = sorted(stops[1:], key=lambda each: tokens[each] in _STOPS_BY_NAME)
    metadata |= {_KEY.LIST: tokens, _KEY.TOKEN_TYPE: types, **_templates(templates)}
    metadata |= _special_ids(file, ids, roles, stops, config, size)
    if unnamed := [tokens[each] for each in stops[len(_STOP_KEYS) :] if tokens[each] not in _STOPS_BY_NAME]:
        warnings.append(f"GGUF has keys for three stop tokens, so only the Modelfile has {some(unnamed)}.")
    stripping = {each.content for each in added if each.rstrip}
    like_phi3 = stripping == {each.content for each in added} - _PHI3_UNSTRIPPED
    like_phi3 &= ids.keys() >= {*_PHI3_UNSTRIPPED, "</s>"} and "</s>" in stripping
    if odd := odd + [each for each in added if each.rstrip and not like_phi3]:
        warnings.append(
            "llama.cpp finds an added token only as it is written, whatever the spaces around it, "
            f"so text with {some(dict.fromkeys(each.content for each in odd), 3)} may get other ids."
        )
    return GgufVocabulary(metadata, [tokens[each] for each in stops], roles, like_phi3, warnings)


def _added_by_settings(files: Files, known: Collection[str]) -> list[_AddedToken]:
    """List the added tokens that only the files beside tokenizer.json have. transformers adds them as it loads."""
    settings = read_json(files["tokenizer_config.json"]) if "tokenizer_config.json" in files else {}
    listed = (settings.get("added_tokens_decoder") or {}).items()
    found = (msgspec.convert(each | {"id": int(number)}, _AddedToken) for number, each in listed)
    if "added_tokens_decoder" not in settings and "added_tokens.json" in files:
        special = special_tokens(files).values()
        older = read_json(files["added_tokens.json"]).items()
        found = (_AddedToken(int(number), token, token in special) for token, number in older)
    return [each for each in found if each.content not in known]


def _steps(step: Mapping[str, Any] | None, inner: str) -> list[Mapping[str, Any]]:
    if step and step["type"] == "Sequence":
        return [each for part in step[inner] for each in _steps(part, inner)]
    return [step] if step else []


def _byte_level(
    model: _BpeModel,
    normalizers: Sequence[Mapping[str, Any]],
    pre_tokenizers: Sequence[Mapping[str, Any]],
    warnings: list[str],
) -> dict[str, Any]:
    for step in normalizers:
        if step["type"] != "NFC":
            raise _Unsupported(f"has the normalizer {printable(step['type'])}")
        warnings.append(
            "llama.cpp does not normalise text, so text that is not in Unicode's NFC gets other ids."
        )
    if pre_tokenizers[-1]["type"] != "ByteLevel":
        raise _Unsupported("cuts text after it has become bytes")
    patterns = tuple(pattern for step in pre_tokenizers for pattern in _patterns(step))
    if not (names := PRE_TOKENIZERS.get(patterns)):
        raise _Unsupported(
            f"cuts text by {some(patterns) or 'no pattern'}, which is none of llama.cpp's patterns"
        )
    for left, right in _pairs(model):  # llama.cpp would load the file, and drop the text of such a merge
        if not (left + right in model.vocab and left in model.vocab and right in model.vocab):
            raise ValueError(f"the merge of {left!r} and {right!r} has a token that is not in the vocabulary")
    if _UPPER in patterns[-1]:
        warnings.append(
            "llama.cpp knows the case of ASCII letters only, so other words in mixed case may get other ids."
        )
    if model.ignore_merges not in names and (word := _unreached(model)):
        raise _Unsupported(
            f"has ignore_merges={str(model.ignore_merges).lower()} with this pattern, which changes {printable(word)}"
        )
    return {
        _KEY.MODEL: "gpt2",
        _KEY.PRE: names.get(model.ignore_merges) or names[not model.ignore_merges],
        _KEY.MERGES: [each if isinstance(each, str) else " ".join(each) for each in model.merges],
    }


def _patterns(step: Mapping[str, Any]) -> list[str]:
    """List the patterns by which a pre-tokenizer cuts."""
    kind = step["type"]
    if kind == "ByteLevel" and not step.get("add_prefix_space"):
        return [_GPT2] if step.get("use_regex", True) else []
    if kind == "Digits" and step.get("individual_digits"):
        return [_DIGIT]
    keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    if kind == "Split" and keeps_matches and "Regex" in step["pattern"]:
        return [step["pattern"]["Regex"].replace("\r", r"\r").replace("\n", r"\n")]
    raise _Unsupported(f"has the pre-tokenizer {printable(str(step))[:200]}")


def _pairs(model: _BpeModel) -> Iterator[tuple[str, str]]:
    return (each.partition(" ")[::2] if isinstance(each, str) else each for each in model.merges)


def _unreached(model: _BpeModel) -> str | None:
    """Find a token that the merges do not make of its own text. Only for those does `ignore_merges` matter."""
    from tokenizers.models import BPE

    assert isinstance(model.vocab, dict)
    merging = BPE(model.vocab, list(_pairs(model)))
    words = (token for token in model.vocab if not re.fullmatch(r"<.*\w.*>", token))  # which the patterns cut
    return next((word for word in words if len(merging.tokenize(word)) > 1), None)


def _sentencepiece(
    model: _BpeModel, ids: Mapping[str, int], added: Sequence[_AddedToken], tokens: list[str], types: Any
) -> dict[str, Any]:
    """llama.cpp joins the neighbours whose token has the best score, so a score is minus the rank of its merge."""
    single_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    if not (model.byte_fallback and all(each in ids or chr(n) in ids for n, each in enumerate(single_bytes))):
        raise _Unsupported("has neither a byte-level alphabet nor a byte fallback")
    for number in filter(lambda each: each is not None, map(ids.get, single_bytes)):
        types[number] = TokenType.BYTE
    if model.unk_token and model.unk_token in ids:
        types[ids[model.unk_token]] = TokenType.UNKNOWN
    unmerged = -len(model.merges) - 1
    scores = array.array("f", [unmerged]) * len(tokens)
    for rank, (left, right) in enumerate(_pairs(model)):
        if scores[number := ids[left + right]] == unmerged:
            scores[number] = -rank
    for (
        each
    ) in added:  # llama.cpp finds and prints an added token as it is written, and only others with spaces
        if _SPACE in each.content and not each.special and scores[each.id] != unmerged:
            types[each.id] = TokenType.NORMAL
    return {_KEY.MODEL: "llama", _KEY.PRE: "default", _KEY.SCORES: scores}


def _space_prefix(
    normalizers: Sequence[Mapping[str, Any]], pre_tokenizers: Sequence[Mapping[str, Any]], warnings: list[str]
) -> dict[str, bool]:
    """Check that the steps only mark spaces, and tell whether they put one before the text."""
    marks = prefix = False
    for step in [*normalizers, *pre_tokenizers]:
        kind, of_spaces = step["type"], step.get("pattern") == {"String": " "}
        if kind == "Prepend" and step["prepend"] == _SPACE:
            prefix = True
        elif kind == "Replace" and of_spaces and step["content"] == _SPACE:
            marks = True
        elif kind == "Metaspace" and step["replacement"] == _SPACE and step.get("split") is False:
            marks = True
            if step.get("prepend_scheme") != "never" and not prefix:
                prefix = True
                warnings.append(
                    "llama.cpp puts a space before a text and after each special token, as SentencePiece does. "
                    "There, tokenizer.json leaves some of them out, and so gives other ids."
                )
        elif not (kind == "Split" and of_spaces and marks):  # Gemma's, which finds no space any more
            raise _Unsupported(f"has the step {printable(str(step))[:200]}")
    if not marks:
        raise _Unsupported(f"does not write spaces as {_SPACE}")
    return {_KEY.ADD_PREFIX: prefix}


def _stops(
    files: Files,
    config: Config,
    ids: Mapping[str, int],
    roles: Mapping[str, str],
    template: str | None,
    size: int,
) -> list[int]:
    """List the tokenizer's EOS, the end of a turn in the template, and the ids at which `generate` stops."""
    generation = read_json(files[GENERATION]) if GENERATION in files else {}
    given = generation.get("eos_token_id", config.get("eos_token_id"))
    named = roles.get("eos_token"), template and end_of_turn(template, roles)
    found = [*(ids.get(each or "") for each in named), *(given if isinstance(given, list) else [given])]
    if not (stops := [each for each in found if type(each) is int and 0 <= each < size]):
        raise InputError(
            "The model names no token that ends a text, and llama.cpp would assume one.\n"
            "Set eos_token in tokenizer_config.json."
        )
    return list(dict.fromkeys(stops))


def _special_ids(
    file: _TokenizerFile,
    ids: Mapping[str, int],
    roles: Mapping[str, str],
    stops: Sequence[int],
    config: Config,
    size: int,
) -> dict[str, Any]:
    before, after = _around_text(file.post_processor)
    if len(before) > 1 or after not in ([], stops[:1]):
        raise _Unsupported("adds more to a text than one token before it and the EOS after it")
    # Without the key, llama.cpp takes an ordinary token for the BOS.
    starts = [*before, ids.get(roles.get("bos_token", "")), config.get("bos_token_id"), stops[0]]
    others = {_KEY.PAD_ID: roles.get("pad_token"), _KEY.UNK_ID: file.model.unk_token}
    return {
        _KEY.BOS_ID: next(each for each in starts if type(each) is int and 0 <= each < size),
        **dict(zip(_STOP_KEYS, stops, strict=False)),
        **{key: ids[token] for key, token in others.items() if token and token in ids},
        _KEY.ADD_BOS: bool(before),
        _KEY.ADD_EOS: bool(after),
    }


def _around_text(post_processor: Mapping[str, Any] | None) -> tuple[list[int], list[int]]:
    """List the ids that are added before a text, and after it."""
    before, after = list[int](), list[int]()
    for step in _steps(post_processor, "processors"):
        if step["type"] not in ("ByteLevel", "TemplateProcessing"):
            raise _Unsupported(f"has the post-processor {printable(step['type'])}")
        side = before
        for piece in step.get("single", ()):
            if "Sequence" in piece:
                side = after
            else:
                side += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    return before, after


def _templates(templates: Mapping[str, str]) -> dict[str, Any]:
    named = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in templates.items()}
    default = {_KEY.CHAT_TEMPLATE: named.pop("default")} if "default" in named else {}
    others = {_KEY.CHAT_TEMPLATE_N.format(name=name): text for name, text in named.items()}
    return default | others | ({_KEY.CHAT_TEMPLATES: list(named)} if named else {})
