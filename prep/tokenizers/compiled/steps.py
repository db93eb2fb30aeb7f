"""Reads a loaded tokenizer as a list of simple steps from text to words, and finds where they cut. No numba."""

import collections
import itertools
import json
import re
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import tokenizers

from prep.tokenizers.compiled.regex import (
    ANY,
    NOT_SPACE,
    NUMERIC,
    PUNCTUATION,
    SIGN,
    SPACE,
    WORD,
    literal,
    parse,
)
from prep.tokenizers.tokenizer import BYTE_TOKENS, WORD_PATTERNS, Json, UnsupportedTokenizer, leaves

META_SPACE = "▁"
LETTERS = string.ascii_lowercase + "".join(
    chr(point)
    for first, last in ("αω", "ая", "את", "اغ", "فو", "कह")
    for point in range(ord(first), ord(last) + 1)
)
"""Common letters of the scripts that put spaces between words."""
BYTE_LEVEL_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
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
class Prepend:
    text: str
    unless: str = ""
    """A part that begins with one of these characters gets none."""
    first_only: bool = False


@dataclass(frozen=True)
class SplitStep:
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


Step = Added | Normalize | Strip | Replace | Prepend | SplitStep | ByteLetters
SPACE_TO_META = Replace(literal(" "), META_SPACE)
AT_SPACES = SplitStep(f"{SPACE}*{NOT_SPACE}+|{SPACE}+", cuts_after=LETTERS)


@dataclass(frozen=True)
class TokenizerRecipe:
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


def read_recipe(reference: Any, model: Json) -> TokenizerRecipe:
    """Return the steps of a `tokenizers.Tokenizer`, or raise UnsupportedTokenizer with the part that has none."""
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
    if sum(isinstance(step, Prepend) and step.first_only for step in steps) > 1:
        raise UnsupportedTokenizer("two Metaspace pre-tokenizers that prefix the first word")
    for step in steps:
        if isinstance(step, SplitStep | Replace):
            parse(step.pattern)
    return TokenizerRecipe(tuple(steps), kind, model, reference)


