"""Turns the regular expression of a pre-tokenizer into a finite automaton that matches as Oniguruma does.

Oniguruma is the engine of tokenizers. Only a pattern's structure is parsed here. A set of characters stays as
text, and the library is asked what is in it, so that no Unicode table of ours can differ from its own.
"""

import functools
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Regex, pre_tokenizers

from prep.core.arrays import Array
from prep.tokenizers.tokenizer import UnsupportedTokenizer


@dataclass(frozen=True)
class Char:
    """One character of a set, such as `a`, `\\s` or `[^\\r\\n]`."""

    members: str


@dataclass(frozen=True)
class Peek:
    """A test of the next character, which consumes nothing."""

    members: str
    inside: bool
    at_end: bool
    """Whether the test passes at the end of the text."""


@dataclass(frozen=True)
class Concatenation:
    parts: tuple["Node", ...]


@dataclass(frozen=True)
class Alternation:
    options: tuple["Node", ...]
    """In order of priority."""


@dataclass(frozen=True)
class Star:
    body: "Node"


Node = Char | Peek | Concatenation | Alternation | Star

ANY = r"[\s\S]"
_EMPTY = Concatenation(())
_MAX_REPEATS = 128
_CHAR = re.compile(
    r"\\[pP]\{[^}]+\}|\\x\{[0-9a-fA-F]+\}|\\x[0-7][0-9a-fA-F]|\\u[0-9a-fA-F]{4}"
    r"|\\[sSdDwWhHrntfv]|\\[^a-zA-Z0-9]|[^\\^$|?*+()\[{]"
)
_QUANTIFIER = re.compile(r"[?*+]|\{([0-9]+)(,([0-9]*))?\}")
_GROUP = re.compile(r"\((\?(?::|i:|=|!))?(?![?*])")
_CASELESS = re.compile(r"[a-zA-Z'’]|\[[a-zA-Z]+\]")
# Without case, these pairs of letters also match one character, such as ß.
_LIGATURES = re.compile("ss|st|ff|fi|fl")


def literal(text: str) -> str:
    """Return a pattern that matches exactly this text. It is also valid between square brackets."""
    return "".join(f"\\x{{{ord(char):x}}}" for char in text)


def parse(pattern: str) -> Node:
    """Return the tree of a pattern, or raise UnsupportedTokenizer if a finite automaton cannot match as it does."""
    parser = _PatternParser(pattern)
    tree = parser.choice(caseless=False)
    if parser.at < len(pattern):
        raise parser.refusal()
    if _can_be_empty(tree):
        raise UnsupportedTokenizer("a pattern that matches the empty text")
    return tree


def _can_be_empty(node: Node) -> bool:
    match node:
        case Concatenation(parts):
            return all(map(_can_be_empty, parts))
        case Alternation(options):
            return any(map(_can_be_empty, options))
    return not isinstance(node, Char)


