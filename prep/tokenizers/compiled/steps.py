"""Reads a loaded tokenizer as a list of simple steps from text to words. It needs no numba."""

import collections
import itertools
import json
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import tokenizers

from prep.tokenizers.compiled.characters import NOT_SPACE, NUMERIC, PUNCTUATION, SIGN, SPACE, WORD
from prep.tokenizers.compiled.regex import ANY, literal, parse
from prep.tokenizers.patterns import WORD_PATTERNS
from prep.tokenizers.tokenizer import BYTE_TOKENS, Json, Unsupported, leaves

META_SPACE = "▁"
LETTERS = string.ascii_lowercase + "".join(
    chr(point)
    for first, last in ("αω", "ая", "את", "اغ", "فو", "कह")
    for point in range(ord(first), ord(last) + 1)
)
"""Common letters of the scripts that put spaces between words."""
_BYTE_LEVEL = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LOCAL_NORMALIZERS = {
    *("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt", "BertNormalizer", "Precompiled")
}
_CUT_BEFORE = (META_SPACE, string.ascii_letters, string.digits, string.punctuation, "\n")


@dataclass(frozen=True)
class AddedToken:
    text: str
    id: int
    lstrip: bool
    rstrip: bool
    single_word: bool
    as_text: bool
    """A special token that stays text. It still hides the tokens that overlap it."""


@dataclass(frozen=True)
class Added:
    """Takes the added tokens out. The later steps see the text between them, part by part."""

    tokens: tuple[AddedToken, ...]


@dataclass(frozen=True)
class Normalize:
    """A normalizer that changes each character together with its combining marks, whatever is around them."""

    config: Json

    def function(self) -> Callable[[str], str]:
        """Return the library's own implementation."""
        spec = {"normalizer": self.config, "model": {"type": "BPE", "vocab": {}, "merges": []}}
        normalize: Callable[[str], str] = tokenizers.Tokenizer.from_str(
            json.dumps(spec)
        ).normalizer.normalize_str
        return normalize


@dataclass(frozen=True)
class Strip:
    left: bool
    right: bool


@dataclass(frozen=True)
class Replace:
    pattern: str
    content: str


@dataclass(frozen=True)
class Prefix:
    text: str
    unless: str = ""
    """A part that begins with one of these characters gets none."""
    first_only: bool = False


@dataclass(frozen=True)
class Split:
    pattern: str
    behavior: str = "Isolated"
    invert: bool = False
    cuts_after: str = ""
    """Letters after which it is known to cut before a space, whatever text lies further on either side."""
    cuts_lines: bool = False
    """Whether it is safe to cut after every newline too: the model joins nothing across it."""


@dataclass(frozen=True)
class ByteLetters:
    """Writes each byte as the letter that stands for it in a byte-level vocabulary."""


Step = Added | Normalize | Strip | Replace | Prefix | Split | ByteLetters
SPACE_TO_META = Replace(literal(" "), META_SPACE)
AT_SPACES = Split(f"{SPACE}*{NOT_SPACE}+|{SPACE}+", cuts_after=LETTERS)


@dataclass(frozen=True)
class Recipe:
    steps: tuple[Step, ...]
    kind: str
    """BPE, Unigram or WordPiece."""
    model: Json
    reference: Any

    @property
    def family(self) -> str:
        if self.kind != "BPE":
            return self.kind
        if ByteLetters() in self.steps:
            return "byte-level BPE"
        return "SentencePiece BPE" if META_SPACE in self.model["vocab"] else "BPE"


def read_recipe(reference: Any, model: Json) -> Recipe:
    """Return the steps of a `tokenizers.Tokenizer`, or raise Unsupported with the part that has none."""
    kind = type(reference.model).__name__
    _check_model(kind, model)
    steps: list[Step] = [*_added(reference, normalized=False)]
    for config in _configs(reference.normalizer):
        steps += _normalizer(config)
    steps += _added(reference, normalized=True)
    for config in _configs(reference.pre_tokenizer):
        # Gemma splits at spaces after it has replaced them all.
        no_spaces = [step for step in steps if not isinstance(step, Added)][-1:] == [SPACE_TO_META]
        if not no_spaces or config.get("pattern") != {"String": " "} or config["invert"]:
            steps += _pre_tokenizer(config)
    if kind == "BPE" and ByteLetters() not in steps:
        # Words are cut before their spaces are replaced, so that the cache also saves that work.
        at = len(steps) - (steps[-1:] == [SPACE_TO_META])
        steps[at:at] = _uncrossed_cuts(model, spaces_too=at < len(steps))
    if sum(isinstance(step, Prefix) and step.first_only for step in steps) > 1:
        raise Unsupported("two Metaspace pre-tokenizers that prefix the first word")
    for step in steps:
        if isinstance(step, Split | Replace):
            parse(step.pattern)
    return Recipe(tuple(steps), kind, model, reference)


