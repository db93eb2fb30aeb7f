"""Parses the regular expressions of pre-tokenizers, as Oniguruma (the engine of tokenizers) reads them.

Only the structure is parsed. A set of characters stays as text, and Oniguruma itself says what is in it.
"""

import re
from dataclasses import dataclass

from prep.tokenizers.tokenizer import Unsupported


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
class Chain:
    parts: tuple["Node", ...]


@dataclass(frozen=True)
class Choice:
    options: tuple["Node", ...]
    """In order of priority."""


@dataclass(frozen=True)
class Star:
    body: "Node"


Node = Char | Peek | Chain | Choice | Star

ANY = r"[\s\S]"
_EMPTY = Chain(())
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
    """Return the tree of a pattern, or raise Unsupported if a finite automaton cannot match as it does."""
    parser = _Parser(pattern)
    tree = parser.choice(caseless=False)
    if parser.at < len(pattern):
        raise parser.refusal()
    if _can_be_empty(tree):
        raise Unsupported("a pattern that matches the empty text")
    return tree


def _can_be_empty(node: Node) -> bool:
    match node:
        case Chain(parts):
            return all(map(_can_be_empty, parts))
        case Choice(options):
            return any(map(_can_be_empty, options))
    return not isinstance(node, Char)


class _Parser:
    def __init__(self, pattern: str) -> None:
        self.pattern, self.at = pattern, 0

    def refusal(self, at: int | None = None) -> Unsupported:
        start = self.at if at is None else at
        return Unsupported(f"the pattern syntax at {self.pattern[start : start + 12]!r}")

    def choice(self, caseless: bool) -> Node:
        options = [self._chain(caseless)]
        while self._skip("|"):
            options.append(self._chain(caseless))
        return options[0] if len(options) == 1 else Choice(tuple(options))

    def _chain(self, caseless: bool) -> Node:
        parts = []
        while self.at < len(self.pattern) and self.pattern[self.at] not in "|)":
            parts.append(self._repeated(self._atom(caseless)))
        return parts[0] if len(parts) == 1 else Chain(tuple(parts))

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
            return Choice((body, stop)) if most else Chain((*[body] * least, Star(body), stop))
        rest: Node = Star(body) if most is None else _EMPTY
        for _ in range((most or least) - least):
            rest = Choice((Chain((body, rest)), _EMPTY))
        repeated = Chain((*[body] * least, rest))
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