class _PatternParser:
    def __init__(self, pattern: str) -> None:
        self.pattern, self.at = pattern, 0

    def refusal(self, at: int | None = None) -> UnsupportedTokenizer:
        start = self.at if at is None else at
        return UnsupportedTokenizer(f"the pattern syntax at {self.pattern[start : start + 12]!r}")

    def choice(self, caseless: bool) -> Node:
        options = [self._chain(caseless)]
        while self._skip("|"):
            options.append(self._chain(caseless))
        return options[0] if len(options) == 1 else Alternation(tuple(options))

    def _chain(self, caseless: bool) -> Node:
        parts = []
        while self.at < len(self.pattern) and self.pattern[self.at] not in "|)":
            parts.append(self._repeated(self._atom(caseless)))
        return parts[0] if len(parts) == 1 else Concatenation(tuple(parts))

    def _atom(self, caseless: bool) -> Node:
        if group := self._take(_GROUP):
            return self._group(group, caseless)
        if caseless:
            if found := self._take(_CASELESS):
                return Char(f"(?i:{found[0]})")
        elif self._skip("$"):
            return Peek(r"\n", inside=True, at_end=True)
        elif self._skip(r"\z"):
            return Peek(ANY, inside=False, at_end=True)
        elif self.pattern[self.at] == "[":
            return Char(self._brackets())
        elif found := self._take(_CHAR):
            return Char(found[0])
        raise self.refusal()

    def _group(self, opening: re.Match[str], caseless: bool) -> Node:
        kind = opening[1]
        body = self.choice(caseless or kind == "?i:")
        letters = re.sub(r"[^a-z|']", "", self.pattern[opening.end() : self.at].lower())
        if not self._skip(")") or (kind == "?i:" and _LIGATURES.search(letters)):
            raise self.refusal(opening.start())
        if kind not in ("?=", "?!"):
            return body
        if not isinstance(body, Char):
            raise self.refusal(opening.start())
        return Peek(body.members, inside=kind == "?=", at_end=kind == "?!")

    def _brackets(self) -> str:
        start, depth = self.at, 0
        while self.at < len(self.pattern) and not self.pattern.startswith(("[]", "[^]"), self.at):
            char = self.pattern[self.at]
            depth += (char == "[") - (char == "]")
            self.at += 2 if char == "\\" else 1
            if depth == 0:
                return self.pattern[start : self.at]
        raise self.refusal(start)

    def _repeated(self, body: Node) -> Node:
        if not (found := self._take(_QUANTIFIER)):
            return body
        if found[1] is None:
            least, most = int(found[0] == "+"), 1 if found[0] == "?" else None
        else:
            least = int(found[1])
            most = least if found[2] is None else int(found[3]) if found[3] else None
        if _can_be_empty(body) or not least <= (least if most is None else most) <= _MAX_REPEATS:
            raise self.refusal(found.start())
        if found[1] is None and self._skip("+"):  # possessive: it stops only where it cannot go on
            if not isinstance(body, Char):
                raise self.refusal(found.start())
            stop = Peek(body.members, inside=False, at_end=True)
            return Alternation((body, stop)) if most else Concatenation((*[body] * least, Star(body), stop))
        rest: Node = Star(body) if most is None else _EMPTY
        for _ in range((most or least) - least):
            rest = Alternation((Concatenation((body, rest)), _EMPTY))
        repeated = Concatenation((*[body] * least, rest))
        # Oniguruma reads `{1,3}+` as `(?:{1,3})+`.
        return self._repeated(repeated) if found[1] and self.pattern.startswith("+", self.at) else repeated

    def _skip(self, text: str) -> bool:
        if found := self.pattern.startswith(text, self.at):
            self.at += len(text)
        return found

    def _take(self, token: re.Pattern[str]) -> re.Match[str] | None:
        if found := token.match(self.pattern, self.at):
            self.at = found.end()
        return found


DEAD, START = 0, 1
END = 0
"""The column for the end of the text. Column n + 1 is for the characters of class n."""
_ACCEPT = 0
_MAX_STATES = 2000


class Automaton(NamedTuple):
    """Two tables with a row for each state and a column for each class of the next character."""

    moves: Array
    accepts: Array
    """Whether a match ends before that character. The last one before the dead state is the match."""