def _check_model(kind: str, model: Json) -> None:
    if kind not in ("BPE", "Unigram", "WordPiece"):
        raise Unsupported(f"the {kind} model")
    if kind == "Unigram":
        if model.get("unk_id") is None:
            raise Unsupported("Unigram without an unknown token")
        return
    if model.get("unk_token") is not None and model["unk_token"] not in model["vocab"]:
        raise Unsupported("an unknown token that is not in the vocabulary")
    if kind == "BPE" and (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")):
        raise Unsupported("BPE with a subword prefix or suffix")
    if len(set(model["vocab"].values())) < len(model["vocab"]):
        raise Unsupported("two tokens with one id")


def _configs(component: Any) -> list[Json]:
    """Return the parts of a normalizer or pre-tokenizer as the library holds them, with defaults filled in."""
    return [] if component is None else leaves(json.loads(component.__getstate__()))


def _added(reference: Any, normalized: bool) -> Iterator[Added]:
    normalizer = reference.normalizer if normalized else None
    tokens = [
        AddedToken(
            token.content if normalizer is None else normalizer.normalize_str(token.content),
            number,
            token.lstrip,
            token.rstrip,
            token.single_word,
            token.special and reference.encode_special_tokens,
        )
        for number, token in reference.get_added_tokens_decoder().items()
        if token.normalized == normalized
    ]
    active = [token for token in tokens if not token.as_text]
    if not active:
        return
    if len({token.text for token in tokens}) < len(tokens):
        raise Unsupported("added tokens that are equal once normalised")
    if any(token.rstrip for token in active) and any(t.lstrip and t.text[0].isspace() for t in active):
        raise Unsupported("added tokens that strip each other")
    yield Added(tuple(tokens))


def _pattern(config: Json) -> str:
    pattern = config["pattern"]
    return literal(pattern["String"]) if "String" in pattern else str(pattern["Regex"])


def _normalizer(config: Json) -> list[Step]:
    match config["type"]:
        case kind if kind in _LOCAL_NORMALIZERS:
            return [Normalize(config)]
        case "Replace":
            return [Replace(_pattern(config), config["content"])]
        case "Prepend" if config["prepend"]:
            return [Prefix(config["prepend"])]
        case "Strip":
            return [Strip(config["strip_left"], config["strip_right"])]
    raise Unsupported(f"the {config['type']} normalizer")


def _pre_tokenizer(config: Json) -> list[Step]:
    # The first split changes no result. It is the faster kind, and the cache follows it.
    at_spaces: list[Step] = [AT_SPACES, Split(f"{SPACE}+", "Removed")]
    match config["type"]:
        case "ByteLevel":
            prefix = [Prefix(" ", unless=" ")] * config["add_prefix_space"]
            return [*prefix, *[Split(_BYTE_LEVEL, cuts_after=LETTERS)] * config["use_regex"], ByteLetters()]
        case "Split":
            known = _pattern(config) in WORD_PATTERNS and config["behavior"] == "Isolated"
            return [Split(_pattern(config), config["behavior"], config["invert"], LETTERS * known)]
        case "Digits":
            return [Split(NUMERIC if config["individual_digits"] else f"{NUMERIC}+")]
        case "Punctuation":
            return [Split(PUNCTUATION, config["behavior"])]
        case "CharDelimiterSplit":
            return [Split(literal(config["delimiter"]), "Removed")]
        case "WhitespaceSplit":
            return at_spaces
        case "Whitespace":
            return [*at_spaces, Split(f"{WORD}+|{SIGN}+")]
        case "BertPreTokenizer":
            return [*at_spaces, Split(PUNCTUATION)]
        case "Metaspace":
            mark, scheme = config["replacement"], config["prepend_scheme"]
            both = literal(f" {mark}")
            return [
                *[Prefix(mark, f" {mark}", scheme == "first")] * (scheme != "never"),
                *[Split(f"[{both}][^{both}]*|[^{both}]+", cuts_after=LETTERS)] * config["split"],
                Replace(literal(" "), mark),
            ]
    raise Unsupported(f"the {config['type']} pre-tokenizer")


def _uncrossed_cuts(model: Json, spaces_too: bool) -> list[Step]:
    """Return a split between characters that no merge joins, such as a letter and the next word's ▁.

    SentencePiece BPE takes a whole text as one word, which no cache would ever see again.
    """
    vocab, merges = model["vocab"], model["merges"]
    if META_SPACE not in vocab or "" in vocab or model.get("ignore_merges"):
        return []
    # The names of these tokens do not tell which character they stand for.
    stand_ins = {*BYTE_TOKENS, model.get("unk_token")}
    if not stand_ins.isdisjoint(itertools.chain.from_iterable(merges)):
        return []
    # Unknown characters may fuse into one token, so there is no cut before one.
    none_unknown = model.get("byte_fallback") and vocab.keys() >= set(BYTE_TOKENS)
    if not none_unknown and model.get("unk_token") is None:
        return []  # unknown characters are dropped, so merges reach across them
    kinds = ["".join(char for char in kind if none_unknown or char in vocab) for kind in _CUT_BEFORE]
    followers = collections.defaultdict(set)
    for left, right in merges:
        followers[left[-1]].add(right[0])
    # Characters, by those that may begin a new part after them.
    cut_after: dict[str, str] = collections.defaultdict(str)
    for char, joined in followers.items():
        if char != " " or not spaces_too:
            cut_after["".join(kind for kind in kinds if joined.isdisjoint(kind))] += char

    def one_of(chars: str) -> str:
        return literal(chars.replace(META_SPACE, META_SPACE + " " * spaces_too))

    goes_on = [f"{ANY}(?![{one_of(''.join(kinds))}])"]
    for nexts, chars in sorted(cut_after.items()):
        goes_on.append(f"[{one_of(chars)}](?![{one_of(nexts)}])" if nexts else f"[{one_of(chars)}]")
    letters = "".join(c for c in LETTERS if spaces_too and META_SPACE not in followers.get(c, ()))
    lines = "\n" not in followers and bool(none_unknown or "\n" in vocab)
    return [Split(f"(?:{'|'.join(goes_on)})*{ANY}", cuts_after=letters, cuts_lines=lines)]