def _check_model(kind: str, model: Json) -> None:
    if kind not in ("BPE", "Unigram", "WordPiece"):
        raise UnsupportedTokenizer(f"the {kind} model")
    if kind == "Unigram":
        if model.get("unk_id") is None:
            raise UnsupportedTokenizer("Unigram without an unknown token")
        return
    if model.get("unk_token") is not None and model["unk_token"] not in model["vocab"]:
        raise UnsupportedTokenizer("an unknown token that is not in the vocabulary")
    if kind == "BPE" and (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")):
        raise UnsupportedTokenizer("BPE with a subword prefix or suffix")
    if len(set(model["vocab"].values())) < len(model["vocab"]):
        raise UnsupportedTokenizer("two tokens with one id")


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
        raise UnsupportedTokenizer("added tokens that are equal once normalised")
    if any(token.rstrip for token in active) and any(t.lstrip and t.text[0].isspace() for t in active):
        raise UnsupportedTokenizer("added tokens that strip each other")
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
            return [Prepend(config["prepend"])]
        case "Strip":
            return [Strip(config["strip_left"], config["strip_right"])]
    raise UnsupportedTokenizer(f"the {config['type']} normalizer")


def _pre_tokenizer(config: Json) -> list[Step]:
    # The first split changes no result. It is the faster kind, and the cache follows it.
    at_spaces: list[Step] = [AT_SPACES, SplitStep(f"{SPACE}+", "Removed")]
    match config["type"]:
        case "ByteLevel":
            prefix = [Prepend(" ", unless=" ")] * config["add_prefix_space"]
            return [
                *prefix,
                *[SplitStep(BYTE_LEVEL_WORDS, cuts_after=LETTERS)] * config["use_regex"],
                ByteLetters(),
            ]
        case "Split":
            known = _pattern(config) in WORD_PATTERNS and config["behavior"] == "Isolated"
            return [SplitStep(_pattern(config), config["behavior"], config["invert"], LETTERS * known)]
        case "Digits":
            return [SplitStep(NUMERIC if config["individual_digits"] else f"{NUMERIC}+")]
        case "Punctuation":
            return [SplitStep(PUNCTUATION, config["behavior"])]
        case "CharDelimiterSplit":
            return [SplitStep(literal(config["delimiter"]), "Removed")]
        case "WhitespaceSplit":
            return at_spaces
        case "Whitespace":
            return [*at_spaces, SplitStep(f"{WORD}+|{SIGN}+")]
        case "BertPreTokenizer":
            return [*at_spaces, SplitStep(PUNCTUATION)]
        case "Metaspace":
            mark, scheme = config["replacement"], config["prepend_scheme"]
            both = literal(f" {mark}")
            return [
                *[Prepend(mark, f" {mark}", scheme == "first")] * (scheme != "never"),
                *[SplitStep(f"[{both}][^{both}]*|[^{both}]+", cuts_after=LETTERS)] * config["split"],
                Replace(literal(" "), mark),
            ]
    raise UnsupportedTokenizer(f"the {config['type']} pre-tokenizer")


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
    return [SplitStep(f"(?:{'|'.join(goes_on)})*{ANY}", cuts_after=letters, cuts_lines=lines)]


_SAFE_PATTERNS = {NUMERIC, f"{NUMERIC}+", PUNCTUATION, r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", " {2,}"}
"""These match no letter of `LETTERS`, single space or newline, and do not look at what follows."""


def split_point(recipe: TokenizerRecipe) -> re.Pattern[str] | None:
    """Return a pattern for the places where a step is known to cut, or None if there are none.

    If its group `dropped` matches, the second part begins after it: the tokenizer puts that space back.
    If its group `line` matches, the second part is encoded after a newline, whose ids are then left out.
    """
    pattern = "|".join(filter(None, (_between_words(recipe), _between_lines(recipe))))
    return re.compile(pattern) if pattern else None


def _between_lines(recipe: TokenizerRecipe) -> str | None:
    """Return a pattern for the starts of lines. Unlike spaces, they also occur in Chinese text and in tables."""
    start, newline, next_kept = r"(?<=\n)(?P<line>)", "\n", True
    for step in recipe.steps:
        match step:
            case Added(tokens):
                if any((token.lstrip or token.rstrip) and not token.as_text for token in tokens):
                    return None
                if holding := [token for token in tokens if newline in token.text]:
                    return start + r"(?=[^\n])" if next_kept and _take_all_newlines(holding) else None
            case _ if step == AT_SPACES:
                return start
            case _ if newline != "\n":
                return None
            case SplitStep(cuts_lines=True) | SplitStep("[\r\n]" | r"[\r\n]", "Isolated"):
                return start
            case SplitStep(pattern, "Isolated") if pattern in WORD_PATTERNS and next_kept:
                return start + r"(?=[^\W_])"
            case Normalize(config):
                normalize = step.function()
                newline, next_kept = normalize("\n"), next_kept and config["type"] == "NFC"
                if newline not in ("\n", " ") or not normalize("\r\n").endswith(newline):
                    return None
            case SplitStep(pattern, "Isolated") if pattern in _SAFE_PATTERNS:
                pass
            case _ if isinstance(step, Prepend) or step == SPACE_TO_META:
                pass
            case _:
                return None
    return None


def _take_all_newlines(tokens: list[AddedToken]) -> bool:
    """Tell whether every run of newlines is matched by these tokens, and nothing with it, as in Gemma."""
    plain = all(set(token.text) == {"\n"} and not (token.as_text or token.single_word) for token in tokens)
    return plain and any(token.text == "\n" for token in tokens)


def _between_words(recipe: TokenizerRecipe) -> str | None:
    """Return a pattern for spaces between two letters."""
    letters, dropped = LETTERS, False
    has_added = any(isinstance(step, Added) for step in recipe.steps)
    for done, step in enumerate(recipe.steps):
        match step:
            case SplitStep(cuts_after=cuts_after) if cuts_after:
                prefixes = [later for later in recipe.steps[done:] if isinstance(later, Prepend)]
                if step != AT_SPACES and any(prefix.first_only for prefix in prefixes):
                    return None  # the word at the cut would count as the first
                letters = "".join(letter for letter in letters if letter in cuts_after)
                space = "(?P<dropped> )" if dropped else " "
                return f"(?<=[{letters}]){space}(?=[{letters}])" if letters else None
            case Normalize():
                normalize = step.function()
                letters = "".join(c for c in letters if normalize(f"{c} {c}") == f"{c} {c}")
            case Added(tokens) if not any(map(_reaches_a_space, tokens)):
                pass
            case SplitStep(pattern, "Isolated") | Replace(pattern) if pattern in _SAFE_PATTERNS:
                pass
            case Strip(left=False):
                pass
            case Prepend(unless=unless) if " " in unless and not dropped:
                pass
            case Prepend(text) if text == META_SPACE and recipe.steps[:1] == (step,) and not has_added:
                if recipe.steps[-1] != SPACE_TO_META or len(recipe.steps) != 3:
                    return None
                dropped = True
            case _:
                return None
    return None


def _reaches_a_space(token: AddedToken) -> bool:
    """Tell whether a token can take in a space that stands between two letters."""
    text = token.text.replace(META_SPACE, " ")
    strips = (token.lstrip or token.rstrip) and not token.as_text
    return strips or text == " " or bool(re.search(r"\w | \w", text))