class Program:
    """A pattern as numbered instructions, each with the instructions that may follow it in order of priority."""

    def __init__(self, tree: Node) -> None:
        self._tests: list[Char | Peek | None] = [None]
        self._next: list[list[int]] = [[]]
        self._first = self._add(tree, _ACCEPT)
        self.sets = sorted({test.members for test in self._tests if test})

    def automaton(self, classes: Sequence[frozenset[str]]) -> Automaton:
        """Build the tables. A class is given as the sets that its characters belong to."""
        states: list[tuple[int, ...]] = [(), (self._first,)]
        numbers = {state: number for number, state in enumerate(states)}
        moves, accepts = [], []
        for state in states:
            for sets in (None, *classes):
                following, matched = self._advance(state, sets)
                if following not in numbers:
                    numbers[following] = len(states)
                    states.append(following)
                moves.append(numbers[following])
                accepts.append(matched)
            if len(states) > _MAX_STATES:
                raise UnsupportedTokenizer(f"a pattern of more than {_MAX_STATES:,} states")
        return Automaton(np.reshape(moves, (len(states), -1)), np.reshape(accepts, (len(states), -1)))

    def _advance(self, state: tuple[int, ...], sets: frozenset[str] | None) -> tuple[tuple[int, ...], bool]:
        """Follow all alternatives over one character. A match drops those of lower priority."""
        following: dict[int, None] = {}
        stack, seen = list(reversed(state)), set()
        while stack:
            if (at := stack.pop()) == _ACCEPT:
                return tuple(following), True
            if at in seen:
                continue
            seen.add(at)
            test = self._tests[at]
            if isinstance(test, Char):
                if sets and test.members in sets:
                    following[self._next[at][0]] = None
            elif test is None or (test.at_end if sets is None else (test.members in sets) == test.inside):
                stack.extend(reversed(self._next[at]))
        return tuple(following), False

    def _add(self, node: Node, then: int) -> int:
        match node:
            case Concatenation(parts):
                for part in reversed(parts):
                    then = self._add(part, then)
                return then
            case Alternation(options):
                return self._instruction(None, [self._add(option, then) for option in options])
            case Star(body):
                loop = self._instruction(None, [])
                self._next[loop] = [self._add(body, loop), then]
                return loop
        return self._instruction(node, [then])

    def _instruction(self, test: Char | Peek | None, following: list[int]) -> int:
        if len(self._tests) > 10 * _MAX_STATES:
            raise UnsupportedTokenizer(f"a pattern of more than {_MAX_STATES:,} states")
        self._tests.append(test)
        self._next.append(following)
        return len(self._tests) - 1


# The sets that the library tests in Rust, not with Oniguruma. Our own patterns use these names for them.
SPACE, NOT_SPACE, WORD, SIGN = r"\p{_space}", r"\P{_space}", r"\p{_word}", r"\p{_sign}"
NUMERIC, PUNCTUATION = r"\p{_numeric}", r"\p{_punctuation}"

BLOCK = 256
BLOCKS = (1 << 21) // BLOCK
"""Enough for any value that four bytes of UTF-8 can hold."""


def members(name: str, chars: str) -> Array:
    """Tell for each character whether it is in the set."""
    if name in (SPACE, NOT_SPACE):
        return np.asarray((_piece_sizes(pre_tokenizers.WhitespaceSplit(), chars) == 0) == (name == SPACE))
    if name in (WORD, SIGN):
        sizes = _between_letters(pre_tokenizers.Whitespace(), chars)
        return sizes > 1 if name == WORD else sizes == 1
    if name in (NUMERIC, PUNCTUATION):
        splitter = pre_tokenizers.Digits(True) if name == NUMERIC else pre_tokenizers.Punctuation()
        return np.asarray(_between_letters(splitter, chars) == 1)
    return np.asarray(_piece_sizes(_remover(name), chars) == 0)


@functools.lru_cache(256)
def _remover(name: str) -> Any:
    return pre_tokenizers.Split(Regex(name), "removed")


def _between_letters(splitter: Any, chars: str) -> Array:
    return _piece_sizes(splitter, f"a{'a'.join(chars)}a")[1::2]


def _piece_sizes(splitter: Any, text: str) -> Array:
    """Return for each character the length of the piece that it ends up in, or 0 if it is removed."""
    sizes = np.zeros(len(text), np.int64)
    for _, (start, end) in splitter.pre_tokenize_str(text):
        sizes[start:end] = end - start
    return sizes


class CharTable:
    """A byte for each code point. All of Unicode would take seconds, so a block is filled when first seen."""

    def __init__(self, classify: Callable[[str], Any]) -> None:
        self._classify = classify
        self._values = np.zeros(BLOCKS * BLOCK, np.uint8)
        self._missing = np.zeros(BLOCKS, bool)
        self._missing[: 0xD800 // BLOCK] = self._missing[0xE000 // BLOCK : 0x110000 // BLOCK] = True
        self._lock = threading.Lock()

    def covering(self, blocks: Array) -> Array:
        """Return the table, filled at least for the blocks of these numbers."""
        if self._missing[blocks].any():
            with self._lock:
                new = blocks[self._missing[blocks]]
                for start in range(0, len(new), 64):
                    points = (new[start : start + 64, None] * BLOCK + np.arange(BLOCK)).ravel()
                    self._values[points] = self._classify("".join(map(chr, points.tolist())))
                self._missing[new] = False
        return self._values
